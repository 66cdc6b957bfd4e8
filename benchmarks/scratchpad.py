"""Measures the bytes that `tile-to-scratchpad` transfers, and checks the results.

    python benchmarks/scratchpad.py DIR [MODEL.tflite ...]

DIR is as for `models.py`. The tiny models and the .tflite files get 8 KiB, and also run in C.
"""

import io
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from models import Model, print_header, print_row
from xdsl.context import Context

import memplan
from memplan import passes
from memplan.cli.main import main as run_cli
from memplan.passes import TileToScratchpad, plan_of

TINY_MODEL_DIRECTORY = Path(__file__).parents[1] / "tests" / "models"


def measure_matmul_traffic(side=500, capacity=65536):
    """Prints the traffic of a `side` by `side` matmul relative to the I/O bound for `capacity`."""
    memref_type = f"memref<{side}x{side}xf32>"
    module = memplan.parse(f"""
    func.func @main(%a: {memref_type}, %b: {memref_type}, %c: {memref_type}) {{
      linalg.matmul ins(%a, %b : {memref_type}, {memref_type}) outs(%c : {memref_type})
      return }}""")
    TileToScratchpad(capacity=capacity).apply(Context(), module)
    bound = 2 * side**3 / (capacity / 4) ** 0.5
    print(
        f"{side}^3 in {capacity}: {plan_of(module).transferred_bytes / 4 / bound:.2f} of the bound"
    )


def run_in_c(path, inputs, expected):
    """Builds `path` for an 8 KiB scratchpad, runs it from C on `inputs`, and returns the result.

    `expected` supplies only the result's shape and dtype.
    """
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        bounds = [
            f"--max-shape={index}={'x'.join(map(str, x.shape))}" for index, x in enumerate(inputs)
        ]
        with redirect_stdout(io.StringIO()):
            assert not run_cli(
                ["build", str(path), "--scratchpad=8192", f"-o={directory}", *bounds]
            )
        arrays, prototype = (
            "",
            re.search(r"int net_run\((.*?)\)", (directory / "net.h").read_text(), re.S),
        )
        call_arguments = []
        for index, x in enumerate(inputs):
            arrays += (
                f"_Alignas(8) char in{index}[] = {{{','.join(map(str, x.ravel().view('b')))}}};\n"
            )
            axes = re.findall(rf"in{index}_dim(\d)", prototype[1])
            call_arguments += [f"(void *)in{index}", *(str(x.shape[int(axis)]) for axis in axes)]
        (directory / "main.c").write_text(f"""#include <stdio.h>\n#include "net.h"\n{arrays}
        _Alignas(64) char arena[NET_ARENA_BYTES + 1], fast[NET_L1_BYTES], out[{expected.nbytes}];
        int main(void) {{
          return net_run(arena, fast, {", ".join(call_arguments)}, (void *)out)
            || !fwrite(out, sizeof out, 1, stdout);
        }}""")
        subprocess.run(["cc", "main.c", "net.o", "-lm"], cwd=directory, check=True)
        return np.frombuffer(
            subprocess.check_output([directory / "a.out"]), expected.dtype
        ).reshape(expected.shape)


def check_small_model(path):
    """Checks the model at `path` with an 8 KiB scratchpad under both debug and graph, and in C."""
    if path.suffix == ".tflite":
        reference, random = memplan.compile(path), np.random.default_rng(0)
        inputs = [
            random.integers(-128, 128, t.shape, t.dtype)
            for t in reference._required_entry_point.signature.inputs
        ]
        expected = reference(*inputs)
    else:
        data = np.load(path.with_suffix(".npz"))
        inputs, expected = [data[key] for key in data if key.startswith("in")], data["out0"]
    builds = [
        memplan.compile(path, scratchpad=8192, executor=executor) for executor in ("debug", "graph")
    ]
    for result in (*(build(*inputs) for build in builds), run_in_c(path, inputs, expected)):
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=2e-4)
    print(f"{path.stem}: right in debug, graph and C", flush=True)


def measure_model_traffic(directory):
    """Prints three full models' traffic with a 128 KiB scratchpad, relative to unfused tiling."""
    print_header("Model", "Moved, MB", "Weights, MB", "Over each layer alone")
    for model in (Model(directory, name) for name in ("resnet18", "minilm", "mobilenetv2")):
        plan = model.compile(scratchpad=128 << 10).plan
        with patch.object(passes, "TileToScratchpad", partial(TileToScratchpad, fuse=False)):
            unfused_plan = memplan.compile(
                model.path, params=model.params, scratchpad=128 << 10, executor="debug"
            ).plan
        sizes = (f"{size / 1e6:.1f}" for size in (plan.transferred_bytes, plan.weight_bytes))
        print_row(
            model.name, *sizes, f"{plan.transferred_bytes / unfused_plan.transferred_bytes:.2f}"
        )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    measure_matmul_traffic()
    measure_model_traffic(Path(sys.argv[1]))
    for model_path in (*sorted(TINY_MODEL_DIRECTORY.glob("*.mlir")), *map(Path, sys.argv[2:])):
        check_small_model(model_path)
