"""`memplan report`, on models and on traces."""

import json

import pytest
from support.paths import TESTS_DIRECTORY

import memplan
from memplan.cli.main import main

MODELS = TESTS_DIRECTORY / "models"


def run_report(capsys, *arguments):
    assert main(["report", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_report_matches_the_compiled_plan(capsys, tmp_path):
    model = MODELS / "unet.mlir"
    data = json.loads(run_report(capsys, model, "--json", "-o", tmp_path / "plan.html"))
    plan = memplan.compile(model, executor="debug").plan
    assert data["arena_bytes"] == plan.arena_bytes >= data["lower_bound_bytes"] > 0
    assert [b["offset"] for b in data["buffers"]] == [b.offset for b in plan.buffers]
    assert data["weight_bytes"] == plan.weight_bytes > 0
    assert data["peak"]["place"].startswith(f"{model}:")
    assert (tmp_path / "plan.html").read_text("utf-8").count('class="buffer ') == len(plan.buffers)


def test_sizes_without_a_bound(capsys, tmp_path):
    text = run_report(capsys, MODELS / "bert_dynamic.mlir", "-o", tmp_path / "plan.svg")
    assert text.startswith("Arena          known only at run time")
    assert "placed at run time" in (tmp_path / "plan.svg").read_text("utf-8")


def test_a_packed_trace(capsys, tmp_path):
    trace = tmp_path / "t.csv"
    trace.write_text("id,lower,upper,size,offset\na,0,5,8,0\nb,4,9,4,12\n")
    text = run_report(capsys, trace, "-o", tmp_path / "plan.json")
    data = json.loads((tmp_path / "plan.json").read_text())
    assert (data["arena_bytes"], data["lower_bound_bytes"], data["peak"]["step"]) == (16, 12, 4)
    assert f"4  b       [4, 9)  {trace}:3" in text


@pytest.mark.parametrize(
    ("offset", "output", "message"),
    [
        ("", "p.svg", "t.csv:3: error: 'b' has no offset"),
        ("7", "p.svg", "t.csv:3: error: the fixed offset 7 makes this buffer overlap 'a'"),
        ("8", "p.png", "p.png: error: expected a name that ends in"),
    ],
)
def test_invalid_trace_or_output_name_is_rejected(capsys, tmp_path, offset, output, message):
    (tmp_path / "t.csv").write_text(f"id,lower,upper,size,offset\na,0,5,8,0\nb,4,9,4,{offset}\n")
    assert main(["report", str(tmp_path / "t.csv"), "-o", str(tmp_path / output)]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / output).exists()
