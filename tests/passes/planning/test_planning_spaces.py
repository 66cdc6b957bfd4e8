"""Memory spaces, capacities, spills, pins and the other options of the planner."""

import itertools
import pickle
import random

import pytest
from support.plans import BYTES, apply_passes, create_output, parse_shorthand, plan_program

from memplan import MemplanError, passes
from memplan.passes import DoesNotFitError, plan_of


def format_trace_program(buffers, space='"L1"'):
    """Returns a program that uses `buffers`, each (bytes, first op, last op, *attributes)."""
    lines = []
    for step in range(max(buffer[2] for buffer in buffers) + 1):
        live = [(f"%b{i}", f"memref<{b[0]}xi8, {space}>", b) for i, b in enumerate(buffers)]
        live = [entry for entry in live if entry[2][1] <= step <= entry[2][2]]
        lines += [
            f"{n} = memref.alloc() {''.join(b[3:])} : {t}" for n, t, b in live if b[1] == step
        ]
        names, types = (", ".join(entry[column] for entry in live) for column in (0, 1))
        lines.append(f'"npu.op{step}"({names}) {{memory.borrows}} : ({types}) -> ()')
    return "func.func @main() {\n" + "\n".join(lines) + "\nreturn\n}"


def test_each_space_and_device_has_an_arena():
    result = plan_program(
        """
    func.func @main() {
      %host = new
      %same = new : memref<4xi8, 0>
      %one = new : memref<3xi8, 1>
      %named = new : memref<5xi8, "L1">
      %remote = new {memory.device = 2} : memref<7xi8, "L1">
      return
    }""",
        spaces=("L1@2 base=4097 alignment=16",),
    )
    arenas = {arena.space: (arena.bytes, arena.base) for arena in result.plan.arenas}
    assert arenas == {"global": (64, None), "1": (3, None), "L1": (5, None), "L1@2": (7, 4112)}
    assert pickle.loads(pickle.dumps(result.plan)) == result.plan


def test_padding_after_unaligned_base_counts_against_capacity():
    with pytest.raises(DoesNotFitError, match="needs 79 bytes, 15 more"):
        plan_program(
            format_trace_program([(64, 0, 0)]), spaces=("L1 base=1 alignment=16 capacity=64",)
        )


def test_capacity_error_reports_excess_op_and_live_buffers():
    with pytest.raises(DoesNotFitError) as exc_info:
        plan_program(
            format_trace_program([(10, 0, 0), (40, 1, 2), (30, 2, 3), (5, 3, 3)]),
            spaces=("L1 capacity=64",),
        )
    message = str(exc_info.value)
    assert "needs 70 bytes, 6 more than its capacity of 64; live at this npu.op2: %b1" in message
    assert ("%b2" in message, "%b0" in message, "%b3" in message) == (True, False, False)
    assert exc_info.value.needed == 70


def test_capacity_requires_bounded_sizes():
    text = "func.func @main(%n: index) {\n%a = new(%n) : memref<?xf32>\nreturn\n}"
    with pytest.raises(DoesNotFitError, match=r"the size of %a .* has no bound"):
        plan_program(text, capacity=1 << 20)


@pytest.mark.parametrize("seed", range(8))
def test_spilled_bytes_are_minimal(seed):
    rng = random.Random(seed)
    starts = [rng.randrange(4) for _ in range(7)]
    buffers = [(rng.randrange(5, 60), s, s + rng.randrange(3)) for s in starts]

    def fits(subset):
        return all(sum(n for n, a, b in subset if a <= t <= b) <= 80 for t in range(6))

    subsets = (s for k in range(8) for s in itertools.combinations(buffers, k))
    max_unspilled_bytes = max(sum(n for n, _, _ in subset) for subset in subsets if fits(subset))
    plan = plan_program(format_trace_program(buffers), spaces=("L1 capacity=80 spill=L2",)).plan
    assert (
        sum(buffer.size for buffer in plan.buffers if buffer.space == "L1") == max_unspilled_bytes
    )
    assert len(plan.buffers) == len(buffers)


def test_spills_cascade_and_skip_no_spill_buffers():
    buffers = [(10, 0, 0, "{memory.no_spill}"), (20, 0, 0), (30, 0, 0)]
    spaces = ("L1 capacity=25 spill=L2", "L2 capacity=30 spill=global")
    plan = plan_program(format_trace_program(buffers), spaces=spaces).plan
    assert {b.name: b.space for b in plan.buffers} == {"%b0": "L1", "%b1": "global", "%b2": "L2"}


