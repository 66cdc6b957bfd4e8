"""The `stream` pass: runs chains of ops tile by tile, so large intermediates shrink to windows.

A step is an op that accesses memory, and a time is the index of a step in its block. A chain is a
sequence of steps that run in one tiled loop. A row is one index of a tiled axis. The halo of a
buffer is the rows that the next iteration reads again, and its window is one tile plus the halo. A
budget is a candidate limit on the peak of live bytes.
"""

from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass

from memplan.analysis.sizes.upper_bounds import TYPICAL_EXTENT
from memplan.analysis.symbols import collect_function_definitions
from memplan.dialects.memory import INITIALISER, is_arena, is_on_host
from memplan.dialects.traversal import walk_ops
from memplan.passes.buffer.deallocations import detach_deallocations
from memplan.passes.buffer.results_to_arguments import ResultsToArguments
from memplan.passes.buffer.stream.chain_selection import BUDGET_RATIO
from memplan.passes.buffer.stream.emission import ChainLoop
from memplan.passes.buffer.stream.search import MIN_PEAK, Goal, StreamingSearch
from memplan.passes.buffer.stream.untiling import untile
from memplan.passes.checking.validate_rewrites import validate_rewrite
from memplan.passes.cleanup import run_cse_and_dce
from memplan.passes.planning.static_plan_memory import StaticPlanMemory
from memplan.passes.target_pass import TargetPass
from memplan.plan import TradeoffPoint
from memplan.target import Target

STREAMED = "memory.streamed"
"""Marks a streamed function. It is streamed again only if its arena exceeds the memory limit."""

_MAX_PACKING_ATTEMPTS = 8
_MAX_EXTENT = 2**30  # tiles stay within 64 bits, and products of extents within floats
_TRADEOFF_POINTS, _TRADEOFF_RATIO = 6, 0.9


class _Trial(NamedTuple):
    """The result of streaming and planning a copy of the module for `goal`.

    `arena` is the planned size in bytes, and `extra_time` the slowdown as a fraction of the cycles.
    """

    goal: Goal
    achieved_peak: float
    """The largest budget of any function. It exceeds the goal if the goal is infeasible."""
    arena: float
    extra_time: float


