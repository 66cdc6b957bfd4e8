"""Tests of the `stream` pass, which check both the results and the arena size."""

import numpy as np
import pytest
from support.agreement import Oracle, generate_program
from support.layers import NetworkBuilder, compile_and_check, generate_decoder
from support.plans import apply_passes

import memplan
from memplan import passes
from memplan.passes import DoesNotFitError
from memplan.runtime.debug import interpret


def compute_arena_ratio(program, **options):
    """Returns the arena size with streaming, divided by the arena size without it."""
    unstreamed_bytes = compile_and_check(program, disable=["stream"], **options).arena_bytes
    return compile_and_check(program, **options).arena_bytes / unstreamed_bytes


def compile_at_min_limit(program, **options):
    """Compiles `program` with the memory limit that `DoesNotFitError.needed` reports."""
    with pytest.raises(DoesNotFitError) as exc_info:
        compile_and_check(program, memory_limit=64, **options)
    executable = compile_and_check(program, memory_limit=exc_info.value.needed, **options)
    assert executable.arena_bytes <= exc_info.value.needed
    return executable


def build_feed_forward(rows, length=None):
    net = NetworkBuilder(length)
    return net.build_program(
        net.add_dense(net.apply("math.tanh", net.add_dense(net.add_input(rows, 24), 700)), 24)
    )


def build_inverted_bottleneck(stride, dilation=1):
    net = NetworkBuilder()
    wide = net.normalize(net.add_convolution(net.add_input(8, 61, 23), 48, window=1))
    filtered = net.apply(
        "math.absf", net.add_convolution(wide, None, stride=stride, dilation=dilation)
    )
    return net.build_program(net.add_convolution(filtered, 8, window=1))


def build_attention():
    net = NetworkBuilder()
    return net.build_program(net.add_attention(*(net.add_input(3, 250, 20) for _ in "qkv")))


def build_image_reduction():
    net = NetworkBuilder()
    image = net.add_convolution(net.add_convolution(net.add_input(3, 80, 40), 16), 32)
    return net.build_program(net.reduce("arith.addf", net.apply("math.absf", image), [0]))


def test_feed_forward_is_streamed():
    assert compute_arena_ratio(build_feed_forward(301)) < 0.3


@pytest.mark.parametrize("length", [1, 37, 301])
def test_bounded_length_is_streamed(length):
    bounded = compile_and_check(build_feed_forward("?", length), max_shapes={0: (301, 24)})
    assert bounded.arena_bytes < 301 * 700 * 4 * 0.3


def test_unbounded_length_needs_only_one_tile():
    executable = compile_and_check(build_feed_forward("?", 1000))
    assert executable.arena_bytes_for(np.zeros((1000, 24), np.float32)) < 1000 * 700 * 4 * 0.1


def test_attention_scores_are_not_materialized():
    assert compute_arena_ratio(build_attention()) < 0.4


@pytest.mark.parametrize("executor", ["graph", "debug"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2), (3, 2)])
def test_inverted_bottleneck_is_streamed(stride, dilation, executor):
    program = build_inverted_bottleneck(stride, dilation)
    assert compile_at_min_limit(program, executor=executor).arena_bytes < 48 * 61 * 23 * 4 * 0.45


def test_residual_blocks_are_streamed():
    net = NetworkBuilder()
    x = net.add_convolution(net.add_input(3, 96, 20), 16)
    for _ in range(2):
        x = net.apply(
            "arith.addf",
            x,
            net.add_convolution(net.apply("math.absf", net.add_convolution(x, 16)), 16),
        )
    program = net.build_program(net.add_convolution(x, 4, stride=4))
    assert compile_at_min_limit(program).arena_bytes < 16 * 96 * 20 * 4 * 0.5


def test_chain_ending_in_reduction_is_streamed():
    program = build_image_reduction()
    assert compile_at_min_limit(program).arena_bytes < 16 * 80 * 40 * 4 * 0.25


def test_memory_limit_reduces_arena_below_default():
    program = build_feed_forward(301)
    limit = compile_and_check(program).arena_bytes // 2
    assert compile_and_check(program, memory_limit=limit).arena_bytes <= limit


def test_memory_limit_triggers_recomputation():
    """The second consumer needs a reduction of the entire product, and then the product again."""
    net = NetworkBuilder()
    product = net.emit_contraction(
        "i k; j k; i j", net.add_input(200, 8), net.add_input(300, 8), (200, 300)
    )
    shifted = net.apply(
        "arith.subf", product, net.reduce("arith.maximumf", product, [], -np.inf), []
    )
    program = net.build_program(net.reduce("arith.addf", net.apply("math.exp", shifted), [0]))
    assert compile_and_check(program).arena_bytes >= 200 * 300 * 4
    assert compile_and_check(program, memory_limit=40_000).arena_bytes <= 40_000


