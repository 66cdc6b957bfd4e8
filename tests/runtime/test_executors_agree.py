"""Tests of edge cases in MLIR's semantics on every executor, with and without the passes."""

import itertools
import pickle

import numpy as np
import pytest
from board.machines import MACHINES
from support.running import compile_text, every_executor, generate_floats

import memplan
from memplan.runtime.debug import interpret

UNSIGNED_LOOP = """func.func @main(%lower: i8, %upper: i8, %x: tensor<256xi32>)
    -> (tensor<256xi32>, i32) {
  %step = arith.constant 50 : i8
  %zero = arith.constant 0 : i32
  BOUNDS
  %y, %negatives = scf.for unsigned %i = FROM to TO step %step
      iter_args(%t = %x, %count = %zero) -> (tensor<256xi32>, i32) : i8 {
    %at = arith.index_castui %i : i8 to index
    %signed = arith.extsi %i : i8 to i32
    %doubled = linalg.add ins(%t, %t : tensor<256xi32>, tensor<256xi32>)
        outs(%x : tensor<256xi32>) -> tensor<256xi32>
    %next = tensor.insert %signed into %doubled[%at] : tensor<256xi32>
    %below = arith.cmpi slt, %signed, %zero : i32
    %one = arith.extui %below : i1 to i32
    %more = arith.addi %count, %one : i32
    scf.yield %next, %more : tensor<256xi32>, i32
  }
  return %y, %negatives : tensor<256xi32>, i32
}"""


@every_executor
@pytest.mark.parametrize("bounds", [(100, 255), (200, 100), (130, 250)], ids=str)
def test_an_unsigned_loop(executor, bounds):
    x = np.arange(256, dtype=np.int32)
    lower, upper = np.uint8(bounds).view(np.int8)
    expected, iterations = x.copy(), np.uint8(range(*bounds, 50))
    for iteration in iterations:
        expected *= 2
        expected[iteration] = iteration.view(np.int8)
    constants = f"%a = arith.constant {lower} : i8\n%b = arith.constant {upper} : i8"
    for first, last in (("%lower", "%upper"), ("%a", "%b")):
        text = UNSIGNED_LOOP.replace("BOUNDS", constants).replace("FROM", first).replace("TO", last)
        run = pickle.loads(pickle.dumps(compile_text(text, executor)))
        y, negatives = run(lower, upper, x)
        np.testing.assert_array_equal(y, expected)
        assert negatives == (iterations > 127).sum()


ALIGNED = """
memref.global "private" constant @small : memref<3xi8> = dense<1>
memref.global "private" constant @table : memref<3xi8> = dense<2> {alignment = 4096}
memref.global "private" @flag : memref<3xi8> = dense<3>
memref.global "private" @state : memref<3xi8> = dense<4> {alignment = 1024}
func.func @main() -> (index, index, index, index, index, index, i8) {
  %small = memref.get_global @small : memref<3xi8>
  %table = memref.get_global @table : memref<3xi8>
  %flag = memref.get_global @flag : memref<3xi8>
  %state = memref.get_global @state : memref<3xi8>
  %first = memref.alloc() : memref<3xi8>
  %heap = memref.alloc() {alignment = 512} : memref<3xi8>
  %stack = memref.alloca() {alignment = 2048} : memref<3xi8>
  memref.copy %small, %first : memref<3xi8> to memref<3xi8>
  memref.copy %first, %heap : memref<3xi8> to memref<3xi8>
  memref.copy %table, %stack : memref<3xi8> to memref<3xi8>
  ADDRESSES
  %i = arith.constant 2 : index
  %a = memref.load %stack[%i] : memref<3xi8>
  %b = memref.load %state[%i] : memref<3xi8>
  %sum = arith.addi %a, %b : i8
  return %table_at, %state_at, %heap_at, %stack_at, %flag_at, %first_at, %sum
      : index, index, index, index, index, index, i8
}""".replace(
    "ADDRESSES",
    "\n".join(
        f"%{name}_at = memref.extract_aligned_pointer_as_index %{name} : memref<3xi8> -> index"
        for name in ("table", "state", "heap", "stack", "flag", "first")
    ),
)


def check_aligned(results):
    assert [int(address) % n for address, n in zip(results, (4096, 1024, 512, 2048))] == [0] * 4
    assert results[-1] == 6


