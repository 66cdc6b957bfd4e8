"""Checks that memplan does not modify xDSL, and that upstream xDSL parses memplan's output."""

import os
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from support import upstream
from support.agreement import FAMILIES, generate_program
from support.paths import REPOSITORY_ROOT
from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import f32
from xdsl.interpreter import Interpreter
from xdsl.interpreters import arith, func
from xdsl.parser import Parser
from xdsl.transforms import get_all_passes
from xdsl.xdsl_opt_main import xDSLOptMain

import memplan
from memplan import dialects, passes
from memplan.cli.opt_tool import MemplanOpt
from memplan.dialects.standard import DIALECTS
from memplan.dialects.xdsl_version import NEWEST_TESTED_VERSION

XDSL_OPT = Path(sysconfig.get_path("scripts"), "xdsl-opt")
UPSTREAM_CLASSES = {
    op.name: op for name in DIALECTS for op in get_all_dialects()[name]().operations
}
SUM = """func.func @main(%x: f32) -> f32 {
  %one = arith.constant 1.0 : f32
  %two = arith.constant 2.0 : f32
  %sum = arith.addf %one, %two : f32
  %y = arith.addf %sum, %x : f32
  %z = arith.addf %y, %x : f32
  func.return %z : f32
}
"""
BUFFERS = """func.func @buffers(%a: memref<4x4xf32>, %n: index, %c: i1) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %b = memref.alloc() : memref<4x4xf32>
  linalg.matmul ins(%a, %a : memref<4x4xf32>, memref<4x4xf32>) outs(%b : memref<4x4xf32>)
  %row = memref.subview %b[0, 0] [1, 4] [1, 1] : memref<4x4xf32> to memref<1x4xf32, strided<[4, 1]>>
  %total = scf.for %i = %c0 to %c4 step %c1 iter_args(%s = %n) -> (index) {
    %k = arith.addi %i, %c0 : index
    %v = memref.load %row[%c0, %k] : memref<1x4xf32, strided<[4, 1]>>
    %e = math.exp %v : f32
    scf.if %c {
      memref.store %e, %a[%i, %i] : memref<4x4xf32>
    }
    %t = affine.apply affine_map<(d0, d1) -> (d0 * 2 + d1)> (%s, %i)
    scf.yield %t : index
  }
  memref.dealloc %b : memref<4x4xf32>
  func.return %total : index
}
"""
TENSORS = """func.func @tensors(%a: tensor<4xf32>, %x: f32) -> tensor<4xf32> {
  %e = tensor.empty() : tensor<4xf32>
  %f = linalg.fill ins(%x : f32) outs(%e : tensor<4xf32>) -> tensor<4xf32>
  %s = linalg.add ins(%a, %f : tensor<4xf32>, tensor<4xf32>) outs(%e : tensor<4xf32>)
    -> tensor<4xf32>
  %m = arith.mulf %s, %s : tensor<4xf32>
  func.return %m : tensor<4xf32>
}
"""


@pytest.fixture
def run(tmp_path):
    def run_tool(tool, text, *flags):
        (tmp_path / "in.mlir").write_text(text)
        tool(args=[str(tmp_path / "in.mlir"), "-o", str(tmp_path / "out.mlir"), *flags]).run()
        return (tmp_path / "out.mlir").read_text()

    return run_tool


def parse_with_upstream_xdsl(text):
    context = Context()
    for name, factory in (*get_all_dialects().items(), ("memory", lambda: dialects.Memory)):
        context.register_dialect(name, factory)
    (module := Parser(context, text).parse_module()).verify()
    return module


def assert_upstream_classes(module):
    assert [
        op.name for op in module.walk() if type(op) is not UPSTREAM_CLASSES.get(op.name, type(op))
    ] == []


