"""The memory of the state, which persists between calls. A page is committed on its first write."""

import mmap
from contextlib import suppress

import numpy as np

from memplan.errors import MemplanError
from memplan.libc import replace_with_zero_pages
from memplan.runtime.slots import get_data_address

Pieces = tuple[tuple[int, np.ndarray], ...]
"""A sparse byte array, as `(offset, bytes)` pairs. All other bytes are zero."""


class State:
    """An anonymous, aligned mapping of at least `size` bytes."""

    def __init__(self, size: int, alignment: int) -> None:
        padding = alignment * (alignment > mmap.PAGESIZE)
        pages = -(-(size + padding) // mmap.PAGESIZE) or 1
        try:
            self._mapping = mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE)
        except OSError, OverflowError:
            raise MemplanError(f"cannot allocate {size} bytes of state") from None
        self._mapped_bytes = np.frombuffer(self._mapping, np.uint8)
        self.bytes = self._mapped_bytes[-get_data_address(self._mapped_bytes) % alignment :]

    def assign(self, pieces: Pieces) -> None:
        """Zeroes the state, and then writes `pieces` into it."""
        # Only Linux zeroes pages after `madvise`, but a new mapping is zeroed on every system.
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        if not replace_with_zero_pages(
            get_data_address(self._mapped_bytes), len(self._mapped_bytes), protection
        ):
            raise MemplanError(f"cannot allocate {len(self.bytes)} bytes of state")
        with suppress(OSError, AttributeError):  # a system without huge pages
            self._mapping.madvise(mmap.MADV_NOHUGEPAGE)
        for offset, piece in pieces:
            self.bytes[offset : offset + len(piece)] = piece

    def find_nonzero_pieces(self) -> Pieces:
        """Returns a view of each run of pages that contain a nonzero byte."""
        is_used = self.bytes.view(np.uint64).reshape(-1, mmap.PAGESIZE // 8).any(axis=1)
        boundaries = np.flatnonzero(np.diff(is_used, prepend=False, append=False)) * mmap.PAGESIZE
        return tuple(
            (start, self.bytes[start:end]) for start, end in boundaries.reshape(-1, 2).tolist()
        )
