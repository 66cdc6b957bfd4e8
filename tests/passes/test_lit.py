"""Runs each lit test as a separate pytest case."""

import subprocess
import sysconfig
from pathlib import Path

import pytest
from support.paths import REPOSITORY_ROOT

SUITE = REPOSITORY_ROOT / "lit_tests"
LIT = Path(sysconfig.get_path("scripts")) / "lit"


@pytest.mark.parametrize("name", sorted(str(p.relative_to(SUITE)) for p in SUITE.rglob("*.mlir")))
def test_lit(name, tmp_path):
    command = [LIT, "-v", f"--param=scratch={tmp_path}", SUITE / name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
