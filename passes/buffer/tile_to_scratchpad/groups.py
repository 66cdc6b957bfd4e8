"""Groups of ops that run in one loop nest: the tiles that each op needs, and the legal tilings.

The loops are those of the last op, plus the reductions of the last op that has any. Required
regions propagate backwards: an earlier op computes the part of its result that later ops read, and
so recomputes any halo.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, product
from math import lcm

from xdsl.dialects import memref
from xdsl.ir import SSAValue

from memplan.analysis.nests.expressions import (
    Accumulator,
    Expression,
    Gather,
    IndexValue,
    Read,
    collect_expression_loops,
    walk,
)
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.views import find_view_root
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.buffer.steps import BlockStep
from memplan.passes.buffer.tile_to_scratchpad.program import Program
from memplan.passes.buffer.tile_to_scratchpad.spans import (
    Box,
    Span,
    UntileableLoopsError,
    collect_span_loops,
    compute_bounding_box,
    compute_span,
    is_covered,
    merge_spans,
)

_MAX_HALO = 8
"""Two reads of a buffer that are further apart get a tile each."""


@dataclass(eq=False)
class Tile:
    """The part of a buffer that is in the scratchpad."""

    source: SSAValue
    spans: tuple[Span, ...]
    bounds: Box
    """The bounding box of all accesses of the group through this tile."""
    step: BlockStep
    """The step whose source location the tile's transfers inherit."""
    loaded: bool = True
    stored: bool = False
    renamed: bool = False
    """Whether it is stored to a new buffer, because later tiles still read the old one."""
    gathered_axes: tuple[int, ...] = ()
    """The axes on which it has a single, data-dependent index."""

    @property
    def loops(self) -> frozenset[int]:
        return collect_span_loops(self.spans)


@dataclass(eq=False)
class Stage:
    """One op of a group, with the tiles that it reads and writes."""

    step: BlockStep
    nest: Nest[Size]
    spans: list[Span] = field(default_factory=list)
    """The span of each of its loops."""
    reads: dict[Read | Gather, Tile] = field(default_factory=dict)
    writes: list[Tile] = field(default_factory=list)
    follows_reduction: bool = False
    """Whether it depends on the completed reduction loops."""

    @property
    def loops(self) -> frozenset[int]:
        return collect_span_loops(self.spans) | self.writes[0].loops

    @property
    def output_accesses(self) -> list[Read]:
        return [Read(output.destination, output.indices) for output in self.nest.outputs]

    def compute_alignment(self, loop: int) -> int:
        """Returns the multiple at which tiles of `loop` must start, so that no division needs a
        symbol.
        """
        return lcm(
            *(_compute_period(index, loop) for read in self.nest.reads for index in read.indices)
        )

    @property
    def unnamed_loops(self) -> list[int]:
        """The loops that index no operand directly. The tile op gets a dummy operand for each,
        which supplies its extent.
        """
        indexing_loops = {index.loop for read in self.nest.reads for index in read.indices}
        indexing_loops |= {
            index.loop for output_access in self.output_accesses for index in output_access.indices
        }
        return [loop for loop in range(len(self.nest.extents)) if loop not in indexing_loops]


def _compute_period(index: Index, loop: int) -> int:
    """Returns the least common multiple of the nested divisors that `index` applies to `loop`."""
    inner = (
        d.divisor * _compute_period(d.dividend, loop)
        for d in index.divisions
        if loop in d.dividend.loops
    )
    return lcm(*inner)


def build_group(
    program: Program,
    times: range,
    untiled_loops: frozenset[int] = frozenset(),
    by_rows: bool = False,
) -> Group | None:
    """Returns the group of the steps at `times`, adding to `untiled_loops` as needed, or None."""
    while True:
        try:
            return Group(program, times, untiled_loops, by_rows)
        except UntileableLoopsError as untiled:
            if untiled.loops <= untiled_loops:
                return None
            untiled_loops |= untiled.loops


