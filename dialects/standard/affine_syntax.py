"""Parses affine expressions, maps and sets.

Unlike xDSL's parser, this one accepts semi-affine expressions such as `s0 * s1`, and expressions
over SSA values in any op, as in `%a[%i + 1, symbol(%n) - %j]`.
"""

import operator
from collections.abc import Callable

from xdsl.dialects.builtin import AffineMapAttr, IndexType
from xdsl.ir import SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineConstraintExpr,
    AffineConstraintKind,
    AffineExpr,
    AffineMap,
    AffineSet,
)
from xdsl.parser import Parser

from memplan import limits

_PAREN, _SQUARE = Parser.Delimiter.PAREN, Parser.Delimiter.SQUARE
_MAX_OPERATOR_COUNT = 4 * limits.NESTING_DEPTH  # an expression is a tree of about this depth
_KINDS = {kind.get_token(): kind for kind in AffineBinaryOpKind}
_ADDITIVE = {"+": operator.add, "-": operator.sub}
_MULTIPLICATIVE = {
    "*": operator.mul,
    "floordiv": operator.floordiv,
    "ceildiv": AffineExpr.ceil_div,
    "mod": operator.mod,
}

type _Operators = dict[str, Callable[[AffineExpr, AffineExpr], AffineExpr]]


def parse_expression(parser: Parser, parse_variable: Callable[[], AffineExpr | None]) -> AffineExpr:
    """Parses one expression. `parse_variable` returns None if the next token is no variable."""

    def parse_primary() -> AffineExpr:
        if (variable := parse_variable()) is not None:
            return variable
        if parser.parse_optional_punctuation("-"):
            return -parse_primary()
        if parser.parse_optional_punctuation("("):
            expression = parse_sum()
            parser.parse_punctuation(")")
            return expression
        if (value := parser.parse_optional_integer(allow_boolean=False)) is None:
            parser.raise_error("expected an affine expression")
        return AffineExpr.constant(value)

    def parse_product() -> AffineExpr:
        return _parse_left_associative(parser, _MULTIPLICATIVE, parse_primary)

    def parse_sum() -> AffineExpr:
        return _parse_left_associative(parser, _ADDITIVE, parse_product)

    return parse_sum()


def _parse_left_associative(
    parser: Parser, operators: _Operators, parse_operand: Callable[[], AffineExpr]
) -> AffineExpr:
    lhs = parse_operand()
    while True:
        position = parser.pos
        token = next(filter(parser.parse_optional_characters, operators), None)
        if token is None:
            return lhs
        rhs = parse_operand()
        if sum(1 for side in (lhs, rhs) for _ in side.dfs()) > 2 * _MAX_OPERATOR_COUNT:
            limit = f"the limit is {_MAX_OPERATOR_COUNT} operators in an index"
            parser.raise_error(limit, position)
        if token.isalpha() and rhs == AffineConstantExpr(0):
            parser.raise_error("division by zero", position)
        try:
            lhs = operators[token](lhs, rhs)
        except NotImplementedError:  # xDSL's operators reject a semi-affine result
            lhs = AffineBinaryOpExpr(_KINDS[token], lhs, rhs)


def _parse_space(parser: Parser) -> tuple[int, int, Callable[[], AffineExpr]]:
    """Parses `(d0, d1)[s0]`. Returns both counts, and a parser of expressions over those names."""
    dimensions = parser.parse_comma_separated_list(_PAREN, parser.parse_identifier)
    symbols = parser.parse_optional_comma_separated_list(_SQUARE, parser.parse_identifier) or []

    def parse_variable() -> AffineExpr | None:
        position = parser.pos
        if (name := parser.parse_optional_identifier()) is None:
            return None
        if name in dimensions:
            return AffineExpr.dimension(dimensions.index(name))
        if name not in symbols:
            parser.raise_error(f"{name} is neither a dimension nor a symbol", position)
        return AffineExpr.symbol(symbols.index(name))

    return len(dimensions), len(symbols), lambda: parse_expression(parser, parse_variable)


def parse_map(parser: Parser) -> AffineMap:
    """Parses `(d0)[s0] -> (d0 * s0)`."""
    dimension_count, symbol_count, parse_result = _parse_space(parser)
    parser.parse_punctuation("->")
    results = parser.parse_comma_separated_list(_PAREN, parse_result)
    return AffineMap(dimension_count, symbol_count, tuple(results))


def parse_set(parser: Parser) -> AffineSet:
    """Parses `(d0)[s0] : (d0 - s0 >= 0)`."""
    dimension_count, symbol_count, parse_side = _parse_space(parser)

    def parse_constraint() -> AffineConstraintExpr:
        lhs = parse_side()
        if (relation := next(filter(parser.parse_optional_characters, "<>="), None)) is None:
            parser.raise_error("expected `>=`, `<=` or `==`")
        kind = AffineConstraintKind(relation + parser.parse_punctuation("="))
        return AffineConstraintExpr(kind, lhs, parse_side())

    parser.parse_punctuation(":")
    constraints = parser.parse_comma_separated_list(_PAREN, parse_constraint)
    return AffineSet(dimension_count, symbol_count, tuple(constraints))


class InlineMap:
    """Builds an affine map, and its operands, from expressions over SSA values in the text."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._dims: list[SSAValue] = []
        self._symbols: list[SSAValue] = []
        self._results: list[AffineExpr] = []

    def parse_expression(self) -> None:
        """Parses one expression, and appends it to the results of the map."""
        self._results.append(parse_expression(self._parser, self._parse_variable))

    def _parse_variable(self) -> AffineExpr | None:
        if self._parser.parse_optional_keyword("symbol"):
            with self._parser.in_parens():
                value = self._parser.parse_operand(IndexType())
            return AffineExpr.symbol(_find_or_append(self._symbols, value))
        if (name := self._parser.parse_optional_unresolved_operand()) is None:
            return None
        value = self._parser.resolve_operand(name, IndexType())
        return AffineExpr.dimension(_find_or_append(self._dims, value))

    def to_attribute(self) -> AffineMapAttr:
        return AffineMapAttr(AffineMap(len(self._dims), len(self._symbols), tuple(self._results)))

    def get_operands(self) -> list[SSAValue]:
        return self._dims + self._symbols


def _find_or_append(values: list[SSAValue], value: SSAValue) -> int:
    """Returns the index of `value` in `values`, after appending it if it is absent."""
    if value not in values:
        values.append(value)
    return values.index(value)


def parse_arguments(parser: Parser) -> list[SSAValue]:
    """Parses the operands of a map, `(%dim, ...)[%symbol, ...]`. xDSL omits an empty list."""
    return [
        value
        for delimiter in (Parser.Delimiter.PAREN, Parser.Delimiter.SQUARE)
        for value in parser.parse_optional_comma_separated_list(
            delimiter, lambda: parser.parse_operand(IndexType())
        )
        or ()
    ]
