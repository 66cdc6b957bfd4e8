"""Random programs for the simulated device: DMA, tokens, addresses, indirect calls and spaces.

A program may have races or work that is never awaited. A plan must still preserve the values that
it reads.
"""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations
from random import Random

from support.device import SCHEDULES, Device, create_device_context
from support.program_text import (
    Scalar,
    Writer,
    format_operands,
    format_parameters,
    join_names,
    join_types,
)
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import SymbolTable

import memplan
from memplan import passes
from memplan.dialects import AllocStorageOp, AllocTensorOp
from memplan.dialects.locations import get_op_name
from memplan.dialects.verification import verify

BUFFERS = ("memref<4xi32>", 'memref<4xi32, "L1">', 'memref<8xi32, "L1">', "memref<16xi32>")
TAGS, SLOT = "memref<3xi32, 2>", "memref<1xindex>"
BASE = 0x1000
CALLS = ((0, 0, 1), (-1, 3, 0), (-1, 1, 2), (0, 2, 0))
"""The arguments of each call: a condition, a trip count and a tag index."""
_COMMON_PARAMETERS = (Scalar("%c", "i1"), Scalar("%n", "index"), Scalar("%k", "index"))
_STATEMENTS = {
    **dict(allocate=9, read=6, fill=1, address=3, recompute=3, select=1, store=0.5, load=1),
    **dict(keep=0.4, transfer=4, wait=5, send=1, start=2, await_token=4, pipeline=1),
    **dict(branch=2, loop=2.5, spawn=1.2, call=3, launch=0.8),
    **dict(view=1, while_loop=0.7, jump=0.4, jump_back=0.4),
}


@dataclass(frozen=True)
class Value(Scalar):
    """An SSA value with the role that it has in the program."""

    role: str
    """One of buffer, address, token, tags and slot."""


@dataclass
class DeviceProgram:
    """A module's text, its planner options, and the base and capacity of each limited space."""

    text: str
    options: dict
    limits: dict
    plans_twice: bool = False


