"""Lowers the less common tensor ops to those that bufferization handles directly."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects import arith, func
from xdsl.dialects.bufferization import AllocTensorOp
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    MemRefType,
    NoneAttr,
    TensorType,
    UnrankedTensorType,
)
from xdsl.dialects.tensor import PadOp
from xdsl.ir import Operation, OpResult, SSAValue

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape, infer_sizes
from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.standard import linalg, tensor
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.dialects.values import get_defining_op, is_tensor
from memplan.interfaces.behaviour import behaviour_of, get_live_ins, may_defer_regions
from memplan.interfaces.bufferizable import get_destination_operands
from memplan.interfaces.control_flow import Operand, get_terminator
from memplan.interfaces.shapes import get_mixed_lists
from memplan.passes.builder import IRBuilder
from memplan.passes.shaped_ops import create_slice_op, get_shaped_type, to_static_shape


def has_tensors(function: func.FuncOp) -> bool:
    return any(map(is_tensor, _collect_values(function)))


def _collect_values(function: func.FuncOp) -> list[SSAValue]:
    arguments = (argument for block in function.walk_blocks() for argument in block.args)
    return [*arguments, *(result for op in walk_ops(function) for result in op.results)]


def prepare_function(function: func.FuncOp) -> None:
    """Checks the tensor types in `function`, and lowers the ops that have no direct memref form."""
    for value in _collect_values(function):
        _check_type(value)
    sizes = Sizes()
    replaced: dict[Operation, SSAValue] = {}
    for op in list(function.walk(region_first=True)):
        for operand in get_destination_operands(op):
            _replace_splat_with_fill(operand, sizes)
        if lower := _find_lowering(op, sizes):
            builder = IRBuilder.before(op, sizes)
            replaced[op] = lower(op, builder)
            replaced[op].name_hint = replaced[op].name_hint or op.results[0].name_hint
    # Size inference reads the old ops, so they are erased only after all are lowered.
    for op in reversed(replaced):
        op.results[0].replace_all_uses_with(replaced[op])
        op.detach()
        op.erase()
    if any(op.name in ("tensor.generate", "tensor.pad") for op in replaced):
        prepare_function(function)  # their bodies were cloned without being lowered
    else:
        _copy_deferred_live_ins(function)


def _copy_deferred_live_ins(function: func.FuncOp) -> None:
    """Gives each region that may run after its op has ended a copy of the tensors that it reads.

    A later op, here or in a caller, may then update the original in place.
    """
    for op in walk_ops(function.body):
        if not op.regions or get_dialect_name(op) == "linalg":
            continue
        live_ins = get_live_ins(op) if may_defer_regions(op, behaviour_of(op)) else ()
        for value in filter(is_tensor, live_ins):
            if not isinstance(value.owner, arith.ConstantOp):
                copy = IRBuilder.before(op).insert_value(AllocTensorOp(value.type, copy=value))
                value.replace_uses_with_if(copy, lambda use, op=op: op.is_ancestor(use.operation))


def _check_type(value: SSAValue) -> None:
    value_type = value.type
    if type(value_type) is UnrankedTensorType or (
        type(value_type) is TensorType and not isinstance(value_type.encoding, NoneAttr)
    ):
        problem = (
            f"expected a ranked, dense tensor, but {format_value_name(value)} is a {value_type}"
        )
        raise create_error_at(get_defining_op(value), problem)


def _find_lowering(op: Operation, sizes: Sizes) -> Any:
    """Returns the function that lowers `op`, or None if `op` needs no lowering."""
    if isinstance(op, PadOp):
        return None if _is_uniform_pad(op, sizes) else _lower_pad
    if get_dialect_name(op) in ("arith", "math") or op.name == "tensor.bitcast":
        is_elementwise = op.operands and is_tensor(op.operands[0]) and len(op.results) == 1
        return _lower_elementwise if is_elementwise else None
    return {
        "tensor.generate": _lower_generate,
        "tensor.splat": _lower_splat,
        "tensor.reshape": _lower_reshape,
        "bufferization.clone": _lower_clone,
    }.get(op.name)


def _replace_splat_with_fill(operand: Operand, sizes: Sizes) -> None:
    """Replaces a splat constant destination with a fill, which is cheaper than copying the
    constant.
    """
    constant = operand.value.owner
    if not isinstance(constant, arith.ConstantOp):
        return
    dense = constant.value
    if isinstance(dense, DenseIntOrFPElementsAttr) and len(dense) and dense.is_splat():
        builder = IRBuilder.before(operand.op, sizes)
        scalar = builder.insert_value(arith.ConstantOp(next(iter(dense.iter_attrs()))))
        filled = builder.insert_value(
            linalg.FillOp([scalar], [_create_empty_like(constant.result, builder)])
        )
        operand.op.operands[operand.position] = filled


def _create_empty_like(value: SSAValue, builder: IRBuilder) -> SSAValue:
    return builder.allocate(value.type, builder.sizes.infer_shape(value))


def _lower_splat(op: Operation, builder: IRBuilder) -> SSAValue:
    return builder.insert_value(
        linalg.FillOp([op.operands[0]], [_create_empty_like(op.results[0], builder)])
    )


def _lower_clone(op: Operation, builder: IRBuilder) -> SSAValue:
    result = op.results[0]
    type = get_shaped_type(result)
    identity_type = MemRefType(type.element_type, type.shape, memory_space=type.memory_space)
    buffer = builder.allocate(identity_type, builder.sizes.infer_shape(result))
    builder.copy(op.operands[0], buffer)
    return builder.cast(buffer, type)


def _lower_reshape(op: Operation, builder: IRBuilder) -> SSAValue:
    source, result = op.operands[0], op.results[0]
    shape = builder.sizes.infer_shape(result)
    source_count, result_count = (
        Size.from_product(builder.sizes.infer_shape(source)),
        Size.from_product(shape),
    )
    builder.require_equal(
        source_count, result_count, "tensor.reshape must keep the number of elements"
    )
    return builder.reshape(source, shape, result.type)


def _emit_elementwise(
    inputs: Sequence[SSAValue], like: SSAValue, body: Callable[..., SSAValue], builder: IRBuilder
) -> SSAValue:
    loops = range(len(get_static_shape(like)))
    return builder.create_generic(
        [(v, loops) for v in inputs], (_create_empty_like(like, builder), loops), body
    )


def _lower_elementwise(op: Operation, builder: IRBuilder) -> SSAValue:
    def emit_scalar_op(*elements: SSAValue) -> SSAValue:
        op_class = arith.BitcastOp if op.name == "tensor.bitcast" else type(op)
        return builder.insert_value(
            op_class.create(
                operands=elements[:-1],
                result_types=[elements[-1].type],
                properties=dict(op.properties),
                attributes=dict(op.attributes),
            )
        )

    return _emit_elementwise(op.operands, op.results[0], emit_scalar_op, builder)


def _lower_generate(op: Operation, builder: IRBuilder) -> SSAValue:
    def emit_element(_: SSAValue) -> SSAValue:
        body = op.regions[0].block
        return builder.inline(
            body, *(builder.insert_value(linalg.IndexOp(a.index)) for a in body.args)
        )

    return _emit_elementwise((), op.results[0], emit_element, builder)


def get_padding_value(op: Operation) -> SSAValue:
    return get_terminator(op.regions[0].block).operands[0]


def _is_uniform_pad(op: Operation, sizes: Sizes) -> bool:
    """Returns whether `op` pads with a single value and has no negative amounts."""
    value, body = get_padding_value(op), op.regions[0].block
    amounts = (
        amount for side in get_mixed_lists(op, "static_low", "static_high") for amount in side
    )
    return (
        all(isinstance(inner, arith.ConstantOp) for inner in body.ops if inner.next_op)
        and (isinstance(value, OpResult) or value.owner is not body)
        and all(
            sizes.compute_interval(amount).is_within(0)
            for amount in sizes.run_rule(infer_sizes(amounts))
        )
    )


def _lower_pad(op: Operation, builder: IRBuilder) -> SSAValue:
    """Lowers a general pad to its generated padding with a slice of the source inserted.

    A negative amount crops: element `i` is the source's element `i - low`, if that exists.
    """
    sizes, source, algebra = builder.sizes, op.operands[0], builder.sizes.algebra
    low = sizes.run_rule(infer_sizes(get_mixed_lists(op, "static_low", "static_high")[0]))
    source_offsets, result_offsets, copied_sizes = [], [], []
    for amount, source_size, result_size in zip(
        low, sizes.infer_shape(source), sizes.infer_shape(op.results[0])
    ):
        source_offsets.append(
            algebra.make_min(algebra.make_max(-amount, Size.from_value(0)), source_size)
        )
        result_offsets.append(
            algebra.make_min(algebra.make_max(amount, Size.from_value(0)), result_size)
        )
        copied_sizes.append(
            algebra.make_min(source_size - source_offsets[-1], result_size - result_offsets[-1])
        )
    if 0 in copied_sizes:
        return _lower_generate(op, builder)
    extents, ones = builder.materialize_mixed(copied_sizes), [1] * len(copied_sizes)
    type = TensorType(get_shaped_type(source).element_type, to_static_shape(copied_sizes))
    source_slice = builder.insert_value(
        create_slice_op(
            tensor.ExtractSliceOp,
            [source],
            [builder.materialize_mixed(source_offsets), extents, ones],
            type,
        )
    )
    padding = _lower_generate(op, builder)
    offsets = builder.materialize_mixed(result_offsets)
    return builder.insert_value(
        create_slice_op(
            tensor.InsertSliceOp, [source_slice, padding], [offsets, extents, ones], padding.type
        )
    )
