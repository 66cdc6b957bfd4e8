"""Rewrites ops that xDSL rejects or lacks into equivalent ops that it accepts.

Every rewrite produces standard MLIR. The module must have passed memplan's verifier. An op that has
no equivalent is left unchanged, and xDSL reports it by name.
"""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.builder import Builder
from xdsl.dialects import affine, arith, memref, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    DenseIntOrFPElementsAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    NoneAttr,
    TensorType,
    i32,
    i64,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.locations import inherit_location
from memplan.dialects.memory import KillObjectOp
from memplan.dialects.standard import ADDED_OPS
from memplan.dialects.standard.affine import MaxOp
from memplan.dialects.standard.linalg_bodies import get_body_argument_type, has_unsigned_cast
from memplan.dialects.standard.linalg_named import UPSTREAM_NAMED_OPS, has_default_maps
from memplan.dialects.standard.memref_dma import split_dma_operands
from memplan.dialects.standard.tensor import GenerateOp
from memplan.dialects.structured import as_structured
from memplan.dialects.values import get_shape


def make_portable(module: Operation, keep_added_ops: bool = False) -> None:
    """Rewrites, in place, each op in `module` that upstream xDSL would reject.

    `keep_added_ops` skips the ops that xDSL lacks, which verify with memplan's own classes.
    """
    ops = list(module.walk(region_first=True))
    has_kills = any(isinstance(op, KillObjectOp) for op in ops)
    for op in ops:
        rewrite = _REWRITES.get(type(op))
        if op.name in ADDED_OPS:
            if not keep_added_ops:
                _apply_rewrite(op, rewrite or _generalize_linalg_op, has_kills)
        elif rewrite and not _is_accepted_by_xdsl(op):
            _apply_rewrite(op, rewrite, has_kills)


def _is_accepted_by_xdsl(op: Operation) -> bool:
    # xDSL's verifier accepts these, but its printer drops the maps and its parser rejects the cast.
    if op.name in UPSTREAM_NAMED_OPS and (
        has_unsigned_cast(op.attributes) or not has_default_maps(op)
    ):
        return False
    try:
        op.verify_()
        for inner in op.walk():
            if isinstance(inner, linalg.IndexOp):
                inner.verify_()
    except VerifyException:
        return False
    return True


class _ReplacementBuilder:
    """Inserts new ops before `op`, with its location, and records their results in `new_values`."""

    def __init__(self, op: Operation) -> None:
        self._op, self._builder = op, Builder(InsertPoint.before(op))
        self.new_values: list[SSAValue] = []

    def insert(self, op: Operation) -> Sequence[SSAValue]:
        inherit_location(self._builder.insert(op), self._op)
        self.new_values += op.results
        return op.results

    def __call__(self, op: Operation) -> SSAValue:
        return self.insert(op)[0]

    def create_index(self, value: int) -> SSAValue:
        return self(arith.ConstantOp(IntegerAttr(value, IndexType())))

    def cast(self, value: SSAValue, type_: Any) -> SSAValue:
        """Returns `value` cast to the tensor or memref type `type_`, or `value` if it has that
        type.
        """
        if value.type == type_:
            return value
        is_memref = isinstance(type_, MemRefType)
        return self(memref.CastOp.get(value, type_) if is_memref else tensor.CastOp(value, type_))

    def recreate_op(
        self, operands: Sequence[SSAValue], types: Sequence[Attribute]
    ) -> Sequence[SSAValue]:
        """Inserts a copy of the original op with new `operands` and result `types`, and moves the
        regions into it.
        """
        old_op = self._op
        return self.insert(
            old_op.create(
                operands=operands,
                result_types=types,
                properties=dict(old_op.properties),
                attributes=dict(old_op.attributes),
                regions=[old_op.detach_region(region) for region in old_op.regions],
            )
        )


Replacements = Sequence[SSAValue] | None
"""The values that replace an op's results. None if the op has no equivalent and nothing was
inserted.
"""


def _apply_rewrite(
    op: Operation, rewrite: Callable[[_ReplacementBuilder, Any], Replacements], has_kills: bool
) -> None:
    """Replaces `op` with what `rewrite` builds, unless that returns None.

    If the module `has_kills`, each new intermediate memref gets a `memory.kill_object`.
    """
    if (results := rewrite(builder := _ReplacementBuilder(op), op)) is not None:
        for value in builder.new_values if has_kills else ():  # each view holds a reference
            if isinstance(value.type, MemRefType) and value not in results:
                builder.insert(KillObjectOp.create(operands=[value]))
        for old, new in zip(op.results, results):
            new.name_hint = new.name_hint or old.name_hint
        Rewriter.replace_op(op, [], results)


