"""Checks the results and the minimal arena size of programs with branches, loops and calls."""

import numpy as np
import pytest
from support.plans import BYTES, create_output, plan_program

from memplan import MemplanError
from memplan.runtime.debug import interpret

X = np.arange(16, dtype=np.float32)


def test_lifetime_starts_at_first_use():
    result = plan_program("""
    func.func @main(%x: !B, %out: !B) {
      %a = new
      %b = new
      %view = memref.cast %b : !B to memref<?xf32>
      %same = memref.cast %view : memref<?xf32> to !B
      add %x, %x -> %a
      add %a, %x -> %out
      add %x, %out -> %same
      add %b, %b -> %out
      free %a
      free %b
      return
    }""")
    assert result.plan.arena_bytes == BYTES
    assert result.run(X, create_output())[1][1] == 8
    assert "dealloc" not in str(result.module)


BRANCH_BODY = """
        %t{0} = new
        %r{0} = new
        fill {0}.0 -> %t{0}
        add %t{0}, %x -> %r{0}
"""


def test_branches_share_temporaries_and_results():
    result = plan_program(f"""
    func.func @main(%k: index, %c: i1, %x: !B, %out: !B) {{
      %r = scf.index_switch %k -> !B
      case 0 {{ {BRANCH_BODY.format(1)} scf.yield %r1 : !B }}
      case 1 {{
        %inner = scf.if %c -> !B {{ {BRANCH_BODY.format(2)} scf.yield %r2 : !B
        }} else {{ {BRANCH_BODY.format(3)} scf.yield %r3 : !B }}
        scf.yield %inner : !B
      }}
      default {{ {BRANCH_BODY.format(4)} scf.yield %r4 : !B }}
      add %r, %r -> %out
      return
    }}""")
    assert result.plan.arena_bytes == result.plan.lower_bound_bytes == 2 * BYTES
    for k, c, expected in [(0, True, 2), (1, True, 4), (1, False, 6), (9, False, 8)]:
        assert result.run(k, c, X, create_output())[1][0] == expected


def test_buffers_used_in_different_branches_share_bytes():
    result = plan_program("""
    func.func @main(%c: i1, %x: !B, %out: !B) {
      %a = new
      %b = new
      scf.if %c {
        fill 1.0 -> %a
        add %a, %x -> %out
      } else {
        fill 2.0 -> %b
        add %b, %x -> %out
      }
      return
    }""")
    assert result.plan.arena_bytes == BYTES
    assert [result.run(c, X, create_output())[1][0] for c in (True, False)] == [1, 2]


def test_buffer_first_used_in_loop_is_live_across_iterations():
    result = plan_program("""
    func.func @main(%x: !B, %out: !B) {
      constants
      %kept = new
      scf.for %i = %c0 to %c4 step %c1 {
        %t = new
        fill 3.0 -> %t
        add %t, %out -> %out
        %first = arith.cmpi eq, %i, %c0 : index
        scf.if %first {
          fill 1.0 -> %kept
        }
        add %kept, %out -> %out
      }
      return
    }""")
    assert result.plan.arena_bytes == 2 * BYTES
    assert result.run(X, create_output())[1][0] == 16


STEP = """
        %t = new
        add %p, %q -> %t
"""
FIBONACCI = {
    "scf.for": f"""
      %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%p = %a, %q = %b) -> (!B, !B) {{
        {STEP}
        free %p
        scf.yield %q, %t : !B, !B
      }}
      add %r#0, %r#1 -> %out
      free %r#0
      free %r#1
    """,
    "affine.for": f"""
      %r:2 = affine.for %i = 0 to %n iter_args(%p = %a, %q = %b) -> (!B, !B) {{
        {STEP}
        affine.yield %q, %t : !B, !B
      }}
      add %r#0, %r#1 -> %out
    """,
    "scf.while": f"""
      %r:3 = scf.while (%j = %c0, %u = %a, %v = %b) : (index, !B, !B) -> (!B, !B, index) {{
        %more = arith.cmpi slt, %j, %n : index
        scf.condition(%more) %u, %v, %j : !B, !B, index
      }} do {{
      ^bb0(%p: !B, %q: !B, %i: index):
        {STEP}
        %next = arith.addi %i, %c1 : index
        scf.yield %next, %q, %t : index, !B, !B
      }}
      add %r#0, %r#1 -> %out
    """,
    "cf": f"""
      cf.br ^head(%c0, %a, %b : index, !B, !B)
    ^exit(%y: !B, %z: !B):
      add %y, %z -> %out
      cf.br ^end
    ^head(%i: index, %u: !B, %v: !B):
      %more = arith.cmpi slt, %i, %n : index
      cf.cond_br %more, ^body(%u, %v : !B, !B), ^exit(%u, %v : !B, !B)
    ^body(%p: !B, %q: !B):
      {STEP}
      %next = arith.addi %i, %c1 : index
      %flag = arith.index_cast %i : index to i32
      cf.switch %flag : i32, [
        default: ^head(%next, %q, %t : index, !B, !B),
        1: ^head(%next, %q, %t : index, !B, !B)
      ]
    ^end:
    """,
}


