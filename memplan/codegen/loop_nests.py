"""Shape checks for linalg ops, and the fallback loops for ops that have no kernel."""

from collections.abc import Callable, Sequence
from functools import partial

from xdsl.ir.affine import AffineBinaryOpKind, AffineDimExpr, AffineExpr

from memplan.codegen.buffers import Lowered
from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.values import Index, MemRefDescriptor, check_index_fits
from memplan.dialects.affine_exprs import fold_affine
from memplan.dialects.locations import format_value_name
from memplan.dialects.structured import Structured
from memplan.errors import MemplanError

_Range = tuple[Index, Index]

_INDEX_DESCRIPTION = "an index of a linalg op"
_ITERATION_CYCLES = 16


def compute_checked_extents(
    emitter: LLVMEmitter, nest: Structured, operands: Sequence[Lowered]
) -> list[Index]:
    """Emits checks that every access of `nest` to `operands` is in bounds, and returns each loop's
    trip count.
    """
    accesses = [
        (result, size, axis, value)
        for value, operand, affine_map in zip(nest.operands, operands, nest.maps)
        if isinstance(operand, MemRefDescriptor)
        for axis, (result, size) in enumerate(zip(affine_map.results, operand.sizes, strict=True))
    ]
    extents: dict[int, Index] = {}
    for result, size, axis, value in accesses:
        if not isinstance(result, AffineDimExpr):
            continue
        extent = extents.setdefault(result.position, size)
        if (equal := emitter.compare(size, "==", extent)) is not True:
            where = (
                f" in dimension {axis} of {format_value_name(value)}, to match the other "
                "operands, got "
            )
            emitter.require(equal, "expected size ", extent, where, size)
            extents[result.position] = size if isinstance(size, int) else extent
    if len(extents) < len(nest.reductions):
        raise MemplanError("expected every loop to take its size from an operand's dimension")
    counts = [extents[loop] for loop in range(len(extents))]
    for result, size, axis, value in accesses:
        if not isinstance(result, AffineDimExpr):
            low, high = _compute_index_range(emitter, result, counts)
            inside = emitter.emit_all(
                [emitter.compare(low, ">=", 0), emitter.compare(high, "<", size)]
            )
            emitter.require(
                inside is True or emitter.emit_any([inside, emitter.is_empty(counts)]),
                *("indices ", low, " to ", high, f" are out of bounds for dimension {axis} "),
                *(f"of {format_value_name(value)}, of size ", size),
            )
    return counts


def _compute_index_range(
    emitter: LLVMEmitter, expression: AffineExpr, counts: Sequence[Index]
) -> _Range:
    """Returns the minimum and maximum of `expression` over nonempty loops of the trip counts
    `counts`.
    """

    def make_constant_range(value: int) -> _Range:
        return check_index_fits(value, emitter.index_type), check_index_fits(
            value, emitter.index_type
        )

    loops = [(0, emitter.sub(count, 1)) for count in counts]
    return fold_affine(
        expression, loops, (), make_constant_range, partial(_combine_ranges, emitter)
    )


def _combine_ranges(
    emitter: LLVMEmitter, kind: AffineBinaryOpKind, left: _Range, right: _Range
) -> _Range:
    """Returns the range of the affine operation `kind` on the ranges `left` and `right`."""
    (low, high), (right_low, right_high) = left, right
    if kind == AffineBinaryOpKind.Add:
        return emitter.emit_checked_op(
            "add", low, right_low, _INDEX_DESCRIPTION
        ), emitter.emit_checked_op("add", high, right_high, _INDEX_DESCRIPTION)
    if not isinstance(right_high, int) or right_low != right_high:
        raise MemplanError(f"expected a constant on the right of `{kind.get_token()}` in an index")
    if kind == AffineBinaryOpKind.Mul:
        bounds = (
            emitter.emit_checked_op("mul", low, right_high, _INDEX_DESCRIPTION),
            emitter.emit_checked_op("mul", high, right_high, _INDEX_DESCRIPTION),
        )
        return bounds if right_high >= 0 else (bounds[1], bounds[0])
    up = kind == AffineBinaryOpKind.CeilDiv
    first, last = emitter.divide(low, right_high, up=up), emitter.divide(high, right_high, up=up)
    if kind != AffineBinaryOpKind.Mod:
        return first, last
    is_same_period, start = emitter.compare(first, "==", last), emitter.mul(first, right_high)
    return (
        emitter.select(is_same_period, emitter.sub(low, start), 0),
        emitter.select(is_same_period, emitter.sub(high, start), right_high - 1),
    )


def emit_loops(
    emitter: LLVMEmitter,
    counts: Sequence[Index],
    body: Callable[[Sequence[Index]], None],
    outer: Sequence[Index] = (),
) -> None:
    """Emits a loop nest with the trip counts `counts`, and calls `body` with its induction
    variables.

    `outer` holds the induction variables of the loops that are already emitted.
    """
    if len(outer) == len(counts):
        return body(outer)
    builder, preheader, available_values = (
        emitter.builder,
        emitter.builder.block,
        emitter.available_values,
    )
    header, body_block, exit_block = (
        builder.append_basic_block(name) for name in ("test", "iteration", "done")
    )
    builder.branch(header)
    builder.position_at_end(header)
    induction_variable = builder.phi(emitter.index_type)
    induction_variable.add_incoming(emitter.index_type(0), preheader)
    builder.cbranch(
        builder.icmp_signed("<", induction_variable, emitter.materialize_index(counts[len(outer)])),
        body_block,
        exit_block,
    )
    builder.position_at_end(body_block)
    emitter.available_values = available_values.new_child()
    emit_loops(emitter, counts, body, (*outer, induction_variable))
    emitter.available_values = available_values
    if emitter.cycle_counter:
        emitter.cycle_counter.flush_cycles(_ITERATION_CYCLES)
    induction_variable.add_incoming(
        builder.add(induction_variable, emitter.index_type(1)), builder.block
    )
    builder.branch(header)
    builder.position_at_end(exit_block)
