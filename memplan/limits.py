"""Limits on inputs. They exceed any realistic use, and turn a hang or a crash into an error."""

from pathlib import Path

from memplan.errors import MemplanError

MLIR_FILE_BYTES = 4 << 30
ONNX_FILE_BYTES = 2 << 30  # protobuf's own limit; external data does not count
TFLITE_FILE_BYTES = 4 << 30
ARRAY_FILE_BYTES = 64 << 30  # once unpacked
CONSTANT_BYTES = 2 << 30  # a short `dense<0.0>` can stand for any number of bytes
NESTING_DEPTH = 64
THREADS = 1024
RANK = 32
ARENA_BYTES = 1 << 48


def check_file_size(path: Path, limit: int) -> None:
    check_byte_count(path.stat().st_size, limit, path)


def check_byte_count(byte_count: int, limit: int, path: Path) -> None:
    if byte_count > limit:
        raise MemplanError(f"the file has {byte_count} bytes, and the limit is {limit}", str(path))
