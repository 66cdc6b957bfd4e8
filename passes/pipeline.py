"""The one list of passes, which `compile`, `build`, `report` and `memplan-pipeline` all run."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, ModuleOp, TensorType, UnitAttr
from xdsl.passes import ModulePass

from memplan import passes
from memplan.analysis.nests.lifting import cache_nests
from memplan.collector import pause_garbage_collector
from memplan.dialects.spaces import SCRATCHPAD, Space, Spaces
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.passes.buffer.accumulators_to_registers import AccumulatorsToRegisters
from memplan.passes.buffer.in_place import InPlace
from memplan.passes.buffer.inline_repeats import InlineRepeats
from memplan.passes.buffer.order import Order
from memplan.passes.buffer.results_to_arguments import ResultsToArguments
from memplan.passes.buffer.stream import Stream
from memplan.passes.checking.validate_rewrites.errors import UnvalidatedError
from memplan.passes.checking.verify_memory_plan import VerifyMemoryPlan
from memplan.passes.planning.convert_memory_to_memref import ConvertMemoryToMemref
from memplan.passes.planning.kill_after_last_use import KillAfterLastUse
from memplan.passes.planning.lower_alloc_tensor import LowerAllocTensor
from memplan.passes.planning.static_plan_memory import StaticPlanMemory
from memplan.passes.target_pass import TargetPass
from memplan.passes.tensor.bufferize import Bufferize
from memplan.passes.tensor.choose_layouts import ChooseLayouts
from memplan.passes.tensor.fold_constants import FoldConstants
from memplan.passes.tensor.fuse import Fuse
from memplan.passes.tensor.gathers_to_stencils import GathersToStencils
from memplan.passes.tensor.lower_tm_tensor import LowerTmTensor
from memplan.passes.tensor.narrow_weights import NarrowWeights
from memplan.passes.tensor.outline_repeats import OutlineRepeats
from memplan.passes.tensor.simplify import Simplify
from memplan.passes.tensor.simplify_sizes import SimplifySizes
from memplan.passes.tensor.skip_masked import SkipMasked
from memplan.passes.tensor.split_phases import SplitPhases
from memplan.passes.tensor.update_state import UpdateState
from memplan.plan import HOST_SPACE
from memplan.target import Target

LOWERED = "memory.lowered"
"""Marks the pipeline's output, so that a second run does not plan its arena as a buffer."""

_MAX_INLINED_OPS = 2400  # the buffer passes take several seconds on more ops
_LOG = logging.getLogger("memplan.planning")
_UNVALIDATED_REASON = "the validator found no sizes at which the program runs, and can be followed"


