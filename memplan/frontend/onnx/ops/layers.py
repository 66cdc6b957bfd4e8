"""Matrix products, normalizations and dropout."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import converts, get_dtype, lookup_choice, require_constant
from memplan.frontend.onnx.ops.reductions import REDUCERS
from memplan.frontend.operators import contraction, movement, normalisation
from memplan.frontend.operators.elementwise import broadcast_to, cast, map_elements, map_widened
from memplan.frontend.operators.normalisation import (
    compute_inverse_stddev,
    compute_moments,
    reshape_per_channel,
    scale_and_shift,
    standardize,
)
from memplan.frontend.operators.scalars import FLOAT64, Scalar, call_math, widen_half
from memplan.frontend.operators.sizes import floor_divide, normalize_axes, normalize_axis
from memplan.frontend.operators.tensors import Tensor, create_full

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@converts("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return cast(contraction.matmul(a, b), a.dtype)


def transpose_if(x: Tensor, flag: int) -> Tensor:
    """Swaps the last two axes of `x` if `flag` is nonzero."""
    return movement.move_axis(x, x.rank - 1, x.rank - 2) if flag and x.rank > 1 else x


def scale_tensor(x: Tensor, factor: float) -> Tensor:
    def scale_element(element: Scalar) -> Scalar:
        if element.is_float or factor.is_integer():
            return widen_half(element) * (factor if element.is_float else int(factor))
        return element.astype(FLOAT64) * factor

    return x if factor == 1 else map_elements(scale_element, x)


@converts("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    y = scale_tensor(contraction.matmul(transpose_if(a, transA), transpose_if(b, transB)), alpha)
    if c and beta:
        term = broadcast_to(scale_tensor(c, beta), y.shape)
        dtype = FLOAT64 if FLOAT64 in (y.dtype, term.dtype) else y.dtype
        y = map_elements(lambda p, q: p.astype(dtype) + q.astype(dtype), y, term)
    return cast(y, a.dtype)


@converts("Einsum")
def _einsum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    input_terms, arrow, output_term = equation.replace(" ", "").partition("->")
    operands = [
        (x, _parse_labels(term, x.rank))
        for x, term in zip((first, *others), input_terms.split(","), strict=True)
    ]
    counts = Counter(label for _, labels in operands for label in labels)
    ellipsis_rank = sum(isinstance(label, int) for label in counts)
    if not arrow:
        output_term = "..." + "".join(
            sorted(k for k, n in counts.items() if isinstance(k, str) and n == 1)
        )
    result = _parse_labels(
        output_term, len(output_term.replace("...", "")) + ellipsis_rank * ("..." in output_term)
    )
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise MemplanError(f"expected each label of the result once, and in an input: {equation!r}")
    return cast(contraction.einsum(operands, result), first.dtype)


def _parse_labels(term: str, rank: int) -> list[Hashable]:
    """Returns one label per axis. Ellipsis axes get negative integers, so that they broadcast."""
    term_match = _TERM.fullmatch(term)
    ellipsis_rank = rank - len(term.replace("...", ""))
    if not term_match or ellipsis_rank < 0 or (ellipsis_rank and not term_match[2]):
        raise MemplanError(f"expected labels for {rank} axes in the equation, but got {term!r}")
    return [*term_match[1], *range(-ellipsis_rank, 0), *term_match[3]]


@converts("Det")
def _det(x: Tensor) -> Tensor:
    return cast(contraction.compute_determinant(x), x.dtype)


@converts("BatchNormalization")
def _batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    channels = x if x.rank > 1 else movement.reshape(x, [x.element_count, 1])
    parameters = [
        reshape_per_channel(p, channels, 1) if spatial else p for p in (scale, bias, mean, variance)
    ]
    statistics = (
        compute_moments(channels, [0, *range(2, x.rank)]) if training_mode else parameters[2:]
    )
    inverse = cast(
        compute_inverse_stddev(statistics[1], epsilon),
        widen_half(Scalar.from_value(0, x.dtype)).dtype,
    )
    y = scale_and_shift(standardize(channels, statistics[0], inverse), parameters[0], parameters[1])

    def update_running_statistic(old: Tensor, new: Tensor) -> Tensor:
        new = movement.reshape(new, old.shape)
        return map_widened(lambda a, b: a * momentum + b.astype(a.dtype) * (1 - momentum), old, new)

    updated = map(update_running_statistic, (mean, variance), statistics) if training_mode else ()
    return movement.reshape(cast(y, x.dtype), x.shape), *updated


def _standardize_over_axes(
    x: Tensor, axes: Sequence[int], epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `x` standardized over `axes`, the mean, and the inverse standard deviation."""
    mean, variance = compute_moments(x, axes)
    inverse = compute_inverse_stddev(variance, epsilon)
    return standardize(x, mean, inverse), mean, inverse


@converts("InstanceNormalization")
def _instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    y = _standardize_over_axes(x, range(2, x.rank), epsilon)[0]
    return cast(
        scale_and_shift(y, reshape_per_channel(scale, x, 1), reshape_per_channel(bias, x, 1)),
        x.dtype,
    )


@converts("LayerNormalization")
def _layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> tuple[Tensor, ...]:
    stash = get_dtype(stash_type)
    axes = range(normalize_axis(x.rank, axis), x.rank)
    y, *statistics = _standardize_over_axes(
        cast(x, FLOAT64) if stash == FLOAT64 else x, axes, epsilon
    )
    y = scale_and_shift(y, broadcast_to(scale, x.shape), bias and broadcast_to(bias, x.shape))
    return cast(y, x.dtype), *(cast(statistic, stash) for statistic in statistics)


@converts("GroupNormalization")
def _group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    version: int,
    stash_type: int = 1,
) -> Tensor:
    """Before version 21, `scale` and `bias` have one element per group, not per channel."""
    batch, channels, *spatial_shape = x.shape
    group_shape = [Size.from_value(num_groups), floor_divide(channels, num_groups)]
    groups = movement.reshape(x, [batch, *group_shape, *spatial_shape])
    groups = cast(groups, FLOAT64) if get_dtype(stash_type) == FLOAT64 else groups
    shape = [num_groups, group_shape[1] if version >= 21 else 1, *[1] * len(spatial_shape)]
    y = _standardize_over_axes(groups, range(2, groups.rank), epsilon)[0]
    y = scale_and_shift(y, movement.reshape(scale, shape), movement.reshape(bias, shape))
    return movement.reshape(cast(y, x.dtype), x.shape)


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9
) -> Tensor:
    mean, variance = compute_moments(x, normalize_axes(x.rank, axes))
    return map_widened(
        lambda element, m, v: (element - m) / (call_math("sqrt", v) + epsilon), x, mean, variance
    )


@converts("LpNormalization")
def _lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    norms = REDUCERS[lookup_choice({1: "L1", 2: "L2"}, p, "p")](x, [normalize_axis(x.rank, axis)])
    return normalisation.divide_by_norm(x, norms)


@converts("LRN")
def _lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    return normalisation.normalize_local_response(x, 1, size, alpha / size, bias, beta)


@converts("Dropout")
def _dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    version: int,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    del seed  # inference uses no random numbers
    is_training = training_mode and require_constant(training_mode, "training_mode")
    if is_training and (ratio is None or require_constant(ratio, "the ratio")):
        raise MemplanError("training_mode is not supported: export the model for inference")
    return x, create_full(x.shape, Scalar.from_value(True, None if version >= 10 else x.dtype))
