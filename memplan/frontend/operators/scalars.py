"""Scalar expressions with NumPy dtypes and Python operators, constant-folded at import time."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IndexType, IntegerAttr, i64
from xdsl.dialects.math import Math
from xdsl.ir import Attribute, Block, SSAValue

from memplan.analysis.nests.expressions import (
    Apply,
    CapturedValue,
    Expression,
    Gather,
    IndexValue,
    Operator,
    Read,
    make_literal,
    rewrite,
)
from memplan.analysis.nests.indices import Index
from memplan.analysis.sizes.integers import ScalarOpSpec, evaluate_scalar
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import create_dense_array, is_float, to_element_type
from memplan.dialects.memory import RANGE
from memplan.dialects.standard import ADDED_OPS
from memplan.errors import MemplanError
from memplan.frontend.operators.builder import get_builder
from memplan.passes.nest_writer import emit_scalar

type DType = np.dtype[Any]
type Operand = Scalar | Size | float | np.generic

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

_OPS = {op.name: op for dialect in (arith.Arith, Math) for op in dialect.operations} | ADDED_OPS
_FOLDS: dict[str, Callable[..., Any]] = {
    "absf": np.abs,
    "erf": math.erf,
    "erfc": math.erfc,
    "powf": np.power,
    "round": lambda a: np.where(abs(a - np.trunc(a)) >= 0.5, np.trunc(a) + np.sign(a), np.trunc(a)),
    "roundeven": np.rint,
}
"""The constant folders of the `math` ops that NumPy has no function of the same name for."""


@cache
def to_ir_type(dtype: DType) -> Any:
    """Returns the MLIR type of `dtype`. Integers are signless: signedness is part of each op."""
    return to_element_type(f"i{dtype.itemsize}" if dtype.kind == "u" else dtype)


class Scalar:
    """A typed scalar expression.

    `payload` is a NumPy constant, a non-constant `Size`, an affine `Index` or an `Expression`. To
    build a lookup table, it may also be an array of constants, which is folded elementwise.
    """

    __slots__ = ("dtype", "payload")
    __array_ufunc__ = None  # makes a NumPy left operand defer to the reflected operators

    def __init__(self, dtype: DType, payload: Any) -> None:
        constant = payload.constant if isinstance(payload, Size) else None
        constant = (
            payload.constant if isinstance(payload, Index) and not payload.varies else constant
        )
        self.dtype = dtype
        self.payload: Any = payload if constant is None else np.int64(constant).astype(dtype)

    @staticmethod
    def from_value(value: Operand, dtype: DTypeLike | None = None) -> Scalar:
        """Converts `value` to a scalar of `dtype`, by default of the value's own type."""
        if isinstance(value, Size | np.generic):
            value = Scalar(INT64 if isinstance(value, Size) else value.dtype, value)
        if isinstance(value, Scalar):
            return value if dtype is None else value.astype(dtype)
        with np.errstate(all="ignore"):
            array: Any = np.array(value).astype(dtype or type(value))
        return Scalar(array.dtype, array[()])

    @property
    def is_known(self) -> bool:
        """Whether it is a constant or a symbolic size, and so can be folded at import time."""
        return isinstance(self.payload, np.generic | np.ndarray | Size)

    @property
    def constant_value(self) -> Any:
        """The value as a Python number, or None if it is not a constant."""
        return self.payload.item() if isinstance(self.payload, np.generic) else None

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def expression(self) -> Expression:
        match self.payload:
            case np.generic():
                return make_literal(self._to_attribute())
            case Size() as size:
                return CapturedValue(get_builder().writer.write(size, to_ir_type(self.dtype)))
            case Index() as index:
                return Apply(
                    _create_operator("arith.index_cast", i64, IndexType()), (IndexValue(index),)
                )
        return self.payload

    @property
    def index(self) -> Index | None:
        """The value as an affine index, or None if it has no such form."""
        if isinstance(self.payload, Size) and self.dtype == INT64:
            return Index.from_offset(get_builder().materialize_index(self.payload))
        if isinstance(self.payload, np.integer):
            return Index.from_offset(int(self.payload))
        return self.payload if isinstance(self.payload, Index) else None

    @property
    def index_expression(self) -> Expression:
        """The value as an expression of type `index`."""
        if (index := self.index) is not None:
            return IndexValue(index)
        wide = self.astype(INT64).expression
        return Apply(_create_operator("arith.index_cast", IndexType(), i64), (wide,))

    def with_assumed_range(self, min_value: int, max_value: int) -> Scalar:
        """Annotates a sign extension with its value range. Other scalars are returned unchanged."""
        if not isinstance(self.payload, Apply) or self.payload.name != "arith.extsi":
            return self
        op = self.payload.operator.prototype.clone()
        op.attributes[RANGE] = create_dense_array(i64, min_value, max_value)
        return Scalar(self.dtype, Apply(Operator.from_op(op), self.payload.operands))

    def emit(self, *, as_index: bool = False) -> SSAValue:
        """Emits the scalar ops at the insertion point, outside any linalg op."""

        def convert_read_to_gather(node: Expression) -> Expression:
            is_read = isinstance(node, Read)
            return Gather(node.source, tuple(map(IndexValue, node.indices))) if is_read else node

        root = self.index_expression if as_index else self.expression
        return emit_scalar(get_builder(), rewrite([root], convert_read_to_gather)[0])

    def to_size(self) -> Size:
        """Returns the value as a `Size`. A value computed from data becomes an opaque symbol."""
        builder, payload = get_builder(), self.payload
        if isinstance(payload, np.floating):
            op_spec = ScalarOpSpec.from_op(arith.ConstantOp(self._to_attribute()))
            return evaluate_scalar(builder.sizes.algebra, op_spec, ())
        if isinstance(payload, np.generic):
            return Size.from_value(self._to_signed_bits())
        if isinstance(payload, Size):
            return payload
        return builder.get_or_create(
            (Size, payload), lambda: builder.sizes.make_opaque(self.emit())
        )

    def _to_signed_bits(self) -> int:
        payload: Any = self.payload
        return int(payload.view(f"i{payload.itemsize}"))

    def _to_attribute(self) -> Any:
        type: Any = to_ir_type(self.dtype)
        return (
            FloatAttr(self.constant_value, type)
            if self.is_float
            else IntegerAttr(self._to_signed_bits(), type)
        )

    def astype(self, dtype: DTypeLike) -> Scalar:
        """Converts to `dtype` as C does: a float is truncated, and an integer wraps."""
        old, new = self.dtype, np.dtype(dtype)
        if old == new:
            return self
        if new == BOOL:
            return self.ne(0)
        sign, is_widening = (
            "si" if old.kind == "i" else "ui",
            new.itemsize > old.itemsize or old == BOOL,
        )
        if is_float(old) and is_float(new):
            if old.itemsize == new.itemsize:
                return self.astype(FLOAT32).astype(new)
            name = "extf" if is_widening else "truncf"
        elif is_float(old):
            if new.itemsize < 4 or new == np.uint32:  # so that out-of-range values wrap
                return self.astype(INT32 if new.itemsize < 4 else INT64).astype(new)
            name = "fptosi" if new.kind == "i" else "fptoui"
        elif is_float(new):
            name = f"{sign}tofp"
        elif to_ir_type(old) == to_ir_type(new):
            return self.view(new)
        else:
            name = f"ext{sign}" if is_widening else "trunci"
        return apply(f"arith.{name}", lambda a: a.astype(new), self, dtype=new)

    def view(self, dtype: DType) -> Scalar:
        """Reinterprets the bits as `dtype`, which must have the same size."""
        if BOOL in (self.dtype, dtype):
            return self.astype(dtype)
        if to_ir_type(dtype) != to_ir_type(self.dtype) or isinstance(
            self.payload, np.generic | np.ndarray
        ):
            return apply("arith.bitcast", lambda a: a.view(dtype), self, dtype=dtype)
        return Scalar(dtype, self.expression if isinstance(self.payload, Index) else self.payload)

    def _apply_binary(self, other: Operand, names: str, fold: Callable[..., Any]) -> Scalar:
        """Applies one of the three `arith` ops in `names`: float, signed or unsigned."""
        name = names.split()["fiub".index(self.dtype.kind) - (self.dtype == BOOL)]
        return apply(f"arith.{name}", fold, *unify_types(self, other))

    def _combine_affine(
        self, other: Operand, combine: Callable[[Index, Any], Index]
    ) -> Scalar | None:
        """Combines two affine indices. Returns None if either is not affine, or both are known."""
        pair = unify_types(self, other)
        is_affine = all(operand.is_known or isinstance(operand.payload, Index) for operand in pair)
        if not is_affine or all(operand.is_known for operand in pair):
            return None
        left, right = (operand.index for operand in pair)
        return Scalar(INT64, combine(left, right)) if left and right else None

    def _scale_affine(
        self, other: Operand, combine: Callable[[Index, int], Index]
    ) -> Scalar | None:
        """Combines an affine index with the integer constant `other`, or else returns None."""
        factor = Scalar.from_value(other).constant_value
        if isinstance(self.payload, Index) and isinstance(factor, int):
            return Scalar(INT64, combine(self.payload, factor))
        return None

    def __add__(self, other: Operand) -> Scalar:
        return self._combine_affine(other, Index.__add__) or self._apply_binary(
            other, "addf addi addi", np.add
        )

    def __sub__(self, other: Operand) -> Scalar:
        affine = self._combine_affine(other, Index.__sub__)
        return affine or self._apply_binary(other, "subf subi subi", np.subtract)

    def __mul__(self, other: Operand) -> Scalar:
        a, b = unify_types(self, other)
        if b.constant_value == 1:
            return a
        affine = a._scale_affine(b, Index.__mul__) or b._scale_affine(a, Index.__mul__)
        return affine or a._apply_binary(b, "mulf muli muli", np.multiply)

    def __truediv__(self, other: Operand) -> Scalar:
        """Divides by `other`. Integer division rounds toward zero."""
        fold = np.divide if self.is_float else lambda a, b: (a - np.fmod(a, _check_divisor(b))) // b
        return self._apply_binary(other, "divf divsi divui", fold)

    def __floordiv__(self, other: Operand) -> Scalar:
        """Divides integers, rounding down. `other` must be positive."""
        affine = self._scale_affine(other, Index.__floordiv__)
        return affine or self._apply_binary(
            other, "- floordivsi divui", lambda a, b: a // _check_divisor(b)
        )

    def __mod__(self, other: Operand) -> Scalar:
        """Returns the non-negative remainder of integers. `other` must be positive."""
        return self._scale_affine(other, Index.__mod__) or self - self // other * other

    def fmod(self, other: Operand) -> Scalar:
        """Returns the remainder that has the sign of the dividend."""
        fold = np.fmod if self.is_float else lambda a, b: np.fmod(a, _check_divisor(b))
        return self._apply_binary(other, "remf remsi remui", fold)

    def __and__(self, other: Operand) -> Scalar:
        return self._apply_binary(other, "- andi andi", np.bitwise_and)

    def __or__(self, other: Operand) -> Scalar:
        return self._apply_binary(other, "- ori ori", np.bitwise_or)

    def __xor__(self, other: Operand) -> Scalar:
        return self._apply_binary(other, "- xori xori", np.bitwise_xor)

    def __lshift__(self, other: Operand) -> Scalar:
        return self._apply_binary(other, "- shli shli", np.left_shift)

    def __rshift__(self, other: Operand) -> Scalar:
        return self._apply_binary(other, "- shrsi shrui", np.right_shift)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Operand) -> Scalar:
        return Scalar.from_value(other, self.dtype) - self

    def __rtruediv__(self, other: Operand) -> Scalar:
        return Scalar.from_value(other, self.dtype) / self

    def __neg__(self) -> Scalar:
        return apply("arith.negf", np.negative, self) if self.is_float else 0 - self

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __abs__(self) -> Scalar:
        if self.dtype.kind == "i":
            return apply("math.absi", np.abs, self)
        return call_math("absf", self) if self.is_float else self

    def _compare(self, other: Operand, names: str, fold: Callable[..., Any]) -> Scalar:
        """Compares by one of the three predicates in `names`: float, signed or unsigned."""
        name = names.split()["fiub".index(self.dtype.kind) - (self.dtype == BOOL)]
        op, predicates = "arith.cmpi", arith.CMPI_COMPARISON_OPERATIONS
        if self.is_float:
            op, predicates = "arith.cmpf", arith.CMPF_COMPARISON_OPERATIONS
        return apply(
            op, fold, *unify_types(self, other), dtype=BOOL, predicate=predicates.index(name)
        )

    def eq(self, other: Operand) -> Scalar:
        return self._compare(other, "oeq eq eq", np.equal)

    def ne(self, other: Operand) -> Scalar:
        return self._compare(other, "une ne ne", np.not_equal)

    def __lt__(self, other: Operand) -> Scalar:
        return self._compare(other, "olt slt ult", np.less)

    def __le__(self, other: Operand) -> Scalar:
        return self._compare(other, "ole sle ule", np.less_equal)

    def __gt__(self, other: Operand) -> Scalar:
        return self._compare(other, "ogt sgt ugt", np.greater)

    def __ge__(self, other: Operand) -> Scalar:
        return self._compare(other, "oge sge uge", np.greater_equal)


