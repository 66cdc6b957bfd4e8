"""The linalg ops with explicit loops or an explicit body. `linalg_named.py` has the named ops."""

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import (
    I64,
    AffineMapAttr,
    ArrayAttr,
    DenseArrayBase,
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
    i64,
)
from xdsl.dialects.linalg import ops
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.memo import cache_by_identity
from memplan.dialects.standard import shapes, syntax
from memplan.dialects.standard.extensions import (
    EXTENSIONS,
    extend_op,
    register_parser,
    register_verifier,
)
from memplan.dialects.standard.linalg_bodies import get_body_argument_type
from memplan.dialects.standard.linalg_checks import verify_structured
from memplan.dialects.standard.linalg_named import create_fill, create_structured_op
from memplan.dialects.values import get_shape

_RANKED = TensorType | MemRefType


@register_verifier(ops.GenericOp)
def _verify_structured_op(op: LinalgStructuredOperation) -> None:
    maps = [attribute.data for attribute in op.get_indexing_maps()]
    verify_structured(op, len(op.outputs), maps, len(op.get_iterator_types()))


@register_parser(ops.GenericOp)
def _parse_generic(cls: type[ops.GenericOp], parser: Parser) -> Operation:
    position = parser.pos
    entries = parser.parse_optional_attr_dict()
    iterator_types = entries.get("iterator_types")
    if not isinstance(iterator_types, ArrayAttr):
        parser.raise_error("linalg.generic needs indexing_maps and iterator_types", position)
    entries["iterator_types"] = _convert_iterator_types(iterator_types)
    inputs, outputs = (syntax.parse_typed_operands(parser, keyword) for keyword in ("ins", "outs"))
    if parser.parse_optional_keyword("attrs"):
        parser.parse_punctuation("=")
        entries |= parser.parse_optional_attr_dict()
    body = parser.parse_region()
    result_types = syntax.parse_result_types(parser)
    return create_structured_op(cls, inputs, outputs, result_types, entries, body)


@cache_by_identity
def _convert_iterator_types(iterator_types: ArrayAttr[Attribute]) -> Attribute:
    """Converts the strings in `iterator_types` to `IteratorTypeAttr`s."""
    return ArrayAttr(_ITERATORS.get(kind) or kind for kind in iterator_types)


_ITERATORS: dict[Attribute, Attribute] = {
    StringAttr(str(kind)): IteratorTypeAttr(kind) for kind in IteratorType
}


extend_op(ops.IndexOp, traits=traits_def())  # xDSL allows it in linalg.generic only


@register_verifier(ops.IndexOp)
def _verify_index(op: ops.IndexOp) -> None:
    parent = op.parent_op()
    if isinstance(parent, LinalgStructuredOperation):
        loop_count = len(parent.get_iterator_types())
    elif isinstance(parent, ops.ReduceOp):
        loop_count = len(get_shape(parent.operands[0]))
    else:
        raise VerifyException("the op must be directly in the body of a linalg op")
    if not 0 <= (loop := op.dim.value.data) < loop_count:
        raise VerifyException(f"expected a loop index below {loop_count}, but got {loop}")


def _parse_operands(parser: Parser) -> list[SSAValue]:
    return [v for keyword in ("ins", "outs") for v in syntax.parse_typed_operands(parser, keyword)]


def _parse_axes(parser: Parser, keyword: str) -> dict[str, Attribute]:
    parser.parse_keyword(keyword)
    parser.parse_punctuation("=")
    axes = parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, parser.parse_integer)
    return {keyword: DenseArrayBase.from_list(i64, axes)}


def _get_tensor_types(outputs: Sequence[SSAValue]) -> list[Attribute]:
    return [output.type for output in outputs if isinstance(output.type, TensorType)]


def _create_empty_body(operands: Sequence[SSAValue]) -> Block:
    return Block(arg_types=[get_body_argument_type(operand.type) for operand in operands])


def _parse_rearrangement[OpT: Operation](cls: type[OpT], parser: Parser, keyword: str) -> OpT:
    """Parses a `linalg.transpose` or `linalg.broadcast`, whose list of axes follows `keyword`."""
    operands = _parse_operands(parser)
    if len(operands) != 2:
        parser.raise_error(f"{cls.name} needs one input and one output")
    body = _create_empty_body(operands)
    body.add_op(YieldOp(body.args[0]))
    return cls.create(
        operands=operands,
        result_types=_get_tensor_types(operands[1:]),
        properties=_parse_axes(parser, keyword),
        attributes=parser.parse_optional_attr_dict(),
        regions=[Region(body)],
    )


def _create_projection_map(rank: int, axes: Sequence[int]) -> AffineMap:
    """Returns the identity map of `rank` without the results for `axes`. Raises an error unless
    `axes` are distinct and in range.
    """
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise VerifyException(f"expected distinct dimensions below {rank}, but got {list(axes)}")
    return AffineMap(rank, 0, tuple(AffineDimExpr(d) for d in range(rank) if d not in axes))


def build_broadcast_maps(op: ops.BroadcastOp) -> tuple[AffineMap, ...]:
    rank = len(get_shape(op.init))
    return _create_projection_map(rank, op.dimensions.get_values()), AffineMap.identity(rank)


def build_reduce_maps(op: ops.ReduceOp) -> tuple[AffineMap, ...]:
    rank, input_count = len(get_shape(op.operands[0])), len(op.operands) // 2
    output_map = _create_projection_map(rank, op.dimensions.get_values())
    return (AffineMap.identity(rank),) * input_count + (output_map,) * input_count


@register_verifier(ops.TransposeOp)
def _verify_transpose(op: ops.TransposeOp) -> None:
    order = op.permutation.get_values()
    if sorted(order) != list(range(len(order))):
        raise VerifyException(f"{list(order)} is not a permutation")
    _verify_structured_op(op)


