"""Control flow, calls and views, run by every executor."""

import numpy as np
import pytest
from support.running import compile_text, every_executor, generate_floats, native_executors

from memplan import MemplanError

CONSTANTS = "\n".join(f"%c{n} = arith.constant {n} : index" for n in range(5))


@every_executor
def test_loops_branches_and_switches_on_scalars(executor):
    run = compile_text(
        f"""
    func.func @main(%n: index, %step: index) -> (index, index, index, index, index) {{
      {CONSTANTS}
      %sum = scf.for %i = %c0 to %n step %step iter_args(%s = %c0) -> (index) {{
        %t = arith.addi %s, %i : index
        scf.yield %t : index
      }}
      %steps:2 = scf.while (%k = %n, %count = %c0) : (index, index) -> (index, index) {{
        %more = arith.cmpi sgt, %k, %c1 : index
        scf.condition(%more) %k, %count : index, index
      }} do {{
      ^bb0(%k: index, %count: index):
        %half = arith.divsi %k, %c2 : index
        %next = arith.addi %count, %c1 : index
        scf.yield %half, %next : index, index
      }}
      %case = scf.index_switch %n -> index
        case 7 {{ scf.yield %c1 : index }}
        case 0 {{ scf.yield %c2 : index }}
        default {{ scf.yield %c3 : index }}
      %grid = scf.parallel (%i, %j) = (%c0, %c1) to (%n, %c3) step (%c1, %c1) init (%c4) -> index {{
        %p = arith.muli %i, %j : index
        scf.reduce(%p : index) {{
        ^bb0(%a: index, %b: index):
          %r = arith.addi %a, %b : index
          scf.reduce.return %r : index
        }}
      }}
      %flag = arith.index_cast %n : index to i32
      cf.switch %flag : i32,
          [default: ^end(%c0 : index), 7: ^end(%c4 : index), -3: ^loop(%c0 : index)]
    ^loop(%at: index):
      %after = arith.addi %at, %c3 : index
      %again = arith.cmpi slt, %after, %c4 : index
      cf.cond_br %again, ^loop(%after : index), ^end(%after : index)
    ^end(%jumped: index):
      return %sum, %steps#1, %case, %grid, %jumped : index, index, index, index, index
    }}""",
        executor,
    )
    assert run(7, 2) == (12, 2, 1, 67, 4)
    assert run(0, 1) == (0, 0, 2, 4, 0)
    assert run(-3, 1) == (0, 0, 3, 4, 6)
    with pytest.raises(MemplanError, match="positive step"):
        run(7, 0)


@native_executors
def test_induction_variable_does_not_overflow(executor):
    count = compile_text(
        """
    func.func @main(%from: i8, %to: i8, %step: i8) -> i32 {
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      %n = scf.for %i = %from to %to step %step iter_args(%s = %zero) -> (i32) : i8 {
        %t = arith.addi %s, %one : i32
        scf.yield %t : i32
      }
      return %n : i32
    }""",
        executor,
    )
    assert count(-128, 127, 100) == 3
    assert count(120, 127, 5) == 2


@every_executor
def test_affine_ops(executor):
    run = compile_text(
        """
    func.func @main(%x: memref<?xf32>, %n: index) -> (f32, f32) {
      %zero = arith.constant 0.0 : f32
      %sum = affine.for %i = 1 to min affine_map<()[s] -> (s, 9)>()[%n] step 2
          iter_args(%s = %zero) -> (f32) {
        %v = affine.load %x[(%i - 4) mod 3 + %i floordiv 2] : memref<?xf32>
        %t = affine.if affine_set<(i) : (i - 3 >= 0)>(%i) -> f32 {
          %u = arith.addf %s, %v : f32
          affine.yield %u : f32
        } else {
          affine.yield %s : f32
        }
        affine.store %t, %x[%i ceildiv 4 + 9] : memref<?xf32>
        affine.yield %t : f32
      }
      %top = affine.parallel (%i, %j) = (0, 0) to (3, 2) reduce ("maximumf") -> (f32) {
        %v = affine.load %x[%i * 2 + %j] : memref<?xf32>
        affine.yield %v : f32
      }
      return %sum, %top : f32, f32
    }""",
        executor,
    )
    x = -np.arange(1, 13, dtype=np.float32)
    assert run(x, 20) == (-4 - 4 - 4, -1)
    assert x[10:].tolist() == [-4, -12]


