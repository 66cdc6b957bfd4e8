"""`lower-alloc-tensor`: gives each allocation that remains after planning a dedicated storage."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import memref
from xdsl.dialects.builtin import DYNAMIC_INDEX, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from memplan.analysis.liveness.addresses import is_buffer_or_storage
from memplan.analysis.liveness.aliases import AliasGraph
from memplan.analysis.liveness.call_graph import CallGraph, find_alias_origins
from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import Quantity
from memplan.analysis.symbols import walk_functions
from memplan.dialects.memory import DEFAULT_ALIGNMENT, AllocTensorOp, StorageType
from memplan.dialects.spaces import Space, Spaces
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.async_dialect import is_coroutine
from memplan.interfaces.behaviour import filter_buffers
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.passes.containers import as_functions
from memplan.passes.planning import placing
from memplan.passes.planning.alignment import raise_alignments
from memplan.passes.planning.ownership.deallocs import (
    erase_managed_deallocations,
    is_deallocation,
    passes_buffer_through_memory,
)
from memplan.passes.planning.requests import AllocationMeasurer, Request, compute_exact_bytes
from memplan.plan import HOST_SPACE


@dataclass(frozen=True)
class LowerAllocTensor(ModulePass):
    """Turns each `memref.alloc` into a storage and a tensor, and erases its deallocations.

    An allocation is left unchanged if its size is unknown, or if only the program's explicit
    deallocation can free it at the right time, as in a coroutine.
    """

    name = "lower-alloc-tensor"

    pointer_bytes: int = 8

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        spaces = Spaces(Space(HOST_SPACE, alignment=DEFAULT_ALIGNMENT), ())
        with as_functions(op):
            raise_alignments(op)
            self._lower_allocations(op, AllocationMeasurer(spaces, self.pointer_bytes))

    def _lower_allocations(self, module: ModuleOp, measurer: AllocationMeasurer) -> None:
        functions = (function for function in walk_functions(module) if not is_coroutine(function))
        ops = [op for function in functions for op in walk_ops(function)]
        requests = [measurer.measure(op) for op in ops if op.name == memref.AllocOp.name]
        if not requests and not any(op.name == memref.DeallocOp.name for op in ops):
            return
        byte_sizes = {request: self._compute_bytes(request, measurer.sizes) for request in requests}
        managed = {request.value for request, size in byte_sizes.items() if size is not None}
        managed.update(op.tensor for op in ops if isinstance(op, AllocTensorOp))
        manually_freed = (
            _erase_managed_deallocations(module, managed) if any(map(is_deallocation, ops)) else ()
        )
        for request, size in byte_sizes.items():
            if size is not None and request.value not in manually_freed:
                placing.place_in_dedicated_storage(request, size, measurer.sizes)

    def _compute_bytes(self, request: Request, sizes: Sizes) -> int | Size | None:
        """Returns the exact bytes of `request`, or None if unknown.

        The size is expressed in the op's operands, which are sure to dominate the op.
        """
        if not request.dynamic_sizes:
            return request.size
        operands = (
            sizes.algebra.make_atom(
                Quantity(value), (), sizes.compute_interval(size), from_arguments=False
            )
            for value, size in zip(placing.get_dynamic_sizes(request.op), request.dynamic_sizes)
        )
        declared = request.type.get_shape()
        shape = [
            next(operands) if dimension == DYNAMIC_INDEX else Size.from_value(dimension)
            for dimension in declared
        ]
        if (exact := compute_exact_bytes(request.type, shape)) is None:
            return request.size if isinstance(request.size, int) else None
        # With the clamp, a negative dimension is reported by the tensor, whose error names the
        # value.
        return placing.clamp_to_zero(exact, sizes)


def _erase_managed_deallocations(
    module: ModuleOp, managed: Collection[SSAValue]
) -> Collection[SSAValue]:
    """Erases the deallocations of the `managed` buffers, which reference counting will release.

    Returns the buffers that the program must still free explicitly. Aliases are followed across
    calls, because one function may free what another allocates.
    """
    graph = CallGraph(module)
    aliases = AliasGraph(graph.addresses.may_refer_to_buffer)
    frees: dict[Operation, list[SSAValue]] = {}
    unmanaged: list[SSAValue] = []
    captured: list[SSAValue] = []
    for function in graph.definitions:
        # No summaries are computed, so a call to a defined function appears to have no effects.
        lifetimes = graph.compute_lifetimes(function)
        aliases.add((v, s) for v, links in lifetimes.aliases.sources.items() for s in links)
        frees |= lifetimes.frees
        captured += (*lifetimes.retentions, *_find_untracked_exits(lifetimes))
        for call in graph.calls_to[function]:
            aliases.add(zip(function.args, call.operands))
            for terminator in get_exit_terminators(function):
                aliases.add(zip(call.results, terminator.operands))
        unmanaged += function.args if graph.is_root(function) else ()
        unmanaged += _find_opaque_values(lifetimes)
    for op, functions in graph.symbol_uses.items():
        arguments = filter_buffers(a for function in functions for a in function.args)
        aliases.add((a, value) for a in arguments for value in op.operands if a.type == value.type)
    freed = aliases.find_ancestors(value for values in frees.values() for value in values)
    unmanaged += (value for value in freed if value not in aliases.sources)
    unmanaged = [
        value for value in unmanaged if value not in managed and value.type != StorageType()
    ]
    # Only its explicit deallocation marks the end of a captured buffer's lifetime.
    captured_origins = aliases.find_ancestors(captured)
    manually_freed = erase_managed_deallocations(frees, aliases, [*unmanaged, *captured_origins])
    may_load_buffers = any(isinstance(value.owner, memref.LoadOp) for value in freed) or any(
        passes_buffer_through_memory(op) for op in walk_ops(module) if not op.results
    )
    return {*manually_freed, *captured_origins} if may_load_buffers else manually_freed


def _find_untracked_exits(lifetimes: Lifetimes) -> Iterator[SSAValue]:
    """Yields the values through which a buffer leaves its region without a reference count."""
    timeline = lifetimes.timeline
    for op in (lifetimes.function, *timeline.ops):
        is_task = op is not lifetimes.function and timeline.get_behaviour(op).starts is not None
        for value in (
            value for terminator in get_exit_terminators(op) for value in terminator.operands
        ):
            if is_task or not is_buffer_or_storage(value):
                yield value


def _find_opaque_values(lifetimes: Lifetimes) -> list[SSAValue]:
    """Returns the values that have alias sources but may also refer to an unknown buffer."""
    return list(find_alias_origins(lifetimes, dict.fromkeys(lifetimes.aliases.sources, True)))
