"""Helpers that rebuild `tensor.pad` and `tensor.concat` with dropped or permuted axes."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AnyFloat,
    FloatAttr,
    IndexType,
    IntegerAttr,
    TensorType,
)
from xdsl.dialects.tensor import ConcatOp, PadOp, YieldOp
from xdsl.dialects.utils import split_dynamic_index_list
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.analysis.nests.expressions import Expression, Read, make_literal
from memplan.analysis.nests.indices import Index
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.values import get_element_type
from memplan.interfaces.shapes import get_mixed_lists
from memplan.passes.nest_writer import emit_scalar
from memplan.passes.tensor.rewriter import TensorRewriter


def get_pad_or_concat_inputs(rewriter: TensorRewriter, op: Operation) -> Sequence[SSAValue]:
    """Returns the tensor inputs of `op`, or [] unless it is a pad or concat that can be rebuilt."""
    if isinstance(op, PadOp):
        is_uniform = not any(argument.uses for argument in op.region.block.args)
        inputs = [op.source] if is_uniform and len(op.region.block.ops) == 1 else []
    elif isinstance(op, ConcatOp):
        axis, shapes = (
            _get_concat_axis(op),
            [rewriter.sizes.infer_shape(operand) for operand in op.inputs],
        )
        shapes_match = len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1
        inputs = list(op.inputs) if shapes_match else []
    else:
        return []
    return [] if any(0 in rewriter.sizes.infer_shape(operand) for operand in inputs) else inputs


def get_extended_axes(op: Operation) -> list[int]:
    """Returns the axes along which `op` pads or concatenates."""
    if isinstance(op, ConcatOp):
        return [_get_concat_axis(op)]
    assert isinstance(op, PadOp)
    amounts = zip(op.static_low.get_values(), op.static_high.get_values())
    return [axis for axis, low_and_high in enumerate(amounts) if any(low_and_high)]


def rebuild_pad_or_concat(
    rewriter: TensorRewriter, op: Operation, inputs: Sequence[SSAValue], axes: Sequence[int]
) -> SSAValue:
    """Rebuilds `op` on `inputs`, which have only the original `axes`, in that order."""
    shape = [get_static_shape(op.results[0])[axis] for axis in axes]
    result_type = TensorType(get_element_type(op.results[0]), shape)
    inputs = [
        rewriter.cast(
            new,
            TensorType(result_type.element_type, [get_static_shape(old)[axis] for axis in axes]),
        )
        for new, old in zip(inputs, op.operands)
    ]
    if isinstance(op, ConcatOp):
        return rewriter.insert(
            type(op)(inputs, axes.index(_get_concat_axis(op)), result_type)
        ).results[0]
    assert isinstance(op, PadOp)
    (static_low, low), (static_high, high) = (
        split_dynamic_index_list([amounts[axis] for axis in axes], DYNAMIC_INDEX)
        for amounts in get_mixed_lists(op, "static_low", "static_high")
    )
    (terminator,) = op.region.block.ops
    padding_body = Block([YieldOp(terminator.operands[0])], arg_types=[IndexType()] * len(axes))
    padded = tensor.PadOp(
        inputs[0], low, high, Region(padding_body), static_low, static_high, result_type
    )
    return rewriter.insert(padded).results[0]


def pad_source_for_reads(
    rewriter: TensorRewriter,
    reads: Sequence[Read],
    extents: Sequence[Size],
    padding_value: SSAValue | None = None,
) -> list[Read]:
    """Pads the common source of `reads` so that all are in bounds, and returns the shifted reads.

    `padding_value` defaults to zero.
    """
    source, maximum = reads[0].source, rewriter.sizes.algebra.make_max
    shape, element = rewriter.sizes.infer_shape(source), get_element_type(source)
    low, high = [0] * len(shape), [Size.from_value(0)] * len(shape)
    for axis, index in (pair for read in reads for pair in enumerate(read.indices)):
        bounds = index.compute_bounds(extents)
        assert bounds and bounds[0].constant is not None
        low[axis] = max(low[axis], -bounds[0].constant)
        high[axis] = maximum(high[axis], bounds[1] + 1 - shape[axis])
    if any(low) or any(amount != 0 for amount in high):
        static, dynamic = split_dynamic_index_list(
            [*map(rewriter.materialize_size, high)], DYNAMIC_INDEX
        )
        padding_value = padding_value or emit_scalar(rewriter, create_zero_literal(element))
        padding_body = Region(Block([YieldOp(padding_value)], arg_types=[IndexType()] * len(shape)))
        sizes = zip(get_static_shape(source), low, static)
        padded_type = TensorType(
            element, [DYNAMIC_INDEX if min(terms) < 0 else sum(terms) for terms in sizes]
        )
        source = rewriter.insert_value(
            PadOp(source, [], dynamic, padding_body, low, static, padded_type)
        )
    return [Read(source, tuple(map(Index.__add__, read.indices, low))) for read in reads]


def create_zero_literal(element: Any) -> Expression:
    return make_literal(
        FloatAttr(0, element) if isinstance(element, AnyFloat) else IntegerAttr(0, element)
    )


def _get_concat_axis(op: ConcatOp) -> int:
    axis = op.properties["dim"]
    assert isinstance(axis, IntegerAttr)
    return axis.value.data
