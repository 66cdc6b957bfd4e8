"""The steps of a block to tile, with alias and memory-space queries on their buffers.

A step is an op that accesses memory, a time is the index of a step, and a root is the buffer that
underlies any views. A root is in `private` if it is a `memref.alloc` with the default layout and
alignment and no attributes, which only this block's views, nests and return use. No other root
aliases a private one.
"""

from functools import cached_property
from typing import override

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.traits import SymbolTable

from memplan.analysis.nests.expressions import Accumulator, Expression, Read
from memplan.analysis.nests.lifting import lift_op
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.views import find_view_root, get_argument_attribute_names
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.locations import create_error_at, format_location, get_op_name
from memplan.dialects.memory import PARAM
from memplan.dialects.spaces import infer_allocation_space
from memplan.dialects.structured import as_structured
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_element_type
from memplan.errors import DoesNotFitError
from memplan.interfaces.behaviour import Regions, behaviour_of
from memplan.interfaces.control_flow import Control, is_control
from memplan.interfaces.footprint import element_bytes
from memplan.passes.buffer.steps import BlockSchedule
from memplan.passes.nest_rewriter import NestRewriter

_MAX_PARALLEL_ITERATIONS = 1 << 20


class UncheckedSizeRewriter(NestRewriter):
    """Also lifts ops whose operand sizes are not provably equal. The tiled code checks them."""

    def lift(self, op: Operation) -> Nest[Size] | None:
        if (lifted_op := lift_op(op)) is None or op.results:
            return None
        buffers = (*op.operands, *(gather.source for gather in lifted_op.nest.gathers))
        types = [value.type for value in buffers if isinstance(value.type, MemRefType)]
        is_strided = all(
            element_bytes(t.element_type) and t.get_strides() is not None for t in types
        )
        return lifted_op.build_nest(self.sizes.infer_dim) if is_strided else None


