"""Builds ONNX models from their textual form."""

import numpy as np
import onnx

RANDOM = np.random.default_rng(0)


def parse_model(text, opset=18, **weights):
    """Parses the graph `text` and adds `weights` as initializers."""
    imports = f'"" : {opset}, "ai.onnx.ml" : 1, "acme" : 1, "com.microsoft" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def sample_normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)
