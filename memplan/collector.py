"""Pauses Python's cycle collector during passes whose work is linear."""

import gc
from collections.abc import Generator
from contextlib import contextmanager
from threading import Lock

_lock = Lock()
_pause_count = 0  # shared by all threads, since the collector is process-wide
_was_enabled = False


@contextmanager
def pause_garbage_collector() -> Generator[None]:
    """Disables the cyclic garbage collector until the last such block, in any thread, has exited.

    Each full collection traverses the whole IR and frees nothing, which costs a third of a pass's
    time.
    """
    global _pause_count, _was_enabled
    with _lock:
        if _pause_count == 0:
            _was_enabled = gc.isenabled()
            gc.disable()
        _pause_count += 1
    try:
        yield
    finally:
        with _lock:
            _pause_count -= 1
            if _pause_count == 0 and _was_enabled:
                gc.enable()
