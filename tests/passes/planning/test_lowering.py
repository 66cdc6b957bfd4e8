"""Checks that lowering frees unplanned buffers exactly once, and needs no refcounts for arenas."""

import numpy as np
import pytest
from support import upstream
from support.plans import apply_passes, create_output, parse_shorthand

from memplan import MemplanError, passes
from memplan.runtime.debug import interpret

MAIN_HEADER = "func.func @main(%n: index, %c: i1, %out: !B) {\nconstants\n"
LOOP_STEP = "%t = new\nadd %x, %y -> %t"
TWO_BUFFERS = "%a = new\nfill 1.0 -> %a\n%b = new\nfill 2.0 -> %b"

PROGRAMS = {
    "rotation": f"""{MAIN_HEADER}{TWO_BUFFERS}
        %p, %q = scf.for %i = %c0 to %n step %c1 iter_args(%x = %a, %y = %b) -> (!B, !B) {{
          {LOOP_STEP}
          scf.yield %y, %t : !B, !B
        }}
        add %p, %q -> %out
        return }}""",
    "affine loop": f"""{MAIN_HEADER}{TWO_BUFFERS}
        %p, %q = affine.for %i = 0 to %n iter_args(%x = %a, %y = %b) -> (!B, !B) {{
          {LOOP_STEP}
          affine.yield %t, %t : !B, !B
        }}
        add %p, %q -> %out
        return }}""",
    "fresh or borrowed": f"""{MAIN_HEADER}
        %r = scf.if %c -> !B {{
          %a = new
          fill 3.0 -> %a
          scf.yield %a : !B
        }} else {{
          scf.yield %out : !B
        }}
        add %r, %r -> %out
        return }}""",
    "jumps": f"""{MAIN_HEADER}{TWO_BUFFERS}
        cf.br ^loop(%c0, %a, %b : index, !B, !B)
      ^loop(%i: index, %x: !B, %y: !B):
        {LOOP_STEP}
        %j = arith.addi %i, %c1 : index
        %left = arith.subi %n, %i : index
        %flag = arith.index_cast %left : index to i32
        %either = arith.select %c, %t, %x : !B
        cf.switch %flag : i32, [
          default: ^loop(%j, %y, %either : index, !B, !B), 0: ^end(%t : !B), 2: ^end(%b : !B) ]
      ^end(%r: !B):
        add %r, %r -> %out
        return }}""",
    "recursion": f"""
        func.func @grow(%n: index, %x: !B) -> !B {{
          constants
          %done = arith.cmpi eq, %n, %c0 : index
          %r = scf.if %done -> !B {{
            scf.yield %x : !B
          }} else {{
            %t = new
            add %x, %x -> %t
            %m = arith.subi %n, %c1 : index
            %deeper = func.call @grow(%m, %t) : (index, !B) -> !B
            scf.yield %deeper : !B
          }}
          return %r : !B
        }}
        {MAIN_HEADER}{TWO_BUFFERS}
        %r = func.call @grow(%n, %a) : (index, !B) -> !B
        add %r, %b -> %out
        return }}""",
    "unranked": f"""{MAIN_HEADER}
        %r = scf.execute_region -> memref<*xf32> {{
          {TWO_BUFFERS}
          %u = memref.cast %b : !B to memref<*xf32>
          scf.yield %u : memref<*xf32>
        }}
        %v = memref.cast %r : memref<*xf32> to !B
        add %v, %v -> %out
        return }}""",
    "strided": f"""{MAIN_HEADER}
        %a = new : memref<16xf32, strided<[3], offset: 2>>
        fill 4.0 -> %a : memref<16xf32, strided<[3], offset: 2>>
        memref.copy %a, %out : memref<16xf32, strided<[3], offset: 2>> to !B
        return }}""",
    "address taken": f"""{MAIN_HEADER}{TWO_BUFFERS}
        %p = memref.extract_aligned_pointer_as_index %a : !B -> index
        add %b, %b -> %out
        return }}""",
}
UNPLANNED_PASSES = (passes.LowerAllocTensor(), passes.KillAfterLastUse(), passes.VerifyMemoryPlan())
PLANNED_PASSES = (passes.StaticPlanMemory(), *UNPLANNED_PASSES)


def list_op_names(module):
    return [op.name for op in module.walk()]