def unify_types(*values: Operand) -> list[Scalar]:
    """Converts `values` to scalars. Numbers and sizes take the dtype of the `Scalar` operands."""
    dtypes = {value.dtype for value in values if isinstance(value, Scalar)}
    if len(dtypes) > 1:
        raise MemplanError(f"expected one type, but got {' and '.join(sorted(map(str, dtypes)))}")
    dtype = next(iter(dtypes), None)
    return [Scalar.from_value(value, dtype) for value in values]


def apply(
    name: str,
    fold: Callable[..., Any],
    *operands: Scalar,
    dtype: DType | None = None,
    predicate: int | None = None,
) -> Scalar:
    """Applies the op `name` to `operands`. If all are constants, `fold` computes the result."""
    dtype = operands[-1].dtype if dtype is None else dtype
    if all(isinstance(operand.payload, np.generic | np.ndarray) for operand in operands):
        with np.errstate(all="ignore"):
            return Scalar(dtype, dtype.type(fold(*(operand.payload for operand in operands))))
    types = (to_ir_type(operand.dtype) for operand in operands)
    operator = _create_operator(name, to_ir_type(dtype), *types, predicate=predicate)
    if all(operand.is_known for operand in operands):
        sizes, op_spec = (
            [operand.to_size() for operand in operands],
            ScalarOpSpec.from_op(operator.prototype),
        )
        return Scalar(dtype, evaluate_scalar(get_builder().sizes.algebra, op_spec, sizes))
    return Scalar(dtype, Apply(operator, tuple(operand.expression for operand in operands)))


