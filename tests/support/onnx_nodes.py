"""Generators of random ONNX nodes.

Each takes a `ModelGenerator`, an operator name and a tensor `x`, and adds a node that uses `x` or
its shape. The `ModelGenerator` discards invalid nodes.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOATS = (np.float32, np.float32, np.float32, np.float64, np.float16)
INTEGERS = (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64)
NUMBERS = (*FLOATS, *FLOATS, *INTEGERS)
ANY = (*NUMBERS, np.bool_)
BYTES = (np.int8, np.uint8)

NODE_GENERATORS = []


def register_generator(names, dtypes=ANY, ranks=(0, 1, 2, 2, 3, 3, 4)):
    """Registers a generator for each operator in `names`. Repeated entries are drawn more often."""

    def register(function):
        NODE_GENERATORS.extend((name, function, dtypes, ranks) for name in names.split())
        return function

    return register


def get_type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@register_generator(
    "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Reciprocal", FLOATS
)
@register_generator(
    "Round Sigmoid Sin Sinh Softplus Softsign Sqrt Tan Tanh HardSwish Mish IsNaN", FLOATS
)
@register_generator("Abs Neg Sign Relu", NUMBERS)
@register_generator("Not", [np.bool_])
@register_generator("BitwiseNot", INTEGERS)
@register_generator("Identity Size NonZero")
@register_generator("GlobalAveragePool GlobalMaxPool", FLOATS, (3, 4, 5))
def add_unary(gen, op, x):
    gen.add_node(op, [x])


@register_generator("GlobalLpPool", FLOATS, (3, 4, 5))
def add_global_lp_pool(gen, op, x):
    gen.add_node(op, [x], p=gen.pick(1, 3))


@register_generator("Dropout", FLOATS)
def add_dropout(gen, op, x):
    gen.add_node(
        op, [x], gen.pick(1, 2) if gen.opset >= 12 else 1, ratio=0.25 if gen.opset < 12 else None
    )


@register_generator("MeanVarianceNormalization", (np.float32,), (4,))
def add_mean_variance_normalization(gen, op, x):
    if min(x.shape) > 1:  # Otherwise the variance may be only rounding error.
        gen.add_node(op, [x], axes=gen.pick_optional([1, 2, 3]))


@register_generator("MaxUnpool", (np.float32,), (3, 4))
def add_unpool(gen, op, x):
    taps = [gen.pick_between(2, 3) for _ in x.shape[2:]]
    indices = gen.make_value(gen.random.permutation(x.array.size).reshape(x.shape))
    gen.add_node(op, [x, indices], kernel_shape=taps, strides=gen.pick_optional(taps))


@register_generator("Elu Celu LeakyRelu ThresholdedRelu Selu HardSigmoid Swish", FLOATS)
def add_unary_with_alpha(gen, op, x):
    gen.add_node(op, [x], alpha=gen.pick_optional(gen.pick(0.25, 1.5)))


@register_generator("Gelu Shrink IsInf", FLOATS)
def add_unary_with_options(gen, op, x):
    options = {
        "Gelu": {"approximate": gen.pick("none", "tanh")},
        "Shrink": {"bias": 0.25, "lambd": gen.pick(0.5, 1.0)},
        "IsInf": {"detect_negative": gen.pick_flag(), "detect_positive": gen.pick_flag()},
    }
    gen.add_node(op, [x], **options[op])


@register_generator("Add Sub Mul Add Mul Equal Less Greater LessOrEqual GreaterOrEqual", NUMBERS)
@register_generator("And Or Xor", [np.bool_])
@register_generator("BitwiseAnd BitwiseOr BitwiseXor", INTEGERS)
def add_binary(gen, op, x):
    gen.add_node(op, gen.permute([x, gen.make_broadcast_operand(x)]))


@register_generator("Max Min Sum Mean", NUMBERS)
def add_variadic(gen, op, x):
    gen.add_node(
        op, [x, *(gen.make_broadcast_operand(x, grows=False) for _ in range(gen.pick_below(3)))]
    )


@register_generator("Div Mod BitShift Pow PRelu", NUMBERS)
def add_binary_with_nonzero_operand(gen, op, x):
    dtype = gen.pick(x.dtype, x.dtype, np.float32, np.int64) if op == "Pow" else x.dtype
    signed = np.dtype(dtype).kind != "u" and op in ("Div", "Mod", "PRelu")
    values = gen.random.choice(
        [2, 3, 1, -3, -2] if signed else [1, 2, 3], gen.pick_broadcast_shape(x)
    )
    options = {
        "Mod": {"fmod": gen.pick_flag()},
        "BitShift": {"direction": gen.pick("LEFT", "RIGHT")},
    }
    gen.add_node(op, [x, gen.make_value(values.astype(dtype))], **options.get(op, {}))


@register_generator("Where")
def add_where(gen, op, x):
    gen.add_node(
        op,
        [
            gen.make_broadcast_operand(x, np.bool_, grows=False),
            *gen.permute([x, gen.make_broadcast_operand(x)]),
        ],
    )


@register_generator("Clip", NUMBERS)
def add_clip(gen, op, x):
    low, high = (gen.pick_optional(gen.make_tensor((), x.dtype)) for _ in "ab")
    gen.add_node(op, [x, low, high]) if gen.opset >= 11 else gen.add_node(
        op, [x], min=-0.5, max=gen.pick_optional(1.0)
    )


@register_generator("Cast Cast CastLike")
def add_cast(gen, op, x):
    """Avoids casting a float outside an integer type's range, whose result is undefined."""
    targets = [target for target in ANY if x.dtype.kind != "f" or np.dtype(target).kind != "u"]
    dtype = gen.pick(*targets) if (abs(x.array.astype(float)) < 100).all() else np.float64
    gen.add_node(op, [x], to=get_type_code(dtype)) if op == "Cast" else gen.add_node(
        op, [x, gen.make_tensor((2,), dtype)]
    )


