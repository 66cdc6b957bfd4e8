"""Control-flow queries: op kinds, CFG order, and the operands that flow into each value."""

from collections.abc import Iterator
from enum import Flag, auto
from typing import NamedTuple

from xdsl.dialects import affine, arith, cf, memref, scf
from xdsl.ir import Block, BlockArgument, Operation, OpResult, Region, SSAValue

from memplan.interfaces.op_interface import OpInterface


class Control(Flag):
    """The kinds of structured control flow, classified by how they forward values."""

    COUNTED_LOOP = auto()
    """Its body takes an induction variable, followed by the loop-carried values."""
    WHILE = auto()
    FORALL = auto()
    """A parallel loop whose iterations fill shared outputs."""
    PARALLEL = auto()
    CHOICE = auto()
    """Exactly one of its regions runs, and yields the results."""
    SCOPE = auto()

    BRANCH = CHOICE | SCOPE
    CARRYING_LOOP = COUNTED_LOOP | WHILE | FORALL
    PARALLEL_LOOP = FORALL | PARALLEL


_CONTROL = OpInterface[Control]()
_CONTROL.attach(scf.ForOp, affine.ForOp)(Control.COUNTED_LOOP)
_CONTROL.attach(scf.WhileOp)(Control.WHILE)
_CONTROL.attach("scf.forall")(Control.FORALL)
_CONTROL.attach(scf.ParallelOp)(Control.PARALLEL)
_CONTROL.attach(scf.IfOp, scf.IndexSwitchOp, affine.IfOp)(Control.CHOICE)
_CONTROL.attach(scf.ExecuteRegionOp, memref.AllocaScopeOp)(Control.SCOPE)

JumpOp = cf.BranchOp | cf.ConditionalBranchOp | cf.SwitchOp


def is_control(op: Operation, kinds: Control) -> bool:
    kind = _CONTROL.lookup(op)
    return kind is not None and kind in kinds


class Operand(NamedTuple):
    """A reference to the operand at `position` of `op`."""

    op: Operation
    position: int

    @property
    def value(self) -> SSAValue:
        return self.op.operands[self.position]


def get_terminator(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def get_exit_terminators(op: Operation) -> list[Operation]:
    """Returns the terminators that exit the regions of `op`."""
    terminators = (block.last_op for region in op.regions for block in region.blocks)
    return [
        terminator
        for terminator in terminators
        if terminator is not None and not terminator.successors
    ]


def iter_successor_ranges(op: Operation) -> Iterator[tuple[Block, range]]:
    """Yields each successor of the `cf` branch `op`, with the indices of its operands."""
    position = len(op.operands) - sum(len(block.args) for block in op.successors)
    for block in op.successors:
        yield block, range(position, position + len(block.args))
        position += len(block.args)


def compute_reverse_postorder(region: Region) -> list[Block]:
    """Returns the reachable blocks of `region`, in reverse postorder from its entry block."""
    if region.first_block is None:
        return []
    finished: list[Block] = []
    seen = {region.first_block}
    path = [region.first_block]
    while path:
        unseen = [block for block in get_successors(path[-1]) if block not in seen]
        if unseen:
            seen.add(unseen[-1])
            path.append(unseen[-1])
        else:
            finished.append(path.pop())
    return finished[::-1]


def find_incoming_operands(value: SSAValue) -> list[Operand] | None:
    """Returns the operands that control flow may forward to `value`, or None if it is not a join.

    For a value that a structured loop carries, the initial operand comes first.
    """
    if isinstance(value, OpResult):
        return _find_result_sources(value.op, value.index)
    assert isinstance(value, BlockArgument)
    block, parent = value.block, value.block.parent_op()
    if block.prev_block is not None:
        return _find_jump_sources(block, value.index)
    if isinstance(parent, scf.WhileOp):
        before, after = get_exit_terminators(parent)
        if block is before.parent:
            return [Operand(parent, value.index), Operand(after, value.index)]
        return [Operand(before, value.index + 1)]
    if parent is not None and is_control(parent, Control.COUNTED_LOOP) and value.index > 0:
        return _find_result_sources(parent, value.index - 1)
    return None


def _find_result_sources(op: Operation, index: int) -> list[Operand] | None:
    if is_control(op, Control.COUNTED_LOOP):
        initial = Operand(op, len(op.operands) - len(op.results) + index)
        return [initial, Operand(get_exit_terminators(op)[0], index)]
    if isinstance(op, scf.WhileOp):
        return [Operand(get_exit_terminators(op)[0], index + 1)]
    if is_control(op, Control.BRANCH):
        return [Operand(terminator, index) for terminator in get_exit_terminators(op)]
    if isinstance(op, arith.SelectOp):
        return [Operand(op, 1), Operand(op, 2)]
    return None


def _find_jump_sources(block: Block, index: int) -> list[Operand] | None:
    branches = dict.fromkeys(use.operation for use in block.uses)
    if not all(isinstance(op, JumpOp) for op in branches):
        return None
    return [
        Operand(op, positions[index])
        for op in branches
        for target, positions in iter_successor_ranges(op)
        if target is block
    ]


def get_successors(block: Block) -> list[Block]:
    return list(block.last_op.successors) if block.last_op else []


def get_successor_operands(op: Operation) -> list[tuple[Block, list[SSAValue]]]:
    """Returns each successor of the `cf` branch `op`, with the values passed to it."""
    return [
        (block, [op.operands[i] for i in positions])
        for block, positions in iter_successor_ranges(op)
    ]