@every_executor
@pytest.mark.parametrize("plan", [True, False])
def test_alignments_hold_through_the_cache_and_pickling(executor, plan):
    fresh, cached = (compile_text(ALIGNED, executor, cache=True, plan=plan) for _ in range(2))
    for run in (fresh, cached, pickle.loads(pickle.dumps(fresh))):
        check_aligned(run())


@pytest.mark.parametrize("name", ["host", "cortex-m4"])
def test_alignments_hold_in_a_built_object(tmp_path, name):
    machine = MACHINES[name]
    assert machine.build(tmp_path, ALIGNED) == 0
    results = machine.call(tmp_path, [], [*[(machine.index, 1)] * 6, ("i1", 1)])
    check_aligned([result[0] for result in results])


def test_excessive_alignment_is_rejected():
    with pytest.raises(memplan.MemplanError, match="an alignment of at most"):
        compile_text(ALIGNED.replace("4096", str(2**40)))


@every_executor
def test_a_returned_buffer_keeps_its_alignment(executor):
    text = """func.func private @see(memref<3xi8>)
    func.func @main() -> memref<3xi8> {
      %m = memref.alloc() {alignment = 65536} : memref<3xi8>
      func.call @see(%m) : (memref<3xi8>) -> ()
      return %m : memref<3xi8>
    }"""
    misalignments = []
    compile_text(
        text, executor, externals={"see": lambda m: misalignments.append(m.ctypes.data % 65536)}
    )()
    assert misalignments == [0]


def compute_padded(x, low, high):
    """Returns the reference padding of `x`: element `i` is `x[i - low]` if that is in bounds, and 9
    otherwise.
    """
    result = np.full([a + size + b for a, size, b in zip(low, x.shape, high)], 9, x.dtype)
    for index in np.ndindex(result.shape):
        source = tuple(i - a for i, a in zip(index, low))
        if all(0 <= i < size for i, size in zip(source, x.shape)):
            result[index] = x[source]
    return result


def build_pad_program(low, high, shape):
    result = f"tensor<{'x'.join(map(str, shape))}xf32>"
    return f"""func.func @main(%x: tensor<3x4xf32>, %low: index, %high: index) -> {result} {{
      %nine = arith.constant 9.0 : f32
      %sum = linalg.add ins(%x, %x : tensor<3x4xf32>, tensor<3x4xf32>)
          outs(%x : tensor<3x4xf32>) -> tensor<3x4xf32>
      %y = tensor.pad %sum low[{low[0]}, {low[1]}] high[{high[0]}, {high[1]}] {{
        ^bb0(%i: index, %j: index):
        tensor.yield %nine : f32
      }} : tensor<3x4xf32> to {result}
      %z = arith.negf %y : {result}
      return %z : {result}
    }}"""


@pytest.mark.parametrize(
    ("low", "high"),
    [
        ((1, -1), (-1, 2)),
        ((-2, -1), (0, 1)),
        ((0, -6), (0, 7)),
        ((5, 0), (-4, -3)),
        ((-3, 0), (0, 0)),
    ],
    ids=str,
)
def test_a_negative_pad_crops(low, high):
    x = generate_floats(3, 4)
    expected = -compute_padded(2 * x, low, high)
    text = build_pad_program(low, high, expected.shape)
    for actual in (
        interpret(memplan.parse(text), "main", [x, 0, 0])[0],
        compile_text(text)(x, 0, 0),
        compile_text(text, "debug")(x, 0, 0),
        compile_text(text, params={0: x})(0, 0),
    ):
        np.testing.assert_array_equal(actual, expected)


@every_executor
def test_a_pad_that_is_negative_at_run_time_crops(executor):
    x, run = (
        generate_floats(3, 4),
        compile_text(build_pad_program((0, "%low"), (1, "%high"), (4, "?")), executor),
    )
    for low, high in itertools.product((-6, -1, 0, 2), (-5, -2, 0, 7)):
        if low + 4 + high < 0:
            with pytest.raises(memplan.MemplanError):
                run(x, low, high)
        else:
            np.testing.assert_array_equal(
                run(x, low, high), -compute_padded(2 * x, (0, low), (1, high))
            )


@every_executor
def test_unsigned_scalar_accepts_its_full_range(executor):
    assert compile_text("func.func @main(%x: ui8) -> ui8 { return %x : ui8 }", executor)(200) == 200
