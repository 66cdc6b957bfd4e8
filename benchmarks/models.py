"""Measures the working memory and latency of real models, and ONNX Runtime's in the same run.

    python benchmarks/models.py DIR [NAME...]            the five full models by default
    python benchmarks/models.py DIR --more               further architectures
    python benchmarks/models.py DIR --held-out           architectures that are not used in tuning
    python benchmarks/models.py DIR --passes             what each pass saves
    python benchmarks/models.py DIR --start-up           compile times, and the cost of a call
    python benchmarks/models.py DIR --validation         the validator's share of a compile

Models that DIR lacks are exported first (see export.py for what that needs). It also needs
onnxruntime and a C compiler. IREE's memory is measured too where IREE is installed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import onnx
import onnxruntime

import memplan
from memplan.passes.checking import validate_rewrites

BENCHMARK_DIRECTORY = Path(__file__).parent
SETS = {
    "full": ["resnet18", "resnet50", "mobilenetv2", "minilm", "distilgpt2"],
    "more": ["vit", "convnext", "regnet", "llama", "bert_long", "unet", "efficientnet"],
    "held": ["mobilevit", "cvt", "albert", "opt", "hubert"],
}
OPTIONAL_PASSES = ["simplify", "fuse", "layouts", "fold", "in-place", "order", "stream"]
ROUND_COUNT = 15


class Model:
    """A model with its inputs, weights and expected result. A missing model is exported first."""

    def __init__(self, directory, name):
        self.name, self.path = name, directory / f"{name}.mlir"
        if not self.path.exists():
            kind = next((kind for kind, names in SETS.items() if name in names), "full")
            subprocess.run(
                [sys.executable, BENCHMARK_DIRECTORY / "export.py", kind, directory, name],
                check=True,
            )
        data = np.load(self.path.with_suffix(".npz"))
        self.inputs = [data[key] for key in data if key.startswith("in")]
        weights = [data[key] for key in data if key.startswith("w")]
        self.params = dict(enumerate(weights, len(self.inputs)))
        self.expected = data["out0"]

    def compile(self, **options):
        """Compiles the model with `options`, checks its result, and returns the executable."""
        executable = memplan.compile(self.path, params=self.params, **{"cache": False, **options})
        np.testing.assert_allclose(executable(*self.inputs), self.expected, rtol=1e-3, atol=2e-4)
        return executable

    def compute_working_bytes(self, executable):
        """Returns the size of the arena of `executable` plus that of the result."""
        return executable.arena_bytes + self.expected.nbytes

    def bind_inputs(self, executable):
        """Returns a function that runs `executable` on the model's inputs."""
        return lambda: executable(*self.inputs)

    def create_onnxruntime_call(self, threads):
        """Returns a function that runs the model in ONNX Runtime on `threads` threads."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(self.path.with_suffix(".onnx"), options)
        feed = {argument.name: array for argument, array in zip(session.get_inputs(), self.inputs)}
        return lambda: session.run(None, feed)

    def measure_peer_memory(self, peer, meter_library):
        """Returns the peak heap growth of the runtime `peer`, with `meter_library` preloaded."""
        command = [
            sys.executable,
            BENCHMARK_DIRECTORY / "peer_memory.py",
            peer,
            self.path.with_suffix(".onnx"),
        ]
        environment = {**os.environ, "LD_PRELOAD": str(meter_library)}
        return int(
            subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
        )


def measure_seconds(call, repeats=1):
    """Returns the mean wall-clock time of `call` over `repeats` calls."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def measure_latencies(*calls, repeats=2):
    """Returns the median time of each of `calls`, interleaved and warmed up in each round."""
    times = [[] for _ in calls]
    for _ in range(ROUND_COUNT):
        for call, samples in zip(calls, times):
            time.sleep(0.1)  # lets the other runtime's idle workers stop spinning
            call()
            samples.append(measure_seconds(call, repeats))
    return [median(samples) for samples in times]


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def compare_with_peers(models: Iterable[Model], temporary_directory):
    """Prints the memory and latency of `models` relative to those of the other runtimes."""
    meter_library = temporary_directory / "heap.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", BENCHMARK_DIRECTORY / "heap.c", "-o", meter_library],
        check=True,
    )
    peers = {"onnxruntime": "ONNX Runtime"} | (
        {"iree": "IREE"} if shutil.which("iree-compile") else {}
    )
    print_header(
        "Model", "memplan", *peers.values(), "Memory ratio", "Above bound", "1 thread", "2 threads"
    )
    ratios = []
    for model in models:
        peer_sizes = [model.measure_peer_memory(peer, meter_library) for peer in peers]
        builds = {threads: model.compile(threads=threads) for threads in (1, 2)}
        pairs = [
            measure_latencies(model.bind_inputs(build), model.create_onnxruntime_call(n))
            for n, build in builds.items()
        ]
        working_bytes, plan = model.compute_working_bytes(builds[1]), builds[1].plan
        ratios.append(
            [
                working_bytes / min(peer_sizes),
                *(latency / peer_latency for latency, peer_latency in pairs),
            ]
        )
        memory, *speeds = (f"{ratio:.2f}" for ratio in ratios[-1])
        excess = f"{plan.arena_bytes / plan.lower_bound_bytes - 1:.1%}"
        print_row(
            model.name,
            *(f"{size:,}" for size in (working_bytes, *peer_sizes)),
            memory,
            excess,
            *speeds,
        )
    memory, *speeds = (f"{geometric_mean(column):.2f}" for column in zip(*ratios))
    print_row("Geometric mean", *[""] * (1 + len(peers)), memory, "", *speeds)


