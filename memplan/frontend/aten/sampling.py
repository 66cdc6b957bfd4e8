"""Sampling an image at the positions of a grid."""

# pyright: reportMissingImports=false

from functools import reduce
from typing import Any

import torch
from torch import Tensor, where

from memplan.frontend.aten.primitives import aten, cast, get_compute_dtype
from memplan.frontend.aten.recorder import Rules

RULES = Rules()

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2
_CUBIC_COEFFICIENT = -0.75


@RULES.register_for(aten.grid_sampler_2d.default)
def _sample_grid(
    out: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    """PyTorch's decomposition multiplies pixel (0, 0) by zero for each tap outside the image."""
    x, grid = (cast(tensor, get_compute_dtype(out.dtype)) for tensor in (x, grid))
    batch, channel_count, height, width = x.shape
    images = torch.arange(batch).view(-1, 1, 1, 1)
    channels = torch.arange(channel_count).view(1, -1, 1, 1)

    def fold_into_image(position: Tensor, size: Any) -> Tensor:
        if padding == _REFLECTION:
            low, span = (0, size - 1) if align_corners else (-0.5, size)
            distance = (position - low).abs().fmod(2 * torch.sym_max(span, 1))
            position = where(distance > span, 2 * span - distance, distance) + low
        return position if padding == _ZEROS else position.clamp(0, size - 1)

    def list_taps(normalized: Tensor, size: Any) -> list[tuple[Tensor, Tensor, Any]]:
        """For each tap along an axis: its index, whether it is in bounds, and its weight."""
        scale = (size - 1) / 2 if align_corners else size / 2
        position = normalized.unsqueeze(1) * scale + (size - 1) / 2
        if mode == _NEAREST:
            taps = [(fold_into_image(position, size).round(), 1)]
        elif mode == _BILINEAR:
            position = fold_into_image(position, size)
            below = position.floor()
            taps = [(below, below + 1 - position), (below + 1, position - below)]
        else:
            pixels = (position.floor() + offset for offset in range(-1, 3))
            taps = [
                (fold_into_image(p, size), _compute_cubic_weight((position - p).abs()))
                for p in pixels
            ]
        in_bounds = [(pixel >= 0) & (pixel < size) for pixel, _ in taps]
        return [
            (where(is_inside, pixel, 0).long(), is_inside, weight)
            for (pixel, weight), is_inside in zip(taps, in_bounds)
        ]

    rows, columns = list_taps(grid[..., 1], height), list_taps(grid[..., 0], width)
    terms = (
        where(has_row & has_column, x[images, channels, row, column] * (down * across), 0)
        for row, has_row, down in rows
        for column, has_column, across in columns
    )
    return cast(reduce(torch.add, terms), out.dtype)


def _compute_cubic_weight(distance: Tensor) -> Tensor:
    """Keys's kernel, for a `distance` of at most 2."""
    a = _CUBIC_COEFFICIENT
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)