def _with_shape(shaped_type: Any, shape: Sequence[int]) -> Any:
    if isinstance(shaped_type, TensorType):
        return TensorType(shaped_type.element_type, shape, shaped_type.encoding)
    return MemRefType(shaped_type.element_type, shape, shaped_type.layout, shaped_type.memory_space)


def _generalize_linalg_op(builder: _ReplacementBuilder, op: Operation) -> Replacements:
    """Rewrites the linalg `op` as a `linalg.generic`."""
    if (nest := as_structured(op)) is None:
        return None
    body = nest.body.parent.detach_block(nest.body) if nest.body.parent else nest.body
    iterator_types = IteratorTypeAttr.parallel(), IteratorTypeAttr.reduction()
    generic = linalg.GenericOp(
        nest.inputs,
        nest.outputs,
        Region(body),
        [AffineMapAttr(indexing_map) for indexing_map in nest.maps],
        [iterator_types[is_reduction] for is_reduction in nest.reductions],
        op.result_types,
    )
    implied_attributes = ("cast", "linalg.memoized_indexing_maps")
    generic.attributes.update(
        {key: value for key, value in op.attributes.items() if key not in implied_attributes}
    )
    return builder.insert(generic)


def _build_elementwise_generic(
    builder: _ReplacementBuilder,
    inputs: Sequence[SSAValue],
    sizes: Sequence[SSAValue],
    type_: Any,
    body: Block,
) -> Replacements:
    """Builds a `linalg.generic` that applies `body` elementwise to `inputs`, into a new tensor of
    `type_` with the dynamic `sizes`.
    """
    rank = type_.get_num_dims()
    body.insert_arg(type_.element_type, len(body.args))
    maps = [AffineMapAttr(AffineMap.identity(rank))] * (len(inputs) + 1)
    iterator_types = [IteratorTypeAttr.parallel()] * rank
    output = builder(tensor.EmptyOp(sizes, type_))
    return builder.insert(
        linalg.GenericOp(inputs, [output], Region(body), maps, iterator_types, [type_])
    )


def _rewrite_elementwise(builder: _ReplacementBuilder, op: Operation) -> Replacements:
    """Rewrites a select or cast on tensors as a `linalg.generic`: xDSL accepts only scalars."""
    if not isinstance(result_type := op.result_types[0], TensorType):
        return None
    body = Block(arg_types=map(get_body_argument_type, op.operand_types))
    scalar_op = op.create(
        operands=body.args,
        result_types=[result_type.element_type],
        properties=dict(op.properties),
        attributes=dict(op.attributes),
    )
    body.add_ops([scalar_op, linalg.YieldOp(scalar_op)])
    axes = [axis for axis, size in enumerate(result_type.get_shape()) if size == DYNAMIC_INDEX]
    sizes = [builder(tensor.DimOp(op.operands[0], builder.create_index(axis))) for axis in axes]
    return _build_elementwise_generic(builder, op.operands, sizes, result_type, body)


def _rewrite_generate(builder: _ReplacementBuilder, op: GenerateOp) -> Replacements:
    """Rewrites `tensor.generate` as a `linalg.generic` that uses `linalg.index`."""
    body = op.body.detach_block(op.body.block)
    for argument in reversed(body.args):
        Rewriter.insert_op(index_op := linalg.IndexOp(argument.index), InsertPoint.at_start(body))
        argument.replace_all_uses_with(index_op.result)
        body.erase_arg(argument)
    assert body.last_op is not None
    Rewriter.replace_op(body.last_op, linalg.YieldOp(*body.last_op.operands))
    return _build_elementwise_generic(builder, [], op.dynamic_sizes, op.result.type, body)


def _rewrite_affine_max(builder: _ReplacementBuilder, op: MaxOp) -> Replacements:
    """Rewrites `affine.max` as the negated `affine.min` of the negated expressions."""
    affine_map = op.map.data
    negated = AffineMap(
        affine_map.num_dims, affine_map.num_symbols, tuple(-result for result in affine_map.results)
    )
    minimum = builder(affine.MinOp(op.operands, AffineMapAttr(negated)))
    return [
        builder(affine.ApplyOp([minimum], AffineMapAttr(AffineMap.from_callable(lambda x: (-x,)))))
    ]


