"""Convolutions on images of any rank, with the layout (batch, channel, *spatial)."""

from collections.abc import Sequence

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators.contraction import Factor, read_widened_factor
from memplan.frontend.operators.movement import read_padded, reshape
from memplan.frontend.operators.sampling import interpolate
from memplan.frontend.operators.scalars import Operand, Scalar, where, widen_half
from memplan.frontend.operators.sizes import (
    floor_divide,
    max_size,
    unify_shapes,
    unify_sizes,
)
from memplan.frontend.operators.tensors import Point, Tensor, compute, sum_terms
from memplan.frontend.operators.windows import Window, pad_for_windows


def convolve(
    x: Tensor,
    weights: Tensor,
    windows: Sequence[Window],
    groups: int = 1,
    fill_value: Operand = 0,
    factors: Sequence[Factor] = (read_widened_factor, read_widened_factor),
) -> Tensor:
    """Convolves `x`, padded with `fill_value`, in at least single precision.

    `weights` has the layout (output channel, input channel of a group, *kernel). `factors` read the
    elements of `x` and of `weights`.
    """
    output_channels, channels, *kernel_shape = weights.shape
    unify_sizes(x.shape[1], channels * groups, "the channels of the input and of the weights")
    per_group = divide_channels(output_channels, groups)
    image, output_sizes = pad_for_windows(x, windows, fill_value)

    def multiply_grouped(point: Point, inner: Point) -> Scalar:
        (batch, group, output_channel, *position), (channel, *tap) = point, inner
        pixel = (
            batch,
            group * channels + channel,
            *map(Window.compute_input_index, windows, position, tap),
        )
        weight = (group * per_group + output_channel, channel, *tap)
        return factors[0](image, pixel) * factors[1](weights, weight)

    def multiply_ungrouped(point: Point, inner: Point) -> Scalar:
        return multiply_grouped((point[0], Scalar.from_value(0), *point[1:]), inner)

    def multiply_depthwise(point: Point, inner: Point) -> Scalar:
        return multiply_grouped((*point[:2], Scalar.from_value(0), *point[2:]), inner)

    shape, reduction_extents = (
        [x.shape[0], output_channels, *output_sizes],
        [channels, *kernel_shape],
    )
    if groups == 1 or per_group == 1:
        return sum_terms(
            shape, reduction_extents, multiply_ungrouped if groups == 1 else multiply_depthwise
        )
    return reshape(
        sum_terms(
            [x.shape[0], groups, per_group, *output_sizes], reduction_extents, multiply_grouped
        ),
        shape,
    )


def convolve_deformable(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    windows: Sequence[Window],
    groups: int,
    offset_groups: int,
) -> Tensor:
    """Computes a deformable convolution, in at least single precision.

    Each kernel tap is displaced by `offsets` and scaled by `mask`.
    """
    (batch, channels), kernel_shape, rank = x.shape[:2], weights.shape[2:], len(windows)
    output_sizes = [
        window.count_outputs(size) for window, size in zip(windows, x.shape[2:], strict=True)
    ]
    displacements = reshape(offsets, [batch, offset_groups, *kernel_shape, rank, *output_sizes])
    unify_shapes(offsets.shape[2:], output_sizes, "the sizes of the offsets and of the result")
    scales = mask and reshape(mask, [batch, offset_groups, *kernel_shape, *output_sizes])
    group_size = max_size(divide_channels(channels, offset_groups), 1)

    def sample(point: Point) -> Scalar:
        image, channel, tap, position = point[0], point[1], point[2 : 2 + rank], point[2 + rank :]
        outer = (image, channel // group_size, *tap)
        coordinates = []
        for axis, window in enumerate(windows):
            displacement = widen_half(displacements[*outer, axis, *position])
            start = window.compute_input_index(position[axis], tap[axis]) - window.low
            coordinates.append(displacement + start.astype(displacement.dtype))
        value = interpolate(
            coordinates, lambda neighbor: widen_half(read_padded(x, [image, channel, *neighbor], 0))
        )
        return value * widen_half(scales[*outer, *position]) if scales else value

    samples = compute([batch, channels, *kernel_shape, *output_sizes], sample)
    depth = Size.from_product(weights.shape[1:])
    columns = reshape(samples, [batch, groups * depth, *output_sizes])
    kernel = reshape(weights, [weights.shape[0], depth, *[1] * rank])
    return convolve(columns, kernel, [Window(Size.from_value(1))] * rank, groups)


def fold_columns(columns: Tensor, image: Sequence[Size], windows: Sequence[Window]) -> Tensor:
    """Computes col2im: adds each column, which is one window, into an image of shape `image`."""
    kernel_shape, rank = [window.kernel_size for window in windows], len(windows)
    counts = [window.count_outputs(size) for window, size in zip(windows, image, strict=True)]
    batch, channels = (
        columns.shape[0],
        floor_divide(columns.shape[1], Size.from_product(kernel_shape)),
    )
    unify_sizes(columns.shape[2], Size.from_product(counts), "the counts of columns and of windows")
    blocks = reshape(columns, [batch, channels, *kernel_shape, *counts])

    def read_contribution(point: Point, tap: Point) -> Scalar:
        starts = [i + w.low - k * w.dilation for w, i, k in zip(windows, point[-rank:], tap)]
        window_indices = [
            where((s % w.stride).eq(0), s // w.stride, -1) for w, s in zip(windows, starts)
        ]
        return widen_half(read_padded(blocks, [*point[:2], *tap, *window_indices], 0))

    return sum_terms([batch, channels, *image], kernel_shape, read_contribution)


def divide_channels(channels: Size, groups: int) -> Size:
    """Returns the channel count of one group. `groups` must divide `channels`."""
    if groups < 1:
        raise MemplanError(f"expected at least one group, but got {groups}")
    group_size = floor_divide(channels, groups)
    unify_sizes(group_size * groups, channels, f"the channels in {groups} equal groups and in all")
    return group_size
