"""Minimal reproducers for bugs that other memory planners have had."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support.plans import (
    BYTES,
    EXECUTORS,
    apply_passes,
    create_output,
    expand_shorthand,
    parse_shorthand,
    plan_program,
)
from xdsl.transforms import get_all_passes

import memplan
from memplan import MemplanError, passes
from memplan.dialects.memory import AllocTensorOp
from memplan.passes import plan_of
from memplan.runtime.debug import interpret

X = np.arange(16, dtype=np.float32)


def run_for_first_element(result, *arguments, **options):
    """Runs the planned program in every executor, and returns the output's first element."""
    return result.run(*arguments, create_output(), executors=EXECUTORS, **options)[-1][0]


def wrap_in_main(arguments, body):
    return f"func.func @main({arguments}%out: !B) {{\nconstants\n{body}\nreturn\n}}"


def are_disjoint(a, b):
    return a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


SECOND_BUFFER = """
    %b = new
    fill 2.0 -> %b
"""


@pytest.mark.parametrize(
    "view",
    [
        "%w = memref.cast %a : !B to memref<?xf32>\n%v = memref.cast %w : memref<?xf32> to !B",
        "%v = memref.reinterpret_cast %a to offset: [0], sizes: [16], strides: [1] : !B to !B",
        "%w = memref.expand_shape %a [[0, 1]] output_shape [4, 4] : !B into memref<4x4xf32>\n"
        "%v = memref.collapse_shape %w [[0, 1]] : memref<4x4xf32> into !B",
        "%m:4 = memref.extract_strided_metadata %a : !B -> memref<f32>, index, index, index\n"
        "%v = memref.reinterpret_cast %m#0 to offset: [0], sizes: [16], strides: [1]"
        " : memref<f32> to !B",
    ],
    ids=["cast", "reinterpret_cast", "reshapes", "base"],
)
def test_view_keeps_source_live(view):
    result = plan_program(
        wrap_in_main("", f"%a = new\nfill 1.0 -> %a\n{view}\n{SECOND_BUFFER}\nadd %v, %b -> %out")
    )
    assert (run_for_first_element(result), result.plan.arena_bytes) == (3, 2 * BYTES)


def test_each_branch_has_valid_storage():
    branch = "%{0} = new\nfill {1} -> %{0}\nadd %{0}, %{0} -> %out\n"
    body = f"scf.if %c {{\n{branch.format('a', 1.0)}}} else {{\n{branch.format('b', 2.0)}}}"
    result = plan_program(wrap_in_main("%c: i1, ", body))
    assert (
        run_for_first_element(result, False),
        run_for_first_element(result, True),
        result.plan.arena_bytes,
    ) == (4, 2, BYTES)


def test_later_branch_does_not_overwrite_earlier_result():
    branch = "%{0} = new\nfill {1} -> %{0}\nscf.yield %{0} : !B\n"
    body = f"""
      %r1 = scf.if %c -> !B {{\n{branch.format("a", 1.0)}}} else {{\n{branch.format("b", 2.0)}}}
      %r2 = scf.if %d -> !B {{\n{branch.format("e", 4.0)}}} else {{\n{branch.format("f", 8.0)}}}
      add %r1, %r2 -> %out"""
    result = plan_program(wrap_in_main("%c: i1, %d: i1, ", body))
    assert [run_for_first_element(result, c, d) for c in (True, False) for d in (True, False)] == [
        5,
        9,
        6,
        10,
    ]
    assert result.plan.arena_bytes == 2 * BYTES


def test_lifetime_extends_across_back_edge():
    body = f"""
      %a = new
      fill 1.0 -> %a
      scf.for %i = %c0 to %c2 step %c1 {{
        add %a, %out -> %out
        {SECOND_BUFFER}
        add %b, %out -> %out
      }}"""
    result = plan_program(wrap_in_main("", body))
    assert (run_for_first_element(result), result.plan.arena_bytes) == (6, 2 * BYTES)


def test_carried_buffer_has_enough_slots():
    body = f"""
      %a = new
      fill 1.0 -> %a
      {SECOND_BUFFER}
      %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%x = %a, %y = %b) -> (!B, !B) {{
        %t = new
        fill 0.0 -> %t
        add %t, %x -> %t
        add %t, %y -> %t
        scf.yield %y, %t : !B, !B
      }}
      add %r#0, %r#1 -> %out"""
    result = plan_program(wrap_in_main("%n: index, ", body))
    assert (run_for_first_element(result, 5), result.plan.arena_bytes, result.reasons) == (
        34,
        3 * BYTES,
        {},
    )


