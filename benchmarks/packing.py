"""Measures the packer beside omnimalloc (`pip install omnimalloc`), in seconds of CPU time.

TRACES is a directory whose subdirectories models/, large/ and hard/ contain CSV traces.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from memplan.packing import Buffer, pack
from memplan.packing.trace import read_trace

HARD_CAPACITY = 1 << 20


def shuffle_and_reverse(buffers: list[Buffer]) -> list[Buffer]:
    """Returns an equivalent problem: `buffers` in shuffled order, with time reversed."""
    mirrored = [b._replace(lower=-b.upper, upper=-b.lower) for b in buffers]
    return random.Random(0).sample(mirrored, len(mirrored))


def measure_packer(run_packer: Callable[[], int]) -> tuple[int, float]:
    """Returns the height from `run_packer`, and its minimum CPU time over up to five runs.

    No run starts after a total of one second.
    """
    times: list[float] = []
    height = 0
    while len(times) < 5 and sum(times) < 1:
        start = time.process_time()
        height = run_packer()
        times.append(time.process_time() - start)
    return height, min(times)


def create_omnimalloc_packer(buffers: list[Buffer]) -> Callable[[], int]:
    """Returns a function that packs `buffers` with omnimalloc and returns the height."""
    import omnimalloc

    allocations = tuple(
        omnimalloc.Allocation(id=index, size=b.size, start=b.lower, end=b.upper)
        for index, b in enumerate(buffers)
        if b.size  # omnimalloc rejects empty buffers
    )
    return lambda: omnimalloc.allocate(omnimalloc.Pool(id=0, allocations=allocations)).size


def compare_packers(directory: Path, capacity: int | None) -> None:
    """Prints each packer's excess over the lower bound, and its time, on the traces in `directory`.

    Only memplan receives `capacity`.
    """
    print(f"\n| {directory.name} | buffers | memplan | shuffled and reversed | omnimalloc |")
    print("|---|---|---|---|---|")
    for path in sorted(directory.glob("*.csv")):
        buffers = read_trace(path).buffers
        bound = pack(buffers).lower_bound
        cells = []
        for order in (buffers, shuffle_and_reverse(buffers)):
            height, seconds = measure_packer(
                partial(lambda b: pack(b, capacity=capacity).height, order)
            )
            verdict = "" if capacity is None else "fits, " if height <= capacity else "FAILS, "
            cells.append(f"{verdict}{height / bound - 1:.2%}, {seconds:.3f} s")
        height, seconds = measure_packer(create_omnimalloc_packer(buffers))
        cells.append(f"{height / bound - 1:.2%}, {seconds:.3f} s")
        print(f"| {path.stem} | {len(buffers)} | {' | '.join(cells)} |", flush=True)


def measure_million_buffers(max_lifetime: int) -> None:
    """Prints the time and peak memory of `memplan pack`, including I/O, on a million buffers.

    One buffer is allocated at each step, and is live for up to `max_lifetime` steps.
    """
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        trace = Path(directory, "trace.csv")
        with trace.open("w") as file:
            file.write("id,lower,upper,size\n")
            for t in range(10**6):
                file.write(f"{t},{t},{t + rng.randint(1, max_lifetime)},{rng.randint(1, 65536)}\n")
        command = [Path(sys.executable).with_name("memplan"), "pack", trace, "-o", trace]
        usage = os.wait4(subprocess.Popen(command).pid, 0)[2]
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000
    print(
        f"lifetimes of up to {max_lifetime} steps: {seconds:.0f} s, {megabytes:.0f} MB", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, metavar="TRACES")
    parser.add_argument("--only", choices=["models", "large", "hard", "million"])
    arguments = parser.parse_args()
    # This runs first, because a child process inherits its parent's peak memory.
    if arguments.only in (None, "million"):
        for max_lifetime in (8, 100):
            measure_million_buffers(max_lifetime)
    for name in ("models", "large", "hard"):
        if arguments.only in (None, name):
            compare_packers(arguments.traces / name, HARD_CAPACITY if name == "hard" else None)
