"""Emits the ops that compute a symbolic size."""

from collections import ChainMap
from collections.abc import Callable, Hashable, MutableMapping
from functools import lru_cache, reduce

from xdsl.builder import Builder
from xdsl.dialects import arith, memref, tensor
from xdsl.dialects.builtin import (
    IndexType,
    IntegerAttr,
    IntegerType,
    TensorType,
    UnrankedTensorType,
    i1,
)
from xdsl.ir import Attribute, Operation, SSAValue

from memplan.analysis.sizes.algebra import Algebra, AtomFunction
from memplan.analysis.sizes.integers import ScalarOpSpec, is_integer, wrap_integer
from memplan.analysis.sizes.polynomial import Atom, Monomial, Size
from memplan.analysis.sizes.shapes import Quantity

INDEX = IndexType()
_NEGATED_PREDICATES: dict[Hashable, str] = {AtomFunction.LESS: "sge", AtomFunction.EQUAL: "ne"}


class SizeWriter:
    """Emits ops for sizes, and reuses the value of a size that it has already emitted.

    `builder` may therefore move only to points that its previous point dominates. `remap` maps a
    value of the program to the value to use instead. The values of `outer` are reused too, so they
    must dominate the insertion point.
    """

    def __init__(
        self,
        algebra: Algebra,
        builder: Builder,
        remap: Callable[[SSAValue], SSAValue] = lambda value: value,
        outer: SizeWriter | None = None,
    ) -> None:
        self.builder = builder
        self._algebra = algebra
        self._remap = remap
        self._written: MutableMapping[tuple[Size, Attribute], SSAValue] = (
            ChainMap({}, outer._written) if outer else {}
        )
        self._atom_values: MutableMapping[Atom, SSAValue] = (
            ChainMap({}, outer._atom_values) if outer else {}
        )

    def create_nested(self) -> SizeWriter:
        """Returns a writer for a nested region. This writer does not reuse the values it emits."""
        return SizeWriter(self._algebra, self.builder, self._remap, self)

    def register_value(self, size: Size, value: SSAValue) -> None:
        """Records that the existing `value` equals `size`, so that `write` can reuse it."""
        self._written.setdefault((size, value.type), value)
        if size.atom and value.type == INDEX:
            self._atom_values.setdefault(size.atom, value)

    def write(self, size: Size | int, type: Attribute = INDEX) -> SSAValue:
        """Returns a value of `type` that equals `size`, emitting ops if necessary."""
        size = Size.from_value(size)
        if (value := self._written.get((size, type))) is None:
            value = self._written[size, type] = self._emit_size(size, type)
        return value

    def _insert(self, op: Operation) -> SSAValue:
        return self.builder.insert(op).results[0]

    def _emit_binary(self, kind: type[Operation], a: SSAValue, b: SSAValue) -> SSAValue:
        return self._insert(kind.create(operands=[a, b], result_types=[a.type]))

    def _emit_size(self, size: Size, type: Attribute) -> SSAValue:
        if size.constant is not None:
            properties = {"value": _make_integer_attr(size.constant, type)}
            return self._insert(arith.ConstantOp.create(result_types=[type], properties=properties))
        if type == i1 and (negated := (1 - size).atom) and negated.meaning in _NEGATED_PREDICATES:
            a, b = map(self.write, negated.operands)
            return self._insert(arith.CmpiOp(a, b, _NEGATED_PREDICATES[negated.meaning]))
        if any(atom not in self._atom_values for atom in size.iter_atoms()):
            for atom in size.collect_transitive_atoms():
                if atom not in self._atom_values:
                    self._atom_values[atom] = self._emit_atom(atom)
        if size.atom and self._atom_values[size.atom].type == type:
            return self._atom_values[size.atom]
        if type == i1:
            return self._insert(arith.CmpiOp(self.write(size), self.write(0), "ne"))
        if type != INDEX:
            return self._insert(arith.IndexCastOp(self.write(size), type))
        if size.atom is None:
            terms = (self._emit_term(*term) for term in reversed(size.terms))
            return reduce(lambda a, b: self._emit_binary(arith.AddiOp, a, b), terms)
        value = self._atom_values[size.atom]
        if value.type == i1:
            return self._insert(arith.SelectOp(value, self.write(1), self.write(0)))
        return self._insert(arith.IndexCastOp(value, INDEX))

    def _emit_term(self, monomial: Monomial, coefficient: int) -> SSAValue:
        term = Size(((monomial, coefficient),))
        if term.atom or not monomial:
            return self.write(term)
        if (term, INDEX) not in self._written:
            last = Size.from_value(monomial[-1] if coefficient == 1 else coefficient)
            first = self._emit_term(monomial[:-1] if coefficient == 1 else monomial, 1)
            self._written[term, INDEX] = self._emit_binary(arith.MuliOp, first, self.write(last))
        return self._written[term, INDEX]

    def _emit_atom(self, atom: Atom) -> SSAValue:
        meaning = atom.meaning
        if isinstance(meaning, Quantity):
            return self._emit_quantity(self._remap(meaning.value), meaning.selector)
        if isinstance(meaning, ScalarOpSpec):
            return self._emit_scalar_op(meaning, atom.operands)
        a, b = (self.write(operand) for operand in atom.operands[-2:])
        match meaning:
            case AtomFunction.MIN:
                return self._emit_binary(arith.MinSIOp, a, b)
            case AtomFunction.MAX:
                return self._emit_binary(arith.MaxSIOp, a, b)
            case AtomFunction.FLOOR_DIVIDE:
                return self._insert(
                    arith.FloorDivSIOp(a, self._emit_nonzero_divisor(atom.operands[1], INDEX))
                )
            case AtomFunction.SELECT:
                return self._insert(arith.SelectOp(self.write(atom.operands[0], i1), a, b))
        return self._insert(arith.CmpiOp(a, b, "slt" if meaning is AtomFunction.LESS else "eq"))

    def _emit_quantity(self, value: SSAValue, selector: int | tuple[int, ...] | None) -> SSAValue:
        if selector is None:
            return value
        if isinstance(selector, tuple):
            assert isinstance(value.type, TensorType)
            index = [self.write(i) for i in selector]
            return self._insert(tensor.ExtractOp(value, index, value.type.element_type))
        if isinstance(value.type, TensorType | UnrankedTensorType):
            return self._insert(tensor.DimOp(value, self.write(selector)))
        return self._insert(memref.DimOp(value, self.write(selector)))

    def _emit_scalar_op(self, spec: ScalarOpSpec, operands: tuple[Size, ...]) -> SSAValue:
        values = [self.write(size, type) for size, type in zip(operands, spec.operand_types)]
        if is_integer(spec.result_type) and ("div" in spec.name or "rem" in spec.name):
            values[1] = self._emit_nonzero_divisor(operands[1], spec.result_type)
        return self._insert(
            spec.kind.create(
                operands=values,
                result_types=[spec.result_type],
                properties=dict(spec.properties),
            )
        )

    def _emit_nonzero_divisor(self, size: Size, type: Attribute) -> SSAValue:
        """Emits `size` with zero replaced by 1: the new division may be outside the program's
        guard.
        """
        value, bounds = self.write(size, type), self._algebra.compute_interval(size)
        if not bounds.low_or_inf <= 0 <= bounds.high_or_inf or self._algebra.match_zero_guard(size):
            return value
        is_zero = self._insert(arith.CmpiOp(value, self.write(0, type), "eq"))
        return self._insert(arith.SelectOp(is_zero, self.write(1, type), value))


@lru_cache(maxsize=1024)
def _make_integer_attr(value: int, type: Attribute) -> Attribute:
    assert isinstance(type, IndexType | IntegerType)
    return IntegerAttr(wrap_integer(value, type).constant or 0, type)
