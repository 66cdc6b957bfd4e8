"""Vector kernels at the edges of their tiles and blocks, for each width of vector."""

import platform
import re
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest
from llvmlite import ir
from support.layers import NetworkBuilder, compile_and_check
from support.onnx_text import parse_model
from support.running import compile_text, format_dense_layers, generate_floats

import memplan
from memplan.codegen import backend
from memplan.codegen.machine import compile_to_object, resolve_target
from memplan.codegen.program import Program
from memplan.compiler.binding import bind_entry_point
from memplan.compiler.generation import generate_graph_code
from memplan.compiler.options import Options
from memplan.compiler.planning import plan_module
from memplan.frontend.mlir import parse

CPUS = [None, "haswell", "x86-64"] if platform.machine() == "x86_64" else [None]
_EXP = "%r = math.exp %a : f32"
every_cpu = pytest.mark.parametrize("cpu", CPUS)


@every_cpu
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 5, 3), (13, 9, 83), (1, 70, 200), (25, 2500, 130), (7, 1100, 515)]
)
def test_contractions(shape, cpu):
    rows, depth, columns = shape
    net = NetworkBuilder()
    x = net.add_input(rows, depth)
    product = net.emit_contraction(
        "i k; k j; i j", x, net.add_input(depth, columns), (rows, columns)
    )
    transposed_product = net.emit_contraction(
        "i k; j k; i j", x, net.add_input(columns, depth), (rows, columns)
    )
    compile_and_check(
        net.build_program(product, transposed_product, net.add_dense(x, columns)), cpu=cpu
    )


@every_cpu
def test_dynamic_extents_handle_every_remainder(cpu):
    net = NetworkBuilder(3)
    x = net.add_input("?", 10)
    program = net.build_program(
        net.add_softmax(net.emit_contraction("i k; j k; i j", x, x, ("?", "?")))
    )
    executable = compile_and_check(program, cpu=cpu)
    for length in [*range(1, 20), 63, 64, 65, 81]:
        x = generate_floats(length, 10)
        powers = np.exp(x @ x.T - (x @ x.T).max(1, keepdims=True))
        expected = powers / powers.sum(1, keepdims=True)
        np.testing.assert_allclose(executable(x), expected, rtol=1e-3, atol=1e-6)


@every_cpu
@pytest.mark.parametrize("disabled", [[], ["layouts"]])
def test_convolutions(cpu, disabled):
    net = NetworkBuilder()
    x = net.add_convolution(net.add_input(5, 11, 19), 21, stride=2)
    compile_and_check(
        net.build_program(net.add_convolution(net.add_convolution(x, None, 5), 130, dilation=2)),
        cpu=cpu,
        disable=disabled,
    )


@every_cpu
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("height", "width"), [(7, 7), (5, 3), (9, 2), (4, 13)])
def test_convolutions_over_short_rows(cpu, threads, height, width):
    net = NetworkBuilder()
    x = net.add_convolution(net.add_convolution(net.add_input(4, height, width), 40), 8)
    compile_and_check(net.build_program(net.add_convolution(x, 24)), cpu=cpu, threads=threads)


def test_short_rows_are_coalesced_into_full_tiles():
    net = NetworkBuilder()
    operands = net.add_input(9, 9, 32), net.add_input(3, 3, 32, 32)
    program = net.build_program(
        net.emit_contraction("h+r w+s c; r s c f; h w f", *operands, (7, 7, 32))
    )
    assembly = compile_to_assembly(parse(program.text), "x86_64-linux-gnu", "haswell")
    fma_counts = {block.count("vfmadd") for block in assembly.split("\n.LBB")}
    assert fma_counts == {0, 10, 12}


def test_rows_with_a_dynamic_stride_are_stored_without_scatter():
    net = NetworkBuilder(3)
    x = net.add_input("?", 10)
    source = parse(net.build_program(net.emit_contraction("i k; j k; i j", x, x, ("?", "?"))).text)
    assert "scatter" not in compile_to_assembly(source, "x86_64-linux-gnu", "skx")


@every_cpu
@pytest.mark.parametrize("columns", [31, 32, 33, 49, 95])
def test_long_elementwise_body_handles_the_row_remainder(cpu, columns):
    net = NetworkBuilder()
    compile_and_check(net.build_program(net.add_softmax(net.add_input(3, columns))), cpu=cpu)


def test_a_long_elementwise_body_interleaves_its_registers():
    net = NetworkBuilder()
    x = net.add_input(256)
    source = parse(
        net.build_program(net.emit_generic("i; i", [x], net.emit_empty(x.shape), _EXP)).text
    )
    assembly = compile_to_assembly(source, "x86_64-linux-gnu", "haswell")
    assert assembly.rindex("vminps") < assembly.index("vfmadd")


