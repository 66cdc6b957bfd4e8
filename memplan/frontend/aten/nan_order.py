"""Making NaN the extreme in torch-mlir's sorts and arg-reductions, as it is in PyTorch.

A rule could say the same only with a second pass over the data. Here it takes one comparison.
"""

from xdsl.dialects import arith
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from memplan.dialects.locations import inherit_location


def order_nans(module: ModuleOp) -> None:
    for op in [op for op in module.walk() if op.name == arith.CmpfOp.name]:
        parent = op.parent_op()
        predicate = arith.CMPF_COMPARISON_OPERATIONS[op.properties["predicate"].value.data]  # pyright: ignore[reportAttributeAccessIssue]
        left, right = op.operands
        if parent and parent.name == "tm_tensor.sort":
            # Whether the left comes first. NaN is the greatest.
            greater = right if predicate.endswith("le") else left
            ordered = arith.CmpfOp(left, right, f"o{predicate[1:]}")
            _replace(op, arith.OrIOp, ordered, arith.CmpfOp(greater, greater, "uno"))
        elif _is_running_extreme(right, left) and predicate in ("ogt", "olt"):
            # Whether the left is a new extreme. The first NaN is, and stays so.
            beyond = arith.CmpfOp(left, right, f"u{predicate[1:]}")
            _replace(op, arith.AndIOp, beyond, arith.CmpfOp(right, right, "ord"))


def _is_running_extreme(value: SSAValue, element: SSAValue) -> bool:
    """No other primitive becomes `arith.maximumf` or `minimumf` beside a comparison."""
    extremes = (arith.MaximumfOp.name, arith.MinimumfOp.name)
    users = (use.operation for use in value.uses)
    return any(user.name in extremes and element in user.operands for user in users)


def _replace(op: Operation, join: type[arith.OrIOp | arith.AndIOp], *tests: Operation) -> None:
    first, second = tests
    new_ops = [first, second, join(first, second)]
    for new_op in new_ops:
        inherit_location(new_op, op)
    Rewriter.replace_op(op, new_ops)
