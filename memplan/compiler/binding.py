"""The first stage of `compile`: loads a model, chooses its entry, and binds params and bounds.

To bind a param is to fix an argument of the entry function to a constant weight, so that the caller
no longer passes it. The result is a `BoundModule`, or "bound module".
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
)

from memplan import frontend
from memplan.compiler import signatures
from memplan.compiler.argument_keys import match_archive, parse_state_links, resolve_argument_keys
from memplan.compiler.bounds import InputLabel, set_bounds, set_dimension_bounds
from memplan.compiler.calling_convention import attach_quantization, donate_inputs, mark_unsigned
from memplan.compiler.entry_function import (
    choose_entry,
    get_functions,
    isolate_entry,
    replace_allocas,
)
from memplan.compiler.options import ArchiveParams, Options, check_option
from memplan.compiler.params import bind_params, reject_writes_to_constants
from memplan.compiler.state import check_shared_state, link_state
from memplan.dialects.locations import create_error_at, format_location
from memplan.dialects.memory import MAX_SHAPE, MIN_SHAPE
from memplan.dialects.traversal import walk_ops
from memplan.passes.functions import (
    erase_arguments,
)
from memplan.runtime.signature import FunctionType, Signature
from memplan.weights import Weight


@dataclass
class BoundModule:
    """A module that is specialized for one entry point, and is ready for the passes.

    Its weights are assigned to arguments (`params`), its size bounds and state are recorded in the
    IR, and `signature` lists only what the caller still passes and receives. Its only public
    function is `entry`, which has no callers.
    """

    module: ModuleOp
    entry: str
    signature: Signature
    params: list[Weight]
    """The weight of each argument that is marked `memory.param`, in argument order."""
    externals: tuple[FunctionType, ...]
    """The types of the function declarations that the program calls."""
    declaration_names: tuple[str, ...]
    """The names of all declarations, called or not."""
    labels: tuple[InputLabel, ...]
    """The label of each input of `signature`."""

    def get_function(self, name: str | None = None) -> func.FuncOp:
        """Returns the function called `name`, or the entry function by default."""
        return get_functions(self.module)[name or self.entry]


def bind_entry_points(source: object, options: Options) -> list[BoundModule]:
    """Loads `source`, and returns a separate bound module for each entry point in `options`."""
    if not isinstance(source, Mapping):
        entry_options = [options.select_entry(name, options.entries) for name in options.entries]
        params = entry_options[0].params if len(entry_options) == 1 else {}
        model = frontend.load(source, params, entry_options[0].max_shapes)
        copies = [replace(model, module=model.module.clone()) for _ in entry_options[1:]]
        bound_modules = list(map(_bind_model, [model, *copies], entry_options))
        if len({bound.entry for bound in bound_modules}) < len(bound_modules):
            raise create_error_at(model.module, f"expected an entry function @{Options.entry}")
        return bound_modules
    is_named = all(isinstance(name, str) and name for name in source)
    check_option(
        source and is_named, "source", "a dict with the names of entry points", list(source)
    )
    names = tuple(source) if options.entry == Options.entry else options.entries
    check_option({*names} <= source.keys(), "entry", f"among {', '.join(source)}", options.entry)
    entry_options = [options.select_entry(name, source) for name in names]
    models = frontend.load_together(
        [
            (source[selected.entry], selected.params, selected.max_shapes)
            for selected in entry_options
        ]
    )
    for name, model in zip(names, models):
        entry = choose_entry(model.module, name if name in get_functions(model.module) else "main")
        for op in walk_ops(model.module):
            if isinstance(op, func.CallOp) and op.callee == SymbolRefAttr(entry.sym_name):
                op.callee = SymbolRefAttr(name)
        entry.sym_name = StringAttr(name)
    bound_modules = list(map(_bind_model, models, entry_options))
    check_shared_state([bound.module for bound in bound_modules])
    return bound_modules


def bind_entry_point(source: object, options: Options) -> BoundModule:
    """Returns the bound module of `source`. `options` must select exactly one entry point."""
    (bound,) = bind_entry_points(source, options)
    return bound


def _bind_model(model: frontend.Model, options: Options) -> BoundModule:
    """Applies the entry, bounds, params and state of `options` to `model.module`, in place."""
    module = model.module
    declaration_names = tuple(
        name for name, function in get_functions(module).items() if function.is_declaration
    )
    entry = choose_entry(module, options.entries[0])
    argument_names = model.argument_names.get(entry.sym_name.data, ())
    externals = isolate_entry(module, entry)
    replace_allocas(module)
    names = model.input_names
    set_bounds(entry, MIN_SHAPE, model.min_shapes)
    set_bounds(entry, MAX_SHAPE, model.max_shapes)
    dimension_names = [
        name
        for axis_names in model.dimension_names
        for name in axis_names
        if name not in ("", *names)
    ]
    shapes = {key: shape for key, shape in options.max_shapes.items() if key not in dimension_names}
    set_bounds(
        entry, MAX_SHAPE, resolve_argument_keys(shapes, entry, names, "max_shapes", dimension_names)
    )
    sizes = {key: size for key, size in options.max_shapes.items() if key in dimension_names}
    set_dimension_bounds(entry, model.dimension_names, sizes)
    user_params = options.params
    if isinstance(user_params, ArchiveParams):
        user_params = match_archive(user_params, entry, model, names or argument_names)
    params = {**model.params, **resolve_argument_keys(user_params, entry, names, "params")}
    links = [*model.state, *parse_state_links(options.state, entry, model)]
    if conflicts := [link.name for link in links if link.argument in params]:
        raise create_error_at(
            entry, f"expected {conflicts[0]} in params or in state, but not in both"
        )
    bound_positions, state_results = (
        {*params, *(link.argument for link in links)},
        {link.result for link in links},
    )
    inputs = [signatures.convert_argument_type(entry, argument) for argument in entry.args]
    for index in model.resizable_inputs:
        inputs[index] = replace(inputs[index], is_resizable=True)
    inputs = mark_unsigned(
        inputs, [index for index in model.unsigned_inputs if index not in model.params]
    )
    inputs = attach_quantization(inputs, model.input_quantisation)
    results = mark_unsigned(signatures.convert_function_type(entry).results, model.unsigned_results)
    signature = Signature(
        entry.sym_name.data,
        format_location(entry),
        _exclude_positions(inputs, bound_positions),
        _exclude_positions(attach_quantization(results, model.result_quantisation), state_results),
        input_names=_exclude_positions(names, bound_positions),
        result_names=_exclude_positions(model.result_names, state_results),
        argument_names=_exclude_positions(argument_names, bound_positions),
        bound_names=tuple(
            name for index, name in enumerate(names or argument_names) if index in bound_positions
        ),
    )
    labels = [
        InputLabel(
            names[index] if index < len(names) else str(index),
            *model.dimension_names[index : index + 1],
        )
        for index in range(len(inputs))
    ]
    link_state(entry, links)
    state_arguments = [entry.args[link.argument] for link in links]
    weight_names = {**dict(enumerate(names)), **model.param_names}
    weights = bind_params(entry, inputs, params, signature, weight_names)
    erase_arguments(entry, {argument.index for argument in state_arguments})
    reject_writes_to_constants(module, entry)
    if options.donate_inputs:
        signature = donate_inputs(entry, signature)
    return BoundModule(
        module,
        signature.name,
        signature,
        weights,
        externals,
        declaration_names,
        _exclude_positions(labels, bound_positions),
    )


def _exclude_positions(items: Sequence[Any], positions: Collection[int | None]) -> tuple[Any, ...]:
    return tuple(item for index, item in enumerate(items) if index not in positions)
