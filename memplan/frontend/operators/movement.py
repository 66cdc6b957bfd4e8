"""Data movement operators: reshapes, transposes, slices, concatenation and padding."""

from collections.abc import Sequence
from typing import Literal

from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, IndexType
from xdsl.dialects.utils import split_dynamic_index_list

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.scalars import Operand, Scalar, clamp, maximum, where
from memplan.frontend.operators.sizes import (
    Dimension,
    is_nonnegative_extent,
    max_size,
    min_size,
    require,
    to_extent,
    unify_shapes,
    unify_sizes,
)
from memplan.frontend.operators.tensors import (
    Point,
    Tensor,
    compute,
    create_full,
    create_tensor_type,
    from_elements,
    insert_items,
    replace_item,
)
from memplan.passes.shaped_ops import to_static_shape

PadMode = Literal["edge", "reflect", "symmetric", "wrap"]


def reshape(x: Tensor, shape: Sequence[Dimension]) -> Tensor:
    sizes = tuple(map(Size.from_value, shape))
    if sizes == x.shape:
        return x
    unify_sizes(
        x.element_count,
        Size.from_product(sizes),
        "the counts of elements before and after a reshape",
    )
    if 0 in sizes or 0 in x.shape:
        return create_full(sizes, Scalar.from_value(0, x.dtype))
    is_static = DYNAMIC_INDEX not in to_static_shape(sizes)
    known_elements = (
        x.known_elements.reshape(to_static_shape(sizes))
        if x.known_elements is not None and is_static
        else None
    )
    if known_elements is not None and x.is_small:
        return Tensor(x.dtype, sizes, known_elements=known_elements)
    value = get_builder().reshape(x.value, sizes, create_tensor_type(x.dtype, sizes))
    if value is x.value:
        return Tensor(x.dtype, sizes, value)
    result = Tensor.from_value(value, x.dtype, sizes)
    result.known_elements, result.reshape_source = known_elements, x if x.is_small else None
    return result


def flatten(x: Tensor, axis: int) -> Tensor:
    """Reshapes `x` to a matrix whose columns span the axes from `axis` on."""
    return reshape(x, [Size.from_product(x.shape[:axis]), Size.from_product(x.shape[axis:])])


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    return reshape(x, insert_items(x.shape, axis, 1))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """Permutes the axes: axis `i` of the result is axis `order[i]` of `x`."""
    if sorted(order) != list(range(x.rank)):
        raise MemplanError(f"expected a permutation of {x.rank} axes, but got {list(order)}")
    if list(order) == sorted(order):
        return x
    shape = [x.shape[axis] for axis in order]
    return compute(shape, lambda point: x[[point[order.index(axis)] for axis in range(x.rank)]])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    return transpose(x, insert_items(replace_item(range(x.rank), source), destination, source))


def narrow(x: Tensor, axis: int, start: Operand, count: Dimension, step: Operand = 1) -> Tensor:
    """Slices `count` elements along `axis`, from `start` by `step`. All must be in bounds."""
    if (
        Scalar.from_value(start).constant_value == 0
        and Scalar.from_value(step).constant_value == 1
        and count == x.shape[axis]
    ):
        return x
    shape = replace_item(x.shape, axis, count)
    return compute(shape, lambda point: x[replace_item(point, axis, point[axis] * step + start)])


def select(x: Tensor, axis: int, index: Operand) -> Tensor:
    """Returns the slice at `index`, which must be in bounds, with `axis` removed."""
    return compute(replace_item(x.shape, axis), lambda point: x[insert_items(point, axis, index)])


