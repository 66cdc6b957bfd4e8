"""A parser cache for ops whose text differs from an earlier op's only in the value names."""

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from memplan.dialects.traversal import copy_op

_NAME = re.compile(r"%(\d++|[a-zA-Z$._-][\w$.-]*+)", re.ASCII)
# Excludes strings, comments, regions, aliases and successors, where a name could mean something
# else.
_LINE = r"(?:%[\w$.-]++ = )?(?:arith|math|tensor|memref|linalg)\.[\w %$.,:?<>()=\[\]+-]{1,400}+\n"
_WITH_BODY = (
    r'%[\w$.-]++ = linalg\.generic \{[\w #=,"\[\]]{1,400}+\}[\w %$.,:?<>()-]{1,800}+\{\n'
    rf" *+\^bb0\([\w %$.,:-]{{1,400}}+\):\n(?: *+{_LINE}){{1,32}}+ *+\}} -> [\w?<>]{{1,100}}+\n"
)
# The next token is part of the match, because an op's parser may look ahead to it.
_OP = re.compile(rf"({_WITH_BODY}|{_LINE})\s*+(?=(%|\}}|\w++\.))", re.ASCII)


class OpText(NamedTuple):
    """The text of one op, split into its value names and the rest."""

    names: list[str]
    """The distinct value names, in order of first occurrence."""
    cache_key: Hashable
    body_op_count: int
    """The number of ops in the body, or 0 if there is no body."""
    end: int
    """The offset of the next token."""


class _Template(NamedTuple):
    """A parsed op, from which ops with the same cache key are copied."""

    op: Operation
    inputs: dict[int, SSAValue]
    """The placeholder for each value that the op uses but does not define, by index in
    `OpText.names`.
    """


def match_op_text(text: str, position: int) -> OpText | None:
    """Returns the op at `position` in `text`, or None if its syntax is not cacheable."""
    if (match := _OP.match(text, position)) is None:
        return None
    pieces, name_indices = _NAME.split(match[1]), dict[str, int]()
    pattern = [name_indices.setdefault(name, len(name_indices)) for name in pieces[1::2]]
    body_op_count = max(0, match[1].count("\n") - 3)
    return OpText(
        list(name_indices), (match[2], *pieces[::2], *pattern), body_op_count, match.end()
    )


def _collect_defined_values(op: Operation, text: OpText) -> list[SSAValue]:
    """Returns the named values that `op` defines, in the order of `text`."""
    if not text.body_op_count:
        return list(op.results)
    body = op.regions[0].block
    return [*op.results, *body.args, *(result for inner in body.ops for result in inner.results)]


class OpTemplateCache:
    """Templates of parsed ops, by cache key. `scope` is the parser's mapping of names to values."""

    def __init__(self, scope: Mapping[str, Sequence[SSAValue]]) -> None:
        self._scope = scope
        self._templates: dict[Hashable, _Template] = {}

    def instantiate(self, text: OpText) -> tuple[Operation, dict[SSAValue, str]] | None:
        """Returns a copy of the template for `text`, and the names of the values that it defines.

        Returns None if there is no template or the names in scope do not match it, so that the
        parser can report any error.
        """
        if (template := self._templates.get(text.cache_key)) is None:
            return None
        value_map, new_names = dict[SSAValue, SSAValue](), list[str]()
        for index, name in enumerate(text.names):
            actual, expected = self._scope.get(name), template.inputs.get(index)
            if actual is None and expected is None:
                new_names.append(name)
            elif actual is None or expected is None or actual[0].type != expected.type:
                return None
            else:
                value_map[expected] = actual[0]
        op = copy_op(template.op, value_map)
        return op, dict(zip(_collect_defined_values(op, text), new_names))

    def lookup_inputs(self, text: OpText) -> dict[int, SSAValue]:
        """Returns the values in scope that `text` names, by name index. Call it before parsing the
        op.
        """
        return {
            n: values[0] for n, name in enumerate(text.names) if (values := self._scope.get(name))
        }

    def add_template(self, text: OpText, inputs: dict[int, SSAValue], op: Operation) -> None:
        """Stores the parsed `op` as the template for `text`, if each name is in `inputs` or is
        defined by `op`.
        """
        if len(_collect_defined_values(op, text)) + len(inputs) != len(text.names):
            return
        if text.body_op_count and text.body_op_count != len(op.regions[0].block.ops):
            return
        placeholders = Block(arg_types=[value.type for value in inputs.values()]).args
        with suppress(KeyError):  # a use comes before its definition
            copy = copy_op(op, dict(zip(inputs.values(), placeholders)))
            self._templates[text.cache_key] = _Template(copy, dict(zip(inputs, placeholders)))
