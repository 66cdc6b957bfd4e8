"""Strided outputs, aliased arguments and overlapping operands, under the passes on buffers."""

import numpy as np
import pytest
from support.agreement import BUFFER_PASSES, Oracle, check_overlap_is_rejected
from support.program_text import Program
from support.running import compile_text, every_executor

from memplan import MemplanError
from memplan.passes import TileToScratchpad


def make_array(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape)


def check_program(text, *arguments, capacity=4096):
    oracle = Oracle(Program(text, [list(arguments)]))
    oracle.check_tiles(capacity)
    oracle.check_buffer_passes()


@every_executor
@pytest.mark.parametrize("capacity", [96, 4096])
def test_interleaved_outputs_do_not_overwrite_each_other(executor, capacity):
    even, odd = (f"memref<3x4xi32, strided<[9, 2], offset: {offset}>>" for offset in (0, 1))
    maps = ", ".join(["affine_map<(i, j) -> (i, j)>"] * 3)
    text = f"""func.func @main(%x: memref<3x4xi32>, %out: memref<3x9xi32>) {{
      %even = memref.subview %out[0, 0] [3, 4] [1, 2] : memref<3x9xi32> to {even}
      %odd = memref.subview %out[0, 1] [3, 4] [1, 2] : memref<3x9xi32> to {odd}
      linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel", "parallel"]}}
          ins(%x : memref<3x4xi32>) outs(%even, %odd : {even}, {odd}) {{
      ^bb0(%value: i32, %old_even: i32, %old_odd: i32):
        %square = arith.muli %value, %value : i32
        linalg.yield %value, %square : i32, i32
      }}
      return
    }}"""
    x, actual, expected = make_array(3, 4), make_array(3, 9), make_array(3, 9)
    expected[:, 0:8:2], expected[:, 1:8:2] = x, x * x
    executable = compile_text(text, executor, scratchpad=capacity)
    executable(x, actual)
    np.testing.assert_array_equal(actual, expected)
    assert executable.plan.transferred_bytes == 3 * x.nbytes


@pytest.mark.parametrize("slices", [[("%i", 4, 2)], [("%i", 1, 1), ("%j", 1, 1)]])
def test_parallel_iterations_store_only_their_own_slices(slices):
    body = ""
    for index, (offset, size, stride) in enumerate(slices):
        view_type = f"memref<{size}xi32, strided<[{stride}], offset: ?>>"
        body += f"""
        %view{index} = memref.subview %out[{offset}] [{size}] [{stride}]
            : memref<8xi32> to {view_type}
        linalg.add ins(%view{index}, %view{index} : {view_type}, {view_type})
            outs(%view{index} : {view_type})"""
    text = f"""func.func @main(%out: memref<8xi32>) {{
      scf.forall (%i) in (2) {{
        %j = affine.apply affine_map<(i) -> (i + 2)>(%i)
        {body}
      }}
      return
    }}"""
    check_program(text, make_array(8))


def test_fused_ops_do_not_store_read_only_halo():
    inner, shifted = (f"memref<8xi32, strided<[1], offset: {offset}>>" for offset in (0, 1))
    text = f"""func.func @main(%x: memref<8xi32>, %a: memref<9xi32>) -> memref<8xi32> {{
      %inner = memref.subview %a[0] [8] [1] : memref<9xi32> to {inner}
      %shifted = memref.subview %a[1] [8] [1] : memref<9xi32> to {shifted}
      %one = arith.constant 1 : i32
      %out = memref.alloc() : memref<8xi32>
      linalg.fill ins(%one : i32) outs(%inner : {inner})
      linalg.add ins(%inner, %shifted : {inner}, {shifted}) outs(%out : memref<8xi32>)
      return %out : memref<8xi32>
    }}"""
    executable = compile_text(text, "debug", scratchpad=4096)
    assert executable(make_array(8), make_array(9)).tolist() == [2] * 7 + [10]
    fill_bytes = [row.bytes for row in executable.plan.traffic if row.place == "<string>:6:7"]
    assert fill_bytes == [8 * 4]


HEAD, LAST = "memref<2x4xi32, strided<[4, 1]>>", "memref<4xi32, strided<[1], offset: 8>>"
REDUCE = (
    f"linalg.reduce {{ arith.addi }} ins(%a_head : {HEAD}) outs(%b_last : {LAST}) dimensions = [0]"
)
READ = f"linalg.add ins(%a_last, %a_last : {LAST}, {LAST}) outs(%out : memref<4xi32>)"
FILL_HEAD = f"linalg.fill ins(%one : i32) outs(%b_head : {HEAD})"
FILL_LAST = f"linalg.fill ins(%one : i32) outs(%b_last : {LAST})"


