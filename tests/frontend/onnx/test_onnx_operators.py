"""Tests of ONNX operators against ONNX's node tests and against other runtimes."""

import numpy as np
import onnx
import pytest
from onnx.backend.base import Backend
from support import onnx_cases, onnx_models
from support.onnx_runtimes import compute_expected, run_onnx_runtime
from support.onnx_text import RANDOM, parse_model, sample_normal

import memplan
from memplan import MemplanError, onnx_backend

SHARD_COUNT = 4
UNSUPPORTED_CASES = ("test_image_decoder", "test_dequantizepacked", "test_training_dropout")
UNSUPPORTED_CASES += (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)


@pytest.mark.parametrize("shard", range(SHARD_COUNT))
def test_a_sample_of_the_node_tests(shard):
    cases = onnx_cases.collect_node_cases()
    for index in np.random.default_rng(0).permutation(len(cases))[:240][shard::SHARD_COUNT]:
        case = cases[index]
        verdict, detail = onnx_cases.run_case(case, "debug" if index % 3 else "graph")
        may_refuse = not onnx_cases.is_basic_case(case) or case.name.startswith(UNSUPPORTED_CASES)
        assert verdict in ("right", "random", *["refused"] * may_refuse), f"{case.name}: {detail}"


@pytest.mark.parametrize(("first", "executor"), [(0, "graph"), (40, "debug"), (80, "vm")])
def test_generated_models(first, executor):
    outcomes = onnx_models.collect_outcomes(first, first + 40, executor)
    assert {
        seed: verdict
        for seed, verdict in outcomes.items()
        if verdict not in ("right", "unanswered")
    } == {}
    assert list(outcomes.values()).count("right") >= 36


def test_a_window_that_exceeds_its_input_at_run_time_can_be_streamed():
    model = parse_model("""net (double[3, 7, 1] x, int64 length) => (double[] y)
    <int64 step = {2}> { frames = STFT<onesided = 0>(x, step, "", length) y = Atan(frames) }""")
    x = np.random.default_rng(0).normal(size=(3, 7, 1))
    streamed, unstreamed = (
        memplan.compile(model, cache=False, disable=d) for d in ((), ("stream",))
    )
    for length in 4, 9:
        np.testing.assert_allclose(streamed(x, np.array(length)), unstreamed(x, np.array(length)))


def test_backend_recompiles_when_an_axes_input_changes():
    model = parse_model("net (float[2, 3] x, int64[1] n) => (float[] y) { y = ReduceMax(x, n) }")
    prepared, x = onnx_backend.prepare(model, executor="debug"), sample_normal(2, 3)
    for axis in 0, 1, 0:
        actual = prepared.run({"x": x, "n": np.array([axis])})["y"]
        np.testing.assert_array_equal(actual, x.max(axis, keepdims=True))
    with pytest.raises(MemplanError, match="expected one array for each of the inputs x, n"):
        prepared.run([x])


def test_the_backend_runs_a_node_on_the_cpu_only():
    assert issubclass(onnx_backend.Backend, Backend)
    assert not onnx_backend.supports_device("CUDA")
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    (y,) = onnx_backend.run_node(node, [np.uint8([7, 250]), np.uint8(200)])
    np.testing.assert_array_equal(y, np.uint8([7, 200]), strict=True)


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(x, s, z, x, t, z, t, z)",
        "QLinearMul(x, s, z, x, t, z, s, z)",
        "QLinearSigmoid(x, s, z, t, z)",
        "QLinearLeakyRelu<alpha = 0.2>(x, s, z, t, z)",
        "QLinearSoftmax<opset = 13, axis = 1>(x, s, z, share, none)",
        "QLinearGlobalAveragePool<channels_last = 1>(x, s, z, t, z)",
        "QLinearAveragePool<kernel_shape = [2, 2], pads = [1, 0, 0, 1]>(x, s, z, t, z)",
        "QLinearConcat<axis = 2>(t, z, x, s, z, x, t, z)",
        "QLinearWhere(big, x, s, z, x, t, z, s, z)",
        "QGemm<transB = 1, alpha = 0.5>(rows, s, z, w, t, zero, bias, s, z)",
    ],
)
def test_onnx_runtime_quantized_operators(node):
    text = f"""net (uint8[2, 3, 4, 4] x) => (uint8[] y)
        <float s = {{0.03}}, float t = {{0.02}}, float share = {{0.00390625}}, uint8 z = {{120}},
         uint8 none = {{0}}, int8 zero = {{0}}, int32[2] bias = {{40, -900}}> {{
        rows = Flatten<axis = 3>(x) big = Greater(x, z) y = com.microsoft.{node}
    }}"""
    model = parse_model(text, w=RANDOM.integers(-60, 60, (2, 4), np.int8))
    x = RANDOM.integers(0, 256, (2, 3, 4, 4), np.uint8)
    (expected,) = run_onnx_runtime(model, {"x": x})
    actual = memplan.compile(model, executor="debug")(x)
    assert onnx_models.describe_difference([actual], [expected], is_rounded=True) is None