def flip(x: Tensor, axis: int) -> Tensor:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Tensor, axis: int, sizes: Sequence[Dimension]) -> list[Tensor]:
    unify_sizes(sum(sizes), x.shape[axis], "the sum of the parts and the whole")
    return [narrow(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    paired = [size for pair in zip(repeats, x.shape, strict=True) for size in pair]
    copies = compute(paired, lambda point: x[point[1::2]])
    return reshape(copies, [count * size for count, size in zip(repeats, x.shape)])


def concatenate(operands: Sequence[Tensor], axis: int) -> Tensor:
    dtype, other_sizes = operands[0].dtype, replace_item(operands[0].shape, axis)
    for operand in operands:
        other_sizes = unify_shapes(
            other_sizes, replace_item(operand.shape, axis), "the other sizes of the parts"
        )
    shape = insert_items(
        other_sizes, axis, sum((operand.shape[axis] for operand in operands), Size.from_value(0))
    )
    operands = [operand for operand in operands if operand.shape[axis] != 0]
    if 0 in shape:
        return create_full(shape, Scalar.from_value(0, dtype))
    if len(operands) == 1:
        return operands[0]
    is_known = [operand.known_elements is not None for operand in operands]
    # Folding a shape vector preserves its known sizes, even if others depend on data.
    foldable = all(is_known) or (any(is_known) and dtype.kind == "i" and len(shape) == 1)
    if foldable and Tensor(dtype, shape).is_small and all(operand.is_small for operand in operands):
        rows, elements = Size.from_product(shape[:axis]).constant or 0, list[Scalar]()
        element_lists = [operand.list_elements() for operand in operands]
        for row in range(rows):
            for source in element_lists:
                elements += source[row * len(source) // rows : (row + 1) * len(source) // rows]
        return from_elements(elements, dtype, shape)
    builder = get_builder()
    types = (
        create_tensor_type(dtype, replace_item(shape, axis, operand.shape[axis]))
        for operand in operands
    )
    values = [builder.cast(operand.value, type) for operand, type in zip(operands, types)]
    op = tensor.ConcatOp(values, axis, create_tensor_type(dtype, shape))
    return Tensor.from_value(builder.insert_value(op), dtype, shape)


def stack(operands: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([unsqueeze(operand, axis) for operand in operands], axis)


def pad(
    x: Tensor, low: Sequence[Dimension], high: Sequence[Dimension], fill_value: Operand
) -> Tensor:
    """Pads each axis by `low` before and `high` after. A negative amount crops."""
    before, after = [list(map(Size.from_value, side)) for side in (low, high)]
    if not any(amount != 0 for amount in (*before, *after)):
        return x
    value = Scalar.from_value(fill_value, x.dtype)
    shape = [
        to_extent(Scalar.from_value(n) + a + b)
        for n, a, b in zip(x.shape, before, after, strict=True)
    ]
    if 0 in x.shape or 0 in shape:
        return create_full(shape, value)
    builder, amounts = get_builder(), [a.constant for a in (*before, *after)]
    if (x.known_elements is not None and x.is_small) or any(
        (amount or 0) < 0 for amount in amounts
    ):

        def read_element(point: Point) -> Scalar:
            return read_padded(x, [index - a for index, a in zip(point, before)], value)

        if all((amount or 0) <= 0 and amount is not None for amount in amounts):
            return compute(shape, lambda point: x[[index - a for index, a in zip(point, before)]])
        if x.is_small:
            return compute(shape, read_element)
    (static_low, dynamic_low), (static_high, dynamic_high) = (
        split_dynamic_index_list(
            [builder.materialize_size(amount) for amount in side], DYNAMIC_INDEX
        )
        for side in (before, after)
    )
    padding_value, source = value.emit(), x.value
    region = builder.build_region([IndexType()] * x.rank, lambda *_: tensor.YieldOp(padding_value))
    type = create_tensor_type(x.dtype, shape)
    op = tensor.PadOp(source, dynamic_low, dynamic_high, region, static_low, static_high, type)
    return Tensor.from_value(builder.insert_value(op), x.dtype, shape)


def read_padded(x: Tensor, point: Sequence[Scalar], fill_value: Operand) -> Scalar:
    """Reads `x[point]`, or returns `fill_value` if `point` is out of bounds."""
    inside = Scalar.from_value(True)
    for index, size in zip(point, x.shape):
        inside &= (index >= 0) & (index < size)
    return where(inside, x[[clamp(i, 0, n - 1) for i, n in zip(point, x.shape)]], fill_value)


def pad_with_mode(x: Tensor, low: Sequence[Size], high: Sequence[Size], mode: PadMode) -> Tensor:
    """Pads `x` with its own elements, as `mode` selects. Negative amounts crop first."""
    if not all(map(is_nonnegative_extent, (*low, *high))):
        before, after = ([min_size(amount, 0) for amount in side] for side in (low, high))
        x = pad(x, before, after, 0)
        low, high = ([to_extent(maximum(amount, 0)) for amount in side] for side in (low, high))
    for size, a, b in zip(x.shape, low, high, strict=True):
        require(
            (Scalar.from_value(size) > 0) | Scalar.from_value(a + b).eq(0),
            "expected elements to pad with",
        )

    def compute_source_index(index: Scalar, size: Size, a: Size, b: Size) -> Scalar:
        return index if a == b == 0 else map_padding_index(index - a, size, mode)

    shape = [size + a + b for size, a, b in zip(x.shape, low, high)]
    return compute(
        shape, lambda point: x[list(map(compute_source_index, point, x.shape, low, high))]
    )


def map_padding_index(index: Scalar, size: Size, mode: PadMode) -> Scalar:
    """Maps a possibly out-of-bounds `index` into an axis of `size`, by the padding `mode`."""
    if mode == "edge":
        return clamp(index, 0, size - 1)
    if mode == "wrap":
        return index % max_size(size, 1)
    edge_repeats = int(mode == "symmetric")  # symmetric mode repeats the edge element
    period = max_size(2 * (size - 1 + edge_repeats), 1)
    offset = index % period
    return where(offset < size, offset, -offset + (period - edge_repeats))
