"""Partitions a block's ops into the groups with the lowest total transfer cost."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from math import inf, prod

from xdsl.ir import SSAValue

from memplan.analysis.nests.lifting import lift_op
from memplan.dialects.locations import format_location, get_layer
from memplan.dialects.traversal import walk_ops
from memplan.errors import DoesNotFitError
from memplan.passes.buffer.tile_to_scratchpad.cost import Tiling, find_best_tiling
from memplan.passes.buffer.tile_to_scratchpad.groups import build_group
from memplan.passes.buffer.tile_to_scratchpad.program import Program

_MAX_FUSED_LAYERS = 8


class Grouping:
    """Chooses the groups of `program` by dynamic programming over its layers.

    A layer is a sequence of steps that write the same elements. `others` are the buffers that are
    already in the scratchpad. Without `fuse`, each group is a single layer.
    """

    def __init__(
        self, program: Program, capacity: int, alignment: int, others: list[SSAValue], fuse: bool
    ) -> None:
        self._program, self._capacity, self._alignment = program, capacity, alignment
        self._others, self._max_layers = others, _MAX_FUSED_LAYERS if fuse else 1
        self._tiling_cache: dict[range, Tiling | None] = {}

    def choose_tilings(self) -> list[Tiling]:
        """Returns the tiling of each group in the cheapest partition, in program order."""
        layers = list(self._iter_layers())
        best: list[tuple[float, list[Tiling]]] = [(0, [])]
        for end in range(len(layers)):
            options = [
                (best[start][0] + tiling.cost, [*best[start][1], tiling])
                for start, tiling in self._iter_groups_ending_at(layers, end)
            ]
            best.append(min(options, key=lambda option: option[0]))
        return best[-1][1]

    def _iter_layers(self) -> Iterator[range]:
        """Yields runs of steps that write the same elements, such as a fill, reduction and
        epilogue.
        """
        program = self._program

        def compute_output_key(time: int) -> object:
            if (nest := program.nests.get(time)) is None or program.must_stay_unfused(time):
                return time
            bounds = (
                program.rewriter.compute_index_range(i, nest.extents) for i in nest.output.indices
            )
            return nest.output.destination, *bounds

        for _, members in groupby(range(len(program.steps)), compute_output_key):
            if times := [time for time in members if time in program.nests]:
                layer = range(times[0], times[-1] + 1)
                single_steps = (range(time, time + 1) for time in times)
                yield from [layer] if self._find_best_tiling(layer) else single_steps

    def _iter_groups_ending_at(self, layers: list[range], end: int) -> Iterator[tuple[int, Tiling]]:
        """Yields the first layer's index and the best tiling of each group that ends at layer `end`
        and fits.
        """
        yield end, self._find_best_tiling(layers[end]) or self._raise_does_not_fit(layers[end])
        program, count = self._program, 1
        if self._is_fill(layers[end]) or program.must_stay_unfused(layers[end][0]):
            return
        for start in reversed(range(end)):
            count += not self._is_fill(layers[start])
            is_adjacent = layers[start].stop == layers[start + 1].start
            if (
                count > self._max_layers
                or not is_adjacent
                or program.must_stay_unfused(layers[start][0])
            ):
                return
            if start and self._is_fill(layers[start]) and self._is_fill(layers[start - 1]):
                continue  # the fills of one padding stay in the same group
            if (
                tiling := self._find_best_tiling(range(layers[start].start, layers[end].stop))
            ) is None:
                return
            yield start, tiling

    def _is_fill(self, layer: range) -> bool:
        """Returns whether `layer` is a single step that reads no memory."""
        nest = self._program.nests[layer[0]]
        return len(layer) == 1 and not (nest.reads or nest.gathers or nest.reads_accumulator())

    def _compute_available_bytes(self, times: range) -> int:
        """Returns the scratchpad bytes that one instance of the group at `times` may use."""
        free = self._capacity - self._program.compute_occupied_bytes(times, self._others)
        return free // self._instance_count // self._alignment * self._alignment

    @cached_property
    def _instance_count(self) -> int:
        """The number of copies of each tile: the planner separates the iterations of a parallel
        loop.
        """
        inner = (op for loop in self._program.parallel_loops[-1:] for op in walk_ops(loop))
        return prod(map(len, self._program.runs.values())) * max(
            1, sum(map(bool, map(lift_op, inner)))
        )

    def _find_best_tiling(self, times: range) -> Tiling | None:
        """Returns the cheapest tiling of the steps at `times` that fits, or None."""
        if times not in self._tiling_cache:
            fitting = (
                candidate
                for candidate in self._iter_candidate_tilings(times)
                if candidate.cost < inf
            )
            self._tiling_cache[times] = min(
                fitting, key=lambda candidate: candidate.cost, default=None
            )
        return self._tiling_cache[times]

    def _iter_candidate_tilings(self, times: range) -> Iterator[Tiling]:
        """Yields the best tiling of each variant of the group at `times`. One that does not fit has
        an infinite cost.
        """
        program, available_bytes = self._program, self._compute_available_bytes(times)
        group = build_group(program, times)
        if tiling := group and find_best_tiling(group, available_bytes, self._alignment):
            yield tiling
            # Reads with different slopes may share a tile once it is known which loops are untiled.
            untiled_loops = frozenset(range(len(tiling.sizes))) - {*tiling.order}
            sources = [tile.source for tile in tiling.group.tiles]
            if len(set(sources)) < len(sources) and untiled_loops != tiling.group.untiled_loops:
                group = build_group(program, times, untiled_loops)
                yield from filter(
                    None, [group and find_best_tiling(group, available_bytes, self._alignment)]
                )
        if len(times) == 1 and (
            not tiling or tiling.cost == inf or program.nests[times[0]].gathers
        ):
            group = build_group(program, times, by_rows=True)
            yield from filter(
                None, [group and find_best_tiling(group, available_bytes, self._alignment)]
            )

    def _raise_does_not_fit(self, times: range) -> Tiling:
        op, space = self._program.steps[times[0]].op, self._program.space
        subject = f"{op.name} of {layer.name}" if (layer := get_layer(op)) else op.name
        if (
            min_bytes := min(
                (candidate.bytes for candidate in self._iter_candidate_tilings(times)), default=None
            )
        ) is None:
            problem = f"{subject} needs a whole axis of a size without a bound"
            raise DoesNotFitError(f"space '{space}' does not fit: {problem}", format_location(op))
        needed = int(min_bytes) * self._instance_count + self._program.compute_occupied_bytes(
            times, self._others
        )
        problem = f"the smallest tile of {subject} needs {needed} bytes, of {self._capacity}"
        raise DoesNotFitError(
            f"space '{space}' does not fit: {problem}", format_location(op), needed
        )
