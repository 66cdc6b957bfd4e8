"""The `fuse` pass, which fuses elementwise ops into consumers or into a preceding reduction."""

from dataclasses import dataclass, replace
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import IntegerType, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from memplan.analysis.nests.expressions import (
    Expression,
    Read,
    can_express_reads,
    collect_expression_loops,
)
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.lifting import MAX_BODY_OPS
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.locations import merge_locations
from memplan.dialects.values import get_element_type
from memplan.passes.nest_writer import emit_nest
from memplan.passes.tensor.constants import MAX_RECOMPUTED_COST
from memplan.passes.tensor.fuse.epilogues import attach_epilogue
from memplan.passes.tensor.rewriter import (
    BACKWARDS,
    FORWARDS,
    TensorRewriter,
    rewrite_to_fixpoint,
    substitute_result_indices,
)

_MAX_DUPLICATED_COST = 3
_MAX_READS = 16
_MIN_EXPANSION = 4
"""A producer whose result is this many times as large as its inputs may cost more to duplicate."""


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Fuses elementwise chains first, so that a reduction gets a whole chain as its epilogue."""

    name = "fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_to_fixpoint(
            op,
            (partial(_fuse_into_consumers, chains_only=True), BACKWARDS),
            (attach_epilogue, FORWARDS),
            (partial(_fuse_into_consumers, chains_only=False), BACKWARDS),
        )


def _fuse_into_consumers(rewriter: TensorRewriter, op: Operation, *, chains_only: bool) -> None:
    """Inlines the elementwise `op` into all its consumers, if that is profitable.

    With `chains_only`, it does so only for a single elementwise consumer that reads each element
    once.
    """
    result = op.results[0]
    producer = rewriter.find_elementwise_producer(result)
    if producer is None or rewriter.constants.is_stored(result):
        return
    if not (consumers := _collect_consumers(rewriter, result)):
        return
    reads = [
        (nest, read) for nest in consumers.values() for read in nest.reads if read.source is result
    ]
    if len(reads) == 1 and _reads_elements_once(rewriter, *reads[0]):
        nest, read = reads[0]
        in_chain = nest.elementwise and all(
            i.loop is not None or not i.varies for i in read.indices
        )
        if (chains_only and not in_chain) or _is_contraction(nest):
            return
        if not nest.elementwise and _is_narrowing_epilogue(rewriter, producer):
            return
    elif chains_only or not _should_duplicate(rewriter, producer, reads):
        return
    if not all(
        _fits_in_one_op(_inline_producer(producer, result, nest)) for nest in consumers.values()
    ):
        return
    for consumer in consumers:
        # One consumer may feed another, so its nest is looked up again.
        if consumer.parent is not None and (nest := rewriter.get_nest(consumer)):
            # Run-time errors report the main location, so it must be that of the op that can fail.
            is_producer_main = (
                (producer.checks or producer.gathers) and nest.elementwise and not nest.gathers
            )
            main, other = (op, consumer) if is_producer_main else (consumer, op)
            consumer.location = merge_locations(main, other, consumer)
            rewriter.visit(consumer)
            rewriter.replace(
                consumer, emit_nest(rewriter, _inline_producer(producer, result, nest)).results
            )
    if op.parent is not None and not result.uses:
        rewriter.erase(op)


def _fits_in_one_op(nest: Nest[Size]) -> bool:
    is_small = len(nest.expressions) <= MAX_BODY_OPS // 2 and len(nest.reads) <= _MAX_READS
    return is_small and can_express_reads(*nest.reads)


def _collect_consumers(rewriter: TensorRewriter, value: SSAValue) -> dict[Operation, Nest[Size]]:
    """Returns the users of `value` and their nests, or {} unless all are linalg inputs in its
    block.
    """
    consumers = {}
    for use in value.uses:
        op = use.operation
        nest = rewriter.get_nest(op) if op.parent is value.owner.parent else None
        if nest is None or any(output.destination is value for output in nest.outputs):
            return {}
        consumers[op] = nest
    return consumers


def _reads_elements_once(rewriter: TensorRewriter, nest: Nest[Size], read: Read) -> bool:
    """Returns whether `read` visits every element of its source exactly once."""
    uses_all_loops = len(collect_expression_loops(read)) == len(nest.extents)
    uses_loops_once = sum(len(index.loops) for index in read.indices) == len(nest.extents)
    has_equal_size = Size.from_product(nest.extents) == Size.from_product(
        rewriter.sizes.infer_shape(read.source)
    )
    return (
        uses_all_loops
        and uses_loops_once
        and has_equal_size
        and all(_is_injective(nest, i) for i in read.indices)
    )


def _is_injective(nest: Nest[Size], index: Index) -> bool:
    """Returns whether `index` is a dense linearization of its loops, so that no value repeats."""
    stride = Size.from_value(1)
    for term, coefficient in sorted(index.terms, key=lambda pair: abs(pair[1])):
        if not isinstance(term, int) or stride != abs(coefficient):
            return False
        stride = stride * nest.extents[term]
    return True


def _is_narrowing_epilogue(rewriter: TensorRewriter, producer: Nest[Size]) -> bool:
    """Returns whether `producer` narrows the result of an integer contraction.

    Fusing it into that contraction is better, because the wide accumulators are then not stored.
    """
    result_bytes = rewriter.estimate_bytes(producer.output.destination)
    wider_sources = (
        read.source
        for read in producer.reads
        if rewriter.estimate_bytes(read.source) > result_bytes
    )
    source_nests = (
        rewriter.get_nest(x.owner)
        for x in wider_sources
        if isinstance(get_element_type(x), IntegerType)
    )
    return any(nest and nest.factors for nest in source_nests)


def _is_contraction(nest: Nest[Size]) -> bool:
    """Returns whether `nest` reuses a factor across a loop, so an inlined factor would be
    recomputed.
    """
    return any(len(collect_expression_loops(factor)) < len(nest.extents) for factor in nest.factors)


def _should_duplicate(
    rewriter: TensorRewriter, producer: Nest[Size], reads: list[tuple[Nest[Size], Read]]
) -> bool:
    """Returns whether `producer` may be recomputed at each of `reads`.

    It must be cheap, and its inputs, which stay live longer, must not be much larger than its
    result.
    """
    if producer.checks or any(_is_contraction(nest) for nest, _ in reads):
        return False
    sources = (access.source for access in (*producer.reads, *producer.gathers))
    input_bytes = sum(
        rewriter.estimate_bytes(source)
        for source in sources
        if not rewriter.constants.is_stored(source)
    )
    if _MIN_EXPANSION * input_bytes <= rewriter.estimate_bytes(producer.output.destination):
        return producer.cost <= MAX_RECOMPUTED_COST
    is_computed_once = all(
        rewriter.estimate_iterations(nest) <= rewriter.estimate_iterations(producer)
        for nest, _ in reads
    )
    has_small_inputs = input_bytes <= rewriter.estimate_bytes(producer.output.destination) * 9 // 8
    return is_computed_once and has_small_inputs and producer.cost <= _MAX_DUPLICATED_COST


def _inline_producer(producer: Nest[Size], result: SSAValue, consumer: Nest[Size]) -> Nest[Size]:
    """Returns `consumer` with each read of `result` replaced by the body of `producer`."""
    checks: list[Expression] = []

    def inline_read(node: Expression) -> Expression:
        if not isinstance(node, Read) or node.source is not result:
            return node
        *inlined_checks, value = substitute_result_indices(producer, node.indices, *producer.roots)
        checks.extend(inlined_checks)
        return value

    fused = consumer.rewrite_expressions(inline_read)
    return replace(fused, checks=(*checks, *fused.checks))
