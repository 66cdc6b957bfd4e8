"""Tests of signals during a native call.

Most tests use SIGVTALRM instead of SIGINT, because its timer counts this process's CPU time.
"""

import ctypes
import faulthandler
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support.running import compile_text, every_executor, native_executors

from memplan import MemplanError
from memplan.cli.main import main
from memplan.runtime import graph, slots

ENDLESS = 10**15
CONSTANTS = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %half = arith.constant 0.5 : f64"""


def create_loop(body="", before="", declarations=""):
    return f"""{declarations}
    func.func @main(%count: index) -> f64 {{ {CONSTANTS}
      {before}
      %result = scf.for %i = %c0 to %count step %c1 iter_args(%x = %half) -> f64 {{
        {body}
        %y = math.cos %x : f64
        scf.yield %y : f64
      }}
      return %result : f64
    }}"""


def create_reduction(sizes, result_size=None):
    """Returns a program with one kernel that sums a broadcast scalar over loops of `sizes`. With
    `result_size`, the first loop is parallel.
    """
    source = f"memref<{'x'.join(map(str, sizes))}xf64, strided<{[0] * len(sizes)}>>"
    loops = ", ".join(f"d{axis}" for axis in range(len(sizes)))
    kinds = ['"reduction"'] * len(sizes)
    target, indices = "memref<f64>", ""
    if result_size:
        kinds[0], target, indices = '"parallel"', f"memref<{result_size}xf64>", "d0"
    operands = ", ".join("%count" if size == "?" else str(size) for size in sizes)
    return f"""
    func.func @main(%count: index) -> {target} {{ {CONSTANTS}
      %cell = memref.alloc() : memref<f64>
      memref.store %half, %cell[] : memref<f64>
      %terms = memref.reinterpret_cast %cell to offset: [0], sizes: [{operands}],
          strides: {[0] * len(sizes)} : memref<f64> to {source}
      %sum = memref.alloc() : {target}
      linalg.fill ins(%half : f64) outs(%sum : {target})
      linalg.generic {{
          indexing_maps = [affine_map<({loops}) -> ({loops})>,
                           affine_map<({loops}) -> ({indices})>],
          iterator_types = [{", ".join(kinds)}]}} ins(%terms : {source}) outs(%sum : {target}) {{
      ^bb0(%term: f64, %total: f64):
        %next = arith.addf %term, %total : f64
        linalg.yield %next : f64
      }}
      return %sum : {target}
    }}"""


WHILE_LOOP = f"""
func.func @main(%count: index) {{ {CONSTANTS}
  scf.while : () -> () {{
    %again = arith.cmpi ne, %count, %c0 : index
    scf.condition(%again)
  }} do {{
    scf.yield
  }}
  return
}}"""
RECURSION = f"""
func.func private @visit(%depth: index, %x: f64) -> f64 {{ {CONSTANTS}
  %is_leaf = arith.cmpi eq, %depth, %c0 : index
  %result = scf.if %is_leaf -> f64 {{
    %y = math.cos %x : f64
    scf.yield %y : f64
  }} else {{
    %next = arith.subi %depth, %c1 : index
    %left = func.call @visit(%next, %x) : (index, f64) -> f64
    %right = func.call @visit(%next, %left) : (index, f64) -> f64
    scf.yield %right : f64
  }}
  return %result : f64
}}
func.func @main(%count: index) -> f64 {{ {CONSTANTS}
  %depth = arith.constant 60 : index
  %result = func.call @visit(%depth, %half) : (index, f64) -> f64
  return %result : f64
}}"""
KERNEL_LOOP = create_loop(
    "linalg.exp ins(%data : memref<9999xf64>) outs(%data : memref<9999xf64>)",
    "%data = memref.get_global @data : memref<9999xf64>",
    'memref.global "private" @data : memref<9999xf64> = dense<1.0>',
)


@contextmanager
def raise_signals(handler=signal.default_int_handler, interval=0.0):
    previous_handler = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, interval)
    # No exception could end a call that does not poll, so this ends the process instead.
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


def assert_interrupted(function, *arguments):
    with pytest.raises(KeyboardInterrupt), raise_signals():
        function(*arguments)


@pytest.mark.parametrize(
    ("source", "threads"),
    [
        pytest.param(WHILE_LOOP, 1, id="while"),
        pytest.param(RECURSION, 1, id="recursion"),
        pytest.param(KERNEL_LOOP, 2, id="kernels in a loop"),
        pytest.param(create_reduction(["?"]), 1, id="one dynamic loop"),
        pytest.param(create_reduction([ENDLESS]), 1, id="one static loop"),
        pytest.param(create_reduction([64, "?"], 64), 3, id="workers"),
        pytest.param(create_reduction([2, "?"], 2), 5, id="idle caller"),
    ],
)
def test_a_signal_stops_the_call(source, threads):
    assert_interrupted(compile_text(source, threads=threads), ENDLESS)


@every_executor
def test_an_interrupted_executable_stays_usable(executor):
    executable = compile_text(create_loop(), executor)
    expected = executable(10)
    assert_interrupted(executable, ENDLESS)
    assert executable(10) == expected


def test_workers_stay_usable():
    executable = compile_text(create_reduction([64, "?"], 64), threads=3)
    assert_interrupted(executable, ENDLESS)
    assert (executable(9999) == 5000).all()


def test_a_chain_of_short_kernels_stops_before_its_end():
    """The external raises the signal, and outlasts the interval between two runs of handlers."""
    vector = "memref<500000xf64>"
    kernels = f"linalg.exp ins(%data : {vector}) outs(%data : {vector})\n" * 4
    source = f"""
    func.func private @send(i32) -> i32
    func.func private @sleep(i32) -> i32
    func.func @main(%data: {vector}, %is_done: memref<f64>) {{ {CONSTANTS}
      %number = arith.constant {int(signal.SIGVTALRM)} : i32
      %microseconds = arith.constant 120000 : i32
      {kernels}
      %sent = func.call @send(%number) : (i32) -> i32
      %slept = func.call @sleep(%microseconds) : (i32) -> i32
      {kernels}
      memref.store %half, %is_done[] : memref<f64>
      return
    }}"""
    libc, is_done = ctypes.CDLL(None), np.zeros(())
    executable = compile_text(
        source, externals={"send": getattr(libc, "raise"), "sleep": libc.usleep}
    )
    assert_interrupted(executable, np.zeros(500_000), is_done)
    assert is_done == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_a_handler_that_returns_runs_during_the_call_and_changes_no_result(threads):
    executable = compile_text(create_reduction([64, "?"], 64), threads=threads)
    handler_calls, count = [], 1 << 20
    with raise_signals(lambda *_: handler_calls.append(count), interval=0.02):
        # Without polling, the signals during one call give one run of the handler after it.
        while handler_calls.count(count // 2) < 3:
            assert (executable(count) == (count + 1) / 2).all()
            count *= 2


def test_the_exception_of_a_handler_reaches_the_caller():
    def raise_timeout(*_):
        raise TimeoutError("too slow")

    executable = compile_text(create_loop())
    with pytest.raises(TimeoutError, match="too slow"), raise_signals(raise_timeout):
        executable(ENDLESS)


def test_a_call_on_another_thread_is_not_interrupted():
    executable = compile_text(create_loop())
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt), raise_signals():
            future = pool.submit(executable, 10**7)
            executable(ENDLESS)
        assert future.result() == pytest.approx(executable(1000))


def test_a_profile_is_interrupted():
    assert_interrupted(compile_text(KERNEL_LOOP).profile, ENDLESS)


@native_executors
def test_a_signal_just_before_a_python_external_is_not_lost(executor):
    declarations = "func.func private @send(i32) -> i32\nfunc.func private @receive()"
    body = f"""%number = arith.constant {int(signal.SIGVTALRM)} : i32
        %status = func.call @send(%number) : (i32) -> i32
        func.call @receive() : () -> ()"""
    externals = {"send": getattr(ctypes.CDLL(None), "raise"), "receive": lambda: None}
    executable = compile_text(create_loop(body, "", declarations), executor, externals=externals)
    assert_interrupted(executable, 1)


def test_an_interrupted_call_frees_its_heap(monkeypatch):
    freed_lists = []

    def free_blocks(head):
        freed_lists.append(head)
        slots.free_blocks(head)

    monkeypatch.setattr(graph, "free_blocks", free_blocks)
    body = "memref.store %x, %cell[] : memref<f64>\n func.call @use(%cell) : (memref<f64>) -> ()"
    source = create_loop(
        body, "%cell = memref.alloc() : memref<f64>", "func.func private @use(memref<f64>)"
    )
    externals = {"use": ctypes.CDLL(None).labs}
    assert_interrupted(compile_text(source, plan=False, externals=externals), ENDLESS)
    assert len(freed_lists) == 1


@every_executor
def test_an_interrupt_after_a_write_to_state_requires_a_reset(executor):
    declarations = 'memref.global "private" @last : memref<f64> = dense<0.0>'
    before = "%last = memref.get_global @last : memref<f64>"
    source = create_loop("memref.store %x, %last[] : memref<f64>", before, declarations)
    executable = compile_text(source, executor)
    assert_interrupted(executable, ENDLESS)
    with pytest.raises(MemplanError, match=r"call reset\(\)"):
        executable(0)
    executable.reset()
    assert executable(0) == 0.5


@every_executor
def test_an_interrupt_before_a_write_to_state_keeps_it(executor):
    source = create_loop(declarations='memref.global "private" @total : memref<f64> = dense<0.0>')
    update = """%total = memref.get_global @total : memref<f64>
      %old = memref.load %total[] : memref<f64>
      %new = arith.addf %old, %result : f64
      memref.store %new, %total[] : memref<f64>
      return %new"""
    executable = compile_text(source.replace("return %result", update), executor)
    assert executable(0) == 0.5
    assert_interrupted(executable, ENDLESS)
    assert executable(0) == 1


def test_sigint_stops_a_call_from_a_loaded_file(tmp_path):
    compile_text(create_loop()).save(tmp_path / "loop.memplan")
    script = f"""
import os, signal, threading, memplan
signal.signal(signal.SIGINT, signal.default_int_handler)
executable = memplan.load({str(tmp_path / "loop.memplan")!r})
threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
executable({ENDLESS})"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=False, timeout=60
    )
    assert result.returncode == -signal.SIGINT
    assert result.stderr.rstrip().endswith(b"KeyboardInterrupt")


def test_a_built_object_does_not_poll(tmp_path):
    (tmp_path / "loop.mlir").write_text(KERNEL_LOOP)
    assert main(["build", str(tmp_path / "loop.mlir"), "--threads=2", f"-o={tmp_path}"]) == 0
    content = (tmp_path / "net.o").read_bytes() + (tmp_path / "net.h").read_bytes()
    assert [word for word in (b"PyErr", b"clock_gettime", b"interrupted") if word in content] == []
