"""The memref lowering of each tensor op. Each function returns the op's new result, if any."""

from collections.abc import Callable
from typing import Any

from xdsl.dialects import arith, bufferization, tensor
from xdsl.dialects.memref import GetGlobalOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shape_tensors import enumerate_indices
from memplan.analysis.sizes.shapes import get_static_shape, infer_sizes
from memplan.dialects.standard import linalg, memref
from memplan.interfaces.control_flow import Operand
from memplan.interfaces.shapes import (
    compute_kept_axes,
    get_mixed_lists,
    get_reassociation,
    get_slice_parameters,
)
from memplan.passes import memref_types
from memplan.passes.memref_types import StridedBuffer
from memplan.passes.shaped_ops import (
    create_collapse_shape,
    create_expand_shape,
    get_shaped_type,
    to_static_shape,
)
from memplan.passes.tensor.bufferize.buffers import BlockBuilder
from memplan.passes.tensor.bufferize.prepare import get_padding_value


def _bufferize_constant(block: BlockBuilder, op: arith.ConstantOp) -> SSAValue:
    symbol = block.state.constants.get_or_create_symbol(op)
    return block.insert_value(
        GetGlobalOp(symbol, memref_types.to_identity_memref_type(op.result.type)), op.result
    )


def _bufferize_empty(block: BlockBuilder, op: Operation) -> SSAValue:
    return block.allocate_like(op.results[0])


def _bufferize_alloc_tensor(block: BlockBuilder, op: bufferization.AllocTensorOp) -> SSAValue:
    if op.copy is None:
        return block.allocate_like(op.tensor)
    return block.copy_to_new_buffer(op.copy, op.tensor, block.state.spaces.get_space(op.tensor))


def _bufferize_from_elements(block: BlockBuilder, op: Operation) -> SSAValue:
    buffer = block.allocate_like(op.results[0])
    for index, element in zip(enumerate_indices(get_static_shape(buffer)), op.operands):
        index_values = [block.materialize_index(i) for i in index]
        block.insert(memref.StoreOp.get(block.state.values[element], buffer, index_values))
    return buffer


def _bufferize_extract(block: BlockBuilder, op: Operation) -> SSAValue:
    source, *index_values = (block.state.values[operand] for operand in op.operands)
    return block.insert_value(memref.LoadOp.get(source, index_values), op.results[0])


def _bufferize_insert(block: BlockBuilder, op: tensor.InsertOp) -> StridedBuffer:
    buffer, values = block.resolve_buffer(Operand(op, 1), op.result), block.state.values
    index_values = [values[index] for index in op.indices]
    block.insert(memref.StoreOp.get(values[op.scalar], buffer.value, index_values))
    return buffer


def _bufferize_dim(block: BlockBuilder, op: tensor.DimOp) -> SSAValue:
    """Uses the inferred size where possible, because the buffer may be dead or never allocated."""
    sizes, values, source = block.sizes, block.state.values, op.source
    axis, rank = sizes.infer_value(op.index).constant, len(get_static_shape(source))
    is_valid = axis is not None and 0 <= axis < rank
    if is_valid and not isinstance(source, BlockArgument):
        return block.materialize_index(sizes.infer_value(op.result))
    buffer = values[source] if source in values else block.allocate_like(source)
    return block.insert_value(memref.DimOp(buffer, values[op.index]), op.result)


def _bufferize_rank(block: BlockBuilder, op: Operation) -> SSAValue:
    return block.materialize_index(len(get_static_shape(op.operands[0])))


def _bufferize_cast(block: BlockBuilder, op: Operation) -> StridedBuffer:
    return block.state.buffers[op.operands[0]]


def _bufferize_extract_slice(block: BlockBuilder, op: Operation) -> StridedBuffer:
    source, shape = block.state.buffers[op.operands[0]], get_static_shape(op.results[0])
    lists = get_slice_parameters(op)
    view = block.emit_subview(source.value, list(map(block.map_mixed_entries, lists)), shape)
    view.name_hint = op.results[0].name_hint
    if source.strides is None:
        return StridedBuffer(view)
    steps = block.sizes.run_rule(infer_sizes(lists[2]))
    kept = compute_kept_axes(lists[1], shape)
    return StridedBuffer(view, tuple(source.strides[axis] * steps[axis] for axis in kept))


def _bufferize_collapse_shape(block: BlockBuilder, op: Operation) -> StridedBuffer:
    """Collapses the source buffer, copying it first if a group of axes is not contiguous."""
    old, result, groups = op.operands[0], op.results[0], get_reassociation(op)
    source, shape = block.state.buffers[old], block.sizes.infer_shape(old)
    if not all(source.is_contiguous(shape, group) for group in groups):
        source = StridedBuffer.from_value(block.copy_to_new_buffer(old, result), shape)
    type = memref_types.infer_collapsed_type(source.value.type, groups, get_static_shape(result))
    view = block.insert_value(create_collapse_shape(source.value, groups, type), result)
    axes = (memref_types.find_innermost_axis(group, shape) for group in groups)
    return StridedBuffer(view, source.strides and tuple(source.strides[axis] for axis in axes))


