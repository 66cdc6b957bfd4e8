"""Compiles textual LLVM IR to machine code, in this process or in a subprocess.

LLVM aborts its process on input that it cannot compile, which a subprocess turns into a reportable
error. The subprocess runs this file as a script, so it imports nothing from memplan.
"""

import pickle
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import llvmlite.binding as llvm

_DIAGNOSTIC_BOILERPLATE_PATTERN = r"^(LLVM ERROR|.*\berror): |^.*: (?=Assertion)| \(ignoring .*"
_FRAME_REPORT_PATTERN = r"stack frame size|^(remark|Function|Offset): |^\s*$"

OptimizationLevel = Literal["full", "light", "none"]
"""The LLVM optimization level. "light" halves the compile time, and suits kernels but not a
program's own loops. "none" is LLVM's -O0, and takes a fifth of the time of "light".
"""


class BackendError(Exception):
    """A compilation failure whose message is LLVM's diagnostic."""


# Initialized once, at import, since these calls write to a registry that compiling threads read.
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def find_llvm_target(triple: str) -> llvm.Target:
    return llvm.Target.from_triple(triple)


def compile_modules(
    texts: Sequence[str],
    triple: str,
    settings: Mapping[str, Any],
    assembly: bool = False,
    optimization_level: OptimizationLevel = "full",
    calls: dict[str, list[str]] | None = None,
) -> bytes:
    """Links, optimizes and compiles the LLVM modules `texts`. Returns an object file, or assembly
    text if `assembly` is set.

    `settings` are the arguments of `create_target_machine`. `calls` is filled with the symbols that
    each function references after optimization.
    """
    machine = find_llvm_target(triple).create_target_machine(
        **settings, opt=0 if optimization_level == "none" else 2
    )
    # A separate context lets threads compile concurrently, and frees the types afterwards.
    context = llvm.create_context()
    with llvm.parse_assembly(texts[0], context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        for text in texts[1:]:
            module.link_in(llvm.parse_assembly(text, context))
        module.verify()
        # Kernels are already vectorized and unrolled.
        tuning = llvm.create_pipeline_tuning_options(1)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, tuning)
        manager = (
            passes.getModulePassManager()
            if optimization_level == "full"
            else _create_minimal_pass_manager(optimization_level)
        )
        manager.run(module, passes)
        if calls is not None:
            for function in (
                function for function in module.functions if not function.is_declaration
            ):
                body = str(function).partition("{\n")[2]
                calls[function.name] = [
                    a or b for a, b in re.findall(r'@(?:"([^"]*)"|([\w.$-]+))', body)
                ]
        return machine.emit_assembly(module).encode() if assembly else machine.emit_object(module)


def _create_minimal_pass_manager(optimization_level: OptimizationLevel) -> llvm.ModulePassManager:
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_simplify_cfg_pass()
    if optimization_level == "light":
        manager.add_instruction_combine_pass()
    return manager


class CompilationResult(NamedTuple):
    """The code, the symbols that each function references, and LLVM's diagnostics."""

    code: bytes
    calls: dict[str, list[str]]
    warnings: str


def compile_in_subprocess(*arguments: Any, llvm_options: Sequence[str] = ()) -> CompilationResult:
    """Runs `compile_modules(*arguments)` in a subprocess, and raises `BackendError` if it fails or
    if LLVM ignores a CPU, a feature or an ABI.

    `llvm_options` are LLVM's command-line options, which apply to a whole process.
    """
    command = [sys.executable, "-P", __file__, *llvm_options]
    child = subprocess.run(command, input=pickle.dumps(arguments), capture_output=True, check=False)
    diagnostics = child.stderr.decode(errors="replace").strip()
    if child.returncode or "(ignoring " in diagnostics:
        causes = (
            line for line in diagnostics.splitlines() if not re.search(_FRAME_REPORT_PATTERN, line)
        )
        first_cause = re.sub(_DIAGNOSTIC_BOILERPLATE_PATTERN, "", next(causes, ""))
        raise BackendError(
            first_cause or f"the LLVM subprocess ended with status {child.returncode}"
        )
    return CompilationResult(*pickle.loads(child.stdout), warnings=diagnostics)


if __name__ == "__main__":
    for option in sys.argv[1:]:
        llvm.set_option("", option)
    try:
        referenced_symbols: dict[str, list[str]] = {}
        pickle.dump(
            (
                compile_modules(*pickle.load(sys.stdin.buffer), calls=referenced_symbols),
                referenced_symbols,
            ),
            sys.stdout.buffer,
        )
    except RuntimeError as error:
        sys.exit(" ".join(str(error).split()))
