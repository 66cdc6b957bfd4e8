"""Model loading: converts a file or an object to a verified module and its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from memplan.frontend.model import Model

__all__ = ["Model", "load", "load_together"]


def load(
    source: object,
    params: Mapping[Any, Any] | None = None,
    max_shapes: Mapping[Any, Any] | None = None,
) -> Model:
    """Loads `source`: a path, a `ModuleOp` (which is copied), a `ModelProto` or an
    `ExportedProgram`.

    `params` are the arrays that will be bound to its inputs, whose values a reader may need.
    `max_shapes` selects the dimensions of a `.tflite` model that remain dynamic.
    """
    return load_together([(source, params or {}, max_shapes or {})])[0]


def load_together(
    sources: Sequence[tuple[object, Mapping[Any, Any], Mapping[Any, Any]]],
) -> list[Model]:
    """Loads several models, each from a tuple of the arguments of `load`.

    A buffer that one exported program mutates becomes state in all of them.
    """
    from memplan.frontend.sources import read_all  # finding a model's files must not import xDSL

    return read_all(sources)
