"""The C calling convention for scalars and memrefs, in calls to and from C."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType
from xdsl.ir import Attribute

from memplan.codegen import buffers
from memplan.codegen.buffers import Lowered
from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.values import (
    F16,
    I1,
    VOID,
    Builder,
    Type,
    Value,
    declare_function,
    get_llvm_type,
    get_storage_type,
)
from memplan.dialects.arrays import to_dtype
from memplan.errors import MemplanError
from memplan.target import Target


def get_c_type(scalar: Attribute, target: Target) -> Type:
    """Returns the LLVM type in which C passes `scalar`.

    An `i1` is a `bool`. An `f16` is an `i16`, since C compilers disagree on half-precision types.
    """
    stored = get_storage_type(scalar, target)
    return ir.IntType(16) if stored == F16 else stored


def convert_from_c(builder: Builder, value: Value, result_type: Type) -> Value:
    return builder.trunc(value, I1) if result_type == I1 else builder.bitcast(value, result_type)


def get_extension_attributes(value_type: Type, target: Target, *, signed: bool) -> tuple[str, ...]:
    """Returns the `signext` or `zeroext` attribute that an argument of `value_type` needs, if any.
    RV64 sign-extends even a `uint32_t`.
    """
    if not isinstance(value_type, ir.IntType) or value_type.width > 32:
        return ()
    if value_type.width == 32:
        return ("signext",) if target.triple.startswith("riscv64") else ()
    return ("signext",) if signed else ("zeroext",)


def call_c(
    emitter: LLVMEmitter, symbol: str, op: Any, operands: Sequence[Lowered]
) -> Sequence[Lowered]:
    """Emits the call `op` of the C function `symbol`, and returns its results.

    A memref is passed as the address of its first element, then its dynamic sizes and strides.
    """
    if len(op.results) > 1 or any(
        isinstance(value_type, MemRefType) for value_type in op.result_types
    ):
        raise MemplanError(f"expected the C function {op.callee} to return at most one scalar")
    builder, target = emitter.builder, emitter.target
    arguments, extensions = [], {}
    for operand, value_type in zip(operands, op.operand_types):
        if isinstance(value_type, MemRefType):
            buffer = buffers.refine_type(emitter, operand, value_type)
            static_values = [
                None if size == DYNAMIC_INDEX else size for size in value_type.get_shape()
            ]
            static_values += buffers.get_static_strides(value_type) or ()
            sizes_and_strides = zip((*buffer.sizes, *buffer.strides), static_values)
            arguments += [
                buffer.pointer,
                *(
                    emitter.materialize_index(n)
                    for n, static_value in sizes_and_strides
                    if static_value is None
                ),
            ]
        else:
            argument_type = get_c_type(value_type, target)
            extensions[len(arguments)] = get_extension_attributes(
                argument_type, target, signed=to_dtype(value_type).kind == "i"
            )
            convert = builder.zext if operand.type == I1 else builder.bitcast
            arguments.append(convert(operand, argument_type))
    result = get_c_type(op.result_types[0], target) if op.results else VOID
    function = declare_function(
        builder.module, symbol, result, [argument.type for argument in arguments]
    )
    function.attributes.add("nobuiltin")  # it is the user's, even under a name from the C library
    value = builder.call(function, arguments, arg_attrs=extensions)
    return [
        convert_from_c(builder, value, get_llvm_type(value_type, target))
        for value_type in op.result_types
    ]
