"""Schedules a contraction: its register tile, its cache blocks and what it prefetches."""

from math import prod

from memplan.analysis.nests.expressions import Accumulator, Apply, Expression, IndexValue, walk
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.precision import (
    compute_factor_bytes,
    compute_value_range,
)
from memplan.codegen.kernels.fusion_groups import DEEP_CONTRACTION
from memplan.codegen.kernels.kernel import (
    Kernel,
    Load,
    collect_addresses,
    collect_dependent_loops,
    match_scaled_integers,
)
from memplan.codegen.kernels.schedule import BlockScaling, LoopLevel, Schedule
from memplan.codegen.values import get_byte_width, get_storage_type
from memplan.target import Target
from memplan.target.cost_model import (
    CACHE_LINE,
    UNPREFETCHED_PITCH,
    choose_panel_width,
    compute_tile_rows,
    find_multilane_dot_product,
)

_MAX_STRIDED_ROWS = 128
"""The row limit for a narrow unpacked panel, each of whose cache lines may be in a different page.
"""
_MIN_ROWS_TO_PARTITION = 96
_MAX_COLUMN_GROUPS = 4
_ACCUMULATORS_IN_FLIGHT = 8
"""Two multiply-adds issue per cycle, and each has a latency of four cycles."""


def tile_contraction(kernel: Kernel, plan: Schedule, target: Target) -> None:
    """Sets the tiles, cache blocks, loop order and prefetching of `plan` for the contraction
    `kernel`.

    A tile multiplies broadcast rows of one factor by a panel of vectors of the other.
    """
    columns, width = plan.vector, get_byte_width(get_storage_type(kernel.accumulator_type, target))
    assert columns is not None
    panel, broadcast = sorted(
        kernel.factors, key=lambda factor: columns not in collect_dependent_loops(factor)
    )
    weights = max(collect_addresses(panel), key=lambda address: len(address.loops), default=None)
    packed = weights.get_panel_width(columns) if weights else None
    span = choose_panel_width(plan.inner_kernel, kernel.estimate_extent(columns))
    if packed and packed % plan.lanes == 0 and packed <= 5 * plan.lanes:
        span = packed
        plan.prefetched = weights
    elif weights and plan.inner and weights.compute_step(columns, plan.lanes) == 1:
        terms, element = plan.inner[-1], get_byte_width(get_storage_type(weights.element, target))
        pitch = abs(weights.compute_step(terms, 1) or 0) * element
        if pitch >= UNPREFETCHED_PITCH and pitch * kernel.estimate_extent(terms) > target.l2_bytes:
            plan.strided = weights if kernel.estimate_extent(columns) > span else None
    rows = [loop for loop in kernel.parallel if loop not in collect_dependent_loops(panel)]
    batches = [loop for loop in kernel.parallel if loop != columns and loop not in rows]
    rows.sort(key=lambda loop: min(4, kernel.estimate_extent(loop)))
    plan.rows, groups = rows, 1
    if (
        not packed
        and (group := _find_column_group_loop(kernel, plan, batches, broadcast)) is not None
    ):
        span = plan.lanes
        groups = plan.tiles[group] = min(kernel.estimate_extent(group), _MAX_COLUMN_GROUPS)
    plan.tiles[columns] = span
    scratch = plan.dot.scratch_registers if plan.dot else 0
    plan.tiles |= dict.fromkeys(
        rows[-1:], compute_tile_rows(plan.inner_kernel, groups * span, scratch)
    )

    plan.outer = [LoopLevel(loop) for loop in batches]
    max_terms = target.l2_bytes // (8 * span * width)
    if plan.strided and span * width <= CACHE_LINE:
        max_terms = min(max_terms, _MAX_STRIDED_ROWS)
    _block_reductions(kernel, plan, max_terms)
    depth = prod(kernel.estimate_extent(loop) for loop in plan.inner)
    if plan.outer and plan.outer[-1].block:
        depth = depth // kernel.estimate_extent(plan.inner[0]) * plan.outer[-1].block
    row_count = prod(map(kernel.estimate_extent, rows))
    if rows and kernel.estimate_extent(columns) > span:
        # A block of rows stays in the cache while all panels stream past it.
        elements_per_row = depth * row_count // kernel.estimate_extent(rows[0])
        row_stride = max(
            (a.estimate_stride(rows[0]) for a in collect_addresses(broadcast)),
            default=elements_per_row,
        )
        tile_bytes = max(1, min(elements_per_row, row_stride)) * plan.tiles.get(rows[0], 1) * width
        block = max(1, target.l2_bytes // (2 * tile_bytes))
        if block < _count_tiles(kernel, plan, rows[0]) or not isinstance(
            kernel.extents[rows[0]], int
        ):
            plan.outer.append(LoopLevel(rows[0], block))
    plan.outer += [LoopLevel(loop) for loop in (columns, *rows)]
    _unroll_terms(kernel, plan, panel, row_count * groups * span // plan.lanes)
    _factor_out_scale(plan, panel, broadcast)
    _sum_blocks_as_integers(kernel, plan, target, panel, broadcast)
    # With few rows, partition by columns, so that each thread reads its own weights. With more,
    # prefetching hides the weights' latency, and a thread's rows should stay in its cache between
    # kernels.
    if not batches and row_count < min(kernel.estimate_extent(columns), _MIN_ROWS_TO_PARTITION):
        plan.shareable.sort(key=lambda loop: loop != columns)


def _find_column_group_loop(
    kernel: Kernel, plan: Schedule, batches: list[int], broadcast: Expression
) -> int | None:
    """Returns a loop in `batches` to tile as further columns, such as the query heads that share a
    key, or None.

    If the vector loop may fill only one register, these iterations share the conversion of
    `broadcast`.
    """
    assert plan.vector is not None
    extent = kernel.extents[plan.vector]
    is_long = isinstance(extent, int) and extent > plan.lanes
    if is_long or not isinstance(broadcast, Apply) or broadcast.name != "arith.extf":
        return None
    static = (loop for loop in batches if isinstance(kernel.extents[loop], int))
    return next((loop for loop in static if loop not in collect_dependent_loops(broadcast)), None)


def _unroll_terms(
    kernel: Kernel, plan: Schedule, panel: Expression, accumulator_count: int
) -> None:
    """Unrolls a two-term innermost reduction, and adds partial sums if the tile's
    `accumulator_count` is too low to hide latency.
    """
    blocked = {level.loop for level in plan.outer}
    positions = collect_dependent_loops(
        *(node for node in walk(panel) if isinstance(node, IndexValue))
    )
    if plan.inner and (last := plan.inner[-1]) not in blocked and kernel.extents[last] == 2:
        # Unrolling selects the nibbles of a byte at compile time.
        plan.unrolled = (
            [plan.inner.pop()] if last in positions or kernel.is_quantized_pair_loop(last) else []
        )
    accumulator_count *= 1 + len(plan.unrolled)
    has_few_accumulators = (
        2 * accumulator_count <= _ACCUMULATORS_IN_FLIGHT and plan.inner_kernel.accumulator.is_float
    )
    if has_few_accumulators and plan.lanes > 1 and plan.inner and plan.inner[-1] not in blocked:
        plan.partial_sums = plan.tiles[plan.inner[-1]] = min(
            4, _ACCUMULATORS_IN_FLIGHT // accumulator_count
        )


def _factor_out_scale(plan: Schedule, panel: Expression, broadcast: Expression) -> None:
    """Sets `plan.scaled` if the scale of the quantized or f16 weights `panel` can multiply each
    block's sum.

    Scaling each weight would occupy a sixth of the multipliers.
    """
    match panel:
        case Apply(name="arith.mulf", operands=(Apply(name=name) as codes, scale)):
            is_widened = name.endswith("tofp") or name == "arith.extf"
            if is_widened and plan.inner and plan.inner[-1] not in collect_dependent_loops(scale):
                depth = max(
                    (
                        n + 1
                        for n, k in enumerate(plan.inner)
                        if k in collect_dependent_loops(scale)
                    ),
                    default=0,
                )
                if collect_dependent_loops(scale).isdisjoint(plan.unrolled):
                    plan.scaled = BlockScaling((scale,), (codes, broadcast), depth)


def _sum_blocks_as_integers(
    kernel: Kernel, plan: Schedule, target: Target, weights: Expression, broadcast: Expression
) -> None:
    """Adds an integer dot product to `plan.scaled` if `broadcast` is quantized in the same blocks
    as `weights`, and a block's sum fits in 32 bits.
    """
    quantized_factors = [match_scaled_integers(factor) for factor in (weights, broadcast)]
    match plan.scaled, plan.unrolled, quantized_factors:
        case BlockScaling(scales, _, depth), [terms], [(panel, _), (row, scale)]:
            dot = find_multilane_dot_product(target, compute_factor_bytes((panel, row)))
            block = [*plan.inner[depth:], terms]
        case _:
            return
    if (
        dot
        and (dot.lanes, dot.terms, 1) == (plan.lanes, kernel.extents[terms], plan.partial_sums)
        and collect_dependent_loops(scale).isdisjoint(block)
        and [address.compute_step(terms, 1) for address in collect_addresses(row)] == [1]
        and all(isinstance(kernel.extents[loop], int) for loop in block)
        and not kernel.checks
    ):
        largest = prod(max(map(abs, compute_value_range(factor))) for factor in (panel, row))
        if largest * prod(map(kernel.estimate_extent, block)) < 1 << 31:
            plan.scaled = BlockScaling((*scales, scale), (panel, row), depth, dot)


def _block_reductions(kernel: Kernel, plan: Schedule, max_terms: int) -> None:
    """Splits a deep reduction into cache blocks of about `max_terms`, so that a panel stays in the
    cache.
    """
    result = kernel.results[0]
    resumable = result.start is Load(result.address) and result.finish is Accumulator(0)
    is_static = all(isinstance(kernel.extents[loop], int) for loop in plan.inner)
    depth = prod(map(kernel.estimate_extent, plan.inner))
    if not resumable or not is_static or depth <= DEEP_CONTRACTION:
        return
    max_terms = max(64, max_terms)
    while (depth := depth // kernel.estimate_extent(plan.inner[0])) > max_terms:
        plan.outer.append(LoopLevel(plan.inner.pop(0)))
    extent = kernel.estimate_extent(plan.inner[0])
    blocks = -(-extent // (max_terms // depth))
    plan.outer.append(LoopLevel(plan.inner[0], -(-extent // blocks)))


def _count_tiles(kernel: Kernel, plan: Schedule, loop: int) -> int:
    return -(-kernel.estimate_extent(loop) // plan.tiles.get(loop, 1))


def coalesce_row_loops(kernel: Kernel, plan: Schedule) -> Kernel:
    """Returns `kernel` with its last two row loops merged if the inner one is too short to fill a
    tile, and `kernel` itself otherwise.
    """
    if plan.vector is None or len(plan.rows) < 2 or not plan.inner_kernel.accumulator.is_float:
        return kernel
    outer, inner = plan.rows[-2:]
    height, width = kernel.extents[outer], kernel.extents[inner]
    if not (isinstance(height, int) and isinstance(width, int) and height and width):
        return kernel
    min_tile_rows = width // _count_tiles(kernel, plan, inner)
    if (
        plan.lanes == 1
        or min_tile_rows * plan.tiles[plan.vector] // plan.lanes >= _ACCUMULATORS_IN_FLIGHT
    ):
        return kernel
    remaining_loops = [loop for loop in range(len(kernel.extents)) if loop != outer]
    merged_index = Index.from_loop(remaining_loops.index(inner))
    old_loops = {loop: Index.from_loop(new) for new, loop in enumerate(remaining_loops)}
    old_loops |= {outer: merged_index // width, inner: merged_index % width}
    extents = [
        height * width if loop == inner else kernel.extents[loop] for loop in remaining_loops
    ]
    return kernel.with_loops(extents, [old_loops[loop] for loop in sorted(old_loops)])
