"""Tensor contractions (matrix products and einsum), and determinants."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import mul

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators.control import IterationResult, emit_for
from memplan.frontend.operators.elementwise import (
    broadcast_shape,
    map_broadcast_point,
    map_elements,
)
from memplan.frontend.operators.reduction import find_extremum_index
from memplan.frontend.operators.scalars import Scalar, where, widen_half
from memplan.frontend.operators.sizes import unify_sizes
from memplan.frontend.operators.tensors import Point, Tensor, compute, create_full, sum_terms

Labels = Sequence[Hashable]
Factor = Callable[[Tensor, Sequence[Scalar]], Scalar]
"""Reads the element of an operand at a point, converted to the accumulator's type."""


def read_widened_factor(x: Tensor, point: Sequence[Scalar]) -> Scalar:
    return widen_half(x[point])


def contract(
    operands: Sequence[tuple[Tensor, Labels]], result_labels: Labels, factors: Sequence[Factor] = ()
) -> Tensor:
    """Sums the product of `operands` over the labels that are not in `result_labels`.

    An axis of size 1 broadcasts. `factors` has one function per operand that reads its elements.
    """
    label_shapes: dict[Hashable, list[list[Size]]] = {}
    for operand, labels in operands:
        for label, size in zip(labels, operand.shape, strict=True):
            label_shapes.setdefault(label, []).append([size])
    sizes = {label: broadcast_shape(*shapes)[0] for label, shapes in label_shapes.items()}
    reduced_labels = [label for label in sizes if label not in result_labels]

    def multiply_operands(outer: Point, inner: Point) -> Scalar:
        indices = dict(zip((*result_labels, *reduced_labels), (*outer, *inner)))
        terms = []
        for (operand, labels), factor in zip(
            operands, factors or [read_widened_factor] * len(operands)
        ):
            full_shape, point = (
                [sizes[label] for label in labels],
                tuple(indices[label] for label in labels),
            )
            terms.append(factor(operand, map_broadcast_point(operand.shape, full_shape, point)))
        return reduce(mul, terms)

    shape = [sizes[label] for label in result_labels]
    if not reduced_labels:
        return compute(shape, lambda point: multiply_operands(point, ()))
    return sum_terms(shape, [sizes[label] for label in reduced_labels], multiply_operands)


def matmul(a: Tensor, b: Tensor, factors: Sequence[Factor] = ()) -> Tensor:
    """Multiplies matrices as `numpy.matmul` does, in at least single precision."""
    if not a.rank or not b.rank:
        raise MemplanError("expected no scalar in a matrix product")
    depth = unify_sizes(a.shape[-1], b.shape[-min(b.rank, 2)], "the inner sizes of a product")
    rows, columns = ["row"] * (a.rank > 1), ["column"] * (b.rank > 1)
    a = Tensor(a.dtype, (*a.shape[:-1], depth), a.ssa_value, a.known_elements)
    b = Tensor(
        b.dtype, (*b.shape[:-2], depth, *b.shape[-1:] * len(columns)), b.ssa_value, b.known_elements
    )
    left, right = (range(2 - operand.rank, 0) for operand in (a, b))
    operands = [(a, [*left, *rows, "depth"]), (b, [*right, "depth", *columns])]
    return contract(operands, [*max(left, right, key=len), *rows, *columns], factors)


def einsum(operands: Sequence[tuple[Tensor, Labels]], result: Labels) -> Tensor:
    """Contracts `operands` pairwise from left to right, in at least single precision."""
    while len(operands) > 2:
        needed = {*result, *(label for _, labels in operands[2:] for label in labels)}
        pair_labels = dict.fromkeys(label for _, labels in operands[:2] for label in labels)
        labels = [label for label in pair_labels if label in needed]
        operands = [(contract(operands[:2], labels), labels), *operands[2:]]
    return contract(operands, result)


def compute_determinant(x: Tensor) -> Tensor:
    """Computes the determinant of the last two axes of `x`, in at least single precision.

    It uses Gaussian elimination with partial pivoting.
    """
    size = unify_sizes(x.shape[-2], x.shape[-1], "the sides of a square matrix")
    batch = x.shape[:-2]

    def eliminate_column(k: Scalar, matrix: Tensor, product: Tensor) -> IterationResult:
        magnitudes = compute(
            x.shape[:-1], lambda point: where(point[-1] < k, -1, abs(matrix[*point, k]))
        )
        pivot_rows = find_extremum_index(magnitudes, len(batch), largest=True)

        def swap_rows(point: Point) -> Scalar:
            *outer, row, column_index = point
            pivot_row = pivot_rows[*outer, 0]
            return matrix[
                *outer, where(row.eq(k), pivot_row, where(row.eq(pivot_row), k, row)), column_index
            ]

        rows = compute(x.shape, swap_rows)

        def subtract_pivot_row(point: Point) -> Scalar:
            *outer, row, column_index = point
            pivot = rows[*outer, k, k]
            ratio = where((row > k) & pivot.ne(0), rows[*outer, row, k] / pivot, 0)
            return rows[point] - ratio * rows[*outer, k, column_index]

        def multiply_by_pivot(point: Point) -> Scalar:
            return (
                where(pivot_rows[*point, 0].eq(k), product[point], -product[point])
                * rows[*point, k, k]
            )

        return IterationResult(
            [compute(x.shape, subtract_pivot_row), compute(batch, multiply_by_pivot)]
        )

    matrix = map_elements(widen_half, x)
    ones = create_full(batch, Scalar.from_value(1, matrix.dtype))
    return ones if size == 0 else emit_for(size, [matrix, ones], eliminate_column)[0][1]
