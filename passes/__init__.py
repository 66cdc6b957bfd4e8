"""The passes, and `plan_of` to read their plan. Each is imported when it is first used."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from xdsl.passes import ModulePass

from memplan.dialects.xdsl_version import check_xdsl_version

# Pass name: "module.Class", under this package.
_PASS_PATHS = {
    "lower-tm-tensor": "tensor.lower_tm_tensor.LowerTmTensor",
    "simplify": "tensor.simplify.Simplify",
    "outline-repeats": "tensor.outline_repeats.OutlineRepeats",
    "inline-repeats": "buffer.inline_repeats.InlineRepeats",
    "split-phases": "tensor.split_phases.SplitPhases",
    "gathers-to-stencils": "tensor.gathers_to_stencils.GathersToStencils",
    "fuse": "tensor.fuse.Fuse",
    "skip-masked": "tensor.skip_masked.SkipMasked",
    "update-state": "tensor.update_state.UpdateState",
    "narrow-weights": "tensor.narrow_weights.NarrowWeights",
    "choose-layouts": "tensor.choose_layouts.ChooseLayouts",
    "fold-constants": "tensor.fold_constants.FoldConstants",
    "in-place": "buffer.in_place.InPlace",
    "order": "buffer.order.Order",
    "stream": "buffer.stream.Stream",
    "tile-to-scratchpad": "buffer.tile_to_scratchpad.TileToScratchpad",
    "accumulators-to-registers": "buffer.accumulators_to_registers.AccumulatorsToRegisters",
    "memplan-pipeline": "pipeline.MemplanPipeline",
    "simplify-sizes": "tensor.simplify_sizes.SimplifySizes",
    "bufferize": "tensor.bufferize.Bufferize",
    "results-to-arguments": "buffer.results_to_arguments.ResultsToArguments",
    "static-plan-memory": "planning.static_plan_memory.StaticPlanMemory",
    "lower-alloc-tensor": "planning.lower_alloc_tensor.LowerAllocTensor",
    "kill-after-last-use": "planning.kill_after_last_use.KillAfterLastUse",
    "verify-memory-plan": "checking.verify_memory_plan.VerifyMemoryPlan",
    "convert-memory-to-memref": "planning.convert_memory_to_memref.ConvertMemoryToMemref",
}
_OTHER_PATHS = ("planning.read_plan.plan_of", "planning.static_plan_memory.offsets.DoesNotFitError")
_PUBLIC_PATHS = {path.rpartition(".")[2]: path for path in (*_PASS_PATHS.values(), *_OTHER_PATHS)}


def _import_object(path: str) -> Any:
    """Imports the object at `path`, which is `module.name` relative to this package."""
    module, _, name = path.rpartition(".")
    with check_xdsl_version():
        return getattr(import_module(f"{__name__}.{module}"), name)


ALL_PASSES: dict[str, Callable[[], type[ModulePass]]] = {
    name: partial(_import_object, path) for name, path in _PASS_PATHS.items()
}

__all__ = [*_PUBLIC_PATHS]  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_object(_PUBLIC_PATHS[name])
