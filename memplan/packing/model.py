"""The packer's input, result and error types."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from memplan.errors import MemplanError


class Buffer(NamedTuple):
    """`size` bytes that are live in `[lower, upper)`, except in each half-open gap.

    The buffer is placed at a multiple of `alignment`, and at `offset` if that is given.
    """

    size: int
    lower: int
    upper: int
    alignment: int = 1
    gaps: tuple[tuple[int, int], ...] = ()
    offset: int | None = None

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yields the non-empty half-open intervals in which the buffer is live, in order."""
        start = self.lower
        for gap_lower, gap_upper in sorted(self.gaps):
            if start < gap_lower < gap_upper:
                yield start, gap_lower
            if gap_lower < gap_upper:
                start = max(start, gap_upper)
        if start < self.upper:
            yield start, self.upper


@dataclass(frozen=True)
class Packing:
    """A valid placement: the lowest that was found, whether or not it fits the capacity.

    `offsets` include the base. `height` and `lower_bound` are relative to the base.
    """

    offsets: tuple[int, ...]
    height: int
    lower_bound: int
    optimal: bool
    """Whether it is proven that no placement has a smaller height."""
    fits: bool
    impossible: bool
    """Whether it is proven that no placement fits. If `fits` is also false, the budget ran out."""


class InvalidBufferError(MemplanError):
    """The buffer at `index` is malformed, or overlaps the buffer at index `other`."""

    def __init__(self, reason: str, index: int, other: int | None = None) -> None:
        super().__init__(reason if other is None else f"{reason} buffer {other}", f"buffer {index}")
        self.args = (reason, index, other)
        self.reason = reason
        self.index = index
        self.other = other
