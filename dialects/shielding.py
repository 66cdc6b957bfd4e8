"""Hides from xDSL's own passes the ops whose meaning they would misread.

xDSL's classes know neither `unsigned` on `scf.for` nor a rounding mode, so `canonicalize` would
fold such ops as if they were signed, or rounded to nearest. Every pass leaves an unregistered op
as it is.
"""

from collections.abc import Generator
from contextlib import contextmanager
from functools import cache

from xdsl.dialects import memref
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, UnregisteredOp
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from memplan.dialects.standard.linalg_bodies import has_unsigned_cast
from memplan.dialects.standard.linalg_named import UPSTREAM_NAMED_OPS, has_default_maps
from memplan.dialects.standard.memref_dma import split_dma_operands

_create_placeholder_class = cache(UnregisteredOp.with_name)


@contextmanager
def shield_extended_ops(module: ModuleOp) -> Generator[None]:
    """Replaces each op that xDSL would misread with an unregistered op, until the block ends."""
    original_classes: dict[type[Operation], type[Operation]] = {}
    for op in [op for op in module.walk() if _has_extended_meaning(op)]:
        placeholder_class = _create_placeholder_class(op.name)
        original_classes[placeholder_class] = type(op)
        _change_class(op, placeholder_class)
    yield
    for op in list(module.walk()) if original_classes else ():
        if type(op) in original_classes:
            del op.attributes["op_name__"]
            _change_class(op, original_classes[type(op)])


def _has_extended_meaning(op: Operation) -> bool:
    """Returns whether `op` has an attribute or an operand that xDSL's class for it ignores."""
    if isinstance(op, memref.DmaStartOp):
        return bool(split_dma_operands(op).striding)
    if isinstance(op, linalg.ReduceOp):
        return len(op.operands) > 2
    if op.name in UPSTREAM_NAMED_OPS:
        return has_unsigned_cast(op.attributes) or not has_default_maps(op)
    rounding_mode = op.attributes.get("roundingmode")
    is_directed = isinstance(rounding_mode, IntegerAttr) and rounding_mode.value.data != 0
    return not isinstance(op, UnregisteredOp) and (is_directed or "unsignedCmp" in op.attributes)


def _change_class(op: Operation, op_class: type[Operation]) -> None:
    new_op = op_class.create(
        operands=op.operands,
        result_types=op.result_types,
        properties=op.properties,
        attributes=op.attributes,
        location=op.location,
        regions=[op.detach_region(region) for region in op.regions],
    )
    for old_result, new_result in zip(op.results, new_op.results):
        new_result.name_hint = old_result.name_hint
    Rewriter.replace_op(op, new_op)