PARALLEL = """
      scf.parallel (%i, %j) = (%c0, %c0) to (%n, %c4) step (%c1, %c2) {
        %t = new : memref<1xf32>
        %k = arith.addi %i, %j : index
        %x = memref.load %in[%k] : !B
        memref.store %x, %t[%c0] : memref<1xf32>
        %y = memref.load %t[%c0] : memref<1xf32>
        memref.store %y, %out[%k] : !B
        scf.reduce
      }"""


@pytest.mark.parametrize(
    ("bound", "expected_bytes"), [("{memory.range = array<i64: 0, 2>}", 256), ("", None)]
)
def test_parallel_iterations_have_private_scratch(bound, expected_bytes):
    result = plan_program(wrap_in_main(f"%n: index {bound}, %in: !B, ", PARALLEL))
    assert result.run(2, X, create_output(), executors=EXECUTORS)[-1][:5].tolist() == [
        0,
        1,
        2,
        3,
        0,
    ]
    assert (result.plan.arena_bytes, result.reasons) == (expected_bytes, {})


def test_parallel_iterations_touch_different_bytes():
    addresses = []
    body = PARALLEL.replace("scf.reduce", "func.call @see(%t) : (memref<1xf32>) -> ()\nscf.reduce")
    result = plan_program(
        "func.func private @see(memref<1xf32>)\n" + wrap_in_main("%n: index, %in: !B, ", body)
    )
    interpret(
        result.module,
        "main",
        [3, X, create_output()],
        {"see": lambda t: addresses.append(t.ctypes.data)},
    )
    assert len(set(addresses)) == 6


def test_buffer_returned_through_view_is_not_reused():
    result = plan_program(f"""
    func.func @main(%out: !B) -> memref<4xf32, strided<[1], offset: 2>> {{
      %a = new
      fill 1.0 -> %a
      %v = memref.subview %a[2] [4] [1] : !B to memref<4xf32, strided<[1], offset: 2>>
      {SECOND_BUFFER}
      add %b, %b -> %out
      return %v : memref<4xf32, strided<[1], offset: 2>>
    }}""")
    assert (run_for_first_element(result), result.plan.arena_bytes) == (1, BYTES)
    assert result.reasons == {"%a": "it is returned"}


def test_extracted_address_keeps_buffer_live():
    body = f"""
      %a = new
      fill 1.0 -> %a
      %p = memref.extract_aligned_pointer_as_index %a : !B -> index
      {SECOND_BUFFER}
      func.call @dma(%p, %b) : (index, !B) -> ()
      add %b, %b -> %out"""
    result = plan_program("func.func private @dma(index, !B)\n" + wrap_in_main("", body))

    def add_from_address(address, target):
        target += np.ctypeslib.as_array(
            (np.ctypeslib.ctypes.c_float * 16).from_address(int(address))
        )

    assert run_for_first_element(result, externals={"dma": add_from_address}) == 6
    assert are_disjoint(result.get_buffer("%a"), result.get_buffer("%b"))


def test_buffer_outlives_its_asynchronous_copy():
    body = f"""
      %size = arith.constant 16 : index
      %tag = new : memref<1xi32>
      %a = new
      fill 1.0 -> %a
      memref.dma_start %a[%c0], %out[%c0], %size, %tag[%c0] : !B, !B, memref<1xi32>
      {SECOND_BUFFER}
      memref.dma_wait %tag[%c0], %size : memref<1xi32>
      %c = new
      add %b, %out -> %c
      add %c, %c -> %out"""
    result = plan_program(wrap_in_main("", body))
    assert (run_for_first_element(result), result.plan.arena_bytes) == (6, 2 * BYTES + 4)
    assert are_disjoint(result.get_buffer("%a"), result.get_buffer("%b"))


