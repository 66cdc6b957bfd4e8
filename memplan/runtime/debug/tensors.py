"""Executes the tensor ops. A tensor is an array that is never written, so results may alias."""

from collections.abc import Callable
from math import prod
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.dialects.builtin import DYNAMIC_INDEX, IntegerAttr, TensorType
from xdsl.ir import Operation

from memplan.dialects.arrays import to_dtype
from memplan.errors import MemplanError
from memplan.runtime.debug import shapes
from memplan.runtime.debug.storage import POISON


def _get_result_type(op: Operation) -> TensorType:
    return cast(TensorType, op.results[0].type)


def _run_empty(op: Operation, *sizes: Any) -> np.ndarray:
    """Returns a tensor of poison values, so that reading it shows in the results."""
    dtype = to_dtype(_get_result_type(op).element_type)
    poison = np.full(dtype.itemsize, POISON, np.uint8).view(dtype)[0]
    return np.broadcast_to(poison, shapes.resolve_shape(_get_result_type(op), sizes))


def _run_alloc_tensor(op: Operation, *operands: Any) -> np.ndarray:
    copied = [operand for operand in operands if isinstance(operand, np.ndarray)]
    return copied[0] if copied else _run_empty(op, *operands)


def _run_cast(op: Operation, source: np.ndarray) -> np.ndarray:
    shapes.check_shape(_get_result_type(op), source.shape)
    return source


def _reshape_checked(op: Operation, source: np.ndarray, shape: shapes.Shape) -> np.ndarray:
    return _run_cast(op, source.reshape(shapes.check_same_count(source.shape, shape)))


def _run_collapse_shape(op: Operation, source: np.ndarray) -> np.ndarray:
    return source.reshape(
        [prod(source.shape[a] for a in group) for group in shapes.get_reassociation(op)]
    )


def _run_expand_shape(op: Operation, source: np.ndarray, *sizes: Any) -> np.ndarray:
    return _reshape_checked(
        op, source, shapes.resolve_mixed_property(op, "static_output_shape", iter(sizes))
    )


def create_slice_view(op: Operation, array: np.ndarray, dynamic: tuple[Any, ...]) -> np.ndarray:
    """Returns the view of `array` that the offsets, sizes and strides of `op` select."""
    offsets, sizes, strides = shapes.resolve_slice(op, dynamic)
    shapes.check_slice(array.shape, offsets, sizes, strides)
    origin = array[(*(slice(offset, None) for offset in offsets), ...)]
    return as_strided(origin, sizes, [a * b for a, b in zip(array.strides, strides)])


def _run_extract_slice(op: Operation, source: np.ndarray, *dynamic: Any) -> np.ndarray:
    view = create_slice_view(op, source, dynamic)
    static = cast(Any, op.properties["static_sizes"]).get_values()
    dynamic_sizes = [size for size, entry in zip(view.shape, static) if entry == DYNAMIC_INDEX]
    if _get_result_type(op).get_num_dims() == view.ndim:
        return _run_cast(op, view)
    return _reshape_checked(op, view, shapes.resolve_shape(_get_result_type(op), dynamic_sizes))


def insert_slice(
    op: Operation, source: np.ndarray, destination: np.ndarray, *dynamic: Any
) -> np.ndarray:
    result = destination.copy()
    view = create_slice_view(op, result, dynamic)
    if source.squeeze().shape != view.squeeze().shape:
        raise MemplanError(f"expected a slice of {list(view.shape)}, got {list(source.shape)}")
    view[...] = source.reshape(view.shape)
    return result


def _run_insert(op: Operation, value: Any, destination: np.ndarray, *indices: Any) -> np.ndarray:
    result = destination.copy()
    result[shapes.validate_indices(destination.shape, indices)] = value
    return result


def _run_concat(op: Operation, *inputs: np.ndarray) -> np.ndarray:
    axis = cast(IntegerAttr, op.properties["dim"]).value.data
    if len({array.shape[:axis] + array.shape[axis + 1 :] for array in inputs}) > 1:
        actual = [list(array.shape) for array in inputs]
        raise MemplanError(f"expected shapes that differ only on axis {axis}, got {actual}")
    return np.concatenate(inputs, axis)


def compute_padding(
    op: Operation, source: np.ndarray, *dynamic: Any
) -> tuple[shapes.Shape, Any, Any]:
    """Returns the result shape of a `tensor.pad`, the index of its interior, and the source data.

    A negative amount crops: element `i` is the source's element `i - low`, where that exists.
    """
    operands = iter(dynamic)
    low, high = (
        shapes.resolve_mixed_property(op, f"static_{side}", operands) for side in ("low", "high")
    )
    shape = shapes.validate_sizes(tuple(map(sum, zip(low, source.shape, high))))
    shapes.check_shape(_get_result_type(op), shape)
    interior = tuple(slice(max(0, a), max(0, a + size)) for a, size in zip(low, source.shape))
    source_index = (slice(max(0, -a), max(0, size - a)) for a, size in zip(low, shape))
    return shape, interior, source[(*source_index, ...)]


TENSOR_OPS: dict[str, Callable[..., Any]] = {
    "bufferization.alloc_tensor": _run_alloc_tensor,
    "tensor.bitcast": lambda op, source: source.view(to_dtype(_get_result_type(op).element_type)),
    "tensor.cast": _run_cast,
    "tensor.collapse_shape": _run_collapse_shape,
    "tensor.concat": _run_concat,
    "tensor.dim": lambda op, source, axis: shapes.get_dimension(source.shape, axis),
    "tensor.empty": _run_empty,
    "tensor.expand_shape": _run_expand_shape,
    "tensor.extract": lambda op, source, *indices: source[
        shapes.validate_indices(source.shape, indices)
    ],
    "tensor.extract_slice": _run_extract_slice,
    "tensor.from_elements": lambda op, *elements: np.array(
        elements, to_dtype(_get_result_type(op).element_type)
    ).reshape(_get_result_type(op).get_shape()),
    "tensor.insert": _run_insert,
    "tensor.insert_slice": insert_slice,
    "tensor.rank": lambda op, source: np.int64(source.ndim),
    "tensor.reshape": lambda op, source, shape: _reshape_checked(op, source, tuple(shape.tolist())),
    "tensor.splat": lambda op, value, *sizes: np.broadcast_to(
        value, shapes.resolve_shape(_get_result_type(op), sizes)
    ),
}
