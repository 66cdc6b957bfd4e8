"""The bytecode and the profile of the `vm` executor."""

import numpy as np
import pytest
from support.running import compile_text, format_dense_layers, generate_floats

from memplan import MemplanError

CHAIN = """
!B = memref<256xf32>
func.func @main(%x: !B, %iterations: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %first = memref.alloc() : !B
  memref.copy %x, %first : !B to !B
  %last = scf.for %i = %c0 to %iterations step %c1 iter_args(%old = %first) -> (!B) {
    %new = memref.alloc() : !B
    linalg.add ins(%old, %x : !B, !B) outs(%new : !B)
    scf.yield %new : !B
  }
  %after = memref.alloc() : !B
  linalg.add ins(%last, %last : !B, !B) outs(%after : !B)
  memref.copy %after, %x : !B to !B
  return
}"""


def collect_opcodes(executable):
    lines = (
        line.split(" = ", 1)[-1] if " = " in line else line[7:]
        for line in executable.bytecode.splitlines()
    )
    return {line.split()[0] for line in lines if line}


def test_static_shape_uses_alloc_tensor_without_registers():
    static, dynamic = (
        collect_opcodes(compile_text(format_dense_layers(rows), "vm")) for rows in ("8", "?")
    )
    assert {"alloc_storage", "alloc_tensor", "invoke", "kill_object", "ret"} <= static
    assert "alloc_tensor_reg" in dynamic - static


def test_a_reshape_and_a_copy_keep_their_constant_shape():
    run = compile_text(
        """
    func.func @main(%x: tensor<2x4xf32>) -> tensor<8xf32> {
      %flat = tensor.collapse_shape %x [[0, 1]] : tensor<2x4xf32> into tensor<8xf32>
      %e = tensor.empty() : tensor<8xf32>
      %y = linalg.copy ins(%flat : tensor<8xf32>) outs(%e : tensor<8xf32>) -> tensor<8xf32>
      return %y : tensor<8xf32>
    }""",
        "vm",
    )
    assert "alloc_tensor" in collect_opcodes(run)
    assert "alloc_tensor_reg" not in run.bytecode
    np.testing.assert_array_equal(run(generate_floats(2, 4)), generate_floats(8))


def test_kills_release_so_the_peak_does_not_grow_with_the_iterations():
    run, x = compile_text(CHAIN, "vm", plan=False, disable=("in-place",)), np.ones(256, np.float32)
    profile = run.profile(x, 50)
    assert (x == 102).all()
    assert profile.allocations == profile.releases == 52
    assert profile.live_bytes == 0
    # The first buffer is killed after the loop, and two more are live in each iteration.
    assert profile.peak_bytes == 3 * x.nbytes
    assert max(kernel.calls for kernel in profile.kernels if kernel.name.startswith("linalg")) == 50
    assert all(kernel.seconds > 0 and kernel.place for kernel in profile.kernels)


def test_a_plan_allocates_only_its_arena():
    run = compile_text(CHAIN, "vm")
    profile = run.profile(np.ones(256, np.float32), 50)
    assert (profile.allocations, profile.peak_bytes) == (1, run.arena_bytes)


def test_other_executors_have_no_bytecode():
    run = compile_text(format_dense_layers(), "debug")
    assert not hasattr(run, "bytecode")
    with pytest.raises(MemplanError, match="vm"):
        run.profile(generate_floats(8, 16), generate_floats(16, 16))
