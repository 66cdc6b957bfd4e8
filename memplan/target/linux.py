"""Reads the host CPU's features and cache sizes from Linux, and maps LLVM features to its flags."""

import re
from pathlib import Path

_CACHE_DIRECTORY = Path("/sys/devices/system/cpu/cpu0/cache")


def _map_to_same_names(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# The flags are those of the kernel's arch/x86/include/asm/cpufeatures.h and
# arch/arm64/kernel/cpuinfo.c. The set is closed under LLVM's implications between features.
FEATURE_FLAGS = {
    "x86_64": {
        **_map_to_same_names("sse sse2 ssse3 sse4a popcnt movbe bmi2 tbm gfni"),
        **_map_to_same_names("avx avx2 f16c fma fma4 xop"),
        **_map_to_same_names("avx512f avx512cd avx512bw avx512dq avx512vl avx512ifma avx512vbmi"),
        **{"sse3": "pni", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "lzcnt": "abm"},
        **{"prfchw": "3dnowprefetch", "avxvnni": "avx_vnni"},
        **{
            f"avx512{suffix}": f"avx512_{suffix}"
            for suffix in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")
        },
    },
    "aarch64": {
        **_map_to_same_names("i8mm sve sve2 cssc mops"),
        **{"fp-armv8": "fp", "neon": "asimd", "lse": "atomics", "rcpc": "lrcpc"},
        **{"rdm": "asimdrdm", "dotprod": "asimddp", "fullfp16": "asimdhp", "fp16fml": "asimdfhm"},
    },
}
"""By architecture, the flag in /proc/cpuinfo for each LLVM feature that generated code may use.

LLVM gets these features and no others, so the loader can check all that the code needs.
"""


def read_cpuinfo() -> str:
    """Returns the entry of the first core in /proc/cpuinfo."""
    with Path("/proc/cpuinfo").open() as lines:
        return "".join(iter(lambda: lines.readline().lstrip("\n"), ""))


def parse_flags(cpuinfo: str) -> set[str]:
    match = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", cpuinfo)
    return set(match[1].split()) if match else set()


def read_cache_sizes() -> dict[int, int]:
    """Returns the bytes of data cache at each level that sysfs describes."""
    directories = sorted(path.parent for path in _CACHE_DIRECTORY.glob("index*/size"))
    return {
        int((path / "level").read_text()): int((path / "size").read_text().rstrip("K\n")) << 10
        for path in directories
        if (path / "type").read_text().strip() != "Instruction"
    }
