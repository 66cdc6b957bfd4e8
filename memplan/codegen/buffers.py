"""Operations on memref descriptors: addressing, checks against a memref type, and packing into the
slots that cross a branch or a call.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, NoneAttr
from xdsl.ir import Attribute

from memplan.codegen import abi
from memplan.codegen.emitter import Condition, LLVMEmitter
from memplan.codegen.values import (
    I1,
    I8,
    POINTER,
    Index,
    MemRefDescriptor,
    Type,
    Value,
    check_index_fits,
    get_byte_width,
    get_llvm_type,
    get_storage_type,
    load_element,
    store_element,
)
from memplan.errors import MemplanError

type Lowered = Any
"""A `MemRefDescriptor` for a memref, and an LLVM value for a scalar."""


def get_element_bytes(emitter: LLVMEmitter, element_type: Attribute) -> int:
    return get_byte_width(get_storage_type(element_type, emitter.target))


def advance_pointer(
    emitter: LLVMEmitter, pointer: Value, count: Index, element: Type = I8
) -> Value:
    """Returns `pointer` advanced by `count` values of the type `element`."""
    if isinstance(count, int) and count == 0:
        return pointer
    return emitter.builder.gep(pointer, [emitter.materialize_index(count)], source_etype=element)


def advance_buffer(
    emitter: LLVMEmitter, buffer: MemRefDescriptor, element_count: Index
) -> MemRefDescriptor:
    """Returns `buffer` with its pointer and its offset advanced by `element_count`."""
    stored = get_storage_type(buffer.element_type, emitter.target)
    pointer = advance_pointer(emitter, buffer.pointer, element_count, stored)
    return replace(buffer, pointer=pointer, offset=emitter.add(buffer.offset, element_count))


def compute_base_buffer(emitter: LLVMEmitter, buffer: MemRefDescriptor) -> MemRefDescriptor:
    """Returns a rank-0 descriptor that points to the base of `buffer`'s allocation."""
    return replace(
        advance_buffer(emitter, buffer, emitter.sub(0, buffer.offset)),
        offset=0,
        sizes=(),
        strides=(),
    )


def compute_address(
    emitter: LLVMEmitter, buffer: MemRefDescriptor, indices: Sequence[Index]
) -> Value:
    stored = get_storage_type(buffer.element_type, emitter.target)
    return advance_pointer(
        emitter, buffer.pointer, emitter.emit_dot_product(indices, buffer.strides), stored
    )


def get_static_strides(memref: MemRefType[Any]) -> Sequence[int | None] | None:
    """Returns the strides of `memref` with None for each dynamic one, or None for the default
    layout.
    """
    if isinstance(memref.layout, NoneAttr):
        return None
    if (strides := memref.get_strides()) is None:
        raise MemplanError(f"expected a strided layout, got {memref}")
    return strides


def has_strides(
    emitter: LLVMEmitter, buffer: MemRefDescriptor, strides: Sequence[Index | None]
) -> Condition:
    """Returns a condition for whether `buffer` has `strides`, in which None matches any stride.

    The strides of an axis of size 1 and of an empty buffer are never used, so they always match.
    """
    strides_match = emitter.emit_all(
        emitter.emit_any([equal, emitter.compare(size, "==", 1)])
        for size, actual, expected in zip(buffer.sizes, buffer.strides, strides)
        if expected is not None and (equal := emitter.compare(actual, "==", expected)) is not True
    )
    return strides_match is True or emitter.emit_any(
        [strides_match, emitter.is_empty(buffer.sizes)]
    )


def is_dense(emitter: LLVMEmitter, buffer: MemRefDescriptor) -> Condition:
    return has_strides(emitter, buffer, emitter.compute_row_major_strides(buffer.sizes))


def refine_shape(
    emitter: LLVMEmitter, buffer: MemRefDescriptor, memref: MemRefType[Any]
) -> MemRefDescriptor:
    """Emits checks that `buffer` has the static sizes of `memref`, and returns it with those sizes
    as constants.
    """
    shape = memref.get_shape()
    if len(shape) != len(buffer.sizes):
        raise MemplanError(f"expected {memref}, got a buffer of rank {len(buffer.sizes)}")
    sizes = list(buffer.sizes)
    for axis, (actual, expected) in enumerate(zip(buffer.sizes, shape)):
        if (
            expected != DYNAMIC_INDEX
            and (equal := emitter.compare(actual, "==", expected)) is not True
        ):
            emitter.require(equal, f"expected {memref}, got size ", actual, f" in dimension {axis}")
            sizes[axis] = expected
        if isinstance(sizes[axis], int):
            check_index_fits(sizes[axis], emitter.index_type)
    return replace(buffer, sizes=tuple(sizes))


