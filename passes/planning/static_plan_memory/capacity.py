"""Computes how much of each memory space is available to an arena, given its other allocations."""

import logging
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.ir import Operation, SSAValue

from memplan.analysis.capacity.allocations import (
    LiveAllocation,
    build_live_allocation,
    get_allocation_space,
)
from memplan.analysis.capacity.usage import (
    SpaceUsage,
    make_capacity_error,
    make_unbounded_size_error,
    sum_allocation_bytes,
)
from memplan.analysis.graphs import walk_reachable
from memplan.analysis.liveness.addresses import get_result_token
from memplan.analysis.liveness.call_graph import CallGraph
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.attributes import BASE
from memplan.dialects.locations import create_error_at, format_location, format_value_name
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp, is_arena
from memplan.dialects.spaces import Space, Spaces, infer_allocation_space
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.behaviour import Behaviour, Regions, behaviour_of


@dataclass(frozen=True)
class SpaceBudget:
    """A memory space, and the other allocations that are live in it while an arena is."""

    space: Space
    other_allocations: Sequence[LiveAllocation] = ()
    occupied_prefix_bytes: int = 0
    """The bytes above the base that are occupied by arenas which may be live at the same time."""

    def compute_start_offset(self, alignment: int) -> int:
        """Returns the offset from the base of the first free address that is a multiple of
        `alignment`.
        """
        return (
            self.occupied_prefix_bytes
            + -((self.space.base or 0) + self.occupied_prefix_bytes) % alignment
        )

    def compute_reserved_bytes(self, alignment: int = 1) -> int:
        """Returns the bytes of the space that an arena with `alignment` cannot use."""
        return self.compute_start_offset(alignment) + max(
            0, sum_allocation_bytes(self.other_allocations) - self.occupied_prefix_bytes
        )


class SpaceBudgets:
    """Tracks the usage of each memory space that has a capacity or a base address.

    Functions must be added callees first, and those that non-call ops reference before the others.
    """

    def __init__(
        self, module: ModuleOp, graph: CallGraph, spaces: Spaces, declared_spaces: Spaces
    ) -> None:
        """`declared_spaces` is `spaces` without the pass's host options, which apply to the host's
        arena only.
        """
        self.spaces, self._declared_spaces, self._graph = spaces, declared_spaces, graph
        deferred_invokers = [op for op in graph.symbol_uses if graph.may_defer_call(op)]
        untracked_invokers = (op for op in deferred_invokers if not behaviour_of(op).starts)
        detached = dict.fromkeys(
            function for op in untracked_invokers for function in graph.get_invoked_functions(op)
        )
        self._usage_by_space = {
            name: SpaceUsage(
                module, space, lambda function: _LivenessFacts(function, graph), detached
            )
            for name, space in declared_spaces.by_name.items()
            if space.capacity is not None or space.base is not None
        }
        calls = (op for calls in graph.calls_to.values() for op in calls)
        concurrent_invokers = (
            filter(_may_run_concurrently, (*graph.symbol_uses, *calls))
            if self._usage_by_space
            else ()
        )
        unordered = (
            function
            for op in (*deferred_invokers, *concurrent_invokers)
            for function in graph.get_invoked_functions(op)
        )
        self._concurrent_functions = set(walk_reachable(unordered, graph.callees.__getitem__))
        self._addressed_arenas: dict[str, dict[func.FuncOp, LiveAllocation]] = {
            name: {} for name in self._usage_by_space
        }

    def compute_budget(
        self, space_name: str, function: func.FuncOp, excluded_ops: Container[Operation]
    ) -> SpaceBudget:
        """Returns the budget of `function` in `space_name`, not counting `excluded_ops`, which are
        being placed.
        """
        if space_name not in self._usage_by_space:
            return SpaceBudget(self.spaces[space_name])
        others = self._usage_by_space[space_name].find_coexisting_allocations(
            function, excluded_ops
        )
        has_arenas = self._graph.is_root(function)
        return SpaceBudget(
            self.spaces[space_name],
            others,
            self._compute_occupied_prefix(space_name, function) if has_arenas else 0,
        )

    def update_existing_arenas(self, function: func.FuncOp) -> None:
        """Checks the arenas that an earlier run left in `function` against the current spaces, and
        updates their base addresses.
        """
        for name, op, arena in _iter_arenas(function):
            space = self.spaces[name]
            _check_alignment(op, self._declared_spaces[name])
            if space.base is not None:
                budget = SpaceBudget(
                    space, occupied_prefix_bytes=self._compute_occupied_prefix(name, function)
                )
                address = space.base + budget.compute_start_offset(op.alignment.value.data)
                op.attributes[BASE] = IntegerAttr(address, i64)
            if space.capacity is not None and arena.size is None:
                raise make_unbounded_size_error(space, arena)
            if space.capacity is not None and sum_allocation_bytes([arena]) > space.capacity:
                raise make_capacity_error(space, sum_allocation_bytes([arena]), op, [arena])

    def add_functions(self, group: list[func.FuncOp]) -> None:
        """Records the usage of `group`, a planned component of the call graph."""
        for usage in self._usage_by_space.values():
            usage.add_component(group, self._graph.is_recursive(group))
        for function in group if self._usage_by_space else ():
            for name, _, arena in _iter_arenas(function):
                if arena.address is not None and name in self._addressed_arenas:
                    self._addressed_arenas[name][function] = arena

    def check_capacities(self) -> None:
        for usage in self._usage_by_space.values():
            usage.check()

    def _compute_occupied_prefix(self, space_name: str, function: func.FuncOp) -> int:
        """Returns the end, relative to the base, of the arenas in `space_name` that may be live
        while `function` runs.
        """
        end_offset, arenas = 0, self._addressed_arenas[space_name]
        callees = set(walk_reachable([function], self._graph.callees.__getitem__)) if arenas else ()
        for other, arena in arenas.items():
            if other in callees or not self._concurrent_functions.isdisjoint((function, other)):
                if arena.size is None or arena.address is None:
                    problem = f"the size of {arena} has no bound, so no address lies past it"
                    raise create_error_at(
                        function, f"space '{space_name}' has no free address: {problem}"
                    )
                end_offset = max(
                    end_offset, arena.address + arena.size - (self.spaces[space_name].base or 0)
                )
        return end_offset


