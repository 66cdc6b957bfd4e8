"""Tests that resizing and sampling do not propagate non-finite values to unrelated results."""

import numpy as np
import pytest
from support.onnx_text import parse_model, sample_normal

import memplan


def test_antialiasing_reads_no_pixel_outside_its_filter():
    text = """net (float[1, 12] x) => (float[] y) {
        y = Resize<mode = "linear", antialias = 1>(x, "", scales)
    }"""
    executable = memplan.compile(parse_model(text, scales=np.float32([1, 0.75])))
    distances = abs((np.arange(9) + 0.5) / 0.75 - 0.5 - 5)
    x = np.ones((1, 12), np.float32)
    x[0, 5] = np.inf
    np.testing.assert_allclose(executable(x)[0], np.where(distances < 1 / 0.75, np.inf, 1), 1e-6)


def test_scales_given_at_run_time_do_not_mix_channels():
    text = """net (float[3, 2] x, float[2] scales) => (float[] y) {
        y = Resize<mode = "linear">(x, "", scales)
    }"""
    x = np.float32([[1, 1], [np.nan, np.nan], [np.inf, np.inf]])
    y = memplan.compile(parse_model(text), executor="debug")(x, np.float32([1, 2]))
    np.testing.assert_array_equal(y, x.repeat(2, 1))


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0]), ("border", [4, 3])])
def test_an_infinite_grid_position_gives_the_padding(padding, expected):
    text = f"""net (float[1, 1, 2, 2] x, float[1, 1, 2, 2] grid) => (float[] y) {{
        y = GridSample<padding_mode = "{padding}", align_corners = 1>(x, grid)
    }}"""
    x, grid = np.float32([[[[1, 2], [3, 4]]]]), np.float32([[[[np.inf, 1], [-np.inf, 1]]]])
    assert (
        memplan.compile(parse_model(text), executor="debug")(x, grid).ravel().tolist() == expected
    )


def test_pytorch_grid_sample_does_not_spread_the_first_pixel():
    torch = pytest.importorskip("torch")
    settings = [
        ("bilinear", "zeros", False),
        ("bilinear", "border", True),
        ("nearest", "reflection", True),
        ("bicubic", "zeros", False),
    ]

    class Samplers(torch.nn.Module):
        def forward(self, x, grid):
            return [torch.nn.functional.grid_sample(x, grid, *setting) for setting in settings]

    x, grid = sample_normal(1, 2, 6, 7), sample_normal(1, 5, 5, 2)
    x[0, 0, 0, 0] = np.nan
    inputs = torch.tensor(x), torch.tensor(grid)
    results = memplan.compile(torch.export.export(Samplers(), inputs), executor="debug")(x, grid)
    for actual, expected in zip(results, Samplers()(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-4)


def test_pytorch_linear_resizing_keeps_an_infinity():
    torch = pytest.importorskip("torch")
    interpolate = torch.nn.functional.interpolate

    class Resizers(torch.nn.Module):
        def forward(self, x):
            return [
                interpolate(x, scale_factor=(2, 1.5), mode="bilinear"),
                interpolate(x, (4, 12), mode="bilinear", align_corners=True),
                interpolate(x[0], scale_factor=2, mode="linear"),
            ]

    x = sample_normal(1, 2, 6, 7)
    x[0, 0, 3, 3] = -np.inf
    program = torch.export.export(Resizers(), (torch.tensor(x),))
    results = memplan.compile(program, executor="debug")(x)
    for actual, expected in zip(results, Resizers()(torch.tensor(x)), strict=True):
        assert np.isinf(actual).any()
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-4)
