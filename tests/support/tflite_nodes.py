"""Generators of random `.tflite` models, most of which contain one operator.

Each takes a `ModelGenerator` and an operator name, and returns the model's output tensors.
"""

from functools import partial
from math import prod

import numpy as np
import tflite
from support.tflite_files import GraphBuilder, ModelFile, generate_array

F32, I8, I16, I32, BOOL = map(np.dtype, ["float32", "int8", "int16", "int32", "bool"])
U8, I64 = np.dtype("uint8"), np.dtype("int64")
ALL = F32, I8, I16
MICRO_GENERATORS = []
LITERT_GENERATORS = []
"""The generators of models that TFLite Micro cannot always run."""


def register_generator(names, dtypes=ALL, registry=MICRO_GENERATORS):
    """Registers a generator for each operator in `names` and each of `dtypes`."""

    def register(function):
        registry.extend((name, dtype, function) for name in names.split() for dtype in dtypes)
        return function

    return register


class ModelGenerator(GraphBuilder):
    """Builds the main graph of a new file from random tensors, of `dtype` by default.

    `limits` maps an input to a function that restricts its random values to valid ones.
    """

    def __init__(self, seed, dtype):
        self.file, self.random, self.dtype = ModelFile(), np.random.default_rng(seed), dtype
        vars(self).update(vars(self.file.main))
        self.limits = {}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def pick_flag(self):
        return self.pick(False, True)

    def pick_between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick_shape(self, *ranks):
        return [self.pick(1, 2, 3, 4, 5, 8, 9) for _ in range(self.pick(*ranks or (1, 2, 3, 4)))]

    def add_activation(self, shape, magnitude=4.0, dtype=None):
        """Adds a tensor. If it is quantized, its range is about twice `magnitude` wide."""
        dtype = dtype or self.dtype
        if dtype == U8:
            scale = magnitude * self.random.uniform(0.5, 2) / 127
            return self.add_tensor(
                shape, dtype, scale, self.pick(0, 128, self.pick_between(28, 228))
            )
        if dtype not in (I8, I16):
            return self.add_tensor(shape, dtype)
        scale = magnitude * self.random.uniform(0.5, 2) / np.iinfo(dtype).max
        zero = (
            self.pick(-128, self.pick_between(-100, 100), self.pick_between(-5, 5))
            if dtype == I8
            else 0
        )
        return self.add_tensor(shape, dtype, scale, zero)

    def add_input(self, shape=None, **options):
        return self.mark_input(
            self.add_activation(self.pick_shape() if shape is None else shape, **options)
        )

    def add_broadcast_input(self, x, **options):
        shape = [self.pick(1, size, size) for size in x.shape[self.pick_between(0, x.rank - 1) :]]
        return self.add_input(self.pick(shape, x.shape), **options)

    def add_weights(self, x, shape, axis, terms, *, per_channel=True, biased=True, wide=True):
        """Returns weights and a bias for `x`, scaled for sums of `terms` products.

        `per_channel` gives each output channel, on `axis`, a separate scale.
        With `wide`, the bias of an int16 input is int64.
        """
        count, deviation = shape[axis], 1 / terms**0.5
        if x.dtype == F32:
            arrays = self.random.normal(0, deviation, shape), self.random.normal(0, 1, count)
            weights, bias = (self.add_constant(array, F32) for array in arrays)
        else:
            scales = deviation / 64 * self.random.uniform(0.3, 2, count if per_channel else 1)
            values = self.random.integers(-127, 128, shape)
            if x.dtype == U8:
                scales = scales[:1]
                weights = self.add_constant(values + 128, U8, scales, self.pick_between(100, 156))
            else:
                weights = self.add_constant(values, I8, scales, axis=axis)
            values = np.clip(self.random.normal(0, 1, count) / (scales * x.scale), -1e8, 1e8)
            dtype = np.int64 if x.dtype == I16 and wide else I32
            bias = self.add_constant(values, dtype, scales * x.scale)
        return weights, bias if biased else None

    def pick_activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 2, 3)}

    def generate_arguments(self):
        """Returns random arguments for one call."""
        arrays = [generate_array(self.random, x.shape, x.dtype) for x in self.inputs]
        return [
            self.limits.get(x, np.asarray)(a).astype(x.dtype) for x, a in zip(self.inputs, arrays)
        ]


def generate_model(seed):
    """Returns a label and a model. Consecutive seeds cycle through the generators."""
    return run_generator(seed, *MICRO_GENERATORS[seed % len(MICRO_GENERATORS)])


def run_generator(seed, name, dtype, function):
    gen = ModelGenerator(seed, dtype)
    results = function(gen, name)
    gen.mark_outputs(*results if isinstance(results, list) else [results])
    return f"{name} on {dtype}", gen


