"""The verifier that all linalg ops share. xDSL's checks no sizes if any of them is dynamic."""

from collections.abc import Sequence
from functools import lru_cache

from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, TensorType
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Operation
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.standard.linalg_bodies import get_body_argument_type
from memplan.dialects.standard.shapes import expect_types
from memplan.dialects.values import get_shape

Shape = tuple[int, ...]


def verify_structured(
    op: Operation, output_count: int, maps: Sequence[AffineMap], loop_count: int
) -> None:
    """Checks the operand types, results, body and indexing `maps` of the linalg `op`."""
    types = op.operand_types
    if {TensorType, MemRefType} <= set(map(type, types)):
        raise VerifyException("the operands must be all tensors or all memrefs")
    output_types = types[len(types) - output_count :]
    expect_types("results", op.result_types, [t for t in output_types if isinstance(t, TensorType)])
    body = op.regions[0].block
    expect_types("body arguments", body.arg_types, [*map(get_body_argument_type, types)])
    if not isinstance(body.last_op, YieldOp):
        raise VerifyException("the body must end with linalg.yield")
    expect_types(
        "yielded values", body.last_op.operand_types, [*map(get_body_argument_type, output_types)]
    )
    if len(maps) != len(types):
        raise VerifyException(f"expected {len(types)} indexing maps, but got {len(maps)}")
    _verify_shapes(tuple(maps), tuple(map(get_shape, op.operands)), loop_count)


@lru_cache(maxsize=4096)
def _verify_shapes(maps: tuple[AffineMap, ...], shapes: tuple[Shape, ...], loop_count: int) -> None:
    """Checks that `maps` have the ranks of the operand `shapes`, and index within their static
    sizes.
    """
    for position, (indexing_map, shape) in enumerate(zip(maps, shapes)):
        if (indexing_map.num_dims, indexing_map.num_symbols, len(indexing_map.results)) != (
            loop_count,
            0,
            len(shape),
        ):
            raise VerifyException(
                f"operand {position} needs a map from {loop_count} loops to {len(shape)} indices, "
                f"but has {indexing_map}"
            )
    extents = _infer_loop_extents(maps, shapes, loop_count)
    if 0 in extents:
        return
    for position, (indexing_map, shape) in enumerate(zip(maps, shapes)):
        for axis, (index, size) in enumerate(zip(indexing_map.results, shape)):
            if size == DYNAMIC_INDEX or any(extents[d] == DYNAMIC_INDEX for d in index.used_dims()):
                continue
            for value in _compute_index_bounds(index, extents):
                if not 0 <= value < size:
                    raise VerifyException(
                        f"dimension {axis} of operand {position} has size {size}, "
                        f"but its index {index} reaches {value}"
                    )


def _infer_loop_extents(
    maps: Sequence[AffineMap], shapes: Sequence[Shape], loop_count: int
) -> list[int]:
    """Returns the extent of each loop, from the operand dimensions that it indexes directly. Raises
    an error if they disagree or there is none.
    """
    extents: dict[int, int] = {}
    for position, (indexing_map, shape) in enumerate(zip(maps, shapes)):
        for axis, (index, size) in enumerate(zip(indexing_map.results, shape)):
            if not isinstance(index, AffineDimExpr):
                continue
            extent = extents.get(index.position, DYNAMIC_INDEX)
            if extent == DYNAMIC_INDEX:
                extents[index.position] = size
            elif size not in (extent, DYNAMIC_INDEX):
                raise VerifyException(
                    f"dimension {axis} of operand {position} has size {size}, "
                    f"but an earlier dimension on loop {index} has size {extent}"
                )
    if missing := [loop for loop in range(loop_count) if loop not in extents]:
        raise VerifyException(f"no operand gives the size of loop d{missing[0]}")
    return [extents[loop] for loop in range(loop_count)]


def _compute_index_bounds(index: AffineExpr, extents: Sequence[int]) -> tuple[int, int]:
    """Returns two values that `index` takes within the loop `extents`: its minimum and maximum, if
    it is monotonic.
    """
    origin = [0] * len(extents)
    low, high = origin.copy(), origin.copy()
    for loop in index.used_dims():
        endpoint = [*origin[:loop], extents[loop] - 1, *origin[loop + 1 :]]
        is_increasing = index.eval(endpoint, []) >= index.eval(origin, [])
        (high if is_increasing else low)[loop] = endpoint[loop]
    return index.eval(low, []), index.eval(high, [])
