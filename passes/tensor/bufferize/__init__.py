"""The `bufferize` pass, which converts tensors to unplanned memrefs.

`prepare` lowers the less common tensor ops. `uses` finds where each tensor is read, and from that
`decide` and `regions` choose the operands that need a private buffer. `rewrite` and `control` then
rebuild each function.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import FunctionType, ModuleOp
from xdsl.passes import ModulePass

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.symbols import CalleeResolver, walk_functions
from memplan.passes.memref_types import to_identity_memref_type
from memplan.passes.tensor.bufferize.constants import ConstantGlobals
from memplan.passes.tensor.bufferize.control import rewrite_body
from memplan.passes.tensor.bufferize.decide import Decisions
from memplan.passes.tensor.bufferize.prepare import has_tensors, prepare_function
from memplan.passes.tensor.bufferize.regions import decide_function


@dataclass(frozen=True)
class Bufferize(ModulePass):
    """Gives every tensor a memref, and copies only where an in-place write would clobber a live
    value.
    """

    name = "bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = list(walk_functions(op))
        for function in functions:
            prepare_function(function)
        sizes, callees, constants = Sizes(), CalleeResolver(), ConstantGlobals()
        decisions: dict[func.FuncOp, Decisions] = {}
        for function in callees.sort_callees_first(functions):
            if has_tensors(function):
                decisions[function] = decide_function(function, sizes, callees, decisions)
        # Size inference for a caller reads its callees, so the old bodies are replaced last.
        bodies = {
            f: rewrite_body(f, function_decisions, sizes, constants)
            for f, function_decisions in decisions.items()
        }
        for function, body in bodies.items():
            function.detach_region(0).drop_all_references()
            function.add_region(body)
        for function in functions:
            old = function.function_type
            inputs, outputs = (
                list(map(to_identity_memref_type, types)) for types in (old.inputs, old.outputs)
            )
            function.function_type = FunctionType.from_lists(inputs, outputs)
