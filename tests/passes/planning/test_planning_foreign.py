"""Tests of planning other compilers' IR: containers, allocations, tokens, banks, replanning."""

import re

import numpy as np
import pytest
from xdsl.dialects import memref
from xdsl.dialects.builtin import IntegerAttr, UnregisteredOp
from xdsl.parser import Parser
from xdsl.rewriter import InsertPoint, Rewriter

import memplan
from memplan import MemplanError, hooks, passes
from memplan.dialects import register
from memplan.frontend.mlir import create_context
from memplan.hooks import Behaviour, Token

hooks.describe("chip.use")(lambda op: Behaviour(reads=op.operands))
hooks.describe("chip.free")(lambda op: Behaviour(frees=op.operands))
hooks.describe("chip.wait")(lambda op: Behaviour(awaits=list(map(Token, op.operands))))
hooks.describe("chip.join")(
    lambda op: Behaviour(awaits=list(map(Token, op.operands)), starts=Token(op.results[0]))
)
hooks.describe("chip.cores")(lambda op: Behaviour(core=(op.regions[0].block.args[0], 3)))
hooks.describe_container("chip.kernel")
hooks.describe_shape("chip.twice")(lambda result: result.op.operands[0])


@hooks.describe("chip.copy")
def describe_copy(op):
    source, target, *dependencies = op.operands
    return Behaviour(
        [source], [target], awaits=list(map(Token, dependencies)), starts=Token(op.results[0])
    )


@hooks.describe("chip.double")
def describe_double(op):
    source, target = op.operands
    return Behaviour([source], [target], overwrites=[target], in_place=[(target, source)])


@hooks.describe_allocation("chip.alloc")
def assign_address(op, placement):
    op.attributes["address"] = IntegerAttr(placement.address or placement.offset, 32)


@hooks.describe_bufferization("chip.twice")
def bufferize_twice(op, operands, results):
    return UnregisteredOp.with_name("chip.double").create(operands=[*operands, *results])


hooks.describe_execution("chip.double")(
    lambda op, source, target: np.multiply(source, 2, out=target)
)
hooks.describe_execution("chip.copy")(
    lambda op, source, target, *dependencies: np.copyto(target, source)
)

CONTEXT = create_context()
register(CONTEXT)
CONTEXT.allow_unregistered = True


def parse_shorthand(text):
    """Parses `text`, expanding `%a = new`, `use %a`, `%t = copy %a, %b` and `wait %t` on `!B`."""
    for pattern, replacement in {
        r"= new( \{.*\})?$": r"= memref.alloc()\1 : !B",
        r"use (%\w+)$": r'"chip.use"(\1) : (!B) -> ()',
        r"use (%\w+, %\w+)$": r'"chip.use"(\1) : (!B, !B) -> ()',
        r"= copy (%\w+, %\w+)$": r'= "chip.copy"(\1) : (!B, !B) -> !chip.token',
        r"wait (%\w+)$": r'"chip.wait"(\1) : (!chip.token) -> ()',
    }.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return Parser(
        CONTEXT, text if "!B =" in text else f"!B = memref<16xf32>\n{text}"
    ).parse_module()


def plan_and_verify(text, entry="main", **options):
    module = parse_shorthand(text) if isinstance(text, str) else text
    for step in (
        passes.StaticPlanMemory(**options),
        passes.KillAfterLastUse(),
        passes.VerifyMemoryPlan(),
    ):
        step.apply(CONTEXT, module)
        module.verify()
    plan = passes.plan_of(module, entry)
    assert plan.unplanned == ()
    return module, plan


def wrap_in_main(body, arguments=""):
    return f"func.func @main({arguments}) {{\n{body}\nreturn }}"


def collect_offsets(plan):
    return {buffer.name: buffer.offset for buffer in plan.buffers}


