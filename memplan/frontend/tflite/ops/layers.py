"""Converters for convolutions and matrix products.

With constant quantized weights and bias, the input's zero point is folded into the bias.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf

import numpy as np
import tflite

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators import contraction, convolution, movement
from memplan.frontend.operators.contraction import Factor
from memplan.frontend.operators.elementwise import cast, map_elements
from memplan.frontend.operators.fixed_point import Multiplier
from memplan.frontend.operators.requantisation import requantize_accumulator
from memplan.frontend.operators.scalars import INT32, INT64, DType, Scalar
from memplan.frontend.operators.sizes import floor_divide, unify_shapes, unify_sizes
from memplan.frontend.operators.tensors import Tensor, create_constant
from memplan.frontend.operators.transposed_convolution import convolve_transposed
from memplan.frontend.operators.windows import Window
from memplan.frontend.tflite.converters import (
    Node,
    Operand,
    apply_activation,
    compute_quantized_range,
    converts,
    expect_types,
    get_indices,
)


def build_windows(
    x: Tensor,
    kernel_sizes: Sequence[Size | int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: int,
) -> list[Window]:
    """Returns a `Window` for each spatial axis of the NHWC tensor `x`, with VALID or SAME
    `padding`.
    """
    _, *spatial_sizes, _ = x.shape
    windows = list(map(Window, map(Size.from_value, kernel_sizes), strides, dilations))
    if padding == tflite.Padding.VALID:
        return windows
    if padding != tflite.Padding.SAME:
        raise MemplanError(f"the option padding = {padding} is not supported")
    return [
        window.with_same_padding(size, extra_at_start=False)
        for window, size in zip(windows, spatial_sizes, strict=True)
    ]


def infer_accumulator_type(x: Operand, weights: Operand, bias: Operand | None) -> DType:
    """Checks the dtypes of `x`, `weights` and `bias`, and returns the dtype to accumulate in."""
    expect_types(x, "float32", "int8", "uint8", "int16")
    expect_types(weights, *["int8", "int16"] if x.dtype.kind == "i" else [x.dtype.name])
    if bias:
        expect_types(bias, *["float32"] if x.is_float else ["int16", "int32", "int64"])
    if x.is_float:
        return x.dtype
    return INT32 if x.dtype.itemsize == 1 or (bias and bias.dtype == INT32) else INT64


def expect_scales_along(weights: Operand, axis: int) -> None:
    """Raises `MemplanError` if the per-channel scales of `weights` are not along `axis`."""
    info = weights.info
    declared = info.quantized_dimension
    # Older converters leave `quantized_dimension` at 0, also where that axis has another size.
    if len(info.scales) > 1 and declared != axis and weights.shape[declared] == len(info.scales):
        raise MemplanError(
            f"expected {info.name!r} to have the quantized_dimension {axis}, but got {declared}"
        )


def emit_weighted_sums(
    x: Operand,
    weights: Operand,
    bias: Operand | None,
    axis: int,
    dtype: DType,
    emit_contraction: Callable[[Sequence[Factor]], Tensor],
) -> Tensor:
    """Returns the products of `x` and `weights`, less their zero points, summed in `dtype`, plus
    `bias`.

    `emit_contraction` takes a function that loads each factor, and returns the sums with the output
    channels on the last axis. `axis` is the axis of output channels in `weights`.
    """
    weight_zero_point = 0 if x.is_float else weights.zero_point
    expect_scales_along(weights, axis)
    folds_zero_point = (
        not x.is_float and weights.array is not None and (bias is None or bias.array is not None)
    )

    def create_factor(zero_point: int) -> Factor:
        return lambda tensor, indices: (
            tensor[indices].astype(dtype) - zero_point
            if zero_point
            else tensor[indices].astype(dtype)
        )

    accumulators = emit_contraction(
        [
            create_factor(0 if folds_zero_point or x.is_float else x.zero_point),
            create_factor(weight_zero_point),
        ]
    )
    bias_term = bias and cast(movement.reshape(bias, [bias.element_count]), dtype)
    if folds_zero_point and weights.array is not None:
        rows = np.moveaxis(weights.array, axis, 0).reshape(weights.array.shape[axis], -1)
        bias_values = 0 if bias is None or bias.array is None else bias.array.ravel().astype(INT64)
        bias_term = create_constant(
            (bias_values - x.zero_point * (rows.astype(INT64) - weight_zero_point).sum(1)).astype(
                dtype
            )
        )
    if bias_term is None:
        return accumulators
    unify_shapes(bias_term.shape, accumulators.shape[-1:], "the counts of biases and of channels")
    return map_elements(Scalar.__add__, accumulators, bias_term)


def emit_epilogue(
    node: Node,
    accumulators: Tensor,
    x: Operand,
    weights: Operand,
    bias: Operand | None,
    activation: int,
) -> Tensor:
    """Requantizes integer `accumulators` to the result of `node`, and applies the fused
    `activation`.

    `x`, `weights` and `bias` supply the scales, and a bound on the accumulators' magnitude.
    """
    if x.is_float:
        return apply_activation(accumulators, activation)
    result, scales = node.result, weights.info.scales
    if len(scales) != 1:
        unify_shapes([len(scales)], accumulators.shape[-1:], "the counts of scales and of channels")
    # For `uint8`, LiteRT multiplies the scales in single precision.
    products = x.scale * scales.astype(np.float32 if x.dtype == np.uint8 else np.float64)
    multipliers = [
        Multiplier.from_real(float(product) / float(result.scale)) for product in products
    ]
    bounds = compute_quantized_range(activation, result)
    weight_count = weights.element_count.constant
    term_count = (
        inf if weight_count is None else weight_count / (accumulators.shape[-1].constant or 1)
    )
    max_bias = (
        0
        if bias is None
        else inf
        if bias.array is None
        else float(abs(bias.array.astype(float)).max(initial=0))
    )
    # A product of operands with n bytes in total is below 256^n.
    max_magnitude = term_count * 256.0 ** (x.dtype.itemsize + weights.dtype.itemsize) + max_bias
    return requantize_accumulator(
        accumulators,
        multipliers,
        result.zero_point,
        result.dtype,
        bounds,
        max_magnitude=max_magnitude,
    )


def _emit_convolution(
    x: Operand,
    kernel: Tensor,
    windows: Sequence[Window],
    factors: Sequence[Factor],
    default_groups: int = 1,
) -> Tensor:
    """Pads the NHWC tensor `x` with its zero point, and convolves it with `kernel`.

    The axes of `kernel` are output channel, input channel within a group, height and width.
    `default_groups` applies if the channel count of `x` is dynamic.
    """
    low, high = ([0, *(getattr(window, side) for window in windows), 0] for side in ("low", "high"))
    padded = movement.pad(x, low, high, 0 if x.is_float else x.zero_point)
    unpadded_windows = [
        Window(window.kernel_size, window.stride, window.dilation) for window in windows
    ]
    groups = floor_divide(x.shape[3], kernel.shape[1]).constant or default_groups
    accumulators = convolution.convolve(
        movement.move_axis(padded, 3, 1), kernel, unpadded_windows, groups, 0, factors
    )
    return movement.move_axis(accumulators, 1, 3)


@converts("CONV_2D")
def _conv(
    node: Node,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
    quantized_bias_type: int,
) -> Tensor:
    del quantized_bias_type  # The bias tensor declares its own type.
    geometry = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor), padding
    windows, kernel = (
        build_windows(x, weights.shape[1:3], *geometry),
        movement.move_axis(weights, 3, 1),
    )
    dtype = infer_accumulator_type(x, weights, bias)
    dtype = INT32 if x.dtype == np.int16 and bias is None else dtype
    accumulators = emit_weighted_sums(
        x, weights, bias, 0, dtype, lambda factors: _emit_convolution(x, kernel, windows, factors)
    )
    return emit_epilogue(node, accumulators, x, weights, bias, fused_activation_function)


@converts("DEPTHWISE_CONV_2D")
def _depthwise_conv(
    node: Node,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
    depth_multiplier: int,
) -> Tensor:
    groups = (weights.shape[3].constant or 0) // max(depth_multiplier, 1)
    geometry = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor), padding
    windows, kernel = (
        build_windows(x, weights.shape[1:3], *geometry),
        movement.move_axis(weights, 3, 0),
    )
    dtype = infer_accumulator_type(x, weights, bias)
    accumulators = emit_weighted_sums(
        x,
        weights,
        bias,
        3,
        dtype,
        lambda factors: _emit_convolution(x, kernel, windows, factors, groups),
    )
    return emit_epilogue(node, accumulators, x, weights, bias, fused_activation_function)


@converts("TRANSPOSE_CONV")
def _transpose_conv(
    node: Node,
    shape: Operand,
    weights: Operand,
    x: Operand,
    bias: Operand | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    fused_activation_function: int,
    quantized_bias_type: int,
) -> Tensor:
    del quantized_bias_type  # The bias tensor declares its own type.
    dtype = infer_accumulator_type(x, weights, bias)
    dtype = INT64 if x.dtype == np.int16 else dtype
    expect_scales_along(weights, 0)
    output, windows = Tensor(dtype, node.resolve_shape(get_indices(shape))), list[Window]()
    unify_shapes(
        output.shape[::3],
        [x.shape[0], weights.shape[0]],
        "the batch and the channels of output_shape and of the operands",
    )
    forward_windows = build_windows(
        output, weights.shape[1:3], (stride_h, stride_w), (1, 1), padding
    )
    for window, size, output_size in zip(forward_windows, x.shape[1:3], output.shape[1:3]):
        windows.append(
            replace(
                window,
                high=(size - 1) * window.stride + window.kernel_size - window.low - output_size,
            )
        )
    shifted_input = (
        x
        if x.is_float
        else map_elements(lambda element: x.subtract_zero_point(element).astype(dtype), x)
    )
    kernel = cast(movement.move_axis(weights, 3, 0), dtype)
    if not x.is_float and weights.zero_point:
        kernel = map_elements(lambda weight: weight - weights.zero_point, kernel)
    accumulators = convolve_transposed(movement.move_axis(shifted_input, 3, 1), kernel, windows)
    accumulators = movement.move_axis(accumulators, 1, 3)
    accumulators = (
        map_elements(lambda a, b: a + b.astype(dtype), accumulators, bias) if bias else accumulators
    )
    return emit_epilogue(node, accumulators, x, weights, bias, fused_activation_function)


def emit_dense_sums(
    x: Operand, rows: Tensor, weights: Operand, bias: Operand | None, dtype: DType
) -> Tensor:
    """Returns `rows` times the transposed `weights`, plus `bias`, accumulated in `dtype`.

    `rows` holds elements of `x`, which supplies the zero point.
    """
    outer = range(rows.rank - 1)
    unify_shapes(rows.shape[-1:], weights.shape[1:], "the inner sizes of a product")
    operands = [(rows, [*outer, "in"]), (weights, ["out", "in"])]
    return emit_weighted_sums(
        x,
        weights,
        bias,
        0,
        dtype,
        lambda factors: contraction.contract(operands, [*outer, "out"], factors),
    )


@converts("FULLY_CONNECTED")
def _fully_connected(
    node: Node,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    fused_activation_function: int = 0,
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
    quantized_bias_type: int = 0,
) -> Tensor:
    del quantized_bias_type  # The bias tensor declares its own type.
    # Only for float inputs with integer weights, which are rejected.
    del asymmetric_quantize_inputs
    units, depth = weights.shape
    # TFLite Micro ignores the option, so a model for it may keep the dimensions without it.
    keep_num_dims |= x.rank > 2 and node.result.shape == (*x.info.shape[:-1], units)
    if keep_num_dims:
        unify_sizes(x.shape[-1], depth, "the inner sizes of a product")
    outer = x.shape[:-1] if keep_num_dims else [floor_divide(x.element_count, depth)]
    rows = (
        x
        if x.shape[-1:] == (depth,)
        else movement.reshape(x, [floor_divide(x.element_count, depth), depth])
    )
    accumulators = emit_dense_sums(x, rows, weights, bias, infer_accumulator_type(x, weights, bias))
    y = emit_epilogue(node, accumulators, x, weights, bias, fused_activation_function)
    return movement.reshape(y, [*outer, units])


@converts("BATCH_MATMUL")
def _batch_matmul(
    node: Node,
    a: Operand,
    b: Operand,
    *,
    adj_x: bool,
    adj_y: bool,
    asymmetric_quantize_inputs: bool,
) -> Tensor:
    # Only for float inputs with integer weights, which are rejected.
    del asymmetric_quantize_inputs
    dtype = infer_accumulator_type(a, b, None)
    expect_scales_along(b, b.rank - 1 - adj_y)
    left, right = (
        movement.move_axis(t, t.rank - 1, t.rank - 2) if is_transposed else t
        for t, is_transposed in ((a, adj_x), (b, adj_y))
    )
    factors = (
        []
        if a.is_float
        else [
            lambda t, indices, x=x: x.subtract_zero_point(t[indices]).astype(dtype) for x in (a, b)
        ]
    )
    return emit_epilogue(node, contraction.matmul(left, right, factors), a, b, None, 0)
