"""Ops that make tensors, or rearrange their elements by position."""

# pyright: reportMissingImports=false

from functools import partial
from typing import Any

import torch
from torch import Tensor

from memplan.frontend.aten.primitives import (
    aten,
    cast,
    convert_scalar,
    create_full,
    emit_primitive,
    is_empty,
    known,
    prims,
    reinterpret,
    to_signed_dtype,
)
from memplan.frontend.aten.recorder import Rules, Unsupported

RULES = Rules()


@RULES.register_for(aten.full, aten.full_like)
def _lower_full(out: Tensor, like: Any, value: Any, *_: Any) -> Tensor:
    return create_full(out.shape, value, out.dtype)


@RULES.register_for(aten.scalar_tensor)
def _lower_scalar_tensor(out: Tensor, value: Any, *_: Any) -> Tensor:
    return create_full([], value, out.dtype)


@RULES.register_for(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted)
def _lower_empty(out: Tensor, *_: Any) -> Tensor:
    return create_full(out.shape, 0, out.dtype)


@RULES.register_for(aten.arange.start_step)
def _lower_arange(out: Tensor, start: Any, end: Any, step: Any, *_: Any) -> Tensor:
    """The length is export's, so no rounding can change it."""
    steps = emit_primitive(aten.arange.start_step, 0, out.shape[0], 1, torch.int64)
    is_integral = not out.is_floating_point() or not any(
        isinstance(n, float) for n in (start, step)
    )
    dtype = torch.int64 if is_integral else torch.float64
    values = cast(steps, dtype)
    values = values if known(step == 1) else values * cast(step, dtype)
    return cast(values if known(start == 0) else values + cast(start, dtype), out.dtype)


