"""The `narrow-weights` pass, which stores weights in a narrow type and widens them in the kernel.

`rounding` narrows floating-point weights. `codes` stores the integers of a quantized factor,
whether this pass or the model quantized it. The ops that they add on constants are later hoisted by
`fold-constants`.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import AnyFloat, ModuleOp, f32
from xdsl.dialects.tensor import ExtractOp
from xdsl.ir import Operation

from memplan.analysis.nests.expressions import (
    Apply,
    Expression,
    Read,
    can_express_reads,
    collect_expression_loops,
    get_expression_type,
    replace_subexpression,
    walk,
)
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.values import get_element_type
from memplan.passes.nest_writer import emit_nest
from memplan.passes.target_pass import TargetPass
from memplan.passes.tensor.narrow_weights.codes import pack_quantized_factor
from memplan.passes.tensor.narrow_weights.rounding import WeightRounder, quantize_to_int16
from memplan.passes.tensor.rewriter import (
    FORWARDS,
    TensorRewriter,
    rewrite_to_fixpoint,
    substitute_result_indices,
)
from memplan.passes.tensor.state import is_derived_from_state
from memplan.passes.tensor.tied_weights import WeightReplacement
from memplan.target.cost_model import find_multilane_dot_product

_MAX_WIDENING_COST = 16
_MIN_COLUMNS, _MIN_ROWS = 128, 16
_Int16Cache = dict[Hashable, Expression]
"""The activation factors that are already quantized to 16 bits."""


@dataclass(frozen=True)
class NarrowWeights(TargetPass):
    """Rounds the constant factors of contractions to the format `weights`.

    Without `weights`, it only fuses the widening of already narrow factors into the contraction.
    """

    name = "narrow-weights"

    weights: Literal["bf16", "f16", "int8", "int4"] | None = None
    integer_unit: str = ""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pair_dot_product = find_multilane_dot_product(self.resolved_target, 2)
        rewrite_to_fixpoint(
            op,
            (
                partial(_narrow_contraction, self.weights, {} if pair_dot_product else None),
                FORWARDS,
            ),
            rounds=1,
        )


def _narrow_contraction(
    weight_format: str | None,
    int16_cache: _Int16Cache | None,
    rewriter: TensorRewriter,
    op: Operation,
) -> None:
    """Narrows the factors of `op`. `int16_cache` is None without a 16-bit dot product."""
    original = nest = rewriter.get_nest(op)
    if nest is None or not nest.factors or rewriter.constants.is_stored(op.results[0]):
        return
    if nest.accumulation and nest.accumulation[0].name != "arith.addf":
        return
    replacements: list[WeightReplacement] = []
    for side in range(2):
        if read := _find_single_read(nest, side):
            nest = _fuse_widening(rewriter, nest, read) or nest
        read, factor = _find_single_read(nest, side), nest.factors[side]
        if (
            weight_format
            and read
            and rewriter.is_constant(factor)
            and _is_weight_matrix(rewriter, nest, read)
        ):
            # A rounding error in a tied embedding table affects both the lookup and the product.
            is_table = any(isinstance(use.operation, ExtractOp) for use in read.source.uses)
            factor_format = "int8" if is_table and weight_format == "int4" else weight_format
            rounding = WeightRounder(
                rewriter, nest, factor, factor_format, in_pairs=int16_cache is not None
            )
            if rounded := rounding.round_weights():
                replacements.append(
                    WeightReplacement(nest, factor, rounding.factor, rounding.old_loops)
                )
                block_loops = range(len(nest.extents), len(rounded.extents))
                nest = rounded
                if (
                    int16_cache is not None and len(block_loops) == 2
                ):  # the block was split into pairs
                    nest = _quantize_activations(rewriter, nest, 1 - side, block_loops, int16_cache)
    if nest is not original:
        rewriter.replace(op, emit_nest(rewriter, nest).results)
    for replacement in replacements:
        replacement.redirect_lookups(rewriter)


def _quantize_activations(
    rewriter: TensorRewriter,
    nest: Nest[Size],
    side: int,
    block_loops: range,
    int16_cache: _Int16Cache,
) -> Nest[Size]:
    """Returns `nest` with factor `side` in 16 bits, if both factors are reused enough to profit."""
    factor, read, iteration_count = (
        nest.factors[side],
        _find_single_read(nest, side),
        rewriter.estimate_iterations(nest),
    )
    if (
        read is None
        or get_expression_type(factor) != f32
        or rewriter.is_constant(factor)
        or not collect_expression_loops(factor) >= {*nest.reductions}
        or not rewriter.is_copyable(nest, read)
        or iteration_count < _MIN_COLUMNS * rewriter.estimate_iterations(nest, factor)
        or iteration_count < _MIN_ROWS * rewriter.estimate_iterations(nest, nest.factors[1 - side])
    ):
        return nest
    key = (
        rewriter.current_op.parent,
        factor,
        *(nest.extents[loop] for loop in sorted(collect_expression_loops(factor))),
    )
    if key not in int16_cache:
        int16_cache[key] = quantize_to_int16(rewriter, nest, factor, block_loops)
    return nest.with_output(
        value=replace_subexpression(nest.output.value, factor, int16_cache[key])
    )


def _find_single_read(nest: Nest[Size], side: int) -> Read | None:
    """Returns the only read in factor `side` of `nest`, unless the other factor shares it."""
    match [node for node in walk(nest.factors[side]) if isinstance(node, Read)]:
        case [read] if read not in walk(nest.factors[1 - side]):
            return read
    return None


def _is_weight_matrix(rewriter: TensorRewriter, nest: Nest[Size], read: Read) -> bool:
    """Returns whether `read` is a static float operand that spans reduction and parallel loops.

    Its indices must be linear, and must not form a sliding window.
    """
    loops = collect_expression_loops(read)
    return (
        isinstance(get_element_type(read.source), AnyFloat)
        and bool(loops & {*nest.reductions} and loops - {*nest.reductions})
        and all(nest.extents[loop].constant for loop in loops)
        and not any(index.divisions or index.symbols for index in read.indices)
        and rewriter.is_copyable(nest, read)
    )


def _fuse_widening(rewriter: TensorRewriter, nest: Nest[Size], read: Read) -> Nest[Size] | None:
    """Returns `nest` with the widening of narrow weights or state for `read` inlined, or None."""
    producer = rewriter.find_elementwise_producer(read.source)
    if producer is None or producer.checks or producer.gathers or not producer.reads:
        return None
    (value,) = substitute_result_indices(producer, read.indices, producer.output.value)
    if producer.cost > _MAX_WIDENING_COST or not can_express_reads(value):
        return None
    inlined = nest.with_output(value=replace_subexpression(nest.output.value, read, value))
    if _is_widened_float(rewriter, value):
        return inlined
    if rewriter.constants.is_stored(read.source) or not all(
        map(rewriter.is_constant, producer.reads)
    ):
        return None
    return pack_quantized_factor(rewriter, inlined, value)


def _is_widened_float(rewriter: TensorRewriter, value: Expression) -> bool:
    match value:
        case Apply(name="arith.extf", operands=(Read() as read,)):
            return rewriter.is_constant(read) or is_derived_from_state(rewriter, [read.source])
    return False
