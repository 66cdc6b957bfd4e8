"""Reconstructs a `Plan` from planned IR."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import MemRefType, ModuleOp, NoneAttr, TensorType
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue

from memplan import hooks
from memplan.analysis.liveness.call_graph import CallGraph
from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.nests.views import find_view_root, walk_users_through_views
from memplan.analysis.symbols import collect_function_definitions
from memplan.analysis.traffic import compute_dma_traffic
from memplan.collector import pause_garbage_collector
from memplan.dialects.attributes import BASE, get_integer_attribute, get_unplanned_reason
from memplan.dialects.locations import format_location, format_value_name, get_layer, get_op_name
from memplan.dialects.memory import (
    PARAM,
    STAGE,
    AllocStorageOp,
    AllocTensorOp,
    get_donated_type,
    is_arena,
)
from memplan.dialects.spaces import Space, Spaces, get_storage_space
from memplan.dialects.traversal import walk_ops
from memplan.errors import MemplanError
from memplan.packing.problem import Problem
from memplan.passes.allocators import as_standard_form
from memplan.passes.functions import find_arguments_with
from memplan.passes.memref_types import create_byte_buffer_type
from memplan.passes.planning.requests import AllocationMeasurer, Request
from memplan.passes.planning.static_plan_memory.eligibility import RETURNED
from memplan.passes.planning.static_plan_memory.frames import get_frame_sizes
from memplan.passes.planning.static_plan_memory.slots import Slot, build_slots, find_peak_step
from memplan.plan import (
    HOST_SPACE,
    Arena,
    Layer,
    Plan,
    PlannedBuffer,
    Step,
    Traffic,
    UnplannedBuffer,
)


@pause_garbage_collector()
def plan_of(module: ModuleOp, entry: str = "main") -> Plan:
    """Returns the plan of the function `entry` in `module`.

    The temporaries of a callee count as one buffer, its frame.
    """
    with as_standard_form(module):
        matches = [
            function
            for function in collect_function_definitions(module)
            if function.sym_name.data == entry
        ]
        if not matches:
            raise MemplanError(f"the module defines no function @{entry}")
        return _read_plan(
            module, min(matches, key=lambda function: function.parent_op() is not module)
        )


def _read_plan(module: ModuleOp, function: func.FuncOp) -> Plan:
    graph, entry = CallGraph(module), function.sym_name.data
    groups = list(graph.find_components([function]))
    for group in groups:
        graph.summarize(group)
    reader = _PlanReader(graph.compute_lifetimes(function))
    arenas = [reader.read_arena(storage) for storage in reader.storages]
    arenas += [
        reader.read_donated_argument(argument, buffer_type)
        for argument in function.args
        if (buffer_type := get_donated_type(argument))
    ]
    definitions = [op for op in module.ops if isinstance(op, memref.GlobalOp)]
    constants = [op.type for op in definitions if op.constant]
    traffic = _collect_traffic(function)
    return Plan(
        entry,
        tuple(arena for arena, _ in arenas),
        tuple(buffer for _, buffers in arenas for buffer in buffers),
        tuple(
            b for group in reversed(groups) for f in group for b in reader.iter_unplanned_buffers(f)
        ),
        tuple(map(reader.read_step, reader.lifetimes.timeline.ops)),
        _sum_bytes(
            [*(argument.type for argument in find_arguments_with(function, PARAM)), *constants]
        ),
        state_bytes=_sum_bytes([op.type for op in definitions if not op.constant]),
        traffic=traffic,
        transferred_bytes=_sum_if_known([layer_traffic.bytes for layer_traffic in traffic]),
    )


def _collect_traffic(function: func.FuncOp) -> tuple[Traffic, ...]:
    """Returns the bytes that `function` transfers, grouped by layer or else by source location."""
    transfers: dict[object, tuple[Operation, list[int | None]]] = {}
    for op, size in compute_dma_traffic(function):
        key = (layer.name, layer.operator) if (layer := get_layer(op)) else format_location(op)
        transfers.setdefault(key, (op, []))[1].append(size)
    return tuple(
        Traffic(_sum_if_known(sizes), format_location(op), get_layer(op))
        for op, sizes in transfers.values()
    )


def _sum_if_known(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))


class _PlanReader:
    """Reads the arenas, buffers and steps of the function that `lifetimes` describes."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self.lifetimes = lifetimes
        self.storages = [op for op in lifetimes.timeline.ops if is_arena(op)]
        self._measurer = AllocationMeasurer(Spaces(Space(HOST_SPACE), ()))

    def read_arena(self, op: AllocStorageOp) -> tuple[Arena, list[PlannedBuffer]]:
        alignment, base = op.alignment.value.data, get_integer_attribute(op, BASE)
        arena = Arena(
            get_storage_space(op),
            self._evaluate_constant(op.size),
            None,
            None,
            0,
            None,
            alignment,
            base,
        )
        return self._read_buffers(arena, op.storage)

    def read_donated_argument(
        self, storage: BlockArgument, buffer_type: MemRefType
    ) -> tuple[Arena, list[PlannedBuffer]]:
        arena = Arena(
            f"input {storage.index}", hooks.buffer_bytes(buffer_type), None, None, donated=True
        )
        return self._read_buffers(arena, storage)

    def _read_buffers(self, arena: Arena, storage: SSAValue) -> tuple[Arena, list[PlannedBuffer]]:
        """Returns `arena` with its statistics filled in, and the buffers placed in `storage`."""
        offsets = dict(self._iter_placed_requests(storage))
        # The pass options are not available here, so infer the common alignment from the offsets.
        common_alignment = math.gcd(arena.alignment, *(offset or 0 for offset in offsets.values()))
        for request in offsets:
            request.space, request.alignment = arena.space, max(request.alignment, common_alignment)
        buffers = [self._read_buffer(request, offset) for request, offset in offsets.items()]
        if arena.bytes is None or any(buffer.size is None for buffer in buffers):
            return arena, buffers
        slots = self._build_slots(offsets, include_holds=True)
        lower_bound = _compute_lower_bound(slots)
        has_extended_lifetime = any(buffer.kept for buffer in buffers)
        return replace(
            arena,
            lower_bound_bytes=lower_bound,
            bytes_without_reuse=_compute_lower_bound(
                [Slot([request], [(0, 1)]) for request in offsets]
            ),
            kept_bytes=lower_bound
            - _compute_lower_bound(self._build_slots(offsets, include_holds=False))
            if has_extended_lifetime
            else 0,
            peak_step=find_peak_step(slots, self.lifetimes.timeline) if slots else None,
        ), buffers

    def read_step(self, op: Operation) -> Step:
        behavior = self.lifetimes.timeline.get_behaviour(op)
        return Step(
            get_op_name(op),
            format_location(op),
            get_layer(op) if behavior.reads or behavior.writes else None,
        )

    def _find_layer_uses(self, buffer: SSAValue) -> list[tuple[Layer, bool]]:
        """Returns the layers that use `buffer`, in program order, and whether each writes it."""
        timeline, layer_uses = self.lifetimes.timeline, list[tuple[Layer, bool]]()
        for op in sorted(walk_users_through_views(buffer), key=timeline.get_step):
            behavior = timeline.get_behaviour(op)
            if (behavior.reads or behavior.writes) and (layer := get_layer(op)):
                layer_uses.append((layer, buffer in map(find_view_root, behavior.writes)))
        return layer_uses

    def iter_unplanned_buffers(self, function: func.FuncOp) -> Iterator[UnplannedBuffer]:
        is_entry = function is self.lifetimes.function
        for op in self.lifetimes.timeline.ops if is_entry else walk_ops(function):
            if isinstance(op, AllocStorageOp) and (reason := get_unplanned_reason(op)):
                size, location = self._evaluate_constant(op.size), format_location(op)
                name = "a stage" if STAGE in op.attributes else "a callee's frame"
                yield UnplannedBuffer(name, "", size, reason, location, get_storage_space(op))
            elif _is_outside_arenas(op):
                request = self._measurer.measure(op)
                is_result = request.value in self.lifetimes.returned
                yield UnplannedBuffer(
                    format_value_name(request.value),
                    str(request.type),
                    request.size if isinstance(request.size, int) else None,
                    get_unplanned_reason(op)
                    or (RETURNED if is_result else _get_default_reason(op)),
                    format_location(op),
                    request.space,
                    is_result,
                )

    def _iter_placed_requests(self, storage: SSAValue) -> Iterator[tuple[Request, int | None]]:
        """Yields each tensor and callee frame in `storage`, with its offset if that is constant."""
        timeline = self.lifetimes.timeline
        for use in sorted(storage.uses, key=lambda use: timeline.get_step(use.operation)):
            op = use.operation
            if isinstance(op, AllocTensorOp):
                yield self._measurer.measure(op), self._evaluate_constant(op.offset)
            elif (index_from_end := (len(op.operands) - use.index) // 2) and index_from_end <= len(
                get_frame_sizes(op)
            ):
                size = get_frame_sizes(op)[-index_from_end]
                frame = create_byte_buffer_type(NoneAttr(), size)
                yield (
                    Request(op, frame, HOST_SPACE, 1, size),
                    self._evaluate_constant(op.operands[use.index + 1]),
                )

    def _evaluate_constant(self, value: int | SSAValue) -> int | None:
        return value if isinstance(value, int) else self._measurer.sizes.infer_value(value).constant

    def _build_slots(
        self, offsets: dict[Request, int | None], *, include_holds: bool
    ) -> list[Slot]:
        tensors = [request for request in offsets if isinstance(request.op, AllocTensorOp)]
        calls = [request for request in offsets if not isinstance(request.op, AllocTensorOp)]
        slots = build_slots(
            tensors, self.lifetimes, offsets.__getitem__, include_holds=include_holds
        )
        return slots + [self._build_slot(request) for request in calls]

    def _build_slot(self, request: Request) -> Slot:
        if isinstance(request.op, AllocTensorOp):
            return build_slots([request], self.lifetimes)[0]
        step = self.lifetimes.timeline.get_step(request.op)
        return Slot([request], [(step, step + 1)])

    def _read_buffer(self, request: Request, offset: int | None) -> PlannedBuffer:
        op, slot = request.op, self._build_slot(request)
        is_call = isinstance(op, func.CallOp)
        hold = None if is_call else self.lifetimes.retentions.get(request.value)
        layers = [] if is_call or not get_layer(op) else self._find_layer_uses(request.value)
        # Skip layers with no output tensor: padding is written first, by the layer that reads it.
        producers = [layer for layer, writes in layers if writes and layer.tensor]
        tensors = tuple(dict.fromkeys(layer.tensor for layer in producers if layer.tensor))
        return PlannedBuffer(
            f"frame of {op.callee}"
            if is_call
            else next(iter(tensors), format_value_name(request.value)),
            str(request.type),
            request.size if isinstance(request.size, int) else None,
            offset,
            slot.spans[0][0],
            slot.spans[-1][1],
            format_location(op),
            request.space,
            request.alignment,
            slot.gaps,
            hold.reason if hold else None,
            tensors,
            producers[0] if producers else get_layer(op),
            layers[-1][0] if layers else None,
        )


def _is_outside_arenas(op: Operation) -> bool:
    if isinstance(op, AllocTensorOp):
        defining_op = op.storage.owner
        return isinstance(defining_op, AllocStorageOp) and not (
            is_arena(defining_op) or STAGE in defining_op.attributes
        )
    return op.name in ("memref.alloc", "memref.realloc", "bufferization.clone")


def _get_default_reason(op: Operation) -> str:
    """Returns why `op` is unplanned when the planner has recorded no reason."""
    if isinstance(op, AllocTensorOp):
        return "its storage is not an arena"
    return (
        "it has not been planned"
        if isinstance(op, memref.AllocOp)
        else f"{get_op_name(op)} allocates it"
    )


def _compute_lower_bound(slots: list[Slot]) -> int:
    """Returns a lower bound on the bytes of any packing of `slots`."""
    return Problem.from_buffers([slot.to_packing_buffer() for slot in slots], 0)[
        0
    ].compute_top_lower_bound()


def _sum_bytes(types: Sequence[Attribute]) -> int:
    buffers = [
        MemRefType(type.get_element_type(), type.get_shape())
        for type in types
        if isinstance(type, MemRefType | TensorType)
    ]
    return sum(hooks.buffer_bytes(buffer) or 0 for buffer in buffers)
