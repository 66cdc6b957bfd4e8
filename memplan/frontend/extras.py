"""Checks for the optional packages that the model readers need."""

from importlib.util import find_spec

from memplan.errors import MemplanError

_MODULES = {"onnx": ("onnx",), "tflite": ("tflite",), "torch": ("torch", "torch_mlir")}


def require_extra(extra: str, location: str | None = None) -> None:
    if missing := [module for module in _MODULES[extra] if find_spec(module) is None]:
        raise MemplanError(
            f"reading this model needs {' and '.join(missing)}: pip install 'memplan[{extra}]'",
            location,
        )
