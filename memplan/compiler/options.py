"""The validated options of `compile` that determine a plan. This module imports no xDSL."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import index
from typing import Any

from memplan import limits
from memplan.errors import MemplanError

EXECUTORS = ("graph", "vm", "debug")
WEIGHT_FORMATS = ("bf16", "f16", "int8", "int4")
SWITCHES = ("simplify", "fuse", "layouts", "fold", "in-place", "order", "stream", "outline")


class ArchiveParams(dict[str, Any]):
    """The arrays of an `.npz` file, used as `params`.

    An array that is not named after an input binds one of the last arguments.
    """


@dataclass(frozen=True)
class Options:
    """The options of a compile. See `memplan.compile` for their meanings."""

    entry: str | Sequence[str] = "main"
    params: Mapping[Any, Any] = field(default_factory=dict)
    max_shapes: Mapping[Any, Any] = field(default_factory=dict)
    plan: bool = True
    threads: int = 1
    cpu: str | None = None
    memory_limit: int | None = None
    disable: Collection[str] = ()
    donate_inputs: bool = False
    state: Mapping[Any, Any] = field(default_factory=dict)
    weights: str | None = None
    scratchpad: int | None = None

    def __post_init__(self) -> None:
        names = self.entry if isinstance(self.entry, tuple | list) else [self.entry]
        are_names = all(isinstance(name, str) for name in names) and len({*names}) == len(names) > 0
        check_option(are_names, "entry", "a function's name, or several that differ", self.entry)
        is_valid = self.weights is None or (
            isinstance(self.weights, str) and self.weights in WEIGHT_FORMATS
        )
        check_option(is_valid, "weights", f"one of {', '.join(WEIGHT_FORMATS)}", self.weights)
        check_option(
            isinstance(self.state, Mapping),
            "state",
            "a dict of inputs and results",
            type(self.state),
        )
        check_option(self.cpu is None or isinstance(self.cpu, str), "cpu", "a CPU's name", self.cpu)
        for name in ("params", "max_shapes"):
            value = getattr(self, name)
            check_option(
                isinstance(value, Mapping), name, "a dict keyed by argument position", type(value)
            )
        threads = to_integer(self.threads) or 0
        check_option(
            1 <= threads <= limits.THREADS, "threads", f"from 1 to {limits.THREADS}", self.threads
        )
        if (limit := self.memory_limit) is not None:
            limit_bytes = to_integer(limit)
            check_option(
                limit_bytes is not None and 0 <= limit_bytes < 2**63, "memory_limit", "bytes", limit
            )
            check_option(self.plan, "memory_limit", "None, since plan=False makes no arena", limit)
        if (scratchpad_bytes := self.scratchpad) is not None:
            check_option(
                0 < (to_integer(scratchpad_bytes) or 0) < 2**63,
                "scratchpad",
                "bytes",
                scratchpad_bytes,
            )
            check_option(
                self.plan, "scratchpad", "None, since plan=False makes no arena", scratchpad_bytes
            )
        is_collection = isinstance(self.disable, tuple | list | set | frozenset)
        check_option(is_collection, "disable", "a tuple of names", self.disable)
        for name in self.disable:
            is_valid = isinstance(name, str) and name.replace("_", "-") in SWITCHES
            check_option(is_valid, "disable", f"among {', '.join(SWITCHES)}", name)

    @property
    def entries(self) -> tuple[str, ...]:
        return (self.entry,) if isinstance(self.entry, str) else tuple(self.entry)

    def select_entry(self, name: str, entry_names: Collection[str]) -> Options:
        """Returns the options for the entry point `name`.

        In `params`, `max_shapes` and `state`, a dict under a key in `entry_names` applies only to
        that entry point.
        """

        def select_values(values: Any) -> Any:
            if isinstance(values, ArchiveParams):
                return values
            nested = {
                k: v for k, v in values.items() if k in entry_names and isinstance(v, Mapping)
            }
            return {**{k: v for k, v in values.items() if k not in nested}, **nested.get(name, {})}

        overrides = {
            key: select_values(getattr(self, key)) for key in ("params", "max_shapes", "state")
        }
        return replace(self, entry=name, **overrides)

    @property
    def switches(self) -> dict[str, Any]:
        """The keyword arguments of `MemplanPipeline` that these options determine."""
        disabled = dict.fromkeys(sorted(name.replace("-", "_") for name in self.disable), False)
        limit = to_integer(self.memory_limit)
        sizes = {"memory_limit": limit, "scratchpad": to_integer(self.scratchpad)}
        return {**disabled, **sizes, "plan": bool(self.plan), "weights": self.weights}


def check_option(condition: object, option: str, expected: str, actual: object) -> None:
    """Unless `condition` is true, raises an error that names `option`, `expected` and `actual`."""
    if not condition:
        actual_text = f"a {actual.__name__}" if isinstance(actual, type) else repr(actual)
        raise MemplanError(f"expected {option} to be {expected}, got {actual_text}")


def to_integer(value: Any) -> int | None:
    """Returns `value` as an `int`, or None if it is a `bool` or not an integer."""
    try:
        return None if isinstance(value, bool) else index(value)
    except TypeError:
        return None
