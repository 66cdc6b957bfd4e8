"""Emits a scheduled kernel as an LLVM function."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from llvmlite import ir

from memplan.codegen.builder import TextBuilder
from memplan.codegen.kernels.accumulate import ReductionEmitter
from memplan.codegen.kernels.evaluate import KernelContext
from memplan.codegen.kernels.kernel import Kernel
from memplan.codegen.kernels.loops import partition_tiles
from memplan.codegen.kernels.polling import Poller
from memplan.codegen.kernels.prefetch import Prefetcher
from memplan.codegen.kernels.schedule import LoopLevel, Schedule
from memplan.codegen.kernels.tiles import Tiles, TileScope
from memplan.codegen.values import (
    I32,
    POINTER,
    Builder,
    Type,
    Value,
)
from memplan.target import Target


class KernelEmitter:
    """Emits the body of one kernel function: its arguments, its thread partition and its outer
    loops.
    """

    def __init__(
        self,
        function: ir.Function,
        kernel: Kernel,
        plan: Schedule,
        layout: Type,
        target: Target,
        threaded: bool,
        interruptible: bool,
    ) -> None:
        """If `interruptible`, the last field of `layout` is the address of the call's context."""
        self.plan, self.threaded = plan, threaded
        self.builder: Builder = TextBuilder(function.append_basic_block())
        self.exits: dict[str, ir.Block] = {}
        packed, self.partition, self.partition_count = function.args
        slots = [
            self.builder.gep(packed, [I32(0), I32(index)], source_etype=layout)
            for index in range(len(layout.elements))
        ]
        context_slot = slots.pop() if interruptible else None
        arguments = [
            self.builder.load(s, typ=field_type) for s, field_type in zip(slots, layout.elements)
        ]
        context = KernelContext(self.builder, target, plan, arguments, self._emit_failure_check)
        self.poller = None
        if interruptible:
            load_context = partial(self.builder.load, context_slot, typ=POINTER)
            self.poller = Poller(context, kernel, load_context)
        self.tiles = Tiles(context, kernel, self.poller)
        self.arithmetic = self.tiles.arithmetic
        self.prefetcher = Prefetcher(context, self.arithmetic, threaded)
        self.accumulator = ReductionEmitter(context, kernel, self.tiles, self.prefetcher)

    def emit_body(self) -> list[str]:
        """Emits the function's body, and returns the message for each status from 1 up."""
        if self.poller:
            self.poller.poll_at_entry()
        counts = self.tiles.count_tiles()
        windows = {loop: (0, count) for loop, count in counts.items()}
        if self.threaded:
            shareable = {loop: counts[loop] for loop in self.plan.shareable}
            windows |= partition_tiles(
                self.arithmetic, shareable, self.partition, self.partition_count
            )
        self._emit_levels(self.plan.outer, TileScope(windows=windows))
        self.builder.ret(I32(0))
        return list(self.exits)

    def _emit_levels(self, levels: Sequence[LoopLevel], scope: TileScope) -> list[Value]:
        """Emits the loops of `levels`, outermost first, around one register tile."""
        if not levels:
            self.accumulator.emit_tile(scope)
            return []
        loop, block = levels[0].loop, levels[0].block
        if block is None:

            def emit_tile(inner: TileScope, _: list[Value]) -> list[Value]:
                if loop == self.plan.vector:
                    self.prefetcher.start_next_panel(inner, levels[1:])
                return self._emit_levels(levels[1:], inner)

            return self.tiles.emit_tile_loop(loop, scope, [], emit_tile)
        first, end = scope.windows[loop]

        def emit_block(start: Value, _: list[Value]) -> list[Value]:
            if self.poller:
                self.poller.poll()
            window = start, self.arithmetic.emit_min(self.arithmetic.add(start, block), end)
            return self._emit_levels(
                levels[1:], replace(scope, windows={**scope.windows, loop: window})
            )

        return self.arithmetic.emit_loop(first, end, block, [], emit_block)

    def _emit_failure_check(self, failed: Value, message: str) -> None:
        """Emits an unlikely branch that returns the status for `message` if `failed` is true."""
        builder = self.builder
        if message not in self.exits:
            self.exits[message] = builder.append_basic_block()
            ir.IRBuilder(self.exits[message]).ret(I32(len(self.exits)))
        passed = builder.append_basic_block()
        builder.cbranch(failed, self.exits[message], passed).set_weights([1, 1 << 20])
        builder.position_at_end(passed)
