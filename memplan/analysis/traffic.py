"""Computes the number of bytes that each DMA op transfers during one call of a function."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from xdsl.dialects import func, memref, scf
from xdsl.ir import Block, Operation

from memplan.analysis.sizes.algebra import AtomFunction
from memplan.analysis.sizes.induction_variables import infer_loop_bounds
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Atom, Size
from memplan.analysis.symbols import CalleeResolver
from memplan.dialects.standard.memref_dma import split_dma_operands
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_element_type
from memplan.interfaces.behaviour import Regions, behaviour_of
from memplan.interfaces.control_flow import Control, is_control
from memplan.interfaces.footprint import element_bytes

_MAX_ITERATIONS = 1 << 24
_NUMPY_FUNCTIONS: dict[Any, Any] = {
    AtomFunction.MIN: np.minimum,
    AtomFunction.MAX: np.maximum,
    AtomFunction.FLOOR_DIVIDE: lambda a, b: a // np.where(b == 0, 1, b),
    AtomFunction.SELECT: np.where,
    AtomFunction.LESS: lambda a, b: np.less(a, b).astype(np.int64),
    AtomFunction.EQUAL: lambda a, b: np.equal(a, b).astype(np.int64),
}


class _UnboundedError(Exception):
    """A size depends on an atom that has no upper bound."""

    pass


class _Executions:
    """The `count` executions of a block, with the enclosing induction variables' values."""

    def __init__(self, sizes: Sizes, count: int, induction_values: dict[Atom, Any]) -> None:
        self.sizes, self.count, self._atom_values = sizes, count, induction_values
        self._induction_values = dict(induction_values)

    def evaluate(self, size: Size) -> Any:
        """Returns the value of `size` in each execution. An atom of unknown value takes its upper
        bound.
        """
        for atom in (
            atom for atom in size.collect_transitive_atoms() if atom not in self._atom_values
        ):
            if atom.meaning in _NUMPY_FUNCTIONS:
                self._atom_values[atom] = _NUMPY_FUNCTIONS[atom.meaning](
                    *map(self._sum_terms, atom.operands)
                )
            elif (high := self.sizes.compute_interval(Size.from_value(atom)).high) is None:
                raise _UnboundedError
            else:
                self._atom_values[atom] = high
        return np.broadcast_to(self._sum_terms(size), self.count)

    def _sum_terms(self, size: Size) -> Any:
        terms = (
            prod(map(self._atom_values.__getitem__, atoms), start=k) for atoms, k in size.terms
        )
        return sum(terms)

    def repeat(
        self, repeat_counts: np.ndarray, induction_variable: Atom | None = None, values: Any = None
    ) -> _Executions:
        """Returns the executions of a nested block that runs `repeat_counts[i]` times in execution
        `i`.

        `values` holds the value of `induction_variable` in each of the new executions.
        """
        outer_values = {
            atom: np.repeat(array, repeat_counts) for atom, array in self._induction_values.items()
        }
        return _Executions(
            self.sizes,
            int(repeat_counts.sum()),
            outer_values | ({induction_variable: values} if induction_variable else {}),
        )


def compute_dma_traffic(function: func.FuncOp) -> Iterator[tuple[Operation, int | None]]:
    """Yields each DMA op that `function` may run with its total bytes, or None if that is
    unbounded.

    Dynamic sizes count at their upper bounds. Both arms of a data-dependent branch count.
    """
    callees, dma_ancestors = CalleeResolver(), set[Operation | None]()
    for callee in callees.sort_callees_first([function]):
        for op in walk_ops(callee):
            if isinstance(op, memref.DmaStartOp) or (
                isinstance(op, func.CallOp) and callees.resolve(op) in dma_ancestors
            ):
                while op is not None and op not in dma_ancestors:
                    dma_ancestors.add(op)
                    op = op.parent_op()
    return _TrafficCounter(callees, dma_ancestors - {None}).count_function(function, 1)


class _TrafficCounter:
    """Counts DMA bytes. Visits only `dma_ancestors`: the ops that are, contain or call a DMA."""

    def __init__(self, callees: CalleeResolver, dma_ancestors: set[Operation | None]) -> None:
        self._callees, self._dma_ancestors, self._sizes = callees, dma_ancestors, Sizes()

    def count_function(
        self, function: func.FuncOp, call_count: int | None
    ) -> Iterator[tuple[Operation, int | None]]:
        is_countable = len(function.body.blocks) == 1 and not self._callees.is_recursive(function)
        for block in function.body.blocks:
            for op, size in self._count_block(
                block, _Executions(self._sizes, 1, {}) if is_countable else None
            ):
                yield op, None if size is None or call_count is None else size * call_count

    def _count_block(
        self, block: Block, executions: _Executions | None
    ) -> Iterator[tuple[Operation, int | None]]:
        for op in (op for op in block.ops if op in self._dma_ancestors):
            if isinstance(op, memref.DmaStartOp):
                yield op, self._count_bytes(op, executions)
            elif isinstance(op, func.CallOp):
                callee = self._callees.resolve(op)
                if callee and not (self._callees.is_recursive(callee) and executions is None):
                    yield from self.count_function(callee, executions and executions.count)
            else:
                for region_index, region in enumerate(op.regions):
                    inner_executions = (
                        self._compute_region_executions(op, region_index, executions)
                        if executions and len(region.blocks) == 1
                        else None
                    )
                    for inner_block in region.blocks:
                        yield from self._count_block(inner_block, inner_executions)

    def _count_bytes(self, op: memref.DmaStartOp, executions: _Executions | None) -> int | None:
        operands = split_dma_operands(op)
        try:
            count = executions and int(
                executions.evaluate(self._sizes.infer_value(operands.element_count)).sum()
            )
        except _UnboundedError:
            return None
        return count and count * (element_bytes(get_element_type(operands.source)) or 0)

    def _compute_region_executions(
        self, op: Operation, region_index: int, executions: _Executions
    ) -> _Executions | None:
        """Returns the executions of region `region_index` of `op`, or None if they cannot be
        counted.
        """
        sizes = self._sizes
        try:
            if isinstance(op, scf.IfOp) and _is_data_independent(
                condition := sizes.infer_value(op.cond)
            ):
                return executions.repeat(
                    ((executions.evaluate(condition) != 0) == (region_index == 0)).astype(int)
                )
        except _UnboundedError:
            return executions
        if behaviour_of(op).regions in (Regions.EXCLUSIVE, Regions.CONCURRENT):
            return executions
        limits = is_control(op, Control.COUNTED_LOOP) and sizes.run_rule(
            infer_loop_bounds(sizes.algebra, op, 0)
        )
        try:
            start, stop, step = map(executions.evaluate, limits) if limits else (None,) * 3
        except _UnboundedError:
            return None
        if start is None or stop is None or step is None or (step <= 0).any():
            return None
        trip_counts = np.maximum(0, -((start - stop) // step))
        if trip_counts.sum(dtype=float) > _MAX_ITERATIONS:
            return None
        iteration_indices = np.arange(trip_counts.sum()) - np.repeat(
            np.cumsum(trip_counts) - trip_counts, trip_counts
        )
        values = np.repeat(start, trip_counts) + iteration_indices * np.repeat(step, trip_counts)
        return executions.repeat(
            trip_counts, sizes.infer_value(op.regions[0].block.args[0]).atom, values
        )


def _is_data_independent(condition: Size) -> bool:
    return all(
        a.meaning in _NUMPY_FUNCTIONS or a.is_extent for a in condition.collect_transitive_atoms()
    )
