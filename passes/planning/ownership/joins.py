"""Adds values that control flow forwards alongside existing ones."""

from collections.abc import Sequence

from xdsl.dialects import cf, scf
from xdsl.dialects.builtin import DenseArrayBase, i32
from xdsl.ir import Attribute, Block, BlockArgument, Operation, OpResult, SSAValue

from memplan.dialects.values import get_defining_op
from memplan.interfaces.control_flow import (
    Control,
    find_incoming_operands,
    get_successor_operands,
    is_control,
)


def get_tied_values(value: SSAValue) -> list[SSAValue]:
    """Returns the values with the same incoming operands as `value`, such as a loop's argument and
    result.
    """
    assert isinstance(value, BlockArgument | OpResult)
    op = get_defining_op(value)
    if isinstance(value, BlockArgument) and value.block.prev_block:
        return [value]
    if is_control(op, Control.COUNTED_LOOP):
        index = value.index - isinstance(value, BlockArgument)
        return [op.regions[0].block.args[index + 1], op.results[index]]
    if isinstance(op, scf.WhileOp) and value.owner is not op.before_region.block:
        return [op.after_region.block.args[value.index], op.results[value.index]]
    return [value]


def add_parallel_join(join: SSAValue, initial_value: SSAValue) -> dict[SSAValue, SSAValue]:
    """Adds a value at the same merge point as `join`, with `initial_value` on every incoming edge.

    Returns the new value for each of `get_tied_values(join)`. The ops are modified in place, so
    their existing values stay valid.
    """
    for op in dict.fromkeys(operand.op for operand in find_incoming_operands(join) or ()):
        if op.successors:
            assert isinstance(join, BlockArgument)
            _append_successor_operand(op, join.block, initial_value)
        else:
            append_operands(op, [initial_value])
    return {tied: append_value(tied.owner, initial_value.type) for tied in get_tied_values(join)}


def append_value(owner: Operation | Block, type: Attribute) -> SSAValue:
    """Appends an argument to the block `owner`, or a result to the op `owner`, and returns it."""
    if isinstance(owner, Block):
        return owner.insert_arg(type, len(owner.args))
    owner.set_results([*owner.results, OpResult(type, owner, len(owner.results))])
    return owner.results[-1]


def append_operands(op: Operation, values: Sequence[SSAValue]) -> None:
    """Appends `values` to the operands of `op`, extending its last operand segment."""
    op.set_operands([*op.operands, *values])
    if isinstance(segments := op.properties.get("operandSegmentSizes"), DenseArrayBase):
        *others, last = map(int, segments.iter_values())
        sizes = [*others, last + len(values)]
        op.properties["operandSegmentSizes"] = DenseArrayBase.from_list(i32, sizes)


def _append_successor_operand(op: Operation, target: Block, value: SSAValue) -> None:
    """Makes the `cf` branch `op` also pass `value` on each of its edges to `target`."""
    operand_lists = [
        [*values, value] if block is target else values
        for block, values in get_successor_operands(op)
    ]
    counts = [len(values) for values in operand_lists]
    selector = () if isinstance(op, cf.BranchOp) else op.operands[:1]
    op.set_operands([*selector, *(operand for values in operand_lists for operand in values)])
    if selector:
        segments = [1, counts[0], sum(counts[1:])]
        op.properties["operandSegmentSizes"] = DenseArrayBase.from_list(i32, segments)
    if isinstance(op, cf.SwitchOp):
        op.properties["case_operand_segments"] = DenseArrayBase.from_list(i32, counts[1:])