class DeviceWriter(Writer):
    """Generates a device program. Each key of `STATEMENTS` names an `emit_` method.

    A "kind" is a pair of an MLIR type and a role.
    """

    STATEMENTS = _STATEMENTS

    def write_program(self):
        # Each program omits some statements, since captures would otherwise mask the other
        # features.
        self.weights = {
            name: w for name, w in self.STATEMENTS.items() if w > 5 or self.sample_bool(0.7)
        }
        self.functions = []
        self.emit_line(f'memref.global "private" @table : {BUFFERS[1]} = uninitialized')
        self.emit_line(f'memref.global "private" @tags : {TAGS} = uninitialized')
        for index in range(self.random.randrange(4)):
            self.emit_function(f"@f{index}")
        self.emit_function("@main")
        capacity = self.random.choice([128, 256, 1024, 1 << 16])
        spaces = self.pick_weighted({
            (): 4, ("L1 alignment=16",): 1, (f"L1 capacity={capacity}",): 2,
            (f"L1 base={BASE} capacity={capacity}",): 3, (f"L1 base={BASE}",): 1,
            (f"L1 base={BASE} capacity={capacity} spill=L2",): 1,
        })  # fmt: skip
        options = dict(spaces=spaces, alignment=4)
        if "base" not in str(spaces) and self.sample_bool(0.2):
            options["strategy"] = "pool"
        limits = {"L1": (BASE, capacity)} if "capacity" in str(spaces) else {}
        return DeviceProgram(self.format_module(), options, limits)

    def emit_function(self, name):
        kinds = (
            [] if name == "@main" else [self.pick_kind() for _ in range(self.random.randrange(4))]
        )
        arguments = [Value(self.make_name(), *kind) for kind in kinds]
        results = [] if name == "@main" or self.sample_bool(0.6) else [self.pick_kind()]
        signature = format_parameters([*_COMMON_PARAMETERS, *arguments])
        head = f"func.func {'private ' * (name != '@main')}{name}({signature})"
        with self.enter_braces(f"{head} -> ({join_names(type for type, _ in results)})"):
            self.scope, self.indices, self.tags, self.depth = list(arguments), ["%k"], [], 0
            if self.sample_bool(0.2):
                self.emit_value(f"memref.get_global @tags : {TAGS}", TAGS, "tags")
            if name == "@main" and self.sample_bool(0.3):
                source_op = self.random.choice(["get_global @table", "alloca()"])
                self.emit_fill(
                    self.emit_value(f"memref.{source_op} : {BUFFERS[1]}", BUFFERS[1], "buffer")
                )
            self.emit_statements(self.random.randint(8, 22) if name == "@main" else 6)
            if name == "@main":
                self.emit_foreign("dev.flush")
            self.emit_line(
                f"func.return {format_operands([self.pick_value(*kind) for kind in results])}"
            )
        self.functions.append((name, kinds, results))

    def emit_statements(self, count):
        for _ in range(count):
            getattr(self, f"emit_{self.pick_weighted(self.weights)}")()

    def pick_kind(self):
        return self.pick_weighted({
            (BUFFERS[0], "buffer"): 3, (BUFFERS[1], "buffer"): 3, (TAGS, "tags"): 1,
            ("index", "address"): 2, ("i32", "address"): 1, ("!dev.pointer", "address"): 1,
            ("i32", "token"): 1, ("index", "token"): 1, ("!dev.token", "token"): 1,
        })  # fmt: skip

    def emit_value(self, text, type, role):
        """Emits the op `text` and adds its result to the scope."""
        self.scope.append(Value(self.emit_op(text), type, role))
        return self.scope[-1]

    def emit_foreign(self, name, operands=(), kind=None, attributes=""):
        """Emits an op in generic syntax. Returns its result if `kind` is specified."""
        text = f'"{name}"({join_names(operands)}) {attributes} : ({join_types(operands)}) -> '
        return self.emit_value(text + kind[0], *kind) if kind else self.emit_line(text + "()")

    def pick_value(self, type, role):
        """Returns a value with `role` and `type` (any if None), from the scope or newly emitted."""
        candidates = [v for v in self.scope if v.role == role and type in (None, v.type)]
        if candidates and self.sample_bool(0.85):
            return self.pick_recent(candidates)
        if role == "tags":
            return self.emit_value(f"memref.alloc() : {TAGS}", TAGS, role)
        return dict(buffer=self.emit_allocate, address=self.emit_address, token=self.emit_start)[
            role
        ](type)

    def pick_location(self):
        """Returns a buffer or an address to access."""
        return self.pick_value(
            None, "buffer" if "address" not in self.weights or self.sample_bool(0.6) else "address"
        )

    def emit_allocate(self, type=None):
        type = type or self.random.choice(BUFFERS)
        return self.emit_fill(self.emit_value(f"memref.alloc() : {type}", type, "buffer"))

    def emit_fill(self, buffer=None):
        self.emit_foreign("dev.fill", [buffer := buffer or self.pick_location()])
        return buffer

    def emit_read(self):
        self.emit_foreign("dev.read", [self.pick_location()])

    def emit_keep(self):
        self.emit_foreign(self.random.choice(["dev.keep", "other.keep"]), [self.pick_location()])

    def emit_address(self, type=None):
        buffer = self.pick_value(None, "buffer")
        kind = type or self.random.choice(["index", "i32", "!dev.pointer"]), "address"
        if kind[0] == "index" and self.sample_bool(0.1):
            text = f"memref.extract_aligned_pointer_as_index {buffer.name} : {buffer.type} -> index"
            return self.emit_value(text, *kind)
        if self.sample_bool(0.15):
            return self.emit_foreign("other.address", [buffer], kind, "{memory.borrows}")
        return self.emit_foreign("dev.address", [buffer], kind)

    def emit_recompute(self):
        """Recomputes an address or a token through a cast or a pair of inverse ops."""
        type, other = self.random.sample(["index", "i32"], 2)
        value = self.pick_value(type, self.pick_weighted(dict(address=3, token=1)))
        if self.sample_bool(0.4):
            self.emit_value(f"arith.index_cast {value.name} : {type} to {other}", other, value.role)
            return
        forward, inverse = self.random.choice([("addi", "subi"), ("xori", "xori")])
        encoded = self.emit_arith(forward, value.name, 12, type=type)
        self.scope.append(Value(self.emit_arith(inverse, encoded, 12, type=type), type, value.role))

    def emit_select(self):
        kind = self.pick_kind()
        self.emit_value(
            f"arith.select %c, {join_names([self.pick_value(*kind) for _ in 'ab'])} : {kind[0]}",
            *kind,
        )

    def emit_store(self):
        address = self.pick_value("index", "address")
        slot = self.emit_value(f"memref.alloc() : {SLOT}", SLOT, "slot")
        self.emit_line(
            f"memref.store {address.name}, {slot.name}[{self.emit_constant(0)}] : {SLOT}"
        )

    def emit_load(self):
        for slot in [value for value in self.scope if value.role == "slot"][-1:]:
            self.emit_value(
                f"memref.load {slot.name}[{self.emit_constant(0)}] : {SLOT}", "index", "address"
            )

    def pick_tag_index(self):
        if self.sample_bool(0.5):
            return self.emit_constant(self.random.randrange(3))
        index = self.pick_recent(self.indices)
        return (
            index
            if self.sample_bool(0.7)
            else self.emit_arith("remui", self.emit_arith("addi", index, 1), 2)
        )

    def emit_transfer(self, tag=None):
        source, target = self.pick_value(None, "buffer"), self.pick_value(None, "buffer")
        table, index = tag or (self.pick_value(TAGS, "tags"), self.pick_tag_index())
        zero, one = self.emit_constant(0), self.emit_constant(1)
        operands = f"{source.name}[{zero}], {target.name}[{zero}], {one}, {table.name}[{index}]"
        self.emit_line(f"memref.dma_start {operands} : {join_types([source, target, table])}")
        self.tags.append((table, index))

    def emit_send(self):
        self.emit_foreign(
            "dev.send", [self.pick_location(), Scalar(channel := self.pick_tag_index(), "index")]
        )
        self.tags.append((None, channel))

    def emit_wait(self, tag=None):
        if not tag and self.tags and self.sample_bool(0.8):
            tag = self.tags.pop(self.random.randrange(len(self.tags)))
        table, index = tag or (self.pick_value(TAGS, "tags"), self.pick_tag_index())
        if table is None:
            self.emit_foreign("dev.sync", [Scalar(index, "index")])
        else:
            self.emit_line(
                f"memref.dma_wait {table.name}[{index}], {self.emit_constant(1)} : {TAGS}"
            )

    def emit_pipeline(self):
        """Emits a loop of DMA starts, then a loop of waits whose bounds may differ."""
        table = self.pick_value(TAGS, "tags")
        for emit_last in self.emit_transfer, self.emit_wait:
            lower = self.pick_weighted({0: 6, 1: 1})
            self.emit_loop(
                lambda loop_index, emit_last=emit_last: emit_last((table, loop_index)),
                lower,
                upper=3,
            )
            self.emit_allocate()

    def emit_start(self, type=None):
        kind = type or self.random.choice(["index", "i32", "!dev.token"]), "token"
        return self.emit_foreign("dev.start", [self.pick_location(), self.pick_location()], kind)

    def emit_await_token(self):
        for token in [value for value in self.scope if value.role == "token"][-2:]:
            self.emit_foreign("dev.wait", [token])

    def emit_body(
        self,
        kinds,
        format_end="scf.yield {}".format,
        arguments=(),
        loop_index=None,
        emit_last=None,
        increments=False,
    ):
        """Emits random statements, then a terminator with one operand for each of `kinds`.

        `arguments` enter the scope. `emit_last` is called with `loop_index` before the terminator.
        With `increments`, the terminator's first operand is `loop_index` plus one.
        """
        outer = self.scope, self.indices, self.tags
        self.scope, self.tags = [*self.scope, *arguments], list(self.tags)
        self.indices = [*self.indices, loop_index] if loop_index else self.indices
        self.depth += 1
        self.emit_statements(self.random.randint(0, 0 if self.depth > 2 else 2 if emit_last else 5))
        if emit_last:
            emit_last(loop_index)
        values = [self.pick_value(*kind) for kind in kinds]
        self.emit_line(
            format_end(
                format_operands(
                    [Scalar(self.emit_arith("addi", loop_index, 1), "index"), *values]
                    if increments
                    else values
                )
            )
        )
        self.depth -= 1
        self.scope, self.indices, self.tags = outer

    def make_results(self, kinds):
        """Returns a new value for each of `kinds`, and the text that binds them as an op's
        results.
        """
        values = [Value(self.make_name(), *kind) for kind in kinds]
        return values, f"{join_names(values)} = " * bool(values)

    def emit_branch(self):
        kinds = [self.pick_kind() for _ in range(self.random.randrange(3))]
        results, names = self.make_results(kinds)
        with self.enter_braces(f"{names}scf.if %c -> ({join_types(results)})"):
            self.emit_body(kinds)
            self.emit_line("} else {")
            self.emit_body(kinds)
        self.scope += results

    def emit_loop(self, emit_last=None, lower=0, upper=None):
        kinds = [] if emit_last else [self.pick_kind() for _ in range(self.random.randrange(3))]
        carried, _ = self.make_results(kinds)
        pairs = [
            f"{value.name} = {self.pick_value(*kind).name}" for value, kind in zip(carried, kinds)
        ]
        results, names = self.make_results(kinds)
        end = (
            "%n" if self.sample_bool(0.3) else self.emit_constant(upper or self.random.randrange(4))
        )
        loop_index, first, step = (
            self.make_name("%i"),
            self.emit_constant(lower),
            self.emit_constant(1),
        )
        head = f"{names}scf.for {loop_index} = {first} to {end} step {step}"
        with self.enter_braces(
            head + f" iter_args({join_names(pairs)}) -> ({join_types(results)})" * bool(kinds)
        ):
            self.emit_body(kinds, arguments=carried, loop_index=loop_index, emit_last=emit_last)
        self.scope += results

    def emit_view(self):
        source = self.pick_value(*self.random.choice([(BUFFERS[0], "buffer"), (TAGS, "tags")]))
        size = 3 if source.role == "tags" else 4
        layout = f"offset: [0], sizes: [{size}], strides: [1] : {source.type} to {source.type}"
        self.emit_value(
            f"memref.reinterpret_cast {source.name} to {layout}", source.type, source.role
        )

    def make_loop_values(self):
        """Returns the kinds, initial values and two argument lists of a loop with an explicit
        index.
        """
        kinds = [self.pick_kind() for _ in range(self.random.randrange(3))]
        first = [
            Scalar(self.emit_constant(0), "index"),
            *(self.pick_value(*kind) for kind in kinds),
        ]
        return kinds, first, *(self.make_results([("index", "count"), *kinds])[0] for _ in "ab")

    def emit_while_loop(self):
        kinds, first, tested, arguments = self.make_loop_values()
        results, names = self.make_results([("index", "count"), *kinds])
        pairs = join_names(f"{a.name} = {b.name}" for a, b in zip(tested, first))
        with self.enter_braces(
            f"{names}scf.while ({pairs}) : ({join_types(first)}) -> ({join_types(first)})"
        ):
            condition = self.emit_op(f"arith.cmpi slt, {tested[0].name}, %n : index")
            self.emit_line(f"scf.condition({condition}) {format_operands(tested)}")
            self.emit_line(f"}} do {{ ^bb0({format_parameters(arguments)}):")
            self.emit_body(
                kinds, arguments=arguments, loop_index=arguments[0].name, increments=True
            )
        self.scope += results

    def emit_jump(self):
        if self.depth:
            return
        kinds = [self.pick_kind() for _ in range(self.random.randint(1, 2))]
        *arms, join = (self.make_name("^b") for _ in range(3))
        self.emit_line(f"cf.cond_br %c, {join_names(arms)}")
        for arm in arms:
            self.emit_line(f"{arm}:")
            self.emit_body(kinds, f"cf.br {join}({{}})".format)
        self.scope += (results := self.make_results(kinds)[0])
        self.emit_line(f"{join}({format_parameters(results)}):")

    def emit_jump_back(self):
        if self.depth:
            return
        kinds, first, tested, _ = self.make_loop_values()
        head, body, after = (self.make_name("^b") for _ in range(3))
        self.emit_line(f"cf.br {head}({format_operands(first)})")
        self.emit_line(f"{head}({format_parameters(tested)}):")
        condition = self.emit_op(f"arith.cmpi slt, {tested[0].name}, %n : index")
        self.emit_line(f"cf.cond_br {condition}, {body}, {after}\n{body}:")
        self.scope += tested
        self.emit_body(
            kinds, f"cf.br {head}({{}})".format, loop_index=tested[0].name, increments=True
        )
        self.emit_line(f"{after}:")

    def emit_spawn(self):
        token = Value(self.make_name(), "!dev.token", "token")
        with self.enter_braces(f'{token.name} = "dev.spawn"() (', "}) : () -> !dev.token"):
            self.emit_body([], format_end=lambda _: '"dev.end"() : () -> ()')
        self.scope.append(token)

    def emit_call(self):
        for name, kinds, outputs in self.random.sample(self.functions, bool(self.functions)):
            operands = [*_COMMON_PARAMETERS, *(self.pick_value(*kind) for kind in kinds)]
            results, names = self.make_results(outputs)
            signature = f"({join_types(operands)}) -> ({join_types(results)})"
            if self.sample_bool(0.7):
                self.emit_line(f"{names}func.call {name}({join_names(operands)}) : {signature}")
            else:
                callee = self.emit_op(
                    f'"func.constant"() <{{value = {name}}}> : () -> ({signature})'
                )
                call_operands = [Scalar(callee, signature), *operands]
                call = (
                    f'"func.call_indirect"({join_names(call_operands)}) : '
                    f"({join_types(call_operands)})"
                )
                self.emit_line(f"{names}{call} -> ({join_types(results)})")
            self.scope += results

    def emit_launch(self):
        kernels = [function for function in self.functions if not function[2]]
        for name, kinds, _ in self.random.sample(kernels, bool(kernels)):
            operands = [*_COMMON_PARAMETERS, *(self.pick_value(*kind) for kind in kinds)]
            op, kind = self.random.choice([("other", None), ("dev", ("!dev.token", "token"))])
            self.emit_foreign(f"{op}.launch", operands, kind, f"{{kernel = {name}}}")


