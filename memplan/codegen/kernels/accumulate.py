"""Emits one register tile: its initial values, its reduction loops and its stores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product

from llvmlite import ir

from memplan.analysis.nests.expressions import Accumulator, walk
from memplan.analysis.nests.nest import COMBINERS
from memplan.codegen.kernels.dot_products import DotTile, emit_interleaved_step
from memplan.codegen.kernels.evaluate import Evaluator, KernelContext, TileRegister, is_vector
from memplan.codegen.kernels.kernel import Kernel
from memplan.codegen.kernels.prefetch import Prefetcher
from memplan.codegen.kernels.schedule import BlockScaling
from memplan.codegen.kernels.tiles import Tiles, TileScope
from memplan.codegen.values import (
    I32,
    Value,
    call_intrinsic,
    get_llvm_type,
    make_constant,
)


class ReductionEmitter:
    """Emits the code of a kernel's register tiles."""

    def __init__(
        self, context: KernelContext, kernel: Kernel, tiles: Tiles, prefetcher: Prefetcher
    ) -> None:
        self.context, self.kernel, self.tiles, self.prefetcher = context, kernel, tiles, prefetcher
        self.builder, self.plan, self.target = context.builder, context.plan, context.target

    def emit_tile(self, scope: TileScope) -> None:
        """Emits the initialization, the reduction and the stores of the tile at `scope`."""

        def get_row_offsets(register: TileRegister) -> list[int]:
            return [offset for loop, offset in register.offsets.items() if loop != self.plan.vector]

        # Order by row, so that one register serves all of the rows' broadcasts. LLVM keeps this
        # order, and would spill accumulators in column order.
        scope = replace(scope, registers=tuple(sorted(scope.registers, key=get_row_offsets)))
        kernel, evaluator = self.kernel, Evaluator(self.context, scope.corner)
        self.prefetcher.prefetch_tile_outputs(kernel, evaluator, scope.registers)
        if self.plan.dot and not self.plan.interleaved:
            totals = [[total] for total in self._reduce_with_dot_products(scope, evaluator)]
        elif kernel.combiner:
            totals = [[total] for total in self._reduce_reassociated(scope, evaluator)]
        else:
            totals = self._reduce_in_order(scope, evaluator)
        # Emit every load before the first store, so that no load is repeated.
        finished = [
            (result.address, evaluator.evaluate(result.finish, register, total), register)
            for register, total in zip(scope.registers, totals)
            for result in kernel.results
        ]
        for stored in finished:
            evaluator.store(*stored)

    def _emit_reduction(
        self,
        loops: Sequence[int],
        scope: TileScope,
        carried: list[Value],
        step: Callable[[Evaluator, Sequence[TileRegister], list[Value]], list[Value]],
    ) -> list[Value]:
        """Emits the reduction `loops` around `step`, and returns the final accumulators.

        `step` takes an evaluator, the tile's registers and the accumulators, which start as
        `carried`.
        """
        if loops:
            emit_inner_loops = partial(self._emit_reduction, loops[1:], step=step)
            return self.tiles.emit_tile_loop(loops[0], scope, carried, emit_inner_loops)
        self.prefetcher.emit_iteration_prefetches(scope)
        if self.plan.interleaved or (self.plan.scaled and self.plan.scaled.dot):
            return emit_interleaved_step(self.context, self.kernel, scope, carried)
        unrolled = self.plan.unrolled
        corner = {
            **scope.corner,
            **dict.fromkeys(unrolled, self.tiles.arithmetic.materialize_index(0)),
        }
        unrolled_offsets = product(*(range(self.kernel.estimate_extent(loop)) for loop in unrolled))
        iterations = [TileRegister(dict(zip(unrolled, offsets))) for offsets in unrolled_offsets]
        evaluator = Evaluator(self.context, corner)
        for iteration in iterations:
            registers = [register.merge_with(iteration) for register in scope.registers]
            for (index, register), check in product(enumerate(registers), self.kernel.checks):
                evaluator.evaluate(check, register, self._get_accumulators(carried, index))
            carried = step(evaluator, registers, carried)
        return carried

    def _get_accumulators(self, carried: list[Value], register_index: int) -> list[Value]:
        """Returns the values in `carried`, one per result, of the register at `register_index`."""
        count = len(self.kernel.results)
        return carried[register_index * count : (register_index + 1) * count]

    def _reduce_in_order(self, scope: TileScope, evaluator: Evaluator) -> list[list[Value]]:
        """Emits the reduction in program order, and returns each register's accumulators, one per
        result.
        """
        results = self.kernel.results
        carried_reads = {node for node in walk(*self.kernel.steps) if isinstance(node, Accumulator)}

        def emit_initial_value(index: int, register: TileRegister) -> Value:
            if self.kernel.reductions or Accumulator(index) in carried_reads:
                return evaluator.broadcast(evaluator.evaluate(results[index].start, register))
            return None

        def emit_step(
            evaluator: Evaluator, registers: Sequence[TileRegister], carried: list[Value]
        ) -> list[Value]:
            return [
                evaluator.broadcast(
                    evaluator.evaluate(
                        result.step, register, self._get_accumulators(carried, index)
                    )
                )
                for index, register in enumerate(registers)
                for result in results
            ]

        starts = [
            emit_initial_value(index, register)
            for register in scope.registers
            for index in range(len(results))
        ]
        totals = self._emit_reduction(self.plan.inner, scope, starts, emit_step)
        return [self._get_accumulators(totals, index) for index in range(len(scope.registers))]

    def _reduce_reassociated(self, scope: TileScope, evaluator: Evaluator) -> list[Value]:
        """Emits a reduction whose terms may be reordered, and returns each register's total.

        The terms are combined first and the initial value last, as when the ops run unfused.
        """
        combiner, result, plan = self.kernel.combiner, self.kernel.results[0], self.plan
        assert combiner is not None
        identity = COMBINERS[combiner.name]
        reduces_lanes = plan.vector is not None and plan.vector in self.kernel.reductions
        accumulators_per_register = (
            plan.tiles[plan.vector] // plan.lanes
            if reduces_lanes and plan.vector is not None
            else plan.partial_sums
        )

        def emit_initial_value(register: TileRegister) -> Value:
            if identity is None:
                return evaluator.evaluate(result.start, register)
            return make_constant(get_llvm_type(self.kernel.accumulator_type, self.target), identity)

        def emit_step(
            evaluator: Evaluator, registers: Sequence[TileRegister], carried: list[Value]
        ) -> list[Value]:
            carried, terms_per_register = list(carried), len(registers) // len(scope.registers)
            for index, register in enumerate(registers):
                accumulator_index = (
                    index // terms_per_register * accumulators_per_register
                    + index % terms_per_register
                )
                total = self._add_term(evaluator, register, carried[accumulator_index])
                if reduces_lanes and register.mask is not None:
                    total = self.builder.select(register.mask, total, carried[accumulator_index])
                carried[accumulator_index] = total
            return carried

        def combine_pair(left: Value, right: Value) -> Value:
            return evaluator.apply_operator(combiner, evaluator.broadcast_together([left, right]))

        initial_values = [
            evaluator.broadcast(emit_initial_value(register))
            for register in scope.registers
            for _ in range(accumulators_per_register)
        ]

        def emit_partial_sums(loops: Sequence[int], scope: TileScope) -> list[Value]:
            if plan.scaled and plan.scaled.dot:
                zeros = [make_constant(ir.VectorType(I32, plan.lanes), 0)] * len(initial_values)
                accumulators = self._emit_reduction(loops, scope, zeros, emit_step)
                return [
                    self.builder.sitofp(accumulator, initial_values[0].type)
                    for accumulator in accumulators
                ]
            accumulators = self._emit_reduction(loops, scope, initial_values, emit_step)
            return [
                reduce(combine_pair, accumulators[row : row + accumulators_per_register])
                for row in range(0, len(accumulators), accumulators_per_register)
            ]

        if plan.scaled:
            totals = self._reduce_scaled_blocks(
                plan.scaled, scope, initial_values[::accumulators_per_register], emit_partial_sums
            )
        else:
            totals = emit_partial_sums(plan.inner, scope)
        if reduces_lanes:
            totals = [self._reduce_lanes(total, combine_pair) for total in totals]
        if identity is None:
            return totals
        return [
            combine_pair(evaluator.evaluate(result.start, p), total)
            for p, total in zip(scope.registers, totals)
        ]

    def _reduce_scaled_blocks(
        self,
        scaled: BlockScaling,
        scope: TileScope,
        zeros: list[Value],
        emit_partial_sums: Callable[[Sequence[int], TileScope], list[Value]],
    ) -> list[Value]:
        """Emits a loop over quantization blocks that adds each block's sum, from
        `emit_partial_sums`, times its scales.
        """

        def add_block(scope: TileScope, totals: list[Value]) -> list[Value]:
            accumulators = emit_partial_sums(self.plan.inner[scaled.depth :], scope)
            evaluator = Evaluator(self.context, scope.corner)
            scales = (
                reduce(
                    self.builder.fmul,
                    (evaluator.broadcast(evaluator.evaluate(s, register)) for s in scaled.scales),
                )
                for register in scope.registers
            )
            return [
                call_intrinsic(self.builder, "fmuladd", operands)
                for operands in zip(scales, accumulators, totals)
            ]

        step = add_block
        for loop in reversed(self.plan.inner[: scaled.depth]):
            step = partial(self.tiles.emit_tile_loop, loop, body=step)
        return step(scope, zeros)

    def _reduce_with_dot_products(self, scope: TileScope, evaluator: Evaluator) -> list[Value]:
        """Emits the reduction with dot-product instructions, and returns each register's total."""
        tile, start = (
            DotTile(self.context, self.kernel, self.tiles, scope),
            self.kernel.results[0].start,
        )
        step = tile.add_terms
        for loop in reversed(self.plan.inner):
            step = partial(self.tiles.emit_tile_loop, loop, body=step)
        accumulators = zip(
            scope.registers, tile.gather_results(step(scope, tile.create_zero_accumulators()))
        )
        return [
            self.builder.add(evaluator.broadcast(evaluator.evaluate(start, p)), total)
            for p, total in accumulators
        ]

    def _add_term(self, evaluator: Evaluator, register: TileRegister, total: Value) -> Value:
        """Returns `total` combined with the term at `register`, by a fused multiply-add if
        possible.
        """
        kernel = self.kernel
        assert kernel.combiner is not None
        if kernel.factors and kernel.combiner.name == "arith.addf":
            pair = self.plan.scaled.factors if self.plan.scaled else kernel.factors
            factors = [evaluator.evaluate_factor(factor, register) for factor in pair]
            return call_intrinsic(self.builder, "fmuladd", [*factors, total])
        term = evaluator.broadcast(evaluator.evaluate(kernel.results[0].step, register))
        return evaluator.apply_operator(kernel.combiner, [total, term])

    def _reduce_lanes(self, vector: Value, combine_pair: Callable[[Value, Value], Value]) -> Value:
        """Reduces the lanes of `vector` to a scalar, by applying `combine_pair` to its halves."""
        if not is_vector(vector):
            return vector
        while (half := vector.type.count // 2) > 0:
            halves = (list(range(first, first + half)) for first in (0, half))
            masks = (ir.Constant(ir.VectorType(I32, half), lane_indices) for lane_indices in halves)
            vector = combine_pair(
                *(self.builder.shuffle_vector(vector, vector, mask) for mask in masks)
            )
        return self.builder.extract_element(vector, I32(0))
