"""Writes and maps the compiled file. `docs/reference/compiled-file.md` specifies the format."""

import os
import stat
import struct
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
import xxhash

from memplan.bfloat16 import load_bfloat16_dtype
from memplan.codegen.layout import allocate_aligned_bytes
from memplan.errors import MemplanError
from memplan.file_formats import COMPILED_FILE, HEADER_BYTES, check_format
from memplan.files import AnyPath, write_atomically
from memplan.runtime.graph import GraphCode
from memplan.runtime.library import NativeCode
from memplan.runtime.mapped_file import map_file, read_array, read_into, read_stamp
from memplan.runtime.program import Compiled
from memplan.runtime.vm import VmCode

MAGIC = b"\x89MEMPLAN"
OLDEST_FORMAT_VERSION, FORMAT_VERSION = 3, 4
_PRELUDE = struct.Struct("<8sQQQQ")
"""The magic, the format version, the file's length, the manifest's offset, and the checksum."""
_PAGE_BYTES, _LINE_BYTES = 4096, 64
_READ_BYTES = 1 << 18
_MIN_MAPPED_BYTES = 1 << 14
"""A smaller array is copied, so that using it, as `reset` does, needs no check of the file."""


@dataclass(frozen=True)
class _Manifest:
    """The JSON record at the end of the file. `program` is decoded once `executor` is known."""

    executor: Literal["graph", "vm"]
    label: str
    program: msgspec.Raw


def is_compiled_file(path: AnyPath) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def has_label(path: AnyPath, label: str) -> bool:
    """Returns whether the file at `path` is a compiled file with `label`.

    It reads only the start of the manifest, which is the same in every version of the format.
    """
    with open(path, "rb") as file:
        prelude = file.read(_PRELUDE.size)
        if len(prelude) < _PRELUDE.size or not prelude.startswith(MAGIC):
            return False
        file.seek(min(_PRELUDE.unpack(prelude)[3], os.fstat(file.fileno()).st_size))
        return b'"label":' + msgspec.json.encode(label) in file.read(len(label) + 64)


def write(path: AnyPath, compiled: Compiled[Any, Any], label: str = "", mode: int = 0o666) -> None:
    """Writes `compiled` to `path` atomically: the prelude, aligned arrays and the manifest."""
    if not isinstance(compiled.shared, NativeCode):
        raise MemplanError('expected executor="graph" or "vm": a compiled file holds native code')
    pieces: list[Any] = []
    end = _PRELUDE.size

    def encode_value(value: Any) -> Any:
        """Encodes a dtype as its name. Appends an array to `pieces`, and encodes its extent."""
        nonlocal end
        if isinstance(value, np.dtype):
            return value.name
        padding = -end % (_PAGE_BYTES if value.nbytes >= _PAGE_BYTES else _LINE_BYTES)
        pieces.extend([bytes(padding), read_array(value).data])
        end += padding + value.nbytes
        return {"offset": end - value.nbytes, "bytes": value.nbytes}

    program = msgspec.Raw(msgspec.json.encode(compiled, enc_hook=encode_value))
    executor = "vm" if isinstance(compiled.entries[0].code, VmCode) else "graph"
    pieces.append(msgspec.json.encode(_Manifest(executor, label, program)))
    digest = xxhash.xxh3_64(seed=end)
    for piece in pieces:
        digest.update(piece)
    version = OLDEST_FORMAT_VERSION if compiled.shared.is_version_3 else FORMAT_VERSION
    prelude = _PRELUDE.pack(MAGIC, version, end + len(pieces[-1]), end, digest.intdigest())
    write_atomically(path, [prelude, *pieces], mode)


