"""In-place analysis across branches, loops and calls.

A loop *owns* a carried tensor that its body updates: every buffer passed to that argument is
writable and has no live alias, or else is a copy. The loop only *borrows* the other tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects import arith, func
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.symbols import CalleeResolver
from memplan.dialects.values import is_tensor
from memplan.interfaces.bufferizable import BufferUse, get_buffer_use
from memplan.interfaces.control_flow import (
    Control,
    Operand,
    compute_reverse_postorder,
    find_incoming_operands,
    get_exit_terminators,
    is_control,
    iter_successor_ranges,
)
from memplan.passes.tensor.bufferize.decide import Decisions, InPlaceAnalysis, ResultAliases
from memplan.passes.tensor.bufferize.memrefs import protect_to_tensor_sources
from memplan.passes.tensor.bufferize.uses import IterArg, collect_iter_args
from memplan.passes.tensor.bufferize.views import READ_ONLY, AliasRegion


def decide_function(
    function: func.FuncOp,
    sizes: Sizes,
    callees: CalleeResolver,
    callee_decisions: Mapping[func.FuncOp, Decisions],
) -> Decisions:
    """Runs the in-place analysis on `function`. `callee_decisions` covers its callees."""
    analysis = _RegionAnalysis(function, sizes, callees, callee_decisions)
    argument_indices: dict[int, int] = {}
    for argument in filter(is_tensor, function.args):
        argument_indices[analysis.next_root] = argument.index
        analysis.define(argument, analysis.create_view(writable=False))
    analysis.visit_region(function.body)
    protect_to_tensor_sources(analysis)
    returns = [
        return_op
        for return_op in get_exit_terminators(function)
        if return_op in analysis.liveness.start
    ]
    for index, value in enumerate(returns[0].operands if returns else ()):
        if is_tensor(value):
            roots = sorted(
                AliasRegion.from_union(
                    analysis.views[return_op.operands[index]] for return_op in returns
                ).roots
            )
            local_roots = [
                r if r in analysis.writable else READ_ONLY
                for r in roots
                if r not in argument_indices
            ]
            arguments = [argument_indices[root] for root in roots if root in argument_indices]
            analysis.decisions.result_aliases[index] = ResultAliases(arguments, local_roots)
    return analysis.decisions


class _RegionAnalysis(InPlaceAnalysis):
    """Extends the in-place analysis to control flow and calls."""

    def __init__(
        self,
        function: func.FuncOp,
        sizes: Sizes,
        callees: CalleeResolver,
        callee_decisions: Mapping[func.FuncOp, Decisions],
    ) -> None:
        super().__init__(function, sizes)
        self._callees = callees
        self._callee_decisions = callee_decisions
        self._first_roots: dict[Block, int] = {}
        self._enclosing_loop_roots: set[int] = set()
        """The roots of the arguments of the loops that enclose the current op."""

    def visit_region(self, visit_region: Region) -> None:
        for block in compute_reverse_postorder(visit_region):
            if block.prev_block is not None:
                self._enter_block(block)
            for op in block.ops:
                if op not in self.uses.dead_ops:
                    self._visit_op(op)

    def _visit_op(self, op: Operation) -> None:
        if is_control(op, Control.CARRYING_LOOP):
            self._visit_loop(op)
        elif is_control(op, Control.BRANCH) or isinstance(op, arith.SelectOp):
            for region in op.regions:
                self.visit_region(region)
            results: list[SSAValue] = [result for result in op.results if is_tensor(result)]
            self._define_results(
                op, {result: self._join_incoming_views(result) for result in results}
            )
        elif op.successors:
            for target, positions in iter_successor_ranges(op):
                if self._is_loop_header(target):
                    self._visit_jump_to_header(target, [Operand(op, p) for p in positions])
        elif isinstance(op, func.CallOp):
            self._visit_call(op)
        else:
            if any(map(is_tensor, (*op.operands, *op.results))):
                self.visit(op)
            for region in op.regions:
                self.visit_region(region)

    def _find_incoming_operands(self, value: SSAValue) -> list[Operand]:
        return [
            operand
            for operand in find_incoming_operands(value) or ()
            if operand.op in self.liveness.start
        ]

    def _join_incoming_views(self, value: SSAValue) -> AliasRegion:
        views = [self.get_view(operand) for operand in self._find_incoming_operands(value)]
        return views[0] if len(set(views)) == 1 else AliasRegion.from_union(views)

    def _define_results(self, op: Operation, views: Mapping[SSAValue, AliasRegion]) -> None:
        self._define_joins(views, op, lambda value: self.liveness.is_live_after(value, op))

    def _define_joins(
        self,
        views: Mapping[SSAValue, AliasRegion],
        op: Operation,
        is_live: Callable[[SSAValue], bool],
    ) -> None:
        """Defines each value in `views`, a result or argument at a control-flow join.

        Of the roots that have no other live alias and belong to the same values, only one is kept,
        so that root sets do not grow along a chain of joins.
        """
        values_by_root: dict[int, tuple[SSAValue, ...]] = defaultdict(tuple)
        for value, view in views.items():
            for root in view.roots & self.writable:
                values_by_root[root] += (value,)
        kept: set[tuple[SSAValue, ...]] = set()
        dropped: set[int] = set()
        for root in sorted(values_by_root.keys() - self._enclosing_loop_roots):
            if not self.has_live_alias(AliasRegion(frozenset([root])), op, is_live):
                dropped |= {root} if values_by_root[root] in kept else set()
                kept.add(values_by_root[root])
        for value, view in views.items():
            is_new = view not in self.defined
            self.define(value, AliasRegion(view.roots - dropped) if is_new else view)

    def _visit_call(self, call: func.CallOp) -> None:
        """Defines the results of `call` from the aliases that its callee's results may have."""
        callee = self._callees.resolve(call)
        result_aliases = (
            self._callee_decisions[callee].result_aliases
            if callee and callee in self._callee_decisions
            else {}
        )
        tensor_indices = [index for index, value in enumerate(call.operands) if is_tensor(value)]
        views: dict[SSAValue, AliasRegion] = {}
        views_by_callee_root = {READ_ONLY: AliasRegion(frozenset([READ_ONLY]))}
        for result in filter(is_tensor, call.results):
            arguments, local_roots = result_aliases.get(
                result.index, ResultAliases(tensor_indices, [READ_ONLY])
            )
            # Roots that no other result shares are merged, so a chain of calls does not accumulate
            # roots.
            others = {
                r
                for i, other in result_aliases.items()
                if i != result.index
                for r in other.local_roots
            }
            roots = [
                root if root in others or root == READ_ONLY else ~result.index
                for root in local_roots
            ]
            views_by_callee_root |= {
                root: self.create_view()
                for root in dict.fromkeys(roots)
                if root not in views_by_callee_root
            }
            passed = (self.views[call.operands[index]] for index in arguments)
            views[result] = AliasRegion.from_union(
                [*passed, *(views_by_callee_root[root] for root in roots)]
            )
        self._define_results(call, views)

    def _visit_loop(self, loop: Operation) -> None:
        carried = collect_iter_args(loop)
        owned = [iter_arg for iter_arg in carried if iter_arg.argument in self.uses.updated]
        initial: dict[SSAValue, AliasRegion] = {
            iter_arg.argument: self.get_view(iter_arg.initial)
            for iter_arg in carried
            if iter_arg not in owned
        }
        for iter_arg in owned:
            initial[iter_arg.argument] = self.choose_writable_view(
                iter_arg.initial, list(initial.values())
            )
        first_root = self.next_root
        for iter_arg in carried:
            if iter_arg.next is None:
                inserts = (use.operation for use in iter_arg.argument.uses if use.index == 1)
                self.shared_output_inserts[self.next_root] = [
                    op for op in inserts if get_buffer_use(op) is BufferUse.WRITES_SHARED_SLICE
                ]
            self._enclosing_loop_roots.add(self.next_root)
            self.define(iter_arg.argument, self.create_view(writable=iter_arg in owned))
        self.visit_region(loop.regions[0])
        if is_control(loop, Control.WHILE):
            for argument in filter(is_tensor, loop.regions[1].block.args):
                self.define(argument, self._join_incoming_views(argument))
            self.visit_region(loop.regions[1])
        next_views = self._decide_yields(carried, owned, first_root)
        self._define_loop_results(loop, carried, initial, next_views)

    def _decide_yields(
        self, carried: list[IterArg], owned: list[IterArg], first_root: int
    ) -> dict[SSAValue, AliasRegion]:
        """Returns the next iteration's view of each argument whose buffer is not loop-invariant."""
        claimed: list[AliasRegion] = []
        changing: list[tuple[IterArg, Operand]] = []
        for iter_arg in carried:
            if (
                iter_arg.next is None
                or self.get_view(iter_arg.next) is self.views[iter_arg.argument]
            ):
                self.decisions.invariant_arguments.add(iter_arg.argument)
                claimed += [self.views[iter_arg.argument]] if iter_arg in owned else []
            else:
                changing.append((iter_arg, iter_arg.next))
        next_views: dict[SSAValue, AliasRegion] = {}
        for iter_arg, operand in sorted(changing, key=lambda pair: pair[0] not in owned):
            view = self.get_view(operand)
            is_local = view.roots <= self.writable and min(view.roots, default=0) >= first_root
            if self.overlaps_any(view, claimed) or (iter_arg in owned and not is_local):
                view = self.make_private(operand)
            claimed += [view] if iter_arg in owned else []
            next_views[iter_arg.argument] = view
        return next_views

    def _define_loop_results(
        self,
        loop: Operation,
        carried: list[IterArg],
        initial: Mapping[SSAValue, AliasRegion],
        next_views: Mapping[SSAValue, AliasRegion],
    ) -> None:
        """Defines the results of `loop` in terms of the buffers outside it."""
        # An owned slice may move to any owned argument, while the remainder of its buffer stays
        # live.
        varying = [a for a in next_views if self.views[a].roots <= self.writable]
        slices = [initial[argument] for argument in varying if initial[argument].enclosing_slices]
        views_by_root: dict[int, list[AliasRegion]] = {}
        for iter_arg in carried:
            (root,) = self.views[iter_arg.argument].roots
            incoming = [
                initial[iter_arg.argument],
                next_views.get(iter_arg.argument, initial[iter_arg.argument]),
            ]
            views_by_root[root] = slices if iter_arg.argument in varying else incoming
        kept_roots = {root for argument in varying for root in self.views[argument].roots}
        invariant_views = {
            self.views[a]: view for a, view in initial.items() if a not in next_views
        }
        results = [result for result in loop.results if is_tensor(result)]
        inner_views = (
            map(self._join_incoming_views, results)
            if is_control(loop, Control.WHILE)
            else (self.views[iter_arg.argument] for iter_arg in carried)
        )
        views: dict[SSAValue, AliasRegion] = {}
        for result, view in zip(results, inner_views):
            reachable_roots = walk_reachable(
                view.roots, lambda root: AliasRegion.from_union(views_by_root.get(root, ())).roots
            )
            roots = set(reachable_roots) - (views_by_root.keys() - kept_roots)
            views[result] = invariant_views.get(view) or AliasRegion(frozenset(roots))
        self._enclosing_loop_roots -= views_by_root.keys()
        self._define_results(loop, views)

    def _is_loop_header(self, block: Block) -> bool:
        start = self.liveness.start
        return any(start.get(use.operation, -1) >= start[block] for use in block.uses)

    def _enter_block(self, block: Block) -> None:
        """Defines the arguments of `block`, each with a new view because a layout change may copy
        it.
        """
        self._first_roots[block] = self.next_root
        arguments: list[SSAValue] = [argument for argument in block.args if is_tensor(argument)]
        if not self._is_loop_header(block):
            views = {
                a: AliasRegion.from_union(map(self.get_view, self._find_incoming_operands(a)))
                for a in arguments
            }
            first = block.first_op
            assert first is not None
            self._define_joins(views, first, lambda value: self.liveness.is_live_into(value, block))
            return
        incoming = (
            self.get_view(operand)
            for argument in arguments
            if argument not in self.uses.updated
            for operand in self._find_incoming_operands(argument)
            if self.liveness.start[operand.op] < self.liveness.start[block]
        )
        borrowed = AliasRegion.from_union([AliasRegion(frozenset([READ_ONLY])), *incoming])
        for argument in arguments:
            self.define(
                argument,
                self.create_view()
                if argument in self.uses.updated
                else AliasRegion(borrowed.roots),
            )

    def _visit_jump_to_header(self, header: Block, operands: Sequence[Operand]) -> None:
        """Marks private each of `operands` that cannot be passed to the loop `header` in place."""
        passed = [(a, operand) for a, operand in zip(header.args, operands) if is_tensor(a)]
        used: list[AliasRegion] = []
        for argument, operand in sorted(passed, key=lambda pair: pair[0] in self.uses.updated):
            view = self.get_view(operand)
            if argument in self.uses.updated:
                can_pass = (
                    view.roots <= self.writable
                    and not view.roots & self.shared_output_inserts.keys()
                )
                can_pass = can_pass and not self.overlaps_any(view, used)
                can_pass = can_pass and not self.has_live_alias(
                    view, operand.op, lambda value: self.liveness.is_live_into(value, header)
                )
            else:
                # The header's view is already in use, so older buffers cannot be added to it.
                unseen = view.roots - self.views.get(argument, view).roots
                can_pass = all(root >= self._first_roots[header] for root in unseen)
            used.append(view if can_pass else self.make_private(operand))
