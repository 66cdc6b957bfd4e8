"""Erases the explicit deallocations of buffers whose release the planner manages."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from xdsl.dialects import arith, memref, scf
from xdsl.dialects.builtin import BoolAttr, i1
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.liveness.aliases import AliasGraph
from memplan.analysis.symbols import get_enclosing_function, is_private
from memplan.dialects.locations import get_op_name
from memplan.dialects.traversal import get_dialect_name
from memplan.interfaces.behaviour import behaviour_of, is_buffer
from memplan.interfaces.control_flow import find_incoming_operands, get_exit_terminators
from memplan.passes.planning.ownership.double_frees import check_freed_once

_CONDITIONAL_DEALLOC = "bufferization.dealloc"
_ERASABLE_DEALLOCS = ("memref.dealloc", _CONDITIONAL_DEALLOC)
_FALSE = BoolAttr.from_bool(False)

_FlaggedBuffer = tuple[SSAValue, SSAValue]
"""A buffer and its ownership flag, which is true whenever the buffer is freed."""


def is_deallocation(op: Operation) -> bool:
    # Computing the behavior of a call or a linalg op is slow, and neither frees a buffer itself.
    return get_dialect_name(op) not in ("func", "linalg") and bool(behaviour_of(op).frees)


def passes_buffer_through_memory(op: Operation) -> bool:
    """Whether `op` loads a buffer, or stores one that an `async` op then unwraps."""
    if isinstance(op, memref.LoadOp):
        return is_buffer(op.res)
    return get_op_name(op) == "async.runtime.store" and any(map(is_buffer, op.operands))


def erase_managed_deallocations(
    frees: Mapping[Operation, list[SSAValue]], aliases: AliasGraph, unmanaged: Iterable[SSAValue]
) -> Collection[SSAValue]:
    """Erases the deallocations in `frees` that cannot free an `unmanaged` buffer.

    Returns the values that the remaining deallocations may free. Those buffers must stay unchanged,
    so they are treated as unmanaged too, up to a fixed point.
    """
    deallocs_by_value: dict[SSAValue, list[Operation]] = {}
    for op, values in frees.items():
        for value in _iter_possibly_freed(op, values, aliases):
            deallocs_by_value.setdefault(value, []).append(op)
    observable = _find_public_flag_producers(op for op in frees if op.results)
    retained_ops = {op for op in frees if op.name not in _ERASABLE_DEALLOCS or op in observable}
    newly_retained = [op for op in frees if op in retained_ops]
    tainted, manually_freed = set[SSAValue](), set[SSAValue]()
    seeds = list(unmanaged)
    while seeds or newly_retained:
        freed = aliases.find_ancestors(
            (v for op in newly_retained for v in frees[op]), lambda v: v not in manually_freed
        )
        manually_freed.update(freed)
        newly_tainted = aliases.find_descendants([*seeds, *freed], lambda v: v not in tainted)
        tainted.update(newly_tainted)
        seeds = []
        newly_retained = [
            op
            for value in newly_tainted
            for op in deallocs_by_value.get(value, ())
            if op not in retained_ops
        ]
        retained_ops.update(newly_retained)
    erasable = [op for op in frees if op not in retained_ops]
    check_freed_once(erasable)
    for op in erasable:
        # Each result of `bufferization.dealloc` says whether a retained buffer is still owned.
        owned = [arith.ConstantOp(_FALSE) for _ in op.results]
        Rewriter.replace_op(op, owned, [constant.result for constant in owned])
    return manually_freed


def _find_public_flag_producers(ops: Iterable[Operation]) -> Collection[object]:
    """Returns the ops and blocks that feed the `i1` results of the public functions containing
    `ops`.

    Such a result may be an ownership flag, whose value external callers rely on.
    """

    def get_inputs(value: SSAValue) -> Iterable[SSAValue]:
        if incoming := find_incoming_operands(value):
            return [operand.value for operand in incoming]
        operands = value.op.operands if isinstance(value, OpResult) else ()
        return [operand for operand in operands if operand.type == i1]

    public = [f for f in set(map(get_enclosing_function, ops)) if not is_private(f)]
    flags = [
        v
        for f in public
        for terminator in get_exit_terminators(f)
        for v in terminator.operands
        if v.type == i1
    ]
    return {value.owner for value in walk_reachable(flags, get_inputs)}


def _iter_possibly_freed(
    op: Operation, values: list[SSAValue], aliases: AliasGraph
) -> Iterator[SSAValue]:
    """Yields the buffers that `op` may free, skipping those whose ownership flag is constant false.

    MLIR's ownership-based deallocation passes such a flag with each buffer that may be borrowed.
    """
    guard = op.parent_op()
    if op.name == _CONDITIONAL_DEALLOC:
        # A used result transfers ownership, so the retained buffers count as well.
        transfers_ownership = any(result.first_use for result in op.results)
        retained = () if transfers_ownership else op.operands[len(op.operands) - len(op.results) :]
        pending = [
            pair
            for pair in _get_flagged_buffers(op)
            if _strip_base_extraction(pair[0]) not in retained
        ]
    elif isinstance(guard, scf.IfOp) and op.parent_region() is guard.true_region:
        pending = [(value, guard.cond) for value in values]
    else:
        yield from values
        return
    seen = set(pending)
    while pending:
        value, flag = pending.pop()
        if isinstance(flag.owner, arith.ConstantOp) and flag.owner.value == _FALSE:
            continue
        if (predecessors := _trace_flagged_sources(value, flag, aliases)) is None:
            yield value
        else:
            pending += (pair for pair in predecessors if pair not in seen)
            seen.update(predecessors)


def _strip_base_extraction(value: SSAValue) -> SSAValue:
    """Returns the source if `value` comes from `extract_strided_metadata`, or else `value`."""
    if isinstance(value, OpResult) and isinstance(value.op, memref.ExtractStridedMetaDataOp):
        return value.op.operands[0]
    return value


def _get_flagged_buffers(op: Operation) -> list[_FlaggedBuffer]:
    """Returns the (buffer, flag) pairs of the `bufferization.dealloc` `op`.

    Its operands are the buffers, then their flags, then the retained values.
    """
    count = (len(op.operands) - len(op.results)) // 2
    return list(zip(op.operands[:count], op.operands[count:]))


def _trace_flagged_sources(
    value: SSAValue, flag: SSAValue, aliases: AliasGraph
) -> list[_FlaggedBuffer] | None:
    """Returns the (buffer, flag) pairs that `value` may come from when `flag` is true.

    Returns None if `value` and `flag` cannot be traced back together.
    """
    owner, incoming = value.owner, find_incoming_operands(value)
    if isinstance(flag, OpResult) and flag.op.name == _CONDITIONAL_DEALLOC:
        retained = flag.op.operands[flag.index - len(flag.op.results)]
        if retained is value:
            return _get_flagged_buffers(flag.op)
    if incoming and owner is flag.owner and (flags := find_incoming_operands(flag)):
        return [(buffer.value, owned.value) for buffer, owned in zip(incoming, flags)]
    if incoming and isinstance(owner, scf.IfOp | arith.SelectOp) and owner.cond is flag:
        return [(incoming[0].value, flag)]
    if isinstance(owner, Operation) and get_dialect_name(owner) == "memref":
        return [(source, flag) for source in aliases.sources.get(value, ())] or None
    return None
