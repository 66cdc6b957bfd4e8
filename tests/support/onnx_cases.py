"""Runs the node tests of the `onnx` package through memplan and classifies the outcomes."""

import traceback
import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from memplan import MemplanError, onnx_backend

BASIC_TYPES = "FLOAT16 FLOAT DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"


@cache
def collect_node_cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def is_basic_case(case):
    """Whether `case` has only standard operators, and inputs and outputs of `BASIC_TYPES`."""
    graph = case.model.graph
    codes = (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    has_basic_types = all(
        onnx.TensorProto.DataType.Name(code) in BASIC_TYPES.split() for code in codes
    )
    return has_basic_types and all(node.domain in ("", "ai.onnx") for node in graph.node)


def run_case(case, executor="graph"):
    """Returns a verdict (right, random, wrong, refused or crashed) on `case`, and a reason.

    A case of a random operator expects one particular sample, so only dtypes and shapes are
    compared.
    """
    try:
        prepared = onnx_backend.prepare(case.model, executor=executor)
        for data in case.data_sets:
            inputs, expected = ([as_array(value) for value in side] for side in data)
            actual = prepared.run(inputs)
            if any(
                node.op_type.startswith(("Bernoulli", "Random")) for node in case.model.graph.node
            ):
                assert [(a.dtype, a.shape) for a in actual] == [
                    (a.dtype, a.shape) for a in expected
                ]
                return "random", ""
            Runner.assert_similar_outputs(expected, actual, case.rtol, get_absolute_tolerance(case))
    except MemplanError as error:
        return "refused", error.message
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, AssertionError) and "memplan" not in frames[-1].filename:
            return "wrong", " ".join(str(error).split())[:300]
        return "crashed", f"{error!r} at {frames[-1].filename}:{frames[-1].lineno}"
    return "right", ""


def get_absolute_tolerance(case):
    """Two inverse DFT cases expect a float32 FFT's error, 1.9e-7, where the exact result is 0."""
    return 1e-6 if case.name.startswith("test_dft_inverse") else case.atol


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if isinstance(value, list) or value is None else np.asarray(value)
