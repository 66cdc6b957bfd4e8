"""A conservative points-to analysis: the graph of what each value may refer to.

If a non-buffer value may refer to a buffer, an op that uses it is assumed to capture it and to
propagate it to every value that it defines, unless the op's behavior rules that out.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import AnyFloat, i1
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import BlockArgument, Operation, SSAValue, Use
from xdsl.traits import IsTerminator

from memplan.analysis.graphs import walk_reachable
from memplan.dialects.effects import is_side_effect_free
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp, StorageType
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.interfaces.behaviour import BORROWS, Behaviour, has_synchronous_regions, is_buffer
from memplan.interfaces.control_flow import Control, is_control
from memplan.passes.checking.verify_memory_plan.invocations import Invocations

Origin = SSAValue | CallOp
"""A value, or a call, which represents the tensors that the callee places in a storage operand."""


@dataclass(frozen=True)
class Escape:
    """What escapes from a function through one result, its captures, or its frees."""

    arguments: frozenset[int] = frozenset()
    is_owned: bool = False
    """Whether the escaping value may be a storage or a tensor that the function allocated."""
    is_placed: bool = False
    """Whether it may be a tensor in a storage that the caller passed."""


@dataclass(frozen=True)
class EscapeSummary:
    """The effect of a function on references, as its callers see it."""

    results: tuple[Escape, ...]
    captures: Escape = Escape()
    frees: Escape = Escape()


def is_storage(value: SSAValue) -> bool:
    return isinstance(value.type, StorageType)


def is_object(value: SSAValue) -> bool:
    """Returns whether `value` is a buffer or a storage."""
    return is_buffer(value) or is_storage(value)


def collect_nested_operands(op: Operation) -> list[SSAValue]:
    """Returns the operands of `op` and of all ops nested in it."""
    return [operand for inner in walk_ops(op) for operand in inner.operands]


def collect_async_origins(start: Operation) -> list[Origin]:
    """Returns what the asynchronous op `start` uses: all nested operands, and the frames of nested
    calls.
    """
    return [
        *collect_nested_operands(start),
        *(op for op in walk_ops(start) if isinstance(op, CallOp)),
    ]


def has_own_token(op: Operation, behaviour: Behaviour) -> bool:
    """Returns whether `op` starts asynchronous work whose token is one of its results."""
    token = behaviour.starts
    return token is not None and token.value in op.results and not token.indices


def has_opaque_regions(op: Operation, behaviour: Behaviour) -> bool:
    """Whether nothing says when the regions of `op` run, so that they may run at any later time."""
    return bool(op.regions) and not behaviour.known and not has_synchronous_regions(op)


class PointsTo:
    """The points-to graph of one function. `summaries` has the current summary of each defined
    function.
    """

    def __init__(
        self, function: FuncOp, summaries: Mapping[FuncOp, EscapeSummary], invocations: Invocations
    ) -> None:
        self.function = function
        self.behaviours = dict(invocations.behaviours[function])
        self.calls: dict[CallOp, FuncOp] = {}
        """The callee of each call to a function that has a body."""
        self.captures: defaultdict[Operation, list[Origin]] = defaultdict(list)
        self.sources: defaultdict[Hashable, list[Origin]] = defaultdict(list)
        self.flows: defaultdict[Hashable, list[SSAValue]] = defaultdict(list)
        """The inverse of `sources`."""
        self._allocated: list[SSAValue] = []
        self._frame_results: list[SSAValue] = []
        for op, behaviour in self.behaviours.items():
            if isinstance(op, CallOp) and (callee := invocations.calls.get(op)):
                self.calls[op] = callee
                self.behaviours[op] = behaviour = self._apply_summary(
                    op, summaries[callee], behaviour
                )
            elif captured_arguments := _find_captured_arguments(
                invocations.invoked.get(op, ()), summaries
            ):
                # The mapping from operands to arguments is unknown, so match them by type.
                takes_objects, types = (
                    any(map(is_object, captured_arguments)),
                    {argument.type for argument in captured_arguments},
                )
                self.captures[op] += (
                    v for v in collect_nested_operands(op) if takes_objects or v.type in types
                )
            if op in invocations.invoked and op not in self.calls:
                freed = _find_freed_operands(op, invocations.invoked[op], summaries)
                self.behaviours[op] = replace(behaviour, frees=[*behaviour.frees, *freed])
            self._visit_op(op, behaviour)
        # Any scalar argument that a caller passes may be an address.
        arguments = [
            a for a in function.args if is_object(a) or function in invocations.invoked_functions
        ]
        self._propagate_addresses([*arguments, *self._allocated, *self._frame_results])
        self._owning = set(
            walk_reachable(self._allocated, lambda v: filter(is_object, self.flows.get(v, ())))
        )
        self._roots = {*function.args, *self._allocated}

    def iter_referrers(self, origins: Iterable[Hashable]) -> Iterator[Hashable]:
        """Yields `origins` and every value that may refer to one of them."""
        return walk_reachable(origins, lambda origin: self.flows.get(origin, ()))

    def iter_referents(self, origins: Iterable[Origin]) -> Iterator[Origin]:
        """Yields `origins` and everything that they may refer to."""
        return walk_reachable(origins, lambda origin: self.sources.get(origin, ()))

    def find_storages(self, value: SSAValue) -> list[SSAValue]:
        """Returns the allocated or argument storages that the storage-typed `value` may be."""

        def get_storage_sources(storage: SSAValue) -> Iterable[SSAValue]:
            sources = self.sources.get(storage, ())
            return (
                source for source in sources if isinstance(source, SSAValue) and is_storage(source)
            )

        return [
            storage
            for storage in walk_reachable([value], get_storage_sources)
            if storage in self._roots
        ]

    def is_owning(self, value: SSAValue) -> bool:
        """Returns whether `value` may own a reference that must be killed."""
        return value in self._owning

    def summarize(self, in_transfer: Iterable[Origin]) -> EscapeSummary:
        """Returns the function's escape summary. `in_transfer` is what transfers may still use on
        return.
        """
        terminators = [block.last_op for block in self.function.body.blocks]
        returns = [terminator for terminator in terminators if isinstance(terminator, ReturnOp)]
        result_count = len(self.function.function_type.outputs)
        results = [
            self._summarize_escape([terminator.operands[index] for terminator in returns])
            for index in range(result_count)
        ]
        captured = [
            *in_transfer,
            *(origin for origins in self.captures.values() for origin in origins),
        ]
        freed: list[Origin] = [v for behaviour in self.behaviours.values() for v in behaviour.frees]
        return EscapeSummary(
            tuple(results), self._summarize_escape(captured), self._summarize_escape(freed)
        )

    def _summarize_escape(self, escaping: list[Origin]) -> Escape:
        origins = set(self.iter_referents(escaping))
        storages = [
            s
            for origin in origins
            for v in _get_storage_operands(origin)
            for s in self.find_storages(v)
        ]
        return Escape(
            frozenset(a.index for a in self.function.args if a in origins),
            not self._owning.isdisjoint(escaping),
            any(isinstance(storage, BlockArgument) for storage in storages),
        )

    def _add_edge(self, value: SSAValue, source: Origin) -> None:
        self.sources[value].append(source)
        self.flows[source].append(value)

    def _visit_op(self, op: Operation, behaviour: Behaviour) -> None:
        """Records the allocations, alias edges and captures of `op`."""
        if isinstance(op, AllocStorageOp | AllocTensorOp):
            self._allocated += op.results
            return
        edges: list[tuple[SSAValue, Origin]] = [*behaviour.aliases, *behaviour.forwards]
        if not behaviour.known and behaviour.reads:
            possible_addresses = [
                v
                for v in _collect_computed_values(op, behaviour)
                if not isinstance(v.type, AnyFloat)
            ]
            edges += ((value, buffer) for value in possible_addresses for buffer in behaviour.reads)
        if behaviour.starts and has_own_token(op, behaviour):
            edges += ((behaviour.starts.value, origin) for origin in collect_async_origins(op))
        for value, source in edges:
            self._add_edge(value, source)
        if has_opaque_regions(op, behaviour):
            self.captures[op] += (
                v for v in collect_nested_operands(op) if not op.is_ancestor(v.owner)
            )
        if behaviour.captures:
            self.captures[op] += behaviour.captures

    def _apply_summary(self, op: CallOp, summary: EscapeSummary, declared: Behaviour) -> Behaviour:
        """Records the effects of the call `op`, and returns its `declared` behavior refined by
        `summary`.
        """

        def get_operands(escape: Escape) -> list[SSAValue]:
            return [op.operands[position] for position in sorted(escape.arguments)]

        aliases: list[tuple[SSAValue, SSAValue]] = []
        for result, escape in zip(op.results, summary.results):
            aliases += ((result, operand) for operand in get_operands(escape))
            if escape.is_owned:
                self._allocated.append(result)
            if escape.is_placed:
                self._frame_results.append(result)
                self._add_edge(result, op)
        if summary.captures.is_placed:
            self.captures[op].append(op)
        captures = [*declared.captures, *get_operands(summary.captures)]
        return replace(
            declared, aliases=aliases, captures=captures, frees=get_operands(summary.frees)
        )

    def _propagate_addresses(self, seeds: list[SSAValue]) -> None:
        """Adds the conservative edges and captures for non-buffer values derived from `seeds`."""

        def visit_value(value: SSAValue) -> Iterable[SSAValue]:
            for use in () if is_object(value) else value.uses:
                if not self._is_described_use(value, use):
                    behaviour = self.behaviours[use.operation]
                    for computed in _collect_computed_values(use.operation, behaviour):
                        self._add_edge(computed, value)
                    if _may_capture(use.operation, behaviour):
                        self.captures[use.operation].append(value)
            return self.flows.get(value, ())

        for _ in walk_reachable(seeds, visit_value):
            pass

    def _is_described_use(self, value: SSAValue, use: Use) -> bool:
        """Returns whether an op behavior specifies what `use` does with `value`."""
        op, behaviour = use.operation, self.behaviours[use.operation]
        if op in self.calls or isinstance(op, ReturnOp):
            return True
        if is_control(op, Control.COUNTED_LOOP):
            return use.index >= len(op.operands) - len(op.results)
        outer = op.parent_op() if op.next_op is None else None
        forwards = self.behaviours[outer].forwards if outer and outer in self.behaviours else ()
        return (
            value in behaviour.reads
            or value in behaviour.writes
            or any(token.value is value for token in behaviour.awaits)
            or any(source is value for _, source in (*behaviour.forwards, *forwards))
        )


def _find_captured_arguments(
    functions: Iterable[FuncOp], summaries: Mapping[FuncOp, EscapeSummary]
) -> list[SSAValue]:
    return [
        function.args[index]
        for function in functions
        for index in summaries[function].captures.arguments
    ]


def _find_freed_operands(
    op: Operation, functions: Iterable[FuncOp], summaries: Mapping[FuncOp, EscapeSummary]
) -> list[SSAValue]:
    """The buffers of `op` that have the type of an argument which one of `functions` frees."""
    types = {f.args[index].type for f in functions for index in summaries[f].frees.arguments}
    return [value for value in op.operands if is_buffer(value) and value.type in types]


def _collect_computed_values(op: Operation, behaviour: Behaviour) -> list[SSAValue]:
    """Returns the values that `op` defines, except `i1` values and those that it only forwards."""
    blocks = [*op.successors, *(block for region in op.regions for block in region.blocks)]
    forwarded = {value for value, _ in behaviour.forwards}
    defined = (*op.results, *(argument for block in blocks for argument in block.args))
    return [value for value in defined if value.type != i1 and value not in forwarded]


def _may_capture(op: Operation, behaviour: Behaviour) -> bool:
    """Returns whether `op` may store an address operand for later use."""
    if op.has_trait(IsTerminator, value_if_unregistered=False):
        return True
    if behaviour.known:  # the signature of a function says what it captures
        return bool(behaviour.writes) and not (behaviour.starts or isinstance(op, CallOp))
    computes = get_dialect_name(op) in ("arith", "math") or is_side_effect_free(op)
    return not computes and BORROWS not in op.attributes


def _get_storage_operands(origin: Origin) -> list[SSAValue]:
    if isinstance(origin, CallOp):
        return list(filter(is_storage, origin.operands))
    return [origin.owner.storage] if isinstance(origin.owner, AllocTensorOp) else []
