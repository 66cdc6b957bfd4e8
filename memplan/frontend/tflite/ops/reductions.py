"""Converters for reductions, and for softmax and normalization along the last axis."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from memplan.analysis.sizes.polynomial import Size
from memplan.frontend.operators import fixed_point, normalisation, reduction
from memplan.frontend.operators.elementwise import cast, map_elements
from memplan.frontend.operators.fixed_point import (
    Multiplier,
    apply_multiplier,
    evaluate_on_array,
    multiply_high,
    saturate_cast,
    shift_right_rounding,
)
from memplan.frontend.operators.movement import reshape
from memplan.frontend.operators.scalars import (
    INT32,
    INT64,
    Scalar,
    call_math,
    clamp,
    count_leading_zeros,
    where,
)
from memplan.frontend.operators.sizes import normalize_axis
from memplan.frontend.operators.tensors import Point, Tensor, compute, create_constant
from memplan.frontend.tflite.converters import (
    Node,
    Operand,
    converts,
    expect_fixed_quantisation,
    expect_same_quantisation,
    expect_types,
    get_constant_integers,
    is_quantised,
)
from memplan.frontend.tflite.ops.arithmetic import get_input_left_shift, to_result_element

_UINT8 = np.dtype(np.uint8)


def _normalize_axes(x: Tensor, axes: Tensor) -> list[int]:
    """Returns the constant `axes` of `x` as sorted, distinct, non-negative integers."""
    return sorted(
        {normalize_axis(x.rank, axis) for axis in get_constant_integers(axes, "the axes")}
    )


def _drop_axes(y: Tensor, axes: Sequence[int], keep_dims: bool) -> Tensor:
    return reshape(y, [n for axis, n in enumerate(y.shape) if keep_dims or axis not in axes])


def _divide_multiplier(multiplier: Multiplier, count: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the mantissa and the exponent of `multiplier / count`."""
    divisor = clamp(count, 1, None)
    # Shifts by floor(log2(divisor)) to keep precision, but keeps the exponent at -31 or above.
    bits = clamp(31 - count_leading_zeros(divisor), None, 31 + multiplier.exponent)
    mantissa = (Scalar.from_value(multiplier.mantissa) << bits.astype(INT64)) / divisor.astype(
        INT64
    )
    return mantissa.astype(INT32), multiplier.exponent - bits


def _convert_sum_or_mean(
    is_mean: bool, node: Node, x: Operand, axes: Operand, *, keep_dims: bool = False
) -> Tensor:
    reduced_axes = _normalize_axes(x, axes)
    if not is_quantised(x):
        expect_types(x, "float32", "float64", "int32", "int64")
        y = (reduction.reduce_mean if is_mean else reduction.reduce_sum)(x, reduced_axes)
        return _drop_axes(y, reduced_axes, keep_dims)
    count = Scalar.from_value(Size.from_product(x.shape[axis] for axis in reduced_axes), INT32)
    output_multiplier = Multiplier.from_real(float(x.scale) / float(node.result.scale))
    factor = (
        _divide_multiplier(output_multiplier, count)
        if is_mean
        else (output_multiplier.mantissa, output_multiplier.exponent)
    )
    sums = reduction.reduce_sum(x, reduced_axes, lambda element: element.astype(INT32))
    y = map_elements(
        lambda element: to_result_element(
            node, apply_multiplier(element - count * x.zero_point, *factor)
        ),
        sums,
    )
    return _drop_axes(y, reduced_axes, keep_dims)


def _convert_min_max(
    is_max: bool, node: Node, x: Operand, axes: Operand, *, keep_dims: bool = False
) -> Tensor:
    expect_same_quantisation(node.result, x)
    reduced_axes = _normalize_axes(x, axes)
    return _drop_axes(
        reduction.reduce_extremum(x, reduced_axes, largest=is_max), reduced_axes, keep_dims
    )


def _reduce_booleans(
    is_any: bool, node: Node, x: Operand, axes: Operand, *, keep_dims: bool = False
) -> Tensor:
    expect_types(x, "bool")
    return _convert_min_max(is_any, node, x, axes, keep_dims=keep_dims)


