"""The `fold-constants` pass, which moves weight-only computations into an initializer function."""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func, tensor
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue
from xdsl.ir.post_order import PostOrderIterator
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.nests.views import is_view
from memplan.dialects.locations import inherit_location
from memplan.dialects.memory import INITIALISER, PARAM, REPEATED
from memplan.dialects.structured import as_structured
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.passes.cleanup import run_cse_and_dce
from memplan.passes.effects import INTEGER_DIVISIONS, collect_live_ins
from memplan.passes.functions import (
    add_argument,
    create_unique_symbol_name,
    erase_arguments,
    find_arguments_with,
)
from memplan.passes.nest_rewriter import NestRewriter
from memplan.passes.tensor.constants import (
    MAX_GROWTH_FACTOR,
    SMALL_TABLE_BYTES,
    ConstantAnalysis,
    calls_initializer,
    is_weight,
)
from memplan.passes.tensor.rewriter import collect_rewritable_functions

_EXTRA_BUDGET_BYTES = 4 * SMALL_TABLE_BYTES
_FALLIBLE_OPS = {"cf.assert", "tensor.extract", "tensor.insert", *INTEGER_DIVISIONS}


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Outlines the ops that depend only on weights into an initializer, and inserts a call to it.

    The pass evaluates nothing: `compile` runs that call once.
    """

    name = "fold-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        calls = [nested_op for nested_op in walk_ops(op) if isinstance(nested_op, func.CallOp)]
        callee_names, layers = {call.callee.string_value() for call in calls}, []
        for function in collect_rewritable_functions(op):
            body, is_layer = function.body.blocks[0], REPEATED in function.attributes
            is_called = function.sym_name.data in callee_names and not is_layer
            if is_called or any(map(calls_initializer, body.ops)):
                continue
            if stored := _select_stored_values(function):
                name = create_unique_symbol_name(function, f"{function.sym_name.data}_initialiser")
                Rewriter.insert_op(
                    _outline_initializer(function, stored, name), InsertPoint.after(function)
                )
                layers += [function] * is_layer
        for layer in layers:
            _hoist_initializer_call(
                layer, [c for c in calls if c.callee.root_reference == layer.sym_name]
            )


def _hoist_initializer_call(layer: func.FuncOp, calls: list[func.CallOp]) -> None:
    """Moves the initializer call from `layer` to each of its `calls`, which pass in the results."""
    inner_call = next(filter(calls_initializer, layer.body.block.ops))
    for call in calls:
        outer_call = inner_call.clone(dict(zip(layer.args, call.operands)))
        Rewriter.insert_op(outer_call, InsertPoint.before(call))
        call.set_operands([*call.operands, *outer_call.results])
    new_arguments = [
        add_argument(layer, result.type, {PARAM: UnitAttr()}) for result in inner_call.results
    ]
    Rewriter.replace_op(inner_call, [], new_arguments)
    unused_indices = {
        argument.index for argument in find_arguments_with(layer, PARAM) if not argument.first_use
    }
    erase_arguments(layer, unused_indices)
    for call in calls:
        call.set_operands(
            [value for index, value in enumerate(call.operands) if index not in unused_indices]
        )


def _select_stored_values(function: func.FuncOp) -> list[SSAValue]:
    """Returns the constant tensors to precompute, excluding the largest to fit the budget."""
    rewriter = NestRewriter()
    constants = ConstantAnalysis(rewriter)
    ops = walk_ops(function)
    excluded = {
        output
        for op in ops
        if (structured_op := as_structured(op)) and not all(map(constants.is_stored, op.results))
        for output in structured_op.outputs
    }
    excluded |= _find_unspeculatable_values(function)
    while True:
        stored = _find_constant_frontier(function, constants, excluded)
        weights = frozenset().union(
            *(constants.find_source_weights(value) or () for value in stored)
        )
        budget = (
            MAX_GROWTH_FACTOR * sum(map(rewriter.estimate_bytes, weights)) + _EXTRA_BUDGET_BYTES
        )
        excess = sum(map(rewriter.estimate_bytes, stored)) - budget
        if excess <= 0:
            return stored
        for value in sorted(stored, key=rewriter.estimate_bytes, reverse=True):
            if excess > 0:
                excluded.add(value)
                excess -= rewriter.estimate_bytes(value)


def _find_constant_frontier(
    function: func.FuncOp, constants: ConstantAnalysis, excluded: set[SSAValue]
) -> list[SSAValue]:
    """Returns the storable constants, other than `excluded`, that the run-time ops use directly."""
    needed: set[SSAValue] = set()
    stored: list[SSAValue] = []
    for op in reversed(_list_ops_topologically(function)):
        is_constant = bool(op.results) and constants.find_source_weights(op.results[0]) is not None
        if _is_inside_tensor_op(op):
            continue
        needed_results = [result for result in op.results if result in needed]
        is_computed = is_constant and not is_view(op) and not is_weight(op.results[0])
        is_storable = is_computed and not isinstance(op, tensor.EmptyOp)
        if is_storable and all(
            constants.is_stored(v) and v not in excluded for v in needed_results
        ):
            stored += needed_results
        elif needed_results or not is_constant:
            needed.update(
                collect_live_ins(op)
                if get_dialect_name(op) in ("linalg", "tensor")
                else op.operands
            )
    return stored[::-1]


def _list_ops_topologically(function: func.FuncOp) -> list[Operation]:
    """Returns the reachable ops with blocks in reverse postorder, so definitions precede uses."""
    blocks = list(PostOrderIterator(function.body.blocks[0]))
    return [op for block in reversed(blocks) for op in walk_ops(block)]


def _is_inside_tensor_op(op: Operation) -> bool:
    parent = op.parent_op()
    if parent is None or isinstance(parent, func.FuncOp):
        return False
    return get_dialect_name(parent) in ("linalg", "tensor") or _is_inside_tensor_op(parent)


def _find_unspeculatable_values(function: func.FuncOp) -> set[SSAValue]:
    """Returns the values outside the entry block that depend on an op that may fail.

    Such an op must not be hoisted out of the control flow that guards it.
    """
    unspeculatable: set[SSAValue] = set()
    for op in _list_ops_topologically(function):
        if op.parent is function.body.first_block or not op.results or _is_inside_tensor_op(op):
            continue
        if any(
            nested_op.name in _FALLIBLE_OPS or unspeculatable.intersection(nested_op.operands)
            for nested_op in walk_ops(op)
        ):
            unspeculatable.update(op.results)
    return unspeculatable


def _outline_initializer(function: func.FuncOp, stored: list[SSAValue], name: str) -> func.FuncOp:
    """Moves the computation of `stored` into a new function `name`, called from `function`."""
    moved = _collect_backward_slice(stored)
    entry = function.body.blocks[0]
    used = {value for op in moved for value in collect_live_ins(op)}
    params = [argument for argument in entry.args if argument in used]
    body = Block(arg_types=[param.type for param in params])
    value_mapping: dict[SSAValue, SSAValue] = dict(zip(params, body.args))
    originals = [op for op in _list_ops_topologically(function) if op in moved]
    body.add_ops(op.clone(value_mapping) for op in originals)
    body.add_op(func.ReturnOp(*(value_mapping[value] for value in stored)))
    types = [value.type for value in stored]
    initializer = func.FuncOp(name, (body.arg_types, types), Region(body), "private")
    initializer.attributes[INITIALISER] = UnitAttr()
    call = func.CallOp(name, params, types)
    for new in initializer, call:
        inherit_location(new, function)
    assert entry.first_op is not None
    entry.insert_op_before(call, entry.first_op)
    for old, new in zip(stored, call.results):
        new.name_hint = old.name_hint
        old.replace_all_uses_with(new)
    for op in reversed(originals):
        if not any(result.uses for result in op.results):
            op.detach()
            op.erase()
    run_cse_and_dce(function)
    return initializer


def _collect_backward_slice(values: Iterable[SSAValue]) -> set[Operation]:
    """Returns the ops that `values` transitively depend on."""
    needed = walk_reachable(
        values, lambda v: collect_live_ins(v.op) if isinstance(v, OpResult) else ()
    )
    return {value.op for value in needed if isinstance(value, OpResult)}
