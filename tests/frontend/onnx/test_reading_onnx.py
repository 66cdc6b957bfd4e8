"""Tests of the ONNX reader against ONNX's reference evaluator."""

import mmap

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_text import RANDOM, parse_model, sample_normal

import memplan
from memplan import MemplanError
from memplan.dialects.locations import format_location
from memplan.frontend import extras, load


def assert_matches(model, path, *feeds, **save_options):
    expected = [ReferenceEvaluator(model).run(None, inputs) for inputs in feeds]
    onnx.save(model, path, **save_options)
    executable = memplan.compile(path, executor="debug")
    for inputs, references in zip(feeds, expected):
        results = executable(*inputs.values())
        for actual, reference in zip(
            results if len(references) > 1 else [results], references, strict=True
        ):
            np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def build_dense_model():
    text = """net (float[batch, 20] x, float[20, 10] w) => (float[batch, 10] y, float[batch] top) {
        product = MatMul(x, w)
        y = Add(product, b)
        top = ReduceMax<axes = [1], keepdims = 0>(y)
    }"""
    return parse_model(text, opset=9, w=sample_normal(20, 10), b=sample_normal(10))


def test_old_opset_external_data_and_symbolic_sizes(path):
    feeds = [{"x": sample_normal(batch, 20)} for batch in (1, 3)]
    assert_matches(build_dense_model(), path, *feeds, save_as_external_data=True, size_threshold=0)


def test_names_locations_and_weights(path):
    model = build_dense_model()
    model.graph.node[0].name = 'première "<couche>"'
    onnx.save(model, path)
    loaded = load(path)
    assert (loaded.input_names, loaded.result_names) == (("x",), ("y", "top"))
    assert {position: array.shape for position, array in loaded.params.items()} == {1: (20, 10)}
    matmul = next(op for op in loaded.module.walk() if op.name == "arith.mulf")
    assert format_location(matmul) == f'{path}:première "<couche>"'


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_mapped_and_not_copied(path, external):
    weights = sample_normal(40, 30)
    model = parse_model("net (float[2, 40] x) => (float[2, 30] y) { y = MatMul(x, w) }", w=weights)
    onnx.save(model, path, save_as_external_data=external)
    (owner,) = load(path).params.values()
    np.testing.assert_array_equal(owner, weights)
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)


def test_weights_as_lists_and_in_constant_nodes_and_branches(path):
    values = sample_normal(600)
    listed = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, [600], values.tolist())
    text = """net (float[600] x, bool c) => (float[600] y) {
        y = If(c) <then_branch = a () => (float[600] r) {
            k = Constant<value = float {0}>() r = Add(x, k)
        }, else_branch = b () => (float[600] s) { s = Mul(x, w) }>
    }"""
    model = parse_model(text)
    model.graph.initializer.append(listed)
    inner = model.graph.node[0].attribute[0].g.node[0].attribute[0].t
    inner.CopyFrom(onnx.numpy_helper.from_array(values[::-1]))
    assert_matches(
        model, path, *({"x": sample_normal(600), "c": np.array(c)} for c in (True, False))
    )


def test_unsigned_elements_and_computed_slices(path):
    text = """net (uint8[1, 2, 4, 4] x, int64[batch, length] ids)
        => (uint8[1, 2, 2, 2] pooled, float[1, 2, 4, 4] real, uint8[1, 2, 4, 4] product,
            float[1, 2, 2, 4] reversed, int64[batch, length] positions)
        <float[2] scales = {0.5, 2}, uint8[2] zeros = {200, 3}, float scale = {0.015625},
         uint8 zero = {130}, int64[1] start = {9}, int64[1] end = {0}, int64[1] two = {2},
         int64[1] step = {-2}, int64[1] one = {1}, int64[1, 4] table = {5, 6, 7, 8}> {
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        real = DequantizeLinear(x, scales, zeros)
        product = QLinearMatMul(x, scale, zero, x, scale, zero, scale, zero)
        reversed = Slice(real, start, end, two, step)
        shape = Shape(ids)
        length = Gather(shape, one)
        row = Slice(table, end, length, one)
        positions = Expand(row, shape)
    }"""
    feed = {"x": RANDOM.integers(90, 170, (1, 2, 4, 4), np.uint8), "ids": np.zeros((2, 3), int)}
    assert_matches(parse_model(text, opset=19), path, feed)