def test_limit_error_reports_required_bytes_and_peak_buffers():
    with pytest.raises(memplan.MemplanError, match=r"needs \d+ bytes.*live at .*%v\d+"):
        compile_and_check(build_feed_forward(301), memory_limit=64)


@pytest.mark.parametrize("executor", ["graph", "debug"])
def test_transposed_convolution_zeros_are_not_materialized(executor):
    net = NetworkBuilder()
    x, zeros = net.add_convolution(net.add_input(3, 40, 9), 16), net.fill((16, 81, 19), 0)
    spread = net.emit_op(
        f"tensor.insert_slice {x.name} into {zeros.name}[0, 1, 1] [16, 40, 9] [1, 2, 2]"
        f" : {x.type} into RESULT",
        zeros.shape,
    )
    program = net.build_program(net.add_convolution(spread, 4))
    assert compile_at_min_limit(program, executor=executor).arena_bytes < 16 * 81 * 19 * 4 * 0.4


def test_limit_that_only_smallest_plan_fits_is_met():
    """In this graph, alignment padding at each peak exceeds one decrement of the budget."""
    Oracle(generate_program("graph", 20066)).check_memory_limit()


def test_limit_reported_by_error_is_met():
    """In this graph, the target sizes tried for one limit find a plan that another's miss."""
    Oracle(generate_program("graph", 44993)).check_memory_limit()


def test_memory_limit_tiles_every_unbounded_buffer():
    """The narrow buffer would fit the limit at a typical length, but not at every length."""
    net = NetworkBuilder(1000)
    narrow = net.add_dense(net.apply("math.tanh", net.add_dense(net.add_input("?", 24), 700)), 4)
    program = net.build_program(net.add_dense(net.apply("math.tanh", narrow), 4))
    assert compile_and_check(program, memory_limit=100_000).arena_bytes <= 100_000
    assert compile_at_min_limit(program).arena_bytes < 20_000


def bufferize_and_apply(program, *steps):
    """Applies the passes that precede `stream` to `program`, followed by `steps`."""
    pipeline = passes.MemplanPipeline()
    before = (*pipeline.create_tensor_passes(), *pipeline.create_buffer_passes()[:3])
    return apply_passes(memplan.parse(program.text), *before, *steps)


def compute_arena_bytes(module):
    planned = apply_passes(
        module.clone(), passes.ResultsToArguments(True), passes.StaticPlanMemory()
    )
    return passes.plan_of(planned, "main").arena_bytes


@pytest.mark.parametrize(
    "program",
    [
        build_feed_forward(301),
        build_feed_forward("?", 301),
        build_inverted_bottleneck(1),
        build_inverted_bottleneck(2),
        build_attention(),
        build_image_reduction(),
    ],
    ids=["static", "unbounded", "halo", "stride", "attention", "sum"],
)
def test_second_stream_pass_reaches_same_minimum(program):
    min_bytes = compute_arena_bytes(bufferize_and_apply(program, passes.Stream(memory_limit=1)))
    unstreamed_bytes = compute_arena_bytes(bufferize_and_apply(program)) or 16 * min_bytes
    module = bufferize_and_apply(
        program, passes.Stream(memory_limit=(min_bytes + unstreamed_bytes) // 2)
    )
    assert "scf.for" in str(module) and compute_arena_bytes(module) > min_bytes
    module = apply_passes(memplan.parse(str(module)), passes.Stream(memory_limit=min_bytes))
    assert compute_arena_bytes(module) <= min_bytes * 1.01  # The op order affects the packing.
    arrays = program.calls[0]
    expected = interpret(memplan.parse(program.text), "main", arrays)[0]
    scale = np.abs(expected).max()
    actual = memplan.compile(module, cache=False)(*arrays)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-5 * scale)


def test_second_stream_pass_with_met_limit_changes_nothing():
    module = bufferize_and_apply(build_feed_forward(301), passes.Stream())
    text = str(module)
    assert (
        str(apply_passes(module, passes.Stream(memory_limit=compute_arena_bytes(module)))) == text
    )


