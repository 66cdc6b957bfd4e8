"""Classification of tensor uses, computed before any buffer is chosen."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects import arith, func, tensor
from xdsl.dialects.bufferization import AllocTensorOp
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import BlockArgument, Operation, SSAValue

from memplan.dialects.structured import Structured, as_structured
from memplan.dialects.values import is_tensor
from memplan.interfaces.behaviour import behaviour_of
from memplan.interfaces.bufferizable import (
    BufferUse,
    find_writeback,
    get_buffer_use,
    get_destination_operands,
)
from memplan.interfaces.control_flow import (
    Control,
    Operand,
    find_incoming_operands,
    get_exit_terminators,
    is_control,
)
from memplan.interfaces.view_like import ViewKind, get_view_kind
from memplan.passes.tensor.bufferize.liveness import TensorLiveness


class IterArg(NamedTuple):
    """A loop-carried tensor. `next` is the yielded operand, or None for `scf.forall`."""

    initial: Operand
    argument: BlockArgument
    next: Operand | None


def collect_iter_args(loop: Operation) -> list[IterArg]:
    """Returns the tensors that `loop` carries between iterations."""
    arguments = loop.regions[0].block.args
    count = len(arguments) if is_control(loop, Control.WHILE) else len(loop.results)
    terminator = None if is_control(loop, Control.FORALL) else get_exit_terminators(loop)[-1]
    return [
        IterArg(
            Operand(loop, len(loop.operands) - count + i),
            argument,
            terminator and Operand(terminator, i),
        )
        for i, argument in enumerate(arguments[len(arguments) - count :])
        if is_tensor(argument)
    ]


def is_only_read(buffer: SSAValue) -> bool:
    """Returns whether every user of `buffer` reads it synchronously and does nothing else to it."""
    for use in buffer.uses:
        behavior = behaviour_of(use.operation)
        forwarded = (source for _, source in (*behavior.aliases, *behavior.forwards))
        if buffer not in behavior.reads or behavior.starts or use.operation.next_op is None:
            return False
        if buffer in (*behavior.writes, *behavior.frees, *behavior.captures, *forwarded):
            return False
    return True


class TensorUses:
    """The liveness of a function's tensors, and the classes of its tensors and destinations."""

    def __init__(self, function: func.FuncOp) -> None:
        self.liveness = TensorLiveness(function)
        self.uniform: dict[SSAValue, SSAValue | None] = {}
        """Maps each rematerializable tensor to its fill value, or to None if it is uninitialized.
        """
        self.pinned: set[SSAValue] = set()
        """Tensors that should keep their buffer: state, loop-carried tensors and reinserted slices.
        """
        self.updated: set[SSAValue] = set()
        """Tensors whose buffer some op would write if it ran in place."""
        self.overwritten: set[Operand] = set()
        """Destinations whose old elements are not read."""
        self.fresh: set[Operand] = set()
        """Destinations that get a new buffer, initialized without reading the old one."""
        self.dead_ops: set[Operation] = set()
        for op in self.liveness.ops:
            self._classify(op)
        self._find_updated()
        for op in reversed(self.liveness.ops):
            self._record_reads(op)
        self.liveness.sort_reads()

    def _classify(self, op: Operation) -> None:
        if is_control(op, Control.CARRYING_LOOP):
            self.pinned.update(a for region in op.regions for a in region.block.args)
        elif find_writeback(op):
            self.pinned.add(op.results[0])
        elif _is_empty(op):
            self.uniform[op.results[0]] = None
        elif kind := get_view_kind(op):
            source, result = op.operands[0], op.results[0]
            if source in self.uniform:
                self.uniform[result] = self.uniform[source]
            if _is_reinserted(op) if kind is ViewKind.SLICE else source in self.pinned:
                self.pinned.add(result)
        elif isinstance(op, linalg.FillOp) and op.results and not is_tensor(op.operands[0]):
            self.uniform[op.results[0]] = op.operands[0]
        written = get_destination_operands(op)
        nest = as_structured(op) if written else None
        for operand, result in zip(written, op.results):
            if operand.value in self.pinned:
                self.pinned.add(result)
            if get_buffer_use(op) is BufferUse.WRITES_WHOLE or (
                nest and nest.overwrites_output(operand.position)
            ):
                self.overwritten.add(operand)
            if self._needs_fresh_buffer(operand, nest):
                self.fresh.add(operand)

    def _needs_fresh_buffer(self, operand: Operand, nest: Structured | None) -> bool:
        """Returns whether the destination `operand` is not pinned and can be recreated without a
        copy.
        """
        value = operand.value
        if value in self.pinned:
            return False
        if nest is None:
            return value in self.uniform and not _is_updated_by_slices(value)
        return value in self.uniform or (operand in self.overwritten and value not in nest.inputs)

    def _find_updated(self) -> None:
        """Propagates `updated` from written destinations back through views and control flow."""
        pending = [o.value for op in self.liveness.ops for o in self._iter_written_operands(op)]
        while pending:
            value = pending.pop()
            if value not in self.updated:
                self.updated.add(value)
                pending += (operand.value for operand in find_incoming_operands(value) or ())
                if isinstance(value.owner, Operation) and get_view_kind(value.owner):
                    pending.append(value.owner.operands[0])
        for loop in (op for op in self.liveness.ops if is_control(op, Control.CARRYING_LOOP)):
            for carried in collect_iter_args(loop):
                if carried.argument in self.updated and self._needs_fresh_buffer(
                    carried.initial, None
                ):
                    self.fresh.add(carried.initial)

    def _iter_written_operands(self, op: Operation) -> Iterator[Operand]:
        yield from (
            operand for operand in get_destination_operands(op) if operand not in self.fresh
        )
        if is_control(op, Control.FORALL):
            self.updated.update(carried.argument for carried in collect_iter_args(op))
            yield from (carried.initial for carried in collect_iter_args(op))

    def _record_reads(self, op: Operation) -> None:
        """Records the tensor reads of `op`, or marks it dead if its tensor is never read."""
        is_removable = get_view_kind(op) or isinstance(op, tensor.FromElementsOp | arith.ConstantOp)
        unread = [r for r in op.results if is_tensor(r) and not self.liveness.is_read(r)]
        if unread and (is_removable or unread[0] in self.uniform):
            self.dead_ops.add(op)
        if op in self.dead_ops or get_buffer_use(op) is BufferUse.READS_SHAPE:
            return
        for position, value in enumerate(op.operands):
            is_shared_output = position == 1 and get_buffer_use(op) is BufferUse.WRITES_SHARED_SLICE
            if (
                is_tensor(value)
                and Operand(op, position) not in self.fresh
                and not is_shared_output
            ):
                self.liveness.add_read(value, Operand(op, position))
        if get_buffer_use(op) is BufferUse.TO_BUFFER and is_only_read(op.results[0]):
            for use in op.results[0].uses:
                self.liveness.add_read_through(op.operands[0], use.operation)


def _is_empty(op: Operation) -> bool:
    return isinstance(op, tensor.EmptyOp) or (isinstance(op, AllocTensorOp) and op.copy is None)


def _is_reinserted(extract: Operation) -> bool:
    """Returns whether the slice `extract` appears to be inserted back into its source.

    This is a heuristic: correctness does not depend on it.
    """
    return any(
        get_buffer_use(use.operation) in (BufferUse.WRITES_SLICE, BufferUse.WRITES_SHARED_SLICE)
        and use.index == 1
        and use.operation.properties["static_offsets"] == extract.properties["static_offsets"]
        for use in extract.operands[0].uses
    )


def _is_updated_by_slices(value: SSAValue) -> bool:
    users = (use.operation for use in value.uses)
    return any(get_view_kind(op) is ViewKind.SLICE and _is_reinserted(op) for op in users)
