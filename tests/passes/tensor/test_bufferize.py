"""Checks that bufferization preserves results, with only the necessary copies and allocations."""

import re
from collections import Counter

import numpy as np
import pytest
from support.agreement import Oracle
from support.paths import TESTS_DIRECTORY
from support.program_text import Program

import memplan
from memplan.frontend import load
from memplan.frontend.mlir import create_context
from memplan.passes import Bufferize, MemplanPipeline
from memplan.runtime.debug import interpret

PRELUDE = """
!T = tensor<8xf32>
!H = tensor<4xf32>
!S = tensor<4x4xf32>
!M = memref<8xf32>
func.func private @same(%a: !T) -> !T { return %a : !T }
func.func private @doubled(%a: !T) -> !T {
  %b = arith.addf %a, %a : !T
  return %b : !T
}
func.func @main(%x: !T, %s: !S, %m: !M, %c: i1) -> (RESULTS) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %c8 = arith.constant 8 : index
  %one = arith.constant 1.0 : f32
"""
_CASE = re.compile(r"// (.*?): allocations (\d+), copies (\d+)\n(.*?)\s*(?=// |\Z)", re.DOTALL)
CASES = _CASE.findall((TESTS_DIRECTORY / "passes/tensor/bufferize_cases.txt").read_text())
"""Bodies for `@main`. They use `arith.negf`, which allocates, to obtain a writable tensor."""


def bufferize_and_count_ops(body):
    """Checks the results for both values of %c, and returns the op counts of bufferized `@main`."""
    text = PRELUDE.replace("RESULTS", body.rpartition(" : ")[2]) + body + "\n}"
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in (8, (4, 4), 8)]
    oracle = Oracle(Program(text, [[*arrays, np.bool_(flag)] for flag in (0, 1)], tolerance=1e-5))
    oracle.check_passes([Bufferize()])
    Bufferize().apply(create_context(), oracle.module)
    assert "tensor" not in str(oracle.module.body.block.last_op)
    return Counter(op.name for op in oracle.module.body.block.last_op.walk())


@pytest.mark.parametrize("case", CASES, ids=[name for name, *_ in CASES])
def test_allocations_and_copies(case):
    _, allocations, copies, body = case
    ops = bufferize_and_count_ops(body)
    assert (ops["memref.alloc"], ops["memref.copy"]) == (int(allocations), int(copies))


@pytest.mark.parametrize("name", ["bert", "gpt2", "unet"])
def test_models_copy_only_into_pads_and_concatenations(name):
    path = TESTS_DIRECTORY / "models" / name
    module, arrays = (
        memplan.parse(path.with_suffix(".mlir").read_text()),
        np.load(path.with_suffix(".npz")),
    )
    pads_and_concats = (op for op in module.walk() if op.name in ("tensor.pad", "tensor.concat"))
    operand_count = sum(len(op.operands) for op in pads_and_concats)
    Bufferize().apply(create_context(), module)
    assert sum(op.name == "memref.copy" for op in module.walk()) == operand_count
    (result,) = interpret(module, "main", [arrays[key] for key in arrays if key.startswith("in")])
    np.testing.assert_allclose(result, arrays["out0"], rtol=1e-3, atol=2e-4)


def test_negative_padding_crops():
    module = memplan.parse("""
      func.func @main(%x: tensor<4xf32>, %value: f32) -> tensor<3xf32> {
        %p = tensor.pad %x low[-2] high[1] { ^bb0(%i: index):
          tensor.yield %value : f32 } : tensor<4xf32> to tensor<3xf32>
        %y = arith.negf %p : tensor<3xf32>
        return %y : tensor<3xf32> }""")
    assert memplan.compile(module)(np.arange(4, dtype=np.float32), 9.0).tolist() == [-2, -3, -9]


def test_reshape_with_wrong_element_count_fails_at_run_time(tmp_path):
    (tmp_path / "in.mlir").write_text("""
      func.func @main(%x: tensor<6xf32>, %shape: tensor<2xi64>) -> tensor<?x?xf32> {
        %y = tensor.reshape %x(%shape) : (tensor<6xf32>, tensor<2xi64>) -> tensor<?x?xf32>
        return %y : tensor<?x?xf32> }""")
    module = load(tmp_path / "in.mlir").module
    Bufferize().apply(create_context(), module)
    x = np.arange(6, dtype=np.float32)
    np.testing.assert_array_equal(
        interpret(module, "main", [x, np.array([3, 2])])[0], x.reshape(3, 2)
    )
    with pytest.raises(memplan.MemplanError, match="number of elements"):
        interpret(module, "main", [x, np.array([4, 2])])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = tensor.cast %x : tensor<4xf32> to tensor<*xf32>", "ranked, dense tensor, but %y"),
        ("%y = builtin.unrealized_conversion_cast %x : tensor<4xf32> to i32", "cannot bufferize"),
    ],
)
def test_unsupported_op_error_has_location(line, message):
    module = memplan.parse(f"func.func @main(%x: tensor<4xf32>) {{\n{line}\nreturn }}")
    with pytest.raises(memplan.MemplanError, match=f":2:.*{message}"):
        Bufferize().apply(create_context(), module)


TENSOR_IN_SPACE = """%e = bufferization.alloc_tensor() {memory_space = 1 : i64} : !T
%t = linalg.add ins(%x, %x : !T, !T) outs(%e : !T) -> !T
"""
SPACE_PRESERVING_OPS = {
    "filled": "%u = linalg.fill ins(%one : f32) outs(%e : !T) -> !T",
    "copied for a write": "%u = tensor.insert %one into %t[%c1] : !T",
    "copied on request": "%u = bufferization.alloc_tensor() copy(%t) : !T",
    "padded": """%h = tensor.extract_slice %t[0] [4] [1] : !T to !H
        %u = tensor.pad %h low[2] high[2] { ^bb0(%i: index): tensor.yield %one : f32 }
        : !H to !T""",
    "chosen": """%u = scf.if %c -> !T {
        %w = tensor.insert %one into %t[%c1] : !T
        scf.yield %w : !T } else { scf.yield %t : !T }""",
    "swapped in a loop": """%u, %v = scf.for %i = %c0 to %c4 step %c1
        iter_args(%p = %t, %q = %t) -> (!T, !T) {
        %w = linalg.add ins(%p, %q : !T, !T) outs(%e : !T) -> !T
        scf.yield %q, %w : !T, !T }""",
    "passed to a block": """%w = tensor.insert %one into %t[%c1] : !T
        cf.cond_br %c, ^join(%t : !T), ^join(%w : !T)
        ^join(%u: !T):""",
}


@pytest.mark.parametrize("case", SPACE_PRESERVING_OPS)
def test_tensor_keeps_its_memory_space(case):
    epilogue = """
    %a = tensor.extract %u[%c1] : !T
    %b = tensor.extract %t[%c1] : !T
    return %a, %b : f32, f32"""
    body = TENSOR_IN_SPACE + SPACE_PRESERVING_OPS[case] + epilogue
    bufferize_and_count_ops(body)
    module = memplan.parse(PRELUDE.replace("RESULTS", "f32, f32") + body + "\n}")
    for step in (*MemplanPipeline().create_tensor_passes(), Bufferize()):
        step.apply(create_context(), module)
    allocations = [op for op in module.body.block.last_op.walk() if op.name == "memref.alloc"]
    assert {str(op.memref.type.memory_space) for op in allocations} == {"1 : i64"}
    assert all(op.memref.first_use for op in allocations)
