"""Generates the header of `memplan build`, in C99 that is also valid C++."""

import math
import re
from collections.abc import Iterator, Sequence

from memplan.codegen.abi import Failure
from memplan.compiler.c.interface import CEntry, Interface, Port
from memplan.runtime.signature import FunctionType, ValueType
from memplan.target import Target

_NAMED_TYPES = {
    "bool": "bool",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
}


_DMA = """\
/* Define both to use a DMA engine. The object's own are weak, and copy at the start.
   A start moves `bytes` in rows of `row_bytes`, whose first bytes lie a stride apart. Each start
   gets one wait with its tag, which may end any one transfer, or all, that have that tag. */
void {0}_dma_start(
    void *target,
    const void *source,
    size_t bytes,
    size_t row_bytes,
    size_t target_stride,
    size_t source_stride,
    void *tag);
void {0}_dma_wait(void *tag);"""

_PARALLEL_FOR = """\
#define {1}_THREADS {2}

/* Define it to use your own threads. The object's own is weak, and runs the parts in turn.
   It calls task(job, part) once for each part below `parts`, in any order and on any threads, and
   returns when all have returned and their writes are visible. */
void {0}_parallel_for(
    void (*task)(void *job, size_t part),
    void *job,
    size_t parts);"""


def generate_header(interface: Interface, failures: Sequence[Failure], target: Target) -> str:
    """Returns the text of the C header. `failures` are the run-time errors, in the order of their
    statuses.
    """
    name, upper = interface.name, interface.name.upper()
    blocks = [
        f"/* Made by `memplan build` for {target.triple} ({target.cpu or 'any CPU'}). */",
        f"#ifndef MEMPLAN_{name}_H\n#define MEMPLAN_{name}_H",
        "#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        f"#define {upper}_ARENA_BYTES {interface.arena_bytes}\n"
        f"#define {upper}_ARENA_ALIGNMENT {interface.arena_alignment}",
        *(
            f"#define {upper}_{space.macro}_BYTES {space.bytes}\n"
            f"#define {upper}_{space.macro}_ALIGNMENT {space.alignment}"
            for space in interface.spaces
        ),
        f"/* What lasts between calls. It lies in {name}_state, and not in the arena. */\n"
        f"#define {upper}_STATE_BYTES {interface.state_bytes}",
        *[
            "/* The most stack that a call uses, with the C library but not your functions. */\n"
            f"#define {upper}_STACK_BYTES {interface.stack_bytes}"
        ]
        * (interface.stack_bytes is not None),
        *(
            block
            for entry in interface.entries
            for block in _format_entry_declarations(entry, interface)
        ),
        *[f"/* Restores the state as it was before the first call. */\nvoid {name}_reset(void);"]
        * interface.has_reset,
        *[_DMA.format(name)] * interface.has_dma,
        *[_PARALLEL_FOR.format(name, upper, interface.threads)] * (interface.threads > 1),
        *map(_format_external, interface.externals),
        _format_error_function(name, failures),
        "#ifdef __cplusplus\n}\n#endif\n#endif\n",
    ]
    return "\n\n".join(blocks)


def is_index(value_type: ValueType) -> bool:
    """Returns whether `value_type` is or contains `index`, whose width is that of the target's
    pointers.
    """
    return bool(re.match(r"(\w+<([\d?]+x)*)?index\b", value_type.text))


def _format_type(value_type: ValueType) -> str:
    return (
        "ptrdiff_t"
        if is_index(value_type)
        else _NAMED_TYPES.get(value_type.dtype.name, f"{value_type.dtype}_t")
    )


def _format_string_literal(text: str) -> str:
    """Returns `text` as a C string literal.

    Octal escapes have a fixed length, unlike hex escapes. A repeated `?` is escaped to avoid
    trigraphs.
    """
    escaped = "".join(
        c if c.isprintable() else "".join(f"\\{b:03o}" for b in c.encode(errors="replace"))
        for c in re.sub(r'["\\]|(?<=\?)\?', r"\\\g<0>", text)
    )
    return f'"{escaped}"'


