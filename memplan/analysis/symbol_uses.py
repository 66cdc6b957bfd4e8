"""Finds references to functions from ops other than `func.call`. Each reference may be a call."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    IntegerAttr,
    SymbolRefAttr,
    UnregisteredAttr,
)
from xdsl.ir import Attribute, BuiltinAttribute, Data, Operation, ParametrizedAttribute

from memplan.analysis.symbols import CalleeResolver, get_symbol_table_op, walk_functions
from memplan.dialects.locations import get_op_name

_REFERENCE = re.compile(r'@(?:"([^"]*)"|([\w$.]+))')


def find_symbol_uses(
    module: Operation, ops: Iterable[Operation], callees: CalleeResolver
) -> dict[Operation, list[func.FuncOp]]:
    """Maps each op of `ops` to the function definitions that it references, except resolved calls.

    A `func.call_indirect` counts as referencing every referenced function that has its callee's
    type.
    """
    by_name: defaultdict[str, list[func.FuncOp]] = defaultdict(list)
    for function in walk_functions(module):
        if not function.is_declaration:
            by_name[function.sym_name.data].append(function)
    uses: dict[Operation, list[func.FuncOp]] = {}
    indirect_calls: list[Operation] = []
    reference_cache: dict[int, list[tuple[str, bool]]] = {}  # Many ops share attribute objects.
    for op in ops:
        if type(op) is func.CallOp and callees.resolve(op) is not None:
            continue
        if get_op_name(op) == "func.call_indirect" and op.operands:
            indirect_calls.append(op)
        for attribute in (*op.properties.values(), *op.attributes.values()):
            if id(attribute) not in reference_cache:
                reference_cache[id(attribute)] = [*_iter_references(attribute)]
            for name, is_flat in reference_cache[id(attribute)]:
                local_matches = [
                    f for f in by_name[name] if is_flat and f.parent_op() is get_symbol_table_op(op)
                ]
                if referenced := local_matches or by_name[name]:
                    uses.setdefault(op, []).extend(referenced)
    address_taken = dict.fromkeys(
        function for referenced in uses.values() for function in referenced
    )
    for op in indirect_calls:
        uses.setdefault(op, []).extend(
            f for f in address_taken if f.function_type == op.operands[0].type
        )
    return uses


def _iter_references(attribute: object) -> Iterator[tuple[str, bool]]:
    """Yields the leaf name of each symbol reference in `attribute`, and whether the reference is
    flat.
    """
    if type(attribute) in (IntegerAttr, DenseArrayBase, AffineMapAttr):  # Fast path.
        return
    if isinstance(attribute, SymbolRefAttr):
        *outer, leaf = attribute.root_reference, *attribute.nested_references
        yield leaf.data, not outer
    elif isinstance(attribute, UnregisteredAttr):
        matches = _REFERENCE.findall(attribute.value.data)
        yield from ((quoted or bare, False) for quoted, bare in matches)
    elif isinstance(attribute, ArrayAttr | DictionaryAttr) or (
        isinstance(attribute, Attribute) and not isinstance(attribute, BuiltinAttribute)
    ):
        for child in _get_children(attribute):
            yield from _iter_references(child)


def _get_children(attribute: Attribute) -> Iterable[object]:
    if isinstance(attribute, DictionaryAttr):
        return attribute.data.values()
    if isinstance(attribute, ParametrizedAttribute):
        return attribute.parameters
    data = attribute.data if isinstance(attribute, Data) else None
    return data if isinstance(data, tuple) else [data]
