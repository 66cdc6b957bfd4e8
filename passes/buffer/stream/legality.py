"""Decides which steps may join a chain, and how far each must run ahead of those after it.

On iteration `i`, a step runs its loop from `i * tile + lead` up to `(i + 1) * tile + lead`. A step
leads those after it by as many rows as they need, so nothing is computed twice.

A tile of `1 / k` is one row in the last of every `k` iterations. So the steps after a strided
access can skip iterations, or "wait", while those before it advance row by row.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from math import inf
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from memplan.passes.buffer.steps import BlockSchedule, BlockStep
from memplan.passes.buffer.stream.tile_access import TileAccess, Tiling


class Link(NamedTuple):
    """A step of a chain. Its tile is `ratio` times the tile of the chain's last step, and its tiles
    are shifted forward by `lead` rows.
    """

    tiling: Tiling
    ratio: Fraction
    lead: int


@dataclass
class BufferTrack:
    """A buffer's rows in iteration `i`: from `i * rate + low` up to `(i + 1) * rate + high`.

    `rate` is for a tile size of 1 in the last step. `high_written` is `high` for the writes alone.
    `axis` is the tiled axis, or None if the accesses differ in axis or rate.
    """

    axis: int | None
    rate: Fraction
    lows: dict[int, int] = field(default_factory=dict)
    """For each stride of its accesses, the lowest of their first rows."""
    high: float = -inf
    high_written: float = -inf

    def compute_lag(self, stride: int, tile: Any) -> Any:
        """Returns the rows by which the buffer advances while a step with `stride` skips
        iterations.
        """
        return np.maximum(0, stride - np.ceil(float(self.rate) * tile))

    def compute_low(self, tile: Any) -> Any:
        """Returns the lowest row offset accessed, for a `tile` of the last step or an array of
        them.
        """
        return reduce(
            np.minimum, (low - self.compute_lag(stride, tile) for stride, low in self.lows.items())
        )

    def compute_halo(self, tile: Any) -> Any:
        """Returns the number of rows that one iteration keeps for the next."""
        return self.high - self.compute_low(tile)

    @property
    def has_halo(self) -> bool:
        """Whether the buffer has a halo for some tile size."""
        return self.lows != {1: self.high}

    def matches_access(self, tile_access: TileAccess | None, ratio: Fraction) -> bool:
        """Returns whether `tile_access`, in a step with the tile `ratio`, advances along this
        buffer's axis at this buffer's rate.
        """
        if tile_access is None or tile_access.axis != self.axis:
            return False
        if ratio is self.rate:
            return tile_access.stride == 1 or not ratio
        # Fractions would be far slower.
        rows, tiles = ratio.as_integer_ratio()
        own_rows, own_tiles = self.rate.as_integer_ratio()
        return tile_access.stride * rows * own_tiles == own_rows * tiles


class Dependences:
    """The dependences of a chain that grows backwards. Skipped steps run before the loop."""

    def __init__(self, program: BlockSchedule) -> None:
        self.program = program
        self.tracks: dict[SSAValue, BufferTrack] = {}
        self.may_wait = True
        """Whether no step with a stride must be ahead of one that has none."""
        self._touched_before: set[SSAValue | None] = set()
        self._written_before: set[SSAValue | None] = set()

    def skip(self, step: BlockStep) -> None:
        """Records the accesses of `step`, which runs before the loop instead of in it."""
        self._touched_before.update(
            self.program.get_alias_class(access.root) for access in step.accesses
        )
        self._written_before |= self.program.collect_written_alias_classes(step)

    def find_link(self, step: BlockStep, tilings: list[Tiling]) -> Link | None:
        """Returns a link that prepends `step` to the chain with one of `tilings`, or None if there
        is no legal one.
        """
        for access in step.accesses if self._touched_before or self._written_before else ():
            if self.program.get_alias_class(access.root) in (
                self._touched_before if access.writes else self._written_before
            ):
                return None
        shared = [(n, t) for n, a in enumerate(step.accesses) if (t := self.tracks.get(a.root))]
        # For each conflict with the later links, the row that this step must already have passed.
        ahead = [
            (n, track, track.high if step.accesses[n].writes else track.high_written)
            for n, track in shared
            if step.accesses[n].writes or track.high_written > -inf
        ]
        # The accesses to shared buffers that determine the tiled loop and the ratio.
        guides = [(n, track) for n, track, _ in ahead] or [
            p for p in shared if p[1].axis is not None
        ][:1]
        for tiling in tilings if guides else ():
            guide, track = tiling.tile_accesses[guides[0][0]], guides[0][1]
            if guide is None:
                continue
            ratio = track.rate if guide.stride == 1 else track.rate / guide.stride
            if all(
                guide_track.matches_access(tiling.tile_accesses[n], ratio)
                for n, guide_track in guides
            ):
                leads = [_compute_min_lead(tiling.tile_accesses[n], row) for n, _, row in ahead]
                lead = max(leads, default=(int(track.high) - 1 - guide.high) // guide.stride + 1)
                return Link(tiling, ratio, lead + -lead % tiling.alignment)
        return None

    def add(self, link: Link) -> None:
        """Updates the track of each buffer that `link` accesses."""
        tiling = link.tiling
        for access, tile_access in zip(tiling.step.accesses, tiling.tile_accesses):
            if (track := self.tracks.get(access.root)) is None:
                if access.root not in self.program.buffer_bytes:
                    continue
                stride = tile_access.stride if tile_access else 0
                rate = link.ratio if stride == 1 else link.ratio * stride
                axis = tile_access.axis if tile_access else None
                track = self.tracks[access.root] = BufferTrack(axis, rate)
            if tile_access is None or not track.matches_access(tile_access, link.ratio):
                track.axis = None
                track.high_written = inf if access.writes else track.high_written
                continue
            high = tile_access.stride * (link.lead - 1) + tile_access.high + 1
            stride, low = tile_access.stride, tile_access.stride * link.lead + tile_access.low
            track.lows[stride] = min(track.lows.get(stride, low), low)
            self.may_wait &= stride == 1 or not (access.writes or track.high_written > -inf)
            track.high = max(track.high, high)
            track.high_written = max(track.high_written, high if access.writes else -inf)

    def can_slide(self, root: SSAValue, end: int) -> bool:
        """Returns whether `root`, which the chain first writes, can shrink to a window. `end` is
        the time of the chain's last step.
        """
        last, track = self.program.last_access[root], self.tracks[root]
        return not (last > end or track.axis is None or root in self._touched_before)


def _compute_min_lead(tile_access: TileAccess | None, row: float) -> int:
    """Returns the minimum lead with which later iterations access nothing below `row`."""
    assert tile_access is not None
    return -((tile_access.low - int(row)) // tile_access.stride)
