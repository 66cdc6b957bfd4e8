"""Compares generated `.tflite` models with the reference runtimes, over three calls in a row.

The reference is TFLite Micro, or LiteRT's reference kernels where TFLite Micro refuses a model.

python benchmarks/fuzz_tflite.py --first 0 --count 2000
python benchmarks/fuzz_tflite.py --variant types                      or scales, or dynamic
python benchmarks/fuzz_tflite.py --count 200 --executor cortex-m55    built, under QEMU
"""

import argparse
import io
import os
import pickle
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import ai_edge_litert.interpreter  # noqa: F401 (imported once, not in each child process)
import numpy as np
import tflite_micro.python.tflite_micro.runtime  # noqa: F401

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from board.firmware import run_firmware
from board.machines import MACHINES
from support import tflite_variants as variants
from support.tflite_files import iter_differences, run_litert, run_micro
from support.tflite_nodes import I8, I16, LITERT_GENERATORS, MICRO_GENERATORS, U8, run_generator

import memplan

SPECS = {
    "none": MICRO_GENERATORS + LITERT_GENERATORS,
    "types": [(name, t, build) for t in variants.DTYPES for name, build in variants.GENERATORS],
    "scales": [(name, t, build) for t in (U8, I8, I16) for name, build in variants.GENERATORS],
    "dynamic": MICRO_GENERATORS + LITERT_GENERATORS,
}


def run_in_child(runtime, *arguments):
    """Returns `runtime(*arguments)` from a child process, or None if `runtime` rejects the model.

    A runtime may reject a model by aborting its process.
    """
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            with open(writer, "wb") as pipe:
                pickle.dump(runtime(*arguments), pipe)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as pipe:
        content = pipe.read()
    return None if os.waitpid(child, 0)[1] else pickle.loads(content)


def compare_model(seed, executor, variant):
    """Checks the model for `seed` and `variant` on `executor`, and returns the outcome as text.

    The first word of the text is the outcome's category.
    """
    try:
        title, draft = run_generator(seed, *SPECS[variant][seed % len(SPECS[variant])])
    except TypeError, ValueError, OverflowError:
        if variant != "types":
            raise
        return "skipped"  # the generator needs a quantized or a floating-point type
    calls, max_shapes = [draft.generate_arguments() for _ in range(3)], {}
    runtimes = [run_micro, run_litert]
    if variant == "scales":
        variants.perturb_quantization(draft)
    with tempfile.TemporaryDirectory() as directory:
        path, expected = draft.file.save(Path(directory) / "m.tflite"), None
        for runtime in runtimes:
            if expected := run_in_child(runtime, path, calls, len(draft.graph.outputs)):
                title += f" against {runtime.__name__}"
                break
        if variant == "dynamic":
            max_shapes, resized = (
                variants.make_dynamic(draft),
                variants.generate_resized_arguments(draft),
            )
            draft.file.save(path)
            resized_expected = expected and run_in_child(
                run_litert, path, [calls[0], resized], len(expected[0])
            )
            if resized_expected and not any(
                iter_differences(tuple(resized_expected[0]), expected[0], tolerance=1)
            ):
                calls, expected = [*calls, resized], [*expected, resized_expected[1]]
        try:
            with np.errstate(all="ignore"), redirect_stdout(io.StringIO()):
                if expected and executor in MACHINES:
                    firmware_run = run_firmware(executor, path, calls, expected[0], Path(directory))
                    results = list(map(tuple, firmware_run.results))
                else:
                    name = executor if expected else "debug"
                    run = memplan.compile(path, executor=name, cache=False, max_shapes=max_shapes)
                    results = [run(*inputs) for inputs in calls]
        except memplan.MemplanError as error:
            return f"refused {title}: {error.message}" if expected else "invalid"
        except Exception as error:
            return f"crashed {title}: {error!r}"
    if not expected:
        return f"unanswered {title}"
    compare = partial(iter_differences, check_shapes=executor not in MACHINES)
    for index, pair in enumerate(zip(results, expected)):
        if difference := next(compare(*pair), None):
            # LiteRT and TFLite Micro round differently in some integer kernels.
            is_litert = runtime is run_litert or index > 2
            kind = "close" if is_litert and not any(compare(*pair, tolerance=1)) else "wrong"
            return f"{kind} {title}, call {index}: {difference}"
    return "right"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--executor", default="graph")
    parser.add_argument("--variant", choices=SPECS, default="none")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    seeds, counts = range(arguments.first, arguments.first + arguments.count), Counter()
    compare = partial(compare_model, executor=arguments.executor, variant=arguments.variant)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for seed, outcome in zip(seeds, pool.map(compare, seeds)):
            counts[kind := outcome.split()[0]] += 1
            if outcome != kind:
                print(seed, outcome, flush=True)
    print(dict(counts))
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
