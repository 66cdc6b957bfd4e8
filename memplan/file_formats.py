"""Identifies a file by its signature, so that a reader can name the cause of a wrong input."""

import re
from typing import NamedTuple

from memplan.errors import MemplanError

HEADER_BYTES = 64
"""The length of the prefix that contains every signature."""


class FileFormat(NamedTuple):
    """A file format, with the `remedy` to suggest when such a file is given by mistake."""

    description: str
    signature: bytes
    """A regular expression that matches at offset 0."""
    remedy: str

    def matches(self, header: bytes) -> bool:
        return re.match(self.signature, header, re.DOTALL) is not None


_EXPORT_REMEDY = "export a model to ONNX or TFLite, arrays to .npz, and a trace to CSV"

LFS_POINTER = FileFormat(
    "a Git LFS pointer",
    rb"version https?://(git-lfs\.github\.com/spec|hawser\.github\.com/spec|git-media\.io/v)/",
    "run `git lfs pull` in its repository to download the content",
)
COMPILED_FILE = FileFormat(
    "a model that is already compiled", rb"\x89MEMPLAN", "use memplan.load or `memplan run`"
)
TFLITE_MODEL = FileFormat(
    "a TFLite model", rb"...\0TFL3", "pass it as the model, with the extension .tflite"
)
ZIP_ARCHIVE = FileFormat(
    "a ZIP archive, such as .npz, .pt, .pt2, .keras or .xlsx", rb"PK\x03\x04", _EXPORT_REMEDY
)
_FORMATS = (
    LFS_POINTER,
    COMPILED_FILE,
    TFLITE_MODEL,
    ZIP_ARCHIVE,
    FileFormat(
        "a single array in .npy format",
        rb"\x93NUMPY",
        "save arrays with numpy.savez('inputs.npz', name=array), for --inputs or --params",
    ),
    FileFormat("MLIR bytecode", rb"ML\xefR", "convert it to text with mlir-opt"),
    FileFormat("an HDF5 file", rb"\x89HDF\r\n", _EXPORT_REMEDY),
    FileFormat("a gzip file", rb"\x1f\x8b\x08", "decompress it with gunzip"),
)


def check_format(
    header: bytes, path: str, expected: str, accepted: FileFormat | None = None
) -> None:
    """Raises if `header` has a known signature other than that of `accepted`."""
    for file_format in _FORMATS:
        if file_format is not accepted and file_format.matches(header[:HEADER_BYTES]):
            raise create_format_error(file_format, path, expected)


def create_format_error(actual: FileFormat, path: str, expected: str) -> MemplanError:
    return MemplanError(f"expected {expected}, got {actual.description}: {actual.remedy}", path)
