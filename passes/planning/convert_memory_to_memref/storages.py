"""Builds the memref ops that replace a storage, and the views that replace its tensors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import arith, cf, memref
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    IntegerAttr,
    IntegerType,
    MemRefType,
    NoneAttr,
    StringAttr,
    UnitAttr,
    UnrealizedConversionCastOp,
    i64,
)
from xdsl.dialects.utils import get_dynamic_index_list
from xdsl.ir import Attribute, Operation, SSAValue

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.symbols import get_enclosing_function
from memplan.dialects.attributes import OFFSET
from memplan.dialects.locations import create_error_at
from memplan.dialects.memory import ARENA, AllocStorageOp, AllocTensorOp, StorageType
from memplan.interfaces.footprint import buffer_bytes, element_bytes
from memplan.passes.builder import IRBuilder
from memplan.passes.functions import add_argument, create_unique_symbol_name
from memplan.passes.memref_types import create_byte_buffer_type
from memplan.passes.planning.ownership.references import Graph, References


class StorageSpaces:
    """Infers the memory space of each storage from the tensors that are placed in it."""

    def __init__(self, references: References) -> None:
        linked: Graph = defaultdict(list)
        arguments = [arg for function in references.calls for arg in function.args]
        for graph in (
            references.aliases.sources,
            references.passed_to,
            {argument: references.get_call_operands(argument) for argument in arguments},
        ):
            for value, others in graph.items():
                for other in others if isinstance(value.type, StorageType) else ():
                    linked[value].append(other)
                    linked[other].append(value)
        self._spaces: dict[SSAValue, Attribute] = {}
        for tensor in references.placed_tensors:
            if (storage := references.aliases.get_sources(tensor)[0]) not in self._spaces:
                joined = walk_reachable([storage], linked.__getitem__)
                self._spaces.update(dict.fromkeys(joined, self.get_memory_space(tensor)))

    def get_memory_space(self, value: SSAValue) -> Attribute:
        return getattr(value.type, "memory_space", None) or self._spaces.get(value, NoneAttr())


def emit_alloc(op: AllocStorageOp, space: Attribute) -> SSAValue:
    type_, alignment = create_byte_buffer_type(space, op.size), op.alignment.value.data
    return IRBuilder.before(op).allocate(type_, [op.size], alignment=alignment)


@dataclass
class SharedGlobal:
    """A `memref.global` that backs one or more arenas. `name` is None until it is emitted."""

    size: int = 0
    alignment: int = 1
    name: str | None = None


Globals = Mapping[AllocStorageOp, SharedGlobal]


def plan_shared_globals(arenas: Sequence[AllocStorageOp]) -> Globals:
    """Maps `arenas` to one global for each module and memory space, sized for the largest arena."""
    globals_by_space, globals_by_arena = defaultdict[object, SharedGlobal](SharedGlobal), {}
    for op in arenas:
        shared = globals_by_arena[op] = globals_by_space[
            get_enclosing_function(op).parent, op.scope, op.device
        ]
        shared.size = max(shared.size, _require_static_size(op, "a global"))
        shared.alignment = max(shared.alignment, op.alignment.value.data)
    return globals_by_arena


def emit_global(op: AllocStorageOp, space: Attribute, shared: Globals) -> SSAValue:
    """Emits a `memref.get_global` for the arena `op`, and the global itself on its first use."""
    function, size = get_enclosing_function(op), _require_static_size(op, "a global")
    backing = shared.get(op) or SharedGlobal(size, op.alignment.value.data)
    type_, emit = create_byte_buffer_type(space, backing.size), IRBuilder.before(op)
    if backing.name is None:
        backing.name = create_unique_symbol_name(
            function, "arena" if op in shared else f"{function.sym_name.data}_arena"
        )
        aligned = IntegerAttr(backing.alignment, i64)
        IRBuilder.before(function).insert(
            memref.GlobalOp.get(StringAttr(backing.name), type_, UnitAttr(), alignment=aligned)
        )
    return emit.insert_value(memref.GetGlobalOp(backing.name, type_))


def add_arena_argument(op: AllocStorageOp, space: Attribute) -> SSAValue:
    """Adds a function argument for the arena `op`. A dynamic size is checked at run time."""
    function = get_enclosing_function(op)
    arena = add_argument(function, create_byte_buffer_type(space, op.size), {ARENA: UnitAttr()})
    if isinstance(op.size, SSAValue):
        emit = IRBuilder.before(op)
        actual_size = emit.insert_value(memref.DimOp(arena, emit.materialize_index(0)))
        fits = emit.insert_value(arith.CmpiOp(op.size, actual_size, "sle"))
        emit.insert(cf.AssertOp(fits, "the arena is too small"))
    return arena


def emit_at_address(
    op: AllocStorageOp, space: Attribute, base: int, pointer_bytes: int
) -> SSAValue:
    """Emits a memref for the arena `op` at the absolute address `base`.

    MLIR has no op for this, so the function builds the descriptor that the LLVM lowering expects.
    """
    from xdsl.dialects import llvm  # few programs need it, and it is slow to load

    alignment, word = op.alignment.value.data, IntegerType(8 * pointer_bytes)
    end = base + (op.size if isinstance(op.size, int) else 0)
    if base < 0 or end > 1 << word.bitwidth:
        raise create_error_at(op, f"the arena at {base} does not fit {word.bitwidth}-bit addresses")
    if base % alignment:
        raise create_error_at(
            op, f"expected a base address aligned to {alignment} bytes, got {base}"
        )
    emit = IRBuilder.before(op)
    address_space = (
        space.value if isinstance(space, IntegerAttr) and space.value.data else NoneAttr()
    )
    pointer, array_type = llvm.LLVMPointerType(address_space), llvm.LLVMArrayType(1, word)
    base_value, zero, one = (
        emit.insert_value(arith.ConstantOp(IntegerAttr(n, word))) for n in (base, 0, 1)
    )
    address = emit.insert_value(
        llvm.IntToPtrOp.create(operands=[base_value], result_types=[pointer])
    )
    size = emit.insert_value(arith.IndexCastOp(emit.materialize_index(op.size), word))
    descriptor_type = llvm.LLVMStructType.from_type_list(
        [pointer, pointer, word, array_type, array_type]
    )
    descriptor = emit.insert_value(llvm.UndefOp(descriptor_type))
    for path, field_value in (
        ([0], address),
        ([1], address),
        ([2], zero),
        ([3, 0], size),
        ([4, 0], one),
    ):
        position = DenseArrayBase.from_list(i64, path)
        descriptor = emit.insert_value(llvm.InsertValueOp(position, descriptor, field_value))
    return emit.insert_value(
        UnrealizedConversionCastOp.get([descriptor], [create_byte_buffer_type(space, op.size)])
    )


def emit_tensor_view(op: AllocTensorOp) -> SSAValue:
    """Emits the tensor `op` as a view of its storage, which must already be a memref."""
    emit, type_, source = IRBuilder.before(op), op.tensor.type, op.storage
    element, space = type_.element_type, type_.memory_space
    assert isinstance(source.type, MemRefType)
    if source.type.memory_space != space:
        source = emit.cast(source, create_byte_buffer_type(space))

    def emit_view(dense: MemRefType, sizes: Sequence[SSAValue]) -> SSAValue:
        value = emit.create_view(source, op.offset, sizes, dense)
        if op.static_offset is not None and isinstance(value.owner, Operation):
            value.owner.attributes[OFFSET] = op.static_offset
        return value

    if isinstance(type_.layout, NoneAttr):
        return emit_view(type_, op.dynamic_sizes)
    strides, offset = type_.get_strides(), type_.get_offset()
    if strides is not None and None in strides:
        dense = MemRefType(element, type_.shape, NoneAttr(), space)
        return emit.cast(emit_view(dense, op.dynamic_sizes), type_)
    element_count = (buffer_bytes(type_) or 0) // (element_bytes(element) or 1)
    flat = emit_view(MemRefType(element, [element_count], NoneAttr(), space), [])
    if strides is None:  # a custom layout: its dialect's lowering resolves the cast
        return emit.insert_value(UnrealizedConversionCastOp.get([flat, *op.dynamic_sizes], [type_]))
    shape = get_dynamic_index_list(type_.get_shape(), op.dynamic_sizes, DYNAMIC_INDEX)
    offsets = [emit.materialize_index(0) if offset is None else offset]
    static_strides = [stride or 0 for stride in strides]
    return emit.insert_value(
        memref.ReinterpretCastOp.from_dynamic(flat, offsets, shape, static_strides, type_)
    )


def _require_static_size(op: AllocStorageOp, purpose: str) -> int:
    if not isinstance(op.size, int):
        raise create_error_at(
            op, f"{purpose} needs an arena of a fixed size: bound the dynamic sizes"
        )
    return op.size
