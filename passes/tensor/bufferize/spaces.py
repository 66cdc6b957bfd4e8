"""Inference of each tensor's memory space, from its allocation or from its source operands."""

from xdsl.dialects import bufferization, func
from xdsl.dialects.builtin import MemRefType, NoneAttr
from xdsl.ir import Attribute, BlockArgument, Operation, Region, SSAValue

from memplan.dialects.values import is_tensor
from memplan.interfaces.bufferizable import BufferUse, get_buffer_use, get_destination_operands
from memplan.interfaces.control_flow import (
    Control,
    Operand,
    compute_reverse_postorder,
    find_incoming_operands,
    is_control,
)
from memplan.interfaces.view_like import get_view_kind
from memplan.passes.memref_types import to_identity_memref_type
from memplan.passes.tensor.bufferize.uses import collect_iter_args


class TensorSpaces:
    """The memory space of each tensor of a function, where None is the host.

    Function arguments and results are on the host, as is a branch result that joins two spaces.
    """

    def __init__(self, function: func.FuncOp) -> None:
        self._spaces: dict[SSAValue, Attribute | None] = {}
        self._receivers: dict[Operand, SSAValue] = {}
        self._visit(function.body)

    def get_space(self, value: SSAValue) -> Attribute | None:
        return self._spaces.get(value)

    def get_memref_type(self, value: SSAValue) -> Attribute:
        """Returns the identity-layout memref type of `value`, in its memory space."""
        return to_identity_memref_type(value.type, self.get_space(value))

    def get_receiver_space(self, operand: Operand) -> Attribute | None:
        """Returns the memory space of the value that control flow forwards `operand` to."""
        return self.get_space(self._receivers[operand]) if operand in self._receivers else None

    def _visit(self, region: Region) -> None:
        for block in compute_reverse_postorder(region):
            for argument in filter(is_tensor, block.args):
                self._spaces[argument] = self._infer_joined_space(argument)
            for op in block.ops:
                for inner in op.regions:
                    self._visit(inner)
                for result in filter(is_tensor, op.results):
                    self._spaces[result] = self._infer_result_space(op, result)

    def _infer_joined_space(self, value: SSAValue) -> Attribute | None:
        """Returns the space of a block argument or control-flow result, and records its incoming
        operands.

        A block argument or loop result takes the first known space; for other results all must
        agree.
        """
        incoming = find_incoming_operands(value) or _find_forall_initial_operands(value)
        self._receivers |= dict.fromkeys(incoming, value)
        known_spaces = [
            self.get_space(operand.value) for operand in incoming if operand.value in self._spaces
        ]
        is_carried = not isinstance(value.owner, Operation) or is_control(
            value.owner, Control.CARRYING_LOOP
        )
        return (
            known_spaces[0]
            if known_spaces and (is_carried or len(set(known_spaces)) == 1)
            else None
        )

    def _infer_result_space(self, op: Operation, result: SSAValue) -> Attribute | None:
        if isinstance(op, bufferization.AllocTensorOp):
            return op.get_attr_or_prop("memory_space") or (op.copy and self.get_space(op.copy))
        if get_buffer_use(op) is BufferUse.FROM_BUFFER and isinstance(
            op.operands[0].type, MemRefType
        ):
            space = op.operands[0].type.memory_space
            return None if space == NoneAttr() else space
        if get_buffer_use(op) is BufferUse.FOREIGN:
            return next(map(self.get_space, filter(is_tensor, op.operands)), None)
        if get_view_kind(op) or op.name == "tensor.pad":
            return self.get_space(op.operands[0])
        if op.name == "tensor.concat":
            spaces = {self.get_space(operand) for operand in op.operands}
            return spaces.pop() if len(spaces) == 1 else None
        if outputs := get_destination_operands(op):
            return self.get_space(outputs[op.results.index(result)].value)
        return self._infer_joined_space(result)


def _find_forall_initial_operands(value: SSAValue) -> list[Operand]:
    """Returns the initial operand of `value` in a list, if it is an `scf.forall` argument or
    result.
    """
    loop = value.block.parent_op() if isinstance(value, BlockArgument) else value.owner
    if not isinstance(loop, Operation) or not is_control(loop, Control.FORALL):
        return []
    pairs = zip(collect_iter_args(loop), loop.results)
    return [carried.initial for carried, result in pairs if value in (carried.argument, result)]
