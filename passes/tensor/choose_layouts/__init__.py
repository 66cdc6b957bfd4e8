"""The `choose-layouts` pass, which permutes axes for contiguous access and packs weights."""

from dataclasses import dataclass
from functools import partial
from math import prod

from xdsl.context import Context
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import ModuleOp, UnitAttr, i32
from xdsl.ir import Operation

from memplan.analysis.nests.expressions import (
    Expression,
    Read,
    collect_expression_loops,
    make_binary,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.views import find_view_root, is_view, walk_users_through_views
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.values import get_element_type
from memplan.interfaces.shapes import get_reassociation
from memplan.interfaces.view_like import ViewKind, get_view_kind
from memplan.passes.nest_writer import emit_nest
from memplan.passes.target_pass import TargetPass
from memplan.passes.tensor.choose_layouts.contractions import choose_contraction_layout
from memplan.passes.tensor.choose_layouts.operands import (
    find_largest_access,
    sort_loops_by_stride,
)
from memplan.passes.tensor.pad_concat import get_pad_or_concat_inputs, rebuild_pad_or_concat
from memplan.passes.tensor.rewriter import (
    FORWARDS,
    TensorRewriter,
    get_parallel_loops,
    rewrite_to_fixpoint,
)
from memplan.passes.tensor.tied_weights import WeightReplacement
from memplan.target import Target

LAID_OUT = "memory.laid_out"
"""Marks a module that the pass has changed, because its copies would skew a second run."""


@dataclass(frozen=True)
class ChooseLayouts(TargetPass):
    """Chooses a layout for each contraction. Other ops adopt the layout of their largest input.

    A result with permuted axes is transposed back to the original order. Its users read through
    that transpose, so it remains only where the original order is required.
    """

    name = "choose-layouts"

    vector_bytes: int = Target.vector_bytes
    vector_registers: int = Target.vector_registers
    integer_unit: str = Target.integer_unit
    pack_activations: bool = False
    """Also packs large non-constant factors. Run `stream` afterwards to shrink the copies."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        visitor = partial(_choose_op_layout, self.resolved_target, self.pack_activations), FORWARDS
        if LAID_OUT not in op.attributes and rewrite_to_fixpoint(op, visitor, rounds=1):
            op.attributes[LAID_OUT] = UnitAttr()


def _choose_op_layout(
    target: Target, pack_activations: bool, rewriter: TensorRewriter, op: Operation
) -> None:
    """Rewrites `op` with its preferred axis order, and transposes the result back."""
    if rewriter.constants.is_stored(op.results[0]):
        return
    if get_pad_or_concat_inputs(rewriter, op):
        _propagate_through_pad_or_concat(rewriter, op)
    elif get_view_kind(op) is ViewKind.COLLAPSE:
        _propagate_through_collapse(rewriter, op)
    original = rewriter.get_nest(op)
    if original is None:
        return
    nest = original.rewrite_expressions(
        lambda node: node if _is_stored_read(rewriter, node) else rewriter.resolve_read(node)
    )
    old_order = get_parallel_loops(nest)
    has_division = any(index.divisions for read in nest.reads for index in read.indices)
    if (
        (nest.reductions if has_division else nest.copied_read)
        or not rewriter.can_change_layout(nest)
        or len(old_order) < len(nest.output.indices)
    ):
        if nest != original:
            rewriter.replace(op, emit_nest(rewriter, nest).results)
        return
    initial = None if rewriter.overwrites_destination(nest) else rewriter.get_initial_value(nest)
    replacements: list[WeightReplacement] = []
    if nest.factors and old_order:
        nest, order, correction = choose_contraction_layout(
            target, rewriter, nest, replacements, pack_activations
        )
        if correction and initial:
            initial = make_binary(arith.AddiOp, i32, initial, correction)
    elif nest.elementwise and initial is not None:
        order = sort_loops_by_stride(
            rewriter.resolve_read(Read(nest.output.destination, nest.output.indices)), old_order
        )
    elif nest.reductions or any(
        _accepts_any_layout(rewriter, use.operation) for use in op.results[0].uses
    ):
        order = sort_loops_by_stride(find_largest_access(rewriter, nest, *nest.roots), old_order)
    else:
        order = old_order
    has_transposed_initial = initial is not None and _has_transposed_destination(rewriter, nest)
    if order == old_order and nest == original and not has_transposed_initial:
        return
    if nest.elementwise and initial is not None:
        initial = rewriter.resolve_read(Read(nest.output.destination, nest.output.indices))
    result = emit_nest(rewriter, rewriter.with_output_axes(nest, order, initial)).results[0]
    result.name_hint = op.results[0].name_hint
    read = Read(result, tuple(map(Index.from_loop, order)))
    rewriter.replace(
        op,
        [
            rewriter.materialize_expression(
                read, old_order, nest.extents, get_element_type(result)
            ).source
        ],
    )
    for replacement in replacements:
        replacement.redirect_lookups(rewriter)


def _is_stored_read(rewriter: TensorRewriter, node: Expression) -> bool:
    return isinstance(node, Read) and rewriter.constants.is_stored(node.source)


def _has_transposed_destination(rewriter: TensorRewriter, nest: Nest[Size]) -> bool:
    producer = rewriter.find_elementwise_producer(nest.output.destination)
    return bool(
        producer
        and producer.copied_read
        and len(collect_expression_loops(producer.copied_read)) == len(producer.extents)
    )


def _accepts_any_layout(rewriter: TensorRewriter, user: Operation) -> bool:
    """Returns whether `user` can take an operand with its axes in any order."""
    in_body = isinstance(user, tensor.ExtractOp) and rewriter.get_nest(user.parent_op())
    return bool(rewriter.get_nest(user) or get_pad_or_concat_inputs(rewriter, user) or in_body)


def _propagate_through_pad_or_concat(rewriter: TensorRewriter, op: Operation) -> None:
    """Rebuilds the pad or concat `op` in the axis order of its first transposed input."""
    inputs, shape = (
        get_pad_or_concat_inputs(rewriter, op),
        rewriter.sizes.infer_shape(op.results[0]),
    )
    old_order = list(range(len(shape)))
    reads = [
        rewriter.resolve_read(Read(operand, make_identity_indices(len(shape))))
        for operand in inputs
    ]
    orders = [sort_loops_by_stride(read, old_order) for read in reads]
    order = next((candidate for candidate in orders if candidate != old_order), None)
    if order is None or not all(
        _accepts_any_layout(rewriter, use.operation) for use in op.results[0].uses
    ):
        return
    element = get_element_type(op.results[0])
    permuted_inputs = [
        rewriter.materialize_expression(
            read, order, rewriter.sizes.infer_shape(operand), element
        ).source
        for read, operand in zip(reads, inputs)
    ]
    read = Read(
        rebuild_pad_or_concat(rewriter, op, permuted_inputs, order),
        tuple(map(Index.from_loop, order)),
    )
    rewriter.replace(op, [rewriter.materialize_expression(read, old_order, shape, element).source])


def _propagate_through_collapse(rewriter: TensorRewriter, op: Operation) -> None:
    """Merges a transpose and the collapse `op` of it, as in a pixel shuffle, into one copy.

    The copy keeps its source's axis order, and indexes the source with `floordiv` and `mod`.
    """
    source, result = op.operands[0], op.results[0]
    source_shape, shape = get_static_shape(source), rewriter.sizes.infer_shape(result)
    indices: list[Index] = []
    for loop, group in enumerate(get_reassociation(op)):
        non_unit_axes = [axis for axis in group if source_shape[axis] != 1]
        if any(source_shape[axis] <= 0 for axis in non_unit_axes[1:]):
            return
        for axis in group:
            quotient = Index.from_loop(loop) // prod(
                source_shape[later] for later in non_unit_axes if later > axis
            )
            indices.append(
                quotient % source_shape[axis] if non_unit_axes[:1] != [axis] else quotient
            )
    read = rewriter.resolve_read(Read(source, tuple(indices)))
    old_order = [loop for loop, size in enumerate(shape) if size != 1]
    if (
        not isinstance(read, Read)
        or find_view_root(read.source) is find_view_root(source)
        or not old_order
    ):
        return
    order, users = sort_loops_by_stride(read, old_order), walk_users_through_views(result)
    is_vectorizable = not any(index.has_division_of(order[-1]) for index in read.indices)
    users_accept_layout = all(
        is_view(user) or _accepts_any_layout(rewriter, user) for user in users
    )
    if (
        is_vectorizable
        and users_accept_layout
        and order != old_order
        and any(index.divisions for index in read.indices)
    ):
        element = get_element_type(result)
        copy = rewriter.materialize_expression(read, order, shape, element)
        rewriter.replace(
            op, [rewriter.materialize_expression(copy, range(len(shape)), shape, element).source]
        )
