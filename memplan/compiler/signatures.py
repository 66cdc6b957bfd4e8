"""Converts the argument and result types of IR functions to the plain data that executors use."""

from dataclasses import replace

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    MemRefType,
    NoneAttr,
    TensorType,
    i8,
)
from xdsl.ir import Attribute, BlockArgument, Operation

from memplan.analysis.sizes.declared_bounds import parse_declared_bounds
from memplan.analysis.sizes.integers import get_type_range
from memplan.dialects.arrays import to_dtype
from memplan.dialects.locations import create_error_at, format_location
from memplan.dialects.memory import StorageType
from memplan.errors import MemplanError
from memplan.runtime import signature
from memplan.runtime.signature import ValueType


def convert_type(ir_type: Attribute, op: Operation) -> ValueType:
    """Returns the `ValueType` of `ir_type`. An unsupported type is reported at the location of
    `op`.
    """
    try:
        return _convert_type(ir_type)
    except MemplanError as error:
        raise create_error_at(op, error.message) from None


def convert_argument_type(function: func.FuncOp, argument: BlockArgument) -> ValueType:
    """Returns the `ValueType` of `argument`, with the bounds that `function` declares for it."""
    converted = convert_type(argument.type, function)
    bounds = () if converted.is_storage else parse_declared_bounds(function, argument)
    if (
        converted.shape is None
        and converted.dtype.kind == "u"
        and bounds == [get_type_range(argument.type)]
    ):
        bounds = ()  # the analyses treat the bits as signed, so this range admits every value
    return replace(converted, bounds=tuple((interval.low, interval.high) for interval in bounds))


def convert_function_type(function: func.FuncOp) -> signature.FunctionType:
    inputs, results = (
        tuple(convert_type(ir_type, function) for ir_type in types)
        for types in (function.function_type.inputs, function.function_type.outputs)
    )
    return signature.FunctionType(
        function.sym_name.data, format_location(function), inputs, results
    )


def _convert_type(ir_type: Attribute) -> ValueType:
    if isinstance(ir_type, StorageType):
        return ValueType(str(ir_type), to_dtype(i8), (None,), by_reference=True, is_storage=True)
    if not isinstance(ir_type, TensorType | MemRefType):
        return ValueType(str(ir_type), to_dtype(ir_type))
    shape = tuple(None if size == DYNAMIC_INDEX else size for size in ir_type.get_shape())
    row_major_type = ValueType(str(ir_type), to_dtype(ir_type.element_type), shape)
    if isinstance(ir_type, TensorType):
        return row_major_type
    if isinstance(ir_type.layout, NoneAttr):
        return replace(row_major_type, by_reference=True)
    if (strides := ir_type.get_strides()) is None:
        raise MemplanError(f"expected a strided layout, got {ir_type}")
    return replace(
        row_major_type, strides=tuple(strides), offset=ir_type.get_offset() or 0, by_reference=True
    )
