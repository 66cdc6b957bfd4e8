"""Names and accessors of the IR attributes that control planning or record its results."""

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, StringAttr
from xdsl.ir import Operation

from memplan.dialects.locations import create_error_at

ALLOCATOR = "memory.allocator"
"""On an allocation, while a pass runs: the index of the third-party op that it replaces."""
BASE = "memory.base"
"""On an arena: its address."""
DEVICE = "memory.device"
"""On an allocation: the index of its device."""
DIFFERENT_BANKS = "memory.different_banks"
"""On an allocation: group names. It shares no bank with another allocation in those groups."""
SAME_BANK = "memory.same_bank"
"""On an allocation: a group name. All allocations of the group lie within one bank."""
FRAMES = "memory.frames"
"""On a call: the bytes that the callee may use of each arena operand; -1 if computed at run time.
"""
NO_REUSE = "memory.no_reuse"
NO_SPILL = "memory.no_spill"
OFFSET = "memory.offset"
"""On an allocation: the offset that it is pinned to."""
PINNED = "memory.pinned"
"""On a tensor: its allocation was pinned, so replanning keeps its offset."""
PLACED = "memory.placed"
"""On a third-party allocation op: its offset in the arena of its space."""
SPACES = "memory.spaces"
"""On a module: the spaces that it was planned for, in the syntax of the `spaces` option."""
UNPLANNED = "memory.unplanned"
"""On an allocation: the reason why it is not in an arena. The planner skips such an allocation."""


def get_integer_attribute(op: Operation, name: str) -> int | None:
    """Returns the integer attribute or property `name` of `op`, or None if it is absent."""
    attribute = op.get_attr_or_prop(name)
    if attribute is None:
        return None
    if not isinstance(attribute, IntegerAttr):
        raise create_error_at(op, f"expected an integer for {name}, got {attribute}")
    return attribute.value.data


def get_string_set_attribute(op: Operation, name: str) -> frozenset[str]:
    """Returns the strings in the attribute `name` of `op`, a string or an array of them."""
    attribute = op.attributes.get(name, ArrayAttr([]))
    elements = attribute.data if isinstance(attribute, ArrayAttr) else [attribute]
    if not all(isinstance(element, StringAttr) for element in elements):
        raise create_error_at(
            op, f"expected a string or an array of them for {name}, got {attribute}"
        )
    return frozenset(element.data for element in elements if isinstance(element, StringAttr))


def has_bank_constraints(op: Operation) -> bool:
    return DIFFERENT_BANKS in op.attributes or SAME_BANK in op.attributes


def mark_unplanned(op: Operation, reason: str) -> None:
    """Excludes the allocation `op` from the arena for `reason`. Raises an error if `op` is pinned
    or has bank constraints.
    """
    if OFFSET in op.attributes:
        raise create_error_at(op, f"the buffer cannot be pinned to an offset, because {reason}")
    if has_bank_constraints(op):
        raise create_error_at(op, f"the buffer cannot be given banks, because {reason}")
    op.attributes[UNPLANNED] = StringAttr(reason)


def get_unplanned_reason(op: Operation) -> str | None:
    attribute = op.attributes.get(UNPLANNED)
    if attribute is None:
        return None
    return attribute.data if isinstance(attribute, StringAttr) else f"the op is marked {UNPLANNED}"
