"""Built objects, linked with each target's own C library and run in an emulator."""

import os
import re
import shutil
import subprocess
import zlib

import numpy as np
import pytest
from board.machines import MACHINES, VARIANTS, WINDOWS
from board.scalar_cases import Program
from support.paths import TESTS_DIRECTORY
from support.running import compile_text

from memplan import MemplanError
from memplan.cli.main import main
from memplan.codegen.machine import compile_to_object, resolve_target

RESNET = TESTS_DIRECTORY / "models" / "resnet.mlir"
NO_BUFFER_PASSES = ("in-place", "order", "stream")
# Ops that LLVM lowers to library calls on small cores, or that have made it abort.
FRAGILE = re.compile(r"math\.sin |maximumf|f16 to (f64|i64)|(f64|i64) to f16|addf %a, %b : f16")


def check_scalar_ops(machine, directory, forms, is_selected):
    program = Program(forms, is_selected)
    assert (
        machine.build(directory, program.text, *(f"--disable={p}" for p in NO_BUFFER_PASSES)) == 0
    )
    (actual,) = machine.call(directory, program.inputs, [("i1", program.size)])
    expected = np.zeros(program.size, np.int8)
    compile_text(program.text, "debug", disable=NO_BUFFER_PASSES)(*program.inputs, expected)
    assert program.list_differences(actual, expected) == []


@pytest.mark.parametrize("name", MACHINES)
def test_every_scalar_op_and_type(tmp_path, name):
    """The cases are sharded across the machines, unless MEMPLAN_EVERY_OP is set, which takes
    minutes.
    """

    def is_selected(code):
        is_in_shard = zlib.crc32(code.encode()) % len(MACHINES) == list(MACHINES).index(name)
        return is_in_shard or FRAGILE.search(code) or os.environ.get("MEMPLAN_EVERY_OP")

    check_scalar_ops(MACHINES[name], tmp_path, ("scalar", "kernel", "reduction"), is_selected)


@pytest.mark.parametrize("name", VARIANTS)
def test_floats_reach_the_c_library_under_each_abi(tmp_path, name):
    def is_selected(code):
        return FRAGILE.search(code) or os.environ.get("MEMPLAN_EVERY_OP")

    check_scalar_ops(VARIANTS[name], tmp_path, ("scalar",), is_selected)


def test_a_coff_object_runs_under_wine(tmp_path):
    def is_selected(code):
        """Excludes trigonometry: MinGW uses the x87, which is inaccurate for huge angles."""
        is_requested = FRAGILE.search(code) or os.environ.get("MEMPLAN_EVERY_OP")
        return is_requested and not re.search(r"math\.(sin|cos|tan|sincos) ", code)

    check_scalar_ops(WINDOWS, tmp_path, ("scalar", "kernel", "reduction"), is_selected)
    arrays = np.load(RESNET.with_suffix(".npz"))
    assert WINDOWS.build(tmp_path, RESNET.read_text(), "--threads=2") == 0
    (actual,) = WINDOWS.call(tmp_path, [arrays["in0"]], [("f4", 10)])
    np.testing.assert_allclose(actual, arrays["out0"][0], 1e-3, 2e-4)


_DARWIN = "darwin -dylib -platform_version macos 11 11 -undefined dynamic_lookup -o linked -arch"
_LINK = "link /dll /noentry /force:unresolved /export:net_run /out:linked"


@pytest.mark.skipif(not shutil.which("lld"), reason="needs lld")
@pytest.mark.parametrize(
    ("triple", "magic", "flags"),
    [
        ("arm64-apple-macosx", "cffaedfe0c000001", f"{_DARWIN} arm64"),
        ("x86_64-apple-macosx", "cffaedfe07000001", f"{_DARWIN} x86_64"),
        ("x86_64-pc-windows-msvc", "6486", _LINK),
        ("aarch64-pc-windows-msvc", "64aa", _LINK),
    ],
)
def test_mach_o_and_coff_objects_link_with_their_weights(tmp_path, triple, magic, flags):
    """Each `magic` ends with the machine type from the format's specification."""
    weights = np.arange(1, 65, dtype="f") / 7
    text = f"""func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {{
      %w = arith.constant dense<"0x{weights.tobytes().hex()}"> : tensor<64xf32>
      %y = linalg.add ins(%x, %w : tensor<64xf32>, tensor<64xf32>) outs(%x : tensor<64xf32>)
        -> tensor<64xf32>
      return %y : tensor<64xf32>
    }}"""
    (tmp_path / "m.mlir").write_text(text)
    assert main(["build", str(tmp_path / "m.mlir"), f"-o={tmp_path}", f"--target={triple}"]) == 0
    assert (tmp_path / "net.o").read_bytes().startswith(bytes.fromhex(magic))
    subprocess.run(["lld", "-flavor", *flags.split(), "net.o"], cwd=tmp_path, check=True)
    assert weights.tobytes() in (tmp_path / "linked").read_bytes()


