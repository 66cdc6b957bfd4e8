"""TFLite operator converters, built on `frontend.operators` and registered on import."""

from memplan.frontend.tflite.ops import (
    activations,
    arithmetic,
    control,
    images,
    layers,
    recurrent,
    reductions,
    shapes,
    slices,
)

__all__ = [
    "activations",
    "arithmetic",
    "control",
    "images",
    "layers",
    "recurrent",
    "reductions",
    "shapes",
    "slices",
]
