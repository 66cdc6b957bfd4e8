"""Chooses a kernel's vector loop and register tile. `contractions` tiles the contractions."""

from dataclasses import replace
from math import prod

from xdsl.dialects.builtin import f32

from memplan.analysis.nests.expressions import IndexValue, compute_expression_cost, walk
from memplan.analysis.nests.precision import (
    WORD_BYTES,
    choose_accumulator_type,
    compute_factor_bytes,
    find_column_dot_products,
    to_scalar,
)
from memplan.codegen.kernels.contractions import tile_contraction
from memplan.codegen.kernels.kernel import (
    Address,
    CheckedLoad,
    Kernel,
    collect_addresses,
    collect_dependent_loops,
)
from memplan.codegen.kernels.schedule import LoopLevel, Schedule
from memplan.codegen.values import get_byte_width, get_storage_type
from memplan.target import DotProduct, InnerKernel, Target
from memplan.target.cost_model import (
    VectorLoop,
    choose_dot_product,
    choose_vector_loop,
)

_MAX_UNROLLED_WINDOW = 7
_MAX_WINDOW_BYTES = 8 << 10
"""The size limit of a depthwise window over all channels. A larger one would be evicted from L1
before the next pixel, so the channel loop then becomes the outermost.
"""
_MAX_UNROLLED_TERMS = 9
_MAX_CHEAP_BODY_COST = 4
_LANES_IN_FLIGHT = 32
"""LLVM splits a vector this wide into registers and interleaves their instructions, which hides
latency. Separate vectors would be computed sequentially.
"""


def schedule_kernel(kernel: Kernel, target: Target) -> Schedule:
    plan = Schedule(_choose_inner_kernel(kernel, target), inner=list(kernel.reductions))
    plan.outer = [LoopLevel(loop) for loop in kernel.parallel]
    plan.shareable = list(kernel.parallel)
    candidates = kernel.parallel + (kernel.reductions if kernel.combiner else [])
    if interleaved_match := _match_interleaved_dot_product(kernel, target):
        plan.dot, plan.vector, plan.interleaved = *interleaved_match, True
        plan.inner.pop()
        tile_contraction(kernel, plan, target)
    elif dot := _choose_dot_product(kernel, target):
        _tile_dot_products(kernel, plan, dot, target)
    elif candidates:
        loops = {
            loop: _estimate_vector_loop(kernel, loop, plan.lanes) for loop in reversed(candidates)
        }
        plan.vector = choose_vector_loop(plan.inner_kernel, loops)
        varying = [
            factor for factor in kernel.factors if plan.vector in collect_dependent_loops(factor)
        ]
        if len(varying) == 1 and plan.vector in kernel.parallel:
            tile_contraction(kernel, plan, target)
        elif _is_latency_bound(kernel, plan, target):
            # Rows of a dynamic length may be short, and a masked store is slow.
            if len(kernel.extents) == 1 or isinstance(kernel.extents[plan.vector], int):
                plan.inner_kernel = replace(plan.inner_kernel, lanes=_LANES_IN_FLIGHT)
            plan.tiles[plan.vector] = plan.lanes
        else:
            _tile_generic_kernel(kernel, plan, target)
        if target.integers.registers and not plan.inner_kernel.accumulator.is_float:
            _unroll_for_single_issue_core(kernel, plan)
    return plan


def _choose_inner_kernel(kernel: Kernel, target: Target) -> InnerKernel:
    """Returns the target's lane count and registers for `kernel`'s accumulator type."""
    width = get_byte_width(
        get_storage_type(kernel.accumulator_type, target)
    )  # `index` has the target's width
    roots, result = (
        (*kernel.steps, *kernel.prologues_and_epilogues),
        to_scalar(kernel.accumulator_type)._replace(bytes=width),
    )
    addresses = [*collect_addresses(*roots), *(output.address for output in kernel.results)]
    native_kernel = target.build_inner_kernel(choose_accumulator_type(result, walk(*roots)))
    # Narrow elements mean many lanes, and a gather or a masked load of them is scalarized.
    if native_kernel.accumulator.bytes >= WORD_BYTES or any(
        kernel.estimate_extent(loop) >= 2 * native_kernel.lanes
        and all(address.compute_step(loop, native_kernel.lanes) in (0, 1) for address in addresses)
        for loop in (*kernel.parallel, *kernel.reductions)
    ):
        return native_kernel
    return target.build_inner_kernel(result._replace(bytes=WORD_BYTES))


