"""Finds the ops that are fused into one kernel: a reduction, its prologue and its epilogue."""

from dataclasses import replace
from math import prod

from xdsl.dialects import memref
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, Operation, SSAValue

from memplan.analysis.nests.expressions import Accumulator, Read, replace_subexpression
from memplan.analysis.nests.lifting import lift
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.views import find_view_root, get_argument_attribute_names, is_view
from memplan.analysis.sizes.outline import RESULT
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.effects import is_side_effect_free
from memplan.dialects.locations import create_error_at
from memplan.dialects.memory import ARENA, DONATED, IN_REGISTERS
from memplan.dialects.traversal import get_dialect_name

DEEP_CONTRACTION = 1024
"""A contraction with more terms is summed in blocks, so its prologue and epilogue are not fused."""

# Each instruction of a prologue or an epilogue is repeated for every register of the tile. Above
# this cost, a second pass over the result is as fast and the code is far smaller.
_MAX_FUSED_COST = 12


def find_fusion_groups(block: Block) -> dict[Operation, tuple[Operation, ...]]:
    """Partitions the linalg ops and copies of `block` into fusion groups, keyed by each group's
    last op.
    """
    groups: dict[Operation, tuple[Operation, ...]] = {}
    group: list[tuple[Operation, Nest[int]]] = []
    groups |= (in_registers := find_register_groups(block))
    grouped = {op for members in in_registers.values() for op in members}
    for op in block.ops:
        if op in grouped:
            group = []
            continue
        if get_dialect_name(op) != "linalg" and not isinstance(op, memref.CopyOp):
            if not is_view(op) and (op.regions or not is_side_effect_free(op)):
                group = []
            continue
        nest = lift(op, _get_static_extent)
        if nest and _can_extend_group([member for _, member in group], nest):
            del groups[group[-1][0]]
            group.append((op, nest))
        else:
            group = [(op, nest)] if nest else []
        groups[op] = tuple(member for member, _ in group) or (op,)
    return groups


def is_in_registers(op: Operation) -> bool:
    return isinstance(op, memref.AllocaOp) and IN_REGISTERS in op.attributes


def find_register_groups(block: Block) -> dict[Operation, tuple[Operation, ...]]:
    """Returns the prologue, reduction and epilogue of each in-register accumulator of `block`,
    keyed by the epilogue.
    """
    op_indices, groups = {op: index for index, op in enumerate(block.ops)}, {}
    for accumulator in (op.results[0] for op in op_indices if is_in_registers(op)):
        *earlier_ops, last = group = tuple(
            sorted({use.operation for use in accumulator.uses}, key=op_indices.__getitem__)
        )
        memref_operands = {
            operand
            for op in earlier_ops
            for operand in op.operands
            if isinstance(operand.type, MemRefType)
        }
        if len(group) != 3 or not memref_operands <= {*last.operands}:
            raise create_error_at(
                last,
                "expected an in-register accumulator to have exactly three users, of which this "
                "epilogue takes every memref operand of the other two",
            )
        groups[last] = group
    return groups


def replace_output_read(nest: Nest[int]) -> Nest[int]:
    """Returns `nest` with each read of the element that it writes replaced by `Accumulator(0)`."""
    output_read = Read(nest.output.destination, nest.output.indices)
    output = nest.output._replace(
        value=replace_subexpression(nest.output.value, output_read, Accumulator(0))
    )
    return replace(nest, outputs=(output,))


def _get_static_extent(value: SSAValue, axis: int) -> int:
    return max(1, get_static_shape(value)[axis])


def _can_extend_group(group: list[Nest[int]], nest: Nest[int]) -> bool:
    """Returns whether `nest` fuses with `group`: as the reduction after a prologue, or as the
    epilogue after a reduction.
    """
    if not group or group[-1].output.destination is not nest.output.destination:
        return False
    if not group[-1].reductions:
        return (
            len(group) == 1
            and _is_shallow_reduction(nest)
            and _is_fusible_elementwise(group[0], nest)
        )
    return (
        _is_shallow_reduction(group[-1])
        and _is_fusible_elementwise(nest, group[-1])
        and _has_no_aliased_reads(nest)
    )


def _is_shallow_reduction(nest: Nest[int]) -> bool:
    """Returns whether `nest` is a reduction whose accumulators can stay in registers throughout."""
    if not nest.accumulation or not _writes_entire_output(nest):
        return False
    depth = prod(nest.extents[loop] for loop in nest.reductions)
    return depth <= DEEP_CONTRACTION if nest.factors else _has_no_aliased_reads(nest)


def _is_fusible_elementwise(nest: Nest[int], reduction: Nest[int]) -> bool:
    """Returns whether `nest` can be the prologue or the epilogue of `reduction`."""
    cheap = not nest.checks and (nest.cost <= _MAX_FUSED_COST or not reduction.factors)
    return nest.elementwise and cheap and _writes_entire_output(nest)


def _writes_entire_output(nest: Nest[int]) -> bool:
    axes = zip(nest.output.indices, get_static_shape(nest.output.destination))
    return all(index.varies or extent == 1 for index, extent in axes)


def _has_no_aliased_reads(nest: Nest[int]) -> bool:
    """Returns whether `nest` provably reads no other view of its output, which a fused kernel
    stores only at the end.
    """
    nest = nest if nest.reductions else replace_output_read(nest)
    return all(
        are_provably_disjoint(read.source, nest.output.destination)
        for read in (*nest.reads, *nest.gathers)
    )


def are_provably_disjoint(read: SSAValue, written: SSAValue) -> bool:
    """Returns whether the buffers `read` and `written` provably do not overlap."""
    source, target = find_view_root(read), find_view_root(written)
    is_known = (
        _is_exclusive_allocation(source)
        or get_argument_attribute_names(source) is not None
        or _is_global(source)
    )
    return source is not target and _is_exclusive_allocation(target) and is_known


def is_verified_disjoint(copy: Operation) -> bool:
    """Returns whether the plan checker proves that the operands of `copy` do not overlap, for any
    arguments.
    """
    source, target = map(find_view_root, copy.operands)
    is_tracked = (_is_exclusive_allocation(root) or _is_global(root) for root in (source, target))
    return source is target or all(is_tracked) or are_provably_disjoint(source, target)


def _is_exclusive_allocation(root: SSAValue) -> bool:
    """Returns whether `root` is an allocation, a result argument, or a view of the arena or of a
    donated argument.
    """
    if isinstance(root.owner, memref.ViewOp):
        return bool(
            {ARENA, DONATED} & {*(get_argument_attribute_names(root.owner.operands[0]) or ())}
        )
    return isinstance(root.owner, memref.AllocOp) or RESULT in (
        get_argument_attribute_names(root) or ()
    )


def _is_global(root: SSAValue) -> bool:
    return isinstance(root.owner, memref.GetGlobalOp)
