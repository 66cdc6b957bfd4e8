"""Prefetches a contraction's upcoming panels, and a tile's outputs during its reduction."""

from collections.abc import Sequence
from functools import reduce

from memplan.codegen.kernels.evaluate import Evaluator, KernelContext, TileRegister, is_vector
from memplan.codegen.kernels.kernel import Kernel, collect_addresses
from memplan.codegen.kernels.loops import IndexArithmetic
from memplan.codegen.kernels.schedule import LoopLevel
from memplan.codegen.kernels.tiles import TileScope
from memplan.codegen.values import (
    I8,
    I32,
    POINTER,
    VOID,
    Value,
    call_intrinsic,
    get_byte_width,
    get_storage_type,
)
from memplan.target.cost_model import CACHE_LINE

_L1_LOCALITY, _L2_LOCALITY = 3, 2  # the locality argument of llvm.prefetch


class Prefetcher:
    """Emits the software prefetches of one kernel. `cursor` holds the next address to prefetch."""

    def __init__(self, context: KernelContext, arithmetic: IndexArithmetic, threaded: bool) -> None:
        self.context, self.arithmetic, self.threaded = context, arithmetic, threaded
        self.builder, self.plan, self.target = context.builder, context.plan, context.target
        self.cursor = self.builder.alloca(POINTER)
        self.cursor_step: Value = None

    def start_next_panel(self, scope: TileScope, rows: Sequence[LoopLevel]) -> None:
        """Points the cursor at the next panel of packed weights, and sets its step so that the
        tiles of the loops `rows` prefetch that panel between them.
        """
        weights, arithmetic, columns = self.plan.prefetched, self.arithmetic, self.plan.vector
        if weights is None or columns is None:
            return
        corner = {
            loop: arithmetic.materialize_index(scope.windows[loop][0])
            for loop in sorted(weights.loops)
        }
        corner |= scope.corner
        corner[columns] = arithmetic.add(corner[columns], self.plan.tiles[columns])
        next_panel = Evaluator(self.context, corner).compute_pointer(weights, TileRegister({}))
        self.builder.store(next_panel, self.cursor)
        counts = (arithmetic.subtract(*scope.windows[level.loop][::-1]) for level in rows)
        tiles = arithmetic.emit_max(reduce(arithmetic.multiply, counts, 1), 1)
        row_bytes = self.plan.tiles[columns] * get_byte_width(
            get_storage_type(weights.element, self.target)
        )
        row_bytes *= self.plan.dot.terms if self.plan.dot else self.plan.partial_sums
        step_bytes = arithmetic.divide(arithmetic.add(tiles, row_bytes - 1), tiles)
        self.cursor_step = arithmetic.materialize_index(arithmetic.emit_min(step_bytes, CACHE_LINE))

    def emit_iteration_prefetches(self, scope: TileScope) -> None:
        """Emits the prefetches of one reduction iteration: for a strided factor, and at the
        cursor.
        """
        if (factor := self.plan.strided) and (columns := self.plan.vector) is not None:
            # Prefetch two panels ahead, since the next may start in a cache line that is already
            # loaded.
            span = self.plan.tiles[columns]
            line = CACHE_LINE // get_byte_width(get_storage_type(factor.element, self.target))
            start = dict.fromkeys(factor.loops, self.arithmetic.materialize_index(0))
            evaluator = Evaluator(self.context, {**start, **scope.corner})
            for column in range(2 * span, 3 * span, line):
                self._emit_prefetch(
                    evaluator.compute_pointer(factor, TileRegister({columns: column}))
                )
        if self.cursor_step is None:
            return
        cursor = self.builder.load(self.cursor, typ=POINTER)
        self._emit_prefetch(cursor)
        next_cursor = self.builder.gep(cursor, [self.cursor_step], source_etype=I8)
        self.builder.store(next_cursor, self.cursor)

    def prefetch_tile_outputs(
        self, kernel: Kernel, evaluator: Evaluator, registers: Sequence[TileRegister]
    ) -> None:
        """Prefetches the cache lines of a tile's output, prologue and epilogue, which another core
        may hold, so that they arrive during the reduction.
        """
        columns, rows = self.plan.vector, self.plan.rows
        if not self.threaded or columns is None or not rows:
            return
        for address in dict.fromkeys(
            [kernel.output, *collect_addresses(*kernel.prologues_and_epilogues)]
        ):
            if rows[-1] in address.loops and address.compute_step(columns, self.plan.lanes) == 1:
                line = CACHE_LINE // get_byte_width(get_storage_type(address.element, self.target))
                for register in (
                    candidate
                    for candidate in registers
                    if candidate.offsets.get(columns, 0) % line == 0
                ):
                    self._emit_prefetch(
                        evaluator.compute_pointer(address, register),
                        _L1_LOCALITY,
                        address == kernel.output,
                    )

    def _emit_prefetch(
        self, pointer: Value, locality: int = _L2_LOCALITY, is_write: bool = False
    ) -> None:
        if not is_vector(pointer):
            data_cache = I32(1)
            arguments = [pointer, I32(int(is_write)), I32(locality), data_cache]
            call_intrinsic(self.builder, "prefetch", arguments, VOID)
