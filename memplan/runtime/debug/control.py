"""Executes the ops that have regions, and branches.

Each handler returns a generator, which yields a region and its arguments, is sent the region's
results, and returns the op's results. The interpreter keeps an explicit stack, so deep recursion
uses no Python stack.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import islice, product
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import AffineMapAttr, AffineSetAttr, IntegerAttr, TensorType
from xdsl.ir import Operation, Region
from xdsl.ir.affine import AffineConstraintKind

from memplan.analysis.scalars import (
    apply_atomic_rmw,
    apply_map,
    as_signed,
    as_unsigned,
    cast_to_type,
)
from memplan.analysis.sizes.induction_variables import is_unsigned
from memplan.dialects.arrays import is_float, to_dtype
from memplan.errors import MemplanError
from memplan.runtime.debug import shapes
from memplan.runtime.debug.tensors import compute_padding, insert_slice

Steps = Generator[tuple[Region, Sequence[Any]], Sequence[Any], Sequence[Any]]


def _create_range(lower: Any, upper: Any, step: Any) -> range:
    if step <= 0:
        raise MemplanError(f"expected a positive step, got {step}")
    return range(int(lower), int(upper), int(step))


def _run_once(region: Region) -> Steps:
    return (yield region, ()) if region.blocks else ()


def _run_loop(op: Operation, iterations: range, carried: Sequence[Any]) -> Steps:
    induction_type = op.regions[0].block.args[0].type
    for iteration in iterations:
        carried = yield (
            op.regions[0],
            (cast_to_type(np.uint64(iteration % 2**64), induction_type), *carried),
        )
    return carried


def _run_for(op: Operation, lower: Any, upper: Any, step: Any, *carried: Any) -> Steps:
    to_integer = as_unsigned if is_unsigned(op) else as_signed
    return _run_loop(
        op, _create_range(to_integer(lower), to_integer(upper), as_signed(step)), carried
    )


def _run_while(op: Operation, *carried: Any) -> Steps:
    before, after = op.regions
    state: Sequence[Any] = carried
    while True:
        condition, *forwarded = yield before, state
        if not condition:
            return forwarded
        state = yield after, forwarded


def _run_index_switch(op: Operation, index: Any) -> Steps:
    cases = list(cast(Any, op.properties["cases"]).get_values())
    return _run_once(op.regions[1 + cases.index(index) if index in cases else 0])


def _run_parallel(op: Operation, *operands: Any) -> Steps:
    body = op.regions[0]
    rank = len(body.block.args)
    bounds = zip(*(operands[group * rank : (group + 1) * rank] for group in range(3)))
    accumulators = list(operands[3 * rank :])
    for point in product(*(_create_range(*bound) for bound in bounds)):
        terms = yield body, [np.int64(index) for index in point]
        for position, reducer in enumerate(cast(Operation, body.block.last_op).regions):
            (accumulators[position],) = yield reducer, (accumulators[position], terms[position])
    return accumulators


def _run_forall(op: Operation, *operands: Any) -> Steps:
    """Runs `scf.forall`. Its body returns the operands of the ops in `scf.forall.in_parallel`."""
    dynamic, body = iter(operands), op.regions[0]
    names = ("staticLowerBound", "staticUpperBound", "staticStep")
    bounds = zip(*[shapes.resolve_mixed_property(op, name, dynamic) for name in names])
    shared = list(dynamic)
    results = dict(zip(body.block.args[len(body.block.args) - len(shared) :], shared))
    inserts = list(cast(Operation, body.block.last_op).regions[0].ops)
    for point in product(*(_create_range(*bound) for bound in bounds)):
        insert_operands = iter((yield body, (*map(np.int64, point), *shared)))
        for insert in inserts:
            source, _, *slice_operands = islice(insert_operands, len(insert.operands))
            destination = cast(Any, insert.operands[1])
            results[destination] = insert_slice(
                insert, source, results[destination], *slice_operands
            )
    return list(results.values())


def _run_affine_for(op: Operation, *operands: Any) -> Steps:
    lower, upper = (cast(AffineMapAttr, op.properties[f"{e}BoundMap"]) for e in ("lower", "upper"))
    split = lower.data.num_dims + lower.data.num_symbols
    end = len(operands) - len(op.results)
    step = cast(IntegerAttr, op.properties["step"]).value.data
    first, last = (
        max(apply_map(lower, operands[:split])),
        min(apply_map(upper, operands[split:end])),
    )
    return _run_loop(op, _create_range(first, last, step), operands[end:])


def _run_affine_if(op: Operation, *operands: Any) -> Steps:
    condition = cast(AffineSetAttr, op.properties["condition"]).data
    dims, symbols = operands[: condition.num_dims], operands[condition.num_dims :]
    is_satisfied = all(
        {AffineConstraintKind.eq: np.equal, AffineConstraintKind.le: np.less_equal}.get(
            constraint.kind, np.greater_equal
        )(constraint.lhs.eval(dims, symbols), constraint.rhs.eval(dims, symbols))
        for constraint in condition.constraints
    )
    return _run_once(op.regions[0 if is_satisfied else 1])


def _evaluate_bounds(op: Operation, side: str, operands: Sequence[Any], select: Any) -> list[Any]:
    """Returns each loop's `side` ("lower" or "upper") bound: `select` of its group of results."""
    values = iter(apply_map(op.properties[f"{side}BoundsMap"], operands))
    groups = cast(Any, op.properties[f"{side}BoundsGroups"]).get_values()
    return [select(islice(values, count)) for count in groups]


