"""Computes the peak of live bytes before and inside a chain's loop, for each tile size."""

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from memplan.passes.buffer.steps import BlockSchedule
from memplan.passes.buffer.stream.legality import BufferTrack

FloatArray = NDArray[np.float64]


class ChainFootprint:
    """The memory use of a chain that grows backwards from step `last`, at most to step `base`."""

    def __init__(
        self,
        program: BlockSchedule,
        base: int,
        last: int,
        tiles: FloatArray,
        live: FloatArray,
        crossing: float,
    ) -> None:
        """`live` has the live bytes at each step, and `crossing` is the bytes that outlive the
        chain.
        """
        self.program, self.base, self.last, self.tiles = program, base, last, tiles
        self._skipped: list[int] = []
        self._loop_live_bytes = np.full(len(tiles), crossing, np.float64)
        self._halo_windows: dict[SSAValue, tuple[slice, FloatArray, FloatArray]] = {}
        """For each window with a halo: its live steps, and the bytes of its new rows and of its
        halo.
        """
        self._window_bytes = np.zeros((last + 1 - base, len(tiles)))
        self._bytes_before_loop = live[base : last + 1].copy()

    def skip(self, time: int) -> None:
        """Records that step `time` is not in the chain, and so runs before the loop."""
        self._skipped.append(time - self.base)

    def extend_through_loop(self, root: SSAValue) -> None:
        """Extends the live range of the buffer `root` over the entire loop."""
        size, last = self.program.buffer_bytes[root], self.program.live_end[root]
        if last <= self.last:
            self._loop_live_bytes += size
            self._bytes_before_loop[last + 1 - self.base :] += size

    def mark_created_in_loop(self, time: int, root: SSAValue) -> None:
        """Records that step `time` first writes `root` in the loop, so it is not live before it."""
        self._bytes_before_loop[time - self.base :] -= self.program.buffer_bytes[root]

    def shrink(self, time: int, root: SSAValue, track: BufferTrack) -> FloatArray | None:
        """Shrinks the buffer `root` to a window. Returns the bytes of its halo, if it has one."""
        assert track.axis is not None
        rewriter, size, last = (
            self.program.rewriter,
            self.program.buffer_bytes[root],
            self.program.live_end[root],
        )
        row_bytes = size / max(1, rewriter.estimate(rewriter.sizes.infer_dim(root, track.axis)))
        steps = slice(time - self.base, last + 1 - self.base)
        new_row_bytes = np.ceil(float(track.rate) * self.tiles) * row_bytes
        if not track.has_halo:
            self._loop_live_bytes -= size
            self._window_bytes[steps] += new_row_bytes
            return None
        halo = track.compute_halo(self.tiles) * row_bytes
        self._loop_live_bytes += halo - size
        self._window_bytes[steps] += new_row_bytes + halo
        if halo.any():
            self._halo_windows[root] = steps, new_row_bytes, halo
        return halo

    def find_halos_at_peak(self, first: int) -> frozenset[SSAValue]:
        """Returns the windows with a halo that are live at the peak of the smallest tile size.

        Each such halo is stored twice there: in its window, and in the buffer that saves it.
        """
        peak = first - self.base + int(self._window_bytes[first - self.base :, 0].argmax())
        spans = self._halo_windows.items()
        return frozenset(root for root, (steps, _, _) in spans if steps.start <= peak < steps.stop)

    def compute_peaks(self, first: int, persistent: frozenset[SSAValue]) -> FloatArray:
        """Returns the peak for each tile size of the chain that starts at step `first`.

        A `persistent` window is live throughout the loop, so its halo needs no separate buffer.
        """
        windows = self._window_bytes
        if persistent:
            windows = windows.copy()
            for steps, new_row_bytes, halo in (
                entry for r, entry in self._halo_windows.items() if r in persistent
            ):
                windows += new_row_bytes
                windows[steps] -= new_row_bytes + halo
        in_loop = self._loop_live_bytes + np.maximum.reduce(windows[first - self.base :])
        if not self._skipped:
            return in_loop
        return np.maximum(in_loop, np.maximum.reduce(self._bytes_before_loop[self._skipped]))
