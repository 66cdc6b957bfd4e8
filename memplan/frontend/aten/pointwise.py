"""Elementwise ops. Type promotion happens here, once, so each formula sees tensors of one dtype."""

# pyright: reportMissingImports=false

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, where
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from memplan.frontend.aten.primitives import (
    aten,
    cast,
    create_full,
    emit_primitive,
    get_compute_dtype,
    prims,
)
from memplan.frontend.aten.recorder import Rules, Unsupported, get_recorder

RULES = Rules()


def _register_elementwise(
    *ops: Any, operands: int = 1, exact: bool = False
) -> Callable[[Any], Any]:
    """Registers a function of the promoted operands and then the op's other arguments.

    float16 is computed in float32, unless the function is `exact`: it rounds at most once.
    """

    def register(function: Any) -> Any:
        def apply_promoted(out: Tensor, *arguments: Any) -> Tensor:
            inputs, dtype = arguments[:operands], out.dtype
            if dtype == torch.bool:
                kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
                _, dtype = elementwise_dtypes(*inputs, type_promotion_kind=kind)
            dtype = dtype if exact else get_compute_dtype(dtype)
            promoted = (None if operand is None else cast(operand, dtype) for operand in inputs)
            return cast(function(*promoted, *arguments[operands:]), out.dtype)

        RULES.register_for(*ops)(apply_promoted)
        return function

    return register


for _name in ("ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"):
    _op = getattr(aten, _name)
    _register_elementwise(_op, operands=2, exact=True)(partial(emit_primitive, _op.Tensor))
for _op in (
    *(aten.sqrt, aten.rsqrt, aten.exp, aten.expm1, aten.log, aten.log2, aten.log10, aten.log1p),
    *(aten.sin, aten.cos, aten.tan, aten.asin, aten.acos, aten.atan, aten.erf, aten.sigmoid),
    *(aten.sinh, aten.cosh, aten.tanh, aten.asinh, aten.acosh, aten.atanh, aten.erfinv),
):
    _register_elementwise(_op)(partial(emit_primitive, _op.default))
_register_elementwise(aten.atan2, operands=2)(partial(emit_primitive, aten.atan2.default))


@_register_elementwise(aten.eq, operands=2, exact=True)
def _lower_eq(a: Tensor, b: Tensor) -> Tensor:
    """torch-mlir folds `x == x` to true, even for floats."""
    return ~(a != b) if a.is_floating_point() else emit_primitive(aten.eq.Tensor, a, b)


@RULES.register_for(prims.convert_element_type, aten._to_copy)
def _convert(out: Tensor, x: Tensor, *_: Any) -> Tensor:
    return cast(x, out.dtype)


@RULES.register_for(
    aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther
)
def _lower_where(out: Tensor, condition: Tensor, a: Any, b: Any) -> Tensor:
    choices = cast(a, out.dtype), cast(b, out.dtype)
    return emit_primitive(aten.where.self, cast(condition, torch.bool), *choices)


def extract_scalar(x: Tensor, expected: Any) -> Any:
    if x.dtype in (torch.bool, torch.uint64):
        raise Unsupported(f"a Python number cannot be taken from {x.dtype}")
    x = cast(x, torch.float64 if x.is_floating_point() else torch.int64)
    op = aten.Float.Tensor if x.is_floating_point() else aten.Int.Tensor
    return get_recorder().record(op, [x], expected)


# Arithmetic


@_register_elementwise(aten.add, operands=2, exact=True)
def _add(a: Tensor, b: Tensor, alpha: Any = 1, op: Any = aten.add.Tensor) -> Tensor:
    if a.dtype == torch.bool:
        return a | (b & bool(alpha))
    if isinstance(alpha, int | float) and alpha == 1:
        return emit_primitive(op, a, b)
    dtype = get_compute_dtype(a.dtype)
    return emit_primitive(op, cast(a, dtype), cast(b, dtype) * cast(alpha, dtype))


_register_elementwise(aten.sub, operands=2, exact=True)(partial(_add, op=aten.sub.Tensor))


@_register_elementwise(aten.mul, operands=2)
def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return a & b if a.dtype == torch.bool else emit_primitive(aten.mul.Tensor, a, b)