def find_options_table(name):
    expected = name.replace("_", "").lower() + "options"
    return next((n[:-7] for n in dir(tflite.BuiltinOptions) if n.lower() == expected), None)


@register_generator("CEIL COS EXP FLOOR LOG SIN SQRT ROUND SQUARE NEG LOG_SOFTMAX", [F32])
@register_generator("ELU HARD_SWISH", [F32, I8])
@register_generator("ABS RELU RSQRT")
@register_generator("LOGICAL_NOT", [BOOL])
def add_unary(gen: ModelGenerator, name):
    x = gen.add_input()
    if name == "RSQRT":
        gen.limits[x] = lambda a: np.maximum(a, x.zero_point)
    return gen.add_operator(name, [x], gen.add_activation(x.shape))


@register_generator("RELU6 ZEROS_LIKE", [F32, I8])
def add_scale_preserving_unary(gen: ModelGenerator, name):
    x = gen.add_input(magnitude=8)
    return gen.add_operator(name, [x], gen.add_tensor_like(x))


@register_generator("LEAKY_RELU")
def add_leaky_relu(gen: ModelGenerator, name):
    x = gen.add_input()
    return gen.add_operator(
        name, [x], gen.add_activation(x.shape), "LeakyRelu", alpha=gen.pick(0.01, 0.3, 1.5)
    )


@register_generator("LOGISTIC TANH SOFTMAX")
@register_generator("L2_NORMALIZATION", [F32, I8])
def add_fixed_scale_unary(gen: ModelGenerator, name):
    x = gen.add_input(magnitude=gen.pick(2, 8, 20))
    dtype = gen.pick(I8, I16) if (name, gen.dtype) == ("SOFTMAX", I8) else gen.dtype
    unsigned = name in ("LOGISTIC", "SOFTMAX") and gen.dtype in (I8, U8)
    half = dtype != F32 and 1 << 8 * dtype.itemsize - 1
    zero_point = 128 * (dtype == U8) - half * unsigned
    y = gen.add_tensor(x.shape, dtype, *(1 / half / (1 + unsigned), zero_point) if half else ())
    if name == "SOFTMAX":
        return gen.add_operator(name, [x], y, "Softmax", beta=gen.pick(1.0, 0.5))
    return gen.add_operator(name, [x], y, "L2Norm" if name == "L2_NORMALIZATION" else None)


@register_generator("LOG_SOFTMAX", [I8])
def add_log_softmax(gen: ModelGenerator, name):
    x = gen.add_input(
        [gen.pick_between(1, 40), gen.pick(1, 3, 10, 200)], magnitude=gen.pick(0.5, 2, 8, 40)
    )
    return gen.add_operator(
        name, [x], gen.add_tensor(x.shape, x.dtype, 1 / 16, 255 if x.dtype == U8 else 127)
    )


@register_generator("ADD SUB MUL")
@register_generator("ADD MUL", [I32])
@register_generator("DIV SQUARED_DIFFERENCE PRELU", [F32, I8])
@register_generator("FLOOR_DIV FLOOR_MOD", [F32])
@register_generator("LOGICAL_AND LOGICAL_OR", [BOOL])
def add_binary(gen: ModelGenerator, name):
    x = gen.add_input()
    y = gen.add_broadcast_input(x, dtype=I8 if (name, gen.dtype) == ("PRELU", I16) else None)
    if "DIV" in name or "MOD" in name:
        gen.limits[y] = lambda a: np.where(a == y.zero_point, y.zero_point + 1, a)
    # TFLite Micro drops the activation of an ADD on int32.
    options = gen.pick_activation() if len(name) == 3 and gen.dtype != I32 else {}
    # In a coarser scale, TFLite Micro shifts a small quotient by more than 31 bits.
    result = gen.add_activation(x.shape, 0.25 if name == "DIV" else 8)
    return gen.add_operator(name, [x, y], result, find_options_table(name), **options)


@register_generator("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL", [F32, I8, I32])
def add_comparison(gen: ModelGenerator, name):
    x = gen.add_input()
    return gen.add_operator(name, [x, gen.add_broadcast_input(x)], gen.add_tensor(x.shape, BOOL))


@register_generator("MAXIMUM MINIMUM SELECT_V2")
@register_generator("ADD_N", [F32, I8])
def add_same_scale_op(gen: ModelGenerator, name):
    x = gen.add_input()
    operands = [
        gen.mark_input(gen.add_tensor_like(x))
        for _ in range(gen.pick_between(1, 3) if name == "ADD_N" else 1)
    ]
    condition = [gen.add_input(x.shape, dtype=BOOL)] if name == "SELECT_V2" else []
    return gen.add_operator(
        name,
        [*condition, x, *operands],
        gen.add_activation(x.shape, 9) if name == "ADD_N" else gen.add_tensor_like(x),
    )


