"""Tests of the on-disk compile cache."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.running import format_dense_layers, generate_floats

import memplan
from memplan.compiler import cache, driver

X, W = generate_floats(8, 16), generate_floats(16, 16, seed=1)
SCALED = """
func.func @main() -> tensor<2xf32> {
  %c = arith.constant dense<[1.0, NUMBER]> : tensor<2xf32>
  return %c : tensor<2xf32>
}"""


@pytest.fixture
def cache_path(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMPLAN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "layers.mlir").write_text(format_dense_layers())
    return tmp_path / "layers.mlir"


@pytest.fixture
def builds(monkeypatch):
    calls, original_build = [], driver.compile_source
    monkeypatch.setattr(
        driver,
        "compile_source",
        lambda *arguments: (calls.append(arguments), original_build(*arguments))[1],
    )
    return calls


def check_result(executable, weights=W):
    np.testing.assert_allclose(executable(X), X @ weights @ weights, rtol=1e-4, atol=1e-4)


def test_a_hit_in_another_process_needs_no_xdsl(cache_path, model):
    cold = memplan.compile(model)
    script = (
        f"import sys, memplan, numpy as np; run = memplan.compile({str(model)!r});"
        "print(run(np.ones((8, 16), 'f'), np.ones((16, 16), 'f')).max(), run.arena_bytes,"
        " bool({'xdsl', 'llvmlite'} & sys.modules.keys()))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["256.0", str(cold.arena_bytes), "False"]


def test_the_model_the_weights_and_the_options_are_in_the_key(cache_path, model, builds):
    for _ in range(2):
        check_result(memplan.compile(model, params={1: W}))
        check_result(memplan.compile(model, params={1: W.T}), W.T)
        assert memplan.compile(model, params={1: W}, plan=False).plan.unplanned
        assert memplan.compile(model, params={1: W}, executor="vm").bytecode
    assert len(builds) == 4
    model.write_text(SCALED.replace("NUMBER", "2.0"))
    assert memplan.compile(model)()[1] == 2
    for value in (3.0, 4.0, 3.0):
        assert memplan.compile(memplan.parse(SCALED.replace("NUMBER", str(value))))()[1] == value
    assert len(builds) == 7


def test_a_damaged_entry_is_rebuilt(cache_path, model, builds):
    memplan.compile(model, params={1: W})
    (entry,) = cache_path.iterdir()
    content = entry.read_bytes()
    for damaged in (b"", content[: len(content) // 2], bytes([content[0] ^ 1]) + content[1:]):
        entry.write_bytes(damaged)
        check_result(memplan.compile(model, params={1: W}))
    memplan.compile(model, params={1: W})
    assert len(builds) == 4


def test_compile_works_with_a_disabled_or_unwritable_cache(cache_path, model):
    check_result(memplan.compile(model, params={1: W}, cache=False))
    assert not cache_path.exists()
    cache_path.write_text("a file in the way")
    check_result(memplan.compile(model, params={1: W}))


def test_least_recently_used_entry_is_evicted(cache_path, model, monkeypatch):
    memplan.compile(model, params={1: W})
    (old,) = cache_path.iterdir()
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", old.stat().st_size * 3 // 2)
    memplan.compile(model, params={1: 2 * W})
    (remaining,) = cache_path.iterdir()
    assert remaining != old


def test_eviction_deletes_only_entries(cache_path, model, monkeypatch):
    cache_path.mkdir(0o700)
    executable = memplan.compile(model, cache=False)
    user_files = {cache_path / "production.memplan", cache_path / f"{'a' * 64}.memplan"}
    for path in user_files:
        executable.save(path)
    memplan.compile(model)
    (entry,) = set(cache_path.iterdir()) - user_files
    user_files.add(shutil.copy(entry, cache_path / f"{'b' * 64}.memplan"))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 0)
    check_result(memplan.compile(model, params={1: W}))
    assert set(cache_path.iterdir()) == user_files


def test_cache_hit_updates_the_modification_time(cache_path, model):
    memplan.compile(model)
    (entry,) = cache_path.iterdir()
    os.utime(entry, (1e9, 1e9))
    memplan.compile(model)
    assert entry.stat().st_mtime > 1e9


def test_entries_are_private(cache_path, model):
    cache_path.mkdir(0o755)
    memplan.compile(model)
    (entry,) = cache_path.iterdir()
    assert entry.stat().st_mode & 0o777 == 0o600
    entry.chmod(0o644)
    memplan.compile(model, params={1: W})
    assert {path.stat().st_mode & 0o777 for path in cache_path.iterdir()} == {0o600}


def change_owner(path):
    if os.geteuid() != 0:
        pytest.skip("only root can change a file's owner")
    os.chown(path, 1234, 1234)


UNTRUSTED_CHANGES = [lambda path: path.chmod(0o770), lambda path: path.chmod(0o1707), change_owner]


@pytest.mark.parametrize("change", UNTRUSTED_CHANGES)
def test_directory_that_others_can_write_is_not_used(change, cache_path, model, builds, caplog):
    memplan.compile(model)
    change(cache_path)
    memplan.compile(model)
    check_result(memplan.compile(model, params={1: W}))
    assert len(builds) == 3 and len(list(cache_path.iterdir())) == 1
    assert "another user can write to this directory" in caplog.text


def replace_with_link(path):
    path.symlink_to(path.rename(path.parents[1] / "target"))


@pytest.mark.parametrize("change", [*UNTRUSTED_CHANGES, replace_with_link])
def test_entry_that_others_can_write_is_replaced(change, cache_path, model, builds):
    memplan.compile(model)
    change(*cache_path.iterdir())
    memplan.compile(model)
    memplan.compile(model)
    assert len(builds) == 2


def test_stale_temporary_files_are_deleted(cache_path, model):
    cache_path.mkdir(0o700)
    stale, old, recent = (
        cache_path / f".{stem}.part" for stem in (f"memplan-{'a' * 32}", "b" * 32, "c" * 32)
    )
    for path in (stale, old, recent):
        path.touch()
    os.utime(old, (1e9, 1e9))
    memplan.compile(model)
    assert list(cache_path.glob("*.part")) == [recent]