@register_generator(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceSumSquare", NUMBERS
)
@register_generator("ReduceL2 ReduceLogSum ReduceLogSumExp", FLOATS)
def add_reduction(gen, op, x):
    if op == "ReduceMean" and not x.array.size:
        return  # undefined
    axes, keepdims = gen.pick_optional(gen.pick_axes(x.rank)), gen.pick_flag()
    if gen.opset >= (13 if op == "ReduceSum" else 18):
        axes_input = None if axes is None else gen.make_constant(axes)
        gen.add_node(op, [x, axes_input], keepdims=keepdims, noop_with_empty_axes=gen.pick_flag())
    else:
        gen.add_node(op, [x], keepdims=keepdims, axes=axes or None)


@register_generator("ArgMax ArgMin", NUMBERS, (1, 2, 3))
def add_arg_reduction(gen, op, x):
    last = gen.pick_flag() if gen.opset >= 12 else None
    gen.add_node(
        op, [x], axis=gen.pick_axis(x.rank), keepdims=gen.pick_flag(), select_last_index=last
    )


@register_generator("Softmax LogSoftmax Hardmax LpNormalization", FLOATS, (1, 2, 3, 4))
def add_axis_normalization(gen, op, x):
    gen.add_node(
        op, [x], axis=gen.pick_axis(x.rank), p=gen.pick(1, 2) if op == "LpNormalization" else None
    )


@register_generator("CumSum CumProd", NUMBERS, (1, 2, 3))
def add_cumulative(gen, op, x):
    gen.add_node(
        op,
        [x, gen.make_constant(gen.pick_axis(x.rank))],
        exclusive=gen.pick_flag(),
        reverse=gen.pick_flag(),
    )


@register_generator("Reshape Reshape")
def add_reshape(gen, op, x):
    shape = list(x.shape)
    index = gen.pick_below(len(shape) + 1)
    shape[index : index + 2] = gen.pick(
        [int(np.prod(shape[index : index + 2]))], shape[index : index + 2][::-1]
    )
    shape.insert(gen.pick_below(len(shape) + 1), 1)
    shape[gen.pick_below(len(shape))] = gen.pick(-1, -1, 0)
    if x.array.size or -1 not in shape:  # Otherwise the size that -1 denotes is ambiguous.
        gen.add_node(
            op,
            [x, gen.make_integers(shape)],
            allowzero=gen.pick_flag() if gen.opset >= 14 else None,
        )


@register_generator("ShapeArithmetic ShapeArithmetic ShapeArithmetic", ranks=(2, 3, 4))
def add_shape_arithmetic(gen, _, x):
    """Adds one of the shape computations that exporters emit."""
    if gen.opset < 13 or not (shape := gen.add_node("Shape", [x])):
        return
    parts = [gen.add_node("Gather", [shape, gen.make_constant([axis])]) for axis in range(x.rank)]
    match gen.pick_below(5):
        case 0:
            merged = gen.add_node("Mul", parts[:2])
            new = gen.add_node("Concat", [merged, *parts[2:-1], gen.make_constant([-1])], axis=0)
            gen.add_node("Reshape", [x, new])
        case 1:
            half = gen.add_node(
                "Div",
                [gen.add_node("Add", [parts[-1], gen.make_constant([1])]), gen.make_constant([2])],
            )
            gen.add_node(
                "Slice",
                [
                    x,
                    *gen.pick([gen.make_constant([0]), half], [half, parts[-1]]),
                    gen.make_constant([-1]),
                ],
            )
        case 2:
            gen.add_node(
                "Expand",
                [
                    gen.make_tensor((1,), x.dtype),
                    gen.add_node("Concat", gen.permute(parts), axis=0),
                ],
            )
        case 3:
            length = gen.add_node("Squeeze", [parts[-1], gen.make_constant([0])])
            steps = gen.add_node("Range", [gen.make_constant(0), length, gen.make_constant(1)])
            gen.add_node("Add", [x, gen.add_node("Cast", [steps], to=get_type_code(x.dtype))])
        case 4:
            real = gen.add_node(
                "Mul", [gen.add_node("Cast", [shape], to=1), gen.make_constant(0.7, np.float32)]
            )
            sizes = gen.add_node("Cast", [gen.add_node("Ceil", [real])], to=TensorProto.INT64)
            value = numpy_helper.from_array(np.ones(1, x.dtype))
            gen.add_node("ConstantOfShape", [sizes], value=value)


@register_generator("Shape")
def add_shape(gen, op, x):
    bounds = (
        {"start": gen.pick_between(-3, 3), "end": gen.pick_optional(gen.pick_between(-3, 5))}
        if gen.opset >= 15
        else {}
    )
    gen.add_node(op, [x], **bounds)