@converts("REDUCE_PROD")
def _reduce_product(_: Node, x: Operand, axes: Operand, *, keep_dims: bool = False) -> Tensor:
    """Converts REDUCE_PROD, which Keras exports use to compute shapes from dynamic dimensions."""
    expect_types(x, "float32", "int32", "int64")
    reduced_axes = _normalize_axes(x, axes)
    return _drop_axes(reduction.reduce_product(x, reduced_axes), reduced_axes, keep_dims)


def _convert_arg_min_max(
    is_max: bool, node: Node, x: Operand, axis: Operand, *, output_type: int = 0
) -> Tensor:
    del output_type  # The result tensor declares its own type.
    expect_types(node.result, "int32", "int64")
    (axis_index,) = _normalize_axes(x, axis)
    indices = cast(reduction.find_extremum_index(x, axis_index, largest=is_max), node.result.dtype)
    return _drop_axes(indices, [axis_index], keep_dims=False)


converts("MEAN")(partial(_convert_sum_or_mean, True))
converts("SUM")(partial(_convert_sum_or_mean, False))
converts("REDUCE_ANY")(partial(_reduce_booleans, True))
converts("REDUCE_ALL")(partial(_reduce_booleans, False))
converts("REDUCE_MAX")(partial(_convert_min_max, True))
converts("REDUCE_MIN")(partial(_convert_min_max, False))
converts("ARG_MAX")(partial(_convert_arg_min_max, True))
converts("ARG_MIN")(partial(_convert_arg_min_max, False))


@converts("CUMSUM")
def _cumsum(node: Node, x: Operand, axis: Operand, *, exclusive: bool, reverse: bool) -> Tensor:
    (axis_index,) = _normalize_axes(x, axis)
    scan = partial(
        reduction.scan_axis,
        axis=axis_index,
        combine=Scalar.__add__,
        exclusive=exclusive,
        backwards=reverse,
    )
    if not is_quantised(x):
        expect_types(x, "float32", "float64", "int32", "int64")
        return scan(x, initial=0)
    expect_types(x, "int8")
    bits = get_input_left_shift(x)
    output_multiplier = Multiplier.from_real(
        2 * float(x.scale) / (1 << bits) / float(node.result.scale)
    )
    terms = map_elements(lambda element: x.subtract_zero_point(element) << bits - 1, x)
    sums = scan(terms, initial=-x.zero_point << bits - 1)
    return map_elements(lambda element: to_result_element(node, output_multiplier(element)), sums)


@converts("L2_NORMALIZATION")
def _l2_normalization(node: Node, x: Operand) -> Tensor:
    last_axis = [x.rank - 1]
    if x.is_float:
        squares = reduction.reduce_sum(x, last_axis, lambda element: element * element)
        return map_elements(
            lambda element, sum_of_squares: (
                element / clamp(call_math("sqrt", sum_of_squares), 1e-6, None)
            ),
            x,
            squares,
        )
    expect_types(x, "int8", "uint8")
    # The result is in [-1, 1] with 7 fractional bits, hence the scale and the shifts by 7.
    expect_fixed_quantisation(node.result, 1 / 128, 128 if x.dtype == _UINT8 else 0)
    squares = reduction.reduce_sum(
        x,
        last_axis,
        lambda element: x.subtract_zero_point(element) * x.subtract_zero_point(element),
    )
    mantissas, exponents = (
        map_elements(lambda s, k=k: fixed_point.compute_inverse_sqrt(s)[k], squares) for k in (0, 1)
    )

    def normalize(element: Scalar, mantissa: Scalar, exponent: Scalar) -> Scalar:
        if x.dtype == _UINT8:  # LiteRT shifts first, which rounds differently
            return saturate_cast(
                apply_multiplier(x.subtract_zero_point(element) << 7, mantissa, exponent) + 128,
                x.dtype,
            )
        return saturate_cast(
            apply_multiplier(x.subtract_zero_point(element), mantissa, exponent + 7), x.dtype
        )

    return map_elements(normalize, x, mantissas, exponents)


