"""The temporary files of an atomic write, which must not outlive a killed process.

Where the file system supports `O_TMPFILE`, a file has no name until it is complete. A named file is
locked by its writer, so the next write to the directory can delete those that are not locked.
"""

import os
import re
import sys
import uuid
from contextlib import suppress

_NAME_PATTERN = re.compile(r"\.memplan-[0-9a-f]{32}\.(part|old)")
_DESCRIPTOR_DIRECTORY = "/proc/self/fd"


class TemporaryFile:
    """A unique `path` in `directory`. The file is locked until `unlock`."""

    def __init__(self, directory: str, suffix: str) -> None:
        self.path = os.path.join(directory, f".memplan-{uuid.uuid4().hex}.{suffix}")
        self._directory = directory
        self._lock_descriptor: int | None = None

    def create(self, mode: int) -> int:
        """Returns a descriptor for writing. Call `link` before closing it."""
        if sys.platform == "linux" and os.path.isdir(_DESCRIPTOR_DIRECTORY):
            with suppress(OSError):  # NFS and FAT, for example, do not support it
                return self._lock(os.open(self._directory, os.O_TMPFILE | os.O_WRONLY, mode))
        flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY | getattr(os, "O_BINARY", 0)
        while True:
            descriptor = self._lock(os.open(self.path, flags, mode), wait=True)
            if os.path.exists(self.path):  # another writer can delete it before it is locked
                return descriptor
            os.close(descriptor)

    def link(self, descriptor: int) -> None:
        """Gives an unnamed file the name `path`."""
        if not os.path.exists(self.path):
            os.link(f"{_DESCRIPTOR_DIRECTORY}/{descriptor}", self.path, follow_symlinks=True)

    def move_from(self, source_path: str) -> None:
        os.close(self._lock(os.open(source_path, os.O_WRONLY)))
        os.replace(source_path, self.path)

    def delete(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)

    def unlock(self) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def _lock(self, descriptor: int, wait: bool = False) -> int:
        self.unlock()
        if sys.platform != "win32":
            import fcntl

            self._lock_descriptor = os.dup(descriptor)
            with suppress(OSError):  # without locks, `delete_stale_files` deletes nothing
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        return descriptor


def delete_stale_files(directory: str) -> None:
    """Deletes the temporary files whose writer no longer runs."""
    with suppress(OSError):
        for name in filter(_NAME_PATTERN.fullmatch, os.listdir(directory)):
            with suppress(OSError):
                _delete_unless_locked(os.path.join(directory, name))


def _delete_unless_locked(path: str) -> None:
    if sys.platform == "win32":  # it has no `fcntl`, and refuses to delete an open file
        return os.unlink(path)
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.unlink(path)
    finally:
        os.close(descriptor)
