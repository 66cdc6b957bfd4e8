"""IR rewrites that the planning passes share: creating storages and replacing allocations."""

from collections.abc import Callable
from functools import lru_cache

from xdsl.builder import Builder
from xdsl.dialects import func, memref
from xdsl.dialects.builtin import (
    DenseArrayBase,
    IntegerAttr,
    NoneAttr,
    UnitAttr,
    i32,
    i64,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.attributes import OFFSET, PINNED, get_integer_attribute
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp
from memplan.dialects.spaces import parse_space_name
from memplan.passes.memref_types import create_byte_buffer_type
from memplan.passes.planning.requests import Request


def create_writer_before(
    op: Operation, sizes: Sizes, rename: Callable[[SSAValue], SSAValue] = lambda value: value
) -> SizeWriter:
    """Returns a writer that emits sizes before `op`, mapping values through `rename`."""
    return SizeWriter(sizes.algebra, Builder(InsertPoint.before(op)), rename)


def create_entry_writer(function: func.FuncOp, sizes: Sizes) -> SizeWriter:
    """Returns a writer that emits size computations at the start of `function`.

    The writer inserts before the current first op, which must not be moved or erased while the
    writer is in use.
    """
    return SizeWriter(sizes.algebra, Builder(InsertPoint.at_start(function.body.blocks[0])))


def materialize_size(size: int | Size, writer: SizeWriter) -> int | SSAValue:
    """Returns `size` as an int if it is constant, and otherwise as an SSA value that `writer`
    emits.
    """
    constant = size if isinstance(size, int) else size.constant
    return writer.write(size) if constant is None else constant


def clamp_to_zero(size: int | Size, sizes: Sizes) -> Size:
    """Returns max(`size`, 0).

    A hoisted size computation runs outside any branch that guards its allocation against a negative
    size.
    """
    return sizes.algebra.make_max(Size.from_value(size), Size.from_value(0))


def get_dynamic_sizes(allocation: Operation) -> list[SSAValue]:
    assert isinstance(allocation, memref.AllocOp | memref.AllocaOp)
    return list(allocation.dynamic_sizes) if allocation.operands else []


def replace_allocation(allocation: Operation, value: SSAValue) -> None:
    """Replaces all uses of `allocation` with `value`, and erases `allocation`."""
    allocation.results[0].replace_all_uses_with(value)
    allocation.detach()
    allocation.erase()


def place_in_storage(request: Request, storage: SSAValue, offset: int | SSAValue) -> AllocTensorOp:
    """Replaces the allocation of `request` with an `alloc_tensor` at `offset` in `storage`."""
    op = request.op
    alignment = get_integer_attribute(op, "alignment") or None
    sizes = get_dynamic_sizes(op)
    is_static = isinstance(offset, int)
    # `create` takes a fifth of the constructor's time, and a large program has many allocations.
    tensor = AllocTensorOp.create(
        operands=[storage, *sizes] if is_static else [storage, offset, *sizes],
        result_types=[request.value.type],
        properties=dict(
            _build_tensor_properties(offset if is_static else None, len(sizes), alignment)
        ),
    )
    tensor.attributes.update({key: value for key, value in op.attributes.items() if key != OFFSET})
    if OFFSET in op.attributes:
        tensor.attributes[PINNED] = UnitAttr()
    tensor.location = op.location
    assert op.parent is not None
    op.parent.insert_op_before(tensor, op)
    replace_allocation(op, tensor.results[0])
    return tensor


@lru_cache(1024)
def _build_tensor_properties(
    offset: int | None, dynamic_size_count: int, alignment: int | None
) -> dict[str, Attribute]:
    """Returns the properties of an `AllocTensorOp`. `offset` is None if it is an operand."""
    integers = {"static_offset": offset, "alignment": alignment}
    segments = DenseArrayBase.from_list(i32, [1, int(offset is None), dynamic_size_count])
    properties = {
        name: IntegerAttr(value, i64) for name, value in integers.items() if value is not None
    }
    return {**properties, "operandSegmentSizes": segments}


def emit_storage(
    request: Request, size: int | Size | SSAValue, alignment: int, writer: SizeWriter
) -> AllocStorageOp:
    """Emits a storage of `size` bytes outside any arena, with the space and element type of
    `request`.
    """
    scope, device = parse_space_name(request.space)
    element = request.type.element_type
    byte_count = size if isinstance(size, SSAValue) else materialize_size(size, writer)
    storage = AllocStorageOp(byte_count, alignment, device, scope, element)
    storage.location = request.op.location
    storage.storage.name_hint = "storage"
    return writer.builder.insert(storage)


def place_in_dedicated_storage(request: Request, size: int | Size | SSAValue, sizes: Sizes) -> None:
    """Replaces the allocation of `request` with a new storage of `size` bytes and a tensor."""
    storage = emit_storage(
        request, size, request.alignment, create_writer_before(request.op, sizes)
    )
    place_in_storage(request, storage.storage, 0)


def can_hoist(request: Request, sizes: Sizes) -> bool:
    """Returns whether the allocation of `request` can be replaced by one at an earlier program
    point.
    """
    return isinstance(request.type.layout, NoneAttr) or can_hoist_with_same_type(request, sizes)


def can_hoist_with_same_type(request: Request, sizes: Sizes) -> bool:
    """Returns whether an identical allocation is valid anywhere in the function of `request`.

    Each dynamic size must depend only on the function's arguments, and must be non-negative unless
    the allocation is unconditional.
    """
    unconditional = (parent := request.op.parent_op()) is not None and (
        isinstance(parent, func.FuncOp) and parent.regions[0].first_block is request.op.parent
    )
    return all(
        sizes.is_argument_derived(size)
        and (unconditional or sizes.compute_interval(size).low_or_inf >= 0)
        for size in request.dynamic_sizes
    )


def emit_hoisted_allocation(request: Request, sizes: Sizes, writer: SizeWriter) -> SSAValue:
    """Emits, with `writer`, an allocation large enough for any execution of `request`.

    The result has the request's type if possible, and is otherwise a byte buffer.
    """
    assert request.size is not None
    if not can_hoist_with_same_type(request, sizes):
        return allocate_bytes(request, clamp_to_zero(request.size, sizes), writer)
    operands = [writer.write(size) for size in request.dynamic_sizes]
    op = memref.AllocOp(operands, [], request.type, request.op.properties.get("alignment"))
    return _insert_with_metadata(request, op, writer)


def allocate_bytes(request: Request, size: Size, writer: SizeWriter) -> SSAValue:
    """Emits a byte buffer of `size` bytes with the memory space and alignment of `request`."""
    operands = [writer.write(size)] if size.constant is None else []
    alignment = IntegerAttr(request.alignment, i64)
    op = memref.AllocOp(
        operands, [], create_byte_buffer_type(request.type.memory_space, size.constant), alignment
    )
    return _insert_with_metadata(request, op, writer)


def replace_by_view(request: Request, source: SSAValue, byte_offset: SSAValue) -> None:
    """Replaces the allocation of `request` with a `memref.view` of `source` at `byte_offset`."""
    view = memref.ViewOp(source, byte_offset, get_dynamic_sizes(request.op), request.type)
    view.location = request.op.location
    Builder(InsertPoint.before(request.op)).insert(view)
    replace_allocation(request.op, view.result)


def replace_by_hoisted_allocation(request: Request, sizes: Sizes, value: SSAValue) -> None:
    """Replaces the allocation of `request` with `value`, a result of `emit_hoisted_allocation`."""
    if can_hoist_with_same_type(request, sizes):
        replace_allocation(request.op, value)
    else:
        replace_by_view(request, value, create_writer_before(request.op, sizes).write(0))


def _insert_with_metadata(request: Request, op: memref.AllocOp, writer: SizeWriter) -> SSAValue:
    """Inserts `op` with the attributes, location and name hint of the allocation of `request`."""
    op.attributes.update(request.op.attributes)
    op.location = request.op.location
    op.memref.name_hint = request.value.name_hint
    return writer.builder.insert(op).memref
