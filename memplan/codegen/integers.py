"""Integer operations that LLVM lacks, or that need guards against traps and poison."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from memplan.codegen.values import (
    Builder,
    Type,
    Value,
    call_intrinsic,
    get_constant_value,
    get_scalar_type,
    get_type_shaped_like,
    make_constant,
    resize_integer,
)


def resize_saturating(builder: Builder, value: Value, result_type: Type) -> Value:
    """Resizes the signed `value` to `result_type`, saturating, so that a value too large for a
    32-bit index stays out of bounds.
    """
    width = get_scalar_type(result_type).width
    if get_scalar_type(value.type).width > width:
        largest = (1 << (width - 1)) - 1
        value = call_intrinsic(builder, "smin", [value, make_constant(value.type, largest)])
        value = call_intrinsic(builder, "smax", [value, make_constant(value.type, -largest - 1)])
    return resize_integer(builder, value, result_type, signed=True)


def _divide(instruction: str, builder: Builder, left: Value, right: Value) -> Value:
    """Emits the division or remainder `instruction`. The divisor becomes 1 where the processor
    would trap: on zero, and on the minimum integer over -1.
    """
    value_type = left.type
    if (get_constant_value(right) or 0) <= 0:
        traps = builder.icmp_signed("==", right, make_constant(value_type, 0))
        if instruction.startswith("s"):
            min_value = make_constant(value_type, -(1 << (get_scalar_type(value_type).width - 1)))
            overflows = builder.and_(
                builder.icmp_signed("==", left, min_value),
                builder.icmp_signed("==", right, make_constant(value_type, -1)),
            )
            traps = builder.or_(traps, overflows)
        right = builder.select(traps, make_constant(value_type, 1), right)
    return getattr(builder, instruction)(left, right)


def _divide_rounding(step: int, builder: Builder, left: Value, right: Value) -> Value:
    """Emits a signed division that rounds down (`step` is -1) or up (`step` is 1)."""
    zero = make_constant(left.type, 0)
    quotient = _divide("sdiv", builder, left, right)
    inexact = builder.icmp_signed("!=", _divide("srem", builder, left, right), zero)
    needs_adjustment = builder.icmp_signed(
        "<" if step < 0 else ">=", builder.xor(left, right), zero
    )
    stepped = builder.add(quotient, make_constant(left.type, step))
    return builder.select(builder.and_(inexact, needs_adjustment), stepped, quotient)


def _divide_unsigned_up(builder: Builder, left: Value, right: Value) -> Value:
    remainder = _divide("urem", builder, left, right)
    inexact = builder.icmp_unsigned("!=", remainder, make_constant(left.type, 0))
    quotient = _divide("udiv", builder, left, right)
    return builder.add(quotient, resize_integer(builder, inexact, left.type, signed=False))


def _shift(instruction: str, builder: Builder, value: Value, amount: Value) -> Value:
    """Emits the shift `instruction`. An `amount` of the bit width or more shifts out every bit."""
    max_amount = make_constant(value.type, get_scalar_type(value.type).width - 1)
    if instruction == "ashr":
        return builder.ashr(value, call_intrinsic(builder, "umin", [amount, max_amount]))
    shifted = getattr(builder, instruction)(value, amount)
    is_in_range = builder.icmp_unsigned("<=", amount, max_amount)
    return builder.select(is_in_range, shifted, make_constant(value.type, 0))


def _emit_power(builder: Builder, base: Value, exponent: Value) -> Value:
    """Emits exponentiation by squaring. A negative `exponent` gives 0, unless `base` is 1 or -1."""
    value_type = base.type
    zero, one = make_constant(value_type, 0), make_constant(value_type, 1)
    constant_exponent = get_constant_value(exponent)
    bit_count = (
        int(constant_exponent).bit_length()
        if constant_exponent is not None and constant_exponent >= 0
        else get_scalar_type(value_type).width
    )
    result, square = one, base
    for bit in range(bit_count):
        exponent_bit = builder.and_(builder.lshr(exponent, make_constant(value_type, bit)), one)
        multiplied = builder.mul(result, square)
        result = builder.select(builder.icmp_unsigned("!=", exponent_bit, zero), multiplied, result)
        square = builder.mul(square, square)
    is_large_base = builder.icmp_unsigned(">", builder.add(base, one), make_constant(value_type, 2))
    is_zero = builder.and_(builder.icmp_signed("<", exponent, zero), is_large_base)
    return builder.select(is_zero, zero, result)


def _add_with_carry(builder: Builder, left: Value, right: Value) -> tuple[Value, Value]:
    total = builder.add(left, right)
    return total, builder.icmp_unsigned("<", total, left)


def _subtract_with_borrow(builder: Builder, left: Value, right: Value) -> tuple[Value, Value]:
    return builder.sub(left, right), builder.icmp_unsigned("<", left, right)


def _multiply_extended(
    builder: Builder, left: Value, right: Value, *, signed: bool
) -> tuple[Value, Value]:
    """Returns the low and the high half of the double-width product of `left` and `right`."""
    width = get_scalar_type(left.type).width
    wide = get_type_shaped_like(ir.IntType(2 * width), left.type)
    product = builder.mul(*(resize_integer(builder, x, wide, signed=signed) for x in (left, right)))
    high = builder.lshr(product, make_constant(wide, width))
    return builder.trunc(product, left.type), builder.trunc(high, left.type)


DIVISIONS: dict[str, Callable[..., Value]] = {
    "divsi": partial(_divide, "sdiv"),
    "divui": partial(_divide, "udiv"),
    "remsi": partial(_divide, "srem"),
    "remui": partial(_divide, "urem"),
    "floordivsi": partial(_divide_rounding, -1),
    "ceildivsi": partial(_divide_rounding, 1),
    "ceildivui": _divide_unsigned_up,
}
BINARY: dict[str, Callable[..., Value]] = {
    **DIVISIONS,
    "shli": partial(_shift, "shl"),
    "shrui": partial(_shift, "lshr"),
    "shrsi": partial(_shift, "ashr"),
    "ipowi": _emit_power,
}
EXTENDED: dict[str, Callable[..., tuple[Value, Value]]] = {
    "addui_extended": _add_with_carry,
    "subui_extended": _subtract_with_borrow,
    "mului_extended": partial(_multiply_extended, signed=False),
    "mulsi_extended": partial(_multiply_extended, signed=True),
}
