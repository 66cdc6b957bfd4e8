"""Value classes and an MLIR text writer that the random program generators share."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random

import numpy as np

DTYPES = {
    "i8": np.int8,
    "i32": np.int32,
    "i64": np.int64,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
}


@dataclass
class Program:
    """A module's text with test inputs. `params` lists the arguments that are bound as weights."""

    text: str
    calls: list[list]
    """Lists of arguments for `@main`, params included."""
    params: tuple[int, ...] = ()
    tolerance: float = 0.0


@dataclass(frozen=True)
class Dim:
    """A dynamic size: the name of an index value, and its minimum."""

    name: str
    minimum: int = 0


@dataclass(frozen=True)
class Array:
    """An SSA value of tensor or memref type, as `kind` specifies."""

    name: str
    shape: tuple[int | Dim, ...]
    element: str
    kind: str = "tensor"
    layout: tuple[int | None, ...] | None = None
    """The strides, then the offset."""

    @property
    def rank(self):
        return len(self.shape)

    @property
    def type(self):
        sizes = "".join("?x" if isinstance(size, Dim) else f"{size}x" for size in self.shape)
        if self.layout is None:
            return f"{self.kind}<{sizes}{self.element}>"
        *strides, offset = ("?" if value is None else value for value in self.layout)
        return f"memref<{sizes}{self.element}, strided<[{join_names(strides)}], offset: {offset}>>"

    def with_fields(self, **changes):
        return replace(self, **changes)


@dataclass(frozen=True)
class Scalar:
    """An SSA value with its type as text."""

    name: str
    type: str


def get_min_size(size):
    return size.minimum if isinstance(size, Dim) else size


def join_names(items):
    """Joins `items` with commas, using the name of each item that has one."""
    return ", ".join(str(getattr(item, "name", item)) for item in items)


def join_types(values):
    return ", ".join(value.type for value in values)


def format_operands(values):
    return f"{join_names(values)} : {join_types(values)}" if values else ""


def list_dims(rank):
    return [f"d{loop}" for loop in range(rank)]


def format_dense(array):
    return f'dense<"0x{array.tobytes().hex()}">' if array.size else "dense<>"


