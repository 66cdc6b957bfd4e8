"""Nodes for the integers that the IR does not compute: extents, arguments and loaded values."""

from collections.abc import Mapping
from functools import partial, reduce
from typing import NamedTuple

from xdsl.ir import SSAValue

from memplan.analysis.sizes.algebra import AtomFunction
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.integers import ScalarOpSpec
from memplan.analysis.sizes.polynomial import Atom, Interval, Size
from memplan.analysis.sizes.shapes import Quantity
from memplan.passes.checking.validate_rewrites.program import Node, NodeInterner, ScalarData

_FUNCTIONS = {
    AtomFunction.MIN: "min",
    AtomFunction.MAX: "max",
    AtomFunction.FLOOR_DIVIDE: "floordiv",
    AtomFunction.LESS: "less",
    AtomFunction.EQUAL: "equal",
    AtomFunction.SELECT: "select",
}


class Symbol(NamedTuple):
    """The data of a node for a free variable in `interval`. The node's operands, if any, also bound
    it.
    """

    quantity: Quantity | None
    interval: Interval


class UnknownResolver:
    """Expresses unknown integers as nodes, with the equalities and bounds of the size analysis.

    The analysis is queried only before the pass, and its cached results serve both snapshots.
    """

    def __init__(self, nodes: NodeInterner) -> None:
        self._nodes = nodes
        self._sizes: Sizes | None = Sizes()
        self._quantity_nodes: dict[Quantity, Node] = {}
        self._atom_nodes: dict[Atom, Node] = {}

    def close(self) -> None:
        """Discards the size analysis, which the pass is about to invalidate."""
        self._sizes = None

    def resolve(self, value: SSAValue, axis: int | None, computed: Mapping[SSAValue, Node]) -> Node:
        """Returns the node for the integer `value`, or for its dimension `axis` if that is not
        None.

        `computed` has the nodes of the values read so far.
        """
        quantity = Quantity(value, axis)
        if quantity not in self._quantity_nodes:
            if self._sizes is None:
                return self._nodes("symbol", Symbol(quantity, Interval()))
            size = (
                self._sizes.infer_value(value)
                if axis is None
                else self._sizes.infer_dim(value, axis)
            )
            self._quantity_nodes[quantity] = self._convert_size(size, computed)
        return self._quantity_nodes[quantity]

    def _convert_size(self, size: Size, computed: Mapping[SSAValue, Node]) -> Node:
        nodes = self._nodes
        if any(atom not in self._atom_nodes for atom in size.iter_atoms()):
            for atom in size.collect_transitive_atoms():
                if atom not in self._atom_nodes:
                    self._atom_nodes[atom] = self._convert_atom(atom, computed)
        if size.atom:
            return self._atom_nodes[size.atom]
        terms = [
            reduce(
                partial(nodes.make_binary, "mul"),
                map(self._atom_nodes.__getitem__, atoms),
                nodes.make_constant(n),
            )
            for atoms, n in size.terms
        ]
        return reduce(partial(nodes.make_binary, "add"), terms or [nodes.make_constant(0)])

    def _convert_atom(self, atom: Atom, computed: Mapping[SSAValue, Node]) -> Node:
        nodes, meaning = self._nodes, atom.meaning
        operands = [self._convert_size(operand, computed) for operand in atom.span or atom.operands]
        if isinstance(meaning, AtomFunction):
            return nodes(_FUNCTIONS[meaning], None, *operands)
        if isinstance(meaning, ScalarOpSpec):
            return nodes("scalar", ScalarData(meaning, meaning), *operands)
        assert isinstance(meaning, Quantity)
        node = computed.get(meaning.value)
        if node and meaning.selector is None:
            return node
        if node and isinstance(meaning.selector, int) and node.kind not in ("opaque", "buffer"):
            return nodes("dim", None, node, nodes.make_constant(meaning.selector))
        return nodes("symbol", Symbol(meaning, atom.interval), *operands)
