"""The size and alignment of builtin types in memory."""

from math import prod

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AnyFloat,
    ComplexType,
    IndexType,
    IntegerType,
    MemRefType,
    NoneAttr,
    StridedLayoutAttr,
    VectorType,
)
from xdsl.ir import Attribute

from memplan.dialects.memo import cache_by_identity

INDEX_BYTES = 8


@cache_by_identity
def get_element_bytes(element_type: Attribute) -> int | None:
    """Returns the byte stride of `element_type` in an LLVM array, or None for an unknown type."""
    if isinstance(element_type, IndexType):
        return INDEX_BYTES
    if isinstance(element_type, IntegerType | AnyFloat):
        return _round_up_to_power_of_two(-(-element_type.bitwidth // 8))
    if isinstance(element_type, ComplexType):
        return 2 * (get_element_bytes(element_type.element_type) or 0)
    if isinstance(element_type, VectorType) and not element_type.get_num_scalable_dims():
        *rows, lane_count = element_type.get_shape() or (1,)
        lane_bytes = get_element_bytes(element_type.element_type)
        return lane_bytes and prod(rows) * _round_up_to_power_of_two(lane_count * lane_bytes)
    return None


def get_element_alignment(element_type: Attribute) -> int:
    """Returns the minimum alignment at which the scalars of `element_type` can be loaded."""
    if isinstance(element_type, ComplexType | VectorType):
        return get_element_alignment(element_type.element_type)
    return get_element_bytes(element_type) or 1


def compute_min_bytes(memref: MemRefType) -> int:
    """Returns a lower bound on the bytes that the type `memref` spans.

    A dynamic stride or offset counts as 0. The result is 0 for a dynamic shape or a non-strided
    layout.
    """
    shape = memref.get_shape()
    if 0 in shape or DYNAMIC_INDEX in shape:
        return 0
    if isinstance(memref.layout, NoneAttr):
        element_count = prod(shape)
    elif isinstance(memref.layout, StridedLayoutAttr):
        axes = zip(shape, memref.layout.get_strides())
        last_offset = sum((size - 1) * max(stride or 0, 0) for size, stride in axes)
        element_count = (memref.layout.get_offset() or 0) + last_offset + 1
    else:
        return 0
    return element_count * (get_element_bytes(memref.element_type) or 0)


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
