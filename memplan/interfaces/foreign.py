"""Hooks that describe foreign ops: containers, allocations, bufferization and execution."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from memplan.interfaces.behaviour import CONTAINERS, Behaviour, describe
from memplan.interfaces.op_interface import OpInterface


class Place(NamedTuple):
    """The memory space, offset and address that the planner assigned to an allocation."""

    space: str
    offset: int
    """In bytes from the start of the arena."""
    address: int | None
    """None if the space has no base."""


PlacementHook = Callable[[Any, Place], object]
BufferizationHook = Callable[[Any, list[SSAValue], list[SSAValue]], Operation | Sequence[Operation]]
ExecutionHook = Callable[..., Any]
_Ops = type[Operation] | str

_ALLOCATIONS = OpInterface[PlacementHook](unregistered=True)
_BUFFERIZATIONS = OpInterface[BufferizationHook](unregistered=True)
_EXECUTIONS = OpInterface[ExecutionHook](unregistered=True)

is_container, get_placement_hook = CONTAINERS.lookup, _ALLOCATIONS.lookup
get_bufferization_hook, get_execution_hook = _BUFFERIZATIONS.lookup, _EXECUTIONS.lookup


def has_allocators() -> bool:
    return bool(_ALLOCATIONS)


def describe_container(*ops: _Ops) -> None:
    """Declares each region of `ops` to be a kernel, which has separate arenas like a function."""
    CONTAINERS.attach(*ops)(True)


def describe_allocation(*ops: _Ops) -> Callable[[PlacementHook], PlacementHook]:
    """Returns a decorator that registers a function that writes a `Place` into an allocating op.

    Each of `ops` has one memref result, and its first operands are the sizes of the `?` dimensions.
    """
    describe(*ops)(lambda op: Behaviour(allocates=op.results))
    return _ALLOCATIONS.attach(*ops)


def describe_bufferization(*ops: _Ops) -> Callable[[BufferizationHook], BufferizationHook]:
    """Returns a decorator that registers a function from a tensor op to its memref replacement ops.

    The function also receives the operands, which it must not write, and a new buffer per result.
    """
    return _BUFFERIZATIONS.attach(*ops)


def describe_execution(*ops: _Ops) -> Callable[[ExecutionHook], ExecutionHook]:
    """Returns a decorator that registers the implementation of `ops` in the `debug` executor.

    The function receives the op and its operands, as an external function does. It returns the op's
    results, except a token.
    """
    return _EXECUTIONS.attach(*ops)
