import numpy as np
import pytest
from xdsl.context import Context

import memplan
from memplan.passes import LowerTmTensor
from memplan.runtime.debug import interpret

RANDOM = np.random.default_rng(0)
ELEMENT_TYPES = {"float32": "f32", "int64": "i64", "bool": "i1"}


def sample_normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


@pytest.fixture(params=["static", "dynamic"])
def run(request):
    """Returns a function that runs one op both interpreted and compiled, and compares results."""

    def format_type(array):
        sizes = ["?" if request.param == "dynamic" else size for size in array.shape]
        return f"tensor<{''.join(f'{size}x' for size in sizes)}{ELEMENT_TYPES[array.dtype.name]}>"

    def run_op(op_prefix, inputs, outputs, body=""):
        arrays = [*inputs, *outputs]
        names, types = [f"%a{n}" for n in range(len(arrays))], [*map(format_type, arrays)]
        ins, outs = (
            f"{', '.join(names[operand_slice])} : {', '.join(types[operand_slice])}"
            for operand_slice in (slice(len(inputs)), slice(len(inputs), None))
        )
        results = ", ".join(types[len(inputs) :])
        module = memplan.parse(f"""
            func.func @main({", ".join(map("{}: {}".format, names, types))}) -> ({results}) {{
              %r:{len(outputs)} = {op_prefix} {f"ins({ins})" * bool(inputs)} outs({outs}) {body}
                -> {results}
              return {", ".join(f"%r#{n}" for n in range(len(outputs)))} : {results}
            }}""")
        native = memplan.compile(memplan.parse(str(module)), cache=False)(*arrays)
        LowerTmTensor().apply(Context(), module)
        interpreted = interpret(memplan.parse(str(module)), "main", arrays)
        for expected, actual in zip(interpreted, native if len(outputs) > 1 else [native]):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
        return interpreted

    return run_op


# Subtraction shows the order of the arguments.
DIFFERENCE = "{ ^bb0(%a: f32, %b: f32): %c = arith.subf %a, %b : f32 tm_tensor.yield %c : f32 }"


@pytest.mark.parametrize(("shape", "axis"), [((5,), 0), ((2, 4, 3), 1)])
def test_inclusive_scan(run, shape, axis):
    terms = sample_normal(*shape)
    outputs = [sample_normal(*shape), np.asarray(sample_normal(*shape).take(0, axis))]
    op_prefix = f"tm_tensor.scan dimension({axis}) inclusive(true)"
    totals, last = run(op_prefix, [terms], outputs, DIFFERENCE)
    np.testing.assert_array_equal(totals, np.subtract.accumulate(terms, axis))
    np.testing.assert_array_equal(last, totals.take(-1, axis))


def test_exclusive_scan_starts_from_the_accumulator(run):
    terms, initial = sample_normal(4, 3), sample_normal(3)
    op_prefix = "tm_tensor.scan dimension(0) inclusive(false)"
    totals, _ = run(op_prefix, [terms], [sample_normal(4, 3), initial], DIFFERENCE)
    np.testing.assert_array_equal(totals, np.subtract.accumulate([initial, *terms[:-1]]))


@pytest.mark.parametrize("width", [None, 2])
def test_scatter_applies_repeated_indices_in_order(run, width):
    original, indices = sample_normal(3, 5), np.array([[1, 2], [3, 0], [1, 2], [0, 2]])
    updates = sample_normal(4, width) if width else sample_normal(4)
    op_prefix = "tm_tensor.scatter {dimension_map = array<i64: 1, 0>} unique_indices(false)"
    (result,) = run(op_prefix, [updates, indices], [original], DIFFERENCE)
    for (column, row), update in zip(indices, updates):
        window = original[row, column : column + (width or 1)]
        window[:] = update - window
    np.testing.assert_array_equal(result, original)


@pytest.mark.parametrize("length", [1, 11])
def test_sort_is_stable(run, length):
    keys = sample_normal(length, 2).round()
    body = """{ ^bb0(%a: f32, %b: f32, %i: i64, %j: i64):
        %c = arith.cmpf ole, %a, %b : f32 tm_tensor.yield %c : i1 }"""
    values, order = run("tm_tensor.sort dimension(0)", [], [keys, np.indices(keys.shape)[0]], body)
    np.testing.assert_array_equal(values, np.sort(keys, 0))
    np.testing.assert_array_equal(order, np.argsort(keys, 0, stable=True))


@pytest.mark.parametrize("mask", ["none", "bool", "added"])
def test_attention(run, mask):
    query, key, value = sample_normal(2, 3, 4), sample_normal(2, 5, 4), sample_normal(2, 5, 6)
    bias = sample_normal(2, 3, 5) * (mask == "added")
    allowed = (sample_normal(2, 3, 5) > -1) & (np.arange(3) > 0)[:, None] | (mask != "bool")
    masks = {"none": [], "bool": [allowed], "added": [bias]}[mask]
    attributes, scale = ("{scale = 0.3}", 0.3) if mask == "added" else ("", 0.5)
    (result,) = run(
        f"tm_tensor.attention {attributes}", [query, key, value, *masks], [sample_normal(2, 3, 6)]
    )
    weights = np.exp(query @ key.mT * scale + bias) * allowed
    expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ value
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_softmax(run):
    scores = sample_normal(3, 4) + 500
    (result,) = run("linalg.softmax dimension(0)", [scores], [sample_normal(3, 4)])
    weights = np.exp(scores.astype(np.float64))
    np.testing.assert_allclose(result, weights / weights.sum(0), rtol=1e-5)
