"""Converts the results of an initializer function to lazily computed weights."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from memplan.analysis.graphs import find_strong_components, walk_reachable
from memplan.analysis.nests.expressions import Operator
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.compiler.binding import BoundModule
from memplan.dialects.arrays import to_dtype
from memplan.dialects.memory import INITIALISER, PARAM
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_element_type, is_tensor
from memplan.passes.effects import collect_live_ins
from memplan.passes.functions import add_argument, erase_arguments, find_arguments_with
from memplan.runtime.debug.interpreter import interpret_ops
from memplan.weights import Weight, release_mapped_pages

_batch_ids = count(1)


def fold_initializer(bound: BoundModule) -> None:
    """Replaces each call to an initializer with new params of `bound`, and erases the unused
    params.
    """
    entry = bound.get_function()
    weights: dict[SSAValue, Weight] = dict(zip(find_arguments_with(entry, PARAM), bound.params))
    folded_callees: set[func.FuncOp] = set()
    for call in [op for op in entry.body.blocks[0].ops if isinstance(op, func.CallOp)]:
        callee = bound.get_function(call.callee.string_value())
        if INITIALISER not in callee.attributes or any(v not in weights for v in call.operands):
            continue
        if not _is_foldable(callee):
            continue
        operand_weights = (weights[operand] for operand in call.operands)
        folded = dict(_create_result_weights(callee, dict(zip(callee.args, operand_weights))))
        for result in call.results:
            argument = add_argument(entry, result.type, {PARAM: UnitAttr()})
            result.replace_all_uses_with(argument)
            weights[argument] = folded[result.index]
        Rewriter.erase_op(call)
        folded_callees.add(callee)
    for callee in folded_callees:
        callee.detach()
    params = find_arguments_with(entry, PARAM)
    bound.params = [weights[param] for param in params if param.first_use]
    erase_arguments(entry, {param.index for param in params if not param.first_use})


def _is_foldable(function: func.FuncOp) -> bool:
    """Returns whether `function` has the form that `fold-constants` emits.

    It returns only statically shaped tensors, and has no calls and no ops without results.
    """
    results = function.function_type.outputs
    *ops, terminator = function.body.blocks[0].ops
    return (
        isinstance(terminator, func.ReturnOp)
        and len(results) > 0
        and all(
            is_tensor(v) and min(get_static_shape(v), default=0) >= 0 for v in terminator.operands
        )
        and all(op.results and not isinstance(op, func.CallOp) for op in ops)
    )


def _create_result_weights(
    function: func.FuncOp, argument_weights: Mapping[SSAValue, Weight]
) -> Iterator[tuple[int, Weight]]:
    """Yields the index and the lazy weight of each result of `function`.

    Results that share an intermediate computation are evaluated in one batch.
    """
    *ops, terminator = function.body.block.ops
    order = {op: step for step, op in enumerate(ops)}
    slices = [_BackwardSlice([value], order) for value in terminator.operands]
    dependent_results: dict[Operation, list[int]] = {}
    for position, backward_slice in enumerate(slices):
        for op in (
            op for op in backward_slice.ops if op.regions and any(map(is_tensor, op.operands[:-1]))
        ):
            dependent_results.setdefault(op, []).append(position)

    def find_neighbors(position: int) -> list[int]:
        return [other for op in slices[position].ops for other in dependent_results.get(op, ())]

    for positions in find_strong_components(range(len(slices)), find_neighbors):
        values = [terminator.operands[position] for position in positions]
        batch = _Batch(_BackwardSlice(values, order), argument_weights)
        batch_key = (
            sum(argument_weights[argument].nbytes for argument in batch.backward_slice.arguments),
            next(_batch_ids),
        )
        for index_in_batch, (position, value) in enumerate(zip(positions, values)):
            sources = [argument_weights[argument] for argument in slices[position].arguments]
            name = max(sources, key=lambda source: source.nbytes).name if sources else "table"
            shape, dtype = tuple(get_static_shape(value)), to_dtype(get_element_type(value))
            key = slices[position].compute_key(argument_weights)
            yield (
                position,
                Weight(
                    name, shape, dtype, partial(batch.pop_result, index_in_batch), key, batch_key
                ),
            )


class _BackwardSlice:
    """The ops and the block arguments on which `values` transitively depend."""

    def __init__(self, values: Sequence[SSAValue], order: Mapping[Operation, int]) -> None:
        dependencies = list(
            walk_reachable(
                values, lambda v: collect_live_ins(v.op) if isinstance(v, OpResult) else ()
            )
        )
        self.values, self._dependencies = values, dependencies
        self.ops = sorted(
            {v.op for v in dependencies if isinstance(v, OpResult)}, key=order.__getitem__
        )
        self.arguments = [value for value in dependencies if not isinstance(value, OpResult)]

    def compute_key(self, argument_weights: Mapping[SSAValue, Weight]) -> Hashable:
        """Returns a key that is equal for slices that apply the same ops to equal weights."""
        value_ids = {value: index for index, value in enumerate(self._dependencies)}

        def describe_op(op: Operation) -> Hashable:
            values = (value_ids.setdefault(v, len(value_ids)) for v in (*op.operands, *op.results))
            return *values, Operator.compute_key(op)

        ops = dict.fromkeys(value.op for value in self._dependencies if isinstance(value, OpResult))
        for block in (block for op in ops for block in op.walk_blocks()):
            value_ids |= {argument: len(value_ids) + argument.index for argument in block.args}
        sources = (
            (value_ids[argument], argument_weights[argument].key) for argument in self.arguments
        )
        return *sources, *(describe_op(inner) for op in ops for inner in walk_ops(op))


class _Batch:
    """Weights that are computed together, from one backward slice."""

    def __init__(
        self, backward_slice: _BackwardSlice, argument_weights: Mapping[SSAValue, Weight]
    ) -> None:
        self.backward_slice = backward_slice
        self._sources = [argument_weights[argument] for argument in backward_slice.arguments]
        self._pending: dict[int, np.ndarray] = {}

    def pop_result(self, index: int) -> np.ndarray:
        """Returns the result at `index` and drops it. The batch is evaluated if that result is not
        pending.
        """
        if index not in self._pending:
            self._pending = dict(enumerate(self._evaluate()))
        return self._pending.pop(index)

    def _evaluate(self) -> Sequence[np.ndarray]:
        backward_slice, arrays = self.backward_slice, [source.array() for source in self._sources]
        results = interpret_ops(
            backward_slice.ops, dict(zip(backward_slice.arguments, arrays)), backward_slice.values
        )
        for array in arrays:
            release_mapped_pages(array)
        return results
