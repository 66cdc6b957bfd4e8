"""Decides which allocations can be planned, and hoists loop-carried and parallel ones."""

from collections.abc import Callable, Container
from functools import cached_property

from xdsl.dialects.builtin import NoneAttr
from xdsl.dialects.memref import AllocOp
from xdsl.ir import SSAValue
from xdsl.traits import IsolatedFromAbove

from memplan.analysis.liveness.call_graph import find_alias_origins
from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.liveness.timeline import Scope
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.attributes import OFFSET, mark_unplanned
from memplan.dialects.locations import get_op_name
from memplan.interfaces.behaviour import Regions
from memplan.passes.planning import placing
from memplan.passes.planning.ownership.deallocs import erase_managed_deallocations
from memplan.passes.planning.ownership.references import DETACHED
from memplan.passes.planning.requests import Request, has_known_size
from memplan.passes.planning.static_plan_memory.frames import FRAME
from memplan.passes.planning.static_plan_memory.multi_buffering import (
    Rotation,
    RotationPlanner,
    apply_rotation,
)
from memplan.passes.planning.static_plan_memory.privatization import (
    MAX_PRIVATIZED_BYTES,
    IterationSpace,
    compute_iteration_space,
    privatize_allocation,
)

RETURNED = "it is returned"
DEPENDS_ON_DATA = "its size depends on computed data"


