"""Writing an FX graph by calling PyTorch's ops on fake tensors."""

# pyright: reportMissingImports=false

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

import sympy
import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils._sympy.functions import FloorDiv

from memplan.frontend.aten.cuts import Cut, Writer

SIGNED = {
    torch.uint8: torch.int8,
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
}
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZE_OPERATORS = {sympy.Add: operator.add, sympy.Mul: operator.mul, FloorDiv: operator.floordiv}


class Unsupported(Exception):
    """Raised with the reason why an op cannot be imported."""


class Rules(dict[Any, Callable[..., Any]]):
    """By op, or for all overloads by their packet or its qualified name.

    A rule takes a fake of the result, then every argument of the op's schema by position. It gives
    the result, or NotImplemented to have PyTorch's decomposition used.
    """

    def register_for(self, *ops: Any) -> Callable[[Any], Any]:
        def register(rule: Any) -> Any:
            self.update(dict.fromkeys(ops, rule))
            return rule

        return register


def collect_tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def bind_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    remaining = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in remaining)]


def get_recorder() -> Recorder:
    """Returns the active `Recorder`, to which the running rule writes."""
    mode = _get_current_dispatch_mode()
    assert isinstance(mode, Recorder)
    return mode


class Recorder(TorchDispatchMode):
    """Builds an FX graph, and maps each fake tensor and symbolic number to its node.

    All its tensors are contiguous, because the graph has value semantics and no strides.
    """

    def __init__(self, graph: Graph, fake_mode: Any) -> None:
        super().__init__()
        self.graph, self.place, self._fake_mode = graph, "", fake_mode
        self.cuts: list[Cut] = []
        self.finite_weights: list[torch.Tensor] = []
        """The weights of transposed convolutions that are known to have no infinity and no NaN."""
        self._tensors: dict[int, tuple[torch.Tensor, Node]] = {}
        self._models: dict[Any, Any] = {}
        self._numbers: dict[Any, Node] = {}
        self._sizes: dict[Any, tuple[Node, int, torch.SymInt]] = {}

    def infer(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The fake result of a call, which is not recorded."""
        sizes = self._fake_mode.shape_env
        outside = _pop_mode_temporarily() if _get_current_dispatch_mode() is self else nullcontext()
        with outside, sizes.suppress_guards() if sizes else nullcontext():
            return op(*args, **kwargs)

    def create_fake_tensor(self, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        """Returns a new fake tensor. Shape inference is slow, so it is cached by `shape` and
        `dtype`.
        """
        key = dtype, *(n.node.expr if isinstance(n, torch.SymInt) else n for n in shape)
        if key not in self._models:
            empty = torch.ops.aten.empty.memory_format
            self._models[key] = self.infer(empty, [shape], {"dtype": dtype})
        model = self._models[key]
        with no_dispatch():
            return FakeTensor(self._fake_mode, model.detach(), model.fake_device)

    def create_alias(
        self, tensor: torch.Tensor, dtype: torch.dtype, shape: Any = None
    ) -> torch.Tensor:
        """The same node, read as another integer type of its width."""
        if dtype == tensor.dtype and (shape is None or all(isinstance(n, int) for n in shape)):
            return tensor
        alias = self.create_fake_tensor(tensor.shape if shape is None else shape, dtype)
        return self._bind(alias, self._get_node(tensor))

    def record(self, op: Any, operands: Sequence[Any], result: Any = None) -> Any:
        """Adds a call. `operands` are by position, even where the schema wants a keyword."""
        named = list(zip(op._schema.arguments, operands))
        args = tuple(value for argument, value in named if not argument.kwarg_only)
        kwargs = {argument.name: value for argument, value in named if argument.kwarg_only}
        result = self.infer(op, args, kwargs) if result is None else result
        result = pytree.tree_map_only(
            torch.Tensor, lambda t: self.create_fake_tensor(t.shape, t.dtype), result
        )
        return self._bind(result, self._add("call_function", op, args, kwargs, result))

    def copy(self, node: Node, args: Any, kwargs: Any, value: Any) -> Any:
        return self._bind(value, self._add(node.op, node.target, args, kwargs, value))

    def add_cut(self, write: Writer, operands: Sequence[Any], like: Sequence[Any]) -> list[Any]:
        """Records an op that `write` emits later, and returns fake results with the types of
        `like`.
        """
        if not all(isinstance(value, (torch.Tensor, *_SYMBOLS)) for value in (*operands, *like)):
            raise Unsupported("expected only tensors and dynamic sizes as its operands and results")
        self.cuts.append(Cut(self.place, list(map(self._get_node, operands)), len(like), write))
        results = []
        for value in like:
            placeholder = self.create_fake_tensor(
                value.shape, SIGNED.get(value.dtype) or value.dtype
            )
            self._bind(
                placeholder,
                self._add("placeholder", f"cut{len(self.graph.nodes)}", (), {}, placeholder),
            )
            results.append(self.create_alias(placeholder, value.dtype))
        return results

    def drop_unused(self) -> None:
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users and node.meta["val"] is not None:
                self.graph.erase_node(node)

    def _add(self, kind: str, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        args, kwargs = map_aggregate((args, kwargs), self._get_node)
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta.update(val=value, place=self.place)
        return node

    def _bind(self, value: Any, node: Node) -> Any:
        if isinstance(value, list | tuple):
            for at, part in enumerate(value):
                self._bind(part, self._add("call_function", operator.getitem, (node, at), {}, part))
        elif isinstance(value, torch.Tensor):
            self._tensors[id(value)] = value, node
            for axis, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    self._sizes.setdefault(size.node.expr, (node, axis, size))
        elif isinstance(value, _SYMBOLS):
            self._numbers.setdefault(value.node.expr, node)
        return value

    def _get_node(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors:
                raise Unsupported("its decomposition makes a constant tensor")
            return self._tensors[id(value)][1]
        return (
            self._materialize_expression(value.node.expr) if isinstance(value, _SYMBOLS) else value
        )

    def _materialize_expression(self, expression: Any) -> Any:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression in self._numbers:
            return self._numbers[expression]
        if expression in self._sizes:
            node, axis, size = self._sizes[expression]
            result = self._add("call_function", torch.ops.aten.sym_size.int, (node, axis), {}, size)
        elif expression.func in _SIZE_OPERATORS:
            terms = map(self._materialize_expression, expression.args)
            result = reduce(lambda a, b: self._apply(_SIZE_OPERATORS[expression.func], a, b), terms)
        else:
            raise Unsupported("this form of it needs static sizes")
        return self._numbers.setdefault(expression, result)

    def _apply(self, function: Any, *terms: Any) -> Node:
        value = function(*(term.meta["val"] if isinstance(term, Node) else term for term in terms))
        return self._add("call_function", function, terms, {}, value)
