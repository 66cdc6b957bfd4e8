"""Tests of planning with asynchronous ops, raw addresses and indirectly called functions."""

import numpy as np
import pytest
from support.accelerator_programs import AcceleratorWriter
from support.device import create_device_context
from support.device_programs import DeviceProgram, DeviceWriter, check_on_device
from support.gpu_programs import GpuWriter, check_on_gpu
from support.plans import (
    BYTES,
    EXECUTORS,
    apply_passes,
    expand_shorthand,
    parse_shorthand,
    plan_program,
)
from xdsl.dialects.builtin import IntegerAttr

import memplan
from memplan import MemplanError, passes
from memplan.analysis.liveness import addresses, tags
from memplan.dialects import AllocTensorOp
from memplan.dialects.attributes import BASE
from memplan.passes.planning.static_plan_memory import barriers

ROWS = "memref<2x16xf32>"
TAGS_IN_A_LOOP = f"""
func.func @main(%out: {ROWS}) {{
  constants
  %c16 = arith.constant 16 : index
  %tags = new : memref<2xi32>
  %source = new : {ROWS}
  fill 1.0 -> %source : {ROWS}
  scf.for %i = %c0 to %c2 step %c1 {{
    memref.dma_start %source[%i, %c0], %out[%i, %c0], %c16, %tags[%i]
      : {ROWS}, {ROWS}, memref<2xi32>
  }}
  BEFORE
  %other = new : {ROWS}
  fill 9.0 -> %other : {ROWS}
  AFTER
  return
}}"""


def format_wait_loop(lower, upper):
    wait = "memref.dma_wait %tags[%i], %c16 : memref<2xi32>"
    return f"scf.for %i = %c{lower} to %c{upper} step %c1 {{ {wait} }}"


def assert_overlap_is_rejected(result, first, second):
    """Gives buffers `first` and `second` the same offset, and asserts that verification fails."""
    ops = {op.tensor.name_hint: op for op in result.module.walk() if isinstance(op, AllocTensorOp)}
    low, high = sorted((ops[first], ops[second]), key=lambda op: op.offset)
    high.static_offset = low.static_offset
    with pytest.raises(MemplanError, match="overlaps"):
        apply_passes(result.module, passes.VerifyMemoryPlan())


@pytest.mark.parametrize("early_wait_count", [0, 1, 2])
def test_wait_ends_only_provably_matching_transfers(early_wait_count):
    text = TAGS_IN_A_LOOP.replace("BEFORE", format_wait_loop(0, early_wait_count)).replace(
        "AFTER", format_wait_loop(early_wait_count, 2)
    )
    result = plan_program(text)
    assert (result.run(np.zeros((2, 16), np.float32), executors=EXECUTORS)[0] == 1).all()
    assert (result.get_buffer("%source").offset == result.get_buffer("%other").offset) == (
        early_wait_count == 2
    )
    if early_wait_count < 2:
        assert_overlap_is_rejected(result, "source", "other")


INTEGER_DERIVATIONS = {
    "itself": "%late = arith.select %c, %early, %early : index",
    "sum": "%late = arith.addi %early, %n : index",
    "casts": """%narrow = arith.index_cast %early : index to i32
        %late = arith.index_cast %narrow : i32 to index""",
    "branch": """%late = scf.if %c -> index { scf.yield %early : index }
        else { scf.yield %n : index }""",
    "loop": """%late = scf.for %i = %c0 to %n step %c1 iter_args(%p = %early) -> index {
        %next = arith.addi %p, %c4 : index
        scf.yield %next : index }""",
    "call": "%late = func.call @next(%early) : (index) -> index",
    "memory": """%slot = memref.alloca() : memref<index>
        memref.store %early, %slot[] : memref<index>
        %late = memref.load %slot[] : memref<index>""",
}


def plan_with_derived_integer(derivation, producer, *uses):
    """Plans a program in which `%late` derives from the result of `producer` on `%a`."""
    return plan_program(f"""
    func.func private @next(%p: index) -> index {{
      %one = arith.constant 1 : index
      %q = arith.addi %p, %one : index
      return %q : index
    }}
    func.func @main(%c: i1, %n: index) {{
      constants
      %a = new
      %early = "{producer}"(%a) : (!B) -> index
      {INTEGER_DERIVATIONS[derivation]}
      {chr(10).join(uses)}
      return
    }}""")


SECOND_BUFFER = '%b = new\n"dev.fill"(%b) : (!B) -> ()'


