"""Checks the import contracts in `pyproject.toml`."""

import subprocess
import sysconfig
from pathlib import Path

from support.paths import REPOSITORY_ROOT


def test_import_contracts_hold():
    command = [Path(sysconfig.get_path("scripts"), "lint-imports"), "--no-cache"]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
