"""Tests of `memplan run`."""

import io

import numpy as np
import pytest
from support.running import format_dense_layers, generate_floats

from memplan.cli.main import main
from memplan.compiler import progress

X, W = generate_floats(8, 16), generate_floats(16, 16, seed=1)


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.mlir").write_text(format_dense_layers("?"))
    (tmp_path / "bad.mlir").write_text("func.func @main( {")
    np.savez("both.npz", z=X, a=W)
    np.savez("answered.npz", out0=X, in0=X, in1=W)
    np.savez("three.npz", X, W, W)
    np.savez("x.npz", X)
    np.savez("w.npz", W)


@pytest.mark.parametrize(
    "flags",
    [
        "--inputs both.npz",
        "--inputs answered.npz --executor debug",
        "--inputs x.npz --params w.npz --max-shape 0=8x16 --threads 2 --disable stream,fuse",
    ],
)
def test_arrays_are_taken_in_file_order(flags):
    assert main(["run", "m.mlir", "-o", "y.npz", *flags.split()]) == 0
    with np.load("y.npz") as results:
        assert list(results) == ["out0"]
        np.testing.assert_allclose(results["out0"], X @ W @ W, rtol=1e-4, atol=1e-4)


def test_without_an_output_the_results_are_shown(capsys):
    assert main(["run", "m.mlir", "--inputs", "both.npz"]) == 0
    assert "out0: float32 of shape (8, 16)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.mlir --inputs both.npz", "absent.mlir: error: No such file"),
        ("bad.mlir --inputs both.npz", "bad.mlir:1:"),
        ("m.mlir --inputs m.mlir", "cannot read the file as an .npz"),
        ("m.mlir --inputs x.npz", "x.npz: error: expected 2 arrays for @main, got 1"),
        ("m.mlir --inputs three.npz", "expected 2 arrays for @main, got 3"),
        ("m.mlir", "no --inputs"),
        ("m.mlir --inputs both.npz --max-shape 0=4x16", "at most 4"),
        ("m.mlir --params three.npz", "at most 2 params"),
        ("m.mlir --inputs both.npz --entry f", "@f"),
    ],
)
def test_error_is_one_line_and_keeps_the_output_file(arguments, message, tmp_path, capsys):
    (tmp_path / "y.npz").write_text("earlier")
    assert main(["run", *arguments.split(), "-o", "y.npz"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "y.npz").read_text() == "earlier"


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stderr = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    assert main(["run", "m.mlir", "--inputs", "both.npz", "-o", "y.npz", "--no-cache"]) == 0
    assert ("static-plan-memory" in stderr.getvalue()) == terminal
