"""Tests of planning foreign ops, layouts and types, with and without hooks that describe them."""

import subprocess
import sys

import pytest
from support.paths import REPOSITORY_ROOT
from support.plans import BYTES, apply_passes, parse_shorthand, plan_program
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition

from memplan import hooks, passes
from memplan.dialects.standard.parser_context import MemRefElement
from memplan.hooks import Behaviour, Regions, Token

hooks.describe("toy.use")(lambda op: Behaviour(reads=op.operands, writes=op.operands))
hooks.describe("toy.view")(lambda op: Behaviour(aliases=[(op.results[0], op.operands[0])]))
hooks.describe("toy.keep")(lambda op: Behaviour(captures=op.operands))
hooks.describe("toy.wait")(lambda op: Behaviour(awaits=[Token(op.operands[0])]))
hooks.describe("toy.start", "toy.spawn")(
    lambda op: Behaviour(reads=op.operands, starts=Token(op.results[0]), regions=Regions.EXCLUSIVE)
)
for kind in Regions:
    hooks.describe(f"toy.{kind.name.lower()}")(lambda op, kind=kind: Behaviour(regions=kind))


def format_use(name, op="toy.use"):
    return f'"{op}"(%{name}) : (!B) -> ()\n'


def format_allocation(name, op="toy.use"):
    return f"%{name} = new\n{format_use(name, op)}"


def plan_body(body, **options):
    return plan_program(f"func.func @main(%c: i1) {{\nconstants\n{body}\nreturn\n}}", **options)


def count_arena_slots(body, **options):
    result = plan_body(body, **options)
    assert result.reasons == {}
    return result.plan.arena_bytes / BYTES


def test_described_behavior_determines_lifetime():
    assert count_arena_slots(format_allocation("a") + format_allocation("b")) == 1
    assert count_arena_slots(format_allocation("a", "toy.keep") + format_allocation("b")) == 2
    view = '%v = "toy.view"(%a) : (!B) -> !B\n'
    assert (
        count_arena_slots(format_allocation("a") + view + format_allocation("b") + format_use("v"))
        == 2
    )


def test_unknown_op_captures_operands_and_plan_reports_cost():
    result = plan_body(format_allocation("a", "toy.mystery") + format_allocation("b"))
    assert (result.plan.arena_bytes, result.plan.arena().kept_bytes) == (2 * BYTES, BYTES)
    assert "toy.mystery at test.mlir:" in result.get_buffer("%a").kept
    assert result.get_buffer("%b").kept is None


def test_unknown_ops_can_be_declared_to_borrow_and_their_results_still_alias():
    assert (
        count_arena_slots(
            format_allocation("a", "toy.mystery") + format_allocation("b"), unknown_ops_borrow=True
        )
        == 1
    )
    handle = '%h = "toy.mystery"(%a) : (!B) -> !toy.handle\n'
    later = '"toy.mystery"(%h) : (!toy.handle) -> ()\n'
    assert (
        count_arena_slots(
            format_allocation("a") + handle + format_allocation("b") + later,
            unknown_ops_borrow=True,
        )
        == 2
    )


@pytest.mark.parametrize(("type", "buffer_count"), [("memref<?xf32>", 1), ("!toy.pointer", 2)])
def test_conversion_cast_captures_unless_result_is_memref(type, buffer_count):
    cast = f"%v = builtin.unrealized_conversion_cast %a : !B to {type}\n"
    assert count_arena_slots(format_allocation("a") + cast + format_allocation("b")) == buffer_count


def format_loop(body):
    return f"scf.for %i = %c0 to %c4 step %c1 {{\n{body}}}\n"


def test_buffer_captured_in_loop_is_unplanned():
    reason = plan_body(format_loop(format_allocation("a", "toy.keep"))).reasons["%a"]
    assert reason.startswith("each iteration of a loop makes one, and toy.keep at test.mlir:")


def test_buffer_captured_in_callee_outlives_frame():
    call = "func.call @inner() : () -> ()\n"
    callee = f"func.func private @inner() {{\n{format_allocation('a', 'toy.keep')}return\n}}\n"
    result = plan_program(
        f"{callee}func.func @main() {{\n{call}{call}{format_allocation('b')}return\n}}"
    )
    assert (result.plan.arena_bytes, result.reasons) == (3 * BYTES, {})


START = '%a = new\n%token = "toy.start"(%a) : (!B) -> !toy.token\n'
WAIT = '"toy.wait"(%token) : (!toy.token) -> ()\n'
SPAWN = (
    f'%token = "toy.spawn"() ({{\n{format_allocation("a")}'
    '"toy.end"() : () -> ()\n}) : () -> !toy.token\n'
)