def test_spilled_buffer_works_across_branches_and_calls():
    result = plan_program(
        """
    !L = memref<16xf32, 1>
    func.func private @twice(%a: !L, %out: !B) {
      memref.copy %a, %out : !L to !B
      add %out, %out -> %out
      return
    }
    func.func @main(%c: i1, %out: !B) {
      %a = new : !L
      %b = new : !L
      fill 1.0 -> %a : !L
      fill 2.0 -> %b : !L
      %r = scf.if %c -> !L { scf.yield %a : !L } else { scf.yield %b : !L }
      func.call @twice(%r, %out) : (!L, !B) -> ()
      return
    }""",
        spaces=("1 capacity=64 spill=global",),
    )
    assert [arena.bytes for arena in result.plan.arenas] == [BYTES, BYTES]
    assert [result.run(c, create_output())[0][0] for c in (True, False)] == [2, 4]


def test_pinned_buffer_keeps_its_offset():
    result = plan_program(
        format_trace_program([(10, 0, 1, "{memory.offset = 4}"), (8, 0, 0), (4, 1, 1)])
    )
    assert [buffer.offset for buffer in result.plan.buffers] == [4, 14, 0]


def test_pinned_offset_in_callee_is_relative_to_arena():
    callee = format_trace_program([(8, 0, 0, "{memory.offset = 40}")]).replace(
        "@main", "private @inner"
    )
    result = plan_program(
        callee + "\nfunc.func @main() {\nfunc.call @inner() : () -> ()\nreturn\n}"
    )
    assert result.get_buffer("%b0").offset == 40


def test_reuse_can_be_disabled():
    buffers = [(8, 0, 0), (8, 1, 1, "{memory.no_reuse}"), (8, 2, 2)]
    assert plan_program(format_trace_program(buffers)).plan.arena("L1").bytes == 16
    assert plan_program(format_trace_program(buffers), reuse=False).plan.arena("L1").bytes == 24


ALLOCA = """
    func.func @main(%out: !B) {
      %a = memref.alloca() : !B
      fill 1.0 -> %a
      add %a, %a -> %out
      return
    }"""


@pytest.mark.parametrize("alloca", [False, True])
def test_alloca_is_planned_on_request(alloca):
    result = plan_program(ALLOCA, alloca=alloca)
    assert (result.run(create_output())[0][0], result.plan.arena_bytes) == (2, BYTES * alloca)


def test_allocation_added_after_planning_gets_no_second_arena():
    module = apply_passes(
        parse_shorthand(
            format_trace_program([(8, 0, 0), (8, 0, 0, '{memory.unplanned = "later"}')])
        ),
        passes.StaticPlanMemory(),
    )
    for op in module.walk():
        op.attributes.pop("memory.unplanned", None)
    plan = plan_of(apply_passes(module, passes.StaticPlanMemory(replan=False)))
    assert len(plan.arenas) == 1
    assert "was planned before" in plan.unplanned[0].reason


@pytest.mark.parametrize(
    ("attributes", "options", "message"),
    [
        ("", {"spaces": ("capacity=4",)}, "expected the name of a space first"),
        ("", {"spaces": ("L1 size=4",)}, "expected base=, capacity=, alignment= or spill="),
        ("", {"spaces": ("L1 capacity=4k",)}, "expected an integer for capacity, got '4k'"),
        ("", {"spaces": ("L1 alignment=3",)}, "must be a power of two, but is 3"),
        ("", {"spaces": ("L1 spill=L2", "L2 spill=L1")}, "in a circle: L1 to L2 to L1"),
        ("", {"capacity": -1}, "must not be negative"),
        ("", {"strategy": "best"}, "expected strategy=arena or strategy=pool"),
        ("", {"strategy": "pool", "spaces": ("L1 base=0",)}, "need strategy=arena"),
        ("{memory.offset = 4}", {}, "%b. cannot be placed: .* overlap %b."),
        ("{memory.offset = -8}", {}, "%b1 cannot be placed"),
        ("{memory.offset = 9}", {"spaces": ("L1 alignment=8",)}, "%b1 cannot be placed"),
        ("{memory.offset = 60}", {"spaces": ("L1 capacity=64",)}, "needs 68 bytes"),
        ('{memory.offset = "top"}', {}, "expected an integer for memory.offset"),
        ("{memory.device = -2}", {}, "must be an index"),
    ],
)
def test_invalid_options_and_attributes_are_rejected(attributes, options, message):
    with pytest.raises(MemplanError, match=message):
        plan_program(
            format_trace_program([(8, 0, 0, "{memory.offset = 0}"), (8, 0, 0, attributes)]),
            **options,
        )


def test_provably_negative_size_error_names_value():
    text = """
    func.func @main(%n: index {memory.range = array<i64: -9, -2>}) {
      %a = new(%n) : memref<4x?xf32>
      return
    }"""
    with pytest.raises(MemplanError, match="dimension 1 of %a is negative"):
        plan_program(text)
