"""Type refinement, which makes a tensor's dimension static wherever its size is a constant."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, IntegerAttr, TensorType, i32, i64
from xdsl.dialects.utils import split_dynamic_index_list
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.standard.shapes import are_shapes_compatible
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.dialects.verification import verify_op
from memplan.interfaces.shapes import IntOrValue, get_mixed_lists, get_reassociation
from memplan.passes.builder import IRBuilder
from memplan.passes.shaped_ops import compute_collapsed_shape, get_shaped_type, to_static_shape

_SLICE_PROPERTIES = ("static_offsets", "static_sizes", "static_strides")
_MIXED_LIST_PROPERTIES = {
    "tensor.extract_slice": _SLICE_PROPERTIES,
    "tensor.insert_slice": _SLICE_PROPERTIES,
    "tensor.pad": ("static_low", "static_high"),
    "tensor.expand_shape": ("static_output_shape",),
}
_OPS_WITH_SIZE_OPERANDS = ("tensor.empty", "tensor.generate", "tensor.splat")
_OPS_WITHOUT_SIZE_OPERANDS = (
    "tensor.collapse_shape",
    "tensor.concat",
    "tensor.extract",
    "tensor.insert",
)
_SEGMENT_SIZES = "operandSegmentSizes"


def refine_types(function: func.FuncOp) -> list[SSAValue]:
    """Refines the tensor types in `function`, with casts for ops that cannot take the new types.

    Returns the values that lost a use and so may be dead.
    """
    sizes = Sizes()
    ops = walk_ops(function.body)
    arguments = (argument for block in function.walk_blocks() for argument in block.args)
    values = (*arguments, *(result for op in ops for result in op.results))
    refined_types = {
        value: TensorType(
            value.type.element_type, to_static_shape(sizes.infer_shape(value)), value.type.encoding
        )
        for value in values
        if isinstance(value.type, TensorType) and DYNAMIC_INDEX in value.type.get_shape()
    }
    refiner = _TypeRefiner(
        sizes, {value: t for value, t in refined_types.items() if t != value.type}
    )
    for op in ops:
        if isinstance(op, tensor.CastOp):
            refiner.fold_cast(op)
        elif op.name in (
            *_MIXED_LIST_PROPERTIES,
            *_OPS_WITH_SIZE_OPERANDS,
            *_OPS_WITHOUT_SIZE_OPERANDS,
        ) or (get_dialect_name(op) == "linalg" and op.results):
            refiner.rebuild(op)
    return refiner.maybe_dead


class _TypeRefiner:
    """Rebuilds ops so that their operands and results have the types in `refined_types`."""

    def __init__(self, sizes: Sizes, refined_types: dict[SSAValue, TensorType]) -> None:
        self.maybe_dead: list[SSAValue] = []
        self._sizes = sizes
        self._refined_types = refined_types

    def _get_refined_type(self, value: SSAValue) -> Any:
        return self._refined_types.get(value, value.type)

    def _cast_for_user(self, value: SSAValue, type: Attribute, user: Operation) -> SSAValue:
        parent = user.parent_op()
        if parent and get_dialect_name(parent) == "linalg" and not parent.is_ancestor(value.owner):
            user = parent  # keep tensor casts out of a linalg body
        cast = IRBuilder.before(user, self._sizes).cast(_strip_erasing_casts(value, type), type)
        self.maybe_dead.append(cast)
        return cast

    def fold_cast(self, op: Operation) -> None:
        source, result = op.operands[0], op.results[0]
        origin = _strip_erasing_casts(source, result.type)
        if origin is not source or origin.type == result.type:
            self._replace_op(op, [self._cast_for_user(origin, result.type, op)])

    def rebuild(self, op: Operation) -> None:
        """Recreates `op` with refined types and with constant operands folded into its static
        lists.
        """
        old_lists = get_mixed_lists(op, *_MIXED_LIST_PROPERTIES.get(op.name, ()))
        lists = [[_fold_constant_entry(entry) for entry in entries] for entries in old_lists]
        if lists == old_lists and not any(
            v in self._refined_types for v in (*op.operands, *op.results)
        ):
            return
        types = [self._get_refined_type(result) for result in op.results]
        count = sum(not isinstance(entry, int) for entries in old_lists for entry in entries)
        leading = list(op.operands[: len(op.operands) - count])
        if op.name in _OPS_WITH_SIZE_OPERANDS:
            leading = _drop_static_size_operands(op, types[0])
        operand_types = [self._get_refined_type(operand) for operand in leading]
        if isinstance(op, tensor.ExpandShapeOp):
            shape = types[0].get_shape()
            lists = [[e if n == DYNAMIC_INDEX else n for e, n in zip(old_lists[0], shape)]]
            operand_types = [
                TensorType(
                    types[0].element_type, compute_collapsed_shape(shape, get_reassociation(op))
                )
            ]
        if isinstance(op, tensor.InsertSliceOp):
            operand_types[0] = _compute_inserted_type(op, lists[1])
        if _MIXED_LIST_PROPERTIES.get(op.name) == _SLICE_PROPERTIES and _is_offset_out_of_bounds(
            lists[0], operand_types[-1]
        ):
            return
        if not all(_may_cast(value.type, type) for value, type in zip(leading, operand_types)):
            return
        operands = [
            self._cast_for_user(value, type, op) for value, type in zip(leading, operand_types)
        ]
        self._replace_if_valid(op, _clone_with_mixed_lists(op, operands, lists, types))

    def _replace_if_valid(self, op: Operation, new: Operation) -> None:
        """Replaces `op` with `new` if that verifies. Sizes can conflict on a failing path."""
        builder = IRBuilder.before(op, self._sizes)
        builder.insert(new)
        _move_regions(op, new)
        try:
            verify_op(new)
        except VerifyException:
            _move_regions(new, op)
            Rewriter.erase_op(new)
            return
        for old, value in zip(op.results, new.results):
            value.name_hint = old.name_hint
        self._replace_op(op, [builder.cast(v, old.type) for old, v in zip(op.results, new.results)])

    def _replace_op(self, op: Operation, results: Sequence[SSAValue]) -> None:
        for old, new in zip(op.results, results):
            if old in self._refined_types:
                self._refined_types[new] = self._refined_types[old]
        self.maybe_dead += (*op.operands, *results)
        Rewriter.replace_op(op, [], results)


def _strip_erasing_casts(value: SSAValue, target_type: Attribute) -> SSAValue:
    """Skips the casts of `value` that only erase static sizes. Other casts are run-time checks."""
    while (
        value.type != target_type
        and isinstance(op := value.owner, Operation)
        and _is_erasing_cast(op)
    ):
        if not _may_cast(op.operands[0].type, target_type):
            break
        value = op.operands[0]
    return value


def _is_erasing_cast(op: Operation) -> bool:
    """Returns whether `op` is a `tensor.cast` that adds no static shape information."""
    if not isinstance(op, tensor.CastOp):
        return False
    source, result = op.operands[0].type, op.results[0].type
    if not isinstance(source, TensorType) or not isinstance(result, TensorType):
        return isinstance(source, TensorType)
    return all(b in (a, DYNAMIC_INDEX) for a, b in zip(source.get_shape(), result.get_shape()))


def _may_cast(source: Attribute, target: Attribute) -> bool:
    if not isinstance(source, TensorType) or not isinstance(target, TensorType):
        return True
    return are_shapes_compatible(source.get_shape(), target.get_shape())


def _fold_constant_entry(entry: IntOrValue) -> IntOrValue:
    constant = None if isinstance(entry, int) else entry.owner
    if isinstance(constant, arith.ConstantOp) and isinstance(constant.value, IntegerAttr):
        return constant.value.value.data if constant.value.value.data >= 0 else entry
    return entry


def _drop_static_size_operands(op: Operation, type: TensorType) -> list[SSAValue]:
    refined_sizes = [
        n
        for old, n in zip(get_static_shape(op.results[0]), type.get_shape())
        if old == DYNAMIC_INDEX
    ]
    first = len(op.operands) - len(refined_sizes)
    sizes = (size for size, n in zip(op.operands[first:], refined_sizes) if n == DYNAMIC_INDEX)
    return [*op.operands[:first], *sizes]


def _is_offset_out_of_bounds(offsets: Sequence[IntOrValue], source_type: TensorType) -> bool:
    """Returns whether a static offset is at or past the end of a static dimension.

    MLIR rejects that even for an empty slice.
    """
    pairs = zip(offsets, source_type.get_shape())
    return any(isinstance(offset, int) and 0 <= extent <= offset for offset, extent in pairs)


def _compute_inserted_type(op: Operation, sizes: Sequence[IntOrValue]) -> TensorType:
    """Returns the type that the source of the insertion `op` must have for the new `sizes`."""
    source, old = get_shaped_type(op.operands[0]), get_mixed_lists(op, *_SLICE_PROPERTIES)[1]
    refined_sizes = iter(
        n if isinstance(n, int) else DYNAMIC_INDEX
        for o, n in zip(old, sizes)
        if not isinstance(o, int)
    )
    shape = [next(refined_sizes) if n == DYNAMIC_INDEX else n for n in source.get_shape()]
    return TensorType(source.element_type, shape)


def _clone_with_mixed_lists(
    op: Operation,
    leading: list[SSAValue],
    lists: Sequence[Sequence[IntOrValue]],
    types: list[Attribute],
) -> Operation:
    properties, operands, segments = dict(op.properties), list(leading), [1] * len(leading)
    for name, entries in zip(_MIXED_LIST_PROPERTIES.get(op.name, ()), lists):
        static, dynamic = split_dynamic_index_list(entries, DYNAMIC_INDEX)
        properties[name] = DenseArrayBase.from_list(i64, static)
        operands += dynamic
        segments.append(len(dynamic))
    if lists and _SEGMENT_SIZES in properties:
        properties[_SEGMENT_SIZES] = DenseArrayBase.from_list(i32, segments)
    return op.create(
        operands=operands, result_types=types, properties=properties, attributes=dict(op.attributes)
    )


def _move_regions(source: Operation, target: Operation) -> None:
    for region in source.regions:
        target.add_region(source.detach_region(region))
