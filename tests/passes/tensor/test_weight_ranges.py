"""Checks that scale folding and narrowing keep weights in their type's range, or raise an error."""

import numpy as np
import pytest
from support.onnx_text import parse_model
from support.running import generate_floats

import memplan
from memplan import MemplanError

PRODUCT = "g (float[2,64] x) => (float[2,96] y) { y = MatMul(x, w) }"
SCALED_PRODUCT = "g (float[2,64] x) => (float[2,96] y) { p = MatMul(x, w)  y = %s(p, scale) }"
RELATIVE_ERRORS = {None: 1e-5, "f16": 1e-3, "bf16": 1e-2, "int8": 2e-2, "int4": 0.3}
X, WEIGHTS = generate_floats(2, 64), generate_floats(64, 96, seed=1)


def assert_close(actual, expected, form):
    np.testing.assert_allclose(actual, expected, atol=RELATIVE_ERRORS[form] * abs(expected).max())


@pytest.mark.parametrize("form", RELATIVE_ERRORS)
def test_each_channel_keeps_its_precision_under_a_folded_scale(form):
    scale = np.logspace(-30, 30, 96, dtype="f")
    source = parse_model(SCALED_PRODUCT % "Mul", w=WEIGHTS, scale=scale)
    assert_close(memplan.compile(source, weights=form)(X) / scale, X @ WEIGHTS, form)


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_scaled_f16_weights_take_two_bytes_and_one_scale_per_channel(scale):
    source = parse_model(SCALED_PRODUCT % "Mul", w=WEIGHTS, scale=np.float32(scale))
    executable = memplan.compile(source, weights="f16")
    assert_close(executable(X) / scale, X @ WEIGHTS, "f16")
    assert executable.plan.weight_bytes == 2 * WEIGHTS.size + 4 * 96


def test_batch_norm_compensates_for_channels_outside_the_range_of_f16():
    channel_scales = np.logspace(-12, 12, 96, dtype="f")
    x, weights = generate_floats(1, 8, 3, 3), generate_floats(96, 8, 3, 3, seed=1)
    source = parse_model(
        """g (float[1,8,3,3] x) => (float[1,96,1,1] y) {
            c = Conv(x, w)
            y = BatchNormalization<epsilon = 0.0>(c, gamma, zeros, zeros, variance)
        }""",
        w=weights * channel_scales[:, None, None, None],
        gamma=channel_scales[::-1].copy(),
        zeros=np.zeros(96, "f"),
        variance=channel_scales**2,
    )
    actual = memplan.compile(source, weights="f16")(x).ravel() / channel_scales[::-1]
    assert_close(actual, weights.reshape(96, -1) @ x.ravel(), "f16")


@pytest.mark.parametrize(("operator", "scale"), [("Mul", 1e25), ("Mul", 1e-25), ("Div", 0.0)])
def test_extreme_constant_is_not_folded_into_f32_weights(operator, scale):
    scale = np.float32(scale)
    x, weights = X / (scale or 1), WEIGHTS * (scale or 1)
    with np.errstate(divide="ignore"):
        expected = x @ weights * scale if operator == "Mul" else x @ weights / scale
    actual = memplan.compile(parse_model(SCALED_PRODUCT % operator, w=weights, scale=scale))(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_overflow_from_param_scale_is_rejected():
    scale = np.linspace(1e25, 2e25, 96, dtype="f")
    source = parse_model(SCALED_PRODUCT % "Mul", w=WEIGHTS * np.float32(1e25), scale=scale)
    with pytest.raises(MemplanError, match="expected finite weights after folding"):
        memplan.compile(source)
    actual = memplan.compile(source, disable=("fuse",))(X * np.float32(1e-25))
    assert_close(actual / scale, X @ WEIGHTS, None)


@pytest.mark.parametrize(
    ("form", "largest"),
    [
        ("f16", 65520.0),
        ("f16", 1e-6),
        ("bf16", 3.4e38),
        ("bf16", 1e-40),
        ("int8", 3.4e38),
        ("int8", 1e-38),
        ("int4", 1e-39),
    ],
)
def test_out_of_range_matrix_is_rejected(form, largest):
    weights = WEIGHTS / abs(WEIGHTS).max() * np.float32(largest)
    with pytest.raises(MemplanError, match=f"largest magnitude in a matrix of {form} weights"):
        memplan.compile(parse_model(PRODUCT, w=weights), weights=form)


def test_largest_f16_zero_and_infinite_weights_are_accepted():
    weights, ones = np.zeros((64, 96), "f"), np.ones((2, 64), "f")
    weights[0, 0] = np.inf
    for weights[1, 1] in 0, 65504:
        actual = memplan.compile(parse_model(PRODUCT, w=weights), weights="f16")(ones)
        np.testing.assert_array_equal(actual, ones @ weights)
