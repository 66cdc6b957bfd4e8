"""Evaluates nodes at one choice of sizes: to integers, to views, or otherwise to opaque symbols."""

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from xdsl.ir import Attribute, SSAValue

from memplan.analysis.sizes.algebra import Algebra
from memplan.analysis.sizes.integers import evaluate_scalar, is_integer, wrap_integer
from memplan.analysis.sizes.polynomial import Interval, Size
from memplan.dialects.locations import format_value_name
from memplan.dialects.values import get_shape
from memplan.passes.checking.validate_rewrites import forms
from memplan.passes.checking.validate_rewrites.contents import Contents
from memplan.passes.checking.validate_rewrites.errors import Trap
from memplan.passes.checking.validate_rewrites.forms import ZERO, AffineForm, AffineForms
from memplan.passes.checking.validate_rewrites.induction import get_value_and_slope
from memplan.passes.checking.validate_rewrites.program import Node
from memplan.passes.checking.validate_rewrites.unknowns import Symbol

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "less": lambda a, b: int(a < b),
    "equal": lambda a, b: int(a == b),
    "select": lambda condition, a, b: a if condition else b,
    "first": lambda first, *others: first,
}
_OPAQUE = Node("symbol", Symbol(None, Interval()), ())
"""The symbol from which the placeholder values of uninterpreted integer ops are derived."""


@dataclass(eq=False)
class Allocation:
    """A buffer during symbolic execution, with its concrete shape and its symbolic contents."""

    value: SSAValue
    shape: tuple[int, ...]
    is_shared: bool
    """Whether it may alias any other shared buffer, and be modified by any effect."""
    contents: Contents = ()


class StridedView(NamedTuple):
    """A view of the allocation `root`."""

    root: Allocation
    shape: tuple[int, ...]
    indices: AffineForms
    """The index into each axis of `root`, as a function of the view's indices."""


@dataclass
class Scenario:
    """A value for each symbol, shared by the executions of the original and the rewritten block."""

    default: Callable[[int], int]
    """Gives the value of a symbol that is not in `assigned`, from its index in order of first use.
    """
    assigned: dict[Node, int] = field(default_factory=dict)
    used: dict[Node, int] = field(default_factory=dict)
    algebra: Algebra = field(default_factory=Algebra)
    interned: dict[Hashable, Any] = field(default_factory=dict)

    def resolve_symbol(self, symbol: Node, *span: int) -> int:
        """Returns the value of `symbol`. On first use it is chosen, and clamped to `span` and to
        its interval.
        """
        if symbol not in self.used:
            value = (
                self.assigned[symbol] if symbol in self.assigned else self.default(len(self.used))
            )
            if span:
                value = max(span[0], min(value, span[1]))
            interval: Interval = symbol.data.interval
            value = value if interval.high is None else min(value, interval.high)
            self.used[symbol] = value if interval.low is None else max(value, interval.low)
        return self.used[symbol]

    def choose_placeholder(self, expression: Size, type: Attribute) -> int:
        """Returns a repeatable integer of `type` that represents the uninterpreted `expression`."""
        serial = self.interned.setdefault(expression, len(self.interned))
        return wrap_integer(int(self.resolve_symbol(_OPAQUE)) + serial % 3, type).constant or 0

    def __str__(self) -> str:
        def format_symbol(symbol: Node) -> str:
            value, axis = symbol.data.quantity
            return (
                format_value_name(value)
                if axis is None
                else f"dimension {axis} of {format_value_name(value)}"
            )

        return ", ".join(
            f"{format_symbol(s)} is {n}" for s, n in self.used.items() if s is not _OPAQUE
        )


