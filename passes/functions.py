"""Helpers that change a function's signature or create private copies of it."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FunctionType, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import SymbolTable


def get_argument_attributes(function: func.FuncOp) -> list[dict[str, Attribute]]:
    """Returns a mutable copy of the attributes of each argument of `function`."""
    dictionaries = function.arg_attrs or [DictionaryAttr({})] * len(function.args)
    return [dict(attrs.data) for attrs in dictionaries]


def set_argument_attributes(function: func.FuncOp, attrs: list[dict[str, Attribute]]) -> None:
    """Sets the argument attributes of `function` to `attrs`, and updates its type to match its
    block arguments.
    """
    function.arg_attrs = ArrayAttr([DictionaryAttr(entries) for entries in attrs])
    inputs = [argument.type for argument in function.args]
    function.function_type = FunctionType.from_lists(inputs, function.function_type.outputs.data)


def find_arguments_with(function: func.FuncOp, name: str) -> list[BlockArgument]:
    """Returns the arguments of `function` that have the attribute `name`."""
    return [
        argument
        for argument, attrs in zip(function.args, get_argument_attributes(function))
        if name in attrs
    ]


def erase_arguments(function: func.FuncOp, positions: Collection[int]) -> None:
    remaining = [
        attrs
        for index, attrs in enumerate(get_argument_attributes(function))
        if index not in positions
    ]
    for position in sorted(positions, reverse=True):
        function.body.blocks[0].erase_arg(function.args[position])
    set_argument_attributes(function, remaining)


def set_results(
    function: func.FuncOp, values: Sequence[SSAValue], dropped: Collection[int] = ()
) -> None:
    """Makes the one-block `function` return `values`. `dropped` has the indices of the removed
    results; the others keep their order and attributes.
    """
    terminator = function.body.block.last_op
    assert terminator is not None
    terminator.set_operands(values)
    function.function_type = FunctionType.from_lists(
        function.function_type.inputs.data, terminator.operand_types
    )
    if function.res_attrs is not None:
        remaining = [
            attrs for index, attrs in enumerate(function.res_attrs) if index not in dropped
        ]
        function.res_attrs = ArrayAttr(remaining[: len(values)])


def add_argument(
    function: func.FuncOp, type_: Attribute, attrs: Mapping[str, Attribute] | None = None
) -> SSAValue:
    """Appends an argument of `type_` with `attrs` to `function`, and returns it."""
    entry, signature = function.body.blocks[0], function.function_type
    if attrs or function.arg_attrs is not None:
        existing = function.arg_attrs or [DictionaryAttr({})] * len(entry.args)
        function.arg_attrs = ArrayAttr([*existing, DictionaryAttr(attrs or {})])
    function.function_type = FunctionType.from_lists(
        [*signature.inputs, type_], signature.outputs.data
    )
    return entry.insert_arg(type_, len(entry.args))


def create_unique_symbol_name(anchor: Operation, name: str) -> str:
    """Appends underscores to `name` until it is unused in the symbol table nearest to `anchor`."""
    while SymbolTable.lookup_symbol(anchor, name) is not None:
        name += "_"
    return name


def redirect_to_private_copies(
    calls: Mapping[func.FuncOp, Iterable[func.CallOp]], suffix: str
) -> None:
    """Redirects the `calls` of each function to a private copy, whose signature can then change.
    The copy's name ends with `suffix`.
    """
    names = {f: create_unique_symbol_name(f, f"{f.sym_name.data}_{suffix}") for f in calls}
    # The calls are redirected before cloning, so that calls inside the copies are redirected too.
    for function, name in names.items():
        for call in calls[function]:
            call.callee = SymbolRefAttr(name)
    for function, name in names.items():
        copy = function.clone()
        copy.sym_name, copy.sym_visibility = StringAttr(name), StringAttr("private")
        Rewriter.insert_op(copy, InsertPoint.after(function))
