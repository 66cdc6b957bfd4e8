"""Validates the planner's sinking of allocations, which the final plan alone cannot show to be
correct.
"""

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from functools import cache

from xdsl.ir import Block, Operation, Region

from memplan.dialects.locations import format_value_name
from memplan.interfaces.behaviour import Regions, behaviour_of, is_overwritten_by
from memplan.interfaces.control_flow import compute_reverse_postorder, get_successors
from memplan.passes.checking.validate_rewrites.errors import ValidationError


@contextmanager
def validate_allocation_moves(pass_name: str, allocations: Iterable[Operation]) -> Generator[None]:
    """Wraps code that moves `allocations`, and raises an error if one moves into a loop.

    Such a move loses the data that one iteration leaves for the next, unless the buffer is
    overwritten immediately.
    """
    original_blocks = {op: op.parent for op in allocations}
    yield
    has_cycle = cache(_has_cycle)
    for op, original_block in original_blocks.items():
        block = (
            original_block
            if op.parent is not original_block and _is_overwritten_immediately(op)
            else op.parent
        )
        while block is not original_block:
            parent_op = block and block.parent_op()
            assert block and block.parent and parent_op and original_block
            is_same_region = block.parent is original_block.parent
            repeats = (
                not is_same_region and behaviour_of(parent_op).regions is not Regions.EXCLUSIVE
            )
            if repeats or (has_cycle(block.parent) and _is_on_cycle(block, original_block)):
                raise ValidationError(
                    op, f"of {format_value_name(op.results[0])} has moved into a loop"
                ).to_user_error(pass_name)
            block = original_block if is_same_region else parent_op.parent


def _is_overwritten_immediately(op: Operation) -> bool:
    """Returns whether the first op after the allocation `op`, other than an allocation, overwrites
    its buffer.
    """
    user = op.next_op
    while user is not None and user.name in ("memref.alloc", "memref.alloca"):
        user = user.next_op
    return user is not None and is_overwritten_by(user, op.results[0])


def _has_cycle(region: Region) -> bool:
    order = {block: index for index, block in enumerate(compute_reverse_postorder(region))}
    return any(
        order[target] <= index for block, index in order.items() for target in get_successors(block)
    )


def _is_on_cycle(block: Block, excluded_block: Block) -> bool:
    """Returns whether `block` is reachable from itself without passing through `excluded_block`."""
    seen, pending = {excluded_block}, [block]
    while pending and block not in seen:
        pending += (new := set(get_successors(pending.pop())) - seen)
        seen |= new
    return block in seen
