"""Emits the functions that a C program calls. They validate their arguments and call the generated
code.
"""

from collections.abc import Iterator, Sequence

from llvmlite import ir
from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType, i8
from xdsl.ir import Attribute

from memplan.codegen import abi, buffers
from memplan.codegen.buffers import Lowered
from memplan.codegen.c_calls import convert_from_c, get_c_type, get_extension_attributes
from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.program import Program
from memplan.codegen.values import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Index,
    MemRefDescriptor,
    Type,
    Value,
    call_intrinsic,
    declare_function,
    get_index_type,
    get_llvm_type,
    resize_integer,
    store_element,
)
from memplan.compiler.c.interface import CEntry, Interface, Port
from memplan.dialects.memory import get_donated_type

Callee = tuple[Value, func.FuncOp]
"""A generated LLVM function, and the `func.func` that it was lowered from."""


class CFunctions:
    """Defines the C functions of one entry point. `data` maps a context word's index to its
    pointer.
    """

    def __init__(
        self,
        program: Program,
        interface: Interface,
        entry: CEntry,
        main: Callee,
        sizing: Callee | None,
        data: dict[int, Value],
    ) -> None:
        self._program, self._interface, self._data = program, interface, data
        self._entry, self._main, self._sizing = entry, main, sizing
        self._types = [get_donated_type(argument) or argument.type for argument in main[1].args]

    def define_run(self, filled_results: Sequence[int]) -> Value:
        """Defines `PREFIX_run`. `filled_results` are the positions of the results that `main`
        writes in place.
        """
        ports = self._entry.results
        spaces = self._interface.spaces
        parameters = [
            *[POINTER] * (1 + len(spaces)),
            *self._iter_input_types(with_data=True),
            *[POINTER] * len(ports),
        ]
        emit, function = self._start_function("run", parameters)
        has_state_flag = self._program.writes_state and self._interface.has_reset
        if has_state_flag:
            problem = (
                "the state is invalid, since an earlier call failed after it began to update it"
            )
            remedy = f"call {self._interface.name}_reset()"
            emit.require(emit.builder.not_(self._load_state_flag(emit)), f"{problem}: {remedy}")
        arena, *arguments = function.args
        remaining_arguments = iter(arguments)
        pointers = {space.name: (space, next(remaining_arguments)) for space in spaces}
        values = list(self._emit_inputs(emit, remaining_arguments, with_data=True))
        results = list(remaining_arguments)
        sizes = iter(self._emit_result_sizes(emit, values))
        for index in filled_results:
            values.append(
                _emit_array_descriptor(
                    emit, ports[index], self._types[len(values)], results[index], sizes
                )
            )
        for space, pointer in map(pointers.__getitem__, self._entry.spaces):
            values.append(
                _emit_arena_descriptor(
                    emit, pointer, f"space {space.name}", space.bytes, space.alignment
                )
            )
        if len(values) < len(self._types):
            size_and_alignment = self._interface.arena_bytes, self._interface.arena_alignment
            values.append(_emit_arena_descriptor(emit, arena, "the arena", *size_and_alignment))
        for index, argument in enumerate(self._main[1].args):
            if get_donated_type(argument):
                values[index] = _create_byte_descriptor(
                    values[index].pointer, values[index].capacity
                )
        returned = [index for index in range(len(ports)) if index not in filled_results]
        for index in returned:
            _emit_null_check(emit, results[index], ports[index].title)
        for index, value in zip(returned, _emit_call(emit, self._main, values)):
            store_element(emit.builder, value, results[index])
        if has_state_flag:
            # Calls that only read the state may run concurrently, so they must not store.
            with emit.builder.if_then(self._load_state_flag(emit)):
                emit.builder.store(I8(0), self._program.state_flag)
        emit.builder.ret(I32(0))
        return function

    def _load_state_flag(self, emit: LLVMEmitter) -> Value:
        flag = emit.builder.load(self._program.state_flag, typ=I8)
        return emit.builder.icmp_unsigned("!=", flag, I8(0))

    def define_result_sizes(self) -> Value:
        """Defines `PREFIX_result_sizes`, which computes the dynamic sizes of the results."""
        count = sum(len(port.dynamic_axes) for port in self._entry.results)
        parameters = [*self._iter_input_types(with_data=False), *[POINTER] * count]
        emit, function = self._start_function("result_sizes", parameters)
        arguments = iter(function.args)
        values = list(self._emit_inputs(emit, arguments, with_data=False))
        for size, pointer in zip(self._emit_result_sizes(emit, values), arguments):
            _emit_null_check(emit, pointer, "the size of a result")
            emit.builder.store(emit.materialize_index(size), pointer)
        emit.builder.ret(I32(0))
        return function

    def _start_function(self, suffix: str, parameters: list[Type]) -> tuple[LLVMEmitter, Value]:
        """Declares `PREFIX_suffix` and initializes its context. Returns its emitter and the
        function.
        """
        program = self._program
        function = declare_function(
            program.module, f"{self._entry.prefix}_{suffix}", I32, parameters
        )
        function.attributes.add("nounwind")
        for attribute in get_extension_attributes(I32, program.target, signed=True):
            function.return_value.add_attribute(attribute)
        emit = LLVMEmitter(function, program.target, program.failures)
        emit.context = emit.allocate_stack(I64, abi.CONTEXT_WORDS)
        for word in range(abi.FAILURE_VALUES):
            emit.builder.store(
                self._data.get(word, POINTER(None)), emit.emit_word_address(emit.context, word)
            )
        return emit, function

    def _iter_input_types(self, *, with_data: bool) -> Iterator[Type]:
        """Yields the C parameter types of the inputs. Array pointers are included only if
        `with_data` is set.
        """
        target = self._program.target
        for port, ir_type in zip(self._entry.inputs, self._types):
            if not isinstance(ir_type, MemRefType):
                yield get_c_type(ir_type, target)
            elif with_data:
                yield POINTER
            yield from [get_index_type(target)] * len(port.dynamic_axes)

    def _emit_inputs(
        self, emit: LLVMEmitter, arguments: Iterator[Value], *, with_data: bool
    ) -> Iterator[Lowered]:
        """Consumes the C `arguments` of each input, emits their checks, and yields the lowered
        value.
        """
        for port, ir_type in zip(self._entry.inputs, self._types):
            if isinstance(ir_type, MemRefType):
                yield _emit_array_descriptor(
                    emit, port, ir_type, next(arguments) if with_data else None, arguments
                )
            else:
                yield _emit_scalar(emit, port, ir_type, next(arguments))

    def _emit_result_sizes(self, emit: LLVMEmitter, inputs: Sequence[Lowered]) -> Sequence[Index]:
        return _emit_call(emit, self._sizing, inputs) if self._sizing else ()


