"""Random GPU kernels with two threads and shared memory, and a simulator for them.

Each thread writes half of a buffer's cells, and reads the other half only after a barrier. The
values read are therefore independent of the schedule, unless the plan reuses memory too early.
"""

from itertools import count

from support.device import CELL_BYTES, create_device_context
from support.program_text import Scalar, Writer

import memplan
from memplan import hooks, passes
from memplan.dialects.locations import get_op_name
from memplan.hooks import Behaviour

hooks.describe("thread.write")(lambda op: Behaviour(writes=op.operands))
hooks.describe("thread.read_own", "thread.read_all")(lambda op: Behaviour(reads=op.operands))

SHARED, PRIVATE = 3, 5
_STATEMENTS = dict(allocate=6, read_own=4, read_all=2, barrier=1, view=1, branch=1, loop=1)


class GpuWriter(Writer):
    """Generates a GPU kernel. Each key of `_STATEMENTS` names an `emit_` method."""

    def write_program(self):
        self.scope, self.depth, self.halves = [], 0, {}
        self.emit_line('"gpu.module"() <{sym_name = "kernels"}> ({')
        self.emit_line('"gpu.func"() <{function_type = (i1) -> (), kernel}> ({ ^entry(%c: i1):')
        self.emit_statements(self.random.randint(6, 20))
        self.emit_line(
            '"gpu.return"() : () -> () }) {sym_name = "kernel"} : () -> () }) : () -> ()'
        )
        self.text = self.format_module()
        return self

    def emit_statements(self, statement_count):
        for _ in range(statement_count):
            getattr(
                self, "emit_" + (self.pick_weighted(_STATEMENTS) if self.scope else "allocate")
            )()

    def emit_access(self, name, buffer):
        half = f"{{half = {self.halves[buffer]}}}"
        self.emit_line(f'"thread.{name}"({buffer.name}) {half} : ({buffer.type}) -> ()')

    def emit_allocate(self):
        space = SHARED if self.sample_bool(0.8) else PRIVATE
        buffer_type = f"memref<{self.random.choice([2, 4, 16, 40])}xi32, {space}>"
        self.scope.append(
            buffer := Scalar(self.emit_op(f"memref.alloc() : {buffer_type}"), buffer_type)
        )
        self.halves[buffer] = self.random.randrange(2)
        self.emit_access("write", buffer)

    def emit_read_own(self):
        self.emit_access("read_own", self.pick_recent(self.scope))

    def emit_read_all(self):
        self.emit_barrier()
        self.emit_access("read_all", self.pick_recent(self.scope))

    def emit_barrier(self):
        self.emit_line('"gpu.barrier"() : () -> ()')

    def emit_view(self):
        source = self.pick_recent(self.scope)
        name = self.emit_op(f"memref.cast {source.name} : {source.type} to {source.type}")
        self.scope.append(view := Scalar(name, source.type))
        self.halves[view] = self.halves[source]

    def emit_region(self, head, emit_last=lambda: None):
        outer, self.depth = list(self.scope), self.depth + 1
        with self.enter_braces(head):
            self.emit_statements(self.random.randint(1, 4) * (self.depth < 3))
            emit_last()
        self.scope, self.depth = outer, self.depth - 1

    def emit_branch(self):
        self.emit_region("scf.if %c")

    def emit_loop(self):
        """Emits a loop that ends in a barrier, since all iterations share its allocations."""
        first, end, step = map(self.emit_constant, (0, 2, 1))
        self.emit_region(
            f"scf.for {self.make_name('%i')} = {first} to {end} step {step}", self.emit_barrier
        )


class _ThreadSimulator:
    """Runs both threads from barrier to barrier in `order`, and records their reads in `traces`."""

    def __init__(self, module, condition, order):
        kernel = next(op for op in module.walk() if get_op_name(op) == "gpu.func").regions[0].block
        self.cells, self.addresses, self.serials = {}, {}, [count(), count()]
        self.traces = [], []
        running = [self._run_block(kernel, {kernel.args[0]: condition}, thread) for thread in order]
        while any(
            [next(steps, False) for steps in running]
        ):  # Each thread runs to its next barrier.
            pass

    def _run_block(self, block, values, thread):
        """Runs `block` on `thread`, and yields at each barrier."""
        for op in block.ops:
            operands = [values[operand] for operand in op.operands]
            match get_op_name(op):
                case "gpu.barrier":
                    yield True
                case "scf.if":
                    yield from (
                        self._run_block(op.regions[0].block, values, thread) if operands[0] else ()
                    )
                case "scf.for":
                    for _ in range(*operands):
                        yield from self._run_block(op.body.block, values, thread)
                case "arith.constant":
                    values[op.result] = op.value.value.data
                case "memref.alloc":
                    owner = thread if op.memref.type.memory_space.value.data == PRIVATE else None
                    values[op.memref] = self.addresses.setdefault(
                        (op, owner), len(self.addresses) << 20
                    )
                case "memref.view" | "memref.cast":
                    values[op.results[0]] = sum(operands)
                case "thread.write" | "thread.read_own" | "thread.read_all" as name:
                    self._run_access(name, op, *operands, thread)
                case other:
                    assert other in ("scf.yield", "gpu.return", "memref.dealloc"), other

    def _run_access(self, name, op, address, thread):
        buffer_type = op.operands[0].type
        cells = range(address, address + CELL_BYTES * buffer_type.element_count(), CELL_BYTES)
        if name != "thread.read_all" and buffer_type.memory_space.value.data == SHARED:
            cells = cells[(thread + op.attributes["half"].value.data) % 2 :: 2]
        if name == "thread.write":
            self.cells |= {cell: (thread, next(self.serials[thread])) for cell in cells}
        else:
            self.traces[thread].extend(map(self.cells.get, cells))


def _collect_traces(module):
    return [_ThreadSimulator(module, c, order).traces for c in (0, 1) for order in ((0, 1), (1, 0))]


def check_on_gpu(program) -> int:
    """Checks that planning preserves the values read. Returns the number of barriers added."""
    context = create_device_context()
    module = memplan.parse(program.text, context=context)
    expected = _collect_traces(module)
    for step in (
        *(passes.StaticPlanMemory, passes.LowerAllocTensor, passes.KillAfterLastUse),
        *(passes.VerifyMemoryPlan, passes.ConvertMemoryToMemref),
    ):
        step().apply(context, module)
    assert _collect_traces(module) == expected, "the plan changed what is read"
    return str(module).count("gpu.barrier") - program.text.count("gpu.barrier")
