"""`.tflite` models against TFLite Micro: on the host, on emulated boards, and when damaged.

Where TFLite Micro is not installed, native code is compared with the NumPy executor instead.
"""

import json
import os
import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from board.firmware import run_firmware
from board.machines import BOARD, MACHINES
from support.tflite_files import iter_differences, run_litert, run_reference
from support.tflite_nodes import (
    I8,
    I16,
    I32,
    LITERT_GENERATORS,
    MICRO_GENERATORS,
    U8,
    ModelGenerator,
    add_classifier,
    add_fully_connected,
    add_sliding_window,
    generate_model,
    run_generator,
)
from support.tflite_variants import (
    GENERATORS,
    generate_resized_arguments,
    make_dynamic,
    perturb_quantization,
)

import memplan
from memplan import MemplanError
from memplan.cli.main import main

SHARD_COUNT = 6
EXECUTORS = ("graph", "vm", "debug") if find_spec("tflite_micro") else ("graph", "vm")


def save_model(function, directory, seed=0):
    draft = ModelGenerator(seed, I8)
    draft.mark_outputs(
        function(draft, "VAR_HANDLE" if function is add_sliding_window else "FULLY_CONNECTED")
    )
    return draft, draft.file.save(directory / "m.tflite")


def find_mismatches(draft, path, **options):
    calls, run = (
        [draft.generate_arguments() for _ in range(3)],
        memplan.compile(path, cache=False, **options),
    )
    expected = run_reference(path, calls, len(draft.graph.outputs))
    return [mismatch for x, y in zip(calls, expected) for mismatch in iter_differences(run(*x), y)]


@pytest.mark.parametrize("shard", range(SHARD_COUNT))
def test_every_generated_operator_matches_the_reference(shard, tmp_path):
    for seed in range(shard, len(MICRO_GENERATORS), SHARD_COUNT):
        title, draft = generate_model(seed)
        path, executor = draft.file.save(tmp_path / "m.tflite"), EXECUTORS[seed % len(EXECUTORS)]
        assert find_mismatches(draft, path, executor=executor) == [], (seed, title)


def assert_equals_litert(draft, path, calls, **options):
    executable = memplan.compile(draft.file.save(path), cache=False, **options)
    results = [executable(*inputs) for inputs in calls]
    for actual, expected in zip(results, run_litert(path, calls, len(draft.graph.outputs))):
        assert list(iter_differences(actual, expected, check_shapes=True)) == []


def build_model(name, dtype, seed=0):
    """Uses the last generator of the operator `name`."""
    return run_generator(seed, name, dtype, dict(GENERATORS)[name])[1]


@pytest.mark.parametrize("seed", range(len(LITERT_GENERATORS)))
def test_operators_beyond_tflite_micro_equal_litert(seed, tmp_path):
    _, draft = run_generator(seed, *LITERT_GENERATORS[seed])
    assert_equals_litert(
        draft, tmp_path / "m.tflite", [draft.generate_arguments()], executor="debug"
    )


UINT8_OPERATORS = """ADD SUB MUL DIV PRELU LESS RELU RELU6 LEAKY_RELU HARD_SWISH LOGISTIC TANH
SOFTMAX L2_NORMALIZATION LOG_SOFTMAX CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED
MEAN SUM AVERAGE_POOL_2D MAX_POOL_2D RESIZE_BILINEAR PAD SPACE_TO_BATCH_ND"""


@pytest.mark.parametrize("name", UINT8_OPERATORS.split())
def test_uint8_equals_litert(name, tmp_path):
    draft = build_model(name, U8, seed=len(name))
    executor = "graph" if "CONV" in name or name == "FULLY_CONNECTED" else "debug"
    assert_equals_litert(
        draft, tmp_path / "m.tflite", [draft.generate_arguments()], executor=executor
    )


@pytest.mark.parametrize(("name", "dtype"), [("CONCATENATION", U8), ("RELU6", U8), ("RELU6", I8)])
def test_rescaling_equals_litert(name, dtype, tmp_path):
    draft = build_model(name, dtype, seed=1)
    perturb_quantization(draft)
    assert_equals_litert(
        draft, tmp_path / "m.tflite", [draft.generate_arguments()], executor="debug"
    )


@pytest.mark.parametrize(
    "name",
    [
        "MEAN",
        "RESIZE_BILINEAR",
        "RESIZE_NEAREST_NEIGHBOR",
        "STRIDED_SLICE",
        "SPLIT",
        "SPACE_TO_DEPTH",
        "FILL",
    ],
)
def test_dynamic_dimensions_equal_litert(name, tmp_path):
    draft = build_model(name, I32 if name == "FILL" else I8, seed=1)
    calls, max_shapes = (
        [draft.generate_arguments(), generate_resized_arguments(draft)],
        make_dynamic(draft),
    )
    assert_equals_litert(draft, tmp_path / "m.tflite", calls, max_shapes=max_shapes)


