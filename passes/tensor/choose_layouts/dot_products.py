"""Layout selection for narrow integer contractions that use dot-product instructions."""

from functools import partial

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, IntegerType, i32

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    Expression,
    Read,
    collect_expression_loops,
    get_expression_type,
    make_binary,
    make_conversion,
    make_literal,
    rewrite,
    substitute_loops,
    walk,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.precision import (
    WORD_BYTES,
    compute_factor_bytes,
    compute_value_range,
    find_column_dot_products,
    select_inner_kernel,
)
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.values import get_element_type
from memplan.passes.tensor.choose_layouts.operands import (
    Layout,
    is_packable,
    pack_into_panels,
    sort_loops_by_stride,
)
from memplan.passes.tensor.rewriter import TensorRewriter, get_parallel_loops
from memplan.target import Target
from memplan.target.cost_model import (
    choose_dot_product,
    choose_panel_width,
)

_MIN_COLUMNS, _MIN_ROWS = 128, 8
_ZERO, _UNSIGNED_OFFSET = (make_literal(IntegerAttr(value, i32)) for value in (0, 128))


def choose_dot_product_layout(
    target: Target, rewriter: TensorRewriter, nest: Nest[Size]
) -> Layout | None:
    """Returns a layout with the weights in the other factor's reduction order.

    Returns None if no dot-product instruction of `target` applies to `nest`.
    """
    reads = [read for read in nest.reads if collect_expression_loops(read) & {*nest.reductions}]
    width, loops = compute_factor_bytes(nest.factors), get_parallel_loops(nest)
    if width >= WORD_BYTES or len(reads) != 2:
        return None
    activations, weights = sorted(reads, key=partial(is_packable, rewriter, nest))
    reduction_order = sort_loops_by_stride(activations, nest.reductions)
    if not is_packable(rewriter, nest, weights) or not collect_expression_loops(weights) >= {
        *reduction_order
    }:
        return None
    linear_index, contiguous_terms = Index(), 1
    for index, size in zip(activations.indices, rewriter.sizes.infer_shape(activations.source)):
        linear_index = linear_index * rewriter.estimate(size) + index
    for loop in reversed(reduction_order):
        if (
            linear_index.has_division_of(loop)
            or linear_index.get_coefficient(loop) != contiguous_terms
        ):
            break
        contiguous_terms *= rewriter.estimate(nest.extents[loop])
    if not choose_dot_product(
        target,
        width,
        contiguous_terms,
        rewriter.estimate(*(nest.extents[n] for n in reduction_order)),
    ):
        return None
    columns = [loop for loop in loops if loop not in collect_expression_loops(activations)]
    order = [
        *sort_loops_by_stride(activations, [loop for loop in loops if loop not in columns]),
        *columns,
    ]
    if len(columns) == 1 and (
        interleaved := _interleave_weights(target, rewriter, nest, activations, weights, columns[0])
    ):
        return Layout(interleaved[0], order, interleaved[1])
    axes = [
        loop for loop in (*order, *reduction_order) if loop in collect_expression_loops(weights)
    ]
    packed = rewriter.materialize_expression(
        weights, axes, nest.extents, get_element_type(weights.source)
    )
    return Layout(nest.rewrite_expressions(lambda node: packed if node is weights else node), order)


