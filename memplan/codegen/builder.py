"""An `IRBuilder` that formats the most common kernel instructions directly as text.

llvmlite stores each instruction as an object graph and prints it later, which takes as long as LLVM
needs to compile it. LLVM's parser still checks the types of the text.
"""
# pyright: reportIncompatibleMethodOverride=false

from collections.abc import Sequence
from functools import partialmethod
from typing import Any

from llvmlite import ir

from memplan.codegen.values import VOID, get_vector_type


class _TextInstruction(ir.Value):
    """An instruction that is already formatted as a line of LLVM IR."""

    __slots__ = "_reference", "_text", "type"

    def __init__(self, value_type: Any, reference: str, text: str) -> None:
        self.type, self._reference, self._text = value_type, reference, text

    def get_reference(self) -> str:
        return self._reference

    def add_incoming(self, value: Any, block: Any) -> None:
        """Appends the incoming `value` from `block` to this phi."""
        separator = ", " * self._text.endswith("]")
        self._text += f"{separator}[{value.get_reference()}, {block.get_reference()}]"

    def __str__(self) -> str:
        return self._text


def _format_operands(values: Sequence[Any]) -> str:
    return ", ".join([f"{value.type} {value.get_reference()}" for value in values])


def _format_alignment(align: int | None) -> str:
    return "" if align is None else f", align {align}"


def insert_instruction(builder: ir.IRBuilder, instruction: Any, at_start: bool = False) -> Any:
    """Adds `instruction` at the end or the start of the current block, and moves to its end."""
    block: Any = builder.block
    block.instructions.insert(0 if at_start else len(block.instructions), instruction)
    builder.position_at_end(block)
    return instruction


class TextBuilder(ir.IRBuilder):
    """An `IRBuilder` that supports only the options that the code generator uses, and inserts only
    at the start or the end of a block.
    """

    _is_at_start = False

    def position_at_start(self, block: Any) -> None:
        super().position_at_start(block)
        self._is_at_start = True

    def position_at_end(self, block: Any) -> None:
        super().position_at_end(block)
        self._is_at_start = False

    def _insert_text(self, value_type: Any, text: str) -> Any:
        block: Any = self.block
        reference = f'%"{block.name}:{len(block.instructions)}"'
        line = text if isinstance(value_type, ir.VoidType) else f"{reference} = {text}"
        instruction = _TextInstruction(value_type, reference, line)
        return insert_instruction(self, instruction, self._is_at_start)

    def _emit_binary(self, opcode: str, lhs: Any, rhs: Any, flags: Sequence[str] = ()) -> Any:
        words = " ".join([opcode, *flags])
        return self._insert_text(
            lhs.type, f"{words} {_format_operands([lhs])}, {rhs.get_reference()}"
        )

    add: Any = partialmethod(_emit_binary, "add")
    mul: Any = partialmethod(_emit_binary, "mul")
    fadd: Any = partialmethod(_emit_binary, "fadd")
    fmul: Any = partialmethod(_emit_binary, "fmul")

    def gep(self, ptr: Any, indices: Sequence[Any], *, source_etype: Any) -> Any:
        return self._insert_text(
            ptr.type, f"getelementptr {source_etype}, {_format_operands([ptr, *indices])}"
        )

    def load(self, ptr: Any, *, typ: Any, align: int | None = None) -> Any:
        # A pointer may be called, which requires llvmlite's own class.
        if isinstance(typ, ir.PointerType):
            return super().load(ptr, typ=typ, align=align)
        return self._insert_text(
            typ, f"load {typ}, {_format_operands([ptr])}{_format_alignment(align)}"
        )

    def store(self, value: Any, ptr: Any, *, align: int | None = None) -> Any:
        return self._insert_text(
            VOID, f"store {_format_operands([value, ptr])}{_format_alignment(align)}"
        )

    def select(self, cond: Any, lhs: Any, rhs: Any) -> Any:
        return self._insert_text(lhs.type, f"select {_format_operands([cond, lhs, rhs])}")

    def insert_element(self, vector: Any, value: Any, idx: Any) -> Any:
        return self._insert_text(
            vector.type, f"insertelement {_format_operands([vector, value, idx])}"
        )

    def shuffle_vector(self, vector1: Any, vector2: Any, mask: Any) -> Any:
        result_type = get_vector_type(vector1.type.element, mask.type.count)
        return self._insert_text(
            result_type, f"shufflevector {_format_operands([vector1, vector2, mask])}"
        )

    def phi(self, typ: Any) -> Any:
        return self._insert_text(typ, f"phi {typ} ")

    def call(self, fn: Any, args: Sequence[Any], **options: Any) -> Any:
        if options or not fn.get_reference().startswith('@"llvm.'):
            return super().call(fn, args, **options)
        result = fn.ftype.return_type
        return self._insert_text(
            result, f"call {result} {fn.get_reference()}({_format_operands(args)})"
        )
