"""Operators with data-dependent indices."""

from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import check_choice, converts, lookup_choice, to_scalar
from memplan.frontend.operators import indexing, movement, sorting
from memplan.frontend.operators.elementwise import cast
from memplan.frontend.operators.scalars import (
    BOOL,
    FLOAT64,
    INT64,
    Scalar,
    maximum,
    minimum,
    where,
)
from memplan.frontend.operators.sizes import normalize_axis, require, to_extent, unify_shapes
from memplan.frontend.operators.tensors import Point, Tensor, compute, insert_items, replace_item

_COMBINERS = {
    "none": None,
    "add": Scalar.__add__,
    "mul": Scalar.__mul__,
    "max": maximum,
    "min": minimum,
}


@converts("Gather")
def _gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return indexing.gather(x, indices, normalize_axis(x.rank, axis))


@converts("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    point_map = indexing.map_along_axis(x, indices, normalize_axis(x.rank, axis))
    return compute(indices.shape, lambda point: x[point_map(point)])


@converts("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    point_map, shape = indexing.map_index_tuples(x, indices, batch_dims)
    return compute(shape, lambda point: x[point_map(point)])


@converts("Scatter", "ScatterElements")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    unify_shapes(indices.shape, updates.shape, "the shapes of indices and updates")
    return _scatter(
        x, updates, indexing.map_along_axis(x, indices, normalize_axis(x.rank, axis)), reduction
    )


@converts("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    point_map, shape = indexing.map_index_tuples(x, indices)
    unify_shapes(shape, updates.shape, "the shapes of the updates and of what the indices select")
    return _scatter(x, updates, point_map, reduction)


def _scatter(x: Tensor, updates: Tensor, point_map: indexing.PointMap, reduction: str) -> Tensor:
    if reduction == "mean":
        accumulator = cast(x, {"f": FLOAT64, "i": INT64}.get(x.dtype.kind, "uint64"))
        return indexing.scatter_mean(x, updates, point_map, accumulator)
    combine = lookup_choice(_COMBINERS, reduction, "reduction")
    is_logical = x.dtype == BOOL and reduction == "add"
    return indexing.scatter(x, updates, point_map, Scalar.__or__ if is_logical else combine)


@converts("TensorScatter")
def _tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    axis, wraps = (
        normalize_axis(cache.rank, axis),
        check_choice(mode, "linear circular", "mode") == "circular",
    )
    unify_shapes(
        replace_item(cache.shape, axis), replace_item(update.shape, axis), "the other sizes"
    )
    if starts:
        unify_shapes(starts.shape, cache.shape[:1], "the counts of write indices and of samples")

    def map_point(point: Point) -> Point:
        position = point[axis] + (starts[point[0]] if starts else 0)
        return replace_item(point, axis, position % cache.shape[axis] if wraps else position)

    return indexing.scatter(cache, update, map_point)


@converts("NonZero")
def _non_zero(x: Tensor) -> Tensor:
    return movement.transpose(indexing.find_nonzero(x), [1, 0])


@converts("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = movement.reshape(x, [x.element_count]) if axis is None else x
    axis, (length,) = normalize_axis(x.rank, axis or 0), condition.shape
    mask = movement.narrow(condition, 0, 0, minimum(length, x.shape[axis]).to_size())
    return indexing.compress(x, mask, axis)


@converts("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, version: int) -> Tensor:
    axis, count = normalize_axis(indices.rank + 1, axis), to_extent(depth.item().astype(INT64))
    unify_shapes(values.shape, [2], "the shape of the values and [2]")

    def compute_element(point: Point) -> Scalar:
        index = indices[replace_item(point, axis)].astype(INT64)
        index = where(index < 0, index + count, index) if version >= 11 else index
        return where(index.eq(point[axis]), values[1], values[0])

    return compute(insert_items(indices.shape, axis, count), compute_element)


@converts("ReverseSequence")
def _reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise MemplanError("expected batch_axis and time_axis to be 0 and 1, in either order")
    unify_shapes(lengths.shape, [x.shape[batch_axis]], "the counts of lengths and of sequences")

    def read_element(point: Point) -> Scalar:
        length, time = lengths[point[batch_axis]], point[time_axis]
        return x[replace_item(point, time_axis, where(time < length, length - 1 - time, time))]

    return compute(x.shape, read_element)


@converts("TopK")
def _top_k(
    x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    del sorted  # `sorted=0` permits any order, including the sorted one
    axis = normalize_axis(x.rank, axis)
    count = to_scalar(k)
    require(count <= x.shape[axis], "expected k to be no more than the size of the axis")
    return tuple(
        sorting.select_top_k(x, to_extent(count, x.shape[axis]), axis, largest=bool(largest))
    )


@converts("Unique")
def _unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    x = movement.reshape(x, [x.element_count]) if axis is None else x
    axis = normalize_axis(x.rank, axis or 0)
    rows = movement.flatten(movement.move_axis(x, axis, 0), 1)
    first_indices, inverse, counts = sorting.find_unique_rows(rows, ascending=bool(sorted))
    return indexing.gather(x, first_indices, axis), first_indices, inverse, counts
