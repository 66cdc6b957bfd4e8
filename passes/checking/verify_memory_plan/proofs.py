"""A sound but incomplete prover for inequalities between symbolic sizes.

Sums and products of 64-bit sizes are interpreted over the unbounded integers. Overflow is left to
the run-time checks.
"""

from collections.abc import Iterator
from math import gcd, prod

from memplan.analysis.sizes.algebra import AtomFunction
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.integers import ScalarOpSpec, get_integer_width, is_integer
from memplan.analysis.sizes.polynomial import Atom, Size

_MAX_STEPS = 200
_MAX_TERMS = 4096
_MAX_DEGREE = 32


class Prover:
    """Proves inequalities between the symbolic sizes of `sizes`, and caches the results."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._results: dict[Size, bool] = {}
        self._expanded_atoms: dict[Atom, Size] = {}
        self._steps_left = 0

    def prove_less_equal(self, lhs: Size | int, rhs: Size | int) -> bool:
        """Returns True if `lhs <= rhs` is provable. False means that it is either false or
        unproved.
        """
        if isinstance(lhs, int) and isinstance(rhs, int):
            return lhs <= rhs
        gap = Size.from_value(rhs) - lhs
        if gap not in self._results:
            exact, self._steps_left = self.expand_arithmetic(gap), _MAX_STEPS
            self._results[gap] = (
                self.sizes.compute_interval(gap).low_or_inf >= 0
                or self._prove_by_bands(exact, self.expand_arithmetic(Size.from_value(lhs)))
                or self._prove_non_negative(exact)
            )
        return self._results[gap]

    def expand_arithmetic(self, size: Size) -> Size:
        """Expands the arithmetic in `size` that the size analysis kept opaque because it might
        wrap.
        """
        if not all(atom in self._expanded_atoms for atom in size.iter_atoms()):
            for atom in size.collect_transitive_atoms():
                if atom not in self._expanded_atoms:
                    self._expanded_atoms[atom] = self._expand_atom(atom)
        return size.substitute_atoms(self._expanded_atoms.__getitem__)

    def _expand_atom(self, atom: Atom) -> Size:
        """Returns `atom` as a polynomial if it is 64-bit arithmetic within the size limits."""
        algebra, meaning = self.sizes.algebra, atom.meaning
        operands = [
            operand.substitute_atoms(self._expanded_atoms.__getitem__) for operand in atom.operands
        ]
        if meaning is AtomFunction.FLOOR_DIVIDE:
            return self._divide(*operands)
        if isinstance(meaning, AtomFunction):
            return algebra.apply(meaning, *operands)
        rules = {
            "addi": Size.__add__,
            "subi": Size.__sub__,
            "muli": Size.__mul__,
            "floordivsi": self._divide,
            "ceildivsi": algebra.ceil_divide,
        }
        if (
            isinstance(meaning, ScalarOpSpec)
            and meaning.name in rules
            and is_integer(meaning.result_type)
            and get_integer_width(meaning.result_type) == 64
            and prod(len(operand.terms) for operand in operands) <= _MAX_TERMS
            and all(
                len(monomial) <= _MAX_DEGREE
                for operand in operands
                for monomial, _ in operand.terms
            )
        ):
            return rules[meaning.name](*operands)
        return Size.from_value(atom)

    def _divide(self, a: Size, b: Size) -> Size:
        """Returns floor(`a` / `b`) in a canonical form whose divisor is guarded against zero.

        Division by zero fails at run time, so guarded and unguarded divisions are equivalent.
        """
        algebra, zero = self.sizes.algebra, Size.from_value(0)
        if (exact := a.divide_exactly(b)) is not None:
            return exact
        b = algebra.match_zero_guard(b) or b
        return algebra.floor_divide(
            a, algebra.select(algebra.make_equal(b, zero), Size.from_value(1), b)
        )

    def _prove_by_bands(self, gap: Size, lhs: Size) -> bool:
        """Tries to prove `gap >= 0` by searching the band structure of an arena offset.

        An offset is a sum of bands, each a rounded maximum of sizes or of further such sums. The
        search looks for one operand in that tree that covers the negative terms of `gap`. Terms
        that come from `lhs` are not expanded.
        """
        lhs_monomials = {monomial for monomial, factor in lhs.terms if factor < 0}
        pending, seen = [gap], {gap}
        while pending:
            size = pending.pop()
            if self.sizes.compute_interval(size).low_or_inf >= 0:
                return True
            bands = [
                (atom, factor)
                for monomial, factor in size.terms
                if len(monomial) == 1 and factor > 0 and monomial not in lhs_monomials
                for atom in monomial
                if atom.interval.low_or_inf >= 0
                and atom.meaning in (AtomFunction.MAX, AtomFunction.FLOOR_DIVIDE)
            ]
            other_terms = size - Size.from_terms(((atom,), factor) for atom, factor in bands)
            for atom, factor in bands:
                for goal in (
                    other_terms + lower_bound for lower_bound in _compute_lower_bounds(atom, factor)
                ):
                    if not goal.terms:
                        return True
                    if goal not in seen:
                        seen.add(goal)
                        pending.append(goal)
            pending.sort(key=lambda goal: -len(goal.terms))
        return False

    def _prove_non_negative(self, size: Size) -> bool:
        """Tries to prove `size >= 0` by recursively replacing the newest compound atom with its
        bounds.
        """
        bounds = self.sizes.compute_interval(size)
        self._steps_left -= 1
        atom = max((atom for atom in size.iter_atoms() if atom.operands or atom.span), default=None)
        if (
            bounds.low_or_inf >= 0
            or bounds.high_or_inf < 0
            or self._steps_left <= 0
            or atom is None
        ):
            return bounds.low_or_inf >= 0
        # size is a multiple of the GCD, so size >= 0 iff size + GCD - 1 >= 0
        size += gcd(*(factor for _, factor in size.terms)) - 1
        return any(
            all(map(self._prove_non_negative, goals)) for goals in self._eliminate_atom(atom, size)
        )

    def _eliminate_atom(self, atom: Atom, size: Size) -> Iterator[list[Size]]:
        """Yields lists of subgoals without `atom`. If all sizes of one list are non-negative, so is
        `size`.
        """
        if (linear_form := size.split_linear(atom)) is None:
            return
        slope, intercept = linear_form
        slope_range = self.sizes.compute_interval(slope)
        is_increasing = slope_range.low_or_inf >= 0
        if not is_increasing and slope_range.high_or_inf > 0:
            return
        if atom.span:
            yield [slope * self.expand_arithmetic(atom.span[0 if is_increasing else 1]) + intercept]
        elif atom.meaning in (AtomFunction.MIN, AtomFunction.MAX):
            cases = [slope * operand + intercept for operand in _flatten_extremum(atom)]
            is_one_case_enough = (atom.meaning is AtomFunction.MAX) == is_increasing
            yield from ([case] for case in cases) if is_one_case_enough else [cases]
        elif atom.meaning is AtomFunction.SELECT:
            yield [slope * operand + intercept for operand in atom.operands[1:]]
        elif atom.meaning is AtomFunction.FLOOR_DIVIDE and (atom.operands[1].constant or 0) > 0:
            dividend, divisor = atom.operands
            scaled = dividend - divisor + 1 if is_increasing else dividend
            yield [slope * scaled + intercept * divisor]
        if (bound := atom.interval.low if is_increasing else atom.interval.high) is not None:
            yield [slope * bound + intercept]


def _compute_lower_bounds(atom: Atom, factor: int) -> list[Size]:
    """Returns lower bounds on `factor * atom`, for a non-negative `atom`.

    Several bands may be the same atom, so the bounds on a single copy are included.
    """
    if atom.meaning is AtomFunction.MAX:
        bounds, copies = _flatten_extremum(atom), factor
    elif (divisor := atom.operands[1].constant or 0) > 0 and factor >= divisor:
        bounds, copies = [atom.operands[0] - divisor + 1], factor // divisor
    else:
        return []
    return [bound * count for bound in bounds for count in dict.fromkeys((copies, 1))]


def _flatten_extremum(atom: Atom) -> list[Size]:
    """Returns the leaf operands of `atom`, a nest of maxima or a nest of minima."""
    leaves: list[Size] = []
    pending = list(atom.operands)
    for operand in pending:
        inner = operand.atom
        if inner is not None and inner.meaning is atom.meaning:
            pending += inner.operands
        else:
            leaves.append(operand)
    return leaves
