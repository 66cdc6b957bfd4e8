"""Fourier transforms and mel filter banks. Window functions expand to other ONNX operators."""

from memplan.frontend.onnx.converters import converts, get_dtype, require_constant
from memplan.frontend.operators import signal
from memplan.frontend.operators.elementwise import cast
from memplan.frontend.operators.scalars import Scalar
from memplan.frontend.operators.sizes import normalize_axis, to_extent, unify_shapes
from memplan.frontend.operators.tensors import Point, Tensor, compute
from memplan.frontend.operators.windows import Window


@converts("DFT")
def _dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Tensor:
    signal_axis = normalize_axis(x.rank, -2 if axis is None else require_constant(axis, "the axis"))
    size = x.shape[signal_axis]
    count = to_extent(length.item() if length else 2 * size - 2 if inverse and onesided else size)
    return signal.compute_dft(
        x, signal_axis, count, inverse=bool(inverse), one_sided=bool(onesided)
    )


@converts("STFT")
def _stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    batch, samples, component_count = x.shape
    size = window.shape[0] if window else to_extent(length.item()) if length else samples
    if window and length:
        unify_shapes(window.shape, [to_extent(length.item())], "the window and the frame's length")
    frame = Window(size, require_constant(step, "the frame's step"))

    def read_windowed_sample(point: Point) -> Scalar:
        sample = x[point[0], frame.compute_input_index(point[1], point[2]), point[3]]
        return sample * window[point[2]] if window else sample

    frames = compute(
        [batch, frame.count_outputs(samples), size, component_count], read_windowed_sample
    )
    return signal.compute_dft(frames, 2, size, inverse=False, one_sided=bool(onesided))


@converts("MelWeightMatrix")
def _mel_weight_matrix(
    bands: Tensor, length: Tensor, rate: Tensor, low: Tensor, high: Tensor, *, output_datatype: int
) -> Tensor:
    sizes = to_extent(bands.item()), to_extent(length.item())
    filters = signal.build_mel_filters(*sizes, rate.item(), low.item(), high.item())
    return cast(filters, get_dtype(output_datatype))