@dataclass(frozen=True)
class MemplanPipeline(TargetPass):
    """Runs the tensor, buffer and planning passes. The options named after a step enable it.

    Public functions keep their signatures unless `result_arguments` is set.
    """

    name = "memplan-pipeline"

    simplify: bool = True
    fuse: bool = True
    layouts: bool = True
    fold: bool = True
    in_place: bool = True
    order: bool = True
    stream: bool = True
    plan: bool = True
    memory_limit: int | None = None
    result_arguments: bool = False
    vector_bytes: int = Target.vector_bytes
    vector_registers: int = Target.vector_registers
    l2_bytes: int = Target.l2_bytes
    pointer_bytes: int = Target.pointer_bytes
    integer_unit: str = Target.integer_unit
    alignment: int = Target.alignment
    weights: Literal["bf16", "f16", "int8", "int4"] | None = None
    outline: bool = True
    spaces: tuple[str, ...] = ()
    """The memory spaces, in the syntax of `static-plan-memory`."""
    tile_to_scratchpad: tuple[str, ...] = ()
    """The names of the spaces to tile into, the largest first. Each needs a capacity."""
    scratchpad: int | None = None
    """Shorthand for tiling into a space `L1` with this capacity in bytes."""
    has_data_cache: bool = Target.has_data_cache
    has_scarce_memory: bool = Target.has_scarce_memory
    accumulators_to_registers: bool = False
    """Off by default: only memplan's code generator keeps the marked accumulators in registers."""
    lower: bool = True
    """Whether to end with `convert-memory-to-memref`."""

    @property
    def _should_outline(self) -> bool:
        """Whether to outline repeated layers. A memory limit may require streaming across them."""
        return self.outline and self.simplify and self.memory_limit is None

    @property
    def _spaces(self) -> tuple[str, ...]:
        return *self.spaces, *[f"{SCRATCHPAD} capacity={self.scratchpad}"] * (
            self.scratchpad is not None
        )

    @property
    def tilers(self) -> list[ModulePass]:
        names = dict.fromkeys(
            (*self.tile_to_scratchpad, *[SCRATCHPAD] * (self.scratchpad is not None))
        )
        spaces = map(Spaces(Space(HOST_SPACE), self._spaces).__getitem__, names)
        # The package imports a pass when it is first used, and few compiles use this one.
        return [
            passes.TileToScratchpad(space.name, space.capacity, space.alignment) for space in spaces
        ]

    @property
    def _has_register_accumulators(self) -> bool:
        return self.accumulators_to_registers and self.fuse and not self.tilers

    def create_tensor_passes(self) -> tuple[ModulePass, ...]:
        target = self.resolved_target
        has_spare_bytes = self.stream and self.memory_limit is None and not self.tilers
        return _select_enabled(
            (True, LowerTmTensor()),
            (self.simplify, SimplifySizes()),
            (self._should_outline, OutlineRepeats()),
            (self.fuse, SplitPhases()),
            (self.simplify, Simplify()),
            (self.fuse, Fuse()),
            (self.stream, GathersToStencils()),
            (self.fuse, SkipMasked()),
            (self.fuse or self.weights is not None, NarrowWeights(self.weights, target=target)),
            (self.layouts, ChooseLayouts(pack_activations=has_spare_bytes, target=target)),
            (self.fold, FoldConstants()),
            (True, UpdateState()),
        )

    def create_buffer_passes(self) -> tuple[ModulePass, ...]:
        last_passes = _select_enabled(
            (self._has_register_accumulators, AccumulatorsToRegisters()),
            (self._should_outline, InlineRepeats()),
            (True, ResultsToArguments(public=self.result_arguments)),
        )
        stream = Stream(self.memory_limit, target=self.resolved_target, later_passes=last_passes)
        first_passes = _select_enabled(
            (True, Bufferize()),
            (self._has_register_accumulators, AccumulatorsToRegisters(mark_only=True)),
            (self._should_outline, InlineRepeats(_MAX_INLINED_OPS)),
            (self.in_place, InPlace()),
            (self.order, Order()),
            # With a scratchpad, each tile of a stream would fetch its weights again.
            (self.stream and (self.memory_limit is not None or not self.tilers), stream),
        )
        return *first_passes, *self.tilers, *last_passes

    @property
    def _planner(self) -> ModulePass:
        return StaticPlanMemory(
            capacity=self.memory_limit,
            spaces=self._spaces,
            replan=False,
            alignment=self.resolved_target.alignment,
            pointer_bytes=self.resolved_target.pointer_bytes,
        )

    def create_planning_passes(self) -> tuple[ModulePass, ...]:
        return _select_enabled(
            (self.plan, self._planner),
            (True, LowerAllocTensor(self.resolved_target.pointer_bytes)),
            (True, KillAfterLastUse()),
            (True, VerifyMemoryPlan()),
        )

    def run_stepwise(self, context: Context, module: ModuleOp) -> Iterator[ModulePass]:
        """Runs the pipeline on `module`, and yields each pass just before it runs."""
        if not is_planned(module):
            bufferize, *optimizations = self.create_buffer_passes()
            yield from _run_passes((*self.create_tensor_passes(), bufferize), context, module)
            yield from _run_validated_passes(optimizations, context, module)
        yield from _run_passes(self.create_planning_passes(), context, module)
        if self.lower:
            module.attributes[LOWERED] = UnitAttr()
            lowering = ConvertMemoryToMemref(pointer_bytes=self.resolved_target.pointer_bytes)
            yield from _run_passes([lowering], context, module)

    @pause_garbage_collector()
    @cache_nests()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if LOWERED not in op.attributes:
            for _ in self.run_stepwise(ctx, op):
                pass
        elif self.memory_limit is not None:
            # The arena is already one buffer and cannot shrink. Planning a copy checks that it
            # fits.
            self._planner.apply(ctx, op.clone())


def is_planned(module: ModuleOp) -> bool:
    """Returns whether `module` has a plan, across whose lifetimes no pass may move an op."""
    ops = walk_ops(module)
    has_tensors = any(isinstance(type_, TensorType) for op in ops for type_ in op.result_types)
    return any(get_dialect_name(op) == "memory" for op in ops) and not has_tensors


def _run_passes(
    steps: Iterable[ModulePass], context: Context, module: ModuleOp
) -> Iterator[ModulePass]:
    for step in steps:
        yield step
        step.apply(context, module)


def _run_validated_passes(
    steps: list[ModulePass], context: Context, module: ModuleOp
) -> Iterator[ModulePass]:
    """If the validator finds no sizes at which to check a pass, restarts without that pass."""
    types = (t for op in walk_ops(module) for t in op.result_types if isinstance(t, MemRefType))
    original = module.clone() if any(DYNAMIC_INDEX in t.get_shape() for t in types) else None
    index = 0
    while index < len(steps):
        yield steps[index]
        try:
            steps[index].apply(context, module)
            index += 1
        except UnvalidatedError as error:
            if original is None:
                raise
            name = steps.pop(index).name
            _LOG.warning("%s: warning: %s is left out: %s", error.place, name, _UNVALIDATED_REASON)
            module.body.erase_block(module.body.block, safe_erase=False)
            original.clone().body.move_blocks(module.body)
            index = 0


def _select_enabled(*steps: tuple[bool, ModulePass]) -> tuple[ModulePass, ...]:
    return tuple(step for is_enabled, step in steps if is_enabled)
