"""Sizes as integer polynomials, and the intervals that bound them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf, prod
from typing import Final


@dataclass(frozen=True)
class Interval:
    """The integers from `low` to `high` inclusive. None means unbounded."""

    low: int | None = None
    high: int | None = None

    @staticmethod
    def from_bounds(low: float, high: float) -> Interval:
        return Interval(None if low == -inf else int(low), None if high == inf else int(high))

    @property
    def low_or_inf(self) -> float:
        """`low`, or negative infinity if there is no lower bound."""
        return -inf if self.low is None else self.low

    @property
    def high_or_inf(self) -> float:
        """`high`, or infinity if there is no upper bound."""
        return inf if self.high is None else self.high

    def is_within(self, low: float, high: float = inf) -> bool:
        return low <= self.low_or_inf and self.high_or_inf <= high

    def __add__(self, other: Interval) -> Interval:
        return Interval.from_bounds(
            self.low_or_inf + other.low_or_inf, self.high_or_inf + other.high_or_inf
        )

    def __mul__(self, other: Interval) -> Interval:
        corners = [
            a * b if a and b else 0
            for a in (self.low_or_inf, self.high_or_inf)
            for b in (other.low_or_inf, other.high_or_inf)
        ]
        return Interval.from_bounds(min(corners), max(corners))

    def __or__(self, other: Interval) -> Interval:
        return Interval.from_bounds(
            min(self.low_or_inf, other.low_or_inf), max(self.high_or_inf, other.high_or_inf)
        )

    def __and__(self, other: Interval) -> Interval:
        return Interval.from_bounds(
            max(self.low_or_inf, other.low_or_inf), min(self.high_or_inf, other.high_or_inf)
        )


@dataclass(eq=False)
class Atom:
    """An interned variable of a polynomial.

    `meaning` identifies it: a function of `operands`, or a value of the program. An atom has a
    greater `serial` than the atoms of its operands and of its `span`. `from_arguments` says that it
    depends only on the arguments of its function.
    """

    serial: int
    meaning: Hashable
    operands: tuple[Size, ...] = field(repr=False)
    interval: Interval
    from_arguments: bool
    is_extent: bool
    """Whether it counts elements of actual arrays, so that arithmetic on it stays far below 2**63.
    """
    span: tuple[Size, Size] | None = field(default=None, repr=False)
    """Its first and last value, if it is an induction variable."""

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial


Monomial = tuple[Atom, ...]


def _get_term_sort_key(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.serial for atom in reversed(term[0])]


class Size:
    """A polynomial over atoms, in canonical form. A constant polynomial equals the same `int`."""

    __slots__ = "constant", "terms"

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        monomial, coefficient = terms[-1] if terms else ((), 0)
        self.terms: Final = terms
        self.constant: Final = None if monomial else coefficient

    @staticmethod
    def from_value(value: Size | Atom | int) -> Size:
        if isinstance(value, Size):
            return value
        return Size((((value,), 1),)) if isinstance(value, Atom) else _make_constant(value)

    @staticmethod
    def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
        total: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        return Size(
            tuple(sorted((term for term in total.items() if term[1]), key=_get_term_sort_key))
        )

    @staticmethod
    def from_product(factors: Iterable[Size | int]) -> Size:
        return Size.from_value(prod(factors))

    @property
    def atom(self) -> Atom | None:
        """The atom that this size equals, or None if it is not a single atom."""
        match self.terms:
            case (((atom,), 1),):
                return atom
        return None

    def iter_atoms(self) -> Iterator[Atom]:
        return (atom for monomial, _ in self.terms for atom in monomial)

    def collect_transitive_atoms(self) -> list[Atom]:
        """Returns the atoms of this size and, transitively, of their operands, oldest first."""
        visited = set(self.iter_atoms())
        pending = list(visited)
        while pending:
            inner = {
                atom for size in pending.pop().operands for atom in size.iter_atoms()
            } - visited
            visited |= inner
            pending += inner
        return sorted(visited)

    def substitute_atoms(self, replacement: Callable[[Atom], Size]) -> Size:
        products = (
            prod(map(replacement, monomial), start=Size.from_value(c)) for monomial, c in self.terms
        )
        return Size.from_terms(term for product in products for term in product.terms)

    def split_linear(self, atom: Atom) -> tuple[Size, Size] | None:
        """Returns `(slope, intercept)` such that `self == slope * atom + intercept`.

        Returns None if this size is not linear in `atom`.
        """
        if any(monomial.count(atom) > 1 for monomial, _ in self.terms):
            return None
        slope = Size.from_terms(
            (tuple(other for other in monomial if other is not atom), coefficient)
            for monomial, coefficient in self.terms
            if atom in monomial
        )
        return slope, Size(tuple(term for term in self.terms if atom not in term[0]))

    def divide_exactly(self, divisor: Size | int) -> Size | None:
        """Returns `self / divisor`, or None if the polynomial division leaves a remainder."""
        divisor = Size.from_value(divisor)
        if not divisor.terms:
            return None
        quotient, remainder = Size.from_value(0), self
        while remainder.terms:
            step = _divide_terms(remainder.terms[-1], divisor.terms[-1])
            if step is None:
                return None
            quotient, remainder = quotient + step, remainder - step * divisor
        return quotient

    def __add__(self, other: Size | int) -> Size:
        other = Size.from_value(other)
        if self.constant is not None and other.constant is not None:
            return _make_constant(self.constant + other.constant)
        return Size.from_terms(self.terms + other.terms)

    def __mul__(self, other: Size | int) -> Size:
        other = Size.from_value(other)
        if self.constant is not None and other.constant is not None:
            return _make_constant(self.constant * other.constant)
        return Size.from_terms(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in other.terms
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        if self.constant is not None:
            return _make_constant(-self.constant)
        return Size(tuple((monomial, -coefficient) for monomial, coefficient in self.terms))

    def __sub__(self, other: Size | int) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __eq__(self, other: object) -> bool:
        return (
            self.terms == other.terms
            if isinstance(other, Size)
            else (isinstance(other, int) and self.constant == other)
        )

    def __hash__(self) -> int:
        constant = self.constant
        return hash(self.terms if constant is None else constant)

    def __repr__(self) -> str:
        def format_term(monomial: Monomial, coefficient: int) -> str:
            factors = [f"s{atom.serial}" for atom in monomial]
            return "*".join(
                factors if factors and coefficient == 1 else [str(coefficient), *factors]
            )

        return " + ".join(format_term(*term) for term in reversed(self.terms)) or "0"


@lru_cache(maxsize=4096)
def _make_constant(value: int) -> Size:
    """Returns the constant size `value`. The cache lets most shapes compare by identity."""
    return Size((((), int(value)),) if value else ())


def _divide_terms(term: tuple[Monomial, int], divisor: tuple[Monomial, int]) -> Size | None:
    atoms = list(term[0])
    for atom in divisor[0]:
        if atom not in atoms:
            return None
        atoms.remove(atom)
    quotient, remainder = divmod(term[1], divisor[1])
    return None if remainder else Size(((tuple(atoms), quotient),))