@dataclass(frozen=True)
class Stream(TargetPass):
    """Without a `memory_limit`, streams until the added latency outweighs the memory saved."""

    name = "stream"

    memory_limit: int | None = None
    vector_bytes: int = Target.vector_bytes
    l2_bytes: int = Target.l2_bytes
    integer_unit: str = Target.integer_unit
    alignment: int = Target.alignment
    vector_registers: int = Target.vector_registers
    has_data_cache: bool = Target.has_data_cache
    has_scarce_memory: bool = Target.has_scarce_memory
    later_passes: tuple[ModulePass, ...] = field(
        default=(ResultsToArguments(public=True),), kw_only=True
    )
    """The passes that will run before the planner. A trial applies them to measure its arena."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        limit = self.memory_limit
        streamed = [
            function
            for function in collect_function_definitions(op)
            if STREAMED in function.attributes
        ]
        if limit is not None and streamed and self._measure_arena_bytes(ctx, op.clone()) > limit:
            for function in streamed:
                untile(op, function)
                del function.attributes[STREAMED]
        goal = Goal() if limit is None else self._find_trial_within_limit(ctx, op, limit).goal
        with detach_deallocations(op), validate_rewrite(self.name, op):
            self._emit_streamed_loops(op, goal)

    def compute_tradeoff(self, ctx: Context, module: ModuleOp) -> list[TradeoffPoint]:
        """Returns the arena size and added latency for a series of limits on the unstreamed
        `module`.

        `module` is not modified.
        """
        default, unstreamed_arena = (
            self._run_trial(ctx, module, Goal()),
            self._measure_arena_bytes(ctx, module.clone()),
        )
        minimal = self._run_trial(ctx, module, Goal(MIN_PEAK))
        points = {
            unstreamed_arena: ("--disable stream", 0.0),
            default.arena: ("", default.extra_time),
        }
        points.setdefault(minimal.arena, (f"--memory-limit {minimal.arena}", minimal.extra_time))
        arena = unstreamed_arena if self.resolved_target.has_scarce_memory else default.arena
        ratio = min(_TRADEOFF_RATIO, (minimal.arena / max(1, arena)) ** (1 / _TRADEOFF_POINTS))
        while 0 < arena < inf:
            trial = self._find_trial_within_limit(ctx, module, limit := int(arena * ratio))
            if trial.arena > limit:
                break
            arena = trial.arena
            points.setdefault(arena, (f"--memory-limit {limit}", trial.extra_time))
        return [
            TradeoffPoint(flag, None if arena == inf else int(arena), round(float(time), 4))
            for arena, (flag, time) in sorted(points.items(), reverse=True)
        ]

    def _run_trial(self, ctx: Context, module: ModuleOp, goal: Goal) -> _Trial:
        """Streams and plans a copy of `module` for `goal`, and returns the measurements."""
        with detach_deallocations(copy := module.clone()):
            achieved_peak, extra_time = self._emit_streamed_loops(copy, goal)
        return _Trial(goal, achieved_peak, self._measure_arena_bytes(ctx, copy), extra_time)

    def _find_trial_within_limit(self, ctx: Context, module: ModuleOp, limit: int) -> _Trial:
        """Returns a trial whose arena fits `limit`, or else the trial for the minimum peak.

        Packing may need more than the peak, so the goal is lowered over several attempts.
        """
        goal = Goal(limit)
        for _ in range(_MAX_PACKING_ATTEMPTS):
            trial = self._run_trial(ctx, module, goal)
            achieved_peak, arena = trial.achieved_peak, trial.arena
            if arena == inf and goal.unbounded_extent == TYPICAL_EXTENT:
                # An unbounded buffer was not streamed. Retry with an extent that makes it dominate
                # the peak.
                extent = TYPICAL_EXTENT + 1 + int(min(max(limit, achieved_peak), _MAX_EXTENT))
                goal = replace(goal, unbounded_extent=extent)
            elif not limit < arena < inf:
                return trial
            elif achieved_peak <= goal.peak:
                goal = replace(goal, peak=achieved_peak * min(BUDGET_RATIO, limit / arena))
            else:
                break
        # Every infeasible limit ends with the same goal, so the size in the error message is
        # reproducible.
        return self._run_trial(ctx, module, replace(goal, peak=MIN_PEAK))

    def _emit_streamed_loops(self, module: ModuleOp, goal: Goal) -> tuple[float, float]:
        """Streams `module`, and returns the largest budget of any function and the relative
        slowdown.
        """
        largest = overhead_cycles = cycles = 0.0
        for function in collect_function_definitions(module):
            if {STREAMED, INITIALISER} & function.attributes.keys():
                continue
            selection = StreamingSearch(function, self.resolved_target, goal).run()
            budget = selection.choose_budget()
            for chain, tile in list(selection.iter_chosen_chains(budget)):
                ChainLoop(selection.program.rewriter, chain, tile).emit()
                function.attributes[STREAMED] = UnitAttr()
            run_cse_and_dce(function)
            largest = max(largest, selection.budgets[budget] - selection.program.donated_bytes)
            overhead_cycles, cycles = (
                overhead_cycles + selection.overhead_cycles[-1, budget],
                cycles + selection.baseline_cycles,
            )
        return largest, overhead_cycles / max(1, cycles)

    def _measure_arena_bytes(self, ctx: Context, module: ModuleOp) -> float:
        """Plans `module` in place, and returns its largest host arena, or infinity if that is
        dynamic.
        """
        target = self.resolved_target
        planner = StaticPlanMemory(alignment=target.alignment, pointer_bytes=target.pointer_bytes)
        for step in *self.later_passes, planner:
            step.apply(ctx, module)
        sizes = (op.size for op in walk_ops(module) if is_arena(op) and is_on_host(op))
        return max((size if isinstance(size, int) else inf for size in sizes), default=0)
