"""Stores the integer codes of a quantized factor as bytes or packed nibbles.

The quantized loop is split so that no index needs a division: into a loop over blocks, a loop
within a block and, for 4-bit codes, a loop within a byte.
"""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import AnyFloat, IndexType, IntegerAttr, IntegerType, i8, i32

from memplan.analysis.nests.expressions import (
    Expression,
    IndexValue,
    Read,
    collect_expression_loops,
    get_expression_type,
    make_binary,
    make_conversion,
    make_literal,
    replace_subexpression,
    rewrite,
    substitute_loops,
    walk,
    walk_indices,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.precision import compute_value_range
from memplan.analysis.sizes.polynomial import Size
from memplan.passes.tensor.rewriter import TensorRewriter


class LoopSplit:
    """Splits `loop` of `nest` in two. The inner loop has `count` iterations and goes last."""

    def __init__(self, nest: Nest[Size], loop: int, count: int) -> None:
        self.inner = len(nest.extents)
        self._loops = list(make_identity_indices(self.inner))
        self._loops[loop] = self._loops[loop] * count + Index.from_loop(self.inner)
        self._extents = [*nest.extents, Size.from_value(count)]
        self._extents[loop] = Size.from_value((nest.extents[loop].constant or 0) // count)
        self.nest = nest.with_loops(self._extents, self._loops).rewrite_expressions(
            self._simplify_divisions
        )

    def remap(self, value: Expression) -> Expression:
        """Returns `value` in terms of the new loops."""
        return rewrite(
            [value], lambda node: self._simplify_divisions(substitute_loops(node, self._loops))
        )[0]

    def _simplify_divisions(self, node: Expression) -> Expression:
        if isinstance(node, Read):
            return Read(
                node.source,
                tuple(index.simplify_divisions(self._extents) for index in node.indices),
            )
        return (
            IndexValue(node.index.simplify_divisions(self._extents))
            if isinstance(node, IndexValue)
            else node
        )


def pack_quantized_factor(
    rewriter: TensorRewriter, nest: Nest[Size], value: Expression
) -> Nest[Size] | None:
    """Returns `nest` with the dequantizing factor `value` reading packed codes.

    Returns None unless the factor varies within a block only by an integer of at most 8 bits.
    """
    reduction_loops = [loop for loop in nest.reductions if loop in collect_expression_loops(value)]
    if not reduction_loops or not all(
        nest.extents[loop].constant for loop in collect_expression_loops(value)
    ):
        return None
    scales = [
        e
        for e in walk(value)
        if isinstance(e, Read) and isinstance(get_expression_type(e), AnyFloat)
    ]
    blocks = {(d.dividend.loop, d.divisor) for e in scales for i in e.indices for d in i.divisions}
    loop = max(reduction_loops, key=lambda candidate: nest.extents[candidate].constant or 0)
    if blocks:
        (loop, block_size), *others = blocks
        if others or loop not in reduction_loops or (nest.extents[loop].constant or 0) % block_size:
            return None
        split = LoopSplit(nest, loop, block_size)
        nest, value, loop = split.nest, split.remap(value), split.inner
    if (packed := pack_codes(rewriter, nest, value, loop)) is None:
        return None
    nest, value = packed

    def is_packed_per_block(node: Expression) -> bool:
        """Returns whether `node` is constant within a block and has a division, like a packed zero
        point.
        """
        return loop not in collect_expression_loops(node) and any(
            i.divisions for i in walk_indices(node)
        )

    while subexpression := next(filter(is_packed_per_block, reversed(walk(value))), None):
        stored = rewriter.materialize_expression(
            subexpression,
            sorted(collect_expression_loops(subexpression)),
            nest.extents,
            get_expression_type(subexpression),
        )
        nest = nest.with_output(
            value=replace_subexpression(nest.output.value, subexpression, stored)
        )
        value = replace_subexpression(value, subexpression, stored)
    return nest


def pack_codes(
    rewriter: TensorRewriter, nest: Nest[Size], value: Expression, loop: int
) -> tuple[Nest[Size], Expression] | None:
    """Returns `nest` and `value` with the codes along `loop` read from bytes, or None."""
    match = _find_codes(rewriter, value, loop)
    if match is None:
        return None
    codes, bits, is_signed = match
    code_type, widen = get_expression_type(codes), arith.ExtSIOp if is_signed else arith.ExtUIOp
    word = codes if code_type == i32 else make_conversion(widen, code_type, i32, codes)
    if bits == 4 and (nest.extents[loop].constant or 1) % 2 == 0:
        split = LoopSplit(nest, loop, 2)
        nest, value, codes, word = split.nest, *map(split.remap, (value, codes, word))
        decoded = _store_nibbles(rewriter, nest.extents, word, is_signed)
    else:
        decoded = make_conversion(widen, i8, i32, _store_bytes(rewriter, nest.extents, word))
    if code_type != i32:
        decoded = make_conversion(arith.TruncIOp, i32, code_type, decoded)
    nest = nest.rewrite_expressions(lambda node: decoded if node is codes else node)
    return nest, replace_subexpression(value, codes, decoded)


def _find_codes(
    rewriter: TensorRewriter, value: Expression, loop: int
) -> tuple[Expression, int, bool] | None:
    """Finds the narrowest integer subexpression of `value` that contains all that varies with
    `loop`.

    Returns it with its bit width and whether it is signed, or None.
    """

    def find_producer_value(read: Read) -> Expression | None:
        producer = rewriter.find_elementwise_producer(read.source)
        return producer.output.value if producer else None

    varying = {
        node for node in walk(value) if not node.children and loop in collect_expression_loops(node)
    }
    candidates = []
    for node in reversed(walk(value)):
        node_type, descendants = get_expression_type(node), walk(node)
        if (
            isinstance(node_type, IntegerType)
            and 8 <= node_type.bitwidth <= 32
            and varying <= {*descendants}
        ):
            low, high = compute_value_range(node, find_producer_value)
            for bits in (4, 8) if varying else ():
                if low >= -(1 << bits - 1) and high < 1 << bits - 1:
                    candidates.append((node, bits, True))
                elif low >= 0 and high < 1 << bits:
                    candidates.append((node, bits, False))
    return min(candidates, key=lambda option: option[1], default=None)


def _create_i32(value: int) -> Expression:
    return make_literal(IntegerAttr(value, i32))


def _store_bytes(rewriter: TensorRewriter, extents: Sequence[Size], word: Expression) -> Read:
    byte = make_conversion(arith.TruncIOp, i32, i8, word)
    return rewriter.materialize_expression(
        byte, sorted(collect_expression_loops(word)), extents, i8
    )


def _store_nibbles(
    rewriter: TensorRewriter, extents: Sequence[Size], word: Expression, is_signed: bool
) -> Expression:
    """Stores `word` as two nibbles per byte, and returns the expression that decodes it.

    The last loop selects the nibble, the low one first.
    """
    *loops, nibble = make_identity_indices(len(extents))
    low, high = (
        rewrite([word], lambda e, n=n: substitute_loops(e, [*loops, Index.from_offset(n)]))[0]
        for n in (0, 1)
    )
    low, high = (
        make_binary(arith.AndIOp, i32, low, _create_i32(15)),
        make_binary(arith.ShLIOp, i32, high, _create_i32(4)),
    )
    stored = _store_bytes(rewriter, extents, make_binary(arith.OrIOp, i32, low, high))
    word = make_conversion(arith.ExtSIOp if is_signed else arith.ExtUIOp, i8, i32, stored)
    shift = make_conversion(
        arith.IndexCastOp,
        IndexType(),
        i32,
        IndexValue(nibble * -4 + 28 if is_signed else nibble * 4),
    )
    if is_signed:
        return make_binary(
            arith.ShRSIOp, i32, make_binary(arith.ShLIOp, i32, word, shift), _create_i32(28)
        )
    return make_binary(
        arith.AndIOp, i32, make_binary(arith.ShRUIOp, i32, word, shift), _create_i32(15)
    )
