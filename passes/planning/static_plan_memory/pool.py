"""The pool strategy, which reproduces TVM's planner: whole storages are reused, and every offset is
0.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

from xdsl.ir import Attribute, Operation

from memplan.analysis.capacity.usage import make_unbounded_size_error
from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.attributes import NO_REUSE
from memplan.dialects.spaces import Space, Spaces
from memplan.interfaces.control_flow import get_terminator
from memplan.passes.planning import placing
from memplan.passes.planning.requests import Request
from memplan.passes.planning.static_plan_memory.capacity import SpaceBudget
from memplan.passes.planning.static_plan_memory.offsets import (
    build_capacity_error,
    to_live_allocation,
)
from memplan.passes.planning.static_plan_memory.slots import Slot

MATCH_RANGE = 16
"""A storage is reused only for a tensor within this factor of its size."""


@dataclass(eq=False)
class StorageToken:
    """A storage to be allocated, and the tensors that use it in turn."""

    size: int | Size
    tensors: list[Request] = field(default_factory=list[Request])


class TokenAllocator:
    """The free list of storages for one memory space and element type."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._static: list[tuple[int, int, StorageToken]] = []
        self._dynamic: list[StorageToken] = []
        self._release_order = count()

    def try_acquire(self, size: int | Size) -> StorageToken | None:
        """Removes and returns a free storage for `size` bytes, or returns None if none matches."""
        return (
            self._try_acquire_static(size)
            if isinstance(size, int)
            else self._try_acquire_dynamic(size)
        )

    def release(self, storage: StorageToken) -> None:
        if isinstance(storage.size, int):
            insort(self._static, (storage.size, next(self._release_order), storage))
        else:
            self._dynamic.append(storage)

    def _try_acquire_static(self, size: int) -> StorageToken | None:
        """Picks the best fit within `MATCH_RANGE`, or else grows the largest smaller storage in
        that range.
        """
        free = self._static
        index = bisect_left(free, (size,))
        if index < len(free) and free[index][0] <= MATCH_RANGE * size:
            return free.pop(index)[2]
        if index > 0 and free[index - 1][0] >= size // MATCH_RANGE:
            storage = free.pop(index - 1)[2]
            storage.size = size
            return storage
        return None

    def _try_acquire_dynamic(self, size: Size) -> StorageToken | None:
        """Picks a storage whose symbolic size equals `size`, or else one that is provably no
        smaller.
        """
        equal = (storage for storage in self._dynamic if storage.size == size)
        larger = (
            s for s in self._dynamic if self._sizes.compute_interval(s.size - size).low_or_inf >= 0
        )
        if storage := next(equal, None) or next(larger, None):
            self._dynamic.remove(storage)
        return storage


def plan_pools(requests: list[Request], lifetimes: Lifetimes, sizes: Sizes, spaces: Spaces) -> None:
    """Assigns `requests` to reusable storages, and rewrites their allocations."""
    storages = _assign_storages(requests, lifetimes, sizes)
    for space in spaces.by_name.values():
        _check_capacity([s for s in storages if s.tensors[0].space == space.name], space, lifetimes)
    storage_values = []
    for storage in storages:
        first, alignment = storage.tensors[0], max(t.alignment for t in storage.tensors)
        # A storage that a task allocates could not be released after the task has yielded it.
        shared = len(storage.tensors) > 1 or lifetimes.timeline.get_deferring_ops(first.op)
        writer = placing.create_writer_before(
            _find_entry_block_ancestor(first.op, lifetimes) if shared else first.op, sizes
        )
        size = placing.clamp_to_zero(storage.size, sizes)
        storage_values.append(placing.emit_storage(first, size, alignment, writer).storage)
    for storage, value in zip(storages, storage_values):
        for request in storage.tensors:
            placing.place_in_storage(request, value, 0)


def _assign_storages(
    requests: list[Request], lifetimes: Lifetimes, sizes: Sizes
) -> list[StorageToken]:
    """Assigns a storage to each of `requests` by a linear scan over their live ranges."""
    pools: dict[tuple[str, Attribute], TokenAllocator] = {}
    storages: list[StorageToken] = []
    in_use: list[tuple[int, int, TokenAllocator, StorageToken]] = []
    spans = {request: lifetimes.compute_live_spans(request.op) for request in requests}
    for index, request in enumerate(sorted(requests, key=lambda request: spans[request][0][0])):
        assert request.size is not None
        while in_use and in_use[0][0] <= spans[request][0][0]:
            _, _, pool, storage = heappop(in_use)
            pool.release(storage)
        pool = pools.setdefault((request.space, request.type.element_type), TokenAllocator(sizes))
        is_reusable = NO_REUSE not in request.op.attributes
        storage = pool.try_acquire(request.size) if is_reusable else None
        if storage is None:
            storages.append(storage := StorageToken(request.size))
        storage.tensors.append(request)
        if is_reusable:
            heappush(in_use, (spans[request][-1][1], index, pool, storage))
    return storages


def _check_capacity(storages: list[StorageToken], space: Space, lifetimes: Lifetimes) -> None:
    """Raises an error if the total size of `storages` is unbounded or exceeds the capacity of
    `space`.
    """
    if space.capacity is None:
        return
    total = 0
    for storage in storages:
        if not isinstance(storage.size, int):
            raise make_unbounded_size_error(space, to_live_allocation(storage.tensors[0]))
        total += storage.size
    if total > space.capacity:
        slots = [
            Slot([t], lifetimes.compute_live_spans(t.op))
            for storage in storages
            for t in storage.tensors
        ]
        raise build_capacity_error(slots, SpaceBudget(space), total, lifetimes.timeline)


def _find_entry_block_ancestor(op: Operation, lifetimes: Lifetimes) -> Operation:
    """Returns the ancestor of `op` in the entry block, or else that block's terminator.

    The result dominates `op` and every later op.
    """
    entry = lifetimes.function.body.blocks[0]
    return entry.find_ancestor_op_in_block(op) or get_terminator(entry)
