"""Multi-buffering: replaces a loop-carried allocation with a fixed set of rotating slots.

The slots are allocated before the loop. Each value that may refer to a slot gets a companion value
with the slot's index, and each iteration selects a slot whose index no live value has. One slot
more than there are such values is therefore enough, however branches and selects forward the
buffers. The loop's initial buffers also serve as slots.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.builder import Builder
from xdsl.dialects import arith
from xdsl.dialects.builtin import NoneAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint

from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.liveness.timeline import Scope
from memplan.analysis.nests.views import find_view_root
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.attributes import OFFSET
from memplan.dialects.values import get_defining_block
from memplan.interfaces.control_flow import find_incoming_operands
from memplan.passes.planning import placing
from memplan.passes.planning.ownership.joins import add_parallel_join
from memplan.passes.planning.requests import Request

_NO_SLOT = -1


@dataclass
class Rotation:
    """The decision to multi-buffer the allocation `request`, which `loop` carries."""

    request: Request
    loop: Scope
    adopted: list[SSAValue]
    """Buffers allocated before the loop that are reused as slots."""
    live_values: list[SSAValue]
    """The values that may refer to a slot when the next slot is selected."""
    representatives: dict[SSAValue, SSAValue]
    """Maps each value that needs a slot index to the value whose index it shares."""
    viewed: Sequence[Request] = ()
    """Adopted buffers that become views. Non-empty if one has another shape, so that all slots are
    byte buffers.
    """

    @property
    def new_slot_count(self) -> int:
        return max(0, len(self.live_values) + 1 - len(self.adopted))


class RotationPlanner:
    """Plans the rotations of one function. All must be planned before any is applied."""

    def __init__(self, lifetimes: Lifetimes, sizes: Sizes) -> None:
        self._lifetimes = lifetimes
        self._timeline = lifetimes.timeline
        self._sizes = sizes
        self._adopted: set[SSAValue] = set()

    def plan_rotation(self, request: Request, loop: Scope) -> Rotation | None:
        """Returns a rotation of `request` in `loop` that uses only new slots.

        Returns None if the buffer passes through an op whose data flow cannot be tracked.
        """
        return self._build_rotation(request, loop, [])

    def try_adopt_buffers(
        self, baseline: Rotation, candidates: Mapping[SSAValue, Request]
    ) -> Rotation:
        """Returns a rotation that reuses some of `candidates` as slots, or `baseline` if that saves
        no slot.
        """
        alias_sources = self._lifetimes.aliases.sources
        entering = dict.fromkeys(
            find_view_root(s)
            for value in baseline.representatives
            for s in alias_sources.get(value, ())
        )
        adopted = [
            s for s in entering if s in candidates and self._can_adopt(baseline, candidates[s])
        ]
        rotation = (
            self._build_rotation(baseline.request, baseline.loop, adopted) if adopted else None
        )
        if rotation is None or rotation.new_slot_count >= baseline.new_slot_count:
            return baseline
        self._adopted.update(adopted)
        if not all(
            self._is_interchangeable(baseline.request, candidates[value]) for value in adopted
        ):
            rotation.viewed = [candidates[value] for value in adopted]
        return rotation

    def _can_adopt(self, rotation: Rotation, candidate: Request) -> bool:
        """Returns whether the buffer `candidate` can serve as a slot of `rotation`."""
        request = rotation.request
        return (
            candidate.value not in self._adopted
            and not self._lifetimes.is_retained_before(candidate.value, rotation.loop.end)
            and candidate.op.parent is rotation.loop.op.parent
            and self._lifetimes.find_carrying_loop(candidate.op) is None
            and (self._is_interchangeable(request, candidate) or _can_fit_in(candidate, request))
            and (candidate.space, candidate.alignment) == (request.space, request.alignment)
            and OFFSET not in candidate.op.attributes
        )

    def _is_interchangeable(self, request: Request, other: Request) -> bool:
        is_equal = (other.type, other.dynamic_sizes) == (request.type, request.dynamic_sizes)
        return is_equal and placing.can_hoist_with_same_type(request, self._sizes)

    def _build_rotation(
        self, request: Request, loop: Scope, adopted: list[SSAValue]
    ) -> Rotation | None:
        """Returns the rotation of `request` that reuses `adopted`, or None if an alias cannot be
        tracked.
        """
        aliases, origins = self._lifetimes.aliases, [request.value, *adopted]
        tracked = aliases.find_descendants(
            origins, lambda v: self._timeline.get_definition_step(v) < loop.end
        )
        live = [value for value in tracked if self._is_live_at(value, request.op)]
        representatives: dict[SSAValue, SSAValue] = {}
        for value in sorted(
            aliases.find_ancestors(live, tracked.__contains__),
            key=self._timeline.get_definition_step,
        ):
            if value in origins or find_incoming_operands(value):
                representatives[value] = value
            elif (source := self._find_unique_source(value, tracked)) and source in representatives:
                representatives[value] = representatives[source]
            else:
                return None
        representatives = _merge_congruent_joins(representatives)
        live_values = list(dict.fromkeys(representatives[value] for value in live))
        return Rotation(request, loop, adopted, live_values, representatives)

    def _find_unique_source(
        self, value: SSAValue, tracked: Collection[SSAValue]
    ) -> SSAValue | None:
        """Returns the single `tracked` operand that `value` aliases, or None if there is no such
        operand.
        """
        tracked_sources = {
            source for source in self._lifetimes.aliases.sources[value] if source in tracked
        }
        op = value.owner
        is_view_like = (
            isinstance(op, Operation) and not op.regions and tracked_sources <= {*op.operands}
        )
        return tracked_sources.pop() if is_view_like and len(tracked_sources) == 1 else None

    def _is_live_at(self, value: SSAValue, op: Operation) -> bool:
        """Returns whether `value` is defined before `op` and may be used after it."""
        definition_step, step = (
            self._timeline.get_definition_step(value),
            self._timeline.get_step(op),
        )
        if definition_step > step or value.owner is op or not self._is_visible(value, op):
            return False
        for user in self._lifetimes.collect_users(value):
            last_step = self._timeline.compute_use_end(definition_step, user)
            # A loop's initial value is live inside the loop only through the loop's block argument.
            is_enclosing_user = user.is_ancestor(op) and last_step == self._timeline.get_end_step(
                user
            )
            is_forwarded = any(
                source is value for _, source in self._timeline.get_behaviour(user).forwards
            )
            if last_step > step and not (
                is_enclosing_user
                and is_forwarded
                and not self._is_in_inner_loop(definition_step, user)
            ):
                return True
        return False

    def _is_in_inner_loop(self, definition_step: int, user: Operation) -> bool:
        """Returns whether `user` is inside a loop that starts after `definition_step`."""
        return any(
            scope.repeats and scope.start > definition_step
            for scope in self._timeline.walk_scopes(user)
        )

    def _is_visible(self, value: SSAValue, op: Operation) -> bool:
        """Returns whether the block that defines `value` dominates `op`."""
        defining_block, block = get_defining_block(value), op.parent
        while block is not None and block.parent is not defining_block.parent:
            block = block.parent_block()
        return (
            block is not None
            and self._timeline.find_common_dominator([defining_block, block]) is defining_block
        )


def _can_fit_in(request: Request, container: Request) -> bool:
    """Returns whether `request` is no larger than `container`, with the same attributes and
    identity layout.
    """
    is_compatible = (
        request.type.layout == container.type.layout == NoneAttr()
        and request.op.attributes == container.op.attributes
    )
    return (
        is_compatible
        and isinstance(request.size, int)
        and isinstance(container.size, int)
        and request.size <= container.size
    )


def _merge_congruent_joins(representatives: dict[SSAValue, SSAValue]) -> dict[SSAValue, SSAValue]:
    """Returns `representatives` with congruent join values mapped to one representative.

    This is optimistic value numbering: joins with the same owner are assumed equal until their
    incoming values differ. A buffer and the token of its transfer, for example, share one slot.
    """
    incoming = {
        v: [o.value for o in find_incoming_operands(v) or ()]
        for v, representative in representatives.items()
        if v is representative
    }
    labels: dict[SSAValue, Hashable] = {v: v.owner if incoming[v] else v for v in incoming}
    while True:
        leader_by_label: dict[Hashable, SSAValue] = {}
        leaders = {
            value: leader_by_label.setdefault(label, value) for value, label in labels.items()
        }
        merged = {
            value: leaders[representative] for value, representative in representatives.items()
        }
        labels = {v: (leaders[v], *map(merged.get, operands)) for v, operands in incoming.items()}
        if len(set(labels.values())) == len(leader_by_label):
            return merged


def apply_rotation(rotation: Rotation, sizes: Sizes, constants: SizeWriter) -> None:
    """Allocates the slots of `rotation`, and replaces its allocation with the selection of a free
    slot.

    `constants` emits constants at the start of the function.
    """
    request = rotation.request
    before_loop = placing.create_writer_before(rotation.loop.op, sizes)
    if rotation.viewed:
        writers = [placing.create_writer_before(adopted.op, sizes) for adopted in rotation.viewed]
        writers += [before_loop] * rotation.new_slot_count
        slots = [
            placing.allocate_bytes(request, Size.from_value(request.size or 0), writer)
            for writer in writers
        ]
    else:
        new_slots = (
            placing.emit_hoisted_allocation(request, sizes, before_loop)
            for _ in range(rotation.new_slot_count)
        )
        slots = [*rotation.adopted, *new_slots]
    slot_indices = {value: constants.write(index) for index, value in enumerate(rotation.adopted)}
    no_slot = constants.write(_NO_SLOT)
    joins = [
        v
        for v, representative in rotation.representatives.items()
        if v is representative and find_incoming_operands(v)
    ]
    for join in joins:
        if join not in slot_indices:
            slot_indices |= _add_slot_index(join, no_slot)
    used_indices = [slot_indices[value] for value in rotation.live_values]
    slot, slot_indices[request.value] = _emit_slot_selection(
        request.op, slots, used_indices, constants
    )
    for join in joins:
        for old, new in zip(
            find_incoming_operands(join) or (), find_incoming_operands(slot_indices[join]) or ()
        ):
            if old.value in rotation.representatives:
                new.op.operands[new.position] = slot_indices[rotation.representatives[old.value]]
    if not rotation.viewed:
        placing.replace_by_hoisted_allocation(request, sizes, slot)
    for viewed, byte_buffer in (
        (*zip(rotation.viewed, slots), (request, slot)) if rotation.viewed else ()
    ):
        placing.replace_by_view(viewed, byte_buffer, constants.write(0))


def _add_slot_index(join: SSAValue, no_slot: SSAValue) -> dict[SSAValue, SSAValue]:
    """Adds a slot index beside `join`, with `no_slot` as each incoming value.

    Returns a map from each affected join value to its index value.
    """
    added: dict[SSAValue, SSAValue]
    if isinstance(select := join.owner, arith.SelectOp):
        slot_index = arith.SelectOp(select.cond, no_slot, no_slot)
        added = {join: Builder(InsertPoint.after(select)).insert(slot_index).result}
    else:
        added = add_parallel_join(join, no_slot)
    for slot_index in added.values():
        slot_index.name_hint = "slot"
    return added


def _emit_slot_selection(
    op: Operation, slots: list[SSAValue], used_indices: list[SSAValue], constants: SizeWriter
) -> tuple[SSAValue, SSAValue]:
    """Emits, before `op`, the selection of the first of `slots` whose index is not in
    `used_indices`.

    Returns that slot and its index.
    """
    builder = Builder(InsertPoint.before(op))

    def insert_op(new_op: Operation) -> SSAValue:
        new_op.location = op.location
        return builder.insert(new_op).results[0]

    slot, slot_index = slots[len(used_indices)], constants.write(len(used_indices))
    for index in reversed(range(len(used_indices))):
        differs = [
            insert_op(arith.CmpiOp(other, constants.write(index), "ne")) for other in used_indices
        ]
        is_free = reduce(lambda a, b: insert_op(arith.AndIOp(a, b)), differs)
        slot = insert_op(arith.SelectOp(is_free, slots[index], slot))
        slot_index = insert_op(arith.SelectOp(is_free, constants.write(index), slot_index))
    return slot, slot_index
