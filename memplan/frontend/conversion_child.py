"""The child process of `conversion`: reads a graph on stdin, and writes JSON to stdout."""

import json
import re
import sys
from importlib import import_module
from typing import Any

# These modules are compiled or generated, and have no type information.
ir: Any = import_module("torch_mlir.ir")
torch_dialect: Any = import_module("torch_mlir.dialects.torch")
passmanager: Any = import_module("torch_mlir.passmanager")

_TO_TORCH = (
    "func.func(torch-match-quantized-custom-ops),torchdynamo-export-to-torch-backend-pipeline"
)
_SIZES = re.compile(r"!torch\.vtensor<\[(?P<sizes>.*?)\](?P<rest>.*)")
_TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline,symbol-dce"


def _run_passes(module: Any, passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({passes})", module.context).run(module.operation)


def _flatten_before_view(op: Any) -> Any:
    """Inserts a flatten before `op` if it is a view that merges dynamic dimensions.

    Otherwise torch-mlir assumes that all but one of these dimensions are 1.
    """
    is_view = op.name == "torch.aten.view"
    source = _SIZES.fullmatch(str(op.operands[0].type)) if is_view else None
    sizes = source["sizes"].split(",") if source else []
    dynamic = [axis for axis, size in enumerate(sizes) if size == "?"]
    if source and len(dynamic) > 1 and str(op.result.type).count("?") == 1:
        sizes[dynamic[0] : dynamic[-1] + 1] = ["?"]
        with op.context, op.location, ir.InsertionPoint(op):
            merged = ir.Type.parse(f"!torch.vtensor<[{','.join(sizes)}]{source['rest']}")
            axis_range = [torch_dialect.ConstantIntOp(axis) for axis in (dynamic[0], dynamic[-1])]
            op.operands[0] = torch_dialect.AtenFlattenUsingIntsOp(
                merged, op.operands[0], *axis_range
            ).result
    return ir.WalkResult.ADVANCE


def create_torch_context() -> Any:
    context = ir.Context()
    context.enable_multithreading(False)
    torch_dialect.register_dialect(context)
    return context


def _convert(graph: bytes) -> dict[str, Any]:
    """Lowers `graph` to linalg. Returns `{"mlir": text}`, or an error and its location."""
    context = create_torch_context()
    try:
        module = ir.Module.parse(graph, context)
        _run_passes(module, _TO_TORCH)
        module.operation.walk(_flatten_before_view)
        _run_passes(module, _TO_LINALG)
    except Exception as error:
        if diagnostics := getattr(error, "error_diagnostics", None):
            first = diagnostics[0]
            return {
                "error": _summarize_error(first.message),
                "place": _find_location_name(first.location),
            }
        return {"error": _summarize_error(str(error)), "place": None}
    # The generic form can be parsed even if it contains unregistered ops.
    return {"mlir": module.operation.get_asm(enable_debug_info=True, print_generic_op_form=True)}


def _find_location_name(location: Any) -> str | None:
    location = ir.Location.from_attr(location.attr, location.context)  # downcasts to the subclass
    if isinstance(location, ir.FusedLoc):
        return _find_location_name(location.locations[0])
    if isinstance(location, ir.CallSiteLoc):
        return _find_location_name(location.caller)
    return location.name_str if isinstance(location, ir.NameLoc) else None


def _summarize_error(message: str) -> str:
    if message.startswith("failed to legalize"):  # the remainder quotes generated IR
        return "torch-mlir does not support it, or not with these attributes, types or shapes"
    return message.strip().partition("\n")[0][:300]


if __name__ == "__main__":
    json.dump(_convert(sys.stdin.buffer.read()), sys.stdout)
