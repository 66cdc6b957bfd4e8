"""Loads native code into this process, with its own state, and calls it."""

import copy
import ctypes
import mmap
import os
import threading
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from memplan.codegen import abi
from memplan.codegen.abi import Block, Failure, Image, Site
from memplan.codegen.layout import ensure_aligned
from memplan.errors import MemplanError
from memplan.libc import LIBC, get_float_mode
from memplan.runtime.externals import Externals
from memplan.runtime.host import Processor
from memplan.runtime.mapped_file import find_mapping, install_bus_error_handler, read_array
from memplan.runtime.pool import Pool
from memplan.runtime.signature import FunctionType
from memplan.runtime.slots import extract_exception, get_data_address
from memplan.runtime.state import Pieces, State

# ctypes releases the GIL for the call.
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
_CONTEXT_BYTES = abi.PYTHON_CONTEXT_WORDS * abi.WORD_BYTES
# The stack that remains below the deepest call, for a kernel, libc or a Python external.
_STACK_RESERVE_BYTES = 96 << 10
_MAX_STACK_BYTES = 1 << 30

_MIN_SHARED_WEIGHT_BYTES = 1 << 20
"""Smaller weights are copied, since checking the file would add much to so short a call."""
_MAX_COMPARED_STATE_BYTES = 1 << 18
"""Code of version 3 sets no flag when it writes state, so a copy tells whether it has."""

_this_thread = threading.local()
_main_thread = ctypes.c_size_t(threading.main_thread().ident or 0)
if os.name == "posix":
    os.register_at_fork(
        after_in_child=lambda: setattr(_main_thread, "value", threading.get_ident())
    )