@register_generator("QUANTIZE")
@register_generator("DEQUANTIZE", [I8, I16])
def add_conversion(gen: ModelGenerator, name):
    x = gen.add_input()
    return gen.add_operator(
        name,
        [x],
        gen.add_activation(
            x.shape,
            dtype=gen.pick(I8, U8 if gen.dtype == U8 else I16) if name == "QUANTIZE" else F32,
        ),
    )


@register_generator("CAST", [F32, I8, I16, I32])
def add_cast(gen: ModelGenerator, name):
    x = gen.mark_input(gen.add_tensor(gen.pick_shape(), gen.dtype))
    return gen.add_operator(name, [x], gen.add_tensor(x.shape, gen.pick(F32, I32, I16)))


def add_image_input(gen: ModelGenerator, channels=None):
    sizes = gen.pick(1, 1, 2), gen.pick_between(5, 12), gen.pick_between(5, 12)
    return gen.add_input([*sizes, channels or gen.pick(1, 2, 3, 4, 8, 12, 16, 19)])


def choose_window(gen: ModelGenerator, x, dilated):
    """Returns a kernel shape, the output's height and width, and the operator's options."""
    taps, strides = ([gen.pick_between(1, 3) for _ in "hw"] for _ in "ts")
    dilations, valid = [gen.pick(1, 1, 2) if dilated else 1 for _ in "hw"], gen.pick_flag()
    counts = [
        -(-(size - valid * (k - 1) * gap) // stride)
        for size, k, stride, gap in zip(x.shape[1:3], taps, strides, dilations)
    ]
    options = {"padding": int(valid), "strideH": strides[0], "strideW": strides[1]}
    if dilated:
        options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    return taps, counts, options | gen.pick_activation()


@register_generator("CONV_2D", [*ALL, I8, I8])
def add_convolution(gen: ModelGenerator, name, x=None):
    x = x or add_image_input(gen)
    (taps, counts, options), results = choose_window(gen, x, True), gen.pick(1, 2, 5, 8, 16, 18)
    depth = x.shape[3] // (2 if x.shape[3] % 2 == results % 2 == gen.pick_between(0, 3) == 0 else 1)
    operands = gen.add_weights(
        x, [results, *taps, depth], 0, prod(taps) * depth, wide=gen.pick_flag()
    )
    return gen.add_operator(
        name,
        [x, *operands],
        gen.add_activation([x.shape[0], *counts, results]),
        "Conv2D",
        **options,
    )


@register_generator("DEPTHWISE_CONV_2D", [*ALL, I8])
def add_depthwise(gen: ModelGenerator, name, x=None):
    x = x or add_image_input(gen)
    (taps, counts, options), multiplier = choose_window(gen, x, True), gen.pick(1, 1, 1, 2, 4)
    operands = gen.add_weights(x, [1, *taps, x.shape[3] * multiplier], 3, prod(taps))
    y = gen.add_activation([x.shape[0], *counts, x.shape[3] * multiplier])
    return gen.add_operator(
        name, [x, *operands], y, "DepthwiseConv2D", depthMultiplier=multiplier, **options
    )


@register_generator("TRANSPOSE_CONV")
def add_transposed_convolution(gen: ModelGenerator, name):
    y, depth = (
        gen.add_activation(
            [1, gen.pick_between(4, 9), gen.pick_between(4, 9), gen.pick_between(1, 5)]
        ),
        gen.pick_between(1, 5),
    )
    taps, counts, options = choose_window(gen, y, False)
    x = gen.add_input([1, *counts, depth])
    weights, bias = gen.add_weights(x, [y.shape[3], *taps, depth], 0, prod(taps) * depth)
    return gen.add_operator(
        name, [gen.add_constant(y.shape), weights, x, bias], y, "TransposeConv", **options
    )


@register_generator("MAX_POOL_2D AVERAGE_POOL_2D")
@register_generator("L2_POOL_2D", [F32])
def add_pooling(gen: ModelGenerator, name, x=None):
    x = x or add_image_input(gen)
    (height, width), counts, options = choose_window(gen, x, False)
    y = gen.add_tensor_like(x, [x.shape[0], *counts, x.shape[3]])
    return gen.add_operator(
        name, [x], y, "Pool2D", filterHeight=height, filterWidth=width, **options
    )


@register_generator("FULLY_CONNECTED", [*ALL, I8])
def add_fully_connected(gen: ModelGenerator, name, x=None):
    x, count = (
        x or gen.add_input([gen.pick_between(1, 5), gen.pick(1, 3, 16, 37, 64)]),
        gen.pick(1, 2, 7, 16, 33),
    )
    depth = prod(x.shape[1:])
    operands = gen.add_weights(
        x, [count, depth], 0, depth, per_channel=gen.pick_flag(), biased=gen.pick(True, True, False)
    )
    y = gen.add_activation([x.shape[0], count])
    return gen.add_operator(name, [x, *operands], y, "FullyConnected", **gen.pick_activation())


@register_generator("network", [F32, I8, I8, I8, I16])
def add_network(gen: ModelGenerator, _):
    """Adds a chain of layers that is large enough to be streamed."""
    x = gen.add_input([1, gen.pick_between(24, 40), gen.pick_between(24, 40), gen.pick(1, 3, 8)])
    layers = [(add_convolution, "CONV_2D")] * 2 + [
        (add_depthwise, "DEPTHWISE_CONV_2D"),
        (add_pooling, "MAX_POOL_2D"),
    ]
    while min(x.shape[1:3]) >= 5 and len(gen.graph.operators) < 5:
        function, name = gen.pick(*layers)
        before, x = x, function(gen, name, x)
        if x.shape == before.shape:
            x = gen.add_operator("ADD", [x, before], gen.add_activation(x.shape), "Add")
    if gen.pick_flag():
        x = gen.add_operator(
            "MEAN", [x, gen.add_constant([1, 2])], gen.add_activation([1, x.shape[3]]), "Reducer"
        )
    return add_fully_connected(gen, "FULLY_CONNECTED", x) if gen.pick_flag() else x


@register_generator("BATCH_MATMUL")
def add_matmul(gen: ModelGenerator, name):
    batch, (rows, depth, columns), left, right = (
        gen.pick_shape(0, 1, 2),
        gen.pick_shape(3),
        gen.pick_flag(),
        gen.pick_flag(),
    )
    a = gen.add_input([*batch, *[rows, depth][:: -1 if left else 1]])
    b = gen.add_input([*(gen.pick(n, 1) for n in batch), *[depth, columns][:: -1 if right else 1]])
    y = gen.add_activation([*batch, rows, columns], 30)
    return gen.add_operator(name, [a, b], y, "BatchMatMul", adjX=left, adjY=right)


@register_generator("RESIZE_NEAREST_NEIGHBOR")
@register_generator("RESIZE_BILINEAR", [F32, I8])
def add_resize(gen: ModelGenerator, name):
    x, mode = add_image_input(gen, 2), gen.pick_between(0, 2)
    size = [gen.pick(2 * old, gen.pick_between(1, 20)) for old in x.shape[1:3]]
    y, options = (
        gen.add_tensor_like(x, [x.shape[0], *size, 2]),
        {"alignCorners": mode == 1, "halfPixelCenters": mode == 2},
    )
    return gen.add_operator(
        name, [x, gen.add_constant(size)], y, find_options_table(name), **options
    )


@register_generator("MEAN SUM")
@register_generator("REDUCE_MAX REDUCE_MIN", [F32, I8])
@register_generator("REDUCE_ALL", [BOOL])
@register_generator("REDUCE_ANY", [BOOL], LITERT_GENERATORS)
@register_generator("REDUCE_PROD", [F32, I32], LITERT_GENERATORS)
def add_reduction(gen: ModelGenerator, name):
    x, keep = gen.add_input(), gen.pick_flag()
    axes = gen.random.permutation(x.rank)[: gen.pick_between(1, x.rank)]
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes]
    y = (
        gen.add_tensor_like(x, shape)
        if "_" in name or gen.pick_flag()
        else gen.add_activation(shape, 12)
    )
    return gen.add_operator(
        name, [x, gen.add_constant(axes - x.rank * gen.pick_flag())], y, "Reducer", keepDims=keep
    )