class NodeEvaluator:
    """Evaluates nodes on demand in `scenario`, and caches the results.

    A node of kind `k` is evaluated by `_FUNCTIONS[k]`, or else by the method `_evaluate_k`.
    """

    def __init__(self, scenario: Scenario, shared: Collection[Node] | None) -> None:
        """`shared` has the nodes of the shared allocations.

        If it is None, buffers are not interned, because hashing them would force each symbolic size
        to a constant.
        """
        self.scenario, self._shared = scenario, shared
        self._cache: dict[Node, Any] = {}
        self._iteration_nodes: list[Node] = []
        self.passed_check_count = 0
        """The number of run-time checks that have passed."""

    def start_iteration(self, induction_variable: Node, value: int) -> None:
        """Sets `induction_variable` to `value`, and invalidates the nodes that depend on the
        iteration.
        """
        for node in self._iteration_nodes:
            del self._cache[node]
        self._cache[induction_variable], self._iteration_nodes = value, [induction_variable]

    def require(self, condition: bool, problem: str, gap: int) -> None:
        """Raises a `Trap` with `problem` and `gap` unless `condition` is true."""
        if not condition:
            raise Trap(problem, get_value_and_slope(gap)[0])
        self.passed_check_count += 1

    def __getitem__(self, node: Node) -> Any:
        cache = self._cache
        if node in cache:
            return cache[node]
        pending = [node]
        while pending:
            top = pending[-1]
            if missing := [operand for operand in top.operands if operand not in cache]:
                pending += reversed(missing)
                continue
            if pending.pop() not in cache:
                operands, function = (
                    [cache[operand] for operand in top.operands],
                    _FUNCTIONS.get(top.kind),
                )
                cache[top] = (
                    function(*operands)
                    if function
                    else getattr(self, f"_evaluate_{top.kind}")(top, *operands)
                )
                if top.varies_by_iteration:
                    self._iteration_nodes.append(top)
        return cache[node]

    def _evaluate_number(self, node: Node) -> int:
        return node.data

    def _evaluate_counter(self, node: Node) -> int:
        """Returns 0. Outside a loop, only an allocation under a new guard evaluates the induction
        variable.
        """
        return 0

    def _evaluate_symbol(self, node: Node, *span: int) -> int:
        return self.scenario.resolve_symbol(node, *span)

    def _evaluate_floordiv(self, node: Node, a: int, b: int) -> int:
        self.require(b != 0, "divides by zero", 1)
        return a // b

    def _evaluate_scalar(self, node: Node, *operands: Any) -> Any:
        spec = node.data.spec
        sizes = [
            operand if isinstance(operand, Size) else Size.from_value(int(operand))
            for operand in operands
        ]
        result = evaluate_scalar(self.scenario.algebra, spec, sizes)
        if not is_integer(spec.result_type):
            return self._make_symbol(node.data) if node.data.is_negative_zero else result
        if result.constant is not None:
            return result.constant
        return self.scenario.choose_placeholder(result, spec.result_type)

    def _evaluate_opaque(self, node: Node, *operands: Any) -> Any:
        symbol, type = self._make_symbol(node.data, *map(_to_hashable, operands)), node.data[2]
        return symbol if type is None else self.scenario.choose_placeholder(symbol, type)

    def _make_symbol(self, *key: Any) -> Size:
        return self.scenario.algebra.make_atom(key)

    def _evaluate_dim(self, node: Node, view: StridedView, axis: int) -> int:
        self.require(0 <= axis < len(view.shape), "queries a dimension beyond the rank", axis)
        return view.shape[axis]

    def _evaluate_alloc(self, node: Node, *operands: Any) -> StridedView:
        if self._shared and node in self._shared:
            return self._evaluate_buffer(node, *operands)
        shape = self._extract_shape(node, operands)
        return StridedView(
            Allocation(node.data.value, shape, False), shape, forms.make_identity_forms(len(shape))
        )

    def _evaluate_buffer(self, node: Node, *operands: Any) -> StridedView:
        shape = self._extract_shape(node, operands)
        root = Allocation(node.data.value, shape, True)
        if self._shared is not None:
            root = self.scenario.interned.setdefault(
                (node.data, *map(_to_hashable, operands)), root
            )
        return StridedView(root, shape, forms.make_identity_forms(len(shape)))

    def _extract_shape(self, node: Node, operands: Sequence[Any]) -> tuple[int, ...]:
        shape = tuple(operands[: len(get_shape(node.data.value))])
        for size in shape:
            self.require(size >= 0, "has a negative size", size)
        return shape

    def _evaluate_subview(self, node: Node, source: StridedView, *parameters: int) -> StridedView:
        """Returns a subview of `source`. `parameters` has the offsets, then the sizes, then the
        strides.
        """
        rank, kept = len(source.shape), node.data.axes
        sizes, source_indices = parameters[rank : 2 * rank], []
        for axis, (offset, size, stride) in enumerate(
            zip(parameters, sizes, parameters[2 * rank :])
        ):
            last, extent = offset + (size - 1) * stride, source.shape[axis]
            self.require(size >= 0, "has a negative size", size)
            for end in (offset, last) if size > 0 else ():
                gap = end if end < 0 else end - extent + 1
                self.require(0 <= end < extent, "reaches outside the buffer", gap)
            is_varying = stride != 0 and axis in kept
            source_indices.append(
                AffineForm(offset, ((kept.index(axis), int(stride)),) if is_varying else ())
            )
        return self._make_view(node, source, [sizes[axis] for axis in kept], source_indices)

    def _evaluate_expand_shape(self, node: Node, source: StridedView, *shape: int) -> StridedView:
        loops, source_indices = forms.make_identity_forms(len(shape)), []
        for group, extent in zip(node.data.axes, source.shape):
            gap, index = prod(shape[axis] for axis in group) - extent, ZERO
            self.require(gap == 0, "changes the number of elements", gap)
            for axis in group:
                index = forms.add(loops[axis], index, shape[axis])
            source_indices.append(index)
        return self._make_view(node, source, shape, source_indices)

    def _evaluate_collapse_shape(self, node: Node, source: StridedView) -> StridedView:
        groups, source_indices = node.data.axes, [ZERO] * len(source.shape)
        for group, index in zip(groups, forms.make_identity_forms(len(groups))):
            axes = [axis for axis in group if source.shape[axis] > 1]
            for axis in axes[:0:-1]:
                source_indices[axis] = forms.combine("mod", index, AffineForm(source.shape[axis]))
                index = forms.combine("floordiv", index, AffineForm(source.shape[axis]))
            if axes:
                source_indices[axes[0]] = index
        shape = [prod(source.shape[axis] for axis in group) for group in groups]
        return self._make_view(node, source, shape, source_indices)

    def _evaluate_cast(self, node: Node, source: StridedView) -> StridedView:
        return self._make_view(
            node, source, source.shape, forms.make_identity_forms(len(source.shape))
        )

    def _make_view(
        self,
        node: Node,
        source: StridedView,
        shape: Sequence[int],
        source_indices: Sequence[AffineForm],
    ) -> StridedView:
        """Returns the view of `shape` that indexes `source` at `source_indices`, after checking the
        declared shape of `node`.
        """
        for declared, size in zip(node.data.declared_shape, shape):
            self.require(
                declared < 0 or declared == size,
                "has a shape that differs from its type",
                size - declared,
            )
        return StridedView(source.root, tuple(shape), compose_indices(source, source_indices))


def compose_indices(view: StridedView, indices: Sequence[AffineForm]) -> AffineForms:
    """Translates `indices` into `view` to indices into its root allocation."""
    if view.indices is forms.make_identity_forms(len(indices)):
        return tuple(indices)
    return tuple([forms.substitute(form, indices) for form in view.indices])


def _to_hashable(value: Any) -> Hashable:
    """Returns `value` as a dictionary key, forcing a symbolic integer to its current value."""
    return value if isinstance(value, StridedView | Size) else int(value)
