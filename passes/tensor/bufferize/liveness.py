"""Liveness analysis of tensor contents."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.values import get_defining_block
from memplan.interfaces.control_flow import Control, Operand, compute_reverse_postorder, is_control


class TensorRead(NamedTuple):
    """A read by `op` at `position`. `operand` is None for a read through a `to_buffer` memref."""

    position: int
    op: Operation
    operand: Operand | None


class TensorLiveness:
    """Answers whether a tensor may be read after an op.

    The reachable ops are numbered so that each op, block and region covers a range of positions.
    """

    def __init__(self, function: func.FuncOp) -> None:
        self.ops: list[Operation] = []
        self.start: dict[Operation | Block | Region, int] = {}
        self.end: dict[Operation | Block | Region, int] = {}
        self.reads: dict[SSAValue, list[TensorRead]] = defaultdict(list)
        self._last_live_positions: dict[SSAValue, int] = {}
        self._live_in: dict[SSAValue, set[Block]] = {}
        self._assign_positions(function.body, set())

    def _assign_positions(self, region: Region, defined: set[SSAValue]) -> None:
        # Ops have even positions; an odd position marks a read that lasts until an op ends.
        self.start[region] = 2 * len(self.ops)
        for block in compute_reverse_postorder(region):
            self.start[block] = 2 * len(self.ops)
            defined.update(block.args)
            for op in block.ops:
                for operand in op.operands:
                    if operand not in defined:
                        raise create_error_at(
                            op, f"{format_value_name(operand)} is used before its definition"
                        )
                self.start[op] = 2 * len(self.ops)
                self.ops.append(op)
                for inner in op.regions:
                    self._assign_positions(inner, defined)
                self.end[op] = 2 * len(self.ops) - 2
                defined.update(op.results)
            self.end[block] = 2 * len(self.ops) - 1
        self.end[region] = 2 * len(self.ops) - 1

    def add_read(self, value: SSAValue, operand: Operand) -> None:
        self.reads[value].append(TensorRead(self.start[operand.op], operand.op, operand))

    def add_read_through(self, value: SSAValue, op: Operation) -> None:
        """Records a read of `value` that lasts until `op` and its regions have finished."""
        if op in self.end:
            self.reads[value].append(TensorRead(self.end[op] + 1, op, None))

    def sort_reads(self) -> None:
        for reads in self.reads.values():
            reads.sort(key=_get_position)

    def is_read(self, value: SSAValue) -> bool:
        return value in self.reads

    def is_live_after(
        self,
        value: SSAValue,
        op: Operation,
        is_harmless: Callable[[Operand], bool] = lambda _: False,
    ) -> bool:
        """Returns whether `value` may be read after `op`.

        A read that satisfies `is_harmless` is ignored, unless it is reached through a back edge.
        """
        assert op.parent is not None
        return self._is_in_scope(value, op.parent) and (
            self._is_read_in_region(value, self.start[op], op.parent, is_harmless)
            or self._is_live_out_of_region(value, op.parent, is_harmless)
        )

    def is_live_into(self, value: SSAValue, block: Block) -> bool:
        """Returns whether `value` may be read at or after the start of `block`."""
        return block in self._find_live_in_blocks(value) or (
            self._is_in_scope(value, block)
            and self._is_live_out_of_region(value, block, lambda _: False)
        )

    def _is_in_scope(self, value: SSAValue, block: Block) -> bool:
        defining_region = get_defining_block(value).parent
        assert defining_region is not None
        return self.start[defining_region] <= self.start[block] <= self.end[defining_region]

    def _is_read_in_region(
        self, value: SSAValue, after: int, block: Block, is_harmless: Callable[[Operand], bool]
    ) -> bool:
        """Returns whether `value` is read in `block` after position `after`, or in a successor
        block.
        """
        assert block.last_op is not None
        later = self._iter_reads_between(value, after, self.end[block])
        return any(read.operand is None or not is_harmless(read.operand) for read in later) or any(
            target in self._find_live_in_blocks(value) for target in block.last_op.successors
        )

    def _is_live_out_of_region(
        self, value: SSAValue, block: Block, is_harmless: Callable[[Operand], bool]
    ) -> bool:
        """Returns whether `value` is read after an op that encloses `block`, or in its next
        iteration.
        """
        defining_region = get_defining_block(value).parent
        while (
            block.parent is not defining_region and (parent := block.parent_op()) and parent.parent
        ):
            may_repeat = not is_control(parent, Control.BRANCH)
            if may_repeat and any(
                self._iter_reads_between(value, self.start[parent], self.end[parent])
            ):
                return True
            block = parent.parent
            if self._is_read_in_region(value, self.end[parent], block, is_harmless):
                return True
        return False

    def is_dead_from(self, value: SSAValue, op: Operation) -> bool:
        """Returns whether the live range of `value` ends at or before `op` in position order."""
        if value not in self._last_live_positions:
            block_ends = (self.end.get(block, 0) for block in self._find_live_in_blocks(value))
            self._last_live_positions[value] = max([self.reads[value][-1].position, *block_ends])
        return self._last_live_positions[value] <= self.start[op]

    def _find_live_in_blocks(self, value: SSAValue) -> set[Block]:
        """Returns the blocks of multi-block regions at whose start `value` is live."""
        if value not in self._live_in:
            defining_block = get_defining_block(value)
            live: set[Block] = set()
            pending = [
                b
                for read in self.reads[value]
                for b in _iter_enclosing_blocks(read.op, defining_block)
            ]
            while pending:
                reader = pending.pop()
                has_jumps = reader.prev_block is not None or reader.next_block is not None
                if has_jumps and reader is not defining_block and reader not in live:
                    live.add(reader)
                    pending += reader.predecessors()
            self._live_in[value] = live
        return self._live_in[value]

    def _iter_reads_between(self, value: SSAValue, after: int, last: int) -> Iterator[TensorRead]:
        reads = self.reads[value]
        low, high = (bisect_right(reads, end, key=_get_position) for end in (after, last))
        return (reads[index] for index in range(low, high))


def _get_position(read: TensorRead) -> int:
    return read.position


def _iter_enclosing_blocks(op: Operation | None, defining_block: Block) -> Iterator[Block]:
    """Yields the blocks around `op`, innermost first, up to the region of `defining_block`."""
    while op is not None and op.parent is not None:
        yield op.parent
        op = None if op.parent.parent is defining_block.parent else op.parent_op()
