"""Places a callee's buffers in its caller's arena.

A callee's temporaries form one frame for each memory space. The caller treats a frame as an
ordinary allocation that only the call uses. Buffers that outlive the call are allocated by the
caller instead.
"""

from collections.abc import Callable, Sequence

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import (
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    UnitAttr,
    i64,
)
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.liveness.call_graph import CallGraph
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.attributes import FRAMES, UNPLANNED
from memplan.dialects.memory import ARENA, StorageType
from memplan.dialects.spaces import set_device, to_memory_space_attribute
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.passes.functions import add_argument, redirect_to_private_copies
from memplan.passes.memref_types import create_byte_buffer_type
from memplan.passes.planning import placing
from memplan.passes.planning.requests import AllocationMeasurer, Request

FRAME = "memory.frame"
"""Marks the allocation of a frame, while its caller is not yet planned."""


def copy_called_roots(graph: CallGraph, needs_plan: Callable[[Operation], bool]) -> bool:
    """Redirects internal calls of each root function that needs planning to a private copy.

    A root is callable from outside, so its signature cannot gain frame arguments. Returns whether
    any root has internal calls, in which case `graph` must be rebuilt.
    """
    called_roots = {f for f in graph.definitions if graph.is_root(f) and graph.calls_to[f]}
    if not called_roots:
        return False
    planned: set[func.FuncOp] = set()
    for group in graph.find_components():
        function = group[0]
        calls_planned = any(callee in planned for callee in graph.callees[function])
        if graph.is_recursive(group) or not (
            calls_planned or any(map(needs_plan, walk_ops(function)))
        ):
            continue
        planned.add(function)
        if function in called_roots:
            redirect_to_private_copies({function: graph.calls_to[function]}, "planned")
    return True


def hoist_to_callers(
    request: Request, function: func.FuncOp, calls: Sequence[func.CallOp], sizes: Sizes
) -> None:
    """Replaces the allocation of `request` with a new argument of `function`, allocated before each
    of `calls`.
    """
    returned = [
        index
        for index in range(len(function.function_type.outputs))
        if placing.can_hoist_with_same_type(request, sizes)
        and all(
            terminator.operands[index] is request.value
            for terminator in get_exit_terminators(function)
        )
    ]
    for call in calls:
        buffer = placing.emit_hoisted_allocation(
            request, sizes, _create_call_site_writer(call, sizes)
        )
        call.set_operands([*call.operands, buffer])
        for index in returned:
            call.results[index].replace_all_uses_with(buffer)
    placing.replace_by_hoisted_allocation(
        request, sizes, add_argument(function, calls[0].operands[-1].type)
    )


def add_frame_arguments(function: func.FuncOp) -> tuple[SSAValue, SSAValue]:
    """Appends and returns two arguments of `function`: the arena, and the frame's offset in it."""
    arena = add_argument(function, StorageType(), {ARENA: UnitAttr()})
    start = add_argument(function, IndexType())
    arena.name_hint, start.name_hint = "arena", "start"
    return arena, start


def allocate_frame(call: func.CallOp, space: str, size: Size, alignment: int, sizes: Sizes) -> None:
    """Allocates a frame of `size` bytes in `space` before `call`, and appends it to the call's
    operands.
    """
    operands = [_create_call_site_writer(call, sizes).write(size)] if size.constant is None else []
    buffer = create_byte_buffer_type(to_memory_space_attribute(space), size.constant)
    frame = memref.AllocOp(operands, [], buffer, IntegerAttr(alignment, i64))
    frame.attributes[FRAME] = UnitAttr()
    frame.location = call.location
    set_device(frame, space)
    Rewriter.insert_op(frame, InsertPoint.before(call))
    call.set_operands([*call.operands, frame.memref])
    encoded_sizes = [*get_frame_sizes(call), size.constant]
    call.attributes[FRAMES] = DenseArrayBase.from_list(
        i64, [-1 if n is None else n for n in encoded_sizes]
    )


def get_frame_sizes(call: Operation) -> list[int | None]:
    """Returns the bytes of each frame that `call` passes, with None for a dynamic size."""
    frames = call.attributes.get(FRAMES)
    encoded_sizes = map(int, frames.iter_values()) if isinstance(frames, DenseArrayBase) else ()
    return [None if size < 0 else size for size in encoded_sizes]


def replace_frame_allocation(request: Request, storage: SSAValue, start: SSAValue) -> None:
    """Erases the frame allocation `request`, and passes `storage` and the offset `start` to its
    call.
    """
    (use,) = request.value.uses
    call, position = use.operation, use.index
    call.set_operands([*call.operands[:position], storage, start, *call.operands[position + 1 :]])
    if isinstance(request.size, int):
        index_from_end = sum(
            FRAME in op.attributes for op in _get_defining_ops(call.operands[position:])
        )
        index_from_end += sum(
            isinstance(value.type, StorageType) for value in call.operands[position:]
        )
        encoded_sizes = [-1 if size is None else size for size in get_frame_sizes(call)]
        encoded_sizes[-index_from_end] = request.size
        call.attributes[FRAMES] = DenseArrayBase.from_list(i64, encoded_sizes)
    Rewriter.erase_op(request.op)


def allocate_unplanned_frames(function: func.FuncOp, measurer: AllocationMeasurer) -> None:
    """Gives a dedicated storage to each frame in `function` that was not placed in an arena."""
    for request in [measurer.measure(op) for op in walk_ops(function) if FRAME in op.attributes]:
        writer = placing.create_writer_before(request.op, measurer.sizes)
        size = next(iter(placing.get_dynamic_sizes(request.op)), request.type.get_shape()[0])
        storage = placing.emit_storage(request, size, request.alignment, writer)
        storage.attributes[UNPLANNED] = request.op.attributes[UNPLANNED]
        replace_frame_allocation(request, storage.storage, writer.write(0))


def _get_defining_ops(values: Sequence[SSAValue]) -> list[Operation]:
    return [value.owner for value in values if isinstance(value.owner, Operation)]


def _create_call_site_writer(call: func.CallOp, sizes: Sizes) -> SizeWriter:
    """Returns a writer that emits a callee's sizes before `call`, in terms of its operands."""

    def get_operand(argument: SSAValue) -> SSAValue:
        assert isinstance(argument, BlockArgument)
        return call.operands[argument.index]

    return placing.create_writer_before(call, sizes, get_operand)
