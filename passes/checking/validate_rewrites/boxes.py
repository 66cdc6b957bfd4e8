"""Set operations on boxes: Cartesian products of strided index ranges."""

from collections.abc import Iterator, Sequence
from math import lcm, prod

from memplan.passes.checking.validate_rewrites.forms import AffineForm, compute_bounds

Range = tuple[int, int, int]
"""The first index, the last index (inclusive) and the step. A range is never empty."""

Box = tuple[Range, ...]
Shift = tuple[int, ...]


def compute_bounding_box(forms: Sequence[AffineForm], extents: Sequence[int]) -> Box:
    """Returns a box that contains every element that `forms` index, for loops of `extents`."""
    return tuple(
        [
            (*compute_bounds(f, extents), abs(f.terms[0][1]) if len(f.terms) == 1 else 1)
            for f in forms
        ]
    )


def count_elements(box: Box) -> int:
    return prod((last - first) // step + 1 for first, last, step in box)


def translate_box(box: Box, shift: Shift) -> Box:
    return tuple(
        [(first + delta, last + delta, step) for (first, last, step), delta in zip(box, shift)]
    )


def intersect_boxes(a: Box, b: Box) -> Box | None:
    """Returns the elements common to `a` and `b`, or None if there are none."""
    common = []
    for (first, last, step), (other_first, other_last, other_step) in zip(a, b):
        low, high = max(first, other_first), min(last, other_last)
        if low > high:
            return None
        if step != 1 or other_step != 1:
            common_step = lcm(step, other_step)
            starts = (low + (first - low) % step + delta for delta in range(0, common_step, step))
            low = next((s for s in starts if s > high or (s - other_first) % other_step == 0), None)
            if low is None or low > high:
                return None
            high, step = high - (high - low) % common_step, common_step
        common.append((low, high, step))
    return tuple(common)


def contains_box(outer: Box, inner: Box) -> bool:
    for (first, last, step), (low, high, stride) in zip(outer, inner):
        if low < first or high > last:
            return False
        if step != 1 and ((low - first) % step or (stride % step and low != high)):
            return False
    return True


def subtract_box(outer: Box, inner: Box) -> Iterator[Box]:
    """Yields disjoint boxes that cover `outer` minus `inner`, which `outer` must contain."""
    for axis, ((first, last, step), (low, high, stride)) in enumerate(zip(outer, inner)):
        remaining = [(first, low - step, step), (high + step, last, step)]
        if stride != step and (count := (high - low) // stride) < stride // step:
            starts = (low + gap * stride for gap in range(count))
            remaining += [(start + step, start + stride - step, step) for start in starts]
        elif stride != step:
            remaining += [
                (low + delta, high - stride + delta, stride) for delta in range(step, stride, step)
            ]
        for axis_range in remaining:
            if axis_range[0] <= axis_range[1]:
                yield (*inner[:axis], axis_range, *outer[axis + 1 :])


def merge_adjacent_boxes(a: Box, b: Box) -> Box | None:
    """Returns the union of `a` and `b` if `b` directly follows `a` along one axis, or else None."""
    differing = [axis for axis in range(len(a)) if a[axis] != b[axis]]
    if len(differing) != 1:
        return None
    (first, last, step), (low, high, stride) = a[axis := differing[0]], b[axis]
    if step != stride or low != last + step:
        return None
    return (*a[:axis], (first, high, step), *a[axis + 1 :])


def format_box(box: Box) -> str:
    """Formats `box` in Python's slice notation."""

    def format_range(first: int, last: int, step: int) -> str:
        return f"{first}" if first == last else f"{first}:{last + 1}" + f":{step}" * (step != 1)

    return f"[{', '.join(format_range(*axis_range) for axis_range in box)}]"
