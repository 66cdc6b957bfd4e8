"""State under concurrent calls, and after calls that fail."""

import os
import pickle
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support.paths import TESTS_DIRECTORY
from support.running import compile_text, every_executor

import memplan
from memplan import MemplanError
from memplan.cli.main import main
from memplan.codegen.machine import resolve_target

NEEDS_RESET = r"the state is invalid.*call reset\(\)"
COUNTER = """
memref.global "private" @count : memref<i64> = dense<0>
func.func private @notify()
func.func @increment() -> i64 {
  %one = arith.constant 1 : i64
  %count = memref.get_global @count : memref<i64>
  %old = memref.load %count[] : memref<i64>
  func.call @notify() : () -> ()
  %new = arith.addi %old, %one : i64
  memref.store %new, %count[] : memref<i64>
  func.call @notify() : () -> ()
  return %new : i64
}
func.func @read() -> i64 {
  %count = memref.get_global @count : memref<i64>
  %value = memref.load %count[] : memref<i64>
  return %value : i64
}"""
LATE_CHECK = """
memref.global "private" @values : memref<4xi64> = dense<0>
func.func private @store(%target: memref<?xi64>, %i: index, %x: i64) {
  memref.store %x, %target[%i] : memref<?xi64>
  return
}
func.func @main(%i: index, %x: i64, %divisor: i64) -> i64 {
  %c0 = arith.constant 0 : index
  %values = memref.get_global @values : memref<4xi64>
  %view = memref.cast %values : memref<4xi64> to memref<?xi64>
  func.call @store(%view, %i, %x) : (memref<?xi64>, index, i64) -> ()
  %first = memref.load %values[%c0] : memref<4xi64>
  %y = arith.divsi %first, %divisor : i64
  return %y : i64
}"""


class Barrier:
    """An external that blocks its call number `blocked_index` until `resume` is set."""

    def __init__(self, blocked_index):
        self.remaining_count = blocked_index
        self.entered, self.resume = threading.Event(), threading.Event()

    def __call__(self):
        self.remaining_count -= 1
        if self.remaining_count == -1:
            self.entered.set()
            assert self.resume.wait(60)

    def __reduce__(self):
        return Barrier, (-1,)


def compile_counter(executor, notify):
    return compile_text(
        COUNTER, executor, entry=["increment", "read"], externals={"notify": notify}
    )


@every_executor
def test_every_use_waits_for_the_running_call(executor):
    barrier = Barrier(0)
    counter = compile_counter(executor, barrier)
    uses = [
        (lambda: counter["increment"](), 2),
        (lambda: counter["read"](), 1),
        (lambda: counter.fork()["read"](), 1),
        (lambda: pickle.loads(pickle.dumps(counter))["read"](), 1),
        (lambda: counter.reset() or counter["read"](), 0),
    ]
    with ThreadPoolExecutor(2) as pool:
        for use, expected in uses:
            counter.reset()
            barrier.__init__(0)
            call = pool.submit(counter["increment"])
            assert barrier.entered.wait(60)
            result = pool.submit(use)
            with pytest.raises(TimeoutError):
                result.result(0.02)
            barrier.resume.set()
            assert (call.result(), result.result()) == (1, expected)


@every_executor
def test_calls_without_state_run_concurrently(executor):
    barrier = threading.Barrier(2, timeout=60)
    source = """func.func private @notify()
    func.func @main() {
      func.call @notify() : () -> ()
      return
    }"""
    executable = compile_text(source, executor, externals={"notify": barrier.wait})
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: executable(), range(2))) == [None, None]


@every_executor
def test_reentry_is_refused(executor):
    actions = []
    counter = compile_counter(executor, lambda: actions and actions.pop()())
    for action in counter["read"], counter.reset, counter.fork:
        actions.append(action)
        with pytest.raises(MemplanError, match="during its own call"):
            counter["increment"]()
    assert counter["increment"]() == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@every_executor
@pytest.mark.parametrize("has_written", [False, True])
def test_a_process_forked_during_a_call_does_not_deadlock(executor, has_written):
    barrier = Barrier(int(has_written))
    counter = compile_counter(executor, barrier)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(counter["increment"])
        assert barrier.entered.wait(60)
        if (child := os.fork()) == 0:
            try:
                if has_written:
                    with pytest.raises(MemplanError, match=NEEDS_RESET):
                        counter["read"]()
                    counter.reset()
                os._exit(int(counter["increment"]() != 1))
            finally:
                os._exit(2)
        barrier.resume.set()
        assert (call.result(), os.waitpid(child, 0)[1]) == (1, 0)


@every_executor
def test_a_failure_after_a_write_requires_a_reset(executor):
    executable = compile_text(LATE_CHECK, executor)
    assert executable(0, 6, 1) == 6
    for arguments, message in [((4, 9, 1), "out of"), ((0, "nine", 1), "argument 1")]:
        with pytest.raises(MemplanError, match=message):
            executable(*arguments)
    fork = executable.fork()
    assert executable(1, 7, 2) == 3
    with pytest.raises(MemplanError, match="division by zero"):
        executable(0, 9, 0)
    for use in lambda: executable(1, 7, 2), executable.fork, lambda: pickle.dumps(executable):
        with pytest.raises(MemplanError, match=NEEDS_RESET):
            use()
    assert fork(1, 7, 2) == 3
    executable.reset()
    assert executable(1, 7, 2) == 0


