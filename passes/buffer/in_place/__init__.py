"""The `in-place` pass: reuses a dead input's buffer for a result, and eliminates copies."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from memplan.analysis.nests.expressions import Expression, Read
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.views import find_view_root
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.symbols import collect_function_definitions
from memplan.dialects.values import get_element_type, get_memory_space
from memplan.passes.buffer.deallocations import detach_deallocations
from memplan.passes.buffer.in_place.coalescing import (
    CoalescingGroup,
    Interference,
    Offsets,
    RegionAccess,
    compute_region_access,
    is_box_inside,
)
from memplan.passes.buffer.in_place.declared_pairs import coalesce_declared_pairs
from memplan.passes.buffer.steps import Access, BlockSchedule, BlockStep, fold_dims
from memplan.passes.checking.validate_rewrites import validate_rewrite
from memplan.passes.cleanup import run_cse_and_dce, walk_code_blocks
from memplan.passes.nest_rewriter import NestRewriter
from memplan.passes.nest_writer import emit_nest

# Limits on the ratio of a host buffer's size to that of a buffer embedded in it. The first is
# accepted whatever the peak; the second applies if other ops also read the embedded buffer.
_ALWAYS_ACCEPTED_GROWTH = 1.25
_MAX_SHARED_GROWTH = 1.75


@dataclass(frozen=True)
class InPlace(ModulePass):
    """Coalesces two allocations that an elementwise op or a copy accesses at the same indices."""

    name = "in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with detach_deallocations(op):
            for block in (
                block
                for function in collect_function_definitions(op)
                for block in walk_code_blocks(function)
            ):
                coalesce_declared_pairs(block)
            with validate_rewrite(self.name, op):
                for function in collect_function_definitions(op):
                    while _coalesce_buffers(function):
                        pass


def _coalesce_buffers(function: FuncOp) -> bool:
    """Coalesces buffers in `function` once, and returns whether the IR changed.

    One merge may enable another, so the caller repeats it until a fixed point.
    """
    rewriter = NestRewriter()
    for block in walk_code_blocks(function):
        fold_dims(rewriter, block)
        _Coalescer(rewriter, block).run()
    run_cse_and_dce(function)
    return rewriter.erased_count > 0


class _Coalescer:
    """Merges the private allocations of a block into coalescing groups, and rewrites the block."""

    def __init__(self, rewriter: NestRewriter, block: Block) -> None:
        self.rewriter = rewriter
        self.program = program = BlockSchedule(rewriter, block)
        self.live_bytes_by_time = program.compute_live_bytes()
        self.removed_copy_times: set[int] = set()
        self.groups = {
            root: CoalescingGroup(
                root, {root: self._create_zero_offsets(root)}, [], root in program.returned, False
            )
            for root in program.live_start
            if root in program.private
        }
        for time, step in enumerate(program.steps):
            for access in step.accesses:
                if group := self.groups.get(access.root):
                    group.region_accesses.append(
                        compute_region_access(rewriter, time, step, access)
                    )
                    group.requires_exact_shape |= access.indices is None or not all(
                        index.has_nonnegative_terms for index in access.indices
                    )
            # The fused kernel still reads the operands of the previous two steps.
            if time in program.accumulators.values():
                for root in dict.fromkeys(
                    a.root for s in program.steps[time - 2 : time] for a in s.accesses
                ):
                    if group := self.groups.get(root):
                        full_read = Access(root, None, reads=True, writes=False)
                        group.region_accesses.append(
                            compute_region_access(rewriter, time, step, full_read)
                        )

    def run(self) -> None:
        # Equal shapes come first, so that a whole in-place chain can then be embedded in a padded
        # buffer.
        for embedding in (False, True):
            for time, step in enumerate(self.program.steps):
                is_candidate = step.nest and (
                    step.nest.copied_read if embedding else step.nest.elementwise
                )
                if is_candidate and time not in self.removed_copy_times:
                    self._coalesce_at(time, step, embedding)
        self._rewrite_block()

    def _create_zero_offsets(self, root: SSAValue) -> Offsets:
        return tuple(Size.from_value(0) for _ in self.rewriter.sizes.infer_shape(root))

    def _coalesce_at(self, time: int, step: BlockStep, embedding: bool) -> None:
        """Tries to merge the group of the output of `step` with the group of one of its inputs.

        `embedding` allows the smaller buffer to be placed inside a larger one.
        """
        *inputs, output = step.accesses
        target = self.groups.get(output.root)
        if target is None:
            return
        written = compute_region_access(self.rewriter, time, step, output).shift_by(
            target.members[output.root]
        )
        for access in inputs:
            source = self.groups.get(access.root)
            if (
                source is None
                or source is target
                or access.root in self.program.accumulators
                or get_element_type(access.root) != get_element_type(output.root)
                or get_memory_space(access.root) != get_memory_space(output.root)
            ):
                continue
            read = compute_region_access(self.rewriter, time, step, access).shift_by(
                source.members[access.root]
            )
            if read.index_pattern is not None and read.index_pattern == written.index_pattern:
                is_copy = bool(step.nest and step.nest.copied_read)
                if self._try_merge(source, read, target, written, is_copy, embedding):
                    return

    def _try_merge(
        self,
        source: CoalescingGroup,
        read: RegionAccess,
        target: CoalescingGroup,
        written: RegionAccess,
        is_copy: bool,
        embedding: bool,
    ) -> bool:
        """Merges the groups `source` and `target` if that is safe, and returns whether it did.

        The groups are aligned so that the accesses `read` and `written` coincide. If `is_copy` is
        set, the step that makes these accesses becomes redundant and is marked for removal.
        """
        rewriter = self.rewriter
        shapes = rewriter.sizes.infer_shape(source.host), rewriter.sizes.infer_shape(target.host)
        is_same_shape = source.host.type == target.host.type and shapes[0] == shapes[1]
        if is_same_shape:
            source_moves = len(source.region_accesses) < len(target.region_accesses)
        else:
            source_moves = rewriter.estimate_bytes(source.host) < rewriter.estimate_bytes(
                target.host
            )
        guest, host = (source, target) if source_moves else (target, source)
        guest_access, host_access = (read, written) if source_moves else (written, read)
        offsets = tuple(
            host_range[0] - guest_range[0]
            for guest_range, host_range in zip(guest_access.box, host_access.box)
        )
        guest_box = tuple(
            (offset, offset + size)
            for offset, size in zip(offsets, rewriter.sizes.infer_shape(guest.host))
        )
        host_box = tuple(
            (Size.from_value(0), size) for size in rewriter.sizes.infer_shape(host.host)
        )
        if (source.is_returned and target.is_returned) or not is_box_inside(
            rewriter, guest_box, host_box
        ):
            return False
        if not is_same_shape and not (
            embedding and self._should_embed(guest, host, offsets, read.time)
        ):
            return False
        shifted_accesses = [
            region_access.shift_by(offsets) for region_access in guest.region_accesses
        ]
        region_accesses = (
            (shifted_accesses, host.region_accesses)
            if source_moves
            else (host.region_accesses, shifted_accesses)
        )
        if Interference(rewriter, host_access if is_copy else None).has_conflict(*region_accesses):
            return False
        for group in guest, host:
            self._update_live_bytes(group, -1)
        host.merge(guest, offsets)
        host.requires_exact_shape |= guest.requires_exact_shape
        if is_copy:
            self.removed_copy_times.add(read.time)
            host.region_accesses = [
                region_access
                for region_access in host.region_accesses
                if region_access.time != read.time
            ] or [host_access]
        self._update_live_bytes(host, 1)
        self.groups |= dict.fromkeys(guest.members, host)
        return True

    def _update_live_bytes(self, group: CoalescingGroup, sign: int) -> None:
        """Adds (`sign` 1) or subtracts (`sign` -1) the size of `group` over its live range."""
        size = 0 if group.is_returned else self.rewriter.estimate_bytes(group.host)
        self.live_bytes_by_time[
            group.region_accesses[0].time : group.region_accesses[-1].time + 1
        ] += sign * size

    def _should_embed(
        self, guest: CoalescingGroup, host: CoalescingGroup, offsets: Offsets, time: int
    ) -> bool:
        """Returns whether placing `guest` inside `host` at `offsets` is legal and profitable.

        The host must then be live as long as the guest, which may cost more memory than the copy at
        `time` did.
        """
        sizes = self.rewriter.sizes
        is_known_at_entry = all(
            map(sizes.is_argument_derived, (*offsets, *sizes.infer_shape(host.host)))
        )
        if guest.requires_exact_shape or guest.is_returned or not is_known_at_entry:
            return False
        guest_bytes, host_bytes = (
            self.rewriter.estimate_bytes(group.host) for group in (guest, host)
        )
        if host.is_returned or host_bytes <= guest_bytes * _ALWAYS_ACCEPTED_GROWTH:
            return True
        write_times = {
            region_access.time for region_access in guest.region_accesses if region_access.writes
        }
        has_other_readers = any(
            region_access.time != time and region_access.time not in write_times
            for region_access in guest.region_accesses
        )
        if has_other_readers and host_bytes > guest_bytes * _MAX_SHARED_GROWTH:
            return False  # a copy can be streamed, and a long-lived host cannot
        before = self.live_bytes_by_time[
            guest.region_accesses[0].time : host.region_accesses[0].time
        ]
        after = self.live_bytes_by_time[
            host.region_accesses[-1].time + 1 : guest.region_accesses[-1].time + 1
        ]
        peak_bytes = max(before.max(initial=0), after.max(initial=0))
        return peak_bytes + host_bytes - guest_bytes <= self.live_bytes_by_time[time]

    def _rewrite_block(self) -> None:
        """Gives each merged group one buffer, redirects accesses and erases redundant copies."""
        rewriter, program = self.rewriter, self.program
        buffers: dict[CoalescingGroup, SSAValue] = {}
        for op in list(program.block.ops):
            # The buffer is allocated at the position of the group's earliest member.
            earliest = op.results[0] if op.results else None
            group = self.groups.get(earliest) if earliest else None
            if earliest is None or group is None or len(group.members) == 1 or group in buffers:
                continue
            rewriter.visit(op)
            shape = rewriter.sizes.infer_shape(group.host)
            buffers[group] = earliest
            if earliest.type != group.host.type or rewriter.sizes.infer_shape(earliest) != shape:
                buffers[group] = rewriter.allocate(group.host.type, shape)
                buffers[group].name_hint = earliest.name_hint
        merged_roots = {member for group in buffers for member in group.members}
        for time, step in enumerate(program.steps):
            if time in self.removed_copy_times:
                rewriter.visit(step.op)
                rewriter.erase(step.op)
            elif step.nest and any(
                find_view_root(operand) in merged_roots for operand in step.op.operands
            ):
                self._rewrite_step(step, buffers)
        for group, buffer in buffers.items():
            for member in group.members:
                if member is not buffer and member.type == buffer.type:
                    member.replace_all_uses_with(buffer)

    def _rewrite_step(self, step: BlockStep, buffers: dict[CoalescingGroup, SSAValue]) -> None:
        """Re-emits the nest of `step` so that it accesses each group's buffer in `buffers`."""
        rewriter, nest = self.rewriter, step.nest
        assert nest is not None
        rewriter.visit(step.op)

        def redirect_read(expression: Expression) -> Expression:
            group = self.groups.get(expression.source) if isinstance(expression, Read) else None
            if group not in buffers:
                return expression
            assert isinstance(expression, Read) and group is not None
            offsets = (
                Index.from_offset(rewriter.materialize_size(offset))
                for offset in group.members[expression.source]
            )
            return Read(
                buffers[group], tuple(i + offset for i, offset in zip(expression.indices, offsets))
            )

        emit_nest(rewriter, nest.rewrite_accesses(redirect_read))
        rewriter.erase(step.op)
