"""Converts streamed loops back to ops on whole buffers, so they can be retiled for a lower limit.

An untiled op is the op of the first iteration, with its tiled loop extended to cover all
iterations. The IR does not record which loops `stream` created, so the validator decides.
"""

from collections.abc import Collection, Container
from contextlib import suppress
from functools import reduce

from xdsl.dialects import func, memref, scf
from xdsl.dialects.builtin import IndexType, MemRefType, ModuleOp, NoneAttr
from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.nests.expressions import CapturedValue, Expression, Read
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.views import find_view_root
from memplan.analysis.sizes.algebra import AtomFunction
from memplan.analysis.sizes.polynomial import Atom, Size
from memplan.dialects.values import get_element_type, get_memory_space, get_shape
from memplan.errors import MemplanError
from memplan.passes.buffer.steps import Access, BlockSchedule, BlockStep
from memplan.passes.checking.validate_rewrites import validate_rewrite
from memplan.passes.cleanup import run_cse_and_dce
from memplan.passes.nest_rewriter import NestRewriter
from memplan.passes.nest_writer import emit_nest
from memplan.passes.shaped_ops import to_static_shape


class _NotStreamed(Exception):
    """Raised for a loop that `stream` did not create, or that has changed since."""


def untile(module: ModuleOp, function: func.FuncOp) -> None:
    """Untiles all the streamed loops of `function`, or none if validation fails.

    They are validated together, as the validator cannot track a buffer that another loop uses.
    """
    block = function.body.blocks[0]
    loops: list[Operation] = []
    untiled_by_tile_op: dict[Operation, Operation] = {}
    for loop in [op for op in block.ops if isinstance(op, scf.ForOp) and not op.results]:
        with suppress(_NotStreamed):
            untiled_by_tile_op |= _Untiler(loop).emit_untiled_ops()
            loops.append(loop)
    all_ops, untiled = list(block.ops), set(untiled_by_tile_op.values())

    def reset_block_ops(excluded_ops: Container[Operation]) -> None:
        for op in list(block.ops):
            op.detach()
        block.add_ops(op for op in all_ops if op not in excluded_ops)

    discarded_ops: Collection[Operation] = loops
    reset_block_ops(excluded_ops=loops)
    try:
        with validate_rewrite("stream", module):  # as if the pass made the loops from the whole ops
            reset_block_ops(excluded_ops=untiled)
            for tile, op in untiled_by_tile_op.items():
                tile.location = op.location  # by which the validator pairs them
    except MemplanError:
        discarded_ops = untiled
    reset_block_ops(excluded_ops=discarded_ops)
    for op in discarded_ops:
        op.erase()
    run_cse_and_dce(function)


