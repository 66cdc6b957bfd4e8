"""Privatizes a buffer in a parallel loop: each iteration gets a slice of one hoisted allocation."""

from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import IndexType
from xdsl.ir import Operation

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.upper_bounds import compute_constant_upper_bound, compute_upper_bound
from memplan.interfaces.behaviour import behaviour_of
from memplan.interfaces.control_flow import Control, is_control
from memplan.passes.planning import placing
from memplan.passes.planning.requests import Request, round_up

MAX_PRIVATIZED_BYTES = 64 << 20
"""The limit on the hoisted allocation. Few iterations run at once, so a larger one wastes memory.
"""


@dataclass(frozen=True)
class IterationSpace:
    """The linearized iteration space of a parallel loop."""

    loop: Operation
    count: Size
    """An upper bound on the iteration count, in terms of the function's arguments."""
    linear_index: Size
    """The index of the current iteration."""


def compute_iteration_space(loop: Operation, sizes: Sizes) -> IterationSpace | None:
    """Returns the iteration space of the parallel `loop`, or None if its size is unknown on
    function entry.
    """
    if core := behaviour_of(loop).core:
        return IterationSpace(loop, Size.from_value(core[1]), sizes.infer_value(core[0]))
    if not is_control(loop, Control.PARALLEL_LOOP):
        return None
    count, linear_index = Size.from_value(1), Size.from_value(0)
    for induction_variable in (
        arg for arg in loop.regions[0].block.args if arg.type == IndexType()
    ):
        value = sizes.infer_value(induction_variable)
        if value.constant is not None:
            continue
        if value.atom is None or value.atom.span is None:
            return None
        first, last = value.atom.span
        step = (
            sizes.infer_value(loop.step[induction_variable.index])
            if isinstance(loop, scf.ParallelOp)
            else 1
        )
        step = Size.from_value(Size.from_value(step).constant or 1)
        trip_count = sizes.algebra.floor_divide(last - first, step) + 1
        bound = compute_constant_upper_bound(trip_count, sizes)
        if (
            max_trip_count := compute_upper_bound(trip_count, sizes)
            if bound is None
            else Size.from_value(bound)
        ) is None:
            return None
        max_trip_count = placing.clamp_to_zero(max_trip_count, sizes)
        count, linear_index = (
            count * max_trip_count,
            linear_index * max_trip_count + sizes.algebra.floor_divide(value - first, step),
        )
    return IterationSpace(loop, count, linear_index)


def privatize_allocation(request: Request, iterations: IterationSpace, sizes: Sizes) -> None:
    """Replaces the allocation of `request` with a per-iteration view of a buffer allocated before
    the loop.
    """
    assert request.size is not None
    stride = round_up(placing.clamp_to_zero(request.size, sizes), request.alignment, sizes)
    before_loop = placing.create_writer_before(iterations.loop, sizes)
    shared_buffer = placing.allocate_bytes(request, stride * iterations.count, before_loop)
    byte_offset = placing.create_writer_before(request.op, sizes).write(
        stride * iterations.linear_index
    )
    placing.replace_by_view(request, shared_buffer, byte_offset)
