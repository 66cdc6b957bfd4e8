"""Classifies how tensor ops use their buffers. Views and control flow have separate interfaces."""

from enum import Enum, auto

from xdsl.dialects import affine, arith, bufferization, func, memref, scf, tensor
from xdsl.ir import Block, Operation

from memplan.dialects.memory import REPEATED
from memplan.interfaces.control_flow import Operand
from memplan.interfaces.foreign import get_bufferization_hook
from memplan.interfaces.op_interface import OpInterface


class BufferUse(Enum):
    """The way in which a tensor op uses buffers after bufferization."""

    ALLOCATES = auto()
    """Its result is a new buffer."""
    CONSTANT = auto()
    READS = auto()
    READS_SHAPE = auto()
    """It reads only the shape of its operand."""
    COMPUTES = auto()
    """Each result is an updated version of one of its last operands."""
    WRITES_ELEMENT = auto()
    """Like `WRITES_SLICE` and `WRITES_WHOLE`, it writes its first operand into its second."""
    WRITES_SLICE = auto()
    WRITES_WHOLE = auto()
    WRITES_SHARED_SLICE = auto()
    """It writes into an output of the enclosing parallel loop, and has no result."""
    FROM_BUFFER = auto()
    TO_BUFFER = auto()
    FOREIGN = auto()
    """A hook bufferizes it. It reads its operands, and its results are new buffers."""


_USES = OpInterface[BufferUse]()
_USES.attach(tensor.EmptyOp, tensor.FromElementsOp, tensor.PadOp)(BufferUse.ALLOCATES)
_USES.attach(tensor.ConcatOp, bufferization.AllocTensorOp)(BufferUse.ALLOCATES)
_USES.attach(arith.ConstantOp)(BufferUse.CONSTANT)
_USES.attach(tensor.ExtractOp, func.ReturnOp, scf.YieldOp, scf.ConditionOp)(BufferUse.READS)
_USES.attach(affine.YieldOp, "memref.alloca_scope.return")(BufferUse.READS)
_USES.attach(tensor.DimOp, "tensor.rank", "bufferization.dealloc_tensor")(BufferUse.READS_SHAPE)
_USES.attach("linalg.*")(BufferUse.COMPUTES)
_USES.attach(tensor.InsertOp)(BufferUse.WRITES_ELEMENT)
_USES.attach(tensor.InsertSliceOp)(BufferUse.WRITES_SLICE)
_USES.attach(bufferization.MaterializeInDestinationOp)(BufferUse.WRITES_WHOLE)
_USES.attach("tensor.parallel_insert_slice")(BufferUse.WRITES_SHARED_SLICE)
_USES.attach(bufferization.ToTensorOp)(BufferUse.FROM_BUFFER)
_USES.attach(bufferization.ToBufferOp)(BufferUse.TO_BUFFER)


def get_buffer_use(op: Operation) -> BufferUse | None:
    return _USES.lookup(op) or (BufferUse.FOREIGN if get_bufferization_hook(op) else None)


def get_destination_operands(op: Operation) -> list[Operand]:
    """Returns, for each result of `op`, the operand that the result is an updated version of."""
    match get_buffer_use(op):
        case BufferUse.COMPUTES if op.regions:
            first = len(op.operands) - len(op.results)
            return [Operand(op, first + index) for index in range(len(op.results))]
        case BufferUse.WRITES_ELEMENT | BufferUse.WRITES_SLICE | BufferUse.WRITES_WHOLE:
            return [Operand(op, 1) for _ in op.results]
    return []


def find_writeback(op: Operation) -> Operation | None:
    """Returns the op that stores back into the memref that `op` exposes as a writable tensor.

    Returns None unless that store is the memref's only other use, and the memref is a global or an
    argument of a repeated layer. The tensor can be updated in place between the two ops.
    """
    if (
        get_buffer_use(op) is not BufferUse.FROM_BUFFER
        or not {"writable", "restrict"} <= op.properties.keys()
    ):
        return None
    match [use.operation for use in op.operands[0].uses if use.operation is not op]:
        case [writeback] if (
            get_buffer_use(writeback) is BufferUse.WRITES_WHOLE and writeback.parent is op.parent
        ):
            owner = op.operands[0].owner
            layer = owner.parent_op() if isinstance(owner, Block) else None
            is_state = isinstance(owner, memref.GetGlobalOp) or (
                layer and REPEATED in layer.attributes
            )
            return writeback if is_state and op.is_before_in_block(writeback) else None
    return None


def find_writeback_source(op: Operation) -> Operation | None:
    """Returns the `to_tensor` op whose writeback is `op`, or None. See `find_writeback`."""
    users = (use.operation for use in op.operands[1].uses) if not op.results else ()
    return next((user for user in users if find_writeback(user) is op), None)
