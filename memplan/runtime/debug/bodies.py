"""Evaluates the body of a linalg op at many iteration points at once."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, ShapedType, StringAttr, bf16, i1
from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.scalars import SCALAR_OPS
from memplan.dialects.arrays import to_dtype
from memplan.dialects.locations import create_error_at
from memplan.dialects.traversal import walk_ops
from memplan.errors import MemplanError
from memplan.runtime.debug.memrefs import MEMREF_OPS
from memplan.runtime.debug.tensors import TENSOR_OPS

Values = MutableMapping[SSAValue, Any]


def _assert(op: Operation, condition: Any) -> tuple[()]:
    if not np.all(condition):
        raise MemplanError(cast(StringAttr, op.properties["msg"]).data)
    return ()


SIMPLE_OPS = {**SCALAR_OPS, **TENSOR_OPS, **MEMREF_OPS, "cf.assert": _assert}
"""The handlers of the ops that depend only on their operands."""

LOADS = ("affine.load", "memref.load")
_BROADCASTING = {*SCALAR_OPS, *LOADS, "cf.assert", "linalg.index", "scf.if", "tensor.extract"}
_BROADCASTING |= {"linalg.yield", "scf.yield", "tensor.yield"}

_REDUCERS: dict[str, np.ufunc] = {
    "arith.addf": np.add,
    "arith.addi": np.add,
    "arith.mulf": np.multiply,
    "arith.muli": np.multiply,
    "arith.maximumf": np.maximum,
    "arith.maxnumf": np.fmax,
    "arith.maxsi": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.minnumf": np.fmin,
    "arith.minsi": np.minimum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}


def as_results(returned: Any) -> Sequence[Any]:
    return returned if type(returned) is tuple else (returned,)


def get_loop_index(index_op: Operation) -> int:
    return cast(IntegerAttr, index_op.properties["dim"]).value.data


def can_broadcast(body: Block) -> bool:
    """Returns whether `evaluate` can run every op of `body` on whole arrays."""
    return all(
        op.name in _BROADCASTING and not any(isinstance(t, ShapedType) for t in op.result_types)
        for op in walk_ops(body)
    )


def evaluate(ops: Iterable[Operation], values: Values, indices: Sequence[Any]) -> None:
    """Adds the results of `ops` to `values`. A scalar is an array over the iteration points."""
    for op in ops:
        operands = [values[operand] for operand in op.operands]
        try:
            if op.name == "linalg.index":
                results = (indices[get_loop_index(op)],)
            elif op.name == "scf.if":
                results = _evaluate_masked_if(op, operands[0], values, indices)
            else:
                results = as_results(SIMPLE_OPS[op.name](op, *operands))
        except MemplanError as error:
            raise error if error.place else create_error_at(op, error.message) from None
        values.update(zip(op.results, results))


def _evaluate_masked_if(
    op: Operation, condition: Any, values: Values, indices: Sequence[Any]
) -> list[Any]:
    """Evaluates each arm of an `scf.if` only at the points that take it, and merges the results.

    A load or a division that the condition guards therefore remains guarded.
    """
    scalars = {
        operand: values[operand]
        for inner in walk_ops(op)
        for operand in inner.operands
        if not op.is_ancestor(operand.owner) and not isinstance(operand.type, ShapedType)
    }
    used = [
        indices[get_loop_index(inner)] for inner in walk_ops(op) if inner.name == "linalg.index"
    ]
    shape = np.broadcast_shapes(*map(np.shape, (*scalars.values(), *used)))
    results = [np.empty(shape, to_dtype(type_)) for type_ in op.result_types]
    for region, taken in zip(op.regions, (condition, np.logical_not(condition))):
        mask = np.broadcast_to(taken, shape)
        if region.blocks and mask.any():
            inner = ChainMap(
                {v: np.broadcast_to(a, shape)[mask] for v, a in scalars.items()}, values
            )
            points = [
                np.broadcast_to(index, shape)[mask] if any(index is u for u in used) else None
                for index in indices
            ]
            *ops, terminator = region.ops
            evaluate(ops, inner, points)
            for result, yielded in zip(results, terminator.operands):
                result[mask] = inner[yielded]
    return results


def compute_varying_loops(
    ops: Iterable[Operation], arguments: Mapping[SSAValue, frozenset[int]]
) -> dict[SSAValue, frozenset[int]]:
    """Returns the loops along which each of `arguments` and each result of `ops` varies."""
    spans = dict(arguments)
    for op in ops:
        span = frozenset[int]().union(
            *(spans.get(operand, ()) for inner in walk_ops(op) for operand in inner.operands),
            (get_loop_index(inner) for inner in walk_ops(op) if inner.name == "linalg.index"),
        )
        spans.update(dict.fromkeys(op.results, span))
    return spans


@dataclass(frozen=True)
class Accumulation:
    """An output whose new value is `reducer(old value, product of the factors)`."""

    reducer: np.ufunc
    factors: tuple[SSAValue, ...]
    ops: tuple[Operation, ...]
    """The ops of the body that this accumulation replaces."""

    @staticmethod
    def match(old: SSAValue, new: SSAValue) -> Accumulation | None:
        """Returns the accumulation that computes `new` from `old`, or None if NumPy has none."""
        op = new.owner
        if not isinstance(op, Operation) or op.name not in _REDUCERS or old not in op.operands:
            return None
        reducer = _REDUCERS[op.name]
        if not (old.has_one_use() and new.has_one_use()) or new.type == bf16:
            return None
        if new.type == i1 and not reducer.__name__.startswith("bitwise"):
            return None  # NumPy's bools neither wrap nor have a sign
        term = op.operands[op.operands[0] is old]
        inner = term.owner
        if (
            reducer is np.add
            and isinstance(inner, Operation)
            and inner.name in ("arith.mulf", "arith.muli")
            and inner.parent is op.parent
            and term.has_one_use()
        ):
            return Accumulation(reducer, tuple(inner.operands), (inner, op))
        return Accumulation(reducer, (term,), (op,))

    def apply(self, old: Any, values: Values, shape: Sequence[int], axes: frozenset[int]) -> Any:
        """Returns `old` reduced with every point of a tile of `shape`, along `axes`."""
        factors = [np.asarray(values[factor]) for factor in self.factors]
        factors = [a.reshape(a.shape or [1] * len(shape)) for a in factors]
        spanned = np.broadcast_shapes(*(factor.shape for factor in factors))
        repeats = [n if a in axes and spanned[a] == 1 else 1 for a, n in enumerate(shape)]
        factors[0] = np.broadcast_to(factors[0], np.maximum(factors[0].shape, repeats))
        if len(factors) == 1:
            total = self.reducer.reduce(factors[0], tuple(axes), old.dtype, keepdims=True)
            if self.reducer in (np.maximum, np.minimum) and old.dtype.kind == "f":
                return self._reduce_with_signed_zeros(old, total, factors[0], tuple(axes))
            return self.reducer(old, total)
        terms = [
            einsum_argument
            for factor in factors
            for einsum_argument in (
                factor.squeeze(),
                [a for a, n in enumerate(factor.shape) if n > 1],
            )
        ]
        result_shape = [1 if axis in axes else size for axis, size in enumerate(spanned)]
        total = np.einsum(*terms, [a for a, n in enumerate(result_shape) if n > 1], optimize=True)
        return old + np.reshape(total, result_shape)

    def _reduce_with_signed_zeros(
        self, old: Any, total: Any, terms: Any, axes: tuple[int, ...]
    ) -> Any:
        """Combines `old` and `total` with -0 less than +0, as in MLIR. NumPy may return either."""
        preferred_zero = old.dtype.type(0.0 if self.reducer is np.maximum else -0.0)
        has_preferred_zero = ((terms == 0) & (np.signbit(terms) == np.signbit(preferred_zero))).any(
            axes, keepdims=True
        )
        op = self.ops[0]
        return SCALAR_OPS[op.name](
            op, old, np.where(has_preferred_zero & (total == 0), preferred_zero, total)
        )
