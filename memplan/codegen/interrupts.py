"""Polls for signals between kernels, in loops and in recursion, so that Ctrl-C stops a call.

`kernels.polling` does so inside a long kernel.
"""

from collections.abc import Generator
from contextlib import contextmanager

from memplan.codegen import abi
from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.python_calls import POLL, POLL_CONVENTION
from memplan.codegen.values import I1, I64, POINTER, Builder, Value, declare_function

POLL_INTERVAL_LOG2 = 23
POLL_INTERVAL_CYCLES = 1 << POLL_INTERVAL_LOG2
"""The estimated work between two polls. A poll takes some 30 cycles."""
UNKNOWN_CYCLES = POLL_INTERVAL_CYCLES // 32
"""Assumed for a copy, and for a kernel of dynamic size, which polls by itself if it is long."""
EXTERNAL_CYCLES = POLL_INTERVAL_CYCLES // 2
"""Assumed for a C external, which may take any time."""

INTERRUPTED = "the call was interrupted"


def emit_poll(builder: Builder, context: Value) -> Value:
    """Emits a poll for signals, and returns a value that is true if the call must abort."""
    function = declare_function(builder.module, POLL, I1, [POINTER])
    function.calling_convention = POLL_CONVENTION
    return builder.call(function, [context])


class CycleCounter:
    """Counts one function's estimated cycles since the last poll.

    Straight-line code is summed at compile time. The count stays in a register, and passes through
    `abi.CYCLE_COUNT` at a call and at a return.
    """

    def __init__(self, emitter: LLVMEmitter) -> None:
        self._emitter, self._pending_cycles = emitter, 0
        self._variable = emitter.allocate_stack(I64, 1)
        self._context_word = emitter.emit_word_address(emitter.context, abi.CYCLE_COUNT)
        self._copy_count(self._context_word, self._variable)

    def add_cycles(self, cycles: int) -> None:
        self._pending_cycles += cycles
        if self._pending_cycles >= POLL_INTERVAL_CYCLES:
            self.flush_cycles()

    def flush_cycles(self, cycles: int = 0) -> None:
        """Adds `cycles` and the pending cycles at run time, and polls if the interval is over."""
        cycles, self._pending_cycles = cycles + self._pending_cycles, 0
        if not cycles:
            return
        emitter, builder = self._emitter, self._emitter.builder
        increment = I64(min(cycles, POLL_INTERVAL_CYCLES))
        count = builder.add(builder.load(self._variable, typ=I64), increment)
        builder.store(count, self._variable)
        with builder.if_then(builder.icmp_signed(">=", count, I64(POLL_INTERVAL_CYCLES)), False):
            builder.store(I64(0), self._variable)
            status = emitter.register_failure(abi.Failure((INTERRUPTED,), None))
            emitter.emit_return_unless(
                builder.not_(emit_poll(builder, emitter.context)), lambda: status
            )

    def discard_cycles(self) -> None:
        """Drops the pending cycles at an entry point's return, where Python handles signals."""
        self._pending_cycles = 0

    def store_count(self) -> None:
        """Passes the count to a callee, or back to the caller."""
        self.flush_cycles()
        self._copy_count(self._variable, self._context_word)

    @contextmanager
    def share_count(self) -> Generator[None]:
        """Stores the count before, and reloads it after, the call of a function that
        continues it.
        """
        self.store_count()
        yield
        self._copy_count(self._context_word, self._variable)

    def _copy_count(self, source: Value, target: Value) -> None:
        self._emitter.builder.store(self._emitter.builder.load(source, typ=I64), target)
