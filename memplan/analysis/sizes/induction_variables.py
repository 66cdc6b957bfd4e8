"""Size rules for the bounds of loop induction variables."""

from functools import reduce

from xdsl.dialects import affine, scf
from xdsl.ir import BlockArgument, Operation
from xdsl.ir.affine import AffineDimExpr

from memplan.analysis.sizes.algebra import Algebra
from memplan.analysis.sizes.integers import evaluate_map
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import Quantity, Rule, infer_sizes
from memplan.dialects.structured import as_structured
from memplan.interfaces.control_flow import Control, is_control
from memplan.interfaces.shapes import get_integer_array, get_mixed_lists


def is_unsigned(loop: Operation) -> bool:
    """Returns whether `loop` is an `scf.for` that compares its bounds as unsigned integers."""
    return loop.get_attr_or_prop("unsignedCmp") is not None


def infer_induction_span(
    algebra: Algebra, induction_variable: BlockArgument
) -> Rule[tuple[Size, Size] | None]:
    """Returns inclusive bounds on `induction_variable`, or None if the loop is unsupported."""
    loop = induction_variable.block.parent_op()
    assert loop is not None
    limits = yield from infer_loop_bounds(algebra, loop, induction_variable.index)
    if limits is None:
        return None
    start, stop, step = limits
    iterations = (stop - start).divide_exactly(step)
    if iterations is not None and algebra.compute_interval(step).low_or_inf > 0:
        return start, stop - step
    length = (stop - start).constant
    if length is not None and step.constant is not None and step.constant > 0:
        return start, stop - 1 - (length - 1) % step.constant
    return start, stop - 1


def infer_loop_bounds(algebra: Algebra, loop: Operation, index: int) -> Rule[list[Size] | None]:
    """Returns `[start, stop, step]` of the induction variable at `index` in `loop`, or None."""
    if isinstance(loop, scf.ForOp) and index == 0 and not is_unsigned(loop):
        return (yield from infer_sizes((loop.lb, loop.ub, loop.step)))
    if isinstance(loop, scf.ParallelOp):
        lists = (loop.lowerBound, loop.upperBound, loop.step)
        return (yield from infer_sizes(values[index] for values in lists))
    if isinstance(loop, affine.ForOp) and index == 0:
        lower = yield from infer_sizes(loop.lowerBoundOperands)
        upper = yield from infer_sizes(loop.upperBoundOperands)
        return [
            reduce(algebra.make_max, evaluate_map(algebra, loop.lowerBoundMap.data, lower)),
            reduce(algebra.make_min, evaluate_map(algebra, loop.upperBoundMap.data, upper)),
            Size.from_value(loop.step.value.data),
        ]
    if is_control(loop, Control.FORALL) and index < len(get_integer_array(loop, "staticStep")):
        names = ("staticLowerBound", "staticUpperBound", "staticStep")
        lists = get_mixed_lists(loop, *names, skip=len(loop.results))
        return (yield from infer_sizes(values[index] for values in lists))
    return None


def infer_linalg_index_span(op: Operation, loop: int) -> Rule[tuple[Size, Size] | None]:
    """Returns inclusive bounds on dimension `loop` of the linalg op that contains `op`, or None."""
    parent = op.parent_op()
    nest = None if parent is None else as_structured(parent)
    if nest is None:
        return None
    for operand, map in reversed(list(zip((*nest.inputs, *nest.outputs), nest.maps))):
        if AffineDimExpr(loop) in map.results:
            extent = yield Quantity(operand, map.results.index(AffineDimExpr(loop)))
            return Size.from_value(0), extent - 1
    return None
