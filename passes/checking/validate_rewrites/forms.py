"""Quasi-affine index expressions over an op's loops, with concrete sizes and offsets."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple


class AffineForm(NamedTuple):
    """A constant plus a sum of (term, coefficient) pairs, which are kept in a canonical order."""

    constant: int
    terms: tuple[tuple[Term, int], ...] = ()


class Compound(NamedTuple):
    """The floor quotient, the remainder or the product of two forms."""

    operator: str
    left: AffineForm
    right: AffineForm


type Term = int | Compound
"""A loop index, by position, or a nonlinear subexpression."""

AffineForms = tuple[AffineForm, ...]
ZERO = AffineForm(0)


@cache
def make_identity_forms(loop_count: int) -> AffineForms:
    """Returns one form for each of `loop_count` loops, equal to that loop's index."""
    return tuple(AffineForm(0, ((loop, 1),)) for loop in range(loop_count))


def add(a: AffineForm, b: AffineForm, factor: int = 1) -> AffineForm:
    """Returns `a + b * factor`."""
    constant = a.constant + b.constant * factor
    if not b.terms or not factor:
        return AffineForm(constant, a.terms)
    if not a.terms and factor == 1:
        return AffineForm(constant, b.terms)
    coefficients = dict(a.terms)
    for term, coefficient in b.terms:
        coefficients[term] = coefficients.get(term, 0) + coefficient * int(factor)
    return AffineForm(
        constant,
        tuple(sorted((pair for pair in coefficients.items() if pair[1]), key=_get_sort_key)),
    )


def _get_sort_key(pair: tuple[Term, int]) -> tuple[int, str]:
    return (pair[0], "") if isinstance(pair[0], int) else (-1, repr(pair[0]))


def combine(operator: str, a: AffineForm, b: AffineForm) -> AffineForm:
    """Returns `a` `operator` `b`, simplified. `operator` is add, sub, mul, floordiv or mod."""
    if operator in ("add", "sub"):
        return add(a, b, 1 if operator == "add" else -1)
    if operator == "mul" and not (a.terms and b.terms):
        return add(ZERO, a, b.constant) if a.terms else add(ZERO, b, a.constant)
    if b.terms or b.constant <= 0:
        return _make_compound(operator, a, b)
    divisor = int(b.constant)
    quotient = AffineForm(
        a.constant // divisor, tuple((t, c // divisor) for t, c in a.terms if c % divisor == 0)
    )
    remainder = AffineForm(a.constant % divisor, tuple((t, c) for t, c in a.terms if c % divisor))
    if operator == "mod":
        return _make_compound(operator, remainder, b) if remainder.terms else remainder
    return add(quotient, _make_compound(operator, remainder, b)) if remainder.terms else quotient


def _make_compound(operator: str, a: AffineForm, b: AffineForm) -> AffineForm:
    left, right = (AffineForm(int(operand.constant), operand.terms) for operand in (a, b))
    return AffineForm(0, ((Compound(operator, left, right), 1),))


def substitute(
    form: AffineForm, replacements: Sequence[AffineForm], *, keep_mod: bool = True
) -> AffineForm:
    """Returns `form` with each loop index replaced by its entry in `replacements`.

    Without `keep_mod`, remainders are rewritten in terms of floor division.
    """
    total = AffineForm(form.constant)
    for term, coefficient in form.terms:
        if isinstance(term, int):
            substituted = replacements[term]
        else:
            a, b = (substitute(side, replacements, keep_mod=keep_mod) for side in term[1:])
            if term.operator == "mod" and not keep_mod:
                substituted = add(a, combine("mul", combine("floordiv", a, b), b), -1)
            else:
                substituted = combine(term.operator, a, b)
        total = add(total, substituted, coefficient)
    return total


def shift_loop(form: AffineForm, loop: int, delta: int, loop_count: int) -> AffineForm:
    """Returns `form` with `delta` added to the index of `loop`, one of `loop_count` loops."""
    constant = form.constant
    for term, coefficient in form.terms:
        if not isinstance(term, int):
            replacements = list(make_identity_forms(loop_count))
            replacements[loop] = AffineForm(delta, replacements[loop].terms)
            return substitute(form, replacements)
        if term == loop:
            constant += coefficient * delta
    return AffineForm(constant, form.terms)


def compute_constant_difference(a: AffineForm, b: AffineForm, extents: Sequence[int]) -> int | None:
    """Returns `a - b` if it is constant over loops of `extents`, or else None."""
    if a.terms == b.terms:
        return a.constant - b.constant
    replacements = [
        ZERO if extent == 1 else loop
        for loop, extent in zip(make_identity_forms(len(extents)), extents)
    ]
    gap = substitute(add(a, b, -1), replacements, keep_mod=False)
    return None if gap.terms else gap.constant


def compute_bounds(form: AffineForm, extents: Sequence[int]) -> tuple[int, int]:
    """Returns inclusive bounds on `form` over loops of `extents`. They are exact if `form` is
    linear.
    """
    low = high = form.constant
    for term, coefficient in form.terms:
        if isinstance(term, int):
            first, last = 0, extents[term] - 1
        elif term.operator == "mod":
            first, last = 0, term.right.constant - 1
        else:
            first, last = (end // term.right.constant for end in compute_bounds(term.left, extents))
        if coefficient < 0:
            first, last = last, first
        low, high = low + first * coefficient, high + last * coefficient
    return low, high


def is_linear(form: AffineForm) -> bool:
    return not form.terms or isinstance(form.terms[0][0], int)


def is_affine(form: AffineForm) -> bool:
    """Returns whether `form` divides only by positive constants, as `compute_bounds` requires."""
    return all(
        isinstance(term, int)
        or (not term.right.terms and term.right.constant > 0 and is_affine(term.left))
        for term, _ in form.terms
    )
