"""Tests of `.tflite` results, shape inference and errors that need no reference runtime."""

import re

import numpy as np
import pytest
import tflite
from support.tflite_files import Table, iter_differences
from support.tflite_nodes import (
    BOOL,
    F32,
    I8,
    I16,
    I32,
    U8,
    ModelGenerator,
    add_fully_connected,
    run_generator,
)
from support.tflite_variants import GENERATORS

import memplan
from memplan import MemplanError
from memplan.cli.main import main
from memplan.frontend.tflite.schema import get_enum_name


@pytest.fixture
def draft():
    return ModelGenerator(0, F32)


@pytest.fixture
def compile_model(draft, tmp_path):
    def compile_with_results(*results, executor="debug", **options):
        draft.mark_outputs(*results)
        path = draft.file.save(tmp_path / "m.tflite")
        return memplan.compile(path, executor=executor, cache=False, **options)

    return compile_with_results


def add_dynamic_tensor(draft, signature, dtype=F32):
    """Stores 1 for each -1, as the converter does."""
    return draft.add_tensor(np.abs(signature), dtype, signature=signature)


@pytest.mark.parametrize("enum", [tflite.BuiltinOperator, tflite.BuiltinOptions, tflite.TensorType])
def test_enum_names_exclude_class_attributes(enum):
    assert all(getattr(enum, get_enum_name(enum, code)) == code for code in range(18))


@pytest.mark.parametrize(
    ("name", "dtype", "values", "expected"),
    [
        ("MAX_POOL_2D", I8, [1, 7, -3, 4], 7),
        ("AVERAGE_POOL_2D", I8, [-1, -2, -3, -4], -3),
        ("AVERAGE_POOL_2D", U8, [250, 251, 252, 253], 252),
        ("L2_POOL_2D", F32, [0, 0, 6, 8], 5),
    ],
)
def test_pooling(draft, compile_model, name, dtype, values, expected):
    x = draft.mark_input(draft.add_activation([1, 2, 2, 1], dtype=dtype))
    options = {"strideW": 2, "strideH": 2, "filterWidth": 2, "filterHeight": 2}
    run = compile_model(
        draft.add_operator(name, [x], draft.add_tensor_like(x, [1] * 4), "Pool2D", **options)
    )
    assert run(np.array(values, dtype).reshape(x.shape)).item() == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ADD", [128, 143, 133, 175]), ("SUB", [128, 123, 143, 153]), ("MUL", [128, 138, 118, 207])],
)
def test_uint8_arithmetic_is_quantized(draft, compile_model, name, expected):
    a, b, y = (draft.add_tensor([4], U8, scale, 128) for scale in (0.1, 0.1, 0.2))
    run = compile_model(draft.add_operator(name, [draft.mark_input(a), draft.mark_input(b)], y))
    assert run(np.uint8([128, 138, 148, 200]), np.uint8([128, 148, 118, 150])).tolist() == expected


@pytest.mark.parametrize("name", ["ABS", "SQUARED_DIFFERENCE", "BATCH_MATMUL"])
def test_uint8_equals_int8_with_shifted_zero_points(name, tmp_path):
    """Neither reference runtime has these kernels for `uint8`."""
    _, draft = run_generator(0, name, I8, dict(GENERATORS)[name])
    path, arguments = tmp_path / "m.tflite", draft.generate_arguments()
    expected = memplan.compile(draft.file.save(path), executor="debug")(*arguments)
    for tensor in draft.graph.tensors:
        tensor.type = tflite.TensorType.UINT8
        tensor.quantization.zeroPoint += 128
    run = memplan.compile(draft.file.save(path), executor="debug")
    actual = run(*(array.view(U8) ^ 128 for array in arguments))
    assert list(iter_differences(actual, [expected.view(U8) ^ 128])) == []


