"""Spills the least-accessed buffers out of a memory space that is too small."""

from collections.abc import Collection
from heapq import heappop, heappush
from math import prod

from xdsl.dialects import arith, func, memref
from xdsl.dialects.builtin import MemRefType, UnrankedMemRefType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import IsTerminator
from xdsl.utils.exceptions import VerifyException

from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.sizes.induction_variables import infer_loop_bounds
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.upper_bounds import TYPICAL_EXTENT, compute_constant_upper_bound
from memplan.dialects.attributes import ALLOCATOR, DIFFERENT_BANKS, NO_SPILL, OFFSET, SAME_BANK
from memplan.dialects.locations import create_error_at, format_value_name, get_op_name
from memplan.dialects.spaces import Space, set_device, to_memory_space_attribute
from memplan.dialects.verification import verify_op
from memplan.interfaces.behaviour import behaviour_of, is_buffer
from memplan.interfaces.control_flow import Control, is_control
from memplan.interfaces.footprint import element_bytes
from memplan.passes.planning.requests import Request, compute_min_alignment
from memplan.passes.planning.static_plan_memory.capacity import SpaceBudget
from memplan.passes.planning.static_plan_memory.frames import FRAME
from memplan.passes.planning.static_plan_memory.offsets import pack_slots
from memplan.passes.planning.static_plan_memory.privatization import compute_iteration_space
from memplan.passes.planning.static_plan_memory.slots import Slot, compute_live_bytes

_MAX_SEARCH_WORK = 2_000_000
"""The work limit of the exact search, in slots examined. Beyond it, the greedy result is used."""
_MIN_ACCESSES_PER_BYTE = 4
"""The floor on a buffer's access count. Buffers below it are ranked by size alone."""
_PACKING_WORK = 50
"""The work of packing one slot, in the unit of `_MAX_SEARCH_WORK`."""


def choose_spills(
    slots: list[Slot], budget: SpaceBudget, lifetimes: Lifetimes, sizes: Sizes
) -> list[Slot]:
    """Returns the `slots` to spill so that the others fit in `budget`, with the least traffic
    found.

    If no subset is enough, returns all slots that can be spilled.
    """
    unbounded = [slot for slot in slots if not slot.is_static and can_spill(slot)]
    static = [slot for slot in slots if slot.is_static]
    if pack_slots(static, budget).fits:
        return unbounded
    traffic = (
        sum(_estimate_traffic(member, lifetimes, sizes) for member in slot.members)
        for slot in static
    )
    costs = [
        max(slot_traffic, _MIN_ACCESSES_PER_BYTE * slot.size)
        for slot_traffic, slot in zip(traffic, static)
    ]
    chooser = _SpillSelector(static, costs, budget, len(lifetimes.timeline.ops))
    greedy = chooser.select_greedily()
    chosen = chooser.search_cheapest(sum(costs[index] for index in greedy)) or greedy
    return unbounded + [static[index] for index in sorted(chosen)]


def _estimate_traffic(request: Request, lifetimes: Lifetimes, sizes: Sizes) -> int:
    """Estimates the bytes of `request` that are read and written in one call of its function."""
    timeline, total = lifetimes.timeline, 0
    for value in filter(is_buffer, lifetimes.aliases.find_descendants([request.value])):
        for user in (use.operation for use in value.uses):
            behavior, value_type = timeline.get_behaviour(user), value.type
            if isinstance(value_type, MemRefType) and (
                value in behavior.reads or value in behavior.writes
            ):
                is_scalar = user.name.endswith((".load", ".store", "atomic_rmw"))
                shape = (
                    ()
                    if is_scalar
                    else (
                        compute_constant_upper_bound(n, sizes) or 1
                        for n in sizes.infer_shape(value)
                    )
                )
                loops = (
                    _estimate_trip_count(scope.op, sizes)
                    for scope in timeline.walk_scopes(user)
                    if scope.repeats
                )
                total += prod((*shape, *loops)) * (element_bytes(value_type.element_type) or 1)
    return total


def _estimate_trip_count(loop: Operation, sizes: Sizes) -> int:
    count = Size.from_value(TYPICAL_EXTENT)
    if parallel := compute_iteration_space(loop, sizes):
        count = parallel.count
    elif is_control(loop, Control.COUNTED_LOOP) and (
        limits := sizes.run_rule(infer_loop_bounds(sizes.algebra, loop, 0))
    ):
        count = sizes.algebra.ceil_divide(
            limits[1] - limits[0], Size.from_value(limits[2].constant or 1)
        )
    max_count = compute_constant_upper_bound(count, sizes)
    return TYPICAL_EXTENT if max_count is None else max(0, max_count)


def can_spill(slot: Slot) -> bool:
    """Returns whether no member of `slot` has an attribute that ties it to its memory space."""
    pinning_attributes = (FRAME, NO_SPILL, OFFSET, DIFFERENT_BANKS, SAME_BANK, ALLOCATOR)
    return not any(
        name in member.op.attributes for member in slot.members for name in pinning_attributes
    )


