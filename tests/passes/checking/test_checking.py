"""Tests of `verify-memory-plan` on handwritten plans, each in a valid and an invalid variant."""

import re

import numpy as np
import pytest
from support.plans import apply_passes, parse_shorthand, plan_program

import memplan
from memplan import MemplanError, passes


def verify_plan(body, arguments="", others="", leaks=False):
    """Wraps `body` in `@main`, expands its shorthand, and runs `verify-memory-plan`.

    `%a = at 64` allocates a `!B` at offset 64 of the arena `%s`. `use %a` reads it, and `kill %a`
    kills it.
    """
    text = f"""{others}
    func.func @main(%c: i1, %n: index, %out: !B{arguments}) {{
      constants
      %s = memory.alloc_storage(256)
      {body}
      return
    }}"""
    text = re.sub(r"= at (\S+)", r"= memory.alloc_tensor %s[\1] : !B", text)
    text = re.sub(r"\buse (%\w+)", r"memref.copy \1, %out : !B to !B", text)
    text = re.sub(r"\bkill %s\b", "memory.kill_object %s : !memory.storage", text)
    text = re.sub(r"\bkill (%\w+)", r"memory.kill_object \1 : !B", text)
    apply_passes(parse_shorthand(text), passes.VerifyMemoryPlan(leaks=leaks))


LOOP = "scf.for %i = %c0 to %n step %c1"
START = "memref.dma_start %a[%c0], %out[%c0], %c4, %tag[%c0] : !B, !B, memref<1xi32>"
WAIT = "memref.dma_wait %tag[%c0], %c4 : memref<1xi32>"
TAG = "%tag = memref.alloca() : memref<1xi32>"
FUNCTIONS = """
func.func private @keep(!B {memory.captures})
func.func private @pass_on(%a: !B) { func.call @keep(%a) : (!B) -> () \n return }
func.func private @same(%a: !B) -> !B { return %a : !B }
func.func private @deep(%a: !B, %b: !B, %c: i1) -> !B {
  %r = scf.if %c -> !B {
    %inner = func.call @deep(%b, %a, %c) : (!B, !B, i1) -> !B
    scf.yield %inner : !B
  } else { scf.yield %b : !B }
  return %r : !B
}
func.func private @work(%arena: !memory.storage, %start: index) -> !B {
  %b = memory.alloc_tensor %arena[%start] : !B
  return %b : !B
}"""
CALL_WITH_FRAME = (
    "%at = arith.constant X : index\n%w = func.call @work(%s, %at) : (!memory.storage, index) -> !B"
)

