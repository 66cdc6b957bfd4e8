"""Ops that read or write at positions that a tensor gives."""

# pyright: reportMissingImports=false

from functools import partial
from typing import Any

import torch
from torch import Tensor, where

from memplan.frontend.aten.cuts import emit_row_updates
from memplan.frontend.aten.primitives import aten, cast, create_full, emit_primitive, is_empty
from memplan.frontend.aten.recorder import Rules, Unsupported, collect_tensors, get_recorder

RULES = Rules()
_MASKS = (torch.bool, torch.uint8)


def _to_int64_indices(indices: list[Any]) -> list[Any]:
    """int64 indices, or None, for each leading axis. As an index, uint8 is a mask."""
    converted = []
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            converted += index.nonzero().unbind(1)
        else:
            converted.append(None if index is None else index.long())
    return converted


@RULES.register_for(aten.nonzero)
def _lower_nonzero(out: Tensor, x: Tensor) -> Tensor:
    return emit_primitive(aten.nonzero.default, cast(x, torch.bool))


@RULES.register_for(aten.bincount.default)
def _count_values(out: Tensor, x: Tensor, weights: Any, min_length: Any) -> Tensor:
    if weights is not None:
        raise Unsupported("weights are not supported")
    return emit_primitive(aten.bincount.default, x.long(), None, min_length)


