"""The live ranges of a function's buffers, measured in steps of its `Timeline`."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import BlockArgument, Operation, SSAValue

from memplan.analysis.liveness.addresses import AddressAnalysis, get_result_token
from memplan.analysis.liveness.aliases import AliasGraph
from memplan.analysis.liveness.tags import TagSharing
from memplan.analysis.liveness.timeline import Scope, Timeline
from memplan.analysis.liveness.tokens import WaitAnalysis
from memplan.dialects.locations import format_location, get_op_name
from memplan.dialects.memory import KillObjectOp
from memplan.interfaces.behaviour import Behaviour, Regions
from memplan.interfaces.control_flow import get_exit_terminators

Span = tuple[int, int]


class Retention(NamedTuple):
    """A record that `op` keeps a buffer live until step `until`, without a visible SSA use."""

    until: int
    op: Operation
    description: str

    @property
    def reason(self) -> str:
        location = format_location(self.op)
        return f"{get_op_name(self.op)}{f' at {location}' if location else ''} {self.description}"


class Lifetimes:
    """Buffer liveness in one function.

    A buffer is live from its allocation to the last use of any value that may alias it.
    """

    def __init__(
        self,
        function: func.FuncOp,
        timeline: Timeline,
        addresses: AddressAnalysis,
        get_tag_sharing: Callable[[], TagSharing],
    ) -> None:
        self.function, self.timeline = function, timeline
        self._addresses, self._get_tag_sharing = addresses, get_tag_sharing
        self.aliases = AliasGraph(addresses.may_refer_to_buffer)
        self.frees: dict[Operation, list[SSAValue]] = {}
        self._direct_retentions: list[tuple[SSAValue, Retention]] = []
        self._awaited_at: dict[SSAValue, list[Operation]] = {}
        for op, behaviour in zip(self.timeline.ops, self.timeline.behaviours):
            self._record_effects(op, behaviour)

    @cached_property
    def returned(self) -> dict[SSAValue, bool]:
        """The values that may be returned, directly or through an alias, as an ordered set."""
        return self.aliases.find_ancestors(
            value
            for terminator in get_exit_terminators(self.function)
            for value in terminator.operands
        )

    @cached_property
    def freed(self) -> dict[SSAValue, bool]:
        """The values that may be freed, directly or through an alias, as an ordered set."""
        return self.aliases.find_ancestors(
            value for values in self.frees.values() for value in values
        )

    @cached_property
    def retentions(self) -> dict[SSAValue, Retention]:
        """The longest retention of each buffer that has one."""
        longest_first = sorted(self._direct_retentions, key=lambda entry: -entry[1].until)
        return self.aliases.label_ancestors(longest_first)

    def is_retained_before(self, buffer: SSAValue, step: int) -> bool:
        """Returns whether an op that precedes `step` retains `buffer`."""
        return self._first_retention_steps.get(buffer, step) < step

    def is_captured(self, buffer: SSAValue) -> bool:
        """Returns whether `buffer` may still be used after the function has returned."""
        retention = self.retentions.get(buffer)
        return retention is not None and retention.until == len(self.timeline.ops)

    def compute_last_use_end(self, value: SSAValue) -> int:
        """Returns the step after the last use of `value` (not of its aliases), or 0 if unused."""
        definition_step = self.timeline.get_definition_step(value)
        return max(
            (
                self.timeline.compute_use_end(definition_step, user)
                for user in self.collect_users(value)
            ),
            default=0,
        )

    def collect_users(self, value: SSAValue) -> list[Operation]:
        """Returns the ops that need the contents of `value`: non-kill users and waits."""
        users = [use.operation for use in value.uses if use.operation.name != KillObjectOp.name]
        return users + self._awaited_at.get(value, [])

    def compute_live_spans(
        self, allocation: Operation, *, include_retentions: bool = True
    ) -> list[Span]:
        """Returns the half-open step ranges in which the buffer of `allocation` is live.

        They exclude the branch arms that follow the arm that contains `allocation`.
        """
        buffer = allocation.results[0]
        lower = self.timeline.get_step(allocation)
        upper = max(
            lower + 1, self._live_range_ends.get(buffer) or self.compute_last_use_end(buffer)
        )
        if include_retentions and buffer in self.retentions:
            upper = max(upper, self.retentions[buffer].until)
        scopes = list(self.timeline.walk_scopes(allocation))
        if concurrent_scopes := [scope for scope in scopes if scope.kind is Regions.CONCURRENT]:
            return [(concurrent_scopes[-1].start, max(upper, concurrent_scopes[-1].end))]
        spans: list[Span] = []
        for scope in scopes:
            if scope.end < (op_end := self.timeline.get_end_step(scope.op)) <= upper:
                spans.append((lower, scope.end))
                lower = op_end
        return [span for span in (*spans, (lower, upper)) if span[0] < span[1]]

    def get_local_span(self, allocation: Operation, task: Operation) -> Span | None:
        """Returns the steps in which the asynchronous op `task` needs the buffer of `allocation`.

        Returns None if the buffer is needed outside the regions of `task`, or concurrently inside
        them.
        """
        buffer, timeline = allocation.results[0], self.timeline
        outer_tasks = [task, *timeline.get_deferring_ops(task)]
        tokens = {get_result_token(op, timeline.get_behaviour(op)) for op in outer_tasks}
        values = self.aliases.find_descendants([buffer], lambda value: value not in tokens)
        first_step, end_step = timeline.get_step(task) + 1, timeline.get_end_step(task)
        is_local = all(
            value.owner is not task and task.is_ancestor(value.owner) for value in values
        ) and all(task.is_ancestor(user) for value in values for user in self.collect_users(value))
        inner_scopes = (s for s in timeline.walk_scopes(allocation) if s.start >= first_step)
        is_concurrent = any(s.kind in (Regions.CONCURRENT, Regions.PARALLEL) for s in inner_scopes)
        if not is_local or is_concurrent or buffer in self.retentions:
            return None
        lower = timeline.get_step(allocation)
        return lower, min(end_step, max(lower + 1, *map(self.compute_last_use_end, values)))

    def get_unawaited_ancestors(self, op: Operation) -> list[Operation]:
        """Returns the ancestors of `op` that may not have run it when the function returns."""

        def is_awaited(task: Operation) -> bool:
            behaviour = self.timeline.get_behaviour(task)
            token = get_result_token(task, behaviour)
            if token is not None and self.waits.is_awaited(token):
                return not self.is_captured(token)
            return behaviour.starts is not None and self.waits.find_completion_op(task) is not None

        return [task for task in self.timeline.get_deferring_ops(op) if not is_awaited(task)]

    @cached_property
    def detached(self) -> dict[SSAValue, bool]:
        """The buffers of asynchronous work that may outlive the function and is never awaited."""
        steps = zip(self.timeline.ops, self.timeline.behaviours)
        tasks = [op for op, behaviour in steps if behaviour.may_detach and behaviour.starts]
        unobserved = (op for op in tasks if not self.waits.is_observed(op))
        return self.aliases.find_ancestors(
            v for op in unobserved for v in self._addresses.collect_buffer_references(op)
        )

    def find_carrying_loop(self, allocation: Operation) -> Scope | None:
        """Returns the outermost loop that may carry `allocation`'s buffer across iterations."""
        earliest = self._earliest_argument_steps.get(allocation.results[0])
        if earliest is None or earliest > self.timeline.get_step(allocation):
            return None
        loops = [scope for scope in self.timeline.walk_scopes(allocation) if scope.repeats]
        return next((loop for loop in loops if loop.start <= earliest), None)

    @cached_property
    def _live_range_ends(self) -> dict[SSAValue, int]:
        """For each value in the alias graph, the step after the last use of it or of any alias."""
        related = self.aliases.sources | self.aliases.targets
        use_ends = [(value, self.compute_last_use_end(value)) for value in related]
        return self.aliases.label_ancestors(sorted(use_ends, key=lambda end: -end[1]))

    @cached_property
    def _first_retention_steps(self) -> dict[SSAValue, int]:
        steps = [
            (value, self.timeline.get_step(retention.op))
            for value, retention in self._direct_retentions
        ]
        return self.aliases.label_ancestors(sorted(steps, key=lambda entry: entry[1]))

    @cached_property
    def _earliest_argument_steps(self) -> dict[SSAValue, int]:
        """For each buffer, the earliest definition step of a block argument that may alias it."""
        arguments = [value for value in self.aliases.sources if isinstance(value, BlockArgument)]
        definition_steps = [
            (value, self.timeline.get_definition_step(value)) for value in arguments
        ]
        return self.aliases.label_ancestors(sorted(definition_steps, key=lambda entry: entry[1]))

    @cached_property
    def waits(self) -> WaitAnalysis:
        return WaitAnalysis(self.function, self.timeline, self._get_tag_sharing)

    def _record_effects(self, op: Operation, behaviour: Behaviour) -> None:
        self.aliases.add(behaviour.aliases)
        self.aliases.add(behaviour.forwards)
        if behaviour.frees:
            self.frees[op] = list(behaviour.frees)
        if behaviour.captures:
            description = (
                "captures it" if behaviour.known else "is an unknown op, and may capture it"
            )
            retention = Retention(len(self.timeline.ops), op, description)
            self._direct_retentions += [(value, retention) for value in behaviour.captures]
        if behaviour.starts:
            self._record_async_start(op, get_result_token(op, behaviour))

    def _record_async_start(self, op: Operation, token: SSAValue | None) -> None:
        """Keeps the buffers of the asynchronous `op` live until its work is complete."""
        if token is not None and self.waits.is_awaited(token):
            return  # The token aliases the buffers, and its wait counts as a use.
        used_values, completion_op = (
            self._addresses.collect_buffer_references(op),
            self.waits.find_completion_op(op),
        )
        if completion_op is not None and completion_op.parent is op.parent:
            for value in used_values:
                self._awaited_at.setdefault(value, []).append(completion_op)
            return
        retention = (
            Retention(len(self.timeline.ops), op, "is not sure to be awaited")
            if completion_op is None
            else Retention(self.timeline.get_end_step(completion_op), op, "is awaited further out")
        )
        self._direct_retentions += [(value, retention) for value in used_values]
