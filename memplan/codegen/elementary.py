"""exp, log, erf, erfc and tanh of f32 scalars and vectors, inline and without branches.

The coefficients are minimax fits of the relative error, lowest power first.
docs/reference/numerics.md states the bounds, and tests/codegen/test_elementary.py checks them.
"""

import math
from collections.abc import Sequence

from llvmlite import ir

from memplan.codegen.values import (
    I32,
    Builder,
    Value,
    call_intrinsic,
    get_type_shaped_like,
    make_constant,
)
from memplan.target import Target

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368735, 0.001381456)
# (log(1 + f) - f) / f^2 for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG = (
    *(-0.4999999, 0.3333395, -0.25001755, 0.19962072),
    *(-0.16570508, 0.14917974, -0.14307521, 0.08734843),
)
# f(x) / x as a ratio of polynomials in x^2, up to the x at which f rounds to 1
_ERF_NUMERATOR = (1.1283791, 0.19155014, 0.052875426, 0.003808155, 0.0002846878, 2.0259124e-06)
_ERF_DENOMINATOR = (1.0, 0.50308955, 0.11455955, 0.015055076, 0.0011707245, 3.783185e-05)
_ERF_SATURATION = 3.95
# erfc(x) * exp(x^2) / t for x >= 0, with t = 1 / (1 + 0.4 * x), as a polynomial in 1 - t
_ERFC = (
    *(1.0, -1.8209555, 1.6083857, -0.4704142, -0.2455792),
    *(0.047959965, 0.25266057, -0.186899, 0.04047414),
)
_TANH_NUMERATOR = (1.0, 0.13377757, 0.0034917053, 2.0545145e-05, 1.3265896e-08)
_TANH_DENOMINATOR = (1.0, 0.46711072, 0.025862211, 0.00032792837, 7.7402694e-07)
_TANH_SATURATION = 9.05

# The head has few enough bits that its product with an exponent is exact, even without FMA.
_LN2_HEAD = 45426 / 65536
_LN2_TAIL = math.log(2) - _LN2_HEAD
# Adding this rounds to an integer, which is then the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# Beyond the overflow and underflow thresholds, but half of the exponent still fits a normal number.
_EXP_INPUT_BOUND = 170.0


def emit_exp(builder: Builder, x: Value, target: Target) -> Value:
    x = _clamp(builder, x, _EXP_INPUT_BOUND)
    return _emit_exp_of_sum(builder, x, x, None, target)


def _emit_exp_of_sum(builder: Builder, x: Value, head: Value, tail: Value, target: Target) -> Value:
    """Emits exp(`head` + `tail`). `x` is that sum, rounded, and `tail` may be None."""
    float_type, integer_type = x.type, get_type_shaped_like(I32, x.type)
    shifted = _emit_fma(builder, x, math.log2(math.e), _ROUNDER)
    float_exponent = builder.fsub(shifted, make_constant(float_type, _ROUNDER))
    reduced = _emit_fma(
        builder, float_exponent, -_LN2_TAIL, _emit_fma(builder, float_exponent, -_LN2_HEAD, head)
    )
    reduced = reduced if tail is None else builder.fadd(reduced, tail)
    exponent = builder.sub(
        builder.bitcast(shifted, integer_type), make_constant(integer_type, _ROUNDER_BITS)
    )
    return _emit_ldexp(
        builder, _evaluate_polynomial(builder, reduced, (1.0, 1.0, *_EXP)), exponent, target
    )


def emit_log(builder: Builder, x: Value, target: Target) -> Value:
    float_type, integer_type = x.type, get_type_shaped_like(I32, x.type)
    denormal = builder.fcmp_ordered("<", x, make_constant(float_type, 2.0**-126))
    normal = builder.select(denormal, builder.fmul(x, make_constant(float_type, 2.0**23)), x)
    bits = builder.bitcast(normal, integer_type)
    shift = make_constant(integer_type, _MANTISSA_BITS)
    exponent = builder.ashr(builder.sub(bits, make_constant(integer_type, _SQRT_HALF_BITS)), shift)
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), float_type)
    float_exponent = builder.sitofp(exponent, float_type)
    float_exponent = builder.select(
        denormal, builder.fsub(float_exponent, make_constant(float_type, 23.0)), float_exponent
    )
    reduced = builder.fsub(mantissa, make_constant(float_type, 1.0))
    small = builder.fmul(
        builder.fmul(reduced, reduced), _evaluate_polynomial(builder, reduced, _LOG)
    )
    result = _emit_fma(
        builder,
        float_exponent,
        _LN2_HEAD,
        builder.fadd(reduced, _emit_fma(builder, float_exponent, _LN2_TAIL, small)),
    )
    for special_input, special_result in ((math.inf, math.inf), (0.0, -math.inf)):
        special = builder.fcmp_ordered("==", x, make_constant(float_type, special_input))
        result = builder.select(special, make_constant(float_type, special_result), result)
    undefined = builder.fcmp_unordered("<", x, make_constant(float_type, 0.0))
    return builder.select(undefined, make_constant(float_type, math.nan), result)


