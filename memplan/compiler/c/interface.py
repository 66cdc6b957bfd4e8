"""The C interface of the entry points, which the header declares and the object file defines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from memplan.errors import MemplanError
from memplan.runtime.signature import FunctionType, Signature, ValueType

_MAX_NAME_LENGTH = 40
KEYWORDS = {
    *("auto", "bool", "break", "case", "char", "const", "continue", "default", "do", "double"),
    *("else", "enum", "extern", "false", "float", "for", "goto", "if", "inline", "int", "long"),
    *("register", "restrict", "return", "short", "signed", "sizeof", "static", "struct", "switch"),
    *("true", "typedef", "union", "unsigned", "void", "volatile", "while"),
}


@dataclass(frozen=True)
class Port:
    """An input or a result. An array is passed as a pointer, followed for an input by its dynamic
    sizes.
    """

    identifier: str
    name: str | None
    """The name in the model, if it has one."""
    title: str
    """The description in error messages."""
    value_type: ValueType

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.value_type.shape or ()) if size is None]

    @property
    def max_shape(self) -> list[int] | None:
        """The shape with each dynamic size at its upper bound, or None if one is unbounded."""
        upper_bounds = dict(enumerate(high for _, high in self.value_type.bounds))
        sizes = [
            upper_bounds.get(a) if size is None else size
            for a, size in enumerate(self.value_type.shape or ())
        ]
        return None if None in sizes else [size or 0 for size in sizes]


@dataclass(frozen=True)
class CSpace:
    """A memory space other than the host's."""

    name: str
    bytes: int
    alignment: int

    @property
    def identifier(self) -> str:
        return "space_" + re.sub(r"\W", "_", self.name, flags=re.ASCII)

    @property
    def macro(self) -> str:
        return self.identifier.removeprefix("space_" * self.name[0].isalpha()).upper()


@dataclass(frozen=True)
class CEntry:
    """The C interface of one entry point."""

    prefix: str
    """The prefix of its functions and macros: the library's name, then the entry's if there are
    several.
    """
    inputs: tuple[Port, ...]
    results: tuple[Port, ...]
    spaces: tuple[str, ...] = ()
    """The spaces in which it has an arena, in the order of the generated function's arguments."""

    @property
    def has_dynamic_results(self) -> bool:
        return any(port.dynamic_axes for port in self.results)


@dataclass(frozen=True)
class Interface:
    """The C interface of a built library."""

    name: str
    entries: tuple[CEntry, ...]
    externals: tuple[FunctionType, ...]
    arena_bytes: int
    arena_alignment: int
    state_bytes: int = 0
    stack_bytes: int | None = None
    spaces: tuple[CSpace, ...] = ()
    has_dma: bool = False
    threads: int = 1

    @property
    def has_reset(self) -> bool:
        """Whether the library defines `NAME_reset`. It does not if an external function has that
        name.
        """
        return all(external.name != f"{self.name}_reset" for external in self.externals)


def require_identifier(name: str, subject: str, place: str | None = None) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise MemplanError(f"expected {subject} to be a C identifier, got {name!r}", place)


def create_ports(signature: Signature) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Returns the input ports and the result ports of `signature`."""
    sides = (
        ("in", signature.inputs, signature.input_names, signature.describe_argument),
        ("out", signature.results, signature.result_names, signature.describe_result),
    )
    inputs, results = (
        tuple(
            Port(
                _create_identifier(prefix, index, names),
                names[index] if index < len(names) else None,
                title(index),
                value_type,
            )
            for index, value_type in enumerate(types)
        )
        for prefix, types, names, title in sides
    )
    return inputs, results


def _create_identifier(prefix: str, position: int, names: Sequence[str]) -> str:
    """Returns a C parameter name, such as `in0_image`. `prefix` and `position` prevent name
    collisions.
    """
    words = (
        re.findall(r"[A-Za-z0-9]+", names[position][:_MAX_NAME_LENGTH])
        if position < len(names)
        else []
    )
    return "_".join([f"{prefix}{position}", *words])