def test_a_reshape_merges_two_symbolic_dimensions(path):
    text = """net (float[b, n, 4] x) => (float[rows, 4] flat, float[b, n, 4] y)
        <int64[2] shape = {-1, 4}> {
        y = Relu(x)
        flat = Reshape(y, shape)
    }"""
    assert_matches(parse_model(text), path, {"x": sample_normal(2, 3, 4)})


@pytest.mark.parametrize("opset", [9, 18])
def test_scikit_learn_operators(path, opset):
    text = """net (float[n, 2] x)
        => (int64[n] label, float[n, 3] odds, float[n, 1] fit, float[n, 2] picked)
        <int64[2] columns = {2, 0}> {
        scaled = ai.onnx.ml.Scaler<offset = [1.0, -1.0], scale = [0.5, 2.0]>(x)
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints = [7, 8, 9],
            coefficients = [1.0, 2.0, -1.0, 0.5, 0.0, -2.0], intercepts = [0.1, 0.2, 0.3],
            post_transform = "LOGISTIC">(scaled)
        odds = ai.onnx.ml.Normalizer<norm = "L1">(scores)
        flags = ai.onnx.ml.Binarizer<threshold = 0.2>(x)
        fit = ai.onnx.ml.LinearRegressor<coefficients = [3.0, 4.0], intercepts = [1.0]>(flags)
        picked = ai.onnx.ml.ArrayFeatureExtractor(odds, columns)
    }"""
    assert_matches(parse_model(text, opset), path, {"x": sample_normal(9, 2) * 2})


def test_one_error_names_every_unsupported_operator(path):
    nodes = "a = acme.Frob(x) b = Relu(a) c = acme.Frob(b) y = StringConcat(c, c)"
    model = parse_model(f"net (float[2] x) => (float[2] y) {{ {nodes} }}", opset=20)
    model.graph.node[0].name = "first"
    onnx.save(model, path)
    with pytest.raises(MemplanError) as caught:
        load(path)
    listed = "acme.Frob (node 'first' and 1 more), StringConcat (node 'y')"
    assert str(caught.value) == f"{path}: 2 operators are not supported at opset 20: {listed}"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Relu<slope = 2>(x)", "Relu: the operator has no attribute 'slope'"),
        ("Relu(x, x)", "Relu: the operator is not supported in this form: too many"),
        ('Softmax<axis = "last">(x)', "expected the attribute 'axis' to be of type int"),
        ("Softmax<axis = 4>(x)", "expected an axis from -4 to 3, but got 4"),
        ("Cast<to = 17>(x)", "the element type float8e4m3fn is not supported"),
        ("Add(x, n)", "expected its input B to be of float, but got int64"),
        ("Exp(n)", "cannot be a tensor of int64"),
        ('Conv(x, "", x)', "the input 'weights' is missing"),
        ("Add(x, nothing)", "'nothing' is used before any node defines it"),
        ('GridSample<mode = "area">(x, x)', "expected mode to be one of .*, but got 'area'"),
        ("MaxPool<kernel_shape = [2]>(x)", "expected a window with the input's 2 spatial axes"),
        ("EyeLike(x)", "the ranks of the inputs or the attributes are invalid"),
        ("Unsqueeze(x, n)", "expected the axes to be constant, but it depends on the input 'n'"),
        ('Constant<value_string = "a">()', "unexpected keyword argument 'value_string'"),
    ],
)
def test_unsupported_node_is_rejected_with_its_location(path, node, message):
    text = f"net (float[1, 2, 2, 2] x, int64[1] n) => (float[] y) {{ y = {node} }}"
    onnx.save(parse_model(text), path)
    with pytest.raises(MemplanError, match=message) as caught:
        load(path)
    assert caught.value.place == f"{path}:y"


