"""First fit: each buffer in turn takes the lowest address that is free for its whole lifetime."""

import numpy as np

from memplan.packing.problem import FREE, INFINITY, Ints, Problem, round_up

_MIN_BLOCK_SIZE = 32


class FirstFit:
    """A first-fit placer with an interval index: all spans that overlap a span are in one slice.

    The index lists spans by start time, in blocks. Each block first repeats the spans that are
    still live, and then adds at least as many new ones, so the index has linear size.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        by_start = np.argsort(problem.span_lower, kind="stable")
        lower, upper = problem.span_lower[by_start], problem.span_upper[by_start]
        blocks: list[Ints] = []
        block_start, primary_entry = np.empty_like(lower), np.empty_like(lower)
        block, span_count, entry_count = by_start[:0], 0, 0
        while span_count < len(lower):
            carried = block[upper[block] > lower[span_count]]
            new_spans = np.arange(
                span_count, min(len(lower), span_count + max(_MIN_BLOCK_SIZE, len(carried)))
            )
            block = np.concatenate([carried, new_spans])
            blocks.append(block)
            block_start[new_spans] = entry_count
            primary_entry[new_spans] = entry_count + len(carried) + new_spans - span_count
            span_count, entry_count = span_count + len(new_spans), entry_count + len(block)
        entries = np.concatenate(blocks)
        self.entry_upper = upper[entries]
        owners = problem.span_owner[by_start[entries]]
        self.entries_by_owner = np.argsort(owners, kind="stable")
        self.first_entry = np.cumsum([0, *np.bincount(owners).tolist()]).tolist()
        self.slice_start = block_start[np.searchsorted(lower, problem.span_lower)]
        self.slice_end = primary_entry[np.searchsorted(lower, problem.span_upper) - 1] + 1

    def assign_offsets(self, order: Ints) -> Ints:
        """Returns the offsets from placing the fixed buffers, and then the others in `order`."""
        problem = self.problem
        offsets = problem.fixed.copy()
        # For each entry: the address range of its buffer, and its end time once it is placed.
        bottom, top, end_time = np.zeros((3, len(self.entry_upper)), np.int64)
        columns = self.slice_start, self.slice_end, problem.span_lower
        starts, ends, lowers = (column.tolist() for column in columns)
        sizes, alignments = problem.size.tolist(), problem.alignment.tolist()
        first_span = problem.first_span.tolist()
        is_free = offsets[order] == FREE
        for buffer in [*order[~is_free].tolist(), *order[is_free].tolist()]:
            offset = offsets[buffer]
            if offset == FREE:
                overlapping = [
                    (end_time[starts[span] : ends[span]] > lowers[span]).nonzero()[0] + starts[span]
                    for span in range(first_span[buffer], first_span[buffer + 1])
                ]
                entries = overlapping[0] if len(overlapping) == 1 else np.concatenate(overlapping)
                offset = offsets[buffer] = _find_lowest_hole(
                    bottom[entries], top[entries], problem.base, sizes[buffer], alignments[buffer]
                )
            buffer_entries = self.entries_by_owner[
                self.first_entry[buffer] : self.first_entry[buffer + 1]
            ]
            bottom[buffer_entries], top[buffer_entries], end_time[buffer_entries] = (
                offset,
                offset + sizes[buffer],
                self.entry_upper[buffer_entries],
            )
        return offsets


def _find_lowest_hole(bottoms: Ints, tops: Ints, base: int, size: int, alignment: int) -> int:
    """Returns the lowest aligned address from `base` with `size` bytes outside the occupied ranges.

    The ranges start at `bottoms` and end at `tops`. Both arrays may be modified.
    """
    # With both sorted independently, the n-th top is below the next bottom exactly at a hole.
    bottoms.sort()
    lowest = round_up(base, alignment)
    if not len(bottoms) or lowest + size <= bottoms[0]:
        return lowest
    tops.sort()
    if alignment > 1:
        tops = round_up(tops, alignment)
    bottoms[:-1] = bottoms[1:]
    bottoms[-1] = INFINITY
    return tops[(bottoms - tops >= size).argmax()]
