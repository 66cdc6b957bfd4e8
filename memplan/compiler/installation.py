"""Identifies the code that compiles: Python, the host, memplan's source and its libraries."""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import memplan
from memplan.runtime import host

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARIES = ("xdsl", "llvmlite", "numpy", "ml_dtypes", "torch_mlir", "onnx", "tflite", "torch")


@cache
def compute_installation_digest() -> bytes:
    digest = hashlib.sha256((sys.version + host.describe_cpu()).encode())
    for name, directory in _find_libraries().items():
        # The name has the version. An editable or a shadowing checkout has no such directory.
        versions = sorted(path.name for path in directory.parent.glob(f"{name}-*.dist-info"))
        digest.update(repr((name, versions)).encode())
        for path in () if versions else _list_modules(directory):
            digest.update(path.read_bytes())
    for path in _list_modules(_PACKAGE_DIRECTORY):
        digest.update(path.read_bytes())
    return digest.digest()


def is_modified_since_import() -> bool:
    """After an upgrade under a running process, the digest and the loaded code can differ."""
    paths = [*_list_modules(_PACKAGE_DIRECTORY), *_find_libraries().values()]
    now = time.time_ns()
    return any(memplan.IMPORT_TIME_NS < path.stat().st_mtime_ns <= now for path in paths)


@cache
def _find_libraries() -> dict[str, Path]:
    """The directory of each library that can be imported. None of them is imported here."""
    specs = filter(None, map(find_spec, _LIBRARIES))
    return {spec.name: Path(next(iter(spec.submodule_search_locations or ()))) for spec in specs}


def _list_modules(root: Path) -> Iterator[Path]:
    for directory, _, names in sorted(os.walk(root, followlinks=True)):
        yield from (Path(directory, name) for name in sorted(names) if name.endswith(".py"))
