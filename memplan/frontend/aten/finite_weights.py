"""Finds the transposed convolutions whose weights are constant and finite."""

# pyright: reportMissingImports=false

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from memplan.analysis.graphs import walk_reachable
from memplan.frontend.aten.primitives import aten

_CONVOLUTIONS = aten.convolution, aten._convolution
_TRANSPOSED_ARGUMENT = 6
_TRANSPOSED_CONVOLUTIONS = aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d


def find_finite_weights(graph: Graph, constants: Mapping[Node, Any]) -> set[Node]:
    """The weights that are computed from `constants` alone, and have no infinity and no NaN."""
    finite_weights = set[Node]()
    for node in filter(_is_transposed_convolution, graph.nodes):
        weight: Any = node.args[1]
        value = _evaluate_node(weight, constants)
        if value is not None and value.isfinite().all():
            finite_weights.add(weight)
    return finite_weights


def _is_transposed_convolution(node: Node) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _CONVOLUTIONS:
        return bool(node.args[_TRANSPOSED_ARGUMENT])
    return packet in _TRANSPOSED_CONVOLUTIONS


def _evaluate_node(root: Node, constants: Mapping[Node, Any]) -> Any:
    """None if `root` depends on an input, on state or on a custom operator."""
    dependencies = sorted(walk_reachable([root], lambda node: node.all_input_nodes))
    if not all(node in constants or _is_evaluable(node) for node in dependencies):
        return None
    values = dict(constants)
    with torch.no_grad():
        for node in dependencies:
            if node not in constants:
                function: Any = node.target
                arguments: Any = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = function(*arguments[0], **arguments[1])
    return values[root]


def _is_evaluable(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags
        return node.target.namespace in ("aten", "prims", "quantized_decomposed") and not is_random
    return node.target is operator.getitem
