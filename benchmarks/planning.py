"""Measures planning time against xDSL's parse time, and arena sizes against the lower bound.

python benchmarks/planning.py [--allocations N ...] [FILE.mlir ...]
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

from xdsl.context import Context
from xdsl.parser import Parser

import memplan
from memplan import dialects, passes
from memplan.passes import plan_of

STAGES = ("StaticPlanMemory", "LowerAllocTensor", "KillAfterLastUse", "VerifyMemoryPlan")


def generate_program(allocation_count: int) -> str:
    """Returns MLIR for a chain of kernels on buffers of eight sizes, with skip edges and a cast."""

    def format_type(index: int) -> str:
        return f"memref<{64 * (1 + index * 5 % 8)}xf32>"

    kernels = {
        (a % 8, b % 8): f"func.func private @k{a % 8}{b % 8}({format_type(a)}, {format_type(b)})"
        for a in range(8)
        for b in range(8)
    }
    lines = [*kernels.values(), f"func.func @main(%b0: {format_type(0)}) {{"]
    for index in range(1, allocation_count + 1):
        source = max(0, index - (7 if index % 5 == 0 else 1))
        lines.append(f"%b{index} = memref.alloc() : {format_type(index)}")
        lines.append(
            f"func.call @k{source % 8}{index % 8}(%b{source}, %b{index}) "
            f": ({format_type(source)}, {format_type(index)}) -> ()"
        )
        if index == allocation_count // 2:
            lines.append(f"%cast = memref.cast %b{index} : {format_type(index)} to memref<?xf32>")
    return "\n".join([*lines, "return", "}"])


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_scaling(allocation_count: int) -> str:
    """Returns a table row of stage times and memory growth for `allocation_count` buffers."""
    stages = [getattr(passes, name)() for name in STAGES]
    context = Context()
    dialects.register(context)
    text, initial_megabytes = generate_program(allocation_count), get_peak_megabytes()
    timestamps = [time.process_time()]
    module = Parser(context, text).parse_module()
    timestamps.append(time.process_time())
    for stage in stages:
        stage.apply(context, module)
        timestamps.append(time.process_time())
    seconds = [later - earlier for earlier, later in pairwise(timestamps)]
    metrics = [*seconds, sum(seconds[1:]), get_peak_megabytes() - initial_megabytes]
    return f"| {allocation_count:,} | " + " | ".join(f"{metric:.2f}" for metric in metrics) + " |"


def measure_arena(path: Path) -> str:
    """Plans the file `path`, and returns a table row: arena, lower bound and size without reuse."""
    module = memplan.parse(path.read_text())
    passes.StaticPlanMemory().apply(Context(), module)
    plan = plan_of(module, "main")
    sizes = (plan.arena_bytes, plan.lower_bound_bytes, plan.bytes_without_reuse)
    return f"| {path.stem} | " + " | ".join(f"{size:,}" for size in sizes) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--allocations", nargs="*", type=int, default=[10_000, 100_000])
    arguments = parser.parse_args()
    if arguments.files:
        print("| Model | Arena | Lower bound | Without reuse |")
        print("\n".join(map(measure_arena, arguments.files)))
    print("| Allocations | Parse, s | Plan | Lower | Kill | Check | All four | Peak growth, MB |")
    for allocations in arguments.allocations:
        # Each run gets a new process, so that earlier runs do not affect its peak memory.
        with ProcessPoolExecutor(1) as pool:
            print(pool.submit(measure_scaling, allocations).result(), flush=True)


if __name__ == "__main__":
    main()
