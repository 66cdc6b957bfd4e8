"""Unknown ops with regions, the `async` dialect and queued `gpu` ops."""

from dataclasses import replace

import pytest
from support.async_programs import AsyncWriter
from support.device import SCHEDULES, Device
from support.device_programs import check_on_device
from support.plans import BYTES, apply_passes, parse_shorthand, plan_program

from memplan import MemplanError, hooks, passes
from memplan.dialects import AllocTensorOp
from memplan.dialects.locations import get_op_name
from memplan.interfaces import behaviour

TOKEN, VALUE = "!async.token", "!async.value<!B>"


def format_read(name):
    return f'"dev.read"(%{name}) : (!B) -> ()\n'


def format_allocation(name):
    return f'%{name} = new\n"dev.fill"(%{name}) : (!B) -> ()\n'


def format_copy(source, target):
    return f"{format_allocation(target)}{format_read(source)}"


def format_execute(name, body, dependency=None):
    operand, operand_type = (f"%{dependency}", TOKEN) if dependency else ("", "")
    return f"""%{name} = "async.execute"({operand}) ({{
      {body}"async.yield"() : () -> ()
    }}) : ({operand_type}) -> {TOKEN}\n"""


def format_execute_with_result(body, result):
    return f"""%t, %v = "async.execute"() ({{
      {body}"async.yield"(%{result}) : (!B) -> ()
    }}) : () -> ({TOKEN}, {VALUE})\n"""


def format_await(name):
    return f'"async.await"(%{name}) : ({TOKEN}) -> ()\n'


def format_deferred_region(body):
    return f'"other.defer"() ({{\n{body}"other.end"() : () -> ()\n}}) : () -> ()\n'


def format_loop(body):
    return f"scf.for %i = %c0 to %c4 step %c1 {{\n{body}}}\n"


def wrap_in_main(body, functions=""):
    flush = '"dev.flush"() : () -> ()'
    return f"{functions}\nfunc.func @main() {{\nconstants\n{body}{flush}\nreturn\n}}"


def plan_and_run(body, functions="", **options):
    """Plans `body`, and asserts that it reads the same data under each schedule without leaks."""
    result = plan_program(wrap_in_main(body, functions), **options)
    lowered = apply_passes(result.module.clone(), passes.ConvertMemoryToMemref())
    for schedule in SCHEDULES:
        expected, actual = Device(result.source, schedule), Device(lowered, schedule)
        for device in expected, actual:
            device.call("main", ())
        assert actual.trace == expected.trace != []
        assert actual.count_allocations() == 0
    return result


def assert_overlap_is_detected(module, first, second):
    ops = {op.tensor.name_hint: op for op in module.walk() if isinstance(op, AllocTensorOp)}
    assert ops[first].offset != ops[second].offset
    low, high = sorted((ops[first], ops[second]), key=lambda op: op.offset)
    high.static_offset = low.static_offset
    with pytest.raises(MemplanError, match="overlaps"):
        apply_passes(module, passes.VerifyMemoryPlan())


def lower(text):
    return str(apply_passes(plan_program(text).module, passes.ConvertMemoryToMemref()))


ADDRESS = '%p = "dev.address"(%a) : (!B) -> index\n'
READER = f"func.func private @read(%x: !B) {{\n{format_read('x')}return\n}}\n"
DEFERRER = (
    f"func.func private @defer(%x: !B) {{\n{format_deferred_region(format_read('x'))}return\n}}\n"
)
DEFERRED_USES = {
    "direct": format_deferred_region(format_read("a")),
    "nested": format_deferred_region(format_loop(format_deferred_region(format_read("a")))),
    "view": f"%view = memref.cast %a : !B to !B\n{format_deferred_region(format_read('view'))}",
    "address": ADDRESS + format_deferred_region('"dev.read"(%p) : (index) -> ()\n'),
    "call in the region": format_deferred_region("func.call @read(%a) : (!B) -> ()\n"),
    "region in a callee": "func.call @defer(%a) : (!B) -> ()\n",
}


@pytest.mark.parametrize("case", DEFERRED_USES)
def test_unknown_op_captures_what_its_regions_use(case):
    body = (
        format_allocation("a")
        + DEFERRED_USES[case]
        + format_allocation("b")
        + format_allocation("c")
    )
    result = plan_and_run(body, READER + DEFERRER)
    assert result.plan.arena_bytes == 2 * BYTES
    assert_overlap_is_detected(result.module, "a", "b")


