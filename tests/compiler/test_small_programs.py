"""Six small programs against NumPy, planned and unplanned, in every executor."""

import numpy as np
import pytest
from support.agreement import BUILDS

import memplan

PRELUDE = """
!V = tensor<10xf32>
!A = tensor<4x6xf32>
!Image = tensor<1x2x8x8xf32>
!Pooled = tensor<1x2x4x4xf32>
"""
DOUBLE = """
func.func @main(%x: !V) -> !V {
  %e = tensor.empty() : !V
  %y = linalg.add ins(%x, %x : !V, !V) outs(%e : !V) -> !V
  return %y : !V
}"""
DIFFERENCE = """
func.func @main(%x: !V, %y: !V) -> !V {
  %e = tensor.empty() : !V
  %a = linalg.add ins(%x, %x : !V, !V) outs(%e : !V) -> !V
  %b = linalg.sub ins(%a, %y : !V, !V) outs(%e : !V) -> !V
  return %b : !V
}"""
DENSE = """
func.func @main(%x: !A, %y: !A, %w: tensor<5x6xf32>) -> tensor<4x5xf32> {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : !A
  %a = linalg.add ins(%x, %y : !A, !A) outs(%e : !A) -> !A
  %f = tensor.empty() : tensor<6x5xf32>
  %t = linalg.transpose ins(%w : tensor<5x6xf32>) outs(%f : tensor<6x5xf32>) permutation = [1, 0]
  %g = tensor.empty() : tensor<4x5xf32>
  %z = linalg.fill ins(%zero : f32) outs(%g : tensor<4x5xf32>) -> tensor<4x5xf32>
  %d = linalg.matmul ins(%a, %t : !A, tensor<6x5xf32>) outs(%z : tensor<4x5xf32>) -> tensor<4x5xf32>
  return %d : tensor<4x5xf32>
}"""
RESHAPE = """
!B = tensor<3x8xf32>
func.func @main(%x: !A) -> !B {
  %shape = arith.constant dense<[3, 8]> : tensor<2xi64>
  %r = tensor.reshape %x(%shape) : (!A, tensor<2xi64>) -> !B
  %e = tensor.empty() : !B
  %c = linalg.copy ins(%r : !B) outs(%e : !B) -> !B
  return %c : !B
}"""
CALLS = """
func.func private @sum(%x: !V, %y: !V) -> !V {
  %r = arith.addf %x, %y : !V
  return %r : !V
}
func.func private @square_of_difference(%x: !V, %y: !V) -> !V {
  %d = arith.subf %x, %y : !V
  %r = arith.mulf %d, %d : !V
  return %r : !V
}
func.func @main(%x: !V, %y: !V) -> tensor<20xf32> {
  %a = call @sum(%x, %y) : (!V, !V) -> !V
  %b = call @square_of_difference(%x, %y) : (!V, !V) -> !V
  %c = tensor.concat dim(0) %a, %b : (!V, !V) -> tensor<20xf32>
  return %c : tensor<20xf32>
}"""
POOLING = """
func.func @main(%x: !Image) -> (!Image, !Pooled) {
  %c2 = arith.constant 2 : index
  %lowest = arith.constant 0xFF800000 : f32
  %window = tensor.empty() : tensor<2x2xf32>
  %start = tensor.splat %lowest : !Pooled
  %p = linalg.pooling_nchw_max {strides = dense<2> : vector<2xi64>}
      ins(%x, %window : !Image, tensor<2x2xf32>) outs(%start : !Pooled) -> !Pooled
  %u = tensor.generate {
  ^bb0(%n: index, %c: index, %h: index, %w: index):
    %row = arith.divui %h, %c2 : index
    %column = arith.divui %w, %c2 : index
    %e = tensor.extract %p[%n, %c, %row, %column] : !Pooled
    tensor.yield %e : f32
  } : !Image
  return %u, %p : !Image, !Pooled
}"""


def pool_and_upsample(x):
    pooled = x.reshape(1, 2, 4, 2, 4, 2).max((3, 5))
    return pooled.repeat(2, 2).repeat(2, 3), pooled


PROGRAMS = {
    "x + x": (DOUBLE, [10], lambda x: x + x),
    "(x + x) - y": (DIFFERENCE, [10, 10], lambda x, y: x + x - y),
    "dense(x + y, w)": (DENSE, [(4, 6), (4, 6), (5, 6)], lambda x, y, w: (x + y) @ w.T),
    "copy(reshape(x))": (RESHAPE, [(4, 6)], lambda x: x.reshape(3, 8)),
    "calls": (CALLS, [10, 10], lambda x, y: np.concatenate([x + y, (x - y) ** 2])),
    "pooling": (POOLING, [(1, 2, 8, 8)], pool_and_upsample),
}


@pytest.mark.parametrize(("executor", "plan"), BUILDS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_numpy(name, executor, plan):
    text, shapes, reference = PROGRAMS[name]
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    executable = memplan.compile(memplan.parse(PRELUDE + text), executor=executor, plan=plan)
    pair = executable(*inputs), reference(*inputs)
    for result, expected in zip(*(r if isinstance(r, tuple) else (r,) for r in pair), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, strict=True)
        assert not any(np.shares_memory(result, array) for array in inputs)
