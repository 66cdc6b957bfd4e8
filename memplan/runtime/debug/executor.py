"""Adapts the interpreter to `compile`, as the `debug` executor. It runs the planned IR."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any, Self

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.printer import Printer

from memplan.frontend.mlir import parse
from memplan.runtime.debug.interpreter import interpret
from memplan.runtime.debug.storage import View
from memplan.runtime.externals import wrap_external
from memplan.runtime.program import Runner
from memplan.runtime.signature import FunctionType


@dataclass(frozen=True)
class DebugExternals:
    """The data that the entry points share: the types of their external functions."""

    types: tuple[FunctionType, ...]

    def load(self, threads: int, externals: Mapping[str, Any]) -> DebugInstance:
        return DebugInstance(
            {
                external.name: wrap_external(external, externals[external.name])
                for external in self.types
            }
        )


class _Globals(dict[str, View]):
    """The mutable globals by name. Records the initial bytes of each when it is first used."""

    def __init__(self) -> None:
        super().__init__()
        self.previous_bytes: dict[str, bytes] = {}

    def __setitem__(self, name: str, view: View) -> None:
        self.previous_bytes[name] = view.storage.bytes.tobytes()
        super().__setitem__(name, view)


class DebugInstance:
    """A loaded program of the `debug` executor, with its externals and its state."""

    may_write_state = True

    def __init__(self, externals: Mapping[str, Any]) -> None:
        self.externals = externals
        self.state = _Globals()

    def start_tracking_writes(self) -> None:
        self.state.previous_bytes = self._copy_bytes()

    def has_written_state(self) -> bool:
        return not self._copy_bytes().items() <= self.state.previous_bytes.items()

    def _copy_bytes(self) -> dict[str, bytes]:
        return {name: view.storage.bytes.tobytes() for name, view in self.state.items()}

    def reset(self) -> None:
        self.state = _Globals()

    def create_snapshot(self) -> dict[str, np.ndarray]:
        return {name: view.as_readable_array().copy() for name, view in self.state.items()}

    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        self.state = _Globals()
        self.state.update({name: View.from_array(array.copy()) for name, array in snapshot.items()})

    def fork(self) -> Self:
        other = copy(self)
        other.restore(self.create_snapshot())
        return other


@dataclass(frozen=True)
class DebugCode:
    """One entry point's planned module, and its `params` by argument position."""

    module: ModuleOp
    entry: str
    sizing: tuple[str, ...]
    params: dict[int, np.ndarray]
    dtypes: tuple[np.dtype[Any], ...]
    """The dtypes of the entry's arguments in the IR, where imported integers are never unsigned."""

    def create_runner(self, instance: DebugInstance) -> Runner:
        def run(name: str, arguments: list[Any], arena: np.ndarray | None = None) -> Sequence[Any]:
            arguments = list(arguments)
            for position, array in sorted(self.params.items()):
                arguments.insert(position, array)
            types = zip(arguments, self.dtypes)
            arguments = [argument.view(dtype) for argument, dtype in types]
            externals, state = instance.externals, instance.state
            return interpret(self.module, name, arguments, externals, arena, globals_=state)

        return Runner(partial(run, self.entry), [partial(run, name) for name in self.sizing])

    def __reduce__(self) -> tuple[Any, ...]:
        module, *other_fields = vars(self).values()
        Printer(text := StringIO(), print_generic_format=True).print_op(module)
        return _from_text, (text.getvalue(), *other_fields)


def _from_text(text: str, *other_fields: Any) -> DebugCode:
    return DebugCode(parse(text), *other_fields)
