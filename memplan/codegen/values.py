"""Maps IR types to LLVM types, and builds LLVM constants, declarations and intrinsic calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir
from xdsl.dialects import builtin
from xdsl.ir import Attribute

from memplan.errors import MemplanError
from memplan.target import Target

# llvmlite's values and builder get their members from decorators, which type checkers cannot read.
type Value = Any
type Builder = Any
type Type = Any
type Index = int | Value
"""A Python int where it is known at compile time, else a value of the index type."""

I1: Type = ir.IntType(1)
I8: Type = ir.IntType(8)
I32: Type = ir.IntType(32)
I64: Type = ir.IntType(64)
F16: Type = ir.HalfType()
F32: Type = ir.FloatType()
F64: Type = ir.DoubleType()
POINTER: Type = ir.PointerType()
VOID: Type = ir.VoidType()

_FLOATS = {
    builtin.BFloat16Type: ir.IntType(16),
    builtin.Float16Type: F16,
    builtin.Float32Type: F32,
    builtin.Float64Type: F64,
}
_FLOAT_BYTES = {F16: 2, F32: 4, F64: 8}


@dataclass(frozen=True)
class MemRefDescriptor:
    """A memref. `pointer` is to its first element, and `strides` count elements.

    `offset` is how many elements `pointer` lies past the base of the allocation, and `capacity`
    how many bytes follow that base. Only ops that reinterpret a memref need either.
    """

    pointer: Value
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    element_type: Attribute
    offset: Index = 0
    capacity: Index = 0


def get_index_type(target: Target) -> Type:
    return ir.IntType(8 * target.pointer_bytes)


def format_index_overflow(value: int) -> str:
    return f"expected an index, a size or a stride that fits in the target's 32 bits, got {value}"


def check_index_fits(value: int, index_llvm_type: Type) -> int:
    """Returns `value`, or raises if it overflows a 32-bit index type."""
    if (
        index_llvm_type.width < 64
        and not -(1 << index_llvm_type.width - 1) <= value < 1 << index_llvm_type.width - 1
    ):
        raise MemplanError(format_index_overflow(value))
    return value


def get_llvm_type(scalar: Attribute, target: Target) -> Type:
    """Returns the LLVM type of `scalar` in a register."""
    if type(scalar) in _FLOATS:
        return _FLOATS[type(scalar)]
    if type(scalar) is builtin.IndexType:
        return get_index_type(target)
    if isinstance(scalar, builtin.IntegerType) and 1 <= scalar.width.data <= 64:
        return ir.IntType(scalar.width.data)
    raise MemplanError(f"expected bf16, f16, f32, f64, index or an integer up to i64, got {scalar}")


def get_storage_type(scalar: Attribute, target: Target) -> Type:
    """Returns the LLVM type of `scalar` in memory, where an integer is widened to a power of two of
    bytes.
    """
    value_type = get_llvm_type(scalar, target)
    return (
        ir.IntType(8 * get_byte_width(value_type))
        if isinstance(value_type, ir.IntType)
        else value_type
    )


def get_byte_width(scalar: Type) -> int:
    if isinstance(scalar, ir.IntType):
        return max(8, 1 << (scalar.width - 1).bit_length()) // 8
    return _FLOAT_BYTES[scalar]


def get_scalar_type(value_type: Type) -> Type:
    return value_type.element if isinstance(value_type, ir.VectorType) else value_type


@cache
def get_vector_type(element: Type, lanes: int) -> Type:
    """Returns the vector type of `lanes` values of `element`. It is cached, so that llvmlite
    formats each type only once.
    """
    return ir.VectorType(element, lanes)


def get_type_shaped_like(element: Type, reference: Type) -> Type:
    """Returns `element`, or a vector of it with `reference`'s lane count if `reference` is a
    vector.
    """
    return (
        get_vector_type(element, reference.count)
        if isinstance(reference, ir.VectorType)
        else element
    )


class _VectorConstant(ir.FormattedConstant):
    """A vector constant in LLVM's `splat` or `poison` syntax. `scalar` is the value of a splat's
    lanes.
    """

    def __init__(self, vector: Type, text: str, scalar: Value = None) -> None:
        super().__init__(vector.element, text)  # a vector type would split the text
        self.type, self.scalar = vector, scalar


def _make_splat_constant(vector: Type, scalar: Value) -> Value:
    return _VectorConstant(vector, f"splat ({scalar})", scalar)


def make_constant(value_type: Type, value: int | float) -> Value:
    """Returns the constant `value` of `value_type`, splatted if that is a vector type."""
    scalar = ir.Constant(get_scalar_type(value_type), value)
    return (
        _make_splat_constant(value_type, scalar)
        if isinstance(value_type, ir.VectorType)
        else scalar
    )


def get_constant_value(value: Value) -> int | float | None:
    """Returns the Python number in the scalar or splat constant `value`, or None for any other
    value.
    """
    scalar = value.scalar if isinstance(value, _VectorConstant) else value
    payload = scalar.constant if isinstance(scalar, ir.Constant) else None
    return payload if isinstance(payload, int | float) else None


def emit_splat(builder: Builder, scalar: Value, lanes: int) -> Value:
    vector = get_vector_type(scalar.type, lanes)
    if isinstance(scalar, ir.Constant):
        return _make_splat_constant(vector, scalar)
    undefined = _get_poison(vector)
    first = builder.insert_element(undefined, scalar, I32(0))
    return builder.shuffle_vector(first, undefined, _get_broadcast_mask(lanes))


@cache
def _get_poison(vector: Type) -> Value:
    return _VectorConstant(vector, "poison")


@cache
def _get_broadcast_mask(lanes: int) -> Value:
    return ir.Constant(ir.VectorType(I32, lanes), 0)


def resize_integer(builder: Builder, value: Value, result_type: Type, *, signed: bool) -> Value:
    """Extends or truncates the integer or integer vector `value` to `result_type`."""
    source_width, result_width = (
        get_scalar_type(value.type).width,
        get_scalar_type(result_type).width,
    )
    if source_width == result_width:
        return value
    if source_width > result_width:
        return builder.trunc(value, result_type)
    return builder.sext(value, result_type) if signed else builder.zext(value, result_type)


def load_element(builder: Builder, pointer: Value, scalar: Attribute, target: Target) -> Value:
    """Loads a value of the IR type `scalar` from `pointer`, and converts it to its register
    type.
    """
    value_type, stored = get_llvm_type(scalar, target), get_storage_type(scalar, target)
    value = builder.load(pointer, typ=stored, align=get_byte_width(stored))
    if value_type == I1:
        return builder.icmp_unsigned("!=", value, stored(0))
    return value if value_type == stored else builder.trunc(value, value_type)


def store_element(builder: Builder, value: Value, pointer: Value) -> None:
    """Extends `value` to its storage type, and stores it at `pointer`."""
    width = get_byte_width(value.type)
    if isinstance(value.type, ir.IntType):
        value = resize_integer(builder, value, ir.IntType(8 * width), signed=value.type != I1)
    builder.store(value, pointer, align=width)


def declare_function(
    module: ir.Module, name: str, result: Type, parameters: Sequence[Type]
) -> Value:
    """Returns the function `name` of `module`, declaring it on first use. Raises if its type
    conflicts.
    """
    function_type = ir.FunctionType(result, parameters)
    if name not in module.globals:
        return ir.Function(module, function_type, name)
    if getattr(module.globals[name], "ftype", None) != function_type:
        raise MemplanError(f"the external function @{name} needs another name: C has one already")
    return module.globals[name]


def call_intrinsic(
    builder: Builder,
    name: str,
    arguments: Sequence[Value],
    result: Type | None = None,
    overloads: Sequence[Type] | None = None,
) -> Value:
    """Calls `llvm.<name>`, whose result and one overloaded type default to the first argument's."""
    types = [argument.type for argument in arguments]
    suffixes = [
        _get_intrinsic_suffix(overload)
        for overload in (types[:1] if overloads is None else overloads)
    ]
    full_name = ".".join(["llvm", name, *suffixes])
    function = declare_function(
        builder.module, full_name, types[0] if result is None else result, types
    )
    return builder.call(function, arguments)


def _get_intrinsic_suffix(value_type: Type) -> str:
    if isinstance(value_type, ir.VectorType):
        return f"v{value_type.count}{value_type.element.intrinsic_name}"
    return "p0" if isinstance(value_type, ir.PointerType) else value_type.intrinsic_name
