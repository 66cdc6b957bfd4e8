"""Finds the op that is guaranteed to await each asynchronous op."""

from collections.abc import Callable, Sequence
from functools import cached_property

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue
from xdsl.traits import IsTerminator

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.liveness.addresses import get_result_token
from memplan.analysis.liveness.tags import TagFlow, TagSharing
from memplan.analysis.liveness.timeline import Timeline
from memplan.dialects.values import get_defining_block


class WaitAnalysis:
    """Matches the asynchronous ops of one function with their waits, by token or by tag."""

    def __init__(
        self, function: func.FuncOp, timeline: Timeline, get_tag_sharing: Callable[[], TagSharing]
    ) -> None:
        self._function, self._timeline, self._get_tag_sharing = function, timeline, get_tag_sharing
        self._forwarded_from: dict[SSAValue, list[SSAValue]] = {}
        self._wait_in_block: dict[SSAValue, Operation] = {}
        self._equivalent_tokens: dict[SSAValue, Sequence[SSAValue]] = {}
        for op, behaviour in zip(timeline.ops, timeline.behaviours):
            if behaviour.starts:
                self._equivalent_tokens[behaviour.starts.value] = behaviour.equivalent_tokens
            for value, source in behaviour.forwards:
                self._forwarded_from.setdefault(value, []).append(source)
            for token in behaviour.awaits:
                if not token.indices and get_defining_block(token.value) is op.parent:
                    self._wait_in_block.setdefault(token.value, op)

    def find_completion_op(self, start: Operation) -> Operation | None:
        """Returns an op after which the work of `start` is complete on every path, or None.

        The op is in the block of `start` or in an enclosing block.
        """
        token = get_result_token(start, self._timeline.get_behaviour(start))
        return (
            self._tag_flow.find_completion_op(start)
            if token is None
            else self._wait_in_block.get(token)
        )

    def is_awaited(self, token: SSAValue) -> bool:
        """Returns whether the result `token` is awaited on every path, even if it is forwarded."""
        return any(
            value in self._wait_in_block
            or (value not in self._dropped_tokens and self._is_forwarded(value))
            for value in (token, *self._equivalent_tokens.get(token, ()))
        )

    def is_observed(self, start: Operation) -> bool:
        """Whether the token of `start` reaches any op that does more than queue further work."""
        return start in self._observed_starts

    @cached_property
    def _observed_starts(self) -> set[Operation]:
        steps = zip(self._timeline.ops, self._timeline.behaviours)
        tokens = {op: (b.starts.value, *b.equivalent_tokens) for op, b in steps if b.starts}
        starts_by_token: dict[SSAValue, list[Operation]] = {}
        for op, values in tokens.items():
            for value in values:
                starts_by_token.setdefault(value, []).append(op)
        observed = [
            op
            for value, starts in starts_by_token.items()
            if any(use.operation not in tokens for use in value.uses)
            for op in starts
        ]

        def get_dependencies(op: Operation) -> list[Operation]:
            return [start for value in op.operands for start in starts_by_token.get(value, ())]

        return set(walk_reachable(observed, get_dependencies))

    @cached_property
    def _tag_flow(self) -> TagFlow:
        return TagFlow(self._function, self._timeline, self._get_tag_sharing())

    @cached_property
    def _dropped_tokens(self) -> set[SSAValue]:
        """The values that may be forwarded to a value that is neither awaited nor forwarded."""

        def filter_unawaited(values: list[SSAValue]) -> list[SSAValue]:
            return [value for value in values if value not in self._wait_in_block]

        dead_ends = [
            v for v in filter_unawaited(list(self._forwarded_from)) if not self._is_forwarded(v)
        ]
        return set(
            walk_reachable(
                dead_ends, lambda value: filter_unawaited(self._forwarded_from.get(value, []))
            )
        )

    def _is_forwarded(self, value: SSAValue) -> bool:
        users = [
            use.operation for use in value.uses if use.operation.parent is get_defining_block(value)
        ]
        return any(self._must_forward(user, value) for user in users)

    def _must_forward(self, user: Operation, value: SSAValue) -> bool:
        """Returns whether `user` forwards `value` to another value on every path."""
        exits_region = not user.successors and user.has_trait(IsTerminator) and user.next_op is None
        forwarding_op = user.parent_op() if exits_region else user
        if forwarding_op is None or forwarding_op is self._function:
            return False
        forwards = self._timeline.get_behaviour(forwarding_op).forwards
        targets = {target for target, source in forwards if source is value}
        if not (user.regions or exits_region):
            # A branch, or an op such as a select, may choose a different operand.
            targets -= {to for to, source in forwards if source is not value}
        elif user.regions and not user.name.startswith(("scf.", "affine.")):
            return False  # A foreign op may run none of its regions.
        owners = {target.owner for target in targets}
        return bool(targets) and all(block in owners for block in user.successors)
