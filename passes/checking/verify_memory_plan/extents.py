"""The byte ranges of a storage that a tensor or a call may access."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, NoneAttr
from xdsl.dialects.func import CallOp
from xdsl.ir import SSAValue

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.upper_bounds import compute_constant_upper_bound, compute_upper_bound
from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.memory import AllocTensorOp
from memplan.interfaces.footprint import buffer_bytes, element_alignment, element_bytes
from memplan.passes.checking.verify_memory_plan.proofs import Prover

Bytes = int | Size


def fold_to_int(size: Bytes) -> Bytes:
    """Returns `size` as an int if it is constant, because ints are much faster than polynomials."""
    return size if isinstance(size, int) or size.constant is None else size.constant


def evaluate_bytes(quantity: int | SSAValue, sizes: Sizes) -> Bytes:
    return quantity if isinstance(quantity, int) else fold_to_int(sizes.infer_value(quantity))


@dataclass(frozen=True, eq=False)
class Extent:
    """A byte range within a storage. `name` identifies its tensor or call in error messages."""

    name: str
    start: Bytes
    end_bounds: tuple[Bytes, ...]
    """Upper bounds on the end offset. A proof may use any of them."""
    alignments: tuple[tuple[Bytes, int], ...] = ()
    """Offsets, each with the alignment that it must have."""

    def is_below(self, limit: Bytes, prover: Prover) -> bool:
        """Returns whether the range provably ends at or before the offset `limit`."""
        return any(prover.prove_less_equal(end, limit) for end in self.end_bounds)

    def is_disjoint_from(self, other: Extent, prover: Prover) -> bool:
        """Returns whether the range provably shares no byte with `other`. An empty range shares
        none.
        """
        # A failing proof is slow, so try the likely order first: a higher band's start has more
        # terms.
        low, high = sorted(
            (self, other), key=lambda extent: _estimate_magnitude(extent.start, prover)
        )
        pairs = ((low, high), (high, low), (self, self), (other, other))
        return any(first.is_below(second.start, prover) for first, second in pairs)

    @cached_property
    def relative_range(self) -> tuple[Bytes, int, int] | None:
        """`(base, low, high)` if the range is `base + low` to `base + high` for constants `low` and
        `high`.
        """
        low = _get_constant_term(self.start)
        base = fold_to_int(self.start - low)
        highs = [
            high for end in self.end_bounds if isinstance(high := fold_to_int(end - base), int)
        ]
        return (base, low, min(highs)) if highs else None

    def __str__(self) -> str:
        constant_ends = [end for end in self.end_bounds if isinstance(end, int)]
        if isinstance(self.start, int) and constant_ends:
            return f"{self.name} (bytes {self.start} to {min(constant_ends)})"
        return f"{self.name} (computed bytes)"


def _estimate_magnitude(size: Bytes, prover: Prover) -> int:
    """Returns the sum of the coefficients of `size`, a heuristic key for ordering offsets."""
    return (
        size
        if isinstance(size, int)
        else sum(factor for _, factor in prover.expand_arithmetic(size).terms)
    )


def compute_tensor_extent(
    op: AllocTensorOp, sizes: Sizes, view_alignments: Iterable[tuple[int, int]] = ()
) -> Extent:
    """Returns the byte range of the tensor `op` in its storage.

    `view_alignments` has a (byte shift, required alignment) pair for each view of the tensor.
    """
    type_, start = op.tensor.type, evaluate_bytes(op.offset, sizes)
    shapes: list[list[Bytes]] = [list(type_.get_shape())]
    if DYNAMIC_INDEX in type_.get_shape():
        exact = sizes.infer_shape(op.tensor)
        constant_bounds = [compute_constant_upper_bound(size, sizes) for size in exact]
        entry_bounds = [compute_upper_bound(size, sizes) or size for size in exact]
        mixed = [
            size if bound is None else bound for size, bound in zip(entry_bounds, constant_bounds)
        ]
        shapes = [list(map(fold_to_int, shape)) for shape in (mixed, entry_bounds, exact)]
    lengths = [
        length for shape in shapes if (length := _compute_byte_length(type_, shape)) is not None
    ]
    if not lengths:
        raise create_error_at(
            op, f"the size of {format_value_name(op.tensor)} is not known: {type_}"
        )
    end_bounds = _deduplicate(fold_to_int(start + length) for length in lengths)
    alignment = max(
        op.alignment.value.data if op.alignment else 1, element_alignment(type_.element_type)
    )
    view_requirements = (
        (fold_to_int(start + shift), view_alignment) for shift, view_alignment in view_alignments
    )
    return Extent(
        format_value_name(op.tensor), start, end_bounds, ((start, alignment), *view_requirements)
    )


def _compute_byte_length(type_: MemRefType, shape: list[Bytes]) -> Bytes | None:
    """Returns the bytes that a memref of `type_` spans with `shape`, or None if unknown."""
    if len(static_sizes := [size for size in shape if isinstance(size, int)]) == len(shape):
        return buffer_bytes(type_, static_sizes)
    if 0 in static_sizes:
        return 0
    if (element_size := element_bytes(type_.element_type)) is None:
        return None
    if isinstance(type_.layout, NoneAttr):
        return Size.from_product(shape) * element_size
    last_index: Bytes | None = type_.get_offset()
    for size, stride in zip(shape, type_.get_strides() or [None]):
        if last_index is None or stride is None or stride < 0:
            return None
        last_index += (size - 1) * stride
    return None if last_index is None else (last_index + 1) * element_size


def translate_to_caller(call: CallOp, extent: Extent, sizes: Sizes) -> Extent:
    """Returns `extent`, a callee's range in a storage argument, as seen from `call`."""
    name = f"the call of @{call.callee.string_value()}"

    def is_known_to_caller(size: Bytes) -> bool:
        return isinstance(size, int) or sizes.is_argument_derived(size)

    def substitute_operands(size: Bytes) -> Bytes:
        return size if isinstance(size, int) else fold_to_int(sizes.translate_to_caller(size, call))

    end_bounds = [substitute_operands(end) for end in extent.end_bounds if is_known_to_caller(end)]
    offsets = [extent.start, *(offset for offset, _ in extent.alignments)]
    if not end_bounds or not all(map(is_known_to_caller, offsets)):
        raise create_error_at(call, f"cannot determine where {name} places {extent.name}")
    start = substitute_operands(extent.start)
    lengths = [compute_upper_bound(Size.from_value(end - start), sizes) for end in end_bounds]
    end_bounds += [fold_to_int(start + length) for length in lengths if length is not None]
    alignments = tuple(
        (substitute_operands(offset), alignment) for offset, alignment in extent.alignments
    )
    return Extent(f"{extent.name} in {name}", start, _deduplicate(end_bounds), alignments)


