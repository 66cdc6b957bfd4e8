"""Converts a torch dialect graph to linalg on tensors with torch-mlir.

torch-mlir aborts on some models, so it runs in a child process. Only the graph is transferred: the
weights are function arguments, and remain in this process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp, UnregisteredOp

from memplan.dialects.locations import format_location
from memplan.dialects.standard.parser import ModuleParser
from memplan.dialects.verification import verify
from memplan.errors import MemplanError
from memplan.frontend.mlir import create_context


def run_child(graph: bytes) -> subprocess.CompletedProcess[bytes]:
    """Runs `conversion_child` on `graph`, which is MLIR text, and captures its output."""
    command = [sys.executable, "-P", "-m", "memplan.frontend.conversion_child"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, input=graph, capture_output=True, env=environment)


def parse_child_output(
    child: subprocess.CompletedProcess[bytes], name: str, operators: Mapping[str, str]
) -> ModuleOp:
    """Returns the verified module that the finished `child` printed, or raises its error.

    `operators` maps a location to the name of the PyTorch operator there, for error messages.
    """
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MemplanError(
            f"the importer crashed on this model: {last_line or child.returncode}", name
        )
    response = json.loads(child.stdout)

    def create_import_error(problem: str, location: str | None) -> MemplanError:
        location = location if location in operators else None
        subject = f"the operator {operators[location]}" if location else "the model"
        return MemplanError(f"{subject} cannot be imported: {problem}", location or name)

    if "error" in response:
        raise create_import_error(response["error"], response["place"])
    context = create_context(allow_unregistered=True)
    module = ModuleParser(context, response["mlir"], name, generated=True).read()
    for op in module.walk():
        if isinstance(op, UnregisteredOp):
            raise create_import_error(
                f"it becomes the unsupported op {op.op_name.data}", format_location(op)
            )
    verify(module)
    return module
