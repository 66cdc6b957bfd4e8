"""Resizing along any axes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import inf
from operator import add, mul

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import is_float
from memplan.frontend.operators.elementwise import cast, map_elements
from memplan.frontend.operators.reduction import reduce_sum
from memplan.frontend.operators.sampling import (
    RADII,
    Mode,
    compute_filter_weight,
    coordinate_to_index,
)
from memplan.frontend.operators.scalars import (
    FLOAT32,
    FLOAT64,
    INT32,
    DType,
    Scalar,
    call_math,
    clamp,
    get_limits,
    where,
)
from memplan.frontend.operators.sizes import to_extent
from memplan.frontend.operators.tensors import Point, Tensor, compute, sum_terms

_MAX_JOINT_TAPS = 16
"""Above this tap count, resizing one axis at a time is faster, despite the intermediate tensors."""
_MAX_UNROLLED_TAPS = 4
"""Up to this tap count, the sum is unrolled into one elementwise op, which can become a stencil."""


@dataclass(frozen=True)
class Axis:
    """The resizing of one axis."""

    size: Size
    """The size of the result's axis."""
    source: Callable[[Scalar], Scalar]
    """Maps a coordinate in the result to a coordinate in the input, both as `float64`."""
    scale: Scalar


def resize_nearest(
    x: Tensor, axes: Mapping[int, Axis], round_position: Callable[[Scalar, Scalar], Scalar]
) -> Tensor:
    """Resizes `x` by nearest-neighbor sampling.

    `round_position` takes a coordinate in the input and the scale of its axis, and rounds the
    coordinate.
    """

    def build_index_map(axis: Axis, size: Size) -> Callable[[Scalar], Scalar]:
        def round_coordinate(position: Scalar) -> Scalar:
            return round_position(position, axis.scale)

        def compute_source_index(index: Scalar) -> Scalar:
            return clamp(
                coordinate_to_index(round_coordinate(axis.source(index.astype(FLOAT64)))),
                0,
                size - 1,
            )

        # For integer upsampling, an affine index permits fusion and streaming.
        ratio = axis.size.divide_exactly(size)
        if ratio is not None and (step := ratio.constant) and axis.scale.constant_value == step:
            # The coordinate transform is linear, so it is sufficient to check two periods.
            source_indices = (
                round_coordinate(axis.source(Scalar.from_value(float(i)))).constant_value
                for i in range(2 * step)
            )
            if all(
                source_index == i // step for i, source_index in enumerate(source_indices)
            ) and _has_slope(axis, step):
                return lambda index: index // step
        table = compute([axis.size], lambda point: compute_source_index(point[0]).astype(INT32))
        return table.__getitem__

    maps = {
        axis_index: build_index_map(axis, x.shape[axis_index]) for axis_index, axis in axes.items()
    }
    return compute(
        _compute_result_shape(x, axes),
        lambda point: x[[maps[n](i) if n in maps else i for n, i in enumerate(point)]],
    )


def _has_slope(axis: Axis, step: int) -> bool:
    """Returns whether `axis.source` advances by one for every `step` result elements."""
    first, later = (
        axis.source(Scalar.from_value(float(i))).constant_value for i in (0, step << 20)
    )
    return abs(later - first - (1 << 20)) < 1e-6


