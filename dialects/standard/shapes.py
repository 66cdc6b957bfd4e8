"""Checks of types, slices and reshapes that tensor and memref ops share."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import DYNAMIC_INDEX, ShapedType
from xdsl.dialects.utils import verify_dynamic_index_list
from xdsl.dialects.utils.reshape_ops_utils import verify_reshape_like_types
from xdsl.ir import Attribute
from xdsl.utils.exceptions import VerifyException


def expect_types(
    description: str, actual: Sequence[Attribute], expected: Sequence[Attribute]
) -> None:
    if tuple(actual) != tuple(expected):
        expected_text, actual_text = (", ".join(map(str, types)) for types in (expected, actual))
        raise VerifyException(
            f"expected {description} of types ({expected_text}), but got ({actual_text})"
        )


def expect_count(description: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise VerifyException(f"expected {expected} {description}, but got {actual}")


def may_be_equal(first: int, second: int) -> bool:
    """Returns whether two dimension sizes are equal or either is dynamic."""
    return first == second or DYNAMIC_INDEX in (first, second)


def are_shapes_compatible(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(map(may_be_equal, first, second))


def expect_same_element_type(first: Any, second: Any) -> None:
    if first.element_type != second.element_type:
        raise VerifyException(f"{first} and {second} have different element types")


def expect_compatible(first: Any, second: Any) -> None:
    """Checks that the types `first` and `second`, ranked or not, can describe the same array."""
    expect_same_element_type(first, second)
    are_ranked = isinstance(first, ShapedType) and isinstance(second, ShapedType)
    if are_ranked and not are_shapes_compatible(first.get_shape(), second.get_shape()):
        raise VerifyException(f"{first} and {second} have different shapes")


def verify_slice(op: Any, source_type: Any, slice_type: Any) -> None:
    """Checks that the offsets, sizes and strides of `op` select a `slice_type`, possibly
    rank-reduced, from a `source_type`.
    """
    expect_same_element_type(source_type, slice_type)
    static_lists: list[tuple[int, ...]] = []
    for name in "offsets", "sizes", "strides":
        static_lists.append(static := getattr(op, f"static_{name}").get_values())
        expect_count(name, len(static), source_type.get_num_dims())
        verify_dynamic_index_list(static, getattr(op, name), DYNAMIC_INDEX, f" in the {name}")
    for axis, axis_values in enumerate(zip(source_type.get_shape(), *static_lists)):
        _verify_range(axis, *axis_values)
    remaining = list(slice_type.get_shape())
    for size in static_lists[1]:
        if remaining and remaining[0] == size:
            remaining.pop(0)
        elif size != 1:
            remaining.append(size)
            break
    if remaining:
        sizes = "x".join("?" if size == DYNAMIC_INDEX else str(size) for size in static_lists[1])
        raise VerifyException(f"a slice of sizes {sizes} cannot have the type {slice_type}")


def _verify_range(axis: int, extent: int, offset: int, size: int, stride: int) -> None:
    """Checks that a slice stays within the `extent` of dimension `axis`, as far as the values are
    static.
    """
    if any(value < 0 and value != DYNAMIC_INDEX for value in (offset, size)):
        raise VerifyException(f"the slice has a negative offset or size in dimension {axis}")
    if DYNAMIC_INDEX in (extent, offset, size, stride) or size == 0:
        return
    for index in offset, offset + (size - 1) * stride:
        if not 0 <= index < extent:
            raise VerifyException(
                f"the slice is out of bounds: it reaches index {index} "
                f"of dimension {axis}, which has size {extent}"
            )


def verify_reassociation(op: Any, collapsed: Any, expanded: Any) -> None:
    """Checks that the reassociation of `op` groups the dimensions of the type `expanded` into those
    of `collapsed`.
    """
    expect_same_element_type(collapsed, expanded)
    axes = [axis.value.data for group in op.reassociation for axis in group]
    if not collapsed.get_shape() and not axes:
        if any(size != 1 for size in expanded.get_shape()):
            raise VerifyException(f"{expanded} does not have exactly one element")
    elif axes != list(range(len(axes))) or not all(map(len, op.reassociation)):
        raise VerifyException("the groups must list every dimension once, in order")
    else:
        verify_reshape_like_types(collapsed, expanded, op.reassociation)


def verify_expansion(op: Any) -> None:
    """Checks the reassociation and the output shape of the `expand_shape` op `op`."""
    verify_reassociation(op, op.src.type, op.result.type)
    sizes = op.static_output_shape.get_values()
    verify_dynamic_index_list(sizes, op.operands[1:], DYNAMIC_INDEX, " in the output shape")
    if not are_shapes_compatible(sizes, op.result.type.get_shape()):
        raise VerifyException(f"the output shape disagrees with {op.result.type}")


def verify_reshape(source: Attribute, shape: Any, result: Attribute) -> None:
    """Checks the types of a `reshape` op's `source`, `shape` operand and `result`."""
    expect_same_element_type(source, result)
    if not isinstance(result, ShapedType):
        return
    if shape.get_shape() != (result.get_num_dims(),):
        raise VerifyException(f"{shape} cannot hold the shape of {result}")
    if not isinstance(source, ShapedType):
        return
    is_static = DYNAMIC_INDEX not in (*source.get_shape(), *result.get_shape())
    if is_static and source.element_count() != result.element_count():
        raise VerifyException(f"{source} and {result} have different numbers of elements")