def test_int16_comparison_distinguishes_adjacent_values(draft, compile_model):
    a, b = (draft.mark_input(draft.add_tensor([3], I16, scale)) for scale in (2.0**-15, 2.0**-14))
    run = compile_model(draft.add_operator("GREATER", [a, b], draft.add_tensor([3], BOOL)))
    assert run(np.int16([99, 100, 101]), np.int16([50] * 3)).tolist() == [False, False, True]


def test_select_with_a_vector_condition_selects_rows(draft, compile_model):
    operands = [draft.add_input([2], dtype=BOOL), draft.add_input([2, 2]), draft.add_input([2, 2])]
    run, values = (
        compile_model(draft.add_operator("SELECT", operands, draft.add_activation([2, 2]))),
        np.float32([[1, 2], [3, 4]]),
    )
    assert run(np.array([True, False]), values, -values).tolist() == [[1, 2], [-3, -4]]


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_slice_size_is_read_at_run_time(draft, compile_model, is_dynamic):
    x, size = draft.add_input([6]), draft.add_input([1], dtype=I32)
    y = add_dynamic_tensor(draft, [-1]) if is_dynamic else draft.add_activation([4])
    run = compile_model(
        draft.add_operator("SLICE", [x, draft.add_constant([1]), size], y), executor="graph"
    )
    values = np.arange(6, dtype=F32)
    assert run(values, np.int32([4])).tolist() == [1, 2, 3, 4]
    with pytest.raises(MemplanError, match="expected a slice within its input"):
        run(values, np.int32([6]))
    if is_dynamic:
        assert run(values, np.int32([-1])).tolist() == [1, 2, 3, 4, 5]
    else:
        with pytest.raises(MemplanError, match="dimension 0 of 't2' to be 4"):
            run(values, np.int32([3]))


def build_dilated_convolution(draft, length):
    """Computes `x[t] + 10 * x[t + 2]` as Keras exports a Conv1D. `length` may be -1."""

    def add(name, operands, signature, dtype=F32, table=None, **options):
        result = add_dynamic_tensor(draft, signature, dtype)
        return draft.add_operator(name, operands, result, table, **options)

    constant, x = draft.add_constant, draft.mark_input(add_dynamic_tensor(draft, [-1, length, 1]))
    shape = add("SHAPE", [x], [3], I32, "Shape", outType=2)
    bounds = map(constant, ([1], [2], [1]))
    size = add("STRIDED_SLICE", [shape, *bounds], [], I32, "StridedSlice", shrinkAxisMask=1)
    excess = add("FLOOR_MOD", [size, constant(2)], [], I32)
    padding = add("FLOOR_MOD", [add("SUB", [constant(2), excess], [], I32), constant(2)], [], I32)
    pair = add("PACK", [constant(0), padding], [2], I32, "Pack", valuesCount=2)
    amounts = add("RESHAPE", [pair, constant([1, 2])], [1, 2], I32)
    y = add("SPACE_TO_BATCH_ND", [x, constant([2]), amounts], [-1, -1, 1])
    y = add("EXPAND_DIMS", [y, constant(-3)], [-1, 1, -1, 1])
    weights, options = constant([[[[1], [10]]]], F32), {"padding": 1, "strideH": 1, "strideW": 1}
    y = add("CONV_2D", [y, weights, constant([0], F32)], [-1, 1, -1, 1], F32, "Conv2D", **options)
    y = add("SQUEEZE", [y], [-1, -1, 1], F32, "Squeeze", squeezeDims=[-3])
    return add("BATCH_TO_SPACE_ND", [y, constant([2]), amounts], [-1, -1, 1])


def assert_convolves(run, shape):
    x = np.arange(np.prod(shape), dtype=F32).reshape(shape)
    np.testing.assert_array_equal(run(x), x[:, :-2] + 10 * x[:, 2:], strict=True)


def test_an_input_without_bounds_has_its_stored_shape(draft, compile_model):
    run = compile_model(build_dilated_convolution(draft, 7))
    assert_convolves(run, (1, 7, 1))
    with pytest.raises(
        MemplanError, match=r"expected tensor<1x7x1xf32>, got .* \(2, 7, 1\).*max_shapes"
    ):
        assert_convolves(run, (2, 7, 1))


