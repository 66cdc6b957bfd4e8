"""The registry of operator converters, and their shared helpers.

A converter takes its node, then the node's inputs in order, and its options by name. An option that
the converter does not name must have its default value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isclose
from typing import Any

import numpy as np
import tflite

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators.elementwise import map_elements
from memplan.frontend.operators.scalars import INT64, Scalar, clamp
from memplan.frontend.operators.sizes import Shape, require, to_extent
from memplan.frontend.operators.tensors import Tensor
from memplan.frontend.tflite.file import TensorInfo

CONVERTERS: dict[str, Callable[..., Any]] = {}

_SCALE_TOLERANCE = 1e-5
"""The relative difference below which two scales are equal: under half a 16-bit quantization step.
"""

_ACTIVATIONS = tflite.ActivationFunctionType
_ACTIVATION_RANGES = {
    _ACTIVATIONS.NONE: (None, None),
    _ACTIVATIONS.RELU: (0, None),
    _ACTIVATIONS.RELU_N1_TO_1: (-1, 1),
    _ACTIVATIONS.RELU6: (0, 6),
}


@dataclass(eq=False)
class Operand(Tensor):
    """A tensor with its `TensorInfo` from the file and, for a variable tensor, its `Variable`."""

    info: Any = None
    variable: Any = None

    @property
    def scale(self) -> np.float32:
        return self.info.scale

    @property
    def zero_point(self) -> int:
        return self.info.zero_point

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def subtract_zero_point(self, element: Scalar) -> Scalar:
        """Returns `element` as `int32`, minus this tensor's zero point."""
        wide = element.astype(np.int32)
        return wide - self.zero_point if self.zero_point else wide


@dataclass(frozen=True)
class Node:
    """The operator being converted: the declarations of its results, and the active `Reader`."""

    results: Sequence[TensorInfo]
    reader: Any

    @property
    def result(self) -> TensorInfo:
        return self.results[0]

    def get_declared_size(self, size: Size, axis: int, index: int = 0) -> int | None:
        """Returns the declared size of a dimension of result `index`, inferred as `size`.

        Some tools write `shape_signature` only for the inputs. The stored shape of any other
        tensor then applies only to the stored input shapes.
        """
        info = self.results[index]
        if info.signature:
            return None if info.signature[axis] < 0 else info.shape[axis]
        is_resized = self.reader.has_dynamic_inputs and size.constant is None
        return None if is_resized else info.shape[axis]

    def resolve_shape(
        self, sizes: Sequence[Scalar | Size], index: int = 0, max_sizes: Sequence[Size] = ()
    ) -> Shape:
        """Checks the inferred `sizes` of result `index`, at run time if they are not constant.

        A size that the file declares becomes static, so that its buffer can be planned.
        `max_sizes` are bounds that the sizes are known to keep, for the same purpose.
        """
        info, shape = self.results[index], list[Size]()
        for axis, size in enumerate(Scalar.from_value(size, INT64) for size in sizes):
            declared = None
            if size.constant_value is None and len(sizes) == len(info.shape):
                declared = self.get_declared_size(size.to_size(), axis, index)
            if declared is not None:
                message = (
                    f"expected dimension {axis} of {info.name!r} to be {declared}, as declared"
                )
                require(size.eq(declared), message)
            max_size = max_sizes[axis] if max_sizes else None
            shape.append(
                to_extent(size, max_size) if declared is None else Size.from_value(declared)
            )
        return tuple(shape)


def converts[Function: Callable[..., Any]](*operators: str) -> Callable[[Function], Function]:
    """Returns a decorator that registers a function as the converter of `operators`."""

    def register(converter: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def expect_types(x: Tensor | TensorInfo, *names: str) -> None:
    """Raises `MemplanError` unless the dtype of `x` is one of `names`."""
    if x.dtype.name not in names:
        raise MemplanError(f"expected {' or '.join(names)}, but got {x.dtype}")


def get_constant_integers(x: Tensor, description: str) -> list[int]:
    """Returns the flattened elements of `x`. `description` names a non-constant `x` in errors."""
    if x.array is None:
        raise MemplanError(f"expected {description} to be constant")
    return x.array.ravel().tolist()


def get_indices(x: Tensor) -> list[Scalar]:
    """Returns the elements of a shape or index operand, which need not be constant, as `int64`."""
    expect_types(x, "int32", "int64")
    return [element.astype(INT64) for element in x.list_elements()]


def is_quantised(*operands: Operand) -> bool:
    return any(x.info.is_quantised for x in operands)


def expect_same_type(first: Tensor | TensorInfo, *others: Tensor | TensorInfo) -> None:
    for other in others:
        expect_types(other, first.dtype.name)


def has_same_quantisation(a: TensorInfo, b: TensorInfo) -> bool:
    """Returns whether `a` and `b` have equal scales and zero points, or either is not quantized."""
    if not (a.is_quantised and b.is_quantised):
        return True
    return a.zero_point == b.zero_point and isclose(a.scale, b.scale, rel_tol=_SCALE_TOLERANCE)


def expect_same_quantisation(expected: TensorInfo, *operands: Operand) -> None:
    """Raises `MemplanError` unless `operands` have the scale and zero point of `expected`.

    Operators that combine stored integers without rescaling them require this.
    """
    for info in (x.info for x in operands):
        if not has_same_quantisation(info, expected):
            raise MemplanError(
                f"expected {info.name!r} to have the scale {expected.scale!s} and the zero point"
                f" {expected.zero_point} of {expected.name!r}, but got {info.scale!s} and"
                f" {info.zero_point}: insert a QUANTIZE operator"
            )


def expect_fixed_quantisation(result: TensorInfo, scale: float, zero_point: int) -> None:
    """Raises `MemplanError` unless a quantized `result` has `scale` and `zero_point`.

    Kernels with a fixed output range require this. The scale may differ by 1%, because older
    converters round it, for example to 1/255.
    """
    if result.is_quantised and (
        result.zero_point != zero_point or abs(result.scale / scale - 1) > 0.01
    ):
        raise MemplanError(
            f"expected the result to have the scale {scale} and the zero point {zero_point}, but"
            f" got {result.scale!s} and {result.zero_point}"
        )


def round_half_away(real: Any) -> int:
    """Rounds `real` to the nearest integer, with ties away from zero."""
    return int(np.copysign(np.floor(abs(float(real)) + 0.5), real))


def get_activation_range(activation: int) -> tuple[int | None, int | None]:
    """Returns the real bounds that the fused `activation` clamps to, with None for no bound."""
    if activation not in _ACTIVATION_RANGES:
        raise MemplanError(f"the fused activation number {activation} is not supported")
    return _ACTIVATION_RANGES[activation]


def compute_quantized_range(activation: int, result: TensorInfo) -> tuple[int, int]:
    """Returns the bounds that the fused `activation` clamps to, as stored integers of `result`."""
    type_limits = np.iinfo(result.dtype)
    low, high = (
        type_limit
        if real is None
        else result.zero_point + round_half_away(np.float32(real) / result.scale)
        for real, type_limit in zip(
            get_activation_range(activation), (type_limits.min, type_limits.max)
        )
    )
    return max(low, type_limits.min), min(high, type_limits.max)


def apply_activation(x: Tensor, activation: int) -> Tensor:
    """Applies the fused `activation` to `x`, which must not be quantized."""
    bounds = get_activation_range(activation)
    return x if bounds == (None, None) else map_elements(lambda element: clamp(element, *bounds), x)
