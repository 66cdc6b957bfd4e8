"""Tests of `tile-to-scratchpad`: results, capacity and transferred bytes."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support.agreement import Oracle, check_nests, choose_scratchpad_capacity, generate_program
from support.paths import REPOSITORY_ROOT
from support.random_nests import generate_nests
from support.running import compile_text, every_executor, format_dense_layers, generate_floats
from xdsl.context import Context
from xdsl.dialects.builtin import MemRefType, StringAttr

import memplan
from memplan import MemplanError, passes
from memplan.cli.main import main
from memplan.dialects import split_dma_operands
from memplan.runtime.debug.heap import Heap

GATHER = """
func.func @main(%table: tensor<500x24xf32>, %ids: tensor<9xi32>) -> tensor<9x24xf32> {
  %e = tensor.empty() : tensor<9x24xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%ids : tensor<9xi32>) outs(%e : tensor<9x24xf32>) {
    ^bb0(%id: i32, %old: f32):
    %row = arith.index_cast %id : i32 to index
    %column = linalg.index 1 : index
    %v = tensor.extract %table[%row, %column] : tensor<500x24xf32>
    linalg.yield %v : f32
  } -> tensor<9x24xf32>
  return %y : tensor<9x24xf32>
}"""


def format_matmul(m, n, k, layout=""):
    a, b, c = (f"memref<{r}x{s}xf32{layout}>" for r, s in ((m, k), (k, n), (m, n)))
    return f"""func.func @main(%a: {a}, %b: {b}, %c: {c}) {{
      linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c})
      return
    }}"""


def parse_and_apply(text, *steps):
    module = memplan.parse(text)
    for step in steps:
        step.apply(Context(), module)
    return module


def collect_operand_spaces(module):
    ops = (op for op in module.walk() if op.dialect_name() == "linalg")
    return {t.memory_space for op in ops for t in op.operand_types if isinstance(t, MemRefType)}


@pytest.mark.parametrize(
    ("name", "executor"),
    [("resnet", "graph"), ("bert", "debug"), ("unet", "vm"), ("bert_dynamic", "debug")],
)
def test_model_runs_with_8_kib_scratchpad(name, executor):
    path = REPOSITORY_ROOT / "tests/models" / name
    executable, data = (
        memplan.compile(f"{path}.mlir", scratchpad=8192, executor=executor),
        np.load(f"{path}.npz"),
    )
    y = executable(*(data[key] for key in data if key.startswith("in")))
    np.testing.assert_allclose(y, data["out0"], rtol=1e-3, atol=2e-4)
    assert 0 < executable.plan.arena("L1").bytes <= 8192


@pytest.mark.parametrize("shape", [(500, 500, 500), (509, 487, 503), (512, 512, 512)])
def test_matmul_traffic_is_near_lower_bound(shape):
    module = parse_and_apply(format_matmul(*shape), passes.TileToScratchpad("L1", 65536))
    assert collect_operand_spaces(module) == {StringAttr("L1")}
    assert passes.plan_of(module).transferred_bytes / 4 <= 1.6 * 2 * np.prod(shape) / 128


def test_planned_traffic_equals_transferred_bytes(monkeypatch):
    counts, original_start = [], Heap._start_dma

    def record_dma_start(heap, op, *operands):
        counts.append(operands[op.operands.index(split_dma_operands(op).element_count)])
        return original_start(heap, op, *operands)

    monkeypatch.setattr(Heap, "_start_dma", record_dma_start)
    exe = compile_text(format_matmul(37, 41, 29), "debug", scratchpad=1500)
    a, b, c = generate_floats(37, 29), generate_floats(29, 41), np.ones((37, 41), "f")
    exe(a, b, c)
    np.testing.assert_allclose(c, a @ b + 1, atol=1e-4)
    assert exe.plan.transferred_bytes == 4 * sum(counts) > a.nbytes + b.nbytes + 2 * c.nbytes


def test_transfers_overlap_computation():
    module = parse_and_apply(format_matmul(64, 64, 64), passes.TileToScratchpad(capacity=4096))
    (compute_op,) = (op for op in module.walk() if op.name == "linalg.generic")
    order = [op.name for op in compute_op.parent.ops if op is compute_op or "dma" in op.name]
    assert order == ["memref.dma_start"] * 2 + ["linalg.generic"] + ["memref.dma_wait"] * 2


def test_fusion_keeps_producer_tile_in_scratchpad():
    text = format_dense_layers(rows=256)
    fused, unfused = (
        passes.plan_of(
            parse_and_apply(text, passes.TileToScratchpad(capacity=8192, fuse=fuse))
        ).transferred_bytes
        for fuse in (True, False)
    )
    activation, weights = 256 * 16 * 4, 16 * 16 * 4
    assert fused <= 2 * activation + 2 * weights
    assert unfused >= 4 * activation


@every_executor
def test_gather_copies_only_indexed_rows(executor):
    exe, table = compile_text(GATHER, executor, scratchpad=1024), generate_floats(500, 24)
    ids = np.array([499, 0, 3, 3, 77, 1, 2, 498, 5], np.int32)
    np.testing.assert_array_equal(exe(table, ids), table[ids])
    assert exe.plan.transferred_bytes == 2 * 9 * 24 * 4 + ids.nbytes
    with pytest.raises(MemplanError, match="out of"):
        exe(table, ids + 1)


@pytest.mark.parametrize("executor", ["graph", "debug"])
@pytest.mark.parametrize("layout", ["", ", strided<[?, ?], offset: ?>"])
def test_dynamic_sizes_and_strides(executor, layout):
    exe = compile_text(format_matmul("?", "?", "?", layout), executor, scratchpad=600)
    for m, n, k in (13, 9, 21), (1, 30, 2), (0, 3, 3), (3, 3, 0):
        a, b, c = generate_floats(k, m).T, generate_floats(k, 2 * n)[:, ::2], np.ones((m, n), "f")
        exe(a, b, c)
        np.testing.assert_allclose(c, a @ b + 1, atol=1e-4)
    with pytest.raises(MemplanError):
        exe(generate_floats(3, 4), generate_floats(5, 3), generate_floats(3, 3))


def test_two_scratchpad_levels():
    spaces = "L2 capacity=16384", "L1 capacity=2048"
    module = parse_and_apply(
        format_matmul(70, 60, 50),
        passes.MemplanPipeline(spaces=spaces, tile_to_scratchpad=("L2", "L1")),
    )
    assert collect_operand_spaces(module) == {StringAttr("L1")}
    starts = (split_dma_operands(op) for op in module.walk() if op.name == "memref.dma_start")
    endpoints = {
        frozenset(str(v.type.memory_space) for v in (op.source, op.target)) for op in starts
    }
    assert endpoints == {frozenset({"none", '"L2"'}), frozenset({'"L2"', '"L1"'})}
    a, b, c = generate_floats(70, 50), generate_floats(50, 60), np.zeros((70, 60), "f")
    memplan.compile(module, executor="debug")(a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-4)


def test_capacity_error_names_op_and_required_bytes():
    with pytest.raises(
        passes.DoesNotFitError, match=r"tile of linalg\.matmul needs 24 bytes"
    ) as exc_info:
        parse_and_apply(format_matmul(8, 8, 8), passes.TileToScratchpad(capacity=23))
    assert (exc_info.value.needed, exc_info.value.place) == (24, "<string>:2:7")
    parse_and_apply(
        format_matmul(8, 8, 8), passes.TileToScratchpad(capacity=24), passes.StaticPlanMemory()
    )


def test_report_includes_traffic(tmp_path, capsys):
    (tmp_path / "m.mlir").write_text(format_matmul(40, 40, 40))
    command = ["report", str(tmp_path / "m.mlir"), "--scratchpad=2048"]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["transferred_bytes"] == sum(entry["bytes"] for entry in report["traffic"]) > 0
    assert main(command) == 0
    assert {"Arena of L1", "Transferred"} <= {
        line.split("  ")[0] for line in capsys.readouterr().out.splitlines()
    }


DEFERRED_DMA_ENGINE = """
static struct { char *to; const char *from; size_t bytes, row, to_step, from_step; } queue[999];
static size_t first, last, moved;
void net_dma_start(void *to, const void *from, size_t bytes, size_t row,
                   size_t a, size_t b, void *tag) {
  (void)tag; size_t at = last++ % 999; moved += bytes;
  queue[at].to = to; queue[at].from = from; queue[at].bytes = bytes; queue[at].row = row;
  queue[at].to_step = a; queue[at].from_step = b;
}
void net_dma_wait(void *tag) {
  (void)tag; size_t at = first++ % 999;
  for (size_t n = 0; n * queue[at].row < queue[at].bytes; n++)
    memcpy(queue[at].to + n * queue[at].to_step,
           queue[at].from + n * queue[at].from_step, queue[at].row);
}"""


@pytest.mark.parametrize(
    "engine", ["static size_t first, last, moved;", DEFERRED_DMA_ENGINE], ids=["own", "late"]
)
def test_c_program_runs_with_scratchpad(engine, tmp_path):
    (tmp_path / "m.mlir").write_text(format_dense_layers(rows=50))
    assert main(["build", str(tmp_path / "m.mlir"), "--scratchpad=1024", f"-o={tmp_path}"]) == 0
    (tmp_path / "main.c").write_text(f"""#include <stdio.h>\n#include <string.h>\n#include "net.h"
    {engine}
    _Alignas(NET_ARENA_ALIGNMENT) char arena[NET_ARENA_BYTES + 1];
    _Alignas(NET_L1_ALIGNMENT) char fast[NET_L1_BYTES];
    float x[50 * 16], w[16 * 16], y[50 * 16];
    int main(void) {{
      if (!fread(x, sizeof x, 1, stdin) || !fread(w, sizeof w, 1, stdin)) return 1;
      if (!net_run(arena, NULL, x, w, y) || net_run(arena, fast, x, w, y)) return 2;
      if (first != last) return 3;
      return !fwrite(y, sizeof y, 1, stdout) || !fwrite(&moved, sizeof moved, 1, stdout);
    }}""")
    subprocess.run(["cc", "-Wall", "-Werror", "main.c", "net.o", "-lm"], cwd=tmp_path, check=True)
    x, w = generate_floats(50, 16), generate_floats(16, 16)
    out = subprocess.check_output([tmp_path / "a.out"], input=x.tobytes() + w.tobytes())
    np.testing.assert_allclose(np.frombuffer(out[:-8], "f").reshape(50, 16), x @ w @ w, atol=1e-3)
    planned = compile_text(
        format_dense_layers(rows=50), "debug", scratchpad=1024
    ).plan.transferred_bytes
    assert int.from_bytes(out[-8:], sys.byteorder) == planned * (engine == DEFERRED_DMA_ENGINE)


@pytest.mark.parametrize("seed", range(24))
def test_generated_nests(seed):
    check_nests(generate_nests(seed), seed)


@pytest.mark.parametrize(("family", "seed"), [("graph", 2), ("memref", 45), ("focused-tensor", 48)])
def test_generated_programs(family, seed):
    program = generate_program(family, seed)
    Oracle(program).check_scratchpad(choose_scratchpad_capacity(program, seed), ["debug"])


def test_accelerator_example_runs():
    printed = subprocess.check_output(
        [sys.executable, REPOSITORY_ROOT / "examples/accelerator/run.py"], text=True
    )
    assert "at 0x20000\nthe simulated result is right" in printed
