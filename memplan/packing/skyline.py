"""The skyline heuristic: the lowest segment takes the first buffer, in order, that fits in it."""

from heapq import heappop, heappush

import numpy as np

from memplan.packing.problem import INFINITY, Ints, Problem, round_up


class _Skyline:
    """Horizontal segments that cover all sections, each keyed by its first section."""

    def __init__(self, section_count: int, base: int) -> None:
        self.segments: dict[int, tuple[int, int]] = {}  # start: (end, level)
        self.start_by_end: dict[int, int] = {}
        self.queue: list[tuple[int, int, int]] = []
        self.add(0, section_count, base)

    def add(self, start: int, end: int, level: int) -> None:
        """Adds a segment, and merges it with adjacent segments at the same `level`."""
        if start == end:
            return
        if start in self.start_by_end and self.segments[self.start_by_end[start]][1] == level:
            start = self.start_by_end.pop(start)
        if end in self.segments and self.segments[end][1] == level:
            end = self.segments.pop(end)[0]
        self.segments[start], self.start_by_end[end] = (end, level), start
        heappush(self.queue, (level, start, end))

    def pop_lowest(self) -> tuple[int, int, int]:
        while True:
            level, start, end = heappop(self.queue)
            if self.segments.get(start) == (end, level):
                del self.segments[start], self.start_by_end[end]
                return start, end, level

    def find_lowest_neighbor_level(self, start: int, end: int) -> int:
        sides = self.start_by_end.get(start), end
        return min(self.segments[side][1] for side in sides if side in self.segments)


def pack_with_skyline(problem: Problem, order: Ints, read_budget: int) -> Ints | None:
    """Returns offsets that ignore gaps and fixed offsets, or None if `read_budget` is exhausted."""
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    first_starting = np.searchsorted(problem.lower, np.arange(problem.section_count + 1)).tolist()
    # Most segments are too short for any buffer. This table detects that without a NumPy call.
    earliest_end = np.minimum.accumulate(np.append(problem.upper, INFINITY)[::-1])[::-1].tolist()
    columns = problem.lower, problem.upper, problem.size, problem.alignment
    lowers, uppers, sizes, alignments = (column.tolist() for column in columns)
    offsets = np.empty_like(order)
    skyline = _Skyline(problem.section_count, problem.base)
    unplaced = len(order)
    while unplaced:
        start, end, level = skyline.pop_lowest()
        candidates = slice(first_starting[start], first_starting[end])
        read_budget -= candidates.stop - candidates.start
        if read_budget < 0:
            return None
        has_fitting_buffer = earliest_end[candidates.start] <= end
        buffer = (
            _find_first_fitting(rank, problem.upper, candidates, end)
            if has_fitting_buffer
            else None
        )
        if buffer is None:
            skyline.add(start, end, skyline.find_lowest_neighbor_level(start, end))
            continue
        offsets[buffer] = offset = round_up(level, alignments[buffer])
        rank[buffer] = INFINITY
        unplaced -= 1
        skyline.add(start, lowers[buffer], level)
        skyline.add(lowers[buffer], uppers[buffer], offset + sizes[buffer])
        skyline.add(uppers[buffer], end, level)
    return offsets


def _find_first_fitting(rank: Ints, upper: Ints, candidates: slice, end: int) -> int | None:
    """Returns the unplaced buffer of lowest `rank` in `candidates` that ends by `end`, or None."""
    ranks = rank[candidates]
    best = int(ranks.argmin())
    if upper[candidates.start + best] > end:
        ranks = np.where(upper[candidates] > end, INFINITY, ranks)
        best = int(ranks.argmin())
    return None if ranks[best] == INFINITY else candidates.start + best
