"""The tensor ops that xDSL lacks or verifies incorrectly."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    IndexType,
    TensorType,
    UnrankedTensorType,
    i64,
)
from xdsl.dialects.tensor import YieldOp
from xdsl.dialects.utils import DynamicIndexList, verify_dynamic_index_list
from xdsl.ir import Attribute, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.irdl_options import OPERAND_SEGMENTS_PROPERTY
from memplan.dialects.standard import shapes
from memplan.dialects.standard.extensions import extend_op, register_verifier


def _verify_dynamic_sizes(sizes: Sequence[SSAValue], result: TensorType) -> None:
    shapes.expect_count("dynamic sizes", len(sizes), result.get_shape().count(DYNAMIC_INDEX))


def _verify_element_region(region: Region, result: TensorType) -> None:
    """Checks that `region` takes one index per dimension of `result`, and yields one element."""
    indices = [IndexType()] * result.get_num_dims()
    shapes.expect_types("region arguments", region.block.arg_types, indices)
    if not isinstance(terminator := region.block.last_op, YieldOp):
        raise VerifyException("the region must end with tensor.yield")
    shapes.expect_types("yielded values", terminator.operand_types, [result.element_type])


extend_op(tensor.EmptyOp, "`(` $dynamic_sizes `)` attr-dict `:` type($tensor)")


@register_verifier(tensor.EmptyOp)
def _verify_empty(op: tensor.EmptyOp) -> None:
    _verify_dynamic_sizes(op.dynamic_sizes, op.tensor.type)


@register_verifier(tensor.CastOp)
def _verify_cast(op: tensor.CastOp) -> None:
    shapes.expect_compatible(op.source.type, op.dest.type)


@register_verifier(tensor.CollapseShapeOp)
def _verify_collapse_shape(op: tensor.CollapseShapeOp) -> None:
    shapes.verify_reassociation(op, op.result.type, op.src.type)


@register_verifier(tensor.ExpandShapeOp)
def _verify_expand_shape(op: tensor.ExpandShapeOp) -> None:
    shapes.verify_expansion(op)


@register_verifier(tensor.ReshapeOp)
def _verify_reshape(op: tensor.ReshapeOp) -> None:
    shapes.verify_reshape(op.source.type, op.shape.type, op.result.type)


@register_verifier(tensor.ExtractSliceOp)
def _verify_extract_slice(op: tensor.ExtractSliceOp) -> None:
    shapes.verify_slice(op, op.source.type, op.result.type)


@register_verifier(tensor.InsertSliceOp)
def _verify_insert_slice(op: tensor.InsertSliceOp) -> None:
    shapes.verify_slice(op, op.dest.type, op.source.type)


@register_verifier(tensor.FromElementsOp)
def _verify_from_elements(op: tensor.FromElementsOp) -> None:
    _verify_dynamic_sizes((), op.result.type)
    shapes.expect_count("elements", len(op.elements), op.result.type.element_count())


@register_verifier(tensor.PadOp)
def _verify_pad(op: tensor.PadOp) -> None:
    source: Any = op.source.type
    low, high = op.static_low.get_values(), op.static_high.get_values()
    for static, dynamic in (low, op.low), (high, op.high):
        shapes.expect_count("amounts of padding", len(static), source.get_num_dims())
        verify_dynamic_index_list(static, dynamic, DYNAMIC_INDEX, " in the padding")
    padded = [
        DYNAMIC_INDEX if DYNAMIC_INDEX in terms else sum(terms)
        for terms in zip(low, source.get_shape(), high)
    ]
    shapes.expect_compatible(TensorType(source.element_type, padded), op.result.type)
    _verify_element_region(op.region, op.result.type)


@irdl_op_definition
class GenerateOp(IRDLOperation):
    """Creates a tensor whose body computes each element from its indices."""

    name = "tensor.generate"

    dynamic_sizes = var_operand_def(IndexType)
    result = result_def(TensorType[Attribute])
    body = region_def("single_block")

    traits = traits_def(RecursiveMemoryEffect())

    assembly_format = "$dynamic_sizes $body attr-dict `:` type($result)"

    def verify_(self) -> None:
        _verify_dynamic_sizes(self.dynamic_sizes, self.result.type)
        _verify_element_region(self.body, self.result.type)


@irdl_op_definition
class BitcastOp(IRDLOperation):
    """Reinterprets the elements of a tensor as another type of the same width."""

    name = "tensor.bitcast"

    source = operand_def(TensorType)
    dest = result_def(TensorType)

    traits = traits_def(Pure())

    assembly_format = tensor.CastOp.assembly_format

    def verify_(self) -> None:
        source: Any = self.source.type
        dest: Any = self.dest.type
        shapes.expect_compatible(TensorType(dest.element_type, source.shape), dest)
        shapes.expect_count("bits", dest.element_type.bitwidth, source.element_type.bitwidth)


@irdl_op_definition
class RankOp(IRDLOperation):
    """Returns the number of dimensions of a tensor."""

    name = "tensor.rank"

    tensor = operand_def(TensorType | UnrankedTensorType)
    result = result_def(IndexType)

    traits = traits_def(Pure())

    assembly_format = "$tensor attr-dict `:` type($tensor)"


@irdl_op_definition
class ParallelInsertSliceOp(IRDLOperation):
    """Inserts one iteration's slice into a shared output, inside `scf.forall.in_parallel`."""

    name = "tensor.parallel_insert_slice"

    source = operand_def(TensorType)
    dest = operand_def(TensorType)
    offsets = var_operand_def(IndexType)
    sizes = var_operand_def(IndexType)
    strides = var_operand_def(IndexType)

    static_offsets = prop_def(DenseArrayBase.constr(i64))
    static_sizes = prop_def(DenseArrayBase.constr(i64))
    static_strides = prop_def(DenseArrayBase.constr(i64))

    irdl_options = (OPERAND_SEGMENTS_PROPERTY,)

    assembly_format = tensor.InsertSliceOp.assembly_format
    custom_directives = (DynamicIndexList,)

    def verify_(self) -> None:
        shapes.verify_slice(self, self.dest.type, self.source.type)


OPS = (GenerateOp, BitcastOp, RankOp, ParallelInsertSliceOp)

# xDSL's classes, for passes that import them from here.
ExtractSliceOp = tensor.ExtractSliceOp
InsertSliceOp = tensor.InsertSliceOp