TWO_BUFFERS = "%a = new\nuse %a\n%b = new\nuse %b\n"
LOOP_CONSTANTS = "%c0 = arith.constant 0 : index\n%c1 = arith.constant 1 : index\n"
LAST_BUFFER = "\n%z = new\nuse %z"
GPU = """"gpu.module"() <{sym_name = "m"}> ({ "gpu.func"() <{function_type = () -> ()}> ({
%s"gpu.return"() : () -> () }) {sym_name = "k"} : () -> () }) : () -> ()"""
CSL = '"csl.module"() <{kind = #csl<module_kind program>}> ({\n%s}) {sym_name = "p"} : () -> ()'
LAUNCH = (
    '%%c = arith.constant 4 : index\n"gpu.launch"(%%c, %%c, %%c, %%c, %%c, %%c) '
    "<{operandSegmentSizes = array<i32: 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0>}> ({ ^bb0("
    + ", ".join(f"%%i{n}: index" for n in range(12))
    + '):\n%s"gpu.terminator"() : () -> () }) : (index, index, index, index, index, index) -> ()'
)


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        (TWO_BUFFERS, "main"),
        (GPU % TWO_BUFFERS, "k"),
        (CSL % f"csl.func @f() {{\n{TWO_BUFFERS}csl.return }}", "f"),
        (wrap_in_main(LAUNCH % TWO_BUFFERS), "main.kernel"),
        (
            wrap_in_main(
                f'"chip.kernel"() ({{\n{TWO_BUFFERS}"chip.end"() : () -> () }}) : () -> ()'
            ),
            "main.kernel",
        ),
    ],
    ids=["module", "gpu.func", "csl.func", "gpu.launch", "hook"],
)
def test_any_container_gets_an_arena(text, entry):
    function_count = str(parse_shorthand(text)).count("func.func")
    module, plan = plan_and_verify(text, entry)
    assert (plan.arena_bytes, len(plan.buffers)) == (64, 2)
    passes.ConvertMemoryToMemref().apply(CONTEXT, module)
    module.verify()
    assert (str(module).count("func.func"), str(module).count("memref.view")) == (function_count, 2)


def test_kernel_plan_is_verified():
    module, _ = plan_and_verify(GPU % "%a = new\n%b = new\nuse %a, %b\n", "k")
    for op in module.walk():
        if isinstance(op, memplan.dialects.AllocTensorOp):
            op.properties["static_offset"] = IntegerAttr(0, 64)
    with pytest.raises(MemplanError, match="overlaps"):
        passes.VerifyMemoryPlan().apply(CONTEXT, module)


def test_buffer_used_by_kernel_is_live_throughout_launch():
    _, plan = plan_and_verify(
        wrap_in_main("%o = new\nuse %o\n%p = new\nuse %p\n" + LAUNCH % f"use %o\n{TWO_BUFFERS}")
    )
    assert plan.arena_bytes == 128


def test_barrier_precedes_shared_memory_reuse():
    module, plan = plan_and_verify(
        "!B = memref<16xf32, 3>\n" + wrap_in_main(LAUNCH % TWO_BUFFERS), "main.kernel"
    )
    assert plan.arena("3").bytes == 64
    assert re.findall(r"chip\.use|gpu\.barrier", str(module)) == [
        "chip.use",
        "gpu.barrier",
        "chip.use",
    ]


def test_task_buffers_are_disjoint_from_module_buffers():
    text = CSL % f"%g = new\ncsl.func @f() {{\nuse %g\n{TWO_BUFFERS}csl.return }}{LAST_BUFFER}\n"
    module, outer = plan_and_verify(text, "p", spaces=("global base=0",))
    inner = passes.plan_of(module, "f").arena()
    assert (outer.arena_bytes, {outer.arena().base, inner.base}) == (128, {0, 64})
    passes.ConvertMemoryToMemref().apply(CONTEXT, module)
    assert str(module).count("memref.dealloc") == 1


def test_each_core_gets_separate_scratchpad_slice():
    body = '^bb0(%core: index):\n%a = new\nuse %a\n"chip.end"() : () -> ()'
    _, plan = plan_and_verify(wrap_in_main(f'"chip.cores"() ({{ {body} }}) : () -> ()'))
    assert plan.arena_bytes == 3 * 64


