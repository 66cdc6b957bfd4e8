"""Symbolic index ranges of a tile along one axis, independent of the tile's size and position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from memplan.analysis.nests.indices import Index, Term
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.nest_rewriter import NestRewriter

Box = tuple[tuple[Size, Size], ...]
"""For each axis, its first index and one past its last."""


class UntileableLoopsError(Exception):
    """A group is legal only if `loops` are not tiled. If `loops` is empty, it is never legal."""

    def __init__(self, loops: Iterable[int] = ()) -> None:
        self.loops = frozenset(loops)


@dataclass(frozen=True)
class Span:
    """The index range of a tile on one axis, as a linear function of the ranges of the tiled loops.

    `slopes` has (loop, slope) pairs. If each loop runs from `low` up to `high`, the span runs from
    `sum(slope * low) + start` up to `sum(slope * high) + stop`. It may exceed the axis's bounds.
    """

    slopes: tuple[tuple[int, Fraction], ...]
    start: Size
    stop: Size

    @staticmethod
    def from_bounds(start: Size | int, stop: Size | int) -> Span:
        return Span((), Size.from_value(start), Size.from_value(stop))

    @staticmethod
    def from_loop(loop: int) -> Span:
        return Span(((loop, Fraction(1)),), Size.from_value(0), Size.from_value(0))

    @property
    def loops(self) -> frozenset[int]:
        return frozenset(loop for loop, _ in self.slopes)

    def shift_by(self, by: Size) -> Span:
        return Span(self.slopes, self.start + by, self.stop + by)

    def add_scaled(self, other: Span, factor: int) -> Span:
        """Returns the span of `i + factor * j`, for `i` in this span, `j` in `other` and `factor >
        0`.
        """
        slopes = dict(self.slopes)
        for loop, slope in other.slopes:
            slopes[loop] = slopes.get(loop, 0) + slope * factor
        start, stop = self.start + other.start * factor, self.stop + (other.stop - 1) * factor
        return Span(tuple(sorted(slopes.items())), start, stop)


def collect_span_loops(spans: Iterable[Span]) -> frozenset[int]:
    return frozenset().union(*(span.loops for span in spans))


def compute_span(rewriter: NestRewriter, index: Index, loops: Sequence[Span]) -> Span:
    """Returns the span of the non-decreasing `index`. Tiles must start at multiples of its
    divisors.
    """
    offset = rewriter.offset_to_size(index.offset)
    total = Span.from_bounds(offset, offset + 1)
    for term, factor in index.terms:
        total = total.add_scaled(_compute_term_span(rewriter, term, loops), factor)
    return total


def _compute_term_span(rewriter: NestRewriter, term: Term, loops: Sequence[Span]) -> Span:
    if isinstance(term, int):
        return loops[term]
    if term.remainder:
        return Span.from_bounds(0, term.divisor)
    inner, divisor = compute_span(rewriter, term.dividend, loops), Size.from_value(term.divisor)
    start, last = (
        rewriter.sizes.algebra.floor_divide(n, divisor) for n in (inner.start, inner.stop - 1)
    )
    return Span(tuple((n, slope / term.divisor) for n, slope in inner.slopes), start, last + 1)


def merge_spans(rewriter: NestRewriter, one: Span, other: Span) -> Span:
    """Returns the smallest span that contains `one` and `other`. Raises `UntileableLoopsError` if
    their slopes differ.
    """
    if one.slopes != other.slopes:
        raise UntileableLoopsError(loop for loop, _ in set(one.slopes) ^ set(other.slopes))
    algebra = rewriter.sizes.algebra
    start, stop = algebra.make_min(one.start, other.start), algebra.make_max(one.stop, other.stop)
    return Span(one.slopes, start, stop)


def compute_bounding_box(rewriter: NestRewriter, one: Box, other: Box) -> Box:
    algebra = rewriter.sizes.algebra
    return tuple(
        (algebra.make_min(a, c), algebra.make_max(b, d)) for (a, b), (c, d) in zip(one, other)
    )


def is_covered(rewriter: NestRewriter, box: Box, by: Sequence[Box]) -> bool:
    """Returns whether the union of the boxes `by` provably contains `box`."""
    if any(rewriter.is_nonnegative(start - stop) for start, stop in box) or box in by:
        return True
    if not by:
        return False
    algebra, intersection, parts = rewriter.sizes.algebra, list(box), list[Box]()
    for axis, ((start, stop), (low, high)) in enumerate(zip(box, by[0])):
        for part in (start, algebra.make_min(stop, low)), (algebra.make_max(start, high), stop):
            parts.append((*intersection[:axis], part, *box[axis + 1 :]))
        intersection[axis] = algebra.make_max(start, low), algebra.make_min(stop, high)
    return all(is_covered(rewriter, part, by[1:]) for part in parts)
