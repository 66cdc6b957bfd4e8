"""Definitions and verifiers of the memref ops that create views."""

from itertools import pairwise
from typing import Any, Self

from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    IndexType,
    MemRefType,
    NoneAttr,
    StridedLayoutAttr,
    UnrankedMemRefType,
)
from xdsl.dialects.utils import verify_dynamic_index_list
from xdsl.ir.affine import AffineDimExpr
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.traits import NoMemoryEffect
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.footprints import compute_min_bytes
from memplan.dialects.memo import cache_by_signature
from memplan.dialects.standard import shapes
from memplan.dialects.standard.extensions import extend_op, register_verifier

ANY_MEMREF = MemRefType | UnrankedMemRefType

_CAST_FORMAT = "$source attr-dict `:` type($source) `to` type($dest)"


def _expect_same_space(source: Any, result: Any) -> None:
    if source.memory_space != result.memory_space:
        raise VerifyException(f"{source} and {result} are in different memory spaces")


def _is_strided(type_: Any) -> bool:
    return isinstance(type_, MemRefType) and isinstance(type_.layout, NoneAttr | StridedLayoutAttr)


def _expect_layout(result: Any, offset: int | None, strides: dict[int, int | None]) -> None:
    """Checks the layout of the type `result` against the view's actual `offset` and `strides`, by
    axis.

    Dynamic values match anything. Code generation trusts the static ones, so a wrong one would
    corrupt memory.
    """
    if not _is_strided(result) or 0 in result.get_shape():
        return
    declared_strides, shape = result.get_strides(), result.get_shape()
    comparisons = {"an offset": (result.get_offset(), offset)} | {
        f"in dimension {axis} a stride": (declared_strides[axis], stride)
        for axis, stride in strides.items()
        if shape[axis] != 1
    }
    for description, (declared, actual) in comparisons.items():
        if declared != actual and not {declared, actual} & {None, DYNAMIC_INDEX}:
            raise VerifyException(
                f"{result} has {description} of {declared}, but the view has {actual}"
            )


extend_op(memref.CastOp, _CAST_FORMAT)


@register_verifier(memref.CastOp)
def _verify_cast(op: memref.CastOp) -> None:
    source: Any = op.source.type
    shapes.expect_compatible(source, op.dest.type)
    _expect_same_space(source, op.dest.type)
    if _is_strided(source):
        _expect_layout(op.dest.type, source.get_offset(), dict(enumerate(source.get_strides())))


extend_op(memref.MemorySpaceCastOp, _CAST_FORMAT)


@register_verifier(memref.MemorySpaceCastOp)
def _verify_memory_space_cast(op: memref.MemorySpaceCastOp) -> None:
    shapes.expect_compatible(op.source.type, op.dest.type)


extend_op(
    memref.ReinterpretCastOp,
    source=operand_def(ANY_MEMREF),
    offsets=var_operand_def(IndexType),
    sizes=var_operand_def(IndexType),
    strides=var_operand_def(IndexType),
)


@register_verifier(memref.ReinterpretCastOp)
def _verify_reinterpret_cast(op: memref.ReinterpretCastOp) -> None:
    result = op.result.type
    shapes.expect_same_element_type(op.source.type, result)
    _expect_same_space(op.source.type, result)
    rank = result.get_num_dims()
    for name, count in ("offsets", 1), ("sizes", rank), ("strides", rank):
        static = getattr(op, f"static_{name}").get_values()
        shapes.expect_count(name, len(static), count)
        verify_dynamic_index_list(static, getattr(op, name), DYNAMIC_INDEX)
    if not shapes.are_shapes_compatible(op.static_sizes.get_values(), result.get_shape()):
        raise VerifyException(f"the sizes disagree with {result}")
    strides = op.static_strides.get_values()
    _expect_layout(result, op.static_offsets.get_values()[0], dict(enumerate(strides)))


@register_verifier(memref.SubviewOp)
@cache_by_signature
def _verify_subview(op: memref.SubviewOp) -> None:
    source: Any = op.source.type
    result = op.result.type
    shapes.verify_slice(op, source, result)
    _expect_same_space(source, result)
    if not _is_strided(source):
        return
    offsets, sizes, strides = (
        [op.source if entry == DYNAMIC_INDEX else entry for entry in static.get_values()]
        for static in (op.static_offsets, op.static_sizes, op.static_strides)
    )
    inferred_type = op.infer_result_type(source, offsets, sizes, strides)
    # Only unit dimensions can be dropped, and their strides are irrelevant.
    non_unit_axes = [axis for axis, size in enumerate(result.get_shape()) if size != 1]
    non_unit_strides = [
        stride
        for size, stride in zip(inferred_type.get_shape(), inferred_type.get_strides() or ())
        if size != 1
    ]
    _expect_layout(result, inferred_type.get_offset(), dict(zip(non_unit_axes, non_unit_strides)))


