"""SLICE and STRIDED_SLICE. Their bounds may be constants, dynamic dimensions or computed data."""

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators import movement
from memplan.frontend.operators.scalars import Scalar, clamp, maximum, where
from memplan.frontend.operators.sizes import require
from memplan.frontend.operators.tensors import Tensor, compute
from memplan.frontend.tflite.converters import (
    Node,
    Operand,
    converts,
    get_constant_integers,
    get_indices,
)


@converts("SLICE")
def _slice(node: Node, x: Operand, begin: Operand, size: Operand) -> Tensor:
    starts, counts = get_indices(begin), list[Scalar]()
    for start, count, limit in zip(starts, get_indices(size), x.shape, strict=True):
        counts.append(count := where(count.eq(-1), -start + limit, count))
        is_within = (start >= 0) & (count >= 0) & (start <= limit) & (count <= -start + limit)
        require(is_within, "expected a slice within its input")
    shape = node.resolve_shape(counts, max_sizes=x.shape)
    return compute(
        shape, lambda indices: x[[index + start for index, start in zip(indices, starts)]]
    )


def _clamp_index(index: Scalar, size: Size, stride: int) -> Scalar:
    """Wraps a negative `index` and clamps it to a dimension of `size`, as Python's slices do."""
    index = where(index < 0, index + size, index)
    return clamp(index, 0, size) if stride > 0 else clamp(index, -1, size - 1)


@converts("STRIDED_SLICE")
def _strided_slice(
    node: Node,
    x: Operand,
    begin: Operand,
    end: Operand,
    strides: Operand,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    offset: bool,
) -> Tensor:
    entries = list(
        zip(
            get_indices(begin),
            get_indices(end),
            get_constant_integers(strides, "strides"),
            strict=True,
        )
    )
    axis_count = sum(not (ellipsis_mask | new_axis_mask) >> k & 1 for k in range(len(entries)))
    if axis_count > x.rank or ellipsis_mask.bit_count() > 1:
        raise MemplanError(f"expected at most {x.rank} indices and at most one ellipsis")
    # For each result axis its size and its bound, and for each sliced input axis its selection.
    sizes, max_sizes = list[Scalar | Size](), list[Size]()
    selections, axis = list[tuple[int, Scalar, int | None, int]](), 0
    for index, (first, last, stride) in enumerate(entries):
        bit = 1 << index
        if (ellipsis_mask | new_axis_mask) & bit:
            skipped = x.shape[axis : axis + x.rank - axis_count] if ellipsis_mask & bit else ()
            axis += len(skipped)
            for shape in sizes, max_sizes:
                shape.extend(skipped if ellipsis_mask & bit else [Size.from_value(1)])
            continue
        if not stride:
            raise MemplanError("expected no stride of 0")
        size = x.shape[axis]
        limits = [Scalar.from_value(n) for n in ((0, size) if stride > 0 else (size - 1, -1))]
        start = limits[0] if begin_mask & bit else _clamp_index(first, size, stride)
        if shrink_axis_mask & bit:
            start = start if begin_mask & bit else where(first < 0, first + size, first)
            require((start >= 0) & (start < size), f"expected an index within dimension {axis}")
            selections.append((axis, start, None, 1))
        else:
            last = last + start if offset else last
            stop = limits[1] if end_mask & bit else _clamp_index(last, size, stride)
            distance = maximum(stop - start if stride > 0 else start - stop, 0)
            selections.append((axis, start, len(sizes), stride))
            sizes.append((distance + (abs(stride) - 1)) // abs(stride))
            max_sizes.append(size)
        axis += 1
    shape = node.resolve_shape([*sizes, *x.shape[axis:]], max_sizes=[*max_sizes, *x.shape[axis:]])
    y: Tensor = x
    for axis, start, result_axis, stride in selections:
        y = movement.narrow(
            y, axis, start, 1 if result_axis is None else shape[result_axis], stride
        )
    return movement.reshape(y, shape)
