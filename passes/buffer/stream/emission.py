"""Emits a chain as one loop over tiles.

A step with a tile size of `1 / k` has the period `k`: it runs in every `k`-th iteration. A guard is
the `scf.if` that skips a step in other iterations, or where its tile is empty. A unit is a sequence
of links that become one kernel.
"""

from fractions import Fraction
from functools import partial, reduce
from itertools import groupby
from math import ceil, floor, lcm

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IndexType, MemRefType, NoneAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.analysis.nests.expressions import Expression, Read
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.locations import inherit_location
from memplan.dialects.standard import memref
from memplan.dialects.standard.scf import ForOp
from memplan.dialects.values import get_element_type, get_memory_space
from memplan.passes.buffer.stream.chains import Chain
from memplan.passes.buffer.stream.legality import Link
from memplan.passes.nest_rewriter import NestRewriter
from memplan.passes.nest_writer import emit_nest
from memplan.passes.shaped_ops import to_static_shape


class ChainLoop:
    """Replaces the steps of `chain` with one `scf.for`, tiling its last step by `tile`."""

    def __init__(self, rewriter: NestRewriter, chain: Chain, tile: Fraction) -> None:
        self.rewriter, self.chain, self.tile = rewriter, chain, tile
        self.algebra = rewriter.sizes.algebra
        self.windows: dict[SSAValue, SSAValue] = {}
        self.end = scf.YieldOp()
        self.body = Block([self.end], arg_types=[IndexType()])
        self.iteration = self.body.args[0]
        self.iteration.name_hint = "iteration"
        self.writer = SizeWriter(self.algebra, rewriter)
        """Emits the sizes of the loop body, outside its guards."""
        self.completed_periods: dict[int, SSAValue] = {1: self.iteration}
        """Maps a period to the number of times it has completed."""

    def emit(self) -> None:
        """Emits the loop with its windows and halo copies, and erases the original steps."""
        rewriter, links = self.rewriter, self.chain.links
        rewriter.visit(links[-1].tiling.step.op)
        halos = {}
        for root in filter(self._compute_halo_rows, self.chain.windows):
            if root in self.chain.persistent_windows:
                self._allocate_window(root)
            else:
                halos[root] = self._allocate_rows(root, self._compute_halo_rows(root))
        first = Size.from_value(min(floor(-link.lead / self._get_tile(link)) for link in links))
        last = reduce(self.algebra.make_max, map(self._count_iterations, links))
        low, high, step = map(rewriter.materialize_index, (first, last, Size.from_value(1)))
        rewriter.insert(ForOp(low, high, step, [], Region(self.body)))
        self._move_to_body_end(links[-1])
        for period in sorted({self._get_tile(link).denominator for link in links} - {1}):
            passed = self.algebra.floor_divide(
                rewriter.sizes.infer_value(self.iteration), Size.from_value(period)
            )
            self.completed_periods[period] = rewriter.materialize_index(passed)
        last_use = {access.root: link for link in links for access in link.tiling.step.accesses}
        # Links that become one kernel go under one guard.
        for _, group in groupby(
            links, key=lambda k: (k.tiling.step.unit, *self._compute_tile_range(k))
        ):
            unit = list(group)
            roots = dict.fromkeys(a.root for link in unit for a in link.tiling.step.accesses)
            steps = (link.tiling.step for link in unit)
            accumulators = [
                *dict.fromkeys(
                    step.output_root
                    for step in steps
                    if step.final_destination and step.output_root
                )
            ]
            for root in roots:
                if (
                    root in self.chain.windows
                    and root not in self.windows
                    and root not in accumulators
                ):
                    self._move_to_body_end(unit[0])
                    self._allocate_window(root)
                    if root in halos:
                        self._enter_period_guard(self._get_rate(root), unit[0])
                        rewriter.insert(
                            memref.CopyOp(
                                halos[root],
                                self._slice_window(root, 0, self._compute_halo_rows(root)),
                            )
                        )
            self._emit_unit(unit, accumulators)
            for root in (
                candidate
                for candidate in roots
                if any(last_use[candidate] is link for link in unit)
            ):
                if root in self.chain.windows and self._compute_halo_rows(root):
                    self._enter_period_guard(self._get_rate(root), unit[0])
                    self._save_halo(root, halos.get(root))
        for link in links:
            rewriter.visit(link.tiling.step.op)
            rewriter.erase(link.tiling.step.op)

    def _move_to_body_end(self, link: Link) -> None:
        self.rewriter.visit(self.end, link.tiling.step.op, self.writer)

    def _enter_if(self, lhs: Size, rhs: Size, link: Link) -> None:
        """Emits an `scf.if` on `lhs < rhs`, and moves the insertion point into it."""
        rewriter, end = self.rewriter, scf.YieldOp()
        condition = rewriter.insert(
            arith.CmpiOp(rewriter.materialize_index(lhs), rewriter.materialize_index(rhs), "slt")
        )
        rewriter.insert(scf.IfOp(condition, [], Region(Block([end])), Region()))
        rewriter.visit(end, link.tiling.step.op, rewriter.writer.create_nested())

    def _enter_period_guard(self, rate: Fraction, link: Link) -> None:
        """Moves the insertion point to the end of the loop body, under a guard for the last
        iteration of each period of `rate`.
        """
        self._move_to_body_end(link)
        if (period := rate.denominator) > 1:
            turns, now = map(
                self.rewriter.sizes.infer_value, (self.completed_periods[period], self.iteration)
            )
            self._enter_if(turns * period + period - 2, now, link)

    def _get_tile(self, link: Link) -> Fraction:
        return link.ratio * self.tile

    def _get_rate(self, root: SSAValue) -> Fraction:
        """Returns the number of rows by which the window of `root` slides per iteration."""
        return self.chain.windows[root].rate * self.tile

    def _compute_halo_rows(self, root: SSAValue) -> int:
        return int(self.chain.windows[root].compute_halo(float(self.tile)))

    def _compute_loop_end(self, link: Link) -> Size:
        return link.tiling.start + link.tiling.extent

    def _count_iterations(self, link: Link) -> Size:
        rows, period = self._get_tile(link).as_integer_ratio()
        return (
            self.algebra.ceil_divide(
                self._compute_loop_end(link) - link.lead, Size.from_value(rows)
            )
            * period
        )

    def _compute_tile_start(self, link: Link) -> Index:
        """Returns the first row of the current tile of `link`, before clamping to its loop."""
        rows, period = self._get_tile(link).as_integer_ratio()
        return Index.from_offset(self.completed_periods[period]) * rows + link.lead

    def _compute_tile_range(self, link: Link) -> tuple[Size, Size]:
        """Returns the start and stop of the current tile of `link`, clamped to its loop.

        The range is empty if the stop is not above the start.
        """
        start = self.rewriter.offset_to_size(self._compute_tile_start(link))
        low = self.algebra.make_max(start, link.tiling.start)
        return low, self.algebra.make_min(
            start + ceil(self._get_tile(link)), self._compute_loop_end(link)
        )

    def _allocate_rows(self, root: SSAValue, rows: int) -> SSAValue:
        """Allocates a buffer like `root`, with `rows` rows on its tiled axis."""
        shape = list(self.rewriter.sizes.infer_shape(root))
        shape[self.chain.windows[root].axis or 0] = Size.from_value(rows)
        memref_type = MemRefType(
            get_element_type(root), to_static_shape(shape), NoneAttr(), get_memory_space(root)
        )
        buffer = self.rewriter.allocate(memref_type, shape)
        assert isinstance(buffer.owner, Operation) and isinstance(root.owner, Operation)
        inherit_location(buffer.owner, root.owner)
        buffer.name_hint = root.name_hint
        return buffer

    def _slice_window(self, root: SSAValue, first_row: int, rows: int) -> SSAValue:
        shape, axis = list(self.rewriter.sizes.infer_shape(root)), self.chain.windows[root].axis
        shape[axis or 0] = Size.from_value(rows)
        offsets = [
            Index.from_offset(first_row if dimension == axis else 0)
            for dimension in range(len(shape))
        ]
        return self.rewriter.slice(self.windows[root], offsets, shape, [1] * len(shape))

    def _allocate_window(self, root: SSAValue) -> None:
        """Allocates the window of `root`. Usually only its halo outlives an iteration."""
        self.windows[root] = self._allocate_rows(
            root, ceil(self._get_rate(root)) + self._compute_halo_rows(root)
        )

    def _save_halo(self, root: SSAValue, halo_buffer: SSAValue | None) -> None:
        """Copies the halo of `root` to `halo_buffer` or, if that is None, to the start of its
        window.

        Within a window it is copied in chunks, so that no copy overlaps itself.
        """
        rate, halo = ceil(self._get_rate(root)), self._compute_halo_rows(root)
        if halo_buffer is not None:
            self.rewriter.insert(memref.CopyOp(self._slice_window(root, rate, halo), halo_buffer))
            return
        for first in range(0, halo, rate):
            rows = min(rate, halo - first)
            source, target = (
                self._slice_window(root, start, rows) for start in (first + rate, first)
            )
            self.rewriter.insert(memref.CopyOp(source, target))

    def _emit_unit(self, unit: list[Link], accumulators: list[SSAValue]) -> None:
        """Emits the tiles of `unit` under one guard, where its register `accumulators` are
        allocated.
        """
        rewriter, (low, high) = self.rewriter, self._compute_tile_range(unit[0])
        self._enter_period_guard(self._get_tile(unit[0]), unit[0])
        if not rewriter.is_nonnegative(high - low - 1):
            self._enter_if(low, high, unit[0])
        for root in filter(self.chain.windows.__contains__, accumulators):
            self._allocate_window(root)
        # One offset for the whole unit, so that its steps share the view of their output.
        first = self._compute_first_index(
            unit[0], low, lcm(*(link.tiling.alignment for link in unit))
        )
        for link in unit:
            nest, loop, unit_size = link.tiling.nest, link.tiling.loop, link.tiling.unit
            extents, loops = list(nest.extents), list(make_identity_indices(len(nest.extents)))
            is_ragged = link.tiling.extent * unit_size != extents[loop]
            end = (
                self.algebra.make_min(high * unit_size, extents[loop])
                if is_ragged
                else high * unit_size
            )
            extents[loop], loops[loop] = end - low * unit_size, loops[loop] + first * unit_size
            rewriter.origin = link.tiling.step.op
            emit_nest(
                rewriter,
                nest.with_loops(extents, loops).rewrite_accesses(
                    partial(self._redirect_to_window, link)
                ),
            )

    def _compute_first_index(self, link: Link, low: Size, alignment: int) -> Index:
        """Returns the tile start `low` of `link` as an index that is visibly a multiple of
        `alignment`.
        """
        if low == self.rewriter.offset_to_size(unclamped := self._compute_tile_start(link)):
            return unclamped
        panels = self.algebra.floor_divide(low, Size.from_value(alignment))
        return Index.from_offset(self.rewriter.materialize_size(panels)) * alignment

    def _redirect_to_window(self, link: Link, expression: Expression) -> Expression:
        """Rewrites an access of `link` to a windowed buffer into an access to its window."""
        if not isinstance(expression, Read) or expression.source not in self.windows:
            return expression
        track, indices = self.chain.windows[expression.source], list(expression.indices)
        assert track.axis is not None
        tile, period = float(self.tile), self._get_tile(link).denominator
        rows = int(self._get_rate(expression.source) * period)
        first_row = int(track.compute_low(tile) + track.compute_lag(rows, tile))
        indices[track.axis] -= Index.from_offset(self.completed_periods[period]) * rows + first_row
        return Read(self.windows[expression.source], tuple(indices))
