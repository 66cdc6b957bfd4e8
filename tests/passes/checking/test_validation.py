"""Tests of the validator of `in-place`, `order` and `stream` on deliberately wrong rewrites."""

import ast
from pathlib import Path

import numpy as np
import pytest
from support.buffer_programs import BufferProgramBuilder
from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IndexType, IntegerAttr, f32
from xdsl.rewriter import InsertPoint, Rewriter

import memplan
from memplan.frontend.mlir import create_context
from memplan.passes import InPlace, Order, Stream
from memplan.passes.buffer import stream
from memplan.passes.buffer.in_place import coalescing
from memplan.passes.checking import validate_rewrites
from memplan.passes.checking.validate_rewrites import replay, validate_rewrite
from memplan.passes.checking.validate_rewrites.iterations import IterationLimitError, execute_loop
from memplan.passes.checking.validate_rewrites.moves import validate_allocation_moves
from memplan.passes.pipeline import MemplanPipeline

CONTEXT = create_context()


def find_ops(parent, name):
    return [op for op in parent.walk() if op.name == name]


def move_op(op, before):
    op.detach()
    Rewriter.insert_op(op, InsertPoint.before(before))


def capture_validation_error(program, edit):
    module = memplan.parse(program.text)
    with pytest.raises(memplan.MemplanError) as exc_info, validate_rewrite("an edit", module):
        edit(module)
    return exc_info.value.message.removeprefix("the result of an edit failed validation: ")


def build_stencil(rows, bound=None):
    builder = BufferProgramBuilder(bound=bound, lengths=())
    x, padded_rows = builder.add_input(rows, 16), rows + 2 if isinstance(rows, int) else "n + 2"
    padded = builder.fill(builder.alloc(padded_rows, 16), 2.0)
    builder.emit_generic("ramp", x, out=builder.emit_subview(padded, [1, 0], [rows, 16]))
    y = builder.emit_generic(
        "dot",
        padded,
        builder.add_input(3, 16),
        out=builder.fill(builder.alloc(rows, 16)),
        maps="i+k j; k j; i j",
    )
    return builder.build_program(builder.sum_rows(y))


def stream_and_edit(monkeypatch, program, edit=lambda loop: None):
    """Runs `stream` on `program`, applies `edit` to its loop before validation, and returns the
    loop.
    """
    module, original_cleanup = memplan.parse(program.text), stream.run_cse_and_dce

    def run_cleanup_and_edit(function):
        original_cleanup(function)
        if function.parent_op() is module:
            edit(*find_ops(function, "scf.for"))

    monkeypatch.setattr(stream, "run_cse_and_dce", run_cleanup_and_edit)
    Stream(memory_limit=1500).apply(CONTEXT, module)
    return find_ops(module, "scf.for")[0]


