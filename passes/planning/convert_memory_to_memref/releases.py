"""Decides where each allocation is released: at static points, or by reference counting."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.symbols import get_enclosing_function
from memplan.dialects.memory import is_arena
from memplan.dialects.values import get_defining_block
from memplan.passes.planning.ownership.control_flow_edges import (
    find_live_range_ends,
    is_forwarded_at,
)
from memplan.passes.planning.ownership.references import References


@dataclass(frozen=True)
class Releases:
    """The static release points of allocations, and the reference-counted allocations."""

    static_points: dict[SSAValue, list[InsertPoint]]
    refcounted: list[SSAValue]


def is_entry_arena(value: SSAValue) -> bool:
    """Returns whether `value` is an arena allocated in the entry block of its function."""
    op = value.owner
    return is_arena(op) and op.parent is get_enclosing_function(op).body.first_block


def plan_releases(references: References, borrowed: Collection[SSAValue]) -> Releases:
    """Decides how each allocation in `references` is released.

    The `borrowed` storages and the pinned allocations are never released.
    """
    owned = [v for v in references.allocations if v not in references.pinned and v not in borrowed]
    escaping = {root for root in owned if _escapes(references, root)}
    # A buffer that merges with a counted one is counted too, so that its own last kill frees it.
    merging = set(
        walk_reachable(references.iter_derived_values(escaping), references.aliases.get_sources)
    )
    refcounted = dict.fromkeys(
        v for v in owned if v in escaping or (v in merging and not is_entry_arena(v))
    )
    static_points = {
        root: _find_release_points(references, root) for root in owned if root not in refcounted
    }
    return Releases(static_points, list(refcounted))


def _iter_aliases(references: References, root: SSAValue) -> Iterator[SSAValue]:
    return walk_reachable([root], references.aliases.get_targets)


def _escapes(references: References, root: SSAValue) -> bool:
    """Returns whether a reference to `root` may outlive one execution of the block that allocates
    it.
    """
    defining_block = get_defining_block(root)
    for alias in _iter_aliases(references, root):
        for use in alias.uses:
            op = use.operation
            if op.next_op is not None or op.parent_region() is not defining_block.parent:
                continue
            if op.successors and defining_block.prev_block is None:  # an entry block runs only once
                continue
            leaves_module = (
                isinstance(op, ReturnOp) and not references.calls[get_enclosing_function(op)]
            )
            if not (leaves_module and _must_alias(references, alias, root)):
                return True
    return False


def _must_alias(references: References, value: SSAValue, root: SSAValue) -> bool:
    """Returns whether `value` refers to `root` on every path."""
    while value is not root:
        sources: Sequence[SSAValue] = references.aliases.get_sources(value)
        if value in references.merges or len(sources) != 1:
            return False
        value = sources[0]
    return True


def _find_release_points(references: References, root: SSAValue) -> list[InsertPoint]:
    """Returns the points after the last uses of `root`, except where it is returned."""
    aliases = list(_iter_aliases(references, root))
    return [
        insert_point
        for insert_point in find_live_range_ends(
            root, references.collect_users(aliases), references.position
        )
        if not (
            isinstance(insert_point.insert_before, ReturnOp)
            and any(is_forwarded_at(alias, insert_point) for alias in aliases)
        )
    ]
