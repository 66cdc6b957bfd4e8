"""Seeded PyTorch programs, and their comparison with PyTorch's own results.

A case applies one to four of the forms in `torch_forms`. Many cases share one exported program,
because exporting and converting cost more than a case does.
"""

import contextlib
import random
import re
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from support.torch_forms import DTYPES, FORMS, INITIAL_FORMS, ROUNDING

import memplan

SPECIAL = [float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 6.0]
EXTREME = [1e-6, -1e-6, 30.0, -30.0, 100.0, -100.0, 255.0, 1e4, -1e4]


class OperandGenerator:
    """Chooses a case's operands and attributes, and replays the same choices under export."""

    def __init__(self, seed, dtype, extreme):
        self.rng, self.dtype, self.extreme = random.Random(seed), dtype, extreme
        self.choices, self.replayed = [], None

    def _choose(self, make):
        if self.replayed is not None:
            return next(self.replayed)
        self.choices.append(make())
        return self.choices[-1]

    def pick(self, *options):
        return options[self._choose(lambda: self.rng.randrange(len(options)))]

    def pick_flag(self):
        return self.pick(False, True)

    def pick_int(self, low, high):
        return self._choose(lambda: self.rng.randint(low, high))

    def pick_ints(self, count, low, high):
        return [self.pick_int(low, high) for _ in range(count)]

    def pick_axis(self, x):
        return self.pick_int(-max(x.ndim, 1), max(x.ndim, 1) - 1)

    def pick_permutation(self, count):
        return self._choose(lambda: self.rng.sample(range(count), count))

    def pick_axes(self, x):
        chosen = self.pick_permutation(x.ndim)[: self.pick_int(min(1, x.ndim), x.ndim)]
        return [axis - x.ndim * self.pick_flag() for axis in chosen]

    def pick_shape(self, low=0, high=4):
        sizes = (1, 2, 3, 4, 5, 17) if (rank := self.pick_int(low, high)) < 3 else (1, 2, 3, 4)
        return [self.pick(*sizes) for _ in range(rank)]

    def pick_scalar(self):
        integers = (0, 1, 2, 3, -1, -3, 7, 127, 128, 200, 255, 300, -200, 70000, 2**31, True)
        return self.pick(*integers, 0.0, 0.5, -2.5, 127.5, 0.1, float("inf"), float("nan"))

    def pick_value(self, dtype):
        """Returns a Python number that is representable in `dtype`."""
        return self._choose(lambda: self._sample_element(dtype, True))

    def _sample_element(self, dtype, special):
        rng = self.rng
        if dtype == torch.bool:
            return rng.random() < 0.5
        if dtype.is_floating_point:
            if special and rng.random() < 0.3:
                return rng.choice(SPECIAL + EXTREME * self.extreme)
            return rng.choice([rng.gauss(0, 2), rng.uniform(-1, 1), rng.randint(-4, 4) / 2])
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        edges = (low, high, high - 1, high // 2, high // 2 + 1, rng.randint(low, high))
        return rng.choice(edges) if special and rng.random() < 0.5 else rng.randint(max(low, -9), 9)

    def make_tensor(self, shape=None, dtype=None, special=True):
        shape, dtype = self.pick_shape() if shape is None else shape, dtype or self.dtype

        def make():
            count = int(np.prod(shape))
            # In a large tensor, special values would otherwise hide every ordinary result.
            chance = special * (1 if not dtype.is_floating_point else min(1, 24 / max(count, 1)))
            elements = [
                self._sample_element(dtype, self.rng.random() < chance) for _ in range(count)
            ]
            return torch.tensor(elements, dtype=dtype).reshape(shape)

        return self._choose(make)

    def make_finite(self, *shape):
        """Returns a tensor of `shape` without special float values, such as NaN."""
        return self.make_tensor(shape, special=not self.dtype.is_floating_point)

    def make_other(self, x):
        """Returns a tensor that broadcasts with `x`, and often has another dtype."""
        shape = [
            size if self.pick(1, 1, 0) else 1 for size in x.shape[self.pick_int(0, x.ndim) // 2 :]
        ]
        return self.make_tensor(
            self.pick(shape, shape, shape, []), self.pick(*[x.dtype] * 12, *DTYPES)
        )

    def pick_operand(self, x):
        return self.pick_scalar() if self.pick_flag() else self.make_other(x)

    def make_mask(self, shape):
        return self.make_tensor(shape, torch.bool)

    def make_indices(
        self, shape, size, negative=False, dtypes=(torch.int64, torch.int32), unique=False
    ):
        """Returns a tensor of `shape` with random indices into an axis of `size`."""
        dtype = self.pick(*dtypes)

        def make():
            count, rng = int(np.prod(shape)), self.rng
            indices = (
                rng.sample(range(size), count) if unique else rng.choices(range(size), k=count)
            )
            indices = [i - size * (negative and rng.random() < 0.5) for i in indices]
            return torch.tensor(indices, dtype=dtype).reshape(shape)

        return self._choose(make)


class Case(NamedTuple):
    """A sequence of forms, with the dtype and the seed of its operands."""

    forms: tuple[str, ...]
    dtype: torch.dtype
    seed: int

    def __str__(self):
        return f"{'+'.join(self.forms)} {str(self.dtype).removeprefix('torch.')} {self.seed}"


def list_single_form_cases(seed, forms=FORMS, dtypes=DTYPES):
    """Returns one case for each of `forms` on each of `dtypes`."""
    return [Case((form,), dtype, seed) for dtype in dtypes for form in forms]


def generate_chain(seed):
    """Returns a case of several forms. Only the last may round, so no form amplifies an error."""
    rng = random.Random(seed)
    exact = [form for form in FORMS if form not in ROUNDING]
    middle, last = (
        [form for form in forms if form not in INITIAL_FORMS] for forms in (exact, FORMS)
    )
    dtype = rng.choice(DTYPES)
    while True:
        forms = rng.choice(exact), *rng.sample(middle, rng.randint(0, 2)), rng.choice(last)
        if _try_create_layer(case := Case(forms, dtype, seed)):
            return case


def _try_create_layer(case):
    """Returns the module of `case`, or None if PyTorch rejects the case."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        return _Layer(case)


class _Layer(torch.nn.Module):
    """The module of one case. Each of its tensors is an input, a buffer or a parameter."""

    def __init__(self, case):
        super().__init__()
        self.case = case
        self.draw = OperandGenerator(
            str(case), case.dtype, extreme=not ROUNDING.get(case.forms[-1])
        )
        self.expected = [result.detach().numpy() for result in self._apply_forms()]
        self.inputs = {}
        for index, choice in enumerate(self.draw.choices):
            if not isinstance(choice, torch.Tensor):
                continue
            role = self.draw.rng.choice(["input"] * 6 + ["buffer", "parameter"])
            if role == "input":
                self.inputs[index] = choice
            elif role == "buffer":
                self.register_buffer(f"t{index}", choice)
            else:
                self.register_parameter(
                    f"t{index}", torch.nn.Parameter(choice, requires_grad=False)
                )

    def _apply_forms(self):
        results = [] if self.case.forms[0] in INITIAL_FORMS else [self.draw.make_tensor()]
        for form in self.case.forms:
            output = FORMS[form](self.draw, *results[:1])
            results = [output] if isinstance(output, torch.Tensor) else list(output)
        return results

    def forward(self, inputs):
        by_index = dict(zip(self.inputs, inputs))
        choices = enumerate(self.draw.choices)
        self.draw.replayed = (
            by_index.get(i, getattr(self, f"t{i}", choice)) for i, choice in choices
        )
        return self._apply_forms()


class _Program(torch.nn.Module):
    """Runs several cases as one module."""

    def __init__(self, layers):
        super().__init__()
        self.cases = torch.nn.ModuleList(layers)

    def forward(self, inputs):
        return [layer(tensors) for layer, tensors in zip(self.cases, inputs)]


class Outcome(NamedTuple):
    """The result of comparing one case with PyTorch."""

    case: Case
    verdict: str
    """right, wrong, refused, or absent if PyTorch cannot run or export the case."""
    detail: str = ""


@dataclass(frozen=True)
class Comparison:
    """Compares memplan with PyTorch, exporting `batch` cases in one program."""

    executor: str = "graph"
    dynamic: bool = False
    """Whether to make every input size dynamic that export allows."""
    batch: int = 24

    def iter_outcomes(self, cases):
        layers = []
        for case in cases:
            if layer := _try_create_layer(case):
                layers.append(layer)
            else:
                yield Outcome(case, "absent")
            if len(layers) == self.batch:
                yield from self._run_batch(layers)
                layers = []
        yield from self._run_batch(layers)

    def _run_batch(self, layers):
        """Exports, compiles and runs `layers` as one program, and yields the outcome of each."""
        if not layers:
            return
        inputs = [list(layer.inputs.values()) for layer in layers]
        sizes = [[[torch.export.Dim.AUTO] * t.ndim for t in tensors] for tensors in inputs]
        verdict = "absent"
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torch.export.export(
                    _Program(layers), (inputs,), dynamic_shapes=(sizes,) if self.dynamic else None
                )
                verdict = "wrong"
                executable = memplan.compile(program, cache=False, executor=self.executor)
                actual = executable(*(t.numpy() for tensors in inputs for t in tensors))
        except Exception as error:
            # Only a `MemplanError` raised during compilation counts as a refusal.
            if isinstance(error, memplan.MemplanError) and "executable" not in locals():
                verdict = "refused"
            yield from self._isolate_failure(layers, verdict, error)
            return
        results = iter(actual if isinstance(actual, tuple) else [actual])
        for layer in layers:
            pairs = [(next(results), expected) for expected in layer.expected]
            problem = "; ".join(filter(None, (_describe_difference(*pair) for pair in pairs)))
            yield Outcome(layer.case, "wrong" if problem else "right", problem)

    def _isolate_failure(self, layers, verdict, error):
        """Reports the case that `error` names and reruns the others, or else bisects `layers`."""
        match = re.match(r"cases\.(\d+):", str(error))
        if match or len(layers) == 1:
            index = int(match[1]) if match else 0
            yield Outcome(layers[index].case, verdict, f"{type(error).__name__}: {error}")
            yield from self._run_batch(layers[:index] + layers[index + 1 :])
        else:
            yield from self._run_batch(layers[: len(layers) // 2])
            yield from self._run_batch(layers[len(layers) // 2 :])


_TOLERANCES = {2: (4e-3, 4e-3), 4: (1e-4, 2e-5), 8: (1e-7, 1e-9)}


def _describe_difference(actual, expected):
    """Describes a mismatch, or returns "". Integers must be equal, and floats within tolerance."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)} for {expected.dtype}{list(expected.shape)}"
    same = actual == expected
    if expected.dtype.kind == "f":
        wide = (array.astype(np.float64) for array in (actual, expected))
        same = np.isclose(*wide, *_TOLERANCES[expected.itemsize], equal_nan=True)
    return "" if same.all() else f"{actual[~same][:4]} for {expected[~same][:4]}"
