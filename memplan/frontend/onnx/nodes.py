"""Finds the definition of each node: a converter, or an ONNX function to expand."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnx import defs

from memplan.errors import MemplanError
from memplan.frontend.model import format_unsupported_operators
from memplan.frontend.onnx import ops as ops  # fills the table of converters
from memplan.frontend.onnx.converters import CONVERTERS, NEWEST_OPSETS, SIGNATURES, Converter

Opsets = Mapping[str, int]


@dataclass(frozen=True)
class Definition:
    """The schema, converter and attribute defaults of an operator at one opset."""

    schema: Any
    """None for an operator of a domain that ONNX does not define."""
    converter: Converter | None
    """None if the operator is expanded from its ONNX function body."""
    signature: inspect.Signature | None
    defaults: Mapping[str, onnx.AttributeProto]


def collect_opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    versions = {_normalize_domain(entry.domain): entry.version for entry in proto.opset_import}
    return {"": defs.onnx_opset_version()} | versions


def get_operator_name(node: onnx.NodeProto) -> str:
    return f"{_normalize_domain(node.domain)}.{node.op_type}".lstrip(".")


def get_node_label(node: onnx.NodeProto) -> str:
    """Returns the name of `node`, or that of its first output if it has none."""
    return node.name or next(filter(None, node.output), "")


def _normalize_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def find_definition(node: onnx.NodeProto, opsets: Opsets) -> Definition | None:
    """Returns the definition of `node` at `opsets`, or None if its operator is unsupported."""
    domain = _normalize_domain(node.domain)
    return _lookup_definition(get_operator_name(node), node.op_type, domain, opsets.get(domain, 1))


@cache
def _lookup_definition(operator: str, name: str, domain: str, opset: int) -> Definition | None:
    converter, signature = CONVERTERS.get(operator), SIGNATURES.get(operator)
    if domain not in NEWEST_OPSETS:
        return Definition(None, converter, signature, {}) if converter else None
    if opset > max(defs.onnx_opset_version(), NEWEST_OPSETS[domain]) or not defs.has(
        name, opset, domain
    ):
        return None
    schema: Any = defs.get_schema(name, opset, domain)
    if schema.since_version > NEWEST_OPSETS[domain]:
        converter = None
    if not (converter or schema.has_function or schema.has_context_dependent_function):
        return None
    defaults = {k: a.default_value for k, a in schema.attributes.items() if a.default_value.name}
    return Definition(schema, converter, signature, defaults)


def reject_unsupported_operators(model: onnx.ModelProto, file: str) -> None:
    """Raises one error that lists all unsupported operators, before any weights are read."""
    opsets, missing = collect_opsets(model), dict[str, list[str]]()
    for node in walk_nodes(model.graph):
        if find_definition(node, opsets) is None:
            missing.setdefault(get_operator_name(node), []).append(get_node_label(node))
    if missing:
        raise MemplanError(format_unsupported_operators(missing, f" at opset {opsets['']}"), file)


def walk_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes of `graph`, including those of nested branches and loop bodies."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from walk_nodes(attribute.g)