SCALARS = {  # the C type, and a value that a wrong extension or register would corrupt
    "i1": ("bool", "1"),
    "i8": ("int8_t", "-3"),
    "ui8": ("uint8_t", "200"),
    "i16": ("int16_t", "-300"),
    "ui16": ("uint16_t", "60000"),
    "i32": ("int32_t", "-70000"),
    "ui32": ("uint32_t", "4000000000u"),
    "i64": ("int64_t", "-5000000000"),
    "ui64": ("uint64_t", "10000000000000000000u"),
    "index": ("ptrdiff_t", "-9"),
    "f16": ("uint16_t", "0xC100"),
    "f32": ("float", "0.1f"),
    "f64": ("double", "0.1"),
}


@pytest.mark.parametrize("name", [name for name in MACHINES if "x86" not in name])
def test_every_scalar_type_is_passed_and_returned_through_the_c_abi(tmp_path, name):
    """Each type is passed twice in one call, to cover both register and stack arguments."""
    types, doubled_types = ", ".join(SCALARS), [*SCALARS] * 2
    arguments = ", ".join(f"%{t}: {t}" for t in SCALARS)
    text = f"func.func private @all({', '.join(doubled_types)}) -> i1\n"
    text += "".join(f"func.func private @same_{t}({t}, memref<{t}>) -> {t}\n" for t in SCALARS)
    text += f"func.func @main({arguments}) -> (i1, {types}) {{\n"
    for t in SCALARS:
        text += f"""%m_{t} = memref.alloc() : memref<{t}>
        memref.store %{t}, %m_{t}[] : memref<{t}>
        %r_{t} = func.call @same_{t}(%{t}, %m_{t}) : ({t}, memref<{t}>) -> {t}\n"""
    results = ", ".join(f"%r_{t}" for t in SCALARS)
    text += f"%all = func.call @all({results}, {results}) : ({', '.join(doubled_types)}) -> i1\n"
    text += f"return %all, {results} : i1, {types} }}"
    assert MACHINES[name].build(tmp_path, text) == 0

    pairs = list(enumerate(SCALARS[t] for t in doubled_types))
    source = "".join(
        f"{c} same_{t}({c} x, {c} *m) {{ return x == {value} && *m == x ? {value} : 0; }}\n"
        for t, (c, value) in SCALARS.items()
    )
    source += f"""bool all({", ".join(f"{c} x{n}" for n, (c, _) in pairs)}) {{
        return {" && ".join(f"x{n} == {value}" for n, (_, value) in pairs)}; }}
    _Alignas(64) char arena[NET_ARENA_BYTES];
    int main(void) {{
      bool right; {"".join(f"{c} {t}_; " for t, (c, _) in SCALARS.items())}
      if (net_run(arena, {", ".join(value for _, value in SCALARS.values())}, &right,
                  {", ".join(f"&{t}_" for t in SCALARS)})) return 1;
      char marks[] = {{right, {", ".join(f"{t}_ == {v}" for t, (_, v) in SCALARS.items())}}};
      return write(1, marks, sizeof marks) < 0;
    }}"""
    assert list(MACHINES[name].run(tmp_path, source)) == [1] * (1 + len(SCALARS))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target=thumbv6m-none-eabihf", "registers of an FPU"),
        ("--target=thumbv7em-none-eabihf --cpu=cortex-m3", "cortex-m3 does not suit"),
        ("--target=riscv64-linux-gnu --cpu=sifive-s21", "D extension"),
        ("--target=i686-linux-gnu --cpu=pentium2", "SSE2"),
        ("--target=x86_64-linux-gnu --cpu=i386", "name of a CPU"),
        ("--target=riscv32-none-elf --cpu=sifive-u74", "name of a CPU"),
        ("--target=aarch64-unknown-none-wasm", "triple that LLVM knows"),
        ("--target=thumbv7-windows-msvc", "with ELF"),
        ("--target=armeb-none-eabi", "target triple for one of"),
        ("--target=", "target triple for one of"),
        ("--cpu=+avx2", "name of a CPU"),
        ("--cpu=help", "name of a CPU"),
    ],
)
def test_unsupported_target_is_rejected(tmp_path, capsys, flags, message):
    (tmp_path / "m.mlir").write_text("func.func @main() { return }")
    assert main(["build", str(tmp_path / "m.mlir"), "-o", str(tmp_path), *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_an_abort_in_llvm_is_an_error():
    text = "define void @f() { call void @llvm.x86.sse2.pause()\nret void }"
    with pytest.raises(MemplanError, match=r"LLVM cannot compile .*Cannot select"):
        compile_to_object(text, resolve_target("cortex-a53", "aarch64-unknown-linux-gnu"))


@pytest.mark.parametrize("name", ["net_run", "int", "sinf"])
def test_an_external_cannot_take_a_name_that_is_in_use(tmp_path, capsys, name):
    text = f"""func.func private @{name}(f32)
    func.func @main(%x: f32) {{
      %y = math.sin %x : f32
      func.call @{name}(%y) : (f32) -> ()
      return
    }}"""
    assert MACHINES["host"].build(tmp_path, text) == 1
    assert f"@{name} needs another name" in capsys.readouterr().err
