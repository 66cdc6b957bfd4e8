"""A backward liveness analysis with hooks that subclasses use to check each op."""

from collections.abc import Hashable, Iterable, Iterator, Mapping

from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_defining_block
from memplan.interfaces.behaviour import Behaviour, Regions
from memplan.interfaces.control_flow import get_successors

LiveSet = dict[Hashable, Operation]
"""Maps each live value to a later op that uses it."""


class Liveness:
    """Walks a region backward. Subclasses select the tracked values, and inspect `live` in the
    hooks.
    """

    def __init__(self, behaviours: Mapping[Operation, Behaviour]) -> None:
        self.behaviours = behaviours
        self.live: LiveSet = {}
        self._added_values: list[Hashable] = []

    def get_tracked_operands(self, op: Operation) -> Iterable[SSAValue]:
        raise NotImplementedError

    def on_live_out(self, op: Operation) -> None:
        """Called when `live` contains the values live after `op`, excluding its results."""

    def on_live_in(self, op: Operation) -> None:
        """Called when `live` contains the values live before `op`."""

    def on_block_end(self, block: Block) -> None:
        """Called before the backward walk through `block` starts."""

    def on_liveness_change(self, value: Hashable, is_live: bool) -> None:
        """Called when `value` enters or leaves `live`."""

    def mark_live(self, value: Hashable, user: Operation) -> None:
        if value not in self.live:
            self._added_values.append(value)
            self.on_liveness_change(value, True)
        self.live[value] = user

    def mark_dead(self, value: Hashable) -> None:
        if self.live.pop(value, None) is not None:
            self.on_liveness_change(value, False)

    def walk(self, region: Region) -> LiveSet:
        """Walks `region`, and returns the values live on its entry that were not already in `live`.

        The set of values in `live` is restored afterwards.
        """
        live_in_by_block = self.compute_live_in(region) if len(region.blocks) > 1 else {}
        live_in: LiveSet = {}
        for block in reversed(region.blocks):
            checkpoint = len(self._added_values)
            for successor in get_successors(block):
                for value, user in live_in_by_block.get(successor, {}).items():
                    self.mark_live(value, user)
            self._walk_block(block)
            live_in = {
                value: self.live[value]
                for value in self._added_values[checkpoint:]
                if value in self.live
            }
            del self._added_values[checkpoint:]
            for value in live_in:
                self.mark_dead(value)
        return live_in

    def _walk_block(self, block: Block) -> None:
        self.on_block_end(block)
        for op in reversed(block.ops):
            for result in op.results:
                self.mark_dead(result)
            self.on_live_out(op)
            if op.regions:
                self._walk_regions(op)
            for value in self.get_tracked_operands(op):
                self.mark_live(value, op)
            self.on_live_in(op)
        for argument in block.args:
            self.mark_dead(argument)

    def _walk_regions(self, op: Operation) -> None:
        behaviour = self.behaviours[op]
        forwarded = {source for _, source in behaviour.forwards}
        for value in self.get_tracked_operands(op):
            if value not in forwarded:
                self.mark_live(value, op)
        if (
            behaviour.regions is not Regions.EXCLUSIVE
        ):  # another iteration or region may use the values defined outside
            for value, user in self._iter_external_uses(op.regions):
                self.mark_live(value, user)
        for live_in in [self.walk(region) for region in op.regions]:
            for value, user in live_in.items():
                self.mark_live(value, user)

    def _iter_external_uses(
        self, scopes: Iterable[Region | Block]
    ) -> Iterator[tuple[SSAValue, Operation]]:
        """Yields (value, user) for each use in `scopes` of a value defined outside that scope."""
        for scope in scopes:
            for op in walk_ops(scope):
                yield from (
                    (v, op) for v in self.get_tracked_operands(op) if not scope.is_ancestor(v.owner)
                )

    def compute_live_in(self, region: Region) -> dict[Block, LiveSet]:
        """Returns the values that are live on entry to each block of `region`."""
        live_in: dict[Block, LiveSet] = {block: {} for block in region.blocks}
        for block in region.blocks:
            for value, user in self._iter_external_uses([block]):
                pending = [block]
                for current in pending:
                    if current is not get_defining_block(value) and value not in live_in[current]:
                        live_in[current][value] = user
                        pending += current.predecessors()
        return live_in