def format_loop_program(loop):
    return f"""
    func.func @main(%n: index, %c: i1, %out: !B) {{
      constants
      %a = new
      %b = new
      fill 0.0 -> %a
      fill 1.0 -> %b
      {loop}
      return
    }}"""


@pytest.mark.parametrize("kind", FIBONACCI)
def test_two_carried_buffers_rotate_through_three_slots(kind):
    result = plan_program(format_loop_program(FIBONACCI[kind]))
    assert (result.plan.arena_bytes, result.reasons) == (3 * BYTES, {})
    assert [result.run(n, True, create_output())[0][0] for n in (0, 1, 2, 7)] == [1, 2, 3, 34]


def test_conditionally_carried_buffer_keeps_its_slot():
    result = plan_program(
        format_loop_program("""
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%p = %a) -> (!B) {
        %t = new
        add %p, %b -> %t
        add %p, %out -> %out
        %rest = arith.remui %i, %c4 : index
        %takes = arith.cmpi eq, %rest, %c1 : index
        %next = arith.select %takes, %t, %p : !B
        scf.yield %next : !B
      }
      add %r, %out -> %out
    """)
    )
    assert (result.plan.arena_bytes, result.reasons) == (3 * BYTES, {})
    assert result.run(7, True, create_output())[0][0] == 0 + 0 + 1 + 1 + 1 + 1 + 2 + 2


def test_address_taken_after_loop_allows_slot_rotation():
    address = "%address = memref.extract_aligned_pointer_as_index %r#1 : !B -> index\n"
    result = plan_program(format_loop_program(FIBONACCI["affine.for"] + address))
    assert (result.plan.arena_bytes, result.reasons) == (3 * BYTES, {})
    assert result.run(7, True, create_output())[0][0] == 34


def test_nested_loops_carry_one_buffer_in_two_slots():
    result = plan_program(
        format_loop_program("""
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%p = %b) -> (!B) {
        %s = scf.for %j = %c0 to %i step %c1 iter_args(%q = %p) -> (!B) {
          %t = new
          add %q, %q -> %t
          scf.yield %t : !B
        }
        scf.yield %s : !B
      }
      add %r, %r -> %out
    """)
    )
    assert (result.plan.arena_bytes, result.reasons) == (2 * BYTES, {})
    assert result.run(4, True, create_output())[0][0] == 2**7


@pytest.mark.parametrize(
    ("bound", "expected_bytes"), [("{memory.range = array<i64: 0, 16>}", 128), ("", None)]
)
def test_carried_buffer_may_grow(bound, expected_bytes):
    result = plan_program(f"""
    func.func @main(%n: index {bound}, %out: memref<f32>) {{
      constants
      %a = new(%c1) : memref<?xf32>
      fill 1.0 -> %a : memref<?xf32>
      %r = scf.for %i = %c1 to %n step %c1 iter_args(%p = %a) -> (memref<?xf32>) {{
        %size = arith.addi %i, %c1 : index
        %t = new(%size) : memref<?xf32>
        fill 0.0 -> %t : memref<?xf32>
        %before = arith.subi %i, %c1 : index
        %old = memref.load %p[%before] : memref<?xf32>
        %twice = arith.addf %old, %old : f32
        memref.store %twice, %t[%i] : memref<?xf32>
        memref.store %twice, %out[] : memref<f32>
        scf.yield %t : memref<?xf32>
      }}
      return
    }}""")
    assert result.reasons == {}
    assert result.plan.arena_bytes == expected_bytes
    assert result.run(16, np.zeros((), np.float32))[0] == 2**15


