"""Convolution, pooling and resizing."""

# pyright: reportMissingImports=false

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, where

from memplan.frontend.aten.primitives import (
    aten,
    cast,
    emit_primitive,
    get_compute_dtype,
    get_contraction_dtype,
    known,
)
from memplan.frontend.aten.recorder import Rules, get_recorder

RULES = Rules()


def _expand_per_axis(rank: int, *settings: Any) -> list[list[Any]]:
    listed = ([setting] if isinstance(setting, int) else list(setting) for setting in settings)
    return [setting * (rank // len(setting)) for setting in listed]


@RULES.register_for(aten.convolution, aten._convolution)
def _lower_convolution(out: Tensor, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = settings[:6]
    stride, padding, dilation, extra = _expand_per_axis(
        x.ndim - 2, stride, padding, dilation, extra
    )
    is_finite = any(weight is tensor for tensor in get_recorder().finite_weights)
    if transposed and out.is_floating_point() and not is_finite:
        x, weight = (cast(tensor, get_compute_dtype(out.dtype)) for tensor in (x, weight))
        sums = _emit_overlap_add(out, x, weight, stride, padding, dilation, groups)
        if bias is not None:
            sums = sums + cast(bias, sums.dtype).reshape(-1, *[1] * len(stride))
        return cast(sums, out.dtype)
    # torch-mlir writes invalid IR for a grouped transposed convolution along one axis.
    needs_second_axis = transposed and groups > 1 and x.ndim == 3
    if needs_second_axis:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        stride, padding, dilation, extra = [1, *stride], [0, *padding], [1, *dilation], [0, *extra]
    settings = stride, padding, dilation, transposed, extra, groups
    operands = (
        None if t is None else cast(t, get_contraction_dtype(out.dtype)) for t in (x, weight, bias)
    )
    result = cast(emit_primitive(aten.convolution.default, *operands, *settings), out.dtype)
    return result.squeeze(2) if needs_second_axis else result


def _emit_overlap_add(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    groups: int,
) -> Tensor:
    """A transposed convolution that pads only its products, and so is exact for any `weight`.

    torch-mlir's multiplies `weight` by inserted zeros, which turns an infinity into NaN.
    """
    rank, taps = len(strides), weight.shape[2:]
    # A pointwise convolution, with a channel for each result channel and each tap.
    kernel = weight.unflatten(0, (groups, -1)).flatten(2).transpose(1, 2).flatten(0, 1)
    kernel = kernel.reshape(*kernel.shape, *[1] * rank)
    sums = aten.convolution(x, kernel, None, [1], [0], [1], False, [0], groups)
    sums = sums.unflatten(1, (out.shape[1], *taps))
    for axis, (stride, padding, dilation) in enumerate(zip(strides, paddings, dilations)):
        # This axis's position and tap become the last two axes, and then the result's last.
        sums = sums.movedim((2 + rank - axis, 2), (-2, -1))
        if dilation > 1:
            sums = aten.constant_pad_nd(sums.unsqueeze(-1), [0, dilation - 1]).flatten(-2)
        step_count = (taps[axis] - 1) * dilation // stride + 1
        halo = step_count - 1
        sums = aten.constant_pad_nd(sums, [0, step_count * stride - sums.shape[-1], halo, halo])
        count = x.shape[2 + axis] + halo
        terms = [
            sums.narrow(-2, halo - step, count).narrow(-1, step * stride, stride)
            for step in range(step_count)
        ]
        sums = reduce(torch.add, terms).flatten(-2)
        high = out.shape[2 + axis] + padding - sums.shape[-1]
        sums = aten.constant_pad_nd(sums, [-padding, high])
    return sums


@RULES.register_for(aten.conv_tbc.default)
def _lower_conv_tbc(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Tensor:
    return torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, 1, pad).permute(2, 0, 1)


def _apply_with_batch_axis(rank: int, function: Any, x: Tensor) -> Tensor:
    return function(x) if x.ndim == rank + 2 else function(x.unsqueeze(0)).squeeze(0)


def _pad_to_windows(x: Tensor, out: Tensor, value: Any, *settings: list[int]) -> Tensor:
    """Pads or cuts the end of each axis, so that the result's windows fit exactly."""
    pads = []
    for axis, (kernel, stride, pad, dilation) in enumerate(zip(*settings), -len(settings[0])):
        extent = (out.shape[axis] - 1) * stride + (kernel - 1) * dilation + 1
        pads[:0] = pad, extent - pad - x.shape[axis]
    return aten.constant_pad_nd(x, pads, value)


def _lower_max_pool(rank: int, out: Any, x: Tensor, kernel: Any, stride: Any, *rest: Any) -> Any:
    settings = _expand_per_axis(rank, kernel, stride or kernel, *rest[:2])
    pool = aten.max_pool2d.default if rank == 2 else aten.max_pool3d.default
    taps = []
    for axis, (size, step, pad, dilation) in enumerate(zip(*settings), -rank):
        first = torch.arange(out[0].shape[axis])[:, None] * step - pad
        first_inside = where(first < 0, first % dilation, first)
        tap = first + torch.arange(size) * dilation
        taps.append(where((tap < 0) | (tap >= x.shape[axis]), first_inside, tap))
    if rank == 3 and not x.is_floating_point():  # torch-mlir crashes
        return _compute_window_maxima(x, taps)
    values = _apply_with_batch_axis(rank, lambda x: emit_primitive(pool, x, *settings, rest[2]), x)
    return values, _compute_window_maxima(x, taps)[1]


def _gather_windows(x: Tensor, taps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The elements of each window on trailing axes, and their flat positions in `x`.

    `taps` has a matrix for each pooled axis, whose rows are the positions in each window.
    """
    rank, spread, flat = len(taps), [], 0
    for at, tap in enumerate(taps):
        shape: list[Any] = [1] * (2 * rank)
        shape[at], shape[rank + at] = tap.shape
        spread.append(tap.reshape(shape))
        flat = flat * x.shape[at - rank] + spread[-1]
    return aten.index(x, [None] * (x.ndim - rank) + spread), flat  # pyright: ignore[reportReturnType]


def _compute_window_maxima(x: Tensor, taps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each window's maximum and index: as in PyTorch, the first tie or the last NaN."""
    (elements, flat), axes = _gather_windows(x, taps), list(range(-len(taps), 0))
    maxima = elements.amax(axes)
    hit = elements == maxima[(..., *[None] * len(taps))]
    first = where(hit, flat, torch.iinfo(torch.int64).max).amin(axes)
    return maxima, where(maxima.isnan(), where(elements.isnan(), flat, 0).amax(axes), first)


def _lower_average_pool(
    rank: int, out: Tensor, x: Tensor, kernel: Any, stride: Any, *rest: Any
) -> Any:
    padding, ceil, counts_pads, divisor = rest
    settings = _expand_per_axis(rank, kernel, stride or kernel, padding)
    pool = aten.avg_pool2d.default if rank == 2 else aten.avg_pool3d.default
    if x.is_floating_point() and not ceil and divisor is None:
        x = cast(x, get_compute_dtype(x.dtype))
        result = _apply_with_batch_axis(
            rank, lambda x: emit_primitive(pool, x, *settings, False, counts_pads), x
        )
        return cast(result, out.dtype)
    x = _pad_to_windows(
        cast(source := x, get_compute_dtype(x.dtype)), out, 0, *settings, [1] * rank
    )
    count: Any = 1
    for axis, (size, step, pad) in enumerate(zip(*settings), -rank):
        first = torch.arange(out.shape[axis]).reshape([-1, *[1] * (-1 - axis)]) * step - pad
        counted = pad if counts_pads else 0
        count = count * (
            (first + size).clamp(max=source.shape[axis] + counted) - first.clamp(-counted)
        )
    if not x.is_floating_point():
        for size, step in zip(*settings[:2]):
            x = x.unfold(-rank, size, step).sum(-1).movedim(-rank, -1)
        return torch.div(x, divisor or count, rounding_mode="trunc")
    means = _lower_average_pool(rank, x, x, *settings[:2], 0, False, True, None)
    return cast(means * math.prod(settings[0]) / (divisor or count), out.dtype)


def _compute_adaptive_taps(x: Tensor, out: Tensor, rank: int) -> list[tuple[Tensor, Tensor]]:
    """For each pooled axis, the positions in each window, and whether each is a real one."""
    taps = []
    for size, count in zip(x.shape[-rank:], out.shape[-rank:]):
        output_index = torch.arange(count)[:, None]
        first, end = output_index * size // count, ((output_index + 1) * size + count - 1) // count
        tap = first + torch.arange((size + count - 1) // count + 1)
        taps.append((where(tap < end, tap, first), tap < end))
    return taps


def _find_uniform_kernel(x: Tensor, out: Tensor, rank: int) -> list[int] | None:
    pairs = list(zip(x.shape[-rank:], out.shape[-rank:]))
    even = all(isinstance(size, int) and known(size % count == 0) for size, count in pairs)
    return [size // count for size, count in pairs] if even else None


def _lower_adaptive_max_pool(rank: int, out: Any, x: Tensor, *_: Any) -> Any:
    if kernel := _find_uniform_kernel(x, out[0], rank):
        return _lower_max_pool(rank, out, x, kernel, kernel, 0, 1, False)
    return _compute_window_maxima(x, [tap for tap, _ in _compute_adaptive_taps(x, out[0], rank)])


def _lower_adaptive_average_pool(rank: int, out: Tensor, x: Tensor, *_: Any) -> Tensor:
    if kernel := _find_uniform_kernel(x, out, rank):
        return _lower_average_pool(rank, out, x, kernel, kernel, 0, False, True, None)
    x = cast(x, get_compute_dtype(x.dtype))
    for tap, real in _compute_adaptive_taps(x, out, rank):
        elements = _gather_windows(x.movedim(-rank, -1), [tap])[0]
        x = where(real, elements, 0).sum(-1) / real.sum(-1)
    return cast(x, out.dtype)


for _rank in 2, 3:
    for _name, _rule in {
        f"max_pool{_rank}d_with_indices": _lower_max_pool,
        f"avg_pool{_rank}d": _lower_average_pool,
        f"adaptive_max_pool{_rank}d": _lower_adaptive_max_pool,
        f"_adaptive_avg_pool{_rank}d": _lower_adaptive_average_pool,
    }.items():
        RULES[getattr(aten, _name).default] = partial(_rule, _rank)


@RULES.register_for(aten.upsample_nearest2d.vec)
def _lower_upsample_nearest(out: Tensor, x: Tensor, size: Any, scales: Any) -> Any:
    """Uses torch-mlir's lowering only for integer factors: it is wrong for any other."""
    has_integer_factors = all(known(new % old == 0) for new, old in zip(out.shape[2:], x.shape[2:]))
    if has_integer_factors and all(scale % 1 == 0 for scale in scales or ()):
        return emit_primitive(aten.upsample_nearest2d.vec, x, size, scales)
    return NotImplemented
