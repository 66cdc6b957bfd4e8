"""Seeded programs that compute integers and shapes in every way that the size analysis follows."""

from contextlib import contextmanager
from random import Random

import numpy as np
from support.program_text import Program

WIDTHS = {"index": 64, "i64": 64, "i32": 32, "i8": 8, "i1": 1}
BINARY_OPS = ["addi", "subi", "muli"] * 2
BINARY_OPS += ["minsi", "maxsi", "minui", "maxui", "andi", "ori", "xori"]
DIVISIONS = ["divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui"]
SHIFTS = ["shli", "shrsi", "shrui"]
PREDICATES = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]
VECTOR, MATRIX, BUFFER = "tensor<?xi8>", "tensor<?x?xi8>", "memref<?x?xi8>"
SHAPE = "tensor<3xi64>"
MAX_DEPTH = 2


def get_limits(value_type):
    half = 1 << WIDTHS[value_type] - 1
    return (0, 1) if value_type == "i1" else (-half, half - 1)


class SizeProgramWriter:
    """Generates a function of integer and shape computations, with arguments for it."""

    def __init__(self, seed):
        self.random, self.lines, self.functions = Random(seed), [], []
        self.values, self.value_count, self.depth = [], 0, 0
        # One type dominates a program, so that its ops use each other's results.
        self.types = [*WIDTHS, *[self.random.choice(["index", "index", *WIDTHS])] * 12]

    def write_program(self, statement_count=14, call_count=6):
        parameters, samplers = zip(
            *(self.add_parameter(value_type) for value_type in self.choose_types())
        )
        for _ in range(self.random.choice([0, 0, 0, 1, 1, 2])):
            self.add_assertion()
        self.add_statements(statement_count)
        header = f"func.func @main({', '.join(parameters)}) {{"
        text = "\n".join([header, *self.lines, "return }", *self.functions])
        return Program(text, [[sample() for sample in samplers] for _ in range(call_count)])

    def choose_types(self):
        return [*self.random.choices(self.types, k=3), "index", VECTOR, MATRIX, BUFFER]

    def add_parameter(self, value_type):
        """Returns a parameter's declaration, and a function that draws an argument in its
        bounds.
        """
        random, declaration = self.random, f"{self.define(value_type)}: {value_type}"
        if rank := value_type.count("?"):
            if random.random() < 0.5:
                declaration += f" {{memory.max_shape = array<i64: {', '.join('6' * rank)}>}}"
            return declaration, lambda: np.zeros(random.choices(range(7), k=rank), np.int8)
        low, high = get_limits(value_type)
        if random.random() < 0.6:
            low, high = sorted(self.choose_number(value_type) for _ in range(2))
            declaration += f" {{memory.range = array<i64: {low}, {high}>}}"

        def sample_argument():
            numbers = low, high, random.randint(low, high), *[self.choose_number(value_type)] * 3
            return min(max(random.choice(numbers), low), high)

        return declaration, sample_argument

    def choose_number(self, value_type):
        low, high = get_limits(value_type)
        extremes = low, low + 1, high, high - 1, high // 2 + 1, 100, 1 << 24, (1 << 32) + 1
        numbers = extremes if self.random.random() < 0.25 else (-7, -2, -1, 0, 0, 1, 1, 2, 3, 4, 9)
        return min(max(self.random.choice(numbers), low), high)

    def make_name(self):
        self.value_count += 1
        return f"%v{self.value_count}"

    def define(self, value_type):
        self.values.append((name := self.make_name(), value_type))
        return name

    def emit(self, text, value_type=None):
        """Later statements may use the result if `value_type` is given."""
        name = self.define(value_type) if value_type else self.make_name()
        self.lines.append(f"{name} = {text}")
        return name

    def add_constant(self, number, value_type="index"):
        text = str(bool(number)).lower() if value_type == "i1" else f"{number} : {value_type}"
        return self.emit(f"arith.constant {text}")

    def choose_value(self, value_type):
        names = [name for name, candidate_type in self.values if candidate_type == value_type]
        if value_type in WIDTHS and (not names or self.random.random() < 0.2):
            return self.add_constant(self.choose_number(value_type), value_type)
        return self.random.choice([*names, *names[-3:] * 2])

    def choose_small_value(self, value_type="index", low=0, high=5):
        value = self.choose_value(value_type)
        for name, limit in ("maxsi", low), ("minsi", high):
            bound = self.add_constant(limit, value_type)
            value = self.emit(f"arith.{name} {value}, {bound} : {value_type}", value_type)
        return value

    def choose_result_type(self):
        return self.random.choice([*self.types, VECTOR, VECTOR, MATRIX])

    def add_statements(self, count):
        statements = [self.add_binary_op] * 7 + [self.add_division] * 4 + [self.add_select] * 3
        statements += [self.add_cast, self.add_affine_op, self.add_shape_op, self.add_dim] * 2
        statements += [self.add_shift, self.add_absolute, self.add_floats, self.add_shape_tensor]
        if self.depth < MAX_DEPTH:
            statements += [self.add_for_loop, self.add_for_loop, self.add_other_loop, self.add_call]
            statements += [self.add_branch, self.add_while_loop, self.add_jumps]
        for _ in range(count):
            self.random.choice(statements)()

    def add_binary_op(self):
        value_type = self.random.choice(self.types)
        left, right = self.choose_value(value_type), self.choose_value(value_type)
        name = self.random.choice(BINARY_OPS)
        self.emit(f"arith.{name} {left}, {right} : {value_type}", value_type)

    def add_division(self):
        value_type = self.random.choice(self.types)
        dividend, divisor = self.choose_value(value_type), self.choose_value(value_type)
        one = self.add_constant(1, value_type)
        if (draw := self.random.random()) < 0.6:
            divisor = self.add_constant(self.choose_number(value_type) or 1, value_type)
        elif draw < 0.8:
            zero = self.add_constant(0, value_type)
            is_zero = self.emit(f"arith.cmpi eq, {divisor}, {zero} : {value_type}")
            divisor = self.emit(f"arith.select {is_zero}, {one}, {divisor} : {value_type}")
        elif draw < 0.95:
            divisor = self.emit(f"arith.maxsi {divisor}, {one} : {value_type}")
        name = self.random.choice(DIVISIONS)
        self.emit(f"arith.{name} {dividend}, {divisor} : {value_type}", value_type)

    def add_shift(self):
        value_type = self.random.choice(self.types)
        width, value = WIDTHS[value_type], self.choose_value(value_type)
        count = self.add_constant(self.random.choice([0, 1, 2, 5, width - 1]) % width, value_type)
        self.emit(f"arith.{self.random.choice(SHIFTS)} {value}, {count} : {value_type}", value_type)

    def add_absolute(self):
        value_type = self.random.choice(self.types).replace("index", "i64")
        self.emit(f"math.absi {self.choose_value(value_type)} : {value_type}", value_type)

    def add_comparison(self, value_type=None):
        value_type = value_type or self.random.choice(self.types)
        left, right = self.choose_value(value_type), self.choose_value(value_type)
        predicate = self.random.choice(PREDICATES)
        return (
            self.emit(f"arith.cmpi {predicate}, {left}, {right} : {value_type}", "i1"),
            left,
            right,
        )

    def add_assertion(self):
        if self.random.random() < 0.5:
            self.add_dim()
            self.add_binary_op()
        self.lines.append(f'cf.assert {self.add_comparison()[0]}, "assumption"')

    def add_select(self):
        value_type = self.choose_result_type()
        condition, *arms = self.add_comparison(value_type if value_type in WIDTHS else None)
        if value_type not in WIDTHS or self.random.random() < 0.4:
            arms = [self.choose_value(value_type) for _ in arms]
        self.random.shuffle(arms)
        self.emit(f"arith.select {condition}, {', '.join(arms)} : {value_type}", value_type)

    def add_cast(self):
        source = self.random.choice(self.types)
        target = self.random.choice([other for other in self.types if other != source])
        names = ["extsi", "extui"] if WIDTHS[source] < WIDTHS[target] else ["trunci"]
        name = self.random.choice(
            ["index_cast", "index_castui"] if "index" in (source, target) else names
        )
        self.emit(f"arith.{name} {self.choose_value(source)} : {source} to {target}", target)

    def add_floats(self):
        random, source = self.random, self.random.choice(["i64", "i32", "i8", "i1"])
        float_type = random.choice(["f32", "f64"])
        left, right = (
            self.emit(f"arith.sitofp {self.choose_value(source)} : {source} to {float_type}")
            for _ in range(2)
        )
        if random.random() < 0.5:
            right = self.add_constant(random.choice([2.0, 3.0, -4.0, 0.5]), float_type)
        name = random.choice(["addf", "subf", "mulf", "divf", "divf"])
        value = self.emit(f"arith.{name} {left}, {right} : {float_type}")
        if float_type == "f64" and random.random() < 0.3:
            value, float_type = self.emit(f"arith.truncf {value} : f64 to f32"), "f32"
        if rounding := random.choice(["floor", "ceil", None]):
            value = self.emit(f"math.{rounding} {value} : {float_type}")
        self.emit(f"arith.fptosi {value} : {float_type} to i64", "i64")

    def make_affine_expression(self, depth=2):
        random = self.random
        if not depth or random.random() < 0.2:
            return random.choice(["d0", "d0", "s0", str(random.randint(-3, 5))])
        left = self.make_affine_expression(depth - 1)
        operator = random.choice(["+", "-", "*", "floordiv", "ceildiv", "mod"])
        is_sum = operator in "+-"
        right = self.make_affine_expression(depth - 1) if is_sum else random.randint(1, 6)
        return f"({left} {operator} {right})"

    def add_affine_op(self):
        name = self.random.choice(["apply", "apply", "min", "max"])
        results = ", ".join(self.make_affine_expression() for _ in range(1 + (name != "apply")))
        operands = f"({self.choose_value('index')})[{self.choose_value('index')}]"
        self.emit(f"affine.{name} affine_map<(d0)[s0] -> ({results})>{operands}", "index")

    def add_dim(self, value_type=None, value=None, axis=None):
        value_type = value_type or self.random.choice([VECTOR, MATRIX, BUFFER])
        value = value or self.choose_value(value_type)
        index = self.add_constant(
            self.random.randrange(value_type.count("?")) if axis is None else axis
        )
        return self.emit(f"{value_type[:6]}.dim {value}, {index} : {value_type}", "index")

    def add_shape_op(self):
        vector, other, matrix, buffer = map(self.choose_value, (VECTOR, VECTOR, MATRIX, BUFFER))
        size = self.choose_small_value()
        match self.random.randrange(10):
            case 0:
                self.emit(f"tensor.empty({size}, {self.choose_small_value()}) : {MATRIX}", MATRIX)
            case 1:
                self.emit(f"memref.alloc({self.choose_small_value()}, {size}) : {BUFFER}", BUFFER)
            case 2:
                operands = f"{vector}, {other} : ({VECTOR}, {VECTOR})"
                self.emit(f"tensor.concat dim(0) {operands} -> {VECTOR}", VECTOR)
            case 3:
                body = f"{{ ^bb0(%i: index): tensor.yield {self.add_constant(0, 'i8')} : i8 }}"
                types = f"{VECTOR} to {VECTOR}"
                self.emit(f"tensor.pad {vector} low[{size}] high[1] {body} : {types}", VECTOR)
            case 4:
                self.emit(
                    f"tensor.collapse_shape {matrix} [[0, 1]] : {MATRIX} into {VECTOR}", VECTOR
                )
            case 5:
                length = self.emit(f"arith.minsi {size}, {self.add_dim(VECTOR, vector)} : index")
                types = f"{VECTOR} to {VECTOR}"
                self.emit(f"tensor.extract_slice {vector}[0] [{length}] [1] : {types}", VECTOR)
            case 6:
                rows, columns = (self.add_dim(MATRIX, matrix, axis) for axis in (0, 1))
                flat = self.emit(
                    f"tensor.collapse_shape {matrix} [[0, 1]] : {MATRIX} into {VECTOR}"
                )
                shape = f"output_shape [{columns}, {rows}] : {VECTOR} into {MATRIX}"
                self.emit(f"tensor.expand_shape {flat} [[0, 1]] {shape}", MATRIX)
            case 7:
                rows, columns = (self.add_dim(MATRIX, matrix, axis) for axis in (0, 1))
                shape = self.emit(f"tensor.from_elements {columns}, {rows} : tensor<2xindex>")
                types = f"({MATRIX}, tensor<2xindex>) -> {MATRIX}"
                self.emit(f"tensor.reshape {matrix}({shape}) : {types}", MATRIX)
            case 8:
                view_type = "memref<?x?xi8, strided<[1, ?]>>"
                types = f"{BUFFER} to {view_type}"
                view = self.emit(f"memref.transpose {buffer} (i, j) -> (j, i) : {types}")
                self.add_dim("memref<?x?xi8, strided<[1, ?]>>", view, self.random.randrange(2))
            case _:
                sizes = self.define("index"), self.define("index")
                results = [self.make_name(), self.make_name(), *sizes, f"{self.make_name()}:2"]
                types = f"{BUFFER} -> memref<i8>, {', '.join(['index'] * 5)}"
                self.lines.append(
                    f"{', '.join(results)} = memref.extract_strided_metadata {buffer} : {types}"
                )

    def add_shape_tensor(self):
        random, elements = self.random, ", ".join(self.choose_value("i64") for _ in range(3))
        shape = self.emit(f"tensor.from_elements {elements} : {SHAPE}")
        other = self.emit(f"arith.constant dense<{random.sample(range(-3, 9), 3)}> : {SHAPE}")
        match random.randrange(3):
            case 0:
                scalar, index = self.choose_value("i64"), self.add_constant(random.randrange(3))
                shape = self.emit(f"tensor.insert {scalar} into {shape}[{index}] : {SHAPE}")
            case 1:
                types = f"({SHAPE}, {SHAPE}) -> tensor<6xi64>"
                both = self.emit(f"tensor.concat dim(0) {other}, {shape} : {types}")
                region = f"[{random.randrange(2)}] [3] [2] : tensor<6xi64> to {SHAPE}"
                shape = self.emit(f"tensor.extract_slice {both}{region}")
            case _:
                maps = "affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i)>"
                shape = self.emit(f"""linalg.generic
                    {{indexing_maps = [{maps}], iterator_types = ["parallel", "reduction"]}}
                    ins({shape} : {SHAPE}) outs({other} : {SHAPE}) {{ ^bb0(%in: i64, %out: i64):
                    %new = arith.{random.choice(BINARY_OPS)} %in, %out : i64
                    linalg.yield %new : i64 }} -> {SHAPE}""")
        index = self.add_constant(random.randrange(3))
        self.emit(f"tensor.extract {shape}[{index}] : {SHAPE}", "i64")

    @contextmanager
    def enter_scope(self, *arguments):
        outer, self.values = self.values, [*self.values, *arguments]
        self.depth += 1
        yield
        self.values, self.depth = outer, self.depth - 1

    def add_body(self, arguments, result_types, terminator="scf.yield"):
        with self.enter_scope(*arguments):
            self.add_statements(self.random.randint(0, 4))
            operands = ", ".join(map(self.choose_value, result_types))
        self.lines.append(f"{terminator} {operands} : {', '.join(result_types)}" * bool(operands))

    def choose_loop_bounds(self, value_type):
        """At most 8 iterations, from a start that need not have bounds."""
        start = self.choose_value(value_type)
        length = self.choose_small_value(value_type, -1, 8)
        if (draw := self.random.random()) < 0.3:
            length = self.add_constant(self.random.randrange(9), value_type)
        stop = self.emit(f"arith.addi {start}, {length} : {value_type}")
        limit = self.emit(f"arith.addi {start}, {self.add_constant(8, value_type)} : {value_type}")
        if draw > 0.3:  # the sum may wrap to a large `stop`
            stop = self.emit(f"arith.minsi {stop}, {limit} : {value_type}")
        if draw > 0.6:
            start, stop = self.add_constant(self.random.randint(-1, 1), value_type), length
        step = self.add_constant(self.random.randint(1, 3), value_type)
        if self.random.random() < 0.2:
            step = self.choose_small_value(value_type, 1, 3)
        return start, stop, step

    def add_for_loop(self):
        iv_type = self.random.choice([other for other in self.types if other != "i1"])
        start, stop, step = self.choose_loop_bounds(iv_type)
        types = [self.choose_result_type() for _ in range(2)]
        iv, *carried = (self.make_name() for _ in range(3))
        initial = ", ".join(f"{a} = {self.choose_value(t)}" for a, t in zip(carried, types))
        results, sign = [self.make_name() for _ in types], "unsigned" * (self.random.random() < 0.2)
        self.lines.append(
            f"{', '.join(results)} = scf.for {sign} {iv} = {start} to {stop} step {step}"
            f" iter_args({initial}) -> ({', '.join(types)}) : {iv_type} {{"
        )
        self.add_body([*zip(carried, types), (iv, iv_type)], types)
        self.lines.append("}")
        self.values += zip(results, types)

    def add_other_loop(self):
        (start, stop, step), iv = self.choose_loop_bounds("index"), self.make_name()
        bounds = f"({iv}) = ({start}) to ({stop}) step ({step})"
        lower = f"max affine_map<(i) -> (i, -2)>({start})"
        upper = f"min affine_map<(i) -> (i, 7)>({stop})"
        headers = [f"scf.parallel {bounds}", f"scf.forall {bounds}"]
        headers.append(f"affine.for {iv} = {lower} to {upper} step 2")
        self.lines.append(f"{self.random.choice(headers)} {{")
        self.add_body([(iv, "index")], [])
        self.lines.append("}")

    def add_branch(self):
        value_type, result = self.choose_result_type(), self.make_name()
        self.lines.append(f"{result} = scf.if {self.add_comparison()[0]} -> ({value_type}) {{")
        for end in "} else {", "}":
            self.add_body([], [value_type])
            self.lines.append(end)
        self.values.append((result, value_type))

    def add_countdown(self, count):
        """Returns `count` minus one, and whether `count` is positive."""
        zero, one = self.add_constant(0), self.add_constant(1)
        is_positive = self.emit(f"arith.cmpi sgt, {count}, {zero} : index")
        return self.emit(f"arith.subi {count}, {one} : index"), is_positive

    def add_while_loop(self):
        types = ["index", self.choose_result_type()]
        signature = ", ".join(types)
        results, before, after = ([self.make_name() for _ in types] for _ in range(3))
        count, initial = self.choose_small_value(high=3), self.choose_value(types[1])
        self.lines.append(
            f"{', '.join(results)} = scf.while ({before[0]} = {count}, {before[1]} = {initial})"
            f" : ({signature}) -> ({signature}) {{"
        )
        with self.enter_scope(*zip(before, types)):
            count, is_positive = self.add_countdown(before[0])
            self.add_statements(2)
            value = self.choose_value(types[1])
        self.lines.append(f"scf.condition({is_positive}) {count}, {value} : {signature} }} do {{")
        self.lines.append(f"^bb0({after[0]}: index, {after[1]}: {types[1]}):")
        with self.enter_scope(*zip(after, types)):
            self.add_statements(2)
            value = self.choose_value(types[1])
        self.lines.append(f"scf.yield {after[0]}, {value} : {signature} }}")
        self.values += zip(results, types)

    def add_jumps(self):
        """A loop of `cf` branches that carries two values of one type."""
        value_type, result = self.choose_result_type(), self.make_name()
        types = ["index", value_type, value_type]
        signature, arguments = ", ".join(types), [self.make_name() for _ in types]
        initial = [self.choose_small_value(high=3), *map(self.choose_value, types[1:])]
        label, final = result[1:], self.make_name()
        self.lines += [
            f"{result} = scf.execute_region -> {value_type} {{",
            f"cf.br ^{label}_loop({', '.join(initial)} : {signature})",
            f"^{label}_loop({', '.join(map('{}: {}'.format, arguments, types))}):",
        ]
        with self.enter_scope(*zip(arguments, types)):
            count, is_positive = self.add_countdown(arguments[0])
            self.add_statements(2)
            first, second, last = (self.choose_value(value_type) for _ in range(3))
        self.lines += [
            f"cf.cond_br {is_positive}, ^{label}_loop({count}, {first}, {second} : {signature}),",
            f"^{label}_exit({last} : {value_type})",
            f"^{label}_exit({final}: {value_type}): scf.yield {final} : {value_type} }}",
        ]
        self.values.append((result, value_type))

    def add_call(self):
        """Adds a new function and two calls to it."""
        types, result_type = self.choose_types(), self.choose_result_type()
        name, parameters = f"@{self.make_name()[1:]}", [(self.make_name(), t) for t in types]
        caller, self.lines, self.values = (self.lines, self.values), [], []
        if self.random.random() < 0.2:
            with self.enter_scope(*parameters):
                self.add_assertion()
        self.add_body(parameters, [result_type], "return")
        declarations = ", ".join(f"{value}: {value_type}" for value, value_type in parameters)
        header = f"func.func private {name}({declarations}) -> {result_type} {{"
        self.functions += [header, *self.lines, "}"]
        self.lines, self.values = caller
        for _ in range(2):
            operands = ", ".join(map(self.choose_value, types))
            signature = f"({', '.join(types)}) -> {result_type}"
            self.emit(f"func.call {name}({operands}) : {signature}", result_type)
