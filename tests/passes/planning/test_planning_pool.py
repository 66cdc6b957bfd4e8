"""The pool strategy on real traces. Its small cases are lit tests."""

import csv

import numpy as np
import pytest
from support.paths import TESTS_DIRECTORY
from support.plans import apply_passes, create_output, parse_shorthand, plan_program

from memplan import MemplanError, passes
from memplan.dialects.memory import AllocStorageOp
from memplan.passes import plan_of

TRACES = TESTS_DIRECTORY / "traces"


def read_trace(name):
    with (TRACES / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def format_trace_program(trace):
    """Returns a program with one op per step, which uses the buffers that begin or end there."""
    lines = []
    for step in range(max(int(row["upper"]) for row in trace)):
        allocated = [row for row in trace if int(row["lower"]) == step]
        used = [row for row in trace if step in (int(row["lower"]), int(row["upper"]) - 1)]
        lines += [f"%{row['id']} = new : memref<{row['size']}xi8>" for row in allocated]
        names = ", ".join(f"%{row['id']}" for row in used)
        types = ", ".join(f"memref<{row['size']}xi8>" for row in used)
        lines.append(f'"npu.kernel"({names}) {{memory.borrows}} : ({types}) -> ()')
    return "func.func @main() {\n" + "\n".join(lines) + "\nreturn\n}"


def collect_storage_sizes(module):
    return [op.size for op in module.walk() if isinstance(op, AllocStorageOp)]


@pytest.mark.parametrize("total", read_trace("tvm-totals"), ids=lambda total: total["trace"])
def test_pool_matches_tvm_and_arena_matches_peak_live_bytes(total):
    module = parse_shorthand(format_trace_program(read_trace(total["trace"])))
    pooled = apply_passes(module.clone(), passes.StaticPlanMemory(strategy="pool"))
    assert sum(collect_storage_sizes(pooled)) == int(total["tvm_planned_bytes"])
    plan = plan_of(apply_passes(module, passes.StaticPlanMemory()))
    assert plan.arena_bytes == plan.lower_bound_bytes == int(total["max_live_bytes"])


@pytest.mark.parametrize(
    ("first_size", "second_size", "expected_sizes"),
    [(160, 10, [160]), (161, 10, [161, 10]), (10, 175, [175]), (10, 176, [10, 176])],
)
def test_storage_is_reused_within_factor_of_sixteen(first_size, second_size, expected_sizes):
    trace = [
        {"id": "a", "lower": 0, "upper": 1, "size": first_size},
        {"id": "b", "lower": 1, "upper": 2, "size": second_size},
    ]
    module = apply_passes(
        parse_shorthand(format_trace_program(trace)), passes.StaticPlanMemory(strategy="pool")
    )
    assert collect_storage_sizes(module) == expected_sizes


BRANCH = """
    func.func @main(%c: i1, %out: !B) {
      scf.if %c {
        %a = new
        fill 1.0 -> %a
        add %a, %a -> %out
      } else {
        %b = new
        fill 2.0 -> %b
        add %b, %b -> %out
      }
      return
    }"""


def test_storage_shared_by_branches_dominates_both():
    result = plan_program(BRANCH, strategy="pool")
    assert collect_storage_sizes(result.module) == [64]
    assert [result.run(np.bool_(c), create_output())[0][0] for c in (True, False)] == [2, 4]


def test_pool_storages_count_against_capacity():
    with pytest.raises(MemplanError, match="needs 64 bytes, 1 more than its capacity of 63"):
        plan_program(BRANCH, strategy="pool", capacity=63)
