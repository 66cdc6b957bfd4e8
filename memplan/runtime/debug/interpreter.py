"""Interprets IR of any level, and raises at the first misuse of memory.

Each memref or storage value owns one reference to its storage. The reference is released at the
value's kill op, or on exit from the region that defines the value.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp, ShapedType, StringAttr, TensorType
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.memory import KillObjectOp, StorageType
from memplan.dialects.structured import as_structured
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_defining_op
from memplan.errors import MemplanError
from memplan.passes.effects import collect_live_ins
from memplan.runtime.debug import boundary
from memplan.runtime.debug.bodies import SIMPLE_OPS, as_results, get_loop_index
from memplan.runtime.debug.control import REGION_OPS, Steps, select_successor
from memplan.runtime.debug.foreign import ForeignOps
from memplan.runtime.debug.heap import Heap
from memplan.runtime.debug.linalg import run_structured
from memplan.runtime.debug.storage import Storage, View, get_storage

MAX_CALL_DEPTH = 100_000

Activation = Generator["Activation", Sequence[Any], Sequence[Any]]
"""A running region. It yields each nested region's activation, and is sent its results."""

Schedule = list[tuple[Operation, list[SSAValue]]]
"""Ops in execution order, each with the tensors that are dead after it."""


def interpret(
    module: ModuleOp,
    entry: str,
    arguments: Sequence[Any],
    externals: Mapping[str, Callable[..., Any]] | None = None,
    arena: Any = None,
    *,
    globals_: dict[str, View] | None = None,
    frees_all: bool = False,
) -> tuple[Any, ...]:
    """Runs the function `entry`, and returns its results as new arrays or scalars.

    Memref arguments are passed by reference. The module's globals persist across calls that share
    one `globals_` dictionary. With `frees_all`, a `memref.alloc` that is not freed, captured or
    returned is reported as a leak.
    """
    symbols = {
        name.data: op
        for op in module.ops
        if isinstance(name := op.properties.get("sym_name"), StringAttr)
    }
    function = symbols.get(entry)
    if not isinstance(function, FuncOp) or function.is_declaration:
        raise MemplanError(f"expected a function @{entry} with a body, but there is none")
    values = _convert_arguments(function, arguments)
    arena_bytes = None if arena is None else np.frombuffer(arena, np.uint8)
    heap = Heap(symbols, {} if globals_ is None else globals_, arena_bytes)
    interpreter = _Interpreter(module, symbols, heap, externals or {})
    with np.errstate(all="ignore"):
        returned = _run_activation(interpreter.run_region(_Frame(), function.body, values))
    try:
        results = boundary.export_results(returned, values)
    except MemplanError as error:
        raise create_error_at(function, f"a result is invalid: {error.message}") from None
    for pair in zip(arguments, values):
        boundary.write_back(*pair)
    if frees_all:
        heap.check_all_freed(set(map(get_storage, returned)))
    return results


def interpret_ops(
    ops: Sequence[Operation], inputs: Mapping[SSAValue, Any], outputs: Sequence[SSAValue]
) -> tuple[Any, ...]:
    """Runs the tensor `ops` on the values of `inputs`, and returns new arrays for `outputs`."""
    interpreter, frame = _Interpreter(ModuleOp([]), {}, Heap({}, {}, None), {}), _Frame()
    frame.update(inputs)
    with np.errstate(all="ignore"):
        _run_activation(interpreter.run_schedule(frame, {}, _schedule_ops(ops, outputs)))
    return boundary.export_results([frame[value] for value in outputs], list(inputs.values()))


def _convert_arguments(function: FuncOp, arguments: Sequence[Any]) -> list[Any]:
    types = function.function_type.inputs.data
    if len(types) != len(arguments):
        raise create_error_at(function, f"expected {len(types)} arguments, got {len(arguments)}")
    values: list[Any] = []
    for position, pair in enumerate(zip(arguments, types)):
        try:
            values.append(boundary.to_interpreter_value(*pair))
        except MemplanError as error:
            raise create_error_at(function, f"argument {position}: {error.message}") from None
    return values


def _run_activation(root: Activation) -> Sequence[Any]:
    """Runs `root` and its nested activations on an explicit stack, and returns its results."""
    stack: list[Activation] = [root]
    values: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(values))
            values = None
        except StopIteration as stop:
            stack.pop()
            values = stop.value
    return values


