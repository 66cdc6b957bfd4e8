"""Tests of small real architectures: results against PyTorch, and arena size and isolation."""

import platform
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from support.paths import TESTS_DIRECTORY
from support.running import allocate_aligned

import memplan
from memplan.compiler.binding import bind_entry_point
from memplan.compiler.options import Options
from memplan.compiler.planning import plan_module
from memplan.target import Target

MODELS_DIRECTORY = TESTS_DIRECTORY / "models"
MODELS = ("bert", "bert_dynamic", "gpt2", "mobilenetv2", "resnet", "unet")
GUARD_BYTES = 4096
# These sizes are exact, so lower one when its plan improves. bert_dynamic exceeds its size without
# `stream`, and bert does if any other optimization is disabled.
ARENA_BYTES = {
    "bert": 5388,
    "bert_dynamic": 31424,
    "gpt2": 9996,
    "mobilenetv2": 71872,
    "resnet": 25536,
    "unet": 21696,
}


@cache
def compile_model(name, **options):
    return memplan.compile(MODELS_DIRECTORY / f"{name}.mlir", **options)


def load_case(name):
    with np.load(MODELS_DIRECTORY / f"{name}.npz") as arrays:
        return [arrays[key] for key in arrays if key.startswith("in")], arrays["out0"]


def assert_matches(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize(
    "options", [{}, {"plan": False}, {"executor": "vm"}, {"executor": "debug"}], ids=str
)
@pytest.mark.parametrize("name", MODELS)
def test_matches_pytorch(name, options):
    inputs, expected = load_case(name)
    assert_matches(compile_model(name, **options)(*inputs), expected)


@pytest.mark.parametrize("name", MODELS)
def test_arena_size_does_not_regress(name):
    """Uses a fixed target, because layouts and tile sizes depend on the CPU."""
    options = Options(max_shapes={0: (1, 64), 1: (1, 64)} if name == "bert_dynamic" else {})
    planned = plan_module(
        bind_entry_point(MODELS_DIRECTORY / f"{name}.mlir", options), options, Target()
    )
    assert planned.plan.arena_bytes <= ARENA_BYTES[name]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 processors")
@pytest.mark.parametrize(("name", "cpu"), [("gpt2", "x86-64-v3"), ("unet", "x86-64")])
def test_narrower_vectors(name, cpu):
    inputs, expected = load_case(name)
    assert_matches(compile_model(name, cpu=cpu)(*inputs), expected)


def test_one_executable_handles_every_sequence_length():
    bounded = memplan.compile(
        MODELS_DIRECTORY / "bert_dynamic.mlir", max_shapes={0: (1, 40), 1: (1, 40)}
    )
    random = np.random.default_rng(0)
    for length in (2, 3, 16, 17, 40, 64):
        inputs = random.integers(0, 100, (1, length)), np.ones((1, length), np.int64)
        expected = compile_model("bert_dynamic", executor="debug")(*inputs)
        assert_matches(compile_model("bert_dynamic")(*inputs), expected)
        assert_matches(compile_model("bert_dynamic", executor="vm")(*inputs), expected)
        if length <= 40:
            assert_matches(bounded(*inputs, arena=allocate_aligned(bounded.arena_bytes)), expected)
    with pytest.raises(memplan.MemplanError):
        compile_model("bert_dynamic")(np.full((1, 4), 100), np.ones((1, 4), np.int64))


@pytest.mark.parametrize("name", MODELS)
def test_writes_only_its_arena_and_result_and_reads_nothing_stale(name):
    run, (inputs, expected) = compile_model(name), load_case(name)
    size, results = run.arena_bytes_for(*inputs), []
    for fill in (0x00, 0xFF, 0x7F):
        arena, out = (
            allocate_aligned(size + 2 * GUARD_BYTES, fill),
            allocate_aligned(expected.nbytes + 2 * GUARD_BYTES, fill),
        )
        result = out[GUARD_BYTES:-GUARD_BYTES].view(expected.dtype).reshape(expected.shape)
        results.append(run(*inputs, arena=arena[GUARD_BYTES:-GUARD_BYTES], out=result))
        for block in (arena, out):
            assert (block[:GUARD_BYTES] == fill).all()
            assert (block[-GUARD_BYTES:] == fill).all()
    for argument, original in zip(inputs, load_case(name)[0]):
        np.testing.assert_array_equal(argument, original)
    assert_matches(results[0], expected)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("name", MODELS)
def test_call_does_not_allocate_on_the_heap(name):
    """tracemalloc covers Python and NumPy. Native code is covered by checking that it does not
    import malloc.
    """
    run, (inputs, expected) = compile_model(name), load_case(name)
    arena, out = allocate_aligned(run.arena_bytes_for(*inputs)), np.empty_like(expected)
    tracemalloc.start()
    try:
        run(*inputs, arena=arena, out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4096
    assert not run.plan.unplanned
    assert "malloc" not in run._compiled.shared.image.imports
    assert "malloc" in compile_model(name, plan=False)._compiled.shared.image.imports


@pytest.mark.parametrize("name", MODELS)
def test_concurrent_calls_on_small_stacks_are_independent(name):
    run, (inputs, _) = compile_model(name), load_case(name)
    variants = [inputs, [np.ascontiguousarray(array[..., ::-1]) for array in inputs]]
    expected = [run(*variant) for variant in variants]

    def run_repeatedly(thread_index):
        variant_index = thread_index % 2
        arena = allocate_aligned(run.arena_bytes_for(*inputs)) if thread_index < 2 else None
        results = (run(*variants[variant_index], arena=arena) for _ in range(30))
        return all(np.array_equal(result, expected[variant_index]) for result in results)

    original_stack_size = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(run_repeatedly, range(4)))
    finally:
        threading.stack_size(original_stack_size)
