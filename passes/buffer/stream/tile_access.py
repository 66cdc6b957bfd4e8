"""Enumerates the tilings of a step, with the rows that each access touches per iteration."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import lcm
from typing import NamedTuple

from memplan.analysis.nests.expressions import Read, collect_expression_loops
from memplan.analysis.nests.indices import Index, collect_index_loops, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.buffer.steps import Access, BlockSchedule, BlockStep
from memplan.passes.nest_rewriter import NestRewriter


class TileAccess(NamedTuple):
    """Iteration `d` of the loop touches an axis from `stride * d + low` to `stride * d + high`."""

    axis: int
    stride: int
    low: int
    high: int


@dataclass(frozen=True, eq=False)
class Tiling:
    """A way to run a step in tiles: `nest`, with `loop` running from `start`."""

    step: BlockStep
    nest: Nest[Size]
    loop: int
    start: Size
    tile_accesses: tuple[TileAccess | None, ...]
    """One for each of the step's accesses."""
    alignment: int
    """Tiles begin at multiples of this, so that they cut no panel of packed weights."""
    reread_bytes: int
    """The bytes of the operands that every tile reads in full, and of an accumulator that it
    updates in full.
    """
    is_innermost_axis: bool
    unit: int
    """The number of iterations that the other fields count as one, such as an upsampling factor."""
    extent: Size
    """The extent of `loop`, in multiples of `unit`."""

    @property
    def tiles_reduction(self) -> bool:
        return self.loop in self.nest.reductions


def enumerate_tilings(program: BlockSchedule, step: BlockStep) -> list[Tiling]:
    """Returns the legal tilings of `step`, output loops first. There are none unless `step` is a
    nest that writes only private buffers.
    """
    nest = step.nest
    if nest is None or any(a.writes and a.root not in program.private for a in step.accesses):
        return []
    loops = [loop for index in nest.output.indices for loop in index.loops]
    loops += nest.reductions if nest.accumulation else []
    reads = (Read(nest.output.destination, nest.output.indices), *nest.reads)
    footprints = [
        _OperandFootprint(
            read, collect_expression_loops(read), _estimate_bytes_read(program.rewriter, nest, read)
        )
        for read in reads
    ]
    return [
        tiling
        for loop in loops
        if (tiling := _create_tiling(program, step, nest, loop, footprints))
    ]


class _OperandFootprint(NamedTuple):
    """The loops and the bytes of one access of a step."""

    read: Read
    loops: frozenset[int]
    bytes: int


def _estimate_bytes_read(rewriter: NestRewriter, nest: Nest[Size], read: Read) -> int:
    buffer_bytes = rewriter.estimate_bytes(read.source)
    elements = max(1, rewriter.estimate(*rewriter.sizes.infer_shape(read.source)))
    iterations = rewriter.estimate(*(nest.extents[loop] for loop in collect_expression_loops(read)))
    return min(buffer_bytes, buffer_bytes * iterations // elements)


def _create_tiling(
    program: BlockSchedule,
    step: BlockStep,
    nest: Nest[Size],
    loop: int,
    footprints: list[_OperandFootprint],
) -> Tiling | None:
    """Returns the tiling of `loop`, or None if an access of `step` does not allow it."""
    rewriter, accesses, start = program.rewriter, step.accesses, Size.from_value(0)
    offset = next((index.offset for index in nest.output.indices if index.loop == loop), Index())
    if offset.symbols and len(accesses) == 1 and accesses[0].indices is not None:
        # The fill of a border at a run-time offset: let its loop count rows of the buffer.
        loops = [Index.from_loop(loop_index) for loop_index in range(len(nest.extents))]
        loops[loop] -= offset
        nest, start = nest.with_loops(nest.extents, loops), rewriter.offset_to_size(offset)
        accesses = (Access(accesses[0].root, nest.output.indices, accesses[0].reads, True),)
    planned = (access.indices or () for access in accesses if access.root in program.buffer_bytes)
    unit = _compute_period(loop, (index for indices in planned for index in indices))
    tile_accesses = tuple(_compute_tile_access(nest, loop, unit, access) for access in accesses)
    for access, tile_access in zip(accesses, tile_accesses):
        same_buffer = [m for other, m in zip(accesses, tile_accesses) if other.root is access.root]
        is_accumulator = loop in nest.reductions and len(same_buffer) == 1
        if (
            access.writes
            and not is_accumulator
            and (tile_access is None or set(same_buffer) != {tile_access})
        ):
            return None
    moved = [index for read in nest.reads for index in read.indices if loop in index.loops]
    if not all(map(_can_shift, moved)):
        return None
    largest = max(footprints, key=lambda footprint: footprint.bytes).read
    vector = nest.output.indices if nest.factors else largest.indices
    reread = sum(
        footprint.bytes for footprint in (footprints[0], *footprints) if loop not in footprint.loops
    )
    along_memory = loop in collect_index_loops(vector[-1:])
    alignment = lcm(_compute_period(loop, moved), unit) // unit
    extent = rewriter.sizes.algebra.ceil_divide(nest.extents[loop], Size.from_value(unit))
    return Tiling(
        step, nest, loop, start, tile_accesses, alignment, reread, along_memory, unit, extent
    )


def _compute_period(loop: int, indices: Iterable[Index]) -> int:
    """Returns the least common multiple of the divisors that `indices` apply to `loop`."""
    divisions = (
        division for index in indices if index.loop is None for division in index.divisions
    )
    return lcm(*(division.divisor for division in divisions if loop in division.dividend.loops))


def _can_shift(index: Index) -> bool:
    """Returns whether a tile's offset in `index` can move from the affine map to a slice."""
    return index.has_nonnegative_terms and all(
        division.dividend.loop is not None for division in index.divisions
    )


def _compute_tile_access(
    nest: Nest[Size], loop: int, unit: int, access: Access
) -> TileAccess | None:
    """Returns the rows that `access` touches per `unit` iterations of `loop`, or None unless they
    advance along one axis by a constant positive stride.
    """
    indices, extents = access.indices or (), nest.extents
    if unit > 1:
        loops = list(make_identity_indices(len(extents)))
        loops[loop] = loops[loop] * unit + Index.from_loop(len(extents))
        indices, extents = (
            [original.substitute(loops) for original in indices],
            (*extents, Size.from_value(unit)),
        )
    match [(axis, index) for axis, index in enumerate(indices) if loop in index.loops]:
        case [(axis, index)] if index.loop is not None and not index.symbols:
            return TileAccess(axis, 1, index.constant, index.constant)
        case [(axis, index)] if not index.symbols and not index.has_division_of(loop):
            stride = index.get_coefficient(loop)
            span = (index - Index.from_loop(loop) * stride).compute_bounds(extents)
            if (
                stride > 0
                and span
                and span[0].constant is not None
                and span[1].constant is not None
            ):
                return TileAccess(axis, stride, span[0].constant, span[1].constant)
    return None