class _Frame(dict[SSAValue, Any]):
    """The SSA values of one function call. `point` holds the loop indices for `linalg.index`."""

    def __init__(self, depth: int = 0) -> None:
        super().__init__()
        self.depth = depth
        self.point: list[Any] = []
        self.killed: set[SSAValue] = set()

    def __missing__(self, value: SSAValue) -> Any:
        when = "after its kill" if value in self.killed else "where it is not defined"
        raise MemplanError(f"{format_value_name(value)} is used {when}")


class _Interpreter:
    """Runs the regions and ops of `module`.

    In its methods, `references` maps each value that owns a reference in the current region to
    whether it may be released without a kill op.
    """

    def __init__(
        self,
        module: ModuleOp,
        symbols: Mapping[str, Operation],
        heap: Heap,
        externals: Mapping[str, Callable[..., Any]],
    ) -> None:
        self.symbols = symbols
        self.heap = heap
        self.externals, self.foreign = externals, ForeignOps(heap)
        self.simple_ops = {**SIMPLE_OPS, **heap.ops}
        self.has_kills = any(isinstance(op, KillObjectOp) for op in walk_ops(module))
        self.schedules: dict[Block, Schedule] = {}

    def run_region(
        self, frame: _Frame, region: Region, arguments: Sequence[Any], previous: Sequence[Any] = ()
    ) -> Activation:
        """Runs `region`, and returns its terminator's operands, retained for the receiver.

        `previous` holds the values that the last iteration returned, which are released here.
        """
        references: dict[SSAValue, bool] = {}
        block = region.blocks[0]
        self._bind_values(frame, references, block.args, arguments)
        self._release(previous)
        if isinstance(region.parent, FuncOp):
            references.update(dict.fromkeys(references, True))
        while True:
            if (op := block.last_op) is None:
                raise create_error_at(cast(Operation, region.parent), "expected a block with ops")
            if block not in self.schedules:
                self.schedules[block] = _schedule_block(block)
            yield from self.run_schedule(frame, references, self.schedules[block])
            try:
                operands = [frame[operand] for operand in op.operands]
            except MemplanError as error:
                raise _locate_error(error, op) from None
            references.update((operand, True) for operand in op.operands if operand in references)
            if not op.successors:
                return self._exit_region(frame, references, op, operands)
            successor_index, forwarded = select_successor(op, operands)
            block = op.successors[successor_index]
            self._bind_values(frame, references, block.args, operands[forwarded])

    def run_schedule(
        self, frame: _Frame, references: dict[SSAValue, bool], schedule: Schedule
    ) -> Activation:
        """Runs the ops of `schedule` in order, and drops each tensor after its last use."""
        for op, dead_values in schedule:
            try:
                operands = [frame[operand] for operand in op.operands]
                if handler := self.simple_ops.get(op.name):
                    self._bind_values(
                        frame, references, op.results, as_results(handler(op, *operands))
                    )
                else:
                    yield from self._run_complex_op(frame, references, op, operands)
            except MemplanError as error:
                raise error if error.place else _locate_error(error, op) from None
            except MemoryError:
                raise create_error_at(op, "there is not enough memory for this op") from None
            for value in dead_values:
                del frame[value]
        return ()

    def _exit_region(
        self,
        frame: _Frame,
        references: dict[SSAValue, bool],
        terminator: Operation,
        values: list[Any],
    ) -> list[Any]:
        """Releases the region's references, and returns the terminator's `values`, retained."""
        if terminator.name == "scf.forall.in_parallel":
            values = [frame[value] for op in terminator.regions[0].ops for value in op.operands]
        _retain(values)
        for value in references:
            if value in frame:
                self._release_value(value, frame.pop(value), references[value])
        return values

    def _release_value(self, value: SSAValue, runtime_value: Any, is_forwarded: bool) -> None:
        """Releases the reference of `value`, and reports a leak if it needed a kill op."""
        storage = cast(Storage, get_storage(runtime_value))
        was_last = self.heap.drop_reference(storage, by_kill=self.has_kills and is_forwarded)
        if was_last and self.has_kills and not is_forwarded:
            raise create_error_at(
                get_defining_op(value), f"{format_value_name(value)} leaks: it is never killed"
            )

    def _bind_values(
        self,
        frame: _Frame,
        references: dict[SSAValue, bool],
        names: Sequence[SSAValue],
        values: Sequence[Any],
    ) -> None:
        """Binds the SSA values `names` to `values` in `frame`, and retains their storages."""
        _retain(values)
        for name, value in zip(names, values):
            if isinstance(value, View | Storage):
                if (
                    name in references and name in frame
                ):  # redefined by the next iteration of a `cf` loop
                    self._release_value(name, frame[name], references[name])
                references[name] = False
            frame[name] = value

    def _run_complex_op(
        self, frame: _Frame, references: dict[SSAValue, bool], op: Operation, operands: list[Any]
    ) -> Activation:
        """Runs an op that needs more than its operands: a kill, call, region or foreign op."""
        if isinstance(op, KillObjectOp):
            self.heap.drop_reference(cast(Storage, get_storage(frame.pop(op.object))), by_kill=True)
            frame.killed.add(op.object)
            return ()
        region_frame, steps = self._create_steps(frame, op, operands)
        region_results: Any = None
        while True:
            previous = region_results or ()
            try:
                region, arguments = steps.send(region_results)
            except StopIteration as stop:
                self._bind_values(frame, references, op.results, stop.value)
                self._release(previous)
                return ()
            region_results = yield self.run_region(region_frame, region, arguments, previous)

    def _release(self, values: Iterable[Any]) -> None:
        for storage in filter(None, map(get_storage, values)):
            self.heap.drop_reference(storage, by_kill=False)

    def _create_steps(
        self, frame: _Frame, op: Operation, operands: list[Any]
    ) -> tuple[_Frame, Steps]:
        """Returns the frame in which the regions of `op` run, and the generator that runs `op`."""
        if op.name in REGION_OPS:
            return frame, REGION_OPS[op.name](op, *operands)
        if isinstance(op, CallOp):
            if frame.depth >= MAX_CALL_DEPTH:
                raise MemplanError(f"calls are nested more than {MAX_CALL_DEPTH} deep")
            return _Frame(frame.depth + 1), self._call(op.callee.string_value(), operands)
        if op.name == "linalg.index":
            return frame, _wrap_results([frame.point[get_loop_index(op)]])
        if nest := as_structured(op):
            return frame, run_structured(nest, operands, frame, frame.point)
        return frame, _wrap_results(self.foreign.run(op, operands, frame))

    def _call(self, name: str, operands: list[Any]) -> Steps:
        callee = self.symbols.get(name)
        if not isinstance(callee, FuncOp):
            raise MemplanError(f"there is no function @{name}")
        if not callee.is_declaration:
            return (yield callee.body, operands)
        if name not in self.externals:
            raise MemplanError(f"@{name} is only declared: bind it with `externals`")
        return boundary.call_external(callee, self.externals[name], operands)


