"""Legalising an exported graph for torch-mlir.

torch-mlir reads unsigned integers as signed, promotes types in its own way, and gives wrong numbers
for many forms of many ops. So it is given only the few ops in `primitives`, on operands of one
signed type. Every other op is rewritten in terms of those, by a rule of ours or by PyTorch's own
decomposition, or else is refused. A rule is ordinary PyTorch code. It runs on fake tensors, and
the ops that it calls are legalised in their turn.
"""

# pyright: reportMissingImports=false

import operator
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import _ShapeEnvGuardError
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from memplan.errors import MemplanError
from memplan.frontend.aten import (
    indexing,
    movement,
    pointwise,
    quantisation,
    reductions,
    sampling,
    windows,
)
from memplan.frontend.aten.cuts import Cut, emit_branch
from memplan.frontend.aten.finite_weights import find_finite_weights
from memplan.frontend.aten.primitives import (
    DTYPES,
    PRIMITIVES,
    aten,
    cast,
    create_full,
    emit_primitive,
    is_empty,
    to_signed_dtype,
)
from memplan.frontend.aten.recorder import Recorder, Unsupported, bind_arguments, collect_tensors

_RULES = {
    op: rule
    for family in (indexing, movement, pointwise, quantisation, reductions, sampling, windows)
    for op, rule in family.RULES.items()
}


_STATE_PRESERVING_OPS = {
    *(aten.alias.default, aten.select.int, aten.slice.Tensor),
    *(aten.index_put.default, aten.select_scatter.default, aten.slice_scatter.default),
}


def format_node_location(node: Node) -> str:
    """The layer's path in the model, then the node. A layer's source line is inside PyTorch."""
    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return ":".join(filter(None, [*layers[-1:], node.name]))


class LegalizedGraph(NamedTuple):
    """A graph of primitives, with the ops that were cut out of it."""

    graph: Graph
    cuts: list[Cut]


def legalize_graph(
    graph: Graph, state: Sequence[Node], constants: Mapping[Node, Any]
) -> dict[str, LegalizedGraph]:
    """Graphs of primitives: the arms of branches, and then "main".

    Each node has its origin's place, as `meta["place"]`. An unsigned argument or result becomes the
    signed one with the same bits. `state` are the arguments that are updated in place, and
    `constants` has the values of the other parameters and buffers.
    """
    graphs: dict[str, LegalizedGraph] = {}
    graphs["main"] = _legalize_subgraph(graph, state, find_finite_weights(graph, constants), graphs)
    return graphs


def _legalize_subgraph(
    graph: Graph,
    state: Sequence[Node],
    finite_weights: Collection[Node],
    arms: dict[str, LegalizedGraph],
) -> LegalizedGraph:
    mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes])
    # `functools.wraps` on its `__new__` makes pyright expect an explicit `cls`.
    mode = mode or FakeTensorMode()  # pyright: ignore[reportCallIssue]
    legalizer, values = _Legalizer(Graph(graph.owning_module), mode, state), dict[Node, Any]()
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(arm := getattr(graph.owning_module, str(node.target)), GraphModule):
            legalized_arm = _legalize_subgraph(arm.graph, (), (), arms)
            values[node] = name = f"arm{len(arms)}"
            arms[name] = legalized_arm
    with ExitStack() as stack:
        stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(mode)
        if mode.shape_env:
            # A branch on a dynamic size would hold only for the example that was exported.
            stack.enter_context(mode.shape_env.error_on_new_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        for node in (node for node in graph.nodes if node not in values):
            legalizer.place = format_node_location(node)
            try:
                values[node] = legalizer.translate(node, values)
            except Exception as error:  # PyTorch's decompositions raise many kinds
                raise _create_import_error(node, error) from error
            if node in finite_weights:
                legalizer.finite_weights.append(values[node])
    legalizer.drop_unused()
    return LegalizedGraph(legalizer.graph, legalizer.cuts)


def _create_import_error(node: Node, error: Exception) -> MemplanError:
    problem = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, _ShapeEnvGuardError):
        problem = "this form of it needs static sizes"
    subject = (
        f"the operator {node.target}" if node.op == "call_function" else f"the value {node.name}"
    )
    return MemplanError(f"{subject} cannot be imported: {problem}", format_node_location(node))


