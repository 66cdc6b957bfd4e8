"""Tests of `memplan compile`, `save`, `load` and the linker."""

import json
import math
import struct
import subprocess
import sys

import numpy as np
import pytest
import xxhash
from board.machines import MACHINES
from support.paths import TESTS_DIRECTORY
from support.running import format_dense_layers, generate_floats

import memplan
from memplan import MemplanError
from memplan.cli.main import main
from memplan.codegen.linking import link
from memplan.codegen.machine import compile_to_object, resolve_target
from memplan.runtime.host import find_missing_features

MODEL, DATA = "tests/models/unet.mlir", np.load("tests/models/unet.npz")


@pytest.fixture(scope="module")
def compiled_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "unet.memplan"
    assert main(["compile", MODEL, "-o", str(path)]) == 0
    return path


def test_loading_and_running_need_no_compiler_and_map_the_file(compiled_path):
    script = f"""
import sys, numpy, memplan
exe, data = memplan.load({str(compiled_path)!r}), numpy.load("tests/models/unet.npz")
assert numpy.allclose(exe(data["in0"]), data["out0"], rtol=1e-3, atol=2e-4)
assert not {{"xdsl", "llvmlite"}} & sys.modules.keys()
assert any(" r--s " in line and "unet.memplan" in line for line in open("/proc/self/maps"))"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_save_and_load_round_trip(executor, tmp_path):
    x, w = generate_floats(5, 16), generate_floats(16, 16)
    exe = memplan.compile(
        memplan.parse(format_dense_layers("?")), params={1: w}, executor=executor, cache=False
    )
    exe.save(tmp_path / "a")
    loaded = memplan.load(tmp_path / "a")
    np.testing.assert_array_equal(loaded(x), exe(x))
    assert (loaded.plan, repr(loaded)) == (exe.plan, repr(exe))
    loaded.save(tmp_path / "a")  # over the file that it maps
    np.testing.assert_array_equal(loaded(x), memplan.load(tmp_path / "a")(x))


def test_file_format_matches_the_documentation(tmp_path):
    w = generate_floats(16, 16)
    memplan.compile(memplan.parse(format_dense_layers()), params={1: w}, disable=["layouts"]).save(
        tmp_path / "a"
    )
    content = (tmp_path / "a").read_bytes()
    magic, version, length, start, checksum = struct.unpack_from("<8sQQQQ", content)
    assert (magic, version, length) == (b"\x89MEMPLAN", 4, len(content))
    assert checksum == xxhash.xxh3_64(content[40:], seed=start).intdigest()
    weights = json.loads(content[start:])["program"]["shared"]["weights"]
    member, ((_, piece),) = weights["members"]["argument 1"], weights["pieces"]
    offset = piece["offset"] + member["offset"]
    assert offset % 64 == 0
    np.testing.assert_array_equal(np.ndarray(member["shape"], member["dtype"], content, offset), w)


def test_run_and_report_accept_a_compiled_file(compiled_path, tmp_path, capsys):
    assert (
        main(["run", str(compiled_path), "--inputs=tests/models/unet.npz", f"-o={tmp_path}/y.npz"])
        == 0
    )
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npz")["out0"], DATA["out0"], rtol=1e-3, atol=2e-4
    )
    reports = []
    for source in compiled_path, MODEL:
        capsys.readouterr()
        assert main(["report", str(source), "--json"]) == 0
        reports.append(capsys.readouterr().out)
    assert reports[0] == reports[1]
    assert main(["report", str(compiled_path), "--memory-limit=9"]) == 1
    assert "--memory-limit needs the model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "the magic number is missing"),
        (lambda data: b"func.func", "the magic number is missing"),
        (lambda data: data[:20], "truncated header"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:8] + b"\5" + data[9:], "version 5, and this memplan reads 3 to 4"),
        *[
            (lambda data, n=n: data[:n] + bytes([data[n] ^ 4]) + data[n:][1:], "damaged")
            for n in (24, 32, 5000, -9)
        ],
    ],
)
def test_corrupt_file_is_rejected(compiled_path, tmp_path, corrupt, message):
    (tmp_path / "a").write_bytes(corrupt(compiled_path.read_bytes()))
    with pytest.raises(MemplanError, match=message) as raised:
        memplan.load(tmp_path / "a")
    assert raised.value.place == str(tmp_path / "a")


@pytest.mark.skipif(not resolve_target().triple.startswith("x86_64"), reason="needs an x86 host")
def test_code_for_another_cpu_is_written_but_not_loaded(tmp_path):
    assert find_missing_features(["xop"]), "only AMD's Bulldozer has these instructions"
    (tmp_path / "m.mlir").write_text(format_dense_layers())
    assert main(["compile", str(tmp_path / "m.mlir"), "--cpu=bdver2", f"-o={tmp_path}/a"]) == 0
    with pytest.raises(
        MemplanError, match=r"code for bdver2 cannot run on this CPU, which lacks .*xop"
    ):
        memplan.load(tmp_path / "a")


def test_externals_are_bound_at_loading(tmp_path):
    (tmp_path / "m.mlir").write_text("""
    func.func private @wave(f64) -> f64
    func.func @main(%x: f64) -> f64 {
      %y = func.call @wave(%x) : (f64) -> f64
      return %y : f64
    }""")
    assert main(["compile", str(tmp_path / "m.mlir"), f"-o={tmp_path}/a"]) == 0
    assert memplan.load(tmp_path / "a", {"wave": math.cos})(0.0) == 1
    with pytest.raises(MemplanError, match="expected a Python callable for @wave"):
        memplan.load(tmp_path / "a")


def test_a_stored_file_still_runs():
    """The files were compiled for baseline x86-64. The counters are `test_state.COUNTER` with the
    entries add and read. The threads file is `dense_layers("?", 128)` for three threads, and its
    code depends on the thread pool's layout.
    """
    if not resolve_target().triple.startswith("x86_64"):
        pytest.skip("needs an x86 host")
    for executor in "graph", "vm":
        exe = memplan.load(TESTS_DIRECTORY / "release" / f"counter_{executor}_3.memplan")
        exe["add"](np.ones(4, "f"))
        assert exe["read"](np.ones(4, "f")).tolist() == [2, 4, 6, 8]
    shared = memplan.load(TESTS_DIRECTORY / "release" / "threads_3.memplan")
    assert (shared(np.ones((100, 128), "f"), np.ones((128, 128), "f")) == 128 * 128).all()


def test_an_image_for_aarch64_runs_there(tmp_path):
    machine, target = MACHINES["aarch64"], resolve_target("cortex-a53", "aarch64-unknown-linux-gnu")
    machine.require()
    first = """
    @table = constant [3 x float] [float 1.0, float 2.0, float 0.5]
    @pointer = constant ptr @table
    declare float @helper(float)
    define float @entry(i64 %at) {
      %table = load volatile ptr, ptr @pointer
      %place = getelementptr float, ptr %table, i64 %at
      %x = load float, ptr %place
      %y = call float @helper(float %x)
      ret float %y
    }"""
    second = """
    declare float @cosf(float)
    define float @helper(float %x) {
      %y = call float @cosf(float %x)
      %z = fmul float %y, 0x3FF3C0CA40000000
      ret float %z
    }"""
    image = link([compile_to_object(text, target) for text in (first, second)], ["entry"])
    relocations = "".join(
        f"*(size_t *)(code + {offset}) += (size_t)code;" for offset in image.rebased
    )
    (tmp_path / "net.h").write_text("")
    (tmp_path / "net.o").write_bytes(compile_to_object("", target))
    data = machine.run(
        tmp_path,
        f"""#include <math.h>
        #include <sys/mman.h>
        const unsigned char bytes[] = {{{",".join(map(str, image.code))}}};
        int main(void) {{
          char *code = mmap(0, sizeof bytes, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
          memcpy(code, bytes, sizeof bytes);
          {relocations} *(void **)(code + {image.imports["cosf"]}) = cosf;
          float y = ((float (*)(long))(code + {image.symbols["entry"]}))(2);
          return write(1, &y, 4) < 0;
        }}""",
    )
    assert np.frombuffer(data, "f")[0] == pytest.approx(math.cos(0.5) * 1.2345679)
