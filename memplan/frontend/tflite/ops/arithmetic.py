"""Converters for elementwise arithmetic, comparisons and type conversions."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from memplan.errors import MemplanError
from memplan.frontend.operators import activations
from memplan.frontend.operators.elementwise import cast, map_elements
from memplan.frontend.operators.fixed_point import (
    Multiplier,
    apply_multiplier,
    compute_inverse_sqrt,
    compute_reciprocal,
    map_with_lookup_table,
    multiply_high,
    saturate_cast,
)
from memplan.frontend.operators.movement import reshape
from memplan.frontend.operators.scalars import (
    FLOAT32,
    FLOAT64,
    INT32,
    Scalar,
    call_math,
    clamp,
    count_leading_zeros,
    maximum,
    minimum,
    where,
)
from memplan.frontend.operators.sizes import unify_shapes
from memplan.frontend.operators.tensors import Tensor, compute
from memplan.frontend.tflite.converters import (
    Node,
    Operand,
    apply_activation,
    compute_quantized_range,
    converts,
    expect_same_quantisation,
    expect_same_type,
    expect_types,
    is_quantised,
)

BinaryFunction = Callable[[Scalar, Scalar], Scalar]

_FLOAT_UNARY_OPS: dict[str, Callable[[Scalar], Scalar]] = {
    **{
        name: partial(call_math, name.lower())
        for name in ("CEIL", "COS", "EXP", "FLOOR", "LOG", "SIN", "SQRT")
    },
    "ROUND": partial(call_math, "roundeven"),
    "SQUARE": lambda x: x * x,
}
_COMPARISONS: dict[str, BinaryFunction] = {
    "EQUAL": Scalar.eq,
    "NOT_EQUAL": Scalar.ne,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
}
_MIN_MAX_OPS: dict[str, BinaryFunction] = {"MAXIMUM": maximum, "MINIMUM": minimum}
_LOGICAL_OPS: dict[str, BinaryFunction] = {"LOGICAL_AND": operator.and_, "LOGICAL_OR": operator.or_}


def get_input_left_shift(x: Tensor) -> int:
    """Returns the number of bits by which elements of `x` are shifted left before rescaling for a
    sum.
    """
    # LiteRT's values, which leave headroom in int32 for a sum of 8-bit or 16-bit operands.
    return 20 if x.dtype.itemsize == 1 else 15


def _convert_float_unary(function: Callable[[Scalar], Scalar], _: Node, x: Operand) -> Tensor:
    expect_types(x, "float32")
    return map_elements(function, x)


def _convert_min_max(function: BinaryFunction, _: Node, a: Operand, b: Operand) -> Tensor:
    return map_elements(function, a, b)


def _convert_logical(function: BinaryFunction, _: Node, a: Operand, b: Operand) -> Tensor:
    expect_types(a, "bool")
    return map_elements(function, a, b)


def _apply_arithmetic(function: Callable[..., Scalar], *operands: Tensor) -> Tensor:
    if any(x.dtype == np.bool_ for x in operands):
        raise MemplanError("expected a numeric type, but got bool")
    return map_elements(function, *operands)


def _convert_comparison(function: BinaryFunction, _: Node, a: Operand, b: Operand) -> Tensor:
    """Compares `a` and `b` elementwise with `function`, after rescaling quantized operands."""
    if not is_quantised(a, b):
        return map_elements(function, a, b)
    if a.dtype == np.int16:  # the shift by 8 bits below would merge neighbouring values
        rescale, _scale = _build_common_rescaler(a, b, get_input_left_shift(a))
        return map_elements(lambda lhs, rhs: function(*rescale(lhs, rhs)), a, b)
    lhs_multiplier, rhs_multiplier = (
        Multiplier.from_real(float(operand.scale)) for operand in (a, b)
    )
    # As in LiteRT, the shift by 8 bits keeps fractional bits through the rescaling.
    return map_elements(
        lambda lhs, rhs: function(
            lhs_multiplier(a.subtract_zero_point(lhs) << 8),
            rhs_multiplier(b.subtract_zero_point(rhs) << 8),
        ),
        a,
        b,
    )


def to_result_element(node: Node, value: Scalar, activation: int = 0) -> Scalar:
    """Converts `value`, which is in the scale of the result of `node`, to a stored element.

    Adds the zero point, and saturates to the result's dtype and the range of the fused
    `activation`.
    """
    result = node.result
    return saturate_cast(
        value + result.zero_point, result.dtype, *compute_quantized_range(activation, result)
    )


def _build_common_rescaler(
    a: Operand, b: Operand, left_shift: int
) -> tuple[Callable[..., list[Scalar]], float]:
    """Returns a function that rescales elements of `a` and `b` to one scale, and that scale."""
    expect_same_type(a, b)
    common = 2 * float(max(a.scale, b.scale))
    multipliers = [Multiplier.from_real(float(element.scale) / common) for element in (a, b)]

    def rescale(*elements: Scalar) -> list[Scalar]:
        return [
            multiplier(x.subtract_zero_point(element) << left_shift)
            for multiplier, x, element in zip(multipliers, (a, b), elements)
        ]

    return rescale, common / (1 << left_shift)


def _convert_add_sub(
    combine: BinaryFunction,
    node: Node,
    a: Operand,
    b: Operand,
    *,
    fused_activation_function: int = 0,
    pot_scale_int16: bool = False,
) -> Tensor:
    """Converts ADD or SUB. Quantized operands are rescaled to a common scale before `combine`."""
    del pot_scale_int16  # TFLite Micro uses the same kernel for power-of-two scales.
    if not is_quantised(a, b):
        return apply_activation(_apply_arithmetic(combine, a, b), fused_activation_function)
    rescale, scale = _build_common_rescaler(a, b, get_input_left_shift(a))
    output_multiplier = Multiplier.from_real(scale / float(node.result.scale))
    return map_elements(
        lambda lhs, rhs: to_result_element(
            node, output_multiplier(combine(*rescale(lhs, rhs))), fused_activation_function
        ),
        a,
        b,
    )


for _converter, _table in (
    (_convert_float_unary, _FLOAT_UNARY_OPS),
    (_convert_comparison, _COMPARISONS),
    (_convert_min_max, _MIN_MAX_OPS),
    (_convert_logical, _LOGICAL_OPS),
    (_convert_add_sub, {"ADD": operator.add, "SUB": operator.sub}),
):
    for _name, _function in _table.items():
        converts(_name)(partial(_converter, _function))


@converts("SQUARED_DIFFERENCE")
def _squared_difference(node: Node, a: Operand, b: Operand) -> Tensor:
    if not is_quantised(a, b):
        return _apply_arithmetic(lambda lhs, rhs: (lhs - rhs) * (lhs - rhs), a, b)
    rescale, scale = _build_common_rescaler(a, b, 7 if a.dtype.itemsize == 1 else 0)
    output_multiplier = Multiplier.from_real(scale * scale / float(node.result.scale))

    def compute_element(lhs: Scalar, rhs: Scalar) -> Scalar:
        difference = operator.sub(*rescale(lhs, rhs))
        return to_result_element(node, output_multiplier(difference * difference))

    return map_elements(compute_element, a, b)


@converts("ADD_N")
def _add_n(node: Node, first: Operand, *others: Operand) -> Tensor:
    if not is_quantised(first, *others):
        return reduce(partial(_apply_arithmetic, operator.add), others, first)
    expect_types(first, "int8")
    expect_same_type(first, *others)
    expect_same_quantisation(first.info, *others)
    # Each term is shifted left by 20 bits, as `get_input_left_shift` gives for int8, and halved.
    # `output_multiplier` undoes both.
    half, output_multiplier = (
        Multiplier.from_real(0.5),
        Multiplier.from_real(2 * float(first.scale) / (1 << 20) / float(node.result.scale)),
    )

    def compute_element(*terms: Scalar) -> Scalar:
        scaled_terms = (half(first.subtract_zero_point(term) << 20) for term in terms)
        return to_result_element(
            node,
            output_multiplier(
                reduce(
                    operator.add,
                    scaled_terms,
                    half(Scalar.from_value(-first.zero_point << 20, INT32)),
                )
            ),
        )

    return map_elements(compute_element, first, *others)


@converts("MUL")
def _mul(node: Node, a: Operand, b: Operand, *, fused_activation_function: int = 0) -> Tensor:
    if not is_quantised(a, b):
        return apply_activation(_apply_arithmetic(operator.mul, a, b), fused_activation_function)
    output_multiplier = Multiplier.from_real(
        float(a.scale) * float(b.scale) / float(node.result.scale)
    )
    return map_elements(
        lambda lhs, rhs: to_result_element(
            node,
            output_multiplier(a.subtract_zero_point(lhs) * b.subtract_zero_point(rhs)),
            fused_activation_function,
        ),
        a,
        b,
    )


@converts("DIV")
def _div(node: Node, a: Operand, b: Operand, *, fused_activation_function: int = 0) -> Tensor:
    if not is_quantised(a, b):
        return apply_activation(
            _apply_arithmetic(operator.truediv, a, b), fused_activation_function
        )
    output_multiplier = Multiplier.from_real(
        float(a.scale) / (float(b.scale) * float(node.result.scale))
    )

    def compute_element(lhs: Scalar, rhs: Scalar) -> Scalar:
        numerator, denominator = a.subtract_zero_point(lhs), b.subtract_zero_point(rhs)
        # The denominator is an integer, so it has 31 integer bits.
        numerator, (inverse, power) = (
            where(denominator < 0, -numerator, numerator),
            compute_reciprocal(abs(denominator), 31),
        )
        headroom_bits = (
            where(
                numerator < 0, count_leading_zeros(-numerator - 1), count_leading_zeros(numerator)
            )
            - 1
        )
        quotient = multiply_high(numerator << headroom_bits, inverse)
        # An int32 can be shifted right by at most 31 bits.
        value = apply_multiplier(
            quotient,
            output_multiplier.mantissa,
            clamp(output_multiplier.exponent - power - headroom_bits, -31, None),
        )
        return to_result_element(node, value, fused_activation_function)

    return map_elements(compute_element, a, b)


def _expect_unquantised(*operands: Operand) -> None:
    if is_quantised(*operands):
        raise MemplanError(f"quantized {operands[0].dtype} operands are not supported")


@converts("NEG")
def _negate(_: Node, x: Operand) -> Tensor:
    _expect_unquantised(x)
    return _apply_arithmetic(Scalar.__neg__, x)


@converts("FLOOR_DIV")
def _floor_div(_: Node, a: Operand, b: Operand) -> Tensor:
    _expect_unquantised(a, b)

    def divide(lhs: Scalar, rhs: Scalar) -> Scalar:
        if lhs.is_float:
            return call_math("floor", lhs.astype(FLOAT64) / rhs.astype(FLOAT64)).astype(a.dtype)
        if (rhs.constant_value or 0) > 0:
            return lhs // rhs
        return lhs / rhs - (lhs.fmod(rhs).ne(0) & (lhs < 0).ne(rhs < 0)).astype(a.dtype)

    return _apply_arithmetic(divide, a, b)


@converts("FLOOR_MOD")
def _floor_mod(_: Node, a: Operand, b: Operand) -> Tensor:
    _expect_unquantised(a, b)
    return _apply_arithmetic(activations.floor_mod, a, b)


@converts("LOGICAL_NOT")
def _logical_not(_: Node, x: Operand) -> Tensor:
    expect_types(x, "bool")
    return map_elements(Scalar.__invert__, x)


@converts("SELECT_V2")
def _select_v2(_: Node, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    expect_types(condition, "bool")
    return map_elements(where, condition, a, b)


@converts("SELECT")
def _select(node: Node, condition: Operand, a: Operand, b: Operand) -> Tensor:
    """Nothing broadcasts, but `condition` may be a scalar, or a vector along axis 0."""
    if all(x.element_count == 1 for x in (condition, a, b)):
        return _select_v2(node, reshape(condition, []), a, b)
    shape = unify_shapes(a.shape, b.shape, "the shapes of the two values")
    leading = shape[: condition.rank] if condition.rank <= 1 else shape
    leading = unify_shapes(condition.shape, leading, "the shapes of the condition and the values")
    expect_types(condition, "bool")
    return compute(
        shape, lambda indices: where(condition[indices[: len(leading)]], a[indices], b[indices])
    )


@converts("ABS")
def _abs(node: Node, x: Operand) -> Tensor:
    if not is_quantised(x):
        return _apply_arithmetic(Scalar.__abs__, x)
    output_multiplier = Multiplier.from_real(float(x.scale) / float(node.result.scale))
    return map_with_lookup_table(
        lambda element: to_result_element(
            node, output_multiplier(abs(x.subtract_zero_point(element)))
        ),
        x,
    )


@converts("RSQRT")
def _rsqrt(node: Node, x: Operand) -> Tensor:
    if x.is_float:
        return map_elements(lambda element: 1 / call_math("sqrt", element), x)
    output_multiplier = Multiplier.from_real(1 / (math.sqrt(x.scale) * float(node.result.scale)))

    def compute_element(element: Scalar) -> Scalar:
        mantissa, exponent = compute_inverse_sqrt(x.subtract_zero_point(element))
        # `root` has 20 fractional bits, as in LiteRT, which the output multiplier removes.
        root = apply_multiplier(Scalar.from_value(1, INT32), mantissa, exponent + 20)
        value = to_result_element(
            node,
            apply_multiplier(root, output_multiplier.mantissa, output_multiplier.exponent - 20),
        )
        return where(x.subtract_zero_point(element).eq(0), np.iinfo(x.dtype).max, value)

    return map_with_lookup_table(compute_element, x)


@converts("CAST")
def _cast(node: Node, x: Operand, *, in_data_type: int = 0, out_data_type: int = 0) -> Tensor:
    del in_data_type, out_data_type  # The tensors declare their own types.
    return cast(x, node.result.dtype)


@converts("QUANTIZE")
def _quantize(node: Node, x: Operand) -> Tensor:
    result = node.result
    if not x.is_float:
        output_multiplier = Multiplier.from_real(float(x.scale) / float(result.scale))
        return map_elements(
            lambda element: to_result_element(
                node, output_multiplier(x.subtract_zero_point(element))
            ),
            x,
        )
    expect_types(result, "int8", "int16", "uint8")

    def compute_element(element: Scalar) -> Scalar:
        # 2^20 is beyond every result type and within int32, so the conversion is defined. NaN
        # becomes the minimum.
        quantized = clamp(call_math("round", element / result.scale), -(2.0**20), 2.0**20)
        return to_result_element(
            node, where(quantized.eq(quantized), quantized, -(2.0**20)).astype(INT32)
        )

    return map_elements(compute_element, x)


@converts("DEQUANTIZE")
def _dequantize(_: Node, x: Operand) -> Tensor:
    if x.is_float:
        return cast(x, FLOAT32)
    return map_elements(lambda element: x.subtract_zero_point(element).astype(FLOAT32) * x.scale, x)
