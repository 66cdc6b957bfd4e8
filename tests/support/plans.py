"""A shorthand for buffer-level programs, and the checks that all planner tests apply to them."""

import re
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

import memplan
from memplan import passes
from memplan.dialects.verification import verify
from memplan.frontend.mlir import create_context, parse
from memplan.passes import plan_of
from memplan.plan import Plan
from memplan.runtime.debug import interpret

EXECUTORS = ("debug", "graph", "vm")
BYTES = 64
"""The size of `!B`, the buffer type that most programs use."""

_PRELUDE = """
!B = memref<16xf32>
#each = affine_map<(i) -> (i)>
"""
_CONSTANTS = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
"""


def expand_shorthand(text: str) -> str:
    """Expands the shorthand in `text`. Each form may end in `: TYPE`; the default is `!B`.

    The forms are `%a = new`, `fill 1.0 -> %a`, `add %a, %b -> %c` and `free %a`. The line
    `constants` defines %c0, %c1, %c2 and %c4.
    """
    names = iter(range(1 << 30))

    def replace_form(pattern, write):
        line_pattern = rf"^\s*{pattern}(?: : (.+))?$"
        return re.sub(
            line_pattern,
            lambda m: write(*m.groups()[:-1], m.groups()[-1] or "!B"),
            text,
            flags=re.M,
        )

    def format_fill(value, out, type):
        name = f"%k{next(names)}"
        return (
            f"{name} = arith.constant {value} : f32\n"
            f"linalg.fill ins({name} : f32) outs({out} : {type})"
        )

    text = replace_form(r"(%\w+) = new(\(.*?\))?( \{.*\})?", lambda name, sizes, attributes, type: (
        f"{name} = memref.alloc{sizes or '()'}{attributes or ''} : {type}"
    ))  # fmt: skip
    text = replace_form(r"fill (\S+) -> (%[\w#]+)", format_fill)
    text = replace_form(r"add (%[\w#]+), (%[\w#]+) -> (%[\w#]+)", lambda a, b, out, type: (
        f"linalg.add ins({a}, {b} : {type}, {type}) outs({out} : {type})"
    ))  # fmt: skip
    text = replace_form(r"free (%[\w#]+)", lambda buffer, type: f"memref.dealloc {buffer} : {type}")
    return _PRELUDE + re.sub(r"^\s*constants$", _CONSTANTS, text, flags=re.M)


def parse_shorthand(text: str) -> ModuleOp:
    return parse(
        expand_shorthand(text), name="test.mlir", context=create_context(allow_unregistered=True)
    )


def apply_passes(module: ModuleOp, *steps) -> ModuleOp:
    for step in steps:
        step.apply(Context(), module)
        verify(module)
    return module


def create_output() -> np.ndarray:
    return np.zeros(16, np.float32)


@dataclass
class PlannedProgram:
    """A program before (`source`) and after (`module`) planning, with the plan of `main`."""

    source: ModuleOp
    module: ModuleOp
    plan: Plan

    def get_buffer(self, name: str):
        (match,) = (buffer for buffer in self.plan.buffers if buffer.name == name)
        return match

    @property
    def reasons(self) -> dict[str, str]:
        return {buffer.name: buffer.reason for buffer in self.plan.unplanned}

    def run(self, *arguments, externals=None, executors=()):
        """Returns the array arguments after the call, then the results.

        Asserts that the planned module and a build with each of `executors` match the source.
        """

        def run_on_copies(call):
            copies = [np.copy(a) if isinstance(a, np.ndarray) else a for a in arguments]
            results = call(copies)
            results = () if results is None else results
            arrays = [copy for copy in copies if isinstance(copy, np.ndarray)]
            return [*arrays, *(results if isinstance(results, tuple) else [results])]

        expected = run_on_copies(lambda copies: interpret(self.source, "main", copies, externals))
        calls = [lambda copies: interpret(self.module, "main", copies, externals)]
        for executor in executors:
            executable = memplan.compile(
                self.source, executor=executor, externals=externals, cache=False
            )
            calls.append(lambda copies, built=executable: built(*copies))
        for call in calls:
            for actual, reference in zip(run_on_copies(call), expected, strict=True):
                assert not np.isnan(reference).any()
                np.testing.assert_array_equal(actual, reference)
        return expected


def plan_program(text: str, **options) -> PlannedProgram:
    """Plans `text`, and checks that the plan verifies, parses back and is idempotent."""
    source = parse_shorthand(text)
    planning = (passes.StaticPlanMemory(**options), passes.LowerAllocTensor())
    module = apply_passes(source.clone(), *planning)
    printed = str(module)
    assert str(apply_passes(module.clone(), *planning)) == printed
    parse(printed, context=create_context(allow_unregistered=True))
    apply_passes(module, passes.KillAfterLastUse(), passes.VerifyMemoryPlan())
    return PlannedProgram(source, module, plan_of(module, "main"))
