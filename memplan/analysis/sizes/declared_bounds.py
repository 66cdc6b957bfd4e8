"""Parses and validates the bounds that a function's argument attributes declare."""

from xdsl.dialects import func
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, IntegerType, ShapedType
from xdsl.ir import Attribute, BlockArgument

from memplan.analysis.sizes.integers import get_type_range, is_integer
from memplan.analysis.sizes.polynomial import Interval
from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.memory import MAX_SHAPE, MIN_SHAPE, RANGE

_INT64_MAX = (1 << 63) - 1


class _InvalidBoundError(Exception):
    """A bound attribute is invalid. The caller adds the argument's name and location."""

    pass


def parse_declared_bounds(function: func.FuncOp, argument: BlockArgument) -> list[Interval]:
    """Returns one interval per dimension of a shaped `argument`, or one for any other argument."""
    attributes = function.arg_attrs.data[argument.index].data if function.arg_attrs else {}
    try:
        declared = {
            name: _parse_integer_array(name, attributes[name])
            for name in (MIN_SHAPE, MAX_SHAPE, RANGE)
            if name in attributes
        }
        if isinstance(argument.type, ShapedType):
            return _parse_shape_bounds(argument.type.get_shape(), declared)
        return [_parse_value_bounds(argument.type, declared)]
    except _InvalidBoundError as error:
        subject = f"argument {argument.index} ({format_value_name(argument)}: {argument.type})"
        raise create_error_at(
            function, f"{subject} of @{function.sym_name.data}: {error}"
        ) from None


def _parse_integer_array(name: str, attribute: Attribute) -> tuple[int, ...]:
    if not (isinstance(attribute, DenseArrayBase) and isinstance(attribute.elt_type, IntegerType)):
        raise _InvalidBoundError(f"expected {name} = array<i64: ...>, got {attribute}")
    return tuple(map(int, attribute.iter_values()))


def _parse_shape_bounds(
    shape: tuple[int, ...], declared: dict[str, tuple[int, ...]]
) -> list[Interval]:
    if RANGE in declared:
        raise _InvalidBoundError(f"{RANGE} is for integers; a shape takes {MAX_SHAPE}")
    for name, sizes in declared.items():
        if len(sizes) != len(shape):
            raise _InvalidBoundError(f"expected {len(shape)} numbers in {name}, got {len(sizes)}")
        if any(size < 0 for size in sizes):
            raise _InvalidBoundError(f"expected no negative size in {name}, got {list(sizes)}")
    lows = declared.get(MIN_SHAPE, (0,) * len(shape))
    highs = declared.get(MAX_SHAPE, (_INT64_MAX,) * len(shape))
    for axis, (size, low, high) in enumerate(zip(shape, lows, highs)):
        if low > high:
            raise _InvalidBoundError(
                f"in dimension {axis}, {MIN_SHAPE} {low} is above {MAX_SHAPE} {high}"
            )
        if size != DYNAMIC_INDEX and not low <= size <= high:
            violated_bound = f"{MIN_SHAPE} {low}" if size < low else f"{MAX_SHAPE} {high}"
            raise _InvalidBoundError(
                f"dimension {axis} is {size}, which contradicts {violated_bound}"
            )
    return [
        _make_interval(low, high) if size == DYNAMIC_INDEX else Interval(size, size)
        for size, low, high in zip(shape, lows, highs)
    ]


def _parse_value_bounds(type: Attribute, declared: dict[str, tuple[int, ...]]) -> Interval:
    for name in declared:
        if name != RANGE or not is_integer(type):
            expected = "an integer" if name == RANGE else "a ranked tensor or memref"
            raise _InvalidBoundError(f"{name} belongs on {expected}")
    if RANGE not in declared:
        return get_type_range(type)
    if len(declared[RANGE]) != 2:
        raise _InvalidBoundError(
            f"expected {RANGE} = array<i64: LOW, HIGH>, got {list(declared[RANGE])}"
        )
    low, high = declared[RANGE]
    if low > high:
        raise _InvalidBoundError(f"the low end of {RANGE}, {low}, is above its high end, {high}")
    bounds = _make_interval(low, high) & get_type_range(type)
    if bounds.low_or_inf > bounds.high_or_inf:
        raise _InvalidBoundError(f"no {type} lies in {RANGE} [{low}, {high}]")
    return bounds


def _make_interval(low: int, high: int) -> Interval:
    """Returns the interval from `low` to `high`. The limits of int64 mean unbounded."""
    return Interval(None if low <= -_INT64_MAX else low, None if high >= _INT64_MAX else high)
