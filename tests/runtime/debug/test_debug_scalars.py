"""The scalar ops of the debug executor, against upstream MLIR."""

from itertools import product

import numpy as np
import pytest
from support import upstream

import memplan
from memplan.runtime.debug import interpret

DTYPES = {"i1": bool, "i8": np.int8, "i64": np.int64, "f32": np.float32, "f64": np.float64}
FLOATS = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3.25, 100.0, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 5, -7, 100, 127, -127]


def compare_with_upstream(cases, source, columns):
    """Checks the debug executor against upstream MLIR on the Cartesian product of `columns`. Each
    of `cases` is an op on %a and %b, and its result type.
    """
    inputs = [np.array(column).astype(DTYPES[source]) for column in zip(*product(*columns))]
    buffer = f"memref<{len(inputs[0])}x{{}}>".format
    types = [source, source, *(result for _, result in cases)]
    signature = ", ".join(f"%m{index}: {buffer(type)}" for index, type in enumerate(types))
    generics = "".join(
        f"""
        linalg.generic {{indexing_maps = [#m, #m, #m], iterator_types = ["parallel"]}}
            ins(%m0, %m1 : {buffer(source)}, {buffer(source)}) outs(%m{index} : {buffer(result)}) {{
        ^bb0(%a: {source}, %b: {source}, %old: {result}):
          {op if "%r" in op else f"%r = {op}"}
          linalg.yield %r : {result}
        }}"""
        for index, (op, result) in enumerate(cases, 2)
    )
    text = f"#m = affine_map<(i) -> (i)>\nfunc.func @main({signature}) {{ {generics}\nreturn }}"
    debug_results, upstream_results = (
        [np.zeros(len(inputs[0]), DTYPES[t]) for t in types[2:]] for _ in range(2)
    )
    interpret(memplan.parse(text), "main", [*inputs, *debug_results])
    upstream.Program(text)(*inputs, *upstream_results)
    for (op, result), actual, expected in zip(cases, debug_results, upstream_results):
        if result[0] == "i":
            np.testing.assert_array_equal(actual, expected, err_msg=op)
            continue
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=op)
        # Upstream computes two of these through `exp` and `log`, which loses a zero's sign.
        if not any(name in op for name in ("numf", "expm1", "log1p")):
            assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all(), op


@pytest.mark.parametrize("t", ["f32", "f64"])
def test_float_ops(t):
    binary = "addf subf mulf divf remf maximumf minimumf maxnumf minnumf"
    unary = (
        "absf acos acosh asin asinh atan atanh cbrt ceil cos cosh erf exp exp2 expm1 floor log "
        "log10 log1p log2 round roundeven rsqrt sin sinh sqrt tan tanh trunc"
    )
    predicates = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true"
    cases = [(f"arith.{name} %a, %b : {t}", t) for name in binary.split()]
    cases += [(f"math.{name} %a, %b : {t}", t) for name in ("atan2", "copysign", "powf")]
    cases += [(f"math.{name} %a : {t}", t) for name in unary.split()]
    cases += [(f"arith.cmpf {name}, %a, %b : {t}", "i1") for name in predicates.split()]
    cases += [(f"math.fma %a, %b, %a : {t}", t), (f"arith.negf %a : {t}", t)]
    compare_with_upstream(cases, t, [FLOATS, FLOATS])


@pytest.mark.parametrize("t", ["i1", "i8", "i64"])
def test_integer_ops(t):
    binary = "addi subi muli andi ori xori maxsi minsi maxui minui"
    predicates = "eq ne slt sle sgt sge ult ule ugt uge"
    cases = [(f"arith.{name} %a, %b : {t}", t) for name in binary.split()]
    cases += [(f"arith.cmpi {name}, %a, %b : {t}", "i1") for name in predicates.split()]
    cases += [(f"math.{name} %a : {t}", t) for name in ("absi", "ctlz", "cttz", "ctpop")]
    cases += [(f"arith.{name} %a : {t} to f32", "f32") for name in ("sitofp", "uitofp")]
    cases += [(f"%l, %r = arith.{n}_extended %a, %b : {t}", t) for n in ("mului", "mulsi")]
    cases += [(f"%l, %r = arith.{n}ui_extended %a, %b : {t}, i1", "i1") for n in ("add", "sub")]
    if t != "i64":
        cases += [(f"arith.{name} %a : {t} to i64", "i64") for name in ("extsi", "extui")]
    if t != "i1":
        cases += [(f"arith.trunci %a : {t} to i1", "i1")]
    compare_with_upstream(cases, t, [INTEGERS, INTEGERS])


@pytest.mark.parametrize("t", ["i8", "i64"])
def test_divisions_and_shifts(t):
    divisions = "divsi divui floordivsi ceildivsi ceildivui remsi remui"
    cases = [(f"arith.{name} %a, %b : {t}", t) for name in divisions.split()]
    compare_with_upstream([*cases, (f"math.ipowi %b, %a : {t}", t)], t, [INTEGERS, INTEGERS[1:]])
    shifts = [(f"arith.{name} %a, %b : {t}", t) for name in ("shli", "shrsi", "shrui")]
    compare_with_upstream(shifts, t, [INTEGERS, [0, 1, 7]])


def test_flushing_keeps_the_sign():
    text = """func.func @main(%a: f32) -> f32 {
      %r = arith.flush_denormals %a : f32
      return %r : f32
    }"""
    flushed = [interpret(memplan.parse(text), "main", [x])[0] for x in (1e-40, -1e-40, 0.5, np.inf)]
    assert list(map(str, flushed)) == ["0.0", "-0.0", "0.5", "inf"]
