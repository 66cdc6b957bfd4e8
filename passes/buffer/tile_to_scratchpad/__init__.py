"""Makes every linalg op compute on tiles in a scratchpad, with DMA transfers around it.

A group is a sequence of ops that run in one loop nest, and a stage is one op of a group. `groups`
computes their tiles, `cost` chooses the tile sizes, `grouping` chooses the groups, and `emission`
and `transfers` emit the IR.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from memplan.analysis.symbols import collect_function_definitions
from memplan.collector import pause_garbage_collector
from memplan.dialects.memory import INITIALISER
from memplan.dialects.spaces import SCRATCHPAD, Space, Spaces, get_recorded_spaces, record_spaces
from memplan.errors import MemplanError
from memplan.passes.buffer.tile_to_scratchpad.emission import TileLoops
from memplan.passes.buffer.tile_to_scratchpad.grouping import Grouping
from memplan.passes.buffer.tile_to_scratchpad.operand_overlap import check_operand_overlap
from memplan.passes.buffer.tile_to_scratchpad.program import (
    Program,
    UncheckedSizeRewriter,
    collect_scratchpad_buffers,
)
from memplan.passes.cleanup import run_cse_and_dce, walk_code_blocks
from memplan.passes.tensor.bufferize import Bufferize
from memplan.passes.tensor.bufferize.prepare import has_tensors
from memplan.passes.tensor.lower_tm_tensor import LowerTmTensor
from memplan.plan import HOST_SPACE

_MIN_ALIGNMENT = 8


@dataclass(frozen=True)
class TileToScratchpad(ModulePass):
    """Tiles each linalg op to fit the memory space `space`. For two levels of scratchpad, run the
    pass for the larger space first.
    """

    name = "tile-to-scratchpad"

    space: str | int = SCRATCHPAD
    capacity: int | None = None
    """The size of `space` in bytes. The default is the capacity that the module records for it."""
    alignment: int = _MIN_ALIGNMENT
    fuse: bool = True
    """Whether a producer's tile may stay in the scratchpad for its consumer."""

    @pause_garbage_collector()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        name = str(self.space)
        if name in (HOST_SPACE, "0") or len(name.split()) != 1:
            raise MemplanError(f"expected the name of a space other than the host's, got '{name}'")
        declared = [f"{name} capacity={self.capacity}"] * (self.capacity is not None)
        spaces = Spaces(Space(HOST_SPACE), [*get_recorded_spaces(op), *declared])
        space = spaces[name]
        if space.capacity is None:
            raise space.create_error(f"{self.name} needs its capacity")
        alignment = max(
            Space(name, alignment=self.alignment).alignment, space.alignment, _MIN_ALIGNMENT
        )
        capacity = space.capacity - -(space.base or 0) % alignment
        if any(map(has_tensors, collect_function_definitions(op))):
            for step in LowerTmTensor(), Bufferize():
                step.apply(ctx, op)
        for function in (
            f for f in collect_function_definitions(op) if INITIALISER not in f.attributes
        ):
            check_operand_overlap(function)
            rewriter = UncheckedSizeRewriter()
            programs = [Program(rewriter, block, name) for block in walk_code_blocks(function)]
            scratchpad_buffers = collect_scratchpad_buffers(function, programs[0])
            tilings = [
                Grouping(p, capacity, alignment, scratchpad_buffers, self.fuse).choose_tilings()
                for p in programs
            ]
            for tiling in (tiling for block_tilings in tilings for tiling in block_tilings):
                TileLoops(tiling, alignment).emit()
            run_cse_and_dce(function)
        record_spaces(op, spaces)
