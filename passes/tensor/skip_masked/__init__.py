"""The `skip-masked` pass, which stops attention over a cache at the last unmasked position.

Past the limit that `masks` computes, every softmax weight is exactly zero, so omitting those
positions changes no maximum and no sum.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    Expression,
    Read,
    collect_expression_loops,
    walk,
)
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_element_type
from memplan.interfaces.bufferizable import BufferUse, get_buffer_use
from memplan.passes.nest_writer import emit_nest
from memplan.passes.tensor.rewriter import FORWARDS, TensorRewriter, rewrite_to_fixpoint
from memplan.passes.tensor.skip_masked.masks import LimitCache, compute_limit, find_masks
from memplan.passes.tensor.state import is_derived_from_state

_MIN_POSITIONS = 32


class _Tail(Enum):
    """What a tensor holds past the last unmasked position."""

    LOW = auto()
    SHIFTED = auto()
    """`LOW` minus the row maximum. The bound on the scores does not cover a second subtraction."""
    ZERO = auto()
    UNKNOWN = auto()
    """Any other function of the masked scores, such as the logarithm of a zero weight."""


_NEUTRAL = {"arith.maximumf": _Tail.LOW, "arith.maxnumf": _Tail.LOW, "arith.addf": _Tail.ZERO}


class _MaskedAxis(NamedTuple):
    """The position axis of a tensor, and the tensor's contents past the limit."""

    axis: int
    tail: _Tail


@dataclass(frozen=True)
class SkipMasked(ModulePass):
    """Shortens masked attention that reads state, where most cache positions are often unused."""

    name = "skip-masked"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(get_buffer_use(nested_op) is BufferUse.FROM_BUFFER for nested_op in walk_ops(op)):
            rewrite_to_fixpoint(op, (partial(_shorten_attention, {}), FORWARDS), rounds=1)


def _shorten_attention(limits: LimitCache, rewriter: TensorRewriter, op: Operation) -> None:
    """If `op` masks attention scores, limits it and its users to the unmasked positions."""
    nest = rewriter.get_nest(op)
    if nest is None or not nest.elementwise or nest.checks or not rewriter.can_change_layout(nest):
        return
    for mask in find_masks(nest):
        for axis, index in enumerate(nest.output.indices):
            loop = index.loop
            if loop not in collect_expression_loops(mask.is_masked):
                continue
            if (nest.extents[loop].constant or 0) < _MIN_POSITIONS:
                continue
            users = _MaskedUseAnalysis(rewriter, op.results[0], axis)
            if users.analyze_users() and users.reads_state():
                limit = compute_limit(limits, rewriter, nest, mask, loop)
                _LoopShortener(rewriter, limit).run({op: loop, **users.loops})
                return


class _MaskedUseAnalysis:
    """Follows the users of masked `scores`, up to the reductions that eliminate the position
    `axis`.
    """

    def __init__(self, rewriter: TensorRewriter, scores: SSAValue, axis: int) -> None:
        self._rewriter = rewriter
        self._masked = {scores: _MaskedAxis(axis, _Tail.LOW)}
        self._maxima: set[SSAValue] = set()
        self.loops: dict[Operation, int] = {}
        """Maps each user, in program order, to its loop over the positions."""

    def analyze_users(self) -> bool:
        """Visits the transitive users, and returns whether no result depends on the masked
        positions.
        """
        pending = {use.operation for use in next(iter(self._masked)).uses}
        op = self._rewriter.current_op
        while pending and (op := op.next_op):
            if op in pending:
                if not self._try_add_user(op):
                    return False
                pending.remove(op)
                pending.update(u.operation for v in op.results if v in self._masked for u in v.uses)
        return not pending

    def _try_add_user(self, op: Operation) -> bool:
        """Records `op`, and returns whether its position loop can be shortened without changing
        results.
        """
        nest = self._rewriter.get_nest(op)
        if (
            nest is None
            or nest.checks
            or nest.gathers
            or not self._rewriter.can_change_layout(nest)
        ):
            return False
        output_read = Read(nest.output.destination, nest.output.indices)
        reads = [read for read in (*nest.reads, output_read) if read.source in self._masked]
        position_indices = {read.indices[self._masked[read.source].axis] for read in reads}
        loop = position_indices.pop().loop if len(position_indices) == 1 else None
        if loop is None or any(Index.from_loop(loop) not in read.indices for read in reads):
            return False
        if nest.extents[loop] != self._rewriter.sizes.infer_dim(
            reads[0].source, self._masked[reads[0].source].axis
        ):
            return False
        self.loops[op] = loop
        tails = {read: self._masked[read.source].tail for read in reads}
        if nest.elementwise:
            tail = self._infer_tail(
                nest.output.value, {**tails, Accumulator(0): tails.get(output_read)}
            )
            if tail is None or tail is _Tail.UNKNOWN:
                return False
            self._masked[op.results[0]] = _MaskedAxis(
                output_read.indices.index(Index.from_loop(loop)), tail
            )
            return True
        if loop not in nest.reductions or not nest.accumulation:
            return False
        combiner, term = nest.accumulation
        if combiner.name != "arith.addf":
            self._maxima.add(op.results[0])
        return self._infer_tail(term, tails) is _NEUTRAL.get(combiner.name, NotImplemented)

    def _infer_tail(self, root: Expression, leaf_tails: Mapping[Any, _Tail | None]) -> _Tail | None:
        """Returns the tail of `root` given `leaf_tails`, or None if `root` uses no masked value."""
        tails = dict(leaf_tails)
        for node in (node for node in walk(root) if isinstance(node, Apply) and node.operands):
            first, *others = map(tails.get, node.operands)
            match node.name.partition(".")[2], first, node.operands[-1]:
                case "subf", _Tail.LOW, Read(source) if source in self._maxima:
                    tails[node] = _Tail.SHIFTED
                case "exp", _Tail.LOW | _Tail.SHIFTED, _:
                    tails[node] = _Tail.ZERO
                case "extf" | "truncf", _, _:
                    tails[node] = first
                case "divf", _Tail.ZERO, _ if others == [None]:
                    tails[node] = _Tail.ZERO
                case "mulf", _, _ if {first, *others} == {_Tail.ZERO, None}:
                    tails[node] = _Tail.ZERO
                case _ if first or any(others):
                    tails[node] = _Tail.UNKNOWN
        return tails.get(root)

    def reads_state(self) -> bool:
        nests = (
            nest for op in self.loops if (nest := self._rewriter.get_nest(op)) and nest.factors
        )
        sources = (read.source for nest in nests for read in nest.reads)
        return is_derived_from_state(self._rewriter, (v for v in sources if v not in self._masked))


