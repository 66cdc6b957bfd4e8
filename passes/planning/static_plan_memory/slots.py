"""Groups allocation requests into slots, the units that are assigned an offset."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import Operation

from memplan import packing
from memplan.analysis.liveness.lifetimes import Lifetimes, Span
from memplan.analysis.liveness.timeline import Scope, Timeline
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.attributes import (
    NO_REUSE,
    OFFSET,
    get_integer_attribute,
    has_bank_constraints,
)
from memplan.interfaces.behaviour import Regions
from memplan.passes.planning.requests import Request


@dataclass(slots=True, eq=False)
class Slot:
    """One request, or several that are never live at once, with their live intervals.

    `pin` is the offset that the program requires, if any.
    """

    members: list[Request]
    spans: list[Span]
    pin: int | None = None

    @property
    def is_static(self) -> bool:
        return isinstance(self.members[0].size, int)

    @property
    def size(self) -> int:
        """The bytes of the largest member. Meaningful only for a static slot."""
        return max((m.size for m in self.members if isinstance(m.size, int)), default=0)

    @property
    def sizes(self) -> list[Size]:
        return [Size.from_value(member.size or 0) for member in self.members]

    @property
    def alignment(self) -> int:
        return max(member.alignment for member in self.members)

    @property
    def gaps(self) -> tuple[Span, ...]:
        return tuple((a[1], b[0]) for a, b in zip(self.spans, self.spans[1:]))

    @property
    def has_bank_constraints(self) -> bool:
        return has_bank_constraints(self.members[0].op)

    def is_live_at(self, step: int) -> bool:
        return any(lower <= step < upper for lower, upper in self.spans)

    def to_packing_buffer(self, arena_offset: int = 0) -> packing.Buffer:
        """Returns the slot as input for the packer.

        `arena_offset` is the start of the arena, relative to the origin of pinned offsets.
        """
        offset = None if self.pin is None else self.pin - arena_offset
        lower, upper = self.spans[0][0], self.spans[-1][1]
        return packing.Buffer(self.size, lower, upper, self.alignment, self.gaps, offset)


def build_slots(
    requests: Iterable[Request],
    lifetimes: Lifetimes,
    sharing_key: Callable[[Request], Hashable] = lambda request: isinstance(request.size, int),
    *,
    include_holds: bool = True,
) -> list[Slot]:
    """Groups `requests` into slots. Only requests with the same `sharing_key` share a slot.

    Without `include_holds`, live ranges cover only direct uses, and are not extended for captures.
    """
    slots: list[Slot] = []
    shareable: list[Slot] = []
    for request in requests:
        slot = Slot(
            [request], lifetimes.compute_live_spans(request.op, include_retentions=include_holds)
        )
        slot.pin = get_integer_attribute(request.op, OFFSET)
        if NO_REUSE in request.op.attributes:
            slot.spans = [(0, len(lifetimes.timeline.ops))]
        elif slot.pin is None and not slot.has_bank_constraints:
            shareable.append(slot)
        slots.append(slot)
    _merge_within_tasks(shareable, lifetimes, sharing_key)
    _merge_across_branch_arms(
        [slot for slot in shareable if slot.members], lifetimes.timeline, sharing_key
    )
    return [slot for slot in slots if slot.members]


def _merge_within_tasks(
    slots: list[Slot], lifetimes: Lifetimes, sharing_key: Callable[[Request], Hashable]
) -> None:
    """Merges the temporaries of an asynchronous region that are not live at once inside it.

    For the ops outside the region, each of them is live until the wait.
    """
    timeline = lifetimes.timeline
    slots_by_task: dict[Operation, list[Slot]] = {}
    for slot in slots:
        for task in timeline.get_deferring_ops(slot.members[0].op):
            slots_by_task.setdefault(task, []).append(slot)
    for task in sorted(slots_by_task, key=timeline.get_step, reverse=True):  # inner tasks first
        merged: list[tuple[Slot, list[Span]]] = []
        for slot in sorted(slots_by_task[task], key=lambda slot: -slot.size):
            results = [lifetimes.get_local_span(member.op, task) for member in slot.members]
            spans = [span for span in results if span is not None]
            if not spans or len(spans) < len(results):
                continue
            for target, target_spans in merged:
                is_disjoint = all(a[1] <= b[0] or b[1] <= a[0] for a in spans for b in target_spans)
                if is_disjoint and sharing_key(target.members[0]) == sharing_key(slot.members[0]):
                    target.members += slot.members
                    target.spans = _merge_spans([*target.spans, *slot.spans])
                    target_spans.extend(spans)
                    slot.members = []
                    break
            else:
                merged.append((slot, spans))


def _merge_across_branch_arms(
    slots: list[Slot], timeline: Timeline, sharing_key: Callable[[Request], Hashable]
) -> None:
    """Merges `slots` that escape from mutually exclusive arms of a branch, largest with largest."""
    escaping: dict[Operation, list[tuple[Scope, Slot]]] = {}
    for slot in slots:
        scopes = list(timeline.walk_scopes(slot.members[0].op))
        if any(scope.kind is Regions.CONCURRENT for scope in scopes):
            continue
        steps = [timeline.get_step(member.op) for member in slot.members]
        for scope in (s for s in scopes if s.start <= min(steps) and max(steps) < s.end):
            if scope.kind is Regions.EXCLUSIVE and slot.spans[-1][1] > timeline.get_end_step(
                scope.op
            ):
                escaping.setdefault(scope.op, []).append((scope, slot))
    # Inner branches first. The longest-lived slot is kept, as it escapes the most branches.
    for branch in sorted(escaping, key=timeline.get_step, reverse=True):
        ranks: dict[tuple[Scope, Hashable], int] = {}
        ranked: dict[tuple[int, Hashable], list[Slot]] = {}
        for arm, slot in sorted(escaping[branch], key=lambda entry: -entry[1].size):
            if slot.members:
                key = sharing_key(slot.members[0])
                rank = ranks[arm, key] = ranks.get((arm, key), 0) + 1
                ranked.setdefault((rank, key), []).append(slot)
        for group in ranked.values():
            members = [member for slot in group for member in slot.members]
            longest = max(group, key=lambda slot: slot.spans[-1][1])
            longest.spans = _merge_spans(span for slot in group for span in slot.spans)
            for slot in group:
                slot.members = members if slot is longest else []


def _merge_spans(spans: Iterable[Span]) -> list[Span]:
    union: list[Span] = []
    for lower, upper in sorted(spans):
        if union and lower <= union[-1][1]:
            union[-1] = union[-1][0], max(upper, union[-1][1])
        else:
            union.append((lower, upper))
    return union


def compute_live_bytes(slots: Iterable[Slot], step_count: int) -> NDArray[np.int64]:
    """Returns the total bytes of the static `slots` that are live at each step."""
    deltas = [0] * (step_count + 1)
    for slot in slots:
        size = slot.size
        for lower, upper in slot.spans:
            deltas[lower] += size
            deltas[upper] -= size
    return np.cumsum(deltas[:-1])


def find_peak_step(slots: Iterable[Slot], timeline: Timeline) -> int:
    """Returns the first step with the maximum live bytes, preferring one that accesses a buffer."""
    live_bytes = compute_live_bytes(slots, len(timeline.ops))
    peaks: list[int] = np.flatnonzero(live_bytes == live_bytes.max()).tolist()
    accessing_steps = (
        s for s in peaks if timeline.behaviours[s].reads or timeline.behaviours[s].writes
    )
    return next(accessing_steps, peaks[0])
