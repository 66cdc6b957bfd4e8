"""Splits a kernel's loops into register tiles, and emits the loops over them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from llvmlite import ir

from memplan.codegen.kernels.evaluate import KernelContext, TileRegister
from memplan.codegen.kernels.kernel import Kernel
from memplan.codegen.kernels.loops import IndexArithmetic, Segment
from memplan.codegen.kernels.polling import Poller
from memplan.codegen.values import (
    I1,
    I32,
    Index,
    Value,
    emit_splat,
    get_index_type,
    resize_integer,
)


@dataclass(frozen=True)
class TileScope:
    """The position within the generated loop nest. `corner` holds each enclosing loop's first index
    in the current tile.
    """

    corner: dict[int, Value] = field(default_factory=dict)
    windows: dict[int, tuple[Index, Index]] = field(default_factory=dict)
    """The range of tiles to which each loop is restricted."""
    registers: tuple[TileRegister, ...] = (TileRegister({}),)


class Tiles:
    """The tiling of a kernel's loops, each as a list of segments of equal tiles."""

    def __init__(self, context: KernelContext, kernel: Kernel, poller: Poller | None) -> None:
        self._poller = poller
        self.builder, self.plan = context.builder, context.plan
        self.arithmetic = IndexArithmetic(context.builder, get_index_type(context.target))
        arguments = context.arguments
        self.extents = [e if isinstance(e, int) else arguments[e.position] for e in kernel.extents]
        self.segments = [self._split_loop(loop) for loop in range(len(self.extents))]

    def count_tiles(self) -> dict[int, Index]:
        """Returns the tile count of each loop."""
        return {
            loop: reduce(self.arithmetic.add, (segment.count for segment in segments), 0)
            for loop, segments in enumerate(self.segments)
        }

    def _split_loop(self, loop: int) -> list[Segment]:
        extent, tile = self.extents[loop], self.plan.tiles.get(loop, 1)
        if loop == self.plan.vector:
            segments = self.arithmetic.split_vector_loop(extent, tile, self.plan.lanes)
        else:
            segments = self.arithmetic.split_row_loop(extent, tile)
        return [
            segment for segment in segments if not isinstance(segment.count, int) or segment.count
        ]

    def emit_tile_loop(
        self,
        loop: int,
        scope: TileScope,
        carried: list[Value],
        body: Callable[[TileScope, list[Value]], list[Value]],
    ) -> list[Value]:
        """Emits `body` for each tile of `loop` in `scope`'s window, and returns the final values of
        `carried`.
        """
        arithmetic, (first, end) = self.arithmetic, scope.windows[loop]

        def emit_tile(
            segment: Segment, origin: Index, tile_index: Value, values: list[Value]
        ) -> list[Value]:
            start = arithmetic.materialize_index(
                arithmetic.add(origin, arithmetic.multiply(tile_index, segment.size))
            )
            loop_registers = self._list_registers(loop, segment, start)
            registers = tuple(
                outer.merge_with(inner) for outer in scope.registers for inner in loop_registers
            )
            return body(
                replace(scope, corner={**scope.corner, loop: start}, registers=registers), values
            )

        origin: Index = 0
        for index, segment in enumerate(self.segments[loop]):
            low, high = first, end
            if len(self.segments[loop]) > 1:
                low, high = arithmetic.emit_max(first, 0), arithmetic.emit_min(end, segment.count)
            step = partial(emit_tile, segment, origin)
            if self._poller is None:
                carried = arithmetic.emit_loop(low, high, 1, carried, step)
            else:
                max_trips = self._get_max_tile_count(loop, index)
                carried = self._poller.emit_loop(
                    loop, scope.corner, max_trips, (low, high), carried, step
                )
            origin = arithmetic.add(origin, arithmetic.multiply(segment.count, segment.size))
            first, end = (arithmetic.subtract(bound, segment.count) for bound in (first, end))
        return carried

    def _get_max_tile_count(self, loop: int, segment_index: int) -> int | None:
        """Returns an upper bound on a segment's tile count, or None. The later segments of a
        dynamic loop cover less than two tiles of the first.
        """
        first, segment = self.segments[loop][0], self.segments[loop][segment_index]
        if isinstance(segment.count, int):
            return segment.count
        return -(-first.size // segment.size) if segment_index else None

    def _list_registers(self, loop: int, segment: Segment, start: Value) -> list[TileRegister]:
        """Returns the registers along `loop` of the tile of `segment` at `start`, with a mask on a
        partial vector.
        """
        lanes = self.plan.lanes
        if loop != self.plan.vector:
            return [
                TileRegister({loop: row} if segment.size > 1 else {}) for row in range(segment.size)
            ]
        if segment.ragged:
            # The remainder is less than a tile, and a 32-bit comparison needs only one register.
            count = self.arithmetic.subtract(self.extents[loop], start)
            remaining = emit_splat(
                self.builder, resize_integer(self.builder, count, I32, signed=True), lanes
            )
            lane_indices = ir.Constant(remaining.type, list(range(lanes)))
            return [TileRegister({loop: 0}, self.builder.icmp_signed("<", lane_indices, remaining))]
        registers = [TileRegister({loop: first}) for first in range(0, segment.size, lanes)]
        if active_lanes := segment.size % lanes:
            mask = ir.Constant(
                ir.VectorType(I1, lanes), [int(n < active_lanes) for n in range(lanes)]
            )
            registers[-1] = registers[-1]._replace(mask=mask)
        return registers