def _emit_arena_descriptor(
    emit: LLVMEmitter, pointer: Value, subject: str, size: int, alignment: int
) -> MemRefDescriptor:
    """Emits checks that `pointer` is non-null and aligned, and returns a descriptor of `size`
    bytes.
    """
    _emit_null_check(emit, pointer, subject, unless=size == 0)
    misalignment = emit.builder.urem(
        emit.builder.ptrtoint(pointer, emit.index_type), emit.materialize_index(alignment)
    )
    emit.require(
        emit.compare(misalignment, "==", 0), f"{subject} is not aligned to {alignment} bytes"
    )
    return _create_byte_descriptor(pointer, size)


def define_reset(program: Program, name: str, state: Value, initial: Value | None) -> None:
    """Defines `NAME_reset`, which copies `initial` to `state`, or zeroes `state` if `initial` is
    None.
    """
    function = declare_function(program.module, f"{name}_reset", VOID, [])
    function.attributes.add("nounwind")
    builder, size = (
        ir.IRBuilder(function.append_basic_block()),
        get_index_type(program.target)(program.state.size),
    )
    if program.state.size and initial is None:
        call_intrinsic(builder, "memset", [state, I8(0), size, I1(0)], VOID, [POINTER, size.type])
    elif program.state.size:
        call_intrinsic(
            builder, "memcpy", [state, initial, size, I1(0)], VOID, [POINTER, POINTER, size.type]
        )
    if program.writes_state:
        builder.store(I8(0), program.state_flag)
    builder.ret_void()


