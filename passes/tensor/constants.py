"""Analysis of which values are computable before the first call, and which are worth storing."""

from collections.abc import Iterable
from itertools import accumulate

from xdsl.dialects import arith, func
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.traits import SymbolTable

from memplan.analysis.nests.views import find_view_root, get_argument_attribute_names
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.analysis.symbols import get_symbol_table_op
from memplan.dialects.memory import INITIALISER, PARAM
from memplan.dialects.traversal import get_dialect_name, get_operands
from memplan.dialects.values import is_tensor
from memplan.passes.effects import collect_live_ins, is_pure
from memplan.passes.nest_rewriter import NestRewriter

MAX_GROWTH_FACTOR = 2
"""Maximum ratio of a stored constant's size to the size of the weights that it is computed from."""

SMALL_TABLE_BYTES = 64 << 10

MAX_RECOMPUTED_COST = 10
"""A lookup table is stored only if its cost per element exceeds this."""


def is_weight(value: SSAValue) -> bool:
    """Returns whether `value` is a bound parameter, a constant or an initializer's result."""
    if type(value) is not OpResult:
        return is_tensor(value) and PARAM in (get_argument_attribute_names(value) or ())
    return type(value.op) is arith.ConstantOp or calls_initializer(value.op)


def calls_initializer(op: Operation) -> bool:
    if type(op) is not func.CallOp:
        return False
    callee = SymbolTable.lookup_symbol(get_symbol_table_op(op), op.callee)
    return callee is not None and INITIALISER in callee.attributes


class ConstantAnalysis:
    """Finds the values that depend only on weights, and decides which of them are precomputed."""

    def __init__(self, rewriter: NestRewriter) -> None:
        self.rewriter = rewriter
        self._weights: dict[SSAValue, frozenset[SSAValue] | None] = {}

    def find_source_weights(self, value: SSAValue) -> frozenset[SSAValue] | None:
        """Returns the weights that `value` is computed from, or None if it needs other inputs."""
        cache, pending = self._weights, [value]
        while pending and value not in cache:
            current = pending.pop()
            if current not in cache and (dependencies := self._try_resolve(current)):
                pending += current, *dependencies
        return cache[value]

    def _try_resolve(self, value: SSAValue) -> list[SSAValue]:
        """Caches the source weights of `value`, or returns the operands that must be resolved
        first.
        """
        if is_weight(value):
            self._weights[value] = frozenset([value] if is_tensor(value) else [])
            return []
        weights = None
        if type(value) is OpResult and _is_in_foldable_dialect(op := value.op):
            # The operands usually decide the result, which avoids walking the op's body.
            operand_weights = [self._weights.get(operand, ()) for operand in get_operands(op)]
            if None not in operand_weights and () in operand_weights:
                # the first operand is usually an activation
                return self._filter_unresolved(get_operands(op))[:1]
            if None not in operand_weights and _is_computable(op):
                inputs = collect_live_ins(op) if op.regions else get_operands(op)
                if unresolved := self._filter_unresolved(inputs):
                    return unresolved
                weights = self._merge_weights(value, [self._weights[operand] for operand in inputs])
        self._weights[value] = weights
        return []

    def _filter_unresolved(self, values: Iterable[SSAValue]) -> list[SSAValue]:
        return [operand for operand in values if operand not in self._weights]

    def _merge_weights(
        self, value: SSAValue, operand_weights: list[frozenset[SSAValue] | None]
    ) -> frozenset[SSAValue] | None:
        """Returns the union of `operand_weights`, or only `value` if it is a lookup table."""
        if None in operand_weights:
            return None
        weights = frozenset().union(*filter(None, operand_weights))
        return frozenset([value]) if self._is_lookup_table(value, weights) else weights

    def is_stored(self, value: SSAValue) -> bool:
        """Returns whether the tensor `value` is precomputed before the program is called."""
        value = find_view_root(value)
        weights = self.find_source_weights(value) if is_tensor(value) else None
        return weights is not None and self._fits_growth_limit(
            weights, self.rewriter.estimate_bytes(value)
        )

    def _fits_growth_limit(self, weights: frozenset[SSAValue], size_bytes: int) -> bool:
        """Returns whether `size_bytes` is at most `MAX_GROWTH_FACTOR` times the size of `weights`.

        The sum stops early, because a long chain of ops can depend on very many weights.
        """
        totals = accumulate(map(self.rewriter.estimate_bytes, weights), initial=0)
        return any(size_bytes <= MAX_GROWTH_FACTOR * total for total in totals)

    def _is_lookup_table(self, value: SSAValue, weights: frozenset[SSAValue]) -> bool:
        """Returns whether `value` outgrows `weights` but is small and expensive, like a table of
        sines.

        Such a tensor counts as a weight itself.
        """
        size = self.rewriter.estimate_bytes(value)
        if self._fits_growth_limit(weights, size):
            return False
        if size > SMALL_TABLE_BYTES:
            return False
        nest = self.rewriter.get_nest(value.owner)
        return nest is not None and nest.cost > MAX_RECOMPUTED_COST


def _is_in_foldable_dialect(op: Operation) -> bool:
    return get_dialect_name(op) in ("arith", "math", "tensor", "linalg", "affine")


def _is_computable(op: Operation) -> bool:
    """Returns whether `op` is pure and all its tensor results have static shapes."""
    is_static = all(min(get_static_shape(r), default=0) >= 0 for r in op.results if is_tensor(r))
    return is_static and is_pure(op)
