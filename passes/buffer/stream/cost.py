"""Estimates the cycles that steps take, and that tiling adds, with the target's cost model."""

from fractions import Fraction
from functools import cache, lru_cache, partial

import numpy as np

from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.precision import select_inner_kernel
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.buffer.steps import BlockSchedule
from memplan.passes.buffer.stream.footprint import FloatArray
from memplan.passes.buffer.stream.tile_access import Tiling
from memplan.passes.nest_rewriter import NestRewriter
from memplan.target import Target
from memplan.target.cost_model import (
    CALL_CYCLES,
    count_vectors,
    estimate_copy_cycles,
    estimate_kernel_cycles,
    estimate_reread_rate,
)

_INNER_AXIS_PENALTY = 1.5
_FRACTIONS = 1 / 8, 1 / 4, 1 / 2
_MAX_ROWS_WITH_FRACTIONS = 1024  # the validator runs each iteration with fractional tiles


@cache
def enumerate_tile_sizes(extent: int, with_fractions: bool) -> FloatArray:
    """Returns the candidate tile sizes below `extent`, in increasing order.

    `with_fractions` adds sizes `1 / k`, which mean one row in every `k` iterations.
    """
    balanced_sizes = {-(-extent // iterations) for iterations in range(2, 9)}
    round_sizes = {base << power for base in (1, 3) for power in range(extent.bit_length())}
    integer_sizes = sorted(tile for tile in balanced_sizes | round_sizes if 0 < tile < extent)
    return np.array(
        [*_FRACTIONS, *integer_sizes] if with_fractions and integer_sizes else integer_sizes,
        np.float64,
    )


@lru_cache(maxsize=4096)
def _compute_step_tiles(
    last_extent: int, with_fractions: bool, extent: int, rows: int, period: int, alignment: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Returns a step's tile sizes, iteration counts and penalties, for each tile of the last step.

    The step's tile is `rows / period` times the last step's. The penalty is infinite where the tile
    would split a row or a panel of packed weights, and otherwise 0.
    """
    tiles = enumerate_tile_sizes(last_extent, with_fractions)
    tile = tiles * (rows / period)
    # A step with a fractional tile runs one row in every 2^k iterations.
    skips_iterations = (tile < 1) & (tiles < 1) & (alignment == period == rows.bit_count() == 1)
    tile = np.where(skips_iterations, 1, tile)
    is_ragged = tiles * rows % (period * alignment) != 0
    return tile, np.ceil(extent / tile), np.where(is_ragged & ~skips_iterations, np.inf, 0)


class StepCosts:
    """Memoized cycle estimates for steps and their tilings on `target`."""

    def __init__(self, rewriter: NestRewriter, target: Target) -> None:
        self.rewriter, self.target = rewriter, target
        # A step is in many chains, mostly with the same tiles.
        self.estimate_tile_costs = cache(self._estimate_tile_costs)
        self.estimate_cycles = cache(self._estimate_cycles)
        self._get_kernel = cache(partial(select_inner_kernel, target))

    def _estimate_cycles(self, nest: Nest[Size]) -> float:
        """Returns the cycles of one untiled call of the kernel for `nest`."""
        kernel, iterations = self._get_kernel(nest), self.rewriter.estimate(*nest.extents)
        is_contraction = bool(nest.factors)
        return CALL_CYCLES + estimate_kernel_cycles(kernel, iterations, nest.cost, is_contraction)

    def estimate_total_cycles(self, program: BlockSchedule) -> float:
        return 1 + sum(self.estimate_cycles(step.nest) for step in program.steps if step.nest)

    def _estimate_tile_costs(
        self, tiling: Tiling, rows: int, period: int, last_extent: int
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Returns the iteration count, the added cycles and the bytes that are read again, for each
        tile size of the chain's last step.

        `last_extent` is that step's extent, and the tile of `tiling` is `rows / period` times its
        tile.
        """
        nest, tiles = tiling.nest, enumerate_tile_sizes(last_extent, self.target.has_scarce_memory)
        extent = self.rewriter.estimate(tiling.extent)
        tile, iterations, penalties = _compute_step_tiles(
            last_extent, self.target.has_scarce_memory, extent, rows, period, tiling.alignment
        )
        call_cycles = (
            0 if tiling.step.final_destination and not tiling.tiles_reduction else CALL_CYCLES
        )
        overhead = iterations * call_cycles + penalties
        if extent > _MAX_ROWS_WITH_FRACTIONS or tiling.extent.constant is None:
            overhead[tiles < 1] = np.inf
        if tiling.is_innermost_axis:
            kernel = self._get_kernel(nest)
            vectors = iterations * np.ceil(np.minimum(tile, extent) * tiling.unit / kernel.lanes)
            untiled_vectors = max(1, count_vectors(kernel, extent * tiling.unit))
            overhead += self.estimate_cycles(nest) * (vectors / untiled_vectors - 1)
        return iterations, overhead, (iterations - 1) * tiling.reread_bytes


class TilingOverhead:
    """The cycles that tiling adds to a chain, for each tile size of its last step."""

    def __init__(self, costs: StepCosts, last_tiling: Tiling) -> None:
        self.costs, nest = costs, last_tiling.nest
        self.extent = costs.rewriter.estimate(last_tiling.extent)
        self.tiles = enumerate_tile_sizes(self.extent, costs.target.has_scarce_memory)
        self.fixed, self.reread = np.zeros(len(self.tiles)), np.zeros(len(self.tiles))
        self.iterations = np.ones(len(self.tiles))
        self.weight_bytes = 0
        outermost = next((index.loop for index in nest.output.indices if index.terms), None)
        preserves_locality = outermost == last_tiling.loop or not costs.target.has_data_cache
        self.penalty = 1.0 if preserves_locality else _INNER_AXIS_PENALTY

    def add_step(self, tiling: Tiling, ratio: Fraction) -> None:
        """Adds the overhead of `tiling`, whose tile is `ratio` times that of the last step."""
        iterations, overhead, reread = self.costs.estimate_tile_costs(
            tiling, *ratio.as_integer_ratio(), self.extent
        )
        self.iterations = np.maximum(self.iterations, iterations)
        self.fixed += overhead
        if tiling.reread_bytes:
            self.reread += reread
            self.weight_bytes += tiling.reread_bytes

    def add_halo(self, size: FloatArray) -> None:
        """Adds the cycles to save and restore a halo of `size` bytes in each iteration."""
        self.fixed += self.iterations * np.where(
            size, 2 * estimate_copy_cycles(size, self.costs.target), 0
        )

    def reject_fractional_tiles(self) -> None:
        self.fixed[self.tiles < 1] = np.inf

    def compute_cycles(self) -> FloatArray:
        """Returns the total overhead in cycles for each of `tiles`."""
        rate = estimate_reread_rate(self.weight_bytes, self.costs.target.l2_bytes)
        return (self.fixed + self.reread / rate) * self.penalty
