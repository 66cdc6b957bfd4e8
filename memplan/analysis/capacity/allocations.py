"""The allocations in one memory space while a function runs, and their live ranges."""

from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from xdsl.dialects import func, memref, scf
from xdsl.dialects.builtin import MemRefType, UnrankedMemRefType
from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.unrolling import Unrolling
from memplan.analysis.sizes.upper_bounds import compute_constant_upper_bound
from memplan.analysis.symbols import get_enclosing_function
from memplan.dialects.attributes import BASE, get_integer_attribute
from memplan.dialects.locations import format_location, format_value_name, get_op_name
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp, KillObjectOp, is_arena
from memplan.dialects.spaces import get_storage_space, infer_allocation_space
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.behaviour import Behaviour, Regions, is_buffer
from memplan.interfaces.control_flow import (
    Control,
    get_successors,
    get_terminator,
    is_control,
)
from memplan.interfaces.footprint import buffer_bytes

_RELEASED_BY_KILLS = ("bufferization.clone", "memory.alloc_storage", "memref.alloc")
_MAX_TRIP_COUNT = 1 << 62
"""Trip counts are clamped to this value, because `len` overflows on a much longer `range`."""


class LivenessFacts(Protocol):
    """Liveness queries on one function. The planner and the verifier implement them separately."""

    def get_behaviour(self, op: Operation) -> Behaviour: ...

    def get_invoked_functions(self, op: Operation) -> Sequence[func.FuncOp]: ...

    def find_users(self, *values: SSAValue) -> Collection[Operation] | None:
        """Returns the ops that need `values`, or None if those may outlive the function."""
        ...

    def find_waits(self, start: Operation) -> Collection[Operation] | None:
        """Returns the ops that complete the work of `start`, or None if it may outlive the
        function.
        """
        ...


@dataclass(frozen=True)
class LiveAllocation:
    """A buffer, arena or global that occupies `size` bytes, optionally at a fixed `address`."""

    name: str
    op: Operation
    size: int | None
    """An upper bound in bytes, or None if the size is unbounded."""
    address: int | None = None

    def __str__(self) -> str:
        return f"{self.name} ({location})" if (location := format_location(self.op)) else self.name


@dataclass(frozen=True)
class LiveRange:
    """The steps `[lower, upper)` in which the memory that an op allocates is live."""

    lower: int
    upper: int
    copies: int | Operation
    """The number of simultaneously live instances, or the op that makes that number unbounded."""
    outlives_function: bool


def get_allocation_space(op: Operation, value: SSAValue) -> str | None:
    """Returns the memory space of `value`, which `op` defines, or None if it occupies none."""
    if isinstance(op, AllocStorageOp):
        return get_storage_space(op)
    type = value.type
    return (
        infer_allocation_space(op, type)
        if isinstance(type, MemRefType | UnrankedMemRefType)
        else None
    )


def get_possible_allocations(op: Operation, behaviour: Behaviour) -> Sequence[SSAValue]:
    """Returns the values of `op` that may be new memory: all of them, if `op` is an unknown op."""
    if behaviour.known:
        return op.results if isinstance(op, func.CallOp) else behaviour.allocates
    blocks = [block for region in op.regions for block in region.blocks]
    return [*op.results, *(argument for block in blocks for argument in block.args)]


def build_live_allocation(op: Operation, value: SSAValue, sizes: Sizes) -> LiveAllocation:
    if isinstance(op, AllocStorageOp):
        size = op.size
        max_size = (
            size
            if isinstance(size, int)
            else compute_constant_upper_bound(sizes.infer_value(size), sizes)
        )
        name = format_value_name(next(_iter_storage_tensors(op), value))
        name = f"the arena of @{get_enclosing_function(op).sym_name.data}" if is_arena(op) else name
        return LiveAllocation(name, op, max_size, get_integer_attribute(op, BASE))
    if not isinstance(value.type, MemRefType):
        return LiveAllocation(format_value_name(value), op, None)
    upper_bounds = [
        compute_constant_upper_bound(extent, sizes) for extent in sizes.infer_shape(value)
    ]
    shape = [max(0, high) for high in upper_bounds if high is not None]
    return LiveAllocation(
        format_value_name(value),
        op,
        None if None in upper_bounds else buffer_bytes(value.type, shape),
    )


def find_globals(module: Operation, space: str) -> Iterator[LiveAllocation]:
    for op in walk_ops(module):
        if isinstance(op, memref.GlobalOp) and infer_allocation_space(op, op.type) == space:
            yield LiveAllocation(f"@{op.sym_name.data}", op, buffer_bytes(op.type))


