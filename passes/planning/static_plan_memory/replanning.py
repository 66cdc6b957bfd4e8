"""Converts a stale arena back to `memref.alloc` ops, so that it can be planned again."""

from collections.abc import Callable

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import IntegerAttr, UnitAttr, i64
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.dialects.attributes import (
    BASE,
    OFFSET,
    PINNED,
    get_integer_attribute,
    has_bank_constraints,
)
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp, KillObjectOp, is_arena
from memplan.dialects.spaces import (
    Spaces,
    get_storage_space,
    set_device,
    to_memory_space_attribute,
)
from memplan.dialects.traversal import walk_ops
from memplan.passes.memref_types import create_byte_buffer_type
from memplan.passes.planning.requests import AllocationMeasurer
from memplan.passes.planning.static_plan_memory.frames import FRAME, get_frame_sizes


def revert_stale_arenas(
    function: func.FuncOp, spaces: Spaces, needs_planning: Callable[[Operation], bool]
) -> bool:
    """Reverts each arena of `function` that has holes, or whose space has a new allocation.

    If any is reverted, all kills in `function` are erased. Returns whether there were any kills to
    erase.
    """
    arenas = [op for op in function.body.blocks[0].ops if is_arena(op)]
    if not arenas:
        return False
    measurer = AllocationMeasurer(spaces)
    spaces_with_new_buffers = {
        measurer.measure(op).space for op in walk_ops(function) if needs_planning(op)
    }
    stale = [
        arena
        for arena in arenas
        if all(_get_frame_bytes(use.operation, use.index) is not None for use in arena.storage.uses)
        and (get_storage_space(arena) in spaces_with_new_buffers or _has_holes(arena, measurer))
    ]
    kills = [op for op in walk_ops(function) if isinstance(op, KillObjectOp)] if stale else []
    for op in kills:
        Rewriter.erase_op(op)
    for arena in stale:
        _revert_arena(arena, spaces)
    return bool(kills)


def _get_frame_bytes(user: Operation, position: int) -> int | None:
    """Returns the bytes of the frame that `user` takes at operand `position`.

    Returns 0 if `user` is a tensor or a kill, and None for a dynamic frame or any other use.
    """
    if isinstance(user, AllocTensorOp | KillObjectOp):
        return 0
    index_from_end = (len(user.operands) - position) // 2
    return (
        get_frame_sizes(user)[-index_from_end]
        if 0 < index_from_end <= len(get_frame_sizes(user))
        else None
    )


def _has_holes(arena: AllocStorageOp, measurer: AllocationMeasurer) -> bool:
    """Returns whether `arena` has unused bytes other than alignment padding.

    Returns False if a buffer is pinned, has bank constraints, or has a dynamic size or offset.
    """
    ranges, max_end = [], 0
    for use in (use for use in arena.storage.uses if not isinstance(use.operation, KillObjectOp)):
        op = use.operation
        if PINNED in op.attributes or has_bank_constraints(op):
            return False
        if isinstance(op, AllocTensorOp):
            ranges.append((op.offset, measurer.measure(op).size))
        else:
            ranges.append(
                (
                    measurer.sizes.infer_value(op.operands[use.index + 1]).constant,
                    _get_frame_bytes(op, use.index),
                )
            )
    static_ranges = [
        (start, size) for start, size in ranges if isinstance(start, int) and isinstance(size, int)
    ]
    if len(static_ranges) < len(ranges) or not isinstance(arena.size, int):
        return False
    for start, size in sorted(static_ranges):
        if start - max_end >= arena.alignment.value.data:
            return True
        max_end = max(max_end, start + size)
    return max_end < arena.size


def _revert_arena(arena: AllocStorageOp, spaces: Spaces) -> None:
    """Replaces each tensor and frame in `arena` with a `memref.alloc`, and erases `arena`."""
    name, base = get_storage_space(arena), get_integer_attribute(arena, BASE)
    for use in list(arena.storage.uses):
        op, position = use.operation, use.index
        if isinstance(op, AllocTensorOp):
            allocation = memref.AllocOp(op.dynamic_sizes, [], op.tensor.type, op.alignment)
            allocation.attributes.update(op.attributes)
            allocation.location = op.location
            if allocation.attributes.pop(PINNED, None) and isinstance(op.offset, int):
                arena_offset = 0 if base is None else base - (spaces[name].base or 0)
                allocation.attributes[OFFSET] = IntegerAttr(op.offset + arena_offset, i64)
            Rewriter.replace_op(op, allocation)
        else:
            frame_type = create_byte_buffer_type(
                to_memory_space_attribute(name), _get_frame_bytes(op, position)
            )
            allocation = memref.AllocOp([], [], frame_type, arena.alignment)
            allocation.attributes[FRAME], allocation.location = UnitAttr(), op.location
            Rewriter.insert_op(allocation, InsertPoint.before(op))
            op.set_operands(
                [*op.operands[:position], allocation.memref, *op.operands[position + 2 :]]
            )
        set_device(allocation, name)
    Rewriter.erase_op(arena)
