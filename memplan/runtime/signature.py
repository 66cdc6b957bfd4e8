"""Function signatures as plain data, and the validation of arguments against them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from memplan.codegen.abi import supports_row_major
from memplan.errors import MemplanError

Shape = tuple[int, ...]


class Quantization(NamedTuple):
    """Affine quantization: an integer `q` represents `(q - zero_point) * scale`."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class ValueType:
    """The type of an argument or a result, which is a scalar if `shape` is None.

    In `shape` and `strides`, None marks a dynamic value.
    """

    text: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None = None
    strides: tuple[int | None, ...] | None = None
    """None for the default layout."""
    offset: int = 0
    by_reference: bool = False
    is_storage: bool = False
    bounds: tuple[tuple[int | None, int | None], ...] = ()
    """The minimum and maximum size of each dimension, or those of an integer scalar's value."""
    quantization: Quantization | None = None
    is_resizable: bool = False
    """Whether the model has a dynamic dimension that is static here, since it has no bound."""

    @cached_property
    def is_row_major(self) -> bool:
        return self.offset == 0 and supports_row_major(self.strides)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def validate_value(self, value: Any) -> Any:
        """Returns `value` as an array or a NumPy scalar of this type, or raises `MemplanError`.

        An array is not copied.
        """
        if self.is_storage:
            return as_writable_bytes(value).view(self.dtype)
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._create_mismatch_error(
                f"a {type(value).__name__} that is no array: {error}"
            ) from None
        if self.shape is None:
            return self._validate_scalar(array, value)
        fits = array.ndim == len(self.shape) and all(
            expected in (None, actual) for expected, actual in zip(self.shape, array.shape)
        )
        if array.dtype != self.dtype or not fits:
            remedy = "; to vary its dynamic dimensions, bound them with max_shapes or --max-shape"
            needs_bounds = self.is_resizable and not fits and array.ndim == len(self.shape)
            raise self._create_mismatch_error(_describe_value(array, value) + remedy * needs_bounds)
        for axis, (size, bounds) in enumerate(zip(array.shape, self.bounds)):
            _check_bounds(size, bounds, f"a size in dimension {axis} of")
        return array

    def ensure_native_layout(self, array: np.ndarray) -> np.ndarray:
        """Returns `array` if native code can use it in place, or else a copy with this layout."""
        flags = array.flags
        usable = flags.c_contiguous and flags.aligned and (flags.writeable or not self.by_reference)
        if self.is_row_major:
            return array if usable else np.array(array, order="C")
        offset, capacity, *sizes_and_strides = self.compute_layout_words(array.shape)
        strides = [stride * array.itemsize for stride in sizes_and_strides[array.ndim :]]
        start = offset * array.itemsize if array.size else 0
        copy = np.ndarray(array.shape, self.dtype, np.zeros(capacity, np.uint8), start, strides)
        copy[...] = array
        return copy

    def compute_layout_words(self, shape: Shape) -> tuple[int, ...]:
        """Returns the offset, byte capacity, sizes and strides of an array with `shape`.

        These follow the pointer in a descriptor. A dynamic stride is chosen to exceed the span of
        the static strides and the inner dimensions.
        """
        strides: list[int | None] = list(self.strides or ())
        if self.is_row_major:
            strides = [None for _ in shape]
        extents = [(size - 1) * (step or 0) for size, step in zip(shape, strides)]
        if 0 not in shape and self.offset + sum(min(extent, 0) for extent in extents) < 0:
            raise MemplanError(f"the layout of {self.text} reaches before its base")
        span = 1 + sum(max(extent, 0) for extent in extents)
        for axis in reversed(range(len(shape))):
            if strides[axis] is None:
                strides[axis], span = span, span * shape[axis]
        capacity = 0 if 0 in shape else (self.offset + span) * self.dtype.itemsize
        return (self.offset, capacity, *shape, *(step or 0 for step in strides))

    def _validate_scalar(self, array: np.ndarray, value: Any) -> Any:
        is_float = self.dtype.kind not in "iub"
        if array.ndim or not (
            array.dtype == self.dtype or array.dtype.kind in ("fiu" if is_float else "iub")
        ):
            raise self._create_mismatch_error(_describe_value(array, value))
        if not is_float:
            limits = None if self.dtype.kind == "b" else np.iinfo(self.dtype)
            for bounds in ((limits.min, limits.max) if limits else (0, 1), *self.bounds):
                _check_bounds(int(array), bounds, f"an {self.text} of")
        with np.errstate(over="ignore"):
            return array.astype(self.dtype)[()]

    def _create_mismatch_error(self, actual: str) -> MemplanError:
        return MemplanError(f"expected {self.text}, got {actual}")


@dataclass(frozen=True)
class FunctionType:
    """The name, source location (`place`), input types and result types of a function."""

    name: str
    place: str | None
    inputs: tuple[ValueType, ...]
    results: tuple[ValueType, ...]


@dataclass(frozen=True)
class Signature(FunctionType):
    """The entry function as its caller sees it: without params, and with all its results."""

    filled: tuple[int, ...] = ()
    """The positions of the results that are passed as output arguments, and not returned."""
    input_names: tuple[str, ...] = ()
    result_names: tuple[str, ...] = ()
    argument_names: tuple[str, ...] = ()
    """The SSA names of the inputs in an MLIR file. They only select the arrays of `--inputs`."""
    bound_names: tuple[str, ...] = ()
    """The names of the source's inputs that became params or state."""

    def __str__(self) -> str:
        inputs, results = (
            ", ".join(t.text for t in types) for types in (self.inputs, self.results)
        )
        return f"@{self.name}({inputs}) -> ({results})"

    def create_error(self, subject: str, problem: MemplanError | str) -> MemplanError:
        """Returns an error about `subject`, such as an argument, at this function's location."""
        message = problem if isinstance(problem, str) else problem.message
        return MemplanError(f"{subject} of @{self.name}: {message}", self.place)

    def describe_argument(self, position: int) -> str:
        return _format_position("argument", position, self.input_names)

    def describe_result(self, position: int) -> str:
        return _format_position("result", position, self.result_names)


def _format_position(kind: str, position: int, names: tuple[str, ...]) -> str:
    return (
        f"{kind} {position} ({names[position]})" if position < len(names) else f"{kind} {position}"
    )


def as_writable_bytes(buffer: Any) -> np.ndarray:
    """Returns a `uint8` view of `buffer`. Raises unless it is writable and contiguous."""
    try:
        view = memoryview(buffer)
    except TypeError, ValueError:
        raise MemplanError(f"expected a writable buffer, got a {type(buffer).__name__}") from None
    if view.readonly:
        raise MemplanError("expected a writable buffer, got a read-only one")
    if not view.c_contiguous or "O" in view.format:
        raise MemplanError("expected contiguous bytes, got a buffer with gaps or of objects")
    return np.frombuffer(view, np.uint8)


def _describe_value(array: np.ndarray, value: Any) -> str:
    if array.dtype.kind in "OUS" and not isinstance(value, np.ndarray):
        return f"a value of type {type(value).__name__}"
    return f"{array.dtype} of shape {array.shape}"


def _check_bounds(value: int, bounds: tuple[int | None, int | None], subject: str) -> None:
    low, high = bounds
    if low is not None and value < low:
        raise MemplanError(f"expected {subject} at least {low}, its bound, got {value}")
    if high is not None and value > high:
        raise MemplanError(f"expected {subject} at most {high}, its bound, got {value}")
