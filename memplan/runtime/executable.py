"""`Executable`, which `compile` and `load` return: entry points that share state and weights."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from memplan.errors import MemplanError
from memplan.plan import Plan, find_largest_plan
from memplan.runtime import compiled_file
from memplan.runtime.entry_point import ArenaPool, EntryPoint
from memplan.runtime.externals import classify_externals
from memplan.runtime.library import Library
from memplan.runtime.profile import Profile, profile_call
from memplan.runtime.program import Compiled, Instance
from memplan.runtime.signature import Quantization
from memplan.runtime.state_guard import StateGuard


class NotBytecodeError(MemplanError, AttributeError):
    """The executor lacks this member. As an `AttributeError`, it also makes `hasattr` false."""


def load(
    path: str | os.PathLike[str],
    externals: Mapping[str, Any] | None = None,
    *,
    threads: int | None = None,
) -> Executable:
    """Maps a file from `memplan compile` or `Executable.save`. Load only files that you trust.

    Args:
        externals: as for `compile`.
        threads: overrides the file's thread count, if it was compiled for more than one.
    """
    if not isinstance(path, str | os.PathLike):
        raise MemplanError(f"expected a path, got a {type(path).__name__}")
    classify_externals(externals := {} if externals is None else externals)
    compiled = compiled_file.read(path)
    try:
        return Executable(compiled.with_threads(threads), externals)
    except MemplanError as error:
        raise MemplanError(error.message, os.fspath(path)) from None


class Executable:
    """A compiled program. Call it with one array or number for each argument."""

    def __init__(
        self,
        compiled: Compiled[Any, Any],
        externals: Mapping[str, Any],
        instance: Instance | None = None,
    ) -> None:
        self._compiled, self._externals = compiled, dict(externals)
        self._instance = instance or compiled.shared.load(compiled.threads, self._externals)
        has_state = self._instance.may_write_state and compiled.entries[0].plan.state_bytes > 0
        self._guard = StateGuard(self._instance) if has_state else None
        arenas = ArenaPool([entry.plan for entry in compiled.entries])
        self._entry_points = {
            entry.signature.name: EntryPoint(entry, self._instance, arenas, compiled.memory_limit)
            for entry in compiled.entries
        }
        self._selected = (
            next(iter(self._entry_points.values())) if len(self._entry_points) == 1 else None
        )

    @property
    def entries(self) -> tuple[str, ...]:
        """The names of the entry points."""
        return tuple(self._entry_points)

    def __getitem__(self, name: str) -> Executable:
        """Returns a view of the entry point `name`, which shares this executable's state."""
        if not isinstance(name, str) or name not in self._entry_points:
            raise _NoSuchEntryError(
                f"expected an entry point among {self._entry_names_text}, got {name!r}"
            )
        view = object.__new__(Executable)
        vars(view).update(vars(self), _selected=self._entry_points[name])
        return view

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry_points)

    @property
    def _entry_names_text(self) -> str:
        return ", ".join(map(repr, self._entry_points))

    @property
    def _required_entry_point(self) -> EntryPoint:
        """The selected entry point. Raises if there are several and none is selected."""
        if self._selected is None:
            raise MemplanError(
                f"expected one entry point, as exe[name], among {self._entry_names_text}"
            )
        return self._selected

    @property
    def _visible_entry_points(self) -> list[EntryPoint]:
        """The selected entry point, or all of them if none is selected."""
        return [self._selected] if self._selected else list(self._entry_points.values())

    @property
    def plan(self) -> Plan:
        """The memory plan. Of several entry points, it is the one with the largest arena."""
        return find_largest_plan([entry_point.plan for entry_point in self._visible_entry_points])

    @property
    def arena_bytes(self) -> int | None:
        """The working memory, without arguments, results and weights. None if it is unbounded."""
        return self.plan.arena_bytes

    @property
    def state_bytes(self) -> int:
        """The size of the state, which persists between calls and is not in the arena."""
        return self.plan.state_bytes

    @property
    def input_quantization(self) -> tuple[Quantization | None, ...]:
        """The `scale` and `zero_point` of each argument, or None where the model declares none."""
        return tuple(
            value_type.quantization for value_type in self._required_entry_point.signature.inputs
        )

    @property
    def result_quantization(self) -> tuple[Quantization | None, ...]:
        return tuple(
            value_type.quantization for value_type in self._required_entry_point.signature.results
        )

    def reset(self) -> None:
        """Restores the state as it was before the first call."""
        if self._guard:
            self._guard.reset()

    def _read_state[Result](self, reader: Callable[[], Result]) -> Result:
        return self._guard.run_exclusively(reader) if self._guard else reader()

    def fork(self) -> Executable:
        """Returns an executable with the same code and weights, and a copy of the current state."""
        forked = Executable(self._compiled, self._externals, self._read_state(self._instance.fork))
        return forked[self._selected.signature.name] if self._selected else forked

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `memplan.load`, with every entry point and the initial state."""
        if not isinstance(path, str | os.PathLike):
            raise MemplanError(f"expected a path, got a {type(path).__name__}")
        try:
            compiled_file.write(path, self._compiled)
        except OSError as error:
            raise MemplanError(error.strerror or str(error), os.fspath(path)) from error

    def arena_bytes_for(self, *arguments: Any) -> int:
        """Returns the size of the arena that a call with `arguments` needs."""
        return self._required_entry_point.compute_arena_bytes(arguments)

    @property
    def bytecode(self) -> str:
        """The disassembly, for the `vm` executor."""
        machines = [entry_point.runner.machine for entry_point in self._visible_entry_points]
        if None in machines:
            raise NotBytecodeError('expected executor="vm", which alone has `bytecode`')
        return "\n\n".join(machine.disassemble() for machine in machines)

    def profile(self, *arguments: Any) -> Profile:
        """Runs one call, and returns its peak bytes, allocations, and kernel and layer times."""
        if not isinstance(self._instance, Library):
            raise NotBytecodeError('expected executor="graph" or "vm", which have `profile`')
        return profile_call(lambda: self(*arguments))

    def __call__(self, *arguments: Any, arena: Any = None, out: Any = None) -> Any:
        """Runs the entry point, and returns an array, a tuple of arrays, or None."""
        entry_point = self._selected or self._required_entry_point
        if self._guard:
            return self._guard.run_exclusively(entry_point.call, arguments, arena, out)
        return entry_point.call(arguments, arena, out)

    def __reduce__(self) -> tuple[Any, ...]:
        for name, external in self._externals.items():
            if not callable(external) or hasattr(external, "argtypes"):
                raise MemplanError(f"cannot pickle the external {name!r}: it is a C pointer")
        name = self._selected and self._selected.signature.name
        snapshot = self._read_state(self._instance.create_snapshot)
        return _unpickled, (self._compiled, self._externals, snapshot, name)

    def __repr__(self) -> str:
        signatures = (str(entry_point.signature) for entry_point in self._visible_entry_points)
        return f"<memplan executable {', '.join(signatures)}>"


class _NoSuchEntryError(MemplanError, KeyError):
    """`exe[name]` was given an unknown name."""

    pass


def _unpickled(
    compiled: Compiled[Any, Any], externals: Mapping[str, Any], snapshot: Any, name: str | None
) -> Executable:
    """Rebuilds a pickled executable. Existing pickles refer to this function by name."""
    executable = Executable(compiled, externals)
    executable._instance.restore(snapshot)
    return executable[name] if name else executable
