"""Seeded programs with views, selects, branches, nested loops, calls and dynamic sizes."""

from contextlib import contextmanager

import numpy as np
from support.program_text import (
    DTYPES,
    Array,
    Dim,
    Program,
    Scalar,
    format_operands,
    format_parameters,
    format_slice,
    get_min_size,
    join_names,
    join_types,
)
from support.random_arrays import ArrayWriter, with_dynamic_layout

SIMPLE_STEPS = {
    "new_array": 2,
    "combine": 6,
    "update": 4,
    "change_element": 1,
    "read": 2,
    "write": 3,
    "checksum": 1,
    "new_size": 2,
    "slice": 3,
    "shift": 2,
    "reshape": 2,
    "dynamic_cast": 1.5,
    "pad_or_concat": 1,
    "flatten": 0.4,
    "through_memref": 0.3,
    "select": 2,
}
NESTING_STEPS = {
    "patch": 3,
    "branch": 3,
    "switch": 1,
    "counted_loop": 4,
    "while_loop": 1.5,
    "tiled_loop": 1,
    "parallel_loop": 1,
    "jumps": 1.5,
    "call": 2,
    "recurse": 0.4,
}
_MAX_NESTING = 3


class ProgramWriter(ArrayWriter):
    """Generates a program with control flow. Each key of a step table names an `emit_` method."""

    def __post_init__(self):
        super().__post_init__()
        self.functions: list[str] = []
        self.nesting = 0
        self.budget = self.random.choice([5, 10, 16, 24])
        self.allows_blocks = True
        self.simple_steps, self.nesting_steps = SIMPLE_STEPS, NESTING_STEPS

    def write_program(self, kind):
        """Returns a program on arrays of `kind`, which is "tensor" or "memref"."""
        self.kind = kind
        n, m = Dim("%n", 2), Dim("%m", 0)
        shapes = self.random.sample([(4,), (n,), (n, 4), (4, 4), (n, n), (3, n)], 2)
        inputs = [Array(f"%x{i}", s, "i32", self.kind) for i, s in enumerate([(n,), *shapes])]
        bounded = self.sample_bool(0.6)
        head = [f"{x.name}: {x.type}" + _format_max_shape(x.shape) * bounded for x in inputs]
        head += ["%m: index" + " {memory.range = array<i64: 0, 5>}" * bounded, "%w: i32"]
        with self.enter_function("@main", ", ".join(head)) as results:
            self.emit_line(f"%n = {self.kind}.dim %x0, {self.emit_constant(0)} : {inputs[0].type}")
            self.arrays, self.dims, self.i32_values = inputs[:], [m, n], ["%w"]
            while self.budget > 0:
                self.emit_steps(1)
            for array in self.random.sample(self.arrays, 2):
                self.emit_checksum(array)
            results += [
                self.cast_for_merge(self.pick_array()) for _ in range(self.random.randint(1, 3))
            ]
            results.append(Scalar(self.pick_i32(), "i32"))
        self.lines = self.functions
        return Program(self.format_module(), [self.generate_arguments(inputs) for _ in range(3)])

    def generate_arguments(self, inputs):
        length = self.random.randint(2, 7)
        shapes = ([length if isinstance(s, Dim) else s for s in x.shape] for x in inputs)
        arrays = [self.array_random.integers(-99, 99, shape, DTYPES["i32"]) for shape in shapes]
        return [*arrays, np.int64(self.random.randint(0, 5)), np.int32(self.random.randint(0, 999))]

    @contextmanager
    def enter_function(self, name, head):
        """Emits a function, and yields a list to which the caller appends its results."""
        outer = self.lines, self.allows_blocks, self._depth
        self.lines, self.allows_blocks, self._depth, results = [], True, 2, []
        with self.enter_scope():
            yield results
        self.emit_line(f"return {format_operands(results)}")
        self.functions += [
            f"  func.func {name}({head}) -> ({join_types(results)}) {{",
            *self.lines,
            "  }",
        ]
        self.lines, self.allows_blocks, self._depth = outer

    @contextmanager
    def enter_region(self, opening, closing="}", allows_blocks=False):
        outer, self.allows_blocks = self.allows_blocks, allows_blocks
        with self.enter_braces(opening, closing), self.enter_scope():
            yield
        self.allows_blocks = outer

    def emit_steps(self, count=None):
        self.nesting += 1
        for _ in range(count or self.random.randint(0, 3)):
            self.emit_step()
        self.nesting -= 1

    def emit_step(self):
        nests = self.nesting <= _MAX_NESTING and self.budget > 0
        self.budget -= 1
        name = self.pick_weighted(self.simple_steps | (self.nesting_steps if nests else {}))
        array = getattr(self, f"emit_{name}")(self.pick_array())
        self.arrays += [array] if array and sum(map(get_min_size, array.shape)) < 60 else []

    def emit_new_array(self, _):
        return self.create_array()

    def cast_for_merge(self, array):
        """Casts a strided `array` to a dynamic layout, so that it can merge with other values."""
        return self.emit_cast(array, with_dynamic_layout(array)) if array.layout else array

    def pick_carried(self, first):
        """Returns the values that a branch yields or a loop carries: arrays, then one i32."""
        arrays = [first, *(self.pick_array() for _ in range(self.random.choice([0, 0, 1, 2])))]
        if self.sample_bool(0.3):
            arrays.append(self.pick_same_shape(first))
        return [
            *(self.relax_length(self.cast_for_merge(a)) for a in arrays),
            Scalar(self.pick_i32(), "i32"),
        ]

    def relax_length(self, array):
        """Sometimes casts a vector so that its length may differ between branches or iterations."""
        is_vector = array.rank == 1 and not array.layout
        return (
            self.emit_cast(array, array.with_fields(shape=(Dim(""),)))
            if is_vector and self.sample_bool(0.2)
            else array
        )

    def pick_operands(self, slots):
        """Returns a value of the type of each of `slots`."""
        return [*map(self.pick_operand, slots[:-1]), Scalar(self.pick_i32(), "i32")]

    def pick_operand(self, slot):
        if slot.shape != (Dim(""),):
            return self.pick_like(slot)
        vector = self.pick_array(lambda a: (a.rank, a.element, a.layout) == (1, slot.element, None))
        return self.emit_cast(vector or self.create_array([3], slot.element), slot)

    def rename_values(self, slots):
        return [
            *(a.with_fields(name=self.make_name()) for a in slots[:-1]),
            Scalar(self.make_name(), "i32"),
        ]

    def add_to_scope(self, values):
        """Adds `values`, which are arrays followed by one i32, to the scope."""
        arrays = [self.resolve_dims(a) if Dim("") in a.shape else a for a in values[:-1]]
        self.arrays += self.random.sample(arrays, len(arrays))
        self.i32_values.append(values[-1].name)

    def emit_arm(self, slots, terminator="scf.yield"):
        self.emit_steps()
        self.emit_line(f"{terminator} {format_operands(self.pick_operands(slots))}")

    def emit_select(self, a):
        a = self.cast_for_merge(a)
        return a.with_fields(
            name=self.emit_op(
                f"arith.select {self.emit_condition()}, {a.name},"
                f" {self.pick_like(a).name} : {a.type}"
            )
        )

    def emit_patch(self, a):
        """Extracts a slice of `a`, emits steps that may change it, and writes a slice back."""
        if not a.rank:
            return None
        window = self.pick_window(a)
        tile = self.emit_slice(a, window)
        self.arrays.append(self.random.choice([self.emit_update, self.emit_combine])(tile))
        self.emit_steps()
        return self.insert_slice(self.pick_same_shape(tile), a, window)

    def emit_branch(self, a):
        results = self.rename_values(self.pick_carried(a))
        with self.enter_region(
            f"{join_names(results)} = scf.if {self.emit_condition()} -> ({join_types(results)})"
        ):
            self.emit_arm(results)
        with self.enter_region("else"):
            self.emit_arm(results)
        self.add_to_scope(results)

    def emit_switch(self, a):
        results = self.rename_values(self.pick_carried(a))
        self.emit_line(
            f"{join_names(results)} = scf.index_switch {self.emit_index_below(3)} -> "
            f"{join_types(results)}"
        )
        for label in ("case 0", "case 2", "default"):
            with self.enter_region(label):
                self.emit_arm(results)
        self.add_to_scope(results)

    def pick_trip_count(self):
        return self.random.choice(
            [0, 1, 2, 3, 3, Dim(self.emit_arith("minsi", self.pick_recent(self.dims), 4))]
        )

    def start_iteration(self, iv, carried):
        """Adds the induction variable and the `carried` values of a loop body to the scope."""
        self.dims.append(Dim(iv))
        index_i32 = self.emit_op(f"arith.index_cast {iv} : index to i32")
        self.add_to_scope(carried)
        self.i32_values.append(self.emit_mix("i32", self.pick_i32(), index_i32))

    def emit_counted_loop(self, a):
        initial, iv = self.pick_carried(a), self.make_name("%i")
        carried, results = self.rename_values(initial), self.rename_values(initial)
        if self.sample_bool(0.2):
            dialect, limits = "affine", f"0 to {self.random.randrange(4)}"
        else:
            dialect = "scf"
            zero, stop = self.emit_constant(0), self.emit_index(self.pick_trip_count())
            limits = f"{zero} to {stop} step {self.emit_constant(1)}"
        head = f"{dialect}.for {iv} = {limits} iter_args({_format_bindings(carried, initial)})"
        with self.enter_region(f"{join_names(results)} = {head} -> ({join_types(results)})"):
            self.start_iteration(iv, carried)
            self.emit_arm(carried, f"{dialect}.yield")
        self.add_to_scope(results)

    def emit_while_loop(self, a):
        initial, limit = self.pick_carried(a), self.pick_trip_count()
        before, after, results = (self.rename_values(initial) for _ in range(3))
        i, j, zero = self.make_name("%i"), self.make_name("%i"), self.emit_constant(0)
        signature = f"(index, {join_types(initial)})"
        head = (
            f"scf.while ({i} = {zero}, {_format_bindings(before, initial)}) : {signature} -> "
            f"{signature}"
        )
        with self.enter_region(f"{self.make_name()}, {join_names(results)} = {head}"):
            self.start_iteration(i, before)
            if self.sample_bool(0.5):
                self.emit_steps()
                before = self.pick_operands(before)
            passed = format_operands([Scalar(i, "index"), *before])
            self.emit_line(f"scf.condition({self.emit_arith('cmpi slt,', i, limit)}) {passed}")
        with self.enter_region("do"):
            self.emit_line(f"^bb0({j}: index, {format_parameters(after)}):")
            self.start_iteration(j, after)
            self.emit_steps()
            next_index = Scalar(self.emit_arith("addi", j, 1), "index")
            self.emit_line(f"scf.yield {format_operands([next_index, *self.pick_operands(after)])}")
        self.add_to_scope(results)

    def emit_tile(self, a, start, size):
        """Emits steps on `size` rows of `a` from `start`. Returns the new tile and its window."""
        window = (
            [start] + [0] * (a.rank - 1),
            [size, *a.shape[1:]],
            [1] * a.rank,
            [size, *a.shape[1:]],
        )
        tile = self.emit_slice(a, window)
        self.arrays.append(self.emit_update(tile))
        self.emit_steps()
        return self.pick_same_shape(tile), window

    def emit_tiled_loop(self, a):
        """Emits a loop over tiles of `a`, of which the last may be partial."""
        if not a.rank:
            return None
        start, length, width = (
            self.make_name("%i"),
            self.emit_index(a.shape[0]),
            self.random.choice([2, 3]),
        )
        array, result = a.with_fields(name=self.make_name()), a.with_fields(name=self.make_name())
        zero, step = self.emit_constant(0), self.emit_constant(width)
        head = f"scf.for {start} = {zero} to {length} step {step}"
        if a.kind == "tensor":
            head = f"{result.name} = {head} iter_args({array.name} = {a.name}) -> ({a.type})"
        else:
            array = result = a
        with self.enter_region(head):
            size = self.emit_op(
                f"affine.min affine_map<(i)[n] -> ({width}, n - i)>({start})[{length}]"
            )
            self.arrays.append(array)
            tile, window = self.emit_tile(array, Dim(start), Dim(size, 1))
            array = self.insert_slice(tile, array, window)
            self.emit_line(f"scf.yield {format_operands([array] * (a.kind == 'tensor'))}")
        return result

    def emit_parallel_loop(self, a):
        """Emits a parallel loop in which each iteration writes only one row of `a`."""
        if not a.rank:
            return None
        row, length = self.make_name("%i"), self.emit_index(a.shape[0])
        if a.kind == "memref":
            zero, one = self.emit_constant(0), self.emit_constant(1)
            head = f"scf.parallel ({row}) = ({zero}) to ({length}) step ({one})"
            with self.enter_region(head):
                self.arrays = []
                tile, window = self.emit_tile(a, Dim(row), 1)
                self.insert_slice(tile, a, window)
                self.emit_line("scf.reduce")
            return a
        array, result = a.with_fields(name=self.make_name()), a.with_fields(name=self.make_name())
        head = (
            f"scf.forall ({row}) in ({length}) shared_outs({array.name} = {a.name}) -> ({a.type})"
        )
        with self.enter_region(f"{result.name} = {head}"):
            tile, window = self.emit_tile(array, Dim(row), 1)
            with self.enter_braces("scf.forall.in_parallel"):
                text = (
                    f"{tile.name} into {array.name}{format_slice(*window[:3])} : {tile.type} "
                    f"into {a.type}"
                )
                self.emit_line(f"tensor.parallel_insert_slice {text}")
        return result

    def emit_jumps(self, a):
        """Emits `cf` branches, inside an `scf.execute_region` if the region allows only one
        block.
        """
        emit_blocks = self.random.choice([self.emit_diamond, self.emit_back_edge])
        if self.allows_blocks:
            return emit_blocks(self.pick_carried(a))
        results = self.rename_values(self.pick_carried(a))
        head = f"{join_names(results)} = scf.execute_region -> ({join_types(results)})"
        with self.enter_region(head, allows_blocks=True):
            emit_blocks(self.pick_operands(results))
            self.emit_arm(results)
        return self.add_to_scope(results)

    def emit_diamond(self, slots):
        side, other, end = (self.make_name("^b") for _ in range(3))
        passed, results, is_triangle = (
            self.rename_values(slots),
            self.rename_values(slots),
            self.sample_bool(0.4),
        )
        skip = f"{end}({format_operands(self.pick_operands(slots))})" if is_triangle else other
        self.emit_line(
            f"cf.cond_br {self.emit_condition()}, {side}({format_operands(slots)}), {skip}"
        )
        for label in [f"{side}({format_parameters(passed)})", *[other] * (not is_triangle)]:
            self.emit_line(f"{label}:")
            with self.enter_scope():
                if label != other:
                    self.add_to_scope(passed)
                self.emit_steps()
                self.emit_line(f"cf.br {end}({format_operands(self.pick_operands(slots))})")
        self.emit_line(f"{end}({format_parameters(results)}):")
        self.add_to_scope(results)

    def emit_back_edge(self, slots):
        header, body, end = (self.make_name("^b") for _ in range(3))
        iv, carried, limit = self.make_name("%i"), self.rename_values(slots), self.pick_trip_count()
        self.emit_line(
            f"cf.br {header}({format_operands([Scalar(self.emit_constant(0), 'index'), *slots])})"
        )
        self.emit_line(f"{header}({iv}: index, {format_parameters(carried)}):")
        self.start_iteration(iv, carried)
        next_index, condition = (
            Scalar(self.emit_arith("addi", iv, 1), "index"),
            self.emit_arith("cmpi slt,", iv, limit),
        )
        if self.sample_bool(0.5):
            self.emit_steps()
            passed = format_operands([next_index, *self.pick_operands(slots)])
            self.emit_line(f"cf.cond_br {condition}, {header}({passed}), {end}")
        else:
            self.emit_line(f"cf.cond_br {condition}, {body}, {end}")
            self.emit_line(f"{body}:")
            with self.enter_scope():
                self.emit_steps()
                self.emit_line(
                    f"cf.br {header}({format_operands([next_index, *self.pick_operands(slots)])})"
                )
        self.emit_line(f"{end}:")

    def make_parameters(self, slots):
        """Returns a callee's parameters for `slots`, and its dynamic sizes as dims and as
        scalars.
        """
        used = (size for array in slots[:-1] for size in array.shape if isinstance(size, Dim))
        dims = [size for size in dict.fromkeys([*used, self.dims[0]]) if size.name]
        return self.rename_values(slots), dims, [Scalar(size.name, "index") for size in dims]

    def emit_func_call(self, name, operands, results):
        signature = f"({join_types(operands)}) -> ({join_types(results)})"
        self.emit_line(
            f"{join_names(results)} = func.call {name}({join_names(operands)}) : {signature}"
        )

    def emit_call(self, a):
        slots, name = self.pick_carried(a), self.make_name("@f")
        received, dims, sizes = self.make_parameters(slots)
        with self.enter_function(
            f"private {name}", format_parameters([*received, *sizes])
        ) as results:
            self.arrays, self.dims, self.i32_values = [], dims[:], []
            self.add_to_scope(received)
            self.emit_steps()
            results += [
                self.cast_for_merge(self.pick_array()) for _ in range(self.random.randint(1, 2))
            ]
            results.append(Scalar(self.pick_i32(), "i32"))
        for _ in range(self.random.randint(1, 2)):
            *arrays, word = self.rename_values(results)
            self.emit_func_call(name, [*slots, *sizes], [*arrays, word])
            self.add_to_scope([*(self.resolve_dims(array, dims) for array in arrays), word])
            slots = self.pick_operands(slots)

    def emit_recurse(self, a):
        slots, name, depth = (
            self.pick_carried(a),
            self.make_name("@f"),
            Scalar(self.make_name(), "index"),
        )
        received, dims, sizes = self.make_parameters(slots)
        with self.enter_function(
            f"private {name}", format_parameters([depth, *received, *sizes])
        ) as results:
            self.arrays, self.dims, self.i32_values = [], dims[:], []
            self.add_to_scope(received)
            results += self.rename_values(slots)
            deeper = self.emit_arith("cmpi sgt,", depth, 0)
            with self.enter_region(
                f"{join_names(results)} = scf.if {deeper} -> ({join_types(results)})"
            ):
                self.emit_steps()
                next_depth, inner = (
                    Scalar(self.emit_arith("subi", depth, 1), "index"),
                    self.rename_values(slots),
                )
                self.emit_func_call(name, [next_depth, *self.pick_operands(slots), *sizes], inner)
                self.add_to_scope(inner)
                self.emit_arm(slots)
            with self.enter_region("else"):
                self.emit_arm(slots)
        outer = self.rename_values(slots)
        self.emit_func_call(name, [Scalar(self.emit_constant(2), "index"), *slots, *sizes], outer)
        self.add_to_scope(outer)


def _format_bindings(arguments, values):
    return ", ".join(
        f"{argument.name} = {value.name}" for argument, value in zip(arguments, values)
    )


def _format_max_shape(shape):
    largest = join_names(7 if isinstance(size, Dim) else size for size in shape)
    return f" {{memory.max_shape = array<i64: {largest}>}}"
