"""Emits a nest as a linalg op."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from xdsl.builder import Builder
from xdsl.dialects import arith, memref, tensor
from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    TensorType,
    i1,
    i32,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineMap

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    CapturedValue,
    Expression,
    Gather,
    IndexValue,
    Read,
    rewrite,
    walk,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.lifting import MAX_BODY_OPS, cache_lifted_op
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import create_dense_array
from memplan.dialects.standard.linalg_named import create_fill
from memplan.dialects.values import get_element_type
from memplan.passes.nest_rewriter import NestRewriter


def emit_nest(
    rewriter: NestRewriter, nest: Nest[Size], unused_inputs: Sequence[Read] = ()
) -> Operation:
    """Inserts a `linalg.generic` or `linalg.fill` that computes `nest`, and returns it.

    Each operand is sliced to the region that its indices access. `unused_inputs` become inputs
    although the body does not read them.
    """
    on_buffers = isinstance(nest.output.destination.type, MemRefType)
    targets = [_slice_operand(rewriter, nest, Read(o.destination, o.indices)) for o in nest.outputs]
    operands: dict[Expression, Read] = {
        read: _slice_operand(rewriter, nest, read) for read in nest.reads
    }
    if on_buffers and not nest.reductions:
        # A read of the element being written uses the output's block argument, and needs no input.
        output_reads: dict[Expression, Expression] = {
            read: Accumulator(targets.index(access))
            for read, access in operands.items()
            if access in targets
        }
        nest = nest.rewrite_expressions(lambda node: output_reads.get(node, node))
        operands = {read: access for read, access in operands.items() if read not in output_reads}
    destinations = [target.source for target in targets]
    result_types = [] if on_buffers else [destination.type for destination in destinations]
    value = nest.output.value
    is_uniform = isinstance(value, CapturedValue) or (
        isinstance(value, Apply) and not value.operands
    )
    covers_output = nest.elementwise and targets[0].indices == make_identity_indices(
        len(nest.extents)
    )
    if is_uniform and covers_output and not nest.checks:
        scalar = emit_scalar(rewriter, value)
        return rewriter.insert(create_fill(scalar, destinations))

    inputs = list(dict.fromkeys([*operands.values(), *unused_inputs]))
    used_indices = {index for read in (*inputs, *targets) for index in read.indices}
    for loop, extent in zip(make_identity_indices(len(nest.extents)), nest.extents):
        if loop not in used_indices:
            # Linalg infers a loop's extent from an operand, so this loop needs a dummy input.
            inputs.append(
                Read(
                    rewriter.create_empty([extent], i1, MemRefType if on_buffers else TensorType),
                    (loop,),
                )
            )
    block = Block(arg_types=[get_element_type(read.source) for read in (*inputs, *targets)])
    input_arguments = {
        read: block.args[inputs.index(operand)] for read, operand in operands.items()
    }
    carried = {Accumulator(n): argument for n, argument in enumerate(block.args[len(inputs) :])}
    body = _ExpressionEmitter(block.add_op, {**input_arguments, **carried})
    for check in nest.checks:
        body.emit(check)
    block.add_op(YieldOp.create(operands=[body.emit(output.value) for output in nest.outputs]))
    loop_count = len(nest.extents)
    # `create` bypasses xDSL's constructor, which would dominate the run time of a pass.
    op = rewriter.insert(
        linalg.GenericOp.create(
            operands=[read.source for read in (*inputs, *targets)],
            result_types=result_types,
            properties={
                "indexing_maps": _create_indexing_maps(
                    loop_count, *(read.indices for read in (*inputs, *targets))
                ),
                "iterator_types": _create_iterator_types(loop_count, *nest.reductions),
                "operandSegmentSizes": create_dense_array(i32, len(inputs), len(targets)),
            },
            regions=[Region(block)],
        )
    )
    # Cache the nest only if lifting would reproduce it: indices and outer values may change form.
    is_round_trippable = all(
        isinstance(node, Read | Apply | Accumulator) for node in nest.expressions
    )
    if is_round_trippable and not nest.checks and len(nest.expressions) <= MAX_BODY_OPS // 2:
        values: Sequence[Expression] = nest.roots
        if any(read is not operand for read, operand in operands.items()):
            values = rewrite(values, lambda node: operands.get(node, node))
        cache_lifted_op(op, [(read.source, read.indices) for read in (*inputs, *targets)], values)
    return op


def emit_scalar(builder: Builder, expression: Expression) -> SSAValue:
    """Emits `expression`, which must use no loop and no `Read`, and returns its value."""
    return _ExpressionEmitter(builder.insert, {}).emit(expression)


@lru_cache(maxsize=1024)
def _create_indexing_maps(loop_count: int, *operands: tuple[Index, ...]) -> Attribute:
    results = (tuple(index.to_affine() for index in indices) for indices in operands)
    return ArrayAttr(
        AffineMapAttr(AffineMap(loop_count, 0, expressions)) for expressions in results
    )


@cache
def _create_iterator_types(loop_count: int, *reductions: int) -> Attribute:
    iterator_types = IteratorTypeAttr.parallel(), IteratorTypeAttr.reduction()
    return ArrayAttr(iterator_types[loop in reductions] for loop in range(loop_count))


def _slice_operand(rewriter: NestRewriter, nest: Nest[Size], read: Read) -> Read:
    """Returns `read` as an access to a slice of its source, in a form that an indexing map can
    express: the indices have no symbols, and an axis that one loop indexes has that loop's extent.
    """
    source_shape = rewriter.sizes.infer_shape(read.source)
    loop_extents = dict(zip(make_identity_indices(len(nest.extents)), nest.extents))
    if source_shape == tuple(map(loop_extents.get, read.indices)):
        return read
    is_output = any(read is Read(output.destination, output.indices) for output in nest.outputs)
    offsets, shape, strides = [], [], [1] * len(read.indices)
    for axis, (index, size) in enumerate(zip(read.indices, source_shape)):
        if (loop := index.strided_loop if is_output else index.loop) is not None:
            offsets.append(index.offset)
            shape.append(nest.extents[loop])
            strides[axis] = index.get_coefficient(loop)
        elif not index.terms and (index.symbols or isinstance(read.source.type, MemRefType)):
            offsets.append(index)
            shape.append(Size.from_value(1))
        else:
            offsets.append(index.offset if index.symbols else Index())
            remaining_size = size - rewriter.offset_to_size(offsets[-1])
            if index.symbols and sum(nest.extents[n].constant is None for n in index.loops) > 1:
                # A window of dynamic size may be larger than its input, which makes the slice
                # empty.
                remaining_size = rewriter.sizes.algebra.make_max(remaining_size, Size.from_value(0))
            shape.append(remaining_size)
    axes = zip(read.indices, offsets, strides)
    indices = tuple((index - offset) // stride for index, offset, stride in axes)
    return Read(rewriter.slice(read.source, offsets, shape, strides), indices)


class _ExpressionEmitter:
    """Emits expressions as scalar ops through `add`. `values` maps those already emitted to their
    results.
    """

    def __init__(
        self, add: Callable[[Operation], object], values: dict[Expression, SSAValue]
    ) -> None:
        self._add, self.values = add, values

    def emit(self, root: Expression) -> SSAValue:
        """Emits the subexpressions of `root` that have no value yet, and returns the value of
        `root`.
        """
        for node in walk(root):
            if node not in self.values:
                self.values[node] = self._emit_node(node, [self.values[c] for c in node.children])
        return self.values[root]

    def _emit_node(self, expression: Expression, operands: list[SSAValue]) -> SSAValue:
        match expression:
            case CapturedValue(value):
                return value
            case IndexValue(index):
                return self._emit_index(index)
            case Gather(source) if isinstance(source.type, TensorType):
                op = tensor.ExtractOp(source, operands, get_element_type(source))
            case Gather(source):
                op = memref.LoadOp.get(source, operands)
            case _:
                assert isinstance(expression, Apply)
                op = expression.operator.create(operands)
        self._add(op)
        return op.results[0] if op.results else operands[0]

    def _emit_index(self, index: Index) -> SSAValue:
        """Emits the `arith` ops that compute `index`."""
        summands = [(symbol, factor) for symbol, factor in index.symbols]
        for term, factor in index.terms:
            if isinstance(term, int):
                summands.append((self._add_op(linalg.IndexOp(term)), factor))
                continue
            dividend, divisor = self._emit_index(term.dividend), self._emit_constant(term.divisor)
            quotient = self._add_op(arith.FloorDivSIOp(dividend, divisor))
            remainder_terms = [(dividend, factor), (quotient, -factor * term.divisor)]
            summands += remainder_terms if term.remainder else [(quotient, factor)]
        total = self._emit_constant(index.constant) if index.constant or not summands else None
        for summand, factor in summands:
            if factor != 1:
                summand = self._add_op(arith.MuliOp(summand, self._emit_constant(factor)))
            total = summand if total is None else self._add_op(arith.AddiOp(total, summand))
        assert total is not None
        return total

    def _emit_constant(self, value: int) -> SSAValue:
        return self._add_op(arith.ConstantOp(IntegerAttr(value, IndexType())))

    def _add_op(self, op: Operation) -> SSAValue:
        self._add(op)
        return op.results[0]