class _Legalizer(Recorder):
    """Records each op as primitives, by applying its rule or PyTorch's decomposition."""

    def __init__(self, graph: Graph, fake_mode: Any, state: Sequence[Node]) -> None:
        super().__init__(graph, fake_mode)
        self._state = set(state)
        """The arguments that are state, with their parts and their updated versions."""
        self._decomposing: list[Any] = []

    def translate(self, node: Node, values: dict[Node, Any]) -> Any:
        """The value that stands for `node` in the new graph."""
        mapped_arguments: Any = map_arg((node.args, node.kwargs), values.__getitem__)
        args, kwargs = mapped_arguments
        expected = node.meta.get("val")
        if node.op == "output":
            cut_off = (operand for cut in self.cuts for operand in cut.operands)
            return self.copy(node, ((*args[0], *cut_off),), kwargs, None)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target in _STATE_PRESERVING_OPS and node.args[0] in self._state:
            self._state.add(node)
            if node.target is aten.index_put.default:
                with self:
                    result = indexing.lower_index_put_in_place(
                        *bind_arguments(node.target, args, kwargs)
                    )
                if result is not NotImplemented:
                    return result
        if node.target is torch.ops.higher_order.cond:
            condition, *names, operands = args
            with self:
                condition = cast(condition, torch.bool)
            return self.add_cut(partial(emit_branch, names), [condition, *operands], expected or ())
        if isinstance(node.target, torch._ops.OpOverload) and collect_tensors(expected):
            with self:
                result = self._rewrite(node.target, list(args), kwargs, expected)
            return self._check_against_export(result, expected)
        if node.op == "call_function" and collect_tensors(expected):
            raise Unsupported("of control flow, only torch.cond is supported")
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            return None  # export has checked it
        if node.target is torch.ops.aten._local_scalar_dense.default:
            with self:
                return pointwise.extract_scalar(args[0], expected)
        if not isinstance(expected, torch.Tensor):
            return self.copy(node, args, kwargs, expected)
        _require_dtypes(expected)
        signed_value = self.copy(
            node,
            args,
            kwargs,
            self.create_fake_tensor(expected.shape, to_signed_dtype(expected.dtype)),
        )
        return self.create_alias(signed_value, expected.dtype)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim" or not any("Tensor" in str(r.type) for r in op._schema.returns):
            return op(*args, **kwargs or {})
        with self:
            return self._rewrite(op, list(args), kwargs or {}, None)

    def _rewrite(self, op: Any, args: list[Any], kwargs: dict[str, Any], expected: Any) -> Any:
        if op._schema.is_mutable:
            raise Unsupported(f"its decomposition changes a tensor in place, with {op}")
        _require_dtypes(expected)
        rule = _RULES.get(op) or _RULES.get(op.overloadpacket) or _RULES.get(op._schema.name)
        if rule is None and op not in PRIMITIVES:
            return self._decompose(op, args, kwargs)
        expected = self.infer(op, args, kwargs) if expected is None else expected
        if all(map(is_empty, collect_tensors(expected))):
            return pytree.tree_map_only(
                torch.Tensor, lambda t: create_full(t.shape, 0, t.dtype), expected
            )
        operands = bind_arguments(op, args, kwargs)
        result = rule(expected, *operands) if rule else emit_primitive(op, *operands)
        return self._decompose(op, args, kwargs) if result is NotImplemented else result

    def _decompose(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported("it draws random numbers")
        # A prim's ATen form may decompose into that prim again.
        decompose = decomposition_table.get(op) or getattr(op, "impl_aten", op.decompose)
        result = NotImplemented
        if op not in self._decomposing:
            self._decomposing.append(op)
            result = decompose(*args, **kwargs)
            self._decomposing.pop()
        if result is NotImplemented:
            raise Unsupported(f"there is no lowering of {op} for these operands")
        return result

    def _check_against_export(self, result: Any, expected: Any) -> Any:
        """Checks `result` against the exported `expected`, whose symbolic sizes it adopts."""
        if isinstance(expected, list | tuple):
            return [
                self._check_against_export(*pair) for pair in zip(result, expected, strict=True)
            ]
        if expected is None:
            return None
        sizes = zip(result.shape, expected.shape, strict=True)
        static = [(a, b) for a, b in sizes if isinstance(a, int) and isinstance(b, int)]
        if result.dtype != expected.dtype or any(a != b for a, b in static):
            raise Unsupported(f"it gives {result.dtype} {list(result.shape)}, unlike in PyTorch")
        return self.create_alias(result, expected.dtype, expected.shape)


def _require_dtypes(values: Any) -> None:
    for tensor in collect_tensors(values):
        if tensor.dtype not in DTYPES:
            raise Unsupported(f"{tensor.dtype} is not supported")
