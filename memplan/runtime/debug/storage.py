"""The debug executor's storages, and the strided views of them that represent memrefs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Attribute, Operation

from memplan.dialects.arrays import to_dtype
from memplan.errors import MemplanError
from memplan.runtime.debug.shapes import Shape, check_shape, compute_row_major_strides

POISON = 0xFF
"""The byte that fills uninitialized and freed memory. Every float type reads it as a NaN."""


@dataclass(eq=False)
class Storage:
    """A reference-counted allocation."""

    data: np.ndarray | None
    """None once released."""
    allocating_op: Operation | None = None
    """None if the bytes belong to the caller or the module."""
    references: int = 0
    captured: bool = False
    """Whether its address has escaped the IR, so that no kill op releases it."""
    is_external_result: bool = False
    """Whether an external function returned it, in which case the program may free it."""

    @staticmethod
    def allocate_poisoned(
        size: int, alignment: int = 64, allocating_op: Operation | None = None
    ) -> Storage:
        """Allocates `size` aligned bytes, filled with `POISON`."""
        if size < 0:
            raise MemplanError(f"expected a size of at least 0, got {size}")
        try:
            padded = np.full(size + alignment, POISON, np.uint8)
        except MemoryError, ValueError, OverflowError:
            raise MemplanError(f"cannot allocate {size} bytes") from None
        start = -padded.ctypes.data % alignment
        return Storage(padded[start : start + size], allocating_op)

    @property
    def bytes(self) -> np.ndarray:
        if self.data is None:
            raise MemplanError("this buffer is used after its storage was freed")
        return self.data

    def release(self) -> None:
        if self.data is None:
            raise MemplanError("this buffer is freed twice")
        self.data.fill(POISON)  # an external function may still hold the address
        self.data = None


@dataclass(frozen=True, eq=False)
class View:
    """A memref value. `base` is in bytes into `storage`; `offset` and `strides` are in elements."""

    storage: Storage
    dtype: np.dtype
    base: int
    offset: int
    sizes: Shape
    strides: Shape

    @staticmethod
    def from_type(
        type_: Attribute, sizes: Shape, storage: Storage, base: int = 0, symbols: Shape = ()
    ) -> View:
        """Returns a view of `storage` with the layout of `type_`.

        A dynamic offset or stride is taken from `symbols`, or defaults to that of the row-major
        layout.
        """
        memref = cast(MemRefType, type_)
        dtype = to_dtype(memref.element_type)
        dense = View(storage, dtype, base, 0, sizes, compute_row_major_strides(sizes))
        if not isinstance(memref, MemRefType) or is_dense(memref):
            return dense
        strides, remaining_symbols = memref.get_strides(), iter(symbols)
        if strides is None:
            raise MemplanError(f"expected a strided layout, got {memref}")
        offset, *resolved_strides = (
            next(remaining_symbols, default) if static is None else static
            for static, default in zip((memref.get_offset(), *strides), (0, *dense.strides))
        )
        return replace(dense, offset=offset, strides=tuple(resolved_strides))

    @staticmethod
    def allocate(
        type_: Attribute,
        sizes: Shape,
        allocating_op: Operation | None = None,
        alignment: int = 64,
        symbols: Shape = (),
    ) -> View:
        """Allocates a poisoned storage, and returns a view of it with the layout of `type_`."""
        layout = View.from_type(type_, sizes, Storage(None), 0, symbols)
        return replace(
            layout, storage=Storage.allocate_poisoned(layout.extent[1], alignment, allocating_op)
        )

    @staticmethod
    def from_array(array: np.ndarray) -> View:
        """Returns a view that shares the memory of `array`, which must be contiguous."""
        storage = Storage(array.reshape(-1).view(np.uint8))
        return View(storage, array.dtype, 0, 0, array.shape, compute_row_major_strides(array.shape))

    @property
    def start(self) -> int:
        return self.base + self.offset * self.dtype.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The half-open range of the storage's bytes that holds the elements."""
        if 0 in self.sizes:
            return 0, 0
        element_bytes = self.dtype.itemsize
        spans = [
            (size - 1) * stride * element_bytes for size, stride in zip(self.sizes, self.strides)
        ]
        low = self.start + sum(span for span in spans if span < 0)
        return low, self.start + sum(span for span in spans if span > 0) + element_bytes

    @cached_property
    def _array(self) -> np.ndarray:
        if 0 in self.check_in_bounds().sizes:
            return np.empty(self.sizes, self.dtype)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.sizes, self.dtype, self.storage.bytes, self.start, strides)

    def as_readable_array(self) -> np.ndarray:
        self.storage.bytes  # noqa: B018 (raises once freed)
        return self._array

    def as_writable_array(self) -> np.ndarray:
        array = self.as_readable_array()
        if not array.flags.writeable:
            raise MemplanError("expected a writable buffer, got a constant or a read-only array")
        return array

    def check_in_bounds(self) -> View:
        """Returns this view, or raises if it extends outside its storage."""
        (low, high), size = self.extent, len(self.storage.bytes)
        if low < 0 or high > size:
            raise MemplanError(f"bytes {low} to {high} lie outside a storage of {size} bytes")
        return self

    def cast_to(self, type_: Attribute) -> View:
        """Checks that this view matches `type_`, and returns it with the static strides of `type_`.

        The strides can differ only in dimensions of size 1, or if the view is empty.
        """
        check_shape(type_, self.sizes)
        if not isinstance(type_, MemRefType):
            return self
        if not self.has_layout_of(type_):
            raise MemplanError(
                f"expected {type_}, got the strides {list(self.strides)} and offset {self.offset}"
            )
        return self._apply_layout(type_)

    def _apply_layout(self, type_: MemRefType) -> View:
        return View.from_type(
            type_, self.sizes, self.storage, self.base, self._collect_dynamic_layout(type_)
        )

    def has_layout_of(self, type_: MemRefType) -> bool:
        expected = self._apply_layout(type_)
        strides = zip(self.sizes, self.strides, expected.strides)
        return 0 in self.sizes or (
            self.offset == expected.offset and all(a == b for size, a, b in strides if size > 1)
        )

    def _collect_dynamic_layout(self, type_: MemRefType) -> Shape:
        """Returns this view's offset and strides at the positions where `type_` is dynamic."""
        static = (type_.get_offset(), *(type_.get_strides() or ()))
        actual = (self.offset, *self.strides)
        return tuple(value for value, static_value in zip(actual, static) if static_value is None)


def is_dense(type_: MemRefType) -> bool:
    return type_.layout.name == "none"


def get_storage(value: Any) -> Storage | None:
    if isinstance(value, View):
        return value.storage
    return value if isinstance(value, Storage) else None
