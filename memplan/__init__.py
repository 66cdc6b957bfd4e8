"""A memory planner and compiler. The names in `__all__` are public; all else is internal."""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from memplan.errors import MemplanError

if TYPE_CHECKING:
    from memplan import dialects, hooks, packing, passes
    from memplan.compiler import compile
    from memplan.frontend.mlir import parse
    from memplan.runtime.executable import load

__all__ = ["MemplanError", "compile", "dialects", "hooks", "load", "packing", "parse", "passes"]

IMPORT_TIME_NS = time.time_ns()
"""Internal: the cache stores nothing once a source file is newer than this."""

_FUNCTION_MODULES = {
    "compile": "memplan.compiler",
    "load": "memplan.runtime.executable",
    "parse": "memplan.frontend.mlir",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use: packing must work without xDSL, and planning without llvmlite.
    if name in _FUNCTION_MODULES:
        return getattr(import_module(_FUNCTION_MODULES[name]), name)
    if name in __all__:
        return import_module(f"memplan.{name}")
    raise AttributeError(f"module 'memplan' has no attribute {name!r}")