def _match_interleaved_dot_product(kernel: Kernel, target: Target) -> tuple[DotProduct, int] | None:
    """Returns a dot product and the column loop if a factor stores each column's terms of one step
    adjacently, and None otherwise.
    """
    if not (kernel.factors and kernel.reductions and kernel.parallel) or kernel.checks:
        return None
    depth, columns = kernel.reductions[-1], kernel.parallel[-1]
    row, panel = sorted(
        kernel.factors, key=lambda factor: columns in collect_dependent_loops(factor)
    )
    dots = find_column_dot_products(target, row, panel)
    if (
        dot := next(
            (candidate for candidate in dots if candidate.terms == kernel.extents[depth]), None
        )
    ) is None:
        return None
    steps = [
        [
            (a.compute_step(depth, 1), a.compute_step(columns, dot.lanes))
            for a in collect_addresses(factor)
            if a.loops
        ]
        for factor in kernel.factors
    ]
    has_position = any(isinstance(node, IndexValue) for node in walk(*kernel.factors))
    is_suitable = steps in ([[(1, 0)], [(1, dot.terms)]], [[(1, dot.terms)], [(1, 0)]])
    is_suitable &= not has_position
    return (
        (dot, columns)
        if is_suitable and _choose_inner_kernel(kernel, target).lanes == dot.lanes
        else None
    )


def _choose_dot_product(kernel: Kernel, target: Target) -> DotProduct | None:
    """Returns the best dot-product instruction along the innermost reduction of `kernel`,
    or None.
    """
    if not (kernel.factors and kernel.reductions and kernel.parallel) or kernel.checks:
        return None
    depth, columns = kernel.reductions[-1], kernel.parallel[-1]
    addresses = collect_addresses(*kernel.factors)
    is_suitable = (
        all(isinstance(kernel.extents[loop], int) for loop in (depth, columns))
        and all(depth in collect_dependent_loops(factor) for factor in kernel.factors)
        and all(
            address.compute_step(depth, 1) in (0, 1) and not address.fixed.has_division_of(depth)
            for address in addresses
        )
    )
    innermost_terms, terms = (
        kernel.estimate_extent(depth),
        prod(map(kernel.estimate_extent, kernel.reductions)),
    )
    return (
        choose_dot_product(target, compute_factor_bytes(kernel.factors), innermost_terms, terms)
        if is_suitable
        else None
    )


def _tile_dot_products(kernel: Kernel, plan: Schedule, dot: DotProduct, target: Target) -> None:
    """Tiles `plan` for `dot`. The epilogue handles a tile's columns as the lanes of one vector."""
    *others, columns = kernel.parallel
    shared = [factor for factor in kernel.factors if columns in collect_dependent_loops(factor)]
    rows = [
        n
        for n in others
        if n not in collect_dependent_loops(*shared) and kernel.estimate_extent(n) > 1
    ][-1:]
    height, width = dot.tile if rows else (1, 4)
    plan.inner_kernel = replace(plan.inner_kernel, lanes=min(plan.lanes, width))
    plan.dot, plan.vector = dot, columns
    plan.tiles = {columns: width, **dict.fromkeys(rows, height)}
    plan.inner.pop()
    if target.vector_bytes > 4:  # with caches, a few columns' weights stay cached across all rows
        plan.outer.sort(key=lambda level: level.loop in rows)


def _estimate_vector_loop(kernel: Kernel, loop: int, lanes: int) -> VectorLoop:
    """Returns the estimated cost of one result element if `loop` is vectorized by `lanes`."""

    def estimate_access_cost(addresses: list[Address]) -> int:
        steps = (address.compute_step(loop, lanes) for address in addresses)
        return sum(1 if step == 1 else lanes for step in steps if step != 0)

    depth = prod(map(kernel.estimate_extent, kernel.reductions))
    loads = collect_addresses(*kernel.steps)
    if kernel.factors and to_scalar(kernel.accumulator_type).is_float:
        # An output channel's scale is loaded once, and not for each term.
        loads = [address for address in loads if not address.loops.isdisjoint(kernel.reductions)]
    steps = depth * (1 + compute_expression_cost(*kernel.steps) + estimate_access_cost(loads))
    if loop in kernel.reductions:
        return VectorLoop(kernel.estimate_extent(loop), steps, lane_sums=1)
    stores = estimate_access_cost([result.address for result in kernel.results])
    return VectorLoop(kernel.estimate_extent(loop), steps + stores)


