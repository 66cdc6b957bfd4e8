"""The parallel loops `scf.parallel` and `scf.forall`."""

from typing import Self

from xdsl.dialects import scf
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    DenseArrayBase,
    IndexType,
    TensorType,
    i64,
)
from xdsl.dialects.utils import (
    get_dynamic_index_list,
    parse_dynamic_index_list_without_types,
    verify_dynamic_index_list,
)
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    lazy_traits_def,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.traits import (
    HasParent,
    IsTerminator,
    NoTerminator,
    RecursiveMemoryEffect,
    SingleBlockImplicitTerminator,
)

from memplan.dialects.irdl_options import OPERAND_SEGMENTS_PROPERTY
from memplan.dialects.standard import shapes, syntax
from memplan.dialects.standard.extensions import register_parser

_PAREN = Parser.Delimiter.PAREN
_SEPARATORS = ("=", "to", "step")


@register_parser(scf.ParallelOp)
def _parse_parallel(cls: type[scf.ParallelOp], parser: Parser) -> Operation:
    induction_variables = syntax.parse_induction_variables(parser)
    bounds: list[list[SSAValue]] = []
    for separator in _SEPARATORS:
        parser.parse_characters(separator)
        bounds.append(syntax.parse_indices(parser, _PAREN))
    position = parser.pos
    has_init = parser.parse_optional_keyword("init")
    names = parser.parse_op_args_list() if has_init else []
    result_types = syntax.parse_result_types(parser)
    return cls.build(
        operands=[*bounds, parser.resolve_operands(names, result_types, position)],
        result_types=[result_types],
        regions=[syntax.parse_body(parser, scf.ReduceOp(), induction_variables)],
        attributes=parser.parse_optional_attr_dict(),
    )


@irdl_op_definition
class InParallelOp(IRDLOperation):
    """Terminates the body of `scf.forall`, and contains its insertions into the shared outputs."""

    name = "scf.forall.in_parallel"

    body = region_def("single_block")

    traits = lazy_traits_def(
        lambda: (IsTerminator(), NoTerminator(), HasParent(ForallOp), RecursiveMemoryEffect())
    )

    def __init__(self, body: Region | None = None) -> None:
        super().__init__(regions=[body if body and body.blocks else Region(Block())])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = cls(parser.parse_region())
        op.attributes.update(parser.parse_optional_attr_dict())
        return op


@irdl_op_definition
class ForallOp(IRDLOperation):
    """A parallel loop. Its block arguments are the induction variables, then the shared outputs."""

    name = "scf.forall"

    dynamicLowerBound = var_operand_def(IndexType)
    dynamicUpperBound = var_operand_def(IndexType)
    dynamicStep = var_operand_def(IndexType)
    outputs = var_operand_def(TensorType)
    res = var_result_def(TensorType)
    body = region_def("single_block")

    staticLowerBound = prop_def(DenseArrayBase.constr(i64))
    staticUpperBound = prop_def(DenseArrayBase.constr(i64))
    staticStep = prop_def(DenseArrayBase.constr(i64))
    mapping = opt_prop_def(ArrayAttr)

    traits = traits_def(SingleBlockImplicitTerminator(InParallelOp), RecursiveMemoryEffect())
    irdl_options = (OPERAND_SEGMENTS_PROPERTY,)

    def _get_index_lists(self) -> list[tuple[tuple[int, ...], tuple[SSAValue, ...]]]:
        """Returns the static and dynamic entries of the lower bounds, upper bounds and steps."""
        static = self.staticLowerBound, self.staticUpperBound, self.staticStep
        dynamic = self.dynamicLowerBound, self.dynamicUpperBound, self.dynamicStep
        return [(array.get_values(), values) for array, values in zip(static, dynamic)]

    def get_ranges(self) -> list[tuple[int | SSAValue, ...]]:
        """Returns the lower bound, upper bound and step of each induction variable."""
        return list(
            zip(*(get_dynamic_index_list(*pair, DYNAMIC_INDEX) for pair in self._get_index_lists()))
        )

    def verify_(self) -> None:
        rank = len(self.staticUpperBound)
        for static, dynamic in self._get_index_lists():
            shapes.expect_count("bounds and steps", len(static), rank)
            verify_dynamic_index_list(static, dynamic, DYNAMIC_INDEX)
        expected = [*[IndexType()] * rank, *self.outputs.types]
        shapes.expect_types("body arguments", self.body.block.arg_types, expected)
        shapes.expect_types("results", self.result_types, self.outputs.types)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_list(separator: str | None) -> tuple[list[SSAValue], list[int]]:
            if separator:
                parser.parse_characters(separator)
            names, static = parse_dynamic_index_list_without_types(
                parser, DYNAMIC_INDEX, delimiter=_PAREN
            )
            return [parser.resolve_operand(name, IndexType()) for name in names], list(static)

        induction_variables = syntax.parse_induction_variables(parser)
        if parser.parse_optional_keyword("in"):
            lists = [
                ([], [0] * len(induction_variables)),
                parse_list(None),
                ([], [1] * len(induction_variables)),
            ]
        else:
            lists = [parse_list(separator) for separator in _SEPARATORS]
        has_shared_outputs = parser.parse_optional_keyword("shared_outs")
        shared, outputs = syntax.parse_bindings(parser) if has_shared_outputs else ([], [])
        body = syntax.parse_body(parser, InParallelOp(), [*induction_variables, *shared])
        properties, attributes = syntax.split_properties(cls, parser.parse_optional_attr_dict())
        for key, (_, static) in zip(_STATIC_NAMES, lists):
            properties[key] = DenseArrayBase.from_list(i64, static)
        return cls.build(
            operands=[*(dynamic for dynamic, _ in lists), outputs],
            result_types=[[output.type for output in outputs]],
            properties=properties,
            attributes=attributes,
            regions=[body],
        )


_STATIC_NAMES = ("staticLowerBound", "staticUpperBound", "staticStep")

OPS = (ForallOp, InParallelOp)
