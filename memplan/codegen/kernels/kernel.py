"""The description of a kernel in terms of addresses. Kernels that compute the same compare
equal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from xdsl.ir import Attribute

from memplan.analysis.nests.expressions import (
    Apply,
    Expression,
    IndexValue,
    rewrite,
    substitute_loops,
    walk,
)
from memplan.analysis.nests.indices import Index, collect_index_loops

_UNKNOWN_EXTENT = 128
_UNKNOWN_STRIDE = 1 << 30


@dataclass(frozen=True, eq=False)
class Argument(Expression):
    """A run-time value that the caller passes, by its index among the kernel's arguments."""

    position: int


StaticOrArgument = int | Argument


@dataclass(frozen=True)
class Address:
    """An element's address: `pointer`, plus `fixed`, plus each index in `scaled` times its run-time
    stride, in elements.
    """

    pointer: Argument
    element: Attribute
    fixed: Index
    scaled: tuple[tuple[Argument, Index], ...]

    def __hash__(self) -> int:
        return hash((self.pointer, self.fixed, self.scaled))  # the element is slow to hash

    @property
    def indices(self) -> list[Index]:
        return [self.fixed, *(index for _, index in self.scaled)]

    @cached_property
    def loops(self) -> frozenset[int]:
        return collect_index_loops(self.indices)

    def get_panel_width(self, loop: int) -> int | None:
        """Returns the panel width if `loop` indexes memory that is packed in panels, and None
        otherwise.
        """
        divisions = [
            division for division in self.fixed.divisions if loop in division.dividend.loops
        ]
        divides_loop_directly = all(
            division.dividend == Index.from_loop(loop) for division in divisions
        )
        widths = {division.divisor for division in divisions}
        return widths.pop() if divides_loop_directly and len(widths) == 1 else None

    def compute_step(self, loop: int, tile: int) -> int | None:
        """Returns the constant stride of `loop` inside a tile that starts at a multiple of `tile`,
        or None if it has none.
        """
        if any(loop in index.loops for _, index in self.scaled):
            return None
        if not self.fixed.has_division_of(loop):
            return self.fixed.get_coefficient(loop)
        width = self.get_panel_width(loop)
        if width is None or width % tile:
            return None
        in_panel_coefficients = [
            coefficient
            for term, coefficient in self.fixed.terms
            if not isinstance(term, int) and term.remainder and loop in term.dividend.loops
        ]
        return self.fixed.get_coefficient(loop) + sum(in_panel_coefficients)

    def estimate_stride(self, loop: int) -> int:
        """Returns the absolute stride of `loop`, or a large value if it is not constant."""
        step = self.compute_step(loop, 1)
        return _UNKNOWN_STRIDE if step is None else abs(step)

    def substitute(self, loops: Sequence[Index]) -> Address:
        """Returns this address with each loop replaced by its index expression in `loops`."""
        scaled = ((stride, index.substitute(loops)) for stride, index in self.scaled)
        return replace(self, fixed=self.fixed.substitute(loops), scaled=tuple(scaled))


@dataclass(frozen=True, eq=False)
class Load(Expression):
    """A load from an affine address, whose bounds the caller has checked."""

    address: Address


@dataclass(frozen=True, eq=False)
class CheckedLoad(Expression):
    """A load at data-dependent `indices`, which the kernel checks against `sizes`."""

    pointer: Argument
    element: Attribute
    sizes: tuple[StaticOrArgument, ...]
    strides: tuple[StaticOrArgument, ...]
    indices: tuple[Expression, ...]

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.indices

    def with_children(self, children: tuple[Expression, ...]) -> Expression:
        return CheckedLoad(self.pointer, self.element, self.sizes, self.strides, children)

    @property
    def cost(self) -> int:
        return 4


@dataclass(frozen=True)
class Result:
    """One output. An element starts as `start`, becomes `step` on each iteration, and is stored as
    `finish`.
    """

    address: Address
    start: Expression
    step: Expression
    finish: Expression


