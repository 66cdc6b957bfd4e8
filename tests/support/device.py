"""A simulated device with scratchpads, DMA and kernel launches. It uses no memplan analysis.

Memory is one flat address range. Each `dev.fill` writes unique values, so an incorrect overlap of
two buffers changes the values that `dev.read` records.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass
from itertools import count, product
from math import prod

from xdsl.dialects.builtin import DYNAMIC_INDEX, IndexType, IntegerAttr, StringAttr
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import SymbolOpInterface, SymbolTable

from memplan import hooks
from memplan.dialects.locations import get_op_name
from memplan.frontend.mlir import create_context
from memplan.hooks import Behaviour, Regions, Token

SCHEDULES = ("at once", "oldest at its wait", "newest at its wait")
"""When asynchronous work runs, and which of several tasks on one tag a wait completes."""
CELL_BYTES = 4
CORE_COUNT = 2

hooks.describe("dev.fill")(lambda op: Behaviour(writes=op.operands))
hooks.describe("dev.read")(lambda op: Behaviour(reads=op.operands))
hooks.describe("dev.keep")(lambda op: Behaviour(captures=op.operands))
hooks.describe("dev.address")(lambda op: Behaviour(aliases=[(op.results[0], op.operands[0])]))
hooks.describe("dev.flush", "dev.end", "dev.progress", "dev.stream")(lambda op: Behaviour())
hooks.describe("dev.wait", "dev.sync")(lambda op: Behaviour(awaits=[Token(op.operands[0])]))
hooks.describe("dev.send")(
    lambda op: Behaviour(reads=op.operands[:1], starts=Token(op.operands[1]))
)
hooks.describe("dev.start", "dev.spawn", "dev.launch")(
    lambda op: Behaviour(
        reads=op.operands,
        writes=op.operands,
        starts=Token(op.results[0]),
        regions=Regions.EXCLUSIVE,
    )
)

hooks.describe("dev.join")(
    lambda op: Behaviour(awaits=list(map(Token, op.operands)), starts=Token(op.results[0]))
)
hooks.describe_container("dev.kernel")
hooks.describe("dev.cores")(lambda op: Behaviour(core=(op.body.block.args[0], CORE_COUNT)))


@hooks.describe_allocation("dev.alloc")
def _assign_address(op, placement):
    op.attributes["address"] = IntegerAttr(placement.address, 32)


_COMPARISONS = [operator.eq, operator.ne, *[operator.lt, operator.le, operator.gt, operator.ge] * 2]
_ARITHMETIC = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.remui": operator.mod,
    "arith.floordivsi": operator.floordiv,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.maxsi": max,
    "arith.minsi": min,
    "arith.select": lambda condition, a, b: a if condition else b,
}
_IDENTITY_OPS = (
    *("arith.index_cast", "arith.extsi", "arith.trunci", "memref.cast", "memref.memory_space_cast"),
    *(
        "dev.address",
        "other.address",
        "memref.extract_aligned_pointer_as_index",
        "memref.reinterpret_cast",
    ),
)


@irdl_op_definition
class SpawnOp(IRDLOperation):
    """An asynchronous region. It is registered because xDSL resolves no symbol in unknown ops."""

    name = "dev.spawn"
    token = result_def()
    body = region_def()


@irdl_op_definition
class KernelOp(IRDLOperation):
    """A container op whose body runs once."""

    name = "dev.kernel"
    body = region_def()


@irdl_op_definition
class CoresOp(IRDLOperation):
    """An op whose body runs on every core, with the core's index as its argument."""

    name = "dev.cores"
    body = region_def()


@irdl_op_definition
class ProgramOp(IRDLOperation):
    """A symbol op that contains the entry point, as an alternative to `func.func`."""

    name = "dev.program"
    sym_name = prop_def(StringAttr)
    body = region_def()
    traits = traits_def(SymbolOpInterface())


def create_device_context():
    context = create_context(allow_unregistered=True)
    for op in SpawnOp, KernelOp, CoresOp, ProgramOp:
        context.load_op(op)
    return context


@dataclass(eq=False)
class Allocation:
    """A live address range in a memory space."""

    start: int
    size: int
    space: str