def generate_reduction(*ops):
    return f"""func.func @main(%a: memref<3x4xi32>, %b: memref<3x4xi32>) -> memref<4xi32> {{
      %one = arith.constant 1 : i32
      %out = memref.alloc() : memref<4xi32>
      %a_head = memref.subview %a[0, 0] [2, 4] [1, 1] : memref<3x4xi32> to {HEAD}
      %b_head = memref.subview %b[0, 0] [2, 4] [1, 1] : memref<3x4xi32> to {HEAD}
      %a_last = memref.subview %a[2, 0] [1, 4] [1, 1] : memref<3x4xi32> to {LAST}
      %b_last = memref.subview %b[2, 0] [1, 4] [1, 1] : memref<3x4xi32> to {LAST}
      {"\n".join(ops)}
      return %out : memref<4xi32>
    }}"""


@pytest.mark.parametrize(
    "ops", [(REDUCE, READ), (FILL_HEAD, REDUCE, READ), (FILL_LAST, READ, REDUCE)], ids=range(3)
)
def test_reduction_arguments_may_alias_outside_its_operands(ops):
    array = make_array(3, 4)
    check_program(generate_reduction(*ops), array, array)


def test_reduction_on_arguments_is_fused_with_fill():
    text = generate_reduction(FILL_LAST, REDUCE).replace("-> memref<4xi32> {", "{")
    text = text.replace("return %out : memref<4xi32>", "return")
    assert compile_text(text, "debug", scratchpad=4096).plan.transferred_bytes == (8 + 4) * 4


@every_executor
def test_tiling_preserves_copy_between_overlapping_arguments(executor):
    text = """func.func @main(%a: memref<99xi32>, %b: memref<99xi32>) {
      memref.copy %a, %b : memref<99xi32> to memref<99xi32>
      return
    }"""
    array = make_array(140)
    compile_text(text, executor, scratchpad=64)(array[:99], array[41:])
    np.testing.assert_array_equal(array[41:], make_array(99))


@pytest.mark.parametrize("passes", [[TileToScratchpad(capacity=4096)], BUFFER_PASSES])
@pytest.mark.parametrize("offsets", [(0, 1), (1, 0), (0, 500), (500, 0)])
def test_overlapping_operands_are_rejected(passes, offsets):
    buffer_type = "memref<4596xi32>"
    source, target = (f"memref<4096xi32, strided<[1], offset: {offset}>>" for offset in offsets)
    text = f"""func.func @main(%x: {buffer_type}) -> memref<i32> {{
      %buffer = memref.alloc() : {buffer_type}
      %sum = memref.alloc() : memref<i32>
      %source = memref.subview %buffer[{offsets[0]}] [4096] [1] : {buffer_type} to {source}
      %target = memref.subview %buffer[{offsets[1]}] [4096] [1] : {buffer_type} to {target}
      %zero = arith.constant 0 : i32
      linalg.fill ins(%zero : i32) outs(%sum : memref<i32>)
      linalg.add ins(%x, %x : {buffer_type}, {buffer_type}) outs(%buffer : {buffer_type})
      linalg.add ins(%source, %source : {source}, {source}) outs(%target : {target})
      linalg.reduce {{ arith.addi }} ins(%buffer : {buffer_type}) outs(%sum : memref<i32>)
          dimensions = [0]
      return %sum : memref<i32>
    }}"""
    check_overlap_is_rejected(Program(text, []), passes)


@pytest.mark.parametrize("executor", ["graph", "debug"])
def test_out_of_bounds_window_still_fails(executor):
    view = "memref<?xi32, strided<[1]>>"
    text = f"""func.func @main(%x: memref<16xi32>, %size: index, %out: memref<8xi32>) {{
      %view = memref.subview %x[0] [%size] [1] : memref<16xi32> to {view}
      linalg.generic {{indexing_maps = [affine_map<(i) -> (2 * i)>, affine_map<(i) -> (i)>],
          iterator_types = ["parallel"]}} ins(%view : {view}) outs(%out : memref<8xi32>) {{
      ^bb0(%value: i32, %old: i32):
        linalg.yield %value : i32
      }}
      return
    }}"""
    executable, out = compile_text(text, executor, scratchpad=4096), make_array(8)
    executable(make_array(16), 15, out)
    assert out.tolist() == list(range(1, 16, 2))
    with pytest.raises(MemplanError, match="reaches past dimension 0 of %view"):
        executable(make_array(16), 14, out)
