"""The backtracking loop of the exact search, in the subset of Python that numba compiles.

Buffers are placed from the bottom up. Each has a `candidate_offset`: the lowest offset above the
placed buffers that it conflicts with. A decision selects a buffer below which no other can be
placed. It either places the buffer at its candidate offset or *defers* it, which requires it to lie
on a buffer that is not yet placed.

The search is complete: if any placement fits, then so does one in which no buffer can move down and
interchangeable buffers are ordered by rank.
"""

from typing import Any, NamedTuple

OPEN, DEFERRED, PLACED = range(3)
RUNNING, SOLVED, REFUTED, RESTART = range(4)
# Indices into `State.registers`.
DEPTH, TRAIL, MEMBERS, STEPS, FAILURES_LEFT, CEILING, LOWEST_FIRST = range(7)
# Columns of `State.decisions`.
_BUFFER, _TRAIL_LENGTH, _START, _END, _IS_DEFERRED = range(5)
_FAILURE_WEIGHT = 16
_NONE = -1
_INFINITY = 1 << 62


class State(NamedTuple):
    """The search state: arrays for numba, or memoryviews of the same arrays for the interpreter."""

    registers: Any
    # For each buffer:
    size: Any
    alignment: Any
    lower: Any
    upper: Any
    first_span: Any
    conflicts: Any  # A row of flags: whether it is live at the same time as each other buffer.
    swap_class: Any  # Adjacent buffers of the same class are interchangeable.
    rank: Any
    max_offset: Any  # The highest allowed offset.
    candidate_offset: Any
    status: Any
    min_offset: Any  # The candidate offset, or more if the buffer is deferred.
    members: Any  # The current component's unplaced buffers, by start time.
    by_min_offset: Any  # All buffers, nearly sorted by descending `min_offset`.
    # For each span:
    span_lower: Any
    span_upper: Any
    # For each section:
    floor: Any
    unplaced: Any  # bytes
    choices: Any
    first_choice: Any
    failure_weight: Any  # Grows when the section overflows.
    # Stacks:
    trail: Any  # Undo log. Rows: buffer, candidate offset, status.
    decisions: Any  # Rows: buffer, trail length, component start and end, is deferred.


def run_search(s: State, steps: int) -> int:
    """Searches for about `steps` steps and returns the outcome. Call again after RUNNING."""
    s.registers[STEPS] = 0
    while s.registers[STEPS] < steps:
        start, end = _select_component(s)
        if start == _NONE:
            return SOLVED
        failed = _propagate_buffer_bounds(s)
        if failed == _NONE:
            failed = _propagate_section_bounds(s, start, end)
        if failed == _NONE:
            _push_placement(s, _choose_buffer(s, start, end))
            continue
        if not _backjump(s, failed):
            return REFUTED
        s.registers[FAILURES_LEFT] -= 1
        if s.registers[FAILURES_LEFT] < 0:
            return RESTART
    return RUNNING


def _select_component(s: State) -> tuple[int, int]:
    """Fills `members` from the latest component with unplaced buffers, and returns its sections.

    Returns `(_NONE, _NONE)` if all buffers are placed.
    """
    depth = s.registers[DEPTH] - 1
    while True:
        start = s.decisions[depth, _START] if depth >= 0 else 0
        end = s.decisions[depth, _END] if depth >= 0 else len(s.floor)
        count = 0
        for b in range(len(s.size)):
            if s.status[b] != PLACED and start <= s.lower[b] < end:
                s.members[count] = b
                count += 1
        s.registers[MEMBERS] = count
        s.registers[STEPS] += 200 + 4 * (len(s.size) + end - start)
        if count:
            return start, end
        if depth < 0:
            return _NONE, _NONE
        while (
            depth >= 0 and start <= s.decisions[depth, _START] and s.decisions[depth, _END] <= end
        ):
            depth -= 1


def _propagate_buffer_bounds(s: State) -> int:
    """Updates `min_offset`. Returns a buffer that has no feasible offset, or `_NONE`."""
    members = s.members[: s.registers[MEMBERS]]
    level = _INFINITY  # The lowest unplaced buffer lies on no unplaced one, so it is open.
    for b in members:
        if s.status[b] == OPEN:
            level = min(level, s.candidate_offset[b])
    for b in members:
        min_offset = s.candidate_offset[b]
        if s.status[b] == DEFERRED:
            s.registers[STEPS] += len(members)
            bottom = top = _INFINITY
            for other in members:
                if s.conflicts[b, other]:
                    offset = max(s.candidate_offset[other], level)
                    bottom, top = min(bottom, offset), min(top, offset + s.size[other])
            if min_offset + s.size[b] <= bottom:  # It could move down to its candidate offset.
                return b
            min_offset = max(top, min_offset + 1)
            min_offset += -min_offset % s.alignment[b]
        if min_offset > s.max_offset[b]:
            return b
        s.min_offset[b] = min_offset
    return _NONE


def _propagate_section_bounds(s: State, start: int, end: int) -> int:
    """Updates `floor` and `unplaced` for the sections from `start` to `end`.

    Returns a buffer above whose `min_offset` the unplaced bytes do not fit, or `_NONE`.
    """
    _sort_by_min_offset(s)
    for section in range(start, end):
        s.unplaced[section] = 0
    for b in s.by_min_offset:
        if s.status[b] == PLACED or not start <= s.lower[b] < end:
            continue
        size, min_offset, overflows = s.size[b], s.min_offset[b], False
        available_bytes = s.registers[CEILING] - min_offset
        for span in range(s.first_span[b], s.first_span[b + 1]):
            s.registers[STEPS] += 10 + s.span_upper[span] - s.span_lower[span]
            for section in range(s.span_lower[span], s.span_upper[span]):
                s.floor[section] = min_offset
                s.unplaced[section] += size
                if s.unplaced[section] > available_bytes:
                    s.failure_weight[section] += _FAILURE_WEIGHT
                    overflows = True
        if overflows:
            return b
    return _NONE


