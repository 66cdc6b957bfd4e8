"""The cost model, and the choices of vector loop and register tile that are based on it.

`choose-layouts` and `stream` use it to predict the kernels that the code generator emits.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from memplan.target import DotProduct, InnerKernel, Scalar, Target

CALL_CYCLES = 60
"""The cycles needed to enter a kernel and set up its loops."""

TRANSPOSING_INSTRUCTIONS = 2
"""The instructions per element of a transposing copy."""

CACHE_LINE = 64
UNPREFETCHED_PITCH = 1024
"""The row pitch in bytes at and above which the hardware prefetcher does not follow rows."""

_MIN_PACKED_BYTES, _MIN_PACKED_EXTENT = 1 << 20, 256
_LANE_SUM_INSTRUCTIONS = 8
_MULTIPLY_ADD_INSTRUCTIONS = 2.5  # for a register of integers, with its share of the loads
_MAX_TILE_ROWS = 12  # more row addresses would not stay in general registers

# Bytes per cycle, counting only the time that does not overlap with arithmetic.
_L2_READ_RATE = 256
_MEMORY_READ_RATE = 48
_VECTOR_COPY_RATE = 32
_SCALAR_COPY_RATE = 2


@dataclass(frozen=True)
class VectorLoop:
    """The cost parameters of a kernel if one particular loop is vectorized."""

    extent: int
    instructions: float
    """The total instruction count without vectorization."""
    lane_sums: int = 0
    """The number of horizontal sums of lanes, which are needed if the loop is a reduction."""
    preparation: float = 0
    """The instructions that bring the operands into the layout that the loop needs."""

    def estimate_instructions(self, kernel: InnerKernel) -> float:
        used_lanes = max(1, self.extent) / count_vectors(kernel, max(1, self.extent))
        body_instructions = self.instructions / used_lanes
        return body_instructions + self.lane_sums * _LANE_SUM_INSTRUCTIONS + self.preparation


def choose_vector_loop(kernel: InnerKernel, loops: Mapping[int, VectorLoop]) -> int:
    """Returns the key of the first of `loops` that needs the fewest instructions."""
    return min(loops, key=lambda loop: loops[loop].estimate_instructions(kernel))


def choose_dot_product(
    target: Target, factor_bytes: int, run_length: int, terms: int
) -> DotProduct | None:
    """Returns the cheapest dot-product instruction for a sum of `terms` products.

    The factors are contiguous in runs of `run_length`. Returns None if no instruction applies, or
    if ordinary multiplications are cheaper.
    """

    def estimate_cost(dot: DotProduct) -> float:
        return terms // run_length * -(-run_length // dot.span) * dot.cost + dot.lanes.bit_length()

    candidates = (
        d
        for d in target.integers.dot_products
        if d.factor_bytes >= factor_bytes and d.span <= run_length
    )
    best = min(candidates, key=estimate_cost, default=None)
    baseline_cost = (
        terms * _MULTIPLY_ADD_INSTRUCTIONS / target.build_inner_kernel(Scalar(False, 4)).lanes
    )
    return best if best and estimate_cost(best) <= baseline_cost else None


def find_multilane_dot_product(target: Target, factor_bytes: int) -> DotProduct | None:
    """Returns a dot product whose lanes can be register tile columns, avoiding horizontal sums."""
    dots = target.integers.dot_products
    return next((d for d in dots if d.lanes > 1 and d.factor_bytes >= factor_bytes), None)


def count_vectors(kernel: InnerKernel, extent: int) -> int:
    return -(-extent // kernel.lanes)


def choose_panel_width(kernel: InnerKernel, columns: int) -> int:
    """Returns how many of a contraction's `columns` one register tile spans."""
    vector_count, max_vectors = count_vectors(kernel, columns), max(2, kernel.registers // 8)
    if vector_count <= max_vectors + 1 and kernel.registers >= 16:
        return vector_count * kernel.lanes
    # A narrow last panel needs more loads per multiply, so prefer widths that leave no remainder.
    widths = range(max_vectors, max_vectors // 2, -1)
    return min(widths, key=lambda vectors: -vector_count % vectors) * kernel.lanes


def compute_tile_rows(kernel: InnerKernel, width: int, scratch: int = 0) -> int:
    """Returns the number of accumulator rows of `width` columns that fit in registers.

    Registers are reserved for one row of the panel, two broadcasts and `scratch` temporaries.
    """
    vectors = width // kernel.lanes
    return max(1, min(_MAX_TILE_ROWS, (kernel.registers - vectors - 2 - scratch) // vectors))


def has_cache_conflicts(pitch: int, panel_bytes: int) -> bool:
    """Returns whether a panel is so narrow, and `pitch` so large, that it uses few cache sets."""
    return panel_bytes <= CACHE_LINE and pitch >= UNPREFETCHED_PITCH


def is_packing_profitable(rows: int, terms: int, pitch: int, panel_bytes: int) -> bool:
    """Returns whether to pack a non-constant right factor that could also be read in place."""
    is_large = min(rows, terms) >= _MIN_PACKED_EXTENT and terms * pitch >= _MIN_PACKED_BYTES
    return is_large and has_cache_conflicts(pitch, panel_bytes)


def estimate_kernel_cycles(
    kernel: InnerKernel, iterations: int, body_cost: int, is_contraction: bool
) -> float:
    """Estimates cycles at two instructions per cycle. A contraction's register tile hides its
    loads.
    """
    per_vector = 0.5 if is_contraction else 1 + body_cost / 2
    return iterations * per_vector / kernel.lanes


def estimate_copy_cycles(size: Any, target: Target) -> Any:
    return CALL_CYCLES + size / (
        _VECTOR_COPY_RATE if target.vector_bytes > 4 else _SCALAR_COPY_RATE
    )


def estimate_reread_rate(size: int, l2_bytes: int) -> int:
    """Returns the bytes per cycle at which a working set of `size` bytes is read again."""
    return _L2_READ_RATE if size <= l2_bytes // 2 else _MEMORY_READ_RATE
