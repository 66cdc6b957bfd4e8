import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import memplan
from memplan.cli.opt import main
from memplan.passes import ALL_PASSES

VALID = """func.func @main(%x: f32) {
  %a = memref.alloc() : memref<4xf32>
  linalg.fill ins(%x : f32) outs(%a : memref<4xf32>)
  func.return
}
"""
MALFORMED = VALID.replace("outs", "outs[")
INVALID = VALID.replace("alloc()", "alloc() {alignment = 3}")


@pytest.fixture
def opt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def opt(text, *flags):
        Path("in.mlir").write_text(text)
        return main(["in.mlir", *flags]), *capsys.readouterr()

    return opt


@pytest.mark.parametrize(
    ("text", "flags", "start"),
    [
        (MALFORMED, [], "in.mlir:3:33: error: "),
        (INVALID, [], "in.mlir:2:3: error: memref.alloc: the alignment 3"),
        (f"{VALID}// -----\n{INVALID}", ["--split-input-file"], "in.mlir:8:3: error: "),
        (VALID, ["-p", "nonsense"], "error: bad pipeline"),
        (VALID, ["-p", "static-plan-memory{"], "error: bad pipeline"),
        (VALID, ["-p", "static-plan-memory{nonsense=1}"], "error: bad pipeline"),
        (VALID, ["-t", "mlir{"], "error: bad "),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(opt, text, flags, start):
    status, _, errors = opt(text, "-o", "out.mlir", *flags)
    assert status == 1 and errors.startswith(start) and errors.count("\n") == 1
    assert not Path("out.mlir").exists()


def test_flags_of_xdsl_opt(opt):
    assert opt(VALID, "-p", "static-plan-memory,cse", "--print-op-generic", "-o", "out")[0] == 0
    assert '"memory.alloc_tensor"' in Path("out").read_text()
    assert "IR after cse" in opt(VALID, "-p", "cse,dce", "--print-between-passes")[1]
    assert opt(INVALID, "--disable-verify")[0] == 0
    assert opt('"acme.op"() : () -> ()', "--allow-unregistered-dialect")[0] == 0
    for text, flag in (INVALID, "--verify-diagnostics"), (MALFORMED, "--parsing-diagnostics"):
        status, output, _ = opt(f"{text}// -----\n{VALID}", flag, "--split-input-file")
        assert status == 0 and output.startswith("in.mlir:") and "linalg.fill" in output


def test_every_pass_is_exported_under_its_name():
    for name, factory in ALL_PASSES.items():
        assert factory().name == name
        assert getattr(memplan.passes, factory().__name__) is factory()


def test_upstream_xdsl_opt_plans_without_llvmlite():
    command = [sys.executable, "-X", "importtime", Path(sysconfig.get_path("scripts"), "xdsl-opt")]
    process = subprocess.run(
        [*command, "-p", "static-plan-memory"], input=VALID, capture_output=True, text=True
    )
    assert "memory.alloc_storage" in process.stdout
    assert "llvmlite" not in process.stderr and "memplan.runtime" not in process.stderr
