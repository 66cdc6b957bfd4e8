"""Tests of `memplan.compile` and `Executable` through the public API."""

import mmap
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from support.running import (
    EXECUTORS,
    allocate_aligned,
    compile_text,
    every_executor,
    format_dense_layers,
    generate_floats,
)

import memplan
from memplan import MemplanError
from memplan.frontend import Model
from memplan.frontend.mlir import create_context
from memplan.passes.pipeline import MemplanPipeline
from memplan.runtime import host

X, W = generate_floats(8, 16), generate_floats(16, 16, seed=1)


def assert_layers(actual, x=X):
    np.testing.assert_allclose(actual, x @ W @ W, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module", params=EXECUTORS)
def layers(request):
    return compile_text(format_dense_layers(), request.param)


def test_inputs_of_any_layout_are_accepted_and_not_modified(layers):
    read_only = X.copy()
    read_only.flags.writeable = False
    misaligned = np.frombuffer(b"x" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (
        read_only,
        misaligned,
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        X[::-1].copy()[::-1],
    ):
        assert_layers(layers(x, W))
        np.testing.assert_array_equal(x, X)


def test_caller_arena_is_used_and_does_not_hold_the_result(layers):
    assert layers.arena_bytes == layers.arena_bytes_for(X, W) == layers.plan.arena_bytes == X.nbytes
    arena = allocate_aligned(layers.arena_bytes)
    result = layers(X, W, arena=arena)
    assert arena.any()
    arena.fill(0xFF)
    assert_layers(result)
    assert_layers(layers(X, W, arena=mmap.mmap(-1, 4096)))


def test_out_is_filled_and_returned(layers):
    for out in (np.empty_like(X), np.empty((16, 8), np.float32).T):
        assert layers(X, W, out=out) is out
        assert_layers(out)


def test_invalid_calls_report_expected_and_actual_values(layers):
    shared = allocate_aligned(4 * X.nbytes)
    overlapping = shared[: X.nbytes].view(np.float32).reshape(X.shape)
    for arguments, options, message in [
        ((X,), {}, "expected 2 arguments .* got 1"),
        (
            (X[:4], W),
            {},
            r"argument 0 .* expected tensor<8x16xf32>, got float32 of shape \(4, 16\)",
        ),
        ((X, W.astype(np.float64)), {}, "argument 1 .* got float64"),
        ((X, W.astype(">f4")), {}, "got >f4"),
        ((X, None), {}, "got a value of type NoneType"),
        ((X, [[1.0], []]), {}, "no array"),
        ((X, W), {"arena": allocate_aligned(511)}, "at least 512 bytes, got 511"),
        ((X, W), {"arena": allocate_aligned(600)[8:]}, "aligned to 64"),
        ((X, W), {"arena": bytes(600)}, "read-only"),
        ((X, W), {"arena": allocate_aligned(2048)[::2]}, "contiguous"),
        ((X, W), {"arena": 512}, "writable buffer"),
        ((X, W), {"out": np.empty((8, 15), np.float32)}, r"shape \(8, 16\), got float32"),
        ((X, W), {"out": np.broadcast_to(np.float32(0), X.shape)}, "read-only"),
        ((X, W), {"out": (X.copy(), X.copy())}, "expected 1 arrays, got 2"),
        ((overlapping, W), {"out": overlapping}, "overlaps argument 0"),
        ((overlapping, W), {"arena": shared}, "overlaps argument 0"),
        ((X, W), {"arena": shared, "out": overlapping}, "overlaps the arena"),
    ]:
        with pytest.raises(MemplanError, match=message) as caught:
            layers(*arguments, **options)
        assert caught.value.place


def test_pickling(layers):
    assert_layers(pickle.loads(pickle.dumps(layers))(X, W))


@every_executor
def test_params_are_copied_and_removed_from_the_signature(executor):
    weights = W.copy()
    run = compile_text(format_dense_layers("?"), executor, params={1: weights})
    weights.fill(0)
    assert_layers(run(X))
    assert_layers(compile_text(format_dense_layers("?"), executor, params={0: X})(W))
    assert_layers(compile_text(format_dense_layers("?"), executor, params={0: X, 1: W})())


@every_executor
def test_sizes_without_a_bound_share_one_arena(executor):
    run = compile_text(format_dense_layers("?"), executor, disable=("stream",))
    assert run.arena_bytes is None
    for rows in (1, 40, 3):
        x = generate_floats(rows, 16)
        assert run.arena_bytes_for(x, W) == x.nbytes
        assert_layers(run(x, W), x)
        assert_layers(run(x, W, arena=allocate_aligned(x.nbytes)), x)
        with pytest.raises(MemplanError, match="too small"):
            run(x, W, arena=allocate_aligned(x.nbytes - 1))


@every_executor
def test_an_argument_past_its_bound_is_refused_before_anything_is_written(executor):
    run = compile_text(format_dense_layers("?"), executor, max_shapes={0: (8, 16)})
    assert run.arena_bytes == X.nbytes
    assert_layers(run(X[:5], W), X[:5])
    arena, out = allocate_aligned(4096), np.zeros((9, 16), np.float32)
    with pytest.raises(MemplanError, match="at most 8, its bound, got 9"):
        run(generate_floats(9, 16), W, arena=arena, out=out)
    assert not arena.any()
    assert not out.any()


@every_executor
def test_scalars(executor):
    run = compile_text(
        """func.func @only(%a: i8 {memory.range = array<i64: -5, 100>}, %b: f16, %c: i1, %d: f64)
            -> (f64, i1, f16, i8) { return %d, %c, %b, %a : f64, i1, f16, i8 }""",
        executor,
        params={3: 2.5},
    )
    results = run(-5, 0.5, True)
    assert results == (2.5, True, 0.5, -5)
    assert [result.dtype for result in results] == [np.float64, np.bool_, np.float16, np.int8]
    for arguments in [(101, 0, 0), (-6, 0, 0), (1.0, 0, 0), (0, "1", 0), (0, 0, 2), (2**70, 0, 0)]:
        with pytest.raises(MemplanError, match="argument"):
            run(*arguments)


@every_executor
@pytest.mark.parametrize(
    "layout", ["", ", strided<[?, ?], offset: ?>", ", strided<[1, 5], offset: 3>"]
)
def test_memrefs_pass_by_reference(executor, layout):
    value_type = f"memref<2x3xf32{layout}>"
    double = compile_text(
        f"""func.func @main(%x: {value_type}, %y: {value_type}) {{
          linalg.add ins(%x, %x : {value_type}, {value_type}) outs(%y : {value_type})
          return }}""",
        executor,
    )
    x, base = np.broadcast_to(generate_floats(3), (2, 3)), np.zeros((2, 6), np.float32)
    for y in (np.zeros((2, 3), np.float32), base[:, ::2]):
        assert double(x, y) is None
        np.testing.assert_array_equal(y, 2 * x)
    assert not base[:, 1::2].any()
    with pytest.raises(MemplanError, match="expected a writable array"):
        double(x.copy(), x)


@every_executor
def test_returned_arguments_and_repeated_results_are_copied(executor):
    value_type = "tensor<3xf32>"
    run = compile_text(
        f"""func.func @main(%x: {value_type}, %n: i32) -> ({value_type}, i32, {value_type}) {{
          return %x, %n, %x : {value_type}, i32, {value_type} }}""",
        executor,
    )
    x, out = generate_floats(3), np.empty(3, np.float32)
    first, scalar, second = run(x, 7, out=(None, None, out))
    assert (first.tolist(), scalar, second.tolist()) == (x.tolist(), 7, x.tolist())
    assert second is out
    assert not np.shares_memory(first, x)


@every_executor
@pytest.mark.parametrize("result_arguments", [False, True])
def test_ir_at_every_pipeline_stage_compiles_and_is_not_modified(executor, result_arguments):
    module, pipeline = (
        memplan.parse(format_dense_layers("?")),
        MemplanPipeline(result_arguments=result_arguments),
    )
    planner, *later_passes = pipeline.create_planning_passes()
    for passes in (
        pipeline.create_buffer_passes(),
        [planner],
        later_passes,
        [memplan.passes.ConvertMemoryToMemref()],
    ):
        for module_pass in passes:
            module_pass.apply(create_context(), module)
        before = str(module)
        assert_layers(memplan.compile(module, executor=executor, cache=False)(X, W))
        assert str(module) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entry": "other"}, "@other, but the module has @main"),
        ({"executor": "fast"}, "graph, vm, debug"),
        ({"threads": 0}, "threads"),
        ({"cpu": "pentium9"}, "pentium9"),
        ({"memory_limit": -1}, "memory_limit"),
        ({"memory_limit": 0}, "bytes"),
        ({"disable": ("speed",)}, "speed"),
        ({"disable": "fuse"}, "tuple"),
        ({"params": {2: W}}, "2 arguments"),
        ({"params": [W]}, "dict"),
        ({"params": {1: X}}, "param for argument 1 .* expected tensor<16x16xf32>"),
        ({"max_shapes": {0: (8,)}}, "expected 2 numbers"),
        ({"max_shapes": {0: (4, 16)}}, "contradicts"),
        ({"max_shapes": {0: "8x16"}}, "tuple of sizes"),
        ({"externals": {"absent": print}}, "absent"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(MemplanError, match=message):
        compile_text(format_dense_layers(), **{"cache": True, **options})


def test_write_to_a_param_is_rejected():
    text = """func.func @main(%x: memref<2xf32>, %w: memref<2xf32>) {
      memref.copy %x, %w : memref<2xf32> to memref<2xf32>
      return }"""
    with pytest.raises(MemplanError, match="cannot write to %w"):
        compile_text(text, params={1: generate_floats(2)})


def test_unsigned_integers_of_an_imported_model_keep_their_sign(monkeypatch):
    value_type = "tensor<3xi8>"
    text = f"func.func @main(%x: {value_type}) -> {value_type} {{ return %x : {value_type} }}"

    def load(source, params, max_shapes):
        return Model(memplan.parse(text), unsigned_inputs=(0,), unsigned_results=(0,))

    monkeypatch.setattr("memplan.frontend.load", load)
    x = np.array([0, 127, 255], np.uint8)
    for executor in EXECUTORS:
        run = compile_text(text, executor)
        assert (
            run(x).tolist() == compile_text(text, executor, params={0: x})().tolist() == x.tolist()
        )
        with pytest.raises(MemplanError, match="expected tensor<3xui8>, got int8"):
            run(x.view(np.int8))


@every_executor
def test_memref_arguments_may_alias(executor):
    """With aliased arguments, the transpose must go to a temporary buffer before %y is written."""
    value_type = "memref<64x64xf32>"
    run = compile_text(
        f"""func.func @main(%x: {value_type}, %y: {value_type}) {{
          %turned = memref.alloc() : {value_type}
          linalg.transpose ins(%x : {value_type}) outs(%turned : {value_type}) permutation = [1, 0]
          linalg.add ins(%turned, %x : {value_type}, {value_type}) outs(%y : {value_type})
          return }}""",
        executor,
    )
    x = generate_floats(64, 64)
    expected = x.T + x
    run(x, x)
    np.testing.assert_array_equal(x, expected)


def test_only_the_debug_executor_runs_on_an_unsupported_os(monkeypatch):
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(host, "describe_cpu", host.describe_cpu.__wrapped__)
    with pytest.raises(MemplanError, match="Linux only, not on darwin"):
        compile_text(format_dense_layers())
    assert compile_text(format_dense_layers(), "debug")(
        generate_floats(8, 16), generate_floats(16, 16)
    ).shape == (8, 16)
