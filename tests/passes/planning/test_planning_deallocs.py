"""Tests of planning for buffers that the program frees conditionally or in a loop."""

import numpy as np
import pytest
from support.plans import BYTES, EXECUTORS, apply_passes, create_output, plan_program

from memplan import MemplanError, passes

CONDITIONAL_DEALLOCS = {
    "bufferization": "bufferization.dealloc (%p : !B) if (%own)",
    "scf": """%base, %o, %z, %s = memref.extract_strided_metadata %p
        : !B -> memref<f32>, index, index, index
      scf.if %own {
        free %base : memref<f32>
      }""",
}


def format_loop_with_ownership_flag(dealloc, initial_flag="%false"):
    return f"""
    func.func @main(%x: !B, %n: index, %c: i1, %out: !B) {{
      constants
      %true = arith.constant true
      %false = arith.constant false
      %r, %last = scf.for %i = %c0 to %n step %c1
          iter_args(%p = %x, %own = {initial_flag}) -> (!B, i1) {{
        %t = new
        add %p, %x -> %t
        {dealloc}
        scf.yield %t, %true : !B, i1
      }}
      add %r, %out -> %out
      bufferization.dealloc (%r : !B) if (%last)
      return
    }}"""


@pytest.mark.parametrize("form", CONDITIONAL_DEALLOCS)
def test_false_ownership_flag_proves_argument_is_not_freed(form):
    result = plan_program(format_loop_with_ownership_flag(CONDITIONAL_DEALLOCS[form]))
    assert (result.plan.arena_bytes, result.reasons) == (2 * BYTES, {})
    assert result.run(create_output() + 1, 0, False, create_output())[1][0] == 1
    assert (
        result.run(create_output() + 1, 5, False, create_output(), executors=EXECUTORS)[1][0] == 6
    )


@pytest.mark.parametrize("form", CONDITIONAL_DEALLOCS)
@pytest.mark.parametrize("flag", ["%c", "%true"])
def test_dealloc_that_may_free_argument_is_preserved(form, flag):
    assert (
        "has to stay"
        in plan_program(format_loop_with_ownership_flag(CONDITIONAL_DEALLOCS[form], flag)).reasons[
            "%t"
        ]
    )


def format_branch_program(dealloc_condition):
    return f"""
    func.func @main(%x: !B, %c: i1, %d: i1, %out: !B) {{
      %true = arith.constant true
      %r, %own = scf.if %c -> (!B, i1) {{
        %t = new
        add %x, %x -> %t
        %kept = bufferization.dealloc (%t : !B) if (%true) retain (%t : !B)
        scf.yield %t, %kept : !B, i1
      }} else {{
        %kept = bufferization.dealloc retain (%x : !B)
        scf.yield %x, %kept : !B, i1
      }}
      add %r, %r -> %out
      bufferization.dealloc (%r : !B) if ({dealloc_condition})
      return
    }}"""


@pytest.mark.parametrize("flag", ["%own", "%c"])
def test_only_allocating_branch_is_freed(flag):
    result = plan_program(format_branch_program(flag))
    assert (result.plan.arena_bytes, result.reasons) == (BYTES, {})
    assert [
        result.run(create_output() + 1, c, c, create_output())[1][0] for c in (False, True)
    ] == [2, 4]


def test_dealloc_under_unrelated_condition_is_preserved():
    assert "has to stay" in plan_program(format_branch_program("%d")).reasons["%t"]


def test_retained_buffer_is_not_freed():
    result = plan_program("""
    func.func @main(%out: !B) {
      %true = arith.constant true
      %t = new
      fill 1.0 -> %t
      add %t, %t -> %out
      %kept = bufferization.dealloc (%t, %out : !B, !B) if (%true, %true) retain (%out : !B)
      return
    }""")
    assert (result.plan.arena_bytes, result.reasons) == (BYTES, {})
    assert result.run(create_output())[0][0] == 2


def test_returned_ownership_flag_keeps_its_value():
    result = plan_program("""
    func.func @main(%c: i1) -> i1 {
      %t = new
      %kept = bufferization.dealloc (%t : !B) if (%c) retain (%t : !B)
      free %t
      return %kept : i1
    }""")
    assert result.run(True) == [True]


LOOP_RETURNING_BUFFER = """
func.func @main(%x: !B, %n: index) -> !B {
  constants
  %a = new
  add %x, %x -> %a
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%p = %a) -> (!B) {
    %t = new
    add %p, %x -> %t
    free %p
    scf.yield %t : !B
  }
  return %r : !B
}"""


def test_loop_that_frees_and_returns_allocates_only_its_slots():
    result = plan_program(LOOP_RETURNING_BUFFER)
    allocations = [op for op in result.module.walk() if "alloc" in op.name]
    assert {op.parent_op().name for op in allocations} == {"func.func"}
    assert [result.run(create_output() + 1, n)[1][0] for n in (0, 1, 4)] == [2, 3, 6]


@pytest.mark.parametrize("kills", [(), (passes.KillAfterLastUse(),)])
def test_unreturned_slot_is_freed(kills):
    upstream = pytest.importorskip("support.upstream")
    source = plan_program(LOOP_RETURNING_BUFFER).source
    module = apply_passes(source, passes.StaticPlanMemory(), *kills, passes.ConvertMemoryToMemref())
    program = upstream.Program(str(module))
    for n in (0, 1, 4):
        assert program(np.ones(16, np.float32), np.int64(n))[0][0] == 2 + n
    program.heap.check()
    assert len(program.heap.freed) == 3 * 2


def wrap_in_main(body):
    return f"func.func @main(%c: i1, %out: !B) {{\nconstants\n%a = new\n{body}\nreturn\n}}"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("free %a\nfree %a", "is freed twice: first by memref.dealloc at test.mlir"),
        ("%v = memref.cast %a : !B to !B\nfree %v\nscf.if %c {\nfree %a\n}", "is freed twice"),
        ("free %a\ncf.br ^next\n^next:\nfree %a", "is freed twice"),
        (
            "%true = arith.constant true\nbufferization.dealloc (%a : !B) if (%true)\nfree %a",
            "is freed twice",
        ),
        ("scf.for %i = %c0 to %c2 step %c1 {\nfree %a\n}", "is freed on each iteration of a loop"),
        ("free %a\nadd %a, %a -> %out", "is used after it was freed"),
    ],
)
def test_double_free_or_use_after_free_is_rejected(body, message):
    with pytest.raises(MemplanError, match=f"%a {message}"):
        plan_program(wrap_in_main(body))


def test_double_free_on_one_path_logs_warning(caplog):
    plan_program(wrap_in_main("scf.if %c {\nfree %a\n} else {\nfree %a\n}"))
    assert caplog.messages == []
    plan_program(wrap_in_main("scf.if %c {\nfree %a\n}\nfree %a"))
    assert "%a is freed twice whenever memref.dealloc at test.mlir:" in caplog.text
