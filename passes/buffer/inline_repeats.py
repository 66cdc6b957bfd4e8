"""The `inline-repeats` pass: inlines outlined layers, so that one plan covers all their buffers."""

from dataclasses import dataclass
from typing import TypeGuard

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from memplan.analysis.symbols import CalleeResolver
from memplan.dialects.locations import LocationMap
from memplan.dialects.memory import REPEATED
from memplan.dialects.traversal import walk_ops


@dataclass(frozen=True)
class InlineRepeats(ModulePass):
    """Inlines every call of each single-block function that is marked as a repeated layer."""

    name = "inline-repeats"

    most_ops: int | None = None
    """A layer stays outlined if its inlined copies would total more than this number of ops."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for layer in filter(_is_outlined_layer, list(op.ops)):
            callees = CalleeResolver()
            calls = (inner_op for inner_op in walk_ops(op) if isinstance(inner_op, func.CallOp))
            layer_calls = [call for call in calls if callees.resolve(call) is layer]
            if (
                self.most_ops is None
                or len(layer_calls) * len(layer.body.block.ops) <= self.most_ops
            ):
                for call in layer_calls:
                    _inline_call(layer, call)
                Rewriter.erase_op(layer)


def _is_outlined_layer(op: object) -> TypeGuard[func.FuncOp]:
    return isinstance(op, func.FuncOp) and REPEATED in op.attributes and len(op.body.blocks) == 1


def _inline_call(layer: func.FuncOp, call: func.CallOp) -> None:
    """Replaces `call` with a clone of the body of `layer`, with locations renamed for this call."""
    *ops, terminator = layer.body.block.ops
    values: dict[SSAValue, SSAValue] = dict(zip(layer.args, call.operands))
    copies, renaming = [op.clone(values) for op in ops], LocationMap(layer.location, call.location)
    for copy in (inner for op in copies for inner in walk_ops(op)):
        copy.location = renaming[copy.location]
    Rewriter.replace_op(call, copies, [values[value] for value in terminator.operands])
