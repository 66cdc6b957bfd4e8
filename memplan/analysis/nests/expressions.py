"""The body of a linalg op as a DAG of interned expressions.

Equal expressions are the same object. Fusion is therefore substitution, and common subexpressions
and unused operands are eliminated implicitly.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import copysign
from typing import Any
from weakref import WeakValueDictionary

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IndexType, IntegerAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from memplan.analysis.nests.indices import Index, collect_index_loops
from memplan.dialects.memo import cache_by_signature
from memplan.dialects.values import get_element_type

_INTERNED: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

# Approximate instruction counts. An unlisted op costs 1, or _LIBRARY_CALL_COST if it is in `math`.
_COSTS = {"arith.constant": 0, "math.absf": 1, "math.floor": 1, "math.ceil": 1, "math.fma": 1}
_COSTS |= dict.fromkeys(("arith.divf", "arith.divsi", "arith.remsi", "math.sqrt", "math.fpowi"), 4)
_LIBRARY_CALL_COST = 16


class _Interned(type):
    """A metaclass that returns the existing instance for equal constructor arguments."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        return _INTERNED.get(key) or _INTERNED.setdefault(key, super().__call__(*fields))


class Expression(metaclass=_Interned):
    """An immutable, interned scalar expression. `cost` excludes the cost of its children."""

    @property
    def children(self) -> tuple[Expression, ...]:
        return ()

    def with_children(self, children: tuple[Expression, ...]) -> Expression:
        return self

    @property
    def cost(self) -> int:
        return 0

    @cached_property
    def postorder(self) -> tuple[Expression, ...]:
        order: dict[Expression, None] = {}
        pending: list[Expression] = [self]
        while pending:
            for child in pending[-1].children:
                if child not in order:
                    pending.append(child)
                    break
            else:
                order[pending.pop()] = None
        return tuple(order)


@dataclass(frozen=True, eq=False)
class Read(Expression):
    """An element of the operand `source`, at affine `indices` that are known to be in bounds."""

    source: SSAValue
    indices: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Gather(Expression):
    """An element of `source` at computed `indices`, which are bounds-checked at run time."""

    source: SSAValue
    indices: tuple[Expression, ...]

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.indices

    def with_children(self, children: tuple[Expression, ...]) -> Expression:
        return Gather(self.source, children)

    @property
    def cost(self) -> int:
        return 4


@dataclass(frozen=True, eq=False)
class IndexValue(Expression):
    """The value of an affine `index`, as a scalar of type `index`."""

    index: Index


@dataclass(frozen=True, eq=False)
class CapturedValue(Expression):
    """A scalar `value` that is defined outside the op."""

    value: SSAValue


@dataclass(frozen=True, eq=False)
class Accumulator(Expression):
    """The current value of the element being written in the output numbered `output`."""

    output: int


@dataclass(frozen=True, eq=False)
class Operator:
    """An interned scalar op without its operands. `prototype` is a detached copy of the op."""

    prototype: Operation

    @staticmethod
    def compute_key(op: Operation) -> Hashable:
        """Returns the interning key of `op`: its name, types, attributes and properties."""
        named_attributes = sorted((op.attributes | op.properties).items())
        # 0.0 and -0.0 are equal numbers but not the same constant.
        attribute_keys = [
            (k, v.value.data.hex() if isinstance(v, FloatAttr) else v) for k, v in named_attributes
        ]
        return op.name, *op.result_types, *op.operand_types, *attribute_keys

    @staticmethod
    @cache_by_signature
    def from_op(op: Operation) -> Operator:
        interned = _INTERNED.get(key := Operator.compute_key(op))
        if interned is None:
            placeholders = Block(arg_types=op.operand_types).args
            interned = _INTERNED.setdefault(key, Operator(_clone_with_operands(op, placeholders)))
        return interned

    def create(self, operands: Sequence[SSAValue]) -> Operation:
        return _clone_with_operands(self.prototype, operands)


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    """The result of applying `operator` to `operands`."""

    operator: Operator
    operands: tuple[Expression, ...]

    @property
    def name(self) -> str:
        return self.operator.prototype.name

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.operands

    def with_children(self, children: tuple[Expression, ...]) -> Expression:
        return Apply(self.operator, children)

    @property
    def cost(self) -> int:
        return _COSTS.get(self.name, _LIBRARY_CALL_COST if self.name.startswith("math.") else 1)


def _clone_with_operands(op: Operation, operands: Sequence[SSAValue]) -> Operation:
    return op.create(
        operands=operands,
        result_types=[result.type for result in op.results],
        properties=op.properties,
        attributes=op.attributes,
    )


