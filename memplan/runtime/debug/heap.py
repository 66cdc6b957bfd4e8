"""The memory of one interpreted call: allocations, references, globals and pending transfers."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, MemRefType, SymbolRefAttr, UnitAttr
from xdsl.ir import Operation

from memplan.dialects.arrays import attribute_to_array
from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.memory import (
    ARENA,
    AllocStorageOp,
    AllocTensorOp,
    is_on_host,
)
from memplan.dialects.standard.memref_dma import has_strided_target
from memplan.errors import MemplanError
from memplan.runtime.debug import shapes
from memplan.runtime.debug.memrefs import copy
from memplan.runtime.debug.storage import POISON, Storage, View

_HEAP_ALLOCATIONS = ("bufferization.clone", "memref.alloc", "memref.realloc")


class Heap:
    """Tracks the live storages. `ops` maps the name of each memory op to its handler."""

    def __init__(
        self, symbols: dict[str, Operation], globals_: dict[str, View], arena: np.ndarray | None
    ) -> None:
        self._symbols = symbols
        self._globals, self._constants = globals_, dict[str, View]()
        self._arena = arena
        self._live: dict[Storage, None] = {}
        self._transfers: dict[tuple[Storage, int], list[Callable[[], None]]] = {}
        self.ops: dict[str, Callable[..., Any]] = {
            "bufferization.clone": self._clone,
            "bufferization.dealloc": self._deallocate_unless_retained,
            "builtin.unrealized_conversion_cast": _allocate_fixed_arena,
            "llvm.insertvalue": _insert_field,
            "llvm.inttoptr": lambda op, address: address,
            "llvm.mlir.undef": lambda op: {},
            "memory.alloc_storage": self._alloc_storage,
            "memory.alloc_tensor": _alloc_tensor,
            "memref.alloc": self._alloc,
            "memref.alloca": self._alloc,
            "memref.dealloc": self._deallocate,
            "memref.dma_start": self._start_dma,
            "memref.dma_wait": self._wait_for_dma,
            "memref.get_global": self._get_global,
            "memref.realloc": self._run_realloc,
        }

    def drop_reference(self, storage: Storage, by_kill: bool) -> bool:
        """Drops one reference to `storage`, and returns whether that released it.

        A storage from `memref.alloc` is released only if `by_kill` is set.
        """
        storage.references -= 1
        if storage.references or storage.captured or storage not in self._live:
            return False
        if not (by_kill or isinstance(storage.allocating_op, AllocStorageOp)):
            return False  # left for a `memref.dealloc`
        self._release(storage)
        return True

    def check_all_freed(self, returned: set[Storage | None]) -> None:
        """Raises if a live storage is neither in `returned` nor captured."""
        for storage in self._live:
            if storage.allocating_op and storage not in returned and not storage.captured:
                name = format_value_name(storage.allocating_op.results[0])
                raise create_error_at(storage.allocating_op, f"{name} leaks: it is never freed")

    def _release(self, storage: Storage) -> None:
        storage.release()
        del self._live[storage]

    def _reserve_caller_arena(self, op: Operation, size: int) -> Storage | None:
        """Returns the caller's arena, poisoned, if `op` is the first to allocate the arena."""
        if self._arena is None or ARENA not in op.attributes:
            return None
        if size > len(self._arena):
            raise MemplanError(f"expected an arena of {size} bytes, got {len(self._arena)}")
        storage, self._arena = Storage(self._arena[:size], op), None
        storage.bytes.fill(POISON)
        return storage

    def _alloc_storage(self, op: AllocStorageOp, *dynamic: Any) -> Storage:
        size = op.size if isinstance(op.size, int) else int(dynamic[0])
        arena = self._reserve_caller_arena(op, size) if is_on_host(op) else None
        storage = arena or Storage.allocate_poisoned(size, _get_alignment(op), op)
        self._live[storage] = None
        return storage

    def _alloc(self, op: Operation, *operands: Any) -> View:
        type_, dynamic = cast(MemRefType, op.results[0].type), iter(operands)
        sizes = shapes.resolve_shape(type_, dynamic)
        buffer = View.allocate(type_, sizes, op, _get_alignment(op), tuple(map(int, dynamic)))
        if type_.memory_space.name == "none" and (
            arena := self._reserve_caller_arena(op, buffer.extent[1])
        ):
            buffer = View.from_type(type_, sizes, arena)
        if op.name in _HEAP_ALLOCATIONS:
            self._live[buffer.storage] = None
        return buffer

    def _clone(self, op: Operation, source: View) -> View:
        buffer = View.allocate(op.results[0].type, source.sizes, op)
        self._live[buffer.storage] = None
        copy(source.as_readable_array(), buffer)
        return buffer

    def _run_realloc(self, op: Operation, source: View, *size: Any) -> View:
        buffer = self._alloc(op, *size)
        copy_count = min(source.sizes[0], buffer.sizes[0])
        buffer.as_writable_array()[:copy_count] = source.as_readable_array()[:copy_count]
        self._deallocate(op, source)
        return buffer

    def _deallocate(self, op: Operation, buffer: View) -> tuple[()]:
        allocating_op = buffer.storage.allocating_op
        if allocating_op is None or allocating_op.name not in _HEAP_ALLOCATIONS:
            if not buffer.storage.is_external_result:
                raise MemplanError("expected a buffer from memref.alloc to free, got another kind")
            self._live[buffer.storage] = None
        self._release(buffer.storage)
        return ()

    def _deallocate_unless_retained(self, op: Operation, *operands: Any) -> tuple[Any, ...]:
        """Runs `bufferization.dealloc`, and returns the ownership of each retained buffer."""
        count = (len(operands) - len(op.results)) // 2
        owned = {b.storage: b for b, owns in zip(operands[:count], operands[count:]) if owns}
        retained = [buffer.storage for buffer in operands[2 * count :]]
        for storage, buffer in owned.items():
            if storage not in retained:
                self._deallocate(op, buffer)
        return tuple(np.bool_(storage in owned) for storage in retained)

    def _get_global(self, op: Operation) -> View:
        name = cast(SymbolRefAttr, op.properties["name"]).string_value()
        if name not in self._symbols:
            raise MemplanError(f"there is no global @{name}")
        properties = self._symbols[name].properties
        # Modules that share their state may give one name to different constants.
        buffers = self._constants if "constant" in properties else self._globals
        if name not in buffers:
            type_ = cast(MemRefType, op.results[0].type)
            buffer = View.allocate(
                type_, type_.get_shape(), None, _get_alignment(self._symbols[name])
            )
            if "initial_value" not in properties:
                raise MemplanError(f"the global @{name} is declared, but defined nowhere")
            if not isinstance(properties["initial_value"], UnitAttr):
                copy(attribute_to_array(properties["initial_value"]), buffer)
            buffer.storage.bytes.flags.writeable = "constant" not in properties
            buffers[name] = View.from_type(type_, buffer.sizes, buffer.storage)
        return buffers[name]

    def _start_dma(self, op: Operation, *operands: Any) -> tuple[()]:
        """Queues a transfer. The bytes move only at the wait, which exposes a premature reuse."""
        remaining = iter(operands)
        indexed_buffers = [_read_indexed_buffer(remaining), _read_indexed_buffer(remaining)]
        count, tag = int(next(remaining)), _locate_element(*_read_indexed_buffer(remaining))
        if count <= 0:
            if count:
                raise MemplanError(f"expected a count of at least 0, got {count}")
            return ()
        endpoints = [_locate_element(*indexed) for indexed in indexed_buffers]
        stride, elements_per_stride = [int(operand) for operand in remaining] or (count, count)
        if elements_per_stride <= 0:
            raise MemplanError(
                f"expected at least one element for each stride, got {elements_per_stride}"
            )
        positions, strided_side = [np.arange(count), np.arange(count)], int(has_strided_target(op))
        positions[strided_side] = (
            positions[strided_side] // elements_per_stride * stride
            + positions[strided_side] % elements_per_stride
        )

        def transfer() -> None:
            source, target = (
                _create_transfer_view(*endpoint, offsets)
                for endpoint, offsets in zip(endpoints, positions)
            )
            target.as_writable_array()[positions[1]] = source.as_readable_array()[positions[0]]
            for buffer, _ in endpoints:
                self.drop_reference(buffer.storage, by_kill=False)

        for buffer, _ in endpoints:
            buffer.storage.references += 1
        self._transfers.setdefault((tag[0].storage, tag[1]), []).append(transfer)
        return ()

    def _wait_for_dma(self, op: Operation, *operands: Any) -> tuple[()]:
        tag, start = _locate_element(*_read_indexed_buffer(iter(operands)))
        for transfer in self._transfers.pop((tag.storage, start), ()):
            transfer()
        return ()


