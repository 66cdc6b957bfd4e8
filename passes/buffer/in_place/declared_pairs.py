"""Coalesces the buffers of a third-party op whose `Behaviour` declares `in_place` pairs."""

from xdsl.dialects import memref
from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.nests.views import is_view, walk_users_through_views
from memplan.analysis.sizes.inference import Sizes
from memplan.dialects.traversal import get_dialect_name
from memplan.interfaces.behaviour import behaviour_of

_STANDARD_DIALECTS = ("affine", "arith", "func", "linalg", "memref", "scf")


def coalesce_declared_pairs(block: Block) -> None:
    """Replaces the output allocation of each declared in-place pair in `block` by its input."""
    for op in [op for op in block.ops if get_dialect_name(op) not in _STANDARD_DIALECTS]:
        for target, source in behaviour_of(op).in_place:
            if _can_coalesce(op, block, source, target):
                alloc_op = target.owner
                assert isinstance(alloc_op, Operation)
                target.replace_all_uses_with(source)
                block.erase_op(alloc_op)


def _can_coalesce(op: Operation, block: Block, source: SSAValue, target: SSAValue) -> bool:
    """Returns whether the output `target` of `op` can reuse the buffer of its input `source`.

    Both must be equal allocations in `block`, `source` unused after `op` and `target` unused
    before.
    """
    defining_ops, sizes = [source.owner, target.owner], Sizes()
    alloc_ops = [
        owner
        for owner in defining_ops
        if isinstance(owner, memref.AllocOp) and owner.parent is block and not owner.attributes
    ]
    if len(alloc_ops) < 2 or source is target or source.type != target.type:
        return False
    if alloc_ops[0].alignment != alloc_ops[1].alignment or sizes.infer_shape(
        source
    ) != sizes.infer_shape(target):
        return False
    source_users, target_users = (
        list(walk_users_through_views(value)) for value in (source, target)
    )
    if source_users.count(op) > 1 or target_users.count(op) > 1 or target in behaviour_of(op).reads:
        return False
    return all(_is_ordered_use(user, op, block, before=True) for user in source_users) and all(
        _is_ordered_use(user, op, block, before=False) for user in target_users
    )


def _is_ordered_use(user: Operation, op: Operation, block: Block, before: bool) -> bool:
    """Returns whether `user` is `op`, or precedes it (if `before`) or follows it (otherwise).

    An earlier user must not retain the input, which is overwritten. A later user may let the result
    escape.
    """
    behavior, ancestor = behaviour_of(user), block.find_ancestor_op_in_block(user)
    retains_buffer = (
        behavior.captures
        or behavior.starts
        or behavior.frees
        or behavior.forwards
        or (behavior.aliases and not is_view(user))
    )
    if ancestor is None or (
        before and (retains_buffer or not behavior.known or user.parent is not block)
    ):
        return False
    return ancestor is op or ancestor.is_before_in_block(op) == before