@dataclass
class Writer:
    """Accumulates lines of MLIR, with random generators seeded by `seed`."""

    seed: int
    lines: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.random = Random(self.seed)
        self.array_random = np.random.default_rng(self.seed)
        self._serials = count()
        self._depth = 1

    def sample_bool(self, probability):
        """Returns True with the specified `probability`."""
        return self.random.random() < probability

    def pick_weighted(self, weights):
        """Returns a key of `weights`, with a probability proportional to its value."""
        return self.random.choices(list(weights), list(weights.values()))[0]

    def pick_recent(self, values):
        """Returns one of `values`, preferring the last ones so that ops form chains."""
        return values[-1 - int(self.random.expovariate(0.5)) % len(values)]

    def make_name(self, prefix="%v"):
        return f"{prefix}{next(self._serials)}"

    def emit_line(self, text):
        self.lines.append("  " * self._depth + text)

    def emit_op(self, text):
        """Emits the op `text` and returns the name of its result."""
        self.emit_line(f"{(name := self.make_name())} = {text}")
        return name

    @contextmanager
    def enter_braces(self, opening, closing="}"):
        self.emit_line(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.emit_line(closing)

    def emit_constant(self, literal, type="index"):
        return self.emit_op(
            f"arith.constant {f'{literal:e}' if type[0] == 'f' else literal} : {type}"
        )

    def emit_index(self, size):
        return size.name if isinstance(size, Dim) else self.emit_constant(size)

    def emit_arith(self, name, *operands, type="index"):
        """Emits the op `name` (of `arith` by default). Numbers among `operands` become
        constants.
        """
        names = [self.emit_constant(o, type) if isinstance(o, int | float) else o for o in operands]
        return self.emit_op(
            f"{name if '.' in name else 'arith.' + name} {join_names(names)} : {type}"
        )

    def convert(self, value, source, target):
        if source == target:
            return value
        widens = int(target[1:]) > int(source[1:])
        name = {
            "ii": "extsi" if widens else "trunci",
            "ff": "extf" if widens else "truncf",
            "if": "sitofp",
            "fi": "fptosi",
        }
        return self.emit_op(f"arith.{name[source[0] + target[0]]} {value} : {source} to {target}")

    def emit_empty(self, shape, element, kind="tensor"):
        """Emits an uninitialized tensor or memref."""
        array = Array("", tuple(shape), element, kind)
        sizes = join_names(size for size in shape if isinstance(size, Dim))
        name = "tensor.empty" if kind == "tensor" else "memref.alloc"
        return array.with_fields(name=self.emit_op(f"{name}({sizes}) : {array.type}"))

    def emit_named(self, name, inputs, output, attributes=""):
        """Emits the named linalg op `name` and returns the array that contains its result."""
        text = (
            f"linalg.{name} {attributes} ins({format_operands(inputs)}) "
            f"outs({format_operands([output])})"
        )
        if output.kind == "memref":
            self.emit_line(text)
            return output
        return output.with_fields(name=self.emit_op(f"{text} -> {output.type}"))

    def emit_fill(self, output, literal):
        scalar = (
            literal if isinstance(literal, str) else self.emit_constant(literal, output.element)
        )
        return self.emit_named("fill", [Scalar(scalar, output.element)], output)

    def emit_generic(self, inputs, outputs, body, indices=None, reductions=(), rank=None):
        """Emits a `linalg.generic` and returns the arrays that contain its results.

        `body` takes one element of each operand, and returns one for each output.
        """
        operands, rank = [*inputs, *outputs], outputs[0].rank if rank is None else rank
        maps = (
            f"affine_map<({join_names(list_dims(rank))}) -> ({join_names(index)})>"
            for index in indices or [list_dims(rank)] * len(operands)
        )
        kinds = (f'"{"reduction" if loop in reductions else "parallel"}"' for loop in range(rank))
        on_tensors = outputs[0].kind == "tensor"
        results = (
            [output.with_fields(name=self.make_name()) for output in outputs]
            if on_tensors
            else outputs
        )
        head = f"linalg.generic {{indexing_maps = [{join_names(maps)}],"
        head += f" iterator_types = [{join_names(kinds)}]}}"
        head += (
            f" ins({format_operands(inputs)})" * bool(inputs) + f" outs({format_operands(outputs)})"
        )
        closing = "}" + f" -> ({join_types(outputs)})" * on_tensors
        with self.enter_braces(f"{join_names(results)} = " * on_tensors + head, closing):
            elements = [Scalar(self.make_name("%e"), operand.element) for operand in operands]
            self.emit_line(f"^bb0({format_parameters(elements)}):")
            yielded = body(*(element.name for element in elements))
            self.emit_line(
                f"linalg.yield {join_names(yielded)} : {join_names(o.element for o in outputs)}"
            )
        return results

    def emit_reassociation(self, array, shape, groups):
        result = array.with_fields(shape=tuple(shape))
        if len(shape) < array.rank:
            text = f"collapse_shape {array.name} {groups}"
        else:
            text = f"expand_shape {array.name} {groups} output_shape [{join_names(shape)}]"
        return result.with_fields(
            name=self.emit_op(f"{array.kind}.{text} : {array.type} into {result.type}")
        )

    def emit_product(self, sizes):
        total = 1
        for size in sizes:
            if isinstance(total, Dim) or isinstance(size, Dim):
                total = Dim(
                    self.emit_arith("muli", total, size), get_min_size(total) * get_min_size(size)
                )
            else:
                total *= size
        return total

    def emit_sum(self, a, b):
        is_dynamic = isinstance(a, Dim) or isinstance(b, Dim)
        return (
            Dim(self.emit_arith("addi", a, b), get_min_size(a) + get_min_size(b))
            if is_dynamic
            else a + b
        )

    def extract_slice(self, array, offsets, sizes, strides, shape=None):
        result = array.with_fields(shape=tuple(sizes if shape is None else shape))
        indices = format_slice(offsets, sizes, strides)
        return result.with_fields(
            name=self.emit_op(
                f"tensor.extract_slice {array.name}{indices} : {array.type} to {result.type}"
            )
        )

    def emit_padding(self, array, low, high, literal):
        shape = [self.emit_sum(s, a + b) if a + b else s for s, a, b in zip(array.shape, low, high)]
        result, value = (
            array.with_fields(name=self.make_name(), shape=tuple(shape)),
            self.emit_constant(literal, array.element),
        )
        head = f"{result.name} = tensor.pad {array.name} low{list(low)} high{list(high)}"
        with self.enter_braces(head, f"}} : {array.type} to {result.type}"):
            self.emit_line(
                f"^bb0({format_parameters(Scalar(self.make_name('%i'), 'index') for _ in shape)}):"
            )
            self.emit_line(f"tensor.yield {value} : {array.element}")
        return result

    def emit_concatenation(self, a, b, axis):
        shape = (*a.shape[:axis], self.emit_sum(a.shape[axis], b.shape[axis]), *a.shape[axis + 1 :])
        result = a.with_fields(shape=shape)
        text = (
            f"tensor.concat dim({axis}) {a.name}, {b.name} : ({join_types([a, b])}) -> "
            f"{result.type}"
        )
        return result.with_fields(name=self.emit_op(text))

    def format_module(self):
        return "module {\n" + "\n".join(self.lines) + "\n}\n"


def format_parameters(values):
    return ", ".join(f"{value.name}: {value.type}" for value in values)


def format_slice(offsets, sizes, strides):
    return f"[{join_names(offsets)}] [{join_names(sizes)}] [{join_names(strides)}]"
