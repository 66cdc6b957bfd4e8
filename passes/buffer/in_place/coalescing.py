"""Groups of allocations that share one buffer, and the interference test for merging two groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from xdsl.ir import SSAValue

from memplan.analysis.nests.indices import Index
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.buffer.steps import Access, BlockStep
from memplan.passes.nest_rewriter import NestRewriter

Box = tuple[tuple[Size, Size], ...]
"""For each axis, the half-open range of indices as (start, end)."""

Offsets = tuple[Size, ...]


@dataclass(frozen=True)
class RegionAccess:
    """A read or write of the region `box` of a buffer by the step at `time`."""

    time: int
    box: Box
    index_pattern: tuple[object, ...] | None
    """The loop terms of each index, or None unless the access is a simple elementwise one.

    Two accesses of one step with equal patterns and boxes hit the same element in every iteration.
    """
    reads: bool
    writes: bool

    def shift_by(self, offsets: Offsets) -> RegionAccess:
        return replace(
            self,
            box=tuple(
                (start + offset, end + offset) for (start, end), offset in zip(self.box, offsets)
            ),
        )


def compute_region_access(
    rewriter: NestRewriter, time: int, step: BlockStep, access: Access
) -> RegionAccess:
    """Returns the region that `access` covers in `step`. An axis with a complex index is covered
    fully.
    """
    box = [(Size.from_value(0), size) for size in rewriter.sizes.infer_shape(access.root)]
    index_pattern = None
    if step.nest and access.indices is not None:
        for axis, index in enumerate(access.indices):
            if index.loop is not None or not index.terms:
                start = rewriter.offset_to_size(index.offset)
                box[axis] = (
                    start,
                    start + (1 if index.loop is None else step.nest.extents[index.loop]),
                )
        if step.nest.elementwise and all(map(_is_loop_or_invariant, access.indices)):
            index_pattern = tuple(index.terms for index in access.indices)
    return RegionAccess(time, tuple(box), index_pattern, access.reads, access.writes)


def _is_loop_or_invariant(index: Index) -> bool:
    """Returns whether `index` is one loop variable plus an offset, or depends on no loop."""
    return index.loop is not None or not index.terms


@dataclass(eq=False)
class CoalescingGroup:
    """Allocations that share a buffer shaped like `host`. `members` maps each to its offsets."""

    host: SSAValue
    members: dict[SSAValue, Offsets]
    region_accesses: list[RegionAccess]
    is_returned: bool
    requires_exact_shape: bool
    """Set if an op needs the buffer contiguous or reads it backwards, which prevents embedding."""

    def merge(self, guest: CoalescingGroup, offsets: Offsets) -> None:
        """Adds the members and accesses of `guest` to this group, shifted by `offsets`."""
        for member, member_offsets in guest.members.items():
            self.members[member] = tuple(a + b for a, b in zip(member_offsets, offsets))
        self.region_accesses += (access.shift_by(offsets) for access in guest.region_accesses)
        self.region_accesses.sort(key=lambda access: access.time)
        self.is_returned |= guest.is_returned


class Interference:
    """Tests whether one of two groups writes a region in which the other holds live data."""

    def __init__(self, rewriter: NestRewriter, copy: RegionAccess | None) -> None:
        self.rewriter = rewriter
        self.copy = copy
        """The write of a copy from one group to the other, which merging removes."""

    def has_conflict(self, source: Sequence[RegionAccess], target: Sequence[RegionAccess]) -> bool:
        return self._clobbers(source, target, True) or self._clobbers(target, source, False)

    def _clobbers(
        self, writer: Sequence[RegionAccess], other: Sequence[RegionAccess], is_source: bool
    ) -> bool:
        """Returns whether a write in `writer` overwrites data that `other` still accesses.

        Both are sorted by time. `is_source` says that `writer` is the group that the copy reads.
        """
        for write in _iter_accesses_since(writer, other[0].time):
            if not write.writes or (self.copy and write.time == self.copy.time):
                continue
            needed_until = None
            if (
                is_source
                and self.copy
                and write.time < self.copy.time
                and self._is_inside(write, self.copy)
            ):
                needed_until = self.copy.time  # the copy would have overwritten it anyway
            later = [
                access
                for access in _iter_accesses_since(other, write.time)
                if self._may_overlap(access, write)
            ]
            if any(
                access.time == write.time and not _is_lockstep_read(access, write)
                for access in later
            ):
                return True
            is_read_later = any(
                access.reads and write.time < access.time <= (needed_until or access.time)
                for access in later
            )
            earlier = takewhile(lambda access, time=write.time: access.time <= time, other)
            if is_read_later and any(
                access.writes and self._may_overlap(access, write) for access in earlier
            ):
                return True
        return False

    def _may_overlap(self, first: RegionAccess, second: RegionAccess) -> bool:
        is_nonnegative = self.rewriter.is_nonnegative
        return first.box == second.box or not any(
            is_nonnegative(start - other_end) or is_nonnegative(other_start - end)
            for (start, end), (other_start, other_end) in zip(first.box, second.box)
        )

    def _is_inside(self, inner: RegionAccess, outer: RegionAccess) -> bool:
        return is_box_inside(self.rewriter, inner.box, outer.box)


def is_box_inside(rewriter: NestRewriter, inner: Box, outer: Box) -> bool:
    """Returns whether the box `inner` provably lies within the box `outer`."""
    return all(
        rewriter.is_nonnegative(start - outer_start) and rewriter.is_nonnegative(outer_end - end)
        for (start, end), (outer_start, outer_end) in zip(inner, outer)
    )


def _iter_accesses_since(accesses: Sequence[RegionAccess], time: int) -> Iterator[RegionAccess]:
    """Yields the elements of the sorted `accesses` at or after `time`, latest first."""
    return takewhile(lambda access: access.time >= time, reversed(accesses))


def _is_lockstep_read(access: RegionAccess, write: RegionAccess) -> bool:
    """Returns whether `access` reads each element in the iteration where `write` overwrites it."""
    is_same_element = access.index_pattern is not None and (access.index_pattern, access.box) == (
        write.index_pattern,
        write.box,
    )
    return is_same_element and not access.writes