@register_generator("ARG_MAX ARG_MIN", [F32, I8])
def add_arg_reduction(gen: ModelGenerator, name):
    x = gen.add_input()
    axis = gen.pick_between(0, x.rank - 1)
    y = gen.add_tensor(np.delete(x.shape, axis), I32)
    return gen.add_operator(
        name, [x, gen.add_constant([axis])], y, find_options_table(name), outputType=2
    )


@register_generator("CUMSUM", [F32, I8])
def add_cumsum(gen: ModelGenerator, name):
    x, options = gen.add_input(), {"exclusive": gen.pick_flag(), "reverse": gen.pick_flag()}
    return gen.add_operator(
        name,
        [x, gen.add_constant(gen.pick_between(0, x.rank - 1))],
        gen.add_activation(x.shape, 20),
        "Cumsum",
        **options,
    )


@register_generator("TRANSPOSE REVERSE_V2 SLICE STRIDED_SLICE PAD BROADCAST_TO RESHAPE", [F32, I8])
@register_generator("PADV2 MIRROR_PAD GATHER GATHER_ND DYNAMIC_UPDATE_SLICE", [F32, I8])
def add_data_movement(gen: ModelGenerator, name):
    """Adds an operator that only moves elements, with the result shape that NumPy computes."""
    x = gen.add_input([size + 1 for size in gen.pick_shape()])
    array, table, options, axis = np.zeros(x.shape), None, {}, gen.pick_between(0, x.rank - 1)
    starts = np.array([gen.pick_between(0, size - 1) for size in x.shape])
    counts = np.array([gen.pick_between(1, left) for left in x.shape - starts])
    amounts = [[gen.pick_between(0, 1) for _ in "lh"] for _ in x.shape]
    match name:
        case "TRANSPOSE":
            order = gen.random.permutation(x.rank)
            operands, shape = [gen.add_constant(order)], array.transpose(order).shape
        case "REVERSE_V2":
            operands, shape = [gen.add_constant([axis])], x.shape
        case "SLICE":
            operands, shape = [gen.add_constant(starts), gen.add_constant(counts)], counts
        case "STRIDED_SLICE":
            steps, masks = (
                [gen.pick(1, 2, -1, -2) for _ in x.shape],
                [gen.pick_between(0, 2**x.rank - 1) for _ in "be"],
            )
            ends = [a + n if s > 0 else max(a - n, 0) for a, n, s in zip(starts, counts, steps)]
            masks[1] |= sum(1 << k for k in range(x.rank) if ends[k] == starts[k])
            parts = (
                slice(
                    *(
                        None if mask >> k & 1 else bound[k]
                        for mask, bound in zip(masks, (starts, ends))
                    ),
                    steps[k],
                )
                for k in range(x.rank)
            )
            operands, shape = (
                list(map(gen.add_constant, (starts, ends, steps))),
                array[*parts].shape,
            )
            table, options = "StridedSlice", {"beginMask": masks[0], "endMask": masks[1]}
        case "PAD" | "PADV2" | "MIRROR_PAD":
            operands, shape = [gen.add_constant(amounts)], np.pad(array, amounts).shape
            operands += [gen.add_tensor_like(x, [1], data=[7])] if name == "PADV2" else []
            table, options = (
                ("MirrorPad", {"mode": gen.pick_between(0, 1)})
                if name == "MIRROR_PAD"
                else (None, {})
            )
        case "BROADCAST_TO" | "RESHAPE":
            shape = (2, *x.shape) if name == "BROADCAST_TO" else x.shape[::-1]
            operands = [gen.add_constant(shape)]
        case "GATHER" | "GATHER_ND":
            is_nd, outer = name == "GATHER_ND", gen.pick_shape(1, 2)
            operands = [gen.mark_input(gen.add_tensor([*outer, *[axis + 1] * is_nd], I32))]
            gen.limits[operands[0]] = lambda a: (
                a % (x.shape[: axis + 1] if is_nd else x.shape[axis])
            )
            shape = (*x.shape[: 0 if is_nd else axis], *outer, *x.shape[axis + 1 :])
            table, options = (None, {}) if is_nd else ("Gather", {"axis": axis})
        case _:
            operands, shape = (
                [
                    gen.mark_input(gen.add_tensor_like(x, counts)),
                    gen.mark_input(gen.add_tensor([x.rank], I32)),
                ],
                x.shape,
            )
            gen.limits[operands[1]] = lambda a: a % 8 - 1
    return gen.add_operator(name, [x, *operands], gen.add_tensor_like(x, shape), table, **options)


