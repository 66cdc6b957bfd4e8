"""The arena strategy: one storage for each space, and an offset for each buffer."""

from collections.abc import Sequence
from functools import cache, partial

from xdsl.dialects import arith, func
from xdsl.dialects.builtin import IntegerAttr, UnitAttr, i64
from xdsl.ir import OpResult, SSAValue

from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.upper_bounds import FRAME_SIZE
from memplan.dialects.attributes import BASE
from memplan.dialects.memory import ARENA, AllocStorageOp
from memplan.dialects.spaces import parse_space_name
from memplan.passes.planning import placing
from memplan.passes.planning.requests import AllocationMeasurer, Request
from memplan.passes.planning.static_plan_memory import frames
from memplan.passes.planning.static_plan_memory.capacity import SpaceBudgets
from memplan.passes.planning.static_plan_memory.donation import place_in_donated_storages
from memplan.passes.planning.static_plan_memory.offsets import Layout, compute_layout
from memplan.passes.planning.static_plan_memory.slots import Slot, build_slots
from memplan.passes.planning.static_plan_memory.spilling import choose_spills, spill_to_space
from memplan.plan import HOST_SPACE


def plan_arenas(
    requests: list[Request],
    lifetimes: Lifetimes,
    measurer: AllocationMeasurer,
    budgets: SpaceBudgets,
    calls: Sequence[func.CallOp],
) -> None:
    """Places `requests` in one arena for each memory space, and rewrites their allocations.

    If `calls` is empty, the function allocates the arenas. Otherwise each of `calls` passes it a
    frame in the caller's arena.
    """
    function, sizes = lifetimes.function, measurer.sizes
    writer = placing.create_entry_writer(function, sizes)
    placements: list[tuple[Request, SSAValue, int | SSAValue]] = []
    slots = _build_slots_by_space(requests, lifetimes)
    for slot, placement in place_in_donated_storages(slots.get(HOST_SPACE, []), lifetimes).items():
        slots[HOST_SPACE].remove(slot)
        placements += ((request, *placement) for request in slot.members)
    for space, layout in _compute_layouts(slots, requests, lifetimes, measurer, budgets).items():
        measurer.check_size_limit(
            function, f"the arena of space '{space}'", layout.size.constant or 0
        )
        if calls:
            storage, start = frames.add_frame_arguments(function)
            if isinstance(size := placing.materialize_size(layout.size, writer), OpResult):
                # The verifier proves that the frame fits in this size.
                size.op.attributes[FRAME_SIZE] = UnitAttr()
            for call in calls:
                frames.allocate_frame(call, space, layout.size, layout.alignment, sizes)
        else:
            storage, start = _emit_arena(function, space, layout, writer), None
        emit_offset = cache(partial(_emit_offset, start=start, writer=writer))
        for slot, offset in layout.offsets.items():
            for request in slot.members:
                allows_static_offset = start is None and frames.FRAME not in request.op.attributes
                offset_value = (
                    placing.materialize_size(offset, writer)
                    if allows_static_offset
                    else emit_offset(offset)
                )
                placements.append((request, storage, offset_value))
    # Rewrite last, because the writer's insertion point may be one of the allocations.
    for request, storage, offset_value in placements:
        if frames.FRAME in request.op.attributes:
            assert not isinstance(offset_value, int)
            frames.replace_frame_allocation(request, storage, offset_value)
        else:
            placing.place_in_storage(request, storage, offset_value)


def _build_slots_by_space(requests: list[Request], lifetimes: Lifetimes) -> dict[str, list[Slot]]:
    by_space: dict[str, list[Request]] = {}
    for request in requests:
        by_space.setdefault(request.space, []).append(request)
    return {name: build_slots(members, lifetimes) for name, members in by_space.items()}


def _compute_layouts(
    slots: dict[str, list[Slot]],
    requests: list[Request],
    lifetimes: Lifetimes,
    measurer: AllocationMeasurer,
    budgets: SpaceBudgets,
) -> dict[str, Layout]:
    """Returns the layout of each memory space, after spilling the `slots` that do not fit."""
    spaces, ops = budgets.spaces, {request.op for request in requests}
    space_names = dict.fromkeys(
        name for source in slots for name in spaces.compute_spill_chain(source)
    )
    layouts: dict[str, Layout] = {}
    # A space comes before the one that it spills to.
    for name in sorted(space_names, key=lambda name: -len(spaces.compute_spill_chain(name))):
        space, remaining = spaces[name], slots.get(name, [])
        budget = budgets.compute_budget(name, lifetimes.function, ops)
        if remaining and space.spill is not None and space.capacity is not None:
            spilled = dict.fromkeys(choose_spills(remaining, budget, lifetimes, measurer.sizes))
            remaining = [slot for slot in remaining if slot not in spilled]
            slots.setdefault(space.spill, list[Slot]()).extend(spilled)
            for request in (member for slot in spilled for member in slot.members):
                spill_to_space(request, spaces[space.spill])
        if remaining:
            layouts[name] = compute_layout(remaining, budget, lifetimes.timeline, measurer.sizes)
    return layouts


def _emit_arena(function: func.FuncOp, space: str, layout: Layout, writer: SizeWriter) -> SSAValue:
    scope, device = parse_space_name(space)
    arena = AllocStorageOp(
        placing.materialize_size(layout.size, writer), layout.alignment, device, scope
    )
    arena.attributes[ARENA] = UnitAttr()
    if layout.base is not None:
        arena.attributes[BASE] = IntegerAttr(layout.base, i64)
    arena.location = function.location
    arena.storage.name_hint = "arena"
    return writer.builder.insert(arena).storage


def _emit_offset(offset: int | Size, start: SSAValue | None, writer: SizeWriter) -> SSAValue:
    """Emits `offset` as an SSA value, added to the frame offset `start` if there is one."""
    if start is None:
        return writer.write(offset)
    if offset == 0:
        return start
    return writer.builder.insert(arith.AddiOp(start, writer.write(offset))).result