def _rewrite_copy(builder: _ReplacementBuilder, op: memref.CopyOp) -> Replacements:
    """Casts both operands to one shape: xDSL requires a size to be static in both or neither."""
    if not all(isinstance(type_, MemRefType) for type_ in op.operand_types):
        return None
    shape = [*map(max, get_shape(op.source), get_shape(op.destination))]  # `?` is negative
    return builder.recreate_op(
        [builder.cast(operand, _with_shape(operand.type, shape)) for operand in op.operands], []
    )


def _rewrite_with_result_shape(
    builder: _ReplacementBuilder, op: Operation, shape: Sequence[int]
) -> Replacements:
    """Recreates `op` with a result of `shape`, and casts that to the original result type."""
    (result,) = builder.recreate_op(op.operands, [_with_shape(op.result_types[0], shape)])
    return [builder.cast(result, op.result_types[0])]


def _rewrite_reinterpret_cast(
    builder: _ReplacementBuilder, op: memref.ReinterpretCastOp
) -> Replacements:
    if not isinstance(op.source.type, MemRefType):
        return None
    return _rewrite_with_result_shape(builder, op, op.static_sizes.get_values())


def _rewrite_pad(builder: _ReplacementBuilder, op: tensor.PadOp) -> Replacements:
    axes = zip(op.static_low.get_values(), get_shape(op.source), op.static_high.get_values())
    shape = [DYNAMIC_INDEX if DYNAMIC_INDEX in terms else sum(terms) for terms in axes]
    return _rewrite_with_result_shape(builder, op, shape)


def _rewrite_expand_shape(builder: _ReplacementBuilder, op: tensor.ExpandShapeOp) -> Replacements:
    """Rewrites the expansion of a rank-0 tensor, which xDSL rejects, as a `tensor.reshape`."""
    if get_shape(op.src):
        return None
    rank = len(get_shape(op.result))
    ones = DenseIntOrFPElementsAttr.from_list(TensorType(i64, [rank]), [1] * rank)
    return [builder(tensor.ReshapeOp(op.src, builder(arith.ConstantOp(ones)), op.result.type))]


def _rewrite_dma_start(builder: _ReplacementBuilder, op: memref.DmaStartOp) -> Replacements:
    """Casts the target of a DMA to another spelling of its memory space.

    xDSL requires the source and the target to be in different spaces, and compares the attributes:
    it distinguishes 0 from no space, and `i32` from `i64`.
    """
    transfer = split_dma_operands(op)
    target_type: Any = transfer.target.type
    space = target_type.memory_space
    is_supported = not transfer.striding and get_body_argument_type(transfer.tag.type) == i32
    if not is_supported or not isinstance(space, NoneAttr | IntegerAttr):
        return None
    if isinstance(space, NoneAttr):
        equivalent_space = IntegerAttr(0, i64)
    else:
        equivalent_space = IntegerAttr(space.value.data, i32 if space.type == i64 else i64)
    cast_target = builder(
        memref.MemorySpaceCastOp.from_type_and_target_space(op.dest, target_type, equivalent_space)
    )
    operands = list(op.operands)
    operands[1 + len(op.src_indices)] = cast_target
    return builder.recreate_op(operands, [])


_REWRITES: dict[Any, Callable[[_ReplacementBuilder, Any], Replacements]] = {
    **dict.fromkeys(
        (
            *(arith.SelectOp, arith.IndexCastOp),
            *(arith.ExtSIOp, arith.ExtUIOp, arith.TruncIOp),
            *(arith.SIToFPOp, arith.UIToFPOp, arith.FPToSIOp, arith.FPToUIOp),
        ),
        _rewrite_elementwise,
    ),
    **dict.fromkeys(
        (*UPSTREAM_NAMED_OPS.values(), linalg.TransposeOp, linalg.BroadcastOp, linalg.ReduceOp),
        _generalize_linalg_op,
    ),
    GenerateOp: _rewrite_generate,
    MaxOp: _rewrite_affine_max,
    memref.CopyOp: _rewrite_copy,
    memref.DmaStartOp: _rewrite_dma_start,
    memref.ReinterpretCastOp: _rewrite_reinterpret_cast,
    tensor.ExpandShapeOp: _rewrite_expand_shape,
    tensor.PadOp: _rewrite_pad,
}
