"""The `split-phases` pass, which skips the zeros that a transposed convolution inserts in its
input.

Results whose positions are equal modulo the stride form a phase. Each phase uses only a subset of
the taps, so it is an ordinary convolution with a smaller window.
"""

from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import AnyFloat, IndexType, ModuleOp, TensorType, i1
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass

from memplan.analysis.nests.expressions import (
    Accumulator,
    Expression,
    IndexValue,
    Read,
    collect_expression_loops,
    get_literal_value,
    make_apply,
    rewrite,
    substitute_loops,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_element_type
from memplan.interfaces.shapes import get_slice_parameters
from memplan.passes.tensor.pad_concat import create_zero_literal, pad_source_for_reads
from memplan.passes.tensor.rewriter import (
    FORWARDS,
    TensorRewriter,
    get_parallel_loops,
    rewrite_to_fixpoint,
)
from memplan.passes.tensor.split_phases.groups import PhaseGroup, group_phases

_MAX_GROUP_COUNT = 64
"""Each combination of the axes' phase groups becomes a kernel."""


@dataclass(frozen=True)
class SplitPhases(ModulePass):
    """Rewrites a convolution of a zero-dilated input as one convolution per group of phases."""

    name = "split-phases"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(isinstance(nested_op, tensor.InsertSliceOp) for nested_op in walk_ops(op)):
            rewrite_to_fixpoint(op, (_split_convolution, FORWARDS), rounds=1)


class _Window(NamedTuple):
    """One spatial axis: result `d` and tap `k` read input `(d + k * dilation - origin) / stride`.

    `position` and `tap` are the loops of `d` and `k`.
    """

    position: int
    tap: int
    dilation: int
    origin: int
    stride: int
    tap_count: int

    @property
    def offset(self) -> int:
        """The first tap's position in the window: it makes `shift` 0 if that adds no step."""
        misalignment = (-1 - self.origin) % self.stride
        last_tap = self.dilation * (self.tap_count - 1)
        return misalignment if last_tap % self.stride + misalignment < self.stride else 0

    @property
    def shift(self) -> int:
        """Added to a result's position, it groups the results that read the same elements."""
        return (-1 - self.origin - self.offset) % self.stride

    @property
    def step_count(self) -> int:
        return self.dilation * (self.tap_count - 1) // self.stride + 1

    @property
    def groups(self) -> list[PhaseGroup]:
        """In the order of the results: result `r` of a stride has the phase `stride - 1 - r`."""
        return group_phases(self.tap_count, self.stride, self.dilation, self.offset)[::-1]


def _split_convolution(rewriter: TensorRewriter, op: Operation) -> None:
    nest = rewriter.get_nest(op)
    if not (nest and nest.factors and rewriter.can_change_layout(nest)) or nest.checks:
        return
    if (
        len(nest.reads) != 2
        or nest.gathers
        or len(get_parallel_loops(nest)) < len(nest.output.indices)
    ):
        return
    for dilated_input, weights in nest.reads, nest.reads[::-1]:
        if dilated_input in nest.factors and weights in nest.factors:
            match = _find_windows(rewriter, nest, rewriter.resolve_read(dilated_input), weights)
            if match:
                rewriter.replace(
                    op, [_emit_phase_convolutions(rewriter, nest, dilated_input, weights, *match)]
                )
                return


def _find_windows(
    rewriter: TensorRewriter, nest: Nest[Size], dilated_input: Expression, weights: Read
) -> tuple[Read, dict[int, _Window]] | None:
    """Returns `dilated_input` as a read of the undilated tensor, and the window of each dilated
    axis.

    Returns None unless it reads a strided `tensor.insert_slice` into zeros.
    """
    insertion = dilated_input.source.owner if isinstance(dilated_input, Read) else None
    if not (isinstance(dilated_input, Read) and isinstance(insertion, tensor.InsertSliceOp)):
        return None
    offsets, sizes, strides = (
        [n if isinstance(n, int) else rewriter.sizes.infer_value(n).constant for n in entries]
        for entries in get_slice_parameters(insertion)
    )
    is_zero = (
        get_literal_value(rewriter.resolve_read(Read(insertion.dest, dilated_input.indices))) == 0
    )
    if not is_zero or len(rewriter.sizes.infer_shape(insertion.source)) != len(sizes):
        return None
    indices, windows = [], {}
    for axis, (index, offset, stride) in enumerate(zip(dilated_input.indices, offsets, strides)):
        if offset is None or stride is None or stride < 1:
            return None
        if index.symbols or index.divisions or not index.has_nonnegative_terms:
            return None
        indices.append(index - offset)
        if stride > 1:
            if (window := _match_window(nest, indices[-1], stride, weights)) is None:
                return None
            windows[axis] = window
    loops = [loop for window in windows.values() for loop in (window.position, window.tap)]
    other_indices = (index for axis, index in enumerate(indices) if axis not in windows)
    is_separate = len({*loops}) == len(loops) and all(
        i.loops.isdisjoint(loops) for i in other_indices
    )
    group_count = prod(len(window.groups) for window in windows.values())
    if not (windows and is_separate and group_count <= _MAX_GROUP_COUNT):
        return None
    return Read(insertion.source, tuple(indices)), windows


def _match_window(nest: Nest[Size], index: Index, stride: int, weights: Read) -> _Window | None:
    match sorted(index.loops, key=lambda loop: loop in nest.reductions):
        case [position, tap] if position not in nest.reductions and tap in nest.reductions:
            tap_count = nest.extents[tap].constant or 0
            is_unit_step = index.get_coefficient(position) == 1 and tap_count
            if is_unit_step and collect_expression_loops(weights) & {position, tap} == {tap}:
                dilation = index.get_coefficient(tap)
                return _Window(position, tap, dilation, -index.constant, stride, tap_count)
    return None


def _emit_phase_convolutions(
    rewriter: TensorRewriter,
    nest: Nest[Size],
    dilated_input: Read,
    weights: Read,
    image: Read,
    windows: dict[int, _Window],
) -> SSAValue:
    """Emits `nest` as one contraction per combination of phase groups, and returns the result.

    Each window's position loop is split into a loop over strides and a loop over phases.
    """
    extents, indices, axes = list(nest.extents), list(image.indices), get_parallel_loops(nest)
    loops = make_identity_indices(len(extents) + len(windows))
    results = dict(enumerate(loops))
    by_phase_loop = dict(enumerate(windows.values(), len(extents)))
    for phase, (axis, window) in enumerate(windows.items(), len(extents)):
        position, tap, _, origin, stride, _ = window
        result_count = extents[position] + window.shift
        extents.append(Size.from_value(stride))
        extents[position] = rewriter.sizes.algebra.ceil_divide(
            result_count, Size.from_value(stride)
        )
        extents[tap] = Size.from_value(window.step_count)
        indices[axis] = (
            loops[position] + loops[tap] - (origin + window.offset + window.shift) // stride
        )
        axes.insert(axes.index(position) + 1, phase)
        shifted = loops[position] + window.shift
        results |= {position: shifted // stride, phase: shifted % stride}
    (padded,) = pad_source_for_reads(rewriter, [Read(image.source, tuple(indices))], extents)
    element = get_element_type(nest.output.destination)
    omitted = _sum_omitted_terms(rewriter, nest, weights, by_phase_loop)

    def emit_contraction(groups: dict[int, PhaseGroup]) -> SSAValue:
        group_extents, steps, taps, phases = list(extents), list(loops), list(loops), list(loops)
        for phase, group in groups.items():
            tap, reversed_phase = (
                by_phase_loop[phase].tap,
                loops[phase] * -1 + group.phase_count - 1,
            )
            group_extents[phase], group_extents[tap] = map(
                Size.from_value, (group.phase_count, group.tap_count)
            )
            steps[tap] = loops[tap] * group.step_stride + group.first_step
            taps[tap] = loops[tap] * group.tap_stride + reversed_phase + group.first_tap
            phases[phase] = reversed_phase + group.first_phase
        accumulator = rewriter.materialize_expression(
            substitute_loops(omitted, phases), axes, group_extents, element
        )
        if not all(group.tap_count for group in groups.values()):
            return accumulator.source
        selected = substitute_loops(weights, taps)
        factors = {
            dilated_input: substitute_loops(padded, steps),
            weights: rewriter.materialize_expression(
                selected, sorted(collect_expression_loops(selected)), group_extents, element
            ),
        }
        (step,) = rewrite([nest.output.value], lambda node: factors.get(node, node))  # pyright: ignore
        return rewriter.emit_reduction(accumulator, group_extents, step).source

    def concatenate_groups(groups: dict[int, PhaseGroup]) -> SSAValue:
        for phase, window in by_phase_loop.items():
            if phase not in groups:
                inputs = [concatenate_groups(groups | {phase: group}) for group in window.groups]
                return _concatenate(rewriter, inputs, axes.index(phase))
        return emit_contraction(groups)

    def select_group(groups: dict[int, PhaseGroup]) -> Expression:
        """Groups of a single phase are selected where they are read, which saves their copy."""
        for phase, window in by_phase_loop.items():
            if phase not in groups and len(window.groups) == window.stride:
                value, *others = [select_group(groups | {phase: group}) for group in window.groups]
                for index, other in enumerate(others, 1):
                    value = _select(results[phase], Index() + index, element, other, value)
                return value
        indices = (Index() if loop in groups else results[loop] for loop in axes)
        return Read(concatenate_groups(groups), tuple(indices))

    assert nest.accumulation
    start = rewriter.get_initial_value(nest)
    total = nest.accumulation[0].with_children((start, select_group({})))
    return rewriter.materialize_expression(
        total, get_parallel_loops(nest), nest.extents, element
    ).source


def _sum_omitted_terms(
    rewriter: TensorRewriter, nest: Nest[Size], weights: Read, by_phase_loop: dict[int, _Window]
) -> Expression:
    """Emits, for each phase, the sum of the products of inserted zeros and the other phases' taps.

    It is zero unless one of those weights is infinite or NaN.
    """
    element = get_element_type(nest.output.destination)
    zero = create_zero_literal(element)
    if not isinstance(element, AnyFloat):
        return zero
    extents = [
        *nest.extents,
        *(Size.from_value(window.stride) for window in by_phase_loop.values()),
    ]

    def sum_terms(term: Expression, kept_loops: list[int]) -> Read:
        used_loops = [*kept_loops, *sorted(collect_expression_loops(term).difference(kept_loops))]
        loop_mapping = dict(zip(used_loops, make_identity_indices(len(used_loops))))
        (term,) = rewrite([term], lambda node: substitute_loops(node, loop_mapping))
        used_extents = [extents[loop] for loop in used_loops]
        accumulator = rewriter.materialize_expression(
            zero, range(len(kept_loops)), used_extents, element
        )
        step = make_apply(arith.AddfOp, [element] * 2, Accumulator(0), term)
        sums = rewriter.emit_reduction(accumulator, used_extents, step).source
        return Read(sums, tuple(map(Index.from_loop, kept_loops)))

    def select_tap(term: Expression, phase: int) -> Expression:
        window = by_phase_loop[phase]
        tap_phase = (Index.from_loop(window.tap) * window.dilation + window.offset) % window.stride
        return _select(tap_phase, Index.from_loop(phase), element, term, by_tap)

    channels = sorted(collect_expression_loops(weights).difference(nest.reductions))
    taps = [window.tap for window in by_phase_loop.values()]
    by_tap = sum_terms(make_apply(arith.MulfOp, [element] * 2, zero, weights), [*channels, *taps])
    return sum_terms(reduce(select_tap, by_phase_loop, zero), [*channels, *by_phase_loop])


def _concatenate(rewriter: TensorRewriter, inputs: list[SSAValue], axis: int) -> SSAValue:
    if len(inputs) == 1:
        return inputs[0]
    shape = list(get_static_shape(inputs[0]))
    shape[axis] = sum(get_static_shape(operand)[axis] for operand in inputs)
    return rewriter.insert_value(
        tensor.ConcatOp(inputs, axis, TensorType(get_element_type(inputs[0]), shape))
    )


def _select(
    left: Index, right: Index, element: Attribute, if_equal: Expression, otherwise: Expression
) -> Expression:
    operands = IndexValue(left), IndexValue(right)
    is_equal = make_apply(lambda a, b: arith.CmpiOp(a, b, "eq"), [IndexType()] * 2, *operands)
    return make_apply(arith.SelectOp, [i1, element, element], is_equal, if_equal, otherwise)
