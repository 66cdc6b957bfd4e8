"""Links ELF objects for x86-64 or AArch64 into an image that loads without a linker.

The relocations are those of each processor's supplement to the System V ABI.
"""

from collections.abc import Collection, Sequence

import numpy as np

from memplan.codegen import elf
from memplan.codegen.abi import WORD_BYTES, Image
from memplan.errors import MemplanError

_R_X86_64_64 = 1
_R_X86_64_PC32 = 2
_R_X86_64_PLT32 = 4
_R_X86_64_GOTPCREL = 9
_R_X86_64_PC64 = 24
_R_X86_64_GOTPCRELX = 41
_R_X86_64_REX_GOTPCRELX = 42
_R_AARCH64_ABS64 = 257
_R_AARCH64_PREL64 = 260
_R_AARCH64_PREL32 = 261
_R_AARCH64_ADR_PREL_PG_HI21 = 275
_R_AARCH64_ADD_ABS_LO12_NC = 277
_R_AARCH64_LDST8_ABS_LO12_NC = 278
_R_AARCH64_JUMP26 = 282
_R_AARCH64_CALL26 = 283
_R_AARCH64_LDST16_ABS_LO12_NC = 284
_R_AARCH64_LDST32_ABS_LO12_NC = 285
_R_AARCH64_LDST64_ABS_LO12_NC = 286
_R_AARCH64_LDST128_ABS_LO12_NC = 299
_R_AARCH64_ADR_GOT_PAGE = 311
_R_AARCH64_LD64_GOT_LO12_NC = 312

_ABSOLUTE_RELOCATIONS = {_R_X86_64_64, _R_AARCH64_ABS64}
_PC_RELATIVE_FIELD_BYTES = {
    _R_X86_64_PC32: 4,
    _R_X86_64_PLT32: 4,
    _R_X86_64_PC64: 8,
    _R_X86_64_GOTPCREL: 4,
    _R_X86_64_GOTPCRELX: 4,
    _R_X86_64_REX_GOTPCRELX: 4,
    _R_AARCH64_PREL64: 8,
    _R_AARCH64_PREL32: 4,
}
_GOT_RELOCATIONS = {
    _R_X86_64_GOTPCREL,
    _R_X86_64_GOTPCRELX,
    _R_X86_64_REX_GOTPCRELX,
    _R_AARCH64_ADR_GOT_PAGE,
    _R_AARCH64_LD64_GOT_LO12_NC,
}
_BRANCH_RELOCATIONS = {_R_X86_64_PLT32, _R_AARCH64_JUMP26, _R_AARCH64_CALL26}
_PAGE_RELOCATIONS = {_R_AARCH64_ADR_PREL_PG_HI21, _R_AARCH64_ADR_GOT_PAGE}
_PAGE_OFFSET_SHIFTS = {
    _R_AARCH64_ADD_ABS_LO12_NC: 0,
    _R_AARCH64_LDST8_ABS_LO12_NC: 0,
    _R_AARCH64_LDST16_ABS_LO12_NC: 1,
    _R_AARCH64_LDST32_ABS_LO12_NC: 2,
    _R_AARCH64_LDST64_ABS_LO12_NC: 3,
    _R_AARCH64_LDST128_ABS_LO12_NC: 4,
    _R_AARCH64_LD64_GOT_LO12_NC: 3,
}
"""The log2 of the access size, by which an instruction scales its offset within a page."""

# The immediate fields of AArch64 instructions.
_PAGE_BITS, _PAGE_OFFSET_MASK = 12, 0xFFF
_ADRP_IMMLO_MASK, _ADRP_IMMLO_SHIFT = 0x3, 29
_ADRP_IMMHI_MASK, _ADRP_IMMHI_SHIFT = 0x7FFFF, 5
_IMM12_SHIFT = 10
_IMM26_MASK, _BRANCH_RANGE_BYTES = 0x3FFFFFF, 1 << 27

# A jump through the word that follows it, which is the import's entry of the global offset table.
_STUBS = {
    elf.MACHINE_X86_64: bytes.fromhex("ff2502000000cccc"),  # jmp *2(%rip)
    elf.MACHINE_AARCH64: bytes.fromhex("5000005800021fd6"),  # ldr x16, .+8; br x16
}


def link(objects: Sequence[bytes], exported: Collection[str]) -> Image:
    """Links the object files `objects` into an image whose symbols are the names in `exported`."""
    linker = _Linker()
    input_objects = [_InputObject(content, linker) for content in objects]
    for input_object in input_objects:
        input_object.relocate()
    return Image(
        np.frombuffer(linker.code, np.uint8),
        {name: linker.defined[name] for name in exported},
        linker.imports,
        tuple(linker.rebased),
    )