@cache
def _create_operator(
    name: str, result: Attribute, *operands: Attribute, predicate: int | None = None
) -> Operator:
    properties: Any = {} if predicate is None else {"predicate": IntegerAttr(predicate, i64)}
    values = Block(arg_types=operands).args
    op = _OPS[name].create(operands=values, result_types=[result], properties=properties)
    return Operator.from_op(op)


def _check_divisor(divisor: Any) -> Any:
    if not np.all(divisor):
        raise MemplanError("integer division by zero")
    return divisor


def call_math(function: str, *operands: Operand) -> Scalar:
    """Applies the `math` dialect's op `function` to float operands."""
    return apply(
        f"math.{function}", _FOLDS.get(function) or vars(np)[function], *unify_types(*operands)
    )


def count_leading_zeros(x: Scalar) -> Scalar:
    """Counts the leading zero bits of the `int32` value `x`."""
    return apply("math.ctlz", lambda a: 32 - np.frexp(a.view(np.uint32).astype(float))[1], x)


def where(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    pair = unify_types(if_true, if_false)
    if condition.constant_value is not None:
        return pair[not condition.constant_value]
    return apply("arith.select", np.where, condition, *pair)


def maximum(a: Operand, b: Operand) -> Scalar:
    """Returns the larger operand, or NaN if either is NaN."""
    return unify_types(a, b)[0]._apply_binary(b, "maximumf maxsi maxui", np.maximum)


def minimum(a: Operand, b: Operand) -> Scalar:
    return unify_types(a, b)[0]._apply_binary(b, "minimumf minsi minui", np.minimum)


def clamp(value: Scalar, low: Operand | None, high: Operand | None) -> Scalar:
    """Clamps `value` to `low` and `high`; None is no bound. NaN is propagated.

    Floats use compare and select, which is faster than `maximumf` with its signed-zero ordering.
    """
    if low is not None:
        value = where(value < low, low, value) if value.is_float else maximum(value, low)
    if high is not None:
        value = where(value > high, high, value) if value.is_float else minimum(value, high)
    return value


def widen_half(value: Scalar) -> Scalar:
    """Converts a 16-bit float to `float32`, so that a computation rounds only once at its end."""
    return value.astype(FLOAT32) if value.is_float and value.dtype.itemsize == 2 else value


def get_limits(dtype: DType) -> tuple[np.generic, np.generic]:
    """Returns the minimum and the maximum of `dtype`, which are infinite for a float."""
    if dtype.kind not in "iu":
        bounds = (-np.inf, np.inf) if is_float(dtype) else (False, True)
    else:
        bounds = np.iinfo(dtype).min, np.iinfo(dtype).max
    return dtype.type(bounds[0]), dtype.type(bounds[1])
