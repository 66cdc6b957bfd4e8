"""Tests of `memplan build` that link its output with C programs and run them."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from support.paths import REPOSITORY_ROOT
from support.running import format_elementwise

from memplan.cli.main import main
from memplan.compiler.c.header import generate_header
from memplan.compiler.c.interface import CEntry, Interface, create_ports
from memplan.runtime.signature import Signature, ValueType
from memplan.target import Target

RESNET = REPOSITORY_ROOT / "tests/models/resnet.mlir"
CORTEX_M = "--target=thumbv7em-none-eabihf", "--cpu=cortex-m4"
STRICT_FLAGS = "-Wall", "-Wextra", "-Werror"


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def run_command(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stdout


def build(directory, source, *flags):
    if isinstance(source, str):
        (directory / "m.mlir").write_text(source)
        source = directory / "m.mlir"
    return main(["build", str(source), "-o", str(directory), *flags])


def run_c(directory, body, declarations=""):
    """Runs the C statements `body` with every header and object in `directory`, and returns the
    output lines. `declarations` is inserted before `main`.
    """
    includes = "".join(f'#include "{header.name}"\n' for header in sorted(directory.glob("*.h")))
    (directory / "main.c").write_text(
        f"#include <stdio.h>\n{includes}{declarations}\n_Alignas(64) char arena[1 << 20];\n"
        f"int main(void) {{ {body} }}"
    )
    run_command(
        "cc",
        *STRICT_FLAGS,
        directory / "main.c",
        *directory.glob("*.o"),
        "-lm",
        "-o",
        directory / "main",
    )
    return run_command(directory / "main").splitlines()


def check_example(directory, compiler, runner):
    """Links examples/c/main.c with the model in `directory`, and checks its output against
    PyTorch's.
    """
    arrays = np.load(RESNET.with_suffix(".npz"))
    arrays["in0"].tofile(directory / "input.bin")
    sources = REPOSITORY_ROOT / "examples/c/main.c", directory / "net.o"
    run_command(*compiler, *STRICT_FLAGS, "-I", directory, *sources, "-lm", "-o", directory / "net")
    output = run_command(*runner, directory / "net", directory / "input.bin")
    np.testing.assert_allclose(np.array(output.split(), float), arrays["out0"][0], 1e-3, 2e-4)


def read_symbols(path, *flags):
    """Returns the `nm` type letter of each symbol in the object file `path`."""
    return {
        line.split()[-1]: line.split()[-2] for line in run_command("nm", *flags, path).splitlines()
    }


@require_programs("cc", "nm")
def test_the_example_gives_pytorchs_result(tmp_path):
    assert build(tmp_path, RESNET) == 0
    check_example(tmp_path, ["cc"], [])
    assert read_symbols(tmp_path / "net.o", "-g", "--defined-only") == {
        "net_run": "T",
        "net_reset": "T",
        "net_weights": "R",
    }
    assert set(read_symbols(tmp_path / "net.o", "-u")) <= {"memcpy", "memmove", "memset"}


@require_programs("cc", "valgrind")
def test_the_example_is_clean_under_valgrind(tmp_path):
    is_x86 = "x86_64" in run_command("cc", "-dumpmachine")
    assert build(tmp_path, RESNET, *["--cpu=x86-64-v2"] * is_x86) == 0  # valgrind has no AVX-512
    check_example(tmp_path, ["cc"], ["valgrind", "--error-exitcode=9", "--leak-check=full"])


@require_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_an_aarch64_build_runs(tmp_path):
    assert build(tmp_path, RESNET, "--target=aarch64-linux-gnu", "--cpu=cortex-a53") == 0
    check_example(tmp_path, ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])


@require_programs("ld.lld", "nm", "readelf")
@pytest.mark.parametrize(
    "flags", [CORTEX_M, ("--target=thumbv6m-none-eabi", "--cpu=cortex-m0")], ids=["m4", "m0"]
)
def test_a_cortex_m_build_links(tmp_path, flags):
    assert build(tmp_path, REPOSITORY_ROOT / "tests/models/unet.mlir", *flags) == 0
    # No C library is installed for this target, so the libc and runtime symbols get dummy
    # addresses.
    helpers = read_symbols(tmp_path / "net.o", "-u")
    assert all(
        re.fullmatch(r"__aeabi_\w+|mem(cpy|move|set)|(sqrt|floor)f", name) for name in helpers
    )
    defined = [f"--defsym={name}=net_run" for name in helpers]
    image = tmp_path / "net.elf"
    run_command("ld.lld", "--entry=net_run", *defined, tmp_path / "net.o", "-o", image)
    description = run_command("readelf", "--file-header", "--arch-specific", image)
    assert "ELF32" in description and "Microcontroller" in description
    assert ("Tag_ABI_VFP_args: VFP registers" in description) == (flags == CORTEX_M)
    assert not set(read_symbols(image).values()) & set("bBdD")


@require_programs("cc")
def test_bounded_shapes_run_and_invalid_calls_return_errors(tmp_path):
    model = REPOSITORY_ROOT / "tests/models/bert_dynamic.mlir"
    assert build(tmp_path, model, "--max-shape=0=1x16", "--max-shape=1=1x16") == 0
    arrays = np.load(model.with_suffix(".npz"))
    ids, mask = (", ".join(map(str, arrays[name][0])) for name in ("in0", "in1"))
    *numbers, size, too_long, negative, null, misaligned, out_of_bounds = run_c(
        tmp_path,
        f"""int64_t ids[NET_INPUT_0_MAX_COUNT] = {{{ids}}}, mask[16] = {{{mask}}};
        float out[12 * 32];
        size_t length;
        if (net_run(arena, ids, 12, mask, 12, out) || net_result_sizes(9, 9, &length)) return 1;
        for (int i = 0; i < 12 * 32; i++) printf("%g\\n", out[i]);
        printf("%zu\\n", length);
        puts(net_error(net_run(arena, ids, 17, mask, 17, out)));
        puts(net_error(net_run(arena, ids, -1, mask, -1, out)));
        puts(net_error(net_run(arena, ids, 12, mask, 12, NULL)));
        puts(net_error(net_run(arena + 8, ids, 12, mask, 12, out)));
        ids[3] = 1000000;
        puts(net_error(net_run(arena, ids, 12, mask, 12, out)));""",
    )
    np.testing.assert_allclose(np.array(numbers, float), arrays["out0"].ravel(), 1e-3, 2e-4)
    assert size == "9"
    assert too_long == "expected dimension 1 of argument 0 to be at most 16"
    assert negative == "expected dimension 1 of argument 0 to be at least 0"
    assert null == "the pointer to result 0 is null"
    assert misaligned == "the arena is not aligned to 64 bytes"
    assert re.search(r"bert_dynamic.mlir:\d+:\d+: .*index", out_of_bounds)


ADD = """func.func @main(%a: tensor<SHAPE>, %b: tensor<SHAPE>) -> tensor<SHAPE> {
  %sum = linalg.add ins(%a, %b : tensor<SHAPE>, tensor<SHAPE>)
                    outs(%a : tensor<SHAPE>) -> tensor<SHAPE>
  return %sum : tensor<SHAPE>
}"""


@require_programs("cc")
def test_two_models_with_params_link_together(tmp_path):
    for name, weights in (("one", [1, 2]), ("zero", [0, 0])):
        np.savez(tmp_path / "w.npz", np.array(weights, np.int32))
        flags = f"--name={name}", f"--params={tmp_path}/w.npz"
        assert build(tmp_path, ADD.replace("SHAPE", "2xi32"), *flags) == 0
    body = """int32_t x[2] = {10, 20}, y[2], z[2];
        if (one_run(NULL, x, y) || zero_run(NULL, y, z)) return 1;
        printf("%d %d", z[0], z[1]);"""
    assert run_c(tmp_path, body) == ["11 22"]


@require_programs("cc")
def test_scalars_memrefs_state_and_externals(tmp_path):
    source = """
    memref.global "private" @total : memref<f32> = dense<100.0>
    func.func private @peek(memref<?xf32>, i8) -> f32
    func.func @main(%m: memref<?xf32>, %i: index {memory.range = array<i64: 0, 2>}, %k: i8, %b: i1,
                    %h: f16) -> (f32, index, i1) {
      %wide = arith.extf %h : f16 to f32
      memref.store %wide, %m[%i] : memref<?xf32>
      %seen = func.call @peek(%m, %k) : (memref<?xf32>, i8) -> f32
      %total = memref.get_global @total : memref<f32>
      %old = memref.load %total[] : memref<f32>
      %new = arith.addf %old, %seen : f32
      memref.store %new, %total[] : memref<f32>
      return %new, %i, %b : f32, index, i1
    }"""
    assert build(tmp_path, source) == 0
    peek = "float peek(float *m, ptrdiff_t n, int8_t k) { return m[n - 1] * k; }"
    body = """float m[3] = {0}, sum; ptrdiff_t i; bool b;
        for (int call = 0; call < 2; call++) {
            if (net_run(arena, m, 3, 2, -3, call, 0x4000, &sum, &i, &b)) return 1;
            printf("%g %g %td %d\\n", m[2], sum, i, b);
        }
        puts(net_error(net_run(arena, m, 3, 3, 0, 0, 0, &sum, &i, &b)));"""
    expected = ["2 94 2 0", "2 88 2 1", "expected argument 1 to be at most 2"]
    assert run_c(tmp_path, body, peek) == expected


@require_programs("cc", "c++")
def test_port_names_are_escaped_in_the_header(tmp_path):
    names = ('*/ "größe" ??/ <b>\\\n7', "int")
    value_type = ValueType("tensor<2xf32>", np.dtype("f4"), (2,))
    ports = create_ports(
        Signature("main", None, (value_type,), (value_type,), (0,), names[:1], names[1:])
    )
    header = generate_header(Interface("net", (CEntry("net", *ports),), (), 0, 64), [], Target())
    (tmp_path / "net.h").write_text(header, "utf-8")
    output = run_c(tmp_path, "puts(NET_INPUT_0_NAME); puts(NET_RESULT_0_NAME);")
    assert output == "\n".join(names).splitlines()
    run_command("c++", *STRICT_FLAGS, "-pedantic", "-fsyntax-only", "-xc++", tmp_path / "net.h")


SCRATCH = """func.func @main(%m: memref<index>, %n: index) -> f32 {
  %c0 = arith.constant 0 : index
  %read = memref.load %m[] : memref<index>
  %scratch = memref.alloc(SIZE) : memref<?xf32>
  func.call @fill(%scratch) : (memref<?xf32>) -> ()
  %x = memref.load %scratch[%c0] : memref<?xf32>
  return %x : f32
}
func.func private @fill(memref<?xf32>)"""
HUGE_SCRATCH = SCRATCH.replace("SIZE", "%n").replace(
    "%n: index", "%n: index {memory.range = array<i64: 1, 600000000>}"
)


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (SCRATCH.replace("SIZE", "%read"), (), r"m.mlir:4:3: error: .*%scratch is unplanned"),
        (SCRATCH.replace("SIZE", "%n"), (), "no bound: give one with --max-shape"),
        (SCRATCH.replace("SIZE", "%c0").replace("@fill", '@"a.b"'), (), "C identifier, got 'a.b'"),
        (HUGE_SCRATCH, CORTEX_M, "arena.* 32-bit target, got 2400000000"),
        (ADD.replace("SHAPE", "1073741824xf32"), CORTEX_M, "32-bit target, got 4294967296"),
        (ADD.replace("SHAPE", "500000000xf32"), CORTEX_M, "in all on a 32-bit target"),
        (ADD, ("--name=my-net",), "C identifier"),
        (ADD, ("--target=nvptx64-nvidia-cuda",), "target triple"),
        (ADD, ("--target=aarch64-linux-gnu", "--cpu=skylake"), "name of a CPU"),
    ],
    ids=range(9),
)
def test_rejected_build_writes_no_files(tmp_path, capsys, source, flags, message):
    assert build(tmp_path, source, *flags) == 1
    assert re.search(message, capsys.readouterr().err)
    assert [path.name for path in tmp_path.iterdir()] == ["m.mlir"]


PTHREADS = """
#include <pthread.h>
static int dispatch_count;
struct part { void (*task)(void *, size_t); void *job; size_t index; };
static void *start(void *data) { struct part *p = data; p->task(p->job, p->index); return 0; }
void net_parallel_for(void (*task)(void *, size_t), void *job, size_t parts) {
  pthread_t threads[NET_THREADS];
  struct part tasks[NET_THREADS];
  for (size_t n = parts; n--;) {
    tasks[n] = (struct part){task, job, n};
    pthread_create(&threads[n], 0, start, &tasks[n]);
  }
  for (size_t n = 0; n < parts; n++) pthread_join(threads[n], 0);
  dispatch_count++;
}
"""


@require_programs("cc")
@pytest.mark.parametrize(
    ("hook", "dispatch_count"), [(PTHREADS, 2), ("static int dispatch_count;", 0)]
)
def test_threads_go_through_the_callers_parallel_for(tmp_path, hook, dispatch_count):
    text = format_elementwise("arith.divsi", "i32", operands=2)
    assert build(tmp_path, text, "--threads=3", "--max-shape=0=200000", "--max-shape=1=200000") == 0
    body = """
    enum { N = 200000 };
    static int32_t a[N], b[N], c[N];
    for (int n = 0; n < N; n++) a[n] = 7 * n, b[n] = 7;
    int status = net_run(arena, a, N, b, N, c), wrong = 0;
    for (int n = 0; n < N; n++) wrong += c[n] != n;
    b[N - 1] = 0;
    printf("%d %d\\n%s\\n", status, wrong, net_error(net_run(arena, a, N, b, N, c)));
    printf("%d\\n", dispatch_count);"""
    summary, failure, count = run_c(tmp_path, body, hook)
    assert (summary, int(count)) == ("0 0", dispatch_count)
    assert "division by zero" in failure