@register_verifier(memref.ViewOp)
def _verify_view(op: memref.ViewOp) -> None:
    source: Any = op.source.type
    result = op.result.type
    shapes.expect_count("dimensions in the source", source.get_num_dims(), 1)
    shapes.expect_count("sizes", len(op.sizes), result.get_shape().count(DYNAMIC_INDEX))
    _expect_same_space(source, result)
    if not isinstance(source.layout, NoneAttr) or not isinstance(result.layout, NoneAttr):
        raise VerifyException("the source and the result must have no layout")
    (size,) = source.get_shape()
    if size != DYNAMIC_INDEX and (min_bytes := compute_min_bytes(result)) > size:
        raise VerifyException(f"{result} overruns its source: it needs {min_bytes} of {size} bytes")


@register_verifier(memref.CollapseShapeOp)
def _verify_collapse_shape(op: memref.CollapseShapeOp) -> None:
    source: Any = op.src.type
    shapes.verify_reassociation(op, op.result.type, source)
    _expect_same_space(source, op.result.type)
    if not isinstance(source.layout, StridedLayoutAttr) or 0 in source.get_shape():
        return
    shape, strides = source.get_shape(), source.get_strides()
    for group in op.reassociation:
        axes = [axis.value.data for axis in group if shape[axis.value.data] != 1]
        for outer, inner in pairwise(axes):
            is_static = not {strides[outer], strides[inner], shape[inner]} & {None, DYNAMIC_INDEX}
            if is_static and strides[outer] != strides[inner] * shape[inner]:
                raise VerifyException(f"dimensions {outer} and {inner} are not contiguous")


@register_verifier(memref.ExpandShapeOp)
def _verify_expand_shape(op: memref.ExpandShapeOp) -> None:
    shapes.verify_expansion(op)
    _expect_same_space(op.src.type, op.result.type)


@irdl_op_definition
class ReshapeOp(IRDLOperation):
    """Views a memref with the shape that the operand `shape` contains."""

    name = "memref.reshape"

    source = operand_def(ANY_MEMREF)
    shape = operand_def(MemRefType)
    result = result_def(ANY_MEMREF)

    assembly_format = "$source `(` $shape `)` attr-dict `:` functional-type(operands, results)"

    def verify_(self) -> None:
        shapes.verify_reshape(self.source.type, self.shape.type, self.result.type)
        for type_ in self.source.type, self.result.type:
            if isinstance(type_, MemRefType) and not isinstance(type_.layout, NoneAttr):
                raise VerifyException("the source and the result must have no layout")


@irdl_op_definition
class TransposeOp(IRDLOperation):
    """Views a memref with its dimensions permuted."""

    name = "memref.transpose"

    source = operand_def(MemRefType)
    result = result_def(MemRefType)

    permutation = prop_def(AffineMapAttr)

    traits = traits_def(NoMemoryEffect())

    @property
    def axes(self) -> list[int]:
        """For each dimension of the result, the dimension of the source."""
        return [e.position for e in self.permutation.data.results if isinstance(e, AffineDimExpr)]

    def verify_(self) -> None:
        source: Any = self.source.type
        shape = source.get_shape()
        if sorted(self.axes) != list(range(len(shape))):
            raise VerifyException(
                f"{self.permutation.data} does not permute {len(shape)} dimensions"
            )
        permuted = MemRefType(source.element_type, [shape[axis] for axis in self.axes])
        shapes.expect_compatible(permuted, self.result.type)
        if _is_strided(source):
            strides = [source.get_strides()[axis] for axis in self.axes]
            _expect_layout(self.result.type, source.get_offset(), dict(enumerate(strides)))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source = parser.parse_unresolved_operand()
        permutation = AffineMapAttr(parser.parse_affine_map())
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        resolved = parser.resolve_operand(source, parser.parse_type())
        parser.parse_keyword("to")
        return cls.create(
            operands=[resolved],
            result_types=[parser.parse_type()],
            properties={"permutation": permutation},
            attributes=attributes,
        )