@pytest.mark.parametrize("callee", ["keep", "pass_on"])
def test_callee_may_capture_its_argument(callee):
    body = f"""
      %a = new
      fill 1.0 -> %a
      func.call @{callee}(%a) : (!B) -> ()
      {SECOND_BUFFER}
      func.call @add_kept(%b) : (!B) -> ()
      add %b, %b -> %out"""
    declarations = """
    func.func private @keep(!B {memory.captures})
    func.func private @add_kept(!B)
    func.func private @pass_on(%a: !B) {
      func.call @keep(%a) : (!B) -> ()
      return
    }
    """
    result, captured = plan_program(declarations + wrap_in_main("", body)), []

    def add_captured(target):
        target += captured.pop()

    assert (
        run_for_first_element(result, externals={"keep": captured.append, "add_kept": add_captured})
        == 6
    )
    assert result.plan.arena_bytes == 2 * BYTES


def test_one_dealloc_may_free_either_of_two_buffers():
    body = """
      %n = memref.load %count[] : memref<index>
      %fixed = new
      %a = memref.cast %fixed : !B to memref<?xf32>
      %b = new(%n) : memref<?xf32>
      %s = arith.select %c, %a, %b : memref<?xf32>
      %other = arith.select %c, %b, %a : memref<?xf32>
      fill 1.0 -> %s : memref<?xf32>
      memref.copy %s, %out : memref<?xf32> to !B
      free %s : memref<?xf32>
      free %other : memref<?xf32>"""
    text = wrap_in_main("%c: i1, %count: memref<index>, ", body)
    result = plan_program(text)
    assert [run_for_first_element(result, c, np.array(16)) for c in (True, False)] == [1, 1]
    planned_module = apply_passes(parse_shorthand(text), passes.StaticPlanMemory())
    interpret(planned_module, "main", [True, np.array(16), create_output()], frees_all=True)
    assert not any(isinstance(op, AllocTensorOp) for op in planned_module.walk())


def format_dynamic_buffer(name, size):
    """Returns ops that fill a buffer of `size` elements and add its last element to `%out`."""
    return f"""
      %{name} = new({size}) : memref<?xf32>
      fill 1.0 -> %{name} : memref<?xf32>
      %{name}_end = arith.subi {size}, %c1 : index
      %{name}_last = memref.load %{name}[%{name}_end] : memref<?xf32>
      %{name}_old = memref.load %out[%c0] : !B
      %{name}_sum = arith.addf %{name}_old, %{name}_last : f32
      memref.store %{name}_sum, %out[%c0] : !B
    """


def test_lower_bound_is_not_used_as_size():
    bound = f"{{memory.range = array<i64: 2, {2**63 - 1}>}}"
    result = plan_program(wrap_in_main(f"%n: index {bound}, ", format_dynamic_buffer("a", "%n")))
    assert (run_for_first_element(result, 5000), result.plan.arena_bytes) == (1, None)


def test_i32_range_is_not_used_as_bound():
    body = "%n = arith.index_cast %small : i32 to index\n" + format_dynamic_buffer("a", "%n")
    result = plan_program(wrap_in_main("%small: i32, ", body))
    assert (
        run_for_first_element(result, np.int32(50)),
        result.plan.arena_bytes,
        result.reasons,
    ) == (1, None, {})


def test_two_unknown_sizes_are_not_equal():
    result = plan_program(
        wrap_in_main(
            "%n: index, %m: index, ",
            format_dynamic_buffer("a", "%n") + format_dynamic_buffer("b", "%m"),
        )
    )
    assert run_for_first_element(result, 1, 5000) == run_for_first_element(result, 5000, 1) == 2
    executable = memplan.compile(result.source, cache=False)
    assert (
        executable.arena_bytes_for(16, 1600, create_output())
        == executable.arena_bytes_for(1600, 16, create_output())
        == 6400
    )


def test_upper_bound_of_difference_uses_minimum_subtrahend():
    arguments = "%n: index {memory.range = array<i64: 9, 20>}, "
    arguments += "%m: index {memory.range = array<i64: 2, 8>}, "
    result = plan_program(
        wrap_in_main(
            arguments, "%k = arith.subi %n, %m : index\n" + format_dynamic_buffer("a", "%k")
        )
    )
    assert (run_for_first_element(result, 20, 2), result.plan.arena_bytes) == (1, 4 * 18)


