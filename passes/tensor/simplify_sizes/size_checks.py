"""Hoists the checks on argument sizes to a function's entry, where later analysis assumes them."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from xdsl.dialects import cf, func, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, i1
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from memplan.analysis.sizes.algebra import AtomFunction
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape, is_ranked
from memplan.analysis.symbols import CalleeResolver
from memplan.dialects.locations import format_value_name
from memplan.dialects.structured import as_structured
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.dialects.values import get_shape
from memplan.passes.builder import IRBuilder
from memplan.passes.effects import may_write_memory


class _Axis(NamedTuple):
    """One dimension of a shaped value."""

    value: SSAValue
    axis: int

    def __str__(self) -> str:
        return f"dimension {self.axis} of {format_value_name(self.value)} ({self.value.type})"


def hoist_checks(
    ops: list[Operation], entry_builder: IRBuilder, callees: CalleeResolver
) -> set[Size]:
    """Emits with `entry_builder` the size checks that `ops` always make, and returns their
    conditions.

    No check moves above an op whose side effect a caller could observe after the check fails.
    """
    sizes = entry_builder.sizes
    facts: list[SSAValue] = []
    checked: set[Size] = set()
    for op in takewhile(partial(_has_no_effect, callees=callees), ops):
        for condition, message in _iter_size_checks(op, sizes):
            if condition != 1 and condition not in checked and is_shape_derived(condition, sizes):
                entry_builder.origin = op
                facts.append(entry_builder.writer.write(condition, i1))
                entry_builder.insert(cf.AssertOp(facts[-1], message))
                sizes.assume(facts)
                checked = set(map(sizes.infer_value, facts))
    return checked


def is_shape_derived(size: Size, sizes: Sizes) -> bool:
    """Returns whether `size` is computed from argument shapes by operations that cannot fail."""
    return all(
        atom.from_arguments
        and atom.is_extent
        and (
            atom.meaning is not AtomFunction.FLOOR_DIVIDE
            or sizes.compute_interval(atom.operands[1]).low_or_inf > 0
        )
        for atom in size.collect_transitive_atoms()
    )


def _has_no_effect(op: Operation, callees: CalleeResolver) -> bool:
    """Returns whether neither `op` nor any function that it calls may write memory."""
    calls = (callees.resolve(inner) for inner in walk_ops(op) if type(inner) is func.CallOp)
    called = [callee for callee in calls if callee is not None]
    reachable = callees.sort_callees_first(called) if called else []
    if any(function.is_declaration for function in reachable):
        return False
    nested_ops = (inner for root in (op, *(f.body for f in reachable)) for inner in walk_ops(root))
    return not any(map(may_write_memory, nested_ops))


def _iter_size_checks(op: Operation, sizes: Sizes) -> Iterator[tuple[Size, str]]:
    """Yields the condition and message of each size check that `op` makes."""
    if isinstance(op, cf.AssertOp):
        yield sizes.infer_value(op.arg), op.msg.data
    is_verified = get_dialect_name(op) == "linalg" and not any(
        DYNAMIC_INDEX in get_shape(value) for value in op.operands
    )
    for a, b in () if is_verified else _iter_equal_axes(op):
        if (first := sizes.infer_dim(*a)) != (second := sizes.infer_dim(*b)):
            yield sizes.algebra.make_equal(first, second), f"{op.name}: expected {b} to equal {a}"
    if isinstance(op, tensor.ReshapeOp) and is_ranked(op.source) and is_ranked(op.result):
        counts = (Size.from_product(sizes.infer_shape(value)) for value in (op.source, op.result))
        yield sizes.algebra.make_equal(*counts), "tensor.reshape must keep the number of elements"


def _iter_equal_axes(op: Operation) -> Iterator[tuple[_Axis, _Axis]]:
    """Yields the pairs of dimensions that `op` requires to be equal."""
    if (nest := as_structured(op)) is not None:
        first: dict[int, _Axis] = {}
        for operand, map in zip(nest.operands, nest.maps):
            for axis, index in enumerate(map.results):
                if isinstance(index, AffineDimExpr):
                    current = _Axis(operand, axis)
                    yield first.setdefault(index.position, current), current
    elif isinstance(op, tensor.ConcatOp | tensor.CastOp):
        values = [value for value in (*op.operands, *op.results) if is_ranked(value)]
        concat_axis = op.dim.value.data if isinstance(op, tensor.ConcatOp) else None
        for value in values[1:]:
            axes = (axis for axis in range(len(get_static_shape(value))) if axis != concat_axis)
            yield from ((_Axis(values[0], axis), _Axis(value, axis)) for axis in axes)
