"""Converters that create, query and rearrange tensors. Only CONCATENATION rescales integers."""

from collections.abc import Sequence
from math import prod

import numpy as np
import tflite

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators import indexing, movement
from memplan.frontend.operators.elementwise import broadcast_shape, broadcast_to, cast, map_elements
from memplan.frontend.operators.fixed_point import saturate_cast
from memplan.frontend.operators.scalars import (
    FLOAT32,
    INT32,
    INT64,
    Scalar,
    call_math,
    clamp,
    where,
)
from memplan.frontend.operators.sizes import (
    Dimension,
    floor_divide,
    max_size,
    normalize_axis,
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
    create_index_vector,
    replace_item,
)
from memplan.frontend.tflite.converters import (
    Node,
    Operand,
    converts,
    expect_same_quantisation,
    expect_same_type,
    expect_types,
    get_constant_integers,
    get_indices,
    has_same_quantisation,
)


def _get_sizes(x: Tensor) -> list[Size]:
    return list(map(to_extent, get_indices(x)))


def _divide_exactly(size: Dimension, divisor: int, description: str) -> Size:
    """Returns `size // divisor`, and requires a zero remainder. Errors name `size` by
    `description`.
    """
    if divisor < 1:
        raise MemplanError(f"expected a positive divisor of {description}, but got {divisor}")
    quotient = floor_divide(size, divisor)
    require(
        Scalar.from_value(quotient * divisor).eq(size),
        f"expected {description} to be a multiple of {divisor}",
    )
    return quotient


def _expect_at_most_one_wildcard(sizes: Sequence[Scalar]) -> None:
    count = sum((size.eq(-1).astype(INT64) for size in sizes), Scalar.from_value(0))
    require(count <= 1, "expected at most one size of -1")


@converts("RESHAPE")
def _reshape(
    node: Node, x: Operand, shape: Operand | None = None, *, new_shape: Sequence[int] = ()
) -> Tensor:
    if shape and shape.rank == 1:
        sizes = get_indices(shape)
    elif list(new_shape) == [0] and x.element_count == 1:  # the legacy encoding of a scalar
        sizes = []
    else:
        info = node.result
        sizes = [
            Scalar.from_value(size, INT64) for size in new_shape or info.signature or info.shape
        ]
    _expect_at_most_one_wildcard(sizes)
    explicit_product = Scalar.from_value(1)
    for size in sizes:
        explicit_product *= where(size.eq(-1), 1, size)
    quotient = floor_divide(x.element_count, max_size(explicit_product.to_size(), 1))
    return movement.reshape(
        x, node.resolve_shape([where(size.eq(-1), quotient, size) for size in sizes])
    )


