"""The `outline-repeats` pass, which replaces identical layers with calls to one function.

Later passes then process the layer only once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func, memref, tensor
from xdsl.dialects.builtin import (
    FusedLoc,
    MemRefType,
    ModuleOp,
    NoneAttr,
    UnitAttr,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Block, BlockArgument, Operation, OpResult, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.nests.views import is_view
from memplan.analysis.symbols import CalleeResolver
from memplan.dialects.memory import PARAM, REPEATED
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import is_tensor
from memplan.interfaces.bufferizable import BufferUse, find_writeback, get_buffer_use
from memplan.passes.call_bounds import build_bound_attributes
from memplan.passes.cleanup import run_cse_and_dce
from memplan.passes.effects import collect_live_ins, is_pure
from memplan.passes.functions import create_unique_symbol_name, set_argument_attributes
from memplan.passes.tensor.constants import MAX_RECOMPUTED_COST, is_weight
from memplan.passes.tensor.outline_repeats.search import Repeats, find_repeats
from memplan.passes.tensor.rewriter import TensorRewriter, collect_rewritable_functions
from memplan.passes.tensor.simplify_sizes import simplify_sizes
from memplan.passes.tensor.state import is_derived_from_state

_CorrespondingValues = tuple[SSAValue, ...]
"""The values that have the same role, one from each repeat."""


@dataclass(frozen=True)
class OutlineRepeats(ModulePass):
    """Outlines repeated layers if that removes at least `least_ops` ops.

    Nothing is fused across a call, so small programs are left unchanged by default.
    """

    name = "outline-repeats"

    least_ops: int = 200

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in collect_rewritable_functions(op):
            if len(function.body.blocks) > 1 or REPEATED in function.attributes:
                continue
            rewriter = TensorRewriter()
            repeats = find_repeats(rewriter, function.body.block, self.least_ops)
            if repeats and all(_can_outline(rewriter, layer_op) for layer_op in repeats[0]):
                layer = _LayerOutliner(rewriter, repeats)
                if layer.build_body():
                    simplify_sizes(layer.outline(function), CalleeResolver())


def _can_outline(rewriter: TensorRewriter, op: Operation) -> bool:
    """Returns whether `op` has no memrefs, no calls and no sliding window.

    A chain of sliding windows is better streamed as a whole, in its own layout.
    """
    if any(isinstance(v.type, MemRefType) for v in (*collect_live_ins(op), *op.results)):
        return False
    nest = rewriter.get_nest(op)
    has_sliding_window = (
        nest and nest.reductions and any(len(i.loops) > 1 for r in nest.reads for i in r.indices)
    )
    return not has_sliding_window and not any(
        isinstance(inner, func.CallOp) for inner in walk_ops(op)
    )


class _LayerOutliner:
    """Builds one function from `repeats`, and replaces each repeat with a call to it."""

    def __init__(self, rewriter: TensorRewriter, repeats: Repeats) -> None:
        self._rewriter, self._repeats = rewriter, repeats
        self._repeat_index = {
            inner: repeat_index
            for repeat_index, ops in enumerate(repeats)
            for op in ops
            for inner in walk_ops(op)
        }
        self._body = Block()
        self._values: dict[_CorrespondingValues, SSAValue] = {}
        self._arguments: list[_CorrespondingValues] = []
        self._moved: list[Sequence[Operation]] = []
        self._stores: list[Sequence[Operation]] = []
        self._passed_bytes: dict[SSAValue, int] = {}

    def build_body(self) -> bool:
        """Builds the function's body. Returns False if the repeats differ in their data flow."""
        for ops in zip(*self._repeats):
            if not self._move_into_body(ops):
                return False
        return all(map(self._move_into_body, self._stores))

    def _move_into_body(self, ops: Sequence[Operation]) -> bool:
        self._moved.append(ops)
        return self._clone_into_body(ops)

    def _clone_into_body(self, ops: Sequence[Operation]) -> bool:
        """Clones the first of the corresponding `ops` into the body. Returns False on failure."""
        operand_groups = list(zip(*map(collect_live_ins, ops)))
        if not all(
            values in self._values or self._import_values(values) for values in operand_groups
        ):
            return False
        copy = ops[0].clone({values[0]: self._values[values] for values in operand_groups})
        self._body.add_op(copy)
        self._values.update(zip(zip(*(op.results for op in ops)), copy.results))
        return True

    def _import_values(self, values: _CorrespondingValues) -> bool:
        """Makes `values` available in the body by recomputing or passing them. Returns False if
        unable.
        """
        first = values[0]
        if any(self._repeat_index.get(v.owner) == n for n, v in enumerate(values)):  # pyright: ignore
            return False
        defining_ops = [value.op for value in values if isinstance(value, OpResult)]
        if len(set(values)) == 1:
            if defining_ops and self._should_rematerialize(first):
                return self._clone_into_body(defining_ops)
        elif defining_ops and all(
            get_buffer_use(op) is BufferUse.FROM_BUFFER for op in defining_ops
        ):
            return len(defining_ops) == len(values) and self._import_state(defining_ops)
        elif not all(map(_is_param, values)) and any(map(self._is_constant_or_state, values)):
            return False
        self._arguments.append(values)
        self._values[values] = self._body.insert_arg(first.type, len(self._body.args))
        return True

    def _is_constant_or_state(self, value: SSAValue) -> bool:
        """Returns whether passing `value` as an argument would prevent packing or an in-place
        update.
        """
        is_constant = self._rewriter.constants.find_source_weights(value) is not None
        is_computed = self._rewriter.find_elementwise_producer(value) is not None
        return is_constant or (not is_computed and is_derived_from_state(self._rewriter, [value]))

    def _import_state(self, to_tensor_ops: Sequence[Operation]) -> bool:
        """Moves `to_tensor_ops` and their stores into the layer, which then receives the state's
        memref.
        """
        stores = [
            store for to_tensor_op in to_tensor_ops if (store := find_writeback(to_tensor_op))
        ]
        users = [
            [use.operation for use in to_tensor_op.results[0].uses]
            for to_tensor_op in to_tensor_ops
        ]
        for repeat_users, store in zip(users, stores):
            repeat_users.append(store.operands[0].owner)  # pyright: ignore[reportArgumentType]
        if not (
            len(stores) in (0, len(to_tensor_ops))
            and all(
                isinstance(to_tensor_op.operands[0].owner, memref.GetGlobalOp)
                for to_tensor_op in to_tensor_ops
            )
            and all(
                self._repeat_index.get(op) == n
                for n, repeat_users in enumerate(users)
                for op in repeat_users
            )
            and all(
                to_tensor_op.properties == to_tensor_ops[0].properties
                for to_tensor_op in to_tensor_ops
            )
        ):
            return False
        self._stores += [stores] if stores else []
        return self._move_into_body(to_tensor_ops)

    def _should_rematerialize(self, value: SSAValue) -> bool:
        """Returns whether the layer should recompute `value`, which all repeats share, not receive
        it.
        """
        op = value.owner
        if not isinstance(op, Operation) or not is_pure(op):
            return False
        if self._rewriter.constants.find_source_weights(value) is not None:
            return True
        if not is_tensor(value):
            return not op.regions and not isinstance(op, tensor.ExtractOp)
        nest = self._rewriter.find_elementwise_producer(value)
        is_cheap = isinstance(op, tensor.EmptyOp | linalg.FillOp) or (
            nest is not None and nest.cost <= MAX_RECOMPUTED_COST and not nest.checks
        )
        input_bytes = sum(
            map(self._compute_passed_bytes, dict.fromkeys(filter(is_tensor, collect_live_ins(op))))
        )
        return input_bytes < self._rewriter.estimate_bytes(value) + is_view(op) and (
            is_cheap or is_view(op)
        )

    def _compute_passed_bytes(self, value: SSAValue) -> int:
        """Returns the size of the arguments needed to pass or recompute `value` in the layer."""
        if value not in self._passed_bytes:
            size = self._rewriter.estimate_bytes(value)
            # A value deep in the model is never cheap to recompute, and the search would be slow.
            is_early = self._rewriter.constants.find_source_weights(
                value
            ) is not None or _has_short_dependency_chain(value)
            if is_early and isinstance(value, OpResult) and self._should_rematerialize(value):
                size = sum(
                    map(self._compute_passed_bytes, filter(is_tensor, collect_live_ins(value.op)))
                )
            self._passed_bytes[value] = size
        return self._passed_bytes[value]

    def outline(self, function: func.FuncOp) -> func.FuncOp:
        """Inserts the layer function after `function`, replaces the repeats with calls, and returns
        it.
        """
        stores = {op for ops in self._stores for op in ops}
        results = [
            values
            for ops in zip(*self._repeats)
            for values in zip(*(op.results for op in ops))
            if any(
                self._repeat_index.get(use.operation) != repeat_index
                and use.operation not in stores
                for repeat_index, value in enumerate(values)
                for use in value.uses
            )
        ]
        types = [values[0].type for values in results]
        self._body.add_op(func.ReturnOp(*map(self._values.__getitem__, results)))
        name = create_unique_symbol_name(function, f"{function.sym_name.data}_layer")
        layer = func.FuncOp(name, (self._body.arg_types, types), Region(self._body), "private")
        layer.attributes[REPEATED], layer.location = UnitAttr(), _fuse_locations(self._repeats[0])
        set_argument_attributes(layer, list(map(self._build_argument_attributes, self._arguments)))
        Rewriter.insert_op(layer, InsertPoint.after(function))
        calls = []
        for repeat_index, ops in enumerate(self._repeats):
            calls.append(
                call := func.CallOp(name, [c[repeat_index] for c in self._arguments], types)
            )
            call.location = _fuse_locations(ops)
            Rewriter.insert_op(call, InsertPoint.before(ops[0]))
        for values, *new in zip(results, *(call.results for call in calls)):
            for old, value in zip(values, new):
                old.replace_all_uses_with(value)
        for op in (op for ops in self._moved for op in ops):
            Rewriter.erase_op(op, safe_erase=False)
        run_cse_and_dce(function)
        return layer

    def _build_argument_attributes(self, values: _CorrespondingValues) -> dict[str, Attribute]:
        if all(map(_is_param, values)):
            return {PARAM: UnitAttr()}
        return build_bound_attributes(self._rewriter.sizes, values)


def _is_param(value: SSAValue) -> bool:
    return isinstance(value, BlockArgument) and is_weight(value)


def _has_short_dependency_chain(value: SSAValue, max_depth: int = 12) -> bool:
    """Returns whether every chain of tensor operands from `value` ends within `max_depth` steps."""
    level = {value}
    for _ in range(max_depth):
        level = {
            v
            for current in level
            if isinstance(current, OpResult)
            for v in collect_live_ins(current.op)
            if is_tensor(v)
        }
    return not level


def _fuse_locations(ops: Sequence[Operation]) -> FusedLoc:
    """Returns the locations of `ops`. `inline-repeats` compares two of these to relabel a layer's
    ops.
    """
    return FusedLoc(tuple(op.location for op in ops), NoneAttr())
