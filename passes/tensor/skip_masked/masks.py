"""Finds the masks in an op, and computes how many leading positions can affect its softmax."""

from collections.abc import Hashable, Iterator
from functools import partial
from math import inf
from typing import NamedTuple

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import (
    AnyFloat,
    Float32Type,
    Float64Type,
    FloatAttr,
    IndexType,
    IntegerAttr,
    i1,
)

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    Expression,
    IndexValue,
    Read,
    collect_expression_loops,
    get_literal_value,
    make_apply,
    make_binary,
    make_literal,
    rewrite,
    substitute_loops,
    walk,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.values import get_element_type
from memplan.passes.tensor.floats import reduce_expression
from memplan.passes.tensor.rewriter import TensorRewriter
from memplan.passes.tensor.skip_masked.magnitudes import (
    Bound,
    BoundArithmetic,
    MeasuredMagnitudes,
    StaticMagnitudes,
)

MASK_THRESHOLD = -1e9
"""A position whose mask value is at most this is a candidate for skipping."""
_EXP_UNDERFLOW = 750.0
"""`exp(-x)` is zero in every float type for `x` at or above this."""
_ROUNDING_MARGIN = 1 / 16
_INDEX = IndexType()

type LimitCache = dict[Hashable, tuple[Read, Size]]


class Mask(NamedTuple):
    """A mask on attention `scores`. `is_masked` is true at the positions that it excludes."""

    is_masked: Expression
    value: Expression
    """Added to `scores`, or, unless `is_additive`, the literal that replaces the masked ones."""
    scores: Expression
    is_additive: bool
    element: AnyFloat


def find_masks(nest: Nest[Size]) -> Iterator[Mask]:
    """Yields each way to interpret the body of `nest` as a select or add that masks scores."""
    value, element = nest.output.value, get_element_type(nest.output.destination)
    if not isinstance(value, Apply) or not isinstance(element, Float32Type | Float64Type):
        return
    masks: list[Mask] = []
    if value.name == "arith.select":
        condition, *arms = value.operands
        opposite = make_binary(arith.XOrIOp, i1, condition, make_literal(IntegerAttr(1, i1)))
        for is_masked, fill, scores in zip((condition, opposite), arms, reversed(arms)):
            if (get_literal_value(fill) or 0) <= MASK_THRESHOLD:
                masks.append(Mask(is_masked, fill, scores, False, element))
    elif value.name == "arith.addf":
        threshold = make_literal(FloatAttr(MASK_THRESHOLD, element))
        for term, scores in zip(value.operands, reversed(value.operands)):
            # A mask is broadcast over the heads, so an operand that uses every loop is the scores.
            if len(collect_expression_loops(term)) < len(nest.extents):
                is_masked = make_binary(partial(arith.CmpfOp, arg="ole"), element, term, threshold)
                masks.append(Mask(is_masked, term, scores, True, element))
    yield from (mask for mask in masks if Accumulator(0) not in walk(mask.is_masked))


def compute_limit(
    cache: LimitCache, rewriter: TensorRewriter, nest: Nest[Size], mask: Mask, loop: int
) -> Size:
    """Returns the number of positions along `loop` past which every softmax weight is exactly zero.

    A finite mask value guarantees that only for scores within a bound. Unless the bound is proved
    at compile time, each call checks it, and processes all positions if it does not hold.
    """
    position_count = nest.extents[loop]
    unmasked_count, unmasked_size = _count_unmasked(cache, rewriter, nest, mask.is_masked, loop)
    arithmetic = BoundArithmetic(mask.element)
    max_score = _compute_max_score(rewriter, arithmetic, nest, mask)
    static_bound = StaticMagnitudes(rewriter, arithmetic).compute_bound(mask.scores, nest, loop)
    assert isinstance(static_bound, float)
    if isinstance(max_score, float) and (static_bound <= max_score or max_score == inf):
        return unmasked_size

    def is_within(bound: Bound) -> Expression:
        operands = map(arithmetic.to_expression, (bound, max_score))
        return make_binary(partial(arith.CmpfOp, arg="ole"), mask.element, *operands)

    def select_size(condition: Expression, if_true: Expression) -> Size:
        size = _select(
            _INDEX, condition, if_true, IndexValue(Index.from_offset(position_count.constant or 0))
        )
        return _extract_size(
            rewriter, rewriter.materialize_expression(size, [], (), _INDEX), position_count
        )

    is_proved = is_within(static_bound)
    if not mask.is_additive:
        measured_count = unmasked_size  # the masked scores are discarded
    elif isinstance(max_score, float):
        measured_count = position_count
    else:
        measured_count = select_size(is_proved, IndexValue(Index.from_offset(1)))
    measured = MeasuredMagnitudes(rewriter, arithmetic, measured_count)
    is_measured_within = is_within(measured.compute_bound(mask.scores, nest, loop))
    return select_size(make_binary(arith.OrIOp, i1, is_proved, is_measured_within), unmasked_count)


