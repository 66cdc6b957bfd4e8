"""Finds integer accumulators that need no memory, since one kernel can keep them in registers."""

from collections.abc import Sequence

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import IntegerType
from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.nests.expressions import Read
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.views import find_view_root, is_view, walk_users_through_views
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.values import get_element_type


def find_register_accumulator(
    steps: Sequence[tuple[Operation, Nest[Size] | None]],
) -> SSAValue | None:
    """Returns the accumulator buffer of `steps` if it can stay in registers, or else None.

    `steps` are three consecutive ops, each with its nest on root buffers. They must initialize the
    accumulator, reduce into it and consume it elementwise, and no other op may use it.
    """
    (_, init), (_, reduction), (_, epilogue) = steps
    if not (init and reduction and epilogue and reduction.accumulation):
        return None
    root, result = reduction.output.destination, find_view_root(epilogue.output.destination)
    reads = [read for read in epilogue.reads if read.source is root]
    sources = {find_view_root(read.source) for read in (*init.reads, *reduction.reads)}
    is_chain = (
        isinstance(get_element_type(root), IntegerType)
        and init.elementwise
        and epilogue.elementwise
        and init.output.destination is root
        and len(reads) == 1
        and not (
            init.reads_accumulator()
            or init.gathers
            or init.checks
            or reduction.gathers
            or reduction.checks
            or epilogue.checks
        )
        and all(reduction.extents[loop].constant for loop in reduction.reductions)
        and root not in {find_view_root(gather.source) for gather in epilogue.gathers}
    )
    if not is_chain or result is root or {root, result} & sources:
        return None
    written = [Read(root, nest.output.indices) for nest in (init, reduction)]
    boxes = [
        _compute_access_box(*pair) for pair in zip((init, reduction, epilogue), (*written, *reads))
    ]
    users = {user for user in walk_users_through_views(root) if not is_view(user)}
    is_unaliased = (
        isinstance(root.owner, memref.AllocOp)
        and root.owner.parent is steps[0][0].parent
        and isinstance(result.owner, memref.AllocOp)
        and all(map(_is_distinct_buffer, sources))
        and users == {op for op, _ in steps}
    )
    return (
        root if is_unaliased and boxes[0] is not None and boxes[0] == boxes[1] == boxes[2] else None
    )


def _compute_access_box(nest: Nest[Size], access: Read) -> list[object] | None:
    """Returns the offset and extent of `access` on each axis.

    Returns None unless `nest` visits each element once, apart from its reduction loops.
    """
    loops = [index.loop for index in access.indices if index.terms]
    unused_loops = set(range(len(nest.extents))) - {*loops, *nest.reductions}
    if (
        None in loops
        or len(set(loops)) < len(loops)
        or any(nest.extents[n] != 1 for n in unused_loops)
    ):
        return None
    return [
        (i.offset, Size.from_value(1) if i.loop is None else nest.extents[i.loop])
        for i in access.indices
    ]


def _is_distinct_buffer(root: SSAValue) -> bool:
    """Returns whether `root` is an argument, a global or an allocation, and so aliases no other
    allocation of its function.
    """
    owner = root.owner
    if isinstance(owner, Block):
        return isinstance(owner.parent_op(), func.FuncOp) and owner.prev_block is None
    return isinstance(owner, memref.AllocOp | memref.GetGlobalOp)
