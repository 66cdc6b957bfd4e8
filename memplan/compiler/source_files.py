"""Lists the files that a model is read from, without importing xDSL."""

from pathlib import Path

from memplan.frontend.source_file import open_sources


def list_model_files(path: Path) -> list[Path]:
    """Returns `path` and, for an ONNX model, its external data files. A pipe is not read."""
    if not path.is_file():
        return [path]
    with open_sources(path) as source:
        return [path, *(path.parent / location for location in source.list_external_locations())]
