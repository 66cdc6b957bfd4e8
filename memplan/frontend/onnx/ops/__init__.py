"""The converters from ONNX operators to `frontend.operators`, registered on import."""

from memplan.frontend.onnx.ops import (
    arithmetic,
    control,
    images,
    indexing,
    layers,
    ml,
    quantised,
    random,
    recurrent,
    reductions,
    sequences,
    shapes,
    signal,
    text,
    windows,
)

__all__ = [
    "arithmetic",
    "control",
    "images",
    "indexing",
    "layers",
    "ml",
    "quantised",
    "random",
    "recurrent",
    "reductions",
    "sequences",
    "shapes",
    "signal",
    "text",
    "windows",
]
