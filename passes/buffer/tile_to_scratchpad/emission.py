"""Emits a group as loops over tiles.

An iteration of the innermost loop starts the loads of the next tiles and the stores of the previous
ones, computes, and then waits. So every transfer ends in the iteration that starts it.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from math import prod
from typing import Any, NamedTuple, cast

from xdsl.dialects import arith, cf, scf
from xdsl.dialects.builtin import IndexType, MemRefType, NoneAttr, i1, i32
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.analysis.nests.expressions import (
    Expression,
    Gather,
    IndexValue,
    Read,
    collect_expression_loops,
    make_binary,
    rewrite,
    substitute_loops,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.lifting import lift_op
from memplan.analysis.nests.nest import Nest, Output
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.locations import format_value_name
from memplan.dialects.spaces import set_device, to_memory_space_attribute
from memplan.dialects.values import get_element_type
from memplan.passes.buffer.tile_to_scratchpad.cost import (
    Tiling,
    compute_span_length,
    compute_tile_lengths,
)
from memplan.passes.buffer.tile_to_scratchpad.groups import Stage, Tile
from memplan.passes.buffer.tile_to_scratchpad.program import get_element_width
from memplan.passes.buffer.tile_to_scratchpad.spans import Span
from memplan.passes.buffer.tile_to_scratchpad.transfers import (
    Transfer,
    emit_counted_loop,
    enter_op_body,
)
from memplan.passes.memref_types import create_byte_buffer_type
from memplan.passes.nest_writer import emit_nest, emit_scalar
from memplan.passes.shaped_ops import to_static_shape

_ZERO, _ONE = Size.from_value(0), Size.from_value(1)
_TileIndices = Mapping[int, Size]
"""For each loop, the index of its current tile."""


class _View(NamedTuple):
    """A tile's buffer, with the tile's origin in its source buffer and its shape."""

    value: SSAValue
    origin: Sequence[Size]
    shape: Sequence[Size]


class TileLoops:
    """Replaces the ops of a group with the loops, transfers and tile ops of `tiling`."""

    def __init__(self, tiling: Tiling, alignment: int) -> None:
        self._tiling, self._alignment, self._group = tiling, alignment, tiling.group
        self._program, self._rewriter = self._group.program, self._group.rewriter
        self._algebra, self._space = (
            self._rewriter.sizes.algebra,
            to_memory_space_attribute(self._program.space),
        )
        tiles = (
            tile for tile in self._group.tiles if not self._program.is_in_scratchpad(tile.source)
        )
        self._max_shapes = {
            t: list(map(int, compute_tile_lengths(self._group, t, tiling.sizes))) for t in tiles
        }
        self._buffers: dict[Tile, SSAValue] = {}
        self._views: dict[Tile, _View] = {}
        self._renamed_buffers: dict[Tile, SSAValue] = {}
        self._extent_buffers: dict[tuple[Stage, int], SSAValue] = {}

    def emit(self) -> None:
        """Emits the tiled loops before the group's last op, and erases the original ops."""
        rewriter, group = self._rewriter, self._group
        for stage in group.stages:
            rewriter.visit(group.stages[-1].step.op, origin=stage.step.op)
            self._check_sizes(stage)
            for loop in stage.unnamed_loops:
                extent = stage.nest.extents[loop]
                length = int(
                    compute_span_length(group, stage.spans[loop], extent, self._tiling.sizes)
                )
                self._extent_buffers[stage, loop] = self._allocate(
                    MemRefType(i1, [length], NoneAttr(), self._space)
                )
        self._allocate_dma_tag()
        for tile in group.tiles:
            rewriter.origin, shape = tile.step.op, rewriter.sizes.infer_shape(tile.source)
            if tile not in self._max_shapes:
                self._views[tile] = _View(tile.source, [_ZERO] * len(shape), shape)
            elif tile.renamed and self._tiling.order:
                self._renamed_buffers[tile] = rewriter.allocate(
                    tile.source.type, shape, tile.source
                )
        self._emit_level(0, {})
        self._program.hosts |= {tile.source: new for tile, new in self._renamed_buffers.items()}
        for stage in group.stages:
            rewriter.visit(stage.step.op)
            rewriter.erase(stage.step.op)

    def _allocate_dma_tag(self) -> None:
        """Allocates the DMA tag buffer, with an element per iteration of the parallel loops."""
        rewriter, program, insertion_op = self._rewriter, self._program, self._rewriter.current_op
        rewriter.visit((insertion_op, *program.parallel_loops)[-1], origin=insertion_op)
        table = rewriter.create_empty([*map(len, program.runs.values())] or [1], i32, MemRefType)
        table.name_hint = "tag"
        rewriter.visit(insertion_op)
        first = rewriter.materialize_index(0)
        self._tag, self._top = (table, [*program.runs] or [first]), cast(Operation, first.owner)

    def _check_sizes(self, stage: Stage) -> None:
        """Emits the size checks of the original op, since clamped tiles would hide a mismatch."""
        rewriter, nest, op = (
            self._rewriter,
            self._program.nests[self._get_time(stage)],
            stage.step.op,
        )
        lifted_op, make_less = lift_op(op), self._algebra.make_less
        for operand, axis, loop in lifted_op.axes if lifted_op else ():
            problem = (
                f"{op.name}: dimension {axis} of {format_value_name(operand)} disagrees with "
                "another operand"
            )
            rewriter.require_equal(
                rewriter.sizes.infer_dim(operand, axis), nest.extents[loop], problem
            )
        is_nonempty = Size.from_product(make_less(_ZERO, extent) for extent in nest.extents)
        # `nest` reads the roots of views. A window must also stay inside the view itself.
        windows = (
            read
            for read in (lifted_op.nest.reads if lifted_op else ())
            if any(index.loop is None or index.constant for index in read.indices)
        )
        for access in dict.fromkeys((*windows, *nest.reads, *stage.output_accesses)):
            for axis, (index, size) in enumerate(
                zip(access.indices, rewriter.sizes.infer_shape(access.source))
            ):
                bounds = (
                    None if index.divisions else rewriter.compute_index_range(index, nest.extents)
                )
                if (
                    bounds
                    and (
                        fails := is_nonempty
                        * (make_less(bounds[0], _ZERO) + make_less(size - 1, bounds[1]))
                    )
                    != 0
                ):
                    condition = arith.CmpiOp(
                        rewriter.materialize_index(fails), rewriter.materialize_index(0), "eq"
                    )
                    problem = (
                        f"{op.name} reaches past dimension {axis} of "
                        f"{format_value_name(access.source)}"
                    )
                    rewriter.insert(cf.AssertOp(rewriter.insert_value(condition), problem))

    def _get_time(self, stage: Stage) -> int:
        return self._group.times[self._group.stages.index(stage)]

    def _allocate(self, memref_type: Any, like: SSAValue | None = None) -> SSAValue:
        buffer: Any = self._rewriter.allocate(
            memref_type, memref_type.get_shape(), like, self._alignment
        )
        set_device(buffer.owner, self._program.space)
        return buffer

    def _emit_level(self, depth: int, tile_indices: _TileIndices) -> None:
        """Emits the body of the loop at `depth`, with the transfers of its single-buffered tiles.
        Depth 0 is the entire group.
        """
        tiles = [t for t in self._get_tiles_at_depth(depth) if self._tiling.count_slots(t) == 1]
        self._views |= {tile: self._create_view(tile, tile_indices) for tile in tiles}
        self._emit_blocking_transfers(
            [self._create_transfer(t, self._views[t], True) for t in tiles if t.loaded]
        )
        self._emit_stages(depth, tile_indices)
        self._emit_blocking_transfers(
            [self._create_transfer(t, self._views[t], False) for t in tiles if t.stored]
        )

    def _get_tiles_at_depth(self, depth: int) -> list[Tile]:
        return [
            t
            for t in self._max_shapes
            if not t.gathered_axes and self._tiling.compute_depth(t.loops) == depth
        ]

    def _emit_stages(self, depth: int, tile_indices: _TileIndices) -> None:
        """Emits the stages at `depth` and the next inner loop, which precedes the stages that need
        the completed reduction.
        """
        tiling, reduction_loops = self._tiling, self._group.reductions
        stages = [
            stage for stage in self._group.stages if tiling.compute_depth(stage.loops) == depth
        ]
        epilogue_stages = [
            stage
            for stage in stages
            if stage.follows_reduction and tiling.compute_depth(reduction_loops)
        ]
        for stage in (stage for stage in stages if stage not in epilogue_stages):
            self._emit_stage(stage, tile_indices)
        if depth < len(tiling.order):
            self._emit_loop(depth + 1, tile_indices)
        for stage in epilogue_stages:
            self._emit_stage(stage, tile_indices)

    def _emit_loop(self, depth: int, outer: _TileIndices) -> None:
        """Emits the loop at `depth`, and overlaps the transfers of its multi-buffered tiles with
        the computation. `outer` has the tile indices of the enclosing loops.
        """
        algebra, loop = self._algebra, self._tiling.order[depth - 1]
        count = algebra.ceil_divide(
            self._group.extents[loop], Size.from_value(self._tiling.sizes[loop])
        )
        count = algebra.make_max(count, _ONE)
        multi_buffered_tiles = [
            tile for tile in self._get_tiles_at_depth(depth) if self._tiling.count_slots(tile) > 1
        ]

        def build_transfers(
            position: Size, is_load: bool, is_enabled: Size = _ONE
        ) -> list[Transfer]:
            tiles = (
                tile for tile in multi_buffered_tiles if (tile.loaded if is_load else tile.stored)
            )
            views = (
                (tile, self._create_view(tile, {**outer, loop: position}, position))
                for tile in tiles
            )
            return [self._create_transfer(tile, view, is_load, is_enabled) for tile, view in views]

        self._emit_blocking_transfers(build_transfers(_ZERO, True))
        self._rewriter.origin = self._group.stages[-1].step.op
        with emit_counted_loop(self._rewriter, count) as iteration:
            next_loads = build_transfers(
                algebra.make_min(iteration + 1, count - 1),
                True,
                algebra.make_less(iteration + 1, count),
            )
            previous_stores = build_transfers(
                algebra.make_max(iteration - 1, _ZERO), False, algebra.make_less(_ZERO, iteration)
            )
            with self._start_and_await([*next_loads, *previous_stores]):
                self._views |= {
                    t: self._create_view(t, {**outer, loop: iteration}, iteration)
                    for t in multi_buffered_tiles
                }
                self._emit_level(depth, {**outer, loop: iteration})
        self._emit_blocking_transfers(build_transfers(count - 1, False))

    @contextmanager
    def _start_and_await(self, transfers: Sequence[Transfer]) -> Generator[None]:
        """Emits the starts of `transfers` on entry, and their waits on exit."""
        for transfer in transfers:
            transfer.start(self._rewriter, self._tag)
        yield
        for transfer in transfers:
            transfer.wait(self._rewriter, self._tag)

    def _emit_blocking_transfers(self, transfers: Sequence[Transfer]) -> None:
        with self._start_and_await(transfers):
            pass

    def _create_transfer(
        self, tile: Tile, view: _View, is_load: bool, is_enabled: Size = _ONE
    ) -> Transfer:
        host = self._program.hosts.get(tile.source, tile.source)
        host = host if is_load else self._renamed_buffers.get(tile, host)
        return Transfer(host, *view, self._max_shapes[tile], is_load, is_enabled, tile.step.op)

    def _compute_range(
        self, span: Span, low: Size, high: Size, tile_indices: _TileIndices
    ) -> tuple[Size, Size]:
        """Returns the start and stop of `span` at `tile_indices`, clamped to `low` and `high`."""
        start, stop = span.start, span.stop
        for loop, slope in span.slopes:
            step, position = int(slope * self._tiling.sizes[loop]), tile_indices.get(loop, _ZERO)
            start, stop = start + position * step, stop + (position + 1) * step
        return self._algebra.make_max(start, low), self._algebra.make_min(stop, high)

    def _create_view(
        self,
        tile: Tile,
        tile_indices: _TileIndices,
        iteration: Size = _ZERO,
        gathered_indices: Mapping[int, Size] | None = None,
    ) -> _View:
        """Returns the scratchpad view of `tile` at `tile_indices`, and allocates its buffer on
        first use.

        `iteration` selects the slot of a multi-buffered tile. `gathered_indices` has the index on
        each gathered axis.
        """
        rewriter, algebra, max_shape = self._rewriter, self._algebra, self._max_shapes[tile]
        spans = [
            span.shift_by((gathered_indices or {}).get(n, _ZERO))
            for n, span in enumerate(tile.spans)
        ]
        ranges = [
            self._compute_range(span, *bounds, tile_indices)
            for span, bounds in zip(spans, tile.bounds)
        ]
        shape = [
            algebra.make_min(algebra.make_max(high - low, _ZERO), Size.from_value(max_size))
            for (low, high), max_size in zip(ranges, max_shape)
        ]
        memref_type = MemRefType(
            get_element_type(tile.source), to_static_shape(shape), NoneAttr(), self._space
        )
        slots, is_static = (
            self._tiling.count_slots(tile),
            all(n.constant is not None for n in shape),
        )
        size = (
            -(-prod(max_shape) * get_element_width(tile.source) // self._alignment)
            * self._alignment
        )
        rewriter.origin, insertion_op = tile.step.op, rewriter.current_op
        if tile not in self._buffers:
            rewriter.visit(self._top, origin=tile.step.op)
            buffer_type = (
                memref_type
                if slots == 1 and is_static
                else create_byte_buffer_type(self._space, size * slots)
            )
            self._buffers[tile] = self._allocate(buffer_type, tile.source)
            rewriter.visit(insertion_op, origin=tile.step.op)
        value = self._buffers[tile]
        if slots > 1 or not is_static:
            dynamic = [
                rewriter.materialize_index(dimension)
                for dimension in shape
                if dimension.constant is None
            ]
            value = rewriter.create_view(
                value,
                algebra.make_modulo(iteration, Size.from_value(slots)) * size,
                dynamic,
                memref_type,
            )
        return _View(value, [low for low, _ in ranges], shape)

    def _emit_stage(self, stage: Stage, tile_indices: _TileIndices) -> None:
        """Emits the op of `stage` on its current tiles, under an `scf.if` if they may be empty."""
        rewriter, nest = self._rewriter, stage.nest
        rewriter.origin = stage.step.op
        ranges = [
            self._compute_range(span, _ZERO, n, tile_indices)
            for span, n in zip(stage.spans, nest.extents)
        ]
        conditions = list(ranges)
        for output, tile in zip(nest.outputs, stage.writes):
            _, origin, shape = self._views[tile]
            for index, low, size in zip(output.indices, origin, shape):
                if not index.terms:
                    position = rewriter.offset_to_size(index)
                    conditions += (low, position + 1), (position, low + size)
        with ExitStack() as guarded:
            unproven = [
                pair for pair in conditions if not rewriter.is_nonnegative(pair[1] - pair[0] - 1)
            ]
            if any(rewriter.is_nonnegative(low - high) for low, high in unproven):
                return
            if unproven:
                tests = (
                    rewriter.insert_value(
                        arith.CmpiOp(
                            rewriter.materialize_index(low), rewriter.materialize_index(high), "slt"
                        )
                    )
                    for low, high in unproven
                )
                condition = reduce(lambda a, b: rewriter.insert_value(arith.AndIOp(a, b)), tests)
                branch = scf.IfOp(condition, [], Region(Block([scf.YieldOp()])), Region())
                guarded.enter_context(enter_op_body(rewriter, branch))
            local, extents = (
                self._build_tile_nest(stage, ranges, tile_indices),
                [high - low for low, high in ranges],
            )
            extent_reads = (
                Read(
                    rewriter.slice(self._extent_buffers[stage, n], [Index()], [extents[n]], [1]),
                    (Index.from_loop(n),),
                )
                for n in stage.unnamed_loops
            )
            rewriter.origin = stage.step.op
            emit_nest(rewriter, local, list(extent_reads))

    def _build_tile_nest(
        self, stage: Stage, ranges: Sequence[tuple[Size, Size]], tile_indices: _TileIndices
    ) -> Nest[Size]:
        """Returns the nest of `stage` restricted to `ranges`, accessing its tiles."""
        rewriter, nest, loops = self._rewriter, stage.nest, []
        for position, (loop, (low, _)) in enumerate(
            zip(make_identity_indices(len(ranges)), ranges)
        ):
            step = 1 if low.constant is not None else stage.compute_alignment(position)
            first = rewriter.materialize_size(
                self._algebra.floor_divide(low, Size.from_value(step))
            )
            loops.append(loop + Index.from_offset(first) * step)

        def to_tile_index(index: Index, origin: Size) -> Index:
            return Index(index.terms) + Index.from_offset(
                rewriter.materialize_size(rewriter.offset_to_size(index.offset) - origin)
            )

        def to_tile_read(access: Read, tile: Tile) -> Read:
            value, origin, _ = self._views[tile]
            moved = (index.substitute(loops) for index in access.indices)
            return Read(value, tuple(map(to_tile_index, moved, origin)))

        rewritten: dict[Expression, Expression] = {}
        for expression in nest.expressions:
            children = tuple(rewritten[child] for child in expression.children)
            if isinstance(expression, Read):
                rewritten[expression] = to_tile_read(expression, stage.reads[expression])
            elif isinstance(expression, Gather):
                value, origin, _ = self._load_gathered_tile(
                    stage.reads[expression], children, tile_indices
                )
                indices = (
                    IndexValue(to_tile_index(index.index, low))
                    if isinstance(index, IndexValue)
                    else make_binary(
                        arith.SubiOp, IndexType(), index, IndexValue(to_tile_index(Index(), -low))
                    )
                    for index, low in zip(children, origin)
                )
                rewritten[expression] = Gather(value, tuple(indices))
            else:
                rewritten[expression] = substitute_loops(expression.with_children(children), loops)
        targets = map(to_tile_read, stage.output_accesses, stage.writes)
        outputs = (
            Output(t.source, t.indices, rewritten[o.value]) for t, o in zip(targets, nest.outputs)
        )
        extents = tuple(high - low for low, high in ranges)
        return Nest(extents, tuple(outputs), tuple(rewritten[check] for check in nest.checks))

    def _load_gathered_tile(
        self, tile: Tile, indices: Sequence[Expression], tile_indices: _TileIndices
    ) -> _View:
        """Loads the row that `indices` select. An out-of-range index is clamped here, and fails
        later.
        """
        if not tile.gathered_axes or tile not in self._max_shapes:
            return self._views[tile]
        rewriter, gathered_indices = self._rewriter, {}
        for axis in tile.gathered_axes:
            loops = dict.fromkeys(collect_expression_loops(indices[axis]), Index())
            (scalar,) = rewrite(
                [indices[axis]],
                lambda node, loops=loops: _convert_read_to_gather(substitute_loops(node, loops)),
            )
            index, (_, size) = (
                rewriter.sizes.make_opaque(emit_scalar(rewriter, scalar)),
                tile.bounds[axis],
            )
            gathered_indices[axis] = self._algebra.make_max(
                self._algebra.make_min(index, size - 1), _ZERO
            )
        view = self._create_view(tile, tile_indices, gathered_indices=gathered_indices)
        self._emit_blocking_transfers([self._create_transfer(tile, view, True)])
        return view


def _convert_read_to_gather(expression: Expression) -> Expression:
    return (
        Gather(expression.source, tuple(map(IndexValue, expression.indices)))
        if isinstance(expression, Read)
        else expression
    )
