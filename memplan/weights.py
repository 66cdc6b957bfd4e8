"""Lazy constants, which are computed only when they are stored, so a compile keeps one copy of
each.
"""

import mmap
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import xxhash

_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Weight:
    """A constant array. Calling `array` loads or computes its data."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    array: Callable[[], np.ndarray]
    computation_key: Hashable = None
    """For a folded weight, a key that is equal for the same computation on equal operands."""
    batch: tuple[int, int] | None = None
    """For a folded weight, the input bytes and the ID of the batch in which it is computed."""

    @staticmethod
    def from_array(name: str, array: np.ndarray) -> Weight:
        return Weight(name, array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def evaluation_order(self) -> tuple[int, int]:
        """A sort key that keeps each batch contiguous, and puts the batches with the largest inputs
        first.
        """
        input_bytes, batch_id = self.batch or (0, 0)
        return -input_bytes, batch_id

    @cached_property
    def key(self) -> Hashable:
        """A hashable key. Weights with equal keys have equal contents."""
        if self.computation_key is not None:
            return self.computation_key
        digest = xxhash.xxh3_128()
        for _, chunk in self._iter_chunks():
            digest.update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
        return self.shape, self.dtype, digest.digest()

    @cached_property
    def is_zero(self) -> bool:
        return not any(chunk.view(f"u{chunk.itemsize}").any() for _, chunk in self._iter_chunks())

    def write(self, destination: np.ndarray) -> None:
        """Copies the data into `destination`, one chunk at a time."""
        for rows, chunk in self._iter_chunks():
            destination[rows] = chunk

    def _iter_chunks(self) -> Iterator[tuple[Any, np.ndarray]]:
        """Yields the index and the data of each chunk of rows, and releases mapped pages after
        each.
        """
        array = self.array()
        rows_per_chunk = (
            max(1, _CHUNK_BYTES * len(array) // max(1, array.nbytes)) if array.ndim else 1
        )
        starts = range(0, len(array), rows_per_chunk) if array.ndim else ()
        for rows in [slice(start, start + rows_per_chunk) for start in starts] or [...]:
            yield rows, array[rows]
            release_mapped_pages(array)


def release_mapped_pages(array: np.ndarray) -> None:
    """Drops the resident pages of `array` if it views a read-only file mapping.

    The kernel pages them in again on the next read.
    """
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)
