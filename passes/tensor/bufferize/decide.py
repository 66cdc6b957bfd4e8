"""In-place analysis, which chooses the operands that need a private buffer.

An op may write a view if all its roots are writable, and no tensor that overlaps it is read later.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from memplan.analysis.sizes.inference import Sizes
from memplan.dialects.locations import create_error_at, get_op_name
from memplan.dialects.structured import Structured, as_structured
from memplan.dialects.values import is_tensor
from memplan.interfaces.bufferizable import (
    BufferUse,
    find_writeback,
    find_writeback_source,
    get_buffer_use,
    get_destination_operands,
)
from memplan.interfaces.control_flow import Operand
from memplan.interfaces.view_like import ViewKind, get_view_kind
from memplan.passes.tensor.bufferize.uses import TensorUses, is_only_read
from memplan.passes.tensor.bufferize.views import READ_ONLY, AliasRegion


class ResultAliases(NamedTuple):
    """The buffers that a function's result may alias: those of `arguments`, and local ones."""

    arguments: list[int]
    local_roots: list[int]
    """The roots of the buffers that the function allocates, and `READ_ONLY` for any other memory.
    """


@dataclass
class Decisions:
    """The result of the in-place analysis of one function."""

    uses: TensorUses
    private: set[Operand] = field(default_factory=set)
    """Operands that are replaced by a new buffer with the same elements."""
    elided_copies: set[Operation] = field(default_factory=set)
    """Insertions whose source already occupies the destination, so no copy is needed."""
    invariant_arguments: set[SSAValue] = field(default_factory=set)
    """Loop arguments that are the same buffer on every iteration."""
    result_aliases: dict[int, ResultAliases] = field(default_factory=dict)


