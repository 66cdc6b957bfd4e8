"""The `memory` dialect: ops that allocate raw storage, place memrefs in it, and drop references."""

from collections.abc import Sequence
from typing import TypeGuard

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    UnrankedMemRefType,
    i8,
    i64,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import (
    Attribute,
    BlockArgument,
    Dialect,
    Operation,
    ParametrizedAttribute,
    SSAValue,
    TypeAttribute,
)
from xdsl.irdl import (
    IRDLOperation,
    ParsePropInAttrDict,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import MemoryAllocEffect, MemoryFreeEffect, MemoryWriteEffect
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.footprints import compute_min_bytes, get_element_alignment
from memplan.dialects.irdl_options import OPERAND_SEGMENTS_PROPERTY

ARENA = "memory.arena"
CAPTURES = "memory.captures"
DONATED = "memory.donated"
INITIALISER = "memory.initialiser"
REPEATED = "memory.repeated"
IN_REGISTERS = "memory.in_registers"
MAX_SHAPE = "memory.max_shape"
MIN_SHAPE = "memory.min_shape"
PARAM = "memory.param"
RANGE = "memory.range"
STAGE = "memory.stage"

HOST_DEVICE = -1
GLOBAL_SCOPE = "global"
DEFAULT_ALIGNMENT = 64


@irdl_attr_definition
class StorageType(ParametrizedAttribute, TypeAttribute):
    """A counted reference to raw bytes."""

    name = "memory.storage"


@irdl_op_definition
class AllocStorageOp(IRDLOperation):
    """Allocates raw bytes.

    %0 = memory.alloc_storage(1024)
    %1 = memory.alloc_storage(%bytes) {alignment = 128, device = 0, scope = "shared"}
    """

    name = "memory.alloc_storage"

    dynamic_size = opt_operand_def(IndexType)
    storage = result_def(StorageType)

    static_size = opt_prop_def(IntegerAttr[I64])
    alignment = prop_def(IntegerAttr[I64], default_value=IntegerAttr(DEFAULT_ALIGNMENT, i64))
    device = prop_def(IntegerAttr[I64], default_value=IntegerAttr(HOST_DEVICE, i64))
    scope = prop_def(StringAttr, default_value=StringAttr(GLOBAL_SCOPE))
    element_type = prop_def(TypeAttribute, default_value=i8)

    traits = traits_def(MemoryAllocEffect())
    irdl_options = (ParsePropInAttrDict(),)

    assembly_format = "`(` ($dynamic_size^):($static_size)? `)` attr-dict"

    def __init__(
        self,
        size: int | SSAValue,
        alignment: int = DEFAULT_ALIGNMENT,
        device: int = HOST_DEVICE,
        scope: str = GLOBAL_SCOPE,
        element_type: Attribute = i8,
    ) -> None:
        static_size, dynamic_size = _split_static_dynamic(size)
        super().__init__(
            operands=[dynamic_size],
            result_types=[StorageType()],
            properties={
                "static_size": static_size,
                "alignment": IntegerAttr(alignment, i64),
                "device": IntegerAttr(device, i64),
                "scope": StringAttr(scope),
                "element_type": element_type,
            },
        )

    @property
    def size(self) -> int | SSAValue:
        """The size in bytes: a constant or an SSA value."""
        return _merge_static_dynamic("size", self.static_size, self.dynamic_size)

    def verify_(self) -> None:
        if isinstance(size := self.size, int) and size < 0:
            raise VerifyException(f"the size must not be negative, but is {size}")
        _verify_alignment(self.alignment.value.data)
        if (device := self.device.value.data) < HOST_DEVICE:
            raise VerifyException(f"the device must be an index, or -1 for the host, not {device}")


@irdl_op_definition
class AllocTensorOp(IRDLOperation):
    """Places a memref in a storage at a byte offset. The memref keeps the storage alive.

    %2 = memory.alloc_tensor %0[256] : memref<8x8xf32>
    %3 = memory.alloc_tensor %1[%offset] (%rows) {alignment = 32} : memref<?x8xf32>
    """

    name = "memory.alloc_tensor"

    storage = operand_def(StorageType)
    dynamic_offset = opt_operand_def(IndexType)
    dynamic_sizes = var_operand_def(IndexType)
    tensor = result_def(MemRefType)

    static_offset = opt_prop_def(IntegerAttr[I64])
    alignment = opt_prop_def(IntegerAttr[I64])

    traits = traits_def(MemoryAllocEffect())
    irdl_options = (OPERAND_SEGMENTS_PROPERTY, ParsePropInAttrDict())

    assembly_format = (
        "$storage `[` ($dynamic_offset^):($static_offset)? `]` (` ` `(` $dynamic_sizes^ `)`)? "
        "attr-dict `:` type($tensor)"
    )

    def __init__(
        self,
        storage: SSAValue | Operation,
        offset: int | SSAValue,
        result_type: Attribute,
        dynamic_sizes: Sequence[SSAValue] = (),
        alignment: int | None = None,
    ) -> None:
        static_offset, dynamic_offset = _split_static_dynamic(offset)
        super().__init__(
            operands=[storage, dynamic_offset, dynamic_sizes],
            result_types=[result_type],
            properties={
                "static_offset": static_offset,
                "alignment": None if alignment is None else IntegerAttr(alignment, i64),
            },
        )

    @property
    def offset(self) -> int | SSAValue:
        """The offset in bytes from the start of the storage: a constant or an SSA value."""
        return _merge_static_dynamic("offset", self.static_offset, self.dynamic_offset)

    def verify_(self) -> None:
        dynamic_count = self.tensor.type.get_shape().count(DYNAMIC_INDEX)
        if dynamic_count != len(self.dynamic_sizes):
            raise VerifyException(
                f"{self.tensor.type} has {dynamic_count} dynamic dimensions, "
                f"but {len(self.dynamic_sizes)} sizes are given"
            )
        alignment = get_element_alignment(self.tensor.type.element_type)
        if self.alignment is not None:
            _verify_alignment(self.alignment.value.data)
            alignment = max(alignment, self.alignment.value.data)
        # A dynamic offset is checked as 0, the most permissive value.
        offset = self.offset if isinstance(self.offset, int) else 0
        if offset < 0:
            raise VerifyException(f"the offset must not be negative, but is {offset}")
        if offset % alignment:
            raise VerifyException(
                f"offset {offset} is misaligned: {self.tensor.type} needs "
                f"an alignment of {alignment} bytes"
            )
        if isinstance(storage := self.storage.owner, AllocStorageOp):
            self._verify_fits(storage, offset, alignment)

    def _verify_fits(self, storage: AllocStorageOp, offset: int, alignment: int) -> None:
        """Checks that `storage` provides `alignment`, and has space for the memref at `offset`."""
        if storage.alignment.value.data < alignment:
            raise VerifyException(
                f"{self.tensor.type} needs an alignment of {alignment} bytes, "
                f"but its storage has {storage.alignment.value.data}"
            )
        min_bytes = compute_min_bytes(self.tensor.type)
        if isinstance(size := storage.size, int) and offset + min_bytes > size:
            raise VerifyException(
                f"{self.tensor.type} overruns its storage: it needs {min_bytes} bytes "
                f"at offset {offset}, and the storage has {size}"
            )


@irdl_op_definition
class KillObjectOp(IRDLOperation):
    """Drops the reference that the operand holds. A storage is freed with its last reference.

    memory.kill_object %2 : memref<8x8xf32>
    """

    name = "memory.kill_object"

    object = operand_def(StorageType | MemRefType | UnrankedMemRefType)

    # The write effect stops CSE from replacing a read after the kill with one before it.
    traits = traits_def(MemoryFreeEffect(), MemoryWriteEffect())

    assembly_format = "$object attr-dict `:` type($object)"

    def __init__(self, object: SSAValue | Operation) -> None:
        super().__init__(operands=[object])


def is_arena(op: object) -> TypeGuard[AllocStorageOp]:
    return isinstance(op, AllocStorageOp) and ARENA in op.attributes


def get_donated_type(storage: SSAValue) -> MemRefType | None:
    """Returns the type of the memref that `storage` contains on entry, if it is a function argument
    that the caller donates. Otherwise returns None.
    """
    function = storage.owner.parent_op() if isinstance(storage, BlockArgument) else None
    if not isinstance(function, FuncOp) or storage.owner is not function.body.first_block:
        return None
    assert isinstance(storage, BlockArgument)
    donated = function.arg_attrs and function.arg_attrs.data[storage.index].data.get(DONATED)
    return donated if isinstance(donated, MemRefType) else None


def is_on_host(op: AllocStorageOp) -> bool:
    return op.device.value.data == HOST_DEVICE and op.scope.data == GLOBAL_SCOPE


def _split_static_dynamic(value: int | SSAValue) -> tuple[IntegerAttr | None, SSAValue | None]:
    """Returns `value` as a pair of an attribute and an operand, one of which is None."""
    return (IntegerAttr(value, i64), None) if isinstance(value, int) else (None, value)


def _merge_static_dynamic(
    name: str, static: IntegerAttr | None, dynamic: SSAValue | None
) -> int | SSAValue:
    """Returns whichever of `static` and `dynamic` is set. `name` is for the error if not exactly
    one is.
    """
    if static is not None and dynamic is None:
        return static.value.data
    if static is None and dynamic is not None:
        return dynamic
    raise VerifyException(f"the {name} must be given once, as an attribute or as an operand")


def _verify_alignment(alignment: int) -> None:
    if alignment <= 0 or alignment.bit_count() != 1:
        raise VerifyException(f"the alignment must be a power of two, but is {alignment}")


Memory = Dialect("memory", [AllocStorageOp, AllocTensorOp, KillObjectOp], [StorageType])
