"""Plans buffers with data-dependent sizes, at the point where those sizes become known.

A stage is the set of buffers whose sizes become known at the same op. They share a storage that is
allocated after that op, and laid out like an arena with symbolic sizes.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from xdsl.builder import Builder
from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.memref import AllocOp
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint
from xdsl.traits import IsolatedFromAbove

from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.upper_bounds import (
    compute_upper_bound,
    find_last_defining_op,
    is_fixed_in,
)
from memplan.dialects.attributes import OFFSET, UNPLANNED, get_unplanned_reason, mark_unplanned
from memplan.dialects.memory import STAGE
from memplan.interfaces.behaviour import Regions
from memplan.passes.planning import placing
from memplan.passes.planning.requests import AllocationMeasurer, Request, compute_exact_bytes
from memplan.passes.planning.static_plan_memory.capacity import SpaceBudgets
from memplan.passes.planning.static_plan_memory.eligibility import DEPENDS_ON_DATA
from memplan.passes.planning.static_plan_memory.frames import FRAME
from memplan.passes.planning.static_plan_memory.offsets import compute_layout
from memplan.passes.planning.static_plan_memory.slots import build_slots
from memplan.plan import HOST_SPACE


def needs_stage(op: Operation) -> bool:
    """Returns whether `op` is an allocation left unplanned because its size is data-dependent."""
    is_local_allocation = isinstance(op, AllocOp) and FRAME not in op.attributes
    return is_local_allocation and get_unplanned_reason(op) == DEPENDS_ON_DATA


def find_stages(
    lifetimes: Lifetimes, measurer: AllocationMeasurer
) -> dict[Operation, list[Request]]:
    """Groups the data-dependent requests by the op after which their sizes are known.

    Groups of one buffer are omitted, because they allow no reuse.
    """
    block, sizes = lifetimes.function.body.blocks[0], measurer.sizes
    stages: defaultdict[Operation, list[Request]] = defaultdict(list)
    freed = lifetimes.aliases.find_ancestors(list(lifetimes.freed))
    for request in map(measurer.measure, filter(needs_stage, lifetimes.timeline.ops)):
        extents = sizes.infer_shape(request.value)
        bounds = [
            compute_upper_bound(extent, sizes, partial(is_fixed_in, block)) for extent in extents
        ]
        known_bounds = [bound for bound in bounds if bound is not None]
        if (
            len(known_bounds) < len(bounds)
            or request.value in freed
            or not _can_join_stage(request, lifetimes)
        ):
            continue
        size = compute_exact_bytes(request.type, known_bounds)
        if size is not None and (start := find_last_defining_op(size, block)):
            stages[start].append(replace(request, size=size))
    return {start: requests for start, requests in stages.items() if len(requests) > 1}


def _can_join_stage(request: Request, lifetimes: Lifetimes) -> bool:
    """Returns whether `request` is an uncaptured host buffer that can use one offset for every
    execution.
    """
    scopes = list(lifetimes.timeline.walk_scopes(request.op))
    return (
        request.space == HOST_SPACE
        and OFFSET not in request.op.attributes
        and request.value not in lifetimes.retentions
        and lifetimes.find_carrying_loop(request.op) is None
        and not any(scope.kind is Regions.PARALLEL for scope in scopes)
        and not any(s.op.has_trait(IsolatedFromAbove, value_if_unregistered=False) for s in scopes)
    )


def plan_stages(
    stages: dict[Operation, list[Request]],
    lifetimes: Lifetimes,
    sizes: Sizes,
    budgets: SpaceBudgets,
) -> None:
    """Allocates one storage for each of `stages`, and places the stage's requests in it."""
    placements = []
    for start, requests in stages.items():
        budget = budgets.compute_budget(
            HOST_SPACE, lifetimes.function, {request.op for request in requests}
        )
        layout = compute_layout(build_slots(requests, lifetimes), budget, lifetimes.timeline, sizes)
        writer = SizeWriter(sizes.algebra, Builder(InsertPoint.after(start)))
        storage = placing.emit_storage(requests[0], layout.size, layout.alignment, writer)
        storage.location, storage.storage.name_hint = start.location, "stage"
        storage.attributes[STAGE] = UnitAttr()
        mark_unplanned(storage, f"it holds {len(requests)} buffers whose sizes are known from here")
        for slot, offset in layout.offsets.items():
            offset_value = placing.materialize_size(offset, writer)
            placements += [(request, storage.storage, offset_value) for request in slot.members]
    # Rewrite last, because a writer's insertion point may be one of the allocations.
    for request, storage, offset_value in placements:
        del request.op.attributes[UNPLANNED]
        placing.place_in_storage(request, storage, offset_value)