def iter_traces(module, limits=None):
    """Yields the trace of `module` for each schedule and each call in `CALLS`."""
    for schedule in SCHEDULES:
        for arguments in CALLS:
            (device := Device(module, schedule, limits)).call("main", arguments)
            yield device.trace


def check_on_device(program: DeviceProgram) -> bool:
    """Checks that the plan of `program` passes the verifier and preserves the values read.

    A corrupted plan that the verifier accepts must preserve them too. Returns False if the planner
    rejects the memory space.
    """
    context = create_device_context()
    module = memplan.parse(program.text, context=context)
    planner, original = passes.StaticPlanMemory(**program.options), module.clone()
    try:
        planner.apply(context, module)
        if program.plans_twice:
            for target in original, module:
                _add_buffer(target, context)
            planner.apply(context, module)
    except memplan.MemplanError as error:
        assert re.search("space 'L1'|cannot be given banks", str(error)), error
        return False
    expected = list(iter_traces(original))
    _check_banks(module, re.search(r"bank=(\d+)", str(program.options)))
    for step in passes.LowerAllocTensor, passes.KillAfterLastUse, passes.VerifyMemoryPlan:
        step().apply(context, module)
    for planned in (*_list_accepted_corruptions(module, context), module):
        passes.ConvertMemoryToMemref().apply(context, planned)
        verify(planned)
        assert list(iter_traces(planned, program.limits)) == expected, (
            "the plan changed what is read"
        )
    return True