def read(path: AnyPath, label: str | None = None) -> Compiled[NativeCode, Any]:
    """Loads the compiled file at `path`, whose label must equal `label` if that is given.

    The large arrays of the result are views of the mapped file.
    """
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise MemplanError("expected a regular file, since a compiled one is mapped")
        with open(path, "rb") as file:
            return _read_program(os.fspath(path), file.fileno(), label)
    except MemplanError as error:
        raise MemplanError(error.message, os.fspath(path)) from None
    except msgspec.DecodeError as error:
        raise MemplanError(f"the manifest is damaged: {error}", os.fspath(path)) from None
    except OSError as error:
        raise MemplanError(error.strerror or str(error), os.fspath(path)) from error


def _read_program(path: str, descriptor: int, label: str | None) -> Compiled[NativeCode, Any]:
    """Validates the open file, maps it, and decodes its program.

    Validation uses `pread`, which unlike the mapping leaves no resident pages and cannot raise
    SIGBUS.
    """
    stamp, prelude = read_stamp(descriptor), os.pread(descriptor, _PRELUDE.size, 0)
    size = stamp[0]
    check_format(os.pread(descriptor, HEADER_BYTES, 0), path, "a compiled file", COMPILED_FILE)
    start = _check_prelude(prelude, size)
    is_intact = partial(_matches_checksum, prelude)
    if not is_intact(descriptor):
        raise MemplanError("the file is damaged: its checksum does not match")
    try:
        mapping = map_file(path, descriptor, stamp, is_intact)
    except ValueError:
        raise MemplanError(
            f"the file was truncated while it was loaded: expected {size} bytes"
        ) from None
    content = np.frombuffer(mapping, np.uint8)

    def decode_value(expected_type: Any, value: Any) -> Any:
        if expected_type is not np.ndarray:
            return load_bfloat16_dtype() if value == "bfloat16" else np.dtype(value)
        view = content[value["offset"] :][: value["bytes"]]
        if len(view) >= _MIN_MAPPED_BYTES:
            return view
        if not read_into(copy := allocate_aligned_bytes(len(view)), descriptor, value["offset"]):
            raise mapping.create_error()
        return copy

    manifest = msgspec.json.decode(read_array(content[start:]).data, type=_Manifest)
    if label not in (None, manifest.label):
        raise MemplanError(f"expected the label {label!r}, got {manifest.label!r}")
    program_type = Compiled[NativeCode, VmCode if manifest.executor == "vm" else GraphCode]
    compiled = msgspec.json.decode(manifest.program, type=program_type, dec_hook=decode_value)
    mapping.verify()
    return compiled


def _check_prelude(prelude: bytes, size: int) -> int:
    """Validates `prelude` against the file's `size`, and returns the offset of the manifest."""
    if not prelude or not MAGIC.startswith(prelude[: len(MAGIC)]):
        raise MemplanError(
            "expected a file from `memplan compile` or `save`, but the magic number is missing"
        )
    if len(prelude) < _PRELUDE.size:
        raise MemplanError(f"truncated header: expected {_PRELUDE.size} bytes, got {size}")
    _, version, length, start, _ = _PRELUDE.unpack(prelude)
    if not OLDEST_FORMAT_VERSION <= version <= FORMAT_VERSION:
        raise MemplanError(
            f"the file has the format version {version}, and this memplan reads "
            f"{OLDEST_FORMAT_VERSION} to {FORMAT_VERSION}: "
            "use a newer memplan, or compile the model again"
        )
    if size != length:
        problem = "truncated" if size < length else "damaged"
        raise MemplanError(f"the file is {problem}: expected {length} bytes, got {size}")
    return start


def _matches_checksum(prelude: bytes, descriptor: int) -> bool:
    """Whether the bytes after the prelude have the checksum that `prelude` states."""
    _, _, _, start, checksum = _PRELUDE.unpack(prelude)
    digest, chunk = xxhash.xxh3_64(seed=start), memoryview(bytearray(_READ_BYTES))
    offset = _PRELUDE.size
    while count := os.preadv(descriptor, [chunk], offset):
        digest.update(chunk[:count])
        offset += count
    return digest.intdigest() == checksum
