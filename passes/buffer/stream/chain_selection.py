"""Selects the chains to stream, as a shortest path over the steps, for every budget at once.

A budget is a limit on the peak of live bytes. A `budget` parameter is an index into
`ChainSelection.budgets`.
"""

from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property

import numpy as np
from xdsl.ir import SSAValue

from memplan.passes.buffer.steps import BlockSchedule
from memplan.passes.buffer.stream.chains import Chain, enumerate_chains
from memplan.passes.buffer.stream.cost import StepCosts
from memplan.passes.buffer.stream.footprint import FloatArray
from memplan.target import Target

BUDGET_RATIO = 0.98
_BUDGET_COUNT = 500
_INFEASIBLE_CYCLES = np.array([np.inf])
_LARGE_BUFFER_FRACTION = 0.25
# Each pair is the percentage of memory that 1% of latency must save, and the maximum relative
# slowdown.
_DEFAULT_TRADEOFF = 8, 0.06
_SCARCE_MEMORY_TRADEOFF = 0.25, 0.4


def get_tradeoff_parameters(target: Target) -> tuple[float, float]:
    """Returns the percentage of memory that 1% of latency must save on `target`, and the maximum
    relative slowdown.
    """
    return _SCARCE_MEMORY_TRADEOFF if target.has_scarce_memory else _DEFAULT_TRADEOFF


class ChainSelection:
    """For each budget in a decreasing series, the fastest set of chains whose peak is within it."""

    def __init__(
        self, program: BlockSchedule, costs: StepCosts, limit: float, baseline_cycles: float
    ) -> None:
        """`baseline_cycles` is the cycle count of the program before any rematerialization."""
        self.program, self.baseline_cycles = program, baseline_cycles
        self.tradeoff_parameters = get_tradeoff_parameters(costs.target)
        self.uses_full_limit = costs.target.has_scarce_memory and limit < np.inf
        """With scarce memory the balanced budget may be slow, so all bytes up to the limit are
        used.
        """
        live, limit = program.compute_live_bytes(), limit + program.donated_bytes
        peak = live.max(initial=0)
        series = peak * BUDGET_RATIO ** np.arange(_BUDGET_COUNT - 1)
        self.budgets = -np.sort(-np.append(series, min(limit, peak)))
        # The index of the largest budget that is within `limit`.
        self.limit = int((self.budgets > limit).sum())
        self.chains: list[Chain] = []
        # Row `t` covers the first `t` steps: the minimum overhead, and the chain that ends there.
        self.overhead_cycles = np.zeros((len(live) + 1, _BUDGET_COUNT))
        self.overhead_cycles[0] = costs.estimate_total_cycles(program) - baseline_cycles
        self.ending = np.full(self.overhead_cycles.shape, -1)
        max_overhead = np.inf if limit < np.inf else self.tradeoff_parameters[1] * baseline_cycles
        chains = enumerate_chains(program, costs, max_overhead) if self.budgets[0] else iter(())
        chain = next(chains, None)
        for time, live_bytes in enumerate(live):
            self.overhead_cycles[time + 1] = np.where(
                live_bytes <= self.budgets, self.overhead_cycles[time], np.inf
            )
            while chain is not None and chain.last == time:
                self._update_with_chain(chain)
                chain = next(chains, None)

    def _update_with_chain(self, chain: Chain) -> None:
        """Records `chain` for each budget in which it lowers the overhead up to its last step."""
        # The cycles of the fastest tile size that fits in each budget.
        order = chain.peaks.argsort()
        min_cycles = np.minimum.accumulate(
            np.concatenate((_INFEASIBLE_CYCLES, chain.cycles[order]))
        )
        overhead = (
            self.overhead_cycles[chain.first]
            + min_cycles[chain.peaks[order].searchsorted(self.budgets, "right")]
        )
        is_improved = overhead < self.overhead_cycles[chain.last + 1]
        if np.count_nonzero(is_improved):
            np.copyto(self.overhead_cycles[chain.last + 1], overhead, where=is_improved)
            self.ending[chain.last + 1][is_improved] = len(self.chains)
            self.chains.append(chain)

    @cached_property
    def scores(self) -> FloatArray:
        """The score of each budget. Lower is better, and infinity means that the slowdown is too
        large.
        """
        slowdown, donated_bytes = (
            self.overhead_cycles[-1] / self.baseline_cycles,
            self.program.donated_bytes,
        )
        result_bytes = sum(map(self.program.rewriter.estimate_bytes, self.program.returned))
        exchange_rate, max_slowdown = self.tradeoff_parameters
        score = (
            np.log(np.maximum(self.budgets, donated_bytes) + result_bytes + 1)
            + exchange_rate * slowdown
        )
        return np.where(slowdown <= max_slowdown, score, np.inf)

    def find_balanced_budget(self) -> int:
        """Returns the index of the budget with the best trade-off between memory and latency."""
        return int(np.argmin(self.scores))

    def choose_budget(self) -> int:
        """Returns the index of the balanced budget if it is within the limit.

        Otherwise returns the index of the limit or, if that is infeasible, of the lowest feasible
        budget.
        """
        feasible_count = int(np.isfinite(self.overhead_cycles[-1]).sum())
        return max(
            0 if self.uses_full_limit else self.find_balanced_budget(),
            min(self.limit, feasible_count - 1),
        )

    def count_feasible_steps(self) -> int:
        """Returns the length of the longest prefix of the steps that fits within the limit."""
        return int(np.flatnonzero(np.isfinite(self.overhead_cycles[:, self.limit]))[-1])

    def find_large_unstreamed_buffers(self, budget: int) -> list[SSAValue]:
        """Returns the private buffers that take a large fraction of `budget`, and that its chains
        do not shrink to windows.
        """
        windows = {root for chain, _ in self.iter_chosen_chains(budget) for root in chain.windows}
        roots = (root for root in self.program.live_start if root in self.program.private)
        min_bytes = self.budgets[budget] * _LARGE_BUFFER_FRACTION
        return [
            root
            for root in roots
            if root not in windows and self.program.buffer_bytes[root] > min_bytes
        ]

    def iter_chosen_chains(self, budget: int) -> Iterator[tuple[Chain, Fraction]]:
        """Yields the chains for `budget` from last to first, each with the tile size of its last
        step.
        """
        time = len(self.program.steps)
        while time > 0:
            chain_index = self.ending[time, budget]
            if chain_index < 0:
                time -= 1
                continue
            chain = self.chains[chain_index]
            cycles = np.where(chain.peaks <= self.budgets[budget], chain.cycles, np.inf)
            yield chain, Fraction(chain.tiles[np.argmin(cycles)])
            time = chain.first
