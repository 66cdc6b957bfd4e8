"""Inserts barriers where a GPU kernel reuses shared memory.

The threads of a kernel do not run in lockstep. Shared bytes can therefore be reassigned to another
buffer only at a barrier, which all threads must reach.
"""

from collections.abc import Generator, Mapping
from contextlib import contextmanager

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import UnitAttr, UnregisteredOp
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.dialects.attributes import NO_REUSE
from memplan.dialects.locations import get_op_name
from memplan.dialects.memory import AllocTensorOp
from memplan.dialects.spaces import infer_allocation_space
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.interfaces.behaviour import BORROWS
from memplan.passes.planning.requests import AllocationMeasurer
from memplan.plan import HOST_SPACE


@contextmanager
def insert_reuse_barriers(
    owners: Mapping[func.FuncOp, Operation], measurer: AllocationMeasurer
) -> Generator[None]:
    """Wraps planning, and afterwards inserts a barrier wherever a GPU kernel in `owners` reuses
    shared bytes.

    During planning, a marker op keeps each shared allocation from sinking into a branch.
    """
    kernels = [
        function for function, owner in owners.items() if get_op_name(owner).startswith("gpu.")
    ]
    markers = [
        [marker for op in walk_ops(kernel) if (marker := _insert_marker(op, kernel))]
        for kernel in kernels
    ]
    try:
        yield
        for kernel_markers in markers:
            _insert_barriers(kernel_markers, measurer)
    finally:
        for marker in (marker for kernel_markers in markers for marker in kernel_markers):
            Rewriter.erase_op(marker)


def _insert_marker(op: Operation, kernel: func.FuncOp) -> Operation | None:
    """Inserts and returns a marker before the first use of `op`, if `op` allocates shared memory.

    A shared allocation is excluded from reuse instead, unless it is at the top level of a
    single-block `kernel`.
    """
    space = (
        infer_allocation_space(op, op.memref.type) if isinstance(op, memref.AllocOp) else HOST_SPACE
    )
    if space in (HOST_SPACE, "5") or "private" in space:
        return None
    block = kernel.body.blocks[0]
    if op.parent is not block or len(kernel.body.blocks) > 1:
        op.attributes[NO_REUSE] = UnitAttr()
        return None
    users = {block.find_ancestor_op_in_block(use.operation) for use in op.results[0].uses}
    marker = UnregisteredOp.with_name("the first use").create(operands=op.results)
    marker.attributes[BORROWS] = UnitAttr()
    Rewriter.insert_op(
        marker,
        InsertPoint.before(
            next(
                candidate for candidate in block.ops if candidate in users or not candidate.next_op
            )
        ),
    )
    return marker


def _insert_barriers(markers: list[Operation], measurer: AllocationMeasurer) -> None:
    """Inserts a barrier before each of `markers` whose tensor may overlap an earlier tensor."""
    placed: list[tuple[AllocTensorOp, int | None]] = []
    for op in list(markers[0].parent.ops) if markers and markers[0].parent else ():
        if op not in markers or not isinstance(tensor := op.operands[0].owner, AllocTensorOp):
            continue
        size = measurer.measure(tensor).size
        current = tensor, size if isinstance(size, int) else None
        if any(_may_overlap(current, other) for other in placed) and not _is_after_barrier(op):
            from xdsl.dialects.gpu import BarrierOp  # slow to import, and seldom needed

            barrier = BarrierOp()
            barrier.location = tensor.location
            Rewriter.insert_op(barrier, InsertPoint.before(op))
        placed.append(current)


def _may_overlap(
    first: tuple[AllocTensorOp, int | None], second: tuple[AllocTensorOp, int | None]
) -> bool:
    """Returns whether two (tensor, size in bytes) pairs may share bytes."""

    def is_below(placement: tuple[AllocTensorOp, int | None], start: object) -> bool:
        offset, size = placement[0].offset, placement[1]
        return (
            isinstance(offset, int)
            and isinstance(start, int)
            and size is not None
            and offset + size <= start
        )

    is_disjoint = is_below(first, second[0].offset) or is_below(second, first[0].offset)
    return first[0].storage is second[0].storage and not is_disjoint


def _is_after_barrier(marker: Operation) -> bool:
    """Returns whether a barrier precedes `marker`, ignoring tensor allocations and arithmetic."""
    op = marker.prev_op
    while op is not None and (isinstance(op, AllocTensorOp) or get_dialect_name(op) == "arith"):
        op = op.prev_op
    return op is not None and get_op_name(op) == "gpu.barrier"
