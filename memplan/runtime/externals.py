"""Calls to external functions, which the user binds to Python callables or C function pointers."""

import ctypes
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from memplan.codegen import abi
from memplan.errors import MemplanError
from memplan.runtime import slots
from memplan.runtime.signature import FunctionType, ValueType

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
_C_FUNCTION = _CALLBACK.__base__


def get_c_address(external: Any) -> int | None:
    """Returns the address of a C function pointer, or None if `external` is not one."""
    if isinstance(external, bool) or not isinstance(external, int | ctypes.c_void_p | _C_FUNCTION):
        return None
    return ctypes.cast(external, ctypes.c_void_p).value or 0


def classify_externals(externals: Any) -> list[tuple[str, str]]:
    """Validates `externals`, and returns a sorted `(name, "c" or "python")` pair for each.

    Generated code depends on nothing else about them.
    """
    if not isinstance(externals, Mapping):
        raise MemplanError(f"expected externals to be a dict, got a {type(externals).__name__}")
    for name, external in externals.items():
        address = get_c_address(external)
        if not isinstance(name, str) or not (callable(external) if address is None else address):
            raise MemplanError(
                "expected externals to map names to Python callables or C function pointers, "
                f"got {name!r}: {external!r}"
            )
    return sorted(
        (name, "c" if get_c_address(function) else "python") for name, function in externals.items()
    )


class Externals:
    """The bound externals of native code, which calls this object through `abi.DISPATCHER`."""

    def __init__(
        self,
        types: tuple[FunctionType, ...],
        c_names: Collection[str],
        functions: Mapping[str, Any],
    ) -> None:
        for name in (function_type.name for function_type in types):
            if name not in functions or bool(get_c_address(functions[name])) != (name in c_names):
                kind = "a C function pointer" if name in c_names else "a Python callable"
                raise MemplanError(f"expected {kind} for @{name} in externals=, as it was compiled")
        self._bindings = {
            abi.mangle_external_name(function_type.name): (
                function_type,
                functions[function_type.name],
            )
            for function_type in types
        }
        self._callbacks: list[Any] = []
        for function_type, external in self._bindings.values():
            if get_c_address(external):
                _check_prototype(function_type, external)

    def __call__(self, symbol: str, context: int, slots_address: int) -> None:
        words = ctypes.cast(slots_address, ctypes.POINTER(ctypes.c_int64))
        self._call_python(*self._bindings[symbol], context, words)

    def get_addresses(self, imports: Iterable[str]) -> dict[str, int]:
        """The address of each external among the symbols `imports`."""
        return {
            symbol: get_c_address(self._bindings[symbol][1]) or self._create_callback(symbol)
            for symbol in imports
            if symbol in self._bindings
        }

    def _create_callback(self, symbol: str) -> int:
        """Returns the address of a C callback. Version 3 code imports its Python externals too."""

        def call_external(context: int, slots_address: int) -> int:
            try:
                self(symbol, context, slots_address)
            except BaseException as error:
                slots.store_exception(context, error)
                return 1
            return 0

        self._callbacks.append(_CALLBACK(call_external))
        return get_c_address(self._callbacks[-1]) or 0

    def _call_python(
        self, function_type: FunctionType, function: Any, context: int, words: Any
    ) -> None:
        """Calls `function` on the arguments in `words`, and stores its results after them."""
        encoded_arguments = zip(
            slots.split_words(words, function_type.inputs), function_type.inputs
        )
        values = [
            slots.decode_value(argument_words, input_type, writable=True)
            for argument_words, input_type in encoded_arguments
        ]
        returned = function(*map(_to_python_argument, values, function_type.inputs))
        index = sum(abi.count_slots(input_type.rank) for input_type in function_type.inputs)
        for value, result_type in zip(
            _validate_results(function_type, returned), function_type.results
        ):
            for word in self._encode_result(value, result_type, context):
                words[index], index = word, index + 1

    def _encode_result(self, value: Any, value_type: ValueType, context: int) -> tuple[int, ...]:
        """Returns the ABI words of `value`. An array is copied to the heap, since the program owns
        it.
        """
        if value_type.shape is None:
            return slots.encode_value(value, value_type)
        offset, capacity, *_ = layout = value_type.compute_layout_words(value.shape)
        base = slots.allocate_block(context + abi.HEAP * abi.WORD_BYTES, capacity)
        words = (base + offset * value.itemsize, *layout)
        slots.decode_value(words, value_type, writable=True)[...] = value_type.ensure_native_layout(
            value
        )
        return words


