"""Parses an ONNX file without copying its weights out of the file. It imports no xDSL."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from memplan.errors import MemplanError
from memplan.frontend.source_file import ModelSource

_MAX_INLINE_FIELD_BYTES = 1024
"""A field of at most this size is passed to protobuf unchanged."""

_MODEL_FILE_LOCATION = "\0"
"""The external data location that denotes the model file itself. It is not a valid path."""

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_VARINT_BYTES = 10
_TENSOR_CONTAINER_TYPES = (
    "GraphProto",
    "NodeProto",
    "AttributeProto",
    "TensorProto",
    "FunctionProto",
)


class ModelFile:
    """A `ModelProto`, and access to the data of its tensors."""

    def __init__(
        self, model: onnx.ModelProto, name: str, source: ModelSource | None = None
    ) -> None:
        """`source` is the opened file called `name`, or None for a model in memory."""
        self.model, self.name, self._source = model, name, source

    @staticmethod
    def read(source: ModelSource) -> ModelFile:
        name = str(source.path)
        return ModelFile(_parse_structure(source.map_content(), name), name, source)

    def load_array(self, tensor: TensorProto, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Returns the data of `tensor`. A large one is a read-only view of the mapped file."""
        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError("the shape has a negative size")
            if tensor.data_location != TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            entries = {entry.key: entry.value for entry in tensor.external_data}
            content, count = self._map_content(entries["location"]), prod(tensor.dims)
            expected_bytes = count * dtype.itemsize
            if int(entries.get("length", expected_bytes)) != expected_bytes:
                raise ValueError(
                    f"its shape needs {expected_bytes} bytes, but it has {entries['length']}"
                )
            flat = np.frombuffer(content, dtype, count, int(entries.get("offset", 0)))
            return (flat.view(np.uint8) != 0 if dtype == np.bool_ else flat).reshape(tensor.dims)
        except (ValueError, KeyError, OSError, OverflowError, TypeError) as error:
            raise create_parse_error(f"the tensor {tensor.name!r}: {error}", self.name) from error

    def _map_content(self, location: str) -> Any:
        if self._source is None:
            raise ValueError(f"its data is in {location!r}, and the model has no directory")
        if location == _MODEL_FILE_LOCATION:
            return self._source.map_content()
        return self._source.map_external(location)


def list_external_locations(source: ModelSource) -> list[str]:
    names, messages = set[str](), list[Any]([_parse_structure(source, str(source.path))])
    while messages:
        message = messages.pop()
        if isinstance(message, TensorProto):
            names.update(entry.value for entry in message.external_data if entry.key == "location")
        else:
            for field, value in message.ListFields():
                if field.message_type and field.message_type.name != "ValueInfoProto":
                    messages += [value] if hasattr(value, "ListFields") else value
    return sorted(names - {_MODEL_FILE_LOCATION})


def create_parse_error(problem: object, name: str) -> MemplanError:
    summary = " ".join(str(problem).split())[:300]
    return MemplanError(f"cannot read the file as an ONNX model: {summary}", name)


def _parse_structure(content: Any, name: str) -> onnx.ModelProto:
    try:
        skeleton = _strip_weights(content, 0, len(content), onnx.ModelProto.DESCRIPTOR)
        return onnx.load_model_from_string(skeleton)
    except Exception as error:  # protobuf's own errors, or RecursionError for deep nesting
        raise create_parse_error(error, name) from error


def _strip_weights(content: Any, start: int, end: int, descriptor: Any) -> bytes:
    """Re-encodes the message in `content[start:end]` without its large tensor data.

    That data is replaced by an external data reference to its offset in the model file.
    """
    chunks: list[bytes] = []
    fields = list(_iterate_fields(content, start, end))
    field_numbers = [field_number for field_number, *_ in fields]
    for field_number, field_start, value_start, field_end in fields:
        field = (
            descriptor.fields_by_number.get(field_number)
            if field_end - value_start > _MAX_INLINE_FIELD_BYTES
            else None
        )
        if field and field.message_type and field.message_type.name in _TENSOR_CONTAINER_TYPES:
            inner = _strip_weights(content, value_start, field_end, field.message_type)
            chunks += (
                _encode_varint(field_number << 3 | _LENGTH_DELIMITED),
                _encode_varint(len(inner)),
                inner,
            )
        elif field and _has_raw_data_layout(field) and field_numbers.count(field_number) == 1:
            reference = {
                "location": _MODEL_FILE_LOCATION,
                "offset": value_start,
                "length": field_end - value_start,
            }
            entries = [
                onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in reference.items()
            ]
            pointer = TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries)
            return b"".join(
                [
                    *(content[a:z] for n, a, _, z in fields if n != field_number),
                    pointer.SerializeToString(),
                ]
            )
        else:
            chunks.append(content[field_start:field_end])
    return b"".join(chunks)


def _has_raw_data_layout(field: Any) -> bool:
    """Returns whether `field` is tensor data in raw layout, as packed floats also are."""
    is_data = field.name in ("raw_data", "float_data", "double_data")
    return is_data and field.containing_type.name == "TensorProto"


def _iterate_fields(content: Any, offset: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields the field number, start offset, value offset and end offset of each field."""
    while offset < end:
        tag, value_start = _decode_varint(content, offset, end)
        if tag & 7 in (_VARINT, _LENGTH_DELIMITED):
            length, value_start = _decode_varint(content, value_start, end)
            field_end = value_start + length * (tag & 7 == _LENGTH_DELIMITED)
        elif tag & 7 in (_FIXED64, _FIXED32):
            field_end = value_start + (8 if tag & 7 == _FIXED64 else 4)
        else:
            raise ValueError(f"byte {offset} starts no field of a protobuf")
        if field_end > end or not tag >> 3:
            raise ValueError(f"the field at byte {offset} is corrupt or truncated")
        yield tag >> 3, offset, value_start, field_end
        offset = field_end


def _decode_varint(content: Any, start: int, end: int) -> tuple[int, int]:
    """Returns the varint at offset `start`, and the offset after it."""
    value = 0
    for offset in range(start, min(start + _MAX_VARINT_BYTES, end)):
        value |= ((byte := content[offset]) & 0x7F) << 7 * (offset - start)
        if byte < 0x80:
            return value, offset + 1
    raise ValueError(f"the varint at byte {start} is corrupt or truncated")


def _encode_varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
