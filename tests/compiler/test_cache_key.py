"""The cache never returns code that a fresh compile would not produce."""

import os
import shutil
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import onnx
import pytest
from xdsl.context import Context
from xdsl.dialects import memref
from xdsl.irdl import IRDLOperation, irdl_op_definition, traits_def
from xdsl.traits import Pure

import memplan
from memplan import MemplanError, hook_usage, hooks, limits
from memplan.compiler import driver, installation
from memplan.compiler.cache_key import CacheKey
from memplan.compiler.options import Options
from memplan.frontend import source_file
from memplan.frontend.onnx import reader

IDENTITY = "func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> { return %x : tensor<?xf32> }"
LENGTH = 4096
"""The weights span several pages."""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEMPLAN_CACHE_DIR", str(tmp_path / "cache"))


def count_entries():
    return len(list(Path("cache").glob("*.memplan")))


def compute_key(source, **options):
    return CacheKey(source, Options(**options)).hex_digest


def save_model(directory, value, length=LENGTH, is_external=False):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]>'
        f"g (float[1] x) => (float[{length}] y) {{ y = Mul(x, w) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(length, value, "f"), "w"))
    shutil.rmtree(directory, ignore_errors=True)
    os.mkdir(directory)
    path = f"{directory}/m.onnx"
    onnx.save(model, path, save_as_external_data=is_external, location="w.bin")
    return path


def run_model(path, **options):
    return set(memplan.compile(path, **options)(np.ones(1, "f")).tolist())


def call_before(monkeypatch, module, name, action):
    """Runs `action` before the next call of `module.name`."""
    original = getattr(module, name)

    def patched(*arguments, **keywords):
        monkeypatch.setattr(module, name, original)
        action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(module, name, patched)


def test_external_data_is_in_the_key():
    for value in (2, 3, 2):
        assert run_model(save_model("model", value, is_external=True)) == {value}
    assert count_entries() == 2


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("install", [os.replace, shutil.copyfile])
def test_file_changed_after_hashing_is_not_stored_under_old_key(install, is_external, monkeypatch):
    path, name = save_model("model", 2, is_external=is_external), "w.bin" * is_external or "m.onnx"
    save_model("next", 3, is_external=is_external)
    call_before(
        monkeypatch, driver, "compile_source", lambda: install(f"next/{name}", f"model/{name}")
    )
    assert run_model(path) == ({2} if install is os.replace else {3})
    assert run_model(path) == {3}
    assert run_model(save_model("model", 2, is_external=is_external)) == {2}


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("is_external", [False, True])
def test_truncation_during_compile_does_not_affect_result(is_external, cache, monkeypatch):
    path = save_model("model", 2, is_external=is_external)
    name = "model/w.bin" if is_external else path
    call_before(monkeypatch, driver, "plan_module", lambda: os.truncate(name, 0))
    assert run_model(path, cache=cache) == {2}


def test_graph_is_not_combined_with_data_of_newer_model(monkeypatch):
    path = save_model("model", 2, is_external=True)
    call_before(monkeypatch, reader, "read_onnx", lambda: save_model("model", 3, 2 * LENGTH, True))
    with pytest.raises(MemplanError, match="modified while it was being read"):
        run_model(path, cache=False)


def test_write_during_snapshot_is_an_error(monkeypatch):
    path = save_model("model", 2)
    call_before(monkeypatch, shutil, "copyfileobj", lambda: os.truncate(path, 9))
    with pytest.raises(MemplanError, match="modified while it was being read"):
        run_model(path)
    assert count_entries() == 0


def test_snapshot_needs_no_temporary_directory(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "absent")
    assert run_model(save_model("model", 2)) == {2}


def test_params_changed_during_compile_are_not_stored_under_old_key(monkeypatch):
    Path("m.mlir").write_text(IDENTITY)
    weights = np.float32([1])
    call_before(monkeypatch, driver, "compile_source", lambda: weights.fill(2))
    memplan.compile("m.mlir", params={0: weights})
    assert memplan.compile("m.mlir", params={0: np.float32([1])})() == 1


def test_oversized_file_is_refused_before_it_is_hashed(monkeypatch):
    monkeypatch.setattr(source_file.SourceFile, "compute_digest", pytest.fail)
    for extension in ("mlir", "onnx", "tflite", "bin"):
        with open(f"m.{extension}", "wb") as file:
            file.truncate(limits.MLIR_FILE_BYTES + 1)
        with pytest.raises(MemplanError, match="and the limit is"):
            memplan.compile(f"m.{extension}")


def test_options_are_hashed_by_value():
    module = memplan.parse(IDENTITY)
    with np.printoptions(formatter={"all": lambda _: "?"}):
        keys = {compute_key(module, max_shapes={0: np.array([size])}) for size in (4, 5, 4)}
    assert len(keys) == 2
    with pytest.raises(TypeError):
        compute_key(module, max_shapes={0: iter([4])})