def _add_buffer(module, context):
    """Adds a buffer that is live throughout `main`, as a later pass might."""
    text = f"""%late = memref.alloc() : {BUFFERS[1]}
    "dev.fill"(%late) : ({BUFFERS[1]}) -> ()
    "dev.read"(%late) : ({BUFFERS[1]}) -> ()"""
    *first, last = (op.detach() or op for op in list(memplan.parse(text, context=context).ops))
    main = SymbolTable.lookup_symbol(module, "main")
    Rewriter.insert_op(first, InsertPoint.at_start(main.body.blocks[0]))
    flush = next(op for op in main.walk() if get_op_name(op) == "dev.flush")
    Rewriter.insert_op(last, InsertPoint.before(flush))


def _check_banks(module, bank_match):
    """Checks the bank constraints of the tensors whose addresses are static."""
    groups = defaultdict(list)
    for op in module.walk() if bank_match else ():
        if not (isinstance(op, AllocTensorOp) and isinstance(op.offset, int)):
            continue
        if (
            isinstance(arena := op.storage.owner, AllocStorageOp)
            and "memory.base" in arena.attributes
        ):
            start = arena.attributes["memory.base"].value.data + op.offset
            cells = range(
                start, start + op.tensor.type.element_type.size * op.tensor.type.element_count()
            )
            for constraint in {"memory.same_bank", "memory.different_banks"} & {*op.attributes}:
                banks = {cell // int(bank_match[1]) for cell in cells}
                groups[arena, constraint, op.attributes[constraint]].append(banks)
    for (_, constraint, _), banks in groups.items():
        expected_count = 1 if constraint == "memory.same_bank" else sum(map(len, banks))
        assert len(set().union(*banks)) == expected_count, f"the plan violates {constraint}"


def _list_accepted_corruptions(module, context):
    """Returns a list with a copy of the plan in which two tensors have the same offset.

    The list is empty if there is no such pair or if the verifier rejects the copy.
    """
    corrupted, by_storage = module.clone(), defaultdict(list)
    for op in corrupted.walk():
        if isinstance(op, AllocTensorOp) and isinstance(op.offset, int):
            by_storage[op.storage].append(op)
    pairs = [pair for ops in by_storage.values() for pair in permutations(ops, 2)]
    pairs = [(one, other) for one, other in pairs if one.offset > other.offset]
    if pairs:
        one, other = Random(len(pairs)).choice(pairs)
        one.static_offset = other.static_offset
        with suppress(memplan.MemplanError):
            passes.VerifyMemoryPlan().apply(context, corrupted)
            return [corrupted]
    return []
