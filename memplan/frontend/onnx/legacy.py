"""Upgrades the inputs and attributes of a node from before opset 7 to those of opset 7.

Any other legacy attribute is passed to the converter, which rejects those it does not declare.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from memplan.errors import MemplanError
from memplan.frontend.operators import movement
from memplan.frontend.operators.tensors import Tensor

FIRST_CURRENT_OPSET = 7

_IGNORED_ATTRIBUTES = {"consumed_inputs", "output_sequence", "is_test", "spatial", "broadcast"}
"""Attributes that are redundant with the output count and the input shapes."""


def upgrade_node(
    operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    new_inputs = list(inputs)
    new_attributes = {k: v for k, v in attributes.items() if k not in _IGNORED_ATTRIBUTES}
    if "broadcast" in attributes and (axis := new_attributes.pop("axis", None)) is not None:
        if attributes["broadcast"]:
            new_inputs[1] = _align_with_axis(inputs[1], inputs[0], axis)
    elif operator == "PRelu" and inputs[1].rank == 1 and inputs[0].rank > 1:
        new_inputs[1] = _align_with_axis(inputs[1], inputs[0], 1)  # one slope for each channel
    elif operator == "Concat":
        new_attributes.setdefault("axis", 1)
    elif attributes.get("direction") == "foward":  # the default in the schema of GRU-1
        new_attributes["direction"] = "forward"
    return new_inputs, new_attributes


def _align_with_axis(operand: Tensor, target: Tensor, axis: int) -> Tensor:
    """Appends axes of size one, so that the first axis of `operand` broadcasts to `axis`."""
    if not 0 <= axis <= (last_axis := target.rank - operand.rank):
        raise MemplanError(f"expected a broadcast axis from 0 to {last_axis}, but got {axis}")
    return movement.reshape(operand, [*operand.shape, *[1] * (last_axis - axis)])
