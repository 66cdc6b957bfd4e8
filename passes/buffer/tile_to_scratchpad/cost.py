"""Chooses a group's tile sizes and loop order, for many candidates at once."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import inf, prod
from typing import Any

import numpy as np
from xdsl.dialects.builtin import NoneAttr

from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.upper_bounds import compute_constant_upper_bound
from memplan.passes.buffer.tile_to_scratchpad.groups import Group, Tile
from memplan.passes.buffer.tile_to_scratchpad.program import get_element_width
from memplan.passes.buffer.tile_to_scratchpad.spans import Span

# Costs in equivalent bytes transferred. They are small, and only penalize degenerate tiles.
_START_COST, _RUN_COST, _ITERATION_COST, _OPERATION_COST = 64, 2, 256, 1 / 64
_MAX_DMA_STARTS = 256
"""The limit for one tile, because the checkers match each start with its wait."""
_COARSE_CANDIDATES, _REFINEMENTS = 3000, 3
_UNBOUNDED_EXTENT = 512


@dataclass(frozen=True)
class Tiling:
    """The tile sizes and loop order chosen for `group`, with their cost and scratchpad bytes."""

    group: Group
    sizes: tuple[int, ...]
    order: tuple[int, ...]
    """The loops that have more than one tile, outermost first."""
    overlaps: bool
    """Whether the innermost loop's transfers overlap its computation."""
    cost: float
    bytes: float

    def compute_depth(self, loops: Iterable[int]) -> int:
        """Returns the depth of the innermost tiled loop among `loops`, from 1, or 0 if none is
        tiled.
        """
        return max((self.order.index(n) + 1 for n in loops if n in self.order), default=0)

    def count_slots(self, tile: Tile) -> int:
        """Returns the number of buffers for `tile`: one, plus one for each overlapped load or
        store.
        """
        is_inner = (
            self.order
            and self.compute_depth(tile.loops) == len(self.order)
            and not tile.gathered_axes
        )
        return 1 + (tile.loaded + tile.stored if self.overlaps and is_inner else 0)


def compute_upper_bound(group: Group, size: Size) -> float:
    """Returns a constant upper bound of `size`, or infinity if it has none."""
    high = (
        size.constant
        if size.constant is not None
        else compute_constant_upper_bound(size, group.rewriter.sizes)
    )
    return inf if high is None else high


def compute_span_length(group: Group, span: Span, axis_size: Size, sizes: Any) -> Any:
    """Returns the maximum length of `span` for the tile `sizes`, clamped to `axis_size`."""
    moving = sum(float(slope) * sizes[loop] for loop, slope in span.slopes)
    return np.clip(
        moving + compute_upper_bound(group, span.stop - span.start),
        1,
        max(1, compute_upper_bound(group, axis_size)),
    )


def compute_tile_lengths(group: Group, tile: Tile, sizes: Any) -> list[Any]:
    """Returns the maximum length of `tile` on each axis, for the tile `sizes` of the loops."""
    axes = zip(tile.spans, tile.bounds)
    return [compute_span_length(group, span, high - low, sizes) for span, (low, high) in axes]


