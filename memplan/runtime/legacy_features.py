"""The CPU features of a compiled file whose code was generated for all the features of its CPU.

Format version 3 has such files. On AArch64 they list too few features, and on x86-64 they may list
some that Linux does not report.
"""

import re
from collections.abc import Buffer

LEGACY_FLAGS = {
    "avx512vp2intersect": "avx512_vp2intersect",
    **{f"sve-{name}": f"sve{name}" for name in ("aes", "sha3", "sm4")},
}
"""The Linux flags of the features that only those files list."""

# Linux reports none of these. Each has only instructions with a three-byte VEX prefix in the opcode
# map 0F38. The patterns are of the prefix's last byte (W.vvvv.L.pp) and of the opcode.
_W0 = rb"[\x00-\x7f]"
_W0_WITHOUT_66 = b"[%s]" % re.escape(bytes(byte for byte in range(128) if byte & 3 != 1))
_VEX_INSTRUCTIONS = {
    "avxifma": rb"[\x80-\xff][\xb4\xb5]",
    "avxneconvert": _W0 + rb"[\x72\xb0\xb1]",
    "avxvnniint8": _W0_WITHOUT_66 + rb"[\x50\x51]",
    "avxvnniint16": _W0 + rb"[\xd2\xd3]",
}
_VEX_PREFIX = rb"\xc4[\x02\x22\x42\x62\x82\xa2\xc2\xe2]"

_V8_2 = "lse rdm fullfp16"
_V8_2_DOTPROD = f"{_V8_2} rcpc dotprod"
_V8_6 = f"{_V8_2_DOTPROD} fp16fml i8mm"
_AARCH64_CPUS_BY_FEATURES = {
    "rdm": "apple-a10 falkor",
    "lse rdm": "thunderx2t99",
    "lse rdm rcpc": "thunderx3t110",
    "lse rdm rcpc dotprod": "saphira",
    _V8_2: "apple-a11 carmel",
    f"{_V8_2} sve": "a64fx",
    f"{_V8_2} rcpc": "apple-a12 apple-s4 apple-s5",
    f"{_V8_2} dotprod": "exynos-m4 exynos-m5",
    f"{_V8_2} dotprod fp16fml": "tsv110",
    _V8_2_DOTPROD: """cortex-a55 cortex-a65 cortex-a65ae cortex-a75 cortex-a76 cortex-a76ae
        cortex-a77 cortex-a78 cortex-a78ae cortex-a78c cortex-x1 cortex-x1c neoverse-e1
        neoverse-n1""",
    f"{_V8_2_DOTPROD} i8mm": "ampere1 ampere1a",
    f"{_V8_2_DOTPROD} i8mm cssc": "ampere1b",
    f"{_V8_2_DOTPROD} fp16fml": """apple-a13 apple-a14 apple-m1 apple-s6 apple-s7 apple-s8
        cortex-r82 cortex-r82ae""",
    _V8_6: """apple-a15 apple-a16 apple-a17 apple-a18 apple-m2 apple-m3 apple-m4 apple-s9
        apple-s10 oryon-1""",
    f"{_V8_6} cssc": "apple-a19 apple-m5",
    f"{_V8_6} sve": "neoverse-512tvb neoverse-v1",
    f"{_V8_6} sve sve2": """cobalt-100 cortex-a320 cortex-a510 cortex-a520 cortex-a520ae
        cortex-a710 cortex-a715 cortex-a720 cortex-a720ae cortex-a725 cortex-x2 cortex-x3 cortex-x4
        cortex-x925 gb10 grace neoverse-n2 neoverse-n3 neoverse-v2 neoverse-v3 neoverse-v3ae
        olympus""",
    f"{_V8_6} sve sve2 cssc": "ampere1c",
    f"{_V8_6} sve sve2 mops": "c1-nano c1-premium c1-pro c1-ultra fujitsu-monaka",
}
"""As LLVM 22 has them. The other CPUs have only the baseline."""


def get_required_features(
    architecture: str, cpu: str, listed_features: tuple[str, ...], code: Buffer
) -> list[str]:
    """Returns the features that `code` needs. For a current file those are `listed_features`."""
    features = set(listed_features)
    if architecture == "x86_64":
        features.discard("avx10.1")  # it only groups AVX-512 features, which are listed too
        for name in features & _VEX_INSTRUCTIONS.keys():
            if not re.search(_VEX_PREFIX + _VEX_INSTRUCTIONS[name], code):
                features.remove(name)
    elif "fp-armv8" not in features:  # every current file lists it
        # A file that lists NEON lists SVE too, unless the host had it disabled and LLVM knew that.
        disabled_features = {"sve", "sve2"} if "neon" in features else set()
        for names, cpus in _AARCH64_CPUS_BY_FEATURES.items():
            if cpu in cpus.split():
                features |= set(names.split()) - disabled_features
    return sorted(features)
