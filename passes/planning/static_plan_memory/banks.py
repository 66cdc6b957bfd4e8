"""Places the buffers that have memory bank constraints, and packs the others around them."""

from collections.abc import Iterator, Sequence
from itertools import islice, product

from memplan import packing
from memplan.dialects.attributes import DIFFERENT_BANKS, SAME_BANK, get_string_set_attribute
from memplan.dialects.locations import format_location, format_value_name
from memplan.dialects.spaces import Space
from memplan.errors import DoesNotFitError, MemplanError
from memplan.passes.planning.static_plan_memory.slots import Slot

_MAX_SEARCH_STEPS, _MAX_PACKINGS = 100_000, 100


def pack_in_banks(
    slots: Sequence[Slot], space: Space, arena_offset: int, capacity: int | None, effort: float
) -> packing.Packing:
    """Returns the smallest packing found for `slots` that satisfies their bank constraints.

    The arena starts `arena_offset` bytes into the first bank of `space`.
    """
    search = _BankSearch(slots, space, arena_offset)
    best = None
    for buffers in islice(search.iter_placements(0), _MAX_PACKINGS):
        packed = packing.pack(buffers, capacity=capacity, effort=0)
        if packed.height < search.best_height:
            best, search.best_height = (list(buffers), packed), packed.height
    if best is None:
        request = slots[search.order[search.max_depth]].members[0]
        problem = (
            f"no banks of {space.bank} bytes were found for {format_value_name(request.value)}"
        )
        raise DoesNotFitError(
            f"space '{space.name}' does not fit: {problem}", format_location(request.op)
        )
    return best[1] if best[1].fits else packing.pack(best[0], capacity=capacity, effort=effort)


class _BankSearch:
    """A depth-first search that tries each constrained buffer at its lowest offset in each bank.

    Pinned buffers come first, then the others by decreasing size.
    """

    def __init__(self, slots: Sequence[Slot], space: Space, arena_offset: int) -> None:
        ops = [slot.members[0].op for slot in slots]
        self._buffers = [slot.to_packing_buffer(arena_offset) for slot in slots]
        self._different_bank_groups = [get_string_set_attribute(op, DIFFERENT_BANKS) for op in ops]
        self._same_bank_groups = [get_string_set_attribute(op, SAME_BANK) for op in ops]
        constrained = (
            index for index, slot in enumerate(slots) if slot.has_bank_constraints and slot.size
        )
        self.order = sorted(
            constrained, key=lambda index: (slots[index].pin is None, -slots[index].size)
        )
        if space.bank is None:
            first = next(op for op, slot in zip(ops, slots) if slot.has_bank_constraints)
            problem = (
                f"{format_value_name(first.results[0])} asks for banks, so space "
                f"'{space.name}' needs bank="
            )
            raise MemplanError(problem, format_location(first))
        self._bank_bytes, self._arena_offset, self._step_count = space.bank, arena_offset, 0
        self.best_height, self.max_depth = float("inf"), 0

    def _get_bank_range(self, offset: int, size: int) -> range:
        return range(
            (offset + self._arena_offset) // self._bank_bytes,
            (offset + self._arena_offset + size - 1) // self._bank_bytes + 1,
        )

    def iter_placements(self, depth: int) -> Iterator[list[packing.Buffer]]:
        """Yields the buffer list for each valid placement of the buffers from `order[depth]` on.

        The same list is mutated between yields.
        """
        if depth == len(self.order):
            yield self._buffers
            return
        self.max_depth, index = max(self.max_depth, depth), self.order[depth]
        buffer = self._buffers[index]
        for offset in self._find_candidate_offsets(buffer):
            self._step_count += 1
            if self._step_count > _MAX_SEARCH_STEPS or offset + buffer.size >= self.best_height:
                break
            if self._is_valid_placement(
                index, self._get_bank_range(offset, buffer.size), self.order[:depth]
            ):
                self._buffers[index] = buffer._replace(offset=offset)
                yield from self.iter_placements(depth + 1)
                self._buffers[index] = buffer

    def _find_candidate_offsets(self, buffer: packing.Buffer) -> list[int]:
        """Returns the lowest free aligned offset for `buffer` from the start of each bank."""
        if buffer.offset is not None:
            return [buffer.offset]
        placed = [(other.offset, other) for other in self._buffers if other.offset is not None]
        occupied = sorted(
            (placed_offset, placed_offset + other.size)
            for placed_offset, other in placed
            if _are_live_together(other, buffer)
        )
        max_end = max((placed_offset + other.size for placed_offset, other in placed), default=0)
        largest = max(self._buffers[index].size for index in self.order)
        candidates: dict[int, None] = {}
        for bank in range(
            self._get_bank_range(0, 1)[0], self._get_bank_range(max_end + largest, 1)[0] + 2
        ):
            offset = max(0, bank * self._bank_bytes - self._arena_offset)
            for start, stop in (*occupied, (0, 0)):
                offset += -offset % buffer.alignment
                offset = stop if offset < stop and start < offset + buffer.size else offset
            candidates[offset] = None
        return list(candidates)

    def _is_valid_placement(self, index: int, banks: range, placed_indices: Sequence[int]) -> bool:
        """Returns whether buffer `index` may occupy `banks`, given those at `placed_indices`."""
        for other in placed_indices:
            other_banks = self._get_bank_range(
                self._buffers[other].offset or 0, self._buffers[other].size
            )
            shares_bank = banks.start < other_banks.stop and other_banks.start < banks.stop
            if (self._different_bank_groups if shares_bank else self._same_bank_groups)[index] & (
                self._different_bank_groups if shares_bank else self._same_bank_groups
            )[other]:
                return False
        return len(banks) == 1 or not self._same_bank_groups[index]


def _are_live_together(first: packing.Buffer, second: packing.Buffer) -> bool:
    return any(a < d and c < b for (a, b), (c, d) in product(first.spans(), second.spans()))