def test_validator_imports_no_rewrite_logic():
    sizes = ("algebra", "inference", "integers", "polynomial", "shapes")
    allowed = {f"memplan.analysis.sizes.{name}" for name in sizes}
    allowed |= {"memplan.analysis.symbols", "memplan.interfaces.control_flow"}
    allowed |= {"memplan.interfaces.shapes"}
    allowed |= {"memplan.errors", "memplan.interfaces.behaviour", "memplan.collector"}
    files = list(Path(validate_rewrites.__file__).parent.glob("*.py"))
    imported = {
        getattr(node, "module", None) or node.names[0].name
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    exempt_prefixes = (validate_rewrites.__name__, "memplan.dialects")
    assert {
        m for m in imported if m.startswith("memplan") and not m.startswith(exempt_prefixes)
    } == allowed


@pytest.mark.parametrize(
    "run",
    [
        lambda module: InPlace().apply(CONTEXT, module),
        lambda module: MemplanPipeline().apply(CONTEXT, module),
        lambda module: memplan.compile(module, cache=False),
    ],
)
def test_error_names_pass_location_and_buffer(run, monkeypatch):
    monkeypatch.setattr(coalescing.Interference, "has_conflict", lambda *_: False)
    module = memplan.parse("""func.func @main(%x: memref<4xf32>, %y: memref<4xf32>) {
      %a = memref.alloc() : memref<4xf32>
      %b = memref.alloc() : memref<4xf32>
      linalg.exp ins(%x : memref<4xf32>) outs(%a : memref<4xf32>)
      linalg.tanh ins(%a : memref<4xf32>) outs(%b : memref<4xf32>)
      linalg.add ins(%a, %b : memref<4xf32>, memref<4xf32>) outs(%y : memref<4xf32>)
      return
    }""")
    with pytest.raises(memplan.MemplanError) as exc_info:
        run(module)
    assert str(exc_info.value) == (
        "<string>:6:7: the result of in-place failed validation: linalg.generic reads %a[0:4], "
        "which holds [0:4] of %b from linalg.tanh at <string>:5:7 "
        "and should hold [0:4] of %a from linalg.exp at <string>:4:7"
    )


def build_two_chains():
    builder = BufferProgramBuilder()
    x, y = builder.add_input(4), builder.add_input(4)
    a, b = builder.emit_generic("sin", x), builder.emit_generic("checked", x)
    builder.call(lambda argument: builder.emit_generic("bump", out=argument), y)
    builder.emit_generic("cos", a, out=y)
    builder.emit_generic("sub", b, builder.fill(builder.alloc(4), 0.0), out=x)
    builder.emit_generic("checked", y)
    return builder.build_program(
        builder.emit_generic("cos", a),
        builder.copy(a, builder.alloc(4)),
        builder.emit_generic("sin", builder.emit_generic("sin", a)),
    )


def find_generic(module, index):
    return find_ops(module, "linalg.generic")[index]


def replace_constant(module):
    find_ops(module, "arith.constant")[1].properties["value"] = FloatAttr(-0.0, f32)


def set_operand(op, position, value):
    op.operands[position] = value


def swap_subtraction_operands(module):
    (op,) = find_ops(module, "arith.subf")
    op.set_operands(op.operands[::-1])


def swap_locations(module):
    a, b = find_generic(module, 5), find_generic(module, 6)
    a.location, b.location = b.location, a.location


def merge_result_buffers(module):
    set_operand(find_ops(module, "func.return")[0], 1, find_generic(module, 0).operands[1])
    set_operand(find_ops(module, "func.return")[0], 0, find_generic(module, 0).operands[1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replace_constant, "from another scalar"),
        (swap_subtraction_operands, "and should hold"),
        (swap_locations, "computes something else"),
        (merge_result_buffers, "func.return returns"),
        (lambda m: Rewriter.erase_op(find_ops(m, "func.call")[0]), "ahead of an effect"),
        (lambda m: Rewriter.erase_op(find_generic(m, 2)), "in the turn of linalg.generic"),
        (lambda m: Rewriter.erase_op(find_generic(m, 4)), "no longer makes all its assertions"),
        (lambda m: Rewriter.erase_op(find_generic(m, 8)), "func.return has an effect in the turn"),
        (lambda m: Rewriter.erase_op(find_ops(m, "memref.copy")[0]), "which holds nothing"),
        (lambda m: Rewriter.erase_op(find_ops(m, "func.func")[1]), "other functions"),
        (lambda m: move_op(find_generic(m, 0), find_generic(m, 2)), "at another time"),
        (
            lambda m: move_op(find_ops(m, "memref.alloc")[0], find_generic(m, 2)),
            "where it is not defined",
        ),
        (
            lambda m: set_operand(find_generic(m, 2), 1, find_generic(m, 0).operands[0]),
            "in the place of",
        ),
        (
            lambda m: set_operand(find_ops(m, "func.call")[0], 0, find_generic(m, 0).operands[0]),
            "another value for its operand",
        ),
    ],
)
def test_incorrect_rewrite_is_rejected(edit, message):
    assert message in capture_validation_error(build_two_chains(), edit)


def test_independent_ops_may_be_swapped():
    module = memplan.parse(build_two_chains().text)
    with validate_rewrite("an edit", module):
        move_op(first := find_generic(module, 0), find_ops(module, "func.call")[0])
    assert find_generic(module, 1) is first


def record_statements(monkeypatch):
    replays, original = [], replay.Replay._execute_statement
    monkeypatch.setattr(
        replay.Replay,
        "_execute_statement",
        lambda *args: (replays.append(args[0]), original(*args)),
    )
    return replays


def test_validation_cost_is_independent_of_trip_count(monkeypatch):
    monkeypatch.setattr(stream.Stream, "_measure_arena_bytes", lambda *_: 0)
    replays = record_statements(monkeypatch)
    stream_and_edit(monkeypatch, build_stencil(1000))
    baseline_count = len(replays)
    stream_and_edit(monkeypatch, build_stencil(10**9))
    assert 0 < len(replays) - baseline_count < 2 * baseline_count < 200


def test_long_nonlinear_loop_aborts_validation():
    variables = {"square": 0}

    def run_body(count):
        variables["square"] = int(count) ** 2

    execute_loop(run_body, 1000, [], variables)
    assert variables == {"square": 999**2}
    with pytest.raises(IterationLimitError):
        execute_loop(run_body, 10**6, [], variables)


def make_iteration_skipper(iteration):
    def edit_loop(loop):
        guard = find_ops(loop, "scf.if")[-1]
        constant = arith.ConstantOp(IntegerAttr(iteration, IndexType()))
        differs = arith.CmpiOp(loop.body.block.args[0], constant, "ne")
        condition = arith.AndIOp(differs, guard.operands[0])
        Rewriter.insert_op([constant, differs, condition], InsertPoint.before(guard))
        guard.operands[0] = condition.result

    return edit_loop