class Group:
    """The stages and tiles of the steps at `times`. The loops in `untiled_loops` run in full.

    With `by_rows`, a single op loads one index at a time on each axis whose index has a division or
    a negative coefficient. The constructor raises `UntileableLoopsError` for an illegal group.
    """

    def __init__(
        self, program: Program, times: range, untiled_loops: frozenset[int], by_rows: bool
    ) -> None:
        self.program, self.rewriter, self.times = program, program.rewriter, times
        self.untiled_loops, self.by_rows = untiled_loops, by_rows
        self.stages = [Stage(program.steps[time], self._prepare_nest(time)) for time in times]
        last = self.stages[-1].nest
        self.reduction_stage = next((s for s in reversed(self.stages) if s.nest.reductions), None)
        self._parallel = [n for n in range(len(last.extents)) if n not in last.reductions]
        self.extents = [last.extents[loop] for loop in self._parallel]
        self.parallel = range(len(self.extents))
        if self.reduction_stage:
            self.extents += (
                self.reduction_stage.nest.extents[n] for n in self.reduction_stage.nest.reductions
            )
        self.reductions = range(len(self.parallel), len(self.extents))
        self.alignments = [1] * len(self.extents)
        self.single: set[int] = set()
        """The loops whose tiles are of size one."""
        self.tiles: list[Tile] = []
        self._written: dict[SSAValue, Tile] = {}
        # The tiles whose spans can no longer grow, because a stage that writes them has been added.
        self._frozen: set[Tile] = set()
        self._first_writer = {p.source: s for s in reversed(self.stages) for p in s.output_accesses}
        self._written_earlier = set(self._first_writer)
        self._require_no_aliases()
        for stage in reversed(self.stages):
            self._add_stage(stage)
        for tile in self._written.values():
            self._plan_transfers(tile)
        self._require_order()

    def _prepare_nest(self, time: int) -> Nest[Size]:
        """Returns the nest of step `time`. With `by_rows`, reads that are not simple affine become
        gathers.
        """
        nest = self.program.nests[time]

        def convert_to_gather(expression: Expression) -> Expression:
            if not isinstance(expression, Read) or all(map(_is_simple_affine, expression.indices)):
                return expression
            return Gather(expression.source, tuple(map(IndexValue, expression.indices)))

        return nest.rewrite_expressions(convert_to_gather) if self.by_rows else nest

    def _require_no_aliases(self) -> None:
        """Raises `UntileableLoopsError` if the group writes a buffer that may alias another that it
        accesses, since their tiles would be separate copies.
        """
        if len(self.stages) == 1:
            return
        users: dict[SSAValue, set[Stage]] = {}
        for stage in self.stages:
            for access in (*stage.nest.reads, *stage.nest.gathers, *stage.output_accesses):
                users.setdefault(access.source, set()).add(stage)
        for written, other in product(self._first_writer, users):
            may_alias = other is not written and self.program.may_alias(written, other)
            if may_alias and not self._is_reduction_input(other, users[other], written):
                raise UntileableLoopsError

    def _is_reduction_input(self, source: SSAValue, users: set[Stage], written: SSAValue) -> bool:
        """Returns whether `source` is only read by a reduction whose output covers all writes to
        `written`.

        The inputs of a reduction with several terms must not overlap its output. That holds for the
        elements that it accesses, and not for the rest of either buffer.
        """
        stage, *others = users
        if (
            others
            or stage.output_accesses[0].source is not written
            or len(stage.output_accesses) > 1
        ):
            return False
        term_count = Size.from_product(stage.nest.extents[loop] for loop in stage.nest.reductions)
        if find_view_root(source) is find_view_root(written) or not self.rewriter.is_nonnegative(
            term_count - 2
        ):
            return False
        output = [self._compute_region(stage, stage.output_accesses[0])]
        writes = (
            self._compute_region(s, p)
            for s in self.stages
            for p in s.output_accesses
            if p.source is written
        )
        return all(is_covered(self.rewriter, region, output) for region in writes)

    def _add_stage(self, stage: Stage) -> None:
        """Computes the spans and tiles of `stage` from what the later stages read."""
        nest = stage.nest
        stage.spans = [Span.from_bounds(0, extent) for extent in nest.extents]
        group_loops = (
            dict(zip(nest.reductions, self.reductions)) if stage is self.reduction_stage else {}
        )
        if stage is self.stages[-1]:
            group_loops |= dict(zip(self._parallel, self.parallel))
        elif len(nest.outputs) > 1:
            raise UntileableLoopsError
        elif required_tile := self._written.get(nest.output.destination):
            for index, span in zip(nest.output.indices, required_tile.spans):
                if index.loop is not None:
                    stage.spans[index.loop] = span.shift_by(
                        -self.rewriter.offset_to_size(index.offset)
                    )
        for loop, group_loop in group_loops.items():
            if group_loop not in self.untiled_loops:
                stage.spans[loop] = Span.from_loop(group_loop)
        self._update_alignments(stage)
        for output_access in stage.output_accesses:
            if output_access.source not in self._written or stage is self.stages[-1]:
                if output_access.source in self._written and len(self.stages) > 1:
                    raise UntileableLoopsError
                self._written.setdefault(
                    output_access.source, tile := self._create_tile(stage, output_access)
                )
                tile.stored = True
            else:
                tile = self._written[output_access.source]
                tile.bounds = compute_bounding_box(
                    self.rewriter, tile.bounds, self._compute_region(stage, output_access)
                )
            self._frozen.add(tile)
            stage.writes.append(tile)
            if self._first_writer[output_access.source] is stage:
                self._written_earlier.discard(output_access.source)
        for access in (
            expression for expression in nest.expressions if isinstance(expression, Read | Gather)
        ):
            stage.reads[access] = self._find_or_create_tile(stage, access)

    def _update_alignments(self, stage: Stage) -> None:
        """Raises the tile alignments of the group's loops to suit the divisions in the indices of
        `stage`. Raises `UntileableLoopsError` if a span cannot be aligned.
        """
        decreasing_loops = {
            n
            for r in stage.nest.reads
            for i in r.indices
            if not i.has_nonnegative_terms
            for n in i.loops
        }
        for loop, span in enumerate(stage.spans):
            alignment, start = stage.compute_alignment(loop), span.start.constant
            is_irregular = start is None or (
                span.slopes and (start % alignment or loop in decreasing_loops)
            )
            if is_irregular and (alignment > 1 or loop in decreasing_loops):
                raise UntileableLoopsError(span.loops)
            for group_loop, slope in span.slopes:
                self.alignments[group_loop] = lcm(
                    self.alignments[group_loop], (slope / alignment).denominator
                )

    def _get_affine_indices(self, access: Read | Gather) -> list[Index | None]:
        """Returns the indices of `access`, with None for one that may be anywhere on its axis."""
        if isinstance(access, Read):
            return [index if index.has_nonnegative_terms else None for index in access.indices]
        affine_indices = (e.index if isinstance(e, IndexValue) else None for e in access.indices)
        return [index if index and _is_simple_affine(index) else None for index in affine_indices]

    def _compute_region(self, stage: Stage, access: Read | Gather) -> Box:
        """Returns the bounding box of `access` over all iterations of `stage`, clamped to its
        buffer.
        """
        rewriter, box = self.rewriter, []
        algebra, zero = rewriter.sizes.algebra, Size.from_value(0)
        for index, size in zip(
            self._get_affine_indices(access), rewriter.sizes.infer_shape(access.source)
        ):
            low, high = (index and rewriter.compute_index_range(index, stage.nest.extents)) or (
                zero,
                size - 1,
            )
            box.append((algebra.make_max(low, zero), algebra.make_min(high + 1, size)))
        return tuple(box)

    def _create_tile(self, stage: Stage, access: Read | Gather) -> Tile:
        region = self._compute_region(stage, access)
        spans = tuple(
            compute_span(self.rewriter, index, stage.spans) if index else Span.from_bounds(*bounds)
            for index, bounds in zip(self._get_affine_indices(access), region)
        )
        self.tiles.append(tile := Tile(access.source, spans, region, stage.step))
        return tile

    def _find_or_create_tile(self, stage: Stage, access: Read | Gather) -> Tile:
        """Returns the tile through which `stage` reads `access`. An existing tile of the same
        buffer is reused, and grown, where that is legal.
        """
        new_tile, written = self._create_tile(stage, access), self._written.get(access.source)
        if access.source in self._written_earlier:
            shared = written or self._written.setdefault(access.source, new_tile)
        elif self.by_rows and isinstance(access, Gather):
            return self._mark_gathered_axes(stage, access, new_tile)
        elif (
            written
            and written.spans == new_tile.spans
            and access.source not in {p.source for p in stage.output_accesses}
        ):
            shared = written
        else:
            inputs = (
                tile for tile in self.tiles if tile not in self._frozen and not tile.gathered_axes
            )
            shared = next(tile for tile in inputs if _are_near(tile, new_tile))
        if shared is not new_tile:
            spans = tuple(
                merge_spans(self.rewriter, *pair) for pair in zip(shared.spans, new_tile.spans)
            )
            if shared in self._frozen and spans != shared.spans:
                raise UntileableLoopsError
            shared.spans, shared.bounds = (
                spans,
                compute_bounding_box(self.rewriter, shared.bounds, new_tile.bounds),
            )
            self.tiles.remove(new_tile)
        return shared

    def _mark_gathered_axes(self, stage: Stage, access: Gather, tile: Tile) -> Tile:
        """Shrinks `tile` to one index on each axis that `access` indexes non-affinely, and returns
        it.
        """
        axes = [
            axis for axis, index in enumerate(self._get_affine_indices(access)) if index is None
        ]
        for axis in axes:
            index_expression = access.indices[axis]
            if not any(
                isinstance(expression, Accumulator) for expression in walk(index_expression)
            ):
                self.single |= collect_span_loops(
                    stage.spans[loop] for loop in collect_expression_loops(index_expression)
                )
                tile.gathered_axes += (axis,)
        tile.spans = tuple(
            Span.from_bounds(0, 1) if n in tile.gathered_axes else s
            for n, s in enumerate(tile.spans)
        )
        return tile

    def _plan_transfers(self, tile: Tile) -> None:
        """Decides whether the written `tile` is loaded, stored and renamed, or raises
        `UntileableLoopsError` if its writes would be incomplete or clobber later reads.
        """
        program, root = self.program, find_view_root(tile.source)
        written: list[Box] = []
        writers = [stage for stage in self.stages if tile in stage.writes]
        needs_initial_values = False
        for stage in self.stages:
            reads = [access for access, read_tile in stage.reads.items() if read_tile is tile]
            outputs = [
                (n, p) for n, p in enumerate(stage.output_accesses) if stage.writes[n] is tile
            ]
            # A reduction with no terms keeps the initial values.
            reads += (
                p for n, p in outputs if stage.nest.reads_accumulator(n) or stage.nest.reductions
            )
            regions = (self._compute_region(stage, access) for access in reads)
            needs_initial_values |= not all(
                is_covered(self.rewriter, region, written) for region in regions
            )
            boxes = (self._compute_region(stage, output_access) for _, output_access in outputs)
            written += (box for box in boxes if box not in written)
        tile.stored = program.is_read_after(root, self.times[-1]) or len(self.stages) == 1
        stores_unwritten = tile.stored and not is_covered(self.rewriter, tile.bounds, written)
        needs_initial_values |= stores_unwritten
        tile.loaded = needs_initial_values and program.is_written_before(root, self.times[0])
        tile.step = writers[-1].step
        if len(self.stages) == 1:
            return
        if stores_unwritten and root not in program.private:
            # Another thread may be writing the elements that the group does not.
            raise UntileableLoopsError
        may_fail = any(stage.nest.checks or stage.nest.gathers for stage in writers)
        last = self.stages[-1]
        is_last_stage_region = writers == [last] or (
            writers[-1] is last
            and written == [self._compute_region(last, p) for p in last.output_accesses]
        )
        if (
            (tile.stored or may_fail)
            and not is_last_stage_region
            and not self._is_fully_covered(tile)
        ):
            raise UntileableLoopsError(tile.loops)
        if tile.stored and self._may_clobber_later_tiles(tile):
            full_box = tuple(
                (Size.from_value(0), size) for size in self.rewriter.sizes.infer_shape(root)
            )
            is_replaced = (
                tile.bounds == full_box and tile.source is root and self._is_fully_covered(tile)
            )
            if not (
                is_replaced and isinstance(root.owner, memref.AllocOp) and program.can_rename(root)
            ):
                raise UntileableLoopsError(range(len(self.extents)))
            tile.renamed = True

    def _is_fully_covered(self, tile: Tile) -> bool:
        """Returns whether the positions of `tile` over all iterations cover its bounds."""
        gaps, loops = [], [loop for span in tile.spans for loop in span.loops]
        for span, (low, high) in zip(tile.spans, tile.bounds):
            if len(span.slopes) > 1 or any(slope.denominator > 1 for _, slope in span.slopes):
                return False
            end = sum((self.extents[n] * int(slope) for n, slope in span.slopes), span.stop)
            gaps += low - span.start, end - high, span.stop - span.start
        return len(loops) == len(set(loops)) and all(map(self.rewriter.is_nonnegative, gaps))

    def _may_clobber_later_tiles(self, tile: Tile) -> bool:
        """Returns whether storing `tile` may overwrite elements that a later iteration loads."""
        if len(self.untiled_loops) == len(self.extents):
            return False
        if any(other.source is tile.source and other is not tile for other in self.tiles):
            return True
        tiled_spans = [span for span in tile.spans if span.slopes]
        is_partition = all(
            len(span.slopes) == 1 and span.start == span.stop for span in tiled_spans
        )
        enclosing_loops = set(
            self.parallel if tile.loops <= {*self.parallel} else range(len(self.extents))
        )
        return tile.loaded and not (
            is_partition and enclosing_loops - self.untiled_loops <= tile.loops
        )

    def _require_order(self) -> None:
        """Raises `UntileableLoopsError` if a stage would run in a loop that a dependent stage is
        outside.
        """
        reduction_loops = frozenset(self.reductions)
        for earlier, later in combinations(self.stages, 2):
            touched = [{*stage.reads.values(), *stage.writes} for stage in (earlier, later)]
            if touched[0].isdisjoint(later.writes) and touched[1].isdisjoint(earlier.writes):
                continue
            extra = earlier.loops - later.loops
            if self.reduction_stage and self.stages.index(later) > self.stages.index(
                self.reduction_stage
            ):
                later.follows_reduction |= earlier.follows_reduction or bool(
                    extra & reduction_loops
                )
                extra -= reduction_loops
            if extra:
                raise UntileableLoopsError(extra)

    @property
    def loops_around_reduction(self) -> frozenset[int]:
        """The parallel loops that may be tiled together with a reduction loop. Tiling any other
        would repeat the reduction.
        """
        stages = (s for s in self.stages if s.follows_reduction or s is self.reduction_stage)
        return frozenset(self.parallel).intersection(*(stage.writes[0].loops for stage in stages))


def _is_simple_affine(index: Index) -> bool:
    """Returns whether `index` has no divisions and no negative coefficients."""
    return index.has_nonnegative_terms and not index.divisions


def _are_near(one: Tile, other: Tile) -> bool:
    """Returns whether two tiles of one buffer have equal slopes and lie within `_MAX_HALO`."""

    def is_small(gaps: Sequence[Size]) -> bool:
        return all(gap.constant is not None and abs(gap.constant) <= _MAX_HALO for gap in gaps)

    return one.source is other.source and all(
        a.slopes == b.slopes and is_small((a.start - b.start, a.stop - b.stop))
        for a, b in zip(one.spans, other.spans)
    )
