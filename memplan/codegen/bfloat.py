"""Conversions between `f32` and `bf16`, which is represented as an `i16` and computed in `f32`."""

from llvmlite import ir

from memplan.codegen.values import F32, I32, Builder, Value, get_type_shaped_like, make_constant

I16 = ir.IntType(16)
_QUIET_NAN_BIT = 0x40


def extend_to_f32(builder: Builder, bits: Value) -> Value:
    """Returns the `f32` whose upper 16 bits are the `bf16` value `bits`."""
    word = builder.zext(bits, get_type_shaped_like(I32, bits.type))
    return builder.bitcast(
        builder.shl(word, make_constant(word.type, 16)), get_type_shaped_like(F32, bits.type)
    )


def round_to_bf16(builder: Builder, value: Value) -> Value:
    """Rounds the `f32` `value` to the nearest `bf16`, ties to even. A NaN becomes a quiet NaN."""
    word = builder.bitcast(value, get_type_shaped_like(I32, value.type))
    upper = builder.lshr(word, make_constant(word.type, 16))
    rounding_bias = builder.add(
        builder.and_(upper, make_constant(word.type, 1)), make_constant(word.type, 0x7FFF)
    )
    nearest = builder.lshr(builder.add(word, rounding_bias), make_constant(word.type, 16))
    quiet_nan = builder.or_(upper, make_constant(word.type, _QUIET_NAN_BIT))
    result = builder.select(builder.fcmp_unordered("uno", value, value), quiet_nan, nearest)
    return builder.trunc(result, get_type_shaped_like(I16, value.type))
