"""The `simplify` pass, which folds views, copies and fills into indexing, and removes dead ops."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from memplan.analysis.nests.expressions import (
    Accumulator,
    Expression,
    Read,
    get_literal_value,
    walk,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.values import get_element_type
from memplan.interfaces.view_like import RESHAPES, get_view_kind
from memplan.passes.effects import is_dead
from memplan.passes.nest_writer import emit_nest
from memplan.passes.tensor.pad_concat import (
    get_extended_axes,
    get_pad_or_concat_inputs,
    rebuild_pad_or_concat,
)
from memplan.passes.tensor.rewriter import (
    BACKWARDS,
    FORWARDS,
    TensorRewriter,
    get_parallel_loops,
    rewrite_to_fixpoint,
)
from memplan.passes.tensor.simplify.regroup import (
    find_collapsed_loop,
    find_mergeable_loops,
    merge_loops,
    read_through_collapse,
    split_loop,
)
from memplan.passes.tensor.simplify.reshapes import drop_unit_axes, reshape
from memplan.passes.tensor.simplify.scalar_rules import ScalarRules
from memplan.passes.tensor.simplify.windows import trim_pooling_window


@dataclass(frozen=True)
class Simplify(ModulePass):
    """Makes linalg ops read their data from its original tensor, and drops axes of size one."""

    name = "simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_to_fixpoint(op, (_drop_unused_results, BACKWARDS), (_simplify_op, FORWARDS))


def _drop_unused_results(rewriter: TensorRewriter, op: Operation) -> None:
    if is_dead(op):
        rewriter.erase(op)
        return
    nest = rewriter.get_nest(op) if len(op.results) > 1 else None
    if nest is None:
        return
    needed = [result.index for result in op.results if result.uses] or [0]
    for index in needed:
        used = walk(nest.outputs[index].value, *nest.checks)
        needed += [e.output for e in used if isinstance(e, Accumulator) and e.output not in needed]
    if len(needed) == len(op.results):
        return
    needed.sort()
    kept = replace(nest, outputs=tuple(nest.outputs[index] for index in needed))
    kept = kept.rewrite_expressions(
        lambda e: Accumulator(needed.index(e.output)) if isinstance(e, Accumulator) else e
    )
    results = dict(zip(needed, emit_nest(rewriter, kept).results))
    rewriter.replace(op, [results.get(old.index, old) for old in op.results])


def _simplify_op(rewriter: TensorRewriter, op: Operation) -> None:
    if inputs := get_pad_or_concat_inputs(rewriter, op):
        shape = rewriter.sizes.infer_shape(op.results[0])
        axes = [
            axis for axis, size in enumerate(shape) if size != 1 or axis in get_extended_axes(op)
        ]
        if not get_extended_axes(op):
            rewriter.replace(op, inputs)
        elif len(axes) < len(shape):
            inputs = [
                reshape(rewriter, p, [rewriter.sizes.infer_dim(p, axis) for axis in axes])
                for p in inputs
            ]
            rewriter.replace(
                op, [reshape(rewriter, rebuild_pad_or_concat(rewriter, op, inputs, axes), shape)]
            )
        return
    if get_view_kind(op) in RESHAPES:
        _fold_reshape_chain(rewriter, op)
        return
    original = rewriter.get_nest(op)
    if original is None:
        return
    nest = _simplify_nest(rewriter, original)
    if (trimmed_nest := trim_pooling_window(rewriter, nest)) is not nest:
        nest = _simplify_nest(rewriter, trimmed_nest)
    if rewriter.can_change_layout(nest):
        shape = rewriter.sizes.infer_shape(op.results[0])
        if (result := _emit_simplified_op(rewriter, original, nest)) is not op.results[0]:
            rewriter.replace(op, [reshape(rewriter, result, shape)])
    elif nest != original:
        rewriter.replace(op, emit_nest(rewriter, nest).results)


def _fold_reshape_chain(rewriter: TensorRewriter, op: Operation) -> None:
    """Removes a chain of reshapes that returns to its original shape, ignoring axes of size one."""
    shape, origin, has_skipped_reshape = (
        rewriter.sizes.infer_shape(op.results[0]),
        op.operands[0],
        False,
    )
    while drop_unit_axes(rewriter.sizes.infer_shape(origin)) != drop_unit_axes(shape):
        if get_view_kind(origin.owner) not in RESHAPES:
            return
        assert isinstance(origin.owner, Operation)
        origin, has_skipped_reshape = origin.owner.operands[0], True
    if has_skipped_reshape and 0 not in shape:
        rewriter.replace(op, [reshape(rewriter, origin, shape)])


def _simplify_nest(rewriter: TensorRewriter, nest: Nest[Size]) -> Nest[Size]:
    """Drops unit loops and constant-true checks from `nest`, and simplifies its body."""
    if 1 in nest.extents:
        kept = drop_unit_axes(nest.extents)
        loops = iter(make_identity_indices(len(kept)))
        nest = nest.with_loops(kept, [Index() if e == 1 else next(loops) for e in nest.extents])
    rules, extents = ScalarRules(rewriter, nest.extents), nest.extents

    def simplify_node(node: Expression) -> Expression:
        return rules.apply(read_through_collapse(rewriter, extents, rewriter.resolve_read(node)))

    while (simpler := nest.rewrite_expressions(simplify_node)) is not nest:
        nest = simpler
    checks = tuple(check for check in nest.checks if not get_literal_value(check.children[0]))
    return nest if checks == nest.checks else replace(nest, checks=checks)


def _emit_simplified_op(
    rewriter: TensorRewriter, original: Nest[Size], nest: Nest[Size]
) -> SSAValue:
    """Emits the simplest form of `nest`, or reuses an equal tensor, up to a reshape."""
    while loop_split := find_collapsed_loop(rewriter, nest):
        nest = _simplify_nest(rewriter, split_loop(rewriter, nest, *loop_split))
    loops = get_parallel_loops(nest)
    is_overwriting = rewriter.overwrites_destination(nest)
    if is_overwriting and not nest.checks:
        if nest.copied_read and _is_identity_copy(rewriter, nest, nest.copied_read):
            return nest.copied_read.source
        if not nest.copied_read and (pair := find_mergeable_loops(nest)):
            return merge_loops(rewriter, nest, *pair)

    initial = (
        None
        if is_overwriting
        else rewriter.resolve_read(Read(nest.output.destination, nest.output.indices))
    )
    element = get_element_type(nest.output.destination)
    key = rewriter.current_op.parent, nest.extents, nest.roots, *loops, initial, element
    cached = rewriter.tensor_cache.get(key) if nest.cost else None
    if cached is not None and cached.owner.parent is not None:
        return cached
    result = rewriter.current_op.results[0]
    if (
        nest != original
        or len(loops) < len(nest.output.indices)
        or (is_overwriting and _has_computed_destination(nest))
    ):
        result = emit_nest(rewriter, rewriter.with_output_axes(nest, loops, initial)).results[0]
    rewriter.tensor_cache[key] = result
    return result


def _has_computed_destination(nest: Nest[Size]) -> bool:
    """Returns whether the destination of `nest` is not a `tensor.empty`, so its producer stays
    live.
    """
    return not isinstance(nest.output.destination.owner, tensor.EmptyOp)


def _is_identity_copy(rewriter: TensorRewriter, nest: Nest[Size], read: Read) -> bool:
    """Returns whether the copy `nest` keeps every element of `read` at the same linear offset."""
    non_unit_axes = [
        (i, n) for i, n in zip(read.indices, rewriter.sizes.infer_shape(read.source)) if n != 1
    ]
    return non_unit_axes == [
        (Index.from_loop(loop), nest.extents[loop]) for loop in get_parallel_loops(nest)
    ]
