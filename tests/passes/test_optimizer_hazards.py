"""Programs on which a plausible optimization would be unsound."""

import numpy as np
import pytest
from support.agreement import Oracle
from support.layers import NetworkBuilder, Tensor, compile_and_check
from support.program_text import Program
from support.running import compile_text, generate_floats

import memplan
from memplan.analysis.nests.lifting import cache_nests, lift_op


def add_map(net, index, x, size, name: str | None = "arith.negf"):
    body = f"%r = {name} %a : f32" if name else "%r = arith.select %true, %a, %a : f32"
    return net.emit_generic(
        f"{index}; i", [x], net.emit_empty([size]), "%true = arith.constant true\n" + body
    )


def add_slice(net, x, offset, size):
    return net.emit_op(
        f"tensor.extract_slice {x.name}[{offset}][{size}][1] : {x.type} to RESULT", [size]
    )


def format_assertion(net, value, predicate="ord"):
    return (
        f"%ok = arith.cmpf {predicate}, {value}, {net.emit_constant(0)} : f32\ncf.assert %ok, "
        '"refused"\n'
    )


def test_load_in_body_is_not_moved_past_store():
    text = """
    func.func @main(%m: memref<4xf32>, %new: f32) -> tensor<4xf32> {
      %c1 = arith.constant 1 : index
      %empty = tensor.empty() : tensor<4xf32>
      %old = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>],
          iterator_types = ["parallel"]} outs(%empty : tensor<4xf32>) {
      ^bb0(%out: f32):
        %i = linalg.index 0 : index
        %r = memref.load %m[%i] : memref<4xf32>
        linalg.yield %r : f32
      } -> tensor<4xf32>
      memref.store %new, %m[%c1] : memref<4xf32>
      %y = linalg.add ins(%old, %old : tensor<4xf32>, tensor<4xf32>)
          outs(%empty : tensor<4xf32>) -> tensor<4xf32>
      return %y : tensor<4xf32>
    }"""
    np.testing.assert_array_equal(
        compile_text(text)(generate_floats(4), 9.0), 2 * generate_floats(4)
    )


@pytest.mark.parametrize("name", [None, "math.exp"])
def test_reversed_read_of_dynamic_slice(name):
    net = NetworkBuilder(length=3)
    net.add_input("?")
    window = add_map(net, "i", add_slice(net, net.add_input(20), "%n", 8), 8, name)
    compile_and_check(net.build_program(add_map(net, "7-i", window, 8)))


@pytest.mark.parametrize("name", [None, "math.exp"])
def test_reduction_initialized_from_dynamic_slice_of_reversed_tensor(name):
    net = NetworkBuilder(length=3)
    net.add_input("?")
    start = add_slice(net, add_map(net, "7-i", net.add_input(8), 8, name), "%n", 4)
    start = add_map(net, "i", start, 4, None)
    total = net.emit_generic(
        "i j; i", [net.add_input(4, 3)], start, "%r = arith.addf %a, %out : f32"
    )
    compile_and_check(net.build_program(net.apply("math.exp", total)))


def test_reversed_read_of_dynamic_concat_operand():
    net = NetworkBuilder(length=3)
    head, tail = net.add_input("?"), net.apply("math.exp", net.add_input(64))
    backwards = add_map(net, "63-i", tail, 64)
    operands = f"{head.name}, {tail.name} : ({head.type}, {tail.type})"
    compile_and_check(
        net.build_program(
            backwards, net.emit_op(f"tensor.concat dim(0) {operands} -> RESULT", ["?"])
        )
    )


def test_two_ops_read_one_slice_of_reduction():
    net = NetworkBuilder()
    window = add_slice(net, net.reduce("arith.addf", net.add_input(8, 5), [0]), 0, 4)
    compile_and_check(
        net.build_program(net.apply("math.exp", window), net.apply("arith.negf", window))
    )