class _Linker:
    """The image under construction. Addresses are offsets in `code`."""

    def __init__(self) -> None:
        self.code = bytearray()
        self.defined: dict[str, int] = {}
        self.imports: dict[str, int] = {}
        self.rebased: list[int] = []
        self._got_entries: dict[int, int] = {}

    def append_bytes(self, content: bytes, alignment: int) -> int:
        """Appends `content` at `alignment`, and returns its offset."""
        self.code += bytes(-len(self.code) % max(1, alignment)) + content
        return len(self.code) - len(content)

    def ensure_import_stub(self, name: str, machine: int) -> int:
        """Returns the offset of the stub that jumps to the import `name`, creating it on
        first use.
        """
        if name not in self.imports:
            start = self.append_bytes(_STUBS[machine] + bytes(WORD_BYTES), WORD_BYTES)
            self.imports[name] = start + WORD_BYTES
        return self.imports[name] - WORD_BYTES

    def ensure_got_entry(self, target: int) -> int:
        """Returns the offset of the global offset table entry for `target`, creating it on first
        use.
        """
        if target not in self._got_entries:
            self._got_entries[target] = self.append_bytes(
                target.to_bytes(WORD_BYTES, "little"), WORD_BYTES
            )
            self.rebased.append(self._got_entries[target])
        return self._got_entries[target]

    def apply_relocation(self, relocation_type: int, offset: int, target: int) -> None:
        """Patches the field at `offset` to refer to `target`, as `relocation_type` specifies."""
        if relocation_type in _ABSOLUTE_RELOCATIONS:
            self.rebased.append(offset)
            self._write_integer(offset, target, WORD_BYTES)
        elif relocation_type in _PC_RELATIVE_FIELD_BYTES:
            self._write_integer(offset, target - offset, _PC_RELATIVE_FIELD_BYTES[relocation_type])
        elif relocation_type in _PAGE_RELOCATIONS:
            pages = (target >> _PAGE_BITS) - (offset >> _PAGE_BITS)
            immlo, immhi = pages & _ADRP_IMMLO_MASK, pages >> 2 & _ADRP_IMMHI_MASK
            self._set_bits(offset, immlo << _ADRP_IMMLO_SHIFT | immhi << _ADRP_IMMHI_SHIFT)
        elif relocation_type in _PAGE_OFFSET_SHIFTS:
            imm12 = (target & _PAGE_OFFSET_MASK) >> _PAGE_OFFSET_SHIFTS[relocation_type]
            self._set_bits(offset, imm12 << _IMM12_SHIFT)
        elif relocation_type in _BRANCH_RELOCATIONS and abs(target - offset) < _BRANCH_RANGE_BYTES:
            self._set_bits(offset, target - offset >> 2 & _IMM26_MASK)
        else:
            raise MemplanError(
                f"cannot link this program: it needs the ELF relocation {relocation_type}"
            )

    def _write_integer(self, offset: int, value: int, size: int) -> None:
        self.code[offset : offset + size] = value.to_bytes(size, "little", signed=True)

    def _set_bits(self, offset: int, bits: int) -> None:
        word = int.from_bytes(self.code[offset : offset + 4], "little") | bits
        self.code[offset : offset + 4] = word.to_bytes(4, "little")


class _InputObject:
    """An object file whose allocated sections have been appended to the linker's image."""

    def __init__(self, content: bytes, linker: _Linker) -> None:
        file = (
            elf.ElfObject(content) if content.startswith(elf.MAGIC_64_BIT_LITTLE_ENDIAN) else None
        )
        if file is None or file.machine not in _STUBS:
            raise MemplanError("native code runs on Linux for x86-64 or AArch64 only")
        self._file, self._linker = file, linker
        self._section_offsets = {
            index: linker.append_bytes(file.read_section(section), int(section["alignment"]))
            for index, section in enumerate(file.sections)
            if section["flags"] & elf.FLAG_ALLOC
        }
        self._symbols: list[str | int] = []
        """The address of each local symbol, and the name of each global one."""
        for symbol in file.read_symbols():
            address = self._section_offsets.get(symbol.section_index, 0) + symbol.value
            self._symbols.append(symbol.name if symbol.is_global else address)
            if symbol.is_global and symbol.section_index:
                linker.defined.setdefault(symbol.name, address)

    def relocate(self) -> None:
        for section_index, offset, relocation_type, symbol, addend in self._file.read_relocations():
            if (start := self._section_offsets.get(section_index)) is not None:
                self._linker.apply_relocation(
                    relocation_type,
                    start + offset,
                    self._resolve_symbol(relocation_type, symbol) + addend,
                )

    def _resolve_symbol(self, relocation_type: int, symbol_index: int) -> int:
        """Returns the address that a relocation refers to: the symbol's, or its GOT entry's.

        Only functions are imported, so an undefined symbol always resolves to a stub.
        """
        linker, symbol = self._linker, self._symbols[symbol_index]
        if isinstance(symbol, str):
            symbol = (
                linker.defined[symbol]
                if symbol in linker.defined
                else linker.ensure_import_stub(symbol, self._file.machine)
            )
        return linker.ensure_got_entry(symbol) if relocation_type in _GOT_RELOCATIONS else symbol