def _find_identity(kind: Any, type_: Any) -> Any:
    """Returns the identity element of the reduction `kind` for `type_`."""
    dtype = to_dtype(type_)
    extremes = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    candidates = np.array([0, 1, -1, *extremes], dtype)
    neutral = (
        c for c in candidates if (apply_atomic_rmw(kind, type_, c, candidates) == candidates).all()
    )
    return cast_to_type(next(neutral), type_)


def _run_affine_parallel(op: Operation, *operands: Any) -> Steps:
    lower_map = cast(AffineMapAttr, op.properties["lowerBoundsMap"]).data
    split = lower_map.num_dims + lower_map.num_symbols
    lower = _evaluate_bounds(op, "lower", operands[:split], max)
    upper = _evaluate_bounds(op, "upper", operands[split:], min)
    steps = [step.value.data for step in cast(Any, op.properties["steps"])]
    kinds = list(zip(cast(Any, op.properties["reductions"]), op.result_types))
    totals = [_find_identity(*kind) for kind in kinds]
    for point in product(*map(_create_range, lower, upper, steps)):
        terms = yield op.regions[0], [np.int64(index) for index in point]
        totals = [
            apply_atomic_rmw(*kind, total, term) for kind, total, term in zip(kinds, totals, terms)
        ]
    return totals


def _run_generic_atomic_rmw(op: Operation, buffer: Any, *indices: Any) -> Steps:
    subscripts = shapes.validate_indices(buffer.sizes, indices)
    old = buffer.as_readable_array()[subscripts]
    (buffer.as_writable_array()[subscripts],) = yield op.regions[0], (old,)
    return (old,)


def _run_generate(op: Operation, *dynamic: Any) -> Steps:
    type_ = cast(TensorType, op.results[0].type)
    result = np.empty(shapes.resolve_shape(type_, dynamic), to_dtype(type_.element_type))
    for point in np.ndindex(result.shape):
        (result[point],) = yield op.regions[0], [np.int64(index) for index in point]
    return (result,)


def _run_pad(op: Operation, source: np.ndarray, *dynamic: Any) -> Steps:
    shape, interior, source = compute_padding(op, source, *dynamic)
    result, body = np.empty(shape, source.dtype), op.regions[0]
    if any(index.first_use for index in body.block.args):
        border = np.ones(shape, bool)
        border[interior] = False
        for point in np.argwhere(border):
            (result[tuple(point)],) = yield body, list(point)
    elif result.size > source.size:
        (result[...],) = yield body, [np.int64(0)] * source.ndim
    result[interior] = source
    return (result,)


REGION_OPS: dict[str, Callable[..., Steps]] = {
    "affine.for": _run_affine_for,
    "affine.if": _run_affine_if,
    "affine.parallel": _run_affine_parallel,
    "memref.alloca_scope": lambda op: _run_once(op.regions[0]),
    "memref.generic_atomic_rmw": _run_generic_atomic_rmw,
    "scf.execute_region": lambda op: _run_once(op.regions[0]),
    "scf.for": _run_for,
    "scf.forall": _run_forall,
    "scf.if": lambda op, condition: _run_once(op.regions[0 if condition else 1]),
    "scf.index_switch": _run_index_switch,
    "scf.parallel": _run_parallel,
    "scf.while": _run_while,
    "tensor.generate": _run_generate,
    "tensor.pad": _run_pad,
}


def select_successor(op: Operation, operands: Sequence[Any]) -> tuple[int, slice]:
    """Returns the index of the successor that `op` takes, and the slice of operands it passes."""
    if op.name == "cf.br":
        return 0, slice(None)
    if op.name == "cf.cond_br":
        taken = 0 if operands[0] else 1
    else:
        values = op.properties.get("case_values")
        cases = [] if values is None else list(cast(Any, values).get_values())
        taken = 1 + cases.index(operands[0]) if operands[0] in cases else 0
    start = 1 + sum(len(block.args) for block in list(op.successors)[:taken])
    return taken, slice(start, start + len(op.successors[taken].args))
