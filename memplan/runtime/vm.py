"""The `vm` executor: a bytecode interpreter that calls native kernels.

A register holds the ABI words of a value, and a reference to its storage. Python counts those
references, so the memory is freed when the last one is killed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from memplan.codegen import abi
from memplan.codegen.layout import allocate_aligned_bytes
from memplan.errors import MemplanError
from memplan.runtime.bytecode import (
    BytecodeFunction,
    Instruction,
    Placement,
)
from memplan.runtime.graph import NativeFunction
from memplan.runtime.library import Library
from memplan.runtime.profile import KernelTime, Profile, pop_requested_profile
from memplan.runtime.program import Runner
from memplan.runtime.signature import FunctionType
from memplan.runtime.slots import copy_decoded_values, encode_value, free_blocks, get_data_address

_MAX_CALL_DEPTH = 100_000


class _Storage:
    """An allocation, which is counted in `profile` for as long as it is referenced."""

    def __init__(self, data: np.ndarray, profile: Profile) -> None:
        self.data, self._profile = data, profile
        profile.allocations += 1
        profile.live_bytes += len(data)
        profile.peak_bytes = max(profile.peak_bytes, profile.live_bytes)

    def __del__(self) -> None:
        self._profile.releases += 1
        self._profile.live_bytes -= len(self.data)


class _Value(NamedTuple):
    """The content of a register: a value's ABI words, and the storage that it keeps alive."""

    words: Sequence[int]
    storage: _Storage | None = None


def _create_byte_buffer(address: int, size: int, storage: _Storage | None = None) -> _Value:
    """Returns the descriptor of a contiguous buffer of `size` bytes at `address`."""
    return _Value((address, 0, size, size, 1), storage)


@dataclass(frozen=True)
class VmCode:
    """The bytecode of one entry point. `filled` is the number of its output arguments."""

    functions: tuple[BytecodeFunction, ...]
    """The entry function comes first. It takes an output as a storage and its dynamic sizes."""
    main: FunctionType
    filled: int
    sizing: tuple[FunctionType, ...]

    def create_runner(self, library: Library) -> Runner:
        machine = Machine(self, library)
        sizing = [NativeFunction(library, function_type) for function_type in self.sizing]
        return Runner(machine.run, sizing, machine).wrap_with_file_checks(library.mapping)


class Machine:
    """Runs the bytecode `code` with the kernels of `library`."""

    def __init__(self, code: VmCode, library: Library) -> None:
        self.code, self.library = code, library
        self.functions = {function.name: function for function in code.functions}
        self.kernels = {
            symbol: library.load_function(symbol) for symbol in library.code.image.symbols
        }

    def disassemble(self) -> str:
        return "\n\n".join(map(str, self.code.functions))

    def run(self, arguments: list[Any], arena: np.ndarray) -> Sequence[Any]:
        """Runs the entry function, and returns copies of its results."""
        main, values = self.code.main, []
        for position, (argument, value_type) in enumerate(zip(arguments, main.inputs)):
            if position < len(arguments) - self.code.filled:
                values.append(_Value(encode_value(argument, value_type)))
            else:
                sizes = zip(argument.shape, value_type.shape or ())
                values.append(_create_byte_buffer(get_data_address(argument), argument.nbytes))
                values += [_Value((size,)) for size, static_size in sizes if static_size is None]
        call = _Call(self, arena, pop_requested_profile() or Profile())
        try:
            results = call.run(self.code.functions[0], values)
            return copy_decoded_values(
                [word for result in results for word in result.words], main.results
            )
        finally:
            call.finish()


@dataclass
class _Frame:
    """The activation record of one bytecode function."""

    instructions: Sequence[Instruction]
    registers: list[Any]
    results: Sequence[int]
    """The caller's registers for what this function returns."""
    program_counter: int = 0