@pytest.mark.parametrize("name", ["ABS", "RELU", "RSQRT", "LEAKY_RELU"])
def test_scale_ratio_is_exact_for_every_int16_value(name, tmp_path):
    draft = ModelGenerator(2, I16)
    draft.pick_shape = lambda: [1 << 16]
    draft.mark_outputs(
        next(function for operator_name, _, function in MICRO_GENERATORS if operator_name == name)(
            draft, name
        )
    )
    assert find_mismatches(draft, draft.file.save(tmp_path / "m.tflite")) == []


def test_requantization_near_ties_uses_a_double_precision_scale_product(tmp_path):
    pytest.importorskip("tflite_micro")
    for seed in range(8):
        draft = ModelGenerator(seed, I8)
        input_scale, weight_scale, result_scale = np.float32(
            draft.random.uniform(0.01, 0.02, 3) * [1, 0.001, 1]
        )
        midpoints = np.round(
            (np.arange(120) + 0.5) * float(result_scale) / float(input_scale) / float(weight_scale)
        )
        accumulators = (midpoints[:, None] + np.arange(-1, 2)).ravel()
        x = draft.mark_input(draft.add_tensor([1, 1], I8, input_scale, 0))
        weights = draft.add_constant(np.zeros((len(accumulators), 1)), I8, [weight_scale])
        operands = [x, weights, draft.add_constant(accumulators, I32, [input_scale * weight_scale])]
        y = draft.add_tensor([1, len(accumulators)], I8, result_scale, 0)
        draft.mark_outputs(draft.add_operator("FULLY_CONNECTED", operands, y, "FullyConnected"))
        assert (
            find_mismatches(draft, draft.file.save(tmp_path / "m.tflite"), executor="debug") == []
        )


@pytest.mark.parametrize(
    "options",
    [{"executor": "vm"}, {"executor": "debug"}, {"threads": 2}, {"plan": False}, {"cpu": "x86-64"}],
    ids=str,
)
def test_network_matches_the_reference_and_stores_no_int32_accumulators(options, tmp_path):
    draft, path = save_model(add_classifier, tmp_path)
    assert find_mismatches(draft, path, **options) == []
    buffers = memplan.compile(path).plan.buffers
    assert buffers
    # except the mean's accumulator
    assert all(buffer.size <= 4 * 32 for buffer in buffers if "xi8" not in buffer.type)


@pytest.mark.parametrize(
    ("machine", "flags", "instruction"),
    [
        ("cortex-m4", [], "smlad"),
        ("cortex-m55", [], "vmlava.s8"),
        ("cortex-m0", [], None),
        ("riscv32", [], None),
        ("aarch64", ["--cpu=cortex-a76"], None),
    ],
)
def test_a_network_on_other_machines(machine, flags, instruction, tmp_path):
    draft, path = save_model(add_classifier, tmp_path)
    calls = [draft.generate_arguments() for _ in range(2)]
    expected = run_reference(path, calls)
    firmware_run = run_firmware(machine, path, calls, expected[0], tmp_path, *flags)
    np.testing.assert_array_equal(
        firmware_run.results, np.reshape([*expected, expected[0]], (3, 1, -1))
    )
    if instruction:
        listing = subprocess.check_output(
            ["arm-none-eabi-objdump", "-dmarmv8.1-m.main", tmp_path / "net.o"]
        )
        assert instruction in listing.decode()
        assert (
            firmware_run.macros["STACK_BYTES"] - 64
            < firmware_run.stack_used
            <= firmware_run.macros["STACK_BYTES"]
        )
        assert (
            firmware_run.macros["ARENA_BYTES"] < 32 * 32 * 16 // 2
        )  # half of the first activation
        assert firmware_run.macros["ARENA_ALIGNMENT"] == 8


@pytest.mark.parametrize("executor", ["graph", "vm", "debug"])
def test_state_persists_until_reset(executor, tmp_path):
    draft, path = save_model(add_sliding_window, tmp_path, seed=3)
    run, calls = (
        memplan.compile(path, executor=executor),
        [draft.generate_arguments() for _ in range(3)],
    )
    expected = run_reference(path, calls)
    for executable in run, pickle.loads(pickle.dumps(run)):
        for _ in range(2):
            np.testing.assert_array_equal([[executable(*x)] for x in calls], expected)
            executable.reset()
    assert not np.array_equal(run(*calls[1]), expected[1][0])
    window = draft.graph.tensors[draft.graph.operators[-1].inputs[0]]
    assert run.state_bytes == np.prod(window.shape)