def test_data_dependent_size_is_unplanned():
    body = """
      %count = new : memref<index>
      memref.store %given, %count[] : memref<index>
      %n = memref.load %count[] : memref<index>
    """
    result = plan_program(wrap_in_main("%given: index, ", body + format_dynamic_buffer("b", "%n")))
    assert (run_for_first_element(result, 700), result.plan.arena_bytes) == (1, 8)
    assert result.reasons == {"%b": "its size depends on computed data"}


@pytest.mark.parametrize(
    ("type", "size"),
    [
        ("2x3xi1", 6),
        ("3xindex", 24),
        ("3xi24", 12),
        ("3xi4", 3),
        ("3xbf16", 6),
        ("3xcomplex<f32>", 24),
        ("3xvector<3xf32>", 48),
        ("f64", 8),
        ("4x64xf32, strided<[65, 1]>", 4 * (3 * 65 + 64)),
        ("4xf32, strided<[2], offset: 5>", 4 * 12),
        ("4x6xi8, affine_map<(i, j) -> (j * 8 + i)>", 44),
        ("10xi8, affine_map<(i) -> (i floordiv 4, i mod 4)>", 12),
    ],
)
def test_element_sizes_and_layouts(type, size):
    module = apply_passes(
        parse_shorthand(wrap_in_main("", f"%a = new : memref<{type}>")), passes.StaticPlanMemory()
    )
    assert plan_of(module).arena_bytes == size


@pytest.mark.parametrize(("attributes", "expected"), [("", 8), (" {alignment = 64 : i64}", 64)])
def test_alignment(attributes, expected):
    body = f"""
      %bytes = new {{memory.offset = 0}} : memref<3xi8>
      %wide = new{attributes} : memref<1xf64>
      %byte = arith.constant 7 : i8
      %number = arith.constant 5.0 : f64
      memref.store %byte, %bytes[%c2] : memref<3xi8>
      memref.store %number, %wide[%c0] : memref<1xf64>
      %back = memref.load %bytes[%c2] : memref<3xi8>
      %float = arith.sitofp %back : i8 to f32
      memref.store %float, %out[%c0] : !B"""
    result = plan_program(wrap_in_main("", body), alignment=1)
    assert (run_for_first_element(result), result.get_buffer("%wide").offset) == (7, expected)


@pytest.mark.parametrize(
    ("arguments", "body", "options", "subject"),
    [
        ("", "%a = new : memref<4294967296x4294967296xf32>", {}, "%a"),
        ("", "%a = new : memref<1073741824xf32>", {"pointer_bytes": 4}, "%a"),
        (
            f"%n: index {{memory.range = array<i64: 0, {2**32}>}}, ",
            "%a = new(%n, %n) : memref<?x?xf32>",
            {},
            "%a",
        ),
        (
            "",
            "%a = new : memref<3000000000xi8>\n%b = new : memref<3000000000xi8>\n"
            "memref.copy %a, %b : memref<3000000000xi8> to memref<3000000000xi8>",
            {"pointer_bytes": 4},
            "the arena",
        ),
    ],
    ids=["static", "32 bits", "bounded", "sum"],
)
def test_size_arithmetic_does_not_wrap(arguments, body, options, subject):
    with pytest.raises(MemplanError, match=f"test.mlir:.*the size of {subject}.* overflows"):
        plan_program(wrap_in_main(arguments, body), **options)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("n", [-1, 2**62 + 1])
def test_negative_or_overflowing_run_time_size_raises(executor, n):
    executable = memplan.compile(
        parse_shorthand(wrap_in_main("%n: index, ", format_dynamic_buffer("a", "%n"))),
        executor=executor,
        cache=False,
    )
    with pytest.raises(MemplanError, match="%a"):
        executable(n, create_output())


def test_write_only_buffer_gets_storage():
    result = plan_program(
        wrap_in_main("", f"{SECOND_BUFFER}\n%a = new\nfill 1.0 -> %a\nadd %b, %b -> %out")
    )
    assert (run_for_first_element(result), result.plan.arena_bytes) == (4, 2 * BYTES)


def test_empty_buffer_does_not_affect_neighbors():
    empty = "%none = new : memref<0xf32>\nfill 9.0 -> %none : memref<0xf32>"
    result = plan_program(
        wrap_in_main("", f"%a = new\nfill 1.0 -> %a\n{empty}\n{SECOND_BUFFER}\nadd %a, %b -> %out")
    )
    assert (run_for_first_element(result), result.plan.arena_bytes) == (3, 2 * BYTES)