def _interleave_weights(
    target: Target,
    rewriter: TensorRewriter,
    nest: Nest[Size],
    activations: Read,
    weights: Read,
    column_loop: int,
) -> tuple[Nest[Size], Expression | None] | None:
    """Packs the weights of a large matrix product so one instruction's terms are adjacent per
    column.

    The other factor is converted to the instruction's width once, for all columns. Returns the new
    nest and the `Layout.correction`, or None if this layout does not apply.
    """
    *outer, inner_reduction = sort_loops_by_stride(activations, nest.reductions)
    left, right = sorted(nest.factors, key=lambda node: weights in walk(node))
    column_count, term_count = (
        nest.extents[loop].constant or 0 for loop in (column_loop, inner_reduction)
    )
    byte, zero_point = _split_zero_point(nest, left)
    mixed = target.integers.mixed_signs
    dots = [
        *(
            candidate
            for candidate in find_column_dot_products(target, byte, right)
            if candidate is mixed
        ),
        *(
            candidate
            for candidate in find_column_dot_products(target, left, right)
            if candidate is not mixed
        ),
    ]
    dot = next((candidate for candidate in dots if term_count % candidate.terms == 0), None)
    if not (
        dot
        and column_count >= _MIN_COLUMNS
        and rewriter.estimate_iterations(nest)
        >= _MIN_ROWS * rewriter.estimate_iterations(nest, weights)
        and rewriter.is_copyable(nest, activations)
        and collect_expression_loops(weights) == {column_loop, *nest.reductions}
        and not any(
            collect_expression_loops(e) for e in walk(right) if not e.children and e is not weights
        )
    ):
        return None
    row, widen, correction = left, arith.ExtSIOp, None
    if dot is mixed:
        row, widen = byte, arith.ExtUIOp
        if zero_point:
            column_sums = _emit_column_sums(rewriter, nest, right, column_loop)
            correction = make_binary(
                arith.MuliOp, i32, make_binary(arith.SubiOp, i32, _ZERO, zero_point), column_sums
            )
    narrow_type, axes = (
        IntegerType(8 * dot.factor_bytes),
        sort_loops_by_stride(activations, sorted(collect_expression_loops(row))),
    )
    stored = rewriter.materialize_expression(
        _truncate_integer(row, narrow_type), axes, nest.extents, narrow_type
    )
    nest = nest.rewrite_expressions(
        lambda e: make_conversion(widen, narrow_type, i32, stored) if e is left else e
    )
    loops, step = list(make_identity_indices(len(nest.extents))), len(nest.extents)
    extents = [*nest.extents, Size.from_value(dot.terms)]
    loops[inner_reduction], extents[inner_reduction] = (
        loops[inner_reduction] * dot.terms + Index.from_loop(step),
        Size.from_value(term_count // dot.terms),
    )
    nest, split = nest.with_loops(extents, loops), substitute_loops(weights, loops)
    assert isinstance(split, Read)
    width = choose_panel_width(select_inner_kernel(target, nest), column_count)
    packed = pack_into_panels(
        rewriter, nest, split, column_loop, [], [*outer, inner_reduction, column_loop, step], width
    )
    return nest.rewrite_expressions(lambda node: packed if node is split else node), correction


def _split_zero_point(nest: Nest[Size], factor: Expression) -> tuple[Expression, Expression | None]:
    """Returns `(value, zero_point)` such that `factor` equals `value - zero_point`.

    `value` is offset by 128 if it can be negative, so that it may fit an unsigned byte.
    `zero_point` is invariant in the reduction loops, or None for zero.
    """
    zero_point = None
    is_difference = isinstance(factor, Apply) and factor.name == "arith.subi"
    if is_difference and collect_expression_loops(factor.children[1]).isdisjoint(nest.reductions):
        factor, zero_point = factor.children
    if compute_value_range(factor)[0] < 0:
        factor = make_binary(arith.AddiOp, i32, factor, _UNSIGNED_OFFSET)
        zero_point = (
            make_binary(arith.AddiOp, i32, zero_point, _UNSIGNED_OFFSET)
            if zero_point
            else _UNSIGNED_OFFSET
        )
    return factor, zero_point


def _truncate_integer(value: Expression, narrow_type: IntegerType) -> Expression:
    is_widened = isinstance(value, Apply) and value.name in ("arith.extui", "arith.extsi")
    if is_widened and get_expression_type(value.children[0]) == narrow_type:
        return value.children[0]
    return make_conversion(arith.TruncIOp, i32, narrow_type, value)


def _emit_column_sums(
    rewriter: TensorRewriter, nest: Nest[Size], factor: Expression, column_loop: int
) -> Read:
    loops = [column_loop, *nest.reductions]
    extents, loop_mapping = (
        [nest.extents[loop] for loop in loops],
        dict(zip(loops, make_identity_indices(len(loops)))),
    )
    (term,) = rewrite([factor], lambda node: substitute_loops(node, loop_mapping))
    zeros = rewriter.materialize_expression(_ZERO, [0], extents, i32)
    sums = rewriter.emit_reduction(
        zeros, extents, make_binary(arith.AddiOp, i32, Accumulator(0), term)
    )
    return Read(sums.source, (Index.from_loop(column_loop),))
