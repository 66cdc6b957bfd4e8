"""memplan's MLIR parser: xDSL's, plus a location for every op, location aliases and inlined
resources.
"""

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Self

from xdsl.context import Context
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseResourceAttr,
    DictionaryAttr,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.traits import IsolatedFromAbove
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span
from xdsl.utils.mlir_lexer import MLIRTokenKind

from memplan.dialects.arrays import MissingResourceKey, create_dense_from_blob
from memplan.dialects.locations import create_error_at, find_file_location
from memplan.dialects.standard.attribute_parser import AttributeParser
from memplan.dialects.standard.location_syntax import resolve_location
from memplan.dialects.standard.parser_context import UnsupportedOpError
from memplan.dialects.standard.repeated_ops import OpTemplateCache, OpText, match_op_text
from memplan.errors import MemplanError

_LINE_START = re.compile(r"\n *")
_create_int_attr, _create_string_attr = (
    lru_cache(maxsize=256)(IntAttr),
    lru_cache(maxsize=256)(StringAttr),
)
_get_name_hint = lru_cache(maxsize=256)(SSAValue.extract_valid_name_hint)


class _Scope(dict[str, tuple[SSAValue, ...]]):
    """The SSA values in scope, by name.

    xDSL copies this dictionary for each region, which takes quadratic time. Here `copy` returns the
    same object, and the parser removes a region's names when the region ends.
    """

    def copy(self) -> Self:
        return self


