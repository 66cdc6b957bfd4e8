"""Executes linalg ops from their indexing maps and bodies.

The result is that of the sequential loop nest, except for the order of a reduction's terms. Loops
with independent iterations run as array operations, one tile at a time.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue
from xdsl.ir.affine import AffineDimExpr

from memplan.dialects.structured import Structured
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.control_flow import get_terminator
from memplan.runtime.debug.bodies import (
    LOADS,
    Accumulation,
    can_broadcast,
    compute_varying_loops,
    evaluate,
)
from memplan.runtime.debug.control import Steps
from memplan.runtime.debug.loop_space import (
    MappedOperand,
    compute_loop_extents,
    create_index_grids,
    iter_tiles,
)
from memplan.runtime.debug.shapes import validate_indices
from memplan.runtime.debug.storage import View

_TILE_ELEMENTS = 1 << 18
_CONTRACTION_TILE_ELEMENTS = 1 << 22


def run_structured(
    nest: Structured, operands: Sequence[Any], outer: Mapping[SSAValue, Any], point: list[Any]
) -> Steps:
    """Runs the linalg op `nest` on `operands`, and returns its tensor results.

    `outer` holds the values that the body captures. `point` is updated with the current loop
    indices, for `linalg.index`.
    """
    split = len(nest.inputs)
    inputs = [
        a.as_readable_array() if isinstance(a, View) else np.asarray(a) for a in operands[:split]
    ]
    extents = compute_loop_extents(
        nest.maps, [a.sizes if isinstance(a, View) else np.shape(a) for a in operands]
    )
    outputs = [
        _prepare_output(nest, index, operands[index], extents)
        for index in range(split, len(nest.maps))
    ]
    if 0 not in extents:
        mapped_operands = [
            MappedOperand.from_map(a, m, extents) for a, m in zip((*inputs, *outputs), nest.maps)
        ]
        on_buffers = any(isinstance(output, View) for output in operands[split:])
        if can_broadcast(nest.body) and not (
            on_buffers and _has_memory_dependence(nest, mapped_operands, outer)
        ):
            _run_tiles(nest, mapped_operands, extents, outer)
        else:
            yield from _run_points(nest, mapped_operands, extents, point)
    return [new for new, old in zip(outputs, operands[split:]) if not isinstance(old, View)]


def _prepare_output(
    nest: Structured, index: int, initial: Any, extents: Sequence[int]
) -> np.ndarray:
    """Returns the array to write for operand `index`: a memref's memory, or a new tensor.

    `initial` is copied, unless the op overwrites every element without reading it.
    """
    if isinstance(initial, View):
        return initial.as_writable_array()
    axes = nest.maps[index].results
    covered = len({axis for axis in axes if isinstance(axis, AffineDimExpr)}) == len(axes)
    if covered and 0 not in extents and not nest.body.args[index].first_use:
        return np.empty(initial.shape, initial.dtype)
    return np.array(initial, order="C")


def _has_memory_dependence(
    nest: Structured, mapped_operands: Sequence[MappedOperand], outer: Mapping[SSAValue, Any]
) -> bool:
    """Returns whether one iteration may read what another writes, except via its own output."""
    loaded = [
        outer[op.operands[0]].as_readable_array() for op in walk_ops(nest.body) if op.name in LOADS
    ]
    for output in mapped_operands[len(nest.inputs) :]:
        elementwise = len(output.loops) == len(nest.reductions)
        others = [
            other.array
            for other in mapped_operands
            if other is not output and not (elementwise and other.is_same_view(output))
        ]
        if any(np.shares_memory(output.array, other) for other in (*others, *loaded)):
            return True
    return False


def _find_carried_loops(nest: Structured, outputs: Sequence[MappedOperand]) -> frozenset[int]:
    """Returns the loops along which two iterations may write the same element."""
    carried: set[int] = set()
    for output, old in zip(outputs, nest.body.args[len(nest.inputs) :]):
        distinct = {axis.position for axis in output.map.results if isinstance(axis, AffineDimExpr)}
        if not old.first_use:  # nothing accumulates, so trust the op's iterator types
            distinct |= {loop for loop in output.loops if not nest.reductions[loop]}
        carried |= set(range(len(nest.reductions))) - distinct
    return frozenset(carried)


def _match_accumulations(
    nest: Structured, outputs: Sequence[MappedOperand], carried: frozenset[int]
) -> list[Accumulation]:
    """Returns the accumulation of each output, or an empty list unless all outputs have one."""
    output_arguments = nest.body.args[len(nest.inputs) :]
    matches = [
        Accumulation.match(*pair)
        for pair in zip(output_arguments, get_terminator(nest.body).operands)
    ]
    if not carried or any(output.loops & carried for output in outputs) or None in matches:
        return []
    return [accumulation for accumulation in matches if accumulation]


def _run_tiles(
    nest: Structured,
    mapped_operands: Sequence[MappedOperand],
    extents: Sequence[int],
    outer: Mapping[SSAValue, Any],
) -> None:
    """Evaluates the body on whole arrays, one tile of the iteration space at a time."""
    outputs, terminator = mapped_operands[len(nest.inputs) :], get_terminator(nest.body)
    carried = _find_carried_loops(nest, outputs)
    accumulations = _match_accumulations(nest, outputs, carried)
    skipped = {terminator, *(op for accumulation in accumulations for op in accumulation.ops)}
    ops = [op for op in nest.body.ops if op not in skipped]
    spans = compute_varying_loops(
        ops, {arg: operand.loops for arg, operand in zip(nest.body.args, mapped_operands)}
    )
    contracts = any(len(accumulation.factors) > 1 for accumulation in accumulations)
    limit = _CONTRACTION_TILE_ELEMENTS if contracts else _TILE_ELEMENTS
    serial = frozenset[int]() if accumulations else carried
    uses_indices = any(op.name == "linalg.index" for op in walk_ops(nest.body))
    for tile in iter_tiles(extents, list(dict.fromkeys(spans.values())), limit, serial):
        arguments = {
            arg: operand.read(tile)
            for arg, operand in zip(nest.body.args, mapped_operands)
            if arg.first_use
        }
        values: Any = ChainMap(arguments, outer)  # pyright: ignore[reportArgumentType]
        evaluate(ops, values, create_index_grids(tile) if uses_indices else ())
        if accumulations:
            shape = [loop_range.stop - loop_range.start for loop_range in tile]
            new_values = [
                accumulation.apply(output.read(tile), values, shape, carried)
                for accumulation, output in zip(accumulations, outputs)
            ]
        else:
            new_values = [values[yielded] for yielded in terminator.operands]
            # these may view memory that an earlier output overwrites
            new_values[1:] = map(np.array, new_values[1:])
        for output, new in zip(outputs, new_values):
            output.write(tile, new)


def _run_points(
    nest: Structured,
    mapped_operands: Sequence[MappedOperand],
    extents: Sequence[int],
    point: list[Any],
) -> Steps:
    """Runs the body once for each point of the iteration space, in order."""
    region = nest.body.parent
    assert region is not None
    for indices in np.ndindex(*extents):
        point[:] = map(np.int64, indices)
        elements = [
            (operand.array, validate_indices(operand.array.shape, operand.map.eval(indices, ())))
            for operand in mapped_operands
        ]
        new_values = yield region, [array[subscripts] for array, subscripts in elements]
        for (array, subscripts), new in zip(elements[len(nest.inputs) :], new_values):
            array[subscripts] = new
    return ()
