"""Multithreading in built code: kernels run through `NAME_parallel_for`, which the user may
override.
"""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.float_mode import FLOAT_MODE_FUNCTIONS, GET_FLOAT_MODE, SET_FLOAT_MODE
from memplan.codegen.loop_nests import emit_loops
from memplan.codegen.program import Program
from memplan.codegen.thread_pool import RUN_PARALLEL
from memplan.codegen.values import (
    I32,
    I64,
    POINTER,
    VOID,
    Type,
    Value,
    declare_function,
    get_index_type,
)

_TASK = "memplan.task"
_KERNEL, _ARGUMENTS, _STATUSES, _FLOAT_MODE = range(4)


class ParallelFor:
    """Emits the functions that split a kernel into `partition_count` tasks.

    A job is a struct of the kernel, its arguments, each task's status and the floating-point mode.
    """

    def __init__(self, program: Program, name: str, partition_count: int) -> None:
        self._program, self._partition_count, self._index_type = (
            program,
            partition_count,
            get_index_type(program.target),
        )
        architecture = llvm.get_triple_parts(program.target.triple).Arch
        self._has_float_mode = architecture in FLOAT_MODE_FUNCTIONS
        fields = [
            POINTER,
            POINTER,
            ir.ArrayType(I32, partition_count),
            *[I64] * self._has_float_mode,
        ]
        self._job_type = ir.LiteralStructType(fields)
        self._symbol = f"{name}_parallel_for"

    def define(self) -> dict[str, list[str]]:
        """Defines the functions, and returns the indirect callees of each, for the stack bound."""
        hook = self._define_default_hook()
        self._define_dispatcher(hook, self._define_task())
        kernels = [kernel.name for kernel in self._program.launcher.parallel_kernels]
        return {hook.name: [_TASK], _TASK: kernels, RUN_PARALLEL: kernels}

    def _start_function(
        self, name: str, result: Type, parameters: list[Type]
    ) -> tuple[LLVMEmitter, Value]:
        function = declare_function(self._program.module, name, result, parameters)
        function.linkage = "internal"
        function.attributes.add("noinline")  # so that the stack analysis finds it by name
        function.attributes.add("nounwind")
        return LLVMEmitter(function, self._program.target, {}), function

    def _emit_field_address(
        self, emit: LLVMEmitter, job: Value, field: int, *indices: Value
    ) -> Value:
        return emit.builder.gep(job, [I32(0), I32(field), *indices], source_etype=self._job_type)

    def _call_kernel(self, emit: LLVMEmitter, kernel: Value, *arguments: Value) -> Value:
        kernel.type = ir.FunctionType(
            I32, [POINTER, self._index_type, self._index_type]
        ).as_pointer()
        return emit.builder.call(kernel, arguments)

    def _define_default_hook(self) -> Value:
        """Defines the weak `NAME_parallel_for`, which runs the tasks sequentially."""
        task_type = ir.FunctionType(VOID, [POINTER, self._index_type]).as_pointer()
        emit, function = self._start_function(
            self._symbol, VOID, [task_type, POINTER, self._index_type]
        )
        function.linkage = "weak"
        task, job, partition_count = function.args

        def emit_task_call(indices: Any) -> None:
            emit.builder.call(task, [job, *indices])

        emit_loops(emit, [partition_count], emit_task_call)
        emit.builder.ret_void()
        return function

    def _define_task(self) -> Value:
        """Defines the function that runs one partition of a job and stores its status."""
        emit, function = self._start_function(_TASK, VOID, [POINTER, self._index_type])
        job, partition = function.args
        fields = (self._emit_field_address(emit, job, field) for field in (_KERNEL, _ARGUMENTS))
        kernel, arguments = (emit.builder.load(field, typ=POINTER) for field in fields)
        with self._set_float_mode_temporarily(emit, job):
            status = self._call_kernel(
                emit, kernel, arguments, partition, self._index_type(self._partition_count)
            )
        emit.builder.store(status, self._emit_field_address(emit, job, _STATUSES, partition))
        emit.builder.ret_void()
        return function

    def _get_float_mode(self, emit: LLVMEmitter) -> Value:
        return emit.builder.call(
            declare_function(self._program.module, GET_FLOAT_MODE, I64, []), []
        )

    @contextmanager
    def _set_float_mode_temporarily(self, emit: LLVMEmitter, job: Value) -> Generator[None]:
        """Runs the code emitted in the block in the floating-point mode of `job`, then restores the
        thread's.
        """
        if not self._has_float_mode:
            yield
            return
        builder, setter = (
            emit.builder,
            declare_function(self._program.module, SET_FLOAT_MODE, VOID, [I64]),
        )
        caller_mode = builder.load(self._emit_field_address(emit, job, _FLOAT_MODE), typ=I64)
        thread_mode = self._get_float_mode(emit)
        is_different = builder.icmp_unsigned("!=", caller_mode, thread_mode)
        with builder.if_then(is_different):
            builder.call(setter, [caller_mode])
        yield
        with builder.if_then(is_different):
            builder.call(setter, [thread_mode])

    def _define_dispatcher(self, hook: Value, task: Value) -> None:
        """Defines the function that runs a kernel through `hook`, and returns its first nonzero
        status.

        With a null pool, that function calls the kernel directly.
        """
        emit, function = self._start_function(RUN_PARALLEL, I32, [POINTER] * 3)
        builder, (pool, kernel, arguments) = emit.builder, function.args
        with builder.if_then(builder.icmp_unsigned("==", pool, POINTER(None))):
            builder.ret(
                self._call_kernel(emit, kernel, arguments, self._index_type(0), self._index_type(1))
            )
        job = emit.allocate_stack(self._job_type, 1)
        builder.store(kernel, self._emit_field_address(emit, job, _KERNEL))
        builder.store(arguments, self._emit_field_address(emit, job, _ARGUMENTS))
        if self._has_float_mode:
            builder.store(
                self._get_float_mode(emit), self._emit_field_address(emit, job, _FLOAT_MODE)
            )
        builder.call(hook, [task, job, self._index_type(self._partition_count)])

        def emit_status_check(indices: Any) -> None:
            status = builder.load(self._emit_field_address(emit, job, _STATUSES, *indices), typ=I32)
            emit.emit_return_unless(builder.icmp_signed("==", status, I32(0)), lambda: status)

        emit_loops(emit, [self._partition_count], emit_status_check)
        builder.ret(I32(0))