def test_assertion_fails_in_rows_outside_slice():
    net = NetworkBuilder()
    body = format_assertion(net, "%a") + "%r = arith.addf %a, %out : f32"
    total = net.emit_generic("i j; i", [net.add_input(8, 5)], net.fill([8], 0), body)
    executable = compile_text(
        net.build_program(net.apply("math.exp", add_slice(net, total, 0, 4))).text
    )
    net.arrays[0][7] = np.nan
    with pytest.raises(memplan.MemplanError, match="refused"):
        executable(*net.arrays)


def test_weights_in_both_factors_are_not_scaled():
    net = NetworkBuilder()
    body = """%s = arith.addf %a, %b : f32
              %p = arith.mulf %s, %b : f32
              %r = arith.addf %p, %out : f32"""
    operands = [net.add_input(4, 5), net.add_weight(5, 6)]
    total = net.emit_generic("i k; k j; i j", operands, net.fill([4, 6], 0), body)
    compile_and_check(
        net.build_program(net.apply("arith.mulf", total, net.add_weight(6), along=[1]))
    )


def test_bias_used_only_by_assertion_is_not_folded_into_sum():
    net = NetworkBuilder()
    total = net.emit_contraction("i k; k j; i j", net.add_input(4, 5), net.add_weight(5, 6), [4, 6])
    body = "%s = arith.addf %a, %b : f32\n" + format_assertion(net, "%s")
    body += "%true = arith.constant true\n%r = arith.select %true, %a, %a : f32"
    result = net.emit_generic(
        "i j; j; i j", [total, net.add_weight(6)], net.emit_empty([4, 6]), body
    )
    compile_and_check(net.build_program(result))


def test_assertion_on_weights_is_not_hoisted_out_of_branch():
    net = NetworkBuilder(length=3)
    net.add_input("?")
    weights, result = net.add_weight(8), Tensor("%result", [8])
    net.lines += [
        "%never = arith.cmpi eq, %n, %axis : index",
        f"%result = scf.if %never -> {result.type} {{",
    ]
    body = format_assertion(net, "%a", "uno") + "%r = math.exp %a : f32"
    guarded = net.emit_generic("i; i", [weights], net.emit_empty([8]), body)
    for value, after in (net.apply("math.exp", guarded), "} else {"), (weights, "}"):
        net.lines.append(f"scf.yield {value.name} : {value.type} {after}")
    compile_and_check(net.build_program(result))


def test_long_view_chain_does_not_exceed_recursion_limit():
    net = NetworkBuilder()
    x = net.apply("math.exp", net.add_input(1200))
    for size in range(1199, 100, -1):
        x = add_slice(net, x, 1, size)
    compile_and_check(net.build_program(x))


def test_weights_are_folded_across_blocks_in_any_order():
    net = NetworkBuilder()
    x, weights = net.add_input(8), net.add_weight(8)
    net.lines += ["cf.br ^first", "^first:"]
    powers = net.apply("math.exp", weights)
    net.lines += ["cf.br ^second", "^second:"]
    result = net.apply("arith.addf", x, net.apply("math.exp", powers))
    net.lines.append("cf.br ^end")
    second = net.lines.index("^second:")
    net.lines = [net.lines[0], *net.lines[second:], *net.lines[1:second], "^end:"]
    compile_and_check(net.build_program(result))


def test_op_is_not_replaced_by_later_equivalent_op():
    text = """
    #id = affine_map<(i) -> (i)>
    !t = tensor<8xf32>
    func.func @main(%x: !t) -> (!t, !t) {
      %e = tensor.empty() : !t
      %copy, %other = linalg.generic {indexing_maps = [#id, #id, #id],
          iterator_types = ["parallel"]} ins(%x : !t) outs(%e, %e : !t, !t) {
      ^bb0(%a: f32, %o: f32, %p: f32):
        %r = arith.negf %a : f32
        linalg.yield %a, %r : f32, f32
      } -> (!t, !t)
      %early = linalg.exp ins(%copy : !t) outs(%e : !t) -> !t
      %same = linalg.copy ins(%early : !t) outs(%other : !t) -> !t
      %sum = linalg.add ins(%same, %x : !t, !t) outs(%e : !t) -> !t
      %late = linalg.exp ins(%x : !t) outs(%e : !t) -> !t
      return %sum, %late : !t, !t
    }"""
    x = generate_floats(8)
    np.testing.assert_allclose(compile_text(text)(x), [np.exp(x) + x, np.exp(x)], atol=1e-5)


