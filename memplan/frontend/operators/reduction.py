"""Reductions and prefix scans."""

from collections.abc import Callable, Sequence

from memplan.analysis.sizes.polynomial import Size
from memplan.frontend.operators.control import IterationResult, emit_for
from memplan.frontend.operators.elementwise import cast, map_elements
from memplan.frontend.operators.movement import flip, move_axis, select
from memplan.frontend.operators.scalars import (
    INT64,
    Operand,
    Scalar,
    call_math,
    get_limits,
    maximum,
    minimum,
    where,
    widen_half,
)
from memplan.frontend.operators.tensors import (
    Point,
    Tensor,
    compute,
    create_full,
    reduce,
    replace_item,
)

Combiner = Callable[[Scalar, Scalar], Scalar]
Term = Callable[[Point], Scalar]


def reduce_axes(
    x: Tensor, axes: Sequence[int], combine: Combiner, initial: Operand, term: Term | None = None
) -> Tensor:
    """Reduces `term(point)`, by default `x[point]`, over `axes`, which are kept with size 1."""
    ordered = sorted(axes)

    def read_term(point: Point, inner: Point) -> Scalar:
        reduction_indices = dict(zip(ordered, inner))
        return (term or x.__getitem__)(
            tuple(reduction_indices.get(axis, i) for axis, i in enumerate(point))
        )

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return reduce(shape, [x.shape[axis] for axis in ordered], combine, initial, read_term)


def to_reduced_point(point: Point, axes: Sequence[int]) -> list[Operand]:
    """Maps a `point` of a reduction's input to the point of its result."""
    return [0 if axis in axes else index for axis, index in enumerate(point)]


def reduce_sum(
    x: Tensor, axes: Sequence[int], term: Callable[[Scalar], Scalar] = lambda element: element
) -> Tensor:
    """Sums `term(element)` over `axes`, in at least single precision."""
    return reduce_axes(x, axes, Scalar.__add__, 0, lambda point: term(widen_half(x[point])))


def reduce_product(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Multiplies the elements over `axes`, in at least single precision."""
    return reduce_axes(x, axes, Scalar.__mul__, 1, lambda point: widen_half(x[point]))


def reduce_mean(x: Tensor, axes: Sequence[int], term: Term | None = None) -> Tensor:
    """Averages `term(point)`, by default `x[point]`, over `axes`, in at least single precision."""
    count = Size.from_product(x.shape[axis] for axis in axes)
    sums = reduce_axes(x, axes, Scalar.__add__, 0, term or (lambda point: widen_half(x[point])))
    return map_elements(
        lambda element: element / (count if element.is_float else maximum(count, 1).to_size()), sums
    )


def reduce_extremum(x: Tensor, axes: Sequence[int], *, largest: bool) -> Tensor:
    return reduce_axes(x, axes, maximum if largest else minimum, get_limits(x.dtype)[not largest])


def reduce_log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Computes `log(sum(exp(x)))` over `axes`, in at least single precision.

    The maximum is subtracted first, so that `exp` cannot overflow.
    """
    maxima = map_elements(
        lambda max_value: where(abs(max_value) < get_limits(x.dtype)[1], widen_half(max_value), 0),
        reduce_extremum(x, axes, largest=True),
    )
    logs = reduce_log_sum(
        x,
        axes,
        lambda point: call_math(
            "exp", widen_half(x[point]) - maxima[to_reduced_point(point, axes)]
        ),
    )
    return map_elements(Scalar.__add__, logs, maxima)


def reduce_log_sum(x: Tensor, axes: Sequence[int], term: Term | None = None) -> Tensor:
    """Computes the logarithm of the sum of `term` over `axes`, in at least single precision.

    The largest term of a softmax is 1. Terms equal to 1 are counted separately, so that the small
    terms are not lost to rounding.
    """
    read = term or (lambda point: widen_half(x[point]))
    one_count = reduce_axes(
        x, axes, Scalar.__add__, 0, lambda point: read(point).eq(1).astype(read(point).dtype)
    )
    other_sum = reduce_axes(
        x, axes, Scalar.__add__, 0, lambda point: where(read(point).eq(1), 0, read(point))
    )
    return map_elements(
        lambda n, r: where(n > 0, call_math("log1p", r + (n - 1)), call_math("log", r)),
        one_count,
        other_sum,
    )


def find_extremum_index(x: Tensor, axis: int, *, largest: bool, last: bool = False) -> Tensor:
    """Computes argmax or argmin along `axis`. NaN counts as the extremum.

    Ties resolve to the first index, or with `last` to the last.
    """
    extrema, sentinel = (
        reduce_extremum(x, [axis], largest=largest),
        -1 if last else get_limits(INT64)[1],
    )

    def compute_candidate_index(point: Point) -> Scalar:
        is_extremum = x[point].eq(extrema[to_reduced_point(point, [axis])])
        return where(
            is_extremum | x[point].ne(x[point]) if x[point].is_float else is_extremum,
            point[axis],
            sentinel,
        )

    return reduce_axes(x, [axis], maximum if last else minimum, sentinel, compute_candidate_index)


def scan_axis(
    x: Tensor,
    axis: int,
    combine: Combiner,
    initial: Operand,
    *,
    exclusive: bool = False,
    backwards: bool = False,
) -> Tensor:
    """Computes the prefix scan of `x` along `axis`. `exclusive` omits the current element."""
    if backwards:
        return flip(scan_axis(flip(x, axis), axis, combine, initial, exclusive=exclusive), axis)
    if 0 in x.shape:
        return x

    def accumulate_slice(index: Scalar, accumulator: Tensor) -> IterationResult:
        terms = select(x, axis, index)
        updated = compute(
            accumulator.shape, lambda point: combine(accumulator[point], widen_half(terms[point]))
        )
        return IterationResult([updated], [cast(accumulator if exclusive else updated, x.dtype)])

    initial_accumulator = create_full(
        replace_item(x.shape, axis), widen_half(Scalar.from_value(initial, x.dtype))
    )
    (totals,) = emit_for(x.shape[axis], [initial_accumulator], accumulate_slice)[1]
    return move_axis(totals, 0, axis)