def emit_erf(builder: Builder, x: Value, target: Target) -> Value:
    return _emit_rational_sigmoid(builder, x, _ERF_NUMERATOR, _ERF_DENOMINATOR, _ERF_SATURATION)


def emit_erfc(builder: Builder, x: Value, target: Target) -> Value:
    float_type, magnitude = (
        x.type,
        _clamp_one_side(builder, call_intrinsic(builder, "fabs", [x]), ">", 11.0),
    )
    t = builder.fdiv(make_constant(float_type, 1.0), _emit_fma(builder, magnitude, 0.4, 1.0))
    # A rounded square would cause an error of x^2 ulp. The square of the top twelve bits is exact.
    bits = builder.bitcast(magnitude, get_type_shaped_like(I32, float_type))
    high_part = builder.bitcast(builder.and_(bits, make_constant(bits.type, -1 << 12)), float_type)
    negated_square, head = (
        builder.fmul(factor, builder.fneg(factor)) for factor in (magnitude, high_part)
    )
    correction = builder.fmul(
        builder.fsub(high_part, magnitude), builder.fadd(high_part, magnitude)
    )
    decay = _emit_exp_of_sum(builder, negated_square, head, correction, target)
    scaled = _evaluate_polynomial(builder, builder.fsub(make_constant(float_type, 1.0), t), _ERFC)
    tail = builder.fmul(builder.fmul(t, scaled), decay)
    negative = builder.fcmp_ordered("<", x, make_constant(float_type, 0.0))
    return builder.select(negative, builder.fsub(make_constant(float_type, 2.0), tail), tail)


def emit_tanh(builder: Builder, x: Value, target: Target) -> Value:
    return _emit_rational_sigmoid(builder, x, _TANH_NUMERATOR, _TANH_DENOMINATOR, _TANH_SATURATION)


def _emit_rational_sigmoid(
    builder: Builder,
    x: Value,
    numerator: Sequence[float],
    denominator: Sequence[float],
    saturation: float,
) -> Value:
    """Emits x * numerator(x^2) / denominator(x^2), clamped to [-1, 1].

    Beyond `saturation` the ratio is constant, so the clamp determines the result.
    """
    square = _clamp_one_side(builder, builder.fmul(x, x), ">", saturation * saturation)
    ratio = builder.fdiv(
        _evaluate_polynomial(builder, square, numerator),
        _evaluate_polynomial(builder, square, denominator),
    )
    return _clamp(builder, builder.fmul(x, ratio), 1.0)


def _emit_ldexp(builder: Builder, x: Value, exponent: Value, target: Target) -> Value:
    """Emits x * 2^exponent with a single rounding, so that denormal results are correct."""
    fills_registers = isinstance(x.type, ir.VectorType) and x.type.count % 16 == 0
    if fills_registers and "+avx512f" in target.features.split(","):
        return call_intrinsic(builder, "ldexp", [x, exponent], overloads=[x.type, exponent.type])
    integer_type = exponent.type
    half = builder.ashr(exponent, make_constant(integer_type, 1))
    for partial_exponent in (half, builder.sub(exponent, half)):
        biased = builder.add(partial_exponent, make_constant(integer_type, _EXPONENT_BIAS))
        power = builder.shl(biased, make_constant(integer_type, _MANTISSA_BITS))
        x = builder.fmul(x, builder.bitcast(power, x.type))
    return x


def _clamp(builder: Builder, x: Value, bound: float) -> Value:
    return _clamp_one_side(builder, _clamp_one_side(builder, x, ">", bound), "<", -bound)


def _clamp_one_side(builder: Builder, x: Value, relation: str, bound: float) -> Value:
    """Emits `bound if x relation bound else x`: one min or max instruction that propagates NaN."""
    limit = make_constant(x.type, bound)
    return builder.select(builder.fcmp_ordered(relation, x, limit), limit, x)


def _evaluate_polynomial(builder: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Emits Horner's scheme in `x` for `coefficients`, lowest power first."""
    total: Value = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = _emit_fma(builder, x, total, coefficient)
    return total


def _emit_fma(builder: Builder, x: Value, factor: Value | float, addend: Value | float) -> Value:
    others = [make_constant(x.type, v) if isinstance(v, float) else v for v in (factor, addend)]
    return call_intrinsic(builder, "fmuladd", [x, *others])
