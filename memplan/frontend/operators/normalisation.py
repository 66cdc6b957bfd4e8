"""Softmax, and normalization by mean, variance and norm."""

from collections.abc import Sequence

from memplan.frontend.operators.elementwise import cast, map_elements, map_widened
from memplan.frontend.operators.movement import pad, reshape
from memplan.frontend.operators.reduction import (
    reduce_extremum,
    reduce_log_sum,
    reduce_mean,
    reduce_sum,
    to_reduced_point,
)
from memplan.frontend.operators.scalars import Scalar, call_math, where, widen_half
from memplan.frontend.operators.sizes import unify_shapes
from memplan.frontend.operators.tensors import Point, Tensor, replace_item, sum_terms


def softmax(x: Tensor, axes: Sequence[int], *, logarithm: bool = False) -> Tensor:
    """Computes the softmax of `x` over `axes`, or with `logarithm` its log-softmax."""
    maxima = reduce_extremum(x, axes, largest=True)
    shifted = map_elements(
        lambda element, maximum: widen_half(element) - widen_half(maximum), x, maxima
    )
    if logarithm:
        logs = reduce_log_sum(x, axes, lambda point: call_math("exp", shifted[point]))
        return map_elements(lambda element, log: (element - log).astype(x.dtype), shifted, logs)
    weights = map_widened(lambda element: call_math("exp", element), cast(shifted, x.dtype))
    return map_elements(Scalar.__truediv__, weights, cast(reduce_sum(weights, axes), x.dtype))


def compute_moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns the mean and the variance over `axes`, in at least single precision.

    It makes two passes over `x`, to avoid cancellation.
    """
    means = reduce_mean(x, axes)

    def compute_squared_deviation(point: Point) -> Scalar:
        distance = widen_half(x[point]) - means[to_reduced_point(point, axes)]
        return distance * distance

    return means, reduce_mean(x, axes, compute_squared_deviation)


def compute_inverse_stddev(variance: Tensor, epsilon: float) -> Tensor:
    return map_elements(
        lambda element: 1 / call_math("sqrt", widen_half(element) + epsilon), variance
    )


def standardize(x: Tensor, mean: Tensor, inverse_stddev: Tensor) -> Tensor:
    """Computes `(x - mean) * inverse_stddev`, in the dtype of `inverse_stddev`."""

    def standardize_element(element: Scalar, center: Scalar, factor: Scalar) -> Scalar:
        return (element.astype(factor.dtype) - center.astype(factor.dtype)) * factor

    return map_elements(standardize_element, x, mean, inverse_stddev)


def scale_and_shift(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `x * scale + bias`, in the dtype of `x`."""
    scaled = map_elements(lambda element, factor: element * factor.astype(x.dtype), x, scale)
    return map_elements(lambda a, b: a + b.astype(x.dtype), scaled, bias) if bias else scaled


def reshape_per_channel(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Reshapes the vector `values` so that it broadcasts along `axis` of `x`."""
    shape = unify_shapes(values.shape, [x.shape[axis]], "the counts of channels")
    return reshape(values, [*shape, *[1] * (x.rank - axis - 1)])


def divide_by_norm(x: Tensor, norms: Tensor) -> Tensor:
    """Divides `x` by `norms`. Elements whose norm is zero are unchanged."""
    return map_widened(lambda element, norm: element / where(norm.eq(0), 1, norm), x, norms)


def normalize_local_response(
    x: Tensor, axis: int, window: int, scale: float, bias: float, power: float
) -> Tensor:
    """Computes `x / (bias + scale * s) ** power`, where `s` sums the squares in a window.

    The window spans `window` elements along `axis`.
    """
    low, high = (replace_item([0] * x.rank, axis, n) for n in ((window - 1) // 2, window // 2))
    padded = pad(x, low, high, 0)

    def square_neighbor(point: Point, inner: Point) -> Scalar:
        element = widen_half(padded[replace_item(point, axis, point[axis] + inner[0])])
        return element * element

    squares = sum_terms(x.shape, [window], square_neighbor)
    return map_widened(
        lambda element, square_sum: element / call_math("powf", square_sum * scale + bias, power),
        x,
        squares,
    )