def _is_latency_bound(kernel: Kernel, plan: Schedule, target: Target) -> bool:
    """Returns whether `kernel` is a long elementwise `f32` body, such as `exp`, on AVX.

    Narrower machines cannot mask a partial vector, and wider ones have enough lanes in flight.
    """
    if kernel.reductions or kernel.checks or plan.vector is None or target.vector_bytes != 32:
        return False
    roots = *kernel.steps, *kernel.prologues_and_epilogues
    addresses = kernel.output, *collect_addresses(*roots)
    return (
        [result.address.element for result in kernel.results] == [f32]
        and compute_expression_cost(*kernel.steps) > _MAX_CHEAP_BODY_COST
        and kernel.estimate_extent(plan.vector) >= _LANES_IN_FLIGHT
        and all(
            address.compute_step(plan.vector, _LANES_IN_FLIGHT) in (0, 1) for address in addresses
        )
        and not any(isinstance(node, CheckedLoad) for node in walk(*roots))
    )


def _tile_generic_kernel(kernel: Kernel, plan: Schedule, target: Target) -> None:
    """Sets the tiles of `plan` for a kernel that needs no contraction or dot-product schedule."""
    assert plan.vector is not None
    rows = [loop for loop in kernel.parallel if loop != plan.vector][-1:]
    if plan.vector in kernel.reductions:
        plan.inner.sort(key=lambda loop: loop == plan.vector)
        # Independent accumulators hide the latency of each addition.
        plan.tiles = dict.fromkeys(rows, 4) if kernel.factors else {}
        plan.tiles[plan.vector] = plan.lanes * (2 if plan.tiles else 4)
        return
    cheap = compute_expression_cost(*kernel.steps) <= _MAX_CHEAP_BODY_COST
    plan.tiles[plan.vector] = plan.lanes * (4 if cheap and not kernel.reductions else 2)
    if kernel.reductions and len(kernel.results) == 1 and cheap:
        plan.tiles |= dict.fromkeys(rows, plan.inner_kernel.registers // 4)
        window = kernel.extents[kernel.reductions[-1]]
        if isinstance(window, int) and 0 < window <= _MAX_UNROLLED_WINDOW:
            # Adjacent rows of the tile then share their loads.
            plan.unrolled = [plan.inner.pop()]
        weights = prod(map(kernel.estimate_extent, (plan.vector, *kernel.reductions)))
        is_large = weights * plan.inner_kernel.accumulator.bytes > _MAX_WINDOW_BYTES
        if kernel.factors and is_large and target.has_data_cache:
            plan.outer.sort(key=lambda level: level.loop != plan.vector)


def _unroll_for_single_issue_core(kernel: Kernel, plan: Schedule) -> None:
    """Unrolls loops in `plan`, since a single-issue core pays for every loop increment and
    branch.
    """
    assert plan.vector is not None
    if not kernel.reductions and not compute_expression_cost(*kernel.steps) and plan.lanes == 1:
        plan.tiles[plan.vector] = 16 // to_scalar(kernel.output.element).bytes  # copied as words
    if (
        kernel.factors
        and plan.lanes == 1
        and plan.vector in kernel.parallel
        and len(plan.tiles) == 1
    ):
        plan.tiles[plan.vector] = 5 if kernel.estimate_extent(plan.vector) % 5 == 0 else 4
    while kernel.factors and plan.inner and plan.inner[-1] != plan.vector:
        loops = [plan.inner[-1], *plan.unrolled]
        is_static = isinstance(kernel.extents[loops[0]], int) and kernel.extents[loops[0]]
        is_blocked = any(level.loop == loops[0] for level in plan.outer)
        if (
            not is_static
            or is_blocked
            or prod(map(kernel.estimate_extent, loops)) > _MAX_UNROLLED_TERMS
        ):
            return
        plan.unrolled = [plan.inner.pop(), *plan.unrolled]