LOOPS = """func.func @loops(%a: memref<8xindex>, %x: index, %c: i1) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c8 = arith.constant 8 : index
  scf.for %i = %c0 to %c8 step %c1 {
    %k = arith.muli %i, %c2 : index
    %invariant = arith.addi %x, %x : index
    %repeated = arith.addi %x, %x : index
    %unused = arith.subi %x, %c1 : index
    %sum = arith.addi %invariant, %repeated : index
    memref.store %sum, %a[%k] : memref<8xindex>
  }
  scf.for %i = %c0 to %c8 step %c2 {
    scf.for %j = %c0 to %c2 step %c1 {
      memref.store %x, %a[%c0] : memref<8xindex>
    }
  }
  "scf.parallel"(%c0, %c8, %c1) <{operandSegmentSizes = array<i32: 1, 1, 1, 0>}> ({
  ^bb0(%i: index):
    memref.store %i, %a[%i] : memref<8xindex>
    scf.reduce
  }) : (index, index, index) -> ()
  affine.for %i = 0 to 8 {
    affine.store %x, %a[%i] : memref<8xindex>
  }
  %r = scf.if %c -> (index) {
    %t = arith.muli %x, %x : index
    scf.yield %t : index
  } else {
    scf.yield %x : index
  }
  func.return %r : index
}
"""
# Maps each program to the upstream passes that change it.
PIPELINES_BY_PROGRAM = {
    SUM: """arith-add-fastmath canonicalize convert-arith-to-riscv convert-arith-to-varith
        convert-func-to-llvm convert-func-to-x86-func eqsat-create-eclasses
        function-persist-arg-names""",
    BUFFERS: """approximate-math-with-bitcast canonicalize convert-arith-to-x86
        convert-func-to-riscv-func convert-linalg-to-loops convert-math-to-llvm
        convert-memref-to-ptr convert-memref-to-riscv convert-scf-to-cf eqsat-create-egraphs
        linalg-generalize-named-ops lower-affine memref-to-gpu scf-for-loop-unroll
        test-vectorize-matmul""",
    TENSORS: "empty-tensor-to-alloc-tensor lift-arith-to-linalg linalg-generalize-named-ops",
    LOOPS: """canonicalize convert-scf-to-cf convert-scf-to-openmp cse dce
        gpu-map-parallel-loops licm lower-affine scf-for-loop-flatten scf-for-loop-range-folding
        scf-for-loop-unroll scf-parallel-loop-tiling{parallel_loop_tile_sizes=2}""",
}


@pytest.mark.parametrize(
    ("pipeline", "text"),
    [
        pytest.param(pipeline, text, id=pipeline)
        for text, pipelines in PIPELINES_BY_PROGRAM.items()
        for pipeline in pipelines.split()
    ],
)
def test_upstream_pass_gives_same_ir_as_under_xdsl_opt(run, pipeline, text):
    flags = "-p", pipeline, "--print-op-generic"
    expected = run(xDSLOptMain, text, *flags)
    assert expected != run(xDSLOptMain, text, "--print-op-generic")
    assert run(MemplanOpt, text, *flags) == expected


def test_every_upstream_pass_is_available_unchanged():
    available_passes = MemplanOpt(args=[]).available_passes
    assert all(available_passes[name]() is load() for name, load in get_all_passes().items())


def test_xdsl_folds_and_interprets_parsed_module(run):
    assert "3.000000e+00" in run(MemplanOpt, SUM, "-p", "canonicalize")
    assert "varith.add" in run(MemplanOpt, SUM, "-p", "convert-arith-to-varith")
    constant_program = SUM.replace("%x: f32", "").replace("%x", "%two")
    results = []
    for module in memplan.parse(constant_program), parse_with_upstream_xdsl(constant_program):
        interpreter = Interpreter(module)
        interpreter.register_implementations(arith.ArithFunctions())
        interpreter.register_implementations(func.FuncFunctions())
        results += interpreter.call_op("main", ())
    assert results[0] == results[1] and "7.0" in repr(results[0])


def test_registration_preserves_upstream_op_classes():
    dialects.register(context := Context())
    assert vars(context).keys() == vars(Context()).keys()
    assert_upstream_classes(module := Parser(context, SUM + BUFFERS + TENSORS).parse_module())
    assert all(isinstance(op, context.get_op(op.name)) for op in module.walk())
    cast = context.get_op("memref.cast").get(module.body.block.ops.last.args[0], f32)
    assert type(cast) is UPSTREAM_CLASSES["memref.cast"]
    assert type(context.get_op("cf.cond_br").create()) is UPSTREAM_CLASSES["cf.cond_br"]
    assert type(context.get_op("arith.addf")(*[cast] * 2)) is UPSTREAM_CLASSES["arith.addf"]


