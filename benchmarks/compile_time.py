"""Measures cold compile time relative to another commit of memplan.

    python benchmarks/compile_time.py DIR COMMIT [NAME...]    the five full models by default

DIR is as for models.py. Each compile runs in a new process with no cache, alternating between the
two commits. Timing starts before memplan is imported, and after NumPy and the weights are loaded.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

CHECKOUT = Path(__file__).parents[1]
NAMES = ["resnet18", "resnet50", "mobilenetv2", "minilm", "distilgpt2"]


def run_child(path):
    """Prints the seconds taken to import memplan and compile `path`, then checks the result."""
    data = np.load(path.with_suffix(".npz"))
    inputs, weights = ([data[key] for key in data if key.startswith(kind)] for kind in ("in", "w"))
    start = time.perf_counter()
    import memplan

    executable = memplan.compile(path, params=dict(enumerate(weights, len(inputs))), cache=False)
    print(time.perf_counter() - start)
    assert Path(memplan.__file__).is_relative_to(os.environ["PYTHONPATH"])
    np.testing.assert_allclose(executable(*inputs), data["out0"], rtol=1e-3, atol=2e-4)


def measure_compile_seconds(source_directory, path):
    """Returns the time to compile `path` in a new process, with the memplan in `source_directory`.

    Python caches its bytecode, as it does for an installed package.
    """
    environment = {**os.environ, "PYTHONPATH": str(source_directory), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, __file__, "--child", path]
    return float(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    paths = [arguments.directory / f"{name}.mlir" for name in arguments.names]
    with tempfile.TemporaryDirectory() as baseline_directory:
        archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", arguments.commit])
        subprocess.run(["tar", "-x", "-C", baseline_directory], input=archive, check=True)
        sources = CHECKOUT.resolve(), baseline_directory
        for source in sources:
            measure_compile_seconds(source, paths[0])
        print(f"| Model | Cold compile, s | Over {arguments.commit}'s |\n| --- | ---: | ---: |")
        for path in paths:
            pairs = [
                [measure_compile_seconds(source, path) for source in sources]
                for _ in range(arguments.rounds)
            ]
            median_seconds, ratio = median(a for a, _ in pairs), median(a / b for a, b in pairs)
            print(f"| {path.stem} | {median_seconds:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    run_child(Path(sys.argv[2])) if sys.argv[1:2] == ["--child"] else main()
