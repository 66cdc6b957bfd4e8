"""Adds to a signature what its MLIR types do not express: signedness, quantization and donation."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import (
    TensorType,
    UnitAttr,
)

from memplan.dialects.memory import DONATED, PARAM
from memplan.passes.functions import (
    get_argument_attributes,
    set_argument_attributes,
)
from memplan.runtime.signature import Quantization, Signature, ValueType


def mark_unsigned(types: Sequence[ValueType], positions: Collection[int]) -> tuple[ValueType, ...]:
    """Returns `types` with the integer types at `positions` made unsigned.

    Importers produce signless integers, but the caller's arrays are still unsigned.
    """
    return tuple(
        replace(
            value_type,
            text=value_type.text.replace("i", "ui"),
            dtype=np.dtype(f"u{value_type.dtype.itemsize}"),
        )
        if index in positions
        else value_type
        for index, value_type in enumerate(types)
    )


def attach_quantization(
    types: Sequence[ValueType], schemes: Sequence[tuple[float, int] | None]
) -> tuple[ValueType, ...]:
    """Returns `types` with the `(scale, zero_point)` of the corresponding item of `schemes`."""
    pairs = zip_longest(types, schemes)
    return tuple(
        replace(value_type, quantization=Quantization._make(scheme) if scheme else None)
        for value_type, scheme in pairs
    )


def donate_inputs(entry: func.FuncOp, signature: Signature) -> Signature:
    """Marks the statically shaped tensor inputs as donated, and returns the updated `signature`.

    A memref is never donated, because the caller may read it after the call.
    """
    attrs, inputs = get_argument_attributes(entry), list(signature.inputs)
    input_arguments = (argument for argument in entry.args if PARAM not in attrs[argument.index])
    for position, (argument, input_type) in enumerate(zip(input_arguments, inputs)):
        if isinstance(argument.type, TensorType) and None not in (input_type.shape or ()):
            attrs[argument.index][DONATED] = UnitAttr()
            inputs[position] = replace(input_type, by_reference=True)
    set_argument_attributes(entry, attrs)
    return replace(signature, inputs=tuple(inputs))
