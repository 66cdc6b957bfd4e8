"""Reductions, scans, sorting, products of matrices and normalisation."""

# pyright: reportMissingImports=false

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memplan.frontend.aten.primitives import (
    as_signed,
    aten,
    cast,
    create_full,
    emit_primitive,
    get_compute_dtype,
    get_contraction_dtype,
    is_empty,
    known,
    reinterpret,
)
from memplan.frontend.aten.recorder import Rules

RULES = Rules()


def _normalize_axes(x: Tensor, axes: Any) -> list[int]:
    """Returns `axes`, non-negative and in descending order. None or empty means every axis."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return sorted({axis % x.ndim for axis in listed}, reverse=True) if x.ndim else []


def _cast_to_accumulator(x: Tensor, out: Tensor) -> Tensor:
    """PyTorch converts to the result's type first, and then sums float16 in float32."""
    return cast(cast(x, out.dtype), get_compute_dtype(out.dtype))


@RULES.register_for(aten.sum.dim_IntList)
def _lower_sum(out: Tensor, x: Tensor, axes: Any, keep: bool, *_: Any) -> Tensor:
    if is_empty(x):
        return create_full(out.shape, 0, out.dtype)
    x = _cast_to_accumulator(x, out)
    if x.dtype == torch.bool:
        return x.any(_normalize_axes(x, axes), keep)
    if x.ndim:
        x = _apply_without_widening(aten.sum.dim_IntList, x, _normalize_axes(x, axes)[::-1], keep)
    return cast(x, out.dtype)


def _apply_without_widening(op: Any, x: Tensor, *arguments: Any) -> Tensor:
    """Without a `dtype`, these ops would widen integers."""
    if x.dtype == torch.bool:
        return cast(_apply_without_widening(op, x.long(), *arguments), torch.bool)
    bits = as_signed(x)
    dtype = None if x.is_floating_point() or bits.dtype == torch.int64 else bits.dtype
    return reinterpret(emit_primitive(op, bits, *arguments, dtype), x.dtype)


@RULES.register_for(aten.prod.default, aten.prod.dim_int)
def _lower_prod(out: Tensor, x: Tensor, axis: Any, keep: bool = False, *_: Any) -> Tensor:
    if is_empty(x):
        return create_full(out.shape, 1, out.dtype)
    x = _cast_to_accumulator(x, out)
    for reduced_axis in _normalize_axes(x, axis if isinstance(axis, int) else None):
        x = _apply_without_widening(aten.prod.dim_int, x, reduced_axis, keep)
    return cast(x, out.dtype)


def _scan(op: Any, out: Tensor, x: Tensor, axis: int, *_: Any) -> Tensor:
    x = _cast_to_accumulator(x, out)
    return cast(_apply_without_widening(op, x, axis % x.ndim) if x.ndim else x, out.dtype)


for _op in aten.cumsum.default, aten.cumprod.default:
    RULES[_op] = partial(_scan, _op)


@RULES.register_for(aten.mean.dim)
def _lower_mean(out: Tensor, x: Tensor, axes: Any, keep: bool = False, *_: Any) -> Tensor:
    if is_empty(x):
        return create_full(out.shape, math.nan, out.dtype)
    x = cast(x, get_compute_dtype(out.dtype))
    return cast(
        emit_primitive(aten.mean.dim, x, _normalize_axes(x, axes)[::-1], keep) if x.ndim else x,
        out.dtype,
    )


RULES[aten.mean.default] = lambda out, x, dtype: _lower_mean(out, x, None)


@RULES.register_for(aten.var.correction)
def _lower_var(out: Tensor, x: Tensor, axes: Any, correction: Any, keep: bool) -> Tensor:
    axes, correction = _normalize_axes(x, axes)[::-1], 1 if correction is None else correction
    count = math.prod(x.shape[axis] for axis in axes)
    if is_empty(x) or not x.ndim or known(count <= correction):
        squares = ((x - x.mean(axes, True)) ** 2).sum(axes, keep)
        return squares / max(count - correction, 0)
    x = cast(x, get_compute_dtype(x.dtype))
    return cast(emit_primitive(aten.var.correction, x, axes, correction, keep), out.dtype)


@RULES.register_for(aten.var_mean.correction)
def _lower_var_mean(out: Any, x: Tensor, axes: Any, correction: Any, keep: bool) -> Any:
    return _lower_var(out[0], x, axes, correction, keep), _lower_mean(out[1], x, axes, keep)


@RULES.register_for(aten.any)
def _lower_any(out: Tensor, x: Tensor, axes: Any = None, keep: bool = False) -> Tensor:
    if is_empty(x) and axes != []:
        return create_full(out.shape, False, out.dtype)
    x = cast(x, torch.bool)
    for axis in [] if axes == [] else _normalize_axes(x, axes):
        x = emit_primitive(aten.any.dim, x, axis, keep)
    return cast(x, out.dtype)


