"""A memory plan as plain data. It imports no xDSL, and can be pickled."""

from collections.abc import Sequence
from dataclasses import dataclass

HOST_SPACE = "global"
"""The name of the default memory space of the host."""


@dataclass(frozen=True)
class Layer:
    """A node of an imported model."""

    name: str
    operator: str
    tensor: str | None = None
    """The name of the model's tensor that is being computed, unless it is a temporary."""
    fused: tuple[str, ...] = ()
    """The names of the other nodes that are computed with it."""

    def __str__(self) -> str:
        return f"{self.name}, {self.operator}"


@dataclass(frozen=True)
class UnboundedDimension:
    """An unbounded dimension of an input, on which the size of the arena depends."""

    input: str
    """The input's name, or its position if it has no name."""
    axis: int
    name: str | None
    flag: str
    """The command-line flag that would bound the dimension, with `N` in place of the bound."""

    def __str__(self) -> str:
        return (
            f"Dimension {self.axis}{f' ({self.name})' * bool(self.name)} of the input {self.input}"
        )


@dataclass(frozen=True)
class Step:
    """One op in the linear order that lifetimes refer to. The arms of a branch are consecutive."""

    op: str
    place: str | None
    layer: Layer | None = None
    """The model's layer. It is set only for an op that reads or writes buffers."""


@dataclass(frozen=True)
class PlannedBuffer:
    """A buffer at an offset in an arena, live in the steps [lower, upper), except in `gaps`."""

    name: str
    type: str
    size: int | None
    """The bytes reserved, or None if the size depends on the arguments and is unbounded."""
    offset: int | None
    """The byte offset in the arena, or None if it is computed at function entry."""
    lower: int
    upper: int
    place: str | None = None
    space: str = HOST_SPACE
    alignment: int = 1
    gaps: tuple[tuple[int, int], ...] = ()
    kept: str | None = None
    """The reason why the buffer remains live after its last visible use, if it does."""
    tensors: tuple[str, ...] = ()
    """The names of the model's tensors that are stored in the buffer in turn, whole or in tiles."""
    first_layer: Layer | None = None
    last_layer: Layer | None = None


@dataclass(frozen=True)
class UnplannedBuffer:
    """A buffer that is allocated at run time."""

    name: str
    type: str
    size: int | None
    reason: str
    place: str | None = None
    space: str = HOST_SPACE
    is_result: bool = False


@dataclass(frozen=True)
class Arena:
    """The planned memory of one space. A byte count is None if it depends on an unbounded size."""

    space: str
    bytes: int | None
    lower_bound_bytes: int | None
    """The peak of the live bytes, including the padding that alignment requires."""
    bytes_without_reuse: int | None
    kept_bytes: int = 0
    """The part of the lower bound that is due only to buffers that are `kept`."""
    peak_step: int | None = None
    alignment: int = 1
    base: int | None = None
    donated: bool = False
    """Whether the arena is the memory of a donated input, which is then its first buffer."""


@dataclass(frozen=True)
class TradeoffPoint:
    """An arena size that a command-line flag achieves, and its cost in time."""

    flag: str
    """The command-line flag. It is empty for the default options."""
    arena_bytes: int | None
    extra_time: float
    """The cost model's estimate, as a fraction of the time without streaming."""


@dataclass(frozen=True)
class Traffic:
    """The bytes that the DMA transfers of one layer, or of one source location, move per call."""

    bytes: int | None
    place: str | None = None
    layer: Layer | None = None


@dataclass(frozen=True)
class Plan:
    """The memory plan of one entry function. Its properties describe the host's arena."""

    entry: str
    arenas: tuple[Arena, ...] = ()
    buffers: tuple[PlannedBuffer, ...] = ()
    unplanned: tuple[UnplannedBuffer, ...] = ()
    steps: tuple[Step, ...] = ()
    weight_bytes: int = 0
    """The bytes of the constant globals and the bound parameters."""
    unbounded: tuple[UnboundedDimension, ...] = ()
    state_bytes: int = 0
    """The bytes of the mutable globals, which persist between calls."""
    tradeoff: tuple[TradeoffPoint, ...] = ()
    """Sorted from the fastest to the smallest. Only `report --tradeoff` computes it."""
    traffic: tuple[Traffic, ...] = ()
    transferred_bytes: int | None = 0
    """The total of `traffic`, with dynamic sizes at their bounds, or None if it is unbounded."""

    def arena(self, space: str = HOST_SPACE) -> Arena:
        """Returns the arena of `space`, or an empty arena if no buffer is planned in it."""
        return next((a for a in self.arenas if a.space == space), Arena(space, 0, 0, 0))

    @property
    def arena_bytes(self) -> int | None:
        return self.arena().bytes

    @property
    def lower_bound_bytes(self) -> int | None:
        return self.arena().lower_bound_bytes

    @property
    def bytes_without_reuse(self) -> int | None:
        return self.arena().bytes_without_reuse

    def live_at(self, step: int, space: str = HOST_SPACE) -> list[PlannedBuffer]:
        """Returns the buffers in `space` that are live at `step`, the largest first."""
        live = [
            buffer
            for buffer in self.buffers
            if buffer.space == space
            and buffer.lower <= step < buffer.upper
            and not any(start <= step < end for start, end in buffer.gaps)
        ]
        return sorted(live, key=lambda buffer: -(buffer.size or 0))


def find_largest_plan(plans: Sequence[Plan]) -> Plan:
    """Returns the plan with the largest arena. An unbounded arena counts as the largest."""
    return max(plans, key=lambda plan: (plan.arena_bytes is None, plan.arena_bytes or 0))
