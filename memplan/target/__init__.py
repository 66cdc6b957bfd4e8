"""The description of a processor that the passes and the kernels use, as plain data."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from memplan.errors import MemplanError


class Scalar(NamedTuple):
    """A scalar type, reduced to whether it is a float and its size in bytes."""

    is_float: bool
    bytes: int


@dataclass(frozen=True)
class InnerKernel:
    """The vector resources that an innermost loop has for accumulators of one type."""

    accumulator: Scalar
    lanes: int
    """The number of accumulators in one register."""
    registers: int


@dataclass(frozen=True)
class DotProduct:
    """An instruction that multiplies adjacent signed integers and adds the products to 32-bit
    lanes.
    """

    instruction: str
    factor_bytes: int
    lanes: int
    terms: int
    """The number of products that it adds to each lane."""
    tile: tuple[int, int]
    """The rows and columns of accumulators that fit in registers."""
    cost: float
    """The cost in instructions, including its share of the tile's loads."""
    largest_weight: int = 128
    """The largest magnitude of a signed byte for which the instruction does not saturate."""
    scratch_registers: int = 0
    """The number of registers that it needs in addition to those of the register tile."""

    @property
    def span(self) -> int:
        """The number of elements of each factor that one instruction consumes."""
        return self.lanes * self.terms


@dataclass(frozen=True)
class IntegerUnit:
    """The integer arithmetic features of a processor."""

    dot_products: tuple[DotProduct, ...] = ()
    registers: tuple[int, int] | None = None
    """The bytes per register and the registers per tile, if they differ from those for floats."""
    rounded_high_product: str | None = None
    """The intrinsic for `(a * b + 2**31) >> 32` on vectors, if LLVM does not select it itself."""
    mixed_signs: DotProduct | None = None
    """A dot product of unsigned bytes with signed bytes, for large matrix products."""


INTEGER_UNITS = {
    "": IntegerUnit(),
    "scalar": IntegerUnit(registers=(4, 10)),
    "dsp": IntegerUnit((DotProduct("smlad", 1, 1, 4, (2, 2), 5.5),), (4, 10)),
    "helium": IntegerUnit(
        tuple(DotProduct("vmladav", 1, 1, terms, (1, 4), 2.4) for terms in (16, 8)),
        (16, 8),
        "arm.mve.vrmulh",
    ),
    "dotprod": IntegerUnit((DotProduct("sdot", 1, 4, 4, (4, 4), 1.5),)),
    # With VNNI, LLVM fuses the multiplication and the addition.
    "sse2": IntegerUnit((DotProduct("pmaddwd", 2, 4, 2, (2, 4), 3.5),)),
    "avx2": IntegerUnit((DotProduct("pmaddwd", 2, 8, 2, (3, 4), 2.6),)),
    "avx512": IntegerUnit((DotProduct("pmaddwd", 2, 16, 2, (4, 4), 2.5),)),
}
INTEGER_UNITS |= {
    name: replace(INTEGER_UNITS[base], mixed_signs=DotProduct("vpdpbusd", 1, lanes, 4, (4, 4), 1.5))
    for name, base, lanes in (("avxvnni", "avx2", 8), ("avx512vnni", "avx512", 16))
}
INTEGER_UNITS |= {
    name: replace(
        INTEGER_UNITS[name], mixed_signs=DotProduct("pmaddubsw", 1, lanes, 4, (4, 4), 3.5, 64, 1)
    )
    for name, lanes in (("avx2", 8), ("avx512", 16))
}


@dataclass(frozen=True)
class Target:
    """A target processor. The defaults describe an AVX2 core, and are correct on any other."""

    triple: str = ""
    cpu: str = ""
    features: str = ""
    vector_bytes: int = 32
    vector_registers: int = 16
    l2_bytes: int = 512 << 10
    pointer_bytes: int = 8
    integer_unit: str = ""
    """A key of `INTEGER_UNITS`."""
    alignment: int = 64
    """The alignment of buffers and weights: a cache line, or the widest element if memory is
    scarce.
    """
    has_data_cache: bool = True
    """Without a cache, tiles and loop orders need not preserve locality."""
    has_scarce_memory: bool = False
    """Whether `stream` trades much more time for memory, as on a microcontroller."""

    @property
    def integers(self) -> IntegerUnit:
        if self.integer_unit not in INTEGER_UNITS:
            valid_names = ", ".join(filter(None, INTEGER_UNITS))
            raise MemplanError(
                f"expected an integer_unit among {valid_names}, got {self.integer_unit!r}"
            )
        return INTEGER_UNITS[self.integer_unit]

    def build_inner_kernel(self, accumulator: Scalar) -> InnerKernel:
        width, registers = self.vector_bytes, self.vector_registers
        if self.integers.registers and not accumulator.is_float:
            width, registers = self.integers.registers
            width = width if accumulator.bytes <= 4 else 4
        has_vectors = width > 4  # Otherwise these are general-purpose registers.
        lanes = max(1, width // accumulator.bytes) if has_vectors else 1
        return InnerKernel(accumulator, lanes, registers)
