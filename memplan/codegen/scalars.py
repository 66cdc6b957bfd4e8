"""Lowers `arith` and `math` ops to LLVM IR, on scalars or on vectors of any length.

The emitted code never traps or yields poison, so the inactive lanes of a vector may hold any value.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from llvmlite import ir
from xdsl.dialects import arith, builtin
from xdsl.ir import Operation, SSAValue

from memplan.bfloat16 import load_bfloat16_dtype
from memplan.codegen import bfloat, elementary, integers
from memplan.codegen.builder import insert_instruction
from memplan.codegen.values import (
    F16,
    F32,
    F64,
    I1,
    I32,
    Builder,
    Type,
    Value,
    call_intrinsic,
    check_index_fits,
    declare_function,
    get_byte_width,
    get_constant_value,
    get_llvm_type,
    get_scalar_type,
    get_type_shaped_like,
    make_constant,
    resize_integer,
)
from memplan.dialects.locations import create_error_at, get_op_name
from memplan.dialects.traversal import get_operands
from memplan.target import Target

_INSTRUCTIONS = {
    **{"addi": "add", "subi": "sub", "muli": "mul", "andi": "and_", "ori": "or_", "xori": "xor"},
    **{"addf": "fadd", "subf": "fsub", "mulf": "fmul", "divf": "fdiv", "remf": "frem"},
    **{"negf": "fneg", "select": "select"},
}
_CONVERSIONS = {
    **{"extf": "fpext", "truncf": "fptrunc", "sitofp": "sitofp", "uitofp": "uitofp"},
    **{"extsi": "sext", "extui": "zext", "trunci": "trunc", "bitcast": "bitcast"},
}
_INTRINSICS = {
    **{"minsi": "smin", "maxsi": "smax", "minui": "umin", "maxui": "umax", "ctpop": "ctpop"},
    **{"minnumf": "minnum", "maxnumf": "maxnum", "absf": "fabs", "roundeven": "rint"},
    **{name: name for name in ("ceil", "floor", "round", "trunc", "copysign", "fma", "sqrt")},
}
# These take a flag that would make one edge case poison.
_FLAGGED_INTRINSICS = {"absi": "abs", "ctlz": "ctlz", "cttz": "cttz"}
_INLINE = {
    "exp": elementary.emit_exp,
    "log": elementary.emit_log,
    "erf": elementary.emit_erf,
    "erfc": elementary.emit_erfc,
    "tanh": elementary.emit_tanh,
}
_LIBM = {
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf", "erfc"),
}
_UNROLLED_EXPONENTS = range(5)


def lower_scalar(
    builder: Builder, op: Operation, operands: Sequence[Value], target: Target
) -> tuple[Value, ...]:
    """Emits `op` on `operands`, and returns its results, which are vectors if the operands are."""
    dialect, _, name = op.name.partition(".")
    if dialect not in ("arith", "math"):
        raise create_error_at(op, f"cannot generate code for {get_op_name(op)}")
    result = get_llvm_type(op.results[0].type, target)
    if type(op) is arith.ConstantOp:
        return (_lower_constant(op, result),)
    if name in ("select", "bitcast"):  # these only move bits, so bf16 needs no conversion
        return _lower_with_result_type(builder, op, operands, result, target)
    pairs = zip(operands, map(_is_bf16, get_operands(op)))
    operands = [bfloat.extend_to_f32(builder, x) if is_bf16 else x for x, is_bf16 in pairs]
    if not _is_bf16(op.results[0]):
        return _lower_with_result_type(builder, op, operands, result, target)
    return tuple(
        bfloat.round_to_bf16(builder, x)
        for x in _lower_with_result_type(builder, op, operands, F32, target)
    )


def _is_bf16(value: SSAValue) -> bool:
    return type(value.type) is builtin.BFloat16Type


def _lower_with_result_type(
    builder: Builder, op: Operation, operands: Sequence[Value], result: Type, target: Target
) -> tuple[Value, ...]:
    """Emits `op` on `operands`, with the element type `result`, after any `bf16` conversion."""
    name, result = op.name.partition(".")[2], get_type_shaped_like(result, operands[-1].type)
    if name in integers.EXTENDED:
        return integers.EXTENDED[name](builder, *operands)
    if name in ("cmpi", "cmpf"):
        return (_lower_comparison(builder, op, *operands),)
    if name == "index_cast" and isinstance(op.results[0].type, builtin.IndexType):
        return (integers.resize_saturating(builder, operands[0], result),)
    if name == "sincos":
        return _call_libm(builder, "sin", *operands), _call_libm(builder, "cos", *operands)
    value = _lower_conversion(builder, name, operands[0], result)
    if value is None:
        value = _lower_arithmetic(builder, name, operands, target)
    if value is None:
        raise create_error_at(op, f"cannot generate code for {get_op_name(op)}")
    return (value,)


def emit_fault_condition(
    builder: Builder, op: Operation, operands: Sequence[Value]
) -> tuple[Value, str] | None:
    """Returns a per-lane condition under which `op` fails on `operands`, and the error message.
    Returns None if `op` cannot fail.
    """
    if op.name.removeprefix("arith.") not in integers.DIVISIONS or get_constant_value(operands[1]):
        return None
    zero = make_constant(operands[1].type, 0)
    return builder.icmp_unsigned("==", operands[1], zero), "integer division by zero"


def _lower_constant(op: arith.ConstantOp, value_type: Type) -> Value:
    assert isinstance(op.value, builtin.IntegerAttr | builtin.FloatAttr)
    value = op.value.value.data
    if op.result.type == builtin.bf16:
        return value_type(int(np.array(value).astype(load_bfloat16_dtype()).view(np.int16)))
    if value_type == I1:
        return I1(int(value) & 1)
    if isinstance(op.result.type, builtin.IndexType):
        # The identity of a parallel minimum or maximum is the extreme value of the target's index
        # type.
        is_extreme = value in (-(2**63), 2**63 - 1)
        return value_type(
            int(value) >> 64 - value_type.width
            if is_extreme
            else check_index_fits(int(value), value_type)
        )
    return value_type(value)


def _lower_comparison(builder: Builder, op: Operation, left: Value, right: Value) -> Value:
    predicate = op.properties["predicate"]
    assert isinstance(predicate, builtin.IntegerAttr)
    if op.name == "arith.cmpi":
        instruction, names = ir.ICMPInstr, arith.CMPI_COMPARISON_OPERATIONS
    else:
        instruction, names = ir.FCMPInstr, arith.CMPF_COMPARISON_OPERATIONS
    return insert_instruction(
        builder, instruction(builder.block, names[predicate.value.data], left, right)
    )


def _lower_conversion(builder: Builder, name: str, value: Value, result: Type) -> Value | None:
    """Emits the conversion op `name` from `value` to the type `result`. Returns None for any other
    op.
    """
    # With f16 instructions but 32-bit registers, LLVM would call helpers that libgcc lacks.
    # Every integer in the range of f16 is an exact i32 and f32, so nothing is rounded twice.
    source, target, single = (
        get_scalar_type(value.type),
        get_scalar_type(result),
        get_type_shaped_like(F32, result),
    )
    if name.startswith("fpto") and source == F16 and target.width > 32:
        narrow = _lower_conversion(builder, name, value, get_type_shaped_like(I32, result))
        return resize_integer(builder, narrow, result, signed=name == "fptosi")
    if name.endswith("tofp") and target == F16 and source.width > 32:
        return builder.fptrunc(_lower_conversion(builder, name, value, single), result)
    if name in _CONVERSIONS:
        return getattr(builder, _CONVERSIONS[name])(value, result)
    if name in ("fptosi", "fptoui"):
        # An out-of-range result is poison. `freeze` gives every later check the same value.
        converted = getattr(builder, name)(value, result)
        return insert_instruction(
            builder, ir.Instruction(builder.block, result, "freeze", [converted])
        )
    if name in ("index_cast", "index_castui"):
        return resize_integer(builder, value, result, signed=name == "index_cast")
    return None


def _lower_arithmetic(
    builder: Builder, name: str, operands: Sequence[Value], target: Target
) -> Value:
    """Emits the `arith` or `math` op `name` on `operands`. Returns None if it is unsupported."""
    x = operands[0]
    if name in _INSTRUCTIONS:
        return getattr(builder, _INSTRUCTIONS[name])(*operands)
    if name in _INTRINSICS:
        return call_intrinsic(builder, _INTRINSICS[name], operands)
    if name in _FLAGGED_INTRINSICS:
        return call_intrinsic(builder, _FLAGGED_INTRINSICS[name], [x, I1(0)])
    if name in integers.BINARY:
        return integers.BINARY[name](builder, *operands)
    if name in _INLINE and get_scalar_type(x.type) != F64:
        return _compute_widened(builder, partial(_INLINE[name], builder, target=target), F32, x)
    if name in _LIBM:
        return _call_libm(builder, name, *operands)
    if name == "rsqrt":
        return _compute_widened(builder, partial(_emit_rsqrt, builder), F32, x)
    if name in ("powf", "fpowi"):
        return _emit_power(builder, *operands)
    if name == "clampf":
        raised = _emit_float_min_max(builder, "maximum", x, operands[1], target)
        return _emit_float_min_max(builder, "minimum", raised, operands[2], target)
    if name in ("minimumf", "maximumf"):
        return _emit_float_min_max(builder, name[:-1], x, operands[1], target)
    if name == "flush_denormals":
        zero = call_intrinsic(builder, "copysign", [make_constant(x.type, 0.0), x])
        return builder.select(_classify_float(builder, "issubnormal", x), zero, x)
    return _classify_float(builder, name, x)


def _emit_float_min_max(builder: Builder, name: str, a: Value, b: Value, target: Target) -> Value:
    """Emits IEEE 754 `minimum` or `maximum`, as `name` says: NaN propagates, and -0 is less than 0.

    On Arm and RISC-V LLVM may abort on the intrinsic, flush denormals, or call C23's `fmaximum`,
    which few C libraries have. There the bits are compared, which needs no FPU either.
    """
    if not target.triple.startswith(("armv", "arm-", "thumb", "riscv")):
        return call_intrinsic(builder, name, [a, b])
    width = 8 * get_byte_width(get_scalar_type(a.type))
    integer_type = get_type_shaped_like(ir.IntType(width), a.type)
    infinity = builder.bitcast(make_constant(a.type, math.inf), integer_type)
    left, right = (builder.bitcast(operand, integer_type) for operand in (a, b))

    def is_nan(bits: Value) -> Value:
        magnitude = builder.and_(bits, make_constant(integer_type, (1 << width - 1) - 1))
        return builder.icmp_unsigned(">", magnitude, infinity)

    # As signed integers floats are in order, except that two negative ones are reversed.
    both_negative = builder.icmp_signed(
        "<", builder.and_(left, right), make_constant(integer_type, 0)
    )
    is_ordered_first = builder.icmp_signed(">" if name == "maximum" else "<", left, right)
    prefers_left = builder.and_(
        builder.xor(is_ordered_first, both_negative), builder.not_(is_nan(right))
    )
    return builder.bitcast(
        builder.select(builder.or_(prefers_left, is_nan(left)), left, right), a.type
    )


def _classify_float(builder: Builder, name: str, x: Value) -> Value | None:
    """Emits the test `name`, such as `isnan`, on `x`. Returns None if `name` is no such test."""
    # The masks of llvm.is.fpclass.
    classes = {
        "isnan": 0x003,
        "isinf": 0x204,
        "isfinite": 0x1F8,
        "isnormal": 0x108,
        "issubnormal": 0x090,
    }
    if name not in classes:
        return None
    return call_intrinsic(
        builder, "is.fpclass", [x, I32(classes[name])], get_type_shaped_like(I1, x.type)
    )


def _emit_rsqrt(builder: Builder, x: Value) -> Value:
    return builder.fdiv(make_constant(x.type, 1.0), call_intrinsic(builder, "sqrt", [x]))


def _emit_power(builder: Builder, base: Value, exponent: Value) -> Value:
    constant_exponent = get_constant_value(exponent)
    if constant_exponent is not None and constant_exponent in _UNROLLED_EXPONENTS:
        return _compute_widened(
            builder, partial(_emit_repeated_product, builder, int(constant_exponent)), F32, base
        )
    if constant_exponent == -1:
        return builder.fdiv(make_constant(base.type, 1.0), base)
    magnitude = call_intrinsic(builder, "fabs", [base])
    if constant_exponent == 0.5:  # unlike a root, it is positive for -0 and -infinity
        root = call_intrinsic(builder, "fabs", [call_intrinsic(builder, "sqrt", [base])])
        return builder.select(_classify_float(builder, "isinf", base), magnitude, root)
    if not isinstance(get_scalar_type(exponent.type), ir.IntType):
        return _call_libm(builder, "pow", base, exponent)
    # No float keeps the parity of a large exponent, which decides the sign.
    float_exponent = builder.sitofp(exponent, get_type_shaped_like(F64, exponent.type))
    power = _compute_widened(
        builder, lambda wide: _call_libm(builder, "pow", wide, float_exponent), F64, magnitude
    )
    is_odd = resize_integer(
        builder, exponent, get_type_shaped_like(I1, exponent.type), signed=False
    )
    return builder.select(is_odd, call_intrinsic(builder, "copysign", [power, base]), power)


def _emit_repeated_product(builder: Builder, count: int, x: Value) -> Value:
    product = x if count else make_constant(x.type, 1.0)
    for _ in range(count - 1):
        product = builder.fmul(product, x)
    return product


def _compute_widened(
    builder: Builder, compute: Callable[..., Value], min_type: Type, *operands: Value
) -> Value:
    """Applies `compute` to `operands`, extended to `min_type` if they are narrower, and truncates
    the result to their type.
    """
    value_type = operands[0].type
    if get_scalar_type(value_type) in (min_type, F64):
        return compute(*operands)
    wide = [
        builder.fpext(operand, get_type_shaped_like(min_type, value_type)) for operand in operands
    ]
    return builder.fptrunc(compute(*wide), value_type)


def _call_libm(builder: Builder, name: str, *operands: Value) -> Value:
    """Calls the C math function `name` on `operands`, lane by lane for vectors."""
    value_type = operands[0].type
    scalar = get_scalar_type(value_type)
    if scalar == F16:
        return _compute_widened(builder, partial(_call_libm, builder, name), F32, *operands)
    symbol = name if scalar == F64 else f"{name}f"
    function = declare_function(builder.module, symbol, scalar, [scalar] * len(operands))
    if name == "pow":  # LLVM would turn pow(8, x) into exp2(3 * x), and lose up to 40 ulp
        function.attributes.add("nobuiltin")
    function.attributes.add("readnone")
    function.attributes.add("nounwind")
    if value_type == scalar:
        return builder.call(function, operands)
    result = ir.Constant(value_type, ir.Undefined)
    for lane in map(I32, range(value_type.count)):
        scalars = [builder.extract_element(operand, lane) for operand in operands]
        result = builder.insert_element(result, builder.call(function, scalars), lane)
    return result
