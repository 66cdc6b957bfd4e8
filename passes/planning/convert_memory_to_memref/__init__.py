"""`convert-memory-to-memref`: lowers the memory dialect to IR that upstream MLIR verifies and runs.

`releases` decides where each storage is freed, `refcounts` adds reference counts where that is not
known statically, and `storages` builds the memrefs.
"""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import (
    FunctionType,
    IntegerAttr,
    ModuleOp,
    NoneAttr,
)
from xdsl.dialects.memref import AllocOp, DeallocOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from memplan.analysis.liveness.call_graph import CallGraph
from memplan.analysis.symbols import get_enclosing_function
from memplan.collector import pause_garbage_collector
from memplan.dialects.attributes import BASE, DEVICE
from memplan.dialects.locations import create_error_at
from memplan.dialects.memory import (
    AllocStorageOp,
    AllocTensorOp,
    KillObjectOp,
    StorageType,
    is_on_host,
)
from memplan.dialects.traversal import walk_ops
from memplan.errors import MemplanError
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.interfaces.footprint import buffer_bytes
from memplan.passes.builder import IRBuilder
from memplan.passes.containers import as_functions
from memplan.passes.functions import redirect_to_private_copies
from memplan.passes.memref_types import create_byte_buffer_type
from memplan.passes.planning.convert_memory_to_memref import storages
from memplan.passes.planning.convert_memory_to_memref.refcounts import RefCounts
from memplan.passes.planning.convert_memory_to_memref.releases import (
    Releases,
    is_entry_arena,
    plan_releases,
)
from memplan.passes.planning.convert_memory_to_memref.storages import StorageSpaces
from memplan.passes.planning.lower_alloc_tensor import LowerAllocTensor
from memplan.passes.planning.ownership.references import References