@pytest.mark.parametrize("iteration", [0, 3, 4, 5, 777])
def test_single_wrong_iteration_is_detected(monkeypatch, iteration):
    with pytest.raises(memplan.MemplanError, match="the result of stream failed validation"):
        stream_and_edit(monkeypatch, build_stencil(20_000), make_iteration_skipper(iteration))


def test_sampled_dynamic_sizes_cover_all_tiling_cases(monkeypatch):
    replays = record_statements(monkeypatch)
    loop = stream_and_edit(monkeypatch, build_stencil("n", bound=5000))
    tile = find_ops(loop, "memref.alloc")[-1].results[0].type.get_shape()[0]
    sizes = {size for run in replays for size in run.values.scenario.used.values()}
    assert tile > 3
    assert {0, 1, 5000} <= sizes
    assert any(size > 2 * tile for size in sizes - {5000})
    assert {0, 1, tile - 1} <= {size % tile for size in sizes if tile < size < 5000}


@pytest.mark.parametrize(
    "constraint",
    [
        "%view = memref.cast %x0 : memref<?xf32> to memref<77xf32>",
        "memref.copy %x1, %x0 : memref<?xf32> to memref<?xf32>",
        "%view = memref.subview %x0[4000000] [2] [1] : memref<?xf32> to"
        " memref<2xf32, strided<[1], offset: 4000000>>",
        "%k = arith.constant 48 : index\n%q = arith.divui %n, %k : index\n"
        "%view = memref.expand_shape %x0 [[0, 1]] output_shape [%q, 48]"
        " : memref<?xf32> into memref<?x48xf32>",
        "%k = arith.constant 123 : index\n%fine = arith.cmpi eq, %n, %k : index\n"
        'cf.assert %fine, "wrong size"',
    ],
)
def test_sampled_sizes_satisfy_program_constraints(constraint):
    builder = BufferProgramBuilder(lengths=())
    x, _ = builder.add_input("n"), builder.add_input("n")
    builder.lines.append(constraint)
    program = builder.build_program(builder.emit_generic("cos", builder.emit_generic("sin", x)))
    message = capture_validation_error(
        program, lambda m: move_op(find_generic(m, 0), find_ops(m, "func.return")[0])
    )
    assert "which holds nothing" in message
    InPlace().apply(CONTEXT, module := memplan.parse(program.text))
    assert len(find_ops(module, "memref.alloc")) == 1


def test_long_size_chain_does_not_exceed_recursion_limit():
    builder = BufferProgramBuilder(lengths=[3])
    x, one, size = builder.add_input("n"), builder.emit_index(1), "%n"
    for kind in ("addi", "subi") * 700:
        size = builder.emit_value(f"arith.{kind} {size}, {one} : index")
    program = builder.build_program(
        builder.emit_generic("cos", builder.emit_generic("sin", x, out=builder.alloc(size)))
    )
    executable = memplan.compile(memplan.parse(program.text), executor="debug", cache=False)
    np.testing.assert_allclose(executable(*program.calls[0]), np.cos(np.sin(*program.calls[0])))
    assert executable.arena_bytes == 0


def test_order_is_validated_when_it_runs_alone(monkeypatch):
    def reverse(program):
        return [(program.steps[:2], program.steps[1::-1])] * next(repeat_counts, 0)

    repeat_counts = iter([1])
    monkeypatch.setattr("memplan.passes.buffer.order._find_reorderings", reverse)
    builder = BufferProgramBuilder()
    a, b = builder.alloc(4), builder.alloc(4)
    program = builder.build_program(
        builder.emit_generic("cos", builder.emit_generic("sin", builder.add_input(4), out=a), out=b)
    )
    with pytest.raises(memplan.MemplanError, match="the result of order failed validation"):
        Order().apply(CONTEXT, memplan.parse(program.text))


@pytest.mark.parametrize(("target", "is_in_loop"), [(0, True), (1, False), (2, True), (3, False)])
def test_allocation_may_move_into_branch_but_not_loop(target, is_in_loop):
    module = memplan.parse("""func.func @main(%c: i1, %n: index) {
      %a = memref.alloc() : memref<4xf32>
      scf.for %i = %n to %n step %n { scf.if %c { cf.assert %c, "0" } }
      scf.if %c { cf.assert %c, "1" }
      cf.br ^again
    ^again:
      cf.assert %c, "2"
      cf.cond_br %c, ^again, ^end
    ^end:
      cf.assert %c, "3"
      return
    }""")
    try:
        with validate_allocation_moves("an edit", allocations := find_ops(module, "memref.alloc")):
            move_op(*allocations, find_ops(module, "cf.assert")[target])
    except memplan.MemplanError as error:
        assert is_in_loop and "memref.alloc of %a has moved into a loop" in error.message
    else:
        assert not is_in_loop