def test_foreign_allocation_receives_its_address():
    new = '= "chip.alloc"() : () -> !B'
    text = wrap_in_main(
        f'%a {new}\n%b {new}\nuse %a, %b\n"chip.free"(%a) : (!B) -> ()\n%c {new}\nuse %b, %c'
    )
    module, _ = plan_and_verify(text, spaces=("global base=4096",))
    a, b, c = (op for op in module.walk() if "address" in op.attributes)
    assert {allocation.attributes["address"].value.data for allocation in (a, b)} == {4096, 4160}
    assert a.attributes["address"] == c.attributes["address"]
    c.attributes["memory.placed"] = b.attributes["memory.placed"]
    with pytest.raises(MemplanError, match="overlaps"):
        passes.VerifyMemoryPlan().apply(CONTEXT, module)


def test_foreign_op_is_bufferized_and_executed_in_place():
    tensor_type = "tensor<16xf32>"
    steps = "".join(
        f'%x{n + 1} = "chip.twice"(%x{n}) : ({tensor_type}) -> {tensor_type}\n' for n in range(4)
    )
    module = parse_shorthand(
        f"func.func @main(%x0: {tensor_type}) -> {tensor_type} {{\n"
        f"{steps}return %x4 : {tensor_type} }}"
    )
    in_place, out_of_place = (
        memplan.compile(module, executor="debug", disable=disabled)
        for disabled in ((), ["in-place"])
    )
    for executable in in_place, out_of_place:
        np.testing.assert_array_equal(executable(np.ones(16, "f")), np.full(16, 16))
    assert (in_place.arena_bytes, out_of_place.arena_bytes) == (0, 128)


def test_live_input_is_not_overwritten():
    twice = '"chip.double"({}) : (!B, !B) -> ()\n'.format
    body = (
        f"%a = new\n%b = new\n{twice('%x, %a')}{twice('%a, %b')}{twice('%b, %x')}{twice('%a, %y')}"
    )
    x, y = np.ones(16, "f"), np.ones(16, "f")
    memplan.compile(parse_shorthand(wrap_in_main(body, "%x: !B, %y: !B")), executor="debug")(x, y)
    assert (x[0], y[0]) == (8, 4)


@pytest.mark.parametrize("is_awaited", [True, False])
def test_foreign_copy_completes_at_its_wait(is_awaited):
    wait = "wait %u\n"
    body = '%a = "chip.alloc"() : () -> !B\n%b = new\n%t = copy %x, %a\n'
    body += '%u = "chip.copy"(%a, %b, %t) : (!B, !B, !chip.token) -> !chip.token\n'
    body += wait * is_awaited + "memref.copy %b, %y : !B to !B\n" + wait * (not is_awaited)
    y = np.zeros(16, "f")
    memplan.compile(parse_shorthand(wrap_in_main(body, "%x: !B, %y: !B")), executor="debug")(
        np.ones(16, "f"), y
    )
    assert (y == 1).all() if is_awaited else np.isnan(y).all()


WAIT_FUNCTIONS = """
func.func private @always(%t: !chip.token) {\nwait %t\nreturn }
func.func private @maybe(%t: !chip.token, %c: i1) { scf.if %c {\nwait %t\n}\nreturn }
"""


@pytest.mark.parametrize(
    ("wait_ops", "buffer_count"),
    [
        ('%j = "chip.join"(%t, %t) : (!chip.token, !chip.token) -> !chip.token\nwait %j', 1),
        ('%j = "chip.join"(%t, %t) : (!chip.token, !chip.token) -> !chip.token', 2),
        ("scf.if %c {\nwait %t\n} else {\nwait %t\n}", 1),
        ("scf.if %c {\nwait %t\n}", 2),
        ("func.call @always(%t) : (!chip.token) -> ()", 1),
        ("func.call @maybe(%t, %c) : (!chip.token, i1) -> ()", 2),
    ],
)
def test_transfer_ends_where_awaited_on_all_paths(wait_ops, buffer_count):
    _, plan = plan_and_verify(
        WAIT_FUNCTIONS
        + wrap_in_main(f"%a = new\n%t = copy %a, %x\n{wait_ops}{LAST_BUFFER}", "%x: !B, %c: i1")
    )
    assert plan.arena_bytes == 64 * buffer_count