def test_returned_carried_buffer_is_allocated_before_loop():
    result = plan_program("""
    func.func @main(%n: index, %x: !B) -> !B {
      constants
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%p = %x) -> (!B) {
        %t = new
        add %p, %p -> %t
        scf.yield %t : !B
      }
      return %r : !B
    }""")
    assert result.run(3, X)[1][1] == 8
    assert "alloc" not in str(result.module).partition("scf.for")[2]


def test_carried_buffer_selected_by_callee_is_unplanned():
    result = plan_program(
        """
    func.func private @pick(%c: i1, %p: !B, %q: !B) -> !B {
      %r = arith.select %c, %p, %q : !B
      return %r : !B
    }"""
        + format_loop_program(f"""
      %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%p = %a, %q = %b) -> (!B, !B) {{
        {STEP}
        %old = func.call @pick(%c, %p, %q) : (i1, !B, !B) -> !B
        scf.yield %old, %t : !B, !B
      }}
      add %r#0, %r#1 -> %out
    """)
    )
    assert "its slots cannot be followed" in result.reasons["%t"]
    assert result.run(7, False, create_output())[0][0] == 34


def test_overlapping_cfg_cycles_keep_buffers_live():
    result = plan_program("""
    func.func @main(%n: index, %out: !B) {
      constants
      %a = new
      fill 1.0 -> %a
      cf.br ^first(%c0 : index)
    ^first(%i: index):
      add %a, %out -> %out
      cf.br ^second(%i : index)
    ^second(%j: index):
      %k = arith.addi %j, %c1 : index
      %odd = arith.index_cast %k : index to i1
      cf.cond_br %odd, ^first(%k : index), ^third
    ^third:
      %t = new
      fill 100.0 -> %t
      add %t, %out -> %out
      %more = arith.cmpi slt, %k, %n : index
      cf.cond_br %more, ^second(%k : index), ^end
    ^end:
      return
    }""")
    assert result.plan.arena_bytes == 2 * BYTES
    assert result.run(4, create_output())[0][0] == 203


def test_sequential_cfg_cycles_share_bytes():
    cycle = """
      cf.br ^loop{0}(%c0, %x : index, !B)
    ^loop{0}(%i{0}: index, %p{0}: !B):
      %t{0} = new
      add %p{0}, %x -> %early{0}
      add %p{0}, %early{0} -> %t{0}
      %next{0} = arith.addi %i{0}, %c1 : index
      %more{0} = arith.cmpi slt, %next{0}, %c2 : index
      cf.cond_br %more{0}, ^loop{0}(%next{0}, %t{0} : index, !B), ^after{0}
    ^after{0}:
      add %t{0}, %out -> %out
    """
    result = plan_program(f"""
    func.func @main(%x: !B, %out: !B) {{
      constants
      %earlyA = new
      %earlyB = new
      {cycle.format("A")}
      {cycle.format("B")}
      return
    }}""")
    assert result.plan.arena_bytes == 3 * BYTES
    assert result.run(X, create_output())[1][1] == 14


CALLEE = """
    func.func {visibility} @triple(%x: !B, %out: !B) {{
      %t = new
      add %x, %x -> %t
      add %t, %x -> %out
      return
    }}
    func.func {visibility} @ninefold(%x: !B) -> !B {{
      %t = new
      %r = new
      func.call @triple(%x, %t) : (!B, !B) -> ()
      func.call @triple(%t, %r) : (!B, !B) -> ()
      return %r : !B
    }}
    func.func @main(%x: !B, %out: !B) {{
      %a = func.call @ninefold(%x) : (!B) -> !B
      %b = func.call @ninefold(%a) : (!B) -> !B
      add %a, %b -> %out
      free %a
      free %b
      return
    }}"""


