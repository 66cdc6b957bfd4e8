"""The `gathers-to-stencils` pass, which rewrites near-affine gathers as affine reads.

Resizes and reflections are such gathers. The pass evaluates the indices for every iteration. If
each is at one of a few offsets from `i // period * step`, the gather becomes a selection among
reads at those offsets, which the `stream` pass can analyze.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import IndexType, ModuleOp, i1
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from memplan.analysis.nests.expressions import (
    Expression,
    Gather,
    IndexValue,
    Read,
    collect_expression_loops,
    make_apply,
)
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.lifting import MAX_BODY_OPS
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_element_type
from memplan.passes.nest_writer import emit_nest
from memplan.passes.tensor.evaluation import evaluate_along_loop
from memplan.passes.tensor.pad_concat import pad_source_for_reads
from memplan.passes.tensor.rewriter import FORWARDS, TensorRewriter, rewrite_to_fixpoint

_MAX_READS = 16
_MAX_OFFSET = 8
_MAX_PERIOD = 8
_MIN_LANES = 8

_IndexCandidates = list[list[Index]]
"""For each axis of a gather, affine indices of which one always equals the computed index."""


@dataclass(frozen=True)
class GathersToStencils(ModulePass):
    """Replaces gathers whose indices are nearly affine with selections among affine reads."""

    name = "gathers-to-stencils"

    least_bytes: int = 16 << 10
    """Minimum size of a source tensor that justifies replacing one gather with several reads."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(nested_op.name == "tensor.extract" for nested_op in walk_ops(op)):
            rewrite_to_fixpoint(
                op, (partial(_rewrite_gathers, self.least_bytes), FORWARDS), rounds=1
            )


def _rewrite_gathers(min_bytes: int, rewriter: TensorRewriter, op: Operation) -> None:
    """Rewrites the profitable gathers of `op` whose source is computed at run time."""
    nest = rewriter.get_nest(op)
    if nest is None or not nest.elementwise or rewriter.constants.is_stored(op.results[0]):
        return
    original = nest
    for source in dict.fromkeys(gather.source for gather in nest.gathers):
        is_computed = isinstance(source.owner, Operation) and rewriter.get_nest(source.owner)
        if is_computed and not rewriter.constants.is_stored(source):
            gathers = [gather for gather in nest.gathers if gather.source is source]
            candidates = {
                gather: _find_index_candidates(rewriter, nest, gather) for gather in gathers
            }
            if all(candidates.values()) and _is_profitable(rewriter, nest, candidates, min_bytes):
                nest = _substitute_stencils(rewriter, nest, candidates)
    if nest is not original and len(nest.expressions) <= MAX_BODY_OPS * 3 // 4:
        rewriter.replace(op, emit_nest(rewriter, nest).results)


def _find_index_candidates(
    rewriter: TensorRewriter, nest: Nest[Size], gather: Gather
) -> _IndexCandidates:
    """Returns the candidates for each axis, or [] unless every index is provably in range."""
    candidates = []
    for index, size in zip(gather.indices, rewriter.sizes.infer_shape(gather.source)):
        if isinstance(index, IndexValue) and not index.index.has_symbols:
            is_in_range = rewriter.is_in_bounds(index.index, nest.extents, size)
            candidates.append([index.index] if is_in_range else [])
        elif len(loops := collect_expression_loops(index)) == 1 and size.constant:
            values = evaluate_along_loop(rewriter, index, nest.extents)
            is_in_range = values is not None and 0 <= values.min() <= values.max() < size.constant
            candidates.append(
                _fit_affine_indices(values, Index.from_loop(*loops)) if is_in_range else []
            )
        else:
            return []
    return candidates if all(candidates) else []


def _fit_affine_indices(values: Any, loop: Index) -> list[Index]:
    """Returns the fewest indices `loop // period * step + offset` that cover `values`, or []."""
    positions = np.arange(len(values))
    slope = Fraction(int(np.ptp(values)) + 1, len(values))
    best: list[Index] = []
    for ratio in dict.fromkeys(slope.limit_denominator(m) for m in range(1, _MAX_PERIOD + 1)):
        step, period = ratio.as_integer_ratio()
        offsets = np.unique(values - positions // period * step).tolist()
        if step and max(map(abs, offsets)) <= _MAX_OFFSET and len(offsets) < len(best or values):
            best = [loop // period * step + offset for offset in offsets]
    return best


def _is_profitable(
    rewriter: TensorRewriter,
    nest: Nest[Size],
    candidates: dict[Gather, _IndexCandidates],
    min_bytes: int,
) -> bool:
    """Returns whether the stencil adds no reads, or few vectorizable reads of a large source."""
    if any(prod(map(len, axis_candidates)) > _MAX_READS for axis_candidates in candidates.values()):
        return False
    reads = {
        indices for axis_candidates in candidates.values() for indices in product(*axis_candidates)
    }
    if len(reads) <= len(candidates):
        return True
    direct_loops = {index.loop for indices in reads for index in indices if index.loop is not None}
    is_vectorizable = any(
        rewriter.estimate(nest.extents[loop]) >= _MIN_LANES for loop in direct_loops
    )
    is_large = rewriter.estimate_bytes(next(iter(candidates)).source) >= min_bytes
    return is_vectorizable and is_large and len(reads) <= _MAX_READS


def _substitute_stencils(
    rewriter: TensorRewriter, nest: Nest[Size], candidates: dict[Gather, _IndexCandidates]
) -> Nest[Size]:
    """Returns `nest` with each gather in `candidates` replaced by a selection among reads."""
    source = next(iter(candidates)).source
    read_indices = list(
        dict.fromkeys(
            indices
            for axis_candidates in candidates.values()
            for indices in product(*axis_candidates)
        )
    )
    reads = pad_source_for_reads(
        rewriter, [Read(source, indices) for indices in read_indices], nest.extents
    )
    padded, element = dict(zip(read_indices, reads)), get_element_type(source)

    def build_selection(gather: Gather, *fixed_indices: Index) -> Expression:
        if (axis := len(fixed_indices)) == len(gather.indices):
            return padded[fixed_indices]
        *others, last = candidates[gather][axis]
        value = build_selection(gather, *fixed_indices, last)
        for index in others:
            is_match = _build_index_equality(gather.indices[axis], IndexValue(index))
            operands = is_match, build_selection(gather, *fixed_indices, index), value
            value = make_apply(arith.SelectOp, [i1, element, element], *operands)
        return value

    return nest.rewrite_expressions(
        lambda node: build_selection(node) if type(node) is Gather and node in candidates else node
    )


def _build_index_equality(left: Expression, right: Expression) -> Expression:
    return make_apply(lambda a, b: arith.CmpiOp(a, b, "eq"), [IndexType()] * 2, left, right)
