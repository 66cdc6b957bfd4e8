"""Dataflow analysis of asynchronous work that is awaited through a tag, which may be shared.

A wait on a tag completes one unspecified operation on that tag. The analysis therefore counts the
pending operations per tag. A start is complete only when every tag that may alias its tag is idle.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from xdsl.dialects import func, memref
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue

from memplan.analysis.liveness.addresses import get_result_token
from memplan.analysis.liveness.timeline import Timeline
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.integers import is_integer
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.unrolling import Unrolling, is_varying_within
from memplan.dialects.memory import AllocTensorOp
from memplan.interfaces.behaviour import Behaviour, Regions, Token, may_be_handle
from memplan.interfaces.control_flow import Control, is_control


class _UnknownOrigin(Enum):
    """The origin of a tag whose buffer cannot be identified."""

    OUTSIDE = auto()
    """Any memory except the function's local allocations."""
    ANYWHERE = auto()


_Origin = SSAValue | str | _UnknownOrigin
"""An allocation, the name of a global, or an unknown origin."""
_CHANNEL_ORIGIN = ""
"""The origin of integer tags (channel numbers), which are treated as indices of one global table.
"""


class _Tag(NamedTuple):
    """An abstract tag: the element at `indices` of the buffer `table`, which aliases `origin`."""

    origin: _Origin
    table: SSAValue | None = None
    indices: tuple[Size, ...] | None = None
    """None if the element is unknown, in which case no wait matches the tag."""


class _PendingWork(NamedTuple):
    """The pending operations on one tag, and the ops that may have started them."""

    max_count: float
    """An upper bound on the number of pending operations."""
    starts: frozenset[Operation] = frozenset()


_State = dict[_Tag, _PendingWork]
_IDLE = _PendingWork(0)


@dataclass
class TagSharing:
    """Interprocedural facts about the tags that functions use but do not allocate."""

    get_invoked_functions: Callable[[Operation], Iterable[func.FuncOp]]
    may_defer_call: Callable[[Operation], bool]
    """Returns whether the functions that an op references may run after the op has completed."""
    tag_users: set[func.FuncOp] = field(default_factory=set[func.FuncOp])
    """The functions that start work on a tag, directly or through a callee."""
    returning_with_work: set[func.FuncOp] = field(default_factory=set[func.FuncOp])
    """The functions that may return with work pending."""
    contended: set[func.FuncOp] = field(default_factory=set[func.FuncOp])
    """The functions that may run while another function's work is pending."""


def is_tagged_start(op: Operation, behaviour: Behaviour) -> bool:
    """Returns whether `op` starts asynchronous work that is awaited by tag, not by its result."""
    return behaviour.starts is not None and get_result_token(op, behaviour) is None


