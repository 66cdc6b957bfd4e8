"""Measures the code size of an object file."""

import llvmlite.binding as llvm


def measure_code_bytes(object_file: bytes) -> int:
    """Returns the total size of the text sections of `object_file`."""
    sections = llvm.ObjectFileRef.from_data(object_file).sections()
    return sum(section.size() for section in sections if section.is_text())
