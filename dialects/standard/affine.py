"""The affine ops that xDSL lacks, or does not parse and verify as MLIR does."""

from collections.abc import Sequence
from typing import Any, Self

from xdsl.dialects import affine
from xdsl.dialects.affine import YieldOp
from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    TensorType,
    i32,
    i64,
)
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.standard import affine_syntax, shapes, syntax
from memplan.dialects.standard.affine_syntax import InlineMap
from memplan.dialects.standard.extensions import extend_op, register_parser, register_verifier
from memplan.dialects.standard.memref import ATOMIC_KINDS


def _expect_operands(operands: Sequence[SSAValue], *maps_or_sets: Any) -> None:
    """Checks that there is one operand for each dimension and symbol of `maps_or_sets`."""
    count = sum(attribute.data.num_dims + attribute.data.num_symbols for attribute in maps_or_sets)
    shapes.expect_count("operands of the affine expressions", len(operands), count)


def _expect_yields(op: Operation) -> None:
    for block in (block for region in op.regions for block in region.blocks):
        if not isinstance(block.last_op, YieldOp):
            raise VerifyException("the body must end with affine.yield")
        shapes.expect_types("yielded values", block.last_op.operand_types, op.result_types)


@register_parser(affine.ApplyOp, affine.MinOp)
def _parse_map_op[OpT: Operation](cls: type[OpT], parser: Parser) -> OpT:
    return cls.create(
        properties={"map": parser.parse_attribute()},
        operands=affine_syntax.parse_arguments(parser),
        attributes=parser.parse_optional_attr_dict(),
        result_types=[IndexType()],
    )


@register_verifier(affine.ApplyOp, affine.MinOp)
def _verify_map_op(op: Any) -> None:
    """Checks the operand count, and that the map has one result for `affine.apply` and at least one
    otherwise.
    """
    _expect_operands(op.operands, op.map)
    result_count = len(op.map.data.results)
    shapes.expect_count(
        "results in the map",
        result_count,
        1 if op.name == affine.ApplyOp.name else result_count or 1,
    )


@irdl_op_definition
class MaxOp(IRDLOperation):
    """Computes the maximum of the results of an affine map."""

    name = "affine.max"

    arguments = var_operand_def(IndexType)
    result = result_def(IndexType)

    map = prop_def(AffineMapAttr)

    traits = traits_def(Pure())

    def __init__(self, operands: Sequence[SSAValue], affine_map: AffineMapAttr) -> None:
        super().__init__(
            operands=[operands], properties={"map": affine_map}, result_types=[IndexType()]
        )

    def verify_(self) -> None:
        _verify_map_op(self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return _parse_map_op(cls, parser)


@register_parser(affine.LoadOp, affine.StoreOp)
def _parse_access[OpT: Operation](cls: type[OpT], parser: Parser) -> OpT:
    is_store = issubclass(cls, affine.StoreOp)
    names = parser.parse_comma_separated_list(
        Parser.Delimiter.NONE, parser.parse_unresolved_operand
    )
    position, indices = parser.pos, InlineMap(parser)
    parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, indices.parse_expression)
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    if not isinstance(memref_type := parser.parse_type(), MemRefType):
        parser.raise_error(f"expected a memref type, but got {memref_type}")
    types = [memref_type.element_type, memref_type] if is_store else [memref_type]
    return cls.create(
        operands=[*parser.resolve_operands(names, types, position), *indices.get_operands()],
        result_types=[] if is_store else [memref_type.element_type],
        properties={"map": indices.to_attribute()},
        attributes=attributes,
    )


@register_verifier(affine.LoadOp, affine.StoreOp)
def _verify_access(op: Any) -> None:
    _expect_operands(op.indices, op.map)
    shapes.expect_count("indices", len(op.map.data.results), op.memref.type.get_num_dims())


@register_verifier(affine.ForOp)
def _verify_for(op: affine.ForOp) -> None:
    _expect_operands(op.lowerBoundOperands, op.lowerBoundMap)
    _expect_operands(op.upperBoundOperands, op.upperBoundMap)
    if op.step.value.data < 1:
        raise VerifyException(f"the step must be positive, but is {op.step.value.data}")
    expected = [IndexType(), *op.inits.types]
    shapes.expect_types("body arguments", op.body.block.arg_types, expected)
    shapes.expect_types("results", op.result_types, op.inits.types)
    _expect_yields(op)


