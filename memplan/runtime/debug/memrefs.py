"""Executes the memref ops that neither allocate nor free: views, loads, stores and copies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import AffineMapAttr, MemRefType
from xdsl.ir import Operation

from memplan.analysis.scalars import apply_atomic_rmw, apply_map
from memplan.dialects.values import get_shape
from memplan.errors import MemplanError
from memplan.interfaces.shapes import get_kept_axes
from memplan.passes.memref_types import find_innermost_axis
from memplan.runtime.debug import shapes
from memplan.runtime.debug.storage import View


def _get_result_type(op: Operation) -> MemRefType:
    return cast(MemRefType, op.results[0].type)


def _run_subview(op: Operation, source: View, *dynamic: Any) -> View:
    offsets, sizes, steps = shapes.resolve_slice(op, dynamic)
    shapes.check_slice(source.sizes, offsets, sizes, steps)
    strides = [stride * step for stride, step in zip(source.strides, steps)]
    kept_axes = get_kept_axes(op)
    return replace(
        source,
        offset=source.offset + sum(a * b for a, b in zip(offsets, source.strides)),
        sizes=tuple(sizes[axis] for axis in kept_axes),
        strides=tuple(strides[axis] for axis in kept_axes),
    )


def _run_collapse_shape(op: Operation, source: View) -> View:
    sizes, strides = [], []
    for group in shapes.get_reassociation(op):
        non_unit_axes = [axis for axis in group if source.sizes[axis] > 1]
        non_unit_axes = non_unit_axes or [find_innermost_axis(group, get_shape(op.operands[0]))]
        for outer, inner in pairwise(non_unit_axes):
            dense = source.strides[outer] == source.strides[inner] * source.sizes[inner]
            if not dense and 0 not in source.sizes:
                raise MemplanError(f"cannot collapse axes {group} of strides {source.strides}")
        sizes.append(prod(source.sizes[axis] for axis in group))
        strides.append(source.strides[non_unit_axes[-1]])
    return replace(source, sizes=tuple(sizes), strides=tuple(strides))


def _run_expand_shape(op: Operation, source: View, *dynamic: Any) -> View:
    sizes = shapes.resolve_mixed_property(op, "static_output_shape", iter(dynamic))
    strides: list[int] = []
    for group, size, stride in zip(shapes.get_reassociation(op), source.sizes, source.strides):
        group_sizes = shapes.check_same_count([size], tuple(sizes[axis] for axis in group))
        strides += [stride * inner for inner in shapes.compute_row_major_strides(group_sizes)]
    return replace(
        source, sizes=sizes, strides=tuple(strides) or shapes.compute_row_major_strides(sizes)
    )


def _run_reshape(op: Operation, source: View, shape: View) -> View:
    sizes = shapes.check_same_count(source.sizes, tuple(shape.as_readable_array().tolist()))
    shapes.check_shape(_get_result_type(op), sizes)
    return replace(source, sizes=sizes, strides=shapes.compute_row_major_strides(sizes))


def _run_transpose(op: Operation, source: View) -> View:
    permutation = cast(AffineMapAttr, op.properties["permutation"]).data
    sizes, strides = (permutation.eval(axes, ()) for axes in (source.sizes, source.strides))
    return replace(source, sizes=sizes, strides=strides)


def _run_reinterpret_cast(op: Operation, source: View, *dynamic: Any) -> View:
    (offset,), sizes, strides = shapes.resolve_slice(op, dynamic)
    return replace(source, offset=offset, sizes=sizes, strides=strides).check_in_bounds()


def _run_view(op: Operation, source: View, shift: Any, *dynamic: Any) -> View:
    sizes = shapes.resolve_shape(_get_result_type(op), dynamic)
    view = View.from_type(_get_result_type(op), sizes, source.storage, source.start + int(shift))
    end = int(shift) + prod(sizes) * view.dtype.itemsize
    if shift < 0 or (end > source.sizes[0] and 0 not in sizes):
        raise MemplanError(f"bytes {shift} to {end} lie outside {source.sizes[0]} bytes")
    return view


def _extract_strided_metadata(op: Operation, source: View) -> tuple[Any, ...]:
    layout = (source.offset, *source.sizes, *source.strides)
    return replace(source, offset=0, sizes=(), strides=()), *map(np.int64, layout)


def _extract_aligned_pointer(op: Operation, source: View) -> np.int64:
    source.storage.captured = True
    return np.int64(source.storage.bytes.ctypes.data + source.base)


def _compute_subscripts(op: Operation, buffer: View, indices: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the bounds-checked `indices`, after applying the map of an affine op."""
    if "map" in op.properties:
        indices = apply_map(op.properties["map"], indices)
    return shapes.validate_indices(buffer.sizes, indices)


def _load(op: Operation, buffer: View, *indices: Any) -> Any:
    return buffer.as_readable_array()[_compute_subscripts(op, buffer, indices)]


def _store(op: Operation, value: Any, buffer: View, *indices: Any) -> tuple[()]:
    buffer.as_writable_array()[_compute_subscripts(op, buffer, indices)] = value
    return ()


def _run_atomic_rmw(op: Operation, value: Any, buffer: View, *indices: Any) -> Any:
    old = _load(op, buffer, *indices)
    _store(
        op,
        apply_atomic_rmw(op.properties["kind"], op.results[0].type, old, value),
        buffer,
        *indices,
    )
    return old


def copy(source: np.ndarray, target: View) -> tuple[()]:
    if source.shape != target.sizes:
        raise MemplanError(f"cannot copy the shape {list(source.shape)} to {list(target.sizes)}")
    target.as_writable_array()[...] = source
    return ()


def _run_materialize_in_destination(op: Operation, source: np.ndarray, target: Any) -> Any:
    """Copies the tensor `source` into `target` if that is a memref, or else returns `source`."""
    return copy(source, target) if isinstance(target, View) else source


def _to_buffer(op: Operation, tensor: np.ndarray) -> View:
    buffer = View.allocate(_get_result_type(op), tensor.shape)
    copy(tensor, buffer)
    return buffer


MEMREF_OPS: dict[str, Callable[..., Any]] = {
    "affine.load": _load,
    "affine.store": _store,
    "bufferization.materialize_in_destination": _run_materialize_in_destination,
    "bufferization.to_buffer": _to_buffer,
    "bufferization.to_tensor": lambda op, source: source.as_readable_array().copy(),
    "memref.assume_alignment": lambda op, source: (source,) * len(op.results),
    "memref.atomic_rmw": _run_atomic_rmw,
    "memref.cast": lambda op, source: source.cast_to(_get_result_type(op)),
    "memref.collapse_shape": _run_collapse_shape,
    "memref.copy": lambda op, source, target: copy(source.as_readable_array(), target),
    "memref.dim": lambda op, source, axis: shapes.get_dimension(source.sizes, axis),
    "memref.expand_shape": _run_expand_shape,
    "memref.extract_aligned_pointer_as_index": _extract_aligned_pointer,
    "memref.extract_strided_metadata": _extract_strided_metadata,
    "memref.load": _load,
    "memref.memory_space_cast": lambda op, source: source,
    "memref.rank": lambda op, source: np.int64(len(source.sizes)),
    "memref.reinterpret_cast": _run_reinterpret_cast,
    "memref.reshape": _run_reshape,
    "memref.store": _store,
    "memref.subview": _run_subview,
    "memref.transpose": _run_transpose,
    "memref.view": _run_view,
}