@register_generator("Flatten", ranks=(1, 2, 3, 4))
def add_flatten(gen, op, x):
    gen.add_node(op, [x], axis=gen.pick(gen.pick_axis(x.rank), x.rank))


@register_generator("Squeeze Unsqueeze")
def add_squeeze(gen, op, x):
    axes = [axis for axis, size in enumerate(x.shape) if size == 1 and gen.pick_flag()]
    axes = axes if op == "Squeeze" else gen.pick_axes(x.rank + 1)[:1]
    if (
        op == "Squeeze"
        and not axes
        and x.declared in (None, x.shape)
        and not gen.dynamic_probability
    ):
        gen.add_node(op, [x])
    elif axes:
        gen.add_node(op, [x, gen.make_constant(axes)]) if gen.opset >= 13 else gen.add_node(
            op, [x], axes=axes
        )


@register_generator("Transpose Transpose", ranks=(1, 2, 3, 4, 5))
def add_transpose(gen, op, x):
    gen.add_node(op, [x], perm=gen.pick_optional(gen.permute(range(x.rank))))


@register_generator("Expand Tile")
def add_expand(gen, op, x):
    sizes = [gen.pick(1, n) if n != 1 else 3 for n in (1, *x.shape)][gen.pick_flag() :]
    gen.add_node(
        op,
        [
            x,
            gen.make_integers(sizes if op == "Expand" else [gen.pick(0, 1, 2, 3) for _ in x.shape]),
        ],
    )


@register_generator("Concat Concat", ranks=(1, 2, 3, 4))
def add_concat(gen, op, x):
    axis = gen.pick_axis(x.rank)
    shapes = [
        [gen.pick_size() if index == axis % x.rank else n for index, n in enumerate(x.shape)]
        for _ in "ab"
    ]
    others = [gen.pick(x, gen.make_tensor(shape, x.dtype)) for shape in shapes[gen.pick_flag() :]]
    gen.add_node(op, gen.permute([x, *others]), axis=axis)


@register_generator("Split", ranks=(1, 2, 3))
def add_split(gen, op, x):
    axis = gen.pick_axis(x.rank)
    parts = [cut := gen.pick_below(x.shape[axis] + 1), x.shape[axis] - cut]
    if gen.pick_flag():
        gen.add_node(op, [x], 2, axis=axis, num_outputs=2 if gen.opset >= 18 else None)
    elif gen.opset >= 13:
        gen.add_node(op, [x, gen.make_integers(parts)], 2, axis=axis)
    else:
        gen.add_node(op, [x], 2, axis=axis, split=parts)


@register_generator("Slice Slice Slice", ranks=(1, 2, 3, 4))
def add_slice(gen, op, x):
    axes = gen.pick_axes(x.rank) or [0]
    extremes = (2**63 - 1, -(2**63), 2**31 - 1, 1000)
    starts, ends = ([gen.pick(*range(-5, 6), *extremes) for _ in axes] for _ in "ab")
    steps = [gen.pick(1, 1, 1, 2, 3, -1, -2) for _ in axes]
    # Unlike the specification, both reference runtimes read such an end as the axis's start.
    ends = [0 if step < 0 and end > 1000 else end for step, end in zip(steps, ends)]
    if gen.opset < 10:
        gen.add_node(op, [x], starts=starts, ends=ends, axes=axes)
    else:
        gen.add_node(
            op,
            [
                x,
                gen.make_integers(starts),
                gen.make_integers(ends),
                gen.make_constant(axes),
                gen.make_integers(steps),
            ],
        )


@register_generator("Pad Pad", NUMBERS, (1, 2, 3, 4))
def add_pad(gen, op, x):
    mode = gen.pick("constant", "constant", "edge", "reflect", *["wrap"] * (gen.opset >= 19))
    axes = gen.pick_optional(gen.pick_axes(x.rank)) if gen.opset >= 18 else None
    pads = [gen.pick(0, 0, 1, 2, -1) for _ in range(2 * (len(axes) if axes else x.rank))]
    if gen.opset < 11:
        gen.add_node(op, [x], pads=pads, mode=mode, value=1.5)
    else:
        value = gen.pick_optional(gen.make_tensor((), x.dtype))
        gen.add_node(
            op,
            [x, gen.make_integers(pads), value, gen.make_constant(axes) if axes else None],
            mode=mode,
        )


@register_generator("DepthToSpace SpaceToDepth", FLOATS, (4,))
def add_block_rearrangement(gen, op, x):
    factors = (1, 4, 1, 1) if op == "DepthToSpace" else (1, 1, 2, 2)
    x = gen.make_tensor([n * k for n, k in zip(x.shape, factors)], x.dtype)
    has_mode = gen.opset >= (11 if op == "DepthToSpace" else 28)
    gen.add_node(op, [x], blocksize=2, mode=gen.pick("DCR", "CRD") if has_mode else None)


@register_generator("Trilu", NUMBERS, (2, 3))
def add_trilu(gen, op, x):
    gen.add_node(
        op,
        [x, gen.pick_optional(gen.make_integers(gen.pick_between(-3, 3)))],
        upper=gen.pick_flag(),
    )


@register_generator("EyeLike", NUMBERS, (2,))
def add_eye(gen, op, x):
    gen.add_node(
        op,
        [x],
        k=gen.pick_between(-2, 2),
        dtype=gen.pick_optional(get_type_code(gen.pick(*NUMBERS))),
    )


