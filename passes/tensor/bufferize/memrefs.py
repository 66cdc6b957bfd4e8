"""Analysis of the tensors that `bufferization.to_tensor` creates from the program's memrefs."""

from bisect import bisect_right
from collections import defaultdict
from math import inf

from xdsl.dialects import func

from memplan.interfaces.control_flow import Operand
from memplan.passes.effects import may_write_memory
from memplan.passes.tensor.bufferize.decide import InPlaceAnalysis


def protect_to_tensor_sources(decider: InPlaceAnalysis) -> None:
    """Marks a `to_tensor` source for copying if any memref may be written while it is live."""
    if not decider.to_tensor_ops:
        return
    liveness, last_reads = decider.liveness, _find_last_reads(decider)
    writers = (op for op in liveness.ops if isinstance(op, func.CallOp) or may_write_memory(op))
    writes = [*(liveness.start[op] for op in writers), inf]
    for root, op in decider.to_tensor_ops.items():
        next_write = writes[bisect_right(writes, liveness.start[op])]
        if next_write <= last_reads[root] and root not in decider.written_memrefs:
            decider.make_private(Operand(op, 0))


def _find_last_reads(decider: InPlaceAnalysis) -> dict[int, float]:
    """Returns the position of the last read of each `to_tensor` root, or infinity if it escapes."""
    last_reads: dict[int, float] = defaultdict(int)
    for value, view in decider.views.items():
        for root in view.roots & decider.to_tensor_ops.keys():
            block = decider.to_tensor_ops[root].parent
            assert block is not None
            for read in decider.liveness.reads.get(value, ()):
                reader = block.find_ancestor_op_in_block(read.op)
                end = decider.liveness.end[reader] if reader and reader.next_op else inf
                last_reads[root] = max(last_reads[root], end)
    return last_reads
