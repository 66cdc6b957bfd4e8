"""Lays out global arrays in one aligned block of bytes."""

import mmap
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from memplan.codegen.abi import Block, Member
from memplan.errors import MemplanError
from memplan.weights import Weight

ALIGNMENT = 64
MAX_ALIGNMENT = 1 << 28
"""The maximum alignment of a global, whose padding is stored with the weights."""
_MAX_PREFAULTED_BYTES = 128 << 20


def allocate_aligned_bytes(size: int, alignment: int = ALIGNMENT) -> np.ndarray:
    """Returns `size` uninitialized bytes at `alignment`. NumPy requests huge pages for a large
    array.
    """
    padded = np.empty(size + alignment, np.uint8)
    start = -padded.ctypes.data % alignment
    return padded[start : start + size]


def ensure_aligned(block: np.ndarray, alignment: int) -> np.ndarray:
    """Returns `block`, or an aligned copy if it is misaligned, as it may be after unpickling."""
    if block.ctypes.data % alignment == 0:
        return block
    copy = allocate_aligned_bytes(len(block), alignment)
    copy[...] = block
    return copy


class GlobalsLayout:
    """Assigns offsets to global arrays, and builds the block that holds them."""

    def __init__(self, granularity: int) -> None:
        """Pads each array to a multiple of `granularity` bytes."""
        self._entries: dict[object, tuple[int, Weight]] = {}
        self.size, self.alignment, self._granularity = 0, granularity, granularity
        self._reserved = allocate_aligned_bytes(0)

    def reserve(self, expected: Sequence[Weight]) -> Callable[[], object]:
        """Preallocates a block for the `expected` weights plus an eighth, and returns a job that
        prefaults its pages.

        In a virtual machine, page faults take longer than computing the weights. The job must
        finish before `materialize_bytes` starts. It skips as many bytes as the largest batch's
        temporaries need.
        """
        size = sum({weight.key: weight.nbytes for weight in expected}.values())
        largest = max((weight.batch[0] for weight in expected if weight.batch), default=0)
        self._reserved = allocate_aligned_bytes(size + size // 8)
        prefaulted_bytes = max(0, min(size - largest, _MAX_PREFAULTED_BYTES))
        return partial(self._reserved[: prefaulted_bytes : mmap.PAGESIZE].fill, 0)

    def assign_offset(self, key: object, weight: Weight, alignment: int) -> int:
        """Returns the offset of `weight`, assigning one on first use. Weights with equal `key`
        share it.
        """
        if alignment > MAX_ALIGNMENT:
            raise MemplanError(f"expected an alignment of at most {MAX_ALIGNMENT}, got {alignment}")
        if key not in self._entries:
            self.alignment = max(self.alignment, alignment)
            self.size += -self.size % alignment
            self._entries[key] = self.size, weight
            self.size += weight.nbytes + -weight.nbytes % self._granularity
        return self._entries[key][0]

    def materialize_bytes(self) -> np.ndarray:
        """Returns the block with all weights written. Each is computed just before it is stored,
        the largest first, while few pages are resident.
        """
        block, self._reserved = self._reserved[: self.size], allocate_aligned_bytes(0)
        if len(block) < self.size or block.ctypes.data % self.alignment:
            del block  # free it before allocating the replacement
            block = allocate_aligned_bytes(self.size, self.alignment)
        end_offsets = [offset for offset, _ in self._entries.values()][1:]
        spans = zip(self._entries.values(), [*end_offsets, self.size])
        for (offset, weight), end in sorted(spans, key=lambda span: span[0][1].evaluation_order):
            weight.write(np.ndarray(weight.shape, weight.dtype, block, offset))
            block[offset + weight.nbytes : end] = 0
        return block

    @property
    def is_zero(self) -> bool:
        return all(weight.is_zero for _, weight in self._entries.values())

    def build_block(self, *, sparse: bool = False) -> Block:
        """Returns the arrays as a `Block`. With `sparse`, all-zero arrays are not stored."""
        entries, members = self._entries.values(), dict[str, Member]()
        for offset, weight in entries:
            name = weight.name
            while name in members:
                name += "'"
            members[name] = Member(offset, weight.dtype.name, weight.shape)
        if sparse:
            stored = ((offset, weight.array()) for offset, weight in entries if not weight.is_zero)
            pieces = tuple((offset, array.flatten().view(np.uint8)) for offset, array in stored)
        else:
            pieces = ((0, self.materialize_bytes()),)
        return Block(self.size, self.alignment, members, pieces)
