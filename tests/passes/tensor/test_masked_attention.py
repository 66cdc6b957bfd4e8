"""`skip-masked` gives the results of the unoptimised program, for any finite mask and scores."""

import numpy as np
import pytest
from support.running import generate_floats

import memplan

HEADS, ROWS, POSITIONS, DEPTH = 2, 3, 64, 8
LOWEST = float(np.finfo(np.float32).min)
IS_UNMASKED = np.arange(POSITIONS) <= np.arange(ROWS)[:, None] + 10


def format_float(value):
    return f"0x{np.float32(value).view(np.uint32):08X}"


def compile_attention(masking, fill=0.0, scale=1.0, cache_type="f32", **options):
    """`masking` is `input`, which adds `%mask`; or `add` or `select`, with `fill` where it is 0."""
    scores, cache = f"{HEADS}x{ROWS}x{POSITIONS}xf32", f"{HEADS}x{POSITIONS}x{DEPTH}x{cache_type}"
    query, mask = f"{HEADS}x{ROWS}x{DEPTH}xf32", f"{ROWS}x{POSITIONS}xf32"
    widened = f"{HEADS}x{POSITIONS}x{DEPTH}xf32"
    widen = (
        "arith.extf %x : f16 to f32" if cache_type == "f16" else "arith.select %true, %x, %x : f32"
    )
    masked = {
        "input": "%r = arith.addf %scaled, %m : f32",
        "add": "%t = arith.select %keep, %zero, %fill : f32 %r = arith.addf %scaled, %t : f32",
        "select": "%r = arith.select %keep, %scaled, %fill : f32",
    }[masking]

    def load(name):
        return f"""
        %{name}_buffer = memref.get_global @{name} : memref<{cache}>
        %{name}_state = bufferization.to_tensor %{name}_buffer restrict
            : memref<{cache}> to tensor<{cache}>
        %{name} = linalg.map ins(%{name}_state : tensor<{cache}>) outs(%empty : tensor<{widened}>)
          (%x: {cache_type}, %old: f32) {{
            %y = {widen}
            linalg.yield %y : f32
        }}"""

    def store(name):
        return f"""
        %{name}_buffer = memref.get_global @{name} : memref<{cache}>
        bufferization.materialize_in_destination %{name} in writable %{name}_buffer
            : (tensor<{cache}>, memref<{cache}>) -> ()"""

    text = f"""
    memref.global "private" @keys : memref<{cache}> = dense<0.0>
    memref.global "private" @values : memref<{cache}> = dense<0.0>
    func.func @store(%keys: tensor<{cache}>, %values: tensor<{cache}>) {{
      {store("keys")} {store("values")}
      return
    }}
    func.func @attend(%query: tensor<{query}>, %mask: tensor<{mask}>) -> tensor<{query}> {{
      %true = arith.constant true
      %zero = arith.constant 0.0 : f32
      %empty = tensor.empty() : tensor<{widened}>
      {load("keys")} {load("values")}
      %zeros = arith.constant dense<0.0> : tensor<{scores}>
      %transposed = tensor.empty() : tensor<{HEADS}x{DEPTH}x{POSITIONS}xf32>
      %columns = linalg.transpose ins(%keys : tensor<{widened}>)
          outs(%transposed : tensor<{HEADS}x{DEPTH}x{POSITIONS}xf32>) permutation = [0, 2, 1]
      %scores = linalg.batch_matmul
          ins(%query, %columns : tensor<{query}>, tensor<{HEADS}x{DEPTH}x{POSITIONS}xf32>)
          outs(%zeros : tensor<{scores}>) -> tensor<{scores}>
      %masked = linalg.generic {{
          indexing_maps = [affine_map<(h, r, p) -> (h, r, p)>, affine_map<(h, r, p) -> (r, p)>,
                           affine_map<(h, r, p) -> (h, r, p)>],
          iterator_types = ["parallel", "parallel", "parallel"]}}
          ins(%scores, %mask : tensor<{scores}>, tensor<{mask}>) outs(%zeros : tensor<{scores}>) {{
        ^bb0(%score: f32, %m: f32, %old: f32):
          %scale = arith.constant {format_float(scale)} : f32
          %fill = arith.constant {format_float(fill)} : f32
          %scaled = arith.mulf %score, %scale : f32
          %keep = arith.cmpf one, %m, %zero : f32
          {masked}
          linalg.yield %r : f32
      }} -> tensor<{scores}>
      %weights = linalg.softmax dimension(2) ins(%masked : tensor<{scores}>)
          outs(%zeros : tensor<{scores}>) -> tensor<{scores}>
      %start = arith.constant dense<0.0> : tensor<{query}>
      %result = linalg.batch_matmul ins(%weights, %values : tensor<{scores}>, tensor<{widened}>)
          outs(%start : tensor<{query}>) -> tensor<{query}>
      return %result : tensor<{query}>
    }}"""
    return memplan.compile(memplan.parse(text), entry=["store", "attend"], **options)


