"""Runs the exact search on one connected component, with randomized restarts."""

import inspect
import logging
from collections.abc import Callable, Generator
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from memplan.packing import descent
from memplan.packing.problem import FREE, Ints, Problem, round_up

MAX_SEARCH_SPANS = 8000
"""Components with more spans are not searched, because the search's tables are quadratic."""
_FAILURES_PER_RESTART = 100
_INTERPRETED_STEPS = 2_000_000
"""The steps to interpret first. A search this short finishes before numba could compile it."""
_STEPS_PER_CALL = 2_000_000


@cache
def _compile_search() -> Callable[[descent.State, int], int] | None:
    """Returns the search loop compiled by numba, or None with a warning if numba is missing."""
    try:
        import numba
        from numba.extending import register_jitable
    except ImportError:
        logging.getLogger("memplan.packing").warning(
            "note: searching without numba gives the same answer, about 100 times slower: "
            "pip install 'memplan[search]'"
        )
        return None
    # The search never allocates, and reference counting of its arrays would dominate its run time.
    jit_options: dict[str, Any] = {"_nrt": False}
    for _, function in inspect.getmembers(descent, inspect.isfunction):
        if function.__module__ == descent.__name__:
            register_jitable(**jit_options)(function)
    return numba.njit(cache=True, **jit_options)(descent.run_search)


class RestartingSearch:
    """The exact search of one component. Section weights persist across restarts and goals."""

    def __init__(self, component: Problem) -> None:
        self.component = component
        self.state = _create_state(component)
        self.views = descent.State(*map(memoryview, self.state))
        self.random = np.random.RandomState(0)  # its stream is the same in every NumPy release
        self.steps = 0
        load = component.sum_live_weights(component.size)
        self.peak_load = np.array(
            [load[a:b].max() for a, b in zip(component.lower, component.upper)]
        )

    def solve_for_goal(self, goal: int) -> Generator[int, None, Ints | None]:
        """Yields step counts, then returns offsets that end by `goal`, or None if none exist."""
        for run in count(1):
            self._reset_state(goal, _FAILURES_PER_RESTART * _compute_luby_term(run))
            outcome = descent.RUNNING
            while outcome == descent.RUNNING:
                outcome = self._run_steps()
                if outcome in (descent.RUNNING, descent.RESTART):
                    yield int(self.state.registers[descent.STEPS])
            if outcome != descent.RESTART:
                return self.state.candidate_offset.copy() if outcome == descent.SOLVED else None

    def _run_steps(self) -> int:
        compiled = _compile_search()
        if compiled and self.steps >= _INTERPRETED_STEPS:
            outcome = compiled(self.state, _STEPS_PER_CALL)
        else:
            outcome = descent.run_search(self.views, _STEPS_PER_CALL)
        self.steps += int(self.state.registers[descent.STEPS])
        return outcome

    def _reset_state(self, goal: int, failure_limit: int) -> None:
        component, state = self.component, self.state
        is_free = component.fixed == FREE
        state.candidate_offset[:] = np.where(
            is_free, round_up(component.base, component.alignment), component.fixed
        )
        state.max_offset[:] = np.minimum(
            goal - component.size, np.where(is_free, goal, component.fixed)
        )
        state.status[:] = descent.OPEN
        state.rank[self._sample_order()] = np.arange(len(component))
        state.failure_weight[:] = state.failure_weight * 7 // 8
        state.registers[:] = 0
        state.registers[descent.FAILURES_LEFT] = failure_limit
        state.registers[descent.CEILING] = round_up(goal, component.granularity)
        state.registers[descent.LOWEST_FIRST] = self.random.randint(2)

    def _sample_order(self) -> Ints:
        size, length = self.component.size, self.component.upper - self.component.lower
        noise = self.random.uniform(-1, -1 / self.random.choice([1.3, 2, 5]), len(size))
        choices = (
            (-size, length * noise),
            (length * noise * size,),
            (-size, length * noise, -self.peak_load),
            (-length, size * noise),
        )
        return np.lexsort(choices[self.random.randint(len(choices))])


def _compute_luby_term(run: int) -> int:
    """Returns term `run` (from 1) of the Luby restart sequence 1, 1, 2, 1, 1, 2, 4, ..."""
    while run & (run + 1):
        run -= (1 << run.bit_length() - 1) - 1
    return (run + 1) // 2


def _create_state(component: Problem) -> descent.State:
    conflicts = component.span_lower[:, None] < component.span_upper
    conflicts &= conflicts.T
    for axis in (0, 1):
        conflicts = np.logical_or.reduceat(conflicts, component.first_span[:-1], axis)
    np.fill_diagonal(conflicts, False)
    # A buffer is raised at most once per conflicting buffer, and deferred once per offset.
    max_changes = int(conflicts.sum()) + 2 * len(component)
    size = round_up(component.size, component.granularity)
    per_buffer = "rank", "max_offset", "candidate_offset", "status", "min_offset", "members"
    per_section = "floor", "unplaced", "choices", "first_choice", "failure_weight"
    return descent.State(
        registers=np.zeros(7, np.int64),
        size=size,
        alignment=component.alignment,
        lower=component.lower,
        upper=component.upper,
        first_span=component.first_span,
        conflicts=np.ascontiguousarray(conflicts),
        swap_class=_compute_swap_classes(component, size),
        by_min_offset=np.arange(len(component)),
        span_lower=component.span_lower,
        span_upper=component.span_upper,
        trail=np.zeros((max_changes, 3), np.int64),
        decisions=np.zeros((max_changes, 5), np.int64),
        **{name: np.zeros(len(component), np.int64) for name in per_buffer},
        **{name: np.zeros(component.section_count, np.int64) for name in per_section},
    )


def _compute_swap_classes(component: Problem, padded: Ints) -> Ints:
    """Returns a class id per buffer, equal for buffers that can swap when adjacent in memory.

    Such buffers have the same lifetime, alignment and padding, and no fixed offset.
    """
    classes = np.arange(len(component))
    class_by_key: dict[tuple[int, ...], int] = {}
    for b in np.flatnonzero(
        (component.fixed == FREE) & (padded % component.alignment == 0)
    ).tolist():
        spans = slice(component.first_span[b], component.first_span[b + 1])
        lifetime = *component.span_lower[spans], *component.span_upper[spans]
        classes[b] = class_by_key.setdefault(
            (component.alignment[b], padded[b] - component.size[b], *lifetime), b
        )
    return classes