@register_parser(ops.TransposeOp)
def _parse_transpose(cls: type[ops.TransposeOp], parser: Parser) -> Operation:
    return _parse_rearrangement(cls, parser, "permutation")


@register_verifier(ops.BroadcastOp)
def _verify_broadcast(op: ops.BroadcastOp) -> None:
    verify_structured(op, 1, build_broadcast_maps(op), len(get_shape(op.init)))


@register_parser(ops.BroadcastOp)
def _parse_broadcast(cls: type[ops.BroadcastOp], parser: Parser) -> Operation:
    return _parse_rearrangement(cls, parser, "dimensions")


Payload = tuple[type[Operation], dict[str, Attribute]]


def _parse_payload(parser: Parser) -> Payload | None:
    """Parses the optional short form of a one-op body: `{ arith.addf {attributes} }`."""
    if not parser.parse_optional_punctuation("{"):
        return None
    name = parser.parse_identifier()
    payload = parser.ctx.get_optional_op(name) or parser.raise_error(f"unknown op {name}")
    entries = parser.parse_optional_attr_dict()
    parser.parse_punctuation("}")
    return payload, entries


def _parse_combiner(
    parser: Parser, payload: Payload | None, operands: Sequence[SSAValue], order: Sequence[int]
) -> Region:
    """Parses an explicit body if `payload` is None. Otherwise builds one that applies `payload` to
    the block arguments whose indices are in `order`.
    """
    if payload is None:
        return parser.parse_region(syntax.parse_arguments(parser))
    op_class, entries = payload
    properties, attributes = syntax.split_properties(op_class, entries)
    body = _create_empty_body(operands)
    payload_op = op_class.create(
        operands=[body.args[position] for position in order],
        result_types=body.arg_types[-1:],
        properties=properties,
        attributes=attributes,
    )
    body.add_ops([payload_op, YieldOp(*payload_op.results)])
    return Region(body)


@register_verifier(ops.ReduceOp)
def _verify_reduce(op: ops.ReduceOp) -> None:
    """Verifies `linalg.reduce` with any number of inputs and any element types. xDSL allows one
    input.
    """
    are_ranked = all(isinstance(type_, TensorType | MemRefType) for type_ in op.operand_types)
    if not (are_ranked and op.operands) or len(op.operands) % 2:
        raise VerifyException("expected at least one input and as many outputs, all ranked")
    shapes.expect_count("regions", len(op.regions), 1)
    verify_structured(
        op, len(op.operands) // 2, build_reduce_maps(op), len(get_shape(op.operands[0]))
    )


EXTENSIONS[ops.ReduceOp].definition = None


@register_parser(ops.ReduceOp)
def _parse_reduce(cls: type[ops.ReduceOp], parser: Parser) -> Operation:
    payload = _parse_payload(parser)
    operands = _parse_operands(parser)
    input_count = len(operands) // 2
    return cls.create(
        operands=operands,
        result_types=_get_tensor_types(operands[input_count:]),
        properties=_parse_axes(parser, "dimensions"),
        attributes=parser.parse_optional_attr_dict(),
        regions=[_parse_combiner(parser, payload, operands, range(-1, len(operands) - 1))],
    )


@irdl_op_definition
class MapOp(LinalgStructuredOperation):
    """Applies its body elementwise to operands of one shape."""

    name = "linalg.map"

    inputs = var_operand_def(_RANKED)
    outputs = operand_def(_RANKED)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        identity = AffineMap.identity(len(get_shape(self.operands[-1])))
        return ArrayAttr([AffineMapAttr(identity)] * len(self.operands))

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return ArrayAttr([IteratorTypeAttr.parallel()] * len(get_shape(self.operands[-1])))

    def verify_(self) -> None:
        _verify_structured_op(self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        payload = _parse_payload(parser)
        operands = _parse_operands(parser)
        attributes = parser.parse_optional_attr_dict()
        body = _parse_combiner(parser, payload, operands, range(len(operands) - 1))
        # Older versions of MLIR give the body no argument for the output.
        if len(body.block.args) == len(operands) - 1:
            body.block.insert_arg(get_body_argument_type(operands[-1].type), len(operands) - 1)
        results = _get_tensor_types(operands[-1:])
        return cls.create(
            operands=operands, result_types=results, attributes=attributes, regions=[body]
        )


# The op has a single output and no segment sizes, but the base class's `outputs` is a sequence.
MapOp.outputs = property(lambda op: op.operands[-1:])  # pyright: ignore[reportAttributeAccessIssue]


@irdl_op_definition
class SoftmaxOp(IRDLOperation):
    """Softmax along `dimension`. It needs several loop nests, into which `lower-tm-tensor` expands
    it.
    """

    name = "linalg.softmax"

    input = operand_def(_RANKED)
    output = operand_def(_RANKED)
    result = var_result_def(TensorType)

    dimension = prop_def(IntegerAttr[I64])

    assembly_format = (
        "attr-dict `dimension` `(` $dimension `)` `ins` `(` $input `:` type($input) `)` "
        "`outs` `(` $output `:` type($output) `)` (`->` type($result)^)?"
    )

    def verify_(self) -> None:
        shapes.expect_compatible(self.input.type, self.output.type)
        shapes.expect_types("results", self.result_types, _get_tensor_types([self.output]))
        _create_projection_map(len(get_shape(self.input)), [self.dimension.value.data])


OPS = (MapOp, SoftmaxOp)

# xDSL's class, for passes that import it from here.
IndexOp = ops.IndexOp


def FillOp(inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> Operation:
    """Creates a `linalg.fill`, with the signature of xDSL's constructor."""
    return create_fill(inputs[0], outputs)
