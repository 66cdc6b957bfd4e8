"""Tests that an index on a 32-bit target never wraps: the code gives the host's result, returns an
error status, or fails to build.
"""

import numpy as np
import pytest
from board.machines import MACHINES
from support.running import compile_text

M4 = MACHINES["cortex-m4"]
TOO_WIDE = "an index does not fit in 32 bits"
BIG = 2**32 + 1
OPTIONS = pytest.mark.parametrize("flags", [(), ("--disable=simplify",)], ids=["folded", "plain"])

BINARY = (
    "addi subi muli andi ori xori minsi maxsi minui maxui "
    "divsi divui remsi remui floordivsi ceildivsi ceildivui"
)
INDEX_OPS = [
    *(f"%r = arith.{op} %{a}, %{b} : index" for op in BINARY.split() for a, b in ("ab", "ak")),
    *(f"%r = arith.{op} %a, %s : index" for op in ("shli", "shrsi", "shrui")),
    *(f"%r = math.{op} %a : index" for op in ("absi", "ctlz", "cttz", "ctpop")),
    "%l, %r = arith.mului_extended %a, %b : index",
    "%l = arith.muli %k, %k : index\n%r = arith.divui %l, %k : index",
    "%l = arith.cmpi slt, %a, %k : index\n%r = arith.select %l, %k, %b : index",
    "%l = arith.index_castui %a : index to i64\n%r = arith.index_cast %l : i64 to index",
    "%l = arith.index_cast %a : index to i32\n%r = arith.index_castui %l : i32 to index",
    f"%r = affine.apply affine_map<(d)[s] -> ((d * 70000 + s) mod {BIG})>(%a)[%b]",
    "%r = affine.apply affine_map<(d) -> ((d * 70000) ceildiv 70001)>(%a)",
    f"%r = affine.max affine_map<(d) -> (d * 70000, -{BIG})>(%a)",
]


@OPTIONS
def test_arithmetic_gives_the_hosts_results(tmp_path, flags):
    edge_values = [-(2**31), -7, -1, 3, 70000, 2**31 - 1]
    x, y = (side.ravel().astype(np.int32) for side in np.meshgrid(edge_values, edge_values))
    table = f"memref<36x{len(INDEX_OPS)}xi64>"
    ops = "".join(
        f"""scf.execute_region {{ {op_text}
          %wide = arith.index_cast %r : index to i64
          affine.store %wide, %out[%i, {column}] : {table}
          scf.yield }}\n"""
        for column, op_text in enumerate(INDEX_OPS)
    )
    text = f"""func.func @main(%x: memref<36xindex>, %y: memref<36xindex>, %out: {table}) {{
      %k = arith.constant {BIG} : index
      %s = arith.constant 33 : index
      affine.for %i = 0 to 36 {{
        %a = affine.load %x[%i] : memref<36xindex>
        %b = affine.load %y[%i] : memref<36xindex>
        {ops}
      }}
      return
    }}"""
    expected = np.zeros((36, len(INDEX_OPS)), np.int64)
    compile_text(text, "debug")(x.astype(np.int64), y.astype(np.int64), expected)
    assert M4.build(tmp_path, text, *flags) == 0
    (actual,) = M4.call(tmp_path, [x, y], [("i8", expected.size)])
    for op_text, actual_column, expected_column in zip(
        INDEX_OPS, actual.reshape(expected.shape).T, expected.T
    ):
        np.testing.assert_array_equal(actual_column, expected_column, op_text)


def build_generic_program(body, result):
    return f"""func.func @main(%x: tensor<4xi64>) -> tensor<4x{result}> {{
      %empty = tensor.empty() : tensor<4x{result}>
      %y = linalg.generic {{indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
          iterator_types = ["parallel"]}}
          ins(%x : tensor<4xi64>) outs(%empty : tensor<4x{result}>) {{
        ^bb0(%a: i64, %o: {result}):
        %i = linalg.index 0 : index
        %k = arith.constant {2**31} : index
        {body}
        linalg.yield %r : {result}
      }} -> tensor<4x{result}>
      return %y : tensor<4x{result}>
    }}"""


SCALED = "%l = arith.muli %i, %k : index\n"
CAST = "%r = arith.index_cast %a : i64 to index"
GATHER = "%l = arith.index_cast %a : i64 to index\n%r = tensor.extract %x[%l] : tensor<4xi64>"


