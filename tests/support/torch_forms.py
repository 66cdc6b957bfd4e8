"""Generators of PyTorch op calls ("forms"), for `torch_programs`.

A form takes an `OperandGenerator`, `g`, and the previous result, `x`. A form that needs specific
shapes takes only `g`, and must be first in a case. Calls that PyTorch rejects are skipped, so a
form need not avoid them.
"""

import inspect
import operator

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

FLOATS = (torch.float32, torch.float16, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (*FLOATS, *INTEGERS, torch.bool, torch.uint16, torch.uint32, torch.uint64)


def _make_forms(names, make, module=torch):
    """Maps each of `names` to the form that `make` builds from that function of `module`."""
    return {name: make(getattr(module, name)) for name in names.split()}


def _make_unary(op):
    return lambda g, x: op(x)


def _make_binary(op):
    return lambda g, x: op(x, g.make_other(x))


def _make_infix(op):
    return lambda g, x: op(*g.pick(list, reversed)((x, g.pick_operand(x))))


def _make_axis_op(op):
    return lambda g, x: op(x, g.pick_axis(x))


def _make_axis_reduction(op):
    return lambda g, x: op(x, g.pick_axis(x), keepdim=g.pick_flag()) if g.pick(0, 1, 1) else op(x)


def _make_axes_reduction(op):
    return lambda g, x: op(
        x, g.pick(g.pick_axes(x), g.pick_axes(x), g.pick_axis(x), []), keepdim=g.pick_flag()
    )


def _replace_integer_zeros(x):
    return x if x.is_floating_point() else torch.where(x == 0, torch.ones_like(x), x)


def _make_division(op):
    """Avoids a tensor divisor of -1, since dividing the minimum integer by it crashes PyTorch."""

    def apply_form(g, x):
        if g.pick_flag():
            return op(x, g.pick(1, 2, 3, -3, 7, 200, 0.5, -2.5, 0.1, 0.0))
        y = _replace_integer_zeros(g.make_other(x))
        return op(x, y if y.is_floating_point() or not y.dtype.is_signed else y + (y == -1) * 3)

    return apply_form


def _cast(g, x):
    """Clamps floats to the range of an integer target, since the cast is otherwise undefined."""
    dtype = g.pick(*DTYPES)
    if x.is_floating_point() and dtype not in (*FLOATS, torch.bool):
        maximum = torch.iinfo(dtype).max
        x = (
            (x.double() * g.pick(1, 50, maximum / 4))
            .nan_to_num()
            .clamp(torch.iinfo(dtype).min, maximum * 0.99)
        )
    return x.to(dtype)


def _pick_bounds(g, x):
    bound = g.pick(g.pick_scalar, lambda: g.pick_value(x.dtype), lambda: g.make_other(x))
    return g.pick((bound(), bound()), (bound(), None), (None, bound()))


def _pick_slices(g, x):
    bounds = (None, None, 0, 1, 2, -1, -2, 9, -9)
    return tuple(slice(g.pick(*bounds), g.pick(*bounds), g.pick(1, 1, 2, 3)) for _ in x.shape)


def _assign_to_copy(x, index, value):
    x = x.clone()
    x[index] = value(x[index]) if callable(value) else value
    return x


def _make_pad(mode):
    def apply_form(g):
        rank = g.pick_int(1, 3)
        x = g.make_tensor(g.pick_ints(g.pick_int(1, 2), 1, 2) + g.pick_ints(rank, 4, 5))
        value = g.pick(None, g.pick_value(x.dtype), g.pick_scalar()) if mode == "constant" else None
        return F.pad(x, g.pick_ints(2 * rank, g.pick(-1, -2, 0), 2), mode, value)

    return apply_form


def _pick_indices(g, x, unique=False):
    """Returns a subscript of `x` with index tensors on some axes and full slices on the others."""
    chosen, shape = [axis % x.ndim for axis in g.pick_axes(x)], g.pick_shape(0, 2)
    if unique:
        shape = [g.pick_int(1, min(x.shape[axis] for axis in chosen))]
    return tuple(
        g.make_indices(shape, size, True, unique=unique) if axis in chosen else slice(None)
        for axis, size in enumerate(x.shape)
    )


def _apply_index_put(g):
    x = g.make_tensor(g.pick_shape(1))
    return _assign_to_copy(
        x,
        _pick_indices(g, x, unique=True),
        lambda old: g.make_tensor(old.shape[g.pick_int(0, 1) :]),
    )


def _accumulate(g):
    x, shape = g.make_finite(*g.pick_shape(2)), g.pick_shape(0, 2)
    indices = [g.make_indices(shape, size, True) for size in x.shape[: g.pick_int(1, 2)]]
    return x.index_put(indices, g.make_finite(*shape, *x.shape[len(indices) :]), accumulate=True)


def _make_scatter(op, unique=False):
    def apply_form(g):
        x = g.make_tensor(g.pick_shape(1, 3))
        axis, shape = g.pick_axis(x), [g.pick_int(1, size) for size in x.shape]
        index = g.make_indices(shape, x.shape[axis], dtypes=[torch.int64])
        if unique:
            line = [size if dim == axis % x.ndim else 1 for dim, size in enumerate(shape)]
            index = g.make_indices(line, x.shape[axis], dtypes=[torch.int64], unique=True).expand(
                shape
            )
        return op(g, x, axis, index, g.make_tensor([size + g.pick_int(0, 1) for size in shape]))

    return apply_form


def _make_index_op(op):
    def apply_form(g):
        x = g.make_tensor(g.pick_shape(1, 3))
        axis = g.pick_axis(x)
        shape = list(x.shape)
        shape[axis] = g.pick_int(1, x.shape[axis])
        index = g.make_indices([shape[axis]], x.shape[axis], dtypes=[torch.int64], unique=True)
        return op(g, x, axis, index, g.make_tensor(shape))

    return apply_form


def _apply_topk(g, x):
    """Returns gathered values instead of indices, since the order of ties is unspecified."""
    axis = g.pick_axis(x)
    values, indices = x.topk(g.pick_int(0, x.shape[axis] if x.ndim else 1), axis, g.pick_flag())
    return values, x.gather(axis, indices)


def _make_image(g, rank, make=None):
    shape = g.pick_ints(g.pick(2, 2, 1), 1, 2) + g.pick_ints(rank, 3, 8 - rank)
    return g.make_tensor(shape) if make is None else make(*shape)


def _make_pool(name, rank, **options):
    def apply_form(g):
        kernel = g.pick_ints(rank, 1, 3)
        settings = kernel, g.pick_ints(rank, 1, 3), [g.pick_int(0, size // 2) for size in kernel]
        keywords = {key: draw(g, rank) for key, draw in options.items()}
        return getattr(F, f"{name}{rank}d")(
            _make_image(g, rank), *settings, ceil_mode=g.pick_flag(), **keywords
        )

    return apply_form


def _make_adaptive_pool(name, rank, **options):
    op = getattr(F, f"adaptive_{name}_pool{rank}d")
    return lambda g: op(_make_image(g, rank), g.pick_ints(rank, 1, 4), **options)


def _make_convolution(rank, transposed):
    def apply_form(g):
        groups, inputs, outputs = g.pick(1, 1, 2), g.pick_int(1, 2), g.pick_int(1, 3)
        x = g.make_finite(
            *g.pick_ints(g.pick(1, 1, 0), 1, 2), groups * inputs, *g.pick_ints(rank, 4, 8 - rank)
        )
        channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        weight = g.make_finite(*channels, *g.pick_ints(rank, 1, 3))
        bias, stride = (
            g.make_finite(groups * outputs) if g.pick_flag() else None,
            g.pick_ints(rank, 1, 2),
        )
        keywords = dict(
            padding=g.pick_ints(rank, 0, 2), dilation=g.pick_ints(rank, 1, 2), groups=groups
        )
        if transposed:
            keywords["output_padding"] = [g.pick_int(0, step - 1) for step in stride]
        elif g.pick(0, 0, 1):
            stride, keywords["padding"] = 1, "same"
        op = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        return op(x, weight, bias, stride, **keywords)

    return apply_form


def _make_resize(mode, rank):
    def apply_form(g):
        x, keywords = g.make_finite(1, 2, *g.pick_ints(rank, 2, 5)), {}
        if "linear" in mode or "cubic" in mode:
            keywords["align_corners"] = g.pick_flag()
        if g.pick_flag():
            return F.interpolate(x, g.pick_ints(rank, 1, 10), mode=mode, **keywords)
        return F.interpolate(x, scale_factor=g.pick(2, 2, 3, 0.5, 1.5, 2.3), mode=mode, **keywords)

    return apply_form


def _apply_matmul(g):
    rows, depth, columns = (
        g.pick([], [1], [3], [2, 3], [2, 1, 3]),
        g.pick(1, 4, 19),
        g.pick_int(1, 3),
    )
    right = g.pick([depth], [depth, columns], [2, depth, columns])
    return g.make_finite(*rows, depth) @ g.make_finite(*right)


def _apply_attention(g):
    heads, keys = g.pick([2], [1, 2], [2, 2]), g.pick_int(2, 5)
    mask = g.pick(
        lambda: None, lambda: g.make_mask([*heads, 3, keys]), lambda: g.make_finite(*heads, 3, keys)
    )()
    operands = (
        g.make_finite(*heads, 3, 4),
        g.make_finite(*heads, keys, 4),
        g.make_finite(*heads, keys, g.pick(4, 2)),
    )
    causal = mask is None and g.pick_flag()
    return F.scaled_dot_product_attention(*operands, mask, 0, causal, scale=g.pick(None, 0.3))


def _make_recurrent(op, gates):
    def apply_form(g):
        weights = [g.make_finite(3 * gates, size) * 0.3 for size in (2, 3)]
        state = (
            [g.make_finite(1, 2, 3), g.make_finite(1, 2, 3)]
            if gates == 4
            else g.make_finite(1, 2, 3)
        )
        return op(
            g.make_finite(2, 2, 2), state, weights, False, 1, 0.0, False, False, g.pick_flag()
        )

    return apply_form


def _quantize(g):
    ops, dtype = torch.ops.quantized_decomposed, g.pick(torch.uint8, torch.int8)
    limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    if g.pick_flag():
        settings = 0.03, g.pick_int(0, 127), *limits
        quantized = ops.quantize_per_tensor(g.make_finite(2, 9), *settings)
        return quantized, ops.dequantize_per_tensor(quantized, *settings)
    settings = g.make_finite(3).float().abs() / 9 + 0.01, g.make_indices([3], 127), 1, *limits
    quantized = ops.quantize_per_channel(g.make_finite(2, 3, 4), *settings)
    return quantized, ops.dequantize_per_channel(quantized, *settings)


def _create_filled(g):
    dtype, shape = g.dtype, g.pick_shape()
    return torch.full(shape, g.pick_value(dtype), dtype=dtype), torch.ones(shape, dtype=dtype)


def _compute_on_constants(g):
    """Applies ops to constants, which torch-mlir folds itself."""
    a, b = (torch.full(g.pick([], [2]), g.pick_value(g.dtype), dtype=g.dtype) for _ in "ab")
    return a + b, a * b, a > b, a == b, a.double(), torch.where(a != 0, a, b)


_DATA_MOVEMENT = {
    "cast": _cast,
    "view_dtype": lambda g, x: x.view(
        g.pick(*(d for d in DTYPES[3:] if d.itemsize == x.itemsize and d != torch.bool))
    ),
    "full": _create_filled,
    "constants": _compute_on_constants,
    "full_like": lambda g, x: torch.full_like(x, g.pick_value(x.dtype)),
    "literal": lambda g, x: x * torch.tensor(g.pick_value(x.dtype), dtype=x.dtype),
    "arange": lambda g: torch.arange(
        *g.pick([7], [120, 127, 2], [9, 1, -3], [0.5, 2, 0.25]), dtype=g.dtype
    ),
    "eye": lambda g: torch.eye(g.pick_int(1, 3), g.pick_int(1, 4), dtype=g.dtype),
    "empty": lambda g, x: (x[..., :0] + x[..., :0], x[..., :0].sum(-1), torch.cat([x[:0], x])),
    "reshape": lambda g, x: x.reshape(g.pick([-1], [1, -1], [-1, *x.shape[-1:]], [*x.shape[::-1]])),
    "permute": lambda g, x: x.permute(g.pick_permutation(x.ndim)),
    "transpose": lambda g, x: x.transpose(g.pick_axis(x), g.pick_axis(x)).flatten(),
    "squeeze": lambda g, x: x.squeeze(g.pick_axes(x)) if g.pick_flag() else x.squeeze(),
    "expand": lambda g, x: x.unsqueeze(-1).expand(2, *[-1] * x.ndim, g.pick_int(1, 3)),
    "repeat": lambda g, x: x.repeat(g.pick_ints(x.ndim + g.pick_int(0, 1), 1, 2)),
    "repeat_interleave": lambda g, x: x.repeat_interleave(2, g.pick_axis(x)),
    "slice": lambda g, x: x[_pick_slices(g, x)],
    "select": lambda g, x: x.select(g.pick_axis(x), g.pick_int(-2, 1)),
    "narrow": lambda g, x: x.narrow(g.pick_axis(x), g.pick_int(-2, 1), 1),
    "split": lambda g, x: x.split(g.pick_int(2, 3), g.pick_axis(x)),
    "chunk": lambda g, x: x.chunk(g.pick_int(1, 3), g.pick_axis(x)),
    "cat": lambda g, x: torch.cat(
        [x, g.make_tensor(x.shape, g.pick(x.dtype, g.pick(*DTYPES)))], g.pick_axis(x)
    ),
    "stack": lambda g, x: torch.stack([x, g.make_tensor(x.shape, x.dtype)], g.pick_axis(x)),
    "flip": lambda g, x: x.flip(g.pick_axes(x)),
    "roll": lambda g, x: (
        x.roll(g.pick_ints(len(axes := g.pick_axes(x)), -7, 7), axes)
        if g.pick_flag()
        else x.roll(g.pick_int(-7, 7))
    ),
    "rot90": lambda g, x: x.rot90(g.pick_int(-1, 3)),
    "unfold": lambda g, x: x.unfold(g.pick_axis(x), g.pick_int(1, 2), g.pick_int(1, 3)),
    # The copy is for later forms: a scatter into overlapping elements is undefined.
    "as_strided": lambda g: (
        g.make_tensor([4, 5])
        .as_strided([2, 3], g.pick_ints(2, 1, 4), g.pick_int(0, 3))
        .contiguous()
    ),
    "diagonal": lambda g, x: x.diagonal(g.pick_int(-2, 2), *g.pick_permutation(x.ndim)[:2]),
    "diagonal_scatter": lambda g, x: x.diagonal_scatter(
        g.make_tensor(x.diagonal(k := g.pick_int(-1, 2)).shape, x.dtype), k
    ),
    "diag_embed": lambda g, x: x.diag_embed(g.pick_int(-1, 1)),
    **_make_forms("tril triu", lambda op: lambda g, x: op(x, g.pick_int(-2, 2))),
    "pixel_shuffle": lambda g: F.pixel_shuffle(g.make_tensor([1, 8, 2, 3]), 2),
    "pixel_unshuffle": lambda g: F.pixel_unshuffle(g.make_tensor([2, 4, 6]), 2),
    "im2col": lambda g: F.unfold(
        g.make_tensor([1, 2, 5, 4]), 2, g.pick_int(1, 2), g.pick_int(0, 1), g.pick_int(1, 2)
    ),
    **{f"pad_{mode}": _make_pad(mode) for mode in ("constant", "reflect", "replicate", "circular")},
    "assign_slice": lambda g, x: _assign_to_copy(
        x, _pick_slices(g, x), lambda old: g.make_tensor(old.shape[1:], x.dtype)
    ),
    "assign_row": lambda g, x: _assign_to_copy(x, g.pick_int(-2, 1), g.pick_value(x.dtype)),
    "assign_mask": lambda g, x: _assign_to_copy(
        x, g.make_mask(x.shape[: g.pick_int(1, 4)]), g.pick_value(x.dtype)
    ),
    "index": lambda g, x: x[_pick_indices(g, x)],
    "index_put": _apply_index_put,
    "index_select": lambda g, x: x.index_select(
        at := g.pick_axis(x), g.make_indices(g.pick_shape(0, 1), x.shape[at])
    ),
    "take": lambda g, x: x.take(g.make_indices(g.pick_shape(), x.numel(), True, [torch.int64])),
    "gather": _make_scatter(lambda g, x, axis, index, source: x.gather(axis, index)),
    "scatter": _make_scatter(
        lambda g, x, axis, index, source: x.scatter(axis, index, source), True
    ),
    "scatter_value": _make_scatter(
        lambda g, x, axis, index, _: x.scatter(axis, index, g.pick_value(x.dtype))
    ),
    "index_copy": _make_index_op(
        lambda g, x, axis, index, source: x.index_copy(axis, index, source)
    ),
    "index_fill": _make_index_op(
        lambda g, x, axis, index, _: x.index_fill(axis, index, g.pick_value(x.dtype))
    ),
    "embedding": lambda g: F.embedding(
        g.make_indices(g.pick_shape(0, 2), 5), g.make_tensor([5, 3])
    ),
    "table": lambda g: g.make_tensor([256])[
        g.make_tensor(None, torch.uint8).to(g.pick(torch.int32, torch.int64))
    ],
    "one_hot": lambda g: F.one_hot(
        g.make_indices(g.pick_shape(0, 2), 4, dtypes=[torch.int64]), 4
    ).to(g.dtype),
    "where": lambda g, x: torch.where(
        g.make_mask(x.shape), *g.pick(list, reversed)((x, g.pick_operand(x)))
    ),
    "masked_fill": lambda g, x: x.masked_fill(g.make_mask(x.shape[1:]), g.pick_value(x.dtype)),
    "masked_scatter": lambda g, x: x.masked_scatter(
        g.make_mask(x.shape), g.make_tensor([x.numel()], x.dtype)
    ),
    "masked_select": lambda g: (x := g.make_tensor(g.pick_shape(1, 2)))[g.make_mask(x.shape)],
    "bincount": lambda g: g.make_indices([9], 5).to(g.dtype).bincount(minlength=g.pick(0, 7)),
    "copies": lambda g, x: (
        torch.select_copy(x, 0, -1),
        torch.slice_copy(x, 0, 0, 1),
        *torch.split_copy(x, 2),
        torch.view_copy(x, [-1]),
    ),
    "item": lambda g, x: x + g.make_tensor([], x.dtype).item(),
    "triangle_indices": lambda g: g.pick(torch.tril_indices, torch.triu_indices)(
        3, 4, g.pick_int(-1, 1), dtype=g.dtype
    ),
    "nonzero": lambda g: g.make_tensor(g.pick_shape(1, 3)).nonzero(),
}

_EXACT = {
    **_make_forms(
        "add sub mul lt le gt ge eq ne and_ or_ xor lshift rshift", _make_infix, operator
    ),
    **_make_forms("floor_divide remainder fmod", _make_division),
    "div_trunc": _make_division(lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    "div_floor": _make_division(lambda a, b: torch.div(a, b, rounding_mode="floor")),
    **_make_forms(
        "neg abs sign sgn floor ceil round trunc frac square relu bitwise_not", _make_unary
    ),
    **_make_forms("isnan isinf isfinite isposinf isneginf logical_not nan_to_num", _make_unary),
    **_make_forms(
        "maximum minimum fmax fmin logical_and logical_or logical_xor heaviside", _make_binary
    ),
    **_make_forms("relu6 hardshrink", _make_unary, F),
    "with_itself": lambda g, x: (x == x, x != x, x <= x, x >= x, x < x, x - x, x * 0, x + 0, x * 1),
    "signbit": lambda g, x: x.nan_to_num().signbit(),
    "copysign": lambda g, x: x.copysign(g.make_other(x).nan_to_num()),
    "clamp": lambda g, x: x.clamp(*_pick_bounds(g, x)),
    **_make_forms("clamp_min clamp_max", lambda op: lambda g, x: op(x, g.pick_operand(x))),
    "hardtanh": lambda g, x: F.hardtanh(x, g.pick(-1.0, 0, 2), g.pick(2.5, 6, 100)),
    "threshold": lambda g, x: F.threshold(x, g.pick(0, 2, 100), g.pick(0, 7)),
    **_make_forms("max min argmax argmin any all", _make_axis_reduction),
    **_make_forms("amax amin", _make_axes_reduction),
    "any_axes": _make_axes_reduction(torch.any),
    "aminmax": lambda g, x: torch.aminmax(x, dim=g.pick_axis(x)),
    "count_nonzero": _make_axis_op(torch.count_nonzero),
    "sort": lambda g, x: x.sort(dim=g.pick_axis(x), descending=g.pick_flag(), stable=True),
    "sorted": lambda g, x: x.sort(g.pick_axis(x), g.pick_flag()).values,
    "topk": _apply_topk,
    "kthvalue": lambda g, x: x.kthvalue(g.pick_int(1, 2), g.pick_axis(x), g.pick_flag()).values,
    "bucketize": lambda g, x: torch.bucketize(
        x, g.make_finite(4).sort().values, right=g.pick_flag()
    ),
    "isin": lambda g, x: torch.isin(x, g.make_tensor([3], x.dtype)),
    **{
        f"max_pool{rank}d{'_indices' * indices}": _make_pool(
            "max_pool",
            rank,
            dilation=lambda g, rank: g.pick_ints(rank, 1, 2),
            return_indices=lambda g, rank, indices=indices: indices,
        )
        for rank in (1, 2, 3)
        for indices in (False, True)
    },
    **{
        f"adaptive_max{rank}d": _make_adaptive_pool("max", rank, return_indices=True)
        for rank in (1, 2, 3)
    },
    **{f"nearest{rank}d": _make_resize("nearest", rank) for rank in (1, 2, 3)},
    "nearest_exact": _make_resize("nearest-exact", 2),
}

_FUNCTIONS = {
    **_make_forms(
        "sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sigmoid erf erfinv", _make_unary
    ),
    **_make_forms(
        "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh logit sinc deg2rad",
        _make_unary,
    ),
    **_make_forms(
        "silu mish selu celu softplus softsign hardswish hardsigmoid logsigmoid", _make_unary, F
    ),
    **_make_forms("tanhshrink softshrink", _make_unary, F),
    **_make_forms("atan2 hypot logaddexp logaddexp2 xlogy", _make_binary),
    "truediv": _make_infix(operator.truediv),
    "pow": _make_infix(operator.pow),
    "pow_constant": lambda g, x: x ** g.pick(0, 1, 2, 3, 5, -1, -2, 0.5, -0.5, 2.0, 1.5),
    "ldexp": lambda g, x: torch.ldexp(x, g.make_indices(x.shape, 5, True)),
    "add_alpha": lambda g, x: g.pick(torch.add, torch.sub, torch.rsub)(
        x, g.make_other(x), alpha=g.pick(2, -1, 0.5)
    ),
    "round_decimals": lambda g, x: x.round(decimals=g.pick_int(-1, 2)),
    "isclose": lambda g, x: x.isclose(g.make_tensor(x.shape, x.dtype), 0.3, 0.7, g.pick_flag()),
    "gelu": lambda g, x: F.gelu(x.clamp(max=1e4), approximate=g.pick("none", "tanh")),
    "elu": lambda g, x: F.elu(x, g.pick(1.0, 0.3)),
    "leaky_relu": lambda g, x: F.leaky_relu(x, g.pick(0.01, 2.0, -0.5)),
    "prelu": lambda g, x: F.prelu(x, g.make_tensor([1], x.dtype)),
    "quantize": _quantize,
    "fake_quantize_channels": lambda g: torch.fake_quantize_per_channel_affine(
        g.make_finite(2, 3),
        g.make_finite(3).abs() + 0.1,
        g.make_indices([3], 9, dtypes=[torch.int32]),
        1,
        0,
        15,
    ),
    "fake_quantize": lambda g, x: torch.fake_quantize_per_tensor_affine(
        x.nan_to_num(0, 9, -9), 0.25, g.pick_int(0, 9), 0, 255
    ),
}

_SUMS = {
    **_make_forms("sum mean nansum logsumexp", _make_axes_reduction),
    **_make_forms("cumsum cumprod softmax log_softmax logcumsumexp", _make_axis_op),
    "prod": _make_axis_reduction(torch.prod),
    "sum_as": lambda g, x: x.sum(
        g.pick_axis(x), dtype=g.pick(*FLOATS) if x.is_floating_point() else g.pick(*DTYPES[3:])
    ),
    **_make_forms(
        "var std",
        lambda op: (
            lambda g, x: op(x, g.pick_axes(x), correction=g.pick_int(0, 2), keepdim=g.pick_flag())
        ),
    ),
    "var_mean": lambda g: torch.var_mean(
        x := g.make_finite(*g.pick_shape(1)), g.pick_axes(x), correction=g.pick_int(0, 1)
    ),
    "norm": lambda g, x: torch.linalg.vector_norm(
        x, g.pick(0, 1, 2, 3, -1, float("inf"), -float("inf")), g.pick_axes(x)
    ),
    "normalize": lambda g, x: F.normalize(x, dim=g.pick_axis(x)),
    "diff": lambda g, x: x.diff(dim=g.pick_axis(x)),
    "trace": lambda g: g.make_tensor([3, 4]).trace(),
    "lerp": lambda g: torch.lerp(g.make_finite(5), g.make_finite(5), g.pick(0.3, g.make_finite(5))),
    **_make_forms(
        "addcmul addcdiv",
        lambda op: lambda g: op(g.make_finite(5), g.make_finite(2, 5), g.make_finite(5), value=2),
    ),
    "glu": lambda g: F.glu(g.make_tensor([3, 4])),
    "linspace": lambda g: torch.linspace(
        g.pick_int(0, 3), g.pick_int(4, 99), g.pick(1, 2, 5), dtype=g.dtype
    ),
    "matmul": _apply_matmul,
    "linear": lambda g: F.linear(
        g.make_finite(*g.pick_shape(0, 2), 5),
        g.make_finite(3, 5),
        g.make_finite(3) if g.pick_flag() else None,
    ),
    "addmm": lambda g: torch.addmm(
        g.make_finite(3),
        g.make_finite(2, 4),
        g.make_finite(4, 3),
        beta=g.pick_int(0, 2),
        alpha=g.pick_int(1, 2),
    ),
    **_make_forms(
        "addbmm baddbmm",
        lambda op: (
            lambda g: op(g.make_finite(3), g.make_finite(2, 2, 4), g.make_finite(2, 4, 3), beta=2)
        ),
    ),
    "einsum": lambda g: torch.einsum(
        g.pick("ij,jk->ki", "ij,ij->i", "ii,jk->jk"), g.make_finite(3, 3), g.make_finite(3, 3)
    ),
    "bilinear": lambda g: F.bilinear(
        g.make_finite(2, 3), g.make_finite(2, 4), g.make_finite(2, 3, 4), g.make_finite(2)
    ),
    "cross": lambda g: torch.linalg.cross(g.make_finite(2, 3), g.make_finite(2, 3)),
    "cosine_similarity": lambda g: F.cosine_similarity(g.make_finite(2, 5), g.make_finite(2, 5)),
    "attention": _apply_attention,
    "lstm": _make_recurrent(torch.lstm, 4),
    "gru": _make_recurrent(torch.gru, 3),
    "layer_norm": lambda g: F.layer_norm(
        g.make_tensor([3, 2, 5]),
        shape := g.pick([5], [2, 5]),
        g.make_finite(*shape),
        g.make_finite(*shape),
    ),
    "rms_norm": lambda g: F.rms_norm(
        g.make_tensor([3, 5]), [5], g.make_finite(5), g.pick(None, 0.1)
    ),
    "group_norm": lambda g: F.group_norm(
        g.make_finite(2, 4, *g.pick_ints(g.pick_int(1, 2), 3, 4)),
        g.pick(1, 2, 4),
        *g.pick([], [g.make_finite(4), g.make_finite(4)]),
    ),
    "instance_norm": lambda g: F.instance_norm(
        g.make_finite(2, 3, 5), weight=g.make_finite(3), bias=g.make_finite(3)
    ),
    "batch_norm": lambda g: F.batch_norm(
        g.make_tensor([2, 3, 4]),
        g.make_finite(3),
        g.make_finite(3).abs() + 1,
        g.make_finite(3),
        g.make_finite(3),
    ),
    "cross_entropy": lambda g: F.cross_entropy(
        g.make_finite(4, 3),
        g.make_indices([4], 3, dtypes=[torch.int64]),
        reduction=g.pick("none", "mean"),
    ),
    "embedding_bag": lambda g: F.embedding_bag(
        g.make_indices([3, 2], 5), g.make_finite(5, 3), mode=g.pick("sum", "mean", "max")
    ),
    "index_accumulate": _accumulate,
    "index_add": _make_index_op(lambda g, x, axis, index, source: x.index_add(axis, index, source)),
    "scatter_add": _make_scatter(lambda g, x, *operands: x.scatter_add(*operands)),
    "scatter_reduce": _make_scatter(
        lambda g, x, *operands: x.scatter_reduce(
            *operands, g.pick("sum", "prod", "mean", "amax", "amin"), include_self=g.pick_flag()
        )
    ),
    "conv_tbc": lambda g: torch.conv_tbc(
        g.make_finite(5, 2, 3), g.make_finite(2, 3, 2), g.make_finite(2), g.pick_int(0, 1)
    ),
    "col2im": lambda g: F.fold(g.make_finite(1, 8, 6), [3, 4], 2),
    **{
        f"conv{rank}d{'_transposed' * t}": _make_convolution(rank, t)
        for rank in (1, 2, 3)
        for t in (False, True)
    },
    "avg_pool1d": _make_pool("avg_pool", 1, count_include_pad=lambda g, rank: g.pick_flag()),
    **{
        f"avg_pool{rank}d": _make_pool(
            "avg_pool",
            rank,
            count_include_pad=lambda g, rank: g.pick_flag(),
            divisor_override=lambda g, rank: g.pick(None, None, 3),
        )
        for rank in (2, 3)
    },
    **{f"adaptive_avg{rank}d": _make_adaptive_pool("avg", rank) for rank in (1, 2, 3)},
    **{
        f"resize_{mode}": _make_resize(mode, rank)
        for mode, rank in {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.items()
    },
    "grid_sample": lambda g: F.grid_sample(
        g.make_finite(1, 2, 3, 4),
        g.make_finite(1, 2, 3, 2) * 0.77,
        g.pick("bilinear", "nearest", "bicubic"),
        g.pick("zeros", "border", "reflection"),
        g.pick_flag(),
    ),
}

FORMS = _DATA_MOVEMENT | _EXACT | _FUNCTIONS | _SUMS
INITIAL_FORMS = {
    name for name, form in FORMS.items() if len(inspect.signature(form).parameters) == 1
}
ROUNDING = dict.fromkeys(_FUNCTIONS, False) | dict.fromkeys(_SUMS, True)
"""Maps each form with rounding error to whether it can cancel large terms."""
