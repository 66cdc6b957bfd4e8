"""Run-time checks, at call sites, of the bounds that a function declares for its arguments."""

from collections.abc import Iterable, Iterator, Sequence

from xdsl.dialects import arith, cf, func
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, IndexType, ModuleOp, UnitAttr, i64
from xdsl.ir import Attribute, SSAValue

from memplan.analysis.sizes.declared_bounds import parse_declared_bounds
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Interval, Size
from memplan.analysis.sizes.shapes import get_static_shape, is_ranked
from memplan.analysis.symbols import CalleeResolver
from memplan.dialects.memory import MAX_SHAPE, MIN_SHAPE, RANGE
from memplan.dialects.traversal import walk_ops
from memplan.passes.builder import IRBuilder

_INT64_MAX = (1 << 63) - 1
CHECKED = "memory.bounds_checked"
"""On a call: assertions before it check its operands against the callee's bounds."""


def insert_call_bounds_checks(module: ModuleOp) -> None:
    """Inserts an assertion before each call in `module` for every bound of the callee that is not
    proven.

    A pass that relies on a callee's bounds must run this first: executors check only the entry
    function's.
    """
    callees, sizes = CalleeResolver(), Sizes()
    for call in [op for op in walk_ops(module) if isinstance(op, func.CallOp)]:
        callee = callees.resolve(call)
        if callee is None or callee.is_declaration or CHECKED in call.attributes:
            continue
        builder = IRBuilder.before(call, sizes)
        for size, bounds, subject in _iter_bounded_sizes(call, callee, sizes):
            interval, materialize = sizes.compute_interval(size), builder.writer.write
            for limit, is_proven, predicate, relation in (
                (bounds.low, interval.low_or_inf >= bounds.low_or_inf, "sge", "at least"),
                (bounds.high, interval.high_or_inf <= bounds.high_or_inf, "sle", "at most"),
            ):
                if limit is not None and not is_proven:
                    condition = builder.insert_value(
                        arith.CmpiOp(materialize(size), materialize(limit), predicate)
                    )
                    message = f"expected {subject} to be {relation} {limit}"
                    builder.insert(cf.AssertOp(condition, message))
                    call.attributes[CHECKED] = UnitAttr()


def build_bound_attributes(sizes: Sizes, values: Sequence[SSAValue]) -> dict[str, Attribute]:
    """Returns the range or shape-bound attributes for an argument that may receive any of `values`,
    which have one type.
    """

    def compute_bounds(candidates: Iterable[Size], lower_limit: int) -> tuple[int, int]:
        intervals = list(map(sizes.compute_interval, candidates))
        low, high = (
            min(interval.low_or_inf for interval in intervals),
            max(interval.high_or_inf for interval in intervals),
        )
        return int(max(low, lower_limit)), int(min(high, _INT64_MAX))

    if values[0].type == IndexType():
        return {
            RANGE: DenseArrayBase.from_list(
                i64, compute_bounds(map(sizes.infer_value, values), -_INT64_MAX)
            )
        }
    if not is_ranked(values[0]) or DYNAMIC_INDEX not in get_static_shape(values[0]):
        return {}
    lows, highs = zip(*(compute_bounds(axis, 0) for axis in zip(*map(sizes.infer_shape, values))))
    return {
        MIN_SHAPE: DenseArrayBase.from_list(i64, lows),
        MAX_SHAPE: DenseArrayBase.from_list(i64, highs),
    }


def _iter_bounded_sizes(
    call: func.CallOp, callee: func.FuncOp, sizes: Sizes
) -> Iterator[tuple[Size, Interval, str]]:
    """Yields each size among the operands of `call` that `callee` bounds, with its bounds and a
    description for messages.
    """
    for operand, argument, attributes in zip(call.operands, callee.args, callee.arg_attrs or ()):
        if not any(name in attributes.data for name in (MIN_SHAPE, MAX_SHAPE, RANGE)):
            continue
        subject = f"argument {argument.index} of @{callee.sym_name.data}"
        for axis, bounds in enumerate(parse_declared_bounds(callee, argument)):
            if is_ranked(operand):
                yield sizes.infer_dim(operand, axis), bounds, f"dimension {axis} of {subject}"
            else:
                yield sizes.infer_value(operand), bounds, subject
