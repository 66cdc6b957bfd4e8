"""Enumerates the sequences of steps that can run in one tiled loop, with their memory and cycles.

A buffer that only the chain uses shrinks to a window that slides with the iterations.
"""

from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from memplan.passes.buffer.steps import BlockSchedule, BlockStep
from memplan.passes.buffer.stream.cost import StepCosts, TilingOverhead
from memplan.passes.buffer.stream.footprint import ChainFootprint, FloatArray
from memplan.passes.buffer.stream.legality import BufferTrack, Dependences, Link
from memplan.passes.buffer.stream.tile_access import Tiling, enumerate_tilings

_MAX_CHAIN_LENGTH = 192
_MAX_SKIPPED_STEPS = 16


class Chain(NamedTuple):
    """Steps that run in one tiled loop, with the peak and the overhead of each tile size.

    Steps from `first` to `last` that are not in `links` run before the loop, except for one that
    consumes the accumulator of the last link.
    """

    first: int
    last: int
    links: tuple[Link, ...]
    windows: dict[SSAValue, BufferTrack]
    tiles: FloatArray
    peaks: FloatArray
    """The peak of live bytes, for each of `tiles`."""
    cycles: FloatArray
    """The overhead in cycles, for each of `tiles`."""
    persistent_windows: frozenset[SSAValue]
    """The windows that last between iterations, and move their halo to their own start."""


def enumerate_chains(
    program: BlockSchedule, costs: StepCosts, max_overhead: float
) -> Iterator[Chain]:
    """Yields the chains whose overhead can be under `max_overhead` cycles, ordered by last step."""
    steps, live = program.steps, program.compute_live_bytes()
    tilings = [enumerate_tilings(program, step) for step in steps]
    # `cuts[t]` is whether a chain may start or end just before step `t`.
    cuts = [
        True,
        *(a.unit is not b.unit or _is_fill(b) for a, b in pairwise(steps)),
        True,
    ]
    # `crossing[t]` is the bytes that stay live from step `t` to the next.
    crossing = live.copy()
    for root, last in program.live_end.items():
        crossing[last] -= program.buffer_bytes[root]
    for last, step in enumerate(steps):
        last_tilings = (
            [option for option in tilings[last] if not option.tiles_reduction][:2]
            if cuts[last + 1]
            else []
        )
        last_tilings += [
            option
            for option in tilings[last]
            if option.tiles_reduction and _partitions_larger_input(program, option)
        ]
        for tiling in [] if _is_fill(step) else last_tilings:
            builder = _ChainBuilder(program, costs, tiling, last, live, crossing)
            yield from builder.iter_chains(tilings, cuts, max_overhead)


def _partitions_larger_input(program: BlockSchedule, tiling: Tiling) -> bool:
    """Returns whether the tiles of a reduction read disjoint parts of an input larger than its
    output.
    """
    *inputs, output = zip(tiling.step.accesses, tiling.tile_accesses)
    return any(
        tile_access
        and tile_access.high - tile_access.low < tile_access.stride
        and program.buffer_bytes.get(access.root, 0) > program.buffer_bytes[output[0].root]
        for access, tile_access in inputs
    )


def _is_fill(step: BlockStep) -> bool:
    """Returns whether `step` writes one buffer and reads none."""
    return len(step.accesses) == 1 and not step.accesses[0].reads