class AllocationAnalysis:
    """Computes the live ranges of one function's allocations. Steps are preorder op indices."""

    def __init__(self, function: func.FuncOp, facts: LivenessFacts) -> None:
        self._function, self._facts = function, facts
        self._sizes = Sizes()
        self.ops = walk_ops(function.body)
        self._lower = {op: step for step, op in enumerate(self.ops)}
        self._upper: dict[Operation, int] = {}
        for op in function.body.walk(region_first=True):
            inner = (block.last_op for region in op.regions for block in region.blocks)
            self._upper[op] = max([self._lower[op] + 1, *(self._upper[x] for x in inner if x)])

    def find_local_allocations(
        self, space: str, excluded_ops: Container[Operation]
    ) -> Iterator[tuple[LiveAllocation, LiveRange]]:
        """Yields the allocations in `space` with their live ranges, except those of defined
        callees.
        """
        for op in self.ops:
            if op in excluded_ops or (
                isinstance(op, func.CallOp) and self._facts.get_invoked_functions(op)
            ):
                continue
            for value in get_possible_allocations(op, self._facts.get_behaviour(op)):
                if get_allocation_space(op, value) != space:
                    continue
                allocation, users = (
                    build_live_allocation(op, value, self._sizes),
                    self._find_users(op, value),
                )
                if is_arena(op) and op.parent_op() is self._function:
                    yield (
                        allocation,
                        LiveRange(0, len(self.ops), 1, outlives_function=users is None),
                    )
                else:
                    yield allocation, self.compute_live_range(op, users)

    def compute_live_range(self, op: Operation, users: Collection[Operation] | None) -> LiveRange:
        """Returns the range from `op` to the last of `users`, in the innermost block with them all.

        `users` is None if the memory may outlive the function.
        """
        copies: int | Operation = 1
        span: tuple[int, int] | None = None
        while (block := op.parent) and (outer := block.parent_op()):
            span = span or self._compute_span_in_block(block, op, users)
            if span is None and _is_in_cycle(block):
                copies = get_terminator(block)
            if outer is self._function:
                break
            behaviour = self._facts.get_behaviour(outer)
            if behaviour.regions is Regions.PARALLEL:
                copies = outer
            elif behaviour.regions is Regions.REPEATED and span is None and isinstance(copies, int):
                iteration_range = Unrolling(self._sizes).iteration_range(outer)
                copies = (
                    outer
                    if iteration_range is None
                    else copies * len(iteration_range[:_MAX_TRIP_COUNT])
                )
            if behaviour.starts:
                waits = self._facts.find_waits(outer)
                span, users = None, None if waits is None or users is None else [*waits, *users]
            elif span and behaviour.regions is Regions.CONCURRENT:
                span = self._lower[outer], self._upper[outer]
            op = outer
        first = self._lower[op] if len(self._function.body.blocks) == 1 else 0
        return LiveRange(*span or (first, len(self.ops)), copies, users is None)

    def _compute_span_in_block(
        self, block: Block, op: Operation, users: Collection[Operation] | None
    ) -> tuple[int, int] | None:
        """Returns the steps from `op` to its last user, or None if the memory escapes `block`."""
        if users is None or block.last_op in users:
            return None
        upper = self._upper[op]
        for user in users:
            if (ancestor := block.find_ancestor_op_in_block(user)) is None:
                return None
            upper = max(upper, self._upper[ancestor])
        return self._lower[op], upper

    def _find_users(self, op: Operation, value: SSAValue) -> Collection[Operation] | None:
        """Returns the ops that keep `value` allocated, or None if it may never be released."""
        if isinstance(op, memref.AllocaOp):
            return self._find_alloca_scope_end(op)
        tensors = _iter_storage_tensors(op) if isinstance(op, AllocStorageOp) else ()
        if (users_and_kills := self._facts.find_users(value, *tensors)) is None:
            return None
        users = [user for user in users_and_kills if not isinstance(user, KillObjectOp)]
        behaviours = [self._facts.get_behaviour(user) for user in users]
        if any(behaviour.frees for behaviour in behaviours):
            return users
        # Reference counting does not track an address or a transfer outside the allocation's block.
        escapes_block = (
            not is_arena(op) and op.parent and not self._compute_span_in_block(op.parent, op, users)
        )
        is_pinned = escapes_block and any(map(_may_leak_reference, behaviours))
        return users if get_op_name(op) in _RELEASED_BY_KILLS and not is_pinned else None

    def _find_alloca_scope_end(self, alloca: Operation) -> list[Operation]:
        """Returns, in a list, the last op before `alloca` is released. A branch arm releases
        nothing.
        """
        outer = alloca.parent_op()
        while outer is not None and (
            is_control(outer, Control.CHOICE) or isinstance(outer, scf.ExecuteRegionOp)
        ):
            alloca, outer = outer, outer.parent_op()
        assert alloca.parent is not None
        terminator = get_terminator(alloca.parent)
        return [terminator if terminator.successors else terminator.prev_op or terminator]


def _may_leak_reference(behaviour: Behaviour) -> bool:
    """Returns whether an op may refer to a buffer in a way that reference counting misses."""
    makes_address = any(not is_buffer(value) for value, _ in behaviour.aliases)
    return makes_address or bool(behaviour.starts or behaviour.awaits) or not behaviour.known


def _iter_storage_tensors(storage: AllocStorageOp) -> Iterator[SSAValue]:
    users = (use.operation for use in storage.storage.uses)
    return (op.tensor for op in users if isinstance(op, AllocTensorOp))


def _is_in_cycle(block: Block) -> bool:
    return block in walk_reachable(get_successors(block), get_successors)
