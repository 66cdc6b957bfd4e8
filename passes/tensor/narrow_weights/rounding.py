"""Rounds the weights of a contraction to a narrow float, or to integers with per-block scales.

A contraction is a sum of products, such as a matmul, and a factor is one operand of the product.
"""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, bf16, f16, f32, f64, i1, i16, i32

from memplan.analysis.nests.expressions import (
    Expression,
    Read,
    collect_expression_loops,
    get_expression_type,
    make_apply,
    make_binary,
    make_conversion,
    make_literal,
    walk,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.values import get_element_type
from memplan.passes.tensor.floats import cast_float, reduce_expression
from memplan.passes.tensor.narrow_weights.codes import LoopSplit, pack_codes
from memplan.passes.tensor.narrow_weights.ranges import (
    build_range_check,
    compute_f16_scales,
    is_scaled,
)
from memplan.passes.tensor.rewriter import TensorRewriter

MAX_BLOCK_SIZE = 32
_INT16_MAX = 32767
_MAX_CONVERTIBLE_RATIO = 1 << 16
_MIN_BLOCK_SIZE = 8
"""A reduction with fewer terms, such as that of a depthwise convolution, is not quantized."""


class WeightRounder:
    """Rounds the weights of the contraction `nest` to `weight_format`.

    `factor` is the operand of the product that reads the constant weights. After `round_weights`,
    `self.factor` is the expression that replaces it in the new nest.
    """

    def __init__(
        self,
        rewriter: TensorRewriter,
        nest: Nest[Size],
        factor: Expression,
        weight_format: str,
        *,
        in_pairs: bool,
    ) -> None:
        """`in_pairs` adds an innermost loop over pairs of terms, which int4 always has."""
        self._rewriter, self._nest, self._weight_format, self._in_pairs = (
            rewriter,
            nest,
            weight_format,
            in_pairs,
        )
        self.factor = factor
        self.old_loops: dict[int, Index] = dict(enumerate(make_identity_indices(len(nest.extents))))
        """Each loop of the new nest, in terms of the original loops."""

    def round_weights(self) -> Nest[Size] | None:
        """Returns the nest that reads the rounded weights, or None if that saves nothing."""
        if get_expression_type(self.factor) not in (f32, f64):
            return None
        return (
            self._quantize_to_integers()
            if self._weight_format.startswith("int")
            else self._round_to_float()
        )

    def _round_to_float(self) -> Nest[Size] | None:
        old, narrow_type = self.factor, bf16 if self._weight_format == "bf16" else f16
        (read,) = (node for node in walk(old) if isinstance(node, Read))
        if get_element_type(read.source) == narrow_type:
            return None
        rewriter, extents = self._rewriter, self._nest.extents
        # Weights that were multiplied or divided, as by batch-norm folding, may be outside the
        # range of f16. They are stored divided by a scale per output channel.
        if narrow_type == f16 and is_scaled(rewriter, old):
            check = build_range_check(rewriter, old, extents, "scaled f16")
            scale = cast_float(
                compute_f16_scales(rewriter, self._nest, old), get_expression_type(old)
            )
            quotient = make_binary(arith.DivfOp, get_expression_type(old), old, scale)
            stored = rewriter.materialize_with_check(
                cast_float(quotient, narrow_type), check, extents
            )
            self.factor = make_binary(
                arith.MulfOp,
                get_expression_type(old),
                cast_float(stored, get_expression_type(old)),
                scale,
            )
        else:
            check = build_range_check(rewriter, old, extents, self._weight_format)
            stored = rewriter.materialize_with_check(cast_float(old, narrow_type), check, extents)
            self.factor = cast_float(stored, get_expression_type(old))
        return self._nest.rewrite_expressions(lambda node: self.factor if node is old else node)

    def _quantize_to_integers(self) -> Nest[Size] | None:
        nest, is_int4 = self._nest, self._weight_format == "int4"
        term_counts = {
            n: nest.extents[n].constant or 0
            for n in nest.reductions
            if n in collect_expression_loops(self.factor)
        }
        block_size, loop = max(
            (_choose_block_size(term_count, is_int4), loop)
            for loop, term_count in term_counts.items()
        )
        if not block_size:
            return None
        split = LoopSplit(nest, loop, block_size)
        nest, old, old_loop = split.nest, split.remap(self.factor), Index.from_loop(loop)
        weight = cast_float(old, f32)
        check = build_range_check(self._rewriter, old, nest.extents, self._weight_format)
        scale = cast_float(self._emit_block_scales(nest, weight, split.inner, check), f32)
        codes = _quantize(weight, scale, *((-8, 7) if is_int4 else (-127, 127)))
        new = cast_float(
            _apply_f32_op(arith.MulfOp, make_conversion(arith.SIToFPOp, i32, f32, codes), scale),
            get_expression_type(old),
        )
        nest, last = nest.rewrite_expressions(lambda e: new if e is old else e), split.inner
        if self._in_pairs and not is_int4 and block_size % 2 == 0:
            pairs = LoopSplit(nest, last, 2)
            nest, new, last = pairs.nest, pairs.remap(new), pairs.inner
        packed = pack_codes(self._rewriter, nest, new, last)
        assert packed is not None
        nest, self.factor = packed
        self.old_loops |= {loop: old_loop // block_size, split.inner: old_loop % block_size}
        if len(nest.extents) > len(self.old_loops):
            self.old_loops |= {
                split.inner: old_loop % block_size // 2,
                split.inner + 1: old_loop % 2,
            }
        return nest

    def _emit_block_scales(
        self, nest: Nest[Size], weight: Expression, inner: int, check: Expression
    ) -> Read:
        """Emits a bf16 scale per block. In int4, the largest magnitude gets the code -8."""
        rewriter, is_int4 = self._rewriter, self._weight_format == "int4"
        low, high = (
            reduce_expression(rewriter, combiner, 0.0, weight, nest.extents, [inner])
            for combiner in (arith.MinimumfOp, arith.MaximumfOp)
        )
        is_low = _apply_f32_op(
            partial(arith.CmpfOp, arg="olt"), _apply_f32_op(arith.AddfOp, low, high), _create_f32(0)
        )
        extreme = make_apply(arith.SelectOp, (i1, f32, f32), is_low, low, high)
        scale = cast_float(
            _apply_f32_op(arith.DivfOp, extreme, _create_f32(-8 if is_int4 else 127)), bf16
        )
        return rewriter.materialize_with_check(scale, check, nest.extents)


def quantize_to_int16(
    rewriter: TensorRewriter, nest: Nest[Size], factor: Expression, block_loops: Sequence[int]
) -> Expression:
    """Returns `factor` as 16-bit codes times a scale per block, so a block can be summed in
    integers.
    """
    outer = sorted(
        collect_expression_loops(factor) - {*block_loops},
        key=lambda loop: (loop in nest.reductions, loop),
    )
    step = _apply_f32_op(
        arith.MulfOp, make_apply(math.AbsFOp, [f32], factor), _create_f32(1 / _INT16_MAX)
    )
    scale = reduce_expression(rewriter, arith.MaximumfOp, 0.0, step, nest.extents, block_loops)
    codes = _quantize(factor, scale, -_INT16_MAX, _INT16_MAX)
    narrow = make_conversion(arith.TruncIOp, i32, i16, codes)
    stored = rewriter.materialize_expression(narrow, [*outer, *block_loops], nest.extents, i16)
    widened = make_conversion(
        arith.SIToFPOp, i32, f32, make_conversion(arith.ExtSIOp, i16, i32, stored)
    )
    return _apply_f32_op(arith.MulfOp, widened, scale)


def _choose_block_size(term_count: int, is_even: bool) -> int:
    """Returns the largest block size that divides `term_count`, or else `term_count` itself.

    Returns 0 if `term_count` is below `_MIN_BLOCK_SIZE`.
    """
    lengths = (
        n for n in range(MAX_BLOCK_SIZE, _MIN_BLOCK_SIZE - 1, -1 - is_even) if term_count % n == 0
    )
    return next(lengths, term_count if term_count >= _MIN_BLOCK_SIZE else 0)


def _quantize(weight: Expression, scale: Expression, min_code: int, max_code: int) -> Expression:
    """Returns `round(weight / scale)` clamped to `[min_code, max_code]`.

    The code is 0 if the ratio is NaN or huge, as with a zero scale or a non-finite weight.
    """
    ratio = make_apply(math.RoundEvenOp, [f32], _apply_f32_op(arith.DivfOp, weight, scale))
    magnitude = make_apply(math.AbsFOp, [f32], ratio)
    is_convertible = _apply_f32_op(
        partial(arith.CmpfOp, arg="olt"), magnitude, _create_f32(_MAX_CONVERTIBLE_RATIO)
    )
    code = make_conversion(
        arith.FPToSIOp,
        f32,
        i32,
        make_apply(arith.SelectOp, (i1, f32, f32), is_convertible, ratio, _create_f32(0)),
    )
    code = make_binary(arith.MaxSIOp, i32, code, make_literal(IntegerAttr(min_code, i32)))
    return make_binary(arith.MinSIOp, i32, code, make_literal(IntegerAttr(max_code, i32)))


def _create_f32(value: float) -> Expression:
    return make_literal(FloatAttr(value, f32))


def _apply_f32_op(
    op_class: type[arith.FloatingPointLikeBinaryOperation] | partial[arith.CmpfOp],
    *operands: Expression,
) -> Expression:
    return make_apply(op_class, [f32, f32], *operands)
