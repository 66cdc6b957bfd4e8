"""Converts the subgraphs of a `.tflite` file to an MLIR module."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from math import prod
from typing import Any

import numpy as np
from xdsl.dialects.builtin import NameLoc, NoneAttr, StringAttr

from memplan import limits
from memplan.analysis.sizes.polynomial import Interval
from memplan.analysis.sizes.shapes import Quantity
from memplan.dialects.locations import create_layer_location
from memplan.dialects.verification import verify
from memplan.errors import MemplanError
from memplan.frontend.model import Model, format_unsupported_operators
from memplan.frontend.operators.builder import FunctionBuilder
from memplan.frontend.operators.effects import Variable, call_external
from memplan.frontend.operators.movement import reshape
from memplan.frontend.operators.sizes import unify_shapes
from memplan.frontend.operators.tensors import (
    Tensor,
    create_constant,
    create_tensor_type,
    replace_item,
)
from memplan.frontend.tflite import ops as ops  # fills the table of converters
from memplan.frontend.tflite.converters import CONVERTERS, Node, Operand, expect_types
from memplan.frontend.tflite.file import OperatorInfo, Subgraph, TensorInfo, read_subgraphs
from memplan.frontend.tflite.sliding_windows import find_sliding_windows
from memplan.passes.shaped_ops import to_static_shape
from memplan.plan import Layer


def read_tflite(content: bytes, path: str, max_shapes: Mapping[Any, Any]) -> Model:
    """Imports the `.tflite` file `content`. `path` is used in locations and errors.

    An input has its stored shape unless `max_shapes` bounds it, by name or position.
    """
    subgraphs, missing = read_subgraphs(content, path), dict[str, list[str]]()
    for graph in subgraphs:
        for index, operator in enumerate(graph.operators):
            if not operator.is_custom and operator.name not in CONVERTERS:
                missing.setdefault(operator.name, []).append(_format_operator_label(graph, index))
    try:
        if missing:
            raise MemplanError(format_unsupported_operators(missing))
        return Reader(path, subgraphs).read(max_shapes)
    except MemplanError as error:
        raise MemplanError(error.message, error.place or path) from error


def _format_operator_label(graph: Subgraph, index: int) -> str:
    """Returns a label for operator `index`: the name of its first result, as operators have no
    names.

    TensorFlow's converter joins the names of fused operators with `;`, and only the first is used.
    """
    outputs = graph.operators[index].outputs
    return graph.tensors[outputs[0]].name.partition(";")[0] if outputs else f"operator {index}"


class Reader:
    """Emits the operators of `subgraphs` into one function, inlining each subgraph where it is
    used.
    """

    def __init__(self, file: str, subgraphs: Sequence[Subgraph]) -> None:
        self.file, self.subgraphs, self.builder = file, subgraphs, FunctionBuilder()
        self.variables: dict[Any, Variable] = {}
        """Keyed by the `TensorInfo` of a variable tensor, or by the name of a resource."""
        self.is_initialising = self.has_dynamic_inputs = False
        self._constants: dict[TensorInfo, Tensor] = {}
        self._externals: dict[Any, str] = {}
        self._depth = 0

    def read(self, max_shapes: Mapping[Any, Any]) -> Model:
        """Converts the main subgraph, and returns the verified module with its signature."""
        builder, graph = self.builder, self.subgraphs[0]
        inputs, outputs = (
            [graph.tensors[n] for n in side] for side in (graph.inputs, graph.outputs)
        )
        builder.set_location(NameLoc(StringAttr(self.file), NoneAttr()))
        with builder.activate():
            # As in binding, a name denotes the first input that has it.
            names = [info.name for info in inputs]
            bounds = {names.index(k) if k in names else k: v for k, v in max_shapes.items()}
            arguments = [
                self._add_input(info, bounds.get(index)) for index, info in enumerate(inputs)
            ]
            module = builder.finish([result.value for result in self.emit_subgraph(0, arguments)])
        verify(module)
        inputs_and_outputs = inputs, outputs
        unsigned = [
            tuple(index for index, x in enumerate(side) if x.dtype.kind == "u")
            for side in inputs_and_outputs
        ]
        quantizations = [tuple(map(_get_tensor_quantization, side)) for side in inputs_and_outputs]
        return Model(
            module,
            input_names=tuple(info.name for info in inputs),
            result_names=tuple(info.name for info in outputs),
            params=builder.params,
            unsigned_inputs=unsigned[0],
            unsigned_results=unsigned[1],
            resizable_inputs=tuple(
                index
                for index, info in enumerate(inputs)
                if -1 in info.signature and index not in bounds
            ),
            input_quantisation=quantizations[0],
            result_quantisation=quantizations[1],
        )

    def _add_input(self, info: TensorInfo, max_shape: Any) -> Tensor:
        """Adds a function argument for the input `info`, with the dimensions that `max_shape` makes
        dynamic.
        """
        builder, bounds = self.builder, _get_dynamic_bounds(info, max_shape)
        sizes = [-1 if axis in bounds else size for axis, size in enumerate(info.shape)]
        argument = builder.entry.insert_arg(
            create_tensor_type(info.dtype, sizes), len(builder.entry.args)
        )
        self.has_dynamic_inputs |= bool(bounds)
        # The bounds show that the `int32` arithmetic of a shape computation does not wrap.
        shape = [
            builder.sizes.algebra.make_atom(Quantity(argument, axis), (), Interval(0, bounds[axis]))
            if axis in bounds
            else size
            for axis, size in enumerate(sizes)
        ]
        return Tensor.from_value(argument, info.dtype, shape)

    def emit_subgraph(self, subgraph_index: int, inputs: Sequence[Any]) -> list[Any]:
        """Emits the operators of a subgraph, applied to `inputs`, and returns its outputs."""
        if not 0 <= subgraph_index < len(self.subgraphs) or self._depth > limits.NESTING_DEPTH // 4:
            raise MemplanError(
                f"the subgraph {subgraph_index} does not exist, or is nested too deeply"
            )
        graph, builder, outer_origin = (
            self.subgraphs[subgraph_index],
            self.builder,
            self.builder.origin,
        )
        values: dict[int, Any] = dict(zip(graph.inputs, inputs, strict=True))
        self._depth += 1
        has_windows = self._depth == 1 and not self.has_dynamic_inputs
        windows = find_sliding_windows(self.subgraphs) if has_windows else {}
        absorbed = {
            position for window in windows.values() for position in window.absorbed_operators
        }
        for position, operator in enumerate(graph.operators):
            if position in absorbed:
                continue
            layer = Layer(_format_operator_label(graph, position), operator.name)
            location = f"{self.file}:{layer.name}"
            builder.set_location(create_layer_location(location, layer))
            try:
                infos, window = [graph.tensors[n] for n in operator.outputs], windows.get(position)
                operands = [
                    self._resolve_operand(graph, n, values) for n in operator.inputs[bool(window) :]
                ]
                node = Node(infos, self)
                if window:
                    results = [
                        self._emit_sliding_window(
                            values[window.resource], operands[0], window.axis, infos[0]
                        )
                    ]
                else:
                    results = self._convert_operator(operator, node, operands)
                for index, (info, result) in enumerate(zip(infos, results, strict=True)):
                    if isinstance(result, Tensor):
                        result_layer = replace(layer, tensor=info.name.partition(";")[0])
                        builder.set_result_location(
                            result.ssa_value, create_layer_location(location, result_layer)
                        )
                        result = _check_result(node, index, result)
                    values[operator.outputs[index]] = result
            except MemplanError as error:
                message = error.message
                if not error.place:
                    message = f"{operator.name}: {message}{self._describe_unbounded_input()}"
                raise MemplanError(message, error.place or location) from error
            except (
                ValueError,
                LookupError,
                ZeroDivisionError,
                OverflowError,
                AttributeError,
            ) as error:
                # Converters unpack operands and shapes as TFLite Micro expects them.
                problem = f"the operator's inputs, results or options are invalid ({error})"
                raise MemplanError(f"{operator.name}: {problem}", location) from error
        builder.origin = outer_origin
        self._depth -= 1
        return [
            self._resolve_operand(graph, tensor_index, values) for tensor_index in graph.outputs
        ]

    def _describe_unbounded_input(self) -> str:
        """Returns a remedy if a dynamic dimension after the batch has the placeholder size 1."""
        graph = self.subgraphs[0]
        for info in () if self.has_dynamic_inputs else (graph.tensors[n] for n in graph.inputs):
            if (-1, 1) in zip(info.signature[1:], info.shape[1:]):
                return (
                    f" (the input {info.name!r} has the signature {list(info.signature)} and was"
                    f" read as {list(info.shape)}: bound it with --max-shape)"
                )
        return ""

    def _resolve_operand(self, graph: Subgraph, tensor_index: int, values: dict[int, Any]) -> Any:
        """Returns the value of a tensor of `graph`: an entry of `values`, a variable's value or a
        constant.

        Returns None for an omitted input, which has a negative `tensor_index`.
        """
        if tensor_index < 0:
            return None
        info, value = graph.tensors[tensor_index], values.get(tensor_index)
        if info.type == "RESOURCE":
            return value
        variable = (
            self.get_or_create_variable(info, info) if info.is_variable and value is None else None
        )
        if variable:
            value = variable.read()
        elif value is None:
            if info.data is None and prod(info.shape):
                raise MemplanError(
                    f"the {info.dtype} tensor {info.name!r} is read before it is written"
                )
            if info not in self._constants:
                data = np.zeros(info.shape, info.dtype) if info.data is None else info.data
                self._constants[info] = create_constant(data)
            value = self._constants[info]
        tensor_fields = {field.name: getattr(value, field.name) for field in fields(Tensor)}
        return Operand(**tensor_fields, info=info, variable=variable)

    def get_or_create_variable(self, key: Any, info: TensorInfo) -> Variable:
        """Returns the variable for `key`, creating it with the type and shape of `info` if it is
        new.

        A new `int8` variable is filled with its zero point, and any other with 0.
        """
        if key not in self.variables:
            zero = info.zero_point if info.dtype == np.int8 else 0
            self.variables[key] = Variable(np.full(info.shape, zero, info.dtype))
        return self.variables[key]

    def _emit_sliding_window(
        self, resource: Any, new_rows: Tensor, axis: int, window_info: TensorInfo
    ) -> Tensor:
        """Appends `new_rows` to the variable `resource` along `axis`, and returns the whole window.

        The variable is enlarged to the shape of `window_info`, so that its storage is the window
        itself.
        """
        row_count = to_static_shape(new_rows.shape)[axis]
        unify_shapes(
            new_rows.shape,
            replace_item(window_info.shape, axis, row_count),
            "the sizes of the joined tensors",
        )
        expect_types(new_rows, window_info.dtype.name)
        shape = [size - row_count * (index == axis) for index, size in enumerate(window_info.shape)]
        initial_value = self.get_or_create_variable(
            resource, replace(window_info, shape=tuple(shape))
        ).initial_value.reshape(shape)
        expect_types(window_info, initial_value.dtype.name)
        padding = [(row_count * (index == axis), 0) for index in range(len(shape))]
        return Variable(np.pad(initial_value, padding)).shift_in(new_rows, axis, window_info.shape)

    def _convert_operator(
        self, operator: OperatorInfo, node: Node, operands: list[Any]
    ) -> Sequence[Any]:
        """Calls the converter of `operator` with `operands` and its options, and returns the
        results.
        """
        if operator.is_custom:
            return self._emit_custom_call(operator, node, list(filter(None, operands)))
        converter = CONVERTERS[operator.name]
        signature = inspect.signature(converter)
        named_options = {k: v for k, v in operator.options.items() if k in signature.parameters}
        for name, value in operator.options.items():
            if name not in named_options and value != operator.defaults[name]:
                raise MemplanError(f"the option {name} = {value!r} is not supported")
        while operands and operands[-1] is None:
            operands.pop()
        try:
            signature.bind(node, *operands, **named_options)
        except TypeError as error:
            raise MemplanError(f"the operator is not supported in this form: {error}") from None
        results = converter(node, *operands, **named_options)
        return results if isinstance(results, list) else [results]

    def _emit_custom_call(
        self, operator: OperatorInfo, node: Node, operands: list[Operand]
    ) -> list[Tensor]:
        """Emits a call of an external function for the custom `operator`.

        Each combination of name, options, types and shapes gets a separate function.
        """
        for info in node.results:
            _check_custom_result(info, operands)
        results = [(result_info.dtype, result_info.shape) for result_info in node.results]
        key = (
            operator.name,
            operator.options["bytes"],
            *((x.dtype, x.shape) for x in operands),
            *results,
        )
        if key not in self._externals:
            name = re.sub(r"\W|^(?=\d|main$|$)", "_", operator.name, flags=re.ASCII)
            candidates = (name + f"_{n}" * (n > 1) for n in range(1, len(self.builder.symbols) + 2))
            self._externals[key] = next(n for n in candidates if n not in self.builder.symbols)
        return call_external(self._externals[key], operands, results)


def _get_dynamic_bounds(info: TensorInfo, max_shape: Any) -> dict[int, int]:
    """Returns the bound of each dimension that stays dynamic. Binding validates `max_shape`."""
    if not isinstance(max_shape, tuple | list | np.ndarray) or getattr(max_shape, "ndim", 1) != 1:
        return {}
    return {
        axis: int(bound)
        for axis, (declared, size, bound) in enumerate(zip(info.signature, info.shape, max_shape))
        if declared < 0 and isinstance(bound, int | np.integer) and bound > 0
        if (size, bound) != (1, 1)
    }


def _check_result(node: Node, index: int, result: Tensor) -> Tensor:
    """Compares the inferred type and shape of result `index` with the stored ones."""
    info = node.results[index]
    is_compatible = result.dtype == info.dtype
    if is_compatible and not info.has_rank:
        return result
    if (
        is_compatible
        and result.rank == len(info.shape)
        and all(
            size.constant is None
            or node.get_declared_size(size, axis, index) in (None, size.constant)
            for axis, size in enumerate(result.shape)
        )
    ):
        return reshape(result, node.resolve_shape(result.shape, index))
    # Older converters add or drop dimensions of size 1, and TFLite Micro uses the stored shape.
    if is_compatible and [n for n in result.shape if n != 1] == [n for n in info.shape if n != 1]:
        return reshape(result, info.shape)
    declared = list(info.signature or info.shape)
    inferred = [-1 if size.constant is None else size.constant for size in result.shape]
    raise MemplanError(
        f"the result is declared {info.dtype}{declared}, but is {result.dtype}{inferred}"
    )


def _check_custom_result(info: TensorInfo, operands: Sequence[Operand]) -> None:
    """Raises `MemplanError` unless the stored shape of the custom operator's result `info` applies.

    That shape cannot be inferred from `operands`.
    """
    has_stored_shapes = all(x.shape == x.info.shape for x in operands)
    # A dimension that is dynamic in an operand too, such as the batch, has its stored size in both.
    dynamic_axes = {axis for x in operands for axis, n in enumerate(x.info.signature) if n < 0}
    if not info.has_rank:
        problem = "is empty, and has_rank is not set"
    elif not has_stored_shapes:
        problem = "applies only to the stored shapes of the operands"
    elif any(size < 0 and axis not in dynamic_axes for axis, size in enumerate(info.signature)):
        problem = f"has the dynamic signature {list(info.signature)}"
    else:
        return
    raise MemplanError(
        f"the stored shape of the result {info.name!r} {problem}: a custom operator needs static"
        " shapes in the file"
    )


def _get_tensor_quantization(info: TensorInfo) -> tuple[float, int] | None:
    """Returns the scale and zero point of `info`, or None unless it is quantized per tensor."""
    is_quantised = len(info.scales) == 1 and info.dtype.kind in "iu" and 0 < info.scales[0] < np.inf
    return (float(info.scales[0]), info.zero_point) if is_quantised else None
