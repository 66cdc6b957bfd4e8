"""Tests that the debug executor detects memory errors and runs rarely used ops."""

from itertools import combinations

import numpy as np
import pytest
from support import upstream
from support.plans import create_output, expand_shorthand, parse_shorthand
from support.running import allocate_aligned

from memplan import MemplanError
from memplan.runtime.debug import interpret

STORAGE = "%s = memory.alloc_storage(128) {memory.arena}\n%a = memory.alloc_tensor %s[0] : !B"
KILL_A, KILL_S = "memory.kill_object %a : !B", "memory.kill_object %s : !memory.storage"
GLOBALS = """
memref.global "private" constant @fixed : !B = dense<1.0>
memref.global "private" @total : !B = dense<1.0>
func.func private @missing()
"""


def build_program(body):
    return f"{GLOBALS}\nfunc.func @main(%n: index, %out: !B) {{\nconstants\n{body}\nreturn }}"


def run_body(body, n=16, **options):
    interpret(
        parse_shorthand(build_program(body)), "main", [n, result := create_output()], **options
    )
    return result


FAULTS = {
    "%v = memref.load %out[%n] : !B": "index 16 is out of range for axis 0 of size 16",
    "%v = memref.subview %out[%n] [1] [1] : !B to memref<1xf32, strided<[1], offset: ?>>": "%v: ",
    "%v = arith.remsi %n, %c0 : index": "division by zero",
    "%m = arith.subi %c0, %n : index\n%a = new(%m) : memref<?xf32>": "%a: expected sizes of at",
    "%a = new\nfree %a\nadd %a, %a -> %out": "used after its storage was freed",
    "%a = new\nfree %a\nfree %a": "freed twice",
    "%a = new": "%a leaks",
    "free %out": "expected a buffer from memref.alloc",
    "%g = memref.get_global @fixed : !B\nfill 2.0 -> %g": "expected a writable buffer",
    f"{STORAGE}\n{KILL_S}\n{KILL_A}\nadd %a, %a -> %out": "%a is used after its kill",
    f"{STORAGE}\n{KILL_S}\n{KILL_A}\n{KILL_A}": "%a is used after its kill",
    f"{STORAGE}\n{KILL_S}": "%a leaks",
    f"{STORAGE}\n%b = memory.alloc_tensor %s[%n] (%n, %n) : memref<?x?xi8>": "%b: bytes 16 to 272",
    "%a = new(%c4) : memref<?xf32>\n%v = memref.cast %a : memref<?xf32> to !B": r"shape \[4\]",
    "scf.for %i = %c0 to %n step %c0 {}": "expected a positive step",
    "func.call @missing() : () -> ()": "@missing is only declared",
    '"foreign.op"() : () -> ()': "cannot run foreign.op",
}


@pytest.mark.parametrize("body", FAULTS)
def test_memory_error_raises_with_a_location(body):
    with pytest.raises(MemplanError, match=FAULTS[body]) as fault:
        run_body(body, frees_all=True)
    assert fault.value.place.startswith("test.mlir:")


def test_new_storage_is_poisoned():
    assert np.isnan(run_body(f"{STORAGE}\nmemref.copy %a, %out : !B to !B")).all()


def test_tensors_share_real_bytes_in_the_callers_arena():
    body = f"""{STORAGE}
    %b = memory.alloc_tensor %s[32] : !B
    fill 1.0 -> %a
    fill 2.0 -> %b
    memref.copy %a, %out : !B to !B"""
    arena = allocate_aligned(192)
    assert run_body(body, arena=arena).tolist() == [1] * 8 + [2] * 8
    assert (arena[:128] == 0xFF).all(), "poisoned on release"
    assert not arena[128:].any()
    with pytest.raises(MemplanError, match="expected an arena of 128 bytes, got 64"):
        run_body(body, arena=allocate_aligned(64))


def test_dma_copies_at_the_wait():
    body = """%a = new
    %tag = memref.alloca() : memref<1xi32>
    fill 1.0 -> %a
    memref.dma_start %a[%c0], %out[%c2], %c4, %tag[%c0] : !B, !B, memref<1xi32>
    fill 2.0 -> %a
    memref.dma_wait %tag[%c0], %c4 : memref<1xi32>"""
    assert run_body(body).tolist() == [0, 0, 2, 2, 2, 2] + [0] * 10


def test_globals_persist_between_calls():
    body, state = "%g = memref.get_global @total : !B\nadd %g, %g -> %g\nadd %g, %out -> %out", {}
    assert [run_body(body, globals_=state)[0] for _ in range(2)] == [2, 4]


def test_deep_recursion_needs_no_python_stack():
    body = """%more = arith.cmpi sgt, %n, %c0 : index
    scf.if %more {
      %m = arith.subi %n, %c1 : index
      func.call @main(%m, %out) : (index, !B) -> ()
    } else {
      fill 7.0 -> %out
    }"""
    assert run_body(body, n=3000)[0] == 7