def test_unknown_opset_is_rejected():
    model = parse_model("net (float[2] x) => (float[2] y) { y = Relu(x) }", opset=999)
    with pytest.raises(MemplanError, match="not supported at opset 999: Relu"):
        load(model)


def test_axes_may_be_bound_as_params():
    model = parse_model("net (float[2, 3] x, int64[1] n) => (float[] y) { y = ReduceSum(x, n) }")
    executable = memplan.compile(model, params={"n": np.array([0])}, executor="debug")
    np.testing.assert_allclose(
        executable(x := sample_normal(2, 3)), x.sum(0, keepdims=True), rtol=1e-6
    )


def test_a_local_function_has_its_defaults():
    text = """<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
        net (float[2] x) => (float[2] y, float[2] z) { y = own.f(x) z = own.f<a = 0.5>(x) }
        <domain: "own", opset_import: ["" : 18]>
        f <a: float = 0.25> (p) => (q) { q = LeakyRelu<alpha: float = @a>(p) }"""
    model = onnx.parser.parse_model(text)
    before = model.SerializeToString()
    results = memplan.compile(model, executor="debug")(np.float32([-4, 1]))
    assert [result.tolist() for result in results] == [[-1, 1], [-2, 1]]
    assert model.SerializeToString() == before


def test_same_named_dimensions_must_agree_only_if_an_op_combines_them():
    text = "net (float[n] a, float[n] b, float[n] c, float[n] d) => (float[] y, float[] z) {"
    model = parse_model(text + "y = Add(a, b) z = Concat<axis = 0>(c, d) }")
    executable = memplan.compile(model, executor="debug")
    assert executable(*map(sample_normal, (2, 2, 3, 4)))[1].shape == (7,)
    with pytest.raises(MemplanError, match="expected dimensions named 'n' to agree"):
        executable(*map(sample_normal, (2, 1, 3, 4)))


def test_unrelated_dynamic_dimensions_broadcast(path):
    model = parse_model("net (float[n, 2] a, float[m, 2] b) => (float[?, 2] y) { y = Sub(a, b) }")
    sizes = (3, 3), (1, 3), (3, 1), (0, 1)
    assert_matches(
        model, path, *({"a": sample_normal(n, 2), "b": sample_normal(m, 2)} for n, m in sizes)
    )
    with pytest.raises(MemplanError, match="expected sizes that are equal, or of which one is 1"):
        memplan.compile(path)(sample_normal(2, 2), sample_normal(3, 2))


def test_empty_tensor_reshapes_to_a_dynamic_shape(path):
    text = """net (float[n, k] x, float[m] like) => (float[?, ?] y) {
        rows = Shape<end = 1>(x) columns = Shape(like) shape = Concat<axis = 0>(rows, columns)
        y = Reshape<allowzero = 1>(x, shape)
    }"""
    assert_matches(parse_model(text), path, {"x": sample_normal(0, 3), "like": sample_normal(5)})


def test_damaged_files(path):
    serialized = build_dense_model().SerializeToString()
    short_weights = build_dense_model()
    short_weights.graph.initializer[1].raw_data = b"1234"
    for content in b"", b"not a model", serialized[:500], short_weights.SerializeToString():
        path.write_bytes(content)
        with pytest.raises(
            MemplanError,
            match=r"net\.onnx: cannot read the file as an ONNX model: .*$",
        ):
            load(path)
    onnx.save(
        build_dense_model(), path, save_as_external_data=True, size_threshold=0, location="weights"
    )
    path.with_name("weights").unlink()
    with pytest.raises(MemplanError, match="weights"):
        load(path)


def test_external_data_outside_the_model_directory_is_rejected(path):
    onnx.save(
        build_dense_model(), path, save_as_external_data=True, size_threshold=0, location="weights"
    )
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = f"../{path.parent.name}/weights"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(MemplanError, match="expected its data within the model's directory"):
        load(path)


def test_missing_extra_reports_the_install_command(path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(MemplanError, match=r"needs onnx: pip install 'memplan\[onnx\]'"):
        load(path)
