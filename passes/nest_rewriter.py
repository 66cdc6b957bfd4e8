"""A rewriter that lifts linalg ops to nests and replaces them, on tensors and on memrefs."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, cast

from xdsl.dialects import arith, memref, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    MemRefType,
    ModuleOp,
    ShapedType,
    TensorType,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.lifting import evict_lifted_op, lift_op
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.views import is_view, map_indices_to_source, walk_users_through_views
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import Quantity, get_static_shape, is_ranked
from memplan.analysis.sizes.upper_bounds import TYPICAL_EXTENT, compute_constant_upper_bound
from memplan.dialects.memo import cache_by_identity
from memplan.dialects.traversal import get_dialect_name, get_operands, walk_ops
from memplan.dialects.values import get_element_type
from memplan.interfaces.footprint import element_bytes
from memplan.interfaces.view_like import RESHAPES, ViewKind, get_view_kind
from memplan.passes.builder import IRBuilder
from memplan.passes.effects import is_dead
from memplan.passes.memref_types import infer_subview_type
from memplan.passes.shaped_ops import Extent, create_shaped_type, create_slice_op, to_static_shape

_NOT_CACHED: Any = object()


class NestRewriter(IRBuilder):
    """A builder that caches the nest of each op. It inserts before the op last passed to `visit`.

    `unbounded_extent` is the estimate for a size that has no upper bound.
    """

    def __init__(self, unbounded_extent: int = TYPICAL_EXTENT) -> None:
        scratch_module = ModuleOp([])
        super().__init__(InsertPoint.at_end(scratch_module.body.block), scratch_module)
        self._unbounded_extent = unbounded_extent
        self.erased_count = 0
        self._nests: dict[Operation, Nest[Size] | None] = {}
        self._views: dict[tuple[Any, ...], SSAValue] = {}

    def visit(
        self, op: Operation, origin: Operation | None = None, writer: SizeWriter | None = None
    ) -> None:
        """Moves the insertion point before `op`. New ops get the location of `origin`, by default
        `op`.

        The values that `writer` has already materialized must dominate `op`.
        """
        self.current_op, self.origin = op, origin or op
        self.insertion_point = InsertPoint.before(op)
        self.writer = writer or SizeWriter(self.sizes.algebra, self)
        self._views.clear()

    def get_nest(self, op: object) -> Nest[Size] | None:
        """Returns the cached result of `lift` for `op`, or None if `op` has no body and is not a
        copy.
        """
        if not getattr(op, "regions", None) and type(op) is not memref.CopyOp:
            return None
        op = cast("Operation", op)
        if (nest := self._nests.get(op, _NOT_CACHED)) is _NOT_CACHED:
            nest = self._nests[op] = self.lift(op)
        return nest

    def lift(self, op: Operation) -> Nest[Size] | None:
        """Returns `op` as a nest with symbolic extents.

        Returns None if it is no nest, has unsupported operands or an empty loop, or has operands
        whose sizes may disagree: that error must still occur at run time.
        """
        lifted_op = lift_op(op)
        if lifted_op is None or not _has_supported_operands(op, lifted_op.nest):
            return None
        nest = lifted_op.build_consistent_nest(self.sizes.infer_dim)
        return None if nest is None or 0 in [extent.constant for extent in nest.extents] else nest

    def estimate(self, *sizes: Size) -> int:
        """Returns the upper bound of the product of `sizes`, with `unbounded_extent` for a size
        that has none.
        """
        product = 1
        for size in sizes:
            high = (
                compute_constant_upper_bound(size, self.sizes)
                if size.constant is None
                else size.constant
            )
            product *= self._unbounded_extent if high is None else high
        return product

    def estimate_bytes(self, value: SSAValue) -> int:
        """Returns the bytes of `value` according to `estimate`, or 0 unless `value` is ranked."""
        if not is_ranked(value):
            return 0
        shape = get_static_shape(value)
        element_count = (
            self.estimate(*self.sizes.infer_shape(value)) if DYNAMIC_INDEX in shape else prod(shape)
        )
        return element_count * (element_bytes(get_element_type(value)) or 1)

    def is_nonnegative(self, size: Size) -> bool:
        """Returns whether `size` is provably at least 0."""
        return (
            self.sizes.compute_interval(size).is_within(0)
            if size.constant is None
            else size.constant >= 0
        )

    def offset_to_size(self, offset: Index) -> Size:
        """Converts `offset`, an index without loop terms, to a symbolic size."""
        symbols = (self.sizes.infer_value(symbol) * factor for symbol, factor in offset.symbols)
        return sum(symbols, Size.from_value(offset.constant))

    def compute_index_range(
        self, index: Index, extents: Sequence[Size]
    ) -> tuple[Size, Size] | None:
        """Returns the minimum and maximum of `index` over loops of `extents`, or None if they are
        unknown.
        """
        span, symbols = (
            index.compute_bounds(extents),
            self.offset_to_size(Index(symbols=index.symbols)),
        )
        return span and (span[0] + symbols, span[1] + symbols)

    def is_in_bounds(self, index: Index, extents: Sequence[Size], size: Size | int) -> bool:
        """Returns whether `0 <= index < size` provably holds over loops of `extents`."""
        bounds = self.compute_index_range(index, extents)
        return bounds is not None and all(
            map(self.is_nonnegative, (bounds[0], size - 1 - bounds[1]))
        )

    def resolve_view_access(
        self, view: SSAValue, indices: Sequence[Index]
    ) -> tuple[SSAValue, tuple[Index, ...]] | None:
        """Returns the source of `view`, and the indices there of the element at `indices`.

        Returns None if they cannot index an operand, or if the view op might fail at run time and
        so must be kept.
        """
        access = map_indices_to_source(view, indices)
        if access is None or not all(index.fits_operand for index in access[1]):
            return None
        kind, shapes = (
            get_view_kind(view.owner),
            (self.sizes.infer_shape(view), self.sizes.infer_shape(access[0])),
        )
        if kind is ViewKind.CAST and shapes[0] != shapes[1]:
            return None
        if kind in RESHAPES and Size.from_product(shapes[0]) != Size.from_product(shapes[1]):
            return None
        return access

    def materialize_size(self, size: Size) -> int | SSAValue:
        """Returns `size` as an integer if it is constant, and otherwise as an SSA value."""
        return self.materialize_index(size) if size.constant is None else size.constant

    def materialize_index(self, extent: Extent) -> SSAValue:
        if isinstance(extent, SSAValue):
            return extent
        value = self.writer.write(size := Size.from_value(extent))
        # Analyzing the new ops could give a different size: `arith` ops may wrap, unlike `affine`
        # ops.
        self.sizes.declare(Quantity(value), size)
        return value

    def materialize_offset(self, offset: Index) -> SSAValue:
        """Emits the ops that compute `offset`, an index without loop terms, and returns their
        result.
        """
        terms = [self.materialize_index(Size.from_value(offset.constant))] * bool(
            offset.constant or not offset.symbols
        )
        for symbol, factor in offset.symbols:
            scaled = symbol
            if factor != 1:
                scaled = self.insert(
                    arith.MuliOp(symbol, self.materialize_index(Size.from_value(factor)))
                ).result
            terms.append(scaled)
        for term in terms[1:]:
            terms[0] = self.insert(arith.AddiOp(terms[0], term)).result
        return terms[0]

    def slice(
        self,
        source: SSAValue,
        offsets: Sequence[Index],
        shape: Sequence[Size],
        strides: Sequence[int],
    ) -> SSAValue:
        """Returns a slice of the tensor or memref `source`, or `source` if the slice covers all of
        it. Equal slices are shared until the next `visit`.
        """
        if tuple(shape) == self.sizes.infer_shape(source) and all(o == Index() for o in offsets):
            return source
        key = source, *offsets, *shape, *strides
        if key not in self._views:
            starts = [
                self.materialize_offset(offset) if offset.symbols else offset.constant
                for offset in offsets
            ]
            slice_lists = starts, [self.materialize_size(size) for size in shape], strides
            if isinstance(source.type, MemRefType):
                result_type = infer_subview_type(source.type, slice_lists, to_static_shape(shape))
                op = create_slice_op(memref.SubviewOp, [source], slice_lists, result_type)
            else:
                result_type = create_shaped_type(
                    TensorType, get_element_type(source), *to_static_shape(shape)
                )
                op = create_slice_op(tensor.ExtractSliceOp, [source], slice_lists, result_type)
            self._views[key] = self.insert(op).results[0]
        return self._views[key]

    def replace(self, op: Operation, values: Sequence[SSAValue] = ()) -> None:
        """Replaces the results of `op` with `values`, and erases it as `erase` does."""
        for old, new in zip(op.results, values):
            if old.uses:
                new.name_hint = new.name_hint or old.name_hint
                old.replace_all_uses_with(self.cast(new, old.type))
        self.invalidate_users(values)
        self.erase(op)

    def invalidate_users(self, values: Sequence[SSAValue]) -> None:
        """Drops the cached nests of the users of `values`, whose operands have changed."""
        for user in _iter_users(values):
            self._nests.pop(user, None)

    def erase(self, op: Operation) -> None:
        """Erases `op`, and transitively the producers of its ranked operands that become dead."""
        pending = [op]
        while pending:
            dead = pending.pop()
            operands = (value for inner in walk_ops(dead) for value in get_operands(inner))
            owners = [value.owner for value in operands if is_ranked(value)]
            dead.detach()
            dead.erase()
            self.erased_count += 1
            self._nests.pop(dead, None)
            evict_lifted_op(dead)
            pending += [
                owner
                for owner in dict.fromkeys(owners)
                if isinstance(owner, Operation)
                and owner not in pending
                and owner is not self.current_op
                and is_dead(owner)
                and _is_erasable_producer(owner)
            ]


def _has_supported_operands(op: Operation, nest: Nest[Any]) -> bool:
    """Returns whether the operands and gather sources of `op` have supported types, and do not mix
    tensors with memrefs. A tensor op that loads from a memref must not move past stores.
    """
    excluded_class = MemRefType if op.results else TensorType
    types = [
        value.type for value in (*get_operands(op), *[gather.source for gather in nest.gathers])
    ]
    return excluded_class not in map(type, types) and all(map(_is_supported_type, types))


@cache_by_identity
def _is_supported_type(value_type: Attribute) -> bool:
    """Returns whether `value_type` is a scalar, or a tensor or strided memref with a known element
    size.
    """
    if isinstance(value_type, TensorType) or (
        isinstance(value_type, MemRefType) and value_type.get_strides() is not None
    ):
        return bool(element_bytes(value_type.element_type))
    return not isinstance(value_type, ShapedType)


def _iter_users(values: Iterable[SSAValue]) -> Iterator[Operation]:
    """Yields the ops that use `values` directly or through views, and the parents of those ops."""
    for value in values:
        for user in walk_users_through_views(value):
            yield from filter(None, (user, user.parent_op()))


def _is_erasable_producer(op: Operation) -> bool:
    """Returns whether `op` is a view, a linalg op, or a tensor `empty`, `pad` or `concat`. Other
    dead ops are kept, because symbolic sizes may still refer to their results.
    """
    if is_view(op):
        return isinstance(op.operands[0].type, ShapedType)
    tensor_op_classes = tensor.EmptyOp | tensor.PadOp | tensor.ConcatOp
    return get_dialect_name(op) == "linalg" or isinstance(op, tensor_op_classes)
