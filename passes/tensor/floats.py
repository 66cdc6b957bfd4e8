"""Conversions, comparisons and reductions of floating-point expressions."""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects import arith, cf, math
from xdsl.dialects.builtin import AnyFloat, FloatAttr, i1
from xdsl.ir import Attribute

from memplan.analysis.nests.expressions import (
    Accumulator,
    Expression,
    Read,
    collect_expression_loops,
    get_expression_type,
    make_apply,
    make_binary,
    make_conversion,
    make_literal,
    rewrite,
    substitute_loops,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.footprints import get_element_bytes
from memplan.passes.tensor.rewriter import TensorRewriter


def cast_float(value: Expression, target_type: Attribute) -> Expression:
    source_type = get_expression_type(value)
    if source_type == target_type:
        return value
    widens = (get_element_bytes(target_type) or 0) > (get_element_bytes(source_type) or 0)
    return make_conversion(
        arith.ExtFOp if widens else arith.TruncFOp, source_type, target_type, value
    )


def compute_magnitude(value: Expression) -> Expression:
    return make_apply(math.AbsFOp, [get_expression_type(value)], value)


def compare_float(value: Expression, predicate: str, constant: float) -> Expression:
    float_type = get_expression_type(value)
    assert isinstance(float_type, AnyFloat)
    comparison = partial(arith.CmpfOp, arg=predicate)
    return make_binary(comparison, float_type, value, make_literal(FloatAttr(constant, float_type)))


def create_check(condition: Expression, message: str) -> Expression:
    """Returns a `cf.assert` expression that fails with `message` unless `condition` is true."""
    return make_apply(lambda operand: cf.AssertOp(operand, message), [i1], condition)


def reduce_expression(
    rewriter: TensorRewriter,
    combiner: type[arith.FloatingPointLikeBinaryOperation],
    initial_value: float,
    value: Expression,
    extents: Sequence[Size],
    reduced_loops: Sequence[int] | None = None,
) -> Read:
    """Writes a reduction of `value` over `reduced_loops`, by default all that it depends on."""
    float_type = get_expression_type(value)
    assert isinstance(float_type, AnyFloat)
    reduced_loops = (
        sorted(collect_expression_loops(value)) if reduced_loops is None else reduced_loops
    )
    outer = sorted(collect_expression_loops(value) - {*reduced_loops})
    loop_mapping = dict(
        zip((*outer, *reduced_loops), make_identity_indices(len(outer) + len(reduced_loops)))
    )
    extents = [extents[loop] for loop in loop_mapping]
    (term,) = rewrite([value], lambda node: substitute_loops(node, loop_mapping))
    initial = make_literal(FloatAttr(initial_value, float_type))
    accumulator = rewriter.materialize_expression(initial, range(len(outer)), extents, float_type)
    result = rewriter.emit_reduction(
        accumulator, extents, make_binary(combiner, float_type, Accumulator(0), term)
    )
    return Read(result.source, tuple(map(Index.from_loop, outer)))