@every_cpu
@pytest.mark.parametrize("threads", [1, 2])
def test_wide_depthwise_convolution_is_blocked_by_channel(cpu, threads):
    net = NetworkBuilder()
    x = net.add_convolution(net.add_convolution(net.add_input(3, 6, 9), 101, window=1), None, 5)
    compile_and_check(
        net.build_program(net.add_convolution(x, 8, window=1)), cpu=cpu, threads=threads
    )


def build_shared_key_scores(groups, narrow):
    """Returns a module that computes attention scores for `groups` query heads that share keys of
    the element type `narrow`. The query and key counts are dynamic.
    """
    queries, keys, scores = f"{groups}x10x?xf32", f"?x10x{narrow}", f"{groups}x?x?xf32"
    maps = (
        f"affine_map<(g, j, i, k) -> ({indices})>" for indices in ("g, k, i", "j, k", "g, j, i")
    )
    return parse(f"""
    func.func @main(%q: tensor<{queries}>, %k: tensor<{keys}>, %s: tensor<{scores}>)
        -> tensor<{scores}> {{
      %r = linalg.generic {{indexing_maps = [{", ".join(maps)}],
          iterator_types = ["parallel", "parallel", "parallel", "reduction"]}}
          ins(%q, %k : tensor<{queries}>, tensor<{keys}>) outs(%s : tensor<{scores}>) {{
      ^bb0(%a: f32, %b: {narrow}, %sum: f32):
        %wide = arith.extf %b : {narrow} to f32
        %product = arith.mulf %a, %wide : f32
        %next = arith.addf %sum, %product : f32
        linalg.yield %next : f32
      }} -> tensor<{scores}>
      func.return %r : tensor<{scores}>
    }}""")


@every_cpu
@pytest.mark.parametrize(("groups", "narrow"), [(3, "f16"), (7, "f16"), (2, "bf16")])
def test_heads_that_share_narrow_keys(cpu, groups, narrow):
    run = memplan.compile(build_shared_key_scores(groups, narrow), cpu=cpu, threads=2, cache=False)
    dtype = np.float16 if narrow == "f16" else ml_dtypes.bfloat16
    for length, count in (1, 1), (8, 13), (11, 4), (37, 50):
        q, s = generate_floats(groups, 10, length), generate_floats(groups, count, length, seed=1)
        k = generate_floats(count, 10, seed=2).astype(dtype)
        expected = s + np.einsum("gki,jk->gji", q, k.astype(np.float32))
        np.testing.assert_allclose(run(q, k, s), expected, rtol=1e-4, atol=1e-4)


def test_shared_narrow_keys_are_converted_once():
    blocks = compile_to_assembly(
        build_shared_key_scores(3, "f16"), "x86_64-linux-gnu", "haswell"
    ).split("\n.LBB")
    inner_loop = max(blocks, key=lambda block: block.count("vfmadd"))
    assert inner_loop.count("vfmadd") == 3 * inner_loop.count("vcvtph2ps") == 9
    assert "vpinsrw" not in inner_loop


