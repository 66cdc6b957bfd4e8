"""Raises the alignment of each allocation to what its views and their users require."""

from collections import defaultdict
from collections.abc import Iterator

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import IntegerAttr, MemRefType, ModuleOp, i64
from xdsl.ir import Operation, SSAValue
from xdsl.traits import SymbolTable

from memplan.analysis.liveness.aliases import AliasGraph
from memplan.analysis.symbol_uses import find_symbol_uses
from memplan.analysis.symbols import CalleeResolver, get_symbol_table_op
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.alignment import get_loaded_buffers, get_required_alignments
from memplan.interfaces.behaviour import Edge, behaviour_of, filter_buffers, may_be_handle
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.passes.planning.ownership.deallocs import passes_buffer_through_memory
from memplan.passes.planning.requests import compute_min_alignment


def raise_alignments(module: ModuleOp) -> None:
    """Increases `alignment` on each `memref.alloc`, `alloca` and `global` that needs more."""
    ops = walk_ops(module)
    requirements = [pair for op in ops for pair in get_required_alignments(op)]
    if not requirements:
        return
    aliases = AliasGraph(may_be_handle)
    aliases.add(_find_alias_edges(module, ops))
    requirements.sort(key=lambda pair: -pair[1])
    for value, alignment in aliases.label_ancestors(requirements).items():
        op = value.owner
        if isinstance(op, memref.GetGlobalOp):
            op = SymbolTable.lookup_symbol(get_symbol_table_op(op), op.name_)
        if not isinstance(op, memref.AllocOp | memref.AllocaOp | memref.GlobalOp):
            continue
        if isinstance(value.type, MemRefType) and alignment > compute_min_alignment(op, value.type):
            op.properties["alignment"] = IntegerAttr(alignment, i64)


def _find_alias_edges(module: ModuleOp, ops: list[Operation]) -> Iterator[Edge]:
    """Yields the (value, source) alias edges within functions, across calls and through memory."""
    callees = CalleeResolver()
    invoked = find_symbol_uses(module, ops, callees)
    stored: defaultdict[object, list[SSAValue]] = defaultdict(list)
    loaded: list[SSAValue] = []
    for op in ops:
        callee = callees.resolve(op) if isinstance(op, func.CallOp) else None
        if callee is not None and not callee.is_declaration:
            yield from zip(callee.args, op.operands)
            for terminator in get_exit_terminators(callee):
                yield from zip(op.results, terminator.operands)
            continue
        behaviour = behaviour_of(op)
        yield from (*behaviour.aliases, *behaviour.forwards)
        for function in invoked.get(op, ()):
            # The op does not declare which operand becomes which argument, so match them by type.
            buffers = filter_buffers(op.operands)
            yield from ((a, b) for a in function.args for b in buffers if a.type == b.type)
            returned = filter_buffers(
                v for terminator in get_exit_terminators(function) for v in terminator.operands
            )
            yield from ((result, value) for result in op.results for value in returned)
        if isinstance(op, memref.StoreOp) or passes_buffer_through_memory(op):
            for buffer in filter_buffers(behaviour.captures):
                stored[buffer.type].append(buffer)
        loaded += get_loaded_buffers(op)
    yield from ((value, buffer) for value in loaded for buffer in stored[value.type])
