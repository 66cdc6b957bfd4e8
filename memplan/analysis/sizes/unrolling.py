"""Evaluates integers iteration by iteration in loops with constant trip counts."""

from collections.abc import Iterator, Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, Region, SSAValue

from memplan.analysis.sizes.induction_variables import infer_loop_bounds
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.integers import is_integer
from memplan.analysis.sizes.polynomial import Atom, Size
from memplan.analysis.sizes.shapes import Quantity
from memplan.interfaces.control_flow import Control, get_exit_terminators, is_control

MAX_UNROLLED_ITERATIONS = 4096
"""The limit on the product of the trip counts of nested unrolled loops."""


class Unrolling:
    """Simulates loop unrolling by binding induction variables to constants. It changes no IR."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._bindings: dict[Atom, Size] = {}
        self._iteration_budget = MAX_UNROLLED_ITERATIONS

    def evaluate(self, evaluate: SSAValue) -> Size:
        """Returns the size of `value` in the current iteration."""
        size = self.sizes.infer_value(evaluate)
        return self.sizes.substitute(size, self._bindings) if self._bindings else size

    def iteration_range(self, loop: Operation) -> range | None:
        """Returns the induction values of the sequential `loop`, or None if not constant."""
        if not is_control(loop, Control.COUNTED_LOOP):
            return None
        limits = self.sizes.run_rule(infer_loop_bounds(self.sizes.algebra, loop, 0)) or ()
        match [self.sizes.substitute(limit, self._bindings).constant for limit in limits]:
            case [int(start), int(stop), int(step)] if step > 0:
                return range(start, stop, step)
        return None

    def unroll(self, loop: Operation) -> Iterator[None] | None:
        """Returns an iterator that binds the induction and carried values for each iteration in
        turn.

        Returns None if the trip count of `loop` is unknown or exceeds the budget.
        """
        self._bind(loop.results, ())
        iteration_range = self.iteration_range(loop)
        return (
            None
            if iteration_range is None or iteration_range[self._iteration_budget :]
            else self._iterate(loop, iteration_range)
        )

    def find_feasible_arms(self, branch: Operation) -> list[Region | None]:
        """Returns the regions of `branch` that may run. A None entry means that it may run none."""
        regions = [region if region.blocks else None for region in branch.regions]
        if (
            isinstance(branch, scf.IfOp)
            and (condition := self.evaluate(branch.cond).constant) is not None
        ):
            return [regions[0 if condition else 1]]
        return regions if is_control(branch, Control.BRANCH) else [*regions, None]

    def _iterate(self, loop: Operation, iteration_range: range) -> Iterator[None]:
        arguments, saved_budget = loop.regions[0].block.args, self._iteration_budget
        self._iteration_budget //= max(1, len(iteration_range))
        carried = self._evaluate_constants(loop.operands[len(loop.operands) - len(loop.results) :])
        for induction_value in iteration_range:
            self._bind(arguments, [induction_value, *carried])
            yield
            carried = self._evaluate_constants(get_exit_terminators(loop)[0].operands)
        self._bind(arguments, ())
        self._bind(loop.results, carried)
        self._iteration_budget = saved_budget

    def _evaluate_constants(self, values: Sequence[SSAValue]) -> list[int | None]:
        return [self.evaluate(v).constant if is_integer(v.type) else None for v in values]

    def _bind(self, values: Sequence[SSAValue], constants: Sequence[int | None]) -> None:
        """Binds `values` to `constants`. A value without a constant becomes unbound."""
        constant_by_value = dict(zip(values, constants))
        for value in values:
            atom = self.sizes.infer_value(value).atom if is_integer(value.type) else None
            if atom is not None and atom.meaning == Quantity(value):
                self._bindings.pop(atom, None)
                if (constant := constant_by_value.get(value)) is not None:
                    self._bindings[atom] = Size.from_value(constant)


def is_varying_within(size: Size, op: Operation) -> bool:
    """Returns whether `size` depends on a value that is defined by or inside `op`."""
    meanings = (atom.meaning for atom in size.collect_transitive_atoms())
    return any(
        op.is_ancestor(meaning.value.owner) for meaning in meanings if isinstance(meaning, Quantity)
    )
