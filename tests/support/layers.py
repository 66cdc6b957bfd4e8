"""Builds small networks in the form that torch-mlir emits: one op for each step of a layer."""

import re
from dataclasses import replace
from random import Random

import numpy as np
from support.program_text import Program

import memplan
from memplan.runtime.debug import interpret

_COPY = "linalg.yield %a : f32"


class Tensor:
    """An SSA value of an f32 tensor type."""

    def __init__(self, name, shape):
        self.name, self.shape = name, tuple(shape)
        self.type = "tensor<" + "".join(f"{size}x" for size in shape) + "f32>"


class NetworkBuilder:
    """Builds a function on tensors, together with random arguments for it.

    Every size "?" equals the first dynamic size of the first input, which is `length` at run time.
    """

    def __init__(self, length=None):
        self.length = length
        self.lines, self.arguments, self.arrays, self.params = [], [], [], []
        self.random = np.random.default_rng(0)

    def add_input(self, *shape, scale=1.0):
        argument = Tensor(f"%arg{len(self.arguments)}", shape)
        if "?" in shape and not self.lines:
            self.lines.append(f"%axis = arith.constant {shape.index('?')} : index")
            self.lines.append(f"%n = tensor.dim {argument.name}, %axis : {argument.type}")
        sizes = [self.length if size == "?" else size for size in shape]
        self.arguments.append(argument)
        self.arrays.append(np.asarray(scale * self.random.standard_normal(sizes), np.float32))
        return argument

    def add_weight(self, *shape, scale=1.0):
        self.params.append(len(self.arguments))
        return self.add_input(*shape, scale=scale)

    def emit_op(self, text, shape):
        """Emits the op `text`, with RESULT replaced by the tensor type of `shape`."""
        result = Tensor(f"%v{len(self.lines)}", shape)
        self.lines.append(f"{result.name} = {text.replace('RESULT', result.type)}")
        return result

    def emit_empty(self, shape):
        sizes = ", ".join("%n" for size in shape if size == "?")
        return self.emit_op(f"tensor.empty({sizes}) : RESULT", shape)

    def emit_constant(self, value):
        bits = np.float32(value).view(np.uint32)
        return self.emit_op(f"arith.constant 0x{bits:08X} : f32", ()).name

    def fill(self, shape, fill_value):
        value, empty = self.emit_constant(fill_value), self.emit_empty(shape)
        return self.emit_op(
            f"linalg.fill ins({value} : f32) outs({empty.name} : RESULT) -> RESULT", shape
        )

    def emit_generic(self, maps, inputs, output, body):
        """Emits a `linalg.generic` with `maps` of the form "i k; k j; i j".

        `body` reads %a, %b, … and %out, and defines %r.
        """
        indices = [map_text.split() for map_text in maps.split(";")]
        loops = list(dict.fromkeys(c for c in maps if c.isalpha()))
        affine_maps = ", ".join(
            f"affine_map<({', '.join(loops)}) -> ({', '.join(i)})>" for i in indices
        )
        kinds = ", ".join('"parallel"' if loop in indices[-1] else '"reduction"' for loop in loops)
        names = ", ".join(f"%{name}: f32" for name in [*"abc"[: len(inputs)], "out"])
        body += "\nlinalg.yield %r : f32" * (body is not _COPY)
        operands = f"{', '.join(x.name for x in inputs)} : {', '.join(x.type for x in inputs)}"
        return self.emit_op(
            f"linalg.generic {{indexing_maps = [{affine_maps}], iterator_types = [{kinds}]}}"
            f" ins({operands}) outs({output.name} : RESULT)"
            f" {{ ^bb0({names}):\n{body} }} -> RESULT",
            output.shape,
        )

    def apply(self, name, x, other=None, along=None):
        """Applies the scalar op `name` elementwise. `along` lists the axes of `x` that
        `other` has.
        """
        axes = "ijkl"[: len(x.shape)]
        same = " ".join(axes)
        if other is None:
            return self.emit_generic(
                f"{same}; {same}", [x], self.emit_empty(x.shape), f"%r = {name} %a : f32"
            )
        other_map = same if along is None else " ".join(axes[axis] for axis in along)
        body = f"%r = {name} %a, %b : f32"
        return self.emit_generic(
            f"{same}; {other_map}; {same}", [x, other], self.emit_empty(x.shape), body
        )

    def emit_contraction(self, maps, left, right, shape):
        body = "%p = arith.mulf %a, %b : f32\n%r = arith.addf %out, %p : f32"
        return self.emit_generic(maps, [left, right], self.fill(shape, 0), body)

    def reduce(self, name, x, kept, start=0.0):
        """Reduces `x` with the scalar op `name` over every axis that is not in `kept`."""
        axes = "ijkl"[: len(x.shape)]
        maps = f"{' '.join(axes)}; {' '.join(axes[axis] for axis in kept)}"
        output = self.fill([x.shape[axis] for axis in kept], start)
        return self.emit_generic(maps, [x], output, f"%r = {name} %out, %a : f32")

    def add_dense(self, x, width):
        weights = self.add_weight(width, x.shape[1], scale=x.shape[1] ** -0.5)
        product = self.emit_contraction("i k; j k; i j", x, weights, (x.shape[0], width))
        return self.apply("arith.addf", product, self.add_weight(width), along=[1])

    def add_softmax(self, x):
        rows = range(len(x.shape) - 1)
        maximum = self.reduce("arith.maximumf", x, rows, -np.inf)
        powers = self.apply("math.exp", self.apply("arith.subf", x, maximum, rows))
        return self.apply("arith.divf", powers, self.reduce("arith.addf", powers, rows), rows)

    def add_attention(self, q, k, v, mask=None):
        """Adds attention on tensors whose axes are heads, positions and features."""
        scores = self.emit_contraction("h i d; h j d; h i j", q, k, (*q.shape[:2], k.shape[1]))
        scores = scores if mask is None else self.apply("arith.addf", scores, mask, along=[1, 2])
        return self.emit_contraction("h i j; h j d; h i d", self.add_softmax(scores), v, q.shape)

    def pad(self, x, amount, number=0.0):
        value, amounts = self.emit_constant(number), f"[0, {amount}, {amount}]"
        shape = (x.shape[0], *(size + 2 * amount for size in x.shape[1:]))
        return self.emit_op(
            f"tensor.pad {x.name} low{amounts} high{amounts} {{ ^bb0(%c: index, %h: index,"
            f" %w: index): tensor.yield {value} : f32 }} : {x.type} to RESULT",
            shape,
        )

    def add_convolution(self, x, channels, window=3, stride=1, dilation=1):
        """Adds a channels-first convolution, which is depthwise if `channels` is None."""
        extent = dilation * (window - 1) + 1
        x = self.pad(x, extent // 2) if extent > 1 else x
        sizes = [(size - extent) // stride + 1 for size in x.shape[1:]]
        image = f"c h*{stride}+r*{dilation} w*{stride}+s*{dilation}"
        if channels is None:
            weights = self.add_weight(x.shape[0], window, window, scale=1 / window)
            return self.emit_contraction(f"{image}; c r s; c h w", x, weights, (x.shape[0], *sizes))
        scale = x.shape[0] ** -0.5 / window
        weights = self.add_weight(channels, x.shape[0], window, window, scale=scale)
        return self.emit_contraction(f"{image}; f c r s; f h w", x, weights, (channels, *sizes))

    def add_transposed_convolution(self, x, channels, window, stride, crop=0, dilation=1):
        """Follows torch-mlir: inserts zeros between the elements and flips the kernel."""
        edge = dilation * (window - 1) - crop
        shape = (x.shape[0], *((size - 1) * stride + 1 + 2 * edge for size in x.shape[1:]))
        lists = f"[0, {edge}, {edge}] {list(x.shape)} [1, {stride}, {stride}]"
        zeros = self.fill(shape, 0)
        dilated = self.emit_op(
            f"tensor.insert_slice {x.name} into {zeros.name}{lists} : {x.type} into RESULT", shape
        )
        weights = self.add_weight(x.shape[0], channels, window, window, scale=x.shape[0] ** -0.5)
        last, sizes = window - 1, [size - dilation * (window - 1) for size in shape[1:]]
        flipped = self.emit_generic(
            f"c f {last}-r {last}-s; c f r s", [weights], self.emit_empty(weights.shape), _COPY
        )
        image = f"c h+r*{dilation} w+s*{dilation}"
        return self.emit_contraction(
            f"{image}; c f r s; f h w", dilated, flipped, (channels, *sizes)
        )

    def add_pixel_shuffle(self, x, factor):
        """Moves channels into blocks of `factor` by `factor` pixels."""
        channels, (height, width) = x.shape[0] // factor**2, x.shape[1:]
        shape = channels, height, factor, width, factor
        maps = f"c*{factor**2}+r*{factor}+s h w; c h r w s"
        moved = self.emit_generic(maps, [x], self.emit_empty(shape), _COPY)
        return self.emit_op(
            f"tensor.collapse_shape {moved.name} [[0], [1, 2], [3, 4]] : {moved.type} into RESULT",
            (channels, height * factor, width * factor),
        )

    def add_resampling(self, x, sizes, index_code):
        """Gathers an image of `sizes`. For each axis, `index_code` defines %to from %at and
        %last.
        """
        lines = ["%c = linalg.index 0 : index"]
        for axis in 1, 2:
            start = f"%at = linalg.index {axis} : index\n"
            start += f"%last = arith.constant {x.shape[axis] - 1} : index\n"
            lines.append(re.sub(r"%\w+", rf"\g<0>{axis}", start + index_code))
        lines.append(f"%r = tensor.extract {x.name}[%c, %to1, %to2] : {x.type}")
        shape = (x.shape[0], *sizes)
        return self.emit_generic(
            "c h w; c h w", [self.fill(shape, 0)], self.emit_empty(shape), "\n".join(lines)
        )

    def scale(self, x, ratio, shift=0.0):
        """Resizes `x` by reading the element at `(position + shift) / ratio`, rounded down."""
        index_code = f"""%i = arith.index_cast %at : index to i32
        %x = arith.sitofp %i : i32 to f32
        %shift = arith.constant {shift:f} : f32
        %ratio = arith.constant {ratio:f} : f32
        %y = arith.addf %x, %shift : f32
        %z = arith.divf %y, %ratio : f32
        %j = arith.fptosi %z : f32 to i32
        %k = arith.index_cast %j : i32 to index
        %to = arith.minsi %k, %last : index"""
        return self.add_resampling(x, [int(size * ratio) for size in x.shape[1:]], index_code)

    def pad_by_reflection(self, x):
        index_code = """%one = arith.constant 1 : index
        %i = arith.subi %at, %one : index
        %j = math.absi %i : index
        %k = arith.subi %last, %j : index
        %l = math.absi %k : index
        %to = arith.subi %last, %l : index"""
        return self.add_resampling(x, [size + 2 for size in x.shape[1:]], index_code)

    def normalize(self, x):
        for name in "arith.subf", "arith.mulf", "arith.addf":
            x = self.apply(name, x, self.add_weight(x.shape[0]), along=[0])
        return x

    def concatenate(self, parts):
        names, types = (", ".join(getattr(p, field) for p in parts) for field in ("name", "type"))
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return self.emit_op(f"tensor.concat dim(0) {names} : ({types}) -> RESULT", shape)

    def build_program(self, *results):
        arguments = ", ".join(f"{argument.name}: {argument.type}" for argument in self.arguments)
        names, types = (", ".join(getattr(r, field) for r in results) for field in ("name", "type"))
        body = "\n".join([*self.lines, f"return {names} : {types}"])
        text = f"func.func @main({arguments}) -> ({types}) {{\n{body}\n}}"
        return Program(text, [self.arrays], tuple(self.params))


def generate_decoder(seed):
    """Returns a chain of convolutions, separated by layers that resize the image."""
    random, net = Random(seed), NetworkBuilder()
    x = net.add_convolution(net.add_input(3, random.randint(14, 27), random.randint(12, 17)), 24)
    for _ in range(2):
        window = random.randint(1, 5)
        x = random.choice([
            lambda x, k=window: net.add_transposed_convolution(
                x, 24, k, random.randint(2, 3), random.randrange(k), random.choice([1, 1, 2])
            ),
            lambda x: net.add_pixel_shuffle(net.add_convolution(x, 36, 1), random.randint(2, 3)),
            lambda x: net.scale(x, random.choice([2, 3, 1.5, 2.5, 0.75, 1.9]), random.random()),
            net.pad_by_reflection,
        ])(x)  # fmt: skip
        x = net.apply(
            "math.absf", net.add_convolution(x, 24, random.choice([1, 3]), random.choice([1, 1, 2]))
        )
    return replace(net.build_program(net.add_convolution(x, 2)), tolerance=1e-3)


def compile_and_check(program, **options):
    """Compiles `program`, compares it with the interpreter and returns the executable.

    The arena is prefilled, so that a read of uninitialized memory changes the results.
    """
    module, arrays = memplan.parse(program.text), program.calls[0]
    params = {position: arrays[position] for position in program.params}
    executable = memplan.compile(module, params=params, cache=False, **options)
    inputs = [array for position, array in enumerate(arrays) if position not in params]
    space = np.full(executable.arena_bytes_for(*inputs) + 64, 0xFF, np.uint8)
    results = executable(*inputs, arena=space[-space.ctypes.data % 64 :])
    expected = interpret(module, "main", arrays)
    for actual, reference in zip(
        results if len(expected) > 1 else [results], expected, strict=True
    ):
        scale = np.abs(reference[np.isfinite(reference)]).max(initial=1)
        np.testing.assert_allclose(actual, reference, rtol=1e-3, atol=2e-5 * scale)
    return executable
