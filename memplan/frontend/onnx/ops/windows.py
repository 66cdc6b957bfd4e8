"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import check_choice, converts, to_extents
from memplan.frontend.operators import convolution, indexing, movement, pooling, reduction
from memplan.frontend.operators.elementwise import cast, map_elements
from memplan.frontend.operators.normalisation import reshape_per_channel
from memplan.frontend.operators.scalars import Scalar, call_math, widen_half
from memplan.frontend.operators.sizes import Dimension, max_size, require, to_extent, unify_shapes
from memplan.frontend.operators.tensors import Tensor, create_full
from memplan.frontend.operators.transposed_convolution import convolve_transposed
from memplan.frontend.operators.windows import Window

Integers = Sequence[int] | None


def parse_windows(
    spatial_shape: Sequence[Size],
    kernel_sizes: Sequence[Dimension],
    *,
    kernel_shape: Integers = None,
    strides: Integers = None,
    dilations: Integers = None,
    pads: Integers = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    """Returns one `Window` per spatial axis, from the common convolution and pool attributes."""
    rank, mode = (
        len(spatial_shape),
        check_choice(auto_pad or "NOTSET", "NOTSET VALID SAME_UPPER SAME_LOWER", "auto_pad"),
    )
    kernel_sizes = unify_shapes(
        kernel_sizes, kernel_shape or kernel_sizes, "kernel_shape and the weights"
    )
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    if not rank or {len(kernel_sizes), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise MemplanError(f"expected a window with the input's {rank} spatial axes")
    if min(pads) < 0 or (mode != "NOTSET" and any(pads)):
        raise MemplanError("expected pads that are not negative, and none beside auto_pad")
    windows = list(
        map(
            Window,
            kernel_sizes,
            strides,
            dilations,
            *(map(Size.from_value, p) for p in (pads[:rank], pads[rank:])),
        )
    )
    if mode.startswith("SAME"):
        return [
            w.with_same_padding(n, extra_at_start=mode == "SAME_LOWER")
            for w, n in zip(windows, spatial_shape)
        ]
    return [replace(window, ceil_mode=bool(ceil_mode) and mode == "NOTSET") for window in windows]


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return (
        map_elements(lambda a, b: a + widen_half(b), y, reshape_per_channel(bias, y, 1))
        if bias
        else y
    )


@converts("Conv", forwards_to=[parse_windows])
def _conv(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int, **window: Any
) -> Tensor:
    windows = parse_windows(x.shape[2:], weights.shape[2:], **window)
    return cast(with_bias(convolution.convolve(x, weights, windows, group), bias), x.dtype)


@converts("ConvTranspose", forwards_to=[parse_windows])
def _conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    output_padding: Integers = None,
    output_shape: Integers = None,
    **window: Any,
) -> Tensor:
    spatial_shape, windows = x.shape[2:], list[Window]()
    mode = check_choice(auto_pad or "NOTSET", "NOTSET VALID SAME_UPPER SAME_LOWER", "auto_pad")
    declared_windows = parse_windows(spatial_shape, weights.shape[2:], **window)
    output_sizes = (
        output_shape[-len(spatial_shape) :] if output_shape else [None] * len(spatial_shape)
    )
    for axis_window, size, extra, output_size in zip(
        declared_windows,
        spatial_shape,
        output_padding or [0] * len(spatial_shape),
        output_sizes,
        strict=True,
    ):
        if output_size is None and mode.startswith("SAME"):
            output_size = size * axis_window.stride
        if output_size is not None:
            total_padding = (
                (size - 1) * axis_window.stride + axis_window.dilated_size + extra - output_size
            )
            # As in ONNX Runtime, an `output_shape` larger than the full result is padded at the
            # end.
            split_padding = max_size(total_padding, 0) if output_shape else total_padding
            axis_window = axis_window.with_total_padding(
                split_padding, extra_at_start=mode != "SAME_UPPER"
            )
            axis_window = replace(axis_window, high=total_padding - axis_window.low)
        windows.append(replace(axis_window, high=axis_window.high - extra))
    y = convolve_transposed(x, weights, windows, group)
    return cast(with_bias(y, bias), x.dtype)


@converts("DeformConv", forwards_to=[parse_windows])
def _deform_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **window: Any,
) -> Tensor:
    windows = parse_windows(x.shape[2:], weights.shape[2:], **window)
    y = convolution.convolve_deformable(x, weights, offsets, mask, windows, group, offset_group)
    return cast(with_bias(y, bias), x.dtype)


@converts("Col2Im", forwards_to=[parse_windows])
def _col_to_im(x: Tensor, image_shape: Tensor, block_shape: Tensor, **window: Any) -> Tensor:
    image = to_extents(image_shape)
    windows = parse_windows(image, to_extents(block_shape), **window)
    return cast(convolution.fold_columns(x, image, windows), x.dtype)


@converts("MaxPool", forwards_to=[parse_windows])
def _max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], outputs: int, storage_order: int = 0, **window: Any
) -> tuple[Tensor, ...]:
    windows = parse_windows(x.shape[2:], kernel_shape, **window)
    y = pooling.max_pool(x, windows)
    if outputs == 1:
        return (y,)
    return y, pooling.find_max_indices(x, windows, y, column_major=bool(storage_order))


@converts("AveragePool", forwards_to=[parse_windows])
def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **window: Any
) -> Tensor:
    windows = parse_windows(x.shape[2:], kernel_shape, **window)
    dilated = any(axis_window.dilation > 1 for axis_window in windows)
    for axis_window, size in zip(windows, x.shape[2:]) if count_include_pad and dilated else ():
        require(
            Scalar.from_value(axis_window.count_outputs(size)).eq(
                replace(axis_window, ceil_mode=False).count_outputs(size)
            ),
            "with dilations and count_include_pad, no window may extend past the padding: "
            "ONNX's tests count the excess, and ONNX Runtime does not",
        )
    return pooling.average_pool(x, windows, counts_padding=bool(count_include_pad))


@converts("LpPool", forwards_to=[parse_windows])
def _lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: int, **window: Any) -> Tensor:
    windows = parse_windows(x.shape[2:], kernel_shape, **window)
    power_sums = pooling.pool(
        x,
        windows,
        Scalar.__add__,
        0,
        lambda element: call_math("powf", abs(widen_half(element)), p),
    )
    return map_elements(
        lambda element: call_math("powf", element, 1 / p).astype(x.dtype), power_sums
    )


@converts("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return cast(reduction.reduce_mean(x, range(2, x.rank)), x.dtype)


@converts("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return reduction.reduce_extremum(x, range(2, x.rank), largest=True)


@converts("GlobalLpPool")
def _global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    power_sums = reduction.reduce_sum(
        x, range(2, x.rank), lambda element: call_math("powf", abs(element), p)
    )
    return map_elements(
        lambda element: call_math("powf", element, 1 / p).astype(x.dtype), power_sums
    )


@converts("MaxUnpool", forwards_to=[parse_windows])
def _max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    **window: Any,
) -> Tensor:
    unify_shapes(x.shape, indices.shape, "the shapes of the input and the indices")
    windows = parse_windows(x.shape[2:], kernel_shape, **window)
    spatial_shape = [
        to_extent((n - 1) * w.stride + w.dilated_size - w.low - w.high)
        for n, w in zip(x.shape[2:], windows)
    ]
    shape = to_extents(output_shape) if output_shape else [*x.shape[:2], *spatial_shape]
    zeros = create_full([Size.from_product(shape)], Scalar.from_value(0, x.dtype))
    return movement.reshape(indexing.scatter(zeros, x, lambda point: [indices[point]]), shape)
