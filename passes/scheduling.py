"""Topological sorting of the ops in a block."""

from collections.abc import Iterable, Iterator

from xdsl.ir import Block, Operation

from memplan.passes.effects import collect_live_ins


def sort_by_dependence(block: Block, order: Iterable[Operation] | None = None) -> None:
    """Reorders `block` to follow `order`, by default its current order, but moves the producers of
    each op before it.
    """
    scheduled: dict[Operation, None] = {}
    for root in list(block.ops if order is None else order):
        stack = [] if root in scheduled else [(root, iter_producers(root))]
        while stack:
            op, producers = stack[-1]
            if (
                producer := next(
                    (candidate for candidate in producers if candidate not in scheduled), None
                )
            ) is None:
                scheduled[stack.pop()[0]] = None
            else:
                stack.append((producer, iter_producers(producer)))
    for op in scheduled:
        op.detach()
    block.add_ops(scheduled)


def iter_producers(op: Operation) -> Iterator[Operation]:
    """Yields the ops in the block of `op` whose results `op` or its nested ops use."""
    owners = (value.owner for value in collect_live_ins(op))
    return (owner for owner in owners if isinstance(owner, Operation) and owner.parent is op.parent)
