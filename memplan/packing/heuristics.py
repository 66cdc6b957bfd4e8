"""The default packer, which tries several fast heuristics and keeps the best result."""

from collections.abc import Iterator
from functools import cache
from itertools import islice

import numpy as np

from memplan.packing.first_fit import FirstFit
from memplan.packing.problem import FREE, Ints, Problem
from memplan.packing.skyline import pack_with_skyline

_SMALL_PROBLEM_BUFFERS = 500
"""Smaller components are packed together. Larger problems stop within `_TOLERANCE` of the bound."""
_TOLERANCE = 0.01
_MAX_PLACEMENTS = 400_000
"""The limit on buffer placements over all attempts. The first attempt always runs."""
_MAX_SKYLINE_READS = 3_000_000_000
"""The skyline can take quadratic time where first fit does not, so it stops at this limit."""


def pack_heuristically(problem: Problem, lowest_top: int, limit: int) -> Ints:
    """Returns the best offsets that the heuristics find.

    Stops early at the lower bound `lowest_top`. A large problem also stops within `_TOLERANCE` of
    it, if the top address is at most `limit`.
    """
    goal = lowest_top
    if len(problem) > _SMALL_PROBLEM_BUFFERS:
        goal = max(goal, min(limit, goal + int(_TOLERANCE * (goal - problem.base))))
    offsets = np.empty_like(problem.size)
    for rows, component in problem.split_components(_SMALL_PROBLEM_BUFFERS):
        best = None
        for attempt in islice(_generate_placements(component), 1 + _MAX_PLACEMENTS // len(problem)):
            if best is None or component.compute_top(attempt) < best:
                best, offsets[rows] = component.compute_top(attempt), attempt
            if best <= goal:
                break
        goal = max(goal, component.compute_top(offsets[rows]))
    return offsets


def _generate_placements(component: Problem) -> Iterator[Ints]:
    first_fit = cache(lambda: FirstFit(component))
    is_unconstrained = len(component.span_lower) == len(component) and bool(
        (component.fixed == FREE).all()
    )
    for order in _generate_orders(component):
        offsets = pack_with_skyline(component, order, _MAX_SKYLINE_READS)
        if offsets is not None:
            # First fit, from the bottom up, fills the gaps and avoids the fixed buffers.
            yield (
                offsets
                if is_unconstrained
                else first_fit().assign_offsets(np.argsort(offsets, kind="stable"))
            )
        yield first_fit().assign_offsets(order)


def _generate_orders(component: Problem) -> Iterator[Ints]:
    size, length = component.size, component.upper - component.lower
    area = size * length.astype(float)
    # Tie-breaking alone can cost a third of the height, so try both directions of time.
    for time in (component.lower, -component.upper):
        yield np.lexsort((time, -size, -area))
        yield np.lexsort((time, -length, -size))
        yield np.lexsort((time, -size, -length))
        yield np.lexsort((-length, -size, time))
    if component.alignment.min() < component.alignment.max():
        yield np.lexsort((component.lower, -area, -size, -component.alignment))
