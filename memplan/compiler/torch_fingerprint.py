"""Hashes a PyTorch `ExportedProgram` for the compile cache's key."""

# pyright: reportMissingImports=false

import hashlib
import struct
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from memplan.frontend.torch_results import get_result_names

_TORCH_NAMESPACES = ("aten", "prim", "prims", "quantized_decomposed")
"""Their operators are defined by PyTorch's version. A custom operator's body cannot be hashed."""
_TORCH_PACKAGES = ("torch", "torch_mlir", "_operator", "builtins", "math")
_LITERALS = (
    *(type(None), bool, int, str, complex),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def describe_program(program: Any) -> bytes:
    """Returns a digest of `program` without its weights.

    Raises `TypeError` if compiling it could trace the user's code, which cannot be hashed.
    """
    for operator, decomposition in decomposition_table.items():
        if getattr(operator, "namespace", None) in _TORCH_NAMESPACES:
            _require_torch_function(decomposition)
    graphs = [
        (name, [_describe_node(node) for node in module.graph.nodes])
        for name, module in program.graph_module.named_modules()
        if isinstance(module, GraphModule)
    ]
    signature = program.graph_signature, program.range_constraints, get_result_names(program)
    return hashlib.sha256(ascii((graphs, signature, _get_global_settings())).encode()).digest()


def _describe_node(node: Node) -> Any:
    target: Any = node.target
    if node.op == "get_attr":
        attribute = node.graph.owning_module.get_submodule(target)  # pyright: ignore[reportOptionalMemberAccess]
        if not isinstance(attribute, GraphModule):
            raise TypeError(f"cannot hash the attribute {target}")
    elif isinstance(target, torch._ops.OpOverload):
        if target.namespace not in _TORCH_NAMESPACES:
            raise TypeError(f"cannot hash the custom operator {target}")
    elif node.op not in ("placeholder", "output"):
        _require_torch_function(target)
        target = target.__module__, target.__name__
    values = map_aggregate((node.args, node.kwargs, node.meta.get("val")), _describe_value)
    module_paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return node.op, node.name, str(target), values, module_paths


def _describe_value(value: Any) -> Any:
    if isinstance(value, Node):
        return "node", value.name
    if isinstance(value, torch._subclasses.FakeTensor):
        layout = (*value.shape, *value.stride(), value.storage_offset())
        return value.dtype, value.device, [*map(_describe_value, layout)]
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return str(value), value.node.hint
    if isinstance(value, float):
        return struct.pack("d", value)
    if isinstance(value, _LITERALS):
        return value
    raise TypeError(f"cannot hash a {type(value).__name__}")


def _require_torch_function(function: Any) -> None:
    function = getattr(function, "func", function)  # of a `functools.partial`
    if str(function.__module__).partition(".")[0] not in _TORCH_PACKAGES:
        raise TypeError(f"cannot hash the function {function}")


def _get_global_settings() -> Any:
    """Returns PyTorch's global settings that affect decompositions."""
    backend = torch.backends.cuda  # these switches also apply to the CPU
    return (
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        backend.flash_sdp_enabled(),
        backend.math_sdp_enabled(),
        backend.fp16_bf16_reduction_math_sdp_allowed(),
    )
