"""Common subexpression and dead code elimination, for use after a pass has rewritten linalg ops."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import IndexType
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from memplan.analysis.nests.expressions import Operator
from memplan.dialects.effects import is_side_effect_free
from memplan.dialects.traversal import get_dialect_name
from memplan.passes.effects import is_dead


def run_cse_and_dce(function: func.FuncOp) -> None:
    """Merges duplicate index computations and subviews in `function`, and erases its dead ops."""
    _eliminate_duplicates(function, ChainMap())
    for block in reversed(list(walk_code_blocks(function))):
        for op in list(reversed(block.ops)):
            if is_dead(op) and not op.has_trait(IsTerminator):
                block.erase_op(op)


def walk_code_blocks(op: Operation) -> Iterator[Block]:
    """Yields the blocks of `op` and of its nested `func`, `scf` and `affine` ops, in pre-order."""
    for block in _get_code_blocks(op):
        yield block
        for inner in [child for child in block.ops if _has_code_regions(child)]:
            yield from walk_code_blocks(inner)


def _get_code_blocks(op: Operation) -> list[Block]:
    return (
        [block for region in op.regions for block in region.blocks] if _has_code_regions(op) else []
    )


def _has_code_regions(op: Operation) -> bool:
    return bool(op.regions) and get_dialect_name(op) in ("func", "scf", "affine")


def _eliminate_duplicates(
    parent: Operation, outer_values: ChainMap[tuple[Any, ...], SSAValue]
) -> None:
    """Redirects the uses of each duplicate index computation or subview in `parent` to its first
    occurrence. `outer_values` has those of the enclosing blocks.
    """
    for block in _get_code_blocks(parent):
        available = outer_values.new_child()
        for op in block.ops:
            if op.regions:
                _eliminate_duplicates(op, available)
            elif _is_index_computation(op) or _is_linalg_operand_subview(op):
                canonical = available.setdefault(
                    (Operator.from_op(op), *op.operands), op.results[0]
                )
                if canonical is not op.results[0]:
                    op.results[0].replace_all_uses_with(canonical)


def _is_index_computation(op: Operation) -> bool:
    return [type(result.type) for result in op.results] == [IndexType] and is_side_effect_free(op)


def _is_linalg_operand_subview(op: Operation) -> bool:
    """Returns whether `op` is a subview that only linalg ops use.

    Merging those lets ops that write the same value run as one kernel. Other users, such as a kill,
    may distinguish equal views.
    """
    return type(op) is memref.SubviewOp and all(
        get_dialect_name(use.operation) == "linalg" for use in op.result.uses
    )
