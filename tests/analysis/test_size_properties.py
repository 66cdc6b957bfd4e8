"""Property tests of the size analysis against concrete evaluation.

The planner and both verifiers share this analysis, so none of them can detect its errors.
"""

from random import Random

import numpy as np
import pytest
from support.program_text import Program
from support.random_sizes import (
    BINARY_OPS,
    DIVISIONS,
    PREDICATES,
    SHIFTS,
    WIDTHS,
    SizeProgramWriter,
    get_limits,
)
from support.size_oracle import check_sizes, evaluate_size
from xdsl.dialects.builtin import IndexType, IntegerAttr, IntegerType, i64

from memplan.analysis.scalars import SCALAR_OPS, as_signed, cast_to_type
from memplan.analysis.sizes.algebra import Algebra
from memplan.analysis.sizes.integers import ScalarOpSpec, evaluate_scalar, get_type_range
from memplan.analysis.sizes.polynomial import Interval, Size
from memplan.frontend.mlir import create_context

CONTEXT = create_context()
TYPES = {name: IndexType() if name == "index" else IntegerType(n) for name, n in WIDTHS.items()}
SAMPLE_COUNT = 8


class ScalarGraph:
    """A graph of random scalar ops. Each node has a symbolic size and one value per sample."""

    def __init__(self, seed):
        self.random, self.algebra = Random(seed), Algebra()
        self.choose_number = SizeProgramWriter(seed).choose_number
        self.types = [*WIDTHS, *[self.random.choice(["i64", "i64", *WIDTHS])] * 15]
        self.nodes = {name: [] for name in WIDTHS}
        self.samples = [({}, {}) for _ in range(SAMPLE_COUNT)]

    def add_variable(self, type_name):
        lowest, highest = get_limits(type_name)
        low, high = sorted(self.choose_number(type_name) for _ in range(2))
        low, high = self.random.choice([low, 0, lowest]), self.random.choice([high, highest])
        low, high = sorted((low, high))
        bounds = Interval(low if low > lowest else None, high if high < highest else None)
        name = f"{type_name} {len(self.nodes[type_name])}"
        for state, _ in self.samples:
            value = self.random.choice([low, high, *[self.choose_number(type_name)] * 3])
            state[name] = min(max(value, low), high)
        size = self.algebra.make_atom(
            name, (), bounds & get_type_range(TYPES[type_name]), is_extent=False
        )
        self.nodes[type_name].append((size, [state[name] for state, _ in self.samples]))

    def choose_operand(self, type_name, constant_probability=0.25):
        if self.random.random() < constant_probability:
            value = self.choose_number(type_name)
            return Size.from_value(value), [value] * SAMPLE_COUNT
        if len(self.nodes[type_name]) < 2 or self.random.random() < 0.1:
            self.add_variable(type_name)
        return self.random.choice(self.nodes[type_name][-6:])

    def add_random_op(self):
        random, source = self.random, self.random.choice(self.types)
        left, right = self.choose_operand(source), self.choose_operand(source)
        kind = random.choice(["binary", "binary", "division", "shift", "select", "cast", "absi"])
        if kind == "binary":
            self.add_op(random.choice(BINARY_OPS), [left, right], [source] * 3)
        elif kind == "division":
            right = self.choose_operand(source, constant_probability=0.6)
            minimum = -1 << WIDTHS[source] - 1
            pairs = zip(*([as_signed(to_scalar(n, source)) for n in v] for _, v in (left, right)))
            if all(divisor and (n, divisor) != (minimum, -1) for n, divisor in pairs):
                self.add_op(random.choice(DIVISIONS), [left, right], [source] * 3)
        elif kind == "shift":
            count = random.choice([0, 1, 2, 5, -2, -1]) % WIDTHS[source]
            right = Size.from_value(count), [count] * SAMPLE_COUNT
            self.add_op(random.choice(SHIFTS), [left, right], [source] * 3)
        elif kind == "select":
            predicate = IntegerAttr(random.randrange(len(PREDICATES)), i64)
            condition = self.add_op("cmpi", [left, right], [source, source, "i1"], predicate)
            arms = random.sample(
                [left, right, random.choice([left, self.choose_operand(source)])], 2
            )
            self.add_op("select", [condition, *arms], ["i1", source, source, source])
        elif kind == "cast":
            target = random.choice([type_name for type_name in self.types if type_name != source])
            names = ["extsi", "extui"] if WIDTHS[source] < WIDTHS[target] else ["trunci"]
            names = ["index_cast", "index_castui"] if "index" in (source, target) else names
            self.add_op(random.choice(names), [left], [source, target])
        else:
            self.add_op("absi", [left], [source] * 2)

    def add_op(self, name, operands, type_names, predicate=None):
        """Adds op `name` and asserts that its symbolic size matches every sample.

        `type_names` lists the operand types, followed by the result type.
        """
        op_class = CONTEXT.get_op(f"{'math' if name == 'absi' else 'arith'}.{name}")
        *operand_types, result_type = map(TYPES.get, type_names)
        properties = {} if predicate is None else {"predicate": predicate}
        spec = ScalarOpSpec(op_class, tuple(properties.items()), tuple(operand_types), result_type)
        sizes, columns = zip(*operands)
        size = evaluate_scalar(self.algebra, spec, sizes)
        op = op_class.create(result_types=[result_type], properties=properties)
        with np.errstate(all="ignore"):
            rows = (map(to_scalar, row, type_names) for row in zip(*columns))
            values = [int(SCALAR_OPS[op.name](op, *row)) for row in rows]
        description = f"{name} {predicate} {type_names} of {operands} is {size}"
        assert [evaluate_size(size, *sample) for sample in self.samples] == values, description
        for other, other_values in (Size.from_value(0), [0] * SAMPLE_COUNT), *operands:
            bounds = self.algebra.compute_interval(size - other)
            differences = [a - b for a, b in zip(values, other_values)]
            assert (
                bounds.low_or_inf <= min(differences) <= max(differences) <= bounds.high_or_inf
            ), description
        self.nodes[type_names[-1]].append((size, values))
        return size, values