@every_executor
def test_linalg_body_with_control_flow_runs_as_scalar_loops(executor):
    run = compile_text(
        """
    func.func @main(%x: memref<?x3xf32>, %y: memref<?xf32>) {
      linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>],
          iterator_types = ["parallel", "reduction"]} ins(%x : memref<?x3xf32>)
          outs(%y : memref<?xf32>) {
      ^bb0(%a: f32, %sum: f32):
        %c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %j = linalg.index 1 : index
        %r = scf.for %k = %c0 to %j step %c1 iter_args(%s = %sum) -> (f32) {
          %t = arith.addf %s, %a : f32
          scf.yield %t : f32
        }
        linalg.yield %r : f32
      }
      return
    }""",
        executor,
    )
    x, y = generate_floats(5, 3), np.ones(5, np.float32)
    assert run(x, y) is None
    np.testing.assert_allclose(y, 1 + x @ [0, 1, 2], atol=1e-6)


@every_executor
def test_views_compose(executor):
    run = compile_text(
        """
    func.func @main(%x: memref<4x6xf32>, %row: index) -> (memref<2x3xf32>, f32, index) {
      %c1 = arith.constant 1 : index
      %cube = memref.expand_shape %x [[0], [1, 2]] output_shape [4, 3, 2]
          : memref<4x6xf32> into memref<4x3x2xf32>
      %plane = memref.subview %cube[%row, 0, 0] [1, 3, 2] [1, 1, 1]
          : memref<4x3x2xf32> to memref<3x2xf32, strided<[2, 1], offset: ?>>
      %turned = memref.transpose %plane (i, j) -> (j, i)
          : memref<3x2xf32, strided<[2, 1], offset: ?>>
          to memref<2x3xf32, strided<[1, 2], offset: ?>>
      %copy = memref.alloc() : memref<2x3xf32>
      memref.copy %turned, %copy : memref<2x3xf32, strided<[1, 2], offset: ?>> to memref<2x3xf32>
      %base, %offset, %sizes:2, %strides:2 = memref.extract_strided_metadata %plane
          : memref<3x2xf32, strided<[2, 1], offset: ?>>
          -> memref<f32>, index, index, index, index, index
      %diagonal = memref.reinterpret_cast %base to offset: [1], sizes: [3], strides: [7]
          : memref<f32> to memref<3xf32, strided<[7], offset: 1>>
      %v = memref.load %diagonal[%c1] : memref<3xf32, strided<[7], offset: 1>>
      return %copy, %v, %offset : memref<2x3xf32>, f32, index
    }""",
        executor,
    )
    x = generate_floats(4, 6)
    transposed, element, offset = run(x, 2)
    np.testing.assert_array_equal(transposed, x[2].reshape(3, 2).T)
    assert (element, offset) == (x[1, 2], 12)


RECURSIVE = """
func.func @main(%n: index, %x: tensor<4xf32>) -> tensor<4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %done = arith.cmpi eq, %n, %c0 : index
  %y = scf.if %done -> (tensor<4xf32>) {
    scf.yield %x : tensor<4xf32>
  } else {
    %m = arith.subi %n, %c1 : index
    %inner = func.call @main(%m, %x) : (index, tensor<4xf32>) -> tensor<4xf32>
    %e = tensor.empty() : tensor<4xf32>
    %sum = linalg.add ins(%inner, %x : tensor<4xf32>, tensor<4xf32>)
        outs(%e : tensor<4xf32>) -> tensor<4xf32>
    scf.yield %sum : tensor<4xf32>
  }
  return %y : tensor<4xf32>
}"""


@every_executor
def test_a_recursive_entry_with_a_param(executor):
    x = np.arange(4, dtype=np.float32)
    np.testing.assert_array_equal(compile_text(RECURSIVE, executor, params={1: x})(1500), 1501 * x)


def test_unbounded_recursion_raises_and_leaves_the_executable_usable():
    run, x = compile_text(RECURSIVE), np.ones(4, np.float32)
    with pytest.raises(MemplanError, match="nest too deeply"):
        run(-1, x)
    np.testing.assert_array_equal(run(2, x), 3 * x)


