"""A snapshot of a function as plain data, which is unaffected when a pass changes the IR."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.sizes.integers import ScalarOpSpec
from memplan.passes.checking.validate_rewrites.forms import AffineForms

VIEW_KINDS = ("subview", "expand_shape", "collapse_shape", "cast")
INDEX_ARITHMETIC = ("add", "sub", "mul", "floordiv")
_PER_ELEMENT_KINDS = ("element", "loop", "load", "assert")


class Node:
    """A node of the expression graph that computes a value. `NodeInterner` makes equal nodes
    identical.
    """

    __slots__ = (
        "data",
        "is_affine",
        "kind",
        "operands",
        "varies_by_element",
        "varies_by_iteration",
    )

    def __init__(self, kind: str, data: Any, operands: tuple[Node, ...]) -> None:
        self.kind, self.data, self.operands = kind, data, operands
        self.varies_by_iteration: bool = kind == "counter" or any(
            [operand.varies_by_iteration for operand in operands]
        )
        """Whether the value changes between iterations of a loop that the pass created."""
        self.varies_by_element: bool = kind in _PER_ELEMENT_KINDS or any(
            [operand.varies_by_element for operand in operands]
        )
        """Whether the value changes between the elements of a linalg op."""
        self.is_affine: bool = (
            not self.varies_by_element
            or kind == "loop"
            or (kind in INDEX_ARITHMETIC and all([operand.is_affine for operand in operands]))
        )
        """Whether the value depends only on the element's indices, in a way that an `AffineForm`
        can express.
        """


class RootData(NamedTuple):
    """The data of a node for an allocation, or for a buffer of unknown origin."""

    value: SSAValue
    signature: Hashable
    """The signature of the defining op."""


class ViewData(NamedTuple):
    """The data of a view's node. The node's operands are the source, then any offsets, sizes and
    strides.
    """

    value: SSAValue
    axes: tuple[Any, ...]
    """The axes that a subview keeps, or the reassociation groups of a reshape."""
    declared_shape: tuple[int, ...]


@dataclass(frozen=True)
class ScalarData:
    """The data of a node for an `arith` or `math` op other than index arithmetic."""

    signature: Hashable
    spec: ScalarOpSpec = field(compare=False)
    is_negative_zero: bool = False
    """Distinguishes the constant -0.0, which compares equal to 0.0."""


class NodeInterner:
    """Creates hash-consed nodes: a call with equal arguments returns the same `Node`."""

    def __init__(self) -> None:
        self._interned: dict[Hashable, Node] = {}

    def __call__(self, kind: str, data: Hashable = None, *operands: Node) -> Node:
        key = kind, data, operands
        return self._interned.get(key) or self._interned.setdefault(key, Node(*key))

    def make_constant(self, value: int) -> Node:
        return self("number", value)

    def make_binary(self, kind: str, a: Node, b: Node) -> Node:
        return self(kind, None, a, b)


def walk_nodes(roots: Iterable[Node], stop_kind: str = "") -> Iterator[Node]:
    """Yields `roots` and their transitive operands once each, skipping the operands of `stop_kind`
    nodes.
    """
    pending = list(dict.fromkeys(roots))
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for operand in () if node.kind == stop_kind else node.operands:
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)


type Operand = int | Node
"""A memory operand of a statement: an operand index, or the node of a buffer that its body loads
from.
"""


@dataclass(frozen=True, eq=False)
class Statement:
    """A linalg op or a copy. Each output axis is indexed by a constant or by a distinct loop."""

    op: Operation
    origin: int
    """An untrusted matching key: a rewritten statement has the `origin` of the one that it came
    from.
    """
    operands: tuple[Node, ...]
    maps: tuple[AffineForms, ...]
    loop_count: int
    reductions: frozenset[int]
    """The loops that do not index the outputs."""
    declared_reductions: frozenset[int]
    results: tuple[Node, ...]
    """One for each output. The outputs are the last operands."""
    assertions: tuple[Node, ...]
    reads: tuple[Operand, ...]

    @property
    def outputs(self) -> range:
        return range(len(self.operands) - len(self.results), len(self.operands))


class Effect(NamedTuple):
    """Any other op with side effects. A pass must preserve it, and its order among the effects."""

    op: Operation
    signature: Hashable
    operands: tuple[Node, ...]


class Loop(NamedTuple):
    """An `scf.for` that the pass created."""

    op: Operation
    induction_variable: Node
    bounds: tuple[Node, ...]
    steps: list[Step]


class Guard(NamedTuple):
    """An `scf.if` that the pass created."""

    condition: Node
    then: list[Step]
    otherwise: list[Step]


type Step = Node | Statement | Effect | Loop | Guard
"""A node is a step if it creates a buffer or a view, because that can trap."""


@dataclass
class Snapshot:
    """The steps of each block of a function, and the conditions that its leading assertions
    require.
    """

    blocks: dict[Block, list[Step]] = field(default_factory=dict)
    """The blocks that existed before the pass. An op that contains one is an `Effect`."""
    shared: set[Node] = field(default_factory=set)
    """The allocations that may be accessed other than by the statements of their own block."""
    preconditions: list[Node] = field(default_factory=list)


def walk_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Yields `steps` and the steps nested in their loops and guards, in preorder."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from walk_steps(step.steps)
        elif isinstance(step, Guard):
            yield from walk_steps((*step.then, *step.otherwise))


def are_equal_steps(old: list[Step], new: list[Step]) -> bool:
    def get_comparison_key(step: Step) -> object:
        return vars(step) if isinstance(step, Statement) else step

    return len(old) == len(new) and all(
        get_comparison_key(a) == get_comparison_key(b) for a, b in zip(old, new)
    )
