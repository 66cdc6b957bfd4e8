"""Differential checks: every pass and executor must preserve a generated program's results."""

import re
from contextlib import contextmanager
from itertools import product

import numpy as np
import pytest
from support import upstream
from support.focused_programs import FocusedWriter
from support.program_text import Program
from support.races import forbid_dma_races
from support.random_graphs import generate_graph
from support.random_nests import OverlapWriter, get_writer_class
from support.random_programs import ProgramWriter

import memplan
from memplan.dialects.verification import verify
from memplan.frontend.mlir import create_context
from memplan.passes import DoesNotFitError, InPlace, Order, Stream, TileToScratchpad
from memplan.passes.pipeline import MemplanPipeline
from memplan.passes.planning.convert_memory_to_memref import ConvertMemoryToMemref
from memplan.runtime.debug import interpret

FAMILIES = ("tensor", "memref", "graph", "focused-tensor", "focused-memref")
BUILDS = tuple(product(("graph", "vm", "debug"), (True, False)))
BUFFER_PASSES = InPlace(), Order(), Stream(memory_limit=1)
_CONTEXT = create_context()


def generate_program(family: str, seed: int) -> Program:
    if family == "graph":
        return generate_graph(seed)
    writer = FocusedWriter if family.startswith("focused-") else ProgramWriter
    return writer(seed).write_program(family.removeprefix("focused-"))


def choose_scratchpad_capacity(program: Program, seed: int) -> int:
    """Returns a capacity between about 1/16 and 2 times the size of `program`'s largest
    argument.
    """
    largest = max(np.asarray(argument).nbytes for call in program.calls for argument in (0, *call))
    return 64 + (largest * 2 >> seed % 6)


