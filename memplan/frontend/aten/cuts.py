"""Ops that torch-mlir never sees, since memplan writes their IR itself.

The graph is cut at such an op: its operands become further results of the function, and its
results further arguments. Once torch-mlir is done, the op's own IR joins the two ends.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import arith, cf, func, scf, tensor
from xdsl.dialects.builtin import IndexType, IntegerAttr, NameLoc, NoneAttr, StringAttr, i1
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.standard.linalg_named import create_fill
from memplan.dialects.values import get_element_type, is_tensor
from memplan.passes.builder import IRBuilder
from memplan.passes.functions import erase_arguments, set_results
from memplan.passes.scheduling import sort_by_dependence
from memplan.passes.shaped_ops import create_slice_op

Functions = Mapping[str, func.FuncOp]
Writer = Callable[
    [IRBuilder, Sequence[SSAValue], Sequence[Attribute], Functions], Sequence[SSAValue]
]


@dataclass(frozen=True)
class Cut:
    """An op removed from the graph, with its result count and the function that emits its IR."""

    place: str
    operands: list[Any]
    """Nodes of the graph."""
    results: int
    write: Writer


def emit_cut_ops(function: func.FuncOp, cuts: Sequence[Cut], functions: Functions) -> None:
    """Emits the IR of `cuts` in `function`, and removes their extra results and arguments."""
    if not cuts:
        return
    end = function.body.block.last_op
    assert end is not None
    first_result = next_result = len(end.operands) - sum(len(cut.operands) for cut in cuts)
    first_argument = len(function.args) - sum(cut.results for cut in cuts)
    arguments = iter(function.args[first_argument:])
    for cut in cuts:
        origin = func.ReturnOp()
        origin.location = NameLoc(StringAttr(cut.place), NoneAttr())
        builder, cut_results = (
            IRBuilder(InsertPoint.before(end), origin),
            [next(arguments) for _ in range(cut.results)],
        )
        operands = end.operands[next_result : (next_result := next_result + len(cut.operands))]
        for old, new in zip(
            cut_results, cut.write(builder, operands, [v.type for v in cut_results], functions)
        ):
            old.replace_all_uses_with(builder.cast(new, old.type))
    set_results(function, end.operands[:first_result])
    erase_arguments(function, range(first_argument, len(function.args)))
    sort_by_dependence(function.body.block)


def emit_row_updates(
    axes: Sequence[int],
    builder: IRBuilder,
    operands: Sequence[SSAValue],
    _types: Sequence[Attribute],
    _functions: Functions,
) -> Sequence[SSAValue]:
    """Row `i` of the values goes where the `i`th element of each index says, along its axis."""
    destination, values, *indices = operands
    shape = get_static_shape(destination)
    for axis, index in zip(axes, indices):
        _require_within(builder, index, shape[axis], axis)
    row = [1 if axis in axes else size for axis, size in enumerate(shape)]
    part_shape = [1, *get_static_shape(values)[1:]]

    def insert_row(row_index: SSAValue, current: SSAValue) -> list[SSAValue]:
        offsets: list[Any] = [0] * len(shape)
        for axis, index in zip(axes, indices):
            position = builder.insert_value(
                tensor.ExtractOp(index, [row_index], get_element_type(index))
            )
            offsets[axis] = builder.insert_value(arith.IndexCastOp(position, IndexType()))
        zeros, ones = [0] * (len(part_shape) - 1), [1] * len(part_shape)
        row_type = type(values.type)(get_element_type(values), part_shape[1:])  # pyright: ignore[reportCallIssue]
        part = create_slice_op(
            tensor.ExtractSliceOp, [values], [[row_index, *zeros], part_shape, ones], row_type
        )
        lists = [offsets, row, [1] * len(shape)]
        return [
            builder.insert_value(
                create_slice_op(
                    tensor.InsertSliceOp,
                    [builder.insert_value(part), current],
                    lists,
                    destination.type,
                )
            )
        ]

    return builder.create_loop(builder.sizes.infer_dim(values, 0), [destination], insert_row)


def _require_within(builder: IRBuilder, index: SSAValue, size: int, axis: int) -> None:
    """Asserts that every element of `index` is below `size`, before any row is written."""
    end = builder.insert_value(arith.ConstantOp(IntegerAttr(size, get_element_type(index))))  # pyright: ignore
    true = builder.insert_value(arith.ConstantOp(IntegerAttr(1, i1)))

    def accumulate_in_range(position: SSAValue, so_far: SSAValue) -> SSAValue:
        return builder.insert_value(
            arith.AndIOp(so_far, builder.insert_value(arith.CmpiOp(position, end, "ult")))
        )

    start = builder.insert_value(create_fill(true, [builder.create_empty([], i1)]))
    within = builder.insert_value(
        tensor.ExtractOp(
            builder.create_generic([(index, [0])], (start, []), accumulate_in_range), [], i1
        )
    )
    builder.insert(
        cf.AssertOp(within, f"an index is out of range for dimension {axis}, whose size is {size}")
    )


def emit_branch(
    names: Sequence[str],
    builder: IRBuilder,
    operands: Sequence[SSAValue],
    types: Sequence[Attribute],
    functions: Functions,
) -> Sequence[SSAValue]:
    """An `scf.if` on the first operand, whose arms are these functions of the others."""
    condition, *arguments = operands
    if is_tensor(condition):
        corner = [builder.materialize_index(0)] * len(get_static_shape(condition))
        condition = builder.insert_value(tensor.ExtractOp(condition, corner, i1))

    def clone_arm(name: str) -> Operation:
        block = functions[name].body.block
        values: dict[SSAValue, SSAValue] = {
            argument: builder.cast(value, argument.type)
            for argument, value in zip(block.args, arguments)
        }
        *ops, end = block.ops
        for op in ops:
            builder.insertion_point.block.add_op(op.clone(values))
        return scf.YieldOp(
            *(builder.cast(values[v], result_type) for v, result_type in zip(end.operands, types))
        )

    then, otherwise = (
        builder.build_region([], lambda name=name: clone_arm(name)) for name in names
    )
    return builder.insert(scf.IfOp(condition, types, then, otherwise)).results
