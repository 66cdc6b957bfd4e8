"""Polls for signals inside a kernel that may run for longer than the poll interval.

Each loop polls once in as many iterations as fill the interval. A kernel of static size that is
shorter than the interval gets no such code.
"""

from collections.abc import Callable, Collection, Sequence
from math import ceil, log2, prod

from memplan.analysis.nests.expressions import compute_expression_cost, walk
from memplan.codegen.interrupts import INTERRUPTED, POLL_INTERVAL_LOG2, emit_poll
from memplan.codegen.kernels.evaluate import KernelContext
from memplan.codegen.kernels.kernel import Kernel, Load
from memplan.codegen.kernels.loops import Body, IndexArithmetic
from memplan.codegen.values import I1, Index, Value, call_intrinsic, get_index_type
from memplan.target import Target

_LIBRARY_CALL_COST = 16
_MAX_UNPOLLED_TRIPS = 16
"""Nested loops with at most this many iterations in all leave polling to the loops inside them."""


def estimate_cycles(kernel: Kernel, target: Target) -> int | None:
    """Returns the estimated cycles of all of `kernel`, or None if an extent is dynamic."""
    if not all(isinstance(extent, int) for extent in kernel.extents):
        return None
    return ceil(kernel.static_iterations * _estimate_iteration_cycles(kernel, target))


def _estimate_iteration_cycles(kernel: Kernel, target: Target) -> float:
    """Returns a high estimate for one iteration, since a body that calls libm gains nothing from
    vector lanes.
    """
    cost = 1 + compute_expression_cost(*kernel.steps)
    return cost / target.vector_bytes if kernel.factors and cost < _LIBRARY_CALL_COST else cost / 2


class Poller:
    """Emits the polls for signals in one kernel's loops."""

    def __init__(
        self, context: KernelContext, kernel: Kernel, load_context: Callable[[], Value]
    ) -> None:
        """`load_context` loads the address of the call's context."""
        self._context, self._kernel, self._load_context = context, kernel, load_context
        self._builder, self._plan = context.builder, context.plan
        self._arithmetic = IndexArithmetic(context.builder, get_index_type(context.target))
        self._cycles = _estimate_iteration_cycles(kernel, context.target)
        self._unpolled_trips = 1
        self._extent_bits = {
            loop: self._count_bits(context.arguments[extent.position])
            for loop, extent in enumerate(kernel.extents)
            if not isinstance(extent, int)
        }

    def poll(self) -> None:
        self._context.fail_if(emit_poll(self._builder, self._load_context()), INTERRUPTED)

    def poll_at_entry(self) -> None:
        """Emits a poll if a kernel of dynamic size is long. Its caller counts it as short, and its
        loops may not poll.
        """
        if self._extent_bits:
            period = self._compute_period((), range(len(self._kernel.extents)))
            self._poll_if(
                self._builder.icmp_signed("==", period, self._arithmetic.materialize_index(1))
            )

    def emit_loop(
        self,
        loop: int,
        outer_loops: Collection[int],
        max_trips: int | None,
        bounds: tuple[Index, Index],
        carried: Sequence[Value],
        body: Body,
    ) -> list[Value]:
        """Like `IndexArithmetic.emit_loop`, over the tiles of `loop` within `bounds`, with polls
        where needed.
        """
        arithmetic, builder = self._arithmetic, self._builder
        fixed_loops = {*outer_loops, loop}
        inner_loops = [n for n in range(len(self._kernel.extents)) if n not in fixed_loops]
        is_innermost = set(inner_loops) <= set(self._plan.unrolled)
        if max_trips is not None and max_trips * self._unpolled_trips <= _MAX_UNPOLLED_TRIPS:
            previous_trips = self._unpolled_trips
            self._unpolled_trips *= max(1, max_trips)
            results = arithmetic.emit_loop(*bounds, 1, carried, body)
            self._unpolled_trips = previous_trips
            return results
        if is_innermost and self._is_bounded_by_memory(loop):
            return arithmetic.emit_loop(*bounds, 1, carried, body)
        period = self._compute_period(fixed_loops, inner_loops)
        if isinstance(period, int) and max_trips is not None and max_trips <= period:
            return arithmetic.emit_loop(*bounds, 1, carried, body)
        mask = arithmetic.materialize_index(arithmetic.subtract(period, 1))

        def run_iteration(induction_variable: Value, values: list[Value]) -> list[Value]:
            self._poll_if(builder.icmp_signed("==", builder.and_(induction_variable, mask), mask))
            return body(induction_variable, values)

        def run_strip(start: Value, values: list[Value]) -> list[Value]:
            stop = arithmetic.add(start, period)
            is_followed = builder.icmp_signed(
                "<", stop, end := arithmetic.materialize_index(bounds[1])
            )
            stop = builder.select(is_followed, stop, end)
            values = arithmetic.emit_loop(start, stop, 1, values, body, is_entered=True)
            self._poll_if(is_followed)
            return values

        # The innermost loop is strip-mined, so that its iterations gain no instruction.
        if is_innermost and isinstance(period, int):
            return arithmetic.emit_loop(*bounds, period, carried, run_strip)
        return arithmetic.emit_loop(*bounds, 1, carried, run_iteration)

    def _poll_if(self, condition: Value) -> None:
        with self._builder.if_then(condition, likely=False):
            self.poll()

    def _is_bounded_by_memory(self, loop: int) -> bool:
        """Whether `loop` is one pass over a row in memory, at the speed of that memory.

        Such a row is usually short, and then strip-mining it would cost several percent.
        """
        kernel = self._kernel
        is_tile_reduction = bool(self._plan.rows) and loop in kernel.reductions
        is_cheap_row = (
            len(kernel.extents) > 1 and compute_expression_cost(*kernel.steps) < _LIBRARY_CALL_COST
        )
        loads = (node for node in walk(*kernel.steps) if isinstance(node, Load))
        # A dynamic stride may be zero, and a remainder repeats its addresses.
        is_advancing = any(term == loop for load in loads for term, _ in load.address.fixed.terms)
        return (is_tile_reduction or is_cheap_row) and is_advancing

    def _compute_period(self, fixed_loops: Collection[int], inner_loops: Sequence[int]) -> Index:
        """Returns the number of tiles between two polls, which is a power of two."""
        arithmetic, extents = self._arithmetic, self._kernel.extents
        iteration_count = prod(self._plan.tiles.get(loop, 1) for loop in fixed_loops)
        iteration_count *= prod(max(1, n) for i in inner_loops if isinstance(n := extents[i], int))
        exponent: Index = POLL_INTERVAL_LOG2 - ceil(log2(max(1, iteration_count * self._cycles)))
        for loop in inner_loops:
            exponent = arithmetic.subtract(exponent, self._extent_bits.get(loop, 0))
        exponent = arithmetic.emit_max(exponent, 0)
        if isinstance(exponent, int):
            return 1 << exponent
        return self._builder.shl(arithmetic.materialize_index(1), exponent)

    def _count_bits(self, extent: Value) -> Index:
        leading_zeros = call_intrinsic(self._builder, "ctlz", [extent, I1(0)])
        return self._arithmetic.subtract(extent.type.width, leading_zeros)