@dataclass(frozen=True)
class NativeCode:
    """The machine code, weights and initial state that the entry points of a program share."""

    processor: Processor
    image: Image
    failures: tuple[Failure, ...]
    sites: tuple[Site, ...]
    externals: tuple[FunctionType, ...]
    c_externals: tuple[str, ...]
    """The names of the externals that are called as C functions. The others follow `abi`."""
    nests_calls: bool
    weights: Block
    state: Block
    writes_state: bool | None = None
    """None in a compiled file of version 3."""

    @property
    def is_version_3(self) -> bool:
        return self.writes_state is None

    def load(self, threads: int, externals: Mapping[str, Any]) -> Library:
        return Library(self, threads, externals)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies the mapped arrays now, since the file may change before the pickler reads them."""
        copies = {
            "image": replace(self.image, code=read_array(self.image.code)),
            "weights": replace(self.weights, pieces=_read_pieces(self.weights)),
            "state": replace(self.state, pieces=_read_pieces(self.state)),
        }
        return NativeCode, tuple((vars(self) | copies).values())


def _read_pieces(block: Block) -> Pieces:
    return tuple((offset, read_array(piece)) for offset, piece in block.pieces)


class Library:
    """A loaded instance of `code`: its executable mapping, weights, state and thread pool."""

    def __init__(self, code: NativeCode, threads: int, externals: Mapping[str, Any]) -> None:
        code.processor.check_host_support(code.image.code.data)
        self.code, self._threads = code, threads
        self._externals = Externals(code.externals, code.c_externals, externals)
        self._is_version_3 = code.is_version_3
        self._image = map_image(code.image, self._externals.get_addresses(code.image.imports))
        self._threaded = threads > 1 and abi.WORKER in code.image.symbols
        self._pools: dict[tuple[int, int], Pool] = {}
        """At most one pool, keyed by process ID and floating-point mode. `fork()` copies share it.
        """
        ((_, weights),) = code.weights.pieces
        alignment = code.weights.alignment
        if len(weights) < _MIN_SHARED_WEIGHT_BYTES or get_data_address(weights) % alignment:
            weights = ensure_aligned(read_array(weights, alignment), alignment)
        self._weights, self.mapping = weights, find_mapping(weights)
        if self.mapping is not None:
            install_bus_error_handler()
        self._allocate_state()
        self.reset()

    def _allocate_state(self) -> None:
        """Allocates a zeroed state, and builds the context words that refer to it."""
        self._state = State(self.code.state.size, self.code.state.alignment)
        self._state_flag, self._previous_state = ctypes.c_uint8(), None
        self._context = [0] * abi.PYTHON_CONTEXT_WORDS
        self._context[abi.STATE_FLAG] = ctypes.addressof(self._state_flag)
        self._context[abi.MAIN_THREAD] = ctypes.addressof(_main_thread)
        self._context[abi.DISPATCHER] = id(self._externals)
        self._context[abi.WEIGHTS] = get_data_address(self._weights)
        self._context[abi.STATE] = get_data_address(self._state.bytes)

    @property
    def may_write_state(self) -> bool:
        return self.code.state.size > 0 if self._is_version_3 else bool(self.code.writes_state)

    def start_tracking_writes(self) -> None:
        self._state_flag.value = 0
        if self._is_version_3 and self.code.state.size <= _MAX_COMPARED_STATE_BYTES:
            self._previous_state = self._state.bytes.tobytes()

    def has_written_state(self) -> bool:
        return bool(self._state_flag.value) and (
            self._previous_state is None or self._previous_state != self._state.bytes.tobytes()
        )

    def reset(self) -> None:
        self.restore(_read_pieces(self.code.state))

    def create_snapshot(self) -> Pieces:
        return tuple((offset, piece.copy()) for offset, piece in self._state.find_nonzero_pieces())

    def restore(self, snapshot: Pieces) -> None:
        self._state.assign(snapshot)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._allocate_state()
        other.restore(self._state.find_nonzero_pieces())
        return other

    def _get_symbol_address(self, symbol: str) -> int:
        return get_data_address(self._image) + self.code.image.symbols[symbol]

    def load_function(self, symbol: str) -> Any:
        return _FUNCTION(self._get_symbol_address(symbol))

    def create_frame(self, slots: Sequence[int]) -> array[int]:
        """Returns a call frame: the context words, followed by `slots`."""
        return array("q", [*self._context, *slots])

    def call(self, function: Any, frame: array[int]) -> None:
        """Calls the native `function` with `frame`, and raises its run-time error, if any.

        The caller must free the blocks of `frame[abi.HEAP]`, also after an exception.
        """
        if self.code.nests_calls:
            frame[abi.STACK_LIMIT] = _get_stack_limit()
        if self._is_version_3:
            self._state_flag.value = 1
        context = frame.buffer_info()[0]
        try:
            if self._threaded and (pool := self._ensure_pool()).lock.acquire(blocking=False):
                try:
                    frame[abi.POOL], pool.context.value = pool.address, context
                    status = function(context, context + _CONTEXT_BYTES)
                finally:
                    pool.lock.release()
            else:
                status = function(context, context + _CONTEXT_BYTES)
        finally:
            if frame[abi.EXCEPTION]:
                raise extract_exception(frame[abi.EXCEPTION])
        if status:
            raise self.code.failures[status - 1].create_error(
                frame[abi.FAILURE_VALUES : abi.CONTEXT_WORDS]
            )

    def _ensure_pool(self) -> Pool:
        """Returns the thread pool, which is created on first use and again in a forked child.

        Workers of version 3 keep the floating-point mode that they inherit when they start, so a
        caller in another mode gets a new pool.
        """
        key = os.getpid(), self._is_version_3 and get_float_mode()
        if (pool := self._pools.get(key)) is None:
            pool = Pool(self._threads, self._get_symbol_address(abi.WORKER), self._image)
            self._pools.clear()
            self._pools[key] = pool
        return pool


def map_image(image: Image, externals: Mapping[str, int]) -> np.ndarray:
    """Copies `image` to new pages, applies its relocations, and makes them executable.

    `externals` maps imported symbols to addresses. Other imports are resolved in the C library.
    """
    size = len(image.code)
    code = np.frombuffer(mmap.mmap(-1, size + abi.WORD_BYTES, mmap.MAP_PRIVATE), np.uint8)
    code[:size], base = read_array(image.code), get_data_address(code)
    for offset in image.rebased:
        ctypes.c_uint64.from_address(base + offset).value += base
    for name, offset in image.imports.items():
        if not (function := externals.get(name) or getattr(LIBC, name, None)):
            raise MemplanError(f"the code calls {name}, which this machine's C library lacks")
        ctypes.c_void_p.from_address(base + offset).value = ctypes.cast(
            function, ctypes.c_void_p
        ).value
    address_range = ctypes.c_void_p(base), ctypes.c_size_t(len(code))
    if LIBC.mprotect(*address_range, mmap.PROT_READ | mmap.PROT_EXEC):
        raise MemplanError("this system does not let a process make its own memory executable")
    return code


def _get_stack_limit() -> int:
    """Returns the lowest stack address that native code may use on this thread."""
    if not hasattr(_this_thread, "limit"):
        attributes = (ctypes.c_int64 * 32)()
        low, size = ctypes.c_size_t(), ctypes.c_size_t()
        LIBC.pthread_getattr_np(ctypes.c_void_p(threading.get_ident()), attributes)
        LIBC.pthread_attr_getstack(attributes, ctypes.byref(low), ctypes.byref(size))
        LIBC.pthread_attr_destroy(attributes)
        _this_thread.limit = low.value + max(_STACK_RESERVE_BYTES, size.value - _MAX_STACK_BYTES)
    return _this_thread.limit
