"""Side-effect query that also covers the pure ops for which xDSL declares no effect trait."""

from xdsl import traits
from xdsl.dialects import affine, arith
from xdsl.ir import Operation

_UNDECLARED_PURE_OPS = (affine.MinOp, arith.ExtSIOp, arith.RemUIOp)


def is_side_effect_free(op: Operation) -> bool:
    return type(op) in _UNDECLARED_PURE_OPS or traits.is_side_effect_free(op)
