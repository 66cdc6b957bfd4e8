"""Stable sorting, and the operators that are based on it: top-k and unique."""

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import SSAValue

from memplan.analysis.nests.expressions import CapturedValue
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects import tm_tensor
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.control import IterationResult, emit_for
from memplan.frontend.operators.elementwise import cast
from memplan.frontend.operators.indexing import compress, gather, scatter
from memplan.frontend.operators.movement import narrow, select
from memplan.frontend.operators.reduction import scan_axis
from memplan.frontend.operators.scalars import INT64, Scalar, maximum, minimum, to_ir_type, where
from memplan.frontend.operators.sizes import require
from memplan.frontend.operators.tensors import Point, Tensor, compute, create_empty, reduce


def sort(keys: Tensor, values: Tensor, axis: int, *, descending: bool = False) -> list[Tensor]:
    """Sorts `keys` and `values` by `keys` along `axis`. The sort is stable, and NaN is largest."""
    if 0 in keys.shape:
        return [keys, values]
    builder = get_builder()

    def build_comparator(left: SSAValue, right: SSAValue, *_: SSAValue) -> tm_tensor.YieldOp:
        a, b = (Scalar(keys.dtype, CapturedValue(key)) for key in (left, right))
        low, high = (b, a) if descending else (a, b)
        return tm_tensor.YieldOp(((low <= high) | high.ne(high)).emit())

    operands = [keys.value, values.value]
    types = [to_ir_type(operand.dtype) for operand in (keys, keys, values, values)]
    op = tm_tensor.SortOp.build(
        operands=[[], operands],
        result_types=[[operand.type for operand in operands]],
        properties={"dimension": IntegerAttr(axis, i64)},
        regions=[builder.build_region(types, build_comparator)],
    )
    results = builder.insert(op).results
    return [
        Tensor.from_value(new, old.dtype, keys.shape) for new, old in zip(results, (keys, values))
    ]


def select_top_k(x: Tensor, count: Size, axis: int, *, largest: bool) -> list[Tensor]:
    """Returns the `count` largest or smallest values along `axis`, and their indices.

    They are sorted from the most extreme, and equal values keep their order.
    """
    require(
        Scalar.from_value(count) <= x.shape[axis],
        "expected to take no more elements than there are",
    )
    ordered = sort(x, compute(x.shape, lambda point: point[axis]), axis, descending=largest)
    return [narrow(result, axis, 0, count) for result in ordered]


def find_unique_rows(x: Tensor, *, ascending: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the first index of each unique row of `x`, the inverse indices, and the counts.

    The unique rows are sorted if `ascending`, and otherwise in order of first occurrence.
    """
    rows, columns = x.shape

    def sort_by_column(step: Scalar, order: Tensor) -> IterationResult:
        keys = gather(select(x, 1, -step + (columns - 1)), order, 0)
        return IterationResult(sort(keys, order, 0)[1:])

    positions = compute([rows], lambda point: point[0])
    (order,) = emit_for(columns, [positions], sort_by_column)[0]

    def is_different_from_previous(point: Point, column: Point) -> Scalar:
        return x[order[point], *column].ne(x[order[maximum(point[0] - 1, 0)], *column])

    changes = reduce([rows], [columns], Scalar.__or__, False, is_different_from_previous)
    is_group_start = compute([rows], lambda point: changes[point] | point[0].eq(0))
    groups = scan_axis(cast(is_group_start, INT64), 0, Scalar.__add__, -1)
    group_starts = compress(positions, is_group_start, 0)
    first_indices, (unique_count,) = gather(order, group_starts, 0), group_starts.shape

    def count_occurrences(point: Point) -> Scalar:
        next_group = point[0] + 1
        return (
            where(
                next_group < unique_count, group_starts[minimum(next_group, unique_count - 1)], rows
            )
            - group_starts[point]
        )

    counts = compute([unique_count], count_occurrences)
    if not ascending:
        group_indices = compute([unique_count], lambda point: point[0])
        first_indices, permutation = sort(first_indices, group_indices, 0)
        counts = gather(counts, permutation, 0)
        groups = gather(
            scatter(
                create_empty([unique_count], INT64),
                group_indices,
                lambda point: [permutation[point]],
            ),
            groups,
            0,
        )
    return (
        first_indices,
        scatter(create_empty([rows], INT64), groups, lambda point: [order[point]]),
        counts,
    )