@register_generator("CONCATENATION PACK UNPACK SPLIT SPLIT_V", [F32, I8])
def add_join_or_split(gen: ModelGenerator, name):
    shape, count = gen.pick_shape(1, 2, 3), gen.pick_between(2, 3)
    axis, part = gen.pick_between(0, len(shape) - 1), gen.add_activation(shape)
    join = np.stack if "PACK" in name else np.concatenate
    joined_tensor = gen.add_tensor_like(part, join([np.zeros(shape)] * count, axis).shape)
    pieces = [part, *(gen.add_tensor_like(part) for _ in range(count - 1))]
    if name in ("CONCATENATION", "PACK"):
        options = {"valuesCount": count} if name == "PACK" else {}
        return gen.add_operator(
            name,
            list(map(gen.mark_input, pieces)),
            joined_tensor,
            find_options_table(name),
            axis=axis,
            **options,
        )
    if name == "UNPACK":
        return gen.add_operator(
            name, [gen.mark_input(joined_tensor)], pieces, "Unpack", axis=axis, num=count
        )
    inputs = [
        gen.mark_input(joined_tensor),
        gen.add_constant([shape[axis]] * count),
        gen.add_constant(axis),
    ]
    return gen.add_operator(
        name,
        inputs[:: 1 if name == "SPLIT_V" else -2],
        pieces,
        find_options_table(name),
        numSplits=count,
    )


