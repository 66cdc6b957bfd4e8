"""Parses `dense<...>` and `dense_resource<...>` constants.

xDSL's parser reads a hexadecimal float, such as an infinity, as a value and not as a bit pattern,
and expands a splat of any size.
"""

from math import prod
from typing import Any, NamedTuple

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AnyFloat,
    ComplexType,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    IndexType,
    IntegerType,
    MemRefType,
    Signedness,
    TensorType,
    VectorType,
    i1,
)
from xdsl.parser import Parser

from memplan import limits
from memplan.dialects.arrays import create_dense_from_bytes
from memplan.errors import MemplanError


class _Literal(NamedTuple):
    """A scalar in a dense constant, and its offset in the text."""

    value: bool | int | float
    position: int


def _parse_constant_type(parser: Parser) -> Any:
    """Parses `: type`, where the type is shaped and has numeric elements."""
    parser.parse_punctuation(":")
    position, type_ = parser.pos, parser.parse_type()
    if not isinstance(type_, TensorType | MemRefType | VectorType) or not isinstance(
        type_.element_type, IntegerType | IndexType | AnyFloat | ComplexType
    ):
        parser.raise_error(f"expected a ranked type of numbers, but got {type_}", position)
    return type_


def parse_dense_constant(parser: Parser, type_: Any) -> DenseIntOrFPElementsAttr:
    """Parses `<elements>`, and then `: type` if `type_` is None."""
    position, literals, shape = parser.pos, list[_Literal](), ()
    parser.parse_punctuation("<")
    hexadecimal = parser.parse_optional_str_literal()
    if not parser.parse_optional_punctuation(">"):
        shape = _parse_elements(parser, literals)
        parser.parse_punctuation(">")
    if type_ is None:
        type_ = _parse_constant_type(parser)
    count, size = prod(type_.get_shape()), type_.element_type.compile_time_size
    if DYNAMIC_INDEX in type_.get_shape() or count * size > limits.CONSTANT_BYTES:
        limit = f"a static shape and at most {limits.CONSTANT_BYTES} bytes"
        parser.raise_error(f"a constant needs {limit}, but has the type {type_}", position)
    if shape and shape != type_.get_shape():
        message = f"a constant of type {type_} cannot have the shape {list(shape)}"
        parser.raise_error(message, position)
    if hexadecimal is None:
        data = _pack_literals(parser, literals, type_.element_type)
    else:
        data = bytes.fromhex(hexadecimal.removeprefix("0x"))
    try:
        return create_dense_from_bytes(type_, data * count if len(data) == size else data)
    except MemplanError as error:
        parser.raise_error(error.message, position)


def parse_resource_reference(parser: Parser, type_: Any) -> DenseResourceAttr:
    """Parses `<key>`, and then `: type` if `type_` is None.

    xDSL's parser would enter the key in a store that the whole process shares.
    """
    with parser.in_angle_brackets():
        key = parser.parse_identifier_or_str_literal()
    return DenseResourceAttr.from_params(key, type_ or _parse_constant_type(parser))


def _parse_elements(parser: Parser, literals: list[_Literal]) -> tuple[int, ...]:
    """Parses an element or nested lists of them, appends to `literals`, and returns the shape."""
    position = parser.pos
    shapes = parser.parse_optional_comma_separated_list(
        Parser.Delimiter.SQUARE, lambda: _parse_elements(parser, literals)
    )
    if shapes is not None:
        if len(set(shapes)) > 1:
            parser.raise_error("the rows of this constant differ in shape", position)
        return len(shapes), *(shapes[0] if shapes else ())
    if parser.parse_optional_punctuation("("):  # the two components of a complex number
        literals.append(_parse_literal(parser))
        parser.parse_punctuation(",")
        literals.append(_parse_literal(parser))
        parser.parse_punctuation(")")
    else:
        literals.append(_parse_literal(parser))
    return ()


def _parse_literal(parser: Parser) -> _Literal:
    position = parser.pos
    if (value := parser.parse_optional_number()) is None:
        value = parser.expect(parser.parse_optional_boolean, "expected a number or a boolean")
    return _Literal(value, position)


def _pack_literals(parser: Parser, literals: list[_Literal], element_type: Any) -> bytes:
    """Encodes `literals` as the little-endian bytes of `element_type`. A hexadecimal literal for a
    float is a bit pattern.
    """
    if isinstance(element_type, ComplexType):
        return _pack_literals(parser, literals, element_type.element_type)
    if isinstance(element_type, AnyFloat):
        text, size = parser.lexer.input.content, element_type.compile_time_size
        return b"".join(
            int(value).to_bytes(size, "little")
            if text.startswith("0x", position)
            else element_type.pack([float(value)])
            for value, position in literals
        )
    is_integer = isinstance(element_type, IntegerType)
    is_unsigned = is_integer and element_type.signedness.data == Signedness.UNSIGNED
    accepted_types = (int, bool) if is_integer and element_type.width == i1.width else (int,)
    for value, position in literals:
        if type(value) not in accepted_types or (is_unsigned and value < 0):
            parser.raise_error(f"expected a value of type {element_type}, got {value}", position)
    values = [int(literal.value) for literal in literals]
    if is_integer:
        values = [element_type.get_normalized_value(value) for value in values]
    return element_type.pack(values)