def compute_attention(scores, values):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values.astype("f")


def check_attention(executable, masking, fill, scale, dtype):
    """Integer operands times powers of two make the scores exact, in any order of summation."""
    generator = np.random.default_rng(0)
    integers = generator.integers(-4, 5, (HEADS, ROWS + POSITIONS, DEPTH)).astype("f")
    values = generate_floats(HEADS, POSITIONS, DEPTH).astype(dtype)
    key_scales = (1, 2**13) if dtype == np.float16 else (1, 2**13, 2**60)
    fully_masked_row = IS_UNMASKED & (np.arange(ROWS) != 1)[:, None]

    def compare(query, keys, is_unmasked, bias=0.0, stored_values=values):
        mask = np.where(is_unmasked, np.float32(bias), np.float32(fill))
        scores = query @ keys.mT * np.float32(scale)
        with np.errstate(over="ignore"):
            scores = np.where(is_unmasked, scores, mask) if masking == "select" else scores + mask
            expected = compute_attention(scores, values)
        executable["store"](keys.astype(dtype), stored_values)
        actual = executable["attend"](
            query, mask if masking == "input" else is_unmasked.astype("f")
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    query, keys = integers[:, :ROWS], integers[:, ROWS:]
    for query_scale in 1, 2**14, 2**20, 2**60:
        for key_scale in key_scales:
            compare(query * query_scale, keys * key_scale, IS_UNMASKED)
    # One large masked score, and then only very negative unmasked ones.
    ones, is_last = np.ones_like(query), (np.arange(POSITIONS) == POSITIONS - 1)[:, None]
    compare(ones * 2**20, np.where(is_last, np.float32(2**13), keys), IS_UNMASKED)
    compare(ones * 2**20, np.where(is_last, keys, np.float32(-(2**13))), IS_UNMASKED)
    if np.isfinite(fill):
        compare(query, keys, fully_masked_row)
    if masking == "input":
        compare(query * 64, keys, IS_UNMASKED, bias=-1e9 + 64)
    # With moderate scores, the masked values are not read.
    unreadable = np.where(IS_UNMASKED.any(0)[:, None], values, dtype(np.nan))
    compare(query, keys, IS_UNMASKED, stored_values=unreadable)


@pytest.mark.parametrize(
    ("masking", "fill", "scale", "dtype"),
    [
        ("add", -1e9, 1.0, np.float32),
        ("add", -1e9, 0.25, np.float16),
        ("add", LOWEST, 0.25, np.float32),
        ("select", -1e9, -1.0, np.float32),
        ("select", -np.inf, 1.0, np.float32),
    ],
)
def test_literal_mask_matches_numpy(masking, fill, scale, dtype):
    executable = compile_attention(masking, fill, scale, "f16" if dtype == np.float16 else "f32")
    check_attention(executable, masking, fill, scale, dtype)


@pytest.mark.parametrize("executor", ["graph", "debug"])
def test_mask_input_matches_numpy(executor):
    executable = compile_attention("input", scale=0.25, executor=executor)
    for fill in -1e9, -1e20, LOWEST, -np.inf:
        check_attention(executable, "input", fill, 0.25, np.float32)


def test_lowest_mask_is_added_to_scores_near_overflow():
    executable = compile_attention("add", LOWEST)
    keys, values = (
        np.zeros((HEADS, POSITIONS, DEPTH), "f"),
        generate_floats(HEADS, POSITIONS, DEPTH),
    )
    keys[:, :, 0], keys[:, -1, 0] = -2e38, 2e38
    executable["store"](keys, values)
    actual = executable["attend"](np.ones((HEADS, ROWS, DEPTH), "f"), IS_UNMASKED.astype("f"))
    np.testing.assert_allclose(actual, values[:, -1:].repeat(ROWS, 1), atol=1e-6)
