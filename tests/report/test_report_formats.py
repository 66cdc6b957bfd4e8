"""Tests of the text, JSON, SVG and HTML report formats."""

import json
import re
from xml.etree import ElementTree

from memplan.plan import Arena, Plan, PlannedBuffer, Step, UnplannedBuffer
from memplan.report.figures import compute_live_bytes
from memplan.report.page import render_html
from memplan.report.picture import render_svg
from memplan.report.text import render_json, render_text

MARKUP_NAME = "</title></script><b>\"größe\" & '$x'"
PLAN = Plan(
    "main",
    arenas=(Arena("global", 3072, 3000, 5120, peak_step=1), Arena("sram", None, None, None)),
    buffers=(
        PlannedBuffer(MARKUP_NAME, "memref<256xf32>", 1024, 0, 0, 2, "m.mlir:3:5"),
        PlannedBuffer("wide", "memref<512xf32>", 2048, 1024, 1, 4, "m.mlir:4:5", gaps=((2, 3),)),
        PlannedBuffer("bell\x07\x1b", "memref<512xf32>", 2048, 0, 2, 3),
        PlannedBuffer("open", "memref<?xf32>", None, None, 0, 4, space="sram"),
    ),
    unplanned=(UnplannedBuffer("late", "memref<?xi8>", None, "its size is data", "m.mlir:9:1"),),
    steps=tuple(Step(f"test.op{index}", f"m.mlir:{index + 3}:5") for index in range(4)),
    weight_bytes=77,
)


def test_text_report_lists_peak_buffers():
    text = render_text(PLAN)
    assert re.search(r"Arena +3,072 bytes \(3 KiB\)\nLower bound +3,000 bytes", text)
    assert re.search(r"Without reuse +5,120 .* 3 buffers\nAllocated .*\nWeights +77 bytes", text)
    peak = text[text.index("step 1, test.op1 at m.mlir:4:5") :].splitlines()
    assert peak[2].split() == ["2,048", "wide", "memref<512xf32>", "[1,", "4)", "m.mlir:4:5"]
    assert MARKUP_NAME in peak[3] and not peak[4]
    assert re.search(r"Arena of sram +known only at run time", text)
    assert re.search(r"late .* m.mlir:9:1 +its size is data", text)


def test_json_report_contains_all_fields():
    report = json.loads(render_json(PLAN))
    keys = "format_version", "arena_bytes", "lower_bound_bytes", "weight_bytes"
    assert [report[key] for key in keys] == [1, 3072, 3000, 77]
    assert [buffer["name"] for buffer in report["peak"]["buffers"]] == ["wide", MARKUP_NAME]
    assert report["peak"]["op"] == "test.op1"
    assert [buffer["offset"] for buffer in report["buffers"]] == [0, 1024, 0, None]
    assert report["unplanned"][0]["reason"] == "its size is data"


def test_live_bytes_excludes_gaps():
    assert compute_live_bytes(PLAN.buffers[:2]) == {0: 1024, 1: 3072, 2: 0, 3: 2048, 4: 0}


def test_svg_is_valid_xml_with_escaped_names():
    root = ElementTree.fromstring(render_svg(PLAN))
    buffers = [path for path in root.findall(".//{*}path") if "buffer" in path.get("class")]
    assert [path[0].text.split("  ")[0] for path in buffers] == [
        MARKUP_NAME,
        "wide",
        r"bell\x07\x1b",
    ]
    assert ["at-peak" in path.get("class") for path in buffers] == [True, True, False]
    assert (
        buffers[1].get("d") == "M250.0 246.6667H500.0V0.0H250.0ZM750.0 246.6667H1000.0V0.0H750.0Z"
    )
    assert "not drawn: 1" in "".join(root.itertext())


def test_empty_plan_renders_in_every_format():
    empty = Plan("main")
    assert render_text(empty).startswith("Arena          0 bytes")
    assert json.loads(render_json(empty))["peak"] is None
    assert "Arena 0 B" in "".join(ElementTree.fromstring(render_svg(empty)).itertext())
    assert "<h2>Arena 0 B" in render_html(empty, "m.mlir")


def test_heading_counts_buffers_allocated_at_run_time():
    plan = Plan("main", unplanned=PLAN.unplanned, steps=PLAN.steps)
    for text in render_text(plan), render_svg(plan), render_html(plan, "m.mlir"):
        assert "1 buffer, whose size depends on data" in text
        assert not re.search(r"Arena +0", text)
    assert "3 KiB  ·  lower bound" in render_svg(
        PLAN
    ) and "also allocated at run time" in render_svg(PLAN)