def _format_port_macros(prefix: str, port: Port) -> str:
    value_type, max_shape = port.value_type, port.max_shape
    sizes = "".join(f"[{'?' if size is None else size}]" for size in value_type.shape or ())
    lines = [
        f"/* {port.identifier}: {'index' if is_index(value_type) else value_type.dtype}{sizes} */"
    ]
    if port.name is not None:
        lines.append(f"#define {prefix}_NAME {_format_string_literal(port.name)}")
    if value_type.quantization:
        lines.append(f"#define {prefix}_SCALE {value_type.quantization.scale:.8e}f")
        lines.append(f"#define {prefix}_ZERO_POINT ({value_type.quantization.zero_point})")
    if max_shape is not None:
        infix = "MAX_" if port.dynamic_axes else ""
        lines.append(f"#define {prefix}_{infix}COUNT {math.prod(max_shape)}")
        if max_shape:
            lines.append(f"#define {prefix}_{infix}SHAPE {{{', '.join(map(str, max_shape))}}}")
    return "\n".join(lines)


def _format_input_parameters(ports: Sequence[Port], *, with_data: bool) -> Iterator[str]:
    for port in ports:
        if port.value_type.shape is None:
            yield f"{_format_type(port.value_type)} {port.identifier}"
        elif with_data:
            qualifier = "" if port.value_type.by_reference else "const "
            yield f"{qualifier}{_format_type(port.value_type)} *{port.identifier}"
        yield from (f"size_t {port.identifier}_dim{axis}" for axis in port.dynamic_axes)


def _format_entry_declarations(entry: CEntry, interface: Interface) -> Iterator[str]:
    prefix, name, upper = entry.prefix, interface.name, interface.name.upper()
    for kind, ports in ("INPUT", entry.inputs), ("RESULT", entry.results):
        yield from (
            _format_port_macros(f"{prefix.upper()}_{kind}_{index}", port)
            for index, port in enumerate(ports)
        )
    results = (f"{_format_type(port.value_type)} *{port.identifier}" for port in entry.results)
    parameters = [
        "void *arena",
        *(f"void *{space.identifier}" for space in interface.spaces),
        *_format_input_parameters(entry.inputs, with_data=True),
        *results,
    ]
    yield (
        f"/* Gives 0 on success, and else a status for {name}_error. The arena has\n"
        f"   {upper}_ARENA_BYTES bytes at a multiple of {upper}_ARENA_ALIGNMENT, and keeps\n"
        "   nothing between calls. Arrays are row-major. Neither the arena nor a result may\n"
        f"   overlap anything else. */\n{_format_prototype('int', f'{prefix}_run', parameters)}"
    )
    if entry.has_dynamic_results:
        sizes = (f"size_t *{p.identifier}_dim{a}" for p in entry.results for a in p.dynamic_axes)
        parameters = [*_format_input_parameters(entry.inputs, with_data=False), *sizes]
        yield (
            "/* The sizes that the results have for such inputs. It gives a status too. */\n"
            + _format_prototype("int", f"{prefix}_result_sizes", parameters)
        )


def _format_external(function_type: FunctionType) -> str:
    parameters = []
    for input_type in function_type.inputs:
        if input_type.shape is None:
            parameters.append(_format_type(input_type))
        else:
            sizes_and_strides = (*input_type.shape, *(input_type.strides or ()))
            parameters += [
                f"{_format_type(input_type)} *",
                *["ptrdiff_t"] * sizes_and_strides.count(None),
            ]
    prototype = _format_prototype(
        _format_type(function_type.results[0]) if function_type.results else "void",
        function_type.name,
        parameters,
    )
    return (
        f"/* For you to define. A pointer is followed by its `?` sizes and strides. */\n{prototype}"
    )


def _format_prototype(result: str, name: str, parameters: Sequence[str]) -> str:
    return f"{result} {name}(\n    " + ",\n    ".join(parameters or ["void"]) + ");"


def _format_error_function(name: str, failures: Sequence[Failure]) -> str:
    texts = ["success", *(str(f.create_error(["?"] * len(f.parts))) for f in failures)]
    cases = "".join(
        f"    case {status}: return {_format_string_literal(text)};\n"
        for status, text in enumerate(texts)
    )
    return (
        f"static inline const char *{name}_error(int status) {{\n    switch (status) {{\n"
        f'{cases}    default: return "unknown status";\n    }}\n}}'
    )
