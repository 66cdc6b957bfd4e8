"""The alignment that an op requires of a buffer, beyond that of the buffer's own elements."""

from xdsl.dialects.builtin import IntegerAttr, MemRefType
from xdsl.ir import Operation, SSAValue

from memplan.dialects.locations import create_error_at, get_op_name
from memplan.interfaces.behaviour import filter_buffers
from memplan.interfaces.footprint import element_alignment

_RETYPING_OPS = frozenset({"builtin.unrealized_conversion_cast", "memref.view", "vector.type_cast"})
_OPS_WITH_ALIGNMENT = frozenset(
    {
        "memref.assume_alignment",
        "memref.load",
        "memref.store",
        "vector.compressstore",
        "vector.expandload",
        "vector.gather",
        "vector.load",
        "vector.maskedload",
        "vector.maskedstore",
        "vector.scatter",
        "vector.store",
    }
)


def get_required_alignments(op: Operation) -> list[tuple[SSAValue, int]]:
    """Returns pairs `(buffer, alignment)` in which `op` requires that alignment of the base
    address.
    """
    name = get_op_name(op)
    if name in _RETYPING_OPS:
        return [
            (result, alignment)
            for result in op.results
            if isinstance(result.type, MemRefType)
            and (alignment := element_alignment(result.type.element_type)) > 1
        ]
    if name not in _OPS_WITH_ALIGNMENT or (declared := op.get_attr_or_prop("alignment")) is None:
        return []
    alignment = declared.value.data if isinstance(declared, IntegerAttr) else 0
    if alignment <= 0 or alignment.bit_count() != 1:
        raise create_error_at(
            op, f"expected a power of two for the alignment of {name}, got {declared}"
        )
    return [(buffer, alignment) for buffer in filter_buffers(op.operands)[-1:]]


def get_loaded_buffers(op: Operation) -> list[SSAValue]:
    """Returns `op`'s results and block arguments that may be any stored buffer of their type."""
    if get_op_name(op) not in ("async.await", "async.execute", "async.runtime.load", "memref.load"):
        return []
    arguments = (a for region in op.regions for block in region.blocks for a in block.args)
    return filter_buffers([*op.results, *arguments])
