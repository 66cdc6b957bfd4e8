"""Reading PyTorch's exported programs."""

# pyright: reportMissingImports=false

import warnings
from collections.abc import Callable, Collection, Generator, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph
from torch.utils._sympy.value_ranges import bound_sympy
from torch_mlir.extras.fx_as_strided import rewrite_as_strided
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from torch_mlir.extras.fx_importer import ContextCache, FxImporter
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.rewriter import Rewriter

from memplan.dialects.locations import create_layer_location, format_location
from memplan.errors import MemplanError
from memplan.frontend.aten import LegalizedGraph, format_node_location, legalize_graph
from memplan.frontend.aten.cuts import emit_cut_ops
from memplan.frontend.aten.interpolation import DECOMPOSITIONS
from memplan.frontend.aten.nan_order import order_nans
from memplan.frontend.aten.primitives import to_signed_dtype
from memplan.frontend.conversion import parse_child_output, run_child
from memplan.frontend.conversion_child import create_torch_context, ir
from memplan.frontend.model import Model, StateLink, to_signless
from memplan.frontend.torch_results import get_result_names
from memplan.frontend.torch_tensors import (
    collect_program_tensors,
    compute_alias_key,
    convert_tensor_to_array,
)
from memplan.plan import Layer

_NAME = "<ExportedProgram>"


def read_programs(programs: Sequence[ExportedProgram]) -> list[Model]:
    """Imports `programs`, and returns one model for each.

    A buffer that one program mutates is state in all that share it or have a buffer of that name.
    """
    for program in programs:
        _reject_training_mode(program)
    with _translate_import_errors():
        decomposed = [
            program.run_decompositions(_build_decomposition_table()) for program in programs
        ]
    state_names: dict[Hashable, str] = {}
    for original, program in zip(programs, decomposed):
        for name in _find_mutated_buffers(program).values():
            state_names.setdefault(
                name,
                state_names.setdefault(
                    compute_alias_key(collect_program_tensors(original)[name]), name
                ),
            )
    with ThreadPoolExecutor(1) as thread:
        finalizers = []
        for original, program in zip(programs, decomposed):
            tensors, buffers = collect_program_tensors(original), original.graph_signature.buffers
            names = {
                name: state_names.get(compute_alias_key(tensor))
                or (state_names.get(name) if name in buffers else None)
                for name, tensor in tensors.items()
                if isinstance(tensor, torch.Tensor)
            }
            state = {local_name: name for local_name, name in names.items() if name}
            finalizers.append(_start_import(program, state, thread))
        return [finalize() for finalize in finalizers]


@contextmanager
def _translate_import_errors() -> Generator[None]:
    """Converts any exception to a `MemplanError`, and suppresses `FutureWarning`."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    except MemplanError:
        raise
    except Exception as error:  # PyTorch and the importer raise many exception types
        problem = str(error).strip().partition("\n")[0]
        raise MemplanError(f"the program cannot be imported: {problem}", _NAME) from error


def _start_import(
    program: ExportedProgram, state: Mapping[str, str], thread: ThreadPoolExecutor
) -> Callable[[], Model]:
    """Starts torch-mlir on `thread`, and returns a function that waits for it and builds the model.

    `state` maps the name of each persistent tensor of `program` to its shared state name.
    """
    with _translate_import_errors():
        inputs, weights = _move_inputs_first(program, state)
        results = _move_mutations_last(program)
        rewrite_as_strided(program.graph)  # it needs the strides that export saw
        tensors = collect_program_tensors(program)
        constants = {node: tensors[name] for node, name in weights.items() if name not in state}
        graphs = legalize_graph(
            program.graph, [node for node in weights if node not in constants], constants
        )
        text = _to_torch_dialect(graphs)
        names = dict(enumerate(weights.values(), len(inputs)))
        arrays = {
            index: to_signless(convert_tensor_to_array(tensors[name]))
            for index, name in names.items()
        }
    child = thread.submit(run_child, text)

    def finish_import() -> Model:
        operators = {format_node_location(node): str(node.target) for node in program.graph.nodes}
        model = Model(
            _inline_subgraphs(parse_child_output(child.result(), _NAME, operators), graphs),
            input_names=tuple(node.name for node in inputs),
            result_names=get_result_names(program),
            params={index: arrays[index] for index, name in names.items() if name not in state},
            param_names=names,
            state=tuple(
                StateLink(state[name], index, results.get(name), arrays[index])
                for index, name in names.items()
                if name in state
            ),
            unsigned_inputs=_find_unsigned_indices(inputs),
            unsigned_results=_find_unsigned_indices(program.graph.output_node().args[0]),
        )
        order_nans(model.module)
        _assign_layer_locations(model, program.graph)
        for position, node in enumerate(inputs):
            _record_bounds(model, position, getattr(node.meta["val"], "shape", ()), program)
        return model

    return finish_import


def _assign_layer_locations(model: Model, graph: Graph) -> None:
    """Names each op's layer after the path of its PyTorch module, or else after its node."""
    locations = {}
    for node in graph.nodes:
        location_name, operator = (
            format_node_location(node),
            getattr(node.target, "__name__", str(node.target)),
        )
        layer = Layer(
            location_name.rpartition(":")[0] or node.name, operator.partition(".")[0], node.name
        )
        locations[location_name] = create_layer_location(location_name, layer)
    for op, location_name in [(op, format_location(op)) for op in model.module.walk()]:
        op.location = locations.get(location_name, op.location)