def _schedule_block(block: Block) -> Schedule:
    """Returns the schedule of the ops of `block`, without its terminator."""
    *ops, terminator = block.ops

    def is_live_out(value: SSAValue) -> bool:
        users = (block.find_ancestor_op_in_block(use.operation) for use in value.uses)
        return any(user is None or user is terminator for user in users)

    return _schedule_ops(ops, {value for op in ops for value in op.results if is_live_out(value)})


def _schedule_ops(ops: Sequence[Operation], live_out: Collection[SSAValue]) -> Schedule:
    """Pairs each of `ops` with the tensors, other than `live_out`, whose last use it is."""
    last_users = {value: op for op in ops for value in (*collect_live_ins(op), *op.results)}
    dead_after: dict[Operation, list[SSAValue]] = {op: [] for op in ops}
    for value in (value for op in ops for value in op.results):
        if isinstance(value.type, TensorType) and value not in live_out:
            dead_after[last_users[value]].append(value)
    return list(dead_after.items())


def _locate_error(error: MemplanError, op: Operation) -> MemplanError:
    """Returns `error` at the location of `op`, prefixed with the name of its buffer or tensor."""
    if len(op.results) == 1 and isinstance(op.results[0].type, ShapedType | StorageType):
        return create_error_at(op, f"{format_value_name(op.results[0])}: {error.message}")
    return create_error_at(op, error.message)


def _retain(values: Iterable[Any]) -> None:
    for storage in filter(None, map(get_storage, values)):
        storage.references += 1


def _wrap_results(results: Sequence[Any]) -> Steps:
    """Returns a generator that runs no region and returns `results`."""
    yield from ()
    return results
