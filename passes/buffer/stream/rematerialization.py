"""Recomputes a buffer for its later readers, to shorten its live range."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from xdsl.ir import SSAValue

from memplan.analysis.nests.expressions import Expression, Read
from memplan.passes.buffer.steps import BlockSchedule, BlockStep
from memplan.passes.nest_writer import emit_nest

_NEAR_STEPS = 32
_MAX_DEPTH = 12


def find_recompute_candidates(program: BlockSchedule, near: int) -> list[tuple[int, int]]:
    """Returns the recomputable buffers that are live soon after step `near`, largest first.

    Each is a pair: its first step, and a step before which it could be recomputed.
    """
    ranked = [
        (-program.buffer_bytes[root], previous - time, first, time)
        for root, first in program.live_start.items()
        if root in program.private and program.buffer_bytes[root]
        if first <= near + _NEAR_STEPS and program.live_end[root] >= near
        for previous, time in _iter_use_gaps(program, root)
    ]
    return [(first, time) for _, _, first, time in sorted(ranked)]


def iter_reduced_candidates(
    program: BlockSchedule, roots: Iterable[SSAValue]
) -> Iterator[tuple[int, int]]:
    """Yields the candidates among `roots` that stay live across their own reduction.

    Squeeze-and-excitation is an example. The pairs are those of `find_recompute_candidates`.
    """
    for root in sorted(roots, key=lambda buffer: -program.buffer_bytes[buffer]):
        for previous, time in _iter_use_gaps(program, root):
            step = program.steps[previous]
            if (
                step.nest
                and step.nest.reductions
                and not step.nest.factors
                and step.output_root != root
            ):
                yield program.live_start[root], time


def recompute(program: BlockSchedule, first: int, time: int, *, deeply: bool) -> None:
    """Recomputes the buffer that step `first` writes, before step `time`.

    If `deeply` is set, also recomputes its transitive inputs that are more than half its size.
    """
    root = program.steps[first].output_root
    assert root is not None
    min_bytes = program.buffer_bytes[root] / 2
    pending = _rematerialize(program, root, time)
    for _ in range(_MAX_DEPTH if deeply else 0):
        program = BlockSchedule(program.rewriter, program.block)
        large = (pair for pair in pending if pair[0] in program.private)
        large = (pair for pair in large if program.buffer_bytes[pair[0]] > min_bytes)
        for source, reader in large:
            time = program.live_start[reader]
            if _is_rewritable(program, source) and _can_repeat(program, source, time):
                pending.remove((source, reader))
                pending += _rematerialize(program, source, time)
                break
        else:
            return


def _rematerialize(
    program: BlockSchedule, root: SSAValue, time: int
) -> list[tuple[SSAValue, SSAValue]]:
    """Recomputes `root` before step `time`, and returns (input, new buffer) for each input."""
    rewriter, first = program.rewriter, program.live_start[root]
    rewriter.visit(program.steps[time].op, origin=program.steps[first].op)
    new_buffer = rewriter.allocate(root.type, rewriter.sizes.infer_shape(root))
    new_buffer.name_hint = root.name_hint

    def redirect_read(expression: Expression) -> Expression:
        return (
            Read(new_buffer, expression.indices)
            if isinstance(expression, Read) and expression.source is root
            else expression
        )

    for when, step in _collect_users(program, root):
        assert step.nest is not None
        if when >= time or step.output_root is root:
            rewriter.visit(program.steps[max(when, time)].op, origin=step.op)
            emit_nest(rewriter, step.nest.rewrite_accesses(redirect_read))
    has_earlier_reader = any(
        step.output_root is not root for when, step in _collect_users(program, root) if when < time
    )
    for when, step in _collect_users(program, root):
        if when >= time or not has_earlier_reader:
            rewriter.visit(step.op)
            rewriter.erase(step.op)
    writers = (
        step
        for when, step in _collect_users(program, root)
        if when < time and step.output_root is root
    )
    sources = dict.fromkeys(access.root for step in writers for access in step.accesses)
    return [(source, new_buffer) for source in sources if source is not root]


def _collect_users(program: BlockSchedule, root: SSAValue) -> list[tuple[int, BlockStep]]:
    """Returns the time and the step of each step that accesses `root`."""
    times = range(program.live_start[root], program.live_end[root] + 1)
    steps = ((time, program.steps[time]) for time in times)
    return [(time, step) for time, step in steps if any(a.root is root for a in step.accesses)]


def _is_rewritable(program: BlockSchedule, root: SSAValue) -> bool:
    """Returns whether the first user of `root` writes it, and every user is a single-output nest
    that accesses it at known indices.
    """
    users = _collect_users(program, root)
    return users[0][1].output_root is root and all(
        step.nest
        and len(step.nest.outputs) == 1
        and all(access.indices is not None for access in step.accesses if access.root is root)
        for _, step in users
    )


def _iter_use_gaps(program: BlockSchedule, root: SSAValue) -> Iterator[tuple[int, int]]:
    """Yields the times of consecutive users of `root` between which it can be recomputed."""
    for (previous, step), (time, _) in pairwise(
        _collect_users(program, root) * _is_rewritable(program, root)
    ):
        if (step.output_root is not root or time > previous + 1) and _can_repeat(
            program, root, time
        ):
            yield previous, time


def _can_repeat(program: BlockSchedule, root: SSAValue, time: int) -> bool:
    """Returns whether the earlier steps that write `root` give the same values if run at `time`."""
    writers = (
        when
        for when, step in _collect_users(program, root)
        if when < time and step.output_root is root
    )
    return all(_are_inputs_unchanged(program, root, when, time) for when in writers)


def _are_inputs_unchanged(program: BlockSchedule, root: SSAValue, when: int, until: int) -> bool:
    """Returns whether the inputs of step `when`, other than `root`, are unchanged until `until`."""
    read = {
        program.get_alias_class(a.root) for a in program.steps[when].accesses if a.root is not root
    }
    return not any(
        read & program.collect_written_alias_classes(step)
        for step in program.steps[when + 1 : until]
    )
