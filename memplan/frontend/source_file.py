"""Opens a model file once, for both its digest and its content. It imports no xDSL.

The readers get a private snapshot, so another process can replace, overwrite or truncate the file
during a compile. Once a snapshot exists, the digest is that of the snapshot.
"""

import hashlib
import mmap
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Any

from memplan import file_formats, limits
from memplan.errors import MemplanError
from memplan.frontend.extras import require_extra

MODEL_EXTENSIONS = (".mlir", ".onnx", ".tflite")
_CHUNK_BYTES = 1 << 18


class SourceFile:
    """An open file of at most `max_bytes`, and a snapshot of its content once one is taken."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self._max_bytes = path, max_bytes
        self._snapshot: bytes | mmap.mmap | None = None
        # The buffer is small, since each seek past a weight refills it.
        self._file = BufferedReader(FileIO(path), 4096)
        self._stamp = _get_stamp(status := os.fstat(self._file.fileno()))
        self._size, self.is_regular = status.st_size, stat.S_ISREG(status.st_mode)

    def close(self) -> None:
        """Closes the file. The snapshot remains valid for as long as an array refers to it."""
        self._file.close()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int | slice) -> Any:
        """Indexes a regular file like `bytes`, without a snapshot."""
        self._file.seek(index.start if isinstance(index, slice) else index)
        if isinstance(index, slice):
            return self._file.read(index.stop - index.start)
        return self._file.read(1)[0]

    def read_header(self) -> bytes:
        if self.is_regular:
            return self[0 : file_formats.HEADER_BYTES]
        return self.read_bytes()[: file_formats.HEADER_BYTES]

    def compute_digest(self) -> bytes:
        digest = hashlib.sha256()
        if isinstance(snapshot := self._snapshot, mmap.mmap):
            for offset in range(0, len(snapshot), 16 * _CHUNK_BYTES):
                digest.update(memoryview(snapshot)[offset : offset + 16 * _CHUNK_BYTES])
                snapshot.madvise(mmap.MADV_DONTNEED)
        else:
            for chunk in self._read_chunks() if snapshot is None else [snapshot]:
                digest.update(chunk)
        return digest.digest()

    def read_bytes(self) -> bytes:
        """Returns the content, and keeps it in memory as the snapshot if there is none yet."""
        if self._snapshot is not None:
            return self._snapshot[:]
        if self.is_regular:
            with self._open_for_snapshot() as file:
                content = file.readall()
        else:
            buffer = bytearray()
            while chunk := self._file.read(_CHUNK_BYTES):
                buffer += chunk
                limits.check_byte_count(len(buffer), self._max_bytes, self.path)
            content = bytes(buffer)
        self._snapshot = content
        return content

    def map_content(self) -> bytes | mmap.mmap:
        """Returns the snapshot, by default a mapped temporary file, which needs no memory."""
        if self._snapshot is None and self.is_regular:
            # The fallback serves a full or read-only temporary directory, and an empty file.
            with suppress(OSError, ValueError), tempfile.TemporaryFile() as copy:
                with self._open_for_snapshot() as file:
                    shutil.copyfileobj(file, copy)
                    copy.flush()
                    mapping = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
                self._snapshot = mapping
        return self.read_bytes() if self._snapshot is None else self._snapshot

    def _read_chunks(self) -> Iterator[memoryview]:
        """Yields the content in chunks, each of which is valid until the next one is read."""
        self._file.seek(0)
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        while byte_count := self._file.readinto(buffer):
            yield buffer[:byte_count]

    @contextmanager
    def _open_for_snapshot(self) -> Generator[FileIO]:
        """Yields the file, and raises if it is modified while being read: versions could mix."""
        self._stamp = _get_stamp(status := os.fstat(self._file.fileno()))
        limits.check_byte_count(status.st_size, self._max_bytes, self.path)
        with FileIO(self._file.fileno(), closefd=False) as file:  # it has no stale buffer
            file.seek(0)
            yield file
        self._require_stamp(os.fstat(self._file.fileno()))
        self.close()  # a model can have an external file for each tensor

    def _require_stamp(self, status: os.stat_result) -> None:
        if _get_stamp(status) != self._stamp:
            raise MemplanError(
                "the file was modified while it was being read: retry when its writer has finished",
                str(self.path),
            )


def _get_stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class ModelSource(SourceFile):
    """A model file whose size and format signature are checked. It owns its external files."""

    def __init__(self, path: Path) -> None:
        self.extension = path.suffix.lower()
        self.external_files: dict[str, SourceFile] = {}
        """The open external data files, by their location relative to the model's directory."""
        expected, max_bytes = {
            ".mlir": ("MLIR text", limits.MLIR_FILE_BYTES),
            ".onnx": ("an ONNX model", limits.ONNX_FILE_BYTES),
            ".tflite": ("a TFLite model", limits.TFLITE_FILE_BYTES),
        }.get(self.extension, ("an .mlir, .onnx or .tflite model", limits.MLIR_FILE_BYTES))
        if self.extension in (".onnx", ".tflite"):
            require_extra(self.extension[1:], str(path))
        super().__init__(path, max_bytes)
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            accepted = file_formats.TFLITE_MODEL if self.extension == ".tflite" else None
            file_formats.check_format(self.read_header(), str(path), expected, accepted)
            limits.check_byte_count(len(self), max_bytes, path)
            cleanup.pop_all()

    def list_external_locations(self) -> list[str]:
        """Returns the external data locations of a regular ONNX file, without reading weights."""
        if self.extension != ".onnx" or not self.is_regular:
            return []
        from memplan.frontend.onnx.file import list_external_locations  # it needs an extra

        return list_external_locations(self)

    def open_external(self, location: str) -> SourceFile:
        if location not in self.external_files:
            # The ONNX specification requires this. Symlinks may point anywhere, as in a model hub's
            # cache.
            if os.path.isabs(location) or os.pardir in Path(location).parts:
                raise ValueError(
                    f"expected its data within the model's directory, not in {location!r}"
                )
            path = self.path.parent / location
            if not stat.S_ISREG(path.stat().st_mode):
                raise ValueError(f"expected its data in a regular file, but {location!r} is not")
            with ExitStack() as cleanup:
                cleanup.callback((file := SourceFile(path, sys.maxsize)).close)
                if (pointer := file_formats.LFS_POINTER).matches(file.read_header()):
                    raise file_formats.create_format_error(pointer, str(path), "tensor data")
                self._require_not_replaced()
                cleanup.pop_all()
            self.external_files[location] = file
        return self.external_files[location]

    def map_external(self, location: str) -> bytes | mmap.mmap:
        file = self.open_external(location)
        opened_stamp, content = file._stamp, file.map_content()
        if file._stamp != opened_stamp:
            self._require_not_replaced()
        return content

    def _require_not_replaced(self) -> None:
        """Raises if the model file changed, since newer external data would not match its graph."""
        if self.is_regular:
            self._require_stamp(self.path.stat())


@contextmanager
def open_sources(source: Any) -> Generator[Any]:
    """Replaces a path, or each path in a dict of entry points, by its `ModelSource`."""
    models: dict[str, ModelSource] = {}

    def open_source(item: Any) -> Any:
        if not isinstance(item, str | os.PathLike):
            return item
        if "\n" in (path := os.fsdecode(item)):
            raise MemplanError("expected a path, but got text: read MLIR text with memplan.parse")
        if path not in models:
            try:
                models[path] = ModelSource(Path(path))
            except OSError as error:
                raise MemplanError(error.strerror or str(error), path) from error
        return models[path]

    try:
        if isinstance(source, Mapping):
            yield {name: open_source(item) for name, item in source.items()}
        else:
            yield open_source(source)
    finally:
        for model in models.values():
            for file in (model, *model.external_files.values()):
                file.close()