@dataclass(frozen=True)
class ConvertMemoryToMemref(ModulePass):
    """Turns storages into `i8` memrefs, tensors into views of them, and kills into releases."""

    name = "convert-memory-to-memref"

    arena: Literal["alloc", "global", "shared", "argument", "address"] = "alloc"
    """How an arena's memory is obtained."""
    base: int | None = None
    """With `arena=address`, the address of an arena that has no `memory.base`."""
    markers: bool = False
    """Keep the kills of placed tensors as lifetime markers for a later pass."""
    pointer_bytes: int = 8

    @pause_garbage_collector()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.base is not None and self.arena != "address":
            raise MemplanError(f"`base` needs arena=address, got arena={self.arena}")
        if not any(map(self._needs_conversion, walk_ops(op))):
            return
        with as_functions(op):
            self._convert_module(ctx, op)

    def _convert_module(self, ctx: Context, op: ModuleOp) -> None:
        references, releases = self._plan_releases(op)
        if releases.refcounted:
            if not all(isinstance(root.type, StorageType) for root in releases.refcounted):
                LowerAllocTensor().apply(ctx, op)  # only a storage has a header for a count
            # Owner arguments change a function's signature, and a root function must keep its
            # signature.
            graph = CallGraph(op)
            called = graph.calls_to.items()
            redirect_to_private_copies({f: c for f, c in called if c and graph.is_root(f)}, "inner")
            references, releases = self._plan_releases(op)
        spaces = StorageSpaces(references)
        roots = [root for root in releases.refcounted if isinstance(root.type, StorageType)]
        memrefs = RefCounts(references, roots, spaces).apply()
        for root, release_points in releases.static_points.items():
            for insert_point in release_points:
                dealloc = DeallocOp.create(operands=[root])
                IRBuilder(
                    insert_point,
                    insert_point.insert_before or get_enclosing_function(insert_point.block),
                ).insert(dealloc)
        self._rewrite_ops(op, spaces, memrefs)

    def _needs_conversion(self, op: Operation) -> bool:
        if isinstance(op, func.FuncOp):
            return StorageType() in (*op.function_type.inputs, *op.function_type.outputs)
        if isinstance(op, KillObjectOp):
            return not self.markers
        return isinstance(op, AllocStorageOp | AllocTensorOp)

    def _plan_releases(self, module: ModuleOp) -> tuple[References, Releases]:
        """Analyzes the references in `module`, and decides where each allocation is released."""
        references = References(module)
        arenas = [root.owner for root in references.allocations if is_entry_arena(root)]
        external_arenas = [
            op for op in arenas if isinstance(op, AllocStorageOp) and self._is_external(op)
        ]
        if self.arena == "address" and arenas and not external_arenas:
            raise MemplanError("arena=address needs the option `base`, or a space with a base")
        for op in external_arenas:
            # The planner assigns disjoint addresses to arenas that may be live at the same time.
            has_fixed_address = self.arena == "address" and BASE in op.attributes
            if not (
                references.graph.is_outermost(function := get_enclosing_function(op))
                or has_fixed_address
            ):
                name = function.sym_name.data
                raise create_error_at(
                    op, f"arena={self.arena} is for outermost functions, but @{name} is called"
                )
        return references, plan_releases(references, {op.storage for op in external_arenas})

    def _is_external(self, arena: AllocStorageOp) -> bool:
        """Returns whether `arena` is provided by a global, an argument or an address, instead of
        allocated.
        """
        return (
            self._get_base_address(arena) is not None
            if self.arena == "address"
            else self.arena != "alloc"
        )

    def _get_base_address(self, arena: AllocStorageOp) -> int | None:
        """Returns the `memory.base` of `arena`, or else the `base` option if that applies to it.

        The option applies to a function's only arena, or to its host arena.
        """
        if isinstance(base := arena.attributes.get(BASE), IntegerAttr):
            return base.value.data
        arena_count = sum(
            is_entry_arena(v)
            for op in get_enclosing_function(arena).body.blocks[0].ops
            for v in op.results
        )
        return self.base if arena_count == 1 or is_on_host(arena) else None

    def _rewrite_ops(
        self, module: ModuleOp, spaces: StorageSpaces, memrefs: dict[SSAValue, SSAValue]
    ) -> None:
        """Replaces the storages and tensors in `module` with memrefs.

        `memrefs` maps the reference-counted storages to their memrefs, and is extended with the
        others.
        """
        ops = walk_ops(module)
        allocations = [op for op in ops if isinstance(op, AllocStorageOp)]
        sole_tensors = {
            op: _find_sole_tensor(op) for op in allocations if op.storage not in memrefs
        }
        for op in ops:
            if isinstance(op, KillObjectOp) and not (
                self.markers and _is_lifetime_marker(op, sole_tensors)
            ):
                Rewriter.erase_op(op)
        shared = (
            storages.plan_shared_globals([op for op in allocations if is_entry_arena(op.storage)])
            if self.arena == "shared"
            else {}
        )
        for op in sorted(allocations, key=is_on_host):  # the host's arena is the last argument
            if tensor := sole_tensors.get(op):
                _allocate_directly(op, tensor)
            else:
                memrefs[op.storage] = memrefs.get(op.storage) or self._emit_storage_memref(
                    op, spaces.get_memory_space(op.storage), shared
                )
        for op in allocations:
            if op.storage in memrefs:
                _replace_storage(op, memrefs[op.storage], spaces.get_memory_space(op.storage))
        for op in ops:
            if op.parent is not None:
                _retype_storages(op, spaces)
        for op in ops:
            if isinstance(op, AllocTensorOp) and op.parent is not None:
                _replace_op(op, storages.emit_tensor_view(op))
        for op in walk_ops(module):
            if isinstance(op, func.FuncOp):
                _update_signature(op)

    def _emit_storage_memref(
        self, op: AllocStorageOp, space: Attribute, shared: storages.Globals
    ) -> SSAValue:
        if not (is_entry_arena(op.storage) and self._is_external(op)):
            return storages.emit_alloc(op, space)
        if self.arena == "address":
            return storages.emit_at_address(
                op, space, self._get_base_address(op) or 0, self.pointer_bytes
            )
        if self.arena == "argument":
            return storages.add_arena_argument(op, space)
        return storages.emit_global(op, space, shared)


