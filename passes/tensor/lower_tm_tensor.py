"""Lowering of torch-mlir's `tm_tensor` ops and `linalg.softmax` to loops and generic ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, override

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith, math, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, FloatAttr, IndexType, ModuleOp, TensorType, i1, i64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from memplan.dialects import tm_tensor
from memplan.dialects.arrays import to_dtype
from memplan.dialects.locations import create_error_at
from memplan.dialects.standard.linalg import SoftmaxOp
from memplan.dialects.standard.linalg_named import create_fill
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_element_type, get_shape
from memplan.passes.builder import IRBuilder
from memplan.passes.shaped_ops import Extent, create_slice_op, to_static_shape


@dataclass(frozen=True)
class LowerTmTensor(ModulePass):
    """Lowers scan, scatter, sort, attention and softmax to `scf` and `linalg` ops."""

    name = "lower-tm-tensor"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(nested_op.name in _LOWERINGS for nested_op in walk_ops(op)):
            walker = PatternRewriteWalker(
                LowerCompositeOp(), walk_regions_first=True, apply_recursively=False
            )
            walker.rewrite_module(op)


class LowerCompositeOp(RewritePattern):
    """Replaces one `tm_tensor` op or `linalg.softmax` with its lowering."""

    @override
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if lower := _LOWERINGS.get(op.name):
            rewriter.replace(op, (), lower(IRBuilder.before(op), op))


def _replace_item(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def _emit_shape(builder: IRBuilder, value: SSAValue) -> list[int | SSAValue]:
    """Returns the shape of `value`, emitting a `tensor.dim` for each dynamic axis."""
    return [
        builder.insert_value(tensor.DimOp(value, builder.materialize_index(axis)))
        if size == DYNAMIC_INDEX
        else size
        for axis, size in enumerate(get_shape(value))
    ]


def _emit_float_constant(builder: IRBuilder, value: float, scalar_type: Any) -> SSAValue:
    return builder.insert_value(arith.ConstantOp(FloatAttr(value, scalar_type)))


def _emit_filled_tensor(builder: IRBuilder, shape: Sequence[Extent], value: SSAValue) -> SSAValue:
    return builder.insert_value(create_fill(value, [builder.create_empty(shape, value.type)]))


def _emit_extract(builder: IRBuilder, source: SSAValue, indices: Sequence[SSAValue]) -> SSAValue:
    return builder.insert_value(tensor.ExtractOp(source, indices, get_element_type(source)))


def _emit_loop_nest(
    builder: IRBuilder,
    trip_counts: Sequence[Extent],
    carried: Sequence[SSAValue],
    body: Callable[..., Sequence[SSAValue]],
    outer_indices: Sequence[SSAValue] = (),
) -> Sequence[SSAValue]:
    """Emits one loop per entry of `trip_counts` around `body(indices, *carried)`."""
    if not trip_counts:
        return body(outer_indices, *carried)
    return builder.create_loop(
        trip_counts[0],
        carried,
        lambda index, *values: _emit_loop_nest(
            builder, trip_counts[1:], values, body, [*outer_indices, index]
        ),
    )


def _lower_scan(builder: IRBuilder, op: tm_tensor.ScanOp) -> Sequence[SSAValue]:
    """Emits a loop along the scanned axis that processes one slice per iteration."""
    (source,), axis, inclusive = op.inputs, op.dimension.value.data, op.inclusive.value.data
    shape = _emit_shape(builder, source)
    zeros, sizes, ones = [0] * len(shape), _replace_item(shape, axis, 1), [1] * len(shape)
    slice_type = TensorType(
        get_element_type(source), to_static_shape(shape[:axis] + shape[axis + 1 :])
    )
    loops = range(len(shape) - 1)

    def emit_iteration(index: SSAValue, output: SSAValue, accumulator: SSAValue) -> list[SSAValue]:
        is_first = builder.insert_value(arith.CmpiOp(index, builder.materialize_index(0), "eq"))
        read_index = index
        if not inclusive:
            read_index = builder.insert_value(
                arith.MaxSIOp(
                    builder.insert_value(arith.SubiOp(index, builder.materialize_index(1))),
                    builder.materialize_index(0),
                )
            )
        offsets = _replace_item(zeros, axis, read_index)
        terms = builder.insert_value(
            tensor.ExtractSliceOp(source, offsets, sizes, ones, slice_type)
        )

        def combine(term: SSAValue, previous: SSAValue) -> SSAValue:
            combined = builder.inline(op.body.block, previous, term)
            return builder.insert_value(
                arith.SelectOp(is_first, term if inclusive else previous, combined)
            )

        accumulator = builder.create_generic([(terms, loops)], (accumulator, loops), combine)
        output_slice = builder.cast(accumulator, slice_type)
        lists = [_replace_item(zeros, axis, index), sizes, ones]
        return [
            builder.insert_value(
                create_slice_op(tensor.InsertSliceOp, [output_slice, output], lists, output.type)
            ),
            accumulator,
        ]

    return builder.create_loop(shape[axis], op.outputs, emit_iteration)


def _lower_scatter(builder: IRBuilder, op: tm_tensor.ScatterOp) -> Sequence[SSAValue]:
    """Emits one iteration per element of the updates, in order, because indices may repeat."""
    updates, indices, original = op.operands
    rank = len(get_shape(original))

    def emit_iteration(loop_indices: Sequence[SSAValue], output: SSAValue) -> list[SSAValue]:
        row, *window_indices = loop_indices
        target = dict(zip(range(rank - len(window_indices), rank), window_indices))
        for column, axis in enumerate(op.dimension_map.get_values()):
            start = _emit_extract(builder, indices, [row, builder.materialize_index(column)])
            if start.type != IndexType():
                start = builder.insert_value(arith.IndexCastOp(start, IndexType()))
            target[axis] = (
                builder.insert_value(arith.AddiOp(start, target[axis])) if axis in target else start
            )
        output_indices = [target[axis] for axis in range(rank)]
        value = builder.inline(
            op.body.block,
            _emit_extract(builder, updates, loop_indices),
            _emit_extract(builder, output, output_indices),
        )
        return [builder.insert_value(tensor.InsertOp(value, output, output_indices))]

    return _emit_loop_nest(builder, _emit_shape(builder, updates), [original], emit_iteration)


def _lower_sort(builder: IRBuilder, op: tm_tensor.SortOp) -> Sequence[SSAValue]:
    """Emits a stable bottom-up merge sort: each round merges pairs of adjacent runs."""
    axis, shape = op.dimension.value.data, _emit_shape(builder, op.outputs[0])
    length, zero, one = map(builder.materialize_index, (shape[axis], 0, 1))
    last = builder.insert_value(arith.SubiOp(length, one))
    bits = builder.insert_value(
        arith.IndexCastOp(builder.insert_value(arith.MaxSIOp(last, zero)), i64)
    )
    leading_zeros = builder.insert_value(
        arith.IndexCastOp(builder.insert_value(math.CountLeadingZerosOp(bits)), IndexType())
    )

    def merge_round(round_index: SSAValue, *sources: SSAValue) -> Sequence[SSAValue]:
        width = builder.insert_value(arith.ShLIOp(one, round_index))

        def merge_row(row: Sequence[SSAValue], *merged: SSAValue) -> Sequence[SSAValue]:
            step = _MergeStep(builder, op, sources, row, width, length)
            return builder.create_loop(length, [zero, *merged], step)[1:]

        destinations = [builder.create_empty(shape, get_element_type(source)) for source in sources]
        merged = _emit_loop_nest(builder, shape[:axis] + shape[axis + 1 :], destinations, merge_row)
        return [builder.cast(new, old.type) for new, old in zip(merged, sources)]

    return builder.create_loop(
        builder.insert_value(arith.SubiOp(builder.materialize_index(64), leading_zeros)),
        op.outputs,
        merge_round,
    )


@dataclass
class _MergeStep:
    """Emits a loop body that writes one element of a row, from the head of one of two runs."""

    builder: IRBuilder
    op: tm_tensor.SortOp
    sources: Sequence[SSAValue]
    row: Sequence[SSAValue]
    width: SSAValue
    length: SSAValue

    def __call__(self, position: SSAValue, left: SSAValue, *merged: SSAValue) -> list[SSAValue]:
        builder, one = self.builder, self.builder.materialize_index(1)
        offset_in_pair = builder.insert_value(
            arith.RemSIOp(position, builder.insert_value(arith.AddiOp(self.width, self.width)))
        )
        start = builder.insert_value(arith.SubiOp(position, offset_in_pair))
        middle, end = self._emit_run_end(start), self._emit_run_end(self._emit_run_end(start))
        left = builder.insert_value(
            arith.SelectOp(builder.insert_value(arith.CmpiOp(position, start, "eq")), start, left)
        )
        right = builder.insert_value(
            arith.AddiOp(middle, builder.insert_value(arith.SubiOp(position, left)))
        )
        last = builder.insert_value(arith.SubiOp(self.length, one))
        heads = [
            self._build_indices(builder.insert_value(arith.MinSIOp(head, last)))
            for head in (left, right)
        ]
        pairs = [
            [_emit_extract(builder, source, head) for head in heads] for source in self.sources
        ]
        ordered = builder.inline(self.op.body.block, *(value for pair in pairs for value in pair))
        prefers_left = builder.insert_value(
            arith.OrIOp(ordered, builder.insert_value(arith.CmpiOp(right, end, "sge")))
        )
        takes_left = builder.insert_value(
            arith.AndIOp(prefers_left, builder.insert_value(arith.CmpiOp(left, middle, "slt")))
        )
        updated = [
            builder.insert_value(
                tensor.InsertOp(
                    builder.insert_value(arith.SelectOp(takes_left, *pair)),
                    output,
                    self._build_indices(position),
                )
            )
            for pair, output in zip(pairs, merged)
        ]
        return [
            builder.insert_value(
                arith.SelectOp(takes_left, builder.insert_value(arith.AddiOp(left, one)), left)
            ),
            *updated,
        ]

    def _emit_run_end(self, start: SSAValue) -> SSAValue:
        return self.builder.insert_value(
            arith.MinSIOp(self.builder.insert_value(arith.AddiOp(start, self.width)), self.length)
        )

    def _build_indices(self, position: SSAValue) -> list[SSAValue]:
        axis = self.op.dimension.value.data
        return [*self.row[:axis], position, *self.row[axis:]]


def _emit_softmax(builder: IRBuilder, source: SSAValue, axis: int, output: SSAValue) -> SSAValue:
    """Emits the softmax of `source` along `axis`. A fully masked row (all -inf) gives zeros."""
    shape, scalar_type = _emit_shape(builder, source), get_element_type(source)
    loops = range(len(shape))
    rows, row_shape = [loop for loop in loops if loop != axis], shape[:axis] + shape[axis + 1 :]
    lowest = _emit_filled_tensor(
        builder,
        row_shape,
        _emit_float_constant(builder, _get_lowest_float(scalar_type), scalar_type),
    )
    row_maxima = builder.create_generic(
        [(source, loops)],
        (lowest, rows),
        lambda x, row_max: builder.insert_value(arith.MaximumfOp(x, row_max)),
    )
    exponentials = builder.create_generic(
        [(source, loops), (row_maxima, rows)],
        (builder.create_empty(shape, scalar_type), loops),
        lambda x, row_max, _: builder.insert_value(
            math.ExpOp(builder.insert_value(arith.SubfOp(x, row_max)))
        ),
    )
    zeros, one = (
        _emit_filled_tensor(builder, row_shape, _emit_float_constant(builder, 0, scalar_type)),
        _emit_float_constant(builder, 1, scalar_type),
    )
    totals = builder.create_generic(
        [(exponentials, loops)],
        (zeros, rows),
        lambda x, s: builder.insert_value(arith.AddfOp(x, s)),
    )
    # The maximum contributes exp(0) = 1, so only a fully masked row sums to less than 1.
    return builder.create_generic(
        [(exponentials, loops), (totals, rows)],
        (output, loops),
        lambda x, total, _: builder.insert_value(
            arith.DivfOp(x, builder.insert_value(arith.MaximumfOp(total, one)))
        ),
    )


def _lower_softmax(builder: IRBuilder, op: SoftmaxOp) -> Sequence[SSAValue]:
    if not op.results:
        raise create_error_at(op, "expected linalg.softmax on tensors, but got memrefs")
    return [_emit_softmax(builder, op.input, op.dimension.value.data, op.output)]


def _lower_attention(builder: IRBuilder, op: tm_tensor.AttentionOp) -> Sequence[SSAValue]:
    """Emits `softmax(query @ transpose(key) * scale + mask) @ value`."""
    query, key, value, *masks = op.inputs
    *outer, depth = _emit_shape(builder, query)
    scalar_type, scores_shape = get_element_type(query), [*outer, _emit_shape(builder, key)[-2]]
    *batch, row, column, inner = range(len(outer) + 2)
    output_loops, zero = [*batch, row, column], _emit_float_constant(builder, 0, scalar_type)
    if op.scale is not None:
        scale = _emit_float_constant(builder, op.scale.value.data, scalar_type)
    else:
        count = builder.insert_value(arith.IndexCastOp(builder.materialize_index(depth), i64))
        scale = builder.insert_value(
            math.RsqrtOp(builder.insert_value(arith.SIToFPOp(count, scalar_type)))
        )  # pyright: ignore[reportArgumentType]

    def accumulate(a: SSAValue, b: SSAValue, total: SSAValue) -> SSAValue:
        return builder.insert_value(arith.AddfOp(total, builder.insert_value(arith.MulfOp(a, b))))

    def scale_and_mask(score: SSAValue, *mask_and_output: SSAValue) -> SSAValue:
        scaled = builder.insert_value(arith.MulfOp(score, scale))
        if not masks:
            return scaled
        if mask_and_output[0].type == i1:
            return builder.insert_value(
                arith.SelectOp(
                    mask_and_output[0], scaled, _emit_float_constant(builder, -inf, scalar_type)
                )
            )
        return builder.insert_value(arith.AddfOp(scaled, mask_and_output[0]))

    factors = [(query, [*batch, row, inner]), (key, [*batch, column, inner])]
    scores = builder.create_generic(
        factors, (_emit_filled_tensor(builder, scores_shape, zero), output_loops), accumulate
    )
    terms = [(operand, output_loops) for operand in (scores, *masks)]
    scores = builder.create_generic(
        terms, (builder.create_empty(scores_shape, scalar_type), output_loops), scale_and_mask
    )
    weights = _emit_softmax(
        builder, scores, column, builder.create_empty(scores_shape, scalar_type)
    )
    factors = [(weights, [*batch, row, inner]), (value, [*batch, inner, column])]
    return [
        builder.create_generic(
            factors, (builder.insert_value(create_fill(zero, op.outputs)), output_loops), accumulate
        )
    ]


_LOWERINGS: dict[str, Callable[[IRBuilder, Any], Sequence[SSAValue]]] = {
    tm_tensor.ScanOp.name: _lower_scan,
    tm_tensor.ScatterOp.name: _lower_scatter,
    tm_tensor.SortOp.name: _lower_sort,
    tm_tensor.AttentionOp.name: _lower_attention,
    SoftmaxOp.name: _lower_softmax,
}


def _get_lowest_float(scalar_type: Attribute) -> float:
    """Returns the most negative finite value of `scalar_type`."""
    dtype = to_dtype(scalar_type)
    return float(np.nextafter(dtype.type(-np.inf), dtype.type(0)))