def _create_byte_descriptor(pointer: Value, size: Index) -> MemRefDescriptor:
    return MemRefDescriptor(pointer, (size,), (1,), i8, capacity=size)


def _emit_call(emit: LLVMEmitter, callee: Callee, values: Sequence[Lowered]) -> list[Lowered]:
    """Emits a call of `callee` with `values`, and returns its results. A nonzero status is
    propagated.
    """
    function, callee_type = callee[0], callee[1].function_type
    inputs, outputs = callee_type.inputs.data, callee_type.outputs.data
    slots = emit.allocate_stack(I64, buffers.count_type_slots([*inputs, *outputs]))
    buffers.store_slots(emit, slots, values, inputs)
    status = emit.builder.call(function, [emit.context, slots])
    emit.emit_return_unless(emit.builder.icmp_signed("==", status, I32(0)), lambda: status)
    return buffers.load_slots(
        emit, emit.emit_word_address(slots, buffers.count_type_slots(inputs)), outputs
    )


def _emit_array_descriptor(
    emit: LLVMEmitter,
    port: Port,
    memref_type: Attribute,
    pointer: Value | None,
    dynamic_sizes: Iterator[Index],
) -> MemRefDescriptor:
    """Emits the checks of an array's sizes and `pointer`, and returns its row-major descriptor."""
    assert isinstance(memref_type, MemRefType)
    sizes = tuple(
        next(dynamic_sizes) if size is None else size for size in port.value_type.shape or ()
    )
    for axis in port.dynamic_axes:
        low, high = port.value_type.bounds[axis] if port.value_type.bounds else (None, None)
        subject = f"dimension {axis} of {port.title}"
        _emit_range_check(
            emit, emit.materialize_index(sizes[axis]), max(0, low or 0), high, subject
        )
    width = buffers.get_element_bytes(emit, memref_type.element_type)
    capacity = emit.emit_checked_product([width, *sizes], f"the size of {port.title}")
    if pointer is not None:
        _emit_null_check(emit, pointer, port.title, unless=emit.is_empty(sizes))
    start = POINTER(None) if pointer is None else pointer
    return MemRefDescriptor(
        start,
        sizes,
        emit.compute_row_major_strides(sizes),
        memref_type.element_type,
        capacity=capacity,
    )


def _emit_scalar(emit: LLVMEmitter, port: Port, scalar_type: Attribute, argument: Value) -> Value:
    """Emits the range checks of the C `argument`, and converts it to `scalar_type`."""
    for low, high in port.value_type.bounds:
        _emit_range_check(
            emit, argument, low, high, port.title, signed=port.value_type.dtype.kind == "i"
        )
    return convert_from_c(emit.builder, argument, get_llvm_type(scalar_type, emit.target))


def _emit_range_check(
    emit: LLVMEmitter,
    value: Value,
    low: int | None,
    high: int | None,
    subject: str,
    signed: bool = True,
) -> None:
    """Emits checks that `low <= value <= high`, in 64 bits, since a bound need not fit the type of
    `value`.
    """
    for relation, bound, words in ((">=", low, "at least"), ("<=", high, "at most")):
        if bound is not None:
            wide = resize_integer(emit.builder, value, I64, signed=signed)
            in_range = emit.builder.icmp_signed(relation, wide, I64(bound))
            emit.require(in_range, f"expected {subject} to be {words} {bound}")


def _emit_null_check(
    emit: LLVMEmitter, pointer: Value, subject: str, unless: bool | Value = False
) -> None:
    is_non_null = emit.builder.icmp_unsigned("!=", pointer, POINTER(None))
    emit.require(emit.emit_any([unless, is_non_null]), f"the pointer to {subject} is null")
