"""Gathers and scatters. Negative indices count from the end, and all are bounds-checked."""

from collections.abc import Callable, Sequence

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators.control import emit_loop_nest, with_element
from memplan.frontend.operators.movement import narrow, reshape
from memplan.frontend.operators.reduction import Combiner, reduce_sum
from memplan.frontend.operators.scalars import INT64, Scalar, where
from memplan.frontend.operators.sizes import require, require_static, to_extent, unify_shapes
from memplan.frontend.operators.tensors import (
    Point,
    Tensor,
    compute,
    create_empty,
    create_full,
    replace_item,
)

PointMap = Callable[[Point], Sequence[Scalar]]
"""Maps a point of a scatter's updates, or of a gather's result, to a point of the data."""


def normalize_index(index: Scalar, size: Size) -> Scalar:
    """Adds `size` to a negative `index`, and checks the bounds of a known one."""
    index = index.astype(INT64)
    index = where(index < 0, index + size, index)
    if index.is_known:  # it becomes an affine index, which has no run-time bounds check
        details = (
            ""
            if index.constant_value is None or size.constant is None
            else f" for a size of {size}"
        )
        require((index >= 0) & (index < size), f"an index is out of range{details}")
    return index


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Gathers slices of `x` as `numpy.take` does: the axes of `indices` replace `axis`."""
    end = axis + indices.rank
    if indices.array is not None:
        for index in (indices.array.min(), indices.array.max()) if indices.array.size else ():
            normalize_index(Scalar.from_value(index), x.shape[axis])

    def gather_element(point: Point) -> Scalar:
        return x[
            *point[:axis], normalize_index(indices[point[axis:end]], x.shape[axis]), *point[end:]
        ]

    return compute(replace_item(x.shape, axis, *indices.shape), gather_element)


def map_along_axis(x: Tensor, indices: Tensor, axis: int) -> PointMap:
    """Returns a map that replaces coordinate `axis` of a point by `indices[point]`."""
    for other_axis, (size, limit) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other_axis != axis:
            require(
                Scalar.from_value(size) <= limit,
                "expected indices that are no larger than the data",
            )
    return lambda point: replace_item(point, axis, normalize_index(indices[point], x.shape[axis]))


def map_index_tuples(
    x: Tensor, indices: Tensor, batch_rank: int = 0
) -> tuple[PointMap, list[Size]]:
    """Returns the point map and the result shape of a GatherND or ScatterND.

    The last axis of `indices` contains coordinates into `x`, after its first `batch_rank` axes.
    """
    depth, rank = (
        require_static(indices.shape[-1], "the length of the index tuples"),
        indices.rank - 1,
    )
    if not 0 <= batch_rank <= min(rank, x.rank - depth):
        raise MemplanError(
            f"expected tuples of at most {x.rank - batch_rank} indices, but got {depth}"
        )
    unify_shapes(
        x.shape[:batch_rank], indices.shape[:batch_rank], "the batches of data and indices"
    )

    def map_point(point: Point) -> list[Scalar]:
        coordinates = (
            normalize_index(indices[*point[:rank], k], x.shape[batch_rank + k])
            for k in range(depth)
        )
        return [*point[:batch_rank], *coordinates, *point[rank:]]

    return map_point, [*indices.shape[:-1], *x.shape[batch_rank + depth :]]


def scatter(
    x: Tensor, updates: Tensor, point_map: PointMap, combine: Combiner | None = None
) -> Tensor:
    """Applies `updates` to `x` in row-major order. Without `combine`, an update overwrites."""

    def apply_update(point: Point, data: Tensor) -> list[Tensor]:
        data_point = point_map(point)
        value = combine(data[data_point], updates[point]) if combine else updates[point]
        return [with_element(data, data_point, value)]

    return emit_loop_nest(updates.shape, [x], apply_update)[0]


def scatter_mean(x: Tensor, updates: Tensor, point_map: PointMap, accumulator: Tensor) -> Tensor:
    """Averages each element of `x` with its updates. Integer results round down.

    `accumulator` is `x` converted to the accumulation type.
    """
    one = Scalar.from_value(1, accumulator.dtype)
    terms = compute(updates.shape, lambda point: updates[point].astype(accumulator.dtype))
    accumulator = scatter(accumulator, terms, point_map, Scalar.__add__)
    counts = scatter(
        create_full(x.shape, one), create_full(updates.shape, one), point_map, Scalar.__add__
    )
    divide = Scalar.__truediv__ if one.is_float else Scalar.__floordiv__
    return compute(x.shape, lambda point: divide(accumulator[point], counts[point]).astype(x.dtype))


def find_nonzero(x: Tensor) -> Tensor:
    """Returns the coordinates of the nonzero elements of `x`, one row each, in row-major order."""
    nonzero_count = reduce_sum(x, range(x.rank), lambda element: element.ne(0).astype(INT64))
    count = to_extent(nonzero_count.item(), x.element_count)

    def visit(point: Point, rows: Tensor, row_count: Scalar) -> tuple[Tensor, Scalar]:
        # Every point is stored, and the next overwrites it if its element is zero. That needs one
        # extra row.
        for axis, index in enumerate(point):
            rows = with_element(rows, [row_count, Scalar.from_value(axis)], index)
        return rows, row_count + x[point].ne(0).astype(INT64)

    initial_values = [create_empty([count + 1, x.rank], INT64), Scalar.from_value(0)]
    return narrow(emit_loop_nest(x.shape, initial_values, visit)[0], 0, 0, count)


def compress(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    """Selects the slices of `x` along `axis` for which the vector `mask` is true."""
    positions = find_nonzero(mask)
    return gather(x, reshape(positions, positions.shape[:1]), axis)