class ModuleParser(AttributeParser):
    """Parses the text of a module. `name` is its file name, and `first_line` the number of its
    first line.
    """

    def __init__(
        self, context: Context, text: str, name: str, first_line: int = 1, generated: bool = False
    ) -> None:
        """If `generated` is set, the user never sees `text`, so its lines are not used as
        locations.
        """
        super().__init__(context, text, name)
        self._generated = generated
        self.ssa_values = _Scope()
        self._op_cache = OpTemplateCache(self.ssa_values)
        self._file = StringAttr(name)
        self._first_line = first_line
        self._line, self._line_count_position = first_line, 0
        self._blobs: dict[str, str] = {}
        self._text_locations: dict[Operation, tuple[FileLineColLoc, str]] = {}
        self._forward_uses: dict[str, Span] = {}

    def read(self, allow_implicit_module: bool = True) -> ModuleOp:
        """Parses the module, and resolves its locations and resources. Raises every error in the
        text as a `MemplanError` with its location.
        """
        try:
            self.resume_at(0)
            module = self.parse_module(allow_implicit_module)
        except MemplanError as error:
            raise error if error.place else self._create_error(error.message, self.pos) from None
        except ParseError as error:
            is_at_end = error.span.start >= len(self.lexer.input.content)
            message = f"the text ends too soon: {error.msg}" if is_at_end else error.msg
            raise self._create_error(message, error.span.start) from error
        except UnsupportedOpError as error:
            content, (name,) = self.lexer.input.content, error.args
            position = max(content.rfind(name, 0, self.pos), 0)
            position -= content[position - 1 : position] == '"'
            raise self._create_error(f"unsupported op {name}", position) from error
        except RecursionError as error:
            raise self._create_error("nested too deeply", self.pos) from error
        except Exception as error:  # the parsers of ops and attributes assume well-formed text
            raise self._create_error(str(error) or "malformed text", self.pos) from error
        has_resources = "dense_resource" in self.lexer.input.content
        for op, (position, names) in self._text_locations.items():
            self._assign_location(op, position, names)
            if has_resources:
                self._attach_resources(op)
        if isinstance(module.location, UnknownLoc):
            module.location = FileLineColLoc(self._file, IntAttr(self._first_line), IntAttr(1))
        return module

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        ops: list[Operation] = []
        while (token := self.state.current_token).kind != MLIRTokenKind.EOF or not ops:
            if token.kind in (MLIRTokenKind.HASH_IDENT, MLIRTokenKind.EXCLAMATION_IDENT):
                if token.text in self.attribute_aliases:
                    self.raise_error(f"the alias {token.text} is already defined")
                self.parse_characters(token.text)
                self.parse_punctuation("=")
                self.attribute_aliases[token.text] = self.parse_attribute()
            elif token.kind == MLIRTokenKind.FILE_METADATA_BEGIN:
                parse_entry = partial(self._parse_resource_entry, "")
                self.parse_comma_separated_list(self.Delimiter.METADATA_TOKEN, parse_entry)
            elif op := self.parse_optional_operation():
                ops.append(op)
            else:
                actual = repr(token.text[:40]) if token.text else "the end of the text"
                raise self._create_error(f"expected an op, but got {actual}", self.pos)
        if name := next(iter(self.forward_ssa_references), None):
            raise self._create_error(f"%{name} is not defined", self._forward_uses[name].start)
        if len(ops) == 1 and isinstance(ops[0], ModuleOp):
            return ops[0]
        if not allow_implicit_module:
            raise self._create_error("expected one builtin.module op at the top level", 0)
        return ModuleOp(ops)

    def _create_error(self, message: str, position: int) -> MemplanError:
        location = Span(position, position, self.lexer.input, self._first_line - 1).get_location()
        return MemplanError(message.strip().partition("\n")[0], str(location))

    def resolve_operand(self, operand: UnresolvedOperand, type: Attribute) -> SSAValue:  # pyright: ignore[reportIncompatibleMethodOverride]
        values = self.ssa_values.get(name := operand.operand_name)
        if values is None:
            self._forward_uses.setdefault(name, operand.span)
        elif operand.index < len(values) and values[operand.index].type is type:
            return values[operand.index]
        return super().resolve_operand(operand, type)

    def parse_optional_argument(self, expect_type: bool = True) -> Any:
        argument = super().parse_optional_argument(expect_type)
        if argument is not None and not expect_type:
            self.parse_optional_location()  # MLIR prints one after an affine induction variable
        return argument

    def parse_optional_region(
        self, arguments: Sequence[Parser.Argument] | None = None
    ) -> Region | None:
        outer_name_count = len(self.ssa_values)
        with self.enter_nesting_level():
            region = super().parse_optional_region(arguments)
        while len(self.ssa_values) > outer_name_count:
            self.ssa_values.popitem()
        return region

    def parse_operation(self) -> Operation:
        position = self._compute_location(self.pos)
        text = (
            None
            if self.forward_ssa_references
            else match_op_text(self.lexer.input.content, self.pos)
        )
        if text and (instance := self._op_cache.instantiate(text)):
            return self._register_cached_op(*instance, text, position)
        inputs = self._op_cache.lookup_inputs(text) if text else {}
        name_count = len(self.ssa_values)
        op = super().parse_operation()
        self._text_locations[op] = position, self._format_new_names(name_count)
        if text and self.pos == text.end:
            self._op_cache.add_template(text, inputs, op)
        return op

    def _format_new_names(self, name_count: int) -> str:
        """Returns the names in scope after the first `name_count`, as in `%a, %b#0, %b#1`."""
        entries = list(islice(reversed(self.ssa_values.items()), len(self.ssa_values) - name_count))
        return ", ".join(
            f"%{name}" if len(values) == 1 else f"%{name}#{index}"
            for name, values in reversed(entries)
            for index in range(len(values))
        )

    def _compute_location(self, start: int) -> FileLineColLoc:
        """Returns the line and column of the text offset `start`. Lines are counted incrementally,
        so `start` must not decrease between calls.
        """
        content = self.lexer.input.content
        self._line += content.count("\n", self._line_count_position, start)
        self._line_count_position = start
        column = start - content.rfind("\n", 0, start)
        return FileLineColLoc(self._file, IntAttr(self._line), _create_int_attr(column))

    def _register_cached_op(
        self, op: Operation, names: dict[SSAValue, str], text: OpText, position: FileLineColLoc
    ) -> Operation:
        """Gives `op`, which was copied from a template, the value names and locations that parsing
        would, and advances the lexer past `text`.
        """
        content, locations = self.lexer.input.content, [(op, position)]
        if text.body_op_count:
            starts = islice(_LINE_START.finditer(content, self.pos), 1, None)
            body = zip(op.regions[0].block.ops, starts)
            locations += [(inner, self._compute_location(start.end())) for inner, start in body]
        for located_op, location in locations:
            self._text_locations[located_op] = (
                location,
                ", ".join([f"%{names[v]}" for v in located_op.results]),
            )
        for value, name in names.items():
            if hint := _get_name_hint(name):
                value.name_hint = hint
            if value.owner is op:
                self.ssa_values[name] = (value,)
        self.resume_at(text.end)
        return op

    def _assign_location(self, op: Operation, position: FileLineColLoc, names: str) -> None:
        """Sets the location of `op`, tagged with its result `names`. As in MLIR, a file position in
        an explicit `loc(...)` takes precedence over `position`.
        """
        location = resolve_location(self, op.location)
        if self._generated:
            location = (
                NameLoc(self._file, NoneAttr()) if op.has_trait(IsolatedFromAbove) else location
            )
        elif not find_file_location(location):
            location = position
        op.location = NameLoc(_create_string_attr(names), location) if names else location
        for region in op.regions:
            for block in region.blocks:
                for argument in block.args:
                    argument.location = resolve_location(self, argument.location)

    def _parse_resource_entry(self, group: str) -> None:
        """Parses `key: value` of the metadata, and keeps the blobs of the builtin dialect."""
        key = self.parse_identifier_or_str_literal()
        self.parse_punctuation(":")
        token = self.state.current_token
        if token.kind == MLIRTokenKind.L_BRACE:
            parse_entry = partial(self._parse_resource_entry, key)
            self.parse_comma_separated_list(self.Delimiter.BRACES, parse_entry)
        elif group == "builtin" and token.kind == MLIRTokenKind.STRING_LIT:
            self._blobs[key] = self.parse_characters(token.text)[1:-1]
        else:
            self.parse_attribute()

    def _attach_resources(self, op: Operation) -> None:
        """Replaces the resources of `op` with dense attributes, so that the op carries its own
        data.
        """
        try:
            for entries in op.properties, op.attributes:
                for key, value in entries.items():
                    entries[key] = self._resolve_resources(value)
        except MemplanError as error:
            raise create_error_at(op, error.message) from error

    def _resolve_resources(self, attribute: Any) -> Attribute:
        """Returns `attribute` with each resource replaced by its data, or marked as missing."""
        if type(attribute) is ArrayAttr:
            return ArrayAttr(map(self._resolve_resources, attribute))
        if type(attribute) is DictionaryAttr:
            entries = attribute.data.items()
            return DictionaryAttr({key: self._resolve_resources(value) for key, value in entries})
        if type(attribute) is not DenseResourceAttr:
            return attribute
        key = attribute.resource_handle.data
        if key not in self._blobs:
            return DenseResourceAttr.from_params(MissingResourceKey(key), attribute.type)
        return create_dense_from_blob(attribute.type, self._blobs[key])
