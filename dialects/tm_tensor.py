"""torch-mlir's `tm_tensor` dialect, for ops that linalg lacks. `lower-tm-tensor` lowers them."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import (
    BoolAttr,
    DenseArrayBase,
    FloatAttr,
    IntegerAttr,
    TensorType,
    i1,
    i64,
)
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Dialect
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.irdl_options import OPERAND_SEGMENTS_PROPERTY
from memplan.dialects.standard import shapes, syntax
from memplan.dialects.standard.syntax import print_as_generic
from memplan.dialects.values import get_element_type, get_shape


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    """Terminates the body of a `tm_tensor` op."""

    name = "tm_tensor.yield"

    traits = traits_def(IsTerminator(), Pure())


class TmTensorOp(IRDLOperation):
    """Base class of the `tm_tensor` ops, which take `ins` and `outs` as linalg ops do."""

    inputs = var_operand_def(TensorType)
    outputs = var_operand_def(TensorType)
    res = var_result_def(TensorType)

    irdl_options = (OPERAND_SEGMENTS_PROPERTY,)

    CLAUSES: ClassVar[tuple[str, ...]] = ()
    """The properties that are written as `name(value)`."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries = parser.parse_optional_attr_dict()
        while key := parser.parse_optional_keyword_in(cls.CLAUSES):
            with parser.in_parens():
                entries[key] = parser.parse_attribute()
        entries |= parser.parse_optional_attr_dict()
        operands = [syntax.parse_typed_operands(parser, keyword) for keyword in ("ins", "outs")]
        properties, attributes = syntax.split_properties(cls, entries)
        return cls.build(
            operands=operands,
            properties=properties,
            attributes=attributes,
            regions=[parser.parse_region() for _ in cls.get_irdl_definition().regions],
            result_types=[syntax.parse_result_types(parser)],
        )

    def _verify_operands(self, input_count: int, output_count: int) -> None:
        shapes.expect_count("inputs", len(self.inputs), input_count)
        shapes.expect_count("outputs", len(self.outputs), output_count)
        shapes.expect_types("results", self.result_types, self.outputs.types)

    def _verify_body(self, argument_types: Sequence[Attribute], yielded_type: Attribute) -> None:
        body = self.regions[0].block
        shapes.expect_types("body arguments", body.arg_types, argument_types)
        if not isinstance(body.last_op, YieldOp):
            raise VerifyException("the body must end with tm_tensor.yield")
        shapes.expect_types("yielded values", body.last_op.operand_types, [yielded_type])


def _expect_shape(value: Any, shape: Sequence[int]) -> None:
    shapes.expect_compatible(value.type, TensorType(value.type.element_type, shape))


def _verify_axis(dimension: IntegerAttr, shape: Sequence[int]) -> int:
    """Returns `dimension` as an integer, after checking that it is an axis of `shape`."""
    if not 0 <= (axis := dimension.value.data) < len(shape):
        raise VerifyException(f"expected a dimension below {len(shape)}, but got {axis}")
    return axis


@irdl_op_definition
class ScanOp(TmTensorOp):
    """A prefix scan along `dimension`. The second output is the final accumulator value."""

    name = "tm_tensor.scan"

    dimension = prop_def(IntegerAttr)
    inclusive = prop_def(BoolAttr)
    body = region_def("single_block")

    CLAUSES: ClassVar = ("dimension", "inclusive")

    def verify_(self) -> None:
        self._verify_operands(1, 2)
        shape, element = get_shape(self.inputs[0]), get_element_type(self.inputs[0])
        axis = _verify_axis(self.dimension, shape)
        shapes.expect_compatible(self.inputs[0].type, self.outputs[0].type)
        slice_type = TensorType(element, shape[:axis] + shape[axis + 1 :])
        shapes.expect_compatible(self.outputs[1].type, slice_type)
        self._verify_body([element, element], element)


@irdl_op_definition
class ScatterOp(TmTensorOp):
    """Combines each update, in order, with the output slice that its row of indices selects."""

    name = "tm_tensor.scatter"

    dimension_map = prop_def(DenseArrayBase.constr(i64))
    unique_indices = prop_def(BoolAttr, default_value=BoolAttr.from_bool(True))
    body = region_def("single_block")

    CLAUSES: ClassVar = ("unique_indices",)

    def verify_(self) -> None:
        self._verify_operands(2, 1)
        updates, indices, original = self.operands
        indexed, rank = self.dimension_map.get_values(), len(get_shape(original))
        sliced = range(rank + 1 - len(get_shape(updates)), rank)
        if not get_shape(updates) or {*indexed, *sliced} != set(range(rank)):
            raise VerifyException("the indices and the updates must cover the output's dimensions")
        _expect_shape(indices, [get_shape(updates)[0], len(indexed)])
        shapes.expect_same_element_type(updates.type, original.type)
        element = get_element_type(original)
        self._verify_body([element, element], element)


@irdl_op_definition
class SortOp(TmTensorOp):
    """Sorts the outputs together along `dimension`. The body is the comparator."""

    name = "tm_tensor.sort"

    dimension = prop_def(IntegerAttr)
    body = region_def("single_block")

    CLAUSES: ClassVar = ("dimension",)

    def verify_(self) -> None:
        self._verify_operands(0, len(self.outputs) or 1)
        _verify_axis(self.dimension, shape := get_shape(self.outputs[0]))
        for output in self.outputs:
            _expect_shape(output, shape)
        self._verify_body([get_element_type(output) for output in self.outputs for _ in "ab"], i1)


@irdl_op_definition
class AttentionOp(TmTensorOp):
    """Scaled dot-product attention of a query, a key, a value and an optional mask."""

    name = "tm_tensor.attention"

    scale = opt_prop_def(FloatAttr)

    def verify_(self) -> None:
        self._verify_operands(4 if len(self.inputs) > 3 else 3, 1)
        if min(len(get_shape(operand)) for operand in self.operands) < 2:
            raise VerifyException("every operand needs at least two dimensions")
        query, key, value, *mask = self.inputs
        *batch, query_count, depth = get_shape(query)
        key_count, width = get_shape(value)[-2:]
        _expect_shape(key, [*batch, key_count, depth])
        _expect_shape(value, [*batch, key_count, width])
        _expect_shape(self.outputs[0], [*batch, query_count, width])
        for operand in mask:
            _expect_shape(operand, [*batch, query_count, key_count])
        for operand in key, value, *self.outputs:
            shapes.expect_same_element_type(query.type, operand.type)


TmTensor = Dialect("tm_tensor", [ScanOp, ScatterOp, SortOp, AttentionOp, YieldOp])

print_as_generic(TmTensor.operations)
