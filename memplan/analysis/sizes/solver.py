"""Evaluates size rules on an explicit stack, with assumptions that can be retracted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import Quantity, Rule, infer_sizes

_MAX_ASSUMPTIONS = 6
"""The limit on simultaneously open assumptions. Each may triple the work."""


@dataclass
class _Frame:
    """A suspended `rule` for `quantity`, and the open assumptions that it has depended on."""

    quantity: Quantity
    rule: Rule[Size]
    assumptions: set[Quantity] = field(default_factory=set)


class Solver:
    """Computes and caches the sizes of quantities by running the rules that `make_rule` returns."""

    def __init__(self, make_rule: Callable[[Quantity], Rule[Size]]) -> None:
        self._make_rule = make_rule
        self._cache: dict[Quantity, Size] = {}
        self._dependents: dict[Quantity, set[Quantity]] = {}
        """For each open assumption, the quantities whose sizes depend on it."""

    def solve(self, quantity: Quantity) -> Size:
        if quantity in self._cache:
            return self._cache[quantity]
        stack = [_Frame(quantity, self._make_rule(quantity))]
        answer = None
        while stack:
            frame = stack[-1]
            try:
                needed = next(frame.rule) if answer is None else frame.rule.send(answer)
            except StopIteration as stop:
                needed = stack.pop().quantity
                self._cache.setdefault(needed, stop.value)
                for assumption in frame.assumptions & self._dependents.keys():
                    self._dependents[assumption].add(needed)
            answer = self._cache.get(needed)
            if answer is None:
                stack.append(_Frame(needed, self._make_rule(needed)))
            elif stack:
                stack[-1].assumptions.update(
                    g for g, dependents in self._dependents.items() if needed in dependents
                )
        return self._cache[quantity]

    def run_rule[T](self, rule: Rule[T]) -> T:
        """Runs `rule`, solving each quantity that it yields, and returns its result."""
        try:
            needed = next(rule)
            while True:
                needed = rule.send(self.solve(needed))
        except StopIteration as stop:
            return stop.value

    def can_assume(self) -> bool:
        return len(self._dependents) < _MAX_ASSUMPTIONS

    def assume(
        self, quantity: Quantity, size: Size, queries: Sequence[Quantity]
    ) -> Rule[list[Size]]:
        """Assumes that `quantity` equals `size`, and returns the sizes of `queries`.

        The assumption stays open until `confirm` or `retract` is called.
        """
        self._cache[quantity] = size
        self._dependents[quantity] = {quantity}
        return (yield from infer_sizes(queries))

    def confirm(self, quantity: Quantity) -> None:
        """Closes the assumption about `quantity` and keeps the results that depend on it."""
        dependents = self._dependents.pop(quantity)
        # The assumption may itself depend on an outer one.
        for outer in self._dependents.values():
            outer |= dependents

    def retract(self, quantity: Quantity) -> None:
        """Closes the assumption about `quantity` and invalidates the results that depend on it."""
        for dependent in self._dependents.pop(quantity):
            self._cache.pop(dependent, None)

    def set_size(self, quantity: Quantity, size: Size) -> None:
        self._cache[quantity] = size

    def get_checkpoint(self) -> int:
        return len(self._cache)

    def restore_checkpoint(self, checkpoint: int) -> None:
        """Discards the results that were cached after `checkpoint`."""
        while len(self._cache) > checkpoint:
            self._cache.popitem()
