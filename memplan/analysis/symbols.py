"""Lookup of modules, functions and callees."""

from collections.abc import Iterator

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation
from xdsl.traits import SymbolTable

from memplan.analysis.graphs import find_strong_components, walk_reachable
from memplan.dialects.traversal import walk_ops


def walk_functions(module: Operation) -> Iterator[func.FuncOp]:
    """Yields the functions of `module` and of its nested modules, including declarations."""
    for op in (op for region in module.regions for block in region.blocks for op in block.ops):
        if type(op) is func.FuncOp:
            yield op
        elif op.regions:
            yield from walk_functions(op)


def get_symbol_table_op(op: Operation) -> Operation:
    """Returns the nearest symbol table at or above `op`, or the top-level op if there is none."""
    while not op.has_trait(SymbolTable, value_if_unregistered=False) and (parent := op.parent_op()):
        op = parent
    return op


def collect_function_definitions(module: ModuleOp) -> list[func.FuncOp]:
    return [function for function in walk_functions(module) if not function.is_declaration]


def walk_modules(module: ModuleOp) -> Iterator[ModuleOp]:
    yield module
    for op in module.ops:
        if isinstance(op, ModuleOp):
            yield from walk_modules(op)


def get_enclosing_function(node: Operation | Block) -> func.FuncOp:
    op = node.parent_op()
    while not isinstance(op, func.FuncOp):
        assert op is not None
        op = op.parent_op()
    return op


def is_private(function: func.FuncOp) -> bool:
    return function.sym_visibility == StringAttr("private")


class CalleeResolver:
    """Resolves calls to functions, and caches symbol tables and each function's callees."""

    def __init__(self) -> None:
        self._tables: dict[Operation, dict[str, func.FuncOp]] = {}
        self._callees: dict[func.FuncOp, list[func.FuncOp]] = {}
        self._recursive: dict[func.FuncOp, bool] = {}

    def resolve(self, call: func.CallOp) -> func.FuncOp | None:
        """Returns the function that `call` names, or None. A miss rebuilds the symbol table."""
        module, name = get_symbol_table_op(call), call.callee.string_value()
        if name not in self._tables.get(module, ()):
            ops = (op for region in module.regions for op in region.ops)
            self._tables[module] = {
                op.sym_name.data: op for op in ops if isinstance(op, func.FuncOp)
            }
        return self._tables[module].get(name)

    def find_callees(self, function: func.FuncOp) -> list[func.FuncOp]:
        """Returns the distinct functions that `function` calls directly."""
        if function not in self._callees:
            callees = (self.resolve(op) for op in walk_ops(function) if type(op) is func.CallOp)
            self._callees[function] = [f for f in dict.fromkeys(callees) if f is not None]
        return self._callees[function]

    def is_recursive(self, function: func.FuncOp) -> bool:
        if function not in self._recursive:
            self._recursive[function] = function in walk_reachable(
                self.find_callees(function), self.find_callees
            )
        return self._recursive[function]

    def sort_callees_first(self, roots: list[func.FuncOp]) -> list[func.FuncOp]:
        """Returns `roots` and their transitive callees, each after its callees except within a
        cycle.
        """
        return [
            function
            for component in find_strong_components(roots, self.find_callees)
            for function in reversed(component)
        ]
