"""Target triples, and the floating-point hardware that code for each may use by default."""

import re
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from memplan.errors import MemplanError

# All are little-endian, as the weights are.
_ARCHITECTURES = ("x86_64", "i386", "aarch64", "arm", "thumb", "riscv32", "riscv64")

# Each disables the FPU and the vector unit. LLVM also disables the features that imply these.
_ARM_NO_FPU = "-fpregs,-fp16,-d32"
_RISCV_NO_FPU = "-f,-zve32x,-zvl32b"

# The minimal FPU of each Arm architecture. The other M profiles have none.
_ARM_FPUS = {
    r"v7e-?m": "+vfp4d16sp",
    r"v8(\.1)?-?m\.main": "+fp-armv8d16sp",
    r"v7-?r": "+vfp3d16sp",
    r"v8-?r": "+fp-armv8d16sp",
    r"v[\d.]+s?-?m": "",
    r"v7": f"{_ARM_NO_FPU},+vfp3d16",
    r"": "+vfp2",
}

# LLVM assumes the largest FPU of each CPU. These entries reduce it to the smallest configuration.
_ARM_OPTIONAL_FPU_FEATURES = {
    **dict.fromkeys(("cortex-m7", "cortex-r5", "cortex-r7", "cortex-r8"), "-fpregs64"),
    **dict.fromkeys(("cortex-r52", "cortex-r52plus"), "-fpregs64,-d32"),
    **dict.fromkeys(("cortex-m52", "star-mc3"), "-mve.fp,-fp64"),
    **dict.fromkeys(("cortex-m55", "cortex-m85"), "-mve.fp"),
    **dict.fromkeys(("cortex-a5", "cortex-a7", "cortex-a9"), "-d32"),
}

FLOAT_PROBE = """
define float @second(float %a, float %b) { ret float %b }
define double @sum(double %a, double %b) { %sum = fadd double %a, %b
ret double %sum }
"""

DOT_PRODUCT_PROBE = """
define i32 @bytes(ptr %p, ptr %q) {
  %a = load <16 x i8>, ptr %p
  %b = load <16 x i8>, ptr %q
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
define i32 @halves(i32 %a, i32 %b) {
  %x = and i32 %a, 16711935
  ret i32 %x
}
"""
INTEGER_UNIT_BY_MNEMONIC = {"vmlav": "helium", "uxtb16": "dsp"}
"""The integer unit that each instruction indicates in the assembly of `DOT_PRODUCT_PROBE`."""


@dataclass(frozen=True)
class FloatUnit:
    """An FPU that an ABI requires. Without it, LLVM silently emits code that is incompatible with
    the C library.
    """

    features: str
    """The LLVM features that enable the FPU on a generic CPU."""
    instruction: str
    """A regular expression that matches the assembly of `FLOAT_PROBE` if the FPU is enabled."""
    remedy: str


def normalize_triple(triple: str) -> str:
    """Validates `triple` and returns it with a vendor field. LLVM reads the fields by position, and
    would otherwise miss the ABI.
    """
    parts = llvm.get_triple_parts(triple) if re.fullmatch(r"[\w.-]+", triple, re.ASCII) else None
    if parts is None or parts.Arch not in _ARCHITECTURES:
        raise MemplanError(
            f"expected a target triple for one of {', '.join(_ARCHITECTURES)}, "
            f"such as aarch64-linux-gnu, got {triple!r}"
        )
    fields = triple.split("-")
    if len(fields) < 4 and parts.Vendor == "unknown" and fields[1:2] != ["unknown"]:
        fields.insert(1, "unknown")
    if parts.OS in ("linux", "windows") and fields[2:3] != [parts.OS]:  # as in x86_64-w64-mingw32
        fields[1:] = parts.Vendor, parts.OS, parts.Env
    normalized = "-".join(fields)
    if parts.Arch in ("arm", "thumb") and llvm.get_object_format(normalized) != "ELF":
        raise MemplanError(f"expected a target triple with ELF for 32-bit Arm, got {triple!r}")
    return normalized


@cache  # an LLVM call blocks while another thread compiles
def is_bare_metal(triple: str) -> bool:
    return llvm.get_triple_parts(triple).OS in ("none", "unknown")


def get_required_float_unit(triple: str) -> FloatUnit | None:
    """Returns the FPU that code for `triple` requires, or None for a soft-float ABI."""
    parts = llvm.get_triple_parts(triple)
    if parts.Arch in ("arm", "thumb") and "eabihf" in parts.Env:
        version = triple.partition("-")[0]
        features = next(fpu for name, fpu in _ARM_FPUS.items() if re.search(name, version))
        remedy = "passes floats in the registers of an FPU: name a CPU with one, or drop the `hf`"
        return FloatUnit(features, r"\tv(mov|orr)", remedy)
    if parts.Arch.startswith("riscv") and not is_bare_metal(triple):
        remedy = "passes floats in the registers of the D extension: name a CPU with it"
        return FloatUnit("+m,+a,+f,+d,+c", r"\tfadd\.d", remedy)
    if parts.Arch == "i386":
        remedy = "needs SSE2, since the x87 does not round to f32: name a CPU with it"
        return FloatUnit("+sse2,+cmov", r"addsd", remedy)
    if parts.Arch == "x86_64":
        return FloatUnit("", r"addsd", "passes floats in the registers of SSE2: keep it enabled")
    if parts.Arch == "aarch64":
        return FloatUnit("", r"\tfadd", "passes floats in the registers of an FPU: keep it enabled")
    return None


def get_default_features(triple: str, cpu: str) -> str:
    """Returns the LLVM features that restrict or extend `cpu` to the FPU that `triple` implies.

    Under a soft-float ABI the FPU may be absent or disabled, and so may Helium, which shares its
    registers and its enable bit.
    """
    architecture, float_unit = llvm.get_triple_parts(triple).Arch, get_required_float_unit(triple)
    if float_unit is None:
        return _RISCV_NO_FPU if architecture.startswith("riscv") else _ARM_NO_FPU
    if cpu in ("", "generic", "generic-rv32", "generic-rv64"):
        return float_unit.features
    return _ARM_OPTIONAL_FPU_FEATURES.get(cpu, "") if architecture in ("arm", "thumb") else ""
