"""Module verification, with errors that carry a source location."""

from xdsl.dialects.builtin import UnregisteredOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.traits import IsTerminator, NoTerminator

from memplan.dialects.dominators import Dominators
from memplan.dialects.locations import create_error_at, format_value_name, get_op_name
from memplan.dialects.memo import cache_by_signature
from memplan.dialects.standard.extensions import EXTENSIONS
from memplan.dialects.traversal import get_dialect_name, get_operands, walk_ops


def verify(module: Operation) -> None:
    """Verifies `module` by MLIR's rules, which `module.verify()` follows only in part. Raises a
    one-line `MemplanError`.
    """
    for op in module.walk(region_first=True):
        _verify_blocks(op)
        try:
            verify_op(op)
        except Exception as error:  # some xDSL verifiers assert, or raise other exceptions
            problem = str(error).strip() or "the op is malformed"
            raise create_error_at(op, f"{get_op_name(op)}: {' '.join(problem.split())}") from error


def verify_op(op: Operation) -> None:
    """Verifies `op`, without its nested ops, by MLIR's rules. Raises `VerifyException`."""
    if extension := EXTENSIONS.get(type(op)):
        extension.verify(op)
    elif get_dialect_name(op) in ("arith", "math") and op.operands:
        _verify_scalar_op(op)
    else:
        op.verify_()


@cache_by_signature
def _verify_scalar_op(op: Operation) -> None:
    op.verify_()


def _verify_blocks(op: Operation) -> None:
    """Checks that the blocks of `op` end with terminators, and that `op` ends its block if it
    branches.
    """
    for region in op.regions:
        for block in region.blocks:
            last_op = block.last_op
            is_exempt = len(region.blocks) == 1 and op.has_trait(NoTerminator)
            if not is_exempt and not (last_op and last_op.has_trait(IsTerminator)):
                raise create_error_at(
                    last_op or op, f"a block of {get_op_name(op)} must end with a terminator"
                )
    if op.next_op is not None and op.successors:
        raise create_error_at(op, f"{get_op_name(op)} branches, so it must end its block")


def verify_dominance(module: Operation) -> None:
    """Checks that each use in a function is dominated by its definition. xDSL does not."""
    for function in walk_ops(module):
        if type(function) is FuncOp:
            _DominanceVerifier().verify(function.body)


class _DominanceVerifier:
    """Walks regions in order, and tracks the values that are visible at each op."""

    def __init__(self) -> None:
        self._visible: set[SSAValue] = set()  # defined earlier in a block that is being visited
        self._visiting: dict[Region, tuple[Block, Dominators]] = {}

    def verify(self, region: Region) -> None:
        blocks = _collect_reachable_blocks(region)
        dominators = Dominators(blocks) if len(blocks) > 1 else None
        for block in blocks:
            if dominators:
                self._visiting[region] = block, dominators
            self._visible.update(block.args)
            for op in block.ops:
                self._verify_op(op)
            self._visible.difference_update(block.args, *(op.results for op in block.ops))
        self._visiting.pop(region, None)

    def _verify_op(self, op: Operation) -> None:
        for operand in get_operands(op):
            if operand not in self._visible and not self._is_defined_in_dominator(operand):
                message = (
                    f"the definition of {format_value_name(operand)} does not dominate this use"
                )
                raise create_error_at(op, message)
        # An unregistered op may have graph regions, to which dominance does not apply.
        for region in () if op.name == UnregisteredOp.name else op.regions:
            self.verify(region)
        self._visible.update(op.results)

    def _is_defined_in_dominator(self, value: SSAValue) -> bool:
        """Returns whether the block that defines `value` strictly dominates the block being visited
        in the same region.
        """
        owner_block = value.owner if isinstance(value.owner, Block) else value.owner.parent
        if (
            owner_block is None
            or owner_block.parent is None
            or owner_block.parent not in self._visiting
        ):
            return False
        block, dominators = self._visiting[owner_block.parent]
        return owner_block is not block and dominators.dominates(owner_block, block)


def _collect_reachable_blocks(region: Region) -> list[Block]:
    """Returns the reachable blocks of `region` in breadth-first order. As in MLIR, only these are
    checked.
    """
    blocks = [region.first_block] if region.first_block else []
    seen = set(blocks)
    for block in blocks:
        for successor in block.last_op.successors if block.last_op else ():
            if successor not in seen:
                seen.add(successor)
                blocks.append(successor)
    return blocks
