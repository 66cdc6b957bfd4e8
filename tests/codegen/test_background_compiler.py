"""Tests of the background compile thread, which runs LLVM and prefaults the weights' pages."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.running import compile_text, format_dense_layers, generate_floats

from memplan.codegen import background
from memplan.codegen.layout import GlobalsLayout
from memplan.codegen.machine import compile_to_object, resolve_target
from memplan.collector import pause_garbage_collector
from memplan.weights import Weight

VECTOR = "memref<?xf32>"
NEGATE = f"linalg.negf ins(%x : {VECTOR}) outs(%x : {VECTOR})\n"
LOAD = f"%c0 = arith.constant 0 : index\n%v = memref.load %x[%c0] : {VECTOR}\n"
STORE = f"memref.store %v, %x[%c0] : {VECTOR}\n"
CALL = f"func.call @nothing(%x) : ({VECTOR}) -> ()\n"


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        (NEGATE, "light"),
        (NEGATE * 401, "none"),
        (NEGATE * 401 + CALL, "light"),
        (NEGATE * 401 + LOAD + STORE, "full"),
    ],
    ids=["short", "long", "calling", "looping"],
)
def test_only_a_long_sequence_of_kernel_calls_is_unoptimized(body, effort, monkeypatch):
    efforts = []

    def record_and_compile(text, target, effort):
        efforts.append(effort)
        return compile_to_object(text, target, effort)

    monkeypatch.setattr(background, "compile_to_object", record_and_compile)
    run = compile_text(
        f"func.func private @nothing(%x: {VECTOR}) {{ return }}\n"
        f"func.func @main(%x: {VECTOR}) {{\n{body}return }}"
    )
    run(x := generate_floats(37))
    np.testing.assert_array_equal(x, -generate_floats(37))
    assert sorted(efforts) == sorted(["light", effort])


@pytest.mark.parametrize(("reserved_count", "alignment"), [(0, 64), (1, 64), (3, 64), (3, 1 << 16)])
def test_weights_are_stored_regardless_of_the_reservation(reserved_count, alignment):
    weights = [Weight.from_array(str(seed), generate_floats(5001, seed=seed)) for seed in range(3)]
    layout = GlobalsLayout(64)
    layout.reserve(weights[:reserved_count])()
    offsets = [layout.assign_offset(entry.key, entry, alignment) for entry in weights[:2]]
    expected_block = np.zeros(layout.size, np.uint8)
    for offset, weight in zip(offsets, weights):
        expected_block[offset : offset + weight.nbytes] = weight.array().view(np.uint8)
    block = layout.materialize_bytes()
    assert block.ctypes.data % alignment == 0
    np.testing.assert_array_equal(block, expected_block)


def test_concurrent_compilation_gives_the_same_code(monkeypatch):
    texts = []

    def record_and_compile(text, *settings):
        texts.append(text)
        return compile_to_object(text, *settings)

    monkeypatch.setattr(background, "compile_to_object", record_and_compile)
    for width in 24, 100:
        compile_text(format_dense_layers("?", width))
    sequential = [compile_to_object(text, resolve_target(), "light") for text in texts]
    with ThreadPoolExecutor(4) as threads:
        concurrent = threads.map(
            lambda text: compile_to_object(text, resolve_target(), "light"), texts * 8
        )
        assert list(concurrent) == sequential * 8


def test_unreachable_ir_does_not_keep_params_alive():
    """The first compile's IR is freed only by a full garbage collection, which may never run."""
    params = {1: generate_floats(16, 16)}
    param_ref = weakref.ref(params[1])
    with pause_garbage_collector():
        compile_text(format_dense_layers(), params=params)
        del params
        assert param_ref() is None
