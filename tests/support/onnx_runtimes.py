"""The two independent implementations of ONNX that the tests compare with.

ONNX Runtime is optional, since it has no build for every supported version of Python.
"""

import warnings
from importlib.util import find_spec

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

HAS_ONNX_RUNTIME = find_spec("onnxruntime") is not None


def run_onnx_runtime(model, feeds):
    """Runs `model` without graph optimizations. Skips the test if ONNX Runtime is not installed."""
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_reference_evaluator(model, feeds):
    with warnings.catch_warnings(action="ignore"):
        return [np.asarray(result) for result in ReferenceEvaluator(model).run(None, feeds)]


def compute_expected(model, feeds):
    """The results of ONNX Runtime if it is installed, and otherwise of the reference evaluator."""
    return (run_onnx_runtime if HAS_ONNX_RUNTIME else run_reference_evaluator)(model, feeds)
