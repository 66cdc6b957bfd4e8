"""Checks that outlining identical layers preserves their results and their plan."""

import numpy as np
import pytest

import memplan
from memplan.passes import pipeline
from memplan.passes.tensor.outline_repeats import OutlineRepeats

torch = pytest.importorskip("torch")
pytest.importorskip("torch_mlir")

LAYERS = 6


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = torch.nn.LayerNorm(32), torch.nn.Linear(32, 32)
        self.register_buffer("keys", torch.zeros(64, 32))

    def forward(self, x, positions):
        self.keys.index_copy_(0, positions, new := self.project(self.norm(x)))
        scores = (new @ self.keys.T).masked_fill(torch.arange(64) > positions[:, None], -torch.inf)
        return x + scores.softmax(-1) @ self.keys


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(LAYERS))
        self.table = torch.nn.Embedding(10, 32)

    def forward(self, x, positions, token):
        outputs = []
        for layer in self.layers:
            outputs.append(x := layer(x, positions))
        return x + self.table(token), outputs[2]


@pytest.fixture(scope="module", params=[0, 10_000], ids=["inlined late", "inlined early"])
def compiled_decoders(request):
    torch.manual_seed(0)
    model, count = Decoder().eval().requires_grad_(False), torch.export.Dim("count", max=16)
    example = torch.randn(3, 32), torch.arange(3), torch.tensor([1])
    program = torch.export.export(model, example, dynamic_shapes=[{0: count}, {0: count}, None])
    calls = []

    class RecordingOutlineRepeats(OutlineRepeats):
        def apply(self, ctx, op):
            super().apply(ctx, op)
            calls.extend(nested_op for nested_op in op.walk() if nested_op.name == "func.call")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "OutlineRepeats", lambda: RecordingOutlineRepeats(least_ops=10))
        patch.setattr(pipeline, "_MAX_INLINED_OPS", request.param)
        outlined = memplan.compile(program, cache=False)
    assert len(calls) >= LAYERS - 2
    return model, outlined, memplan.compile(program, cache=False, disable=["outline"])


def test_results_and_state_match_pytorch(compiled_decoders):
    model, outlined, _ = compiled_decoders
    for positions in torch.arange(9), torch.arange(9, 11), torch.arange(11, 27):
        inputs = torch.randn(len(positions), 32), positions, torch.tensor([4])
        for actual, expected in zip(outlined(*(x.numpy() for x in inputs)), model(*inputs)):
            np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_plan_names_every_layer_and_copies_no_state(compiled_decoders):
    _, outlined, baseline = compiled_decoders
    names = {step.layer.name for step in outlined.plan.steps if step.layer}
    assert names >= {f"layers.{index}.project" for index in range(LAYERS)}
    assert outlined.plan.weight_bytes == baseline.plan.weight_bytes
    assert outlined.arena_bytes <= baseline.arena_bytes + 2 * 16 * 32 * 4


def test_failed_check_after_layers_leaves_state_unchanged(compiled_decoders):
    failed, fresh, x = (
        compiled_decoders[1].fork(),
        compiled_decoders[1].fork(),
        np.ones((2, 32), "f"),
    )
    with pytest.raises(memplan.MemplanError, match="table:embedding: index"):
        failed(x.cumsum(1), np.arange(2), np.array([10]))
    next_inputs = x, np.arange(2, 4), np.array([0])
    np.testing.assert_array_equal(failed(*next_inputs)[0], fresh(*next_inputs)[0])