@pytest.mark.parametrize(
    ("body", "result", "x", "expected"),
    [
        (SCALED + "%r = arith.index_cast %l : index to i64", "i64", 0, [n << 31 for n in range(4)]),
        (SCALED + "%r = tensor.extract %x[%l] : tensor<4xi64>", "i64", 0, "out of range"),
        (GATHER, "i64", BIG, "out of range"),
        (CAST, "index", -5, [-5] * 4),
        (CAST, "index", BIG, TOO_WIDE),
    ],
    ids=range(5),
)
def test_in_a_kernel(tmp_path, body, result, x, expected):
    assert M4.build(tmp_path, build_generic_program(body, result)) == 0
    actual = M4.call(tmp_path, [np.full(4, x)], [("i8" if result == "i64" else "i4", 4)])
    assert expected in actual if isinstance(expected, str) else actual[0].tolist() == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%r = arith.muli %n, %n : index", TOO_WIDE),
        (
            "%r = affine.load %m[(symbol(%n) * 65536) floordiv 3] : memref<4xindex>",
            "an affine expression overflows",
        ),
    ],
    ids=["result", "map"],
)
def test_index_overflow_returns_an_error_status(tmp_path, body, message):
    text = (
        f"func.func @main(%m: memref<4xindex>, %n: index) -> index {{ {body} return %r : index }}"
    )
    assert M4.build(tmp_path, text) == 0
    assert message in M4.call(tmp_path, [np.zeros(4, np.int32), "65536"], [("i4", 1)])


@OPTIONS
def test_a_slice_to_the_end_is_clamped(tmp_path, flags):
    text = f"""func.func @main(%n: index) -> index {{
      %end = arith.constant {2**63 - 1} : index
      %r = arith.minsi %end, %n : index
      %zero = arith.constant 0 : index
      %s = arith.maxsi %r, %zero : index
      return %s : index
    }}"""
    assert M4.build(tmp_path, text, *flags) == 0
    assert M4.call(tmp_path, ["12"], [("i4", 1)]) == [12]


def test_address_keeps_the_target_pointer_width(tmp_path):
    """The riscv32 emulator's memory is above 2^31."""
    text = """func.func @main(%m: memref<4xi8>) -> i64 {
      %address = memref.extract_aligned_pointer_as_index %m : memref<4xi8> -> index
      %two = arith.constant 2 : index
      %next = arith.addi %address, %two : index
      %r = arith.index_castui %next : index to i64
      return %r : i64
    }"""
    assert MACHINES["riscv32"].build(tmp_path, text) == 0
    assert MACHINES["riscv32"].call(tmp_path, ["(void *)0x80400000"], [("i8", 1)]) == [0x80400002]


SUM = """%r = memref.alloca() : memref<index>
linalg.generic {indexing_maps = [affine_map<(i, j) -> (MAP)>, affine_map<(i, j) -> (i, j)>,
    affine_map<(i, j) -> ()>], iterator_types = ["reduction", "reduction"]}
    ins(%m, %v : memref<4xindex>, VIEW) outs(%r : memref<index>) {
  ^bb0(%a: index, %b: index, %o: index):
  %s = arith.addi %a, %o : index
  linalg.yield %s : index
}
%x = memref.load %r[] : memref<index>"""


def build_reduction(size, subscript):
    view = f"memref<2x{size}xindex, strided<[1, 0]>>"
    return (
        f"%v = memref.reinterpret_cast %m to offset: [0], sizes: [2, {size}], strides: [1, 0] "
        f": memref<4xindex> to {view}\n" + SUM.replace("MAP", subscript).replace("VIEW", view)
    )


@pytest.mark.parametrize(
    "body",
    [
        f"%x = arith.constant {BIG} : index",
        "%k = arith.constant 65536 : index\n%x = arith.muli %k, %k : index",
        f"%k = arith.constant {BIG} : index\n%x = memref.load %m[%k] : memref<4xindex>",
        f"%x = affine.load %m[symbol(%n) mod {BIG}] : memref<4xindex>",
        "%g = memref.get_global @g : memref<2xindex>\n%x = memref.load %g[%n] : memref<2xindex>",
        f"""%t = arith.constant dense<[1, {BIG}]> : tensor<2xindex>
        %x = tensor.extract %t[%n] : tensor<2xindex>""",
        f"""%x = affine.for %i = 0 to {BIG} iter_args(%s = %n) -> (index) {{
        affine.yield %i : index }}""",
        f"""%x = affine.for %i = 0 to 4 step {BIG} iter_args(%s = %n) -> (index) {{
        affine.yield %i : index }}""",
        f"""%v = memref.subview %m[0] [%n] [{BIG}]
            : memref<4xindex> to memref<?xindex, strided<[{BIG}]>>
        %x = memref.load %v[%n] : memref<?xindex, strided<[{BIG}]>>""",
        build_reduction(BIG, "i + 1"),
        build_reduction(2, f"(i + j) floordiv {BIG}"),
    ],
    ids=range(11),
)
def test_constant_that_exceeds_32_bits_is_rejected(tmp_path, capsys, body):
    text = f"""memref.global "private" constant @g : memref<2xindex> = dense<[1, {BIG}]>
    func.func @main(%m: memref<4xindex>, %n: index) -> index {{ {body}\nreturn %x : index }}"""
    assert M4.build(tmp_path, text) == 1
    error = capsys.readouterr().err
    assert "m.mlir:" in error and "fits in the target's 32 bits, got 429496729" in error
