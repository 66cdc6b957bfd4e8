"""Affine quantization: a real number is `(integer - zero point) * scale`."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from memplan.frontend.operators.contraction import Factor
from memplan.frontend.operators.elementwise import map_elements
from memplan.frontend.operators.reduction import reduce_axes
from memplan.frontend.operators.scalars import (
    INT32,
    DType,
    Scalar,
    call_math,
    clamp,
    get_limits,
    maximum,
    minimum,
    where,
    widen_half,
)
from memplan.frontend.operators.sizes import ceil_divide, unify_shapes
from memplan.frontend.operators.tensors import Point, Tensor, compute, create_constant, replace_item

ParameterReader = Callable[[Sequence[Scalar]], Scalar]
"""Returns the scale or the zero point of the element at a point."""

_REDUCED_RANGE = 64
"""Reduced-range weights are within this magnitude, so x86 without VNNI can multiply bytes."""


def create_parameter_reader(
    values: Tensor | None, x: Tensor, axis: int = 0, block_size: int = 0
) -> ParameterReader:
    """Returns a reader of the scales or zero points `values`, by a point of `x`.

    `values` is per tensor, per index along `axis`, or per block along `axis`. None reads as zero.
    """
    if values is None:
        return lambda _: Scalar.from_value(0, INT32)
    if values.element_count == 1 and not block_size:
        return lambda _: values[[0] * values.rank]
    expected = (
        replace_item(x.shape, axis, ceil_divide(x.shape[axis], block_size))
        if block_size
        else [x.shape[axis]]
    )
    unify_shapes(values.shape, expected, "the shapes of the data and of its scales or zero points")
    if (array := values.array) is not None and array.size and (array == array.flat[0]).all():
        return lambda _: Scalar.from_value(array.flat[0])
    if (
        block_size
        and (sub_block_size := math.gcd(block_size, x.shape[axis].constant or block_size))
        < block_size
    ):
        # `narrow-weights` requires a block size that divides the axis.
        shape, repeat_count = (
            replace_item(x.shape, axis, ceil_divide(x.shape[axis], sub_block_size)),
            block_size // sub_block_size,
        )
        block_values, block_size = values, sub_block_size
        values = compute(
            shape,
            lambda point: block_values[replace_item(point, axis, point[axis] // repeat_count)],
        )
    return lambda point: values[
        replace_item(point, axis, point[axis] // block_size) if block_size else point[axis]
    ]


def unpack_bits(bytes_: Tensor, count: int, bits: int, dtype: DType) -> Tensor:
    """Unpacks `count` integers of width `bits` from the last axis, least significant bits first."""
    values_per_byte = 8 // bits

    def unpack_element(point: Point) -> Scalar:
        byte = bytes_[*point[:-1], point[-1] // values_per_byte].astype(INT32)
        code = (byte >> (point[-1] % values_per_byte).astype(INT32) * bits) & (1 << bits) - 1
        sign_bit = 1 << bits - 1
        return ((code ^ sign_bit) - sign_bit if dtype.kind == "i" else code).astype(dtype)

    return compute((*bytes_.shape[:-1], count), unpack_element)


def round_and_saturate(real: Scalar, zero_point: Scalar, dtype: DType) -> Scalar:
    """Rounds `real` half to even, adds `zero_point`, and saturates. NaN becomes the minimum."""
    shifted = call_math("roundeven", widen_half(real))
    shifted += zero_point.astype(shifted.dtype)
    low, high = map(float, get_limits(dtype))
    return where(shifted > low, clamp(shifted, None, high), low).astype(dtype)


def subtract_zero_point(integer: Scalar, zero_point: Scalar) -> Scalar:
    wide = integer.astype(INT32)
    return wide if zero_point.constant_value == 0 else wide - zero_point.astype(INT32)


def create_centered_factor(zero_point: ParameterReader) -> Factor:
    """Returns a `Factor` that reads an element as an `int32` and subtracts its zero point."""

    def read_centered(x: Tensor, point: Sequence[Scalar]) -> Scalar:
        wide = subtract_zero_point(x[point], zero := zero_point(point))
        is_reduced = zero.constant_value == 0 and _has_reduced_range(x)
        return wide.with_assumed_range(-_REDUCED_RANGE, _REDUCED_RANGE) if is_reduced else wide

    return read_centered


def _has_reduced_range(weights: Tensor) -> bool:
    if weights.dtype != np.int8 or weights.array is None or weights.is_small:
        return False
    return (
        weights.array.min(initial=0) >= -_REDUCED_RANGE
        and weights.array.max(initial=0) <= _REDUCED_RANGE
    )


def fold_zero_point_into_bias(
    x: Tensor, x_zero: Tensor | None, weights: Tensor, w_zero: Tensor | None, axes: Sequence[int]
) -> tuple[Scalar, Tensor] | None:
    """Returns a zero point that centers `x` in the `int8` range, and the compensating bias.

    `axes` are the reduction axes of `weights`. Returns None unless `x_zero` is one constant,
    `weights` is constant and `w_zero` is zero.
    """
    if x_zero is None or x_zero.array is None or x_zero.element_count != 1 or weights.array is None:
        return None
    if w_zero is not None and (w_zero.array is None or w_zero.array.any()):
        return None
    center = 128 * (x.dtype.kind == "u")
    weight_sums = weights.array.sum(tuple(axes), np.int32)
    return Scalar.from_value(center, INT32), create_constant(
        weight_sums * np.int32(center - int(x_zero.array.item()))
    )


def compute_dynamic_quantization(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scale and the `uint8` zero point whose range covers zero and all of `x`."""
    low, high = (reduce_axes(x, range(x.rank), combine, 0) for combine in (minimum, maximum))
    scale = map_elements(lambda a, b: where(a.eq(b), 1, (b - a) / 255), low, high)
    zero = Scalar.from_value(0)
    return scale, map_elements(
        lambda a, s: round_and_saturate(-a / s, zero, np.dtype(np.uint8)), low, scale
    )
