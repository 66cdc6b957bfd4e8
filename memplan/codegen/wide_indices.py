"""Preserves the 64-bit semantics of `index`, which the passes rely on, on 32-bit targets.

Arithmetic that is not proven to fit is done in `i64`. Where such a value is used as an index again,
a run-time check is inserted, or a compile error is raised if it can never fit.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

from xdsl.dialects import arith, cf
from xdsl.dialects.builtin import IndexType, IntegerAttr, ModuleOp, i64
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpKind,
    AffineExpr,
    AffineMap,
)
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.integers import evaluate_map, get_integer_width
from memplan.analysis.sizes.polynomial import Interval
from memplan.codegen.values import format_index_overflow
from memplan.dialects.affine_exprs import fold_affine
from memplan.dialects.locations import create_error_at, inherit_location
from memplan.dialects.traversal import get_dialect_name, walk_ops

INDEX = IndexType()
_INT32_MIN, _INT32_MAX = -(1 << 31), (1 << 31) - 1

_AFFINE = {"affine.apply": None, "affine.min": arith.MinSIOp, "affine.max": arith.MaxSIOp}
# Operands that fit give the same result at either width: always, or if they are not negative.
_WIDTH_INDEPENDENT = {
    *("cmpi", "select", "minsi", "maxsi", "minui", "maxui", "andi", "ori", "xori"),
    *("remsi", "shrsi", "index_cast"),
}
_WIDTH_INDEPENDENT_IF_NONNEGATIVE = {
    *("divsi", "floordivsi", "ceildivsi", "absi"),
    *("divui", "ceildivui", "remui", "shrui", "index_castui", "ctpop"),
}
_WIDTH_INDEPENDENT_IF_RESULT_FITS = {
    "constant",
    "addi",
    "subi",
    "muli",
    "divsi",
    "floordivsi",
    "ceildivsi",
}


def widen_indices(module: ModuleOp) -> None:
    """Rewrites in `i64` the index arithmetic of `module` whose result may differ in 32 bits."""
    # An assertion must not serve as the proof that its own condition is computed correctly.
    sizes = Sizes(trusts_assertions=False)
    ops = walk_ops(module)
    pointers = (op for op in ops if op.name == "memref.extract_aligned_pointer_as_index")
    # Address arithmetic has the pointer width by definition, and may wrap.
    address_ops = set(walk_reachable(pointers, lambda op: _find_arithmetic_users(op.results)))
    ranges: dict[SSAValue, Interval] = {}

    def find_affected_users(op: Operation) -> list[Operation]:
        """Records the ranges of `op`'s results, and returns the arithmetic users of those that may
        not fit.
        """
        for result in _filter_index_values(op.results):
            ranges[result] = sizes.compute_interval(sizes.infer_value(result))
        wide = (
            result
            for result in _filter_index_values(op.results)
            if not _fits_in_i32(ranges[result])
        )
        return [user for user in _find_arithmetic_users(wide) if user not in address_ops]

    candidates = [op for op in ops if _is_index_arithmetic(op) and op not in address_ops]
    widened = set(
        walk_reachable([op for op in candidates if _may_differ(op, sizes)], find_affected_users)
    )
    extensions: set[object] = set()
    narrowings: list[tuple[SSAValue, SSAValue, Interval]] = []
    for op in filter(widened.__contains__, candidates):
        operands = [
            _insert_before(op, arith.IndexCastOp(v, i64)) if v.type == INDEX else v
            for v in op.operands
        ]
        extensions.update(new.owner for new, old in zip(operands, op.operands) if new is not old)
        for old, new in zip(op.results, _rebuild_in_i64(op, operands)):
            if old.type == INDEX:
                wide, new = new, _insert_before(op, arith.IndexCastOp(new, INDEX))
                narrowings.append((wide, new, ranges[old]))
            old.replace_all_uses_with(new)
        Rewriter.erase_op(op)
    for wide, narrow, bounds in narrowings:
        for use in [] if _fits_in_i32(bounds) else list(narrow.uses):
            if use.operation in extensions:
                use.operation.results[0].replace_all_uses_with(wide)
            else:
                _require_fit(use.operation, wide, narrow, bounds)


def _filter_index_values(values: Iterable[SSAValue]) -> list[SSAValue]:
    return [value for value in values if value.type == INDEX]


def _fits_in_i32(bounds: Interval) -> bool:
    return bounds.is_within(_INT32_MIN, _INT32_MAX)


def _is_index_arithmetic(op: Operation) -> bool:
    is_scalar = get_dialect_name(op) in ("arith", "math") or op.name in _AFFINE
    return is_scalar and bool(_filter_index_values((*op.operands, *op.results)))


def _find_arithmetic_users(values: Iterable[SSAValue]) -> list[Operation]:
    return [
        u.operation
        for v in _filter_index_values(values)
        for u in v.uses
        if _is_index_arithmetic(u.operation)
    ]


def _may_differ(op: Any, sizes: Sizes) -> bool:
    """Returns whether `op` may give different results in 32 and 64 bits, for operands that fit in
    32.
    """
    name = op.name.partition(".")[2]
    if op.name in _AFFINE:
        affine_map = op.map.data
        subexpressions = tuple(
            subexpression for result in affine_map.results for subexpression in result.dfs()
        )
        subexpression_map = AffineMap(affine_map.num_dims, affine_map.num_symbols, subexpressions)
        values = evaluate_map(
            sizes.algebra, subexpression_map, list(map(sizes.infer_value, op.operands))
        )
        return not all(_fits_in_i32(sizes.compute_interval(value)) for value in values)
    result_fits = _fits_in_i32(sizes.compute_interval(sizes.infer_value(op.results[0])))
    if name.startswith("index_cast") and op.results[0].type == INDEX:
        return not result_fits
    operands = [
        sizes.compute_interval(sizes.infer_value(operand))
        for operand in _filter_index_values(op.operands)
    ]
    return not (
        name in _WIDTH_INDEPENDENT
        or (
            name in _WIDTH_INDEPENDENT_IF_NONNEGATIVE
            and all(interval.is_within(0) for interval in operands)
        )
        or (name in _WIDTH_INDEPENDENT_IF_RESULT_FITS and result_fits)
    )


def _insert_before(anchor: Operation, op: Operation) -> Any:
    """Inserts `op` before `anchor`, with `anchor`'s location, and returns its first result,
    if any.
    """
    inherit_location(op, anchor)
    Rewriter.insert_op(op, InsertPoint.before(anchor))
    return op.results[0] if op.results else None


def _rebuild_in_i64(op: Any, operands: Sequence[SSAValue]) -> Sequence[SSAValue]:
    """Inserts the `i64` equivalent of `op` on `operands` before it, and returns the new results."""
    types = [i64 if result_type == INDEX else result_type for result_type in op.result_types]
    if op.name in _AFFINE:
        values = [_expand_affine(op, result, operands) for result in op.map.data.results]
        return [
            reduce(lambda left, right: _insert_before(op, _AFFINE[op.name](left, right)), values)
        ]
    if op.name == "arith.constant":
        return [_insert_before(op, arith.ConstantOp(IntegerAttr(op.value.value.data, i64)))]
    if op.name.startswith("arith.index_cast"):
        growth = get_integer_width(types[0]) - get_integer_width(operands[0].type)
        extend = arith.ExtUIOp if op.name.endswith("ui") else arith.ExtSIOp
        cast = arith.TruncIOp if growth < 0 else extend
        return [_insert_before(op, cast(operands[0], types[0]))] if growth else operands
    new = type(op).create(operands=operands, result_types=types, properties=dict(op.properties))
    _insert_before(op, new)
    return new.results


def _expand_affine(op: Any, expression: AffineExpr, operands: Sequence[SSAValue]) -> SSAValue:
    def emit_constant(value: int) -> SSAValue:
        return _insert_before(op, arith.ConstantOp(IntegerAttr(value, i64)))

    dims = op.map.data.num_dims
    return fold_affine(
        expression, operands, operands[dims:], emit_constant, partial(_emit_affine_binary, op)
    )


def _emit_affine_binary(
    op: Any, kind: AffineBinaryOpKind, left: SSAValue, right: SSAValue
) -> SSAValue:
    match kind:
        case AffineBinaryOpKind.Add:
            return _insert_before(op, arith.AddiOp(left, right))
        case AffineBinaryOpKind.Mul:
            return _insert_before(op, arith.MuliOp(left, right))
        case AffineBinaryOpKind.CeilDiv:
            return _insert_before(op, arith.CeilDivSIOp(left, right))
    quotient = _insert_before(op, arith.FloorDivSIOp(left, right))
    if kind == AffineBinaryOpKind.FloorDiv:
        return quotient
    return _insert_before(op, arith.SubiOp(left, _insert_before(op, arith.MuliOp(quotient, right))))


def _require_fit(user: Operation, wide: SSAValue, narrow: SSAValue, bounds: Interval) -> None:
    """Inserts before `user` an assertion that `narrow` equals the `i64` value `wide`. Raises if
    `bounds` shows that it never can.
    """
    if bounds.low_or_inf > _INT32_MAX or bounds.high_or_inf < _INT32_MIN:
        raise create_error_at(
            user,
            format_index_overflow(
                int(bounds.low_or_inf if bounds.low_or_inf > _INT32_MAX else bounds.high_or_inf)
            ),
        )
    # The cast saturates, so the load's own bounds check catches the value.
    if user.name != "memref.load":
        same = _insert_before(
            user, arith.CmpiOp(_insert_before(user, arith.IndexCastOp(narrow, i64)), wide, "eq")
        )
        _insert_before(user, cf.AssertOp(same, "an index does not fit in 32 bits"))
