"""Tests of backward compatibility with the last release's stored files and public interface."""

import csv
import json
import re
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from release import store
from support.running import allocate_aligned, generate_floats

import memplan
from memplan import dialects, passes
from memplan.cli import opt, opt_tool
from memplan.cli.main import main
from memplan.frontend.mlir import create_context

RELEASE_DIRECTORY = Path(store.__file__).parent
STORED = sorted(path.name.removesuffix(".mlir") for path in RELEASE_DIRECTORY.glob("ir/*.mlir"))
X, STEPS = generate_floats(8), np.arange(8, dtype=np.float32)


def parse_stored_ir(name):
    text = (RELEASE_DIRECTORY / f"ir/{name}.mlir").read_text()
    return memplan.parse(text, context=create_context(allow_unregistered=True))


def print_stored_ir(name, capsys, *flags):
    assert (
        opt.main(
            [str(RELEASE_DIRECTORY / f"ir/{name}.mlir"), "--allow-unregistered-dialect", *flags]
        )
        == 0
    )
    return capsys.readouterr().out


@pytest.mark.parametrize("name", STORED)
def test_stored_ir_round_trips_and_verifies(name, capsys):
    stored, current = (
        (RELEASE_DIRECTORY / f"ir/{name}.mlir").read_text(),
        print_stored_ir(name, capsys),
    )
    pattern = r"(?<!!)\bmemory\.(?!captures = )\w+"  # a declaration lists its captures twice
    assert sorted(re.findall(pattern, current)) == sorted(re.findall(pattern, stored))
    module = parse_stored_ir(name)
    if name.endswith(".generic"):
        ops = re.findall(r'"(\w+\.[\w.]+)"\(', stored)
        assert [op.name for op in module.walk() if op.name != "builtin.unregistered"] == [
            op for op in ops if not op.startswith("vendor.")
        ]
        assert module.is_structurally_equivalent(parse_stored_ir(name.removesuffix(".generic")))
    passes.VerifyMemoryPlan(leaks=".planned" not in name).apply(create_context(), module)


def run_layer(run, name):
    x, w = generate_floats(200, 4), generate_floats(4, 64, seed=1)
    return run(x, w), np.tanh(x @ w) @ w.T


def run_control(run, name):
    few, many = np.empty_like(X), np.empty_like(X)
    arena = [allocate_aligned(672).view(np.int8)] if name == "control.argument" else []
    run(X, 1, few, *arena)
    run(X, 4, many, *arena)
    return [few, many], [2 * X, (5 * X) ** 2 - X]


def run_calls(run, name):
    run(X, 2, out := np.empty_like(X))
    return out, (2 * (X + 3)) ** 2


def run_views(run, name):
    run(X, 0, out := np.empty_like(X))
    return out, np.tile(X + STEPS, 2)[1::2][::-1]


RUNS = {"layer": run_layer, "control": run_control, "calls": run_calls, "views": run_views}


