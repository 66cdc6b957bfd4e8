"""An upper bound on the stack that a call into an object file uses.

It is the longest path in the call graph. The object's functions weigh their frames, as LLVM reports
them, and library functions weigh an allowance, which `benchmarks/library_stack.py` checks.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

import llvmlite.binding as llvm

from memplan.codegen import elf
from memplan.codegen.cross import is_bare_metal
from memplan.codegen.support import HALF_CONVERSIONS

FUNCTION_ATTRIBUTES = '"warn-stack-size"="0" "no-builtins"'
"""They make LLVM report each frame's size, and keep it from replacing loops with library calls."""
LLVM_OPTIONS = ("-pass-remarks-analysis=stack-frame-layout", "-no-x86-call-frame-opt")
"""They make LLVM list each frame's slots, and keep outgoing arguments inside the frame."""

_MATH_FUNCTIONS = (
    "a(sin|cos|tan)h?|(sin|cos|tan)h|atan2|exp(2|m1)?|log(2|10|1p)?|pow|erfc?|cbrt|sqrt|"
    "ceil|floor|round|rint|trunc|fmod|fmin|fmax|fma|ldexp"
)
# A pattern of symbols, and their bytes on 32-bit and on 64-bit bare metal. The first match applies.
_BARE_METAL_ALLOWANCES = (
    (r"(__aeabi_)?mem(cpy|move|set|clr)[48]?", 48, 64),
    (r"__(aeabi_|gnu_|riscv_)\w+|__(?!\w*t[if])[a-z]+\d?", 128, 128),  # not those for 128 bits
    (rf"({_MATH_FUNCTIONS})f?", 320, 320),
    (r"(sin|cos|tan|sincos)f", 720, 944),
    (r".*", 1104, 1200),
)
_HOSTED_ALLOWANCE = 16384
"""It includes the dynamic linker, which saves all vector registers to resolve a symbol."""

_RETURN_ADDRESS_BYTES = {"x86_64": 8, "i386": 4}
_RED_ZONE_BYTES = {"x86_64": 128}
_STACK_ALIGNMENTS = {"arm": 8, "thumb": 8, "i386": 4, "riscv32": 4}
"""The minimum stack alignment over the architecture's ABIs, where that is under 16."""
_MAX_VSCALES = {"aarch64": 16, "riscv32": 1024, "riscv64": 1024}
_MAX_REGISTER_ARGUMENTS = 8


def get_library_allowance(symbol: str, triple: str) -> int:
    """Returns the bytes of stack allowed for the library function `symbol` and its callees."""
    architecture = llvm.get_triple_parts(triple).Arch
    if not is_bare_metal(triple) or architecture not in ("arm", "thumb", "riscv32", "riscv64"):
        return _HOSTED_ALLOWANCE
    row = next(row for row in _BARE_METAL_ALLOWANCES if re.fullmatch(row[0], symbol))
    return row[2] if architecture == "riscv64" else row[1]


def compute_stack_bound(
    object_code: bytes,
    diagnostics: str,
    ir_callees: Mapping[str, Collection[str]],
    user_functions: Mapping[str, int],
    triple: str,
) -> int | None:
    """Returns None if a function is recursive or has a frame of dynamic size.

    Args:
        object_code: the object file.
        diagnostics: LLVM's output under `FUNCTION_ATTRIBUTES` and `LLVM_OPTIONS`.
        ir_callees: for each defined function, the symbols that its optimised IR may call.
        user_functions: the parameter count of each function that the user defines.
        triple: the target triple.
    """
    architecture = llvm.get_triple_parts(triple).Arch
    frame_sizes = _parse_frame_sizes(diagnostics, architecture)
    if frame_sizes is None:
        return None
    # Instruction selection adds calls that the IR does not show, such as those for soft floats.
    is_elf = object_code.startswith(elf.MAGIC)
    linked_callees = _find_linked_callees(elf.ElfObject(object_code)) if is_elf else {}
    call_graph = {
        name: {*(ir_callees.keys() & callees), *linked_callees.get(name, ())}
        for name, callees in ir_callees.items()
    }
    try:
        callees_first = list(TopologicalSorter(call_graph).static_order())
    except CycleError:
        return None
    depths: dict[str, int] = {}
    for name in callees_first:
        if name in user_functions:
            # LLVM may push a long argument list outside the caller's frame.
            count = user_functions[name]
            depths[name] = 8 * count if count > _MAX_REGISTER_ARGUMENTS else 0
        elif name in call_graph:
            callee_depth = max((depths[callee] for callee in call_graph[name]), default=0)
            depths[name] = frame_sizes.get(name, 0) + callee_depth
            if name in HALF_CONVERSIONS:  # it is weak, so a library's may replace it
                depths[name] = max(depths[name], get_library_allowance(name, triple))
        else:
            depths[name] = get_library_allowance(name, triple)
        depths[name] += _RETURN_ADDRESS_BYTES.get(architecture, 0)
    max_depth = max(depths[name] for name in call_graph.keys() - HALF_CONVERSIONS)
    return max_depth + _RED_ZONE_BYTES.get(architecture, 0) + (0 if is_elf else _HOSTED_ALLOWANCE)


def _parse_frame_sizes(diagnostics: str, architecture: str) -> dict[str, int] | None:
    """Returns an upper bound on each function's frame size, or None if one has a dynamic size."""
    pattern = r"stack frame size \((\d+)\) exceeds limit \(0\) in function '(.*)'"
    frame_sizes = {name: int(size) for size, name in re.findall(pattern, diagnostics)}
    stack_alignment = _STACK_ALIGNMENTS.get(architecture, 16)
    for name, slots in re.findall(r"(?m)^Function: (.*)((?:\nOffset: .*)+)", diagnostics):
        if "VariableSized" in slots:
            return None
        # LLVM's size includes neither scalable vectors nor the realignment of the stack pointer.
        scalable_sizes = re.findall(r"Size: vscale x (\d+)", slots)
        extra_bytes = sum(int(size) + 16 for size in scalable_sizes)
        extra_bytes *= _MAX_VSCALES.get(architecture, 1)
        alignment = max(map(int, re.findall(r"Align: (\d+)", slots)))
        if alignment > stack_alignment:
            is_x86 = architecture in _RETURN_ADDRESS_BYTES  # there it rounds the size up too
            extra_bytes += 2 * alignment if is_x86 else alignment - stack_alignment
        frame_sizes[name] = frame_sizes.get(name, 0) + extra_bytes
    return frame_sizes


def _find_linked_callees(file: elf.ElfObject) -> dict[str, set[str]]:
    """Returns, for each function, the global and undefined functions that it refers to."""
    symbols, callees = file.read_symbols(), defaultdict[str, set[str]](set)
    functions = [symbol for symbol in symbols if symbol.is_function and symbol.section_index]
    thumb_bit = int(file.machine == elf.MACHINE_ARM)
    for relocation in file.read_relocations():
        callee = symbols[relocation.symbol_index]
        is_callable = callee.is_global and (callee.is_function or not callee.section_index)
        if is_callable and callee.name != "_GLOBAL_OFFSET_TABLE_":
            for function in functions:
                offset = relocation.offset - (function.value & ~thumb_bit)
                is_in_section = function.section_index == relocation.section_index
                if is_in_section and 0 <= offset < function.size:
                    callees[function.name].add(callee.name)
    return callees
