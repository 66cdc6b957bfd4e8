"""Epilogue fusion, which makes an elementwise op update the preceding reduction's result in place.

Linear steps after a contraction are folded into it: constant scales into the weights, and addends
into the accumulator's initial value. This folds batch normalization and residual additions.
"""

from collections import Counter
from collections.abc import Iterator
from math import inf

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import f32, f64, i1
from xdsl.ir import Operation, SSAValue

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    Expression,
    Read,
    collect_expression_loops,
    compute_expression_cost,
    get_literal_value,
    make_binary,
    replace_subexpression,
    walk,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.locations import merge_locations
from memplan.dialects.values import get_element_type
from memplan.passes.nest_writer import emit_nest
from memplan.passes.tensor.evaluation import evaluate_along_loop
from memplan.passes.tensor.floats import compare_float, compute_magnitude, create_check
from memplan.passes.tensor.rewriter import TensorRewriter, get_parallel_loops

_SCALINGS = ("arith.mulf", "arith.divf")
_MAX_FOLDED_SCALE = 2.0**40
_OVERFLOW_MESSAGE = (
    "expected finite weights after folding a constant scale into them, but one is infinite: "
    "disable the fuse pass"
)


def attach_epilogue(rewriter: TensorRewriter, op: Operation) -> None:
    """Fuses the elementwise `op` into the reduction that it reads, if there is one."""
    # The new initial value may be the epilogue of another reduction, as in a sum of convolutions.
    current: object = op
    while isinstance(current, Operation):
        rewriter.visit(current)
        current = _attach_once(rewriter, current)


def _attach_once(rewriter: TensorRewriter, op: Operation) -> object:
    """Fuses `op`. Returns the owner of the reduction's new initial value, or None if not fused."""
    epilogue = rewriter.find_elementwise_producer(op.results[0])
    if epilogue is None or epilogue.copied_read or not rewriter.can_change_layout(epilogue):
        return None
    candidates = [
        read for read in epilogue.reads if _can_fuse_with_source(rewriter, epilogue, read)
    ]
    if not candidates or len(epilogue.output.indices) != len(epilogue.extents):
        return None
    read = max(candidates, key=lambda candidate: _compute_relative_position(op, candidate.source))
    reduction = _align_reduction_loops(rewriter, epilogue, read)
    initial = rewriter.get_initial_value(reduction)
    linear: Expression = read
    unscaled = _find_scalable_weights(rewriter, reduction)
    for step in _iter_linear_steps(rewriter, epilogue, reduction, read):
        if step.name in _SCALINGS:
            weights = _find_scalable_weights(rewriter, reduction)
            assert weights is not None
            scaled = replace_subexpression(step, linear, weights)
            reduction = reduction.with_output(
                value=replace_subexpression(reduction.output.value, weights, scaled)
            )
        linear = step
    initial = _materialize_constants(
        rewriter, epilogue, replace_subexpression(linear, read, initial)
    )
    reduction = _materialize_weights(rewriter, reduction, unscaled)
    reduction = rewriter.with_output_axes(reduction, get_parallel_loops(epilogue), initial)
    # Set the location last, so that the ops of the initial value do not inherit this reduction's.
    old_reduction = read.source.owner
    assert isinstance(old_reduction, Operation)
    op.location = merge_locations(old_reduction, op, op)
    result = emit_nest(rewriter, reduction).results[0]
    remaining = epilogue.rewrite_expressions(
        lambda node: Accumulator(0) if node is linear else node
    )
    if remaining.roots != (Accumulator(0),):
        result = emit_nest(rewriter, remaining.with_output(destination=result)).results[0]
    rewriter.replace(op, [result])
    if old_reduction.parent is not None:
        rewriter.erase(old_reduction)
    return reduction.output.destination.owner


def _can_fuse_with_source(rewriter: TensorRewriter, epilogue: Nest[Size], read: Read) -> bool:
    """Returns whether `read` is the only use of a reduction that `epilogue` can be fused into."""
    source = read.source
    reduction = rewriter.get_nest(source.owner)
    if reduction is None or not reduction.accumulation or not rewriter.can_change_layout(reduction):
        return False
    axes = make_identity_indices(len(epilogue.extents))
    # If the use is a slice, only that part of the reduction is computed.
    user = source.get_user_of_unique_use()
    is_only_use = user is rewriter.current_op or (
        user is not None and user.results[0].has_one_use() and not reduction.checks
    )
    return (
        is_only_use
        and source.owner.parent is rewriter.current_op.parent
        and get_element_type(source) == get_element_type(epilogue.output.destination)
        and Counter(read.indices) == Counter(axes)
        and len(get_parallel_loops(reduction)) == len(axes)
        and not rewriter.constants.is_stored(source)
    )


def _compute_relative_position(op: Operation, value: SSAValue) -> int:
    """Returns the position of the definition of `value` relative to `op`, which is negative."""
    distance, earlier = 0, op
    while earlier is not None and earlier is not value.owner:
        distance, earlier = distance - 1, earlier.prev_op
    return distance


def _align_reduction_loops(
    rewriter: TensorRewriter, epilogue: Nest[Size], read: Read
) -> Nest[Size]:
    """Returns the reduction that `read` reads, with the loops of `epilogue` as its first loops."""
    reduction = rewriter.get_nest(read.source.owner)
    assert reduction is not None
    loop_mapping = dict(zip(get_parallel_loops(reduction), read.indices))
    first = len(epilogue.extents)
    loop_mapping |= {loop: Index.from_loop(n) for n, loop in enumerate(reduction.reductions, first)}
    extents = (*epilogue.extents, *(reduction.extents[loop] for loop in reduction.reductions))
    return reduction.with_loops(extents, [loop_mapping[loop] for loop in range(len(extents))])


