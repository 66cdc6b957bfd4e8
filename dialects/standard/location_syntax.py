"""Parses `loc(...)`, including the ranges and forward references to aliases that xDSL rejects."""

import re

from xdsl.dialects.builtin import (
    CallSiteLoc,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)
from xdsl.parser import Parser
from xdsl.utils.hints import isa

_ALIAS = re.compile(r"#[\w$.-]+", re.ASCII)
_PLACEHOLDER_PREFIX = "\0"  # marks a `NameLoc` that stands for an alias which is not defined yet


def parse_location(parser: Parser) -> LocationAttr:
    """Parses the text between the parentheses of `loc(...)`."""
    if (name := parser.parse_optional_str_literal()) is not None:
        return _parse_named_location(parser, StringAttr(name))
    if alias := _ALIAS.match(parser.lexer.input.content, parser.pos):
        parser.parse_characters(alias[0])
        if alias[0] not in parser.attribute_aliases:
            return NameLoc(StringAttr(_PLACEHOLDER_PREFIX + alias[0]), NoneAttr())
        if not isa(location := parser.attribute_aliases[alias[0]], LocationAttr):
            parser.raise_error(f"expected {alias[0]} to be a location", alias.start())
        return location
    match parser.parse_keyword_in(("unknown", "callsite", "fused")):
        case "callsite":
            with parser.in_parens():
                callee = parse_location(parser)
                parser.parse_keyword("at")
                return CallSiteLoc(callee, parse_location(parser))
        case "fused":
            metadata = NoneAttr()
            if parser.parse_optional_punctuation("<"):
                metadata = parser.parse_attribute()
                parser.parse_punctuation(">")
            locations = parser.parse_comma_separated_list(
                Parser.Delimiter.SQUARE, lambda: parse_location(parser)
            )
            return FusedLoc(tuple(locations), metadata)
        case _:
            return UnknownLoc()


def _parse_named_location(parser: Parser, name: StringAttr) -> LocationAttr:
    """Parses what follows a string: `:line:column`, a nested location, or nothing."""
    if parser.parse_optional_punctuation("("):
        child = parse_location(parser)
        parser.parse_punctuation(")")
        return NameLoc(name, child)
    if not parser.parse_optional_punctuation(":"):
        return NameLoc(name, NoneAttr())
    line = parser.parse_integer(allow_boolean=False, allow_negative=False)
    parser.parse_punctuation(":")
    column = parser.parse_integer(allow_boolean=False, allow_negative=False)
    if parser.parse_optional_keyword("to"):  # only the start of a range is kept
        parser.parse_optional_integer()
        parser.parse_punctuation(":")
        parser.parse_integer()
    return FileLineColLoc(name, IntAttr(line), IntAttr(column))


def resolve_location(parser: Parser, location: LocationAttr) -> LocationAttr:
    """Replaces a forward reference with its definition, once `parser` has read the whole text."""
    if isinstance(location, NameLoc) and location.desc.data.startswith(_PLACEHOLDER_PREFIX):
        alias = parser.attribute_aliases.get(location.desc.data.removeprefix(_PLACEHOLDER_PREFIX))
        return alias if isa(alias, LocationAttr) else UnknownLoc()
    return location
