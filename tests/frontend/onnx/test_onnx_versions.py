"""Each version of an ONNX operator keeps its own defaults and semantics."""

import numpy as np
import pytest
from support.onnx_text import parse_model
from support.onnx_versions import compare_node, list_versions

import memplan
from memplan import MemplanError

PART_COUNT = 4
IMAGE = np.arange(-9, 9, dtype=np.float32).reshape(2, 3, 3)
VECTOR = np.float32([1, 2, 3])
BY_CHANNEL = VECTOR[:, None]


@pytest.mark.parametrize("part", range(PART_COUNT))
def test_superseded_versions_agree_with_onnx_runtime(part):
    pytest.importorskip("onnxruntime")
    versions = list_versions(only_changed=True)[part::PART_COUNT]
    outcomes = {version: compare_node(*version, seed=0) for version in versions}
    failures = {k: v for k, v in outcomes.items() if v[0] not in ("right", "unanswered")}
    assert failures == {}
    assert sum(kind == "right" for kind, _ in outcomes.values()) >= 0.8 * len(versions) > 0


def run_nodes(nodes, opset, x, **initializers):
    model = parse_model(
        f"net (float{list(x.shape)} x) => (float[] y) {{ {nodes} }}", opset, **initializers
    )
    return memplan.compile(model, executor="debug")(x)


@pytest.mark.parametrize(
    ("opset", "nodes", "expected"),
    [
        (6, "y = Add<broadcast = 1, axis = 1>(x, c)", IMAGE + BY_CHANNEL),
        (6, "y = Mul<broadcast = 1>(x, c)", IMAGE * VECTOR),
        (6, "b = Less<broadcast = 1, axis = 1>(x, c) y = Cast<to = 1>(b)", IMAGE < BY_CHANNEL),
        (6, "y = PRelu(x, c)", np.where(IMAGE < 0, IMAGE * BY_CHANNEL, IMAGE)),
        (7, "y = PRelu(x, c)", np.where(IMAGE < 0, IMAGE * VECTOR, IMAGE)),
        (
            6,
            "y = BatchNormalization<is_test = 1, spatial = 0, epsilon = 0.0>(x, c, c, c, c)",
            (IMAGE - BY_CHANNEL) * np.sqrt(BY_CHANNEL) + BY_CHANNEL,
        ),
        (1, "y = Selu(x)", 1.0507 * np.where(IMAGE > 0, IMAGE, 1.6732 * np.expm1(IMAGE))),
        (1, "y = Concat(x, x)", np.concatenate([IMAGE, IMAGE], 1)),
        (1, "y = Reshape<shape = [3, -1], consumed_inputs = [0]>(x)", IMAGE.reshape(3, 6)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_versions_before_opset_7(opset, nodes, expected):
    np.testing.assert_allclose(run_nodes(nodes, opset, IMAGE, c=VECTOR), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Tile(x, c, c)", "Tile: the operator is not supported in this form"),
        ("y = Add<broadcast = 1, axis = 3>(x, c)", "broadcast axis from 0 to 2, but got 3"),
    ],
)
def test_an_unsupported_old_form_is_refused_by_name(nodes, message):
    with pytest.raises(MemplanError, match=message):
        run_nodes(nodes, 1, IMAGE, c=VECTOR)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (0.6, [0, 2, 4, 5, 7, 9, 10]),
        (0.7, [0, 2, 3, 5, 6, 8, 9, 10]),
        (1.2, [0, 0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10, 10]),
    ],
)
def test_resize_10_rounds_up_only_where_it_downsamples(scale, expected, is_constant):
    model = parse_model("net (float[12] x, float[1] s) => (float[] y) { y = Resize(x, s) }", 10)
    x, scales = np.arange(12, dtype=np.float32), np.float32([scale])
    executable = memplan.compile(model, params={"s": scales} if is_constant else {})
    assert (executable(x) if is_constant else executable(x, scales)).tolist() == expected


def test_resize_multiplies_sizes_in_single_precision():
    x, scales = np.arange(10, dtype=np.float32), np.float32([0.7])
    assert run_nodes('y = Resize(x, "", scales)', 13, x, scales=scales).shape == (7,)


def test_symmetric_resize_keeps_a_tie_between_two_pixels():
    node = 'y = Resize<coordinate_transformation_mode = "half_pixel_symmetric">(x, "", scales)'
    y = run_nodes(node, 19, np.arange(6, dtype=np.float32), scales=np.float32([0.75]))
    assert y.tolist() == [0, 2, 3, 4]


def test_resize_11_shifts_no_axis_whose_scale_is_one_at_run_time():
    text = """net (float[2, 3, 3] x, float[3] scales) => (float[] y) {
        y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "ceil">
            (x, roi, scales)
    }"""
    executable = memplan.compile(parse_model(text, 11, roi=np.float32([])), executor="debug")
    y = executable(IMAGE, np.float32([1, 1, 2]))
    np.testing.assert_array_equal(y, IMAGE[..., [1, 1, 2, 2, 2, 2]])
