"""Checks that only the designated source files use private names of xDSL and llvmlite."""

import ast
from pathlib import Path

import llvmlite
import xdsl
from support.paths import REPOSITORY_ROOT
from xdsl.context import Context
from xdsl.dialects.builtin import UnregisteredAttr, UnregisteredOp

from memplan.dialects.standard.affine import MaxOp
from memplan.dialects.standard.linalg_bodies import TypeFnAttr
from memplan.dialects.xdsl_internals import set_attribute_class, set_op_class

# The modules of the two libraries whose objects memplan uses or subclasses.
LIBRARY_PATTERNS = {
    xdsl: "context.py builder.py printer.py xdsl_opt_main.py ir/core.py parser/*.py "
    "dialects/affine.py utils/*lexer.py",
    llvmlite: "ir/builder.py binding/ffi.py",
}


def collect_private_names(path):
    """Returns the private names that the file defines, and those that it reads as attributes."""
    defined, accessed = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name):
                accessed.add(name)
    return ({name for name in names if name[0] == "_" != name[-1]} for names in (defined, accessed))


def test_private_names_are_used_in_one_file():
    library_names = set()
    for library, patterns in LIBRARY_PATTERNS.items():
        for pattern in patterns.split():
            for path in Path(library.__file__).parent.glob(pattern):
                library_names |= next(collect_private_names(path))
    uses = {}
    for directory in "memplan", "dialects", "passes":
        for path in (REPOSITORY_ROOT / directory).rglob("*.py"):
            defined, accessed = collect_private_names(path)
            # A subclass of the parser could also override a private method.
            overridden = defined if path.name.endswith("parser.py") else set()
            if names := (accessed - defined | overridden) & library_names:
                uses[path.name] = names
    assert uses == {
        "xdsl_internals.py": {"_loaded_ops", "_loaded_attrs"},
    }


def test_op_class_replaces_unregistered_placeholder():
    context = Context(allow_unregistered=True)
    assert issubclass(context.get_op(MaxOp.name), UnregisteredOp)
    set_op_class(context, MaxOp)
    assert context.get_op(MaxOp.name) is context.clone().get_op(MaxOp.name) is MaxOp


def test_attribute_class_replaces_unregistered_placeholder():
    context = Context(allow_unregistered=True)
    assert issubclass(context.get_attr(TypeFnAttr.name), UnregisteredAttr)
    set_attribute_class(context, TypeFnAttr)
    assert context.clone().get_attr(TypeFnAttr.name) is TypeFnAttr
