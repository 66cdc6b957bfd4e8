"""Profiles a model's kernels, and compares their throughput with the CPU's measured peak.

    python benchmarks/kernel_profile.py DIR [NAME...]              the five full models by default
    python benchmarks/kernel_profile.py DIR --cpu haswell --top 0  AVX2 on any x86 that has it

DIR is as for models.py. The peak is that of a loop of independent multiply-adds on one core.
"""

import argparse
import ctypes
from pathlib import Path

from models import SETS, Model, measure_seconds, print_header, print_row

from memplan.codegen.linking import link
from memplan.codegen.machine import compile_to_object, resolve_target
from memplan.runtime.library import map_image

ACCUMULATOR_COUNT, ITERATION_COUNT, RUN_COUNT = 12, 2_000_000, 15


def measure_peak_rate(cpu):
    """Returns the peak rate of f32 multiply-adds per second on one core, compiled for `cpu`."""
    target = resolve_target(cpu)
    lanes = target.vector_bytes // 4
    vector_type = f"<{lanes} x float>"
    lines = [
        f"define void @peak(ptr %p) {{\nentry:\n%x = load {vector_type}, ptr %p",
        *(f"%a{n} = load volatile {vector_type}, ptr %p" for n in range(ACCUMULATOR_COUNT)),
        "br label %loop\nloop:\n%i = phi i32 [0, %entry], [%j, %loop]",
        *(
            f"%s{n} = phi {vector_type} [%a{n}, %entry], [%t{n}, %loop]"
            for n in range(ACCUMULATOR_COUNT)
        ),
        *(
            f"%t{n} = call {vector_type} @llvm.fmuladd("
            f"{vector_type} %x, {vector_type} %x, {vector_type} %s{n})"
            for n in range(ACCUMULATOR_COUNT)
        ),
        f"%j = add i32 %i, 1\n%more = icmp ult i32 %j, {ITERATION_COUNT}",
        "br i1 %more, label %loop, label %done\ndone:",
        *(f"store volatile {vector_type} %t{n}, ptr %p" for n in range(ACCUMULATOR_COUNT)),
        "ret void\n}",
    ]
    text = "\n".join(lines).replace("ptr %p\n", "ptr %p, align 4\n")
    image = link([compile_to_object(text, target)], ["peak"])
    code, zeros = map_image(image, {}), (ctypes.c_float * lanes)()
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.ctypes.data + image.symbols["peak"])
    return (
        ACCUMULATOR_COUNT
        * ITERATION_COUNT
        * lanes
        / min(measure_seconds(lambda: loop(zeros)) for _ in range(RUN_COUNT))
    )


def profile_kernels(executable, inputs):
    """Returns each kernel's fastest profile over `RUN_COUNT` runs, sorted by descending time."""
    runs = [executable.profile(*inputs).kernels for _ in range(RUN_COUNT)]
    best = {}
    for profile in (profile for kernels in runs for profile in kernels):
        key = profile.name, profile.layer, profile.place, profile.calls, profile.multiply_adds
        best[key] = min(best.get(key, profile), profile, key=lambda kernel: kernel.seconds)
    return sorted(best.values(), key=lambda kernel: -kernel.seconds)


def print_profile(name, kernels, peak_rate, top_count):
    """Prints rows for the total of the model `name` and the first `top_count` of `kernels`."""

    def print_group(title, calls, group):
        group_seconds = sum(kernel.seconds for kernel in group)
        peak_fraction = sum(kernel.multiply_adds for kernel in group) / group_seconds / peak_rate
        print_row(
            title,
            calls,
            f"{group_seconds / total_seconds:.1%}",
            f"{peak_fraction:.0%}" if peak_fraction else "",
        )

    total_seconds = sum(kernel.seconds for kernel in kernels)
    print_group(f"**{name}**", sum(kernel.calls for kernel in kernels), kernels)
    for kernel in kernels[:top_count]:
        print_group(kernel.layer or Path(kernel.place or kernel.name).name, kernel.calls, [kernel])
    if top_count and (others := [kernel for kernel in kernels if not kernel.multiply_adds]):
        print_group("all but contractions", sum(kernel.calls for kernel in others), others)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", default=SETS["full"])
    parser.add_argument("--cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--top", type=int, default=12, help="how many kernels of each to list")
    options = parser.parse_args()
    peak_rate = measure_peak_rate(options.cpu) * options.threads
    print(f"peak: {2 * peak_rate / 1e9:.0f} GFLOP/s")
    print_header("Kernel", "Calls", "Share of the time", "Share of the peak")
    for name in options.names:
        model = Model(options.directory, name)
        executable = model.compile(cpu=options.cpu, threads=options.threads)
        print_profile(
            name, profile_kernels(executable, model.inputs), peak_rate, options.compute_top
        )


if __name__ == "__main__":
    main()