def merge_into_frame(
    extents: list[Extent], declared_sizes: list[Bytes], prover: Prover
) -> list[Extent]:
    """Returns fewer extents that cover `extents`, from a common start if one is provable.

    A caller reserves one contiguous frame. `declared_sizes` are the frame sizes that the function
    declares; each is used only if it is proved to cover all `extents`.
    """
    groups: defaultdict[object, list[Extent]] = defaultdict(list)
    for extent in extents:
        groups[
            extent.relative_range[0] if extent.relative_range else (extent.start, extent.end_bounds)
        ].append(extent)
    hulls = [_compute_hull(group, prover) for group in groups.values()]
    hulls.sort(key=lambda hull: _estimate_magnitude(hull.start, prover))
    start = hulls[0].start
    if not all(prover.prove_less_equal(start, hull.start) for hull in hulls):
        return hulls
    end_bounds = [fold_to_int(start + size) for size in declared_sizes]
    # A declared size may belong to another space's frame, and be valid here but too large.
    end_bounds += (end for hull in hulls if declared_sizes for end in hull.end_bounds)
    if proved := tuple(
        end for end in end_bounds if all(hull.is_below(end, prover) for hull in hulls)
    ):
        alignments = _deduplicate(requirement for hull in hulls for requirement in hull.alignments)
        return [Extent(hulls[-1].name, start, proved, alignments)]
    return [replace(hull, start=start) for hull in hulls]