@native_executors
def test_recursion_in_tail_position_does_not_hang(executor):
    run = compile_text("func.func @main() { func.call @main() : () -> () \n return }", executor)
    with pytest.raises(MemplanError, match="nest too deeply"):
        run()


@every_executor
def test_mutable_global_persists_per_executable(executor):
    text = """
    memref.global "private" @count : memref<i64> = dense<40>
    func.func @main(%by: i64) -> i64 {
      %count = memref.get_global @count : memref<i64>
      %old = memref.atomic_rmw addi %by, %count[] : (i64, memref<i64>) -> i64
      return %old : i64
    }"""
    first, second = (compile_text(text, executor, cache=True) for _ in range(2))
    assert [first(1), first(1), second(5), first(1)] == [40, 41, 40, 42]


@every_executor
@pytest.mark.parametrize("plan", [True, False])
def test_a_size_that_depends_on_data(executor, plan):
    run = compile_text(
        """
    func.func @main(%counts: tensor<1xindex>, %v: f32) -> tensor<?xf32> {
      %c0 = arith.constant 0 : index
      %n = tensor.extract %counts[%c0] : tensor<1xindex>
      %e = tensor.empty(%n) : tensor<?xf32>
      %y = linalg.fill ins(%v : f32) outs(%e : tensor<?xf32>) -> tensor<?xf32>
      return %y : tensor<?xf32>
    }""",
        executor,
        plan=plan,
    )
    assert run(np.array([3]), 1.5).tolist() == [1.5] * 3
    assert run(np.array([0]), 1.5).shape == (0,)
    out = np.empty(2, np.float32)
    assert run(np.array([2]), 4, out=out) is out
    assert out.tolist() == [4, 4]
    for size in (-1, 1 << 50, 1 << 62, (1 << 62) + 1):
        with pytest.raises(MemplanError):
            run(np.array([size]), 0)


def test_a_copy_that_starts_a_reduction_shares_its_kernel():
    run = compile_text("""
    !M = memref<4x4xf32>
    func.func @main(%x: !M, %start: !M) -> !M {
      %y = memref.alloc() : !M
      memref.copy %start, %y : !M to !M
      linalg.matmul ins(%x, %x : !M, !M) outs(%y : !M)
      return %y : !M
    }""")
    x, start = generate_floats(4, 4), generate_floats(4, 4, seed=1)
    np.testing.assert_allclose(run(x, start), start + x @ x, atol=1e-5)


@every_executor
def test_dma_with_and_without_a_stride(executor):
    run = compile_text(
        f"""
    func.func @main(%x: memref<12xf32>, %y: memref<4xf32>, %stride: index) {{
      {CONSTANTS}
      %near = memref.alloc() : memref<4xf32, 1>
      %tag = memref.alloc() : memref<1xi32>
      memref.dma_start %x[%c1], %near[%c0], %c4, %tag[%c0], %stride, %c2
          : memref<12xf32>, memref<4xf32, 1>, memref<1xi32>
      memref.dma_wait %tag[%c0], %c4 : memref<1xi32>
      memref.dma_start %near[%c0], %y[%c0], %c4, %tag[%c0]
          : memref<4xf32, 1>, memref<4xf32>, memref<1xi32>
      memref.dma_wait %tag[%c0], %c4 : memref<1xi32>
      return
    }}""",
        executor,
    )
    x, y = generate_floats(12), np.zeros(4, np.float32)
    run(x, y, 9)
    np.testing.assert_array_equal(y, x[[1, 2, 10, 11]])
    with pytest.raises(MemplanError):
        run(x, y, 10)


@every_executor
def test_ownership_flags_free_each_allocation_once(executor):
    run = compile_text(
        """
    !B = memref<4xf32>
    func.func @main(%x: !B, %fresh: i1, %keep: i1) -> i1 {
      %copy = scf.if %fresh -> (!B) {
        %a = memref.alloc() : !B
        scf.yield %a : !B
      } else {
        scf.yield %x : !B
      }
      %kept = arith.select %keep, %copy, %x : !B
      %owned = bufferization.dealloc (%copy, %copy : !B, !B) if (%fresh, %fresh) retain (%kept : !B)
      bufferization.dealloc (%kept : !B) if (%owned)
      return %owned : i1
    }""",
        executor,
    )
    for fresh in (False, True):
        for keep in (False, True):
            assert run(generate_floats(4), fresh, keep) == (fresh and keep)