class Eligibility:
    """One round of eligibility analysis of a function. A rewrite invalidates the instance."""

    def __init__(self, lifetimes: Lifetimes, sizes: Sizes, may_free_loaded_buffers: bool) -> None:
        """`may_free_loaded_buffers` is whether the module may load a stored buffer and free it."""
        self._lifetimes = lifetimes
        self._sizes = sizes
        self._may_free_loaded_buffers = may_free_loaded_buffers
        self._rotation_planner = RotationPlanner(lifetimes, sizes)
        self._rotations: dict[Request, Rotation] = {}
        self._privatizations: dict[Request, IterationSpace] = {}
        self.manages_results = any(
            isinstance(value.owner, AllocOp) and lifetimes.find_carrying_loop(value.owner)
            for value in lifetimes.freed
            if value in lifetimes.returned
        )
        """Whether kills must replace the deallocations of buffers that may be returned, so that a
        loop need not allocate on every iteration.
        """

    def select_plannable(self, requests: list[Request]) -> list[Request]:
        """Returns the plannable `requests` and erases their deallocations. Marks the others as
        unplanned.
        """
        admitted = _filter_plannable(requests, self._find_unplanned_reason)
        if not self._lifetimes.frees:
            return admitted
        managed = {request.value for request in admitted}
        origins = find_alias_origins(self._lifetimes, self._lifetimes.freed)
        unmanaged = [value for value in origins if value not in managed]
        manually_freed = erase_managed_deallocations(
            self._lifetimes.frees, self._lifetimes.aliases, unmanaged
        )
        reason = "it is freed by an op that has to stay, as that may free an unplanned buffer"
        return _filter_plannable(
            admitted, lambda request: reason if request.value in manually_freed else None
        )

    def hoist_from_loops(self, admitted: list[Request]) -> bool:
        """Hoists the loop-carried or parallel allocations in `admitted`. Returns whether the IR
        changed.
        """
        baselines = [self._rotations[request] for request in admitted if request in self._rotations]
        candidates = {request.value: request for request in admitted} if baselines else {}
        rotations = [
            self._rotation_planner.try_adopt_buffers(rotation, candidates) for rotation in baselines
        ]
        if rotations:
            constants = placing.create_entry_writer(self._lifetimes.function, self._sizes)
            for rotation in rotations:
                apply_rotation(rotation, self._sizes, constants)
            return True
        sliced = [request for request in admitted if request in self._privatizations]
        for request in sliced:
            privatize_allocation(request, self._privatizations[request], self._sizes)
        return bool(sliced)

    def _find_unplanned_reason(self, request: Request) -> str | None:
        """Returns why `request` cannot be planned, or None if it can."""
        lifetimes, value = self._lifetimes, request.value
        if request.size is None:
            return RETURNED if value in lifetimes.returned else _describe_unknown_size(request)
        if value in lifetimes.returned and value in lifetimes.freed and not self.manages_results:
            return RETURNED
        if self._may_free_loaded_buffers and value in lifetimes.retentions:
            return f"{lifetimes.retentions[value].reason}, and it may be loaded and freed"
        scopes = list(lifetimes.timeline.walk_scopes(request.op))
        for scope in scopes:
            if scope.op.has_trait(IsolatedFromAbove, value_if_unregistered=False):
                return f"it is inside {get_op_name(scope.op)}, which is isolated from the arena"
        loops = [scope for scope in scopes if scope.repeats]
        if loops and (reason := self._find_loop_reason(request, loops)):
            return reason
        tasks = lifetimes.get_unawaited_ancestors(request.op)
        if value in self._freed_asynchronously or any(
            lifetimes.timeline.get_behaviour(task).may_detach for task in tasks
        ):
            return "it belongs to asynchronous work that is not sure to be awaited"
        return DETACHED if value in lifetimes.detached and value not in lifetimes.freed else None

    @cached_property
    def _freed_asynchronously(self) -> Container[SSAValue]:
        """The buffers that a region may free after the function has released its arenas."""
        lifetimes = self._lifetimes
        late_frees = filter(lifetimes.get_unawaited_ancestors, lifetimes.frees)
        return lifetimes.aliases.find_ancestors(v for op in late_frees for v in lifetimes.frees[op])

    def _find_loop_reason(self, request: Request, loops: list[Scope]) -> str | None:
        """Returns why the enclosing `loops` prevent planning `request`, or None.

        If a loop carries the buffer and multi-buffering is possible, records the rotation.
        """
        carrying_loop = self._lifetimes.find_carrying_loop(request.op)
        # A hold that begins after the loops affects only the last iteration's buffer.
        is_retained = self._lifetimes.is_retained_before(request.value, loops[-1].end)
        hold = self._lifetimes.retentions[request.value] if is_retained else None
        parallel = [loop for loop in loops if loop.kind is Regions.PARALLEL]
        if parallel and (reason := self._find_parallel_reason(request, parallel)):
            return reason
        if hold and (
            carrying_loop
            or hold.until >= loops[0].end
            or self._lifetimes.is_captured(request.value)
        ):
            return f"each iteration of a loop makes one, and {hold.reason}"
        if carrying_loop is None:
            return None
        if OFFSET in request.op.attributes:
            return "a loop carries it between iterations"
        is_concurrent = any(
            scope.start >= carrying_loop.start
            and scope.kind in (Regions.CONCURRENT, Regions.PARALLEL)
            for scope in self._lifetimes.timeline.walk_scopes(request.op)
        )
        can_move = not is_concurrent and placing.can_hoist(request, self._sizes)
        if (
            not can_move
            or (rotation := self._rotation_planner.plan_rotation(request, carrying_loop)) is None
        ):
            return "a loop carries it between iterations, and its slots cannot be followed"
        self._rotations[request] = rotation
        return None

    def _find_parallel_reason(self, request: Request, loops: list[Scope]) -> str | None:
        """Returns why `request` cannot be privatized in the parallel `loops`, or records the
        privatization and returns None.
        """
        assert request.size is not None
        reason = f"each run of the body of {get_op_name(loops[0].op)} needs its own"
        iteration_spaces = [compute_iteration_space(loop.op, self._sizes) for loop in loops]
        known_spaces = [iterations for iterations in iteration_spaces if iterations is not None]
        if len(known_spaces) < len(loops):
            return f"{reason}, and the runs cannot be counted in advance"
        attributes = request.op.attributes
        if (
            FRAME in attributes
            or OFFSET in attributes
            or not isinstance(request.type.layout, NoneAttr)
        ):
            return reason
        slice_bytes = (
            max(request.size, request.alignment) if isinstance(request.size, int) else request.size
        )
        total = Size.from_product(
            [slice_bytes, *(iterations.count for iterations in known_spaces)]
        ).constant
        if total is not None and total > MAX_PRIVATIZED_BYTES:
            return f"{reason}, which would take {total} bytes"
        self._privatizations[request] = known_spaces[0]
        return None


def _describe_unknown_size(request: Request) -> str:
    if not has_known_size(request.type):
        return f"the size of {request.type} is not known"
    if not isinstance(request.type.layout, NoneAttr) and request.type.get_strides() is None:
        return "its layout needs a bound on its shape"
    return DEPENDS_ON_DATA


def _filter_plannable(
    requests: list[Request], find_reason: Callable[[Request], str | None]
) -> list[Request]:
    """Marks each request for which `find_reason` returns a reason as unplanned, and returns the
    others.
    """
    plannable: list[Request] = []
    for request in requests:
        if (reason := find_reason(request)) is None:
            plannable.append(request)
        else:
            mark_unplanned(request.op, reason)
    return plannable
