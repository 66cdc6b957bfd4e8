"""The `order` pass: reorders independent ops to minimize the peak of live bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from memplan.analysis.symbols import collect_function_definitions
from memplan.passes.buffer.steps import BlockSchedule, BlockStep
from memplan.passes.checking.validate_rewrites import validate_rewrite
from memplan.passes.cleanup import walk_code_blocks
from memplan.passes.effects import collect_live_ins
from memplan.passes.nest_rewriter import NestRewriter

_BEAM_WIDTH = 16
_MAX_BRANCHING_FACTOR = 16


@dataclass(frozen=True)
class Order(ModulePass):
    """Reorders linalg ops, never across another op with effects. A tie keeps the original order."""

    name = "order"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewriters = {function: NestRewriter() for function in collect_function_definitions(op)}
        blocks = [
            (function_rewriter, block)
            for f, function_rewriter in rewriters.items()
            for block in walk_code_blocks(f)
        ]
        reorderings = [
            (*rewriter_and_block, moves)
            for rewriter_and_block in blocks
            if (moves := _find_reorderings(BlockSchedule(*rewriter_and_block)))
        ]
        if not reorderings:
            return
        with validate_rewrite(self.name, op):
            for rewriter, block, moves in reorderings:
                while moves:
                    for old, new in moves:
                        _reorder_steps(old, new)
                    moves = _find_reorderings(BlockSchedule(rewriter, block))


def _find_reorderings(
    program: BlockSchedule,
) -> list[tuple[Sequence[BlockStep], Sequence[BlockStep]]]:
    """Returns (current order, new order) for each run of nests whose peak can be reduced."""
    reorderings: list[tuple[Sequence[BlockStep], Sequence[BlockStep]]] = []
    for movable, group in groupby(enumerate(program.steps), key=lambda pair: bool(pair[1].nest)):
        times, steps = zip(*group)
        if movable and len(steps) > 2:
            units = [list(unit) for _, unit in groupby(steps, key=lambda step: step.unit)]
            if order := _OrderSearch(program, units, times[0], times[-1]).find_better_order():
                reorderings.append((steps, [step for unit in order for step in units[unit]]))
    return reorderings


class _SearchState(NamedTuple):
    """A prefix of a schedule, with its peak, its live bytes at the end and the units ready next."""

    peak_bytes: int
    live_bytes: int
    order: tuple[int, ...]
    scheduled_mask: int
    """Has bit `i` set if unit `i` is in `order`."""
    ready: tuple[int, ...]


class _OrderSearch:
    """A beam search over the prefixes of valid orders.

    A unit is a list of steps that move together. Sets of units are bit masks. `first_time` and
    `last_time` are the times of the first and last step being reordered.
    """

    def __init__(
        self, program: BlockSchedule, units: list[list[BlockStep]], first_time: int, last_time: int
    ) -> None:
        user_masks: dict[SSAValue, int] = {}
        self.predecessor_masks = [0] * len(units)
        self.successors: list[list[int]] = [[] for _ in units]
        self._find_dependences(program, units)
        roots = [
            list(
                dict.fromkeys(
                    a.root for s in unit for a in s.accesses if a.root in program.buffer_bytes
                )
            )
            for unit in units
        ]
        for unit_index, used in enumerate(roots):
            for root in used:
                user_masks[root] = user_masks.get(root, 0) | 1 << unit_index
        self.allocated_by_unit = [
            [
                (user_masks[r], program.buffer_bytes[r])
                for r in used
                if program.live_start[r] >= first_time
            ]
            for used in roots
        ]
        self.freed_by_unit = [
            [
                (user_masks[r], program.buffer_bytes[r])
                for r in used
                if program.live_end[r] <= last_time
            ]
            for used in roots
        ]
        live_bytes = sum(
            program.buffer_bytes[r]
            for r, start_time in program.live_start.items()
            if start_time < first_time <= program.live_end[r]
        )
        self.initial_state = _SearchState(
            0,
            live_bytes,
            (),
            0,
            tuple(n for n, mask in enumerate(self.predecessor_masks) if not mask),
        )

    def _find_dependences(self, program: BlockSchedule, units: list[list[BlockStep]]) -> None:
        """Fills `predecessor_masks` and `successors` from the conflicting accesses of `units`."""
        last_writer: dict[SSAValue | None, int] = {}
        readers: dict[SSAValue | None, list[int]] = {}
        for unit_index, unit in enumerate(units):
            for access in (access for step in unit for access in step.accesses):
                key = program.get_alias_class(access.root)
                earlier = [
                    last_writer.get(key, unit_index),
                    *(readers.pop(key, ()) if access.writes else ()),
                ]
                for other in earlier:
                    if other != unit_index and not self.predecessor_masks[unit_index] >> other & 1:
                        self.predecessor_masks[unit_index] |= 1 << other
                        self.successors[other].append(unit_index)
                if access.writes:
                    last_writer[key] = unit_index
                else:
                    readers.setdefault(key, []).append(unit_index)

    def find_better_order(self) -> tuple[int, ...] | None:
        """Returns an order of the units with a lower peak than the original one, or None."""
        original = self.initial_state
        for unit in range(len(self.predecessor_masks)):
            original = self._schedule_unit(original, unit)
        best = self._search(None)
        if best.peak_bytes >= original.peak_bytes:
            return None
        least_changed = self._search(best.peak_bytes)
        return least_changed.order if least_changed.peak_bytes <= best.peak_bytes else best.order

    def _search(self, target_peak: int | None) -> _SearchState:
        """Returns the complete schedule with the lowest peak found.

        If `target_peak` is set, returns the schedule closest to the original order that meets it.
        """
        beam = [self.initial_state]
        for _ in self.predecessor_masks:
            states = [
                self._schedule_unit(s, unit)
                for s in beam
                for unit in s.ready[:_MAX_BRANCHING_FACTOR]
            ]
            if target_peak is None:
                states.sort()
            else:
                states.sort(key=lambda state: (max(state.peak_bytes, target_peak), state.order))
            distinct: dict[int, _SearchState] = {}
            for state in states:
                distinct.setdefault(state.scheduled_mask, state)
            beam = list(distinct.values())[:_BEAM_WIDTH]
        return beam[0]

    def _schedule_unit(self, state: _SearchState, unit: int) -> _SearchState:
        """Returns the state that results from appending `unit` to the schedule in `state`."""
        scheduled_mask = state.scheduled_mask | 1 << unit
        bytes_during = state.live_bytes + sum(
            size for users, size in self.allocated_by_unit[unit] if not users & state.scheduled_mask
        )
        bytes_after = bytes_during - sum(
            size for users, size in self.freed_by_unit[unit] if not users & ~scheduled_mask
        )
        newly_ready = [
            other
            for other in self.successors[unit]
            if not self.predecessor_masks[other] & ~scheduled_mask
        ]
        ready = sorted([*(other for other in state.ready if other != unit), *newly_ready])
        return _SearchState(
            max(state.peak_bytes, bytes_during),
            bytes_after,
            (*state.order, unit),
            scheduled_mask,
            tuple(ready),
        )


def _reorder_steps(old_order: Sequence[BlockStep], new_order: Sequence[BlockStep]) -> None:
    """Moves the ops of `old_order` into `new_order`.

    The views, allocations and size computations between them move to just before their first use.
    """
    end = old_order[-1].op.next_op
    assert end is not None and end.parent is not None
    unplaced_ops: dict[Operation, None] = {}
    op: Operation | None = old_order[0].op
    while op is not None and op is not end:
        unplaced_ops[op], op = None, op.next_op
    for next_to_place in [*(step.op for step in new_order), *unplaced_ops]:
        pending = [next_to_place]
        while pending:
            current = pending[-1]
            owners = (
                [value.owner for value in collect_live_ins(current)]
                if current in unplaced_ops
                else []
            )
            if missing := [o for o in owners if isinstance(o, Operation) and o in unplaced_ops]:
                pending += reversed(missing)
            elif unplaced_ops.pop(pending.pop(), False) is None:
                current.detach()
                end.parent.insert_op_before(current, end)
