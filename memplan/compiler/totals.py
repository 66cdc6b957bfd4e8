"""Adds up the weights and the state of several entry points."""

from dataclasses import replace

from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    MemRefType,
)

from memplan.compiler.planning import PlannedModule
from memplan.interfaces.footprint import buffer_bytes
from memplan.plan import Plan
from memplan.weights import Weight


class GlobalSizeTotals:
    """Sums the weight and state bytes of several entry points, counting shared data once."""

    def __init__(self) -> None:
        self._modules: list[tuple[list[Weight], list[memref.GlobalOp]]] = []

    def add(self, planned: PlannedModule) -> None:
        global_ops = [op for op in planned.module.ops if isinstance(op, memref.GlobalOp)]
        self._modules.append((planned.params, global_ops))

    def apply_to_plan(self, entry_plan: Plan) -> Plan:
        """Returns `entry_plan` with `weight_bytes` and `state_bytes` set to the totals."""
        weights = {weight.key: weight.nbytes for params, _ in self._modules for weight in params}
        state = {}
        for op in (op for _, definitions in self._modules for op in definitions):
            assert isinstance(op.type, MemRefType)
            size = buffer_bytes(MemRefType(op.type.element_type, op.type.shape)) or 0
            if op.constant:
                weights[op.type, op.initial_value] = size
            else:
                state[op.sym_name] = size
        return replace(
            entry_plan, weight_bytes=sum(weights.values()), state_bytes=sum(state.values())
        )
