"""Models a block as a sequence of steps that read and write its allocations."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import cf, func, memref
from xdsl.dialects.builtin import MemRefType, NoneAttr
from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.nests.expressions import Expression, Read
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.nest import Nest, Output
from memplan.analysis.nests.views import (
    find_view_root,
    get_argument_attribute_names,
    is_view,
    walk_users_through_views,
)
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.memory import DEFAULT_ALIGNMENT, DONATED, IN_REGISTERS
from memplan.dialects.traversal import walk_ops
from memplan.passes.buffer.register_accumulators import find_register_accumulator
from memplan.passes.effects import is_pure
from memplan.passes.nest_rewriter import NestRewriter


class Access(NamedTuple):
    """A read or write of `root`, the buffer that underlies any views."""

    root: SSAValue
    indices: tuple[Index, ...] | None
    """The indices in the axes of `root`, or None if they are unknown."""
    reads: bool
    writes: bool


@dataclass(frozen=True, eq=False)
class BlockStep:
    """An op that may access memory. Where possible, its `nest` accesses roots rather than views."""

    op: Operation
    nest: Nest[Size] | None
    accesses: tuple[Access, ...]
    final_destination: SSAValue | None = None
    """If the step writes a register accumulator, the buffer that finally receives its values."""

    @cached_property
    def roots(self) -> list[SSAValue]:
        return list(dict.fromkeys(access.root for access in self.accesses))

    @cached_property
    def written_roots(self) -> list[SSAValue]:
        return list(dict.fromkeys(access.root for access in self.accesses if access.writes))

    @property
    def unit(self) -> SSAValue | None:
        """The scheduling key: adjacent steps with equal keys become one kernel, so they move
        together.
        """
        return self.final_destination or self.output_root

    @property
    def output_root(self) -> SSAValue | None:
        return find_view_root(self.nest.output.destination) if self.nest else None


class BlockSchedule:
    """The steps of a block, with the size and live range of each of its allocations.

    A time is an index into `steps`. An allocation is `private` if only the block's own nests and
    its return can access it.
    """

    def __init__(self, rewriter: NestRewriter, block: Block) -> None:
        self.rewriter = rewriter
        self.block = block
        self.steps = [step for op in block.ops if (step := self._create_step(op))]
        allocations: list[SSAValue] = [op.memref for op in block.ops if type(op) is memref.AllocOp]
        self.private = {
            value
            for value in allocations
            if _is_default_allocation(value) and self._is_block_local(value)
        }
        terminator = block.last_op
        self.returned = (
            {find_view_root(v) for v in terminator.operands}
            if isinstance(terminator, func.ReturnOp)
            else set()
        )
        self.buffer_bytes = dict.fromkeys(allocations, 0)
        """The working memory of each buffer. A returned buffer is in the caller's memory and counts
        0.
        """
        self.buffer_bytes |= {
            v: rewriter.estimate_bytes(v) for v in allocations if v not in self.returned
        }
        donated = [v for v in block.args if DONATED in (get_argument_attribute_names(v) or ())]
        self.buffer_bytes |= {value: rewriter.estimate_bytes(value) for value in donated}
        self.donated_bytes = sum(map(self.buffer_bytes.__getitem__, donated))
        """Donated arguments count while they are live. Afterwards other buffers can reuse them."""
        self.live_start: dict[SSAValue, int] = dict.fromkeys(donated, 0)
        self.live_end: dict[SSAValue, int] = dict.fromkeys(donated, 0)
        for time, step in enumerate(self.steps):
            for access in step.accesses:
                if access.root in self.buffer_bytes:
                    self.live_start.setdefault(access.root, time)
                    self.live_end[access.root] = time
        self.last_access = dict(self.live_end)
        """Unlike `live_end`, this is not extended for the inputs of a register accumulator's
        kernel.
        """
        self.accumulators: dict[SSAValue, int] = {}
        """Maps each register accumulator to the time of the last of the three steps that use it."""
        if IN_REGISTERS in getattr(block.get_toplevel_object(), "attributes", ()):
            for time in range(2, len(self.steps)):
                if root := find_register_accumulator(
                    [
                        (candidate.op, candidate.nest)
                        for candidate in self.steps[time - 2 : time + 1]
                    ]
                ):
                    self._mark_register_accumulator(root, time)

    def _mark_register_accumulator(self, root: SSAValue, last_time: int) -> None:
        """Counts no memory for `root`, and keeps its kernel's inputs live until `last_time`."""
        self.accumulators[root] = last_time
        if root in self.buffer_bytes:
            self.buffer_bytes[root] = 0
        for time in last_time - 2, last_time - 1:
            self.steps[time] = replace(
                self.steps[time], final_destination=self.steps[last_time].output_root
            )
            for read in {
                access.root for access in self.steps[time].accesses
            } & self.live_end.keys():
                self.live_end[read] = max(self.live_end[read], last_time)

    def get_alias_class(self, root: SSAValue) -> SSAValue | None:
        """Returns `root` if it is private, or else None, since all other buffers may alias each
        other.
        """
        return root if root in self.private else None

    def collect_written_alias_classes(self, step: BlockStep) -> set[SSAValue | None]:
        """Returns the alias classes that `step` may write. An opaque op may write any non-private
        buffer.
        """
        opaque = step.nest is None and not isinstance(step.op, cf.AssertOp | memref.LoadOp)
        return {self.get_alias_class(a.root) for a in step.accesses if a.writes} | (
            {None} if opaque else set()
        )

    def compute_live_bytes(self) -> NDArray[np.float64]:
        """Returns the total size of the live buffers at each step."""
        deltas = np.zeros(len(self.steps) + 1)
        for root, first in self.live_start.items():
            deltas[first] += self.buffer_bytes[root]
            deltas[self.live_end[root] + 1] -= self.buffer_bytes[root]
        return np.cumsum(deltas[:-1])

    def _create_step(self, op: Operation) -> BlockStep | None:
        """Returns the step for `op`, or None for an allocation, global, view or pure op."""
        nest = None if op.results else self.rewriter.get_nest(op)
        if nest is not None:
            nest = self._resolve_views(nest)
            accesses = [
                _create_access(read.source, read.indices, True, False) for read in nest.reads
            ]
            accesses += [
                _create_access(gather.source, None, True, False) for gather in nest.gathers
            ]
            for output_index, output in enumerate(nest.outputs):
                accesses.append(
                    _create_access(
                        output.destination,
                        output.indices,
                        nest.reads_accumulator(output_index),
                        True,
                    )
                )
            return BlockStep(op, nest, tuple(accesses))
        if type(op) in (memref.AllocOp, memref.GetGlobalOp) or is_view(op):
            return None
        if op.results and is_pure(op) and not op.regions:
            return None
        used = (
            v for inner in walk_ops(op) for v in inner.operands if isinstance(v.type, MemRefType)
        )
        writes = not isinstance(op, func.ReturnOp | memref.LoadOp)
        return BlockStep(
            op, None, tuple(_create_access(v, None, True, writes) for v in dict.fromkeys(used))
        )

    def _resolve_views(self, nest: Nest[Size]) -> Nest[Size]:
        """Returns `nest` with accesses to views rewritten to their roots, where possible."""

        def resolve_read(expression: Expression) -> Expression:
            if not isinstance(expression, Read) or not is_view(expression.source.owner):
                return expression
            access = expression.source, expression.indices
            while source_access := self.rewriter.resolve_view_access(*access):
                access = source_access
            return (
                Read(*access)
                if access[0] is find_view_root(access[0]) and _has_strides(access[0])
                else expression
            )

        sources = (
            *(o.destination for o in nest.outputs),
            *(operand.source for operand in nest.reads),
        )
        if not any(is_view(operand.owner) for operand in sources):
            return nest
        outputs = []
        for output in (nest := nest.rewrite_expressions(resolve_read)).outputs:
            destination = resolve_read(Read(output.destination, output.indices))
            assert isinstance(destination, Read)
            is_strided = all(
                index.strided_loop is not None or not index.terms for index in destination.indices
            )
            outputs.append(
                Output(destination.source, destination.indices, output.value)
                if is_strided
                else output
            )
        return Nest(nest.extents, tuple(outputs), nest.checks)

    def _is_block_local(self, value: SSAValue) -> bool:
        """Returns whether only this block's views, nests and return use `value`."""
        for user in walk_users_through_views(value):
            if is_view(user):
                if user.parent is not self.block:
                    return False
                continue
            enclosing_op = user if user.parent is self.block else user.parent_op()
            if enclosing_op is None or enclosing_op.parent is not self.block:
                return False
            if not isinstance(enclosing_op, func.ReturnOp) and (
                enclosing_op.results or not self.rewriter.get_nest(enclosing_op)
            ):
                return False
        return True


