"""Moves reshapes from an op's operands to its result, by splitting or merging its loops."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, permutations
from operator import mul

from xdsl.ir import Operation, SSAValue

from memplan.analysis.nests.expressions import Expression, IndexValue, Read, substitute_loops
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.values import get_element_type
from memplan.interfaces.shapes import get_reassociation
from memplan.interfaces.view_like import ViewKind, get_view_kind
from memplan.passes.tensor.rewriter import TensorRewriter, get_parallel_loops
from memplan.passes.tensor.simplify.reshapes import drop_unit_axes, reshape


def read_through_collapse(
    rewriter: TensorRewriter, extents: Sequence[Size], read: Expression
) -> Expression:
    """Redirects a `read` of a collapsed tensor to its source, if each loop stays in one axis."""
    op = read.source.owner if isinstance(read, Read) else None
    if (
        not isinstance(read, Read)
        or not isinstance(op, Operation)
        or get_view_kind(op) is not ViewKind.COLLAPSE
    ):
        return read
    shape, indices = rewriter.sizes.infer_shape(op.operands[0]), []
    for group, index in zip(get_reassociation(op), read.indices):
        inner: list[Index] = []
        for axis in reversed(group[1:]):
            if not (size := shape[axis].constant) or index.symbols:
                return read
            index, remainder = index.split_multiple(size)
            if not rewriter.is_in_bounds(remainder, extents, size):
                return read
            inner.insert(0, remainder)
        indices += [index, *inner]
    return Read(op.operands[0], tuple(indices)) if indices else read


def find_collapsed_loop(
    rewriter: TensorRewriter, nest: Nest[Size]
) -> tuple[int, tuple[Size, ...]] | None:
    """Returns a loop that spans several axes of a collapsed operand, and their sizes, or None."""
    for read in nest.reads:
        op = read.source.owner
        if not isinstance(op, Operation) or get_view_kind(op) is not ViewKind.COLLAPSE:
            continue
        if rewriter.constants.is_stored(read.source):
            continue
        shape = rewriter.sizes.infer_shape(op.operands[0])
        for group, index in zip(get_reassociation(op), read.indices):
            factors = drop_unit_axes([shape[axis] for axis in group])
            if len(index.terms) > 1 and (loop_split := _find_straddling_loop(nest, index, factors)):
                return loop_split
            if len(factors) < 2 or (loop := index.loop) is None or index != Index.from_loop(loop):
                continue
            if Size.from_product(factors) == nest.extents[loop] and _can_split(
                rewriter, nest, loop, factors
            ):
                return loop, factors
    return None


def _find_straddling_loop(
    nest: Nest[Size], index: Index, axes: Sequence[Size]
) -> tuple[int, tuple[Size, ...]] | None:
    """Returns a loop of the linearized `index` that crosses a boundary of `axes`, and how to split
    it.

    Returns None unless every crossing divides evenly, since the read could not bypass the collapse.
    """
    sizes = [size.constant or 0 for size in reversed(axes[1:])]
    if index.offset != Index() or 0 in sizes:
        return None
    loop_split, span = None, 1
    for loop, step in sorted(index.terms, key=lambda pair: pair[1]):
        if not isinstance(loop, int) or step != span:
            return None
        if not (span := step * (nest.extents[loop].constant or 0)):
            return None
        for boundary in (boundary for boundary in accumulate(sizes, mul) if step < boundary < span):
            if boundary % step or span % boundary:
                return None
            loop_split = (
                loop,
                (Size.from_value(span // boundary), Size.from_value(boundary // step)),
            )
    return loop_split


def _can_split(
    rewriter: TensorRewriter, nest: Nest[Size], loop: int, factors: Sequence[Size]
) -> bool:
    """Returns whether `loop` can be split into loops with the extents `factors`.

    An index cannot be multiplied by a dynamic size, so with one the loop must only index whole
    axes.
    """
    if all(factor.constant is not None for factor in factors[1:]):
        return True
    positions = (node.index for node in nest.expressions if isinstance(node, IndexValue))
    return not any(loop in index.loops for index in positions) and all(
        loop not in index.loops or (index == Index.from_loop(loop) and size == nest.extents[loop])
        for read in (*nest.reads, Read(nest.output.destination, nest.output.indices))
        for index, size in zip(read.indices, rewriter.sizes.infer_shape(read.source))
    )


def split_loop(
    rewriter: TensorRewriter, nest: Nest[Size], loop: int, factors: Sequence[Size]
) -> Nest[Size]:
    """Returns `nest` with `loop` split into loops of extents `factors`, and operands expanded."""
    extents = (*nest.extents[:loop], *factors, *nest.extents[loop + 1 :])
    loops = make_identity_indices(len(extents))
    new_loops = loops[loop : loop + len(factors)]
    joined = Index()
    for new_loop, factor in zip(new_loops, factors):
        joined = joined * (factor.constant or 0) + new_loop
    old_loops = (*loops[:loop], joined, *loops[loop + len(factors) :])

    def remap_node(node: Expression) -> Expression:
        if not isinstance(node, Read):
            return substitute_loops(node, old_loops)
        shape: list[Size] = []
        indices: list[Index] = []
        for index, size in zip(node.indices, rewriter.sizes.infer_shape(node.source)):
            is_whole_axis = index == Index.from_loop(loop) and size == nest.extents[loop]
            shape += factors if is_whole_axis else [size]
            indices += new_loops if is_whole_axis else [index.substitute(old_loops)]
        return Read(reshape(rewriter, node.source, shape), tuple(indices))

    return replace(nest.rewrite_accesses(remap_node), extents=extents)


def find_mergeable_loops(nest: Nest[Size]) -> tuple[int, int] | None:
    """Returns loops `(outer, inner)` that `nest` only uses as one linearized index, or None."""
    indices = [index for read in nest.reads for index in read.indices]
    positions = [node.index for node in nest.expressions if isinstance(node, IndexValue)]
    if all(len(index.terms) < 2 for index in indices):
        return None  # no index has two loops
    for outer, inner in permutations(get_parallel_loops(nest), 2):
        extent = nest.extents[inner].constant
        is_linearized = extent and all(
            not index.divisions
            and index.get_coefficient(outer) == index.get_coefficient(inner) * extent
            for index in (*indices, *positions)
        )
        if is_linearized and any(index.get_coefficient(inner) for index in indices):
            return outer, inner
    return None


def merge_loops(rewriter: TensorRewriter, nest: Nest[Size], outer: int, inner: int) -> SSAValue:
    """Emits `nest` with `outer` and `inner` merged, and returns the result in its old shape."""
    old_order = get_parallel_loops(nest)
    kept = [loop for loop in old_order if loop != outer]
    extents = list(nest.extents)
    extents[inner] = extents[outer] * extents[inner]
    loops = list(make_identity_indices(len(extents)))
    merged = nest.with_loops(extents, [*loops[:outer], Index(), *loops[outer + 1 :]])
    element = get_element_type(nest.output.destination)
    read = rewriter.materialize_expression(merged.output.value, kept, extents, element)
    if old_order.index(outer) + 1 == old_order.index(inner):
        return reshape(rewriter, read.source, [nest.extents[loop] for loop in old_order])
    loops[inner] += loops[outer] * (nest.extents[inner].constant or 0)
    return rewriter.materialize_expression(
        substitute_loops(read, loops), old_order, nest.extents, element
    ).source