# %a is at offset 0. Each plan is valid with X = 64; with X = 32, %b overlaps %a.
OVERLAPS = {
    "straight": "%a = at 0\n%b = at X\nuse %a",
    "never read": "%a = at 0\n%b = at X\nfill 1.0 -> %a",
    "view": "%a = at 0\n%v = memref.cast %a : !B to !B\n%b = at X\nuse %v",
    "select": "%a = at 0\n%v = arith.select %c, %out, %a : !B\n%b = at X\nuse %v",
    "in an arm": "%a = at 0\nscf.if %c { %b = at X }\nuse %a",
    "yielded": """%r = scf.if %c -> !B { %a = at 0\nscf.yield %a : !B } else { scf.yield %out : !B }
        %b = at X\nuse %r""",
    "back edge": f"%a = at 0\n{LOOP} {{ use %a\n%b = at X }}",
    "carried": f"""%a = at 0\n%r = {LOOP} iter_args(%x = %a) -> !B {{
        %b = at X\nuse %x\nscf.yield %out : !B }}""",
    "jump back": """%a = at 0\ncf.br ^loop\n^loop:\nuse %a\n%b = at X
        cf.cond_br %c, ^loop, ^end\n^end:""",
    "block argument": "%a = at 0\ncf.br ^next(%a : !B)\n^next(%x: !B):\n%b = at X\nuse %x",
    "transfer": f"{TAG}\n%a = at 0\n{START}\n%b = at X\n{WAIT}",
    "transfer on one of two": f"{TAG}\n%a = at 0\n{START}\n{START}\n{WAIT}\n%b = at X\n{WAIT}",
    "transfer awaited in an arm": f"{TAG}\n%a = at 0\n{START}\nscf.if %c {{ {WAIT} }}\n%b = at X",
    "transfer out of a loop": f"{TAG}\n%a = at 0\n{LOOP} {{ {START} }}\n%b = at X\n{WAIT}",
    "capture": "%a = at 0\nfunc.call @pass_on(%a) : (!B) -> ()\n%b = at X",
    "capture in an arm": "scf.if %c { %a = at 0\nfunc.call @keep(%a) : (!B) -> () }\n%b = at X",
    "capture before a jump": """%a = at 0\nfunc.call @keep(%a) : (!B) -> ()
        cf.br ^next\n^next:\n%b = at X""",
    "unknown op": '%a = at 0\n"foreign.op"(%a) : (!B) -> ()\n%b = at X',
    "returned": "%a = at 0\n%r = func.call @same(%a) : (!B) -> !B\n%b = at X\nuse %r",
    "returned by recursion": """%a = at 0
        %r = func.call @deep(%a, %out, %c) : (!B, !B, i1) -> !B\n%b = at X\nuse %r""",
    "frame": f"%a = at 0\n{CALL_WITH_FRAME}\nuse %a",
    "result in a frame": f"{CALL_WITH_FRAME}\n%a = at 0\nuse %w",
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_live_tensors_must_not_overlap(name):
    verify_plan(OVERLAPS[name].replace("X", "64"), others=FUNCTIONS)
    with pytest.raises(MemplanError, match="overlaps") as exc_info:
        verify_plan(OVERLAPS[name].replace("X", "32"), others=FUNCTIONS)
    assert all(value in exc_info.value.message for value in ("%a", "%b"))


DISJOINT_LIFETIMES = {
    "one after the other": "%a = at 0\nuse %a\n%b = at 0\nuse %b",
    "arms": """%r = scf.if %c -> !B { %a = at 0\nscf.yield %a : !B }
        else { %b = at 0\nscf.yield %b : !B }\nuse %r""",
    "needed by the other arm": "%a = at 0\nscf.if %c { %b = at 0 } else { use %a }",
    "captured by the other arm": """scf.if %c { %a = at 0\nfunc.call @keep(%a) : (!B) -> () }
        else { %b = at 0 }""",
    "iterations": f"{LOOP} {{ %a = at 0\nuse %a }}",
    "awaited": f"{TAG}\n%a = at 0\n{START}\n{WAIT}\n%b = at 0",
    "empty": "%a = at 0\n%e = memory.alloc_tensor %s[32] : memref<0xf32>\nuse %a",
}


@pytest.mark.parametrize("name", DISJOINT_LIFETIMES)
def test_tensors_with_disjoint_lifetimes_may_overlap(name):
    verify_plan(DISJOINT_LIFETIMES[name], others=FUNCTIONS)


@pytest.mark.parametrize(
    "body",
    [
        f"%r = {LOOP} iter_args(%x = %out) -> !B {{ %t = at 0\nuse %x\nscf.yield %t : !B }}",
        f"{LOOP} {{ %t = at 0\nfunc.call @keep(%t) : (!B) -> () }}",
        "scf.parallel (%i) = (%c0) to (%n) step (%c1) { %t = at 0\nscf.reduce }",
    ],
)
def test_live_iterations_must_not_share_slot(body):
    with pytest.raises(MemplanError, match=r"%t .* overlaps itself"):
        verify_plan(body, others=FUNCTIONS)


@memplan.hooks.describe("checking.together")
def _describe_concurrent_op(op):
    return memplan.hooks.Behaviour(regions=memplan.hooks.Regions.CONCURRENT)


def test_concurrent_regions_must_not_overlap():
    body = '"checking.together"() ({ %a = at 0\n"checking.end"() : () -> () }, '
    body += '{ %b = at X\n"checking.end"() : () -> () }) : () -> ()'
    verify_plan(body.replace("X", "64"))
    with pytest.raises(MemplanError, match=r"%b .* overlaps %a .* at the same time"):
        verify_plan(body.replace("X", "0"))


@memplan.hooks.describe("checking.send")
def _describe_send(op):
    return memplan.hooks.Behaviour(reads=op.operands, starts=memplan.hooks.Token(op.results[0]))


@memplan.hooks.describe("checking.wait")
def _describe_wait(op):
    return memplan.hooks.Behaviour(awaits=[memplan.hooks.Token(op.operands[0])])


def test_loop_carried_token_keeps_buffers_live():
    body = f"""%a = at 0
    %first = "checking.send"(%a) : (!B) -> i32
    %last = {LOOP} iter_args(%token = %first) -> i32 {{ scf.yield %token : i32 }}
    BEFORE
    "checking.wait"(%last) : (i32) -> ()
    AFTER"""
    verify_plan(body.replace("BEFORE", "").replace("AFTER", "%b = at 0"))
    with pytest.raises(MemplanError, match=r"%b .* overlaps %a"):
        verify_plan(body.replace("BEFORE", "%b = at 0").replace("AFTER", ""))


def test_bounded_tensor_is_checked_at_upper_bound():
    body = "%d = memory.alloc_tensor %s[192] (%k) : memref<?xf32>"
    verify_plan(body, ", %k: index {memory.range = array<i64: 0, 16>}")
    for bound in (" {memory.range = array<i64: 0, 17>}", ""):
        with pytest.raises(MemplanError, match=r"%d .* may overrun its storage %s of 256 bytes"):
            verify_plan(body, f", %k: index{bound}")


SYMBOLIC_OFFSETS = """
  %n4 = arith.muli %n, %c4 : index
  %k4 = arith.muli %k, %c4 : index
  %low = arith.maxsi %n4, %c0 : index
  %high = arith.maxsi %k4, %c0 : index
  %both = arith.addi %low, %high : index
  %bands = memory.alloc_storage({size})
  %a = memory.alloc_tensor %bands[0] (%n) : memref<?xi8, strided<[4]>>
  %b = memory.alloc_tensor %bands[{offset}] (%k) : memref<?xi8, strided<[4]>>
  "foreign.op"(%a, %b) : (memref<?xi8, strided<[4]>>, memref<?xi8, strided<[4]>>) -> ()"""


def test_symbolic_offsets_are_verified():
    verify_plan(SYMBOLIC_OFFSETS.format(size="%both", offset="%low"), ", %k: index")
    with pytest.raises(MemplanError, match=r"%b .* may overrun"):
        verify_plan(SYMBOLIC_OFFSETS.format(size="%low", offset="%low"), ", %k: index")
    with pytest.raises(MemplanError, match=r"%b .* overlaps %a"):
        verify_plan(SYMBOLIC_OFFSETS.format(size="%both", offset="0"), ", %k: index")


def test_computed_offset_must_be_aligned():
    with pytest.raises(MemplanError, match=r"%a .* may be misaligned"):
        verify_plan("%a = at %k", ", %k: index {memory.range = array<i64: 0, 8>}")


def test_callee_frame_must_be_in_bounds_and_aligned():
    with pytest.raises(MemplanError, match=r"%b in the call of @work .* may overrun"):
        verify_plan(CALL_WITH_FRAME.replace("X", "196"), others=FUNCTIONS)
    with pytest.raises(MemplanError, match=r"%b in the call of @work .* may be misaligned"):
        verify_plan(CALL_WITH_FRAME.replace("X", "2"), others=FUNCTIONS)


def test_frame_with_several_dynamic_buffers_is_verified():
    square, row = "memref<?x?xf32>", "memref<?xi8>"
    plan_program(f"""
    func.func private @use({square}, {row})
    func.func private @work(%k: index) {{
      %a = new(%k, %k) : {square}
      %b = new(%k) : {row}
      func.call @use(%a, %b) : ({square}, {row}) -> ()
      return
    }}
    func.func @main(%n: index, %k: index) {{
      constants
      {LOOP} {{ func.call @work(%i) : (index) -> () }}
      func.call @work(%k) : (index) -> ()
      return
    }}""")


def test_declared_frame_size_is_not_trusted():
    callee = """func.func private @work(%arena: !memory.storage, %start: index, %k: index) {
      %claim = arith.addi %k, %k {memory.frame_size} : index
      %b = memory.alloc_tensor %arena[%start] (%k) : memref<?xf32>
      return
    }"""
    body = "func.call @work(%s, %c0, %k) : (!memory.storage, index, index) -> ()"
    verify_plan(body, ", %k: index {memory.range = array<i64: 0, 64>}", callee)
    with pytest.raises(MemplanError, match="may overrun"):
        verify_plan(body, ", %k: index {memory.range = array<i64: 0, 65>}", callee)


def test_declared_frame_size_applies_to_one_storage_only():
    callee = """func.func private @work(%host: !memory.storage, %fast: !memory.storage,
                                      %start: index, %k: index {memory.range = array<i64: 8, 64>}) {
      %claim = arith.addi %k, %k {memory.frame_size} : index
      %a = memory.alloc_tensor %host[%start] (%k) : memref<?xi16>
      %b = memory.alloc_tensor %fast[%start] : memref<8xi8>
      return
    }"""
    body = """%fast = memory.alloc_storage(BYTES)
    func.call @work(%s, %fast, %c0, %k) : (!memory.storage, !memory.storage, index, index) -> ()"""
    argument = ", %k: index {memory.range = array<i64: 8, 64>}"
    verify_plan(body.replace("BYTES", "8"), argument, callee)
    with pytest.raises(MemplanError, match="may overrun"):
        verify_plan(body.replace("BYTES", "7"), argument, callee)


ERRORS_BY_KILL_SEQUENCE = {
    "kill %a\nuse %a": "%a is used by memref.copy after its kill",
    "kill %a\nkill %a": "%a is killed twice",
    f"{LOOP} {{ kill %a }}": "%a is killed twice",
    "scf.if %c { kill %a }\nuse %a\nkill %a": "%a is used by memref.copy after its kill",
    "": "%a leaks",
    "scf.if %c { kill %a }": "%a leaks",
    "cf.cond_br %c, ^yes, ^end\n^yes:\nkill %a\ncf.br ^end\n^end:": "%a leaks",
    "%v = memref.cast %a : !B to !B\nkill %a": "%v leaks",
    "cf.br ^next(%a : !B)\n^next(%x: !B):": "%x leaks",
    "free %a": "%a lies in a storage",
    "kill %late\n%late = memref.cast %a : !B to !B\nkill %a": "%late does not dominate",
    "scf.if %c { kill %a } else { kill %a }": None,
    "cf.br ^next(%a : !B)\n^next(%x: !B):\nkill %x": None,
}


@pytest.mark.parametrize("kills", ERRORS_BY_KILL_SEQUENCE)
def test_each_reference_is_killed_exactly_once(kills):
    body = f"%a = at 0\nkill %s\n{kills}"
    if ERRORS_BY_KILL_SEQUENCE[kills] is None:
        verify_plan(body, leaks=True)
    else:
        with pytest.raises(MemplanError, match=ERRORS_BY_KILL_SEQUENCE[kills]):
            verify_plan(body, leaks=True)


def format_subview(name, offsets, sizes, strides=(1, 1)):
    offset = "?" if "%n" in offsets else offsets[0] * 4 + offsets[1]
    type = f"memref<{sizes[0]}x{sizes[1]}xf32, strided<[{4 * strides[0]}, {strides[1]}], "
    type += f"offset: {offset}>>"
    box = f"{list(offsets)} {list(sizes)} {list(strides)}".replace("'", "")
    return f"%{name} = memref.subview %m{box} : memref<4x4xf32> to {type}", type


FULL_BOX = ((0, 0), (4, 4))
IN_PLACE_CASES = {
    "same": (FULL_BOX, "i, j", FULL_BOX, True),
    "transposed": (FULL_BOX, "j, i", FULL_BOX, False),
    "broadcast": (FULL_BOX, "0, j", FULL_BOX, False),
    "shifted": (((0, 0), (3, 4)), "i, j", ((1, 0), (3, 4)), False),
    "rows apart": (((0, 0), (2, 4)), "i, j", ((2, 0), (2, 4)), True),
    "columns apart": (((0, 2), (4, 2)), "i, j", ((0, 0), (4, 2)), True),
    "columns that meet": (((0, 1), (4, 2)), "i, j", ((0, 0), (4, 2)), False),
    "interleaved": (((0, 0), (4, 2), (1, 2)), "i, j", ((0, 1), (4, 2), (1, 2)), True),
    "the same through the map": (FULL_BOX, "i + 1, j", ((1, 0), (3, 4)), True),
    "a computed row": ((("%n", 0), (1, 4)), "i, j", ((0, 0), (1, 4)), True),
    "the whole into a computed row": (FULL_BOX, "j, 0", (("%n", 0), (1, 4)), False),
}


@pytest.mark.parametrize("name", IN_PLACE_CASES)
def test_in_place_requires_identical_or_disjoint_accesses(name):
    read_box, indices, written_box, is_sound = IN_PLACE_CASES[name]
    (x, x_type), (y, y_type) = format_subview("x", *read_box), format_subview("y", *written_box)
    body = f"""%a = at 0
    %m = memref.expand_shape %a [[0, 1]] output_shape [4, 4] : !B into memref<4x4xf32>
    {x}\n{y}
    linalg.generic {{iterator_types = ["parallel", "parallel"],
        indexing_maps = [affine_map<(i, j) -> ({indices})>, affine_map<(i, j) -> (i, j)>]}}
        ins(%x : {x_type}) outs(%y : {y_type}) {{
    ^bb0(%new: f32, %old: f32):
      linalg.yield %new : f32
    }}"""
    if is_sound:
        verify_plan(body)
    else:
        with pytest.raises(MemplanError, match=r"cannot work in place: .*%x .* %y"):
            verify_plan(body)


@pytest.mark.parametrize(
    "name",
    ["same", "shifted", "rows apart", "columns apart", "columns that meet", "a computed row"],
)
def test_copy_must_not_overlap_its_source(name):
    read_box, _, written_box, is_sound = IN_PLACE_CASES[name]
    (x, x_type), (y, y_type) = format_subview("x", *read_box), format_subview("y", *written_box)
    body = f"""%a = at 0
    %m = memref.expand_shape %a [[0, 1]] output_shape [4, 4] : !B into memref<4x4xf32>
    {x}\n{y}
    memref.copy %x, %y : {x_type} to {y_type}"""
    if is_sound:
        verify_plan(body)
    else:
        with pytest.raises(MemplanError, match=r"memref.copy cannot work in place: .*%x .* %y"):
            verify_plan(body)


@pytest.mark.parametrize(
    ("layout", "read", "written", "is_sound"),
    [
        ("", (0, 1), (2, 1), True),
        ("", (5, 1), (0, 3), True),
        ("", (0, 1), (1, 1), False),
        ("", (0, 2), (2, 1), False),
        (", strided<[?, 1]>", (0, 1), (2, 1), False),
    ],
)
def test_column_overlap_with_dynamic_row_length(layout, read, written, is_sound):
    buffer_type = f"memref<3x?xf32{layout}>"
    x, y = (
        f"memref<3x2xf32, strided<[?, {step}], offset: {offset}>>"
        for offset, step in (read, written)
    )
    body = f"""%x = memref.subview %m[0, {read[0]}] [3, 2] [1, {read[1]}] : {buffer_type} to {x}
    %y = memref.subview %m[0, {written[0]}] [3, 2] [1, {written[1]}] : {buffer_type} to {y}
    linalg.copy ins(%x : {x}) outs(%y : {y})"""
    if is_sound:
        verify_plan(body, f", %m: {buffer_type}")
    else:
        with pytest.raises(MemplanError, match=r"cannot work in place: .*%x .* %y"):
            verify_plan(body, f", %m: {buffer_type}")


@pytest.mark.parametrize("column", [4, 5])
def test_column_overlap_through_nested_views(column):
    inner, flat = (
        "memref<2x?xf32, strided<[?, 1], offset: ?>>",
        "memref<4xf32, strided<[1], offset: ?>>",
    )
    square = "memref<2x2xf32, strided<[2, 1], offset: ?>>"
    target = f"memref<2x2xf32, strided<[?, 1], offset: {column}>>"
    body = f"""%rows = memref.subview %m[1, 1] [2, %n] [1, 1] : memref<3x?xf32> to {inner}
    %row = memref.subview %rows[0, 0] [1, 4] [1, 1] : {inner} to {flat}
    %x = memref.expand_shape %row [[0, 1]] output_shape [2, 2] : {flat} into {square}
    %y = memref.subview %m[0, {column}] [2, 2] [1, 1] : memref<3x?xf32> to {target}
    linalg.copy ins(%x : {square}) outs(%y : {target})"""
    if column == 5:
        verify_plan(body, ", %m: memref<3x?xf32>")
    else:
        with pytest.raises(MemplanError, match="cannot work in place"):
            verify_plan(body, ", %m: memref<3x?xf32>")


@pytest.mark.parametrize("executor", ["graph", "vm", "debug"])
def test_out_of_range_columns_fail_at_run_time(executor):
    module = memplan.parse("""
    func.func @main(%x: tensor<3x?xi32>) -> tensor<3x?xi32> {
      %y = arith.addi %x, %x : tensor<3x?xi32>
      %a = tensor.extract_slice %y[0, 0] [3, 2] [1, 1] : tensor<3x?xi32> to tensor<3x2xi32>
      %b = tensor.insert_slice %a into %y[0, 2] [3, 2] [1, 1] : tensor<3x2xi32> into tensor<3x?xi32>
      return %b : tensor<3x?xi32>
    }""")
    executable = memplan.compile(module, executor=executor)
    x = np.arange(15, dtype=np.int32).reshape(3, 5)
    np.testing.assert_array_equal(executable(x), 2 * x[:, [0, 1, 0, 1, 4]])
    with pytest.raises(MemplanError, match=r":5:7: .*(slice|out of range)"):
        executable(x[:, :3].copy())


def test_reinterpret_cast_must_not_overrun_tensor():
    def verify_cast(offset):
        box = f"offset: [{offset}], sizes: [8], strides: [2]"
        type = f"memref<8xf32, strided<[2], offset: {offset}>>"
        verify_plan(f"%a = at 0\n%v = memref.reinterpret_cast %a to {box} : !B to {type}")

    verify_cast(1)
    with pytest.raises(MemplanError, match="%v overruns %a: it needs 68 of 64 bytes"):
        verify_cast(2)


def test_aliased_storage_arguments_are_detected():
    module = memplan.parse("""
    func.func private @f(%s: !memory.storage, %t: !memory.storage) {
      %a = memory.alloc_tensor %s[0] : memref<4xf32>
      %b = memory.alloc_tensor %t[0] : memref<4xf32>
      memref.copy %a, %b : memref<4xf32> to memref<4xf32>
      return
    }
    func.func @main() {
      %s = memory.alloc_storage(64)
      func.call @f(%s, %s) : (!memory.storage, !memory.storage) -> ()
      return
    }""")
    with pytest.raises(MemplanError, match="overlaps"):
        apply_passes(module, passes.VerifyMemoryPlan(leaks=False))


def test_reduction_cannot_overwrite_its_input():
    square = "memref<4x4xf32>"
    with pytest.raises(MemplanError, match="cannot work in place"):
        verify_plan(
            f"linalg.matmul ins(%m, %w : {square}, {square}) outs(%m : {square})",
            f", %m: {square}, %w: {square}",
        )


def test_verifier_uses_assertions_on_loaded_sizes():
    module = memplan.parse("""
    func.func @main(%parts: memref<2xi32>, %value: f32) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %whole = arith.constant 5 : index
      %i = memref.load %parts[%c0] : memref<2xi32>
      %j = memref.load %parts[%c1] : memref<2xi32>
      %wide_i = arith.index_cast %i : i32 to index
      %wide_j = arith.index_cast %j : i32 to index
      %m = arith.maxsi %wide_i, %c0 : index
      %n = arith.maxsi %wide_j, %c0 : index
      %sum = arith.addi %n, %m : index
      %agree = arith.cmpi eq, %sum, %whole : index
      cf.assert %agree, "the parts make the whole"
      %s = memory.alloc_storage(20)
      %a = memory.alloc_tensor %s[0] (%m) : memref<?xf32>
      linalg.fill ins(%value : f32) outs(%a : memref<?xf32>)
      return
    }""")
    apply_passes(module.clone(), passes.VerifyMemoryPlan(leaks=False))
    with pytest.raises(MemplanError, match="may overrun"):
        apply_passes(
            memplan.parse(str(module).replace("(20)", "(16)")), passes.VerifyMemoryPlan(False)
        )
