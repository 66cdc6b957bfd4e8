"""`NET_STACK_BYTES` against the stack that calls use. `Machine.call` measures and compares it."""

import os
import re

import numpy as np
import pytest
from board.machines import MACHINES, VARIANTS
from board.scalar_cases import Program

from memplan.codegen.machine import compile_with_stack_bound, resolve_target

# Each category of library functions has its own stack allowance. They are built separately, because
# a larger allowance in the same object would mask a smaller one.
TRIGONOMETRIC = r"math\.(sin|cos|tan|sincos) "
CATEGORIES = {
    "integers": r"^(?!.*\bf(16|32|64)\b).*(div|rem|mul|sh[lr]|math\.ct|ipowi).*\bi(32|64)$",
    "float arithmetic": r"^(?!.*(math\.|numf|remf)).*(addf|mulf|divf|olt|tofp).*f(32|64)$",
    "f16 conversions": r"(extf|truncf) .*f16",
    "math": rf"^(?!.*{TRIGONOMETRIC}).*(math\.|numf|remf).*f64$",
    "f32 trigonometry": rf"{TRIGONOMETRIC}.*f32",
    "f64 trigonometry": rf"{TRIGONOMETRIC}.*f64",
}
ALL_MACHINES = MACHINES | VARIANTS
M4 = "cortex-m4", "thumbv7em-unknown-none-eabihf"


def read_stack_bytes(directory):
    match = re.search(r"NET_STACK_BYTES (\d+)", (directory / "net.h").read_text())
    return match and int(match[1])


def compute_bound(body, target, **user_functions):
    text = f"declare void @user(ptr)\ndefine void @f(i32 %count, ptr %p) {{\n{body}\nret void\n}}"
    return compile_with_stack_bound(text, target, {}, {"user": 1, **user_functions})[1]


@pytest.mark.parametrize("category", CATEGORIES)
@pytest.mark.parametrize("name", ALL_MACHINES if os.getenv("MEMPLAN_EVERY_OP") else ["cortex-m0"])
def test_bound_covers_library_functions(tmp_path, name, category):
    program = Program(("scalar",), lambda code: re.search(CATEGORIES[category], code, re.DOTALL))
    assert program.size > 0
    assert ALL_MACHINES[name].build(tmp_path, program.text) == 0
    assert not isinstance(
        ALL_MACHINES[name].call(tmp_path, program.inputs, [("i1", program.size)]), str
    )


def test_bound_covers_memcpy_and_stays_small(tmp_path):
    text = """func.func @main(%x: memref<999xi8>, %y: memref<999xi8>) {
      memref.copy %x, %y : memref<999xi8> to memref<999xi8>
      return
    }"""
    source = np.arange(999).astype("i1")
    assert MACHINES["cortex-m0"].build(tmp_path, text) == 0
    assert b"__aeabi_mem" in (tmp_path / "net.o").read_bytes()
    np.testing.assert_array_equal(
        MACHINES["cortex-m0"].call(tmp_path, [source], [("i1", 999)]), [source]
    )
    assert read_stack_bytes(tmp_path) < 128


def test_bound_counts_realignment_and_scalable_vectors():
    use = "call void @user(ptr %slot)"
    aligned, unaligned = (
        compute_bound(f"%slot = alloca [256 x i8], align {alignment}\n{use}", resolve_target(*M4))
        for alignment in (256, 8)
    )
    assert unaligned == 256 + 8  # and the link register, padded
    assert aligned >= unaligned + 248
    sve_target = resolve_target("a64fx", "aarch64-unknown-linux-gnu")
    assert compute_bound(f"%slot = alloca <vscale x 16 x i8>\n{use}", sve_target) >= 2048 // 8


def test_dynamic_frame_has_no_bound():
    body = "%slot = alloca i8, i32 %count\ncall void @user(ptr %slot)"
    assert compute_bound(body, resolve_target(*M4)) is None


def test_recursive_model_has_no_macro(tmp_path, capsys):
    text = """func.func private @visit(i32) -> i1
    func.func private @descend(%x: i32) {
      %go = func.call @visit(%x) : (i32) -> i1
      scf.if %go { func.call @descend(%x) : (i32) -> () }
      %again = func.call @visit(%x) : (i32) -> i1
      return
    }
    func.func @main(%x: i32) {
      func.call @descend(%x) : (i32) -> ()
      return
    }"""
    assert MACHINES["cortex-m4"].build(tmp_path, text) == 0
    assert read_stack_bytes(tmp_path) is None
    assert "stack unbounded" in capsys.readouterr().out
