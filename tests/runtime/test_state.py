"""State that is updated in place, entry points that share it, and forks."""

import pickle
import subprocess

import numpy as np
import onnx
import pytest
from support.onnx_runtimes import compute_expected
from support.running import generate_floats

import memplan
from memplan import MemplanError
from memplan.cli.main import main

EXECUTORS = ["graph", "vm", "debug"]
COUNTER = """
memref.global "private" @total : memref<4xf32> = dense<1.0>
func.func @add(%x: tensor<4xf32>) {
  %kept = memref.get_global @total : memref<4xf32>
  %old = bufferization.to_tensor %kept restrict writable : memref<4xf32> to tensor<4xf32>
  %new = arith.addf %old, %x : tensor<4xf32>
  bufferization.materialize_in_destination %new in writable %kept
      : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}
func.func @read(%x: tensor<4xf32>) -> tensor<4xf32> {
  %scale = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %kept = memref.get_global @total : memref<4xf32>
  %now = bufferization.to_tensor %kept restrict : memref<4xf32> to tensor<4xf32>
  %y = arith.mulf %now, %scale : tensor<4xf32>
  return %y : tensor<4xf32>
}
func.func @other(%x: tensor<4xf32>) -> tensor<4xf32> {
  %scale = arith.constant dense<[5.0, 6.0, 7.0, 8.0]> : tensor<4xf32>
  %y = arith.mulf %x, %scale : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
ONES = np.ones(4, "f")
ATTENTION = """
<ir_version: 9, opset_import: ["": 18]>
g (float[batch, n, 16] x, float[batch, past, 16] keys)
    => (float[batch, n, 16] y, float[batch, all, 16] present) {
  new = Tanh(x)
  present = Concat<axis = 1>(keys, new)
  turned = Transpose<perm = [0, 2, 1]>(present)
  scores = MatMul(x, turned)
  weights = Softmax(scores)
  y = MatMul(weights, present)
}"""


@pytest.mark.parametrize("executor", EXECUTORS)
def test_entry_points_share_their_state_and_forks_do_not(executor):
    exe = memplan.compile(memplan.parse(COUNTER), ["add", "read", "other"], executor=executor)
    assert (exe.entries, exe.state_bytes) == (("add", "read", "other"), 16)
    exe["add"](ONES)
    fork, copy = exe.fork(), pickle.loads(pickle.dumps(exe))
    fork["add"](ONES)
    assert [executable["read"](ONES)[3] for executable in (exe, fork, copy)] == [8, 12, 8]
    assert exe["other"](ONES)[3] == 8
    exe["read"].reset()
    assert [executable["read"](ONES)[3] for executable in (exe, fork)] == [4, 12]
    with pytest.raises(MemplanError, match="expected one entry point"):
        exe(ONES)
    with pytest.raises(MemplanError, match="among 'add', 'read', 'other', got 'main'"):
        exe["main"]


def test_entry_points_share_weights_and_the_largest_arena():
    small, large = "tests/models/unet.mlir", "tests/models/bert.mlir"
    exe, separate = (
        memplan.compile({"a": small, "b": large, "c": large}),
        list(map(memplan.compile, (small, large))),
    )
    assert exe.arena_bytes == max(executable.arena_bytes for executable in separate)
    assert exe.plan.weight_bytes == sum(executable.plan.weight_bytes for executable in separate)
    data = np.load("tests/models/unet.npz")
    np.testing.assert_array_equal(exe["a"](data["in0"]), separate[0](data["in0"]))


def test_entry_points_in_c(tmp_path):
    (tmp_path / "m.mlir").write_text(COUNTER)
    assert (
        main(["build", str(tmp_path / "m.mlir"), f"-o={tmp_path}", "--entry=add", "--entry=read"])
        == 0
    )
    (tmp_path / "main.c").write_text("""
    #include <stdio.h>
    #include "net.h"
    _Alignas(NET_ARENA_ALIGNMENT) char arena[NET_ARENA_BYTES + 1];
    int main(void) {
      float x[NET_ADD_INPUT_0_COUNT] = {1, 1, 1, 1}, y[NET_READ_RESULT_0_COUNT], z[4];
      if (net_add_run(arena, x) || net_read_run(arena, x, y)) return 1;
      net_reset();
      return net_read_run(arena, x, z) || printf("%g %g", y[3], z[3]) < 0;
    }""")
    subprocess.run(["cc", "-Wall", "-Werror", "main.c", "net.o", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out") == b"8 4"


@pytest.mark.parametrize("executor", EXECUTORS)
def test_past_and_present_share_one_state_buffer(executor):
    source, bounds = onnx.parser.parse_model(ATTENTION), {"x": (2, 4, 16), "keys": (2, 500, 16)}
    exe = memplan.compile(source, max_shapes=bounds, state={"keys": "present"}, executor=executor)
    assert exe.state_bytes == 2 * 500 * 16 * 4 + 8
    assert not exe.plan.unplanned
    keys = generate_floats(2, 0, 16)
    for count in 3, 1, 4:
        with pytest.raises(MemplanError):
            exe(generate_floats(1, count, 16))
        x = generate_floats(2, count, 16, seed=count)
        expected, keys = compute_expected(source, {"x": x, "keys": keys})
        np.testing.assert_allclose(exe(x), expected, atol=1e-5)


def test_state_overflow_raises_and_keeps_the_state():
    source, bounds = onnx.parser.parse_model(ATTENTION), {"x": (1, 4, 16), "keys": (1, 6, 16)}
    exe, x = memplan.compile(source, max_shapes=bounds, state={1: 1}), generate_floats(1, 4, 16)
    exe(x)
    before = exe.fork()
    with pytest.raises(MemplanError, match="the state keys is full: its bound is 6"):
        exe(x)
    np.testing.assert_array_equal(exe(x[:, :2]), before(x[:, :2]))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_old_values_are_read_before_they_are_replaced(executor):
    module = memplan.parse("""
    func.func @main(%x: tensor<4xf32>, %a: tensor<4xf32>, %b: tensor<4xf32>)
        -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
      %sum = arith.addf %a, %x : tensor<4xf32>
      return %b, %sum, %a : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
    }""")
    exe = memplan.compile(module, state={1: 0, 2: 1}, executor=executor)
    assert [exe(ONES * 10**n)[0] for n in range(5)] == [0, 0, 1, 10, 101]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"keys": "present"}}, "the state keys: dimension 0 needs a bound"),
        (
            {"state": {"keys": "z"}},
            "expected each value of state to be the position of one of the 2",
        ),
        ({"state": {"z": 1}}, "expected each key of state"),
        ({"state": [1]}, "expected state to be a dict"),
        ({"entry": ["main", "main"]}, "several that differ"),
    ],
)
def test_invalid_state_and_entry_options_are_rejected(options, message):
    with pytest.raises(MemplanError, match=message):
        memplan.compile(onnx.parser.parse_model(ATTENTION), **options)
