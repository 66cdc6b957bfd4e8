"""Models the uses of bytes that no SSA use shows: captures and pending transfers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.dialects.traversal import get_dialect_name
from memplan.dialects.values import get_defining_block
from memplan.interfaces.behaviour import Regions
from memplan.interfaces.control_flow import get_successors
from memplan.passes.checking.verify_memory_plan.liveness import Liveness
from memplan.passes.checking.verify_memory_plan.paths import is_ended_on_every_path
from memplan.passes.checking.verify_memory_plan.points_to import (
    Origin,
    PointsTo,
    collect_async_origins,
    has_own_token,
)
from memplan.passes.checking.verify_memory_plan.transfers import TransferEnds


@dataclass(frozen=True, eq=False)
class ImplicitUse:
    """A pseudo-value in the live set, which keeps `origins` live from the op `user` to the op
    `until`.
    """

    origins: Sequence[Origin]
    user: Operation
    until: Operation | None
    """None if the use may outlive the function."""


class Escapes:
    """The implicit uses of one function.

    A use that crosses region boundaries is split into one segment for each block, which an op in
    that block defines.
    """

    def __init__(self, points_to: PointsTo, transfer_ends: TransferEnds) -> None:
        self._points_to = points_to
        self.implicit_uses: list[ImplicitUse] = []
        self.defined_by: defaultdict[Operation, list[ImplicitUse]] = defaultdict(list)
        self.defined_within: defaultdict[Operation, list[ImplicitUse]] = defaultdict(list)
        """Segments that start inside an op whose regions repeat or run concurrently."""
        self.needed_by: defaultdict[Operation, list[ImplicitUse]] = defaultdict(list)
        self.needed_at_end: defaultdict[Block, list[ImplicitUse]] = defaultdict(list)
        self.pending_at_return: list[Origin] = []
        """The origins that a transfer may still use when the function returns."""
        self.waits: TransferEnds = {}
        """The completion point of each start, except those whose own token is always awaited."""
        self._awaited: set[SSAValue] = set()
        self._forwarded_to: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
        for behaviour in points_to.behaviours.values():
            for value, source in behaviour.forwards:
                self._forwarded_to[source].append(value)
        for op, behaviour in points_to.behaviours.items():
            if op in points_to.captures:
                self._add_implicit_use(op, points_to.captures[op], None)
            # A token refers to the buffers of its op, so an awaited token needs no implicit use.
            if behaviour.starts and not (
                has_own_token(op, behaviour)
                and any(
                    map(self._is_awaited, (behaviour.starts.value, *behaviour.equivalent_tokens))
                )
            ):
                self.waits[op] = transfer_ends.get(op)
                self._add_implicit_use(op, collect_async_origins(op), transfer_ends.get(op))
                self.pending_at_return += () if transfer_ends.get(op) else collect_async_origins(op)

    def _is_awaited(self, token: SSAValue) -> bool:
        """Returns whether `token`, or a value that it is forwarded to, is awaited on every path."""
        behaviours, worklist = self._points_to.behaviours, [token]
        seen = {token}
        for alias in worklist:
            users = [use.operation for use in alias.uses]
            waits = [op for op in users if any(t.value is alias for t in behaviours[op].awaits)]
            if is_ended_on_every_path(alias, waits, behaviours):
                continue

            def is_forwarded_on_edge(source: Block, target: Block, alias: SSAValue = alias) -> bool:
                forwards = behaviours[source.last_op].forwards if source.last_op else ()
                return any(v is alias and to.owner is target for to, v in forwards)

            forwarding_ops = [op for op in users if self._must_forward(op, alias)]
            if not is_ended_on_every_path(
                alias, [*waits, *forwarding_ops], behaviours, is_forwarded_on_edge
            ):
                return False
            unvisited = set(self._forwarded_to[alias]) - seen - self._awaited
            worklist += unvisited
            seen |= unvisited
        self._awaited |= seen
        return True

    def _must_forward(self, op: Operation, value: SSAValue) -> bool:
        """Returns whether `op` forwards `value` every time that it runs."""
        behaviours, outer = self._points_to.behaviours, op.parent_op()
        forwards = behaviours[op].forwards
        if op.regions:  # an op of another dialect may run none of its regions
            is_standard = get_dialect_name(op) in ("scf", "affine")
            return is_standard and any(source is value for _, source in forwards)
        if op.successors:
            return False
        if op.next_op is None and outer is not None and outer in behaviours:
            exits_defining_region = op.parent_region() is get_defining_block(value).parent
            return exits_defining_region and any(
                source is value for _, source in behaviours[outer].forwards
            )
        ambiguous_targets = {to for to, source in forwards if source is not value}
        return any(to not in ambiguous_targets for to, _ in forwards)

    def _add_implicit_use(
        self, start: Operation, origins: Sequence[Origin], until: Operation | None
    ) -> None:
        """Records that `origins` are in use from `start` to `until`, with one segment for each
        block.
        """
        self.implicit_uses.append(ImplicitUse(origins, start, until))
        top = until.parent_region() if until else self._points_to.function.body
        chain = [start]
        while chain[-1].parent_region() is not top and (outer := chain[-1].parent_op()):
            exclusive = self._points_to.behaviours[outer].regions is Regions.EXCLUSIVE
            chain = [*chain, outer] if exclusive else [outer]
        for op in chain:
            segment = ImplicitUse(origins, start, until)
            (self.defined_within if op is chain[0] and op is not start else self.defined_by)[
                op
            ].append(segment)
            if until and op is chain[-1]:
                self.needed_by[until].append(segment)
            elif op.parent is not None:
                self.needed_at_end[op.parent].append(segment)
                for block in walk_reachable(get_successors(op.parent), get_successors):
                    self.needed_at_end[block].append(ImplicitUse(origins, start, until))


class LivenessWithEscapes(Liveness):
    """A liveness analysis that also tracks the implicit uses in `escapes`."""

    def __init__(self, points_to: PointsTo, escapes: Escapes) -> None:
        super().__init__(points_to.behaviours)
        self.points_to, self.escapes = points_to, escapes

    def on_block_end(self, block: Block) -> None:
        for segment in self.escapes.needed_at_end.get(block, ()):
            self.mark_live(segment, segment.user)

    def on_live_out(self, op: Operation) -> None:
        for segment in self.escapes.needed_by.get(op, ()):
            self.mark_live(segment, segment.user)
        for segment in self.escapes.defined_by.get(op, ()):
            self.mark_dead(segment)

    def on_live_in(self, op: Operation) -> None:
        for segment in self.escapes.defined_within.get(op, ()):
            self.mark_dead(segment)
