"""Random ONNX models of a few nodes, compared with ONNX Runtime and the reference evaluator."""

import itertools
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from support.onnx_nodes import NODE_GENERATORS, get_type_code
from support.onnx_runtimes import HAS_ONNX_RUNTIME, run_onnx_runtime, run_reference_evaluator

import memplan.onnx_backend

OPSETS = (7, 9, 10, 11, 12, 13, 13, 15, 17, 18, 18, 19, 20, 21, 22, 23, 24, 26)
# The reference evaluator ignores some attributes, inputs or old versions of these operators.
REFERENCE_IS_WRONG = (
    "Softmax LogSoftmax Hardmax BatchNormalization ConvTranspose MaxPool AveragePool LpPool "
    "RNN GRU LSTM Loop Scan GridSample"
)
# These operators can amplify a rounding error, so their float operands are never computed.
DISCONTINUOUS = (
    "Ceil Floor Round Sign Cast CastLike Equal Less Greater LessOrEqual GreaterOrEqual Mod Shrink "
    "ArgMax ArgMin Hardmax TopK NonZero ThresholdedRelu QuantizeLinear DynamicQuantizeLinear "
    "Reciprocal Log Sqrt Acos Asin Acosh Atanh Sin Cos ReduceLogSum LpNormalization MaxPool"
)


@dataclass(eq=False)
class Value:
    """A graph input, constant or node result, with its contents."""

    name: str
    array: np.ndarray
    declared: tuple | None = None
    """An input's dimensions, as integers and names. None for a constant or a result."""
    is_constant: bool = False

    shape = property(lambda self: self.array.shape)
    rank = property(lambda self: self.array.ndim)
    dtype = property(lambda self: self.array.dtype)


