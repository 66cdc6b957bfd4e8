"""The abstract state of pending transfers on tags. Several transfers may share a tag."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

from xdsl.ir import Operation, SSAValue

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size


class TagRoot(Enum):
    """The location of a tag that is not in a known allocation or global."""

    CHANNELS = auto()
    """The implicit table that integer tags index."""
    CALLER = auto()
    """Any memory that the function did not allocate."""
    UNKNOWN = auto()


@dataclass(frozen=True)
class Tag:
    """An abstract tag: the element `element` of the buffer `table`, which is a view of `root`."""

    root: SSAValue | str | TagRoot
    """An allocation, the name of a global, or a `TagRoot`."""
    table: SSAValue | None = None
    element: tuple[Size, ...] | None = None
    """None for an unknown element of `root`, which no wait is sure to match."""

    def may_alias(self, other: Tag, sizes: Sizes) -> bool:
        roots = {self.root, other.root}
        if len(roots) == 2:
            are_shared = not any(isinstance(root, SSAValue) for root in roots)
            return TagRoot.UNKNOWN in roots or (TagRoot.CALLER in roots and are_shared)
        if self.table is not other.table or self.element is None or other.element is None:
            return True
        distances = [sizes.compute_interval(a - b) for a, b in zip(self.element, other.element)]
        return not any(
            distance.low_or_inf > 0 or distance.high_or_inf < 0 for distance in distances
        )


@dataclass
class TagCounts:
    """The transfers that may be pending at one program point."""

    pending_waits: dict[Tag, float] = field(default_factory=dict[Tag, float])
    """For each tag, an upper bound on its starts minus its waits."""
    entries: set[tuple[Operation, Tag]] = field(default_factory=set[tuple[Operation, Tag]])
    """Pairs (start, tag). A start may be pending while one of its tags has pending waits."""

    @staticmethod
    def join(states: Iterable[TagCounts]) -> TagCounts:
        """Returns the least upper bound of `states`."""
        joined = TagCounts()
        for state in states:
            joined.entries |= state.entries
            joined.pending_waits |= {
                t: max(n, joined.pending_waits.get(t, 0)) for t, n in state.pending_waits.items()
            }
        return joined

    def copy(self) -> TagCounts:
        return TagCounts(dict(self.pending_waits), set(self.entries))

    def start(self, op: Operation, tag: Tag) -> None:
        self.pending_waits[tag] = self.pending_waits.get(tag, 0) + 1
        self.entries.add((op, tag))

    def wait(self, tag: Tag, sizes: Sizes, drains: bool) -> list[Operation]:
        """Records a wait on `tag`, and returns the starts that are no longer pending on it.

        With `drains`, the wait completes all transfers on `tag`.
        """
        if (remaining := self.pending_waits.pop(tag, 0) - 1) > 0 and not drains:
            self.pending_waits[tag] = remaining
            return []
        cleared = [op for op, entry_tag in self.entries if entry_tag == tag]
        self.entries.difference_update((op, tag) for op in cleared)
        # The waits may have completed transfers on an aliasing tag instead, so the cleared starts
        # stay pending on that tag.
        aliasing_tags = (
            [other for other in self.pending_waits if tag.may_alias(other, sizes)]
            if cleared
            else []
        )
        self.entries.update((op, other) for op in cleared for other in aliasing_tags)
        return cleared

    def widen_tags(self, should_widen: Callable[[Tag], bool]) -> None:
        """Replaces each tag selected by `should_widen` with an unknown element that no wait can
        complete.
        """
        widened = {tag: Tag(tag.root) for tag in self.pending_waits if should_widen(tag)}
        self.pending_waits = {
            tag: count for tag, count in self.pending_waits.items() if tag not in widened
        }
        self.pending_waits |= dict.fromkeys(widened.values(), inf)
        self.entries = {(op, widened.get(tag, tag)) for op, tag in self.entries}