@_register_elementwise(aten.div, operands=2)
def _divide(a: Tensor, b: Tensor, mode: str | None = None) -> Tensor:
    if mode is None:
        return emit_primitive(aten.div.Tensor, a, b)
    if mode == "trunc":
        integer_quotient = not a.is_floating_point()
        return (
            emit_primitive(aten.div.Tensor_mode, a, b, mode)
            if integer_quotient
            else (a / b).trunc()
        )
    if not a.dtype.is_signed:
        return _divide(a, b, "trunc")
    remainder = _lower_fmod(a, b)
    too_high = cast((remainder != 0) & ((remainder < 0) != (b < 0)), a.dtype)
    if not a.is_floating_point():
        return _divide(a, b, "trunc") - too_high
    # floor(a / b) would be one too high where the quotient rounds up to a whole number.
    quotient = (a - remainder) / b - too_high
    integer_quotient = quotient.floor()
    integer_quotient = where(
        quotient - integer_quotient > 0.5, integer_quotient + 1, integer_quotient
    )
    return where(
        b == 0,
        a / b,
        where(quotient == 0, _lower_copysign(integer_quotient, a / b), integer_quotient),
    )


_register_elementwise(aten.floor_divide, operands=2)(partial(_divide, mode="floor"))


@_register_elementwise(aten.fmod, operands=2, exact=True)
def _lower_fmod(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return a - _divide(a, b, "trunc") * b
    return _lower_copysign(emit_primitive(aten.remainder.Tensor, a.abs(), b.abs()), a)


@_register_elementwise(aten.remainder, operands=2, exact=True)
def _lower_remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return emit_primitive(aten.remainder.Tensor, a, b)
    remainder = _lower_fmod(a, b)
    return where((remainder != 0) & ((remainder < 0) != (b < 0)), remainder + b, remainder)


@_register_elementwise(aten.reciprocal)
def _lower_reciprocal(x: Tensor) -> Tensor:
    return cast(1, x.dtype) / x


@_register_elementwise(aten.neg, exact=True)
def _negate(x: Tensor) -> Tensor:
    return emit_primitive(aten.neg.default, x) if x.is_floating_point() else cast(0, x.dtype) - x


@_register_elementwise(aten.abs, exact=True)
def _lower_abs(x: Tensor) -> Tensor:
    return emit_primitive(aten.abs.default, x) if x.is_floating_point() else where(x < 0, -x, x)


@_register_elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, operands=2)
def _lower_pow(x: Tensor, exponent: Tensor) -> Tensor:
    if x.is_floating_point():
        return emit_primitive(aten.pow.Tensor_Tensor, x, exponent)
    result, square = cast(1, x.dtype), x
    for bit in range(torch.iinfo(x.dtype).max.bit_length()):
        result, square = where(exponent & (1 << bit) != 0, result * square, result), square * square
    return where((exponent < 0) & (x.abs() != 1), 0, result)


