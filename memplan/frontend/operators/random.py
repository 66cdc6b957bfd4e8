"""Counter-based random numbers.

Each is a hash of a seed, the call count, the enclosing induction variables and the element's index.
So the call count is the only state, and elements can be generated in any order.
"""

from collections.abc import Sequence
from math import pi

import ml_dtypes
import numpy as np
from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import SSAValue

from memplan.analysis.nests.expressions import CapturedValue
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.locations import inherit_location
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.effects import declare_state
from memplan.frontend.operators.pooling import flatten_index
from memplan.frontend.operators.scalars import FLOAT32, FLOAT64, DType, Scalar, call_math
from memplan.frontend.operators.tensors import Point

_CALL_COUNT_GLOBAL = "random_calls"
_UINT64 = np.dtype(np.uint64)
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Stream:
    """The random number generator of one operator."""

    def __init__(self, seed: int) -> None:
        key = Scalar.from_value(np.uint64(seed % 2**64))
        for count in (
            Scalar(_UINT64, CapturedValue(_load_call_count())),
            *map(Scalar.from_value, get_builder().induction_variables),
        ):
            key = _mix_bits(key * _GOLDEN_GAMMA + _GOLDEN_GAMMA) + count.astype(_UINT64)
        self._key = Scalar(
            _UINT64, CapturedValue(_mix_bits(key * _GOLDEN_GAMMA + _GOLDEN_GAMMA).emit())
        )

    def sample_uniform(
        self, point: Point, shape: Sequence[Size], dtype: DType, draw: int = 0
    ) -> Scalar:
        """Returns a sample in [0, 1), in at least single precision.

        `draw` is 0 or 1, and selects one of two independent samples for `point`.
        """
        bits = _mix_bits(
            self._key + (flatten_index(point, shape) * 2 + draw).astype(_UINT64) * _GOLDEN_GAMMA
        )
        digits = ml_dtypes.finfo(dtype).nmant + 1
        return (bits >> (64 - digits)).astype(
            FLOAT64 if dtype == FLOAT64 else FLOAT32
        ) * 2.0**-digits

    def sample_normal(self, point: Point, shape: Sequence[Size], dtype: DType) -> Scalar:
        """Returns a standard normal sample, by the Box-Muller transform."""
        u, v = (
            self.sample_uniform(point, shape, np.promote_types(dtype, FLOAT32), draw)
            for draw in (0, 1)
        )
        return call_math("sqrt", call_math("log", 1 - u) * -2) * call_math("cos", v * (2 * pi))


def _mix_bits(bits: Scalar) -> Scalar:
    """Applies the finalizer of SplitMix64 to `bits`."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _load_call_count() -> SSAValue:
    """Returns the call count, which is loaded on entry and incremented on return.

    A call that fails therefore leaves it unchanged.
    """
    builder = get_builder()
    if _CALL_COUNT_GLOBAL not in builder.state:
        type = declare_state(_CALL_COUNT_GLOBAL, np.zeros((), np.int64))
        buffer = memref.GetGlobalOp(_CALL_COUNT_GLOBAL, type)
        load, one = memref.LoadOp.get(buffer, []), arith.ConstantOp(IntegerAttr(1, i64))
        for op in load, buffer:
            inherit_location(op, builder.origin)
            builder.insert_at_entry(op)
        incremented = arith.AddiOp(load, one)
        builder.epilogue_ops += one, incremented, memref.StoreOp.get(incremented, buffer, [])
        builder.state[_CALL_COUNT_GLOBAL] = load.res
    return builder.state[_CALL_COUNT_GLOBAL]
