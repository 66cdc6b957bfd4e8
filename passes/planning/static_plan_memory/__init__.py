"""`static-plan-memory`: assigns each `memref.alloc` to a storage and an offset.

Functions are planned callees first, each in four steps:

1. Select. Allocations that cannot be planned safely are marked with a reason, and the deallocations
of the others are erased. Loop-carried allocations and those in parallel loops are replaced by
ordinary allocations before the loop.

2. Hoist the allocations that outlive the function into its callers.

3. Sink each allocation to its first use, and compute its live range.

4. Place each allocation at an offset of an arena, or in a storage of a pool. Buffers with
data-dependent sizes go in a storage that is allocated once the sizes are known.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, assert_never

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from memplan.analysis.liveness.call_graph import CallGraph
from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.symbols import collect_function_definitions
from memplan.collector import pause_garbage_collector
from memplan.dialects.attributes import (
    ALLOCATOR,
    NO_REUSE,
    OFFSET,
    UNPLANNED,
    has_bank_constraints,
    mark_unplanned,
)
from memplan.dialects.locations import create_error_at
from memplan.dialects.memory import (
    DEFAULT_ALIGNMENT,
    INITIALISER,
    is_arena,
)
from memplan.dialects.spaces import (
    Space,
    Spaces,
    get_recorded_spaces,
    get_storage_space,
    record_spaces,
)
from memplan.dialects.traversal import walk_ops
from memplan.errors import MemplanError
from memplan.interfaces.async_dialect import is_coroutine
from memplan.interfaces.behaviour import BORROWS
from memplan.passes.allocators import as_standard_form
from memplan.passes.call_bounds import insert_call_bounds_checks
from memplan.passes.checking.validate_rewrites.moves import validate_allocation_moves
from memplan.passes.planning import placing
from memplan.passes.planning.alignment import raise_alignments
from memplan.passes.planning.kill_after_last_use import KillAfterLastUse
from memplan.passes.planning.ownership.deallocs import is_deallocation, passes_buffer_through_memory
from memplan.passes.planning.requests import AllocationMeasurer, Request
from memplan.passes.planning.static_plan_memory import frames
from memplan.passes.planning.static_plan_memory.arenas import plan_arenas
from memplan.passes.planning.static_plan_memory.barriers import insert_reuse_barriers
from memplan.passes.planning.static_plan_memory.capacity import (
    SpaceBudgets,
    warn_about_unused_spaces,
)
from memplan.passes.planning.static_plan_memory.donation import convert_donated_arguments
from memplan.passes.planning.static_plan_memory.eligibility import RETURNED, Eligibility
from memplan.passes.planning.static_plan_memory.pool import plan_pools
from memplan.passes.planning.static_plan_memory.replanning import revert_stale_arenas
from memplan.passes.planning.static_plan_memory.sinking import sink_allocations, sink_into_loops
from memplan.passes.planning.static_plan_memory.stages import find_stages, needs_stage, plan_stages
from memplan.plan import HOST_SPACE


@dataclass(frozen=True)
class StaticPlanMemory(ModulePass):
    """Places allocations at offsets of one arena for each memory space, or in TVM's pools."""

    name = "static-plan-memory"

    strategy: Literal["arena", "pool"] = "arena"
    capacity: int | None = None
    """The maximum size of the host's arena, in bytes."""
    alignment: int = DEFAULT_ALIGNMENT
    """The minimum alignment of a host buffer, in bytes."""
    spaces: tuple[str, ...] = ()
    """Memory spaces, each as `"NAME base=N capacity=N alignment=N bank=N spill=NAME"`. The keys are
    optional.
    """
    plan_results: bool = False
    """Give each result a dedicated storage, sized to its upper bound."""
    alloca: bool = False
    reuse: bool = True
    unknown_ops_borrow: bool = False
    pointer_bytes: int = 8
    replan: bool = True
    """Replan an arena if buffers have been added to its space, or removed ones have left holes."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        descriptions = [*get_recorded_spaces(op), *self.spaces]
        declared_spaces = Spaces(Space(HOST_SPACE), descriptions)
        spaces = Spaces(Space(HOST_SPACE, None, self.capacity, self.alignment), descriptions)
        self._check_options(spaces)
        warn_about_unused_spaces(
            op, spaces, [description.split()[0] for description in self.spaces]
        )
        if self.unknown_ops_borrow:
            _mark_unknown_ops_as_borrowing(op)
        with (
            pause_garbage_collector(),
            as_standard_form(op, descriptions, is_planning=True) as owners,
        ):
            insert_call_bounds_checks(op)
            functions = (
                collect_function_definitions(op) if self.replan and self.strategy == "arena" else ()
            )
            had_kills = [
                revert_stale_arenas(function, spaces, self._needs_planning)
                for function in functions
            ]
            raise_alignments(op)
            with insert_reuse_barriers(owners, AllocationMeasurer(spaces)):
                _Planner(self, spaces, declared_spaces, op).run()
        record_spaces(op, declared_spaces)
        if any(had_kills):
            KillAfterLastUse().apply(ctx, op)

    def _needs_planning(self, op: Operation) -> bool:
        is_planned_kind = op.name == "memref.alloc" or (self.alloca and op.name == "memref.alloca")
        return is_planned_kind and UNPLANNED not in op.attributes

    def _check_options(self, spaces: Spaces) -> None:
        if self.strategy not in ("arena", "pool"):
            raise MemplanError(f"expected strategy=arena or strategy=pool, got '{self.strategy}'")
        if self.pointer_bytes not in (2, 4, 8):
            raise MemplanError(f"expected 2, 4 or 8 for pointer-bytes, got {self.pointer_bytes}")
        for space in spaces.by_name.values():
            if self.strategy == "pool" and (space.base is not None or space.spill is not None):
                raise space.create_error("base and spill need strategy=arena")


def _mark_unknown_ops_as_borrowing(module: ModuleOp) -> None:
    """Marks each op with unknown behavior as borrowing its operands instead of capturing them."""
    graph = CallGraph(module)
    for op in walk_ops(module):
        behaviour = graph.describe(op)
        if not behaviour.known and (behaviour.captures or op in graph.symbol_uses):
            op.attributes[BORROWS] = UnitAttr()


class _Planner:
    """Plans all functions of a module, in bottom-up order of the call graph."""

    def __init__(
        self, options: StaticPlanMemory, spaces: Spaces, declared_spaces: Spaces, module: ModuleOp
    ) -> None:
        self._options, self._spaces, self._module = options, spaces, module
        self._pooled = options.strategy == "pool"
        self._needs_planning = options._needs_planning
        self._functions_managing_results: set[func.FuncOp] = set()
        self._graph = CallGraph(module)
        for function in self._graph.definitions:
            convert_donated_arguments(function, is_called=not self._graph.is_outermost(function))
        if not self._pooled and frames.copy_called_roots(self._graph, self._needs_planning):
            self._graph = CallGraph(module)
        self._budgets = SpaceBudgets(module, self._graph, spaces, declared_spaces)

    def run(self) -> None:
        referenced = [
            function
            for function in self._graph.definitions
            if function in self._graph.address_taken
        ]
        for group in self._graph.find_components([*referenced, *self._graph.definitions]):
            for function in group:
                self._budgets.update_existing_arenas(function)
            if self._graph.is_recursive(group):
                self._mark_unplanned(group, "its function is recursive")
            elif is_coroutine(group[0]):
                self._mark_unplanned(group, "its function is a coroutine")
            else:
                self._plan_function(group[0])
            for function in group:
                if self._graph.callees[function]:
                    frames.allocate_unplanned_frames(function, self._create_measurer())
            self._graph.summarize(group)
            self._budgets.add_functions(group)
        self._budgets.check_capacities()

    def _mark_unplanned(self, parents: Iterable[Operation], reason: str) -> None:
        for op in (op for parent in parents for op in walk_ops(parent) if self._needs_planning(op)):
            mark_unplanned(op, reason)

    @cached_property
    def _may_free_loaded_buffers(self) -> bool:
        """Whether the module both passes buffers through memory and deallocates buffers."""
        ops = walk_ops(self._module)
        return any(map(passes_buffer_through_memory, ops)) and any(map(is_deallocation, ops))

    def _create_measurer(self) -> AllocationMeasurer:
        return AllocationMeasurer(
            self._spaces, self._options.pointer_bytes, round_up_all=self._pooled
        )

    def _analyze_function(
        self, function: func.FuncOp
    ) -> tuple[list[Request], Lifetimes, AllocationMeasurer]:
        lifetimes, measurer = self._graph.compute_lifetimes(function), self._create_measurer()
        measurer.sizes.initialize_function(function)
        ops = filter(self._needs_planning, lifetimes.timeline.ops)
        return [measurer.measure(op) for op in ops], lifetimes, measurer

    def _plan_function(self, function: func.FuncOp) -> None:
        """Plans the allocations of `function`, whose callees are already planned."""
        requests, lifetimes, measurer = self._select_requests(function)
        calls = (
            [] if self._pooled or self._graph.is_root(function) else self._graph.calls_to[function]
        )
        if calls and self._hoist_to_callers(requests, lifetimes, measurer, calls):
            self._graph.invalidate_tag_sharing()
            requests, lifetimes, measurer = self._select_requests(function)
        results = [request for request in requests if request.value in lifetimes.returned]
        requests = self._exclude_escaping_requests(requests, lifetimes, calls)
        if requests:
            self._place_requests(requests, lifetimes, measurer, calls)
        self._place_stages(function)
        stores_results = self._options.plan_results or function in self._functions_managing_results
        for request in results if stores_results else ():
            assert request.size is not None
            size = placing.clamp_to_zero(request.size, measurer.sizes)
            placing.place_in_dedicated_storage(request, size, measurer.sizes)

    def _place_requests(
        self,
        requests: list[Request],
        lifetimes: Lifetimes,
        measurer: AllocationMeasurer,
        calls: list[func.CallOp],
    ) -> None:
        """Sinks the allocations of `requests`, then places them with the selected strategy."""
        if not self._options.reuse:
            for request in requests:
                request.op.attributes[NO_REUSE] = UnitAttr()
        if not self._pooled:
            allocations = [request.op for request in requests]
            with validate_allocation_moves(self._options.name, allocations):
                if sink_into_loops(allocations, lifetimes):
                    lifetimes = self._graph.compute_lifetimes(
                        lifetimes.function, previous=lifetimes
                    )
            with validate_allocation_moves(self._options.name, allocations):
                sink_allocations(allocations, lifetimes.timeline)
        # Recompute: deallocations were erased and allocations moved. The sizes are still valid.
        lifetimes = self._graph.compute_lifetimes(lifetimes.function, previous=lifetimes)
        match self._options.strategy:
            case "arena":
                plan_arenas(requests, lifetimes, measurer, self._budgets, calls)
            case "pool":
                plan_pools(requests, lifetimes, measurer.sizes, self._spaces)
            case other:
                assert_never(other)

    def _place_stages(self, function: func.FuncOp) -> None:
        """Places the buffers of `function` that have data-dependent sizes.

        They stay unplanned with the pool strategy, without reuse, or when the host has a capacity.
        """
        is_unconstrained = self._options.reuse and self._spaces[HOST_SPACE].capacity is None
        if self._pooled or not is_unconstrained or not any(map(needs_stage, walk_ops(function))):
            return
        lifetimes, measurer = self._graph.compute_lifetimes(function), self._create_measurer()
        stages = find_stages(lifetimes, measurer)
        allocations = [request.op for requests in stages.values() for request in requests]
        with validate_allocation_moves(self._options.name, allocations):
            sink_allocations(allocations, lifetimes.timeline)
        lifetimes = self._graph.compute_lifetimes(function, previous=lifetimes)
        plan_stages(stages, lifetimes, measurer.sizes, self._budgets)

    def _select_requests(
        self, function: func.FuncOp
    ) -> tuple[list[Request], Lifetimes, AllocationMeasurer]:
        """Returns the plannable requests of `function`, with up-to-date analyses.

        Allocations in loops are rewritten until a fixed point is reached.
        """
        while True:
            requests, lifetimes, measurer = self._analyze_function(function)
            if not self._pooled:
                requests = _exclude_planned_spaces(requests, function)
            may_free_loaded_buffers = bool(lifetimes.retentions) and self._may_free_loaded_buffers
            eligibility = Eligibility(lifetimes, measurer.sizes, may_free_loaded_buffers)
            admitted = eligibility.select_plannable(requests)
            if eligibility.manages_results:
                self._functions_managing_results.add(function)
            if not eligibility.hoist_from_loops(admitted):
                return admitted, lifetimes, measurer

    def _hoist_to_callers(
        self,
        requests: list[Request],
        lifetimes: Lifetimes,
        measurer: AllocationMeasurer,
        calls: list[func.CallOp],
    ) -> bool:
        """Moves the `requests` that outlive the frame to the callers at `calls`. Returns whether
        any moved.

        Pinned buffers move too, because only the root function knows where the arena starts.
        """
        function = lifetimes.function
        escaping = [
            request
            for request in requests
            if placing.can_hoist(request, measurer.sizes)
            and frames.FRAME not in request.op.attributes
            and not (INITIALISER in function.attributes and request.value in lifetimes.returned)
            and _must_hoist_to_caller(request, lifetimes)
        ]
        for request in escaping:
            frames.hoist_to_callers(request, function, calls, measurer.sizes)
        return bool(escaping)

    def _exclude_escaping_requests(
        self, requests: list[Request], lifetimes: Lifetimes, calls: list[func.CallOp]
    ) -> list[Request]:
        """Marks the `requests` that outlive the function as unplanned, and returns the others."""
        local_requests: list[Request] = []
        is_called = not self._graph.is_outermost(lifetimes.function)
        for request in requests:
            if request.value in lifetimes.returned:
                mark_unplanned(request.op, RETURNED)
            elif is_called and lifetimes.is_captured(request.value):
                reason = lifetimes.retentions[request.value].reason
                mark_unplanned(request.op, f"it outlives its function, as {reason}")
            elif OFFSET in request.op.attributes and (calls or self._pooled):
                raise create_error_at(
                    request.op, "the buffer cannot be pinned, as it is in no arena"
                )
            else:
                local_requests.append(request)
        return local_requests


def _must_hoist_to_caller(request: Request, lifetimes: Lifetimes) -> bool:
    """Returns whether `request` escapes its function, or has a constraint that a frame cannot
    honor.
    """
    constraints = {OFFSET, NO_REUSE, ALLOCATOR}
    is_constrained = not constraints.isdisjoint(request.op.attributes) or has_bank_constraints(
        request.op
    )
    return (
        is_constrained
        or request.value in lifetimes.returned
        or lifetimes.is_captured(request.value)
    )


def _exclude_planned_spaces(requests: list[Request], function: func.FuncOp) -> list[Request]:
    """Marks the `requests` whose space already has an arena in `function` as unplanned, and returns
    the others.
    """
    planned_spaces = {get_storage_space(op) for op in function.body.blocks[0].ops if is_arena(op)}
    for request in requests:
        if request.space in planned_spaces:
            mark_unplanned(request.op, "the arena of its space was planned before it came")
    return [request for request in requests if request.space not in planned_spaces]
