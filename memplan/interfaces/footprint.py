"""The sizes in bytes of elements and buffers, with hooks for foreign types and layouts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    MemRefType,
    NoneAttr,
    StridedLayoutAttr,
    VectorType,
)
from xdsl.ir import Attribute
from xdsl.ir.affine import (
    AffineBinaryOpKind,
)

from memplan.dialects import footprints
from memplan.dialects.affine_exprs import fold_affine

_Range = tuple[int, int] | None
"""Inclusive bounds on an index, or None if they are unknown."""


_MAX_SCALAR_ALIGNMENT = 16

_ELEMENTS: dict[str, Callable[[Any], int | None]] = {}
_LAYOUTS: dict[str, Callable[[Any], int | None]] = {}


def describe_element[Measure: Callable[[Any], int | None]](
    kind: type[Attribute],
) -> Callable[[Measure], Measure]:
    """Returns a decorator that registers a function from an element type to its stride in bytes.

    The function applies to types of the class `kind`.
    """

    def register(measure: Measure) -> Measure:
        _ELEMENTS[kind.name] = measure
        return measure

    return register


def describe_layout[Measure: Callable[[Any], int | None]](
    kind: type[Attribute],
) -> Callable[[Measure], Measure]:
    """Returns a decorator that registers a function from a memref type to the elements it spans.

    The function applies to layouts of the class `kind`. It receives static shapes only: a bounded
    dimension is replaced by its bound.
    """

    def register(measure: Measure) -> Measure:
        _LAYOUTS[kind.name] = measure
        return measure

    return register


def element_bytes(element: Attribute) -> int | None:
    """Returns the stride in bytes of `element` in LLVM's layout, or None if it is undescribed."""
    if measure := _ELEMENTS.get(element.name):
        return measure(element)
    if type(element) is MemRefType:  # its descriptor: two pointers, offset, sizes and strides
        return footprints.INDEX_BYTES * (3 + 2 * element.get_num_dims())
    return footprints.get_element_bytes(element)


def element_alignment(element: Attribute) -> int:
    """Returns the default alignment in bytes of a buffer whose element type is `element`."""
    size = element_bytes(element) or 1
    return (
        size & -size
        if isinstance(element, VectorType)
        else min(size & -size, _MAX_SCALAR_ALIGNMENT)
    )


def buffer_bytes(buffer: MemRefType, shape: Sequence[int] | None = None) -> int | None:
    """Returns the bytes from the base of `buffer` to the end of its last element, or None.

    `shape` overrides the type's shape, to supply values for dynamic dimensions.
    """
    shape = buffer.get_shape() if shape is None else shape
    element = element_bytes(buffer.element_type)
    if element is None or DYNAMIC_INDEX in shape:
        return None
    if isinstance(buffer.layout, NoneAttr) or 0 in shape:
        return element * math.prod(shape)
    measure = _LAYOUTS.get(buffer.layout.name)
    static = MemRefType(buffer.element_type, shape, buffer.layout, buffer.memory_space)
    span = measure(static) if measure else None
    return None if span is None else element * span


@describe_layout(StridedLayoutAttr)
@describe_layout(AffineMapAttr)
def _compute_affine_span(buffer: MemRefType) -> int | None:
    """Returns the number of elements that the layout of `buffer` spans, or None if unknown."""
    layout = buffer.get_affine_map()
    dims: list[_Range] = [(0, size - 1) for size in buffer.get_shape()]
    symbols: list[_Range] = [None] * layout.num_symbols
    ranges = [
        fold_affine(e, dims, symbols, lambda n: (n, n), _combine_ranges) for e in layout.results
    ]
    extents = [bounds[1] + 1 for bounds in ranges if bounds and bounds[0] >= 0]
    return math.prod(extents) if len(extents) == len(ranges) else None


def _combine_ranges(kind: AffineBinaryOpKind, left: _Range, right: _Range) -> _Range:
    if left is None or right is None:
        return None
    if kind is AffineBinaryOpKind.Add:
        return left[0] + right[0], left[1] + right[1]
    if kind is AffineBinaryOpKind.Mul:
        corners = [a * b for a in left for b in right]
    elif right[0] <= 0:
        return None
    elif kind is AffineBinaryOpKind.Mod:
        return 0, min(left[1], right[1] - 1) if left[0] >= 0 else right[1] - 1
    elif kind is AffineBinaryOpKind.FloorDiv:
        corners = [a // b for a in left for b in right]
    else:
        corners = [-(-a // b) for a in left for b in right]
    return min(corners), max(corners)
