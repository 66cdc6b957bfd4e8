"""Emits the `collapse_shape` and `expand_shape` ops that reshape a tensor."""

from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation, SSAValue

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.values import get_element_type
from memplan.interfaces.view_like import RESHAPES, get_view_kind
from memplan.passes.nest_rewriter import NestRewriter
from memplan.passes.shaped_ops import (
    create_collapse_shape,
    create_expand_shape,
    create_shaped_type,
    to_static_shape,
)


def reshape(rewriter: NestRewriter, value: SSAValue, shape: Sequence[Size]) -> SSAValue:
    """Returns `value` reshaped to `shape`.

    Ignoring axes of size one, one of the two shapes must be a splitting of the other's axes.
    """
    if rewriter.sizes.infer_shape(value) == tuple(shape):
        return value
    while isinstance(value.owner, Operation) and get_view_kind(value.owner) in RESHAPES:
        if drop_unit_axes(rewriter.sizes.infer_shape(value.owner.operands[0])) not in (
            drop_unit_axes(shape),
            drop_unit_axes(rewriter.sizes.infer_shape(value)),
        ):
            break
        value = value.owner.operands[0]
    for step in (
        drop_unit_axes(rewriter.sizes.infer_shape(value)),
        drop_unit_axes(shape),
        tuple(shape),
    ):
        if rewriter.sizes.infer_shape(value) != tuple(shape):
            value = _emit_collapse_or_expand(rewriter, value, step)
    return value


def _emit_collapse_or_expand(
    rewriter: NestRewriter, value: SSAValue, shape: tuple[Size, ...]
) -> SSAValue:
    old, element = rewriter.sizes.infer_shape(value), get_element_type(value)
    if old == shape:
        return value
    value = rewriter.cast(value, create_shaped_type(TensorType, element, *to_static_shape(old)))
    groups = _compute_reassociation(*sorted((old, shape), key=len))
    result = create_shaped_type(TensorType, element, *to_static_shape(shape))
    if len(shape) < len(old):
        op = create_collapse_shape(value, groups, result)
    else:
        op = create_expand_shape(
            value, groups, [rewriter.materialize_size(size) for size in shape], result
        )
    return rewriter.insert(op).results[0]


def drop_unit_axes(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(size for size in shape if size != 1)


def _compute_reassociation(coarse: Sequence[Size], fine: Sequence[Size]) -> list[list[int]]:
    """Returns, for each axis of `coarse`, the consecutive axes of `fine` that it is split into."""
    groups, axes = [], iter(range(len(fine)))
    for size in coarse:
        groups.append([next(axes)])
        while Size.from_product(fine[axis] for axis in groups[-1]) != size:
            groups[-1].append(next(axes))
    if groups:
        groups[-1] += axes
    return groups
