"""Alias regions: the memory that each tensor occupies, given the copies decided so far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape, infer_sizes
from memplan.interfaces.shapes import get_slice_parameters

READ_ONLY = 0
"""The root shared by constants and all other memory that is never written."""


class SliceBounds(NamedTuple):
    """A strided slice of the region `base`."""

    base: AliasRegion
    offsets: tuple[Size, ...]
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class AliasRegion:
    """The memory of a tensor. Tensors with the identical region have each element at the same
    address.
    """

    roots: frozenset[int]
    """The buffers that may contain the region, numbered in order of creation."""
    enclosing_slices: tuple[SliceBounds, ...] = ()
    """The slices that are known to contain the region, outermost first."""
    is_slice: bool = False
    """Whether the region is the last of `enclosing_slices` itself, and not a reshape of it."""
    reshape_source: tuple[AliasRegion, Sequence[int]] | None = None
    """The region that differs from this one only by unit axes, and its shape."""

    @staticmethod
    def from_union(views: Iterable[AliasRegion]) -> AliasRegion:
        """Returns a region that may alias any of `views`."""
        return AliasRegion(frozenset().union(*(view.roots for view in views)))

    def apply_slice(self, op: Operation, sizes: Sizes) -> AliasRegion:
        offsets, extents, strides = (
            tuple(sizes.run_rule(infer_sizes(e))) for e in get_slice_parameters(op)
        )
        return AliasRegion(
            self.roots,
            (*self.enclosing_slices, SliceBounds(self, offsets, extents, strides)),
            is_slice=True,
        )

    def apply_reshape(self, op: Operation) -> AliasRegion:
        """Returns the region after the reshape `op`. Restoring the unit axes gives the original
        region.
        """
        before, after = (list(get_static_shape(value)) for value in (op.operands[0], op.results[0]))
        original, shape = self.reshape_source or (self, before)
        if min(*before, *after, 1) < 1 or [n for n in before if n > 1] != [
            n for n in after if n > 1
        ]:
            return AliasRegion(self.roots, self.enclosing_slices)
        return (
            original
            if after == shape
            else AliasRegion(self.roots, self.enclosing_slices, False, (original, shape))
        )

    def is_same_as(self, other: AliasRegion) -> bool:
        return self is other or (
            self.is_slice and other.is_slice and self.enclosing_slices == other.enclosing_slices
        )

    def may_self_overlap(self, sizes: Sizes) -> bool:
        """Whether a stride of zero may put several of its elements at one address."""
        steps = (
            sizes.compute_interval(stride)
            for cut in self.enclosing_slices
            for stride in cut.strides
        )
        return any(step.low_or_inf <= 0 <= step.high_or_inf for step in steps)

    def overlaps(self, other: AliasRegion, sizes: Sizes) -> bool:
        if self.roots & other.roots <= {READ_ONLY}:
            return False
        pairs = zip(self.enclosing_slices, other.enclosing_slices)
        return not any(
            a.base is b.base
            and (_is_entirely_before(a, b, sizes) or _is_entirely_before(b, a, sizes))
            for a, b in pairs
        )


def _is_entirely_before(a: SliceBounds, b: SliceBounds, sizes: Sizes) -> bool:
    """Returns whether slice `a` provably ends before slice `b` starts on some axis."""
    for offset, size, stride, start, step in zip(
        a.offsets, a.sizes, a.strides, b.offsets, b.strides
    ):
        gap = start - offset - (size - 1) * stride
        if all(sizes.compute_interval(quantity).low_or_inf > 0 for quantity in (gap, stride, step)):
            return True
    return False
