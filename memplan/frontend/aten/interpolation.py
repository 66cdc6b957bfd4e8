"""Linear resizing, as a decomposition for export to trace, so that its sizes may be dynamic."""

# pyright: reportMissingImports=false

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memplan.frontend.aten.primitives import aten, get_compute_dtype, known


def _resize_linear(
    x: Tensor, sizes: Sequence[Any] | None, align_corners: bool, scales: Sequence[float] | None
) -> Any:
    """PyTorch's own decomposition computes `a + (b - a) * t`, which turns an infinity into NaN."""
    if not x.is_floating_point():
        return NotImplemented
    dtype, space = get_compute_dtype(x.dtype), x.shape[2:]
    sizes = sizes or [
        size * int(scale) if scale % 1 == 0 else torch.sym_int(size * scale)
        for size, scale in zip(space, scales or ())
    ]

    def list_taps(axis: int) -> list[tuple[Tensor, Tensor | None]]:
        """The indices and the weights of the neighbours. An unchanged axis has only one."""
        old, new = space[axis], sizes[axis]
        index = torch.arange(new).view(-1, *[1] * (len(space) - 1 - axis))
        if known(old == new):
            return [(index, None)]
        if align_corners:
            position = index.to(dtype) * ((old - 1.0) / torch.sym_max(new - 1, 1))
        else:
            step = 1.0 / scales[axis] if scales else old / new
            position = ((index.to(dtype) + 0.5) * step - 0.5).clamp(min=0.0)
        below = position.long().clamp(max=old - 1)
        fraction = (position - below).clamp(0.0, 1.0)
        return [(below, 1 - fraction), ((below + 1).clamp(max=old - 1), fraction)]

    taps = [list_taps(axis) for axis in range(len(space))]

    def interpolate(*indices: Tensor) -> Tensor:
        if len(indices) == len(space):
            return aten._unsafe_index(x, [None, None, *indices]).to(dtype)
        match taps[len(indices)]:
            case [(below, Tensor() as low_weight), (above, Tensor() as high_weight)]:
                return (
                    interpolate(*indices, below) * low_weight
                    + interpolate(*indices, above) * high_weight
                )
            case unchanged:
                return interpolate(*indices, unchanged[0][0])

    return interpolate().to(x.dtype)


DECOMPOSITIONS = dict.fromkeys(
    (aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec),
    _resize_linear,
)
