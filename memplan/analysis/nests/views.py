"""Slices and reshapes of tensors and memrefs, treated as index transformations."""

from collections.abc import Iterator, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ShapedType
from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue

from memplan.analysis.nests.indices import Index
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.traversal import get_operands
from memplan.interfaces.shapes import get_kept_axes, get_reassociation, get_slice_parameters
from memplan.interfaces.view_like import ViewKind, get_view_kind


def is_view(owner: Operation | Block) -> bool:
    return get_view_kind(owner) is not None


def find_view_root(value: SSAValue) -> SSAValue:
    """Follows the chain of views from `value`, and returns the first value that is not a view."""
    while type(value) is OpResult and get_view_kind(value.op):
        value = get_operands(value.op)[0]
    return value


def walk_users_through_views(value: SSAValue) -> Iterator[Operation]:
    """Yields the ops that use `value` or a view of it, including the view ops themselves."""
    pending = [value]
    while pending:
        for use in pending.pop().uses:
            yield use.operation
            if is_view(use.operation):
                pending += use.operation.results


def get_argument_attribute_names(value: SSAValue) -> tuple[str, ...] | None:
    """Returns the attribute names of the function argument `value`, or None for any other value."""
    if not isinstance(value, BlockArgument):
        return None
    function = value.block.parent_op()
    if not isinstance(function, func.FuncOp) or value.block is not function.body.first_block:
        return None
    return tuple(function.arg_attrs.data[value.index].data) if function.arg_attrs else ()


def map_indices_to_source(
    view: SSAValue, indices: Sequence[Index]
) -> tuple[SSAValue, tuple[Index, ...]] | None:
    """Returns the source of `view` and the indices in it of the element `view[indices]`.

    Returns None if `view` is not a view, or if the indices would need a division or a dynamic
    factor.
    """
    if type(view) is not OpResult or (kind := get_view_kind(op := view.op)) is None:
        return None
    source = op.operands[0]
    if kind is ViewKind.SLICE:
        source_indices = _map_through_slice(op, indices)
    elif kind is ViewKind.EXPAND:
        source_indices = _map_through_expansion(
            get_reassociation(op), get_static_shape(view), indices
        )
    elif kind is ViewKind.COLLAPSE:
        source_indices = _map_through_collapse(
            get_reassociation(op), get_static_shape(source), indices
        )
    else:
        source_indices = indices if isinstance(source.type, ShapedType) else None
    return None if source_indices is None else (source, tuple(source_indices))


def _map_through_slice(op: Operation, indices: Sequence[Index]) -> list[Index] | None:
    index_by_axis = dict(zip(get_kept_axes(op), indices))
    source_indices = []
    for axis, (offset, _, stride) in enumerate(zip(*get_slice_parameters(op))):
        if not isinstance(stride, int) or stride < 1:
            return None
        source_indices.append(
            Index.from_offset(offset)
            + (index_by_axis[axis] * stride if axis in index_by_axis else Index())
        )
    return source_indices


def _map_through_expansion(
    groups: list[list[int]], shape: Sequence[int], indices: Sequence[Index]
) -> list[Index] | None:
    source_indices = []
    for group in groups:
        index = Index()
        for position, axis in enumerate(axis for axis in group if shape[axis] != 1):
            if position and shape[axis] < 0:
                return None
            index = index * shape[axis] + indices[axis]
        source_indices.append(index)
    return source_indices


def _map_through_collapse(
    groups: list[list[int]], shape: Sequence[int], indices: Sequence[Index]
) -> list[Index] | None:
    source_indices = [Index()] * len(shape)
    for group, index in zip(groups, indices):
        axes = [axis for axis in group if shape[axis] != 1]
        if len(axes) > 1:
            return None
        if axes:
            source_indices[axes[0]] = index
    return source_indices
