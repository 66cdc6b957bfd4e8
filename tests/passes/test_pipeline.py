"""Checks that `compile` and `memplan-pipeline` run the same passes and alter no process state."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
from support.paths import REPOSITORY_ROOT
from xdsl.ir import Block

import memplan
from memplan.cli import opt
from memplan.codegen.cross import normalize_triple
from memplan.codegen.machine import resolve_target
from memplan.collector import pause_garbage_collector
from memplan.compiler.binding import bind_entry_point
from memplan.compiler.options import Options
from memplan.compiler.planning import create_pipeline, plan_module
from memplan.frontend.mlir import create_context
from memplan.passes import ALL_PASSES, StaticPlanMemory, VerifyMemoryPlan

TARGETS = {"x86": ("znver4", "x86_64-linux-gnu"), "m4": ("cortex-m4", "thumbv7em-none-eabihf")}
MODELS = ["examples/two_layers.mlir", "lit_tests/buffer/accumulators-to-registers.mlir"]


@pytest.mark.parametrize("target_name", TARGETS)
@pytest.mark.parametrize("model", MODELS)
def test_opt_prints_the_ir_that_compile_runs(model, target_name, capsys):
    cpu, triple = TARGETS[target_name]
    target = resolve_target(cpu, normalize_triple(triple))
    planned = plan_module(bind_entry_point(REPOSITORY_ROOT / model, Options()), Options(), target)
    options = {"result_arguments": True, "accumulators_to_registers": True, "lower": False}
    options |= {k: v for k, v in asdict(target).items() if k not in ("triple", "cpu", "features")}
    spec = " ".join(f"{name}={str(value).lower()}" for name, value in options.items())
    assert opt.main([str(REPOSITORY_ROOT / model), "-p", f"memplan-pipeline{{{spec}}}"]) == 0
    assert capsys.readouterr().out.strip() == memplan.dialects.to_text(planned.module)


def test_every_pass_of_compile_is_registered():
    pipeline = create_pipeline(Options(), resolve_target())
    steps = (
        *pipeline.create_tensor_passes(),
        *pipeline.create_buffer_passes(),
        *pipeline.create_planning_passes(),
    )
    assert all(ALL_PASSES[step.name]() is type(step) for step in steps)


def test_compile_preserves_collector_and_switch_interval(monkeypatch):
    monkeypatch.delattr(sys, "setswitchinterval")
    monkeypatch.delattr(gc, "freeze")
    memplan.compile(REPOSITORY_ROOT / MODELS[0], cache=False)
    assert gc.isenabled()


def test_overlapping_pauses_restore_collector():
    first, second = pause_garbage_collector(), pause_garbage_collector()
    with ThreadPoolExecutor(1) as thread:
        first.__enter__()
        thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert not gc.isenabled()
        thread.submit(second.__exit__, None, None, None).result()
    assert gc.isenabled()


def test_verifier_does_not_modify_module(monkeypatch):
    text = """%a = memref.alloc() : memref<4xf32>
    "npu.use"(%a) : (memref<4xf32>) -> ()"""
    module = memplan.parse(text, context=(context := create_context(allow_unregistered=True)))
    StaticPlanMemory().apply(context, module)
    detach_op = Block.detach_op

    def detach_from_copy(block, op):
        assert not module.is_ancestor(op)
        return detach_op(block, op)

    monkeypatch.setattr(Block, "detach_op", detach_from_copy)
    VerifyMemoryPlan(leaks=False).apply(context, module)
