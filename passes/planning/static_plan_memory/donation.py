"""Reuses the memory of donated arguments, which the caller no longer needs.

A donated argument becomes a storage whose first tensor is the argument's contents. The planner and
the verifier then treat that tensor like any other buffer.
"""

from collections.abc import Iterator

from xdsl.dialects import func
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, NoneAttr, UnitAttr
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from memplan import hooks, packing
from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.dialects.locations import create_error_at, inherit_location
from memplan.dialects.memory import DONATED, AllocTensorOp, StorageType, get_donated_type
from memplan.passes.functions import get_argument_attributes, set_argument_attributes
from memplan.passes.planning.requests import compute_min_alignment
from memplan.passes.planning.static_plan_memory.slots import Slot
from memplan.passes.planning.static_plan_memory.spilling import can_spill

Placements = dict[Slot, tuple[SSAValue, int]]


def convert_donated_arguments(function: func.FuncOp, is_called: bool) -> None:
    """Converts each donated argument of `function` to a storage with a tensor at offset 0.

    Raises an error if the argument is not a static host memref, or if `is_called` is true.
    """
    attrs = get_argument_attributes(function)
    for position in [
        index for index, attributes in enumerate(attrs) if attributes.get(DONATED) == UnitAttr()
    ]:
        buffer_type = function.args[position].type
        is_host_memref = (
            isinstance(buffer_type, MemRefType)
            and buffer_type.layout == buffer_type.memory_space == NoneAttr()
        )
        if is_called or not is_host_memref or DYNAMIC_INDEX in buffer_type.get_shape():  # pyright: ignore[reportAttributeAccessIssue]
            expected = "a static memref of the host, in a function that nothing calls"
            raise create_error_at(function, f"expected {DONATED} on {expected}, got {buffer_type}")
        assert isinstance(buffer_type, MemRefType)
        name = function.args[position].name_hint
        storage = Rewriter.replace_value_with_new_type(function.args[position], StorageType())
        contents = AllocTensorOp(storage, 0, buffer_type)
        storage.replace_uses_with_if(
            contents.tensor, lambda use, op=contents: use.operation is not op
        )
        contents.tensor.name_hint, storage.name_hint = name, "donated"
        inherit_location(contents, function)
        Rewriter.insert_op(contents, InsertPoint.at_start(function.body.blocks[0]))
        attrs[position][DONATED] = buffer_type
        set_argument_attributes(function, attrs)


def place_in_donated_storages(slots: list[Slot], lifetimes: Lifetimes) -> Placements:
    """Returns the storage and offset of each of `slots` that fits in a donated argument.

    The largest storage is filled first.
    """
    placements: Placements = {}
    storages = [
        (argument, buffer_type)
        for argument in lifetimes.function.args
        if (buffer_type := get_donated_type(argument))
    ]
    for storage, buffer_type in sorted(
        storages, key=lambda pair: -(hooks.buffer_bytes(pair[1]) or 0)
    ):
        unplaced = [slot for slot in slots if slot not in placements]
        placements |= dict(_pack_into_storage(storage, buffer_type, unplaced, lifetimes))
    return placements


def _pack_into_storage(
    storage: SSAValue, buffer_type: MemRefType, slots: list[Slot], lifetimes: Lifetimes
) -> Iterator[tuple[Slot, tuple[SSAValue, int]]]:
    """Yields the `slots` that fit in the donated `storage`, each with the storage and its offset.

    The storage is packed as the low end of an arena. A one-byte sentinel at its end prevents any
    buffer from straddling the boundary.
    """
    size, alignment = (
        hooks.buffer_bytes(buffer_type) or 0,
        hooks.element_alignment(buffer_type.element_type),
    )
    if not storage.has_one_use():
        return
    contents = next(iter(storage.uses)).operation
    # The caller guarantees only the alignment of the argument's element type.
    candidates = [
        slot
        for slot in slots
        if slot.is_static
        and can_spill(slot)
        and all(
            compute_min_alignment(member.op, member.type) <= alignment for member in slot.members
        )
    ]
    buffers = [slot.to_packing_buffer()._replace(alignment=alignment) for slot in candidates]
    buffers.append(packing.Buffer(size, 0, lifetimes.compute_live_spans(contents)[-1][1], offset=0))
    buffers.append(packing.Buffer(1, 0, len(lifetimes.timeline.ops), offset=size))
    for slot, offset in zip(candidates, packing.pack(buffers).offsets):
        if offset + slot.size <= size:
            yield slot, (storage, offset)
