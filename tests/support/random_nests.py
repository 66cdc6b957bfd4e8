"""Seeded chains of linalg ops on a few memrefs, in exact arithmetic, for the tiler.

They read and write windows, strides and transposes of the same buffers, often in place.
`HazardWriter` adds aliased arguments, interleaved outputs, parallel loops and overlapping operands.
"""

import random

import numpy as np
from support.program_text import Program

MAPS = ("plain", "plain", "plain", "window", "window", "stride", "divide", "flip", "gather")


class NestWriter:
    """Generates a function of linalg ops on i32 matrices.

    An operand is a tuple of an SSA name, a type and the results of an indexing map.
    """

    def __init__(self, seed):
        self.random, self.lines, self.count = random.Random(seed), [], 0
        self.array_random = np.random.default_rng(seed)
        self.sides = [self.random.randint(3, 14) for _ in range(2)]
        self.shapes, self.defined = {}, []

    def make_name(self):
        self.count += 1
        return f"%v{self.count}"

    def write_program(self):
        inputs = [self.declare_buffer([n * 2 + 3 for n in self.sides]) for _ in range(2)]
        inputs += [self.declare_buffer([max(self.sides) * 2 + 3] * 2)]
        self.defined += inputs
        for _ in range(self.random.randint(1, 5)):
            self.random.choice(
                [
                    self.add_layer,
                    self.add_layer,
                    self.add_padded_layer,
                    self.add_update,
                    self.add_matmul,
                ]
            )()
        results = {self.defined[-1], self.random.choice(self.defined)} - {*inputs}
        parameters = ", ".join(f"{name}: {self.format_type(name)}" for name in inputs)
        names, types = ", ".join(sorted(results)), ", ".join(map(self.format_type, sorted(results)))
        end = f"return {names} : {types}" if results else "return"
        text = "\n".join([f"func.func @main({parameters}) -> ({types}) {{", *self.lines, end, "}"])
        call = [self.array_random.integers(-99, 99, self.shapes[name], np.int32) for name in inputs]
        return Program(text, [call])

    def format_type(self, name):
        return f"memref<{'x'.join(map(str, self.shapes[name]))}xi32>"

    def declare_buffer(self, shape):
        self.shapes[name := self.make_name()] = list(shape)
        return name

    def allocate(self, shape):
        name = self.declare_buffer(shape)
        self.lines.append(f"{name} = memref.alloc() : {self.format_type(name)}")
        return name

    def add_subview(self, name, offsets, sizes, strides=(1, 1)):
        """Emits a subview of the buffer `name`, and returns its name and type."""
        width, view = self.shapes[name][1], self.make_name()
        layout = f"[{strides[0] * width}, {strides[1]}], offset: {offsets[0] * width + offsets[1]}"
        view_type = f"memref<{sizes[0]}x{sizes[1]}xi32, strided<{layout}>>"
        slice_text = f"{list(offsets)} {list(sizes)} {list(strides)}"
        self.lines.append(
            f"{view} = memref.subview {name}{slice_text} : {self.format_type(name)} to {view_type}"
        )
        return view, view_type

    def pick_input(self, shape, avoid, window):
        """Returns an input for loops of `shape` from a buffer other than `avoid`, or None.

        Its map uses d0 and d1, and also d2 and d3 if there is a `window`.
        """
        for _ in range(20):
            name = self.random.choice([*self.defined, *self.defined[-1:] * 5])
            loops = self.random.choice([(0, 1), (0, 1), (0, 1), (1, 0)])
            axes = [self.pick_index(n, shape[n], window and window[n]) for n in loops]
            if name != avoid and all(
                max_index < n for (_, max_index), n in zip(axes, self.shapes[name])
            ):
                return self.make_operand(name, axes)
        return None

    def pick_index(self, loop, extent, window):
        """Returns a random affine expression of `loop`, and its maximum value."""
        kind, d = self.random.choice(MAPS), f"d{loop}"
        shift = self.random.choice([0, 0, 0, 1, 2])
        if window:
            stride = 2 if kind == "stride" else 1
            return f"{d} * {stride} + d{loop + 2}", (extent - 1) * stride + window - 1
        return {
            "stride": (f"{d} * 2 + {shift}", 2 * extent - 2 + shift),
            "divide": (f"({d} + {shift}) floordiv 2", (extent - 1 + shift) // 2),
            "flip": (f"{extent - 1} - {d}", extent - 1),
            "window": (f"{d} + {shift + 1}", extent + shift),
            "gather": (f"{shift}", shift),
        }.get(kind, (d, extent - 1))

    def make_operand(self, name, axes):
        """Returns an operand that is a view of `name` just large enough for the indices in
        `axes`.
        """
        sizes = [max_index + 1 for _, max_index in axes]
        return *self.add_subview(name, (0, 0), sizes), ", ".join(text for text, _ in axes)

    def add_generic(self, inputs, output, loops, carries, table=None):
        """Emits a `linalg.generic` with `loops` loops, which also gathers from `table` if any.

        If `carries` is true, it accumulates into `output`; if it is "in order", non-commutatively.
        """
        dims = ", ".join(f"d{n}" for n in range(loops))
        maps = ", ".join(f"affine_map<({dims}) -> ({operand[2]})>" for operand in (*inputs, output))
        kinds = ", ".join(
            '"parallel"' if f"d{n}" in output[2] else '"reduction"' for n in range(loops)
        )
        names, types = (", ".join(operand[field] for operand in inputs) for field in (0, 1))
        body = [f"%t0 = arith.constant {self.random.randint(1, 9)} : i32"]
        for n in range(len(inputs)):
            body.append(f"%t{n + 1} = arith.{('muli', 'addi')[n % 2]} %t{n}, %a{n} : i32")
        last = f"%t{len(inputs)}"
        if table:
            rows, columns = self.shapes[table]
            body += [f"%n = arith.constant {rows} : i32", f"%r = arith.remui {last}, %n : i32"]
            body += ["%row = arith.index_cast %r : i32 to index", "%i = linalg.index 1 : index"]
            body += [f"%m = arith.constant {columns} : index", "%j = arith.remui %i, %m : index"]
            column = "%i" if columns > 2 * max(self.sides) else "%j"
            body.append(
                f"{(last := '%g')} = memref.load {table}[%row, {column}]"
                f" : {self.format_type(table)}"
            )
        if carries == "in order":
            body += ["%h = arith.muli %old, %t0 : i32", f"%s = arith.addi %h, {last} : i32"]
        elif carries:
            body.append(f"%s = arith.addi %old, {last} : i32")
        arguments = "".join(f"%a{n}: i32, " for n in range(len(inputs)))
        self.lines += [
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}",
            f"ins({names} : {types})" * bool(inputs) + f" outs({output[0]} : {output[1]}) {{",
            f"^bb0({arguments}%old: i32):",
            *body,
            f"linalg.yield {'%s' if carries else last} : i32\n}}",
        ]

    def add_elementwise(self, name, view, shape, carries):
        inputs = (self.pick_input(shape, name, None) for _ in range(self.random.randint(0, 2)))
        tables = [other for other in self.defined if other != name]
        table = self.random.choice(tables) if self.random.random() < 0.1 else None
        self.add_generic(list(filter(None, inputs)), (*view, "d0, d1"), 2, carries, table)

    def initialize_view(self, name, view, shape):
        """Initializes `view` of the buffer `name`, and may accumulate a convolution into it."""
        self.add_elementwise(name, view, shape, carries=False)
        window = [self.random.randint(1, 3) for _ in shape]
        if self.random.random() < 0.6 and (image := self.pick_input(shape, name, window)):
            weights = *self.add_subview(self.defined[2], (0, 0), window), "d2, d3"
            carries = self.random.choice([True, True, True, "in order"])
            self.add_generic([image, weights], (*view, "d0, d1"), 4, carries)
            if self.random.random() < 0.5:
                self.add_elementwise(name, view, shape, carries="in order")

    def add_layer(self):
        name = self.allocate(self.sides)
        self.initialize_view(name, (name, self.format_type(name)), self.sides)
        self.defined.append(name)

    def add_padded_layer(self):
        rows, columns = self.sides
        name = self.allocate([rows + 2, columns + 2])
        borders = [((row, 0), (1, columns + 2)) for row in (0, rows + 1)]
        borders += [((1, column), (rows, 1)) for column in (0, columns + 1)]
        interior_step = self.random.choice([0, 4])
        for step in range(5):
            if step == interior_step:
                self.initialize_view(name, self.add_subview(name, (1, 1), self.sides), self.sides)
            else:
                self.add_generic([], (*self.add_subview(name, *borders.pop()), "d0, d1"), 2, False)
        self.defined.append(name)

    def add_update(self):
        name = self.random.choice(self.defined[-3:])
        strides = [self.random.choice([1, 1, 1, 2]) for _ in range(2)]
        offsets = [min(self.random.choice([0, 0, 1]), n - 1) for n in self.shapes[name]]
        sizes = [
            -((offset - n) // stride)
            for n, offset, stride in zip(self.shapes[name], offsets, strides)
        ]
        sizes = list(map(min, sizes, (max(self.sides) + 2,) * 2))
        view = self.add_subview(name, offsets, sizes, strides)
        self.add_elementwise(name, view, sizes, self.random.choice([False, True, "in order"]))

    def add_matmul(self):
        """Emits a matrix product, which has one column in some cases."""
        (rows, depth), columns = self.sides, self.random.choice([1, *self.sides])
        left = self.pick_input(self.sides, None, None)
        name = self.allocate([rows, columns])
        output = name, self.format_type(name)
        self.add_elementwise(name, output, [rows, columns], carries=False)
        if left:
            right = *self.add_subview(self.defined[2], (0, 0), (depth, columns)), "d1, d2"
            self.add_generic([left, right], (*output, "d0, d2"), 3, carries=True)
        self.defined.append(name)


class HazardWriter(NestWriter):
    """The arguments `%left` and `%right` get one array in the second call.

    No single op has overlapping operands through them: each accesses `%left` and `%right` in
    different rows, or at the same element.
    """

    def write_program(self):
        rows, columns = self.sides
        self.defined += [self.declare_buffer([max(self.sides) * 2 + 3] * 2) for _ in range(3)]
        self.aliases = ["%left", "%right"]
        self.shapes |= {name: [3 * rows, 3 * columns] for name in self.aliases}
        arguments = [*self.defined, *self.aliases]
        statements = [self.add_aliased_op] * 3 + [self.add_aliased_reduction] * 2
        statements += [
            self.add_interleaved_op,
            self.add_parallel_loop,
            self.add_copy,
            self.add_layer,
        ]
        for _ in range(self.random.randint(2, 5)):
            self.random.choice(statements)()
        self.add_final_ops()
        result = self.allocate(self.sides)
        inputs = [self.select_rows(self.random.choice(self.aliases), self.random.randrange(3))]
        inputs.append((*self.add_subview(self.defined[-1], (0, 0), self.sides), "d0, d1"))
        self.add_generic(inputs, (result, self.format_type(result), "d0, d1"), 2, False)
        parameters = ", ".join(f"{name}: {self.format_type(name)}" for name in arguments)
        header = f"func.func @main({parameters}) -> {self.format_type(result)} {{"
        text = "\n".join(
            [header, *self.lines, f"return {result} : {self.format_type(result)}", "}"]
        )
        call = [
            self.array_random.integers(-99, 99, self.shapes[name], np.int32) for name in arguments
        ]
        return Program(text, [call, [*call[:-1], call[-2]]])

    def add_final_ops(self):
        """Does nothing. A subclass may append ops here."""

    def select_rows(self, name, band, indices="d0, d1"):
        """An operand in one of three disjoint bands of rows."""
        return *self.add_subview(name, (band * self.sides[0], 0), self.sides), indices

    def add_aliased_op(self):
        source, target = self.random.choices(self.aliases, k=2)
        inputs = [self.select_rows(source, self.random.randrange(3))]
        if self.random.random() < 0.4:
            name = self.allocate(self.sides)
            self.add_generic(inputs, (name, self.format_type(name), "d0, d1"), 2, False)
            self.defined.append(name)
        else:
            inputs += filter(None, [self.pick_input(self.sides, None, None)])
            output = self.select_rows(target, self.random.randrange(3))
            self.add_generic(inputs, output, 2, self.random.choice([False, "in order"]))

    def add_aliased_reduction(self):
        source, target = self.random.sample(self.aliases, 2)
        source_band, target_band = self.random.sample(range(3), 2)
        if self.random.random() < 0.5:
            band = self.random.choice([source_band, target_band])
            self.add_generic([], self.select_rows(target, band), 2, False)
        weights = *self.add_subview(self.defined[2], (0, 0), [self.sides[1]] * 2), "d1, d2"
        inputs = [self.select_rows(source, source_band), weights]
        self.add_generic(inputs, self.select_rows(target, target_band, "d0, d2"), 3, True)

    def add_copy(self):
        """The operands overlap if the arguments are one array."""
        rows, columns = self.shapes["%left"]
        source, target = (
            self.add_subview(name, (self.random.randrange(3), 0), (rows - 2, columns))
            for name in self.random.sample(self.aliases, 2)
        )
        self.lines.append(f"memref.copy {source[0]}, {target[0]} : {source[1]} to {target[1]}")

    def add_interleaved_op(self):
        """One op with two outputs, on the even and the odd rows or columns of a buffer."""
        targets = self.random.choices(self.aliases, k=2)
        if is_private := self.random.random() < 0.4:
            name = self.allocate([2 * side for side in self.sides])
            self.add_generic([], (name, self.format_type(name), "d0, d1"), 2, False)
            targets = [name, name]
        strides = self.random.choice([(1, 2), (2, 1), (2, 2)])
        origins = (0, 0), [stride - 1 for stride in strides]
        even, odd = (
            self.add_subview(t, origin, self.sides, strides) for t, origin in zip(targets, origins)
        )
        source, source_type = self.add_subview(self.random.choice(self.defined), (0, 0), self.sides)
        maps = ", ".join(["affine_map<(d0, d1) -> (d0, d1)>"] * 3)
        self.lines += [
            f"linalg.generic {{indexing_maps = [{maps}],",
            'iterator_types = ["parallel", "parallel"]}',
            f"ins({source} : {source_type}) outs({even[0]}, {odd[0]} : {even[1]}, {odd[1]}) {{",
            "^bb0(%a: i32, %even: i32, %odd: i32):",
            f"%sum = arith.addi %a, {self.random.choice(['%a', '%even', '%odd'])} : i32",
            "%square = arith.muli %a, %a : i32",
            "linalg.yield %sum, %square : i32, i32\n}",
        ]
        self.defined += targets[:is_private]

    def add_parallel_loop(self):
        """Each of two iterations writes alternate columns, or two rows with a row between them."""
        target, columns = self.random.choice(self.aliases), self.sides[1]
        iteration, width = self.make_name(), self.shapes[target][1]
        self.lines.append(f"scf.forall ({iteration}) in (2) {{")
        slices = [(f"[0, {iteration}]", self.sides, (1, 2))]
        if self.random.random() < 0.5:
            row = self.make_name()
            self.lines.append(f"{row} = affine.apply affine_map<(i) -> (i + 2)>({iteration})")
            slices = [(f"[{first}, 0]", [1, columns], (1, 1)) for first in (iteration, row)]
        for offsets, shape, strides in slices:
            view = self.make_name()
            layout = f"strided<[{width * strides[0]}, {strides[1]}], offset: ?>"
            view_type = f"memref<{shape[0]}x{shape[1]}xi32, {layout}>"
            self.lines.append(
                f"{view} = memref.subview {target}{offsets} {shape} {list(strides)}"
                f" : {self.format_type(target)} to {view_type}"
            )
            self.add_elementwise(
                target, (view, view_type), shape, self.random.choice([False, True])
            )
        self.lines.append("}")


class OverlapWriter(HazardWriter):
    """One op reads a buffer at an offset from where it writes, so the program must be refused."""

    def add_final_ops(self):
        name = self.random.choice(self.aliases)
        if is_private := self.random.random() < 0.7:
            name = self.allocate([side + 1 for side in self.sides])
            self.add_elementwise(
                name, (name, self.format_type(name)), self.shapes[name], carries=False
            )
        origins = self.random.sample([(0, 0), (0, 1), (1, 0)], 2)
        source, target = (
            (*self.add_subview(name, origin, self.sides), "d0, d1") for origin in origins
        )
        self.add_generic([source], target, 2, False)
        self.defined += [name] * is_private


_WRITER_CLASSES = (NestWriter, HazardWriter) * 3 + (OverlapWriter,)


def get_writer_class(seed):
    return _WRITER_CLASSES[seed % len(_WRITER_CLASSES)]


def generate_nests(seed):
    return get_writer_class(seed)(seed).write_program()
