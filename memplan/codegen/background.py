"""Compiles a program's kernels in batches on a background thread, while code generation continues.

LLVM releases the GIL, so the two overlap.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Self

from llvmlite import ir

from memplan.codegen.backend import OptimizationLevel
from memplan.codegen.machine import compile_to_object
from memplan.codegen.program import Program
from memplan.target import Target

_FIRST_BATCH_INSTRUCTIONS, _BATCH_INSTRUCTIONS = 100, 1600
_LONG_CALLER_INSTRUCTIONS = 1200


class BackgroundCompiler:
    """A context manager that owns the compiling thread and collects its object files."""

    def __init__(self, target: Target) -> None:
        self._target, self._thread = target, ThreadPoolExecutor(1)
        self._batch = ir.Module()
        self._objects: list[Future[bytes]] = []
        self._jobs: list[Future[object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    def submit_job(self, job: Callable[[], object]) -> None:
        """Runs `job`, which should release the GIL, on the thread, which is idle until the first
        batch.
        """
        self._jobs.append(self._thread.submit(job))

    def get_kernel_module(self) -> ir.Module:
        """Returns the module for the next kernel, and submits the current batch first if it is
        full. All earlier kernels must be complete.
        """
        # The first batches are small, so that LLVM starts early.
        batch_size = min(_FIRST_BATCH_INSTRUCTIONS << len(self._objects), _BATCH_INSTRUCTIONS)
        if _count_instructions(self._batch) >= batch_size:
            self._submit_batch()
        return self._batch

    def finish(self, program: Program) -> None:
        """Submits the last kernels and `program`'s main module, and waits for the jobs of
        `submit_job`.
        """
        if self._batch.functions:
            self._submit_batch()
        self._submit(program.module, _choose_optimization_level(program))
        for job in self._jobs:
            job.result()

    def collect_objects(self) -> list[bytes]:
        """Waits for the object files, and returns them with that of the main module first."""
        *kernels, callers = (future.result() for future in self._objects)
        return [callers, *kernels]

    def _submit_batch(self) -> None:
        self._submit(self._batch, "light")
        self._batch = ir.Module()

    def _submit(self, module: ir.Module, optimization_level: OptimizationLevel) -> None:
        job = partial(compile_to_object, str(module), self._target, optimization_level)
        self._objects.append(self._thread.submit(job))


def _choose_optimization_level(program: Program) -> OptimizationLevel:
    """Returns the optimization level for the main module of `program`.

    A model's time is spent in its kernels, so a long function that only calls them is not worth
    optimizing. Unoptimized frames are larger, though, which recursion would multiply.
    """
    if program.accesses_elements:
        return "full"
    is_long = _count_instructions(program.module) >= _LONG_CALLER_INSTRUCTIONS
    return (
        "none"
        if is_long and program.kernels.emitted and not program.has_internal_calls
        else "light"
    )


def _count_instructions(module: ir.Module) -> int:
    return sum(
        len(block.instructions) for function in module.functions for block in function.blocks
    )
