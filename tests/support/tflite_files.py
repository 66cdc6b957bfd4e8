"""Writes `.tflite` files with the `tflite` package, and runs them in the reference runtimes."""

from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace

import flatbuffers
import numpy as np
import pytest
import tflite

import memplan


class Table(SimpleNamespace):
    """A FlatBuffers table, whose attributes are the schema's fields in camel case.

    `unknown_fields` maps a slot beyond the schema to a vector or a `uint32`.
    """

    def __init__(self, table_name, /, **fields):
        super().__init__(table_name=table_name, unknown_fields={}, **fields)

    def pack(self, builder):
        fields = {name: value for name, value in vars(self).items() if value is not None}
        table_name, unknown_fields = fields.pop("table_name"), fields.pop("unknown_fields")
        values = {name: _pack_value(builder, value) for name, value in fields.items()}
        unknown_values = {slot: _pack_value(builder, v) for slot, v in unknown_fields.items()}
        builder.StartObject(32)  # unused trailing slots are not written
        for name, value in values.items():
            getattr(tflite, f"{table_name}Add{name[0].upper()}{name[1:]}")(builder, value)
        for slot, value in unknown_values.items():
            if isinstance(unknown_fields[slot], int):
                builder.PrependUint32Slot(slot, value, None)
            else:
                builder.PrependUOffsetTRelativeSlot(slot, value, 0)
        return builder.EndObject()


def _pack_value(builder, value):
    """Returns a scalar unchanged, and otherwise the offset of the serialized value."""
    match value:
        case Table():
            return value.pack(builder)
        case str():
            return builder.CreateString(value)
        case [Table(), *_]:
            offsets = [table.pack(builder) for table in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
        case list() | tuple():
            return builder.CreateNumpyVector(np.array(value, np.int32))
        case np.ndarray():
            builder.Prep(16, value.nbytes)
            return builder.CreateNumpyVector(value)
    return value


@dataclass(frozen=True)
class Tensor:
    """A reference to a tensor of a subgraph, with its type and quantization."""

    index: int
    shape: tuple[int, ...]
    dtype: np.dtype
    scale: float | None
    zero_point: int

    @property
    def rank(self):
        return len(self.shape)


class ModelFile:
    """A `.tflite` model under construction."""

    def __init__(self):
        self.model = Table(
            "Model", version=3, buffers=[Table("Buffer")], subgraphs=[], operatorCodes=[]
        )
        self.main = GraphBuilder(self)

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())
        return path


