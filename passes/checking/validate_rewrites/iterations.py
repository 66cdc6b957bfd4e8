"""Executes a loop in time independent of its trip count, by induction over its steady state.

When two consecutive iterations leave states that differ only in their integers, the next one runs
on `state + step * delta` for a symbolic `step`. If it leaves `state + (step + 1) * delta`, then so
does every iteration until some comparison changes its result.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from memplan.passes.checking.validate_rewrites.contents import Piece
from memplan.passes.checking.validate_rewrites.induction import (
    Horizon,
    get_value_and_slope,
    make_linear,
)
from memplan.passes.checking.validate_rewrites.values import Allocation

_MIN_ITERATIONS_TO_SKIP = 4
"""A symbolic iteration costs about as much as this many concrete ones."""
_TRIAL_RUNS, _MAX_RUNS = 300, 200_000


class IterationLimitError(Exception):
    """Induction skips so few iterations that the loop would exceed `_MAX_RUNS` executions."""


def execute_loop(
    body: Callable[[int], None],
    trip_count: int,
    buffers: Sequence[Allocation],
    counters: dict[Any, int],
) -> None:
    """Has the effect of calling `body` with each index below `trip_count`, but skips steady-state
    iterations.

    `body` may change only the contents of `buffers` and the values in `counters`.
    """
    state, iteration = _LoopState(buffers, counters), 0
    last_structure, last_integers = None, []
    run_count = 0
    while iteration < trip_count:
        if (
            run_count := run_count + 1
        ) > _TRIAL_RUNS and trip_count * run_count > _MAX_RUNS * iteration:
            raise IterationLimitError
        if trip_count - iteration < _MIN_ITERATIONS_TO_SKIP:
            body(iteration)
            iteration += 1
            continue
        structure, integers = state.read()
        if structure != last_structure:
            body(iteration)
            iteration, last_structure, last_integers = iteration + 1, structure, integers
            continue
        horizon = Horizon(trip_count - iteration)
        slopes = [current - last for current, last in zip(integers, last_integers)]
        state.write(make_linear(*pair, horizon) for pair in zip(integers, slopes))
        body(make_linear(iteration, 1, horizon))
        next_structure, next_integers = state.read()
        next_integers = list(map(get_value_and_slope, next_integers))
        is_inductive = next_structure == structure and next_integers == [
            (n + s, s) for n, s in zip(integers, slopes)
        ]
        steps = int(horizon.steps) if is_inductive else 1
        state.write(value + slope * (steps - 1) for value, slope in next_integers)
        iteration, last_structure = iteration + steps, None


class _LoopState:
    """The loop-carried state, viewed as a fixed structure and a flat list of integers."""

    def __init__(self, buffers: Sequence[Allocation], counters: dict[Any, int]) -> None:
        self.buffers, self.counters = buffers, counters

    def read(self) -> tuple[object, list[int]]:
        """Returns the structure of the state, and its integers."""
        integers, structure = list(self.counters.values()), []
        for buffer in self.buffers:
            for box, writer, shift, terms in buffer.contents:
                structure.append((buffer, writer, [step for _, _, step in box]))
                integers += (*(end for axis_range in box for end in axis_range[:2]), *shift, terms)
        return (list(self.counters), structure), integers

    def write(self, integers: Iterable[int]) -> None:
        """Replaces the integers of the state, in the order in which `read` returns them."""
        next_integer = iter(integers).__next__
        for key in self.counters:
            self.counters[key] = next_integer()
        for buffer in self.buffers:
            buffer.contents = tuple(
                Piece(
                    tuple([(next_integer(), next_integer(), step) for _, _, step in box]),
                    writer,
                    tuple([next_integer() for _ in shift]),
                    next_integer(),
                )
                for box, writer, shift, _ in buffer.contents
            )
