"""Emits loops over tiles, their index arithmetic, and their partitioning among threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from memplan.codegen.values import I32, Builder, Index, Type, Value

Body = Callable[[Value, list[Value]], list[Value]]

_MEDIUM_TILE_ROWS = 4
_LOAD_SCALE = 256  # fixed-point scale of a thread's fraction of the work


@dataclass(frozen=True)
class Segment:
    """A run of `count` tiles of `size` iterations. The last tile of a `ragged` segment may be
    partial.
    """

    size: int
    count: Index
    ragged: bool = False


class IndexArithmetic:
    """Emits arithmetic on non-negative indices, and folds it where the operands are Python ints."""

    def __init__(self, builder: Builder, index_llvm_type: Type) -> None:
        self.builder = builder
        self.index_llvm_type = index_llvm_type

    def materialize_index(self, value: Index) -> Value:
        return self.index_llvm_type(value) if isinstance(value, int) else value

    def add(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return left + right
        if _is_constant(left, 0) or _is_constant(right, 0):
            return right if _is_constant(left, 0) else left
        return self.builder.add(self.materialize_index(left), self.materialize_index(right))

    def subtract(self, left: Index, right: Index) -> Index:
        if isinstance(right, int):
            return self.add(left, -right)
        return self.builder.sub(self.materialize_index(left), right)

    def multiply(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return left * right
        if _is_constant(left, 1) or _is_constant(right, 1):
            return right if _is_constant(left, 1) else left
        return self.builder.mul(self.materialize_index(left), self.materialize_index(right))

    def divide(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return left // right
        return (
            left
            if _is_constant(right, 1)
            else self.builder.udiv(self.materialize_index(left), self.materialize_index(right))
        )

    def emit_min(self, left: Index, right: Index) -> Index:
        return self._select_extreme(min, "<", left, right)

    def emit_max(self, left: Index, right: Index) -> Index:
        return self._select_extreme(max, ">", left, right)

    def _select_extreme(
        self, fold: Callable[..., int], relation: str, left: Index, right: Index
    ) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return fold(left, right)
        left, right = self.materialize_index(left), self.materialize_index(right)
        return self.builder.select(self.builder.icmp_signed(relation, left, right), left, right)

    def split_vector_loop(self, extent: Index, span: int, lanes: int) -> list[Segment]:
        """Splits `extent` into tiles of `span`, and a remainder: one tile if it is static, else
        masked vectors of `lanes`.
        """
        full_tiles = self.divide(extent, span)
        remainder = self.subtract(extent, self.multiply(full_tiles, span))
        if isinstance(remainder, int):
            return [Segment(span, full_tiles), Segment(remainder, min(remainder, 1))]
        vectors = self.divide(self.add(remainder, lanes - 1), lanes)
        return [Segment(span, full_tiles), Segment(lanes, vectors, ragged=lanes > 1)]

    def split_row_loop(self, extent: Index, rows: int) -> list[Segment]:
        """Splits `extent` into tiles of at most `rows`. They are of nearly equal size, since a thin
        tile leaves the multipliers idle.
        """
        if rows == 1 or _is_constant(extent, 0):
            return [Segment(1, extent)]
        if isinstance(extent, int):
            tiles = -(-extent // rows)
            size, larger_count = divmod(extent, tiles)
            return [Segment(size + 1, larger_count), Segment(size, tiles - larger_count)]
        full_tiles = self.divide(extent, rows)
        if rows <= _MEDIUM_TILE_ROWS:
            return [
                Segment(rows, full_tiles),
                Segment(1, self._compute_remainder(extent, full_tiles, rows)),
            ]
        if rows % _MEDIUM_TILE_ROWS == 2:
            # A remainder of two rows and the last full tile become medium tiles.
            borrowed_tiles = self.builder.and_(
                self.divide(self._compute_remainder(extent, full_tiles, rows), 2),
                self.index_llvm_type(1),
            )
            full_tiles = self.emit_max(self.subtract(full_tiles, borrowed_tiles), 0)
        remainder = self._compute_remainder(extent, full_tiles, rows)
        medium_count = self.divide(remainder, _MEDIUM_TILE_ROWS)
        single_count = self._compute_remainder(remainder, medium_count, _MEDIUM_TILE_ROWS)
        return [
            Segment(rows, full_tiles),
            Segment(_MEDIUM_TILE_ROWS, medium_count),
            Segment(1, single_count),
        ]

    def _compute_remainder(self, extent: Index, count: Index, size: int) -> Index:
        return self.subtract(extent, self.multiply(count, size))

    def emit_loop(
        self,
        first: Index,
        end: Index,
        step: int,
        carried: Sequence[Value],
        body: Body,
        *,
        is_entered: bool = False,
    ) -> list[Value]:
        """Emits a loop from `first` to `end` by `step`, and returns the final loop-carried values.

        `body` takes the induction variable and the values, which start as `carried`, and returns
        their next values. `is_entered` asserts that `first < end`.
        """
        if isinstance(first, int) and isinstance(end, int) and end - first <= step:
            return (
                body(self.index_llvm_type(first), list(carried)) if first < end else list(carried)
            )
        builder, preheader = self.builder, self.builder.block
        body_block, exit_block = builder.append_basic_block(), builder.append_basic_block()
        is_entered |= isinstance(first, int) and isinstance(end, int)
        first, end = self.materialize_index(first), self.materialize_index(end)
        if is_entered:
            builder.branch(body_block)
        else:
            builder.cbranch(builder.icmp_signed("<", first, end), body_block, exit_block)
        builder.position_at_end(body_block)
        induction_variable, *current = (
            self._create_phi(value, preheader) for value in (first, *carried)
        )
        yielded = body(induction_variable, current)
        next_index, latch = (
            builder.add(induction_variable, self.index_llvm_type(step), flags=["nsw"]),
            builder.block,
        )
        builder.cbranch(builder.icmp_signed("<", next_index, end), body_block, exit_block)
        builder.position_at_end(exit_block)
        results = [] if is_entered else [self._create_phi(value, preheader) for value in carried]
        for phi, value in zip(
            (induction_variable, *current, *results), (next_index, *yielded, *yielded)
        ):
            phi.add_incoming(value, latch)
        return yielded if is_entered else results

    def _create_phi(self, value: Value, block: Value) -> Value:
        phi = self.builder.phi(value.type)
        phi.add_incoming(value, block)
        return phi


def partition_tiles(
    arithmetic: IndexArithmetic, counts: dict[int, Index], partition: Value, partition_count: Value
) -> dict[int, tuple[Index, Index]]:
    """Returns the range of each loop's tiles that the thread `partition` of `partition_count` runs.

    `counts` gives each loop's tile count. Only the loop that divides most evenly is split. If
    `counts` is empty, every thread but the first returns.
    """
    builder = arithmetic.builder
    if not counts:
        with builder.if_then(builder.icmp_signed(">", partition, arithmetic.materialize_index(0))):
            builder.ret(I32(0))
    best_load: Index = 2 * _LOAD_SCALE
    best_loop = arithmetic.materialize_index(0)
    for loop, count in counts.items():
        max_tiles = arithmetic.divide(
            arithmetic.add(arithmetic.subtract(count, 1), partition_count), partition_count
        )
        load = arithmetic.divide(
            arithmetic.multiply(max_tiles, _LOAD_SCALE), arithmetic.emit_max(count, 1)
        )
        load_with_margin = arithmetic.materialize_index(arithmetic.add(load, _LOAD_SCALE // 16))
        is_better = builder.icmp_signed(
            "<", load_with_margin, arithmetic.materialize_index(best_load)
        )
        best_loop = builder.select(is_better, arithmetic.materialize_index(loop), best_loop)
        best_load = builder.select(
            is_better, arithmetic.materialize_index(load), arithmetic.materialize_index(best_load)
        )
    windows = {}
    for loop, count in counts.items():
        is_split = builder.icmp_signed("==", best_loop, arithmetic.materialize_index(loop))
        first, end = (
            arithmetic.divide(arithmetic.multiply(count, boundary), partition_count)
            for boundary in (partition, arithmetic.add(partition, 1))
        )
        windows[loop] = (
            builder.select(is_split, first, arithmetic.materialize_index(0)),
            builder.select(is_split, end, arithmetic.materialize_index(count)),
        )
    return windows


def _is_constant(value: Index, expected: int) -> bool:
    return isinstance(value, int) and value == expected
