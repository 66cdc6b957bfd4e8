"""Range checks and scales that keep weights representable in their narrow type."""

from collections.abc import Sequence
from math import inf

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, f32, i1, i32

from memplan.analysis.nests.expressions import (
    Apply,
    Expression,
    Read,
    collect_expression_loops,
    get_expression_type,
    make_apply,
    make_binary,
    make_conversion,
    make_literal,
    walk,
)
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.tensor.floats import (
    cast_float,
    compare_float,
    compute_magnitude,
    create_check,
    reduce_expression,
)
from memplan.passes.tensor.rewriter import TensorRewriter

_RANGES = {
    "f16": (2.0**-17, 65520.0),
    "scaled f16": (2.0**-126, 2.0**127),
    "bf16": (2.0**-126, (2 - 2.0**-8) * 2.0**127),
    "int8": (2.0**-119, 2.0**127),
    "int4": (2.0**-123, 2.0**127),
}
"""The valid range of a matrix's largest magnitude, by format.

Below the range, that weight or its scale keeps fewer than 8 bits. At or above the upper bound, it
may round to infinity.
"""

_F32_EXPONENT_MASK = 0x7F800000
_F16_MAX_EXPONENT = 14
"""The largest exponent at which no significand rounds to infinity."""


def build_range_check(
    rewriter: TensorRewriter, weights: Expression, extents: Sequence[Size], weight_format: str
) -> Expression:
    """Returns an assertion that the largest finite weight is zero or in the range of
    `weight_format`.
    """
    magnitude, element = compute_magnitude(weights), get_expression_type(weights)
    zero = cast_float(make_literal(FloatAttr(0.0, f32)), element)
    is_finite = compare_float(magnitude, "olt", inf)
    finite = make_apply(arith.SelectOp, (i1, element, element), is_finite, magnitude, zero)
    largest = reduce_expression(rewriter, arith.MaximumfOp, 0.0, finite, extents)
    low, high = _RANGES[weight_format]
    is_in_range = make_binary(
        arith.AndIOp, i1, compare_float(largest, "oge", low), compare_float(largest, "olt", high)
    )
    remedy = 'use weights="bf16"' if weight_format == "f16" else "omit the weights option"
    message = (
        f"expected the largest magnitude in a matrix of {weight_format} weights to be "
        f"at least {low:.3g} and below {high:.5g}, but it is outside that range: {remedy}"
    )
    is_zero = compare_float(largest, "oeq", 0.0)
    return create_check(make_binary(arith.OrIOp, i1, is_in_range, is_zero), message)


def is_scaled(rewriter: TensorRewriter, weights: Expression) -> bool:
    """Returns whether `weights` result from a multiplication or division, as after batch-norm
    folding.
    """
    reads = (rewriter.resolve_read(node) for node in walk(weights) if isinstance(node, Read))
    producers = (
        rewriter.find_elementwise_producer(read.source) for read in reads if isinstance(read, Read)
    )
    values = (producer.output.value for producer in producers if producer)
    return any(
        isinstance(node, Apply) and node.name in ("arith.mulf", "arith.divf")
        for node in walk(weights, *values)
    )


def compute_f16_scales(rewriter: TensorRewriter, nest: Nest[Size], weights: Expression) -> Read:
    """Emits a power-of-two scale per output channel that brings `weights` into the range of f16."""
    magnitude = compute_magnitude(cast_float(weights, f32))
    reduced_loops = sorted(collect_expression_loops(weights) & {*nest.reductions})
    largest = reduce_expression(
        rewriter,
        arith.MaxnumfOp,
        2.0 ** (_F16_MAX_EXPONENT - 126),
        magnitude,
        nest.extents,
        reduced_loops,
    )
    finite = make_binary(arith.MinimumfOp, f32, largest, make_literal(FloatAttr(2.0**127, f32)))
    bits = make_conversion(arith.BitcastOp, f32, i32, finite)
    exponent = make_binary(
        arith.AndIOp, i32, bits, make_literal(IntegerAttr(_F32_EXPONENT_MASK, i32))
    )
    power = make_conversion(arith.BitcastOp, i32, f32, exponent)
    scale = make_binary(
        arith.MulfOp, f32, power, make_literal(FloatAttr(2.0**-_F16_MAX_EXPONENT, f32))
    )
    return rewriter.materialize_expression(
        scale, sorted(collect_expression_loops(scale)), nest.extents, f32
    )
