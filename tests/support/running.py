"""Short programs and compilation helpers for the tests of the executors."""

import numpy as np
import pytest

import memplan

EXECUTORS = ("graph", "vm", "debug")
every_executor = pytest.mark.parametrize("executor", EXECUTORS)
native_executors = pytest.mark.parametrize("executor", EXECUTORS[:2])


def compile_text(text, executor="graph", **options):
    return memplan.compile(memplan.parse(text), executor=executor, **{"cache": False, **options})


def allocate_aligned(size, fill=0):
    """Returns `size` bytes of value `fill` at an address that is a multiple of 64."""
    padded = np.full(size + 64, fill, np.uint8)
    start = -padded.ctypes.data % 64
    return padded[start : start + size]


def generate_floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def format_dense_layers(rows="8", width=16):
    """Returns a program for `(x @ w) @ w`, which needs an arena for the first product."""
    x_type, weights = f"tensor<{rows}x{width}xf32>", f"tensor<{width}x{width}xf32>"
    return f"""
    func.func @main(%x: {x_type}, %w: {weights}) -> {x_type} {{
      %c0 = arith.constant 0 : index
      %zero = arith.constant 0.0 : f32
      %rows = tensor.dim %x, %c0 : {x_type}
      %empty = tensor.empty({"%rows" if rows == "?" else ""}) : {x_type}
      %zeros = linalg.fill ins(%zero : f32) outs(%empty : {x_type}) -> {x_type}
      %hidden = linalg.matmul ins(%x, %w : {x_type}, {weights}) outs(%zeros : {x_type}) -> {x_type}
      %y = linalg.matmul ins(%hidden, %w : {x_type}, {weights}) outs(%zeros : {x_type}) -> {x_type}
      return %y : {x_type}
    }}"""


def format_elementwise(op, element, operands=1, result=None, size="?"):
    """Returns a program that applies a scalar op to vectors of type `element`.

    `op` is the op's text before its operands, and `operands` is their count.
    """
    source, target = f"tensor<{size}x{element}>", f"tensor<{size}x{result or element}>"
    names = [f"%a{index}" for index in range(operands)]
    maps = ", ".join(["affine_map<(i) -> (i)>"] * (operands + 1))
    elements = ", ".join(f"{name}e" for name in names)
    return f"""
    func.func @main({", ".join(f"{name}: {source}" for name in names)}) -> {target} {{
      %c0 = arith.constant 0 : index
      %n = tensor.dim %a0, %c0 : {source}
      %empty = tensor.empty({"%n" if size == "?" else ""}) : {target}
      %y = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel"]}}
          ins({", ".join(names)} : {", ".join([source] * operands)}) outs(%empty : {target}) {{
      ^bb0({", ".join(f"{name}e: {element}" for name in names)}, %out: {result or element}):
        %r = {op} {elements} : {element}{f" to {result}" if result else ""}
        linalg.yield %r : {result or element}
      }} -> {target}
      return %y : {target}
    }}"""
