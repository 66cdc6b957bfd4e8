"""`Nest`: a linalg op as plain data, with loop extents and an expression for each output."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    Expression,
    Gather,
    Read,
    collect_expression_loops,
    rewrite,
    substitute_loops,
    walk,
)
from memplan.analysis.nests.indices import Index, collect_index_loops


class Output(NamedTuple):
    """A write of `value` to `destination`.

    Each index is a constant or a distinct parallel loop, possibly with a stride.
    """

    destination: SSAValue
    indices: tuple[Index, ...]
    value: Expression


@dataclass(unsafe_hash=True)
class Nest[Extent]:
    """An immutable loop nest. `checks` are the assertions that run in each iteration.

    A loop that does not index the outputs is a reduction, and runs in order.
    """

    extents: tuple[Extent, ...]
    outputs: tuple[Output, ...]
    checks: tuple[Expression, ...] = ()

    def __post_init__(self) -> None:
        self.output = self.outputs[0]
        self.roots = (*self.checks, *[output.value for output in self.outputs])
        self.expressions = walk(*self.roots)
        self.reads = [expression for expression in self.expressions if type(expression) is Read]

    @property
    def gathers(self) -> list[Gather]:
        return [expression for expression in self.expressions if isinstance(expression, Gather)]

    @property
    def cost(self) -> int:
        return sum(expression.cost for expression in self.expressions)

    @property
    def reductions(self) -> tuple[int, ...]:
        return _find_unused_loops(self.output.indices, len(self.extents))

    def reads_accumulator(self, output: int = 0) -> bool:
        """Returns whether the body reads the current value of the output numbered `output`."""
        return output in [
            expression.output for expression in self.expressions if type(expression) is Accumulator
        ]

    @property
    def elementwise(self) -> bool:
        return len(self.outputs) == 1 and not self.reductions

    @property
    def copied_read(self) -> Read | None:
        """The read that is copied to the output, if the nest does nothing else."""
        value = self.output.value
        return value if self.elementwise and not self.checks and isinstance(value, Read) else None

    @cached_property
    def accumulation(self) -> tuple[Apply, Expression] | None:
        """The combiner and the term, if the only output is `combiner(accumulator, term)`."""
        value = self.output.value
        if len(self.outputs) > 1 or not self.reductions or not isinstance(value, Apply):
            return None
        accumulator = Accumulator(0)
        if len(value.operands) != 2 or value.name not in COMBINERS:
            return None
        term = value.operands[value.operands[0] is accumulator]
        if accumulator not in value.operands or accumulator in walk(term, *self.checks):
            return None
        return value, term

    @cached_property
    def factors(self) -> tuple[Expression, ...]:
        """The two factors of a contraction (a sum of products). Empty for any other nest."""
        match self.accumulation:
            case Apply(name="arith.addf" | "arith.addi"), Apply(name=name, operands=(left, right)):
                distinct = (
                    left is not right
                    and collect_expression_loops(left)
                    and collect_expression_loops(right)
                )
                if distinct and name in ("arith.mulf", "arith.muli"):
                    return left, right
        return ()

    def rewrite_expressions(self, transform: Callable[[Expression], Expression]) -> Nest[Extent]:
        """Returns this nest with `transform` applied to each expression, bottom-up."""
        roots = rewrite(self.roots, transform)
        if tuple(roots) == self.roots:
            return self
        values = roots[len(self.checks) :]
        outputs = tuple([Output(o.destination, o.indices, v) for o, v in zip(self.outputs, values)])
        return Nest(self.extents, outputs, tuple(dict.fromkeys(roots[: len(self.checks)])))

    def with_loops(self, extents: Iterable[Extent], old_loops: Sequence[Index]) -> Nest[Extent]:
        """Returns this nest over new loops, with each old loop `i` replaced by `old_loops[i]`."""
        roots = rewrite(self.roots, lambda expression: substitute_loops(expression, old_loops))
        outputs = (
            Output(
                output.destination, tuple([i.substitute(old_loops) for i in output.indices]), value
            )
            for output, value in zip(self.outputs, roots[len(self.checks) :])
        )
        return Nest(tuple(extents), tuple(outputs), tuple(dict.fromkeys(roots[: len(self.checks)])))

    def rewrite_accesses(self, transform: Callable[[Expression], Expression]) -> Nest[Extent]:
        """Like `rewrite_expressions`, but also transforms each output's access as if it were a
        read.
        """
        new_nest = self.rewrite_expressions(transform)
        accesses = (
            transform(Read(output.destination, output.indices)) for output in new_nest.outputs
        )
        outputs = (
            Output(access.source, access.indices, output.value)
            for access, output in zip(accesses, new_nest.outputs)
            if isinstance(access, Read)
        )
        return Nest(self.extents, tuple(outputs), new_nest.checks)

    def with_output(self, **changes: Any) -> Nest[Extent]:
        return Nest(self.extents, (self.output._replace(**changes),), self.checks)


@lru_cache(maxsize=1024)
def _find_unused_loops(indices: tuple[Index, ...], loop_count: int) -> tuple[int, ...]:
    used_loops = collect_index_loops(indices)
    return tuple(loop for loop in range(loop_count) if loop not in used_loops)


COMBINERS = {
    **dict.fromkeys(("arith.addi", "arith.xori"), 0),
    **{"arith.addf": -0.0, "arith.mulf": 1.0, "arith.muli": 1},
    **{f"arith.{m}{kind}": None for m in ("max", "min") for kind in ("imumf", "numf", "si", "ui")},
    **dict.fromkeys(("arith.andi", "arith.ori")),
}
"""Maps each op that may be reassociated to its identity, or to None if `op(x, x)` is `x`."""
