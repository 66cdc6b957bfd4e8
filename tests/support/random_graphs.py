"""Seeded graphs of common neural network layers, in the form that torch-mlir emits."""

from math import prod

from support.program_text import (
    DTYPES,
    Array,
    Dim,
    Program,
    format_dense,
    format_operands,
    format_parameters,
    get_min_size,
    join_names,
    join_types,
    list_dims,
)
from support.random_arrays import compute_reassociation
from support.random_images import ImageLayers

_LAYERS = {
    "activation": 3,
    "residual": 3,
    "bias": 2,
    "linear": 4,
    "feed_forward": 1.5,
    "attention": 2,
    "softmax": 1,
    "normalize": 1.5,
    "reduction": 1,
    "convolution": 6,
    "depthwise": 3,
    "grouped": 1.5,
    "bottleneck": 2,
    "pooling": 3,
    "upsample": 1,
    "transpose": 1.5,
    "reshape": 1.5,
    "slice": 1.5,
    "concat": 1.5,
    "pad": 0.5,
    "round_trip": 0.5,
}
_MAX_ELEMENTS = 400_000


def generate_graph(seed: int) -> Program:
    return _GraphWriter(seed).write_program()


class _GraphWriter(ImageLayers):
    """Each key of `_LAYERS` names an `emit_` method, which returns None for an unsuitable input."""

    def write_program(self):
        self.element = self.pick_weighted({"f32": 8, "f64": 1, "i32": 1})
        self.is_float = self.element != "i32"
        self.is_large = self.sample_bool(0.2)
        self.channels_last = self.sample_bool(0.3)
        self.weights, self.empties, self._depth = {}, {}, 2
        source = Array("%x", self.pick_input_shape(), self.element)
        if isinstance(source.shape[0], Dim):
            self.emit_line(f"%n = tensor.dim %x, {self.emit_constant(0)} : {source.type}")
        self.arrays = [source]
        layer_count = self.random.randint(2, 7)
        while len(self.arrays) <= layer_count:
            array = self.arrays[-1] if self.sample_bool(0.8) else self.pick_recent(self.arrays)
            result = getattr(self, f"emit_{self.pick_weighted(_LAYERS)}")(array)
            if result and prod(map(get_min_size, result.shape)) <= _MAX_ELEMENTS:
                self.arrays.append(result)
        results = [
            self.arrays[-1],
            *self.random.sample(self.arrays, self.random.choice([0, 0, 1, 2])),
        ]
        self.emit_line(f"return {format_operands(results)}")
        return self.finish_program(source, results)

    def finish_program(self, source, results):
        """Wraps the emitted lines in `@main`, and generates the arguments of its calls."""
        longest = 90 if self.is_large and source.rank < 4 else 5
        head = format_parameters([source])
        if isinstance(source.shape[0], Dim) and self.sample_bool(0.6):
            head += (
                f" {{memory.max_shape = array<i64: {join_names([longest, *source.shape[1:]])}>}}"
            )
        head = ", ".join([head, *(format_parameters([weight]) for weight in self.weights)])
        self.lines = [
            f"  func.func @main({head}) -> ({join_types(results)}) {{",
            *self.lines,
            "  }",
        ]
        lengths = (
            [longest, self.random.randint(1, longest)]
            if isinstance(source.shape[0], Dim)
            else source.shape[:1]
        )
        calls = [
            [self.generate_values((n, *source.shape[1:])), *self.weights.values()] for n in lengths
        ]
        params = range(1, 1 + len(self.weights)) if self.sample_bool(0.8) else ()
        return Program(self.format_module(), calls, tuple(params), 1e-3 if self.is_float else 0.0)

    def pick_input_shape(self):
        first = Dim("%n", 1) if self.sample_bool(0.25) else None
        if self.sample_bool(0.45):
            return (
                first or self.pick_extent(),
                *[self.pick_extent() for _ in range(self.random.choice([1, 1, 2]))][
                    : 1 if self.is_large else 2
                ],
            )
        channels, image = (
            self.random.choice([1, 3, 4, 6]),
            [self.pick_extent() // (1 + self.is_large) + 3 for _ in "hw"],
        )
        return (first or self.random.choice([1, 1, 2]), *self.order_axes(channels, image))

    def pick_extent(self):
        return self.random.choice(
            [64, 67, 96, 128] if self.is_large else [1, 2, 3, 5, 8, 12, 17, 33]
        )

    def generate_values(self, shape, scale=1.0):
        numbers = (
            self.array_random.normal(0, scale, shape)
            if self.is_float
            else self.array_random.integers(-3, 4, shape)
        )
        return numbers.astype(DTYPES[self.element])

    def add_weight(self, shape, terms=1):
        """Returns a random parameter or constant, scaled for a sum of `terms` products."""
        array, values = (
            Array(self.make_name("%w"), tuple(shape), self.element),
            self.generate_values(shape, terms**-0.5),
        )
        if values.size > 2000 or self.sample_bool(0.5):
            self.weights[array] = values
            return array
        return array.with_fields(
            name=self.emit_op(f"arith.constant {format_dense(values)} : {array.type}")
        )

    def emit_init(self, shape, number=None):
        """Returns a `tensor.empty`, filled with `number` if any. Ops share it, as in torch-mlir."""
        key = (tuple(shape), number)
        if key not in self.empties:
            self.empties[key] = (
                self.emit_empty(shape, self.element)
                if number is None
                else self.emit_fill(self.emit_init(shape), number)
            )
        return self.empties[key]

    def emit_scalar_op(self, name, *operands):
        """Emits the float or integer variant of the scalar op `name`."""
        integer = {"maximum": "maxsi", "minimum": "minsi"}.get(name, name + "i")
        name = name if "." in name else name + "f" if self.is_float else integer
        return self.emit_arith(name, *operands, type=self.element)

    def emit_pointwise(self, name, a, *others):
        """Applies `name` elementwise. `others` are arrays that broadcast as in NumPy, then
        numbers.
        """
        arrays = [a, *(other for other in others if isinstance(other, Array))]
        indices = [
            [
                loop if size == extent else 0
                for loop, size, extent in zip(
                    list_dims(a.rank)[a.rank - x.rank :], x.shape, a.shape[a.rank - x.rank :]
                )
            ]
            for x in arrays
        ]
        numbers = others[len(arrays) - 1 :]
        return self.emit_generic(
            arrays,
            [self.emit_init(a.shape)],
            lambda *xs: [self.emit_scalar_op(name, *xs[:-1], *numbers)],
            [*indices, list_dims(a.rank)],
        )[0]

    def emit_activation(self, a):
        choices = [("maximum", 0), ("minimum", 2), ("mul", -1)]
        name, *numbers = self.random.choice(
            choices + [("math.tanh",), ("math.erf",)] * self.is_float
        )
        return self.emit_pointwise(name, a, *numbers)

    def emit_residual(self, a):
        other = self.random.choice([x for x in self.arrays if x.shape == a.shape] or [a])
        return self.emit_pointwise(self.random.choice(["add", "add", "sub", "maximum"]), a, other)

    def emit_bias(self, a):
        shape = [
            size if isinstance(size, int) and self.sample_bool(0.5) else 1 for size in a.shape[1:]
        ]
        return self.emit_pointwise(self.random.choice(["add", "mul"]), a, self.add_weight(shape))

    def emit_transpose(self, a, order=None):
        order = order or self.random.sample(range(a.rank), a.rank)
        output = self.emit_init([a.shape[axis] for axis in order])
        text = (
            f"linalg.transpose ins({format_operands([a])}) outs({format_operands([output])}) "
            f"permutation = {order}"
        )
        return output.with_fields(name=self.emit_op(text))

    def emit_linear(self, a, width=None):
        if not 2 <= a.rank <= 3 or isinstance(depth := a.shape[-1], Dim):
            return None
        width = width or self.random.choice([depth, self.pick_extent()])
        rows = (
            a
            if a.rank == 2
            else self.emit_reassociation(a, (self.emit_product(a.shape[:2]), depth), [[0, 1], [2]])
        )
        is_stored_transposed = self.sample_bool(0.5)
        weight = self.add_weight((width, depth) if is_stored_transposed else (depth, width), depth)
        weight = self.emit_transpose(weight, [1, 0]) if is_stored_transposed else weight
        result = self.emit_named(
            "matmul", [rows, weight], self.emit_init((rows.shape[0], width), 0)
        )
        if self.sample_bool(0.6):
            result = self.emit_pointwise("add", result, self.add_weight([width]))
        return (
            result
            if a.rank == 2
            else self.emit_reassociation(result, (*a.shape[:2], width), [[0, 1], [2]])
        )

    def emit_feed_forward(self, a):
        wide = self.emit_linear(a, 4 * self.pick_extent())
        return wide and self.emit_pointwise(
            "add", self.emit_linear(self.emit_activation(wide), a.shape[-1]), a
        )

    def emit_attention(self, a):
        if a.rank != 2 or not self.is_float or isinstance(a.shape[1], Dim):
            return None
        length, heads, depth = (
            a.shape[0],
            self.random.choice([1, 2, 3, 4]),
            self.random.choice([3, 8, 16]),
        )
        q, k, v = (
            self.emit_transpose(
                self.emit_reassociation(
                    self.emit_linear(a, heads * depth), (length, heads, depth), [[0], [1, 2]]
                ),
                order,
            )
            for order in ([1, 0, 2], [1, 2, 0], [1, 0, 2])
        )
        scores = self.emit_named("batch_matmul", [q, k], self.emit_init((heads, length, length), 0))
        weights = self.emit_softmax(self.emit_pointwise("mul", scores, depth**-0.5), 2)
        mixed = self.emit_named(
            "batch_matmul", [weights, v], self.emit_init((heads, length, depth), 0)
        )
        return self.emit_reassociation(
            self.emit_transpose(mixed, [1, 0, 2]), (length, heads * depth), [[0], [1, 2]]
        )

    def emit_reduce(self, a, name, axes, keeps=True):
        shape = [
            1 if axis in axes else size
            for axis, size in enumerate(a.shape)
            if keeps or axis not in axes
        ]
        index = [
            0 if axis in axes else f"d{axis}" for axis in range(a.rank) if keeps or axis not in axes
        ]
        start = self.emit_init(shape, 0 if name == "add" else -(10**6))
        return self.emit_generic(
            [a],
            [start],
            lambda x, y: [self.emit_scalar_op(name, x, y)],
            [list_dims(a.rank), index],
            axes,
            a.rank,
        )[0]

    def emit_mean(self, a, axes, keeps=True):
        total = self.emit_reduce(a, "add", axes, keeps)
        return (
            self.emit_pointwise("div", total, prod(get_min_size(a.shape[axis]) for axis in axes))
            if self.is_float
            else total
        )

    def emit_reduction(self, a):
        axes = self.random.sample(range(a.rank), self.random.randint(1, max(1, a.rank - 1)))
        keeps = a.rank == 1 or self.sample_bool(0.5)
        return (
            self.emit_mean(a, axes, keeps)
            if self.sample_bool(0.6)
            else self.emit_reduce(a, "maximum", axes, keeps)
        )

    def emit_softmax(self, a, axis=None):
        if not self.is_float:
            return None
        axes = [
            self.random.choice([a.rank - 1, self.random.randrange(a.rank)])
            if axis is None
            else axis
        ]
        powers = self.emit_pointwise(
            "math.exp", self.emit_pointwise("sub", a, self.emit_reduce(a, "maximum", axes))
        )
        return self.emit_pointwise("div", powers, self.emit_reduce(powers, "add", axes))

    def emit_normalize(self, a):
        if not self.is_float:
            return None
        axes = list(range(a.rank))[-self.random.choice([1, 1, 2]) :]
        centered = self.emit_pointwise("sub", a, self.emit_mean(a, axes))
        variance = self.emit_pointwise(
            "add", self.emit_mean(self.emit_pointwise("mul", centered, centered), axes), 0.1
        )
        return self.emit_bias(
            self.emit_pointwise("mul", centered, self.emit_pointwise("math.rsqrt", variance))
        )

    def emit_upsample(self, a):
        axes = [axis for axis in range(a.rank)[-2:] if isinstance(a.shape[axis], int)]

        def emit_body(_):
            indices = [self.emit_op(f"linalg.index {axis} : index") for axis in range(a.rank)]
            indices = [
                self.emit_arith("divui", i, 2) if axis in axes else i
                for axis, i in enumerate(indices)
            ]
            return [self.emit_op(f"tensor.extract {a.name}[{join_names(indices)}] : {a.type}")]

        shape = [size * 2 if axis in axes else size for axis, size in enumerate(a.shape)]
        return self.emit_generic([], [self.emit_init(shape)], emit_body)[0]

    def emit_reshape(self, a):
        axis = self.random.randrange(a.rank)
        if axis + 1 < a.rank and self.sample_bool(0.6):
            shape = (
                *a.shape[:axis],
                self.emit_product(a.shape[axis : axis + 2]),
                *a.shape[axis + 2 :],
            )
            return self.emit_reassociation(a, shape, compute_reassociation(a.rank, axis))
        if a.rank == 4 or isinstance(size := a.shape[axis], Dim):
            return None
        factor = self.random.choice([n for n in range(1, size + 1) if size % n == 0])
        shape = (*a.shape[:axis], factor, size // factor, *a.shape[axis + 1 :])
        return self.emit_reassociation(a, shape, compute_reassociation(a.rank + 1, axis))

    def emit_slice(self, a):
        axis = self.random.randrange(a.rank)
        offsets, sizes, strides = [0] * a.rank, list(a.shape), [1] * a.rank
        min_extent, strides[axis] = get_min_size(a.shape[axis]), self.random.choice([1, 1, 2])
        offsets[axis] = self.random.randrange(min_extent)
        sizes[axis] = self.random.randint(1, -((offsets[axis] - min_extent) // strides[axis]))
        return self.extract_slice(a, offsets, sizes, strides)

    def emit_concat(self, a):
        axis = self.random.randrange(a.rank)
        candidates = [
            x
            for x in self.arrays
            if x.rank == a.rank
            and all(x.shape[i] == a.shape[i] for i in range(a.rank) if i != axis)
        ]
        return self.emit_concatenation(
            self.random.choice(candidates), self.emit_activation(a), axis
        )

    def emit_pad(self, a):
        low, high = ([self.random.choice([0, 0, 1, 2]) for _ in a.shape] for _ in range(2))
        return self.emit_padding(a, low, high, self.random.choice([0, 1]))

    def emit_round_trip(self, a):
        """Converts to another element type and back.

        Only the input is narrowed to f16, since rounding would amplify the errors of earlier
        layers.
        """
        other = "f64" if self.is_float else "i8"
        if self.is_float and a is self.arrays[0]:
            other = "f16"
        for element in (other, self.element):
            source = a.element
            (a,) = self.emit_generic(
                [a],
                [self.emit_empty(a.shape, element)],
                lambda x, _, s=source, e=element: [self.convert(x, s, e)],
            )
        return a