@RULES.register_for(aten.alias, aten.clone, aten.detach, aten.lift_fresh_copy, prims.view_of)
def _lower_identity(out: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x


def _lower_view_copy(view: Any, out: Any, *arguments: Any) -> Any:
    return view(*arguments)


for _name in "select", "slice", "split", "detach", "view", "permute", "unbind", "_reshape_alias":
    RULES[getattr(aten, f"{_name}_copy")] = partial(_lower_view_copy, getattr(aten, _name))


@RULES.register_for(aten.copy.default)
def _copy(out: Tensor, old: Tensor, x: Tensor, *_: Any) -> Tensor:
    return cast(x, out.dtype).reshape(x.shape[max(x.ndim - out.ndim, 0) :]).expand(out.shape)


def _has_shape(x: Tensor, out: Tensor) -> bool:
    return x.ndim == out.ndim and all(known(a == b) for a, b in zip(x.shape, out.shape))


@RULES.register_for(aten.view.default, aten.reshape, aten._unsafe_view, aten._reshape_alias)
def _lower_view(out: Tensor, x: Tensor, shape: Any, *_: Any) -> Tensor:
    return x if _has_shape(x, out) else emit_primitive(aten.view.default, x, list(shape))


@RULES.register_for(aten.view.dtype)
def _lower_view_dtype(out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == torch.bool and to_signed_dtype(dtype) == torch.int8:
        return cast(x, dtype)
    if to_signed_dtype(x.dtype) != to_signed_dtype(dtype):
        raise Unsupported(f"the bits of {x.dtype} cannot be read as {dtype}")
    return reinterpret(x, dtype)


@RULES.register_for(aten.expand)
def _expand(out: Tensor, x: Tensor, shape: Any, *_: Any) -> Tensor:
    return x if _has_shape(x, out) else emit_primitive(aten.expand.default, x, list(shape))


@RULES.register_for(aten.permute)
def _permute(out: Tensor, x: Tensor, axes: list[int]) -> Tensor:
    return (
        emit_primitive(aten.permute.default, x, [at % x.ndim for at in axes]) if x.ndim > 1 else x
    )


@RULES.register_for(aten.squeeze.dim)
def _lower_squeeze(out: Tensor, x: Tensor, axis: int) -> Tensor:
    return x if out.ndim == x.ndim else emit_primitive(aten.squeeze.dim, x, axis % x.ndim)


@RULES.register_for(aten.flip)
def _lower_flip(out: Tensor, x: Tensor, axes: list[int]) -> Tensor:
    return (
        emit_primitive(aten.flip.default, x, [at % x.ndim for at in axes]) if x.ndim and axes else x
    )


def _normalize_slice_bounds(size: Any, start: Any, end: Any, step: Any) -> tuple[Any, Any, Any]:
    if all(isinstance(bound, int | None) for bound in (size, start, end, step)):
        return slice(start, end, step).indices(size)
    return start, end, step


@RULES.register_for(aten.slice.Tensor)
def _slice(out: Tensor, x: Tensor, axis: int, *bounds: Any) -> Tensor:
    if _has_shape(x, out):
        return x
    return emit_primitive(
        aten.slice.Tensor, x, axis % x.ndim, *_normalize_slice_bounds(x.shape[axis], *bounds)
    )


@RULES.register_for(aten.slice_scatter)
def _slice_scatter(out: Tensor, x: Tensor, part: Tensor, axis: int, *bounds: Any) -> Tensor:
    if is_empty(part):
        return x
    bounds = _normalize_slice_bounds(x.shape[axis], *bounds)
    return emit_primitive(
        aten.slice_scatter.default, x, cast(part, x.dtype), axis % x.ndim, *bounds
    )


@RULES.register_for(aten.select_scatter)
def _select_scatter(out: Tensor, x: Tensor, part: Tensor, axis: int, index: Any) -> Tensor:
    index = index + x.shape[axis] if index < 0 else index
    return x.slice_scatter(part.unsqueeze(axis), axis, index, index + 1)


@RULES.register_for(aten.split_with_sizes)
def _split(out: Any, x: Tensor, sizes: list[Any], axis: int) -> list[Tensor]:
    return [aten.slice(x, axis, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]


@RULES.register_for(aten.cat)
def _concatenate(out: Tensor, parts: list[Tensor], axis: int) -> Tensor:
    parts = [cast(part, out.dtype) for part in parts if not is_empty(part)]
    return emit_primitive(aten.cat.default, parts, axis % out.ndim) if parts[1:] else parts[0]


@RULES.register_for(aten.roll)
def _lower_roll(out: Tensor, x: Tensor, shifts: list[Any], axes: list[int]) -> Tensor:
    if not axes:
        return x.reshape(-1).roll(shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, axes):
        size = x.shape[axis]
        cut = -shift if known(abs(shift) <= size) else -shift % size
        x = torch.cat([aten.slice(x, axis, cut), aten.slice(x, axis, 0, cut)], axis)
    return x


@RULES.register_for(aten.constant_pad_nd)
def _pad(out: Tensor, x: Tensor, pads: list[Any], value: Any) -> Tensor:
    """A negative pad is a slice."""
    pads = list(pads)
    for at, pad in enumerate(pads):
        if not known(pad >= 0) and pad < 0:
            x = aten.slice(x, -1 - at // 2, *((0, pad) if at % 2 else (-pad, None)))
            pads[at] = 0
    if is_empty(x):
        return create_full(out.shape, value, out.dtype)
    if all(known(pad == 0) for pad in pads):
        return x
    return emit_primitive(aten.constant_pad_nd.default, x, pads, convert_scalar(value, x.dtype))


@RULES.register_for(aten.unfold)
def _lower_unfold(out: Tensor, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.reshape(out.shape)
    axis %= x.ndim
    positions = torch.arange(out.shape[axis])[:, None] * step + torch.arange(size)
    return aten.index(x, [None] * axis + [positions]).movedim(axis + 1, -1)


def _compute_diagonal_start(offset: int) -> tuple[int, int]:
    return max(-offset, 0), max(offset, 0)


@RULES.register_for(aten.diagonal.default)
def _lower_diagonal(out: Tensor, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    indices = [torch.arange(out.shape[-1]) + start for start in _compute_diagonal_start(offset)]
    return aten.index(x.movedim((first, second), (-2, -1)), [None] * (x.ndim - 2) + indices)


@RULES.register_for(aten.diagonal_scatter)
def _lower_diagonal_scatter(
    out: Tensor, x: Tensor, part: Tensor, offset: int, *axes: int
) -> Tensor:
    x = x.movedim(axes, (-2, -1))
    rows, columns = (torch.arange(size) for size in x.shape[-2:])
    before = _compute_diagonal_start(offset)[1]
    part = aten.constant_pad_nd(part, [before, x.shape[-1] - before - part.shape[-1]])
    is_on_diagonal = columns - rows[:, None] == offset
    return torch.where(is_on_diagonal, cast(part, x.dtype).unsqueeze(-2), x).movedim((-2, -1), axes)


@RULES.register_for(aten.eye)
def _lower_eye(out: Tensor, *_: Any) -> Tensor:
    return cast(torch.arange(out.shape[0])[:, None] == torch.arange(out.shape[1]), out.dtype)


@RULES.register_for(prims.collapse_view, prims.collapse, prims.split_dim, prims.squeeze)
def _reshape(out: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(out.shape)
