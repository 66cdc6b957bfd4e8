"""Plans real models that upstream MLIR has bufferized and inserted deallocations into."""

import numpy as np
import pytest
from support import upstream
from support.paths import TESTS_DIRECTORY
from support.plans import apply_passes
from torch_mlir.passmanager import PassManager

import memplan
from memplan import passes
from memplan.passes import plan_of

MODELS = TESTS_DIRECTORY / "models"
BUFFERIZE = (
    "builtin.module(one-shot-bufferize{bufferize-function-boundaries"
    " function-boundary-type-conversion=identity-layout-map},canonicalize,cse,"
    "buffer-deallocation-pipeline)"
)


@pytest.mark.parametrize("name", ["bert", "unet"])
def test_arena_reaches_lower_bound_and_model_runs(name):
    upstream_module = upstream.parse((MODELS / f"{name}.mlir").read_text())
    PassManager.parse(BUFFERIZE, upstream_module.context).run(upstream_module.operation)
    module = apply_passes(memplan.parse(str(upstream_module)), passes.StaticPlanMemory())

    plan = plan_of(module)
    assert plan.lower_bound_bytes <= plan.arena_bytes <= 1.01 * plan.lower_bound_bytes
    assert [buffer.is_result for buffer in plan.unplanned] == [True]

    arrays = np.load(MODELS / f"{name}.npz")
    inputs = [arrays[key] for key in arrays if key.startswith("in")]
    result = memplan.compile(module, executor="debug", cache=False)(*inputs)
    np.testing.assert_allclose(result, arrays["out0"], rtol=1e-3, atol=2e-4)
