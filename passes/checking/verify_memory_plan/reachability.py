"""Incrementally tracks which origins the live values may refer to.

Marks are cleared lazily: a dead value and its sources stay marked, because the next live value is
usually one of them. A mark is rechecked only when a placement conflicts with it. This keeps the
time linear in the length of an alias chain.
"""

from collections.abc import Callable, Container, Hashable, Iterable

from memplan.analysis.graphs import walk_reachable


class ReachabilityMarks[Node: Hashable]:
    """An over-approximation of the nodes that are reachable from live nodes through `sources`."""

    def __init__(
        self, sources: Callable[[Node], Iterable[Node]], on_change: Callable[[Node, bool], None]
    ) -> None:
        """`on_change` is called with each node that gains or loses its mark, and its new state."""
        self._sources, self._on_change = sources, on_change
        self._referrers: dict[Node, dict[Node, None]] = {}
        """For each marked node, the marked nodes that have it as a source."""

    def mark(self, node: Node) -> None:
        """Marks `node` and its transitive sources."""
        pending = [] if node in self._referrers else [node]
        self._referrers.setdefault(node, {})
        for current in pending:
            self._on_change(current, True)
            for source in self._sources(current):
                if source not in self._referrers:
                    pending.append(source)
                self._referrers.setdefault(source, {})[current] = None

    def find_live_referrer(self, node: Node, live: Container[Node]) -> Node | None:
        """Returns a node in `live` that may refer to `node`.

        If there is none, unmarks `node` and its referrers, and returns None.
        """
        stale: list[Node] = []
        for current in walk_reachable(
            [node] if node in self._referrers else [], self._referrers.__getitem__
        ):
            if current in live:
                return current
            stale.append(current)
        for current in stale:
            for source in self._sources(current):
                self._referrers[source].pop(current, None)
        for current in stale:
            del self._referrers[current]
            self._on_change(current, False)
        return None
