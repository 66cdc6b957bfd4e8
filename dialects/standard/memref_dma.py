"""Builder, parser and verifiers for `memref.dma_start` and `memref.dma_wait`."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
)
from xdsl.ir import Operation, SSAValue
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.standard import shapes, syntax
from memplan.dialects.standard.extensions import (
    register_completer,
    register_parser,
    register_verifier,
)
from memplan.dialects.values import get_shape

STRIDED = "memory.strided"
"""On a strided `dma_start`: "source" or "target", where the memory spaces do not imply the side."""

MemRefAccess = tuple[SSAValue, Sequence[SSAValue]]


def create_dma_start(
    source: MemRefAccess,
    target: MemRefAccess,
    tag: MemRefAccess,
    counts: Sequence[SSAValue],
    strides_target: bool,
) -> memref.DmaStartOp:
    """Creates a `memref.dma_start`. `source`, `target` and `tag` are each a memref and its indices.

    `counts` is the element count, optionally followed by the stride and the elements per stride.
    `strides_target` applies the stride to the target instead of the source.
    """
    op = memref.DmaStartOp.get(*source, *target, counts[0], tag[0], [*tag[1], *counts[1:]])
    if counts[1:] and has_strided_target(op) != strides_target:
        op.attributes[STRIDED] = StringAttr("target" if strides_target else "source")
    return op


def has_strided_target(op: Operation) -> bool:
    """Returns whether the stride of the DMA `op` applies to its target.

    Without a `STRIDED` attribute, it applies to the side with the lower memory space number, and to
    the source if they are equal.
    """
    if STRIDED in op.attributes:
        return op.attributes[STRIDED] == StringAttr("target")
    spaces = (type_.memory_space for type_ in op.operand_types if isinstance(type_, MemRefType))
    source, target, _ = (
        space.value.data if isinstance(space, IntegerAttr) else 0 for space in spaces
    )
    return target < source


class DmaStartOperands(NamedTuple):
    """The operands of a `memref.dma_start`, grouped by role."""

    source: SSAValue
    source_indices: Sequence[SSAValue]
    target: SSAValue
    target_indices: Sequence[SSAValue]
    element_count: SSAValue
    tag: SSAValue
    tag_indices: Sequence[SSAValue]
    striding: Sequence[SSAValue]
    """Empty, or the stride and the number of elements per stride."""


def split_dma_operands(op: Operation) -> DmaStartOperands:
    """Groups the operands of a `dma_start`. xDSL's accessors raise an error if it has a stride."""
    operands = tuple(op.operands)
    positions = [i for i, value in enumerate(operands) if isinstance(value.type, MemRefType)]
    if len(positions) != 3 or positions[0] != 0 or positions[2] - positions[1] < 2:
        raise VerifyException(
            "expected a source, a target, an element count and a tag, with indices for each memref"
        )
    _, target, tag = positions
    tag_end = tag + 1 + len(get_shape(operands[tag]))
    return DmaStartOperands(
        source=operands[0],
        source_indices=operands[1:target],
        target=operands[target],
        target_indices=operands[target + 1 : tag - 1],
        element_count=operands[tag - 1],
        tag=operands[tag],
        tag_indices=operands[tag + 1 : tag_end],
        striding=operands[tag_end:],
    )


@register_completer(memref.DmaStartOp)
def _drop_segment_sizes(op: Operation) -> None:
    """Removes `operandSegmentSizes`, which xDSL printed before 0.76 and MLIR does not define."""
    op.attributes.pop("operandSegmentSizes", None)


@register_verifier(memref.DmaStartOp)
def _verify_dma_start(op: memref.DmaStartOp) -> None:
    """Verifies a DMA by MLIR's rules, which allow a stride, and a copy within one memory space."""
    groups = split_dma_operands(op)
    for role, buffer, indices in (
        ("source", groups.source, groups.source_indices),
        ("target", groups.target, groups.target_indices),
        ("tag", groups.tag, groups.tag_indices),
    ):
        shapes.expect_count(f"{role} indices", len(indices), len(get_shape(buffer)))
    if len(groups.striding) not in (0, 2):
        raise VerifyException("expected the tag's indices, then nothing or a stride and a count")
    for position, type_ in enumerate(op.operand_types):
        if not isinstance(type_, MemRefType | IndexType):
            raise VerifyException(f"expected an index as operand {position}, got {type_}")
    shapes.expect_same_element_type(groups.source.type, groups.target.type)


@register_parser(memref.DmaStartOp)
def _parse_dma_start(cls: type[memref.DmaStartOp], parser: Parser) -> Operation:
    position = parser.pos
    source, source_indices = syntax.parse_access(parser)
    parser.parse_punctuation(",")
    dest, dest_indices = syntax.parse_access(parser)
    parser.parse_punctuation(",")
    count = parser.parse_operand(IndexType())
    parser.parse_punctuation(",")
    tag, tag_indices = syntax.parse_access(parser)
    strides: list[SSAValue] = []
    while parser.parse_optional_punctuation(","):
        strides.append(parser.parse_operand(IndexType()))
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    types = parser.parse_comma_separated_list(Parser.Delimiter.NONE, parser.parse_type)
    src, dest, tag = parser.resolve_operands([source, dest, tag], types, position)
    operands = [src, *source_indices, dest, *dest_indices, count, tag, *tag_indices, *strides]
    return cls.create(operands=operands, attributes=attributes)


@register_verifier(memref.DmaWaitOp)
def _verify_dma_wait(op: memref.DmaWaitOp) -> None:
    """Verifies the tag's indices. As in MLIR, the tag may have any element type."""
    shapes.expect_count("tag indices", len(op.tag_indices), len(get_shape(op.tag)))