@pytest.mark.parametrize("derivation", INTEGER_DERIVATIONS)
@pytest.mark.parametrize(("producer", "consumer"), [("address", "read"), ("start", "wait")])
def test_derived_address_or_token_keeps_buffer_live(derivation, producer, consumer):
    result = plan_with_derived_integer(
        derivation, f"dev.{producer}", SECOND_BUFFER, f'"dev.{consumer}"(%late) : (index) -> ()'
    )
    assert result.plan.arena_bytes == 2 * BYTES
    assert_overlap_is_rejected(result, "a", "b")


@pytest.mark.parametrize("derivation", sorted(set(INTEGER_DERIVATIONS) - {"memory"}))
def test_lifetime_ends_at_last_use_of_address(derivation):
    result = plan_with_derived_integer(
        derivation, "dev.address", '"dev.read"(%late) : (index) -> ()', SECOND_BUFFER
    )
    assert result.plan.arena_bytes == BYTES


L1 = 'memref<16xf32, "L1">'
INDIRECT_CALLS = {
    "unknown op": '"npu.launch"() {kernel = @kernel} : () -> ()',
    "nested attribute": '"npu.launch"() {table = [{entry = @kernel}]} : () -> ()',
    "token": """%t = "dev.launch"() {kernel = @kernel} : () -> i32
        "dev.wait"(%t) : (i32) -> ()""",
    "indirect": """%f = "func.constant"() <{value = @kernel}> : () -> (() -> ())
        "func.call_indirect"(%f) : (() -> ()) -> ()""",
}


def format_indirect_call(call_kind):
    return f"""
    func.func private @kernel() {{
      %scratch = new : {L1}
      fill 0.0 -> %scratch : {L1}
      return
    }}
    func.func @main() {{
      %kept = new : {L1}
      {INDIRECT_CALLS[call_kind]}
      "dev.read"(%kept) : ({L1}) -> ()
      return
    }}"""


@pytest.mark.parametrize("call_kind", INDIRECT_CALLS)
def test_any_symbol_use_is_treated_as_call(call_kind):
    module = plan_program(
        format_indirect_call(call_kind), spaces=("L1 base=0x1000 capacity=128",)
    ).module
    arenas = [op for op in module.walk() if BASE in op.attributes]
    assert sorted(op.attributes[BASE].value.data for op in arenas) == [0x1000, 0x1040]
    lowered = apply_passes(module.clone(), passes.ConvertMemoryToMemref(arena="address"))
    assert "memref.alloc" not in str(lowered)
    arenas[1].attributes[BASE] = arenas[0].attributes[BASE]
    with pytest.raises(MemplanError, match="may be in use at the same time as"):
        apply_passes(module, passes.VerifyMemoryPlan())
    with pytest.raises(passes.DoesNotFitError, match="needs 128 bytes"):
        plan_program(format_indirect_call(call_kind), spaces=("L1 capacity=127",))


def test_address_taken_function_keeps_its_signature():
    text = """
    func.func private @make(%c: i1, %x: !B) -> !B {
      %a = new
      %r = arith.select %c, %a, %x : !B
      return %r : !B
    }
    func.func @main(%c: i1, %x: !B) {
      %r = func.call @make(%c, %x) : (i1, !B) -> !B
      %f = "func.constant"() <{value = @make}> : () -> ((i1, !B) -> !B)
      return
    }"""
    module = apply_passes(plan_program(text).module, passes.ConvertMemoryToMemref())
    (before, *_), (after, *_) = parse_shorthand(text).ops, module.ops
    assert (after.sym_name, after.function_type) == (before.sym_name, before.function_type)


def test_arena_outlives_asynchronous_region():
    text = """func.func @main() {
      %t = "dev.spawn"() ({
        %a = new
        "dev.fill"(%a) : (!B) -> ()
        "dev.end"() : () -> ()
      }) : () -> i32
      "dev.wait"(%t) : (i32) -> ()
      return
    }"""
    module = memplan.parse(expand_shorthand(text), context=create_device_context())
    printed = str(apply_passes(module, passes.StaticPlanMemory(), passes.ConvertMemoryToMemref()))
    assert printed.index("dev.wait") < printed.index("memref.dealloc")


@pytest.mark.parametrize("wait", ["", '"dev.wait"(%t) : (i32) -> ()'])
def test_callee_frame_in_asynchronous_region_remains_live(wait):
    text = f"""
    func.func private @inner() {{
      {SECOND_BUFFER}
      return
    }}
    func.func @main() {{
      %t = "dev.spawn"() ({{
        func.call @inner() : () -> ()
        "dev.end"() : () -> ()
      }}) : () -> i32
      {SECOND_BUFFER}
      {wait}
      return
    }}"""
    module = memplan.parse(expand_shorthand(text), context=create_device_context())
    apply_passes(module, passes.StaticPlanMemory(), passes.VerifyMemoryPlan(leaks=False))
    *_, later = (op for op in module.walk() if isinstance(op, AllocTensorOp))
    later.static_offset = IntegerAttr(BYTES - later.offset, 64)
    with pytest.raises(MemplanError, match=r"%b .* overlaps %b in the call of @inner"):
        apply_passes(module, passes.VerifyMemoryPlan(leaks=False))


