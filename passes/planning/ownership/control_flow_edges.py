"""The edges along which standard control-flow ops forward values, and the ends of live ranges."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import cf
from xdsl.dialects.builtin import DenseArrayBase, i32
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint
from xdsl.traits import IsTerminator

from memplan.analysis.graphs import walk_reachable
from memplan.dialects.locations import inherit_location
from memplan.dialects.values import get_defining_block
from memplan.interfaces.control_flow import (
    Control,
    JumpOp,
    get_exit_terminators,
    get_successors,
    is_control,
    iter_successor_ranges,
)


@dataclass(frozen=True)
class ControlFlowEdge:
    """The last `width` operands of each sender become the last values of each receiver."""

    senders: Sequence[Operation]
    receivers: Sequence[Block | Operation]
    width: int


def get_received_values(receiver: Block | Operation) -> Sequence[SSAValue]:
    return receiver.args if isinstance(receiver, Block) else receiver.results


def has_edges(op: Operation) -> bool:
    """Returns whether `op` is a control-flow op whose edges this module models."""
    return isinstance(op, JumpOp) or is_control(
        op, Control.BRANCH | Control.COUNTED_LOOP | Control.WHILE
    )


def collect_edges(op: Operation) -> list[ControlFlowEdge]:
    """Returns the edges into the blocks and results of `op`. Requires `split_branch_edges` to have
    run.
    """
    edges = [
        ControlFlowEdge([use.operation for use in block.uses], [block], len(block.args))
        for region in op.regions
        for block in region.blocks
        if block.prev_block is not None
    ]
    if is_control(op, Control.BRANCH):
        edges.append(ControlFlowEdge(get_exit_terminators(op), [op], len(op.results)))
    elif is_control(op, Control.COUNTED_LOOP):
        edges.append(
            ControlFlowEdge(
                [op, *get_exit_terminators(op)], [op.regions[0].block, op], len(op.results)
            )
        )
    elif is_control(op, Control.WHILE):
        before, after = op.regions
        condition, yield_op = get_exit_terminators(op)
        edges.append(ControlFlowEdge([op, yield_op], [before.blocks[0]], len(op.operands)))
        edges.append(ControlFlowEdge([condition], [after.blocks[0], op], len(op.results)))
    return edges


def split_branch_edges(branch: Operation) -> None:
    """Splits the edges of the conditional `branch`, so that an op can be inserted on a single edge.

    Afterwards each successor has one predecessor, and only `cf.br` passes values.
    """
    if not isinstance(branch, cf.ConditionalBranchOp | cf.SwitchOp):
        return
    block, region = branch.parent, branch.parent_region()
    assert block is not None and region is not None
    for position, (target, passed) in enumerate(list(iter_successor_ranges(branch))):
        values = [branch.operands[index] for index in passed]
        if values or not target.has_one_use():
            jump = cf.BranchOp(target, *values)
            inherit_location(jump, branch)
            region.insert_block_after(edge := Block([jump]), block)
            branch.successors[position] = block = edge
    branch.set_operands(branch.operands[:1])
    branch.properties["operandSegmentSizes"] = DenseArrayBase.from_list(i32, [1, 0, 0])
    if isinstance(branch, cf.SwitchOp):
        branch.case_operand_segments = DenseArrayBase.from_list(i32, [0] * len(branch.case_blocks))


def find_live_range_ends(
    value: SSAValue, users: Iterable[Operation], position: Mapping[Operation, int]
) -> list[InsertPoint]:
    """Returns one point on each path in the region of `value` after which none of `users` runs.

    A use by a terminator gives the point just before that terminator. `position` is the program
    order. Requires `split_branch_edges` to have run.
    """
    owner, defining_block = value.owner, get_defining_block(value)
    last_users: dict[Block, Operation] = {}
    for user in (*users, *([] if isinstance(owner, Block) else [owner])):
        op: Operation | None = user
        while (
            op is not None
            and op.parent is not None
            and op.parent.parent is not defining_block.parent
        ):
            op = op.parent_op()
        if op is not None and op.parent is not None:
            last_users[op.parent] = max(last_users.get(op.parent, op), op, key=position.__getitem__)
    using_blocks = (block for block in last_users if block is not defining_block)
    live_in_blocks = dict.fromkeys(
        walk_reachable(
            using_blocks, lambda b: (p for p in b.predecessors() if p is not defining_block)
        )
    )
    insert_points: list[InsertPoint] = []
    for block in (defining_block, *live_in_blocks):
        successors = get_successors(block)
        if any(successor in live_in_blocks for successor in successors):
            dead = [
                successor
                for successor in successors
                if successor not in live_in_blocks and successor.has_one_use()
            ]
            insert_points += map(InsertPoint.at_start, dead)
        elif block not in last_users:
            insert_points.append(InsertPoint.at_start(block))
        elif last_users[block].next_op is None and last_users[block].has_trait(IsTerminator):
            insert_points.append(InsertPoint.before(last_users[block]))
        else:
            insert_points.append(InsertPoint.after(last_users[block]))
    return insert_points


def is_forwarded_at(value: SSAValue, insert_point: InsertPoint) -> bool:
    """Returns whether `insert_point` is just before a terminator that has `value` as an operand."""
    next_op = insert_point.insert_before
    return next_op is not None and value in next_op.operands and next_op.next_op is None
