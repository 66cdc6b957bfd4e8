"""Helpers for the shapes, slices and indices of both tensor and memref ops."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import DYNAMIC_INDEX, ShapedType
from xdsl.ir import Attribute, Operation

from memplan.errors import MemplanError

Shape = tuple[int, ...]


def merge_dynamic_values(static: Iterable[int], dynamic: Iterator[Any]) -> Shape:
    """Returns `static` with each dynamic entry replaced by the next value of `dynamic`."""
    return tuple(int(next(dynamic)) if entry == DYNAMIC_INDEX else entry for entry in static)


def resolve_mixed_property(op: Operation, name: str, dynamic: Iterator[Any]) -> Shape:
    """Returns the array property `name` of `op`, with its dynamic entries from `dynamic`."""
    return merge_dynamic_values(cast(Any, op.properties[name]).get_values(), dynamic)


def validate_sizes(sizes: Shape) -> Shape:
    if min(sizes, default=0) < 0:
        raise MemplanError(f"expected sizes of at least 0, got {list(sizes)}")
    return sizes


def resolve_shape(type_: Attribute, dynamic: Iterable[Any]) -> Shape:
    """Returns the shape of `type_`, with its dynamic sizes taken from `dynamic`."""
    return validate_sizes(merge_dynamic_values(cast(ShapedType, type_).get_shape(), iter(dynamic)))


def check_shape(type_: Attribute, shape: Sequence[int]) -> None:
    """Raises unless `shape` matches `type_`. An unranked type matches every shape."""
    if not isinstance(type_, ShapedType):
        return
    expected = type_.get_shape()
    if len(expected) != len(shape) or any(
        static not in (DYNAMIC_INDEX, size) for static, size in zip(expected, shape)
    ):
        raise MemplanError(f"expected {type_}, got the shape {list(shape)}")


def check_same_count(source: Sequence[int], result: Shape) -> Shape:
    """Returns the shape `result`, or raises if its element count differs from that of `source`."""
    if prod(validate_sizes(result)) != prod(source):
        raise MemplanError(f"cannot reshape {list(source)} to {list(result)}")
    return result


def get_reassociation(op: Operation) -> list[list[int]]:
    reassociation = cast(Any, op.properties["reassociation"])
    return [[axis.value.data for axis in group] for group in reassociation]


def resolve_slice(op: Operation, dynamic: Iterable[Any]) -> tuple[Shape, Shape, Shape]:
    """Returns the offsets, sizes and strides of `op`, with dynamic entries from `dynamic`."""
    operands = iter(dynamic)
    offsets = resolve_mixed_property(op, "static_offsets", operands)
    sizes = validate_sizes(resolve_mixed_property(op, "static_sizes", operands))
    return offsets, sizes, resolve_mixed_property(op, "static_strides", operands)


def check_slice(shape: Sequence[int], offsets: Shape, sizes: Shape, strides: Shape) -> None:
    if 0 in sizes:
        return
    for axis, (first, size, stride) in enumerate(zip(offsets, sizes, strides)):
        check_index(axis, first, shape[axis])
        check_index(axis, first + (size - 1) * stride, shape[axis])


def check_index(axis: int, index: int, size: int) -> None:
    if not 0 <= index < size:
        raise MemplanError(f"index {index} is out of range for axis {axis} of size {size}")


def validate_indices(shape: Sequence[int], indices: Sequence[Any]) -> tuple[Any, ...]:
    """Returns `indices`, checked against `shape`. Each is a scalar or a non-empty array."""
    for axis, (index, size) in enumerate(zip(indices, shape)):
        for extreme in (index.min(), index.max()) if isinstance(index, np.ndarray) else (index,):
            check_index(axis, extreme, size)
    return tuple(indices)


def get_dimension(shape: Sequence[int], axis: Any) -> np.int64:
    if not 0 <= axis < len(shape):
        raise MemplanError(f"expected an axis below the rank {len(shape)}, got {axis}")
    return np.int64(shape[axis])


def compute_row_major_strides(sizes: Sequence[int]) -> Shape:
    return tuple(prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
