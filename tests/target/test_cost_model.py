"""Tests of the target's inner kernels and of the cost model's choices among them."""

import numpy as np
import pytest

import memplan
from memplan.codegen import backend
from memplan.codegen.machine import resolve_target
from memplan.target import Scalar, Target
from memplan.target.cost_model import (
    VectorLoop,
    choose_dot_product,
    choose_vector_loop,
)

I8, I32, F32 = Scalar(False, 1), Scalar(False, 4), Scalar(True, 4)


def test_lane_count_depends_on_accumulator_type():
    assert [Target().build_inner_kernel(scalar).lanes for scalar in (I8, I32)] == [32, 8]
    assert Target(vector_bytes=4).build_inner_kernel(I8).lanes == 1
    helium = Target(vector_bytes=4, integer_unit="helium")
    assert [helium.build_inner_kernel(scalar).lanes for scalar in (I8, I32, F32)] == [16, 4, 1]


def test_dot_product_requires_narrow_operands_and_long_reduction():
    helium = Target(vector_bytes=4, integer_unit="helium")
    assert [choose_dot_product(helium, 1, length, 64).span for length in (64, 8)] == [16, 8]
    assert choose_dot_product(helium, 1, 4, 64) is choose_dot_product(helium, 2, 64, 64) is None
    assert choose_dot_product(Target(integer_unit="avx2"), 2, 64, 64).instruction == "pmaddwd"


def test_vector_loop_choice_accounts_for_lane_utilization():
    kernel = Target().build_inner_kernel(F32)
    assert choose_vector_loop(kernel, {0: VectorLoop(3, 100), 1: VectorLoop(16, 150)}) == 1
    assert choose_vector_loop(kernel, {0: VectorLoop(8, 100), 1: VectorLoop(16, 150)}) == 0


@pytest.mark.parametrize(
    ("op", "reference", "lanes_per_word"), [("addi", np.add, 4), ("muli", np.multiply, 1)]
)
def test_i8_lanes_fill_register_unless_body_widens(monkeypatch, op, reference, lanes_per_word):
    texts, emit = [], backend.compile_modules
    monkeypatch.setattr(
        backend, "compile_modules", lambda ir, *arguments: texts.extend(ir) or emit(ir, *arguments)
    )
    tensor_type = "tensor<301xi8>"
    module = memplan.parse(f"""
    func.func @main(%a: {tensor_type}, %b: {tensor_type}) -> {tensor_type} {{
      %c = arith.{op} %a, %b : {tensor_type}
      func.return %c : {tensor_type}
    }}""")
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 301), np.int8)
    np.testing.assert_array_equal(memplan.compile(module, cache=False)(a, b), reference(a, b))
    lanes = resolve_target().vector_bytes // 4 * lanes_per_word
    assert f"{op[:3]} <{lanes} x i8>" in "".join(texts)  # two threads compile, in any order
