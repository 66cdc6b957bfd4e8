"""Parses and validates a `.tflite` file into dataclasses."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import tflite
from numpy.typing import NDArray

from memplan.errors import MemplanError
from memplan.frontend.tflite.schema import (
    check_known_fields,
    get_array,
    get_enum_name,
    get_tables,
    read_options,
)

_SUPPORTED_TYPES = "FLOAT16 FLOAT32 FLOAT64 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_SCHEMA_VERSION = 3


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """A tensor's declaration in the file. `data` is set for a constant."""

    name: str
    type: str
    shape: tuple[int, ...]
    """The stored shape. The converter writes 1 for a dimension that is dynamic."""
    data: NDArray[Any] | None
    scales: NDArray[np.float32]
    zero_points: NDArray[np.int64]
    is_variable: bool
    signature: tuple[int, ...]
    """The `shape_signature`, with -1 for a dynamic dimension. Empty if the file has none."""
    has_rank: bool
    """False if an empty `shape` may denote an unknown shape and not a scalar."""
    quantized_dimension: int

    @property
    def is_quantised(self) -> bool:
        return self.type in ("INT8", "UINT8", "INT16") and bool(self.scales.any())

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type not in _SUPPORTED_TYPES.split():
            raise MemplanError(f"the type {self.type.lower()} of {self.name!r} is not supported")
        return np.dtype(self.type.lower())

    @property
    def scale(self) -> np.float32:
        if len(self.scales) != 1 or not 0 < self.scales[0] < np.inf:
            raise MemplanError(
                f"expected one positive scale for {self.name!r}, but got {self.scales}"
            )
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        if len(np.unique(self.zero_points)) > 1:
            raise MemplanError(
                f"expected one zero point for {self.name!r}, but got {self.zero_points}"
            )
        return int(self.zero_points[0]) if len(self.zero_points) else 0


@dataclass(frozen=True)
class OperatorInfo:
    """An operator in the file, with its option values and the schema's defaults for them."""

    name: str
    is_custom: bool
    inputs: tuple[int, ...]
    """Tensor indices, with -1 for an omitted optional input."""
    outputs: tuple[int, ...]
    options: dict[str, Any]
    defaults: dict[str, Any]


