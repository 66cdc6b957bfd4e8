"""Hoists run-time checks above the first write to state, so a failed call leaves it unchanged."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from xdsl.dialects import arith, cf, func, tensor
from xdsl.dialects.builtin import IndexType, IntegerAttr, MemRefType, UnitAttr, i1
from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    CapturedValue,
    Expression,
    Gather,
    IndexValue,
    Read,
    collect_expression_loops,
    get_expression_type,
    get_literal_value,
    make_binary,
    make_literal,
    rewrite,
    substitute_loops,
    walk,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.views import is_view, walk_users_through_views
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.symbols import CalleeResolver
from memplan.dialects.memory import REPEATED
from memplan.dialects.values import is_tensor
from memplan.interfaces.bufferizable import BufferUse, get_buffer_use, get_destination_operands
from memplan.interfaces.shapes import get_slice_parameters
from memplan.passes.effects import INTEGER_DIVISIONS, collect_live_ins, is_pure
from memplan.passes.scheduling import sort_by_dependence
from memplan.passes.tensor.rewriter import TensorRewriter

_NON_WRITING_USES = BufferUse.READS, BufferUse.READS_SHAPE, BufferUse.COMPUTES, BufferUse.ALLOCATES
_DIVISION_BY_ZERO = "integer division by zero"
CHECKS_HOISTED = "memory.checked_first"
"""Marks an op whose checks are also made before the first write to state."""


def iterate_from(op: Operation | None) -> Iterator[Operation]:
    while op is not None:
        yield op
        op = op.next_op


def hoist_checks_above_writes(
    rewriter: TensorRewriter, block: Block, state: list[SSAValue]
) -> None:
    """Moves the checks in `block` before the first write to `state`, unless they depend on it."""
    users = {
        block.find_ancestor_op_in_block(user)
        for old in state
        for user in walk_users_through_views(old)
        if _may_write_state(user, old)
    }
    writers = [op for op in block.ops if op in users or is_stateful_layer_call(op)]
    if not writers:
        return
    dependent_ops = _find_dependent_ops(writers)
    for op in list(iterate_from(writers[0].next_op)):
        _assert_scalar_conditions(rewriter, op, dependent_ops)
    dependent_ops = _find_dependent_ops(writers)
    checks = [op for op in iterate_from(writers[0]) if isinstance(op, cf.AssertOp)]
    emitted: set[tuple[Expression, tuple[Size, ...]]] = set()
    for op in list(block.ops):  # includes earlier ops, because `stream` may delay them
        nest = rewriter.get_nest(op) if CHECKS_HOISTED not in op.attributes else None
        if nest is None:
            continue
        rewriter.visit(op)
        for condition, message in _iter_check_conditions(rewriter, nest):
            if not any(_get_source_owner(node) in dependent_ops for node in walk(condition)):
                checks += _emit_assertion(rewriter, nest, condition, message, emitted)
                op.attributes[CHECKS_HOISTED] = UnitAttr()
    dependent_ops = _find_dependent_ops(
        writers
    )  # a new check may need the size of a written tensor
    checks = [op for op in checks if op not in dependent_ops]
    ops = list(block.ops)
    first = ops.index(writers[0])
    sort_by_dependence(block, [*ops[:first], *checks, *ops[first:]])


def _find_dependent_ops(writers: list[Operation]) -> set[Operation]:
    """Returns the ops that cannot move before the first of `writers`."""
    dependent_ops = set(writers)
    for op in iterate_from(writers[0]):
        is_movable = is_pure(op) or isinstance(op, cf.AssertOp)
        if not is_movable or any(value.owner in dependent_ops for value in collect_live_ins(op)):
            dependent_ops.add(op)
    return dependent_ops


def _assert_scalar_conditions(
    rewriter: TensorRewriter, op: Operation, dependent_ops: set[Operation]
) -> None:
    """Inserts assertions for the implicit checks of a scalar division, an element or a slice."""

    def are_available(*values: int | SSAValue) -> bool:
        return all(isinstance(v, int) or v.owner not in dependent_ops for v in values)

    def compare(left: SSAValue, predicate: str, right: SSAValue) -> SSAValue:
        return rewriter.insert_value(arith.CmpiOp(left, right, predicate))

    sizes = rewriter.sizes
    if op.name in INTEGER_DIVISIONS and not is_tensor(divisor := op.operands[1]):
        if are_available(divisor) and not isinstance(divisor.owner, arith.ConstantOp):
            rewriter.visit(op)
            zero = rewriter.insert_value(
                arith.ConstantOp(IntegerAttr(0, cast("Any", divisor.type)))
            )
            rewriter.insert(cf.AssertOp(compare(divisor, "ne", zero), _DIVISION_BY_ZERO))
        return
    if isinstance(op, tensor.ExtractOp | tensor.InsertOp):
        source = op.operands[isinstance(op, tensor.InsertOp)]
        offsets, counts, strides = op.indices, [1] * len(op.indices), [1] * len(op.indices)
    elif isinstance(op, tensor.ExtractSliceOp | tensor.InsertSliceOp):
        source = op.operands[isinstance(op, tensor.InsertSliceOp)]
        offsets, counts, strides = get_slice_parameters(op)
    else:
        return
    if not are_available(*offsets, *counts, *strides):
        return

    def to_size(entry: int | SSAValue) -> Size:
        return Size.from_value(entry) if isinstance(entry, int) else sizes.infer_value(entry)

    for axis, extent in enumerate(sizes.infer_shape(source)):
        first = to_size(offsets[axis])
        last = first + (to_size(counts[axis]) - 1) * to_size(strides[axis])
        margins = first, last, extent - first - 1, extent - last - 1
        if all(sizes.compute_interval(margin).low_or_inf >= 0 for margin in margins) or (
            first == 0 and last + 1 == extent
        ):
            continue
        rewriter.visit(op)
        bound_checks = [
            compare(rewriter.materialize_index(n), "ult", rewriter.materialize_index(extent))
            for n in (first, last)
        ]
        condition = rewriter.insert_value(arith.AndIOp(bound_checks[0], bound_checks[1]))
        for count in (
            to_size(n) for n in counts if sizes.compute_interval(to_size(n)).low_or_inf <= 0
        ):
            is_empty = compare(
                rewriter.materialize_index(count), "eq", rewriter.materialize_index(0)
            )
            condition = rewriter.insert_value(arith.OrIOp(condition, is_empty))
        rewriter.insert(cf.AssertOp(condition, _describe_range_error(axis, extent)))


def _describe_range_error(axis: int, size: Size) -> str:
    known_size = "" if size.constant is None else f", whose size is {size}"
    return f"an index is out of range for dimension {axis}{known_size}"


def is_stateful_layer_call(op: Operation) -> bool:
    """Returns whether `op` calls an outlined layer and passes it a memref."""
    if not isinstance(op, func.CallOp) or (callee := CalleeResolver().resolve(op)) is None:
        return False
    return REPEATED in callee.attributes and any(
        isinstance(t, MemRefType) for t in op.operand_types
    )


def _may_write_state(user: Operation, old: SSAValue) -> bool:
    """Returns whether `user` may write the state tensor `old` or a view of it."""
    aliases = set(
        walk_reachable(
            [old], lambda v: (u.operation.results[0] for u in v.uses if is_view(u.operation))
        )
    )
    if (
        is_view(user)
        or get_buffer_use(user) in _NON_WRITING_USES
        or get_buffer_use(user) is BufferUse.WRITES_SLICE
    ):
        return any(operand.value in aliases for operand in get_destination_operands(user))
    return bool(user.results)


def _get_source_owner(node: Expression) -> object:
    if isinstance(node, Read | Gather):
        return node.source.owner
    return node.value.owner if isinstance(node, CapturedValue) else None


def _iter_check_conditions(
    rewriter: TensorRewriter, nest: Nest[Size]
) -> Iterator[tuple[Expression, str]]:
    """Yields the condition and message of each assertion, division and gather check in `nest`."""
    for check in nest.checks:
        assertion = check.operator.prototype if isinstance(check, Apply) else None
        if isinstance(assertion, cf.AssertOp) and not _reads_output(check):
            yield check.children[0], assertion.msg.data
    for node in nest.expressions:
        if isinstance(node, Apply) and node.name in INTEGER_DIVISIONS:
            divisor = node.operands[1]
            if not get_literal_value(divisor) and not _reads_output(divisor):
                zero = make_literal(
                    IntegerAttr(0, cast("Any", element := get_expression_type(divisor)))
                )
                is_nonzero = make_binary(partial(arith.CmpiOp, arg="ne"), element, divisor, zero)
                yield is_nonzero, _DIVISION_BY_ZERO
    for gather in nest.gathers:
        shape = rewriter.sizes.infer_shape(gather.source)
        for axis, (index, size) in enumerate(zip(gather.indices, shape)):
            is_loop_index = isinstance(index, IndexValue) and not index.index.symbols
            if not is_loop_index and not _reads_output(index):
                yield (
                    _compare_with_size(rewriter, index, "ult", size),
                    _describe_range_error(axis, size),
                )


def _reads_output(expression: Expression) -> bool:
    return any(isinstance(node, Accumulator) for node in walk(expression))


def _compare_with_size(
    rewriter: TensorRewriter, index: Expression, predicate: str, size: Size
) -> Expression:
    bound = rewriter.materialize_index(size) if size.constant is None else size.constant
    operand = (
        CapturedValue(bound)
        if isinstance(bound, SSAValue)
        else IndexValue(Index.from_offset(bound))
    )
    return make_binary(partial(arith.CmpiOp, arg=predicate), IndexType(), index, operand)


def _emit_assertion(
    rewriter: TensorRewriter,
    nest: Nest[Size],
    condition: Expression,
    message: str,
    emitted: set[tuple[Expression, tuple[Size, ...]]],
) -> list[Operation]:
    """Emits an assertion that `condition` holds on all iterations of `nest`, unless it is in
    `emitted`.
    """
    loops = sorted(collect_expression_loops(condition))
    for loop, extent in enumerate(nest.extents):  # an op with no iterations checks nothing
        if loop not in loops and rewriter.sizes.compute_interval(extent).low_or_inf <= 0:
            is_empty = _compare_with_size(rewriter, IndexValue(Index.from_offset(0)), "eq", extent)
            condition = make_binary(arith.OrIOp, i1, condition, is_empty)
    loop_mapping, extents = (
        dict(zip(loops, make_identity_indices(len(loops)))),
        tuple(nest.extents[n] for n in loops),
    )
    (condition,) = rewrite([condition], lambda node: substitute_loops(node, loop_mapping))
    if (condition, extents) in emitted:
        return []
    emitted.add((condition, extents))
    accumulator = rewriter.materialize_expression(make_literal(IntegerAttr(1, i1)), [], extents, i1)
    all_true = rewriter.emit_reduction(
        accumulator, extents, make_binary(arith.AndIOp, i1, Accumulator(0), condition)
    ).source
    return [
        rewriter.insert(
            cf.AssertOp(rewriter.insert_value(tensor.ExtractOp(all_true, [], i1)), message)
        )
    ]
