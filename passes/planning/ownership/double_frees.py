"""Detects a double free or a use after free before a deallocation is erased.

Erasing the deallocation would hide a bug that the program has with any other compiler.
"""

import logging
from collections.abc import Iterable, Iterator
from functools import cache

from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import BoolAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.unrolling import Unrolling
from memplan.analysis.symbols import get_enclosing_function
from memplan.dialects.dominators import Dominators
from memplan.dialects.locations import (
    create_error_at,
    format_location,
    format_value_name,
    get_op_name,
)
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.dialects.values import get_defining_block
from memplan.interfaces.behaviour import behaviour_of, is_buffer
from memplan.interfaces.control_flow import compute_reverse_postorder


def check_freed_once(deallocations: Iterable[Operation]) -> None:
    """Raises an error if a buffer that one of `deallocations` frees is certainly freed again or
    used later.
    """
    get_order = cache(_ExecutionOrder)
    for op in deallocations:
        order = get_order(get_enclosing_function(op))
        for freed in _iter_unconditionally_freed(op):
            *_, root = walk_reachable([freed], _get_view_sources)
            _check_not_repeated(op, root)
            views = set(walk_reachable([root], _iter_direct_views))
            users = {use.operation for view in views for use in view.uses} - {op}
            for user in sorted(users, key=order.get_position):
                _check_use(op, user, root, views, order)


def _check_use(
    free: Operation, user: Operation, root: SSAValue, views: set[SSAValue], order: _ExecutionOrder
) -> None:
    """Reports `user` if it frees or accesses one of `views` of `root` after the deallocation
    `free`.
    """
    is_freed = not views.isdisjoint(_iter_unconditionally_freed(user))
    if not is_freed and not _is_accessing(user, views):
        return
    free_description = (
        f"{get_op_name(free)}{f' at {location}' if (location := format_location(free)) else ''}"
    )
    if order.must_precede(free, user):
        problem = "is freed twice: first" if is_freed else "is used after it was freed"
        raise create_error_at(user, f"{format_value_name(root)} {problem} by {free_description}")
    if is_freed and order.may_precede(free, user):
        logging.getLogger("memplan.planning").warning(
            "%swarning: %s is freed twice whenever %s has run",
            f"{location}: " if (location := format_location(user)) else "",
            format_value_name(root),
            free_description,
        )


def _check_not_repeated(free: Operation, root: SSAValue) -> None:
    """Raises an error if `free` is in a loop that frees the same `root` on several iterations."""
    inner = free
    while inner.parent is not get_defining_block(root) and (loop := inner.parent_op()):
        if not (counts := Unrolling(Sizes()).iteration_range(loop)):
            return
        if counts[1:]:
            raise create_error_at(
                free, f"{format_value_name(root)} is freed on each iteration of a loop"
            )
        inner = loop


class _ExecutionOrder:
    """Answers queries about the execution order of the ops in one function."""

    def __init__(self, function: Operation) -> None:
        self.get_position = {
            op: get_position for get_position, op in enumerate(walk_ops(function))
        }.__getitem__
        self._dominators: dict[Region, Dominators] = {}

    def must_precede(self, first: Operation, second: Operation) -> bool:
        """Returns whether `first` dominates `second`."""
        block, region = first.parent, first.parent_region()
        second_block: Block | None = second.parent
        while second_block is not None and second_block.parent is not region:
            second_block = second_block.parent_block()
        if block is None or region is None or second_block is None or second_block is block:
            return second_block is block and self.get_position(first) < self.get_position(second)
        if region not in self._dominators:
            self._dominators[region] = Dominators(compute_reverse_postorder(region))
        return self._dominators[region].dominates(block, second_block)

    def may_precede(self, first: Operation, second: Operation) -> bool:
        """Returns whether `second` comes after `first`, in a block that encloses `first`."""
        is_inside = second.parent is not None and second.parent.is_ancestor(first)
        return is_inside and self.get_position(first) < self.get_position(second)


def _iter_unconditionally_freed(op: Operation) -> Iterator[SSAValue]:
    if isinstance(op, memref.DeallocOp):
        yield op.operands[0]
    elif op.name == "bufferization.dealloc" and not op.results:
        for buffer, flag in zip(op.operands, op.operands[len(op.operands) // 2 :]):
            defining_op = flag.owner
            if isinstance(
                defining_op, arith.ConstantOp
            ) and defining_op.value == BoolAttr.from_bool(True):
                yield buffer


def _is_accessing(op: Operation, views: set[SSAValue]) -> bool:
    """Returns whether `op` is known to read or write one of `views`."""
    behaviour = behaviour_of(op)
    return behaviour.known and not views.isdisjoint((*behaviour.reads, *behaviour.writes))


def _get_view_sources(value: SSAValue) -> list[SSAValue]:
    op = value.owner
    if not isinstance(op, Operation) or get_dialect_name(op) != "memref":
        return []
    return [source for view, source in behaviour_of(op).aliases if view is value]


def _iter_direct_views(value: SSAValue) -> Iterator[SSAValue]:
    results = (result for use in value.uses for result in use.operation.results)
    return (
        result for result in results if is_buffer(result) and value in _get_view_sources(result)
    )