@pytest.mark.parametrize("body", ["", "%none = new : memref<0xf32>"])
def test_program_without_nonempty_buffers_has_empty_arena(body):
    result = plan_program(wrap_in_main("", f"{body}\nfill 3.0 -> %out"))
    assert (run_for_first_element(result), result.plan.arena_bytes) == (3, 0)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(("read_indices", "buffer_count"), [("i, j", 1), ("j, i", 2)])
def test_in_place_requires_identical_indexing(executor, read_indices, buffer_count):
    source = parse_shorthand(f"""
    !S = memref<16x16xf32>
    func.func @main(%x: !S, %out: !S) {{
      %a = new : !S
      fill 0.0 -> %a : !S
      linalg.matmul ins(%x, %x : !S, !S) outs(%a : !S)
      %b = new : !S
      linalg.generic {{
        indexing_maps = [affine_map<(i, j) -> ({read_indices})>, affine_map<(i, j) -> (i, j)>],
        iterator_types = ["parallel", "parallel"]}} ins(%a : !S) outs(%b : !S) {{
      ^bb0(%in: f32, %old: f32):
        %negated = arith.negf %in : f32
        linalg.yield %negated : f32
      }}
      linalg.matmul ins(%b, %x : !S, !S) outs(%out : !S)
      return
    }}""")
    x, out = np.arange(256, dtype=np.float32).reshape(16, 16) % 7, np.zeros((16, 16), np.float32)
    executable = memplan.compile(source, executor=executor, cache=False)
    executable(x, out)
    np.testing.assert_array_equal(out, -(x @ x if buffer_count == 1 else (x @ x).T) @ x)
    assert executable.arena_bytes == buffer_count * 1024


TWO_EQUAL_ALLOCATIONS = wrap_in_main(
    "", f"%a = new\nfill 1.0 -> %a\n{SECOND_BUFFER}\nadd %a, %b -> %out"
)


@pytest.mark.parametrize(
    "planning", [passes.StaticPlanMemory(), passes.LowerAllocTensor()], ids=str
)
def test_cse_merges_no_allocations(planning):
    cse = get_all_passes()["cse"]()()
    module, out = (
        apply_passes(parse_shorthand(TWO_EQUAL_ALLOCATIONS), cse, planning, cse),
        create_output(),
    )
    interpret(module, "main", [out])
    assert out[0] == 3


def test_planning_is_idempotent():
    steps = (passes.StaticPlanMemory(), passes.LowerAllocTensor(), passes.KillAfterLastUse())
    once = apply_passes(parse_shorthand(TWO_EQUAL_ALLOCATIONS), *steps)
    twice = apply_passes(once.clone(), *steps, passes.VerifyMemoryPlan())
    assert twice.is_structurally_equivalent(once)
    out = create_output()
    memplan.compile(twice, cache=False)(out)
    assert out[0] == 3


def test_offsets_do_not_depend_on_hashing():
    names = [f"%t{letter}" for letter in "abcdefgh"]
    allocations = "\n".join(f"{name} = new" for name in names)
    types = ", ".join(["!B"] * len(names))
    call = f"func.call @use({', '.join(names)}) : ({types}) -> ()"
    text = expand_shorthand(
        f"func.func private @use({types})\n" + wrap_in_main("", f"{allocations}\n{call}")
    )
    command = [
        sys.executable,
        "-c",
        "from memplan.cli.opt import main; main()",
        "-p",
        "static-plan-memory",
    ]
    printed = {
        subprocess.check_output(
            command, input=text, text=True, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(printed) == 1
    assert f"%arena[{7 * BYTES}]" in printed.pop()


def test_cast_among_ten_thousand_allocations_does_not_grow_arena():
    lines = ["func.func @main(%t0: !B) {"]
    for index in range(1, 10_001):
        lines.append(f"%t{index} = memref.alloc() : !B")
        lines.append(f"memref.copy %t{index - 1}, %t{index} : !B to !B")
    lines.insert(5001, "%cast = memref.cast %t2500 : !B to memref<?xf32>")
    module = parse_shorthand("\n".join([*lines, "return", "}"]))
    passes.StaticPlanMemory().apply(None, module)
    assert module.ops.first.body.block.first_op.size == 2 * BYTES
