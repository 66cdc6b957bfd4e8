"""Builds the `Target` for a processor, and compiles LLVM modules to object files for it."""

import re
from collections.abc import Callable, Mapping
from functools import cache, partial

import llvmlite.binding as llvm

from memplan.codegen import backend, stack
from memplan.codegen.cross import is_bare_metal
from memplan.codegen.features import (
    BASELINE_CPUS,
    get_machine_settings,
    get_vector_registers,
    resolve_features,
    resolve_host_features,
    select_integer_unit,
)
from memplan.codegen.support import select_support_modules
from memplan.errors import MemplanError
from memplan.target import Target, linux


@cache
def resolve_target(cpu: str | None = None, triple: str | None = None, features: str = "") -> Target:
    """Returns the target for `cpu` and `triple`: the host by default, or the generic CPU of a
    `triple` without a `cpu`.

    `features` is an LLVM feature string, which overrides the defaults of `cpu` and `triple`.
    """
    is_host = cpu is None and triple is None
    triple = triple or llvm.get_process_triple()
    architecture = llvm.get_triple_parts(triple).Arch
    if is_host:
        cpu = str(llvm.get_host_cpu_name())
        features = resolve_host_features(triple, cpu, features)
    else:
        cpu = cpu or ("x86-64" if architecture == "x86_64" else "")
        features = resolve_features(triple, cpu, features)
    layout = str(
        backend.find_llvm_target(triple).create_target_machine(codemodel="default").target_data
    )
    pointer_bits = re.search(r"-p:(\d+)", layout)
    pointer_bytes = int(pointer_bits[1]) // 8 if pointer_bits else 8
    vector_bytes, registers = get_vector_registers(architecture, features)
    caches = linux.read_cache_sizes() if is_host else {}
    is_microcontroller = is_bare_metal(triple) and pointer_bytes == 4
    return Target(
        triple=triple,
        cpu=cpu,
        features=features,
        vector_bytes=vector_bytes,
        vector_registers=registers,
        l2_bytes=caches.get(2, Target.l2_bytes),
        pointer_bytes=pointer_bytes,
        integer_unit=select_integer_unit(triple, cpu, features),
        alignment=8 if is_microcontroller else Target.alignment,
        has_data_cache=not is_microcontroller,
        has_scarce_memory=is_microcontroller,
    )


def list_instruction_sets(target: Target) -> list[str]:
    """Returns the features that code for `target` may use, on x86-64 and AArch64."""
    return sorted(entry[1:] for entry in target.features.split(",") if entry[:1] == "+")


def require_runnable(target: Target) -> None:
    """Raises if the host lacks a feature of `target`. The loader checks again, without LLVM."""
    host = resolve_target()
    if missing := [
        feature
        for feature in list_instruction_sets(target)
        if feature not in list_instruction_sets(host)
    ]:
        raise MemplanError(
            f"code for {target.cpu} cannot run on this {host.cpu}, which lacks {', '.join(missing)}"
        )


def compile_to_object(
    text: str, target: Target, optimization_level: backend.OptimizationLevel = "full"
) -> bytes:
    """Optimizes and compiles the LLVM module `text`, in a subprocess unless `target` is the
    host.
    """
    texts = [text, *select_support_modules(text, target)]
    if target != resolve_target():
        return _run_backend(backend.compile_in_subprocess, texts, target, optimization_level).code
    return _run_backend(backend.compile_modules, texts, target, optimization_level)


def compile_with_stack_bound(
    text: str,
    target: Target,
    indirect_callees: Mapping[str, list[str]],
    user_functions: Mapping[str, int],
) -> tuple[bytes, int | None]:
    """Compiles the LLVM module `text` in a subprocess, and returns the object file and the result
    of `stack.compute_stack_bound`.

    `indirect_callees` maps a function to those that it calls through pointers, and `user_functions`
    gives the parameter count of each function that the user defines.
    """
    texts = [
        _add_function_attributes(module_text, stack.FUNCTION_ATTRIBUTES)
        for module_text in (text, *select_support_modules(text, target))
    ]
    compile_texts = partial(backend.compile_in_subprocess, llvm_options=stack.LLVM_OPTIONS)
    code, calls, diagnostics = _run_backend(compile_texts, texts, target)
    calls = {name: callees + indirect_callees.get(name, []) for name, callees in calls.items()}
    return code, stack.compute_stack_bound(code, diagnostics, calls, user_functions, target.triple)


def _run_backend[Product](
    compile_texts: Callable[..., Product],
    texts: list[str],
    target: Target,
    optimization_level: backend.OptimizationLevel = "full",
) -> Product:
    """Calls `compile_texts` on `texts` with the settings of `target`, and reports a failure as a
    `MemplanError`.
    """
    baseline_cpu = _get_baseline_cpu(target.triple)
    if baseline_cpu and target.cpu:
        texts = [_add_function_attributes(text, f'"tune-cpu"="{target.cpu}"') for text in texts]
    settings = get_machine_settings(target.triple, baseline_cpu or target.cpu, target.features)
    try:
        return compile_texts(texts, target.triple, settings, False, optimization_level)
    except backend.BackendError as error:
        machine = f"{target.triple} ({target.cpu or 'any CPU'})"
        raise MemplanError(f"LLVM cannot compile this program for {machine}: {error}") from None


@cache  # an LLVM call blocks while another thread compiles
def _get_baseline_cpu(triple: str) -> str | None:
    return BASELINE_CPUS.get(llvm.get_triple_parts(triple).Arch)


def _add_function_attributes(text: str, attributes: str) -> str:
    """Adds `attributes` to each function that the LLVM module `text` defines."""
    return re.sub(r"(?s)(\ndefine .*?)\s\{(?=\n)", rf"\1 {attributes} {{", f"\n{text}")
