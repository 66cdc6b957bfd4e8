"""Weights in `bf16`, `f16`, `int8` and `int4`, against NumPy and ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.onnx_runtimes import compute_expected, run_onnx_runtime
from support.running import generate_floats

import memplan
from memplan import MemplanError

BF16 = ml_dtypes.bfloat16
BYTES_PER_WEIGHT = {"bf16": 2, "f16": 2, "int8": 1 + 2 / 32, "int4": 0.5 + 2 / 32}


def build_model(nodes, inputs, weights, outputs=("y",)):
    graph = helper.make_graph(
        nodes,
        "g",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [
            weight if isinstance(weight, TensorProto) else numpy_helper.from_array(weight, k)
            for k, weight in weights.items()
        ],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def round_weights(weights, form, block=32):
    """Rounds `weights` to `form` as the manual specifies, in blocks along the first axis."""
    if form in ("bf16", "f16"):
        return weights.astype(BF16 if form == "bf16" else np.float16).astype("f")
    blocks = weights.reshape(-1, block, weights.shape[1])
    extremes = np.take_along_axis(blocks, abs(blocks).argmax(1, keepdims=True), 1)
    divisor, low, high = (-8, -8, 7) if form == "int4" else (127, -127, 127)
    scales = (extremes / np.float32(divisor)).astype(BF16).astype("f")
    return (np.rint(blocks / scales).clip(low, high) * scales).reshape(weights.shape)


@pytest.mark.parametrize("form", BYTES_PER_WEIGHT)
@pytest.mark.parametrize(
    ("rows", "executor"), [(1, "graph"), (13, "graph"), (2, "vm"), (3, "debug")]
)
def test_matmul_uses_and_stores_only_rounded_weights(form, rows, executor):
    x, w = generate_floats(rows, 96), generate_floats(96, 192, seed=1)
    source = build_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": w})
    executable = memplan.compile(source, weights=form, executor=executor)
    np.testing.assert_allclose(executable(x), x @ round_weights(w, form), atol=1e-4)
    assert executable.plan.weight_bytes == w.size * BYTES_PER_WEIGHT[form]
    assert executable.arena_bytes < 64


@pytest.mark.parametrize(("depth", "block"), [(48, 24), (67, 67), (1568, 32)])
@pytest.mark.parametrize("form", ["int8", "int4"])
def test_matmul_with_other_reduction_lengths(form, depth, block):
    x, w = generate_floats(5, depth), generate_floats(depth, 37, seed=1)
    source = build_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": w})
    executable = memplan.compile(source, weights=form, threads=2)
    np.testing.assert_allclose(executable(x), x @ round_weights(w, form, block), atol=1e-3)


@pytest.mark.parametrize("executor", ["graph", "debug"])
@pytest.mark.parametrize(("depth", "block"), [(96, 32), (48, 24), (1568, 32)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", ["int8", "int4"])
def test_multi_row_matmul_with_integer_weights_has_16_bit_accuracy(
    form, transposed, depth, block, executor
):
    """An outlier in `x` reduces the accuracy of its own block only."""
    x, w = generate_floats(19, depth), generate_floats(depth, 141, seed=1)
    x[0], x[1, 5], x[2, 7], x[3] = 0, np.nan, 1e4, x[3] * 1e-20
    w[:block, 0] = 0
    model_input = x.T.copy() if transposed else x
    node = helper.make_node("Gemm", ["x", "w"], ["y"], transA=transposed)
    executable = memplan.compile(
        build_model([node], {"x": model_input}, {"w": w}),
        weights=form,
        executor=executor,
        threads=2,
    )
    with np.errstate(invalid="ignore"):
        y, stored = (
            executable(model_input),
            np.nan_to_num(round_weights(w, form, block)).astype("d"),
        )
    largest = abs(x).reshape(19, -1, block).max(2).repeat(block, 1)
    error, bound = abs(y - x @ stored), largest @ abs(stored) * 2.0**-16
    assert np.isnan(y[1]).all() and (np.delete(error <= bound, 1, 0)).all()


def test_zero_block_is_preserved_and_nan_propagates():
    x, w = generate_floats(2, 64), generate_floats(64, 16, seed=1)
    w[:, 0], w[3, 1] = 0, np.nan
    source = build_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": w})
    y = memplan.compile(source, weights="int4")(x)
    assert (y[:, 0] == 0).all() and np.isnan(y[:, 1]).all() and np.isfinite(y[:, 2:]).all()


@pytest.mark.parametrize("form", [None, *BYTES_PER_WEIGHT])
@pytest.mark.parametrize("vocabulary_size", [200, 1024])
def test_tied_embedding_is_stored_once(form, vocabulary_size):
    ids, table = np.array([0, 7, vocabulary_size - 1]), generate_floats(vocabulary_size, 64)
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["x"]),
        helper.make_node("Gemm", ["x", "copy"], ["y"], transB=1),
    ]
    source = build_model(nodes, {"ids": ids}, {"table": table, "copy": table.copy()})
    executable, stored = memplan.compile(source, weights=form), "int8" if form == "int4" else form
    table = round_weights(table.T.copy(), stored).T if form else table
    np.testing.assert_allclose(executable(ids), table[ids] @ table.T, atol=1e-4)
    assert executable.plan.weight_bytes <= 1.3 * table.size * BYTES_PER_WEIGHT.get(stored, 4)
    with pytest.raises(MemplanError, match="out of range"):
        executable(ids + 1)


def assert_matches_reference(source, x, max_bytes):
    executable = memplan.compile(source)
    assert executable.plan.weight_bytes + executable.arena_bytes <= max_bytes
    # The reference evaluator implements only the operators of the default domain.
    run = run_onnx_runtime if any(node.domain for node in source.graph.node) else compute_expected
    (expected,) = run(source, {"x": x})
    np.testing.assert_allclose(executable(x), expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(
    ("bits", "depth", "block", "zeros"),
    [
        (4, 256, 32, None),
        (4, 256, 64, "packed"),
        (4, 192, 128, "packed"),
        (4, 256, 32, "real"),
        (8, 256, 32, "packed"),
    ],
)
def test_matmul_n_bits(bits, depth, block, zeros):
    random, count, blocks = np.random.default_rng(0), 128, -(-depth // block)
    weights = {
        "b": random.integers(0, 256, (count, blocks, block * bits // 8), np.uint8),
        "scales": generate_floats(count * blocks),
    }
    if zeros == "packed":
        weights["zeros"] = random.integers(0, 256, count * -(-blocks * bits // 8), np.uint8)
    elif zeros:
        weights["zeros"] = generate_floats(count * blocks, seed=2) + 8
    sizes = {"K": depth, "N": count, "bits": bits, "block_size": block}
    node = helper.make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **sizes)
    x = generate_floats(2, 3, depth)
    assert_matches_reference(
        build_model([node], {"x": x}, weights), x, count * depth * (bits / 8 + 0.26)
    )


@pytest.mark.parametrize("kind", ["INT4", "UINT4", "INT8", "UINT8"])
@pytest.mark.parametrize("block", [0, 32])
def test_dequantization_is_fused_into_matmul(kind, block):
    random, bits, element_type = np.random.default_rng(0), int(kind[-1]), getattr(TensorProto, kind)
    scale_shape = [128 // block, 96] if block else [96]

    def generate_quantized_tensor(name, shape):
        return helper.make_tensor(
            name, element_type, shape, random.bytes(np.prod(shape) * bits // 8), raw=True
        )

    weights = {
        "q": generate_quantized_tensor("q", [128, 96]),
        "scales": generate_floats(*scale_shape),
        "zeros": generate_quantized_tensor("zeros", scale_shape),
    }
    nodes = [
        helper.make_node(
            "DequantizeLinear", list(weights), ["w"], axis=int(not block), block_size=block
        ),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    x = generate_floats(4, 128)
    assert_matches_reference(build_model(nodes, {"x": x}, weights), x, 128 * 96 * (bits / 8 + 0.2))


@pytest.mark.parametrize("executor", ["graph", "vm", "debug"])
def test_bf16_is_an_element_type(executor):
    module = memplan.parse("""
    func.func @main(%x: tensor<?xf32>, %k: bf16) -> (tensor<?xbf16>, tensor<?xbf16>, bf16) {
      %narrow = arith.truncf %x : tensor<?xf32> to tensor<?xbf16>
      %squares = arith.mulf %narrow, %narrow : tensor<?xbf16>
      %third = arith.constant 0.333 : bf16
      %sum = arith.addf %k, %third : bf16
      return %narrow, %squares, %sum : tensor<?xbf16>, tensor<?xbf16>, bf16
    }""")
    x = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32)
    x[:2000] &= 0xFFFF8000  # ties, and numbers that need no rounding
    x = np.append(x, np.uint32([0x7F800001, 0x7F7FFFFF])).view("f")
    narrow, squares, total = memplan.compile(module, executor=executor)(x, 2.0)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(narrow.astype("f"), x.astype(BF16).astype("f"))
        np.testing.assert_array_equal(squares.astype("f"), (narrow * narrow).astype("f"))
    assert (total, total.dtype) == (BF16(2) + BF16(0.333), BF16)


def test_unknown_weight_format_is_rejected():
    with pytest.raises(MemplanError, match="expected weights to be one of bf16, f16, int8, int4"):
        memplan.compile("tests/models/unet.mlir", weights="int3")