@pytest.mark.parametrize("groups", [4, 16, 5])
def test_chain_fuses_across_collapse_and_expand(groups):
    net = NetworkBuilder()
    powers = net.apply("math.exp", net.add_input(8, 6, 10))
    flat = net.emit_op(
        f"tensor.collapse_shape {powers.name} [[0, 1, 2]] : {powers.type} into RESULT", [480]
    )
    shape = [groups, 480 // groups]
    grouped = net.emit_op(
        f"tensor.expand_shape {flat.name} [[0, 1]] output_shape {shape} : {flat.type} into RESULT",
        shape,
    )
    executable = compile_and_check(net.build_program(net.reduce("arith.addf", grouped, [0])))
    # Five groups do not align with the source axes.
    assert groups == 5 or executable.arena_bytes_for(*net.arrays) < 480


@pytest.mark.parametrize(
    ("op", "results"),
    [("min", "3, m - i"), ("max", "1, m - i"), ("apply", "m - i"), ("apply", "(m + i) ceildiv 2")],
)
def test_rematerialized_affine_size_equals_original(op, results):
    text = f"""
    !rows = tensor<?x4x1xf32>
    !square = tensor<1x?x?xf32>
    func.func @main(%x: tensor<16x4x1xf32>, %m: index, %i: index) -> (!rows, !square) {{
      %n = affine.{op} affine_map<(m, i) -> ({results})>(%m, %i)
      %part = tensor.extract_slice %x[1, 0, 0][%n, 4, 1][1, 1, 1] : tensor<16x4x1xf32> to !rows
      %rows = tensor.empty(%n) : !rows
      %powers = linalg.exp ins(%part : !rows) outs(%rows : !rows) -> !rows
      %zero = arith.constant 0.0 : f32
      %square = tensor.empty(%n, %n) : !square
      %zeros = linalg.fill ins(%zero : f32) outs(%square : !square) -> !square
      %products = linalg.contract indexing_maps = [affine_map<(b, i, j, k) -> (i, k, b)>,
          affine_map<(b, i, j, k) -> (j, k, b)>, affine_map<(b, i, j, k) -> (b, i, j)>]
          ins(%powers, %part : !rows, !rows) outs(%zeros : !square) -> !square
      %squares = linalg.square ins(%products : !square) outs(%square : !square) -> !square
      return %powers, %squares : !rows, !square
    }}"""
    x = generate_floats(16, 4, 1)
    calls = [[x, np.int64(m), np.int64(i)] for m, i in [(9, 2), (5, 4)]]
    oracle = Oracle(Program(text, calls, tolerance=1e-4))
    oracle.check_passes()
    oracle.check_builds([("graph", True)])


def test_cached_nest_is_invalidated_when_op_changes():
    module = memplan.parse("""
    func.func @main(%x: memref<4xf32>, %y: memref<4xf32>) {
      linalg.add ins(%x, %y : memref<4xf32>, memref<4xf32>) outs(%y : memref<4xf32>)
      func.return
    }""")
    add = next(op for op in module.walk() if op.name == "linalg.add")
    with cache_nests():
        first = lift_op(add)
        assert lift_op(add) is first and len(first.nest.reads) == 2
        add.operands[0] = add.operands[1]
        assert [read.source for read in lift_op(add).nest.reads] == [add.operands[1]]
