"""Lowers DMA ops to calls of a start and a wait function. The default implementations copy
synchronously, and firmware may replace them.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from llvmlite import ir
from xdsl.ir import SSAValue

from memplan.codegen import buffers
from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.loop_nests import emit_loops
from memplan.codegen.memrefs import check_indices, emit_memmove
from memplan.codegen.values import POINTER, VOID, Index, Value, declare_function, get_index_type
from memplan.dialects.locations import format_value_name
from memplan.dialects.standard.memref_dma import has_strided_target, split_dma_operands
from memplan.dialects.values import get_element_type
from memplan.target import Target


class DmaLowering:
    """Lowers the DMA ops of one module.

    A transfer of zero elements calls neither function, and its indices may be out of range.
    """

    def __init__(self, module: ir.Module, target: Target) -> None:
        self._module, self._target, self.prefix = module, target, "memplan"
        self.functions: list[Value] = []

    @cached_property
    def _start_and_wait(self) -> list[Value]:
        """The default start and wait functions, which are defined on first use."""
        index = get_index_type(self._target)
        parameters = [POINTER, POINTER, *[index] * 4, POINTER]
        start = declare_function(self._module, f"{self.prefix}_dma_start", VOID, parameters)
        wait = declare_function(self._module, f"{self.prefix}_dma_wait", VOID, [POINTER])
        ir.IRBuilder(wait.append_basic_block()).ret_void()
        emitter = LLVMEmitter(start, self._target, {})
        target, source, total, length, target_stride, source_stride, _ = start.args

        def copy_row(indices: Any) -> None:
            endpoints = (target, target_stride), (source, source_stride)
            row_target, row_source = (
                buffers.advance_pointer(emitter, p, emitter.mul(indices[0], step))
                for p, step in endpoints
            )
            remaining_bytes = emitter.sub(total, emitter.mul(indices[0], length))
            emit_memmove(
                emitter,
                row_target,
                row_source,
                emitter.emit_min_or_max("min", length, remaining_bytes),
            )

        emit_loops(
            emitter, [emitter.add(emitter.builder.udiv(emitter.sub(total, 1), length), 1)], copy_row
        )
        emitter.builder.ret_void()
        for function in start, wait:
            function.linkage = "internal"
            function.attributes.add("nounwind")
        self.functions += start, wait
        return self.functions

    def lower(self, emitter: LLVMEmitter, op: Any, operand_values: Mapping[SSAValue, Any]) -> None:
        """Emits the checks and the call for `op`, a `memref.dma_start` or a `memref.dma_wait`."""
        transfer = split_dma_operands(op) if op.name == "memref.dma_start" else None
        count = operand_values[transfer.element_count if transfer else op.num_elements]
        emitter.require(
            emitter.compare(count, ">=", 0), "expected a count of at least 0, got ", count
        )
        tagged = transfer or op
        indices = [operand_values[index] for index in tagged.tag_indices]
        tag, _ = _locate_element(emitter, op, tagged.tag, operand_values[tagged.tag], indices)
        start, wait = self._start_and_wait

        def emit_call(_: Any) -> None:
            if transfer is None:
                emitter.builder.call(wait, [tag])
            else:
                striding = [operand_values[value] for value in transfer.striding] or (count, count)
                arguments = _compute_transfer_arguments(
                    emitter, op, operand_values, count, *striding
                )
                emitter.builder.call(start, [*map(emitter.materialize_index, arguments), tag])

        emit_loops(emitter, [emitter.emit_min_or_max("min", count, 1)], emit_call)


def _compute_transfer_arguments(
    emitter: LLVMEmitter,
    op: Any,
    operand_values: Mapping[SSAValue, Any],
    count: Index,
    stride: Index,
    row_length: Index,
) -> list[Any]:
    """Emits bounds checks for the transfer `op`, and returns the start function's arguments: the
    target and source pointers, then the total size, the row size and the two strides, in bytes.
    """
    transfer = split_dma_operands(op)
    width = buffers.get_element_bytes(emitter, get_element_type(transfer.source))
    emitter.require(
        emitter.compare(row_length, ">", 0),
        "expected at least one element for each stride, got ",
        row_length,
    )
    earlier_rows = 0 if row_length is count else emitter.divide(emitter.sub(count, 1), row_length)
    last_row_length = emitter.sub(count, emitter.mul(earlier_rows, row_length))
    emitter.require(
        emitter.compare(stride, ">=", 0), "expected a stride of at least 0, got ", stride
    )
    pointers, steps = [], (stride, row_length) if has_strided_target(op) else (row_length, stride)
    for (value, indices), step in zip(
        ((transfer.target, transfer.target_indices), (transfer.source, transfer.source_indices)),
        steps,
    ):
        pointer, available = _locate_element(
            emitter, op, value, operand_values[value], [operand_values[index] for index in indices]
        )
        last_row_offset = emitter.emit_checked_product([earlier_rows, step], "the extent of a DMA")
        requirements = (
            (emitter.emit_min_or_max("min", row_length, count), available),
            (last_row_offset, emitter.sub(available, last_row_length)),
        )
        fits = emitter.emit_all(
            [emitter.compare(required, "<=", limit) for required, limit in requirements]
        )
        emitter.require(fits, "a DMA of ", count, f" elements overruns {format_value_name(value)}")
        pointers.append(pointer)
    return [
        *pointers,
        *(emitter.mul(element_count, width) for element_count in (count, row_length, *steps)),
    ]


def _locate_element(
    emitter: LLVMEmitter, op: Any, value: SSAValue, buffer: Any, indices: list[Index]
) -> tuple[Value, Index]:
    """Returns the address of `buffer[indices]`, and the element count of the memory from there to
    the buffer's last element.
    """
    first = emitter.emit_dot_product(
        check_indices(emitter, op, value, buffer, indices), buffer.strides
    )
    positive_strides = [emitter.emit_min_or_max("max", stride, 0) for stride in buffer.strides]
    last = emitter.emit_dot_product(
        [emitter.sub(size, 1) for size in buffer.sizes], positive_strides
    )
    return buffers.advance_buffer(emitter, buffer, first).pointer, emitter.add(
        emitter.sub(last, first), 1
    )
