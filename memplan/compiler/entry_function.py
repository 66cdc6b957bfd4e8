"""Chooses the entry function of a module, and erases the functions that it cannot reach."""

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import (
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
)
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import Rewriter

from memplan.analysis.symbols import CalleeResolver, is_private
from memplan.compiler import signatures
from memplan.compiler.options import Options
from memplan.dialects.locations import create_error_at, inherit_location
from memplan.dialects.traversal import walk_ops
from memplan.passes.functions import (
    redirect_to_private_copies,
)
from memplan.runtime.signature import FunctionType

_PRIVATE = StringAttr("private")


def get_functions(module: ModuleOp) -> dict[str, func.FuncOp]:
    return {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}


def choose_entry(module: ModuleOp, name: str) -> func.FuncOp:
    """Returns the function called `name`. The default name also selects a sole public function."""
    defined = {
        key: function
        for key, function in get_functions(module).items()
        if not function.is_declaration
    }
    public = [function for function in defined.values() if not is_private(function)]
    if name in defined:
        return defined[name]
    if name == Options.entry and len(public) == 1:
        return public[0]
    available = ", ".join(f"@{key}" for key in defined) or "no function with a body"
    raise create_error_at(
        module, f"expected an entry function @{name}, but the module has {available}"
    )


def isolate_entry(module: ModuleOp, entry: func.FuncOp) -> tuple[FunctionType, ...]:
    """Erases the functions that `entry` cannot reach, and returns the types of its externals.

    Recursive calls are redirected to a private copy, so that the signature of `entry` can change.
    """
    reachable = CalleeResolver().sort_callees_first([entry])
    calls = [
        op for function in reachable for op in walk_ops(function) if isinstance(op, func.CallOp)
    ]
    for function in get_functions(module).values():
        function.sym_visibility = _PRIVATE
        if function not in reachable and not _has_attribute_reference(entry, function):
            Rewriter.erase_op(function)
    name = entry.sym_name.data
    if recursive := [call for call in calls if call.callee.string_value() == name]:
        redirect_to_private_copies({entry: recursive}, "inner")
    entry.sym_visibility = None
    return tuple(
        signatures.convert_function_type(callee) for callee in reachable if callee.is_declaration
    )


def _has_attribute_reference(entry: func.FuncOp, function: func.FuncOp) -> bool:
    """Returns whether an attribute of `entry` is a symbol reference to `function`."""
    return SymbolRefAttr(function.sym_name) in entry.attributes.values()


def replace_allocas(module: ModuleOp) -> None:
    """Replaces each `memref.alloca` with `memref.alloc`: generated code has no stack buffers."""
    if any(isinstance(op, memref.AllocaOp) for op in walk_ops(module)):
        PatternRewriteWalker(AllocaToAlloc(), apply_recursively=False).rewrite_module(module)


class AllocaToAlloc(RewritePattern):
    """Replaces a `memref.alloca` with a `memref.alloc` of the same type and alignment."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: memref.AllocaOp, rewriter: PatternRewriter, /) -> None:
        alloc = memref.AllocOp(op.dynamic_sizes, op.symbol_operands, op.memref.type, op.alignment)
        inherit_location(alloc, op)
        rewriter.replace(op, alloc)