def _to_python_argument(value: Any, value_type: ValueType) -> Any:
    """Converts `value` for a Python external. A tensor is copied, since it has value semantics."""
    if value_type.shape is None:
        return np.asarray(value).item()
    return value if value_type.by_reference else value.copy()


def _validate_results(function_type: FunctionType, returned: Any) -> list[Any]:
    """Returns the external's return value as a list, validated against the result types."""
    count = len(function_type.results)
    values = (returned,) if count == 1 else returned if count else ()
    try:
        if not isinstance(values, tuple | list) or len(values) != count:
            actual = len(values) if isinstance(values, tuple | list) else type(values).__name__
            raise MemplanError(f"expected a tuple of {count} values, got {actual}")
        return [
            result_type.validate_value(value)
            for result_type, value in zip(function_type.results, values)
        ]
    except MemplanError as error:
        message = f"a result of the external @{function_type.name}: {error.message}"
        raise MemplanError(message, function_type.place) from None


def wrap_external(function_type: FunctionType, external: Any) -> Callable[..., Any]:
    """Wraps `external` for the `debug` executor, with the checks and conventions of native code."""
    function = external
    if address := get_c_address(external):
        _check_prototype(function_type, external)
        result = _to_c_type(function_type.results[0]) if function_type.results else None
        pointer = ctypes.CFUNCTYPE(result, *_list_c_parameter_types(function_type))(address)

        def call_c(*values: Any) -> Any:
            returned = pointer(
                *(x for pair in zip(values, function_type.inputs) for x in _to_c_arguments(*pair))
            )
            is_half = function_type.results and _is_half(function_type.results[0])
            return np.uint16(returned).view(function_type.results[0].dtype) if is_half else returned

        function = call_c

    def call(*values: Any) -> Any:
        results = _validate_results(
            function_type, function(*map(_to_python_argument, values, function_type.inputs))
        )
        owned = [value.copy() for value in results]
        return owned[0] if len(owned) == 1 else owned

    return call


def _is_half(value_type: ValueType) -> bool:
    return value_type.dtype.name in ("float16", "bfloat16")


def _to_c_type(value_type: ValueType) -> Any:
    return (
        ctypes.c_uint16 if _is_half(value_type) else np.ctypeslib.as_ctypes_type(value_type.dtype)
    )


def _find_dynamic_positions(value_type: ValueType) -> list[int]:
    """Returns the positions of the dynamic entries in the sizes followed by the strides."""
    sizes_and_strides = (*(value_type.shape or ()), *(value_type.strides or ()))
    return [position for position, entry in enumerate(sizes_and_strides) if entry is None]


def _list_c_parameter_types(function_type: FunctionType) -> list[Any]:
    parameters: list[Any] = []
    for input_type in function_type.inputs:
        c_type = _to_c_type(input_type) if input_type.shape is None else ctypes.c_void_p
        parameters += [c_type, *[ctypes.c_ssize_t] * len(_find_dynamic_positions(input_type))]
    return parameters


def _to_c_arguments(value: Any, value_type: ValueType) -> list[Any]:
    """Returns the C arguments for `value`: a scalar, or a pointer and dynamic sizes and strides."""
    if value_type.shape is None:
        return [
            np.array(value, value_type.dtype).view(np.uint16)[()] if _is_half(value_type) else value
        ]
    sizes_and_strides = (*value.shape, *(stride // value.itemsize for stride in value.strides))
    return [
        slots.get_data_address(value),
        *(sizes_and_strides[position] for position in _find_dynamic_positions(value_type)),
    ]


def _check_prototype(function_type: FunctionType, external: Any) -> None:
    """Raises if a C function cannot have `function_type`, or if its ctypes `argtypes` differ."""

    def classify_types(types: Any) -> list[str]:
        floats = {ctypes.c_float: "float", ctypes.c_double: "double"}
        return [floats.get(c_type, "integer or pointer") for c_type in types]

    if len(function_type.results) > 1 or any(
        result_type.shape is not None for result_type in function_type.results
    ):
        message = (
            f"expected @{function_type.name} to return at most one scalar, since it is a C function"
        )
        raise MemplanError(message, function_type.place)
    expected, declared = (
        classify_types(_list_c_parameter_types(function_type)),
        getattr(external, "argtypes", None),
    )
    if declared is not None and classify_types(declared) != expected:
        raise MemplanError(
            f"expected the C function for @{function_type.name} to take ({', '.join(expected)}), "
            f"got one that takes ({', '.join(classify_types(declared))})",
            function_type.place,
        )
