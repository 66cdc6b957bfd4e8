"""Fixed-point arithmetic on 32-bit integers, which rounds as gemmlowp and TFLite Micro do.

A number with `n` integer bits (Qn) is its raw value divided by `2 ** (31 - n)`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memplan.errors import MemplanError
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.elementwise import map_elements
from memplan.frontend.operators.scalars import (
    INT32,
    INT64,
    DType,
    Operand,
    Scalar,
    clamp,
    count_leading_zeros,
    where,
)
from memplan.frontend.operators.tensors import Tensor, create_constant

ONE = (1 << 31) - 1
"""The Q0 number that is closest to 1."""


def to_fixed(real: float, integer_bits: int) -> int:
    return round(real * 2 ** (31 - integer_bits))


def multiply_high(a: Scalar, b: Operand) -> Scalar:
    """Computes `a * b / 2**31`, with ties rounded up. `a` and `b` must not both be `INT32_MIN`."""
    return ((a.astype(INT64) * Scalar.from_value(b, INT32).astype(INT64) + (1 << 30)) >> 31).astype(
        INT32
    )


def shift_right_rounding(x: Scalar, amount: Operand) -> Scalar:
    """Computes `x / 2**amount`, with ties rounded away from zero."""
    bits = Scalar.from_value(amount, x.dtype)
    if bits.constant_value == 0:
        return x
    mask = (Scalar.from_value(1, x.dtype) << bits) - 1
    return (x >> bits) + ((x & mask) > (mask >> 1) + (x < 0).astype(x.dtype)).astype(x.dtype)


def shift_left_saturating(x: Scalar, amount: int, bits: int = 32) -> Scalar:
    """Computes `x * 2**amount`, saturated to a signed integer of width `bits`."""
    return clamp(x.astype(INT64) << amount, -(1 << bits - 1), (1 << bits - 1) - 1).astype(x.dtype)


@dataclass(frozen=True)
class Multiplier:
    """A real number as `mantissa / 2**31 * 2**exponent`."""

    mantissa: int
    exponent: int

    @staticmethod
    def from_real(real: float) -> Multiplier:
        if not math.isfinite(real) or abs(real) >= 2.0**30:
            raise MemplanError(f"expected scales whose ratio is below 2^30, but got {real}")
        fraction, exponent = math.frexp(real)
        mantissa = int(math.copysign(math.floor(abs(fraction) * 2**31 + 0.5), fraction))
        if mantissa == 1 << 31:
            mantissa, exponent = mantissa // 2, exponent + 1
        return Multiplier(mantissa, exponent) if exponent >= -31 else Multiplier(0, 0)

    def __call__(self, x: Scalar) -> Scalar:
        return apply_multiplier(x, self.mantissa, self.exponent)


def apply_multiplier(x: Scalar, mantissa: Operand, exponent: Operand) -> Scalar:
    """Computes `x * mantissa / 2**31 * 2**exponent` as an `int32`.

    An `int32` `x` is rounded twice. An `int64` `x` is multiplied by the upper 16 bits of
    `mantissa`, and rounded once.
    """
    factor, power = Scalar.from_value(mantissa, INT32), Scalar.from_value(exponent, INT32)
    if x.dtype == INT64:
        short_mantissa = clamp((factor.astype(INT64) + (1 << 15)) >> 16, None, 0x7FFF)
        bits = 15 - power.astype(INT64)
        return ((x * short_mantissa + (Scalar.from_value(1) << bits - 1)) >> bits).astype(INT32)
    left_shift = clamp(power, 0, None)
    product = multiply_high(x if left_shift.constant_value == 0 else x << left_shift, factor)
    return shift_right_rounding(product, clamp(-power, 0, None))


def map_with_lookup_table(function: Callable[[Scalar], Scalar], x: Tensor) -> Tensor:
    """Applies `function` elementwise, through a lookup table if `x` has one-byte elements."""
    if x.dtype.itemsize > 1:
        return map_elements(function, x)
    table = create_constant(evaluate_on_array(function, np.arange(256).astype(x.dtype)))
    return map_elements(lambda element: table[element.view(np.dtype(np.uint8))], x)


def evaluate_on_array(
    function: Callable[[Scalar], Scalar], arguments: NDArray[Any]
) -> NDArray[Any]:
    return np.broadcast_to(function(Scalar(arguments.dtype, arguments)).payload, arguments.shape)


def saturate_cast(
    x: Scalar, dtype: DType, low: int | None = None, high: int | None = None
) -> Scalar:
    """Clamps `x` to `low` and `high`, by default the limits of `dtype`, and casts it to `dtype`."""
    limits = np.iinfo(dtype)
    return clamp(
        x, limits.min if low is None else low, limits.max if high is None else high
    ).astype(dtype)


def compute_negative_exp(x: Scalar, integer_bits: int) -> Scalar:
    """Computes `exp(x)` in Q0 for `x <= 0`, which has `integer_bits` integer bits.

    A Taylor series covers the remainder in [-1/4, 0), and each higher bit contributes a factor.
    """
    quarter = 1 << 29 - integer_bits
    remainder = (x & quarter - 1) - quarter
    t = shift_left_saturating(remainder, integer_bits) + (1 << 28)
    square = multiply_high(t, t)
    higher = shift_right_rounding(multiply_high(square, square), 2) + multiply_high(square, t)
    series = shift_right_rounding(multiply_high(higher, to_fixed(1 / 3, 0)) + square, 1)
    center = to_fixed(math.exp(-1 / 8), 0)
    result, high_bits = multiply_high(t + series, center) + center, remainder - x
    for power in range(-2, min(integer_bits, 5)):
        is_set = (high_bits & 1 << 31 - integer_bits + power).ne(0)
        result = where(is_set, multiply_high(result, to_fixed(math.exp(-(2.0**power)), 0)), result)
    return where(x.eq(0), ONE, result)


def _divide_two_by_one_plus(x: Scalar) -> Scalar:
    """Computes `2 / (1 + x)` in Q2 for `x` in [0, 1], by three Newton iterations."""
    half = ((x.astype(INT64) + ONE + 1) >> 1).astype(INT32)
    estimate = multiply_high(half, to_fixed(-32 / 17, 2)) + to_fixed(48 / 17, 2)
    for _ in range(3):
        estimate += shift_left_saturating(
            multiply_high(estimate, to_fixed(1, 2) - multiply_high(half, estimate)), 2
        )
    return estimate


def divide_one_by_one_plus(x: Scalar) -> Scalar:
    return shift_left_saturating(_divide_two_by_one_plus(x), 1)


def compute_reciprocal(x: Scalar, integer_bits: int) -> tuple[Scalar, Scalar]:
    """Returns `1 / x` for a positive `x`, as a Q0 number and the right shift to apply to it."""
    zeros = count_leading_zeros(x)
    return divide_one_by_one_plus((x << zeros) & ONE), integer_bits - zeros


def compute_log(x: Scalar) -> Scalar:
    """Computes `log(x)` in Q5 for a Q12 number `x >= 1`.

    It factors out a power of `sqrt(2)`, and uses a Padé approximant for the residual factor.
    """
    root = 2**0.25
    half_root, center, quarter = to_fixed(0.5**0.5, 0), to_fixed(1 / root, 0), to_fixed(0.25, 6)
    zeros, scaled_zeros = (
        count_leading_zeros(x),
        count_leading_zeros(multiply_high(x, half_root)) - 1,
    )
    lower = shift_left_saturating(multiply_high(x << zeros - 1, half_root), 1)
    upper = clamp(x.astype(INT64) << scaled_zeros.astype(INT64), None, ONE).astype(INT32)
    residual = clamp(lower, None, upper)
    power = clamp((12 - zeros << 25) + quarter, (12 - scaled_zeros << 25) - quarter, None)
    mean, step = ((residual.astype(INT64) + center + 1) >> 1).astype(INT32), (residual - center) * 2
    square = multiply_high(step, step)
    numerator = multiply_high(step, residual)
    numerator += multiply_high(multiply_high(step, square), to_fixed(11 / 240 * root, 0))
    series = step + to_fixed(2 / root - root, 0) + multiply_high(square, to_fixed(root / 20, 0))
    denominator = multiply_high(mean, series) + multiply_high(step, to_fixed(root / 4, 0))
    fraction = multiply_high(
        shift_right_rounding(numerator, 6), divide_one_by_one_plus(denominator)
    )
    return shift_left_saturating(multiply_high(power, to_fixed(math.log(2), 0)) + fraction, 1)


def compute_logistic(x: Scalar) -> Scalar:
    """Computes the sigmoid of the Q4 number `x`, in Q0."""
    upper = divide_one_by_one_plus(compute_negative_exp(-abs(x), 4))
    return where(x.eq(0), 1 << 30, where(x > 0, upper, ONE - upper))


def compute_tanh(x: Scalar) -> Scalar:
    """Computes the hyperbolic tangent of the Q4 number `x`, in Q0."""
    upper = shift_left_saturating(
        _divide_two_by_one_plus(compute_negative_exp(-abs(x), 5)) - to_fixed(1, 2), 2
    )
    return where(x.eq(0), 0, where(x > 0, upper, -upper))


def compute_inverse_sqrt(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns `1 / sqrt(x)` for an integer `x >= 0`, as a mantissa and an exponent.

    It uses five Newton iterations.
    """
    is_large = (x >= 1 << 29).astype(INT32)
    reduced = clamp(x, 2, None) >> is_large * 2
    pairs = ((count_leading_zeros(reduced) - 1) >> 1) - 1
    half, estimate = (
        shift_right_rounding(reduced << pairs * 2 >> 1, 1),
        Scalar.from_value(to_fixed(1, 3), INT32),
    )
    for _ in range(5):
        cube = shift_left_saturating(multiply_high(multiply_high(estimate, estimate), estimate), 6)
        estimate = shift_left_saturating(
            multiply_high(estimate, to_fixed(1.5, 3)) - multiply_high(half, cube), 3
        )
    mantissa, right = multiply_high(estimate, to_fixed(0.5**0.5, 0)), 11 + is_large - pairs
    mantissa <<= clamp(-right, 0, None)
    return where(x <= 1, ONE, mantissa), where(x <= 1, 0, -clamp(right, 0, None))


