"""The stages of `memplan build`: those of `compile`, then C functions and data in the same object
file.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from llvmlite import ir

from memplan.codegen import abi
from memplan.codegen.cross import normalize_triple
from memplan.codegen.footprint import measure_code_bytes
from memplan.codegen.layout import GlobalsLayout
from memplan.codegen.machine import compile_with_stack_bound, resolve_target
from memplan.codegen.program import Program
from memplan.codegen.support import ALLOCATE, RELEASE
from memplan.codegen.values import I8, I32, POINTER, Value
from memplan.compiler.binding import bind_entry_points
from memplan.compiler.c.functions import CFunctions, define_reset
from memplan.compiler.c.header import generate_header, is_index
from memplan.compiler.c.interface import (
    KEYWORDS,
    CEntry,
    CSpace,
    Interface,
    Port,
    create_ports,
    require_identifier,
)
from memplan.compiler.c.parallel_for import ParallelFor
from memplan.compiler.driver import enter_compilation
from memplan.compiler.generation import generate_graph_code
from memplan.compiler.options import Options
from memplan.compiler.planning import PlannedModule, plan_module
from memplan.errors import MemplanError
from memplan.plan import HOST_SPACE
from memplan.runtime.graph import GraphCode
from memplan.target import Target

_RESERVED_SUFFIXES = (
    "run",
    "result_sizes",
    "error",
    "weights",
    "state",
    "initial_state",
    "dma_start",
    "dma_wait",
)


@dataclass(frozen=True)
class CLibrary:
    """The output of `memplan build`: an object file, its header, and its memory usage."""

    code: bytes
    header: str
    ram: dict[str, int | None]
    """The bytes of RAM for each component, or None for one that is unbounded."""
    flash: dict[str, int]


def build_library(
    source: object, options: Options, name: str, triple: str | None, features: str = ""
) -> CLibrary:
    """Compiles `source` for `triple`, or else for the host. `name` prefixes the C symbols."""
    require_identifier(name, "--name")
    target = resolve_target(
        options.cpu, None if triple is None else normalize_triple(triple), features
    )
    with enter_compilation() as report_progress:
        plans = [
            plan_module(bound, options, target, report_progress=report_progress)
            for bound in bind_entry_points(source, options)
        ]
        interface = _create_interface(plans, name, target, int(options.threads))
        report_progress("generating code")
        externals = {external.name: external.name for external in interface.externals}
        program = Program(target, externals, threaded=options.threads > 1)
        program.dma.prefix, codes = name, []
        for planned, entry in zip(plans, interface.entries):
            _check_sizes(planned, entry, interface.arena_bytes, target)
            codes.append(generate_graph_code(program, planned, all_arenas=True))
            if ALLOCATE in program.module.globals or RELEASE in program.module.globals:
                raise planned.signature.create_error(
                    "a build", "the program uses the heap, and built code has no allocator"
                )
        code, stack = _emit_object_file(program, list(zip(plans, codes)), interface)
    state = program.state.size
    interface = replace(
        interface, state_bytes=state, stack_bytes=stack, has_dma=bool(program.dma.functions)
    )
    ram = {
        "arena": interface.arena_bytes,
        **{f"space {space.name}": space.bytes for space in interface.spaces},
        "inputs": _sum_sizes(
            _compute_max_bytes(p, target) for entry in interface.entries for p in entry.inputs
        ),
        "results": _sum_sizes(
            _compute_max_bytes(p, target) for entry in interface.entries for p in entry.results
        ),
        "state": state,
        "stack": stack,
        "state flag": int(program.writes_state and interface.has_reset),
    }
    # The startup code and `reset` each need a copy of an initial state that is not all zeros.
    initial = 0 if program.state.is_zero else 2 * state
    flash = {
        "code": measure_code_bytes(code),
        "weights": program.weights.size,
        "initial state": initial,
    }
    return CLibrary(code, generate_header(interface, list(program.failures), target), ram, flash)


def _compute_max_bytes(port: Port, target: Target) -> int | None:
    width = target.pointer_bytes if is_index(port.value_type) else port.value_type.dtype.itemsize
    return None if port.max_shape is None else width * math.prod(port.max_shape)


def _sum_sizes(sizes: Iterable[int | None]) -> int | None:
    """Returns the sum of `sizes`, or None if any of them is None."""
    size_list = list(sizes)
    return None if None in size_list else sum(filter(None, size_list))


def _create_interface(
    plans: Sequence[PlannedModule], name: str, target: Target, threads: int
) -> Interface:
    """Returns the C interface for `plans`. Raises if a name is invalid or reserved in C."""
    prefixes = [f"{name}_{planned.entry}" for planned in plans] if len(plans) > 1 else [name]
    for planned, prefix in zip(plans, prefixes):
        require_identifier(prefix, "the name of an entry point", planned.signature.place)
        if [other.upper() for other in prefixes].count(prefix.upper()) > 1:
            raise planned.signature.create_error(
                "a build", f"expected entry point names that differ in more than case, got {prefix}"
            )
    entries = tuple(map(_create_entry, plans, prefixes))
    externals = {external.name: external for planned in plans for external in planned.externals}
    reserved = {
        f"{prefix}_{suffix}" for prefix in (name, *prefixes) for suffix in _RESERVED_SUFFIXES
    }
    reserved |= {f"{name}_parallel_for"} if threads > 1 else set()
    for external in externals.values():
        require_identifier(external.name, "the name of an external function", external.place)
        if external.name in KEYWORDS | reserved:
            problem = (
                f"the external function @{external.name} needs another name: "
                "a C keyword or a generated symbol has that name"
            )
            raise MemplanError(problem, external.place)
    arenas = [planned.plan.arena() for planned in plans]
    alignment = max(target.alignment, *(arena.alignment for arena in arenas))
    size = max(arena.bytes or 0 for arena in arenas)
    return Interface(
        name,
        entries,
        tuple(externals.values()),
        size,
        alignment,
        spaces=_collect_spaces(plans),
        threads=threads,
    )


def _collect_spaces(plans: Sequence[PlannedModule]) -> tuple[CSpace, ...]:
    """Returns the non-host spaces, sorted by name, each sized for the largest of `plans`."""
    spaces = []
    for name in sorted({name for planned in plans for name in _list_space_names(planned)}):
        arenas = [planned.plan.arena(name) for planned in plans]
        if any(arena.bytes is None for arena in arenas):
            raise plans[0].signature.create_error(
                f"space {name}", "the size has no bound: use --max-shape"
            )
        size, alignment = max(a.bytes or 0 for a in arenas), max(a.alignment for a in arenas)
        reserved = {"ARENA", "STATE", "STACK", *(other.macro for other in spaces)}
        spaces.append(space := CSpace(name, size, alignment))
        if space.macro in reserved:
            raise plans[0].signature.create_error(
                f"space {name}",
                f"the macro name {space.macro} is taken in the header: rename the space",
            )
    return tuple(spaces)


def _list_space_names(planned: PlannedModule) -> tuple[str, ...]:
    return tuple(a.space for a in planned.plan.arenas if a.space != HOST_SPACE and not a.donated)


def _create_entry(planned: PlannedModule, prefix: str) -> CEntry:
    """Returns the C entry point of `planned`. Raises unless it can run in an arena of a static
    size.
    """
    signature, memory_plan = planned.signature, planned.plan
    for buffer in memory_plan.unplanned:
        raise MemplanError(
            f"built code has no allocator, and {buffer.name} is unplanned: {buffer.reason}",
            buffer.place,
        )
    if memory_plan.arena_bytes is None:
        flags = " ".join(dict.fromkeys(dimension.flag for dimension in planned.plan.unbounded))
        problem = f"the size has no bound: give one with {flags or '--max-shape'}"
        raise signature.create_error("the arena", problem)
    inputs, results = create_ports(signature)
    for port in inputs:
        if not port.value_type.is_row_major:
            raise signature.create_error(
                port.title, f"expected a row-major array, got {port.value_type.text}"
            )
    for index, port in enumerate(results):
        if port.value_type.shape is not None and index not in signature.filled:
            raise signature.create_error(
                port.title, "expected a size that follows from the arguments"
            )
    return CEntry(prefix, inputs, results, _list_space_names(planned))


def _check_sizes(planned: PlannedModule, entry: CEntry, arena_bytes: int, target: Target) -> None:
    """Raises if the arena, the weights, the state or a port is too large for the address space of
    `target`.
    """
    memory_plan = planned.plan
    sizes = {
        "the arena": arena_bytes,
        "the weights": memory_plan.weight_bytes,
        "the state": memory_plan.state_bytes,
    }
    for port in (*entry.inputs, *entry.results):
        sizes[port.title] = _compute_max_bytes(port, target) or 0
    bits = 8 * target.pointer_bytes
    for subject, size in sizes.items():
        if size >= 1 << bits - 1:
            problem = f"expected under 2^{bits - 1} bytes on a {bits}-bit target, got {size}"
            raise planned.signature.create_error(subject, problem)
    if (total := sum(sizes.values())) >= 1 << bits:
        problem = f"expected under 2^{bits} bytes in all on a {bits}-bit target, got {total}"
        raise planned.signature.create_error("the memory", problem)


def _emit_object_file(
    program: Program, entry_codes: Sequence[tuple[PlannedModule, GraphCode]], interface: Interface
) -> tuple[bytes, int | None]:
    """Adds the C functions and the data to `program`. Returns the object file and its stack bound
    in bytes.
    """
    symbols, name = program.module.globals, interface.name
    for function in program.module.functions:
        if not function.is_declaration:
            function.linkage = "internal"  # so that several models link into one program
    for function in program.dma.functions:
        function.linkage = "weak"
    weights = _DataBlock(program, f"{name}_weights", program.weights, constant=True)
    state = _DataBlock(program, f"{name}_state", program.state, constant=False)
    data = {abi.WEIGHTS: weights.address, abi.STATE: state.address}
    indirect_callees: dict[str, list[str]] = {}
    if interface.threads > 1:
        indirect_callees = ParallelFor(program, name, interface.threads).define()
        data[abi.POOL] = I32(1).inttoptr(POINTER)  # the caller's pool needs no address
    for (planned, generated), entry in zip(entry_codes, interface.entries):
        main, sizing = (symbols[generated.main.name], planned.get_function()), None
        for sizing_type, source in zip(generated.sizing, planned.sizing):
            sizing = symbols[sizing_type.name], planned.get_function(source)
        functions = CFunctions(program, interface, entry, main, sizing, data)
        functions.define_run(planned.signature.filled)
        if entry.has_dynamic_results:
            functions.define_result_sizes()
    initial = []
    if not program.state.is_zero:
        initial.append(_DataBlock(program, f"{name}_initial_state", program.state, constant=True))
    if interface.has_reset:
        define_reset(program, name, state.address, initial[0].address if initial else None)
    user_functions = {
        external.name: len(symbols[external.name].args)
        for external in interface.externals
        if external.name in symbols
    }
    emitted, stack = compile_with_stack_bound(
        str(program.module), program.target, indirect_callees, user_functions
    )
    code = bytearray(emitted)
    for block in weights, state, *initial:
        block.fill(code)
    return bytes(code), stack


class _DataBlock:
    """A global whose LLVM initializer is only a marker and zeros, since LLVM's text is too slow for
    weights.

    `fill` then writes the data at the marker's offset, which works in any object format.
    """

    def __init__(
        self, program: Program, name: str, layout: GlobalsLayout, *, constant: bool
    ) -> None:
        self._layout = layout
        # Writable zeros go in `.bss`, and take no space in the object file.
        is_stored = layout.size and (constant or not layout.is_zero)
        self._marker = hashlib.sha256(name.encode()).digest() if is_stored else b""
        self.address: Value = POINTER(None)
        if layout.size:
            field_types = [
                ir.ArrayType(I8, n)
                for n in (len(self._marker), max(0, layout.size - len(self._marker)))
            ]
            contents = ir.Constant.literal_struct(
                [field_types[0](bytearray(self._marker)), field_types[1](None)]
            )
            contents = contents if is_stored else contents.type(None)
            variable = cast(Value, ir.GlobalVariable(program.module, contents.type, name))
            variable.initializer, variable.global_constant = contents, constant
            # This keeps LLVM from trusting the zeros, and from splitting or dropping the block.
            variable.linkage, variable.align = "hidden externally_initialized", layout.alignment
            self.address = variable

    def fill(self, code: bytearray) -> None:
        if self._marker:
            start = code.index(self._marker)
            np.frombuffer(code, np.uint8, self._layout.size, start)[:] = (
                self._layout.materialize_bytes()
            )
