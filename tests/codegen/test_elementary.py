"""The error bounds that docs/reference/numerics.md states."""

import math
import platform

import numpy as np
import pytest
from support.running import compile_text, format_elementwise

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
EXACT["erfc"] = np.vectorize(math.erfc)
ULPS = {"exp": 1.5, "log": 1.5, "tanh": 7, "erf": 8, "erfc": 8}
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3e38, -3e38], np.float32)
CPUS = [None, "x86-64"] if platform.machine() == "x86_64" else [None]


def compute_ulp_error(name, actual, x):
    """Returns the error of `actual` in ulps of the exact value of the function `name` at `x`.

    Where the exact value is not finite in f32, the error is 0 for a match and infinite otherwise.
    """
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(np.float64))
        rounded = exact.astype(np.float32)
        error = abs(actual - exact) / np.spacing(np.minimum(abs(rounded), np.float32(3e38)))
    is_equal = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    return np.where(
        np.isfinite(rounded), np.nan_to_num(error, nan=np.inf), np.where(is_equal, 0, np.inf)
    )


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("name", EXACT)
def test_error_bound_and_special_values(name, cpu):
    function = compile_text(format_elementwise(f"math.{name}", "f32"), cpu=cpu)
    every_magnitude = np.arange(0, 1 << 32, 40_009, np.int64).astype(np.uint32).view(np.float32)
    middle = np.linspace(-10, 10, 50_001, dtype=np.float32)
    edges = np.linspace(-105, 90, 50_001, dtype=np.float32)
    x = np.concatenate([every_magnitude, middle, edges, SPECIAL])
    actual = function(x)
    assert compute_ulp_error(name, actual, x).max() <= ULPS[name]
    with np.errstate(all="ignore"):
        exact = EXACT[name](SPECIAL.astype(np.float64)).astype(np.float32)
    limits = ~np.isfinite(SPECIAL) | (SPECIAL == 0) | (abs(exact) == 1)
    np.testing.assert_array_equal(actual[-len(SPECIAL) :][limits], exact[limits])
    if name in ("tanh", "erf"):
        assert np.nanmax(abs(actual)) == 1
        assert (abs(actual[abs(x) > 10]) == 1).all()
        np.testing.assert_array_equal(function(-x), -actual)
        assert np.signbit(function(SPECIAL[3:5])).tolist() == [False, True]


@pytest.mark.parametrize("name", EXACT)
def test_scalar_and_vector_results_are_bit_identical(name):
    vector = compile_text(format_elementwise(f"math.{name}", "f32"))
    scalar = compile_text(
        f"func.func @main(%x: f32) -> f32 {{ %y = math.{name} %x : f32 \n return %y : f32 }}"
    )
    x = np.linspace(-104, 12, 256, dtype=np.float32)
    np.testing.assert_array_equal([scalar(value) for value in x], vector(x))


@pytest.mark.skipif(len(CPUS) == 1, reason="only x86 lacks the instructions")
def test_half_conversions_without_hardware_round_as_numpy_does():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    widen = compile_text(format_elementwise("arith.extf", "f16", result="f32"), cpu="x86-64")
    np.testing.assert_array_equal(widen(halves), halves.astype(np.float32))
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float64)
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([finite, ties, ties * (1 + 1e-12), SPECIAL, [65519.9, 65520.0]])
    for element_type, values in (("f64", x), ("f32", x.astype(np.float32))):
        narrow = compile_text(
            format_elementwise("arith.truncf", element_type, result="f16"), cpu="x86-64"
        )
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(narrow(values), values.astype(np.float16))