PROGRAMS = {
    "example": (REPOSITORY_ROOT / "examples/two_layers.mlir").read_text,
    **{f"{f} {s}": lambda f=f, s=s: generate_program(f, s).text for f in FAMILIES for s in [0]},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_pass_emits_upstream_ops_that_xdsl_and_mlir_parse(run, name):
    pipeline, module = passes.MemplanPipeline(), memplan.parse(PROGRAMS[name]())
    steps = (
        *pipeline.create_tensor_passes(),
        *pipeline.create_buffer_passes(),
        *pipeline.create_planning_passes(),
    )
    for step in (*steps, passes.ConvertMemoryToMemref()):
        before = module.clone()
        step.apply(Context(), module)
        if not module.is_structurally_equivalent(before):
            assert_upstream_classes(module)
            parse_with_upstream_xdsl(text := run(MemplanOpt, dialects.to_text(module)))
            if "memory.alloc_" not in text:
                upstream.parse(text)


def run_xdsl_opt(text, *flags, **options):
    return subprocess.run([XDSL_OPT, *flags], input=text, capture_output=True, text=True, **options)


def test_pass_errors_are_xdsl_opt_diagnostics():
    too_small = ["-p", "static-plan-memory{capacity=8}"]
    for flags in too_small, ["-p", 'static-plan-memory{spaces="L1 size=1"}']:
        result = run_xdsl_opt(BUFFERS, *flags)
        assert (result.returncode, result.stderr.count("\n"), result.stdout) == (1, 1, "")
        assert "error: space" in result.stderr
    result = run_xdsl_opt(BUFFERS, *too_small, "--verify-diagnostics")
    assert result.returncode == 0 and "does not fit" in result.stdout


def simulate_xdsl_version(directory, version, startup_code=""):
    """Returns an environment in which xDSL reports `version`, after `startup_code` has run."""
    (record := directory / f"xdsl-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: xdsl\nVersion: {version}\n")
    entry_points = metadata.distribution("xdsl").read_text("entry_points.txt")
    (record / "entry_points.txt").write_text(entry_points)
    (directory / "sitecustomize.py").write_text(startup_code)
    return {**os.environ, "PYTHONPATH": str(directory)}


REMOVE_NAME = "import xdsl.dialects.memref as memref; del memref.DmaStartOp"


@pytest.mark.parametrize("version", ["0.50.0", "0.999.0"])
def test_unsupported_xdsl_disables_only_our_passes(tmp_path, version):
    environment = simulate_xdsl_version(tmp_path, version, REMOVE_NAME)
    assert "3.000000e+00" in run_xdsl_opt(SUM, "-p", "canonicalize", env=environment).stdout
    for tool, *arguments in (
        ("xdsl-opt", "-p", "static-plan-memory"),
        ("memplan-opt", "-p", "static-plan-memory"),
        ("memplan", "report", REPOSITORY_ROOT / "examples/square.mlir"),
    ):
        command = [XDSL_OPT.with_name(tool), *arguments]
        result = subprocess.run(command, input=SUM, capture_output=True, text=True, env=environment)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
        assert f"{NEWEST_TESTED_VERSION}, but {version} is installed" in result.stderr


def test_untested_xdsl_that_works_gets_one_warning(tmp_path):
    environment = simulate_xdsl_version(tmp_path, "0.999.0")
    result = run_xdsl_opt(BUFFERS, "-p", "static-plan-memory,lower-alloc-tensor", env=environment)
    assert (result.returncode, result.stderr.count("\n")) == (0, 1)
    assert "but 0.999.0 is installed" in result.stderr and "memory.alloc_storage" in result.stdout


UNSIGNED_LOOP = """func.func @main() -> i8 {
  %zero = arith.constant 0 : i8
  %one = arith.constant 1 : i8
  %end = arith.constant 200 : i8
  %result = scf.for unsigned %i = %zero to %end step %one iter_args(%count = %zero) -> i8 : i8 {
    %two = arith.addi %one, %one : i8
    %next = arith.addi %count, %two : i8
    scf.yield %next : i8
  }
  return %result : i8
}"""


@pytest.mark.parametrize("name", ["canonicalize", "scf-for-loop-unroll", "convert-scf-to-cf"])
def test_upstream_pass_keeps_unsigned_loop(run, name):
    text = run(MemplanOpt, UNSIGNED_LOOP, "-p", name)
    assert int(memplan.compile(memplan.parse(text), executor="debug")()) % 256 == 400 % 256


def test_canonicalize_keeps_rounding_mode(run):
    text = run(MemplanOpt, SUM.replace("%one, %two", "%one, %two upward"), "-p", "canonicalize")
    assert "%sum = arith.addf %one, %two {roundingmode = 2" in text


def test_cast_inserted_into_planned_ir_is_killed(run):
    text = """func.func @main(%x: memref<4xf32>, %out: memref<?xf32>, %tag: memref<1xi32>) {
      %c0 = arith.constant 0 : index
      %c4 = arith.constant 4 : index
      %arena = memory.alloc_storage(16) {memory.arena}
      %a = memory.alloc_tensor %arena[0] : memref<4xf32>
      memory.kill_object %arena : !memory.storage
      memref.dma_start %x[%c0], %a[%c0], %c4, %tag[%c0]
        : memref<4xf32>, memref<4xf32>, memref<1xi32>
      memref.dma_wait %tag[%c0], %c4 : memref<1xi32>
      memref.copy %a, %out : memref<4xf32> to memref<?xf32>
      memory.kill_object %a : memref<4xf32>
      func.return
    }"""
    printed = run(MemplanOpt, text)
    assert "memref.memory_space_cast" in printed and "memref.cast" in printed
    assert run(MemplanOpt, printed, "-p", "verify-memory-plan") == printed
    for executor in "debug", "vm", "graph":
        program = memplan.compile(memplan.parse(text), executor=executor, cache=False)
        program(x := np.arange(4, dtype=np.float32), out := 0 * x, np.zeros(1, np.int32))
        assert (out == x).all()
