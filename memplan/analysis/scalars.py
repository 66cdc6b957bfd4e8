"""Evaluates arith, math and affine ops on NumPy scalars and arrays.

A value has the dtype of its MLIR type: `i1` is a bool, and other integers are signed.
"""

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, cast

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import AffineMapAttr, FloatAttr, IntegerAttr, IntegerType
from xdsl.ir import Attribute, Operation
from xdsl.utils.type import get_element_type_or_self

from memplan.bfloat16 import is_bfloat16
from memplan.dialects.arrays import attribute_to_array, to_dtype
from memplan.errors import MemplanError
from memplan.libc import LIBC

ScalarOp = Callable[..., Any]
"""An evaluator: takes an op and its operand values, and returns the result or a tuple of results.

Call it under `np.errstate(all="ignore")`. The errors that it raises have no source location.
"""


def _get_dtype(type_: Attribute) -> np.dtype:
    return to_dtype(get_element_type_or_self(type_))


def _get_bit_width(type_: Attribute) -> int:
    element = get_element_type_or_self(type_)
    return (
        element.bitwidth if isinstance(element, IntegerType) else _get_dtype(element).itemsize * 8
    )


def as_unsigned(value: Any) -> Any:
    return value.astype(f"u{value.itemsize}")


def as_signed(value: Any) -> Any:
    if value.dtype.kind == "b":
        return -value.astype(np.int8)
    return value.astype(f"i{value.itemsize}") if value.dtype.kind == "u" else value


def cast_to_type(value: Any, type_: Attribute) -> Any:
    """Converts `value` to `type_`. An integer wraps around: only its low bits are kept."""
    dtype = _get_dtype(type_)
    value = np.asarray(value)
    if dtype.kind == "b":
        return (value if value.dtype == dtype else (value & 1).astype(dtype))[()]
    return value.astype(dtype, copy=False)[()]


def _make_evaluator(interpret: Callable[[Any], Any], function: Callable[..., Any]) -> ScalarOp:
    """Returns an evaluator that applies `interpret` to each operand and `function` to the results.

    bfloat16 operands are widened to float32 first.
    """

    def evaluate(op: Operation, *operands: Any) -> Any:
        widened = (
            value.astype(np.float32) if is_bfloat16(value.dtype) else value for value in operands
        )
        return cast_to_type(function(*map(interpret, widened)), op.results[0].type)

    return evaluate


def _require_nonzero(value: Any) -> Any:
    if not np.all(value):
        raise MemplanError("integer division by zero")
    return value


def _divide_truncating(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, _require_nonzero(b))) // b


def _divide_rounding_up(a: Any, b: Any) -> Any:
    return a // _require_nonzero(b) + (a % b != 0)


def _compute_integer_power(base: Any, exponent: Any) -> Any:
    _require_nonzero((base != 0) | (exponent >= 0))
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (base != 1) & (base != -1), 0, power)


def _compute_fpowi(base: Any, exponent: Any) -> Any:
    """Raises the float `base` to the integer `exponent`.

    The sign is computed separately, because converting a large `exponent` to a float loses its
    parity.
    """
    exponent = as_signed(exponent)
    if np.ndim(exponent) == 0 and 0 < exponent <= 4:  # pow() is many times slower
        return reduce(operator.mul, [base.astype(np.promote_types(base.dtype, "f4"))] * exponent)
    power = np.power(np.abs(base).astype(np.float64), exponent)
    return np.where(exponent & 1, np.copysign(power, base), power)


def _compute_powf(base: Any, exponent: Any) -> Any:
    """Computes C's `pow`. For an `exponent` of 0.5 NumPy takes a square root, which differs at -0
    and -infinity.
    """
    ignores_sign = (exponent == 0.5) & ((base == 0) | np.isinf(base))
    return np.power(np.where(ignores_sign, np.abs(base), base), exponent)


def _compute_fma(a: Any, b: Any, c: Any) -> Any:
    """Computes `a * b + c` with one rounding, using libc: no NumPy type holds the exact result."""
    name, float_type = ("fmaf", ctypes.c_float) if a.itemsize == 4 else ("fma", ctypes.c_double)
    function = ctypes.CFUNCTYPE(float_type, float_type, float_type, float_type)((name, LIBC))
    return np.vectorize(lambda *terms: function(*terms), otypes=[np.float64])(a, b, c)


