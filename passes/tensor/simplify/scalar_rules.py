"""Simplifies the index arithmetic in a linalg body, using the extents of its loops."""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import IndexType, IntegerAttr, i1, i64

from memplan.analysis.nests.expressions import (
    Apply,
    CapturedValue,
    Expression,
    Gather,
    IndexValue,
    Read,
    get_literal_value,
    make_literal,
)
from memplan.analysis.nests.indices import Index, fold_index_arithmetic
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.nest_rewriter import NestRewriter

# Maps a predicate to (sign, threshold): it holds when `sign * (left - right) >= threshold`.
_SIGNED_ORDERS = {"slt": (-1, 1), "sle": (-1, 0), "sgt": (1, 1), "sge": (1, 0)}


class ScalarRules:
    """Local rewrite rules for the scalar expressions of a nest whose loops have `extents`."""

    def __init__(self, rewriter: NestRewriter, extents: Sequence[Size]) -> None:
        self.rewriter = rewriter
        self.extents = extents

    def apply(self, expression: Expression) -> Expression:
        """Returns a simpler equivalent of the root of `expression`, or `expression` itself."""
        match expression:
            case Gather(source, indices):
                affine = [node.index for node in indices if isinstance(node, IndexValue)]
                affine = [index for index in affine if index.fits_operand]
                shape = self.rewriter.sizes.infer_shape(source)
                if len(affine) == len(indices) and all(map(self._is_below, affine, shape)):
                    return Read(source, tuple(affine))
            case Apply(name="arith.select", operands=(condition, if_true, if_false)):
                if (constant := get_literal_value(condition)) is not None or if_true is if_false:
                    return if_false if constant == 0 else if_true
                if self._is_broadcast_index(condition, if_true, if_false):
                    return if_false
            case Apply(name="arith.andi", operands=(left, right)) if (
                _get_result_type(expression) == i1
            ):
                if get_literal_value(left) or get_literal_value(right):
                    return right if get_literal_value(left) else left
            case Apply(name="arith.cmpi", operands=(left, right)):
                if (
                    holds := self._fold_comparison(_get_predicate(expression), left, right)
                ) is not None:
                    return make_literal(IntegerAttr(int(holds), i1))
            case Apply() if isinstance(_get_result_type(expression), IndexType):
                index = self._to_index(expression)
                if index is not None and not index.symbols:
                    return IndexValue(index)
        return expression

    def _to_index(self, expression: Expression) -> Index | None:
        """Returns `expression` as an affine `Index` if it is one, of type index or i64. Otherwise
        None.
        """
        match expression:
            case IndexValue(index):
                return index
            case CapturedValue(value) if value.type in (IndexType(), i64):
                constant = self.rewriter.sizes.infer_value(value).constant
                return Index.from_offset(value if constant is None else constant)
            case Apply(name=name) if _get_result_type(expression) in (IndexType(), i64):
                if isinstance(literal_value := get_literal_value(expression), int):
                    return Index.from_offset(literal_value)
                if name in ("arith.index_cast", "arith.addi", "arith.subi", "arith.muli"):
                    return _fold_index_op(name, [self._to_index(e) for e in expression.operands])
        return None

    def _is_below(self, index: Index, size: Size) -> bool:
        return self.rewriter.is_in_bounds(index, self.extents, size)

    def _fold_comparison(self, predicate: str, left: Expression, right: Expression) -> bool | None:
        """Returns the result of a signed comparison if all iterations agree on it, else None."""
        sides = self._to_index(left), self._to_index(right)
        if predicate not in _SIGNED_ORDERS or sides[0] is None or sides[1] is None:
            return None
        # Operands that cannot overflow compare like unbounded integers.
        if not all(side and self._is_overflow_free(side) for side in sides):
            return None
        sign, threshold = _SIGNED_ORDERS[predicate]
        bounds = self.rewriter.compute_index_range(
            (sides[0] - sides[1]) * sign - threshold, self.extents
        )
        if bounds is None:
            return None
        if self.rewriter.is_nonnegative(bounds[0]):
            return True
        return False if self.rewriter.is_nonnegative(-1 - bounds[1]) else None

    def _is_overflow_free(self, index: Index) -> bool:
        factors = [index.constant, *(factor for _, factor in (*index.terms, *index.symbols))]
        is_single_symbol = not index.terms and not index.constant and factors[1:] == [1]
        has_small_factors = not index.symbols and all(
            abs(factor) < 1 << 24 for factor in factors[1:]
        )
        return is_single_symbol or (has_small_factors and abs(index.constant) < 1 << 62)

    def _is_broadcast_index(
        self, condition: Expression, zero: Expression, index: Expression
    ) -> bool:
        """Returns whether the operands form `size == 1 ? 0 : index`, with `index < size`."""
        match condition:
            case Apply(name="arith.cmpi", operands=(left, right)) if (
                _get_predicate(condition) == "eq"
            ):
                size = self._to_index(left)
                if (
                    get_literal_value(right) == 1
                    and get_literal_value(zero) == 0
                    and size
                    and not size.terms
                ):
                    upper_bound = self.rewriter.offset_to_size(size)
                    return isinstance(index, IndexValue) and self._is_below(
                        index.index, upper_bound
                    )
        return False


def _get_result_type(expression: Apply) -> object:
    return next(iter(expression.operator.prototype.result_types), None)


def _get_predicate(comparison: Apply) -> str:
    op = comparison.operator.prototype
    assert isinstance(op, arith.CmpiOp)
    return arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]


def _fold_index_op(name: str, operands: Sequence[Index | None]) -> Index | None:
    indices = [operand for operand in operands if operand is not None]
    if len(indices) < len(operands):
        return None
    return indices[0] if name == "arith.index_cast" else fold_index_arithmetic(name, *indices)
