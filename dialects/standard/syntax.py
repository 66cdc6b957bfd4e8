"""Parsers for the fragments of custom syntax that several ops share."""

from collections.abc import Iterable, Mapping, Sequence

from xdsl.dialects.builtin import IndexType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.traits import IsTerminator


def parse_typed_operands(parser: Parser, keyword: str) -> Sequence[SSAValue]:
    """Parses an optional `keyword(%a, %b : A, B)`."""
    return parse_typed_list(parser) if parser.parse_optional_keyword(keyword) else ()


def parse_typed_list(parser: Parser) -> Sequence[SSAValue]:
    """Parses `(%a, %b : A, B)` or `()`."""
    position = parser.pos
    parser.parse_punctuation("(")
    if parser.parse_optional_punctuation(")"):
        return ()
    names = parser.parse_comma_separated_list(
        Parser.Delimiter.NONE, parser.parse_unresolved_operand
    )
    parser.parse_punctuation(":")
    types = parser.parse_comma_separated_list(Parser.Delimiter.NONE, parser.parse_type)
    parser.parse_punctuation(")")
    return parser.resolve_operands(names, types, position)


def parse_result_types(parser: Parser) -> Sequence[Attribute]:
    """Parses an optional `-> (A, B)` or `-> A, B`."""
    if not parser.parse_optional_punctuation("->"):
        return ()
    types = parser.parse_optional_comma_separated_list(Parser.Delimiter.PAREN, parser.parse_type)
    if types is None:
        return parser.parse_comma_separated_list(Parser.Delimiter.NONE, parser.parse_type)
    return types


Assignment = tuple[Parser.UnresolvedArgument, UnresolvedOperand]
Bindings = tuple[list[Parser.Argument], Sequence[SSAValue]]


def parse_assignments(parser: Parser) -> list[Assignment]:
    """Parses an optional `(%argument = %initial, ...)`."""

    def parse_assignment() -> Assignment:
        argument = parser.parse_argument(expect_type=False)
        parser.parse_punctuation("=")
        return argument, parser.parse_unresolved_operand()

    return (
        parser.parse_optional_comma_separated_list(Parser.Delimiter.PAREN, parse_assignment) or []
    )


def resolve_assignments(
    parser: Parser, assignments: list[Assignment], types: Sequence[Attribute], position: int
) -> Bindings:
    """Resolves `assignments` with `types`, and returns the block arguments and their initial
    values. An error is reported at `position`.
    """
    values = parser.resolve_operands([value for _, value in assignments], types, position)
    return [name.resolve(type_) for (name, _), type_ in zip(assignments, types)], values


def parse_bindings(parser: Parser) -> Bindings:
    """Parses `(%argument = %initial, ...) -> (types)`."""
    position = parser.pos
    return resolve_assignments(
        parser, parse_assignments(parser), parse_result_types(parser), position
    )


def parse_induction_variables(parser: Parser) -> list[Parser.Argument]:
    """Parses `(%i, %j)` as block arguments of type `index`."""
    return parser.parse_comma_separated_list(
        Parser.Delimiter.PAREN,
        lambda: parser.parse_argument(expect_type=False).resolve(IndexType()),
    )


def parse_arguments(parser: Parser) -> list[Parser.Argument]:
    """Parses `(%a: A, %b: B)`, where each argument may have a location."""

    def parse_argument() -> Parser.Argument:
        parsed = parser.parse_argument()
        parsed.location = parser.parse_optional_location()
        return parsed

    return parser.parse_comma_separated_list(Parser.Delimiter.PAREN, parse_argument)


def parse_indices(parser: Parser, delimiter: Parser.Delimiter) -> list[SSAValue]:
    return parser.parse_comma_separated_list(delimiter, lambda: parser.parse_operand(IndexType()))


def parse_access(parser: Parser) -> tuple[UnresolvedOperand, list[SSAValue]]:
    """Parses `%memref[%i, %j]`."""
    return parser.parse_unresolved_operand(), parse_indices(parser, Parser.Delimiter.SQUARE)


def parse_body(
    parser: Parser, terminator: Operation, arguments: Sequence[Parser.Argument] | None = None
) -> Region:
    """Parses a region with `arguments`, and appends `terminator` to its last block if the text
    omits one.
    """
    region = parser.parse_region(arguments)
    if region.last_block is None:
        region.add_block(Block())
    block = region.blocks[-1]
    if block.last_op is None or not block.last_op.has_trait(
        IsTerminator, value_if_unregistered=False
    ):
        block.add_op(terminator)
    return region


def split_properties(
    cls: type[Operation], entries: Mapping[str, Attribute]
) -> tuple[dict[str, Attribute], dict[str, Attribute]]:
    """Splits `entries` into the properties that the op class `cls` defines and the other
    attributes.
    """
    names = cls.get_irdl_definition().properties if issubclass(cls, IRDLOperation) else ()
    properties = {key: value for key, value in entries.items() if key in names}
    return properties, {key: value for key, value in entries.items() if key not in names}


def print_as_generic(classes: Iterable[type[Operation]]) -> None:
    """Makes `classes` print in the generic form, which upstream xDSL can parse with
    `--allow-unregistered-dialect`.
    """
    for cls in classes:
        cls.print = Operation.print