def test_loop_with_overlapping_tiles_is_preserved():
    """The tiles overlap, so one untiled op would add each element once instead of twice."""
    tile = "memref<8xf32, strided<[1], offset: ?>>"
    module = memplan.parse(f"""
    func.func @main(%x: memref<36xf32>) -> memref<36xf32> attributes {{memory.streamed}} {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %four = arith.constant 4 : index
      %eight = arith.constant 8 : index
      %sums = memref.alloc() : memref<36xf32>
      %y = memref.alloc() : memref<36xf32>
      memref.copy %x, %sums : memref<36xf32> to memref<36xf32>
      scf.for %i = %zero to %eight step %one {{
        %at = arith.muli %i, %four : index
        %a = memref.subview %x[%at] [8] [1] : memref<36xf32> to {tile}
        %b = memref.subview %sums[%at] [8] [1] : memref<36xf32> to {tile}
        linalg.add ins(%a, %b : {tile}, {tile}) outs(%b : {tile})
      }}
      linalg.exp ins(%sums : memref<36xf32>) outs(%y : memref<36xf32>)
      func.return %y : memref<36xf32>
    }}""")
    x = np.linspace(0, 1, 36, dtype=np.float32)
    apply_passes(module, passes.Stream(memory_limit=1))
    multipliers = np.array([2] * 4 + [3] * 28 + [2] * 4)
    np.testing.assert_allclose(
        interpret(module, "main", [x])[0], np.exp(x * multipliers), rtol=1e-5
    )


def test_loop_with_non_halo_copy_is_preserved():
    tile, window = "memref<8xf32, strided<[1], offset: ?>>", "memref<8xf32>"
    module = memplan.parse(f"""
    func.func @main(%x: memref<64xf32>, %last: memref<f32>) attributes {{memory.streamed}} {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %eight = arith.constant 8 : index
      scf.for %i = %zero to %eight step %one {{
        %at = arith.muli %i, %eight : index
        %a = memref.subview %x[%at] [8] [1] : memref<64xf32> to {tile}
        %t = memref.alloc() : {window}
        linalg.exp ins(%a : {tile}) outs(%t : {window})
        %first = memref.subview %t[0] [1] [1] : {window} to memref<f32>
        memref.copy %first, %last : memref<f32> to memref<f32>
      }}
      func.return
    }}""")
    assert "scf.for" in str(apply_passes(module, passes.Stream(memory_limit=1)))


def test_pipeline_rejects_limit_that_planned_module_exceeds():
    module = apply_passes(memplan.parse(build_feed_forward(301).text), passes.MemplanPipeline())
    text = str(module)
    assert str(apply_passes(module, passes.MemplanPipeline(memory_limit=10**6))) == text
    with pytest.raises(DoesNotFitError):
        apply_passes(module, passes.MemplanPipeline(memory_limit=4096))


UPSAMPLINGS = {
    "transposed": lambda net, x: net.add_transposed_convolution(x, 32, window=4, stride=2, crop=1),
    "ragged transposed": lambda net, x: net.add_transposed_convolution(x, 32, window=3, stride=2),
    "pixel shuffle": lambda net, x: net.add_pixel_shuffle(net.add_convolution(x, 128, window=1), 2),
    "nearest": lambda net, x: net.scale(x, 2),
    "by a fraction": lambda net, x: net.scale(x, 1.5, shift=0.5),
    "reflection": lambda net, x: net.pad_by_reflection(x),
}


def build_decoder(upsampling):
    net = NetworkBuilder()
    wide = upsampling(net, net.add_convolution(net.add_input(2, 70, 20), 32))
    return net.build_program(net.add_convolution(wide, 2))


@pytest.mark.parametrize("name", UPSAMPLINGS)
def test_upsampling_is_streamed(name):
    """The arena must be under half the size of the upsampling's input."""
    assert compile_at_min_limit(build_decoder(UPSAMPLINGS[name])).arena_bytes < 32 * 70 * 20 * 4 / 2


def test_transposed_convolution_skips_inserted_zeros():
    program = build_decoder(UPSAMPLINGS["transposed"])
    kernels = compile_and_check(program).profile(program.calls[0][0]).kernels
    assert max(kernel.multiply_adds for kernel in kernels) == 71 * 21 * 4 * 4 * 32 * 32


def test_out_of_range_gather_still_fails():
    net = NetworkBuilder()
    image = net.add_convolution(net.add_input(2, 30, 20), 32)
    program = net.build_program(
        net.add_resampling(image, (31, 20), "%to = arith.maxsi %at, %at : index")
    )
    params = {index: program.calls[0][index] for index in program.params}
    with pytest.raises(memplan.MemplanError, match="out of range"):
        memplan.compile(memplan.parse(program.text), params=params, cache=False)(
            program.calls[0][0]
        )


@pytest.mark.parametrize("seed", range(2))
def test_generated_decoders(seed):
    Oracle(generate_decoder(seed)).check_builds([("graph", True)])