@pytest.mark.parametrize("first_seed", range(0, 60, 10))
def test_planning_preserves_reads_of_generated_device_programs(first_seed):
    outcomes = [
        check_on_device(DeviceWriter(seed).write_program())
        for seed in range(first_seed, first_seed + 10)
    ]
    assert sum(outcomes) >= 5


@pytest.mark.parametrize("first_seed", [0, 10])
def test_planning_preserves_reads_of_generated_accelerator_programs(first_seed):
    programs = (
        AcceleratorWriter(seed).write_program() for seed in range(first_seed, first_seed + 10)
    )
    assert sum(map(check_on_device, programs)) >= 4


def test_kernel_name_differs_from_container_name():
    module = memplan.parse(
        """"dev.program"() <{sym_name = "main"}> ({
          %a = memref.alloc() : memref<4xi32>
          "dev.fill"(%a) : (memref<4xi32>) -> ()
          "dev.kernel"() ({
            %b = memref.alloc() : memref<8xi32>
            "dev.fill"(%b) : (memref<8xi32>) -> ()
            "dev.end"() : () -> ()
          }) : () -> ()
          "dev.end"() : () -> ()
        }) : () -> ()""",
        context=(context := create_device_context()),
    )
    passes.StaticPlanMemory().apply(context, module)
    assert [passes.plan_of(module, name).arena_bytes for name in ("main", "main.kernel")] == [
        16,
        32,
    ]


@pytest.mark.parametrize("seed", [1465, 8282], ids=["named in dead code", "tag handed to callers"])
def test_planner_and_verifier_agree_on_tags(seed):
    assert check_on_device(DeviceWriter(seed).write_program())


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (tags.TagFlow, "find_completion_op", lambda self, start: start),
        (addresses.AddressAnalysis, "_derive_alias_edges", lambda *_: []),
    ],
    ids=["transfers end at once", "arithmetic hides an address"],
)
def test_simulator_and_verifier_each_detect_injected_fault(monkeypatch, owner, name, fault):
    def check_generated_programs():
        for seed in range(300):
            check_on_device(DeviceWriter(seed).write_program())

    monkeypatch.setattr(owner, name, fault)
    with monkeypatch.context() as patch, pytest.raises(MemplanError, match=r"overlaps|releases"):
        patch.setattr("support.device_programs.iter_traces", lambda *_: [])
        check_generated_programs()
    monkeypatch.setattr(passes.VerifyMemoryPlan, "apply", lambda *_: None)
    monkeypatch.setattr("support.device_programs._list_accepted_corruptions", lambda *_: [])
    with pytest.raises(AssertionError, match=r"changed what is read|use after free"):
        check_generated_programs()


def test_cores_in_non_function_container_get_disjoint_bytes():
    text = """"dev.program"() <{sym_name = "main"}> ({ ^entry(%c: i1, %n: index, %k: index):
      "dev.cores"() ({ ^core(%number: index):
        %own = memref.alloc() : memref<4xi32, "L1">
        "dev.fill"(%own) : (memref<4xi32, "L1">) -> ()
        "dev.read"(%own) : (memref<4xi32, "L1">) -> ()
        "dev.end"() : () -> ()
      }) : () -> ()
      "dev.end"() : () -> ()
    }) : () -> ()"""
    assert check_on_device(DeviceProgram(text, {"spaces": ("L1 base=4096",)}, {}))


def test_kernel_with_only_kills_passes_verification():
    assert check_on_device(AcceleratorWriter(253).write_program())


def test_planning_preserves_gpu_reads_under_thread_skew():
    assert sum(check_on_gpu(GpuWriter(seed).write_program()) for seed in range(15)) > 10


def test_missing_barrier_is_detected(monkeypatch):
    monkeypatch.setattr(barriers, "_is_after_barrier", lambda _: True)
    with pytest.raises(AssertionError, match="changed what is read"):
        for seed in range(15):
            check_on_gpu(GpuWriter(seed).write_program())


def test_arena_is_freed_when_its_address_crosses_blocks():
    assert check_on_device(DeviceWriter(50032).write_program())