RANDOM_MODEL = """net (float[n] x) => (float[n] u, float[n] v, float[n] g, float[n] b,
    int32[1, 9000] m, float[3, 4] rows) <float[1, 3] logits = {0, 1, 2}, int64 three = {3}> {
    u = RandomUniformLike<low = 2.0, high = 4.0>(x)
    v = RandomUniformLike<low = 2.0, high = 4.0>(x)
    g = RandomNormalLike<mean = 1.0, scale = 3.0, seed = 7.0>(x)
    b = Bernoulli(x)
    m = Multinomial<sample_size = 9000>(logits)
    rows = Loop(three, "") <body = step (int64 i, bool c) => (bool d, float[4] r) {
        d = Identity(c) r = RandomUniform<shape = [4]>()
    }>
}"""


def test_random_operators_have_their_distributions():
    u, v, g, b, m, rows = memplan.compile(parse_model(RANDOM_MODEL))(np.full(40_000, 0.2, "f"))
    assert 2 <= u.min() < 2.01 and 3.99 < u.max() <= 4
    assert abs(np.corrcoef(u, v)[0, 1]) < 0.02 and abs(np.corrcoef(u[1:], u[:-1])[0, 1]) < 0.02
    np.testing.assert_allclose([u.mean(), g.mean(), g.std(), b.mean()], [3, 1, 3, 0.2], rtol=0.05)
    np.testing.assert_allclose((abs(g - 1) < 3).mean(), 0.6827, atol=0.01)
    np.testing.assert_allclose(np.bincount(m[0]) / 9000, [0.090, 0.245, 0.665], atol=0.02)
    assert len(set(rows.flat)) == rows.size


def test_random_values_differ_per_call_and_match_across_executors():
    x, calls = np.full(5, 0.5, "f"), []
    for executor in "graph", "vm", "debug":
        executable = memplan.compile(parse_model(RANDOM_MODEL), executor=executor)
        calls.append([executable(x)[0].tolist() for _ in range(2)])
    assert calls[0] == calls[1] == calls[2]
    assert calls[0][0] != calls[0][1]


def test_loops_and_branches_are_planned():
    text = """net (float[50, 64] steps, bool c) => (float[64] y) {
        last = Scan(start, steps) <num_scan_inputs = 1,
            body = step (float[64] h, float[64] x) => (float[64] n) {
                a = Softmax(h) b = Add(a, x) n = Tanh(b)
            }>
        y = If(c) <then_branch = t () => (float[64] p) { p = Softmax(last) },
                   else_branch = e () => (float[64] q) { q = Neg(last) }>
    }"""
    model, feeds = (
        parse_model(text, start=sample_normal(64)),
        {"steps": sample_normal(50, 64), "c": np.array(True)},
    )
    executable = memplan.compile(model)
    assert not executable.plan.unplanned and executable.arena_bytes < 1024
    expected = compute_expected(model, feeds)[0]
    np.testing.assert_allclose(executable(*feeds.values()), expected, rtol=1e-4)


@pytest.mark.parametrize("executor", ["graph", "vm", "debug"])
def test_data_dependent_sizes_are_planned_in_a_later_stage(executor):
    text = """net (float[4] durations) => (float[?, 8] y) <float zero = {0}, float one = {1}> {
        total = ReduceSum<keepdims = 0>(durations)
        times = Range(zero, total, one)
        column = Flatten<axis = 1>(times)
        a = MatMul(column, first) b = Softmax<axis = 0>(a) c = MatMul(b, w)
        d = Softmax<axis = 0>(c) e = MatMul(d, w) f = Softmax<axis = 0>(e) y = MatMul(f, w)
    }"""
    model = parse_model(text, first=sample_normal(1, 8), w=sample_normal(8, 8))
    executable = memplan.compile(model, executor=executor)
    assert [buffer.name for buffer in executable.plan.unplanned if not buffer.is_result] == [
        "a stage"
    ]
    for durations in np.float32([1, 2, 0, 2]), np.float32([100, 200, 300, 400]):
        expected = compute_expected(model, {"durations": durations})[0]
        np.testing.assert_allclose(executable(durations), expected, rtol=1e-3, atol=1e-6)
    if executor == "vm":  # two of the temporaries at a time, and the result
        assert executable.profile(durations).peak_bytes < 3.2 * expected.nbytes


def test_pass_that_cannot_be_validated_is_skipped(caplog):
    """The validator's search changes one size at a time by a small amount, so it finds no input
    shape that satisfies this Reshape.
    """
    text = """net (float[a, b] x) => (float[977, 1031] y)
        <int64[2] shape = {977, 1031}, int64[4] pads = {1, 1, 1, 1}> {
        p = Pad(x, pads) q = Softmax(p) r = Reshape(q, shape) y = Softmax(r)
    }"""
    model, x = parse_model(text), sample_normal(1029, 975)
    actual = memplan.compile(model, cache=False)(x)
    assert "is left out: the validator found no sizes" in caplog.text
    np.testing.assert_allclose(actual, compute_expected(model, {"x": x})[0], rtol=1e-4)