def _build_distance_from_max(x: Tensor) -> Callable[[Point], Scalar]:
    """Returns a function from indices of `x` to that element's distance below its last-axis
    maximum.
    """
    last_axis = [x.rank - 1]
    row_maxima = reduction.reduce_extremum(x, last_axis, largest=True)
    return lambda indices: (
        row_maxima[reduction.to_reduced_point(indices, last_axis)].astype(INT32)
        - x[indices].astype(INT32)
    )


def _build_exp_table(factor: float) -> tuple[Multiplier, int, Tensor]:
    """Returns `(multiplier, radius, table)` for the fixed-point `exp(-factor * distance)`.

    `multiplier` scales a distance to Q5.26, and `radius` is the largest distance that fits. `table`
    holds the result for each distance from 0 to 255, which is 0 beyond `radius`.
    """
    # Q5.26 has 5 integer bits, so its largest integer is 31, and 26 fractional bits.
    real = min(factor * 2**26, 2.0**31 - 1)
    fraction, exponent = math.frexp(real)
    multiplier = Multiplier(
        Multiplier.from_real(fraction).mantissa, exponent + Multiplier.from_real(fraction).exponent
    )
    radius = math.floor(31 * 2.0 ** (26 - multiplier.exponent))

    def compute_exp(distance: Scalar) -> Scalar:
        return where(
            distance <= radius, fixed_point.compute_negative_exp(multiplier(-distance), 5), 0
        )

    return (
        multiplier,
        radius,
        create_constant(evaluate_on_array(compute_exp, np.arange(256, dtype=INT32))),
    )


@converts("SOFTMAX")
def _softmax(node: Node, x: Operand, *, beta: float) -> Tensor:
    last_axis = [x.rank - 1]
    if x.is_float:
        return normalisation.softmax(map_elements(lambda element: element * beta, x), last_axis)
    expect_types(x, "int8", "uint8", "int16")
    if x.dtype == np.int16:
        expect_fixed_quantisation(node.result, 2.0**-15, 0)
        return _emit_int16_softmax(x, beta)
    expect_types(node.result, x.dtype.name, "int16")
    limits = np.iinfo(node.result.dtype)
    expect_fixed_quantisation(node.result, 2.0**-limits.bits, limits.min)
    dtype, distance, table = (
        node.result.dtype,
        _build_distance_from_max(x),
        _build_exp_table(beta * float(x.scale))[2],
    )

    def lookup_exp(indices: Point) -> Scalar:
        return table[distance(indices).astype(_UINT8)]

    # The exponentials are in Q0.31, and are summed in Q12.19, which has 12 integer bits.
    sums = reduction.reduce_axes(
        x,
        last_axis,
        Scalar.__add__,
        0,
        lambda indices: shift_right_rounding(lookup_exp(indices), 12),
    )
    inverses = map_elements(lambda element: fixed_point.compute_reciprocal(element, 12)[0], sums)

    def compute_probability(indices: Point) -> Scalar:
        row = reduction.to_reduced_point(indices, last_axis)
        # Undoes the reciprocal's normalization, and converts Q0.31 to the result's bit width.
        bits = 12 - count_leading_zeros(sums[row]) + (31 - 8 * dtype.itemsize)
        rounded = where(
            bits > 31,
            0,
            shift_right_rounding(
                multiply_high(inverses[row], lookup_exp(indices)), clamp(bits, None, 31)
            ),
        )
        return saturate_cast(rounded + np.iinfo(dtype).min, dtype)

    return compute(x.shape, compute_probability)