def test_state_on_a_board(tmp_path, capsys):
    draft, path = save_model(add_sliding_window, tmp_path, seed=3)
    calls = [draft.generate_arguments() for _ in range(3)]
    expected = run_reference(path, calls)
    firmware_run = run_firmware("cortex-m4", path, calls, expected[0], tmp_path)
    np.testing.assert_array_equal(
        firmware_run.results, np.reshape([*expected, expected[0]], (4, 1, -1))
    )
    assert f"state {firmware_run.macros['STATE_BYTES']}, stack" in capsys.readouterr().out
    assert main(["report", str(path), "--json"]) == 0
    assert (
        0
        <= firmware_run.macros["STATE_BYTES"] - json.loads(capsys.readouterr().out)["state_bytes"]
        < 8
    )


def test_scales_and_zero_points(tmp_path):
    draft, path = save_model(add_fully_connected, tmp_path)
    (x,), run = draft.inputs, memplan.compile(path)
    assert run.input_quantization == ((np.float32(x.scale), x.zero_point),)
    assert run.result_quantization[0].scale == draft.graph.tensors[-1].quantization.scale[0]
    assert main(["build", str(path), f"-o={tmp_path}"]) == 0
    macros = dict(line.split()[1:3] for line in (tmp_path / "net.h").open() if "INPUT_0_" in line)
    assert np.float32(macros["NET_INPUT_0_SCALE"][:-1]) == np.float32(x.scale)
    assert macros["NET_INPUT_0_ZERO_POINT"] == f"({x.zero_point})"


def test_a_custom_operator_is_an_external(tmp_path):
    draft = ModelGenerator(0, I8)
    x = draft.add_input([2, 3])
    draft.mark_outputs(draft.add_operator("Flip-Rows", [x], draft.add_tensor_like(x)))
    path = draft.file.save(tmp_path / "m.tflite")
    with pytest.raises(MemplanError, match="@Flip_Rows is declared and called, but not bound"):
        memplan.compile(path)
    run = memplan.compile(path, externals={"Flip_Rows": lambda x, y: np.copyto(y, x[::-1])})
    (argument,) = draft.generate_arguments()
    np.testing.assert_array_equal(run(argument), argument[::-1])


def test_missing_operators_are_named_together(tmp_path):
    draft = ModelGenerator(0, I8)
    x = draft.add_input([4])
    draft.mark_outputs(
        draft.add_operator(
            "UNIQUE",
            [draft.add_operator("WHERE", [x], draft.add_tensor_like(x))],
            draft.add_tensor_like(x),
        )
    )
    with pytest.raises(MemplanError, match=r"WHERE \(node 't1'\), UNIQUE \(node 't2'\)"):
        memplan.compile(draft.file.save(tmp_path / "m.tflite"))


def test_an_option_that_is_not_handled_is_refused(tmp_path):
    draft, path = save_model(add_fully_connected, tmp_path)
    draft.graph.operators[0].builtinOptions.weightsFormat = 1
    with pytest.raises(MemplanError, match="FULLY_CONNECTED: the option weights_format = 1"):
        memplan.compile(draft.file.save(path))


def test_corrupt_file_compiles_or_raises_memplan_error(tmp_path):
    _, path = save_model(add_sliding_window, tmp_path)
    content, random, errors = np.fromfile(path, np.uint8), np.random.default_rng(0), []
    for attempt in range(120):
        damaged = content[: random.integers(len(content))] if attempt < 10 else content.copy()
        damaged[random.integers(len(content), size=2) % max(1, len(damaged))] ^= 1 << attempt % 8
        damaged.tofile(path)
        try:
            memplan.compile(path, executor="debug", cache=False)
        except MemplanError as error:
            errors.append(str(error))
    assert len(errors) > 20
    assert all(message.startswith(str(path)) and "\n" not in message for message in errors)


def test_the_example_runs_under_qemu(tmp_path):
    MACHINES["cortex-m4"].require()
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [BOARD / "run.sh", BOARD / "model.tflite", tmp_path]
    output = subprocess.check_output(command, env={**os.environ, "PATH": search_path}, text=True)
    ramp = (np.arange(32 * 32 * 3) % 251 - 125).astype(np.int8).reshape(1, 32, 32, 3)
    ((expected,),) = run_reference(BOARD / "model.tflite", [[ramp]])
    actual = [int(line.split()[2]) for line in output.splitlines() if line.startswith("result")]
    assert actual == expected.ravel().tolist()
