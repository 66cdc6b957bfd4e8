"""Sets the bounds of the inputs' dynamic dimensions, and finds the dimensions that have none."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from shlex import quote
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import DenseArrayBase, i64

from memplan.compiler.options import check_option, to_integer
from memplan.dialects.memory import MAX_SHAPE
from memplan.passes.functions import get_argument_attributes, set_argument_attributes
from memplan.plan import UnboundedDimension
from memplan.runtime.signature import ValueType

_NO_BOUND = 2**63 - 1


@dataclass(frozen=True)
class InputLabel:
    """The key of an input in `max_shapes`, and the symbolic names of its dimensions."""

    key: str
    dimensions: tuple[str, ...] = ()


def set_bounds(entry: func.FuncOp, attr: str, shapes: Mapping[int, Any]) -> None:
    """Sets the argument attribute `attr` of `entry` from `shapes`, which is keyed by argument
    position.
    """
    attrs = get_argument_attributes(entry)
    for position, shape in shapes.items():
        attrs[position][attr] = DenseArrayBase.from_list(
            i64, _parse_shape(shape, f"argument {position}")
        )
    set_argument_attributes(entry, attrs)


def set_dimension_bounds(
    entry: func.FuncOp, names: Sequence[Sequence[str]], bounds: Mapping[str, Any]
) -> None:
    """Tightens the upper bound of each symbolic dimension that is a key of `bounds`.

    `names` holds the dimension names of each argument of `entry`.
    """
    upper_bounds = {}
    for name, bound in bounds.items():
        sizes = _parse_shape([bound] if np.ndim(bound) == 0 else bound, repr(name))
        check_option(len(sizes) == 1, f"the bound of the dimension {name!r}", "one size", bound)
        upper_bounds[name] = sizes[0]
    shapes = {}
    for position, (axis_names, attrs) in enumerate(zip(names, get_argument_attributes(entry))):
        if upper_bounds.keys() & set(axis_names):
            old_attr = attrs.get(MAX_SHAPE)
            max_shape = (
                old_attr.get_values()
                if isinstance(old_attr, DenseArrayBase)
                else [_NO_BOUND] * len(axis_names)
            )
            shapes[position] = [
                min(n, upper_bounds.get(name, n)) for n, name in zip(max_shape, axis_names)
            ]
    set_bounds(entry, MAX_SHAPE, shapes)


def _parse_shape(shape: Any, subject: str) -> list[int]:
    """Returns `shape` as a list of 64-bit integers, or raises an error that names `subject`."""
    is_sequence = isinstance(shape, tuple | list) or np.ndim(shape) == 1
    sizes = [to_integer(size) for size in shape] if is_sequence else [None]
    valid_sizes = [size for size in sizes if size is not None and abs(size) < 2**63]
    check_option(valid_sizes == sizes, f"the bound of {subject}", "a tuple of sizes", shape)
    return valid_sizes


def find_unbounded_dimensions(
    inputs: Sequence[ValueType],
    labels: Sequence[InputLabel],
    among: Collection[tuple[int, int]] | None = None,
) -> Iterator[UnboundedDimension]:
    """Yields each dimension of `inputs` that has no upper bound, a symbolic dimension only once.

    `candidates`, if given, restricts the search to those `(input index, axis)` pairs.
    """
    seen: set[str] = set()
    for input_index, (input_type, label) in enumerate(zip(inputs, labels)):
        upper_bounds = [high for _, high in input_type.bounds] if input_type.shape else []
        for axis, high in enumerate(upper_bounds):
            name = label.dimensions[axis] if label.dimensions else ""
            if (
                high is None
                and name not in seen
                and (among is None or (input_index, axis) in among)
            ):
                shape = "x".join("N" if size is None else str(size) for size in upper_bounds)
                bound = f"{name}=N" if name else f"{label.key}={shape}"
                seen |= {name} - {""}
                yield UnboundedDimension(
                    label.key, axis, name or None, f"--max-shape {quote(bound)}"
                )
