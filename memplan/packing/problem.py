"""The packing problem as arrays, with time compressed into the fewest sections that keep all
conflicts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self, overload

import numpy as np
from numpy.typing import NDArray

from memplan.packing.model import Buffer

Ints = NDArray[np.int64]

FREE = -1
"""The entry of `Problem.fixed` for a buffer whose offset the packer chooses."""
INFINITY = 1 << 62
"""A sentinel that is greater than every address and rank."""


@overload
def round_up(address: int, alignment: int) -> int: ...
@overload
def round_up(address: Ints, alignment: Ints | int) -> Ints: ...
@overload
def round_up(address: int, alignment: Ints) -> Ints: ...
def round_up(address: Ints | int, alignment: Ints | int) -> Ints | int:
    return address + -address % alignment


@dataclass(frozen=True)
class Problem:
    """The non-empty buffers that are live at some time, by start time. Addresses are absolute.

    Buffer `b` is live in the spans from `first_span[b]` up to `first_span[b + 1]`, and span `s`
    covers the sections (time intervals) from `span_lower[s]` up to `span_upper[s]`.
    """

    base: int
    size: Ints
    alignment: Ints
    fixed: Ints
    first_span: Ints
    span_lower: Ints
    span_upper: Ints

    @classmethod
    def from_buffers(cls, buffers: Sequence[Buffer], base: int) -> tuple[Self, Ints]:
        """Returns the problem, and the index in `buffers` of each of its buffers.

        The buffers are sorted canonically, so the result does not depend on the input order.
        """
        lifetimes = [tuple(buffer.spans()) if buffer.size else () for buffer in buffers]
        size = np.array([buffer.size for buffer in buffers], np.int64)
        alignment = np.array([buffer.alignment for buffer in buffers], np.int64)
        fixed = np.array([FREE if b.offset is None else b.offset for b in buffers], np.int64)
        keys = list(zip(lifetimes, size.tolist(), alignment.tolist(), fixed.tolist()))
        order = sorted(
            (i for i, lifetime in enumerate(lifetimes) if lifetime), key=keys.__getitem__
        )
        first_span = np.cumsum([0, *(len(lifetimes[i]) for i in order)])
        times = np.array([span for i in order for span in lifetimes[i]], np.int64).reshape(-1, 2)
        lower, upper = _compress_times(times[:, 0], times[:, 1])
        input_indices = np.array(order, np.int64)
        columns = size[input_indices], alignment[input_indices], fixed[input_indices]
        return cls(base, *columns, first_span, lower, upper), input_indices

    def __len__(self) -> int:
        return len(self.size)

    @cached_property
    def section_count(self) -> int:
        return int(self.span_upper.max(initial=0))

    @cached_property
    def lower(self) -> Ints:
        return self.span_lower[self.first_span[:-1]]

    @cached_property
    def upper(self) -> Ints:
        return self.span_upper[self.first_span[1:] - 1]

    @cached_property
    def span_owner(self) -> Ints:
        return np.repeat(np.arange(len(self)), np.diff(self.first_span))

    @cached_property
    def granularity(self) -> int:
        """The greatest common divisor of the alignments. Every offset is a multiple of it."""
        return int(np.gcd.reduce(self.alignment))

    def compute_top(self, offsets: Ints) -> int:
        """Returns the highest end address of the buffers when they are placed at `offsets`."""
        return int((offsets + self.size).max(initial=self.base))

    def sum_live_weights(self, weights: Ints) -> Ints:
        """Returns, for each section, the sum of the `weights` of the buffers live in it."""
        deltas = np.zeros(self.section_count + 1, np.int64)
        np.add.at(deltas, self.span_lower, weights[self.span_owner])
        np.subtract.at(deltas, self.span_upper, weights[self.span_owner])
        return np.cumsum(deltas[:-1])

    def compute_top_lower_bound(self) -> int:
        """Returns a lower bound on the top address of any placement."""
        if not len(self):
            return self.base
        # Only the topmost buffer of a section needs no padding.
        padded = round_up(self.size, self.granularity)
        needed = self.sum_live_weights(padded) - self._compute_max_live_weights(padded - self.size)
        return round_up(self.base, self.granularity) + int(needed.max())

    def _compute_max_live_weights(self, weights: Ints) -> Ints:
        """Returns the maximum live weight in each section, using a reversed sparse table."""
        levels = np.frexp(self.span_upper - self.span_lower)[1] - 1
        largest = np.zeros(self.section_count, np.int64)
        for level in range(int(levels.max()), -1, -1):
            width, chosen = 1 << level, levels == level
            largest[width:] = np.maximum(largest[width:], largest[:-width])
            for start in (self.span_lower[chosen], self.span_upper[chosen] - width):
                np.maximum.at(largest, start, weights[self.span_owner[chosen]])
        return largest

    def split_components(self, min_buffers: int) -> Iterator[tuple[slice, Problem]]:
        """Yields independent subproblems with their rows, merged to have at least `min_buffers`
        each.

        The last one may be smaller.
        """
        cuts = [0]
        for cut in np.flatnonzero(self.lower[1:] >= np.maximum.accumulate(self.upper)[:-1]) + 1:
            if cut - cuts[-1] >= min_buffers:
                cuts.append(int(cut))
        for start, end in pairwise([*cuts, len(self)] if len(self) else []):
            rows, spans = slice(start, end), slice(self.first_span[start], self.first_span[end])
            columns = self.size[rows], self.alignment[rows], self.fixed[rows]
            first_span = self.first_span[start : end + 1] - spans.start
            times = (time[spans] - self.lower[start] for time in (self.span_lower, self.span_upper))
            yield rows, Problem(self.base, *columns, first_span, *times)


def _compress_times(lower: Ints, upper: Ints) -> tuple[Ints, Ints]:
    """Converts span times to section indices.

    A section is the last start time before some end time. At any other time, the live spans are a
    subset of a section's.
    """
    # Without `np.unique`, whose first call imports `numpy.ma` and so slows a cold compile.
    start_times, is_kept = np.sort(lower), np.zeros(len(lower), bool)
    is_kept[np.searchsorted(start_times, upper) - 1] = True
    section_times = start_times[is_kept]
    return np.searchsorted(section_times, lower), np.searchsorted(section_times, upper)