def to_scalar(value, type_name):
    return cast_to_type(np.uint64(value % 2**64), TYPES[type_name])


@pytest.mark.parametrize("batch", range(4))
def test_scalar_op_sizes_match_concrete_values(batch):
    for seed in range(batch * 25, (batch + 1) * 25):
        graph = ScalarGraph(seed)
        for _ in range(25):
            graph.add_random_op()


@pytest.mark.parametrize("batch", range(4))
def test_program_sizes_match_execution(batch):
    seeds = range(batch * 5, (batch + 1) * 5)
    assert sum(check_sizes(SizeProgramWriter(seed).write_program(), seed) for seed in seeds) > 100


def test_unsound_bound_is_detected(monkeypatch):
    monkeypatch.setattr("memplan.analysis.sizes.integers._fits_type", lambda *_: True)
    with pytest.raises(AssertionError):
        test_scalar_op_sizes_match_concrete_values(0)


@pytest.mark.parametrize(
    ("body", "argument"),
    [
        ("%result = arith.shrsi %x, %c63 : i64", -5),
        ("%result = math.absi %x : i64", -(2**63)),
        ("%result = arith.maxui %natural, %all_ones : i64", 5),
        ("%result = arith.minui %natural, %all_ones : i64", 5),
        ("%result = arith.divui %natural, %all_ones : i64", 5),
        ("%result = arith.cmpi ult, %natural, %all_ones : i64", 5),
    ],
)
def test_values_at_the_limits_of_their_type(body, argument):
    text = f"""func.func @main(%x: i64) {{
      %c0 = arith.constant 0 : i64
      %c63 = arith.constant 63 : i64
      %all_ones = arith.constant -1 : i64
      %natural = arith.maxsi %x, %c0 : i64
      {body}
      return
    }}"""
    assert check_sizes(Program(text, [[argument]]), seed=0) == 6
