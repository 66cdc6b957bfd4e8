"""Scalar activation functions, and the binary functions that have no single instruction."""

import numpy as np

from memplan.frontend.operators.scalars import (
    FLOAT64,
    INT64,
    Operand,
    Scalar,
    apply,
    call_math,
    clamp,
    where,
    widen_half,
)


def relu(x: Scalar) -> Scalar:
    return clamp(x, 0, None)


def leaky_relu(x: Scalar, slope: Operand) -> Scalar:
    return where(x < 0, x * slope, x)


def thresholded_relu(x: Scalar, threshold: Operand) -> Scalar:
    return where(x > threshold, x, 0)


def elu(x: Scalar, alpha: Operand) -> Scalar:
    return where(x < 0, (call_math("exp", x) - 1) * alpha, x)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (call_math("exp", -x) + 1)


def hard_sigmoid(x: Scalar, slope: Operand, offset: Operand) -> Scalar:
    return clamp(x * slope + offset, 0, 1)


def softplus(x: Scalar) -> Scalar:
    """Computes `log(1 + exp(x))` in a form whose exponential cannot overflow."""
    return relu(x) + call_math("log1p", call_math("exp", -abs(x)))


def softsign(x: Scalar) -> Scalar:
    return x / (abs(x) + 1)


def gelu(x: Scalar) -> Scalar:
    """Computes GELU with `erfc`, because `1 + erf` suffers cancellation for negative `x`."""
    return x * 0.5 * call_math("erfc", x * -(0.5**0.5))


def gelu_tanh(x: Scalar) -> Scalar:
    """Computes GELU's tanh approximation with a sigmoid, to avoid cancellation in `1 + tanh`."""
    return x * sigmoid((x * x * 0.044715 + 1) * x * (8 / np.pi) ** 0.5)


def sign(x: Scalar) -> Scalar:
    return where(x > 0, Scalar.from_value(1, x.dtype), where(x < 0, -1, x))


def power(base: Scalar, exponent: Scalar) -> Scalar:
    """Computes `base ** exponent` in the dtype of `base`."""
    if not base.is_float and not exponent.is_float:
        wide = apply("math.ipowi", _fold_integer_power, base.astype(INT64), exponent.astype(INT64))
        return wide.astype(base.dtype)
    exact = base.is_float and (exponent.dtype == base.dtype or exponent.constant_value == 2)
    dtype = widen_half(base).dtype if exact else FLOAT64
    return call_math("powf", base.astype(dtype), exponent.astype(dtype)).astype(base.dtype)


def _fold_integer_power(base: np.int64, exponent: np.int64) -> np.int64:
    """Computes `base ** exponent`. With a negative `exponent`, it rounds toward zero."""
    if exponent >= 0:
        return base**exponent
    return base ** (exponent & 1) if abs(base) == 1 else np.int64(0)


def floor_mod(a: Scalar, b: Scalar) -> Scalar:
    """Returns the remainder that has the sign of the divisor `b`."""
    remainder = a.fmod(b)
    adjusted = where(remainder.ne(0) & (remainder < 0).ne(b < 0), remainder + b, remainder)
    return call_math("copysign", adjusted, b) if a.is_float else adjusted


def shift(x: Scalar, amount: Scalar, *, left: bool) -> Scalar:
    """Shifts `x` by `amount` bits. A negative or too large `amount` shifts all bits out."""
    max_shift = 8 * x.dtype.itemsize - 1
    is_in_range = (amount >= 0) & (amount <= max_shift)
    amount = where(is_in_range, amount, max_shift)
    if left or x.dtype.kind == "u":
        return where(is_in_range, x << amount if left else x >> amount, 0)
    return x >> amount
