"""Lowers the ops that allocate, free, read and write memrefs. The handlers have the same signature
as those in `views`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import DYNAMIC_INDEX

from memplan.codegen import abi, buffers, views
from memplan.codegen.emitter import Condition, LLVMEmitter
from memplan.codegen.kernels.fusion_groups import is_in_registers
from memplan.codegen.loop_nests import emit_loops
from memplan.codegen.support import ALLOCATE, RELEASE
from memplan.codegen.values import (
    I1,
    POINTER,
    VOID,
    Index,
    MemRefDescriptor,
    Value,
    call_intrinsic,
    declare_function,
)
from memplan.dialects.locations import format_value_name
from memplan.dialects.memory import DEFAULT_ALIGNMENT
from memplan.errors import MemplanError


def emit_memmove(emitter: LLVMEmitter, target: Value, source: Value, byte_count: Index) -> None:
    arguments = [target, source, emitter.materialize_index(byte_count), I1(0)]

    call_intrinsic(
        emitter.builder, "memmove", arguments, VOID, [POINTER, POINTER, emitter.index_type]
    )


def _lower_alloc(emitter: LLVMEmitter, op: Any, *dynamic_operands: Index) -> MemRefDescriptor:
    """Allocates the result of `op`, given its dynamic sizes and then its dynamic offset and
    strides.
    """
    result, name, remaining_operands = (
        op.results[0].type,
        format_value_name(op.results[0]),
        iter(dynamic_operands),
    )
    sizes = views.merge_static_and_dynamic(result.get_shape(), remaining_operands)
    views.require_nonnegative_sizes(emitter, sizes, name)
    buffer = MemRefDescriptor(
        None, sizes, emitter.compute_row_major_strides(sizes), result.element_type
    )
    if (static := buffers.get_static_strides(result)) is None:
        byte_count = views.compute_dense_bytes(emitter, buffer, name)
    else:
        offset, *strides = (
            next(remaining_operands, default) if static_value is None else static_value
            for static_value, default in zip((result.get_offset(), *static), (0, *buffer.strides))
        )
        buffer = replace(buffer, offset=offset, strides=tuple(strides))
        low, high = views.compute_byte_range(emitter, buffer, name)
        byte_count = emitter.select(empty := emitter.is_empty(sizes), 0, high)
        after_base = emitter.emit_any([empty, emitter.compare(low, ">=", 0)])
        emitter.require(after_base, f"the layout of {name} reaches before its allocation")
    # Converted IR uses an empty `alloca` as a placeholder for "no owner".
    if op.name == "memref.alloca" and (byte_count == 0 or is_in_registers(op)):
        return replace(buffer, pointer=emitter.allocate_scratch(1))
    alignment = op.properties.get("alignment")
    alignment = max(DEFAULT_ALIGNMENT, alignment.value.data if alignment else 1)
    allocate = declare_function(
        emitter.builder.module, ALLOCATE, POINTER, [POINTER, emitter.index_type, emitter.index_type]
    )
    heap = emitter.emit_word_address(emitter.context, abi.HEAP)
    base = emitter.builder.call(
        allocate,
        [heap, emitter.materialize_index(byte_count), emitter.materialize_index(alignment)],
    )
    is_allocated = emitter.builder.icmp_unsigned("!=", base, POINTER(None))
    emitter.require(is_allocated, "cannot allocate ", byte_count, f" bytes for {name}")
    start = replace(buffer, pointer=base, offset=0, capacity=byte_count)
    return buffers.advance_buffer(emitter, start, buffer.offset)


def _emit_free(emitter: LLVMEmitter, base: Value, name: str, condition: Condition = True) -> None:
    """Emits code that frees `base` if `condition` holds, and fails if `base` is no live
    allocation.
    """
    release = declare_function(emitter.builder.module, RELEASE, I1, [POINTER, POINTER])
    pointer = emitter.select(condition, base, POINTER(None))
    owned = emitter.builder.call(
        release, [emitter.emit_word_address(emitter.context, abi.HEAP), pointer]
    )
    is_valid = (
        owned if condition is True else emitter.emit_any([owned, emitter.builder.not_(condition)])
    )
    emitter.require(is_valid, f"{name} is freed twice, or was never allocated")


def _lower_dealloc(emitter: LLVMEmitter, op: Any, buffer: MemRefDescriptor) -> tuple[()]:
    _emit_free(
        emitter,
        buffers.compute_base_buffer(emitter, buffer).pointer,
        format_value_name(op.operands[0]),
    )
    return ()


def _lower_bufferization_dealloc(
    emitter: LLVMEmitter, op: Any, *operands: Any
) -> tuple[Value, ...]:
    """Frees each owned allocation once unless it is retained, and returns the ownership flag of
    each retained buffer.
    """
    count = len(op.memrefs)
    owned = operands[count : 2 * count]
    bases, retained = (
        [buffers.compute_base_buffer(emitter, buffer).pointer for buffer in group]
        for group in (operands[:count], operands[2 * count :])
    )

    def is_owned(base: Value, prefix_length: int) -> Value:
        matches = (
            emitter.emit_all([emitter.compare(base, "==", b), o])
            for b, o in zip(bases[:prefix_length], owned)
        )
        return emitter.emit_any([I1(0), *matches])

    for index, (value, base) in enumerate(zip(op.memrefs, bases)):
        must_keep = emitter.emit_any(
            [is_owned(base, index), *(emitter.compare(base, "==", r) for r in retained)]
        )
        if must_keep is not True:
            _emit_free(
                emitter,
                base,
                format_value_name(value),
                emitter.builder.and_(owned[index], emitter.builder.not_(must_keep)),
            )
    return tuple(is_owned(base, count) for base in retained)


def copy_elements(emitter: LLVMEmitter, source: MemRefDescriptor, target: MemRefDescriptor) -> None:
    emit_loops(
        emitter,
        source.sizes,
        lambda indices: buffers.store(
            emitter, buffers.load(emitter, source, indices), target, indices
        ),
    )


def _lower_clone(emitter: LLVMEmitter, op: Any, source: MemRefDescriptor) -> MemRefDescriptor:
    result = op.results[0].type
    sizes = zip(buffers.refine_shape(emitter, source, result).sizes, result.get_shape())
    copy = _lower_alloc(
        emitter, op, *(size for size, static_value in sizes if static_value == DYNAMIC_INDEX)
    )
    copy_elements(emitter, source, copy)
    return copy


def _lower_realloc(
    emitter: LLVMEmitter, op: Any, old: MemRefDescriptor, *dynamic: Index
) -> MemRefDescriptor:
    new = _lower_alloc(emitter, op, *dynamic)
    preserved = replace(old, sizes=(emitter.emit_min_or_max("min", old.sizes[0], new.sizes[0]),))
    emit_memmove(
        emitter, new.pointer, old.pointer, views.compute_dense_bytes(emitter, preserved, "a buffer")
    )
    _lower_dealloc(emitter, op, old)
    return new


def check_indices(
    emitter: LLVMEmitter, op: Any, value: Any, buffer: MemRefDescriptor, indices: Sequence[Index]
) -> Sequence[Index]:
    """Emits bounds checks for the access `op` to `buffer`, and returns `indices` with any affine
    map applied. Messages name `value`.
    """
    if op.name.startswith("affine.") and op.map is not None:
        indices = _apply_affine_map(emitter, op, *indices)
    if len(indices) != len(buffer.sizes):
        raise MemplanError(f"expected {len(buffer.sizes)} indices, got {len(indices)}")
    for axis, (index, size) in enumerate(zip(indices, buffer.sizes)):
        where = f" is out of bounds for dimension {axis} of {format_value_name(value)}, of size "
        emitter.require(emitter.is_in_range(index, size), "index ", index, where, size)
    return indices


def _lower_load(emitter: LLVMEmitter, op: Any, buffer: MemRefDescriptor, *indices: Index) -> Value:
    return buffers.load(emitter, buffer, check_indices(emitter, op, op.memref, buffer, indices))


def _lower_store(
    emitter: LLVMEmitter, op: Any, value: Index, buffer: MemRefDescriptor, *indices: Index
) -> tuple[()]:
    buffers.store(
        emitter,
        emitter.materialize_index(value),
        buffer,
        check_indices(emitter, op, op.memref, buffer, indices),
    )
    return ()


def _lower_dim(emitter: LLVMEmitter, op: Any, buffer: MemRefDescriptor, axis: Index) -> Index:
    rank = len(buffer.sizes)
    emitter.require(
        emitter.is_in_range(axis, rank), f"expected a dimension below {rank}, got ", axis
    )
    size: Index = 0
    for position, candidate in enumerate(buffer.sizes):
        size = emitter.select(emitter.compare(axis, "==", position), candidate, size)
    return size


def _lower_extract_pointer(emitter: LLVMEmitter, op: Any, buffer: MemRefDescriptor) -> Value:
    return emitter.builder.ptrtoint(
        buffers.compute_base_buffer(emitter, buffer).pointer, emitter.index_type
    )


def _apply_affine_map(emitter: LLVMEmitter, op: Any, *operands: Index) -> tuple[Index, ...]:
    affine_map = op.map.data
    return tuple(
        emitter.evaluate_affine(result, operands, affine_map.num_dims)
        for result in affine_map.results
    )


def _lower_affine_min_max(emitter: LLVMEmitter, op: Any, *operands: Index) -> Index:
    best, *others = _apply_affine_map(emitter, op, *operands)
    for other in others:
        best = emitter.emit_min_or_max(op.name.removeprefix("affine."), best, other)
    return best


MEMORY_OPS: dict[str, Callable[..., Any]] = {
    **views.VIEW_LOWERINGS,
    "affine.apply": _apply_affine_map,
    "affine.load": _lower_load,
    "affine.max": _lower_affine_min_max,
    "affine.min": _lower_affine_min_max,
    "affine.store": _lower_store,
    "bufferization.clone": _lower_clone,
    "bufferization.dealloc": _lower_bufferization_dealloc,
    "memref.alloc": _lower_alloc,
    "memref.alloca": _lower_alloc,
    "memref.dealloc": _lower_dealloc,
    "memref.dim": _lower_dim,
    "memref.extract_aligned_pointer_as_index": _lower_extract_pointer,
    "memref.load": _lower_load,
    "memref.prefetch": lambda emitter, op, *operands: (),
    "memref.rank": lambda emitter, op, buffer: len(buffer.sizes),
    "memref.realloc": _lower_realloc,
    "memref.store": _lower_store,
}
