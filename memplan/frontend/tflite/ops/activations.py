"""Converters for activation functions."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from memplan.frontend.operators import activations, fixed_point
from memplan.frontend.operators.elementwise import map_elements
from memplan.frontend.operators.fixed_point import (
    Multiplier,
    map_with_lookup_table,
    saturate_cast,
    shift_left_saturating,
    shift_right_rounding,
)
from memplan.frontend.operators.scalars import FLOAT32, INT32, Scalar, call_math, clamp, where
from memplan.frontend.operators.tensors import Tensor
from memplan.frontend.tflite.converters import (
    Node,
    Operand,
    converts,
    expect_fixed_quantisation,
    expect_types,
    has_same_quantisation,
    round_half_away,
)
from memplan.frontend.tflite.ops.arithmetic import to_result_element

_RELU, _RELU6 = 1, 3


@converts("RELU")
def _relu(node: Node, x: Operand) -> Tensor:
    if x.is_float:
        return map_elements(activations.relu, x)
    output_multiplier = Multiplier.from_real(float(x.scale) / float(node.result.scale))
    return map_elements(
        lambda element: to_result_element(
            node, output_multiplier(x.subtract_zero_point(element)), _RELU
        ),
        x,
    )


@converts("RELU6")
def _relu6(node: Node, x: Operand) -> Tensor:
    if not has_same_quantisation(x.info, node.result):
        output_multiplier = Multiplier.from_real(float(x.scale) / float(node.result.scale))
        return map_elements(
            lambda element: to_result_element(
                node, output_multiplier(x.subtract_zero_point(element)), _RELU6
            ),
            x,
        )
    bounds = (
        (0, 6)
        if x.is_float
        else (x.zero_point, min(x.zero_point + round_half_away(6 / x.scale), np.iinfo(x.dtype).max))
    )
    return map_elements(lambda element: clamp(element, *bounds), x)


@converts("LEAKY_RELU")
def _leaky_relu(node: Node, x: Operand, *, alpha: float) -> Tensor:
    if x.is_float:
        return map_elements(lambda element: activations.leaky_relu(element, alpha), x)
    positive_multiplier, negative_multiplier = (
        Multiplier.from_real(float(x.scale) * k / float(node.result.scale)) for k in (1, alpha)
    )

    def compute_element(element: Scalar) -> Scalar:
        value = x.subtract_zero_point(element)
        return to_result_element(
            node, where(value >= 0, positive_multiplier(value), negative_multiplier(value))
        )

    return map_with_lookup_table(compute_element, x)


@converts("PRELU")
def _prelu(node: Node, x: Operand, slopes: Operand) -> Tensor:
    if x.is_float:
        return map_elements(activations.leaky_relu, x, slopes)
    positive_multiplier, negative_multiplier = (
        Multiplier.from_real(float(x.scale) * k / float(node.result.scale))
        for k in (1, float(slopes.scale))
    )

    def compute_element(element: Scalar, slope: Scalar) -> Scalar:
        value = x.subtract_zero_point(element)
        return to_result_element(
            node,
            where(
                value >= 0,
                positive_multiplier(value),
                negative_multiplier(value * slopes.subtract_zero_point(slope)),
            ),
        )

    return map_elements(compute_element, x, slopes)


@converts("ELU")
def _elu(node: Node, x: Operand) -> Tensor:
    if x.is_float:
        return map_elements(
            lambda element: where(element < 0, call_math("expm1", element), element), x
        )
    expect_types(x, "int8")

    def compute_element(element: Scalar) -> Scalar:
        real = activations.elu(x.subtract_zero_point(element).astype(FLOAT32) * x.scale, 1)
        return to_result_element(
            node, call_math("round", real * (1 / node.result.scale)).astype(INT32)
        )

    return map_with_lookup_table(compute_element, x)


@converts("HARD_SWISH")
def _hard_swish(node: Node, x: Operand) -> Tensor:
    if x.is_float:
        return map_elements(lambda element: element * clamp(element + 3, 0, 6) / 6, x)
    expect_types(x, "int8", "uint8")
    # As in LiteRT, the input is shifted left by 7 bits (128) to fill 16 bits. The ramp's scale
    # 3 / 32768 maps [-3, 3] to [-1, 1] in Q0.15.
    high_resolution_scale = x.scale / 128
    output_multiplier, ramp_multiplier = (
        Multiplier.from_real(float(high_resolution_scale) / float(target_scale))
        for target_scale in (node.result.scale, np.float32(3 / 32768))
    )

    def multiply_int16(value: Scalar, multiplier: Multiplier) -> Scalar:
        """Multiplies the 16-bit `value` by the upper 16 bits of the mantissa of `multiplier`,
        rounding.
        """
        return (value * min((multiplier.mantissa + (1 << 15)) >> 16, 0x7FFF) + (1 << 14)) >> 15

    def compute_element(element: Scalar) -> Scalar:
        value = x.subtract_zero_point(element) * 128
        if ramp_multiplier.exponent > 0:
            gate = shift_left_saturating(
                multiply_int16(
                    shift_left_saturating(value, ramp_multiplier.exponent - 1, 16), ramp_multiplier
                ),
                1,
                16,
            )
        else:
            gate = shift_right_rounding(
                multiply_int16(value, ramp_multiplier), -ramp_multiplier.exponent
            )
        # (gate + 1) / 2 in Q0.15 maps the ramp to [0, 1]. Dividing by 2^15 removes its scale.
        product = ((gate + (1 << 15)) >> 1) * multiply_int16(value, output_multiplier) / (1 << 15)
        return to_result_element(node, shift_right_rounding(product, -output_multiplier.exponent))

    return map_with_lookup_table(compute_element, x)


def _emit_8bit_activation(
    node: Node,
    x: Operand,
    function: Callable[[Scalar], Scalar],
    fraction_bits: int,
    zero_point: int,
) -> Tensor:
    """Applies the fixed-point `function`, which takes Q4.27, to the 8-bit tensor `x`.

    Inputs beyond that range saturate. The result has `fraction_bits` fractional bits. `zero_point`
    is the result's zero point for `int8`, and is shifted by 128 for `uint8`.
    """
    limits = np.iinfo(x.dtype)
    zero_point += limits.min + 128
    expect_fixed_quantisation(node.result, 2.0**-fraction_bits, zero_point)
    # Q4.27 has 27 fractional bits, and 15 is its largest integer. `function` returns Q0.31.
    multiplier = Multiplier.from_real(float(x.scale) * 2**27)
    radius = math.floor(15 * 2.0 ** (27 - multiplier.exponent))

    def compute_element(element: Scalar) -> Scalar:
        value = x.subtract_zero_point(element)
        unsaturated = (
            shift_right_rounding(function(multiplier(value)), 31 - fraction_bits) + zero_point
        )
        return saturate_cast(
            where(value <= -radius, limits.min, where(value >= radius, limits.max, unsaturated)),
            x.dtype,
        )

    return map_with_lookup_table(compute_element, x)


def _emit_int16_activation(
    node: Node,
    x: Operand,
    function: Callable[[Tensor, Scalar], Scalar],
    exact_exponents: tuple[int, ...],
) -> Tensor:
    """Rescales the `int16` tensor `x`, and applies `function`, which interpolates the sigmoid
    table.

    A scale of `2**n` with `n` in `exact_exponents` is rescaled without rounding.
    """
    expect_types(x, "int16")
    expect_fixed_quantisation(node.result, 2.0**-15, 0)
    power, table = math.log2(x.scale), fixed_point.get_sigmoid_table()
    # `function` takes its input in units of 1 / (3 * 2^12). `factor / 2^bits` converts to those
    # units, with `factor` normalized to 15 bits.
    factor, bits = float(x.scale) * 4096 * 3, 0
    if abs(power - round(power)) < 1e-3 and round(power) in exact_exponents:
        factor = 3 << round(power) + 12
    else:
        while factor <= 32767 / 2 and bits <= 30:
            factor, bits = factor * 2, bits + 1

    def compute_element(element: Scalar) -> Scalar:
        value = (x.subtract_zero_point(element) * int(factor) + (1 << bits >> 1)) >> bits
        return function(table, value).astype(x.dtype)

    return map_elements(compute_element, x)


@converts("LOGISTIC")
def _logistic(node: Node, x: Operand) -> Tensor:
    if x.is_float:
        return map_elements(activations.sigmoid, x)
    if x.dtype.itemsize == 1:
        return _emit_8bit_activation(node, x, fixed_point.compute_logistic, 8, -128)
    return _emit_int16_activation(node, x, fixed_point.compute_logistic16, (-12,))


@converts("TANH")
def _tanh(node: Node, x: Operand) -> Tensor:
    if x.is_float:
        return map_elements(partial(call_math, "tanh"), x)
    if x.dtype.itemsize == 1:
        return _emit_8bit_activation(node, x, fixed_point.compute_tanh, 7, 0)
    return _emit_int16_activation(node, x, fixed_point.compute_tanh16, (-12, -11))
