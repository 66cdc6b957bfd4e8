"""The parts of MLIR's standard dialects that xDSL lacks.

An op that xDSL lacks has a class here, listed in its module's `OPS`. An op that xDSL defines keeps
xDSL's class, and `extensions.py` attaches its extra syntax and checks.
"""

from xdsl.ir import Operation

from memplan.dialects.standard import (  # noqa: F401
    affine,
    arith,
    bufferization,
    cf,
    func,
    linalg,
    linalg_named,
    math,
    memref,
    memref_dma,
    scf,
    scf_parallel,
    syntax,
    tensor,
)
from memplan.dialects.standard.linalg_bodies import TypeFnAttr
from memplan.dialects.standard.linalg_specs import ElementwiseKindAttr

DIALECTS = (
    *("builtin", "affine", "arith", "bufferization", "cf", "func"),
    *("linalg", "math", "memref", "scf", "tensor"),
)
_MODULES = (affine, arith, bufferization, linalg, linalg_named, math, memref, scf_parallel, tensor)
ADDED_OPS: dict[str, type[Operation]] = {op.name: op for module in _MODULES for op in module.OPS}
ADDED_ATTRIBUTES = (TypeFnAttr, ElementwiseKindAttr)

syntax.print_as_generic(ADDED_OPS.values())