class _LoopShortener:
    """Rewrites ops so that their position loop stops at `limit`."""

    def __init__(self, rewriter: TensorRewriter, limit: Size) -> None:
        self._rewriter, self._limit = rewriter, limit
        self._shortened_values: dict[SSAValue, SSAValue] = {}

    def run(self, loops: Mapping[Operation, int]) -> None:
        rewriter, nests = self._rewriter, {op: self._rewriter.get_nest(op) for op in loops}
        for op, nest in nests.items():
            assert nest is not None
            rewriter.visit(op)
            (result,) = self._emit_shortened_op(nest, loops[op], op).results
            if nest.elementwise:
                self._shortened_values[op.results[0]] = result
            else:
                old = op.results[0]
                self._shortened_values[old] = result
                old.replace_uses_with_if(result, lambda use: use.operation not in loops)
                rewriter.invalidate_users([result])
        for op in (op for op in reversed(nests) if op.parent):
            rewriter.visit(op)
            rewriter.erase(op)

    def _emit_shortened_op(self, nest: Nest[Size], loop: int, origin: Operation) -> Operation:
        def shorten_read(node: Expression) -> Expression:
            if not isinstance(node, Read):
                return node
            if node.source not in self._shortened_values and Index.from_loop(loop) in node.indices:
                return Read(
                    self._shorten_producer(node.source, node.indices.index(Index.from_loop(loop))),
                    node.indices,
                )
            return Read(self._shortened_values.get(node.source, node.source), node.indices)

        nest = nest.rewrite_accesses(shorten_read)
        if loop not in nest.reductions:
            output, shape = (
                nest.output,
                [
                    self._limit if i.loop == loop else n
                    for i, n in zip(
                        nest.output.indices,
                        self._rewriter.sizes.infer_shape(nest.output.destination),
                    )
                ],
            )
            destination = self._rewriter.slice(
                output.destination, [Index()] * len(shape), shape, [1] * len(shape)
            )
            nest = nest.with_output(destination=destination)
        self._rewriter.origin = origin
        extents = (*nest.extents[:loop], self._limit, *nest.extents[loop + 1 :])
        return emit_nest(self._rewriter, replace(nest, extents=extents))

    def _shorten_producer(self, value: SSAValue, axis: int) -> SSAValue:
        """Returns `value` recomputed up to the limit on `axis`, or `value` itself if that is not
        possible.
        """
        rewriter, defining_op = self._rewriter, value.owner
        if isinstance(defining_op, tensor.EmptyOp):
            shape = list(rewriter.sizes.infer_shape(value))
            return rewriter.create_empty(
                [*shape[:axis], self._limit, *shape[axis + 1 :]], get_element_type(value)
            )
        nest = rewriter.get_nest(defining_op)
        if nest is None or nest.checks or nest.gathers or not rewriter.can_change_layout(nest):
            return value
        loop, is_needed = (
            nest.output.indices[axis].loop,
            bool(nest.reads) and not value.has_one_use(),
        )
        if loop is None or is_needed or rewriter.constants.is_stored(value):
            return value
        assert isinstance(defining_op, Operation)
        return self._emit_shortened_op(nest, loop, defining_op).results[0]
