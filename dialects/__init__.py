"""The `memory` dialect, and the standard ops that xDSL lacks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from memplan.dialects.xdsl_version import check_xdsl_version

if TYPE_CHECKING:
    from memplan.dialects.memory import (
        AllocStorageOp,
        AllocTensorOp,
        KillObjectOp,
        Memory,
        StorageType,
    )
    from memplan.dialects.printer import to_text
    from memplan.dialects.registration import register
    from memplan.dialects.standard.memref_dma import split_dma_operands

__all__ = [
    "AllocStorageOp",
    "AllocTensorOp",
    "KillObjectOp",
    "Memory",
    "StorageType",
    "register",
    "split_dma_operands",
    "to_text",
]

_FUNCTION_MODULES = {
    "register": "registration",
    "split_dma_operands": "standard.memref_dma",
    "to_text": "printer",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use: every run of `xdsl-opt` imports this package, whatever xDSL's version.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with check_xdsl_version():
        return getattr(import_module(f"{__name__}.{_FUNCTION_MODULES.get(name, 'memory')}"), name)
