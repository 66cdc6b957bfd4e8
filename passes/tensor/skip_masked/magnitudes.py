"""Upper bounds on the magnitude of attention scores, obtained without computing the scores."""

from collections.abc import Callable, Hashable, Sequence
from math import inf

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import AnyFloat, FloatAttr, f16
from xdsl.ir import Attribute

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    Expression,
    Read,
    get_expression_type,
    get_literal_value,
    make_binary,
    make_literal,
    replace_subexpression,
)
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import to_dtype
from memplan.passes.tensor.constants import MAX_RECOMPUTED_COST
from memplan.passes.tensor.floats import cast_float, compute_magnitude, reduce_expression
from memplan.passes.tensor.rewriter import TensorRewriter
from memplan.passes.tensor.state import is_derived_from_state

type Bound = float | Expression
"""A number that is known at compile time, or a scalar expression."""

_MAX_PRODUCER_DEPTH = 8


def _get_max_finite(element: Attribute) -> float:
    scalar_type = to_dtype(element).type
    return float(np.nextafter(scalar_type(inf), scalar_type(0)))


class BoundArithmetic:
    """Arithmetic on bounds in the type `element`, folded where both operands are known."""

    def __init__(self, element: AnyFloat) -> None:
        self.element = element

    def to_expression(self, bound: Bound) -> Expression:
        if isinstance(bound, Expression):
            return bound
        overflows = abs(bound) > _get_max_finite(self.element)
        return make_literal(FloatAttr(bound * inf if overflows else bound, self.element))

    def add(self, left: Bound, right: Bound) -> Bound:
        return self._apply(arith.AddfOp, float.__add__, left, right)

    def multiply(self, left: Bound, right: Bound) -> Bound:
        return self._apply(arith.MulfOp, float.__mul__, left, right)

    def _apply(
        self,
        op_type: type[arith.FloatingPointLikeBinaryOperation],
        fold: Callable[[float, float], float],
        left: Bound,
        right: Bound,
    ) -> Bound:
        if isinstance(left, Expression) or isinstance(right, Expression):
            return make_binary(op_type, self.element, *map(self.to_expression, (left, right)))
        return fold(left, right)


class StaticMagnitudes:
    """Computes bounds at compile time, emitting no ops. Assumes that no contraction overflows."""

    def __init__(self, rewriter: TensorRewriter, arithmetic: BoundArithmetic) -> None:
        self.rewriter, self.arithmetic = rewriter, arithmetic
        self._bounds: dict[Hashable, Bound] = {}

    def compute_bound(
        self, value: Expression, nest: Nest[Size], loop: int | None, depth: int = 0
    ) -> Bound:
        """Bounds `abs(value)` on all iterations of `nest`. `loop` runs over the positions."""
        value = replace_subexpression(
            value, Accumulator(0), Read(nest.output.destination, nest.output.indices)
        )
        if (key := (value, nest.extents, loop)) not in self._bounds:
            self._bounds[key] = self._compute_expression_bound(value, nest, loop, depth)
        return self._bounds[key]

    def _compute_expression_bound(
        self, value: Expression, nest: Nest[Size], loop: int | None, depth: int
    ) -> Bound:
        if (constant := get_literal_value(value)) is not None:
            return abs(float(constant))

        def compute_operand_bound(operand: Expression) -> Bound:
            return self.compute_bound(operand, nest, loop, depth)

        match value:
            case Apply(name="math.tanh"):
                return 1.0
            case Apply(name="arith.negf" | "arith.extf" | "arith.truncf", operands=(operand,)):
                return compute_operand_bound(operand)
            case Apply(name="arith.mulf", operands=(left, right)):
                return self.arithmetic.multiply(
                    compute_operand_bound(left), compute_operand_bound(right)
                )
            case Apply(name="arith.divf", operands=(left, right)) if divisor := get_literal_value(
                right
            ):
                return self.arithmetic.multiply(compute_operand_bound(left), 1 / abs(divisor))
            case Apply(
                name="arith.addf" | "arith.subf" | "arith.select", operands=(*_, left, right)
            ):
                return self.arithmetic.add(
                    compute_operand_bound(left), compute_operand_bound(right)
                )
            case Read() if depth < _MAX_PRODUCER_DEPTH:
                if (bound := self._compute_producer_bound(value, loop, depth + 1)) is not None:
                    return bound
        return self.compute_leaf_bound(value, nest, loop)

    def _compute_producer_bound(self, read: Read, loop: int | None, depth: int) -> Bound | None:
        producer = self.rewriter.get_nest(read.source.owner)
        if producer is None or not self.rewriter.can_change_layout(producer):
            return None
        axes = zip(read.indices, producer.output.indices)
        loops = (
            output_index
            for index, output_index in axes
            if loop is not None and index == Index.from_loop(loop)
        )
        loop = next((index.loop for index in loops), None)
        if producer.elementwise:
            return self.compute_bound(producer.output.value, producer, loop, depth)
        term_count = Size.from_product(
            producer.extents[axis] for axis in producer.reductions
        ).constant
        if not producer.factors or term_count is None:
            return None
        initial_bound = self.compute_bound(Accumulator(0), producer, loop, depth)
        return self.arithmetic.add(
            initial_bound, self.compute_products_bound(producer, term_count, loop)
        )

    def compute_products_bound(
        self, contraction: Nest[Size], term_count: int, loop: int | None
    ) -> Bound:
        """Bounds the sum of the `term_count` products of `contraction`."""
        return _get_max_finite(get_expression_type(contraction.factors[0]))

    def compute_leaf_bound(self, value: Expression, nest: Nest[Size], loop: int | None) -> Bound:
        """Bounds a `value` that is not decomposed further."""
        return inf


class MeasuredMagnitudes(StaticMagnitudes):
    """Emits reductions over the queries and the first `position_count` keys, ignoring NaN."""

    def __init__(
        self, rewriter: TensorRewriter, arithmetic: BoundArithmetic, position_count: Size
    ) -> None:
        super().__init__(rewriter, arithmetic)
        self._position_count = position_count

    def compute_products_bound(
        self, contraction: Nest[Size], term_count: int, loop: int | None
    ) -> Bound:
        left, right = (
            self._compute_factor_bound(factor, contraction, loop) for factor in contraction.factors
        )
        # Rounding an addition at most doubles the term's contribution.
        return self.arithmetic.multiply(self.arithmetic.multiply(left, right), 2.0 * term_count)

    def _compute_factor_bound(
        self, factor: Expression, nest: Nest[Size], loop: int | None
    ) -> Bound:
        """Bounds `factor` through a cheap conversion or scaling, so its result keeps one use."""
        producer = (
            self.rewriter.find_elementwise_producer(factor.source)
            if isinstance(factor, Read)
            else None
        )
        if producer and len(producer.reads) == 1 and producer.cost <= MAX_RECOMPUTED_COST:
            return self.compute_bound(factor, nest, loop, _MAX_PRODUCER_DEPTH - 1)
        return self.compute_leaf_bound(factor, nest, loop)

    def compute_leaf_bound(self, value: Expression, nest: Nest[Size], loop: int | None) -> Bound:
        if (
            isinstance(value, Read)
            and get_expression_type(value) == f16
            and is_derived_from_state(self.rewriter, [value.source])
        ):
            return _get_max_finite(f16)
        extents: Sequence[Size] = [
            self._position_count if index == loop else extent
            for index, extent in enumerate(nest.extents)
        ]
        magnitude = compute_magnitude(cast_float(value, self.arithmetic.element))
        return reduce_expression(self.rewriter, arith.MaxnumfOp, 0.0, magnitude, extents)