def test_attention_over_long_rows_packs_its_keys_and_values():
    net = NetworkBuilder()
    queries, keys, values = (net.add_input(size, 8, 32) for size in (256, 1024, 1024))
    scores = net.emit_contraction("i h k; j h k; h i j", queries, keys, (8, 256, 1024))
    program = net.build_program(
        net.emit_contraction("h i j; j h k; i h k", scores, values, (256, 8, 32))
    )
    options, target = Options(), resolve_target("haswell", "x86_64-linux-gnu")
    planned = plan_module(bind_entry_point(parse(program.text), options), options, target)
    assert len(set(re.findall(r"affine_map<[^>]*>[^>]*floordiv 16", str(planned.module)))) == 2
    run = memplan.compile(parse(program.text), cpu="x86-64" if len(CPUS) > 1 else None)
    q, k, v = program.calls[0]
    expected = np.einsum("ihk,jhk,jhl->ihl", q, k, v, optimize=True)
    np.testing.assert_allclose(run(q, k, v), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("threads", [1, 2])
def test_only_threaded_code_prefetches_result_tiles(threads):
    options, target = Options(threads=threads), resolve_target("haswell", "x86_64-linux-gnu")
    planned = plan_module(
        bind_entry_point(parse(format_dense_layers("?", 64)), options), options, target
    )
    generate_graph_code(program := Program(target, {}, threaded=threads > 1), planned)
    assert bool(re.search(r"llvm.prefetch.*, i32 1, i32 3,", str(program.module))) == (threads > 1)


def test_convolution_with_many_input_channels_is_summed_in_blocks():
    net = NetworkBuilder()
    compile_and_check(
        net.build_program(
            net.add_convolution(net.add_convolution(net.add_input(3, 5, 7), 700, window=1), 70)
        )
    )


@pytest.mark.parametrize("name", ["arith.addf", "arith.mulf", "arith.maximumf", "arith.subf"])
@pytest.mark.parametrize("kept_axes", [[], [0], [2], [0, 2]])
def test_reductions(name, kept_axes):
    """Subtraction has no identity here, so it runs in order."""
    net = NetworkBuilder()
    program = net.build_program(net.reduce(name, net.add_input(3, 2, 71), kept_axes, start=1.5))
    net.arrays[0][:] = 1 + net.arrays[0] / 50
    compile_and_check(program)


def test_results_are_bit_identical_for_any_thread_count():
    x, weights = generate_floats(203, 150), generate_floats(150, 150, seed=1)
    results = [
        compile_text(format_dense_layers("203", 150), threads=n)(x, weights) for n in (1, 2, 3)
    ]
    assert all(np.array_equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize(
    ("triple", "cpu", "vector"),
    [
        ("x86_64-linux-gnu", "skylake-avx512", "v16f32"),
        ("x86_64-linux-gnu", "haswell", "v8f32"),
        ("aarch64-linux-gnu", "cortex-a72", "v4f32"),
    ],
)
def test_contractions_use_the_full_vector_width(triple, cpu, vector):
    options, target = Options(), resolve_target(cpu, triple)
    planned = plan_module(
        bind_entry_point(parse(format_dense_layers("?", 64)), options), options, target
    )
    generate_graph_code(program := Program(target, {}), planned)
    text = str(program.module)
    assert text.count(f'call <{vector[1:-3]} x float> @"llvm.fmuladd.{vector}"') >= 12
    assert text.count('define internal i32 @"memplan.kernel.') == 1
    assert compile_to_object(text, target)


@pytest.mark.parametrize(("columns", "is_fetched"), [(200, False), (2000, True)])
def test_unpacked_operand_is_prefetched_if_its_row_stride_is_large(columns, is_fetched):
    net = NetworkBuilder()
    product = net.emit_contraction(
        "i k; k j; i j", net.add_input(8, 900), net.add_input(900, columns), (8, columns)
    )
    options, target = Options(), resolve_target("haswell", "x86_64-linux-gnu")
    planned = plan_module(
        bind_entry_point(parse(net.build_program(product).text), options), options, target
    )
    generate_graph_code(program := Program(target, {}), planned)
    assert ("llvm.prefetch" in str(program.module)) == is_fetched


@pytest.mark.parametrize(("rows", "is_packed"), [(64, False), (260, True)])
def test_large_operand_is_packed_in_panels(rows, is_packed):
    net = NetworkBuilder()
    product = net.emit_contraction(
        "i k; k j; i j", net.add_input(rows, 300), net.add_input(300, 1024), (rows, 1024)
    )
    program = net.build_program(product)
    run = memplan.compile(parse(program.text), cpu="x86-64", cache=False)
    left, right = program.calls[0]
    np.testing.assert_allclose(run(left, right), left @ right, rtol=1e-4, atol=1e-3)
    assert 0 < run.arena_bytes <= right.nbytes // 2 if is_packed else run.arena_bytes == 0
    limited = memplan.compile(parse(program.text), cpu="x86-64", memory_limit=64, cache=False)
    assert limited.arena_bytes == 0


def build_quantized_product(input_type, depth, weights_zero, min_weight=-128, max_weight=127):
    """Returns a MatMulInteger model and its weights. The input's zero point is an argument, so the
    importer cannot fold it.
    """
    weights = (
        np.random.default_rng(depth).integers(min_weight, max_weight + 1, (depth, 150)).astype("i1")
    )
    weights[:, :2] = min_weight, max_weight
    text = f"""net ({input_type}[37, {depth}] x, {input_type} zero) => (int32[37, 150] y)
    {{ y = MatMulInteger(x, w, zero, w_zero) }}"""
    return parse_model(text, w=weights, w_zero=np.int8(weights_zero)), weights


@pytest.mark.parametrize(
    ("input_type", "depth", "weights_zero"),
    [("uint8", 200, 0), ("int8", 128, 0), ("uint8", 130, 0), ("int8", 128, 3)],
)
def test_large_products_of_bytes_are_exact(input_type, depth, weights_zero):
    model, weights = build_quantized_product(input_type, depth, weights_zero)
    limits = np.iinfo(input_type)
    x = (
        np.random.default_rng(0)
        .choice([limits.min, limits.max, 1, 77], (37, depth))
        .astype(input_type)
    )
    run = memplan.compile(model, cache=False)
    for zero in limits.min, 5, limits.max:
        expected = (x.astype("i4") - zero) @ (weights.astype("i4") - weights_zero)
        np.testing.assert_array_equal(run(x, np.array(zero, input_type)), expected)


def compile_to_assembly(source, triple, cpu, **options):
    options, target = Options(**options), resolve_target(cpu, triple)
    generate_graph_code(
        program := Program(target, {}),
        plan_module(bind_entry_point(source, options), options, target),
    )
    settings = {"cpu": cpu, "features": target.features}
    return backend.compile_modules([str(program.module)], triple, settings, True, True).decode()


@pytest.mark.parametrize(("cpu", "register"), [("cascadelake", "zmm"), ("alderlake", "ymm")])
def test_vnni_sums_four_bytes_at_once(cpu, register):
    text = compile_to_assembly(build_quantized_product("uint8", 200, 0)[0], "x86_64-linux-gnu", cpu)
    assert re.search(rf"vpdpbusd\s.*%{register}", text)


@pytest.mark.parametrize(
    ("min_weight", "max_weight", "saturates"), [(-64, 64, False), (-65, 64, True), (-64, 65, True)]
)
def test_avx2_multiplies_bytes_only_where_two_products_fit_a_halfword(
    min_weight, max_weight, saturates
):
    model, weights = build_quantized_product("uint8", 200, 0, min_weight, max_weight)
    assert ("vpmaddubsw" in compile_to_assembly(model, "x86_64-linux-gnu", "haswell")) != saturates
    if "+avx2" in resolve_target().features:
        x = np.random.default_rng(0).choice([0, 255, 255, 77], (37, 200)).astype("u1")
        result = memplan.compile(model, cpu="haswell", cache=False)(x, np.array(5, "u1"))
        np.testing.assert_array_equal(result, (x.astype("i4") - 5) @ weights.astype("i4"))


def test_text_builder_and_llvmlite_builder_give_the_same_assembly(monkeypatch):
    net = NetworkBuilder()
    program = net.build_program(
        net.add_convolution(net.add_convolution(net.add_input(5, 9, 9), 19), 7, window=1)
    )

    def list_instructions():
        text = compile_to_assembly(parse(program.text), "x86_64-linux-gnu", "haswell")
        return [line.partition("#")[0] for line in text.splitlines()]

    as_text = list_instructions()
    for module in "emitter", "kernels.emit":
        monkeypatch.setattr(import_module(f"memplan.codegen.{module}"), "TextBuilder", ir.IRBuilder)
    assert len(as_text) > 200
    assert as_text == list_instructions()


@pytest.mark.parametrize(
    ("triple", "cpu", "product"),
    [
        ("x86_64-linux-gnu", "haswell", "vfmadd"),
        ("x86_64-linux-gnu", "znver2", "vfmadd"),
        ("x86_64-linux-gnu", "skylake-avx512", "vfmadd"),
        ("aarch64-linux-gnu", "cortex-a72", "fmla"),
        ("aarch64-linux-gnu", "neoverse-n1", "fmla"),
    ],
)
def test_the_inner_loop_of_a_contraction_spills_no_vector(triple, cpu, product):
    net = NetworkBuilder()
    program = net.build_program(
        net.add_convolution(net.add_convolution(net.add_input(32, 14, 14), 96), 80, window=1)
    )
    params = {index: program.calls[0][index] for index in program.params}
    text = compile_to_assembly(parse(program.text), triple, cpu, params=params)
    loops = re.findall(r"(?ms)^(\.LBB\w+):((?:(?!^\.LBB).)*?\s\1)$", text)
    inner = [body for _, body in loops if body.count(product) >= 8]
    assert inner
    assert not any(re.search(r"(16|32|64)-byte (Folded )?(Spill|Reload)", body) for body in inner)


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [(16, 8), (32, 8), (32, 16), (64, 8), (64, 16), (64, 32)],
)
def test_narrowing_store_of_a_partial_vector_stays_in_bounds(wide, narrow):
    widths = [2, 9, 16, 17, 18, 25, 33, 41, 49, 65, 81, 97, 129]
    source, target = (f"memref<{len(widths)}x200xi{bits}>" for bits in (wide, narrow))
    ops = ""
    for row, width in enumerate(widths):
        a, b = (f"memref<{width}xi{n}, strided<[1], offset: {200 * row}>>" for n in (wide, narrow))
        ops += f"""%a{row} = memref.subview %a[{row}, 0] [1, {width}] [1, 1] : {source} to {a}
        %b{row} = memref.subview %b[{row}, 0] [1, {width}] [1, 1] : {target} to {b}
        linalg.map {{ arith.trunci }} ins(%a{row} : {a}) outs(%b{row} : {b})\n"""
    run = memplan.compile(
        parse(f"func.func @main(%a: {source}, %b: {target}) {{ {ops} return }}"), cache=False
    )
    result = np.full((len(widths), 200), 77, f"i{narrow // 8}")
    run(np.full(result.shape, 3, f"i{wide // 8}"), result)
    np.testing.assert_array_equal(result, np.where(np.arange(200) < np.c_[widths], 3, 77))
