"""Upper bounds on sizes that can be evaluated on entry to their function."""

from collections.abc import Callable

from xdsl.ir import Block, Operation

from memplan.analysis.sizes.algebra import AtomFunction
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.polynomial import Atom, Size
from memplan.analysis.sizes.shapes import Quantity

FRAME_SIZE = "memory.frame_size"
"""The attribute on the op that computes a callee's maximum usage of its caller's arena."""

TYPICAL_EXTENT = 256
"""The value assumed for an unbounded extent when only costs are compared."""

_INT32_MAX = (1 << 31) - 1
_MIN_SUSPECT_BOUND = 1 << 24

AtomPredicate = Callable[[Atom], bool]


def _is_argument_derived(atom: Atom) -> bool:
    return atom.from_arguments


def find_last_defining_op(size: Size, block: Block) -> Operation | None:
    """Returns the last op in `block` that defines a value on which `size` depends, or None."""
    defining_ops = [
        op
        for atom in size.collect_transitive_atoms()
        if (op := _get_defining_op(atom)) and op.parent is block
    ]
    return max(defining_ops, key=block.get_operation_index, default=None)


def is_fixed_in(block: Block, atom: Atom) -> bool:
    """Returns whether `atom` depends only on values that `block` defines.

    For a function's entry block, that means that `atom` is constant during a call.
    """
    leaves = (dependency.meaning for dependency in Size.from_value(atom).collect_transitive_atoms())
    owners = (leaf.value.owner for leaf in leaves if isinstance(leaf, Quantity))
    return all(block in (owner, owner.parent) for owner in owners)


def _get_defining_op(atom: Atom) -> Operation | None:
    owner = atom.meaning.value.owner if isinstance(atom.meaning, Quantity) else None
    return owner if isinstance(owner, Operation) else None


def compute_constant_upper_bound(size: Size, sizes: Sizes) -> int | None:
    """Returns a constant upper bound on `size`, or None.

    A large bound that may come only from the range of `i32` counts as no bound.
    """
    high = sizes.compute_interval(size).high
    if high is None or high < _MIN_SUSPECT_BOUND:
        return high
    return (
        None
        if any(atom.interval.high == _INT32_MAX for atom in size.collect_transitive_atoms())
        else high
    )


def compute_upper_bound(
    size: Size, sizes: Sizes, is_known: AtomPredicate = _is_argument_derived
) -> Size | None:
    """Returns an upper bound on `size` in terms of the atoms that satisfy `is_known`, or None.

    By default, those are the atoms that depend only on function arguments.
    """
    if all(map(is_known, size.iter_atoms())):
        return size
    high = compute_constant_upper_bound(size, sizes)
    if high is not None:
        return Size.from_value(high)
    limit = _compute_bound(size, sizes, is_known, upper=True)
    # A constant here can only be the bound that was rejected above.
    return None if limit is None or limit.constant is not None else limit


def _compute_bound(
    size: Size, sizes: Sizes, is_known: AtomPredicate, *, upper: bool
) -> Size | None:
    """Returns an upper or lower bound on `size` by bounding each unknown atom, newest first."""
    while varying := [atom for atom in size.iter_atoms() if not is_known(atom)]:
        atom = max(varying)
        if (linear_form := size.split_linear(atom)) is None:
            return None
        slope, intercept = linear_form
        direction = sizes.compute_interval(slope)
        if direction.low_or_inf < 0 < direction.high_or_inf:
            return None
        atom_bound = _compute_atom_bound(
            atom, sizes, is_known, upper=upper == (direction.low_or_inf >= 0)
        )
        if atom_bound is None:
            return None
        size = slope * atom_bound + intercept
    return size


def _compute_atom_bound(
    atom: Atom, sizes: Sizes, is_known: AtomPredicate, *, upper: bool
) -> Size | None:
    if atom.span:
        return atom.span[upper]
    if atom.meaning in (AtomFunction.MIN, AtomFunction.MAX):
        limits = [
            _compute_bound(operand, sizes, is_known, upper=upper) for operand in atom.operands
        ]
        known_limits = [limit for limit in limits if limit is not None]
        if len(known_limits) == len(limits):
            return sizes.algebra.apply(AtomFunction(atom.meaning), *known_limits)
        if known_limits and (atom.meaning is AtomFunction.MIN) == upper:
            return known_limits[0]
    if atom.meaning is AtomFunction.FLOOR_DIVIDE and (atom.operands[1].constant or 0) > 0:
        dividend = _compute_bound(atom.operands[0], sizes, is_known, upper=upper)
        return None if dividend is None else sizes.algebra.floor_divide(dividend, atom.operands[1])
    bound = (
        compute_constant_upper_bound(Size.from_value(atom), sizes) if upper else atom.interval.low
    )
    return None if bound is None else Size.from_value(bound)
