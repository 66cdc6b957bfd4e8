"""The calling convention and data layouts of generated code. It imports neither xDSL nor LLVM, so
that a compiled file runs without them.

Every function is `i32 (ptr context, ptr slots)`, and both point to arrays of 64-bit words. The
slots hold the arguments, followed by the results. A scalar takes one slot, and a memref takes its
pointer, offset, capacity, sizes and strides, as in `values.MemRefDescriptor`. The function returns
0, or one more than the index of a `Failure`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from memplan.errors import MemplanError

WORD_BYTES = 8

WEIGHTS = 0
"""The address of the constants."""
STATE = 1
"""The address of the globals that the program may write."""
HEAP = 2
"""The head of the linked list of blocks from `malloc`. A block starts with the address of the
previous block and its own end address. The caller frees the remaining blocks, so that a failed call
leaks nothing.
"""
STACK_LIMIT = 3
"""A callee fails if the stack pointer is below this address."""
POOL = 4
"""The address of a thread pool, or 0."""
OBSERVER = 5
"""0, or a function `void (site, repeats)` that is called after each kernel with the index of its
`Site`, and before it with `KERNEL_STARTS`.
"""
FAILURE_VALUES = 6
"""The first of the words that hold the run-time values in a failure's message."""
CONTEXT_WORDS = FAILURE_VALUES + 5

# Only code that runs inside Python uses the following words, since version 4 of the compiled file.
STATE_FLAG = CONTEXT_WORDS
"""The address of a byte that is set to 1 before each write to the state."""
MAIN_THREAD = CONTEXT_WORDS + 1
"""The address of the `pthread_t` of the thread that runs Python's signal handlers."""
DISPATCHER = CONTEXT_WORDS + 2
"""A Python callable `(name, context, slots)` that runs a Python external."""
EXCEPTION = CONTEXT_WORDS + 3
"""0, or an owned reference to the exception that an external or a signal handler raised."""
CYCLE_COUNT = CONTEXT_WORDS + 4
"""The estimated cycles since the last poll for signals."""
SIGNAL_DEADLINE = CONTEXT_WORDS + 5
"""0, or the monotonic time in nanoseconds from which a poll runs the signal handlers."""
PYTHON_CONTEXT_WORDS = CONTEXT_WORDS + 6

POINTER_SLOT, OFFSET_SLOT, CAPACITY_SLOT, SIZES_SLOT = range(4)

KERNEL_STARTS = -1

STACK_OVERFLOW_MESSAGE = (
    "the calls nest too deeply for the stack: is there a recursion without end?"
)

WORKER = "memplan.worker"
POOL_RECORD_BYTES = 512
"""A thread pool is an array of records: one for the caller and one for each worker."""
CLAIM_OFFSET, OUTCOME_OFFSET, MUTEX_OFFSET, CONDITION_OFFSET = 128, 256, 384, 448
"""The first two are 128 bytes apart, since a processor may fetch cache lines in pairs."""
POOL_CONTEXT_OFFSET = WORD_BYTES
"""In the caller's record: the address of the context of the call that the pool serves."""
STOP_TICKET = 3
"""A worker exits when the first word of its record has this value."""


def count_slots(rank: int | None) -> int:
    """Returns the slot count of a memref of `rank`, or of a scalar if `rank` is None."""
    return 1 if rank is None else SIZES_SLOT + 2 * rank


def supports_row_major(strides: Sequence[int | None] | None) -> bool:
    """Returns whether the static `strides` (None for the default layout) admit any row-
    major array.
    """
    return not strides or (strides[-1] in (None, 1) and all(s is None for s in strides[:-1]))


def mangle_external_name(name: str) -> str:
    """Returns a symbol for the external `name` that cannot collide with a C library function."""
    return f"memplan.external.{name.encode().hex()}"


@dataclass(frozen=True)
class Failure:
    """A run-time check that can fail: its message template and its source location."""

    parts: tuple[str | None, ...]
    """The fragments of the message, with None for each value that is known only at run time."""
    place: str | None

    def create_error(self, values: Sequence[object]) -> MemplanError:
        """Returns the error whose message has `values` substituted for the None fragments."""
        remaining_values = iter(values)
        fragments = (
            str(next(remaining_values)) if fragment is None else fragment for fragment in self.parts
        )
        return MemplanError("".join(fragments), self.place)


@dataclass(frozen=True)
class Site:
    """The call site of a kernel, as the profiler reports it."""

    name: str
    layer: str | None
    place: str | None
    multiply_adds: int
    """The count for one repeat. A call performs `repeats` times as many."""


@dataclass(frozen=True)
class Image:
    """Linked code and constants, loadable at any page-aligned address. All integers are offsets in
    `code`.
    """

    code: np.ndarray
    symbols: dict[str, int]
    imports: dict[str, int]
    """For each imported function, the word that the loader sets to its address."""
    rebased: tuple[int, ...]
    """The words to which the loader adds the image's base address."""


@dataclass(frozen=True)
class Member:
    """The offset, element type and shape of one array in a `Block`."""

    offset: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """A contiguous block of arrays: the weights, or the initial values of the state."""

    size: int
    alignment: int
    members: dict[str, Member]
    pieces: tuple[tuple[int, np.ndarray], ...]
    """Pairs of an offset and the bytes stored there. All other bytes are zero."""