class Program(BlockSchedule):
    """A `BlockSchedule` with the nests that must be tiled into the memory space `space`."""

    def __init__(self, rewriter: NestRewriter, block: Block, space: str) -> None:
        super().__init__(rewriter, block)
        self.space = space
        self.nests: dict[int, Nest[Size]] = {}
        """The nests of the steps to tile, by time."""
        self.hosts: dict[SSAValue, SSAValue] = {}
        """Maps a renamed buffer (see `can_rename`) to the new buffer that later transfers access.
        """
        for time, step in enumerate(self.steps):
            in_scratchpad = [self.is_in_scratchpad(access.root) for access in step.accesses]
            is_copy = isinstance(step.op, memref.CopyOp)
            # An untiled copy is correct where its operands overlap, and a tiled one is not.
            if all(in_scratchpad) or (
                is_copy and (any(in_scratchpad) or self.may_alias(*step.op.operands))
            ):
                continue
            if step.nest is not None:
                self.nests[time] = step.nest
            elif as_structured(step.op):
                problem = (
                    "expected strided operands, outputs at plain loops, and a body of scalar ops"
                )
                raise create_error_at(step.op, f"{step.op.name} cannot be tiled: {problem}")

    @override
    def _resolve_views(self, nest: Nest[Size]) -> Nest[Size]:
        """Resolves views to their roots, except for a strided output, since a tile of its root
        would also store the elements between the strides.
        """
        rooted = _replace_output_reads(super()._resolve_views(nest))
        outputs = (
            output
            if all(index.loop is not None or not index.terms for index in output.indices)
            else original._replace(value=output.value)
            for original, output in zip(nest.outputs, rooted.outputs)
        )
        return Nest(rooted.extents, tuple(outputs), rooted.checks)

    @cached_property
    def parallel_loops(self) -> list[Operation]:
        """The parallel loops around the block, innermost first. Each iteration needs separate
        tiles.
        """
        loops, op = [], self.block.parent_op()
        while op is not None and not isinstance(op, func.FuncOp):
            if behaviour_of(op).regions is Regions.PARALLEL:
                loops.append(op)
            op = op.parent_op()
        return loops

    @cached_property
    def runs(self) -> dict[SSAValue, range]:
        """The values of each induction variable of `parallel_loops`."""
        ranges, sizes = {}, self.rewriter.sizes
        for loop in self.parallel_loops:
            for induction_variable in loop.regions[0].block.args:
                span = sizes.compute_interval(sizes.infer_value(induction_variable))
                if not is_control(loop, Control.PARALLEL_LOOP) or not span.is_within(
                    0, _MAX_PARALLEL_ITERATIONS
                ):
                    problem = (
                        f"each run of {get_op_name(loop)} needs tiles, and the runs cannot be "
                        "counted"
                    )
                    raise DoesNotFitError(
                        f"space '{self.space}' does not fit: {problem}", format_location(loop)
                    )
                ranges[induction_variable] = range(int(span.high_or_inf) + 1)
        return ranges

    def is_in_scratchpad(self, buffer: SSAValue) -> bool:
        buffer_type, owner = buffer.type, find_view_root(buffer).owner
        defining_op = owner if isinstance(owner, Operation) else self.block.parent_op()
        return (
            isinstance(buffer_type, MemRefType)
            and defining_op is not None
            and infer_allocation_space(defining_op, buffer_type) == self.space
        )

    def must_stay_unfused(self, time: int) -> bool:
        """Returns whether step `time` accesses a scratchpad buffer directly, and so cannot be
        recomputed.
        """
        return any(self.is_in_scratchpad(access.root) for access in self.steps[time].accesses)

    def is_read_after(self, root: SSAValue, time: int) -> bool:
        """Returns whether `root` may be read after step `time`: it is not private, or a later step
        accesses it.
        """
        return root not in self.private or self.last_access[root] > time

    def is_written_before(self, root: SSAValue, time: int) -> bool:
        """Returns whether `root` may be written before step `time`: it is not private, or an
        earlier step accesses it.
        """
        return root not in self.private or self.live_start[root] < time

    def can_rename(self, root: SSAValue) -> bool:
        """Returns whether `root` can be renamed, that is, replaced by a new buffer from some step
        on.

        `root` must be private, and every access to it must be at known indices in a nest to tile.
        The pass replaces those nests with tiled code, whose transfers can use the new buffer
        instead.
        """
        uses = (
            (t, a) for t, step in enumerate(self.steps) for a in step.accesses if a.root is root
        )
        return root in self.private and all(
            t in self.nests and a.indices is not None for t, a in uses
        )

    def may_alias(self, one: SSAValue, other: SSAValue) -> bool:
        """Returns whether the buffers `one` and `other` may overlap. A private or constant root
        overlaps only itself.
        """
        roots = find_view_root(one), find_view_root(other)
        if (
            roots[0] is roots[1]
            or self.private.intersection(roots)
            or any(map(_is_constant, roots))
        ):
            return roots[0] is roots[1]
        identities = [_get_buffer_identity(root) for root in roots]
        has_allocation = any(
            isinstance(root.owner, memref.AllocOp | memref.AllocaOp) for root in roots
        )
        are_globals = (
            all(isinstance(name, Attribute) for name in identities)
            and identities[0] != identities[1]
        )
        return None in identities or not (has_allocation or are_globals)

    def compute_occupied_bytes(self, times: range, scratchpad_buffers: list[SSAValue]) -> int:
        """Returns the total bytes of the existing `scratchpad_buffers` that are live during
        `times`.
        """
        live = (
            buffer
            for buffer in scratchpad_buffers
            if buffer not in self.live_start
            or buffer.owner.parent is not self.block
            or (self.live_start[buffer] <= times[-1] and times[0] <= self.live_end[buffer])
        )
        return sum(map(self.rewriter.estimate_bytes, live))


def get_element_width(buffer: SSAValue) -> int:
    """Returns the size of an element of `buffer` in bytes."""
    return element_bytes(get_element_type(buffer)) or 1


def _replace_output_reads(nest: Nest[Size]) -> Nest[Size]:
    """Returns `nest` with each read of the output element replaced by its `Accumulator` value."""
    output_reads = (Read(output.destination, output.indices) for output in nest.outputs)
    replacements: dict[Expression, Expression] = {
        read: Accumulator(n) for n, read in enumerate(output_reads)
    }
    return nest.rewrite_expressions(lambda expression: replacements.get(expression, expression))


def _get_buffer_identity(root: SSAValue) -> object:
    """Returns the symbol or value that identifies `root`, or None if it may alias any buffer."""
    if isinstance(root.owner, memref.GetGlobalOp):
        return root.owner.name_
    is_allocation = isinstance(root.owner, memref.AllocOp | memref.AllocaOp)
    return root if is_allocation or get_argument_attribute_names(root) is not None else None


def _is_constant(root: SSAValue) -> bool:
    if isinstance(root.owner, memref.GetGlobalOp):
        definition = SymbolTable.lookup_symbol(root.owner, root.owner.name_)
        return definition is not None and "constant" in definition.properties
    return PARAM in (get_argument_attribute_names(root) or ())


def collect_scratchpad_buffers(function: func.FuncOp, program: Program) -> list[SSAValue]:
    """Returns the allocations and globals of `function` that are already in the scratchpad."""
    allocation_types = memref.AllocOp | memref.AllocaOp | memref.GetGlobalOp
    buffers = (op.results[0] for op in walk_ops(function) if isinstance(op, allocation_types))
    return list(filter(program.is_in_scratchpad, buffers))
