"""Checks the results of generated programs that memplan lowers and upstream MLIR runs."""

import pytest
from support import upstream
from support.agreement import Oracle, generate_program
from support.plans import apply_passes
from support.running import allocate_aligned

from memplan import MemplanError, passes
from memplan.dialects.memory import ARENA
from memplan.runtime.debug import interpret

FORMS = ("unplanned", "pool", "alloc", "global", "argument", "address")
_ARENA_BYTES = 1 << 20


def check_lowered_program(family, seed, forms=FORMS):
    oracle = Oracle(generate_program(family, seed))
    bufferized = apply_passes(
        oracle.module.clone(), passes.Bufferize(), passes.ResultsToArguments()
    )
    for form in forms:
        arena = allocate_aligned(_ARENA_BYTES, fill=0xA5)
        planner = passes.StaticPlanMemory(strategy="pool" if form == "pool" else "arena")
        module = apply_passes(
            bufferized.clone(),
            *[planner] * (form != "unplanned"),
            passes.LowerAllocTensor(),
            passes.KillAfterLastUse(),
            passes.VerifyMemoryPlan(),
        )
        arenas = [op for op in module.walk() if ARENA in op.attributes]
        options = {"arena": form} if form in FORMS[2:] else {}
        options |= {"base": arena.ctypes.data} if form == "address" else {}
        conversion = passes.ConvertMemoryToMemref(**options)
        if form == "global" and any(op.operands for op in arenas):
            with pytest.raises(MemplanError, match="needs an arena of a fixed size"):
                apply_passes(module, conversion)
            continue
        apply_passes(module, conversion)
        program = upstream.Program(str(module))
        extra = [arena] * len(arenas) * (form == "argument")
        oracle.compare(lambda *arguments, run=program, extra=extra: run(*arguments, *extra))
        program.heap.check()
        if form == "unplanned":
            oracle.compare(
                lambda *arguments, m=module: interpret(m, "main", arguments, frees_all=True)
            )


@pytest.mark.parametrize("family", ["tensor", "memref"])
@pytest.mark.parametrize("seed", range(5))
def test_upstream_runs_a_converted_program(family, seed):
    check_lowered_program(family, seed, ("unplanned", FORMS[1 + seed % 5]))
