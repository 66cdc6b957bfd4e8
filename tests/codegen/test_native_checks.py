"""Tests of the run-time checks that prevent out-of-bounds accesses in native code."""

import numpy as np
import pytest
from support.running import compile_text, format_dense_layers, generate_floats, native_executors

from memplan import MemplanError

STRIDED = "memref<?xf32, strided<[?], offset: ?>>"
# Each case has a body that defines %v from %x: memref<?xf32> and %i, %j: index, a valid (%i, %j), a
# list of invalid ones, and the expected error pattern.
CASES = {
    "load": (
        "%v = memref.load %x[%i] : memref<?xf32>",
        (7, 0),
        [(8, 0), (-1, 0)],
        "index .* of size 8",
    ),
    "store": (
        "%v = arith.constant 1.0 : f32 \n memref.store %v, %x[%i] : memref<?xf32>",
        (0, 0),
        [(8, 0), (-(2**63), 0)],
        "out of bounds for dimension 0 of %x",
    ),
    "subview": (
        f"%s = memref.subview %x[%i] [%j] [%j] : memref<?xf32> to {STRIDED}\n"
        f"%v = memref.load %s[%c0] : {STRIDED}",
        (1, 3),
        [(2, 3), (-1, 2), (0, -1), (0, 2**32 + 1), (2**63 - 1, 2)],
        "%s",
    ),
    "expand": (
        "%s = memref.expand_shape %x [[0, 1]] output_shape [%i, %j]"
        " : memref<?xf32> into memref<?x?xf32>\n%v = memref.load %s[%c0, %c0] : memref<?x?xf32>",
        (2, 4),
        [(3, 3), (-2, -4), (2**62 + 2, 4)],
        "%s",
    ),
    "reinterpret": (
        "%s = memref.reinterpret_cast %x to offset: [%i], sizes: [2], strides: [%j]"
        " : memref<?xf32> to memref<2xf32, strided<[?], offset: ?>>\n"
        "%v = memref.load %s[%c0] : memref<2xf32, strided<[?], offset: ?>>",
        (7, -7),
        [(7, 1), (0, -1), (0, 2**62)],
        "%s",
    ),
    "cast": (
        f"%s = memref.subview %x[0] [%i] [%j] : memref<?xf32> to {STRIDED}\n"
        f"%t = memref.cast %s : {STRIDED} to memref<4xf32>\n"
        "%v = memref.load %t[%c0] : memref<4xf32>",
        (4, 1),
        [(3, 1), (4, 2)],
        "expected memref<4xf32>",
    ),
    "alloc": (
        "%a = memref.alloc(%i, %j) : memref<?x?xf32>\n%one = arith.constant 1.0 : f32\n"
        "linalg.fill ins(%one : f32) outs(%a : memref<?x?xf32>)\n"
        "%v = memref.load %a[%c0, %c0] : memref<?x?xf32>",
        (2, 2),
        [(-1, 2), (-2, -2), (2**32, 2**32), (2**62, 1), (2**25, 2**25), (2**61 - 1, 1)],
        "%a",
    ),
    "copy": (
        f"%s = memref.subview %x[0] [%i] [%j] : memref<?xf32> to {STRIDED}\n"
        f"memref.copy %x, %s : memref<?xf32> to {STRIDED}\n%v = arith.constant 1.0 : f32",
        (8, 1),
        [(4, 2)],
        "size",
    ),
    "window": (
        "%w = memref.subview %x[0] [%i] [1] : memref<?xf32> to memref<?xf32, strided<[1]>>\n"
        "%y = memref.alloc(%j) : memref<?xf32>\n"
        "linalg.conv_1d ins(%x, %w : memref<?xf32>, memref<?xf32, strided<[1]>>)"
        " outs(%y : memref<?xf32>)\n%v = memref.load %y[%c0] : memref<?xf32>",
        (3, 6),
        [(3, 7), (8, 2)],
        "indices 0 to 8 are out of bounds",
    ),
    "divide": (
        "%q = arith.remsi %i, %j : index\n%v = memref.load %x[%q] : memref<?xf32>",
        (-(2**63), -1),
        [(1, 0)],
        "division by zero",
    ),
    "assert": (
        '%ok = arith.cmpi slt, %i, %j : index\ncf.assert %ok, "keep {0} %s \\"as is\\""\n'
        "%v = arith.constant 1.0 : f32",
        (0, 1),
        [(1, 1)],
        r'keep \{0\} %s "as is"',
    ),
}


@native_executors
@pytest.mark.parametrize("case", CASES)
def test_invalid_access_raises_with_a_location(case, executor):
    body, valid, invalid, message = CASES[case]
    run = compile_text(
        "func.func @main(%x: memref<?xf32>, %i: index, %j: index) -> f32 {\n"
        f"%c0 = arith.constant 0 : index\n{body}\nreturn %v : f32 }}",
        executor,
    )
    x = generate_floats(8)
    for arguments in invalid:
        with pytest.raises(MemplanError, match=message) as caught:
            run(x, *arguments)
        assert caught.value.place
    run(x, *valid)


@native_executors
def test_an_embedding_index_out_of_range(executor):
    run = compile_text(
        """
    func.func @main(%table: tensor<5xf32>, %ids: tensor<40xi64>) -> tensor<40xf32> {
      %e = tensor.empty() : tensor<40xf32>
      %y = linalg.map ins(%ids : tensor<40xi64>) outs(%e : tensor<40xf32>) (%id: i64, %o: f32) {
        %at = arith.index_cast %id : i64 to index
        %v = tensor.extract %table[%at] : tensor<5xf32>
        linalg.yield %v : f32
      }
      return %y : tensor<40xf32>
    }""",
        executor,
    )
    table, ids = generate_floats(5), np.arange(40) % 5
    for invalid in (5, -1, 1 << 40):
        with pytest.raises(MemplanError):
            run(table, np.where(np.arange(40) == 33, invalid, ids))
    np.testing.assert_array_equal(run(table, ids), table[ids])


@native_executors
def test_operands_of_unequal_dynamic_sizes(executor):
    tensor = "tensor<?xf32>"
    add = compile_text(
        f"""func.func @main(%a: {tensor}, %b: {tensor}) -> {tensor} {{
          %y = linalg.add ins(%a, %b : {tensor}, {tensor}) outs(%a : {tensor}) -> {tensor}
          return %y : {tensor} }}""",
        executor,
    )
    for sizes in ((4, 3), (3, 4), (0, 4)):
        with pytest.raises(MemplanError, match="dimension 0"):
            add(*map(generate_floats, sizes))


def test_empty_dimension_gives_an_empty_result():
    assert compile_text(format_dense_layers("?"))(
        generate_floats(0, 16), generate_floats(16, 16)
    ).shape == (0, 16)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%v = arith.constant 1 : i128\n%w = arith.sitofp %v : i128 to f32", "i128"),
        ("%v = memref.alloc() : memref<2xcomplex<f32>>\n%w = arith.constant 1.0 : f32\n"
         "func.call @use(%v) : (memref<2xcomplex<f32>>) -> ()", "complex"),
    ],
)  # fmt: skip
def test_unsupported_type_is_rejected_with_a_location(body, message):
    text = (
        "func.func private @use(memref<2xcomplex<f32>>)\n"
        f"func.func @main() -> f32 {{\n{body}\nreturn %w : f32 }}"
    )
    with pytest.raises(MemplanError, match=message) as caught:
        compile_text(text, externals={"use": print}, disable=("simplify",))
    assert caught.value.place
