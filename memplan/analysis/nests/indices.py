"""Affine indices in a normal form, so that equal indices compare equal."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpKind,
    AffineExpr,
)

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.affine_exprs import fold_affine


class Division(NamedTuple):
    """The floor quotient of `dividend` by a positive `divisor`, or the remainder if `remainder`."""

    dividend: Index
    divisor: int
    remainder: bool


type Term = int | Division
"""A loop variable, identified by the loop's index in the nest, or a division."""


class Index(NamedTuple):
    """An affine index: a weighted sum of `terms` and loop-invariant `symbols`, plus `constant`.

    It is a tuple so that it hashes and compares quickly.
    """

    terms: tuple[tuple[Term, int], ...] = ()
    constant: int = 0
    symbols: tuple[tuple[SSAValue, int], ...] = ()

    @staticmethod
    @cache
    def from_loop(loop: int) -> Index:
        return Index(((loop, 1),))

    @staticmethod
    def from_offset(offset: int | SSAValue) -> Index:
        return Index((), offset) if isinstance(offset, int) else Index(symbols=((offset, 1),))

    @staticmethod
    def from_affine(
        expr: AffineExpr, dims: Sequence[Index], symbols: Sequence[Index] = ()
    ) -> Index | None:
        """Converts `expr` to an index. Returns None if it scales or divides by a non-constant."""
        return fold_affine(expr, dims, symbols, Index.from_offset, _combine)

    def to_affine(self) -> AffineExpr:
        assert not self.symbols
        total = AffineExpr.constant(0)
        for term, coefficient in self.terms:
            if isinstance(term, int):
                term_expr = AffineExpr.dimension(term)
            else:
                dividend = term.dividend.to_affine()
                term_expr = dividend % term.divisor if term.remainder else dividend // term.divisor
            total = total + term_expr * coefficient
        return total + self.constant

    def __add__(self, other: Index | int) -> Index:  # pyright: ignore[reportIncompatibleMethodOverride]
        if isinstance(other, int):
            return Index(self.terms, self.constant + other, self.symbols) if other else self
        if not other.varies:
            return self + other.constant
        if not self.varies:
            return other + self.constant
        terms = sorted(_sum_coefficients(self.terms + other.terms), key=_get_term_sort_key)
        symbols = _sum_coefficients(self.symbols + other.symbols)
        return Index(tuple(terms), self.constant + other.constant, symbols)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:  # pyright: ignore[reportIncompatibleMethodOverride]
        if factor in (0, 1):
            return self if factor else Index()
        terms = tuple((term, coefficient * factor) for term, coefficient in self.terms)
        symbols = tuple((symbol, coefficient * factor) for symbol, coefficient in self.symbols)
        return Index(terms, self.constant * factor, symbols)

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        quotient, remainder = self.split_multiple(divisor)
        return (
            quotient + Index(((Division(remainder, divisor, False), 1),))
            if remainder.varies
            else quotient
        )

    def __mod__(self, divisor: int) -> Index:
        _, remainder = self.split_multiple(divisor)
        return Index(((Division(remainder, divisor, True), 1),)) if remainder.varies else remainder

    def split_multiple(self, divisor: int) -> tuple[Index, Index]:
        """Returns `quotient` and `remainder` such that `self == quotient * divisor + remainder`."""
        terms = tuple((term, c // divisor) for term, c in self.terms if c % divisor == 0)
        symbols = tuple((symbol, c // divisor) for symbol, c in self.symbols if c % divisor == 0)
        quotient = Index(terms, self.constant // divisor, symbols)
        return quotient, self - quotient * divisor

    @property
    def varies(self) -> bool:
        return bool(self.terms or self.symbols)

    @property
    def loop(self) -> int | None:
        """The loop `i` if this index is `i + offset`, and otherwise None."""
        term, coefficient = self.terms[0] if len(self.terms) == 1 else (0, 0)
        return term if coefficient == 1 and isinstance(term, int) else None

    @property
    def strided_loop(self) -> int | None:
        """The loop `i` if this index is `i * stride + offset` with a positive stride, otherwise
        None.
        """
        match self.terms:
            case ((int(loop), stride),) if stride > 0:
                return loop
        return None

    @property
    def offset(self) -> Index:
        return Index((), self.constant, self.symbols)

    @property
    def divisions(self) -> list[Division]:
        return [term for term, _ in self.terms if isinstance(term, Division)]

    @property
    def has_nonnegative_terms(self) -> bool:
        """Whether all coefficients of terms are positive, recursively, and no dividend has a
        symbol.
        """
        return all(coefficient > 0 for _, coefficient in self.terms) and all(
            division.dividend.has_nonnegative_terms and not division.dividend.symbols
            for division in self.divisions
        )

    @property
    def has_symbols(self) -> bool:
        return bool(self.symbols) or any(
            division.dividend.has_symbols for division in self.divisions
        )

    @property
    def fits_operand(self) -> bool:
        """Whether a linalg operand can express this index. Symbols must become a slice's offset."""
        return not self.has_symbols or self.has_nonnegative_terms

    @property
    def loops(self) -> frozenset[int]:
        return _collect_term_loops(self.terms)

    def get_coefficient(self, loop: int) -> int:
        """Returns the coefficient of `loop`, ignoring its occurrences inside divisions."""
        return next((coefficient for term, coefficient in self.terms if term == loop), 0)

    def has_division_of(self, loop: int) -> bool:
        """Returns whether `loop` occurs in the dividend of a division."""
        return any(loop in division.dividend.loops for division in self.divisions)

    def substitute(self, loops: Sequence[Index] | Mapping[int, Index]) -> Index:
        """Returns this index with each loop variable `i` replaced by `loops[i]`."""
        if not self.terms:
            return self
        if (loop := self.loop) is not None and not self.constant and not self.symbols:
            return loops[loop]
        total = self.offset
        for term, coefficient in self.terms:
            if isinstance(term, int):
                replacement = loops[term]
            else:
                dividend = term.dividend.substitute(loops)
                replacement = (
                    dividend % term.divisor if term.remainder else dividend // term.divisor
                )
            total = total + replacement * coefficient
        return total

    def simplify_divisions(self, extents: Sequence[Size]) -> Index:
        """Removes the divisions whose dividends are always below their divisors, given loop
        `extents`.
        """
        total = self.offset
        for term, coefficient in self.terms:
            if isinstance(term, int):
                total += Index.from_loop(term) * coefficient
                continue
            quotient, remainder = term.dividend.simplify_divisions(extents).split_multiple(
                term.divisor
            )
            bounds = None if remainder.symbols else remainder.compute_bounds(extents)
            low, high = (bound.constant for bound in bounds) if bounds else (None, None)
            if low is not None and high is not None and 0 <= low <= high < term.divisor:
                total += (remainder if term.remainder else quotient) * coefficient
            else:
                total += (
                    remainder % term.divisor
                    if term.remainder
                    else quotient + remainder // term.divisor
                ) * coefficient
        return total

    def compute_bounds(self, extents: Sequence[Size]) -> tuple[Size, Size] | None:
        """Returns inclusive bounds on this index, or None if they are unknown.

        Ignores `symbols`, and assumes that all `extents` are positive.
        """
        low = high = Size.from_value(self.constant)
        for term, coefficient in self.terms:
            bounds = _compute_term_bounds(term, extents)
            if bounds is None:
                return None
            term_low, term_high = bounds if coefficient > 0 else bounds[::-1]
            low, high = low + term_low * coefficient, high + term_high * coefficient
        return low, high


@cache
def make_identity_indices(loop_count: int) -> tuple[Index, ...]:
    return tuple(Index.from_loop(loop) for loop in range(loop_count))


def collect_index_loops(indices: Iterable[Index]) -> frozenset[int]:
    return frozenset().union(*[_collect_term_loops(index.terms) for index in indices])


@lru_cache(maxsize=4096)
def _collect_term_loops(terms: tuple[tuple[Term, int], ...]) -> frozenset[int]:
    loop_sets = ([term] if isinstance(term, int) else term.dividend.loops for term, _ in terms)
    return frozenset().union(*loop_sets)


def fold_index_arithmetic(op_name: str, left: Index, right: Index) -> Index | None:
    """Applies the arith op `op_name` to `left` and `right`. Returns None unless the result is
    affine.
    """
    if op_name in ("arith.addi", "arith.subi"):
        return left + right if op_name == "arith.addi" else left - right
    return _combine(AffineBinaryOpKind.Mul, left, right) if op_name == "arith.muli" else None


def _compute_term_bounds(term: Term, extents: Sequence[Size]) -> tuple[Size, Size] | None:
    if isinstance(term, int):
        return Size.from_value(0), extents[term] - 1
    if term.remainder:
        return Size.from_value(0), Size.from_value(term.divisor - 1)
    bounds = None if term.dividend.symbols else term.dividend.compute_bounds(extents)
    if bounds is None or bounds[0].constant is None or bounds[1].constant is None:
        return None
    return Size.from_value(bounds[0].constant // term.divisor), Size.from_value(
        bounds[1].constant // term.divisor
    )


def _sum_coefficients[Key](pairs: Iterable[tuple[Key, int]]) -> tuple[tuple[Key, int], ...]:
    """Sums the coefficients of equal keys in `pairs`, and drops the keys whose sum is zero."""
    totals: dict[Key, int] = {}
    for key, coefficient in pairs:
        totals[key] = totals.get(key, 0) + coefficient
    return tuple(pair for pair in totals.items() if pair[1])


def _get_term_sort_key(pair: tuple[Term, int]) -> tuple[int, ...]:
    term = pair[0]
    if isinstance(term, int):
        return 0, term
    return 1, term.remainder, term.divisor, *sorted(term.dividend.loops)


def _combine(kind: AffineBinaryOpKind, left: Index | None, right: Index | None) -> Index | None:
    """Applies the operator `kind`. Returns None if an operand or the result is not affine."""
    if left is None or right is None:
        return None
    if kind is AffineBinaryOpKind.Add:
        return left + right
    if kind is AffineBinaryOpKind.Mul and not left.varies:
        return right * left.constant
    if right.varies:
        return None
    if kind is AffineBinaryOpKind.Mul:
        return left * right.constant
    if right.constant <= 0:
        return None
    if kind is AffineBinaryOpKind.Mod:
        return left % right.constant
    rounding = right.constant - 1 if kind is AffineBinaryOpKind.CeilDiv else 0
    return (left + rounding) // right.constant
