"""Finds where each asynchronous transfer on a tag is sure to have completed.

Each function is abstractly interpreted over a `TagCounts` state, which counts the outstanding waits
of each tag.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.dialects.memref import GetGlobalOp
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.integers import is_integer
from memplan.analysis.sizes.unrolling import Unrolling, is_varying_within
from memplan.dialects.memory import AllocTensorOp
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.behaviour import Behaviour, Regions, Token, may_be_handle
from memplan.interfaces.control_flow import Control, is_control
from memplan.passes.checking.verify_memory_plan.invocations import Invocations
from memplan.passes.checking.verify_memory_plan.points_to import has_opaque_regions, has_own_token
from memplan.passes.checking.verify_memory_plan.tag_counts import Tag, TagCounts, TagRoot

TransferEnds = dict[Operation, Operation | None]
"""Maps each start on a tag to the op, in an enclosing block, by which it has completed.

The op is None if the transfer may outlive its function.
"""


def find_transfer_ends(invocations: Invocations) -> TransferEnds:
    """Returns the completion point of each tagged transfer in the functions of `invocations`.

    A function that may run while other transfers are pending is analyzed again, without relying on
    the tags that it shares with its caller.
    """
    leaves_pending: dict[FuncOp, bool] = {}
    transfer_ends: TransferEnds = {}
    overlapped_functions = list(invocations.detached)
    for group in invocations.groups:
        if not any(_uses_tags(function, invocations, leaves_pending) for function in group):
            continue
        leaves_pending |= dict.fromkeys(group, invocations.is_recursive(group))
        for function in group:
            interpreter = _TagInterpreter(function, invocations, leaves_pending, TagCounts())
            leaves_pending[function] |= bool(interpreter.final_state.pending_waits)
            overlapped_functions += interpreter.overlapped_functions
            transfer_ends |= interpreter.compute_ends()
    for function in walk_reachable(overlapped_functions, invocations.callees.__getitem__):
        if function in leaves_pending:
            unbounded_state = TagCounts({Tag(TagRoot.CALLER): inf})
            transfer_ends |= _TagInterpreter(
                function, invocations, leaves_pending, unbounded_state
            ).compute_ends()
    return transfer_ends


def _get_started_tag(op: Operation, behaviour: Behaviour) -> Token | None:
    """Returns the tag on which `op` starts a transfer, or None if it starts none or returns its own
    token.
    """
    return None if has_own_token(op, behaviour) else behaviour.starts


def _uses_tags(function: FuncOp, invocations: Invocations, tag_users: dict[FuncOp, bool]) -> bool:
    ops = invocations.behaviours[function].items()
    starts = any(behaviour.starts and _get_started_tag(op, behaviour) for op, behaviour in ops)
    return starts or any(callee in tag_users for callee in invocations.callees[function])


class _TagInterpreter:
    """Abstractly interprets one function on construction, starting from `state`."""

    def __init__(
        self,
        function: FuncOp,
        invocations: Invocations,
        leaves_pending: dict[FuncOp, bool],
        state: TagCounts,
    ) -> None:
        """`leaves_pending` says, for each function that uses tags, whether it may return with
        transfers pending.
        """
        self.overlapped_functions: list[FuncOp] = []
        self._function, self._invocations, self._leaves_pending = (
            function,
            invocations,
            leaves_pending,
        )
        self._behaviours = invocations.behaviours[function]
        self._unrolling = Unrolling(Sizes())
        self._pending_until: list[tuple[Operation, Operation]] = []
        """Pairs of a start and an op until whose end the transfer may be pending."""
        self._concurrent_tags: list[list[Tag]] = []
        """For each enclosing concurrent op, the tags that its other executions may start."""
        self._relevant_ops: defaultdict[Block | None, list[Operation]] = defaultdict(list)
        self._order: dict[Operation, int] = {}
        for op in function.body.walk(region_first=True):
            self._order[op], behaviour = len(self._order), self._behaviours[op]
            inner = (
                block in self._relevant_ops for region in op.regions for block in region.blocks
            )
            if (
                any(inner)
                or behaviour.awaits
                or _get_started_tag(op, behaviour)
                or self._get_tag_using_callees(op)
            ):
                self._relevant_ops[op.parent].append(op)
        self.final_state = self._interpret_region(function.body, state)

    def compute_ends(self) -> TransferEnds:
        """Returns the latest point at which each of the function's transfers may be pending."""
        # A start that was never interpreted is in a loop or a branch that never runs.
        ops = self._behaviours.items()
        latest = {op: op for op, behaviour in ops if _get_started_tag(op, behaviour)}
        still_pending = {start for start, _ in self.final_state.entries}
        for start, op in {pair for pair in self._pending_until if pair[0] not in still_pending}:
            while op.parent and not op.parent.is_ancestor(start) and (outer := op.parent_op()):
                op = outer
            latest[start] = max(latest[start], op, key=self._order.__getitem__)
        return {**latest, **dict.fromkeys(still_pending)}

    def _get_tag_using_callees(self, op: Operation) -> list[FuncOp]:
        return [f for f in self._invocations.invoked.get(op, ()) if f in self._leaves_pending]

    def _interpret_region(self, region: Region | None, before: TagCounts) -> TagCounts:
        state, blocks = before.copy(), list(region.blocks) if region else []
        # Blocks may run in any order, so each is interpreted again after all the others.
        for block in blocks if len(blocks) < 2 else (*blocks, *blocks):
            for op in self._relevant_ops.get(block, ()):
                state = self._interpret_op(op, state)
            if len(blocks) > 1:
                state.widen_tags(lambda tag: True)
        return state

    def _interpret_op(self, op: Operation, state: TagCounts) -> TagCounts:
        """Returns the state after `op`. May modify `state`."""
        behaviour, sizes = self._behaviours[op], self._unrolling.sizes
        if op.regions:
            state = self._interpret_regions(op, behaviour, state)
        if callees := self._get_tag_using_callees(op):
            outlasts = self._invocations.may_invoke_later(op) or self._is_in_background(op)
            self.overlapped_functions += (
                callees if outlasts or state.pending_waits or self._concurrent_tags else ()
            )
            if outlasts or any(self._leaves_pending[callee] for callee in callees):
                state.pending_waits |= dict.fromkeys(self._get_accessible_tags(op), inf)
        if token := _get_started_tag(op, behaviour):
            state.start(op, tag := self._resolve_tag(token))
            if any(
                tag.may_alias(other, sizes) for others in self._concurrent_tags for other in others
            ):
                state.pending_waits[tag] = inf
        elif not behaviour.starts:
            for token in behaviour.awaits:
                ended = state.wait(self._resolve_tag(token), sizes, token.drains)
                self._pending_until += ((start, op) for start in ended)
        return state

    def _is_in_background(self, op: Operation) -> bool:
        """Returns whether an ancestor of `op` may complete before `op` has run."""
        while (parent := op.parent_op()) is not None and parent is not self._function:
            if self._behaviours[parent].starts or has_opaque_regions(
                parent, self._behaviours[parent]
            ):
                return True
            op = parent
        return False

    def _interpret_regions(
        self, op: Operation, behaviour: Behaviour, state: TagCounts
    ) -> TagCounts:
        """Returns the state after the regions of `op`, unrolling a loop if its iterations are
        known.
        """
        if behaviour.starts or behaviour.regions in (Regions.PARALLEL, Regions.CONCURRENT):
            return self._interpret_concurrent(op, behaviour, state)
        if behaviour.regions is Regions.EXCLUSIVE:
            return TagCounts.join(
                [
                    self._interpret_region(arm, state)
                    for arm in self._unrolling.find_feasible_arms(op)
                ]
            )
        if (iterations := self._unrolling.unroll(op)) is None:
            return self._interpret_to_fixed_point(op, state)
        if not state.pending_waits:
            checkpoint = len(self._pending_until), len(self.overlapped_functions)
            if not self._interpret_once(op, op.regions[0], state).pending_waits:
                return state
            del self._pending_until[checkpoint[0] :], self.overlapped_functions[checkpoint[1] :]
        for _ in iterations:
            state = self._interpret_once(op, op.regions[0], state)
        return state

    def _interpret_once(self, op: Operation, region: Region, before: TagCounts) -> TagCounts:
        """Returns the state after one execution of `region`, a region of `op`."""
        after = self._interpret_region(region, before)
        self._pending_until += {(start, op) for start, _ in after.entries}
        after.widen_tags(lambda tag: _may_vary_within(op, tag))
        return after

    def _interpret_to_fixed_point(self, loop: Operation, state: TagCounts) -> TagCounts:
        """Returns the state after any number of iterations of `loop`. Growing counts widen to
        infinity.
        """
        previous = None
        while state != previous:
            previous = state
            state = TagCounts.join(
                [state, *(self._interpret_once(loop, r, state) for r in loop.regions)]
            )
            state.pending_waits |= {
                tag: inf
                for tag, n in previous.pending_waits.items()
                if state.pending_waits[tag] > n
            }
        return state

    def _interpret_concurrent(
        self, op: Operation, behaviour: Behaviour, before: TagCounts
    ) -> TagCounts:
        """Returns the state after the regions of `op`, which run concurrently or asynchronously."""
        overlaps_itself = behaviour.starts or behaviour.regions is Regions.PARALLEL
        outcomes = [before]
        for region in op.regions:
            concurrent_tags = [
                Tag(tag.root) if _may_vary_within(op, tag) else tag
                for other_region in op.regions
                for tag in self._iter_started_tags(other_region)
                if other_region is not region
                or (overlaps_itself and not self._is_private_tag(tag, op, region))
            ]
            self._concurrent_tags.append(concurrent_tags)
            outcomes.append(self._interpret_once(op, region, before))
            self._concurrent_tags.pop()
        after = TagCounts.join(outcomes)
        if behaviour.regions is not Regions.CONCURRENT:
            after.widen_tags(
                lambda tag: after.pending_waits[tag] > before.pending_waits.get(tag, 0)
            )
        return after

    def _iter_started_tags(self, region: Region) -> Iterator[Tag]:
        for op in walk_ops(region):
            if token := _get_started_tag(op, self._behaviours[op]):
                yield self._resolve_tag(token)
            yield from self._get_accessible_tags(op) if self._get_tag_using_callees(op) else ()

    def _is_private_tag(self, tag: Tag, op: Operation, region: Region) -> bool:
        """Returns whether `tag` denotes a different tag in each execution of `region`."""
        if isinstance(tag.root, SSAValue) and region.is_ancestor(tag.root.owner):
            return True
        if not is_control(op, Control.PARALLEL_LOOP) or tag.element is None:
            return False
        induction_variables = {
            self._unrolling.evaluate(a) for a in region.block.args if is_integer(a.type)
        }
        return induction_variables <= set(tag.element) and not (
            tag.table and op.is_ancestor(tag.table.owner)
        )

    def _get_accessible_tags(self, call: Operation) -> list[Tag]:
        """Returns the tags on which the callee of `call` may start a transfer."""
        return [
            Tag(TagRoot.CALLER),
            *(Tag(self._find_tag_root(v)) for v in call.operands if may_be_handle(v)),
        ]

    def _resolve_tag(self, token: Token) -> Tag:
        element = tuple(self._unrolling.evaluate(index) for index in token.indices)
        if is_integer(token.value.type):
            return Tag(TagRoot.CHANNELS, None, (self._unrolling.evaluate(token.value), *element))
        return Tag(self._find_tag_root(token.value), token.value, element)

    def _find_tag_root(self, table: SSAValue) -> SSAValue | str | TagRoot:
        """Returns the allocation, global name or `TagRoot` that the tag buffer `table` is a view
        of.
        """
        defining_op = table.owner
        if isinstance(defining_op, Block):
            return TagRoot.CALLER if table in self._function.args else TagRoot.UNKNOWN
        if isinstance(defining_op, GetGlobalOp):
            return defining_op.name_.string_value()
        if (
            isinstance(defining_op, CallOp)
            or not (behaviour := self._behaviours[defining_op]).known
        ):
            return TagRoot.UNKNOWN
        if isinstance(defining_op, AllocTensorOp) or table in behaviour.allocates:
            return table
        viewed = [source for view, source in behaviour.aliases if view is table]
        return self._find_tag_root(viewed[0]) if len(viewed) == 1 else TagRoot.UNKNOWN


def _may_vary_within(op: Operation, tag: Tag) -> bool:
    """Returns whether `tag` may denote a different tag each time that `op` runs its regions."""
    in_new_table = tag.table is not None and op.is_ancestor(tag.table.owner)
    return in_new_table or any(is_varying_within(index, op) for index in tag.element or ())