@every_executor
def test_an_error_in_returning_the_results_requires_a_reset(executor):
    source = """
    memref.global "private" @last : memref<i64> = dense<0>
    func.func @main(%x: i64, %target: memref<i64>) {
      %last = memref.get_global @last : memref<i64>
      memref.store %x, %last[] : memref<i64>
      memref.store %x, %target[] : memref<i64>
      return
    }"""
    executable = compile_text(source, executor)
    with pytest.raises(MemplanError, match="expected a writable array"):
        executable(1, np.broadcast_to(np.int64(0), ()))
    with pytest.raises(MemplanError, match=NEEDS_RESET):
        executable(1, np.zeros((), np.int64))


@pytest.mark.parametrize(
    ("executor", "size", "body", "invalid_value"),
    [
        ("graph", "64", "y = Div(next, x)", 0),
        ("debug", "64", "y = Div(next, x)", 0),
        ("vm", "n", "y = Mod(next, x)", 0),
        ("graph", "n", "y = Gather(next, x)", 64),
        ("graph", "n", "rows = Gather(x, x)  sum = ReduceSum(next)  y = Add(sum, rows)", 64),
    ],
)
def test_a_check_of_the_inputs_precedes_the_first_write(executor, size, body, invalid_value):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
    g (int64[{size}] x, int64[64] count) => (int64[?] y, int64[64] next) {{
      one = Constant<value_int=1>()  next = Add(count, one)  {body}
    }}""")
    executable = memplan.compile(model, state={"count": "next"}, executor=executor, cache=False)
    x = np.full(64, 7)
    expected = executable.fork()(x)
    with pytest.raises(MemplanError, match=r"division by zero|out of"):
        executable(np.where(np.arange(64) == 63, invalid_value, x))
    np.testing.assert_array_equal(executable(x), expected)


@every_executor
def test_scalar_checks_precede_the_first_write(executor):
    source = """
    func.func @main(%x: tensor<2xi64>, %i: index, %j: index, %k: index, %divisor: i64,
        %a: tensor<8xi64>, %b: tensor<8xi64>) -> (i64, tensor<8xi64>, tensor<8xi64>) {
      %next_a = tensor.insert_slice %x into %a[%i] [2] [1] : tensor<2xi64> into tensor<8xi64>
      %next_b = tensor.insert_slice %x into %b[%j] [2] [1] : tensor<2xi64> into tensor<8xi64>
      %element = tensor.extract %next_a[%k] : tensor<8xi64>
      %y = arith.divsi %element, %divisor : i64
      return %y, %next_a, %next_b : i64, tensor<8xi64>, tensor<8xi64>
    }"""
    executable, x = compile_text(source, executor, state={5: 1, 6: 2}), np.int64([5, 6])
    for arguments in (7, 0, 0, 1), (0, 7, 0, 1), (0, -1, 0, 1), (0, 0, 8, 1), (0, 0, 0, 0):
        with pytest.raises(MemplanError, match=r"division by zero|out of"):
            executable(x, *arguments)
        assert executable(x, 6, 6, 0, 1) == 0


def test_a_division_without_iterations_is_not_refused():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (int64[n] x, int64 divisor, int64 count) => (int64[n] y, int64 next) {
      next = Add(count, count)  sum = Add(x, next)  y = Div(sum, divisor)
    }""")
    executable = memplan.compile(model, state={"count": "next"}, cache=False)
    assert executable(np.zeros(0, np.int64), np.int64(0)).shape == (0,)


@pytest.mark.skipif(not resolve_target().triple.startswith("x86_64"), reason="needs an x86 host")
def test_a_file_of_version_3_is_saved_as_version_3_and_keeps_a_valid_state(tmp_path):
    source = TESTS_DIRECTORY / "release" / "counter_graph_3.memplan"
    memplan.load(source).save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes()[:16] == source.read_bytes()[:16]
    counter, ones = memplan.load(tmp_path / "copy"), np.ones(4, "f")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(counter["add"], [ones] * 999))
    with pytest.raises(MemplanError, match="argument 0"):
        counter["add"](ones[:2])
    assert counter["read"](ones)[0] == 1000


def test_built_code_requires_a_reset_after_a_failure_that_follows_a_write(tmp_path):
    (tmp_path / "model.mlir").write_text(LATE_CHECK)
    assert main(["build", str(tmp_path / "model.mlir"), f"-o={tmp_path}"]) == 0
    (tmp_path / "main.c").write_text(r"""
    #include <stdio.h>
    #include "net.h"
    _Alignas(NET_ARENA_ALIGNMENT) char arena[NET_ARENA_BYTES + 1];
    static void run(ptrdiff_t i, int64_t x, int64_t divisor) {
      int64_t y = -1;
      int status = net_run(arena, i, x, divisor, &y);
      printf("%d %s\n", (int)y, net_error(status));
    }
    int main(void) {
      run(0, 6, 1), run(4, 9, 1), run(1, 7, 2), run(0, 9, 0), run(1, 7, 2);
      net_reset(), run(1, 7, 2);
    }""")
    subprocess.run(["cc", "-Wall", "-Werror", "main.c", "net.o", "-lm"], cwd=tmp_path, check=True)
    lines = subprocess.check_output(tmp_path / "a.out", text=True).splitlines()
    expected = "6 success", "out of bounds", "3 success", "by zero", "net_reset()", "0 success"
    assert [text in line for text, line in zip(expected, lines, strict=True)] == [True] * 6
