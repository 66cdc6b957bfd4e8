"""A small accelerator dialect that does not depend on memplan."""

from xdsl.dialects.builtin import MemRefLayoutAttr, MemRefType
from xdsl.ir import Dialect, ParametrizedAttribute, TypeAttribute
from xdsl.ir.affine import AffineMap
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    result_def,
)


@irdl_attr_definition
class TokenType(ParametrizedAttribute, TypeAttribute):
    """The type of the handle of an asynchronous copy."""

    name = "npu.token"


@irdl_attr_definition
class BankedAttr(MemRefLayoutAttr, ParametrizedAttribute):
    """A layout that pads each row by one element, so that a column is spread across all banks."""

    name = "npu.banked"

    def get_affine_map(self) -> AffineMap:
        raise NotImplementedError("only the hardware knows its addresses")


@irdl_op_definition
class DmaOp(IRDLOperation):
    """Starts a copy, which is in flight until an `npu.wait` on its token."""

    name = "npu.dma"

    source = operand_def(MemRefType)
    target = operand_def(MemRefType)
    token = result_def(TokenType)

    assembly_format = "$source `to` $target attr-dict `:` type($source) `to` type($target)"


@irdl_op_definition
class WaitOp(IRDLOperation):
    """Blocks until the copy that produced `token` is complete."""

    name = "npu.wait"

    token = operand_def(TokenType)

    assembly_format = "$token attr-dict"


@irdl_op_definition
class ComputeOp(IRDLOperation):
    """Runs a kernel from one scratchpad buffer into another."""

    name = "npu.compute"

    source = operand_def(MemRefType)
    target = operand_def(MemRefType)

    assembly_format = "$source `to` $target attr-dict `:` type($source) `to` type($target)"


Npu = Dialect("npu", [DmaOp, WaitOp, ComputeOp], [TokenType, BankedAttr])
