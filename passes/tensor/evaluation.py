"""Compile-time evaluation of expressions that depend only on loop indices and constant tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import SSAValue

from memplan.analysis.nests.expressions import (
    Apply,
    Expression,
    IndexValue,
    Read,
    collect_expression_loops,
    walk,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.scalars import SCALAR_OPS
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.arrays import attribute_to_array
from memplan.errors import MemplanError
from memplan.passes.tensor.rewriter import TensorRewriter

_MAX_ITERATIONS = 1 << 22
_MAX_READ_DEPTH = 8
# Every executor gives bit-identical results for these ops, and for all of `arith`.
_EXACT_MATH_OPS = {
    f"math.{name}" for name in ("floor", "ceil", "round", "roundeven", "trunc", "absf", "absi")
}


class _NotEvaluableError(Exception):
    """The expression has no well-defined value at compile time."""

    pass


def evaluate_along_loop(rewriter: TensorRewriter, root: Expression, extents: Sequence[Size]) -> Any:
    """Returns the value of `root`, which depends on one loop, for each iteration of that loop.

    Returns None if the values are unknown at compile time, or if an iteration would fail.
    """
    (loop,) = collect_expression_loops(root)
    if not 0 < (extent := extents[loop].constant or 0) <= _MAX_ITERATIONS:
        return None
    try:
        with np.errstate(all="ignore"):
            values = _evaluate_expression(rewriter, root, {loop: np.arange(extent)}, {}, 0)
            return np.broadcast_to(values, extent)
    except _NotEvaluableError, MemplanError:
        return None


def evaluate_tensor(value: SSAValue, params: Mapping[SSAValue, Any]) -> Any:
    """Returns `value` as an array if elementwise ops compute it from constants and `params`, else
    None.
    """
    shape = get_static_shape(value)
    if min(shape, default=1) < 1:
        return None
    loop_indices = dict(enumerate(np.indices(shape, sparse=True)))
    try:
        with np.errstate(all="ignore"):
            values = _evaluate_read(
                TensorRewriter(),
                Read(value, make_identity_indices(len(shape))),
                loop_indices,
                params,
                0,
            )
            return np.broadcast_to(values, shape)
    except _NotEvaluableError, MemplanError:
        return None


def _evaluate_expression(
    rewriter: TensorRewriter,
    root: Expression,
    loop_indices: Mapping[int, Any],
    params: Mapping[SSAValue, Any],
    depth: int,
) -> Any:
    """Evaluates `root` with NumPy. `loop_indices` maps each loop to an array of its indices."""
    values: dict[Expression, Any] = {}
    for node in walk(root):
        match node:
            case IndexValue(index):
                values[node] = _evaluate_index(index, loop_indices)
            case Read() if depth < _MAX_READ_DEPTH:
                values[node] = _evaluate_read(rewriter, node, loop_indices, params, depth + 1)
            case Apply(name=name) if name in _EXACT_MATH_OPS or name.startswith("arith."):
                operands = [values[operand] for operand in node.operands]
                values[node] = SCALAR_OPS[name](node.operator.prototype, *operands)
                _check_result_defined(name, operands, values[node])
            case _:
                raise _NotEvaluableError
    return values[root]


def _check_result_defined(name: str, operands: Sequence[Any], result: Any) -> None:
    """Rejects a float-to-integer conversion that overflows, whose result depends on the CPU."""
    if name in ("arith.fptosi", "arith.fptoui") and np.any(np.trunc(operands[0]) != result):
        raise _NotEvaluableError


def _evaluate_index(index: Index, loop_indices: Mapping[int, Any]) -> Any:
    if index.has_symbols:
        raise _NotEvaluableError
    dimension_values = [loop_indices.get(loop) for loop in range(max(index.loops, default=-1) + 1)]
    return np.asarray(index.to_affine().eval(dimension_values, []), np.int64)[()]  # pyright: ignore


def _evaluate_read(
    rewriter: TensorRewriter,
    read: Read,
    loop_indices: Mapping[int, Any],
    params: Mapping[SSAValue, Any],
    depth: int,
) -> Any:
    """Returns the elements that `read` selects from a parameter, constant or elementwise op."""
    while view_source := rewriter.resolve_view_access(read.source, read.indices):
        read = Read(*view_source)
    indices, owner = (
        [_evaluate_index(index, loop_indices) for index in read.indices],
        read.source.owner,
    )
    if read.source in params:
        return params[read.source][tuple(indices)]
    if isinstance(owner, arith.ConstantOp) and isinstance(owner.value, DenseIntOrFPElementsAttr):
        return attribute_to_array(owner.value)[tuple(indices)]
    producer = rewriter.find_elementwise_producer(read.source)
    if producer is None:
        raise _NotEvaluableError
    producer_indices = {
        index.loop: values for index, values in zip(producer.output.indices, indices)
    }
    return _evaluate_expression(rewriter, producer.output.value, producer_indices, params, depth)  # pyright: ignore[reportArgumentType]
