"""Evaluates scalar ops and affine maps on sizes, accounting for fixed-width overflow.

The size of an integer is its signed value, except that an `i1` is 0 or 1.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects import arith, builtin
from xdsl.dialects.builtin import IndexType, IntegerAttr, IntegerType
from xdsl.ir import Attribute, Operation
from xdsl.ir.affine import (
    AffineBinaryOpKind,
    AffineMap,
)

from memplan.analysis.sizes.algebra import Algebra, AtomFunction
from memplan.analysis.sizes.polynomial import Interval, Size
from memplan.dialects.affine_exprs import fold_affine
from memplan.dialects.memo import cache_by_identity
from memplan.dialects.traversal import get_dialect_name

_MAX_TERMS = 32
_MAX_DEGREE = 12
_SIGNIFICAND_BITS = {builtin.f32: 24, builtin.f64: 53}
_RING_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_BITWISE = {"andi": operator.and_, "ori": operator.or_, "xori": operator.xor}
_CASTS = ("index_cast", "index_castui", "extsi", "extui", "trunci")


@dataclass(frozen=True)
class ScalarOpSpec:
    """A scalar op without its operands. It is the `meaning` of an atom that this op computes."""

    kind: type[Operation]
    properties: tuple[tuple[str, Attribute], ...]
    operand_types: tuple[Attribute, ...]
    result_type: Attribute
    is_exact_conversion: bool = False
    """Whether the op converts an integer to a float without rounding."""

    @staticmethod
    def from_op(op: Operation) -> ScalarOpSpec:
        properties = tuple(op.properties.items())
        return ScalarOpSpec(type(op), properties, tuple(op.operand_types), op.result_types[0])

    @property
    def name(self) -> str:
        return self.kind.name.partition(".")[2]


def is_integer(type: Attribute) -> bool:
    return type.__class__ in (IndexType, IntegerType)


def is_scalar_op(op: Operation) -> bool:
    if get_dialect_name(op) not in ("arith", "math") or len(op.results) != 1:
        return False
    return all(_is_scalar(value.type) for value in (*op.operands, *op.results))


@cache_by_identity
def _is_scalar(type: Attribute) -> bool:
    return (is_integer(type) or isinstance(type, builtin.AnyFloat)) and get_integer_width(
        type
    ) <= 64


def get_integer_width(type: Attribute) -> int:
    """Returns the bit width of an integer `type`, and 64 for any other type."""
    return type.width.data if isinstance(type, IntegerType) else 64


def get_type_range(type: Attribute) -> Interval:
    """Returns the values that `type` can hold. A 64-bit type counts as unbounded."""
    width = get_integer_width(type)
    if width >= 64:
        return Interval()
    return Interval(0, 1) if width == 1 else Interval(-(1 << width - 1), (1 << width - 1) - 1)


def wrap_integer(value: int, type: Attribute) -> Size:
    """Returns `value` wrapped around to the width of `type`, as a constant size."""
    width = get_integer_width(type)
    half = 0 if width == 1 else 1 << width - 1
    return Size.from_value((value + half) % (1 << width) - half)


def evaluate_map(algebra: Algebra, map: AffineMap, operands: Sequence[Size]) -> list[Size]:
    operations: dict[AffineBinaryOpKind, Callable[[Size, Size], Size]] = {
        AffineBinaryOpKind.Add: operator.add,
        AffineBinaryOpKind.Mul: operator.mul,
        AffineBinaryOpKind.Mod: algebra.make_modulo,
        AffineBinaryOpKind.FloorDiv: algebra.floor_divide,
        AffineBinaryOpKind.CeilDiv: algebra.ceil_divide,
    }

    def combine(kind: AffineBinaryOpKind, left: Size, right: Size) -> Size:
        return operations[kind](left, right)

    symbols = operands[map.num_dims :]
    return [fold_affine(expr, operands, symbols, Size.from_value, combine) for expr in map.results]


def evaluate_scalar(algebra: Algebra, spec: ScalarOpSpec, operands: Sequence[Size]) -> Size:
    """Returns the result of the op `spec` on `operands`.

    The result is exact if it cannot overflow, and otherwise an opaque atom with conservative
    bounds.
    """
    types = (*spec.operand_types, spec.result_type)
    evaluate = _evaluate_integer_op if all(map(is_integer, types)) else _evaluate_float_op
    exact = evaluate(algebra, spec, operands)
    if exact is not None and not is_integer(spec.result_type):
        return exact
    if exact is not None and exact.constant is not None:
        return wrap_integer(exact.constant, spec.result_type)
    if (
        exact is not None
        and _fits_type(algebra, exact, spec.result_type)
        and _has_64_bit_intermediates(algebra, exact, operands)
    ):
        return exact
    bounds = get_type_range(spec.result_type) & _estimate_bounds(algebra, spec, operands)
    return algebra.make_atom(spec, tuple(operands), bounds, is_extent=False)


def _has_64_bit_intermediates(algebra: Algebra, size: Size, operands: Sequence[Size]) -> bool:
    """Returns whether the atoms that `size` adds to those of `operands` have int64 operands.

    They do not in `x / 2**63`, in `max(x, -x)` at the lowest `x`, or in `min(x, 2**64 - 1)`.
    """
    existing = {atom for operand in operands for atom in operand.iter_atoms()}
    return all(
        _fits_type(algebra, intermediate, builtin.i64)
        for atom in size.iter_atoms()
        if atom not in existing and isinstance(atom.meaning, AtomFunction)
        for intermediate in atom.operands
        if intermediate not in operands
    )


def _fits_type(algebra: Algebra, size: Size, type: Attribute) -> bool:
    """Returns whether `size` is within the range of `type`, `_MAX_TERMS` and `_MAX_DEGREE`."""
    if len(size.terms) > _MAX_TERMS or (size.terms and len(size.terms[-1][0]) > _MAX_DEGREE):
        return False
    bounds, type_range = algebra.compute_interval(size), get_type_range(type)
    if type_range.low is not None:
        return bounds.is_within(type_range.low_or_inf, type_range.high_or_inf)
    if size.atom or bounds.is_within(-(1 << 63), (1 << 63) - 1):
        return True
    # Without bounds, only sums and products of array extents are assumed not to overflow.
    magnitudes = (
        bounds.low or 0,
        bounds.high or 0,
        *(coefficient << 16 for _, coefficient in size.terms),
    )
    return all(atom.is_extent for atom in size.iter_atoms()) and max(map(abs, magnitudes)) < 1 << 63


def _evaluate_integer_op(
    algebra: Algebra, spec: ScalarOpSpec, operands: Sequence[Size]
) -> Size | None:
    """Returns the result of an integer op over unbounded integers, or None if it is unsupported."""
    name = spec.name
    if name == "constant":
        value = dict(spec.properties)["value"]
        return Size.from_value(value.value.data) if isinstance(value, IntegerAttr) else None
    if name == "select":
        return algebra.select(*operands)
    if name == "cmpi":
        predicate = dict(spec.properties)["predicate"]
        assert isinstance(predicate, IntegerAttr)
        name = arith.CMPI_COMPARISON_OPERATIONS[predicate.value.data]
    width = get_integer_width(spec.operand_types[0])
    if name.endswith("ui") or name in ("ult", "ule", "ugt", "uge"):
        operands = [
            a if a.constant is None else Size.from_value(a.constant % (1 << width))
            for a in operands
        ]
        if any(algebra.compute_interval(operand).low_or_inf < 0 for operand in operands):
            return None
    elif width == 1 and name not in _BITWISE:
        operands = [-operand for operand in operands]
    if name in _CASTS:
        return operands[0]
    if name == "absi":
        return algebra.make_max(operands[0], -operands[0])
    if len(operands) != 2:
        return None
    if name in _BITWISE:
        return _evaluate_bitwise_op(algebra, name, *operands)
    return _evaluate_binary_op(algebra, name, operands[0], operands[1], width)


def _evaluate_bitwise_op(algebra: Algebra, name: str, a: Size, b: Size) -> Size | None:
    if a.constant is not None and b.constant is not None:
        return Size.from_value(_BITWISE[name](a.constant, b.constant))
    if not (algebra.compute_interval(a) | algebra.compute_interval(b)).is_within(0, 1):
        return None
    if name == "xori":
        return 1 - algebra.make_equal(*((b, a) if a.constant is not None else (a, b)))
    return algebra.make_min(a, b) if name == "andi" else algebra.make_max(a, b)


def _evaluate_binary_op(algebra: Algebra, name: str, a: Size, b: Size, width: int) -> Size | None:
    if ("div" in name or "rem" in name) and b == 0:
        return None
    match name:
        case "addi" | "subi" | "muli":
            return _RING_OPERATORS[name[:3]](a, b)
        case "minsi" | "minui":
            return algebra.make_min(a, b)
        case "maxsi" | "maxui":
            return algebra.make_max(a, b)
        case "floordivsi":
            return algebra.floor_divide(a, b) if _can_divide_in_64_bits(algebra, a, b) else None
        case "ceildivsi" | "ceildivui":
            is_safe = _can_divide_in_64_bits(algebra, a + b, b)
            return algebra.ceil_divide(a, b) if is_safe else a.divide_exactly(b)
        case "divsi" | "divui":
            return _divide_truncating(algebra, a, b)
        case "remsi" | "remui":
            quotient = _divide_truncating(algebra, a, b)
            return None if quotient is None else a - b * quotient
        case "shli" | "shrsi" | "shrui" if b.constant is not None and 0 <= b.constant < width:
            scale = Size.from_value(1 << b.constant)
            return a * scale if name == "shli" else algebra.floor_divide(a, scale)
        case "eq" | "ne":
            return algebra.make_equal(a, b) if name == "eq" else 1 - algebra.make_equal(a, b)
        case "slt" | "ult" | "sge" | "uge":
            return algebra.make_less(a, b) if name[1:] == "lt" else 1 - algebra.make_less(a, b)
        case "sgt" | "ugt" | "sle" | "ule":
            return algebra.make_less(b, a) if name[1:] == "gt" else 1 - algebra.make_less(b, a)
    return None


def _can_divide_in_64_bits(algebra: Algebra, a: Size, b: Size) -> bool:
    """Returns whether the floor division atom for `a / b` can be computed in 64 bits."""
    if b.constant is not None and a.constant is not None:
        return True
    fits = all(
        size.constant is not None or _fits_type(algebra, size, builtin.i64) for size in (a, b)
    )
    return fits and algebra.compute_interval(b).low_or_inf >= 0


def _divide_truncating(algebra: Algebra, a: Size, b: Size) -> Size | None:
    if (exact := a.divide_exactly(b)) is not None:
        return exact
    if b.constant is not None and b.constant < 0:
        a, b = -a, -b
    if not _can_divide_in_64_bits(algebra, a, b):
        return None
    if algebra.compute_interval(a).low_or_inf >= 0:
        return algebra.floor_divide(a, b)
    return -algebra.floor_divide(-a, b) if algebra.compute_interval(a).high_or_inf <= 0 else None


def _estimate_bounds(algebra: Algebra, spec: ScalarOpSpec, operands: Sequence[Size]) -> Interval:
    """Returns conservative bounds on a result that is not a polynomial of `operands`."""
    bounds = [algebra.compute_interval(operand) for operand in operands]
    nonnegative = [Interval(0, interval.high) for interval in bounds if interval.low_or_inf >= 0]
    if get_integer_width(spec.result_type) == 1:
        return Interval()
    match spec.name:
        case "andi" | "minui" if nonnegative:
            return min(nonnegative, key=lambda interval: interval.high_or_inf)
        case "remui" if bounds[1].low_or_inf >= 0:
            return Interval.from_bounds(0, max(1, bounds[1].high_or_inf - 1))
        case "remsi" if bounds[1].low_or_inf >= 0:
            return Interval.from_bounds(
                min(-1, 1 - bounds[1].high_or_inf), max(1, bounds[1].high_or_inf - 1)
            )
        case "divsi" if bounds[1].low_or_inf >= 0:
            divisor = max(1, bounds[1].low or 0)
            low, high = bounds[0].low, bounds[0].high
            return Interval(low and min(-1, low // divisor), high and max(1, high // divisor))
        case "extui" | "index_castui":
            width = get_integer_width(spec.operand_types[0])
            if width < get_integer_width(spec.result_type):
                return Interval(0, (1 << width) - 1)
    return Interval()


def _evaluate_float_op(
    algebra: Algebra, spec: ScalarOpSpec, operands: Sequence[Size]
) -> Size | None:
    """Evaluates a float op whose operands are exact integers, or returns None.

    Exporters round sizes in floating point.
    """
    name, result_type = spec.name, spec.result_type
    if name == "constant":
        value = dict(spec.properties)["value"]
        assert isinstance(value, builtin.FloatAttr)
        constant = value.value.data
        return _as_float(
            algebra, Size.from_value(int(constant)) if constant.is_integer() else None, result_type
        )
    if name == "sitofp":
        is_boolean = get_integer_width(spec.operand_types[0]) == 1
        return None if is_boolean else _as_float(algebra, operands[0], result_type)
    if name in ("floor", "ceil", "fptosi") and (
        pair := _match_integer_quotient(algebra, operands[0])
    ):
        rounded = algebra.ceil_divide(*pair) if name == "ceil" else algebra.floor_divide(*pair)
        return rounded if name == "fptosi" else _as_float(algebra, rounded, result_type)
    integers = [
        integer for operand in operands if (integer := _get_exact_integer(operand)) is not None
    ]
    if len(integers) != len(operands):
        return None
    if name == "fptosi":
        return integers[0]
    if name in ("floor", "ceil", "extf", "truncf"):
        return _as_float(algebra, integers[0], result_type)
    if name in ("addf", "subf", "mulf"):
        return _as_float(algebra, _RING_OPERATORS[name[:3]](*integers), result_type)
    if name == "divf" and integers[1].constant:
        return _as_float(algebra, integers[0].divide_exactly(integers[1]), result_type)
    return None


def _as_float(algebra: Algebra, size: Size | None, type: Attribute) -> Size | None:
    """Returns an atom for `size` converted to the float `type`, or None if that may round."""
    if size is None or type not in _SIGNIFICAND_BITS:
        return None
    bounds, max_exact = algebra.compute_interval(size), 1 << _SIGNIFICAND_BITS[type]
    unbounded = bounds.low is None or bounds.high is None
    trusted = (
        type == builtin.f64 and unbounded and all(atom.is_extent for atom in size.iter_atoms())
    )
    if not (trusted or bounds.is_within(-max_exact, max_exact)):
        return None
    spec = ScalarOpSpec(arith.SIToFPOp, (), (builtin.i64,), type, is_exact_conversion=True)
    return algebra.make_atom(spec, (size,), is_extent=False)


def _get_exact_integer(size: Size) -> Size | None:
    """Returns the integer that the float `size` is known to equal, or None."""
    atom = size.atom
    if atom and isinstance(atom.meaning, ScalarOpSpec) and atom.meaning.is_exact_conversion:
        return atom.operands[0]
    return None


def _match_integer_quotient(algebra: Algebra, size: Size) -> tuple[Size, Size] | None:
    """Returns `(a, b)` if `size` is the float quotient of integers `a >= 0` and `b >= 1`."""
    atom = size.atom
    if not (atom and isinstance(atom.meaning, ScalarOpSpec) and atom.meaning.name == "divf"):
        return None
    a, b = map(_get_exact_integer, atom.operands)
    if (
        a is None
        or b is None
        or algebra.compute_interval(a).low_or_inf < 0
        or algebra.compute_interval(b).low_or_inf < 1
    ):
        return None
    return a, b
