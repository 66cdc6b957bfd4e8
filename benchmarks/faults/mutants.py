"""Generates mutants: copies of a pass's source with one small syntactic change each."""

import ast
import inspect
from collections.abc import Iterator
from copy import copy
from importlib import import_module

MODULES = {
    "in-place": ("buffer.in_place", "buffer.in_place.coalescing", "buffer.steps", "nest_writer"),
    "order": ("buffer.order", "buffer.steps"),
    "stream": tuple(
        f"buffer.stream.{name}"
        for name in ("emission", "legality", "tile_access", "rematerialization")
    ),
}

_OPERATORS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.FloorDiv: ast.Mult,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
}
_OPPOSITE_PAIRS = (
    "min max",
    "any all",
    "make_min make_max",
    "low high",
    "first last",
    "live_start live_end",
    "reads writes",
)
_OPPOSITES = {a: b for pair in _OPPOSITE_PAIRS for a, b in (pair.split(), pair.split()[::-1])}


def generate_mutants(name: str) -> Iterator[tuple[str, str]]:
    """Yields a description and the source of each mutant of the module `memplan.<name>`."""
    tree = ast.parse(inspect.getsource(import_module(f"memplan.{name}")))
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    nodes = dict.fromkeys(n for f in functions for line in f.body for n in ast.walk(line))
    for node in nodes:
        for new in list(_generate_replacements(node)):
            before, node_class, fields = ast.unparse(node), type(node), dict(vars(node))
            node.__class__, node.__dict__ = type(new), {**fields, **vars(new)}
            after, source = ast.unparse(node), ast.unparse(tree)
            node.__class__, node.__dict__ = node_class, fields
            yield f"{name}:{node.lineno}: {before[:60]!r} to {after[:60]!r}", source


def _generate_replacements(node):
    """Yields the mutated AST nodes that can replace `node`."""

    def copy_with(**fields):
        vars(new := copy(node)).update(fields)
        return new

    match node:
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.BinOp(left, operator, right):
            yield from (left, right)
            if type(operator) in _OPERATORS:
                yield copy_with(op=_OPERATORS[type(operator)]())
        case ast.Compare(_, operators):
            yield copy_with(ops=[_OPERATORS[type(operators[0])](), *operators[1:]])
        case ast.BoolOp(_, values):
            yield from (
                copy_with(values=values[:index] + values[index + 1 :])
                for index in range(len(values))
            )
        case ast.UnaryOp(_, operand):
            yield operand
        case ast.If() | ast.IfExp():
            yield from (copy_with(test=ast.Constant(truth)) for truth in (True, False))
        case ast.Name(name) if name in _OPPOSITES and isinstance(node.ctx, ast.Load):
            yield copy_with(id=_OPPOSITES[name])
        case ast.Attribute(_, name) if name in _OPPOSITES:
            yield copy_with(attr=_OPPOSITES[name])
        case ast.Call(_, [first, second]):
            yield copy_with(args=[second, first])
        case ast.Expr(ast.Call()) | ast.AugAssign():
            yield ast.Pass()