def _make_extremum(pick: np.ufunc, sign_of_tie: np.ufunc) -> Callable[[Any, Any], Any]:
    """Returns a version of `pick` (maximum or minimum) that orders -0.0 below 0.0, as MLIR
    requires.

    NumPy leaves that order unspecified. `sign_of_tie` computes the result's sign bit from those of
    two zeros.
    """

    def evaluate(a: Any, b: Any) -> Any:
        result = pick(a, b)
        ties = (a == 0) & (b == 0)
        if not ties.any():
            return result
        return np.where(ties, np.where(sign_of_tie(np.signbit(a), np.signbit(b)), -0.0, 0), result)

    return evaluate


_maximum, _minimum = (
    _make_extremum(np.maximum, np.logical_and),
    _make_extremum(np.minimum, np.logical_or),
)


def _round_half_away(value: Any) -> Any:
    truncated = np.trunc(value)
    return np.where(np.abs(value - truncated) >= 0.5, truncated + np.sign(value), truncated)


def _flush_denormals(value: Any) -> Any:
    return np.where(np.abs(value) < np.finfo(value.dtype).smallest_normal, value * 0, value)


def _convert_to_uint64(value: Any) -> Any:
    exceeds_int64 = value.astype(np.float64) >= 2.0**63
    return np.where(exceeds_int64, value.astype(np.uint64), value.astype(np.int64).view(np.uint64))


def _count_leading_zeros(op: Operation, value: Any) -> Any:
    type_ = op.results[0].type
    bits = as_unsigned(value)
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> shift
    return cast_to_type(_get_bit_width(type_) - np.bitwise_count(bits), type_)


def _count_trailing_zeros(op: Operation, value: Any) -> Any:
    type_ = op.results[0].type
    bits = as_unsigned(value)
    return cast_to_type(
        np.minimum(np.bitwise_count(~bits & (bits - 1)), _get_bit_width(type_)), type_
    )


def _make_extended_evaluator(
    interpret: Callable[[Any], Any], function: Callable[..., Any]
) -> ScalarOp:
    """Returns an evaluator for an `_extended` op: the low and high halves of `function`'s exact
    result.
    """

    def evaluate(op: Operation, a: Any, b: Any) -> tuple[Any, ...]:
        type_ = op.operands[0].type
        exact = function(*(np.asarray(interpret(value)).astype(object) for value in (a, b)))
        halves = (exact, exact >> _get_bit_width(type_))
        return tuple(
            cast_to_type(np.asarray(half & (2**64 - 1), np.uint64), result.type)
            for half, result in zip(halves, op.results)
        )

    return evaluate


def _get_predicate_name(op: Operation, names: Sequence[str]) -> str:
    return names[cast(IntegerAttr, op.properties["predicate"]).value.data]


def _compare_integers(op: Operation, a: Any, b: Any) -> Any:
    name = _get_predicate_name(op, arith.CMPI_COMPARISON_OPERATIONS)
    interpret = as_unsigned if name[0] == "u" else as_signed
    return getattr(operator, name[-2:])(interpret(a), interpret(b))


def _compare_floats(op: Operation, a: Any, b: Any) -> Any:
    name = _get_predicate_name(op, arith.CMPF_COMPARISON_OPERATIONS)
    unordered = np.isnan(a) | np.isnan(b)
    if name in ("false", "true"):
        return np.full_like(unordered, name == "true")[()]
    if name in ("ord", "uno"):
        return unordered == (name == "uno")
    result = getattr(operator, name[1:])(a, b)
    return result | unordered if name[0] == "u" else result & ~unordered


def _evaluate_constant(op: Operation) -> Any:
    value = op.properties["value"]
    if isinstance(value, IntegerAttr):
        return cast_to_type(np.uint64(value.value.data % 2**64), op.results[0].type)
    if isinstance(value, FloatAttr):
        return cast_to_type(value.value.data, op.results[0].type)
    return attribute_to_array(cast(Any, value))


def apply_map(attribute: Attribute, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Evaluates the affine map `attribute`. `operands` holds its dimensions, then its symbols."""
    affine_map = cast(AffineMapAttr, attribute).data
    try:
        with np.errstate(divide="raise"):
            dims = affine_map.num_dims
            return affine_map.eval(operands[:dims], operands[dims:])
    except ZeroDivisionError, FloatingPointError:
        raise MemplanError("integer division by zero") from None


def _make_affine_evaluator(combine: np.ufunc) -> ScalarOp:
    """Returns an evaluator that reduces the results of an op's affine map with `combine`."""

    def evaluate(op: Operation, *operands: Any) -> Any:
        return cast_to_type(
            reduce(combine, apply_map(op.properties["map"], operands)), op.results[0].type
        )

    return evaluate


def _identity(value: Any) -> Any:
    return value


_NUMPY_NAMES = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 floor "
    "isfinite isinf isnan log log10 log1p log2 sin sinh sqrt tan tanh trunc"
)