def test_checker_finds_region_captures_without_the_shared_default(monkeypatch):
    module = plan_program(
        wrap_in_main(
            format_allocation("a")
            + format_deferred_region(format_read("a"))
            + format_allocation("b")
        )
    ).module
    describe_unknown = behaviour._build_conservative_behaviour
    monkeypatch.setattr(
        behaviour,
        "_build_conservative_behaviour",
        lambda op: replace(describe_unknown(op), captures=()),
    )
    assert_overlap_is_detected(module, "a", "b")


def test_borrowing_op_does_not_capture_what_its_regions_use():
    text = wrap_in_main(
        format_allocation("a") + format_deferred_region(format_read("a")) + format_allocation("b")
    )
    assert plan_program(text, unknown_ops_borrow=True).plan.arena_bytes == BYTES


def test_synchronous_standard_region_does_not_capture():
    region = '"omp.parallel"() <{operandSegmentSizes = array<i32: 0, 0, 0, 0, 0, 0>}> ({\n'
    region += format_read("a")
    region += '"omp.terminator"() : () -> ()\n}) : () -> ()\n'
    assert (
        plan_program(
            wrap_in_main(format_allocation("a") + region + format_allocation("b"))
        ).plan.arena_bytes
        == BYTES
    )


@pytest.mark.parametrize(
    "start",
    [format_deferred_region, lambda body: format_execute("t", body)],
    ids=["unknown", "async"],
)
def test_deallocation_in_unawaited_region_is_preserved(start):
    body = format_allocation("a") + start(
        f"{format_allocation('b')}{format_read('a')}free %a\nfree %b\n"
    )
    assert set(plan_and_run(body).reasons) == {"%a", "%b"}
    lowered = lower(wrap_in_main(body))
    assert lowered.count("memref.dealloc") == 2
    assert "memref.dealloc" not in lowered[lowered.index("dev.flush") :]


def test_buffer_of_unawaited_task_is_not_released():
    assert "memref.dealloc" not in lower(
        wrap_in_main(format_allocation("a") + format_execute("t", format_read("a")))
    )


@pytest.mark.parametrize(
    "start",
    [format_deferred_region, lambda body: format_execute("t", body)],
    ids=["unknown", "async"],
)
def test_optimization_passes_preserve_buffer_used_in_region(start):
    module = parse_shorthand(f"""func.func @main(%x: !B, %y: !B) {{
      %a = new
      add %x, %x -> %a
      {start(format_read("a"))}
      %b = new
      add %a, %a -> %b
      %c = new
      add %b, %b -> %c
      add %c, %x -> %y
      return
    }}""")
    apply_passes(module, passes.InPlace(), passes.Order(), passes.Stream())
    buffer = next(op for op in module.walk() if get_op_name(op) == "dev.read").operands[0]
    writers = [op for op in module.walk() if buffer in hooks.behaviour_of(op).writes]
    assert len(writers) == 1


GROUP = '%g = "async.create_group"(%c4) : (index) -> !async.group\n'
ADD = f'%rank = "async.add_to_group"(%t, %g) : ({TOKEN}, !async.group) -> index\n'
AWAIT_ALL = '"async.await_all"(%g) : (!async.group) -> ()\n'
AWAIT_VALUE = f'%r = "async.await"(%v) : ({VALUE}) -> !B\n'
TASK = format_execute("t", format_read("a"))
WAITER = f"func.func private @wait(%g: !async.group) {{\n{AWAIT_ALL}return\n}}\n"
STARTS_AND_WAITS = {
    "token": (TASK, format_await("t")),
    "value": (format_execute_with_result(format_read("a"), "a"), AWAIT_VALUE + format_read("r")),
    "dependency": (TASK + format_execute("u", "", "t"), format_await("u")),
    "await in a task": (TASK + format_execute("u", format_await("t")), format_await("u")),
    "nested task": (format_execute("u", TASK + format_await("t")), format_await("u")),
    "group": (GROUP + TASK + ADD, AWAIT_ALL),
    "group filled in a loop": (GROUP + format_loop(TASK + ADD), AWAIT_ALL),
    "group awaited in a callee": (
        GROUP + format_loop(TASK + ADD),
        "func.call @wait(%g) : (!async.group) -> ()\n",
    ),
}


@pytest.mark.parametrize("case", STARTS_AND_WAITS)
def test_task_keeps_its_buffers_exactly_until_its_wait(case):
    start, end = STARTS_AND_WAITS[case]
    after = plan_and_run(format_allocation("a") + start + end + format_allocation("b"), WAITER)
    assert (after.plan.arena_bytes, after.reasons) == (BYTES, {})
    during = plan_and_run(format_allocation("a") + start + format_allocation("b") + end, WAITER)
    assert during.plan.arena_bytes == 2 * BYTES
    assert_overlap_is_detected(during.module, "a", "b")


