"""Converts between NumPy values and the 64-bit words of `codegen.abi`."""

import ctypes
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from memplan.codegen import abi
from memplan.codegen.layout import ALIGNMENT
from memplan.errors import MemplanError
from memplan.libc import LIBC
from memplan.runtime.signature import ValueType

_pointer_at = ctypes.c_size_t.from_address
_OBJECT_HEADER_BYTES = object.__basicsize__


def get_data_address(array: np.ndarray) -> int:
    """Returns the address of the data of `array`, which is the first field of NumPy's C struct.

    `array.ctypes` is ten times slower.
    """
    return _pointer_at(id(array) + _OBJECT_HEADER_BYTES).value


def encode_value(value: Any, value_type: ValueType) -> tuple[int, ...]:
    """Returns the ABI words of a NumPy scalar, or of an array from `ensure_native_layout`."""
    if value_type.shape is None:
        return (int.from_bytes(value.tobytes(), "little", signed=True),)
    return (get_data_address(value), *value_type.compute_layout_words(value.shape))


def split_words(words: Sequence[int], types: Sequence[ValueType]) -> Iterator[Sequence[int]]:
    """Yields the slice of `words` that belongs to each of `types`."""
    end = 0
    for value_type in types:
        start, end = end, end + abi.count_slots(value_type.rank)
        yield words[start:end]


def decode_value(words: Sequence[int], value_type: ValueType, *, writable: bool = False) -> Any:
    """Returns the NumPy scalar or the array view that `words` encode. A view owns no memory."""
    if value_type.shape is None:
        return np.frombuffer(np.int64(words[0]).tobytes(), value_type.dtype, 1)[0]
    sizes_and_strides, rank = words[abi.SIZES_SLOT :], len(value_type.shape)
    if 0 in sizes_and_strides[:rank]:
        return np.empty(sizes_and_strides[:rank], value_type.dtype)
    interface = {
        "version": 3,
        "data": (words[abi.POINTER_SLOT], not writable),
        "typestr": value_type.dtype.str,
        "shape": tuple(sizes_and_strides[:rank]),
        "strides": tuple(stride * value_type.dtype.itemsize for stride in sizes_and_strides[rank:]),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(value_type.dtype)


def copy_decoded_values(words: Sequence[int], types: Sequence[ValueType]) -> list[Any]:
    """Decodes one value for each of `types` from `words`, and returns copies of them."""
    values = map(decode_value, split_words(words, types), types)
    return [value.copy() for value in values]


def store_exception(context: int, error: BaseException) -> None:
    """Stores a reference to `error` in the `abi.EXCEPTION` word of `context`, unless it is set."""
    word = _pointer_at(context + abi.EXCEPTION * abi.WORD_BYTES)
    if not word.value:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
        word.value = id(error)


def extract_exception(address: int) -> BaseException:
    """Returns the exception at `address`, and releases the reference that `abi.EXCEPTION` owned."""
    reference: Any = ctypes.cast(address, ctypes.py_object)
    error = reference.value
    ctypes.pythonapi.Py_DecRef(reference)
    return error


def allocate_block(head_address: int, size: int) -> int:
    """Allocates `size` aligned bytes, and pushes the block onto the list at `head_address`.

    Returns the address of the bytes, which follow the block's header.
    """
    total = size + 2 * ALIGNMENT
    if not (block := LIBC.malloc(total)):
        raise MemplanError(f"cannot allocate {size} bytes")
    _pointer_at(block).value, _pointer_at(head_address).value = (
        _pointer_at(head_address).value,
        block,
    )
    _pointer_at(block + abi.WORD_BYTES).value = block + total
    return block + ALIGNMENT + -block % ALIGNMENT


def free_blocks(head: int) -> None:
    """Frees the linked list of heap blocks that starts at `head`, the value of `abi.HEAP`."""
    while head:
        block, head = head, _pointer_at(head).value
        LIBC.free(block)
