"""Assigns the taps of a transposed convolution to the phases of its stride, along one axis.

Tap `k` lies at `k * dilation + offset` in the window. The remainder of that by the stride is its
phase. The quotient is its step: the distance of the input element that it reads.
"""

from dataclasses import dataclass, replace
from math import gcd

_MAX_UNMERGED_STRIDE = 3
"""Up to it, selecting among single phases is faster than concatenating groups of them."""


@dataclass(frozen=True)
class PhaseGroup:
    """Consecutive phases with equal steps, which one contraction computes.

    Term `j` of phase `first_phase + i` has the tap `first_tap + i + j * tap_stride` and the step
    `first_step + j * step_stride`. `tap_count` is 0 for phases that no tap belongs to.
    """

    first_phase: int
    phase_count: int
    first_tap: int
    tap_count: int
    tap_stride: int
    first_step: int
    step_stride: int


def group_phases(tap_count: int, stride: int, dilation: int, offset: int) -> list[PhaseGroup]:
    """Returns groups that cover all `stride` phases, in ascending order."""
    tap_stride, step_stride = stride // gcd(stride, dilation), dilation // gcd(stride, dilation)
    first_taps = {
        (tap * dilation + offset) % stride: tap for tap in range(min(tap_count, tap_stride))
    }
    is_uniform = dilation == 1 and offset == 0 and tap_count % stride == 0
    merges_phases = is_uniform or stride > _MAX_UNMERGED_STRIDE
    groups: list[PhaseGroup] = []
    for phase in range(stride):
        taps = range(first_taps.get(phase, tap_count), tap_count, tap_stride)
        step = (taps.start * dilation + offset) // stride
        last = groups[-1] if groups else None
        is_adjacent = last and last.first_step == step and dilation == 1
        if merges_phases and last and last.tap_count == len(taps) and (is_adjacent or not taps):
            groups[-1] = replace(last, phase_count=last.phase_count + 1)
        else:
            groups.append(
                PhaseGroup(phase, 1, taps.start, len(taps), tap_stride, step, step_stride)
            )
    return groups
