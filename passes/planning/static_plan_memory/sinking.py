"""Moves each allocation down to its first use, so that its lifetime starts there."""

from collections.abc import Iterable

from xdsl.ir import Block, Operation
from xdsl.traits import IsTerminator

from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.liveness.timeline import Timeline
from memplan.dialects.effects import is_side_effect_free
from memplan.interfaces.behaviour import Regions, is_buffer, is_overwritten_by
from memplan.interfaces.control_flow import Control, get_terminator, is_control


def sink_allocations(allocations: Iterable[Operation], timeline: Timeline) -> None:
    """Moves `allocations` and their views down to their first uses.

    An allocation may move into a branch, but never into a loop.
    """
    anchors: dict[Operation, Operation] = {}
    earliest_sunk: dict[Operation, Operation] = {}
    for op in sorted(
        _collect_sinkable_ops(allocations, timeline), key=timeline.get_step, reverse=True
    ):
        users = [use.operation for result in op.results for use in result.uses]
        if not users:
            continue
        user_positions = [
            anchors.get(user) or timeline.ops[timeline.get_step(user)] for user in users
        ]
        anchor = anchors[op] = _find_sink_point(op, user_positions, timeline)
        next_op, earliest_sunk[anchor] = earliest_sunk.get(anchor, anchor), op
        if op.next_op is not next_op:
            assert next_op.parent is not None
            op.detach()
            next_op.parent.insert_op_before(op, next_op)


def sink_into_loops(allocations: Iterable[Operation], lifetimes: Lifetimes) -> bool:
    """Moves each of `allocations` into a loop whose iterations overwrite it before reading it.

    Returns whether any allocation moved.
    """
    timeline, moved = lifetimes.timeline, False
    for op in allocations:
        buffer = op.results[0]
        first_user = min((use.operation for use in buffer.uses), key=timeline.get_step, default=op)
        if (
            (block := first_user.parent) is op.parent
            or block is None
            or buffer in lifetimes.retentions
        ):
            continue
        entered = [
            scope
            for scope in timeline.walk_scopes(first_user)
            if scope.start > timeline.get_step(op)
        ]
        is_sequential = all(
            is_control(s.op, Control.COUNTED_LOOP | Control.BRANCH) for s in entered
        )
        if not (
            is_sequential
            and any(s.repeats for s in entered)
            and is_overwritten_by(first_user, buffer)
        ):
            continue
        values = lifetimes.aliases.find_descendants([buffer])
        users = (user for value in values for user in lifetimes.collect_users(value))
        is_local = all(value is buffer or block.is_ancestor(value.owner) for value in values)
        if is_local and all(map(block.is_ancestor, users)):
            op.detach()
            block.insert_op_before(op, first_user)
            moved = True
    return moved


def _collect_sinkable_ops(allocations: Iterable[Operation], timeline: Timeline) -> set[Operation]:
    """Returns `allocations` and, transitively, the users that can sink with them."""
    movable = set(allocations)
    worklist = list(movable)
    while worklist:
        for use in (use for result in worklist.pop().results for use in result.uses):
            user = use.operation
            if user not in movable and _can_sink(user, movable, timeline):
                movable.add(user)
                worklist.append(user)
    return movable


def _can_sink(op: Operation, movable: set[Operation], timeline: Timeline) -> bool:
    """Returns whether `op` has no effects and `movable` ops define all its buffer operands."""
    behaviour = timeline.get_behaviour(op)
    return (
        timeline.ops[timeline.get_step(op)] is op
        and not (behaviour.reads or behaviour.writes or op.regions)
        and not (behaviour.starts or behaviour.awaits)
        and is_side_effect_free(op)
        and not op.has_trait(IsTerminator)
        and all(value.owner in movable for value in op.operands if is_buffer(value))
    )


def _find_sink_point(op: Operation, users: list[Operation], timeline: Timeline) -> Operation:
    """Returns the last op that dominates all `users` and runs no more often than `op`."""
    defining_block = op.parent
    assert defining_block is not None
    if all(user.parent is defining_block for user in users):
        return min(users, key=timeline.get_step)
    sink_point = get_terminator(defining_block)
    for level in zip(*(_get_ancestor_path(op, user) for user in users)):
        blocks = [user.parent for user in level if user.parent is not None]
        block = timeline.find_common_dominator(blocks) if _are_in_same_region(blocks) else None
        while block is not None and _may_repeat_without(block, op, timeline):
            block = (
                None
                if timeline.get_immediate_dominator(block) is block
                else timeline.get_immediate_dominator(block)
            )
        if block is None:
            break
        inside = (user for user in level if user.parent is block)
        sink_point = min(inside, key=timeline.get_step, default=get_terminator(block))
        if any(user is not sink_point for user in level):
            break
    return sink_point


def _are_in_same_region(blocks: list[Block]) -> bool:
    return all(block.parent is blocks[0].parent for block in blocks)


def _may_repeat_without(block: Block, op: Operation, timeline: Timeline) -> bool:
    """Returns whether `block` may run repeatedly or concurrently for one execution of `op`."""
    scopes = timeline.walk_scopes(get_terminator(block))
    return any(s.start > timeline.get_step(op) and s.kind is not Regions.EXCLUSIVE for s in scopes)


def _get_ancestor_path(op: Operation, user: Operation) -> list[Operation]:
    """Returns the ancestors of `user`, outermost first, from the region of `op` down to `user`
    itself.
    """
    path = [user]
    while path[-1].parent_region() is not op.parent_region():
        parent = path[-1].parent_op()
        assert parent is not None
        path.append(parent)
    return path[::-1]