@register_verifier(affine.IfOp)
def _verify_if(op: affine.IfOp) -> None:
    _expect_operands(op.args, op.condition)
    if op.results and not op.else_region.blocks:
        raise VerifyException("the op has results, so it needs an else region")
    _expect_yields(op)


@register_parser(affine.IfOp)
def _parse_if(cls: type[affine.IfOp], parser: Parser) -> Operation:
    condition = parser.parse_attribute()
    operands = affine_syntax.parse_arguments(parser)
    result_types = syntax.parse_result_types(parser)
    then_region = syntax.parse_body(parser, YieldOp.get())
    has_else = parser.parse_optional_keyword("else")
    return cls.create(
        operands=operands,
        result_types=result_types,
        properties={"condition": condition},
        regions=[then_region, syntax.parse_body(parser, YieldOp.get()) if has_else else Region()],
        attributes=parser.parse_optional_attr_dict(),
    )


def _parse_bounds(
    parser: Parser, side: str, keyword: str
) -> tuple[dict[str, Attribute], InlineMap]:
    """Parses the bounds of `affine.parallel`, such as `(0, max(%a, %b))`: one group of expressions
    per induction variable.

    `side` is "lower" or "upper", and `keyword` is "max" or "min". Returns the properties and the
    map.
    """
    bounds = InlineMap(parser)

    def parse_group() -> int:
        has_keyword = parser.parse_optional_keyword(keyword)
        if not has_keyword:
            bounds.parse_expression()
            return 1
        return len(
            parser.parse_comma_separated_list(Parser.Delimiter.PAREN, bounds.parse_expression)
        )

    sizes = parser.parse_comma_separated_list(Parser.Delimiter.PAREN, parse_group)
    groups = DenseIntOrFPElementsAttr.from_list(TensorType(i32, [len(sizes)]), sizes)
    return {f"{side}BoundsMap": bounds.to_attribute(), f"{side}BoundsGroups": groups}, bounds


# Each reduction is an index into `ATOMIC_KINDS`.
extend_op(affine.ParallelOp, reductions=prop_def(ArrayAttr[IntegerAttr]))


@register_verifier(affine.ParallelOp)
def _verify_parallel(op: affine.ParallelOp) -> None:
    """Verifies `affine.parallel`, whose operands are those of the lower bounds, then of the upper
    bounds.
    """
    _expect_operands(op.operands, op.lowerBoundsMap, op.upperBoundsMap)
    shapes.expect_types(
        "induction variables", op.body.block.arg_types, [IndexType()] * len(op.steps)
    )
    shapes.expect_count("reductions", len(op.reductions), len(op.results))
    for bounds, groups in (
        (op.lowerBoundsMap, op.lowerBoundsGroups.get_values()),
        (op.upperBoundsMap, op.upperBoundsGroups.get_values()),
    ):
        shapes.expect_count("groups of bounds", len(groups), len(op.steps))
        shapes.expect_count("bounds", len(bounds.data.results), sum(groups))
    _expect_yields(op)


@register_parser(affine.ParallelOp)
def _parse_parallel(cls: type[affine.ParallelOp], parser: Parser) -> Operation:
    induction_variables = syntax.parse_induction_variables(parser)
    parser.parse_punctuation("=")
    properties, lower = _parse_bounds(parser, "lower", "max")
    parser.parse_keyword("to")
    upper_properties, upper = _parse_bounds(parser, "upper", "min")
    steps, kinds = [1] * len(induction_variables), []
    if parser.parse_optional_keyword("step"):
        steps = parser.parse_comma_separated_list(Parser.Delimiter.PAREN, parser.parse_integer)
    if parser.parse_optional_keyword("reduce"):
        kinds = parser.parse_comma_separated_list(Parser.Delimiter.PAREN, parser.parse_str_literal)
    properties |= upper_properties | {
        "steps": ArrayAttr(IntegerAttr(step, i64) for step in steps),
        "reductions": ArrayAttr(IntegerAttr(ATOMIC_KINDS.index(kind), i64) for kind in kinds),
    }
    return cls.create(
        operands=lower.get_operands() + upper.get_operands(),
        properties=properties,
        result_types=syntax.parse_result_types(parser),
        regions=[syntax.parse_body(parser, YieldOp.get(), induction_variables)],
        attributes=parser.parse_optional_attr_dict(),
    )


OPS = (MaxOp,)
