"""Validates the packer's input and result. It shares no code with the packing algorithms."""

from bisect import bisect_left
from collections.abc import Sequence
from numbers import Integral

from memplan.errors import MemplanError
from memplan.packing.model import Buffer, InvalidBufferError

# The algorithms add addresses in 64-bit integers.
MAX_ADDRESS = 1 << 60


def validate_input(buffers: Sequence[Buffer], base: int, capacity: int | None) -> None:
    for name, value in (("base", base), ("capacity", 0 if capacity is None else capacity)):
        if not isinstance(value, Integral) or value < 0:
            raise MemplanError(f"the {name} must be a whole number of bytes, got {value!r}")
    max_top = int(base)
    for index, buffer in enumerate(buffers):
        if problem := _find_buffer_error(buffer, base):
            raise InvalidBufferError(problem, index)
        max_top = max(max_top, int(buffer.offset or 0)) + int(buffer.size) + int(buffer.alignment)
        if max_top > MAX_ADDRESS:
            raise InvalidBufferError("the buffers up to here need more than 2^60 bytes", index)
    if overlap := find_overlap(buffers, [buffer.offset for buffer in buffers]):
        reason = f"the fixed offset {buffers[max(overlap)].offset} makes this buffer overlap"
        raise InvalidBufferError(reason, max(overlap), min(overlap))


def _find_buffer_error(buffer: Buffer, base: int) -> str | None:
    """Returns an error message if `buffer` is malformed, and otherwise None."""
    size, lower, upper, alignment, gaps, offset = buffer
    for value in (size, lower, upper, alignment, offset or 0, *(t for gap in gaps for t in gap)):
        if type(value) is not int and not isinstance(value, Integral):
            return f"expected a whole number, got {value!r}"
    if size < 0:
        return f"the size must not be negative, got {size}"
    if upper < lower:
        return f"the lifetime is reversed: it starts at {lower} and ends at {upper}"
    if not -(1 << 63) <= lower <= upper < 1 << 63:
        return f"the lifetime {lower} to {upper} does not fit in 64 bits"
    if alignment < 1:
        return f"the alignment must be positive, got {alignment}"
    for start, end in gaps:
        if not lower <= start <= end <= upper:
            return f"the gap {start}-{end} must run forwards within the lifetime {lower}-{upper}"
    if offset is not None and offset < base:
        return f"the fixed offset {offset} is below the base {base}"
    if offset is not None and offset % alignment:
        return f"the fixed offset {offset} is not a multiple of the alignment {alignment}"
    return None


def verify_placement(
    buffers: Sequence[Buffer], offsets: Sequence[int], base: int, height: int
) -> None:
    """Raises AssertionError if `offsets` is not a valid placement, which is a bug in the packer."""
    for index, (buffer, offset) in enumerate(zip(buffers, offsets, strict=True)):
        if offset < base or (buffer.size and offset + buffer.size > base + height):
            raise AssertionError(f"buffer {index} was placed out of range, at {offset}")
        if offset % buffer.alignment:
            raise AssertionError(f"buffer {index} was misaligned, at {offset}")
        if buffer.offset not in (None, offset):
            raise AssertionError(f"buffer {index} was moved from its fixed offset to {offset}")
    if overlap := find_overlap(buffers, offsets):
        raise AssertionError(f"buffers {overlap[0]} and {overlap[1]} were placed over each other")


def find_overlap(
    buffers: Sequence[Buffer], offsets: Sequence[int | None]
) -> tuple[int, int] | None:
    """Returns the indices of two buffers that overlap in both time and address, or None.

    Buffers whose offset is None are ignored.
    """
    start_events: list[tuple[int, int, int]] = []
    end_events: list[tuple[int, int]] = []
    for index, (buffer, offset) in enumerate(zip(buffers, offsets)):
        if buffer.size and offset is not None:
            for lower, upper in buffer.spans():
                start_events.append((lower, offset, index))
                end_events.append((upper, offset))
    start_events.sort()
    end_events.sort(reverse=True)
    starts: list[int] = []  # The sorted offsets of the live buffers, which are disjoint.
    owners: list[int] = []
    for time, offset, index in start_events:
        while end_events[-1][0] <= time:
            position = bisect_left(starts, end_events.pop()[1])
            del starts[position], owners[position]
        position = bisect_left(starts, offset)
        if position and starts[position - 1] + buffers[owners[position - 1]].size > offset:
            return owners[position - 1], index
        if position < len(starts) and offset + buffers[index].size > starts[position]:
            return owners[position], index
        starts.insert(position, offset)
        owners.insert(position, index)
    return None
