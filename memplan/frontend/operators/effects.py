"""Operators with side effects: state in mutable globals, and calls of external functions."""

from collections.abc import Sequence
from math import prod
from typing import Any

from numpy.typing import NDArray
from xdsl.dialects import bufferization, func, memref
from xdsl.dialects.builtin import MemRefType, StringAttr, UnitAttr
from xdsl.ir import SSAValue

from memplan.analysis.nests.indices import Index
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import array_to_attribute
from memplan.dialects.locations import inherit_location
from memplan.frontend.model import to_signless
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.scalars import DType, to_ir_type
from memplan.frontend.operators.tensors import Tensor
from memplan.passes.shaped_ops import create_collapse_shape, create_expand_shape, to_static_shape

_MIN_COPY_ELEMENTS = 16


def declare_state(name: str, initial_value: NDArray[Any]) -> MemRefType:
    """Declares the mutable global `name`, and returns its type."""
    type = MemRefType(to_ir_type(initial_value.dtype), initial_value.shape)
    definition = memref.GlobalOp.get(
        StringAttr(name), type, array_to_attribute(to_signless(initial_value))
    )
    inherit_location(definition, get_builder().origin)
    get_builder().symbols[name] = definition
    return type


class Variable:
    """A tensor that keeps its value between calls."""

    def __init__(self, initial_value: NDArray[Any]) -> None:
        self.initial_value, self.dtype, self.shape = (
            initial_value,
            initial_value.dtype,
            initial_value.shape,
        )
        self._declared: tuple[str, MemRefType] | None = None

    def _emit_get_global(self) -> SSAValue:
        """Emits a `memref.get_global`, and declares the global on first use."""
        if self._declared is None:
            name = f"state{len(get_builder().symbols)}"
            self._declared = name, declare_state(name, self.initial_value)
        return get_builder().insert_value(memref.GetGlobalOp(*self._declared))

    def read(self) -> Tensor:
        return _to_tensor(self._emit_get_global(), self.dtype, self.shape)

    def assign(self, value: Tensor) -> None:
        op = bufferization.MaterializeInDestinationOp.create(
            operands=[value.value, self._emit_get_global()], properties={"writable": UnitAttr()}
        )
        get_builder().insert(op)

    def shift_in(self, new_rows: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
        """Shifts the variable, viewed with `shape`, along `axis` in place, and returns the result.

        The first rows are dropped, and `new_rows` is appended.
        """
        builder, buffer, row_count = (
            get_builder(),
            self._emit_get_global(),
            to_static_shape(new_rows.shape)[axis],
        )
        shift, element_count = row_count * prod(shape[axis + 1 :]), prod(shape)
        flat = builder.insert_value(
            create_collapse_shape(
                buffer,
                [list(range(len(self.shape)))],
                MemRefType(to_ir_type(self.dtype), [element_count]),
            )
        )

        def move_elements(first: Index, count: int) -> tuple[()]:
            """Copies `count` elements from `first + shift` to `first` in the flattened buffer.

            Elements that cross into the previous outer row are overwritten by `new_rows` later.
            """
            if count == 1:
                source, target = (
                    builder.materialize_offset(first + offset) for offset in (shift, 0)
                )
                builder.insert(
                    memref.StoreOp.get(
                        builder.insert_value(memref.LoadOp.get(flat, [source])), flat, [target]
                    )
                )
            elif count:
                slices = (
                    builder.slice(flat, [first + offset], [Size.from_value(count)], [1])
                    for offset in (shift, 0)
                )
                builder.insert(memref.CopyOp(*slices))
            return ()

        # A copy's source and target must not overlap, and a short copy is slower than loads and
        # stores.
        chunk_size = shift if shift >= _MIN_COPY_ELEMENTS else 1
        count, remainder = divmod(element_count - shift, chunk_size)
        builder.create_loop(
            count,
            (),
            lambda chunk_index: move_elements(
                Index.from_offset(chunk_index) * chunk_size, chunk_size
            ),
        )
        move_elements(Index.from_offset(count * chunk_size), remainder)
        offsets = [
            Index.from_offset((size - row_count) * (dimension == axis))
            for dimension, size in enumerate(shape)
        ]
        axes, window_type = [list(range(len(shape)))], MemRefType(to_ir_type(self.dtype), shape)
        window = builder.insert_value(create_expand_shape(flat, axes, list(shape), window_type))
        tail = builder.slice(window, offsets, new_rows.shape, [1] * len(offsets))
        builder.insert(memref.CopyOp(_to_buffer(new_rows), tail))
        return _to_tensor(window, self.dtype, shape)


def _to_buffer(x: Tensor) -> SSAValue:
    type = MemRefType(to_ir_type(x.dtype), to_static_shape(x.shape))
    return get_builder().insert_value(
        bufferization.ToBufferOp.create(operands=[x.value], result_types=[type])
    )


def call_external(
    name: str, inputs: Sequence[Tensor], results: Sequence[tuple[DType, Sequence[int]]]
) -> list[Tensor]:
    """Calls the external function `name`, and returns its results.

    The function takes one buffer per input, followed by one output buffer per entry of `results`.
    """
    builder, buffers = get_builder(), list(map(_to_buffer, inputs))
    output_buffers = [
        builder.create_empty(shape, to_ir_type(dtype), MemRefType) for dtype, shape in results
    ]
    if name not in builder.symbols:
        builder.symbols[name] = func.FuncOp.external(
            name, [b.type for b in (*buffers, *output_buffers)], []
        )
        inherit_location(builder.symbols[name], builder.origin)
    builder.insert(func.CallOp(name, [*buffers, *output_buffers], []))
    return [_to_tensor(buffer, *result) for buffer, result in zip(output_buffers, results)]


def _to_tensor(buffer: SSAValue, dtype: DType, shape: Sequence[int]) -> Tensor:
    return Tensor.from_value(
        get_builder().insert_value(bufferization.ToTensorOp(buffer, restrict=True)), dtype, shape
    )
