"""`Behaviour`, which describes an op's effects on buffers, and the registry of descriptions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from xdsl.dialects.builtin import (
    FixedBitwidthType,
    IndexType,
    MemRefType,
    UnrankedMemRefType,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.traits import IsTerminator

from memplan.dialects.memo import cache_by_identity
from memplan.dialects.structured import as_structured
from memplan.dialects.traversal import get_operands, walk_ops
from memplan.interfaces.op_interface import OpInterface

BORROWS = "memory.borrows"
"""The attribute on an undescribed op that says it stops using its operands when it completes."""
KERNEL = "memory.kernel"
"""The attribute that marks a container op while a pass runs. Each execution has separate memory, so
it is analyzed as a single execution.
"""


class Regions(Enum):
    """How an op runs its regions."""

    EXCLUSIVE = auto()
    """At most one of them, once."""
    REPEATED = auto()
    """Any number of times, one after another."""
    CONCURRENT = auto()
    """Each at most once, all at the same time."""
    PARALLEL = auto()
    """Any number of times, all at the same time."""


class Token(NamedTuple):
    """A handle for awaiting asynchronous work.

    It is either a result of the op that starts the work, or a tag that other work may share: an
    element of a tag buffer, or a channel number.
    """

    value: SSAValue
    indices: tuple[SSAValue, ...] = ()
    drains: bool = False
    """In `awaits`: whether the wait completes all work on the tag, rather than one start."""


Edge = tuple[SSAValue, SSAValue]


@dataclass(slots=True)
class Behaviour:
    """The effects of one op on buffers. Every operand stays valid until the op completes."""

    reads: Sequence[SSAValue] = ()
    writes: Sequence[SSAValue] = ()
    allocates: Sequence[SSAValue] = ()
    """Results that are new buffers."""
    frees: Sequence[SSAValue] = ()
    aliases: Sequence[Edge] = ()
    """Pairs (value, source): the value, of any type, may refer to bytes of the source."""
    forwards: Sequence[Edge] = ()
    """Pairs (value, source): control flow may forward the source to the value.

    An op also lists the pairs of its regions' terminators, which need no description.
    """
    captures: Sequence[SSAValue] = ()
    """Operands that may be accessed at any later time, without an SSA use that shows it."""
    starts: Token | None = None
    """The op keeps using its buffers until this token is awaited."""
    awaits: Sequence[Token] = ()
    regions: Regions = Regions.PARALLEL
    known: bool = True
    """False if the op has no description, so that the other fields are conservative assumptions."""
    overwrites: Sequence[SSAValue] = ()
    """The buffers in `writes` of which the op writes every element and reads none."""
    in_place: Sequence[Edge] = ()
    """Pairs (written, read) that may be one buffer."""
    core: tuple[SSAValue, int] | None = None
    """For `PARALLEL` regions: the block argument that is the core index, and the core count."""
    equivalent_tokens: Sequence[SSAValue] = ()
    """Further results, each an alias of the token in `starts`. Awaiting any one ends the work."""
    may_detach: bool = False
    """Whether work that is never awaited may still run after the outermost function returns."""


Description = Callable[[Any], Behaviour]

_DESCRIPTIONS = OpInterface[Description](unregistered=True)
CONTAINERS = OpInterface[bool](unregistered=True)
_NO_EFFECTS = Behaviour()
_UNKNOWN_WITHOUT_BUFFERS = Behaviour(known=False)


def describe(*ops: type[Operation] | str) -> Callable[[Description], Description]:
    """Returns a decorator that registers a function from an op to its `Behaviour`.

    `ops` are classes or names, and are matched by name. `"dialect.*"` matches the ops of a dialect
    that have no more specific description.
    """
    return _DESCRIPTIONS.attach(*ops)


def behaviour_of(op: Operation) -> Behaviour:
    """Returns the described behavior of `op`, or a conservative one if it has no description."""
    description = _DESCRIPTIONS.lookup(op)
    behaviour = description(op) if description else _build_conservative_behaviour(op)
    is_kernel = op.regions and KERNEL in op.attributes
    return replace(behaviour, regions=Regions.EXCLUSIVE) if is_kernel else behaviour


def is_overwritten_by(op: Operation, buffer: SSAValue) -> bool:
    """Returns whether `op` writes every element of its operand `buffer` and reads none."""
    if list(op.operands).count(buffer) != 1:
        return False
    if linalg_op := as_structured(op):
        loads = any(buffer in inner.operands for inner in walk_ops(linalg_op.body))
        return (
            buffer in linalg_op.outputs
            and linalg_op.overwrites_output(op.operands.index(buffer))
            and not loads
        )
    return buffer in behaviour_of(op).overwrites


def is_buffer(value: SSAValue) -> bool:
    return type(value.type) in (MemRefType, UnrankedMemRefType)


def may_be_handle(value: SSAValue) -> bool:
    """Returns whether `value` could refer to a buffer, as any non-numeric value could."""
    return is_buffer(value) or not _is_number(value.type)


@cache_by_identity
def _is_number(value_type: Attribute) -> bool:
    return isinstance(value_type, FixedBitwidthType | IndexType)


def filter_buffers(values: Iterable[SSAValue]) -> list[SSAValue]:
    return [value for value in values if is_buffer(value)]


def get_live_ins(op: Operation) -> list[SSAValue]:
    """Returns the values that the regions of `op` use and that are defined outside `op`."""
    nested_ops = walk_ops(op)[1:]
    blocks = (block for parent in (op, *nested_ops) for r in parent.regions for block in r.blocks)
    owners = {*nested_ops, *blocks}
    used = (value for nested_op in nested_ops for value in get_operands(nested_op))
    return [value for value in dict.fromkeys(used) if value.owner not in owners]


def has_synchronous_regions(op: Operation) -> bool:
    """Returns whether the undescribed `op` is declared to run its regions synchronously."""
    return BORROWS in op.attributes or bool(CONTAINERS.lookup(op) and not op.results)


def may_defer_regions(op: Operation, behaviour: Behaviour) -> bool:
    """Returns whether the regions of `op` may run after `op` has completed."""
    if not op.regions:
        return False
    return behaviour.starts is not None or not (behaviour.known or has_synchronous_regions(op))


def _build_conservative_behaviour(op: Operation) -> Behaviour:
    """Assumes that an undescribed `op` may read, write, alias and capture its buffers."""
    if _is_terminator(type(op)) and not op.successors:
        return _NO_EFFECTS
    sources = _filter_handles(get_operands(op))
    if not sources and not op.regions:
        return _UNKNOWN_WITHOUT_BUFFERS
    blocks = [block for region in op.regions for block in region.blocks]
    sources += _filter_handles(
        v for block in blocks if block.last_op for v in block.last_op.operands
    )
    arguments = [argument for block in (*blocks, *op.successors) for argument in block.args]
    buffers = filter_buffers(sources)
    may_defer = op.regions and not has_synchronous_regions(op)
    captures = [*buffers, *filter_buffers(get_live_ins(op))] if may_defer else buffers
    return Behaviour(
        reads=buffers,
        writes=buffers,
        aliases=[
            (value, s) for value in _filter_handles([*op.results, *arguments]) for s in sources
        ],
        captures=() if BORROWS in op.attributes else captures,
        known=False,
    )


@cache
def _is_terminator(op_class: type[Operation]) -> bool:
    return op_class.has_trait(IsTerminator, value_if_unregistered=False)


def _filter_handles(values: Iterable[SSAValue]) -> list[SSAValue]:
    return [value for value in values if may_be_handle(value)]