@pytest.mark.parametrize("visibility", ["private", ""])
def test_callee_temporaries_and_results_use_caller_arena(visibility):
    result = plan_program(CALLEE.format(visibility=visibility))
    assert (result.plan.arena_bytes, result.reasons) == (4 * BYTES, {})
    assert result.plan.lower_bound_bytes == 4 * BYTES
    assert result.run(X, create_output())[1][1] == 90
    assert ("@triple(%x: memref<16xf32>, %out: memref<16xf32>)" in str(result.module)) != bool(
        visibility
    )


def test_returned_argument_extends_only_its_own_lifetime():
    result = plan_program("""
    func.func private @second(%p: !B, %q: !B) -> !B {
      add %p, %q -> %q
      return %q : !B
    }
    func.func @main(%out: !B) {
      %a = new
      %b = new
      fill 1.0 -> %a
      fill 2.0 -> %b
      %r = func.call @second(%a, %b) : (!B, !B) -> !B
      %c = new
      fill 4.0 -> %c
      add %r, %c -> %out
      return
    }""")
    assert result.plan.arena_bytes == 2 * BYTES
    assert result.run(create_output())[0][0] == 7


@pytest.mark.parametrize(
    ("bound", "expected_bytes"), [("{memory.max_shape = array<i64: 32>}", 256), ("", None)]
)
def test_callee_sizes_are_inferred_from_caller_arguments(bound, expected_bytes):
    result = plan_program(f"""
    !D = memref<?xf32>
    func.func private @triple(%x: !D) -> !D {{
      constants
      %n = memref.dim %x, %c0 : !D
      %t = new(%n) : !D
      %r = new(%n) : !D
      add %x, %x -> %t : !D
      add %t, %x -> %r : !D
      return %r : !D
    }}
    func.func @main(%x: !D {bound}, %out: !D) {{
      %r = func.call @triple(%x) : (!D) -> !D
      add %r, %x -> %out : !D
      return
    }}""")
    assert (result.plan.arena_bytes, result.reasons) == (expected_bytes, {})
    for n in (2, 17, 32):
        assert result.run(np.ones(n, np.float32), np.zeros(n, np.float32))[1][-1] == 4


def test_callee_bound_is_checked_at_call():
    result = plan_program("""
    func.func private @inner(%n: index {memory.range = array<i64: 0, 16>}) {
      %t = new(%n) : memref<?xf32>
      fill 1.0 -> %t : memref<?xf32>
      return
    }
    func.func @main(%n: index) {
      func.call @inner(%n) : (index) -> ()
      return
    }""")
    assert result.plan.arena_bytes == BYTES
    with pytest.raises(MemplanError, match="@inner"):
        interpret(result.module, "main", [17])


def test_recursion_allocates_at_run_time():
    result = plan_program(
        CALLEE.format(visibility="private").partition("func.func private @ninefold")[0]
        + """
    func.func private @down(%n: index, %out: !B) {
      constants
      %more = arith.cmpi sgt, %n, %c0 : index
      scf.if %more {
        %own = new
        func.call @triple(%out, %own) : (!B, !B) -> ()
        %less = arith.subi %n, %c1 : index
        func.call @down(%less, %own) : (index, !B) -> ()
        add %own, %out -> %out
      }
      return
    }
    func.func @main(%n: index, %out: !B) {
      %a = new
      fill 1.0 -> %a
      func.call @down(%n, %a) : (index, !B) -> ()
      add %a, %a -> %out
      return
    }"""
    )
    assert result.plan.arena_bytes == BYTES
    assert set(result.reasons.values()) == {"its function is recursive"}
    assert set(result.reasons) == {"%own", "a callee's frame"}
    assert result.run(2, create_output())[0][0] == 2 * (1 + 3 + 9)


def test_buffer_freed_by_callee_is_unplanned():
    result = plan_program("""
    func.func private @consume(%a: !B, %out: !B) {
      add %a, %a -> %out
      free %a
      return
    }
    func.func @main(%out: !B) {
      %a = new
      fill 1.0 -> %a
      func.call @consume(%a, %out) : (!B, !B) -> ()
      return
    }""")
    assert "freed by an op that has to stay" in result.reasons["%a"]
    assert result.run(create_output())[0][0] == 2