def make_literal(value: IntegerAttr | FloatAttr) -> Expression:
    return _make_literal(
        value, copysign(1, value.value.data) if isinstance(value, FloatAttr) else 1
    )


@lru_cache(maxsize=1024)
def _make_literal(value: IntegerAttr | FloatAttr, _sign: float) -> Expression:
    """Builds a constant. `_sign` is part of the cache key because -0.0 compares equal to 0.0."""
    if isinstance(value, IntegerAttr) and isinstance(value.type, IndexType):
        return IndexValue(Index.from_offset(value.value.data))
    return Apply(Operator.from_op(arith.ConstantOp(value)), ())


def get_literal_value(expression: Expression) -> int | float | None:
    """Returns the value of `expression` if it is a constant, and otherwise None."""
    match expression:
        case IndexValue(index) if not index.varies:
            return index.constant
        case Apply(
            Operator(prototype=arith.ConstantOp(value=IntegerAttr() | FloatAttr() as attribute))
        ):
            return attribute.value.data
    return None


def get_expression_type(expression: Expression) -> Attribute:
    """Returns the type of `expression`, which must not be an `Accumulator`."""
    match expression:
        case Read(source) | Gather(source):
            return get_element_type(source)
        case CapturedValue(value):
            return value.type
        case Apply(operator):
            return operator.prototype.result_types[0]
    return IndexType()


def make_apply(
    create_op: Callable[..., Operation], types: Sequence[Attribute], *operands: Expression
) -> Expression:
    """Returns an `Apply` to `operands` of the op that `create_op` builds from values of `types`."""
    return Apply(Operator.from_op(create_op(*Block(arg_types=types).args)), operands)


def make_binary(
    create_op: Callable[[SSAValue, SSAValue], Operation],
    element: Attribute,
    left: Expression,
    right: Expression,
) -> Expression:
    return make_apply(create_op, [element] * 2, left, right)


def make_conversion(
    create_op: Callable[[SSAValue, Any], Operation],
    source_type: Attribute,
    result_type: Attribute,
    value: Expression,
) -> Expression:
    """Returns the expression that converts `value` with the cast op that `create_op` builds."""
    return make_apply(lambda operand: create_op(operand, result_type), [source_type], value)


def walk(*roots: Expression) -> tuple[Expression, ...]:
    """Returns the distinct subexpressions of `roots` in postorder."""
    if len(roots) == 1:
        return roots[0].postorder if roots[0].children else roots
    return tuple(dict.fromkeys(expression for root in roots for expression in root.postorder))


def rewrite(
    roots: Iterable[Expression], transform: Callable[[Expression], Expression]
) -> list[Expression]:
    """Rebuilds `roots` bottom-up, applying `transform` once to each distinct subexpression."""
    roots = list(roots)
    replacements: dict[Expression, Expression] = {}
    for expression in walk(*roots):
        old = expression.children
        new = old and tuple(map(replacements.__getitem__, old))
        replacements[expression] = transform(
            expression if new == old else expression.with_children(new)
        )
    return [replacements[root] for root in roots]


def replace_subexpression(root: Expression, old: Expression, new: Expression) -> Expression:
    return rewrite([root], lambda expression: new if expression is old else expression)[0]


def substitute_loops(
    expression: Expression, loops: Sequence[Index] | dict[int, Index]
) -> Expression:
    """Replaces each loop variable `i` in `expression` with `loops[i]`, but not in its children."""
    if isinstance(expression, Read):
        return Read(expression.source, tuple([i.substitute(loops) for i in expression.indices]))
    if isinstance(expression, IndexValue):
        return IndexValue(expression.index.substitute(loops))
    return expression


def walk_indices(*roots: Expression) -> Iterator[Index]:
    for expression in walk(*roots):
        if isinstance(expression, Read):
            yield from expression.indices
        elif isinstance(expression, IndexValue):
            yield expression.index


def can_express_reads(*roots: Expression) -> bool:
    """Returns whether every read under `roots` can be expressed as an operand of a linalg op."""
    reads = (expression for expression in walk(*roots) if isinstance(expression, Read))
    return all(index.fits_operand for read in reads for index in read.indices)


def collect_expression_loops(*roots: Expression) -> frozenset[int]:
    return collect_index_loops(walk_indices(*roots))


def compute_expression_cost(*roots: Expression) -> int:
    return sum(expression.cost for expression in walk(*roots))
