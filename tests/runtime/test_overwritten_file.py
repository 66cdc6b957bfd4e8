"""A loaded compiled file that is overwritten, replaced or deleted."""

import ctypes
import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.running import compile_text, format_dense_layers, generate_floats, native_executors

import memplan
from memplan import MemplanError
from memplan.libc import SA_SIGINFO, SignalAction, SignalInfo

X = generate_floats(8, 512)
OVERWRITTEN = "the file was overwritten after it was loaded"
CALLS_EXTERNAL = """
func.func private @notify()
func.func @main(%i: index, %w: memref<262144xf32>) -> f32 {
  func.call @notify() : () -> ()
  %y = memref.load %w[%i] : memref<262144xf32>
  return %y : f32
}"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name, executor, width, seed in [
        ("graph", "graph", 512, 1),
        ("vm", "vm", 512, 1),
        ("same_size", "graph", 512, 2),
        ("small", "graph", 128, 3),
    ]:
        params = {1: generate_floats(width, width, seed=seed)}
        compile_text(format_dense_layers(width=width), executor, params=params).save(
            directory / name
        )
    assert (directory / "graph").stat().st_size == (directory / "same_size").stat().st_size
    return directory


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.memplan"


@native_executors
@pytest.mark.parametrize("replacement", ["same_size", "small"])
def test_every_use_of_an_overwritten_file_raises(models, path, executor, replacement):
    executable = memplan.load(shutil.copyfile(models / executor, path))
    fork, status = executable.fork(), path.stat()
    unpickled, expected = pickle.loads(pickle.dumps(executable)), executable(X)
    shutil.copyfile(models / replacement, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` may do
    for use in (
        lambda: executable(X),
        lambda: fork(X),
        lambda: executable.fork()(X),
        lambda: executable.profile(X),
        lambda: executable.save(path.with_name("copy")),
        lambda: pickle.dumps(executable),
    ):
        with pytest.raises(MemplanError, match=OVERWRITTEN) as raised:
            use()
        assert raised.value.place == str(path)
    assert not path.with_name("copy").exists()
    np.testing.assert_array_equal(unpickled(X), expected)


def test_changes_that_keep_the_content_keep_the_result(models, path):
    executable = memplan.load(shutil.copyfile(models / "graph", path))
    expected = executable(X)
    for change in (
        lambda: os.utime(path, (1e9, 1e9)),
        lambda: path.chmod(0o600),
        lambda: shutil.copyfile(models / "graph", path),
        lambda: os.replace(shutil.copyfile(models / "small", path.with_name("next")), path),
        path.unlink,
    ):
        change()
        np.testing.assert_array_equal(executable(X), expected)
    executable.save(path)
    assert path.read_bytes() == (models / "graph").read_bytes()


def test_large_weights_are_read_from_the_shared_mapping(models):
    executable = memplan.load(models / "graph")
    address = executable._instance._weights.ctypes.data
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    ranges = [line[0] for line in lines if (line[1], line[-1]) == ("r--s", str(models / "graph"))]
    assert any(address in range(*(int(end, 16) for end in text.split("-"))) for text in ranges)


def test_small_weights_are_copied(models, path):
    executable = memplan.load(shutil.copyfile(models / "small", path))
    expected = executable(generate_floats(8, 128))
    path.write_bytes(b"")
    np.testing.assert_array_equal(executable(generate_floats(8, 128)), expected)


def test_reset_does_not_read_an_overwritten_initial_state(path):
    compile_text("""
    memref.global "private" @values : memref<8192xf32> = dense<1.0>
    func.func @main(%i: index, %x: f32) -> f32 {
      %values = memref.get_global @values : memref<8192xf32>
      %y = memref.load %values[%i] : memref<8192xf32>
      memref.store %x, %values[%i] : memref<8192xf32>
      return %y : f32
    }""").save(path)
    executable = memplan.load(path)
    assert executable(8000, 2.0) == 1
    path.write_bytes(b"")
    with pytest.raises(MemplanError, match=OVERWRITTEN):
        executable.reset()


def test_an_overwritten_cache_entry_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMPLAN_CACHE_DIR", str(tmp_path / "cache"))
    executable = compile_text(
        format_dense_layers(width=512), params={1: generate_floats(512, 512)}, cache=True
    )
    (entry,) = (tmp_path / "cache").rglob("*.memplan")
    entry.write_bytes(b"")
    with pytest.raises(MemplanError, match=OVERWRITTEN):
        executable(X)


def test_the_file_is_closed_with_the_executable(models):
    gc.collect()
    descriptors = set(os.listdir("/proc/self/fd"))
    memplan.load(models / "graph")(X)
    gc.collect()
    assert set(os.listdir("/proc/self/fd")) == descriptors


def test_truncation_during_a_call_raises_and_other_bus_errors_stay_fatal(path):
    params = {1: generate_floats(262144)}
    compile_text(CALLS_EXTERNAL, params=params, externals={"notify": print}).save(path)
    script = f"""
import mmap, os, resource, memplan
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
path = {str(path)!r}
with open(path) as file:
    unrelated = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
try:
    memplan.load(path, {{"notify": lambda: os.truncate(path, 0)}})(60000)
except memplan.MemplanError as error:
    print(error, flush=True)
unrelated[0]"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert OVERWRITTEN in result.stdout.decode()
    assert result.returncode == -signal.SIGBUS


@pytest.mark.parametrize("compiler", ["cc", "aarch64-linux-gnu-gcc"])
def test_signal_structures_match_the_c_headers(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    values = {
        "SA_SIGINFO": SA_SIGINFO,
        "sizeof(struct sigaction)": ctypes.sizeof(SignalAction),
        "offsetof(struct sigaction, sa_sigaction)": SignalAction.handler.offset,
        "offsetof(struct sigaction, sa_flags)": SignalAction.flags.offset,
        "offsetof(siginfo_t, si_code)": SignalInfo.code.offset,
        "offsetof(siginfo_t, si_addr)": SignalInfo.address.offset,
    }
    source = "#include <signal.h>\n#include <stddef.h>\n"
    source += "".join(f'_Static_assert({name} == {value}, "");' for name, value in values.items())
    subprocess.run([compiler, "-fsyntax-only", "-xc", "-"], input=source.encode(), check=True)
