"""The primitive ops that are passed to torch-mlir, and helpers that record them.

`emit_primitive` converts unsigned and boolean operands to signed ones. The conversion depends only
on the op's kind, so rules need not handle signedness.
"""

# pyright: reportMissingImports=false

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known
from torch.utils import _pytree as pytree

from memplan.frontend.aten.recorder import SIGNED, Unsupported, collect_tensors, get_recorder

aten, prims = torch.ops.aten, torch.ops.prims

_WIDER = {
    torch.bool: torch.int8,
    torch.uint8: torch.int16,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
}
_HALVES = torch.float16, torch.bfloat16
DTYPES = {torch.bool, *_HALVES, torch.float32, torch.float64, *SIGNED, *SIGNED.values()}


class _Kind(Enum):
    """How a primitive interprets its operands, which decides how they become signed."""

    BITS = auto()
    """Moves or combines bits, whatever they mean."""
    MODULAR = auto()
    """Wraps around, so signed operands give the same bits."""
    ORDER = auto()
    """Only compares. Flipping the top bit maps the unsigned order to the signed one."""
    VALUE = auto()
    """Needs a signed type that holds every value."""
    FLOAT = auto()


def _map_ops_to_kind(kind: _Kind, names: str) -> dict[Any, _Kind]:
    parts = (name.partition(".") for name in names.split())
    return {getattr(getattr(aten, op), overload or "default"): kind for op, _, overload in parts}


PRIMITIVES = {
    **_map_ops_to_kind(
        _Kind.BITS, "view permute expand squeeze.dim unsqueeze slice.Tensor cat flip repeat"
    ),
    **_map_ops_to_kind(
        _Kind.BITS, "constant_pad_nd slice_scatter select.int where.self full eq.Tensor"
    ),
    **_map_ops_to_kind(
        _Kind.BITS, "ne.Tensor bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor any.dim"
    ),
    **_map_ops_to_kind(
        _Kind.BITS, "index.Tensor index_select gather embedding index_put scatter.src nonzero"
    ),
    **_map_ops_to_kind(_Kind.BITS, "upsample_nearest2d.vec bincount"),
    **_map_ops_to_kind(
        _Kind.MODULAR, "add.Tensor sub.Tensor mul.Tensor bitwise_left_shift.Tensor mm bmm"
    ),
    **_map_ops_to_kind(
        _Kind.MODULAR, "convolution sum.dim_IntList prod.dim_int cumsum cumprod _int_mm"
    ),
    **_map_ops_to_kind(
        _Kind.ORDER, "lt.Tensor le.Tensor gt.Tensor ge.Tensor max.dim min.dim sort max_pool2d"
    ),
    **_map_ops_to_kind(_Kind.ORDER, "max_pool3d"),
    **_map_ops_to_kind(_Kind.VALUE, "div.Tensor_mode bitwise_right_shift.Tensor arange.start_step"),
    **_map_ops_to_kind(_Kind.VALUE, "scatter_reduce.two"),
    **_map_ops_to_kind(
        _Kind.FLOAT, "div.Tensor remainder.Tensor pow.Tensor_Tensor pow.Tensor_Scalar neg abs"
    ),
    **_map_ops_to_kind(
        _Kind.FLOAT, "floor ceil round sqrt rsqrt exp expm1 log log2 log10 log1p erf sigmoid"
    ),
    **_map_ops_to_kind(
        _Kind.FLOAT, "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh gelu"
    ),
    **_map_ops_to_kind(
        _Kind.FLOAT, "relu mean.dim var.correction var_mean.correction _softmax avg_pool2d"
    ),
    **_map_ops_to_kind(
        _Kind.FLOAT, "avg_pool3d erfinv native_group_norm scaled_dot_product_attention"
    ),
}