class ModelGenerator:
    """Builds a random model node by node, and computes each node's expected results."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = min(self.pick(*OPSETS), onnx.defs.onnx_opset_version())
        self.dynamic_probability, self.empty_probability = (
            self.pick(0, 0, 0.3, 1),
            self.pick(0, 0, 0, 0.2),
        )
        self.nodes, self.results, self.used = [], [], {}
        self._name_ids = itertools.count()

    def pick_below(self, count):
        return int(self.random.integers(max(count, 1)))

    def pick_between(self, low, high):
        return low + self.pick_below(high - low + 1)

    def pick_flag(self):
        return self.pick_below(2)

    def pick(self, *choices):
        return choices[self.pick_below(len(choices))]

    def pick_optional(self, value):
        """Returns `value` or None, at random."""
        return self.pick(None, value)

    def permute(self, items):
        items = list(items)
        return [items[index] for index in self.random.permutation(len(items))]

    def pick_size(self):
        return (
            0
            if self.random.random() < self.empty_probability
            else self.pick(1, 2, 2, 3, 3, 4, 5, 6, 9, 17)
        )

    def pick_axis(self, rank):
        return self.pick_below(rank) - rank * (self.opset >= 11 and self.pick_flag())

    def pick_axes(self, rank):
        """Returns a random subset of the axes of a tensor of `rank`, some of them negative."""
        chosen = self.permute(range(rank))[: self.pick_below(rank + 1)]
        return [axis - rank * (self.opset >= 11 and self.pick_flag()) for axis in chosen]

    def make_name(self):
        return f"v{next(self._name_ids)}"

    def make_array(self, shape, dtype):
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            return np.asarray(self.random.normal(size=shape), dtype)
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.5)
        # Wide integers get small values, because the other runtimes sum them as floats.
        low, high = max(np.iinfo(dtype).min, -9), 9
        if dtype.itemsize <= 2:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.asarray(self.random.integers(low, high, shape, dtype, endpoint=True))

    def make_value(self, array, is_static=False, last_is_static=False):
        """Wraps `array` as a constant or an input. Equal dynamic dimensions may share a name."""
        array = np.asarray(array)
        if not self.pick_below(3):
            return Value(self.make_name(), array, is_constant=True)
        declared = [
            self.pick(f"n{size}", f"n{size}", None)
            if self.random.random() < self.dynamic_probability
            else size
            for size in array.shape
        ]
        declared[-1:] = array.shape[-1:] if last_is_static else declared[-1:]
        return Value(self.make_name(), array, array.shape if is_static else tuple(declared))

    def make_tensor(self, shape, dtype):
        return self.make_value(self.make_array(shape, dtype))

    def make_constant(self, values, dtype=np.int64):
        return Value(self.make_name(), np.array(values, dtype), is_constant=True)

    def make_integers(self, values):
        """Returns an int64 constant or statically shaped input that contains `values`."""
        return self.pick(
            self.make_constant(values), self.make_value(np.array(values, np.int64), True)
        )

    def pick_broadcast_shape(self, x, grows=False):
        """Returns a shape that broadcasts with `x`. With `grows`, it may expand unit axes
        of `x`.
        """
        shape = [self.pick(n, n, 1) if n != 1 or not grows else self.pick_size() for n in x.shape]
        return shape[self.pick(0, 0, self.pick_below(x.rank + 1)) :]

    def make_broadcast_operand(self, x, dtype=None, grows=True):
        return self.make_tensor(self.pick_broadcast_shape(x, grows), dtype or x.dtype)

    def add_node(self, op, inputs, count=1, before=None, uses=(), **attributes):
        """Adds a node with `count` results and returns the first, or None if the node is rejected.

        `before` is a node to insert ahead of it, and `uses` lists values read other than as
        `inputs`.
        """
        names = [getattr(value, "name", value) or "" for value in inputs]
        while not names[-1]:
            names.pop()
        outputs = [self.make_name() for _ in range(count)]
        nodes = [*filter(None, [before]), helper.make_node(op, names, outputs, **attributes)]
        values = {v.name: v for v in (*inputs, *uses) if isinstance(v, Value)}
        node_inputs = [Value(v.name, v.array, v.shape) for v in values.values()]
        model = build_model(
            nodes, node_inputs, [onnx.ValueInfoProto(name=n) for n in outputs], self.opset
        )
        try:
            typed = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
            for node in nodes if not any(a.HasField("g") for a in nodes[-1].attribute) else ():
                context = onnx.checker.C.CheckerContext()
                context.ir_version, context.opset_imports = 10, {"": self.opset}
                onnx.checker.check_node(node, context)
        except Exception:
            return None
        feeds = {v.name: v.array for v in node_inputs}
        expected = self.run_references(op, model, feeds)
        if expected is None or any(array.size > 50_000 for array in expected):
            return None
        codes = [output.type.tensor_type.elem_type for output in typed.graph.output]
        if any(code not in (0, get_type_code(array.dtype)) for code, array in zip(codes, expected)):
            return None  # The reference evaluator widens narrow integers in a sum.
        self.nodes += nodes
        self.used |= values
        self.results += map(Value, outputs, expected)
        return self.results[-count]

    def run_references(self, op, model, feeds):
        """Returns the results of the first reference runtime that accepts `model`, or None."""
        return next(
            iter_reference_results(model, feeds, op not in REFERENCE_IS_WRONG.split()), None
        )

    def add_random_node(self):
        """Tries to add a random operator on one of the latest compatible results."""
        op, generate_node, dtypes, ranks = self.pick(*NODE_GENERATORS)
        candidates = [
            result
            for result in self.results
            if result.dtype.type in dtypes and result.rank in ranks and result.dtype != np.float16
            if result.dtype.kind != "f"
            or (op not in DISCONTINUOUS.split() and (abs(result.array) < 1e3).all())
        ]
        if self.results and not candidates:
            return
        shape = [self.pick_size() for _ in range(self.pick(*ranks))]
        shape = shape if np.prod(shape) < 3000 else [min(size, 5) for size in shape]
        generate_node(
            self,
            op,
            self.pick(*candidates[-2:])
            if candidates
            else self.make_tensor(shape, self.pick(*dtypes)),
        )


def build_model(nodes, values, outputs, opset):
    inputs = [
        helper.make_tensor_value_info(value.name, get_type_code(value.dtype), value.declared)
        for value in values
        if value.declared is not None
    ]
    constants = [numpy_helper.from_array(v.array, v.name) for v in values if v.is_constant]
    graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def generate_model(seed):
    """Returns a model, its inputs and its expected results. About half have one operator."""
    gen = ModelGenerator(seed)
    node_count = gen.pick(1, gen.pick_between(2, 6))
    for attempt in itertools.count():
        if len(gen.nodes) >= node_count or (gen.nodes and attempt > 100):
            break
        gen.add_random_node()
    results = [
        result for result in gen.results if result.name not in gen.used or not gen.pick_below(4)
    ]
    outputs = [helper.make_tensor_value_info(v.name, get_type_code(v.dtype), None) for v in results]
    values = list(gen.used.values())
    feeds = {value.name: value.array for value in values if value.declared is not None}
    return build_model(gen.nodes, values, outputs, gen.opset), feeds, [v.array for v in results]


def iter_reference_results(model, feeds, with_reference=True):
    """Yields the results of ONNX Runtime, then of the reference evaluator, omitting failures."""
    for run in [run_onnx_runtime] * HAS_ONNX_RUNTIME + [run_reference_evaluator] * with_reference:
        try:
            results = [np.asarray(result) for result in run(model, feeds)]
        except Exception:
            continue
        yield results


def describe_difference(actual, expected, is_rounded):
    """Describes the first mismatch, or returns None. `is_rounded` lets bytes differ by one."""
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"result {index} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        if a.dtype.kind == "f":
            error = {2: 1e-2, 4: 2e-4, 8: 1e-5}[a.itemsize]
            scale = float(np.max(abs(b[np.isfinite(b)]), initial=1))
            same = np.isclose(a, b, rtol=error, atol=error * scale / 4, equal_nan=True)
        else:
            same = abs(a.astype(float) - b) <= 1 if is_rounded and a.itemsize == 1 else a == b
        if not np.all(same):
            return f"result {index} has {a[~same][:3]}, not {b[~same][:3]}"
    return None


def run_seed(seed, executor="graph"):
    """Returns `right`, `wrong` or `refused` for the model of `seed`, with a reason."""
    model, feeds, by_node = generate_model(seed)
    operators = [node.op_type for node in model.graph.node]
    try:
        actual = memplan.onnx_backend.prepare(model, executor=executor).run(feeds)
    except memplan.MemplanError as error:
        return "refused", f"{operators}: {error.message}"
    is_rounded = any(operator.startswith("QLinear") for operator in operators)
    problems = []
    for expected in itertools.chain([by_node], iter_reference_results(model, feeds)):
        problems.append(describe_difference(actual, expected, is_rounded))
        if problems[-1] is None:
            return "right", ""
    return "wrong", f"{operators}: {'; '.join(problems)}"


def collect_outcomes(first, end, executor):
    """Maps each seed in `range(first, end)` to its outcome.

    The models run in a subprocess, since some empty inputs crash ONNX Runtime.
    """
    by_seed, tests = {}, Path(__file__).parents[1]
    while (start := max(by_seed, default=first - 1) + 1) < end:
        command = [sys.executable, "-m", "support.onnx_models", str(start), str(end), executor]
        child = subprocess.run(command, capture_output=True, text=True, cwd=tests)
        lines = [line.split(" ", 1) for line in child.stdout.splitlines() if line[:1].isdigit()]
        assert lines, child.stderr
        by_seed |= {int(seed): outcome.strip() for seed, outcome in lines}
    return by_seed


if __name__ == "__main__":
    # The last line printed for a seed is its outcome, even if the process crashes after it.
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(seed, "unanswered", flush=True)
        generate_model(seed)
        print(seed, "crashed", flush=True)
        print(seed, *run_seed(seed, sys.argv[3]), flush=True)
