"""Interpolation of an image at fractional coordinates."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from operator import add, mul
from typing import Literal

from memplan.analysis.sizes.polynomial import Size
from memplan.frontend.operators.movement import map_padding_index, read_padded
from memplan.frontend.operators.scalars import (
    FLOAT32,
    INT64,
    Scalar,
    call_math,
    clamp,
    where,
    widen_half,
)
from memplan.frontend.operators.sizes import unify_shapes
from memplan.frontend.operators.tensors import Point, Tensor, compute

Mode = Literal["nearest", "linear", "cubic"]
Border = Literal["zeros", "border", "reflection"]

RADII = {"linear": 1, "cubic": 2}
_MAX_COORDINATE = float(1 << 30)


def compute_filter_weight(distance: Scalar, mode: Mode, sharpness: float = -0.75) -> Scalar:
    """Returns the weight of a pixel at `distance`. `sharpness` is `a` of Keys's cubic kernel."""
    d, a = abs(distance), sharpness
    if mode == "linear":
        return clamp(1 - d, 0, None)
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return where(d <= 1, near, where(d < 2, far, 0))


def coordinate_to_index(coordinate: Scalar) -> Scalar:
    """Converts an integer-valued float to `int64`. Huge values and NaN remain out of bounds."""
    clamped = where(
        coordinate > -_MAX_COORDINATE, clamp(coordinate, None, _MAX_COORDINATE), -_MAX_COORDINATE
    )
    return clamped.astype(INT64)


def list_weighted_neighbors(
    coordinates: Sequence[Scalar], mode: Mode
) -> list[tuple[Scalar, list[Scalar]]]:
    """Returns the weight and the point of each pixel that contributes to `coordinates`."""
    axes = []
    for unbounded in coordinates:
        # An infinite coordinate would give NaN weights, and so NaN in place of the padding.
        coordinate = clamp(unbounded, -_MAX_COORDINATE, _MAX_COORDINATE)
        below, steps = call_math("floor", coordinate), range(1 - RADII[mode], RADII[mode] + 1)
        axes.append(
            [
                (
                    compute_filter_weight(coordinate - below - k, mode),
                    coordinate_to_index(below) + k,
                )
                for k in steps
            ]
        )
    return [(reduce(mul, (w for w, _ in taps)), [i for _, i in taps]) for taps in product(*axes)]


def interpolate(
    coordinates: Sequence[Scalar],
    read_pixel: Callable[[list[Scalar]], Scalar],
    mode: Mode = "linear",
) -> Scalar:
    if mode == "nearest":
        return read_pixel(
            [coordinate_to_index(call_math("roundeven", coordinate)) for coordinate in coordinates]
        )
    pairs = (
        (weight, read_pixel(neighbor))
        for weight, neighbor in list_weighted_neighbors(coordinates, mode)
    )
    return reduce(add, (weight.astype(value.dtype) * value for weight, value in pairs))


def grid_sample(x: Tensor, grid: Tensor, mode: Mode, border: Border, *, aligned: bool) -> Tensor:
    """Samples `x` at the coordinates in `grid`, which range from -1 to 1, last axis first.

    If `aligned`, -1 and 1 are the centers of the edge pixels, and otherwise their outer edges.
    """
    spatial_shape = x.shape[2:]
    expected = [x.shape[0], *grid.shape[1 : 1 + len(spatial_shape)], len(spatial_shape)]
    unify_shapes(grid.shape, expected, "the shapes of the grid and of the input")

    def map_border_index(index: Scalar, size: Size) -> Scalar:
        mirror = "reflect" if aligned else "symmetric"
        return map_padding_index(index, size, "edge" if border == "border" else mirror)

    def sample_element(point: Point) -> Scalar:
        def read_pixel(neighbor: list[Scalar]) -> Scalar:
            if border == "zeros":
                value = read_padded(x, [*point[:2], *neighbor], 0)
            else:
                value = x[*point[:2], *map(map_border_index, neighbor, spatial_shape)]
            return (
                widen_half(value) if value.is_float or mode == "nearest" else value.astype(FLOAT32)
            )

        grid_values = (
            widen_half(grid[point[0], *point[2:], axis]) + 1
            for axis in reversed(range(len(spatial_shape)))
        )
        coordinates = [
            grid_value / 2 * (size - 1) if aligned else (grid_value * size - 1) / 2
            for grid_value, size in zip(grid_values, spatial_shape)
        ]
        return interpolate(coordinates, read_pixel, mode).astype(x.dtype)

    return compute([*x.shape[:2], *grid.shape[1:-1]], sample_element)
