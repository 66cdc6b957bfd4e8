"""Converts an ONNX model to a module, with its signature, symbolic dimensions and weights."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from xdsl.dialects.builtin import NameLoc, NoneAttr, StringAttr
from xdsl.ir import BlockArgument

from memplan.analysis.sizes.polynomial import Atom, Size
from memplan.dialects.verification import verify
from memplan.errors import MemplanError
from memplan.frontend.model import Model, to_signless
from memplan.frontend.onnx.converters import NotConstantError, get_dtype
from memplan.frontend.onnx.file import ModelFile, create_parse_error
from memplan.frontend.onnx.graph import Scope
from memplan.frontend.onnx.nodes import collect_opsets, reject_unsupported_operators, walk_nodes
from memplan.frontend.operators.builder import FunctionBuilder
from memplan.frontend.operators.sizes import unify_sizes
from memplan.frontend.operators.tensors import MAX_FOLDED_ELEMENTS, Tensor, create_tensor_type

_MAX_UNIFIED_PAIRS = 12
"""Each unified pair of dimensions restarts the import. After this many, all dimensions with the
pair's name are unified at once.
"""

_Axis = tuple[int, int]
"""The index of an input, and one of its axes."""


class _RestartImport(Exception):
    """An operator relates two dimensions of the same name that were imported as independent."""


def read_onnx(file: ModelFile, params: Mapping[Any, Any]) -> Model:
    """Imports `file`. `params` binds inputs by name or index; small ones are constant-folded."""
    model, unified_axes = _inline_local_functions(file), dict[_Axis, _Axis]()
    reject_unsupported_operators(model, file.name)
    try:
        while True:
            with suppress(_RestartImport):
                return _Reader(file, model, unified_axes).read(params)
    except MemplanError as error:
        error.place = error.place or file.name
        error.args = error.message, error.place
        raise


def list_graph_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Returns the inputs of `graph` without the initializers, which old models also list there."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _inline_local_functions(file: ModelFile) -> onnx.ModelProto:
    """Returns the model with local functions inlined. It must have outputs and an opset."""
    model = file.model
    try:
        if not (model.graph.output and model.opset_import):
            raise ValueError("the model has no outputs or no opset, so it may be truncated")
        if model.functions:
            model = onnx.inliner.inline_local_functions(
                _with_explicit_defaults(model), convert_version=True
            )
    except Exception as error:  # the C++ inliner raises several exception types
        raise create_parse_error(error, file.name) from error
    return model


def _with_explicit_defaults(original: onnx.ModelProto) -> onnx.ModelProto:
    """Copies the attribute defaults of local functions to their calls. The inliner drops them."""
    model = copy(original)
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for parent in model.graph, *model.functions:
        for node in walk_nodes(parent):
            references = {attribute.name: attribute.ref_attr_name for attribute in node.attribute}
            for default in defaults.get((node.domain, node.op_type, node.overload), ()):
                if default.name not in references:
                    node.attribute.append(default)
                elif references[default.name] in getattr(parent, "attribute", ()):
                    raise ValueError(
                        f"{default.name!r} of {node.op_type} is passed on with no default"
                    )
    return model


class _Reader:
    """One attempt to import a model.

    Two dimensions of the same name become one size, with a run-time check, only once an operator
    relates them. Until then they are independent, because exporters also reuse a name for sizes
    that differ.
    """

    def __init__(
        self, file: ModelFile, model: onnx.ModelProto, unified_axes: dict[_Axis, _Axis]
    ) -> None:
        """`unified_axes` maps a dimension to an earlier one that it must equal. It is updated."""
        self.graph, self.unified_axes = model.graph, unified_axes
        self.builder, self.scope = (
            FunctionBuilder(self._unify_named_dimensions),
            Scope(file, collect_opsets(model)),
        )
        self.independent_dimensions: dict[Atom, tuple[_Axis, str]] = {}
        self.sizes: dict[_Axis, Size] = {}

    def read(self, params: Mapping[Any, Any]) -> Model:
        builder, declared = self.builder, list_graph_inputs(self.graph)
        builder.set_location(NameLoc(StringAttr(self.scope.file.name), NoneAttr()))
        with builder.activate():
            inputs = {
                value.name: self._add_input(value, params.get(value.name, params.get(index)))
                for index, value in enumerate(declared)
            }
            try:
                results = self.scope.convert_graph(self.graph, inputs)
            except NotConstantError as error:
                self.scope.add_input_dependencies(error)
                raise
            for result, output in zip(results, self.graph.output):
                _check_output(result, output)
            module = builder.finish([result.value for result in results])
        verify(module)
        return Model(
            module,
            input_names=tuple(inputs),
            result_names=tuple(output.name for output in self.graph.output),
            params=builder.params,
            param_names=builder.param_names,
            unsigned_inputs=_find_unsigned_indices(list(inputs.values())),
            unsigned_results=_find_unsigned_indices(results),
            dimension_names=tuple(
                tuple(size.dim_param for size in value.type.tensor_type.shape.dim)
                for value in declared
            ),
        )

    def _add_input(self, value: onnx.ValueInfoProto, param: Any) -> Tensor:
        """Adds the function argument for the input `value`, to which `param` may be bound."""
        value_type, builder = value.type.tensor_type, self.builder
        if not value.type.HasField("tensor_type"):
            raise MemplanError(f"expected only tensors as inputs, but {value.name!r} is not one")
        if not value_type.HasField("shape"):
            raise MemplanError(f"the input {value.name!r} has no rank")
        try:
            dtype = get_dtype(value_type.elem_type)
        except MemplanError as error:
            raise MemplanError(f"the input {value.name!r}: {error.message}") from None
        # Some producers write an unknown size as a negative one.
        declared_shape = [
            dimension.dim_value if dimension.HasField("dim_value") else -1
            for dimension in value_type.shape.dim
        ]
        argument = builder.entry.insert_arg(
            create_tensor_type(dtype, declared_shape), len(builder.entry.args)
        )
        shape = [
            Size.from_value(size)
            if size >= 0
            else self._create_dimension(argument, axis, dimension.dim_param)
            for axis, (size, dimension) in enumerate(zip(declared_shape, value_type.shape.dim))
        ]
        if (array := _match_param(param, dtype, declared_shape)) is not None:
            if array.size <= MAX_FOLDED_ELEMENTS:
                return Tensor(
                    dtype, tuple(map(Size.from_value, array.shape)), known_elements=array.copy()
                )
            builder.bound_inputs[argument] = to_signless(array)
        tensor = Tensor.from_value(argument, dtype, shape)
        self.scope.input_dependencies[tensor] = frozenset([value.name])
        return tensor

    def _create_dimension(self, argument: BlockArgument, axis: int, name: str) -> Size:
        """Returns the size of a dynamic input axis: a new symbol, or the one it is unified with."""
        key, size = (argument.index, axis), self.builder.create_symbolic_extent(argument, axis)
        if key in self.unified_axes:
            unify_sizes(
                size, size := self.sizes[self.unified_axes[key]], f"dimensions named {name!r}"
            )
        elif name.strip("?") and size.atom:
            self.independent_dimensions[size.atom] = key, name
        self.sizes[key] = size
        return size

    def _unify_named_dimensions(self, a: Size, b: Size) -> None:
        """Unifies same-named dimensions of `a` and `b`, if any, and raises `_RestartImport`."""
        left, right = (
            {
                self.independent_dimensions[x]
                for x in size.collect_transitive_atoms()
                if x in self.independent_dimensions
            }
            for size in (a, b)
        )
        pairs = [sorted((x, y)) for x in left - right for y in right - left if x[1] == y[1]]
        if not pairs:
            return
        (first, name), (second, _) = min(pairs)
        if len(self.unified_axes) < _MAX_UNIFIED_PAIRS:
            self.unified_axes[second] = first
        else:
            first, *others = sorted(
                key
                for key, dimension_name in self.independent_dimensions.values()
                if dimension_name == name
            )
            self.unified_axes.update(dict.fromkeys(others, first))
        raise _RestartImport


def _match_param(param: Any, dtype: np.dtype[Any], declared_shape: list[int]) -> Any:
    """Returns `param` as an array, or None if it does not match. Binding reports the mismatch."""
    if not isinstance(param, np.ndarray | np.generic):
        return None
    fits = param.ndim == len(declared_shape) and all(
        n < 0 or n == m for n, m in zip(declared_shape, param.shape)
    )
    return np.asarray(param) if fits and param.dtype == dtype else None


def _check_output(result: Any, output: onnx.ValueInfoProto) -> None:
    if not isinstance(result, Tensor):
        raise MemplanError(f"expected only tensors as outputs, but {output.name!r} is not one")
    code = output.type.tensor_type.elem_type
    if code and code != onnx.helper.np_dtype_to_tensor_dtype(result.dtype):
        declared = onnx.helper.tensor_dtype_to_string(code).rpartition(".")[2].lower()
        raise MemplanError(
            f"the output {output.name!r} is declared {declared}, but is {result.dtype}"
        )


def _find_unsigned_indices(tensors: list[Tensor]) -> tuple[int, ...]:
    return tuple(index for index, tensor in enumerate(tensors) if tensor.dtype.kind == "u")