def refine_type(
    emitter: LLVMEmitter, buffer: MemRefDescriptor, memref: MemRefType[Any]
) -> MemRefDescriptor:
    """Emits checks that `buffer` has the static sizes and strides of `memref`, and returns it with
    those as constants.
    """
    buffer = refine_shape(emitter, buffer, memref)
    static = get_static_strides(memref)
    expected_strides = emitter.compute_row_major_strides(buffer.sizes) if static is None else static
    if (strides_match := has_strides(emitter, buffer, expected_strides)) is not True:
        emitter.require(strides_match, f"expected {memref}, got a buffer with other strides")
    strides = tuple(
        actual if expected is None else expected
        for actual, expected in zip(buffer.strides, expected_strides)
    )
    return replace(buffer, strides=strides)


def pack_value(emitter: LLVMEmitter, value: Lowered, value_type: Attribute) -> list[Value]:
    """Returns one LLVM value for each slot of `value`, after checking it against `value_type`."""
    if not isinstance(value_type, MemRefType):
        get_llvm_type(value_type, emitter.target)  # raises for an unranked memref
        return [value]
    buffer = refine_type(emitter, value, value_type)
    fields = (buffer.offset, buffer.capacity, *buffer.sizes, *buffer.strides)
    return [buffer.pointer, *map(emitter.materialize_index, fields)]


def unpack_value(
    emitter: LLVMEmitter, value_type: Attribute, read: Callable[[int, Type], Value]
) -> Lowered:
    """Rebuilds a value of `value_type` from its slots, as the inverse of `pack_value`.

    `read` takes a slot's index and type. It is not called for static sizes and strides.
    """
    if not isinstance(value_type, MemRefType):
        return read(0, get_llvm_type(value_type, emitter.target))
    shape, static = value_type.get_shape(), get_static_strides(value_type)
    pointer = read(abi.POINTER_SLOT, POINTER)
    offset, capacity = (
        read(abi.OFFSET_SLOT, emitter.index_type),
        read(abi.CAPACITY_SLOT, emitter.index_type),
    )
    static_values = [None if size == DYNAMIC_INDEX else size for size in shape] + list(static or ())
    sizes_and_strides = [
        read(slot, emitter.index_type) if static_value is None else static_value
        for slot, static_value in enumerate(static_values, abi.SIZES_SLOT)
    ]
    sizes, strides = tuple(sizes_and_strides[: len(shape)]), tuple(sizes_and_strides[len(shape) :])
    if static is None:
        strides = emitter.compute_row_major_strides(sizes)
    return MemRefDescriptor(pointer, sizes, strides, value_type.element_type, offset, capacity)


def count_type_slots(types: Sequence[Attribute]) -> int:
    ranks = (
        value_type.get_num_dims() if isinstance(value_type, MemRefType) else None
        for value_type in types
    )
    return sum(map(abi.count_slots, ranks))


def store_slots(
    emitter: LLVMEmitter, slots: Value, values: Sequence[Lowered], types: Sequence[Attribute]
) -> None:
    """Stores `values`, of `types`, in consecutive words from the address `slots`."""
    slot_values = [
        slot_value
        for value, value_type in zip(values, types)
        for slot_value in pack_value(emitter, value, value_type)
    ]
    for slot, slot_value in enumerate(slot_values):
        stored = emitter.builder.zext(slot_value, I8) if slot_value.type == I1 else slot_value
        emitter.builder.store(stored, emitter.emit_word_address(slots, slot))


def load_slots(emitter: LLVMEmitter, slots: Value, types: Sequence[Attribute]) -> list[Lowered]:
    """Loads values of `types` from consecutive words at the address `slots`."""

    def read_slot(slot: int, slot_type: Type) -> Value:
        loaded = emitter.builder.load(
            emitter.emit_word_address(slots, first_slot + slot),
            typ=I8 if slot_type == I1 else slot_type,
        )
        return emitter.builder.trunc(loaded, I1) if slot_type == I1 else loaded

    values, first_slot = [], 0
    for value_type in types:
        values.append(unpack_value(emitter, value_type, read_slot))
        first_slot += count_type_slots([value_type])
    return values


def load(emitter: LLVMEmitter, buffer: MemRefDescriptor, indices: Sequence[Index]) -> Value:
    pointer = compute_address(emitter, buffer, indices)
    return load_element(emitter.builder, pointer, buffer.element_type, emitter.target)


def store(
    emitter: LLVMEmitter, value: Value, buffer: MemRefDescriptor, indices: Sequence[Index]
) -> None:
    store_element(emitter.builder, value, compute_address(emitter, buffer, indices))
