"""A lexer for xDSL's parser that matches one regular expression per token.

xDSL's lexer is several times slower, takes exponential time to reject an unterminated string, and
classifies escaped UTF-8 as bytes instead of text.
"""

import re

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span
from xdsl.utils.mlir_lexer import (
    KIND_BY_PUNCTUATION_SPELLING,
    MLIRLexer,
    MLIRToken,
    MLIRTokenKind,
    StringLiteral,
)

_BARE = r"[a-zA-Z_][\w$.]*+"
_SUFFIX = r"(?:\d++|[a-zA-Z$._-][\w$.-]*+)"
_STRING = r'"(?:[^"\\\n]++|\\["nt\\]|\\[0-9A-Fa-f]{2})*+"'
_PATTERNS = {
    "BARE_IDENT": _BARE,
    "PERCENT_IDENT": f"%{_SUFFIX}",
    "punctuation": r"->|\{-\#|\#-\}|\.\.\.|[-:,=<>{}()\[\]+?/*|]",
    "FLOAT_LIT": r"\d++\.\d*+(?:[eE][-+]?\d++)?",
    "INTEGER_LIT": r"0x[0-9a-fA-F]++|\d++",
    "HASH_IDENT": f"#{_SUFFIX}",
    "CARET_IDENT": rf"\^{_SUFFIX}",
    "EXCLAMATION_IDENT": f"!{_SUFFIX}",
    "AT_IDENT": f"@(?:{_BARE}|{_STRING})",
    "STRING_LIT": _STRING,
    "EOF": r"\Z",
    "stray": ".",
}
_TOKEN = re.compile(
    r"(?:\s++|//[^\n]*+)*+(?:" + "|".join(f"(?P<{n}>{p})" for n, p in _PATTERNS.items()) + ")",
    re.ASCII,
)
_KINDS = dict(MLIRTokenKind.__members__)


class _Token(MLIRToken):
    """A token that stores its text, instead of slicing the input on each access."""

    text: str = ""  # pyright: ignore[reportIncompatibleMethodOverride]


class Lexer(MLIRLexer):
    """Produces the tokens of `MLIRLexer` by matching `_TOKEN`."""

    def lex(self) -> MLIRToken:
        match = _TOKEN.match(self.input.content, self.pos)
        assert match is not None and match.lastgroup is not None
        group = match.lastgroup
        start, self.pos = match.span(group)
        text = match[group]
        span = (StringLiteral if group == "STRING_LIT" else Span)(start, self.pos, self.input)
        if group == "stray":
            problem = "this string is not closed, or has a bad escape"
            raise ParseError(span, problem if text == '"' else f"unexpected character {text!r}")
        token = _Token(_KINDS.get(group) or KIND_BY_PUNCTUATION_SPELLING[text], span)
        token.text = text
        if "\\" in text and isinstance(span, StringLiteral):
            try:
                span.bytes_contents.decode()
            except UnicodeDecodeError:
                token.kind = MLIRTokenKind.BYTES_LIT
        return token
