"""Checks that tensors satisfy their memory bank constraints."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

from xdsl.ir import Operation

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.upper_bounds import compute_constant_upper_bound
from memplan.dialects.attributes import (
    BASE,
    DIFFERENT_BANKS,
    SAME_BANK,
    get_integer_attribute,
    get_string_set_attribute,
)
from memplan.dialects.locations import create_error_at, format_value_name
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp
from memplan.dialects.spaces import Spaces, get_storage_space
from memplan.interfaces.footprint import buffer_bytes


def check_banks(ops: Iterable[Operation], spaces: Spaces, sizes: Sizes) -> None:
    """Raises an error if a tensor among `ops` violates a bank constraint."""
    groups: defaultdict[tuple[object, ...], list[tuple[AllocTensorOp, set[int]]]] = defaultdict(
        list
    )
    for op in (op for op in ops if isinstance(op, AllocTensorOp) and op.attributes):
        for rule in DIFFERENT_BANKS, SAME_BANK:
            for name in sorted(get_string_set_attribute(op, rule)):
                groups[rule, name, op.storage].append((op, _compute_banks(op, spaces, sizes)))
    for (rule, name, _), members in groups.items():
        pairs = (
            combinations(members, 2)
            if rule == DIFFERENT_BANKS
            else ((members[0], m) for m in members)
        )
        for (first, first_banks), (second, second_banks) in pairs:
            if (
                first_banks & second_banks
                if rule == DIFFERENT_BANKS
                else len(first_banks | second_banks) > 1
            ):
                banks_by_name = {
                    format_value_name(first.tensor): sorted(first_banks),
                    format_value_name(second.tensor): sorted(second_banks),
                }
                description = " and ".join(
                    f"{tensor_name} lies in the banks {banks}"
                    for tensor_name, banks in banks_by_name.items()
                )
                raise create_error_at(second, f'{description}, against {rule} = "{name}"')


def _compute_banks(op: AllocTensorOp, spaces: Spaces, sizes: Sizes) -> set[int]:
    """Returns the indices of the banks that the tensor `op` occupies."""
    arena, shape_bounds = (
        op.storage.owner,
        [compute_constant_upper_bound(n, sizes) for n in sizes.infer_shape(op.tensor)],
    )
    if (
        isinstance(arena, AllocStorageOp)
        and isinstance(op.offset, int)
        and None not in shape_bounds
    ):
        space = spaces[get_storage_space(arena)]
        base, size = (
            get_integer_attribute(arena, BASE),
            buffer_bytes(op.tensor.type, [n or 0 for n in shape_bounds]),
        )
        if space.bank and (base is not None or arena.alignment.value.data % space.bank == 0):
            start = op.offset + (0 if base is None else base - (space.base or 0))
            return set(range(start // space.bank, -(-(start + size) // space.bank)) if size else ())
    problem = "the tensor needs a fixed size and offset, in a space with a bank size"
    raise create_error_at(
        op, f"the banks of {format_value_name(op.tensor)} are not known: {problem}"
    )