def test_tag_may_be_awaited_in_callee():
    tag, constants = (
        "memref<1xi32>",
        "%i = arith.constant 0 : index\n%n = arith.constant 16 : index",
    )
    wait = f"memref.dma_wait %tag[%i], %n : {tag}"
    callee = f"func.func private @sync(%tag: {tag}) {{ {constants}\n{wait}\nreturn }}\n"
    start = f"memref.dma_start %a[%i], %x[%i], %n, %tag[%i] : !B, memref<16xf32, 1>, {tag}"
    body = f"{constants}\n%a = new\n{start}\nfunc.call @sync(%tag) : ({tag}) -> (){LAST_BUFFER}"
    module = parse_shorthand(callee + wrap_in_main(body, f"%x: memref<16xf32, 1>, %tag: {tag}"))
    assert plan_and_verify(module)[1].arena_bytes == 64


BANKS = wrap_in_main("""%a = new {memory.different_banks = "x"}
%b = new {memory.different_banks = ["x", "y"]}
%c = new {memory.same_bank = "z"}
%d = new {memory.same_bank = "z", memory.different_banks = "y"}
use %a, %b
use %c, %d
use %c, %a""")


def test_bank_constraints_are_satisfied_and_verified():
    module, plan = plan_and_verify(BANKS, spaces=("global bank=256",))
    a, b, c, d = (collect_offsets(plan)[name] // 256 for name in ("%a", "%b", "%c", "%d"))
    assert (a != b, c == d != b, plan.arena_bytes, plan.arena().alignment) == (True, True, 320, 256)
    with pytest.raises(MemplanError, match=r"lies in the banks .* against memory\."):
        passes.VerifyMemoryPlan(spaces=("global bank=64",)).apply(CONTEXT, module)


@pytest.mark.parametrize(
    ("space", "message"), [("global bank=64", "no banks of 64 bytes"), ("global", "needs bank=")]
)
def test_unsatisfiable_bank_constraints_are_rejected(space, message):
    with pytest.raises(MemplanError, match=message):
        plan_and_verify(BANKS, spaces=(space,))


def test_frequently_used_buffer_is_not_spilled():
    cold = 'memref<32xf32, "L1">'
    body = f"""{LOOP_CONSTANTS}%n = arith.constant 1000000 : index
    %hot = new
    %cold = memref.alloc() : {cold}
    "chip.use"(%cold) : ({cold}) -> ()
    scf.for %i = %c0 to %n step %c1 {{\nuse %hot\n}}
    "chip.use"(%cold) : ({cold}) -> ()"""
    _, plan = plan_and_verify(
        '!B = memref<16xf32, "L1">\n' + wrap_in_main(body), spaces=("L1 capacity=128 spill=L2",)
    )
    assert {buffer.name: buffer.space for buffer in plan.buffers} == {"%hot": "L1", "%cold": "L2"}


def test_replanning_after_adding_or_removing_buffer():
    callee = f"func.func private @f() {{\n{TWO_BUFFERS}return }}\n"
    module, first = plan_and_verify(
        callee
        + wrap_in_main(
            "%p = new {memory.offset = 0}\nfunc.call @f() : () -> ()\n%q = new\nuse %p, %q"
        )
    )
    use = [op for op in module.walk() if len(op.operands) == 2 and isinstance(op, UnregisteredOp)][
        -1
    ]
    added = memref.AllocOp([], [], use.operands[0].type)
    Rewriter.insert_op(added, InsertPoint.at_start(use.parent))
    use.set_operands([*use.operands, added.memref])
    _, second = plan_and_verify(module)
    assert (first.arena_bytes, second.arena_bytes, collect_offsets(second)["%p"]) == (128, 192, 0)

    module, plan = plan_and_verify(wrap_in_main("%a = new\n%b = new\nuse %a, %b"))
    lowest = next(op for op in module.walk() if getattr(op, "offset", None) == 0)
    for user in [use.operation for use in lowest.tensor.uses]:
        user.set_operands([value for value in user.operands if value is not lowest.tensor])
        if not user.operands:
            Rewriter.erase_op(user)
    Rewriter.erase_op(lowest)
    assert (plan.arena_bytes, plan_and_verify(module)[1].arena_bytes) == (128, 64)


LOOP = (
    LOOP_CONSTANTS
    + """%a = new\n%b = new
scf.for %i = %c0 to %n step %c1 {{\n{}\nmemref.copy %x, %b : !B to !B\nuse %b\n}}"""
)


@pytest.mark.parametrize(
    ("text", "expected_bytes"),
    [
        (
            wrap_in_main(LOOP.format("memref.copy %x, %a : !B to !B\nuse %a"), "%x: !B, %n: index"),
            64,
        ),
        (
            wrap_in_main(LOOP.format("use %a\nmemref.copy %x, %a : !B to !B"), "%x: !B, %n: index"),
            128,
        ),
        (wrap_in_main("scf.forall (%i) in (1) {\n%a = new\nuse %a\n}"), 64),
        (
            wrap_in_main(
                "%a = new\n%b = new {alignment = 4096}\n%c = new\nuse %a, %b\nuse %c, %a\nuse %b"
            ),
            192,
        ),
    ],
    ids=["overwritten", "carried", "forall", "aligned"],
)
def test_arena_size_is_minimal(text, expected_bytes):
    assert plan_and_verify(text)[1].arena_bytes == expected_bytes


def test_double_buffer_with_partial_tile_uses_two_slots():
    tile_type = "memref<?xf32>"
    text = f"""func.func @main(%x: memref<70xf32>, %y: memref<70xf32>) {{
      %c0 = arith.constant 0 : index
      %c16 = arith.constant 16 : index
      %c70 = arith.constant 70 : index
      %whole = new
      %top = memref.subview %x[0] [16] [1] : memref<70xf32> to memref<16xf32, strided<[1]>>
      memref.copy %top, %whole : memref<16xf32, strided<[1]>> to !B
      %first = memref.cast %whole : !B to {tile_type}
      %last = scf.for %i = %c16 to %c70 step %c16 iter_args(%tile = %first) -> {tile_type} {{
        %left = arith.subi %c70, %i : index
        %size = arith.minsi %left, %c16 : index
        %next = memref.alloc(%size) : {tile_type}
        %from = memref.subview %x[%i] [%size] [1] : memref<70xf32> to !part
        memref.copy %from, %next : !part to {tile_type}
        %j = arith.subi %i, %c16 : index
        %to = memref.subview %y[%j] [%c16] [1] : memref<70xf32> to !part
        memref.copy %tile, %to : {tile_type} to !part
        scf.yield %next : {tile_type}
      }}
      return
    }}""".replace("!part", "memref<?xf32, strided<[1], offset: ?>>")
    executable, x, y = (
        memplan.compile(parse_shorthand(text), executor="debug"),
        np.arange(70, dtype="f"),
        np.zeros(70, "f"),
    )
    executable(x, y)
    np.testing.assert_array_equal(y[:64], x[:64])
    assert executable.arena_bytes == 128


@pytest.mark.parametrize("space", ["", ', "L1"'])
def test_in_place_coalesces_deallocated_buffers(space):
    steps = "".join(
        f"linalg.exp ins({a} : !B) outs({b} : !B)\n"
        for a, b in (("%x", "%a"), ("%a", "%b"), ("%b", "%x"))
    )
    body = f"%a = new\n%b = new\n{steps}memref.dealloc %a : !B\nmemref.dealloc %b : !B"
    module = parse_shorthand(f"!B = memref<16xf32{space}>\n" + wrap_in_main(body, "%x: !B"))
    passes.InPlace().apply(CONTEXT, module)
    assert [op.name for op in module.walk() if "alloc" in op.name] == [
        "memref.alloc",
        "memref.dealloc",
    ]
    x = np.zeros(16, "f")
    memplan.compile(module, executor="debug")(x)
    np.testing.assert_allclose(x, np.exp(np.e), rtol=1e-6)


def test_error_messages_identify_ops_and_unnamed_buffers():
    with pytest.raises(
        MemplanError, match=r"at this chip\.use: result of memref\.alloc #1 .*alloc #2"
    ):
        plan_and_verify(wrap_in_main("%0 = new\n%1 = new\nuse %0, %1"), capacity=100)
    with pytest.raises(MemplanError, match=r"cannot generate code for chip\.use"):
        memplan.compile(parse_shorthand(wrap_in_main("use %x", "%x: !B")))
