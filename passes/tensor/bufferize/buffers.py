"""The builder that maps tensors to buffers while a block is rebuilt."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.standard import linalg, memref
from memplan.dialects.values import is_tensor
from memplan.interfaces.control_flow import Operand
from memplan.interfaces.shapes import IntOrValue
from memplan.passes.builder import IRBuilder
from memplan.passes.memref_types import (
    StridedBuffer,
    can_cast,
    infer_subview_type,
    to_identity_memref_type,
    with_shape,
)
from memplan.passes.shaped_ops import create_slice_op, get_shaped_type
from memplan.passes.tensor.bufferize.constants import ConstantGlobals
from memplan.passes.tensor.bufferize.decide import Decisions
from memplan.passes.tensor.bufferize.spaces import TensorSpaces


@dataclass
class BufferizationState:
    """A function's analysis results, and the mapping from its old values and blocks to the new
    ones.
    """

    decisions: Decisions
    sizes: Sizes
    constants: ConstantGlobals
    spaces: TensorSpaces
    values: dict[SSAValue, SSAValue] = field(default_factory=dict)
    buffers: dict[SSAValue, StridedBuffer] = field(default_factory=dict)
    blocks: dict[Block, Block] = field(default_factory=dict)


class BlockBuilder(IRBuilder):
    """Appends bufferized ops to a new block, and records the buffer of each tensor in `state`."""

    def __init__(
        self, state: BufferizationState, block: Block, origin: Operation, outer: IRBuilder | None
    ) -> None:
        point = InsertPoint.at_end(block)
        super().__init__(point, origin, state.sizes, state.values.__getitem__, outer)
        self.state = state

    def bind(self, old: SSAValue, new: SSAValue | StridedBuffer) -> None:
        """Maps `old` to `new`. A tensor's buffer is first cast to the tensor's static shape."""
        if is_tensor(old):
            buffer = (
                new
                if isinstance(new, StridedBuffer)
                else StridedBuffer.from_value(new, self.sizes.infer_shape(old))
            )
            new = self.cast(buffer.value, with_shape(buffer.value.type, get_static_shape(old)))
            self.state.buffers[old] = StridedBuffer(new, buffer.strides)
        assert not isinstance(new, StridedBuffer)
        self.state.values[old] = new

    def map_mixed_entries(self, entries: Sequence[IntOrValue]) -> list[IntOrValue]:
        """Returns `entries` with each SSA value replaced by its counterpart in the new function."""
        return [entry if isinstance(entry, int) else self.state.values[entry] for entry in entries]

    def allocate_like(
        self, like: SSAValue, named_like: SSAValue | None = None, space: Attribute | None = None
    ) -> SSAValue:
        """Allocates an identity-layout buffer for the tensor `like`, by default in its memory
        space.
        """
        type = to_identity_memref_type(like.type, space or self.state.spaces.get_space(like))
        return self.allocate(type, self.sizes.infer_shape(like), named_like or like)

    def copy_to_new_buffer(
        self, old: SSAValue, named_like: SSAValue | None = None, space: Attribute | None = None
    ) -> SSAValue:
        """Returns a new buffer with the elements of `old`. A uniform tensor is refilled, not
        copied.
        """
        buffer, uniform = (
            self.allocate_like(old, named_like, space),
            self.state.decisions.uses.uniform,
        )
        if old not in uniform:
            self.copy(self.state.values[old], buffer)
        elif (scalar := uniform[old]) is not None:
            self.insert(linalg.FillOp([self.state.values[scalar]], [buffer]))
        return buffer

    def resolve_buffer(self, operand: Operand, named_like: SSAValue | None = None) -> StridedBuffer:
        """Returns the buffer of `operand`, allocating a new one if it is marked private."""
        old, decisions = operand.value, self.state.decisions
        if operand not in decisions.private:
            return self.state.buffers[old]
        create_buffer = (
            self.allocate_like if operand in decisions.uses.overwritten else self.copy_to_new_buffer
        )
        return StridedBuffer.from_value(create_buffer(old, named_like), self.sizes.infer_shape(old))

    def resolve_operand(self, resolve_operand: Operand) -> SSAValue:
        """Returns the new value of `operand`: its buffer if it is a tensor."""
        old = resolve_operand.value
        return (
            self.resolve_buffer(resolve_operand).value if is_tensor(old) else self.state.values[old]
        )

    def convert_operand(self, operand: Operand, type: Attribute | None = None) -> SSAValue:
        """Returns `operand` as a memref of `type`, copying it if no cast is possible.

        `type` defaults to the identity layout in the memory space of the value that receives
        `operand`.
        """
        old = operand.value
        if not is_tensor(old):
            return self.state.values[old]
        type = type or to_identity_memref_type(
            old.type, self.state.spaces.get_receiver_space(operand)
        )
        assert isinstance(type, MemRefType)
        buffer, shape = self.resolve_buffer(operand), self.sizes.infer_shape(old)
        if not can_cast(buffer.value.type, buffer.strides, shape, type):
            buffer = StridedBuffer.from_value(
                self.copy_to_new_buffer(old, space=type.memory_space), shape
            )
        if not can_cast(buffer.value.type, buffer.strides, shape, type):
            raise create_error_at(
                operand.op, f"cannot give {format_value_name(old)} the layout of {type}"
            )
        return self.cast(buffer.value, type)

    def emit_subview(
        self, source: SSAValue, lists: Sequence[Sequence[IntOrValue]], shape: Sequence[int]
    ) -> SSAValue:
        type = infer_subview_type(get_shaped_type(source), lists, shape)
        return self.insert_value(create_slice_op(memref.SubviewOp, [source], lists, type))

    def emit_unit_stride_subview(
        self, source: SSAValue, offsets: Sequence[Size], sizes: Sequence[Size], shape: Sequence[int]
    ) -> SSAValue:
        lists = [
            self.materialize_mixed(offsets),
            self.materialize_mixed(sizes, shape),
            [1] * len(shape),
        ]
        return self.emit_subview(source, lists, shape)
