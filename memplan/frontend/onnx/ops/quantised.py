"""Quantized operators: ONNX's own, and those that ONNX Runtime's quantizer emits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from memplan.dialects.arrays import is_float
from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import CONVERTERS, converts, get_dtype
from memplan.frontend.onnx.ops.layers import transpose_if
from memplan.frontend.onnx.ops.reductions import convert_softmax
from memplan.frontend.onnx.ops.windows import (
    average_pool,
    global_average_pool,
    parse_windows,
    with_bias,
)
from memplan.frontend.operators import contraction, convolution, movement
from memplan.frontend.operators.elementwise import broadcast_to, map_elements
from memplan.frontend.operators.quantisation import (
    ParameterReader,
    compute_dynamic_quantization,
    create_centered_factor,
    create_parameter_reader,
    fold_zero_point_into_bias,
    round_and_saturate,
    subtract_zero_point,
    unpack_bits,
)
from memplan.frontend.operators.scalars import FLOAT32, Scalar, widen_half
from memplan.frontend.operators.sizes import normalize_axis
from memplan.frontend.operators.tensors import Point, Tensor, compute, create_constant

_UINT8 = np.dtype(np.uint8)


def _create_axis_reader(
    values: Tensor | None, x: Tensor, axis: int, block_size: int = 0
) -> ParameterReader:
    """Returns a reader of `values` along `axis`, which is ignored if they are per tensor."""
    is_single = values is None or (values.element_count == 1 and not block_size)
    return create_parameter_reader(
        values, x, 0 if is_single else normalize_axis(x.rank, axis), block_size
    )


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    del saturate  # it applies to 8-bit floats, which are unsupported
    dtype = zero_point.dtype if zero_point else get_dtype(output_dtype) if output_dtype else _UINT8
    if output_dtype and get_dtype(output_dtype) != dtype:
        raise MemplanError(f"expected output_dtype to be the zero point's type, {dtype}")
    float_dtype = (
        get_dtype(precision) if precision else scale.dtype if is_float(scale.dtype) else FLOAT32
    )
    scales, zeros = (
        _create_axis_reader(values, x, axis, block_size) for values in (scale, zero_point)
    )
    return compute(
        x.shape,
        lambda point: round_and_saturate(
            x[point].astype(float_dtype) / scales(point).astype(float_dtype), zeros(point), dtype
        ),
    )


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = get_dtype(output_dtype) if output_dtype else scale.dtype
    scales, zeros = (
        _create_axis_reader(values, x, axis, block_size) for values in (scale, zero_point)
    )

    def dequantize_element(point: Point) -> Scalar:
        factor = widen_half(scales(point))
        return (subtract_zero_point(x[point], zeros(point)).astype(factor.dtype) * factor).astype(
            dtype
        )

    return compute(x.shape, dequantize_element)


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    del accuracy_level  # it permits, but does not require, lower precision
    if groups is not None or bits not in (2, 4, 8) or b.dtype != _UINT8 or block_size < 1:
        raise MemplanError("expected 2, 4 or 8 bits in a uint8 tensor, and no g_idx")
    blocks = -(-K // block_size)
    codes = unpack_bits(movement.reshape(b, [N, blocks * block_size * bits // 8]), K, bits, _UINT8)
    if zero_points is None:
        zero_points = create_constant(1 << bits - 1, _UINT8)
    elif zero_points.dtype == _UINT8:
        rows = movement.reshape(zero_points, [N, -(-blocks * bits // 8)])
        zero_points = unpack_bits(rows, blocks, bits, _UINT8)
    else:
        zero_points = movement.reshape(zero_points, [N, blocks])
    scale = create_parameter_reader(movement.reshape(scales, [N, blocks]), codes, 1, block_size)
    zero = create_parameter_reader(zero_points, codes, 1, block_size * (zero_points.rank > 0))

    def dequantize_weight(point: Point) -> Scalar:
        if zero(point).is_float:
            return (codes[point].astype(FLOAT32) - widen_half(zero(point))) * widen_half(
                scale(point)
            )
        return subtract_zero_point(codes[point], zero(point)).astype(FLOAT32) * widen_half(
            scale(point)
        )

    accumulator = contraction.matmul(a, transpose_if(compute(codes.shape, dequantize_weight), 1))
    accumulator = (
        map_elements(lambda x, y: x + widen_half(y), accumulator, bias) if bias else accumulator
    )
    return map_elements(lambda element: element.astype(a.dtype), accumulator)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(x: Tensor) -> tuple[Tensor, ...]:
    scale, zero_point = (movement.reshape(values, []) for values in compute_dynamic_quantization(x))
    return _quantize(x, scale, zero_point), scale, zero_point


def _create_matrix_reader(values: Tensor | None, x: Tensor, axis: int) -> ParameterReader:
    """Returns a reader of `values`: per tensor, per row or column, or per matrix of a batch."""
    if values is None or values.rank < 2 or values.element_count == 1:
        return _create_axis_reader(values, x, axis)
    expanded = broadcast_to(values, x.shape)
    return lambda point: expanded[point]


@converts("MatMulInteger")
def _matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    zeros = _create_matrix_reader(a_zero, a, -2), _create_matrix_reader(b_zero, b, -1)
    if b.rank == 2 and (folded := fold_zero_point_into_bias(a, a_zero, b, b_zero, [0])):
        accumulator = contraction.matmul(
            a, b, list(map(create_centered_factor, (lambda _: folded[0], zeros[1])))
        )
        return map_elements(Scalar.__add__, accumulator, folded[1])
    return contraction.matmul(a, b, list(map(create_centered_factor, zeros)))


@converts("ConvInteger", forwards_to=[parse_windows])
def _conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    group: int,
    **window: Any,
) -> Tensor:
    windows = parse_windows(x.shape[2:], weights.shape[2:], **window)
    fill_value = x_zero.item() if x_zero else Scalar.from_value(0, x.dtype)
    center, bias = fold_zero_point_into_bias(
        x, x_zero, weights, w_zero, range(1, weights.rank)
    ) or (
        fill_value,
        None,
    )
    factors = (
        create_centered_factor(lambda _: center),
        create_centered_factor(_create_axis_reader(w_zero, weights, 0)),
    )
    return with_bias(convolution.convolve(x, weights, windows, group, fill_value, factors), bias)


def _requantize(
    accumulator: Tensor,
    scales: tuple[ParameterReader, ParameterReader],
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    """Multiplies `accumulator` by both input `scales`, and quantizes it by `scale` and `zero`."""

    def requantize_element(point: Point) -> Scalar:
        left_scale, right_scale, result_scale = map(
            widen_half, (scales[0](point), scales[1](point), scale.item())
        )
        return round_and_saturate(
            accumulator[point].astype(FLOAT32) * (left_scale * right_scale / result_scale),
            zero.item(),
            zero.dtype,
        )

    return compute(accumulator.shape, requantize_element)


@converts("QLinearMatMul")
def _qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    accumulator = _matmul_integer(a, b, a_zero, b_zero)
    scales = (
        _create_matrix_reader(a_scale, accumulator, -1 - (b.rank > 1)),
        _create_matrix_reader(b_scale, accumulator, -1),
    )
    return _requantize(accumulator, scales, scale, zero)


@converts("QLinearConv", forwards_to=[parse_windows])
def _qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    **window: Any,
) -> Tensor:
    accumulator = with_bias(_conv_integer(x, weights, x_zero, w_zero, group=group, **window), bias)
    return _requantize(
        accumulator,
        (lambda _: x_scale.item(), _create_axis_reader(w_scale, accumulator, 1)),
        scale,
        zero,
    )


@converts("com.microsoft.QGemm")
def _qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    accumulator = _matmul_integer(transpose_if(a, transA), transpose_if(b, transB), a_zero, b_zero)
    accumulator = (
        map_elements(Scalar.__add__, accumulator, broadcast_to(c, accumulator.shape))
        if c
        else accumulator
    )
    left, right = lambda _: a_scale.item() * alpha, _create_axis_reader(b_scale, accumulator, -1)
    if scale and zero:
        return _requantize(accumulator, (left, right), scale, zero)
    return compute(
        accumulator.shape,
        lambda point: accumulator[point].astype(FLOAT32) * (left(point) * right(point)),
    )


def _apply_dequantized(
    operator: Callable[..., Tensor], inputs: tuple[Any, ...], scale: Tensor, zero: Tensor | None
) -> Tensor:
    """Dequantizes `inputs`, applies `operator`, and quantizes the result by `scale` and `zero`.

    `inputs` is a flat sequence of triples: a quantized tensor, its scale and its zero point.
    """
    real = operator(
        *(_dequantize(*inputs[start : start + 3]) for start in range(0, len(inputs), 3))
    )
    return _quantize(real, scale, zero or create_constant(0, inputs[0].dtype))


def _convert_qlinear_binary(
    name: str,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    return _apply_dequantized(
        CONVERTERS[name], (a, a_scale, a_zero, b, b_scale, b_zero), scale, zero
    )


def _register_qlinear_unary(
    name: str, operator: Callable[..., Tensor], *attribute_sources: Callable[..., Any]
) -> None:
    """Registers `QLinear<name>`, with the keyword-only parameters of `attribute_sources`."""

    @converts(f"com.microsoft.QLinear{name}", forwards_to=attribute_sources)
    def convert(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        **attributes: Any,
    ) -> Tensor:
        return _apply_dequantized(
            partial(operator, **attributes), (x, x_scale, x_zero), scale, zero
        )


def _apply_pool(
    pool: Callable[..., Tensor], x: Tensor, *, channels_last: int = 0, **window: Any
) -> Tensor:
    if not channels_last:
        return pool(x, **window)
    return movement.move_axis(pool(movement.move_axis(x, x.rank - 1, 1), **window), 1, x.rank - 1)


def _apply_softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return convert_softmax(x, axis=axis, version=opset)


def _apply_leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return CONVERTERS["LeakyRelu"](x, alpha=alpha)


converts("com.microsoft.QLinearAdd")(partial(_convert_qlinear_binary, "Add"))
converts("com.microsoft.QLinearMul")(partial(_convert_qlinear_binary, "Mul"))
_register_qlinear_unary("Sigmoid", lambda x: CONVERTERS["Sigmoid"](x))
_register_qlinear_unary("LeakyRelu", _apply_leaky_relu, _apply_leaky_relu)
_register_qlinear_unary("Softmax", _apply_softmax, _apply_softmax)
_register_qlinear_unary("GlobalAveragePool", partial(_apply_pool, global_average_pool), _apply_pool)
_register_qlinear_unary(
    "AveragePool", partial(_apply_pool, average_pool), _apply_pool, average_pool, parse_windows
)


@converts("com.microsoft.QLinearConcat")
def _qlinear_concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return _apply_dequantized(partial(CONVERTERS["Concat"], axis=axis), inputs, scale, zero)


@converts("com.microsoft.QLinearWhere")
def _qlinear_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    *operands, scale, zero = inputs
    return _apply_dequantized(partial(CONVERTERS["Where"], condition), tuple(operands), scale, zero)
