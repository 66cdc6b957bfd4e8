"""Device programs with containers, cores, an allocation op, joins, banks and a second plan."""

import re
from dataclasses import replace
from types import MappingProxyType

from support.device_programs import BASE, BUFFERS, DeviceWriter


class AcceleratorWriter(DeviceWriter):
    """Adds the statements of an accelerator dialect, and plans L1 as a banked space."""

    STATEMENTS = MappingProxyType(
        DeviceWriter.STATEMENTS
        | dict(kernel=1, cores=2, join=2, device_alloc=2, allocate_in_banks=2)
    )

    def write_program(self):
        program = super().write_program()
        capacity = self.random.choice([512, 1 << 16])
        space = f"L1 base={BASE} capacity={capacity} bank={self.random.choice([32, 64, 128])}"
        text = program.text
        if self.sample_bool(0.4):
            pattern = r"func.func @main(\(.*?\)) -> \(\) \{(.*)func.return\s*\}"
            container = r'"dev.program"() <{sym_name = "main"}> ({ ^entry\1: \2'
            container += '"dev.end"() : () -> () }) : () -> ()'
            text, count = re.subn(pattern, container, text, flags=re.S)
            assert count == 1
        return replace(
            program,
            text=text,
            options=dict(spaces=(space,), alignment=4),
            limits={"L1": (BASE, capacity)},
            plans_twice=self.sample_bool(0.3),
        )

    def emit_kernel(self):
        with self.enter_braces('"dev.kernel"() (', "}) : () -> ()"):
            self.emit_body([], format_end=lambda _: '"dev.end"() : () -> ()')

    def emit_cores(self):
        with self.enter_braces('"dev.cores"() (', "}) : () -> ()"):
            self.emit_line(f"^core({self.make_name()}: index):")
            self.emit_body(
                [],
                format_end=lambda _: '"dev.end"() : () -> ()',
                emit_last=self._emit_core_local_read,
            )

    def _emit_core_local_read(self, _):
        self.emit_foreign("dev.read", [self.emit_allocate()])

    def emit_join(self):
        tokens = [self.pick_value(None, "token") for _ in range(self.random.randint(1, 2))]
        self.emit_foreign("dev.join", tokens, ("!dev.token", "token"))

    def emit_device_alloc(self):
        self.emit_fill(
            self.emit_foreign("dev.alloc", kind=(self.random.choice(BUFFERS[1:3]), "buffer"))
        )

    def emit_allocate_in_banks(self):
        constraint = self.random.choice(["same_bank", "different_banks"])
        text = (
            f'memref.alloc() {{memory.{constraint} = "{self.random.choice("ab")}"}} : {BUFFERS[1]}'
        )
        self.emit_fill(self.emit_value(text, BUFFERS[1], "buffer"))
