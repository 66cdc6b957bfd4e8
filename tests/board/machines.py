"""The targets of docs/reference/build.md, each with its usual C compiler and an emulator."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from memplan.cli.main import main

HERE = Path(__file__).parent
BOARD = HERE.parents[1] / "examples" / "cortex_m"


@dataclass(frozen=True)
class Machine:
    """A target: its `memplan build` flags, C compiler and emulator commands, and index dtype."""

    flags: str
    compiler: str
    emulator: str = ""
    index: str = "i4"

    def require(self):
        """Skips the test unless the compiler and the emulator are installed."""
        if missing := [
            c.split()[0] for c in (self.compiler, self.emulator) if c and not _is_installed(c)
        ]:
            pytest.skip(f"needs {missing}")

    def build(self, directory, text, *flags):
        """Runs `memplan build` on the MLIR `text` in `directory`, and returns the exit status."""
        self.require()
        (directory / "m.mlir").write_text(text)
        return main(
            ["build", str(directory / "m.mlir"), f"-o={directory}", *self.flags.split(), *flags]
        )

    def run(self, directory, source, objects=("net.o",)):
        """Links the C `source` with `objects`, runs it, and returns its standard output."""
        headers = '#include <string.h>\n#include <unistd.h>\n#include "net.h"\n'
        (directory / "main.c").write_text(headers + source)
        compiler = [
            word.replace("HERE", str(HERE)).replace("BOARD", str(BOARD))
            for word in self.compiler.split()
        ]
        _run_command(
            *compiler, "-O1", "-Wall", "-Werror", "main.c", *objects, "-lm", "-omain", cwd=directory
        )
        program = next(name for name in ("main.exe", "main") if (directory / name).exists())
        return _run_command(*self.emulator.split(), f"./{program}", cwd=directory)

    def call(self, directory, arguments, results, before=""):
        """Calls `net_run` on arrays and C expressions. Returns its error message or its results.

        Each of `results` is a dtype and a count. The call also checks `NET_STACK_BYTES`, unless
        there is C code in `before`, which may define functions that the model calls.
        """
        lines, c_arguments = [before, "_Alignas(4096) char arena[NET_ARENA_BYTES + 1];"], ["arena"]
        for index, argument in enumerate(arguments):
            if not isinstance(argument, str):
                data = ",".join(map(str, argument.tobytes()))
                lines.append(f"_Alignas(8) unsigned char in{index}[] = {{{data}}};")
            c_arguments.append(argument if isinstance(argument, str) else f"(void *)in{index}")
        fields = [(f"f{index}", dtype, (count,)) for index, (dtype, count) in enumerate(results)]
        layout = np.dtype(fields, align=True)
        c_arguments += [f"(void *)(out + {offset})" for _, offset in layout.fields.values()]
        lines.append(
            f"""_Alignas(8) char out[{layout.itemsize}];
            #include "{HERE / "stack_probe.h"}"
            int main(void) {{
              int status;
              uint32_t stack[2] = {{0, 0}};
            #if defined(NET_STACK_BYTES) && {int(not before)}
              stack[1] = NET_STACK_BYTES + PUSHED_BYTES({len(c_arguments)});
            #endif
              MEASURE_STACK(stack[0], stack[1] / 2, status = net_run({", ".join(c_arguments)}));
              if (write(1, stack, sizeof stack) < 0) return 1;
              const char *message = net_error(status);
              if (write(1, message, strlen(message) + 1) < 0) return 1;
              return !status && write(1, out, sizeof out) != sizeof out;
            }}"""
        )
        output = self.run(directory, "\n".join(lines))
        used_bytes, declared_bytes = np.frombuffer(output, np.uint32, 2)
        assert used_bytes <= declared_bytes, f"stack: {used_bytes} > {declared_bytes} bytes"
        message, _, data = output[8:].partition(b"\0")
        return list(np.frombuffer(data, layout)[0]) if message == b"success" else message.decode()


def _is_installed(command):
    return shutil.which(command.split()[0])


def _run_command(*command, cwd):
    process = subprocess.run(
        command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=300, check=False
    )
    assert process.returncode == 0, f"exit status {process.returncode}: {process.stderr.decode()}"
    return process.stdout


def _make_cortex_m(flags, compiler, board="mps2-an386", memory=0x21000000):
    return Machine(
        flags,
        f"arm-none-eabi-gcc -mthumb {compiler} --specs=rdimon.specs -TBOARD/board.ld BOARD/start.c "
        f"-Wl,--defsym=CODE=0,--defsym=DATA={memory},--gc-sections",
        f"qemu-system-arm -M {board} -display none -semihosting -kernel",
    )


def _make_bare_risc_v(bits, cpu, architecture, abi):
    return Machine(
        f"--target=riscv{bits}-none-elf {cpu}",
        f"riscv64-unknown-elf-gcc -march=rv{bits}{architecture} -mabi={abi} -mcmodel=medany "
        "--specs=picolibc.specs -nostartfiles HERE/linux_calls.c "
        "-Wl,--defsym=__flash=0x80000000,--defsym=__flash_size=4M "
        "-Wl,--defsym=__ram=0x80400000,--defsym=__ram_size=4M",
        f"qemu-riscv{bits}",
        f"i{bits // 8}",
    )


def _make_linux(triple, emulator, cpu="", index="i4"):
    return Machine(f"--target={triple} {cpu}", f"{triple}-gcc -static", emulator, index)


_M4 = "-mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi="
MACHINES = {
    "host": Machine("", "cc", index="i8"),
    "x86-64": _make_linux("x86_64-linux-gnu", "qemu-x86_64", index="i8"),
    "x86-64-v3": _make_linux("x86_64-linux-gnu", "qemu-x86_64 -cpu max", "--cpu=x86-64-v3", "i8"),
    "i686": _make_linux("i686-linux-gnu", "qemu-i386"),
    "aarch64": _make_linux("aarch64-linux-gnu", "qemu-aarch64", "--cpu=cortex-a53", "i8"),
    "armhf": _make_linux("arm-linux-gnueabihf", "qemu-arm", "--cpu=cortex-a7"),
    "riscv64-linux": _make_linux("riscv64-linux-gnu", "qemu-riscv64", index="i8"),
    "riscv32": _make_bare_risc_v(32, "--cpu=sifive-e31", "imac", "ilp32"),
    "cortex-m0": _make_cortex_m("--target=thumbv6m-none-eabi --cpu=cortex-m0", "-mcpu=cortex-m0"),
    "cortex-m4": _make_cortex_m("--target=thumbv7em-none-eabihf --cpu=cortex-m4", f"{_M4}hard"),
    "cortex-m55": _make_cortex_m(
        "--target=thumbv8.1m.main-none-eabihf --cpu=cortex-m55",
        "-mcpu=cortex-m55 -mfloat-abi=hard",
        *("mps3-an547", 0x60000000),
    ),
}
VARIANTS = {
    "v7em-hf": _make_cortex_m("--target=thumbv7em-none-eabihf", f"{_M4}hard"),
    "v7em": _make_cortex_m("--target=thumbv7em-none-eabi", f"{_M4}soft"),
    "m4-soft": _make_cortex_m("--target=thumbv7em-none-eabi --cpu=cortex-m4", f"{_M4}soft"),
    "m4-softfp": _make_cortex_m(
        "--target=arm-none-eabi --cpu=cortex-m4 --features=+vfp4d16sp", f"{_M4}softfp"
    ),
    "m55-integer-helium": _make_cortex_m(
        "--target=thumbv8.1m.main-none-eabi --cpu=cortex-m55 --features=+mve",
        "-mcpu=cortex-m55+nofp -mfloat-abi=softfp",
        *("mps3-an547", 0x60000000),
    ),
    "v8m-hf": _make_cortex_m(
        "--target=thumbv8m.main-none-eabihf",
        "-mcpu=cortex-m33 -mfloat-abi=hard",
        *("mps3-an547", 0x60000000),
    ),
    "arm-hf": _make_linux("arm-linux-gnueabihf", "qemu-arm"),
    "rv32i": _make_bare_risc_v(32, "", "i", "ilp32"),
    "rv32f": _make_bare_risc_v(32, "--cpu=sifive-e34 --features=+f", "imafc", "ilp32f"),
    "rv64i": _make_bare_risc_v(64, "", "i", "lp64"),
}
"""Other pairs of a float ABI and a CPU."""

WINDOWS = Machine(
    "--target=x86_64-w64-mingw32 --cpu=x86-64-v3",
    "x86_64-w64-mingw32-gcc HERE/binary_output.c",
    "wine",
    "i8",
)