@pytest.mark.parametrize("start", [START, SPAWN], ids=["operand", "region"])
def test_asynchronous_op_keeps_buffers_live_until_awaited_on_all_paths(start):
    assert count_arena_slots(start + WAIT + format_allocation("b")) == 1
    assert count_arena_slots(start + format_allocation("b") + WAIT) == 2
    assert count_arena_slots(start + format_allocation("b")) == 2
    assert count_arena_slots(start + f"scf.if %c {{\n{WAIT}}}\n" + format_allocation("b")) == 2


def format_dma_start(name, index):
    return (
        f"%{name} = new\nmemref.dma_start %{name}[%c0], %target[%c0], %c4, %tag[{index}]"
        " : !B, !B, memref<2xi32, 1>\n"
    )


def format_dma_wait(index):
    return f"memref.dma_wait %tag[{index}], %c4 : memref<2xi32, 1>\n"


@pytest.mark.parametrize(
    ("body", "buffer_count"),
    [
        (format_dma_start("a", "%c0") + format_dma_wait("%c0") + format_allocation("b"), 1),
        (
            format_dma_start("a", "%c0")
            + format_dma_wait("%c1")
            + format_allocation("b")
            + format_dma_wait("%c0"),
            2,
        ),
        (
            format_dma_start("a", "%c0")
            + format_dma_start("e", "%c0")
            + format_dma_wait("%c0")
            + format_allocation("b")
            + format_dma_wait("%c0"),
            3,
        ),
        (
            f"scf.if %c {{\n{format_dma_start('a', '%c0')}}}\n"
            + format_dma_wait("%c0")
            + format_allocation("b"),
            1,
        ),
        (
            f"scf.if %c {{\n{format_dma_start('a', '%c0')}}}\n"
            + format_allocation("b")
            + format_dma_wait("%c0"),
            2,
        ),
    ],
    ids=["awaited", "other tag", "shared tag", "awaited outside", "busy outside"],
)
def test_transfer_ends_at_wait_on_matching_tag(body, buffer_count):
    tag = "%tag = new : memref<2xi32, 1>\n"
    result = plan_program(
        f"func.func @main(%c: i1, %target: !B) {{\nconstants\n{tag}{body}return\n}}"
    )
    assert result.plan.arena_bytes == buffer_count * BYTES


def format_region_op(name, *bodies):
    region_text = ", ".join(f'{{\n{body}"toy.end"() : () -> ()\n}}' for body in bodies)
    return f'"toy.{name}"() ({region_text}) : () -> ()\n'


@pytest.mark.parametrize(
    ("kind", "buffer_count"), [("exclusive", 1), ("repeated", 2), ("concurrent", 3)]
)
def test_region_kind_determines_sharing(kind, buffer_count):
    assert (
        count_arena_slots(
            format_allocation("a")
            + format_region_op(
                kind, format_use("a") + format_allocation("b"), format_allocation("d")
            )
        )
        == buffer_count
    )


@pytest.mark.parametrize("kind", ["parallel", "mystery"])
def test_buffer_in_possibly_parallel_region_is_unplanned(kind):
    assert (
        "needs its own" in plan_body(format_region_op(kind, format_allocation("a"))).reasons["%a"]
    )


def test_element_type_of_unknown_size_is_unplanned():
    result = plan_body("%a = new : memref<4x!toy.cell>")
    assert result.reasons == {"%a": "the size of memref<4x!toy.cell> is not known"}


def test_hook_defines_size_of_foreign_element_type():
    @irdl_attr_definition
    class Pixel(ParametrizedAttribute, TypeAttribute, MemRefElement):
        name = "toy.pixel"

    assert hooks.buffer_bytes(MemRefType(Pixel(), [5])) is None
    hooks.describe_element(Pixel)(lambda _: 3)
    assert hooks.buffer_bytes(MemRefType(Pixel(), [5])) == 15


def test_double_buffering_example_fits_scratchpad():
    script = REPOSITORY_ROOT / "examples" / "double_buffering" / "plan.py"
    heading, *buffers = subprocess.check_output([sys.executable, script], text=True).splitlines()
    assert heading == f"spm: {3 * 56 * 64 * 4 + 56 * 65 * 4} of 65536 bytes"
    assert len({line.split()[0] for line in buffers}) == len(buffers) == 4


def test_described_shape_bounds_dependent_buffers():
    def compute_arena_bytes(name):
        module = parse_shorthand(f"""
        func.func @main(%x: memref<?xf32> {{memory.max_shape = array<i64: 100>}}) {{
          %zero = arith.constant 0 : index
          %view = "{name}"(%x) : (memref<?xf32>) -> memref<?xf32>
          %size = memref.dim %view, %zero : memref<?xf32>
          %t = memref.alloc(%size) : memref<?xf32>
          memref.copy %view, %t : memref<?xf32> to memref<?xf32>
          func.return
        }}""")
        return passes.plan_of(apply_passes(module, passes.StaticPlanMemory()), "main").arena_bytes

    hooks.describe_shape("shaped.reverse")(lambda result: result.op.operands[0])
    assert compute_arena_bytes("shaped.reverse") == 400
    assert compute_arena_bytes("shaped.other") == 0