@RULES.register_for(aten.masked_select)
def _lower_masked_select(out: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return aten.index(x, [mask])


@RULES.register_for(aten.index.Tensor, aten._unsafe_index)
def _lower_index(out: Tensor, x: Tensor, indices: list[Any]) -> Tensor:
    *before, last = indices
    if last is not None and last.dtype in _MASKS and not collect_tensors(before):
        x, indices = x.flatten(len(before), len(before) + last.ndim - 1), [*before, last.flatten()]
    return emit_primitive(aten.index.Tensor, x, _to_int64_indices(indices))


@RULES.register_for(aten.index_select)
def _lower_index_select(out: Tensor, x: Tensor, axis: int, index: Tensor) -> Tensor:
    x, index = torch.atleast_1d(x), torch.atleast_1d(index.long())
    return emit_primitive(aten.index_select.default, x, axis % x.ndim, index).reshape(out.shape)


@RULES.register_for(aten.gather)
def _gather(out: Tensor, x: Tensor, axis: int, index: Tensor, *_: Any) -> Tensor:
    x, index = torch.atleast_1d(x), torch.atleast_1d(index.long())
    return emit_primitive(aten.gather.default, x, axis % x.ndim, index).reshape(out.shape)


@RULES.register_for(aten.embedding)
def _lower_embedding(out: Tensor, table: Tensor, index: Tensor, *_: Any) -> Tensor:
    index = index if index.dtype == torch.int32 else index.long()
    return emit_primitive(aten.embedding.default, table, index)


@RULES.register_for(aten.index_put, aten._unsafe_index_put)
def _lower_index_put(
    out: Tensor, x: Tensor, indices: list[Any], values: Tensor, add: bool
) -> Tensor:
    values, (first, *others) = cast(values, x.dtype), collect_tensors(indices)
    if first.dtype in _MASKS and not others and values.numel() == 1:
        after = x.ndim - first.ndim - [candidate is first for candidate in indices].index(True)
        mask, value = first.bool().reshape([*first.shape, *[1] * after]), values.reshape([])
        return where(mask, x + value if add else value, x)
    indices = _to_int64_indices(indices)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    # One index along one leading axis is the only form that torch-mlir always gets right.
    flat: Any = 0
    for axis in axes:
        index, size = indices[axis], x.shape[axis]
        index = where(index < 0, index + size, index)
        # An index out of range must stay so, and not reach another row.
        flat = where((index < 0) | (index >= size), -1, flat * size + index)
    if is_empty(flat):
        return x
    moved = x.movedim(axes, list(range(len(axes))))
    rest, values = list(moved.shape[len(axes) :]), _as_rows(x, axes, flat, values)
    index = flat.reshape([flat.numel(), *[1] * len(rest)]).expand(values.shape)
    rows = moved.reshape([-1, *rest])
    rows = rows.scatter_add(0, index, values) if add else rows.scatter(0, index, values)
    return rows.reshape(moved.shape).movedim(list(range(len(axes))), axes)


def _as_rows(x: Tensor, axes: list[int], index: Tensor, values: Tensor) -> Tensor:
    """The values of an `index_put`, with one row for each element of the index."""
    rest = [size for axis, size in enumerate(x.shape) if axis not in axes]
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    shape = [*rest[:start], *index.shape, *rest[start:]]
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    values = values.movedim(list(range(start, start + index.ndim)), list(range(index.ndim)))
    return values.reshape([index.numel(), *rest])


def lower_index_put_in_place(x: Tensor, indices: list[Any], values: Tensor, add: bool) -> Tensor:
    """An `index_put` that touches only the rows which it writes."""
    index_tensors = collect_tensors(indices)
    if (
        add
        or any(index.dtype in _MASKS or is_empty(index) for index in index_tensors)
        or is_empty(x)
    ):
        return NotImplemented
    if not all(isinstance(size, int) for size in x.shape):
        return NotImplemented
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    index_tensors = torch.broadcast_tensors(*(index.long() for index in index_tensors))
    rows = _as_rows(x, axes, index_tensors[0], cast(values, x.dtype))
    flat = [
        where(i < 0, i + x.shape[axis], i).reshape([i.numel()])
        for axis, i in zip(axes, index_tensors)
    ]
    return get_recorder().add_cut(partial(emit_row_updates, axes), [x, rows, *flat], [x])[0]


@RULES.register_for(aten.scatter, aten.scatter_reduce)
def _scatter(out: Tensor, x: Tensor, axis: int, index: Tensor, source: Any, *how: Any) -> Tensor:
    if is_empty(index):
        return x
    x, index = torch.atleast_1d(x), torch.atleast_1d(index.long())
    if isinstance(source, Tensor):
        source = torch.atleast_1d(source)[tuple(map(slice, index.shape))]
    else:
        source = create_full(index.shape, source, x.dtype)
    return _scatter_along(x, axis % x.ndim, index, source, *how).reshape(out.shape)


@RULES.register_for(aten.scatter_add)
def _scatter_add(out: Tensor, *operands: Any) -> Tensor:
    return _scatter(out, *operands, "sum")


def _scatter_along(
    x: Tensor, axis: int, index: Tensor, source: Tensor, how: Any = None, with_old: bool = True
) -> Tensor:
    if how is None:
        return emit_primitive(aten.scatter.src, x, axis, index, source)
    how = {"add": "sum", "multiply": "prod"}.get(how, how)
    if how == "mean":
        ones = (
            create_full(x.shape, 1, torch.int64),
            axis,
            index,
            create_full(index.shape, 1, torch.int64),
        )
        total = _scatter_along(x, axis, index, source, "sum", with_old)
        count = cast(_scatter_along(*ones, "sum", with_old), x.dtype)
        return total / count if x.is_floating_point() else total // count
    if not with_old:
        start = (
            source if how in ("amax", "amin") else create_full(index.shape, how == "prod", x.dtype)
        )
        x = _scatter_along(x, axis, index, start)
    if x.dtype == torch.bool:
        how = {"sum": "amax", "prod": "amin"}.get(how, how)
    return emit_primitive(aten.scatter_reduce.two, x, axis, index, source, how, True)


@RULES.register_for(aten.masked_scatter)
def _lower_masked_scatter(out: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.expand(out.shape).reshape(-1)
    taken = aten.index(source.reshape(-1), [(mask.cumsum(0) - 1).clamp(0)])
    return where(mask.reshape(out.shape), taken.reshape(out.shape), x)


@RULES.register_for(aten.bucketize.Tensor)
def _lower_bucketize(out: Tensor, x: Tensor, edges: Tensor, narrow: bool, right: bool) -> Tensor:
    dtype = torch.result_type(x, edges)
    x, edges = cast(x, dtype).unsqueeze(-1), cast(edges, dtype)
    return (~(edges > x if right else edges >= x)).sum(-1, dtype=out.dtype)


@RULES.register_for(aten._embedding_bag, aten._embedding_bag_forward_only)
def _lower_embedding_bag(
    out: Any, table: Tensor, index: Tensor, offsets: Tensor, _: bool, mode: int, *rest: Any
) -> Any:
    _, weights, _, padding = rest
    if padding >= 0:
        raise Unsupported("padding_idx is not supported")
    rows = aten.embedding(table, index)
    rows = rows if weights is None else rows * weights[:, None]
    bags = (torch.arange(index.shape[0])[:, None] >= offsets).sum(1) - 1
    start = create_full([offsets.shape[0], table.shape[1]], 0, table.dtype)
    how = ("sum", "mean", "amax")[mode]
    result = _scatter_along(start, 0, bags[:, None].expand(rows.shape), rows, how, False)
    # The other results are only for the gradient.
    return result[: out[0].shape[0]], *(
        create_full(unused_result.shape, 0, unused_result.dtype) for unused_result in out[1:]
    )
