"""Computes the size, alignment and memory space that each allocation requests."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, NoneAttr
from xdsl.ir import Operation, SSAValue

from memplan import hooks, limits
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.upper_bounds import compute_constant_upper_bound, compute_upper_bound
from memplan.dialects.attributes import get_integer_attribute
from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.spaces import Spaces, infer_allocation_space


@dataclass(slots=True, eq=False)
class Request:
    """An allocation op, with the memory space, alignment and size that it needs."""

    op: Operation
    type: MemRefType
    space: str
    alignment: int
    size: int | Size | None
    """An upper bound in bytes: a constant, an expression of the function's arguments, or None if
    unknown.
    """
    dynamic_sizes: Sequence[Size] = ()

    @property
    def value(self) -> SSAValue:
        return self.op.results[0]


def round_up(size: int | Size, alignment: int, sizes: Sizes) -> Size:
    return (
        sizes.algebra.floor_divide(
            Size.from_value(size) + (alignment - 1), Size.from_value(alignment)
        )
        * alignment
    )


def has_known_size(buffer: MemRefType) -> bool:
    """Returns whether the hooks can compute the byte size of `buffer` from its shape."""
    shape = [1 if size == DYNAMIC_INDEX else size for size in buffer.get_shape()]
    return hooks.buffer_bytes(buffer, shape) is not None


class AllocationMeasurer:
    """Computes the `Request` of each allocation. Like `Sizes`, it is valid until an op changes."""

    def __init__(self, spaces: Spaces, pointer_bytes: int = 8, round_up_all: bool = False) -> None:
        """With `round_up_all`, a bounded dimension is rounded up to its constant bound even if
        another dimension has none.
        """
        self.sizes = Sizes()
        self._spaces = spaces
        self._round_up_all = round_up_all
        self._limit = min(limits.ARENA_BYTES, (1 << 8 * pointer_bytes) - 1)

    def measure(self, op: Operation) -> Request:
        """Returns the request of `op`, whose first result is a memref."""
        buffer = op.results[0].type
        assert isinstance(buffer, MemRefType)
        space = infer_allocation_space(op, buffer)
        alignment = max(self._spaces[space].alignment, compute_min_alignment(op, buffer))
        shape = buffer.get_shape()
        if DYNAMIC_INDEX not in shape:
            return Request(
                op, buffer, space, alignment, self._compute_static_bytes(op, buffer, shape)
            )
        extents = self.sizes.infer_shape(op.results[0])
        dynamic = [extent for extent, size in zip(extents, shape) if size == DYNAMIC_INDEX]
        size = self._compute_dynamic_bytes(op, buffer, extents)
        return Request(op, buffer, space, alignment, size, dynamic)

    def check_size_limit(self, op: Operation, subject: str, size: int) -> None:
        """Raises an error at `op` if `size`, the bytes of `subject`, exceeds the size limit."""
        if size > self._limit:
            raise create_error_at(
                op, f"the size of {subject} overflows: {size} bytes, and the limit is {self._limit}"
            )

    def _compute_static_bytes(
        self, op: Operation, buffer: MemRefType, shape: Sequence[int]
    ) -> int | None:
        size = hooks.buffer_bytes(buffer, shape)
        if size is not None and size > self._limit:
            self.check_size_limit(op, f"{format_value_name(op.results[0])} ({buffer})", size)
        return size

    def _compute_dynamic_bytes(
        self, op: Operation, buffer: MemRefType, extents: Sequence[Size]
    ) -> int | Size | None:
        """Returns an upper bound on the bytes of `buffer` with shape `extents`, or None if there is
        none.
        """
        constant_bounds = [compute_constant_upper_bound(extent, self.sizes) for extent in extents]
        for axis, bound in enumerate(constant_bounds):
            if bound is not None and bound < 0:
                subject = f"dimension {axis} of {format_value_name(op.results[0])}"
                raise create_error_at(op, f"{subject} is negative: it is at most {bound}")
        if None not in constant_bounds or 0 in constant_bounds:
            return self._compute_static_bytes(op, buffer, [bound or 0 for bound in constant_bounds])
        symbolic_bounds = [
            Size.from_value(bound)
            if self._round_up_all and bound
            else compute_upper_bound(extent, self.sizes)
            for extent, bound in zip(extents, constant_bounds)
        ]
        known_bounds = [limit for limit in symbolic_bounds if limit is not None]
        if len(known_bounds) < len(symbolic_bounds):
            return None
        return compute_exact_bytes(buffer, known_bounds)


def compute_exact_bytes(buffer: MemRefType, shape: Sequence[Size]) -> Size | None:
    """Returns the bytes that `buffer` spans with the symbolic `shape`, or None if unknown.

    Only the identity layout and static non-negative strides are supported.
    """
    element_bytes = hooks.element_bytes(buffer.element_type)
    if element_bytes is None:
        return None
    if isinstance(buffer.layout, NoneAttr):
        return Size.from_product(shape) * element_bytes
    offset, strides = buffer.get_offset(), buffer.get_strides()
    static_strides = [stride for stride in strides or () if stride is not None and stride >= 0]
    if offset is None or len(static_strides) < len(shape):
        return None
    element_count = sum(
        ((size - 1) * stride for size, stride in zip(shape, static_strides)),
        Size.from_value(offset + 1),
    )
    return element_count * element_bytes


def compute_min_alignment(op: Operation, buffer: MemRefType) -> int:
    """Returns the larger of the `alignment` attribute of `op` and the element alignment of
    `buffer`.
    """
    declared = get_integer_attribute(op, "alignment") or 1
    if declared < 0 or declared.bit_count() != 1:
        subject = f"the alignment of {format_value_name(op.results[0]) if op.results else op.name}"
        raise create_error_at(op, f"{subject} must be a power of two, but is {declared}")
    return max(declared, hooks.element_alignment(buffer.element_type))
