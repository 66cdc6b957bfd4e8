"""The call graph, with bottom-up summaries of each function's effects on its buffers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from memplan.analysis.graphs import find_strong_components, walk_reachable
from memplan.analysis.liveness.addresses import AddressAnalysis
from memplan.analysis.liveness.lifetimes import Lifetimes
from memplan.analysis.liveness.tags import TagFlow, TagSharing, is_tagged_start
from memplan.analysis.liveness.timeline import Timeline
from memplan.analysis.symbol_uses import find_symbol_uses
from memplan.analysis.symbols import CalleeResolver, collect_function_definitions, is_private
from memplan.dialects.locations import get_op_name
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.behaviour import BORROWS, Behaviour, behaviour_of, filter_buffers, is_buffer
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.interfaces.standard import describe_call_from_signature


@dataclass(frozen=True)
class FunctionSummary:
    """The effects of a function on its arguments and results, which are identified by index."""

    aliases: frozenset[tuple[int, int]] = frozenset()
    """Pairs `(result, argument)` in which the result may alias the argument."""
    fresh_results: frozenset[int] = frozenset()
    """The results that may refer to a buffer other than an argument."""
    captures: frozenset[int] = frozenset()
    frees: frozenset[int] = frozenset()


class CallGraph:
    """The calls among the functions of a module and its nested modules.

    Any use of a function's symbol counts as a possible call.
    """

    def __init__(self, module: ModuleOp) -> None:
        self.definitions = collect_function_definitions(module)
        self.calls_to: dict[func.FuncOp, list[func.CallOp]] = {f: [] for f in self.definitions}
        """The `func.call`s of each function from within functions. Passes may add operands to
        these.
        """
        self.callees: dict[func.FuncOp, list[func.FuncOp]] = {f: [] for f in self.definitions}
        self._resolver = CalleeResolver()
        self._summaries: dict[func.FuncOp, FunctionSummary] = {}
        ops = walk_ops(module)
        self.symbol_uses = find_symbol_uses(module, ops, self._resolver)
        """Maps each op that may call functions in any other way to those functions."""
        self._invoked = dict(self.symbol_uses)
        for op in ops:
            if type(op) is func.CallOp and (callee := self.get_callee(op)) in self.calls_to:
                assert callee is not None
                self._invoked[op] = [callee]
                if self.get_caller(op) is None:
                    self.symbol_uses[op] = [callee]
                else:
                    self.calls_to[callee].append(op)
        for op, functions in self._invoked.items():
            if (caller := self.get_caller(op)) is not None:
                self.callees[caller] += functions
        self.address_taken = {
            function for targets in self.symbol_uses.values() for function in targets
        }
        self.addresses = AddressAnalysis(ops, self.get_invoked_functions, self.calls_to)

    def get_callee(self, call: func.CallOp) -> func.FuncOp | None:
        return self._resolver.resolve(call)

    def get_caller(self, op: Operation) -> func.FuncOp | None:
        """Returns the function definition that contains `op`, or None."""
        parent = op.parent_op()
        while parent is not None and parent not in self.callees:
            parent = parent.parent_op()
        return parent if isinstance(parent, func.FuncOp) else None

    def get_invoked_functions(self, op: Operation) -> Sequence[func.FuncOp]:
        """Returns the function definitions that `op` may call, directly or through a symbol use."""
        return self._invoked.get(op, ())

    def may_defer_call(self, op: Operation) -> bool:
        """Returns whether the functions that `op` references may run after `op` has completed."""
        if op not in self.symbol_uses:
            return False
        if self.get_caller(op) is None:
            return True
        if isinstance(op, func.CallOp) or get_op_name(op) == "func.call_indirect":
            return False
        behaviour = behaviour_of(op)
        may_capture = not (behaviour.known or BORROWS in op.attributes)
        # A result may be a reference to the function, as that of `func.constant` is.
        may_return_function = any(not is_buffer(result) for result in op.results)
        return may_capture or may_return_function or behaviour.starts is not None

    def is_root(self, function: func.FuncOp) -> bool:
        """Returns whether `function` may be entered other than through the calls in `calls_to`."""
        return function in self.address_taken or not (
            is_private(function) and self.calls_to[function]
        )

    def is_outermost(self, function: func.FuncOp) -> bool:
        """Returns whether no op in the module may call `function`."""
        return function not in self.address_taken and not self.calls_to[function]

    def is_recursive(self, component: list[func.FuncOp]) -> bool:
        return len(component) > 1 or component[0] in self.callees[component[0]]

    def find_components(
        self, roots: list[func.FuncOp] | None = None
    ) -> Iterator[list[func.FuncOp]]:
        """Yields the strongly connected components reachable from `roots`, callees first."""
        return find_strong_components(
            self.definitions if roots is None else roots, self.callees.__getitem__
        )

    def compute_lifetimes(
        self, function: func.FuncOp, previous: Lifetimes | None = None
    ) -> Lifetimes:
        """Analyzes the liveness of `function`, whose callees must already be summarized.

        Reuses the op behaviors of `previous`, whose ops must be unchanged.
        """
        cached = dict(zip(previous.timeline.ops, previous.timeline.behaviours)) if previous else {}
        timeline = Timeline(function.body, lambda op: cached.get(op) or self.describe(op))
        return Lifetimes(function, timeline, self.addresses, lambda: self._tag_sharing)

    def summarize(self, component: list[func.FuncOp]) -> None:
        """Updates the summaries of the functions in `component`, iterating to a fixed point."""
        called = [function for function in component if not self.is_outermost(function)]
        while True:
            summaries = {
                f: _compute_summary(self.compute_lifetimes(f), self.addresses) for f in called
            }
            has_converged = all(
                self._summaries.get(f) == summary for f, summary in summaries.items()
            )
            self._summaries.update(summaries)
            if has_converged or not self.is_recursive(component):
                return

    def invalidate_tag_sharing(self) -> None:
        """Must be called after arguments are added: a local tag that became an argument may be
        shared.
        """
        vars(self).pop("_tag_sharing", None)

    def describe(self, op: Operation) -> Behaviour:
        """Returns the behavior of `op`. An unsummarized callee retains and frees nothing."""
        if type(op) is not func.CallOp:
            behaviour = self.addresses.refine(op, behaviour_of(op))
        elif (callee := self.get_callee(op)) is None or callee.is_declaration:
            behaviour = self.addresses.refine(op, describe_call_from_signature(op, callee))
            behaviour.allocates = op.results
        else:
            return self._describe_call(op, callee)
        for function in self.get_invoked_functions(op):
            summary = self._summaries.get(function, FunctionSummary())
            if summary.captures:
                behaviour = replace(
                    behaviour, captures=self.addresses.collect_buffer_references(op)
                )
            if summary.frees:
                # The mapping from operands to arguments is unknown, so match them by type.
                types = {function.args[index].type for index in summary.frees}
                freed = (value for value in filter_buffers(op.operands) if value.type in types)
                behaviour = replace(behaviour, frees=[*behaviour.frees, *freed])
        return behaviour

    def _describe_call(self, op: func.CallOp, callee: func.FuncOp) -> Behaviour:
        summary = self._summaries.get(callee, FunctionSummary())
        declared = describe_call_from_signature(op, callee)
        return Behaviour(
            reads=declared.reads,
            writes=declared.writes,
            allocates=[op.results[index] for index in sorted(summary.fresh_results)],
            aliases=[(op.results[r], op.operands[a]) for r, a in sorted(summary.aliases)],
            captures=[
                *declared.captures,
                *(op.operands[index] for index in sorted(summary.captures)),
            ],
            frees=[op.operands[index] for index in sorted(summary.frees)],
            awaits=declared.awaits,
        )

    @cached_property
    def _tag_sharing(self) -> TagSharing:
        sharing, interrupted = (
            TagSharing(self.get_invoked_functions, self.may_defer_call),
            set[func.FuncOp](),
        )
        for component in self.find_components() if self._invoked else ():
            timelines = {f: Timeline(f.body, behaviour_of) for f in component}
            steps = (step for t in timelines.values() for step in zip(t.ops, t.behaviours))
            calls_tag_user = any(sharing.tag_users.intersection(self.callees[f]) for f in component)
            if not calls_tag_user and not any(starmap(is_tagged_start, steps)):
                continue
            sharing.tag_users.update(component)
            if self.is_recursive(component):
                sharing.returning_with_work.update(component)
            for function, timeline in timelines.items():
                flow = TagFlow(function, timeline, sharing)
                interrupted |= flow.contended_callees
                if flow.may_return_with_work:
                    sharing.returning_with_work.add(function)
        deferring_ops = filter(self.may_defer_call, self.symbol_uses)
        interrupted.update(function for op in deferring_ops for function in self.symbol_uses[op])
        sharing.contended.update(walk_reachable(interrupted, self.callees.__getitem__))
        return sharing


def find_alias_origins(lifetimes: Lifetimes, values: dict[SSAValue, bool]) -> Iterator[SSAValue]:
    """Yields each of `values` that may refer to a buffer other than those of its alias sources."""
    for value in values:
        if value not in lifetimes.aliases.sources:
            yield value
        elif not isinstance(value, BlockArgument):
            assert isinstance(value.owner, Operation)
            behaviour = lifetimes.timeline.get_behaviour(value.owner)
            if not behaviour.known or value in behaviour.allocates:
                yield value


def _compute_summary(lifetimes: Lifetimes, addresses: AddressAnalysis) -> FunctionSummary:
    arguments: dict[SSAValue, int] = {
        value: value.index
        for value in lifetimes.function.args
        if addresses.may_refer_to_buffer(value)
    }
    aliases, fresh_results = set[tuple[int, int]](), set[int]()
    for terminator in get_exit_terminators(lifetimes.function):
        for index, value in enumerate(terminator.operands):
            for origin in find_alias_origins(lifetimes, lifetimes.aliases.find_ancestors([value])):
                if origin in arguments:
                    aliases.add((index, arguments[origin]))
                else:
                    fresh_results.add(index)
    return FunctionSummary(
        frozenset(aliases),
        frozenset(fresh_results),
        frozenset(index for value, index in arguments.items() if lifetimes.is_captured(value)),
        frozenset(index for value, index in arguments.items() if value in lifetimes.freed),
    )