def _bufferize_expand_shape(block: BlockBuilder, op: Operation) -> StridedBuffer:
    source, result, groups = (
        block.state.buffers[op.operands[0]],
        op.results[0],
        get_reassociation(op),
    )
    type = memref_types.infer_expanded_type(source.value.type, groups, get_static_shape(result))
    sizes = block.map_mixed_entries(get_mixed_lists(op, "static_output_shape")[0])
    view = block.insert_value(create_expand_shape(source.value, groups, sizes, type), result)
    shape = block.sizes.infer_shape(result)
    if not source.strides:
        return StridedBuffer.from_value(view, shape)
    group_layouts = zip(([shape[axis] for axis in group] for group in groups), source.strides)
    return StridedBuffer(
        view,
        tuple(s for layout in group_layouts for s in memref_types.compute_dense_strides(*layout)),
    )


def _bufferize_insert_slice(block: BlockBuilder, op: Operation) -> StridedBuffer:
    source = block.resolve_operand(Operand(op, 0))
    destination = block.resolve_buffer(Operand(op, 1), *op.results)
    if op not in block.state.decisions.elided_copies:
        lists = list(map(block.map_mixed_entries, get_slice_parameters(op)))
        block.copy(source, block.emit_subview(destination.value, lists, get_static_shape(source)))
    return destination


def _bufferize_materialize(block: BlockBuilder, op: Operation) -> StridedBuffer:
    source = block.resolve_operand(Operand(op, 0))
    if op.results:
        target = block.resolve_buffer(Operand(op, 1), op.results[0])
    else:
        target = StridedBuffer(block.state.values[op.operands[1]])
    if op not in block.state.decisions.elided_copies:
        block.copy(source, target.value)
    return target


def _bufferize_pad(block: BlockBuilder, op: Operation) -> SSAValue:
    """Allocates the result, fills only its borders, and copies the source into the interior."""
    source, result = op.operands[0], op.results[0]
    value = get_padding_value(op)
    if isinstance(value.owner, Operation) and value.owner.parent_op() is op:
        scalar = block.insert_value(value.owner.clone())
    else:
        scalar = block.state.values[value]
    low = block.sizes.run_rule(infer_sizes(get_mixed_lists(op, "static_low", "static_high")[0]))
    source_shape, result_shape = block.sizes.infer_shape(source), block.sizes.infer_shape(result)
    buffer = block.allocate_like(result)
    for axis, (start, size) in enumerate(zip(low, source_shape)):
        for offset, width in (
            (Size.from_value(0), start),
            (start + size, result_shape[axis] - start - size),
        ):
            offsets = [*low[:axis], offset, *(Size.from_value(0) for _ in result_shape[axis + 1 :])]
            sizes = [*source_shape[:axis], width, *result_shape[axis + 1 :]]
            if 0 not in sizes:
                border = block.emit_unit_stride_subview(
                    buffer, offsets, sizes, to_static_shape(sizes)
                )
                block.insert(linalg.FillOp([scalar], [border]))
    if 0 not in source_shape:
        block.copy(
            block.state.values[source],
            block.emit_unit_stride_subview(buffer, low, source_shape, get_static_shape(source)),
        )
    return buffer


def _bufferize_concat(block: BlockBuilder, op: tensor.ConcatOp) -> SSAValue:
    buffer, result_shape = block.allocate_like(op.result), block.sizes.infer_shape(op.result)
    axis, offsets = op.dim.value.data, [Size.from_value(0)] * len(result_shape)
    for operand in op.operands:
        sizes = [
            *result_shape[:axis],
            block.sizes.infer_dim(operand, axis),
            *result_shape[axis + 1 :],
        ]
        if 0 not in sizes:
            target = block.emit_unit_stride_subview(
                buffer, offsets, sizes, get_static_shape(operand)
            )
            block.copy(block.state.values[operand], target)
        offsets[axis] += sizes[axis]
    return buffer


def _bufferize_to_tensor(block: BlockBuilder, op: Operation) -> SSAValue:
    """Returns the source memref, or a copy if it is not strided or is marked private."""
    buffer = block.state.values[op.operands[0]]
    is_strided = get_shaped_type(buffer).get_strides() is not None
    if is_strided and Operand(op, 0) not in block.state.decisions.private:
        return buffer
    snapshot = block.allocate_like(op.results[0])
    block.copy(buffer, snapshot)
    return snapshot


def _bufferize_to_buffer(block: BlockBuilder, op: Operation) -> SSAValue:
    return block.convert_operand(Operand(op, 0), op.results[0].type)


REWRITES: dict[str, Callable[[BlockBuilder, Any], SSAValue | StridedBuffer | None]] = {
    "arith.constant": _bufferize_constant,
    "tensor.empty": _bufferize_empty,
    "tensor.from_elements": _bufferize_from_elements,
    "tensor.extract": _bufferize_extract,
    "tensor.insert": _bufferize_insert,
    "tensor.dim": _bufferize_dim,
    "tensor.rank": _bufferize_rank,
    "tensor.cast": _bufferize_cast,
    "tensor.extract_slice": _bufferize_extract_slice,
    "tensor.collapse_shape": _bufferize_collapse_shape,
    "tensor.expand_shape": _bufferize_expand_shape,
    "tensor.insert_slice": _bufferize_insert_slice,
    "tensor.parallel_insert_slice": _bufferize_insert_slice,
    "tensor.pad": _bufferize_pad,
    "tensor.concat": _bufferize_concat,
    "bufferization.alloc_tensor": _bufferize_alloc_tensor,
    "bufferization.dealloc_tensor": lambda block, op: None,
    "bufferization.to_tensor": _bufferize_to_tensor,
    "bufferization.to_buffer": _bufferize_to_buffer,
    "bufferization.materialize_in_destination": _bufferize_materialize,
}
