"""Checks that every reference is killed exactly once, and is not used after its kill."""

from collections.abc import Iterable, Iterator
from functools import cache

from xdsl.ir import Block, Operation, SSAValue

from memplan.dialects.locations import (
    create_error_at,
    format_location,
    format_value_name,
    get_op_name,
)
from memplan.dialects.memory import KillObjectOp
from memplan.dialects.values import get_defining_block
from memplan.passes.checking.verify_memory_plan.liveness import Liveness
from memplan.passes.checking.verify_memory_plan.paths import is_ended_on_every_path
from memplan.passes.checking.verify_memory_plan.points_to import PointsTo, is_object


class _UseAfterKillChecker(Liveness):
    """Raises an error at a kill whose operand is still live."""

    def get_tracked_operands(self, op: Operation) -> Iterable[SSAValue]:
        return [value for value in op.operands if is_object(value)]

    def on_live_out(self, op: Operation) -> None:
        if not isinstance(op, KillObjectOp) or (user := self.live.get(op.object)) is None:
            return
        name = format_value_name(op.object)
        if user is op:
            raise create_error_at(op, f"{name} is killed twice: this kill may run again")
        location_suffix = f" at {location}" if (location := format_location(op)) else ""
        if isinstance(user, KillObjectOp):
            raise create_error_at(
                user, f"{name} is killed twice: here, and{location_suffix or ' earlier'}"
            )
        raise create_error_at(
            user, f"{name} is used by {get_op_name(user)} after its kill{location_suffix}"
        )


def check_kills(points_to: PointsTo, leaks: bool) -> None:
    """Raises an error for a double kill, a use after a kill, or an explicit free of a planned
    buffer.

    With `leaks`, a reference that is not killed on some path is an error too.
    """
    liveness = _UseAfterKillChecker(points_to.behaviours)
    liveness.walk(points_to.function.body)
    for op, behaviour in points_to.behaviours.items():
        for value in behaviour.frees:
            if points_to.is_owning(value):
                raise create_error_at(
                    op, f"{format_value_name(value)} lies in a storage, so it cannot be freed"
                )
    if not leaks:
        return
    get_live_in = cache(liveness.compute_live_in)
    for value, defining_op in _iter_owning_values(points_to):

        def is_moved_on_edge(source: Block, target: Block, value: SSAValue = value) -> bool:
            assert source.last_op is not None and target.parent is not None
            forwards = points_to.behaviours[source.last_op].forwards
            return (
                target.parent is get_defining_block(value).parent
                and any(
                    operand is value and argument.owner is target for argument, operand in forwards
                )
                and value not in get_live_in(target.parent)[target]
            )

        if not is_ended_on_every_path(
            value, list(_iter_ending_ops(value)), points_to.behaviours, is_moved_on_edge
        ):
            raise create_error_at(
                defining_op, f"{format_value_name(value)} leaks: on some path it is never killed"
            )


def _iter_owning_values(points_to: PointsTo) -> Iterator[tuple[SSAValue, Operation]]:
    """Yields each value that owns a reference, with the op that defines it."""
    for op in (points_to.function, *points_to.behaviours):
        arguments = [a for region in op.regions for block in region.blocks for a in block.args]
        for value in (*op.results, *arguments):
            if is_object(value) and points_to.is_owning(value):
                yield value, op


def _iter_ending_ops(value: SSAValue) -> Iterator[Operation]:
    """Yields the kills of `value`, and the terminators that forward it out of its region."""
    region = get_defining_block(value).parent
    for use in value.uses:
        op = use.operation
        exits_region = op.next_op is None and not op.successors and op.parent_region() is region
        if exits_region or isinstance(op, KillObjectOp):
            yield op
