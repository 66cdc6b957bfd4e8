"""Checks accesses through different views of one buffer.

An in-place linalg op or copy must not overwrite an element before reading it, and a
`reinterpret_cast` must stay within its allocation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from xdsl.dialects.builtin import MemRefType, NoneAttr
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from memplan.analysis.sizes.integers import evaluate_map
from memplan.analysis.sizes.polynomial import Interval, Size
from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.structured import Structured, as_structured
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.interfaces.behaviour import Behaviour, is_buffer
from memplan.interfaces.footprint import buffer_bytes, element_bytes
from memplan.interfaces.shapes import get_kept_axes, get_reassociation
from memplan.passes.checking.verify_memory_plan.coordinates import (
    INDEX_PRESERVING_OPS,
    Element,
    are_distinct_elements,
    compute_slice_parameters,
)
from memplan.passes.checking.verify_memory_plan.proofs import Prover

_ALLOCATIONS = ("memory.alloc_tensor", "memref.alloc", "memref.alloca")
_LOADS = ("affine.load", "memref.load")

AddressTerms = tuple[tuple[Size, Size], ...]
"""A byte address, as the terms (stride in bytes, index) of a sum."""


@dataclass(frozen=True)
class _ViewLayout:
    """The address of a view's first element relative to its root buffer, and its byte strides."""

    base: AddressTerms
    """The address that the offset of a `reinterpret_cast` is relative to."""
    offset: AddressTerms
    strides: tuple[Size, ...]