class GraphBuilder:
    """Appends a subgraph to `file`, and adds tensors and operators to it."""

    def __init__(self, file):
        self.model, self.index = file.model, len(file.model.subgraphs)
        self.graph = Table("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.inputs = []
        file.model.subgraphs.append(self.graph)

    def add_tensor(
        self,
        shape,
        dtype,
        scale=None,
        zero_point=0,
        *,
        data=None,
        axis=0,
        variable=False,
        signature=None,
    ):
        """Adds a tensor, which is constant if it has `data`. The dtype `object` is a resource."""
        entry, dtype, index = (
            Table("Tensor", shapeSignature=signature, hasRank=True),
            np.dtype(dtype),
            len(self.graph.tensors),
        )
        entry.shape, entry.name, entry.isVariable = list(map(int, shape)), f"t{index}", variable
        entry.type = getattr(tflite.TensorType, dtype.name.upper().replace("OBJECT", "RESOURCE"))
        if data is not None:
            entry.buffer = len(self.model.buffers)
            content = np.frombuffer(np.array(data, dtype).tobytes(), np.uint8)
            self.model.buffers.append(Table("Buffer", data=content))
        if scale is not None:
            scales = np.float32(scale).ravel()
            zero_points = np.full(len(scales), zero_point, np.int64)
            entry.quantization = Table(
                "QuantizationParameters",
                scale=scales,
                zeroPoint=zero_points,
                quantizedDimension=axis,
            )
        self.graph.tensors.append(entry)
        return Tensor(index, tuple(entry.shape), dtype, scale, zero_point)

    def add_tensor_like(self, x, shape=None, **options):
        """Adds a tensor with the dtype and quantization of `x`, and by default its shape."""
        shape = x.shape if shape is None else shape
        return self.add_tensor(shape, x.dtype, x.scale, x.zero_point, **options)

    def add_constant(self, data, dtype=np.int32, *scheme, **options):
        return self.add_tensor(np.shape(data), dtype, *scheme, data=data, **options)

    def mark_input(self, x):
        self.inputs.append(x)
        self.graph.inputs.append(x.index)
        return x

    def mark_outputs(self, *tensors):
        self.graph.outputs += [tensor.index for tensor in tensors]

    def add_operator(self, name, inputs, outputs, table=None, /, **options):
        """Adds an operator and returns `outputs`. A `name` that is not a builtin is a custom op.

        `options` are the fields of the schema's table named `table` plus "Options".
        """
        code, entry = Table("OperatorCode"), Table("Operator")
        code.builtinCode = getattr(tflite.BuiltinOperator, name, tflite.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = None if hasattr(tflite.BuiltinOperator, name) else name
        entry.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        entry.inputs = [-1 if tensor is None else tensor.index for tensor in inputs]
        entry.outputs = [x.index for x in (outputs if isinstance(outputs, list) else [outputs])]
        if table:
            entry.builtinOptionsType = getattr(tflite.BuiltinOptions, f"{table}Options")
            entry.builtinOptions = Table(f"{table}Options", **options)
        self.graph.operators.append(entry)
        return outputs


def run_micro(path, calls, count=1):
    """Runs `calls` in sequence in TFLite Micro. Returns the first `count` outputs of each."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter, results = runtime.Interpreter.from_file(str(path), arena_size=8 << 20), []
    for inputs in calls:
        for position, array in enumerate(inputs):
            interpreter.set_input(array, position)
        interpreter.invoke()
        results.append([interpreter.get_output(position) for position in range(count)])
    return results


def run_litert(path, calls, count=1):
    """Like `run_micro`, with LiteRT's reference kernels. Resizes the inputs for each call."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    resolver, results = litert.OpResolverType.BUILTIN_REF, []
    interpreter = litert.Interpreter(str(path), experimental_op_resolver_type=resolver)
    for inputs in calls:
        details = list(zip(interpreter.get_input_details(), inputs, strict=True))
        if not results or any(tuple(x["shape"]) != array.shape for x, array in details):
            for x, array in details:
                interpreter.resize_tensor_input(x["index"], array.shape)
            interpreter.allocate_tensors()
        for x, array in details:
            interpreter.set_tensor(x["index"], array)
        interpreter.invoke()
        results.append(
            [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()[:count]]
        )
    return results


def run_reference(path, calls, count=1):
    """Runs TFLite Micro. Where it is not installed, the NumPy executor is the reference."""
    if find_spec("tflite_micro"):
        return run_micro(path, calls, count)
    executable = memplan.compile(path, executor="debug", cache=False)
    return [list(executable(*inputs)) if count > 1 else [executable(*inputs)] for inputs in calls]


def generate_array(random, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "fb":
        return (
            random.normal(0, 2, shape).astype(dtype)
            if dtype.kind == "f"
            else random.random(shape) < 0.5
        )
    limits = np.iinfo(dtype if dtype.itemsize < 4 else np.int8)
    return random.integers(limits.min, limits.max + 1, shape).astype(dtype)


def iter_differences(actual, expected, *, check_shapes=False, tolerance=0):
    """Yields a message for each result that differs. Integers may differ by `tolerance`."""
    actual = actual if isinstance(actual, tuple) else (actual,)
    for result, reference in zip(actual, expected, strict=True):
        if (result.dtype, result.size) != (reference.dtype, reference.size) or (
            check_shapes and result.shape != reference.shape
        ):
            yield f"{result.dtype}{result.shape} for {reference.dtype}{reference.shape}"
            continue
        a, b = result.ravel(), reference.ravel()
        matches = np.isclose(a, b, 1e-4, 1e-4, equal_nan=True) if a.dtype.kind == "f" else a == b
        if tolerance and a.dtype.kind in "iu":
            matches = abs(a.astype(np.int64) - b) <= tolerance
        if not matches.all():
            yield f"{(~matches).sum()} of {a.size} differ: {a[~matches][:4]} for {b[~matches][:4]}"
