"""Checks that the planner and the verifier count every allocation against its space's capacity."""

import pytest
from support import device  # noqa: F401 (describes the `dev` ops)
from support.plans import apply_passes, parse_shorthand, plan_program

from memplan import MemplanError, passes
from memplan.passes import DoesNotFitError, plan_of

L1 = 'memref<16xf32, "L1">'
USE = f'"dev.read"(%a) : ({L1}) -> ()'


def format_program(body, declarations=""):
    """Wraps `body` in a `@main` in which `%own` occupies 64 bytes of L1 throughout."""
    return f"""{declarations}
    func.func @main(%c: i1, %n: index, %sizes: memref<index>) {{
      constants
      %own = new : {L1}
      "dev.fill"(%own) : ({L1}) -> ()
      {body}
      "dev.read"(%own) : ({L1}) -> ()
      return
    }}"""


def format_spaces(size, extra_options=""):
    return (f"L1 capacity={size} {extra_options}",)


EXTERNAL_FUNCTION = f"func.func private @outside() -> {L1}"
NON_ARENA_ALLOCATIONS = {
    "global": ("@table", 64, "", f'memref.global "private" @table : {L1} = uninitialized'),
    "alloca": ("%a", 64, f"%a = memref.alloca() : {L1}\n{USE}", ""),
    "foreign allocation": ("%a", 64, f'%a = "npu.alloc"() : () -> {L1}\n{USE}', ""),
    "external's result": ("%a", 64, f"%a = func.call @outside() : () -> {L1}", EXTERNAL_FUNCTION),
    "clone": ("%a", 64, f"%a = bufferization.clone %own : {L1} to {L1}\n{USE}", ""),
    "captured on each iteration": (
        "4 of %a",
        256,
        f"""scf.for %i = %c0 to %c4 step %c1 {{
          %a = new : {L1}
          "dev.keep"(%a) : ({L1}) -> ()
        }}""",
        "",
    ),
    "callee's alloca": (
        "%a",
        64,
        "func.call @inner() : () -> ()",
        f"func.func private @inner() {{\n%a = memref.alloca() : {L1}\n{USE}\nreturn\n}}",
    ),
}


@pytest.mark.parametrize("kind", NON_ARENA_ALLOCATIONS)
def test_non_arena_allocation_counts_against_capacity(kind):
    name, size, body, declarations = NON_ARENA_ALLOCATIONS[kind]
    text, required_bytes = format_program(body, declarations), 64 + size
    module = plan_program(text, spaces=format_spaces(required_bytes)).module
    pattern = rf"needs {required_bytes} bytes, 1 more than its capacity.*{name} \(test.mlir"
    with pytest.raises(DoesNotFitError, match=pattern):
        plan_program(text, spaces=format_spaces(required_bytes - 1))
    with pytest.raises(DoesNotFitError, match=pattern):
        apply_passes(module, passes.VerifyMemoryPlan(spaces=format_spaces(required_bytes - 1)))


UNBOUNDED_ALLOCATIONS = {
    "foreign region": f""""npu.region"() ({{
          %a = new : {L1}
          "npu.end"() : () -> ()
        }}) : () -> ()""",
    "size from data": """%m = memref.load %sizes[] : memref<index>
        %a = new(%m) : memref<?xf32, "L1">""",
    "unknown iterations": f"""scf.for %i = %c0 to %n step %c1 {{
          %a = new : {L1}
          "dev.keep"(%a) : ({L1}) -> ()
        }}""",
}


@pytest.mark.parametrize("kind", UNBOUNDED_ALLOCATIONS)
def test_unbounded_allocation_error_names_buffer(kind):
    with pytest.raises(DoesNotFitError, match=r"space 'L1' .* %a \(test.mlir"):
        plan_program(format_program(UNBOUNDED_ALLOCATIONS[kind]), spaces=format_spaces(1 << 20))


def test_buffer_added_after_planning_counts_against_capacity():
    module = apply_passes(
        parse_shorthand(format_program("")), passes.StaticPlanMemory(spaces=format_spaces(100))
    )
    text = str(module).replace('"dev.read"', f'%a = new : {L1}\n{USE}\n"dev.read"')
    for step in passes.StaticPlanMemory(), passes.VerifyMemoryPlan(leaks=False):
        with pytest.raises(DoesNotFitError, match="needs 128 bytes"):
            apply_passes(parse_shorthand(text), step)


def test_replanning_applies_new_base_capacity_and_alignment():
    module = apply_passes(
        parse_shorthand(format_program(f"%a = new : {L1}")), passes.StaticPlanMemory()
    )
    for base in 0x1000, 0x8000:
        apply_passes(module, passes.StaticPlanMemory(spaces=format_spaces(128, f"base={base}")))
        assert plan_of(module, "main").arena("L1").base == base
    with pytest.raises(DoesNotFitError, match="needs 128 bytes"):
        apply_passes(module.clone(), passes.StaticPlanMemory(spaces=format_spaces(127)))
    with pytest.raises(MemplanError, match="planned before, and is not aligned to 128"):
        apply_passes(module, passes.StaticPlanMemory(spaces=("L1 alignment=128",)))


def test_arena_spills_to_fit_non_arena_allocations():
    text = format_program(f"%a = new : {L1}\n{USE}", NON_ARENA_ALLOCATIONS["global"][-1])
    plan = plan_program(text, spaces=format_spaces(128, "spill=L2")).plan
    assert (plan.arena("L1").bytes, plan.arena("L2").bytes) == (64, 64)


def test_unused_space_logs_warning(caplog):
    apply_passes(
        parse_shorthand(format_program("")),
        passes.StaticPlanMemory(spaces=("l1 capacity=1", "L1 spill=L2", "L2")),
    )
    (warning,) = caplog.messages
    assert warning.endswith("nothing lives in space 'l1'; the spaces in use are: 'L1', 'global'")
