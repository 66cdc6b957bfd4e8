"""The types and integer ranges that a nest computes in, which determine the inner kernel."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from math import inf
from typing import cast

from xdsl.dialects.builtin import AnyFloat, DenseArrayBase, IntegerType, i32
from xdsl.ir import Attribute

from memplan.analysis.nests.expressions import (
    Apply,
    Expression,
    IndexValue,
    Read,
    get_expression_type,
    get_literal_value,
)
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.footprints import get_element_bytes
from memplan.dialects.memo import cache_by_identity
from memplan.dialects.memory import RANGE
from memplan.dialects.values import get_element_type
from memplan.target import DotProduct, InnerKernel, Scalar, Target
from memplan.target.cost_model import find_multilane_dot_product

WORD_BYTES = 4
"""The minimum width of multiplication, division and indexing, and of floats on most processors."""
_RANGE_OPS = ("extsi", "extui", "trunci", "addi", "subi", "andi", "xori", "maxsi", "minsi", "shrsi")


@cache_by_identity
def to_scalar(element: Attribute) -> Scalar:
    return Scalar(isinstance(element, AnyFloat), get_element_bytes(element) or 1)


def choose_accumulator_type(result: Scalar, body: Iterable[Expression]) -> Scalar:
    """Returns the scalar type in which to compute `body`, whose output has type `result`.

    The type is narrower than a word only if all of `body` is narrow integer arithmetic. It is a
    float if any value is, because a target may have vectors for integers only.
    """
    scalars, is_narrow = [result], result.bytes < WORD_BYTES
    for expression in body:
        if isinstance(expression, Apply):
            op = expression.operator.prototype
            scalars += map(to_scalar, (*op.operand_types, *op.result_types))
            is_narrow &= expression.cost <= 1 and expression.name != "arith.muli"
        elif expression.cost or isinstance(expression, IndexValue):
            is_narrow = False
    is_float, widest = (
        any(scalar.is_float for scalar in scalars),
        max(scalar.bytes for scalar in scalars),
    )
    width = min(widest, WORD_BYTES) if is_narrow and not is_float else max(result.bytes, WORD_BYTES)
    return Scalar(is_float, width)


def select_inner_kernel(target: Target, nest: Nest[Size]) -> InnerKernel:
    result = to_scalar(get_element_type(nest.output.destination))
    return target.build_inner_kernel(choose_accumulator_type(result, nest.expressions))


def compute_factor_bytes(factors: Sequence[Expression]) -> int:
    """Returns the bytes of the narrowest signed integer that holds every value of the i32
    `factors`.

    Returns `WORD_BYTES` for factors of any other type.
    """
    if any(get_expression_type(factor) != i32 for factor in factors):
        return WORD_BYTES
    bounds = [bound for factor in factors for bound in compute_value_range(factor)]
    widths = (
        n
        for n in (1, 2)
        if bounds and -(1 << 8 * n - 1) <= min(bounds) <= max(bounds) < 1 << 8 * n - 1
    )
    return next(widths, WORD_BYTES)


def find_column_dot_products(
    target: Target, row: Expression, panel: Expression
) -> list[DotProduct]:
    """Returns the dot-product instructions of `target` that accept the factors `row` and `panel`.

    The lanes of each instruction are the columns of a register tile.
    """
    unit, width = target.integers, compute_factor_bytes((row, panel))
    instructions = (
        [instruction] if (instruction := find_multilane_dot_product(target, width)) else []
    )
    (low, high), mixed = compute_value_range(row), unit.mixed_signs
    is_u8_by_i8 = (
        get_expression_type(row) == i32
        and low >= 0
        and high <= 255
        and compute_factor_bytes([panel]) == 1
    )
    if mixed and is_u8_by_i8 and max(map(abs, compute_value_range(panel))) <= mixed.largest_weight:
        return [mixed, *instructions]
    return instructions


def compute_value_range(
    value: Expression,
    find_producer: Callable[[Read], Expression | None] = lambda read: None,
    value_type: Attribute | None = None,
) -> tuple[float, float]:
    """Returns inclusive bounds on `value` as a signed integer, or infinite bounds for a
    non-integer.

    `find_producer` returns the expression that computed the elements of a read, if it is known.
    """
    value_type = value_type or get_expression_type(value)
    if not isinstance(value_type, IntegerType):
        return -inf, inf
    type_min, type_max = -(1 << value_type.bitwidth - 1), (1 << value_type.bitwidth - 1) - 1
    if isinstance(value, Read) and (producer := find_producer(value)):
        return compute_value_range(producer, find_producer)
    if (constant := get_literal_value(value)) is not None:
        return constant, constant
    name = value.name.removeprefix("arith.") if isinstance(value, Apply) else ""
    if name not in _RANGE_OPS:
        return type_min, type_max
    op = cast(Apply, value).operator.prototype
    types = op.operand_types
    (low, high), *others = map(compute_value_range, value.children, repeat(find_producer), types)
    if high == inf:
        return type_min, type_max
    rhs_low, rhs_high = others[0] if others else (0, 0)
    if name == "extui" and low < 0:
        low, high = 0, (1 << cast(IntegerType, types[0]).bitwidth) - 1
    elif name == "extsi" and isinstance(declared_range := op.attributes.get(RANGE), DenseArrayBase):
        bounds = declared_range.get_values() or (low, high)
        low, high = max(low, min(bounds)), min(high, max(bounds))
    elif name == "addi":
        low, high = low + rhs_low, high + rhs_high
    elif name == "subi":
        low, high = low - rhs_high, high - rhs_low
    elif name in ("maxsi", "minsi"):
        low, high = map(max if name == "maxsi" else min, (low, high), (rhs_low, rhs_high))
    elif name == "shrsi":
        is_constant_shift = rhs_low == rhs_high and 0 <= rhs_low < value_type.bitwidth
        low, high = (
            (int(low) >> int(rhs_low), int(high) >> int(rhs_low))
            if is_constant_shift
            else (type_min, type_max)
        )
    elif name == "andi":
        low, high = (0, rhs_high) if rhs_low >= 0 else (type_min, type_max)
    elif name == "xori":
        low, high = (
            (0, (1 << int(max(high, rhs_high)).bit_length()) - 1)
            if min(low, rhs_low) >= 0
            else (type_min, type_max)
        )
    return (low, high) if type_min <= low and high <= type_max else (type_min, type_max)