def test_awaiting_one_group_does_not_end_another():
    other = GROUP.replace("%g", "%h") + AWAIT_ALL.replace("%g", "%h")
    body = (
        format_allocation("a")
        + GROUP
        + format_loop(TASK + ADD)
        + other
        + format_allocation("b")
        + AWAIT_ALL
    )
    assert_overlap_is_detected(plan_and_run(body).module, "a", "b")


@pytest.mark.parametrize("strategy", ["arena", "pool"])
def test_yielded_buffer_outlives_the_other_buffers_of_its_task(strategy):
    task = format_execute_with_result(format_allocation("a") + format_copy("a", "b"), "b")
    body = task + AWAIT_VALUE + format_allocation("c") + format_read("r") + "free %r\n"
    result = plan_and_run(body, strategy=strategy)
    if strategy == "arena":
        assert (result.plan.arena_bytes, result.reasons) == (2 * BYTES, {})
        assert_overlap_is_detected(result.module, "b", "c")


def test_temporaries_of_a_task_share_bytes_with_one_another_only():
    chain = (
        format_allocation("a")
        + format_copy("a", "b")
        + format_copy("b", "c")
        + format_copy("c", "d")
        + format_copy("d", "e")
    )
    progress = '"dev.progress"() : () -> ()\n'
    result = plan_and_run(
        format_execute("t", chain)
        + format_allocation("f")
        + progress
        + format_read("f")
        + format_await("t")
    )
    assert result.plan.arena_bytes == result.plan.lower_bound_bytes == 3 * BYTES
    assert_overlap_is_detected(result.module, "a", "f")


def test_concurrent_runs_of_a_task_release_their_own_temporaries():
    body = (
        GROUP
        + format_loop(format_execute("t", format_allocation("a") + format_read("a")) + ADD)
        + AWAIT_ALL
    )
    assert set(plan_and_run(body).reasons) == {"%a"}
    lowered = lower(wrap_in_main(body))
    assert lowered.index("memref.dealloc") < lowered.index("async.yield")


def define_async_function(body, attributes=""):
    return f""""async.func"() <{{sym_name = "f", function_type = (!B) -> {TOKEN}{attributes}}}> ({{
      {f'^entry(%x: !B):\n{body}"async.return"() : () -> ()' if body else ""}
    }}) : () -> ()"""


@pytest.mark.parametrize(
    ("function", "buffer_count"),
    [
        (define_async_function(format_read("x")), 1),
        (define_async_function(format_copy("x", "own")), 1),
        (define_async_function(format_deferred_region(format_read("x"))), 2),
        (define_async_function(""), 1),
        (define_async_function("", ", arg_attrs = [{memory.captures}]"), 2),
    ],
    ids=["reads", "allocates", "captures", "declared", "declared to capture"],
)
def test_async_call_keeps_its_operands(function, buffer_count):
    call = format_allocation("a") + f'%t = "async.call"(%a) <{{callee = @f}}> : (!B) -> {TOKEN}\n'
    after = plan_program(wrap_in_main(call + format_await("t") + format_allocation("b"), function))
    assert after.plan.arena_bytes == buffer_count * BYTES
    during = plan_program(wrap_in_main(call + format_allocation("b") + format_await("t"), function))
    assert_overlap_is_detected(during.module, "a", "b")


COROUTINE = f"""func.func private @task(%x: !B) -> {TOKEN} {{
  %token = "async.runtime.create"() : () -> {TOKEN}
  %id = "async.coro.id"() : () -> !async.coro.id
  %handle = "async.coro.begin"(%id) : (!async.coro.id) -> !async.coro.handle
  {format_allocation("own")}
  %state = "async.coro.save"(%handle) : (!async.coro.handle) -> !async.coro.state
  "async.runtime.resume"(%handle) : (!async.coro.handle) -> ()
  "async.coro.suspend"(%state)[^suspend, ^resume, ^cleanup] : (!async.coro.state) -> ()
^resume:
  {format_read("x")}{format_read("own")}FREE
  "async.runtime.set_available"(%token) : ({TOKEN}) -> ()
  cf.br ^cleanup
^cleanup:
  "async.coro.free"(%id, %handle) : (!async.coro.id, !async.coro.handle) -> ()
  cf.br ^suspend
^suspend:
  "async.coro.end"(%handle) : (!async.coro.handle) -> ()
  return %token : {TOKEN}
}}"""


@pytest.mark.parametrize("deallocation", ["", "free %own"])
def test_coroutine_keeps_its_buffers_across_a_suspension(deallocation):
    body = (
        format_allocation("a")
        + f"%t = func.call @task(%a) : (!B) -> {TOKEN}\n"
        + format_allocation("b")
    )
    body += f'"async.runtime.await"(%t) : ({TOKEN}) -> ()\n'
    text = wrap_in_main(body, COROUTINE.replace("FREE", deallocation))
    assert_overlap_is_detected(plan_program(text).module, "a", "b")
    coroutine, _ = lower(text).split("@main")
    assert coroutine.count("memref.dealloc") == bool(deallocation)
    assert "memref.dealloc" not in coroutine[coroutine.index("set_available") :]


