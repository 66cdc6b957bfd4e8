"""Finds a sequence of ops that repeats consecutively in a block, such as a model's layers."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.nests.expressions import Operator
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import is_tensor
from memplan.passes.effects import collect_live_ins
from memplan.passes.nest_rewriter import NestRewriter

Repeats = list[Sequence[Operation]]

_MIN_REPEATS = 4


def find_repeats(rewriter: NestRewriter, block: Block, min_ops: int) -> Repeats | None:
    """Returns the repeats that cover the most ops, or None if they save fewer than `min_ops`."""
    ops = list(block.ops)[:-1]
    if len(ops) <= min_ops:
        return None
    label_by_key: dict[Hashable, int] = {}
    labels = np.array(
        [label_by_key.setdefault(_compute_structural_key(op), len(label_by_key)) for op in ops]
    )
    start, stop, period = max(
        _iter_periodic_runs(labels), key=lambda run: run[1] - run[0] - run[2], default=(0, 0, 1)
    )
    if stop - start < max(_MIN_REPEATS * period, min_ops + period):
        return None
    first = start + _find_min_cut_offset(rewriter, ops[start : start + 3 * period], period)
    return [ops[index : index + period] for index in range(first, stop - period + 1, period)]


def _compute_structural_key(op: Operation) -> Hashable:
    """Returns a key that is equal for ops that differ only in which outside values they use."""
    value_ids: dict[SSAValue, int] = {}
    for block in op.walk_blocks():
        value_ids |= {argument: len(value_ids) + argument.index for argument in block.args}
    return tuple(
        (
            Operator.compute_key(inner),
            *(len(block.ops) for region in inner.regions for block in region.blocks),
            *(value_ids.setdefault(v, len(value_ids)) for v in (*inner.operands, *inner.results)),
        )
        for inner in walk_ops(op)
    )


def _iter_periodic_runs(labels: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yields `(start, stop, period)` for the periodic runs in `labels`.

    Some label occurs at most three times per period, so the distances between its occurrences are
    the candidate periods.
    """
    periods = set()
    for label in np.flatnonzero(np.bincount(labels) >= _MIN_REPEATS):
        positions = np.flatnonzero(labels == label)
        middle = len(positions) // 2
        periods.update((positions[middle:][1:4] - positions[middle]).tolist())
    for period in sorted(periods):
        edges = np.flatnonzero(np.diff(np.r_[0, labels[period:] == labels[:-period], 0]))
        for start, stop in edges.reshape(-1, 2).tolist():
            yield start, stop + period, period


def _find_min_cut_offset(rewriter: NestRewriter, ops: Sequence[Operation], period: int) -> int:
    """Returns the offset within `period` at which the fewest tensor bytes are live.

    Ties prefer tensors with many uses, which are materialized anyway.
    """
    definitions: dict[SSAValue, int] = {
        result: index for index, op in enumerate(ops) for result in op.results if is_tensor(result)
    }
    last_uses = {
        value: index
        for index, op in enumerate(ops)
        for value in collect_live_ins(op)
        if value in definitions
    }
    deltas = np.zeros((len(ops) + 1, 2), object)
    for value, index in last_uses.items():
        delta = rewriter.estimate_bytes(value), -value.uses.get_length()
        deltas[definitions[value] + 1] += delta
        deltas[index + 1] -= delta
    live_totals = [tuple(total) for total in accumulate(deltas)]
    return min(range(period), key=lambda offset: live_totals[period + offset])