def find_best_tiling(group: Group, capacity: int, alignment: int) -> Tiling | None:
    """Returns the cheapest legal tiling within `capacity`, else the smallest, else None."""
    bounds = [compute_upper_bound(group, extent) for extent in group.extents]
    options = [_enumerate_tile_sizes(group, loop, bound) for loop, bound in enumerate(bounds)]
    if not all(options):
        return None
    count = max(2, int(_COARSE_CANDIDATES ** (1 / max(1, sum(len(o) > 2 for o in options)))))
    sample_indices = [_sample_evenly(0, len(loop_options) - 1, count) for loop_options in options]
    while prod(map(len, sample_indices)) > 8 * _COARSE_CANDIDATES:
        longest = max(sample_indices, key=len)
        del longest[len(longest) // 2]
    best, overlaps = None, True
    for _ in range(_REFINEMENTS):
        grid = np.array(
            [*product(*([o[position] for position in p] for o, p in zip(options, sample_indices)))],
            float,
        )
        candidates = _Candidates(group, bounds, grid, alignment)
        if best is None:
            overlaps = bool((candidates.compute_bytes(True) <= capacity).any())
        best = candidates.select_best(overlaps, capacity)
        if best is None or best.bytes > capacity:
            return best
        finer = [
            _sample_around(o.index(size), p)
            for o, size, p in zip(options, best.sizes, sample_indices)
        ]
        if finer == sample_indices or prod(map(len, finer)) > 8 * _COARSE_CANDIDATES:
            break
        sample_indices = finer
    return best


def _enumerate_tile_sizes(group: Group, loop: int, bound: float) -> list[int]:
    """Returns increasing tile sizes for `loop`, each the smallest that gives its tile count."""
    step, extent = group.alignments[loop], _UNBOUNDED_EXTENT if bound == inf else max(1, int(bound))
    if loop in group.untiled_loops:
        return [extent]
    if loop in group.single:
        return [1] * (step == 1)
    counts = {*range(1, 17), *np.geomspace(1, extent, 48).round().astype(int).tolist()}
    return sorted({-(-extent // (count * step)) * step for count in counts})


def _sample_evenly(first: int, last: int, count: int) -> list[int]:
    return sorted(set(np.linspace(first, last, count).round().astype(int).tolist()))


def _sample_around(index: int, tried: list[int]) -> list[int]:
    """Returns `index`, and evenly spaced samples between its neighbors in `tried`."""
    position = tried.index(index)
    return sorted(
        {
            index,
            *_sample_evenly(
                tried[max(0, position - 1)], tried[min(position + 1, len(tried) - 1)], 5
            ),
        }
    )


class _Candidates:
    """Evaluates many tilings of a group at once.

    Each array has an element for each choice of tile sizes (a row of `grid`) and of the innermost
    parallel loop.
    """

    def __init__(self, group: Group, bounds: list[float], grid: np.ndarray, alignment: int) -> None:
        self._group, self._alignment = group, alignment
        tileable_loops = [loop for loop in group.parallel if loop not in group.untiled_loops] or [
            -1
        ]
        self._sizes = np.tile(grid, (len(tileable_loops), 1)).T
        inner = np.repeat(tileable_loops, len(grid))
        self._zeros = np.zeros(len(inner))
        extents = np.array([2 * _UNBOUNDED_EXTENT if n == inf else max(1, n) for n in bounds])
        self._trip_counts = np.ceil(extents[:, None] / self._sizes)
        self._trip_counts[sorted(group.untiled_loops)] = 1
        self._mean_sizes = extents[:, None] / self._trip_counts
        ranks = [
            np.where(inner == loop, len(group.parallel), loop + (loop in group.reductions))
            for loop in range(len(bounds))
        ]
        self._is_tiled = self._trip_counts > 1
        self._ranks = np.where(self._is_tiled, np.reshape(ranks, self._trip_counts.shape), -1)
        self._innermost = self._ranks.max(axis=0, initial=-1)
        self._visits: dict[frozenset[int], np.ndarray] = {}

    def _compute_level(self, loops: frozenset[int]) -> np.ndarray:
        """Returns the nesting rank of the innermost tiled loop among `loops`, or -1 if none is
        tiled.
        """
        return self._ranks[sorted(loops)].max(axis=0, initial=-1)

    def _count_visits(self, loops: frozenset[int]) -> np.ndarray:
        """Returns how often code that depends on `loops` executes."""
        if loops not in self._visits:
            outside = self._ranks <= self._compute_level(loops)
            self._visits[loops] = np.where(outside, self._trip_counts, 1).prod(axis=0)
        return self._visits[loops]

    @cached_property
    def _tiles(self) -> dict[Tile, list[Any]]:
        group = self._group
        tiles = (tile for tile in group.tiles if not group.program.is_in_scratchpad(tile.source))
        return {tile: compute_tile_lengths(group, tile, self._sizes) for tile in tiles}

    def _align_size(self, size: Any) -> Any:
        return np.ceil(size / self._alignment) * self._alignment

    def compute_bytes(self, overlaps: bool) -> np.ndarray:
        """Returns the scratchpad bytes of each candidate, or infinity for an illegal one."""
        total, group = np.where(self._is_legal, 0, inf), self._group
        for tile, lengths in self._tiles.items():
            is_inner = (self._compute_level(tile.loops) == self._innermost) & (self._innermost >= 0)
            extra_slots = (
                is_inner * (tile.loaded + tile.stored) * (overlaps and not tile.gathered_axes)
            )
            total = total + self._align_size(prod(lengths) * get_element_width(tile.source)) * (
                1 + extra_slots
            )
        for stage, loop in ((s, loop) for s in group.stages for loop in s.unnamed_loops):
            length = compute_span_length(
                group, stage.spans[loop], stage.nest.extents[loop], self._sizes
            )
            total = total + self._align_size(length)
        return total

    @cached_property
    def _is_legal(self) -> Any:
        group, is_tiled = self._group, self._is_tiled
        others = sorted({*group.parallel} - group.loops_around_reduction)
        legal = ~(is_tiled[list(group.reductions)].any(axis=0) & is_tiled[others].any(axis=0))
        if (
            group.reduction_stage and not group.reduction_stage.nest.accumulation
        ):  # the order of its terms must be preserved
            for loop in group.reductions:
                legal &= ~is_tiled[loop] | (self._sizes[group.reductions.start : loop] == 1).all(
                    axis=0
                )
        for _, starts in self._transfers.values():
            legal &= starts <= _MAX_DMA_STARTS
        return legal

    @cached_property
    def _transfers(self) -> dict[Tile, tuple[Any, Any]]:
        moved = ((t, lengths) for t, lengths in self._tiles.items() if t.loaded or t.stored)
        return {tile: self._count_runs_and_starts(tile, lengths) for tile, lengths in moved}

    def _count_runs_and_starts(self, tile: Tile, lengths: list[Any]) -> tuple[Any, Any]:
        """Returns the numbers of contiguous runs and of DMA starts in one transfer of `tile`.

        As in `transfers`, the axes form a contiguous run, then one stride level, and then loops.
        """
        memref_type: Any = tile.source.type
        shape = self._group.rewriter.sizes.infer_shape(tile.source)
        is_dense = isinstance(memref_type.layout, NoneAttr)
        level = self._zeros + (not is_dense and list(memref_type.get_strides()[-1:]) != [1])
        rows = starts = self._zeros + 1
        for length, size in zip(reversed(lengths), reversed(shape)):
            rows = np.where(level == 1, rows * length, rows)
            starts = np.where(level > 1, starts * length, starts)
            is_whole = is_dense and length >= compute_upper_bound(self._group, size)
            level = level + np.logical_not(is_whole | ((level == 1) & (rows == 1)))
        return rows * starts, starts

    def _compute_cost(self) -> np.ndarray:
        """Returns the cost of each candidate, in equivalent bytes transferred."""
        group, total = self._group, self._trip_counts.prod(axis=0) * _ITERATION_COST
        for tile, (runs, starts) in self._transfers.items():
            size = prod(compute_tile_lengths(group, tile, self._mean_sizes)) * get_element_width(
                tile.source
            )
            visits = self._count_visits(group.stages[0].loops if tile.gathered_axes else tile.loops)
            transfer_cost = size + runs * _RUN_COST + starts * _START_COST
            total = total + visits * transfer_cost * (tile.loaded + tile.stored)
        for stage in group.stages:
            axes = zip(stage.spans, stage.nest.extents)
            points = prod(
                compute_span_length(group, span, extent, self._mean_sizes) for span, extent in axes
            )
            total = total + self._count_visits(stage.loops) * points * _OPERATION_COST
        return total

    def select_best(self, overlaps: bool, capacity: int) -> Tiling | None:
        """Returns the cheapest candidate within `capacity`, else the smallest, or None if none is
        legal. `overlaps` reserves the buffers for overlapped transfers.
        """
        required_bytes = self.compute_bytes(overlaps)
        if required_bytes.min() == inf:
            return None
        cost = (
            np.where(required_bytes <= capacity, self._compute_cost(), inf)
            if required_bytes.min() <= capacity
            else None
        )
        position = int((required_bytes if cost is None else cost).argmin())
        order = sorted(
            np.flatnonzero(self._is_tiled[:, position]).tolist(),
            key=self._ranks[:, position].__getitem__,
        )
        sizes, best_cost = (
            self._sizes[:, position].astype(int).tolist(),
            inf if cost is None else cost[position],
        )
        return Tiling(
            self._group, tuple(sizes), tuple(order), overlaps, best_cost, required_bytes[position]
        )