@_register_elementwise(aten.pow.Tensor_Scalar)
def _lower_pow_scalar(x: Tensor, exponent: Any) -> Tensor:
    if not isinstance(exponent, int | float):
        return _lower_pow(x, cast(exponent, x.dtype))
    if exponent == 0:
        return create_full(x.shape, 1, x.dtype)
    if not x.is_floating_point():
        half = _lower_pow_scalar(x * x, exponent // 2) if exponent > 1 else None
        return x if half is None else half * x if exponent % 2 else half
    if abs(exponent) == 0.5:  # these differ from pow at -inf and -0
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return emit_primitive(aten.pow.Tensor_Scalar, x, exponent)


@_register_elementwise(aten.exp2)
def _lower_exp2(x: Tensor) -> Tensor:
    return _lower_pow(cast(2, x.dtype), x)


@_register_elementwise(aten.ldexp.Tensor, operands=2)
def _lower_ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x * exponent.exp2()


@_register_elementwise(aten.hypot, operands=2)
def _lower_hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = _lower_maximum(a.abs(), b.abs()), _lower_minimum(a.abs(), b.abs())
    length = where(large == 0, large, large * (1 + (small / large) ** 2).sqrt())
    return where(a.isinf() | b.isinf(), math.inf, length)


# Rounding and signs


def _lower_rounding(op: Any, x: Tensor) -> Tensor:
    return emit_primitive(op, x) if x.is_floating_point() else x


for _op in (aten.floor.default, aten.ceil.default, aten.round.default):
    _register_elementwise(_op, exact=True)(partial(_lower_rounding, _op))


@_register_elementwise(aten.trunc, exact=True)
def _truncate(x: Tensor) -> Tensor:
    return where(x < 0, x.ceil(), x.floor())


@_register_elementwise(aten.round.decimals)
def _round_to(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x / scale).round() * scale if decimals < 0 else (x * scale).round() / scale


@_register_elementwise(aten.sign, exact=True)
def _lower_sign(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@_register_elementwise(aten.signbit, exact=True)
def _lower_signbit(x: Tensor) -> Tensor:
    """The sign of a NaN is not kept, here or by any arithmetic."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@_register_elementwise(aten.copysign, operands=2, exact=True)
def _lower_copysign(x: Tensor, sign: Tensor) -> Tensor:
    return where(_lower_signbit(sign), -x.abs(), x.abs())


@_register_elementwise(aten.isnan, exact=True)
def _is_nan(x: Tensor) -> Tensor:
    return x != x


@_register_elementwise(aten.isinf, exact=True)
def _is_infinite(x: Tensor) -> Tensor:
    return x.abs() == math.inf if x.is_floating_point() else create_full(x.shape, False, torch.bool)


@_register_elementwise(aten.isclose, operands=2)
def _is_close(a: Tensor, b: Tensor, relative: float, absolute: float, nans_equal: bool) -> Tensor:
    same = (a == b) | (a.isnan() & b.isnan()) if nans_equal else a == b
    a, b = (operand if operand.is_floating_point() else operand.float() for operand in (a, b))
    distance = (a - b).abs()
    return same | ((distance < math.inf) & (distance <= (b * relative).abs() + absolute))


# Extremes. A comparison with NaN is false, and each `where` is turned so that the NaN is kept.


@_register_elementwise(aten.maximum, operands=2, exact=True)
def _lower_maximum(a: Tensor, b: Tensor) -> Tensor:
    return where((a < b) | b.isnan() if a.is_floating_point() else a < b, b, a)


@_register_elementwise(aten.minimum, operands=2, exact=True)
def _lower_minimum(a: Tensor, b: Tensor) -> Tensor:
    return where((a > b) | b.isnan() if a.is_floating_point() else a > b, b, a)


_register_elementwise(aten.fmax, operands=2, exact=True)(
    lambda a, b: where((a < b) | a.isnan(), b, a)
)
_register_elementwise(aten.fmin, operands=2, exact=True)(
    lambda a, b: where((a > b) | a.isnan(), b, a)
)


@RULES.register_for(aten.clamp, aten.hardtanh)
def _clamp(out: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    x = cast(x, out.dtype)
    for bound, beyond, extreme in (low, torch.lt, _lower_maximum), (high, torch.gt, _lower_minimum):
        if bound is not None:
            limit = cast(bound, out.dtype)
            is_non_nan_constant = isinstance(bound, int | float) and not math.isnan(bound)
            x = where(beyond(x, limit), limit, x) if is_non_nan_constant else extreme(x, limit)
    return x


@_register_elementwise(aten.relu, exact=True)
def _lower_relu(x: Tensor) -> Tensor:
    return emit_primitive(aten.relu.default, x) if x.is_floating_point() else x.clamp(0)


@_register_elementwise(aten.gelu)
def _lower_gelu(x: Tensor, approximation: str) -> Tensor:
    if approximation == "none":
        return emit_primitive(aten.gelu.default, x, approximation)
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)  # torch-mlir's pi is 22 / 7
    return x * 0.5 * (inner.tanh() + 1)


@_register_elementwise(aten.leaky_relu, operands=2)
def _lower_leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x > 0, x, x * slope)


@_register_elementwise(aten.elu)
def _lower_elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    # exp is inline and works on vectors, where expm1 is a call for each element.
    return where(x > 0, x * scale, ((x * input_scale).exp() - 1) * (alpha * scale))


# Bits


@_register_elementwise(aten.bitwise_not, exact=True)
def _invert(x: Tensor) -> Tensor:
    return x ^ cast(-1, x.dtype)


def _lower_logical(op: Any, out: Tensor, *operands: Tensor) -> Tensor:
    return op(*(cast(operand, torch.bool) for operand in operands))


for _name in ("and", "or", "xor", "not"):
    RULES[getattr(aten, f"logical_{_name}")] = partial(
        _lower_logical, getattr(aten, f"bitwise_{_name}")
    )


def _shift(op: Any, x: Tensor, amount: Tensor) -> Tensor:
    """PyTorch shifts every bit out where MLIR would give poison."""
    last = 8 * x.itemsize - 1
    beyond = (amount < 0) | (amount > last)
    shifted = emit_primitive(op, x, where(beyond, last, amount))
    fills_with_sign = op is aten.bitwise_right_shift.Tensor and x.dtype.is_signed
    return shifted if fills_with_sign else where(beyond, 0, shifted)


for _op, _operator in (
    (aten.bitwise_left_shift, aten.__lshift__),
    (aten.bitwise_right_shift, aten.__rshift__),
):
    _register_elementwise(_op, _operator, operands=2)(partial(_shift, _op.Tensor))
