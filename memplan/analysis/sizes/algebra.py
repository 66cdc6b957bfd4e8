"""Division, minimum, maximum, comparison and bounds of sizes, over unbounded integers."""

from collections.abc import Hashable
from enum import Enum, auto
from math import gcd, inf, prod

from memplan.analysis.sizes.polynomial import Atom, Interval, Size

_CASE_DEPTH = 4
"""The maximum number of atoms to case-split when bounding a size. Each may double the work."""


class AtomFunction(Enum):
    """The integer functions that an atom can denote. A comparison yields 1 or 0."""

    MIN = auto()
    MAX = auto()
    FLOOR_DIVIDE = auto()
    LESS = auto()
    EQUAL = auto()
    SELECT = auto()


class Algebra:
    """Builds simplified sizes. Creates an interned atom only if the result is not a polynomial."""

    def __init__(self) -> None:
        self.merges_divisions = False
        """Whether to fold nested floor divisions into one, as exporters do for consecutive strides.
        Importers set it; proofs about rounded sizes need the divisions separate.
        """
        self._atoms: dict[Hashable, Atom] = {}
        self._substitutions: dict[Atom, Size] = {}
        self._intervals: dict[tuple[Size, int], Interval] = {}

    def make_atom(
        self,
        meaning: Hashable,
        operands: tuple[Size, ...] = (),
        interval: Interval = Interval(),  # noqa: B008 - it is immutable
        *,
        from_arguments: bool = True,
        is_extent: bool = True,
        span: tuple[Size, Size] | None = None,
    ) -> Size:
        """Returns the interned atom as a size, or a constant if `interval` has one value.

        `from_arguments` and `is_extent` apply only if they also hold for all `operands`.
        """
        if interval.low is not None and interval.low == interval.high:
            return Size.from_value(interval.low)
        key = (meaning, operands) if operands else (meaning, interval, span)
        if key not in self._atoms:
            operand_atoms = [atom for size in operands for atom in size.iter_atoms()]
            self._atoms[key] = Atom(
                len(self._atoms),
                meaning,
                operands,
                interval,
                from_arguments and all(atom.from_arguments for atom in operand_atoms),
                is_extent and all(atom.is_extent for atom in operand_atoms),
                span,
            )
        return self._resolve_atom(self._atoms[key])

    def _resolve_atom(self, atom: Atom) -> Size:
        return self._substitutions[atom] if atom in self._substitutions else Size.from_value(atom)

    def apply(self, function: AtomFunction, *operands: Size) -> Size:
        return {
            AtomFunction.MIN: self.make_min,
            AtomFunction.MAX: self.make_max,
            AtomFunction.FLOOR_DIVIDE: self.floor_divide,
            AtomFunction.LESS: self.make_less,
            AtomFunction.EQUAL: self.make_equal,
            AtomFunction.SELECT: self.select,
        }[function](*operands)

    def make_min(self, a: Size, b: Size) -> Size:
        if (pair := self._try_order(a, b)) is not None:
            return pair[0]
        x, y = self.compute_interval(a), self.compute_interval(b)
        bounds = Interval.from_bounds(
            min(x.low_or_inf, y.low_or_inf), min(x.high_or_inf, y.high_or_inf)
        )
        return self.make_atom(AtomFunction.MIN, _sort_operands(a, b), bounds)

    def make_max(self, a: Size, b: Size) -> Size:
        if (pair := self._try_order(a, b)) is not None:
            return pair[1]
        x, y = self.compute_interval(a), self.compute_interval(b)
        bounds = Interval.from_bounds(
            max(x.low_or_inf, y.low_or_inf), max(x.high_or_inf, y.high_or_inf)
        )
        return self.make_atom(AtomFunction.MAX, _sort_operands(a, b), bounds)

    def _try_order(self, a: Size, b: Size) -> tuple[Size, Size] | None:
        """Returns `a` and `b` in ascending order, or None if their order cannot be proved."""
        difference = self.compute_interval(b - a)
        return (
            (a, b)
            if difference.low_or_inf >= 0
            else (b, a)
            if difference.high_or_inf <= 0
            else None
        )

    def make_less(self, a: Size, b: Size) -> Size:
        difference = self.compute_interval(b - a)
        return self.make_atom(
            AtomFunction.LESS,
            (a, b),
            Interval(int(difference.low_or_inf > 0), int(difference.high_or_inf > 0)),
        )

    def make_equal(self, a: Size, b: Size) -> Size:
        difference = self.compute_interval(b - a)
        bounds = Interval(
            int(difference.is_within(0, 0)),
            int(difference.low_or_inf <= 0 <= difference.high_or_inf),
        )
        if (
            bounds.low != bounds.high
            and b.constant is not None
            and self.compute_interval(a).is_within(0, 1)
        ):
            return a if b == 1 else 1 - a
        return self.make_atom(AtomFunction.EQUAL, _sort_operands(a, b), bounds)

    def select(self, condition: Size, a: Size, b: Size) -> Size:
        if condition == 1 or a == b:
            return a
        if condition == 0:
            return b
        if (1 - condition).atom:
            condition, a, b = 1 - condition, b, a
        if (a, b) in ((1, 0), (0, 1)):
            return b + condition * (a - b)
        if comparison := condition.atom:
            difference = (
                comparison.operands[0] - comparison.operands[-1]
                if comparison.operands
                else Size.from_value(0)
            )
            if comparison.meaning is AtomFunction.EQUAL and _are_equal_at_zero(a, b, difference):
                return b
            # `x < y` means `x - y <= -1`, so the arms may also differ by `difference + 1`.
            if comparison.meaning is AtomFunction.LESS and a - b in (difference, difference + 1):
                return self.make_min(a, b)
            if comparison.meaning is AtomFunction.LESS and b - a in (difference, difference + 1):
                return self.make_max(a, b)
        return self.make_atom(
            AtomFunction.SELECT,
            (condition, a, b),
            self.compute_interval(a) | self.compute_interval(b),
        )

    def match_zero_guard(self, size: Size) -> Size | None:
        """Returns `x` if `size` is `x == 0 ? 1 : x` (a guarded divisor), and otherwise None."""
        if (guard := size.atom) and guard.meaning is AtomFunction.SELECT:
            condition, if_true, if_false = guard.operands
            return (
                if_false
                if if_true == 1 and condition == self.make_equal(if_false, Size.from_value(0))
                else None
            )
        return None

    def floor_divide(self, a: Size, b: Size) -> Size:
        """Returns `a // b`. The value is unspecified if `b` is zero."""
        if (exact := a.divide_exactly(b)) is not None:
            return exact
        if (divisor := b.constant) is not None and divisor != 0:
            return (
                self._divide_by_constant(a, divisor)
                if divisor > 0
                else self._divide_by_constant(-a, -divisor)
            )
        x, y = self.compute_interval(a), self.compute_interval(b)
        bounds = Interval()
        if x.low_or_inf >= 0 and y.low_or_inf >= 0:
            bounds = Interval(0, None if x.high is None else x.high // max(1, y.low or 0))
        return self.make_atom(AtomFunction.FLOOR_DIVIDE, (a, b), bounds)

    def _divide_by_constant(self, a: Size, divisor: int) -> Size:
        quotient = Size.from_terms(
            (m, c // divisor) for m, c in a.terms if not m or c % divisor == 0
        )
        remainder = a - quotient * divisor
        common = gcd(divisor, *(c for monomial, c in remainder.terms if monomial))
        remainder, divisor = (
            Size.from_terms((m, c // common) for m, c in remainder.terms),
            divisor // common,
        )
        if divisor == 1:
            return quotient + remainder
        offset = next((c for monomial, c in remainder.terms if not monomial), 0)
        inner = (remainder - offset).atom if self.merges_divisions else None
        if inner and inner.meaning is AtomFunction.FLOOR_DIVIDE:
            dividend, inner_divisor = inner.operands
            if (inner_divisor.constant or 0) > 0:
                return quotient + self.floor_divide(
                    dividend + inner_divisor * offset, inner_divisor * divisor
                )
        x = self.compute_interval(remainder)
        bounds = Interval(
            *(None if bound is None else bound // divisor for bound in (x.low, x.high))
        )
        return quotient + self.make_atom(
            AtomFunction.FLOOR_DIVIDE, (remainder, Size.from_value(divisor)), bounds
        )

    def ceil_divide(self, a: Size, b: Size) -> Size:
        if (exact := a.divide_exactly(b)) is not None:
            return exact
        if self.compute_interval(b).low_or_inf >= 0:
            return self.floor_divide(a + b - 1, b)
        return -self.floor_divide(-a, b)

    def make_modulo(self, a: Size, b: Size) -> Size:
        return a - b * self.floor_divide(a, b)

    def compute_interval(self, size: Size, depth: int = _CASE_DEPTH) -> Interval:
        """Returns bounds on `size`, case-splitting on at most `depth` atoms to tighten them."""
        if (constant := size.constant) is not None:
            return Interval(constant, constant)
        if atom := size.atom:
            return atom.interval
        if (size, depth) not in self._intervals:
            terms = (
                prod((atom.interval for atom in monomial), start=Interval(c, c))
                for monomial, c in size.terms
            )
            bounds = sum(terms, Interval(0, 0))
            if depth and len(list(size.iter_atoms())) > 1:
                bounds &= self._compute_interval_by_cases(size, depth - 1)
            self._intervals[size, depth] = bounds
        return self._intervals[size, depth]

    def _compute_interval_by_cases(self, size: Size, depth: int) -> Interval:
        """Bounds `size` by case-splitting on its newest compound atom.

        Unlike interval arithmetic, this accounts for that atom's correlation with the other terms.
        """
        atom = max((atom for atom in size.iter_atoms() if atom.operands or atom.span), default=None)
        if atom is None or (linear_form := size.split_linear(atom)) is None:
            return Interval()
        slope, intercept = linear_form
        if atom.meaning is AtomFunction.FLOOR_DIVIDE:
            return self._compute_division_interval(atom, slope, intercept, depth)
        is_min_or_max = atom.meaning in (AtomFunction.MIN, AtomFunction.MAX)
        if not (is_min_or_max or atom.span or atom.meaning is AtomFunction.SELECT):
            return Interval()
        x, y = (
            self.compute_interval(slope * case + intercept, depth)
            for case in atom.span or atom.operands[-2:]
        )
        sign = self.compute_interval(slope, depth)
        is_increasing = sign.low_or_inf >= 0
        if not is_increasing and sign.high_or_inf > 0:
            return x | y
        if atom.span:
            return Interval(x.low, y.high) if is_increasing else Interval(y.low, x.high)
        if not is_min_or_max:
            return x | y
        pick = min if (atom.meaning is AtomFunction.MIN) == is_increasing else max
        return Interval.from_bounds(
            pick(x.low_or_inf, y.low_or_inf), pick(x.high_or_inf, y.high_or_inf)
        )

    def _compute_division_interval(
        self, atom: Atom, slope: Size, intercept: Size, depth: int
    ) -> Interval:
        """Returns bounds on `slope * atom + intercept`, where `atom` is a floor division."""
        dividend, divisor = atom.operands
        if divisor.constant is None or divisor.constant <= 0:
            bounds = self.compute_interval(divisor, depth)
            is_remainder = slope == -divisor and intercept == dividend and bounds.low_or_inf >= 0
            return (
                Interval.from_bounds(0, max(0, bounds.high_or_inf - 1))
                if is_remainder
                else Interval()
            )
        scale = divisor.constant
        scaled = self.compute_interval(slope * dividend + intercept * scale, depth)
        scaled += self.compute_interval(slope, depth) * Interval(1 - scale, 0)
        return Interval(
            None if scaled.low is None else -(-scaled.low // scale),
            None if scaled.high is None else scaled.high // scale,
        )

    def assume(self, condition: Size) -> bool:
        """Records the facts that follow from `condition` being true. Returns whether it recorded
        any.

        Upper bounds are not recorded: a model that asserts a length below 512 would otherwise get
        the arena for that length at every length.
        """
        is_positive = condition.atom is not None
        comparison = condition.atom or (1 - condition).atom
        if comparison is None or comparison.meaning not in (AtomFunction.EQUAL, AtomFunction.LESS):
            return False
        difference = comparison.operands[1] - comparison.operands[0]
        self._intervals.clear()
        if comparison.meaning is AtomFunction.LESS:
            return self._assume_nonnegative(difference - 1 if is_positive else -difference)
        if is_positive:
            return self._assume_zero(difference)
        bounds = self.compute_interval(difference)
        nonnegative = difference if bounds.low == 0 else -difference if bounds.high == 0 else None
        return nonnegative is not None and self._assume_nonnegative(nonnegative - 1)

    def _assume_nonnegative(self, size: Size) -> bool:
        match size.terms:
            case (((), offset), ((atom,), slope)) if slope > 0:
                atom.interval &= Interval.from_bounds(-(offset // slope), inf)
                return True
        return False

    def _assume_zero(self, size: Size) -> bool:
        atom = max(size.iter_atoms())
        slope, intercept = size.split_linear(atom) or (Size.from_value(0), size)
        value = (-intercept).divide_exactly(slope) if slope.constant else None
        if value is None:
            return False
        if value.atom and not atom.operands:
            value.atom.interval &= atom.interval
        self._substitutions[atom] = value
        self._substitutions = {
            a: s.substitute_atoms(self._resolve_atom) for a, s in self._substitutions.items()
        }
        return True


def _are_equal_at_zero(a: Size, b: Size, difference: Size) -> bool:
    """Returns whether `a == b` whenever `difference` is zero.

    If `b` is an induction variable, both its first and its last value must equal `a`.
    """
    endpoints = b.atom.span if b.atom and b.atom.span else (b,)
    return all((a - endpoint).divide_exactly(difference) is not None for endpoint in endpoints)


def _sort_operands(a: Size, b: Size) -> tuple[Size, Size]:
    """Returns the operands of a commutative function in canonical order, with a constant last."""
    in_order = b.constant is not None or (a.constant is None and a.terms < b.terms)
    return (a, b) if in_order else (b, a)
