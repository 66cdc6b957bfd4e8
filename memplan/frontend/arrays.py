"""Reading NumPy's archives, and matching their arrays to arguments."""

import os
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memplan import limits
from memplan.errors import MemplanError
from memplan.file_formats import HEADER_BYTES, ZIP_ARCHIVE, check_format


def read_npz(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Returns the arrays of the `.npz` file `path`, in file order. Nothing is unpickled."""
    try:
        with open(path, "rb") as file:
            check_format(file.read(HEADER_BYTES), os.fspath(path), "an .npz file", ZIP_ARCHIVE)
            return _read_archive(zipfile.ZipFile(file))
    except MemplanError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy raise different types for corrupt data
        os_message = error.strerror if isinstance(error, OSError) else None
        message = (
            os_message or f"cannot read the file as an .npz file: {' '.join(str(error).split())}"
        )
        raise MemplanError(message, os.fspath(path)) from error


def _read_archive(archive: zipfile.ZipFile) -> dict[str, NDArray[Any]]:
    entries = archive.infolist()
    if (size := sum(entry.file_size for entry in entries)) > limits.ARRAY_FILE_BYTES:
        raise ValueError(f"the archive holds {size} bytes; the limit is {limits.ARRAY_FILE_BYTES}")
    names = [entry.filename.removesuffix(".npy") for entry in entries]
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"expected one array named {name!r}, got {count}")
    return {name: _read_array(archive, entry) for name, entry in zip(names, entries)}


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(entry) as stream:
        array = np.lib.format.read_array(stream, allow_pickle=False)
        if stream.read(1):  # reading to the end also verifies the checksum
            raise ValueError(f"{entry.filename} is longer than its header says")
    return array


def match_arrays(array_names: Collection[str], arguments: Mapping[int, str]) -> dict[int, str]:
    """Returns the name of the array for each index of `arguments`, which maps indices to names.

    An array is matched to the only argument of the same name. The others are matched to the last
    remaining arguments, in order. There must be no more arrays than arguments.
    """
    counts = Counter(arguments.values())
    matches = {
        index: name
        for index, name in arguments.items()
        if name and name in array_names and counts[name] == 1
    }
    matched_names = set(matches.values())
    other_names = [name for name in array_names if name not in matched_names]
    other_indices = [index for index in arguments if index not in matches]
    return matches | dict(zip(reversed(other_indices), reversed(other_names)))


def restore_dtype(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Reinterprets `array` as `dtype` if that is `bfloat16`, which NumPy saves as untyped bytes."""
    return array.view(dtype) if array.dtype.str[1:] == dtype.str[1:] == "V2" else array