def measure_pass_effects(models: Iterable[Model]):
    """Prints the working memory in MB and the relative latency with each optional pass disabled."""
    print_header("Model", "Default", *(f"No {name}" for name in OPTIONAL_PASSES), "None")
    for model in models:
        default = model.compile()
        cells = [f"{model.compute_working_bytes(default) / 1e6:.2f}"]
        for disabled in [*([name] for name in OPTIONAL_PASSES), OPTIONAL_PASSES]:
            other = model.compile(disable=disabled)
            default_seconds, other_seconds = (
                min(measure_seconds(model.bind_inputs(e)) for _ in range(5))
                for e in (default, other)
            )
            cells.append(
                f"{model.compute_working_bytes(other) / 1e6:.2f} "
                f"({other_seconds / default_seconds:.1f}x)"
            )
        print_row(model.name, *cells)


def measure_startup(models: Iterable[Model], directory, temporary_directory):
    """Prints cold and cached compile times, the cost of dynamic shapes, and the call overhead."""
    os.environ["MEMPLAN_CACHE_DIR"] = str(temporary_directory)
    print_header("Model", "Cold compile, s", "From the cache, s", "Ratio")
    for model in models:
        times = [
            measure_seconds(lambda m=model: memplan.compile(m.path, params=m.params))
            for _ in range(2)
        ]
        print_row(model.name, f"{times[0]:.1f}", f"{times[1]:.2f}", f"{times[0] / times[1]:.0f}")
    static, dynamic = Model(directory, "minilm"), Model(directory, "minilm_dynamic")
    static_executable = static.compile()
    for bound in 128, 512, None:
        dynamic_executable = dynamic.compile(max_shapes=bound and {0: (1, bound), 1: (1, bound)})
        dynamic_latency, static_latency = measure_latencies(
            dynamic.bind_inputs(dynamic_executable), static.bind_inputs(static_executable)
        )
        arena_ratio = (
            dynamic_executable.arena_bytes_for(*dynamic.inputs) / static_executable.arena_bytes
        )
        print(
            f"length 128, bound {bound}: time {dynamic_latency / static_latency:.2f} "
            f"and arena {arena_ratio:.2f} of static"
        )
    latency_ratio = measure_call_overhead(temporary_directory)
    print(f"adding ten numbers: {latency_ratio:.2f} of ONNX Runtime's run")


def measure_validation(models: Iterable[Model]):
    """Prints the fraction of each model's cold compile that is spent validating rewrites."""
    durations = []

    def wrap_with_timer(function, clock=time.thread_time):
        def call_with_timer(*arguments, **options):
            start = clock()
            result = function(*arguments, **options)
            durations.append(clock() - start)
            return result

        return call_with_timer

    reader, block = validate_rewrites.SnapshotReader, validate_rewrites._BlockValidator
    reader.__init__ = wrap_with_timer(reader.__init__)
    reader.read_original = wrap_with_timer(reader.read_original)
    reader.read_rewritten = wrap_with_timer(reader.read_rewritten)
    block.check = wrap_with_timer(block.check)
    validate_rewrites.are_equal_steps = wrap_with_timer(validate_rewrites.are_equal_steps)
    print_header("Model", "Share of a cold compile")
    for model in models:
        durations.clear()
        timed_compile = wrap_with_timer(memplan.compile, time.process_time)  # includes all threads
        timed_compile(model.path, params=model.params, cache=False)
        *validation_seconds, total_seconds = durations
        print_row(model.name, f"{sum(validation_seconds) / total_seconds:.1%}")


def measure_call_overhead(temporary_directory):
    """Returns the latency of a ten-element addition relative to ONNX Runtime's."""
    text = '<ir_version: 8, opset_import: ["": 17]> add (float[10] x, float[10] y) => (float[10] z)'
    onnx.save(
        onnx.parser.parse_model(text + "{ z = Add(x, y) }"),
        path := temporary_directory / "add.onnx",
    )
    executable, session = memplan.compile(path), onnxruntime.InferenceSession(path)
    x = np.ones(10, np.float32)
    feed = {"x": x, "y": x}
    latency, peer_latency = measure_latencies(
        lambda: executable(x, x), lambda: session.run(None, feed), repeats=5000
    )
    return latency / peer_latency


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    for flag in "--more", "--held-out", "--passes", "--start-up", "--validation":
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    names = (
        options.names or SETS["more" if options.more else "held" if options.held_out else "full"]
    )
    models = (Model(options.directory, name) for name in names)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.passes:
            measure_pass_effects(models)
        elif options.start_up:
            measure_startup(models, options.directory, Path(temporary_directory))
        elif options.validation:
            measure_validation(models)
        else:
            compare_with_peers(models, Path(temporary_directory))


if __name__ == "__main__":
    main()