def compute_residue(offset: Bytes, alignment: int, prover: Prover) -> Bytes:
    """Returns `offset` with each coefficient reduced modulo `alignment`. Zero proves it aligned."""
    if isinstance(offset, int):
        return offset % alignment
    return fold_to_int(
        Size.from_terms(
            (atoms, n % alignment) for atoms, n in prover.expand_arithmetic(offset).terms
        )
    )


def _compute_hull(extents: list[Extent], prover: Prover) -> Extent:
    """Returns one extent that covers `extents`, which must have the same symbolic base."""
    alignments = _deduplicate(
        (compute_residue(offset, alignment, prover), alignment)
        for extent in extents
        for offset, alignment in extent.alignments
    )
    spans = [(extent.relative_range, extent.name) for extent in extents if extent.relative_range]
    if not spans:
        return replace(extents[0], alignments=alignments)
    (base, _, high), name = max(spans, key=lambda span: span[0][2])
    low = min(low for (_, low, _), _ in spans)
    return Extent(name, fold_to_int(base + low), (fold_to_int(base + high),), alignments)


def _get_constant_term(size: Bytes) -> int:
    return size if isinstance(size, int) else dict(size.terms).get((), 0)


def _deduplicate[Item](items: Iterable[Item]) -> tuple[Item, ...]:
    return tuple(dict.fromkeys(items))


class Occupancy:
    """The extents that are in use in one storage. They may overlap one another."""

    def __init__(self) -> None:
        self._groups_by_base: dict[Bytes, _ExtentGroup] = {}
        self._symbolic_extents: dict[Extent, None] = {}

    def add(self, extent: Extent) -> None:
        if (relative := extent.relative_range) is None:
            self._symbolic_extents[extent] = None
        elif relative[1] < relative[2]:
            group = self._groups_by_base.setdefault(relative[0], _ExtentGroup([], [], {}))
            group.members[extent] = None
            insort(group.lows, relative[1])
            insort(group.highs, relative[2])

    def remove(self, extent: Extent) -> None:
        if (relative := extent.relative_range) is None:
            del self._symbolic_extents[extent]
        elif relative[1] < relative[2]:
            group = self._groups_by_base[relative[0]]
            del group.members[extent]
            del group.lows[bisect_left(group.lows, relative[1])]
            del group.highs[bisect_left(group.highs, relative[2])]
            if not group.members:
                del self._groups_by_base[relative[0]]

    def find_overlap(self, extent: Extent, prover: Prover) -> Extent | None:
        """Returns an extent in use that may overlap `extent`, or None."""
        relative = extent.relative_range
        candidates = list(self._symbolic_extents)
        for base, group in self._groups_by_base.items():
            if relative and relative[0] == base:
                is_disjoint = bisect_left(group.lows, relative[2]) == bisect_right(
                    group.highs, relative[1]
                )
            else:
                hull = Extent(
                    "", fold_to_int(base + group.lows[0]), (fold_to_int(base + group.highs[-1]),)
                )
                is_disjoint = extent.is_disjoint_from(hull, prover)
            candidates += () if is_disjoint else group.members
        return next(
            (other for other in candidates if not extent.is_disjoint_from(other, prover)), None
        )


@dataclass
class _ExtentGroup:
    """Extents at constant offsets from one symbolic base. `lows` and `highs` are sorted
    independently.
    """

    lows: list[int]
    highs: list[int]
    members: dict[Extent, None]
