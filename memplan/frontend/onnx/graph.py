"""Traverses the nodes of an ONNX graph, and calls the converter of each."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from memplan.dialects.locations import create_layer_location
from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import NotConstantError, get_dtype
from memplan.frontend.onnx.file import ModelFile
from memplan.frontend.onnx.legacy import FIRST_CURRENT_OPSET, upgrade_node
from memplan.frontend.onnx.nodes import (
    Definition,
    Opsets,
    collect_opsets,
    find_definition,
    get_node_label,
    get_operator_name,
    walk_nodes,
)
from memplan.frontend.operators import movement
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.quantisation import unpack_bits
from memplan.frontend.operators.tensors import Tensor, create_constant
from memplan.plan import Layer

Value = Tensor | list[Tensor] | None
"""A tensor, a sequence of tensors, or None for an empty optional."""

_UNPACKED_DTYPES: dict[int, np.dtype[Any]] = {
    onnx.TensorProto.INT4: np.dtype(np.int8),
    onnx.TensorProto.UINT4: np.dtype(np.uint8),
}
_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Scope:
    """Converts the nodes of a graph or a function body, and tracks the values visible in it."""

    file: ModelFile
    opsets: Opsets
    values: ChainMap[str, Value] = field(default_factory=ChainMap[str, Value])
    input_dependencies: dict[Tensor, frozenset[str]] = field(default_factory=dict)
    """For each tensor, the names of the model inputs whose elements it depends on."""
    caller_attributes: Mapping[str, AttributeProto] | None = None
    """In a function body, the attributes of the node that is being expanded. Otherwise None."""
    cached_results: ChainMap[Any, Sequence[Value]] = field(
        default_factory=ChainMap[Any, Sequence[Value]]
    )

    def convert_graph(self, graph: onnx.GraphProto, inputs: Mapping[str, Value]) -> list[Any]:
        """Converts `graph` in a nested scope with `inputs` bound, and returns its outputs."""
        inner = replace(
            self, values=self.values.new_child(), cached_results=self.cached_results.new_child()
        )
        for tensor in graph.initializer:
            is_packed = tensor.data_type in _UNPACKED_DTYPES and _is_only_dequantized(
                tensor.name, graph
            )
            inner.values[tensor.name] = (
                self._load_4bit_constant if is_packed else self._load_constant
            )(tensor)
        for sparse in graph.sparse_initializer:
            inner.values[sparse.values.name] = self._load_constant(sparse)
        inner.values.update(inputs)
        return inner._convert_nodes(graph.node, [output.name for output in graph.output])

    def _convert_nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Any]:
        builder, saved_origin = get_builder(), get_builder().origin
        for node in nodes:
            if self.caller_attributes is not None:
                self._convert_node(node)
                continue
            layer = Layer(get_node_label(node), get_operator_name(node))
            location = f"{self.file.name}:{layer.name}"
            builder.set_location(create_layer_location(location, layer))
            try:
                self._convert_node(node)
            except MemplanError as error:
                if error.place is None:
                    error.place, error.message = location, f"{layer.operator}: {error.message}"
                raise
            except (ValueError, IndexError, ZeroDivisionError, OverflowError) as error:
                # Converters unpack shapes and lists as the specification describes them.
                problem = f"the ranks of the inputs or the attributes are invalid ({error})"
                raise MemplanError(f"{layer.operator}: {problem}", location) from error
            for name in filter(None, node.output):
                for result in _flatten_tensors([self.values[name]]):
                    builder.set_result_location(
                        result.ssa_value,
                        create_layer_location(location, replace(layer, tensor=name)),
                    )
        builder.origin = saved_origin
        return list(map(self._lookup_value, outputs))

    def _lookup_value(self, name: str) -> Value:
        if name and name not in self.values:
            raise MemplanError(f"{name!r} is used before any node defines it")
        return self.values[name] if name else None

    def _convert_node(self, node: onnx.NodeProto) -> None:
        definition = find_definition(node, self.opsets)
        if definition is None:
            raise MemplanError(
                f"the operator is defined with {get_operator_name(node)}, which is not supported"
            )
        inputs, names = (
            list(map(self._lookup_value, _strip_trailing_empty(node.input))),
            _strip_trailing_empty(node.output),
        )
        attributes = self._resolve_attributes(node, definition)
        # Exporters repeat their shape arithmetic. Data-dependent sizes compare equal only if
        # identical nodes share their results.
        serialized = (attribute.SerializeToString() for attribute in attributes.values())
        key = node.op_type, len(names), *map(_to_hashable, inputs), *serialized
        if (results := self.cached_results.get(key)) is None:
            _check_types(definition.schema, inputs)
            random_op_count = get_builder().random_op_count
            results = self._emit_results(node, definition, inputs, attributes)
            if random_op_count == get_builder().random_op_count and not any(
                a.HasField("g") for a in attributes.values()
            ):
                self.cached_results[key] = results
        if len(results) < len(names):
            raise MemplanError(f"expected at most {len(results)} outputs, but got {len(names)}")
        dependencies = frozenset[str]().union(
            *(self.input_dependencies.get(x, ()) for x in _flatten_tensors(inputs))
        )
        for result in _flatten_tensors(results):
            if result.array is None and node.op_type not in ("Shape", "Size"):
                self.input_dependencies.setdefault(result, dependencies)
        self.values.update(zip(names, results))

    def _resolve_attributes(
        self, node: onnx.NodeProto, definition: Definition
    ) -> dict[str, AttributeProto]:
        """Returns the type-checked attributes of `node`, with defaults and references resolved."""
        attributes = dict(definition.defaults)
        for attribute in node.attribute:
            name, resolved = attribute.name, attribute
            if attribute.ref_attr_name:
                resolved = (self.caller_attributes or {}).get(attribute.ref_attr_name)
            declared = definition.schema and definition.schema.attributes.get(name)
            if definition.schema and not declared:
                raise MemplanError(
                    f"the operator has no attribute {name!r} at opset {self.opsets['']}"
                )
            if resolved and declared and resolved.type != int(declared.type):
                kind = AttributeProto.AttributeType.Name(int(declared.type)).lower()
                raise MemplanError(f"expected the attribute {name!r} to be of type {kind}")
            attributes |= {name: resolved} if resolved else {}
        return attributes

    def _emit_results(
        self,
        node: onnx.NodeProto,
        definition: Definition,
        inputs: list[Value],
        attributes: dict[str, AttributeProto],
    ) -> Sequence[Value]:
        """Calls the converter of `node`, or expands its ONNX function if it has no converter."""
        if definition.converter is None or definition.signature is None:
            return self._expand_function(node, definition.schema, inputs, attributes)
        keyword_arguments = {
            name: self._decode_attribute(attribute) for name, attribute in attributes.items()
        }
        if self.opsets[""] < FIRST_CURRENT_OPSET:
            inputs, keyword_arguments = upgrade_node(
                get_operator_name(node), inputs, keyword_arguments
            )
        version = definition.schema.since_version if definition.schema else 1
        implicit_arguments = {
            "version": version,
            "outputs": len(_strip_trailing_empty(node.output)),
        }
        keyword_arguments |= {
            k: v for k, v in implicit_arguments.items() if k in definition.signature.parameters
        }
        try:
            bound = definition.signature.bind(*inputs, **keyword_arguments)
        except TypeError as error:
            raise MemplanError(f"the operator is not supported in this form: {error}") from None
        for name, value in bound.arguments.items():
            parameter = definition.signature.parameters[name]
            if value is None and parameter.annotation is Tensor:
                raise MemplanError(f"the input {name!r} is missing")
        results = definition.converter(*inputs, **keyword_arguments)
        return results if isinstance(results, tuple) else (results,)

    def _expand_function(
        self,
        node: onnx.NodeProto,
        schema: Any,
        inputs: list[Value],
        attributes: dict[str, AttributeProto],
    ) -> Sequence[Value]:
        """Converts `node` by inlining the function body that `schema` defines for it."""
        if schema.has_function:
            function = schema.function_body
        else:
            call = helper.make_node(node.op_type, node.input, node.output)
            for name, attribute in attributes.items():
                call.attribute.add().CopyFrom(attribute)
                call.attribute[-1].name = name
            types = [_to_type_proto(value).SerializeToString() for value in inputs]
            opset = min(schema.context_dependent_function_opset_versions)
            text = schema.get_context_dependent_function_with_opset_version(
                opset, call.SerializeToString(), types
            )
            function = onnx.FunctionProto.FromString(text)
        if not function.node or len(inputs) > len(function.input):
            raise MemplanError("ONNX does not define the operator for these inputs and attributes")
        values = ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs)))
        inner = replace(
            self, opsets=collect_opsets(function), values=values, caller_attributes=attributes
        )
        output_names = [
            name if node_output else ""
            for name, node_output in zip(function.output, _strip_trailing_empty(node.output))
        ]
        return inner._convert_nodes(function.node, output_names)

    def _decode_attribute(self, attribute: AttributeProto) -> Any:
        """Returns the Python value of `attribute`. A graph becomes a function that converts it."""
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [string.decode() for string in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._load_constant(value)
            case AttributeProto.GRAPH:
                names = [graph_input.name for graph_input in value.input]
                return lambda *inputs: self.convert_graph(
                    value, dict(zip(names, inputs, strict=True))
                )
        return value

    def _load_constant(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Tensor:
        if isinstance(tensor, onnx.TensorProto):
            return create_constant(self._load_array(tensor), name=tensor.name)
        values, indices = self._load_array(tensor.values), self._load_array(tensor.indices)
        dense = np.zeros(tensor.dims, values.dtype)
        dense.flat[
            indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        ] = values
        return create_constant(dense)

    def _load_4bit_constant(self, tensor: onnx.TensorProto) -> Tensor:
        """Unpacks a 4-bit tensor to 8-bit integers, which `DequantizeLinear` treats the same."""
        count, packed = prod(tensor.dims), copy(tensor)
        packed.data_type, packed.dims[:] = onnx.TensorProto.UINT8, [-(-count // 2)]
        codes = unpack_bits(
            self._load_constant(packed), count, 4, _UNPACKED_DTYPES[tensor.data_type]
        )
        return movement.reshape(codes, list(tensor.dims))

    def _load_array(self, tensor: onnx.TensorProto) -> Any:
        try:
            dtype = get_dtype(tensor.data_type)
        except MemplanError as error:
            raise MemplanError(f"the tensor {tensor.name!r}: {error.message}") from None
        return self.file.load_array(tensor, dtype)

    def add_input_dependencies(self, error: NotConstantError) -> None:
        """Adds the model inputs that `error.tensor` depends on to `error` and to its message."""
        error.inputs = sorted(self.input_dependencies.get(error.tensor, ()))
        if error.inputs:
            listed = " and ".join(map(repr, error.inputs))
            error.message += f", but it depends on the input {listed}: bind that in params"


def _is_only_dequantized(name: str, graph: onnx.GraphProto) -> bool:
    users = {node.op_type for node in walk_nodes(graph) if name in node.input}
    return users == {"DequantizeLinear"} and all(output.name != name for output in graph.output)


def _strip_trailing_empty(names: Sequence[str]) -> list[str]:
    stripped = list(names)
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _to_hashable(value: Value) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _flatten_tensors(values: Sequence[Value]) -> list[Tensor]:
    return [x for value in values for x in (value if isinstance(value, list) else [value]) if x]


def _to_type_proto(value: Value) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_to_type_proto(value[0] if value else None))
    if value is None:
        return onnx.TypeProto()
    shape = [size.constant for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _check_types(schema: Any, inputs: Sequence[Value]) -> None:
    """Checks that `schema` allows each input's type, and that each type parameter has one type."""
    formals, bound_types = schema.inputs if schema else (), dict[str, str]()
    for position, value in enumerate(inputs if formals else ()):
        formal = formals[min(position, len(formals) - 1)]
        if isinstance(value, list) and not any("seq" in type_name for type_name in formal.types):
            raise MemplanError(f"expected a tensor as its input {formal.name}, but got a sequence")
        if not isinstance(value, Tensor):
            continue
        name = _TYPE_NAMES.get(value.dtype.name, value.dtype.name)
        if f"tensor({name})" not in formal.types:
            raise MemplanError(f"its input {formal.name} cannot be a tensor of {name}")
        if formal.is_homogeneous and bound_types.setdefault(formal.type_str, name) != name:
            first = bound_types[formal.type_str]
            raise MemplanError(f"expected its input {formal.name} to be of {first}, but got {name}")
