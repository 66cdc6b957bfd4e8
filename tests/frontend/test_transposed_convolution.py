"""In a transposed convolution, an infinity or a NaN affects only the results that depend on it."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.layers import NetworkBuilder
from support.onnx_runtimes import run_onnx_runtime
from support.onnx_text import parse_model
from support.tflite_files import ModelFile

import memplan
from memplan.runtime.debug import interpret

NON_FINITE = (np.nan, np.inf, -np.inf)
VALID = 1  # in the enumeration Padding of TFLite


@dataclass(frozen=True)
class Geometry:
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: int = 0
    groups: int = 1


GEOMETRIES = {
    "uneven phases": Geometry((3, 3), (2, 2), (1, 1)),
    "even phases": Geometry((4, 2), (2, 2), (1, 1), padding=1, groups=2),
    "wide phase groups": Geometry((6, 3), (4, 2), (1, 1), padding=2, groups=2),
    "empty phases": Geometry((2, 1), (4, 2), (1, 1)),
    "dilated": Geometry((3, 3), (2, 3), (2, 2), padding=1, groups=4),
    "grouped along one axis": Geometry((3,), (2,), (1,), groups=2),
    "unit stride": Geometry((3,), (1,), (2,)),
}
every_geometry = pytest.mark.parametrize("geometry", GEOMETRIES.values(), ids=GEOMETRIES)


def make_array(shape, non_finite_count):
    generator = np.random.default_rng(shape)
    array = generator.standard_normal(shape, np.float32)
    indices = generator.permutation(array.size)[:non_finite_count]
    array.flat[indices] = NON_FINITE[-1 : -1 - non_finite_count : -1]
    return array


def make_operands(geometry, has_finite_weights):
    x = make_array((2, 4, *(6, 5)[: len(geometry.taps)]), 3)
    return x, make_array((4, 3, *geometry.taps), 0 if has_finite_weights else 2)


def compute_by_definition(x, weights, geometry):
    """Adds the product of the input and each tap to a strided slice of the result."""
    x = x.reshape(len(x), geometry.groups, -1, 1, *x.shape[2:])
    weights = weights.reshape(geometry.groups, -1, *weights.shape[1:])
    spans = (np.array(x.shape[4:]) - 1) * geometry.strides + 1
    sizes = spans + (np.array(geometry.taps) - 1) * geometry.dilations
    y = np.zeros((len(x), geometry.groups, weights.shape[2], *sizes), np.float32)
    for tap in np.ndindex(geometry.taps):
        starts = np.multiply(tap, geometry.dilations)
        with np.errstate(invalid="ignore"):
            products = x * weights[..., *tap, *[None] * len(tap)]
            y[..., *map(slice, starts, starts + spans, geometry.strides)] += products.sum(2)
    cropped = y[..., *(slice(geometry.padding, size - geometry.padding) for size in sizes)]
    assert np.isfinite(cropped).any() and not np.isfinite(cropped).all()
    return cropped.reshape(len(x), -1, *cropped.shape[3:])


def build_onnx_model(geometry, inputs, prologue="", **initializers):
    attributes = (
        f"strides = {list(geometry.strides)}, dilations = {list(geometry.dilations)}, "
        f"pads = {[geometry.padding] * 2 * len(geometry.taps)}, group = {geometry.groups}"
    )
    body = f"{prologue} y = ConvTranspose<{attributes}>(x, w)"
    return parse_model(f"net ({inputs}) => (float[] y) {{ {body} }}", **initializers)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


@every_geometry
@pytest.mark.parametrize("has_finite_weights", [True, False])
def test_onnx_constant_weights(geometry, has_finite_weights):
    x, w = make_operands(geometry, has_finite_weights)
    model = build_onnx_model(geometry, f"float{list(x.shape)} x", w=w)
    executable = memplan.compile(model, executor="graph" if has_finite_weights else "debug")
    assert_close(executable(x), compute_by_definition(x, w, geometry))


@every_geometry
def test_the_definition_agrees_with_onnx_runtime(geometry):
    x, w = make_operands(geometry, has_finite_weights=False)
    model = build_onnx_model(geometry, f"float{list(x.shape)} x", w=w)
    assert_close(compute_by_definition(x, w, geometry), run_onnx_runtime(model, {"x": x})[0])


@pytest.mark.parametrize("has_constant_weights", [True, False])
def test_onnx_dynamic_sizes(has_constant_weights):
    geometry = GEOMETRIES["wide phase groups"]
    x, w = make_operands(geometry, has_constant_weights)
    if has_constant_weights:
        actual = memplan.compile(build_onnx_model(geometry, "float[n, 4, a, b] x", w=w))(x)
    else:
        model = build_onnx_model(geometry, "float[n, 4, a, b] x, float[4, 3, r, s] w")
        actual = memplan.compile(model)(x, w)
    assert_close(actual, compute_by_definition(x, w, geometry))


def test_onnx_weights_that_are_dequantized_or_bound_need_no_buffer_of_products():
    geometry, signature = GEOMETRIES["unit stride"], "float[1, 8, 50] x"
    codes, scale = np.ones((8, 64, 3), np.int8), np.float32(0.5)
    dequantized = build_onnx_model(
        geometry, signature, "w = DequantizeLinear(codes, scale)", codes=codes, scale=scale
    )
    with_input = build_onnx_model(geometry, f"{signature}, float[8, 64, 3] w")
    product_bytes = 50 * 64 * 3 * 4
    assert memplan.compile(with_input, disable=("stream",)).arena_bytes >= product_bytes
    for model, params in (dequantized, {}), (with_input, {"w": codes * scale}):
        executable = memplan.compile(model, params=params, disable=("stream",))
        assert executable.arena_bytes < product_bytes / 2


def test_onnx_uneven_phases_are_streamed_and_multiply_no_zero():
    text = """net (float[1, 2, 70, 20] x) => (float[] y) {
        a = Conv(x, u) b = ConvTranspose<strides = [2, 2]>(a, w) c = Relu(b) y = Conv(c, v)
    }"""
    shapes = {"u": (32, 2, 1, 1), "w": (32, 32, 3, 3), "v": (2, 32, 1, 1)}
    model = parse_model(text, **{name: make_array(shape, 0) for name, shape in shapes.items()})
    memplan.compile(model, memory_limit=32 * 70 * 20 * 4 // 2)
    profile = memplan.compile(model, disable=("stream",)).profile(make_array((1, 2, 70, 20), 0))
    assert sum(kernel.multiply_adds for kernel in profile.kernels) < 72 * 22 * 32 * (32 * 9 + 10)


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 2, 1), (5, 3, 1), (6, 4, 1), (3, 4, 2)]
)
@pytest.mark.parametrize("has_finite_weights", [True, False])
def test_mlir_keeps_the_meaning_of_inserted_zeros(taps, stride, dilation, has_finite_weights):
    """The program multiplies each weight by the inserted zeros, so an infinite weight gives NaN."""
    net = NetworkBuilder()
    program = net.build_program(
        net.add_transposed_convolution(net.add_input(4, 6, 5), 3, taps, stride, 1, dilation)
    )
    x, w = make_array((4, 6, 5), 3), make_array((4, 3, taps, taps), 0 if has_finite_weights else 2)
    module = memplan.parse(program.text)
    (expected,) = interpret(module, "main", [x, w])
    assert np.isfinite(expected).any()
    actual = memplan.compile(module, params={1: w}, cache=False)(x)
    assert_close(actual, expected)


@pytest.mark.parametrize("has_finite_weights", [True, False])
def test_pytorch(has_finite_weights):
    torch = pytest.importorskip("torch")
    operands = [make_operands(geometry, has_finite_weights) for geometry in GEOMETRIES.values()]

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.tensor(w) for _, w in operands)

        def forward(self, inputs):
            return [
                getattr(torch, f"conv_transpose{len(g.taps)}d")(
                    x, w * 2, None, g.strides, g.padding, 0, g.groups, g.dilations
                )
                for g, x, w in zip(GEOMETRIES.values(), inputs, self.weights)
            ]

    inputs = [x for x, _ in operands]
    program = torch.export.export(Layers(), ([torch.tensor(x) for x in inputs],))
    results = memplan.compile(program)(*inputs)
    for geometry, (x, w), actual in zip(GEOMETRIES.values(), operands, results, strict=True):
        assert_close(actual, compute_by_definition(x, w * 2, geometry))


@pytest.mark.parametrize("has_finite_weights", [True, False])
def test_tflite(has_finite_weights, tmp_path):
    geometry, file = GEOMETRIES["uneven phases"], ModelFile()
    x, w = make_operands(geometry, has_finite_weights)
    image, expected = (np.moveaxis(a, 1, 3) for a in (x, compute_by_definition(x, w, geometry)))
    graph = file.main
    operands = [
        graph.add_constant(expected.shape),
        graph.add_constant(np.moveaxis(w, 0, 3), np.float32),
        graph.mark_input(graph.add_tensor(image.shape, np.float32)),
    ]
    result, options = graph.add_tensor(expected.shape, np.float32), {"strideH": 2, "strideW": 2}
    graph.add_operator(
        "TRANSPOSE_CONV", operands, result, "TransposeConv", padding=VALID, **options
    )
    graph.mark_outputs(result)
    executable = memplan.compile(file.save(tmp_path / "model.tflite"))
    assert_close(executable(np.ascontiguousarray(image)), expected)
