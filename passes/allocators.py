"""Temporarily replaces third-party allocation ops with standard ops, for the planning passes."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import DYNAMIC_INDEX, IndexType, IntegerAttr, MemRefType, ModuleOp, i64
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from memplan.analysis.symbols import collect_function_definitions
from memplan.dialects.attributes import ALLOCATOR, BASE, PLACED, get_integer_attribute
from memplan.dialects.locations import create_error_at, format_value_name, get_op_name
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp, is_arena
from memplan.dialects.spaces import get_storage_space, infer_allocation_space
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.interfaces.behaviour import behaviour_of
from memplan.interfaces.foreign import Place, get_placement_hook, has_allocators, is_container
from memplan.passes.containers import as_functions

_INLINE_DIALECTS = ("affine", "linalg", "memref", "scf", "tensor")
"""The regions of their ops are planned as part of the enclosing function."""


@contextmanager
def as_standard_form(
    module: ModuleOp, spaces: Sequence[str] = (), *, is_planning: bool = False
) -> Generator[dict[func.FuncOp, Operation]]:
    """Within the block, gives `module` the form that `as_functions` and `substitute_allocations`
    produce.

    Yields the mapping that `as_functions` does. The original ops are restored on exit.
    """
    with as_functions(module, spaces) as owners:
        originals = substitute_allocations(module, is_planning)
        try:
            yield owners
        finally:
            for op in (
                [op for op in walk_ops(module) if ALLOCATOR in op.attributes] if originals else ()
            ):
                _restore_original(
                    op, originals[get_integer_attribute(op, ALLOCATOR) or 0], is_planning
                )


def is_in_standard_form(module: ModuleOp) -> bool:
    """Returns True only if `as_standard_form` would leave `module` untouched."""
    if has_allocators() or not all(
        isinstance(op, func.FuncOp | memref.GlobalOp) for op in module.ops
    ):
        return False
    parents = (op for member in module.ops for op in walk_ops(member)[1:] if op.regions)
    return all(get_dialect_name(op) in _INLINE_DIALECTS and not is_container(op) for op in parents)


def substitute_allocations(module: ModuleOp, is_planning: bool = False) -> list[Operation]:
    """Replaces third-party allocation ops, and the ops that free them, with standard ops.

    Ops that have no offset yet are replaced only if `is_planning`. Returns copies of the originals:
    the `ALLOCATOR` attribute of each replacement is an index into that list.
    """
    originals: list[Operation] = []

    def substitute(old: Operation, new: Operation) -> None:
        inherited = {
            k: v for k, v in old.attributes.items() if k.startswith("memory.") and k != PLACED
        }
        new.attributes.update({**inherited, ALLOCATOR: IntegerAttr(len(originals), i64)})
        new.location = old.location
        originals.append(old.clone())
        originals[-1].set_operands(old.operands if old.results else ())
        Rewriter.replace_op(old, new)

    for function in collect_function_definitions(module) if has_allocators() else ():
        for op in [op for op in walk_ops(function) if get_placement_hook(op)]:
            if PLACED in op.attributes or is_planning:
                frees = [
                    use.operation for use in op.results[0].uses if _is_custom_dealloc(use.operation)
                ]
                substitute(op, _create_standard_allocation(op, function))
                for free in frees:
                    substitute(free, memref.DeallocOp.get(free.operands[0]))
    return originals


def _is_custom_dealloc(op: Operation) -> bool:
    """Returns whether `op` only frees its single operand, and is not a `memref.dealloc`."""
    is_candidate = len(op.operands) == 1 and not op.results and not isinstance(op, memref.DeallocOp)
    return is_candidate and bool(behaviour_of(op).frees)


def _create_standard_allocation(op: Operation, function: func.FuncOp) -> Operation:
    """Returns the equivalent of the third-party allocation `op`: a `memref.alloc`, or a
    `memory.alloc_tensor` in the arena of `function` if `op` has an offset.
    """
    result_type = op.results[0].type if len(op.results) == 1 else None
    dynamic_count = (
        result_type.get_shape().count(DYNAMIC_INDEX) if isinstance(result_type, MemRefType) else 0
    )
    sizes = [value for value in op.operands[:dynamic_count] if value.type == IndexType()]
    if not isinstance(result_type, MemRefType) or len(sizes) < dynamic_count:
        raise create_error_at(
            op,
            f"expected {get_op_name(op)} to return one memref, "
            "and to take its dynamic sizes as its first operands",
        )
    alignment = get_integer_attribute(op, "alignment")
    if (offset := get_integer_attribute(op, PLACED)) is None:
        return memref.AllocOp(
            sizes, [], result_type, IntegerAttr(alignment, i64) if alignment else None
        )
    arenas = (candidate for candidate in function.body.blocks[0].ops if is_arena(candidate))
    arena = next(
        (
            candidate
            for candidate in arenas
            if get_storage_space(candidate) == infer_allocation_space(op, result_type)
        ),
        None,
    )
    if arena is None:
        raise create_error_at(
            op,
            f"{format_value_name(op.results[0])} has a planned offset, "
            "but this function has no arena in its space",
        )
    return AllocTensorOp(arena.storage, offset, result_type, sizes, alignment)


def _restore_original(op: Operation, original: Operation, is_planning: bool) -> None:
    """Replaces the substitute `op` with a copy of `original`, which gets the planned offset.

    If `is_planning`, also calls the op's placement hook. If planning changed the result type, `op`
    stays.
    """
    restored = original.clone()
    for name in [name for name in restored.attributes if name.startswith("memory.")]:
        del restored.attributes[name]
    restored.attributes.update({k: v for k, v in op.attributes.items() if k != ALLOCATOR})
    leading_operands = op.dynamic_sizes if isinstance(op, AllocTensorOp) else op.operands
    restored.set_operands([*leading_operands, *original.operands[len(leading_operands) :]])
    placement = None
    if isinstance(op, AllocTensorOp):
        arena, offset = op.storage.owner, op.offset
        if not (isinstance(arena, AllocStorageOp) and is_arena(arena) and isinstance(offset, int)):
            raise create_error_at(
                op, f"{get_op_name(restored)} needs a fixed offset: give its size a bound"
            )
        base = get_integer_attribute(arena, BASE)
        placement = Place(get_storage_space(arena), offset, None if base is None else base + offset)
        restored.attributes[PLACED] = IntegerAttr(offset, i64)
    if op.result_types != restored.result_types:
        # A slot or a slice has become a byte buffer, or a spilled buffer has changed its space.
        del op.attributes[ALLOCATOR]
        restored.erase()
        return
    Rewriter.replace_op(op, restored)
    if is_planning and placement and (apply_placement := get_placement_hook(restored)):
        apply_placement(restored, placement)
