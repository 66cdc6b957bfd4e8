"""The packer's entry point: validates the input, packs, and verifies the result."""

import math
from collections.abc import Iterable

from memplan.errors import MemplanError
from memplan.packing.check import MAX_ADDRESS, validate_input, verify_placement
from memplan.packing.heuristics import pack_heuristically
from memplan.packing.model import Buffer, Packing
from memplan.packing.problem import Ints, Problem, round_up
from memplan.packing.search import Search

_STEPS_PER_EFFORT = 30_000_000_000


def pack(
    buffers: Iterable[Buffer],
    *,
    base: int = 0,
    capacity: int | None = None,
    minimize: bool = False,
    effort: float = 1,
) -> Packing:
    """Places the buffers at addresses from `base` up, if possible within `capacity` bytes.

    The exact search runs if the heuristics miss the capacity, or with `minimize`. `effort` scales
    its budget of steps, and 0 turns it off.
    """
    buffers = list(buffers)
    validate_input(buffers, base, capacity)
    if not 0 <= effort < math.inf:
        raise MemplanError(f"the effort must be a finite number from 0 up, got {effort!r}")
    problem, input_indices = Problem.from_buffers(buffers, base)
    # A buffer that is never live conflicts with no other, but must still fit below the top.
    offsets = [round_up(base, b.alignment) if b.offset is None else b.offset for b in buffers]
    isolated_top = max((o + b.size for o, b in zip(offsets, buffers) if b.size), default=base)
    lowest_top = max(isolated_top, problem.compute_top_lower_bound())
    limit = 2 * MAX_ADDRESS if capacity is None else base + capacity
    placement = pack_heuristically(problem, lowest_top, lowest_top if minimize else limit)
    if (
        effort
        and problem.compute_top(placement) > (lowest_top if minimize else limit) >= lowest_top
    ):
        steps = int(effort * _STEPS_PER_EFFORT)
        lowest_top = _run_exact_search(problem, placement, lowest_top, limit, minimize, steps)
    for index, offset in zip(input_indices.tolist(), placement.tolist()):
        offsets[index] = offset
    top = max(isolated_top, problem.compute_top(placement))
    verify_placement(buffers, offsets, base, top - base)
    return Packing(
        tuple(offsets),
        height=top - base,
        lower_bound=lowest_top - base,
        optimal=top == lowest_top,
        fits=top <= limit,
        impossible=lowest_top > limit,
    )


def _run_exact_search(
    problem: Problem, offsets: Ints, lowest_top: int, limit: int, minimize: bool, steps: int
) -> int:
    """Improves `offsets` in place, and returns the best proven lower bound on the top address."""
    from tqdm import tqdm  # slow to import, and most calls never search

    with tqdm(
        desc="searching",
        total=steps,
        unit="step",
        unit_scale=True,
        delay=1,
        leave=False,
        disable=None,
    ) as bar:
        search = Search(problem, offsets, lowest_top, bar.update)
        search.solve_for_goal(limit, steps)
        if minimize and search.lowest_top <= limit:
            search.minimize(steps)
    return search.lowest_top
