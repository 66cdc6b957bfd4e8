"""Converts between the caller's arrays and the interpreter's values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import MemRefType, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute

from memplan.dialects.arrays import to_dtype
from memplan.dialects.memory import CAPTURES, StorageType
from memplan.errors import MemplanError
from memplan.runtime.debug.memrefs import copy
from memplan.runtime.debug.shapes import check_shape
from memplan.runtime.debug.storage import Storage, View, is_dense


def to_interpreter_value(argument: Any, type_: Attribute) -> Any:
    """Converts `argument` to a value of `type_`. A memref aliases it if their layouts match."""
    if isinstance(type_, StorageType):
        return Storage(np.frombuffer(argument, np.uint8))
    if not isinstance(type_, TensorType | MemRefType):
        return np.asarray(argument).astype(to_dtype(type_)).reshape(())[()]
    array, dtype = np.asarray(argument), to_dtype(type_.element_type)
    if array.dtype != dtype:
        raise MemplanError(f"expected {type_}, got elements of {array.dtype}")
    check_shape(type_, array.shape)
    if isinstance(type_, TensorType):
        return array
    if array.flags.c_contiguous and (
        is_dense(type_) or View.from_array(array).has_layout_of(type_)
    ):
        return View.from_array(array) if is_dense(type_) else View.from_array(array).cast_to(type_)
    buffer = View.allocate(type_, array.shape)
    copy(array, buffer)
    return buffer


def write_back(argument: Any, value: Any) -> None:
    """Copies the memref `value` back to `argument`, if `to_interpreter_value` had to copy it."""
    if not isinstance(value, View) or not isinstance(argument, np.ndarray):
        return
    if argument.flags.writeable and not np.may_share_memory(argument, value.as_readable_array()):
        argument[...] = value.as_readable_array()


def export_results(returned: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Converts `returned` to NumPy scalars, and arrays that alias no argument or other result."""
    used_ids, results = set(map(id, arguments)), list[Any]()
    for value in returned:
        array = _to_array(value)
        if isinstance(array, np.ndarray):
            flags = array.flags
            # Avoid a copy where possible: packed weights are large, and most own their data.
            is_unshared = flags.owndata and flags.c_contiguous and id(array) not in used_ids
            used_ids.add(id(array))
            array = array if is_unshared else array.copy()
        results.append(array)
    return tuple(results)


def _to_array(value: Any) -> Any:
    if isinstance(value, View):
        return value.as_readable_array()
    return value.bytes if isinstance(value, Storage) else value


def call_external(
    declaration: FuncOp, function: Callable[..., Any], operands: Sequence[Any]
) -> list[Any]:
    """Calls the Python `function` for `declaration`, and returns its converted results."""
    for operand, attrs in zip(operands, declaration.arg_attrs or ()):
        if CAPTURES in attrs.data and isinstance(operand, View):
            operand.storage.captured = True
    returned = function(*map(to_python_argument, operands))
    return convert_returned_values(
        returned, declaration.function_type.outputs.data, f"@{declaration.sym_name.data}"
    )


def convert_returned_values(returned: Any, types: Sequence[Attribute], source: str) -> list[Any]:
    """Converts what a Python function `returned` to values of `types`. Errors name `source`."""
    results = (returned,) if len(types) == 1 else tuple(returned or ()) if types else ()
    if len(results) != len(types):
        raise MemplanError(f"expected {len(types)} results from {source}, got {len(results)}")
    # The function may write a tensor's array again on its next call.
    values = [
        to_interpreter_value(np.array(result) if isinstance(type_, TensorType) else result, type_)
        for result, type_ in zip(results, types)
    ]
    for value in values:
        if isinstance(value, View):
            value.storage.is_external_result = True
    return values


def to_python_argument(value: Any) -> Any:
    """Converts `value` for a Python function. A tensor becomes a read-only view."""
    if isinstance(value, np.ndarray):
        return np.broadcast_to(value, value.shape)  # read-only
    return value.item() if isinstance(value, np.generic) else _to_array(value)