class _SpillSelector:
    """Selects slots to spill, by index, minimizing the sum of their costs."""

    def __init__(
        self, slots: list[Slot], costs: list[int], budget: SpaceBudget, step_count: int
    ) -> None:
        self._get_cost = costs.__getitem__
        self._slots, self._budget, self._step_count = slots, budget, step_count
        self._movable = [index for index, slot in enumerate(slots) if can_spill(slot) and slot.size]
        self._work = 0

    def select_greedily(self) -> set[int]:
        """Spills slots that are live at the peak until the others fit, then undoes unnecessary
        spills.
        """
        chosen: set[int] = set()
        while (overflow := self._find_spill_candidates(chosen)) is not None:
            excess, candidates = overflow
            if not candidates:
                return set(self._movable)
            chosen.add(
                min(
                    candidates,
                    key=lambda index, excess=excess: (
                        self._get_cost(index) / min(excess, self._slots[index].size)
                    ),
                )
            )
        for index in sorted(chosen, key=lambda index: (-self._get_cost(index), index)):
            if self._find_spill_candidates(chosen - {index}) is None:
                chosen.remove(index)
        return chosen

    def search_cheapest(self, cost_limit: int) -> Collection[int] | None:
        """Returns the cheapest spill set that costs less than `cost_limit`, or None if none is
        found.

        The search is best-first. It branches on the slots live at the current peak, because every
        solution includes one of them.
        """
        self._work = 0
        queue: list[tuple[int, tuple[int, ...]]] = [(0, ())]
        seen: set[tuple[int, ...]] = set()
        while queue and self._work < _MAX_SEARCH_WORK:
            cost, chosen = heappop(queue)
            if (overflow := self._find_spill_candidates(set(chosen))) is None:
                return chosen
            excess, candidates = overflow
            for index in candidates if cost + excess < cost_limit else ():
                larger = tuple(sorted((*chosen, index)))
                if larger not in seen and cost + self._get_cost(index) < cost_limit:
                    seen.add(larger)
                    heappush(queue, (cost + self._get_cost(index), larger))
        return None

    def _find_spill_candidates(self, chosen: set[int]) -> tuple[int, list[int]] | None:
        """Returns None if the slots fit after spilling `chosen`.

        Otherwise returns a lower bound on the bytes still to spill, and the indices of slots of
        which at least one must be spilled.
        """
        remaining = [slot for index, slot in enumerate(self._slots) if index not in chosen]
        spillable = [index for index in self._movable if index not in chosen]
        self._work += len(self._slots) + _PACKING_WORK
        live_bytes = compute_live_bytes(remaining, self._step_count)
        available_bytes = (self._budget.space.capacity or 0) - self._budget.compute_reserved_bytes()
        if (excess := int(live_bytes.max()) - available_bytes) > 0:
            peak = int(live_bytes.argmax())
            return excess, [index for index in spillable if self._slots[index].is_live_at(peak)]
        self._work += _PACKING_WORK * len(remaining)
        return None if pack_slots(remaining, self._budget, effort=0).fits else (1, spillable)


def spill_to_space(request: Request, space: Space) -> None:
    """Moves the buffer of `request` to `space`, and updates the types of its views."""
    request.space = space.name
    request.alignment = max(compute_min_alignment(request.op, request.type), space.alignment)
    set_device(request.op, space.name)
    worklist, users_to_verify = [request.value], list[Operation]()
    while worklist:
        value = worklist.pop()
        old_type, users = value.type, dict.fromkeys(use.operation for use in value.uses)
        value = Rewriter.replace_value_with_new_type(
            value, _with_memory_space(old_type, space.name)
        )
        for user in users if value.type != old_type else ():
            if _is_view(user, value):
                worklist += filter(is_buffer, user.results[:1])
            elif _requires_original_type(user):
                _cast_operand(user, value, old_type)
            else:
                users_to_verify.append(user)
    for user in users_to_verify:
        try:
            verify_op(user)
        except VerifyException as error:
            raise create_error_at(
                user,
                f"{get_op_name(user)} cannot use {format_value_name(request.value)} once it "
                "is spilled to "
                f"'{space.name}': mark its allocation {NO_SPILL}",
            ) from error


def _with_memory_space(buffer: Attribute, space: str) -> Attribute:
    if isinstance(buffer, UnrankedMemRefType):
        return UnrankedMemRefType(buffer.element_type, to_memory_space_attribute(space))
    assert isinstance(buffer, MemRefType)
    return MemRefType(
        buffer.element_type, buffer.shape, buffer.layout, to_memory_space_attribute(space)
    )


def _is_view(op: Operation, value: SSAValue) -> bool:
    aliases = behaviour_of(op).aliases if op.name.startswith("memref.") else ()
    return not isinstance(op, memref.MemorySpaceCastOp) and any(
        source is value for _, source in aliases
    )


def _requires_original_type(op: Operation) -> bool:
    """Returns whether the operand types of `op` must match a signature or another buffer."""
    joins = isinstance(op, func.CallOp | arith.SelectOp) or bool(behaviour_of(op).forwards)
    return joins or op.has_trait(IsTerminator, value_if_unregistered=False)


def _cast_operand(user: Operation, value: SSAValue, original_type: Attribute) -> None:
    """Makes `user` read `value` through a memory space cast to `original_type`."""
    cast = memref.MemorySpaceCastOp.create(operands=[value], result_types=[original_type])
    cast.location = user.location
    user.set_operands([cast.dest if operand is value else operand for operand in user.operands])
    Rewriter.insert_op(cast, InsertPoint.before(user))