class _ChainBuilder:
    """Grows a chain backwards from step `last`, whose tiling is `end`.

    `live` has the live bytes at each step, and `crossings` the bytes that stay live after it.
    """

    def __init__(
        self,
        program: BlockSchedule,
        costs: StepCosts,
        end: Tiling,
        last: int,
        live: FloatArray,
        crossings: FloatArray,
    ) -> None:
        self.program, self.end, self.last = program, end, last
        self.base = max(0, last + 1 - _MAX_CHAIN_LENGTH)
        self.overhead = TilingOverhead(costs, end)
        self.tiles = self.overhead.tiles
        self.links: list[Link] = []
        self.windows: dict[SSAValue, BufferTrack] = {}
        self.dependences = Dependences(program)
        # `covered` is the last step that the chain accounts for, and `afterwards` the live bytes at
        # that step if it runs after the loop.
        self.covered, self.afterwards, crossing = last, 0.0, crossings[last]
        if end.step.final_destination and (accumulator := end.step.output_root):
            # An accumulator of a tiled reduction is in memory, and is consumed after its inputs are
            # dead.
            stored, roots = program.rewriter.estimate_bytes(accumulator), end.step.roots
            freed_bytes = sum(
                program.buffer_bytes[r] for r in roots if program.last_access.get(r) == last
            )
            self.covered, self.afterwards = last + 1, live[last + 1] + stored - freed_bytes
            crossing += stored
        self.footprint = ChainFootprint(program, self.base, last, self.tiles, live, crossing)
        self.live, self.crossings = live, crossings
        self.loop_live_bytes = float(crossing)
        """The bytes live throughout the loop, whatever its tile size and first step."""
        self.prune_threshold = np.inf

    def iter_chains(
        self, tilings: list[list[Tiling]], cuts: list[bool], max_overhead: float
    ) -> Iterator[Chain]:
        """Prepends one step at a time, and yields each resulting chain that has a window.

        `tilings` has the tilings of each step, and `cuts` whether a chain may start at it.
        """
        linked = self.last
        for time in range(self.last, self.base - 1, -1):
            if linked - time > _MAX_SKIPPED_STEPS or not len(self.tiles):
                return
            step = self.program.steps[time]
            link = (
                Link(self.end, Fraction(1), 0)
                if time == self.last
                else self.dependences.find_link(step, tilings[time])
            )
            if step.final_destination and self._is_kernel_split(time, link):
                return
            if link is None:
                self.dependences.skip(step)
                self.footprint.skip(time)
                continue
            self._add_link(time, link)
            linked = time
            if not cuts[time]:
                continue
            if min((cycles := self.overhead.compute_cycles()).tolist()) >= max_overhead:
                return  # each further link only adds to them
            if self._is_dominated(time):
                return
            if self.windows:
                yield self._build_chain(time, cycles, frozenset())
                if self.overhead.costs.target.has_scarce_memory and (
                    crowded := self.footprint.find_halos_at_peak(time)
                ):
                    yield self._build_chain(time, cycles, crowded)

    def _is_dominated(self, first: int) -> bool:
        """Returns whether extending the chain to step `first` or beyond cannot lower the peak.

        That holds if a chain that ends earlier has no more bytes live across its end, and the steps
        after it fit untiled in the bytes that this loop keeps live.
        """
        if self.loop_live_bytes >= self.prune_threshold:
            return True
        if self.prune_threshold == np.inf and self.crossings[first - 1] <= self.loop_live_bytes:
            self.prune_threshold = self.live[first : self.covered + 1].max()
        return False

    def _is_kernel_split(self, time: int, link: Link | None) -> bool:
        """Returns whether step `time`, which writes a register accumulator, would be tiled
        differently from the next step of its kernel.
        """
        if time == self.last or self.links[-1].tiling.step is not self.program.steps[time + 1]:
            return False
        after = self.links[-1]
        together = link is not None and (link.ratio, link.lead) == (after.ratio, after.lead)
        return not together and not after.tiling.tiles_reduction

    def _add_link(self, time: int, link: Link) -> None:
        """Prepends `link`, the step at `time`, and updates the overhead, footprint and windows."""
        tracks = self.dependences.tracks
        self.links.append(link)
        self.overhead.add_step(link.tiling, link.ratio)
        for root in link.tiling.step.roots:
            if root not in tracks and root in self.program.buffer_bytes:
                self.footprint.extend_through_loop(root)
        self.dependences.add(link)
        if not self.dependences.may_wait:
            self.overhead.reject_fractional_tiles()
        for root in link.tiling.step.written_roots:
            if self.program.live_start[root] == time:
                self.footprint.mark_created_in_loop(time, root)
                if self.dependences.can_slide(root, self.last):
                    track = self.windows[root] = tracks[root]
                    if (halo := self.footprint.shrink(time, root, track)) is not None:
                        self.overhead.add_halo(halo)
                        self.loop_live_bytes += halo.min()

    def _build_chain(
        self, first: int, cycles: FloatArray, persistent: frozenset[SSAValue]
    ) -> Chain:
        links, peaks = (
            tuple(reversed(self.links)),
            np.maximum(self.footprint.compute_peaks(first, persistent), self.afterwards),
        )
        return Chain(
            first,
            self.covered,
            links,
            dict(self.windows),
            self.tiles,
            peaks,
            cycles,
            persistent,
        )