@dataclass(frozen=True)
class Kernel:
    """A loop nest over `extents` that computes `results` and evaluates `checks`.

    With a `combiner`, each result's `step` is a term, and the terms may be combined in any order.
    """

    extents: tuple[StaticOrArgument, ...]
    results: tuple[Result, ...]
    checks: tuple[Expression, ...]
    combiner: Apply | None

    @property
    def output(self) -> Address:
        return self.results[0].address

    @property
    def accumulator_type(self) -> Attribute:
        """The type of the first result before `finish` is applied."""
        return (
            self.combiner.operator.prototype.result_types[0]
            if self.combiner
            else self.output.element
        )

    @cached_property
    def parallel(self) -> list[int]:
        return sorted(self.output.loops)

    @cached_property
    def reductions(self) -> list[int]:
        return [loop for loop in range(len(self.extents)) if loop not in self.output.loops]

    @property
    def steps(self) -> list[Expression]:
        return [*self.checks, *(result.step for result in self.results)]

    @property
    def prologues_and_epilogues(self) -> list[Expression]:
        return [
            expression for result in self.results for expression in (result.start, result.finish)
        ]

    @property
    def factors(self) -> tuple[Expression, ...]:
        """The factors of each term, if the kernel sums products."""
        match self.combiner, self.results[0].step:
            case Apply(name="arith.addf" | "arith.addi"), Apply(name=name, operands=factors):
                return factors if name in ("arith.mulf", "arith.muli") else ()
        return ()

    @property
    def static_iterations(self) -> int:
        return prod(extent for extent in self.extents if isinstance(extent, int))

    def estimate_extent(self, loop: int) -> int:
        """Returns the extent of `loop`, at least 1, or a default if it is dynamic."""
        extent = self.extents[loop]
        return max(1, extent) if isinstance(extent, int) else _UNKNOWN_EXTENT

    def is_quantized_pair_loop(self, loop: int) -> bool:
        """Returns whether `loop` has two iterations and all factors are scaled integers, so that it
        is one dot product.
        """
        scaled = [match_scaled_integers(factor) for factor in self.factors]
        return self.extents[loop] == 2 and bool(scaled) and None not in scaled

    def with_loops(self, extents: Sequence[StaticOrArgument], old_loops: Sequence[Index]) -> Kernel:
        """Returns this kernel over new loops of `extents`. `old_loops` gives each old loop in terms
        of the new ones.
        """

        def reindex_node(node: Expression) -> Expression:
            if isinstance(node, Load):
                return Load(node.address.substitute(old_loops))
            return substitute_loops(node, old_loops)

        results = tuple(
            Result(
                r.address.substitute(old_loops), *rewrite((r.start, r.step, r.finish), reindex_node)
            )
            for r in self.results
        )
        return Kernel(
            tuple(extents), results, tuple(rewrite(self.checks, reindex_node)), self.combiner
        )


def match_scaled_integers(factor: Expression) -> tuple[Expression, Expression] | None:
    """Returns the signed integers and the scale of a quantized `factor`, or None for any other."""
    match factor:
        case Apply(name="arith.mulf", operands=(Apply(name="arith.sitofp") as codes, scale)):
            return codes.operands[0], scale
    return None


def collect_addresses(*roots: Expression) -> list[Address]:
    return [node.address for node in walk(*roots) if isinstance(node, Load)]


def collect_dependent_loops(*roots: Expression) -> frozenset[int]:
    """Returns the loops on which any of `roots` depends."""
    positions = (node.index for node in walk(*roots) if isinstance(node, IndexValue))
    return collect_index_loops(positions).union(
        *(address.loops for address in collect_addresses(*roots))
    )


def canonicalize_kernel(
    kernel: Kernel, multiply_extent: Callable[[StaticOrArgument, int], StaticOrArgument]
) -> Kernel:
    """Returns `kernel` without unit loops, with its loops sorted by decreasing stride, and with
    contiguous loops merged.
    """
    step_addresses = collect_addresses(*kernel.steps) if kernel.combiner else []
    order = [
        *_sort_by_stride(kernel.parallel, kernel.output.estimate_stride),
        *_sort_by_stride(
            kernel.reductions,
            lambda loop: max((a.estimate_stride(loop) for a in step_addresses), default=0),
        ),
    ]
    extents: list[StaticOrArgument] = []
    old_loops = [Index()] * len(kernel.extents)
    outer = None
    for loop in order:
        extent = kernel.extents[loop]
        if extent == 1:
            continue
        if (
            outer is not None
            and isinstance(extent, int)
            and _can_merge_loops(kernel, outer, loop, extent)
            and not (loop == order[-1] and kernel.is_quantized_pair_loop(loop))
        ):
            extents[-1] = multiply_extent(extents[-1], extent)
            old_loops[outer] = Index()
        else:
            extents.append(extent)
        old_loops[loop], outer = Index.from_loop(len(extents) - 1), loop
    return kernel.with_loops(extents, old_loops)


def _sort_by_stride(loops: Sequence[int], get_stride: Callable[[int], int]) -> list[int]:
    return sorted(loops, key=lambda loop: -get_stride(loop))


def _can_merge_loops(kernel: Kernel, outer: int, inner: int, extent: int) -> bool:
    """Returns whether, in every index, the coefficient of `outer` is that of `inner` times its
    `extent`.
    """
    roots = (*kernel.steps, *kernel.prologues_and_epilogues)
    indices = [node.index for node in walk(*roots) if isinstance(node, IndexValue)]
    for address in (*collect_addresses(*roots), *(result.address for result in kernel.results)):
        indices += address.indices
    return extent > 0 and all(
        not (index.has_division_of(outer) or index.has_division_of(inner))
        and index.get_coefficient(outer) == index.get_coefficient(inner) * extent
        for index in indices
    )