IOTA = """%m = memref.expand_shape %out [[0, 1]] output_shape [4, 4] : !B into memref<4x4xf32>
affine.for %i = 0 to 16 {
  %w = arith.index_cast %i : index to i32
  %f = arith.sitofp %w : i32 to f32
  affine.store %f, %out[%i] : !B
}"""
RARE_OPS = {
    "transpose": """
        %t = memref.transpose %m (i, j) -> (j, i)
            : memref<4x4xf32> to memref<4x4xf32, strided<[1, 4]>>
        %r = memref.subview %t[1, 0] [1, 4] [1, 1]
            : memref<4x4xf32, strided<[1, 4]>> to memref<4xf32, strided<[4], offset: 1>>
        fill 0.5 -> %r : memref<4xf32, strided<[4], offset: 1>>""",
    "metadata": """
        %base, %o, %size, %stride = memref.extract_strided_metadata %out
            : !B -> memref<f32>, index, index, index
        %r = memref.reinterpret_cast %base to offset: [%c2], sizes: [3], strides: [%c4]
            : memref<f32> to memref<3xf32, strided<[?], offset: ?>>
        fill 0.5 -> %r : memref<3xf32, strided<[?], offset: ?>>""",
    "atomics": """%x = memref.load %out[%c4] : !B
        %a = memref.atomic_rmw maximumf %x, %out[%c1] : (f32, !B) -> f32
        %b = memref.atomic_rmw addf %x, %out[%c2] : (f32, !B) -> f32
        %c = memref.atomic_rmw assign %b, %out[%c0] : (f32, !B) -> f32""",
    "affine.parallel": """
        %sum, %top = affine.parallel (%i, %j) = (0, 1) to (4, 4) step (1, 2)
            reduce ("addf", "maximumf") -> (f32, f32) {
          %v = affine.load %m[%i, %j] : memref<4x4xf32>
          affine.yield %v, %v : f32, f32
        }
        memref.store %sum, %out[%c0] : !B
        memref.store %top, %out[%c1] : !B""",
    "affine.if": """affine.for %i = 0 to min affine_map<()[s] -> (s, 9)>()[%n] step 2 {
          affine.if affine_set<(d) : (d - 3 >= 0, d mod 4 == 0)>(%i) {
            %v = affine.load %out[%i + 1] : !B
            affine.store %v, %out[%i] : !B
          }
        }""",
    "scf.forall": """scf.forall (%i) = (1) to (%n) step (5) {
          %v = memref.load %out[%c0] : !B
          memref.store %v, %out[%i] : !B
        }""",
    "scf.reduce": """%one = memref.load %out[%c1] : !B
        %sum = scf.parallel (%i) = (%c0) to (%n) step (%c2) init (%one) -> f32 {
          %v = memref.load %out[%i] : !B
          scf.reduce(%v : f32) {
          ^bb0(%a: f32, %b: f32):
            %c = arith.addf %a, %b : f32
            scf.reduce.return %c : f32
          }
        }
        memref.store %sum, %out[%c0] : !B""",
}


@pytest.mark.parametrize("name", RARE_OPS)
def test_a_rare_op_matches_upstream(name):
    body, expected = f"{IOTA}\n{RARE_OPS[name]}", create_output()
    upstream.Program(
        expand_shorthand(build_program(body)).replace("func.func private @missing()", "")
    )(16, expected)
    assert expected.tolist() != list(range(16))
    np.testing.assert_array_equal(run_body(body), expected)


def test_results_alias_no_argument_or_other_result():
    tensor = "tensor<4xf32>"
    text = f"""func.func @main(%x: {tensor}) -> ({tensor}, {tensor}, {tensor}) {{
      %y = arith.addf %x, %x : {tensor}
      %z = linalg.add ins(%x, %y : {tensor}, {tensor}) outs(%y : {tensor}) -> {tensor}
      return %x, %z, %z : {tensor}, {tensor}, {tensor}
    }}"""
    arrays = [x := np.ones(4, np.float32), *interpret(parse_shorthand(text), "main", [x])]
    assert [array[0] for array in arrays] == [1, 1, 3, 3]
    assert not any(np.shares_memory(a, b) for a, b in combinations(arrays, 2))


def test_tensor_ops_with_regions():
    text = """
    func.func @main(%n: index) -> (tensor<?xindex>, tensor<?xindex>) {
      %squares = tensor.generate %n {
      ^bb0(%i: index):
        %square = arith.muli %i, %i : index
        tensor.yield %square : index
      } : tensor<?xindex>
      %padded = tensor.pad %squares low[2] high[%n] {
      ^bb0(%i: index):
        tensor.yield %i : index
      } : tensor<?xindex> to tensor<?xindex>
      %head = scf.forall (%i) in (%n) shared_outs(%into = %padded) -> tensor<?xindex> {
        %one = tensor.extract_slice %squares[%i] [1] [1] : tensor<?xindex> to tensor<1xindex>
        scf.forall.in_parallel {
          tensor.parallel_insert_slice %one into %into[%i] [1] [1]
              : tensor<1xindex> into tensor<?xindex>
        }
      }
      return %padded, %head : tensor<?xindex>, tensor<?xindex>
    }"""
    padded, head = interpret(parse_shorthand(text), "main", [3])
    assert padded.tolist() == [0, 1, 0, 1, 4, 5, 6, 7]
    assert head.tolist() == [0, 1, 4, 1, 4, 5, 6, 7]
