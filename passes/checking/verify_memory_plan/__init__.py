"""`verify-memory-plan`: checks a memory plan independently of the planner.

The verifier shares only the op behaviors, the size analysis and the capacity accounting with the
planner. The planner gives each buffer an interval of steps, whereas the verifier runs a backward
liveness analysis along every path.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from memplan.analysis.capacity.allocations import get_allocation_space
from memplan.analysis.capacity.usage import SpaceUsage
from memplan.analysis.sizes.inference import Sizes
from memplan.collector import pause_garbage_collector
from memplan.dialects.attributes import BASE
from memplan.dialects.locations import create_error_at
from memplan.dialects.memory import AllocStorageOp
from memplan.dialects.spaces import Space, Spaces, get_recorded_spaces
from memplan.dialects.verification import verify_dominance
from memplan.errors import MemplanError
from memplan.passes.allocators import as_standard_form, is_in_standard_form
from memplan.passes.checking.verify_memory_plan.alignment import check_view_alignments
from memplan.passes.checking.verify_memory_plan.banks import check_banks
from memplan.passes.checking.verify_memory_plan.escapes import Escapes
from memplan.passes.checking.verify_memory_plan.invocations import Invocations
from memplan.passes.checking.verify_memory_plan.kills import check_kills
from memplan.passes.checking.verify_memory_plan.liveness_facts import VerifierLivenessFacts
from memplan.passes.checking.verify_memory_plan.operand_overlap import OperandOverlapChecker
from memplan.passes.checking.verify_memory_plan.overlaps import Footprint, OverlapChecker
from memplan.passes.checking.verify_memory_plan.points_to import Escape, EscapeSummary, PointsTo
from memplan.passes.checking.verify_memory_plan.proofs import Prover
from memplan.passes.checking.verify_memory_plan.releases import EarlyReleaseChecker
from memplan.passes.checking.verify_memory_plan.transfers import find_transfer_ends
from memplan.plan import HOST_SPACE

_Analyses = dict[FuncOp, tuple[PointsTo, Escapes]]


@dataclass(frozen=True)
class VerifyMemoryPlan(ModulePass):
    """Raises an error that names the values involved unless the plan is safe. Leaves the IR
    unchanged.
    """

    name = "verify-memory-plan"

    leaks: bool = True
    """Report references that are never killed. Disable it for a plan that has no kills yet."""
    spaces: tuple[str, ...] = ()
    """Memory spaces, as for `static-plan-memory`. They amend those recorded in the module."""

    @pause_garbage_collector()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # Converting to standard form rewrites the IR, so it is done on a copy.
        op = op if is_in_standard_form(op) else op.clone()
        with as_standard_form(op, self.spaces):
            try:
                self._verify_module(op, all_assertions=False)
            except MemplanError:
                # The plan may depend on assertions about data-dependent sizes. They are assumed
                # only on this retry, because substituting an equality can hide that two products
                # are equal.
                self._verify_module(op, all_assertions=True)

    def _verify_module(self, op: ModuleOp, *, all_assertions: bool) -> None:
        """Runs all checks on `op`. With `all_assertions`, its run-time assertions are assumed to
        hold.
        """
        verify_dominance(op)
        spaces = Spaces(Space(HOST_SPACE), [*get_recorded_spaces(op), *self.spaces])
        invocations, prover = Invocations(op), Prover(Sizes())
        analyses = _analyze_functions(invocations)
        alignments = check_view_alignments(invocations, prover)
        footprints: dict[FuncOp, Footprint] = {}
        recursive: set[FuncOp] = set()
        for function, (points_to, escapes) in analyses.items():
            if all_assertions:
                prover.sizes.initialize_function(function)
            check_kills(points_to, self.leaks)
            OperandOverlapChecker(points_to.behaviours, prover).check()
            recursive.update(
                callee for callee in points_to.calls.values() if callee not in footprints
            )
            footprints[function] = OverlapChecker(
                points_to, escapes, footprints, alignments, prover
            ).check()
            if footprints[function] and function in recursive:
                problem = "is recursive, so what it places in a given storage cannot be checked"
                raise create_error_at(function, f"@{function.sym_name.data} {problem}")
            EarlyReleaseChecker(points_to, escapes).check()
            check_banks(points_to.behaviours, spaces, prover.sizes)
        _check_spaces(op, spaces, invocations, analyses)


def _analyze_functions(invocations: Invocations) -> _Analyses:
    """Runs the points-to and escape analyses bottom-up, iterating recursive groups to a fixed
    point.
    """
    transfer_ends = find_transfer_ends(invocations)
    summaries: dict[FuncOp, EscapeSummary] = {}
    analyses: _Analyses = {}
    for group in invocations.groups:
        summaries |= {f: EscapeSummary((Escape(),) * len(f.function_type.outputs)) for f in group}
        is_stale = True
        while is_stale:
            previous_summaries = [summaries[function] for function in group]
            for function in group:
                points_to = PointsTo(function, summaries, invocations)
                analyses[function] = points_to, (escapes := Escapes(points_to, transfer_ends))
                if function in invocations.invoked_functions:
                    summaries[function] = points_to.summarize(escapes.pending_at_return)
            is_stale = invocations.is_recursive(group) and previous_summaries != [
                summaries[f] for f in group
            ]
    return analyses


def _check_spaces(
    module: ModuleOp, spaces: Spaces, invocations: Invocations, analyses: _Analyses
) -> None:
    """Checks the total usage of each memory space that has a capacity or an arena with a base
    address.
    """
    ops = (op for behaviours in invocations.behaviours.values() for op in behaviours)
    addressed_arenas = (
        op for op in ops if isinstance(op, AllocStorageOp) and BASE in op.attributes
    )
    limited = (name for name, space in spaces.by_name.items() if space.capacity is not None)
    names = {*limited, *(get_allocation_space(op, op.storage) for op in addressed_arenas)}
    for name in sorted(filter(None, names)):
        usage = SpaceUsage(
            module,
            spaces[name],
            lambda f: VerifierLivenessFacts(*analyses[f], invocations),
            invocations.detached,
        )
        for group in invocations.groups:
            usage.add_component(group, invocations.is_recursive(group))
        usage.check()
