"""Resolves a CPU name and `--features` to the LLVM features that code is compiled with."""

import re
import sys
from collections.abc import Collection
from typing import Any

import llvmlite.binding as llvm

from memplan.codegen import backend
from memplan.codegen.cross import (
    DOT_PRODUCT_PROBE,
    FLOAT_PROBE,
    INTEGER_UNIT_BY_MNEMONIC,
    get_default_features,
    get_required_float_unit,
    is_bare_metal,
)
from memplan.errors import MemplanError
from memplan.target import linux

X86_ARCHITECTURES = ("x86_64", "i386")
BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}
"""On these architectures code is compiled for the baseline CPU with the features of
`linux.FEATURE_FLAGS`, and the named CPU only selects the tuning."""


def get_machine_settings(triple: str, cpu: str, features: str) -> dict[str, Any]:
    """Returns the arguments of llvmlite's `create_target_machine`."""
    bare_metal = is_bare_metal(triple)
    # The default model of RV64 cannot reach 0x80000000, where most boards have their memory.
    needs_medium_model = bare_metal and triple.startswith("riscv64")
    return {
        "cpu": cpu,
        "features": features,
        "reloc": "static" if bare_metal else "pic",
        "codemodel": "medium" if needs_medium_model else "default",
    }


def resolve_host_features(triple: str, cpu: str, requested_features: str) -> str:
    """As `resolve_features`, from the features that this machine has enabled."""
    architecture, detected = llvm.get_triple_parts(triple).Arch, llvm.get_host_cpu_features()
    if architecture in BASELINE_CPUS:
        feature_flags = linux.FEATURE_FLAGS[architecture]
        if sys.platform == "linux":
            flags = linux.parse_flags(linux.read_cpuinfo())
            names = {name for name, flag in feature_flags.items() if flag in flags}
        else:
            names = _probe_features(triple, cpu, "", feature_flags)
        # LLVM detects few features on AArch64. On x86 it sees those that an emulator hides.
        features = ",".join(f"+{name}" for name in sorted(names) if detected.get(name, True))
    else:
        features = detected.flatten()
    if not requested_features:
        return features
    return _apply_features(
        triple, BASELINE_CPUS.get(architecture, cpu), features, requested_features
    )


def resolve_features(triple: str, cpu: str, requested_features: str) -> str:
    """Returns the feature string for `cpu`, with `requested_features` applied last.

    It has `+NAME` for a feature of `linux.FEATURE_FLAGS` if and only if that feature is enabled.
    """
    if not re.fullmatch(r"[\w.+-]*", cpu, re.ASCII) or cpu == "help":
        raise MemplanError(f"expected the LLVM name of a CPU for {triple}, got {cpu!r}")
    return _apply_features(triple, cpu, get_default_features(triple, cpu), requested_features)


def select_integer_unit(triple: str, cpu: str, features: str) -> str:
    """Returns a key of `INTEGER_UNITS`. For Arm, it follows from the assembly of a dot product."""
    architecture, entries = llvm.get_triple_parts(triple).Arch, features.split(",")
    if architecture in X86_ARCHITECTURES:
        if "+avx512bw" in entries:
            return "avx512vnni" if "+avx512vnni" in entries else "avx512"
        return next((unit for unit in ("avxvnni", "avx2") if f"+{unit}" in entries), "sse2")
    if architecture == "aarch64":
        return "dotprod" if "+dotprod" in entries else "" if "+neon" in entries else "scalar"
    assembly = _compile_probe(DOT_PRODUCT_PROBE, triple, cpu, features)
    return next(
        (
            unit
            for mnemonic, unit in INTEGER_UNIT_BY_MNEMONIC.items()
            if f"\t{mnemonic}" in assembly
        ),
        "scalar",
    )


