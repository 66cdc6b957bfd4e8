"""The geometry of a window that slides along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.operators.movement import pad
from memplan.frontend.operators.scalars import Operand, Scalar
from memplan.frontend.operators.sizes import ceil_divide, floor_divide, max_size, min_size, require
from memplan.frontend.operators.tensors import Tensor

_ZERO = Size.from_value(0)


@dataclass(frozen=True)
class Window:
    """The kernel size, stride, dilation and padding of a convolution or pooling along one axis."""

    kernel_size: Size
    stride: int = 1
    dilation: int = 1
    low: Size = _ZERO
    high: Size = _ZERO
    """The padding before and after the axis."""
    ceil_mode: bool = False
    """Whether the last window may extend past the padding, if it starts before the axis ends."""

    def __post_init__(self) -> None:
        if (
            min(self.stride, self.dilation) < 1
            or (self.kernel_size.constant or 1) < 1
            or self.kernel_size == 0
        ):
            raise MemplanError("expected a window's size, stride and dilation to be positive")

    @property
    def dilated_size(self) -> Size:
        return (self.kernel_size - 1) * self.dilation + 1

    def with_total_padding(self, amount: Size, *, extra_at_start: bool) -> Window:
        """Splits `amount` evenly. `extra_at_start` selects the side that gets an odd element."""
        half = floor_divide(amount, 2)
        low = amount - half if extra_at_start else half
        return replace(self, low=low, high=amount - low)

    def with_same_padding(self, size: Size, *, extra_at_start: bool) -> Window:
        """Applies SAME padding: an axis of `size` gets `ceil(size / stride)` windows."""
        needed = (ceil_divide(size, self.stride) - 1) * self.stride + self.dilated_size - size
        return self.with_total_padding(max_size(needed, 0), extra_at_start=extra_at_start)

    def count_outputs(self, size: Size) -> Size:
        """Returns the number of windows along an input axis of `size`."""
        max_start = size + self.low + self.high - self.dilated_size
        count = floor_divide(max_start, self.stride) + 1
        if self.ceil_mode:
            starting_inside = ceil_divide(size + self.low, self.stride)
            count = min_size(ceil_divide(max_start, self.stride) + 1, starting_inside)
        require(Scalar.from_value(count) >= 0, "expected a window that fits in the padded input")
        return count

    def compute_input_index(self, output_index: Scalar, tap: Operand) -> Scalar:
        """Returns the index in the padded axis that `tap` of window `output_index` reads."""
        return output_index * self.stride + Scalar.from_value(tap) * self.dilation


def pad_for_windows(
    x: Tensor, windows: Sequence[Window], fill_value: Operand
) -> tuple[Tensor, list[Size]]:
    """Pads the last axes of `x` for `windows`. Also returns the window count of each axis."""
    outer_rank = x.rank - len(windows)
    counts = [
        window.count_outputs(size)
        for window, size in zip(windows, x.shape[outer_rank:], strict=True)
    ]
    high = [
        max_size((count - 1) * window.stride + window.dilated_size - size - window.low, 0)
        if window.ceil_mode
        else window.high
        for window, count, size in zip(windows, counts, x.shape[outer_rank:])
    ]
    low = [window.low for window in windows]
    return pad(x, [*[0] * outer_rank, *low], [*[0] * outer_rank, *high], fill_value), counts
