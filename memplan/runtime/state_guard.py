"""Serializes access to an executable's state, and rejects calls after an incomplete update."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from memplan.errors import MemplanError
from memplan.runtime.program import Instance


class StateGuard:
    """Locks the state of `instance`, and detects an operation on it that did not complete.

    A flag is set before each operation and cleared after it, so no exception handler is needed.
    That also covers a second KeyboardInterrupt, and `os.fork` while another thread is in a call.
    """

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._lock = threading.RLock()
        self._active_thread: int | None = None
        self._is_call_incomplete = self._is_reset_incomplete = False
        _guards.add(self)

    def run_exclusively[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `function` under the lock. Raises on an invalid state or a reentrant call."""
        with self._lock:
            if self._active_thread is not None:
                raise _create_reentry_error()
            if self._is_reset_incomplete or (
                self._is_call_incomplete and self._instance.has_written_state()
            ):
                raise MemplanError(
                    "the state is invalid, since an earlier call failed or was interrupted after "
                    "it began to update it: call reset()"
                )
            try:
                self._active_thread, self._is_call_incomplete = threading.get_ident(), False
                self._instance.start_tracking_writes()
                self._is_call_incomplete = True
                result = function(*arguments)
                self._is_call_incomplete = False
                return result
            finally:
                self._active_thread = None

    def reset(self) -> None:
        with self._lock:
            if self._active_thread is not None:
                raise _create_reentry_error()
            self._is_reset_incomplete = True
            self._instance.reset()
            self._is_call_incomplete = self._is_reset_incomplete = False

    def release_after_fork(self) -> None:
        """Resets the lock in a child process, where only the thread that forked exists."""
        if self._active_thread != threading.get_ident():
            self._lock, self._active_thread = threading.RLock(), None


def _create_reentry_error() -> MemplanError:
    return MemplanError(
        "an executable with state cannot be used from an external or a signal handler during its "
        "own call: use it after the call, or use a fork() made before the call"
    )


_guards = weakref.WeakSet[StateGuard]()


def _release_guards() -> None:
    for guard in _guards:
        guard.release_after_fork()


if os.name == "posix":
    os.register_at_fork(after_in_child=_release_guards)
