"""Size rules for the elements of shape tensors: small tensors in which exporters compute shapes."""

from functools import reduce
from itertools import product
from math import prod

from xdsl.dialects import affine, arith, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, AffineMapAttr, FloatAttr, TensorType
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr

from memplan.analysis.sizes.algebra import Algebra
from memplan.analysis.sizes.integers import (
    ScalarOpSpec,
    evaluate_map,
    evaluate_scalar,
    is_integer,
    is_scalar_op,
    wrap_integer,
)
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import Quantity, Rule, get_static_shape, infer_sizes, is_ranked
from memplan.dialects.arrays import attribute_to_array
from memplan.dialects.structured import Structured, as_structured
from memplan.interfaces.shapes import DimOp, get_slice_parameters

MAX_SHAPE_TENSOR_ELEMENTS = 16
"""The maximum element count of a tensor that is analyzed as a shape tensor."""

Index = tuple[int, ...]
_RESHAPES = ("tensor.cast", "tensor.reshape", "tensor.collapse_shape", "tensor.expand_shape")


def infer_scalar_result(algebra: Algebra, op: Operation, operands: list[Size]) -> Rule[Size | None]:
    """Returns the scalar result of `op`, given the sizes of its scalar `operands`, or None."""
    if is_scalar_op(op):
        return evaluate_scalar(algebra, ScalarOpSpec.from_op(op), operands)
    if op.name in ("affine.apply", "affine.min", "affine.max"):
        map = op.properties["map"]
        assert isinstance(map, AffineMapAttr)
        combine = algebra.make_min if isinstance(op, affine.MinOp) else algebra.make_max
        return reduce(combine, evaluate_map(algebra, map.data, operands))
    index = _to_constants(operands)
    if index is None:
        return None
    if isinstance(op, DimOp) and 0 <= index[0] < (_get_rank(op.operands[0]) or 0):
        return (yield Quantity(op.operands[0], index[0]))
    if (
        op.name in ("tensor.rank", "memref.rank")
        and (rank := _get_rank(op.operands[0])) is not None
    ):
        return Size.from_value(rank)
    if isinstance(op, tensor.ExtractOp):
        shape = yield from infer_small_shape(op.operands[0])
        if shape is not None and all(0 <= i < size for i, size in zip(index, shape)):
            return (yield Quantity(op.operands[0], index))
    return None


def get_scalar_operands(op: Operation) -> list[SSAValue]:
    return [operand for operand in op.operands if not hasattr(operand.type, "element_type")]


def _get_rank(value: SSAValue) -> int | None:
    return len(get_static_shape(value)) if is_ranked(value) else None


def _to_constants(sizes: list[Size]) -> Index | None:
    constants = tuple(size.constant for size in sizes if size.constant is not None)
    return constants if len(constants) == len(sizes) else None


def infer_small_shape(value: SSAValue) -> Rule[Index | None]:
    """Returns the shape of the tensor `value`, if it is constant and small enough to analyze."""
    if not isinstance(value.type, TensorType):
        return None
    shape = get_static_shape(value)
    if DYNAMIC_INDEX in shape:
        shape = _to_constants(
            (yield from infer_sizes(Quantity(value, a) for a in range(len(shape))))
        )
    return shape if shape is not None and 0 <= prod(shape) <= MAX_SHAPE_TENSOR_ELEMENTS else None


def enumerate_indices(shape: Index) -> list[Index]:
    return list(product(*map(range, shape)))


def infer_tensor_element(algebra: Algebra, result: OpResult, index: Index) -> Rule[Size | None]:
    """Returns the element at `index` of the shape tensor `result`, or None if it is unknown."""
    op = result.op
    shape = yield from infer_small_shape(result)
    if shape is None or index not in enumerate_indices(shape):
        return None
    position = enumerate_indices(shape).index(index)
    if isinstance(op, arith.ConstantOp):
        return _evaluate_constant_element(algebra, op, index)
    if isinstance(op, tensor.FromElementsOp | tensor.SplatOp):
        return (
            yield Quantity(op.operands[position if isinstance(op, tensor.FromElementsOp) else 0])
        )
    if op.name in _RESHAPES:
        source = yield from infer_small_shape(op.operands[0])
        if source is not None and prod(source) == prod(shape):
            return (yield Quantity(op.operands[0], enumerate_indices(source)[position]))
    if isinstance(op, tensor.ExtractSliceOp | tensor.InsertSliceOp):
        return (yield from _infer_slice_element(op, index, position))
    if isinstance(op, tensor.InsertOp):
        written = _to_constants((yield from infer_sizes(op.indices)))
        if written is not None:
            return (yield Quantity(op.scalar) if written == index else Quantity(op.dest, index))
    if isinstance(op, tensor.ConcatOp):
        return (yield from _infer_concat_element(op, index))
    if (nest := as_structured(op)) is not None:
        return (yield from _infer_linalg_element(algebra, nest, result.index, index))
    return None


