"""Variants of the generated `.tflite` models: other types, other scales and dynamic dimensions."""

import numpy as np
from support.tflite_files import generate_array
from support.tflite_nodes import (
    BOOL,
    F32,
    I8,
    I16,
    I32,
    I64,
    LITERT_GENERATORS,
    MICRO_GENERATORS,
    U8,
    ModelGenerator,
)

GENERATORS = list(
    dict.fromkeys((name, function) for name, _, function in MICRO_GENERATORS + LITERT_GENERATORS)
)
"""Each operator with each function that generates a model of it."""
DTYPES = U8, I8, I16, I32, I64, F32, BOOL, np.dtype("float16"), np.dtype("uint32")


def _get_activations(graph):
    return [x for x in graph.tensors if not (getattr(x, "buffer", 0) or x.isVariable)]


def perturb_quantization(gen: ModelGenerator):
    """Changes the scale and the zero point of the last input or of the last result."""
    tensor = gen.graph.tensors[gen.pick(gen.graph.inputs, gen.graph.outputs)[-1]]
    if quantization := getattr(tensor, "quantization", None):
        quantization.scale = quantization.scale * np.float32(gen.pick(0.6, 1.7))
        quantization.zeroPoint = quantization.zeroPoint // 2 + 3


def make_dynamic(gen: ModelGenerator):
    """Marks every dimension as dynamic and stores 1 for it. Returns `max_shapes`."""
    for graph in gen.model.subgraphs:
        for tensor in _get_activations(graph):
            tensor.shapeSignature, tensor.shape = [-1] * len(tensor.shape), [1] * len(tensor.shape)
    max_shapes = {}
    for position, x in enumerate(gen.inputs):
        if x in gen.limits and x.dtype == I32:  # the length of an index tuple must be static
            tensor = gen.graph.tensors[x.index]
            tensor.shape, tensor.shapeSignature = list(x.shape), None
        elif x.rank:
            max_shapes[position] = [2 * size + 2 for size in x.shape]
    return max_shapes


def generate_resized_arguments(gen: ModelGenerator):
    """Returns one call's arguments, with one of their sizes doubled wherever it occurs."""
    arguments = gen.generate_arguments()
    size = gen.pick(*gen.inputs[0].shape or [0])
    return [
        array
        if x in gen.limits
        else generate_array(gen.random, [n * (1 + (n == size)) for n in x.shape], x.dtype)
        for x, array in zip(gen.inputs, arguments)
    ]