def _build_decomposition_table() -> dict[Any, Any]:
    """Returns the decompositions to apply before the import.

    PyTorch's group norm and attention fail on dynamic sizes, so torch-mlir's are used.
    """
    table = dict(get_decomposition_table())
    table.pop(torch.ops.aten.native_group_norm.default, None)
    table.pop(torch.ops.aten.select_scatter.default, None)  # it would write the whole tensor
    table.pop(torch.ops.aten.grid_sampler_2d.default, None)  # it would propagate a NaN
    attention = torch.ops.aten.scaled_dot_product_attention.default
    decompose = table[attention]

    def decompose_attention(
        query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        # torch-mlir's lowering supports only rank-4 operands, including the mask.
        if all(operand is None or operand.dim() == 4 for operand in (query, key, value, attn_mask)):
            return NotImplemented
        return decompose(query, key, value, attn_mask, *args, **kwargs)

    return table | DECOMPOSITIONS | {attention: decompose_attention}


def _find_unsigned_indices(nodes: Any) -> tuple[int, ...]:
    dtypes = (getattr(getattr(node, "meta", {}).get("val"), "dtype", None) for node in nodes)
    return tuple(
        index for index, dtype in enumerate(dtypes) if dtype and to_signed_dtype(dtype) != dtype
    )


def _reject_training_mode(program: ExportedProgram) -> None:
    """Rejects a program that updates running statistics, which suggests a missing `eval()`."""
    for node in program.graph.nodes:
        names = (
            argument.name
            for argument in getattr(getattr(node.target, "_schema", 0), "arguments", ())
        )
        arguments: dict[str, Any] = dict(zip(names, node.args))
        if arguments.get("running_mean") and (
            arguments.get("training") or arguments.get("use_input_stats")
        ):
            name = program.graph_signature.inputs_to_buffers.get(arguments["running_mean"].name)
            problem = f"expected a program for inference, but it changes {name or 'running_mean'!r}"
            raise MemplanError(f"{problem}: export the model after calling eval()", _NAME)


def _find_mutated_buffers(program: ExportedProgram) -> dict[int, str]:
    """Maps the index of each result that is a buffer's new value to the buffer's name."""
    mutated = {}
    for position, output in enumerate(program.graph_signature.output_specs):
        if output.kind == OutputKind.BUFFER_MUTATION:
            mutated[position] = str(output.target)
        elif output.kind != OutputKind.USER_OUTPUT:
            problem = (
                f"expected a program that changes only buffers, but it changes {output.target!r}"
            )
            raise MemplanError(f"{problem}: return the new value, or register a buffer", _NAME)
    return mutated


def _move_mutations_last(program: ExportedProgram) -> dict[str, int]:
    """Moves the buffers' new values to the end of the results, and returns each one's index."""
    output_node, mutated = program.graph.output_node(), _find_mutated_buffers(program)
    results: Any = output_node.args[0]
    user_results = [result for index, result in enumerate(results) if index not in mutated]
    output_node.args = ((*user_results, *(results[index] for index in mutated)),)
    return {name: index for index, name in enumerate(mutated.values(), len(user_results))}


def _move_inputs_first(
    program: ExportedProgram, state: Collection[str]
) -> tuple[list[Any], dict[Any, str]]:
    """Moves the inputs before the weights. Returns the input nodes, and each weight's name.

    Unused placeholders, such as an input that export specialized to a constant, are erased.
    """
    graph = program.graph
    nodes = graph.find_nodes(op="placeholder")
    inputs, weights = [], {}
    for node, spec in zip(nodes, program.graph_signature.input_specs):
        is_input = spec.kind == InputKind.USER_INPUT
        if is_input and isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt):
            inputs.append(node)
        elif node.users or spec.target in state:
            weights[node] = str(spec.target)
        else:
            graph.erase_node(node)
    for node in reversed(inputs):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    return inputs, weights


class _NodeLocationCache(ContextCache):
    """Makes the importer use `node.meta["place"]` as the location of a node."""

    def get_node_location(self, node: Any) -> Any:
        return ir.Location.name(node.meta["place"], context=self._c)


def _to_torch_dialect(graphs: Mapping[str, LegalizedGraph]) -> bytes:
    context = create_torch_context()
    importer = FxImporter(context=context)
    importer._cc = _NodeLocationCache(context, py_attr_tracker=importer._py_attr_tracker)
    for name, subgraph in graphs.items():
        importer.import_stateless_graph(subgraph.graph, func_name=name)
    return importer.module.operation.get_asm(enable_debug_info=True).encode()


def _inline_subgraphs(module: ModuleOp, graphs: Mapping[str, LegalizedGraph]) -> ModuleOp:
    """Stitches the functions of `graphs` into the last one, and erases the others.

    A branch's graph precedes the graph that contains it, and is inlined there.
    """
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}
    for name, subgraph in graphs.items():
        emit_cut_ops(functions[name], subgraph.cuts, functions)
    for name in list(graphs)[:-1]:
        Rewriter.erase_op(functions[name])
    return module


def _record_bounds(model: Model, input_index: int, shape: Any, program: ExportedProgram) -> None:
    """Records the exported range of each dimension of a dynamic input in `model`."""
    if all(isinstance(size, int) for size in shape):
        return
    lows, highs = [], []
    for size in shape:
        low = high = size
        if not isinstance(size, int):
            bounds = bound_sympy(size.node.expr, program.range_constraints)
            # Export reports 2 if no minimum was specified, but PyTorch then accepts smaller sizes.
            low = int(bounds.lower) if bounds.lower > 2 else 0
            high = int(bounds.upper) if bounds.upper.is_Integer else None
        lows.append(low)
        highs.append(high)
    model.min_shapes[input_index] = tuple(lows)
    if None not in highs:
        model.max_shapes[input_index] = tuple(highs)
