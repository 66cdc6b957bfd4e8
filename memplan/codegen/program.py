"""Lowers a module on memrefs, whose memory ops are already converted, to an LLVM module."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from llvmlite import ir
from xdsl.dialects import func, memref
from xdsl.dialects.builtin import MemRefType, ModuleOp, UnitAttr
from xdsl.ir import Attribute, Region

from memplan.codegen import abi, buffers
from memplan.codegen.abi import Failure
from memplan.codegen.buffers import Lowered
from memplan.codegen.c_calls import call_c
from memplan.codegen.dma import DmaLowering
from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.functions import FunctionLowering
from memplan.codegen.interrupts import EXTERNAL_CYCLES, CycleCounter
from memplan.codegen.kernels import Kernels
from memplan.codegen.launcher import Launcher
from memplan.codegen.layout import GlobalsLayout
from memplan.codegen.python_calls import CALL_EXTERNAL
from memplan.codegen.state_writes import mark_state_writes
from memplan.codegen.values import (
    I8,
    I32,
    POINTER,
    MemRefDescriptor,
    Value,
    check_index_fits,
    declare_function,
    get_byte_width,
    get_index_type,
    get_storage_type,
)
from memplan.dialects.arrays import attribute_to_array, to_dtype
from memplan.dialects.locations import format_location
from memplan.errors import MemplanError
from memplan.target import Target
from memplan.weights import Weight


class Program:
    """An LLVM module under construction. It contains only the code and globals that its entry
    points reach.

    `c_symbols` gives the symbol of each external that is a C function; the other externals are in
    Python. An `observed` program calls `abi.OBSERVER`, and one that runs `in_python` polls for
    signals. Lowering consumes the IR.
    """

    def __init__(
        self,
        target: Target,
        c_symbols: Mapping[str, str],
        *,
        threaded: bool = False,
        observed: bool = False,
        in_python: bool = False,
        kernel_module: Callable[[], ir.Module] | None = None,
    ) -> None:
        self.module = ir.Module()
        self.target = target
        self.kernels = Kernels(self.module, target, threaded, kernel_module, in_python)
        self.launcher = Launcher(self.module, target, threaded, observed)
        self.dma = DmaLowering(self.module, target)
        self.failures: dict[Failure, int] = {}
        self.weights, self.state = GlobalsLayout(target.alignment), GlobalsLayout(target.alignment)
        self.has_internal_calls = self.accesses_elements = self.writes_state = False
        self._in_python = in_python
        self.exported: list[str] = []
        self.c_symbols = c_symbols
        self._symbols: dict[str, Any] = {}
        self._global_values: dict[str, Weight] = {}
        self._callees: dict[str, Value] = {}
        self._pending_callees: list[func.FuncOp] = []

    def enter_module(self, module: ModuleOp, values: Mapping[str, Weight]) -> None:
        """Makes `module` the symbol table for the following entry points. `values` holds the data
        of globals that have no initializer in it.

        Modules share their equal constants, and their mutable globals of the same name.
        """
        symbols = (op for op in module.ops if isinstance(op, func.FuncOp | memref.GlobalOp))
        self._symbols = {op.sym_name.data: op for op in symbols}
        self._global_values, self._callees = dict(values), {}
        mark_state_writes(module)

    def define_entry_point(
        self, body: Region, results: Sequence[Attribute], *, dense: bool = False
    ) -> Value:
        """Lowers `body` as an exported function with the types `results`, and all of its callees.

        With `dense`, a memref argument whose layout allows row-major order is assumed to have it.
        """
        self.exported.append(symbol := f"memplan.entry.{len(self.exported)}")
        function = self._declare_function(symbol)
        self._lower_function(function, body, results, dense=dense)
        while self._pending_callees:
            callee = self._pending_callees.pop()
            outputs = callee.function_type.outputs.data
            self._lower_function(self._callees[callee.sym_name.data], callee.body, outputs)
        return function

    def emit_call(
        self, emitter: LLVMEmitter, op: Any, operands: Sequence[Lowered]
    ) -> Sequence[Lowered]:
        """Emits the `func.call` `op` of a C external, a Python external or a function of the
        module, and returns its results.
        """
        name = op.callee.string_value()
        is_external, cycle_counter = self._symbols[name].is_declaration, emitter.cycle_counter
        if name in self.c_symbols:
            if cycle_counter:
                cycle_counter.add_cycles(EXTERNAL_CYCLES)
            return call_c(emitter, self.c_symbols[name], op, operands)
        first_result = buffers.count_type_slots(op.operand_types)
        slots = emitter.allocate_scratch(first_result + buffers.count_type_slots(op.result_types))
        buffers.store_slots(emitter, slots, operands, op.operand_types)
        if is_external:
            function = declare_function(self.module, CALL_EXTERNAL, I32, [POINTER] * 3)
            status = emitter.builder.call(
                function, [emitter.context, slots, self._define_name(name)]
            )
            code = emitter.register_failure(
                Failure((f"the external function @{name} failed",), emitter.location)
            )
        else:
            with cycle_counter.share_count() if cycle_counter else nullcontext():
                code = status = emitter.builder.call(
                    self._declare_callee(name), [emitter.context, slots]
                )
        emitter.emit_return_unless(emitter.builder.icmp_signed("==", status, I32(0)), lambda: code)
        return buffers.load_slots(
            emitter, emitter.emit_word_address(slots, first_result), op.result_types
        )

    def record_state_write(self, emitter: LLVMEmitter) -> None:
        """Emits a store to the flag that records that the state has been written."""
        self.writes_state = True
        flag = emitter.load_context_pointer(abi.STATE_FLAG) if self._in_python else self.state_flag
        emitter.emit_cached("state written", lambda: emitter.builder.store(I8(1), flag))

    @cached_property
    def state_flag(self) -> Value:
        """In an object for C, the byte that `abi.STATE_FLAG` would point to."""
        variable: Value = ir.GlobalVariable(self.module, I8, "memplan.state_flag")
        variable.initializer, variable.linkage, variable.type = I8(0), "internal", POINTER
        return variable

    def get_global(self, emitter: LLVMEmitter, op: Any) -> MemRefDescriptor:
        """Returns the buffer that the `memref.get_global` `op` denotes, and lays out its global on
        first use.
        """
        name = op.name_.string_value()
        definition = self._symbols[name]
        layout, word = (
            (self.weights, abi.WEIGHTS) if definition.constant else (self.state, abi.STATE)
        )
        if name not in self._global_values:
            self._global_values[name] = Weight.from_array(name, _read_initial_value(definition))
        weight = self._global_values[name] = self._narrow_index_weight(
            self._global_values[name], definition.type
        )
        alignment = definition.alignment.value.data if definition.alignment else 1
        key = (weight.key, max(alignment, self.target.alignment)) if definition.constant else name
        offset = layout.assign_offset(key, weight, alignment)
        pointer = buffers.advance_pointer(emitter, emitter.load_context_pointer(word), offset)
        value_type, strides = op.results[0].type, emitter.compute_row_major_strides(weight.shape)
        buffer = MemRefDescriptor(
            pointer, weight.shape, strides, value_type.element_type, capacity=weight.nbytes
        )
        return buffers.refine_type(emitter, buffer, value_type)

    def _narrow_index_weight(self, weight: Weight, memref_type: Any) -> Weight:
        """Returns `weight`, with `index` elements narrowed to the target's pointer width if that
        differs.
        """
        if weight.dtype.itemsize == get_byte_width(
            get_storage_type(memref_type.element_type, self.target)
        ):
            return weight
        array = weight.array()
        for extremum in (array.min(initial=0), array.max(initial=0)):  # indices, in 32 bits
            check_index_fits(int(extremum), get_index_type(self.target))
        return Weight.from_array(weight.name, array.astype(f"i{self.target.pointer_bytes}"))

    def _declare_function(self, symbol: str) -> Value:
        return declare_function(self.module, symbol, I32, [POINTER, POINTER])

    def _declare_callee(self, name: str) -> Value:
        """Returns the LLVM function for the callee `name`, and queues its body for lowering on
        first use.
        """
        if name not in self._callees:
            callee = self._symbols[name]
            self._callees[name] = self._declare_function(
                f"memplan.function.{len(self.module.globals)}"
            )
            self._callees[name].linkage = "internal"
            self._pending_callees.append(callee)
            self.has_internal_calls = True
        return self._callees[name]

    def _define_name(self, name: str) -> Value:
        """Returns a global C string that holds the symbol of the external `name`."""
        symbol = abi.mangle_external_name(name)
        if symbol not in self.module.globals:
            text = ir.Constant(ir.ArrayType(I8, len(symbol) + 1), bytearray(f"{symbol}\0", "ascii"))
            variable: Value = ir.GlobalVariable(self.module, text.type, symbol)
            variable.initializer, variable.global_constant = text, True
            variable.linkage, variable.type = "internal", POINTER
        return self.module.globals[symbol]

    def _lower_function(
        self, function: Value, body: Region, results: Sequence[Attribute], *, dense: bool = False
    ) -> None:
        emitter, slots = LLVMEmitter(function, self.target, self.failures), function.args[1]
        function.attributes.add("nounwind")
        owner = body.parent_op()
        emitter.location = format_location(owner) if owner else None
        if is_callee := function.linkage == "internal":
            _emit_stack_check(emitter)
        if self._in_python:
            emitter.cycle_counter = CycleCounter(emitter)
        types = [argument.type for argument in body.blocks[0].args]

        def emit_return(values: Sequence[Lowered]) -> None:
            buffers.store_slots(
                emitter,
                emitter.emit_word_address(slots, buffers.count_type_slots(types)),
                values,
                results,
            )
            if emitter.cycle_counter and is_callee:
                emitter.cycle_counter.store_count()
            emitter.builder.ret(I32(0))

        try:
            arguments = buffers.load_slots(emitter, slots, types)
            if dense:
                arguments = [_assume_row_major(emitter, *pair) for pair in zip(arguments, types)]
            FunctionLowering(emitter, self).lower_region(
                body, arguments, emit_return, is_repeated=is_callee
            )
        except MemplanError as error:
            raise MemplanError(error.message, error.place or emitter.location) from None


def _read_initial_value(definition: Any) -> np.ndarray:
    value_type, value = definition.type, definition.properties.get("initial_value")
    if value is None:
        problem = f"the global @{definition.sym_name.data} is only declared"
        raise MemplanError(problem, format_location(definition))
    if isinstance(value, UnitAttr):
        return np.zeros(value_type.get_shape(), to_dtype(value_type.element_type))
    return attribute_to_array(value)


def _assume_row_major(emitter: LLVMEmitter, argument: Lowered, value_type: Attribute) -> Lowered:
    """Returns `argument` with row-major strides if `value_type` allows them.

    Constant strides let kernels vectorize. The caller copies an array that is not contiguous.
    """
    if isinstance(value_type, MemRefType) and abi.supports_row_major(
        buffers.get_static_strides(value_type)
    ):
        return replace(argument, strides=emitter.compute_row_major_strides(argument.sizes))
    return argument


def _emit_stack_check(emitter: LLVMEmitter) -> None:
    # Taking the address also keeps LLVM from turning endless recursion into an endless loop.
    frame_address, limit = (
        emitter.allocate_stack(I8, 1),
        emitter.load_context_pointer(abi.STACK_LIMIT),
    )
    addresses = [
        emitter.builder.ptrtoint(pointer, emitter.index_type) for pointer in (frame_address, limit)
    ]
    emitter.require(emitter.builder.icmp_unsigned(">", *addresses), abi.STACK_OVERFLOW_MESSAGE)
