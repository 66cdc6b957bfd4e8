"""Converts an argument, and the result that is its next value, to a mutable global."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects import arith, bufferization, cf, func, memref, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    IndexType,
    MemRefType,
    ModuleOp,
    StringAttr,
    TensorType,
    UnitAttr,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.sizes.declared_bounds import parse_declared_bounds
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.analysis.symbols import get_symbol_table_op
from memplan.dialects.arrays import array_to_attribute, create_dense_from_bytes, to_dtype
from memplan.dialects.locations import create_error_at, inherit_location
from memplan.dialects.values import get_element_type, is_tensor
from memplan.frontend.model import StateLink
from memplan.passes.builder import IRBuilder
from memplan.passes.functions import create_unique_symbol_name, set_results
from memplan.passes.shaped_ops import create_slice_op
from memplan.weights import Weight


def link_state(entry: func.FuncOp, links: Sequence[StateLink]) -> None:
    """Stores the state of each of `links` in a mutable global, and removes its result from `entry`.

    The linked arguments are left unused, for the caller to erase.
    """
    if not links:
        return
    return_op = entry.body.blocks[0].last_op
    if not isinstance(return_op, func.ReturnOp) or len(entry.body.blocks) > 1:
        raise create_error_at(entry, "expected a function of one block, for state=")
    for link in links:
        _StateVariable(entry, return_op, link).emit_load_and_store()
    removed_results = {link.result for link in links if link.result is not None}
    set_results(
        entry,
        [value for index, value in enumerate(return_op.operands) if index not in removed_results],
        removed_results,
    )


class _StateVariable:
    """The global for one state tensor, allocated at the upper bounds of its shape.

    If the tensor grows by concatenation along a dynamic axis, a second global stores its length.
    """

    def __init__(self, entry: func.FuncOp, return_op: Operation, link: StateLink) -> None:
        self._entry, self._return_op, self._link = entry, return_op, link
        self._argument = argument = entry.args[link.argument]
        if not is_tensor(argument):
            raise self._create_error(f"expected a tensor, got {argument.type}")
        bounds = parse_declared_bounds(entry, argument)
        declared_shape = get_static_shape(argument)
        self._max_shape: Any = [
            bounds[axis].high if n < 0 else n for axis, n in enumerate(declared_shape)
        ]
        if None in self._max_shape:
            raise self._create_error(
                f"dimension {self._max_shape.index(None)} needs a bound in max_shapes"
            )
        users = (use.operation for use in argument.uses)
        concat_axes = {op.dim.value.data for op in users if isinstance(op, tensor.ConcatOp)}
        self._growth_axis = min(
            (axis for axis in concat_axes if declared_shape[axis] < 0), default=None
        )
        self._type = TensorType(get_element_type(argument), self._max_shape)
        if link.result is not None and not self._is_valid_next_value(
            next_value := return_op.operands[link.result]
        ):
            raise self._create_error(
                f"expected a next value of {argument.type}, got {next_value.type}"
            )

    def _is_valid_next_value(self, next_value: SSAValue) -> bool:
        if not is_tensor(next_value) or get_element_type(next_value) != self._type.element_type:
            return False
        sizes = list(zip(get_static_shape(next_value), get_static_shape(self._argument)))
        sizes_match = all(a == b or DYNAMIC_INDEX in (a, b) for a, b in sizes)
        return sizes_match and len(get_static_shape(next_value)) == len(self._max_shape)

    def _create_error(self, problem: str) -> Exception:
        return create_error_at(self._entry, f"the state {self._link.name}: {problem}")

    def emit_load_and_store(self) -> None:
        """Replaces the argument with a read of the global, and stores the next value before the
        return.
        """
        link, builder = (
            self._link,
            IRBuilder(InsertPoint.at_start(self._argument.block), self._entry),
        )
        buffer = self._create_global(builder, link.name, self._type, link.start)
        is_written = link.result is not None
        full_tensor = builder.insert_value(
            bufferization.ToTensorOp(buffer, restrict=True, writable=is_written)
        )
        old_value, length, length_buffer = full_tensor, None, None
        if self._growth_axis is not None:
            length_buffer = self._create_global(
                builder, f"{link.name}.length", TensorType(IndexType(), []), None
            )
            length = self._emit_clamp(
                builder, builder.insert_value(memref.LoadOp.get(length_buffer, []))
            )
            old_value = self._emit_prefix_slice(builder, full_tensor, length)
        old_value = builder.cast(old_value, self._argument.type)
        self._argument.replace_all_uses_with(old_value)
        if link.result is None:
            return
        next_value, epilogue = (
            self._return_op.operands[link.result],
            IRBuilder.before(self._return_op),
        )
        if length is not None and length_buffer is not None:
            next_value, length = self._emit_update(
                epilogue, full_tensor, old_value, length, next_value
            )
            epilogue.insert(memref.StoreOp.get(length, length_buffer, []))
        else:
            next_value = self._emit_checked_cast(epilogue, next_value)
        properties = {"writable": UnitAttr()}
        epilogue.insert(
            bufferization.MaterializeInDestinationOp.create(
                operands=[next_value, buffer], properties=properties
            )
        )

    def _emit_update(
        self,
        epilogue: IRBuilder,
        full_tensor: SSAValue,
        old_value: SSAValue,
        length: SSAValue,
        next_value: SSAValue,
    ) -> tuple[SSAValue, SSAValue]:
        """Inserts `next_value` into `full_tensor`, and returns the updated tensor and its length.

        If `next_value` is a concatenation that appends to `old_value`, only the appended rows are
        written.
        """
        defining_op, axis = next_value.owner, self._growth_axis
        assert axis is not None
        is_append = isinstance(defining_op, tensor.ConcatOp) and (
            defining_op.operands[0],
            defining_op.dim.value.data,
        ) == (old_value, axis)
        builder, chunks = epilogue, [next_value]
        if is_append and isinstance(defining_op, Operation):
            builder, chunks = IRBuilder.before(defining_op), defining_op.operands[1:]
        else:
            length = builder.materialize_index(0)
        for chunk in chunks:
            row_count = builder.insert_value(tensor.DimOp(chunk, builder.materialize_index(axis)))
            start, length = length, builder.insert_value(arith.AddiOp(length, row_count))
            fits = builder.insert_value(
                arith.CmpiOp(length, builder.materialize_index(self._max_shape[axis]), "sle")
            )
            problem = f"the state {self._link.name} is full: its bound is {self._max_shape[axis]}"
            builder.insert(cf.AssertOp(fits, problem))
            operands = [self._emit_checked_cast(builder, chunk), full_tensor]
            full_tensor = builder.insert_value(
                create_slice_op(
                    tensor.InsertSliceOp,
                    operands,
                    self._compute_slice_parameters(start, row_count),
                    self._type,
                )
            )
        if is_append and isinstance(defining_op, Operation):
            valid_rows = self._emit_prefix_slice(
                builder, full_tensor, self._emit_clamp(builder, length)
            )
            Rewriter.replace_op(defining_op, [], [builder.cast(valid_rows, next_value.type)])
        return full_tensor, length

    def _emit_checked_cast(self, builder: IRBuilder, value: SSAValue) -> SSAValue:
        """Casts `value` to the slice type, after asserting that its dynamic sizes equal the
        state's.

        The growth axis is not checked.
        """
        for axis, size in enumerate(get_static_shape(value)):
            if size < 0 and axis != self._growth_axis:
                actual_size = builder.insert_value(
                    tensor.DimOp(value, builder.materialize_index(axis))
                )
                equal = builder.insert_value(
                    arith.CmpiOp(
                        actual_size, builder.materialize_index(self._max_shape[axis]), "eq"
                    )
                )
                problem = f"expected size {self._max_shape[axis]} in dimension {axis}"
                builder.insert(cf.AssertOp(equal, f"the state {self._link.name}: {problem}"))
        return builder.cast(value, self._get_slice_type())

    def _get_slice_type(self) -> Attribute:
        """Returns the state's tensor type, with a dynamic size on the growth axis."""
        shape = [
            DYNAMIC_INDEX if axis == self._growth_axis else n
            for axis, n in enumerate(self._max_shape)
        ]
        return TensorType(self._type.element_type, shape)

    def _compute_slice_parameters(self, start: int | SSAValue, count: SSAValue) -> list[list[Any]]:
        """Returns the offsets, sizes and strides of `count` rows from `start` along the growth
        axis.
        """
        axes = range(len(self._max_shape))
        offsets = [start if axis == self._growth_axis else 0 for axis in axes]
        sizes = [count if axis == self._growth_axis else self._max_shape[axis] for axis in axes]
        return [offsets, sizes, [1 for _ in axes]]

    def _emit_prefix_slice(
        self, builder: IRBuilder, full_tensor: SSAValue, count: SSAValue
    ) -> SSAValue:
        return builder.insert_value(
            create_slice_op(
                tensor.ExtractSliceOp,
                [full_tensor],
                self._compute_slice_parameters(0, count),
                self._get_slice_type(),
            )
        )

    def _emit_clamp(self, builder: IRBuilder, length: SSAValue) -> SSAValue:
        """Clamps `length` to its bounds. This never changes the value, but lets the size analysis
        bound it.
        """
        assert self._growth_axis is not None
        capped = builder.insert_value(
            arith.MinSIOp(length, builder.materialize_index(self._max_shape[self._growth_axis]))
        )
        return builder.insert_value(arith.MaxSIOp(capped, builder.materialize_index(0)))

    def _create_global(
        self, builder: IRBuilder, name: str, tensor_type: Any, initial_value: np.ndarray | None
    ) -> SSAValue:
        """Defines a mutable global, zeroed if `initial_value` is None, and returns its memref."""
        if initial_value is None or Weight.from_array(name, initial_value).is_zero:
            size = (
                np.prod(tensor_type.get_shape(), dtype=object)
                * to_dtype(tensor_type.element_type).itemsize
            )
            try:
                value = create_dense_from_bytes(
                    tensor_type, bytes(size)
                )  # untouched zeros take no memory
            except MemoryError, OverflowError:
                raise self._create_error(f"cannot allocate {size} bytes") from None
        else:
            value = array_to_attribute(initial_value, tensor_type.element_type)
        memref_type, name = (
            MemRefType(tensor_type.element_type, tensor_type.shape),
            create_unique_symbol_name(self._entry, name),
        )
        definition = memref.GlobalOp.get(StringAttr(name), memref_type, value)
        inherit_location(definition, self._entry)
        Rewriter.insert_op(
            definition, InsertPoint.at_start(get_symbol_table_op(self._entry).regions[0].block)
        )
        return builder.insert_value(memref.GetGlobalOp(name, memref_type))


def check_shared_state(modules: Sequence[ModuleOp]) -> None:
    """Raises if mutable globals of the same name in `modules` differ in type or initial value."""
    definitions: dict[str, memref.GlobalOp] = {}
    for op in (op for module in modules for op in module.ops):
        if isinstance(op, memref.GlobalOp) and not op.constant:
            other = definitions.setdefault(name := op.sym_name.data, op)
            if (other.type, other.initial_value) != (op.type, op.initial_value):
                problem = "another type or first value than it has in an earlier one"
                raise create_error_at(op, f"in this entry point the state {name} has {problem}")
