"""Requantization: scaling an integer layer's accumulators to a narrow integer, per channel."""

from collections.abc import Sequence
from math import inf

import numpy as np

from memplan.frontend.operators.fixed_point import (
    Multiplier,
    apply_multiplier,
    multiply_high,
    saturate_cast,
)
from memplan.frontend.operators.scalars import INT32, INT64, DType, Scalar
from memplan.frontend.operators.tensors import Point, Tensor, compute, create_constant


def requantize_accumulator(
    accumulator: Tensor,
    multipliers: Sequence[Multiplier],
    zero_point: int,
    dtype: DType,
    bounds: tuple[int, int],
    max_magnitude: float = inf,
) -> Tensor:
    """Scales `accumulator`, adds `zero_point`, and saturates to `bounds` in `dtype`.

    `multipliers` has one entry, or one per index of the last axis. `max_magnitude` bounds the
    accumulator: if doubling it cannot overflow, fewer instructions are needed.
    """
    mantissas, exponents = np.array([(m.mantissa, m.exponent) for m in multipliers], INT32).T
    # Most layers only shift right, which takes fewer instructions.
    only_shifts_right = accumulator.dtype == INT32 and exponents.max() < 0
    columns = mantissas, -1 - exponents if only_shifts_right else exponents
    # Even a single mantissa is read from a table: as a constant it would be widened beyond 32 bits.
    tables = [create_constant(column) for column in columns]

    def requantize_element(point: Point) -> Scalar:
        mantissa, exponent = (table[point[-1] if len(multipliers) > 1 else 0] for table in tables)
        if not only_shifts_right:
            return saturate_cast(
                apply_multiplier(accumulator[point], mantissa, exponent) + zero_point,
                dtype,
                *bounds,
            )
        if max_magnitude < 1 << 30:
            wide = (accumulator[point] << 1).astype(INT64) * mantissa.astype(INT64)
            product = ((wide + (1 << 31)) >> 32).astype(INT32)
        else:
            product = multiply_high(accumulator[point], mantissa)
        if bounds[0] < zero_point:  # otherwise negative products saturate, regardless of rounding
            product += product >> 31
        # The mask changes nothing, and shows the code generator that the shift is in range.
        return saturate_cast(
            ((product >> (exponent & 31)) + (2 * zero_point + 1)) >> 1, dtype, *bounds
        )

    return compute(accumulator.shape, requantize_element)
