"""Converts (lifts) a linalg op to a `Nest`, and caches the nest while the op is unchanged."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from xdsl.dialects import affine, arith, cf, memref, tensor
from xdsl.dialects.builtin import FloatAttr, IntegerAttr
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineMap

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    CapturedValue,
    Expression,
    Gather,
    IndexValue,
    Operator,
    Read,
    make_literal,
)
from memplan.analysis.nests.indices import (
    Index,
    collect_index_loops,
    fold_index_arithmetic,
    make_identity_indices,
)
from memplan.analysis.nests.nest import Nest, Output
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import is_ranked
from memplan.dialects.memo import cache_by_identity
from memplan.dialects.structured import as_structured
from memplan.dialects.traversal import get_dialect_name, get_operands, walk_ops
from memplan.dialects.values import get_shape

MAX_BODY_OPS = 200
"""A linalg body with more ops than this is neither lifted nor created."""

Accesses = Sequence[tuple[SSAValue, tuple[Index, ...]]]
"""Each operand of an op, paired with the indices at which it is accessed."""


class _Layout(NamedTuple):
    """The correspondence between loops and operand axes. Operands are identified by index."""

    extents: tuple[tuple[int, int], ...]
    """For each loop, the operand index and the axis that determine its extent."""
    axes: tuple[tuple[int, int, int], ...]
    static: tuple[Size, ...] | None
    """The extents, if all operand shapes are static and consistent."""


class LiftedOp(NamedTuple):
    """A nest without dynamic extents. Each pass infers those again, so they are not cached."""

    nest: Nest[Any]
    """The nest. Its extents are valid only if `layout.static` is set."""
    operands: tuple[SSAValue, ...]
    layout: _Layout

    @property
    def axes(self) -> list[tuple[SSAValue, int, int]]:
        """A tuple `(operand, axis, loop)` for each operand axis that is indexed by exactly one
        loop.
        """
        return [
            (self.operands[operand_index], axis, loop)
            for operand_index, axis, loop in self.layout.axes
        ]

    def build_nest[Extent](self, get_dim: Callable[[SSAValue, int], Extent]) -> Nest[Extent]:
        """Returns the nest with the extents that `get_dim(operand, axis)` supplies."""
        extents = [
            get_dim(self.operands[operand_index], axis)
            for operand_index, axis in self.layout.extents
        ]
        return Nest(tuple(extents), self.nest.outputs, self.nest.checks)

    def build_consistent_nest(self, get_dim: Callable[[SSAValue, int], Size]) -> Nest[Size] | None:
        """Like `build_nest`, but returns None unless all the axes of each loop have equal sizes."""
        if self.layout.static is not None:
            return self.nest
        nest = self.build_nest(get_dim)
        is_consistent = all(
            get_dim(operand, axis) == nest.extents[loop] for operand, axis, loop in self.axes
        )
        return nest if is_consistent else None


_NestCache = dict[Operation, tuple[list[object], LiftedOp | None]]
_NEST_CACHE: ContextVar[_NestCache | None] = ContextVar("nest_cache", default=None)


@contextmanager
def cache_nests() -> Generator[None]:
    """Caches lifted ops within this context. Changed ops are detected by their fingerprints."""
    token = _NEST_CACHE.set({})
    try:
        yield
    finally:
        _NEST_CACHE.reset(token)


def lift[Extent](op: Operation, get_dim: Callable[[SSAValue, int], Extent]) -> Nest[Extent] | None:
    """Returns `op` as a nest whose extents come from `get_dim`, or None as for `lift_op`."""
    lifted_op = lift_op(op)
    return lifted_op and lifted_op.build_nest(get_dim)


def lift_op(op: Operation) -> LiftedOp | None:
    """Lifts a linalg op or a `memref.copy`. Returns None if a nest cannot represent `op`."""
    if not op.regions:
        return _lift_copy(*op.operands) if type(op) is memref.CopyOp else None
    cache = _NEST_CACHE.get()
    if cache is None or get_dialect_name(op) != "linalg":
        return _lift_structured(op)
    fingerprint = _compute_fingerprint(op)
    if (entry := cache.get(op)) is None or entry[0] != fingerprint:
        entry = cache[op] = fingerprint, _lift_structured(op)
    return entry[1]


def _compute_fingerprint(op: Operation) -> list[object]:
    """Returns everything that the nest of `op` depends on. Unchanged items compare fast, by
    identity.
    """
    items: list[object] = [operand.type for operand in get_operands(op)]
    for nested_op in walk_ops(op):
        items += (
            nested_op,
            get_operands(nested_op),
            *nested_op.properties.values(),
            *nested_op.attributes.values(),
        )
    return items


def _lift_copy(source: SSAValue, destination: SSAValue) -> LiftedOp | None:
    if not is_ranked(source) or not is_ranked(destination):
        return None
    loops = make_identity_indices(len(get_shape(source)))
    return _assemble_lifted_op(
        len(loops), [(source, loops), (destination, loops)], [Read(source, loops)], ()
    )


def cache_lifted_op(op: Operation, accesses: Accesses, values: Sequence[Expression]) -> None:
    """Caches the nest of a newly created `op` that yields `values`, to avoid lifting it later."""
    if (cache := _NEST_CACHE.get()) is not None:
        loop_count = len(collect_index_loops(index for _, indices in accesses for index in indices))
        cache[op] = _compute_fingerprint(op), _assemble_lifted_op(loop_count, accesses, values, ())


def evict_lifted_op(op: Operation) -> None:
    """Removes the erased `op` from the cache. This only saves memory: it is never required."""
    (_NEST_CACHE.get() or {}).pop(op, None)


def clear_nest_cache() -> None:
    (_NEST_CACHE.get() or {}).clear()


def _lift_structured(op: Operation) -> LiftedOp | None:
    form = as_structured(op)
    if form is None or not form.outputs or len(form.body.ops) > MAX_BODY_OPS:
        return None
    accesses: list[tuple[SSAValue, tuple[Index, ...]]] = []
    for operand, indexing_map in zip(form.operands, form.maps):
        if (indices := _convert_map_to_indices(indexing_map)) is None:
            return None
        accesses.append((operand, indices))
    inputs = accesses[: len(form.inputs)]
    arguments = [
        Read(*read) if is_ranked(read[0]) else _lift_outer_value(read[0]) for read in inputs
    ]
    arguments += [Accumulator(output_index) for output_index in range(len(form.outputs))]
    body = _lift_body(form.body, arguments)
    lifted_op = body and _assemble_lifted_op(len(form.reductions), accesses, *body)
    gather_sources = (
        (gather.source for gather in lifted_op.nest.gathers) if lifted_op and not op.results else ()
    )
    return None if any(source in form.outputs for source in gather_sources) else lifted_op


def _assemble_lifted_op(
    loop_count: int,
    accesses: Accesses,
    values: Sequence[Expression],
    checks: tuple[Expression, ...],
) -> LiftedOp | None:
    """Builds a lifted op, or returns None. The last `len(values)` of `accesses` are its outputs."""
    outputs = accesses[-len(values) :]
    layout = _compute_layout(
        loop_count, len(values), *[(indices, get_shape(v)) for v, indices in accesses]
    )
    if layout is None:
        return None
    nest_outputs = tuple([Output(*output, value) for output, value in zip(outputs, values)])
    nest = Nest(layout.static or (None,) * loop_count, nest_outputs, checks)
    return LiftedOp(nest, tuple([operand for operand, _ in accesses]), layout)


@cache_by_identity
@lru_cache(maxsize=1024)
def _convert_map_to_indices(indexing_map: AffineMap) -> tuple[Index, ...] | None:
    if indexing_map.num_symbols:
        return None
    indices = [
        Index.from_affine(expr, make_identity_indices(indexing_map.num_dims))
        for expr in indexing_map.results
    ]
    return None if None in indices else tuple(filter(None, indices))


@lru_cache(maxsize=1024)
def _compute_layout(
    loop_count: int, output_count: int, *operands: tuple[tuple[Index, ...], tuple[int, ...]]
) -> _Layout | None:
    """Matches loops to the axes of `operands`, which are pairs of indices and a shape.

    Prefers a static axis as the source of an extent. Returns None if a loop has no axis, or if the
    output indices are unsupported.
    """
    dynamic_axes: dict[int, tuple[int, int]] = {}
    static_axes: dict[int, tuple[int, int]] = {}
    axes: list[tuple[int, int, int]] = []
    for operand_index, (indices, shape) in enumerate(operands):
        for axis, (index, size) in enumerate(zip(indices, shape)):
            if (loop := index.loop) is not None and not index.constant:
                (dynamic_axes if size < 0 else static_axes).setdefault(loop, (operand_index, axis))
                axes.append((operand_index, axis, loop))
    extent_sources = dynamic_axes | static_axes
    if len(extent_sources) != loop_count or not _are_projected_permutations(
        [indices for indices, _ in operands[-output_count:]]
    ):
        return None
    extents = tuple(extent_sources[loop] for loop in range(loop_count))
    sizes = [operands[operand_index][1][axis] for operand_index, axis in extents]
    is_static = all(min(shape, default=0) >= 0 for _, shape in operands) and all(
        operands[operand_index][1][axis] == sizes[loop] for operand_index, axis, loop in axes
    )
    return _Layout(extents, tuple(axes), tuple(map(Size.from_value, sizes)) if is_static else None)


def _are_projected_permutations(outputs: Sequence[tuple[Index, ...]]) -> bool:
    """Returns whether each of `outputs` uses the same loops, once each, and otherwise constants."""
    for indices in outputs:
        varying = [index for index in indices if index.varies]
        if any(index.loop is None or index.constant for index in varying):
            return False
        if len(set(varying)) < len(varying) or collect_index_loops(indices) != collect_index_loops(
            outputs[0]
        ):
            return False
    return True


def _lift_outer_value(value: SSAValue) -> Expression:
    match value.owner:
        case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as attribute):
            return make_literal(attribute)
    return CapturedValue(value)


def _lift_body(
    body: Block, arguments: Sequence[Expression]
) -> tuple[list[Expression], tuple[Expression, ...]] | None:
    """Returns the yielded values and assertions of `body`, or None if an op is unsupported."""
    expressions: dict[SSAValue, Expression] = dict(zip(body.args, arguments))
    checks: list[Expression] = []
    for op in body.ops:
        operands = tuple(
            [expressions.get(value) or _lift_outer_value(value) for value in get_operands(op)]
        )
        if op is body.last_op:
            return list(operands), tuple(dict.fromkeys(checks))
        if type(op) is cf.AssertOp:
            checks.append(Apply(Operator.from_op(op), operands))
        elif len(op.results) == 1 and (expression := _lift_scalar(op, operands)):
            expressions[op.results[0]] = expression
        else:
            return None
    return None


def _lift_scalar(op: Operation, operands: tuple[Expression, ...]) -> Expression | None:
    if is_ranked(op.results[0]):
        return None
    if type(op) is linalg.IndexOp:
        return IndexValue(Index.from_loop(op.dim.value.data))
    if type(op) in (tensor.ExtractOp, memref.LoadOp):
        return Gather(op.operands[0], operands[1:])
    if type(op) is arith.ConstantOp:
        return _lift_outer_value(op.results[0])
    if type(op) is affine.ApplyOp:
        indices = [operand.index for operand in operands if isinstance(operand, IndexValue)]
        if len(indices) < len(operands):
            return None
        affine_map = op.map.data
        index = Index.from_affine(affine_map.results[0], indices, indices[affine_map.num_dims :])
        return index and IndexValue(index)
    match operands:
        case IndexValue(left), IndexValue(right) if index := fold_index_arithmetic(
            op.name, left, right
        ):
            return IndexValue(index)
    return (
        Apply(Operator.from_op(op), operands) if get_dialect_name(op) in ("arith", "math") else None
    )
