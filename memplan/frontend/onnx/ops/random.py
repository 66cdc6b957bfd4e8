"""Random operators. A node without a seed is seeded by its index among the random nodes."""

from collections.abc import Callable, Sequence

import numpy as np

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import is_float
from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import converts, get_dtype
from memplan.frontend.operators import normalisation, reduction
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.elementwise import cast
from memplan.frontend.operators.random import Stream
from memplan.frontend.operators.scalars import FLOAT64, INT64, DType, Scalar, widen_half
from memplan.frontend.operators.tensors import Point, Tensor, compute, sum_terms


def _create_stream(seed: float | None) -> Stream:
    builder = get_builder()
    builder.random_op_count += 1
    return Stream(
        builder.random_op_count if seed is None else int(np.float32(seed).view(np.uint32)) + 1 << 32
    )


def _generate_samples(
    shape: Sequence[Size], dtype: DType, element: Callable[[Point], Scalar]
) -> Tensor:
    if not is_float(dtype):
        raise MemplanError(f"expected a type of floats, but got {dtype}")
    return compute(shape, lambda point: element(point).astype(dtype))


def _generate_uniform(
    shape: Sequence[Size], dtype: DType, low: float, high: float, seed: float | None
) -> Tensor:
    stream = _create_stream(seed)
    return _generate_samples(
        shape, dtype, lambda point: stream.sample_uniform(point, shape, dtype) * (high - low) + low
    )


def _generate_normal(
    shape: Sequence[Size], dtype: DType, mean: float, scale: float, seed: float | None
) -> Tensor:
    stream = _create_stream(seed)
    return _generate_samples(
        shape, dtype, lambda point: stream.sample_normal(point, shape, dtype) * scale + mean
    )


@converts("RandomUniform")
def _random_uniform(
    *, shape: Sequence[int], dtype: int, low: float, high: float, seed: float | None = None
) -> Tensor:
    return _generate_uniform(list(map(Size.from_value, shape)), get_dtype(dtype), low, high, seed)


@converts("RandomUniformLike")
def _random_uniform_like(
    x: Tensor, *, low: float, high: float, dtype: int = 0, seed: float | None = None
) -> Tensor:
    return _generate_uniform(x.shape, get_dtype(dtype) if dtype else x.dtype, low, high, seed)


@converts("RandomNormal")
def _random_normal(
    *, shape: Sequence[int], dtype: int, mean: float, scale: float, seed: float | None = None
) -> Tensor:
    return _generate_normal(list(map(Size.from_value, shape)), get_dtype(dtype), mean, scale, seed)


@converts("RandomNormalLike")
def _random_normal_like(
    x: Tensor, *, mean: float, scale: float, dtype: int = 0, seed: float | None = None
) -> Tensor:
    return _generate_normal(x.shape, get_dtype(dtype) if dtype else x.dtype, mean, scale, seed)


@converts("Bernoulli")
def _bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    """ONNX's function body is not used: it yields 1 where the specification says 0."""
    stream, result = _create_stream(seed), get_dtype(dtype) if dtype else x.dtype
    precision = np.promote_types(x.dtype, np.float32)
    return compute(
        x.shape,
        lambda point: (
            stream.sample_uniform(point, x.shape, precision) < widen_half(x[point])
        ).astype(result),
    )


@converts("Multinomial")
def _multinomial(x: Tensor, *, dtype: int, sample_size: int, seed: float | None = None) -> Tensor:
    (batch, classes), stream = x.shape, _create_stream(seed)
    probabilities = normalisation.softmax(cast(x, FLOAT64), [1])
    cumulative, shape = (
        reduction.scan_axis(probabilities, 1, Scalar.__add__, 0),
        [batch, Size.from_value(sample_size)],
    )
    samples = compute(
        shape,
        lambda point: (
            stream.sample_uniform(point, shape, FLOAT64) * cumulative[point[0], classes - 1]
        ),
    )
    class_indices = sum_terms(
        shape,
        [classes - 1],
        lambda point, k: (cumulative[point[0], *k] <= samples[point]).astype(INT64),
    )
    return cast(class_indices, get_dtype(dtype))
