"""Tests of the worker thread pool that `threads=N` creates."""

import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.running import compile_text, format_dense_layers, format_elementwise, generate_floats

from memplan import MemplanError

X, W = generate_floats(101, 128), generate_floats(128, 128, seed=1)
LAYERS = format_dense_layers("?", 128)


def list_thread_ids():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def read_thread_state(thread):
    return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[0]


def wait_until(predicate):
    deadline = time.monotonic() + 30
    while not predicate() and time.monotonic() < deadline:
        time.sleep(0.01)
    return predicate()


@pytest.fixture(scope="module")
def expected():
    return compile_text(LAYERS)(X, W)


@pytest.mark.parametrize(("threads", "executor"), [(2, "graph"), (7, "graph"), (3, "vm")])
def test_results_are_bit_identical_for_any_thread_count_and_concurrent_calls(
    threads, executor, expected
):
    run = compile_text(LAYERS, executor, threads=threads)
    with ThreadPoolExecutor(3) as callers:
        for result in callers.map(lambda _: run(X, W), range(30)):
            np.testing.assert_array_equal(result, expected)


def test_workers_persist_sleep_when_idle_and_exit_with_the_executable():
    run, before = compile_text(LAYERS, threads=3), list_thread_ids()
    run(X, W)
    workers = list_thread_ids() - before
    assert len(workers) == 2
    assert wait_until(lambda: all(read_thread_state(worker) == "S" for worker in workers))
    run(X, W)
    assert list_thread_ids() - before == workers
    del run
    gc.collect()
    assert wait_until(lambda: not workers & list_thread_ids())


def test_python_exits_cleanly_while_workers_spin(tmp_path):
    """On one core, the workers are still spinning when the interpreter frees its objects."""
    (model := tmp_path / "layers.mlir").write_text(LAYERS)
    script = f"""
import os, numpy, memplan
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
run = memplan.compile({str(model)!r}, threads=9, cache=False)
for _ in range(100):
    run(numpy.ones((24, 128), "f4"), numpy.ones((128, 128), "f4"))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_failure_in_any_part_is_reported():
    divide = compile_text(format_elementwise("arith.divsi", "i32", operands=2), threads=4)
    ones = np.ones(200_000, np.int32)
    for position in (0, 70_000, 199_999):
        with pytest.raises(MemplanError, match="division by zero"):
            divide(ones, np.where(np.arange(len(ones)) == position, 0, ones))
    np.testing.assert_array_equal(divide(ones, ones), ones)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_starts_new_workers(expected):
    run = compile_text(LAYERS, threads=2)
    run(X, W)
    if (child := os.fork()) == 0:
        try:
            os._exit(
                0 if np.array_equal(run(X, W), expected) and len(list_thread_ids()) == 2 else 1
            )
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_call_releases_the_gil():
    """The program loops until another Python thread sets `flags[1]`."""
    wait = compile_text("""
    func.func @main(%flags: memref<2xi64>, %noise: memref<?xf32>) -> i1 {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %spin_limit = arith.constant 2000000000 : index
      %one = arith.constant 1 : i64
      memref.store %one, %flags[%c0] : memref<2xi64>
      %iterations = scf.while (%i = %c0) : (index) -> index {
        linalg.exp ins(%noise : memref<?xf32>) outs(%noise : memref<?xf32>)
        %flag = memref.load %flags[%c1] : memref<2xi64>
        %unanswered = arith.cmpi ne, %flag, %one : i64
        %below_limit = arith.cmpi slt, %i, %spin_limit : index
        %again = arith.andi %unanswered, %below_limit : i1
        scf.condition(%again) %i : index
      } do {
      ^bb0(%i: index):
        %next = arith.addi %i, %c1 : index
        scf.yield %next : index
      }
      %answered = arith.cmpi slt, %iterations, %spin_limit : index
      return %answered : i1
    }""")
    flags = np.zeros(2, np.int64)

    def acknowledge_flag():
        flags[1] = wait_until(lambda: flags[0] == 1)

    threading.Thread(target=acknowledge_flag).start()
    assert wait(flags, generate_floats(1))
