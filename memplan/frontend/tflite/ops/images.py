"""Converters for pooling and resizing."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators import movement, pooling
from memplan.frontend.operators.elementwise import map_elements
from memplan.frontend.operators.fixed_point import evaluate_on_array
from memplan.frontend.operators.scalars import (
    FLOAT32,
    INT32,
    INT64,
    Scalar,
    call_math,
    clamp,
    where,
)
from memplan.frontend.operators.sizes import Shape, require
from memplan.frontend.operators.tensors import Point, Tensor, compute, create_constant
from memplan.frontend.operators.windows import Window
from memplan.frontend.tflite.converters import (
    Node,
    Operand,
    apply_activation,
    compute_quantized_range,
    converts,
    expect_types,
    get_indices,
)
from memplan.frontend.tflite.ops.layers import build_windows

_WEIGHT_BITS = 10


def _convert_pool(
    pool: Callable[[Tensor, Sequence[Window]], Tensor],
    node: Node,
    x: Operand,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
    fused_activation_function: int,
) -> Tensor:
    """Applies `pool`, which expects NCHW, to the NHWC tensor `x`, and then the fused activation."""
    expect_types(x, "float32", "int8", "uint8", "int16")
    windows = build_windows(x, (filter_height, filter_width), (stride_h, stride_w), (1, 1), padding)
    y = movement.move_axis(pool(movement.move_axis(x, 3, 1), windows), 1, 3)
    if x.is_float or not fused_activation_function:
        return apply_activation(y, fused_activation_function)
    return map_elements(
        lambda element: clamp(
            element, *compute_quantized_range(fused_activation_function, node.result)
        ),
        y,
    )


def _emit_average_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return pooling.average_pool(x, windows, counts_padding=False)


def _emit_l2_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    expect_types(x, "float32")
    return map_elements(
        partial(call_math, "sqrt"),
        _emit_average_pool(map_elements(lambda element: element * element, x), windows),
    )


converts("MAX_POOL_2D")(partial(_convert_pool, pooling.max_pool))
converts("AVERAGE_POOL_2D")(partial(_convert_pool, _emit_average_pool))
converts("L2_POOL_2D")(partial(_convert_pool, _emit_l2_pool))


def _resolve_output_size(node: Node, x: Operand, size: Operand) -> Shape:
    """Returns the output height and width from the operand `size`, and checks that all are
    positive.
    """
    batch, *spatial_sizes, channels = x.shape
    shape = node.resolve_shape([batch, *get_indices(size), channels])
    for input_size, output_size in zip(spatial_sizes, shape[1:3], strict=True):
        require(
            (Scalar.from_value(input_size) > 0) & (Scalar.from_value(output_size) > 0),
            "expected a positive height and width",
        )
    return shape[1:3]


def _compute_resize_ratio(
    input_size: Size, output_size: Size, align_corners: bool
) -> tuple[Scalar, Scalar]:
    """Returns the numerator and denominator of the input step per output index."""
    corner = ((Scalar.from_value(output_size) > 1) & align_corners).astype(INT64)
    return Scalar.from_value(input_size) - corner, Scalar.from_value(output_size) - corner


def _build_table(
    function: Callable[[Scalar], Scalar], input_size: Size, output_size: Size
) -> Tensor:
    """Evaluates `function` for each result index: at import, unless a size is dynamic."""
    if input_size.constant is None or output_size.constant is None:
        return compute([output_size], lambda indices: function(indices[0]))
    return create_constant(evaluate_on_array(function, np.arange(output_size.constant)).copy())


@converts("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest(
    node: Node,
    x: Operand,
    size: Operand,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Tensor:
    def build_index_map(input_size: Size, output_size: Size) -> Callable[[Scalar], Scalar]:
        """Returns a function from an output index to the nearest input index along one axis."""
        numerator, denominator = (
            element.astype(FLOAT32)
            for element in _compute_resize_ratio(input_size, output_size, align_corners)
        )

        def compute_source_index(index: Scalar) -> Scalar:
            coordinate = (index.astype(FLOAT32) + half_pixel_centers / 2) * (
                numerator / denominator
            )
            nearest = call_math("round" if align_corners else "floor", coordinate).astype(INT32)
            return clamp(nearest, None, input_size - 1)

        table = _build_table(compute_source_index, input_size, output_size)
        if (
            table.array is not None
            and input_size.constant
            and table.array.size % input_size.constant == 0
        ):
            factor = table.array.size // input_size.constant
            if (table.array == np.arange(table.array.size) // factor).all():
                return lambda index: index // factor
        return table.__getitem__

    sizes = _resolve_output_size(node, x, size)
    rows, columns = map(build_index_map, x.shape[1:3], sizes)
    return compute(
        [x.shape[0], *sizes, x.shape[3]],
        lambda indices: x[indices[0], rows(indices[1]), columns(indices[2]), indices[3]],
    )


@converts("RESIZE_BILINEAR")
def _resize_bilinear(
    node: Node,
    x: Operand,
    size: Operand,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Tensor:
    """Signed integers are interpolated in fixed point, and `uint8` in floating point."""
    expect_types(x, "float32", "int8", "uint8", "int16")
    if align_corners and half_pixel_centers:
        raise MemplanError("expected at most one of align_corners and half_pixel_centers")
    is_fixed_point = x.dtype.kind == "i"
    one = 1 << _WEIGHT_BITS if is_fixed_point else 1

    def build_neighbor_tables(input_size: Size, output_size: Size) -> list[tuple[Tensor, Tensor]]:
        """Returns the (index, weight) tables of the lower and the upper input neighbor along one
        axis.
        """
        numerator, denominator = _compute_resize_ratio(input_size, output_size, align_corners)

        def interpolate(index: Scalar) -> tuple[Scalar, Scalar, Scalar, Scalar]:
            if is_fixed_point:
                step = (numerator * one + denominator // 2) // denominator
                coordinate = index * step + (step // 2 - one // 2) * int(half_pixel_centers)
                low, high = coordinate // one, (coordinate + (one - 1)) // one
            else:
                half, step = (
                    half_pixel_centers / 2,
                    numerator.astype(FLOAT32) / denominator.astype(FLOAT32),
                )
                coordinate = (index.astype(FLOAT32) + half) * step - half
                low, high = call_math("floor", coordinate), call_math("ceil", coordinate)
            low, high = (clamp(bound.astype(INT32), 0, input_size - 1) for bound in (low, high))
            fraction = coordinate - low.astype(coordinate.dtype) * one
            return low, one - fraction, high, fraction

        tables = [
            _build_table(lambda i, k=k: interpolate(i)[k], input_size, output_size)
            for k in range(4)
        ]
        return [(tables[0], tables[1]), (tables[2], tables[3])]

    sizes = _resolve_output_size(node, x, size)
    rows, columns = map(build_neighbor_tables, x.shape[1:3], sizes)

    def compute_element(indices: Point) -> Scalar:
        terms = [
            x[indices[0], row[indices[1]], column[indices[2]], indices[3]].astype(row_weights.dtype)
            * row_weights[indices[1]]
            * column_weights[indices[2]]
            for column, column_weights in columns
            for row, row_weights in rows
        ]
        value, half = sum(terms[1:], terms[0]), one * one // 2
        if is_fixed_point:
            value = (value + where(value > 0, Scalar.from_value(half), -half)) / (one * one)
        elif not x.is_float:
            value += 0.5
        return value.astype(x.dtype)

    return compute([x.shape[0], *sizes, x.shape[3]], compute_element)
