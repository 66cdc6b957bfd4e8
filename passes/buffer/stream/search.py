"""Searches for buffers to rematerialize, together with the chains to stream."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from math import inf

from xdsl.dialects import func
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.sizes.upper_bounds import TYPICAL_EXTENT
from memplan.passes.buffer.steps import BlockSchedule, fold_dims
from memplan.passes.buffer.stream.chain_selection import ChainSelection, get_tradeoff_parameters
from memplan.passes.buffer.stream.cost import StepCosts
from memplan.passes.buffer.stream.rematerialization import (
    find_recompute_candidates,
    iter_reduced_candidates,
    recompute,
)
from memplan.passes.nest_rewriter import NestRewriter
from memplan.target import Target

MIN_PEAK = 1
"""A goal that requests the lowest achievable peak."""

_MAX_RECOMPUTATIONS = 64
_MAX_REDUCED_CANDIDATES = 8
_CANDIDATES_TRIED = 4

_Candidate = tuple[int, int]
"""A buffer to rematerialize, as two step indices: the step that first writes the buffer, and the
step before which to recompute it.
"""


@dataclass(frozen=True)
class Goal:
    """The peak, in bytes, that streaming should not exceed."""

    peak: float = inf
    unbounded_extent: int = TYPICAL_EXTENT
    """The extent assumed for a dimension without a bound."""


class StreamingSearch:
    """Chooses the rematerializations and the chains of `function` that meet `goal`."""

    def __init__(self, function: func.FuncOp, target: Target, goal: Goal) -> None:
        self._function, self._target, self._goal = function, target, goal
        program = self._build_schedule(function)
        self._baseline_cycles = StepCosts(program.rewriter, target).estimate_total_cycles(program)
        self._selection = self._select_chains(program)

    def run(self) -> ChainSelection:
        """Applies the rematerializations to the function, and returns the chains without emitting
        them.
        """
        if _count_infeasible_steps(self._selection) or not self._selection.uses_full_limit:
            for candidate in self._find_profitable_candidates():
                self._apply_candidate(candidate, recompute_inputs=True)
        for _ in range(_MAX_RECOMPUTATIONS if self._goal.peak > MIN_PEAK else 0):
            selection = self._selection
            candidates = (
                find_recompute_candidates(selection.program, selection.count_feasible_steps())
                if _count_infeasible_steps(selection)
                else []
            )
            options = product((False, True), candidates[:_CANDIDATES_TRIED])
            if (
                chosen := next((option for option in options if self._reduces_peak(*option)), None)
            ) is None:
                break
            recompute_inputs, candidate = chosen
            self._apply_candidate(candidate, recompute_inputs=recompute_inputs)
        return self._selection

    def _find_profitable_candidates(self) -> list[_Candidate]:
        """Returns the prefix with the best score of the candidates, largest first, that stay live
        across their own reduction.

        They are evaluated together, because several may contribute to one peak.
        """
        if self._find_next_reduced_candidate(self._selection) is None:
            return []
        applied, scores = list[_Candidate](), [self._selection.scores.min()]
        max_cycles = self._baseline_cycles * (1 + get_tradeoff_parameters(self._target)[1])
        with self._clone_function() as trial:
            selection = self._selection
            while len(applied) < _MAX_REDUCED_CANDIDATES and (
                candidate := self._find_next_reduced_candidate(selection)
            ):
                recompute(self._build_schedule(trial), *candidate, deeply=True)
                program = self._build_schedule(trial)
                if (
                    StepCosts(program.rewriter, self._target).estimate_total_cycles(program)
                    > max_cycles
                ):
                    break
                selection = self._select_chains(program)
                applied.append(candidate)
                scores.append(selection.scores.min())
        return applied[: scores.index(min(scores))]

    def _find_next_reduced_candidate(self, selection: ChainSelection) -> _Candidate | None:
        """Returns the largest unstreamed buffer that stays live across its own reduction, as a
        candidate, or None.
        """
        return next(
            iter_reduced_candidates(
                selection.program,
                selection.find_large_unstreamed_buffers(selection.find_balanced_budget()),
            ),
            None,
        )

    def _reduces_peak(self, recompute_inputs: bool, candidate: _Candidate) -> bool:
        """Returns whether recomputing `candidate` brings more steps within the goal."""
        with self._clone_function() as trial:
            recompute(self._build_schedule(trial), *candidate, deeply=recompute_inputs)
            return _count_infeasible_steps(
                self._select_chains(self._build_schedule(trial))
            ) < _count_infeasible_steps(self._selection)

    def _apply_candidate(self, candidate: _Candidate, *, recompute_inputs: bool) -> None:
        """Rematerializes `candidate` in the function, and selects the chains again.

        `recompute_inputs` also rematerializes the large buffers that it is computed from.
        """
        recompute(self._selection.program, *candidate, deeply=recompute_inputs)
        self._selection = self._select_chains(self._build_schedule(self._function))

    @contextmanager
    def _clone_function(self) -> Generator[func.FuncOp]:
        """Yields a temporary copy of the function, inserted in the module until exit."""
        Rewriter.insert_op(trial := self._function.clone(), InsertPoint.after(self._function))
        yield trial
        Rewriter.erase_op(trial)

    def _build_schedule(self, function: func.FuncOp) -> BlockSchedule:
        rewriter, block = NestRewriter(self._goal.unbounded_extent), function.body.blocks[0]
        fold_dims(rewriter, block)
        return BlockSchedule(rewriter, block)

    def _select_chains(self, program: BlockSchedule) -> ChainSelection:
        costs = StepCosts(program.rewriter, self._target)
        return ChainSelection(program, costs, self._goal.peak, self._baseline_cycles)


def _count_infeasible_steps(selection: ChainSelection) -> int:
    """Returns the number of steps from the first one that cannot be kept within the limit."""
    return len(selection.program.steps) - selection.count_feasible_steps()