@register_generator("Range", (np.float32, np.int32, np.int64, np.int16, np.float64), (0,))
def add_range(gen, op, x):
    operands = (gen.pick_between(-4, 4), gen.pick_between(-9, 9), gen.pick(1, 2, -1, -3))
    gen.add_node(op, [gen.make_value(np.array(end, x.dtype)) for end in operands])


def make_indices(gen, shape, size, dtype=np.int64):
    """Returns a tensor of `shape` with random indices into an axis of `size`."""
    return gen.make_value(
        gen.random.integers(-size * (gen.opset >= 11), max(size, 1), shape).astype(dtype)
    )


@register_generator("Gather Gather", ranks=(1, 2, 3))
def add_gather(gen, op, x):
    axis, shape = gen.pick_axis(x.rank), [gen.pick_size() for _ in range(gen.pick_below(3))]
    if x.shape[axis]:
        indices = make_indices(gen, shape, x.shape[axis], gen.pick(np.int32, np.int64))
        gen.add_node(op, [x, indices], axis=axis)


@register_generator("GatherElements ScatterElements Scatter", NUMBERS, (1, 2, 3))
def add_element_indexing(gen, op, x):
    axis, shape = gen.pick_axis(x.rank), [gen.pick(n, gen.pick_below(n + 1)) for n in x.shape]
    reduction = gen.pick(None, "add", "mul", "max", "min") if gen.opset >= 18 else None
    if op == "GatherElements":
        gen.add_node(op, [x, make_indices(gen, shape, x.shape[axis])], axis=axis)
        return
    shape[axis] = shape[axis] if reduction else min(shape[axis], 1)  # repeats are undefined
    operands = [x, make_indices(gen, shape, x.shape[axis]), gen.make_tensor(shape, x.dtype)]
    gen.add_node(op, operands, axis=axis, reduction=reduction)


@register_generator("GatherND ScatterND", NUMBERS, (1, 2, 3, 4))
def add_nd_indexing(gen, op, x):
    batch = gen.pick_below(x.rank) if op == "GatherND" and gen.opset >= 12 else 0
    reduction = gen.pick(None, "add", "mul", "max", "min") if gen.opset >= 18 else None
    depth, count = 1 + gen.pick_below(x.rank - batch), gen.pick_size() if reduction else 1
    rows = [*x.shape[:batch], count]
    columns = [gen.random.integers(-n, max(n, 1), rows) for n in x.shape[batch : batch + depth]]
    indices = gen.make_value(np.stack(columns, -1), last_is_static=True)
    if op == "GatherND":
        gen.add_node(op, [x, indices], batch_dims=batch or None)
    else:
        gen.add_node(
            op,
            [x, indices, gen.make_tensor([count, *x.shape[depth:]], x.dtype)],
            reduction=reduction,
        )


@register_generator("OneHot", (np.int64, np.float32, np.int32), (0, 1, 2))
def add_one_hot(gen, op, x):
    indices, values = (
        make_indices(gen, x.shape, 5, x.dtype),
        gen.make_value(np.float32([0.5, 3]), True),
    )
    gen.add_node(
        op,
        [indices, gen.make_integers(gen.pick_between(1, 4)), values],
        axis=gen.pick_axis(x.rank + 1),
    )


@register_generator("Compress", ranks=(1, 2, 3))
def add_compress(gen, op, x):
    axis = gen.pick_optional(gen.pick_axis(x.rank))
    length = x.array.size if axis is None else x.shape[axis]
    gen.add_node(
        op,
        [x, gen.make_tensor([gen.pick(length, gen.pick_below(length + 1))], np.bool_)],
        axis=axis,
    )


@register_generator("TopK", NUMBERS, (1, 2, 3))
def add_top_k(gen, op, x):
    axis = gen.pick_axis(x.rank)
    k = gen.pick_below(x.shape[axis] + 1)
    if gen.opset < 10:
        gen.add_node(op, [x], 2, k=k, axis=axis)
    else:
        gen.add_node(
            op,
            [x, gen.make_integers([k])],
            2,
            axis=axis,
            largest=gen.pick_flag() if gen.opset > 10 else None,
        )


@register_generator("Unique", (np.float32, np.int64, np.int8), (1, 2, 3))
def add_unique(gen, op, x):
    values = gen.make_value(gen.random.integers(0, 3, x.shape).astype(x.dtype))
    gen.add_node(
        op, [values], 4, axis=gen.pick_optional(gen.pick_axis(x.rank)), sorted=gen.pick_flag()
    )


@register_generator("ReverseSequence", NUMBERS, (2, 3))
def add_reverse_sequence(gen, op, x):
    batch = gen.pick_flag()
    lengths = gen.random.integers(0, x.shape[1 - batch] + 1, x.shape[batch])
    gen.add_node(op, [x, gen.make_value(lengths)], batch_axis=batch, time_axis=1 - batch)


@register_generator("MatMul MatMul", (*FLOATS, np.int32, np.int64), (1, 2, 2, 3, 4))
def add_matmul(gen, op, x):
    batch = [gen.pick(n, 1) for n in x.shape[:-2]][gen.pick_below(2) :]
    other = gen.pick([x.shape[-1]], *[[*batch, x.shape[-1], gen.pick_size()]] * 3)
    gen.add_node(op, [x, gen.make_tensor(other, x.dtype)])