def _sort_by_min_offset(s: State) -> None:
    """Uses insertion sort, because the order changes little between decisions."""
    order = s.by_min_offset
    for index in range(1, len(order)):
        b, hole = order[index], index
        while hole and s.min_offset[order[hole - 1]] < s.min_offset[b]:
            order[hole] = order[hole - 1]
            hole -= 1
        order[hole] = b
        s.registers[STEPS] += index - hole


def _choose_buffer(s: State, start: int, end: int) -> int:
    """Returns the best-ranked placeable buffer of the lowest or the most constrained section."""
    for section in range(start, end):
        s.choices[section] = 0
    for b in s.members[: s.registers[MEMBERS]]:
        if s.status[b] == OPEN:
            _add_choice_if_on_floor(s, b)
    chosen, best = _NONE, (_INFINITY, _INFINITY)
    for section in range(start, end):
        if s.choices[section]:
            slack = s.registers[CEILING] - s.floor[section] - s.unplaced[section]
            if s.registers[LOWEST_FIRST]:
                score = (s.floor[section], slack)
            else:
                branches = s.choices[section] + min(slack, 1)
                score = ((branches << 32) // (_FAILURE_WEIGHT + s.failure_weight[section]), 0)
            if score < best:
                chosen, best = s.first_choice[section], score
    return chosen


def _add_choice_if_on_floor(s: State, b: int) -> None:
    """Counts buffer `b` as a choice in its sections, unless another buffer could fit below it."""
    for span in range(s.first_span[b], s.first_span[b + 1]):
        for section in range(s.span_lower[span], s.span_upper[span]):
            if s.floor[section] < s.candidate_offset[b]:
                return
    for span in range(s.first_span[b], s.first_span[b + 1]):
        for section in range(s.span_lower[span], s.span_upper[span]):
            if not s.choices[section] or s.rank[b] < s.rank[s.first_choice[section]]:
                s.first_choice[section] = b
            s.choices[section] += 1


def _find_component(s: State, b: int) -> tuple[int, int]:
    """Returns the section range of the connected component of `members` that contains `b`."""
    start = end = 0
    for member in s.members[: s.registers[MEMBERS]]:
        if s.lower[member] >= end:
            if member > b:
                break
            start = s.lower[member]
        end = max(end, s.upper[member])
    return start, end


def _push_placement(s: State, b: int) -> None:
    """Places buffer `b` at its candidate offset, and raises the buffers that conflict with it."""
    start, end = _find_component(s, b)
    for column, value in enumerate((b, s.registers[TRAIL], start, end, 0)):
        s.decisions[s.registers[DEPTH], column] = value
    s.registers[DEPTH] += 1
    _update_buffer(s, b, s.candidate_offset[b], PLACED)
    top = s.candidate_offset[b] + s.size[b]
    for other in s.members[: s.registers[MEMBERS]]:
        if s.conflicts[b, other] and s.candidate_offset[other] < top:
            out_of_order = s.swap_class[other] == s.swap_class[b] and s.rank[other] < s.rank[b]
            _update_buffer(
                s, other, top + -top % s.alignment[other], DEFERRED if out_of_order else OPEN
            )


def _backjump(s: State, failed: int) -> bool:
    """Undoes the last placement that affects the buffer `failed`, and defers that buffer instead.

    Returns False if there is no such placement.
    """
    start, end = _find_component(s, failed)
    for depth in range(s.registers[DEPTH] - 1, -1, -1):
        if s.decisions[depth, _START] >= end or s.decisions[depth, _END] <= start:
            continue
        start, end = s.decisions[depth, _START], s.decisions[depth, _END]
        if s.decisions[depth, _IS_DEFERRED]:
            continue
        for entry in range(s.registers[TRAIL] - 1, s.decisions[depth, _TRAIL_LENGTH] - 1, -1):
            b = s.trail[entry, 0]
            s.candidate_offset[b], s.status[b] = s.trail[entry, 1], s.trail[entry, 2]
        s.registers[TRAIL], s.registers[DEPTH] = s.decisions[depth, _TRAIL_LENGTH], depth + 1
        s.decisions[depth, _IS_DEFERRED] = 1
        b = s.decisions[depth, _BUFFER]
        for equivalent in range(len(s.size)):
            if (
                s.swap_class[equivalent] == s.swap_class[b]
                and s.size[equivalent] == s.size[b]
                and s.status[equivalent] == OPEN
            ):
                _update_buffer(s, equivalent, s.candidate_offset[equivalent], DEFERRED)
        return True
    return False


def _update_buffer(s: State, b: int, offset: int, status: int) -> None:
    """Sets the candidate offset and status of buffer `b`, and logs the old ones on the trail."""
    entry = s.registers[TRAIL]
    s.trail[entry, 0], s.trail[entry, 1], s.trail[entry, 2] = b, s.candidate_offset[b], s.status[b]
    s.registers[TRAIL] += 1
    s.candidate_offset[b], s.status[b] = offset, status
