"""Builds a `.tflite` model for a machine, and calls it there several times in a row."""

import re
from dataclasses import dataclass, replace

import numpy as np
from board.machines import HERE, MACHINES, VARIANTS

from memplan.cli.main import main

# The address and the frequency in MHz of each board's hardware counter.
_COUNTERS = {"cortex-m4": (0x40028018, 25), "cortex-m55": (0x49302018, 20)}
_PAINTED_WORDS = 4096


@dataclass
class FirmwareRun:
    """The results and measurements of `run_firmware`, and the macros of the generated header."""

    results: list[list[np.ndarray]]
    """The results of each call, then of the first call repeated after a reset."""
    instructions: int
    stack_used: int
    """This and `instructions` are measured only on the boards in `_COUNTERS`."""
    macros: dict[str, int]


def run_firmware(name, path, calls, result_templates, directory, *flags):
    """Builds the model at `path` in `directory` for the machine `name`, and runs `calls` on it.

    `result_templates` has an array with the dtype and size of each result.
    """
    machine = (MACHINES | VARIANTS)[name]
    machine.require()
    assert main(["build", str(path), f"-o={directory}", *machine.flags.split(), *flags]) == 0
    lines = [
        f'#include "{HERE / "stack_probe.h"}"',
        "_Alignas(NET_ARENA_ALIGNMENT) char arena[NET_ARENA_BYTES + 1];",
    ]
    if has_counter := name in _COUNTERS:
        counter = "HERE/counter.c -DCOUNTER={} -DCOUNTER_MHZ={}".format(*_COUNTERS[name])
        emulator = machine.emulator.replace("-kernel", "-icount shift=6 -kernel")
        machine = replace(machine, compiler=f"{machine.compiler} {counter}", emulator=emulator)
        lines.append("uint32_t instructions(void);")
    layout = np.dtype(
        [(f"f{index}", array.dtype, (array.size,)) for index, array in enumerate(result_templates)],
        align=True,
    )
    lines.append(f"_Alignas(8) char out[{layout.itemsize}]; uint32_t measured[2];")
    body = []
    for call_index, inputs in enumerate([*calls, calls[0]]):
        for index, array in enumerate(inputs):
            data = ",".join(map(str, array.tobytes()))
            lines.append(f"_Alignas(8) unsigned char in{call_index}_{index}[] = {{{data}}};")
        arguments = [f"(void *)in{call_index}_{index}" for index in range(len(inputs))]
        arguments += [f"(void *)(out + {offset})" for _, offset in layout.fields.values()]
        call = f"if (net_run(arena, {', '.join(arguments)})) return 1;"
        if has_counter and not call_index:
            call = f"uint32_t start = instructions(); {call} measured[0] = instructions() - start"
            call = f"MEASURE_STACK(measured[1], {_PAINTED_WORDS}, {call});"
        body += ["net_reset();"] * (call_index == len(calls))
        body += [
            "memset(arena, 0xa5, sizeof arena);",
            call,
            "if (write(1, out, sizeof out) < 0) return 2;",
        ]
    lines += ["int main(void) {", *body, "return write(1, measured, sizeof measured) < 0; }"]
    data = machine.run(directory, "\n".join(lines))
    macros = re.findall(r"#define NET_(\w+) (\d+)\n", (directory / "net.h").read_text())
    return FirmwareRun(
        [list(record) for record in np.frombuffer(data[:-8], layout)],
        *np.frombuffer(data[-8:], np.uint32).tolist(),
        {key: int(value) for key, value in macros},
    )