def test_nothing_is_stored_if_the_package_is_upgraded_while_running(tmp_path, monkeypatch):
    installation.compute_installation_digest()
    (module_path := tmp_path / "upgraded.py").touch()
    os.utime(module_path, ns=(time.time_ns(),) * 2)
    monkeypatch.setattr(installation, "_PACKAGE_DIRECTORY", tmp_path)
    memplan.compile(memplan.parse(IDENTITY))
    assert count_entries() == 0


def parse_with_context(text, *ops):
    context = Context(allow_unregistered=True)
    memplan.dialects.register(context)
    for op in ops:
        context.load_op(op)
    return memplan.parse(text, context=context)


def test_build_that_calls_a_hook_is_not_stored():
    text = """func.func @main(%a: tensor<1xf32>, %b: tensor<1xf32>) -> tensor<1xf32> {
      %c = "cached.pick"(%a, %b) : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
      func.return %c : tensor<1xf32>
    }"""
    for index in (0, 1):

        @hooks.describe_bufferization("cached.pick")
        def pick_operand(op, operands, results, index=index):
            return memref.CopyOp(operands[index], results[0])

        assert memplan.compile(parse_with_context(text))(*np.float32([[0], [1]])) == index
    assert count_entries() == 0
    memplan.compile(memplan.parse(IDENTITY))
    assert count_entries() == 1


def test_only_hooks_that_can_apply_are_in_the_key():
    foreign = parse_with_context('func.func @main() { "keyed.first"() : () -> ()  func.return }')
    modules = foreign, memplan.parse(IDENTITY)
    foreign_key, standard_key = map(compute_key, modules)
    hooks.describe_container("keyed.first")
    assert compute_key(modules[0]) != foreign_key and compute_key(modules[1]) == standard_key


def test_hook_for_a_generated_op_is_in_the_key(monkeypatch):
    key = compute_key(module := memplan.parse(IDENTITY))
    monkeypatch.setattr(hook_usage, "registrations", {("describe", "memref.copy")})
    assert compute_key(module) != key


def test_module_with_user_op_class_has_no_key():
    @irdl_op_definition
    class MarkerOp(IRDLOperation):
        name = "cached.marker"
        traits = traits_def(Pure())

    text = 'func.func @main() { "cached.marker"() : () -> ()  func.return }'
    assert compute_key(parse_with_context(text))
    with pytest.raises(TypeError, match="MarkerOp"):
        compute_key(parse_with_context(text, MarkerOp))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def export_function(torch, function, *examples):
    class Wrapper(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return torch.export.export(Wrapper(), examples or (torch.ones(2),))


def test_result_names_are_in_the_key(torch):
    keys = set()
    for names in ("mean", "scale"), ("scale", "mean"), ("mean", "scale"):
        for pack in (lambda *x, names=names: dict(zip(names, x))), namedtuple("Results", names):
            keys.add(compute_key(export_function(torch, lambda x, pack=pack: pack(x + 1, x * 2))))
    assert len(keys) == 2


def test_strides_and_default_dtype_are_in_the_key(torch):
    square = torch.ones(2, 2)
    programs = [
        export_function(torch, lambda x: x.as_strided((2,), (1,)), example)
        for example in (square, square.T)
    ]
    keys = set(map(compute_key, programs))
    torch.set_default_dtype(torch.float64)
    try:
        keys.add(compute_key(programs[0]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(keys) == 3


def test_flush_to_zero_mode_is_in_the_key(torch):
    module = memplan.parse(IDENTITY)
    key = compute_key(module)
    assert torch.set_flush_denormal(True)
    try:
        assert compute_key(module) != key
    finally:
        torch.set_flush_denormal(False)


def test_custom_operator_is_not_cached(torch):
    factors = []
    library = torch.library.Library("cached", "DEF")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * factors[-1], "CompositeImplicitAutograd")
    for factor in (2, 3):
        factors.append(factor)
        program = export_function(torch, torch.ops.cached.scale)
        assert memplan.compile(program)(np.ones(2, "f")).tolist() == [factor] * 2
    assert count_entries() == 0


def test_exported_program_is_cached(torch, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).eval()
    dynamic_shapes = [{0: torch.export.Dim("batch", max=8)}]
    program = torch.export.export(model, (torch.ones(3, 2),), dynamic_shapes=dynamic_shapes)
    memplan.compile(program)
    monkeypatch.setattr(driver, "compile_source", pytest.fail)
    memplan.compile(program)
    memplan.compile(torch.export.export(model, (torch.ones(3, 2),), dynamic_shapes=dynamic_shapes))