@dataclass(frozen=True)
class Subgraph:
    """A subgraph in the file. `inputs` and `outputs` are indices into `tensors`."""

    tensors: tuple[TensorInfo, ...]
    operators: tuple[OperatorInfo, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def read_subgraphs(content: bytes, path: str) -> list[Subgraph]:
    """Parses the file `content`. Raises `MemplanError`, located at `path`, if it is malformed."""
    try:
        if content[4:8] != b"TFL3":
            raise ValueError(f"expected the file identifier b'TFL3', but got {content[4:8]!r}")
        model: Any = tflite.Model.GetRootAs(content)
        _check_model(model)
        return [_parse_subgraph(model, graph, content) for graph in get_tables(model, "Subgraphs")]
    except Exception as error:  # FlatBuffers has no verifier in Python, and fails in many ways
        problem = " ".join(str(error).split())[:400]
        raise MemplanError(f"cannot read the file as a TFLite model: {problem}", path) from error


def _check_model(model: Any) -> None:
    """Raises `ValueError` if `model` is empty, compressed, or uses an unsupported schema."""
    check_known_fields(model, "the model")
    if model.Version() != _SCHEMA_VERSION:
        raise ValueError(
            f"expected the schema version {_SCHEMA_VERSION}, but got {model.Version()}"
        )
    for metadata in get_tables(model, "Metadata"):
        check_known_fields(metadata, "the metadata")
        if metadata.Name() == b"COMPRESSION_METADATA":
            raise ValueError("the model's tensors are compressed, which is not supported")
    for signature in get_tables(model, "SignatureDefs"):
        for table in signature, *get_tables(signature, "Inputs"), *get_tables(signature, "Outputs"):
            check_known_fields(table, "a signature")
    if not model.SubgraphsLength():
        raise ValueError("the model has no graph")


def _parse_subgraph(model: Any, graph: Any, content: bytes) -> Subgraph:
    check_known_fields(graph, "a subgraph")
    tensors = [
        _parse_tensor(model, *indexed_tensor, content)
        for indexed_tensor in enumerate(get_tables(graph, "Tensors"))
    ]

    def read_tensor_indices(table: Any, field: str, min_index: int = 0) -> tuple[int, ...]:
        indices = get_array(table, field)
        if not ((min_index <= indices) & (indices < len(tensors))).all():
            raise ValueError(
                f"expected tensor indices from {min_index} to {len(tensors) - 1},"
                f" but got {indices.tolist()}"
            )
        return tuple(indices.tolist())

    operators, codes = [], get_tables(model, "OperatorCodes")
    for operator in get_tables(graph, "Operators"):
        code = codes[operator.OpcodeIndex()]
        name = get_enum_name(
            tflite.BuiltinOperator, max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        )
        subject = f"the operator {name}"
        check_known_fields(code, subject)
        check_known_fields(operator, subject)
        options, defaults = read_options(operator, subject)
        if table_type := operator.BuiltinOptions2Type():  # no converter accepts such a table
            options["builtin_options_2"] = get_enum_name(tflite.BuiltinOptions2, table_type)
            defaults["builtin_options_2"] = None
        if is_custom := name == "CUSTOM":
            name, data = code.CustomCode().decode(), get_array(operator, "CustomOptions").tobytes()
            if (offset := operator.LargeCustomOptionsOffset()) > 1:
                data = content[offset : offset + operator.LargeCustomOptionsSize()]
            options = {"bytes": data}
        inputs_and_outputs = (
            read_tensor_indices(operator, "Inputs", -1),
            read_tensor_indices(operator, "Outputs"),
        )
        operators.append(OperatorInfo(name, is_custom, *inputs_and_outputs, options, defaults))
    return Subgraph(
        tuple(tensors),
        tuple(operators),
        read_tensor_indices(graph, "Inputs"),
        read_tensor_indices(graph, "Outputs"),
    )


def _parse_tensor(model: Any, index: int, tensor: Any, content: bytes) -> TensorInfo:
    """Parses the table `tensor`. Constant `INT4` data is unpacked to `INT8`."""
    name = (tensor.Name() or b"").decode(errors="replace") or f"tensor {index}"
    type_name, shape = (
        get_enum_name(tflite.TensorType, tensor.Type()),
        tuple(get_array(tensor, "Shape").tolist()),
    )
    if min(shape, default=0) < 0 or tensor.Buffer() >= max(model.BuffersLength(), 1):
        raise ValueError(f"{name!r} has a negative size, or a buffer index that is out of range")
    buffer, data = model.Buffers(tensor.Buffer()) if model.BuffersLength() else None, None
    raw = get_array(buffer, "Data", np.uint8)
    if buffer and buffer.Offset() > 1:  # a large model keeps its weights after the tables
        raw = np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    if tensor.Sparsity():
        type_name = f"SPARSE {type_name}"
    elif type_name == "INT4" and len(raw):
        nibbles = np.stack([raw << 4, raw], 1).view(np.int8) >> 4
        type_name, data = "INT8", nibbles.reshape(-1)[: prod(shape)].reshape(shape)
    elif len(raw) and type_name in _SUPPORTED_TYPES.split():
        data = (raw != 0 if type_name == "BOOL" else raw.view(type_name.lower())).reshape(shape)
    quantization, signature = (
        tensor.Quantization(),
        tuple(get_array(tensor, "ShapeSignature").tolist()),
    )
    for table in filter(None, (tensor, buffer, quantization)):
        check_known_fields(table, f"the tensor {name!r}")
    if quantization and quantization.DetailsType():
        details = get_enum_name(tflite.QuantizationDetails, quantization.DetailsType())
        raise ValueError(f"the quantization details ({details}) of {name!r} are not supported")
    if signature and len(signature) != len(shape):
        raise ValueError(
            f"{name!r} has the shape {list(shape)}, but the signature {list(signature)}"
        )
    return TensorInfo(
        name,
        type_name,
        shape,
        data,
        scales=get_array(quantization, "Scale", np.float32),
        zero_points=get_array(quantization, "ZeroPoint"),
        is_variable=tensor.IsVariable(),
        signature=signature,
        has_rank=bool(shape) or tensor.HasRank(),
        quantized_dimension=quantization.QuantizedDimension() if quantization else 0,
    )
