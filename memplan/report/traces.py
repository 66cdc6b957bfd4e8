"""Converts a packed trace to a `Plan`, so that it can be reported."""

from pathlib import Path

from memplan.errors import MemplanError
from memplan.packing.check import validate_input
from memplan.packing.problem import Problem
from memplan.packing.trace import read_trace
from memplan.plan import HOST_SPACE, Arena, Plan, PlannedBuffer
from memplan.report.figures import compute_live_bytes


def read_trace_as_plan(path: Path) -> Plan:
    """Returns the plan of the CSV trace at `path`, in which every buffer must have an offset."""
    trace = read_trace(path)
    with trace.locate_errors():
        validate_input(trace.buffers, 0, None)
    buffers, height = [], 0
    for index, (size, lower, upper, alignment, gaps, offset) in enumerate(trace.buffers):
        name, location = trace.get_id(index), trace.format_location(index)
        if offset is None:
            raise MemplanError(f"{name!r} has no offset: run `memplan pack` on this file", location)
        buffers.append(
            PlannedBuffer(
                name, "", size, offset, lower, upper, location, HOST_SPACE, alignment, gaps
            )
        )
        height = max(height, offset + size if size else 0)
    live = compute_live_bytes(buffers)
    arena = Arena(
        HOST_SPACE,
        bytes=height,
        lower_bound_bytes=Problem.from_buffers(trace.buffers, 0)[0].compute_top_lower_bound(),
        bytes_without_reuse=sum(buffer.size for buffer in trace.buffers),
        peak_step=max(live, key=live.__getitem__, default=None),
    )
    return Plan(path.stem, (arena,), tuple(buffers))
