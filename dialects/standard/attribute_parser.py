"""Corrections to, and caches for, xDSL's parsing of types, constants and affine maps."""

import re
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    LocationAttr,
    ShapedType,
)
from xdsl.ir import Attribute, TypeAttribute
from xdsl.ir.affine import (
    AffineMap,
    AffineSet,
)
from xdsl.parser import AttrParser, Parser, ParserState
from xdsl.utils.lexer import Input

from memplan import limits
from memplan.dialects.standard import affine_syntax
from memplan.dialects.standard.dense_syntax import parse_dense_constant, parse_resource_reference
from memplan.dialects.standard.lexer import Lexer
from memplan.dialects.standard.location_syntax import parse_location
from memplan.dialects.standard.parser_context import ParserContext

# A builtin type with no alias or dialect attribute in it, which can be cached by its text.
_CACHEABLE_TYPE = re.compile(
    r"(?:(?:tensor|memref)<[\w?]++(?:, strided<[^<>\n]*+>)?>|[if]\d++|index)(?![\w$.])", re.ASCII
)
_MAX_CACHED_DICTIONARY_LENGTH = 1000


class AttributeParser(Parser):
    """An xDSL parser that uses memplan's lexer, enforces size limits, and caches types and
    attribute dictionaries by their text.
    """

    def __init__(self, context: Context, text: str, name: str) -> None:
        super().__init__(context, "", name)
        # `ParserState` lexes a token, which can fail, so it starts on an empty input.
        # `resume_at(0)` switches to `text`.
        self.state = ParserState(Lexer(Input("", name)))
        self.state.lexer = Lexer(Input(text, name))
        AttrParser.__init__(self, self.state, ParserContext(context))
        self._type_cache: dict[str, TypeAttribute] = {}
        self._dictionary_cache: dict[str, dict[str, Attribute]] = {}
        self._depth = 0

    def resume_at(self, position: int) -> None:
        """Continues parsing with the token at `position` in the text."""
        self.state.lexer.pos = position
        self.state.current_token = self.state.lexer.lex()

    @contextmanager
    def enter_nesting_level(self) -> Generator[None]:
        """Counts one level of nesting during the block. Raises an error beyond `NESTING_DEPTH`."""
        if self._depth >= limits.NESTING_DEPTH:
            self.raise_error(f"nested too deeply: the limit is {limits.NESTING_DEPTH} levels")
        self._depth += 1
        yield
        self._depth -= 1

    def parse_optional_type(self) -> TypeAttribute | None:
        if (cached := self._parse_cached_type()) is not None:
            return cached
        position = self.pos
        match = _CACHEABLE_TYPE.match(self.lexer.input.content, position)
        parsed = super().parse_optional_type()
        if isinstance(parsed, ShapedType):
            self._check_shape(parsed.get_shape(), position)
        if match and parsed is not None:
            self._type_cache[match[0]] = parsed
        return parsed

    def parse_optional_attribute(self) -> Attribute | None:
        if self.state.current_token.text == "dense_resource":
            self.parse_keyword("dense_resource")
            return parse_resource_reference(self, None)
        cached = self._parse_cached_type()
        return super().parse_optional_attribute() if cached is None else cached

    def parse_optional_location(self) -> LocationAttr | None:
        if not self.parse_optional_characters("loc"):
            return None
        with self.in_parens():
            return parse_location(self)

    def _parse_cached_type(self) -> TypeAttribute | None:
        """Consumes and returns the next type if its text is cached. Otherwise returns None."""
        match = _CACHEABLE_TYPE.match(self.lexer.input.content, self.pos)
        if match is None or (cached := self._type_cache.get(match[0])) is None:
            return None
        self.resume_at(match.end())
        return cached

    def parse_optional_attr_dict(self) -> dict[str, Attribute]:
        return self._parse_cached_dictionary("{", "}", super().parse_optional_attr_dict)

    def parse_optional_properties_dict(self) -> dict[str, Attribute]:
        return self._parse_cached_dictionary("<", "}>", super().parse_optional_properties_dict)

    def _parse_cached_dictionary(
        self, opening: str, closing: str, parse: Callable[[], dict[str, Attribute]]
    ) -> dict[str, Attribute]:
        """Parses the dictionary between `opening` and `closing` with `parse`, or takes it from the
        cache.

        The text is a valid cache key because an alias cannot be redefined.
        """
        if self.state.current_token.text != opening:
            return parse()
        content, start = self.lexer.input.content, self.pos
        end = content.find(closing, start, start + _MAX_CACHED_DICTIONARY_LENGTH) + len(closing)
        if (text := content[start:end]) in self._dictionary_cache:
            self.resume_at(end)
            return dict(self._dictionary_cache[text])
        entries = parse()
        if start < end <= self.pos and not content[end : self.pos].strip():
            self._dictionary_cache[text] = dict(entries)
        return entries

    def _check_shape(self, shape: tuple[int, ...], position: int) -> None:
        if len(shape) > limits.RANK:
            self.raise_error(f"the rank is {len(shape)}, and the limit is {limits.RANK}", position)
        if max(shape, default=0) >= 1 << 63:
            self.raise_error(f"the size {max(shape)} does not fit in 64 bits", position)

    def parse_affine_map(self) -> AffineMap:
        return affine_syntax.parse_map(self)

    def parse_affine_set(self) -> AffineSet:
        return affine_syntax.parse_set(self)

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> DenseIntOrFPElementsAttr:
        return parse_dense_constant(self, type)