def _find_sole_tensor(op: AllocStorageOp) -> AllocTensorOp | None:
    """Returns the only tensor of the storage `op` if one `memref.alloc` can replace both, or else
    None.
    """
    users = [u.operation for u in op.storage.uses]
    users = [user for user in users if not isinstance(user, KillObjectOp | DeallocOp)]
    if (
        is_entry_arena(op.storage)
        or len(users) != 1
        or not isinstance(tensor := users[0], AllocTensorOp)
    ):
        return None
    type_ = tensor.tensor.type
    exact = not isinstance(op.size, int) or op.size == buffer_bytes(type_)
    # Upstream MLIR cannot lower an allocation with a strided layout.
    strided = not isinstance(type_.layout, NoneAttr) and type_.get_strides() is not None
    is_at_start = tensor.parent is op.parent and tensor.offset == 0
    return tensor if is_at_start and exact and not strided else None


def _is_lifetime_marker(
    kill: KillObjectOp, sole_tensors: dict[AllocStorageOp, AllocTensorOp | None]
) -> bool:
    """Returns whether `kill` must be kept as a marker, because no dealloc marks that lifetime's
    end.
    """
    defining_op = kill.object.owner
    if isinstance(defining_op, AllocTensorOp):
        return not (
            isinstance(defining_op.storage.owner, AllocStorageOp)
            and sole_tensors.get(defining_op.storage.owner)
        )
    freed = any(isinstance(use.operation, DeallocOp) for use in kill.object.uses)
    return not isinstance(kill.object.type, StorageType) and not freed


def _allocate_directly(op: AllocStorageOp, tensor: AllocTensorOp) -> None:
    """Replaces the storage `op` and its only `tensor` with one `memref.alloc`."""
    emit, maybe_dead = IRBuilder.before(tensor), list(op.operands)
    buffer = emit.insert_value(AllocOp(tensor.dynamic_sizes, (), tensor.tensor.type, op.alignment))
    _copy_storage_attributes(buffer, op)
    _replace_op(tensor, buffer)
    op.storage.replace_all_uses_with(buffer)
    Rewriter.erase_op(op)
    for value in maybe_dead:  # erase the now-dead computation of the byte size
        defining_op = value.owner
        if (
            isinstance(defining_op, Operation)
            and defining_op.parent
            and is_trivially_dead(defining_op)
        ):
            maybe_dead += defining_op.operands
            Rewriter.erase_op(defining_op)


def _replace_storage(op: AllocStorageOp, byte_buffer: SSAValue, space: Attribute) -> None:
    _copy_storage_attributes(byte_buffer, op)
    op.storage.replace_uses_with_if(
        byte_buffer, lambda u: isinstance(u.operation, AllocTensorOp | DeallocOp)
    )
    byte_buffer.name_hint = op.storage.name_hint
    _replace_op(
        op,
        IRBuilder.before(op).cast(byte_buffer, create_byte_buffer_type(space))
        if op.storage.first_use
        else byte_buffer,
    )


def _copy_storage_attributes(buffer: SSAValue, op: AllocStorageOp) -> None:
    """Copies the attributes, device and scope of the storage `op` to the owner of `buffer`."""
    if isinstance(buffer.owner, Operation):
        buffer.owner.attributes.update(op.attributes)
        if not is_on_host(op):
            buffer.owner.attributes.update({DEVICE: op.device, "memory.scope": op.scope})


def _replace_op(op: Operation, value: SSAValue) -> None:
    value.name_hint = op.results[0].name_hint
    op.results[0].replace_all_uses_with(value)
    Rewriter.erase_op(op)


def _retype_storages(op: Operation, spaces: StorageSpaces) -> None:
    """Changes each storage-typed result and block argument of `op` to a byte memref."""
    arguments = [arg for region in op.regions for block in region.blocks for arg in block.args]
    for value in (*op.results, *arguments):
        if isinstance(value.type, StorageType):
            Rewriter.replace_value_with_new_type(
                value, create_byte_buffer_type(spaces.get_memory_space(value))
            )


def _update_signature(function: func.FuncOp) -> None:
    """Updates the type of `function` after its storage arguments and results became memrefs."""
    inputs, outputs = (
        [
            create_byte_buffer_type(NoneAttr()) if isinstance(type_, StorageType) else type_
            for type_ in types
        ]
        for types in (function.function_type.inputs, function.function_type.outputs)
    )
    if not function.is_declaration:
        inputs = [argument.type for argument in function.args]
        outputs = next((ret.operand_types for ret in get_exit_terminators(function)), outputs)
    function.function_type = FunctionType.from_lists(inputs, outputs)
