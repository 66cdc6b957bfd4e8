"""Computes the peak usage of one memory space across calls, and checks it against the capacity."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, combinations, product
from math import inf

from xdsl.dialects import func
from xdsl.ir import Operation

from memplan.analysis.capacity.allocations import (
    AllocationAnalysis,
    LiveAllocation,
    LivenessFacts,
    LiveRange,
    find_globals,
)
from memplan.analysis.graphs import walk_reachable
from memplan.dialects.locations import create_error_at, format_location, get_op_name
from memplan.dialects.spaces import Space
from memplan.errors import DoesNotFitError

_MAX_LISTED_ALLOCATIONS = 12


@dataclass
class FunctionUsage:
    """The allocations in one space of a function and its transitive callees."""

    op: Operation
    """The op at which usage peaks."""
    peak: list[LiveAllocation] = field(default_factory=list[LiveAllocation])
    live_out: list[LiveAllocation] = field(default_factory=list[LiveAllocation])
    """The allocations that are still live when the function has returned."""
    fixed_arenas: list[LiveAllocation] = field(default_factory=list[LiveAllocation])
    """The arenas that have a fixed address."""
    has_local_allocations: bool = False


def sum_allocation_bytes(allocations: Iterable[LiveAllocation]) -> int:
    return sum(allocation.size or 0 for allocation in allocations)


class SpaceUsage:
    """The usage of one memory space by a module.

    A `detached` function may run at any time, so its peak counts once, on top of all other usage.
    """

    def __init__(
        self,
        module: Operation,
        space: Space,
        get_facts: Callable[[func.FuncOp], LivenessFacts],
        detached: Collection[func.FuncOp],
    ) -> None:
        self.space, self._module = space, module
        self._get_facts, self._detached = get_facts, detached
        self._usages: dict[func.FuncOp, FunctionUsage] = {}
        self._callees: dict[func.FuncOp, list[func.FuncOp]] = {}
        self._globals = [
            self._scale_allocation(allocation, 1)
            for allocation in find_globals(module, space.name)
            if self._is_constrained(allocation)
        ]

    def add_component(self, component: Sequence[func.FuncOp], is_recursive: bool) -> None:
        """Records the usage of one call-graph `component`. Its callees must have been added."""
        usages = [self._compute_usage(function, ()) for function in component]
        for function, usage in zip(component, usages) if is_recursive else ():
            if usage.has_local_allocations or usage.live_out:
                raise self._make_unbounded_count_error(
                    (usage.live_out or usage.peak)[0], f"@{function.sym_name.data} is recursive"
                )
        for function, usage in zip(component, usages):
            if usage.live_out and function in self._detached:
                reason = f"each call of @{function.sym_name.data} leaks one"
                raise self._make_unbounded_count_error(usage.live_out[0], reason)
        worst = max(usages, key=lambda usage: sum_allocation_bytes(usage.peak))
        fixed_arenas = [arena for usage in usages for arena in usage.fixed_arenas]
        self._usages |= dict.fromkeys(component, replace(worst, fixed_arenas=fixed_arenas))

    def find_coexisting_allocations(
        self, function: func.FuncOp, excluded_ops: Container[Operation]
    ) -> list[LiveAllocation]:
        """Returns the peak set of allocations that share the space with `excluded_ops` of
        `function`.
        """
        return [
            *self._collect_always_live(function),
            *self._compute_usage(function, excluded_ops).peak,
        ]

    def check(self) -> None:
        """Raises an error if live arenas overlap, or if the peak usage exceeds the capacity."""
        detached_closure = set(walk_reachable(self._detached, self._callees.__getitem__))
        usages = [
            usage for function, usage in self._usages.items() if function not in detached_closure
        ]
        detached_arenas = [self._usages[function].fixed_arenas for function in self._detached]
        other_arenas = [arena for usage in usages for arena in usage.fixed_arenas]
        for first, second in combinations([*detached_arenas, other_arenas], 2):
            self._check_disjoint(first, second)
        for usage in sorted(
            [FunctionUsage(self._module), *usages],
            key=lambda usage: -sum_allocation_bytes(usage.peak),
        ):
            live = [*self._collect_always_live(), *usage.peak]
            if self.space.capacity is not None and sum_allocation_bytes(live) > self.space.capacity:
                op = usage.op if usage.peak else live[0].op
                raise make_capacity_error(self.space, sum_allocation_bytes(live), op, live)

    def _collect_always_live(
        self, excluded_function: func.FuncOp | None = None
    ) -> list[LiveAllocation]:
        """Returns the globals and the peak allocations of the detached functions."""
        usages = (
            self._usages.get(function)
            for function in self._detached
            if function is not excluded_function
        )
        return [
            *self._globals,
            *(allocation for usage in usages if usage for allocation in usage.peak),
        ]

    def _compute_usage(
        self, function: func.FuncOp, excluded_ops: Container[Operation]
    ) -> FunctionUsage:
        facts = self._get_facts(function)
        analysis = AllocationAnalysis(function, facts)
        live_ranges = [
            (
                FunctionUsage(
                    allocation.op,
                    [allocation],
                    [],
                    [allocation] if allocation.address is not None else [],
                ),
                live_range,
            )
            for allocation, live_range in analysis.find_local_allocations(
                self.space.name, excluded_ops
            )
            if self._is_constrained(allocation)
        ]
        for arena in (
            arena for local_usage, _ in live_ranges for arena in local_usage.fixed_arenas
        ):
            self._check_address(arena)
        usage = FunctionUsage(function, has_local_allocations=bool(live_ranges))
        self._callees[function] = [
            f for op in analysis.ops for f in facts.get_invoked_functions(op)
        ]
        for op in analysis.ops:
            for callee in filter(self._usages.__contains__, facts.get_invoked_functions(op)):
                callee_usage, is_async = self._usages[callee], facts.get_behaviour(op).starts
                live_range = analysis.compute_live_range(
                    op, facts.find_waits(op) if is_async else [op]
                )
                if callee in self._detached:
                    for allocation in callee_usage.peak:
                        self._scale_allocation(allocation, live_range.copies)
                elif callee_usage.peak:
                    live_ranges.append((callee_usage, live_range))
                    if callee_usage.live_out and not live_range.outlives_function:
                        live_out_range = analysis.compute_live_range(op, None)
                        if (
                            live_out_range.copies == 1
                        ):  # During the call, the callee's peak includes them.
                            live_out_range = replace(live_out_range, lower=live_range.upper)
                        fixed_arenas = [
                            allocation
                            for allocation in callee_usage.live_out
                            if allocation.address is not None
                        ]
                        live_ranges.append(
                            (
                                FunctionUsage(op, callee_usage.live_out, [], fixed_arenas),
                                live_out_range,
                            )
                        )
        self._accumulate_usage(usage, live_ranges, analysis.ops)
        return usage

    def _accumulate_usage(
        self,
        usage: FunctionUsage,
        live_ranges: list[tuple[FunctionUsage, LiveRange]],
        ops: list[Operation],
    ) -> None:
        """Fills in `usage` from `live_ranges`, and checks their arenas for overlap."""
        scaled = [
            ([self._scale_allocation(r, s.copies) for r in entry.peak], s)
            for entry, s in live_ranges
        ]
        deltas = [0] * (len(ops) + 1)
        for allocations, live_range in scaled:
            weight = (
                sum_allocation_bytes(allocations) * len(live_ranges) + 1
            )  # The 1 makes unbounded sizes count.
            deltas[live_range.lower] += weight
            deltas[live_range.upper] -= weight
        totals = list(accumulate(deltas))
        step = totals.index(max(totals))
        usage.op = ops[step] if live_ranges else usage.op
        usage.peak = [
            r
            for allocations, live_range in scaled
            if live_range.lower <= step < live_range.upper
            for r in allocations
        ]
        usage.live_out = [
            r
            for allocations, live_range in scaled
            if live_range.outlives_function
            for r in allocations
        ]
        usage.fixed_arenas = list(
            dict.fromkeys(arena for entry, _ in live_ranges for arena in entry.fixed_arenas)
        )
        active: list[tuple[FunctionUsage, LiveRange]] = []
        for entry, live_range in sorted(
            (s for s in live_ranges if s[0].fixed_arenas), key=lambda s: s[1].lower
        ):
            active = [other for other in active if other[1].upper > live_range.lower]
            self._check_disjoint(
                entry.fixed_arenas, (arena for other, _ in active for arena in other.fixed_arenas)
            )
            if live_range.copies != 1:
                self._check_disjoint(entry.fixed_arenas, entry.fixed_arenas)
            active.append((entry, live_range))

    def _is_constrained(self, allocation: LiveAllocation) -> bool:
        """Returns whether `allocation` is subject to a capacity or has a fixed address."""
        return self.space.capacity is not None or allocation.address is not None

    def _scale_allocation(
        self, allocation: LiveAllocation, copies: int | Operation
    ) -> LiveAllocation:
        """Returns `allocation` with its size multiplied by `copies`.

        Raises an error if `copies` is unbounded, or if the size is unbounded and there is a
        capacity.
        """
        if not isinstance(copies, int):
            construct = "a cycle of blocks" if copies.successors else get_op_name(copies)
            raise self._make_unbounded_count_error(
                allocation, f"each run of {construct} may need its own"
            )
        if allocation.size is None and self.space.capacity is not None:
            raise make_unbounded_size_error(self.space, allocation)
        if copies == 1 or allocation.size is None:
            return allocation
        return replace(
            allocation, name=f"{copies} of {allocation.name}", size=allocation.size * copies
        )

    def _make_unbounded_count_error(
        self, allocation: LiveAllocation, reason: str
    ) -> DoesNotFitError:
        problem = (
            f"space '{self.space.name}' cannot bound the instances of {allocation}, as {reason}"
        )
        return DoesNotFitError(problem, format_location(allocation.op))

    def _check_address(self, arena: LiveAllocation) -> None:
        base, capacity = self.space.base, self.space.capacity
        if base is None or arena.address is None:
            return
        if arena.address < base:
            problem = f"starts at {arena.address:#x}, below the base {base:#x}"
            raise create_error_at(arena.op, f"{arena.name} {problem} of space '{self.space.name}'")
        if (
            capacity is not None
            and (needed := arena.address + sum_allocation_bytes([arena]) - base) > capacity
        ):
            raise make_capacity_error(self.space, needed, arena.op, [arena])

    def _check_disjoint(
        self, arenas: Iterable[LiveAllocation], other_arenas: Iterable[LiveAllocation]
    ) -> None:
        """Raises an error if any of `arenas` shares an address with one of `other_arenas`."""
        for first, second in product(arenas, other_arenas):
            low, high = sorted((first, second), key=lambda arena: arena.address or 0)
            end = (low.address or 0) + (inf if low.size is None else low.size)
            if end > (high.address or 0) and high.size != 0:
                second_name = "another run of its function" if first == second else str(second)
                raise create_error_at(
                    first.op,
                    f"{first.name} may be in use at the same time as {second_name}, and both have "
                    f"the address {high.address:#x} in space '{self.space.name}'",
                )


def make_capacity_error(
    space: Space,
    required_bytes: int,
    op: Operation,
    live: Iterable[LiveAllocation],
    remark: str = "",
) -> DoesNotFitError:
    live = sorted(live, key=lambda allocation: -(allocation.size or 0))
    listed = [
        f"{allocation} of {allocation.size} bytes" for allocation in live[:_MAX_LISTED_ALLOCATIONS]
    ]
    if unlisted := live[_MAX_LISTED_ALLOCATIONS:]:
        listed.append(f"{len(unlisted)} more of {sum_allocation_bytes(unlisted)} bytes in all")
    return DoesNotFitError(
        f"space '{space.name}' does not fit: it needs {required_bytes} bytes{remark}, "
        f"{required_bytes - (space.capacity or 0)} more than its capacity of {space.capacity}; "
        f"live at this {get_op_name(op)}: {', '.join(listed)}",
        format_location(op),
        required_bytes,
    )


def make_unbounded_size_error(space: Space, allocation: LiveAllocation) -> DoesNotFitError:
    return DoesNotFitError(
        f"space '{space.name}' has a capacity of {space.capacity} bytes, but the size of "
        f"{allocation} has no bound: bound the arguments that it depends on",
        format_location(allocation.op),
    )