@pytest.mark.parametrize(("key", "executor"), [(0, "graph"), ("t0", "debug")])
def test_bounded_dimensions_are_dynamic(draft, compile_model, key, executor):
    y = build_dilated_convolution(draft, -1)
    run = compile_model(y, max_shapes={key: (3, 20, 1)}, executor=executor)
    for shape in (1, 3, 1), (3, 20, 1), (2, 7, 1):
        assert_convolves(run, shape)
    with pytest.raises(MemplanError, match="20"):
        assert_convolves(run, (1, 21, 1))


def test_build_uses_the_stored_shape_or_the_bounds(draft, tmp_path):
    draft.mark_outputs(build_dilated_convolution(draft, 7))
    command = ["build", str(draft.file.save(tmp_path / "m.tflite")), f"-o={tmp_path}"]
    assert main(command) == 0
    assert "#define NET_RESULT_0_SHAPE {1, 5, 1}" in (tmp_path / "net.h").read_text()
    assert main([*command, "--max-shape=0=4x7x1"]) == 0
    assert "#define NET_INPUT_0_MAX_SHAPE {4, 7, 1}" in (tmp_path / "net.h").read_text()


def test_a_failure_at_a_placeholder_size_names_the_remedy(draft, compile_model):
    x = draft.mark_input(add_dynamic_tensor(draft, [1, -1]))
    y = draft.add_operator(
        "SLICE",
        [x, draft.add_constant([0, 0]), draft.add_constant([1, 4])],
        draft.add_activation([1, 4]),
    )
    with pytest.raises(MemplanError, match=r"read as \[1, 1\]: bound it with --max-shape"):
        compile_model(y)


def test_a_stored_shape_that_contradicts_the_operands_is_refused(draft, compile_model):
    y = draft.add_operator(
        "TRANSPOSE",
        [draft.add_input([2, 3]), draft.add_constant([1, 0])],
        draft.add_activation([2, 3]),
    )
    with pytest.raises(MemplanError, match=r"declared float32\[2, 3\], but is float32\[3, 2\]"):
        compile_model(y)


def test_a_result_of_unknown_rank_is_inferred(draft, compile_model):
    y = draft.add_operator("NEG", [draft.add_input([2])], draft.add_activation([]))
    draft.graph.tensors[y.index].hasRank = False
    assert compile_model(y)(np.float32([1, 2])).tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("fields", "max_shapes", "problem"),
    [
        ({"shape": [], "hasRank": False}, {}, "is empty"),
        ({"shapeSignature": [1, -1]}, {}, "has the dynamic signature"),
        ({"shapeSignature": [-1, 4]}, {0: (2, 4)}, "applies only to the stored shapes"),
    ],
)
def test_a_custom_operator_needs_static_shapes(draft, compile_model, fields, max_shapes, problem):
    x = draft.mark_input(add_dynamic_tensor(draft, [-1, 4]))
    y = draft.add_operator("Detect", [x], draft.add_activation([1, 4]))
    vars(draft.graph.tensors[y.index]).update(fields)
    with pytest.raises(
        MemplanError, match=f"Detect: the stored shape of the result 't1' {problem}"
    ):
        compile_model(y, max_shapes=max_shapes)


def test_a_custom_operator_with_a_dynamic_batch_has_its_stored_shape(draft, compile_model):
    x = draft.mark_input(add_dynamic_tensor(draft, [-1, 2]))
    y = draft.add_operator("Copy", [x], add_dynamic_tensor(draft, [-1, 2]))
    run = compile_model(y, externals={"Copy": lambda x, y: np.copyto(y, x)})
    assert run(np.float32([[1, 2]])).tolist() == [[1, 2]]


