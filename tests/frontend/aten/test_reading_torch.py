"""Tests of importing `torch.export` programs. They require the `torch` extra."""

import subprocess

import numpy as np
import pytest

import memplan
from memplan.frontend import load

torch = pytest.importorskip("torch")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)
        self.register_buffer("shift", torch.randn(3), persistent=False)

    def forward(self, rows, gain):
        scores = self.layer(rows) * gain + self.shift
        return {"scores": scores, "totals": scores.cumsum(0)}


def test_names_weights_and_bounds():
    net, length = Net(), torch.export.Dim("length", min=3, max=9)
    program = torch.export.export(net, (torch.randn(5, 4), 2), dynamic_shapes=({0: length}, None))
    before = str(program.graph)
    model = load(program)
    assert (model.input_names, model.result_names) == (("rows",), ("scores", "totals"))
    assert (model.min_shapes, model.max_shapes) == ({0: (3, 4)}, {0: (9, 4)})
    assert sorted(model.params) == [1, 2, 3]
    assert str(program.graph) == before
    executable, rows = memplan.compile(program), torch.randn(9, 4)
    for actual, expected in zip(executable(rows.numpy()), net(rows, 2).values(), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
    with pytest.raises(memplan.MemplanError, match="9"):
        executable(np.zeros((10, 4), np.float32))


class Attend(torch.nn.Module):
    def forward(self, query, key, allowed):
        attend = torch.nn.functional.scaled_dot_product_attention
        return (
            attend(query, key, key, allowed, enable_gqa=True).transpose(1, 2).reshape(-1, 8),
            attend(query, key, key, allowed * 0.5, scale=0.3, enable_gqa=True),
            attend(query, key, key, is_causal=True, enable_gqa=True),
            torch.nn.functional.group_norm(query, 2),
        )


def test_attention_and_group_norm_with_a_dynamic_batch():
    inputs = torch.randn(3, 4, 5, 2), torch.randn(3, 2, 7, 2), torch.rand(5, 7) < 0.4
    batch = {0: torch.export.Dim("batch", max=4)}
    program = torch.export.export(Attend(), inputs, dynamic_shapes=(batch, batch, None))
    results = memplan.compile(program)(*(tensor.numpy() for tensor in inputs))
    for actual, expected in zip(results, Attend()(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_unsigned_bytes():
    image = torch.arange(100, 250, 10, dtype=torch.uint8)
    result = memplan.compile(torch.export.export(torch.nn.ConstantPad1d(1, 7), (image,)))(
        image.numpy()
    )
    np.testing.assert_array_equal(result, np.pad(image, 1, constant_values=7), strict=True)


def test_training_mode_is_refused():
    program = torch.export.export(torch.nn.BatchNorm1d(4), (torch.randn(5, 4),))
    with pytest.raises(memplan.MemplanError, match=r"changes 'running_mean'.*eval\(\)"):
        load(program)


def test_unsupported_operator_is_reported_by_its_original_name():
    class Factorise(torch.nn.Module):
        def forward(self, matrix):
            return torch.linalg.qr(matrix)[0]

    with pytest.raises(memplan.MemplanError, match=r"the operator aten\.linalg_qr"):
        load(torch.export.export(Factorise(), (torch.randn(3, 3),)))


def test_a_crash_of_the_importer_is_an_error(monkeypatch):
    program = torch.export.export(torch.nn.ReLU(), (torch.zeros(2),))
    aborted = subprocess.CompletedProcess([], -6, b"", b"noise\nAssertion failed\n")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: aborted)
    with pytest.raises(
        memplan.MemplanError, match="the importer crashed on this model: Assertion failed"
    ):
        memplan.compile(program, cache=False)
