"""Size rules for the dynamic dimensions of op results.

A rule is a generator: it yields each quantity that it needs, is sent that quantity's size, and
returns its result. The solver runs rules on an explicit stack, so long programs cause no deep
recursion.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

from xdsl.dialects import memref, tensor
from xdsl.dialects.builtin import (
    ShapedType,
)
from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.memo import cache_by_identity
from memplan.interfaces.op_interface import OpInterface
from memplan.interfaces.shapes import (
    IntOrValue,
    get_described_shape,
    get_mixed_lists,
    get_reassociation,
)


class Quantity(NamedTuple):
    """An integer to infer: the scalar `value` itself if `selector` is None.

    An int `selector` selects a dimension of `value`, and a tuple selects an element.
    """

    value: SSAValue
    selector: int | tuple[int, ...] | None = None


type Rule[T] = Generator[Quantity, Size, T]

_DIMENSION_RULES = OpInterface[Callable[[Any, int], Rule[Size]]]()
"""Rules for the ops whose result dimensions need arithmetic. Each takes an op and an axis."""


def is_ranked(value: SSAValue) -> bool:
    return _get_type_shape(value.type) is not None


def get_static_shape(value: SSAValue) -> tuple[int, ...]:
    shape = _get_type_shape(value.type)
    assert shape is not None
    return shape


@cache_by_identity
def _get_type_shape(value_type: Attribute) -> tuple[int, ...] | None:
    return value_type.get_shape() if isinstance(value_type, ShapedType) else None


def infer_sizes(entries: Iterable[IntOrValue | Quantity]) -> Rule[list[Size]]:
    """Returns the size of each of `entries`: an integer, an SSA value or a quantity."""
    sizes: list[Size] = []
    for entry in entries:
        if isinstance(entry, int):
            sizes.append(Size.from_value(entry))
        else:
            sizes.append((yield entry if isinstance(entry, Quantity) else Quantity(entry)))
    return sizes


def infer_result_dimension(result: OpResult, axis: int) -> Rule[Size | None]:
    if rule := _DIMENSION_RULES.lookup(result.op):
        return (yield from rule(result.op, axis))
    shape = get_described_shape(result)
    if isinstance(shape, SSAValue):
        return (yield Quantity(shape, axis)) if is_ranked(shape) else None
    return None if shape is None else (yield from infer_sizes([shape[axis]]))[0]


@_DIMENSION_RULES.attach(tensor.CollapseShapeOp, memref.CollapseShapeOp)
def _infer_collapse_dimension(op: Operation, axis: int) -> Rule[Size]:
    source_dims = (Quantity(op.operands[0], inner) for inner in get_reassociation(op)[axis])
    return Size.from_product((yield from infer_sizes(source_dims)))


@_DIMENSION_RULES.attach(tensor.ExpandShapeOp, memref.ExpandShapeOp)
def _infer_expand_dimension(op: Operation, axis: int) -> Rule[Size]:
    """Prefers the source's extent to `output_shape`, which the program may have recomputed."""
    (shape,) = get_mixed_lists(op, "static_output_shape")
    index, group = next(entry for entry in enumerate(get_reassociation(op)) if axis in entry[1])
    others = Size.from_product(
        (yield from infer_sizes(shape[other] for other in group if other != axis))
    )
    if others.constant:
        quotient = (yield Quantity(op.operands[0], index)).divide_exactly(others)
        if quotient is not None:
            return quotient
    return (yield from infer_sizes([shape[axis]]))[0]


@_DIMENSION_RULES.attach(tensor.ReshapeOp)
def _infer_reshape_dimension(op: tensor.ReshapeOp, axis: int) -> Rule[Size]:
    return (yield Quantity(op.shape, (axis,)))


@_DIMENSION_RULES.attach(tensor.PadOp)
def _infer_pad_dimension(op: tensor.PadOp, axis: int) -> Rule[Size]:
    low, high = get_mixed_lists(op, "static_low", "static_high")
    addends = (low[axis], Quantity(op.source, axis), high[axis])
    return sum((yield from infer_sizes(addends)), Size.from_value(0))


@_DIMENSION_RULES.attach(tensor.ConcatOp)
def _infer_concat_dimension(op: tensor.ConcatOp, axis: int) -> Rule[Size]:
    sizes = yield from infer_sizes(Quantity(operand, axis) for operand in op.operands)
    if axis == op.dim.value.data:
        return sum(sizes, Size.from_value(0))
    return next((size for size in sizes if size.constant is not None), sizes[0])


@_DIMENSION_RULES.attach("memref.transpose")
def _infer_transpose_dimension(op: Any, axis: int) -> Rule[Size]:
    return (yield Quantity(op.operands[0], op.permutation.data.results[axis].position))
