"""A builder of small programs on memrefs, with one call for each linalg op."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from support.program_text import Program

_BODIES = {
    "copy": "linalg.yield %a : f32",
    "sin": "%r = math.sin %a : f32",
    "cos": "%r = math.cos %a : f32",
    "sub": "%r = arith.subf %a, %b : f32",
    "bump": "%r = math.cos %out : f32",
    "sum": "%r = arith.addf %out, %a : f32",
    "dot": "%p = arith.mulf %a, %b : f32\n%r = arith.addf %out, %p : f32",
    "decay": """%rate = arith.constant 0.99 : f32
        %p = arith.mulf %out, %rate : f32
        %r = arith.addf %p, %a : f32""",
    "ramp": """%i = linalg.index 0 : index
        %w = arith.index_cast %i : index to i32
        %f = arith.sitofp %w : i32 to f32
        %r = arith.addf %a, %f : f32""",
    "checked": """%large = arith.constant 100.0 : f32
        %fine = arith.cmpf olt, %a, %large : f32
        cf.assert %fine, "too large"
        %r = math.sin %a : f32""",
}


@dataclass(frozen=True)
class Buffer:
    """An f32 memref value. Each size in `shape` is an integer or an affine expression of `n`."""

    name: str
    shape: tuple
    layout: str = ""

    @property
    def type(self):
        sizes = "".join(f"{size if isinstance(size, int) else '?'}x" for size in self.shape)
        return f"memref<{sizes}f32{self.layout}>"

    def __str__(self):
        return f"{self.name} : {self.type}"


class BufferProgramBuilder:
    """Builds a function on memrefs.

    `n` is the first dynamic size of an input. The program has one call for each `n` in `lengths`,
    and declares `bound` as the maximum of `n`.
    """

    def __init__(self, lengths=(None,), bound=None):
        self.lengths, self.bound = lengths, bound
        self.lines, self.inputs, self.declarations = [], [], []

    def add_input(self, *shape):
        self.inputs.append(buffer := Buffer(f"%x{len(self.inputs)}", shape))
        if "n" in shape and not any("%n =" in line for line in self.lines):
            self.lines.append(f"%n = memref.dim {buffer.name}, {self.emit_index(shape.index('n'))}")
            self.lines[-1] += f" : {buffer.type}"
        return buffer

    def emit_value(self, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def emit_index(self, size):
        """Returns an index value for `size`: an integer, an SSA name or an expression of `n`."""
        if isinstance(size, int):
            return self.emit_value(f"arith.constant {size} : index")
        return (
            size
            if "%" in size
            else self.emit_value(f"affine.apply affine_map<(n) -> ({size})>(%n)")
        )

    def alloc(self, *shape, layout=""):
        sizes = ", ".join(self.emit_index(size) for size in shape if isinstance(size, str))
        buffer_type = Buffer("", shape, layout).type
        return Buffer(self.emit_value(f"memref.alloc({sizes}) : {buffer_type}"), shape, layout)

    def emit_subview(self, buffer, offsets, shape, strides=None):
        """Emits a `memref.subview` of `buffer`, which must have the identity layout."""
        strides, steps, step = strides or [1] * len(shape), [], 1
        for size in reversed(buffer.shape):
            steps.insert(0, step)
            step = step * size if isinstance(size, int) and step != "?" else "?"
        is_static = all(isinstance(value, int) for value in (*offsets, *steps))
        start = np.dot(offsets, steps) if is_static else "?" if any(offsets) else 0
        steps = ", ".join(s if s == "?" else str(s * stride) for s, stride in zip(steps, strides))
        view = Buffer("", tuple(shape), f", strided<[{steps}], offset: {start}>")
        lists = [
            ", ".join(str(n) if isinstance(n, int) else self.emit_index(n) for n in numbers)
            for numbers in (offsets, shape, strides)
        ]
        text = f"memref.subview {buffer.name}[{'] ['.join(lists)}] : {buffer.type} to {view.type}"
        return Buffer(self.emit_value(text), view.shape, view.layout)

    def reshape(self, buffer, groups, *shape):
        result, is_expansion = Buffer("", shape), len(shape) > len(buffer.shape)
        kind, suffix = (
            ("expand", f"output_shape {list(shape)}") if is_expansion else ("collapse", "")
        )
        text = f"memref.{kind}_shape {buffer.name} {groups} {suffix}"
        text += f" : {buffer.type} into {result.type}"
        return Buffer(self.emit_value(text), shape)

    def fill(self, buffer, fill_value=0.0):
        value = self.emit_value(f"arith.constant {fill_value} : f32")
        self.lines.append(f"linalg.fill ins({value} : f32) outs({buffer})")
        return buffer

    def copy(self, source, target):
        self.lines.append(
            f"memref.copy {source.name}, {target.name} : {source.type} to {target.type}"
        )
        return target

    def emit_generic(self, body, *inputs, out=None, maps=None):
        """Emits a `linalg.generic` and returns its output buffer.

        `body` is MLIR text or a key of `_BODIES`. `maps` has the form "i k; k j; i j". Without
        `out`, the output is a new buffer with the shape of the first input.
        """
        out = out or self.alloc(*inputs[0].shape)
        maps = maps or ";".join([" ".join("ijkl"[: len(out.shape)])] * (len(inputs) + 1))
        indices = [[i.replace("_", " ") for i in map_text.split()] for map_text in maps.split(";")]
        loops = sorted(set(re.findall(r"(?<![a-z])[a-z](?![a-z])", maps)))
        affine_maps = (f"affine_map<({', '.join(loops)}) -> ({', '.join(i)})>" for i in indices)
        kinds = ('"parallel"' if loop in indices[-1] else '"reduction"' for loop in loops)
        names, types = _format_names_and_types(inputs)
        arguments = ", ".join(f"%{name}: f32" for name in [*"abc"[: len(inputs)], "out"])
        body = _BODIES.get(body, body)
        self.lines.append(
            f"linalg.generic {{indexing_maps = [{', '.join(affine_maps)}],"
            f" iterator_types = [{', '.join(kinds)}]}}"
            f" {f'ins({names} : {types})' if inputs else ''} outs({out}) {{ ^bb0({arguments}):\n"
            f"{body}\n{'' if 'yield' in body else 'linalg.yield %r : f32'} }}"
        )
        return out

    def sum_rows(self, buffer):
        """Returns a new buffer with the sum of each row of the matrix `buffer`."""
        return self.emit_generic(
            "sum", buffer, out=self.fill(self.alloc(buffer.shape[0])), maps="i j; i"
        )

    @contextmanager
    def enter_loop(self, count):
        first, end, step = map(self.emit_index, (0, count, 1))
        induction_variable = f"%i{len(self.lines)}"
        self.lines.append(f"scf.for {induction_variable} = {first} to {end} step {step} {{")
        yield induction_variable
        self.lines.append("}")

    @contextmanager
    def enter_branch(self, condition):
        self.lines.append(f"scf.if {condition} {{")
        yield
        self.lines.append("}")

    def call(self, write_body, *buffers):
        """Emits a call on `buffers` to a new function whose body `write_body` emits."""
        name, outer, self.lines = f"@callee{len(self.declarations)}", self.lines, []
        arguments = [replace(buffer, name=f"%arg{index}") for index, buffer in enumerate(buffers)]
        write_body(*arguments)
        head = f"func.func private {name}({', '.join(map(str, arguments))}) {{"
        self.declarations += [head, *self.lines, "return }"]
        self.lines = [
            *outer,
            "func.call {}({}) : ({}) -> ()".format(name, *_format_names_and_types(buffers)),
        ]

    def build_program(self, *results):
        names, types = _format_names_and_types(results)
        body = "\n".join([*self.lines, f"return {names} : {types}" if results else "return"])
        arguments = ", ".join(map(self._format_argument, self.inputs))
        text = "\n".join([f"func.func @main({arguments}) -> ({types}) {{", body, "}"])
        random = np.random.default_rng(0)

        def generate_array(buffer, n):
            shape = [n if size == "n" else size for size in buffer.shape]
            return random.standard_normal(shape).astype(np.float32)

        calls = [
            [generate_array(buffer, length) for buffer in self.inputs] for length in self.lengths
        ]
        return Program("\n".join([text, *self.declarations]), calls)

    def _format_argument(self, buffer):
        if self.bound is None or "n" not in buffer.shape:
            return str(buffer)
        sizes = ", ".join(str(self.bound if size == "n" else size) for size in buffer.shape)
        return f"{buffer} {{memory.max_shape = array<i64: {sizes}>}}"


def _format_names_and_types(buffers):
    return ", ".join(buffer.name for buffer in buffers), ", ".join(
        buffer.type for buffer in buffers
    )
