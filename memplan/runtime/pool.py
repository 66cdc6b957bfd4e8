"""The native worker threads of an executable. `codegen.thread_pool` emits the code they run."""

import ctypes
import os
import threading
import weakref

import numpy as np

from memplan.codegen import abi
from memplan.codegen.layout import allocate_aligned_bytes
from memplan.libc import LIBC
from memplan.runtime.slots import get_data_address


class Pool:
    """A thread pool that serves one call at a time.

    A call that finds the pool busy runs on its own thread, with the same result.
    """

    def __init__(self, threads: int, worker: int, code: object) -> None:
        """Starts `threads - 1` workers at the address `worker`, whose memory `code` owns."""
        self.process = os.getpid()
        self.lock = threading.Lock()
        records = allocate_aligned_bytes(threads * abi.POOL_RECORD_BYTES, abi.POOL_RECORD_BYTES)
        records.fill(0)
        records[: abi.WORD_BYTES].view(np.int64)[0] = threads
        self.address = get_data_address(records)
        self.context = ctypes.c_size_t.from_buffer(records.data, abi.POOL_CONTEXT_OFFSET)
        started = [
            (handle, record)
            for record in records.reshape(threads, -1)[1:]
            if (handle := _start_worker(worker, get_data_address(record)))
        ]
        # Python frees objects at exit, while the workers may still be spinning, so hold a
        # reference.
        ctypes.pythonapi.Py_IncRef(keepalive := ctypes.py_object((code, records)))
        stop = weakref.finalize(self, _stop_workers, self.process, started, keepalive)
        stop.atexit = False  # another thread may still be in a call


def _start_worker(worker: int, record: int) -> ctypes.c_void_p | None:
    """Returns the thread's handle, or None if it cannot start. The caller then does its work."""
    handle, pointer = ctypes.c_void_p(), ctypes.c_void_p
    LIBC.pthread_mutex_init(pointer(record + abi.MUTEX_OFFSET), None)
    LIBC.pthread_cond_init(pointer(record + abi.CONDITION_OFFSET), None)
    failed = LIBC.pthread_create(ctypes.byref(handle), None, pointer(worker), pointer(record))
    return None if failed else handle


def _stop_workers(
    process: int, started: list[tuple[ctypes.c_void_p, np.ndarray]], keepalive: object
) -> None:
    """Signals and joins the `started` workers, and releases the reference to `keepalive`."""
    for handle, record in started if os.getpid() == process else ():  # a fork has no workers
        offsets = abi.MUTEX_OFFSET, abi.CONDITION_OFFSET
        mutex, condition = (
            ctypes.c_void_p(get_data_address(record) + offset) for offset in offsets
        )
        LIBC.pthread_mutex_lock(mutex)
        record.view(np.int64)[0] = abi.STOP_TICKET
        LIBC.pthread_cond_signal(condition)
        LIBC.pthread_mutex_unlock(mutex)
        LIBC.pthread_join(handle, None)
    ctypes.pythonapi.Py_DecRef(keepalive)
