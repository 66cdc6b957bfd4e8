"""Random straight-line steps on tensors and memrefs. All arithmetic is exact and defined."""

from contextlib import contextmanager

from support.program_text import (
    DTYPES,
    Array,
    Dim,
    Writer,
    format_dense,
    format_slice,
    get_min_size,
    join_names,
    list_dims,
)

ELEMENTS = ("i32", "i32", "i32", "i8", "i64", "f32")


class ArrayWriter(Writer):
    """Tracks the values in scope. Each step returns the array that it creates, or None."""

    def __post_init__(self):
        super().__post_init__()
        self.kind = "tensor"
        self.arrays: list[Array] = []
        self.dims: list[Dim] = []
        self.i32_values: list[str] = []
        """Values of type i32."""

    @contextmanager
    def enter_scope(self):
        outer = self.arrays, self.dims, self.i32_values
        self.arrays, self.dims, self.i32_values = map(list, outer)
        yield
        self.arrays, self.dims, self.i32_values = outer

    def pick_array(self, accepts=lambda array: True):
        """Returns an array in scope that satisfies `accepts`, or None."""
        arrays = [array for array in self.arrays if accepts(array)]
        return self.pick_recent(arrays) if arrays else None

    def pick_i32(self):
        return self.pick_recent(self.i32_values)

    def emit_scalar(self, element):
        small = self.convert(self.pick_i32(), "i32", "i8") if element == "f32" else self.pick_i32()
        return self.convert(small, "i8" if element == "f32" else "i32", element)

    def emit_index_below(self, size):
        """Returns a random index value less than `size`, which must be at least 1."""
        if self.sample_bool(0.4):
            return self.emit_constant(self.random.randrange(get_min_size(size)))
        return self.emit_arith(
            "remui", self.emit_op(f"arith.index_cast {self.pick_i32()} : i32 to index"), size
        )

    def emit_condition(self):
        if self.sample_bool(0.3):
            return self.emit_arith(
                "cmpi slt,", self.pick_recent(self.dims), self.random.randrange(1, 6)
            )
        bit = self.emit_arith("andi", self.pick_i32(), 1 << self.random.randrange(3), type="i32")
        return self.emit_arith("cmpi eq,", bit, 0, type="i32")

    def emit_mix(self, element, a, b):
        """Emits a non-commutative combination of the scalars `a` and `b`."""
        if element == "f32":
            return self.emit_arith(
                "maximumf", self.emit_arith("negf", a, type="f32"), b, type="f32"
            )
        return self.emit_arith(
            self.random.choice(["addi", "subi", "xori"]),
            self.emit_arith("muli", a, 3, type=element),
            b,
            type=element,
        )

    def emit_index_hash(self, rank, element):
        """In a linalg body, emits an 8-bit hash of the loop indices, converted to `element`."""
        total = self.emit_constant(1)
        for loop in range(rank):
            total = self.emit_arith(
                "addi",
                self.emit_arith("muli", total, 5),
                self.emit_op(f"linalg.index {loop} : index"),
            )
        return self.convert(self.emit_op(f"arith.index_cast {total} : index to i8"), "i8", element)

    def create_array(self, shape=None, element=None):
        """Emits a new initialized array. `shape` and `element` are random by default."""
        if shape is None:
            sizes = [*self.dims[-3:], 1, 2, 3, 4, 4, 6, 17]
            shape = [
                self.random.choice(sizes) for _ in range(self.random.choice([0, 1, 1, 1, 2, 2, 3]))
            ]
        element = element or self.random.choice(ELEMENTS)
        if (
            self.kind == "tensor"
            and self.sample_bool(0.15)
            and all(isinstance(s, int) and s for s in shape)
        ):
            array = Array("", tuple(shape), element)
            numbers = self.array_random.integers(
                -9, 9 if self.sample_bool(0.7) else -8, shape
            ).astype(DTYPES[element])
            return array.with_fields(
                name=self.emit_op(f"arith.constant {format_dense(numbers)} : {array.type}")
            )
        blank, start = self.emit_empty(shape, element, self.kind), self.emit_scalar(element)
        if self.sample_bool(0.3):
            return self.emit_fill(blank, start)
        return self.emit_generic(
            [],
            [blank],
            lambda _: [self.emit_mix(element, start, self.emit_index_hash(len(shape), element))],
        )[0]

    def pick_like(self, model):
        """Returns an array with the sizes and type of `model`, whose layout is identity or
        dynamic.
        """
        same = self.pick_array(
            lambda a: (
                _has_same_shape_and_element(a, model)
                and (has_dynamic_layout(model) or a.layout is None)
            )
        )
        array = (
            same
            if same and self.sample_bool(0.9)
            else self.create_array(model.shape, model.element)
        )
        return self.emit_cast(array, model)

    def emit_cast(self, array, model):
        if array.type == model.type:
            return model.with_fields(name=array.name)
        return model.with_fields(
            name=self.emit_op(f"{array.kind}.cast {array.name} : {array.type} to {model.type}")
        )

    def pick_same_shape(self, array):
        """Returns an array in scope with the shape and element type of `array`, or `array`
        itself.
        """
        return self.pick_array(lambda a: _has_same_shape_and_element(a, array)) or array

    def emit_combine(self, a):
        b, element = self.pick_same_shape(a), a.element
        swaps = a.rank == 2 and a.shape[0] == a.shape[1] and self.sample_bool(0.5)
        reuses = self.kind == "tensor" and self.sample_bool(0.6)
        outputs = [
            self.pick_same_shape(a) if reuses else self.emit_empty(a.shape, element, self.kind)
            for _ in range(self.random.choice([1, 1, 1, 2]))
        ]
        reads = reuses and self.sample_bool(0.5)

        def emit_body(x, y, *old):
            return [
                self.emit_mix(element, self.emit_mix(element, x, y), o if reads else x) for o in old
            ]

        indices = [
            list_dims(a.rank)[:: -1 if swaps else 1],
            *[list_dims(a.rank)] * (1 + len(outputs)),
        ]
        *others, result = self.emit_generic([a, b], outputs, emit_body, indices)
        self.arrays += others
        return result

    def emit_update(self, a):
        amount = self.emit_scalar(a.element)
        if self.sample_bool(0.2):
            return self.emit_fill(a, amount)
        return self.emit_generic([], [a], lambda old: [self.emit_mix(a.element, old, amount)])[0]

    def emit_change_element(self, a):
        element = self.random.choice(ELEMENTS)

        def emit_body(x, _):
            small = self.convert(self.convert(x, a.element, "i32"), "i32", "i8")
            return [self.convert(small, "i8", element)]

        return self.emit_generic([a], [self.emit_empty(a.shape, element, self.kind)], emit_body)[0]

    def emit_load(self, a, indices):
        name = "tensor.extract" if a.kind == "tensor" else "memref.load"
        return self.emit_op(f"{name} {a.name}[{join_names(indices)}] : {a.type}")

    def emit_read(self, a):
        if all(map(get_min_size, a.shape)):
            element = self.emit_load(a, [self.emit_index_below(size) for size in a.shape])
            self.i32_values.append(
                self.emit_mix("i32", self.pick_i32(), self.convert(element, a.element, "i32"))
            )

    def emit_write(self, a):
        if not all(map(get_min_size, a.shape)):
            return None
        value, indices = (
            self.emit_scalar(a.element),
            join_names([self.emit_index_below(size) for size in a.shape]),
        )
        if a.kind == "memref":
            return self.emit_line(f"memref.store {value}, {a.name}[{indices}] : {a.type}")
        return a.with_fields(
            name=self.emit_op(f"tensor.insert {value} into {a.name}[{indices}] : {a.type}")
        )

    def emit_checksum(self, a):
        """Emits a position-dependent sum of `a`, and adds it to the i32 values in scope."""

        def emit_body(x, total):
            term = self.emit_arith(
                "muli",
                self.convert(x, a.element, "i32"),
                self.emit_index_hash(a.rank, "i32"),
                type="i32",
            )
            return [self.emit_arith("addi", total, term, type="i32")]

        start = self.emit_fill(self.emit_empty((), "i32", self.kind), self.pick_i32())
        (total,) = self.emit_generic(
            [a], [start], emit_body, [list_dims(a.rank), []], range(a.rank), a.rank
        )
        self.i32_values.append(self.emit_load(total, []))

    def emit_new_size(self, _):
        """Computes a new dynamic size, and returns a vector of that length."""
        a, b = self.pick_recent(self.dims), self.random.choice([*self.dims, 2, 3])
        name, low = self.random.choice(
            [
                ("addi", a.minimum + get_min_size(b)),
                ("minsi", min(a.minimum, get_min_size(b))),
                ("maxsi", a.minimum),
                ("data", 1),
                ("gap", 0),
                ("half", a.minimum // 2),
            ]
        )
        if name == "data":
            value = self.emit_arith("addi", self.emit_index_below(5), 1)
        elif name == "gap":
            value = self.emit_arith("maxsi", self.emit_arith("subi", a, b), 0)
        else:
            value = (
                self.emit_arith("divsi", a, 2) if name == "half" else self.emit_arith(name, a, b)
            )
        self.dims.append(Dim(value, low))
        return self.create_array([self.dims[-1]])

    def pick_window(self, a):
        """Returns offsets, sizes and strides within `a`, and a shape that may omit a unit axis."""
        offsets, sizes, strides = [], [], []
        for extent in a.shape:
            min_extent = get_min_size(extent)
            step = self.random.choice([1, 1, 1, 2])
            size = self.random.randint(1, -(-min_extent // step)) if min_extent else 0
            slack = min_extent - (size - 1) * step
            if not min_extent or self.sample_bool(0.35):
                offset, size, step = 0, extent, 1
            elif self.sample_bool(0.3):
                offset = Dim(self.emit_index_below(slack))
            else:
                offset = self.random.randrange(slack)
            offsets.append(offset), sizes.append(size), strides.append(step)
        drops = self.sample_bool(0.3) and sizes.count(1) == 1 and len(sizes) > 1
        return offsets, sizes, strides, [size for size in sizes if not (drops and size == 1)]

    def emit_slice(self, a, window=None):
        if not a.rank:
            return None
        offsets, sizes, steps, shape = window or self.pick_window(a)
        if a.kind == "tensor":
            return self.extract_slice(a, offsets, sizes, steps, shape)
        *strides, start = a.layout or compute_identity_layout(a.shape)
        moves = [_multiply(stride, offset) for stride, offset in zip(strides, offsets)]
        kept = [
            _multiply(*pair)
            for *pair, size in zip(strides, steps, sizes)
            if size != 1 or len(shape) == a.rank
        ]
        view = a.with_fields(
            shape=tuple(shape),
            layout=(*kept, None if None in (start, *moves) else start + sum(moves)),
        )
        return view.with_fields(
            name=self.emit_op(
                f"memref.subview {a.name}{format_slice(offsets, sizes, steps)} : {a.type} to "
                f"{view.type}"
            )
        )

    def insert_slice(self, source, array, window):
        """Writes `source` into the slice `window` of `array`, and returns the updated array."""
        if array.kind == "tensor":
            text = f"{source.name} into {array.name}{format_slice(*window[:3])}"
            text += f" : {source.type} into {array.type}"
            return array.with_fields(name=self.emit_op(f"tensor.insert_slice {text}"))
        # The two may overlap, so the copy uses a temporary buffer.
        target, temp = (
            self.emit_slice(array, window),
            self.emit_empty(source.shape, source.element, "memref"),
        )
        self.emit_line(f"memref.copy {source.name}, {temp.name} : {source.type} to {temp.type}")
        self.emit_line(f"memref.copy {temp.name}, {target.name} : {temp.type} to {target.type}")
        if self.sample_bool(0.3):
            self.emit_line(f"memref.dealloc {temp.name} : {temp.type}")
        return array

    def emit_shift(self, a):
        """Copies one slice of `a` over another slice, which it may overlap."""
        if not a.rank:
            return None
        offsets, *sizes_and_strides = window = self.pick_window(a)
        return self.insert_slice(
            self.emit_slice(a, ([0] * len(offsets), *sizes_and_strides)),
            self.pick_same_shape(a),
            window,
        )

    def emit_reshape(self, a):
        if a.layout:
            return None
        if a.rank > 1 and self.sample_bool(0.6):
            axis = self.random.randrange(a.rank - 1)
            shape = (
                *a.shape[:axis],
                self.emit_product(a.shape[axis : axis + 2]),
                *a.shape[axis + 2 :],
            )
            return self.emit_reassociation(a, shape, compute_reassociation(a.rank, axis))
        if not 0 < a.rank < 3:
            return None
        axis = self.random.randrange(a.rank)
        size = a.shape[axis]
        parts = (2, size // 2) if isinstance(size, int) and size % 2 == 0 else (size, 1)
        shape = (*a.shape[:axis], *parts, *a.shape[axis + 1 :])
        return self.emit_reassociation(a, shape, compute_reassociation(a.rank + 1, axis))

    def emit_dynamic_cast(self, a):
        """Casts `a` to a type with a dynamic layout or dynamic sizes."""
        if a.kind == "memref" and a.rank and (a.layout or self.sample_bool(0.5)):
            return self.emit_cast(a, with_dynamic_layout(a))
        shape = [
            Dim(self.emit_index(s), s) if isinstance(s, int) and self.sample_bool(0.6) else s
            for s in a.shape
        ]
        dynamic = self.emit_cast(a, a.with_fields(shape=tuple(shape)))
        return self.emit_cast(dynamic, a) if self.sample_bool(0.4) else dynamic

    def emit_pad_or_concat(self, a):
        if a.kind == "memref" or not a.rank:
            return None
        if self.sample_bool(0.5):
            return self.emit_concatenation(
                a, self.pick_same_shape(a), self.random.randrange(a.rank)
            )
        low, high = ([self.random.randrange(3) for _ in a.shape] for _ in range(2))
        return self.emit_padding(a, low, high, self.random.randrange(5))

    def emit_flatten(self, a):
        if a.kind == "memref":
            return None
        flat = a.with_fields(shape=(self.emit_product(a.shape),))
        sizes = self.emit_op(
            f"tensor.from_elements {self.emit_index(flat.shape[0])} : tensor<1xindex>"
        )
        text = f"tensor.reshape {a.name}({sizes}) : ({a.type}, tensor<1xindex>) -> {flat.type}"
        return flat.with_fields(name=self.emit_op(text))

    def emit_through_memref(self, a):
        """Updates a copy of the tensor `a` as a memref, and converts it back."""
        if a.kind == "memref":
            return None
        source, copy = a.with_fields(kind="memref"), self.emit_empty(a.shape, a.element, "memref")
        name = self.emit_op(
            f"bufferization.to_buffer {a.name} read_only : {a.type} to {source.type}"
        )
        self.emit_line(f"memref.copy {name}, {copy.name} : {source.type} to {copy.type}")
        self.emit_update(copy)
        return a.with_fields(
            name=self.emit_op(
                f"bufferization.to_tensor {copy.name} restrict : {copy.type} to {a.type}"
            )
        )

    def resolve_dims(self, array, known=()):
        """Returns `array` with a `dim` op for each dynamic size that is not in `known`."""
        shape = list(array.shape)
        for axis, size in enumerate(shape):
            if isinstance(size, Dim) and size not in known:
                text = f"{array.kind}.dim {array.name}, {self.emit_constant(axis)} : {array.type}"
                shape[axis] = Dim(self.emit_op(text), size.minimum)
        return array.with_fields(shape=tuple(shape))


def compute_identity_layout(shape):
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, _multiply(strides[0], size))
    return (*strides, 0)


def with_dynamic_layout(array):
    return array.with_fields(layout=(None,) * (array.rank + 1))


def has_dynamic_layout(array):
    return array.layout == with_dynamic_layout(array).layout


def compute_reassociation(rank, axis):
    """Returns the reassociation groups of `rank` axes that join `axis` and `axis + 1`."""
    return [[a, a + 1] if a == axis else [a] for a in range(rank) if a != axis + 1]


def _multiply(a, b):
    """Returns the product of `a` and `b` if it is static, and otherwise None."""
    return 0 if 0 in (a, b) else a * b if isinstance(a, int) and isinstance(b, int) else None


def _has_same_shape_and_element(a, b):
    return (a.shape, a.element) == (b.shape, b.element)