@register_generator("Gemm", FLOATS, (2,))
def add_gemm(gen, op, x):
    a, b, columns = gen.pick_flag(), gen.pick_flag(), gen.pick_size()
    weights = gen.make_tensor([x.shape[1 - a], columns][:: 1 - 2 * b], x.dtype)
    c = gen.pick_optional(
        gen.make_tensor(gen.pick([], [columns], [x.shape[a], 1], [x.shape[a], columns]), x.dtype)
    )
    gen.add_node(
        op,
        [x, weights, c],
        alpha=gen.pick_optional(2.0),
        beta=gen.pick_optional(0.5),
        transA=a,
        transB=b,
    )


@register_generator("Einsum", (np.float32, np.float64, np.int64), (1, 2, 3))
def add_einsum(gen, op, x):
    sizes = dict(zip("abc", x.shape)) | {"d": gen.pick_size(), "E": gen.pick_size()}
    terms = ["abc"[: x.rank]]
    terms += [
        "".join(gen.permute(sizes)[: gen.pick_between(1, 3)]) for _ in range(gen.pick_below(3))
    ]
    labels = gen.permute(sorted(set("".join(terms))))
    result = gen.pick("", "->" + "".join(labels[: gen.pick_below(len(labels) + 1)]))
    others = [gen.make_tensor([sizes[label] for label in term], x.dtype) for term in terms[1:]]
    gen.add_node(op, [x, *others], equation=",".join(terms) + result)


@register_generator("Det", (np.float32, np.float64), (1, 2))
def add_det(gen, op, x):
    gen.add_node(op, [gen.make_tensor([*x.shape[:-1], *[gen.pick_between(1, 4)] * 2], x.dtype)])


@register_generator(
    "BatchNormalization InstanceNormalization GroupNormalization LRN", FLOATS, (3, 4, 4)
)
def add_channel_normalization(gen, op, x):
    vectors = [gen.make_tensor(x.shape[1:2], x.dtype) for _ in range(3)]
    if op == "LRN":
        gen.add_node(op, [x], size=gen.pick(1, 3, 5), alpha=0.5, bias=gen.pick_optional(2.0))
    elif op == "BatchNormalization":
        spatial = gen.pick_flag() if gen.opset < 9 else None
        vectors = (
            [gen.make_tensor(x.shape[1:], x.dtype) for _ in range(3)] if spatial == 0 else vectors
        )
        variance = gen.make_value(1 + abs(vectors[0].array))
        gen.add_node(op, [x, *vectors, variance], epsilon=gen.pick_optional(0.1), spatial=spatial)
    else:
        groups = gen.pick(1, x.shape[1]) if op == "GroupNormalization" else None
        gen.add_node(op, [x, *vectors[:2]], epsilon=0.1, num_groups=groups)


@register_generator("LayerNormalization RMSNormalization", FLOATS, (1, 2, 3))
def add_layer_normalization(gen, op, x):
    axis, is_layer = gen.pick_axis(x.rank), op == "LayerNormalization"
    scale, bias = (gen.make_tensor(x.shape[axis:], x.dtype) for _ in "ab")
    count = gen.pick(1, 3) if is_layer else 1
    gen.add_node(
        op, [x, scale, gen.pick_optional(bias) if is_layer else None], count, axis=axis, epsilon=0.1
    )


def choose_window(gen, x, *, dilated=True, padded=True):
    """Returns random sliding-window attributes for the image `x`."""
    taps = [gen.pick_between(1, max(1, min(3, n))) for n in x.shape[2:]]
    options = {
        "kernel_shape": taps,
        "strides": gen.pick_optional([gen.pick_between(1, 3) for _ in taps]),
    }
    if padded and not gen.pick_below(4):
        return options | {"auto_pad": gen.pick("VALID", "SAME_UPPER", "SAME_LOWER")}
    options["dilations"] = (
        gen.pick_optional([gen.pick_between(1, 2) for _ in taps]) if dilated else None
    )
    return options | {"pads": gen.pick_optional([gen.pick_below(k) for k in taps * 2])}


