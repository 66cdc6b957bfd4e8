"""The may-alias graph: which values may refer to the memory of which others.

Queries traverse the graph. Per-value points-to sets would grow quadratically along a chain of
selects.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from xdsl.ir import SSAValue

from memplan.interfaces.behaviour import Edge

_Adjacency = Mapping[SSAValue, list[SSAValue]]


class AliasGraph:
    """A directed graph with an edge from each source to every value (target) that may alias it."""

    def __init__(self, may_refer_to_buffer: Callable[[SSAValue], bool]) -> None:
        """Creates an empty graph that records only values that satisfy `may_refer_to_buffer`."""
        self._may_refer_to_buffer = may_refer_to_buffer
        self.sources: dict[SSAValue, list[SSAValue]] = {}
        self.targets: dict[SSAValue, list[SSAValue]] = {}

    def add(self, edges: Iterable[Edge]) -> None:
        for value, source in edges:
            if self._may_refer_to_buffer(value):
                self.sources.setdefault(value, []).append(source)
                self.targets.setdefault(source, []).append(value)

    def get_sources(self, value: SSAValue) -> Sequence[SSAValue]:
        return self.sources.get(value, ())

    def get_targets(self, value: SSAValue) -> Sequence[SSAValue]:
        return self.targets.get(value, ())

    def find_descendants(
        self, values: Iterable[SSAValue], predicate: Callable[[SSAValue], bool] | None = None
    ) -> dict[SSAValue, bool]:
        """Returns `values` and all values that may alias them, as an ordered set.

        The traversal visits only the values that satisfy `predicate`.
        """
        return _propagate_labels(self.targets, ((value, True) for value in values), predicate)

    def find_ancestors(
        self, values: Iterable[SSAValue], predicate: Callable[[SSAValue], bool] | None = None
    ) -> dict[SSAValue, bool]:
        """Returns `values` and all values that they may alias, as an ordered set.

        The traversal visits only the values that satisfy `predicate`.
        """
        return _propagate_labels(self.sources, ((value, True) for value in values), predicate)

    def label_ancestors[Label](
        self, seeds: Iterable[tuple[SSAValue, Label]]
    ) -> dict[SSAValue, Label]:
        """Maps `seeds` and their ancestors to the label of the first seed that reaches each."""
        return _propagate_labels(self.sources, seeds, None)


def _propagate_labels[Label](
    adjacency: _Adjacency,
    seeds: Iterable[tuple[SSAValue, Label]],
    predicate: Callable[[SSAValue], bool] | None,
) -> dict[SSAValue, Label]:
    """Maps each value reachable from `seeds` to the label of the first seed that reaches it."""
    labels: dict[SSAValue, Label] = {}
    for seed, label in seeds:
        worklist = [seed]
        while worklist:
            value = worklist.pop()
            if value not in labels and (predicate is None or predicate(value)):
                labels[value] = label
                worklist += adjacency.get(value, ())
    return labels