def fold_dims(rewriter: NestRewriter, block: Block) -> None:
    """Replaces each `memref.dim` of an allocation in `block` with the size that it was allocated
    with.

    The `memref.dim` would otherwise keep an allocation alive after it has been replaced.
    """
    for op in list(block.ops):
        if type(op) is not memref.DimOp or rewriter.sizes.infer_value(op.index).constant is None:
            continue
        if isinstance(find_view_root(op.source).owner, memref.AllocOp):
            rewriter.visit(op)
            op.result.replace_all_uses_with(
                rewriter.materialize_index(rewriter.sizes.infer_value(op.result))
            )
            block.erase_op(op)


def _create_access(
    value: SSAValue, indices: tuple[Index, ...] | None, reads: bool, writes: bool
) -> Access:
    """Returns an access to the root of `value`. `indices` are dropped if `value` is a view."""
    root = find_view_root(value)
    return Access(root, indices if root is value else None, reads, writes)


def _has_strides(value: SSAValue) -> bool:
    return isinstance(value.type, MemRefType) and value.type.get_strides() is not None


def _is_default_allocation(allocation: SSAValue) -> bool:
    """Returns whether `allocation` has no custom layout, attributes or extra alignment."""
    op, memref_type = allocation.owner, allocation.type
    assert isinstance(op, memref.AllocOp) and isinstance(memref_type, MemRefType)
    aligned = op.alignment is None or op.alignment.value.data <= DEFAULT_ALIGNMENT
    return aligned and not op.attributes and isinstance(memref_type.layout, NoneAttr)