def resize_interpolated(
    x: Tensor,
    axes: Mapping[int, Axis],
    mode: Mode,
    *,
    sharpness: float,
    antialias: bool,
    drops_outside: bool,
) -> Tensor:
    """Resizes `x` by linear or cubic interpolation.

    Pixels outside `x` replicate the edge. With `drops_outside` they get a weight of zero instead.
    """
    dtype = FLOAT64 if x.dtype == FLOAT64 or not is_float(x.dtype) else FLOAT32

    def build_filter_tables(axis_index: int, axis: Axis) -> tuple[Tensor, Tensor]:
        size, stretch = (
            x.shape[axis_index],
            clamp(axis.scale, None, 1) if antialias else Scalar.from_value(1.0),
        )
        radius = to_extent(coordinate_to_index(call_math("ceil", RADII[mode] / stretch)))

        def locate_tap(point: Point) -> tuple[Scalar, Scalar]:
            center = axis.source(point[0].astype(FLOAT64))
            pixel = call_math("floor", center) + (point[1] + (1 - radius)).astype(FLOAT64)
            return pixel, (pixel - center) * stretch

        def compute_weight(point: Point) -> Scalar:
            pixel, distance = locate_tap(point)
            tap_weight = compute_filter_weight(distance, mode, sharpness)
            return (
                where((pixel >= 0) & (pixel < size), tap_weight, 0) if drops_outside else tap_weight
            )

        shape = [axis.size, 2 * radius]
        weights = compute(shape, compute_weight)
        if drops_outside or stretch.constant_value != 1:
            weights = map_elements(Scalar.__truediv__, weights, reduce_sum(weights, [1]))
        pixels = compute(
            shape,
            lambda point: clamp(coordinate_to_index(locate_tap(point)[0]), 0, size - 1).astype(
                INT32
            ),
        )
        return cast(weights, dtype), pixels

    tables = {
        axis_index: build_filter_tables(axis_index, axis) for axis_index, axis in axes.items()
    }
    count = Size.from_product(weights.shape[1] for weights, _ in tables.values()).constant or inf
    # A scale that is unknown at import time may be 1, and then only one tap has a nonzero weight.
    has_unused_taps = (
        antialias or drops_outside or any(a.scale.constant_value is None for a in axes.values())
    )
    result = x
    for table_group in [tables] if count <= _MAX_JOINT_TAPS else [{n: tables[n]} for n in tables]:
        result = (
            _apply_filters(result, table_group, dtype, has_unused_taps) if table_group else result
        )
    if not is_float(x.dtype):
        bounds = [float(bound) for bound in get_limits(x.dtype)]
        result = map_elements(
            lambda element: clamp(call_math("roundeven", element.astype(dtype)), *bounds), result
        )
    return cast(result, x.dtype)


def _apply_filters(
    x: Tensor, tables: Mapping[int, tuple[Tensor, Tensor]], dtype: DType, has_unused_taps: bool
) -> Tensor:
    """Computes weighted sums of pixels. `tables` maps an axis to its weights and pixel indices.

    With `has_unused_taps`, a pixel whose weight is zero is excluded, even if it is NaN or infinite.
    """

    def compute_weighted_pixel(point: Point, inner: Point) -> Scalar:
        taps = dict(zip(tables, inner))
        source_point = [tables[n][1][i, taps[n]] if n in tables else i for n, i in enumerate(point)]
        weight = reduce(mul, (tables[n][0][point[n], taps[n]] for n in tables))
        weighted = weight * x[source_point].astype(dtype)
        return where(weight.eq(0), 0, weighted) if has_unused_taps else weighted

    shape = [tables[n][0].shape[0] if n in tables else size for n, size in enumerate(x.shape)]
    taps = [weights.shape[1] for weights, _ in tables.values()]
    if not 0 < (Size.from_product(taps).constant or 0) <= _MAX_UNROLLED_TAPS:
        return sum_terms(shape, taps, compute_weighted_pixel)
    points = [*product(*(map(Scalar.from_value, range(n.constant or 0)) for n in taps))]
    return compute(
        shape, lambda point: reduce(add, (compute_weighted_pixel(point, inner) for inner in points))
    )


def fill_out_of_bounds(
    resized: Tensor, x: Tensor, axes: Mapping[int, Axis], fill_value: float
) -> Tensor:
    """Replaces the elements of `resized` whose source coordinate is outside `x` by `fill_value`."""

    def compute_element(point: Point) -> Scalar:
        value = resized[point]
        for axis_index, axis in axes.items():
            coordinate = axis.source(point[axis_index].astype(FLOAT64))
            value = where(
                (coordinate < 0) | (coordinate > x.shape[axis_index] - 1), fill_value, value
            )
        return value

    return compute(resized.shape, compute_element)


def _compute_result_shape(x: Tensor, axes: Mapping[int, Axis]) -> list[Size]:
    return [
        axes[axis_index].size if axis_index in axes else size
        for axis_index, size in enumerate(x.shape)
    ]
