"""Runs `.tflite` models on emulated Cortex-M boards, and compares them with TFLite Micro.

python benchmarks/microcontrollers.py kws.tflite vww.tflite --cpu cortex-m4 cortex-m55
"""

import argparse
import io
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from board.firmware import run_firmware
from support.tflite_files import generate_array, iter_differences, run_micro

from memplan.frontend.tflite.file import read_subgraphs

# Keyed by file stem: TFLite Micro's activation bytes, from its `print_allocations`, and the
# instruction counts of CMSIS-NN 99f736a6 (GCC 12.2, -Ofast, kernels only) on the same boards.
PEER_METRICS = {
    "kws": {"RAM": 16_000, "cortex-m4": 7_840_341, "cortex-m55": 1_780_089},
    "vww": {"RAM": 73_728, "cortex-m4": 24_711_601, "cortex-m55": 6_424_199},
    "resnet8": {"RAM": 49_152, "cortex-m4": 29_869_364, "cortex-m55": 4_806_226},
    "person_detect": {"RAM": 55_296, "cortex-m4": 23_517_803, "cortex-m55": 6_373_774},
    "ad01": {"RAM": 768, "cortex-m4": 579_807, "cortex-m55": 147_411},
    "micro_speech": {"RAM": 5_968, "cortex-m4": 1_493_505, "cortex-m55": 835_732},
}
AVERAGED_MODELS = ("kws", "vww", "resnet8", "person_detect")


def measure_model(cpu, path, flags):
    """Builds the model at `path` for `cpu` with `flags`, runs it, and returns its metrics."""
    graph, random = read_subgraphs(path.read_bytes(), str(path))[0], np.random.default_rng(0)
    inputs = [graph.tensors[index] for index in graph.inputs]
    calls = [[generate_array(random, x.shape, x.dtype) for x in inputs] for _ in range(3)]
    expected = run_micro(path, calls, len(graph.outputs))
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()) as output:
        firmware_run = run_firmware(cpu, path, calls, expected[0], Path(directory), *flags)
    pairs = zip(firmware_run.results, [*expected, expected[0]], strict=True)
    ram, flash = (
        int(n.replace(",", "")) for n in re.findall(r": ([\d,]+) bytes", output.getvalue())
    )
    return {
        "equal": not any(
            any(iter_differences(tuple(actual), reference)) for actual, reference in pairs
        ),
        "arena": firmware_run.macros["ARENA_BYTES"],
        "stack": firmware_run.macros["STACK_BYTES"],
        "stack used": firmware_run.stack_used,
        "RAM": ram,
        "flash over the file": flash - path.stat().st_size,
        "instructions": firmware_run.instructions,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `build`.")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--cpu", nargs="+", default=["cortex-m4", "cortex-m55"])
    arguments, flags = parser.parse_known_args()
    cases, ratios, failed = list(product(arguments.cpu, arguments.models)), {}, False
    with ProcessPoolExecutor() as pool:
        for (cpu, path), metrics in zip(
            cases, pool.map(measure_model, *zip(*cases), [flags] * len(cases))
        ):
            failed |= not metrics["equal"] or metrics["stack used"] > metrics["stack"]
            for metric, key in ("RAM", "RAM"), ("instructions", cpu):
                if peer := PEER_METRICS.get(path.stem, {}).get(key):
                    metrics[f"{metric} ratio"] = round(metrics[metric] / peer, 3)
                    if path.stem in AVERAGED_MODELS:
                        ratios.setdefault((cpu, metric), []).append(metrics[metric] / peer)
            print(cpu, path.stem, *(f"{key}={value}" for key, value in metrics.items()), flush=True)
    for (cpu, metric), values in ratios.items():
        print(f"{cpu}: {metric}, geometric mean of {len(values)}: {geometric_mean(values):.3f}")
    return failed


if __name__ == "__main__":
    sys.exit(main())
