"""`bufferization.dealloc`, which MLIR's ownership-based deallocation emits."""

from typing import Self

from xdsl.dialects.builtin import i1
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.traits import MemoryFreeEffect

from memplan.dialects.irdl_options import OPERAND_SEGMENTS_PROPERTY
from memplan.dialects.standard import shapes, syntax
from memplan.dialects.standard.memref_views import ANY_MEMREF


@irdl_op_definition
class DeallocOp(IRDLOperation):
    """Frees each memref whose condition is true, unless it aliases a retained memref."""

    name = "bufferization.dealloc"

    memrefs = var_operand_def(ANY_MEMREF)
    conditions = var_operand_def(i1)
    retained = var_operand_def(ANY_MEMREF)
    updated_conditions = var_result_def(i1)

    traits = traits_def(MemoryFreeEffect())
    irdl_options = (OPERAND_SEGMENTS_PROPERTY,)

    def verify_(self) -> None:
        shapes.expect_count("conditions", len(self.conditions), len(self.memrefs))
        shapes.expect_count("results", len(self.results), len(self.retained))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        has_memrefs = parser.lexer.input.content.startswith("(", parser.pos)
        memrefs = syntax.parse_typed_list(parser) if has_memrefs else ()
        names = parser.parse_op_args_list() if parser.parse_optional_keyword("if") else ()
        retained = syntax.parse_typed_operands(parser, "retain")
        return cls.build(
            operands=[memrefs, [parser.resolve_operand(name, i1) for name in names], retained],
            result_types=[[i1] * len(retained)],
            attributes=parser.parse_optional_attr_dict(),
        )


OPS = (DeallocOp,)
