"""Shortens a pooling window that lies mostly in padding."""

from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import FloatAttr, IntegerAttr
from xdsl.dialects.tensor import PadOp
from xdsl.ir import SSAValue

from memplan.analysis.nests.expressions import Apply, Read
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import COMBINERS, Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.tensor.pad_concat import get_pad_or_concat_inputs, pad_source_for_reads
from memplan.passes.tensor.rewriter import TensorRewriter

_WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui")


def trim_pooling_window(rewriter: TensorRewriter, nest: Nest[Size]) -> Nest[Size]:
    """Returns `nest` without the window taps that read only padding, if that halves the window.

    One padding tap is kept at each trimmed end, so the result is bit-identical.
    """
    match = _find_padded_read(rewriter, nest)
    if match is None:
        return nest
    read, pad = match
    lows = pad.static_low.get_values()
    indices = tuple(map(Index.__sub__, read.indices, lows))
    extents, loops = list(nest.extents), list(make_identity_indices(len(nest.extents)))
    for index, size in zip(indices, rewriter.sizes.infer_shape(pad.source)):
        for tap in index.loops.intersection(nest.reductions):
            taps = _compute_needed_taps(nest, index, tap, size)
            if taps and 2 * len(taps) <= (extents[tap].constant or 0):
                extents[tap], loops[tap] = (
                    Size.from_value(len(taps)),
                    Index.from_loop(tap) + taps.start,
                )
    if tuple(extents) == nest.extents:
        return nest
    unpadded = Read(pad.source, tuple(index.substitute(loops) for index in indices))
    (padded_read,) = pad_source_for_reads(rewriter, [unpadded], extents, _get_padding_value(pad))
    trimmed_nest = nest.with_loops(extents, loops)
    return trimmed_nest.rewrite_expressions(
        lambda node: padded_read if isinstance(node, Read) else node
    )


def _find_padded_read(rewriter: TensorRewriter, nest: Nest[Size]) -> tuple[Read, PadOp] | None:
    """Returns the read of a pad that `nest` accumulates, and that pad.

    Returns None unless accumulating the padding value more than once has no further effect.
    """
    if nest.checks or not nest.accumulation:
        return None
    combiner, read = nest.accumulation
    while isinstance(read, Apply) and read.name in _WIDENINGS:
        (read,) = read.operands
    if not (isinstance(read, Read) and isinstance(pad := read.source.owner, PadOp)):
        return None
    amounts = (*pad.static_low.get_values(), *pad.static_high.get_values())
    spans = (
        None if i.symbols or i.divisions else i.compute_bounds(nest.extents) for i in read.indices
    )
    if min(amounts, default=0) < 0 or not all(s and s[0].constant is not None for s in spans):
        return None
    if not get_pad_or_concat_inputs(rewriter, pad):
        return None
    neutral, defining_op = COMBINERS[combiner.name], _get_padding_value(pad).owner
    attribute = defining_op.value if isinstance(defining_op, ConstantOp) else None
    is_neutral = isinstance(attribute, IntegerAttr | FloatAttr) and attribute.value.data == neutral
    return (read, pad) if neutral is None or is_neutral else None


def _get_padding_value(pad: PadOp) -> SSAValue:
    (terminator,) = pad.region.block.ops
    return terminator.operands[0]


def _compute_needed_taps(nest: Nest[Size], index: Index, tap: int, size: Size) -> range | None:
    """Returns the range of loop `tap` where `index` can be within `[0, size)`, plus one at each
    end.
    """
    step, count = index.get_coefficient(tap), nest.extents[tap].constant
    span = (index - Index.from_loop(tap) * step).compute_bounds(nest.extents)
    low, high = (bound.constant for bound in span) if span else (None, None)
    if step <= 0 or not count or size.constant is None or low is None or high is None:
        return None
    first = min(max(0, -(high // step) - 1), count - 1)
    last = max(first, min(count - 1, (size.constant - 1 - low) // step + 1))
    return range(first, last + 1)
