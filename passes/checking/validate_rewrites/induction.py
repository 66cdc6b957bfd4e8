"""Integers that are linear in a symbolic step, so that one execution checks a range of cases."""

from dataclasses import dataclass
from math import inf
from typing import Any, cast


@dataclass
class Horizon:
    """The number of steps, from step 0, for which every comparison so far has the same result."""

    steps: float = inf

    def clamp_steps(self, steps: int) -> None:
        self.steps = min(self.steps, steps)


def make_linear(value: int, slope: int, horizon: Horizon) -> int:
    """Returns the symbolic integer `value + slope * step`. It behaves like an int, but is not
    hashable.
    """
    return cast(int, _Linear(value, slope, horizon)) if slope else value


def get_value_and_slope(integer: Any) -> tuple[int, int]:
    """Returns the value of `integer` at step 0, and its slope, which is 0 for a plain int."""
    return (integer.value, integer.slope) if type(integer) is _Linear else (integer, 0)


@dataclass(slots=True, eq=False)
class _Linear:
    """`value + slope * step`. A comparison gives its result at step 0, and reduces `horizon` to
    where that changes.
    """

    value: int
    slope: int
    horizon: Horizon

    def __add__(self, other: int) -> int:
        value, slope = get_value_and_slope(other)
        return make_linear(self.value + value, self.slope + slope, self.horizon)

    def __sub__(self, other: int) -> int:
        value, slope = get_value_and_slope(other)
        return make_linear(self.value - value, self.slope - slope, self.horizon)

    def __rsub__(self, other: int) -> int:
        return make_linear(other - self.value, -self.slope, self.horizon)

    def __neg__(self) -> int:
        return 0 - self

    def __mul__(self, other: int) -> int:
        factor = int(other)
        return make_linear(self.value * factor, self.slope * factor, self.horizon)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: int) -> int:
        divisor = int(other)
        if divisor < 0:
            return -self // -divisor
        quotient, remainder = divmod(self.value, divisor)
        if self.slope % divisor == 0:
            return make_linear(quotient, self.slope // divisor, self.horizon)
        slack = divisor - 1 - remainder if self.slope > 0 else remainder
        self.horizon.clamp_steps(slack // abs(self.slope) + 1)
        return quotient

    def __rfloordiv__(self, other: int) -> int:
        return other // int(self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __index__(self) -> int:
        self.horizon.clamp_steps(1)
        return self.value

    def _is_greater_by(self, other: int, margin: int) -> bool:
        """Returns whether `self - other >= margin` at step 0, and limits the horizon to where that
        holds unchanged.
        """
        value, slope = get_value_and_slope(other)
        gap, slope = self.value - value - margin, self.slope - slope
        if gap >= 0 > slope:
            self.horizon.clamp_steps(gap // -slope + 1)
        elif gap < 0 < slope:
            self.horizon.clamp_steps(-(gap // slope))
        return gap >= 0

    def __ge__(self, other: int) -> bool:
        return self._is_greater_by(other, 0)

    def __gt__(self, other: int) -> bool:
        return self._is_greater_by(other, 1)

    def __lt__(self, other: int) -> bool:
        return not self._is_greater_by(other, 0)

    def __le__(self, other: int) -> bool:
        return not self._is_greater_by(other, 1)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, int | _Linear) and self >= other and self <= other  # pyright: ignore

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        return repr(self.value)