@register_generator("DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", [F32, I8])
def add_block_rearrangement(gen: ModelGenerator, name):
    (batch, height, width, depth), k, cut = (
        gen.pick_shape(4),
        gen.pick_between(2, 3),
        gen.pick_between(0, 1),
    )
    cut *= (name, gen.dtype) != ("SPACE_TO_BATCH_ND", I8)  # TFLite Micro never sets its padding
    if "DEPTH" in name:
        shapes = (batch, height * k, width * k, depth), (batch, height, width, depth * k * k)
        operands, table, options = [], find_options_table(name), {"blockSize": k}
    else:
        shapes = (
            (batch, height * k - cut, width * k - cut, depth),
            (batch * k * k, height, width, depth),
        )
        operands, table, options = (
            [gen.add_constant([k, k]), gen.add_constant([[cut, 0], [0, cut]])],
            None,
            {},
        )
    before, after = shapes[:: 1 if name.startswith("SPACE") else -1]
    x = gen.add_input(before)
    return gen.add_operator(name, [x, *operands], gen.add_tensor_like(x, after), table, **options)


@register_generator("SELECT", [F32, I8], LITERT_GENERATORS)
def add_select(gen: ModelGenerator, name):
    x = gen.add_input(gen.pick(gen.pick_shape(), [3, 3]))
    condition = gen.add_input(gen.pick([], x.shape[:1], x.shape[:1], x.shape), dtype=BOOL)
    return gen.add_operator(
        name, [condition, x, gen.mark_input(gen.add_tensor_like(x))], gen.add_tensor_like(x)
    )


@register_generator("SQUEEZE EXPAND_DIMS", [F32, I8])
def add_unit_axis_op(gen: ModelGenerator, name):
    shape = [size + 1 for size in gen.pick_shape(1, 2, 3)]
    axis = gen.pick_between(0, len(shape))
    expanded, axis = [*shape[:axis], 1, *shape[axis:]], axis - gen.pick_flag() * (len(shape) + 1)
    x = gen.add_input(expanded if name == "SQUEEZE" else shape)
    if name == "SQUEEZE":
        return gen.add_operator(
            name,
            [x],
            gen.add_tensor_like(x, shape),
            "Squeeze",
            squeezeDims=[axis] * gen.pick_flag(),
        )
    return gen.add_operator(name, [x, gen.add_constant(axis)], gen.add_tensor_like(x, expanded))


@register_generator("STRIDED_SLICE", [F32], LITERT_GENERATORS)
def add_masked_strided_slice(gen: ModelGenerator, name):
    """Adds a slice that uses all five masks, with the result shape that NumPy computes."""
    x = gen.add_input([size + 2 for size in gen.pick_shape(2, 3)])

    def get_bound():
        return gen.pick(None, gen.pick_between(-6, 6))

    items = [
        gen.pick(
            gen.pick_between(-3, 2), *[slice(get_bound(), get_bound(), gen.pick(1, 2, -1, -3))] * 2
        )
        for _ in range(gen.pick_between(1, x.rank))
    ]
    # LiteRT mishandles an ellipsis that covers no axis.
    for item in [None] * gen.pick_flag() + [...] * (gen.pick_flag() and len(items) < x.rank):
        items.insert(gen.pick_between(0, len(items)), item)
    parts = [s if isinstance(s, slice) else slice(s if type(s) is int else 0, 0, 1) for s in items]
    flags = {
        "beginMask": [part.start is None for part in parts],
        "endMask": [part.stop is None for part in parts],
        "ellipsisMask": [item is ... for item in items],
        "newAxisMask": [item is None for item in items],
        "shrinkAxisMask": [type(item) is int for item in items],
    }
    masks = {key: sum(bit << k for k, bit in enumerate(bits)) for key, bits in flags.items()}
    bounds = [
        gen.add_constant([getattr(s, key) or 0 for s in parts]) for key in ("start", "stop", "step")
    ]
    y = gen.add_tensor_like(x, np.zeros(x.shape)[*items].shape)
    return gen.add_operator(name, [x, *bounds], y, "StridedSlice", **masks)


