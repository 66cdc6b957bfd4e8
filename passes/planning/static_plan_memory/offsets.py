"""Assigns offsets to the slots of one memory space.

Slots with a constant size bound are packed at the low end of the arena. The others are grouped into
bands above them: a band is as large as its largest tensor, and starts where the previous band ends.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import reduce

from memplan import packing
from memplan.analysis.capacity.allocations import LiveAllocation
from memplan.analysis.capacity.usage import make_capacity_error, make_unbounded_size_error
from memplan.analysis.liveness.lifetimes import Span
from memplan.analysis.liveness.timeline import Timeline
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.upper_bounds import TYPICAL_EXTENT
from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.spaces import Space
from memplan.errors import DoesNotFitError
from memplan.passes.planning.requests import Request, round_up
from memplan.passes.planning.static_plan_memory.banks import pack_in_banks
from memplan.passes.planning.static_plan_memory.capacity import SpaceBudget
from memplan.passes.planning.static_plan_memory.frames import FRAME
from memplan.passes.planning.static_plan_memory.slots import Slot, find_peak_step


@dataclass
class Layout:
    """The offset of each slot in an arena, and the arena's size, alignment and base address."""

    offsets: dict[Slot, int | Size]
    size: Size
    alignment: int
    base: int | None


@dataclass
class _Band:
    """Dynamically sized slots that share one offset, because their live intervals are disjoint."""

    spans: list[Span] = field(default_factory=list[Span])
    slots: list[Slot] = field(default_factory=list[Slot])

    def can_add(self, slot: Slot) -> bool:
        for lower, upper in slot.spans:
            index = bisect_left(self.spans, (upper, 0))
            if index and self.spans[index - 1][1] > lower:
                return False
        return True

    def add(self, slot: Slot) -> None:
        self.slots.append(slot)
        for span in slot.spans:
            self.spans.insert(bisect_left(self.spans, span), span)


def compute_layout(
    slots: list[Slot], budget: SpaceBudget, timeline: Timeline, sizes: Sizes
) -> Layout:
    """Returns the arena layout of `slots`. Raises `DoesNotFitError` if they exceed `budget`."""
    space = budget.space
    static = [slot for slot in slots if slot.is_static]
    dynamic = [slot for slot in slots if not slot.is_static]
    _check_dynamic_slots(dynamic, space)
    packed = pack_slots(static, budget)
    if not packed.fits:
        raise _build_packing_error(static, budget, packed, timeline)
    alignment = max(slot.alignment for slot in slots)
    offsets: dict[Slot, int | Size] = dict(zip(static, packed.offsets))
    size = Size.from_value(packed.height)
    for band in _group_into_bands(dynamic):
        start = round_up(size, alignment, sizes) if size.constant is not None else size
        offsets |= dict.fromkeys(band.slots, start)
        members = dict.fromkeys(size for slot in band.slots for size in slot.sizes)
        size = start + round_up(
            reduce(sizes.algebra.make_max, members, Size.from_value(0)), alignment, sizes
        )
    base = None if space.base is None else space.base + budget.compute_start_offset(alignment)
    if base is None and any(slot.has_bank_constraints for slot in slots):
        alignment = max(alignment, space.bank or 1)
    return Layout(offsets, size, alignment, base)


def pack_slots(slots: list[Slot], budget: SpaceBudget, effort: float = 1) -> packing.Packing:
    """Packs the static `slots` into the bytes that `budget` leaves available."""
    alignment, capacity = _compute_max_alignment(slots), budget.space.capacity
    capacity = (
        None if capacity is None else max(0, capacity - budget.compute_reserved_bytes(alignment))
    )
    try:
        if any(slot.has_bank_constraints for slot in slots):
            return pack_in_banks(
                slots, budget.space, budget.compute_start_offset(alignment), capacity, effort
            )
        buffers = [slot.to_packing_buffer(budget.compute_start_offset(alignment)) for slot in slots]
        return packing.pack(buffers, capacity=capacity, effort=effort)
    except packing.InvalidBufferError as error:
        request = slots[error.index].members[0]
        other = (
            "" if error.other is None else f" {to_live_allocation(slots[error.other].members[0])}"
        )
        message = f"{format_value_name(request.value)} cannot be placed: {error.reason}{other}"
        raise create_error_at(request.op, message) from None


def _build_packing_error(
    slots: list[Slot], budget: SpaceBudget, packed: packing.Packing, timeline: Timeline
) -> DoesNotFitError:
    """Returns the error for `packed`, a packing of `slots` that exceeds `budget`."""
    reserved = budget.compute_reserved_bytes(_compute_max_alignment(slots))
    min_bytes = packed.lower_bound + reserved
    remark = "" if packed.impossible else f" (no plan can need less than {min_bytes})"
    return build_capacity_error(slots, budget, packed.height + reserved, timeline, remark)


def build_capacity_error(
    slots: list[Slot],
    budget: SpaceBudget,
    required_bytes: int,
    timeline: Timeline,
    remark: str = "",
) -> DoesNotFitError:
    """Returns the error that `required_bytes` exceed `budget`, listing the buffers live at the
    peak.
    """
    step = find_peak_step(slots, timeline)
    live = [
        to_live_allocation(slot.members[0], slot.size) for slot in slots if slot.is_live_at(step)
    ]
    return make_capacity_error(
        budget.space, required_bytes, timeline.ops[step], [*live, *budget.other_allocations], remark
    )


def to_live_allocation(request: Request, size: int | None = None) -> LiveAllocation:
    name = (
        "a callee's frame" if FRAME in request.op.attributes else format_value_name(request.value)
    )
    return LiveAllocation(name, request.op, size)


def _check_dynamic_slots(slots: list[Slot], space: Space) -> None:
    """Raises an error if one of the dynamically sized `slots` is pinned, or if `space` has a
    capacity.
    """
    for slot in slots:
        request = slot.members[0]
        if slot.pin is not None or slot.has_bank_constraints:
            message = (
                f"{format_value_name(request.value)} cannot be pinned, because its size has "
                "no bound"
            )
            raise create_error_at(request.op, message)
        if space.capacity is not None:
            raise make_unbounded_size_error(space, to_live_allocation(request))


def _compute_max_alignment(slots: list[Slot]) -> int:
    return max((slot.alignment for slot in slots), default=1)


def _group_into_bands(slots: list[Slot]) -> list[_Band]:
    """Assigns `slots` to bands first-fit by decreasing size, so that small tensors reuse large
    bands.
    """
    bands: list[_Band] = []
    for slot in sorted(slots, key=lambda slot: -max(map(_estimate_size, slot.sizes))):
        band = next((band for band in bands if band.can_add(slot)), None)
        if band is None:
            bands.append(band := _Band())
        band.add(slot)
    return bands


def _estimate_size(size: Size) -> int:
    """Evaluates `size` with `TYPICAL_EXTENT` substituted for every unknown."""
    return sum(factor * TYPICAL_EXTENT ** len(atoms) for atoms, factor in size.terms)