class OperandOverlapChecker:
    """Checks the linalg ops, copies and `reinterpret_cast` ops of one function."""

    def __init__(self, behaviours: Mapping[Operation, Behaviour], prover: Prover) -> None:
        self._behaviours, self._prover, self._sizes = behaviours, prover, prover.sizes
        self._roots: dict[SSAValue, SSAValue] = {}
        self._layouts: dict[SSAValue, _ViewLayout] = {}

    def check(self) -> None:
        for op, behaviour in self._behaviours.items():
            if behaviour.writes and get_dialect_name(op) == "linalg":
                self._check_linalg_op(op)
            elif op.name == "memref.copy":
                self._check_copy(op)
            elif op.name == "memref.reinterpret_cast":
                self._check_cast_bounds(op)

    def _check_copy(self, op: Operation) -> None:
        """Checks a `memref.copy` between views of one buffer.

        If a size or an offset is dynamic, the program is responsible for avoiding overlap.
        """
        source, target = op.operands
        ranked = isinstance(source.type, MemRefType) and isinstance(target.type, MemRefType)
        if not ranked or self._find_root(source) is not self._find_root(target):
            return
        shape = self._sizes.infer_shape(target)
        identity, indices = (
            AffineMap.identity(len(shape)),
            self._create_index_symbols("here", shape),
        )
        read, written = (
            _sum_terms(self._compute_address(value, identity, indices)) for value in op.operands
        )
        index_atoms = {atom for size in indices for atom in size.iter_atoms()}
        if (
            Size.from_product(shape).constant
            and set((read - written).collect_transitive_atoms()) <= index_atoms
        ):
            self._check_pair(op, shape, (source, identity), (target, identity))

    def _check_cast_bounds(self, op: Operation) -> None:
        """Raises an error if the `reinterpret_cast` `op` overruns its allocation, which the op's
        verifier cannot see.
        """
        view = op.results[0]
        root, shape = self._find_root(view), self._sizes.infer_shape(view)
        allocated = isinstance(root.owner, Operation) and root.owner.name in _ALLOCATIONS
        if not allocated or not isinstance(root.type, MemRefType) or 0 in shape:
            return
        last = self._compute_address(
            view, AffineMap.identity(len(shape)), [size - 1 for size in shape]
        )
        needed, size = (
            (_sum_terms(last) + _get_element_bytes(view)).constant,
            buffer_bytes(root.type),
        )
        if needed is not None and size is not None and needed > size:
            problem = f"overruns {format_value_name(root)}: it needs {needed} of {size} bytes"
            raise create_error_at(op, f"{format_value_name(view)} {problem}")

    def _check_linalg_op(self, op: Operation) -> None:
        """Checks each output of `op` against every earlier operand and load with the same root
        buffer.
        """
        loaded = [inner.operands[0] for inner in walk_ops(op) if inner.name in _LOADS]
        roots = [self._find_root(value) for value in (*op.operands, *loaded) if is_buffer(value)]
        if len(set(roots)) == len(roots) or (nest := as_structured(op)) is None:
            return
        maps = zip(nest.operands, nest.maps, nest.body.args)
        reads: list[tuple[SSAValue, AffineMap | None]] = [(value, None) for value in loaded]
        for position, (value, affine_map, argument) in enumerate(maps):
            is_output = position >= len(nest.inputs)
            for other in reads if is_output else ():
                if self._find_root(other[0]) is self._find_root(value):
                    self._check_pair(
                        op, self._compute_loop_extents(nest), other, (value, affine_map)
                    )
            if is_buffer(value) and (is_output or argument.first_use):
                reads.append((value, affine_map))

    def _compute_loop_extents(self, nest: Structured) -> list[Size]:
        extents = {
            axis.position: self._sizes.infer_dim(value, position)
            for value, affine_map in zip(nest.operands, nest.maps)
            for position, axis in enumerate(affine_map.results)
            if isinstance(axis, AffineDimExpr)
        }
        return [extents[loop] for loop in range(len(nest.reductions))]

    def _check_pair(
        self,
        op: Operation,
        shape: Sequence[Size],
        read: tuple[SSAValue, AffineMap | None],
        written: tuple[SSAValue, AffineMap],
    ) -> None:
        """Raises an error if one iteration of `op` may overwrite an element that another reads.

        `read` and `written` are each a buffer and its indexing map. `shape` has the loop extents.
        """
        if 0 in shape:
            return
        write_indices, read_indices = (
            self._create_index_symbols("here", shape),
            self._create_index_symbols("there", shape),
        )
        write_address, widths = (
            self._compute_address(*written, write_indices),
            (_get_element_bytes(read[0]), _get_element_bytes(written[0])),
        )
        distance = _sum_terms(self._compute_address(*read, write_indices)) - _sum_terms(
            write_address
        )
        index_atoms = {atom for size in write_indices for atom in size.iter_atoms()}
        is_written_once = index_atoms <= set(_sum_terms(write_address).collect_transitive_atoms())
        if distance == 0 and is_written_once and widths[0] == widths[1]:
            return
        if self._are_disjoint(self._compute_address(*read, read_indices), write_address, *widths):
            return
        if are_distinct_elements(
            self._prover,
            self._compute_element(*read, read_indices),
            self._compute_element(*written, write_indices),
        ):
            return
        if (
            distance.constant is None
            and read[1]
            and not index_atoms & set(distance.collect_transitive_atoms())
        ):
            return  # equal-shaped slices at dynamic offsets: the program must keep them disjoint
        names = f"{format_value_name(read[0])} and its output {format_value_name(written[0])}"
        raise create_error_at(
            op,
            f"{op.name} cannot work in place: its operand {names} overlap, "
            "and an element may be overwritten before it is read",
        )

    def _create_index_symbols(self, role: str, shape: Sequence[Size]) -> list[Size]:
        """Returns one symbolic index within each extent of `shape`. Each `role` has distinct
        symbols.
        """
        return [
            self._sizes.algebra.make_atom(
                (role, loop),
                interval=Interval.from_bounds(
                    0, max(0, self._sizes.compute_interval(extent).high_or_inf - 1)
                ),
                from_arguments=False,
                span=(Size.from_value(0), extent - 1),
            )
            for loop, extent in enumerate(shape)
        ]

    def _compute_element(
        self, value: SSAValue, affine_map: AffineMap | None, loop_indices: list[Size]
    ) -> Element:
        """Returns the element of `value` that `affine_map` selects, or an arbitrary one if it is
        None.
        """
        if affine_map is None:
            return value, self._create_index_symbols("anywhere", self._sizes.infer_shape(value))
        return value, evaluate_map(self._sizes.algebra, affine_map, loop_indices)

    def _compute_address(
        self, value: SSAValue, affine_map: AffineMap | None, loop_indices: list[Size]
    ) -> AddressTerms:
        layout, (_, indices) = (
            self._compute_layout(value),
            self._compute_element(value, affine_map, loop_indices),
        )
        return (*layout.base, *layout.offset, *zip(layout.strides, indices))

    def _are_disjoint(self, a: AddressTerms, b: AddressTerms, width_a: int, width_b: int) -> bool:
        """Returns whether the accesses at `a` and `b`, of `width_a` and `width_b` bytes, never
        overlap.

        Either one lies entirely after the other, or they occupy different parts of every row.
        """
        difference, prove_less_equal = (
            (*a, *((stride, -index) for stride, index in b)),
            self._prover.prove_less_equal,
        )
        if prove_less_equal(width_b, _sum_terms(difference)) or prove_less_equal(
            _sum_terms(difference), -width_a
        ):
            return True
        for row_stride in dict.fromkeys(stride for stride, _ in difference):
            offset_in_row = _sum_terms(
                tuple(term for term in difference if term[0].divide_exactly(row_stride) is None)
            )
            for shifted in (offset_in_row, offset_in_row + row_stride):
                if prove_less_equal(width_b, shifted) and prove_less_equal(
                    shifted + width_a, row_stride
                ):
                    return True
        return False

    def _get_view_source(self, value: SSAValue) -> SSAValue | None:
        """Returns the buffer that `value` is a `memref` dialect view of, or None."""
        op = value.owner
        if not isinstance(op, Operation) or get_dialect_name(op) != "memref":
            return None
        return next((s for v, s in self._behaviours[op].aliases if v is value), None)

    def _collect_view_chain(
        self, value: SSAValue, cached: Mapping[SSAValue, object]
    ) -> list[SSAValue]:
        """Returns the chain of views that ends at `value`, starting from a root or a value in
        `cached`.
        """
        chain = [value]
        while chain[-1] not in cached and (source := self._get_view_source(chain[-1])):
            chain.append(source)
        return chain[::-1]

    def _find_root(self, value: SSAValue) -> SSAValue:
        chain = self._collect_view_chain(value, self._roots)
        self._roots.update(dict.fromkeys(chain, self._roots.get(chain[0], chain[0])))
        return self._roots[value]

    def _compute_layout(self, value: SSAValue) -> _ViewLayout:
        chain = self._collect_view_chain(value, self._layouts)
        if chain[0] not in self._layouts:
            self._layouts[chain[0]] = self._derive_layout_from_type(chain[0], ())
        for source, view in pairwise(chain):
            self._layouts[view] = self._derive_view_layout(view, self._layouts[source])
        return self._layouts[value]

    def _derive_layout_from_type(self, value: SSAValue, base: AddressTerms) -> _ViewLayout:
        """Returns the layout that the type of `value` declares, with symbols for its dynamic
        entries.
        """
        type_, width = value.type, _get_element_bytes(value)
        if not isinstance(type_, MemRefType):
            return _ViewLayout(base, (), ())
        shape = self._sizes.infer_shape(value)
        if isinstance(type_.layout, NoneAttr):
            dense = (Size.from_product(shape[axis + 1 :]) * width for axis in range(len(shape)))
            return _ViewLayout(base, (), tuple(dense))
        offset, *strides = (
            self._sizes.algebra.make_atom((value, index), interval=Interval(0))
            if n is None
            else Size.from_value(n)
            for index, n in enumerate(
                (type_.get_offset(), *(type_.get_strides() or [None] * len(shape)))
            )
        )
        return _ViewLayout(
            base, ((Size.from_value(width), offset),), tuple(s * width for s in strides)
        )

    def _derive_view_layout(self, view: SSAValue, source: _ViewLayout) -> _ViewLayout:
        """Returns the layout of `view`, given the layout `source` of the buffer that it views."""
        op, width = view.owner, _get_element_bytes(view)
        assert isinstance(op, Operation)
        if op.name == "memref.view":
            shift = (Size.from_value(1), self._sizes.infer_value(op.operands[1]))
            return self._derive_layout_from_type(view, (*source.base, *source.offset, shift))
        if op.name in ("memref.subview", "memref.reinterpret_cast"):
            offsets, _, steps = compute_slice_parameters(self._sizes, op)
            if op.name == "memref.reinterpret_cast":
                strides = tuple(step * width for step in steps)
                return _ViewLayout(source.base, ((Size.from_value(width), offsets[0]),), strides)
            kept = get_kept_axes(op)
            strides = tuple(source.strides[axis] * steps[axis] for axis in kept)
            return _ViewLayout(
                source.base, (*source.offset, *zip(source.strides, offsets)), strides
            )
        if op.name in INDEX_PRESERVING_OPS and isinstance(op.operands[0].type, MemRefType):
            return source
        if op.name == "memref.collapse_shape":
            shape = self._sizes.infer_shape(op.operands[0])
            axes = [[a for a in group if shape[a] != 1] or group for group in get_reassociation(op)]
            return replace(source, strides=tuple(source.strides[group[-1]] for group in axes))
        if op.name == "memref.expand_shape" and source.strides:
            shape = self._sizes.infer_shape(view)
            strides = tuple(
                stride * Size.from_product(shape[axis + 1 : group[-1] + 1])
                for stride, group in zip(source.strides, get_reassociation(op))
                for axis in group
            )
            return replace(source, strides=strides)
        if op.name == "memref.transpose":
            permutation = op.properties["permutation"].data  # pyright: ignore[reportAttributeAccessIssue]
            return replace(source, strides=permutation.apply_permutation(source.strides))
        return self._derive_layout_from_type(view, source.base)


def _get_element_bytes(value: SSAValue) -> int:
    return element_bytes(getattr(value.type, "element_type", value.type)) or 1


def _sum_terms(terms: AddressTerms) -> Size:
    return sum((stride * index for stride, index in terms), Size.from_value(0))