def _iter_linear_steps(
    rewriter: TensorRewriter, epilogue: Nest[Size], reduction: Nest[Size], read: Read
) -> Iterator[Apply]:
    """Yields the foldable additions and scalings that `epilogue` first applies to `read`."""
    if not reduction.factors or get_element_type(read.source) not in (f32, f64):
        return
    weights = _find_scalable_weights(rewriter, reduction)
    current: Expression = read
    while current not in epilogue.roots:
        users = [
            node for node in epilogue.expressions for child in node.children if child is current
        ]
        if len(users) != 1 or not isinstance(step := users[0], Apply) or len(step.operands) != 2:
            return
        is_left_operand = step.operands[0] is current
        other = step.operands[is_left_operand]
        if step.name == "arith.addf" or (step.name == "arith.subf" and is_left_operand):
            # Folding a broadcast addend, such as a mask, would free no buffer.
            is_full_size = any(
                collect_expression_loops(e) == collect_expression_loops(read)
                for e in walk(other)
                if isinstance(e, Read)
            )
            is_foldable = is_full_size or rewriter.is_constant(other)
        else:
            is_scaling = step.name == "arith.mulf" or (
                step.name == "arith.divf" and is_left_operand
            )
            is_foldable = (
                is_scaling and weights is not None and _can_scale(rewriter, weights, other)
            )
            is_foldable = is_foldable and not _is_extreme_scale(rewriter, step, other, epilogue)
        if not is_foldable:
            return
        yield step
        current = step


def _can_scale(rewriter: TensorRewriter, weights: Expression, factor: Expression) -> bool:
    return rewriter.is_constant(factor) and collect_expression_loops(
        factor
    ) <= collect_expression_loops(weights)


def _is_extreme_scale(
    rewriter: TensorRewriter, step: Apply, scale: Expression, nest: Nest[Size]
) -> bool:
    """Returns whether `scale` is known at compile time and could make weights overflow or
    underflow.
    """
    is_vector = len(collect_expression_loops(scale)) == 1
    values = (
        evaluate_along_loop(rewriter, scale, nest.extents)
        if is_vector
        else get_literal_value(scale)
    )
    if values is None:
        return False
    magnitudes = np.abs(values)
    is_moderate = (magnitudes >= 1 / _MAX_FOLDED_SCALE) & (magnitudes <= _MAX_FOLDED_SCALE)
    return not np.all(is_moderate | ((magnitudes == 0) & (step.name == "arith.mulf")))


def _build_overflow_check(weights: Expression, scaled: Expression) -> Expression:
    """Returns an assertion, run when weights are bound, that scaling makes no weight infinite."""
    is_not_infinite = compare_float(compute_magnitude(scaled), "une", inf)
    was_infinite = compare_float(compute_magnitude(weights), "oeq", inf)
    return create_check(
        make_binary(arith.OrIOp, i1, is_not_infinite, was_infinite), _OVERFLOW_MESSAGE
    )


def _find_scalable_weights(rewriter: TensorRewriter, reduction: Nest[Size]) -> Expression | None:
    """Returns the constant factor of `reduction`, if it has one use and a copy is no larger."""
    for factor in filter(rewriter.is_constant, reduction.factors):
        others = (other for other in reduction.factors if other is not factor)
        if factor in walk(*others):
            continue
        reads = [read for read in walk(factor) if isinstance(read, Read)]
        largest = max(reads, key=lambda read: rewriter.estimate_bytes(read.source))
        element_count = rewriter.estimate(*rewriter.sizes.infer_shape(largest.source))
        is_static = all(
            reduction.extents[loop].constant for loop in collect_expression_loops(factor)
        )
        producer = rewriter.find_elementwise_producer(largest.source)
        if producer and getattr(producer.output.value, "name", None) == "arith.extf":
            continue  # scaled weights could not be stored in their narrow type
        if (
            is_static
            and largest.source.has_one_use()
            and rewriter.estimate_iterations(reduction, factor) <= element_count
        ):
            return factor
    return None


def _materialize_weights(
    rewriter: TensorRewriter, reduction: Nest[Size], unscaled: Expression | None
) -> Nest[Size]:
    """Returns `reduction` reading precomputed weights, checked for overflow if they were scaled."""
    weights = _find_scalable_weights(rewriter, reduction)
    if weights is None or isinstance(weights, Read):
        return reduction
    if unscaled is None or weights is unscaled:
        stored = _materialize(rewriter, reduction, weights)
    else:
        check = _build_overflow_check(unscaled, weights)
        stored = rewriter.materialize_with_check(weights, check, reduction.extents)
    return reduction.with_output(
        value=replace_subexpression(reduction.output.value, weights, stored)
    )


def _materialize_constants(
    rewriter: TensorRewriter, nest: Nest[Size], value: Expression
) -> Expression:
    """Returns `value` with each maximal weight-only subexpression read from a stored tensor."""

    def should_materialize(node: Expression) -> bool:
        loops = collect_expression_loops(node)
        is_static = all(nest.extents[loop].constant for loop in loops)
        is_no_larger = any(
            collect_expression_loops(leaf) == loops for leaf in walk(node) if isinstance(leaf, Read)
        )
        return (
            compute_expression_cost(node) > 0
            and is_static
            and is_no_larger
            and rewriter.is_constant(node)
        )

    for node in reversed(list(walk(value))):
        if node in walk(value) and should_materialize(node):
            value = replace_subexpression(value, node, _materialize(rewriter, nest, node))
    return value


def _materialize(rewriter: TensorRewriter, nest: Nest[Size], value: Expression) -> Read:
    assert isinstance(value, Apply)
    element = value.operator.prototype.result_types[0]
    return rewriter.materialize_expression(
        value, sorted(collect_expression_loops(value)), nest.extents, element
    )