@cache
def _compute_sigmoid_samples() -> NDArray[np.uint16]:
    """Samples the sigmoid at steps of 1/24, in units of 2^-16.

    Each sample is adjusted by half of the linear interpolation error at the next midpoint.
    """
    start, middle, end = (65536 / (1 + np.exp(-(np.arange(256) + d) / 24)) for d in (0, 0.5, 1))
    table = np.round(start + (middle - (start + end) / 2) / 2)
    return np.append(table[:-1], 65535).astype(np.uint16)


def get_sigmoid_table() -> Tensor:
    return get_builder().get_or_create(
        _compute_sigmoid_samples, lambda: create_constant(_compute_sigmoid_samples())
    )


def _interpolate_sigmoid(
    table: Tensor, x: Scalar, fraction_bits: int, saturated_value: int
) -> Scalar:
    index, fraction = abs(x) >> fraction_bits, abs(x) & (1 << fraction_bits) - 1
    low, high = (
        table[(clamp(index, None, 254) + k).view(np.dtype(np.uint32))].astype(INT32) for k in (0, 1)
    )
    return where(index >= 255, saturated_value, (low << fraction_bits) + fraction * (high - low))


def compute_logistic16(table: Tensor, x: Scalar) -> Scalar:
    """Computes the sigmoid of `x`, from units of 1 / (3 * 4096) to units of 2^-15."""
    upper = _interpolate_sigmoid(table, x, 9, 0x7FFF << 10)
    return where(x >= 0, upper + (1 << 9), (1 << 25) + (1 << 9) - 1 - upper) >> 10


def compute_tanh16(table: Tensor, x: Scalar) -> Scalar:
    """Computes the hyperbolic tangent of `x`, in the units of `compute_logistic16`."""
    upper = _interpolate_sigmoid(table, x, 8, 0xFFFF << 8) - (1 << 23)
    return where(x >= 0, upper + (1 << 7), (1 << 7) - 1 - upper) >> 8
