"""The `update-state` pass, which updates state in place and hoists checks above the updates."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import cf, func, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from memplan.analysis.nests.expressions import (
    Accumulator,
    Expression,
    Read,
)
from memplan.analysis.nests.views import is_view, walk_users_through_views
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.bufferizable import find_writeback
from memplan.interfaces.view_like import RESHAPES, get_view_kind
from memplan.passes.cleanup import run_cse_and_dce
from memplan.passes.nest_writer import emit_nest
from memplan.passes.scheduling import sort_by_dependence
from memplan.passes.tensor.rewriter import TensorRewriter, collect_rewritable_functions
from memplan.passes.tensor.simplify.reshapes import drop_unit_axes, reshape
from memplan.passes.tensor.update_state.checks import (
    hoist_checks_above_writes,
    is_stateful_layer_call,
    iterate_from,
)


@dataclass(frozen=True)
class UpdateState(ModulePass):
    """Computes each state's next value in its own buffer, after the checks that can fail the call.

    State is a global that is read with a writable `to_tensor` and written back with
    `materialize_in_destination`.
    """

    name = "update-state"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in collect_rewritable_functions(op):
            block = function.body.blocks[0]
            stores = {
                state_op: store for state_op in block.ops if (store := find_writeback(state_op))
            }
            if stores or any(map(is_stateful_layer_call, block.ops)):
                rewriter = TensorRewriter()
                for to_tensor_op, store in stores.items():
                    _compute_in_place(rewriter, to_tensor_op.results[0], store)
                hoist_checks_above_writes(
                    TensorRewriter(), block, [to_tensor_op.results[0] for to_tensor_op in stores]
                )
                run_cse_and_dce(function)


def _compute_in_place(rewriter: TensorRewriter, old: SSAValue, store: Operation) -> None:
    """Makes the elementwise op whose result `store` writes back use the state `old` as destination.

    The op moves down to its first user. Nothing changes if an op from there on reads `old` or may
    fail.
    """
    new = store.operands[0]
    while get_view_kind(new.owner) in RESHAPES:
        new = new.owner.operands[0]  # pyright: ignore[reportAttributeAccessIssue]
    op, nest, shape = (
        new.owner,
        rewriter.find_elementwise_producer(new),
        rewriter.sizes.infer_shape(new),
    )
    if nest is None or nest.gathers or nest.checks or not isinstance(op, Operation):
        return
    if nest.output.destination is old or drop_unit_axes(shape) != drop_unit_axes(
        rewriter.sizes.infer_shape(old)
    ):
        return
    block, later_ops = store.parent, list(iterate_from(op.next_op))
    assert block is not None
    readers = {block.find_ancestor_op_in_block(user) for user in walk_users_through_views(old)}
    users = {
        block.find_ancestor_op_in_block(user)
        for user in walk_users_through_views(new)
        if not is_view(user)
    }
    first_user = min(later_ops.index(user) for user in users if user)
    if any(later_op in readers or _may_fail(later_op) for later_op in later_ops[first_user:]):
        return
    rewriter.visit(later_ops[first_user], origin=op)
    old_element = Read(reshape(rewriter, old, shape), nest.output.indices)

    def replace_with_output(node: Expression) -> Expression:
        return (
            Accumulator(0)
            if node is old_element or node is rewriter.resolve_read(old_element)
            else node
        )

    nest = nest.rewrite_expressions(replace_with_output).with_output(destination=old_element.source)
    rewriter.replace(op, emit_nest(rewriter, nest).results)
    sort_by_dependence(block, [block_op for block_op in block.ops if not is_view(block_op)])


def _may_fail(op: Operation) -> bool:
    """Returns whether `op` contains an assertion, a call or an indexed `tensor.extract`."""
    return any(
        isinstance(nested_op, cf.AssertOp | func.CallOp)
        or (isinstance(nested_op, tensor.ExtractOp) and nested_op.indices)
        for nested_op in walk_ops(op)
    )
