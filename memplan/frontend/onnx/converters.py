"""The registry of ONNX operator converters, and their shared argument parsers.

A converter's parameters declare everything that it supports: the operator's inputs in order, and
its attributes by name. A node with any other input or attribute is rejected, and the linter rejects
an unused parameter. An attribute that became an input in a later opset is a single parameter that
accepts both forms.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators.scalars import INT64, DType, Scalar
from memplan.frontend.operators.sizes import to_extent
from memplan.frontend.operators.tensors import Tensor

type Converter = Callable[..., Any]
type Numbers = Tensor | Sequence[int] | Sequence[float]

NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}
"""The newest supported opset of each domain. A later operator version may differ in meaning."""

CONVERTERS: dict[str, Converter] = {}
SIGNATURES: dict[str, inspect.Signature] = {}

_TYPES = "BFLOAT16 FLOAT16 FLOAT DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_DTYPES = {
    code: helper.tensor_dtype_to_np_dtype(code)
    for code in map(TensorProto.DataType.Value, _TYPES.split())
}


class NotConstantError(MemplanError):
    """A tensor that determines a rank or a mode is not constant at import time."""

    def __init__(self, message: str, place: str | None = None, tensor: Any = None) -> None:
        super().__init__(message, place)
        self.tensor = tensor
        self.inputs: Collection[str] = ()
        """The names of the model inputs that `tensor` depends on."""


def converts[Function: Converter](
    *operators: str, forwards_to: Sequence[Converter] = ()
) -> Callable[[Function], Function]:
    """Registers the decorated function as the converter of `operators`.

    A converter may declare `version` (the operator's version) and `outputs` (the output count). Its
    `**kwargs` accept the keyword-only parameters of the functions in `forwards_to`.
    """

    def register(converter: Function) -> Function:
        declared = inspect.signature(converter).parameters
        forwarded = (
            parameter for f in forwards_to for parameter in inspect.signature(f).parameters.values()
        )
        keyword_only = {
            parameter.name: parameter
            for parameter in forwarded
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        handled = [
            parameter
            for parameter in declared.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        signature = inspect.Signature(
            [*handled, *(keyword_only[k] for k in keyword_only if k not in declared)]
        )
        CONVERTERS.update(dict.fromkeys(operators, converter))
        SIGNATURES.update(dict.fromkeys(operators, signature))
        return converter

    return register


def get_dtype(code: int) -> DType:
    """Returns the NumPy dtype of the `TensorProto` data type `code`."""
    if code not in _DTYPES:
        is_valid_code = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if is_valid_code else f"number {code}"
        raise MemplanError(f"the element type {name} is not supported")
    return _DTYPES[code]


def to_scalars(argument: Numbers) -> list[Scalar]:
    return (
        argument.list_elements()
        if isinstance(argument, Tensor)
        else list(map(Scalar.from_value, argument))
    )


def to_scalar(argument: Tensor | float) -> Scalar:
    return argument.item() if isinstance(argument, Tensor) else Scalar.from_value(argument)


def to_extents(argument: Numbers) -> list[Size]:
    """Converts `argument` to non-negative dimensions, which may depend on data."""
    return list(map(to_extent, to_scalars(argument)))


def to_signed_sizes(argument: Numbers) -> list[Size]:
    """Converts `argument` to sizes that may be negative."""
    return [element.astype(INT64).to_size() for element in to_scalars(argument)]


def require_constants(argument: Numbers, description: str) -> list[Any]:
    """Returns the numbers in `argument`, or raises `NotConstantError` with `description`."""
    if not isinstance(argument, Tensor):
        return list(argument)
    if argument.array is None and argument.element_count != 0:
        raise NotConstantError(f"expected {description} to be constant", tensor=argument)
    return np.ravel([] if argument.array is None else argument.array).tolist()


def require_constant(argument: Tensor | float, description: str) -> Any:
    (number,) = require_constants(
        argument if isinstance(argument, Tensor) else [argument], description
    )
    return number


def lookup_choice[T](choices: dict[Any, T], key: Any, description: str) -> T:
    """Returns `choices[key]`, or raises an error that names `description` and the valid keys."""
    if key not in choices:
        valid_keys = ", ".join(map(str, choices))
        raise MemplanError(f"expected {description} to be one of {valid_keys}, but got {key!r}")
    return choices[key]


def check_choice(value: Any, choices: str, description: str) -> Any:
    """Returns `value`, which must be one of the space-separated words in `choices`."""
    return lookup_choice({choice: choice for choice in choices.split()}, value, description)


def is_present(tensor: Tensor | Sequence[Any] | None) -> bool:
    """Returns whether an optional input is present. Exporters may omit one as an empty tensor."""
    return tensor.element_count != 0 if isinstance(tensor, Tensor) else bool(tensor)
