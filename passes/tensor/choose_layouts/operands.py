"""Queries on the memory layout of operands, and the packing of weights into panels."""

from collections.abc import Sequence
from typing import NamedTuple

from memplan.analysis.nests.expressions import (
    Expression,
    Gather,
    Read,
    collect_expression_loops,
    substitute_loops,
    walk,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.values import get_element_type
from memplan.passes.tensor.rewriter import TensorRewriter


class Layout(NamedTuple):
    """The layout chosen for a contraction."""

    nest: Nest[Size]
    """The contraction, reading its repacked operands."""
    order: list[int]
    """The loops that index the result, outermost first."""
    correction: Expression | None = None
    """A zero-point correction to add to the accumulator's initial value."""


def find_largest_access(
    rewriter: TensorRewriter, nest: Nest[Size], *roots: Expression
) -> Expression | None:
    """Returns the read or gather in `roots` with the most elements; a non-constant wins ties."""
    accesses = [access for access in walk(*roots) if isinstance(access, Read | Gather)]
    return max(
        accesses,
        key=lambda access: (
            rewriter.estimate_iterations(nest, access),
            not rewriter.constants.is_stored(access.source),
        ),
        default=None,
    )


def _compute_loop_sort_keys(access: Expression | None) -> dict[int, tuple[int, int]]:
    """Maps each loop that `access` depends on to a key that sorts the largest strides first."""
    sort_keys: dict[int, tuple[int, int]] = {}
    if isinstance(access, Read):
        for axis, index in enumerate(access.indices):
            sort_keys = {
                loop: (axis, -abs(index.get_coefficient(loop))) for loop in index.loops
            } | sort_keys
    elif isinstance(access, Gather):
        for axis, index_expression in enumerate(access.indices):
            sort_keys = (
                dict.fromkeys(collect_expression_loops(index_expression), (axis, 0)) | sort_keys
            )
    return sort_keys


def sort_loops_by_stride(access: Expression | None, loops: Sequence[int]) -> list[int]:
    """Returns `loops` by decreasing stride in `access`. Loops that it does not use keep their
    index.
    """
    sort_keys = _compute_loop_sort_keys(access)
    sorted_loops = iter(
        sorted((loop for loop in loops if loop in sort_keys), key=sort_keys.__getitem__)
    )
    return [next(sorted_loops) if loop in sort_keys else loop for loop in loops]


def is_contiguous(read: Read, loop: int) -> bool:
    """Returns whether `loop` has unit stride along the innermost non-unit axis of `read`."""
    axes = [index for index, size in zip(read.indices, get_static_shape(read.source)) if size != 1]
    *outer, last = axes or read.indices or [Index()]
    is_packed = last.has_division_of(loop)
    return is_packed or (
        last.get_coefficient(loop) == 1 and not any(loop in i.loops for i in outer)
    )


def can_use_panels(rewriter: TensorRewriter, nest: Nest[Size], read: Read) -> bool:
    """Returns whether `read` is static, has linear indices and does not grow when copied."""
    is_static = all(nest.extents[loop].constant for loop in collect_expression_loops(read))
    is_linear = not any(index.divisions or index.symbols for index in read.indices)
    return is_static and is_linear and rewriter.is_copyable(nest, read)


def is_packable(rewriter: TensorRewriter, nest: Nest[Size], read: Read) -> bool:
    """Returns whether `read` is of a constant that can be packed before the first call."""
    return rewriter.constants.is_stored(read.source) and can_use_panels(rewriter, nest, read)


def pack_into_panels(
    rewriter: TensorRewriter,
    nest: Nest[Size],
    read: Read,
    vector_loop: int,
    outer: list[int],
    inner: list[int],
    width: int,
) -> Read:
    """Copies the source of `read` into panels of `width` columns, and returns the equivalent read.

    The axes of the copy are `outer`, the panel, then `inner`. A partial last panel is filled by
    wrapping around to the first columns.
    """
    panel_loop = len(nest.extents)
    column_count = rewriter.estimate(nest.extents[vector_loop])
    extents = [*nest.extents, Size.from_value(-(-column_count // width))]
    extents[vector_loop] = Size.from_value(width)
    loops = list(make_identity_indices(len(extents)))
    column = loops[panel_loop] * width + loops[vector_loop]
    source_loops = [
        *loops[:vector_loop],
        column % column_count if column_count % width else column,
        *loops[vector_loop + 1 :],
    ]
    packed = rewriter.materialize_expression(
        substitute_loops(read, source_loops),
        [*outer, panel_loop, *inner],
        extents,
        get_element_type(read.source),
    )
    loops[panel_loop], loops[vector_loop] = loops[vector_loop] // width, loops[vector_loop] % width
    return Read(packed.source, tuple(index.substitute(loops) for index in packed.indices))