class _Call:
    """One call of the entry function. Each opcode is dispatched to the method of that name."""

    def __init__(self, machine: Machine, arena: np.ndarray, profile: Profile) -> None:
        self._machine, self._arena, self._profile = machine, arena, profile
        self._frames: list[_Frame] = []
        self._captured: set[_Storage | None] = set()
        self._times: dict[str, KernelTime] = {}
        self._heap = 0

    def run(self, entry: BytecodeFunction, arguments: list[_Value]) -> list[_Value]:
        root_frame = _Frame((), [], ())
        self._frames.append(root_frame)
        self._push_frame(entry, arguments, ())
        while (frame := self._frames[-1]) is not root_frame:
            instruction = frame.instructions[frame.program_counter]
            frame.program_counter += 1
            getattr(self, instruction.opcode)(instruction, frame.registers)
        return root_frame.registers

    def finish(self) -> None:
        """Releases all storages and heap blocks, and records the kernel times in the profile."""
        for frame in self._frames:
            frame.registers.clear()
        self._captured.clear()
        free_blocks(self._heap)
        self._profile.kernels = list(self._times.values())

    def alloc_storage(self, instruction: Instruction, registers: list[Any]) -> None:
        (size,), placement = _read_scalar_operands(instruction, registers), instruction.made
        try:
            if size < 0:
                raise ValueError
            data = (
                self._arena[:size]
                if placement.is_arena
                else allocate_aligned_bytes(size, placement.alignment)
            )
        except MemoryError, ValueError, OverflowError:
            problem = "its size is negative or overflows" if size < 0 else f"{size} bytes"
            raise MemplanError(
                f"cannot allocate {placement.name}: {problem}", placement.place
            ) from None
        storage = _Storage(data, self._profile)
        registers[instruction.results[0]] = _create_byte_buffer(
            get_data_address(data), len(data), storage
        )

    def alloc_tensor(self, instruction: Instruction, registers: list[Any]) -> None:
        source, placement = registers[instruction.operands[0]], instruction.made
        _, start, *dynamic = _read_scalar_operands(instruction, registers)
        words = _compute_tensor_words(placement, source.words, start, dynamic)
        registers[instruction.results[0]] = _Value(words, source.storage)

    alloc_tensor_reg = alloc_tensor

    def kill_object(self, instruction: Instruction, registers: list[Any]) -> None:
        registers[instruction.operands[0]] = None

    def capture(self, instruction: Instruction, registers: list[Any]) -> None:
        self._captured.update(registers[operand].storage for operand in instruction.operands)

    def select(self, instruction: Instruction, registers: list[Any]) -> None:
        condition, true_value, false_value = (
            registers[operand] for operand in instruction.operands
        )
        registers[instruction.results[0]] = true_value if condition.words[0] & 1 else false_value

    def invoke(self, instruction: Instruction, registers: list[Any]) -> None:
        kernel = instruction.kernel
        assert kernel is not None
        library, operands = (
            self._machine.library,
            [registers[register] for register in instruction.operands],
        )
        words = [word for operand in operands for word in operand.words]
        frame = library.create_frame([*words, *[0] * sum(kernel.result_slots)])
        frame[abi.HEAP], start = self._heap, perf_counter()
        try:
            library.call(self._machine.kernels[kernel.symbol], frame)
        finally:
            self._heap = frame[abi.HEAP]
        time = self._times.setdefault(
            kernel.symbol, KernelTime(kernel.name, kernel.place, layer=kernel.layer)
        )
        time.calls, time.seconds = time.calls + 1, time.seconds + perf_counter() - start
        end = abi.PYTHON_CONTEXT_WORDS + len(words)
        for result, count in zip(instruction.results, kernel.result_slots):
            storage = operands[0].storage if kernel.is_view and count > 1 else None
            registers[result], end = _Value(frame[end : end + count], storage), end + count

    def jump(self, instruction: Instruction, registers: list[Any]) -> None:
        """Takes the first edge whose case matches the selector, or else the default edge."""
        selector = registers[instruction.operands[0]].words[0] if instruction.operands else 0
        edges = instruction.edges
        edge = next(e for e in edges if e.case is None or (selector - e.case) % (1 << e.width) == 0)
        moved = [(destination, registers[source]) for destination, source in edge.moves]
        for register, value in (*((dropped, None) for dropped in edge.dropped), *moved):
            registers[register] = value
        self._frames[-1].program_counter = edge.target

    branch = jump

    def call(self, instruction: Instruction, registers: list[Any]) -> None:
        placement = instruction.made
        if len(self._frames) > _MAX_CALL_DEPTH:
            raise MemplanError(abi.STACK_OVERFLOW_MESSAGE, placement.place)
        arguments = [registers[operand] for operand in instruction.operands]
        self._push_frame(self._machine.functions[placement.name], arguments, instruction.results)

    def ret(self, instruction: Instruction, registers: list[Any]) -> None:
        values, frame = [registers[operand] for operand in instruction.operands], self._frames.pop()
        registers.clear()
        if len(self._frames) == 1:
            self._frames[0].registers = values
        for result, value in zip(frame.results, values):
            self._frames[-1].registers[result] = value

    def _push_frame(
        self, function: BytecodeFunction, arguments: list[_Value], results: Sequence[int]
    ) -> None:
        registers = arguments + [None] * (function.registers - len(arguments))
        self._frames.append(_Frame(function.instructions, registers, results))


def _read_scalar_operands(instruction: Instruction, registers: list[Any]) -> list[int]:
    """Returns the value of each operand: the immediate, or the first word of its register."""
    return [
        operand if position in instruction.immediates else registers[operand].words[0]
        for position, operand in enumerate(instruction.operands)
    ]


def _compute_tensor_words(
    placement: Placement, storage: Sequence[int], start: int, dynamic_sizes: list[int]
) -> Any:
    """Returns the descriptor of a tensor at byte `start` of `storage`, after a bounds check."""
    tensor_type, remaining_sizes = placement.type, iter(dynamic_sizes)
    assert tensor_type is not None and tensor_type.shape is not None
    shape = tuple(next(remaining_sizes) if size is None else size for size in tensor_type.shape)
    if any(size < 0 for size in shape):
        raise MemplanError(
            f"expected no negative size for {placement.name}, got {shape}", placement.place
        )
    offset, length, *_ = layout = tensor_type.compute_layout_words(shape)
    if max(layout) >= 2**63:
        raise MemplanError(
            f"the size of {placement.name} overflows an index: {shape}", placement.place
        )
    if length and not 0 <= start <= storage[abi.CAPACITY_SLOT] - length:
        span = f"bytes {start} to {start + length} of {storage[abi.CAPACITY_SLOT]}"
        raise MemplanError(f"{placement.name} is out of bounds: it spans {span}", placement.place)
    return (storage[abi.POINTER_SLOT] + start + offset * tensor_type.dtype.itemsize, *layout)
