"""Checks the installed xDSL's version. This file imports nothing of xDSL, so it always loads."""

import re
import warnings
from collections.abc import Generator
from contextlib import contextmanager
from functools import cache
from importlib import metadata

from memplan.errors import MemplanError

OLDEST_VERSION, NEWEST_TESTED_VERSION = "0.80", "0.82"
_INSTALLED_VERSION = metadata.version("xdsl")


def _parse_release(version: str) -> list[int]:
    return [int(component) for component in re.findall(r"\d+", version)[:2]]


IS_TOO_OLD = _parse_release(_INSTALLED_VERSION) < _parse_release(OLDEST_VERSION)
_IS_UNTESTED = _parse_release(_INSTALLED_VERSION) > _parse_release(NEWEST_TESTED_VERSION)
_MISMATCH = (
    f"memplan supports xDSL {OLDEST_VERSION} to {NEWEST_TESTED_VERSION}, "
    f"but {_INSTALLED_VERSION} is installed"
)
_REMEDY = f"upgrade memplan, or run pip install 'xdsl=={NEWEST_TESTED_VERSION}.*'"


@contextmanager
def check_xdsl_version() -> Generator[None]:
    """Rejects an xDSL that is too old. One that is newer than any tested is tried: an exception
    in the block then becomes a one-line error that names both versions."""
    if IS_TOO_OLD:
        raise MemplanError(f"{_MISMATCH}: run pip install --upgrade xdsl")
    try:
        yield
    except MemplanError, OSError, MemoryError:
        raise
    except Exception as error:
        if not _IS_UNTESTED:
            raise
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise MemplanError(f"{_MISMATCH} ({cause}): {_REMEDY}") from error


@cache
def warn_if_untested() -> None:
    """Prints one line, once, if the installed xDSL is newer than any tested."""
    if _IS_UNTESTED:
        warnings.warn_explicit(_MISMATCH, RuntimeWarning, "memplan", 0)
