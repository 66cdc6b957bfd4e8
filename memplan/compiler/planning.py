"""The second stage of `compile`: runs the passes and extracts the plan. It generates no code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from xdsl.passes import ModulePass

from memplan.compiler.binding import BoundModule
from memplan.compiler.bounds import find_unbounded_dimensions
from memplan.compiler.folding import fold_initializer
from memplan.compiler.options import Options, check_option
from memplan.compiler.planned_entry import (
    find_unbounded_arena_dimensions,
    outline_size_functions,
    update_signature,
)
from memplan.dialects.locations import create_error_at
from memplan.errors import DoesNotFitError
from memplan.frontend.mlir import create_context
from memplan.passes.buffer.stream import Stream
from memplan.passes.pipeline import MemplanPipeline, is_planned
from memplan.passes.planning.read_plan import plan_of
from memplan.passes.tensor.bufferize import Bufferize
from memplan.plan import Plan, TradeoffPoint
from memplan.target import Target
from memplan.weights import Weight


@dataclass
class PlannedModule(BoundModule):
    """A module whose memory is planned and verified, with its kill ops inserted.

    The entry function takes its inputs and params, followed by the output buffers for its results.
    """

    plan: Plan
    sizing: tuple[str, ...]
    """The names of the functions that compute, from the inputs and params, the dynamic sizes of the
    output buffers, and then the size of the arena if it is unbounded.
    """


def plan_module(
    bound: BoundModule,
    options: Options,
    target: Target,
    *,
    report_progress: Callable[[str], object] = lambda stage: None,
    on_folded: Callable[[list[Weight]], object] = lambda params: None,
) -> PlannedModule:
    """Runs the pipeline on the module of `bound`, in place, and returns it with its plan.

    `on_folded` is called with the params as soon as constant folding has finalized them.
    """
    module = bound.module
    try:
        for step in _run_pipeline(bound, create_pipeline(options, target), on_folded):
            report_progress(step.name)
    except DoesNotFitError as error:
        unbounded = find_unbounded_dimensions(bound.signature.inputs, bound.labels)
        flags = " ".join(dict.fromkeys(dimension.flag for dimension in unbounded))
        if error.needed is None and flags:
            raise DoesNotFitError(f"{error.message}; add {flags}", error.place) from None
        raise
    memory_plan = replace(
        plan_of(module, bound.entry), unbounded=find_unbounded_arena_dimensions(bound)
    )
    if options.memory_limit is not None and (memory_plan.arena_bytes or 0) > options.memory_limit:
        problem = (
            f"the plan needs {memory_plan.arena_bytes} bytes, "
            f"and the limit is {options.memory_limit}"
        )
        raise bound.signature.create_error("the arena", problem)
    sizing = outline_size_functions(bound, memory_plan)
    return PlannedModule(
        **{**vars(bound), "signature": update_signature(bound)}, plan=memory_plan, sizing=sizing
    )


def compute_tradeoff(
    bound: BoundModule, options: Options, target: Target
) -> tuple[TradeoffPoint, ...]:
    """Returns the arena sizes that streaming achieves, with their costs. Modifies `bound`."""
    check_option(
        options.scratchpad is None, "scratchpad", "None, for --tradeoff", options.scratchpad
    )
    if is_planned(bound.module):
        raise create_error_at(
            bound.module, "expected a model that is not yet planned, for --tradeoff"
        )
    pipeline = replace(create_pipeline(options, target), stream=True, outline=False)
    stream = next(step for step in _run_pipeline(bound, pipeline) if isinstance(step, Stream))
    return tuple(stream.compute_tradeoff(create_context(), bound.module))


def create_pipeline(options: Options, target: Target) -> MemplanPipeline:
    """Returns the pipeline whose output memplan's code generator takes."""
    return MemplanPipeline(
        result_arguments=True,
        accumulators_to_registers=True,
        lower=False,
        target=target,
        **options.switches,
    )


def _run_pipeline(
    bound: BoundModule,
    pipeline: MemplanPipeline,
    on_folded: Callable[[list[Weight]], object] = lambda params: None,
) -> Iterator[ModulePass]:
    """Yields each pass before it runs. Params are not part of the IR, so they are folded here."""
    for step in pipeline.run_stepwise(create_context(), bound.module):
        if isinstance(step, Bufferize):
            fold_initializer(bound)
            on_folded(bound.params)
        yield step