class Device:
    """Interprets `module` under `schedule` and records every value read in `trace`.

    A buffer is represented by its address. `limits` maps a space to its base and capacity.
    """

    def __init__(self, module, schedule, limits=None):
        self.trace = []
        self._module, self._schedule, self._limits = module, schedule, limits or {}
        self._cells, self._live, self._captured = {}, [], []
        self._pending = defaultdict(list)
        self._yielded, self._wait_depth = {}, 0
        self._serials, self._next_address = count(1), 1 << 20
        self._globals = {
            op.sym_name.data: self._allocate(op.type)
            for op in module.ops
            if op.name == "memref.global"
        }

    def call(self, name, arguments):
        function = SymbolTable.lookup_symbol(self._module, name)
        return self._run_region(function.body, arguments, {})

    def count_allocations(self):
        """Returns the number of allocations that have not been freed."""
        return len(self._live)

    def _run_region(self, region, arguments, values):
        """Runs `region` on `arguments` and returns its terminator's operands."""
        if not region.blocks:
            return []
        block = region.blocks[0]
        while True:
            values.update(zip(block.args, arguments, strict=True))
            for op in block.ops:
                operands = [values[operand] for operand in op.operands]
                if op.next_op is not None:
                    results = self._run_op(op, operands, values) or ()
                    values.update(zip(op.results, results, strict=True))
            if not op.successors:
                return operands
            if op.name == "cf.br":
                block, arguments = op.successor, operands
            else:
                branch = "then" if operands[0] else "else"
                block = getattr(op, f"{branch}_block")
                arguments = [values[value] for value in getattr(op, f"{branch}_arguments")]

    def _run_op(self, op, operands, values):
        name = get_op_name(op)
        if name in _ARITHMETIC:
            return [_ARITHMETIC[name](*operands)]
        if name in _IDENTITY_OPS:
            return operands
        match name, operands:
            case "arith.constant", _:
                return [op.value.value.data]
            case "arith.cmpi", [a, b]:
                return [-int(_COMPARISONS[op.predicate.value.data](a, b))]
            case "scf.if", [condition]:
                return self._run_region(op.regions[0 if condition else 1], [], values)
            case "scf.for", [lower, upper, step, *carried]:
                for induction_variable in range(lower, upper, step):
                    carried = self._run_region(op.body, [induction_variable, *carried], values)
                return carried
            case "scf.while", carried:
                while (outcome := self._run_region(op.before_region, carried, values))[0]:
                    carried = self._run_region(op.after_region, outcome[1:], values)
                return outcome[1:]
            case "func.constant", _:
                return [op.get_attr_or_prop("value")]
            case "func.call", _:
                return self.call(op.callee, operands)
            case "func.call_indirect", [callee, *arguments]:
                return self.call(callee, arguments)
            case _ if name.startswith("memref.") and "dma" not in name:
                return self._run_memref(op, operands)
            case _ if name.startswith("async."):
                return self._run_async(op, operands, values)
        return self._run_device(op, operands, values)

    def _run_async(self, op, operands, values):
        """Runs an `async` op. A token or value is a (task, result index) pair. A group is a
        list.
        """
        match get_op_name(op), operands:
            case "async.execute", futures:
                task, visible_values = object(), dict(values)

                def run_task():
                    payloads = [value for future in futures for value in self._await_future(future)]
                    self._yielded[task] = self._run_region(op.regions[0], payloads, visible_values)

                self._start(("token", task), run_task)
                return [(task, index) for index in range(len(op.results))]
            case "async.await", [future]:
                return self._await_future(future)
            case "async.create_group", _:
                return [[]]
            case "async.add_to_group", [future, group]:
                group.append(future)
                return [len(group) - 1]
            case "async.await_all", [group]:
                for task, _ in group:
                    self._wait(("token", task))
            case unknown:
                raise NotImplementedError(unknown)

    def _await_future(self, future):
        task, index = future
        self._wait(("token", task))
        return [self._yielded[task][index - 1]] if index else []

    def _run_memref(self, op, operands):
        match op.name, operands:
            case "memref.alloc" | "memref.alloca", sizes:
                return [self._allocate(op.results[0].type, sizes, op.attributes.get("memory.base"))]
            case "memref.dealloc", [address]:
                self._live.remove(self._find_allocation(address))
            case "memref.get_global", _:
                return [self._globals[op.name_.string_value()]]
            case "memref.dim", [address, _]:  # The operand is an entire allocation of bytes.
                return [self._find_allocation(address).size]
            case "memref.atomic_rmw", [amount, address, *indices]:  # Updates a reference count.
                old = self._cells[cell := self._require_allocated(address + 8 * sum(indices))]
                self._cells[cell] = old + amount
                return [old]
            case "memref.view", [address, offset, *_]:
                return [address + offset]
            case "memref.load", [address, *indices]:
                return [self._cells[self._require_allocated(address + 8 * sum(indices))]]
            case "memref.store", [value, address, *indices]:
                self._cells[self._require_allocated(address + 8 * sum(indices))] = value
            case _:
                raise NotImplementedError(op.name)

    def _run_device(self, op, operands, values):
        match get_op_name(op), operands:
            case "dev.fill", [address]:
                for cell in self._list_cells(op.operands[0], address):
                    self._cells[cell] = next(self._serials)
            case "dev.read", [address]:
                self._read(op.operands[0], address)
            case "dev.keep" | "other.keep", [address]:
                self._captured.append((op.operands[0], address))
            case "memref.dma_start", [source, _, target, _, _, tag, index]:
                self._start(
                    ("tag", tag + CELL_BYTES * index), lambda: self._copy(source, target, tag)
                )
            case "memref.dma_wait", [tag, index, _]:
                self._wait(("tag", tag + CELL_BYTES * index))
            case "dev.send", [address, channel]:
                self._start(("channel", channel), lambda: self._read(op.operands[0], address))
            case "dev.sync", [channel]:
                self._wait(("channel", channel))
            case "dev.start", [source, target]:
                return self._start_with_new_token(lambda: self._copy(source, target))
            case "dev.spawn", _:
                seen = dict(values)
                return self._start_with_new_token(lambda: self._run_region(op.regions[0], [], seen))
            case "other.defer", _:
                visible_values = dict(values)
                self._start_with_new_token(
                    lambda: self._run_region(op.regions[0], [], visible_values)
                )
            case "dev.stream", _:
                return [0]
            case "gpu.launch_func", [*_, address, _]:
                self._start_with_new_token(lambda: self._read(op.operands[-2], address))
            case "dev.progress", _:  # Runs the oldest task, unless this op is itself in a task.
                tasks = [tag for tag, work in self._pending.items() if work and tag[0] == "token"]
                if tasks and not self._wait_depth:
                    self._wait(tasks[0])
            case "dev.join", tokens:
                return self._start_with_new_token(
                    lambda: [self._wait(("token", token)) for token in tokens]
                )
            case "dev.kernel", _:
                self._run_region(op.body, [], values)
            case "dev.cores", _:
                self._run_in_lockstep(op.body.block, values)
            case "dev.alloc", _:
                if (address := op.attributes.get("address")) is None:
                    return [self._allocate(op.results[0].type)]
                size = CELL_BYTES * op.results[0].type.element_count()
                self._live.insert(0, Allocation(address.value.data, size, "in an arena"))
                return [address.value.data]
            case "dev.launch", _:
                return self._start_with_new_token(
                    lambda: self.call(op.attributes["kernel"], operands)
                )
            case "other.launch", _:
                self._start_with_new_token(lambda: self.call(op.attributes["kernel"], operands))
            case "dev.wait", [token]:
                self._wait(("token", token))
            case "dev.flush", _:
                while busy := [tag for tag, work in self._pending.items() if work]:
                    self._wait(min(busy, key=lambda tag: self._pending[tag][0][0]))
                for value, address in self._captured:
                    self._read(value, address)
            case unknown:
                raise NotImplementedError(unknown)

    def _run_in_lockstep(self, block, outer):
        """Runs `block` on all cores, interleaved op by op, so that their buffers are live
        together.
        """
        cores = [outer | {block.args[0]: core} for core in range(CORE_COUNT)]
        for op, values in product(list(block.ops)[:-1], cores):
            results = self._run_op(op, [values[operand] for operand in op.operands], values) or ()
            values.update(zip(op.results, results, strict=True))

    def _start_with_new_token(self, work):
        self._start(("token", token := next(self._serials)), work)
        return [token]

    def _start(self, tag, work):
        if self._schedule == "at once":
            work()
        else:
            self._pending[tag].append((next(self._serials), work))

    def _wait(self, tag):
        if self._pending[tag]:
            self._wait_depth += 1
            self._pending[tag].pop(0 if self._schedule == "oldest at its wait" else -1)[1]()
            self._wait_depth -= 1

    def _copy(self, source, target, *required_addresses):
        """Copies one cell, and checks that `required_addresses` are still allocated."""
        for address in required_addresses:
            self._require_allocated(address)
        self.trace.append(cell := self._cells.get(self._require_allocated(source)))
        self._cells[self._require_allocated(target)] = cell

    def _read(self, value, address):
        self.trace += (self._cells.get(cell) for cell in self._list_cells(value, address))

    def _list_cells(self, value, address):
        """Returns the cell addresses of `value` at `address`. An integer or pointer has one
        cell.
        """
        cells = value.type.element_count() if hasattr(value.type, "shape") else 1
        return [self._require_allocated(address + CELL_BYTES * cell) for cell in range(cells)]

    def _require_allocated(self, address):
        assert any(0 <= address - block.start < block.size for block in self._live), (
            "a use after free"
        )
        return address

    def _find_allocation(self, address):
        matches = [allocation for allocation in self._live if allocation.start == address]
        assert matches, f"no live allocation starts at address {address:#x}"
        return matches[-1]

    def _allocate(self, type, sizes=(), base=None):
        element, dynamic_sizes = type.element_type, iter(sizes)
        shape = [
            next(dynamic_sizes) if size == DYNAMIC_INDEX else size for size in type.get_shape()
        ]
        size = prod(shape) * (8 if element == IndexType() else element.size)
        space = str(type.memory_space).strip('"')
        start = self._next_address if base is None else base.value.data
        self._next_address += size + 64
        self._live.append(Allocation(start, size, space))
        if space in self._limits:
            lowest, capacity = self._limits[space]
            assert base is None or lowest <= start <= lowest + capacity - size, "outside its space"
            assert sum(a.size for a in self._live if a.space == space) <= capacity, "over capacity"
        return start
