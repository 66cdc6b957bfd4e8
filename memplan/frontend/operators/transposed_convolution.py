"""Transposed convolution, on images with the axes batch, channel, and then space.

Each result is the sum of exactly the products that the definition gives it. No element is
multiplied by padding unless the product is known to be zero, so an infinity or a NaN affects only
the results that depend on it.
"""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.tensor import InsertSliceOp

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import is_float
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.convolution import convolve, divide_channels
from memplan.frontend.operators.elementwise import cast
from memplan.frontend.operators.movement import pad, reshape
from memplan.frontend.operators.scalars import Scalar, where, widen_half
from memplan.frontend.operators.sizes import Dimension, ceil_divide, unify_sizes
from memplan.frontend.operators.tensors import Point, Tensor, compute, create_full, sum_terms
from memplan.frontend.operators.windows import Window
from memplan.passes.shaped_ops import create_slice_op
from memplan.passes.tensor.evaluation import evaluate_tensor

_PHASE_AXIS = 4
"""The first phase axis in the layout (batch, group, channel, position, phase, position, ...)."""


def convolve_transposed(
    x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """Computes a transposed convolution in at least single precision. Padding crops the result.

    `weights` has the layout (input channel, output channel of a group, *kernel).
    """
    unify_sizes(x.shape[1], weights.shape[0], "the channels of the input and of the weights")
    if not all(window.kernel_size.constant for window in windows) or not _is_finite(weights):
        method = _overlap_products
    elif all(w.dilation == 1 and (w.kernel_size.constant or 0) % w.stride == 0 for w in windows):
        method = _convolve_phases
    else:
        method = _convolve_with_inserted_zeros
    uncropped = method(x, weights, windows, groups)
    high = [
        (size - 1) * window.stride + window.dilated_size - window.high - computed
        for window, size, computed in zip(windows, x.shape[2:], uncropped.shape[2:], strict=True)
    ]
    return pad(uncropped, [0, 0, *(-window.low for window in windows)], [0, 0, *high], 0)


def _is_finite(weights: Tensor) -> bool:
    """Returns whether all `weights` are finite. False for floats unknown at import time."""
    if not is_float(weights.dtype):
        return True
    builder, array = get_builder(), weights.array
    if array is None:
        params = {builder.entry.args[index]: param for index, param in builder.params.items()}
        array = evaluate_tensor(weights.value, params | builder.bound_inputs)
    return array is not None and bool(np.isfinite(array).all())


def _convolve_phases(x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """Computes all stride phases in one convolution. The stride must divide the kernel size."""
    channels, output_channels = divide_channels(weights.shape[0], groups), weights.shape[1]
    step_counts, counts = _count_steps(x, windows)
    strides, rank = [window.stride for window in windows], len(windows)
    halo = [steps - 1 for steps in step_counts]

    def get_weight(point: Point) -> Scalar:
        group, output_channel, channel, *spatial = point
        taps = (
            (-step + padding) * stride + phase
            for stride, padding, phase, step in zip(strides, halo, spatial[:rank], spatial[rank:])
        )
        return weights[group * channels + channel, output_channel, *taps]

    kernel = compute([groups, output_channels, channels, *strides, *step_counts], get_weight)
    image = pad(x, [0, 0, *halo], [0, 0, *halo], 0)

    def multiply(point: Point, inner: Point) -> Scalar:
        (batch, group, output_channel, *spatial), (channel, *steps) = point, inner
        pixel = image[batch, group * channels + channel, *map(Scalar.__add__, spatial[::2], steps)]
        return widen_half(pixel) * widen_half(
            kernel[group, output_channel, channel, *spatial[1::2], *steps]
        )

    shape = [x.shape[0], groups, output_channels, *_interleave(counts, strides)]
    return _merge_phases(sum_terms(shape, [channels, *step_counts], multiply))


def _convolve_with_inserted_zeros(
    x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int
) -> Tensor:
    """Convolves the input dilated with zeros. `split-phases` later removes the zeros."""
    channels, output_channels = divide_channels(weights.shape[0], groups), weights.shape[1]
    dtype = widen_half(Scalar.from_value(0, x.dtype)).dtype

    def get_weight(point: Point) -> Scalar:
        group, output_channel, channel, *taps = point
        flipped = (-tap + (window.kernel_size - 1) for tap, window in zip(taps, windows))
        return weights[group * channels + channel, output_channel, *flipped].astype(dtype)

    kernel = compute([groups, output_channels, channels, *weights.shape[2:]], get_weight)
    kernel = reshape(kernel, [groups * output_channels, channels, *weights.shape[2:]])
    counts, offsets = _count_steps(x, windows)[1], [window.dilated_size - 1 for window in windows]
    spatial_shape = [
        count * window.stride + window.dilated_size - 1 for count, window in zip(counts, windows)
    ]
    strides = [window.stride for window in windows]
    image = _dilate(
        cast(x, dtype), [*x.shape[:2], *spatial_shape], [0, 0, *offsets], [1, 1, *strides]
    )
    return convolve(image, kernel, [Window(w.kernel_size, 1, w.dilation) for w in windows], groups)


def _dilate(
    x: Tensor, shape: Sequence[Size], offsets: Sequence[Dimension], strides: Sequence[int]
) -> Tensor:
    """Returns zeros of `shape`, with `x` inserted at `offsets` and `strides`."""
    if set(strides) == {1}:
        high = [outer - size - offset for outer, size, offset in zip(shape, x.shape, offsets)]
        return pad(x, offsets, high, 0)
    zeros, builder = create_full(shape, Scalar.from_value(0, x.dtype)), get_builder()
    if 0 in x.shape:
        return zeros
    starts, sizes = (
        [builder.materialize_size(Size.from_value(n)) for n in side] for side in (offsets, x.shape)
    )
    operands = [x.value, zeros.value]
    insertion = create_slice_op(InsertSliceOp, operands, [starts, sizes, strides], zeros.value.type)
    return Tensor.from_value(builder.insert_value(insertion), x.dtype, shape)


def _overlap_products(x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """Stores the product of each pixel and each tap, and sums those that overlap.

    Only the products are padded, so it is exact for any weights, at the cost of that buffer.
    """
    step_counts, counts = _count_steps(x, windows)
    channels, rank = divide_channels(weights.shape[0], groups), len(windows)
    outer, spatial_shape = [x.shape[0], groups, weights.shape[1]], x.shape[2:]

    def multiply(point: Point, inner: Point) -> Scalar:
        batch, group, output_channel, *spatial = point
        channel = group * channels + inner[0]
        return widen_half(x[batch, channel, *spatial[::2]]) * widen_half(
            weights[channel, output_channel, *spatial[1::2]]
        )

    products = sum_terms(
        [*outer, *_interleave(spatial_shape, weights.shape[2:])], [channels], multiply
    )

    def dilate(point: Point) -> Scalar:
        offsets, is_tap = point[_PHASE_AXIS::2], Scalar.from_value(True)
        for offset, window in zip(offsets, windows):
            is_tap &= (offset % window.dilation).eq(0)
        taps = [offset // window.dilation for offset, window in zip(offsets, windows)]
        return where(is_tap, products[*point[:3], *_interleave(point[3::2], taps)], 0)

    dilated = products
    if any(window.dilation > 1 for window in windows):
        dilated = compute(
            [*outer, *_interleave(spatial_shape, [w.dilated_size for w in windows])], dilate
        )
    halo = [steps - 1 for steps in step_counts]
    remainders = [steps * w.stride - w.dilated_size for steps, w in zip(step_counts, windows)]
    low, high = _interleave(halo, [0] * rank), _interleave(halo, remainders)
    padded = pad(dilated, [0, 0, 0, *low], [0, 0, 0, *high], 0)

    def get_product(point: Point, steps: Point) -> Scalar:
        positions = map(Scalar.__add__, point[3::2], steps)
        offsets = [
            (-step + padding) * window.stride + phase
            for window, padding, phase, step in zip(windows, halo, point[_PHASE_AXIS::2], steps)
        ]
        return padded[*point[:3], *_interleave(list(positions), offsets)]

    strides = [window.stride for window in windows]
    return _merge_phases(
        sum_terms([*outer, *_interleave(counts, strides)], step_counts, get_product)
    )


def _count_steps(x: Tensor, windows: Sequence[Window]) -> tuple[list[Size], list[Size]]:
    """Returns how many strides a window spans, and how many the result spans, per axis."""
    step_counts = [ceil_divide(window.dilated_size, window.stride) for window in windows]
    counts = [size + steps - 1 for size, steps in zip(x.shape[2:], step_counts, strict=True)]
    return step_counts, counts


def _merge_phases(accumulator: Tensor) -> Tensor:
    batch, *pairs = accumulator.shape
    return reshape(accumulator, [batch, *map(Size.__mul__, pairs[::2], pairs[1::2])])


def _interleave[A, B](first: Sequence[A], second: Sequence[B]) -> list[A | B]:
    return [item for pair in zip(first, second, strict=True) for item in pair]
