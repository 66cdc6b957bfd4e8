"""The on-disk cache of compiled programs. A missing, damaged or unwritable entry only causes a
rebuild.
"""

import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import platformdirs

from memplan.compiler.cache_key import CacheKey
from memplan.compiler.installation import is_modified_since_import
from memplan.compiler.options import Options
from memplan.errors import MemplanError
from memplan.runtime import compiled_file
from memplan.runtime.program import Compiled

MAX_CACHE_BYTES = 8 << 30
_ENTRY_PATTERN = re.compile(r"[0-9a-f]{64}\.memplan")
_UNLOCKED_PART_PATTERN = re.compile(r"\.[0-9a-f]{32}\.part")
"""Version 0.1 wrote these without a lock, so only their age shows that the writer has ended."""
_UNLOCKED_PART_TIMEOUT_SECONDS = 3600
_TOUCH_INTERVAL_SECONDS = 60
"""A new timestamp makes each process that has mapped the entry verify its checksum again."""
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


def load_or_build(
    build: Callable[[], Compiled[Any, Any]], source: object, options: Options, *settings: object
) -> Compiled[Any, Any]:
    """Returns the cached program for these arguments, or calls `build` and caches its result.

    `build` must depend only on `source`, whose files are open, `options` and `settings`.
    """
    with ExitStack() as cleanup:
        key = directory = None
        # The build reports a faulty source with its location, and does not need the cache.
        with suppress(Exception):
            key = CacheKey(source, options, *settings)
            directory = _open_directory(cleanup)
        if key is None or directory is None:
            return build()
        entry = directory / f"{key.hex_digest}.memplan"
        if cached := _load_entry(entry):
            return cached
        compiled = build()
        with suppress(OSError):
            if key.is_current() and not is_modified_since_import():
                _store_entry(entry, compiled)
                compiled = _load_entry(entry) or compiled
        return compiled


def _open_directory(cleanup: ExitStack) -> Path | None:
    """Creates and opens the cache directory. Returns None if another user can write to it.

    The returned path goes through a descriptor, so the directory cannot be swapped after the check.
    """
    path = Path(os.environ.get("MEMPLAN_CACHE_DIR") or platformdirs.user_cache_path("memplan"))
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    cleanup.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
    if _is_trusted(status := os.fstat(descriptor)):
        return Path(f"/proc/self/fd/{descriptor}")
    import logging  # a hit does not need it

    logging.getLogger("memplan.cache").warning(
        "%s: warning: the cache is not used, because another user can write to this directory "
        "(owner %d, mode %o): run `chmod go-w` on it, or set MEMPLAN_CACHE_DIR to one that you own",
        path,
        status.st_uid,
        stat.S_IMODE(status.st_mode),
    )
    return None


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & _WRITABLE_BY_OTHERS


def _load_entry(entry: Path) -> Compiled[Any, Any] | None:
    try:
        status = entry.lstat()
        if not (stat.S_ISREG(status.st_mode) and _is_trusted(status)):
            return None
        if time.time() - status.st_mtime > _TOUCH_INTERVAL_SECONDS:
            with suppress(OSError):
                os.utime(entry)
        return compiled_file.read(entry, entry.name)
    except MemplanError, OSError:
        return None


def _store_entry(entry: Path, compiled: Compiled[Any, Any]) -> None:
    entry.unlink(missing_ok=True)  # a replaced file would pass on its mode, its owner or its link
    compiled_file.write(entry, compiled, entry.name, mode=0o600)
    _evict_entries(entry.parent)


def _evict_entries(directory: Path) -> None:
    """Keeps the most recently used entries. Files that the cache did not write are ignored."""
    entries: list[tuple[int, int, Path]] = []
    for path in directory.iterdir():
        with suppress(OSError):  # another process can evict it first
            status = path.lstat()
            if _UNLOCKED_PART_PATTERN.fullmatch(path.name):
                if status.st_mtime < time.time() - _UNLOCKED_PART_TIMEOUT_SECONDS:
                    path.unlink()
            elif _is_entry(path, status):
                entries.append((status.st_mtime_ns, status.st_size, path))
                if status.st_mode & 0o077:  # version 0.1 used the umask
                    path.chmod(0o600)
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        if total_bytes + size > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
        else:
            total_bytes += size


def _is_entry(path: Path, status: os.stat_result) -> bool:
    """Returns whether the cache wrote `path`. A user's compiled file has no label, whatever its
    name.
    """
    is_candidate = _ENTRY_PATTERN.fullmatch(path.name) and stat.S_ISREG(status.st_mode)
    return bool(is_candidate) and compiled_file.has_label(path, path.name)
