"""The schedule of a kernel: its vector loop, register tile, cache blocks and loop order."""

from dataclasses import dataclass, field
from typing import NamedTuple

from memplan.analysis.nests.expressions import Expression, compute_expression_cost
from memplan.codegen.kernels.kernel import (
    Address,
    Kernel,
)
from memplan.target import DotProduct, InnerKernel
from memplan.target.cost_model import (
    estimate_kernel_cycles,
)


@dataclass(frozen=True)
class LoopLevel:
    """One generated loop: over the tiles of `loop`, or over blocks of `block` tiles."""

    loop: int
    block: int | None = None


class BlockScaling(NamedTuple):
    """Scales that are factored out of a reduction, and multiply each block's sum of products of
    `factors`.
    """

    scales: tuple[Expression, ...]
    factors: tuple[Expression, Expression]
    depth: int
    """The number of leading loops in `Schedule.inner` that iterate over blocks."""
    dot: DotProduct | None = None
    """The instruction that sums the unrolled terms in one step, if both factors are integers."""


@dataclass
class Schedule:
    """How a kernel's loops are vectorized, tiled and ordered. `vector` is the vectorized loop."""

    inner_kernel: InnerKernel
    vector: int | None = None
    tiles: dict[int, int] = field(default_factory=dict)
    """How many iterations of a loop one register tile covers, where that is more than one."""
    rows: list[int] = field(default_factory=list)
    """The loops of a contraction on which its panel does not depend. The last is tiled."""
    outer: list[LoopLevel] = field(default_factory=list)
    inner: list[int] = field(default_factory=list)
    """The reductions during which results stay in registers."""
    unrolled: list[int] = field(default_factory=list)
    shareable: list[int] = field(default_factory=list)
    """The loops whose tiles may be partitioned among threads, the best for the caches first."""
    prefetched: Address | None = None
    """Packed weights, whose next panel is fetched while this one is in use."""
    strided: Address | None = None
    """A large factor that is not packed, with rows too far apart for the hardware's prefetcher."""
    dot: DotProduct | None = None
    """The instruction that sums the innermost reduction, which is then not in `inner`."""
    partial_sums: int = 1
    """The accumulators per result. Terms go to them round-robin, which hides the add latency."""
    scaled: BlockScaling | None = None
    interleaved: bool = False
    """Whether the innermost reduction is one step of `dot`, whose lanes are the tile's columns."""

    @property
    def lanes(self) -> int:
        return self.inner_kernel.lanes


def estimate_static_cycles(kernel: Kernel, plan: Schedule) -> int:
    """Returns the estimated cycles of `kernel` under `plan`, counting only loops of static
    extent.
    """
    body_cost, contracts = compute_expression_cost(*kernel.steps), bool(kernel.factors)
    return int(
        estimate_kernel_cycles(plan.inner_kernel, kernel.static_iterations, body_cost, contracts)
    )