def get_vector_registers(architecture: str, features: str) -> tuple[int, int]:
    """Returns the bytes in a vector register, and the number of registers."""
    entries = features.split(",")
    if architecture in X86_ARCHITECTURES:
        if "+avx512f" in entries:
            return 64, 32
        return (32 if "+avx" in entries else 16), 16
    return (16, 32) if architecture == "aarch64" and "+neon" in entries else (4, 16)


def _apply_features(triple: str, cpu: str, default_features: str, requested_features: str) -> str:
    requested_entries = requested_features.split(",") if requested_features else []
    for entry in requested_entries:
        if not re.fullmatch(r"[+-]\w[\w.-]*", entry, re.ASCII) or entry in ("+help", "+cpuhelp"):
            raise MemplanError(
                "expected --features to be a comma-separated list of +NAME and -NAME, "
                f"such as +fp64,-dsp, got {entry!r} in {requested_features!r}"
            )
    entries = [*filter(None, default_features.split(",")), *requested_entries]
    architecture = llvm.get_triple_parts(triple).Arch
    names = linux.FEATURE_FLAGS.get("x86_64" if architecture == "i386" else architecture, {})
    enabled_names = _probe_features(triple, cpu, ",".join(entries), names)
    other_entries = [entry for entry in entries if entry[0] == "-" or entry[1:] not in names]
    return ",".join([*other_entries, *(f"+{name}" for name in sorted(enabled_names))])


def _probe_features(triple: str, cpu: str, features: str, names: Collection[str]) -> set[str]:
    """Returns those of `names` that are enabled, and checks the FPU that the ABI requires.

    llvmlite cannot list a CPU's features. But LLVM inlines a function with one additional feature
    only if the caller has that feature already.
    """
    prefix = f"{features}," if features else ""
    callees = "".join(
        f'define internal void @disabled{index}(ptr %p) "target-features"="{prefix}+{name}" '
        "{ store volatile i8 0, ptr %p\nret void }\n"
        for index, name in enumerate(names)
    )
    calls = "".join(f"call void @disabled{index}(ptr %p)\n" for index in range(len(names)))
    text = f"{FLOAT_PROBE}{callees}define void @probe(ptr %p) {{\n{calls}ret void }}"
    assembly = _compile_probe(text, triple, cpu, features)
    float_unit = get_required_float_unit(triple)
    if float_unit and not re.search(float_unit.instruction, assembly):
        subject = (cpu or "the general CPU") + (f" with {features}" if features else "")
        raise MemplanError(f"{subject} does not suit {triple}, which {float_unit.remedy}")
    disabled_indices = set(map(int, re.findall(r"disabled(\d+)", assembly)))
    return {name for index, name in enumerate(names) if index not in disabled_indices}


def _compile_probe(text: str, triple: str, cpu: str, features: str) -> str:
    """Returns the assembly of `text`. An error names the argument that LLVM rejects."""
    settings = get_machine_settings(triple, cpu, features)
    try:
        return backend.compile_in_subprocess([text], triple, settings, True).code.decode()
    except backend.BackendError as error:
        if match := re.match(r"'(.*)' is not a recognized feature", str(error)):
            raise MemplanError(
                f"expected --features to name features that LLVM has for {triple}, got "
                f"{match[1]!r}: `llc -mtriple={triple} -mattr=help` lists them"
            ) from None
        if features and _can_compile(triple, cpu):
            problem = f"expected --features that LLVM can use on {triple}, got {features!r}"
        elif cpu:
            problem = f"expected the LLVM name of a CPU for {triple}, got {cpu!r}"
        else:
            problem = f"expected a target triple that LLVM knows, got {triple!r}"
        raise MemplanError(f"{problem}: {error}") from None


def _can_compile(triple: str, cpu: str) -> bool:
    """Returns whether LLVM accepts `triple` and `cpu` without any features."""
    try:
        backend.compile_in_subprocess(
            [FLOAT_PROBE], triple, get_machine_settings(triple, cpu, ""), True
        )
    except backend.BackendError:
        return False
    return True
