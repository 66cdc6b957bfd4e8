"""Derives the output buffers and the arena that the caller of a planned function must provide."""

from dataclasses import replace
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    IntegerAttr,
    SymbolRefAttr,
)
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.outline import RESULT, RESULT_SHAPES, outline_sizes
from memplan.analysis.sizes.shapes import Quantity
from memplan.compiler import signatures
from memplan.compiler.binding import BoundModule
from memplan.compiler.bounds import find_unbounded_dimensions
from memplan.dialects.locations import create_error_at
from memplan.dialects.memory import (
    PARAM,
    AllocStorageOp,
    is_arena,
    is_on_host,
)
from memplan.passes.functions import (
    create_unique_symbol_name,
    find_arguments_with,
    get_argument_attributes,
)
from memplan.plan import Plan, UnboundedDimension
from memplan.runtime.signature import Signature


def find_host_arena(entry: func.FuncOp) -> AllocStorageOp | None:
    return next((op for op in entry.body.blocks[0].ops if is_arena(op) and is_on_host(op)), None)


def find_unbounded_arena_dimensions(bound: BoundModule) -> tuple[UnboundedDimension, ...]:
    """Returns the unbounded input dimensions on which the size of the host's arena depends."""
    entry = bound.get_function()
    if (arena := find_host_arena(entry)) is None or isinstance(arena.size, int):
        return ()
    params = find_arguments_with(entry, PARAM)
    input_indices: Any = {
        value: n for n, value in enumerate(v for v in entry.args if v not in params)
    }
    leaves = (atom.meaning for atom in Sizes().infer_value(arena.size).collect_transitive_atoms())
    used_dimensions: Any = {
        (input_indices.get(leaf.value), leaf.selector)
        for leaf in leaves
        if isinstance(leaf, Quantity)
    }
    return tuple(find_unbounded_dimensions(bound.signature.inputs, bound.labels, used_dimensions))


def update_signature(bound: BoundModule) -> Signature:
    """Returns the signature of `bound`, updated for the results passed as output arguments."""
    entry, signature = bound.get_function(), bound.signature
    result_arguments, attrs = find_arguments_with(entry, RESULT), get_argument_attributes(entry)
    position_attrs = [attrs[argument.index][RESULT] for argument in result_arguments]
    positions = tuple(attr.value.data for attr in position_attrs if isinstance(attr, IntegerAttr))
    result_count = len(entry.function_type.outputs) + len(result_arguments)
    is_trailing = result_arguments == list(entry.args[len(entry.args) - len(result_arguments) :])
    is_ordered = positions == tuple(index for index in range(result_count) if index in positions)
    if not (is_trailing and is_ordered and len(positions) == len(result_arguments)):
        raise create_error_at(
            entry, f"expected {RESULT} on the last arguments, with increasing positions"
        )
    results = list(signature.results)
    if len(results) < result_count:
        results = list(signatures.convert_function_type(entry).results)
        for position, argument in zip(positions, result_arguments):
            results.insert(position, signatures.convert_type(argument.type, entry))
    inputs = signature.inputs[: len(entry.args) - len(result_arguments) - len(bound.params)]
    return replace(signature, inputs=inputs, results=tuple(results), filled=positions)


def outline_size_functions(bound: BoundModule, memory_plan: Plan) -> tuple[str, ...]:
    """Returns the names of the sizing functions. Outlines one for the arena if it is unbounded."""
    entry, names = bound.get_function(), []
    if isinstance(shapes := entry.attributes.get(RESULT_SHAPES), SymbolRefAttr):
        names.append(shapes.string_value())
    if memory_plan.arena_bytes is None:
        arena, name = find_host_arena(entry), create_unique_symbol_name(entry, "arena_bytes")
        function = outline_sizes(entry, list(arena.operands), name) if arena else None
        if function is None:
            raise create_error_at(
                arena or entry, "expected the arena's size to follow from the arguments"
            )
        Rewriter.insert_op(function, InsertPoint.after(entry))
        names.append(name)
    return tuple(names)
