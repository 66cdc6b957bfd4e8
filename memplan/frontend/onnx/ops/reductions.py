"""Reductions, cumulative sums and products, and softmax."""

from collections.abc import Callable, Sequence
from functools import partial

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import is_float
from memplan.frontend.onnx.converters import Numbers, converts, require_constant, require_constants
from memplan.frontend.operators import movement, normalisation, reduction
from memplan.frontend.operators.elementwise import cast, map_elements
from memplan.frontend.operators.scalars import FLOAT64, Scalar, call_math
from memplan.frontend.operators.sizes import normalize_axes, normalize_axis, require
from memplan.frontend.operators.tensors import Tensor, compute, replace_item

Reducer = Callable[[Tensor, Sequence[int]], Tensor]


def _cast_to_float(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else cast(x, FLOAT64)


def _sum_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduction.reduce_sum(x, axes, lambda element: element * element)


REDUCERS: dict[str, Reducer] = {
    "Sum": reduction.reduce_sum,
    "Mean": reduction.reduce_mean,
    "Prod": reduction.reduce_product,
    "Max": partial(reduction.reduce_extremum, largest=True),
    "Min": partial(reduction.reduce_extremum, largest=False),
    "SumSquare": _sum_squares,
    "L1": partial(reduction.reduce_sum, term=abs),
    "L2": lambda x, axes: map_elements(
        partial(call_math, "sqrt"), _sum_squares(_cast_to_float(x), axes)
    ),
    "LogSum": lambda x, axes: reduction.reduce_log_sum(_cast_to_float(x), axes),
    "LogSumExp": lambda x, axes: reduction.reduce_log_sum_exp(_cast_to_float(x), axes),
}


def _reduce(
    reducer: Reducer,
    x: Tensor,
    axes: Numbers | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    reduced_axes = normalize_axes(x.rank, require_constants(axes or (), "the axes"))
    reduced_axes = reduced_axes if reduced_axes or noop_with_empty_axes else range(x.rank)

    def apply_reducer(function: Reducer) -> Tensor:
        return _apply_keepdims(cast(function(x, reduced_axes), x.dtype), reduced_axes, keepdims)

    result = apply_reducer(reducer)
    if reducer is reduction.reduce_sum:
        result.emit_logarithm = partial(apply_reducer, reduction.reduce_log_sum)
    return result


def _apply_keepdims(x: Tensor, axes: Sequence[int], keepdims: int) -> Tensor:
    return movement.reshape(
        x, [n for axis, n in enumerate(x.shape) if keepdims or axis not in axes]
    )


def _convert_arg_extremum(
    largest: bool, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    axis = normalize_axis(x.rank, axis)
    output_count = Scalar.from_value(Size.from_product(replace_item(x.shape, axis)))
    require(
        (Scalar.from_value(x.shape[axis]) > 0) | output_count.eq(0),
        "expected an axis that is not empty",
    )
    indices = reduction.find_extremum_index(x, axis, largest=largest, last=bool(select_last_index))
    return _apply_keepdims(indices, [axis], keepdims)


def _convert_cumulative(
    combine: reduction.Combiner,
    initial: int,
    x: Tensor,
    axis: Tensor,
    *,
    exclusive: int,
    reverse: int,
) -> Tensor:
    scanned_axis = normalize_axis(x.rank, require_constant(axis, "the axis"))
    return reduction.scan_axis(
        x, scanned_axis, combine, initial, exclusive=bool(exclusive), backwards=bool(reverse)
    )


def convert_softmax(x: Tensor, *, axis: int, version: int, logarithm: bool = False) -> Tensor:
    """Converts Softmax or LogSoftmax. Before version 13, it spans all axes from `axis` on."""
    axis = normalize_axis(x.rank, axis)
    axes = [axis] if version >= 13 else range(axis, x.rank)
    return normalisation.softmax(x, axes, logarithm=logarithm)


for _name, _reducer in REDUCERS.items():
    converts(f"Reduce{_name}")(partial(_reduce, _reducer))
converts("ArgMax")(partial(_convert_arg_extremum, True))
converts("ArgMin")(partial(_convert_arg_extremum, False))
converts("CumSum")(partial(_convert_cumulative, Scalar.__add__, 0))
converts("CumProd")(partial(_convert_cumulative, Scalar.__mul__, 1))
converts("Softmax")(convert_softmax)
converts("LogSoftmax")(partial(convert_softmax, logarithm=True))


@converts("Hardmax")
def _hardmax(x: Tensor, *, axis: int, version: int) -> Tensor:
    rows, axis = x, normalize_axis(x.rank, axis)
    if version < 13:
        rows, axis = movement.flatten(x, axis), 1
    max_indices = reduction.find_extremum_index(rows, axis, largest=True)
    one_hot = compute(
        rows.shape,
        lambda point: max_indices[replace_item(point, axis, 0)].eq(point[axis]).astype(x.dtype),
    )
    return movement.reshape(one_hot, x.shape)
