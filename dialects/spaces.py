"""Memory spaces: their names, and their descriptions in the `spaces` option."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

from xdsl.dialects.builtin import (
    ArrayAttr,
    IntegerAttr,
    MemRefType,
    NoneAttr,
    StringAttr,
    UnrankedMemRefType,
    i64,
)
from xdsl.ir import Attribute, Operation
from xdsl.utils.hints import isa

from memplan.dialects import memory
from memplan.dialects.attributes import DEVICE, SPACES, get_integer_attribute
from memplan.dialects.locations import create_error_at
from memplan.errors import MemplanError
from memplan.plan import HOST_SPACE

SCRATCHPAD = "L1"
"""The default space for scratchpad tiling."""

_INTEGER_SETTINGS = ("base", "capacity", "alignment", "bank")


@dataclass(frozen=True)
class Space:
    """The settings of one memory space. `spill` names the space that takes what does not fit."""

    name: str
    """The scope, followed by `@` and the device index unless the device is the host."""
    base: int | None = None
    capacity: int | None = None
    alignment: int = 1
    spill: str | None = None
    bank: int | None = None
    """The size of a bank in bytes. Banks start at `base`."""

    def __post_init__(self) -> None:
        for key in _INTEGER_SETTINGS:
            if (getattr(self, key) or 0) < 0:
                raise self.create_error(
                    f"the {key} must not be negative, but is {getattr(self, key)}"
                )
        if self.alignment.bit_count() != 1:
            raise self.create_error(
                f"the alignment must be a power of two, but is {self.alignment}"
            )
        if self.bank is not None and self.bank.bit_count() != 1:
            raise self.create_error(
                f"the size of a bank must be a power of two, but is {self.bank}"
            )

    def __str__(self) -> str:
        """Formats the space in the syntax of the `spaces` option."""
        changed = (f for f in fields(self)[1:] if getattr(self, f.name) != f.default)
        return " ".join([self.name, *(f"{f.name}={getattr(self, f.name)}" for f in changed)])

    def create_error(self, message: str) -> MemplanError:
        return MemplanError(f"space '{self.name}': {message}")


class Spaces:
    """The memory spaces by name, parsed from `descriptions`. An undescribed space has the default
    settings.
    """

    def __init__(self, host: Space, descriptions: Iterable[str]) -> None:
        self.by_name = {HOST_SPACE: host}
        for description in descriptions:
            name, *settings = description.split() or [""]
            if not name or "=" in name:
                raise MemplanError(f"expected the name of a space first, got '{description}'")
            space = self[name]
            self.by_name[name] = replace(space, **dict(_parse_setting(space, s) for s in settings))
        for name in self.by_name:
            self.compute_spill_chain(name)

    def __getitem__(self, name: str) -> Space:
        return self.by_name.get(name) or Space(name)

    def compute_spill_chain(self, name: str) -> list[str]:
        """Returns `name` followed by its transitive spill targets. Raises an error for a cycle."""
        chain = [name]
        while (target := self[chain[-1]].spill) is not None:
            if target in chain:
                raise self[name].create_error(
                    f"spills go in a circle: {' to '.join([*chain, target])}"
                )
            chain.append(target)
        return chain


def get_recorded_spaces(module: Operation) -> list[str]:
    """Returns the descriptions of the spaces that `module` was planned for."""
    descriptions = module.attributes.get(SPACES, ArrayAttr([]))
    if not isa(descriptions, ArrayAttr[StringAttr]):
        raise create_error_at(
            module, f"expected an array of strings for {SPACES}, got {descriptions}"
        )
    return [description.data for description in descriptions]


def record_spaces(module: Operation, spaces: Spaces) -> None:
    """Stores the descriptions of the `spaces` that have non-default settings on `module`."""
    configured = (space for space in spaces.by_name.values() if space != Space(space.name))
    if descriptions := [StringAttr(str(space)) for space in configured]:
        module.attributes[SPACES] = ArrayAttr(descriptions)


def _parse_setting(space: Space, text: str) -> tuple[str, int | str]:
    """Parses `text` as one `key=value` setting of `space`."""
    key, _, value = text.partition("=")
    if key == "spill" and value:
        return key, value
    if key not in _INTEGER_SETTINGS:
        raise space.create_error(
            f"expected base=, capacity=, alignment= or spill=, or else bank=, got '{text}'"
        )
    try:
        return key, int(value, 0)
    except ValueError:
        raise space.create_error(f"expected an integer for {key}, got '{value}'") from None


def format_space_name(scope: str, device: int) -> str:
    return scope if device == memory.HOST_DEVICE else f"{scope}@{device}"


def get_storage_space(op: memory.AllocStorageOp) -> str:
    return format_space_name(op.scope.data, op.device.value.data)


def parse_space_name(name: str) -> tuple[str, int]:
    """Splits the space `name` into its scope and device index."""
    scope, _, device = name.rpartition("@")
    return (scope, int(device)) if scope and device.isdecimal() else (name, memory.HOST_DEVICE)


def infer_allocation_space(
    allocation: Operation, buffer_type: MemRefType | UnrankedMemRefType
) -> str:
    """Returns the name of the space in which `allocation` allocates a memref of `buffer_type`."""
    device = get_integer_attribute(allocation, DEVICE)
    if device is not None and device < memory.HOST_DEVICE:
        raise create_error_at(
            allocation, f"{DEVICE} must be an index, or -1 for the host, not {device}"
        )
    return format_space_name(
        _get_scope(buffer_type.memory_space), memory.HOST_DEVICE if device is None else device
    )


def _get_scope(memory_space: Attribute) -> str:
    if isinstance(memory_space, NoneAttr):
        return HOST_SPACE
    if isinstance(memory_space, IntegerAttr):
        return str(memory_space.value.data or HOST_SPACE)
    return memory_space.data if isinstance(memory_space, StringAttr) else str(memory_space)


def to_memory_space_attribute(name: str) -> Attribute:
    """Returns the attribute that represents the space `name` in a memref type."""
    scope, _ = parse_space_name(name)
    if scope == HOST_SPACE:
        return NoneAttr()
    return IntegerAttr(int(scope), i64) if scope.isdecimal() else StringAttr(scope)


def set_device(allocation: Operation, name: str) -> None:
    """Sets the device attribute of `allocation` from the space `name`. The host needs none."""
    allocation.attributes.pop(DEVICE, None)
    if (device := parse_space_name(name)[1]) != memory.HOST_DEVICE:
        allocation.attributes[DEVICE] = IntegerAttr(device, i64)