@register_generator("FILL BROADCAST_ARGS", [I32], LITERT_GENERATORS)
def add_shape_consumer(gen: ModelGenerator, name):
    x = gen.add_input()
    shapes = [
        gen.add_operator("SHAPE", [t], gen.add_tensor([t.rank], I32), "Shape", outType=2)
        for t in (x, gen.add_broadcast_input(x))
    ]
    if name == "FILL":
        return gen.add_operator(
            name, [shapes[0], gen.mark_input(gen.add_tensor_like(x, []))], gen.add_tensor_like(x)
        )
    return gen.add_operator(name, shapes, gen.add_tensor_like(shapes[0]))


@register_generator("EMBEDDING_LOOKUP", [F32, I8], LITERT_GENERATORS)
def add_embedding(gen: ModelGenerator, name):
    table, indices = (
        gen.add_input(gen.pick_shape(2, 3)),
        gen.mark_input(gen.add_tensor(gen.pick_shape(1), I32)),
    )
    gen.limits[indices] = lambda a: a % table.shape[0]
    return gen.add_operator(
        name, [indices, table], gen.add_tensor_like(table, indices.shape + table.shape[1:])
    )


@register_generator("SVDF", [F32, I8])
def add_svdf(gen: ModelGenerator, name):
    (batch, depth, units), rank, length = (
        gen.pick_shape(3),
        gen.pick_between(1, 2),
        gen.pick_between(2, 6),
    )
    x, dtype = gen.add_input([batch, depth]), F32 if gen.dtype == F32 else gen.pick(I8, I16)
    state = gen.add_tensor_like(
        gen.add_activation([1], 8, dtype), [batch, units * rank * length], variable=True
    )
    features, _ = gen.add_weights(x, [units * rank, depth], 0, depth, per_channel=False)
    scheme = () if dtype == F32 else (0.5 / np.iinfo(dtype).max,)
    values = generate_array(gen.random, [units * rank, length], dtype) // (4 if dtype == I16 else 1)
    bias = generate_array(gen.random, [units], F32 if dtype == F32 else I32)
    bias = gen.add_constant(bias, bias.dtype, *(scale * state.scale for scale in scheme))
    inputs = [x, features, gen.add_constant(values, dtype, *scheme), bias, state]
    return gen.add_operator(
        name,
        inputs,
        gen.add_activation([batch, units]),
        "SVDF",
        rank=rank,
        fusedActivationFunction=1,
    )


@register_generator("UNIDIRECTIONAL_SEQUENCE_LSTM")
def add_lstm(gen: ModelGenerator, name):
    (batch, steps, depth, units), is_time_major = gen.pick_shape(4), gen.pick_flag()
    outer = [batch, steps][:: -1 if is_time_major else 1]
    x, y = gen.add_input([*outer, depth]), gen.add_activation([*outer, units], 1)
    h = gen.add_tensor_like(y, [batch, units], variable=True)
    cell = (F32,) if gen.dtype == F32 else (I16, 2.0 ** -gen.pick_between(10, 13))
    input_weights, biases = zip(
        *(gen.add_weights(x, [units, depth], 0, depth, per_channel=False) for _ in range(4))
    )
    recurrent_weights = [
        gen.add_weights(h, [units, units], 0, units, per_channel=False)[0] for _ in range(4)
    ]
    states = h, gen.add_tensor([batch, units], *cell, variable=True)
    inputs = [
        x,
        *input_weights,
        *recurrent_weights,
        *[None] * 3,
        *biases,
        None,
        None,
        *states,
        *[None] * 4,
    ]
    options = {
        "fusedActivationFunction": 4,
        "cellClip": gen.pick(0.0, 1.5),
        "timeMajor": is_time_major,
    }
    return gen.add_operator(name, inputs, y, "UnidirectionalSequenceLSTM", **options)


@register_generator("IF", [F32, I8])
def add_if(gen: ModelGenerator, name):
    x, condition, arms = (
        gen.add_input(),
        gen.add_input([1], dtype=BOOL),
        [GraphBuilder(gen.file) for _ in "te"],
    )
    for arm, op in zip(arms, ("ADD", "MUL")):
        argument = arm.mark_input(arm.add_tensor_like(x))
        arm.mark_outputs(
            arm.add_operator(op, [argument, argument], arm.add_tensor_like(x), op.title())
        )
    options = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2}
    return gen.add_operator(name, [condition, x], gen.add_tensor_like(x), "If", **options)


