"""Affine quantisation, as PyTorch's quantisers write it into an exported graph."""

# pyright: reportMissingImports=false

from typing import Any

import torch
from torch import Tensor

from memplan.frontend.aten.primitives import aten, cast
from memplan.frontend.aten.recorder import Rules

RULES = Rules()


def _reshape_for_axis(x: Tensor, axis: int, *parameters: Any) -> list[Any]:
    shape = [-1, *[1] * (x.ndim - 1 - axis % x.ndim)]
    return [0 if parameter is None else parameter.reshape(shape) for parameter in parameters]


def _quantize_unclamped(x: Tensor, scale: Any, zero: Any) -> Tensor:
    return (x.float() * cast(1.0 / scale, torch.float32)).round() + cast(zero, torch.float32)


# These ops exist only once a quantiser has been imported, so they go by name.
@RULES.register_for("quantized_decomposed::quantize_per_tensor")
def _quantize_per_tensor(
    out: Tensor, x: Tensor, scale: Any, zero: Any, low: Any, high: Any, *_: Any
) -> Any:
    return cast(_quantize_unclamped(x, scale, zero).clamp(low, high), out.dtype)


@RULES.register_for("quantized_decomposed::quantize_per_channel")
def _quantize_per_channel(
    out: Tensor, x: Tensor, scale: Any, zero: Any, axis: int, *rest: Any
) -> Any:
    return _quantize_per_tensor(out, x, *_reshape_for_axis(x, axis, scale, zero), *rest)


@RULES.register_for("quantized_decomposed::dequantize_per_tensor")
def _dequantize_per_tensor(out: Tensor, x: Tensor, scale: Any, zero: Any, *_: Any) -> Tensor:
    return (cast(x, out.dtype) - cast(zero, out.dtype)) * cast(scale, out.dtype)


@RULES.register_for("quantized_decomposed::dequantize_per_channel")
def _dequantize_per_channel(
    out: Tensor, x: Tensor, scale: Any, zero: Any, axis: int, *_: Any
) -> Any:
    return _dequantize_per_tensor(out, x, *_reshape_for_axis(x, axis, scale, zero))


@RULES.register_for(aten.fake_quantize_per_tensor_affine_cachemask)
def _lower_fake_quantize(out: Any, x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Any:
    steps = _quantize_unclamped(x, scale, zero)
    rounded = _dequantize_per_tensor(steps, steps.clamp(low, high), scale, zero)
    return cast(rounded, x.dtype), (steps >= low) & (steps <= high)


@RULES.register_for(aten.fake_quantize_per_channel_affine_cachemask)
def _lower_fake_quantize_per_channel(
    out: Any, x: Tensor, scale: Any, zero: Any, axis: int, *limits: int
) -> Any:
    return _lower_fake_quantize(out, x, *_reshape_for_axis(x, axis, scale, zero), *limits)


@RULES.register_for(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def _lower_conditional_fake_quantize(
    out: Any, x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, *limits: int
) -> Any:
    scale, zero, enabled = (parameter.reshape([]) for parameter in (scale, zero, enabled))
    rounded, inside = _lower_fake_quantize(out, x, scale, zero, *limits)
    return torch.where(enabled != 0, rounded, x), inside | (enabled == 0)
