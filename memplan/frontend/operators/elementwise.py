"""Elementwise operators, and NumPy's broadcasting for sizes that may be dynamic."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest

from numpy.typing import DTypeLike

from memplan.analysis.sizes.polynomial import Atom, Size
from memplan.analysis.sizes.shapes import Quantity
from memplan.errors import MemplanError
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.scalars import Scalar, where, widen_half
from memplan.frontend.operators.sizes import Shape, require, unify_sizes
from memplan.frontend.operators.tensors import Point, Tensor, compute

_SAMPLE_SIZES = (*range(1, 10), 16, 32, 64, 128, 256)


def map_elements(function: Callable[..., Scalar], *operands: Tensor) -> Tensor:
    """Applies `function` to the elements of `operands`, which are broadcast to one shape."""
    shape = broadcast_shape(*(operand.shape for operand in operands))
    return compute(
        shape,
        lambda point: function(*(read_broadcast(operand, shape, point) for operand in operands)),
    )


def map_widened(function: Callable[..., Scalar], first: Tensor, *others: Tensor) -> Tensor:
    """Applies `function` elementwise in at least single precision, and casts to `first.dtype`."""
    return map_elements(
        lambda *xs: function(*map(widen_half, xs)).astype(first.dtype), first, *others
    )


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    return x if x.dtype == dtype else map_elements(lambda element: element.astype(dtype), x)


def expand(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Broadcasts `x` and `shape` against each other, and returns `x` in the resulting shape."""
    result_shape = broadcast_shape(x.shape, shape)
    return (
        x
        if result_shape == x.shape
        else compute(result_shape, lambda point: read_broadcast(x, result_shape, point))
    )


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """Broadcasts `x` to exactly `shape`."""
    if x.rank > len(shape):
        raise MemplanError(f"expected a rank of at most {len(shape)}, but got {x.rank}")
    for size, target_size in zip(x.shape[::-1], shape[::-1]):
        if size != target_size:
            source_size = Scalar.from_value(size)
            require(
                source_size.eq(target_size) | source_size.eq(1),
                "expected a size that broadcasts to its operand's",
            )
    return x if x.shape == shape else compute(shape, lambda point: read_broadcast(x, shape, point))


def read_broadcast(x: Tensor, shape: Sequence[Size], point: Point) -> Scalar:
    """Reads the element at `point` of `x` broadcast to `shape`."""
    return x[map_broadcast_point(x.shape, shape, point)]


def map_broadcast_point(
    source_shape: Sequence[Size], shape: Sequence[Size], point: Point
) -> list[Scalar]:
    """Maps a `point` of `shape` to the point of `source_shape` that is broadcast to it."""
    skipped = len(shape) - len(source_shape)
    return [
        where(Scalar.from_value(size).eq(1), 0, index)
        if _may_broadcast(size, target_size)
        else index
        for size, target_size, index in zip(source_shape, shape[skipped:], point[skipped:])
    ]


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    axes = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=Size.from_value(1))
    return tuple(reduce(_broadcast_size, sizes) for sizes in axes)[::-1]


def _broadcast_size(a: Size, b: Size) -> Size:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    builder = get_builder()
    builder.on_size_pair(a, b)

    def emit_broadcast_size() -> Size:
        if not _may_broadcast(a, b) and not _may_broadcast(b, a):
            return unify_sizes(a, b, "sizes that do not broadcast")
        x, y = Scalar.from_value(a), Scalar.from_value(b)
        require(x.eq(y) | x.eq(1) | y.eq(1), "expected sizes that are equal, or of which one is 1")
        if not _may_broadcast(a, b) or not _may_broadcast(b, a):
            return b if _may_broadcast(a, b) else a
        result = where(x.eq(1), y, x).to_size()
        for operand in a, b:
            builder.get_or_create(frozenset((result, operand)), lambda: result)
        return result

    return builder.get_or_create(frozenset((a, b)), emit_broadcast_size)


def _may_broadcast(size: Size, other: Size) -> bool:
    """Returns whether `size` may be 1 while `other` is not.

    Two sizes that depend on the same dimensions, such as `n` and `min(n, 512)`, are evaluated at
    sample values. A false negative is safe: the sizes must then be equal, or the call is rejected.
    """
    if size == other or size.constant is not None:
        return size == 1 and other != 1
    sizes = get_builder().sizes
    leaves = _collect_leaf_atoms(size)
    if not sizes.compute_interval(size).low_or_inf <= 1 <= sizes.compute_interval(size).high_or_inf:
        return False
    if leaves != _collect_leaf_atoms(other):
        return True

    def is_broadcast_at(values: dict[Atom, Size]) -> bool:
        size_value, other_value = (
            sizes.substitute(expression, values) for expression in (size, other)
        )
        return size_value == 1 and other_value not in (0, 1)

    trials = (
        dict.fromkeys(leaves, Size.from_value(default)) | {leaf: Size.from_value(value)}
        for leaf in leaves
        for default in (1, 2)
        for value in _SAMPLE_SIZES
    )
    return get_builder().get_or_create(
        (_may_broadcast, size, other), lambda: any(map(is_broadcast_at, trials))
    )


def _collect_leaf_atoms(size: Size) -> list[Atom]:
    return [atom for atom in size.collect_transitive_atoms() if isinstance(atom.meaning, Quantity)]
