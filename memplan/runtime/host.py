"""The features of the host's processor, as Linux reports them. This module needs no LLVM."""

import platform
import re
import sys
from collections.abc import Buffer, Iterable
from dataclasses import dataclass
from functools import cache

from memplan.errors import MemplanError
from memplan.runtime.legacy_features import LEGACY_FLAGS, get_required_features
from memplan.target import linux

_FLAGS = linux.FEATURE_FLAGS["x86_64"] | linux.FEATURE_FLAGS["aarch64"] | LEGACY_FLAGS
_STABLE_FIELDS = (
    r"(?m)^(?:vendor_id|cpu family|model|model name|cache size|flags|Features|CPU \w+)\s*:.*"
)


@dataclass(frozen=True)
class Processor:
    """The processor that some native code requires."""

    architecture: str
    name: str
    features: tuple[str, ...]
    """The required features, by LLVM's names."""

    def check_host_support(self, code: Buffer = b"") -> None:
        """Raises if `code` could execute an instruction that the host does not support."""
        if self.architecture != (host_architecture := platform.machine()):
            raise MemplanError(
                f"code for {self.architecture} cannot run on this {host_architecture} machine"
            )
        features = get_required_features(self.architecture, self.name, self.features, code)
        if unreported := [name for name in features if name not in _FLAGS]:
            raise MemplanError(
                f"code for {self.name} needs {', '.join(unreported)}, which Linux does not "
                "report: compile the model again with this memplan"
            )
        if missing := find_missing_features(features):
            raise MemplanError(
                f"code for {self.name} cannot run on this CPU, which lacks {', '.join(missing)}"
            )


def find_missing_features(features: Iterable[str]) -> list[str]:
    flags = linux.parse_flags(describe_cpu())
    return [name for name in features if _FLAGS.get(name) not in flags]


@cache
def describe_cpu() -> str:
    """Returns the first core's `/proc/cpuinfo` fields, except those that vary at run time."""
    if sys.platform != "linux":
        raise MemplanError(
            f"native code runs in Python on Linux only, not on {sys.platform}: "
            'use `memplan build`, or executor="debug"'
        )
    lines = re.findall(_STABLE_FIELDS, linux.read_cpuinfo())
    return "\n".join(line for line in lines if "MHz" not in line)
