"""Queries on an op's live-in values and side effects, and dead code elimination."""

from xdsl.dialects import cf, memref, tensor
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from memplan.dialects.effects import is_side_effect_free
from memplan.dialects.traversal import get_dialect_name, get_operands, walk_ops
from memplan.interfaces.behaviour import behaviour_of, is_buffer

INTEGER_DIVISIONS = frozenset(
    f"arith.{name}"
    for name in ("divsi", "divui", "ceildivsi", "ceildivui", "floordivsi", "remsi", "remui")
)
"""These fail at run time if the divisor is zero."""


def collect_live_ins(*ops: Operation) -> list[SSAValue]:
    """Returns the values that `ops` and their nested ops use but do not define, once per use."""
    nested_ops = [nested for op in ops for nested in walk_ops(op)]
    blocks = [
        block for nested in nested_ops for region in nested.regions for block in region.blocks
    ]
    owner_ids = {*map(id, nested_ops), *map(id, blocks)}
    return [
        value
        for nested in nested_ops
        for value in get_operands(nested)
        if id(value.owner) not in owner_ids
    ]


def is_pure(op: Operation) -> bool:
    """Returns whether `op` and its nested ops have no side effects other than assertions."""
    return all(
        (get_dialect_name(inner) in ("arith", "math", "tensor", "linalg") and bool(inner.results))
        or type(inner) in (cf.AssertOp, linalg.YieldOp, tensor.YieldOp)
        or (not inner.regions and is_side_effect_free(inner))
        for inner in walk_ops(op)
    )


def is_dead(op: Operation) -> bool:
    """Returns whether `op` can be erased: its results are unused, and it is a `memref.alloc` or is
    pure and has no assertion.

    Returns False for an op that is detached from any block, or that has no results.
    """
    for result in op.results:
        if result.first_use is not None:
            return False
    if op.parent is None or not op.results:
        return False
    if type(op) is memref.AllocOp:
        return True
    return is_pure(op) and cf.AssertOp not in map(type, walk_ops(op))


def may_write_memory(op: Operation) -> bool:
    """Returns whether `op` may write or free a memref. Its nested ops and its callee are not
    considered.
    """
    if get_dialect_name(op) == "bufferization":
        frees_or_stores = ("bufferization.dealloc", "bufferization.materialize_in_destination")
        return op.name in frees_or_stores
    behavior = behaviour_of(op)
    return any(map(is_buffer, (*behavior.writes, *behavior.frees)))


def erase_unused(values: list[SSAValue]) -> bool:
    """Erases the dead ops that define `values`, and transitively their dead producers. Empties
    `values`, and returns whether any op was erased.
    """
    erased: set[Operation] = set()
    while values:
        op = values.pop().owner
        if isinstance(op, Operation) and op not in erased and is_dead(op):
            erased.update(walk_ops(op))
            values += collect_live_ins(op)
            Rewriter.erase_op(op)
    return bool(erased)
