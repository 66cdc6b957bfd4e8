"""Runs the plan checker's test for overlapping operands on the ops before they are tiled."""

from xdsl.dialects.func import FuncOp

from memplan.analysis.sizes.inference import Sizes
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.errors import MemplanError
from memplan.interfaces.behaviour import behaviour_of
from memplan.passes.checking.verify_memory_plan.operand_overlap import OperandOverlapChecker
from memplan.passes.checking.verify_memory_plan.proofs import Prover


def check_operand_overlap(function: FuncOp) -> None:
    """Raises an error if an op of `function` may overwrite an element before it reads it.

    The tiles of such an op need not overlap, so `verify-memory-plan` would accept them.
    """
    ops = (op for op in walk_ops(function) if get_dialect_name(op) in ("linalg", "memref"))
    behaviours = {op: behaviour_of(op) for op in ops}
    try:
        OperandOverlapChecker(behaviours, Prover(Sizes())).check()
    except MemplanError:
        # As in `verify-memory-plan`, the second attempt assumes all the leading assertions.
        sizes = Sizes()
        sizes.initialize_function(function)
        OperandOverlapChecker(behaviours, Prover(sizes)).check()
