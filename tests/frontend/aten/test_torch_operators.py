"""Tests of PyTorch operators against PyTorch's results. They require the `torch` extra."""

import math
import re

import numpy as np
import pytest

import memplan
from memplan.compiler.c.library import build_library
from memplan.compiler.options import Options
from memplan.frontend import load

torch = pytest.importorskip("torch")

from support.torch_programs import Comparison, generate_chain  # noqa: E402

F = torch.nn.functional
BYTES = torch.tensor([[0, 7, 127, 128], [200, 255, 130, 90]], dtype=torch.uint8)


def export_function(function, *inputs, **options):
    module = type("Form", (torch.nn.Module,), {"forward": lambda self, *xs: function(*xs)})()
    return torch.export.export(module, inputs, **options)


def assert_same(function, *inputs, executors=("graph",)):
    program = export_function(function, *inputs)
    for executor in executors:
        results = memplan.compile(program, executor=executor)(
            *(tensor.numpy() for tensor in inputs)
        )
        for index, (actual, expected) in enumerate(zip(results, function(*inputs), strict=True)):
            tolerance = 1e-6 * expected.is_floating_point()
            if tolerance:
                np.testing.assert_allclose(actual, expected.numpy(), tolerance, 0, strict=True)
            else:
                np.testing.assert_array_equal(
                    actual, expected.numpy(), f"result {index}", strict=True
                )


def test_bytes_are_unsigned_as_inputs_weights_indices_and_results():
    weight, table = BYTES.flip(1), torch.arange(256.0)

    def apply_ops(x):
        return (
            *(x / 255, x - 127.5, x.sum(), x > 200, x // 3, x % 7, x >> 1, x.clamp(10, 210)),
            *(F.max_pool2d(x[None], 2), x.argmax(), x.sort().values, x.float().byte()),
            *(x + weight, x.maximum(weight), x * weight.float(), x @ weight.T, table[x.long()]),
            *(x.char(), x.char().byte().short(), torch.cat([x, x.char()])),
        )

    assert_same(apply_ops, BYTES, executors=("graph", "debug"))


def test_wide_unsigned_types_keep_their_values_and_reach_the_header():
    dtypes = torch.uint16, torch.uint32, torch.uint64
    inputs = [torch.tensor([1, (top := torch.iinfo(k).max) // 2 + 1, top], dtype=k) for k in dtypes]

    def apply_ops(*xs):
        return [
            y for x in xs for y in (x.double(), x.long(), x * x, (x.double() * 0.75).to(x.dtype))
        ]

    assert_same(apply_ops, *inputs)
    program = export_function(lambda *xs: [x.flip(0) for x in xs], BYTES, *inputs, BYTES > 7)
    header = build_library(program, Options(), "net", None).header
    prototype = re.search(r"net_run\((.*?)\);", header, re.DOTALL)[1]
    types = ["uint8_t", "uint16_t", "uint32_t", "uint64_t", "bool"]
    assert re.findall(r"\b(u?int\d+_t|bool) \*", prototype) == types * 2


def test_min_max_ops_propagate_nan_and_pads_may_be_negative():
    def apply_ops(x, y):
        return (
            *(x.clamp(0, 6), x.clamp(y, y + 1), x.relu(), F.relu6(x), F.hardtanh(x)),
            *(
                x.maximum(y),
                y.maximum(x),
                x.minimum(y),
                x.fmax(y),
                x.isfinite(),
                x.amin(1),
                *x.max(1),
            ),
            *(x.argmin(1), *x.sort(stable=True), *x.sort(stable=True, descending=True)),
            *F.max_pool2d(x[None], 2, return_indices=True),
            F.pad(x, (1, -1, -1, 1), value=5),
            *(F.pad(x, (2, -1), mode) for mode in ("reflect", "replicate", "circular")),
        )

    x = torch.tensor([[1, math.nan, -math.inf, math.nan], [7, -2, math.inf, 7]])
    assert_same(apply_ops, x, x.flip(0))


def test_scalar_divisor_is_rounded_to_float16():
    x = torch.tensor([1.5, -1.5, 30, 0.5], dtype=torch.float16)
    assert_same(lambda x: (x.remainder(0.1), x.fmod(0.1)), x)


def test_generated_programs():
    outcomes = list(Comparison().iter_outcomes(map(generate_chain, range(16))))
    assert [outcome for outcome in outcomes if outcome.verdict == "wrong"] == []
    assert sum(outcome.verdict == "right" for outcome in outcomes) >= 14


def test_out_of_range_index_does_not_wrap_into_another_row():
    inputs = torch.zeros(3, 3), torch.tensor([1]), torch.tensor([-1])
    program = export_function(lambda x, *indices: x.index_put(indices, x[0, :1] + 1), *inputs)
    executable, (x, rows, columns) = memplan.compile(program), (tensor.numpy() for tensor in inputs)
    assert executable(x, rows, columns)[1, 2] == 1
    for column in 3, -4:
        with pytest.raises(memplan.MemplanError, match="bounds"):
            executable(x, rows, np.array([column]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + torch.rand(3), r"aten\.rand\.default .*random numbers"),
        (lambda x: x.to(torch.float8_e5m2).float(), r"convert_element_type.*torch\.float8_e5m2"),
        (lambda x: x.view(torch.int32), r"aten\.view\.dtype .*bits of torch\.float32"),
        (lambda x: x.digamma(), r"aten\.digamma\.default .*no lowering"),
    ],
)
def test_unsupported_operator_is_rejected_by_name(function, message):
    with pytest.raises(memplan.MemplanError, match=message):
        load(export_function(function, torch.ones(3)))
