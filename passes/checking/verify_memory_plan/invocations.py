"""The verifier's call graph, and the behavior of each op in a module's functions."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from memplan.analysis.graphs import find_strong_components
from memplan.analysis.symbol_uses import find_symbol_uses
from memplan.analysis.symbols import CalleeResolver, collect_function_definitions
from memplan.dialects.locations import get_op_name
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.behaviour import BORROWS, Behaviour, behaviour_of, is_buffer
from memplan.interfaces.standard import describe_call_from_signature


class Invocations:
    """The functions that each op of a module may invoke, and the behavior of each op."""

    def __init__(self, module: ModuleOp) -> None:
        symbols = CalleeResolver()
        self.invoked = find_symbol_uses(module, walk_ops(module), symbols)
        self.calls: dict[CallOp, FuncOp] = {}
        """The callee of each call to a function that has a body."""
        self.behaviours: dict[FuncOp, dict[Operation, Behaviour]] = {}
        """The behavior of a call is the one that its callee's signature declares."""
        self.callees: dict[FuncOp, list[FuncOp]] = {}
        self._synchronous_ops: set[Operation] = set()
        for function in collect_function_definitions(module):
            ops = self.behaviours[function] = {
                op: self._describe_op(op, symbols) for op in walk_ops(function.body)
            }
            invoking = [op for op in ops if op in self.invoked]
            self.callees[function] = [f for op in invoking for f in self.invoked[op]]
            self._synchronous_ops.update(op for op in invoking if _is_synchronous_call(op, ops[op]))
        self.invoked_functions = {
            function for functions in self.invoked.values() for function in functions
        }
        self.groups = list(find_strong_components(self.callees, self.callees.__getitem__))
        """The strongly connected components of the call graph, callees first."""
        started = {op for ops in self.behaviours.values() for op in ops if ops[op].starts}
        untracked_ops = (
            op for op in self.invoked if self.may_invoke_later(op) and op not in started
        )
        self.detached = dict.fromkeys(
            function for op in untracked_ops for function in self.invoked[op]
        )
        """The functions that may run at any time, because no token tracks their completion."""

    def may_invoke_later(self, op: Operation) -> bool:
        """Returns whether the functions that `op` references may run after `op` has completed."""
        return op in self.invoked and op not in self._synchronous_ops

    def is_recursive(self, group: list[FuncOp]) -> bool:
        return any(callee in group for callee in self.callees[group[0]])

    def _describe_op(self, op: Operation, symbols: CalleeResolver) -> Behaviour:
        """Returns the behavior of `op`, and records its callee if it calls a defined function."""
        if not isinstance(op, CallOp):
            return behaviour_of(op)
        if (callee := symbols.resolve(op)) is not None and not callee.is_declaration:
            self.calls[op], self.invoked[op] = callee, [callee]
        return describe_call_from_signature(op, callee)


def _is_synchronous_call(op: Operation, behaviour: Behaviour) -> bool:
    if get_op_name(op) in ("func.call", "func.call_indirect"):
        return True
    is_described = behaviour.known or BORROWS in op.attributes
    return is_described and not behaviour.starts and all(map(is_buffer, op.results))
