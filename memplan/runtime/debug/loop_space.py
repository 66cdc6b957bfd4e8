"""The iteration space of a linalg op: its extents, its tiles, and operands viewed over it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.ir.affine import AffineDimExpr, AffineMap

from memplan.errors import MemplanError
from memplan.runtime.debug.shapes import check_index, validate_indices

Tile = tuple[slice, ...]


def compute_loop_extents(
    maps: Sequence[AffineMap], shapes: Sequence[Sequence[int]]
) -> tuple[int, ...]:
    """Returns each loop's trip count, from the operands' `shapes` and their indexing `maps`."""
    extents: dict[int, int] = {}
    for position, (affine_map, shape) in enumerate(zip(maps, shapes)):
        for axis, (expression, size) in enumerate(zip(affine_map.results, shape)):
            if isinstance(expression, AffineDimExpr):
                expected = extents.setdefault(expression.position, size)
                if size != expected:
                    raise MemplanError(
                        f"expected size {expected} on axis {axis} of operand {position}, got {size}"
                    )
    if len(extents) < maps[0].num_dims:
        raise MemplanError("expected every loop to span an axis of some operand")
    return tuple(extents[loop] for loop in range(len(extents)))


def create_index_grids(tile: Tile) -> tuple[Any, ...]:
    """Returns an open mesh: the indices of each loop of `tile`, along that loop's axis."""
    return np.ix_(
        *(np.arange(loop_range.start, loop_range.stop, dtype=np.int64) for loop_range in tile)
    )


def iter_tiles(
    extents: Sequence[int], spans: Sequence[frozenset[int]], limit: int, serial: frozenset[int]
) -> Iterator[Tile]:
    """Yields tiles that cover the iteration space in order.

    Within a tile, an array over the loops of any of `spans` has at most `limit` elements, and each
    of the `serial` loops has one iteration.
    """
    sizes = [1 if loop in serial else extent for loop, extent in enumerate(extents)]
    for span in sorted(spans, key=lambda span: -prod(extents[loop] for loop in span)):
        for loop in sorted(span):
            excess = -(-prod(sizes[other] for other in span) // limit)
            sizes[loop] = max(1, sizes[loop] // excess)
    return product(
        *(
            [slice(start, min(start + size, extent)) for start in range(0, extent, size)]
            for size, extent in zip(sizes, extents)
        )
    )


@dataclass
class MappedOperand:
    """An array indexed through an affine map.

    A tile of it has one axis per loop, of size 1 for a loop that the map does not use.
    """

    array: np.ndarray
    map: AffineMap
    loops: frozenset[int]
    strided: np.ndarray | None
    """A strided view of the operand with one axis per loop, or None if the map is not linear."""

    @staticmethod
    def from_map(array: np.ndarray, affine_map: AffineMap, extents: Sequence[int]) -> MappedOperand:
        """Views `array` through `affine_map`, and checks the bounds if the map is linear."""
        loops = frozenset(affine_map.used_dims())
        if not all(map(_is_linear, affine_map.results)):
            return MappedOperand(array, affine_map, loops, None)
        shape = [extent if loop in loops else 1 for loop, extent in enumerate(extents)]
        origin = affine_map.eval([0] * len(shape), ())
        strides = [0] * len(shape)
        for axis, (expression, first) in enumerate(zip(affine_map.results, origin)):
            low = high = first
            for loop in expression.used_dims():
                step = expression.eval([int(d == loop) for d in range(len(shape))], ()) - first
                strides[loop] += step * array.strides[axis]
                distance = step * (shape[loop] - 1)
                low, high = low + min(distance, 0), high + max(distance, 0)
            check_index(axis, low, array.shape[axis])
            check_index(axis, high, array.shape[axis])
        start = array[(*(slice(first, None) for first in origin), ...)]
        return MappedOperand(array, affine_map, loops, as_strided(start, shape, strides))

    def _compute_index(self, tile: Tile) -> tuple[np.ndarray, Any]:
        """Returns an array and the NumPy index that selects `tile` from it."""
        if self.strided is None:
            return self.array, validate_indices(
                self.array.shape, self.map.eval(create_index_grids(tile), ())
            )
        return self.strided, tuple(
            loop_range if loop in self.loops else slice(None)
            for loop, loop_range in enumerate(tile)
        )

    def read(self, tile: Tile) -> Any:
        array, index = self._compute_index(tile)
        return array[index]

    def write(self, tile: Tile, values: Any) -> None:
        array, index = self._compute_index(tile)
        array[index] = values

    def is_same_view(self, other: MappedOperand) -> bool:
        lhs, rhs = (
            (operand.array, operand.map) if operand.strided is None else (operand.strided, None)
            for operand in (self, other)
        )
        return lhs[1] == rhs[1] and _compute_layout_key(lhs[0]) == _compute_layout_key(rhs[0])


def _compute_layout_key(array: np.ndarray) -> tuple[Any, ...]:
    strides = [stride for size, stride in zip(array.shape, array.strides) if size > 1]
    return array.ctypes.data, array.itemsize, array.shape, strides


def _is_linear(expression: Any) -> bool:
    for node in expression.dfs():
        kind = getattr(node, "kind", None)
        if kind is None or kind.name == "Add":
            continue
        if kind.name != "Mul" or (node.lhs.used_dims() and node.rhs.used_dims()):
            return False
    return True
