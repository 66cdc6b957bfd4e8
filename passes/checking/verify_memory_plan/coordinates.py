"""Proves that elements of two slices differ, by comparing their indices in a common source buffer.

Comparing addresses fails when a row's length is dynamic. Comparing indices is sound because a slice
lies within its source: op verification checks that for static slices, and the executors for dynamic
ones.
"""

from collections.abc import Iterator, Sequence
from math import gcd

from xdsl.dialects.builtin import MemRefType, NoneAttr
from xdsl.ir import Operation, SSAValue

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import infer_sizes
from memplan.interfaces.shapes import get_kept_axes, get_reassociation, get_slice_parameters
from memplan.passes.checking.verify_memory_plan.proofs import Prover

INDEX_PRESERVING_OPS = ("memref.assume_alignment", "memref.cast", "memref.memory_space_cast")

Element = tuple[SSAValue, Sequence[Size]]
"""A buffer and indices into it."""


def are_distinct_elements(prover: Prover, a: Element, b: Element) -> bool:
    """Returns whether `a` and `b` provably have different indices in a common dense source."""
    b_indices = dict(_iter_dense_sources(prover.sizes, *b))
    return any(
        _has_nonzero_residue(a_index - b_index)
        or prover.prove_less_equal(a_index + 1, b_index)
        or prover.prove_less_equal(b_index + 1, a_index)
        for source, indices in _iter_dense_sources(prover.sizes, *a)
        for a_index, b_index in zip(indices, b_indices.get(source, ()))
    )


def _has_nonzero_residue(difference: Size) -> bool:
    """Returns whether the constant term of `difference` is not a multiple of its coefficients' GCD.

    Such a difference, for example `2i - 2j + 1`, is never zero.
    """
    modulus = gcd(*(coefficient for monomial, coefficient in difference.terms if monomial))
    return modulus > 1 and difference.divide_exactly(modulus) is None


def compute_slice_parameters(sizes: Sizes, op: Operation) -> list[list[Size]]:
    """Returns the offsets, sizes and steps of the slice `op`, as symbolic sizes."""
    return [sizes.run_rule(infer_sizes(entries)) for entries in get_slice_parameters(op)]


def _iter_dense_sources(sizes: Sizes, view: SSAValue, indices: Sequence[Size]) -> Iterator[Element]:
    """Yields each identity-layout buffer that `view` derives from, with `indices` translated to it.

    Only the identity layout guarantees that different indices have different addresses.
    """
    while isinstance(view.type, MemRefType):
        if isinstance(view.type.layout, NoneAttr):
            yield view, indices
        if not isinstance(op := view.owner, Operation):
            return
        if op.name == "memref.subview":
            offsets, _, steps = compute_slice_parameters(sizes, op)
            kept = dict(zip(get_kept_axes(op), indices))
            indices = [
                offset + steps[axis] * kept.get(axis, 0) for axis, offset in enumerate(offsets)
            ]
        elif op.name == "memref.expand_shape":
            shape = sizes.infer_shape(view)
            indices = [
                sum(
                    (indices[a] * Size.from_product(shape[a + 1 : g[-1] + 1]) for a in g),
                    Size.from_value(0),
                )
                for g in get_reassociation(op)
            ]
        elif op.name not in INDEX_PRESERVING_OPS:
            return
        view = op.operands[0]
