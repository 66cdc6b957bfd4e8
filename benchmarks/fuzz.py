"""Run generated programs through every pass and executor, and compare them with NumPy.

python benchmarks/fuzz.py --programs 5000
python benchmarks/fuzz.py --family memref --first 17 --programs 1 --keep failures/
python benchmarks/fuzz.py --family device --programs 20000

`device` and `accelerator` are planned for a chip with scratchpads and DMA, which is simulated.
"""

import argparse
import faulthandler
import gc
import logging
import math
import sys
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.accelerator_programs import AcceleratorWriter
from support.agreement import (
    FAMILIES,
    Oracle,
    check_nests,
    choose_scratchpad_capacity,
    generate_program,
)
from support.async_programs import AsyncWriter
from support.device_programs import DeviceWriter, check_on_device
from support.gpu_programs import GpuWriter, check_on_gpu
from support.hooked_programs import check_with_hooks, generate_tensor_program
from support.layers import generate_decoder
from support.random_nests import generate_nests

_WRITERS = {
    "device": DeviceWriter,
    "accelerator": AcceleratorWriter,
    "async": AsyncWriter,
    "gpu": GpuWriter,
}
_GENERATORS = {
    "hooks": generate_tensor_program,
    "decoder": generate_decoder,
    "nests": generate_nests,
}
ALL_FAMILIES = (*FAMILIES, *_WRITERS, *_GENERATORS)
CHECKS = ("passes", "builds", "scratchpad")


def check_program(program, family: str, checks: list[str], seed: int) -> str:
    """Runs the `checks` that apply to `family` on `program`, and returns the outcome's label.

    A check that fails raises an exception.
    """
    if family in ("device", "accelerator", "async"):
        return "clean" if check_on_device(program) else "rejected for insufficient capacity"
    if family == "gpu":
        return "clean, with more barriers" if check_on_gpu(program) else "clean"
    if family == "hooks":
        return "clean" if check_with_hooks(program, seed) else "without a foreign op"
    if family == "nests":
        check_nests(program, seed)
        return "clean"
    oracle = Oracle(program)
    if family == "decoder":
        oracle.check_builds([("graph", True)])
        oracle.check_memory_limit()
        return "clean"
    if "passes" in checks:
        oracle.check_passes()
    if "builds" in checks:
        oracle.check_builds()
        oracle.check_releases()
    if "builds" in checks and family == "graph":
        oracle.check_memory_limit()
    if "scratchpad" in checks:
        oracle.check_scratchpad(choose_scratchpad_capacity(program, seed))
    return "clean"


def check_seed(family: str, seed: int, checks: list[str], failure_directory: Path | None) -> str:
    """Generates and checks the program of `family` for `seed`, and returns the outcome's label.

    A failing program and its traceback are saved in `failure_directory`, if that is set.
    """
    generator = _GENERATORS.get(family, partial(generate_program, family))
    program = _WRITERS[family](seed).write_program() if family in _WRITERS else generator(seed)
    try:
        return check_program(program, family, checks, seed)
    except Exception as error:
        message = " ".join(f"{error!r}".split())[:200]
        tqdm.write(f"{family} {seed} {' '.join(getattr(error, '__notes__', ()))}: {message}")
        if failure_directory:
            failure_directory.mkdir(parents=True, exist_ok=True)
            (failure_directory / f"{family}_{seed}.mlir").write_text(program.text)
            (failure_directory / f"{family}_{seed}.txt").write_text(traceback.format_exc())
        return "failed"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="stop early after this long"
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--family", nargs="+", choices=ALL_FAMILIES, default=ALL_FAMILIES)
    parser.add_argument("--check", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--keep", type=Path, help="a directory for the programs that fail")
    options = parser.parse_args()
    faulthandler.enable()
    # The IR has many reference cycles, and young-generation collections free few of them.
    gc.set_threshold(100_000)
    logging.disable(logging.WARNING)  # generated programs may leave memory spaces unused
    deadline = time.monotonic() + 60 * options.minutes
    outcomes = Counter()
    for seed in tqdm(range(options.first, options.first + options.programs), disable=None):
        family = options.family[seed % len(options.family)]
        outcomes[check_seed(family, seed, options.check, options.keep)] += 1
        if time.monotonic() > deadline:
            break
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    print(f"{outcomes.total()} programs: {counts}, in {time.process_time():.0f} s of CPU")
    return "failed" in outcomes


if __name__ == "__main__":
    sys.exit(main())