def get_table(draft, table_name):
    model, graph = draft.model, draft.graph
    tensor, operator = graph.tensors[1], graph.operators[0]
    model.metadata = [Table("Metadata", name="note")]
    model.signatureDefs = [Table("SignatureDef", inputs=[Table("TensorMap", name="x")])]
    tables = [model, graph, tensor, tensor.quantization, model.buffers[1], operator]
    tables += [operator.builtinOptions, *model.operatorCodes, *model.metadata]
    tables += [*model.signatureDefs, *model.signatureDefs[0].inputs]
    return next(table for table in tables if table.table_name == table_name)


@pytest.mark.parametrize(
    ("table_name", "slot", "value", "field"),
    [
        ("FullyConnectedOptions", 5, [1], "quant_spec"),
        ("FullyConnectedOptions", 6, 1, "number 6"),
        ("Model", 9, [1], "external_buffers"),
        ("Tensor", 10, 1, "external_buffer"),
        ("SubGraph", 6, 1, "number 6"),
        ("QuantizationParameters", 7, 1, "number 7"),
        ("Buffer", 3, 1, "number 3"),
        ("Operator", 14, 1, "number 14"),
        ("OperatorCode", 4, 1, "number 4"),
        ("Metadata", 2, 1, "number 2"),
        ("SignatureDef", 5, 1, "number 5"),
        ("TensorMap", 2, 1, "number 2"),
    ],
)
def test_a_field_of_a_newer_schema_is_refused(draft, compile_model, table_name, slot, value, field):
    draft.dtype = I8
    y = add_fully_connected(draft, "FULLY_CONNECTED")
    get_table(draft, table_name).unknown_fields[slot] = value
    with pytest.raises(MemplanError, match=f"sets the field {field} of {table_name}"):
        compile_model(y)


def test_empty_fields_of_a_newer_schema_are_accepted(draft, compile_model):
    x = draft.add_input([1, 2])
    operands = [x, draft.add_constant([[3, 4]], F32)]
    y = draft.add_operator(
        "FULLY_CONNECTED", operands, draft.add_activation([1, 1]), "FullyConnected"
    )
    draft.model.unknown_fields = {8: [], 9: []}
    draft.graph.tensors[0].unknown_fields[10] = 0
    draft.graph.operators[0].builtinOptions.unknown_fields[5] = []
    assert compile_model(y)(np.float32([[1, 2]])).item() == 11


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"detailsType": 2}, "the quantization details"),
        ({"zeroPoint": np.int64([0, 1])}, "expected one zero point"),
        ({"quantizedDimension": 1}, "to have the quantized_dimension 0, but got 1"),
    ],
)
def test_unsupported_weight_quantization_is_refused(draft, compile_model, fields, message):
    x, weights = draft.add_input([1, 2], dtype=I8), draft.add_constant(np.eye(2), I8, [0.1, 0.2])
    vars(draft.graph.tensors[weights.index].quantization).update(fields)
    with pytest.raises(MemplanError, match=message):
        compile_model(draft.add_operator("FULLY_CONNECTED", [x, weights], draft.add_tensor_like(x)))


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("FLOOR_MOD", U8, "quantized uint8 operands are not supported"),
        ("NEG", I8, "quantized int8 operands are not supported"),
        ("CUMSUM", U8, "expected int8, but got uint8"),
        ("LOGICAL_AND", I32, "expected bool, but got int32"),
        ("ADD", BOOL, "expected a numeric type, but got bool"),
        ("REDUCE_MAX", U8, "insert a QUANTIZE operator"),
        ("PACK", I8, "insert a QUANTIZE operator"),
        ("TANH", U8, "expected the result to have the scale 0.0078125"),
    ],
)
def test_unsupported_operand_type_or_quantization_is_rejected(name, dtype, message, tmp_path):
    _, draft = run_generator(0, name, dtype, dict(GENERATORS)[name])
    if quantization := getattr(draft.graph.tensors[draft.graph.outputs[0]], "quantization", None):
        quantization.scale *= 2
    with pytest.raises(MemplanError, match=f"{name}: .*{re.escape(message)}"):
        memplan.compile(draft.file.save(tmp_path / "m.tflite"), cache=False)
