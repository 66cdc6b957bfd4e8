"""Lowers the memref ops that create a view, with checks that the view is within its source.

Every buffer is therefore valid, and an access needs to check only its own indices. A handler takes
the emitter, the op and its operands, with constant indices as Python ints.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType

from memplan.codegen import buffers
from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.integers import resize_saturating
from memplan.codegen.values import Index, MemRefDescriptor
from memplan.dialects.locations import format_value_name
from memplan.interfaces.shapes import get_kept_axes, get_reassociation
from memplan.passes.memref_types import find_innermost_axis


def merge_static_and_dynamic(static: Sequence[int], dynamic: Iterator[Index]) -> tuple[Index, ...]:
    """Returns `static` with each `DYNAMIC_INDEX` replaced by the next value of `dynamic`."""
    return tuple(next(dynamic) if value == DYNAMIC_INDEX else value for value in static)


def require_nonnegative_sizes(emitter: LLVMEmitter, sizes: Sequence[Index], name: str) -> None:
    for axis, size in enumerate(sizes):
        message = f"expected a size of at least 0 in dimension {axis} of {name}, got "
        emitter.require(emitter.compare(size, ">=", 0), message, size)


def compute_byte_range(
    emitter: LLVMEmitter, buffer: MemRefDescriptor, name: str
) -> tuple[Index, Index]:
    """Returns the start and end of a nonempty `buffer`, in bytes from its base. Overflow messages
    use `name`.
    """
    description = f"the size of {name}"
    low = high = buffer.offset
    for size, stride in zip(buffer.sizes, buffer.strides):
        span = emitter.emit_checked_op("mul", emitter.sub(size, 1), stride, description)
        low = emitter.emit_checked_op(
            "add", low, emitter.emit_min_or_max("min", span, 0), description
        )
        high = emitter.emit_checked_op(
            "add", high, emitter.emit_min_or_max("max", span, 0), description
        )
    width = buffers.get_element_bytes(emitter, buffer.element_type)
    end = emitter.emit_checked_op("add", high, 1, description)
    return emitter.emit_checked_op("mul", low, width, description), emitter.emit_checked_op(
        "mul", end, width, description
    )


def compute_dense_bytes(emitter: LLVMEmitter, buffer: MemRefDescriptor, name: str) -> Index:
    """Returns the byte size of a contiguous buffer of `buffer`'s shape. Overflow messages use
    `name`.
    """
    width = buffers.get_element_bytes(emitter, buffer.element_type)
    return emitter.emit_checked_product([width, *buffer.sizes], f"the size of {name}")


def _get_offsets_sizes_strides(op: Any, dynamic: Sequence[Index]) -> list[tuple[Index, ...]]:
    remaining_operands = iter(dynamic)
    names = ("static_offsets", "static_sizes", "static_strides")
    return [
        merge_static_and_dynamic(op.properties[name].get_values(), remaining_operands)
        for name in names
    ]


def _lower_subview(
    emitter: LLVMEmitter, op: Any, source: MemRefDescriptor, *dynamic: Index
) -> MemRefDescriptor:
    offsets, sizes, steps = _get_offsets_sizes_strides(op, dynamic)
    name = format_value_name(op.results[0])
    require_nonnegative_sizes(emitter, sizes, name)
    for axis, (extent, first, size, step) in enumerate(zip(source.sizes, offsets, sizes, steps)):
        # A sum that wraps is negative, since `first` is checked too.
        last = emitter.add(
            first, emitter.emit_checked_op("mul", emitter.sub(size, 1), step, f"the end of {name}")
        )
        inside = emitter.emit_all(
            [emitter.is_in_range(first, extent), emitter.is_in_range(last, extent)]
        )
        emitter.require(
            inside is True or emitter.emit_any([inside, emitter.is_empty(sizes)]),
            *(f"the slice {name} is out of bounds: it spans ", first, " to ", last),
            *(f" in dimension {axis}, of size ", extent),
        )
    kept_axes = get_kept_axes(op)
    return replace(
        buffers.advance_buffer(emitter, source, emitter.emit_dot_product(offsets, source.strides)),
        sizes=tuple(sizes[axis] for axis in kept_axes),
        strides=tuple(emitter.mul(source.strides[axis], steps[axis]) for axis in kept_axes),
    )


def _lower_collapse_shape(
    emitter: LLVMEmitter, op: Any, source: MemRefDescriptor
) -> MemRefDescriptor:
    sizes, strides = [], []
    for group in get_reassociation(op):
        group_sizes = tuple(source.sizes[axis] for axis in group)
        steps = tuple(source.strides[axis] for axis in group)
        merged = replace(source, sizes=group_sizes, strides=steps)
        stride = source.strides[find_innermost_axis(group, op.src.type.get_shape())]
        if (
            buffers.has_strides(
                emitter, merged, emitter.compute_row_major_strides(group_sizes, stride)
            )
            is not True
        ):
            stride = _select_innermost_stride(emitter, group_sizes, steps, stride)
            dense = buffers.has_strides(
                emitter, merged, emitter.compute_row_major_strides(group_sizes, stride)
            )
            emitter.require(
                emitter.emit_any([dense, emitter.is_empty(source.sizes)]),
                f"cannot collapse dimensions {group} of {format_value_name(op.src)}: they are "
                "not contiguous",
            )
        sizes.append(
            emitter.emit_checked_product(
                group_sizes, f"the size of {format_value_name(op.results[0])}"
            )
        )
        strides.append(stride)
    if not sizes:
        _require_same_count(emitter, op, source.sizes, ())
    return replace(source, sizes=tuple(sizes), strides=tuple(strides))


def _select_innermost_stride(
    emitter: LLVMEmitter, sizes: Sequence[Index], strides: Sequence[Index], default: Index
) -> Index:
    """Returns the stride of the last axis whose size is not 1, or `default` if there is none."""
    result = default
    for size, stride in zip(sizes, strides):
        result = emitter.select(emitter.compare(size, "==", 1), result, stride)
    return result


def _require_same_count(
    emitter: LLVMEmitter, op: Any, old: Sequence[Index], new: Sequence[Index]
) -> None:
    name = format_value_name(op.results[0])
    old_count, new_count = (
        emitter.emit_checked_product(sizes, f"the size of {name}") for sizes in (old, new)
    )
    message = ("cannot reshape ", old_count, " elements into the ", new_count, f" of {name}")
    emitter.require(emitter.compare(old_count, "==", new_count), *message)


def _lower_expand_shape(
    emitter: LLVMEmitter, op: Any, source: MemRefDescriptor, *dynamic: Index
) -> MemRefDescriptor:
    sizes = merge_static_and_dynamic(op.static_output_shape.get_values(), iter(dynamic))
    require_nonnegative_sizes(emitter, sizes, format_value_name(op.results[0]))
    strides: list[Index] = []
    for group, size, stride in zip(get_reassociation(op), source.sizes, source.strides):
        group_sizes = [sizes[axis] for axis in group]
        _require_same_count(emitter, op, [size], group_sizes)
        strides += emitter.compute_row_major_strides(group_sizes, stride)
    if not strides:
        _require_same_count(emitter, op, (), sizes)
    return replace(
        source, sizes=sizes, strides=tuple(strides) or emitter.compute_row_major_strides(sizes)
    )


def _lower_reshape(
    emitter: LLVMEmitter, op: Any, source: MemRefDescriptor, shape: MemRefDescriptor
) -> MemRefDescriptor:
    result, name = op.results[0].type, format_value_name(op.results[0])
    rank = result.get_num_dims()
    (size_count,) = shape.sizes
    emitter.require(
        emitter.compare(size_count, "==", rank),
        f"expected {rank} sizes for {name}, got ",
        size_count,
    )
    loaded = (buffers.load(emitter, shape, [axis]) for axis in range(rank))
    sizes = tuple(resize_saturating(emitter.builder, size, emitter.index_type) for size in loaded)
    require_nonnegative_sizes(emitter, sizes, name)
    sizes = buffers.refine_shape(emitter, replace(source, sizes=sizes), result).sizes
    _require_same_count(emitter, op, source.sizes, sizes)
    emitter.require(buffers.is_dense(emitter, source), f"expected a contiguous source for {name}")
    return replace(source, sizes=sizes, strides=emitter.compute_row_major_strides(sizes))


def _lower_transpose(emitter: LLVMEmitter, op: Any, source: MemRefDescriptor) -> MemRefDescriptor:
    order = [result.position for result in op.properties["permutation"].data.results]
    sizes, strides = (
        tuple(values[axis] for axis in order) for values in (source.sizes, source.strides)
    )
    return replace(source, sizes=sizes, strides=strides)


def _lower_reinterpret_cast(
    emitter: LLVMEmitter, op: Any, source: MemRefDescriptor, *dynamic: Index
) -> MemRefDescriptor:
    (offset,), sizes, strides = _get_offsets_sizes_strides(op, dynamic)
    name = format_value_name(op.results[0])
    require_nonnegative_sizes(emitter, sizes, name)
    start = buffers.advance_buffer(emitter, buffers.compute_base_buffer(emitter, source), offset)
    view = replace(start, sizes=sizes, strides=strides)
    _require_in_bounds(
        emitter, view, *compute_byte_range(emitter, view, name), source.capacity, name
    )
    return view


def _lower_view(
    emitter: LLVMEmitter, op: Any, source: MemRefDescriptor, shift: Index, *dynamic: Index
) -> MemRefDescriptor:
    result, name = op.results[0].type, format_value_name(op.results[0])
    sizes = merge_static_and_dynamic(result.get_shape(), iter(dynamic))
    require_nonnegative_sizes(emitter, sizes, name)
    pointer = buffers.advance_pointer(emitter, source.pointer, shift)
    view = MemRefDescriptor(
        pointer, sizes, emitter.compute_row_major_strides(sizes), result.element_type
    )
    length = compute_dense_bytes(emitter, view, name)
    end = emitter.emit_checked_op("add", shift, length, f"the end of {name}")
    emitter.require(buffers.is_dense(emitter, source), f"expected contiguous bytes under {name}")
    _require_in_bounds(emitter, view, shift, end, source.sizes[0], name)
    return replace(view, capacity=length)


def _require_in_bounds(
    emitter: LLVMEmitter,
    view: MemRefDescriptor,
    low: Index,
    high: Index,
    capacity: Index,
    name: str,
) -> None:
    """Emits a check that `view` is empty, or that its bytes `low` to `high` lie within
    `capacity`.
    """
    inside = emitter.emit_all(
        [emitter.compare(low, ">=", 0), emitter.compare(high, "<=", capacity)]
    )
    emitter.require(
        inside is True or emitter.emit_any([inside, emitter.is_empty(view.sizes)]),
        *(f"{name} is out of bounds: it spans bytes ", low, " to ", high, " of ", capacity),
    )


def _lower_cast(emitter: LLVMEmitter, op: Any, source: MemRefDescriptor) -> MemRefDescriptor:
    """Checks `source` against a ranked result type. An unranked result keeps the source's
    descriptor, so it cannot cross a branch or a call.
    """
    result = op.results[0].type
    return (
        buffers.refine_type(emitter, source, result) if isinstance(result, MemRefType) else source
    )


def _lower_extract_strided_metadata(
    emitter: LLVMEmitter, op: Any, source: MemRefDescriptor
) -> tuple[Any, ...]:
    return (
        buffers.compute_base_buffer(emitter, source),
        source.offset,
        *source.sizes,
        *source.strides,
    )


VIEW_LOWERINGS: dict[str, Callable[..., Any]] = {
    "memref.assume_alignment": lambda emitter, op, source: source,
    "memref.cast": _lower_cast,
    "memref.collapse_shape": _lower_collapse_shape,
    "memref.expand_shape": _lower_expand_shape,
    "memref.extract_strided_metadata": _lower_extract_strided_metadata,
    "memref.memory_space_cast": _lower_cast,
    "memref.reinterpret_cast": _lower_reinterpret_cast,
    "memref.reshape": _lower_reshape,
    "memref.subview": _lower_subview,
    "memref.transpose": _lower_transpose,
    "memref.view": _lower_view,
}
