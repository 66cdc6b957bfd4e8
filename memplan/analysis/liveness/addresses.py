"""Tracks non-buffer values that refer to a buffer: addresses, pointers and tokens.

An op's `Behaviour` lists only the first such value. Every value computed from it also refers to the
buffer, and an op that may store one captures the buffer.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from xdsl.dialects import func
from xdsl.dialects.builtin import AnyFloat, i1
from xdsl.ir import Operation, SSAValue
from xdsl.traits import IsTerminator

from memplan.dialects.effects import is_side_effect_free
from memplan.dialects.memory import StorageType
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.interfaces.behaviour import (
    BORROWS,
    Behaviour,
    Edge,
    behaviour_of,
    get_live_ins,
    is_buffer,
    may_defer_regions,
)
from memplan.interfaces.control_flow import Control, is_control

_ADDRESS_FREE_DIALECTS = ("arith", "builtin", "cf", "linalg", "math", "memory", "scf", "tensor")
"""Dialects whose ops derive no address from a buffer, or capture the buffer if they do."""


def is_buffer_or_storage(value: SSAValue) -> bool:
    return is_buffer(value) or isinstance(value.type, StorageType)


def get_result_token(op: Operation, behaviour: Behaviour) -> SSAValue | None:
    """Returns the result of `op` that identifies the work it starts; None for a tag or no work."""
    token = behaviour.starts
    return token.value if token and token.value.owner is op and not token.indices else None


class AddressAnalysis:
    """Finds the values that may hold a buffer's address.

    The analysis covers a whole module, because a callee's integer arguments may be addresses.
    """

    def __init__(
        self,
        ops: Iterable[Operation],
        get_invoked_functions: Callable[[Operation], Sequence[func.FuncOp]],
        calls_to: Mapping[func.FuncOp, Sequence[func.CallOp]],
    ) -> None:
        self._get_invoked_functions, self._calls_to = get_invoked_functions, calls_to
        self._address_values: set[SSAValue] = set()
        self._dependents: dict[SSAValue, set[Operation]] = {}
        """For each value, the ops that alias it without having it as an operand."""
        self._affected_ops = {op for op in ops if _may_make_address(op)}
        pending = list(self._affected_ops)
        while pending:
            for value in self._propagate_addresses(pending.pop()):
                if not self.may_refer_to_buffer(value):
                    self._address_values.add(value)
                    users = [
                        op for use in value.uses for op in _walk_user_and_ancestors(use.operation)
                    ]
                    self._affected_ops.update(users)
                    pending += (*users, *self._dependents.get(value, ()))

    @property
    def has_addresses(self) -> bool:
        return bool(self._address_values)

    def may_refer_to_buffer(self, value: SSAValue) -> bool:
        return value in self._address_values or is_buffer_or_storage(value)

    def collect_buffer_references(self, op: Operation) -> list[SSAValue]:
        """Returns the values used or defined inside `op` that may refer to a buffer.

        Asynchronous work keeps all of them live.
        """
        values = [value for inner in walk_ops(op) for value in inner.operands]
        values += (v for region in op.regions for inner in walk_ops(region) for v in inner.results)
        return [v for v in dict.fromkeys(values) if self.may_refer_to_buffer(v)]

    def refine(self, op: Operation, behaviour: Behaviour) -> Behaviour:
        """Returns `behaviour` extended with the aliases and captures of the addresses that `op`
        uses.
        """
        if not behaviour.known and may_defer_regions(op, behaviour):
            live_ins = filter(self.may_refer_to_buffer, get_live_ins(op))
            behaviour = replace(behaviour, captures=[*behaviour.captures, *live_ins])
        if op not in self._affected_ops and not behaviour.starts:
            return behaviour
        arithmetic_operands = self._find_arithmetic_operands(op, behaviour)
        aliases = [
            *behaviour.aliases,
            *self._derive_alias_edges(op, behaviour, arithmetic_operands),
        ]
        if (token := get_result_token(op, behaviour)) is not None:
            aliases += ((token, value) for value in self.collect_buffer_references(op))
        stored = arithmetic_operands if _may_store(op, behaviour) else ()
        return replace(behaviour, aliases=aliases, captures=[*behaviour.captures, *stored])

    def _propagate_addresses(self, op: Operation) -> Iterator[SSAValue]:
        """Yields the values that may refer to a buffer because of `op`."""
        callees = self._get_invoked_functions(op)
        if isinstance(op, func.ReturnOp) and isinstance(function := op.parent_op(), func.FuncOp):
            calls = self._calls_to[function]
            edges = [edge for call in calls for edge in zip(call.results, op.operands)]
        elif isinstance(op, func.CallOp) and callees and op in self._calls_to[callees[0]]:
            edges = zip(callees[0].args, op.operands)
        else:
            behaviour = self.refine(op, behaviour_of(op))
            edges = [*behaviour.aliases, *behaviour.forwards]
            for _, source in edges:
                if not self.may_refer_to_buffer(source) and source not in op.operands:
                    self._dependents.setdefault(source, set()).add(op)
            if op.regions and (token := get_result_token(op, behaviour)):
                yield token  # Planning may later allocate a callee's frame inside the regions.
            address_operands = [value for value in op.operands if value in self._address_values]
            edges += (
                (a, v)
                for f in callees
                for a in f.args
                for v in address_operands
                if a.type == v.type
            )
        yield from (value for value, source in edges if self.may_refer_to_buffer(source))

    def _find_arithmetic_operands(self, op: Operation, behaviour: Behaviour) -> list[SSAValue]:
        """Returns the addresses that `op` may compute with, rather than dereference or forward."""
        if get_dialect_name(op) == "linalg":  # Ops in a linalg body have no steps.
            return [
                value
                for value in self.collect_buffer_references(op)
                if value in self._address_values
            ]
        if is_control(op, Control.COUNTED_LOOP):
            bounds = op.operands[: len(op.operands) - len(op.results)]
            return [value for value in bounds if value in self._address_values]
        address_operands = [value for value in op.operands if value in self._address_values]
        listed = {*behaviour.reads, *behaviour.writes, *(t.value for t in behaviour.awaits)}
        listed.update(source for _, source in behaviour.forwards)
        if address_operands and op.next_op is None and (parent := op.parent_op()) is not None:
            listed.update(source for _, source in behaviour_of(parent).forwards)
        return [value for value in address_operands if value not in listed]

    def _derive_alias_edges(
        self, op: Operation, behaviour: Behaviour, arithmetic_operands: list[SSAValue]
    ) -> list[Edge]:
        """Returns edges from the values that `op` defines to the addresses they may be computed
        from.
        """
        forwarded = {value for value, _ in behaviour.forwards}
        defined = [
            value
            for value in _collect_defined_values(op)
            if value.type != i1 and value not in forwarded
        ]
        edges = [(value, source) for value in defined for source in arithmetic_operands]
        if not behaviour.known:
            buffers = [value for value in behaviour.reads if is_buffer(value)]
            edges += ((v, s) for v in defined if not isinstance(v.type, AnyFloat) for s in buffers)
        return edges


def _collect_defined_values(op: Operation) -> list[SSAValue]:
    blocks = [block for region in op.regions for block in region.blocks]
    arguments = [argument for block in (*blocks, *op.successors) for argument in block.args]
    return [*op.results, *arguments]


def _may_make_address(op: Operation) -> bool:
    if get_dialect_name(op) in _ADDRESS_FREE_DIALECTS and op.name != "builtin.unregistered":
        return False
    may_access_buffer = any(map(is_buffer, op.operands)) or (
        op.regions and not isinstance(op, func.FuncOp)
    )
    return bool(may_access_buffer) and not all(map(is_buffer, _collect_defined_values(op)))


def _walk_user_and_ancestors(user: Operation) -> Iterator[Operation]:
    """Yields `user` and its ancestors in the function, whose behaviors may cover its operands."""
    yield user
    inner = user
    while (outer := inner.parent_op()) is not None and not isinstance(outer, func.FuncOp):
        yield outer
        inner = outer


def _may_store(op: Operation, behaviour: Behaviour) -> bool:
    """Returns whether `op` may store an address operand to memory."""
    if isinstance(op, func.CallOp | func.ReturnOp):
        return False
    if get_dialect_name(op) == "linalg" or op.has_trait(IsTerminator, value_if_unregistered=False):
        return True
    if behaviour.known:
        return bool(behaviour.writes) and not behaviour.starts
    is_pure = get_dialect_name(op) in ("arith", "math") or is_side_effect_free(op)
    return not (is_pure or BORROWS in op.attributes)
