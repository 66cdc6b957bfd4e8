"""Reads little-endian ELF objects of 32 or 64 bits, as the System V ABI defines them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

MAGIC = b"\x7fELF"
MAGIC_64_BIT_LITTLE_ENDIAN = MAGIC + b"\2\1"
MACHINE_ARM, MACHINE_X86_64, MACHINE_AARCH64 = 40, 62, 183
FLAG_ALLOC = 2
_SYMTAB, _RELA, _NOBITS, _REL = 2, 4, 8, 9
_FUNCTION = 2
_CLASS_OFFSET = 4
"""The offset of `EI_CLASS`, which is 1 for 32 bits and 2 for 64."""


class Symbol(NamedTuple):
    """An entry of the symbol table."""

    name: str
    is_global: bool
    is_function: bool
    section_index: int
    """0 for an undefined symbol."""
    value: int
    size: int


class Relocation(NamedTuple):
    """An entry of a REL or RELA section. `section_index` is the section that it patches."""

    section_index: int
    offset: int
    type: int
    symbol_index: int
    addend: int
    """0 in a format that stores the addend in the relocated bytes."""


def _make_record(**fields: str) -> np.dtype[np.void]:
    return np.dtype([(name, f"<{kind}") for name, kind in fields.items()])


class ElfObject:
    """A parsed ELF object file."""

    def __init__(self, content: bytes) -> None:
        self._content, self.word_bytes = content, 4 * content[_CLASS_OFFSET]
        word = f"u{self.word_bytes}"
        header_type = _make_record(
            ident="V16", type="u2", machine="u2", version="u4", entry=word, segments=word,
            sections=word, sizes="V12", count="u2",
        )  # fmt: skip
        section_type = _make_record(
            name="u4", type="u4", flags=word, address=word, offset=word, size=word,
            link="u4", info="u4", alignment=word, entry=word,
        )  # fmt: skip
        header = np.frombuffer(content, header_type, 1)[0]
        self.machine = int(header["machine"])
        self.sections = np.frombuffer(content, section_type, header["count"], header["sections"])

    def read_section(self, section: Any) -> bytes:
        start, size = int(section["offset"]), int(section["size"])
        return bytes(size) if section["type"] == _NOBITS else self._content[start : start + size]

    def read_symbols(self) -> list[Symbol]:
        (table,) = self.sections[self.sections["type"] == _SYMTAB]
        names = self.read_section(self.sections[table["link"]])
        symbol_type = (
            _make_record(name="u4", info="u1", other="u1", section="u2", value="u8", size="u8")
            if self.word_bytes == 8
            else _make_record(name="u4", value="u4", size="u4", info="u1", other="u1", section="u2")
        )
        records = np.frombuffer(self.read_section(table), symbol_type)
        fields = records[["name", "info", "section", "value", "size"]].tolist()
        return [
            Symbol(
                names[start : names.index(0, start)].decode(),
                info >> 4 != 0,
                info & 15 == _FUNCTION,
                *location,
            )
            for start, info, *location in fields
        ]

    def read_relocations(self) -> Iterator[Relocation]:
        type_bits = 32 if self.word_bytes == 8 else 8
        for section in self.sections:
            if section["type"] in (_REL, _RELA):
                section_index = int(section["info"])
                words = np.frombuffer(self.read_section(section), f"<i{self.word_bytes}")
                rows = words.reshape(-1, 3 if section["type"] == _RELA else 2).tolist()
                for offset, info, *addend in rows:
                    symbol_index, kind = divmod(info, 1 << type_bits)
                    yield Relocation(section_index, offset, kind, symbol_index, sum(addend))
