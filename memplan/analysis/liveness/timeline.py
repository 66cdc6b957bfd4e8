"""A linear numbering of a function's ops (steps), with the step ranges that branch or repeat."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue

from memplan.dialects.dominators import Dominators
from memplan.dialects.traversal import get_operands, walk_ops
from memplan.interfaces.behaviour import Behaviour, Regions, is_buffer, may_defer_regions
from memplan.interfaces.control_flow import (
    compute_reverse_postorder,
    get_successors,
    get_terminator,
)


@dataclass(slots=True, eq=False)
class Scope:
    """The steps `[start, end)` of a branch arm, a loop, a CFG cycle or concurrent regions."""

    kind: Regions
    op: Operation
    """The op that owns the regions. For a CFG cycle, the terminator of the block that dominates it.
    """
    parent: Scope | None
    start: int
    end: int = 0

    @property
    def repeats(self) -> bool:
        return self.kind in (Regions.REPEATED, Regions.PARALLEL)


class Timeline:
    """Numbers ops so that every definition precedes the ops that it dominates."""

    def __init__(self, body: Region, describe: Callable[[Operation], Behaviour]) -> None:
        self.ops: list[Operation] = []
        self.behaviours: list[Behaviour] = []
        self._describe = describe
        self._steps: dict[Operation, int] = {}
        self._ends: dict[Operation, int] = {}
        self._scopes: list[Scope | None] = []
        self._dominators: dict[Region | None, Dominators] = {}
        self._add_region(body, None)

    def get_step(self, op: Operation) -> int:
        while (step := self._steps.get(op)) is None:  # Ops in a scalar linalg body have no step.
            parent = op.parent_op()
            assert parent is not None
            op = parent
        return step

    def get_end_step(self, op: Operation) -> int:
        """Returns the step after `op` and all the ops nested in it."""
        return self._ends.get(op) or self.get_step(op) + 1

    def get_definition_step(self, value: SSAValue) -> int:
        if isinstance(value, OpResult):
            return self.get_end_step(value.op) - 1
        block = value.owner
        first = block.first_op or block.parent_op() if isinstance(block, Block) else None
        assert first is not None
        return self.get_step(first)

    def find_common_dominator(self, blocks: Sequence[Block]) -> Block:
        """Returns the nearest common dominator of `blocks`, which must be in one region."""
        tree = self._dominators.get(blocks[0].parent)
        return tree.find_common_dominator(blocks) if tree else blocks[0]

    def get_immediate_dominator(self, block: Block) -> Block:
        """Returns the immediate dominator of `block`, or `block` itself if it is an entry block."""
        tree = self._dominators.get(block.parent)
        return tree.get_immediate_dominator(block) if tree else block

    def get_behaviour(self, op: Operation) -> Behaviour:
        return self.behaviours[self.get_step(op)]

    def walk_scopes(self, op: Operation) -> Iterator[Scope]:
        """Yields the scopes that enclose `op`, innermost first."""
        scope = self._scopes[self.get_step(op)]
        while scope is not None:
            yield scope
            scope = scope.parent

    def get_deferring_ops(self, op: Operation) -> list[Operation]:
        """Returns the ancestors of `op` that may run it after they complete, innermost first."""
        parents = (scope.op for scope in self.walk_scopes(op))
        return [
            parent for parent in parents if may_defer_regions(parent, self.get_behaviour(parent))
        ]

    def compute_use_end(self, definition_step: int, user: Operation) -> int:
        """Returns the step until which `user` keeps live a value defined at `definition_step`.

        A use extends to the end of each enclosing loop or concurrent scope that starts after the
        definition.
        """
        end = self.get_end_step(user)
        for scope in self.walk_scopes(user):
            if scope.start <= definition_step:
                break
            if scope.kind is not Regions.EXCLUSIVE:
                end = scope.end
        return end

    def _add_region(self, region: Region, outer: Scope | None) -> None:
        blocks = _order_blocks(region)
        cycles = _find_cycles(blocks)
        if len(blocks) > 1:
            self._dominators[region] = Dominators(blocks)
        scope, open_cycles = outer, list[int]()
        for index, block in enumerate(blocks):
            if index in cycles:
                dominator = self.find_common_dominator(
                    [self.get_immediate_dominator(block), *blocks[index : cycles[index] + 1]]
                )
                scope = Scope(Regions.REPEATED, get_terminator(dominator), scope, len(self.ops))
                open_cycles.append(cycles[index])
            for op in block.ops:
                self._add_op(op, scope)
            while scope and open_cycles and open_cycles[-1] == index:
                open_cycles.pop()
                scope.end = len(self.ops)
                scope = scope.parent

    def _add_op(self, op: Operation, outer: Scope | None) -> None:
        behaviour = self._describe(op)
        self._steps[op] = len(self.ops)
        self.ops.append(op)
        self.behaviours.append(behaviour)
        self._scopes.append(outer)
        if not op.regions or _is_scalar_kernel(op):
            return
        exclusive = behaviour.regions is Regions.EXCLUSIVE
        for regions in [[region] for region in op.regions] if exclusive else [op.regions]:
            scope = Scope(behaviour.regions, op, outer, len(self.ops))
            for region in regions:
                self._add_region(region, scope)
            scope.end = len(self.ops)
        self._ends[op] = len(self.ops)


def _is_scalar_kernel(op: Operation) -> bool:
    """Returns whether `op` is a linalg op whose body has no regions, calls or buffers."""
    return op.name.startswith("linalg.") and not any(
        inner.regions
        or type(inner) is func.CallOp
        or any(map(is_buffer, (*get_operands(inner), *inner.results)))
        for inner in walk_ops(op)[1:]
    )


def _order_blocks(region: Region) -> list[Block]:
    """Returns the blocks of `region` with dominators first and unreachable blocks last."""
    return list(dict.fromkeys([*compute_reverse_postorder(region), *region.blocks]))


def _find_cycles(blocks: list[Block]) -> dict[int, int]:
    """Maps the first block index of each CFG cycle to its last, extended so that cycles nest."""
    if len(blocks) == 1:
        return {}
    position = {block: index for index, block in enumerate(blocks)}
    cycle_ends = {
        position[successor]: index
        for index, block in enumerate(blocks)
        for successor in get_successors(block)
        if position[successor] <= index
    }
    later_starts: list[int] = []
    for first in sorted(cycle_ends, reverse=True):
        while later_starts and later_starts[-1] <= cycle_ends[first]:
            cycle_ends[first] = max(cycle_ends[first], cycle_ends[later_starts.pop()])
        later_starts.append(first)
    return cycle_ends
