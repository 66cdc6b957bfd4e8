"""Temporarily removes simple deallocations, for passes that coalesce or shrink buffers."""

from collections.abc import Generator
from contextlib import contextmanager

from xdsl.dialects import memref
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.nests.views import is_view, walk_users_through_views
from memplan.analysis.symbols import collect_function_definitions
from memplan.interfaces.behaviour import behaviour_of
from memplan.passes.cleanup import walk_code_blocks


@contextmanager
def detach_deallocations(module: ModuleOp) -> Generator[None]:
    """Detaches the simple `memref.dealloc` ops of `module` for the duration of the context.

    If there were any, then on exit their surviving buffers and all new allocations are deallocated
    after their last use.
    """
    blocks = [
        block
        for function in collect_function_definitions(module)
        for block in walk_code_blocks(function)
    ]
    deallocs = [op for block in blocks for op in block.ops if _is_simple_dealloc(op)]
    anchors = {op.operands[0]: (op, op.next_op) for op in deallocs}
    original_allocs = (
        {op for block in blocks for op in block.ops if isinstance(op, memref.AllocOp)}
        if deallocs
        else ()
    )
    for op in deallocs:
        op.detach()
        op.set_operands(())
    try:
        yield
    finally:
        detached = {op: value for value, (op, _) in anchors.items()}
        unaffected_allocs = set(original_allocs) - {value.owner for value in detached.values()}
        for function in collect_function_definitions(module) if deallocs else ():
            allocs_to_free = [
                op
                for op in function.walk()
                if isinstance(op, memref.AllocOp) and op not in unaffected_allocs
            ]
            order = {value: n for n, value in enumerate(anchors)}
            for op in sorted(allocs_to_free, key=lambda op: -order.get(op.memref, -1)):
                _insert_dealloc(op.memref, *anchors.get(op.memref, (None, None)))


def _is_simple_dealloc(op: Operation) -> bool:
    """Returns whether `op` frees a non-escaping allocation of its block, after all uses."""
    alloc_op = op.operands[0].owner if isinstance(op, memref.DeallocOp) else None
    if (
        not isinstance(alloc_op, memref.AllocOp)
        or alloc_op.parent is not op.parent
        or op.parent is None
    ):
        return False
    users = [user for user in walk_users_through_views(alloc_op.memref) if user is not op]
    is_last = all(u.parent is op.parent and u.is_before_in_block(op) for u in users)
    return is_last and all(map(_is_nonescaping_use, users))


def _is_nonescaping_use(op: Operation) -> bool:
    """Returns whether `op` is a view, or a known non-terminator that only accesses buffers."""
    behavior = behaviour_of(op)
    retains_buffer = (
        behavior.captures
        or behavior.frees
        or behavior.starts
        or behavior.aliases
        or behavior.forwards
    )
    return is_view(op) or (behavior.known and not retains_buffer and op.next_op is not None)


def _insert_dealloc(
    buffer: SSAValue, original_dealloc: Operation | None, anchor: Operation | None
) -> None:
    """Deallocates `buffer` before `anchor` if that follows its last use, or else right after that
    use.

    `original_dealloc` is reused if there is one.
    """
    block = buffer.owner.parent
    assert isinstance(block, Block)
    users = {buffer.owner, *map(block.find_ancestor_op_in_block, walk_users_through_views(buffer))}
    last_user = next(op for op in reversed(block.ops) if op in users)
    if last_user.next_op is not None:  # A buffer that the terminator uses has become a result.
        dealloc = original_dealloc or memref.DeallocOp.get(buffer)
        dealloc.set_operands([buffer])
        is_anchor_valid = (
            anchor is not None and anchor.parent is block and last_user.is_before_in_block(anchor)
        )
        Rewriter.insert_op(
            dealloc, InsertPoint.before(anchor if anchor and is_anchor_valid else last_user.next_op)
        )