@register_generator("Conv Conv Conv ConvTranspose ConvTranspose", FLOATS, (3, 4, 4, 5))
def add_convolution(gen, op, x):
    options, channels, group_size = choose_window(gen, x), x.shape[1], gen.pick_between(1, 3)
    groups = gen.pick(*(g for g in (1, 1, 2, 3, channels) if g and channels % g == 0))
    has_gaps = any(np.less(options["kernel_shape"], options["strides"] or 1))
    if op == "ConvTranspose" and has_gaps and options.get("auto_pad", "").startswith("SAME"):
        return  # ONNX Runtime gives a smaller result than the specification does
    first = [groups * group_size, channels // groups] if op == "Conv" else [channels, group_size]
    weights = gen.make_tensor([*first, *options["kernel_shape"]], x.dtype)
    if op == "ConvTranspose" and options["strides"]:
        options["output_padding"] = gen.pick_optional(
            [gen.pick_below(step) for step in options["strides"]]
        )
    if op == "ConvTranspose" and not options.get("pads") and not gen.pick_below(3):
        steps = zip(x.shape[2:], options["strides"] or [1] * (x.rank - 2))
        options["output_shape"] = [
            max((size - 1) * step + gen.pick_flag(), 1) for size, step in steps
        ]
    options["kernel_shape"] = gen.pick_optional(options["kernel_shape"])
    gen.add_node(
        op,
        [x, weights, gen.pick_optional(gen.make_tensor([groups * group_size], x.dtype))],
        group=groups,
        **options,
    )


@register_generator(
    "MaxPool MaxPool AveragePool AveragePool LpPool", (*FLOATS, *BYTES), (3, 4, 4, 5)
)
def add_pooling(gen, op, x):
    if 0 in x.shape[2:]:
        return  # no window fits
    since = {"MaxPool": (10, 10), "AveragePool": (19, 10), "LpPool": (18, 18)}[op]
    options = choose_window(gen, x, dilated=gen.opset >= since[0])
    options["ceil_mode"] = gen.pick_flag() if gen.opset >= since[1] and "pads" in options else None
    extra = {
        "MaxPool": {},
        "AveragePool": {"count_include_pad": gen.pick_flag()},
        "LpPool": {"p": 3},
    }[op]
    if options["ceil_mode"] and options["dilations"] and extra.get("count_include_pad"):
        return  # refused, since the other runtimes disagree
    count = gen.pick(1, 2) if op == "MaxPool" else 1
    gen.add_node(
        op, [x], count, storage_order=gen.pick_flag() if count == 2 else None, **options, **extra
    )


@register_generator("Col2Im DeformConv", (np.float32,), (4,))
def add_col2im_or_deform_conv(gen, op, x):
    options = choose_window(gen, x, padded=False)
    taps = options.pop("kernel_shape")
    pads, strides = options["pads"] or [0] * 4, options["strides"] or [1, 1]
    extents = [(k - 1) * gap + 1 for k, gap in zip(taps, options["dilations"] or [1, 1])]
    counts = [
        (x.shape[2 + i] + pads[i] + pads[2 + i] - extents[i]) // strides[i] + 1 for i in (0, 1)
    ]
    if min(counts) < 1:
        return
    if op == "Col2Im":
        blocks = gen.make_tensor([x.shape[0], 2 * np.prod(taps), np.prod(counts)], x.dtype)
        gen.add_node(
            op, [blocks, gen.make_integers(x.shape[2:]), gen.make_constant(taps)], **options
        )
    else:
        offsets, mask = (
            gen.make_tensor([x.shape[0], n * np.prod(taps), *counts], x.dtype) for n in (2, 1)
        )
        weights = gen.make_tensor([2, x.shape[1], *taps], x.dtype)
        gen.add_node(op, [x, weights, offsets, None, gen.pick_optional(mask)], **options)


@register_generator("Resize Resize Resize Upsample", (np.float32,), (2, 4, 4))
def add_resize(gen, op, x):
    mode = gen.pick("nearest", "nearest", "linear", *["cubic"] * (gen.opset >= 11))
    factors = (1, 2, 3, 1.5, 1.2, 1.4, *(() if op == "Upsample" else (0.5, 0.75, 0.6, 0.7, 1 / 3)))
    scales = [1.0] * (x.rank - 2) + [float(gen.pick(*factors)) for _ in "ab"]
    if all(int(np.float32(scale) * size) == size for scale, size in zip(scales, x.shape)):
        scales = [1.0] * x.rank  # ONNX Runtime copies the input whenever the shape is unchanged
    if gen.opset < 11:
        scale_inputs = [gen.make_value(np.float32(scales), True)] if gen.opset >= 9 else []
        gen.add_node(op, [x, *scale_inputs], mode=mode, scales=None if scale_inputs else scales)
        return
    versioned = ["tf_half_pixel_for_nn"] * (gen.opset < 13) + ["half_pixel_symmetric"] * (
        gen.opset >= 19
    )
    transform = gen.pick(
        "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", *versioned
    )
    options = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        options["nearest_mode"] = gen.pick("floor", "ceil", "round_prefer_ceil", None)
    else:
        options["antialias"] = gen.pick_flag() if gen.opset >= 18 else None
        options["exclude_outside"] = gen.pick_flag() if mode == "cubic" else None
    empty, sizes = (
        gen.make_constant([], np.float32),
        [*x.shape[:-2], gen.pick_between(1, 8), gen.pick_between(1, 8)],
    )
    target = (
        [gen.make_value(np.float32(scales), True)]
        if gen.pick_flag()
        else [empty, gen.make_integers(sizes)]
    )
    gen.add_node(op, [x, empty, *target], **options)


@register_generator("GridSample", (np.float32,), (4, 4, 5))
def add_grid_sample(gen, op, x):
    grid = gen.make_tensor(
        [x.shape[0], *(gen.pick_size() for _ in x.shape[2:]), x.rank - 2], x.dtype
    )
    mode = gen.pick(
        "nearest", *(("linear", "cubic") if gen.opset >= 20 else ("bilinear", "bicubic"))
    )
    border = gen.pick("zeros", "border", "reflection")
    gen.add_node(op, [x, grid], mode=mode, padding_mode=border, align_corners=gen.pick_flag())


@register_generator("RoiAlign MaxRoiPool", (np.float32,), (4,))
def add_roi_pooling(gen, op, x):
    count = gen.pick_size()
    boxes = np.sort(gen.random.uniform(0, 7, (count, 2, 2)), 1).reshape(count, 4).astype(x.dtype)
    images, scale = gen.random.integers(0, max(x.shape[0], 1), count), gen.pick(1.0, 0.5)
    if op == "MaxRoiPool":
        rois = gen.make_value(np.column_stack([images, boxes]).astype(x.dtype))
        gen.add_node(op, [x, rois], pooled_shape=[2, 3], spatial_scale=scale)
    else:
        options = {
            "mode": gen.pick("avg", "max"),
            "sampling_ratio": gen.pick_below(3),
            "output_width": 2,
        }
        if gen.opset >= 16:
            options["coordinate_transformation_mode"] = gen.pick("half_pixel", "output_half_pixel")
        gen.add_node(
            op, [x, gen.make_value(boxes), gen.make_value(images)], spatial_scale=scale, **options
        )


@register_generator("NonMaxSuppression", (np.float32,), (3,))
def add_non_max_suppression(gen, op, x):
    boxes = gen.make_value(gen.random.uniform(0, 2, (x.shape[0], x.shape[2], 4)).astype(x.dtype))
    thresholds = [gen.make_value(np.float32([n]), True) for n in (0.2, -0.5)]
    operands = [
        boxes,
        gen.make_tensor(x.shape, x.dtype),
        gen.make_integers([gen.pick(0, 2, 2**63 - 1)]),
    ]
    gen.add_node(op, operands + thresholds[: gen.pick_below(3)], center_point_box=gen.pick_flag())


@register_generator("RNN GRU LSTM", (np.float32,), (3,))
def add_recurrent(gen, op, x):
    if not x.shape[0]:
        return  # ONNX Runtime leaves the last state unwritten
    direction = gen.pick("forward", "reverse", "bidirectional")
    count, width, (steps, batch, features) = (
        1 + (len(direction) > 7),
        gen.pick_between(1, 4),
        x.shape,
    )
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * width
    weights = [gen.make_tensor([count, gates, n], x.dtype) for n in (features, width)]
    lengths = gen.make_value(gen.random.integers(1, max(steps, 1) + 1, batch).astype(np.int32))
    optional = [
        gen.make_tensor([count, 2 * gates], x.dtype),
        lengths,
        gen.make_tensor([count, batch, width], x.dtype),
    ]
    options = {"direction": direction, "hidden_size": width, "clip": gen.pick_optional(0.8)}
    functions = [
        gen.pick("Sigmoid", "Tanh", "Softsign") for _ in range({"RNN": 1, "GRU": 2}.get(op, 3))
    ]
    options["activations"] = gen.pick_optional(functions * count)
    if op == "LSTM":
        optional += (
            gen.make_tensor([count, batch, width], x.dtype),
            gen.make_tensor([count, 3 * width], x.dtype),
        )
        options["input_forget"] = gen.pick_flag()
    options["linear_before_reset"] = gen.pick_flag() if op == "GRU" else None
    gen.add_node(
        op, [x, *weights, *map(gen.pick_optional, optional)], 2 + (op == "LSTM"), **options
    )


def make_quantization(gen, dtype, shape=()):
    """Returns a scale and a zero point of `dtype`, both of `shape`."""
    scale = gen.random.choice(np.float32([0.0625, 0.011, 0.037]), shape)
    return [
        gen.make_value(np.asarray(scale), True),
        gen.make_value(gen.make_array(shape, dtype), True),
    ]


@register_generator("QuantizeLinear", (np.float32,), (1, 2, 3, 4))
@register_generator("DequantizeLinear", (*BYTES, np.uint16), (1, 2, 3, 4))
def add_quantization(gen, op, x):
    dtype, axis = gen.pick(*BYTES, np.int16) if op[0] == "Q" else x.dtype, gen.pick_axis(x.rank)
    blocked = [-(-n // 2) if index == axis % x.rank else n for index, n in enumerate(x.shape)]
    shape = gen.pick((), *[[x.shape[axis]]] * (gen.opset >= 13), *[blocked] * (gen.opset >= 21))
    options = {"axis": axis if shape else None, "block_size": 2 if shape is blocked else None}
    gen.add_node(op, [x, *make_quantization(gen, dtype, shape)[: gen.pick(1, 2, 2)]], **options)


@register_generator("DynamicQuantizeLinear", (np.float32,), (1, 2, 3))
def add_dynamic_quantization(gen, op, x):
    gen.add_node(op, [x], 3)


@register_generator("MatMulInteger QLinearMatMul", BYTES, (2, 3))
@register_generator("ConvInteger QLinearConv", BYTES, (3, 4))
def add_integer_product(gen, op, x):
    """Weights have 7 bits: ONNX Runtime saturates pairs of products on some processors."""
    if x.shape[-1] == 0:
        return  # ONNX Runtime leaves an empty sum unwritten.
    options, count = choose_window(gen, x) if "Conv" in op else {}, gen.pick_between(1, 4)
    shape = [count, x.shape[1], *options["kernel_shape"]] if options else [x.shape[-1], count]
    weights = gen.make_value(gen.make_array(shape, dtype := gen.pick(x.dtype, np.int8)) // 2)
    x_params, w_params = (
        make_quantization(gen, x.dtype),
        make_quantization(gen, dtype, gen.pick((), (), [count])),
    )
    if "Integer" in op:
        gen.add_node(
            op,
            [x, weights, gen.pick_optional(x_params[1]), gen.pick_optional(w_params[1])],
            **options,
        )
    else:
        bias = gen.pick_optional(gen.make_tensor([count], np.int32)) if options else None
        gen.add_node(
            op,
            [x, *x_params, weights, *w_params, *make_quantization(gen, x.dtype), bias],
            **options,
        )


@register_generator("DFT STFT", (np.float32, np.float64), (2,))
def add_fourier_transform(gen, op, x):
    signal = gen.make_tensor(
        [x.shape[0], gen.pick_between(4, 9), parts := gen.pick_between(1, 2)], x.dtype
    )
    length, half = (
        gen.make_integers(gen.pick_between(2, 4 if op == "STFT" else 11)),
        gen.pick_flag() * (parts == 1),
    )
    if op == "STFT":
        gen.add_node(
            op, [signal, gen.make_constant(gen.pick_between(1, 3)), None, length], onesided=half
        )
    else:
        gen.add_node(
            op,
            [signal, gen.pick_optional(length)],
            onesided=half,
            inverse=gen.pick_flag() * (1 - half),
        )


@register_generator("Attention", (np.float32,), (4,))
def add_attention(gen, op, x):
    (batch, heads, rows, depth), length = x.shape, gen.pick_between(1, 5)
    k, v = (gen.make_tensor([batch, heads, length, n], x.dtype) for n in (depth, 3))
    gen.add_node(
        op,
        [x, k, v, gen.pick_optional(gen.make_tensor([rows, length], x.dtype))],
        is_causal=gen.pick_flag(),
    )


@register_generator("SplitToSequence", NUMBERS, (1, 2, 3))
def add_sequence(gen, op, x):
    axis, name = gen.pick_axis(x.rank), gen.make_name()
    parts = gen.make_constant([cut := gen.pick_below(x.shape[axis] + 1), x.shape[axis] - cut])
    before = helper.make_node(op, [x.name, parts.name], [name], axis=axis)
    if gen.pick_flag():
        gen.add_node(
            "SequenceAt", [name, gen.make_constant(gen.pick(0, -1))], before=before, uses=[x, parts]
        )
    else:
        gen.add_node("ConcatFromSequence", [name], axis=axis, before=before, uses=[x, parts])


def build_subgraph(gen, inputs, nodes, outputs):
    """Each of `nodes` is `(operator, inputs, output, attributes)`. A value is `(name, dtype)`."""
    node_protos = [helper.make_node(op, ins, [out], **options) for op, ins, out, options in nodes]
    declared = (
        [
            helper.make_tensor_value_info(n, get_type_code(t), [] if t in (bool, int) else None)
            for n, t in side
        ]
        for side in (inputs, outputs)
    )
    return helper.make_graph(node_protos, gen.make_name(), *declared)


def choose_body_nodes(gen, x, source, result):
    """Returns two nodes that compute `result` from `source`, with the rank of `x`."""
    middle = gen.make_name()
    first = gen.pick(
        ("Tanh", [source], {}),
        ("Neg", [source], {}),
        ("Transpose", [source], {"perm": list(range(x.rank))}),
    )
    second = gen.pick(
        ("Abs", [middle], {}),
        ("Mul", [middle, source], {}),
        ("Concat", [middle, source], {"axis": 0}),
    )
    return [(first[0], first[1], middle, first[2]), (second[0], second[1], result, second[2])]


@register_generator("If If", (np.float32,), (1, 2, 3))
def add_if(gen, op, x):
    arms = [
        build_subgraph(gen, [], choose_body_nodes(gen, x, x.name, r), [(r, x.dtype)])
        for r in (gen.make_name(), gen.make_name())
    ]
    gen.add_node(
        op, [gen.make_tensor((), np.bool_)], then_branch=arms[0], else_branch=arms[1], uses=[x]
    )


@register_generator("Loop Loop", (np.float32,), (1, 2))
def add_loop(gen, op, x):
    iteration, cond_in, before, cond_out, after, row = (gen.make_name() for _ in range(6))
    stop = gen.make_integers(gen.pick_between(0, 3))
    test = gen.pick(
        ("Identity", [cond_in], cond_out, {}), ("Less", [iteration, stop.name], cond_out, {})
    )
    nodes = [test, *choose_body_nodes(gen, x, before, after), ("ReduceMax", [after], row, {})]
    inputs = [(iteration, int), (cond_in, bool), (before, x.dtype)]
    body = build_subgraph(gen, inputs, nodes, [(cond_out, bool), (after, x.dtype), (row, x.dtype)])
    count = (
        gen.make_integers(gen.pick_between(1, 4))
        if test[0] == "Identity" or gen.pick_flag()
        else None
    )
    gen.add_node(op, [count, gen.make_value(np.array(True)), x], 2, body=body, uses=[stop])


@register_generator("Scan Scan", (np.float32,), (1, 2, 3))
def add_scan(gen, op, x):
    state, item, total, row = (gen.make_name() for _ in range(4))
    axis = gen.pick_axis(x.rank)
    nodes = [("Add", [state, item], total, {}), ("Mul", [total, item], row, {})]
    body = build_subgraph(
        gen, *([(state, x.dtype), (item, x.dtype)], nodes, [(total, x.dtype), (row, x.dtype)])
    )
    start = gen.make_tensor(np.delete(x.shape, axis), x.dtype)
    options = {f"scan_{side}_directions": [gen.pick_flag()] for side in ("input", "output")}
    options |= {"scan_input_axes": [axis], "scan_output_axes": [gen.pick_axis(x.rank)]}
    gen.add_node(op, [start, x], 2, body=body, num_scan_inputs=1, **options)