def _alloc_tensor(op: AllocTensorOp, storage: Storage, *operands: Any) -> View:
    dynamic = iter(operands)
    offset = op.offset if isinstance(op.offset, int) else int(next(dynamic))
    sizes = shapes.resolve_shape(op.tensor.type, dynamic)
    tensor = View.from_type(op.tensor.type, sizes, storage, offset).check_in_bounds()
    alignment = op.alignment.value.data if op.alignment else tensor.dtype.itemsize
    if offset % alignment:
        raise MemplanError(f"expected an offset aligned to {alignment} bytes, got {offset}")
    return tensor


def _insert_field(op: Operation, fields: dict[Any, Any], value: Any) -> dict[Any, Any]:
    return {**fields, tuple(cast(Any, op.properties["position"]).get_values()): value}


def _allocate_fixed_arena(op: Operation, *operands: Any) -> View:
    """Runs the cast that views an arena at a fixed address, by allocating a new buffer instead."""
    if ARENA not in op.attributes:
        raise MemplanError(f"the debug executor cannot run {op.name}")
    return View.allocate(op.results[0].type, (int(operands[0][3, 0]),))


def _get_alignment(op: Operation) -> int:
    alignment = op.properties.get("alignment")
    return max(64, alignment.value.data if isinstance(alignment, IntegerAttr) else 0)


def _read_indexed_buffer(operands: Any) -> tuple[View, list[int]]:
    """Consumes a buffer and one index per dimension from the iterator `operands`."""
    buffer: View = next(operands)
    return buffer, [int(next(operands)) for _ in buffer.sizes]


def _locate_element(buffer: View, subscripts: list[int]) -> tuple[View, int]:
    """Returns `buffer`, and the byte offset in its storage of the element at `subscripts`."""
    indices = shapes.validate_indices(buffer.sizes, subscripts)
    element_offset = sum(index * stride for index, stride in zip(indices, buffer.strides))
    return buffer, buffer.start + element_offset * buffer.dtype.itemsize


def _create_transfer_view(buffer: View, start: int, positions: np.ndarray) -> View:
    """Returns a flat view from byte `start` that covers `positions`, checked against `buffer`."""
    view = View(buffer.storage, buffer.dtype, start, 0, (int(positions.max(initial=-1)) + 1,), (1,))
    lowest = start + int(positions.min()) * buffer.dtype.itemsize
    if view.extent[1] > buffer.extent[1] or lowest < start:
        raise MemplanError(f"a transfer of {len(positions)} elements overruns its buffer")
    return view
