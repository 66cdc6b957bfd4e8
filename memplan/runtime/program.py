"""A compiled program as plain data, and the protocols that each executor implements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from memplan import limits
from memplan.errors import MemplanError
from memplan.plan import Plan
from memplan.runtime.mapped_file import MappedFile
from memplan.runtime.signature import Signature


class Runner(NamedTuple):
    """The callables that run one entry point."""

    main: Callable[[list[Any], np.ndarray], Sequence[Any]]
    """Takes the inputs and output buffers, and the arena. Returns the remaining results."""
    sizing: Sequence[Callable[[list[Any]], Sequence[Any]]]
    """Compute from the inputs the outputs' dynamic sizes, then the arena's size if unbounded."""
    machine: Any = None
    """The `vm.Machine`, for the `vm` executor."""

    def wrap_with_file_checks(self, mapping: MappedFile | None) -> Runner:
        """Returns a runner that verifies `mapping`, the weights' file if any, around each call."""
        if mapping is None:
            return self
        main, *sizing = map(mapping.guard_function, (self.main, *self.sizing))
        return Runner(main, sizing, self.machine)


class Instance(Protocol):
    """A loaded program with one state."""

    @property
    def may_write_state(self) -> bool: ...
    def start_tracking_writes(self) -> None: ...
    def has_written_state(self) -> bool:
        """Whether the state may have changed since `start_tracking_writes`."""
        ...

    def reset(self) -> None: ...
    def fork(self) -> Self: ...
    def create_snapshot(self) -> Any: ...
    def restore(self, snapshot: Any) -> None: ...


class Shared(Protocol):
    """The data that all entry points of a program share."""

    def load(self, threads: int, externals: Mapping[str, Any]) -> Instance: ...


class Code(Protocol):
    """The code of one entry point."""

    def create_runner(self, instance: Any, /) -> Runner: ...


@dataclass(frozen=True)
class Entry[CodeT: Code]:
    """One compiled entry point."""

    signature: Signature
    plan: Plan
    code: CodeT


@dataclass(frozen=True)
class Compiled[SharedT: Shared, CodeT: Code]:
    """A compiled program: everything that an executable needs, except its externals."""

    shared: SharedT
    entries: tuple[Entry[CodeT], ...]
    threads: int
    memory_limit: int | None

    def with_threads(self, threads: int | None) -> Self:
        """Returns a copy that uses `threads`. Code compiled for one thread cannot use more."""
        max_threads = limits.THREADS if self.threads > 1 else 1
        if threads is not None and not (type(threads) is int and 1 <= threads <= max_threads):
            reason = ", as it was compiled for one" * (max_threads == 1)
            raise MemplanError(
                f"expected threads to be from 1 to {max_threads}{reason}, got {threads!r}"
            )
        return replace(self, threads=threads or self.threads)
