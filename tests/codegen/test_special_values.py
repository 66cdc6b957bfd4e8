"""Tests of folded and native floating-point ops against the C library, on special values."""

import ctypes
import ctypes.util
import itertools

import numpy as np
import pytest
from board.scalar_cases import ROUNDED_UNARY, Case, compare_elements, get_dtype
from support.running import compile_text

LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
SAME_NAME = [name for name in ROUNDED_UNARY.split() if name != "rsqrt"]
# Each op's function in C, its count of operands, and the ulps by which it may differ.
LIBM_FUNCTIONS = {
    **{f"math.{name}": (name, 1, 8) for name in SAME_NAME},
    **{f"math.{name}": (name, 1, 0) for name in ("ceil", "floor", "round", "trunc", "sqrt")},
    "math.absf": ("fabs", 1, 0),
    "math.roundeven": ("rint", 1, 0),
    "math.copysign": ("copysign", 2, 0),
    "arith.remf": ("fmod", 2, 0),
    "math.atan2": ("atan2", 2, 4),
    "math.powf": ("pow", 2, 2),
    "math.fma": ("fma", 3, 0),
}
EXPONENTS = (-1.0, -0.5, 0.0, -0.0, 0.5, 1.0, 2.0, 3.0, 4.0)
every_float_type = pytest.mark.parametrize("element_type", ["f16", "f32", "f64"])


def create_special_values(element_type):
    limits = np.finfo(get_dtype(element_type))
    values = [np.inf, 0.0, 0.5, 1.0, 2.0, 2.5, 0.1, 1 + limits.eps, limits.max]
    values = np.array([*values, limits.smallest_subnormal], limits.dtype)
    return np.concatenate([values, -values, np.array([np.nan], limits.dtype)])


def call_libm(name, *operands):
    real, suffix = (ctypes.c_float, "f") if operands[0].itemsize == 4 else (ctypes.c_double, "")
    function = ctypes.CFUNCTYPE(real, *[real] * len(operands))((name + suffix, LIBM))
    with np.errstate(over="ignore"):
        results = [function(*row) for row in zip(*np.broadcast_arrays(*operands))]
        return np.array(results).astype(operands[0].dtype)


def check_cases(element_type, operands, expected):
    """Runs each case of `expected` on arguments, and on params, which are folded."""
    tensor = f"tensor<{len(operands[0])}x{element_type}>"
    lines = [
        case.code.replace("%r", f"%r{n}").replace("%k", f"%k{n}") for n, case in enumerate(expected)
    ]
    results = ", ".join([tensor] * len(lines))
    text = (
        f"func.func @main({', '.join(f'%{name}: {tensor}' for name in 'abc')}) -> ({results}) {{\n"
        + "\n".join(lines).replace("TYPE", tensor)
        + f"\nreturn {', '.join(f'%r{n}' for n in range(len(lines)))} : {results} }}"
    )
    results_by_mode = {
        "native": compile_text(text)(*operands),
        "debug": compile_text(text, "debug")(*operands),
        "folded": compile_text(text, params=dict(enumerate(operands)))(),
    }
    mismatches = [
        f"{mode}: {case.code} on {[operand[~matches][:3] for operand in operands]}: "
        f"{actual[~matches][:3]}"
        for mode, results in results_by_mode.items()
        for (case, reference), actual in zip(expected.items(), results)
        if not (matches := compare_elements(case, actual, reference)).all()
    ]
    assert mismatches == []


@every_float_type
def test_each_op_matches_libm(element_type):
    a, b = (
        np.array(side)
        for side in zip(*itertools.product(create_special_values(element_type), repeat=2))
    )
    with np.errstate(all="ignore"):
        operands = (
            a,
            b,
            np.where(np.isfinite(a * b), -(a * b), -a),
        )  # only a fused multiply-add keeps the product's rounding error
    expected = {
        Case(
            f"%r = {op} {', '.join(['%a', '%b', '%c'][:count])} : TYPE", element_type, ulps
        ): call_libm(name, *operands[:count])
        for op, (name, count, ulps) in LIBM_FUNCTIONS.items()
    }
    for value in (*EXPONENTS, 8.0):
        k, constant = a.dtype.type(value), f"%k = arith.constant dense<{value}> : TYPE\n"
        expected[Case(f"{constant}%r = math.powf %a, %k : TYPE", element_type, 2)] = call_libm(
            "pow", a, k
        )
        expected[Case(f"{constant}%r = math.powf %k, %a : TYPE", element_type, 2)] = call_libm(
            "pow", k, a
        )
    check_cases(element_type, operands, expected)


@pytest.mark.parametrize("options", [{}, {"executor": "debug"}, {"params": True}], ids=str)
def test_a_constant_exponent_in_a_body(options):
    x = create_special_values("f32")
    for op, exponent, element_type in [
        *(("powf", value, "f32") for value in (0.5, -1.0)),
        *(("fpowi", value, "i64") for value in (3, -1, 2**60 + 1)),
    ]:
        text = f"""func.func @main(%x: tensor<21xf32>) -> tensor<21xf32> {{
          %k = arith.constant {exponent} : {element_type}
          %y = linalg.map ins(%x : tensor<21xf32>) outs(%x : tensor<21xf32>) (%a: f32, %o: f32) {{
            %r = math.{op} %a, %k : f32{", i64" * (op == "fpowi")}
            linalg.yield %r : f32
          }}
          return %y : tensor<21xf32>
        }}"""
        actual = (
            compile_text(text, params={0: x})()
            if "params" in options
            else compile_text(text, **options)(x)
        )
        reference = call_libm("pow", x, np.float32(exponent))
        reference = (
            np.copysign(reference, x) if op == "fpowi" else reference
        )  # each exponent is odd
        assert compare_elements(Case("", "f32", 2), actual, reference).all(), exponent


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        ("%z = arith.constant -0.0 : f32", -(2**31)),
        ("%m = arith.constant -3.0 : f32\n%z = arith.mulf %zero, %m : f32", -(2**31)),
        ("%m = arith.constant -3.0 : f32\n%z = arith.divf %zero, %m : f32", -(2**31)),
        ("%m = arith.constant -0.0 : f32\n%z = arith.addf %zero, %m : f32", 0),
    ],
)
def test_shape_passes_preserve_the_sign_of_zero(ops, expected):
    text = f"""func.func @main(%n: i32) -> i32 {{
      %zero = arith.constant 0.0 : f32
      {ops}
      %bits = arith.bitcast %z : f32 to i32
      %r = arith.addi %bits, %n : i32
      %s = arith.subi %r, %n : i32
      return %s : i32
    }}"""
    assert compile_text(text)(5) == expected
