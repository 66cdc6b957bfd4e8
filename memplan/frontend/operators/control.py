"""Branches and loops, as `scf` ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import IndexType, i1
from xdsl.ir import Attribute, Block, Region, SSAValue

from memplan.analysis.nests.expressions import CapturedValue
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import Quantity
from memplan.errors import MemplanError
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.movement import concatenate, narrow, reshape, unsqueeze
from memplan.frontend.operators.scalars import DType, Scalar, to_ir_type
from memplan.frontend.operators.sizes import Dimension, Shape, require, to_extent
from memplan.frontend.operators.tensors import Point, Tensor, create_empty, create_tensor_type
from memplan.passes.shaped_ops import create_slice_op

Value = Tensor | Scalar

_MAX_PREALLOCATED_ROWS = 1 << 16
"""The largest trip limit for which a while loop preallocates its stacked outputs.

Above it, they grow by one row in each iteration.
"""


class MismatchError(MemplanError):
    """Two values that must have the same IR type differ in dtype or rank."""


@dataclass
class IterationResult:
    """The values that one iteration of a loop body yields."""

    carried: Sequence[Any]
    rows: Sequence[Tensor] = ()
    """Each is stacked with the rows of the other iterations, along a new first axis."""
    should_continue: Scalar | None = None


@dataclass
class _YieldType:
    """The type of a value that a region yields.

    `shape` is None for a scalar. A size is None if it may differ between branches or iterations.
    """

    dtype: DType
    shape: list[Size | None] | None = field(default=None)

    @staticmethod
    def from_value(value: Value) -> _YieldType:
        return _YieldType(value.dtype, list(value.shape) if isinstance(value, Tensor) else None)

    def join(self, value: Value, description: str) -> _YieldType:
        """Returns the most specific type that covers both this type and `value`."""
        other = _YieldType.from_value(value)
        ranks = [len(yield_type.shape or ()) for yield_type in (self, other)]
        if self.dtype != other.dtype or ranks[0] != ranks[1]:
            actual = f"{self.dtype} of rank {ranks[0]} and {other.dtype} of rank {ranks[1]}"
            raise MismatchError(
                f"expected {description} to have one type and rank, but got {actual}"
            )
        if self.shape is None or other.shape is None:
            return self
        return _YieldType(
            self.dtype, [a if a == b else None for a, b in zip(self.shape, other.shape)]
        )

    @property
    def type(self) -> Attribute:
        if self.shape is None:
            return to_ir_type(self.dtype)
        return create_tensor_type(self.dtype, [-1 if size is None else size for size in self.shape])

    def emit_value(self, value: Value) -> SSAValue:
        """Returns `value` as an SSA value of this type."""
        return (
            get_builder().cast(value.value, self.type)
            if isinstance(value, Tensor)
            else value.emit()
        )

    def wrap_value(self, value: SSAValue) -> Any:
        """Wraps `value` as a `Scalar` or a `Tensor`, with a new symbol for each varying size."""
        if self.shape is None:
            return Scalar(self.dtype, CapturedValue(value))
        builder = get_builder()
        shape = [
            builder.create_symbolic_extent(value, axis) if n is None else n
            for axis, n in enumerate(self.shape)
        ]
        return Tensor.from_value(value, self.dtype, shape)


def emit_if(
    condition: Scalar,
    then_body: Callable[[], Sequence[Tensor]],
    else_body: Callable[[], Sequence[Tensor]],
) -> Sequence[Tensor]:
    """Emits an `scf.if`. If `condition` is a constant, only the taken branch is emitted."""
    if condition.constant_value is not None:
        return then_body() if condition.constant_value else else_body()
    builder, condition_value, blocks = get_builder(), condition.emit(), (Block(), Block())
    branch_results: list[list[Tensor]] = []
    for block, body in zip(blocks, (then_body, else_body)):
        with builder.enter_block(block):
            branch_results.append(
                [Tensor(result.dtype, result.shape, result.value) for result in body()]
            )
    yield_types = [
        _YieldType.from_value(a).join(b, "both branches")
        for a, b in zip(*branch_results, strict=True)
    ]
    for block, results in zip(blocks, branch_results):
        with builder.enter_block(block):
            builder.insert(scf.YieldOp(*map(_YieldType.emit_value, yield_types, results)))
    types = [yield_type.type for yield_type in yield_types]
    op = builder.insert(scf.IfOp(condition_value, types, Region(blocks[0]), Region(blocks[1])))
    return list(map(_YieldType.wrap_value, yield_types, op.results))


def emit_for(
    count: Dimension, carried: Sequence[Value], body: Callable[..., IterationResult]
) -> tuple[list[Any], list[Tensor]]:
    """Emits an `scf.for` that runs `body(induction_variable, *carried)` `count` times.

    Returns the final loop-carried values and the stacked rows.
    """
    builder, count = get_builder(), Size.from_value(count)
    loop = _LoopBody(carried, body, count)
    initial_values = loop.emit_initial_values(carried)
    with builder.enter_block(loop.block):
        builder.insert(scf.YieldOp(*loop.yielded))
    first, end, step = map(builder.materialize_index, (0, count, 1))
    op = scf.ForOp(first, end, step, initial_values, Region(loop.block))
    return loop.wrap_results(builder.insert(op).results)


def emit_while(
    condition: Scalar,
    limit: Scalar | None,
    carried: Sequence[Value],
    body: Callable[..., IterationResult],
) -> tuple[list[Any], list[Tensor]]:
    """Emits an `scf.while`, with the body and the results of `emit_for`.

    The loop runs while `condition`, and after that each `IterationResult.should_continue`, is true,
    for at most `limit` iterations.
    """
    builder, row_capacity = get_builder(), None
    if (
        limit is not None
        and limit.is_known
        and (limit.constant_value or 0) <= _MAX_PREALLOCATED_ROWS
    ):
        row_capacity = (
            limit.to_size() if all(a.is_extent for a in limit.to_size().iter_atoms()) else None
        )
    loop = _LoopBody(carried, body, row_capacity)
    initial_values = [
        builder.materialize_index(0),
        *loop.emit_initial_values(carried),
        condition.emit(),
    ]
    end = limit and limit.emit(as_index=True)
    loop.block.insert_arg(i1, len(loop.block.args))
    with builder.enter_block(loop.block):
        next_index = builder.insert_value(
            arith.AddiOp(loop.block.args[0], builder.materialize_index(1))
        )
        builder.insert(scf.YieldOp(next_index, *loop.yielded, loop.should_continue))

    def build_condition(*state: SSAValue) -> scf.ConditionOp:
        should_continue = state[-1]
        if end is not None:
            is_below_limit = builder.insert_value(arith.CmpiOp(state[0], end, "slt"))
            should_continue = builder.insert_value(arith.AndIOp(should_continue, is_below_limit))
        return scf.ConditionOp(should_continue, *state)

    types = [value.type for value in initial_values]
    op = scf.WhileOp(
        initial_values, types, builder.build_region(types, build_condition), Region(loop.block)
    )
    count, *results, _ = builder.insert(op).results
    final_values, stacks = loop.wrap_results(results)
    if row_capacity is not None and stacks:
        trip_count = builder.insert_value(
            arith.IndexCastOp(count, to_ir_type(Scalar.from_value(0).dtype))
        )
        rows = to_extent(
            Scalar(Scalar.from_value(0).dtype, CapturedValue(trip_count)), row_capacity
        )
        stacks = [narrow(stack, 0, 0, rows) for stack in stacks]
    return final_values, stacks


def emit_loop_nest(
    shape: Shape, carried: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> Any:
    """Emits loops that run `body(point, *carried)` at each point of `shape`, in row-major order.

    Returns the final loop-carried values.
    """

    def emit_inner_loops(outer: Point, values: Sequence[Value]) -> Sequence[Value]:
        if len(outer) == len(shape):
            return body(outer, *values)
        if shape[len(outer)] == 1:
            return emit_inner_loops((*outer, Scalar.from_value(0)), values)
        return emit_for(
            shape[len(outer)],
            values,
            lambda index, *xs: IterationResult(emit_inner_loops((*outer, index), xs)),
        )[0]

    return carried if 0 in shape else emit_inner_loops((), carried)


def with_element(x: Tensor, point: Sequence[Scalar], value: Scalar) -> Tensor:
    """Returns `x` with `value` inserted at `point`, which is bounds-checked at run time."""
    op = tensor.InsertOp(value.emit(), x.value, [index.emit(as_index=True) for index in point])
    return Tensor.from_value(get_builder().insert_value(op), x.dtype, x.shape)


class _LoopBody:
    """A loop body without its terminator.

    The block arguments are the induction variable, the loop-carried values and the stacked rows.
    """

    def __init__(
        self,
        carried: Sequence[Value],
        body: Callable[..., IterationResult],
        row_capacity: Size | None,
    ) -> None:
        """`row_capacity` is the number of rows to preallocate, or None if the stacks grow."""
        self.yield_types, self.row_capacity = (
            list(map(_YieldType.from_value, carried)),
            row_capacity,
        )
        self.carried_count = len(self.yield_types)
        while not self._try_build(body):
            self.block.drop_all_references()

    def _try_build(self, body: Callable[..., IterationResult]) -> bool:
        """Builds the block, or widens the types and returns False if a carried size varies."""
        builder = get_builder()
        self.block = Block(
            arg_types=[IndexType(), *(yield_type.type for yield_type in self.yield_types)]
        )
        with builder.enter_block(self.block):
            builder.induction_variables.append(builder.create_symbolic_extent(self.block.args[0]))
            values = map(_YieldType.wrap_value, self.yield_types, self.block.args[1:])
            iteration = body(Scalar.from_value(builder.induction_variables[-1]), *values)
            builder.induction_variables.pop()
            pairs = zip(self.yield_types, iteration.carried, strict=True)
            joined_types = [
                yield_type.join(value, "what a loop carries") for yield_type, value in pairs
            ]
            if joined_types != self.yield_types:
                self.yield_types = joined_types
                return False
            self.yielded = list(map(_YieldType.emit_value, joined_types, iteration.carried))
            self.yielded += map(self._append_row, iteration.rows)
            self.should_continue = (iteration.should_continue or Scalar.from_value(True)).emit()
        return True

    def _append_row(self, row: Tensor) -> SSAValue:
        """Adds a block argument for a stack of rows, and returns that stack with `row` added.

        The stack grows in each iteration, unless its full shape is known before the loop.
        """
        shape = [size if self._is_loop_invariant(size) else None for size in row.shape]
        capacity = None if None in shape else self.row_capacity
        builder, yield_type = get_builder(), _YieldType(row.dtype, [capacity, *shape])
        self.yield_types.append(yield_type)
        rows = yield_type.wrap_value(self.block.insert_arg(yield_type.type, len(self.block.args)))
        if capacity is None:
            is_first = Scalar.from_value(rows.shape[0]).eq(0)
            for old, new in zip(rows.shape[1:], row.shape):
                require(
                    is_first | Scalar.from_value(old).eq(new),
                    "expected one shape on each iteration",
                )
            rows = reshape(rows, [rows.shape[0], *row.shape])
            return yield_type.emit_value(concatenate([rows, unsqueeze(row, 0)], 0))
        if 0 in rows.shape:
            return rows.value
        offsets = [self.block.args[0], *[0] * row.rank]
        slice_parameters = [offsets, [1, *builder.materialize_mixed(row.shape)], [1] * rows.rank]
        source = unsqueeze(row, 0).value
        return builder.insert_value(
            create_slice_op(
                tensor.InsertSliceOp, [source, rows.value], slice_parameters, yield_type.type
            )
        )

    def _is_loop_invariant(self, size: Size) -> bool:
        meanings = (atom.meaning for atom in size.collect_transitive_atoms())
        owners = (meaning.value.owner for meaning in meanings if isinstance(meaning, Quantity))
        return not any(map(self.block.is_ancestor, owners))

    def emit_initial_values(self, carried: Sequence[Value]) -> list[SSAValue]:
        shapes = (
            (yield_type.dtype, yield_type.shape or ())
            for yield_type in self.yield_types[self.carried_count :]
        )
        stacks = [create_empty([size or 0 for size in shape], dtype) for dtype, shape in shapes]
        return list(map(_YieldType.emit_value, self.yield_types, [*carried, *stacks]))

    def wrap_results(self, values: Sequence[SSAValue]) -> tuple[list[Any], list[Tensor]]:
        """Wraps the loop's results, and splits them into the carried values and the stacks."""
        wrapped = list(map(_YieldType.wrap_value, self.yield_types, values))
        return wrapped[: self.carried_count], wrapped[self.carried_count :]