class TagFlow:
    """A forward dataflow analysis of the pending work on each tag in one function."""

    def __init__(self, function: func.FuncOp, timeline: Timeline, sharing: TagSharing) -> None:
        self.contended_callees: set[func.FuncOp] = set()
        """The functions that this function may call while work is pending."""
        self._timeline, self._sharing = timeline, sharing
        self._unrolling = Unrolling(Sizes())
        self._completion_ops: dict[Operation, set[Operation]] = {}
        self._concurrent_tags: list[_Tag] = []
        self._concurrency_depth = 0
        self._events = self._find_events(function)
        entry_state = (
            {_Tag(_UnknownOrigin.OUTSIDE): _PendingWork(inf)}
            if function in sharing.contended
            else {}
        )
        state = self._analyze_region(function.body, entry_state)
        self.may_return_with_work = bool(state)
        self._incomplete_starts = {start for work in state.values() for start in work.starts}

    def find_completion_op(self, start: Operation) -> Operation | None:
        """Returns an op after which the work of `start` is complete on every path, or None.

        The op is in the block of `start` or in an enclosing block.
        """
        if start in self._incomplete_starts:
            return None
        candidates = [
            start,
            *(
                _find_ancestor_in_common_block(start, op)
                for op in self._completion_ops.get(start, ())
            ),
        ]
        return max(candidates, key=self._timeline.get_end_step)

    def _find_events(self, function: func.FuncOp) -> dict[Block | None, list[Operation]]:
        """Maps each block to its ops that start or await work, directly, nested or in a callee."""
        event_ops: set[Operation] = set()
        for op, behaviour in zip(self._timeline.ops, self._timeline.behaviours):
            if (
                behaviour.awaits
                or is_tagged_start(op, behaviour)
                or self._get_tag_using_callees(op)
            ):
                while op is not None and op is not function and op not in event_ops:
                    event_ops.add(op)
                    op = op.parent_op()
        events: dict[Block | None, list[Operation]] = {}
        for op in sorted(event_ops, key=self._timeline.get_step):
            events.setdefault(op.parent, []).append(op)
        return events

    def _get_tag_using_callees(self, op: Operation) -> list[func.FuncOp]:
        return [
            callee
            for callee in self._sharing.get_invoked_functions(op)
            if callee in self._sharing.tag_users
        ]

    def _analyze_region(self, region: Region | None, state: _State) -> _State:
        blocks = list(region.blocks) if region else []
        if len(blocks) == 1:
            return self._analyze_block(blocks[0], state)
        # No wait is matched across a branch. The second pass propagates each block's pending work
        # to all the others.
        for block in blocks * 2:
            state = _widen_tags(self._analyze_block(block, state), lambda tag: True)
        return state

    def _analyze_block(self, block: Block, state: _State) -> _State:
        state = dict(state)
        for op in self._events.get(block, ()):
            behaviour = self._timeline.get_behaviour(op)
            if op.regions:
                state = self._analyze_op_regions(op, behaviour, state)
            if callees := self._get_tag_using_callees(op):
                self._analyze_call(op, callees, state)
            # An op that only orders its work after other work does not block on it.
            for token in () if behaviour.starts else behaviour.awaits:
                self._analyze_wait(op, token, state)
            if behaviour.starts and is_tagged_start(op, behaviour):
                tag = self._resolve_tag(behaviour.starts)
                is_shared = any(self._may_alias(tag, other) for other in self._concurrent_tags)
                max_count, starts = state.get(tag, _IDLE)
                state[tag] = _PendingWork(inf if is_shared else max_count + 1, starts | {op})
        return state

    def _analyze_wait(self, op: Operation, token: Token, state: _State) -> None:
        """Decrements the pending count of the tag of `token` in `state`.

        When the count reaches zero, the tag's starts move to the busy tags that may alias it.
        """
        tag = self._resolve_tag(token)
        max_count, starts = state.pop(tag, _IDLE)
        if max_count > 1 and not token.drains:
            state[tag] = _PendingWork(max_count - 1, starts)
        elif starts:
            self._record_completion(op, starts)
            for other, work in state.items():
                if self._may_alias(tag, other):
                    state[other] = _PendingWork(work.max_count, work.starts | starts)

    def _analyze_call(self, op: Operation, callees: list[func.FuncOp], state: _State) -> None:
        is_deferred = self._sharing.may_defer_call(op) or self._timeline.get_deferring_ops(op)
        if state or self._concurrency_depth or is_deferred:
            self.contended_callees.update(callees)
        if is_deferred or self._sharing.returning_with_work.intersection(callees):
            for tag in self._collect_accessible_tags(op):
                state[tag] = _PendingWork(inf, state.get(tag, _IDLE).starts)

    def _collect_accessible_tags(self, call: Operation) -> list[_Tag]:
        """Returns the tags that the callee of `call` may use: non-local ones and its operands."""
        operand_origins = [
            self._find_origin(value) for value in call.operands if may_be_handle(value)
        ]
        return [_Tag(origin) for origin in (_UnknownOrigin.OUTSIDE, *operand_origins)]

    def _analyze_op_regions(self, op: Operation, behaviour: Behaviour, state: _State) -> _State:
        if behaviour.starts or behaviour.regions in (Regions.CONCURRENT, Regions.PARALLEL):
            return self._analyze_concurrent_regions(op, behaviour, state)
        if behaviour.regions is Regions.EXCLUSIVE:
            return _join_states(
                self._analyze_region(arm, state) for arm in self._unrolling.find_feasible_arms(op)
            )
        iterations = self._unrolling.unroll(op)
        if iterations is None:
            return self._analyze_to_fixed_point(op, state)
        if not state and self._is_balanced(op):
            return state
        for _ in iterations:
            state = self._analyze_iteration(op, op.regions[0], state)
        return state

    def _is_balanced(self, loop: Operation) -> bool:
        """Returns whether each iteration of `loop` awaits all that it starts, so needs no
        unrolling.

        The results of the trial analysis are rolled back if it does not.
        """
        saved = self._completion_ops, self.contended_callees
        self._completion_ops = {start: set(ops) for start, ops in self._completion_ops.items()}
        self.contended_callees = set(self.contended_callees)
        if pending := self._analyze_iteration(loop, loop.regions[0], {}):
            self._completion_ops, self.contended_callees = saved
        return not pending

    def _analyze_to_fixed_point(self, loop: Operation, state: _State) -> _State:
        """Analyzes a `loop` of unknown trip count. A count that grows is widened to infinity."""
        while True:
            next_state = _join_states(
                [state, *(self._analyze_iteration(loop, r, state) for r in loop.regions)]
            )
            for tag, work in state.items():
                if next_state[tag].max_count > work.max_count:
                    next_state[tag] = _PendingWork(inf, next_state[tag].starts)
            if next_state == state:
                return state
            state = next_state

    def _analyze_iteration(self, loop: Operation, region: Region, state: _State) -> _State:
        state = self._analyze_region(region, state)
        for work in state.values():
            self._record_completion(loop, work.starts)
        return _widen_tags(state, lambda tag: _is_varying(tag, loop))

    def _analyze_concurrent_regions(
        self, op: Operation, behaviour: Behaviour, state: _State
    ) -> _State:
        """Analyzes the regions of `op`. Work never provably completes if a concurrent region may
        use its tag.
        """
        outer_tags, exit_states = self._concurrent_tags, [state]
        self._concurrency_depth += 1
        for region in op.regions:
            others = [other for other in op.regions if other is not region]
            concurrent_tags = [tag for other in others for tag in self._walk_started_tags(other)]
            if behaviour.starts or behaviour.regions is Regions.PARALLEL:
                shared_tags = [
                    tag
                    for tag in self._walk_started_tags(region)
                    if not self._is_private(tag, region)
                ]
                concurrent_tags += shared_tags
            self._concurrent_tags = outer_tags + [
                _Tag(t.origin) if _is_varying(t, op) else t for t in concurrent_tags
            ]
            exit_states.append(self._analyze_iteration(op, region, state))
        self._concurrent_tags = outer_tags
        self._concurrency_depth -= 1
        exit_state = _join_states(exit_states)
        if behaviour.regions is not Regions.CONCURRENT:
            grown = {
                tag
                for tag in exit_state
                if exit_state[tag].max_count > state.get(tag, _IDLE).max_count
            }
            exit_state = _widen_tags(exit_state, grown.__contains__)
        return exit_state

    def _walk_started_tags(self, region: Region) -> Iterator[_Tag]:
        for op in (op for block in region.blocks for op in self._events.get(block, ())):
            behaviour = self._timeline.get_behaviour(op)
            if behaviour.starts and is_tagged_start(op, behaviour):
                yield self._resolve_tag(behaviour.starts)
            if self._get_tag_using_callees(op):
                yield from self._collect_accessible_tags(op)
            for inner in op.regions:
                yield from self._walk_started_tags(inner)

    def _is_private(self, tag: _Tag, region: Region) -> bool:
        """Returns whether each concurrent execution of `region` has a distinct `tag`."""
        if isinstance(tag.origin, SSAValue) and region.is_ancestor(tag.origin.owner):
            return True
        loop = region.parent
        if loop is None or not is_control(loop, Control.PARALLEL_LOOP) or tag.indices is None:
            return False
        induction_variables = [
            self._unrolling.evaluate(a) for a in region.block.args if is_integer(a.type)
        ]
        is_invariant_table = tag.table is None or not region.is_ancestor(tag.table.owner)
        return is_invariant_table and all(
            variable in tag.indices for variable in induction_variables
        )

    def _record_completion(self, op: Operation, starts: Iterable[Operation]) -> None:
        for start in starts:
            self._completion_ops.setdefault(start, set()).add(op)

    def _resolve_tag(self, token: Token) -> _Tag:
        if is_integer(token.value.type):
            index_values = (token.value, *token.indices)
            return _Tag(_CHANNEL_ORIGIN, None, tuple(map(self._unrolling.evaluate, index_values)))
        indices = tuple(map(self._unrolling.evaluate, token.indices))
        return _Tag(self._find_origin(token.value), token.value, indices)

    def _find_origin(self, value: SSAValue) -> _Origin:
        while isinstance(value, OpResult) and not isinstance(value.op, func.CallOp):
            behaviour = self._timeline.get_behaviour(value.op)
            if isinstance(value.op, memref.GetGlobalOp):
                return value.op.name_.string_value()
            if isinstance(value.op, AllocTensorOp) or value in behaviour.allocates:
                return value
            sources = [source for view, source in behaviour.aliases if view is value]
            if len(sources) != 1 or behaviour.starts or not behaviour.known:
                break
            value = sources[0]
        block = value.owner
        is_entry = isinstance(block, Block) and block.prev_block is None
        is_argument = is_entry and isinstance(block.parent_op(), func.FuncOp)
        return _UnknownOrigin.OUTSIDE if is_argument else _UnknownOrigin.ANYWHERE

    def _may_alias(self, a: _Tag, b: _Tag) -> bool:
        if a.origin != b.origin:
            origins = (a.origin, b.origin)
            is_local = any(isinstance(origin, SSAValue) for origin in origins)
            is_outside = _UnknownOrigin.OUTSIDE in origins and not is_local
            return is_outside or _UnknownOrigin.ANYWHERE in origins
        if a.table is not b.table or a.indices is None or b.indices is None:
            return True
        differences = (
            self._unrolling.sizes.compute_interval(x - y) for x, y in zip(a.indices, b.indices)
        )
        return all(
            difference.low_or_inf <= 0 <= difference.high_or_inf for difference in differences
        )


def _is_varying(tag: _Tag, op: Operation) -> bool:
    """Returns whether `tag` may differ between executions of the regions of `op`."""
    if tag.table is not None and op.is_ancestor(tag.table.owner):
        return True
    return any(is_varying_within(index, op) for index in tag.indices or ())


def _widen_tags(state: _State, should_widen: Callable[[_Tag], bool]) -> _State:
    """Gives unknown indices and an infinite count to the tags that satisfy `should_widen`."""
    return _join_states(
        {_Tag(tag.origin): _PendingWork(inf, work.starts)} if should_widen(tag) else {tag: work}
        for tag, work in state.items()
    )


def _join_states(states: Iterable[_State]) -> _State:
    joined: _State = {}
    for tag, work in (entry for state in states for entry in state.items()):
        max_count, starts = joined.get(tag, _IDLE)
        joined[tag] = _PendingWork(max(max_count, work.max_count), starts | work.starts)
    return joined


def _find_ancestor_in_common_block(start: Operation, op: Operation) -> Operation:
    """Returns `op` or its nearest ancestor whose block also contains `start`."""
    while op.parent and not op.parent.is_ancestor(start) and (outer := op.parent_op()):
        op = outer
    return op
