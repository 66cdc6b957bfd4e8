"""Accessors for the type and the definition of an SSA value."""

from typing import Any, cast

from xdsl.dialects.builtin import ContainerType, MemRefType, TensorType
from xdsl.ir import Attribute, Block, Operation, SSAValue

from memplan.dialects.memo import cache_by_identity


def is_tensor(value: SSAValue) -> bool:
    return type(value.type) is TensorType


def get_shape(operand: SSAValue) -> tuple[int, ...]:
    """Returns the static shape of `operand`, or `()` unless it is a ranked tensor or memref."""
    return _get_type_shape(operand.type)


@cache_by_identity
def _get_type_shape(value_type: Attribute) -> tuple[int, ...]:
    return value_type.get_shape() if isinstance(value_type, TensorType | MemRefType) else ()


def get_element_type(value: SSAValue) -> Any:
    return cast("ContainerType[Any]", value.type).get_element_type()


def get_defining_block(value: SSAValue) -> Block:
    block = value.owner if isinstance(value.owner, Block) else value.owner.parent
    assert block is not None
    return block


def get_defining_op(value: SSAValue) -> Operation:
    """Returns the op that has `value` as a result, or as an argument of one of its blocks."""
    op = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
    assert op is not None
    return op


def get_memory_space(buffer: SSAValue) -> Attribute:
    assert isinstance(buffer.type, MemRefType)
    return buffer.type.memory_space
