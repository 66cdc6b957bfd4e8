"""`kill-after-last-use`: releases each reference after its last use."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from memplan.analysis.graphs import walk_reachable
from memplan.collector import pause_garbage_collector
from memplan.dialects.locations import inherit_location
from memplan.dialects.memory import KillObjectOp
from memplan.passes.allocators import as_standard_form
from memplan.passes.planning.ownership.control_flow_edges import (
    find_live_range_ends,
    is_forwarded_at,
)
from memplan.passes.planning.ownership.references import References


@dataclass(frozen=True)
class KillAfterLastUse(ModulePass):
    """Inserts a kill after the last use of each reference to an allocation, on every path.

    A value that a terminator forwards transfers its reference, and gets no kill. Arguments, globals
    and buffers that the program frees explicitly get no kill either.
    """

    name = "kill-after-last-use"

    @pause_garbage_collector()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with as_standard_form(op):
            self._insert_kills(op)

    def _insert_kills(self, module: ModuleOp) -> None:
        references = References(module)
        kills = [
            (value, insert_point)
            for value in _find_owning_values(references)
            if not any(isinstance(use.operation, KillObjectOp) for use in value.uses)
            for insert_point in find_live_range_ends(
                value, references.collect_users([value]), references.position
            )
            if not is_forwarded_at(value, insert_point)
        ]
        for value, insert_point in kills:
            kill = KillObjectOp.create(operands=[value])
            if (
                neighbor := insert_point.block.last_op
                if insert_point.insert_before is None
                else insert_point.insert_before
            ):
                inherit_location(kill, neighbor.prev_op or neighbor)
            Rewriter.insert_op(kill, insert_point)


def _find_owning_values(references: References) -> list[SSAValue]:
    """Returns the values that own a reference, in the order of their definitions."""

    def get_derived_values(value: SSAValue) -> list[SSAValue]:
        results = [v for v in references.passed_to.get(value, ()) if not _is_function_argument(v)]
        return [
            *references.aliases.get_targets(value),
            *references.untracked.get(value, ()),
            *results,
        ]

    def get_definition_order(value: SSAValue) -> tuple[int, int]:
        owner = value.owner
        if isinstance(owner, Block):
            return (references.position[owner.first_op] if owner.first_op else -1), 0
        return references.position[owner], 1

    owning_values = walk_reachable(
        [*references.allocations, *references.placed_tensors], get_derived_values
    )
    return sorted(owning_values, key=get_definition_order)


def _is_function_argument(value: SSAValue) -> bool:
    owner = value.owner
    return isinstance(owner, Block) and isinstance(owner.parent_op(), FuncOp)
