"""Computes which values may refer to each allocation, and how long each reference is needed.

`kill-after-last-use` and `convert-memory-to-memref` both use this analysis.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache, partial

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, Operation, Region, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.liveness.addresses import get_result_token, is_buffer_or_storage
from memplan.analysis.liveness.aliases import AliasGraph
from memplan.analysis.liveness.call_graph import CallGraph
from memplan.analysis.symbols import get_enclosing_function
from memplan.dialects.attributes import UNPLANNED, get_unplanned_reason
from memplan.dialects.memory import AllocTensorOp
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_defining_block
from memplan.interfaces.async_dialect import is_coroutine
from memplan.interfaces.behaviour import is_buffer
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.passes.planning.ownership.control_flow_edges import has_edges, split_branch_edges

Graph = defaultdict[SSAValue, list[SSAValue]]

DETACHED = "asynchronous work that nothing awaits may use it after the function has returned"
"""The reason in `memory.unplanned` of a buffer that must not be released."""

_ALLOCATORS = ("bufferization.clone", "memory.alloc_storage", "memref.alloc")


class References:
    """The reference graph of a module.

    The constructor splits the edges of `cf` branches, and changes the IR in no other way.
    """

    def __init__(self, module: ModuleOp) -> None:
        for op in [op for op in walk_ops(module) if op.successors]:
            split_branch_edges(op)
        self.position: dict[Operation, int] = {}
        self.allocations: list[SSAValue] = []
        """The allocated buffers and storages that the program does not free explicitly."""
        self.placed_tensors: list[SSAValue] = []
        self.aliases = AliasGraph(is_buffer_or_storage)
        """The alias edges between values that own a reference, within each function."""
        self.merges: set[SSAValue] = set()
        """The values that receive a reference from control flow or from a call."""
        self.implicit_users: defaultdict[SSAValue, list[Operation]] = defaultdict(list)
        """For each value, the ops that need its bytes without having it as an operand."""
        self.pinned: set[SSAValue] = set()
        """Allocations and call results whose bytes may be needed after their region has ended."""
        self.graph = CallGraph(module)
        self.calls = self.graph.calls_to
        self.passed_to: Graph = defaultdict(list)
        """Edges across calls: from a returned value to the result, and from an operand to a
        returned argument.
        """
        self.untracked: Graph = defaultdict(list)
        """Alias edges that leave the region of an unknown op. Their sources count as captured."""

        self._addresses = AliasGraph(self.graph.addresses.may_refer_to_buffer)
        """Alias edges to and from addresses and tokens, which refer to a buffer but own no
        reference.
        """
        self._region_exits: defaultdict[SSAValue, list[Operation]] = defaultdict(list)
        """For each value, the terminators through which an alias of it leaves its region."""
        self._freed: list[SSAValue] = []
        self._captured: list[SSAValue] = []
        self._detached: list[SSAValue] = []
        self._started: list[tuple[Operation, SSAValue | None]] = []
        referenced = [function for function in self.calls if function in self.graph.address_taken]
        for group in self.graph.find_components(
            None if self.graph.addresses.has_addresses else referenced
        ):
            self.graph.summarize(group)
        for function in self.calls:
            for op in walk_ops(function.body):
                self._visit_op(op)
        self._link_calls()
        self._link_addresses_at_calls()
        self._extend_for_addresses()
        self._extend_for_transfers()
        self._extend_for_captures()
        freed = set(walk_reachable(self._freed, self._build_source_lookup()))
        self.allocations = [v for v in self.allocations if v not in freed or not is_buffer(v)]

    def iter_derived_values(self, starts: Iterable[SSAValue]) -> Iterator[SSAValue]:
        """Yields every value that may refer to one of `starts`, including across calls."""
        return walk_reachable(
            starts, lambda v: (*self.aliases.get_targets(v), *self.passed_to.get(v, ()))
        )

    def collect_users(self, values: Iterable[SSAValue]) -> list[Operation]:
        """Returns the ops that use `values`, as an operand or implicitly."""
        users: list[Operation] = []
        for value in values:
            users += (use.operation for use in value.uses)
            users += self.implicit_users.get(value, ())
        return users

    def _visit_op(self, op: Operation) -> None:
        """Records the allocations, alias edges, frees and captures of `op`."""
        self.position[op] = len(self.position)
        if type(op) is func.CallOp and self.graph.get_invoked_functions(op):
            self.merges.update(filter(is_buffer_or_storage, op.results))
            return
        behaviour = self.graph.describe(op)
        if behaviour.allocates and op.name in _ALLOCATORS:
            self.allocations += behaviour.allocates
        elif type(op) is AllocTensorOp:
            self.placed_tensors.append(op.tensor)
        if UNPLANNED in op.attributes and get_unplanned_reason(op) == DETACHED:
            self._detached += op.results
        token = get_result_token(op, behaviour)
        for value, source in behaviour.aliases:
            if value is token and _is_defined_in(source, op):
                continue
            if behaviour.known and is_buffer_or_storage(source) and source not in op.operands:
                self._add_indirect_edge(value, source, op)
            else:
                self._add_alias_edge(value, source, op)
        for value, source in behaviour.forwards:
            if has_edges(op) and is_buffer_or_storage(value):
                self.merges.add(value)
            self._add_alias_edge(value, source, op)
        self._freed += behaviour.frees
        self._captured += behaviour.captures
        if behaviour.starts:
            self._started.append((op, token))

    def _add_alias_edge(self, value: SSAValue, source: SSAValue, op: Operation) -> None:
        """Records that `op` makes `value` an alias of `source`."""
        if not (is_buffer_or_storage(value) and is_buffer_or_storage(source)):
            if self.graph.addresses.may_refer_to_buffer(source):
                self._addresses.add([(value, source)])
        elif value in self.merges or (source in op.operands and not op.successors):
            self.aliases.add([(value, source)])
        else:  # the value leaves an unknown op's region, where references cannot be tracked
            self._captured.append(source)
            self.untracked[source].append(value)

    def _add_indirect_edge(self, value: SSAValue, source: SSAValue, op: Operation) -> None:
        """Records that `value` keeps `source` live like an address, without owning a reference."""
        self._addresses.add([(value, source)])
        if is_buffer_or_storage(value):
            self.untracked[source].append(value)
        if _is_defined_in(source, op):
            self._region_exits[source] += get_exit_terminators(op)

    def _link_addresses_at_calls(self) -> None:
        for calls in self.calls.values() if self.graph.addresses.has_addresses else ():
            for value, source in (edge for op in calls for edge in self.graph.describe(op).aliases):
                if source not in self.aliases.get_sources(value):
                    self._addresses.add([(value, source)])

    def _link_calls(self) -> None:
        """Links each call result to the operands the callee may return, up to a fixed point."""
        for function, calls in self.calls.items():
            for ret in get_exit_terminators(function) if calls else ():
                for position, value in enumerate(ret.operands):
                    if is_buffer_or_storage(value):
                        self.passed_to[value] += (call.results[position] for call in calls)
        visited: set[tuple[SSAValue, int]] = set()
        pending = [function for function, calls in self.calls.items() if calls]
        while pending:
            function = pending.pop()
            for argument, position in self._find_returned_arguments(function):
                if (argument, position) not in visited:
                    visited.add((argument, position))
                    for call in self.calls[function]:
                        self._add_alias_edge(
                            call.results[position], call.operands[argument.index], call
                        )
                        self.passed_to[call.operands[argument.index]].append(argument)
                        pending.append(get_enclosing_function(call))
            pending = list(dict.fromkeys(pending))

    def _find_returned_arguments(self, function: func.FuncOp) -> list[tuple[BlockArgument, int]]:
        """Returns each argument that `function` may return, with the index of that result."""
        return [
            (argument, position)
            for ret in get_exit_terminators(function)
            for position, value in enumerate(ret.operands)
            for upstream in [set(walk_reachable([value], self.aliases.get_sources))]
            for argument in filter(is_buffer_or_storage, function.args)
            if argument in upstream
        ]

    def get_call_operands(self, value: SSAValue) -> list[SSAValue]:
        """Returns the operands that callers pass for `value`, or [] if it is not a function
        argument.
        """
        block = value.owner
        if not isinstance(block, Block) or block.prev_block is not None:
            return []
        function = block.parent_op()
        calls = self.calls[function] if isinstance(function, func.FuncOp) else ()
        return [call.operands[block.args.index(value)] for call in calls]

    def _build_source_lookup(self) -> Callable[[SSAValue], Iterable[SSAValue]]:
        """Returns a function that gives the alias sources of a value, including across calls."""
        returned: Graph = defaultdict(list)
        for source, values in self.passed_to.items():
            for value in values:
                returned[value].append(source)
        return lambda v: (
            *self.aliases.get_sources(v),
            *returned.get(v, ()),
            *self.get_call_operands(v),
        )

    def _extend_for_addresses(self) -> None:
        """Keeps each buffer or storage live at every use of an address or token derived from it."""

        def get_targets(value: SSAValue) -> Iterable[SSAValue]:
            return (*self._addresses.get_targets(value), *self.aliases.get_targets(value))

        arguments = {argument for function in self.calls for argument in function.args}
        for source in [*filter(is_buffer_or_storage, self._addresses.targets)]:
            users = self.collect_users(walk_reachable(self._addresses.targets[source], get_targets))
            users_and_exits = [*users, *self._region_exits.get(source, ())]
            if (
                region := _find_enclosing_region(users_and_exits, get_defining_block(source))
            ) is None:
                self._find_extendable_sources(
                    [source], arguments.__contains__
                )  # the callers keep their operands live
                continue
            branching_regions = {op.parent_region() for op in users if op.successors}
            for value in self._find_extendable_sources(
                [source], partial(_is_visible_in, region, branching_regions)
            ):
                self.implicit_users[value] += users

    def _extend_for_transfers(self) -> None:
        """Keeps the buffers of each asynchronous op live until it is sure to have completed."""
        get_waits = cache(lambda function: self.graph.compute_lifetimes(function).waits)
        for op, token in self._started:
            waits = get_waits(get_enclosing_function(op))
            used_values = [
                v
                for v in self.graph.addresses.collect_buffer_references(op)
                if not _is_defined_in(v, op)
            ]
            if token is not None and waits.is_awaited(token):
                continue  # the token refers to the buffers, and its wait is a use
            if (end := waits.find_completion_op(op)) is None:
                self._captured += used_values
                continue
            for value in self._find_extendable_sources(
                used_values, lambda v, end=end: get_defining_block(v).is_ancestor(end)
            ):
                self.implicit_users[value].append(end)

    def _extend_for_captures(self) -> None:
        """Keeps captures live until the outermost function returns, and pins detached ones."""

        def is_in_outermost_entry_block(value: SSAValue) -> bool:
            block = get_defining_block(value)
            function = block.parent_op()
            is_root = isinstance(function, func.FuncOp) and self.graph.is_outermost(function)
            return (
                is_root
                and block.prev_block is None
                and not is_coroutine(get_enclosing_function(block))
            )

        for value in self._find_extendable_sources(self._captured, is_in_outermost_entry_block):
            self.implicit_users[value] += get_exit_terminators(
                get_enclosing_function(get_defining_block(value))
            )
        self._find_extendable_sources(self._detached, lambda value: False)

    def _find_extendable_sources(
        self, values: list[SSAValue], is_extendable: Callable[[SSAValue], bool]
    ) -> list[SSAValue]:
        """Returns the nearest sources of `values` that satisfy `is_extendable`.

        The op results visited on the way that do not satisfy it are pinned, and so never released.
        """

        def get_sources(value: SSAValue) -> Iterable[SSAValue]:
            address_sources = self._addresses.get_sources(value)
            if not is_extendable(value):
                return (
                    *address_sources,
                    *self.aliases.get_sources(value),
                    *self.get_call_operands(value),
                )
            return address_sources

        visited = [
            value for value in walk_reachable(values, get_sources) if is_buffer_or_storage(value)
        ]
        self.pinned.update(
            v for v in visited if isinstance(v.owner, Operation) and not is_extendable(v)
        )
        return list(filter(is_extendable, visited))


def _is_defined_in(value: SSAValue, op: Operation) -> bool:
    """Returns whether `value` is defined in a region of `op`, which then also releases it."""
    return bool(op.regions) and op.is_ancestor(get_defining_block(value))


def _find_enclosing_region(users: list[Operation], block: Block) -> Region | None:
    """Returns the innermost region around `block` that has no exit among `users`.

    Returns None if the function's body has one too.
    """
    exited_regions = {
        op.parent_region() for op in users if op.next_op is None and not op.successors
    }
    region = block.parent
    while region in exited_regions:
        outer = region and region.parent
        region = None if outer is None or isinstance(outer, func.FuncOp) else outer.parent_region()
    return region


def _is_visible_in(
    region: Region, branching_regions: Container[Region | None], value: SSAValue
) -> bool:
    """Returns whether `value` is defined in `region` or an ancestor, in a block sure to dominate
    the users.

    In `branching_regions`, only the entry block qualifies.
    """
    block = get_defining_block(value)
    defining_region = block.parent
    return (
        defining_region is not None
        and defining_region.is_ancestor(region)
        and not (defining_region in branching_regions and block.prev_block)
    )
