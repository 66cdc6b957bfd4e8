"""Compares a new process's peak resident memory and time to first result with ONNX Runtime's.

    python benchmarks/process.py DIR [NAME...]

DIR contains NAME.onnx and NAME.npz, as `models.py` writes them. Timing starts before the runtime
is imported, and after NumPy is. ONNX Runtime runs with no arena and no memory pattern.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

NAMES = ["resnet18", "resnet50", "mobilenetv2", "minilm", "distilgpt2"]


def read_peak_resident_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def run_compiled_file(path, inputs):
    import memplan

    return memplan.load(path)(*inputs)


def run_onnxruntime(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    session = onnxruntime.InferenceSession(path, options)
    return session.run(
        None, {argument.name: x for argument, x in zip(session.get_inputs(), inputs)}
    )[0]


def compile_and_run(path, inputs):
    import memplan

    return memplan.compile(path, cache=False)(*inputs)


def run_child(runner_name, path, data_path):
    """Calls the function `runner_name` on `path`, and prints peak resident bytes and seconds."""
    data = np.load(data_path)
    inputs, start = [data[key] for key in data if key.startswith("in")], time.perf_counter()
    result = globals()[runner_name](path, inputs)
    print(read_peak_resident_bytes(), time.perf_counter() - start)
    np.testing.assert_allclose(result, data["out0"], rtol=1e-3, atol=2e-4)


def measure_process(runner, path, data_path, runs=5):
    """Returns the median peak resident bytes and seconds of `runner` over `runs` new processes."""
    command = [sys.executable, __file__, "--child", runner.__name__, path, data_path]
    return np.median(
        [np.array(subprocess.check_output(command).split(), float) for _ in range(runs)], 0
    )


def main(directory, *names):
    import memplan

    print("| Model | Peak, MB | Peak ratio | Time ratio | File, MB | Peak of a compile, MB |")
    print("| --- |" + " ---: |" * 5)
    ratios = []
    for name in names or NAMES:
        model, data_path = Path(directory, f"{name}.onnx"), Path(directory, f"{name}.npz")
        with tempfile.TemporaryDirectory() as temporary_directory:
            compiled = Path(temporary_directory, "model.memplan")
            memplan.compile(model, cache=False).save(compiled)
            metrics, size = (
                measure_process(run_compiled_file, compiled, data_path),
                compiled.stat().st_size,
            )
        ratios.append(metrics / measure_process(run_onnxruntime, model, data_path))
        compile_peak_bytes = measure_process(compile_and_run, model, data_path, runs=1)[0]
        cells = [
            f"{metrics[0] / 1e6:.0f}",
            *(f"{r:.2f}" for r in ratios[-1]),
            f"{size / 1e6:.0f}",
            f"{compile_peak_bytes / 1e6:.0f}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    memory, seconds = np.exp(np.log(ratios).mean(axis=0))
    print(f"| Geometric mean | | {memory:.2f} | {seconds:.2f} | | |")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    run_child(*sys.argv[2:]) if sys.argv[1] == "--child" else main(*sys.argv[1:])
