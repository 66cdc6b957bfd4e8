"""A must-reach query on the control-flow paths from a value's definition."""

from collections.abc import Callable, Collection, Mapping

from xdsl.ir import Block, Operation, SSAValue

from memplan.dialects.values import get_defining_block
from memplan.interfaces.behaviour import Behaviour, Regions
from memplan.interfaces.control_flow import get_successors


def is_ended_on_every_path(
    value: SSAValue,
    ending_ops: Collection[Operation],
    behaviours: Mapping[Operation, Behaviour],
    ends_on_edge: Callable[[Block, Block], bool] = lambda source, target: False,
) -> bool:
    """Returns whether one of `ending_ops` runs before the region of `value` exits or redefines
    `value`.

    A path also counts as ended at any edge for which `ends_on_edge` is true.
    """
    defining_block = get_defining_block(value)
    covered: set[Block] = set()

    def is_covered(start: Block) -> bool:
        """Returns whether every path from `start` reaches a covered block or an ending edge."""
        pending, seen = [start], {start}
        for block in pending:
            if block in covered:
                continue
            successors = get_successors(block)
            open_successors = [
                successor for successor in successors if not ends_on_edge(block, successor)
            ]
            if not successors or defining_block in open_successors:
                return False
            pending += (successor for successor in open_successors if successor not in seen)
            seen.update(open_successors)
        return True

    pending = list(ending_ops)
    for op in pending:
        if op.parent is None or op.parent in covered:
            continue
        covered.add(op.parent)
        outer = op.parent_op()
        if (
            outer is not None
            and outer in behaviours
            and op.parent.parent is not defining_block.parent
        ):
            kind = behaviours[outer].regions
            arms = [
                arm.first_block is not None and is_covered(arm.blocks[0]) for arm in outer.regions
            ]
            if kind is Regions.EXCLUSIVE and all(arms):
                pending.append(outer)
    return is_covered(defining_block)
