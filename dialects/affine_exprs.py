"""A generic fold over affine expressions. The validator and the NumPy executor do not share it."""

from collections.abc import Callable, Sequence

from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)


def fold_affine[Value](
    expression: AffineExpr,
    dims: Sequence[Value],
    symbols: Sequence[Value],
    constant: Callable[[int], Value],
    combine: Callable[[AffineBinaryOpKind, Value, Value], Value],
) -> Value:
    """Evaluates `expression` over any value domain, such as sizes, intervals or generated code.

    `dims` and `symbols` give the values of its variables, `constant` converts an integer, and
    `combine` applies a binary operator.
    """

    def evaluate(node: AffineExpr) -> Value:
        match node:
            case AffineBinaryOpExpr(kind, lhs, rhs):
                return combine(kind, evaluate(lhs), evaluate(rhs))
            case AffineDimExpr(position):
                return dims[position]
            case AffineSymExpr(position):
                return symbols[position]
        assert isinstance(node, AffineConstantExpr)
        return constant(node.value)

    return evaluate(expression)
