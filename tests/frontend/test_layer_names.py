"""Tests that plans, reports and errors use the model's node, tensor and dimension names."""

import json

import numpy as np
import onnx
import pytest
from support.onnx_text import parse_model, sample_normal

import memplan
from memplan import MemplanError
from memplan.cli.main import main
from memplan.report.page import render_html
from memplan.report.text import render_json, render_text


def build_network(shape="1, 4, 64, 64"):
    text = f"""net (float[{shape}] image) => (float[] scores) {{
        raw = Conv<pads = [1, 1, 1, 1]>(image, first)
        wide = Relu(raw)
        narrow = Conv<pads = [1, 1, 1, 1]>(wide, second)
        scores = Softmax<axis = 2>(narrow)
    }}"""
    model = parse_model(text, first=sample_normal(32, 4, 3, 3), second=sample_normal(4, 32, 3, 3))
    for node, name in zip(model.graph.node, ("up/conv", "up/<relu>", "down/conv", "head")):
        node.name = name
    return model


@pytest.fixture(scope="module")
def plan():
    return memplan.compile(build_network(), executor="debug").plan


def test_a_fused_and_streamed_buffer_keeps_its_names(plan):
    largest = plan.live_at(plan.arena().peak_step)[0]
    assert largest.size < 32 * 64 * 64 * 4 / 4
    assert (largest.name, str(largest.first_layer)) == ("wide", "up/conv, Conv")
    assert (largest.first_layer.fused, largest.last_layer.name) == (("up/<relu>",), "down/conv")


def test_the_reports_list_layers_and_explain_the_peak(plan):
    layers = json.loads(render_json(plan))["layers"]
    live_bytes = [layer["live_bytes"] for layer in layers]
    assert {layer["name"] for layer in layers} == {"up/conv", "down/conv", "head"}
    assert (
        live_bytes == sorted(live_bytes, reverse=True)
        and live_bytes[-1] < live_bytes[0] <= plan.arena_bytes
    )
    for report in render_text(plan), render_html(plan, "net.onnx"):
        assert "The peak is held up by wide (" in report
        assert "which lives from up/conv to down/conv" in report
        assert "linalg" not in report
    assert "up/&lt;relu&gt;" in report and "<relu>" not in report


@pytest.mark.parametrize(
    ("shape", "advice"),
    [
        (
            "1, 4, 8, width",
            "Dimension 3 (width) of the input image has no bound: add --max-shape width=N",
        ),
        (
            "1, 4, 8, ?",
            "Dimension 3 of the input image has no bound: add --max-shape image=1x4x8xN",
        ),
    ],
)
def test_suggested_max_shape_flag_bounds_the_arena(tmp_path, capsys, shape, advice):
    onnx.save(build_network(shape), path := str(tmp_path / "net.onnx"))
    assert not main(["report", path])
    assert advice in capsys.readouterr().out
    flag = advice.partition("add ")[2]
    for command in ["report", path, "--memory-limit=9999"], ["build", path, f"-o{tmp_path}/net"]:
        assert main(command) and flag in capsys.readouterr().err
    assert not main(["report", path, "--json", *flag.replace("N", "40").split()])
    report = json.loads(capsys.readouterr().out)
    assert report["arena_bytes"] and not report["unbounded"]


def test_named_bound_is_enforced_and_unknown_name_is_rejected():
    model = build_network("batch, 4, 8, width")
    executable = memplan.compile(model, max_shapes={"width": 9, "batch": (2,)}, executor="debug")
    assert executable(sample_normal(2, 4, 8, 9)).shape == (2, 4, 8, 9)
    with pytest.raises(MemplanError, match="dimension 3 of at most 9"):
        executable(sample_normal(1, 4, 8, 10))
    with pytest.raises(MemplanError, match="'image' or 'batch' or 'width', got 'height'"):
        memplan.compile(model, max_shapes={"height": 9})
    with pytest.raises(MemplanError, match="the bound of the dimension 'width' to be one size"):
        memplan.compile(model, max_shapes={"width": (1, 2)})


@pytest.mark.parametrize("executor", ["graph", "vm", "debug"])
def test_a_failure_at_run_time_names_its_node(executor):
    text = "net (int64[2] ids) => (float[2, 9] y) { rows = Gather(table, ids) y = Relu(rows) }"
    executable = memplan.compile(parse_model(text, table=sample_normal(9, 9)), executor=executor)
    with pytest.raises(MemplanError, match=r"^<ModelProto>:rows: .*out of"):
        executable(np.array([1, 9]))


def test_pytorch_layers_are_named_after_their_modules():
    torch = pytest.importorskip("torch")
    block = torch.nn.Sequential(torch.nn.Conv2d(4, 32, 3), torch.nn.ReLU())
    network = torch.nn.Sequential(block, torch.nn.Conv2d(32, 4, 3)).eval()
    program = torch.export.export(network, (torch.zeros(1, 4, 32, 32),))
    report = render_text(memplan.compile(program, executor="debug").plan)
    assert "which lives from 0.0 to 1" in report and "0.0, conv" in report


@pytest.mark.parametrize(("executor", "threads"), [("graph", 1), ("graph", 2), ("vm", 1)])
def test_a_profile_gives_each_layers_time(executor, threads):
    run = memplan.compile(build_network("1, 4, rows, 64"), executor=executor, threads=threads)
    profile = run.profile(sample_normal(1, 4, 50, 64))
    assert {"up/conv", "down/conv", "head"} <= profile.layers.keys()
    assert 0 < sum(profile.layers.values()) < profile.seconds
    assert "down/conv" in str(profile)
    if executor == "graph":
        counts = [k.multiply_adds for k in profile.kernels if k.layer == "down/conv"]
        assert sum(counts) == 50 * 64 * 4 * 32 * 9
        assert profile.peak_bytes == run.arena_bytes_for(sample_normal(1, 4, 50, 64))
