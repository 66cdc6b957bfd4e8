"""Selects the reader for each kind of model source."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import IntegerAttr, ModuleOp

from memplan.dialects.locations import create_error_at
from memplan.dialects.normalization import create_normalized_copy
from memplan.dialects.traversal import walk_ops
from memplan.dialects.verification import verify, verify_dominance
from memplan.errors import MemplanError
from memplan.frontend.extras import require_extra
from memplan.frontend.mlir import read_mlir
from memplan.frontend.model import Model
from memplan.frontend.source_file import MODEL_EXTENSIONS, ModelSource, open_sources


def read_all(sources: Sequence[tuple[Any, Mapping[Any, Any], Mapping[Any, Any]]]) -> list[Model]:
    models: list[Model] = []
    if programs := [
        source for source, *_ in sources if "ExportedProgram" in _get_class_names(source)
    ]:
        require_extra("torch")
        from memplan.frontend.exported_program import read_programs

        models = read_programs(programs)
    with open_sources(dict(enumerate(source for source, *_ in sources))) as opened:
        return [
            _verify_model(
                models.pop(0)
                if "ExportedProgram" in _get_class_names(source)
                else _read_source(source, *options)
            )
            for source, (_, *options) in zip(opened.values(), sources)
        ]


def _get_class_names(source: Any) -> list[str]:
    return [cls.__name__ for cls in type(source).__mro__]


def _read_source(source: Any, params: Mapping[Any, Any], max_shapes: Mapping[Any, Any]) -> Model:
    class_names = _get_class_names(source)
    if isinstance(source, ModuleOp):
        model = Model(create_normalized_copy(source))
        verify(model.module)
    elif isinstance(source, ModelSource):
        model = _load_file(source, params, max_shapes)
    elif "ModelProto" in class_names:
        from memplan.frontend.onnx.file import ModelFile
        from memplan.frontend.onnx.reader import read_onnx

        model = read_onnx(ModelFile(source, "<ModelProto>"), params)
    else:
        raise MemplanError(
            "expected a path, a ModuleOp, a ModelProto or an ExportedProgram, "
            f"but got {class_names[0]}"
        )
    return model


def _verify_model(model: Model) -> Model:
    verify_dominance(model.module)
    _reject_directed_rounding(model.module)
    return model


def _reject_directed_rounding(module: ModuleOp) -> None:
    for op in walk_ops(module):
        mode = op.get_attr_or_prop("roundingmode")
        if isinstance(mode, IntegerAttr) and mode.value.data:
            raise create_error_at(
                op, f"{op.name}: the only supported rounding mode is to_nearest_even"
            )


def _load_file(
    source: ModelSource, params: Mapping[Any, Any], max_shapes: Mapping[Any, Any]
) -> Model:
    try:
        if source.extension == ".tflite":
            from memplan.frontend.tflite.reader import read_tflite

            return read_tflite(source.read_bytes(), str(source.path), max_shapes)
        if source.extension == ".onnx":
            from memplan.frontend.onnx.file import ModelFile
            from memplan.frontend.onnx.reader import read_onnx

            model = read_onnx(file := ModelFile.read(source), params)
            model.initializer_names = frozenset(
                tensor.name for tensor in file.model.graph.initializer
            )
            return model
        return read_mlir(source) if source.extension == ".mlir" else _read_unknown_format(source)
    except OSError as error:
        raise MemplanError(error.strerror or str(error), str(source.path)) from error


def _read_unknown_format(source: ModelSource) -> Model:
    """Reads `source` as MLIR text, which is accepted under any name, such as `/dev/stdin`."""
    try:
        model = read_mlir(source)
        if model.module.body.block.is_empty:
            raise MemplanError("the module has no op")
    except MemplanError as error:
        actual = f"the unknown extension {source.extension!r}" if source.extension else "none"
        raise MemplanError(
            f"expected one of the extensions {', '.join(MODEL_EXTENSIONS)}, got {actual}: rename "
            f"the file, or export the model to such a format (as MLIR text: {error.message})",
            error.place or str(source.path),
        ) from error
    return model
