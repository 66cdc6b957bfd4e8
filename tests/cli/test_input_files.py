"""Errors for files of the wrong format, and the binding of arrays by their names."""

import gzip
import os
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import memplan
from memplan import MemplanError
from memplan.cli import opt
from memplan.cli.main import main

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
AFFINE_MLIR = """func.func @main(%x: f32, %w_1: f32, %w_2: f32) -> f32 {
  %product = arith.mulf %x, %w_1 : f32
  %y = arith.addf %product, %w_2 : f32
  return %y : f32
}"""
AFFINE_ONNX = "g (float x, float w_1, float w_2) => (float y) { p = Mul(x, w_1)  y = Add(p, w_2) }"


def parse_onnx(graph, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def save_arrays(path, **values):
    np.savez(path, **{name: np.float32(value) for name, value in values.items()})


def run_model(arguments):
    assert main(["run", *arguments.split(), "-o", "y.npz"]) == 0
    with np.load("y.npz") as results:
        return next(iter(results.values()))


@pytest.fixture(autouse=True)
def create_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.mlir").write_text(AFFINE_MLIR)
    onnx.save(parse_onnx(AFFINE_ONNX), "m.onnx")


@pytest.fixture
def get_error(capsys):
    def get_error(command):
        assert main(command.split()) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return get_error


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"{command} pointer.{extension}"
            for command in ("run", "compile -o out", "report", "build")
            for extension in ("mlir", "onnx", "tflite", "memplan", "bin")
        ),
        "run m.mlir --inputs pointer.npz",
        "build m.mlir --params pointer.npz",
        "pack pointer.csv",
        "report pointer.csv",
    ],
)
def test_lfs_pointer_is_named(command, get_error):
    (path := Path(command.split()[-1])).write_text(LFS_POINTER)
    error = get_error(command)
    assert error.startswith(f"{path}: error: ") and "run `git lfs pull`" in error


def test_lfs_pointer_is_named_by_load_and_opt(capsys):
    Path("pointer").write_text(LFS_POINTER)
    with pytest.raises(MemplanError, match="git lfs pull"):
        memplan.load("pointer")
    assert opt.main(["pointer"]) == 1 and "git lfs pull" in capsys.readouterr().err


def test_lfs_pointer_is_not_read_as_external_data():
    model = parse_onnx("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.ones(2, "f"))
    onnx.save(model, "e.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    Path("w.bin").write_text(LFS_POINTER)
    with pytest.raises(MemplanError, match=r"w\.bin: .*git lfs pull"):
        memplan.compile("e.onnx")


@pytest.mark.parametrize("command", ["run m.mlir --inputs", "report m.mlir --params", "run"])
def test_npy_file_is_named(command, get_error):
    np.save("x.npy", np.ones(2))
    error = get_error(f"{command} x.npy")
    assert "a single array in .npy format" in error and "numpy.savez" in error


def test_unknown_extension_is_named(get_error):
    os.rename("m.onnx", "m.pb")
    Path("empty").touch()
    assert ".mlir, .onnx, .tflite, got the unknown extension '.pb'" in get_error("run m.pb")
    assert ".mlir, .onnx, .tflite, got none: rename" in get_error("run empty")


def test_known_signature_is_named(get_error):
    Path("m.gz").write_bytes(gzip.compress(b"text"))
    Path("m.onnx").write_bytes(b"\x1c\0\0\0TFL3")
    save_arrays("x.npz", x=1)
    assert "gunzip" in get_error("pack m.gz")
    assert "expected an ONNX model, got a TFLite model" in get_error("run m.onnx")
    assert "got a ZIP archive" in get_error("run x.npz")


def test_mlir_text_is_read_under_any_name_and_from_a_pipe():
    assert memplan.compile(Path("m.mlir").rename("m.txt"))(2, 10, 1) == 21
    read_end, write_end = os.pipe()
    with open(read_end), open(write_end, "w") as writer:
        writer.write(AFFINE_MLIR)
        writer.close()
        assert memplan.compile(f"/dev/fd/{read_end}")(2, 10, 1) == 21


@pytest.mark.parametrize("model", ["m.mlir", "m.onnx"])
@pytest.mark.parametrize(
    ("inputs", "params"),
    [
        ({"x": 2}, {"w_2": 1, "w_1": 10}),
        ({"a": 2}, {"b": 10, "c": 1}),
        ({"x": 2}, {"b": 1, "w_1": 10}),
        ({"w_2": 1, "a": 2}, {"w_1": 10}),
        ({"w_2": 1, "w_1": 10, "x": 2}, {}),
    ],
)
def test_arrays_are_bound_by_name(model, inputs, params):
    save_arrays("x.npz", **inputs)
    save_arrays("w.npz", **params)
    assert run_model(f"{model} --inputs x.npz --params w.npz") == 21


def test_names_apply_to_compile_and_to_its_file():
    save_arrays("x.npz", w_2=1, x=2)
    save_arrays("w.npz", w_1=10)
    assert main(["compile", "m.mlir", "--params", "w.npz", "-o", "m.memplan"]) == 0
    assert run_model("m.memplan --inputs x.npz") == 21


def test_named_param_can_be_a_required_constant():
    graph = "g (int64[1] axes, float[2,3] x) => (float[2] y) { y = ReduceSum<keepdims=0>(x, axes) }"
    onnx.save(parse_onnx(graph), "m.onnx")
    np.savez("w.npz", axes=np.int64([1]))
    save_arrays("x.npz", x=np.ones((2, 3)))
    assert run_model("m.onnx --inputs x.npz --params w.npz").tolist() == [3, 3]


def test_bfloat16_param_is_read():
    Path("m.mlir").write_text("""func.func @main(%w: tensor<1xbf16>) -> f32 {
      %index = arith.constant 0 : index
      %value = tensor.extract %w[%index] : tensor<1xbf16>
      %y = arith.extf %value : bf16 to f32
      return %y : f32
    }""")
    np.savez("w.npz", w=np.array([1.5], ml_dtypes.bfloat16))
    assert run_model("m.mlir --params w.npz") == 1.5


def test_array_for_a_bound_argument_is_refused(get_error):
    save_arrays("x.npz", w_1=5)
    save_arrays("w.npz", w_1=10, w_2=1)
    assert "got 'w_1', which is bound" in get_error("run m.onnx --inputs x.npz --params w.npz")
    onnx.save(parse_onnx(AFFINE_ONNX.replace("float w_1, ", ""), w_1=np.float32(3)), "m.onnx")
    assert "'w_1', a weight that is stored in the model" in get_error(
        "report m.onnx --params w.npz"
    )


def test_duplicate_array_names_are_refused(get_error):
    save_arrays("x.npz", x=1)
    with zipfile.ZipFile("x.npz", "a") as archive:
        archive.writestr("x", archive.read("x.npy"))
    assert "expected one array named 'x', got 2" in get_error("run m.mlir --inputs x.npz")


def test_two_keys_for_one_argument_are_refused():
    with pytest.raises(MemplanError, match="one key of params for argument 1"):
        memplan.compile("m.onnx", params={1: np.float32(1), "w_1": np.float32(2)})
