"""Arithmetic and checks on symbolic dimensions."""

from collections.abc import Sequence

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.scalars import INT32, INT64, Operand, Scalar, maximum, minimum

type Dimension = Size | int
type Shape = tuple[Size, ...]

_MAX_DATA_DEPENDENT_SIZE = (1 << 31) - 1


def floor_divide(a: Dimension, b: Dimension) -> Size:
    return get_builder().sizes.algebra.floor_divide(Size.from_value(a), Size.from_value(b))


def ceil_divide(a: Dimension, b: Dimension) -> Size:
    return get_builder().sizes.algebra.ceil_divide(Size.from_value(a), Size.from_value(b))


def max_size(a: Dimension, b: Dimension) -> Size:
    return get_builder().sizes.algebra.make_max(Size.from_value(a), Size.from_value(b))


def min_size(a: Dimension, b: Dimension) -> Size:
    return get_builder().sizes.algebra.make_min(Size.from_value(a), Size.from_value(b))


def is_nonnegative_extent(size: Size) -> bool:
    """Returns whether `size` depends only on dimensions and is never negative."""
    return (
        is_derived_from_extents(size) and get_builder().sizes.compute_interval(size).low_or_inf >= 0
    )


def is_derived_from_extents(size: Size) -> bool:
    return all(atom.is_extent for atom in size.iter_atoms())


def require(condition: Scalar, message: str) -> None:
    """Asserts `condition`: at import time if it is a constant, and otherwise at run time."""
    get_builder().require(condition.to_size(), message)


def unify_sizes(a: Dimension, b: Dimension, description: str) -> Size:
    """Requires `a` and `b` to be equal, and returns the simpler expression.

    `description` names the two sizes in the error message.
    """
    a, b = Size.from_value(a), Size.from_value(b)
    if a != b:
        builder = get_builder()
        builder.on_size_pair(a, b)
        details = "" if None in (a.constant, b.constant) else f", but got {a} and {b}"
        builder.require(
            builder.sizes.algebra.make_equal(a, b), f"expected {description} to agree{details}"
        )
    return min(a, b, key=lambda size: len(size.collect_transitive_atoms()))


def unify_shapes(a: Sequence[Dimension], b: Sequence[Dimension], description: str) -> Shape:
    """Requires equal ranks, and applies `unify_sizes` to each axis."""
    if len(a) != len(b):
        raise MemplanError(f"expected {description} to agree, but got ranks {len(a)} and {len(b)}")
    return tuple(unify_sizes(x, y, description) for x, y in zip(a, b))


def to_extent(count: Operand, upper_bound: Size | None = None) -> Size:
    """Converts `count` to a dimension, with a check of its range.

    `upper_bound` is a bound that `count` is known to satisfy, which the planner can use.
    """
    builder, size = get_builder(), Scalar.from_value(count, INT64).to_size()
    if is_derived_from_extents(size):
        require(Scalar.from_value(size) >= 0, "expected no negative size")
        return size

    def emit_checked_extent() -> Size:
        # The size analysis accepts arithmetic on data only if the types rule out overflow.
        value = Scalar.from_value(size)
        message = f"expected a size from 0 to {_MAX_DATA_DEPENDENT_SIZE}"
        require((value >= 0) & (value <= _MAX_DATA_DEPENDENT_SIZE), message)
        value = maximum(Scalar(INT64, value.expression).astype(INT32).astype(INT64), 0)
        value = value if upper_bound is None else minimum(value, upper_bound)
        return builder.create_symbolic_extent(value.emit(as_index=True))

    return builder.get_or_create((to_extent, size), emit_checked_extent)


def normalize_axis(rank: int, axis: int) -> int:
    """Checks `axis` against `rank`, and returns it non-negative. -1 is the last axis."""
    if not -rank <= axis < rank:
        raise MemplanError(f"expected an axis from {-rank} to {rank - 1}, but got {axis}")
    return axis % rank


def normalize_axes(rank: int, axes: Sequence[int]) -> list[int]:
    normalized = [normalize_axis(rank, axis) for axis in axes]
    if len(set(normalized)) < len(normalized):
        raise MemplanError(f"expected no axis twice, but got {list(axes)}")
    return normalized


def require_static(size: Size, description: str) -> int:
    if size.constant is None:
        raise MemplanError(f"expected {description} to be static")
    return size.constant