@RULES.register_for(aten.all)
def _lower_all(out: Tensor, x: Tensor, *options: Any) -> Tensor:
    return cast(_lower_any(out, x.logical_not(), *options).logical_not(), out.dtype)


def _lower_min_max_dim(op: Any, out: Any, x: Tensor, axis: int, keep: bool) -> Any:
    return (
        emit_primitive(op, x, axis % x.ndim, keep)
        if x.ndim
        else (x, create_full([], 0, torch.int64))
    )


def _lower_min_max(op: Any, out: Tensor, x: Tensor, axes: Any = None, keep: bool = False) -> Tensor:
    for axis in _normalize_axes(x, axes):
        x, _ = emit_primitive(op, x, axis, keep)
    return x


def _lower_arg_min_max(op: Any, out: Tensor, x: Tensor, axis: int | None, keep: bool) -> Tensor:
    if axis is None:
        return emit_primitive(op, x.reshape(-1), 0, False)[1].reshape(out.shape)
    return _lower_min_max_dim(op, None, x, axis, keep)[1]


for _op, _values, _indices in (
    (aten.max, aten.amax, aten.argmax),
    (aten.min, aten.amin, aten.argmin),
):
    RULES[_op.dim] = partial(_lower_min_max_dim, _op.dim)
    RULES.register_for(_op.default, _values)(partial(_lower_min_max, _op.dim))
    RULES[_indices] = partial(_lower_arg_min_max, _op.dim)


@RULES.register_for(aten.sort.default)
def _lower_sort(out: Any, x: Tensor, axis: int, descending: bool) -> Any:
    """Emits a sort, which is always stable."""
    if not x.ndim:
        return x, create_full([], 0, torch.int64)
    return emit_primitive(aten.sort.default, x, axis % x.ndim, descending)


RULES[aten.sort.stable] = lambda out, x, stable, *options: _lower_sort(out, x, *options)


@RULES.register_for(aten.topk)
def _lower_topk(out: Any, x: Tensor, count: Any, axis: int, largest: bool, *_: Any) -> Any:
    ordered = _lower_sort(None, x, axis, largest)
    return [aten.slice(tensor, axis, 0, count) for tensor in ordered] if x.ndim else ordered


@RULES.register_for(aten.kthvalue.default)
def _lower_kthvalue(out: Any, x: Tensor, rank: Any, axis: int, keep: bool) -> Any:
    ordered = _lower_sort(None, torch.atleast_1d(x), axis, False)
    return [aten.slice(tensor, axis, rank - 1, rank).reshape(out[0].shape) for tensor in ordered]


@RULES.register_for(aten.logcumsumexp.default)
def _lower_logcumsumexp(out: Tensor, x: Tensor, axis: int) -> Tensor:
    """Each prefix has a maximum of its own, so the terms are combined in pairs."""
    x, distance = cast(x, get_compute_dtype(x.dtype)), 1
    while x.ndim and distance < x.shape[axis]:
        later = torch.logaddexp(aten.slice(x, axis, distance), aten.slice(x, axis, 0, -distance))
        x, distance = torch.cat([aten.slice(x, axis, 0, distance), later], axis), 2 * distance
    return cast(x, out.dtype)


@RULES.register_for(aten._softmax)
def _lower_softmax(out: Tensor, x: Tensor, axis: int, *_: Any) -> Tensor:
    x = torch.atleast_1d(cast(x, get_compute_dtype(out.dtype)))
    result = emit_primitive(aten._softmax.default, x, axis % x.ndim, False)
    return cast(result.reshape(out.shape), out.dtype)


def _lower_matmul(op: Any, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if is_empty(a):
        return create_full(out.shape, 0, out.dtype)
    dtype = get_contraction_dtype(out.dtype)
    return cast(emit_primitive(op, cast(a, dtype), cast(b, dtype)), out.dtype)


for _op in aten.mm.default, aten.bmm.default:
    RULES[_op] = partial(_lower_matmul, _op)


@RULES.register_for(aten.addbmm)
def _lower_addbmm(out: Tensor, x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    rows, columns = a.transpose(0, 1).flatten(1), b.flatten(0, 1)
    return torch.addmm(x, rows, columns, beta=beta, alpha=alpha)


@RULES.register_for(aten._trilinear)
def _lower_trilinear(out: Tensor, a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    factors = [a, b, c]
    for at in range(3):
        for axis in sorted(axes[at]):
            factors[at] = factors[at].unsqueeze(axis)
    return math.prod(factors[1:], start=factors[0]).sum(axes[3], dtype=out.dtype)