def _compute_max_score(
    rewriter: TensorRewriter, arithmetic: BoundArithmetic, nest: Nest[Size], mask: Mask
) -> Bound:
    """Returns the largest `abs(score)` at which `exp` underflows at every masked position.

    That holds for `max_masked + score` itself, and after subtracting a row's maximum, which is at
    least `min_unmasked - score`.
    """
    max_masked: Bound
    min_unmasked: Bound
    if (values := _find_literals(rewriter, mask.value)) is not None:
        max_masked = max((value for value in values if value <= MASK_THRESHOLD), default=-inf)
        min_unmasked = min([0.0, *(value for value in values if value > MASK_THRESHOLD)])
    else:
        lowest, zero = map(arithmetic.to_expression, (-inf, 0.0))
        masked = _select(mask.element, mask.is_masked, mask.value, lowest)
        unmasked = _select(mask.element, mask.is_masked, zero, mask.value)
        max_masked = reduce_expression(rewriter, arith.MaxnumfOp, -inf, masked, nest.extents)
        min_unmasked = reduce_expression(rewriter, arith.MinnumfOp, 0.0, unmasked, nest.extents)
    gap = arithmetic.add(
        arithmetic.multiply(max_masked, _ROUNDING_MARGIN - 1),
        arithmetic.multiply(min_unmasked, 1 + _ROUNDING_MARGIN),
    )
    return arithmetic.multiply(arithmetic.add(gap, -_EXP_UNDERFLOW), 0.5 / (1 + _ROUNDING_MARGIN))


def _find_literals(rewriter: TensorRewriter, value: Expression) -> set[float] | None:
    """Returns the possible values of `value` if it only selects among literals, else None."""
    match value:
        case Apply(name="arith.select", operands=(_, *arms)):
            first, second = (_find_literals(rewriter, arm) for arm in arms)
            return first and second and first | second
        case Read(source) if producer := rewriter.find_elementwise_producer(source):
            return _find_literals(rewriter, producer.output.value)
    return None if (constant := get_literal_value(value)) is None else {float(constant)}


def _count_unmasked(
    cache: LimitCache, rewriter: TensorRewriter, nest: Nest[Size], is_masked: Expression, loop: int
) -> tuple[Read, Size]:
    """Emits one past the last unmasked position of any row, or all positions if a row is fully
    masked.
    """
    loops = [*sorted(collect_expression_loops(is_masked) - {loop}), loop]
    loop_mapping = dict(zip(loops, make_identity_indices(len(loops))))
    (is_masked,) = rewrite([is_masked], lambda node: substitute_loops(node, loop_mapping))
    *rows, count = extents = tuple(nest.extents[index] for index in loops)
    if (key := (rewriter.current_op.parent, is_masked, extents)) in cache:
        return cache[key]
    zero, all_positions = IndexValue(Index()), IndexValue(Index.from_offset(count.constant or 0))

    def reduce_max(term: Expression, extents: tuple[Size, ...], rank: int) -> Read:
        accumulator = rewriter.materialize_expression(zero, range(rank), extents, _INDEX)
        return rewriter.emit_reduction(
            accumulator, extents, make_binary(arith.MaxSIOp, _INDEX, Accumulator(0), term)
        )

    end = _select(_INDEX, is_masked, zero, IndexValue(loop_mapping[loop] + 1))
    row_end = reduce_max(end, extents, len(rows))
    is_fully_masked = make_binary(partial(arith.CmpiOp, arg="eq"), _INDEX, row_end, zero)
    limit = reduce_max(_select(_INDEX, is_fully_masked, all_positions, row_end), tuple(rows), 0)
    cache[key] = limit, _extract_size(rewriter, limit, count)
    return cache[key]


def _extract_size(rewriter: TensorRewriter, scalar: Read, max_size: Size) -> Size:
    value = rewriter.insert_value(tensor.ExtractOp(scalar.source, [], _INDEX))
    # The clamp never changes the value, but it gives the planner a provable bound.
    value = rewriter.insert_value(arith.MinSIOp(value, rewriter.materialize_index(max_size)))
    return rewriter.sizes.infer_value(
        rewriter.insert_value(arith.MaxSIOp(value, rewriter.materialize_index(1)))
    )


def _select(element: AnyFloat | IndexType, *operands: Expression) -> Expression:
    return make_apply(arith.SelectOp, (i1, element, element), *operands)