GPU_TOKEN = "!gpu.async.token"


def format_launch(operands, operand_types, dependency_count=0, stream_count=0, result=""):
    """Returns a `gpu.launch_func`. `operands` are the dependencies, one kernel operand and the
    stream.
    """
    operands.insert(dependency_count, ", ".join(["%c1"] * 6))
    operand_types.insert(dependency_count, ", ".join(["index"] * 6))
    segments = f"{dependency_count}, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, {stream_count}"
    return (
        f'{result}{" = " * bool(result)}"gpu.launch_func"({", ".join(operands)}) '
        f"<{{kernel = @gpu::@read, operandSegmentSizes = array<i32: {segments}>}}> : "
        f"({', '.join(operand_types)}) -> ({GPU_TOKEN * bool(result)})\n"
    )


hooks.describe("dev.synchronize")(
    lambda op: hooks.Behaviour(awaits=[hooks.Token(op.operands[0], drains=True)])
)


@pytest.mark.parametrize(("synchronize", "buffer_count"), [("dev", 1), ("other", 2)])
@pytest.mark.parametrize(("operand", "operand_type"), [("%a", "!B"), ("%p", "index")])
def test_launch_on_stream_is_asynchronous(operand, operand_type, synchronize, buffer_count):
    start = format_allocation("a") + ADDRESS + '%s = "dev.stream"() : () -> !llvm.ptr\n'
    start += 2 * format_launch([operand, "%s"], [operand_type, "!llvm.ptr"], stream_count=1)
    end = f'"{synchronize}.synchronize"(%s) : (!llvm.ptr) -> ()\n'
    assert (
        plan_program(wrap_in_main(start + end + format_allocation("b"))).plan.arena_bytes
        == buffer_count * BYTES
    )
    assert_overlap_is_detected(
        plan_program(wrap_in_main(start + format_allocation("b") + end)).module, "a", "b"
    )


def test_gpu_token_chain_passes_through_alloc_and_dealloc():
    start = format_allocation("a") + format_launch(["%a"], ["!B"], result="%t")
    start += f"""%d, %u = "gpu.alloc"(%t) <{{operandSegmentSizes = array<i32: 1, 0, 0>}}>
      : ({GPU_TOKEN}) -> (!B, {GPU_TOKEN})
    %w = "gpu.dealloc"(%u, %d) : ({GPU_TOKEN}, !B) -> {GPU_TOKEN}\n"""
    end = f'"gpu.wait"(%w) : ({GPU_TOKEN}) -> ()\n'
    assert (
        plan_program(wrap_in_main(start + end + format_allocation("b"))).plan.arena_bytes == BYTES
    )
    assert_overlap_is_detected(
        plan_program(wrap_in_main(start + format_allocation("b") + end)).module, "a", "b"
    )


def test_token_passed_to_kernel_is_not_awaited():
    body = format_allocation("a") + TASK + format_launch(["%t"], [TOKEN]) + format_allocation("b")
    assert_overlap_is_detected(plan_program(wrap_in_main(body)).module, "a", "b")


def test_planning_preserves_reads_of_generated_async_programs():
    assert sum(check_on_device(AsyncWriter(seed).write_program()) for seed in range(12, 20)) >= 4


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (
            define_async_function("free %x\n"),
            f'%t = "async.call"(%a) <{{callee = @f}}> : (!B) -> {TOKEN}\n{format_await("t")}',
        ),
        (
            "func.func private @f(%x: !B) {\nfree %x\nreturn\n}",
            '"other.launch"(%a) {kernel = @f} : (!B) -> ()\n',
        ),
    ],
    ids=["async.call", "unknown op"],
)
def test_buffer_freed_by_referenced_function_is_unplanned(function, call):
    text = wrap_in_main(format_allocation("a") + call, function)
    assert set(plan_program(text).reasons) == {"%a"}
    lowered = lower(text)
    assert (lowered.count("memref.alloc"), lowered.count("memref.dealloc")) == (1, 1)
    placed = "%arena = memory.alloc_storage(64)\n%a = memory.alloc_tensor %arena[0] : !B\n"
    with pytest.raises(MemplanError, match="%a lies in a storage, so it cannot be freed"):
        apply_passes(
            parse_shorthand(wrap_in_main(placed + call, function)),
            passes.VerifyMemoryPlan(leaks=False),
        )