class InPlaceAnalysis:
    """Makes the in-place decisions for ops without control flow."""

    def __init__(self, function: func.FuncOp, sizes: Sizes) -> None:
        self.sizes = sizes
        self.uses = TensorUses(function)
        self.liveness = self.uses.liveness
        self.decisions = Decisions(self.uses, private=set(self.uses.fresh))
        self.views: dict[SSAValue, AliasRegion] = {}
        self.defined: set[AliasRegion] = set()
        self.next_root = READ_ONLY + 1
        self.writable: set[int] = set()
        self.shared_output_inserts: dict[int, list[Operation]] = {}
        """Maps the root of each `scf.forall` output to the ops that insert slices into it."""
        self._values_by_root: dict[int, list[SSAValue]] = defaultdict(list)
        self.to_tensor_ops: dict[int, Operation] = {}
        """Maps each root that is one of the program's memrefs to its `bufferization.to_tensor` op.
        """
        self.written_memrefs: set[int] = set()

    def create_view(self, writable: bool = True) -> AliasRegion:
        """Returns a view of a new root buffer."""
        root = self.next_root
        self.next_root += 1
        if writable:
            self.writable.add(root)
        return AliasRegion(frozenset([root]))

    def define(self, value: SSAValue, view: AliasRegion) -> None:
        """Records that `value` occupies `view`."""
        self.views[value] = view
        self.defined.add(view)
        if self.liveness.is_read(value):
            for root in view.roots & self.writable:
                self._values_by_root[root].append(value)

    def get_view(self, operand: Operand) -> AliasRegion:
        return self.views[operand.value]

    def make_private(self, operand: Operand) -> AliasRegion:
        """Marks `operand` as needing a new buffer, and returns the view of that buffer."""
        self.decisions.private.add(operand)
        return self.create_view()

    def overlaps_any(self, view: AliasRegion, others: Iterable[AliasRegion]) -> bool:
        return any(view.overlaps(other, self.sizes) for other in others)

    def has_live_alias(
        self, view: AliasRegion, op: Operation, is_live: Callable[[SSAValue], bool]
    ) -> bool:
        """Returns whether a value that satisfies `is_live` overlaps `view`.

        Values that are dead from `op` onward are pruned from the index.
        """
        for root in view.roots:
            aliases = self._values_by_root[root]
            for index in reversed(range(len(aliases))):
                if is_live(value := aliases[index]):
                    if self.views[value].overlaps(view, self.sizes):
                        return True
                elif self.liveness.is_dead_from(value, op):
                    del aliases[index]
        return False

    def may_write(self, view: AliasRegion, op: Operation) -> bool:
        """Returns whether `op` may write `view` in place without clobbering a live or read-only
        value.
        """

        def is_replaced(read: Operand) -> bool:
            """Returns whether `read` is the destination of an insertion that overwrites all of
            `view`.
            """
            if get_buffer_use(read.op) is not BufferUse.WRITES_SLICE or read.position != 1:
                return False
            return (
                self.get_view(read).apply_slice(read.op, self.sizes).enclosing_slices[-1]
                in view.enclosing_slices
            )

        return (
            view.roots <= self.writable
            and all(
                self._is_within_inserted_slice(view, root)
                for root in view.roots & self.shared_output_inserts.keys()
            )
            and not self.has_live_alias(
                view, op, lambda value: self.liveness.is_live_after(value, op, is_replaced)
            )
        )

    def _is_within_inserted_slice(self, view: AliasRegion, root: int) -> bool:
        """Returns whether `view` is within a slice that this `scf.forall` iteration inserts into
        `root`.
        """
        slices = (
            self._get_written_view(op, self.views[op.operands[1]])
            for op in self.shared_output_inserts[root]
        )
        return any(inserted.enclosing_slices[-1] in view.enclosing_slices for inserted in slices)

    def choose_writable_view(
        self, operand: Operand, others: Iterable[AliasRegion] = ()
    ) -> AliasRegion:
        """Returns the view of `operand` if its op may write it while using `others`, else a private
        one.
        """
        if operand not in self.uses.fresh:
            view = self.get_view(operand)
            is_disjoint = not (self.overlaps_any(view, others) or view.may_self_overlap(self.sizes))
            if is_disjoint and self.may_write(view, operand.op):
                return view
        return self.make_private(operand)

    def visit(self, op: Operation) -> None:
        match get_view_kind(op) or get_buffer_use(op):
            case BufferUse.ALLOCATES:
                self.define(op.results[0], self.create_view())
            case BufferUse.FOREIGN if all(map(is_tensor, op.results)) and not op.regions:
                for result in op.results:
                    self.define(result, self.create_view())
            case BufferUse.CONSTANT:
                self.define(op.results[0], AliasRegion(frozenset([READ_ONLY])))
            case ViewKind.CAST:
                self.define(op.results[0], self.views[op.operands[0]])
            case ViewKind.EXPAND | ViewKind.COLLAPSE:
                self.define(op.results[0], self.views[op.operands[0]].apply_reshape(op))
            case ViewKind.SLICE:
                self.define(op.results[0], self.views[op.operands[0]].apply_slice(op, self.sizes))
            case BufferUse.WRITES_ELEMENT:
                self.define(op.results[0], self.choose_writable_view(Operand(op, 1)))
            case BufferUse.WRITES_WHOLE if (to_tensor_op := find_writeback_source(op)) is not None:
                self._decide_write_back(to_tensor_op, op)
            case BufferUse.WRITES_SLICE | BufferUse.WRITES_WHOLE:
                for result in op.results:
                    self.define(result, self._decide_insertion(op))
            case BufferUse.WRITES_SHARED_SLICE:
                self._decide_source_copy(op, self.views[op.operands[1]])
            case BufferUse.FROM_BUFFER if find_writeback(op):
                self.define(op.results[0], self.create_view())
            case BufferUse.FROM_BUFFER:
                self.to_tensor_ops[self.next_root] = op
                self.define(op.results[0], self.create_view(writable=False))
            case BufferUse.TO_BUFFER:
                if not is_only_read(op.results[0]):
                    self.choose_writable_view(Operand(op, 0))
            case BufferUse.COMPUTES if nest := as_structured(op):
                self._decide_linalg_op(op, nest)
            case BufferUse.READS | BufferUse.READS_SHAPE:
                pass
            case _:
                problem = f"cannot bufferize {get_op_name(op)}: it is not a supported op on tensors"
                raise create_error_at(op, problem)

    def _decide_write_back(self, to_tensor_op: Operation, op: Operation) -> None:
        """Decides for `op`, which writes a tensor back to the memref that `to_tensor_op` read.

        The memref is updated in place, unless that would clobber a live value.
        """
        destination, source = self.views[to_tensor_op.results[0]], self.views[op.operands[0]]
        if source.is_same_as(destination):
            self.decisions.elided_copies.add(op)
        elif not self.may_write(destination, op):
            self.decisions.private.add(Operand(to_tensor_op, 0))
        elif source.overlaps(destination, self.sizes):
            self.make_private(Operand(op, 0))

    def _decide_linalg_op(self, op: Operation, nest: Structured) -> None:
        output_views: list[AliasRegion] = []
        for operand in get_destination_operands(op):
            output_views.append(
                self.choose_writable_view(
                    operand, [*output_views, *self._find_conflicting_inputs(nest, operand)]
                )
            )
        for result, view in zip(op.results, output_views):
            self.define(result, view)

    def _find_conflicting_inputs(self, nest: Structured, output: Operand) -> list[AliasRegion]:
        """Returns the input views that must not overlap `output`.

        An input is exempt if each of its elements is read once, just before the same element is
        written.
        """
        if output in self.uses.fresh:
            return []
        output_map, target = nest.maps[output.position], self.get_view(output)
        is_written_once = output_map.is_projected_permutation(True) and not output_map.unused_dims()
        return [
            self.views[value]
            for value, map in zip(nest.inputs, nest.maps)
            if is_tensor(value)
            and not (is_written_once and map == output_map and self.views[value].is_same_as(target))
        ]

    def _get_written_view(self, op: Operation, destination: AliasRegion) -> AliasRegion:
        """Returns the part of `destination` that the insertion or materialization `op` writes."""
        writes_whole = get_buffer_use(op) is BufferUse.WRITES_WHOLE
        return destination if writes_whole else destination.apply_slice(op, self.sizes)

    def _decide_insertion(self, op: Operation) -> AliasRegion:
        """Decides whether `op` updates its destination in place, and returns the view of its
        result.
        """
        target = Operand(op, 1)
        if target in self.uses.fresh:
            return self.make_private(target)
        destination = self.get_view(target)
        written = self._get_written_view(op, destination)
        if self._writes_memref(op, destination):
            self.written_memrefs |= destination.roots
        elif not written.is_same_as(self.views[op.operands[0]]) and not self.may_write(written, op):
            return self.make_private(target)
        self._decide_source_copy(op, destination)
        return destination

    def _decide_source_copy(self, op: Operation, destination: AliasRegion) -> None:
        """Elides the copy of a source that is already in position, or privatizes one that overlaps
        it.
        """
        source, written = self.views[op.operands[0]], self._get_written_view(op, destination)
        if source.is_same_as(written):
            self.decisions.elided_copies.add(op)
        elif source.overlaps(written, self.sizes):
            self.make_private(Operand(op, 0))

    def _writes_memref(self, op: Operation, view: AliasRegion) -> bool:
        """Returns whether `op` materializes into a tensor of a writable memref, which writes that
        memref.
        """
        source_ops = [self.to_tensor_ops.get(root) for root in view.roots]
        writes_whole = get_buffer_use(op) is BufferUse.WRITES_WHOLE
        return writes_whole and all(o and "writable" in o.properties for o in source_ops)
