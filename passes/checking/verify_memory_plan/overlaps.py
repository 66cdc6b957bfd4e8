"""Checks that each tensor lies within its storage, and overlaps no live tensor."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from memplan.analysis.sizes.upper_bounds import FRAME_SIZE
from memplan.dialects.locations import (
    create_error_at,
    format_location,
    format_value_name,
    get_op_name,
)
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp, KillObjectOp, get_donated_type
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.behaviour import Regions
from memplan.interfaces.footprint import buffer_bytes, element_alignment
from memplan.passes.checking.verify_memory_plan.alignment import TensorRequirements
from memplan.passes.checking.verify_memory_plan.escapes import (
    Escapes,
    ImplicitUse,
    LivenessWithEscapes,
)
from memplan.passes.checking.verify_memory_plan.extents import (
    Extent,
    Occupancy,
    compute_residue,
    compute_tensor_extent,
    evaluate_bytes,
    merge_into_frame,
    translate_to_caller,
)
from memplan.passes.checking.verify_memory_plan.points_to import Origin, PointsTo
from memplan.passes.checking.verify_memory_plan.proofs import Prover
from memplan.passes.checking.verify_memory_plan.reachability import ReachabilityMarks

Footprint = dict[int, list[Extent]]
"""The byte ranges that a function accesses in each storage argument, by argument index."""

_METADATA_ONLY_OPS = (KillObjectOp.name, "memref.dim", "memref.rank")


class OverlapChecker(LivenessWithEscapes):
    """Checks the placements of one function.

    A tensor's bytes are live from its `alloc_tensor` to the last use of any value that may alias
    it.
    """

    def __init__(
        self,
        points_to: PointsTo,
        escapes: Escapes,
        footprints: Mapping[FuncOp, Footprint],
        alignments: TensorRequirements,
        prover: Prover,
    ) -> None:
        super().__init__(points_to, escapes)
        self._prover = prover
        self._placements: dict[Hashable, list[tuple[SSAValue, Extent]]] = {}
        self._occupancy: defaultdict[SSAValue, Occupancy] = defaultdict(Occupancy)
        self._occupants: dict[Extent, Origin] = {}
        self._marks = ReachabilityMarks[Hashable](self._get_tracked_sources, self._update_occupancy)
        self._footprint: Footprint = defaultdict(list)
        for op in self.behaviours:
            if isinstance(op, AllocTensorOp):
                extent = compute_tensor_extent(op, prover.sizes, alignments.get(op, ()))
                self._add_placements(op, op.tensor, [(op.storage, [extent])])
        for call, callee in points_to.calls.items():
            callee_footprint = footprints.get(callee, {}).items()
            operand_extents = [
                (
                    call.operands[index],
                    [translate_to_caller(call, extent, prover.sizes) for extent in extents],
                )
                for index, extents in callee_footprint
            ]
            self._add_placements(call, call, operand_extents)
        # The placed tensors and calls, and every value that may refer to one. Only these are
        # tracked.
        self._placement_aliases = set(points_to.iter_referrers(self._placements))

    def check(self) -> Footprint:
        """Raises an error for an unsafe placement, or returns the function's footprint."""
        for argument in self.points_to.function.args:
            _check_donated(argument)
        if self._placements:
            self.walk(self.points_to.function.body)
        size_ops = [op for op in self.behaviours if FRAME_SIZE in op.attributes]
        declared_sizes = [
            evaluate_bytes(size, self._prover.sizes) for op in size_ops for size in op.results
        ]
        return {
            index: merge_into_frame(extents, declared_sizes, self._prover)
            for index, extents in self._footprint.items()
        }

    def _add_placements(
        self, op: Operation, origin: Origin, operand_extents: list[tuple[SSAValue, list[Extent]]]
    ) -> None:
        """Records the extents that `op` places in its storage operands, and checks their bounds."""
        placements: list[tuple[SSAValue, Extent]] = []
        for operand, extents in operand_extents:
            storages = self.points_to.find_storages(operand)
            new_placements = [
                (s, extent) for s in sorted(storages, key=format_value_name) for extent in extents
            ]
            for storage, extent in new_placements:
                self._check_fits(op, storage, extent)
                for other_storage, other in placements:
                    if other_storage is storage and not extent.is_disjoint_from(
                        other, self._prover
                    ):
                        raise create_error_at(
                            op, f"{extent} overlaps {other} in {format_value_name(storage)}"
                        )
                if isinstance(storage, BlockArgument):
                    self._footprint[storage.index].append(extent)
            placements += new_placements
        if shared := [
            placement for placement in placements if not _is_exclusive_to(placement[0], op)
        ]:
            self._placements[origin] = shared
            self._occupants |= {extent: origin for _, extent in shared}

    def _check_fits(self, op: Operation, storage: SSAValue, extent: Extent) -> None:
        """Raises an error unless `extent` is provably within `storage` and aligned."""
        defining_op, name = storage.owner, format_value_name(storage)
        if isinstance(defining_op, AllocStorageOp):
            size, storage_alignment = (
                evaluate_bytes(defining_op.size, self._prover.sizes),
                defining_op.alignment.value.data,
            )
        elif buffer_type := get_donated_type(storage):
            size, storage_alignment = (
                buffer_bytes(buffer_type) or 0,
                element_alignment(buffer_type.element_type),
            )
        else:  # a storage argument is checked in the caller
            return
        if not self._prover.prove_less_equal(0, extent.start):
            raise create_error_at(op, f"{extent} may start before its storage {name}")
        if not extent.is_below(size, self._prover):
            amount = f" of {size} bytes" if isinstance(size, int) else ""
            raise create_error_at(op, f"{extent} may overrun its storage {name}{amount}")
        for offset, alignment in extent.alignments:
            if (
                alignment > storage_alignment
                or compute_residue(offset, alignment, self._prover) != 0
            ):
                raise create_error_at(op, f"{extent} may be misaligned: it needs {alignment} bytes")

    def get_tracked_operands(self, op: Operation) -> Iterable[SSAValue]:
        if op.name in _METADATA_ONLY_OPS:
            return ()
        return [value for value in op.operands if value in self._placement_aliases]

    def on_liveness_change(self, value: Hashable, is_live: bool) -> None:
        if is_live:
            self._marks.mark(value)

    def _get_tracked_sources(self, node: Hashable) -> list[Origin]:
        sources = (
            node.origins if isinstance(node, ImplicitUse) else self.points_to.sources.get(node, ())
        )
        return [source for source in sources if source in self._placement_aliases]

    def _update_occupancy(self, node: Hashable, is_marked: bool) -> None:
        for storage, extent in self._placements.get(node, ()):
            occupancy = self._occupancy[storage]
            (occupancy.add if is_marked else occupancy.remove)(extent)

    def on_live_out(self, op: Operation) -> None:
        super().on_live_out(op)
        if op.regions and self.behaviours[op].regions in (Regions.CONCURRENT, Regions.PARALLEL):
            self._check_concurrent_regions(op)

    def on_live_in(self, op: Operation) -> None:
        super().on_live_in(op)
        for storage, extent in self._get_placements(op):
            # clears a stale mark early, which avoids a search
            self._marks.find_live_referrer(self._occupants[extent], self.live)
            while other := self._occupancy[storage].find_overlap(extent, self._prover):
                if live_value := self._marks.find_live_referrer(self._occupants[other], self.live):
                    raise create_error_at(
                        op, self._format_overlap(storage, extent, other, live_value)
                    )

    def _get_placements(self, op: Operation) -> list[tuple[SSAValue, Extent]]:
        return self._placements.get(op.tensor if isinstance(op, AllocTensorOp) else op, [])

    def _check_concurrent_regions(self, op: Operation) -> None:
        """Raises an error if concurrent regions of `op` place overlapping tensors, regardless of
        liveness.
        """
        occupancy: defaultdict[SSAValue, Occupancy] = defaultdict(Occupancy)
        for region in op.regions:
            placements = [
                (inner, storage, extent)
                for inner in walk_ops(region)
                for storage, extent in self._get_placements(inner)
                if not op.is_ancestor(storage.owner)
            ]
            for inner, storage, extent in placements:
                is_parallel = self.behaviours[op].regions is Regions.PARALLEL
                if is_parallel and not extent.is_disjoint_from(extent, self._prover):
                    runs = f"the simultaneous runs of {get_op_name(op)}"
                    raise create_error_at(inner, f"{extent} overlaps itself: {runs} all place it")
                if other := occupancy[storage].find_overlap(extent, self._prover):
                    context = f"in another region of {get_op_name(op)}, which runs at the same time"
                    raise create_error_at(inner, f"{extent} overlaps {other} {context}")
            for _, storage, extent in placements:
                occupancy[storage].add(extent)

    def _format_overlap(
        self, storage: SSAValue, extent: Extent, other: Extent, value: Hashable
    ) -> str:
        """Returns the message that `extent` overlaps `other`, which the live `value` refers to."""
        user = self.live[value]
        user_description = (
            f"{get_op_name(user)}{f' at {location}' if (location := format_location(user)) else ''}"
        )
        if isinstance(value, SSAValue):
            alias = (
                "" if format_value_name(value) == other.name else f" as {format_value_name(value)}"
            )
            reason = f"{user_description} still needs{alias}"
        else:
            reason = f"{user_description} may still hold"
        overlapped = "itself from an earlier iteration" if other is extent else str(other)
        return f"{extent} overlaps {overlapped} in {format_value_name(storage)}, which {reason}"


def _check_donated(storage: BlockArgument) -> None:
    """Checks that the first use of a donated `storage` is the tensor with the caller's data, at
    offset 0.
    """
    if not (buffer_type := get_donated_type(storage)):
        return
    uses = (op for op in walk_ops(storage.block) if storage in op.operands)
    first = next(uses, storage.block.parent_op())
    is_contents = isinstance(first, AllocTensorOp) and (first.offset, first.tensor.type) == (
        0,
        buffer_type,
    )
    if first and not (is_contents and first.parent is storage.block):
        problem = (
            f"expected the first use of {format_value_name(storage)} to place its "
            f"{buffer_type} at offset 0"
        )
        raise create_error_at(first, problem)


def _is_exclusive_to(storage: SSAValue, op: Operation) -> bool:
    """Returns whether each execution of `op` has its own `storage`, which no other op uses."""
    if not isinstance(storage.owner, AllocStorageOp) or storage.owner.parent is not op.parent:
        return False
    return all(
        use.operation is op or use.operation.name == KillObjectOp.name for use in storage.uses
    )