def emit_primitive(op: Any, *operands: Any) -> Any:
    """Records `op`. Its data operands have one dtype; any others are masks or int64 indices."""
    kind, data = (
        PRIMITIVES[op],
        collect_tensors(operands[1:] if op is aten.where.self else operands),
    )
    dtype = data[0].dtype if data else torch.int64

    def emit_converted(convert: Any, convert_back: Any) -> Any:
        inner = pytree.tree_map_only(
            Tensor, lambda t: convert(t) if t.dtype == dtype else t, operands
        )
        converted_dtype, results = convert(data[0]).dtype, emit_primitive(op, *inner)
        return pytree.tree_map_only(
            Tensor, lambda t: convert_back(t) if t.dtype == converted_dtype else t, results
        )

    if kind is _Kind.FLOAT and not dtype.is_floating_point:
        raise Unsupported(f"{op} is not supported on {dtype}")
    if dtype not in SIGNED and (dtype != torch.bool or kind is _Kind.BITS):
        return get_recorder().record(op, operands)
    if dtype == torch.bool or kind is _Kind.VALUE:
        if dtype not in _WIDER:
            raise Unsupported(f"{op} is not supported on {dtype}")
        wider = torch.int64 if dtype == torch.bool and kind is _Kind.MODULAR else _WIDER[dtype]
        return emit_converted(lambda t: cast(t, wider), lambda t: cast(t, dtype))
    if kind is not _Kind.ORDER:
        return emit_converted(as_signed, lambda t: reinterpret(t, dtype))
    top = torch.iinfo(to_signed_dtype(dtype)).min
    results = emit_primitive(
        op, *(as_signed(t) ^ top if isinstance(t, Tensor) else t for t in operands)
    )
    values, *indices = collect_tensors(results)
    values = values if values.dtype == torch.bool else reinterpret(values ^ top, dtype)
    return (values, *indices) if indices else values


def to_signed_dtype(dtype: torch.dtype) -> torch.dtype:
    return SIGNED.get(dtype, dtype)


def reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    return get_recorder().create_alias(x, dtype)


def as_signed(x: Tensor) -> Tensor:
    return reinterpret(x, to_signed_dtype(x.dtype))


def is_empty(x: Tensor) -> bool:
    return any(known(size == 0) for size in x.shape)


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch does a computation of several steps."""
    return torch.float32 if dtype in _HALVES else dtype


def get_contraction_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type for a sum of products. torch-mlir takes 8 bits to mean quantised operands."""
    return torch.int32 if dtype.itemsize == 1 else dtype


def convert_scalar(value: Any, dtype: torch.dtype) -> Any:
    """A Python number converted to `dtype`, with the bits of an integer read as signed."""
    if not isinstance(value, bool | int | float):
        return value
    if dtype.is_floating_point:
        return float(value)
    if dtype == torch.bool:
        return int(bool(value))
    half = 1 << (8 * dtype.itemsize - 1)
    return (int(value) + half) % (2 * half) - half


def create_full(shape: Sequence[Any], value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return cast(value, dtype).expand(shape)
    if not isinstance(value, bool | int | float):
        kind = torch.float64 if isinstance(value, torch.SymFloat) else torch.int64
        return cast(emit_primitive(aten.full.default, list(shape), value, kind), dtype)
    filled = emit_primitive(
        aten.full.default, list(shape), convert_scalar(value, dtype), to_signed_dtype(dtype)
    )
    return reinterpret(filled, dtype)


def cast(x: Any, dtype: torch.dtype) -> Tensor:
    """A tensor or a Python number as a tensor of `dtype`."""
    if not isinstance(x, Tensor):
        return create_full([], x, dtype)
    if x.dtype == dtype:
        return x
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    if dtype == torch.bool:
        return x != 0
    if x.dtype in _HALVES and dtype in _HALVES:
        return cast(cast(x, torch.float32), dtype)
    if x.dtype in SIGNED:
        return _from_unsigned(x, dtype)
    if x.is_floating_point() and not dtype.is_floating_point:
        if dtype == torch.uint64:
            x, top = cast(x, get_compute_dtype(x.dtype)), torch.iinfo(torch.int64).min
            bits = torch.where(x >= 2.0**63, (x - 2.0**63).long() ^ top, x.long())
            return reinterpret(bits, dtype)
        # As on PyTorch's CPUs, a number beyond a narrow type wraps.
        integer_dtype = torch.int64 if dtype in (torch.uint32, torch.int64) else torch.int32
        return cast(_convert(x, integer_dtype), dtype)
    return reinterpret(_convert(x, to_signed_dtype(dtype)), dtype)


def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    convert = prims.convert_element_type.default
    return x if x.dtype == dtype else get_recorder().record(convert, [x, dtype])


def _from_unsigned(x: Tensor, dtype: torch.dtype) -> Tensor:
    bits = as_signed(x)
    if not dtype.is_floating_point:
        extended = cast(bits, dtype)
        return extended & torch.iinfo(x.dtype).max if dtype.itemsize > x.itemsize else extended
    if x.dtype != torch.uint64:
        return cast(cast(x, torch.int64 if x.dtype == torch.uint32 else torch.int32), dtype)
    # Halving keeps the lowest bit as a sticky bit, so that the result rounds correctly.
    half = ((bits >> 1) & torch.iinfo(torch.int64).max) | (bits & 1)
    return torch.where(bits < 0, cast(half, dtype) * 2, cast(bits, dtype))
