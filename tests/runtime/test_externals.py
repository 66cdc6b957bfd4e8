"""Declared functions bound to Python callables and to C function pointers."""

import ctypes
import ctypes.util
import math
import pickle

import numpy as np
import pytest
from support.running import compile_text, every_executor, generate_floats

from memplan import MemplanError

COSINE = """
func.func private @f(f64) -> f64
func.func @main(%x: f64) -> f64 {
  %y = func.call @f(%x) : (f64) -> f64
  return %y : f64
}"""
ON_TENSORS = """
func.func private @f(tensor<?xf32>, i32) -> (tensor<?xf32>, i1)
func.func @main(%x: tensor<?xf32>, %k: i32) -> (tensor<?xf32>, i1) {
  %y, %flag = func.call @f(%x, %k) : (tensor<?xf32>, i32) -> (tensor<?xf32>, i1)
  %z = linalg.add ins(%y, %y : tensor<?xf32>, tensor<?xf32>)
      outs(%y : tensor<?xf32>) -> tensor<?xf32>
  return %z, %flag : tensor<?xf32>, i1
}"""
ON_MEMREFS = """
func.func private @f(memref<?xf32>, f32)
func.func @main(%x: memref<?xf32>, %v: f32) {
  func.call @f(%x, %v) : (memref<?xf32>, f32) -> ()
  return
}"""
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


@every_executor
def test_scalars_in_python_and_in_c(executor):
    for function in (math.cos, LIBM.cos, ctypes.cast(LIBM.cos, ctypes.c_void_p).value):
        assert compile_text(COSINE, executor, externals={"f": function}, cache=True)(
            0.5
        ) == math.cos(0.5)


@every_executor
def test_python_external_receives_and_returns_arrays(executor):
    run = compile_text(ON_TENSORS, executor, externals={"f": lambda x, k: (x[::k], k > 1)})
    x = generate_floats(7)
    doubled, flag = run(x, 2)
    np.testing.assert_array_equal(doubled, 2 * generate_floats(7)[::2])
    np.testing.assert_array_equal(x, generate_floats(7))
    assert flag


@every_executor
def test_python_and_c_externals_write_to_a_memref(executor):
    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_float), ctypes.c_ssize_t, ctypes.c_float)
    def fill(pointer, size, value):
        np.ctypeslib.as_array(pointer, (size,)).fill(value)

    for function in (fill, np.ndarray.fill):
        x = generate_floats(5)
        compile_text(ON_MEMREFS, executor, externals={"f": function})(x, 3.0)
        assert x.tolist() == [3.0] * 5


@every_executor
def test_an_exception_reaches_the_caller_and_a_wrong_result_is_refused(executor):
    return_values = iter(
        [None, (np.zeros(2), True), (generate_floats(2),), (generate_floats(2), True)]
    )
    run = compile_text(
        ON_TENSORS, executor, externals={"f": lambda x, k: (1 // k, next(return_values))[1]}
    )
    with pytest.raises(ZeroDivisionError):
        run(generate_floats(2), 0)
    for _ in range(3):
        with pytest.raises(MemplanError, match="external @f"):
            run(generate_floats(2), 1)
    assert run(generate_floats(2), 1)[1]


@pytest.mark.parametrize(
    ("externals", "message"),
    [
        ({}, "@f is declared and called, but not bound"),
        ({"f": "cos"}, "callables"),
        ({"f": 0}, "callables"),
        ({"f": ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(abs)}, r"take \(double\)"),
    ],
)
def test_bad_bindings(externals, message):
    with pytest.raises(MemplanError, match=message):
        compile_text(COSINE, externals=externals)


def test_c_pointer_external_cannot_be_pickled():
    assert pickle.loads(pickle.dumps(compile_text(COSINE, externals={"f": math.cos})))(0) == 1
    with pytest.raises(MemplanError, match="C pointer"):
        pickle.dumps(compile_text(COSINE, externals={"f": LIBM.cos}))


@every_executor
def test_f16_is_passed_to_c_as_uint16_bits(executor):
    negated = ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_uint16)(lambda bits: bits ^ 0x8000)
    assert (
        compile_text(COSINE.replace("f64", "f16"), executor, externals={"f": negated})(2.5) == -2.5
    )
