"""Executes foreign ops through their hooks. Asynchronous work is deferred until its wait."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from memplan.dialects.locations import get_op_name
from memplan.errors import MemplanError
from memplan.interfaces.behaviour import Token, behaviour_of
from memplan.interfaces.foreign import get_execution_hook
from memplan.runtime.debug import boundary
from memplan.runtime.debug.heap import Heap
from memplan.runtime.debug.storage import View, get_storage


class ForeignOps:
    """Runs foreign ops, and keeps the pending asynchronous work of each token."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._pending: defaultdict[Hashable, list[Callable[[], None]]] = defaultdict(list)

    def run(
        self, op: Operation, operands: Sequence[Any], values: Mapping[SSAValue, Any]
    ) -> list[Any]:
        """Runs or defers `op`, and returns its results. An op that only awaits needs no hook."""
        behavior, execute = behaviour_of(op), get_execution_hook(op)
        only_synchronizes = behavior.awaits and not any(map(get_storage, operands))
        if op.regions or not (execute or only_synchronizes):
            remedy = "" if op.regions else ": attach hooks.describe_execution"
            raise MemplanError(f"the debug executor cannot run {get_op_name(op)}{remedy}")
        awaited = [_compute_token_key(token, values) for token in behavior.awaits]
        storages = list(filter(None, map(get_storage, operands)))

        def run_op() -> Any:
            for key in awaited:
                for finish in self._pending.pop(key, ()):
                    finish()
            return execute and execute(op, *map(boundary.to_python_argument, operands))

        if behavior.starts is None:
            return boundary.convert_returned_values(run_op(), op.result_types, get_op_name(op))

        def finish() -> None:
            run_op()
            for storage in storages:
                self._heap.drop_reference(storage, by_kill=False)

        if list(op.results) not in ([], [behavior.starts.value]):
            raise MemplanError(f"expected {get_op_name(op)} to have no result but its token")
        for storage in storages:
            storage.references += 1
        tokens = [object() for _ in op.results]
        self._pending[tokens[0] if tokens else _compute_token_key(behavior.starts, values)].append(
            finish
        )
        return tokens


def _compute_token_key(token: Token, values: Mapping[SSAValue, Any]) -> Hashable:
    """Returns a key for `token`: its run-time value, or the address of its tag element."""
    value, indices = values[token.value], tuple(int(values[index]) for index in token.indices)
    if isinstance(value, View):
        element_offset = sum(index * stride for index, stride in zip(indices, value.strides))
        return value.storage, value.start + element_offset * value.dtype.itemsize
    return (value, *indices) if indices else value
