"""Reflection over the generated `tflite` package: enum names, options and unknown fields."""

import re
from functools import cache
from typing import Any

import flatbuffers
import numpy as np
import tflite
from flatbuffers.number_types import SOffsetTFlags, UOffsetTFlags, VOffsetTFlags
from flatbuffers.table import Table
from numpy.typing import NDArray

_EMPTY_TABLE = bytes([4, 0, 4, 0, 4, 0, 0, 0])
"""An empty vtable, and a table that points back to it. Each accessor returns its default."""

_FIELD_COUNTS = {
    "Model": 8,
    "SubGraph": 6,
    "Tensor": 10,
    "QuantizationParameters": 7,
    "Buffer": 3,
    "Operator": 14,
    "OperatorCode": 4,
    "Metadata": 2,
    "SignatureDef": 5,
    "TensorMap": 2,
}
"""The fields that the reader accounts for. A newer `tflite` package does not add to them."""

_NEWER_FIELDS = {
    ("Model", 8): "external_buffer_groups",
    ("Model", 9): "external_buffers",
    ("Tensor", 10): "external_buffer",
    ("FullyConnectedOptions", 5): "quant_spec",
}
"""Each is a vector or a `uint32`, so an empty or zero value can be recognised and accepted."""


def get_enum_name(enum: type, code: int) -> str:
    return _get_enum_names(enum).get(code, f"number {code}")


@cache
def _get_enum_names(enum: type) -> dict[int, str]:
    return {getattr(enum, name): name for name in dir(enum) if not name.startswith("_")}


def get_array(table: Any, field: str, dtype: Any = np.int64) -> NDArray[Any]:
    """Returns the vector `field` of `table` as an array, or an empty array of `dtype` if it is
    absent.
    """
    is_absent = table is None or not getattr(table, f"{field}Length")()
    return np.zeros(0, dtype) if is_absent else getattr(table, f"{field}AsNumpy")()


def get_tables(parent: Any, field: str) -> list[Any]:
    """Returns the tables in the vector `field` of `parent`, after checking its length."""
    count = getattr(parent, f"{field}Length")()
    if 4 * count > len(parent._tab.Bytes):
        raise ValueError(f"its list of {field.lower()} is longer than the file")
    return list(map(getattr(parent, field), range(count)))


def check_known_fields(table: Any, subject: str) -> None:
    """Raises `ValueError` if `table` sets a field of a newer schema, which FlatBuffers would
    ignore.
    """
    raw: Table = table._tab
    name = type(table).__name__
    vtable = raw.Pos - raw.Get(SOffsetTFlags, raw.Pos)
    slot_count = raw.Get(VOffsetTFlags, vtable) // 2 - 2
    for slot in range(_FIELD_COUNTS.get(name) or _count_fields(name), slot_count):
        if not (offset := raw.Offset(4 + 2 * slot)):
            continue
        field = _NEWER_FIELDS.get((name, slot))
        if field == "external_buffer":
            if not raw.Get(UOffsetTFlags, raw.Pos + offset):
                continue
        elif field and not raw.VectorLen(offset):
            continue
        raise ValueError(
            f"{subject} sets the field {field or f'number {slot}'} of {name}, which is newer than"
            " the supported schema: convert the model without that feature"
        )


@cache
def _count_fields(table_name: str) -> int:
    builder = flatbuffers.Builder(0)
    getattr(tflite, f"{table_name}Start")(builder)
    return len(builder.current_vtable or ())


@cache
def _get_accessors(table_name: str) -> dict[str, str]:
    """Maps each field's name in the schema to its accessor. Only a field has an `Add` function."""
    return {
        re.sub(r"(?<=.)([A-Z])", r"_\1", accessor).lower(): accessor
        for accessor in dir(getattr(tflite, table_name))
        if hasattr(tflite, f"{table_name}Add{accessor}")
    }


def read_options(operator: Any, subject: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values and the defaults of the builtin options, by their names in the schema."""
    raw, code = operator.BuiltinOptions(), operator.BuiltinOptionsType()
    if raw is None or not code:
        return {}, {}
    name = get_enum_name(tflite.BuiltinOptions, code)
    if not hasattr(tflite, name):
        raise ValueError(f"{subject} has the options table {name}, which the schema lacks")
    options, defaults = getattr(tflite, name)(), getattr(tflite, name)()
    options.Init(raw.Bytes, raw.Pos)
    defaults.Init(_EMPTY_TABLE, 4)
    check_known_fields(options, subject)

    def read_fields(table: Any) -> dict[str, Any]:
        return {
            field: get_array(table, accessor).tolist()
            if hasattr(table, f"{accessor}AsNumpy")
            else getattr(table, accessor)()
            for field, accessor in _get_accessors(name).items()
        }

    return read_fields(options), read_fields(defaults)
