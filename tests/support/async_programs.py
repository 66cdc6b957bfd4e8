"""Device programs with the `async` dialect, GPU streams and unknown ops that defer a region."""

from types import MappingProxyType

from support.device_programs import BUFFERS, DeviceWriter
from support.program_text import Scalar, format_parameters, join_names, join_types

TOKEN, GROUP = ("!async.token", "future"), ("!async.group", "group")
PAYLOADS = ((BUFFERS[0], "buffer"), (BUFFERS[1], "buffer"), ("index", "address"))
VALUES = MappingProxyType({f"!async.value<{kind[0]}>": kind for kind in PAYLOADS})
"""The payload of each value type."""


class AsyncWriter(DeviceWriter):
    """Generates device programs that use `async` tokens, values and groups."""

    STATEMENTS = MappingProxyType(
        {
            **dict(allocate=9, read=7, execute=6, await_future=6, progress=5.5, fill=1),
            **dict(address=1, select=1, view=1, transfer=1, wait=1, branch=1.5, loop=2, call=2),
            **dict(fork_join=1.5, add_to_group=1, await_group=1, defer_region=0.5),
            **dict(launch_on_stream=0.5, while_loop=0.4, jump=0.3, jump_back=0.3),
        }
    )

    def pick_kind(self):
        if self.sample_bool(0.6):
            return self.random.choice(PAYLOADS)
        return self.random.choice([TOKEN, TOKEN, GROUP, *((name, "future") for name in VALUES)])

    def pick_value(self, type, role):
        if role not in ("future", "group"):
            return super().pick_value(type, role)
        candidates = [value for value in self.scope if (value.type, value.role) == (type, role)]
        if candidates and self.sample_bool(0.85):
            return self.pick_recent(candidates)
        return self.emit_create_group() if role == "group" else self.emit_execute(type)[-1]

    def get_futures(self):
        return [value for value in self.scope if value.role == "future"]

    def emit_execute(self, result_type=None):
        if result_type is None:
            value_types = self.random.sample(sorted(VALUES), self.pick_weighted({0: 4, 1: 2, 2: 1}))
        else:
            value_types = [result_type] * (result_type in VALUES)
        operands = [future for future in self.get_futures()[-3:] if self.sample_bool(0.4)]
        operands.sort(key=lambda future: future.type in VALUES)
        arguments, _ = self.make_results(
            [VALUES[operand.type] for operand in operands if operand.type in VALUES]
        )
        results, names = self.make_results([TOKEN, *((name, "future") for name in value_types)])
        segments = f"array<i32: {len(operands) - len(arguments)}, {len(arguments)}>"
        head = (
            f'{names}"async.execute"({join_names(operands)}) '
            f"<{{operandSegmentSizes = {segments}}}> ("
        )

        def format_yield(typed_values):
            names, _, yielded_types = typed_values.partition(":")
            return f'"async.yield"({names}) : ({yielded_types}) -> ()'

        with self.enter_braces(head, f"}}) : ({join_types(operands)}) -> ({join_types(results)})"):
            self.emit_line(f"^task({format_parameters(arguments)}):")
            self.emit_body(
                [VALUES[name] for name in value_types], format_yield, arguments=arguments
            )
        self.scope += results
        return results

    def emit_await_future(self):
        for future in self.get_futures()[-self.random.randint(1, 3) :]:
            self.emit_foreign("async.await", [future], VALUES.get(future.type))

    def emit_progress(self):
        self.emit_foreign("dev.progress")

    def emit_create_group(self):
        return self.emit_foreign("async.create_group", [Scalar("%n", "index")], GROUP)

    def emit_add_to_group(self, group=None):
        operands = [self.emit_execute()[-1], group or self.pick_value(*GROUP)]
        self.emit_foreign("async.add_to_group", operands, ("index", "rank"))

    def emit_await_group(self, group=None):
        self.emit_foreign("async.await_all", [group or self.pick_value(*GROUP)])

    def emit_fork_join(self):
        group = self.emit_create_group()
        self.emit_loop(lambda _: self.emit_add_to_group(group))
        self.emit_statements(2 * (self.depth < 2))
        self.emit_await_group(group)

    def emit_defer_region(self):
        with self.enter_braces('"other.defer"() (', "}) : () -> ()"):
            self.emit_body([], format_end=lambda _: '"other.end"() : () -> ()')

    def emit_launch_on_stream(self):
        stream = self.emit_foreign("dev.stream", kind=("!llvm.ptr", "stream"))
        operands = [*[Scalar("%n", "index")] * 6, self.pick_location(), stream]
        segments = "operandSegmentSizes = array<i32: 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1>"
        self.emit_foreign(
            "gpu.launch_func", operands, None, f"<{{kernel = @gpu::@read, {segments}}}>"
        )