@pytest.mark.parametrize("executor", ["graph", "debug"])
@pytest.mark.parametrize(
    "name", [name for name in STORED if name.split(".")[0] in RUNS and "generic" not in name]
)
def test_ir_gives_the_right_result(name, executor):
    externals = {"keep": lambda buffer: None} if name.startswith("calls") else {}
    run = memplan.compile(
        parse_stored_ir(name), executor=executor, externals=externals, cache=False
    )
    np.testing.assert_allclose(*RUNS[name.split(".")[0]](run, name), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def current_outputs(tmp_path_factory):
    """Returns a directory with the current version's output for the stored commands."""
    directory = tmp_path_factory.mktemp("today")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(RELEASE_DIRECTORY)
        store.store_outputs(directory)
    return directory


def assert_subset(stored, current, path="the report"):
    """Asserts that every key of the JSON value `stored` has the same value in `current`. Free-text
    fields need only have the same type.
    """
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in current, f"{path} has lost {key}"
            assert_subset(value, current[key], f"{path}.{key}")
    elif isinstance(stored, list):
        for index, (old, new) in enumerate(zip(stored, current, strict=True)):
            assert_subset(old, new, f"{path}[{index}]")
    elif path.endswith((".kept", ".reason")):  # prose
        assert type(current) is type(stored), path
    else:
        assert current == stored, path


@pytest.mark.parametrize("name", ["packed.json", "calls.json", "views.json"])
def test_a_stored_plan_has_the_same_report(name, current_outputs):
    assert_subset(
        *(
            json.loads((directory / name).read_text())
            for directory in (RELEASE_DIRECTORY, current_outputs)
        )
    )


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_packed_trace_keeps_every_cell(current_outputs, tmp_path):
    stored = read_rows(RELEASE_DIRECTORY / "packed.csv")
    assert (
        main(["pack", str(RELEASE_DIRECTORY / "packed.csv"), "-o", str(tmp_path / "again.csv")])
        == 0
    )
    assert read_rows(tmp_path / "again.csv") == stored
    assert read_rows(current_outputs / "packed.csv") == stored


def test_the_header_keeps_its_names_and_prototypes(current_outputs):
    def read_declarations(directory):
        code = re.sub(r"/\*.*?\*/", "", (directory / "net.h").read_text(), flags=re.DOTALL)
        code = re.sub(r"(NET_ARENA_BYTES) \d+", r"\1", code)  # varies with the plan
        matches = re.findall(r"#define NET_.*|(?:int |const char \*)net_\w+\([^)]*\)", code)
        return {" ".join(match.split()) for match in matches}

    assert len(read_declarations(RELEASE_DIRECTORY)) == 9
    assert read_declarations(RELEASE_DIRECTORY) <= read_declarations(current_outputs)


def test_names_parameters_passes_and_flags_remain():
    stored = {
        line
        for path in RELEASE_DIRECTORY.glob("interface*.txt")
        for line in path.read_text().splitlines()
    }
    assert sorted(stored - set(store.describe_interface())) == []


def test_pass_options_remain_on_the_command_line():
    stored = (RELEASE_DIRECTORY / "interface.txt").read_text()
    for name, class_name in re.findall(r"^pass (\S+) is (\w+)", stored, re.MULTILINE):
        options = re.findall(rf"passes\.{class_name} takes (\w+)=(.*)", stored)
        values = {"None": "64", "()": '"L1"', "True": "false", "False": "true"}
        assignments = [f"{key}={values.get(value, value.strip(chr(39)))}" for key, value in options]
        command = opt_tool.MemplanOpt(args=["-p", f"{name}{{{' '.join(assignments)}}}"])
        (module_pass,) = command.pipeline.passes
        assert type(module_pass) is getattr(passes, class_name)
        changed = {
            field.name
            for field in fields(module_pass)
            if getattr(module_pass, field.name) != field.default
        }
        assert changed == {key for key, value in options if value in values}


def test_documented_members_remain():
    module = parse_stored_ir("calls.killed")
    run = memplan.compile(module, executor="vm", externals={"keep": lambda buffer: None})
    profile, plan = run.profile(X, 2, np.empty_like(X)), run.plan
    ops = {type(op): op for op in module.walk()}
    packing = memplan.packing.pack([memplan.packing.Buffer(1, 0, 1)])
    for instance, members in [
        (run, "arena_bytes arena_bytes_for plan bytecode profile"),
        (profile, "peak_bytes allocations releases kernels"),
        (profile.kernels[0], "name place calls seconds"),
        (plan, "arena_bytes lower_bound_bytes bytes_without_reuse arenas arena buffers live_at"),
        (plan, "unplanned steps weight_bytes"),
        (plan.arena(), "space bytes lower_bound_bytes bytes_without_reuse base alignment"),
        (plan.arena(), "peak_step kept_bytes"),
        (plan.buffers[0], "name type place space size offset lower upper gaps kept"),
        (plan.unplanned[0], "name type place size reason is_result"),
        (plan.steps[0], "op place"),
        (ops[dialects.AllocStorageOp], "size static_size alignment device scope element_type"),
        (ops[dialects.AllocTensorOp], "offset alignment"),
        (memplan.MemplanError("why"), "message place"),
        (passes.DoesNotFitError("why"), "message place needed"),
        (memplan.packing.InvalidBufferError("why", 0), "message index"),
        (packing, "offsets height lower_bound optimal fits impossible"),
        (memplan.hooks.Behaviour(), "reads writes aliases forwards captures allocates frees"),
        (memplan.hooks.Behaviour(), "starts awaits regions"),
    ]:
        assert [name for name in members.split() if not hasattr(instance, name)] == []


def test_every_flag_still_works(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASE_DIRECTORY / "sources/layer.mlir", "m.mlir")
    shutil.copy(RELEASE_DIRECTORY / "sources/trace.csv", "t.csv")
    np.savez("x.npz", x := generate_floats(5, 4))
    np.savez("w.npz", w := generate_floats(4, 64, seed=1))
    shared = "m.mlir --entry main --params w.npz --max-shape 0=8x4 --threads 2 --memory-limit 9999"
    shared += " --disable simplify,fuse,layouts,fold,in-place,order,stream"
    arm = "--target aarch64-linux-gnu --cpu cortex-a53"
    for command in (
        f"run {shared} --inputs x.npz --executor vm --no-cache --output y.npz",
        f"build {shared} {arm} --name layer --output built",
        "pack --input t.csv --output p.csv --capacity 200 --base 32 --minimize --effort 0",
        f"report {shared} {arm} --json --output plan.svg",
    ):
        capsys.readouterr()
        assert main(command.split()) == 0
    assert 8 * 64 * 4 <= json.loads(capsys.readouterr().out)["arena_bytes"] <= 9999
    np.testing.assert_allclose(np.load("y.npz")["out0"], np.tanh(x @ w) @ w.T, 1e-4, 1e-4)
    assert "#define LAYER_INPUT_0_MAX_COUNT 32" in Path("built/layer.h").read_text()
    assert min(int(row["offset"]) for row in read_rows(Path("p.csv"))) == 32
    assert "<svg" in Path("plan.svg").read_text()
