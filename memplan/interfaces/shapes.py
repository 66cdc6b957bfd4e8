"""Describes the result shapes of ops, and reads the parameters of slices and reshapes."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from xdsl.dialects import arith, bufferization, memref, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, MemRefType
from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from memplan.dialects.memo import cache_by_identity
from memplan.dialects.memory import AllocTensorOp
from memplan.dialects.values import get_shape
from memplan.interfaces.op_interface import OpInterface

IntOrValue = int | SSAValue
DimOp = tensor.DimOp | memref.DimOp
ShapeDescription = Callable[[Any], SSAValue | Sequence[IntOrValue] | None]

_SHAPES = OpInterface[ShapeDescription](unregistered=True)


def describe_shape(*ops: type[Operation] | str) -> Callable[[ShapeDescription], ShapeDescription]:
    """Returns a decorator that registers a function that describes the shape of a result of `ops`.

    The function returns the operand with the same shape, a list of sizes (integers or `index`
    operands), or None if the shape is unknown.
    """
    return _SHAPES.attach(*ops)


def get_described_shape(result: OpResult) -> SSAValue | Sequence[IntOrValue] | None:
    description = _SHAPES.lookup(result.op)
    return description(result) if description else None


def get_shape_source(result: OpResult) -> SSAValue | None:
    """Returns the operand whose shape `result` always has, or None."""
    shape = get_described_shape(result)
    return shape if isinstance(shape, SSAValue) else None


def get_mixed_lists(op: Operation, *names: str, skip: int = 0) -> list[list[IntOrValue]]:
    """Returns the array properties `names`, with each dynamic entry replaced by its operand.

    Those operands are the last ones of `op`, before `skip` trailing operands.
    """
    lists = [get_integer_array(op, name) for name in names]
    count = sum(entries.count(DYNAMIC_INDEX) for entries in lists)
    if not count:
        return cast("list[list[IntOrValue]]", lists)
    dynamic = iter(op.operands[len(op.operands) - skip - count :])
    return [[next(dynamic) if e == DYNAMIC_INDEX else e for e in entries] for entries in lists]


def get_slice_parameters(op: Operation) -> list[list[IntOrValue]]:
    """Returns the offsets, sizes and strides of the slice `op`."""
    return get_mixed_lists(op, "static_offsets", "static_sizes", "static_strides")


def compute_kept_axes(
    sizes: Sequence[IntOrValue],
    shape: Sequence[int],
    strides: Sequence[int | None] = (),
    result_strides: Sequence[int | None] = (),
) -> list[int]:
    """The axes of a slice of `sizes` that remain in a result of `shape`, by MLIR's rule.

    Only an axis of static size 1 can be dropped. Among adjacent ones, those whose `strides` appear
    in `result_strides` remain (None is a dynamic stride). Without strides, the outermost remain.
    """
    axes, positions = range(len(sizes)), range(len(shape))
    # MLIR compares strides only if an outer one is static, and then drops outer axes first.
    if any(stride is not None for stride in (*strides[:-1], *result_strides[:-1])):
        kept: list[int] = []
        for axis in reversed(axes):
            position = len(shape) - 1 - len(kept)
            is_unit = position in positions and shape[position] == 1
            if sizes[axis] != 1 or (is_unit and result_strides[position] == strides[axis]):
                kept.insert(0, axis)
        if [sizes[axis] == 1 for axis in kept] == [size == 1 for size in shape]:
            return kept
    kept = []
    for axis in axes:
        if sizes[axis] != 1 or (len(kept) in positions and shape[len(kept)] == 1):
            kept.append(axis)
    return kept


def get_kept_axes(op: Operation) -> list[int]:
    """Returns the source dimension of each result dimension of a subview or an `extract_slice`."""
    source, result = op.operands[0].type, op.results[0].type
    sizes, shape = get_integer_array(op, "static_sizes"), get_shape(op.results[0])
    if len(sizes) == len(shape):
        return list(range(len(shape)))
    if isinstance(source, MemRefType) and isinstance(result, MemRefType):
        source_strides, result_strides = source.get_strides(), result.get_strides()
        if source_strides and result_strides:
            strides = [
                None if stride is None or step == DYNAMIC_INDEX else stride * step
                for stride, step in zip(source_strides, get_integer_array(op, "static_strides"))
            ]
            return compute_kept_axes(sizes, shape, strides, result_strides)
    return compute_kept_axes(sizes, shape)


def get_integer_array(op: Operation, name: str) -> list[int]:
    return list(_decode_integer_array(op.properties[name]))


@cache_by_identity
def _decode_integer_array(attribute: Attribute) -> tuple[int, ...]:
    assert isinstance(attribute, DenseArrayBase)
    return tuple(map(int, attribute.iter_values()))


def get_reassociation(op: Operation) -> list[list[int]]:
    """Returns the groups of axes of a `collapse_shape` or an `expand_shape`."""
    groups: Any = op.properties["reassociation"]
    return [[axis.value.data for axis in group.data] for group in groups.data]


@describe_shape(tensor.CastOp, "tensor.bitcast", memref.CastOp, "memref.assume_alignment")
@describe_shape(memref.MemorySpaceCastOp, bufferization.CloneOp)
@describe_shape(bufferization.ToBufferOp, bufferization.ToTensorOp, "arith.*", "math.*")
def _get_source_operand(result: OpResult) -> SSAValue | None:
    return next(iter(result.op.operands), None)


@describe_shape(tensor.InsertOp, tensor.InsertSliceOp, "tensor.scatter")
@describe_shape(bufferization.MaterializeInDestinationOp)
def _get_destination_operand(result: OpResult) -> SSAValue:
    return result.op.operands[1]


@describe_shape("linalg.*", "tm_tensor.*", "scf.forall")
def _get_output_operand(result: OpResult) -> SSAValue | None:
    position = len(result.op.operands) - len(result.op.results) + result.index
    return result.op.operands[position] if position >= 0 else None


@describe_shape(arith.SelectOp)
def _describe_select_shape(result: OpResult) -> None:
    """Overrides `arith.*`, because the condition may be a scalar. Size inference joins the arms."""


@describe_shape(memref.AllocOp, memref.AllocaOp)
def _get_sizes_from_leading_operands(result: OpResult) -> list[IntOrValue]:
    return _fill_dynamic_sizes(result, result.op.operands)


@describe_shape(bufferization.AllocTensorOp)
def _get_alloc_tensor_shape(result: Any) -> SSAValue | list[IntOrValue]:
    return result.op.copy or _fill_dynamic_sizes(result, result.op.operands)


@describe_shape(tensor.EmptyOp, "tensor.generate", tensor.SplatOp, AllocTensorOp)
@describe_shape(memref.ViewOp, "memref.realloc")
def _get_sizes_from_trailing_operands(result: OpResult) -> list[IntOrValue]:
    return _fill_dynamic_sizes(
        result, result.op.operands[-get_shape(result).count(DYNAMIC_INDEX) :]
    )


@describe_shape(tensor.ExtractSliceOp, memref.SubviewOp)
def _get_slice_result_sizes(result: OpResult) -> list[IntOrValue]:
    return _fill_dynamic_sizes(
        result, [size for size in get_slice_parameters(result.op)[1] if not isinstance(size, int)]
    )


@describe_shape(memref.ReinterpretCastOp)
def _get_declared_sizes(result: OpResult) -> list[IntOrValue]:
    return get_slice_parameters(result.op)[1]


def _fill_dynamic_sizes(result: OpResult, dynamic: Sequence[SSAValue]) -> list[IntOrValue]:
    dynamic_sizes = iter(dynamic)
    return [next(dynamic_sizes) if size == DYNAMIC_INDEX else size for size in get_shape(result)]
