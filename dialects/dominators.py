"""The dominator tree of a region's blocks."""

from collections.abc import Iterable
from functools import reduce

from xdsl.ir import Block


class Dominators:
    """The dominator tree of a control-flow graph, computed by fixed-point iteration."""

    def __init__(self, blocks: list[Block]) -> None:
        """`blocks` starts with the entry block, and lists each reachable block after one of its
        predecessors. Unreachable blocks may follow.
        """
        self._position = {block: index for index, block in enumerate(blocks)}
        self._entry = blocks[0]
        self._immediate_dominators = {self._entry: self._entry}
        changed = True
        while changed:
            changed = False
            for block in blocks[1:]:
                predecessors = [
                    predecessor
                    for predecessor in block.predecessors()
                    if predecessor in self._immediate_dominators
                ]
                if predecessors and (
                    parent := self.find_common_dominator(predecessors)
                ) is not self._immediate_dominators.get(block):
                    self._immediate_dominators[block], changed = parent, True

    def get_immediate_dominator(self, block: Block) -> Block:
        """Returns the immediate dominator of `block`. For the entry block and unreachable blocks,
        that is the entry block.
        """
        return self._immediate_dominators.get(block, self._entry)

    def find_common_dominator(self, blocks: Iterable[Block]) -> Block:
        """Returns the nearest block that dominates all of `blocks`."""
        return reduce(self._intersect, blocks)

    def dominates(self, first: Block, second: Block) -> bool:
        return first is self._entry or (
            first in self._immediate_dominators and self._intersect(first, second) is first
        )

    def _intersect(self, a: Block, b: Block) -> Block:
        """Returns the nearest common ancestor of `a` and `b` in the dominator tree."""
        while a is not b:
            a, b = (
                (self.get_immediate_dominator(a), b)
                if self._position[a] > self._position[b]
                else (a, self.get_immediate_dominator(b))
            )
        return a