@register_generator("WHILE", [F32, I8])
def add_while(gen: ModelGenerator, name):
    count, x = gen.add_input([1], dtype=I32), gen.add_input()
    gen.limits[count] = lambda a: a % 5
    test, body = GraphBuilder(gen.file), GraphBuilder(gen.file)
    n, _ = (test.mark_input(test.add_tensor_like(value)) for value in (count, x))
    test.mark_outputs(
        test.add_operator("GREATER", [n, test.add_constant([0])], test.add_tensor([1], BOOL))
    )
    for value in [body.mark_input(body.add_tensor_like(value)) for value in (count, x)]:
        other = body.add_constant([-1]) if value.dtype == I32 else value
        body.mark_outputs(
            body.add_operator("ADD", [value, other], body.add_tensor_like(value), "Add")
        )
    options = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    return gen.add_operator(
        name, [count, x], [gen.add_tensor_like(count), gen.add_tensor_like(x)], "While", **options
    )


@register_generator("VAR_HANDLE", [F32, I8])
def add_sliding_window(gen: ModelGenerator, name):
    (rows, width), kept = gen.pick_shape(2), gen.pick_between(1, 6)
    x, start = gen.add_input([1, rows, width]), GraphBuilder(gen.file)
    shape = [1, kept, width]

    def add_handle(graph):
        resource = graph.add_tensor([], object)
        return graph.add_operator(
            name, [], resource, "VarHandle", container="", sharedName="window"
        )

    first = start.add_tensor_like(x, shape, data=generate_array(gen.random, shape, x.dtype))
    start.add_operator("ASSIGN_VARIABLE", [add_handle(start), first], [])
    gen.add_operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    resource = add_handle(gen)
    old = gen.add_operator("READ_VARIABLE", [resource], gen.add_tensor_like(x, shape))
    both = gen.add_operator(
        "CONCATENATION",
        [old, x],
        gen.add_tensor_like(x, [1, kept + rows, width]),
        "Concatenation",
        axis=1,
    )
    newest = gen.add_operator(
        "SLICE",
        [both, gen.add_constant([0, rows, 0]), gen.add_constant(shape)],
        gen.add_tensor_like(old),
    )
    gen.add_operator("ASSIGN_VARIABLE", [resource, newest], [])
    return gen.add_operator(
        "CUMSUM", [both, gen.add_constant(1)], gen.add_activation(both.shape, 20), "Cumsum"
    )


def _add_layer(gen: ModelGenerator, x, channels, taps, stride=1, depthwise=False):
    shape = [1, taps, taps, channels] if depthwise else [channels, taps, taps, x.shape[3]]
    operands = gen.add_weights(x, shape, 3 * depthwise, prod(shape) // channels)
    y = gen.add_activation([1, x.shape[1] // stride, x.shape[2] // stride, channels])
    names = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if depthwise else ("CONV_2D", "Conv2D")
    options = {"strideH": stride, "strideW": stride, "fusedActivationFunction": gen.pick(0, 1)}
    options |= {"depthMultiplier": 1} if depthwise else {}
    return gen.add_operator(names[0], [x, *operands], y, names[1], **options)


def add_squeeze_excitation_network(gen: ModelGenerator, _=None):
    """Adds two MobileNetV3 blocks with squeeze-and-excitation, then more expensive layers."""
    layer, x = partial(_add_layer, gen), gen.add_input([1, 32, 32, 4])
    for _ in range(2):
        wide = layer(layer(x, 32, 1), 32, 3, depthwise=True)
        wide = gen.add_operator("HARD_SWISH", [wide], gen.add_activation(wide.shape))
        means = gen.add_activation([1, 1, 1, 32], 1)
        means = gen.add_operator(
            "MEAN", [wide, gen.add_constant([1, 2])], means, "Reducer", keepDims=True
        )
        gates = layer(layer(means, 8, 1), 32, 1)
        x = layer(
            gen.add_operator("MUL", [wide, gates], gen.add_activation(wide.shape), "Mul"), 4, 1
        )
    x = layer(layer(x, 32, 3), 32, 3, stride=2)
    return gen.add_operator(
        "MEAN", [x, gen.add_constant([1, 2])], gen.add_activation([1, 32], 1), "Reducer"
    )


def add_classifier(gen: ModelGenerator, _=None):
    """A small residual network with random weights. `examples/cortex_m/model.tflite` is one."""
    layer = partial(_add_layer, gen)
    x = layer(layer(gen.add_input([1, 32, 32, 3]), 16, 3), 16, 3, stride=2, depthwise=True)
    x = gen.add_operator(
        "ADD", [x, layer(layer(x, 22, 1), 16, 3)], gen.add_activation(x.shape), "Add"
    )
    x = layer(x, 32, 3, stride=2)
    x = gen.add_operator(
        "MEAN", [x, gen.add_constant([1, 2])], gen.add_activation([1, 32], 1), "Reducer"
    )
    return gen.add_operator(
        "FULLY_CONNECTED",
        [x, *gen.add_weights(x, [10, 32], 0, 32)],
        gen.add_activation([1, 10]),
        "FullyConnected",
    )
