"""Workers compute in the floating-point mode of their caller."""

import ctypes
import platform
from contextlib import contextmanager

import numpy as np
import pytest
from board.machines import MACHINES
from support.paths import TESTS_DIRECTORY
from support.running import compile_text, format_elementwise, generate_floats

import memplan
from memplan.cli.main import main
from memplan.codegen import abi
from memplan.codegen.machine import compile_to_object, resolve_target
from memplan.codegen.thread_pool import RUN_PARALLEL
from memplan.libc import LIBC, get_float_mode

IS_X86 = platform.machine() == "x86_64"
MODE_INDEX = 7 if IS_X86 else 0
FLUSH_TO_ZERO, ROUND_UP = (0x8040, 0x4000) if IS_X86 else (1 << 24, 1 << 22)
C_MODE_ACCESSORS = """
#include <pthread.h>
#ifdef __aarch64__
#define FLUSH_TO_ZERO (1u << 24)
#define get_mode __builtin_aarch64_get_fpcr
#define set_mode __builtin_aarch64_set_fpcr
#else
#define FLUSH_TO_ZERO 0x8040u
#define get_mode __builtin_ia32_stmxcsr
#define set_mode __builtin_ia32_ldmxcsr
#endif
"""


@contextmanager
def set_mode_bits(bits):
    original, changed = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    LIBC.fegetenv(original)
    LIBC.fegetenv(changed)
    changed[MODE_INDEX] |= bits
    LIBC.fesetenv(changed)
    try:
        assert get_float_mode() & bits == bits
        yield
    finally:
        LIBC.fesetenv(original)


@pytest.mark.parametrize(("executor", "bits"), [("graph", FLUSH_TO_ZERO), ("vm", ROUND_UP)])
def test_workers_follow_each_change_of_the_mode(executor, bits):
    multiply = compile_text(
        format_elementwise("arith.mulf", "f32", operands=2), executor, threads=3
    )
    x = generate_floats(1_000_000) * np.float32(1e-20)
    default_result = multiply(x, x)
    with set_mode_bits(bits):
        expected, results = x * x, [multiply(x, x) for _ in range(8)]
    assert not np.array_equal(expected, default_result)
    assert all(np.array_equal(result, expected) for result in results)
    np.testing.assert_array_equal(multiply(x, x), default_result)


@pytest.mark.skipif(not IS_X86, reason="needs an x86 host")
def test_workers_of_version_3_follow_the_mode():
    executable = memplan.load(TESTS_DIRECTORY / "release" / "threads_3.memplan")
    x, w = generate_floats(4000, 128), generate_floats(128, 128, seed=1)
    default_result = executable(x, w)
    with set_mode_bits(ROUND_UP):
        results = [executable(x, w) for _ in range(4)]
    assert all((result != default_result).any(axis=1).all() for result in results)


def test_a_worker_for_aarch64_uses_the_mode_of_the_caller(tmp_path):
    """Part 0 waits for part 1, so the worker runs that part."""
    machine, target = MACHINES["aarch64"], resolve_target("cortex-a53", "aarch64-unknown-linux-gnu")
    machine.require()
    (tmp_path / "net.h").write_text("")
    (tmp_path / "net.o").write_bytes(
        compile_to_object(f'declare i32 @"{RUN_PARALLEL}"(ptr, ptr, ptr)', target)
    )
    python_functions = "GILState_Ensure GILState_Release Err_CheckSignals Err_GetRaisedException"
    python_functions += " Object_CallFunction _DecRef"
    stubs = "".join(f"void Py{name}(void) {{}}\n" for name in python_functions.split())
    output = machine.run(
        tmp_path,
        f"""{C_MODE_ACCESSORS}{stubs}
        int share(void *, void *, void *) __asm__("{RUN_PARALLEL}");
        void *worker(void *) __asm__("{abi.WORKER}");
        static volatile unsigned modes[2], is_done;
        static int kernel(void *arguments, long part, long parts) {{
          (void)arguments, (void)parts;
          modes[part] = get_mode() == FLUSH_TO_ZERO;
          if (part) is_done = 1;
          while (!is_done) {{}}
          return 0;
        }}
        int main(void) {{
          static _Alignas(512) long pool[2][{abi.POOL_RECORD_BYTES // abi.WORD_BYTES}];
          static long context[{abi.PYTHON_CONTEXT_WORDS}], main_thread;
          pthread_t thread;
          context[{abi.MAIN_THREAD}] = (long)&main_thread;
          pool[0][0] = 2, pool[0][{abi.POOL_CONTEXT_OFFSET // abi.WORD_BYTES}] = (long)context;
          pthread_create(&thread, 0, worker, pool[1]);
          set_mode(FLUSH_TO_ZERO);
          return share(pool, kernel, 0) || write(1, (void *)modes, sizeof modes) < 0;
        }}""",
    )
    assert np.frombuffer(output, np.uint32).tolist() == [1, 1]


def test_a_task_of_built_code_uses_the_mode_of_the_caller_and_restores_its_own(tmp_path):
    """The `net_parallel_for` hook simulates a thread that does not flush subnormals."""
    machine = MACHINES["aarch64"]
    machine.require()
    (tmp_path / "model.mlir").write_text(format_elementwise("arith.mulf", "f32", 2, size="99999"))
    flags = "--threads=2", "--target=aarch64-linux-gnu", f"-o={tmp_path}"
    assert main(["build", str(tmp_path / "model.mlir"), *flags]) == 0
    output = machine.run(
        tmp_path,
        f"""{C_MODE_ACCESSORS}
        static unsigned counts[2];
        void net_parallel_for(void (*task)(void *, size_t), void *job, size_t parts) {{
          set_mode(0);
          for (size_t part = 0; part < parts; part++) task(job, part), counts[0] += !get_mode();
        }}
        int main(void) {{
          static float x[99999], y[99999];
          for (int i = 0; i < 99999; i++) x[i] = 1e-20f;
          set_mode(FLUSH_TO_ZERO);
          if (net_run(0, x, x, y)) return 1;
          for (int i = 0; i < 99999; i++) counts[1] += y[i] == 0;
          return write(1, counts, sizeof counts) < 0;
        }}""",
    )
    assert np.frombuffer(output, np.uint32).tolist() == [2, 99999]
