"""Spends a step budget on lowering a placement, or on proving that it cannot be lowered."""

from collections import deque
from collections.abc import Callable

from memplan.packing.problem import Ints, Problem
from memplan.packing.restarts import MAX_SEARCH_SPANS, RestartingSearch

_INITIAL_STEPS_PER_GOAL = 20_000_000


class Search:
    """Improves `offsets` in place, and raises the lower bound `lowest_top` with each refutation."""

    def __init__(
        self,
        problem: Problem,
        offsets: Ints,
        lowest_top: int,
        report_steps: Callable[[int], object],
    ) -> None:
        self.problem = problem
        self.offsets = offsets
        self.lowest_top = lowest_top
        self.report_steps = report_steps
        self.steps_taken = 0
        self.components = list(problem.split_components(1))
        self.restarts: dict[int, RestartingSearch] = {}

    def solve_for_goal(self, goal: int, step_limit: int) -> None:
        """Searches until the top address is at most `goal`, that is refuted, or `step_limit` is
        reached.
        """
        queue = deque(
            (rows, self._get_restarts(rows, component).solve_for_goal(goal))
            for rows, component in self.components
            if component.compute_top(self.offsets[rows]) > goal
            and len(component.span_lower) <= MAX_SEARCH_SPANS
        )
        # Round-robin, so that a hard component cannot delay the quick refutation of another.
        while queue and self.steps_taken < step_limit and self.lowest_top <= goal:
            rows, run = queue.popleft()
            try:
                steps = next(run)
            except StopIteration as stop:
                if stop.value is None:
                    self.lowest_top = goal + 1
                else:
                    self.offsets[rows] = stop.value
            else:
                self.steps_taken += steps
                self.report_steps(steps)
                queue.append((rows, run))

    def minimize(self, step_limit: int) -> None:
        """Tries the lower bound, then bisects. Undecided goals are retried with more steps."""
        steps_per_goal = _INITIAL_STEPS_PER_GOAL
        while True:
            spent_before = self.steps_taken
            goal = low = self.lowest_top
            while low < self._compute_top() and self.steps_taken < step_limit:
                self.solve_for_goal(goal, min(step_limit, self.steps_taken + steps_per_goal))
                if self._compute_top() > goal:
                    low = goal + 1
                goal = (low + self._compute_top() - 1) // 2
            if self.steps_taken == spent_before:
                return
            steps_per_goal *= 4

    def _compute_top(self) -> int:
        return self.problem.compute_top(self.offsets)

    def _get_restarts(self, rows: slice, component: Problem) -> RestartingSearch:
        if rows.start not in self.restarts:
            self.restarts[rows.start] = RestartingSearch(component)
        return self.restarts[rows.start]
