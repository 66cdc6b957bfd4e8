"""Tests of `simplify-sizes` and `results-to-arguments`, which execute the transformed IR."""

import numpy as np
import pytest
from support import upstream
from support.paths import TESTS_DIRECTORY

import memplan
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.outline import RESULT_SHAPES, outline_sizes
from memplan.dialects.verification import verify
from memplan.frontend.mlir import create_context
from memplan.passes import Bufferize, ResultsToArguments, SimplifySizes
from memplan.runtime.debug import interpret

MODELS = TESTS_DIRECTORY / "models"


def parse_and_apply(text, *passes):
    module = memplan.parse(text)
    for step in passes:
        step.apply(create_context(), module)
    verify(module)
    upstream.parse(str(module))
    return module


def find_ops(module, name):
    return [op for op in module.walk() if op.name == name]


def make_ones(*shape):
    return np.ones(shape, np.float32)


def test_dynamic_model_sizes_simplify_to_one_value():
    module, sizes = (
        parse_and_apply((MODELS / "bert_dynamic.mlir").read_text(), SimplifySizes()),
        Sizes(),
    )
    empties = find_ops(module, "tensor.empty")
    assert len({size for op in empties for size in op.operands}) == 1
    assert {
        size for op in empties for size in sizes.infer_shape(op.tensor) if size.constant is None
    } == {sizes.infer_dim(module.body.block.first_op.args[0], 1)}
    assert not find_ops(module, "tensor.reshape")
    arrays = np.load(MODELS / "bert_dynamic.npz")
    (result,) = interpret(module, "main", [arrays["in0"], arrays["in1"]])
    np.testing.assert_allclose(result, arrays["out0"], rtol=1e-3, atol=2e-4)
    with pytest.raises(memplan.MemplanError, match="mismatched size"):
        interpret(module, "main", [np.ones((1, 65), np.int64)] * 2)


def test_size_equality_is_asserted_before_op():
    module = parse_and_apply(
        """!T = tensor<?xf32>
        func.func @main(%x: !T, %y: !T) -> !T {
          %z = linalg.add ins(%x, %y : !T, !T) outs(%x : !T) -> !T
          return %z : !T }""",
        SimplifySizes(),
    )
    x, y = module.body.block.first_op.args
    sizes = Sizes()
    assert sizes.infer_shape(x) == sizes.infer_shape(y)
    with pytest.raises(memplan.MemplanError, match=r":3:.*linalg.add: expected dimension 0 of %y"):
        interpret(module, "main", [make_ones(3), make_ones(4)])


def test_assertion_is_not_hoisted_above_store_or_out_of_branch():
    module = parse_and_apply(
        """func.func @main(%m: memref<?xf32>, %guard: i1, %one: f32) {
          %c0 = arith.constant 0 : index
          %c2 = arith.constant 2 : index
          %n = memref.dim %m, %c0 : memref<?xf32>
          %long = arith.cmpi sgt, %n, %c2 : index
          scf.if %guard { cf.assert %long, "guarded" }
          memref.store %one, %m[%c0] : memref<?xf32>
          cf.assert %long, "late"
          return }""",
        SimplifySizes(),
    )
    buffer = np.zeros(2, np.float32)
    with pytest.raises(memplan.MemplanError, match="late"):
        interpret(module, "main", [buffer, np.False_, np.float32(1)])
    assert buffer[0] == 1


@pytest.mark.parametrize("executor", ["graph", "debug"])
def test_callee_bounds_are_checked_at_call(executor):
    module = memplan.parse(
        """!T = tensor<?xf32>
        func.func private @f(%x: !T {memory.max_shape = array<i64: 4>}) -> !T {
          %y = arith.addf %x, %x : !T
          return %y : !T }
        func.func @main(%x: !T) -> !T {
          %y = call @f(%x) : (!T) -> !T
          return %y : !T }"""
    )
    executable = memplan.compile(module, executor=executor)
    assert executable(make_ones(4)).tolist() == [2] * 4
    with pytest.raises(memplan.MemplanError, match="argument 0 of @f to be at most 4"):
        executable(make_ones(5))


def test_division_by_zero_size_still_fails():
    module = parse_and_apply(
        """func.func @main(%x: tensor<?xf32>) -> index {
          %c0 = arith.constant 0 : index
          %c8 = arith.constant 8 : index
          %n = tensor.dim %x, %c0 : tensor<?xf32>
          %q = arith.divsi %c8, %n : index
          return %q : index }""",
        SimplifySizes(),
    )
    with pytest.raises(memplan.MemplanError, match="zero"):
        interpret(module, "main", [make_ones(0)])


