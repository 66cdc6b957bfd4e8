"""A uniform view of linalg ops: operands, indexing maps, iterator types and body."""

from typing import Any, NamedTuple

from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr
from xdsl.dialects.linalg import ops
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation, NamedOperation
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineMap

from memplan.dialects.memo import cache_by_identity
from memplan.dialects.standard.linalg import build_broadcast_maps, build_reduce_maps
from memplan.dialects.standard.linalg_named import (
    get_named_op_body,
    get_named_op_maps,
    get_reduction_flags,
)
from memplan.dialects.standard.linalg_specs import NAMED_OP_SPECS
from memplan.dialects.traversal import get_operands
from memplan.dialects.values import get_shape


class Structured(NamedTuple):
    """The components of a linalg op, as `linalg.generic` would state them."""

    inputs: tuple[SSAValue, ...]
    outputs: tuple[SSAValue, ...]
    maps: tuple[AffineMap, ...]
    """For each operand, the map from the loops to its indices. A scalar's map has no results."""
    reductions: tuple[bool, ...]
    """For each loop, whether it is a reduction."""
    body: Block
    """A block with one argument for each operand, which yields one element of each output."""

    @property
    def operands(self) -> tuple[SSAValue, ...]:
        return self.inputs + self.outputs

    def overwrites_output(self, position: int) -> bool:
        """Returns whether the op writes every element of the operand at `position` without reading
        any.
        """
        if self.body.args[position].first_use is not None:
            return False
        map, shape = self.maps[position], get_shape(self.operands[position])
        indices = [
            i for i, size in zip(map.results, shape) if (i, size) != (AffineConstantExpr(0), 1)
        ]
        loops = {index.position for index in indices if isinstance(index, AffineDimExpr)}
        if len(loops) != len(indices):
            return False
        if len(loops) < map.num_dims:  # the remaining loops must be provably non-empty
            for operand, operand_map in zip(self.operands, self.maps):
                sizes = zip(operand_map.results, get_shape(operand) if operand_map.results else ())
                loops |= {
                    i.position for i, size in sizes if isinstance(i, AffineDimExpr) and size > 0
                }
        return len(loops) == map.num_dims


def as_structured(op: Operation) -> Structured | None:
    """Returns the structured view of `op`, or None unless it is a linalg op with a body."""
    if not op.regions:
        return None
    if op.name in NAMED_OP_SPECS and isinstance(op, NamedOperation):
        maps = tuple(get_named_op_maps(op))
        return Structured(
            *_split_operands(op), maps, get_reduction_flags(maps), get_named_op_body(op)
        )
    if type(op) is ops.GenericOp or isinstance(op, LinalgStructuredOperation):
        maps, loop_reductions = (
            _unwrap_maps(op.get_indexing_maps()),
            _to_reduction_flags(op.get_iterator_types()),
        )
        return Structured(*_split_operands(op), maps, loop_reductions, op.regions[0].block)
    if isinstance(op, ops.BroadcastOp):
        maps = build_broadcast_maps(op)
        no_reductions = (False,) * maps[0].num_dims
        return Structured((op.input,), (op.init,), maps, no_reductions, op.hidden_region.block)
    if isinstance(op, ops.ReduceOp):
        maps, reduced = build_reduce_maps(op), op.dimensions.get_values()
        reductions = tuple(loop in reduced for loop in range(maps[0].num_dims))
        operands, input_count = tuple(op.operands), len(op.operands) // 2
        return Structured(
            operands[:input_count], operands[input_count:], maps, reductions, op.region.block
        )
    return None


@cache_by_identity
def _unwrap_maps(attributes: ArrayAttr[AffineMapAttr]) -> tuple[AffineMap, ...]:
    return tuple(attribute.data for attribute in attributes)


@cache_by_identity
def _to_reduction_flags(iterator_types: ArrayAttr[IteratorTypeAttr]) -> tuple[bool, ...]:
    return tuple(kind.data != IteratorType.PARALLEL for kind in iterator_types)


def _split_operands(
    op: LinalgStructuredOperation,
) -> tuple[tuple[SSAValue, ...], tuple[SSAValue, ...]]:
    """Returns the inputs and the outputs of `op`, ten times faster than xDSL's accessors."""
    segment_sizes: Any = op.properties.get("operandSegmentSizes")
    input_count = (
        int.from_bytes(segment_sizes.data.data[:4], "little")
        if segment_sizes is not None
        else len(op.inputs)
    )
    operands = tuple(get_operands(op))
    return operands[:input_count], operands[input_count:]
