"""Elementwise operators."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from math import inf

from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import converts, get_dtype, lookup_choice, to_scalar
from memplan.frontend.operators import activations
from memplan.frontend.operators.elementwise import broadcast_to, cast, map_elements, map_widened
from memplan.frontend.operators.scalars import (
    FLOAT64,
    Scalar,
    call_math,
    clamp,
    maximum,
    minimum,
    where,
)
from memplan.frontend.operators.tensors import Tensor

_FUNCTIONS = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log1p Sin Sinh"
_FLOAT_UNARY: dict[str, Callable[[Scalar], Scalar]] = {
    **{name: partial(call_math, name.lower()) for name in f"{_FUNCTIONS} Sqrt Tan Tanh".split()},
    "Reciprocal": lambda x: 1 / x,
    "Round": partial(call_math, "roundeven"),
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
}
_UNARY: dict[str, Callable[[Scalar], Scalar]] = {
    "Abs": abs,
    "BitwiseNot": operator.invert,
    "IsNaN": lambda x: x.ne(x),
    "Neg": operator.neg,
    "Not": operator.invert,
    "Relu": activations.relu,
    "Sign": activations.sign,
}
_BINARY: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": activations.power,
    "Equal": Scalar.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), operator.xor),
}


def _convert_float_unary(function: Callable[[Scalar], Scalar], x: Tensor) -> Tensor:
    return map_widened(function, x)


def _convert_unary(function: Callable[[Scalar], Scalar], x: Tensor) -> Tensor:
    return map_elements(function, x)


def _convert_binary(function: Callable[[Scalar, Scalar], Scalar], a: Tensor, b: Tensor) -> Tensor:
    return map_elements(function, a, b)


def _convert_variadic(
    function: Callable[[Scalar, Scalar], Scalar], first: Tensor, *others: Tensor
) -> Tensor:
    return reduce(partial(map_elements, function), others, first)


for _converter, _table in (
    (_convert_float_unary, _FLOAT_UNARY),
    (_convert_unary, _UNARY),
    (_convert_binary, _BINARY),
    (_convert_variadic, {"Max": maximum, "Min": minimum, "Sum": operator.add}),
):
    for _name, _function in _table.items():
        converts(_name)(partial(_converter, _function))


@converts("Log")
def _log(x: Tensor) -> Tensor:
    return x.emit_logarithm() if x.emit_logarithm else map_widened(partial(call_math, "log"), x)


@converts("Erf")
def _erf(x: Tensor) -> Tensor:
    return map_widened(
        lambda element: call_math("erf", element if element.is_float else element.astype(FLOAT64)),
        x,
    )


@converts("Mean")
def _mean(first: Tensor, *others: Tensor) -> Tensor:
    return map_elements(
        lambda element: element / (1 + len(others)), _convert_variadic(operator.add, first, *others)
    )


@converts("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    return map_widened(
        lookup_choice({0: activations.floor_mod, 1: Scalar.fmod}, fmod, "fmod"), a, b
    )


@converts("BitShift")
def _bit_shift(x: Tensor, amounts: Tensor, *, direction: str) -> Tensor:
    left = lookup_choice({"LEFT": True, "RIGHT": False}, direction, "direction")
    return map_elements(partial(activations.shift, left=left), x, amounts)


@converts("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return map_elements(
        lambda element: (
            (element.eq(-inf) & bool(detect_negative)) | (element.eq(inf) & bool(detect_positive))
        ),
        x,
    )


@converts("Where")
def _where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return map_elements(where, condition, if_true, if_false)


@converts("Clip")
def _clip(
    x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    low, high = (
        None if bound is None else to_scalar(bound).astype(x.dtype) for bound in (min, max)
    )
    return map_elements(lambda element: clamp(element, low, high), x)


@converts("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "") -> Tensor:
    del saturate, round_mode  # they apply to 8-bit floats, which are unsupported
    return cast(x, get_dtype(to))


@converts("CastLike")
def _cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "") -> Tensor:
    del saturate, round_mode  # as for Cast
    return cast(x, like.dtype)


@converts("BitCast")
def _bit_cast(x: Tensor, *, to: int) -> Tensor:
    if (dtype := get_dtype(to)).itemsize != x.dtype.itemsize:
        raise MemplanError(f"expected a type as wide as {x.dtype}, but got {dtype}")
    return map_elements(lambda element: element.view(dtype), x)


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return map_widened(lambda element: activations.leaky_relu(element, alpha), x)


@converts("PRelu")
def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return map_elements(activations.leaky_relu, x, broadcast_to(slope, x.shape))


@converts("Elu")
def _elu(x: Tensor, *, alpha: float) -> Tensor:
    return map_widened(lambda element: activations.elu(element, alpha), x)


@converts("Selu")
def _selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return map_widened(lambda element: activations.elu(element, alpha) * gamma, x)


@converts("Celu")
def _celu(x: Tensor, *, alpha: float) -> Tensor:
    return map_widened(lambda v: where(v < 0, (call_math("exp", v / alpha) - 1) * alpha, v), x)


@converts("Gelu")
def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    variants = {"none": activations.gelu, "tanh": activations.gelu_tanh}
    return map_widened(lookup_choice(variants, approximate, "approximate"), x)


@converts("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return map_widened(lambda element: activations.hard_sigmoid(element, alpha, beta), x)


@converts("Shrink")
def _shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    def shrink_element(element: Scalar) -> Scalar:
        real = element if element.is_float else element.astype(FLOAT64)
        return where(real < -lambd, real + bias, where(real > lambd, real - bias, 0))

    return map_widened(shrink_element, x)