class _LivenessFacts:
    """Answers the liveness queries of `SpaceUsage` for one function, from its lifetimes."""

    def __init__(self, function: func.FuncOp, graph: CallGraph) -> None:
        self._lifetimes = graph.compute_lifetimes(function)
        timeline = self._lifetimes.timeline
        self._behaviours = dict(zip(timeline.ops, timeline.behaviours))
        self.get_invoked_functions = graph.get_invoked_functions

    def get_behaviour(self, op: Operation) -> Behaviour:
        return self._behaviours.get(op) or behaviour_of(op)

    def find_users(self, *values: SSAValue) -> Collection[Operation] | None:
        """Returns the ops that need `values` to be live, or None if one of `values` escapes the
        function.
        """
        lifetimes = self._lifetimes
        if any(value in lifetimes.returned or lifetimes.is_captured(value) for value in values):
            return None
        users = [
            op
            for v in lifetimes.aliases.find_descendants(values)
            for op in lifetimes.collect_users(v)
        ]
        holds = (lifetimes.retentions[value] for value in values if value in lifetimes.retentions)
        return [
            *users,
            *filter(None, (lifetimes.waits.find_completion_op(hold.op) for hold in holds)),
        ]

    def find_waits(self, start: Operation) -> Collection[Operation] | None:
        """Returns the ops that wait for the asynchronous op `start`, or None if it may never be
        awaited.
        """
        token = get_result_token(start, self.get_behaviour(start))
        if token is not None and self._lifetimes.waits.is_awaited(token):
            return self.find_users(token)
        return None if (end := self._lifetimes.waits.find_completion_op(start)) is None else [end]


def warn_about_unused_spaces(module: ModuleOp, spaces: Spaces, names: Collection[str]) -> None:
    """Warns about each space in `names` that no buffer uses or can spill to.

    A misspelled name would otherwise disable the space's limits silently.
    """
    used: set[str | None] = set()
    for op in walk_ops(module) if names else ():
        arguments = (a for region in op.regions for block in region.blocks for a in block.args)
        used.update(get_allocation_space(op, value) for value in (*op.results, *arguments))
        if isinstance(op, memref.GlobalOp):
            used.add(infer_allocation_space(op, op.type))
    in_use = sorted(filter(None, used))
    reachable = {target for name in in_use for target in spaces.compute_spill_chain(name)}
    for name in (name for name in names if name not in reachable):
        logging.getLogger("memplan.planning").warning(
            "%swarning: nothing lives in space '%s'; the spaces in use are: %s",
            f"{location}: " if (location := format_location(module)) else "",
            name,
            ", ".join(f"'{used_name}'" for used_name in in_use) or "none",
        )


def _iter_arenas(function: func.FuncOp) -> Iterator[tuple[str, AllocStorageOp, LiveAllocation]]:
    for op in filter(is_arena, function.body.blocks[0].ops):
        if name := get_allocation_space(op, op.storage):
            yield name, op, build_live_allocation(op, op.storage, Sizes())


def _may_run_concurrently(op: Operation) -> bool:
    """Returns whether `op` is nested in an asynchronous, concurrent or parallel region."""
    ancestor = op.parent_op()
    while ancestor is not None and not isinstance(ancestor, func.FuncOp | ModuleOp):
        behaviour = behaviour_of(ancestor)
        if behaviour.starts or behaviour.regions in (Regions.CONCURRENT, Regions.PARALLEL):
            return True
        ancestor = ancestor.parent_op()
    return False


def _check_alignment(arena: AllocStorageOp, space: Space) -> None:
    """Raises an error unless `arena` and every offset in it meet the alignment of `space`."""
    sizes = Sizes()
    for use in arena.storage.uses if space.alignment > 1 else ():
        op = use.operation
        offset = op.offset if isinstance(op, AllocTensorOp) else 0
        terms = Size.from_value(
            offset if isinstance(offset, int) else sizes.infer_value(offset)
        ).terms
        factors = (arena.alignment.value.data, *(factor for _, factor in terms))
        if any(factor % space.alignment for factor in factors):
            subject = format_value_name(op.tensor) if isinstance(op, AllocTensorOp) else "the arena"
            problem = f"was planned before, and is not aligned to {space.alignment} bytes"
            raise create_error_at(op, f"space '{space.name}': {subject} {problem}")
