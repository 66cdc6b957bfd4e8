"""Tests of the `build` and `report` options that reduce RAM: donated inputs, memory limits and
recomputation.
"""

import json

import numpy as np
import pytest
from board.firmware import run_firmware
from board.machines import MACHINES
from support.tflite_files import run_reference
from support.tflite_nodes import I8, ModelGenerator, add_classifier, add_squeeze_excitation_network

import memplan
from memplan import MemplanError
from memplan.cli.main import main
from memplan.passes import VerifyMemoryPlan

M4 = MACHINES["cortex-m4"].flags.split()


def save_model(build_graph, directory):
    draft = ModelGenerator(0, I8)
    draft.mark_outputs(build_graph(draft))
    return draft, draft.file.save(directory / "m.tflite")


def measure_arena_on_board(draft, path, *flags):
    """Runs the model at `path` on an emulated Cortex-M4, checks its results, and returns its arena
    size in bytes.
    """
    calls = [draft.generate_arguments() for _ in range(2)]
    expected = run_reference(path, calls)
    firmware_run = run_firmware("cortex-m4", path, calls, expected[0], path.parent, *flags)
    np.testing.assert_array_equal(
        firmware_run.results, np.reshape([*expected, expected[0]], (3, 1, -1))
    )
    return firmware_run.macros["ARENA_BYTES"]


def run_report(capsys, *arguments):
    capsys.readouterr()
    assert main(["report", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def build_perceptron(draft):
    x = draft.add_input([1, 256])
    for width in 64, 256, 128, 4:
        operands = draft.add_weights(x, [width, x.shape[1]], 0, x.shape[1])
        x = draft.add_operator(
            "FULLY_CONNECTED", [x, *operands], draft.add_activation([1, width]), "FullyConnected"
        )
    return x


def test_buffers_reuse_a_donated_input(tmp_path, capsys):
    draft, path = save_model(build_perceptron, tmp_path)
    assert measure_arena_on_board(draft, path, "--disable=stream") == 256 + 128
    assert measure_arena_on_board(draft, path, "--disable=stream", "--donate-inputs") == 128
    assert "const int8_t *in0" not in (tmp_path / "net.h").read_text()
    arenas = run_report(capsys, path, *M4, "--disable=stream", "--donate-inputs")["arenas"]
    assert [(arena["bytes"], arena["donated"]) for arena in arenas] == [(128, False), (256, True)]


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        (["0] : memref<8xf32>", "16] : memref<4xf32>"], "overlaps"),
        (["0] : memref<8xf32>", "32] : memref<4xf32>"], "may overrun its storage"),
        (["0] : memref<8xf32>", "0] : memref<4xf64>"], "may be misaligned"),
        (["0] : memref<4xf32>", "0] : memref<8xf32>"], "expected the first use"),
    ],
)
def test_verifier_checks_placements_in_donated_storage(placements, message):
    types = [placement.partition(" : ")[2] for placement in placements]
    module = memplan.parse(f"""
    func.func private @use({", ".join(types)})
    func.func @main(%given: !memory.storage {{memory.donated = memref<8xf32>}}) {{
      %a = memory.alloc_tensor %given[{placements[0]}
      %b = memory.alloc_tensor %given[{placements[1]}
      func.call @use(%a, %b) : ({", ".join(types)}) -> ()
      return
    }}""")
    with pytest.raises(MemplanError, match=message):
        VerifyMemoryPlan(leaks=False).apply(None, module)


def test_squeeze_and_excitation_is_recomputed(tmp_path):
    assert (
        measure_arena_on_board(*save_model(add_squeeze_excitation_network, tmp_path))
        < 32 * 32 * 32 / 2
    )


def test_each_point_of_the_tradeoff_can_be_built(tmp_path, capsys):
    draft, path = save_model(add_classifier, tmp_path)
    points = run_report(capsys, path, *M4, "--tradeoff", "-o", tmp_path / "p.html")["tradeoff"]
    sizes, times = ([point[key] for point in points] for key in ("arena_bytes", "extra_time"))
    assert len(points) > 3
    assert (sizes, times) == (sorted(set(sizes), reverse=True), sorted(times))
    assert (tmp_path / "p.html").read_text().count("<circle") == len(points)
    for point in points[0], points[2], points[-1]:
        assert measure_arena_on_board(draft, path, *point["flag"].split()) == point["arena_bytes"]
