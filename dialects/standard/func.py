"""Parsers and verifiers for `func` ops.

They preserve the attributes of a declaration's arguments, such as `memory.captures`, which xDSL
drops.
"""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    I64,
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    FunctionType,
    UnitAttr,
    UnregisteredOp,
    i64,
)
from xdsl.ir import Attribute, Operation, Region
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.traits import SymbolTable
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.hints import isa

from memplan.dialects.memory import CAPTURES
from memplan.dialects.standard import shapes
from memplan.dialects.standard.extensions import (
    extend_op,
    register_completer,
    register_parser,
    register_verifier,
)

_PAREN = Parser.Delimiter.PAREN
_SignatureEntry = tuple[Parser.Argument | None, Attribute, DictionaryAttr]
"""A function argument or result: its name if it has one, its type and its attributes."""


def _parse_signature_entry(parser: Parser) -> _SignatureEntry:
    argument = parser.parse_optional_argument()
    type_ = parser.parse_type() if argument is None else argument.type
    attributes = DictionaryAttr(parser.parse_optional_attr_dict())
    location = parser.parse_optional_location()
    if argument is not None:
        argument.location = location
    return argument, type_, attributes


def _collect_attributes(
    signature_entries: Sequence[_SignatureEntry],
) -> ArrayAttr[DictionaryAttr] | None:
    """Returns the attribute dictionaries of `signature_entries`, or None if all are empty."""
    dictionaries = [attributes for _, _, attributes in signature_entries]
    return ArrayAttr(dictionaries) if any(entries.data for entries in dictionaries) else None


@register_verifier(func.FuncOp)
def _verify_function(op: func.FuncOp) -> None:
    op.verify_()
    signature = op.function_type
    for dictionaries, types in (op.arg_attrs, signature.inputs), (op.res_attrs, signature.outputs):
        if dictionaries is not None:
            shapes.expect_count("attribute dictionaries", len(dictionaries), len(types))


def find_callee(call: func.CallOp) -> Operation | None:
    """Returns the op that `call` names in the nearest symbol table, or None.

    xDSL treats every unregistered op, such as `async.execute`, as a symbol table. This search
    continues outside one that does not define the symbol.
    """
    scope = call.parent_op()
    while scope is not None:
        has_one_block = [len(region.blocks) for region in scope.regions] == [1]
        if has_one_block and scope.has_trait(SymbolTable):
            callee = SymbolTable.lookup_symbol(scope, call.callee)
            if callee is not None or not isinstance(scope, UnregisteredOp):
                return callee
        scope = scope.parent_op()
    return None


extend_op(func.CallOp, traits=traits_def())


@register_verifier(func.CallOp)
def _verify_call(op: func.CallOp) -> None:
    callee = find_callee(op)
    if callee is None:
        raise VerifyException(f"'{op.callee}' could not be found in symbol table")
    if not isinstance(callee, func.FuncOp):
        raise VerifyException(f"'{op.callee}' does not reference a valid function")
    actual = FunctionType.from_lists(op.operand_types, op.result_types)
    if actual != callee.function_type:
        raise VerifyException(
            f"expected the type {callee.function_type} of {op.callee}, got {actual}"
        )


@register_parser(func.FuncOp)
def _parse_function(cls: type[func.FuncOp], parser: Parser) -> Operation:
    visibility = parser.parse_optional_visibility_keyword()
    name = parser.parse_symbol_name().data
    inputs = parser.parse_comma_separated_list(_PAREN, lambda: _parse_signature_entry(parser))
    outputs: list[_SignatureEntry] | None = []
    if parser.parse_optional_punctuation("->"):
        outputs = parser.parse_optional_comma_separated_list(
            _PAREN, lambda: _parse_signature_entry(parser)
        )
    if outputs is None:
        outputs = [(None, parser.parse_type(), DictionaryAttr({}))]
    attributes = parser.parse_optional_attr_dict_with_keyword()
    named_arguments = [argument for argument, _, _ in inputs if argument is not None]
    op = cls(
        name,
        ([type_ for _, type_, _ in inputs], [type_ for _, type_, _ in outputs]),
        parser.parse_optional_region(named_arguments or None) or Region(),
        visibility,
        arg_attrs=_collect_attributes(inputs),
        res_attrs=_collect_attributes(outputs),
    )
    op.attributes.update(attributes.data if attributes else {})
    return op


@register_completer(func.FuncOp)
def _synchronize_captures(op: func.FuncOp) -> None:
    """Records the captured arguments of a declaration both in `arg_attrs` and in an op attribute.

    xDSL's printer drops the former and keeps the latter. A lost capture would let a plan reuse a
    live buffer.
    """
    if not op.is_declaration:
        return
    input_count = len(op.function_type.inputs)
    attrs = [
        dict(dictionary.data) for dictionary in op.arg_attrs or [DictionaryAttr({})] * input_count
    ]
    captured = op.attributes.get(CAPTURES, DenseArrayBase.from_list(i64, []))
    if not isa(captured, DenseArrayBase[I64]) or not {*captured.get_values()} <= {
        *range(len(attrs))
    }:
        raise VerifyException(f"{CAPTURES} on a function must be an array<i64> of its arguments")
    for position in captured.get_values():
        attrs[position].setdefault(CAPTURES, UnitAttr())
    if positions := [position for position, entries in enumerate(attrs) if CAPTURES in entries]:
        op.arg_attrs = ArrayAttr(map(DictionaryAttr, attrs))
        op.attributes[CAPTURES] = DenseArrayBase.from_list(i64, positions)
