"""The discrete Fourier transform as a matrix product, and mel filter banks.

A last axis of size 2 contains the real and imaginary components.
"""

from math import pi

from memplan.analysis.sizes.polynomial import Size
from memplan.frontend.operators.contraction import contract
from memplan.frontend.operators.elementwise import cast
from memplan.frontend.operators.movement import narrow
from memplan.frontend.operators.scalars import FLOAT32, FLOAT64, Scalar, call_math, where
from memplan.frontend.operators.sizes import floor_divide, min_size, require
from memplan.frontend.operators.tensors import Point, Tensor, compute, replace_item


def compute_dft(x: Tensor, axis: int, length: Size, *, inverse: bool, one_sided: bool) -> Tensor:
    """Computes the DFT of `x` along `axis`, which is truncated or zero-padded to `length`.

    If `one_sided`, the signal is real, and the spectrum has only its first half.
    """
    component_count = Scalar.from_value(x.shape[-1])
    message = "expected a last axis of size 1 or 2, for real or complex numbers"
    require((component_count.eq(1) | component_count.eq(2)) & (axis < x.rank - 1), message)
    half, to_real = floor_divide(length, 2) + 1, inverse and one_sided
    x = narrow(x, axis, 0, min_size(x.shape[axis], half if to_real else length))

    def compute_twiddle_factor(point: Point) -> Scalar:
        source, source_component, target, component = point
        turns = (source * target % length).astype(FLOAT64) / length
        angle = turns * (2 * pi if inverse else -2 * pi)
        sine = call_math("sin", angle)
        value = where(
            component.eq(source_component),
            call_math("cos", angle),
            where(component.eq(1), sine, -sine),
        )
        if to_real:  # all frequencies but DC and Nyquist also represent their conjugates
            value = where(source.eq(0) | (source * 2).eq(length), value, value * 2)
        return (value / length if inverse else value).astype(max(x.dtype, FLOAT32))

    count = half if one_sided and not inverse else length
    matrix = compute(
        [x.shape[axis], x.shape[-1], count, 1 if to_real else 2], compute_twiddle_factor
    )
    outer = range(x.rank - 1)
    operands = [
        (x, [*outer, "source_component"]),
        (matrix, [axis, "source_component", "target", "component"]),
    ]
    return cast(contract(operands, [*replace_item(outer, axis, "target"), "component"]), x.dtype)


def build_mel_filters(bands: Size, length: Size, rate: Scalar, low: Scalar, high: Scalar) -> Tensor:
    """Builds `bands` triangular filters with a peak of 1, for a DFT of `length`.

    Their corners are evenly spaced on the mel scale from `low` to `high`, and rounded down to bins.
    """
    first, last = (
        call_math("log10", frequency.astype(FLOAT64) / 700 + 1) for frequency in (low, high)
    )

    def compute_corner_bin(point: Point) -> Scalar:
        mel = (last - first) / (bands + 2) * point[0].astype(FLOAT64) + first
        return call_math(
            "floor", (call_math("powf", 10, mel) - 1) * 700 * (length + 1) / rate.astype(FLOAT64)
        )

    corners = compute([bands + 2], compute_corner_bin)

    def compute_weight(point: Point) -> Scalar:
        bin_index, (left, peak, right) = (
            point[0].astype(FLOAT64),
            (corners[point[1] + k] for k in range(3)),
        )
        slope = where(
            bin_index < peak,
            (bin_index - left) / (peak - left),
            (right - bin_index) / (right - peak),
        )
        return where(
            bin_index.eq(peak), 1, where((bin_index > left) & (bin_index < right), slope, 0)
        )

    return compute([floor_divide(length, 2) + 1, bands], compute_weight)
