"""Sequences and optionals, which exist only at import time: as a list, and a value or None."""

from typing import Any

from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import converts, require_constant, to_extents
from memplan.frontend.operators import movement
from memplan.frontend.operators.scalars import Scalar
from memplan.frontend.operators.sizes import normalize_axis, require_static
from memplan.frontend.operators.tensors import Tensor, create_full, insert_items, replace_item


@converts("SequenceConstruct")
def _construct(first: Tensor, *others: Tensor) -> list[Tensor]:
    return [first, *others]


@converts("SequenceEmpty")
def _empty(*, dtype: int = 0) -> list[Tensor]:
    del dtype  # each element has its own dtype
    return []


@converts("SequenceLength")
def _length(sequence: list[Tensor]) -> Tensor:
    return create_full([], Scalar.from_value(len(sequence)))


def _normalize_position(position: Tensor | None, length: int, max_index: int) -> int:
    """Returns the constant `position` as a non-negative index. It defaults to `max_index`."""
    index = require_constant(position, "the position") if position else max_index
    if not -length <= index <= max_index:
        raise MemplanError(f"expected a position from {-length} to {max_index}, but got {index}")
    return index + length if index < 0 else index


@converts("SequenceAt")
def _at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_normalize_position(position, len(sequence), len(sequence) - 1)]


@converts("SequenceInsert")
def _insert(sequence: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    return list(
        insert_items(sequence, _normalize_position(position, len(sequence), len(sequence)), x)
    )


@converts("SequenceErase")
def _erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    return list(
        replace_item(sequence, _normalize_position(position, len(sequence), len(sequence) - 1))
    )


@converts("SplitToSequence")
def _split(x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> list[Tensor]:
    axis = normalize_axis(x.rank, axis)
    if split and split.rank:
        return movement.split(x, axis, to_extents(split))
    length = require_static(x.shape[axis], "the axis that is split into a sequence")
    if not (split or keepdims):
        return [movement.select(x, axis, position) for position in range(length)]
    chunk_size = require_constant(split or 1, "the size of a part")
    return movement.split(
        x, axis, [min(chunk_size, length - start) for start in range(0, length, chunk_size)]
    )


@converts("ConcatFromSequence")
def _concat(sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    join = movement.stack if new_axis else movement.concatenate
    return join(sequence, normalize_axis(sequence[0].rank + bool(new_axis), axis))


@converts("Optional")
def _optional(value: Any = None, *, type: Any = None) -> Any:
    del type  # it only describes an absent value
    return value


@converts("OptionalHasElement")
def _has_element(value: Any = None) -> Tensor:
    return create_full([], Scalar.from_value(value is not None))


@converts("OptionalGetElement")
def _get_element(value: Any) -> Any:
    if value is None:
        raise MemplanError("expected an optional that holds a value")
    return value