def _build_interpolated_lookup(
    function: Callable[..., np.ndarray], low: float, high: float
) -> Callable[[Scalar], Scalar]:
    """Returns a piecewise linear `int16` approximation of `function` on [`low`, `high`].

    The `int16` argument spans that range in 512 segments, and the result is in Q0.15. Each table
    entry is corrected by half of the error at its segment's midpoint.
    """
    step = np.float32((high - low) / 512)
    starts = np.float32(low) + np.arange(513, dtype=np.float32) * step
    samples, midpoint_samples = (
        function(points).astype(np.float32) * 32768 for points in (starts, starts[:-1] + step / 2)
    )

    def round_half_away(values: np.ndarray) -> np.ndarray:
        return np.copysign(np.floor(abs(values.astype(float)) + 0.5), values).astype(np.float32)

    midpoint_errors = round_half_away(
        (samples[1:] + round_half_away(samples[:-1])) / 2
    ) - round_half_away(midpoint_samples)
    table = create_constant(
        np.clip(
            round_half_away(samples) - np.append(round_half_away(midpoint_errors / 2), 0),
            -32768,
            32767,
        ).astype(np.int16)
    )

    def interpolate(x: Scalar) -> Scalar:
        # The upper 9 bits of `x`, offset by 256, select the segment. The lower 7 bits interpolate
        # within it, and adding 64 rounds to nearest.
        base, next_entry = (table[(x >> 7) + 256 + k].astype(INT32) for k in (0, 1))
        return base + (((next_entry - base) * (x & 127) + 64) >> 7)

    return interpolate


def _emit_int16_softmax(x: Operand, beta: float) -> Tensor:
    """Emits the softmax of `beta * x` along the last axis, with `int16` lookup tables."""
    last_axis, distance = [x.rank - 1], _build_distance_from_max(x)
    # The exp table maps [-10, 0] to the 65535 steps of int16, so a distance of 0 is at 32767.
    to_table = Multiplier.from_real(float(x.scale) * beta / (10 / 65535))
    exp = _build_interpolated_lookup(lambda element: np.exp(element.astype(float)), -10, 0)
    inverse = _build_interpolated_lookup(lambda element: 1 / (1 + element), 0, 1)
    exponentials = compute(
        x.shape,
        lambda indices: exp(clamp(to_table(-distance(indices)) + 32767, -32768, 32767)).astype(
            x.dtype
        ),
    )
    sums = reduction.reduce_sum(exponentials, last_axis, lambda element: element.astype(INT32))

    def compute_probability(exponential: Scalar, row_sum: Scalar) -> Scalar:
        zeros = count_leading_zeros(row_sum)
        # Normalizes the sum to [1, 2) with 16 fractional bits, rounding to nearest.
        normalized_sum = (
            (row_sum.astype(INT64) << (zeros - 1).astype(INT64)) + (1 << 13) >> 14
        ).astype(INT32)
        # Subtracting 1.5 (3 << 15) maps [1, 2) to the int16 argument range of `inverse`.
        factor, bits = (
            inverse(clamp(normalized_sum - (3 << 15), -32768, 32767)),
            (31 - zeros).astype(INT64),
        )
        product = (exponential.astype(INT32) * factor).astype(INT64)
        return saturate_cast((product + (Scalar.from_value(1) << bits - 1)) >> bits, x.dtype, 0)

    return map_elements(compute_probability, exponentials, sums)


@converts("LOG_SOFTMAX")
def _log_softmax(node: Node, x: Operand) -> Tensor:
    expect_types(x, "float32", "int8", "uint8")
    last_axis = [x.rank - 1]
    if x.is_float:
        return normalisation.softmax(x, last_axis, logarithm=True)
    limits = np.iinfo(x.dtype)
    expect_fixed_quantisation(node.result, 1 / 16, limits.max)
    distance, (multiplier, radius, table) = (
        _build_distance_from_max(x),
        _build_exp_table(float(x.scale)),
    )
    # The exponentials are in Q0.31, and are summed in Q12.19, which has 12 integer bits.
    sums = reduction.reduce_axes(
        x,
        last_axis,
        Scalar.__add__,
        0,
        lambda indices: shift_right_rounding(table[distance(indices).astype(_UINT8)], 12),
    )
    logarithms = map_elements(fixed_point.compute_log, sums)

    def compute_element(indices: Point) -> Scalar:
        scaled_difference = multiplier(-clamp(distance(indices), None, radius)).astype(INT64)
        # The shift by 22 converts Q5.26 to the 4 fractional bits of the result's scale, 1 / 16.
        value = (
            shift_right_rounding(
                scaled_difference
                - logarithms[reduction.to_reduced_point(indices, last_axis)].astype(INT64),
                22,
            )
            + limits.max
        )
        return saturate_cast(where(distance(indices) <= radius, value, limits.min), x.dtype)

    return compute(x.shape, compute_element)
