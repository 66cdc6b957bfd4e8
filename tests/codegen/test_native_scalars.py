"""Every scalar op, in vector kernels, against the NumPy executor."""

import itertools

import numpy as np
import pytest
from support.running import compile_text

import memplan

FLOAT_UNARY = [
    "arith.negf",
    "math.absf",
    "math.ceil",
    "math.floor",
    "math.round",
    "math.roundeven",
    "math.trunc",
    "math.sqrt",
    "math.rsqrt",
    "math.exp",
    "math.exp2",
    "math.expm1",
    "math.log",
    "math.log2",
    "math.log10",
    "math.log1p",
    "math.sin",
    "math.cos",
    "math.tan",
    "math.asin",
    "math.acos",
    "math.atan",
    "math.sinh",
    "math.cosh",
    "math.tanh",
    "math.asinh",
    "math.acosh",
    "math.atanh",
    "math.cbrt",
    "math.erf",
    "math.erfc",
]
FLOAT_BINARY = [
    "arith.addf",
    "arith.subf",
    "arith.mulf",
    "arith.divf",
    "arith.remf",
    "arith.minimumf",
    "arith.maximumf",
    "arith.minnumf",
    "arith.maxnumf",
    "math.copysign",
    "math.atan2",
    "math.powf",
]
INTEGER_BINARY = [
    "arith.addi",
    "arith.subi",
    "arith.muli",
    "arith.andi",
    "arith.ori",
    "arith.xori",
    "arith.minsi",
    "arith.maxsi",
    "arith.minui",
    "arith.maxui",
]
DIVISIONS = [
    "arith.divsi",
    "arith.divui",
    "arith.remsi",
    "arith.remui",
    "arith.floordivsi",
    "arith.ceildivsi",
    "arith.ceildivui",
]
FLOATS = [np.nan, np.inf, -np.inf, 0.0, 0.5, -0.5, 1.0, -1.5, 2.5, 3.0, -7.25]


def build_program(element_type, lines, size):
    """Returns a function with one elementwise `linalg.generic` for each entry of `lines`. An entry
    is a pair of an op on %a and %b and the type of its last result.
    """
    source, identity_map = f"tensor<{size}x{element_type}>", "affine_map<(i) -> (i)>"
    types = [f"tensor<{size}x{result}>" for _, result in lines]
    ops = [
        f"""%e{n} = tensor.empty() : {types[n]}
        %y{n} = linalg.generic {{indexing_maps = [{identity_map}, {identity_map}, {identity_map}],
            iterator_types = ["parallel"]}} ins(%x, %y : {source}, {source})
            outs(%e{n} : {types[n]}) {{
          ^bb0(%a: {element_type}, %b: {element_type}, %o: {result}):
          {"%low, " * ("extended" in line)}%r = {line}
          linalg.yield %r : {result}
        }} -> {types[n]}"""
        for n, (line, result) in enumerate(lines)
    ]
    names = ", ".join(f"%y{n}" for n in range(len(lines)))
    return "\n".join(
        [
            f"func.func @main(%x: {source}, %y: {source}) -> ({', '.join(types)}) {{",
            *ops,
            f"return {names} : {', '.join(types)} }}",
        ]
    )


def compare_executors(element_type, lines, left, right, rtol=0.0):
    """Checks the graph executor against the debug executor on all pairs from `left` and `right`."""
    x, y = (np.array(side, left.dtype) for side in zip(*itertools.product(left, right)))
    text = build_program(element_type, lines, len(x))
    options = {"disable": ("simplify", "fuse", "layouts", "fold", "in-place", "order", "stream")}
    native, expected = (
        compile_text(text, executor, **options)(x, y) for executor in ("graph", "debug")
    )
    for (line, _), actual, reference in zip(lines, native, expected):
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, reference, rtol=rtol, err_msg=line)
        else:
            np.testing.assert_array_equal(actual, reference, err_msg=line)


@pytest.mark.parametrize(("element_type", "rtol"), [("f16", 2e-3), ("f32", 2e-6), ("f64", 1e-14)])
def test_floats(element_type, rtol):
    lines = [(f"{op} %a : {element_type}", element_type) for op in FLOAT_UNARY]
    lines += [(f"{op} %a, %b : {element_type}", element_type) for op in FLOAT_BINARY]
    lines += [(f"math.fma %a, %b, %a : {element_type}", element_type)]
    lines += [
        (f"math.{op} %a : {element_type}", "i1")
        for op in ("isnan", "isinf", "isfinite", "isnormal")
    ]
    predicates = ("false", "oeq", "olt", "one", "ord", "ugt", "une", "uno", "true")
    lines += [
        (f"arith.cmpf {predicate}, %a, %b : {element_type}", "i1") for predicate in predicates
    ]
    values = np.array(FLOATS, f"f{int(element_type[1:]) // 8}")
    compare_executors(element_type, lines, values, values, rtol)


@pytest.mark.parametrize("width", [8, 32, 64])
def test_integers(width):
    element_type, limits = f"i{width}", np.iinfo(f"i{width // 8}")
    lines = [
        (f"{op} %a, %b : {element_type}", element_type) for op in (*INTEGER_BINARY, *DIVISIONS)
    ]
    lines += [
        (f"math.{op} %a : {element_type}", element_type) for op in ("absi", "ctlz", "cttz", "ctpop")
    ]
    lines += [
        (f"arith.cmpi {predicate}, %a, %b : {element_type}", "i1")
        for predicate in ("eq", "slt", "uge")
    ]
    lines += [(f"arith.mul{sign}i_extended %a, %b : {element_type}", element_type) for sign in "su"]
    lines += [(f"arith.addui_extended %a, %b : {element_type}, i1", "i1")]
    lines += [(f"arith.{sign}itofp %a : {element_type} to f32", "f32") for sign in "su"]
    lines += [
        (f"arith.index_cast{sign} %a : {element_type} to index", "index") for sign in ("", "ui")
    ]
    lines += [(f"arith.trunci %a : {element_type} to i1", "i1")]
    values = np.array([limits.min, -7, -1, 0, 1, 2, 7, limits.max], limits.dtype)
    compare_executors(element_type, lines, values, values[values != 0])
    shifts = [
        (f"{op} %a, %b : {element_type}", element_type)
        for op in ("arith.shli", "arith.shrsi", "arith.shrui")
    ]
    powers = [(f"math.ipowi %a, %b : {element_type}", element_type)]
    compare_executors(
        element_type, shifts + powers, values, np.array([0, 1, 5, width - 1], limits.dtype)
    )


def test_booleans():
    lines = [(f"{op} %a, %b : i1", "i1") for op in INTEGER_BINARY]
    lines += [(f"arith.ext{sign}i %a : i1 to i32", "i32") for sign in "su"]
    lines += [(f"arith.{sign}itofp %a : i1 to f32", "f32") for sign in "su"]
    compare_executors("i1", lines, np.array([False, True]), np.array([False, True]))


def test_division_by_zero_is_an_error_in_any_lane():
    divide = compile_text(build_program("i32", [("arith.divsi %a, %b : i32", "i32")], 37))
    ones = np.ones(37, np.int32)
    np.testing.assert_array_equal(divide(ones, ones), ones)
    with pytest.raises(memplan.MemplanError, match="division by zero"):
        divide(ones, np.arange(36, -1, -1, dtype=np.int32))
