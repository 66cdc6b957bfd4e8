"""Emits a tile's innermost integer reduction with the target's dot-product instructions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from llvmlite import ir

from memplan.codegen.kernels.evaluate import Evaluator, KernelContext, TileRegister
from memplan.codegen.kernels.kernel import Kernel, collect_dependent_loops
from memplan.codegen.kernels.tiles import Tiles, TileScope
from memplan.codegen.values import (
    I1,
    I32,
    Builder,
    Value,
    call_intrinsic,
    emit_splat,
    get_index_type,
    make_constant,
    resize_integer,
)

_MAX_UNROLLED_STEPS = 4
_PMADDUBSW = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}
_PMADDWD = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}


def _emit_smlad(builder: Builder, total: Value, *factors: Value) -> Value:
    """Adds the products of bytes 0 and 2 of `factors` to `total`, and then those of bytes 1
    and 3.
    """
    words = [builder.bitcast(factor, I32) for factor in factors]
    for word_pair in (
        words,
        [call_intrinsic(builder, "fshr", [word, word, I32(8)]) for word in words],
    ):
        halves = [call_intrinsic(builder, "arm.sxtb16", [word], overloads=()) for word in word_pair]
        total = call_intrinsic(builder, "arm.smlad", [*halves, total], overloads=())
    return total


def _emit_vmladav(builder: Builder, total: Value, *factors: Value) -> Value:
    register_type = ir.VectorType(ir.IntType(128 // factors[0].type.count), factors[0].type.count)
    operands = [resize_integer(builder, factor, register_type, signed=True) for factor in factors]
    mode_flags = [I32(0)] * 3  # signed, adding, and not exchanged
    return call_intrinsic(
        builder, "arm.mve.vmldava", [*mode_flags, total, *operands], I32, [register_type]
    )


def _emit_sdot(builder: Builder, total: Value, *factors: Value) -> Value:
    overloads = [total.type, factors[0].type]
    return call_intrinsic(builder, "aarch64.neon.sdot", [total, *factors], overloads=overloads)


def _emit_pmaddwd(builder: Builder, total: Value, *factors: Value) -> Value:
    pairs = call_intrinsic(builder, _PMADDWD[total.type.count], factors, total.type, ())
    return builder.add(total, pairs)


def _emit_pmaddubsw(builder: Builder, total: Value, *factors: Value) -> Value:
    """Sums pairs of byte products in 16 bits, and adds pairs of those sums to `total`."""
    halfwords = ir.VectorType(ir.IntType(16), 2 * total.type.count)
    pairs = call_intrinsic(builder, _PMADDUBSW[total.type.count], factors, halfwords, ())
    return _emit_pmaddwd(builder, total, pairs, make_constant(halfwords, 1))


def _emit_vpdpbusd(builder: Builder, total: Value, *factors: Value) -> Value:
    name = f"x86.avx512.vpdpbusd.{32 * total.type.count}"
    return call_intrinsic(builder, name, [total, *factors], overloads=())


_INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    "smlad": _emit_smlad,
    "vmladav": _emit_vmladav,
    "sdot": _emit_sdot,
    "pmaddwd": _emit_pmaddwd,
    "pmaddubsw": _emit_pmaddubsw,
    "vpdpbusd": _emit_vpdpbusd,
}


def emit_interleaved_step(
    context: KernelContext, kernel: Kernel, scope: TileScope, totals: list[Value]
) -> list[Value]:
    """Adds one dot-product step to the accumulators `totals` of a tile whose columns are vector
    lanes, and returns them. A row's terms are broadcast to every lane.
    """
    plan, builder, depth = context.plan, context.builder, kernel.reductions[-1]
    dot, pair = plan.dot, kernel.factors
    if plan.scaled:
        dot, pair, (depth,) = plan.scaled.dot, plan.scaled.factors, plan.unrolled
    assert dot is not None
    corner = {**scope.corner, depth: get_index_type(context.target)(0)}
    panel, row = sorted(pair, key=lambda factor: plan.vector not in collect_dependent_loops(factor))

    def create_term_evaluator(lanes: int) -> Evaluator:
        """Returns an evaluator that vectorizes `lanes` terms of the reduction loop."""
        term_plan = replace(
            plan, vector=depth, inner_kernel=replace(plan.inner_kernel, lanes=lanes)
        )
        return Evaluator(replace(context, plan=term_plan, columns=plan.vector), corner)

    def truncate_factor(value: Value) -> Value:
        return builder.trunc(
            value, ir.VectorType(ir.IntType(8 * dot.factor_bytes), value.type.count)
        )

    def select_lanes(value: Value, lane_indices: list[int]) -> Value:
        return builder.shuffle_vector(
            value, value, ir.Constant(ir.VectorType(I32, len(lane_indices)), lane_indices)
        )

    panel_evaluator, row_evaluator, new_totals = (
        create_term_evaluator(dot.span),
        create_term_evaluator(dot.terms),
        [],
    )
    evaluator, bits = Evaluator(context, corner), 8 * dot.factor_bytes

    def load_interleaved_weights(register: TileRegister) -> Value:
        """Returns the weights of `register` with each column's terms adjacent: loaded so, or
        evaluated one by one and packed.
        """
        if plan.interleaved:
            mask = register.mask and select_lanes(
                register.mask, [n // dot.terms for n in range(dot.span)]
            )
            return truncate_factor(
                panel_evaluator.evaluate(panel, TileRegister({**register.offsets, depth: 0}, mask))
            )
        term_values = [
            evaluator.evaluate(panel, register.merge_with(TileRegister({depth: n})))
            for n in range(dot.terms)
        ]
        words = (
            builder.shl(
                builder.and_(term_value, make_constant(term_value.type, (1 << bits) - 1)),
                make_constant(term_value.type, bits * n),
            )
            for n, term_value in enumerate(term_values)
        )
        return builder.bitcast(
            reduce(builder.or_, words), ir.VectorType(ir.IntType(bits), dot.span)
        )

    for register, total in zip(scope.registers, totals):
        weights, offsets = load_interleaved_weights(register), {**register.offsets, depth: 0}
        terms = emit_splat(
            builder,
            builder.bitcast(
                truncate_factor(row_evaluator.evaluate(row, TileRegister(offsets))), I32
            ),
            dot.lanes,
        )
        factors = builder.bitcast(terms, weights.type), weights
        new_totals.append(_INSTRUCTIONS[dot.instruction](builder, total, *factors))
    return new_totals


class DotTile:
    """A register tile that is summed with dot-product instructions. Each result has its own
    accumulator register during the reduction, and one lane afterwards.
    """

    def __init__(
        self, context: KernelContext, kernel: Kernel, tiles: Tiles, scope: TileScope
    ) -> None:
        plan, self.builder = context.plan, context.builder
        assert plan.dot is not None and plan.vector is not None
        self.dot, self.loop, self.lanes = plan.dot, kernel.reductions[-1], plan.lanes
        self.kernel, self.arithmetic = kernel, tiles.arithmetic
        lanes = replace(plan.inner_kernel, lanes=self.dot.span)
        self.context = replace(context, plan=replace(plan, vector=self.loop, inner_kernel=lanes))
        self.results = [
            list(_split_into_lanes(register, plan.vector, self.lanes))
            for register in scope.registers
        ]

    def create_zero_accumulators(self) -> list[Value]:
        accumulator_type = I32 if self.dot.lanes == 1 else ir.VectorType(I32, self.dot.lanes)
        return [make_constant(accumulator_type, 0) for row in self.results for _ in row]

    def add_terms(self, scope: TileScope, totals: list[Value]) -> list[Value]:
        """Emits the innermost reduction onto `totals`, and returns the new accumulators.

        A remainder is one full step that overlaps the previous one, with the repeated terms masked.
        """
        span, depth = self.dot.span, self.kernel.estimate_extent(self.loop)
        steps = depth // span
        unroll_factor = max(n for n in range(1, _MAX_UNROLLED_STEPS + 1) if steps % n == 0)
        # a core with vector accumulators hides the loop overhead
        unroll_factor = unroll_factor if self.dot.lanes == 1 else 1

        def emit_unrolled_steps(first: Value, totals: list[Value]) -> list[Value]:
            evaluator = Evaluator(self.context, {**scope.corner, self.loop: first})
            for offset in range(0, unroll_factor * span, span):
                totals = self._emit_step(evaluator, offset, totals, 0)
            return totals

        totals = self.arithmetic.emit_loop(
            0, steps * span, unroll_factor * span, totals, emit_unrolled_steps
        )
        if depth % span:
            evaluator = Evaluator(
                self.context, {**scope.corner, self.loop: self.arithmetic.materialize_index(0)}
            )
            totals = self._emit_step(evaluator, depth - span, totals, -depth % span)
        return totals

    def _emit_step(
        self, evaluator: Evaluator, offset: int, totals: list[Value], skipped_terms: int
    ) -> list[Value]:
        """Adds the dot products at `offset` to `totals`, without the first `skipped_terms`
        terms.
        """
        builder, span, new_totals = self.builder, self.dot.span, []
        narrow = ir.VectorType(ir.IntType(8 * self.dot.factor_bytes), span)
        for register, total in zip((register for row in self.results for register in row), totals):
            wide = (
                evaluator.evaluate(f, register.merge_with(TileRegister({self.loop: offset})))
                for f in self.kernel.factors
            )
            left, right = (builder.trunc(factor, narrow) for factor in wide)
            if skipped_terms:
                is_new = ir.Constant(
                    ir.VectorType(I1, span), [int(n >= skipped_terms) for n in range(span)]
                )
                left = builder.and_(left, builder.sext(is_new, narrow))
            new_totals.append(_INSTRUCTIONS[self.dot.instruction](builder, total, left, right))
        return new_totals

    def gather_results(self, totals: Sequence[Value]) -> list[Value]:
        """Returns one vector for each register of the tile, with each of `totals` reduced to one
        lane.
        """
        remaining_totals, zero = iter(totals), self.create_zero_accumulators()[0]
        rows = [
            [next(remaining_totals) for _ in row] + [zero] * (self.lanes - len(row))
            for row in self.results
        ]
        return list(map(self._pack_scalars if self.dot.lanes == 1 else self._reduce_vectors, rows))

    def _pack_scalars(self, scalars: Sequence[Value]) -> Value:
        def insert_lane(vector: Value, lane: int) -> Value:
            return self.builder.insert_element(vector, scalars[lane], I32(lane))

        empty = make_constant(ir.VectorType(I32, self.lanes), 0)
        return scalars[0] if self.lanes == 1 else reduce(insert_lane, range(self.lanes), empty)

    def _reduce_vectors(self, vectors: Sequence[Value]) -> Value:
        """Adds adjacent lanes of pairs of `vectors`, until one vector is left with one lane for
        each input.
        """
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2])
            vectors = [self._add_adjacent_lanes(*pair, pair[0].type.count) for pair in pairs]
        (vector,) = vectors
        while vector.type.count > self.lanes:
            vector = self._add_adjacent_lanes(vector, vector, vector.type.count // 2)
        return vector

    def _add_adjacent_lanes(self, low: Value, high: Value, count: int) -> Value:
        even_and_odd_lanes = (list(range(first, 2 * count, 2)) for first in (0, 1))
        masks = (
            ir.Constant(ir.VectorType(I32, count), lane_indices)
            for lane_indices in even_and_odd_lanes
        )
        return self.builder.add(*(self.builder.shuffle_vector(low, high, mask) for mask in masks))


def _split_into_lanes(register: TileRegister, loop: int, lanes: int) -> Sequence[TileRegister]:
    """Returns a scalar position for each active lane of `register`, whose vector loop is `loop`."""
    active_lanes = (
        lanes
        if register.mask is None
        else sum(mask_bit.constant for mask_bit in register.mask.constant)
    )
    return [
        TileRegister({**register.offsets, loop: register.offsets[loop] + lane})
        for lane in range(active_lanes)
    ]
