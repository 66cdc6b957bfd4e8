"""Tests that the debug executor's whole-array evaluation matches a scalar loop nest."""

import numpy as np
import pytest
from support import upstream
from support.paths import TESTS_DIRECTORY

import memplan
from memplan.runtime.debug import interpret, linalg

MODELS = TESTS_DIRECTORY / "models"

SUM = "%t = arith.mulf %a, %b : f32\n%r = arith.addf %o, %t : f32"
GUARDED = """
  %i = linalg.index 0 : index
  %three = arith.constant 3 : index
  %inside = arith.cmpi ult, %i, %three : index
  %r = scf.if %inside -> f32 {
    %v = memref.load %y[%i] : memref<3xf32>
    %w = arith.addf %v, %a : f32
    scf.yield %w : f32
  } else {
    scf.yield %b : f32
  }"""
LOOPING = """
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %i = linalg.index 0 : index
  %r = scf.for %k = %zero to %i step %one iter_args(%s = %b) -> f32 {
    %n = arith.addf %s, %a : f32
    scf.yield %n : f32
  }"""

# Each case has the loops (uppercase for reductions), each operand's shape and indices, and the
# body.
NESTS = {
    "matmul": ("ijK", "5x7:i,K", "7x3:K,j", "5x3:i,j", SUM),
    "dot": ("K", "9:K", "9:K", ":", SUM),
    "strided convolution": ("iK", "14:i * 2 + K * 3", "3:K", "4:i", SUM),
    "reversed": ("ij", "4x5:3 - i,j", "5:j", "5x4:j,i", "%r = arith.subf %a, %b : f32"),
    "window max": ("iK", "9:i + K", "3:K", "7:i", "%r = arith.maximumf %a, %o : f32"),
    "sum of a constant term": ("iK", "4:i", "6:K", "4:i", "%r = arith.addf %a, %o : f32"),
    "order matters": ("iK", "4x6:i,K", "6:K", "4:i", "%r = arith.subf %a, %o : f32"),
    "last one wins": ("iK", "4x6:i,K", "6:K", "4:i", "%r = arith.addf %a, %b : f32"),
    "scatter": ("iK", "5:i", "3:K", "7:i + K", SUM),
    "gathered": ("iK", "3x4:i floordiv 4,(i + K) mod 4", "2:K", "12:i", SUM),
    "packed output": ("i", "12:i", "12:i", "4x3:i mod 4,i floordiv 4", SUM),
    "diagonal": ("i", "4x4:i,i", ":", "4x4:i,i", SUM),
    "guarded load": ("ij", "6x3:i,j", "3:j", "6x3:i,j", GUARDED),
    "loop in the body": ("ij", "4x3:i,j", "3:j", "4x3:i,j", LOOPING),
}


def build_program(loops, *operands, body):
    """Returns the text of a `linalg.generic` function for a case in NESTS, and random operands."""
    shapes = [[int(n) for n in operand.split(":")[0].split("x") if n] for operand in operands]
    x, y, out = (f"memref<{''.join(f'{n}x' for n in shape)}f32>" for shape in shapes)
    maps = [
        f"affine_map<({', '.join(loops)}) -> ({operand.split(':')[1]})>" for operand in operands
    ]
    kinds = ['"reduction"' if loop.isupper() else '"parallel"' for loop in loops]
    text = f"""
    func.func @main(%x: {x}, %y: {y}, %out: {out}) {{
      linalg.generic {{indexing_maps = [{", ".join(maps)}], iterator_types = [{", ".join(kinds)}]}}
          ins(%x, %y : {x}, {y}) outs(%out : {out}) {{
      ^bb0(%a: f32, %b: f32, %o: f32):
        {body}
        linalg.yield %r : f32
      }}
      return
    }}"""
    random = np.random.default_rng(0)
    return text, [np.asarray(random.integers(-9, 9, shape), np.float32) for shape in shapes]


@pytest.mark.parametrize("name", NESTS)
def test_a_nest_matches_upstream_at_any_tile_size(name, monkeypatch):
    text, arrays = build_program(*NESTS[name][:-1], body=NESTS[name][-1])
    expected = arrays[-1].copy()
    upstream.Program(text)(*arrays[:-1], expected)
    for limit in (1, 5, 1000):
        monkeypatch.setattr(linalg, "_TILE_ELEMENTS", limit)
        monkeypatch.setattr(linalg, "_CONTRACTION_TILE_ELEMENTS", limit)
        interpret(memplan.parse(text), "main", [*arrays[:-1], actual := arrays[-1].copy()])
        np.testing.assert_array_equal(actual, expected)


def test_overlapping_operands_are_evaluated_elementwise():
    text, (x, y, _) = build_program("ij", "4x4:j,i", "4:j", "4x4:i,j", body=SUM)
    expected, transposed_first = x.copy(), x + x.T * y
    upstream.Program(text)(expected, y, expected)
    interpret(memplan.parse(text), "main", [x, y, x])
    np.testing.assert_array_equal(x, expected)
    assert not np.array_equal(x, transposed_first)


@pytest.mark.parametrize("indices", ["i + K", "(i + K) floordiv 1 + K floordiv 2"])
def test_out_of_bounds_map_on_a_dynamic_operand_raises(indices):
    text, arrays = build_program("iK", f"6:{indices}", "3:K", "5:i", body=SUM)
    with pytest.raises(memplan.MemplanError, match="out of range for axis 0 of size 6"):
        interpret(memplan.parse(text.replace("<6x", "<?x")), "main", arrays)


@pytest.mark.parametrize("name", ["bert_dynamic", "gpt2", "unet"])
def test_a_model_gives_pytorchs_result(name):
    arrays = np.load(MODELS / f"{name}.npz")
    inputs = [arrays[key] for key in arrays if key.startswith("in")]
    (result,) = interpret(memplan.parse((MODELS / f"{name}.mlir").read_text()), "main", inputs)
    np.testing.assert_allclose(result, arrays["out0"], rtol=1e-3, atol=2e-4)
