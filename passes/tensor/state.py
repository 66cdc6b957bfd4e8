"""Analysis of which tensors hold state that persists between calls."""

from collections.abc import Iterable

from xdsl.dialects import scf
from xdsl.ir import OpResult, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.nests.views import is_view
from memplan.interfaces.bufferizable import BufferUse, get_buffer_use
from memplan.passes.tensor.rewriter import TensorRewriter


def is_derived_from_state(rewriter: TensorRewriter, values: Iterable[SSAValue]) -> bool:
    """Returns whether any of `values` derives from a memref via updates, views or maps."""

    def get_predecessors(value: SSAValue) -> list[SSAValue]:
        if not isinstance(value, OpResult):
            return []
        if isinstance(value.op, scf.ForOp):
            return [value.op.iter_args[value.index]]
        if get_buffer_use(value.op) is BufferUse.WRITES_SLICE:
            return [value.op.operands[1]]
        if nest := rewriter.find_elementwise_producer(value):
            return [read.source for read in nest.reads]
        return [value.op.operands[0]] if is_view(value.op) else []

    defining_ops = (
        value.op
        for value in walk_reachable(values, get_predecessors)
        if isinstance(value, OpResult)
    )
    return any(get_buffer_use(op) is BufferUse.FROM_BUFFER for op in defining_ops)
