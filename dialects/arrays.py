"""Conversions between MLIR constants and NumPy arrays."""

from functools import lru_cache
from math import prod
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xdsl.dialect_interfaces.op_asm import OpAsmDialectInterface
from xdsl.dialects.builtin import (
    Builtin,
    BytesAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    IndexType,
    IntegerType,
    MemRefType,
    Signedness,
    TensorType,
    VectorType,
    bf16,
    f16,
    f32,
    f64,
    i1,
)
from xdsl.ir import Attribute

from memplan.bfloat16 import is_bfloat16, load_bfloat16_dtype
from memplan.errors import MemplanError

_DTYPES: dict[Attribute, np.dtype[Any]] = {
    IndexType(): np.dtype(np.int64),
    i1: np.dtype(np.bool_),
    **{float_type: np.dtype(f"f{float_type.bitwidth // 8}") for float_type in (f16, f32, f64)},
    **{
        IntegerType(8 * size, signedness): np.dtype(f"{kind}{size}")
        for size in (1, 2, 4, 8)
        for signedness, kind in (
            (Signedness.SIGNED, "i"),
            (Signedness.UNSIGNED, "u"),
            (Signedness.SIGNLESS, "i"),
        )
    },
}
# Later entries win, so that int64 is a signless i64 and not an index.
_ELEMENT_TYPES = {dtype: element_type for element_type, dtype in _DTYPES.items()}

_BLOB_HEADER_BYTES = 4  # a resource starts with its alignment


def to_dtype(element_type: Attribute) -> np.dtype[Any]:
    """Returns the NumPy dtype for `element_type`. Signless integers are signed, and `i1` is a
    one-byte bool.
    """
    if (dtype := _DTYPES.get(element_type)) is None:
        if element_type == bf16:
            return load_bfloat16_dtype()
        raise MemplanError(
            f"unsupported element type {element_type}: "
            "expected bf16, f16, f32, f64, i1, i8, i16, i32, i64 or index"
        )
    return dtype


def is_float(dtype: np.dtype[Any]) -> bool:
    """Returns whether `dtype` is a float type, including `bfloat16`, which NumPy does not classify
    as one.
    """
    return dtype.kind == "f" or is_bfloat16(dtype)


def to_element_type(dtype: DTypeLike) -> Any:
    if is_bfloat16(np.dtype(dtype)):
        return bf16
    if (element_type := _ELEMENT_TYPES.get(np.dtype(dtype).newbyteorder("="))) is None:
        raise MemplanError(f"unsupported array type {dtype}: expected bools, integers or floats")
    return element_type


def attribute_to_array(attribute: Attribute) -> NDArray[Any]:
    """Returns the elements of a dense or resource `attribute`. The caller must not modify the
    array.
    """
    if isinstance(attribute, DenseResourceAttr):
        attribute = load_dense_resource(attribute)
    if not isinstance(attribute, DenseIntOrFPElementsAttr):
        raise MemplanError(f"expected a dense constant, but got {attribute}")
    dtype = to_dtype(attribute.get_element_type())
    data = attribute.data.data
    # xDSL stores `true` as 0xFF, which is not a valid NumPy bool.
    flat = np.frombuffer(data, np.uint8) != 0 if dtype == np.bool_ else np.frombuffer(data, dtype)
    return flat.reshape(attribute.get_shape())


def array_to_attribute(
    array: NDArray[Any], element_type: Attribute | None = None
) -> DenseIntOrFPElementsAttr:
    """Returns `array` as a dense tensor attribute. `element_type` overrides the type that the dtype
    implies, for example with `index`.
    """
    if element_type is None:
        element_type = cast("Attribute", to_element_type(array.dtype))
    data = array.astype(to_dtype(element_type), copy=False).tobytes()
    return create_dense_from_bytes(TensorType(element_type, array.shape), data)


def create_dense_from_bytes(shaped_type: Attribute, data: bytes) -> DenseIntOrFPElementsAttr:
    """Creates a constant of `shaped_type` from the little-endian `data` of all its elements. An
    `i1` takes one byte.
    """
    if not isinstance(shaped_type, TensorType | MemRefType | VectorType):
        raise MemplanError(f"expected a constant of a ranked type, but got {shaped_type}")
    element_type: Any = shaped_type.element_type
    expected = prod(shaped_type.get_shape()) * element_type.compile_time_size
    if len(data) != expected:
        raise MemplanError(
            f"a constant of type {shaped_type} needs {expected} bytes, not {len(data)}"
        )
    if element_type == i1:
        data = data.translate(b"\0" + b"\1" * 255)  # MLIR accepts only 1 as true
    return DenseIntOrFPElementsAttr(shaped_type, BytesAttr(data))


def create_dense_from_blob(shaped_type: Attribute, blob: str) -> DenseIntOrFPElementsAttr:
    """Creates a constant of `shaped_type` from `blob`, the hexadecimal text of a resource."""
    try:
        data = bytes.fromhex(blob[len("0x") + 2 * _BLOB_HEADER_BYTES :])
    except ValueError as error:
        raise MemplanError(f"a resource of type {shaped_type} is not hexadecimal text") from error
    return create_dense_from_bytes(shaped_type, data)


class MissingResourceKey(str):
    """The key of a resource whose text had no blob. A blob from another text must not match it."""


def load_dense_resource(resource: DenseResourceAttr) -> DenseIntOrFPElementsAttr:
    """Loads `resource` from the global store in which xDSL's parser leaves blobs. memplan's parser
    inlines them instead.
    """
    store = Builtin.get_interface(OpAsmDialectInterface)
    key = resource.resource_handle.data
    blob = store and not isinstance(key, MissingResourceKey) and store.lookup(key)
    if not blob:
        raise MemplanError(
            f"the data of {resource} is missing: the file is truncated, or its resources are elided"
        )
    return create_dense_from_blob(resource.type, blob)


@lru_cache(maxsize=1024)
def create_dense_array(element_type: IntegerType, *values: int) -> DenseArrayBase:
    return DenseArrayBase.from_list(element_type, values)