def _evaluate_constant_element(algebra: Algebra, op: arith.ConstantOp, index: Index) -> Size | None:
    assert isinstance(op.result.type, TensorType)
    type, value = op.result.type.element_type, attribute_to_array(op.value)[index].item()
    if is_integer(type):
        return wrap_integer(int(value), type)
    if not isinstance(value, float):
        return None
    return evaluate_scalar(
        algebra, ScalarOpSpec.from_op(arith.ConstantOp(FloatAttr(value, type))), ()
    )


def _infer_slice_element(op: Operation, index: Index, position: int) -> Rule[Size | None]:
    """Infers an element of a slice op's result. `position` is the row-major offset of `index`."""
    lists: list[Index] = []
    for entries in get_slice_parameters(op):
        if (constants := _to_constants((yield from infer_sizes(entries)))) is None:
            return None
        lists.append(constants)
    offsets, sizes, strides = lists
    source_shape = yield from infer_small_shape(op.operands[0])
    if source_shape is None or prod(sizes) > MAX_SHAPE_TENSOR_ELEMENTS:
        return None
    covered = [
        tuple(o + i * s for o, i, s in zip(offsets, point, strides))
        for point in enumerate_indices(sizes)
    ]
    if isinstance(op, tensor.ExtractSliceOp):
        return (yield Quantity(op.source, covered[position]))
    if index in covered:
        return (
            yield Quantity(op.operands[0], enumerate_indices(source_shape)[covered.index(index)])
        )
    return (yield Quantity(op.operands[1], index))


def _infer_concat_element(op: tensor.ConcatOp, index: Index) -> Rule[Size | None]:
    axis, operand_index = op.dim.value.data, list(index)
    for operand in op.operands:
        if (shape := (yield from infer_small_shape(operand))) is None:
            break
        if operand_index[axis] < shape[axis]:
            return (yield Quantity(operand, tuple(operand_index)))
        operand_index[axis] -= shape[axis]
    return None


def _infer_linalg_element(
    algebra: Algebra, nest: Structured, output: int, index: Index
) -> Rule[Size | None]:
    """Evaluates the body of `nest` at each iteration that writes element `index` of `output`."""
    points = yield from enumerate_loop_points(nest)
    if points is None:
        return None
    output_map = nest.maps[len(nest.inputs) + output]
    points = [point for point in points if output_map.eval(point, ()) == index]
    if len(points) > 1 and len(nest.outputs) > 1:
        return None
    value = None
    for point in points:
        carried = {} if value is None else {nest.body.args[-1]: value}
        values = yield from evaluate_body(algebra, nest, point, carried)
        if values is None:
            return None
        assert nest.body.last_op is not None
        yielded = nest.body.last_op.operands[output]
        value = values[yielded] if yielded in values else (yield Quantity(yielded))
    return value


def enumerate_loop_points(nest: Structured) -> Rule[list[Index] | None]:
    """Returns every point of the iteration space of `nest`, if it is constant and small."""
    extents: dict[int, int] = {}
    for operand, map in zip((*nest.inputs, *nest.outputs), nest.maps):
        shape = () if _get_rank(operand) is None else (yield from infer_small_shape(operand))
        if shape is None or map.num_symbols:
            return None
        for expression, size in zip(map.results, shape):
            if isinstance(expression, AffineDimExpr):
                extents[expression.position] = size
    loops = tuple(size for _, size in sorted(extents.items()))
    return (
        enumerate_indices(loops)
        if len(loops) == len(nest.reductions) and prod(loops) <= MAX_SHAPE_TENSOR_ELEMENTS
        else None
    )


def evaluate_body(
    algebra: Algebra, nest: Structured, point: Index, initial_values: dict[SSAValue, Size]
) -> Rule[dict[SSAValue, Size] | None]:
    """Returns the size of each value in `nest`'s body at `point`, or None if any is unknown."""
    values = dict(initial_values)
    for argument, operand, map in zip(nest.body.args, (*nest.inputs, *nest.outputs), nest.maps):
        if argument.first_use is not None and argument not in values:
            index = None if _get_rank(operand) is None else map.eval(point, ())
            values[argument] = yield Quantity(operand, index)
    for op in nest.body.ops:
        if isinstance(op, linalg.IndexOp):
            values[op.results[0]] = Size.from_value(point[op.dim.value.data])
        elif op.results:
            operands: list[Size] = []
            for operand in get_scalar_operands(op):
                operands.append(values[operand] if operand in values else (yield Quantity(operand)))
            if (size := (yield from infer_scalar_result(algebra, op, operands))) is None:
                return None
            values[op.results[0]] = size
    return values