_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(np, name) for name in _NUMPY_NAMES.split()},
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.flush_denormals": _flush_denormals,
    "arith.maximumf": _maximum,
    "arith.minimumf": _minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.extf": _identity,
    "arith.truncf": _identity,
    "arith.fptosi": lambda value: value.astype(np.int64),
    "arith.fptoui": _convert_to_uint64,
    "math.absf": np.abs,
    "math.clampf": lambda value, low, high: _minimum(_maximum(value, low), high),
    "math.erf": np.vectorize(math.erf, otypes=[np.float64]),
    "math.erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "math.fma": _compute_fma,
    "math.fpowi": _compute_fpowi,
    "math.isnormal": lambda x: np.isfinite(x) & (np.abs(x) >= np.finfo(x.dtype).smallest_normal),
    "math.powf": _compute_powf,
    "math.round": _round_half_away,
    "math.roundeven": np.rint,
    "math.rsqrt": lambda value: 1 / np.sqrt(value),
}

_SIGNED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _divide_truncating,
    "arith.floordivsi": lambda a, b: a // _require_nonzero(b),
    "arith.ceildivsi": _divide_rounding_up,
    "arith.remsi": lambda a, b: np.fmod(a, _require_nonzero(b)),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.extsi": _identity,
    "arith.trunci": _identity,
    "arith.index_cast": _identity,
    "arith.sitofp": _identity,
    "math.absi": np.abs,
    "math.ipowi": _compute_integer_power,
}

_UNSIGNED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "arith.divui": lambda a, b: a // _require_nonzero(b),
    "arith.ceildivui": _divide_rounding_up,
    "arith.remui": lambda a, b: a % _require_nonzero(b),
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    "arith.shrui": np.right_shift,
    "arith.extui": _identity,
    "arith.index_castui": _identity,
    "arith.uitofp": _identity,
    "math.ctpop": np.bitwise_count,
}

_ELEMENTWISE_FUNCTIONS = {
    name: (interpret, function)
    for interpret, table in (
        (_identity, _FLOAT_FUNCTIONS),
        (as_signed, _SIGNED_FUNCTIONS),
        (as_unsigned, _UNSIGNED_FUNCTIONS),
    )
    for name, function in table.items()
}

SCALAR_OPS: dict[str, ScalarOp] = {
    **{
        name: _make_evaluator(interpret, function)
        for name, (interpret, function) in _ELEMENTWISE_FUNCTIONS.items()
    },
    "affine.apply": _make_affine_evaluator(np.maximum),
    "affine.max": _make_affine_evaluator(np.maximum),
    "affine.min": _make_affine_evaluator(np.minimum),
    "arith.addui_extended": _make_extended_evaluator(as_unsigned, operator.add),
    "arith.subui_extended": _make_extended_evaluator(as_unsigned, operator.sub),
    "arith.mului_extended": _make_extended_evaluator(as_unsigned, operator.mul),
    "arith.mulsi_extended": _make_extended_evaluator(as_signed, operator.mul),
    "arith.bitcast": lambda op, value: value.view(_get_dtype(op.results[0].type)),
    "arith.cmpf": _compare_floats,
    "arith.cmpi": _compare_integers,
    "arith.constant": _evaluate_constant,
    "arith.select": lambda op, condition, a, b: (
        np.where(condition, a, b) if condition.ndim else a if condition else b
    ),
    "math.ctlz": _count_leading_zeros,
    "math.cttz": _count_trailing_zeros,
    "math.sincos": lambda op, value: (np.sin(value), np.cos(value)),
}

_ATOMIC_KINDS = (
    "addf addi andi assign maximumf maxnumf maxsi maxui minimumf minnumf minsi minui mulf muli "
    "ori xori"
)


def apply_atomic_rmw(kind: Attribute, type_: Attribute, old: Any, new: Any) -> Any:
    """Combines the stored value `old` with `new`, by the `AtomicRMWKind` numbered `kind`."""
    name = _ATOMIC_KINDS.split()[cast(IntegerAttr, kind).value.data]
    if name == "assign":
        return new
    interpret, function = _ELEMENTWISE_FUNCTIONS[f"arith.{name}"]
    return cast_to_type(function(interpret(old), interpret(new)), type_)
