"""A read-only mapping of a file that another process may overwrite in place, as `cp` does.

The mapping then shows the new bytes, and reading a page past the new end raises SIGBUS. So each use
of the mapping is checked before and after, and a SIGBUS handler lets a use in progress finish.
"""

import ctypes
import mmap
import os
import signal
import time
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from memplan.codegen.layout import ALIGNMENT, allocate_aligned_bytes
from memplan.errors import MemplanError
from memplan.libc import LIBC, SA_SIGINFO, SignalAction, SignalInfo, replace_with_zero_pages
from memplan.runtime.slots import get_data_address

_TIMESTAMP_RESOLUTION_NS = 10_000_000
"""Before Linux 6.13, two writes within one timer tick give a file the same timestamps."""

type _Stamp = tuple[int, int, int]


class MappedFile(mmap.mmap):
    """A mapping of an open file. Renaming or deleting its path has no effect on it."""

    path: str
    address: int
    descriptor: int
    has_changed: bool
    _is_intact: Callable[[int], bool]
    _verified_stamp: _Stamp | None

    def verify(self) -> None:
        """Raises unless the content is what was loaded. Usually this costs one `fstat`."""
        try:
            if not self.has_changed:
                if (stamp := read_stamp(self.descriptor)) == self._verified_stamp:
                    return
                # `touch`, `chmod`, a rename and an unlink also change the timestamps.
                if self._is_intact(self.descriptor):
                    self.accept_stamp(stamp)
                    return
        except OSError as error:
            raise MemplanError(error.strerror or str(error), self.path) from error
        self.has_changed = True
        raise self.create_error()

    def accept_stamp(self, stamp: _Stamp) -> None:
        """Records `stamp`, read before a successful verification, unless it is too recent."""
        is_recent = abs(time.time_ns() - stamp[-1]) < _TIMESTAMP_RESOLUTION_NS
        self._verified_stamp = None if is_recent else stamp

    def create_error(self) -> MemplanError:
        return MemplanError(
            "the file was overwritten after it was loaded: load it again. To replace a file that "
            "is in use, write the new one under another name and rename it",
            self.path,
        )

    def guard_function[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Wraps a function that reads the mapping, so that it raises if the content changes."""

        def call_verified(*arguments: Any) -> Result:
            self.verify()
            try:
                return function(*arguments)
            finally:
                self.verify()

        return call_verified


def read_stamp(descriptor: int) -> _Stamp:
    """Returns the size, mtime and ctime. The ctime is included because `cp -p` sets the mtime."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


_mappings: dict[int, weakref.ref[MappedFile]] = {}
"""By file descriptor."""


def map_file(
    path: str, descriptor: int, stamp: _Stamp, is_intact: Callable[[int], bool]
) -> MappedFile:
    """Maps the open file. `is_intact(descriptor)` tests if its content is still that at `stamp`."""
    mapping = MappedFile(descriptor, stamp[0], access=mmap.ACCESS_READ, trackfd=False)
    mapping.path, mapping.descriptor, mapping.has_changed = path, os.dup(descriptor), False
    mapping.address, mapping._is_intact = (
        get_data_address(np.frombuffer(mapping, np.uint8)),
        is_intact,
    )
    mapping.accept_stamp(stamp)
    _mappings[mapping.descriptor] = weakref.ref(mapping)
    weakref.finalize(mapping, _close_descriptor, mapping.descriptor).atexit = False
    return mapping


def _close_descriptor(descriptor: int) -> None:
    del _mappings[descriptor]
    os.close(descriptor)


def find_mapping(array: np.ndarray) -> MappedFile | None:
    """The mapping of which `array` is a view, if any."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


def read_array(array: np.ndarray, alignment: int = ALIGNMENT) -> np.ndarray:
    """A verified private copy of `array` if it is a view of a mapping, and else `array` itself."""
    if (mapping := find_mapping(array)) is None:
        return array
    copy = allocate_aligned_bytes(len(array), alignment)
    is_complete = read_into(copy, mapping.descriptor, get_data_address(array) - mapping.address)
    mapping.verify()
    if not is_complete:
        raise mapping.create_error()
    return copy


def read_into(buffer: np.ndarray, descriptor: int, offset: int) -> bool:
    """Fills `buffer` from `offset` of the file, and returns False if the file ends first.

    It loops because Linux reads at most 2 GiB at a time.
    """
    while len(buffer):
        if not (count := os.preadv(descriptor, [buffer.data], offset)):
            return False
        buffer, offset = buffer[count:], offset + count
    return True


@cache
def install_bus_error_handler() -> None:
    """Installs a SIGBUS handler with `sigaction`. Python's `signal` module defers its handlers."""
    previous_action = SignalAction()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(SignalInfo), ctypes.c_void_p)
    handler = prototype(partial(_handle_bus_error, previous_action))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))  # it stays installed until the exit
    action = SignalAction(handler=ctypes.cast(handler, ctypes.c_void_p), flags=SA_SIGINFO)
    LIBC.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(previous_action))


def _handle_bus_error(previous_action: SignalAction, signal_number: int, info: Any, _: int) -> None:
    """Maps zero pages over a truncated file, or forwards the signal to `previous_action`.

    A fault in a mapping occurs in a kernel or a copy, which hold no lock, so Python code may run.
    """
    is_fault, address = info.contents.code > 0, info.contents.address
    for reference in list(_mappings.values()) if is_fault else ():
        mapping = reference()
        if mapping is not None and 0 <= address - mapping.address < len(mapping):
            mapping.has_changed = True
            if replace_with_zero_pages(mapping.address, len(mapping), mmap.PROT_READ):
                return
    # After the return, the faulting instruction runs again under the previous action.
    LIBC.sigaction(signal_number, ctypes.byref(previous_action), None)
    if not is_fault:
        signal.raise_signal(signal_number)