def test_shape_is_propagated_through_small_tensors():
    module = parse_and_apply(
        """!P = tensor<1xi64>
        func.func @main(%x: tensor<?x6xf32>) -> tensor<?x?xf32> {
          %c0 = arith.constant 0 : index
          %n = tensor.dim %x, %c0 : tensor<?x6xf32>
          %wide = arith.index_cast %n : index to i64
          %known = arith.constant dense<[3, 2]> : tensor<2xi64>
          %e = tensor.empty() : !P
          %rows = linalg.fill ins(%wide : i64) outs(%e : !P) -> !P
          %three = tensor.extract_slice %known[0] [1] [1] : tensor<2xi64> to !P
          %two = tensor.extract_slice %known[1] [1] [1] : tensor<2xi64> to !P
          %more = linalg.mul ins(%rows, %three : !P, !P) outs(%e : !P) -> !P
          %shape = tensor.concat dim(0) %more, %two : (!P, !P) -> tensor<2xi64>
          %y = tensor.reshape %x(%shape) : (tensor<?x6xf32>, tensor<2xi64>) -> tensor<?x?xf32>
          return %y : tensor<?x?xf32> }""",
        SimplifySizes(),
    )
    assert "xi64" not in str(module)
    assert [str(op.result.type) for op in find_ops(module, "tensor.expand_shape")] == [
        "tensor<?x2xf32>"
    ]
    x = np.arange(12, dtype=np.float32).reshape(2, 6)
    np.testing.assert_array_equal(interpret(module, "main", [x])[0], x.reshape(6, 2))


RESULTS = """
!T = tensor<?x2xf32>
func.func @main(%x: !T, %sizes: tensor<1xindex>)
    -> (tensor<?xf32>, index, !T, tensor<?xf32>, tensor<?xf32>) {
  %c0 = arith.constant 0 : index
  %one = arith.constant 1.0 : f32
  %y = arith.negf %x : !T
  %flat = tensor.collapse_shape %y [[0, 1]] : !T into tensor<?xf32>
  %k = tensor.extract %sizes[%c0] : tensor<1xindex>
  %data = tensor.splat %one[%k] : tensor<?xf32>
  return %flat, %k, %x, %data, %flat : tensor<?xf32>, index, !T, tensor<?xf32>, tensor<?xf32>
}"""


def test_caller_can_size_and_provide_results():
    module = parse_and_apply(RESULTS, Bufferize(), ResultsToArguments(public=True))
    main = module.body.block.first_op
    assert [entry.data["memory.result"].value.data for entry in main.arg_attrs.data[2:]] == [
        0,
        2,
        4,
    ]
    inputs = [np.arange(6, dtype=np.float32).reshape(3, 2), np.array([5])]
    assert interpret(module, main.attributes[RESULT_SHAPES].string_value(), inputs) == (6, 3, 6)
    flat, passthrough, duplicate = make_ones(6), make_ones(3, 2), make_ones(6)
    count, data = interpret(module, "main", [*inputs, flat, passthrough, duplicate])
    assert (count, data.tolist()) == (5, [1] * 5)
    assert flat.tolist() == duplicate.tolist() == [0, -1, -2, -3, -4, -5]
    np.testing.assert_array_equal(passthrough, inputs[0])
    assert len(find_ops(module, "memref.alloc")) == 1
    assert len(find_ops(module, "memref.copy")) == 2


def test_only_argument_dependent_sizes_are_outlined():
    module = parse_and_apply(RESULTS, Bufferize())
    main = module.body.block.first_op
    argument_sizes, data_sizes = (op.operands for op in find_ops(module, "memref.alloc"))
    assert outline_sizes(main, data_sizes, "size") is None
    module.body.block.add_op(outline_sizes(main, argument_sizes, "size"))
    assert interpret(module, "size", [make_ones(7, 2), np.array([5])]) == (7,)


def test_aliased_callee_results_are_not_converted_to_arguments():
    module = parse_and_apply(
        """!M = memref<2xf32>
        func.func private @f(%a: !M) -> (!M, !M, !M, !M) {
          %shared = memref.alloc() : !M
          %own = memref.alloc() : !M
          memref.copy %a, %own : !M to !M
          return %a, %shared, %own, %shared : !M, !M, !M, !M }
        func.func @main(%m: !M) -> !M {
          %r:4 = call @f(%m) : (!M) -> (!M, !M, !M, !M)
          memref.copy %r#2, %r#1 : !M to !M
          return %r#3 : !M }""",
        ResultsToArguments(),
    )
    callee, main = module.ops
    assert (len(callee.args), len(callee.function_type.outputs), len(main.args)) == (2, 3, 1)
    assert interpret(module, "main", [make_ones(2) * 4])[0].tolist() == [4, 4]
