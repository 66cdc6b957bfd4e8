"""Type inference for memref views, following MLIR, and symbolic strides."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    MemRefType,
    NoneAttr,
    StridedLayoutAttr,
    TensorType,
    i8,
)
from xdsl.ir import Attribute, SSAValue

from memplan.analysis.sizes.polynomial import Size
from memplan.interfaces.shapes import IntOrValue, compute_kept_axes
from memplan.passes.shaped_ops import Groups, create_memref_type, get_shaped_type

StaticValue = int | None
_NONE = NoneAttr()


class StridedBuffer(NamedTuple):
    """A memref value with its symbolic strides."""

    value: SSAValue
    strides: tuple[Size, ...] | None = None
    """The strides in elements, which may be known even where the type's are dynamic. None if
    unknown.
    """

    @staticmethod
    def from_value(value: SSAValue, shape: Sequence[Size]) -> StridedBuffer:
        """Derives the strides of `value` from its layout, or from `shape` if it has none."""
        type = get_shaped_type(value)
        if type.layout == NoneAttr():
            return StridedBuffer(value, compute_dense_strides(shape))
        strides = type.get_strides()
        return StridedBuffer(
            value, None if None in strides else tuple(map(Size.from_value, strides))
        )

    def is_contiguous(self, shape: Sequence[Size], axes: Sequence[int]) -> bool:
        """Returns whether `axes` of a buffer of `shape` can be collapsed into one axis with one
        stride.
        """
        non_unit_axes = [axis for axis in axes if shape[axis] != 1]
        if self.strides is None:
            return len(non_unit_axes) <= 1
        return all(
            self.strides[a] == self.strides[b] * shape[b] for a, b in pairwise(non_unit_axes)
        )


def compute_dense_strides(shape: Sequence[Size], innermost: Size | int = 1) -> tuple[Size, ...]:
    """Returns the row-major strides of `shape`, whose last axis has the stride `innermost`."""
    strides = accumulate(reversed(shape[1:]), mul, initial=Size.from_value(innermost))
    return tuple(strides)[::-1][: len(shape)]


def to_identity_memref_type(type: Attribute, space: Attribute | None = None) -> Attribute:
    """Converts a tensor `type` to a memref in `space` with the identity layout, as at a function
    boundary. Any other type is returned unchanged.
    """
    if not isinstance(type, TensorType):
        return type
    return create_memref_type(type.element_type, type.get_shape(), _NONE, space or _NONE)


def with_shape(type: Any, shape: Sequence[int]) -> MemRefType:
    return create_memref_type(type.element_type, tuple(shape), type.layout, type.memory_space)


def _with_strided_layout(
    type: Any, shape: Sequence[int], strides: Sequence[StaticValue], offset: StaticValue
) -> MemRefType:
    return _create_strided_type(
        type.element_type, tuple(shape), tuple(strides), offset, type.memory_space
    )


@lru_cache(maxsize=1024)
def _create_strided_type(
    element_type: Any,
    shape: tuple[int, ...],
    strides: tuple[StaticValue, ...],
    offset: StaticValue,
    space: Any,
) -> MemRefType:
    return MemRefType(element_type, shape, StridedLayoutAttr(strides, offset), space)


def _to_static(entry: IntOrValue) -> StaticValue:
    return entry if isinstance(entry, int) and entry != DYNAMIC_INDEX else None


def _multiply_static(a: StaticValue, b: StaticValue) -> StaticValue:
    """Returns `a * b`, where None is a dynamic value. A zero factor gives 0 even if the other is
    dynamic.
    """
    return 0 if 0 in (a, b) else None if a is None or b is None else a * b


def infer_subview_type(
    type: Any, slice_lists: Sequence[Sequence[IntOrValue]], shape: Sequence[int]
) -> MemRefType:
    """Returns the type of a subview of `type` with the result `shape`. `slice_lists` are its
    offsets, sizes and steps.
    """
    offsets, sizes, steps = slice_lists
    strides = type.get_strides()
    offset_terms = [type.get_offset(), *map(_multiply_static, map(_to_static, offsets), strides)]
    result_strides = [
        _multiply_static(strides[axis], _to_static(steps[axis]))
        for axis in compute_kept_axes(sizes, shape)
    ]
    return _with_strided_layout(
        type, shape, result_strides, None if None in offset_terms else sum(offset_terms)
    )


def find_innermost_axis(group: Sequence[int], shape: Sequence[Any]) -> int:
    """Returns the last axis in `group` whose size in `shape` is not 1, or else the first axis."""
    return next((axis for axis in reversed(group) if shape[axis] != 1), group[0])


def _has_identity_layout(type: Any) -> bool:
    return type.layout in (NoneAttr(), StridedLayoutAttr([1]))


def infer_collapsed_type(type: Any, groups: Groups, shape: Sequence[int]) -> MemRefType:
    """Returns the type of a `memref.collapse_shape` of `type` by `groups` to `shape`."""
    if _has_identity_layout(type):
        return MemRefType(type.element_type, shape, memory_space=type.memory_space)
    source, strides = type.get_shape(), type.get_strides()
    axes = [(group[0], find_innermost_axis(group, source)) for group in groups]
    # A dynamic size may be 1 at run time, and the stride of that axis is then arbitrary.
    new_strides = [
        strides[a] if a == first or source[a] != DYNAMIC_INDEX else None for first, a in axes
    ]
    return _with_strided_layout(type, shape, new_strides, type.get_offset())


def infer_expanded_type(type: Any, groups: Groups, shape: Sequence[int]) -> MemRefType:
    """Returns the type of a `memref.expand_shape` of `type` by `groups` to `shape`."""
    if _has_identity_layout(type):
        return MemRefType(type.element_type, shape, memory_space=type.memory_space)
    strides: list[StaticValue] = [1] * len(shape)
    for group, stride in zip(groups, type.get_strides()):
        for axis in reversed(group):
            strides[axis], stride = stride, _multiply_static(stride, _to_static(shape[axis]))
    return _with_strided_layout(type, shape, strides, type.get_offset())


def infer_common_type(types: Sequence[Any], shape: Sequence[int]) -> MemRefType:
    """Returns the most static type of `shape` to which all `types`, of one memory space, can be
    cast.
    """
    if all(type.layout == types[0].layout for type in types):
        return with_shape(types[0], shape)
    columns = zip(*((type.get_offset(), *type.get_strides()) for type in types))
    offset, *strides = (column[0] if len(set(column)) == 1 else None for column in columns)
    return _with_strided_layout(types[0], shape, strides, offset)


def can_cast(type: Any, strides: Sequence[Size] | None, shape: Sequence[Size], target: Any) -> bool:
    """Returns whether a memref of `type`, `strides` and `shape` provably has the layout and memory
    space of the type `target`.
    """
    if type.memory_space != target.memory_space:
        return False
    if type.layout == target.layout:
        return True
    if target.get_strides() is None or target.get_offset() not in (None, type.get_offset()):
        return False
    if target.layout == NoneAttr():
        return strides == compute_dense_strides(shape)
    pairs = zip(strides or type.get_strides(), target.get_strides())
    return all(expected is None or stride == expected for stride, expected in pairs)


def create_byte_buffer_type(space: Attribute, size: int | SSAValue | None = None) -> MemRefType:
    """Returns a 1-D `i8` memref type in `space`, of dynamic size unless `size` is an integer."""
    return MemRefType(i8, [size if isinstance(size, int) else DYNAMIC_INDEX], NoneAttr(), space)
