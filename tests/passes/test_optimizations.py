"""Checks the memory that simplify, fuse, fold-constants, in-place and order save."""

import pickle

import numpy as np
import pytest
from support.layers import NetworkBuilder, compile_and_check
from support.running import compile_text

import memplan

OPTIMIZATIONS = ("simplify", "fuse", "layouts", "fold", "in-place", "order", "stream")


def compute_arena_bytes(program, *disabled):
    return compile_and_check(program, disable=["stream", *disabled]).arena_bytes


def test_elementwise_chain_needs_no_arena():
    net = NetworkBuilder()
    x = net.add_input(50, 30)
    program = net.build_program(
        net.apply("arith.mulf", net.apply("math.tanh", net.apply("math.exp", x)), x)
    )
    assert compute_arena_bytes(program, "in-place") == 0
    assert compute_arena_bytes(program, "fuse") == 0
    assert compute_arena_bytes(program, "fuse", "in-place") >= 2 * 50 * 30 * 4


def test_softmax_stores_one_scalar_per_row():
    net = NetworkBuilder()
    assert compute_arena_bytes(net.build_program(net.add_softmax(net.add_input(64, 100)))) == 64 * 4


def test_transpose_folds_into_indexing():
    net = NetworkBuilder()
    transposed = net.emit_generic(
        "j i; i j", [net.add_input(30, 50)], net.emit_empty((50, 30)), "%r = arith.negf %a : f32"
    )
    program = net.build_program(net.reduce("arith.addf", transposed, [0]))
    assert compute_arena_bytes(program) == 0


def test_transposed_read_prevents_in_place_write():
    net = NetworkBuilder()
    product = net.add_dense(net.add_input(40, 40), 40)
    body = "%r = arith.addf %a, %b : f32"
    program = net.build_program(
        net.emit_generic("i j; j i; i j", [product, product], net.emit_empty((40, 40)), body)
    )
    assert compute_arena_bytes(program) == 40 * 40 * 4


def test_residual_sum_accumulates_in_place():
    net = NetworkBuilder()
    x = net.add_dense(net.add_input(32, 8), 64)
    program = net.build_program(net.apply("arith.addf", x, net.add_dense(net.add_dense(x, 16), 64)))
    assert compute_arena_bytes(program) == 32 * 16 * 4


def test_producers_write_into_a_concatenation():
    net = NetworkBuilder()
    x = net.add_input(16, 24)
    program = net.build_program(net.concatenate([net.apply("math.exp", x), net.add_dense(x, 24)]))
    assert compute_arena_bytes(program) == 0
    assert compute_arena_bytes(program, "in-place") > 0


def test_padding_is_written_around_its_source():
    net = NetworkBuilder()
    inner = net.add_convolution(net.add_input(4, 14, 14), 16, window=1)
    program = net.build_program(
        net.reduce("arith.addf", net.add_convolution(inner, 16, stride=7), [0])
    )
    assert compute_arena_bytes(program) == (16 * 16 * 16 + 16 * 2 * 2) * 4


def test_order_finishes_one_branch_before_the_next():
    net = NetworkBuilder()
    x = net.add_input(32, 8)
    wide = [net.add_dense(x, 256) for _ in range(3)]
    program = net.build_program(*(net.add_dense(branch, 4) for branch in wide))
    assert compute_arena_bytes(program, "order") == 3 * 32 * 256 * 4
    assert compute_arena_bytes(program) == 32 * 256 * 4


def test_batch_norm_folds_into_weights():
    net = NetworkBuilder()
    program = net.build_program(
        net.normalize(net.add_convolution(net.add_input(8, 6, 6), 16, window=1))
    )
    folded = compile_and_check(program, executor="vm", disable=["layouts"])
    assert folded.arena_bytes == 0
    assert folded.plan.weight_bytes == (16 * 8 + 16) * 4


def test_shared_weights_are_packed_once():
    net = NetworkBuilder()
    x, weights = net.add_input(4, 256), net.add_weight(256, 256, scale=1 / 16)
    for _ in range(5):
        x = net.apply(
            "arith.mulf",
            net.emit_contraction("i k; j k; i j", x, weights, x.shape),
            net.add_weight(256),
            [1],
        )
    assert len(pickle.dumps(compile_and_check(net.build_program(x)))) < 1.3 * 256 * 256 * 4


def test_outer_product_of_weights_is_not_stored():
    net = NetworkBuilder()
    x, rows, columns = net.add_input(500, 500), net.add_weight(500), net.add_weight(500)
    outer = net.emit_generic(
        "i; j; i j", [rows, columns], net.emit_empty(x.shape), "%r = arith.mulf %a, %b : f32"
    )
    executable = compile_and_check(net.build_program(net.apply("arith.addf", x, outer)))
    assert executable.plan.weight_bytes == 2 * 500 * 4
    assert executable.arena_bytes == 0


@pytest.mark.parametrize("mask_value", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_masked_rows_and_special_values_match_unoptimized_program(mask_value):
    net = NetworkBuilder()
    q, k, v = (net.add_input(2, 40, 8) for _ in "qkv")
    program = net.build_program(net.add_attention(q, k, v, net.add_input(40, 40)))
    net.arrays[3][:] = np.triu(np.full((40, 40), mask_value, np.float32), 1)
    net.arrays[3][5] = mask_value
    net.arrays[0][0, 7, 0], net.arrays[0][1, 9, 2] = np.nan, np.inf
    result = compile_and_check(program)(*net.arrays)
    assert np.isnan(result[0, 7]).all()
    assert np.isnan(result[0, 5]).all() == (mask_value == -np.inf)


@pytest.mark.parametrize("optimization", OPTIMIZATIONS)
def test_each_optimization_can_be_disabled(optimization):
    net = NetworkBuilder()
    x = net.normalize(net.add_convolution(net.add_input(3, 12, 9), 20))
    x = net.apply("arith.addf", x, net.add_convolution(x, None))
    compile_and_check(net.build_program(net.add_softmax(x)), disable=[optimization])


def test_fusion_keeps_an_assertion():
    text = """
    #same = affine_map<(i) -> (i)>
    func.func @main(%x: tensor<40xf32>) -> tensor<f32> {
      %zero = arith.constant 0.0 : f32
      %empty = tensor.empty() : tensor<40xf32>
      %roots = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]}
          ins(%x : tensor<40xf32>) outs(%empty : tensor<40xf32>) {
      ^bb0(%a: f32, %out: f32):
        %fine = arith.cmpf oge, %a, %zero : f32
        cf.assert %fine, "negative"
        %root = math.sqrt %a : f32
        linalg.yield %root : f32
      } -> tensor<40xf32>
      %start = arith.constant dense<0.0> : tensor<f32>
      %sum = linalg.reduce { arith.addf } ins(%roots : tensor<40xf32>) outs(%start : tensor<f32>)
          dimensions = [0]
      return %sum : tensor<f32>
    }"""
    executable, x = compile_text(text), np.full(40, 4, np.float32)
    assert executable(x) == 80
    x[39] = -1
    with pytest.raises(memplan.MemplanError, match="negative"):
        executable(x)