@converts("SQUEEZE")
def _squeeze(_: Node, x: Operand, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    axes = {normalize_axis(x.rank, axis) for axis in squeeze_dims}
    for axis, size in enumerate(x.shape):
        if axis in axes:
            unify_sizes(size, 1, f"dimension {axis} and 1")
        elif not squeeze_dims and size == 1:
            axes.add(axis)
        elif not squeeze_dims:
            message = f"expected dimension {axis} not to be 1, as that would change the rank"
            require(Scalar.from_value(size).ne(1), message)
    return movement.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("EXPAND_DIMS")
def _expand_dims(node: Node, x: Operand, axis: Operand) -> Tensor:
    expect_same_quantisation(node.result, x)
    index = axis.item().astype(INT64)
    require((index >= -x.rank - 1) & (index <= x.rank), "expected an axis within the result's rank")
    index = where(index < 0, index + x.rank + 1, index)
    sizes = [
        where(index.eq(k), 1, where(index > k, Scalar.from_value(after), before))
        for k, (before, after) in enumerate(
            zip((Size.from_value(1), *x.shape), (*x.shape, Size.from_value(1)))
        )
    ]
    return movement.reshape(x, node.resolve_shape(sizes))


@converts("SHAPE")
def _shape(node: Node, x: Operand, *, out_type: int = 0) -> Tensor:
    del out_type  # The result tensor declares its own type.
    return cast(create_index_vector(x.shape), node.result.dtype)


@converts("BROADCAST_ARGS")
def _broadcast_args(_: Node, a: Operand, b: Operand) -> Tensor:
    return cast(create_index_vector(broadcast_shape(_get_sizes(a), _get_sizes(b))), a.dtype)


@converts("BROADCAST_TO")
def _broadcast_to(node: Node, x: Operand, shape: Operand) -> Tensor:
    return broadcast_to(x, node.resolve_shape(get_indices(shape)))


@converts("FILL")
def _fill(node: Node, shape: Operand, value: Operand) -> Tensor:
    expect_same_quantisation(node.result, value)
    return create_full(node.resolve_shape(get_indices(shape)), value.item())


@converts("ZEROS_LIKE")
def _zeros_like(node: Node, x: Operand) -> Tensor:
    """Emits zeros in the shape of `x`. For `int8`, TFLite Micro ignores the zero point."""
    return create_full(
        x.shape, Scalar.from_value(0 if x.dtype == np.int8 else node.result.zero_point, x.dtype)
    )


@converts("TRANSPOSE")
def _transpose(_: Node, x: Operand, order: Operand) -> Tensor:
    return movement.transpose(
        x, [normalize_axis(x.rank, axis) for axis in get_constant_integers(order, "the order")]
    )


@converts("REVERSE_V2")
def _reverse(_: Node, x: Operand, axes: Operand) -> Tensor:
    y: Tensor = x
    for axis in get_constant_integers(axes, "the axes"):
        y = movement.flip(y, normalize_axis(x.rank, axis))
    return y


@converts("CONCATENATION")
def _concatenation(node: Node, first: Operand, *others: Operand, axis: int = 0) -> Tensor:
    result, operands = node.result, [first, *others]
    expect_same_type(result, *operands)

    def rescale(x: Operand) -> Tensor:
        if has_same_quantisation(x.info, result):
            return x
        ratio = x.scale * (1 / result.scale)
        offset = np.float32(-x.zero_point) * ratio

        def rescale_element(value: Scalar) -> Scalar:
            quantized = clamp(call_math("round", value.astype(FLOAT32) * ratio + offset), -1e6, 1e6)
            return saturate_cast(quantized.astype(INT32) + result.zero_point, x.dtype)

        return map_elements(rescale_element, x)

    return movement.concatenate(list(map(rescale, operands)), normalize_axis(first.rank, axis))


@converts("PACK")
def _pack(node: Node, first: Operand, *others: Operand, axis: int, values_count: int) -> Tensor:
    unify_sizes(values_count, len(others) + 1, "values_count and the count of inputs")
    expect_same_type(first, *others)
    expect_same_quantisation(node.result, first, *others)
    return movement.stack([first, *others], normalize_axis(first.rank + 1, axis))


@converts("UNPACK")
def _unpack(node: Node, x: Operand, *, axis: int, num: int) -> list[Tensor]:
    unify_sizes(num, len(node.results), "num and the count of results")
    for result in node.results:
        expect_same_quantisation(result, x)
    axis = normalize_axis(x.rank, axis)
    slices = movement.split(x, axis, [1] * num)
    return [movement.reshape(tensor, replace_item(x.shape, axis)) for tensor in slices]


@converts("SPLIT")
def _split(node: Node, axis: Operand, x: Operand, *, num_splits: int = 0) -> list[Tensor]:
    count, axis_index = (
        len(node.results),
        normalize_axis(x.rank, *get_constant_integers(axis, "the axis")),
    )
    unify_sizes(num_splits or count, count, "num_splits and the count of results")
    size = _divide_exactly(x.shape[axis_index], count, f"dimension {axis_index}")
    return movement.split(x, axis_index, [size] * count)


@converts("SPLIT_V")
def _split_v(
    node: Node, x: Operand, sizes: Operand, axis: Operand, *, num_splits: int = 0
) -> list[Tensor]:
    axis_index, counts = (
        normalize_axis(x.rank, *get_constant_integers(axis, "the axis")),
        get_indices(sizes),
    )
    unify_sizes(num_splits or len(counts), len(counts), "num_splits and the count of sizes")
    _expect_at_most_one_wildcard(counts)
    remainder = Scalar.from_value(x.shape[axis_index]) - sum(counts, Scalar.from_value(1))
    shapes = (replace_item(x.shape, axis_index, where(n.eq(-1), remainder, n)) for n in counts)
    return movement.split(
        x,
        axis_index,
        [node.resolve_shape(shape, index)[axis_index] for index, shape in enumerate(shapes)],
    )


def _split_padding(amounts: Operand) -> tuple[list[Size], list[Size]]:
    """Splits the (low, high) pairs in `amounts` into the low and the high amounts of each axis."""
    pairs = _get_sizes(amounts)
    return pairs[::2], pairs[1::2]


@converts("PAD", "PADV2")
def _pad(node: Node, x: Operand, amounts: Operand, value: Operand | None = None) -> Tensor:
    if value:
        expect_same_type(x, value)
        expect_same_quantisation(node.result, value)
    zero = node.result.zero_point if x.dtype.name in ("int8", "uint8", "int16") else 0
    return movement.pad(x, *_split_padding(amounts), value.item() if value else zero)


@converts("MIRROR_PAD")
def _mirror_pad(node: Node, x: Operand, amounts: Operand, *, mode: int = 0) -> Tensor:
    if mode not in (tflite.MirrorPadMode.REFLECT, tflite.MirrorPadMode.SYMMETRIC):
        raise MemplanError(f"the option mode = {mode} is not supported")
    expect_same_quantisation(node.result, x)
    low, high = _split_padding(amounts)
    return movement.pad_with_mode(
        x, low, high, "reflect" if mode == tflite.MirrorPadMode.REFLECT else "symmetric"
    )


@converts("GATHER")
def _gather(_: Node, x: Operand, indices: Operand, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    axis, batch = normalize_axis(x.rank, axis), batch_dims + indices.rank * (batch_dims < 0)
    if not 0 <= batch <= min(axis, indices.rank):
        raise MemplanError(
            f"expected batch_dims from 0 to {min(axis, indices.rank)}, but got {batch}"
        )
    unify_shapes(x.shape[:batch], indices.shape[:batch], "the batches of the input and the indices")
    end = axis + indices.rank - batch

    def gather_element(output_indices: Point) -> Scalar:
        index = indexing.normalize_index(
            indices[*output_indices[:batch], *output_indices[axis:end]], x.shape[axis]
        )
        return x[*output_indices[:axis], index, *output_indices[end:]]

    return compute(replace_item(x.shape, axis, *indices.shape[batch:]), gather_element)


@converts("EMBEDDING_LOOKUP")
def _embedding_lookup(node: Node, indices: Operand, table: Operand) -> Tensor:
    rows = indexing.gather(table, indices, 0)
    if node.result.dtype == table.dtype:
        return rows
    expect_types(node.result, "float32")
    expect_types(table, "int8")
    return compute(
        rows.shape,
        lambda output_indices: (
            table.subtract_zero_point(rows[output_indices]).astype(FLOAT32) * table.scale
        ),
    )


@converts("GATHER_ND")
def _gather_nd(_: Node, x: Operand, indices: Operand) -> Tensor:
    target, shape = indexing.map_index_tuples(x, indices)
    return compute(shape, lambda output_indices: x[target(output_indices)])


@converts("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(_: Node, x: Operand, update: Operand, starts: Operand) -> Tensor:
    expect_same_type(x, update)
    for size, update_size in zip(x.shape, update.shape, strict=True):
        require(
            Scalar.from_value(update_size) <= size, "expected an update no larger than the operand"
        )
    triples = zip(starts.list_elements(), x.shape, update.shape, strict=True)
    offsets = [
        clamp(start.astype(INT64), 0, operand_size - slice_size)
        for start, operand_size, slice_size in triples
    ]
    return indexing.scatter(
        x,
        update,
        lambda output_indices: [index + start for index, start in zip(output_indices, offsets)],
    )


def _reshape_and_transpose(
    x: Tensor,
    expanded_shape: Sequence[Size | int],
    order: Sequence[int],
    shape: Sequence[Size | int],
) -> Tensor:
    """Reshapes `x` to `expanded_shape`, transposes it by `order`, and reshapes that to `shape`."""
    return movement.reshape(movement.transpose(movement.reshape(x, expanded_shape), order), shape)


@converts("DEPTH_TO_SPACE")
def _depth_to_space(_: Node, x: Operand, *, block_size: int) -> Tensor:
    batch, height, width, channels = x.shape
    depth = _divide_exactly(channels, block_size * abs(block_size), "the count of channels")
    expanded_shape = [batch, height, width, block_size, block_size, depth]
    shape = [batch, height * block_size, width * block_size, depth]
    return _reshape_and_transpose(x, expanded_shape, [0, 1, 3, 2, 4, 5], shape)


@converts("SPACE_TO_DEPTH")
def _space_to_depth(_: Node, x: Operand, *, block_size: int) -> Tensor:
    batch, *spatial_sizes, channels = x.shape
    height, width = (
        _divide_exactly(size, block_size, "each spatial dimension") for size in spatial_sizes
    )
    expanded_shape = [batch, height, block_size, width, block_size, channels]
    return _reshape_and_transpose(
        x, expanded_shape, [0, 1, 3, 2, 4, 5], [batch, height, width, channels * block_size**2]
    )


@converts("SPACE_TO_BATCH_ND")
def _space_to_batch(node: Node, x: Operand, block: Operand, amounts: Operand) -> Tensor:
    expect_same_quantisation(node.result, x)
    blocks, (low, high) = get_constant_integers(block, "the block"), _split_padding(amounts)
    image = movement.pad(
        x, [0, *low, 0], [0, *high, 0], 0 if x.is_float else node.result.zero_point
    )
    batch, *spatial_sizes, channels = image.shape
    counts = [
        _divide_exactly(size, block_size, "each padded spatial dimension")
        for size, block_size in zip(spatial_sizes, blocks, strict=True)
    ]
    paired = [n for pair in zip(counts, blocks) for n in pair]
    rank = len(paired) + 2
    order = [*range(2, rank - 1, 2), 0, *range(1, rank - 1, 2), rank - 1]
    shape = [batch * prod(blocks), *counts, channels]
    return _reshape_and_transpose(image, [batch, *paired, channels], order, shape)


@converts("BATCH_TO_SPACE_ND")
def _batch_to_space(node: Node, x: Operand, block: Operand, crops: Operand) -> Tensor:
    expect_same_quantisation(node.result, x)
    blocks, spatial_sizes = get_constant_integers(block, "the block"), x.shape[1:-1]
    count, batch = len(blocks), _divide_exactly(x.shape[0], prod(blocks), "the batch")
    order = [count, *(axis for k in range(count) for axis in (count + 1 + k, k)), 2 * count + 1]
    shape = [
        batch,
        *(size * block_size for size, block_size in zip(spatial_sizes, blocks, strict=True)),
        x.shape[-1],
    ]
    image = _reshape_and_transpose(x, [*blocks, batch, *x.shape[1:]], order, shape)
    low, high = ([0, *side, 0] for side in _split_padding(crops))
    sizes = [
        to_extent(Scalar.from_value(n) - a - b)
        for n, a, b in zip(image.shape, low, high, strict=True)
    ]
    if tuple(sizes) == image.shape:
        return image
    return compute(
        sizes,
        lambda output_indices: image[[index + start for index, start in zip(output_indices, low)]],
    )
