"""Pooling over the last axes of a tensor."""

from collections.abc import Callable, Sequence
from functools import reduce as fold
from operator import mul

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import is_float
from memplan.frontend.operators.reduction import Combiner
from memplan.frontend.operators.scalars import (
    INT32,
    INT64,
    Operand,
    Scalar,
    clamp,
    get_limits,
    maximum,
    minimum,
    where,
    widen_half,
)
from memplan.frontend.operators.tensors import Point, Tensor, compute, reduce
from memplan.frontend.operators.windows import Window, pad_for_windows


def pool(
    x: Tensor,
    windows: Sequence[Window],
    combine: Combiner,
    identity: Operand,
    transform: Callable[[Scalar], Scalar] = lambda element: element,
) -> Tensor:
    """Reduces `transform(element)` over each window by `combine`. The padding is `identity`."""
    image, counts = pad_for_windows(x, windows, identity)
    outer_rank = x.rank - len(windows)

    def read_tap(point: Point, tap: Point) -> Scalar:
        return transform(
            image[
                *point[:outer_rank],
                *map(Window.compute_input_index, windows, point[outer_rank:], tap),
            ]
        )

    kernel_shape = [window.kernel_size for window in windows]
    return reduce([*x.shape[:outer_rank], *counts], kernel_shape, combine, identity, read_tap)


def max_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return pool(x, windows, maximum, get_limits(x.dtype)[0])


def average_pool(x: Tensor, windows: Sequence[Window], *, counts_padding: bool) -> Tensor:
    """Averages each window. Integer ties round away from zero.

    `counts_padding` includes the padding in the divisor. Taps beyond the padding never count.
    """
    widen = widen_half if is_float(x.dtype) else lambda element: element.astype(INT32)
    window_sums, outer_rank = pool(x, windows, Scalar.__add__, 0, widen), x.rank - len(windows)

    def count_valid_taps(window: Window, size: Size, output_index: Scalar) -> Scalar:
        if not window.ceil_mode and (counts_padding or window.low == window.high == 0):
            return Scalar.from_value(window.kernel_size)
        start, end = (0, window.high) if counts_padding else (window.low, 0)
        first, stop = (
            clamp(
                (-output_index * window.stride + edge + window.dilation - 1) // window.dilation,
                0,
                window.kernel_size,
            )
            for edge in (start, window.low + size + end)
        )
        return stop - first

    counts = [
        compute(
            [count],
            lambda point, w=w, n=n: count_valid_taps(w, n, point[0]).astype(window_sums.dtype),
        )
        for w, n, count in zip(windows, x.shape[outer_rank:], window_sums.shape[outer_rank:])
    ]

    def compute_average(point: Point) -> Scalar:
        count = fold(
            mul, (axis_counts[index] for axis_counts, index in zip(counts, point[outer_rank:]))
        )
        half = 0 if count.is_float else where(window_sums[point] > 0, count / 2, -(count / 2))
        return ((window_sums[point] + half if half else window_sums[point]) / count).astype(x.dtype)

    return compute(window_sums.shape, compute_average)


def find_max_indices(
    x: Tensor, windows: Sequence[Window], maxima: Tensor, *, column_major: bool
) -> Tensor:
    """Returns the index in the flattened `x` of the first maximum of each window."""
    outer_rank, sentinel = x.rank - len(windows), get_limits(INT64)[1]
    spatial_shape = x.shape[outer_rank:]

    def compute_candidate_index(point: Point, tap: Point) -> Scalar:
        position = [
            w.compute_input_index(i, k) - w.low for w, i, k in zip(windows, point[outer_rank:], tap)
        ]
        clamped = [clamp(index, 0, size - 1) for index, size in zip(position, spatial_shape)]
        value = x[*point[:outer_rank], *clamped]
        is_maximum = fold(
            Scalar.__and__,
            map(Scalar.eq, position, clamped),
            value.eq(maxima[point]) | value.ne(value),
        )
        return where(is_maximum, flatten_index(clamped, spatial_shape), sentinel)

    kernel_shape = [window.kernel_size for window in windows]
    first_indices = reduce(maxima.shape, kernel_shape, minimum, sentinel, compute_candidate_index)

    def compute_flat_index(point: Point) -> Scalar:
        spatial_index = first_indices[point]
        if column_major:
            spatial_index = flatten_index(
                unflatten_index(spatial_index, spatial_shape)[::-1], spatial_shape[::-1]
            )
        return (
            flatten_index(point[:outer_rank], x.shape[:outer_rank])
            * Size.from_product(spatial_shape)
            + spatial_index
        )

    return compute(maxima.shape, compute_flat_index)


def flatten_index(point: Sequence[Scalar], shape: Sequence[Size]) -> Scalar:
    flat = Scalar.from_value(0)
    for index, size in zip(point, shape):
        flat = flat * size + index
    return flat


def unflatten_index(flat: Scalar, shape: Sequence[Size]) -> list[Scalar]:
    point = []
    for size in shape[:0:-1]:
        point.append(flat % size)
        flat //= size
    return [flat, *point[::-1]][: len(shape)]