class _Untiler:
    """Recovers the tiled loop of each step in a streamed `scf.for`, and emits the untiled ops."""

    def __init__(self, loop: scf.ForOp) -> None:
        self.loop, self.rewriter = loop, NestRewriter()
        self.sizes = self.rewriter.sizes
        induction_variable = self.sizes.infer_value(loop.body.block.args[0]).atom
        if induction_variable is None or self.sizes.infer_value(loop.step) != 1:
            raise _NotStreamed
        self.induction_variable: Atom = induction_variable
        self.halos: dict[SSAValue, SSAValue] = {}
        self.steps = self._collect_steps(loop.body.block)
        self.axes: dict[SSAValue, int] = {}
        """Maps each window to the axis along which it slides."""
        self.tiled_loops: dict[BlockStep, int] = {}
        for _ in self.steps:
            for step in reversed(self.steps):
                self._find_tiled_loop(step)
            if len(self.tiled_loops) == len(self.steps):
                return
        raise _NotStreamed

    def emit_untiled_ops(self) -> dict[Operation, Operation]:
        """Emits the untiled ops before the loop, and returns them keyed by their tiled ops."""
        extents = [self._compute_untiled_extents(step) for step in self.steps]
        self.rewriter.visit(self.loop)
        buffers = {window: self._allocate_untiled_buffer(window, extents) for window in self.axes}

        def untile_expression(expression: Expression) -> Expression:
            if isinstance(expression, CapturedValue) and self.loop.is_ancestor(
                expression.value.owner
            ):
                return CapturedValue(
                    self.rewriter.materialize_index(
                        self._evaluate_at_first_iteration(self.sizes.infer_value(expression.value))
                    )
                )
            if not isinstance(expression, Read):
                return expression
            source, first_row = buffers.get(expression.source, (expression.source, 0))
            indices, sliding = [], self.axes.get(expression.source)
            for axis, index in enumerate(expression.indices):
                offset = self._compute_first_offset(index) - first_row * (axis == sliding)
                indices.append(
                    Index(index.terms) + Index.from_offset(self.rewriter.materialize_size(offset))
                )
            return Read(source, tuple(indices))

        ops = {}
        for step, shape in zip(self.steps, extents):
            nest = _get_nest(step).rewrite_accesses(untile_expression)
            self.rewriter.origin = step.op
            ops[step.op] = emit_nest(self.rewriter, Nest(shape, nest.outputs, nest.checks))
        return ops

    def _collect_steps(self, block: Block) -> list[BlockStep]:
        """Returns the nests of `block` and of its `scf.if` guards, and records the halo copies."""
        steps = []
        for step in BlockSchedule(self.rewriter, block).steps:
            if isinstance(step.op, memref.CopyOp):  # `stream` copies only halos
                window, halo = sorted(map(find_view_root, step.op.operands), key=self._is_outer)
                if len(get_shape(window)) != len(get_shape(halo)):
                    raise _NotStreamed
                self.halos[window] = halo
            elif isinstance(step.op, scf.IfOp) and not step.op.false_region.blocks:
                steps += self._collect_steps(step.op.true_region.block)
            elif step.nest and self._is_separable(step.nest):
                steps.append(step)
            elif not isinstance(step.op, scf.YieldOp):
                raise _NotStreamed
        return steps

    def _is_separable(self, nest: Nest[Size]) -> bool:
        """Returns whether the only loop-defined values that `nest` uses are windows and indices."""
        accesses = (
            *nest.reads,
            *(Read(access.destination, access.indices) for access in nest.outputs),
        )
        inner = [access.source for access in accesses if not self._is_outer(access.source)]
        scalars = [
            expression.value
            for expression in nest.expressions
            if isinstance(expression, CapturedValue)
        ]
        return (
            all(isinstance(source.owner, memref.AllocOp) for source in inner)
            and all(self._is_outer(gather.source) for gather in nest.gathers)
            and all(self._is_outer(scalar) or scalar.type == IndexType() for scalar in scalars)
        )

    def _is_outer(self, value: SSAValue) -> bool:
        """Returns whether `value` is defined outside the loop."""
        return not self.loop.is_ancestor(value.owner)

    def _is_loop_variant(self, size: Size) -> bool:
        return self.induction_variable in size.collect_transitive_atoms()

    def _find_loop_variant_index(self, access: Access) -> Index | None:
        """Returns the index of `access` that advances with the loop, or None."""
        indices = access.indices or ()
        if access.root in self.axes:
            return indices[self.axes[access.root]]
        offsets = ((index, self.rewriter.offset_to_size(index.offset)) for index in indices)
        return next((index for index, offset in offsets if self._is_loop_variant(offset)), None)

    def _find_tiled_loop(self, step: BlockStep) -> None:
        """Infers the tiled loop of `step` from a loop-variant index, and its windows' axes."""
        nest, output = _get_nest(step), step.accesses[-1]
        tiles_reduction = (
            self._is_outer(output.root) and self._find_loop_variant_index(output) is None
        )
        for index in filter(None, map(self._find_loop_variant_index, reversed(step.accesses))):
            if loops := [
                loop for loop in sorted(index.loops) if (loop in nest.reductions) == tiles_reduction
            ]:
                self.tiled_loops.setdefault(step, max(loops, key=index.get_coefficient))
        for access in step.accesses if step in self.tiled_loops else ():
            for axis, index in enumerate(access.indices or ()):
                if self.tiled_loops[step] in index.loops and not self._is_outer(access.root):
                    self.axes.setdefault(access.root, axis)

    def _compute_untiled_extents(self, step: BlockStep) -> tuple[Size, ...]:
        """Returns the extents of `step`, with its tiled loop extended over all iterations."""
        loop, extents = self.tiled_loops[step], list(_get_nest(step).extents)
        for access in step.accesses:
            index = self._find_loop_variant_index(access)
            if not self._is_outer(access.root) and access.root not in self.axes:
                raise _NotStreamed
            if index is not None and index.get_coefficient(loop) > 0:
                row = self.rewriter.offset_to_size(index.offset)
                row += Size.from_value(self.induction_variable) * self._compute_slide_rate(
                    access.root
                )
                completed_rows = (row - self._evaluate_at_first_iteration(row)).divide_exactly(
                    index.get_coefficient(loop)
                )
                if completed_rows is not None:
                    extents[loop] = self._evaluate_at_last_iteration(
                        _get_nest(step).extents[loop] + completed_rows
                    )
        if extents[loop] == _get_nest(step).extents[loop] or any(
            map(self._is_loop_variant, extents)
        ):
            raise _NotStreamed
        return tuple(extents)

    def _compute_slide_rate(self, buffer: SSAValue) -> Size:
        """Returns the rows by which `buffer` slides per iteration, or 0 if it is not a window."""
        if buffer not in self.axes:
            return Size.from_value(0)
        axis, halo = self.axes[buffer], self.halos.get(buffer)
        return self.sizes.infer_dim(buffer, axis) - (
            self.sizes.infer_dim(halo, axis) if halo else 0
        )

    def _allocate_untiled_buffer(
        self, window: SSAValue, extents: list[tuple[Size, ...]]
    ) -> tuple[SSAValue, Size]:
        """Allocates a buffer for all rows of `window` that the untiled ops access, and returns it
        with the row of `window` at which it starts.
        """
        axis, algebra = self.axes[window], self.sizes.algebra
        rows = [
            (access.indices[axis], shape)
            for step, shape in zip(self.steps, extents)
            for access in step.accesses
            if access.root is window and access.indices
        ]
        spans = [
            (Index(row.terms).compute_bounds(shape), self._compute_first_offset(row))
            for row, shape in rows
        ]
        if not all(span for span, _ in spans):
            raise _NotStreamed
        first = reduce(algebra.make_min, (span[0] + offset for span, offset in spans if span))
        last = reduce(algebra.make_max, (span[1] + offset for span, offset in spans if span))
        shape = list(map(self._evaluate_at_first_iteration, self.sizes.infer_shape(window)))
        shape[axis] = last - first + 1
        assert isinstance(window.owner, Operation)
        self.rewriter.origin = window.owner
        memref_type = MemRefType(
            get_element_type(window), to_static_shape(shape), NoneAttr(), get_memory_space(window)
        )
        buffer = self.rewriter.allocate(memref_type, shape)
        buffer.name_hint = window.name_hint
        return buffer, first

    def _compute_first_offset(self, index: Index) -> Size:
        return self._evaluate_at_first_iteration(self.rewriter.offset_to_size(index.offset))

    def _evaluate_at_first_iteration(self, size: Size) -> Size:
        return self.sizes.substitute(
            size, {self.induction_variable: self.sizes.infer_value(self.loop.lb)}
        )

    def _evaluate_at_last_iteration(self, end: Size) -> Size:
        """Returns `end` in the last iteration, taking a `min` with an invariant limit to be that
        limit.
        """

        def resolve_clamp(atom: Atom) -> Size:
            invariant_operands = [
                operand for operand in atom.operands if not self._is_loop_variant(operand)
            ]
            return (
                invariant_operands[0]
                if atom.meaning is AtomFunction.MIN and len(invariant_operands) == 1
                else Size.from_value(atom)
            )

        last = self.sizes.infer_value(self.loop.ub) - 1
        return self.sizes.substitute(
            end.substitute_atoms(resolve_clamp), {self.induction_variable: last}
        )


def _get_nest(step: BlockStep) -> Nest[Size]:
    assert step.nest is not None
    return step.nest
