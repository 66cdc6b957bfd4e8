"""Parsers and verifiers for the sequential `scf` ops, where xDSL's are incomplete."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import DenseArrayBase, IndexType, UnitAttr, i1, i64
from xdsl.dialects.scf import ConditionOp, YieldOp
from xdsl.ir import Attribute, Operation, Region
from xdsl.irdl import opt_prop_def
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.standard import shapes, syntax
from memplan.dialects.standard.extensions import extend_op, register_parser, register_verifier


def _expect_yields(region: Region, types: Sequence[Attribute]) -> None:
    for block in region.blocks:
        if isinstance(block.last_op, YieldOp):
            shapes.expect_types("yielded values", block.last_op.operand_types, types)


extend_op(scf.ForOp, unsignedCmp=opt_prop_def(UnitAttr))


@register_verifier(scf.ForOp)
def _verify_for(op: scf.ForOp) -> None:
    iter_arg_types = op.iter_args.types
    shapes.expect_types("body arguments", op.body.block.arg_types, [op.lb.type, *iter_arg_types])
    shapes.expect_types("results", op.result_types, iter_arg_types)
    _expect_yields(op.body, iter_arg_types)


@register_parser(scf.ForOp)
def _parse_for(cls: type[scf.ForOp], parser: Parser) -> Operation:
    unsigned = parser.parse_optional_keyword("unsigned")
    induction_variable = parser.parse_argument(expect_type=False)
    bounds = []
    for separator in "=", "to", "step":
        parser.parse_characters(separator)
        bounds.append(parser.parse_unresolved_operand())
    has_iter_args = parser.parse_optional_keyword("iter_args")
    iter_args, initial_values = syntax.parse_bindings(parser) if has_iter_args else ([], [])
    index_type = parser.parse_type() if parser.parse_optional_punctuation(":") else IndexType()
    operands = [*(parser.resolve_operand(bound, index_type) for bound in bounds), initial_values]
    return cls.build(
        operands=operands,
        result_types=[[value.type for value in initial_values]],
        properties={"unsignedCmp": UnitAttr() if unsigned else None},
        regions=[
            syntax.parse_body(
                parser, YieldOp(), [induction_variable.resolve(index_type), *iter_args]
            )
        ],
        attributes=parser.parse_optional_attr_dict(),
    )


@register_verifier(scf.IfOp)
def _verify_if(op: scf.IfOp) -> None:
    if op.results and not op.false_region.blocks:
        raise VerifyException("the op has results, so it needs an else region")
    for region in op.regions:
        _expect_yields(region, op.result_types)


@register_parser(scf.IfOp)
def _parse_if(cls: type[scf.IfOp], parser: Parser) -> Operation:
    condition = parser.parse_operand(i1)
    result_types = syntax.parse_result_types(parser)
    then_region = syntax.parse_body(parser, YieldOp())
    has_else = parser.parse_optional_keyword("else")
    else_region = syntax.parse_body(parser, YieldOp()) if has_else else Region()
    return cls(condition, result_types, then_region, else_region, parser.parse_optional_attr_dict())


@register_verifier(scf.WhileOp)
def _verify_while(op: scf.WhileOp) -> None:
    before, after = op.before_region.block, op.after_region.block
    if not (isinstance(before.last_op, ConditionOp) and isinstance(after.last_op, YieldOp)):
        raise VerifyException("the regions must end with scf.condition and scf.yield")
    shapes.expect_types("arguments of the test", before.arg_types, op.operand_types)
    shapes.expect_types("forwarded values", before.last_op.args.types, op.result_types)
    shapes.expect_types("arguments of the body", after.arg_types, op.result_types)
    _expect_yields(op.after_region, op.operand_types)


@register_parser(scf.WhileOp)
def _parse_while(cls: type[scf.WhileOp], parser: Parser) -> Operation:
    position = parser.pos
    assignments = syntax.parse_assignments(parser)
    parser.parse_punctuation(":")
    signature = parser.parse_function_type()
    arguments, initial_values = syntax.resolve_assignments(
        parser, assignments, signature.inputs.data, position
    )
    before = parser.parse_region(arguments)
    parser.parse_keyword("do")
    op = cls(initial_values, signature.outputs.data, before, parser.parse_region())
    if attributes := parser.parse_optional_attr_dict_with_keyword():
        op.attributes.update(attributes.data)
    return op


@register_verifier(scf.IndexSwitchOp)
def _verify_index_switch(op: scf.IndexSwitchOp) -> None:
    cases = op.cases.get_values()
    shapes.expect_count("case regions", len(op.case_regions), len(cases))
    if len(set(cases)) != len(cases):
        raise VerifyException("two cases have the same value")
    for region in op.regions:
        _expect_yields(region, op.result_types)


@register_parser(scf.IndexSwitchOp)
def _parse_index_switch(cls: type[scf.IndexSwitchOp], parser: Parser) -> Operation:
    selector = parser.parse_operand(IndexType())
    attributes = parser.parse_optional_attr_dict()
    result_types = syntax.parse_result_types(parser)
    values: list[int] = []
    regions: list[Region] = []
    while parser.parse_optional_keyword("case"):
        values.append(parser.parse_integer())
        regions.append(syntax.parse_body(parser, YieldOp()))
    parser.parse_keyword("default")
    default = syntax.parse_body(parser, YieldOp())
    cases = DenseArrayBase.from_list(i64, values)
    return cls(selector, cases, default, regions, result_types, attributes)


extend_op(scf.ExecuteRegionOp, no_inline=opt_prop_def(UnitAttr))


@register_verifier(scf.ExecuteRegionOp)
def _verify_execute_region(op: scf.ExecuteRegionOp) -> None:
    if op.region.first_block is None or op.region.first_block.args:
        raise VerifyException("the region must start with a block that has no arguments")
    _expect_yields(op.region, op.result_types)


@register_parser(scf.ExecuteRegionOp)
def _parse_execute_region(cls: type[scf.ExecuteRegionOp], parser: Parser) -> Operation:
    result_types = syntax.parse_result_types(parser)
    no_inline = parser.parse_optional_keyword("no_inline")
    return cls.build(
        result_types=[result_types],
        properties={"no_inline": UnitAttr() if no_inline else None},
        regions=[syntax.parse_body(parser, YieldOp())],
        attributes=parser.parse_optional_attr_dict(),
    )


# xDSL's class, for passes that import it from here.
ForOp = scf.ForOp
