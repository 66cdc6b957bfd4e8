"""Redirects embedding lookups to a contraction's repacked weights, to store tied weights once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from xdsl.dialects import arith, cf
from xdsl.dialects.builtin import IndexType, i1
from xdsl.ir import Block

from memplan.analysis.nests.expressions import (
    Expression,
    Gather,
    IndexValue,
    Read,
    get_expression_type,
    make_apply,
    make_binary,
    make_conversion,
    rewrite,
    walk,
)
from memplan.analysis.nests.indices import Index, Term
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.nest_writer import emit_nest
from memplan.passes.scheduling import sort_by_dependence
from memplan.passes.tensor.rewriter import TensorRewriter

_INDEX = IndexType()


@dataclass(frozen=True)
class WeightReplacement:
    """Records that the contraction `nest` reads `new` in place of `old`.

    `old` is an element of a weight tensor, optionally extended to a wider float type.
    """

    nest: Nest[Size]
    old: Expression
    new: Expression
    loops: Mapping[int, Index] | None = None
    """The loops of `new` in terms of the loops of `old`, if they differ."""

    def redirect_lookups(self, rewriter: TensorRewriter) -> None:
        """Rewrites the gathers from the old weight tensor to read the new one.

        Call this after the contraction is written, because it may use the gathers' results.
        """
        read, *widening = walk(self.old)
        if not isinstance(read, Read) or [getattr(e, "name", "") for e in widening] not in (
            [],
            ["arith.extf"],
        ):
            return
        shape, axes = (
            rewriter.sizes.infer_shape(read.source),
            [index.loop for index in read.indices],
        )
        if len({*axes} - {None}) < len(shape) or shape != tuple(
            self.nest.extents[n or 0] for n in axes
        ):
            return
        new = (
            make_conversion(
                arith.TruncFOp, get_expression_type(self.old), get_expression_type(read), self.new
            )
            if widening
            else self.new
        )
        block = next(node.source.owner.parent for node in walk(new) if isinstance(node, Read))
        for user in dict.fromkeys(use.operation.parent_op() for use in read.source.uses):
            nest = rewriter.get_nest(user) if user and user.parent is block else None
            gathers = (
                [gather for gather in nest.gathers if gather.source is read.source] if nest else []
            )
            if not (user and nest and gathers) or rewriter.constants.is_stored(user.results[0]):
                continue
            replacements: dict[Expression, Expression] = {
                gather: _convert_reads_to_gathers(new, dict(zip(axes, gather.indices)), self.loops)
                for gather in gathers
            }
            # The new tensor may be padded, so its bounds checks would use the wrong sizes.
            checks = (
                _build_bounds_check(gather, axis, size)
                for gather in gathers
                for axis, size in enumerate(shape)
            )
            nest = replace(nest, checks=(*nest.checks, *checks))
            rewriter.visit(user)
            rewriter.replace(
                user,
                emit_nest(
                    rewriter, nest.rewrite_expressions(lambda e, to=replacements: to.get(e, e))
                ).results,
            )
            assert isinstance(block, Block)
            sort_by_dependence(block)


def _build_bounds_check(lookup: Gather, axis: int, size: Size) -> Expression:
    index, end = lookup.indices[axis], IndexValue(Index.from_offset(size.constant or 0))
    is_in_range = make_binary(partial(arith.CmpiOp, arg="ult"), _INDEX, index, end)
    message = f"an index is out of range for dimension {axis}, whose size is {size}"
    return make_apply(lambda operand: cf.AssertOp(operand, message), [i1], is_in_range)


def _convert_reads_to_gathers(
    value: Expression,
    loop_values: Mapping[int | None, Expression],
    loops: Mapping[int, Index] | None,
) -> Expression:
    """Returns `value` with each loop replaced by its entry in `loop_values`, so reads become
    gathers.

    `loops`, if set, is substituted into every index first.
    """

    def build_index(index: Index) -> Expression:
        total: Expression = IndexValue(Index.from_offset(index.constant))
        for term, factor in index.terms:
            scaled_term = (
                _build_index_op(arith.MuliOp, build_term(term), factor)
                if factor != 1
                else build_term(term)
            )
            total = (
                scaled_term
                if total is IndexValue(Index())
                else make_binary(arith.AddiOp, _INDEX, total, scaled_term)
            )
        return total

    def build_term(term: Term) -> Expression:
        if isinstance(term, int):
            return loop_values[term]
        op_class = arith.RemUIOp if term.remainder else arith.DivUIOp
        return _build_index_op(op_class, build_index(term.dividend), term.divisor)

    def convert_node(node: Expression) -> Expression:
        if isinstance(node, Read):
            indices = (index.substitute(loops) if loops else index for index in node.indices)
            return Gather(node.source, tuple(map(build_index, indices)))
        if isinstance(node, IndexValue):
            return build_index(node.index.substitute(loops) if loops else node.index)
        return node

    return rewrite([value], convert_node)[0]


def _build_index_op(
    op_class: type[arith.SignlessIntegerBinaryOperation], value: Expression, constant: int
) -> Expression:
    return make_binary(op_class, _INDEX, value, IndexValue(Index.from_offset(constant)))
