"""`Model`, the result of every reader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


@dataclass(frozen=True)
class StateLink:
    """A function argument whose value persists between calls."""

    name: str
    argument: int
    result: int | None
    """The index of the result that is its next value, or None if this function only reads it."""
    start: NDArray[Any] | None = None
    """The initial value. None means zeros."""


@dataclass
class Model:
    """An imported module, with its weights and the metadata of its inputs and results."""

    module: ModuleOp
    """A verified module, which the caller owns and may modify."""
    input_names: tuple[str, ...] = ()
    """The names of the entry function's leading arguments. Empty if the source has no names."""
    result_names: tuple[str, ...] = ()
    params: dict[int, NDArray[Any]] = field(default_factory=dict)
    """The model's weights, by argument index. They follow the inputs."""
    param_names: dict[int, str] = field(default_factory=dict)
    state: tuple[StateLink, ...] = ()
    """The persistent state. Its arguments are among the weights, and its results come last."""
    max_shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    min_shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    unsigned_inputs: tuple[int, ...] = ()
    """The indices of the inputs that are unsigned in the source, and signless in the module."""
    unsigned_results: tuple[int, ...] = ()
    resizable_inputs: tuple[int, ...] = ()
    """The indices of the inputs with a dynamic dimension that is static for lack of a bound."""
    dimension_names: tuple[tuple[str, ...], ...] = ()
    """For each input, the source's name of each dimension, or an empty string."""
    input_quantisation: tuple[tuple[float, int] | None, ...] = ()
    """The scale and the zero point of each input, if the source declares any."""
    result_quantisation: tuple[tuple[float, int] | None, ...] = ()
    initializer_names: frozenset[str] = frozenset()
    """The names of an ONNX file's weights, including those that were folded into constants."""
    argument_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each function of an MLIR file, the SSA names of its arguments without `%`."""


def format_unsupported_operators(nodes: Mapping[str, Sequence[str]], suffix: str = "") -> str:
    """Formats one error message from `nodes`, which maps an operator to its node names."""
    listed = (
        f"{operator} (node {names[0]!r}{f' and {len(names) - 1} more' * (len(names) > 1)})"
        for operator, names in nodes.items()
    )
    count = "1 operator is" if len(nodes) == 1 else f"{len(nodes)} operators are"
    return f"{count} not supported{suffix}: {', '.join(listed)}"


def to_signless(array: NDArray[Any]) -> NDArray[Any]:
    """Views an unsigned `array` as signed, the dtype that represents a signless IR integer."""
    return array.view(f"i{array.itemsize}") if array.dtype.kind == "u" else array