@pytest.mark.parametrize("steps", [UNPLANNED_PASSES, PLANNED_PASSES], ids=["unplanned", "planned"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_path_frees_each_buffer_once(name, steps):
    source = parse_shorthand(PROGRAMS[name])
    killed = apply_passes(source.clone(), *steps)
    converted = apply_passes(killed.clone(), passes.ConvertMemoryToMemref())
    assert str(apply_passes(killed.clone(), passes.KillAfterLastUse())) == str(killed)
    assert str(apply_passes(converted.clone(), passes.ConvertMemoryToMemref())) == str(converted)
    native = upstream.Program(str(converted))
    for arguments in ((0, False), (1, True), (4, False), (5, True)):
        interpret(source, "main", [*arguments, expected := create_output()])
        for module in (killed, converted):
            interpret(module, "main", [*arguments, actual := create_output()], frees_all=True)
            np.testing.assert_array_equal(actual, expected)
        native(*arguments, actual := create_output())
        np.testing.assert_array_equal(actual, expected)
        native.heap.check()


def test_rotating_slots_lower_to_views():
    conversion = passes.ConvertMemoryToMemref(arena="argument")
    op_names = list_op_names(
        apply_passes(parse_shorthand(PROGRAMS["rotation"]), *PLANNED_PASSES, conversion)
    )
    assert "memref.view" in op_names
    assert not {"memref.alloc", "memref.alloca", "memref.dealloc", "func.call"} & set(op_names)


def test_public_function_keeps_its_signature():
    module = apply_passes(
        parse_shorthand(PROGRAMS["recursion"]), *UNPLANNED_PASSES, passes.ConvertMemoryToMemref()
    )
    native = upstream.Program(str(module), "grow")
    np.testing.assert_array_equal(native(3, create_output() + 1), [create_output() + 8])
    native.heap.check()


@pytest.mark.parametrize(
    ("user_op", "next_op_prefix"),
    [
        ("func.call @keep(%a) : (!B) -> ()", "func.return"),
        ("scf.if %c { func.call @pass_on(%a) : (!B) -> () }", "func.return"),
        ("memref.dma_start %a[%c0], %out[%c0], %c4, %tag[%c0] : !B, !B, memref<1xi32>", "linalg"),
    ],
)
def test_dealloc_follows_capture_or_transfer(user_op, next_op_prefix):
    text = f"""
    func.func private @keep(!B {{memory.captures}})
    func.func private @pass_on(%a: !B) {{ func.call @keep(%a) : (!B) -> () \n return }}
    {MAIN_HEADER}
    %tag = memref.alloca() : memref<1xi32>
    %a = new
    {user_op}
    memref.dma_wait %tag[%c0], %c4 : memref<1xi32>
    add %out, %out -> %out
    return }}"""
    module = apply_passes(parse_shorthand(text), *UNPLANNED_PASSES, passes.ConvertMemoryToMemref())
    (dealloc,) = (op for op in module.walk() if op.name == "memref.dealloc")
    assert dealloc.next_op.name.startswith(next_op_prefix)


def test_transfers_on_one_tag_keep_buffers_live_until_last_wait():
    start = "memref.dma_start {}[%c0], %out[%c0], %c4, %tag[%c0] : !B, !B, memref<1xi32>".format
    wait = "memref.dma_wait %tag[%c0], %c4 : memref<1xi32>"
    lines = [
        "%tag = memref.alloca() : memref<1xi32>",
        TWO_BUFFERS,
        start("%a"),
        start("%b"),
        wait,
        wait,
    ]
    module = parse_shorthand("\n".join([MAIN_HEADER, *lines, "return }"]))
    apply_passes(module, *UNPLANNED_PASSES, passes.ConvertMemoryToMemref())
    assert list_op_names(module)[-4:-1] == ["memref.dma_wait", "memref.dealloc", "memref.dealloc"]


def test_dynamic_arena_argument_size_is_checked():
    text = f"{MAIN_HEADER}%a = new(%n) : memref<?xf32>\nfill 1.0 -> %a : memref<?xf32>\nreturn }}"
    module = apply_passes(
        parse_shorthand(text), *PLANNED_PASSES, passes.ConvertMemoryToMemref(arena="argument")
    )
    interpret(module, "main", [16, True, create_output(), np.zeros(64, np.int8)])
    with pytest.raises(MemplanError, match="the arena is too small"):
        interpret(module, "main", [17, True, create_output(), np.zeros(64, np.int8)])


def test_fixed_address_arena_runs_in_debug_executor():
    source, expected, actual = (
        parse_shorthand(PROGRAMS["rotation"]),
        create_output(),
        create_output(),
    )
    conversion = passes.ConvertMemoryToMemref(arena="address", base=4096)
    interpret(source, "main", [3, True, expected])
    interpret(apply_passes(source, *PLANNED_PASSES, conversion), "main", [3, True, actual])
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arena": "address"}, "needs the option `base`"),
        ({"arena": "address", "base": 8}, "aligned to 64 bytes, got 8"),
        ({"arena": "address", "base": 1 << 32, "pointer_bytes": 4}, "32-bit addresses"),
        ({"base": 64}, "`base` needs arena=address"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(MemplanError, match=message):
        apply_passes(
            parse_shorthand(PROGRAMS["rotation"]),
            *PLANNED_PASSES,
            passes.ConvertMemoryToMemref(**options),
        )