class Oracle:
    """Compares builds of `program` with the interpreter's results on the unmodified module.

    The comparison covers both the returned values and the final contents of the arguments.
    """

    def __init__(self, program: Program):
        self.program = program
        with annotate_errors("the program as generated"):
            self.module = memplan.parse(program.text)
            self._expected = [
                _run_on_copies(_make_interpreter(self.module), call) for call in program.calls
            ]

    def compare(self, function):
        """Asserts that `function` gives the expected values on each of the program's calls."""
        for call, expected in zip(self.program.calls, self._expected):
            outcome = _run_on_copies(function, call)
            assert len(outcome) == len(expected)
            for index, (actual, expected_value) in enumerate(zip(outcome, expected)):
                assert (actual.dtype, actual.shape) == (
                    expected_value.dtype,
                    expected_value.shape,
                ), f"value {index}"
                if tolerance := self.program.tolerance:
                    scale = np.abs(expected_value).max(initial=1)
                    np.testing.assert_allclose(
                        actual, expected_value, tolerance, scale * tolerance / 10
                    )
                else:
                    np.testing.assert_array_equal(actual, expected_value, f"value {index}")

    def check_passes(self, passes=None):
        """Checks that each pass preserves the results, prints valid MLIR and is idempotent."""
        pipeline, module = MemplanPipeline(), self.module.clone()
        all_passes = (
            *pipeline.create_tensor_passes(),
            *pipeline.create_buffer_passes(),
            *pipeline.create_planning_passes(),
        )
        outputs = [(None, module.clone())]
        for module_pass in passes or (*all_passes, ConvertMemoryToMemref()):
            with annotate_errors(module_pass.name):
                module_pass.apply(_CONTEXT, module)
                if module.is_structurally_equivalent(outputs[-1][1]):
                    continue
                outputs.append((module_pass, module.clone()))
                verify(module)
                self.compare(_make_interpreter(module))
                if "memory.alloc_" not in (text := str(module)):
                    upstream.parse(text)
        for module_pass, once in outputs[1:]:
            with annotate_errors(f"{module_pass.name}, run twice"):
                module_pass.apply(_CONTEXT, twice := once.clone())
                assert twice.is_structurally_equivalent(once), "the second run changed the program"

    def check_builds(self, builds=BUILDS):
        """Checks the results of each pair of an executor and a `plan` flag in `builds`."""
        for executor, plan in builds:
            with annotate_errors(f"executor={executor}, plan={plan}"):
                executable = self._compile(executor=executor, plan=plan)
                self._compare_build(executable)

    def check_releases(self):
        """Checks that the lowered program frees each allocation that it does not return once."""
        for plan in True, False:
            with annotate_errors(f"releases, plan={plan}"):
                MemplanPipeline(plan=plan).apply(_CONTEXT, module := self.module.clone())
                self.compare(_make_interpreter(module, frees_all=True))

    def check_memory_limit(self):
        """Checks that a limit below the default arena size is met, or rejected with a feasible
        size.
        """
        with annotate_errors("memory_limit"):
            default_bytes = self._compile(executor="debug").arena_bytes
            if not default_bytes:
                return
            limit = default_bytes * 2 // 3
            try:
                executable = self._compile(memory_limit=limit)
            except DoesNotFitError as error:
                assert error.needed > limit
                executable = self._compile(memory_limit=(limit := error.needed))
            assert executable.arena_bytes <= limit
            self._compare_build(executable)

    def check_scratchpad(self, capacity, executors=("debug", "graph")):
        """Checks that a scratchpad of `capacity` suffices, or is rejected with a size that does."""
        for executor in executors:
            with annotate_errors(f"scratchpad={capacity}, executor={executor}"):
                while True:
                    try:
                        executable = self._compile(scratchpad=capacity, executor=executor)
                        break
                    except DoesNotFitError as error:
                        if re.search("recursive|cannot be counted|each run of", str(error)):
                            return
                        assert "smallest tile" in str(error) and error.needed > capacity
                        capacity = error.needed
                assert executable.plan.arena("L1").bytes <= capacity
                self._compare_build(executable)

    def check_tiles(self, capacity, second_level=False):
        """Checks the tiler alone, without tensor passes. `second_level` also tiles to L2."""
        module = self.module.clone()
        try:
            if second_level:
                TileToScratchpad("L2", 4 * capacity).apply(_CONTEXT, module)
            TileToScratchpad(capacity=capacity).apply(_CONTEXT, module)
        except DoesNotFitError as error:
            assert error.needed > capacity
            return self.check_tiles(error.needed, second_level)
        for module_pass in MemplanPipeline().create_planning_passes():
            module_pass.apply(_CONTEXT, module)
        with forbid_dma_races():
            return self.compare(_make_interpreter(module))

    def check_buffer_passes(self):
        """Checks `in-place`, `order` and `stream` with minimal tiles, without tensor passes."""
        module = self.module.clone()
        for module_pass in *BUFFER_PASSES, *MemplanPipeline().create_planning_passes():
            with annotate_errors(module_pass.name):
                module_pass.apply(_CONTEXT, module)
        self.compare(_make_interpreter(module))

    def _compile(self, **options):
        params = {position: self.program.calls[0][position] for position in self.program.params}
        return memplan.compile(self.module, params=params, cache=False, **options)

    def _compare_build(self, executable):
        """Checks `executable` on an arena that is prefilled and followed by guard bytes."""

        def call(*arguments):
            inputs = [a for i, a in enumerate(arguments) if i not in self.program.params]
            # A plan must not depend on the arena's initial contents.
            size = executable.arena_bytes_for(*inputs)
            space = np.full(size + 128, 0xA5, np.uint8)
            start = -space.ctypes.data % 64
            results = executable(*inputs, arena=space[start : start + size])
            assert (space[start + size :] == 0xA5).all(), "a write past the arena"
            return results if isinstance(results, tuple) else (results,)

        self.compare(call)


def check_overlap_is_rejected(program: Program, passes):
    """Asserts that one of `passes`, or the plan verifier, reports the overlapping operands."""
    module = memplan.parse(program.text)
    with pytest.raises(memplan.MemplanError, match="may be overwritten before it is read"):
        for module_pass in *passes, *MemplanPipeline().create_planning_passes():
            module_pass.apply(_CONTEXT, module)


def check_nests(program: Program, seed: int):
    """Checks the tiler and the buffer passes on `program`, a result of `generate_nests(seed)`."""
    capacity = choose_scratchpad_capacity(program, seed)
    if get_writer_class(seed) is OverlapWriter:
        for passes in [TileToScratchpad(capacity=capacity + 256)], BUFFER_PASSES:
            check_overlap_is_rejected(program, passes)
    else:
        oracle = Oracle(program)
        oracle.check_tiles(capacity, second_level=seed % 5 == 4)
        oracle.check_buffer_passes()


@contextmanager
def annotate_errors(name: str):
    """Adds the stage's `name` as a note to any exception raised in the context."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in {name}")
        raise


def _make_interpreter(module, **options):
    return lambda *arguments: interpret(module, "main", arguments, **options)


def _run_on_copies(function, call):
    """Calls `function` on copies of `call`'s arguments. Returns its results, then those copies."""
    copies = {id(argument): argument.copy() for argument in call}  # aliases stay aliases
    arguments = [copies[id(argument)] for argument in call]
    return [np.asarray(value) for value in (*function(*arguments), *arguments)]
