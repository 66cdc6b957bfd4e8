"""Finds the ops that may write a mutable global, before which generated code sets a flag.

A call that fails while the flag is set has left the state partly updated.
"""

from collections import defaultdict

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.symbols import CalleeResolver
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.behaviour import Edge, behaviour_of

WRITES_STATE = "memory.writes_state"
"""An attribute, so that it survives the outlining of an op into a `vm` kernel."""


def mark_state_writes(module: ModuleOp) -> None:
    """Sets `WRITES_STATE` on each op of `module` that may write a mutable global.

    A callee's argument counts as state if it is state at any call site.
    """
    definitions = (op for op in module.ops if isinstance(op, memref.GlobalOp))
    names = {op.sym_name.data for op in definitions if not op.constant}
    if not names:
        return
    callees, roots = CalleeResolver(), list[SSAValue]()
    derived_values = defaultdict[SSAValue, list[SSAValue]](list)
    written_values: dict[Operation, list[SSAValue]] = {}
    captured_values: list[SSAValue] = []
    for op in walk_ops(module):
        if isinstance(op, memref.GetGlobalOp) and op.name_.string_value() in names:
            roots.append(op.memref)
        callee = callees.resolve(op) if isinstance(op, func.CallOp) else None
        if callee is not None and not callee.is_declaration:
            edges = list[Edge](zip(callee.args, op.operands))
            for block in callee.body.blocks:
                if isinstance(block.last_op, func.ReturnOp):
                    edges += zip(op.results, block.last_op.operands)
        else:
            behaviour = behaviour_of(op)
            edges = [*behaviour.aliases, *behaviour.forwards]
            written_values[op] = list(behaviour.writes)
            captured_values += behaviour.captures
        for value, source in edges:
            derived_values[source].append(value)
    state_values = set(walk_reachable(roots, derived_values.__getitem__))
    has_escaped = not state_values.isdisjoint(captured_values)
    for op, values in written_values.items():
        if not state_values.isdisjoint(values) or (has_escaped and isinstance(op, func.CallOp)):
            op.attributes[WRITES_STATE] = UnitAttr()
